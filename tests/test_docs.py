import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_api_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    assert len(blocks) == 2
    exec("\n".join(blocks), {"__name__": __name__})


@pytest.mark.thorough
def test_the_example_drafter_keeps_the_contract_and_runs_by_name(tmp_path):
    page = (ROOT / "docs/methods.md").read_text()
    module, contract = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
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


def test_relative_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
