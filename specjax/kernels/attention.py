"""Grouped-query attention under a dense mask, with scores and softmax in float32.

The functions here differ only in how they compute it. `xla_attention` is the reference, and
describes the arguments.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from specjax.kernels.matmul import precision_for
from specjax.kernels.store import Buffers, keys_and_values

BLOCK = 256
# Up to this many multiplications, a GPU is assumed to gain more from saving two kernel launches
# than from using its tensor cores.
FEW_PRODUCTS = 2**23
MASKED = float(jnp.finfo(jnp.float32).min)
Cap = float | jax.Array | None


def soft_cap(x: jax.Array, cap: Cap) -> jax.Array:
    """Squeezes `x` smoothly into the range from -cap to cap, if there is a cap."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def xla_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    bias: jax.Array | None,
    cap: Cap = None,
) -> jax.Array:
    """Computes attention with two einsums and a softmax.

    Args:
        queries: [B, N, H, D], already scaled.
        keys: [B, G, T, D], where G divides H.
        values: [B, G, T, D].
        mask: [B, N, T] bool, true where a query attends to a slot.
        bias: [B or 1, H, N, T] to add to the scores, or None.
        cap: A soft cap on the scores, which comes before the bias; or None.

    Returns:
        The output [B, N, H, D] in float32. It is zero for a query that attends to no slot.
    """
    weights = jax.nn.softmax(_scores(queries, keys, mask, bias, cap), axis=-1)
    return _weighted_sum(weights, values, mask).transpose(0, 3, 1, 2, 4).reshape(queries.shape)


