"""Prompts in, completions out."""

import dataclasses
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

from specjax import cluster, defaults
from specjax.audio import Audio
from specjax.checkpoints import Tokenizer, save_model
from specjax.checkpoints.generation_config import GenerationConfig
from specjax.core import Drafter, Model, Prefill, State, Verifier
from specjax.core.verifiers import best_verifier
from specjax.engine.batch import Batch, stages_of
from specjax.engine.completion import Completion
from specjax.engine.cost_profiler import CostProfiler
from specjax.engine.job import Job, SharedScheduler
from specjax.engine.model_runner import ModelRunner
from specjax.engine.packing import Shape, shape_of
from specjax.engine.prefix_cache import PrefixCache
from specjax.engine.request import Prompt, Request, as_requests, is_prompt, iterable_of
from specjax.engine.scheduler import LOOKAHEAD, Scheduler
from specjax.engine.scoring import Scored
from specjax.engine.tokenizing import (
    RequestTokenizer,
    TokenizedRequest,
    require_single_windows,
    samples_of,
)
from specjax.engine.transcription import state_of
from specjax.errors import InputError
from specjax.options.fields import check_whole, refuse_unknown
from specjax.options.loading import MAX_BATCH_SIZE
from specjax.settings import GUIDING, MAX_TOP_LOGPROBS, Settings
from specjax.system.forks import require_own_process
from specjax.system.locations import Location
from specjax.system.progress import progress

_FIRST_USE = threading.Lock()


