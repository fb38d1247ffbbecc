"""`bench`: plain and speculative decoding side by side, with the theory's prediction."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from specjax import machine
from specjax.core import theory
from specjax.engine import Completion, Engine, Request, Settings
from specjax.engine.request import Prompt, check_whole
from specjax.errors import InputError
from specjax.kernels import describe_kernel
from specjax.measure import timing
from specjax.measure.costs import PassCosts, PassTimer
from specjax.measure.replay import joined, replay
from specjax.measure.samples import requests_or_samples

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Side(timing.Latency):
    compile_s: float


@dataclasses.dataclass(frozen=True)
class BenchReport:
    plain: Side
    speculative: Side
    speedup: float  # Decoding only.
    speedup_interval: tuple[float, float] | None  # 95%, over batches.
    total_speedup: float  # With prefill.
    tokens_per_round: float
    alpha: float  # Mean Σ min(p, q) along the target's own text.
    c: float
    verify_cost: float
    predicted_speedup: float  # tokens_per_round / (k c + verify_cost)
    theorem_speedup: float  # Theorem 3.8, from alpha, k and c.
    identical: float  # The share of prompts; sampled outputs agree only in distribution.
    k: int
    batch_size: int
    prompts: int
    peak_memory_bytes: int
    kernel: str
    hardware: str


def bench(
    engine: Engine,
    prompts: Sequence[Prompt | Request] | None = None,
    *,
    repeats: int = 1,
    **settings: Any,
) -> BenchReport:
    """Times the engine against itself without its drafter, at its own batch size."""
    check_whole("repeats", repeats, 1, 1000)
    rows = engine.encode(requests_or_samples(engine, prompts, Settings().replace(**settings)))
    rows = [row for row in rows if row.settings.max_new_tokens]
    batches = engine.batches(rows)
    engines = {"plain": engine.replace(drafter=None), "speculative": engine}

    logger.info("Compiling")
    compile_s = {name: timing.time_warm_up(side, rows) for name, side in engines.items()}
    timer = None if engine.drafter is None else PassTimer(engine, batches[0])
    logger.info("Timing %d prompts, plain and speculative in turns", len(rows))
    timings = timing.time_in_turns(
        engines, batches * repeats, timer.sample if timer else lambda: None
    )
    peak_memory = machine.peak_memory()
    plain_outputs, outputs = (_completions(timings[name])[: len(rows)] for name in engines)
    if any(c.finish_reason == "error" for c in (*plain_outputs, *outputs)):
        raise InputError("the target's logits are not finite, so there is nothing to time")
    plain, speculative = (
        Side(**vars(timing.summarise(timings[name])), compile_s=compile_s[name]) for name in engines
    )

    k, alpha, costs = 0, 0.0, PassCosts(plain.ms_per_round, 0.0, 1.0)
    if engine.drafter is not None and timer is not None:
        logger.info("Scoring the draft on the target's text")
        k, costs = engine.drafter.size, timer.costs()
        alpha = min(1.0, float(joined(replay(engine, rows, plain_outputs)).overlap.mean()))
    tokens_per_round = sum(len(c.tokens) for c in outputs) / sum(c.rounds for c in outputs)
    same = [a.tokens == b.tokens for a, b in zip(plain_outputs, outputs, strict=True)]
    return BenchReport(
        plain=plain,
        speculative=speculative,
        speedup=plain.ms_per_token / speculative.ms_per_token,
        speedup_interval=timing.speedup_interval(timings["plain"], timings["speculative"]),
        total_speedup=plain.total_ms_per_token / speculative.total_ms_per_token,
        tokens_per_round=tokens_per_round,
        alpha=alpha,
        c=costs.c,
        verify_cost=costs.verify_cost,
        predicted_speedup=tokens_per_round
        / float(theory.round_cost(k, costs.c, costs.verify_cost)),
        theorem_speedup=float(theory.speedup(alpha, k, costs.c)),
        identical=sum(same) / len(same),
        k=k,
        batch_size=len(batches[0]),
        prompts=len(rows),
        peak_memory_bytes=peak_memory,
        kernel=describe_kernel(engine.target),
        hardware=machine.describe_hardware(),
    )


def _completions(timings: Sequence[timing.Timing]) -> list[Completion]:
    return [completion for batch in timings for completion in batch.completions]
