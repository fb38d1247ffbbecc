import functools

import pytest

import specjax
from specjax import InputError

estimated = functools.partial(specjax.plan, compile=False)


def test_a_gpu_plan_is_estimated_by_the_stated_model():
    plan = estimated("random:llama-8b", "random:llama-1b", topology="h100", k=4, alpha=0.8)
    estimates = plan.estimates
    assert (plan.compiled, plan.fits, plan.collectives_per_round) == (False, True, 0)
    assert plan.bytes_per_device == pytest.approx(16.06e9 + 2.47e9 + 0.1e9, rel=0.01)
    # 7.5 billion weights are read, and 576 tokens' keys and values of 128 KiB each.
    reading, launching = (15.01e9 + 576 * 2**17) / 3350e6, (32 * 16 + 20) * 0.002
    assert estimates.step_ms == pytest.approx(reading + launching, rel=1e-3)
    assert estimates.verify_cost == 1
    assert estimates.speedup == pytest.approx(3.3616 / (4 * estimates.c + 1))
    assert estimates.best_k == specjax.theory.best_k(0.8, estimates.c)


def test_without_the_compiler_it_is_an_estimate_that_says_what_to_install(monkeypatch, caplog):
    monkeypatch.setattr("specjax.planning.cuda.has_compiler", lambda: False)
    with caplog.at_level("INFO", "specjax"):
        plan = specjax.plan("random:t5-xxl", "random:t5-small", topology="h100")
    assert (plan.compiled, plan.k, plan.kernels_per_verify) == (False, 4, None)
    assert "pip install" in caplog.text
    assert (
        plan.estimates.c > 0.05
    )  # Launches bound so small a draft; its reading alone gives 0.007.


def test_speculation_stops_paying_at_the_batch_size_given():
    def estimate(batch_size):
        pair = ("random:llama-8b", "random:llama-1b")
        return estimated(
            *pair, topology="h100", k=3, prompt_tokens=16, batch_size=batch_size
        ).estimates

    losing = estimate(1).break_even_batch_size
    assert estimate(losing).speedup <= 1 < estimate(losing - 1).speedup


def test_a_pair_that_does_not_fit_still_gets_its_figures_and_the_papers():
    plan = estimated("random:chinchilla-70b", "random:chinchilla-4b", topology="v4:2x2x1", k=4)
    assert (plan.fits, plan.compiled, plan.draft_sharding) == (False, False, "split")
    assert plan.collectives == {"all-reduce": 161 + 4 * 17, "all-gather": 5}
    assert (plan.published["step_ms"], plan.published["draft_step_ms"]) == (14.1, 1.8)


@pytest.mark.parametrize(
    ("draft", "topology", "warning"),
    [
        ("llama-1b", "h100:16", "a network is slower"),
        ("llama-1b", "h100:3", "32 heads only 1 ways"),
        ("t5-small", "h100", "tokenizers differ"),
    ],
)
def test_what_lies_outside_the_model_is_named(caplog, draft, topology, warning):
    estimated("random:llama-8b", f"random:{draft}", topology=topology)
    (message,) = caplog.messages
    assert warning in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topology": "v9:2x2"}, "unknown topology"),
        ({"topology": "h100", "draft": "lookup"}, "chains from a draft model"),
        ({"topology": "v4:8"}, "such as v4:2x2x2"),
        ({"topology": "h100:8", "mesh": "model=3"}, "does not fit 8 devices"),
        ({"topology": "h100", "kernel": "fast"}, "kernel must be"),
        ({"topology": "h100", "kernel": "native"}, "on a CPU"),
        ({"topology": "a100-80gb", "kernel": "pallas"}, "Hopper"),
        ({"topology": "v4", "kernel": "cudnn"}, "NVIDIA card"),
        ({"topology": "h100", "alpha": 1.5}, "alpha must be"),
        ({"topology": "h100", "prompt_tokens": 10**6}, "prompt_tokens"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(InputError, match=message):
        estimated("random:llama-8b", **options)
