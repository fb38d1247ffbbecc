"""The thread that owns the scheduler, and hands its outputs to the event loop."""

import asyncio
import collections
import concurrent.futures
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable

from specjax.engine import Engine, RequestOutput
from specjax.engine.packing import FILLER, Shape
from specjax.engine.scoring import Scored
from specjax.engine.tokenizing import TokenizedRequest
from specjax.server.metrics import Metrics
from specjax.settings import MAX_TOP_LOGPROBS

Deliver = Callable[[int, RequestOutput], object]  # Takes a row's place in its request.


@dataclasses.dataclass
class _Listener:
    deliver: Deliver
    place: int
    arrived: float
    last_heard: float | None = None


class Worker:
    """Steps the scheduler whenever it has requests. Only its thread touches a device."""

    def __init__(self, engine: Engine, smallest: Shape, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._scheduler = engine.new_scheduler(smallest)
        self._listeners: dict[int, _Listener] = {}  # By the ids of unfinished rows.
        self._lock = threading.Lock()  # So that a row has its listener before its first output.
        self._to_score = collections.deque[tuple[TokenizedRequest, concurrent.futures.Future]]()
        self._has_news, self._is_closed = threading.Event(), False

    def add(self, rows: Iterable[TokenizedRequest], deliver: Deliver, arrived: float) -> list[int]:
        """Queues rows, and returns their ids. `deliver` is called on the worker's thread."""
        ids = []
        with self._lock:
            for place, row in enumerate(rows):
                ids.append(self._scheduler.add(row))
                self._listeners[ids[-1]] = _Listener(deliver, place, arrived)
        self._has_news.set()
        return ids

    def abort(self, ids: Iterable[int]) -> None:
        """Frees the rows that have not finished."""
        for one in ids:
            if self._listeners.pop(one, None):
                self._scheduler.abort(one)
        self._has_news.set()

    def score(self, row: TokenizedRequest) -> asyncio.Future[Scored]:
        """Scores a prompt's tokens after its first, between two steps."""
        self._to_score.append((row, future := concurrent.futures.Future[Scored]()))
        self._has_news.set()
        return asyncio.wrap_future(future)

    def close(self) -> None:
        """Lets `run` return after its current step."""
        self._is_closed = True
        self._has_news.set()

    def run(self) -> None:
        while not self._is_closed:
            self._has_news.clear()
            if self._to_score:
                self._score_next()
            outputs = self._scheduler.step()
            self._metrics.note_load(self._scheduler.load)
            with self._lock:
                for output in outputs:
                    self._deliver(output)
            if not (self._scheduler.has_requests or self._to_score or self._is_closed):
                self._has_news.wait()

    def _deliver(self, output: RequestOutput) -> None:
        find = self._listeners.pop if output.finished else self._listeners.get
        if listener := find(output.id, None):
            now, before = time.monotonic(), listener.last_heard
            self._metrics.note_output(output, now - listener.arrived, before and now - before)
            listener.last_heard = now
            listener.deliver(listener.place, output)

    def _score_next(self) -> None:
        row, future = self._to_score.popleft()
        if not future.set_running_or_notify_cancel():
            return
        try:
            first, rest = [dataclasses.replace(FILLER, prompt=row.prompt[:1])], row.prompt[1:]
            shape = self._engine.shape_of(first)
            found = self._engine.runner.score(first, [rest], shape, MAX_TOP_LOGPROBS)
            top = min(row.settings.top_logprobs, self._engine.target.vocab_size)
            future.set_result(Scored.of(rest, top, [column[0] for column in found]))
        except Exception as error:
            future.set_exception(error)
