"""Prompt lookup decoding, also known as n-gram speculation: drafts are copied from the context."""

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import Draft, Outcome, Prefill, Tokens, Turn, rows, verify_gumbel

LONGEST_MATCH = 16  # Longer matches count as this long.


class LookupDrafter(struct.PyTreeNode):
    """Finds an earlier occurrence of the text's last tokens, and drafts what followed it.

    It searches the prompt and the output so far, and for an encoder-decoder the source too. The
    draft is deterministic, so any exact verifier preserves the target's distribution.

    This is prompt lookup decoding (Saxena, 2023). Here the longest match wins, up to 16 tokens, and
    among equals the most recent one. A longer match also gets a longer draft.

    Attributes:
        size: The maximum draft length. A match of 16 tokens always drafts this many.
        min_match: The shortest match that gives a draft.
        growth: A match of n tokens drafts `growth` * n tokens, rounded up.
    """

    size: int = struct.field(pytree_node=False)
    min_match: int = struct.field(pytree_node=False, default=2)
    growth: float = struct.field(pytree_node=False, default=1.0)
    hidden_layers = ()
    often_empty = True
    verifier = verify_gumbel  # When q is one-hot, it accepts as many tokens as any exact rule.

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Tokens:
        """Returns the prompt as the state, because an encoder-decoder's history lacks it."""
        return Tokens(prompt.ids, prompt.length)  # Without any audio.

    def propose(self, prompt: Tokens, turn: Turn) -> tuple[Draft, Tokens]:
        """Returns a chain with `tokens` [B, size], empty in rows with no match, and the state."""
        history = turn.history.tokens
        text, end = _with_sentinels(history), history.length
        if turn.target.is_encoder_decoder:  # Its history lacks the prompt.
            text = jnp.concatenate([_with_sentinels(prompt), text], axis=1)
            end += text.shape[1] - history.ids.shape[1] - 1
        at = jnp.arange(text.shape[1])

        # match[b, t] is the length of the longest suffix of the text that also ends just before t.
        agrees, match = (text >= 0) & (at < end[:, None]), jnp.zeros_like(text)
        for back in range(1, LONGEST_MATCH + 1):
            before = jnp.pad(text, ((0, 0), (back, 0)), constant_values=-1)[:, :-back]
            agrees &= (before >= 0) & (before == rows.take(before, end)[:, None])
            match += agrees
        start = jnp.argmax(match * text.shape[1] + at, axis=1)

        # A copy that reaches the end of the text goes on with what it has just copied.
        ahead = jnp.arange(self.size) % jnp.maximum(end - start, 1)[:, None]
        return self.draft_of(rows.take(text, start[:, None] + ahead), match.max(-1)), prompt

    def draft_of(self, tokens: jax.Array, match: jax.Array) -> Draft:
        """Returns as many of the tokens [B, size] as a `match` [B] earns, up to the first -1."""
        wanted = jnp.where(match >= self.min_match, jnp.ceil(self.growth * match), 0)
        wanted = jnp.where(match == LONGEST_MATCH, self.size, wanted.astype(jnp.int32))
        return Draft(tokens, None, jnp.minimum(wanted, rows.first_true(tokens < 0)))

    def update(self, state: Tokens, outcome: Outcome) -> Tokens:
        return state


def _with_sentinels(tokens: Tokens) -> jax.Array:
    """Returns ids [B, T + 1] with -1, which matches no token, as padding and as the last column."""
    return jnp.pad(jnp.where(tokens.mask, tokens.ids, -1), ((0, 0), (0, 1)), constant_values=-1)
