"""Writes new keys and values [B, N, G, D] into caches [B, G, T, D], from slot `first` [B] on.

Entries past the end are dropped. Masking multiplies a value by zero, which does not hide a NaN, so
a non-finite value is stored as zero with a NaN key: it then spoils only the queries that see it.
"""

import jax
import jax.numpy as jnp

KeysValues = tuple[jax.Array, jax.Array]


def xla_store(cached: KeysValues, new: KeysValues, first: jax.Array) -> KeysValues:
    keys, values = new
    finite = jnp.isfinite(values)
    rows = jnp.arange(keys.shape[0])[:, None]
    slots = first[:, None] + jnp.arange(keys.shape[1])

    def write(buffer: jax.Array, entries: jax.Array) -> jax.Array:
        at = buffer.at[rows, :, slots]
        return at.set(entries.astype(buffer.dtype), mode="drop", unique_indices=True)

    return (
        write(cached[0], jnp.where(finite, keys, jnp.nan)),
        write(cached[1], jnp.where(finite, values, 0)),
    )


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
    results = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in cached]
    keys, values = jax.ffi.ffi_call(
        "SpecjaxStore", results, input_output_aliases={0: 0, 1: 1}, vmap_method="sequential"
    )(*cached, *new, first)
    return keys, values


@native_store.defjvp
def _differentiate_in_xla(primals: tuple, tangents: tuple) -> tuple[KeysValues, KeysValues]:
    return jax.jvp(xla_store, primals, tangents)
