"""Training on many drafts of one text at once. Each grows from an anchor, which is its root.

A is the number of anchors in a row, and T the text's width. A draft sees the text before its anchor
and its own tokens, so attention costs A × T, where one mask over all drafts would cost A² more.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from specjax.core import rows
from specjax.drafters.heads.batch import HeadsBatch
from specjax.drafters.heads.losses import DraftLogits, LossTotals
from specjax.drafters.trimmed import PromptHead
from specjax.kernels.attention import MASKED
from specjax.models import LlamaConfig
from specjax.models.attention import AttentionInputs
from specjax.models.cache import Placement
from specjax.models.llama import NO_WINDOW

KeysValues = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Anchors:
    """The roots that a batch is trained from.

    Attributes:
        batch: The batch.
        first: [B, A], the output token that follows each anchor.
    """

    batch: HeadsBatch
    first: jax.Array

    @classmethod
    def of(cls, batch: HeadsBatch, stride: int) -> Self:
        """Takes one anchor at random from every `stride` tokens. Held-out rows keep theirs."""
        size, width = batch.positions.shape
        starts = jnp.arange(0, width, stride)
        seeds = jnp.arange(size) if batch.data.seeds is None else batch.data.seeds

        def shifts(seed: jax.Array) -> jax.Array:
            return jax.random.randint(jax.random.key(seed), starts.shape, 0, stride)

        return cls(batch, starts + jax.vmap(shifts)(seeds))

    def ahead(self, count: int) -> jax.Array:
        """Returns the positions [B, A, count] in the text, from each anchor's own on."""
        return (self.batch.positions[:, :1] + self.first)[..., None] + jnp.arange(count)

    def valid(self, count: int) -> jax.Array:
        """Returns whether the output has a token after each of those positions."""
        return self.ahead(count) < self.batch.text.length[:, None, None]

    def loss(self, logits: jax.Array, prompt: PromptHead | None, weights: jax.Array) -> LossTotals:
        """Scores logits [B, A × S, C] for the S tokens after each anchor, with `weights` [S]."""
        batch, count = self.batch, len(weights)
        drafted = self.first[..., None] + jnp.arange(count)
        top_ids = rows.take(batch.data.top_ids, flat(drafted))
        columns = batch.target.head.column_of(top_ids, prompt)
        draft = DraftLogits(logits, columns, flat(self.valid(count)))
        return batch.objective.of_blocks(batch.data, drafted, draft, weights)


def flat(array: jax.Array) -> jax.Array:
    """Joins the axes of anchors and of their tokens: [B, A, n, ...] gives [B, A × n, ...]."""
    return array.reshape(len(array), -1, *array.shape[3:])


def rotations(decoder: LlamaConfig, positions: jax.Array) -> list[AttentionInputs]:
    """Returns each layer's RoPE at `positions` [B, N]. The masks beside it mean nothing."""
    return decoder.attention_inputs(Placement.causal(positions, positions >= 0))


def text_in_view(
    decoder: LlamaConfig, layer: int, anchors: jax.Array, positions: jax.Array, width: int
) -> jax.Array:
    """Returns which of the text [B, A, n, T] the queries at `positions` [B, A, n] attend to."""
    slot = jnp.arange(width)
    window = decoder.window if decoder.window and decoder.has_window(layer) else NO_WINDOW
    return (slot < anchors[..., None]) & (slot > positions[..., None] - window)


def anchored_attention(
    queries: jax.Array,
    text: KeysValues,
    own: KeysValues,
    sees_text: jax.Array,
    sees_own: jax.Array,
    head_size: int,
) -> jax.Array:
    """Computes attention for n queries of each draft.

    Args:
        queries: [B, A × n, H × D], already scaled.
        text: The text's keys and values, each [B, T, G × D].
        own: Those of each draft's own m tokens, each [B, A, m, G × D].
        sees_text: [B, A, n, T] bool.
        sees_own: [B, A, n, m] bool. A query that sees none of these is padding.
        head_size: D.

    Returns:
        The output, with the shape of `queries`. It is zero for padding.
    """
    (batch, anchors, count, _), groups = sees_own.shape, text[0].shape[-1] // head_size

    def by_group(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 1)

    q = by_group(queries).reshape(batch, groups, anchors, count, -1, head_size)
    text_keys, text_values = map(by_group, text)
    own_keys, own_values = map(by_group, own)
    far = jnp.einsum("bganhd,bgtd->bganht", q, text_keys)
    near = jnp.einsum("bganhd,bgamd->bganhm", q, own_keys)
    far = jnp.where(sees_text[:, None, :, :, None], far, MASKED)
    near = jnp.where(sees_own[:, None, :, :, None], near, MASKED)
    # One softmax over both, without the copy that joining them would take.
    top = jax.lax.stop_gradient(jnp.maximum(far.max(-1), near.max(-1)))[..., None]
    far, near = jnp.exp(far - top), jnp.exp(near - top)
    mixed = jnp.einsum("bganht,bgtd->bganhd", far, text_values)
    mixed += jnp.einsum("bganhm,bgamd->bganhd", near, own_values)
    mixed /= (far.sum(-1) + near.sum(-1))[..., None]
    mixed = jnp.moveaxis(mixed, 1, 3).reshape(queries.shape)
    return jnp.where(flat(sees_own.any(-1))[..., None], mixed, 0)
