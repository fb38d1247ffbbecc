"""Whom the server answers."""

import contextlib
import hmac
import urllib.parse

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specjax.options.serving import ServerOptions
from specjax.server.address import is_loopback
from specjax.server.errors import ApiError


class Guard:
    """Refuses a request before its body is read, unless it may be answered.

    A web page can make its visitor's browser call the loopback address: directly, which the header
    Origin shows, or under a name of the page's own, which Host shows.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        options = self._options
        if "origin" in headers and {"*", headers["origin"]}.isdisjoint(options.allow_origin):
            return ApiError("this origin needs the server's --allow-origin", status=403)
        if options.api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(
                key.strip().encode(), options.api_key.encode()
            ):
                return None
            return ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        with contextlib.suppress(ValueError):
            host = urllib.parse.urlsplit(f"//{headers.get('host', 'localhost')}").hostname or ""
            if options.allow_unauthenticated or is_loopback(host) or host == options.host.lower():
                return None
        return ApiError("with no --api-key, the header Host must be the loopback's", status=403)
