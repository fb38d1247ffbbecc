"""Real architectures, with tiny random weights, in the loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.core import Tokens, loop
from tests import toys
from tests.toys import drafting, outputs, perturbed, teacher_forced, tiny, variant

K, LIMIT = 3, 40
PROMPTS = [[5], [9, 8, 7, 6, 5], [3, 1, 4, 1, 5, 9, 2, 6, 5], [200, 0, 17]]


@functools.cache
def model_of(name):
    return variant("llama", window=4) if name == "windowed" else tiny(name)


def decode(target, drafter, prompts=PROMPTS, limit=LIMIT, **settings):
    return toys.decode(target, drafter, prompts, limit, buffer=LIMIT, width=12, **settings)


@pytest.mark.parametrize("name", ["t5", "llama", "gpt2", "windowed"])
def test_speculation_in_each_family(name):
    target = model_of(name)
    drafter = drafting(perturbed(target), K)

    # Greedy output is the target's argmax, whatever was accepted on the way.
    state = decode(target, drafter)
    logits = teacher_forced(target, Tokens.of(PROMPTS, 12), state.output)
    assert outputs(state) == np.argmax(logits, -1).tolist()
    logprobs = np.take_along_axis(jax.nn.log_softmax(logits), state.log.token[..., None], -1)
    np.testing.assert_allclose(state.log.logprob, logprobs[..., 0], atol=1e-4)
    assert {r.accepted for r in toys.rounds(state) if r.drafted == K} == set(range(K + 1))

    # Rows do not affect one another, in any order.
    assert outputs(decode(target, drafter, PROMPTS[::-1])) == outputs(state)[::-1]
    assert outputs(decode(target, drafter, [[], PROMPTS[2], [], []]))[1] == outputs(state)[2]

    # Each output token in turn as the end token.
    first = outputs(state)[0]
    for token in first[:8]:
        assert outputs(decode(target, drafter, end=[token]))[0] == first[: first.index(token) + 1]

    # The target as its own draft is always accepted, so the draft's cache is right.
    for settings in ({}, {"temperature": 1.0, "top_k": 50, "repetition_penalty": 1.3}):
        rounds = toys.rounds(decode(target, drafting(target, K), **settings))
        assert {(r.drafted, r.accepted) for r in rounds} == {(K, K)}


def test_after_every_accepted_count_the_draft_continues_as_if_it_had_no_cache():
    target, draft = tiny("llama"), perturbed(tiny("llama"), 0.3)
    drafter, prompts = drafting(draft, K), [list(range(3, 13))] * 32
    arguments = toys.inputs(prompts, 16, temperature=1.0)
    state = toys.jit_step(target, drafter, toys.jit_start(target, drafter, *arguments, 16))
    accepted = np.asarray(state.output.length) - 1
    assert set(accepted) == set(range(K + 1))
    assert (state.cache.length == 10 + accepted).all()
    assert (state.drafter_state.cache.length == 10 + np.minimum(accepted, K - 1)).all()

    proposed, _ = jax.jit(loop.propose)(target, drafter, state)
    fresh = teacher_forced(draft, state.history.tokens, Tokens.of([[0]] * 32))
    np.testing.assert_allclose(proposed.probs[:, 0], jax.nn.softmax(fresh[:, 0]), atol=1e-5)


def test_a_short_draft_context_and_a_full_target_context():
    target, draft = variant("gpt2", context_length=32), variant("gpt2", context_length=16)
    prompts = [list(range(12)), list(range(3))]
    state = decode(target, drafting(draft, 4), prompts, limit=[20, LIMIT])
    assert state.output.length.tolist() == [20, 29]  # Both end at the target's last position.
    assert outputs(state) == outputs(decode(target, None, prompts, limit=[20, LIMIT]))
    assert toys.per_row(state, state.log.drafted)[0][0] == 4
    assert set(toys.per_row(state, state.log.drafted)[0][6:]) == {0}


def test_each_t5_encodes_for_itself_and_source_padding_changes_nothing():
    target, prompts = tiny("t5"), [[4, 5, 6], list(range(9, 18))]
    narrow = variant("t5", width=32, heads=2, layers=1, encoder_layers=1)
    state = decode(target, drafting(narrow, K), prompts, limit=12)
    source = Tokens.of(prompts, 30)
    source = source.replace(ids=jnp.where(source.mask, source.ids, 77))
    logits = teacher_forced(target, source, state.output)
    assert outputs(state) == np.argmax(logits, -1)[:, :12].tolist()


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.usefixtures("library")
def test_in_bfloat16_every_token_is_within_rounding_of_the_top(family):
    target = tiny(family, "bfloat16", "native")
    state = decode(target, drafting(perturbed(target), K))
    logits = teacher_forced(tiny(family, "bfloat16", "xla"), Tokens.of(PROMPTS, 12), state.output)
    assert logits.dtype == jnp.float32
    chosen = np.take_along_axis(np.asarray(logits), np.asarray(state.log.token)[..., None], -1)
    assert (logits.max(-1) - chosen[..., 0]).max() < 0.06
