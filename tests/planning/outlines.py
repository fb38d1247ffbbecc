"""Abstract engines straight from model configs, for tests of the compiled programs."""

import dataclasses
from collections.abc import Sequence

from jax.sharding import Mesh

from specjax.checkpoints import open_checkpoint
from specjax.engine import Engine
from specjax.experiments.shapes import open_shape
from specjax.factory import ModelLoader
from specjax.factory.draft_config import DraftConfig
from specjax.kernels.backend import Backend
from specjax.models import Config
from specjax.models.heads import HeadsConfig
from specjax.options.loading import ModelOptions


def outline_engine(
    configs: Sequence[Config],
    method: DraftConfig,
    mesh: Mesh | None,
    kernel: str | Backend = "auto",
    quantize: str = "none",
) -> Engine:
    """Returns the engine that `load` would give on `mesh`, for a target's and a draft's config."""
    blank = open_checkpoint("random:llama-tiny")
    opened = [
        dataclasses.replace(blank, name=str(index), config=one) for index, one in enumerate(configs)
    ]
    named = kernel if isinstance(kernel, str) else "auto"
    options = ModelOptions(mesh=mesh, kernel=named, quantize=quantize, draft_quantize=quantize)
    loader = ModelLoader(opened[0], options, [method], {method.source: opened[-1]}, abstract=True)
    if isinstance(kernel, Backend):
        loader.backend = kernel
    return loader.engine(method)


def modern_pair(name: str) -> list:
    """Qwen3-8B cut to two layers, and the shape of one of its published drafters."""
    whole = open_checkpoint("random:qwen3-8b")
    target, draft = whole.config.with_layers([0, 1]), open_shape(name, whole).config
    if isinstance(draft, HeadsConfig):
        return [target, dataclasses.replace(draft, target=target, hidden_layers=(0, 1))]
    return [target, draft.with_layers([0])]
