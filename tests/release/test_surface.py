import re
from pathlib import Path

import pytest

from tests.release.surface import ROOT, surface

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_the_public_surface_is_the_pinned_one():
    """Lines may be added, or gain optional arguments. Nothing in them may go or change."""
    pytest.importorskip("ml_collections")
    assert surface() == PINNED


def test_the_manual_names_all_of_it():
    api = (ROOT / "docs/api.md").read_text()
    names = {re.split(r"[( ]", line)[0] for line in PINNED if line.startswith("specjax.")}
    listed = {name for name in names if name.rpartition(".")[0] not in names}  # Not their members.
    words = set(re.findall(r"\w+", api))
    enums = {name for name in listed if name.rpartition(".")[2].isupper() and name.count(".") > 2}
    assert not {name for name in listed - enums if name.rpartition(".")[2] not in words}

    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    flags = set(re.findall(r"^specjax \w+ (--\S+)", "\n".join(PINNED), re.MULTILINE))
    assert not flags - set(re.findall(r"--[\w-]+", manual))
