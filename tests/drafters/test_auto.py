import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Engine
from specjax.core import verify_block
from specjax.drafters import AutoDrafter
from specjax.engine.cost_profiler import CostProfiler, typical_costs
from specjax.system import machine
from tests import toys

TARGET = toys.constant([9, 0, 0])
RIGHT, WRONG, UNSURE = TARGET, toys.constant([0, 9, 0]), toys.constant([0.01, 0, 0])


def engine(draft, one_row=0.1, all_rows=None, target=TARGET, **changes):
    """The two are what a drafted token costs, in plain steps."""
    costs = 1 + np.outer([one_row, all_rows or one_row], np.arange(7))
    return Engine(target, AutoDrafter.of(toys.drafting(draft, 6), jnp.float32(costs)), **changes)


def sizes(completion):
    return [one.drafted for one in completion.by_round]


@pytest.mark.long
def test_a_good_draft_is_used_in_full():
    assert sizes(engine(RIGHT).generate([1], max_new_tokens=70))[-4:-1] == [6, 6, 6]


def test_a_chain_ends_where_the_draft_is_unsure():
    assert max(sizes(engine(UNSURE).generate([1], max_new_tokens=70))) <= 2


def test_a_useless_draft_is_dropped_and_then_tried_only_now_and_then():
    useless = engine(WRONG)
    first, _, later = (useless.generate([1], max_new_tokens=128) for _ in range(3))
    assert first.drafted > later.drafted > 0
    assert 0.1 * later.drafted / later.rounds < 0.02


@pytest.mark.long
def test_a_full_batch_drafts_nothing_until_its_rows_have_ended():
    requests = [specjax.Request([1, n % 3], specjax.Settings(max_new_tokens=n)) for n in (9, 40)]
    short, long = engine(RIGHT, all_rows=1.0).generate(requests)
    assert short.drafted == 0
    assert not any(sizes(long)[:9])
    assert all(sizes(long)[-4:-1])


@pytest.mark.long
def test_each_row_of_a_batch_gets_the_length_that_it_earns():
    # A toy's logits follow the text's length. The draft is sure, and wrong from the 50th token on.
    wrong_later = RIGHT.replace(table=RIGHT.table.at[50:].set(WRONG.table[0]))
    settings = specjax.Settings(max_new_tokens=45)
    requests = [specjax.Request([1] * length, settings) for length in (1, 51)]
    right, wrong = engine(wrong_later, 0.2).generate(requests)
    assert right.tokens == wrong.tokens == [0] * 45
    beside = right.rounds - 1  # Its last round is cut short.
    assert sizes(wrong)[0] == sizes(right)[0]
    assert sizes(wrong)[beside - 1] < sizes(right)[beside - 1] - 1


