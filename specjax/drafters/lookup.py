"""Drafting by copying: what followed the last time that the text ended as it does now."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import Draft, Outcome, Prefill, Tokens, Turn, rows, verify_gumbel

LONGEST_MATCH = 16  # Longer matches count as this long.


class LookupDrafter(struct.PyTreeNode):
    """Copies from the latest of the longest matches, in the prompt and the output so far.

    A match of n tokens, if n is at least `min_match`, gives a draft of `growth` * n.
    """

    size: int = struct.field(pytree_node=False)
    min_match: int = struct.field(pytree_node=False, default=2)
    growth: float = struct.field(pytree_node=False, default=1.0)
    hidden_layers = ()
    often_empty = True
    verifier = verify_gumbel  # On point masses it accepts as much as any rule.

    def init(self, prompt: Tokens, target: Prefill, room: int) -> Tokens:
        return prompt

    def propose(self, prompt: Tokens, turn: Turn) -> tuple[Draft, Tokens]:
        history = turn.history.tokens
        text, end = _marked(history), history.length
        if turn.target.is_encoder_decoder:  # Its history lacks the prompt.
            text = jnp.concatenate([_marked(prompt), text], axis=1)
            end += text.shape[1] - history.ids.shape[1] - 1
        at = jnp.arange(text.shape[1])

        # match[b, t]: for how many tokens the text before t agrees with the text before the end.
        agrees, match = (text >= 0) & (at < end[:, None]), jnp.zeros_like(text)
        for back in range(1, LONGEST_MATCH + 1):
            before = jnp.pad(text, ((0, 0), (back, 0)), constant_values=-1)[:, :-back]
            agrees &= (before >= 0) & (before == rows.take(before, end)[:, None])
            match += agrees
        start = jnp.argmax(match * text.shape[1] + at, axis=1)

        # A copy that reaches the end of the text goes on with what it has just copied.
        ahead = jnp.arange(self.size) % jnp.maximum(end - start, 1)[:, None]
        tokens, longest = rows.take(text, start[:, None] + ahead), match.max(-1)
        wanted = jnp.where(longest >= self.min_match, jnp.ceil(self.growth * longest), 0)
        wanted = jnp.where(longest == LONGEST_MATCH, self.size, wanted.astype(jnp.int32))
        return Draft(tokens, None, jnp.minimum(wanted, rows.first_true(tokens < 0))), prompt

    def update(self, state: Any, outcome: Outcome) -> Any:
        return state


def _marked(tokens: Tokens) -> jax.Array:
    """With -1, which matches nothing, for padding and once more at the end."""
    return jnp.pad(jnp.where(tokens.mask, tokens.ids, -1), ((0, 0), (0, 1)), constant_values=-1)
