"""The commands on real models, as a user runs them."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
T5_PAIR = ["--target", "google-t5/t5-base", "--draft", "google-t5/t5-small"]


def specjax(*args, **environment):
    command = [sys.executable, "-m", "specjax", *args]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_translation_is_the_same_with_and_without_a_compiler_and_programs_are_kept(tmp_path):
    command = ["generate", *T5_PAIR, "translate English to German: The house is wonderful."]
    assert specjax(*command).stdout == "Das Haus ist wunderbar.\n"
    without = specjax(*command, CXX="absent", SPECJAX_CACHE_DIR=str(tmp_path))
    assert without.stdout == "Das Haus ist wunderbar.\n"
    assert "Using plain XLA" in without.stderr
    assert list(tmp_path.glob("*/programs/jit_run*"))


def test_check_passes_on_a_real_pair_with_filters():
    pair = ["--target", "openai-community/gpt2", "--draft", "distilbert/distilgpt2"]
    result = specjax("check", *pair, "--temperature", "0.8", "--top-p", "0.9", "--json")
    assert json.loads(result.stdout)["passed"], result.stdout


def test_real_models_give_the_same_tokens_on_a_mesh(tmp_path):
    """GPT-2's 12 heads split four ways and its 50,257 ids not at all; its layout is transposed."""
    rows = [{"prompt": "The river"}, {"prompt": "In the year after the war,", "temperature": 1}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"prompt": "A"}])))
    command = [
        "generate",
        "--target=openai-community/gpt2",
        "--draft=distilbert/distilgpt2",
        "--json",
    ]
    command += ["--dtype=float32", "--max-new-tokens=12", f"--input={tmp_path}/in.jsonl"]
    alone, split = (
        specjax(*command, f"--mesh={mesh}", JAX_NUM_CPU_DEVICES="8")
        for mesh in ("model=1", "data=2,model=4")
    )
    assert len(alone.stdout.splitlines()) == 3
    assert split.stdout == alone.stdout, split.stderr


def test_real_tokenizers_that_differ_are_refused():
    result = specjax("generate", "--target", "openai-community/gpt2", *T5_PAIR[2:], "hello")
    assert result.returncode == 2
    assert "tokenizers" in result.stderr
