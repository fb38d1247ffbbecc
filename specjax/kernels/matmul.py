"""`x @ weight.T` with inputs rounded to the weight's dtype and sums in float32.

A weight is either plain, [out, in], or packed for the native kernel, [panels, in / 2, width, 2]:
panels of `width` outputs, with pairs of inputs side by side, padded with zeros.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def is_packed(weight: jax.Array) -> bool:
    return weight.ndim == 4


def precision_for(dtype: jnp.dtype) -> jax.lax.Precision | None:
    """Accelerators multiply float32 in fewer bits unless told otherwise."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def pack(weight: np.ndarray, width: int) -> np.ndarray:
    """Rearranges a bfloat16 [out, in] weight for the native kernel."""
    outputs, inputs = weight.shape
    if outputs % width or inputs % 2:
        weight = np.pad(weight, ((0, -outputs % width), (0, inputs % 2)))
    pairs = np.ascontiguousarray(weight).view(np.uint32)
    panels = pairs.reshape(-1, width, pairs.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(panels)[..., None].view(weight.dtype)


def unpack(packed: jax.Array, outputs: int, inputs: int) -> jax.Array:
    panels, pairs, width, _ = packed.shape
    return packed.transpose(0, 2, 1, 3).reshape(panels * width, 2 * pairs)[:outputs, :inputs]


def take_rows(weight: jax.Array, rows: jax.Array, inputs: int) -> jax.Array:
    """`weight[rows]` in either layout, so that a tied embedding is stored once."""
    if not is_packed(weight):
        return weight[rows]
    panel, column = jnp.divmod(rows, weight.shape[2])
    return weight[panel, :, column].reshape(*rows.shape, -1)[..., :inputs]


def matmul(x: jax.Array, weight: jax.Array, outputs: int) -> jax.Array:
    """[..., in] -> [..., outputs] float32. The weight's layout chooses the kernel."""
    if is_packed(weight):
        return _native_matmul(x.astype(jnp.float32), weight, outputs)
    return jnp.einsum(
        "...i,oi->...o",
        x.astype(weight.dtype),
        weight,
        precision=precision_for(weight.dtype),
        preferred_element_type=jnp.float32,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _native_matmul(x: jax.Array, packed: jax.Array, outputs: int) -> jax.Array:
    result = jax.ShapeDtypeStruct((*x.shape[:-1], outputs), jnp.float32)
    return jax.ffi.ffi_call("SpecjaxMatmul", result, vmap_method="sequential")(x, packed)


@_native_matmul.defjvp
def _differentiate_in_xla(
    outputs: int, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    def in_xla(x: jax.Array, packed: jax.Array) -> jax.Array:
        return matmul(x, unpack(packed, outputs, x.shape[-1]), outputs)

    return _native_matmul(*primals, outputs), jax.jvp(in_xla, primals, tangents)[1]
