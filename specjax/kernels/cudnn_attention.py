"""Fused attention on NVIDIA GPUs from Ampere on: cuDNN's, through JAX."""

import jax
import jax.numpy as jnp

from specjax.kernels.masks import AttentionMask


def cudnn_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask,
    bias: jax.Array | None,
    *,
    stand_in: bool = False,
) -> jax.Array:
    """As `dispatch.attend`. It rounds the bias and the result to the keys' dtype.

    With `stand_in`, JAX's own reference takes cuDNN's place, so that a CPU can check the wiring.
    """
    (batch, count, heads, size), (_, groups, slots, _) = queries.shape, keys.shape

    # cuDNN wants slots before heads. With each key head as a row of its own, no cache is copied.
    def by_key_head(array: jax.Array) -> jax.Array:
        return jnp.repeat(array, groups, axis=0)

    grouped = queries.reshape(batch, count, groups, -1, size).swapaxes(1, 2)
    if bias is not None:
        bias = jnp.broadcast_to(bias.astype(keys.dtype), (batch, heads, count, slots))
        bias = bias.reshape(batch * groups, -1, count, slots)
    seen = mask.dense(slots)
    # The lengths alone say what an encoder or cross-attention sees.
    has_pattern = mask.causal or mask.block is not None or mask.window_start is not None
    mixed = jax.nn.dot_product_attention(
        grouped.reshape(batch * groups, count, -1, size).astype(keys.dtype),
        keys.reshape(batch * groups, slots, 1, size),
        values.reshape(batch * groups, slots, 1, size),
        bias,
        by_key_head(seen[:, None]) if has_pattern else None,
        scale=1.0,
        key_value_seq_lengths=by_key_head(mask.span()[1].max(1).clip(1, slots)),
        implementation="xla" if stand_in else "cudnn",
    )
    mixed = mixed.reshape(grouped.shape).swapaxes(1, 2).reshape(queries.shape)
    return jnp.where(seen.any(-1)[..., None, None], mixed.astype(jnp.float32), 0)
