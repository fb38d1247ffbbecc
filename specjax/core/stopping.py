"""Where in a verified block a row ends. Stop strings need text, so the engine handles those."""

import enum
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from specjax.core import rows
from specjax.core.records import Tokens
from specjax.core.sampling import per_row


class Finish(enum.IntEnum):
    RUNNING = 0
    EOS = 1
    LENGTH = 2
    STOP = 3  # Set by the host, between rounds.
    ERROR = 4  # The target's logits were not finite.


class Stopping(struct.PyTreeNode):
    limit: jax.Array  # [B] int32, the most new tokens
    end_tokens: jax.Array  # [B, E] int32, padded with -1, which is only ever compared

    @classmethod
    def of(cls, batch: int, limit: ArrayLike, end_tokens: Sequence[Sequence[int]] = ()) -> Self:
        """`end_tokens` has a list for each row, or is empty."""
        most = max(map(len, end_tokens), default=0)
        padded = np.full((batch, 8 * (most // 8 + 1)), -1, np.int32)  # A bucket: no recompiling.
        for row, ids in zip(padded, end_tokens, strict=bool(end_tokens)):
            row[: len(ids)] = ids
        return cls(per_row(limit, batch, np.int32), jax.device_put(padded))


def cut(
    block: Tokens, usable: jax.Array, generated: jax.Array, stopping: Stopping
) -> tuple[Tokens, jax.Array]:
    """The part of a verified block that is emitted, and each row's `Finish` after it.

    `usable` [B, K + 1] says whether the distribution behind each token was. Whichever rule fires
    first wins, and an end token that also reaches the limit counts as an end token.
    """
    is_end = (block.ids[:, :, None] == stopping.end_tokens[:, None, :]).any(-1)
    through_end = rows.first_true(is_end) + 1
    before_error = rows.first_true(~usable)
    remaining = stopping.limit - generated
    count = jnp.minimum(
        jnp.minimum(block.length, remaining), jnp.minimum(through_end, before_error)
    )
    finish = jnp.where(count < block.length, Finish.ERROR, Finish.RUNNING)
    finish = jnp.where(count == remaining, Finish.LENGTH, finish)
    finish = jnp.where(count == through_end, Finish.EOS, finish)
    return Tokens(block.ids, count), finish.astype(jnp.int32)