def gpu_xla_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    bias: jax.Array | None,
    cap: Cap = None,
) -> jax.Array:
    """Computes `xla_attention` in a form that XLA compiles to few GPU kernels.

    The scores, the softmax and the weighted sum take one kernel each, and fuse if the problem is
    small. With the reference form, XLA transposes the scores to suit the matmuls, and the softmax
    alone then takes three kernels.
    """
    (batch, count, heads, size), groups = queries.shape, keys.shape[1]
    grouped = queries.swapaxes(1, 2).reshape(batch, groups, -1, size)
    # A reshape on either side would keep the softmax from fusing, so the mask takes this shape.
    visible = jnp.tile(mask, (1, heads // groups, 1))[:, None]

    def softmax(scores: jax.Array) -> jax.Array:
        scores = soft_cap(scores, cap)
        scores = scores if bias is None else scores + bias.reshape(-1, *scores.shape[1:])
        return jnp.where(visible, jax.nn.softmax(jnp.where(visible, scores, MASKED)), 0)

    if grouped.shape[2] == 1 or queries.size * keys.shape[2] <= FEW_PRODUCTS:
        # XLA can fuse a sum of products with the softmax, but never a matmul.
        weights = softmax((grouped[..., None, :] * keys[:, :, None]).sum(-1))
        output = (weights[..., None] * values[:, :, None]).sum(-2)
    else:
        weights = softmax(lax.optimization_barrier(_contract("bgrd,bgtd->bgrt", grouped, keys)))
        weights = lax.optimization_barrier(weights.astype(values.dtype))
        output = _contract("bgrt,bgtd->bgrd", weights, values)
    return output.reshape(batch, heads, count, size).swapaxes(1, 2)


@jax.custom_jvp
def blockwise_attention(
    queries: jax.Array,
    buffers: Buffers,
    mask: jax.Array,
    bias: jax.Array | None,
    layer: jax.Array | None = None,
    cap: Cap = None,
) -> jax.Array:
    """Computes attention with an online softmax, reading only the blocks of the cache in use.

    Args:
        queries: [B, N, H, D], already scaled.
        buffers: The KV cache, with at least `BLOCK` slots.
        mask: [B, N, T] bool, true where a query attends to a slot.
        bias: [B or 1, H, N, T] to add to the scores, or None.
        layer: The layer to read, if the buffers hold all layers on a leading axis. Only the blocks
            that are needed are sliced out of them.
        cap: As in `xla_attention`.

    Returns:
        The output [B, N, H, D] in float32.
    """
    (batch, count, heads, size), (groups, slots) = queries.shape, buffers[0].shape[-3:-1]

    def add_block(index: jax.Array, carry: tuple) -> tuple:
        row_max, row_sum, output = carry
        first = jnp.minimum(index * BLOCK, slots - BLOCK)  # The last may overlap the one before.

        def block(array: jax.Array, axis: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, first, BLOCK, axis)

        def entries(buffer: jax.Array) -> jax.Array:
            if layer is None:
                return block(buffer, 2)
            sizes = (1, batch, groups, BLOCK, buffer.shape[-1])
            return lax.dynamic_slice(buffer, (layer, 0, 0, first, 0), sizes)[0]

        keys, values = keys_and_values(tuple(map(entries, buffers)))
        visible = block(mask, 2) & (first + jnp.arange(BLOCK) >= index * BLOCK)
        scores = _scores(queries, keys, visible, None if bias is None else block(bias, 3), cap)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        rescale = jnp.exp(row_max - new_max)
        weights = jnp.where(visible[:, None, None], jnp.exp(scores - new_max), 0)
        row_sum = rescale * row_sum + weights.sum(-1, keepdims=True)
        return new_max, row_sum, rescale * output + _weighted_sum(weights, values, visible)

    live = jnp.where(mask, jnp.arange(slots) + 1, 0).max()
    zeros = jnp.zeros((batch, groups, heads // groups, count, size), jnp.float32)
    initial = (zeros[..., :1] + MASKED, zeros[..., :1], zeros)
    _, row_sum, output = lax.fori_loop(0, -(-live // BLOCK), add_block, initial)
    output /= jnp.where(row_sum == 0, 1, row_sum)
    return output.transpose(0, 3, 1, 2, 4).reshape(queries.shape)


@blockwise_attention.defjvp
def _differentiate_unblocked(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    def unblocked(
        queries: jax.Array,
        buffers: Buffers,
        mask: jax.Array,
        bias: jax.Array | None,
        layer: jax.Array | None,
        cap: Cap,
    ) -> jax.Array:
        of_layer = buffers if layer is None else tuple(buffer[layer] for buffer in buffers)
        return xla_attention(queries, *keys_and_values(of_layer), mask, bias, cap)

    return jax.jvp(unblocked, primals, tangents)


def _scores(
    queries: jax.Array, keys: jax.Array, mask: jax.Array, bias: jax.Array | None, cap: Cap
) -> jax.Array:
    """Returns the masked scores, of shape [B, G, H / G, N, T]."""
    batch, count, _, size = queries.shape
    grouped = queries.reshape(batch, count, keys.shape[1], -1, size)
    scores = soft_cap(_contract("bnghd,bgtd->bghnt", grouped, keys), cap)
    if bias is not None:
        scores += bias.reshape(-1, *scores.shape[1:])
    return jnp.where(mask[:, None, None], scores, MASKED)


def _weighted_sum(weights: jax.Array, values: jax.Array, mask: jax.Array) -> jax.Array:
    return _contract("bghnt,bgtd->bghnd", jnp.where(mask[:, None, None], weights, 0), values)


def _contract(spec: str, x: jax.Array, cached: jax.Array) -> jax.Array:
    x, precision = x.astype(cached.dtype), precision_for(cached.dtype)
    return jnp.einsum(spec, x, cached, precision=precision, preferred_element_type=jnp.float32)


@jax.custom_jvp
def native_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    bias: jax.Array | None,
    cap: Cap = None,
) -> jax.Array:
    """Computes `xla_attention` with the native CPU kernel. Its gradients go through XLA."""
    batch, count, heads, size = queries.shape
    _, groups, slots, _ = keys.shape
    # The C++ kernel reads through raw pointers, so the shapes must be checked here.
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
    bias = jnp.zeros(0, jnp.float32) if bias is None else bias
    return call(queries, keys, values, mask, bias, jnp.float32(0 if cap is None else cap))


native_attention.defjvp(functools.partial(jax.jvp, xla_attention))
