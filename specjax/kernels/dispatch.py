"""The one entry point for attention, which calls the kernel that the backend names."""

import functools

import jax
from jax import lax

from specjax.kernels.attention import (
    blockwise_attention,
    gpu_xla_attention,
    native_attention,
    xla_attention,
)
from specjax.kernels.backend import Backend
from specjax.kernels.masks import AttentionMask
from specjax.kernels.store import Buffers, keys_and_values

LONG_CACHE = 512  # Up to this many slots, reading a whole KV cache is faster than a loop.


def attend(
    backend: Backend,
    partly_filled: bool,
    queries: jax.Array,
    buffers: Buffers,
    mask: AttentionMask,
    bias: jax.Array | None = None,
    layer: jax.Array | None = None,
    cap: float | None = None,
) -> jax.Array:
    """Computes grouped-query attention over a KV cache.

    Args:
        backend: The kernels to use.
        partly_filled: Whether many slots may be empty, so that skipping them can save time.
        queries: [B, N, H, D], already scaled.
        buffers: The KV cache, as keys and values [B, G, T, D] or as both in one [B, G, T, 2 D].
        mask: The slots that each query attends to.
        bias: [B or 1, H, N, T] to add to the scores, or None.
        layer: The layer to read, if the buffers hold all layers on a leading axis.
        cap: A soft cap on the scores, or None. The fused kernels have none.

    Returns:
        The output [B, N, H, D] in float32. It is zero for a query that attends to no slot.
    """
    if backend.is_fused:
        assert cap is None
        return _fused(backend, queries, buffers, mask, bias, layer)
    slots = buffers[0].shape[-2]
    # A GPU would wait for the host at every iteration of the blockwise loop.
    if backend.name == "xla" and backend.platform != "gpu" and partly_filled and slots > LONG_CACHE:
        return blockwise_attention(queries, buffers, mask.dense(slots), bias, layer, cap)
    if layer is not None:
        buffers = tuple(lax.dynamic_index_in_dim(one, layer, keepdims=False) for one in buffers)
    in_xla = gpu_xla_attention if backend.platform == "gpu" else xla_attention
    kernel = native_attention if backend.is_native else in_xla
    return kernel(queries, *keys_and_values(buffers), mask.dense(slots), bias, cap)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused(
    backend: Backend,
    queries: jax.Array,
    buffers: Buffers,
    mask: AttentionMask,
    bias: jax.Array | None,
    layer: jax.Array | None,
) -> jax.Array:
    # Pallas takes a second to import, and few runs need it.
    if backend.name == "cudnn":
        from specjax.kernels.cudnn_attention import cudnn_attention

        return cudnn_attention(
            queries, *keys_and_values(buffers), mask, bias, stand_in=backend.on_cpu
        )
    if backend.platform == "gpu":
        from specjax.kernels.gpu_attention import gpu_attention

        return gpu_attention(
            queries, *keys_and_values(buffers), mask, bias, interpret=backend.on_cpu
        )
    from specjax.kernels.tpu_attention import tpu_attention

    return tpu_attention(queries, buffers[0], mask, bias, layer, interpret=backend.on_cpu)


@_fused.defjvp
def _differentiate_in_xla(
    backend: Backend, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    in_xla = functools.partial(attend, Backend("xla", backend.platform), False)
    return jax.jvp(in_xla, primals, tangents)
