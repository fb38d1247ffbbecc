"""Continuous batching: requests arrive at any time, share one batch, and finish in any order."""

import collections
import contextlib
import itertools
import logging
import operator
import threading
from collections.abc import Iterable
from typing import NamedTuple

from specjax import cluster
from specjax.audio import AudioError
from specjax.engine.batch import Batch, rounds_per_call
from specjax.engine.completion import FAILED
from specjax.engine.cost_profiler import CostProfiler
from specjax.engine.model_runner import ModelRunner
from specjax.engine.packing import Shape, coarse, shape_of
from specjax.engine.prefill import PendingPrefill
from specjax.engine.prefix_cache import PrefixCache
from specjax.engine.request import Prompt, Request
from specjax.engine.request_state import RequestOutput, RequestState
from specjax.engine.tokenizing import RequestTokenizer, TokenizedRequest
from specjax.engine.transcription import state_of
from specjax.errors import InputError
from specjax.system.forks import require_own_process
from specjax.system.interrupts import deferring_interrupts, passing_interrupts

logger = logging.getLogger(__name__)

LOOKAHEAD = 4  # A batch's shape suits a group's next requests, as many as fill it this many times.
OVERSIZED = 4  # Buffers shrink once they are this many times as long as any request needs.
PATIENCE = 8  # A server's batch gives up slots once it has had no use for them in so many steps.


class Load(NamedTuple):
    """What a scheduler holds."""

    running: int
    waiting: int
    cache_usage: float  # The share of the batch's KV cache that the running requests fill.


