"""Compiles a server's usual programs, by rehearsing how its batch grows and shrinks."""

import itertools

import numpy as np

from specjax.audio import Audio
from specjax.engine import Engine, Request, Scheduler, Settings
from specjax.engine.packing import Shape, coarse
from specjax.engine.scheduler import PATIENCE
from specjax.engine.speech import in_windows
from specjax.system.progress import progress

PROMPT = [0, 0]
SILENCE = Audio(np.zeros(1))
# A CPU has one program for all of these, and an accelerator one for each.
SAMPLING = ({"temperature": 0}, {"temperature": 1}, {"temperature": 1, "top_p": 0.9})


def warm_up(engine: Engine, smallest: Shape) -> None:
    """Runs a copy of the engine, which shares its programs, so that the drafter learns nothing."""
    engine = engine.replace()
    limits = engine.batch_size, engine.runner.partitioning.row_groups
    counts = {  # The fewest requests that need each shape.
        coarse(smallest._replace(batch=count), smallest, *limits): count
        for count in range(engine.batch_size, 0, -1)
    }
    most = min(smallest.new_tokens, engine.target.context_length - len(PROMPT))
    endless = Request(PROMPT, Settings(max_new_tokens=most, end_tokens=()))
    if engine.request_tokenizer.speech:
        [[endless]] = in_windows([Request(SILENCE, Settings(end_tokens=()))], engine.runner.speech)
    changes = list(itertools.product(sorted(counts.values()), repeat=2))
    with progress("Compiling", len(changes)) as advance:
        for before, after in changes:
            _rehearse(engine.new_scheduler(smallest), endless, before, after)
            advance(1)
        for shape, sampling in itertools.product(counts, SAMPLING * engine.runner.straight_line):
            engine.begin([], shape).warm_up(engine.encode([endless.replace(**sampling)]))


def _rehearse(scheduler: Scheduler, endless: Request, before: int, after: int) -> None:
    def step() -> None:
        for output in scheduler.step():
            if output.error is not None:
                raise output.error

    def start(count: int, request: Request = endless) -> list[int]:
        ids = [scheduler.add(request) for _ in range(count)]
        while scheduler.load.waiting:
            step()
        return ids

    if before == after:  # Rows that end by themselves, and one that takes a slot after them.
        start(before + 1, endless.replace(max_new_tokens=3))
        while scheduler.has_requests:
            step()
        return
    for one in (start(before) + start(after - before))[after:]:
        scheduler.abort(one)
    for _ in range(PATIENCE + 2 if after < before else 1):
        step()
