"""Rules that accept part of a draft and add one token, so that the output follows the target."""

import jax
import jax.numpy as jnp

from specjax.core import rows
from specjax.core.protocols import Verifier
from specjax.core.records import Draft, Verdict
from specjax.core.sampling import draw


def verify_tokens(key: jax.Array, draft: Draft, target_probs: jax.Array) -> Verdict:
    """Algorithm 1 of Leviathan et al. (2023), which is Algorithm 2 of Chen et al. Exact.

    Keep each token x with probability min(1, p(x) / q(x)), up to the first failure. Draw the next
    from max(p - q, 0) there, or from p if all passed. Greedy rows need no rule of their own, as
    their p is one-hot.
    """
    if draft.tree is not None:
        raise ValueError("verify_tokens judges chains; a tree needs a verifier of its own")
    size = draft.tokens.size
    accept_key, draw_key = jax.random.split(key)
    if size == 0:
        return Verdict(jnp.int32(0), draw(draw_key, target_probs[0]))

    at = jnp.arange(size)
    p, q = target_probs[at, draft.tokens], draft.probs[at, draft.tokens]
    u = jax.random.uniform(accept_key, (size,), jnp.float32)
    n = rows.first_true(~(accepts(u, p, q) & (at < draft.length)))

    rejected_q = jnp.where(n < draft.length, draft.probs[n], 0)
    return Verdict(n, draw(draw_key, residual(target_probs[n], rejected_q)))


def accepts(u: jax.Array, p: jax.Array, q: jax.Array) -> jax.Array:
    """u < p / q, without dividing. Strict, so that p = 0 fails even at u = 0."""
    return u * q < p


def residual(p: jax.Array, q: jax.Array) -> jax.Array:
    """max(p - q, 0), not normalised; or p, if rounding caused a rejection and left no mass."""
    excess = jnp.maximum(p - q, 0)
    mass = excess.sum()
    return jnp.where(jnp.isfinite(mass) & (mass > 0), excess, p)


VERIFIERS: dict[str, Verifier] = {"token": verify_tokens}
