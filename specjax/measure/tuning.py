"""`tune`: which draft and settings are fastest for this target, machine and kind of text."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specjax import cluster, defaults
from specjax.checkpoints.fill import weight_bytes
from specjax.core.traits import is_coupled
from specjax.engine import Engine, Request, Settings
from specjax.engine.request import Prompt
from specjax.engine.tokenizing import TokenizedRequest, samples_of
from specjax.errors import InputError
from specjax.factory import ModelLoader
from specjax.factory.draft_config import DraftConfig
from specjax.factory.draft_spec import draft_name
from specjax.kernels import describe_kernel
from specjax.measure.race import Race
from specjax.measure.requests import requests_or_samples
from specjax.measure.shortlist import Keywords, Shortlist, as_arguments
from specjax.options.fields import OptionSet, number, refuse_unknown
from specjax.options.loading import LOAD, TUNE
from specjax.settings import GUIDING
from specjax.system import machine
from specjax.system.interrupts import passing_interrupts
from specjax.system.intervals import Interval
from specjax.system.locations import Location
from specjax.system.progress import progress

logger = logging.getLogger(__name__)

DRAFT_FREE = ("lookup", "recycle")
MIN_SPEEDUP = 1.02  # A smaller gain than this is within the noise.
# As shares of the budget: no way is prepared after the first, and no long shot after the second.
PREPARING_SHARE, LONG_SHOT_SHARE = 0.6, 0.1
TIMED = OptionSet(Settings, without=GUIDING, max_new_tokens=defaults.TIMED_TOKENS)


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to draft, timed against plain decoding.

    Attributes:
        settings: The keywords of `load` that select it.
        speedup: The speed-up of decoding alone.
        speedup_interval: Its 95% bootstrap interval over batches.
        total_speedup: The speed-up with prefill included. The choice goes by this.
        tokens_per_round: The mean acceptance length, with the target's own token.
        extra_memory_bytes: The draft's own weights, and what it adds to a batch's state.
        prompts: How many prompts it was timed on. One that is clearly slower gets fewer.
        same_text: Whether a seed gives the text that it gives in plain decoding.
    """

    settings: Keywords
    speedup: float
    speedup_interval: Interval | None
    total_speedup: float
    tokens_per_round: float
    extra_memory_bytes: int
    prompts: int = 0
    same_text: bool = True

    @property
    def args(self) -> list[str]:
        """`settings`, as command-line flags."""
        return as_arguments(self.settings)


@dataclasses.dataclass(frozen=True)
class TuneReport:
    """What `tune` found.

    Attributes:
        settings: `load(target, **settings)` gives the engine that was chosen.
        args: The same, as command-line flags.
        candidates: All that were timed, fastest first. Plain decoding is among them.
        kernel: The kernels that ran.
        hardware: The machine that they ran on.
        skipped: The `settings` of each way that was not timed, and the `reason`.
        other_text_gain: When sampling: the speed of the fastest candidate that changes a seed's
            text, over that of the choice.
    """

    settings: Keywords
    args: list[str]
    candidates: list[Candidate]
    kernel: str
    hardware: str
    skipped: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    other_text_gain: float | None = None


