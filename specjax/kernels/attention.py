"""Grouped-query attention under a dense mask. Scores and softmax are float32.

These versions take scaled queries [B, N, H, D], keys and values [B, G, T, D] (G divides H), a mask
[B, N, T] and a bias [B or 1, H, N, T] or None. They return [B, N, H, D] in float32, with zeros for
a query that sees no key.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from specjax.kernels.matmul import precision_for
from specjax.kernels.store import Buffers, keys_and_values

BLOCK = 256
# Up to so many, a GPU is taken to gain more from two launches fewer than from its tensor cores.
FEW_PRODUCTS = 2**23
MASKED = float(jnp.finfo(jnp.float32).min)


def xla_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, bias: jax.Array | None
) -> jax.Array:
    weights = jax.nn.softmax(_scores(queries, keys, mask, bias), axis=-1)
    return _mixed(weights, values, mask).transpose(0, 3, 1, 2, 4).reshape(queries.shape)


def gpu_xla_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """`xla_attention` in three kernels, for scores, softmax and mixing; or, if it is small, in one.

    Left to itself, XLA transposes the scores to suit the matmuls, and the softmax then takes three.
    """
    (batch, count, heads, size), groups = queries.shape, keys.shape[1]
    grouped = queries.swapaxes(1, 2).reshape(batch, groups, -1, size)
    # A reshape on either side would keep the softmax from fusing, so the mask takes this shape.
    seen = jnp.tile(mask, (1, heads // groups, 1))[:, None]

    def softmax(scores: jax.Array) -> jax.Array:
        scores = scores if bias is None else scores + bias.reshape(-1, *scores.shape[1:])
        return jnp.where(seen, jax.nn.softmax(jnp.where(seen, scores, MASKED)), 0)

    if grouped.shape[2] == 1 or queries.size * keys.shape[2] <= FEW_PRODUCTS:
        # XLA fuses sums of products with the softmax, as it never does a matmul.
        weights = softmax((grouped[..., None, :] * keys[:, :, None]).sum(-1))
        mixed = (weights[..., None] * values[:, :, None]).sum(-2)
    else:
        weights = softmax(lax.optimization_barrier(_contract("bgrd,bgtd->bgrt", grouped, keys)))
        weights = lax.optimization_barrier(weights.astype(values.dtype))
        mixed = _contract("bgrt,bgtd->bgrd", weights, values)
    return mixed.reshape(batch, heads, count, size).swapaxes(1, 2)


@jax.custom_jvp
def blockwise_attention(
    queries: jax.Array,
    buffers: Buffers,
    mask: jax.Array,
    bias: jax.Array | None,
    layer: jax.Array | None = None,
) -> jax.Array:
    """Reads a long cache a block at a time, up to the last slot that any query sees.

    With `layer` the buffers are all layers', and only those blocks are sliced out of them.
    """
    (batch, count, heads, size), (groups, slots) = queries.shape, buffers[0].shape[-3:-1]

    def add_block(index: jax.Array, carry: tuple) -> tuple:
        top, total, mixed = carry
        first = jnp.minimum(index * BLOCK, slots - BLOCK)  # The last may overlap the one before.

        def block(array: jax.Array, axis: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, first, BLOCK, axis)

        def entries(buffer: jax.Array) -> jax.Array:
            if layer is None:
                return block(buffer, 2)
            sizes = (1, batch, groups, BLOCK, buffer.shape[-1])
            return lax.dynamic_slice(buffer, (layer, 0, 0, first, 0), sizes)[0]

        keys, values = keys_and_values(tuple(map(entries, buffers)))
        seen = block(mask, 2) & (first + jnp.arange(BLOCK) >= index * BLOCK)
        scores = _scores(queries, keys, seen, None if bias is None else block(bias, 3))
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        kept = jnp.exp(top - new_top)
        weights = jnp.where(seen[:, None, None], jnp.exp(scores - new_top), 0)
        total = kept * total + weights.sum(-1, keepdims=True)
        return new_top, total, kept * mixed + _mixed(weights, values, seen)

    live = jnp.where(mask, jnp.arange(slots) + 1, 0).max()
    zeros = jnp.zeros((batch, groups, heads // groups, count, size), jnp.float32)
    nothing = (zeros[..., :1] + MASKED, zeros[..., :1], zeros)
    _, total, mixed = lax.fori_loop(0, -(-live // BLOCK), add_block, nothing)
    mixed /= jnp.where(total == 0, 1, total)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(queries.shape)


@blockwise_attention.defjvp
def _differentiate_whole(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    def whole(queries: jax.Array, buffers: Buffers, mask: Any, bias: Any, layer: Any) -> jax.Array:
        own = buffers if layer is None else tuple(buffer[layer] for buffer in buffers)
        return xla_attention(queries, *keys_and_values(own), mask, bias)

    return jax.jvp(whole, primals, tangents)


def _scores(
    queries: jax.Array, keys: jax.Array, mask: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """[B, G, H / G, N, T]"""
    batch, count, _, size = queries.shape
    grouped = queries.reshape(batch, count, keys.shape[1], -1, size)
    scores = _contract("bnghd,bgtd->bghnt", grouped, keys)
    if bias is not None:
        scores += bias.reshape(-1, *scores.shape[1:])
    return jnp.where(mask[:, None, None], scores, MASKED)


def _mixed(weights: jax.Array, values: jax.Array, mask: jax.Array) -> jax.Array:
    return _contract("bghnt,bgtd->bghnd", jnp.where(mask[:, None, None], weights, 0), values)


def _contract(spec: str, x: jax.Array, cached: jax.Array) -> jax.Array:
    x, precision = x.astype(cached.dtype), precision_for(cached.dtype)
    return jnp.einsum(spec, x, cached, precision=precision, preferred_element_type=jnp.float32)


@jax.custom_jvp
def native_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, bias: jax.Array | None
) -> jax.Array:
    batch, count, heads, size = queries.shape
    _, groups, slots, _ = keys.shape
    # The kernel trusts these shapes with raw pointers.
    if not (
        keys.shape == values.shape == (batch, groups, slots, size)
        and heads % groups == 0
        and mask.shape == (batch, count, slots)
        and (bias is None or bias.shape in [(rows, heads, count, slots) for rows in (1, batch)])
    ):
        shapes = jax.tree.map(jnp.shape, (queries, keys, values, mask, bias))
        raise ValueError(f"queries, keys, values, mask and bias do not fit together: {shapes}")
    result = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
    call = jax.ffi.ffi_call("SpecjaxAttend", result, vmap_method="sequential")
    return call(queries, keys, values, mask, jnp.zeros(0, jnp.float32) if bias is None else bias)


native_attention.defjvp(functools.partial(jax.jvp, xla_attention))
