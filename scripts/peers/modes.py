"""Each way of running each peer, as something that can be started, asked and stopped."""

import contextlib
import dataclasses
import functools
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scripts.peers.workshop import LLAMA_CPP, Workshop, downloaded
from scripts.serving.client import call


@dataclasses.dataclass(frozen=True)
class Answer:
    seconds: float  # From the prompt's ids to the last token.
    tokens: list[int]
    version: str = ""
    decoding: float | None = None  # The part after the prefill; only specjax's is known.


Ask = Callable[[list[int], int], Answer]  # A prompt, and the most new tokens.


@dataclasses.dataclass(frozen=True)
class Mode:
    peer: str
    precision: str  # The target's.
    method: str
    start: Callable[[], contextlib.AbstractContextManager[Ask]]

    @property
    def name(self) -> str:
        return f"{self.peer}, {self.precision}, {self.method}"

    @property
    def like(self) -> str:
        """The `quantize` of specjax that it is compared with."""
        return {"int8": "int8", "q8_0": "int8", "q4_0": "int4", "q4_k_m": "int4"}.get(
            self.precision, "none"
        )


@dataclasses.dataclass(frozen=True)
class Peers:
    workshop: Workshop
    target: str
    draft: str
    threads: int

    def modes(self, peer: str) -> list[Mode]:
        listed = {
            "transformers": self._transformers,
            "ctranslate2": self._ctranslate2,
            "llama.cpp": self._llama_cpp,
        }
        return list(listed[peer]())

    def _transformers(self) -> Iterator[Mode]:
        draft = str(downloaded(self.draft))
        methods: dict[str, dict[str, Any]] = {
            "plain": {},
            "assisted": {"draft": draft},
            "assisted K = 3": {"draft": draft, "k": 3},
            "prompt lookup": {"lookup": 5},
        }
        for dtype in ("float32", "bfloat16"):
            for method, options in methods.items():
                start = functools.partial(self._worker, "transformers", dtype=dtype, **options)
                yield Mode("transformers", dtype, method, start)

    def _ctranslate2(self) -> Iterator[Mode]:
        converted = str(self.workshop.for_ctranslate2(self.target))
        for dtype in ("float32", "int8"):
            start = functools.partial(self._worker, "ctranslate2", dtype=dtype, converted=converted)
            yield Mode("ctranslate2", dtype, "plain", start)

    def llama_methods(self) -> dict[str, list[str]]:
        """Returns the flags of each way to run llama.cpp. Its draft is in int8, as ours is."""
        draft = f"--spec-type draft-simple --spec-draft-threads {self.threads}".split()
        draft += ["--model-draft", str(self.workshop.gguf(self.draft, "q8_0"))]
        ngram = ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "6"]
        return {
            "plain": [],
            "draft K = 3": [*draft, "--spec-draft-n-max", "3"],
            "draft K = 5": [*draft, "--spec-draft-n-max", "5"],
            "draft K up to 8": [*draft, "--spec-draft-n-max", "8", "--spec-draft-p-min", "0.5"],
            "n-gram": ["--spec-type", "ngram-simple", *ngram],
        }

    def _llama_cpp(self) -> Iterator[Mode]:
        for dtype in ("bf16", "f16", "q8_0", "q4_0", "q4_k_m"):
            for method, flags in self.llama_methods().items():
                yield Mode(
                    "llama.cpp", dtype, method, functools.partial(self._server, dtype, flags)
                )

    @contextlib.contextmanager
    def _worker(self, peer: str, **options: Any) -> Iterator[Ask]:
        options |= {"target": str(downloaded(self.target)), "threads": self.threads}
        script = Path(__file__).with_name("worker.py")
        with self._process([self.workshop.python(), script, peer, json.dumps(options)]) as worker:

            def ask(prompt: list[int], limit: int) -> Answer:
                assert worker.stdin is not None
                assert worker.stdout is not None
                print(json.dumps([prompt, limit]), file=worker.stdin, flush=True)
                if not (line := worker.stdout.readline()):
                    raise SystemExit(f"{peer} ended early; see {self._log}")
                return Answer(**json.loads(line))

            yield ask

    @contextlib.contextmanager
    def _server(self, dtype: str, flags: list[str]) -> Iterator[Ask]:
        def ask(prompt: list[int], limit: int) -> Answer:
            greedy = {"temperature": 0, "top_k": 1, "cache_prompt": False, "return_tokens": True}
            started = time.perf_counter()
            with call(
                f"{url}/completion", {"prompt": prompt, "n_predict": limit, **greedy}
            ) as reply:
                tokens = json.load(reply)["tokens"]
            return Answer(time.perf_counter() - started, tokens, LLAMA_CPP)

        alone = ["--ctx-size", "4096", "--parallel", "1", "--cache-ram", "0"]
        with self.llama_server(dtype, [*flags, *alone]) as url:
            yield ask

    @contextlib.contextmanager
    def llama_server(self, dtype: str, flags: list[str]) -> Iterator[str]:
        """Yields the address of llama.cpp's server, once it has loaded the target."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        model, url = self.workshop.gguf(self.target, dtype), f"http://127.0.0.1:{port}"
        command = [self.workshop.llama_program("llama-server"), "--model", model, *flags]
        command += f"--host 127.0.0.1 --port {port} --threads {self.threads}".split()
        with self._process(command) as server:
            while True:
                if server.poll() is not None:
                    raise SystemExit(f"llama.cpp ended early; see {self._log}")
                with contextlib.suppress(OSError), call(f"{url}/health"):
                    break
                time.sleep(0.2)
            yield url

    @property
    def _log(self) -> Path:
        return self.workshop.folder / "peers.log"

    @contextlib.contextmanager
    def _process(self, command: list[Any]) -> Iterator["subprocess.Popen[str]"]:
        pipe, offline = subprocess.PIPE, os.environ | {"HF_HUB_OFFLINE": "1"}
        with (
            self._log.open("a") as log,
            subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, text=True, env=offline
            ) as process,
        ):
            try:
                yield process
            finally:
                process.kill()