@TUNE.document
@passing_interrupts()
def tune(
    target: Location,
    drafts: Sequence[Location] = (),
    prompts: Sequence[Prompt | Request] | None = None,
    *,
    minutes: float = defaults.TUNE_MINUTES,
    **settings: Any,
) -> TuneReport:
    """Finds the fastest way to draft with which a seed gives plain decoding's text.

    Replaying one decoding ranks the chains of each draft model. The promising ways are then timed
    in turns with plain decoding. It also measures again the pass costs that `k="auto"` goes by.

    Args:
        target: A hub name, a folder or `random:SHAPE[:SEED]`.
        drafts: The drafts to try, each in several ways. Prompt lookup, token recycling and the
            target in int4 are added.
        prompts: Prompts like the real ones. By default, built-in ones.
        minutes: The time budget, once the weights are loaded. With more, it tries more long shots.
        **options
        **settings: Fields of `Settings`.

    Returns:
        The choice, and the timings of all candidates.
    """
    if isinstance(drafts, str) or not isinstance(drafts, Sequence):
        raise InputError(f"drafts must be a list of names, not {drafts!r}")
    refuse_unknown("keyword", settings, [*TUNE.fields, *TIMED.fields])
    number(1e-9, 1e6).checked("minutes", minutes)
    options, decoding = TUNE.build(TUNE.select(settings)), TIMED.build(TIMED.select(settings))
    names = dict.fromkeys([*map(draft_name, drafts), *DRAFT_FREE])
    configs = [DraftConfig(name) for name in names if name != "none"]
    loader = ModelLoader(target, options, configs)
    plain, started = loader.engine(batch_size=options.batch_size), time.perf_counter()
    rows = plain.encode(requests_or_samples(plain, prompts, decoding, warn_if_no_draft=False))
    rows = _filling_a_batch([row for row in rows if row.max_new_tokens], options.batch_size)

    def spent() -> float:
        return cluster.on_leader(lambda: (time.perf_counter() - started) / (60 * minutes))

    shortlist, race = Shortlist(loader, configs, plain, rows), Race(plain, rows)
    ways, skipped = list[Keywords](), list[dict[str, Any]]()
    for way, doubt in shortlist.ways(race):
        if ways and spent() > (LONG_SHOT_SHARE if doubt else PREPARING_SHARE):
            skipped.append({"settings": way, "reason": doubt or "the time was up"})
            continue
        with progress(f"Preparing {' '.join(as_arguments(way))}"):
            race.enter(shortlist.engine(way))
        ways.append(way)
    compared = race.run(lambda: spent() > 1)

    is_sampled = any(row.settings.temperature for row in rows)
    candidates = [Candidate({"draft": "none"}, 1.0, None, 1.0, 1.0, 0, race.prompts_timed)]
    for way, engine, one in zip(ways, race.engines, compared, strict=True):
        figures = (one.speedup, one.speedup_interval, one.total_speedup, one.tokens_per_round)
        same_text = not is_sampled or is_coupled(engine.runner.verifier)
        memory = _extra_memory(engine, plain, rows)
        candidates.append(Candidate(way, *figures, memory, one.prompts, same_text))
    # One that left the race was slower on the same prompts, whatever its figure on fewer.
    finishers = (one for one in candidates if one.same_text and one.prompts == race.prompts_timed)
    best = max(finishers, key=lambda one: max(one.total_speedup, MIN_SPEEDUP))
    candidates.sort(key=lambda one: -one.total_speedup)
    gains = [one.total_speedup / best.total_speedup for one in candidates if not one.same_text]
    timed_with = TUNE.select(vars(options)).items()
    chosen = best.settings | {name: one for name, one in timed_with if one != LOAD.defaults[name]}
    where = describe_kernel(plain.target), machine.describe_hardware()
    return TuneReport(
        chosen, as_arguments(chosen), candidates, *where, skipped, max(gains, default=None)
    )


def _filling_a_batch(rows: list[TokenizedRequest], batch_size: int) -> list[TokenizedRequest]:
    """Repeats prompts to fill a batch, since whether a draft pays depends on the batch size."""
    if len(rows) >= batch_size:
        return rows
    logger.warning(
        "The prompts are repeated to fill a batch of %d; more would give a surer choice",
        batch_size,
    )
    copies = (samples_of(row, -(-batch_size // len(rows))) for row in rows)
    return [row for turn in zip(*copies, strict=True) for row in turn][:batch_size]


def _extra_memory(engine: Engine, plain: Engine, rows: Sequence[TokenizedRequest]) -> int:
    shape, shared = plain.shape_of(rows), set(map(id, plain.runner.weights))
    own = {id(leaf): leaf for leaf in jax.tree.leaves(engine.drafter) if id(leaf) not in shared}
    state = engine.runner.abstract_state(shape).drafter_state
    arrays = [leaf for leaf in own.values() if isinstance(leaf, jax.Array | np.ndarray)]
    return weight_bytes((arrays, state))
