"""The routes."""

import asyncio
import functools
import time
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from specjax.core import Model
from specjax.engine.prompts import continuation_ids
from specjax.engine.request import valid_text
from specjax.errors import InputError
from specjax.options.serving import ServerOptions
from specjax.server import protocol
from specjax.server.completions import Completions
from specjax.server.errors import ApiError, Json, as_api_error
from specjax.server.guard import Guard
from specjax.server.metrics import Metrics
from specjax.server.requests import RequestReader
from specjax.server.transcriptions import Transcriptions

Body = TypeVar("Body", bound=protocol.ForModel)


class _Answer(Response):
    """A response that `Completions` sends by itself."""

    def __init__(self, answer: Any) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(scope, receive, send)


def create_app(
    target: Model,
    root: str,
    options: ServerOptions,
    reader: RequestReader,
    completions: Completions,
    transcriptions: Transcriptions,
    metrics: Metrics,
) -> FastAPI:
    """Makes the application. `root` is the name by which the target was loaded."""
    app = FastAPI(openapi_url=None, default_response_class=Json)
    name, tokenizer = options.served_model_name or root, reader.tokenizer
    context = {"max_model_len": target.context_length}
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "specjax"}
    card |= {"root": root, **context}

    def require_model(model: str | None) -> None:
        if model not in (None, name):
            message = f"there is no model {str(model)[:100]!r}; this server has {name!r}"
            raise ApiError(message, "model", 404, "model_not_found")

    async def read(request: Request, kind: type[Body]) -> Body:
        body = await asyncio.to_thread(kind.parse, await _bounded_body(request))
        require_model(body.model)
        return body

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read(request, protocol.ChatGeneration)
        return _Answer(functools.partial(completions.answer, body))

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        body = await read(request, protocol.TextGeneration)
        return _Answer(functools.partial(completions.answer, body))

    async def speech(request: Request, task: str) -> Response:
        async with transcriptions.uploaded(request) as form:
            require_model(str(form.get("model") or name))
            return await transcriptions.answer(request, form, task)

    @app.post("/v1/audio/transcriptions")
    async def transcription(request: Request) -> Response:
        return await speech(request, "transcribe")

    @app.post("/v1/audio/translations")
    async def translation(request: Request) -> Response:
        return await speech(request, "translate")

    @app.get("/v1/models")
    async def models() -> Response:
        return Json({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        require_model(model)
        return Json(card)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read(request, protocol.Tokenize)
        bare = functools.partial(continuation_ids, tokenizer=tokenizer, after=None)
        encode = tokenizer.encode if body.add_special_tokens else bare
        tokens = await asyncio.to_thread(encode, valid_text(body.prompt))
        return Json({"tokens": tokens, "count": len(tokens), **context})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read(request, protocol.Detokenize)
        if max(body.tokens, default=0) >= target.vocab_size:
            raise ApiError(f"tokens must be below the vocabulary's {target.vocab_size}", "tokens")
        return Json({"prompt": await asyncio.to_thread(tokenizer.decode_all, body.tokens)})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return Json(reader.tokenizer_info)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return Response()

    @app.get("/metrics")
    async def counters() -> Response:
        return Response(metrics.text(), media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    for refusal in (ApiError, InputError, HTTPException):
        app.add_exception_handler(refusal, _refuse)
    app.add_middleware(Guard, options=options)
    if options.allow_origin:  # It is outside the guard, as a browser's first question has no key.
        anything: Any = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=options.allow_origin, **anything)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    return as_api_error(error).response(error.headers if isinstance(error, HTTPException) else None)


async def _bounded_body(request: Request) -> bytes:
    too_large = ApiError(f"the body is over the limit of {protocol.MAX_BODY} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > protocol.MAX_BODY:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > protocol.MAX_BODY:
                raise too_large
    except ClientDisconnect:
        raise ApiError("the body ended early") from None
    return bytes(body)
