"""Starts `specjax serve`, and calls any server of the protocol on this machine."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclasses.dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    first_token: float  # In seconds from the request, as is the next.
    seconds: float


def call(url: str, body: Any = None) -> Any:
    """Returns the open response."""
    data = None if body is None else json.dumps(body).encode()
    return _DIRECT.open(urllib.request.Request(url, data, {"Content-Type": "application/json"}))


def complete(url: str, body: dict[str, Any]) -> Reply:
    """Streams a text completion."""
    started, first, text, tokens = time.perf_counter(), 0.0, "", 0
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    with call(f"{url}/v1/completions", streamed) as response:
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise RuntimeError(chunk["error"])
                first = first or time.perf_counter() - started
                text += "".join(choice["text"] for choice in chunk["choices"])
                tokens = chunk["usage"]["completion_tokens"] if chunk.get("usage") else tokens
    return Reply(text, tokens, first, time.perf_counter() - started)


@contextlib.contextmanager
def specjax_server(*flags: str) -> Iterator[str]:
    """Yields the server's address, once it is warm."""
    command = [sys.executable, "-m", "specjax", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if line.startswith("Serving"):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
                    yield line.split()[-1].removesuffix("/v1")
                    return
            sys.exit("the server did not start")
        finally:
            process.terminate()
            process.wait()
