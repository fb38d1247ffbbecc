"""How a drafter repeats its step: in a loop that ends early, or written out for an accelerator."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specjax.core import Turn

Carry = TypeVar("Carry")


def repeat(
    turn: Turn,
    most: Any,
    step: Callable[[Any, Carry], Carry],
    wanted: Callable[[Carry], jax.Array],
    start: Carry,
) -> Carry:
    """Calls `step(index, carry)` up to `most` times. It must do no harm once none is `wanted`.

    A straight-line round takes every step, so `most` is static there, and so is each index.
    """
    if turn.straight_line:
        for index in np.arange(most, dtype=np.int32):
            start = step(index, start)
        return start
    return lax.while_loop(
        lambda so_far: (so_far[0] < most) & wanted(so_far[1]),
        lambda so_far: (so_far[0] + 1, step(*so_far)),
        (jnp.int32(0), start),
    )[1]


def set_column(array: jax.Array, index: Any, column: jax.Array) -> jax.Array:
    """`array.at[:, index].set(column)`, which would be a scatter."""
    return lax.dynamic_update_index_in_dim(array, column.astype(array.dtype), index, 1)
