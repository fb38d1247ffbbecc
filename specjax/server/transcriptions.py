"""Answers `/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response
from starlette.types import Message

from specjax import audio
from specjax.engine import Completion, Engine, Request, RequestOutput, Settings
from specjax.errors import InputError
from specjax.server.errors import ApiError, Json
from specjax.server.worker import Worker
from specjax.system.extras import require

MAX_UPLOAD = 2**29  # In bytes. All but the first megabyte waits in a temporary file.
FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
# Each field of the form, with the setting that it gives.
_SETTINGS = {
    "language": "language",
    "prompt": "initial_prompt",
    "temperature": "temperature",
    "top_p": "top_p",
    "seed": "seed",
}
# These are taken only with the value that they would have anyway.
_FIXED = {"stream": "false", "timestamp_granularities[]": "segment", "chunking_strategy": "auto"}


class Transcriptions:
    """The two routes' shared work. `capacity` is the most requests that may be under way."""

    def __init__(self, engine: Engine, worker: Worker, capacity: int) -> None:
        self._tokenizer, self._worker = engine.request_tokenizer, worker
        self._capacity, self._taken = capacity, 0
        if self._tokenizer.speech:  # At the start, and not in a client's first request.
            require("python_multipart", "serve")
            require("soundfile", "audio")
            require("soxr", "audio")

    @contextlib.asynccontextmanager
    async def uploaded(self, http: HttpRequest) -> AsyncIterator[FormData]:
        """Takes a place in the queue and receives the form, whose file is deleted afterwards."""
        if self._tokenizer.speech is None:
            raise ApiError("this server's model is no speech model", "model")
        if self._taken >= self._capacity:
            raise ApiError("the queue is full; try again later", status=429)
        self._taken += 1
        try:
            async with _bounded(http).form(max_files=1, max_fields=32) as form:
                yield form
        except ClientDisconnect:
            raise ApiError("the body ended early") from None
        finally:
            self._taken -= 1

    async def answer(self, http: HttpRequest, form: FormData, task: str) -> Response:
        """Transcribes the form's file. If the client goes first, its row is freed at once."""
        arrived, kind = time.monotonic(), form.get("response_format") or "json"
        if kind not in FORMATS:
            raise ApiError(f"response_format must be {', '.join(FORMATS)}", "response_format")
        if not isinstance(file := form.get("file"), UploadFile):
            raise ApiError("file must be an uploaded file, in multipart/form-data", "file")
        settings = _settings(form).replace(task=task, timestamps=kind not in ("json", "text"))
        request = Request(audio.Audio(file.file), settings, origin="the request")
        row = await asyncio.to_thread(self._tokenizer.tokenize, request, 0)

        loop, outputs = asyncio.get_running_loop(), asyncio.Queue[RequestOutput]()

        def deliver(_: int, output: RequestOutput) -> None:
            if output.finished:
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        ids = self._worker.add([row], deliver, arrived)
        done, gone = asyncio.ensure_future(outputs.get()), asyncio.ensure_future(http.receive())
        try:  # After the body, only a disconnect can come.
            await asyncio.wait([done, gone], return_when=asyncio.FIRST_COMPLETED)
            if not done.done():
                raise ClientDisconnect
        finally:
            self._worker.abort(ids)
            done.cancel()
            gone.cancel()
        if (completion := done.result().completion) is None:
            raise done.result().error or RuntimeError()
        if completion.finish_reason == "error":
            raise ApiError("the model's logits are not finite", status=500)
        return _response(completion, str(kind), task)


def _bounded(http: HttpRequest) -> HttpRequest:
    too_large = ApiError(f"the body is over the limit of {MAX_UPLOAD} bytes", status=413)
    if int(http.headers.get("content-length", 0)) > MAX_UPLOAD:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await http.receive()
        if (received := received + len(message.get("body", b""))) > MAX_UPLOAD:
            raise too_large
        return message

    return HttpRequest(http.scope, receive)


def _settings(form: FormData) -> Settings:
    settings = Settings()
    for name, value in form.multi_items():
        if name in ("file", "model", "response_format") or value == "":
            continue
        if name not in _SETTINGS:
            if str(value).lower() != _FIXED.get(name):
                raise ApiError(f"{name[:100]} = {str(value)[:100]!r} is not supported", name[:100])
            continue
        kind = Settings.__dataclass_fields__[_SETTINGS[name]].metadata["kind"]
        try:
            settings = settings.replace(**{_SETTINGS[name]: kind.parsed(name, value)})
        except InputError as error:
            raise ApiError(str(error)[:300], name) from None
    return settings


def _response(completion: Completion, kind: str, task: str) -> Response:
    segments = completion.segments or []
    if kind in ("srt", "vtt"):
        return PlainTextResponse((audio.srt if kind == "srt" else audio.vtt)(segments))
    if kind == "text":
        return PlainTextResponse(completion.text + "\n")
    body: dict[str, Any] = {"text": completion.text}
    if kind == "verbose_json":
        body |= {"task": task, "language": completion.language, "duration": completion.duration}
        body["segments"] = [{"id": at} | dataclasses.asdict(one) for at, one in enumerate(segments)]
    return Json(body | {"usage": {"type": "duration", "seconds": completion.duration}})
