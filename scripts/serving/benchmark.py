"""`specjax serve` beside llama.cpp's server, at 1, 4 and 16 clients. Greedy, in bfloat16.

    scripts/bench_server --workdir DIR

Each client sends its next request when its last has ended. The sides take turns on the same
prompts, and none sees a prompt twice. Prints a line of JSON for each result, and plots them in DIR.
"""

import concurrent.futures
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Option

import specjax
from scripts.peers.modes import Peers
from scripts.peers.suites import SUITES
from scripts.peers.workshop import Workshop
from scripts.serving.client import Reply, complete, specjax_server
from scripts.serving.plot import plot
from specjax.cli.terminal import print_json, showing_notes
from specjax.kernels.build import load_library
from specjax.system import machine

SUITE = SUITES["smollm2"]
REQUESTS = {1: 3, 4: 8, 16: 24}  # In one turn, by the number of clients.
LONGEST_PROMPT, LLAMA_CONTEXT = 384, 512
OURS, PLAIN, GENERATE = "specjax", "specjax, plain", "specjax, generate"
LLAMA_METHODS = ("plain", "draft K up to 8")  # The last is its best for one client, in bench_cpu.
EDITS = (
    "Rename the method worth to total_value.",
    "Change the default of least from 5 to 10.",
    "Rename the method report to summary.",
)
Ask = Callable[[dict[str, Any]], Reply]
Side = Callable[[], contextlib.AbstractContextManager[Ask]]


def main(
    workdir: Annotated[Path, Option(help="For the peers' environment, builds and models.")],
    data_dir: Annotated[Path | None, Option(help="In place of the data sets' homes.")] = None,
    peer_python: Annotated[str, Option(help="A Python that torch supports.")] = sys.executable,
    turns: Annotated[int, Option(min=1, help="How often each side runs at each load.")] = 2,
    max_new_tokens: Annotated[int, Option(min=2, max=LLAMA_CONTEXT - LONGEST_PROMPT)] = 96,
    llama: Annotated[bool, Option(help="Whether llama.cpp takes part.")] = True,
) -> None:
    workshop = Workshop(workdir.resolve(), peer_python)
    peers = Peers(workshop, SUITE.target, SUITE.draft, load_library().threads)
    engine = specjax.load(SUITE.target, SUITE.draft)
    drawn = [
        row.prompt
        for row in engine.encode(SUITE.draw(3 * turns * sum(REQUESTS.values()), data_dir))
    ]
    bodies = (
        {"prompt": one, "max_tokens": max_new_tokens, "temperature": 0}
        for one in drawn
        if len(one) <= LONGEST_PROMPT
    )
    for length in (2, 100, 200, LONGEST_PROMPT):  # `generate` has a program for each.
        engine.generate([length] * length, max_new_tokens=2)
    lines = []
    with (
        specjax_server("--target", SUITE.target, "--draft", SUITE.draft) as ours,
        specjax_server("--target", SUITE.target) as plain,
    ):
        for clients, count in REQUESTS.items():
            sides: dict[str, Side] = {OURS: _running(ours), PLAIN: _running(plain)}
            if clients == 1:
                sides[GENERATE] = lambda: contextlib.nullcontext(
                    functools.partial(_generate, engine)
                )
            for method in LLAMA_METHODS * llama:
                sides[f"llama.cpp, {method}"] = functools.partial(_llama, peers, method, clients)
            shares = [[next(bodies) for _ in range(count)] for _ in range(turns)]
            lines += _in_turns(sides, shares, clients)
        print_json({"hardware": machine.describe_hardware(), "edits": _edits(engine, ours, plain)})
    plot([line for line in lines if line["side"] != GENERATE], workdir / "serving.png")


def _running(url: str) -> Side:
    return lambda: contextlib.nullcontext(functools.partial(complete, url))


@contextlib.contextmanager
def _llama(peers: Peers, method: str, clients: int) -> Any:
    """It is started for each turn, with a slot for each client."""
    slots = ["--parallel", str(clients), "--ctx-size", str(clients * LLAMA_CONTEXT)]
    with peers.llama_server("bf16", [*peers.llama_methods()[method], *slots]) as url:
        complete(url, {"prompt": "Warm up.", "max_tokens": 4})
        yield functools.partial(complete, url)


def _generate(engine: specjax.Engine, body: dict[str, Any]) -> Reply:
    started = time.perf_counter()
    done = engine.generate(body["prompt"], max_new_tokens=body["max_tokens"])
    seconds = time.perf_counter() - started
    return Reply(done.text, len(done.tokens), seconds, seconds)


def _in_turns(sides: dict[str, Side], shares: Sequence[list], clients: int) -> list[dict[str, Any]]:
    replies, seconds = {name: list[Reply]() for name in sides}, dict.fromkeys(sides, 0.0)
    for turn, bodies in enumerate(shares):
        for name in np.roll(list(sides), turn).tolist():
            with sides[name]() as ask, concurrent.futures.ThreadPoolExecutor(clients) as threads:
                started = time.perf_counter()
                replies[name] += threads.map(ask, bodies)
                seconds[name] += time.perf_counter() - started
    lines = []
    for name, own in replies.items():
        line = {"side": name, "clients": clients, "requests": len(own)}
        line["tokens_per_s"] = sum(one.tokens for one in own) / seconds[name]
        line["same_as_plain"] = sum(
            a.text == b.text for a, b in zip(own, replies[PLAIN], strict=True)
        )
        if name != GENERATE:
            decoding = sum(one.seconds - one.first_token for one in own)
            line["first_token_s"] = statistics.median(one.first_token for one in own)
            line["ms_per_token"] = 1e3 * decoding / sum(one.tokens - 1 for one in own)
        print_json(line)
        lines.append(line)
    return lines


def _edits(engine: specjax.Engine, ours: str, plain: str) -> list[dict[str, Any]]:
    """Times each edit end to end. The request comes first, so no prefix cache has the code."""
    code, results = Path(__file__).with_name("edited.txt").read_text(), []
    predicted = {"prediction": {"type": "content", "content": code}}
    complete(ours, {"prompt": "Warm up.", "max_tokens": 8} | predicted)
    for edit in EDITS:
        text = f"{edit} Reply with the whole class, and nothing else.\n\n```python\n{code}```"
        [row] = engine.encode([[{"role": "user", "content": text}]])
        body = {"prompt": row.prompt, "max_tokens": 400, "temperature": 0}
        slow, fast = complete(plain, body), complete(ours, body | predicted)
        times = {
            "plain_s": slow.seconds,
            "predicted_s": fast.seconds,
            "speedup": slow.seconds / fast.seconds,
        }
        results.append({"tokens": fast.tokens, "same": slow.text == fast.text, **times})
    return results


def run() -> None:
    with showing_notes():
        typer.run(main)
