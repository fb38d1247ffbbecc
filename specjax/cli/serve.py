"""`specjax serve`"""

import dataclasses
import os
from typing import Annotated

from specjax import cluster
from specjax.cli import options
from specjax.cli.ending import leaving_signals
from specjax.errors import InputError
from specjax.options.fields import OptionSet
from specjax.options.loading import SERVE, LoadOptions
from specjax.options.serving import ServerOptions
from specjax.system import extras


def serve(
    pair: options.Pair,
    serving: Annotated[ServerOptions, OptionSet(ServerOptions)],
    loading: Annotated[LoadOptions, SERVE],
) -> None:
    """Answer the OpenAI protocol over HTTP."""
    if cluster.size() > 1:
        raise InputError("a server runs on one host; start one on each, behind a load balancer")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        extras.require(module, "serve")
    from specjax.server.address import bind

    if serving.api_key is None:
        serving = dataclasses.replace(serving, api_key=os.environ.get("SPECJAX_API_KEY"))
    with bind(serving) as socket:  # Before the weights, which may take minutes.
        from specjax.server.server import Server

        server = Server(pair.load(loading), pair.target, serving)
        server.warm_up()
        with leaving_signals():
            server.run(socket)
