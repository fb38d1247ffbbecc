"""The programs that put a row into a running batch, and that change the batch's shape."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from specjax.core import Finish, State, row_state

Layout = tuple[Any, tuple] | None  # On a mesh, a state's structure and the sharding of each array.


def layout_of(state: State, wider: State | None = None) -> Layout:
    """Returns a state's shardings, with the rows split wherever `wider` has more of them."""
    if not isinstance(state.finish.sharding, NamedSharding):
        return None

    def widened(array: jax.Array, wide: jax.Array) -> Any:
        sharding: Any = array.sharding
        if (axis := row_state.grown_axis(array.shape, wide.shape)) is None:
            return sharding
        spec = [*sharding.spec, *[None] * (array.ndim - len(sharding.spec))]
        spec[axis] = "data"
        return NamedSharding(sharding.mesh, PartitionSpec(*spec))

    leaves, structure = jax.tree.flatten(state)
    return structure, tuple(map(widened, leaves, jax.tree.leaves(wider or state)))


def shardings_of(layout: Layout) -> Any:
    """Returns a layout as `out_shardings`."""
    return layout and jax.tree.unflatten(*layout)


def add_rows(state: State, like: State, kept: int) -> State:
    """Returns a batch with the rows of `like`. All but its first `kept` are finished filler."""
    return _jit_add_rows(_shapes(like), layout_of(state, like))(state, kept)


def keep_rows(state: State, like: State, kept: Sequence[int]) -> State:
    """Returns a smaller batch, with the rows of `like`: first the `kept`, and then filler."""
    order = np.resize(np.array(kept, np.int32), len(like.finish))
    return _jit_keep_rows(_shapes(like), layout_of(state))(state, order, len(kept))


def change_length(state: State, like: State) -> State:
    """Returns the same rows, in buffers that are as long as those of `like`."""
    return _jit_change_length(_shapes(like), layout_of(state))(state)


def insert(batch: State, one: State, slot: int, inputs: tuple) -> State:
    """Starts a row from `one`, with the keys and settings in `inputs`. `batch` is spent."""
    return _jit_insert(layout_of(batch))(batch, one, slot, inputs)


def restart(state: State, inputs: tuple) -> State:
    """Returns a copy of a state, with the keys and sampling settings in `inputs`."""
    return _jit_restart(layout_of(state))(state, inputs)


def _shapes(state: State) -> tuple[tuple[int, ...], ...]:
    return tuple(leaf.shape for leaf in jax.tree.leaves(state))


@functools.lru_cache(maxsize=32)
def _jit_add_rows(shapes: tuple, layout: Layout) -> Any:
    def repeated(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Copies of real rows are valid in any state, and zeros might not be."""
        sizes = zip(shape, array.shape, strict=True)
        copies = [-(-new // old) if old else 1 for new, old in sizes]
        return jnp.tile(array, copies)[tuple(map(slice, shape))]

    def add_rows(state: State, kept: jax.Array) -> State:
        leaves, structure = jax.tree.flatten(state)
        return _filler_after(jax.tree.unflatten(structure, map(repeated, leaves, shapes)), kept)

    return jax.jit(add_rows, out_shardings=shardings_of(layout))


@functools.lru_cache(maxsize=32)
def _jit_keep_rows(shapes: tuple, layout: Layout) -> Any:
    def keep_rows(state: State, order: jax.Array, kept: jax.Array) -> State:
        def chosen(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            if (axis := row_state.grown_axis(shape, array.shape)) is None:
                return array
            size = shape[axis] // len(order)
            parts = [lax.dynamic_slice_in_dim(array, row * size, size, axis) for row in order]
            return jnp.concatenate(parts, axis)

        leaves, structure = jax.tree.flatten(state)
        return _filler_after(jax.tree.unflatten(structure, map(chosen, leaves, shapes)), kept)

    return jax.jit(keep_rows, out_shardings=shardings_of(layout))


def _filler_after(batch: State, kept: jax.Array) -> State:
    is_kept = jnp.arange(len(batch.finish)) < kept
    return batch.replace(finish=jnp.where(is_kept, batch.finish, jnp.int32(Finish.LENGTH)))


@functools.lru_cache(maxsize=32)
def _jit_change_length(shapes: tuple, layout: Layout) -> Any:
    def change_length(state: State) -> State:
        leaves, structure = jax.tree.flatten(state)
        like = map(jax.ShapeDtypeStruct, shapes, (leaf.dtype for leaf in leaves))
        return row_state.resize(state, jax.tree.unflatten(structure, like))

    return jax.jit(change_length, out_shardings=shardings_of(layout))


@functools.lru_cache(maxsize=32)
def _jit_insert(layout: Layout) -> Any:
    def insert(batch: State, one: State, slot: jax.Array, inputs: tuple) -> State:
        key_data, sampling, stopping = inputs
        keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        finish = jnp.where(stopping.limit > 0, Finish.RUNNING, Finish.LENGTH).astype(jnp.int32)
        row = one.replace(keys=keys, sampling=sampling, stopping=stopping, finish=finish)
        alone = len(batch.finish) == 1
        return jax.tree.map(jnp.copy, row) if alone else row_state.insert(batch, row, slot)

    return jax.jit(insert, donate_argnums=0, out_shardings=shardings_of(layout))


@functools.lru_cache(maxsize=32)
def _jit_restart(layout: Layout) -> Any:
    def restart(state: State, inputs: tuple) -> State:
        keys = jax.random.wrap_key_data(inputs[0], impl="threefry2x32")
        return jax.tree.map(jnp.copy, state.replace(keys=keys, sampling=inputs[1]))

    return jax.jit(restart, out_shardings=shardings_of(layout))
