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


def test_real_tokenizers_that_differ_are_refused():
    result = specjax("generate", "--target", "openai-community/gpt2", *T5_PAIR[2:], "hello")
    assert result.returncode == 2
    assert "tokenizers" in result.stderr
