"""Reads and writes at a different place in every row of a batch.

A TPU gathers single elements one at a time, so there these compare and select instead.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A round calls these many times on like shapes, and tracing is much of a start-up.
_traced_once = functools.partial(jax.jit, inline=True)
WHOLE_VECTOR = 128  # A TPU's lanes. It gathers slices of this size and more at full speed.


@_traced_once
def take(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[b, index[b]]` for every row b, with the index clamped to the row."""
    clamped = jnp.clip(index, 0, array.shape[1] - 1)
    if np.prod(array.shape[2:]) >= WHOLE_VECTOR:
        return _gathered(array, clamped)
    return lax.platform_dependent(array, clamped, tpu=_selected, default=_gathered)


def _gathered(array: jax.Array, index: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(array, index)


def _selected(array: jax.Array, index: jax.Array) -> jax.Array:
    hit = index[..., None] == jnp.arange(array.shape[1])
    hit = hit.reshape(*hit.shape, *[1] * (array.ndim - 2))
    values = jnp.expand_dims(array, range(1, index.ndim))
    return jnp.where(hit, values, 0).sum(index.ndim).astype(array.dtype)


def pick(array: jax.Array, index: jax.Array) -> jax.Array:
    """One element from each vector along the last axis: [..., V] and [...] give [...]."""
    flat = array.reshape(index.size, array.shape[-1])
    return take(flat, index.reshape(-1)).reshape(index.shape)


def look_up(vector: jax.Array, index: jax.Array) -> jax.Array:
    """`vector[index]`, with the index clamped."""
    return take(vector[None], index[None])[0]


def is_static(number: object) -> bool:
    """Whether it is known while tracing, so that a program can leave out what it rules out."""
    return isinstance(number, int | np.integer)


def first(count: jax.Array, width: int) -> jax.Array:
    """[..., width] bool, true in the first `count` places."""
    return jnp.arange(width) < count[..., None]


@_traced_once
def first_true(flags: jax.Array) -> jax.Array:
    """The index of the first true flag along the last axis, or its length if there is none."""
    width = flags.shape[-1]
    return jnp.min(jnp.where(flags, jnp.arange(width, dtype=jnp.int32), width), -1, initial=width)


@_traced_once
def write(buffer: jax.Array, at: jax.Array, block: jax.Array, count: jax.Array) -> jax.Array:
    """Puts `block[b, :count[b]]` at `buffer[b, at[b]:]`. What does not fit is dropped."""
    offset = jnp.arange(buffer.shape[1]) - at[:, None]
    inside = (offset >= 0) & (offset < count[:, None])
    return jnp.where(inside, take(block, offset).astype(buffer.dtype), buffer)


def largest(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The largest values along the last axis, and their places; -inf stands for a NaN or a lack."""
    size = values.shape[-1]
    flat = jnp.where(jnp.isnan(values), -jnp.inf, values).reshape(-1, size)  # XLA's quick case.
    flat = jnp.pad(flat, ((0, 0), (0, max(0, count - size))), constant_values=-jnp.inf)
    best, places = (one.reshape(*values.shape[:-1], count) for one in lax.top_k(flat, count))
    return best, jnp.minimum(places, size - 1)
