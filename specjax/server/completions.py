"""Answers one request for completions, for as long as its client is there."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specjax.engine import RequestOutput
from specjax.engine.tokenizing import TokenizedRequest
from specjax.server.choices import Choice, Piece, Spelling
from specjax.server.errors import ApiError, Json, as_api_error
from specjax.server.protocol import MAX_CHOICES, ChatGeneration, TextGeneration
from specjax.server.requests import RequestReader
from specjax.server.responses import Reply
from specjax.server.worker import Worker

Generation = ChatGeneration | TextGeneration
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Completions:
    """The two routes' shared work. `capacity` is the most choices that may run or wait."""

    def __init__(
        self, model: str, reader: RequestReader, spelling: Spelling, worker: Worker, capacity: int
    ) -> None:
        self._model, self._reader, self._spelling, self._worker = model, reader, spelling, worker
        self._capacity, self._taken = capacity, 0

    async def answer(self, body: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the response. If the client goes first, its rows are freed at once."""
        work = asyncio.create_task(self._answer(body, scope, receive, send))
        gone = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            gone.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await work

    async def _answer(self, body: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.monotonic()
        try:
            with self._room_for(len(body.prompts) * body.n):
                choices = await self._choices(body)
                reply = Reply(body, self._model, choices)
                async with contextlib.aclosing(self._pieces(choices, arrived)) as pieces:
                    if body.stream:
                        return await _stream(reply.events(pieces), send)
                    whole = await reply.whole(pieces)
            response: Response = await asyncio.to_thread(Json, whole)
        except Exception as error:
            response = as_api_error(error).response()
        await response(scope, receive, send)

    @contextlib.contextmanager
    def _room_for(self, count: int) -> Iterator[None]:
        if count > (most := min(MAX_CHOICES, self._capacity)):
            raise ApiError(f"its prompts times n are {count} choices; the most is {most}", "n")
        if self._taken + count > self._capacity:
            raise ApiError("the queue is full; try again soon", status=429, code="queue_full")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count

    async def _choices(self, body: Generation) -> list[Choice]:
        calling = self._reader.tool_calling(body)
        rows = await asyncio.to_thread(self._reader.rows, body, calling)
        spelling = None if body.top is None else self._spelling
        choices = [Choice(index, row, spelling, calling) for index, row in enumerate(rows)]
        if isinstance(body, TextGeneration):
            for choice in choices if spelling else ():
                choice.detokenizer = self._reader.detokenizer(choice.row)
            for at, prompt in enumerate(body.prompts if body.echo else ()):
                echo = await self._echo(prompt, rows[at * body.n], spelling)
                for choice in choices[at * body.n :][: body.n]:
                    choice.echo = echo
        return choices

    async def _echo(
        self, prompt: str | list[int], row: TokenizedRequest, spelling: Spelling | None
    ) -> Piece:
        text = prompt if isinstance(prompt, str) else self._reader.tokenizer.decode_all(prompt)
        if spelling is None:
            return Piece(0, text)
        scored = await self._worker.score(row)
        return await asyncio.to_thread(spelling.echoed, text, row.prompt, scored)

    async def _pieces(
        self, choices: Sequence[Choice], arrived: float
    ) -> AsyncGenerator[Piece, None]:
        loop, outputs = asyncio.get_running_loop(), asyncio.Queue[tuple[int, RequestOutput]]()
        ids = self._worker.add(
            (choice.row for choice in choices),
            lambda *output: loop.call_soon_threadsafe(outputs.put_nowait, output),
            arrived,
        )
        try:
            unfinished = len(choices)
            while unfinished:
                place, output = await outputs.get()
                unfinished -= output.finished
                yield choices[place].take(output)
        finally:
            self._worker.abort(ids)


async def _stream(events: AsyncIterator[str], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    async for event in events:
        await send({"type": "http.response.body", "body": event.encode(), "more_body": True})
    await send({"type": "http.response.body"})
