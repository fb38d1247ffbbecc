"""`x @ weight.T` with inputs rounded to the weight's dtype and sums in float32.

A weight is either plain, [out, in], or packed for the native kernel, [panels, in / 2, width, 2]:
panels of `width` outputs, with pairs of inputs side by side, padded with zeros.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

Multiply = Callable[[jax.Array, jax.Array, int], jax.Array]  # As `matmul`.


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
    """`weight[rows]` in float32, from either layout, so that a tied embedding is stored once."""
    if is_packed(weight):
        return _native_rows(weight, rows.astype(jnp.int32), inputs)
    return weight.at[rows].get(mode="clip").astype(jnp.float32)


def select_outputs(weight: jax.Array, outputs: jax.Array, inputs: int) -> jax.Array:
    """A weight in the same layout that has only these outputs."""
    chosen = take_rows(weight, outputs, inputs).astype(weight.dtype)
    if not is_packed(weight):
        return chosen
    _, pairs, width, _ = weight.shape
    chosen = jnp.pad(chosen, ((0, -len(chosen) % width), (0, inputs % 2)))
    return chosen.reshape(-1, width, pairs, 2).transpose(0, 2, 1, 3)


def matmul(x: jax.Array, weight: jax.Array, outputs: int) -> jax.Array:
    """[..., in] -> [..., outputs] float32. The weight's layout chooses the kernel."""
    if is_packed(weight):
        return _native_matmul(x.astype(jnp.float32), weight, outputs)
    flat = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    if len(flat) == 1:
        result = jax.lax.platform_dependent(flat, weight, cpu=_one_row_on_cpu, default=_dot)
    else:
        result = _dot(flat, weight)
    return result.reshape(*x.shape[:-1], outputs)


def _dot(x: jax.Array, weight: jax.Array) -> jax.Array:
    precision = precision_for(weight.dtype)
    return jnp.einsum(
        "ni,oi->no", x, weight, precision=precision, preferred_element_type=jnp.float32
    )


def _one_row_on_cpu(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Left to itself, XLA would transpose the weight or copy it to float32, on every call."""
    if weight.dtype == jnp.float32:
        return (weight @ x[0])[None]
    return _dot(jax.lax.optimization_barrier(jnp.concatenate([x, x])), weight)[:1]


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _native_rows(packed: jax.Array, rows: jax.Array, inputs: int) -> jax.Array:
    """Native because JAX 0.10 converts a whole bfloat16 table before it gathers from it."""
    result = jax.ShapeDtypeStruct((*rows.shape, inputs), jnp.float32)
    return jax.ffi.ffi_call("SpecjaxRows", result, vmap_method="sequential")(packed, rows)


@_native_rows.defjvp
def _take_tangent_rows(inputs: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    packed, rows = primals
    table = unpack(tangents[0], packed.shape[0] * packed.shape[2], inputs)
    return _native_rows(packed, rows, inputs), take_rows(table, rows, inputs)
