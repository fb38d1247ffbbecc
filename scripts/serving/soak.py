"""Thousands of requests to a server of tiny models, with disconnects and bad ones among them.

    scripts/soak_server

Each answer must be `generate`'s for its own request. Prints a line of JSON for each tenth.
"""

import collections
import concurrent.futures
import contextlib
import http.client
import json
import random
import re
import sys
import urllib.error
from typing import Any

import typer

import specjax
from scripts.serving.client import call, complete, specjax_server
from specjax.cli.terminal import print_json

TARGET, DRAFT = "random:llama-tiny", "random:llama-tiny:1"
DISTINCT, PARTS = 300, 10
BAD: list[dict[str, Any]] = [
    {"temperature": -1},
    {"max_tokens": 10**6},
    {"best_of": 3},
    {"structured_outputs": {"regex": "("}},
]
WATCHED = {
    "programs": "specjax:compiled_programs_total",
    "memory_bytes": "process_resident_memory_bytes",
    "running": "vllm:num_requests_running",
    "waiting": "vllm:num_requests_waiting",
}
Case = tuple[dict[str, Any], str]  # A body, and the text that it must get.


def main(requests: int = 5000) -> None:
    engine, chance = specjax.load(TARGET, DRAFT, dtype="float32"), random.Random(0)
    cases = [_case(engine, chance, seed) for seed in range(DISTINCT)]
    outcomes = collections.Counter[str]()
    with specjax_server("--target", TARGET, "--draft", DRAFT, "--dtype", "float32") as url:
        for _ in range(PARTS):
            for clients in (32, 8, 3, 1):
                some = [
                    (url, chance.choice(cases), chance.random())
                    for _ in range(requests // PARTS // 4)
                ]
                with concurrent.futures.ThreadPoolExecutor(clients) as threads:
                    outcomes.update(threads.map(_outcome, *zip(*some, strict=True)))
            complete(url, cases[0][0])  # By its end, every row that was abandoned has been freed.
            print_json({"requests": outcomes.total(), **outcomes, **_metrics(url)})
    sys.exit("some answers were wrong" if outcomes["wrong"] else 0)


def _case(engine: specjax.Engine, chance: random.Random, seed: int) -> Case:
    prompt = "A shared start. " * chance.randrange(6) + str(seed) * chance.randint(1, 9)
    shared: dict[str, Any] = {"seed": seed, "temperature": chance.choice([0.0, 1.0])}
    special: list[Any] = [{"stop": "e"}, {"structured_outputs": {"regex": r"\d+-x"}}]
    shared |= chance.choice(special + [{}] * 8)
    text = engine.generate(prompt, max_new_tokens=(limit := chance.randint(1, 40)), **shared).text
    special = [{"logprobs": 2}, {"prediction": {"type": "content", "content": text}}]
    extra: Any = chance.choice(special + [{}] * 8)
    return {"prompt": prompt, "max_tokens": limit, **shared, **extra}, text


def _outcome(url: str, case: Case, draw: float) -> str:
    body, expected = case
    if draw < 0.1:
        try:
            complete(url, body | BAD[int(draw * 1000) % len(BAD)])
        except urllib.error.HTTPError as error:
            return "refused" if error.code == 400 else "wrong"
        return "wrong"
    if draw < 0.2:
        with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as leaving:
            endless = {
                "prompt": body["prompt"],
                "max_tokens": 400,
                "ignore_eos": True,
                "stream": draw < 0.15,
            }
            leaving.request("POST", "/v1/completions", json.dumps(endless))
            if endless["stream"]:
                leaving.getresponse().readline()
        return "disconnected"
    if draw < 0.6:
        return "right" if complete(url, body).text == expected else "wrong"
    with call(f"{url}/v1/completions", body) as response:
        return "right" if json.load(response)["choices"][0]["text"] == expected else "wrong"


def _metrics(url: str) -> dict[str, int]:
    with call(f"{url}/metrics") as response:
        values = dict(re.findall(r"^([\w:]+)\S* (\S+)$", response.read().decode(), re.MULTILINE))
    return {name: int(float(values[metric])) for name, metric in WATCHED.items()}


def run() -> None:
    typer.run(main)
