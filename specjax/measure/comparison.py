"""Times speculative engines against their plain baseline, and predicts the speed-up from costs."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

from specjax.core import theory
from specjax.core.traits import depth_of, drafter_traits, learns, without_auto
from specjax.engine import Completion, Engine
from specjax.engine.tokenizing import TokenizedRequest
from specjax.measure import timing
from specjax.measure.costs import PassCosts, PassTimer
from specjax.system.intervals import Interval
from specjax.system.progress import progress

PASS_SAMPLES = 16  # Each pass is timed at least this many times, in between the batches.


@dataclasses.dataclass(frozen=True)
class Side(timing.Latency):
    """The latencies of one of the two engines in a comparison, and its compile time in seconds."""

    compile_s: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A speculative engine's timings beside those of plain decoding.

    `c`, `verify_cost` and `predicted_speedup` are None if no prediction was requested.

    Attributes:
        plain: The latencies of plain decoding.
        speculative: The latencies of speculative decoding.
        speedup: The ratio of their times per token, without prefill.
        speedup_interval: Its 95% bootstrap interval over batches, if there are enough of them.
        total_speedup: The same ratio with prefill.
        tokens_per_round: The mean acceptance length, including the target's own token.
        c: The time of a draft step, in plain steps.
        verify_cost: The time of the verification pass, in plain steps.
        predicted_speedup: tokens_per_round / (k c + verify_cost), scaled by the ratio of the two
            runs' mean numbers of running rows. It assumes that a fixed K is always drafted in full.
        identical: The fraction of prompts with the same tokens in both runs. Sampled outputs need
            agree only in distribution.
        k: The maximum depth of a draft.
        auto: Whether each round chose its own draft size, up to the maximum.
        draft_size: The maximum number of tokens in a draft.
        drafted_per_round: The mean number of tokens in a draft.
        batch_size: The number of rows in the first batch.
        prompts: The number of prompts.
    """

    plain: Side
    speculative: Side
    speedup: float
    speedup_interval: Interval | None
    total_speedup: float
    tokens_per_round: float
    c: float | None
    verify_cost: float | None
    predicted_speedup: float | None
    identical: float
    k: int
    auto: bool
    draft_size: int
    drafted_per_round: float
    batch_size: int
    prompts: int


@dataclasses.dataclass(frozen=True)
class Run:
    """One engine's timing for each batch, and its compile time in seconds."""

    timings: list[timing.Timing]
    compile_s: float

    @property
    def completions(self) -> list[Completion]:
        return [completion for batch in self.timings for completion in batch.completions]

    @property
    def running(self) -> float:
        """The mean number of running rows in a round. A batch lasts until its slowest row ends."""
        rounds = [[completion.rounds for completion in batch.completions] for batch in self.timings]
        return sum(map(sum, rounds)) / sum(map(max, rounds))

    @property
    def side(self) -> Side:
        return Side(**vars(timing.summarise(self.timings)), compile_s=self.compile_s)