class Scheduler:
    """Serves a queue of requests, first come first served. `Engine.new_scheduler` makes one.

    Any thread may call `add` and `abort`, and neither waits for a step. One thread at a time calls
    `step`, which does all the work.
    """

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: RequestTokenizer,
        prefix_cache: PrefixCache,
        batch_size: int,
        smallest: Shape | None = None,
    ) -> None:
        self._smallest, self._sparse_steps = smallest, 0
        self._runner, self._tokenizer, self._prefix_cache = runner, tokenizer, prefix_cache
        self._batch_size, self._row_groups = batch_size, runner.partitioning.row_groups
        self._ids, self._lock = itertools.count(), threading.Lock()
        # Other threads only append to these two. All the rest belongs to whoever holds the lock.
        self._arrivals: collections.deque[RequestState] = collections.deque()
        self._aborted: collections.deque[int] = collections.deque()
        self._waiting: collections.deque[RequestState] = collections.deque()
        self._unfinished: dict[int, RequestState] = {}  # The waiting and the running ones.
        self._batch: Batch | None = None
        self._prefill: PendingPrefill | None = None  # Of the first waiting request's prompt.
        self._late_draft: PendingPrefill | None = None  # Of a row whose draft has not read it yet.
        self._needs_all_memory: RequestState | None = None  # It did not fit beside the others.
        self._outputs: list[RequestOutput] = []

    @property
    def has_requests(self) -> bool:
        """Whether any request is waiting or running, or has an output that `step` will return."""
        return bool(self._arrivals or self._unfinished or self._outputs)

    @property
    def load(self) -> Load:
        """Its requests, as of the last step. Only the thread that steps may read it."""
        batch, running = self._batch, self._running
        filled = sum(len(one.request.prompt) + len(one.tokens) for one in running)
        usage = filled / (batch.shape.batch * batch.shape.length) if batch else 0.0
        return Load(len(running), len(self._waiting) + len(self._arrivals), usage)

    def add(
        self,
        request: Prompt | Request | TokenizedRequest,
        *,
        stream: bool = True,
        group: object = None,
    ) -> int:
        """Checks a request, and queues it.

        Args:
            request: A prompt, or a `Request` with settings of its own.
            stream: Whether it gets an output after every round, or only one at its end. For speech,
                it is one after every window.
            group: Any object that marks the requests of one offline job. Their throughput counts
                for more than their latency, so they are prefilled side by side or whole, unless a
                stream or another group would have to wait for that.

        Returns:
            The id that its outputs will carry.

        Raises:
            InputError: The request is not valid for this target.
        """
        require_own_process()
        request_id = next(self._ids)
        if not isinstance(request, TokenizedRequest):
            request = self._tokenizer.tokenize(request, request_id)
        group = object() if group is None else group
        self._arrivals.append(state_of(request, self._tokenizer, request_id, stream, group))
        return request_id

    def abort(self, request_id: int) -> None:
        """Drops a request and frees its row, at once unless a step is under way.

        Later steps return no output for it. An id that has finished is ignored.
        """
        self._aborted.append(request_id)
        if self._lock.acquire(blocking=False):
            try:
                self._take_in()
            finally:
                self._lock.release()

    def step(self) -> list[RequestOutput]:
        """Admits waiting requests, with at most one chunk of prefill, and then runs rounds.

        That is one round if any request streams or a prefill is under way, and otherwise up to 16.
        A request that cannot be served gets an output with an `error`, and the others go on.

        Returns:
            An output for each request that has something new. There may be none.
        """
        require_own_process()
        with self._lock:
            self._take_in()
            # An interrupt in mid-step spoils the batch, which other callers may have a row in.
            is_shared = len({id(one.group) for one in (*self._running, *self._upcoming(1))}) > 1
            with deferring_interrupts() if is_shared else contextlib.nullcontext():
                self._work()
            self._take_in()
            outputs, self._outputs = self._outputs, []
            return outputs

    def _work(self) -> None:
        try:
            with passing_interrupts():
                self._end_late_start()
                self._admit()
                self._shrink()
                self._decode()
        except Exception as error:  # The batch's buffers may be spent.
            self._fail_running(error)
        except BaseException:
            self._fail_running(RuntimeError("the thread that ran the batch was interrupted"))
            raise

    @property
    def _running(self) -> list[RequestState]:
        return batch.running if (batch := self._batch) else []

    def _take_in(self) -> None:
        """Applies the calls of `add` and `abort`, and frees what no request needs any longer."""
        # An abort comes after its request's arrival, so aborts are collected first.
        aborted = {self._aborted.popleft() for _ in range(len(self._aborted))}
        for _ in range(len(self._arrivals)):  # A request is never in neither, for `has_requests`.
            self._unfinished[self._arrivals[0].id] = self._arrivals[0]
            self._waiting.extend(self._readable([self._arrivals.popleft()]))
        self._outputs = [output for output in self._outputs if output.id not in aborted]
        for request in filter(None, (self._unfinished.pop(one, None) for one in aborted)):
            if self._batch and request in self._batch.slots:
                self._batch.release(request)
            else:
                self._waiting.remove(request)
        self._drop_stale_prefill()
        # A batch of one is replaced by its next row's own state, which saves a copy.
        if self._batch and not self._running and (self._batch_size == 1 or not self._waiting):
            self._batch = self._late_draft = None

    def _readable(self, requests: Iterable[RequestState]) -> list[RequestState]:
        """Reports the requests whose audio has been found unreadable, and returns the others."""
        others = []
        for request in requests:
            if request.completion is None:
                others.append(request)
            else:
                logger.error("%s", request.completion.error)
                self._report(filter(None, [request.output()]))
        return others

    def _drop_stale_prefill(self) -> None:
        if self._prefill and not self._waits_with(0, self._prefill.request):
            self._prefill = None

    def _waits_with(self, place: int, request: TokenizedRequest) -> bool:
        """Returns whether the request at that place in the queue has the same input."""
        waiting = self._waiting
        return place < len(waiting) and waiting[place].request.model_input == request.model_input

    def _admit(self) -> None:
        has_paused = False  # Whether the running rows have waited for a prefill in this step.
        while self._waiting and (shape := self._next_shape()):
            first = self._waiting[0]
            is_urgent = any(one.stream or one.group is not first.group for one in self._running)
            is_prefilled = self._prefill is not None and self._prefill.is_finished
            if is_urgent and has_paused and not is_prefilled:
                return
            has_paused = True
            try:
                self._advance_admission(first, shape, is_urgent)
            except Exception as error:
                self._prefill = None
                if isinstance(error, AudioError):  # It may be that of any row beside the first.
                    for request in self._upcoming(shape.batch):
                        request.check_input()
                    self._waiting = collections.deque(self._readable(self._waiting))
                elif isinstance(error, InputError) and first is not self._needs_all_memory:
                    self._needs_all_memory = first
                else:
                    self._fail([self._waiting.popleft()], error)
                return  # Its caller may then abort the rest, which would each fail in the same way.
            self._drop_stale_prefill()

    @passing_interrupts()
    def _advance_admission(self, first: RequestState, shape: Shape, in_chunks: bool) -> None:
        """Does the next piece of work that the first waiting request needs in order to run."""
        cluster.require_same(first.request, "prompts or settings")
        CostProfiler(self._runner).prepare(shape)
        if self._batch and self._batch.shape != shape:
            if self._running:
                self._batch.resize(shape, first.request)
                return
            self._batch = None
        if self._batch is None and self._start_side_by_side(shape):
            return
        if self._prefill is None or self._prefill.shape != shape:
            load = min(shape.batch, len(self._unfinished)) if self._smallest else 1
            self._prefill = PendingPrefill(
                self._runner, self._prefix_cache, first.request, shape, load
            )
        if in_chunks and self._prefill.chunks_left > 1:
            self._prefill.read_chunk()
            return
        self._insert(first, self._prefill)
        self._waiting.popleft()

    def _start_side_by_side(self, shape: Shape) -> bool:
        """An accelerator reads a group's first prompts quickest together, if they share nothing."""
        first = self._upcoming(shape.batch)
        near = [one.request for one in self._upcoming(max(2, shape.batch))]
        if (
            shape.batch == 1
            or self._prefill is not None
            or len(first) < min(shape.batch, len(self._waiting))
            or len({one.model_input for one in near}) < len(near)
            or self._prefix_cache.saves_work([one.prompt for one in near])
        ):
            return False
        requests = [one.request for one in first]
        cluster.require_same(requests, "prompts or settings")
        self._batch = Batch(self._runner, shape, self._runner.start(requests, shape), first)
        for _ in first:
            self._waiting.popleft()
        return True

    def _insert(self, first: RequestState, prefill: PendingPrefill) -> None:
        runner, shape = self._runner, prefill.shape
        is_own = prefill.request is first.request and not self._waits_with(1, first.request)
        first.cached_tokens = len(first.request.prompt) if prefill.is_finished else prefill.reused
        if self._batch is None and shape.batch == 1 and is_own:
            # A stream gets its first token before the draft model has read the prompt.
            is_late = first.stream and prefill.can_start_late
            state = prefill.finish_target() if is_late else prefill.finish()
            self._batch, self._prefill = Batch(runner, shape, state, [first]), None
            self._late_draft = prefill if is_late else None
            return
        state = prefill.finish()
        if self._batch is None:
            empty = Batch(runner, shape, runner.empty_batch(state, shape))
            empty.require_room(first.request)
            self._batch = empty
        self._batch.insert(first, state)

    def _next_shape(self) -> Shape | None:
        """Returns the shape of batch that the first waiting request joins, or None if it waits."""
        batch, running, first = self._batch, self._running, self._waiting[0]
        is_full = batch and not batch.free and batch.shape.batch >= self._batch_size
        is_alone = first is self._needs_all_memory
        if is_full or (is_alone and running):
            return None
        if self._prefill and self._prefill.request is first.request:
            return self._prefill.shape
        # An accelerator rounds by the shape. A group's shapes must not follow from when its rows
        # end, if that follows from timings, or a seed would not fix the text.
        is_one_group = all(one.group is first.group for one in running)
        may_resize = self._runner.resizable and not (is_one_group and self._runner.rounds_by_timing)
        # A batch of one needs no room for later requests. A mesh still fills each of its groups.
        upcoming = self._upcoming(
            self._row_groups if self._batch_size == 1 else LOOKAHEAD * self._batch_size
        )
        rows = len(upcoming) if is_alone else len(self._waiting) + len(running)
        needed = self._shape_of([*upcoming, *running * may_resize], rows)
        if batch is None or is_alone:
            return needed
        is_oversized = batch.shape.length >= OVERSIZED * needed.length
        if running and not (self._runner.resizable or self._runner.rounds_by_timing):
            is_oversized = False  # It cannot shrink, and nothing is gained by waiting.
        fits = all(map(operator.le, self._shape_of([first], 1), batch.shape))
        if batch.free and fits and not is_oversized:
            return batch.shape
        if not running:
            return needed
        kept = needed._replace(batch=batch.shape.batch) if is_oversized else batch.shape
        return Shape(*map(max, needed, kept)) if may_resize else None

    def _upcoming(self, count: int) -> list[RequestState]:
        """Returns the first waiting requests, for as long as they are of one group."""
        first = list(itertools.islice(self._waiting, count))
        return list(itertools.takewhile(lambda one: one.group is first[0].group, first))

    def _shape_of(self, requests: Iterable[RequestState], rows: int) -> Shape:
        limits = self._batch_size, self._row_groups
        shape = shape_of([one.request for one in requests], *limits, rows)
        return coarse(shape, self._smallest, *limits) if self._smallest else shape

    def _shrink(self) -> None:
        """A batch with fewer slots drafts more for each."""
        batch, running = self._batch, self._running
        if not (self._smallest and self._runner.resizable and batch and running):
            return
        rows = self._shape_of(running, len(running) + len(self._waiting)).batch
        self._sparse_steps = (self._sparse_steps + 1) * (rows < batch.shape.batch)
        if self._sparse_steps > PATIENCE and batch.is_at_rest and not self._prefill:
            batch.shrink(rows)
            self._sparse_steps = 0

    def _decode(self) -> None:
        if not (self._batch and (running := self._running)):
            return
        is_admitting = bool(self._waiting) and self._next_shape() is not None
        ended = self._batch.advance(
            1 if is_admitting else rounds_per_call(running),
            until_one_ends=bool(self._waiting),
            dispatch_ahead=self._late_draft is None and self._sparse_steps < PATIENCE,
        )
        self._report(filter(None, (request.output() for request in running)))
        if ended:
            self._end_late_start()
        for slot, one in ended.items():
            assert one.completion is not None
            if one.completion.finish_reason == "error" and not one.dead_end:
                logger.error(FAILED, one.request.id)
            text = one.request.prompt + one.completion.tokens
            self._prefix_cache.keep_row(text, self._batch.state, slot)
            if following := one.following():  # It keeps its turn.
                self._unfinished[one.id] = following
                self._waiting.appendleft(following)

    def _end_late_start(self) -> None:
        if self._batch and self._late_draft:
            prefill, self._late_draft = self._late_draft, None
            self._batch.state = prefill.finish_draft(self._batch.state)

    def _fail_running(self, error: Exception) -> None:
        waiting = set(self._waiting)
        self._fail([one for one in self._unfinished.values() if one not in waiting], error)
        self._batch = self._late_draft = self._prefill = None

    def _fail(self, requests: list[RequestState], error: Exception) -> None:
        self._report(RequestOutput(one.id, one.request, error=error) for one in requests)

    def _report(self, outputs: Iterable[RequestOutput]) -> None:
        for output in outputs:
            self._outputs.append(output)
            if output.finished:
                del self._unfinished[output.id]
