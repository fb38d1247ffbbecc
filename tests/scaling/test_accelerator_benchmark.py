"""The benchmark's parts with tiny models. `test_transformers.py` has the one that needs torch."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.accelerator import choice, main
from tests.conftest import UNOPTIMISED

scaling = pytest.mark.scaling
# What a machine that has JAX, and has not installed specjax, may lack.
ABSENT = ("platformdirs", "transformers", "huggingface_hub", "typer", "ml_collections")


def results_of(command, monkeypatch, status=0):
    monkeypatch.setenv("XLA_FLAGS", UNOPTIMISED)
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT}));"
        f"sys.argv[1:] = {[*command.split(), '--tiny']};"
        "runpy.run_path('scripts/bench_accelerator')"
    )
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@scaling
def test_speed(monkeypatch):
    _, *results = results_of("speed --new-tokens=16 --alpha=1 --k=1 --batch=2", monkeypatch)
    timed = {(one["method"], one["sampling"]): one for one in results if "ms_per_round" in one}
    for sampling in ("greedy", "top-p"):
        assert timed["plain", sampling]["tokens_per_round"] == 1
        assert timed["K = 1", sampling]["tokens_per_round"] == 2
        assert timed["auto", sampling]["simulated_speedup"] > 0
    profiles = [one["top_kernels"] for one in results if "top_kernels" in one]
    assert [len(kernels) for kernels in profiles] == [12, 12]


@scaling
def test_exact(monkeypatch):
    _, *checks = results_of("exact --only=llama --k=2", monkeypatch)
    assert [one["passed"] for one in checks] == [True] * 6


@scaling
def test_a_way_that_cannot_run_costs_no_other_its_figure(monkeypatch):
    results = results_of("choice --choice=attention --only=llama --k=1 --new-tokens=8", monkeypatch)
    assert {one["way"]: one["ran"] for one in results if "ran" in one} == {
        "xla": True,
        "cudnn": False,
        "pallas": True,
    }
    assert any("largest_difference_from_xla" in one for one in results)


@scaling
def test_a_part_ends_at_its_time_limit(monkeypatch):
    assert "out_of_time" in results_of("speed --minutes=0.01", monkeypatch, status=3)[-1]


def test_the_list_has_every_cell_and_every_choice(capsys):
    assert main.main(["list", "--mesh=model=4"]) == 0
    lines = capsys.readouterr().out.splitlines()
    parts = [main.parser().parse_args(shlex.split(line)[1:]) for line in lines]
    cells = {
        (one.only, one.draft, one.prompt_tokens, *one.batch, *one.sampling)
        for one in parts
        if one.part == "speed"
    }
    assert len(cells) == 4 * 2 * 3 * 2
    assert {one.choice for one in parts if one.part == "choice"} == set(choice.WAYS)
