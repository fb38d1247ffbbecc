import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import UNOPTIMISED

pytestmark = pytest.mark.scaling
HEAVY = ("transformers", "huggingface_hub", "sentencepiece", "typer", "orbax", "ml_collections")


def test_it_runs_without_the_heavy_dependencies(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", UNOPTIMISED)
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({HEAVY}));"
        "sys.argv[1:] = ['--tiny', '--only=t5', '--new-tokens=16', '--alpha=1', '--k=3'];"
        "runpy.run_path('scripts/bench_accelerator')"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (pair,) = json.loads(done.stdout)["pairs"].values()
    assert (pair["simulated_tokens_per_round"], pair["float32_greedy_equal"]) == (4, True)
    assert min(pair["checked_accepted"], pair["checked_rejected"]) > 0
