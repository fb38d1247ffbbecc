"""Between a target's token ids and a draft model's."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax.core import Tokens, rows
from specjax.errors import InputError

MAX_PIECES = 8  # Of a token that takes more, the draft reads only the last ones.


class Vocabulary(Protocol):
    @property
    def stretch(self) -> int:
        """How many of its own tokens the draft may read for each of the target's, on average."""

    def spell(self, tokens: Tokens, most: jax.Array) -> Tokens:
        """The target's tokens as the draft reads them: the last `most` [B], if they make more."""

    def spell_prompt(self, prompt: Tokens) -> Tokens: ...

    def own_ids(self, ids: jax.Array) -> jax.Array:
        """For tokens that the draft proposed, each of which is one of its own."""

    def target_logits(self, logits: jax.Array) -> jax.Array:
        """Over the target's ids, with no chance for those that the draft lacks."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SharedIds:
    """One tokenizer, though the two models may pad it to different sizes."""

    draft_size: int
    target_size: int
    stretch = 1

    def spell(self, tokens: Tokens, most: jax.Array) -> Tokens:
        return tokens.replace(ids=self.own_ids(tokens.ids))

    def spell_prompt(self, prompt: Tokens) -> Tokens:
        return self.spell(prompt, prompt.length)

    def own_ids(self, ids: jax.Array) -> jax.Array:
        """Id 0 stands in for the target's ids that the draft lacks."""
        return jnp.where(ids < self.draft_size, ids, 0)

    def target_logits(self, logits: jax.Array) -> jax.Array:
        padding = ((0, 0), (0, 0), (0, max(0, self.target_size - self.draft_size)))
        return jnp.pad(logits[..., : self.target_size], padding, constant_values=-jnp.inf)


class Intersection(struct.PyTreeNode):
    """Two tokenizers (Timor et al., 2025): the draft proposes only tokens that both have.

    It reads any other token as the pieces that spell it. Each token is spelt by itself, so what
    the draft has read never changes, and nothing has to leave the compiled loop.
    """

    shared: jax.Array  # [V] bool
    pieces: jax.Array  # [V, MAX_PIECES] int32, the draft's ids
    counts: jax.Array  # [V] int32
    start: tuple[int, ...] = struct.field(pytree_node=False, default=())  # Such as a BOS.
    stretch = 2

    @classmethod
    def of(
        cls,
        target: Mapping[int, str | bytes],
        draft: Mapping[int, str | bytes],
        vocab_size: int,
        start: Sequence[int] = (),
    ) -> Self:
        """From the text that each id stands for in each vocabulary.

        Bytes are the name of a token that has no text, and match only as a whole.
        """
        by_text = {draft[index]: index for index in sorted(draft, reverse=True)}
        pieces, counts = (
            np.zeros((vocab_size, MAX_PIECES), np.int32),
            np.zeros(vocab_size, np.int32),
        )
        shared, taken = np.zeros(vocab_size, bool), set[str | bytes]()
        for index, text in sorted(target.items()):
            spelt = _longest_matches(text, by_text)[-MAX_PIECES:]
            pieces[index, : len(spelt)], counts[index] = spelt, len(spelt)
            shared[index] = text in by_text and text not in taken
            taken.add(text)
        if not shared.any():
            raise InputError("the two tokenizers have no token in common")
        put = jax.device_put
        return cls(put(shared), put(pieces), put(counts), tuple(start))

    def spell(self, tokens: Tokens, most: jax.Array, width: int | None = None) -> Tokens:
        counts = jnp.where(tokens.mask, self.counts[tokens.ids], 0)
        ends = jnp.cumsum(counts, axis=1)
        length = jnp.minimum(ends[:, -1], most)
        at = (ends[:, -1] - length)[:, None] + jnp.arange(width or counts.shape[1] * MAX_PIECES)
        method = "scan" if width else "compare_all"  # A round's few tokens need no loop.
        token = jax.vmap(functools.partial(jnp.searchsorted, side="right", method=method))(ends, at)
        piece = (at - rows.take(ends - counts, token)).clip(0, MAX_PIECES - 1)
        return Tokens(self.pieces[rows.take(tokens.ids, token), piece], length)

    def spell_prompt(self, prompt: Tokens) -> Tokens:
        width = self.stretch * prompt.ids.shape[1] + MAX_PIECES
        spelt = self.spell(prompt, self.stretch * prompt.length + MAX_PIECES, width)
        start = jnp.tile(jnp.array(self.start, jnp.int32), (len(prompt.ids), 1))
        # The target's own start token may already spell it.
        size = len(self.start)
        twice = size * ((spelt.ids[:, :size] == start).all(-1) & (spelt.length >= size))
        ids = jnp.concatenate([start, spelt.ids], axis=1)
        ids = rows.take(ids, twice[:, None] + jnp.arange(ids.shape[1]))
        return Tokens(ids, size - twice + spelt.length)

    def own_ids(self, ids: jax.Array) -> jax.Array:
        return self.pieces[ids, 0]

    def target_logits(self, logits: jax.Array) -> jax.Array:
        return jnp.where(self.shared, logits[..., self.pieces[:, 0]], -jnp.inf)


def _longest_matches(text: str | bytes, ids: Mapping[str | bytes, int]) -> list[int]:
    """From left to right. A character that the draft cannot spell is left out."""
    if isinstance(text, bytes):
        return [ids[text]] if text in ids else []
    spelt = []
    while text:
        end = next((end for end in range(len(text), 0, -1) if text[:end] in ids), 0)
        spelt += [ids[text[:end]]] if end else []
        text = text[max(end, 1) :]
    return spelt
