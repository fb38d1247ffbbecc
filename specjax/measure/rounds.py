"""Times a round at each draft length, inside the very loop that decodes."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from specjax import cluster
from specjax.core import State
from specjax.core.traits import depth_of, drafter_traits
from specjax.engine import Engine
from specjax.engine.batch import stages_of
from specjax.engine.packing import Shape
from specjax.engine.tokenizing import TokenizedRequest
from specjax.measure.costs import draft_cost_ratio, within_loop
from specjax.system.progress import progress

ROUNDS_PER_CALL = 2
FEWEST_SAMPLES, MOST_SAMPLES = 5, 40
SECONDS_PER_LENGTH = 2.0  # Sampling goes on for so long, on average over the draft lengths.
FEWEST_SECONDS = 20.0  # In all. A shared machine's slow spells last a few seconds.
STALL = 1.5  # No sample counts for more than so many times the median.


@dataclasses.dataclass(frozen=True)
class RoundCost:
    """The time of a round with one draft and K, at batch size 1.

    Attributes:
        samples: That time in plain steps, each against the steps just before and after it.
        step_ms: The time of a plain step.
        c: The time of a draft step, in plain steps.
        again: Times a plain step and the round once more, and returns the seconds of each.
    """

    samples: list[float]
    step_ms: float
    c: float
    again: Callable[[], tuple[float, float]]

    @property
    def steps(self) -> float:
        """The round's mean time, in plain steps. A real run pays for the slow spells too."""
        return float(np.mean(self.samples))


def time_rounds(
    engines: Sequence[Engine],
    ks: Sequence[Sequence[int]],
    request: TokenizedRequest,
    output_tokens: int,
) -> list[list[RoundCost]]:
    """Times rounds for several drafts, in turns with plain steps.

    Args:
        engines: An engine for each draft, at its greatest K. Its drafter must be `replayable`.
        ks: For each engine, the draft lengths to time.
        request: A typical request. Only its length and settings matter.
        output_tokens: The length of a typical output. Rounds are timed halfway through that.

    Returns:
        For each engine, the cost at each of its lengths.
    """
    engines = [engine.replace(batch_size=1) for engine in engines]
    plain = engines[0].replace(drafter=None)
    block = 1 + max(map(max, ks))
    room = plain.request_tokenizer.room_after(request.prompt)
    skipped = max(0, min(output_tokens // 2, room - (ROUNDS_PER_CALL + 1) * block))
    rounds = ROUNDS_PER_CALL if room >= ROUNDS_PER_CALL * block else 1
    # Nothing may end the row, or later rounds would cost nothing.
    limit = min(room, skipped + (rounds + 1) * block)
    settings = request.settings.replace(max_new_tokens=limit, stop=None)
    request = dataclasses.replace(request, settings=settings, end_tokens=())
    shape = plain.shape_of([request])

    with progress("Compiling a loop for each K", len(engines) + sum(map(len, ks))) as advance:
        prefill = plain.runner.prefill_target([request], shape, shape.new_tokens + block, ())
        states = []
        for engine in (plain, *engines):
            batch = engine.begin([request], shape, prefill)
            while batch.running and (left := skipped - len(batch.running[0].tokens)) > 0:
                batch.advance(max(1, left // block))
            states.append(batch.state)
            advance(engine is not plain)
        timers = [_Timer(plain, states[0], request, shape, rounds)]
        with concurrent.futures.ThreadPoolExecutor(1) as beside:  # It compiles while this traces.
            for engine, state, own in zip(engines, states[1:], ks, strict=True):
                for k in own:
                    timers.append(timer := _Timer(_at(engine, k), state, request, shape, rounds))
                    beside.submit(timer.lowered().compile)
                    advance(1)
        for timer in timers:
            timer.seconds()

    step, *others = timers
    samples, started = list[list[float]](), time.perf_counter()
    allowed = max(FEWEST_SECONDS, SECONDS_PER_LENGTH * len(others))
    with progress("Timing rounds", allowed) as advance:
        while len(samples) < MOST_SAMPLES:
            before = time.perf_counter()
            samples.append([one.seconds() for other in others for one in (step, other)])
            samples[-1].append(step.seconds())
            advance(min(time.perf_counter() - before, allowed / FEWEST_SAMPLES))
            is_late = cluster.on_leader(lambda: time.perf_counter() - started > allowed)
            if is_late and len(samples) >= FEWEST_SAMPLES:
                break
        steps, drafted = np.array(samples)[:, ::2], np.array(samples)[:, 1::2]
        steps, drafted = (np.minimum(one, STALL * np.median(one, 0)) for one in (steps, drafted))
        ratios = (2 * drafted / (steps[:, :-1] + steps[:, 1:])).T.tolist()
        cs = [
            draft_cost_ratio(
                engine, engine.runner.restart(state, [request], shape), [request], step.seconds
            )
            for engine, state in zip(engines, states[1:], strict=True)
        ]
    step_ms, cells = 1e3 * float(np.mean(steps)), zip(ratios, others, strict=True)

    def cost(c: float) -> RoundCost:
        own, timer = next(cells)
        return RoundCost(own, step_ms, c, lambda: (step.seconds(), timer.seconds()))

    return [[cost(c) for _ in own] for own, c in zip(ks, cs, strict=True)]


def _at(engine: Engine, k: int) -> Engine:
    """A shorter chain runs on the longer one's state, so that nothing else compiles for it."""
    with_depth = drafter_traits(engine.drafter).with_depth
    assert with_depth is not None
    return engine if k == depth_of(engine.drafter) else engine.replace(drafter=with_depth(k))


class _Timer:
    """Times one engine's loop, always from the same state."""

    def __init__(
        self, engine: Engine, state: State, request: TokenizedRequest, shape: Shape, rounds: int
    ) -> None:
        self._runner, self._state, self._rounds = engine.runner, state, rounds
        self._request, self._shape, self._stages = request, shape, stages_of([request])

    def lowered(self) -> jax.stages.Lowered:
        return self._runner.lower_run(self._state, self._stages)

    def seconds(self) -> float:
        """Returns the time of a round."""
        runner = self._runner
        [variant] = runner.variants(self._stages, self._shape.batch)

        def run(state: State, rounds: int) -> tuple[State, jax.Array]:
            return runner.decode(state, variant, rounds)

        state = runner.wait(runner.restart(self._state, [self._request], self._shape))
        return within_loop(run, state, self._rounds)[1]
