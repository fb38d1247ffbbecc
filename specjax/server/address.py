"""Where the server listens."""

import ipaddress
import re
import socket

from specjax.errors import InputError
from specjax.options.serving import ServerOptions


def bind(options: ServerOptions) -> socket.socket:
    """Takes the address. Connections are refused until the server runs.

    Raises:
        InputError: It cannot be had, or other machines could use the server without a key.
    """
    if options.api_key is not None and not re.fullmatch(r"[!-~]+", options.api_key):
        raise InputError("the API key must be visible ASCII characters, and at least one")
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4, if the name has both.
        if not (is_loopback(str(address[0])) or options.api_key or options.allow_unauthenticated):
            raise InputError(
                f"other machines can reach {options.host}; give --api-key, or "
                "--allow-unauthenticated to answer all of them"
            )
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {options.host}:{options.port}: {error}") from error
    return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    """Returns whether a host can only be this machine, whatever a name server says."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
