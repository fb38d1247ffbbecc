"""Puts a server together, and runs it."""

import concurrent.futures
import logging
import socket

import uvicorn

from specjax.core.traits import depth_of
from specjax.engine import Engine
from specjax.engine.packing import HINT, shape_for
from specjax.options.serving import ServerOptions
from specjax.server.address import url_of
from specjax.server.choices import Spelling
from specjax.server.completions import Completions
from specjax.server.metrics import Metrics
from specjax.server.requests import RequestReader
from specjax.server.routes import create_app
from specjax.server.transcriptions import Transcriptions
from specjax.server.warm_up import warm_up
from specjax.server.worker import Worker

logger = logging.getLogger(__name__)

IDLE_SECONDS = 75  # Longer than clients keep a connection, so that none is closed under a request.


class Server:
    """An engine behind the OpenAI protocol. `root` is the name by which its target was loaded."""

    def __init__(self, engine: Engine, root: str, options: ServerOptions) -> None:
        target, self._name = engine.target, options.served_model_name or root
        lengths = options.prompt_tokens, options.max_new_tokens
        prompt, new_tokens = (min(length, target.context_length) for length in lengths)
        smallest = shape_for(1, prompt, new_tokens, 1, 1)._replace(hint=HINT)
        if engine.request_tokenizer.speech:  # Its prompt is a few tokens, and it has no hints.
            smallest = shape_for(1, 1, target.context_length, 1, 1)
        self._engine, self._smallest = engine, smallest
        reader = RequestReader(engine, options.max_new_tokens)
        metrics = Metrics(self._name, depth_of(engine.drafter))
        self._worker = Worker(engine, self._smallest, metrics)
        spelling = Spelling(reader.tokenizer, target.vocab_size)
        capacity = engine.batch_size + options.max_queue
        completions = Completions(self._name, reader, spelling, self._worker, capacity)
        transcriptions = Transcriptions(engine, self._worker, capacity)
        app = create_app(target, root, options, reader, completions, transcriptions, metrics)
        self._http = uvicorn.Server(
            uvicorn.Config(
                app,
                ws="none",
                lifespan="off",
                log_level="warning",
                access_log=False,
                server_header=False,
                timeout_keep_alive=IDLE_SECONDS,
            )
        )

    def warm_up(self) -> None:
        """Compiles the programs for the usual requests, at every size of the batch."""
        warm_up(self._engine, self._smallest)

    def run(self, bound: socket.socket) -> None:
        """Serves until `stop` or, on the main thread, SIGTERM or Ctrl-C. Requests then finish."""
        bound.listen()
        logger.info("Serving %s at %s/v1", self._name, url_of(bound))
        with concurrent.futures.ThreadPoolExecutor(1, "scheduler") as thread:
            working = thread.submit(self._worker.run)
            working.add_done_callback(self._give_up)
            try:
                self._http.run([bound])
            finally:
                self._worker.close()
            working.result()

    def stop(self) -> None:
        """Takes no more requests, and lets `run` return once those under way have finished."""
        self._http.should_exit = True

    def _give_up(self, _: object) -> None:
        """With no worker, a request would wait for ever."""
        self._http.should_exit = self._http.force_exit = True
