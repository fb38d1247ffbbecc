"""Times whisper-small beside transformers and CTranslate2, from WAV files to tokens, in turns.

    scripts/bench_speech --workdir DIR --data-dir DATA

DATA is from scripts/speech_data. Every side decodes greedily, in English, with no timestamps. Each
peer first tries its settings on other clips, and keeps the fastest. The result is one line of JSON.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Option

import specjax
from scripts.peers.benchmark import PRECISIONS, REST_SECONDS
from scripts.peers.workshop import Workshop, downloaded
from specjax.cli.terminal import print_json, showing_notes
from specjax.engine import Engine
from specjax.kernels import describe_kernel
from specjax.kernels.build import load_library
from specjax.system import machine
from specjax.system.intervals import bootstrap
from specjax.tasks import Task, load_task

logger = logging.getLogger("specjax.speech")

FORMAT_VERSION = 1
BATCH_SIZES = (1, 8)
Answer = tuple[float, list[list[int]]]  # The seconds, and each clip's tokens.
Ask = Callable[[Sequence[str]], Answer]


@dataclasses.dataclass(frozen=True)
class Mode:
    """One way to run a peer. `like` is the `quantize` of specjax that it is compared with."""

    peer: str
    like: str
    options: dict[str, Any]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        shown = {n: v for n, v in self.options.items() if n not in ("draft", "converted")}
        return ", ".join(f"{name}={value}" for name, value in (shown | self.environment).items())


def main(
    workdir: Annotated[Path, Option(help="For the peers' environment and converted model.")],
    data_dir: Annotated[Path, Option(help="A folder from scripts/speech_data.")],
    target: str = "openai/whisper-small",
    draft: str = "openai/whisper-tiny",
    peer_python: Annotated[str, Option(help="A Python that torch supports.")] = sys.executable,
) -> None:
    workshop = Workshop(workdir.resolve(), peer_python)
    task = load_task("speech", data_dir=data_dir)
    clips = _paths(task)
    trial = _paths(load_task("speech", split="train", data_dir=data_dir))[: max(BATCH_SIZES)]
    start = functools.partial(_started, workshop.python(), str(downloaded(target)))
    results, decoding = [], {}
    for like, precision in PRECISIONS.items():
        if like == "int4":  # No peer has it.
            continue
        engine = specjax.load(target, draft, quantize=like, batch_size=1)
        decoding[precision] = specjax.bench(engine, clips, language="en")
        for size in BATCH_SIZES:
            modes = [one for one in _modes(workshop, target, draft, size) if one.like == like]
            chosen = _fastest(modes, start, trial[:size])
            sized = engine.replace(batch_size=size)
            sides = {"specjax": _ours(sized), "specjax, plain": _ours(sized.replace(drafter=None))}
            with contextlib.ExitStack() as stack:
                sides |= {mode.peer: stack.enter_context(start(mode)) for mode in chosen}
                answers = _in_turns(sides, trial[:size], clips)
            figures = {name: _figures(answers, name, task, engine) for name in answers}
            for mode in chosen:
                figures[mode.peer]["mode"] = str(mode)
            logger.info("%s, batch %d: %s", precision, size, figures)
            results.append({"precision": precision, "batch_size": size, "sides": figures})
    print_json(
        {
            "format_version": FORMAT_VERSION,
            **{"target": target, "draft": draft, "clips": len(clips)},
            "audio_seconds": sum(row.seconds for row in engine.encode(clips)),
            "hardware": machine.describe_hardware(),
            "kernel": describe_kernel(engine.target).partition(", int8")[0],
            "decoding": decoding,
            "end_to_end": results,
        }
    )


def _paths(task: Task) -> list[str]:
    return [os.path.abspath(vars(example.source)["name"]) for example in task.examples]


def _modes(workshop: Workshop, target: str, draft: str, batch_size: int) -> Iterator[Mode]:
    """transformers assists at batch 1 alone. CTranslate2 has no bfloat16 on a CPU."""
    for dtype in ("float32", "bfloat16") * (batch_size == 1):
        for k in (0, 8):
            yield Mode(
                "transformers", "none", {"dtype": dtype, "k": k, "draft": str(downloaded(draft))}
            )
    converted = str(workshop.for_ctranslate2(target))
    for like, dtype in {"none": "float32", "int8": "int8"}.items():
        for workers in sorted({1, min(batch_size, load_library().threads)}):
            options = {"dtype": dtype, "workers": workers, "converted": converted}
            for mkl in "01":
                yield Mode("ctranslate2", like, options, {"CT2_USE_MKL": mkl})


@contextlib.contextmanager
def _started(python: Path, target: str, mode: Mode) -> Iterator[Ask]:
    options = json.dumps(mode.options | {"target": target, "threads": load_library().threads})
    command = [str(python), str(Path(__file__).with_name("worker.py")), mode.peer, options]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with subprocess.Popen(command, env=os.environ | quiet | mode.environment, **pipes) as worker:

        def ask(paths: Sequence[str]) -> Answer:
            assert worker.stdin is not None
            assert worker.stdout is not None
            print(json.dumps(paths), file=worker.stdin, flush=True)
            if not (line := worker.stdout.readline()):
                sys.exit(f"{mode.peer} failed with {mode}")
            return (answer := json.loads(line))["seconds"], answer["tokens"]

        yield ask


def _fastest(modes: Sequence[Mode], start: Callable, clips: Sequence[str]) -> list[Mode]:
    seconds = []
    for mode in modes:
        with start(mode) as ask:
            ask(clips[:1])
            seconds.append(min(ask(clips)[0] for _ in range(2 if len(clips) == 1 else 1)))
        logger.info("%s, %s: %.1f s", mode.peer, mode, seconds[-1])
    slowest_first = (modes[at] for at in np.argsort(seconds)[::-1])
    return list({mode.peer: mode for mode in slowest_first}.values())


def _ours(engine: Engine) -> Ask:
    def ask(paths: Sequence[str]) -> Answer:
        started = time.perf_counter()
        completions = engine.generate(list(paths), language="en")
        return time.perf_counter() - started, [one.tokens for one in completions]

    return ask


def _in_turns(
    sides: dict[str, Ask], trial: Sequence[str], clips: Sequence[str]
) -> dict[str, list[Answer]]:
    """Each side is warmed up on the trial batch, whose size every later one has."""
    answers: dict[str, list[Answer]] = {name: [] for name in sides}
    for ask in sides.values():
        ask(trial)
    for turn, at in enumerate(range(0, len(clips), len(trial))):
        for name in np.roll(list(sides), turn).tolist():
            time.sleep(REST_SECONDS)
            answers[name].append(sides[name](clips[at : at + len(trial)]))
    return answers


def _figures(answers: dict[str, list[Answer]], name: str, task: Task, engine: Engine) -> dict:
    def texts(side: str) -> list[str]:
        assert engine.tokenizer is not None
        outputs = (tokens for _, batch in answers[side] for tokens in batch)
        return [engine.tokenizer.decode(tokens).strip() for tokens in outputs]

    def ratio(theirs: np.ndarray, ours: np.ndarray) -> float:
        return float(np.sum(theirs) / np.sum(ours))

    times = [[seconds for seconds, _ in answers[side]] for side in (name, "specjax")]
    return {
        "seconds": sum(times[0]),
        "time_over_ours": ratio(*map(np.array, times)),
        "interval": bootstrap(ratio, *times),
        "wer": task.score(texts(name))["wer"].value,
        "same_as_plain": sum(map(str.__eq__, texts(name), texts("specjax, plain"))),
    }


def run() -> None:
    with showing_notes():
        typer.run(main)
