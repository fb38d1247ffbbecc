import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import core
from specjax.core import Finish, Origin, rows
from specjax.engine.completion import Round
from tests import toys
from tests.toys import FixedDrafter, constant, decode, drafting, outputs, random_toy, scripted

EOS = 1


def always_right(script, limit=16, prompt=(0,), **settings):
    """Every round is a fully accepted block of four."""
    target = scripted(script)
    return decode(target, drafting(target, 3), [prompt], limit, width=2, **settings)


@pytest.mark.parametrize("end", [[EOS], [5, EOS], [9, EOS]])
def test_an_end_token_inside_an_accepted_block(end):
    state = always_right([7, EOS, 9, 4], end=end)
    assert outputs(state) == [[7, EOS]]
    assert state.finish[0] == Finish.EOS
    assert toys.rounds(state) == [Round(drafted=2, accepted=2, rejected=False)]
    assert not state.log.logprob[0, 2:].any()


def test_an_end_token_in_the_prompt_or_in_a_rejected_draft_ends_nothing():
    assert outputs(always_right([7, 8, 9], 3, prompt=[EOS], end=[EOS])) == [[7, 8, 9]]
    state = decode(
        scripted([7, 8, 9]), drafting(scripted([7, EOS]), 3), [[0]], 3, end=[EOS], width=2
    )
    assert outputs(state) == [[7, 8, 9]]


@pytest.mark.parametrize(
    ("block", "emitted", "finish"),
    [
        ([2, 3, 4, 5], [2, 3], Finish.LENGTH),
        ([2, EOS, 4, 5], [2, EOS], Finish.EOS),
        ([2, 3, EOS, 5], [2, 3], Finish.LENGTH),
    ],
)
def test_a_limit_inside_a_block(block, emitted, finish):
    drafter = drafting(scripted([6, 7, 0, *block]), 3)  # The first round emits three tokens.
    state = decode(scripted([6, 7, 8, *block]), drafter, [[0]], 5, end=[EOS], width=2)
    assert outputs(state) == [[6, 7, 8, *emitted]]
    assert state.finish[0] == finish


def test_limits_are_per_row_and_the_buffer_can_be_filled_exactly():
    script = [2 + i % 7 for i in range(20)]
    limits = [0, 1, 3, 4, 16, 99]
    target = scripted(script)
    state = decode(target, drafting(target, 3), [[0]] * len(limits), limits)
    assert outputs(state) == [script[: min(limit, 16)] for limit in limits]
    assert (state.finish == Finish.LENGTH).all()


def test_a_write_past_the_end_is_dropped():
    written = rows.write(
        jnp.arange(8)[None], jnp.array([6]), jnp.array([[60, 70, 80, 90]]), jnp.array([4])
    )
    assert written.tolist() == [[0, 1, 2, 3, 4, 5, 60, 70]]


def test_an_empty_draft_gives_one_token_a_round_even_if_its_placeholders_are_right():
    for placeholder in (0, -1):
        drafter = FixedDrafter(jnp.full((1, 3), placeholder), jnp.array([0]))
        state = decode(scripted([0, 0, 9, 9]), drafter, [[0]], 4)
        assert outputs(state) == [[0, 0, 9, 9]]
        assert toys.rounds(state) == [Round(0, 0, False)] * 4


def test_a_tie_at_the_top_goes_to_the_lowest_index():
    state = decode(
        constant([1, 3, 3, 0]), FixedDrafter(jnp.array([[2]]), jnp.array([1]), 4), [[0]], 1
    )
    assert outputs(state) == [[1]]
    assert (state.log.origin[0, 0], state.log.rejected[0, 0]) == (Origin.CORRECTED, 2)


def test_penalties_count_the_drafted_tokens_before_each_position():
    a, b = 0, 1
    drafter = FixedDrafter(jnp.full((1, 4), a), jnp.array([4]), 2)
    state = decode(constant([2.5, 1.0]), drafter, [[b]], 5, frequency_penalty=1.0)
    assert outputs(state) == [[a, a, b, a, b]]
    assert toys.rounds(state)[0] == Round(4, 2, True)


def test_ragged_rows_advance_by_their_own_counts():
    target = scripted([3])
    drafter = FixedDrafter(jnp.array([[3, 3, 3], [0, 3, 3], [3, 0, 3]]), jnp.full(3, 3))
    state = toys.jit_start(target, drafter, *toys.inputs([[2], [2] * 5, [2] * 9], 16), 16)
    state = toys.jit_step(target, drafter, state)
    assert state.output.length.tolist() == [4, 1, 2]
    assert state.cache.length.tolist() == [4, 5, 10]


