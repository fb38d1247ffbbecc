"""A running batch: which request is in which slot, and which calls of the loop are in flight."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax

from specjax.core import State
from specjax.core.sampling import Stages
from specjax.engine.completion import Completion
from specjax.engine.guiding import guided_round
from specjax.engine.model_runner import ModelRunner
from specjax.engine.packing import Shape
from specjax.engine.programs import MOST_ROUNDS, Variant
from specjax.engine.request_state import RequestState
from specjax.engine.tokenizing import TokenizedRequest


class _Call(NamedTuple):
    report: jax.Array
    shape: Shape
    slots: list[RequestState | None]  # As they were at dispatch. A slot may be reused since.


class Batch:
    """The host's side of one `State`. A slot is a row of it; one with no request holds filler."""

    def __init__(
        self, runner: ModelRunner, shape: Shape, state: State, requests: Sequence[RequestState] = ()
    ) -> None:
        self._runner, self.shape, self.state = runner, shape, state
        self.slots = [*requests, *[None] * (shape.batch - len(requests))]
        self._in_flight: collections.deque[_Call] = collections.deque()
        self._released: set[int] = set()  # Rows that the host has ended, and the device has not.
        self._stages = Stages()  # They only grow, so that rows that come and go compile little.
        self._steps = runner.best_steps(state)

    @property
    def running(self) -> list[RequestState]:
        """The requests that have not finished."""
        return [one for one in self.slots if one and one.completion is None]

    @property
    def free(self) -> list[int]:
        """The slots that can take a request."""
        return [slot for slot, one in enumerate(self.slots) if not one or one.completion]

    @property
    def is_at_rest(self) -> bool:
        """Whether the host has read every call."""
        return not self._in_flight

    def insert(self, request: RequestState, prefilled: State) -> None:
        """Puts a request, with its prompt's state as a batch of one, into the first free slot."""
        slot = self.free[0]
        self.state = self._runner.insert(self.state, prefilled, slot, request.request, self.shape)
        self.slots[slot] = request
        self._released.discard(slot)

    def resize(self, shape: Shape, joining: TokenizedRequest) -> None:
        """Moves the running rows into buffers of another shape, which may have more slots.

        Raises:
            InputError: Memory cannot hold that batch and its rounds. This one is then unchanged.
        """
        state = self._runner.resize(self.state, self.shape, shape)
        resized = Batch(self._runner, shape, state, self.running)
        resized._stages = self._stages
        resized.require_room(joining)
        self.slots += [None] * (shape.batch - self.shape.batch)
        self.shape, self.state, self._steps = shape, state, resized._steps

    def shrink(self, rows: int) -> None:
        """Moves the running rows into a batch of so many slots. No call may be in flight."""
        running, shape = self.running, self.shape._replace(batch=rows)
        self.state = self._runner.keep_rows(self.state, [*map(self.slots.index, running)], shape)
        self.shape, self.slots = shape, [*running, *[None] * (rows - len(running))]
        self._released, self._steps = set(), self._runner.best_steps(self.state)

    def require_room(self, joining: TokenizedRequest) -> None:
        """Raises an `InputError` if memory cannot hold a round once that request has joined."""
        requests = [joining, *(one.request for one in self.running)]
        self._runner.require_room_to_decode(self.state, self._variant(requests))

    def release(self, request: RequestState) -> None:
        """Frees a request's slot before the request has finished."""
        slot = self.slots.index(request)
        self.slots[slot] = None
        self._released.add(slot)

    def advance(
        self, max_rounds: int, until_one_ends: bool = False, dispatch_ahead: bool = False
    ) -> dict[int, RequestState]:
        """Runs one call of the compiled loop, and hands its tokens to the requests.

        Args:
            max_rounds: The most rounds in the call.
            until_one_ends: Whether to return as soon as a row ends, so that its slot is reused.
            dispatch_ahead: Whether the next call may be dispatched before this one's tokens are
                read, so that the device does not wait for the host. That call takes no round if
                this one has met its condition.

        Returns:
            The requests that have finished in this call, by their slots.
        """
        requests = [one.request for one in self.running]
        is_guided = any(request.is_guided for request in requests)
        ahead = dispatch_ahead and not is_guided and self._runner.can_dispatch_ahead(requests)
        while len(self._in_flight) <= ahead:
            self._dispatch(requests, max_rounds, len(requests) if until_one_ends else 1)
        call = self._in_flight.popleft()
        report, ended = self._runner.fetch(call.report, call.shape), dict[int, RequestState]()
        if self._steps is not None and len(call.slots) == len(self.slots):
            self._steps = report.steps
        for slot, one in enumerate(call.slots):
            if one is not None and one is self.slots[slot] and one.completion is None:
                one.read(report, slot)
                if one.completion is not None:
                    ended[slot] = one
                    self._released |= {slot} if one.completion.finish_reason == "stop" else set()
        for one in ended.values():
            self._runner.remember_output(one.request.prompt, one.tokens)
        if ended and (until_one_ends or not self.running):
            self._runner.remember(self.state)
        return ended

    def finish(self, max_rounds: int | None = None) -> list[Completion]:
        """Runs the batch to its end, and returns the completions in the order of their slots."""
        while running := self.running:
            self.advance(max_rounds or rounds_per_call(running), dispatch_ahead=True)
        return [one.completion for one in self.slots if one and one.completion]

    def warm_up(self, requests: Sequence[TokenizedRequest]) -> None:
        """Compiles every program that those requests may need. The batch is spent."""
        runner = self._runner
        for variant in runner.variants(stages_of(requests), len(self.slots)):
            self.state, report = runner.decode(self.state, variant, 1)
            runner.fetch(report, self.shape)
        if any(request.settings.stop for request in requests):
            runner.release(self.state, ())

    def _dispatch(self, requests: list[TokenizedRequest], max_rounds: int, fewest: int) -> None:
        if self._released:
            self.state, self._released = self._runner.release(self.state, self._released), set()
        variant = self._variant(requests)
        if any(request.is_guided for request in requests):
            self.state, report = guided_round(self._runner, self.state, variant, self.slots)
        else:
            self.state, report = self._runner.decode(self.state, variant, max_rounds, fewest)
        self._in_flight.append(_Call(report, self.shape, list(self.slots)))

    def _variant(self, requests: list[TokenizedRequest]) -> Variant:
        if not self._runner.straight_line:
            return Variant()
        self._stages = Stages.covering([self._stages, stages_of(requests)])
        return Variant(self._stages, self._steps)


def stages_of(requests: Iterable[TokenizedRequest]) -> Stages:
    """Returns the stages of sampling that any of the requests needs."""
    return Stages.covering({Stages.wanted_by(request.settings) for request in requests})


def rounds_per_call(running: Iterable[RequestState]) -> int:
    """Streams and stop strings need the text after every round."""
    return 1 if any(one.stream or one.request.settings.stop for one in running) else MOST_ROUNDS
