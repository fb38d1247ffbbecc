"""Samples against the enumerated distribution of whole sequences."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest

from specjax import core
from tests import toys
from tests.toys import P, Q, constant, decode, drafting, fit, outputs, random_toy

SAMPLES, LENGTH, PROMPT = 20_000, 4, [1, 2]
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "end": [0]},
    {"temperature": 1.5, "top_k": 2},
    {"temperature": 1.0, "top_p": 0.8},
    {"temperature": 1.0, "min_p": 0.3},
    {"temperature": 1.0, "repetition_penalty": 1.8},
    {"temperature": 1.0, "presence_penalty": 0.8, "frequency_penalty": 0.6},
]


def enumerate_sequences(target, output=(), end=(), **settings):
    if len(output) == LENGTH or (output and output[-1] in end):
        return {output: 1.0}
    p = toys.reference_probs(target.logits_after([*PROMPT, *output]), PROMPT, output, **settings)
    return {
        sequence: p[token] * rest
        for token in range(target.vocab_size)
        for sequence, rest in enumerate_sequences(target, (*output, token), end, **settings).items()
    }


def sample(target, drafter, **settings):
    return decode(target, drafter, [PROMPT] * SAMPLES, LENGTH, buffer=LENGTH, **settings)


def p_value(target, drafter, verifier=core.verify_tokens, **settings):
    expected = enumerate_sequences(target, **settings)
    seen = collections.Counter(
        map(tuple, outputs(sample(target, drafter, verifier=verifier, **settings)))
    )
    assert seen.keys() <= expected.keys()
    return fit([seen[sequence] for sequence in expected], list(expected.values()))


def first_tokens(state, rows=slice(None)):
    return np.bincount(np.asarray(state.log.token)[rows, 0], minlength=3)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("k", [0, 1, 3])
def test_samples_follow_the_target(k, settings):
    assert p_value(random_toy(0), drafting(random_toy(1), k) if k else None, **settings) > 1e-3


def test_the_same_test_fails_for_a_verifier_that_redraws_from_p():
    drafter = drafting(random_toy(1), 3)
    assert p_value(random_toy(0), drafter, toys.redraw_from_p, temperature=1.0) < 1e-30


def test_a_point_mass_draft_is_exact():
    drafter = toys.FixedDrafter(jnp.full((SAMPLES, 2), 2), jnp.full(SAMPLES, 2), 3)
    assert p_value(random_toy(0), drafter, temperature=1.0) > 1e-3


@pytest.mark.parametrize("draft_vocabulary", [2, 5])
def test_a_draft_with_another_padding_is_exact(draft_vocabulary):
    target = random_toy(0)
    drafter = drafting(random_toy(1, draft_vocabulary), 3, target)
    assert p_value(target, drafter, temperature=1.0) > 1e-3


def test_the_small_pair_accepts_seven_in_ten_and_follows_p():
    state = sample(constant(np.log(P)), drafting(constant(np.log(Q)), 3), temperature=1.0)
    assert fit(first_tokens(state), P) > 1e-3
    assert np.mean(state.log.origin[:, 0] == core.Origin.ACCEPTED) == pytest.approx(0.7, abs=0.01)


def test_logprobs_are_the_targets_whatever_the_origin_and_the_settings():
    drafter = drafting(constant(np.log(Q)), 3)
    log = sample(constant(np.log(P)), drafter, temperature=2.0, presence_penalty=0.3).log
    token, origin, logprob = map(np.asarray, (log.token, log.origin, log.logprob))
    assert logprob[(token == 2) & (origin == core.Origin.ACCEPTED)][0] == pytest.approx(
        -1.609, 1e-3
    )
    assert logprob[(token == 0) & (origin == core.Origin.CORRECTED)][0] == pytest.approx(
        -0.693, 1e-3
    )
    np.testing.assert_allclose(logprob, np.log(P)[token], atol=1e-6)


def test_drafting_and_correcting_use_separate_keys():
    p, q = [0.1, 0.5, 0.4], [0.5, 0.4, 0.1]  # One key for both would give [0.1, 0.448, 0.452].
    state = sample(constant(np.log(p)), drafting(constant(np.log(q)), 3), temperature=1.0)
    assert fit(first_tokens(state), p) > 1e-3


@pytest.mark.parametrize("setting", [{"min_p": 0.5}, {"top_k": 2}, {"top_p": 0.7}], ids=str)
def test_filters_reach_every_position(setting):
    state = sample(
        constant(np.log(P)), drafting(constant(np.log(Q)), 3), temperature=1.0, **setting
    )
    assert fit(np.bincount(np.ravel(state.log.token), minlength=3), [0.625, 0.375, 0]) > 1e-3


def test_greedy_and_sampled_rows_share_a_batch():
    p, temperature = [0.3, 0.5, 0.2], np.arange(SAMPLES) % 2
    state = sample(
        constant(np.log(p)),
        drafting(constant(np.log([0.25, 0.4, 0.35])), 3),
        temperature=temperature,
    )
    assert fit(first_tokens(state, temperature == 1), p) > 1e-3
    assert (state.log.token[::2] == 1).all()

    always_zero = toys.FixedDrafter(jnp.zeros((SAMPLES, 2), int), jnp.full(SAMPLES, 2), 3)
    state = sample(constant(np.log(p)), always_zero, temperature=temperature)
    assert (state.log.token[::2] == 1).all()
    assert (state.log.origin[::2] == core.Origin.CORRECTED).all()


def test_acceptance_statistics_at_four_fifths():
    drafter = drafting(constant(np.log([0.7, 0.3])), 4)
    arguments = toys.inputs([[0]] * SAMPLES, 16, temperature=1.0)
    target = constant(np.log([0.5, 0.5]))
    rounds = toys.rounds(
        toys.jit_step(target, drafter, toys.jit_start(target, drafter, *arguments, 16))
    )
    accepted, drafted, rejected = (
        sum(getattr(r, name) for r in rounds) for name in ("accepted", "drafted", "rejected")
    )
    assert accepted / len(rounds) + 1 == pytest.approx(3.36, abs=0.04)
    assert accepted / drafted == pytest.approx(0.59, abs=0.01)
    assert accepted / (accepted + rejected) == pytest.approx(0.8, abs=0.01)
