import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import Settings
from specjax.core import Draft, History, Sampling, Tokens, Tree, distribution, sampling
from specjax.core.sampling import Stages, standardise
from tests.toys import P, reference_probs

jit_distribution = jax.jit(distribution)


def history(prompt=(0,), output=(), batch=1):
    return History(Tokens.of([[*prompt, *output]] * batch, 8), np.full(batch, len(prompt)))


def probs(logits, prompt=(0,), output=(), **settings):
    logits = np.asarray(logits, np.float32)[None, None]
    return jit_distribution(logits, Sampling.of(1, **settings), history(prompt, output))[0][0, 0]


def test_each_setting_has_its_effect_when_it_is_the_only_one():
    """A new setting joins this table. It has no effect if `Stages.wanted_by` overlooks it."""
    values = {"temperature": 0.5, "top_k": 1, "top_p": 0.5, "min_p": 0.9, "logit_bias": {0: 1}}
    values |= dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), 2.0)
    shared = vars(Settings()).keys() & Sampling.__dataclass_fields__.keys()
    assert values.keys() == shared - {"timestamps"}  # Its rules have test_timestamps.py.
    usual = probs(np.log(P), output=[1], temperature=1.0)
    for name, value in values.items():
        changed = probs(np.log(P), output=[1], **{"temperature": 1.0, name: value})
        assert not np.allclose(changed, usual), name


@pytest.mark.parametrize("setting", [{"min_p": 0.5}, {"top_k": 2}, {"top_p": 0.7}])
def test_each_filter_on_the_small_pair(setting):
    np.testing.assert_allclose(probs(np.log(P), temperature=1, **setting), [0.625, 0.375, 0], 1e-6)


def test_greedy_takes_the_lowest_index_and_filters_keep_ties():
    assert probs([1, 3, 3, 0]).tolist() == [0, 1, 0, 0]
    for setting in ({"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1}):
        assert probs([1, 3, 3, 0], temperature=1, **setting).tolist() == [0, 0.5, 0.5, 0]


@pytest.mark.parametrize("temperature", [1e-45, 1e-30])
def test_a_tiny_temperature_is_greedy(temperature):
    assert probs([1e30, 3, -1e30, 0], temperature=temperature).tolist() == [1, 0, 0, 0]


@given(
    seed=st.integers(0, 999),
    prompt=st.lists(st.integers(0, 19), min_size=1, max_size=3),
    output=st.lists(st.integers(0, 4), max_size=5),
    settings=st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0, 0.3, 1, 2.5]),
            "top_k": st.sampled_from([0, 1, 5, 20, 99]),
            "top_p": st.sampled_from([1, 0.95, 0.6, 0.01]),
            "min_p": st.sampled_from([0, 0.05, 0.5]),
            "repetition_penalty": st.sampled_from([1, 0.5, 1.7]),
            "presence_penalty": st.sampled_from([0, -0.5, 1]),
            "frequency_penalty": st.sampled_from([0, 0.7]),
        }
    ),
)
def test_all_settings_together_match_the_plain_rules(seed, prompt, output, settings):
    logits = 2 * np.random.default_rng(seed).standard_normal(20, np.float32)
    expected = reference_probs(logits, prompt, output, **settings)
    np.testing.assert_allclose(probs(logits, prompt, output, **settings), expected, 1e-4)


def test_unusable_logits_are_flagged_and_stay_finite():
    logits = np.array([[[1, np.nan, 3], [-np.inf] * 3, [0, np.inf, 0], [0, -np.inf, 0]]] * 2)
    result, usable = jit_distribution(logits, Sampling.of(2, temperature=[0, 1]), history(batch=2))
    assert usable.tolist() == [[False, False, False, True]] * 2
    np.testing.assert_allclose(result.sum(-1), 1)


def test_in_a_tree_a_node_is_penalised_for_its_ancestors_only():
    tree = Tree.from_parents(jnp.array([[0, 0, 1]]))
    draft = Draft(jnp.array([[1, 2, 1]]), jnp.zeros((1, 3, 3)), jnp.array([3]), tree)
    settings = Sampling.of(1, frequency_penalty=1)
    result = jax.jit(sampling.penalise)(jnp.zeros((1, 4, 3)), settings, history(), draft)
    assert (-result[0]).tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 2, 0]]


def test_only_a_batch_with_a_filtered_row_searches_the_vocabulary(monkeypatch):
    searches, edge = [], sampling._edge

    def counted(*args):
        jax.debug.callback(lambda: searches.append(1))
        return edge(*args)

    monkeypatch.setattr(sampling, "_edge", counted)
    run = jax.jit(lambda settings: distribution(jnp.zeros((2, 1, 5)), settings, history(batch=2)))
    for top_k, expected in [([0, 0], 0), ([3, 0], 0), ([0, 3], 1)]:  # Row 0 is greedy.
        settings = Sampling.of(2, temperature=[0, 1], top_k=top_k, min_p=0.1)
        jax.block_until_ready(run(settings))
        jax.effects_barrier()
        assert len(searches) == expected
    assert "sort" not in run.lower(settings).as_text().replace("indices_are_sorted", "")


@pytest.mark.parametrize("rows", [3, 40], ids=["few", "many"])
def test_a_program_for_given_stages_filters_as_one_that_branches(rows):
    draw = np.random.default_rng(rows)
    logits = np.round(3 * draw.standard_normal((rows, 1, 300), np.float32), 1)  # With ties.
    logits[0, 0, 5] = np.nan
    sampling = Sampling.of(
        rows,
        temperature=draw.choice([0, 0.7, 1.5], rows),
        top_k=draw.choice([0, 1, 20, 999], rows),
        top_p=draw.choice([1e-6, 0.5, 0.9, 1], rows),
    )
    every = sampling.replace(stages=Stages(True, True, True))
    ours, theirs = (jax.jit(standardise)(logits, one) for one in (every, sampling))
    np.testing.assert_array_equal(ours[0] > 0, theirs[0] > 0)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-6)
    assert Sampling.of(2, top_k=5, presence_penalty=[0, 1]).specialised().stages == Stages(
        penalties=True
    )
