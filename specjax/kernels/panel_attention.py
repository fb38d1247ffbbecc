"""Native attention to a long run of keys that never changes, such as an audio encoder's.

The keys and values are packed once, as the native matmul wants its weights. Queries and softmax
weights are then rounded to bfloat16, as on an accelerator. There is no mask but a length.
"""

import functools

import jax
import jax.numpy as jnp

from specjax.kernels.attention import xla_attention
from specjax.kernels.build import load_library
from specjax.kernels.masks import AttentionMask
from specjax.kernels.store import Buffers, KeysValues


@jax.custom_jvp
def panels_of(new: KeysValues) -> Buffers:
    """Packs keys and values [B, N, H, D] into buffers [B, H, T, *], both padded to whole panels."""
    (batch, count, heads, size), width = new[0].shape, load_library().panel_width
    if new[0].shape != new[1].shape:  # The C++ kernel reads through raw pointers.
        raise ValueError(f"keys and values differ in shape: {new[0].shape} and {new[1].shape}")
    shape = (batch, heads, count + -count % width, size + -size % width)
    results = [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * 2
    return tuple(jax.ffi.ffi_call("SpecjaxPackPanels", results, vmap_method="sequential")(*new))


@jax.custom_jvp
def panel_attention(queries: jax.Array, panels: Buffers, mask: AttentionMask) -> jax.Array:
    """Computes `xla_attention` of queries [B, N, H, D] to each row's first `mask.length` keys."""
    (batch, count, heads, size), width = queries.shape, load_library().panel_width
    slots = panels[0].shape[2]
    if not (
        panels[0].shape == panels[1].shape == (batch, heads, slots, size + -size % width)
        and (slots % width, mask.real.shape, mask.length.shape) == (0, (batch, count), (batch,))
        and not mask.causal
        and mask.block is mask.window_start is None
    ):
        shapes = jax.tree.map(jnp.shape, (queries, panels, mask))
        raise ValueError(f"queries, panels and mask do not fit together: {shapes}")
    result = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
    call = jax.ffi.ffi_call("SpecjaxAttendToPanels", result, vmap_method="sequential")
    return call(queries, *panels, mask.real, mask.length)


def _unpacked(panels: Buffers) -> KeysValues:
    """Returns the keys and the values in order, [B, H, T, *], as panel_attention.h lays them."""
    (batch, heads, slots, size), width = panels[0].shape, load_library().panel_width
    keys = panels[0].reshape(-1, size // 2, 2, width // 2, 2).transpose(0, 3, 2, 1, 4)
    values = panels[1].reshape(-1, size // width, slots // 2, width, 2).transpose(0, 2, 4, 1, 3)
    return keys.reshape(batch, heads, slots, size), values.reshape(batch, heads, slots, size)


def _panels_in_xla(new: KeysValues) -> Buffers:
    like, (_, count, _, size) = jax.eval_shape(panels_of, new), new[0].shape
    edges = ((0, 0), (0, 0), (0, like[0].shape[2] - count), (0, like[0].shape[3] - size))
    keys, values = (jnp.pad(one.swapaxes(1, 2), edges).astype(jnp.bfloat16) for one in new)
    return jax.linear_transpose(_unpacked, like)((keys, values))[0]  # It is a permutation.


def _attention_in_xla(queries: jax.Array, panels: Buffers, mask: AttentionMask) -> jax.Array:
    keys, values = (one[..., : queries.shape[-1]] for one in _unpacked(panels))
    return xla_attention(queries, keys, values, mask.dense(keys.shape[2]), None)


panels_of.defjvp(functools.partial(jax.jvp, _panels_in_xla))
panel_attention.defjvp(functools.partial(jax.jvp, _attention_in_xla))
