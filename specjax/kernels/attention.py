"""Masked, grouped-query attention. Scores and softmax are float32.

All versions take scaled queries [B, N, H, D], keys and values [B, G, T, D] (G divides H), a mask
[B, N, T] and a bias [B or 1, H, N, T] or None. They return [B, N, H, D] in float32, with zeros for
a query that sees no key.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from specjax.kernels.matmul import precision_for

BLOCK = 256
_MASKED = float(jnp.finfo(jnp.float32).min)


def xla_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, bias: jax.Array | None
) -> jax.Array:
    weights = jax.nn.softmax(_scores(queries, keys, mask, bias), axis=-1)
    return _mixed(weights, values, mask).transpose(0, 3, 1, 2, 4).reshape(queries.shape)


@jax.custom_jvp
def blockwise_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Reads a long buffer a block at a time, up to the last slot that any query sees."""
    (batch, count, heads, size), (_, groups, slots, _) = queries.shape, keys.shape
    if slots <= 2 * BLOCK:
        return xla_attention(queries, keys, values, mask, bias)

    def add_block(index: jax.Array, carry: tuple) -> tuple:
        top, total, mixed = carry
        first = jnp.minimum(index * BLOCK, slots - BLOCK)  # The last may overlap the one before.

        def block(array: jax.Array, axis: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, first, BLOCK, axis)

        seen = block(mask, 2) & (first + jnp.arange(BLOCK) >= index * BLOCK)
        scores = _scores(queries, block(keys, 2), seen, None if bias is None else block(bias, 3))
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        kept = jnp.exp(top - new_top)
        weights = jnp.where(seen[:, None, None], jnp.exp(scores - new_top), 0)
        total = kept * total + weights.sum(-1, keepdims=True)
        return new_top, total, kept * mixed + _mixed(weights, block(values, 2), seen)

    live = jnp.where(mask, jnp.arange(slots) + 1, 0).max()
    zeros = jnp.zeros((batch, groups, heads // groups, count, size), jnp.float32)
    nothing = (zeros[..., :1] + _MASKED, zeros[..., :1], zeros)
    _, total, mixed = lax.fori_loop(0, -(-live // BLOCK), add_block, nothing)
    mixed /= jnp.where(total == 0, 1, total)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(queries.shape)


def fused_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    bias: jax.Array | None,
    implementation: Literal["xla", "cudnn"] = "cudnn",
) -> jax.Array:
    """JAX's own, which keeps no scores in memory. It rounds the bias and the result as the keys."""
    # It masks by adding, which would not hide a NaN that a rejected draft has left.
    keys = jnp.where(mask.any(1)[:, None, :, None], keys, 0)
    mixed = jax.nn.dot_product_attention(
        queries.astype(keys.dtype),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        None if bias is None else bias.astype(keys.dtype),
        mask[:, None],
        scale=1.0,
        implementation=implementation,
    )
    return jnp.where(mask.any(-1)[..., None, None], mixed.astype(jnp.float32), 0)


def _scores(
    queries: jax.Array, keys: jax.Array, mask: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """[B, G, H / G, N, T]"""
    batch, count, _, size = queries.shape
    grouped = queries.reshape(batch, count, keys.shape[1], -1, size)
    scores = _contract("bnghd,bgtd->bghnt", grouped, keys)
    if bias is not None:
        scores += bias.reshape(-1, *scores.shape[1:])
    return jnp.where(mask[:, None, None], scores, _MASKED)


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


for _attention in (blockwise_attention, native_attention):
    _attention.defjvp(functools.partial(jax.jvp, xla_attention))
