"""What the predictors of trained heads have in common."""

import jax
import jax.numpy as jnp
from flax import struct

from specjax.core import Outcome, Prefill, Tokens, rows
from specjax.drafters.heads.borrowed import Borrowed
from specjax.models.heads import Heads


class HeadsPredictor(struct.PyTreeNode):
    """A base for predictors. A subclass adds the `init`, `extend` and `update` of `Predictor`."""

    heads: Heads
    borrowed: Borrowed

    @property
    def hidden_layers(self) -> tuple[int, ...]:
        return self.heads.config.hidden_layers


def hidden_after_prefill(prefill: Prefill) -> list[jax.Array]:
    """Returns the hidden states [B, width] just before the first root, for each layer read.

    They are zero in a row whose decoder holds only the root, such as T5's start token.
    """
    at = prefill.context.length - 2
    return [jnp.where(at[:, None] < 0, 0, rows.take(states, at)) for states in prefill.hidden]


def hidden_after_round(outcome: Outcome) -> list[jax.Array]:
    """Returns the hidden states [B, width] that predicted the next root, for each layer read."""
    last = rows.take(outcome.path, outcome.emitted.length - 1)
    return [rows.take(states, last) for states in outcome.output.hidden]


def committed(outcome: Outcome) -> tuple[Tokens, tuple[jax.Array, ...]]:
    """Returns the root and the accepted tokens, and the hidden states [B, K + 1, width] at them."""
    kept = Tokens(rows.take(outcome.nodes.ids, outcome.path), outcome.emitted.length)
    return kept, tuple(rows.take(states, outcome.path) for states in outcome.output.hidden)
