"""The loop over draft steps, which ends early on a CPU and is unrolled on an accelerator."""

from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specjax.core import Turn, rows

Carry = TypeVar("Carry")


def repeat(
    turn: Turn,
    most: jax.Array | int,
    step: Callable[[jax.Array, Carry], Carry],
    wanted: Callable[[Carry], jax.Array],
    start: Carry,
) -> Carry:
    """Calls `step` up to `most` times, for as long as the carry is `wanted`.

    A straight-line round ignores `wanted` and takes every step, so a step must be harmless when no
    row wants it.

    Args:
        turn: The round's inputs, which say whether the round is straight-line code.
        most: The maximum number of steps. In a straight-line round it must be static.
        step: It is called as `step(index, carry)`, and returns the next carry. In a straight-line
            round the index is a NumPy integer, and so static.
        wanted: It tells from the carry whether any row needs another step.
        start: The initial carry.

    Returns:
        The final carry.
    """
    if turn.straight_line:
        for index in np.arange(cast(int, most), dtype=np.int32):
            start = step(cast(jax.Array, index), start)
        return start
    return lax.while_loop(
        lambda so_far: (so_far[0] < most) & wanted(so_far[1]),
        lambda so_far: (so_far[0] + 1, step(*so_far)),
        (jnp.int32(0), start),
    )[1]


def at_root(offset: jax.Array, begin: Callable[[Carry], Carry], state: Carry) -> Carry:
    """Applies `begin` to a predictor's state if `offset` is 0. A static offset costs no branch."""
    if rows.is_static(offset):
        return state if offset else begin(state)
    return lax.cond(offset == 0, begin, lambda same: same, state)


def set_column(array: jax.Array, index: jax.Array | int, column: jax.Array) -> jax.Array:
    """Computes `array.at[:, index].set(column)` with a slice update, which avoids a scatter."""
    return lax.dynamic_update_index_in_dim(array, column.astype(array.dtype), index, 1)
