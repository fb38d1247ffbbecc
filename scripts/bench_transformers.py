"""specjax, plain and speculative, beside transformers' assisted generation: greedy, batch 1.

    python scripts/bench_transformers.py --torch-python VENV/bin/python --input FILE.jsonl

All take turns on each prompt, with as many threads. The peer runs in an environment of its own, in
each dtype named, because which one is faster depends on the processor.
"""

import contextlib
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import specjax
from specjax import defaults, machine
from specjax.cli.terminal import print_json
from specjax.engine.encoding import Row
from specjax.intervals import bootstrap
from specjax.kernels import describe_kernel
from specjax.kernels.build import load_library
from specjax.measure import timing
from specjax.tasks.prompt_file import read_requests

Result = dict[str, Any]  # seconds, tokens; ours also has the timing


def ours(engine: specjax.Engine, rows: list[Row]) -> Callable[[Row], Result]:
    def run(row: Row) -> Result:
        timed = timing.time_batch(engine, [row])
        seconds = timed.prefill + timed.decoding
        return {"seconds": seconds, "tokens": timed.completions[0].tokens, "timing": timed}

    engine.warm_up(rows)
    return run


def theirs(worker: "subprocess.Popen[str]", rows: list[Row]) -> Callable[[Row], Result]:
    def run(row: Row) -> Result:
        assert worker.stdin is not None
        assert worker.stdout is not None
        request = {"prompt": row.prompt, "max_new_tokens": row.settings.max_new_tokens}
        print(json.dumps(request), file=worker.stdin, flush=True)
        if not (answer := worker.stdout.readline()):
            raise SystemExit("the transformers worker ended early")
        return json.loads(answer)

    run(rows[0])  # Warms it up.
    return run


def main(
    torch_python: Annotated[Path, typer.Option(help="A Python with torch and transformers.")],
    input: Annotated[Path, typer.Option(help="Prompts; an evenly spaced sample is used.")],
    count: int = 24,
    prefix: str = "translate English to German: ",
    target: str = "google-t5/t5-large",
    draft: str = "google-t5/t5-small",
    k: int = defaults.K,
    peer_dtypes: str = "float32,bfloat16",
) -> None:
    requests = read_requests(input, specjax.Settings())
    sample = requests[:: max(1, len(requests) // count)][:count]
    engine = specjax.load(target, draft, k=k, batch_size=1, kernel="native")
    rows = engine.encode([specjax.Request(f"{prefix}{r.prompt}", r.settings) for r in sample])
    sides = {"plain": ours(engine.replace(drafter=None), rows), "speculative": ours(engine, rows)}
    with contextlib.ExitStack() as stack:
        for dtype in peer_dtypes.split(","):
            script = Path(__file__).with_name("transformers_worker.py")
            command = [
                str(torch_python),
                str(script),
                target,
                draft,
                dtype,
                str(load_library().threads),
            ]
            pipe = subprocess.PIPE
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            sides[f"transformers_{dtype}"] = theirs(stack.enter_context(worker), rows)
        results: dict[str, list[Result]] = {name: [] for name in sides}
        for index, row in enumerate(rows):
            for name in np.roll(list(sides), index).tolist():
                results[name].append(sides[name](row))
    print_json(report(results) | {"k": k, "kernel": describe_kernel(engine.target)})


def report(results: dict[str, list[Result]]) -> dict[str, Any]:
    plain, fast = ([r["timing"] for r in results[name]] for name in ("plain", "speculative"))
    columns = {
        name: ([r["seconds"] for r in side], [len(r["tokens"]) for r in side])
        for name, side in results.items()
    }
    end_to_end = {
        name: {
            "ms_per_token": 1e3 * sum(seconds) / sum(tokens),
            "over_speculative": timing.time_ratio(seconds, tokens, *columns["speculative"]),
            "interval": bootstrap(timing.time_ratio, seconds, tokens, *columns["speculative"]),
            "same_tokens_as_plain": sum(
                a["tokens"] == b["tokens"]
                for a, b in zip(results[name], results["plain"], strict=True)
            ),
            "version": results[name][0].get("version"),
        }
        for name, (seconds, tokens) in columns.items()
    }
    slow_latency, fast_latency = timing.summarise(plain), timing.summarise(fast)
    return {
        "prompts": len(plain),
        "plain": slow_latency,
        "speculative": fast_latency,
        "decoding_speedup": slow_latency.ms_per_token / fast_latency.ms_per_token,
        "decoding_speedup_interval": timing.speedup_interval(plain, fast),
        "end_to_end": end_to_end,
        "hardware": machine.describe_hardware(),
    }


if __name__ == "__main__":
    typer.run(main)
