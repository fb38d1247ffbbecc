"""Builds the parts of a run that depend only on shapes, so that planning needs no weights."""

from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from specjax.checkpoints.loading import declare_model
from specjax.drafters import Borrowed, SharedIds
from specjax.drafters.heads.losses import Objective
from specjax.drafters.heads.registry import import_method
from specjax.factory.meshes import partitionings
from specjax.kernels.matmul import matmul
from specjax.kernels.training import training_matmul
from specjax.models import Config, Partitioning, SpeechConfig, Transformer
from specjax.models.heads import HeadsConfig
from specjax.models.layers import Linear
from specjax.models.partitioning import MESH_AXES
from specjax.system import machine
from specjax.training.recipe import Recipe
from specjax.training.step import TrainStep
from specjax.training.students import HeadsStudent, ModelStudent, Student
from specjax.training.teacher_outputs import TeacherOutputSpec

ACTIVATION_BYTES = 200  # What the backward pass keeps, roughly, per token, layer and dimension.


def layout_for(config: Any, mesh: Mesh | None, dtype: str, draft_sharding: str) -> Partitioning:
    """Returns the draft's partitioning. Even one CPU gets a mesh, so that layers compile as one."""
    mesh = mesh or Mesh(np.array(jax.devices()[:1]).reshape(1, 1), MESH_AXES)
    return partitionings(mesh, [config, config], dtype, draft_sharding)[1]


def output_spec(
    config: Config | HeadsConfig, target: Config, recipe: Recipe, temperature: float
) -> TeacherOutputSpec:
    """Returns what the teacher must compute to train a draft of this `config`."""
    top_logits = min(recipe.top_logits, target.vocab_size)
    if not isinstance(config, HeadsConfig):
        shares_encoder = isinstance(config, SpeechConfig) and not config.encoder_layers
        return TeacherOutputSpec(top_logits, temperature, encoded=shares_encoder)
    encoded = target.is_encoder_decoder and import_method(config.method).reads_encoder
    return TeacherOutputSpec(top_logits, temperature, config.hidden_layers, encoded)


def assemble(
    config: Any,
    layout: Partitioning,
    target: Transformer,
    recipe: Recipe,
    dtype: str,
    temperature: float,
    native: bool = False,
) -> tuple[TrainStep, Student]:
    """Returns the programs that train a model or heads of this `config`, and their frozen part.

    On a CPU the weights stay float32, which is fastest there, and activations are kept if they fit.
    """
    assert layout.mesh is not None
    on_cpu = layout.mesh.devices.flat[0].platform == "cpu"
    dtype, multiply = "float32" if on_cpu else dtype, training_matmul if native else matmul
    network = declare_model(config, dtype, layout)
    for _, node in nnx.iter_graph(network):
        if isinstance(node, Linear):
            node.multiply = multiply
    train_step, objective = TrainStep(network, recipe), Objective(recipe.loss, temperature)
    if isinstance(config, HeadsConfig):
        borrowed = Borrowed.of(target, config, plain=dtype)
        borrowed = borrowed.replace(head=borrowed.head.replace(multiply=multiply))
        return train_step, HeadsStudent(borrowed, objective)
    token_bytes = ACTIVATION_BYTES * config.width * config.layers
    kept_tokens = machine.host_memory() // 2 // token_bytes if on_cpu else 0
    ids = SharedIds(config.vocab_size, target.vocab_size)
    return train_step, ModelStudent(ids, objective, kept_tokens)
