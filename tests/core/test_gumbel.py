import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import core
from specjax.core import Origin, verify_gumbel
from specjax.drafters import DynamicTreeDrafter
from specjax.testing import tiny_target
from tests import toys
from tests.contract.methods import METHODS
from tests.toys import P, Q, constant, decode, drafting, outputs, random_toy

PROMPTS = [[1, 2], [0], [2, 2, 1, 0]] * 8
OTHER_METHODS = ("dynamic-tree", "recycle", "lookup+model", "skip")


def test_a_seed_gives_plain_decodings_text_with_any_draft_and_k():
    target, settings = random_toy(0), {"temperature": 0.9, "top_p": 0.95, "presence_penalty": 0.3}
    plain = outputs(decode(target, None, PROMPTS, 16, **settings))
    assert len(set(map(tuple, plain))) == len(PROMPTS)
    for drafter in (None, drafting(random_toy(1), 1), drafting(random_toy(2), 4)):
        state = decode(target, drafter, PROMPTS, 16, verifier=verify_gumbel, **settings)
        assert outputs(state) == plain
    assert outputs(decode(target, drafter, PROMPTS, 16, **settings)) != plain


@pytest.mark.parametrize(
    "name",
    ["fixed-tree", *(pytest.param(name, marks=pytest.mark.thorough) for name in OTHER_METHODS)],
)
def test_so_it_does_with_trees_and_with_no_model(name):
    target = tiny_target("llama")
    drafter = METHODS[name][0](target)
    state = decode(target, drafter, PROMPTS, 16, verifier=verify_gumbel, temperature=1.0)
    assert outputs(state) == outputs(decode(target, None, PROMPTS, 16, temperature=1.0))


@pytest.mark.parametrize("size", [3, 2000])
def test_the_small_pair_matches_as_often_as_the_formula_says(size):
    """0.631, where the token rule accepts 0.7; also when the ids are dealt into groups."""
    p, q = (np.log(np.pad(one, (0, size - 3), constant_values=1e-30)) for one in (P, Q))
    target, drafter = constant(p), drafting(constant(q), 1)
    state = decode(
        target, drafter, [[0]] * 8000, 1, buffer=1, verifier=verify_gumbel, temperature=1.0
    )
    assert np.mean(state.log.origin[:, 0] == Origin.ACCEPTED) == pytest.approx(0.631, abs=0.02)


@pytest.mark.parametrize("top_k", [0, 2])
def test_a_dynamic_tree_knows_the_targets_noise_and_filters(top_k):
    """With the target as its own draft, its one guess is the very draw."""
    target = constant(np.log(P))
    drafter = DynamicTreeDrafter(drafting(target, 1).predictor, 1, 1)
    state = decode(
        target, drafter, [[0]] * 200, 1, verifier=verify_gumbel, top_k=top_k, temperature=1.0
    )
    assert (state.log.origin[:, 0] == Origin.ACCEPTED).all()


def test_draws_follow_the_weights_within_and_between_groups():
    weights = np.zeros(1300)
    weights[[0, 1, 511, 512, 513, 1024, 1299]] = [1, 2, 3, 4, 5, 6, 7]
    keys = jax.random.split(jax.random.key(0), 10_000)
    tokens = jax.jit(jax.vmap(core.draw, (0, None)))(keys, jnp.asarray(weights, jnp.float32))
    assert toys.fit(np.bincount(tokens, minlength=1300), weights / weights.sum()) > 1e-3