class _Runtime(NamedTuple):
    runner: ModelRunner
    prefix_cache: PrefixCache
    scheduler: SharedScheduler


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Engine:
    """Decodes with a target, a drafter and a verifier. `specjax.load` makes one from names.

    Threads may share an engine. Their requests then run in one batch.

    Attributes:
        target: The model whose distribution the output follows.
        drafter: What proposes tokens, or None for plain decoding.
        tokenizer: The target's tokenizer. Without one, prompts and outputs are token ids.
        end_tokens: The ids that end an output, unless a request names its own.
        verifier: The acceptance rule, or None for the one that suits the drafter best.
        batch_size: The most requests that run at a time.
        prefix_cache_mb: The memory for the prefix cache. With 0, nothing is kept between prompts.
        generation_config: The target's defaults for the settings that a request leaves unset.
    """

    target: Model
    drafter: Drafter | None = None
    tokenizer: Tokenizer | None = None
    end_tokens: tuple[int, ...] = ()
    verifier: Verifier | None = None
    batch_size: int = defaults.BATCH_SIZE
    prefix_cache_mb: int = defaults.PREFIX_CACHE_MB
    generation_config: GenerationConfig = dataclasses.field(default_factory=GenerationConfig)
    # It is made at first use, since many engines are made only to have a part replaced.
    _started: list[_Runtime] = dataclasses.field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        parts = (self.target, self.drafter, self.tokenizer, self.verifier, self.generation_config)
        if self.target is None or any(isinstance(part, str | os.PathLike) for part in parts):
            raise InputError("an Engine's parts are objects; to give their names, call load")
        for name, low, high in (("batch_size", 1, MAX_BATCH_SIZE), ("prefix_cache_mb", 0, 2**31)):
            object.__setattr__(self, name, check_whole(name, vars(self)[name], low, high))
        object.__setattr__(
            self, "end_tokens", Settings(end_tokens=self.end_tokens).end_tokens or ()
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the parts, and no compiled program, queue or prefix cache."""
        return vars(self.replace())

    def replace(self, **changes: Any) -> "Engine":
        """Returns an engine with the same weights, and some attributes changed.

        `replace(drafter=None)` is the plain baseline. A drafter that remembers brings along what it
        has learnt so far, and goes on by itself. The prefix cache starts empty.
        """
        refuse_unknown("attribute", changes, [name for name in vars(self) if name != "_started"])
        drafter = self.runner.drafter if self._started else self.drafter
        return dataclasses.replace(self, **{"drafter": drafter, **changes})

    def save(self, folder: Location) -> None:
        """Writes the target, its tokenizer and its defaults to a new folder that `load` reads."""
        save_model(self.target, folder, self.tokenizer, self.end_tokens, self.generation_config)

    @overload
    def generate(
        self,
        prompts: str | Request | Audio | Sequence[int] | Sequence[Mapping[str, str]],
        **settings: Any,
    ) -> Completion: ...

    @overload
    def generate(
        self, prompts: Sequence[Prompt | Request], **settings: Any
    ) -> list[Completion]: ...

    def generate(self, prompts: Any, **settings: Any) -> Completion | list[Completion]:
        """Completes one prompt, or a list of them.

        Args:
            prompts: Text, token ids, chat messages, audio or a `Request`; or a list of those.
            **settings: Fields of `Settings`. In a list, the seed is mixed with each prompt's place.

        Returns:
            A `Completion`, or for a list of prompts a list of them, in the same order. In a list,
            audio that cannot be read gives one with an `error`, and the others go on.
        """
        single = (
            is_prompt(prompts) or isinstance(prompts, Mapping) or not isinstance(prompts, Iterable)
        )
        if self.request_tokenizer.speech and getattr(prompts, "ndim", 0) > 1:
            raise InputError(
                "an array of two axes could be channels or a batch; give Audio(array) for one "
                "recording, or list(array) for one in each row"
            )
        requests, completions = _requests([prompts] if single else prompts, settings), []
        if self.request_tokenizer.speech:
            completions = self._transcribe(requests, tolerant=not single)
            return completions[0] if single else completions
        with progress("Generating", len(requests)) as advance:
            for completion in self.complete(requests):
                completions.append(completion)
                advance(1)
        return completions[0] if single else completions

    def _transcribe(self, requests: list[Request], tolerant: bool) -> list[Completion]:
        """Shows progress through each recording, as one may take hours."""
        rows, completions = list(self.request_tokenizer.tokenize_all(requests, tolerant)), []
        with progress("Transcribing", sum(row.seconds for row in rows)) as advance:
            for output in self.job(rows, stream=True):
                completions += [output.completion] if output.completion else []
                advance(output.seconds)
        return completions

    def sample(self, prompt: Prompt | Request, count: int, **settings: Any) -> list[Completion]:
        """Returns `count` independent completions of one prompt, which is prefilled only once."""
        [request] = self.encode(_requests([prompt], settings))
        return [one.completion for one in self.job(samples_of(request, count)) if one.completion]

    def stream(self, prompt: Prompt | Request, **settings: Any) -> Iterator[str]:
        """Returns the text in pieces, as it is verified. Joined, they are `generate`'s text.

        Closing or dropping the iterator ends the request, and frees its row.
        """
        job = self.job(self.encode(_requests([prompt], settings)), stream=True)
        return (output.text for output in job if output.text)

    def complete(self, requests: Iterable[Prompt | Request]) -> Iterator[Completion]:
        """Completes any number of prompts, with continuous batching.

        Args:
            requests: Prompts or `Request`s. A list is checked before any work is done. An iterator
                is read, and checked, four batches ahead of the running rows. If it raises or gives
                a bad prompt, the prompts before that are completed first.

        Returns:
            The completions in the requests' order, each as soon as those before it are done.
        """
        if isinstance(requests, str):
            raise InputError("complete takes a list of prompts; for one, use generate")
        tokenized = self.request_tokenizer.tokenize_all(iterable_of(requests, "prompts"), True)
        job = self.job(list(tokenized) if isinstance(requests, Sequence) else tokenized)
        return (output.completion for output in job if output.completion)

    def score(self, prompt: Any, text: Any = None, **settings: Any) -> Any:
        """Returns the target's log-probabilities of given text. The drafter plays no part.

        Args:
            prompt: What comes before the text, in any form that `generate` takes; or a list.
            text: The text or its token ids; or, for a list of prompts, a list. No end token is
                added. Without it, the prompt's own tokens after the first are scored.
            **settings: Those that shape the prompt, such as `chat`; and `top_logprobs`.

        Returns:
            A `Scored`, or for a list of prompts a list of them.
        """
        single = is_prompt(prompt) or isinstance(prompt, Request)
        requests = _requests([prompt] if single else prompt, settings)
        rows = self.encode(one.replace(max_new_tokens=0) for one in requests)
        require_single_windows(rows)
        texts = [text] * len(rows) if single or text is None else list(iterable_of(text, "texts"))
        if len(texts) != len(rows):
            raise InputError(f"there are {len(rows)} prompts but {len(texts)} texts")
        pairs = list(map(self.request_tokenizer.with_output, requests, rows, texts))
        results, size = list[Scored](), self.batch_size
        with progress("Scoring", len(pairs)) as advance:
            for at in range(0, len(pairs), size):
                some, outputs = zip(*pairs[at : at + size], strict=True)
                tops = [min(one.settings.top_logprobs, self.target.vocab_size) for one in some]
                most = MAX_TOP_LOGPROBS * any(tops)  # So that another number compiles nothing.
                found = self.runner.score(some, outputs, self.shape_of(some), most)
                results += map(Scored.of, outputs, tops, zip(*found, strict=True))
                advance(len(some))
        return results[0] if single else results

    def new_scheduler(self, smallest: Shape | None = None) -> Scheduler:
        """Returns a queue with a batch of its own, for a caller that drives the steps itself.

        Args:
            smallest: For a server, the least shape of its batch. It then uses few shapes, so that
                they can be compiled beforehand, and its batch shrinks when the load falls.
        """
        parts = (self.runner, self.request_tokenizer, self.prefix_cache)
        return Scheduler(*parts, self.batch_size, smallest)

    def job(self, requests: Iterable[TokenizedRequest], stream: bool = False) -> Job:
        """Returns the requests' outputs in order: after every round if `stream`, or at the end."""
        rows = max(self.batch_size, self.runner.partitioning.row_groups)
        return Job(self._runtime.scheduler, requests, stream, (1 + LOOKAHEAD) * rows)

    def encode(self, requests: Iterable[Prompt | Request]) -> list[TokenizedRequest]:
        """Tokenizes and checks every request, so that a bad one is found before any work."""
        return list(self.request_tokenizer.tokenize_all(iterable_of(requests, "prompts")))

    def require_memory(self, requests: Iterable[TokenizedRequest]) -> None:
        """Refuses a job at once if memory plainly cannot hold one of its later batches."""
        unread, count = iter(requests), LOOKAHEAD * self.batch_size
        windows = iter(lambda: list(itertools.islice(unread, count)), [])
        if len(shapes := set(map(self.shape_of, windows))) > 1:  # One is checked as it starts.
            self.runner.require_room(sorted(shapes))

    def batches(self, requests: Sequence[TokenizedRequest]) -> list[Sequence[TokenizedRequest]]:
        """Splits requests into static batches, for `begin`."""
        size = self.batch_size
        return [requests[at : at + size] for at in range(0, len(requests), size)]

    def shape_of(self, requests: Sequence[TokenizedRequest]) -> Shape:
        """Returns the smallest bucket of shapes that suits all the requests."""
        return shape_of(requests, self.batch_size, self.runner.partitioning.row_groups)

    def begin(
        self,
        requests: Sequence[TokenizedRequest],
        shape: Shape | None = None,
        prefill: Prefill | None = None,
    ) -> Batch:
        """Prefills one static batch, with no scheduler and no prefix cache, and waits for that.

        Measurements and training use it, since they need fixed shapes or the batch's state.

        Args:
            requests: Up to `batch_size` requests.
            shape: The shape of the batch, if not `shape_of` them.
            prefill: The target's prefill of these prompts, if that is done.
        """
        if any(request.is_guided for request in requests):
            raise InputError(f"measurements and training do not take {' or '.join(GUIDING)}")
        require_single_windows(requests)
        cluster.require_same(requests, "prompts or settings")
        runner, shape = self.runner, shape or self.shape_of(requests)
        CostProfiler(runner).prepare(shape)
        return self._batch(requests, shape, runner.start(requests, shape, prefill))

    def restart(self, begun: Batch, requests: Sequence[TokenizedRequest]) -> Batch:
        """Copies a batch from `begin`, for its prompts with other seeds or sampling settings."""
        state = self.runner.restart(begun.state, requests, begun.shape)
        return self._batch(requests, begun.shape, state)

    def _batch(self, requests: Sequence[TokenizedRequest], shape: Shape, state: State) -> Batch:
        states = [state_of(one, self.request_tokenizer) for one in requests]
        return Batch(self.runner, shape, self.runner.wait(state), states)

    def warm_up(self, requests: Sequence[TokenizedRequest]) -> None:
        """Compiles the programs for static batches of these requests, by running them on filler."""
        kinds = {(self.shape_of(one), stages_of(one)): one for one in self.batches(requests)}
        for (shape, _), batch in sorted(kinds.items()):
            self.begin([], shape).warm_up(batch)

    @property
    def request_tokenizer(self) -> RequestTokenizer:
        """What checks requests and turns them into token ids."""
        return RequestTokenizer(
            self.target, self.tokenizer, self.end_tokens, self.generation_config
        )

    @property
    def runner(self) -> ModelRunner:
        """What holds the weights and runs the compiled programs."""
        return self._runtime.runner

    @property
    def prefix_cache(self) -> PrefixCache:
        """The prefix cache, which all of this engine's schedulers share."""
        return self._runtime.prefix_cache

    @property
    def _runtime(self) -> _Runtime:
        require_own_process()
        with _FIRST_USE:
            if not self._started:
                # Plain decoding has nothing to verify, so no verifier need handle an empty draft.
                chosen = None if self.drafter is None else self.verifier
                runner = ModelRunner(
                    self.target, self.drafter, chosen or best_verifier(self.drafter)
                )
                cache = PrefixCache(runner, self.prefix_cache_mb * 2**20)
                scheduler = Scheduler(runner, self.request_tokenizer, cache, self.batch_size)
                self._started.append(_Runtime(runner, cache, SharedScheduler(scheduler)))
        return self._started[0]


def _requests(prompts: Iterable[Prompt | Request], settings: Mapping[str, Any]) -> list[Request]:
    prompts = list(iterable_of(prompts, "prompts"))
    if settings and any(isinstance(prompt, Request) for prompt in prompts):
        raise InputError("a Request carries its own settings; do not pass others beside it")
    return as_requests(prompts, Settings().replace(**settings))
