"""Putting the state of one row into a batch that is under way, whatever its drafter keeps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from specjax.core import Finish, State


def spread(one: State, like: State) -> State:
    """A batch with the shapes of `like`, whose rows are finished copies of `one`."""
    shapes = tuple(leaf.shape for leaf in jax.tree.leaves(like))
    return _jit_spread(shapes, _layout(one, like))(one)


def insert(batch: State, one: State, place: int, inputs: tuple) -> State:
    """Row `place` starts from `one`, with the keys and settings in `inputs`. `batch` is spent."""
    return _jit_insert(_layout(batch, batch))(batch, one, place, inputs)


def _row_axis(one: tuple[int, ...], many: tuple[int, ...]) -> int | None:
    """None for what all rows share."""
    return next((axis for axis, size in enumerate(one) if size != many[axis]), None)


def _layout(state: State, like: State) -> tuple | None:
    """On a mesh: the state's shardings, with the rows split wherever `like` has more of them."""
    if not isinstance(state.finish.sharding, NamedSharding):
        return None

    def widened(array: jax.Array, wide: Any) -> Any:
        sharding: Any = array.sharding
        if (axis := _row_axis(array.shape, wide.shape)) is None:
            return sharding
        spec = [*sharding.spec, *[None] * (array.ndim - len(sharding.spec))]
        spec[axis] = "data"
        return NamedSharding(sharding.mesh, PartitionSpec(*spec))

    leaves, parts = jax.tree.flatten(state)
    return parts, tuple(map(widened, leaves, jax.tree.leaves(like)))


@functools.lru_cache(maxsize=32)
def _jit_spread(shapes: tuple, layout: tuple | None) -> Any:
    def tiled(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if (axis := _row_axis(array.shape, shape)) is None:
            return array.copy()
        return (
            jnp.broadcast_to(array, shape)
            if array.shape[axis] == 1
            else jnp.concatenate([array] * (shape[axis] // array.shape[axis]), axis)
        )

    def spread(one: State) -> State:
        leaves, parts = jax.tree.flatten(one)
        batch = jax.tree.unflatten(parts, map(tiled, leaves, shapes))
        return batch.replace(finish=jnp.full_like(batch.finish, Finish.LENGTH))

    return jax.jit(spread, out_shardings=layout and jax.tree.unflatten(*layout))


@functools.lru_cache(maxsize=32)
def _jit_insert(layout: tuple | None) -> Any:
    def insert(batch: State, one: State, place: jax.Array, inputs: tuple) -> State:
        def put(many: jax.Array, own: jax.Array) -> jax.Array:
            if len(batch.finish) == 1:
                return own.copy()
            if (axis := _row_axis(own.shape, many.shape)) is None:
                return many
            return lax.dynamic_update_slice_in_dim(many, own, place * own.shape[axis], axis)

        key_data, sampling, stopping = inputs
        keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        finish = jnp.where(stopping.limit > 0, Finish.RUNNING, Finish.LENGTH).astype(jnp.int32)
        own = one.replace(keys=keys, sampling=sampling, stopping=stopping, finish=finish)
        return jax.tree.map(put, batch, own)

    shardings = layout and jax.tree.unflatten(*layout)
    return jax.jit(insert, donate_argnums=0, out_shardings=shardings)
