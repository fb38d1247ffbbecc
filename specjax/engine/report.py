"""What comes back from a call of the loop: one small array, so that the host fetches once."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specjax.core import Log, State, rows

PROMPT_END = 3  # A speech model's language is among so many last tokens of its prompt.
_SCALARS = 3 + PROMPT_END  # The columns before the log.


class Report(NamedTuple):
    """What one call of the loop has added to each row."""

    finish: np.ndarray  # [B], a Finish
    added: np.ndarray  # [B], the tokens that the call has added
    steps: int  # The draft steps that the next call's rounds should take, where the host picks.
    prompt_end: np.ndarray  # [B, PROMPT_END]: the end of the decoder's prompt
    log: Log  # [B, W]: each row starts with its new entries

    @staticmethod
    def packed(state: State, before: jax.Array, width: int, steps: jax.Array | int) -> jax.Array:
        """Packs a report on the device. Each row had `before` [B] tokens, and gained <= `width`."""
        places = before[:, None] + jnp.arange(min(width, state.log.token.shape[1]))
        scalars = (state.finish, state.history.generated - before, jnp.full_like(before, steps))
        entries = (
            lax.bitcast_convert_type(rows.take(column, places), jnp.int32).reshape(len(places), -1)
            for column in jax.tree.leaves(state.log)
        )
        last = state.history.prompt_length[:, None] + jnp.arange(-PROMPT_END, 0)
        prompt_end = rows.take(state.history.tokens.ids, last)
        return jnp.concatenate([jnp.stack(scalars, axis=1), prompt_end, *entries], axis=1)

    @classmethod
    def unpacked(cls, array: np.ndarray, details: bool) -> Self:
        """The inverse of `packed`, on the host."""
        scalars, prompt_end, entries = np.split(array, [_SCALARS - PROMPT_END, _SCALARS], axis=1)
        finish, added, steps = scalars.T
        likes, structure = _one_entry(details)
        ends = np.cumsum([like.size for like in likes])
        parts = np.split(entries, entries.shape[1] // ends[-1] * ends[:-1], axis=1)
        columns = (
            part.view(like.dtype).reshape(len(array), -1, *like.shape[2:])
            for part, like in zip(parts, likes, strict=True)
        )
        return cls(finish, added, int(steps[0]), prompt_end, structure.unflatten(columns))


@functools.cache
def _one_entry(details: bool) -> tuple[list, Any]:
    """Returns the shapes and the structure of a log that holds one token."""
    return jax.tree.flatten(jax.eval_shape(lambda: Log.empty(1, 1, details)))
