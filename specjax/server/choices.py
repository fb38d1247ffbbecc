"""Turns each output of the scheduler into the next piece of a choice."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from specjax.checkpoints import Tokenizer
from specjax.checkpoints.tokenizers import token_bytes
from specjax.engine import RequestOutput
from specjax.engine.detokenizer import IncrementalDetokenizer
from specjax.engine.scoring import Scored
from specjax.engine.tokenizing import TokenizedRequest
from specjax.server.errors import ApiError
from specjax.server.tools import ToolCalling

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Token(NamedTuple):
    """A token as the protocol shows it. A prompt's first has no logprob."""

    data: bytes
    logprob: float | None
    top: Sequence["Token"] = ()  # The likeliest at its place, in that order.

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Spelling:
    """Makes `Token`s from ids."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._bytes = tokenizer, token_bytes(tokenizer, vocab_size)

    def tokens(
        self,
        ids: Sequence[int],
        logprobs: Sequence[float | None],
        tops: Sequence[Mapping[int, float]] | None,
    ) -> list[Token]:
        """A token among the top ones gets the very same float, as clients compare the two."""
        return [
            self._token(token, top.get(token, logprob), [self._token(*one) for one in top.items()])
            for token, logprob, top in zip(ids, logprobs, tops or [{}] * len(ids), strict=True)
        ]

    def echoed(self, text: str, prompt: list[int], scored: Scored) -> "Piece":
        """Returns a prompt as a piece. Its text need not show a start token."""
        tops = [{}, *scored.top_logprobs] if scored.top_logprobs else None
        shows_all = self._tokenizer.decode_all(prompt) == text
        detokenizer = IncrementalDetokenizer(self._tokenizer, keep_special=shows_all)
        tokens = self.tokens(prompt, [None, *scored.logprobs], tops)
        return Piece(0, text, tokens, list(_offsets(prompt, detokenizer, 0)))

    def _token(self, token: int, logprob: float | None, top: Sequence[Token] = ()) -> Token:
        data = self._bytes.get(token) or self._tokenizer.decode_all([token]).encode()
        return Token(data, None if logprob is None else max(logprob, LOWEST_LOGPROB), top)


@dataclasses.dataclass
class Piece:
    """A part of a choice, or the whole of it.

    Attributes:
        index: The choice's.
        text: Its text.
        tokens: Its tokens, if their logprobs are wanted.
        offsets: Where each of them starts in the choice's text.
        tool_calls: The choice's calls, which come with its last piece.
        finish_reason: Only the last piece has one.
    """

    index: int
    text: str = ""
    tokens: list[Token] | None = None
    offsets: list[int] = dataclasses.field(default_factory=list)
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None


def joined(pieces: Sequence[Piece]) -> Piece:
    """Returns the whole choice, given all its pieces."""
    last, text = pieces[-1], "".join(piece.text for piece in pieces)
    tokens = (
        None if last.tokens is None else [one for piece in pieces for one in piece.tokens or ()]
    )
    offsets = [offset for piece in pieces for offset in piece.offsets]
    return dataclasses.replace(last, text=text, tokens=tokens, offsets=offsets)


def _offsets(ids: list[int], detokenizer: IncrementalDetokenizer, start: int) -> Iterator[int]:
    for token in ids:
        yield start + len(detokenizer.text)
        detokenizer.add(token)


@dataclasses.dataclass
class Choice:
    """One answer under way.

    Attributes:
        index: Its place in the response.
        row: Its request.
        spelling: With it, pieces have their tokens.
        calling: With it, text that may be a tool call is held back until the end.
        detokenizer: With it, they have their offsets.
        echo: The prompt, if it goes before its first piece.
    """

    index: int
    row: TokenizedRequest
    spelling: Spelling | None
    calling: ToolCalling | None
    detokenizer: IncrementalDetokenizer | None = None
    echo: Piece = dataclasses.field(default_factory=lambda: Piece(0))
    generated: int = 0
    last: RequestOutput | None = None
    _text: str = ""
    _shown: int = 0

    def take(self, output: RequestOutput) -> Piece:
        """Returns the piece that an output adds, or raises the error that it reports."""
        if output.error is not None:
            raise output.error
        reason = output.completion.finish_reason if output.completion else None
        if reason == "error":
            raise ApiError("the target's logits are not finite", status=500)
        is_first, self.last = self.last is None, output
        self.generated = self.generated + len(output.tokens)
        self._text += output.text
        content, calls = self._text, list[dict[str, Any]]()
        if self.calling and reason:
            content, calls = self.calling.split(content)
        elif self.calling:
            content = content[: self.calling.safe_to_show(content)]
        piece, self._shown = (
            Piece(self.index, content[self._shown :], tool_calls=calls),
            len(content),
        )
        if self.spelling:
            piece.tokens = self.spelling.tokens(output.tokens, output.logprobs, output.top_logprobs)
        if self.detokenizer:
            piece.offsets += _offsets(output.tokens, self.detokenizer, len(self.echo.text))
        if reason:
            piece.finish_reason = (
                "length" if reason == "length" else "tool_calls" if calls else "stop"
            )
        return joined([self.echo, piece]) if is_first else piece


def usage_of(choices: Sequence[Choice], samples: int) -> dict[str, Any]:
    """Counts tokens so far. A prompt counts once, however many `samples` it has."""

    def lasts(some: Iterable[Choice]) -> list[RequestOutput]:
        return [choice.last for choice in some if choice.last]

    prompt = sum(len(choice.row.prompt) for choice in choices[::samples])
    generated = sum(choice.generated for choice in choices)
    accepted = sum(last.predicted_tokens for last in lasts(choices))
    predicted = sum(len(choice.row.prediction) for choice in choices)
    cached = sum(last.cached_tokens for last in lasts(choices[::samples]))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": predicted - accepted,
        },
    }
