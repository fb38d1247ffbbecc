"""What the loop carries from round to round."""

import enum
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import rows
from specjax.core.records import History, Outcome, Tokens, Verdict
from specjax.core.sampling import Sampling
from specjax.core.stopping import Finish, Stopping


class Origin(enum.IntEnum):
    ACCEPTED = 0  # Drafted, and kept.
    CORRECTED = 1  # The target's, in place of a rejected token.
    BONUS = 2  # The target's, after a draft that was wholly accepted or empty.


class Log(struct.PyTreeNode):
    """An entry for each output token, so that cutting the output cuts its statistics too."""

    token: jax.Array  # [B, T] int32
    logprob: jax.Array  # [B, T] float32: the target's, before penalties, temperature and filters
    origin: jax.Array  # [B, T] int32, an Origin
    rejected: jax.Array  # [B, T] int32: where CORRECTED, the token that was turned down
    drafted: jax.Array  # [B, T] int32, the size of the draft in this token's round

    @classmethod
    def empty(cls, batch: int, width: int) -> Self:
        dtypes = (jnp.int32, jnp.float32, jnp.int32, jnp.int32, jnp.int32)
        return cls(*(jnp.zeros((batch, width), dtype) for dtype in dtypes))

    def record(self, at: jax.Array, outcome: Outcome, verdict: Verdict) -> Self:
        """Adds a round's emitted tokens, from position `at` [B] on."""
        draft, ids, logits = outcome.draft, outcome.emitted.ids, outcome.output.logits
        on_path = logits if verdict.path is None else rows.take(logits, outcome.path)
        log_total = jax.nn.logsumexp(on_path.astype(jnp.float32), -1)

        # The first child of the last accepted node, if it has one, was rejected.
        last = rows.take(outcome.path, verdict.num_accepted)
        child = rows.first_true(draft.parents == last[:, None])
        own = jnp.where(child < draft.length, Origin.CORRECTED, Origin.BONUS)[:, None]

        entries = Log(
            token=ids,
            logprob=rows.pick(on_path, ids) - log_total,
            origin=jnp.where(rows.first(verdict.num_accepted, ids.shape[1]), Origin.ACCEPTED, own),
            rejected=rows.take(jnp.pad(draft.tokens, ((0, 0), (0, 1))), child[:, None]),
            drafted=draft.length[:, None],
        )
        count = outcome.emitted.length
        return jax.tree.map(lambda old, new: rows.write(old, at, new, count), self, entries)


class State(struct.PyTreeNode):
    keys: jax.Array  # [B] PRNG keys; a round's keys follow from these and the row's progress
    sampling: Sampling
    stopping: Stopping
    history: History
    log: Log
    finish: jax.Array  # [B] int32, a Finish
    cache: Any  # the target's
    drafter_state: Any

    @property
    def running(self) -> jax.Array:
        return self.finish == Finish.RUNNING

    @property
    def output(self) -> Tokens:
        """The new tokens."""
        return Tokens(self.log.token, self.history.generated)
