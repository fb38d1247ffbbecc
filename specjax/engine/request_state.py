"""What the host knows of a request that is under way, and what it reports of it."""

import collections
import dataclasses

from specjax.core import Finish, Origin
from specjax.engine.completion import Completion, FinishReason, split_into_rounds
from specjax.engine.prediction import Prediction
from specjax.engine.report import Report
from specjax.engine.scoring import first_of
from specjax.engine.token_details import TopToken, text_of, token_details
from specjax.engine.tokenizing import RequestTokenizer, TokenizedRequest
from specjax.errors import InputError

_REASONS: dict[int, FinishReason] = {
    Finish.EOS: "eos",
    Finish.LENGTH: "length",
    Finish.STOP: "stop",
    Finish.ERROR: "error",
}


@dataclasses.dataclass(frozen=True)
class RequestOutput:
    """What a request has produced since its last output.

    Attributes:
        id: The id that `Scheduler.add` returned.
        request: The request, as token ids.
        text: The new text. It never splits a character or shows a part of a stop string.
        tokens: The new token ids.
        completion: The whole result. Only the last output has it.
        error: What kept the request from finishing, such as a lack of memory. An output that has
            one is the request's last.
        logprobs: The target's log-probability of each new token.
        top_logprobs: With the setting of that name, the likeliest ids at each new token's place,
            with their log-probabilities.
        cached_tokens: How many of the prompt's tokens the prefix cache had.
        predicted_tokens: How many tokens of its predicted output have appeared so far.
        seconds: For speech, how much more of the recording has been transcribed.
    """

    id: int
    request: TokenizedRequest
    text: str = ""
    tokens: list[int] = dataclasses.field(default_factory=list)
    completion: Completion | None = None
    error: Exception | None = None
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] | None = None
    cached_tokens: int = 0
    predicted_tokens: int = 0
    seconds: float = 0.0

    @property
    def finished(self) -> bool:
        """Whether this is the request's last output."""
        return self.completion is not None or self.error is not None


@dataclasses.dataclass(eq=False)
class RequestState:
    """A request and its tokens so far. `id`, `stream` and `group` are those of `Scheduler.add`."""

    request: TokenizedRequest
    tokenizer: RequestTokenizer
    id: int = 0
    stream: bool = False
    group: object = None
    completion: Completion | None = None
    dead_end: str | None = None  # Why its grammar has allowed no token, if it ended so.
    cached_tokens: int = 0
    # An entry for each token, under the names of the fields of `Log` and `Details`.
    _log: dict[str, list] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    _reported: int = 0

    def __post_init__(self) -> None:
        self.detokenizer = self.tokenizer.detokenizer(self.request)  # None if there is no text.
        self.constraint = self.tokenizer.constraint(self.request)
        self._prediction = Prediction(self.request.prediction) if self.request.prediction else None

    @property
    def tokens(self) -> list[int]:
        """Its output so far."""
        return self._log["token"]

    def hint(self) -> list[int]:
        """Returns the host's own draft: its prediction's next tokens, or text that is forced."""
        predicted = self._prediction.draft() if self._prediction else []
        forced = self.constraint.forced() if self.constraint else []
        agrees = len(predicted) >= len(forced) and predicted[:1] == forced[:1]
        return predicted if agrees or not forced else forced

    def read(self, report: Report, slot: int) -> None:
        """Takes the slot's new tokens, up to one that completes a stop string."""
        finish, count, text = report.finish[slot], report.added[slot], self.detokenizer
        if text is not None:
            with_text = report.log.token[slot, : count - (finish == Finish.EOS)].tolist()
            for taken, token in enumerate(with_text, 1):
                text.add(token)
                if text.stopped:
                    count = taken
                    break
            if finish != Finish.RUNNING:
                text.finish()
            finish = Finish.STOP if text.stopped else finish
        columns, settings = dict(vars(report.log)), self.request.settings
        details, is_wanted = columns.pop("details"), settings.token_details or settings.top_logprobs
        for name, entries in (columns | (vars(details) if is_wanted else {})).items():
            self._log[name] += entries[slot, :count].tolist()
        for guide in (self.constraint, self._prediction):
            if guide is not None:
                guide.add(report.log.token[slot, :count].tolist())
        if finish == Finish.ERROR and self.constraint:
            self.dead_end = self.constraint.why_stuck()
        if finish != Finish.RUNNING:
            self.completion = self._completed(_REASONS[finish])

    def output(self) -> RequestOutput | None:
        """Returns what is new since the last output, or None if there is nothing to report yet."""
        tokens = self._log["token"][self._reported :]
        if self.completion is None and not (self.stream and tokens):
            return None
        if self.dead_end:
            error = InputError(f"prompt {self.request.id!r}: structured_outputs: {self.dead_end}")
            return RequestOutput(self.id, self.request, error=error)
        new, self._reported = slice(self._reported, None), self._reported + len(tokens)
        text = "" if self.detokenizer is None else self.detokenizer.release()
        return RequestOutput(
            self.id,
            self.request,
            text,
            tokens,
            self.completion,
            logprobs=self._log["logprob"][new],
            top_logprobs=self._likeliest(new) if self.request.settings.top_logprobs else None,
            cached_tokens=self.cached_tokens,
            predicted_tokens=self._prediction.accepted if self._prediction else 0,
        )

    def check_input(self) -> None:
        """Ends with an error if its input can no longer be read, as a deleted recording cannot."""

    def following(self) -> "RequestState | None":
        """Returns what goes on under the same id once this has ended, as a next window does."""
        return None

    def _completed(self, reason: FinishReason) -> Completion:
        origins, settings = list(map(Origin, self._log["origin"])), self.request.settings
        details = None
        if settings.token_details:
            stream, tokenizer = (
                self.tokenizer.detokenizer(self.request, False),
                self.tokenizer.tokenizer,
            )
            details = list(token_details(self._log, stream, tokenizer, reason == "eos"))
        return Completion(
            id=self.request.id,
            text="" if self.detokenizer is None else self.detokenizer.text,
            tokens=self._log["token"],
            finish_reason=reason,
            logprobs=self._log["logprob"],
            origins=origins,
            rejected_tokens=[
                token if origin == Origin.CORRECTED else None
                for token, origin in zip(self._log["rejected"], origins, strict=True)
            ],
            by_round=split_into_rounds(origins, self._log["drafted"]),
            seed=self.request.seed,
            top_logprobs=self._top_logprobs() if settings.top_logprobs else None,
            details=details,
        )

    def _likeliest(self, places: slice) -> list[dict[int, float]]:
        count = min(self.request.settings.top_logprobs, self.tokenizer.target.vocab_size)
        return first_of(count, self._log["top_logprobs"][places], self._log["top_ids"][places])

    def _top_logprobs(self) -> list[list[TopToken]]:
        text, tokenizer = self.request.prompt + self._log["token"], self.tokenizer.tokenizer
        return [
            [
                TopToken(token, text_of(token, text[max(0, at - 4) : at], tokenizer), logprob)
                for token, logprob in top.items()
            ]
            for at, top in enumerate(self._likeliest(slice(None)), len(self.request.prompt))
        ]
