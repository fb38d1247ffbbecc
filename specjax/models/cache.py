"""Preallocated keys and values, with a length for each row.

Slots below a row's length are committed, and slot t holds position t. Slots from there on hold the
pending block, or leftovers that no mask shows. Rolling back is therefore just not committing.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import rows
from specjax.core.records import Tokens, Tree
from specjax.kernels.store import KeysValues, native_move, xla_move


class Placement(struct.PyTreeNode):
    """Where N new tokens stand among a cache's T slots."""

    first_slot: jax.Array  # [B]
    positions: jax.Array  # [B, N]
    key_positions: jax.Array  # [B, T]
    mask: jax.Array  # [B, N, T]; padding sees nothing

    @property
    def ahead(self) -> jax.Array:
        """[B, N, T]: how far each key is after each query."""
        return self.key_positions[:, None, :] - self.positions[:, :, None]


class Source(struct.PyTreeNode):
    """The encoder's output as each decoder layer attends to it. It is never rolled back."""

    layers: tuple[KeysValues, ...]  # [B, G, S, D]
    mask: jax.Array  # [B, S]

    def with_slots(self, slots: int) -> Self:
        mask = _resized(self.mask[..., None], slots)[..., 0]
        return self.replace(layers=_all_resized(self.layers, slots), mask=mask)


class Cache(struct.PyTreeNode):
    layers: tuple[KeysValues, ...]  # [B, G, T, D] for each layer, or stacked as one [L, B, G, T, D]
    length: jax.Array  # [B] int32
    source: Source | None = None

    def place(self, tokens: Tokens, offset: jax.Array | int, tree: Tree | None) -> Placement:
        """Places `tokens` as the nodes from `offset` on of the pending block."""
        length = self.length[:, None]
        first_slot = self.length + offset
        node = (first_slot - self.length)[:, None] + jnp.arange(tokens.ids.shape[1])  # [B, N]
        key_node = jnp.arange(self.layers[0][0].shape[-2]) - length  # [B, T], < 0 if committed
        sees = key_node[:, None, :] <= node[:, :, None]
        depth, key_depth = node, key_node
        if tree is not None:
            depth = rows.take(tree.depth, node)
            key_depth = jnp.where(key_node < 0, key_node, rows.take(tree.depth, key_node))
            related = rows.take(rows.take(tree.sees, node).mT, key_node).mT
            sees &= (key_node < 0)[:, None, :] | related
        mask = sees & tokens.mask[:, :, None]
        return Placement(first_slot, length + depth, length + key_depth, mask)

    def with_slots(self, slots: int) -> Self:
        layers = _all_resized(self.layers, slots)
        return self.replace(layers=layers, length=jnp.minimum(self.length, slots))

    def commit(self, count: jax.Array, path: jax.Array | None, native: bool = False) -> Self:
        layers = self.layers
        if path is not None:  # Move the path's entries to the front of the block.
            move = native_move if native else xla_move
            layers = tuple(move(cached, self.length, path, count) for cached in layers)
        return self.replace(layers=layers, length=self.length + count)


def _all_resized(layers: tuple[KeysValues, ...], slots: int) -> tuple[KeysValues, ...]:
    return jax.tree.map(lambda buffer: _resized(buffer, slots), layers)


@functools.partial(jax.jit, static_argnums=1)  # Layers are alike, so one small program serves all.
def _resized(buffer: jax.Array, slots: int) -> jax.Array:
    more = max(0, slots - buffer.shape[-2])
    return jnp.pad(buffer[..., :slots, :], [*[(0, 0)] * (buffer.ndim - 2), (0, more), (0, 0)])
