"""The options of `specjax serve`."""

import dataclasses
import re
from collections.abc import Sequence

from specjax.options.fields import SWITCH, Kind, Options, is_list_of, option, optional, whole

_NAME = Kind("a name", lambda name: isinstance(name, str) and name != "" and name.isprintable())
_ORIGINS = Kind(
    "a scheme, a host and perhaps a port, such as http://localhost:3000; or *",
    lambda origins: is_list_of(re.compile(r"\*|[\w+-]+://[^/\s]+").fullmatch, origins),
    metavar="ORIGIN",
    store=tuple,
    repeatable=True,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    """Where a server listens, whom it answers, and what it prepares for."""

    host: str = option(
        "127.0.0.1", _NAME, "The address to listen on. Any but the loopback needs --api-key."
    )
    port: int = option(8000, whole(0, 65535), "The port; 0 picks a free one.")
    # It is checked by the server, since the message of a `Kind` would show it.
    api_key: str | None = option(
        None,
        Kind("text", lambda _: True, metavar="KEY"),
        "The bearer token that requests must have. The default is $SPECJAX_API_KEY.",
    )
    allow_unauthenticated: bool = option(
        False, SWITCH, "Answer anyone who can reach the address, with no key."
    )
    allow_origin: Sequence[str] = option((), _ORIGINS, "Let pages from this origin call it.")
    served_model_name: str | None = option(
        None, optional(_NAME), "The name that requests give as model. The default is --target."
    )
    max_queue: int = option(
        256, whole(0, 10**6), "The most requests that may wait for a row. More get status 429."
    )
    max_new_tokens: int = option(
        512, whole(1), "The limit of a request that gives none, unless the model has its own."
    )
    prompt_tokens: int = option(
        512, whole(1), "Compile at the start for prompts up to this long. Longer ones work too."
    )
