"""Attention's inputs as the Pallas kernels take them.

The queries that share a key head become the R rows of one matrix, head by head, padded to whole
tiles. Keys and values are then read once for all of them.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from specjax.kernels.masks import AttentionMask


class Tiled(NamedTuple):
    queries: jax.Array  # [B, G, R, D], in the keys' dtype
    start: jax.Array  # [B, R] int32: a query sees the slots from here ...
    stop: jax.Array  # [B, R] int32: ... and below here
    seen: jax.Array | None  # [B, R, T] int32, where not all of those: in a tree
    bias: jax.Array | None  # [B or 1, G, R, T]
    first_tile: jax.Array  # [B, tiles of queries]: the tiles of keys to read are from here ...
    end_tile: jax.Array  # ... and below here

    @classmethod
    def of(
        cls,
        queries: jax.Array,
        cached: jax.Array,
        mask: AttentionMask,
        bias: jax.Array | None,
        query_tile: int,
        key_tile: int,
    ) -> Self:
        """`cached` is a buffer [..., G, T, *]. All but the queries are the same in every layer."""
        (batch, _, heads, size), (groups, slots) = queries.shape, cached.shape[-3:-1]

        def padded(array: jax.Array, axis: int) -> jax.Array:
            widths = [(0, 0)] * array.ndim
            widths[axis] = (0, -array.shape[axis] % query_tile)
            return jnp.pad(array, widths)

        def for_each_head(array: jax.Array) -> jax.Array:
            return padded(jnp.concatenate([array.astype(jnp.int32)] * (heads // groups), 1), 1)

        grouped = queries.swapaxes(1, 2).reshape(batch, groups, -1, size).astype(cached.dtype)
        start, stop = (for_each_head(edge.clip(0, slots)) for edge in mask.span())
        first = jnp.where(stop > 0, start, slots).reshape(batch, -1, query_tile).min(-1)
        end_tile = -(-stop.reshape(batch, -1, query_tile).max(-1) // key_tile)
        return cls(
            padded(grouped, 2),
            start,
            stop,
            None if mask.block is None else for_each_head(mask.dense(slots)),
            None if bias is None else padded(bias.reshape(len(bias), groups, -1, slots), 2),
            jnp.minimum(first // key_tile, end_tile),
            end_tile,
        )


def untiled(mixed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """From [B, G, R, D] to the queries' own `shape`, [B, N, H, D]."""
    batch, count, heads, size = shape
    real = mixed[:, :, : count * heads // mixed.shape[1]]
    return real.reshape(batch, heads, count, size).swapaxes(1, 2)