@pytest.mark.parametrize("family", ["llama", pytest.param("t5", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.long
def test_a_useless_draft_stops_reading_prompts_until_its_failures_fade(family, batch_size):
    model, draft = toys.tiny(family), specjax.load_model(f"random:{family}-tiny:1", "float32")
    drafter = AutoDrafter.of(toys.drafting(draft, 3), jnp.float32([[1, 1.1, 1.2, 1.3]] * 2))
    auto = Engine(model, drafter, batch_size=batch_size)

    def has_read(engine):
        state = engine.begin(engine.encode([[5, 6, 7], [8, 9]][:batch_size])).state.drafter_state
        return any(np.any(leaf) for leaf in jax.tree.leaves(state.inner.cache))

    assert has_read(auto)
    prompts = [list(range(at, at + 20)) for at in (5, 5, 30, 40, 5)]
    done = auto.generate(prompts, max_new_tokens=30)
    assert [one.tokens for one in done] == [
        one.tokens for one in Engine(model).generate(prompts, max_new_tokens=30)
    ]
    assert done[0].drafted > done[-1].drafted == 0
    assert not has_read(auto)
    later = [auto.generate(prompts[0], max_new_tokens=120) for _ in range(5)]
    assert any(one.drafted for one in later)


@pytest.mark.long
def test_a_prefix_that_the_draft_skipped_is_read_when_it_is_wanted_again(monkeypatch):
    model = toys.tiny("llama")
    drafter = AutoDrafter.of(toys.drafting(model, 3), jnp.float32([[1, 1.1, 1.2, 1.3]] * 2))
    auto, prompt = Engine(model, drafter), list(range(5, 45))
    with monkeypatch.context() as patch:
        patch.setattr(auto.runner, "wants_draft", lambda *_: False)
        skipped = auto.generate(prompt, max_new_tokens=10)
    done = auto.generate([*prompt, *skipped.tokens, 7], max_new_tokens=20)
    assert auto.prefix_cache.reused_tokens > 40
    assert done.accepted == done.drafted > 5 > skipped.drafted == 0


def test_a_seed_gives_plain_decodings_tokens_whatever_the_costs():
    target, draft = toys.random_toy(0), toys.perturbed(toys.random_toy(0).table, 0.3)
    settings = {"temperature": 1.0, "seed": 5, "max_new_tokens": 60}
    plain = Engine(target).generate([1], **settings)
    runs = [
        engine(target.replace(table=draft), cost, target=target).generate([1], **settings)
        for cost in (0.01, 0.3, 2.0)
    ]
    assert all(run.tokens == plain.tokens for run in runs)
    assert runs[0].rounds < runs[1].rounds < runs[2].rounds == 60


@pytest.mark.long
def test_under_a_verifier_that_is_not_coupled_the_size_is_fixed():
    done = engine(WRONG, 2.0, verifier=verify_block).generate([1], max_new_tokens=20)
    assert set(sizes(done)) == {3}
    assert not isinstance(
        specjax.load("random:llama-tiny", "lookup", verifier="token").drafter, AutoDrafter
    )


@pytest.mark.parametrize("family", ["llama", pytest.param("t5", marks=pytest.mark.thorough)])
@pytest.mark.long
def test_when_streaming_the_first_token_comes_before_the_draft_reads(family, monkeypatch):
    model = toys.tiny(family)
    drafter = AutoDrafter.of(toys.drafting(model, 3), jnp.float32([[1, 1.1, 1.2, 1.3]] * 2))
    auto, joined = Engine(model, drafter), []
    join = auto.runner.with_draft_cache
    monkeypatch.setattr(
        auto.runner, "with_draft_cache", lambda *given: joined.append(1) or join(*given)
    )
    request = specjax.Request(list(range(5, 25)), specjax.Settings(max_new_tokens=20))
    updates = iter(auto.job(auto.encode([request]), stream=True))
    next(updates)
    assert not joined
    done = list(updates)[-1].completion
    assert done.tokens == Engine(model).generate(request).tokens
    assert sizes(done)[0] == 0
    assert done.accepted == done.drafted > 5  # So the draft has read the prompt and that token.
    warmed = auto.replace()
    list(warmed.stream(request.replace(max_new_tokens=1)))
    assert warmed.prefix_cache.size


def test_costs_are_measured_once_and_again_if_their_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cache_dir", lambda: tmp_path)
    measure, measured = CostProfiler._measure, []
    monkeypatch.setattr(
        CostProfiler, "_measure", lambda *given: measured.append(1) or measure(*given)
    )

    def use():
        Engine(TARGET, AutoDrafter.of(toys.drafting(RIGHT, 6))).generate([1])
        return len(measured)

    assert [use(), use()] == [1, 1]
    [file] = tmp_path.glob("profiles/*.json")
    saved = json.loads(file.read_text())
    assert saved["format_version"] == 1
    assert (np.diff(saved["seconds"], prepend=0) >= 0).all()
    file.write_text('{"format_version": 1, "seconds": [[0]]}')
    assert use() == 2


@pytest.mark.parametrize("spell", [0.6, 2.0], ids=["fast", "slow"])
@pytest.mark.parametrize("start", range(0, 20, 3))
def test_a_spell_of_another_speed_does_not_bend_the_costs(spell, start):
    true = np.array([20.0, 23.0, 25.0, 27.0, 30.0])
    samples = np.tile(true, 5)
    samples[start : start + 4] *= spell
    costs = typical_costs(samples.reshape(5, 5))
    assert costs / costs[0] == pytest.approx(true / true[0])


def test_no_draft_is_free_and_a_longer_one_is_never_cheaper():
    costs = typical_costs(np.array([[20.0, 19.0, 26.0, 24.0]]))
    assert costs == pytest.approx([20, 20.8, 25, 25])
