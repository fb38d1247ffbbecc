"""Results as they come, a time limit, and parts that run in processes of their own."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

OUT_OF_TIME = 3
_SCRIPT = str(Path(__file__).parents[1] / "bench_accelerator")
_STARTED = time.monotonic()
_children: list[subprocess.Popen] = []


def show(**result: Any) -> None:
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in result.items()}
    print(json.dumps({**rounded, "at_s": round(time.monotonic() - _STARTED)}), flush=True)


@contextlib.contextmanager
def time_limit(minutes: float) -> Iterator[None]:
    """A thread ends the process, since a signal would wait for the compiler to return."""

    def end() -> None:
        show(out_of_time=f"{minutes:g} minutes; run it again to go on from what is compiled")
        for child in _children:
            child.kill()
        os._exit(OUT_OF_TIME)

    timer = threading.Timer(60 * minutes, end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def in_a_process(
    arguments: Sequence[str],
    variables: Mapping[str, str] | None = None,
    program: Sequence[str] = (sys.executable, _SCRIPT),
) -> tuple[int, list[dict[str, Any]]]:
    """Passes its results on as they come. Gives them, and its status, which is 1 for a crash."""
    environment, results = os.environ | dict(variables or {}), []
    with subprocess.Popen(
        [*program, *arguments], stdout=subprocess.PIPE, text=True, env=environment
    ) as child:
        _children.append(child)
        for line in child.stdout or ():
            print(line, end="", flush=True)
            results += [json.loads(line)] if line.startswith("{") else []
    return 1 if child.returncode < 0 else child.returncode, results
