import functools
import importlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import specjax
from specjax.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "tests/README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]
SHRUNK = {
    r"google-t5/t5-large|gs://\S+/t5_base": "random:t5-tiny",
    r"google-t5/t5-(small|base)|gs://\S+/t5_small": "random:t5-tiny:1",
    r"--tokenizer gs://\S+": "",
    r"HuggingFaceTB/\S+": "random:llama-tiny",
    "--minutes 30": "--steps 2",
    "--max-k 10": "--max-k 2",
    "v4:2x2x4": "h100:4 --no-compile",
}


def shrunk(text):
    """An example with tiny models for its real ones, so that it runs offline."""
    return functools.reduce(lambda text, change: re.sub(*change, text), SHRUNK.items(), text)


def python_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands_in(page, program):
    text = (ROOT / page).read_text().replace("\\\n", "")
    return re.findall(rf"^    {program} (.*)", text, re.MULTILINE)


@pytest.mark.thorough
@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_python_examples_run(page, capsys):
    exec(shrunk("\n".join(python_in(page))), {"__name__": __name__})
    assert capsys.readouterr().out


@pytest.mark.thorough
def test_the_task_example_runs(capsys):
    from configs.leviathan_ende import get_config

    offline = f"count=2, data_dir={str(get_config('tiny').data_dir)!r}"
    exec(shrunk(python_in("docs/tasks.md")[0]).replace("count=200", offline), {})
    assert "bleu" in capsys.readouterr().out


@pytest.mark.thorough
@pytest.mark.parametrize("page", ["README.md", "docs/cli.md", "docs/models.md", "docs/training.md"])
def test_the_commands_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [json.dumps({"prompt": f"line {index}"}) for index in range(10)]
    Path("prompts.jsonl").write_text("\n".join(rows))
    Path("prompts.txt").write_text("one\ntwo\n")
    commands = commands_in(page, "specjax(?! run)")
    assert commands
    for command in commands:
        assert "://" not in shrunk(command)  # These tests have the network.
        with pytest.raises(SystemExit) as stopped:
            main([*shlex.split(shrunk(command), comments=True), "--max-new-tokens=8"])
        assert stopped.value.code == 0, command
        assert capsys.readouterr().out


def test_the_experiments_name_configs_and_fields_that_exist():
    launchers = r"(?:specjax run|python -m experiments\.run|scripts/launch_\w+ run)"
    commands = [command for page in PAGES for command in commands_in(page, launchers)]
    commands = [command for command in commands if not command.startswith("mine.py")]
    assert len(commands) > 10
    for command in commands:
        name, preset = re.search(r"(?:^|--config configs/)(\w+)(?:\.py)?:(\w+)", command).groups()
        config = importlib.import_module(f"configs.{name}").get_config(preset)
        for field in re.findall(r"--config\.([\w.]+)=", command):
            assert config[field] is not None


@pytest.mark.thorough
def test_the_example_drafter_keeps_the_contract_and_runs_by_name(tmp_path):
    page = (ROOT / "docs/methods.md").read_text()
    module, _, contract = python_in("docs/methods.md")
    (tmp_path / "favourite.py").write_text(module)
    (tmp_path / "contract.py").write_text(f"from favourite import make\n{contract}")
    commands = [
        line.split() for line in re.findall(r"^    (specjax .*favourite.*)", page, re.MULTILINE)
    ]
    assert len(commands) == 2
    study = "--config.studies.spec_bench"
    experiment = [
        "-m",
        "experiments.run",
        f"--config={ROOT}/configs/methods.py:tiny",
        "--workdir=out",
    ]
    experiment += [f"{study}.drafts.lookup.model=favourite:make", f"{study}.scored=2"]
    for command in (["contract.py"], *(["-P", "-m", *command] for command in commands), experiment):
        subprocess.run(
            [sys.executable, *command],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            check=True,
        )


@pytest.mark.thorough
def test_the_example_factory_gets_its_options_and_checkpoint_and_is_counted(
    tmp_path, monkeypatch, run
):
    (tmp_path / "shallow.py").write_text(python_in("docs/methods.md")[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    [command] = commands_in("docs/methods.md", r"specjax(?= .*shallow)")
    status, printed, _ = run(*shlex.split(shrunk(command)), "--max-new-tokens=4", "--json")
    assert status == 0
    cut = specjax.load_model("random:t5-tiny:1", "float32").first_layers(1)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(cut))
    cells = json.loads(printed)["cells"]
    assert [(one["k"], one["draft_parameters"]) for one in cells] == [
        (1, parameters),
        (2, parameters),
    ]


def test_relative_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_each_trap_has_a_test():
    rows = re.findall(r"^\| .* \| `(\S+)` \| `(\w+)` \|$", PAGES[1].read_text(), re.MULTILINE)
    assert len(rows) == 40
    for file, name in rows:
        assert f"def test_{name}(" in (ROOT / "tests" / file).read_text(), name
