"""A finished cell is reported only while all that it was made from is the same."""

import dataclasses
import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.thorough

from specjax import InputError
from specjax.checkpoints import open_checkpoint
from specjax.checkpoints.fingerprint import fingerprint
from specjax.experiments import builders, runner, tables, trainings
from specjax.experiments.results import without_paths
from specjax.families import family
from specjax.system.digests import code_digest
from tests.checkpoints.test_families import QWEN3_PY
from tests.checkpoints.test_loading import TENSORS, save

DRAFTER = """
import numpy as np
from specjax.drafters import LookupDrafter
from sizes import SIZE

def make():
    return LookupDrafter(SIZE + int(np.load("table.npy")))
"""


def write_data(*prompts):
    rows = (json.dumps({"prompt": prompt, "target": "a"}) for prompt in prompts)
    Path("mine.jsonl").write_text("\n".join(rows))


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Its paths are absolute. No cell decodes anything, since only their inputs are in question."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(runner.measurement, "measure", lambda *_: {"figures": [], "outputs": []})
    for name in ("target", "draft"):
        save(tmp_path / name, words=["a", "b"])
    write_data("a", "b")
    Path("mine.py").write_text(DRAFTER)
    Path("sizes.py").write_text("SIZE = 2")
    np.save("table.npy", 1)
    drafts = {
        "model": builders.draft(str(tmp_path / "draft"), (2,)),
        "own": builders.draft("mine:make", (2,)),
    }
    task = builders.task(f"file:{tmp_path}/mine.jsonl", metric="bleu")
    study = builders.study(str(tmp_path / "target"), drafts, task, scored=2, max_new_tokens=2)
    config = builders.experiment("mine", "cpu", {"s": study})
    config.dtype = "float32"
    yield config
    for name in ("mine", "sizes"):
        sys.modules.pop(name, None)


def forget_digests():
    for cell in Path("work/cells").iterdir():
        cell.write_text(
            json.dumps({k: v for k, v in json.loads(cell.read_text()).items() if k != "inputs"})
        )


def retrained(name):
    last = "model.layers.0.mlp.up_proj.weight"
    changed = TENSORS[last].copy()
    changed[-1, -1] += 1
    save(Path(name), TENSORS | {last: changed})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: write_data("b", "b"), "the data has changed.*: s-plain-t0.json s-alpha-t0.json$"),
        (lambda: retrained("target"), "the target has changed"),
        (lambda: save(Path("target"), rope_theta=5.0), "the target has changed"),
        (lambda: save(Path("target"), repetition_penalty=1.2), "generation config has changed"),
        (lambda: retrained("draft"), "the draft 'model' has changed.*: s-alpha-t0.json$"),
        (lambda: Path("mine.py").write_text(DRAFTER + "X = 1"), "the draft 'own' has changed"),
        (lambda: Path("sizes.py").write_text("SIZE = 3"), "the draft 'own' has changed"),
        (lambda: np.save("table.npy", 2), "the draft 'own' has changed"),
    ],
)
def test_a_changed_input_is_refused_and_nothing_is_lost(config, change, message):
    first = runner.run(config, "work")
    Path("mine.py").write_text(f"# A comment is no change.{DRAFTER}")
    assert runner.run(config, "work") == first
    stored = {file: file.read_bytes() for file in Path("work").rglob("*.json")}
    change()
    with pytest.raises(InputError, match=message):
        runner.run(config, "work")
    assert stored == {file: file.read_bytes() for file in Path("work").rglob("*.json")}


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_hub_model_that_has_moved_on_can_be_pinned(config, monkeypatch, has_digests):
    latest = ["a" * 40]

    def opened(name):
        name, _, pinned = name.partition("@")
        return dataclasses.replace(open_checkpoint(name), revision=pinned or latest[0])

    monkeypatch.setattr(trainings, "open_checkpoint", opened)
    monkeypatch.setattr(trainings, "open_draft", lambda name, _: opened(name))
    config.only = "plain"
    runner.run(config, "work")
    if not has_digests:
        forget_digests()
    latest[0] = "b" * 40
    config.studies.s.drafts.model.model += "@" + "a" * 40
    with pytest.raises(InputError, match=f"target has changed.*NAME@{'a' * 40}"):
        runner.run(config, "work")
    config.studies.s.target += "@" + "a" * 40
    assert runner.run(config, "work").cells_missing == 1


@pytest.mark.parametrize("changed", ["mine.jsonl", "draft/model.safetensors", "sizes.py"])
def test_a_cell_without_digests_is_refused_if_a_file_is_newer(config, changed):
    runner.run(config, "work")
    forget_digests()
    os.utime(changed, (time.time() + 60,) * 2)
    with pytest.raises(InputError, match=f"{changed} is newer than s-plain-t0.json"):
        runner.run(config, "work")
    os.utime(changed, (0, 0))
    runner.run(config, "work")
    assert '"inputs"' in Path("work/cells/s-plain-t0.json").read_text()


def test_a_cell_from_before_the_generation_config_applied_goes_on_only_without_it(config):
    save(Path("target"), repetition_penalty=1.2)
    runner.run(config, "work")
    forget_digests()
    with pytest.raises(InputError, match="set generation_config to ignore"):
        runner.run(config, "work")
    config.generation_config = "ignore"
    assert runner.run(config, "work").cells_missing == 0


def test_the_code_of_a_users_family_counts(config, monkeypatch):
    Path("sizes.py").write_text(f"SIZE = 2\n{QWEN3_PY}")
    monkeypatch.setattr(family, "_FAMILIES", dict(family._FAMILIES))
    monkeypatch.setenv("SPECJAX_FAMILIES", "sizes")
    config.studies.s = builders.study("random:qwen3-tiny", {}, config.studies.s.task, scored=2)
    runner.run(config, "work")
    Path("sizes.py").write_text(QWEN3_PY.replace("self.norm_epsilon", "0.5"))
    with pytest.raises(InputError, match="the code of the target has changed"):
        runner.run(config, "work")


def test_a_summary_has_no_absolute_path_and_says_what_was_cut(config, tmp_path):
    study = builders.study("random:llama-tiny", {}, config.studies.s.task, scored=2)
    study.task.max_source_tokens = 3
    config.studies.s = study
    write_data("short", "a")
    assert "| 1 of 2, at 3 tokens |" in tables.markdown(runner.run(config, "work"))
    for name in ("summary.json", "results.md"):
        assert str(tmp_path) not in Path("work", name).read_text()
    paths = {"/home/me/model/": ["lookup+~/draft", "file:/data/a b.csv", "google-t5/t5-small"]}
    assert without_paths(paths) == {
        ".../model/": ["lookup+.../draft", "file:.../a b.csv", "google-t5/t5-small"]
    }


def test_the_digests_of_weights_and_code_are_pinned(config, tmp_path):
    """If one changes, every stored cell and training that holds it is taken for stale."""
    moved = shutil.copytree("target", tmp_path / "moved")
    assert [fingerprint(open_checkpoint(one))[:16] for one in (moved, "random:t5-tiny:1")] == [
        "e2e1e7e3afd750a5",
        "e75c1494176c0d5f",
    ]
    assert code_digest("mine:make")[:16] == "0fba204933d4b677"
