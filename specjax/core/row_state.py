"""How one row enters a batch's state, and how a part of it is copied out for later prompts.

A state, or any part of one, may define the two methods of `RowState`. The engine calls the
functions below on whole states, and never looks inside.
"""

from typing import Any, Protocol, Self, TypeVar

import jax
from jax import lax

Tree = TypeVar("Tree")


class Snapshot(Protocol):
    """What a model needs so as not to read the start of a prompt again."""

    def prefix(self, length: int, slots: int) -> Self:
        """Its first `length` tokens, for a prompt that is padded to `slots`."""


class RowState(Protocol):
    def insert(self, one: Self, row: jax.Array) -> Self:
        """The state with `one`, a batch of one row, in place of that row."""

    def snapshot(self, row: int, slots: int) -> Snapshot:
        """A copy of what the row holds of its first `slots` tokens."""


def insert(batch: Tree, one: Tree, row: jax.Array) -> Tree:
    """Puts `one` in place of a row, in a batch of two or more.

    A bare array has its rows along the axis on which the two differ. With none, all rows share it.
    """

    def of_part(many: Any, own: Any) -> Any:
        if _defines("insert", many):
            return many.insert(own, row)
        axis = grown_axis(own.shape, many.shape)
        return many if axis is None else put(many, own, row * own.shape[axis], axis)

    return jax.tree.map(of_part, batch, one, is_leaf=lambda part: _defines("insert", part))


def snapshots(state: Any, row: int, slots: int) -> list[Snapshot]:
    """One from each part of `state` that can give one, in order."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: _defines("snapshot", part))
    return [part.snapshot(row, slots) for part in parts if _defines("snapshot", part)]


def put(batch: Tree, one: Tree, row: jax.Array, axis: int = 0) -> Tree:
    """`insert`, for arrays that all have their rows along `axis`."""
    return jax.tree.map(
        lambda many, own: lax.dynamic_update_slice_in_dim(many, own, row, axis), batch, one
    )


def grown_axis(one: tuple[int, ...], many: tuple[int, ...]) -> int | None:
    return next((axis for axis, size in enumerate(one) if size != many[axis]), None)


def _defines(method: str, part: Any) -> bool:
    """A list has an `insert` of another kind, and a record may have a field of either name."""
    return not isinstance(part, list) and callable(getattr(type(part), method, None))
