"""Which models can go on from a prompt's prefix, and how `core.start` is told that they have."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from specjax.core import Drafter, Model, Prefill, Tokens
from specjax.drafters import ModelPredictor, SharedIds
from specjax.models import Transformer
from specjax.models.cache import Prefix
from specjax.models.speech import speech_config

Node = TypeVar("Node")
# One prompt's, for each of the `resumable` models. None stands for a model that has read nothing.
CachedPrefix = tuple[Prefix | None, ...]


def resumable(target: Model, drafter: Drafter | None) -> list[Transformer]:
    """Returns the target and a draft model that reads the same ids, if they are specjax's own.

    Any other model reads each prompt whole, in `core.start`.
    """
    if not isinstance(target, Transformer):
        return []
    predictors, models = nodes_in(drafter, ModelPredictor), nodes_in(drafter, Transformer)
    alike = (
        len(predictors) == len(models) == 1
        and isinstance(predictors[0].vocabulary, SharedIds)
        and _encoder_of(models[0]) == _encoder_of(target)
    )
    return [target, *models] if alike else [target]


def _encoder_of(model: Transformer) -> str | None:
    """Says what a model's encoder reads. A draft that shares its target's encoder has none."""
    if speech := speech_config(model):
        return "audio" if speech.encoder_layers else None
    return "tokens" if model.is_encoder_decoder else None


def with_prefixes(
    models: tuple, prompt: Tokens, prefixes: CachedPrefix, draft_reads: jax.Array | None = None
) -> tuple[Any, Any]:
    """Returns stand-ins for a target and a drafter, whose `prefill` has been done already.

    A draft model with no prefix reads its prompts only if `draft_reads` is true, or is None.
    """

    def stand_in(owner: Any, kind: type, *fields: Any) -> Any:
        return jax.tree.map(
            lambda node: kind(node, *fields) if _is_model(node) else node, owner, is_leaf=_is_model
        )

    owners = list(models)
    for index, prefix in enumerate(prefixes):
        owners[index] = stand_in(owners[index], _Prefilled, prefix, prompt)
    if draft_reads is not None and len(prefixes) < 2:
        owners[1] = stand_in(owners[1], _PerhapsReading, draft_reads)
    return owners[0], owners[1]


def nodes_in(tree: Any, kind: type[Node]) -> list[Node]:
    """Returns the outermost nodes of a pytree that are of that kind."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _is_model(node: object) -> bool:
    return isinstance(node, Transformer)


class _StandIn(struct.PyTreeNode):
    model: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "model"), name)


class _PerhapsReading(_StandIn):
    reads: jax.Array

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        read = jax.jit(lambda: self.model.prefill(prompt, room, hidden_layers))  # Traced once.
        empty = read.eval_shape()
        return lax.cond(self.reads, read, lambda: jax.tree.map(jnp.zeros_like, empty))


class _Prefilled(_StandIn):
    prefix: Prefix | None
    prompt: Tokens

    def prefill(self, prompt: Tokens, room: int, hidden_layers: tuple[int, ...] = ()) -> Prefill:
        if prompt.length is not self.prompt.length:  # A drafter has made a prompt of its own.
            return self.model.prefill(prompt, room, hidden_layers)
        return self.model.resume(self.prefix, prompt, room, hidden_layers)