def test_finished_rows_and_filler_are_frozen():
    target = scripted([EOS, 2])
    drafter = drafting(target, 3)
    state = decode(target, drafter, [[0], [0, 0], []], 50, end=[EOS], buffer=64)
    assert outputs(state) == [[EOS], [2] * 50, []]
    assert state.cache.length.tolist() == [1, 51, 0]
    assert state.drafter_state.cached.tolist() == [1, 51, 0]
    assert np.isfinite(state.log.logprob).all()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nan_in_the_draft_empties_it_and_nan_in_the_target_fails_its_row(temperature):
    clean = scripted([2, 3, 4, 5, 6, 7, 8, 9, 2, 3])
    clean = clean.replace(table=20 * clean.table)
    spoilt = clean.replace(table=clean.table.at[3, 0].set(np.nan))  # Row 1 is already past it.
    prompts, right = [[0], [0] * 5], [[2, 3, 4, 5], [6, 7, 8, 9]]

    state = decode(clean, drafting(spoilt, 3), prompts, 4, temperature=temperature)
    assert outputs(state) == right
    assert toys.per_row(state, state.log.drafted)[0] == [2, 2, 2, 3]

    state = decode(spoilt, drafting(clean, 3), prompts, 4, temperature=temperature)
    assert outputs(state) == [[2, 3], right[1]]
    assert state.finish.tolist() == [Finish.ERROR, Finish.LENGTH]


def test_a_seed_repeats_in_any_slot_and_other_seeds_differ():
    target, drafter = random_toy(0), drafting(random_toy(1), 3)
    (alone,) = outputs(decode(target, drafter, [[1, 2]], 16, seeds=[7], temperature=1.0))
    prompts = [[0], [1, 2], [2, 2, 2], [1, 2], [1], [0], [2], [0, 1]]
    seeds, temperature = [7, 8, 1, 7, 2, 3, 4, 5], [0, 1, 2, 1, 0, 1, 1, 1]
    batch = outputs(decode(target, drafter, prompts, 16, seeds=seeds, temperature=temperature))
    assert batch[3] == alone
    assert batch[1] != alone


def test_leaving_the_loop_and_entering_again_changes_nothing():
    target, drafter = random_toy(0), drafting(random_toy(1), 3)
    state = toys.jit_start(target, drafter, *toys.inputs([[1, 2]], 16, temperature=1.0), 16)
    run, calls = jax.jit(core.run), 0
    while state.running.any():
        state, calls = run(target, drafter, state, 1), calls + 1
    assert outputs(state) == outputs(decode(target, drafter, [[1, 2]], 16, temperature=1.0))
    assert calls == len(toys.rounds(state))


@given(
    seed=st.integers(0, 99),
    k=st.sampled_from([1, 5]),
    prompts=st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=6), min_size=3, max_size=3),
    limits=st.lists(st.integers(0, 16), min_size=3, max_size=3),
    end=st.lists(st.integers(0, 5), max_size=2),
    penalty=st.sampled_from([0.0, 0.4]),
)
def test_greedy_output_is_that_of_a_plain_python_loop(seed, k, prompts, limits, end, penalty):
    target = random_toy(seed, 6)
    draft = target.replace(table=target.table + 0.4 * random_toy(seed + 1, 6).table)
    state = decode(
        target, drafting(draft, k), prompts, limits, end=end, width=6, frequency_penalty=penalty
    )
    for prompt, limit, output in zip(prompts, limits, outputs(state), strict=True):
        expected = []
        while len(expected) < limit and not (expected and expected[-1] in end):
            logits = target.logits_after(prompt + expected)
            p = toys.reference_probs(
                logits, prompt, expected, temperature=0, frequency_penalty=penalty
            )
            expected.append(p.argmax())
        assert output == expected


def test_a_draft_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"FixedDrafter\.propose must give"):
        decode(scripted([1]), FixedDrafter(jnp.zeros((1, 3), int), jnp.array([3]), 4), [[0]], 4)


def test_a_draft_ends_before_an_id_outside_the_vocabulary():
    drafter = FixedDrafter(jnp.array([[9, 10, 9], [-1, 9, 9]]), jnp.array([3, 3]))
    state = decode(scripted([9]), drafter, [[0], [0]], 2)
    assert toys.rounds(state) == [Round(1, 1, False), Round(0, 0, False), Round(0, 0, False)]


def test_the_whole_decode_is_one_program_with_no_host_call():
    target = random_toy(0)
    text = toys.jit_decode.lower(
        target, drafting(target, 3), *toys.inputs([[1]], 8), 8, core.verify_tokens
    ).as_text()
    assert "stablehlo.while" in text
    assert "callback" not in text
