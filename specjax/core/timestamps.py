"""Whisper's rules for timestamp tokens (Radford et al., 2022), at every node of a draft.

An output is a run of segments, each of which is an opening timestamp, text, and a closing one. The
rules read only a node's own path and logits, so speculation under them is exact.
"""

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import rows
from specjax.core.records import Draft, History


class TimestampRules(struct.PyTreeNode):
    """The rules, for a vocabulary of text, then special tokens, and then timestamps in order.

    Attributes:
        wanted: [B] bool, the rows that they hold for.
        end_token: The first special token, which ends an output.
        first: The first timestamp. The token before it asks for no timestamps.
        latest_start: The last timestamp that an output may start with.
    """

    wanted: jax.Array
    end_token: int = struct.field(pytree_node=False)
    first: int = struct.field(pytree_node=False)
    latest_start: int = struct.field(pytree_node=False)

    def applied_to(
        self, logits: jax.Array, history: History, draft: Draft | None, first_node: jax.Array | int
    ) -> jax.Array:
        """Returns the logits [B, M, V] under the rules. The arguments are those of `penalise`."""
        count, last, before_last, latest = _ending(history, draft, first_node, logits.shape[1])
        opened = (last >= self.first) & ((count < 2) | (before_last >= self.first))
        closed = (last >= self.first) & ~opened

        # The next segment may open where the last one closed. Any other timestamp must be later.
        earliest = jnp.where(opened, logits.shape[-1], jnp.maximum(latest + ~closed, self.first))
        final = jnp.where(count == 0, self.latest_start, logits.shape[-1])
        stamp, stamps = jnp.arange(self.first, logits.shape[-1]), logits[..., self.first :]
        is_allowed = (stamp >= earliest[..., None]) & (stamp <= final[..., None])
        likelihood = jax.nn.logsumexp(jnp.where(is_allowed, stamps, -jnp.inf), -1)

        best_text = jnp.where(closed, -jnp.inf, logits[..., : self.end_token].max(-1))
        best = jnp.maximum(best_text, logits[..., self.end_token : self.first - 1].max(-1))
        lowest = jnp.where(closed, self.end_token, 0)
        lowest = jnp.where((count == 0) | (likelihood > best), self.first, lowest)

        token = jnp.arange(logits.shape[-1])
        allowed = (token >= lowest[..., None]) & (token < self.first - 1)
        allowed |= (token >= earliest[..., None]) & (token <= final[..., None])
        return jnp.where(allowed | ~self.wanted[:, None, None], logits, -jnp.inf)


def _ending(
    history: History, draft: Draft | None, first_node: jax.Array | int, nodes: int
) -> tuple[jax.Array, ...]:
    """Returns each node's count of output tokens, its last two, and its highest; all [B, M].

    A token that is missing is -1. Timestamps never fall, so the highest token is the latest one.
    """
    text, batch = history.tokens, len(history.prompt_length)
    ids = text.ids
    in_output = (text.mask & ~rows.first(history.prompt_length, ids.shape[1]))[:, None]
    in_output = jnp.broadcast_to(in_output, (batch, nodes, ids.shape[1]))
    if draft is not None and draft.tokens.size:  # A parent comes before its children.
        ids = jnp.concatenate([ids, draft.tokens], axis=1)
        in_output = jnp.concatenate([in_output, draft.paths(first_node, nodes)], axis=2)
    places = jnp.where(in_output, jnp.arange(ids.shape[1]), -1)
    last = places.max(-1)
    before_last = jnp.where(places < last[..., None], places, -1).max(-1)
    ending = (jnp.where(at < 0, -1, rows.take(ids, at)) for at in (last, before_last))
    return in_output.sum(-1), *ending, jnp.where(in_output, ids[:, None], -1).max(-1)
