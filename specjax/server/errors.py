"""Errors, as the protocol writes them."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from specjax.errors import InputError

logger = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
}
# Clients try again after a 429 or a 5xx. What the model failed on once would fail again.
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    500: {"x-should-retry": "false"},
}


class Json(JSONResponse):
    """JSON in ASCII, which can also hold half of a character from a request."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False).encode()


class ApiError(Exception):
    """A refusal. `param` names the request's field that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, kind = status, _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Json:
        return Json(self.body, self.status, headers or _HEADERS.get(self.status))


def as_api_error(error: BaseException) -> ApiError:
    """Says what a client may know of any error. A fault of ours is logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(str(error))
    if isinstance(error, HTTPException):
        return ApiError(error.detail, status=error.status_code)
    # An exception's message may quote a prompt, so only its kind and its place are logged.
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s\n%s", kind, frames.rstrip())
    return ApiError(f"the server failed with {kind}", status=500)
