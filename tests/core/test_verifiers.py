import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.core import Draft, Tree, draw, verify_tokens
from specjax.core.verifiers import accepts, residual
from tests.toys import P, Q, fit

KEYS = jax.random.split(jax.random.key(0), 20_000)


@jax.jit
def verdicts(tokens, q, p, length):
    """The verdicts on one draft under many keys."""
    draft = Draft(jnp.asarray(tokens), jnp.asarray(q, jnp.float32), length)
    return jax.vmap(verify_tokens, (0, None, None))(KEYS, draft, jnp.asarray(p, jnp.float32))


def test_the_correction_comes_from_the_residual():
    np.testing.assert_allclose(residual(jnp.array(P), jnp.array(Q)), [0.3, 0, 0], atol=1e-7)
    verdict = verdicts([2], [Q], [P, P], 1)
    rejected = np.asarray(verdict.num_accepted) == 0
    assert rejected.mean() == pytest.approx(1 - 0.2 / 0.5, abs=0.015)
    assert set(np.asarray(verdict.token)[rejected]) == {0}


def test_the_bonus_comes_from_p_after_the_last_token():
    verdict = verdicts([0], [Q], [P, [0.1, 0.1, 0.8]], 1)
    assert (verdict.num_accepted == 1).all()
    assert fit(np.bincount(verdict.token), [0.1, 0.1, 0.8]) > 1e-3


def test_pass_fail_pass_keeps_one_and_corrects_at_the_failure():
    one_hot = np.eye(3)
    verdict = verdicts([0, 1, 2], one_hot, one_hot[[0, 2, 2, 1]], 3)
    assert (verdict.num_accepted == 1).all()
    assert (verdict.token == 2).all()


def test_placeholders_are_not_verified_and_leave_p_whole():
    verdict = verdicts([0], [Q], [P, Q], 0)
    assert (verdict.num_accepted == 0).all()
    assert fit(np.bincount(verdict.token), P) > 1e-3


@pytest.mark.parametrize("q", [[0, 0.5, 0.5], [np.nan] * 3])
def test_an_empty_or_broken_residual_falls_back_to_p(q):
    p = [0, 0.5, 0.5]
    verdict = verdicts([0], [q], [p, p], 1)  # Token 0 forces the rejection.
    assert (verdict.num_accepted == 0).all()
    assert fit(np.bincount(verdict.token), p) > 1e-3


def test_the_uniform_at_its_boundaries():
    largest_u = np.nextafter(np.float32(1), np.float32(0))
    assert not accepts(jnp.float32(0), jnp.float32(0), jnp.float32(0.5))
    equal = jnp.asarray(np.random.default_rng(0).random(10_000), jnp.float32)
    assert accepts(largest_u, equal, equal).all()


@pytest.mark.parametrize(
    ("tokens", "q", "accepted"),
    [
        ([2, 1], np.eye(3)[[2, 1]], [0.5, 0.2, 0.3]),  # Point masses: each with its own p.
        ([2, 0], [Q, [0.4, 0.6, 0]], [0, 0.4, 0.6]),  # Without replacement; only 0 is left of p.
        ([2, 2], [Q, Q], [0.6, 0.4, 0]),  # Independent: the same token is a second trial.
    ],
)
def test_a_trees_children_are_tried_in_turn(tokens, q, accepted):
    tree = jax.tree.map(lambda rows: rows[0], Tree.from_parents(jnp.array([[0, 0]]), 1))
    draft = Draft(jnp.array(tokens), jnp.array(q, jnp.float32), 2, tree)
    verdict = jax.jit(jax.vmap(verify_tokens, (0, None, None)))(KEYS, draft, jnp.array([P] * 3))
    assert fit(np.bincount(verdict.path[:, 1], minlength=3), accepted) > 1e-3
    assert (verdict.num_accepted == (verdict.path[:, 1] > 0)).all()
    assert set(np.asarray(verdict.token)[verdict.num_accepted == 0]) <= {0}


@pytest.mark.parametrize("size", [1, 2, 37])
def test_draw_follows_unnormalised_weights_and_skips_zeros(size):
    weights = (np.arange(size) % 5 != 1) * (1.0 + np.arange(size))
    tokens = jax.jit(jax.vmap(draw, (0, None)))(KEYS, jnp.asarray(weights, jnp.float32))
    assert fit(np.bincount(tokens, minlength=size), weights / weights.sum()) > 1e-3
