"""Fused attention for TPUs from v4 on, in Pallas: an online softmax over the live tiles of keys."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from specjax.kernels.attention import MASKED
from specjax.kernels.masks import AttentionMask
from specjax.kernels.matmul import precision_for
from specjax.kernels.tiles import Tiled, untiled

LANES, SUBLANES = 128, 16  # Of a bfloat16 tile.
MOST_QUERIES, MOST_KEYS = 256, 512  # In a step of the grid.


def tpu_attention(
    queries: jax.Array,
    cached: jax.Array,
    mask: AttentionMask,
    bias: jax.Array | None,
    layer: jax.Array | None,
    *,
    interpret: bool = False,
) -> jax.Array:
    """As `dispatch.attend`. `cached` [B, G, T, 2 D] has each key and its value side by side.

    With `layer` it is a stack of those, which is read in place.
    """
    stack = cached[None] if layer is None else cached
    (_, batch, groups, slots, both), (_, count, heads, size) = stack.shape, queries.shape
    sharing = count * heads // groups
    query_tile, key_tile = (
        min(MOST_QUERIES, sharing + -sharing % SUBLANES),
        math.gcd(slots, MOST_KEYS),
    )
    tiled = Tiled.of(queries, cached, mask, bias, query_tile, key_tile)
    # Half a vector cannot be sliced off for free, so narrow heads multiply by the whole entry:
    # zeros in the query hide the value, and the key's half of the result is dropped.
    width = both if size % LANES else size
    wide_queries = jnp.pad(tiled.queries, [(0, 0)] * 3 + [(0, width - size)])
    query_tiles = tiled.end_tile.shape[1]

    def spec(block: tuple, index: Any) -> pl.BlockSpec:
        """A step past the live tiles names the nearest live one, and so fetches nothing."""

        def at(row: Any, head: Any, q: Any, k: Any, layer: Any, first: Any, end: Any) -> tuple:
            own = row * query_tiles + q
            live = jnp.maximum(jnp.minimum(jnp.maximum(k, first[own]), end[own] - 1), 0)
            return index(layer[0], row, head, q, live)

        return pl.BlockSpec(block, at)

    by_query = spec((None, None, query_tile, width), lambda _, b, g, q, k: (b, g, q, 0))
    edge = spec((None, query_tile, 1), lambda _, b, g, q, k: (b, q, 0))
    entries = spec((None, None, None, key_tile, both), lambda n, b, g, q, k: (n, b, g, k, 0))
    inputs = {
        "queries": (wide_queries, by_query),
        "start": (tiled.start[..., None], edge),
        "stop": (tiled.stop[..., None], edge),
        "entries": (stack, entries),
    }
    scores = (query_tile, key_tile)
    if tiled.seen is not None:
        inputs["seen"] = tiled.seen, spec((None, *scores), lambda _, b, g, q, k: (b, q, k))
    if tiled.bias is not None:
        own = len(tiled.bias) > 1
        at = spec((None, None, *scores), lambda _, b, g, q, k: (b if own else 0, g, q, k))
        inputs["bias"] = tiled.bias, at

    mixed = pl.pallas_call(
        _step,
        jax.ShapeDtypeStruct(wide_queries.shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(batch, groups, query_tiles, slots // key_tile),
            in_specs=[{name: one for name, (_, one) in inputs.items()}],
            out_specs=by_query,
            scratch_shapes=[pltpu.VMEM((query_tile, 1), jnp.float32)] * 2,
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="attention",
    )(
        jnp.full(1, 0 if layer is None else layer, jnp.int32),
        tiled.first_tile.ravel(),
        tiled.end_tile.ravel(),
        {name: array for name, (array, _) in inputs.items()},
    )
    return untiled(mixed[..., -size:], queries.shape)


def _step(_: Any, first: Any, end: Any, refs: dict, mixed: Any, top: Any, total: Any) -> None:
    """One tile of queries meets one tile of keys. `mixed`, `top` and `total` carry over."""
    own, tile = pl.program_id(0) * pl.num_programs(2) + pl.program_id(2), pl.program_id(3)
    (key_tile, both), width = refs["entries"].shape, mixed.shape[-1]
    dot = functools.partial(
        lax.dot_general,
        precision=precision_for(refs["entries"].dtype),
        preferred_element_type=jnp.float32,
    )

    @pl.when(tile == 0)
    def begin() -> None:
        top[...] = jnp.full(top.shape, MASKED, jnp.float32)
        total[...] = jnp.zeros(total.shape, jnp.float32)
        mixed[...] = jnp.zeros(mixed.shape, jnp.float32)

    @pl.when((tile >= first[own]) & (tile < end[own]))
    def add_tile() -> None:
        keys, values = refs["entries"][:, :width], refs["entries"][:, both - width :]
        scores = dot(refs["queries"][...], keys, (((1,), (1,)), ((), ())))
        slot = tile * key_tile + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        seen = (slot >= refs["start"][...]) & (slot < refs["stop"][...])
        if "seen" in refs:
            seen &= refs["seen"][...] != 0
        if "bias" in refs:
            scores += refs["bias"][...]
        scores = jnp.where(seen, scores, MASKED)
        new_top = jnp.maximum(top[...], scores.max(-1, keepdims=True))
        kept, weights = jnp.exp(top[...] - new_top), jnp.where(seen, jnp.exp(scores - new_top), 0)
        added = dot(weights.astype(values.dtype), values, (((1,), (0,)), ((), ())))
        top[...] = new_top
        total[...] = kept * total[...] + weights.sum(-1, keepdims=True)
        mixed[...] = kept * mixed[...] + added

    @pl.when(tile == pl.num_programs(3) - 1)
    def finish() -> None:
        mixed[...] /= jnp.where(total[...] == 0, 1, total[...])
