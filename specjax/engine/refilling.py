"""Putting the state of one row into a batch that is under way, whatever its drafter keeps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from specjax.core import Finish, State, row_state


def spread(one: State, like: State) -> State:
    """A batch with the shapes of `like`, whose rows are finished copies of `one`."""
    shapes = tuple(leaf.shape for leaf in jax.tree.leaves(like))
    return _jit_spread(shapes, _layout(one, like))(one)


def insert(batch: State, one: State, place: int, inputs: tuple) -> State:
    """Row `place` starts from `one`, with the keys and settings in `inputs`. `batch` is spent."""
    return _jit_insert(_layout(batch, batch))(batch, one, place, inputs)


def _layout(state: State, like: State) -> tuple | None:
    """On a mesh: the state's shardings, with the rows split wherever `like` has more of them."""
    if not isinstance(state.finish.sharding, NamedSharding):
        return None

    def widened(array: jax.Array, wide: Any) -> Any:
        sharding: Any = array.sharding
        if (axis := row_state.grown_axis(array.shape, wide.shape)) is None:
            return sharding
        spec = [*sharding.spec, *[None] * (array.ndim - len(sharding.spec))]
        spec[axis] = "data"
        return NamedSharding(sharding.mesh, PartitionSpec(*spec))

    leaves, parts = jax.tree.flatten(state)
    return parts, tuple(map(widened, leaves, jax.tree.leaves(like)))


@functools.lru_cache(maxsize=32)
def _jit_spread(shapes: tuple, layout: tuple | None) -> Any:
    def tiled(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        copies = [many // one if one else 1 for many, one in zip(shape, array.shape, strict=True)]
        return jnp.tile(array, copies)

    def spread(one: State) -> State:
        leaves, parts = jax.tree.flatten(one)
        batch = jax.tree.unflatten(parts, map(tiled, leaves, shapes))
        return batch.replace(finish=jnp.full_like(batch.finish, Finish.LENGTH))

    return jax.jit(spread, out_shardings=layout and jax.tree.unflatten(*layout))


@functools.lru_cache(maxsize=32)
def _jit_insert(layout: tuple | None) -> Any:
    def insert(batch: State, one: State, place: jax.Array, inputs: tuple) -> State:
        key_data, sampling, stopping = inputs
        keys = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        finish = jnp.where(stopping.limit > 0, Finish.RUNNING, Finish.LENGTH).astype(jnp.int32)
        own = one.replace(keys=keys, sampling=sampling, stopping=stopping, finish=finish)
        alone = len(batch.finish) == 1
        return jax.tree.map(jnp.copy, own) if alone else row_state.insert(batch, own, place)

    shardings = layout and jax.tree.unflatten(*layout)
    return jax.jit(insert, donate_argnums=0, out_shardings=shardings)
