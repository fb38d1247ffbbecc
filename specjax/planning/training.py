"""Compiles a training run's programs for devices that need not be here."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from specjax.checkpoints.fill import bytes_per_device
from specjax.checkpoints.kernel_choice import default_backend
from specjax.checkpoints.loading import outline_model
from specjax.drafters.heads.losses import DistillBatch
from specjax.engine import Engine
from specjax.engine.packing import FILLER, shape_for
from specjax.models import Config, Partitioning
from specjax.models.heads import HeadsConfig
from specjax.models.speech import speech_config
from specjax.planning.compiled import memory_beside_weights
from specjax.training.assembly import assemble, layout_for, output_spec
from specjax.training.loader import batch_rows
from specjax.training.padding import padded, padded_prompts
from specjax.training.recipe import Recipe
from specjax.training.teacher import score_text, with_recorder


def training_memory(
    target_config: Config,
    config: Config | HeadsConfig,
    recipe: Recipe,
    mesh: Mesh | None,
    tokens: tuple[int, int],
    dtype: str,
    draft_sharding: str,
    has_teacher: bool,
) -> int:
    """Returns the bytes that training takes on each device, by the compiler's count.

    Args:
        target_config: The target's config.
        config: The config of the model or heads to train.
        recipe: The method and its batch size.
        mesh: The devices to compile for, which need not be present.
        tokens: The lengths of the longest prompt and of the longest output.
        dtype: As for `train`.
        draft_sharding: As for `train`.
        has_teacher: Whether the frozen target is in memory too.
    """
    target = outline_model(target_config, dtype, Partitioning(mesh), default_backend(mesh))
    layout = layout_for(config, mesh, dtype, draft_sharding)
    train_step, student = assemble(config, layout, target, recipe, dtype, temperature=0.0)

    def declared(tree: Any, *axes: str) -> Any:
        def one(leaf: Any) -> Any:
            if not axes and isinstance(leaf.sharding, NamedSharding):
                return leaf
            return layout.place(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), *axes)

        return jax.tree.map(one, tree)

    rows = batch_rows(recipe, layout.row_groups)
    longest = dataclasses.replace(FILLER, prompt=[0] * tokens[0])
    prompts = padded_prompts([longest], rows, speech_config(target))
    texts = prompt, output = declared([prompts, padded([[0] * tokens[1]], rows)], "batch")
    batch, beside = jax.eval_shape(DistillBatch.one_hot, *texts), [0]
    if has_teacher:
        spec = output_spec(config, target_config, recipe, 0.0)
        scoring = score_text.lower(target, *texts, spec).compile()
        shape = shape_for(rows, *tokens, rows, layout.row_groups)
        *decoding, _ = with_recorder(Engine(target), spec).runner.compile(shape)
        beside.append(memory_beside_weights(scoring, *decoding))
        if recipe.method != "finetune":
            batch = spec.batch(prompt, output, scoring.out_info)

    carried = jax.tree.map(
        lambda like, sharding: like.update(sharding=sharding),
        jax.eval_shape(train_step.init, train_step.master_shapes),
        train_step.shardings,
    )
    (state, sums), student, batch = carried, declared(student), declared(batch, "batch")
    for program in (
        train_step.accumulate.lower(state.weights, student, batch, sums).compile(),
        train_step.update.lower(state, sums, np.float32(0)).compile(),
    ):
        used: Any = program.memory_analysis()  # Its result takes the place of the state.
        beside.append(memory_beside_weights(program) - used.alias_size_in_bytes)
    return bytes_per_device((carried, batch, target if has_teacher else None)) + max(beside)
