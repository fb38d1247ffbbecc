"""The divergences of DistillSpec (Zhou et al., 2024), between the target's p and the draft's q.

They are taken over the target's likeliest tokens, with all others lumped as one. That can only
lower a divergence, and changes nothing once every token is among the likeliest.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

_LEAST_REST = 1e-6  # Below this, one minus a float32 sum is only rounding.
_LEAST_LOG = -60.0


def _kl(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
    return (jnp.exp(log_a) * (log_a - log_b)).sum(-1)


def _jensen_shannon(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    log_mean = jnp.logaddexp(log_p, log_q) - jnp.log(2)
    return (_kl(log_p, log_mean) + _kl(log_q, log_mean)) / 2


DIVERGENCES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "fkl": _kl,
    "rkl": lambda log_p, log_q: _kl(log_q, log_p),
    "jsd": _jensen_shannon,
    "tvd": lambda log_p, log_q: jnp.abs(jnp.exp(log_p) - jnp.exp(log_q)).sum(-1) / 2,
}


class Guess(struct.PyTreeNode):
    """A draft's logits for each output token, beside the target's M likeliest."""

    logits: jax.Array  # [B, O, C]
    columns: jax.Array  # [B, O, M] int32: where those tokens are among the logits, or -1
    made: jax.Array  # [B, O] bool

    @property
    def log_q(self) -> jax.Array:
        """[B, O, M]; -inf for a token that the draft cannot propose."""
        own = jnp.take_along_axis(self.logits, jnp.maximum(self.columns, 0), axis=-1)
        total = jax.nn.logsumexp(self.logits, axis=-1, keepdims=True)
        return jnp.where(self.columns < 0, -jnp.inf, own - total)


def divergence(name: str, p: jax.Array, guess: Guess) -> jax.Array:
    """[B, O], for the target's probabilities p [B, O, M].

    The draft is held to p over the tokens that it can propose, weighted by their share of p.
    """

    def with_rest(logs: jax.Array, listed: jax.Array) -> jax.Array:
        rest = jnp.log(jnp.maximum(1 - listed.sum(-1, keepdims=True), _LEAST_REST))
        return jnp.concatenate([logs, rest], axis=-1)

    lacking, log_q = guess.columns < 0, guess.log_q
    log_p = with_rest(jnp.where(lacking, -jnp.inf, jnp.maximum(jnp.log(p), _LEAST_LOG)), p)
    log_share = jax.nn.logsumexp(log_p, axis=-1, keepdims=True)
    lacking = jnp.pad(lacking, ((0, 0), (0, 0), (0, 1)))
    # Where both sides are the same, every divergence's term is zero.
    logs = (
        jnp.where(lacking, 0, one) for one in (log_p - log_share, with_rest(log_q, jnp.exp(log_q)))
    )
    return jnp.where(guess.made, jnp.exp(log_share[..., 0]) * DIVERGENCES[name](*logs), 0)


def overlap(p: jax.Array, guess: Guess, greedy: bool) -> jax.Array:
    """[B, O]: Σ min(p, q), whose mean is α. When sampling, the lumped tokens are left out."""
    if greedy:
        shared = jnp.argmax(guess.logits, axis=-1) == guess.columns[..., 0]
    else:
        shared = jnp.minimum(p, jnp.exp(guess.log_q)).sum(-1)
    return jnp.where(guess.made, shared, 0.0)
