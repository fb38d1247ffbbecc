"""Prompts in, completions out."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from specjax import cluster, defaults
from specjax.checkpoints import Tokenizer, save_model
from specjax.core import Drafter, Model, Prefill, Verifier
from specjax.core.verifiers import best_verifier
from specjax.engine.batch import Batch, Slot
from specjax.engine.completion import Completion
from specjax.engine.encoding import Row, encode
from specjax.engine.packing import Shape, shape_for
from specjax.engine.programs import Programs
from specjax.engine.request import Prompt, Request, Settings, as_requests, check_whole, is_prompt
from specjax.engine.text import TextStream
from specjax.errors import InputError
from specjax.locations import Location

logger = logging.getLogger(__name__)

MAX_BATCH_SIZE = 4096
ROUNDS_PER_CALL = 16  # With nothing to watch for, the host still looks in, so that Ctrl-C works.


@dataclasses.dataclass(frozen=True)
class Update:
    index: int  # The request's place.
    text: str  # New since its last update.
    completion: Completion | None  # In its last update.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Engine:
    """A target, a drafter (None for plain decoding) and a verifier. `load` makes one by name."""

    target: Model
    drafter: Drafter | None = None
    tokenizer: Tokenizer | None = None
    end_tokens: tuple[int, ...] = ()
    verifier: Verifier | None = None  # None: the one that suits the drafter best.
    batch_size: int = defaults.BATCH_SIZE

    def __post_init__(self) -> None:
        check_whole("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)

    def replace(self, **changes: Any) -> "Engine":
        """An engine with the same weights: `replace(drafter=None)` is the plain baseline.

        A drafter that remembers brings along what it has learnt so far, and goes on by itself.
        """
        if "programs" in vars(self) and hasattr(self.drafter, "remember"):
            changes = {"drafter": self.programs.drafter, **changes}
        return dataclasses.replace(self, **changes)

    def save(self, folder: Location) -> None:
        """The target, with its tokenizer and end tokens, in specjax's own format."""
        target: Any = self.target
        save_model(target, folder, self.tokenizer, self.end_tokens)

    @overload
    def generate(
        self, prompts: str | Request | Sequence[int] | Sequence[Mapping[str, str]], **settings: Any
    ) -> Completion: ...

    @overload
    def generate(
        self, prompts: Sequence[Prompt | Request], **settings: Any
    ) -> list[Completion]: ...

    def generate(self, prompts: Any, **settings: Any) -> Completion | list[Completion]:
        """Completes one prompt, or a list of them. `settings` are the fields of `Settings`."""
        single = (
            is_prompt(prompts) or isinstance(prompts, Mapping) or not isinstance(prompts, Iterable)
        )
        requests = _requests([prompts] if single else list(prompts), settings)
        completions = list(self.complete(requests))
        return completions[0] if single else completions

    def stream(self, prompt: Prompt | Request, **settings: Any) -> Iterator[str]:
        """The text in pieces, as it is verified. Joined, they are `generate`'s text."""
        updates = self.updates(self.encode(_requests([prompt], settings)))
        return (update.text for update in updates if update.text)

    def complete(self, requests: Sequence[Prompt | Request]) -> Iterator[Completion]:
        """Completions in the requests' order, each as soon as it and those before it are done."""
        updates = self.updates(self.encode(requests), streaming=False)
        return (update.completion for update in updates if update.completion is not None)

    def encode(self, requests: Sequence[Prompt | Request]) -> list[Row]:
        """Checks every request, so that a bad one is found before any work is done."""
        return [
            encode(request, index, self.target, self.tokenizer, self.end_tokens)
            for index, request in enumerate(as_requests(requests, Settings()))
        ]

    def batches(self, rows: Sequence[Row]) -> list[Sequence[Row]]:
        return [rows[at : at + self.batch_size] for at in range(0, len(rows), self.batch_size)]

    def shape_of(self, rows: Sequence[Row]) -> Shape:
        prompt = max(len(row.prompt) for row in rows)
        new_tokens = max(row.settings.max_new_tokens for row in rows)
        row_groups = self.programs.partitioning.row_groups
        return shape_for(len(rows), prompt, new_tokens, self.batch_size, row_groups)

    def begin(
        self, rows: Sequence[Row], shape: Shape | None = None, prefill: Prefill | None = None
    ) -> Batch:
        """Reads the prompts of one batch; `prefill` is the target's reading, if that is done."""
        cluster.require_same(rows, "prompts or settings")
        shape = shape or self.shape_of(rows)
        slots = [Slot(row, self.text_stream(row)) for row in rows]
        return Batch(self.programs, slots, shape, prefill)

    def text_stream(self, row: Row, stops: bool = True) -> TextStream | None:
        if self.tokenizer is None:
            return None
        context = () if self.target.is_encoder_decoder else row.prompt
        return TextStream(self.tokenizer, row.settings.stop if stops else (), context)

    def warm_up(self, rows: Sequence[Row]) -> None:
        """Compiles every program that these rows need, by running it on filler."""
        for shape in sorted({self.shape_of(batch) for batch in self.batches(rows)}):
            self.begin([], shape).advance(1)

    def updates(self, rows: Sequence[Row], streaming: bool = True) -> Iterator[Update]:
        """Each row's text in turn: after every round if `streaming`, or else when it is done."""
        index = 0
        for some in self.batches(rows):
            batch = self.begin(some)
            for slot in batch.slots:
                while slot.completion is None:
                    batch.advance(1 if streaming else rounds_per_call(some))
                    if streaming and slot.stream is not None and slot.completion is None:
                        yield Update(index, slot.stream.release(), None)
                if slot.completion.finish_reason == "error":
                    logger.error(
                        "Prompt %r failed: the target's logits are not finite", slot.row.id
                    )
                text = "" if slot.stream is None else slot.stream.release()
                yield Update(index, text, slot.completion)
                index += 1
            del batch  # Or its caches would stay in memory beside the next batch's.

    @functools.cached_property
    def programs(self) -> Programs:
        # Plain decoding has nothing to verify, so a verifier need not handle an empty draft.
        chosen = None if self.drafter is None else self.verifier
        return Programs(self.target, self.drafter, chosen or best_verifier(self.drafter))


def rounds_per_call(rows: Sequence[Row]) -> int:
    return 1 if any(row.settings.stop for row in rows) else ROUNDS_PER_CALL


def _requests(prompts: Sequence[Prompt | Request], settings: Mapping[str, Any]) -> list[Request]:
    if settings and any(isinstance(prompt, Request) for prompt in prompts):
        raise InputError("a Request carries its own settings; do not pass others beside it")
    return as_requests(prompts, Settings().replace(**settings))
