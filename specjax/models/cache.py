"""The KV cache: preallocated keys and values, with a length for each row.

Slots below a row's length are committed, and slot t holds position t. Slots from there on hold the
pending block, or leftovers that no mask shows. Rolling back is therefore just not committing.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import row_state, rows
from specjax.core.records import Tokens, Tree
from specjax.kernels.masks import AttentionMask
from specjax.models.layer_cache import LayerCache

Layers = tuple[LayerCache, ...]  # An entry for each layer; if they are stacked, one for all.


class Placement(struct.PyTreeNode):
    """The slots and positions of N new tokens, in a KV cache of T slots."""

    first_slot: jax.Array  # [B]
    positions: jax.Array  # [B, N]
    key_positions: jax.Array  # [B, T]
    mask: AttentionMask

    @classmethod
    def causal(cls, positions: jax.Array, real: jax.Array) -> Self:
        """Places whole texts, with no KV cache. `real` [B, N] is false at padding."""
        start = jnp.zeros(len(real), jnp.int32)
        return cls(start, positions, positions, AttentionMask(real, start, causal=True))

    @property
    def ahead(self) -> jax.Array:
        """[B, N, T]: how far each key is after each query."""
        return self.key_positions[:, None, :] - self.positions[:, :, None]

    def windowed(self, window: int) -> AttentionMask:
        """Returns the mask for a sliding window of so many positions, with the query's own."""
        mask = self.mask
        start = jnp.broadcast_to(self.positions - window + 1, mask.real.shape)
        if mask.block is None:
            return mask.replace(window_start=start)
        # In a tree's block, a slot's number is not its position.
        slots = mask.length[:, None] + jnp.arange(mask.block.shape[-1])
        near = rows.take(self.key_positions, slots)[:, None] >= start[..., None]
        start = jnp.minimum(start, mask.length[:, None])
        return mask.replace(block=mask.block & near, window_start=start)


class CrossKVCache(struct.PyTreeNode):
    """The keys and values of an encoder's output, for cross-attention. It is never rolled back."""

    layers: Layers
    length: jax.Array  # [B] int32

    def insert(self, one: Self, row: jax.Array) -> Self:
        layers = row_state.insert(self.layers, one.layers, row)
        return self.replace(layers=layers, length=row_state.put(self.length, one.length, row))

    def cut(self, length: int, slots: int) -> Self:
        """Changes only the number of slots: an encoder reads both ways, so it has no prefixes."""
        return self.replace(layers=tuple(layer.for_whole_text(slots) for layer in self.layers))


class KVCache(struct.PyTreeNode):
    """A decoder's keys and values, with an encoder-decoder's cross-attention in `source`."""

    layers: Layers
    length: jax.Array  # [B] int32
    source: CrossKVCache | None = None

    @property
    def slots(self) -> int:
        return self.layers[0].slots

    def place(self, tokens: Tokens, offset: jax.Array | int, tree: Tree | None) -> Placement:
        """Places `tokens` as the nodes from `offset` on of the pending block."""
        length, first_slot = self.length[:, None], self.length + offset
        node = jnp.broadcast_to(offset, first_slot.shape)[:, None] + jnp.arange(tokens.ids.shape[1])
        slot = jnp.broadcast_to(jnp.arange(self.slots), (len(length), self.slots))
        if tree is None:
            mask = AttentionMask(tokens.mask, first_slot, causal=True)
            return Placement(first_slot, length + node, slot, mask)
        keys = jnp.where(slot < length, slot, length + rows.take(tree.depth, slot - length))
        mask = AttentionMask(tokens.mask, self.length, rows.take(tree.ancestor_mask, node))
        return Placement(first_slot, length + rows.take(tree.depth, node), keys, mask)

    def commit(self, count: jax.Array, path: jax.Array | None) -> Self:
        """Keeps `count` [B] pending nodes, which in a tree are those on `path` [B, K + 1]."""
        layers = tuple(layer.commit(self.length, count, path) for layer in self.layers)
        return self.replace(layers=layers, length=self.length + count)

    def insert(self, one: Self, row: jax.Array) -> Self:
        layers, source = row_state.insert((self.layers, self.source), (one.layers, one.source), row)
        return type(self)(layers, row_state.put(self.length, one.length, row), source)

    def snapshot(self, row: int, slots: int) -> "KVCache":
        """Copies a row's first `slots` of self-attention, as a batch of one."""
        layers = tuple(layer.snapshot(row, slots) for layer in self.layers)
        return KVCache(layers, _length_of(self.length, row, slots))

    def cut(self, length: jax.Array | int, slots: int) -> Self:
        """Returns the first `length` tokens, in buffers of at least so many slots."""
        layers = tuple(layer.with_slots(layer.backend.aligned(slots)) for layer in self.layers)
        return self.replace(layers=layers, length=self.length.clip(max=length))


class Prefix(struct.PyTreeNode):
    """A model's KV cache and hidden states for the start of one prompt, in T slots."""

    cache: Any  # A decoder's `KVCache`, or an encoder's `CrossKVCache`.
    hidden: tuple[jax.Array, ...] = ()  # [1, T, width] for each layer that the drafter reads
    encoded: jax.Array | None = None  # [1, T, width], an encoder's output

    def cut(self, length: int, slots: int) -> "Prefix":
        """Returns the first `length` tokens, for a prompt that is padded to `slots`."""
        hidden, encoded = jax.tree.map(
            lambda x: row_state.fit(x, (1, slots, x.shape[2])), (self.hidden, self.encoded)
        )
        return Prefix(self.cache.cut(length, slots), hidden, encoded)


@jax.jit
def _length_of(length: jax.Array, row: jax.Array, most: jax.Array) -> jax.Array:
    return length[row, None].clip(max=most)
