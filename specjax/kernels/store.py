"""Writes new keys and values [B, N, G, D] into caches [B, G, T, D], from slot `first` [B] on.

Entries past the end are dropped. Masking multiplies a value by zero, which does not hide a NaN, so
a non-finite value is stored as zero with a NaN key: it then spoils only the queries that see it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

KeysValues = tuple[jax.Array, jax.Array]


def _storable(new: KeysValues, dtype: DTypeLike) -> KeysValues:
    keys, values = new
    finite = jnp.isfinite(values)
    return jnp.where(finite, keys, jnp.nan).astype(dtype), jnp.where(finite, values, 0).astype(
        dtype
    )


def as_cache(new: KeysValues, dtype: DTypeLike) -> KeysValues:
    """A cache that holds just these entries."""
    keys, values = _storable(new, dtype)
    return keys.swapaxes(1, 2), values.swapaxes(1, 2)


def xla_store(
    cached: KeysValues, new: KeysValues, first: jax.Array, layer: jax.Array | None = None
) -> KeysValues:
    """With `layer`, the caches are [L, B, G, T, D]."""
    slots = first[:, None] + jnp.arange(new[0].shape[1])
    places = jnp.stack([slots] if layer is None else [jnp.full_like(slots, layer), slots], axis=-1)
    indexed = (2,) if layer is None else (0, 3)
    # Rows are a batching axis, so the compiler sees that their writes stay on their own devices.
    axes = lax.ScatterDimensionNumbers(
        update_window_dims=(2, 3),
        inserted_window_dims=indexed,
        scatter_dims_to_operand_dims=indexed,
        operand_batching_dims=(cached[0].ndim - 4,),
        scatter_indices_batching_dims=(0,),
    )
    keys, values = (
        lax.scatter(buffer, places, entries, axes, unique_indices=True, mode="drop")
        for buffer, entries in zip(cached, _storable(new, cached[0].dtype), strict=True)
    )
    return keys, values


@jax.custom_jvp
def native_store(cached: KeysValues, new: KeysValues, first: jax.Array) -> KeysValues:
    """One call in place of several; and JAX 0.10's scatter converts a whole bfloat16 buffer."""
    batch, groups, _, size = cached[0].shape
    # The kernel trusts these shapes with raw pointers.
    if not (
        cached[0].shape == cached[1].shape
        and new[0].shape == new[1].shape == (batch, new[0].shape[1], groups, size)
        and first.shape == (batch,)
    ):
        shapes = jax.tree.map(jnp.shape, (cached, new, first))
        raise ValueError(f"caches, new entries and first slots do not fit together: {shapes}")
    return _in_place("SpecjaxStore", cached, *new, first)


@native_store.defjvp
def _differentiate_in_xla(primals: tuple, tangents: tuple) -> tuple[KeysValues, KeysValues]:
    return jax.jvp(xla_store, primals, tangents)


def xla_move(cached: KeysValues, first: jax.Array, path: jax.Array, count: jax.Array) -> KeysValues:
    """Slot `first + i` gets the entry at `first + path[i]`, for i below `count`; `path` rises.

    Later slots of the block are left undefined.
    """

    def in_row(buffer: jax.Array, first: jax.Array, path: jax.Array) -> jax.Array:
        slots, entries = first + jnp.arange(path.size), buffer[..., first + path, :]
        return buffer.at[..., slots, :].set(entries, mode="drop", unique_indices=True)

    rows = cached[0].ndim - 4
    keys, values = (jax.vmap(in_row, (rows, 0, 0), rows)(one, first, path) for one in cached)
    return keys, values


def native_move(
    cached: KeysValues, first: jax.Array, path: jax.Array, count: jax.Array
) -> KeysValues:
    # The kernel trusts these shapes with raw pointers.
    if not (
        cached[0].shape == cached[1].shape
        and cached[0].shape[:-3] == first.shape == count.shape == path.shape[:-1]
    ):
        shapes = jax.tree.map(jnp.shape, (cached, first, path, count))
        raise ValueError(f"caches, first slots, paths and counts do not fit together: {shapes}")
    indices = (index.astype(jnp.int32) for index in (first, path, count))
    return _in_place("SpecjaxMove", cached, *indices)


def _in_place(kernel: str, cached: KeysValues, *arguments: jax.Array) -> KeysValues:
    results = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in cached]
    keys, values = jax.ffi.ffi_call(
        kernel, results, input_output_aliases={0: 0, 1: 1}, vmap_method="sequential"
    )(*cached, *arguments)
    return keys, values
