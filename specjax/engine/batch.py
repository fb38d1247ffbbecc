"""A batch in flight: the compiled loop, left early and entered again for the sake of text."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from specjax.core import Finish, Log, Origin, State
from specjax.engine.completion import Completion, FinishReason, split_into_rounds
from specjax.engine.encoding import Row
from specjax.engine.programs import Programs
from specjax.engine.text import TextStream

ROUNDS_PER_CALL = 16  # With nothing to watch for, the host still looks in, so that Ctrl-C works.
_REASONS: dict[int, FinishReason] = {
    Finish.EOS: "eos",
    Finish.LENGTH: "length",
    Finish.STOP: "stop",
    Finish.ERROR: "error",
}


@dataclasses.dataclass
class Slot:
    row: Row
    stream: TextStream | None  # None without a tokenizer.
    read: int = 0  # Tokens taken from the loop so far.
    completion: Completion | None = None


class Batch:
    """`advance` runs rounds until it is `done`. A place that has no slot holds filler."""

    def __init__(self, programs: Programs, slots: Sequence[Slot | None], state: State) -> None:
        self._programs, self.state = programs, state
        self.slots = [*slots, *[None] * (len(state.finish) - len(slots))]
        state.finish.block_until_ready()

    @property
    def running(self) -> list[Row]:
        return [slot.row for slot in self.slots if slot and slot.completion is None]

    @property
    def free(self) -> list[int]:
        return [place for place, slot in enumerate(self.slots) if not slot or slot.completion]

    @property
    def done(self) -> bool:
        return not self.running

    def finish(self, rounds_per_call: int) -> list[Completion]:
        while not self.done:
            self.advance(rounds_per_call)
        return [slot.completion for slot in self.slots if slot and slot.completion]

    def advance(
        self, max_rounds: int, until_one_ends: bool = False, remember: bool = True
    ) -> dict[int, Slot]:
        """Gives the slots that have ended now, by their places."""
        fewest = len(self.running) if until_one_ends else 1
        self.state, report = self._programs.run(self.state, max_rounds, fewest)
        log, finish, generated = jax.tree.map(np.array, jax.block_until_ready(report))
        ended = {}
        for index, slot in enumerate(self.slots):
            if slot is None or slot.completion is not None:
                continue
            tokens = log.token[index, : generated[index]].tolist()
            if _read(slot, tokens, finish[index]):
                finish[index] = Finish.STOP
                stopped = self._programs.like(self.state.finish, finish.copy())
                self.state = self.state.replace(finish=stopped)
            if finish[index] != Finish.RUNNING:
                slot.completion, ended[index] = _complete(slot, log, index, finish[index]), slot
        if remember and ended and (until_one_ends or self.done):
            self._programs.remember(self.state)
        return ended


def rounds_per_call(rows: Sequence[Row]) -> int:
    return 1 if any(row.settings.stop for row in rows) else ROUNDS_PER_CALL


def _read(slot: Slot, tokens: list[int], finish: int) -> bool:
    """Feeds the slot its new tokens, up to one that completes a stop string; says if one did."""
    if slot.stream is not None:
        for token in tokens[slot.read : -1 if finish == Finish.EOS else None]:
            slot.stream.add(token)
            slot.read += 1
            if slot.stream.stopped:
                return True
        if finish != Finish.RUNNING:
            slot.stream.finish()
    slot.read = len(tokens)
    return slot.stream is not None and slot.stream.stopped


def _complete(slot: Slot, log: Log, index: int, finish: int) -> Completion:
    entries = jax.tree.map(lambda array: array[index, : slot.read].tolist(), log)
    origins = [Origin(origin) for origin in entries.origin]
    return Completion(
        id=slot.row.id,
        text="" if slot.stream is None else slot.stream.text,
        tokens=entries.token,
        finish_reason=_REASONS[finish],
        logprobs=entries.logprob,
        origins=origins,
        rejected_tokens=[
            token if origin == Origin.CORRECTED else None
            for token, origin in zip(entries.rejected, origins, strict=True)
        ],
        by_round=split_into_rounds(origins, entries.drafted),
    )
