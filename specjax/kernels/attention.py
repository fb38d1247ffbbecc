"""Masked, grouped-query attention. Scores and softmax are float32.

Both versions take scaled queries [B, N, H, D], keys and values [B, G, T, D] (G divides H), a mask
[B, N, T] and a bias [B or 1, H, N, T] or None. They return [B, N, H, D] in float32, with zeros for
a query that sees no key.
"""

import jax
import jax.numpy as jnp

from specjax.kernels.matmul import precision_for


def xla_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array, bias: jax.Array | None
) -> jax.Array:
    def contract(spec: str, x: jax.Array, cached: jax.Array) -> jax.Array:
        x, precision = x.astype(cached.dtype), precision_for(cached.dtype)
        return jnp.einsum(spec, x, cached, precision=precision, preferred_element_type=jnp.float32)

    batch, count, _, size = queries.shape
    grouped = queries.reshape(batch, count, keys.shape[1], -1, size)
    scores = contract("bnghd,bgtd->bghnt", grouped, keys)
    if bias is not None:
        scores += bias.reshape(-1, *scores.shape[1:])
    mask = mask[:, None, None]
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(jnp.float32).min), axis=-1)
    mixed = contract("bghnt,bgtd->bghnd", jnp.where(mask, weights, 0), values)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(queries.shape)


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


@native_attention.defjvp
def _differentiate_in_xla(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return native_attention(*primals), jax.jvp(xla_attention, primals, tangents)[1]
