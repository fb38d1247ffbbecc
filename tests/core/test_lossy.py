import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import theory
from specjax.core import Draft, draw
from specjax.core.lossy import Lenient, Simulated
from tests.toys import P, Q, fit


def one_round(verifier, k):
    def judge(key):
        keys, q = jax.random.split(key, k + 1), jnp.array([Q] * k)
        tokens = jax.vmap(draw)(keys[1:], q)
        verdict = verifier(keys[0], Draft(tokens, q, k), jnp.array([P] * (k + 1)))
        return verdict.num_accepted, jnp.where(verdict.num_accepted > 0, tokens[0], verdict.token)

    return map(np.asarray, jax.jit(jax.vmap(judge))(jax.random.split(jax.random.key(0), 20_000)))


def test_lenience_accepts_more_and_is_biased_within_its_bound():
    accepted, first = one_round(Lenient(0.5), 1)
    assert accepted.mean() == pytest.approx(theory.lenient_acceptance_rate(P, Q, 0.5), abs=0.01)
    assert fit(np.bincount(first), P) < 1e-30
    assert (np.bincount(first) / len(first) < np.array(P) / 0.5 + 0.01).all()


def test_simulated_acceptance_gives_the_theorys_tokens_per_round():
    accepted, _ = one_round(Simulated(0.8), 4)
    assert accepted.mean() + 1 == pytest.approx(3.36, abs=0.04)
