"""The JSON of a response, whole or as a stream of events."""

import collections
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from specjax.server.choices import Choice, Piece, Token, joined, usage_of
from specjax.server.errors import as_api_error
from specjax.server.protocol import ChatGeneration, Generation

Object = dict[str, Any]


class Reply:
    """Writes the response to one request, from the pieces of its choices."""

    def __init__(self, body: Generation, model: str, choices: Sequence[Choice]) -> None:
        self._body, self._choices = body, choices
        self._is_chat = isinstance(body, ChatGeneration)
        kind = "chat.completion" + ".chunk" * body.stream if self._is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, pieces: AsyncIterator[Piece]) -> Object:
        by_choice = collections.defaultdict[int, list[Piece]](list)
        async for piece in pieces:
            by_choice[piece.index].append(piece)
        written = _message if self._is_chat else _text
        choices = [written(joined(by_choice[choice.index])) for choice in self._choices]
        return self._head | {"choices": choices} | self._usage()

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        """The status has been sent by now, so an error is an event too."""
        options, begun = self._body.stream_options, set[int]()
        try:
            async for piece in pieces:
                # A benchmark takes any chunk for a token, so none is sent without cause.
                if not (piece.text or piece.tokens or piece.finish_reason):
                    continue
                usage = self._usage() if options.continuous_usage_stats else {}
                parts = (
                    _deltas(piece, piece.index not in begun) if self._is_chat else [_text(piece)]
                )
                begun.add(piece.index)
                yield "".join(_event(self._head | {"choices": [one]} | usage) for one in parts)
            if options.include_usage:
                yield _event(self._head | {"choices": []} | self._usage())
        except Exception as error:
            yield _event(as_api_error(error).body)
        yield "data: [DONE]\n\n"

    def _usage(self) -> Object:
        return {"usage": usage_of(self._choices, self._body.n)}


def _event(data: Object) -> str:
    return f"data: {json.dumps(data, allow_nan=False)}\n\n"


def _text(piece: Piece) -> Object:
    return _choice(piece, text=piece.text, logprobs=_text_logprobs(piece))


def _message(piece: Piece) -> Object:
    message: Object = {"role": "assistant", "content": piece.text}
    if piece.tool_calls:
        message |= {"content": piece.text or None, "tool_calls": piece.tool_calls}
    return _choice(piece, message=message, logprobs=_chat_logprobs(piece))


def _deltas(piece: Piece, is_first: bool) -> Iterator[Object]:
    if is_first:
        opening = {"role": "assistant", "content": None if piece.tool_calls else ""}
        yield _choice(Piece(piece.index), delta=opening, logprobs=None)
    delta: Object = {"content": piece.text} if piece.text else {}
    if piece.tool_calls:
        delta["tool_calls"] = [{"index": at} | call for at, call in enumerate(piece.tool_calls)]
    yield _choice(piece, delta=delta, logprobs=_chat_logprobs(piece))


def _choice(piece: Piece, **fields: Any) -> Object:
    return {"index": piece.index, **fields, "finish_reason": piece.finish_reason}


def _chat_logprobs(piece: Piece) -> Object | None:
    def shown(token: Token) -> Object:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

    if piece.tokens is None:
        return None
    return {
        "content": [shown(one) | {"top_logprobs": [*map(shown, one.top)]} for one in piece.tokens]
    }


def _text_logprobs(piece: Piece) -> Object | None:
    def top(token: Token) -> Object | None:
        """Of two tokens with the same text, the likelier is kept."""
        by_text: Object = {}
        for one in (*token.top, token):
            by_text.setdefault(one.text, one.logprob)
        return None if token.logprob is None else by_text

    if piece.tokens is None:
        return None
    return {
        "tokens": [token.text for token in piece.tokens],
        "token_logprobs": [token.logprob for token in piece.tokens],
        "top_logprobs": list(map(top, piece.tokens)),
        "text_offset": piece.offsets,
    }
