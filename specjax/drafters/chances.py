"""A draft's guess at how likely the target is to take each token."""

import jax
import jax.numpy as jnp

from specjax.core import Turn
from specjax.core.sampling import favour, standardise

# A greedy or coupled target takes one best token, which the draft's softmax underrates.
SHARPNESS = 1.5
FILTERED_OUT = 30.0  # More than Gumbel noise makes up for.


def log_chances(turn: Turn, level: jax.Array, logits: jax.Array) -> jax.Array:
    """[B, n, V], from the draft's logits at nodes `level` places after the root."""
    temperature = turn.sampling.temperature[:, None, None]

    def some_sampled() -> jax.Array:
        sampled = (logits - logits.max(-1, keepdims=True)) / temperature
        # What the draft's filters remove, the target's are likely to.
        sampled -= FILTERED_OUT * (standardise(logits, turn.sampling)[0] == 0)
        if turn.coupled:
            noise = jax.vmap(favour, (0, None))(turn.keys[:, level], logits.shape[-1])
            sampled = SHARPNESS * (sampled + noise[:, None])
        return jnp.where(temperature > 0, sampled, SHARPNESS * logits)

    scores = turn.sampling.choose("sampled", some_sampled, lambda: SHARPNESS * logits)
    return jax.nn.log_softmax(scores)