def compare(
    engines: Sequence[Engine],
    rows: Sequence[TokenizedRequest],
    repeats: int = 1,
    predict: bool = True,
    share_prefill: bool = False,
    between: Callable[[], object] = lambda: None,
) -> tuple[Run, list[tuple[Run, Comparison]]]:
    """Times several engines and their plain baseline, interleaved on the same batches.

    Args:
        engines: The speculative engines, which must share a target and a batch size.
        rows: The requests to decode.
        repeats: The number of times to go through the requests.
        predict: Whether to also time the single passes, and predict the speed-up from them.
        share_prefill: Whether to run the target's prefill once for all engines. See
            `timing.SharedPrefill`.
        between: It is called after each batch, for other timings that should see the same load.

    Returns:
        The plain run, and for each engine its run and its comparison with the plain one.
    """
    all_engines = [engines[0].replace(drafter=None), *engines]
    batches = engines[0].batches(rows)
    # Passes are timed with the mean number of running rows. For a batch of one that is known in
    # advance, so they can be timed between the batches. Otherwise they are timed afterwards.
    single_row = predict and len(batches[0]) == 1
    compile_s, timers = list[float](), list[PassTimer | None]()
    with progress("Compiling", len(all_engines)) as advance:
        shared = timing.SharedPrefill(engines, rows) if share_prefill else None
        for engine in all_engines:
            compile_s.append(timing.time_warm_up(engine, rows, shared))
            is_timed = single_row and engine.drafter is not None and not _is_auto(engine)
            timers.append(PassTimer(engine, batches[0], (1, 1)) if is_timed else None)
            advance(1)

    def after_batch() -> None:
        for timer in filter(None, timers):
            timer.sample(-(-PASS_SAMPLES // (repeats * len(batches))))
        between()
        advance(1)

    def costs(engine: Engine, run: Run, timer: PassTimer | None) -> PassCosts | None:
        if not predict:
            return None
        if engine.drafter is None:
            return PassCosts(0.0, 1.0)
        if timer is None:
            running = (round(plain.running), round(run.running))
            whole = engine.replace(drafter=without_auto(engine.drafter))
            timer = PassTimer(whole, batches[0], running, round(_sizes(engine, run)[1]))
            timer.sample(PASS_SAMPLES)
        return timer.costs()

    timings: list[list[timing.Timing]] = [[] for _ in all_engines]
    with progress(f"Timing {len(rows)} prompts", repeats * len(batches)) as advance:
        for repeat in range(repeats):
            # A drafter that learns across requests is copied for each repeat, so that it is never
            # timed on a prompt that it has already seen.
            copies = [e.replace() if learns(e.drafter) else e for e in all_engines]
            for copy in set(copies) - set(all_engines):
                timing.time_warm_up(copy, rows, shared)
            first_turn = repeat * len(batches)
            timed = timing.time_in_turns(copies, batches, after_batch, first_turn, shared)
            timings = [old + new for old, new in zip(timings, timed, strict=True)]
    plain, *runs = map(Run, timings, compile_s)
    with progress("Timing single passes"):
        return plain, [
            (run, comparison_of(plain, run, engine, costs(engine, run, timer), len(rows)))
            for run, engine, timer in zip(runs, engines, timers[1:], strict=True)
        ]


def _is_auto(engine: Engine) -> bool:
    return drafter_traits(engine.drafter).auto_drafter is not None


def _sizes(engine: Engine, run: Run) -> tuple[float, float]:
    """Returns the draft steps and drafted tokens to charge a round for: their means under auto."""
    if engine.drafter is None:
        return 0, 0
    depth = depth_of(engine.drafter)
    if not _is_auto(engine):
        return depth, engine.drafter.size
    drafts = [one.drafted for completion in run.completions for one in completion.by_round]
    steps = [min(depth, drafted) for drafted in drafts]
    return statistics.fmean(steps), statistics.fmean(drafts)


def comparison_of(
    plain: Run, run: Run, engine: Engine, costs: PassCosts | None, prompts: int
) -> Comparison:
    """Sets an engine's run beside the plain one, which must have had the same batches."""
    slow, fast, outputs = plain.side, run.side, run.completions
    k, rounds = depth_of(engine.drafter), sum(completion.rounds for completion in outputs)
    tokens_per_round, predicted = fast.tokens / rounds, None
    if costs is not None:
        round_cost = float(theory.round_cost(_sizes(engine, run)[0], costs.c, costs.verify_cost))
        predicted = tokens_per_round * run.running / plain.running / round_cost
    same = [a.tokens == b.tokens for a, b in zip(plain.completions, outputs, strict=True)]
    return Comparison(
        plain=slow,
        speculative=fast,
        speedup=slow.ms_per_token / fast.ms_per_token,
        speedup_interval=timing.speedup_interval(plain.timings, run.timings),
        total_speedup=slow.total_ms_per_token / fast.total_ms_per_token,
        tokens_per_round=tokens_per_round,
        c=None if costs is None else costs.c,
        verify_cost=None if costs is None else costs.verify_cost,
        predicted_speedup=predicted,
        identical=sum(same) / len(same),
        k=k,
        auto=_is_auto(engine),
        draft_size=0 if engine.drafter is None else engine.drafter.size,
        drafted_per_round=sum(completion.drafted for completion in outputs) / rounds,
        batch_size=len(run.timings[0].completions),
        prompts=prompts,
    )
