"""Makes a data folder for the task `speech`, from the transcribed recordings that Debian packages.

    scripts/speech_data DIR

Asterisk's English prompts were recorded by Allison Smith (CC BY-SA 3.0), and PocketSphinx's tests
have a LibriVox reading (BSD). They are short, so they are joined into clips that fill a window.
"""

import gzip
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from specjax.audio import Audio
from specjax.audio.source import RATE
from specjax.system.extras import require

PACKAGES = ("asterisk-core-sounds-en", "asterisk-core-sounds-en-wav", "pocketsphinx-testdata")
LONGEST, PAUSE = 30 * RATE, np.zeros(RATE // 4, np.float32)
TEST_CLIPS = 16
Spoken = tuple[np.ndarray, str]


def main(folder: Annotated[Path, typer.Argument(help="A new or empty folder.")]) -> None:
    if any(folder.glob("*")):
        sys.exit(f"{folder} holds other files; give a new or empty folder")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            # With lists of its own, apt needs no rights, and changes nothing on the machine.
            Path(scratch, "partial").mkdir()
            apt = [
                "apt-get",
                "-qq",
                "-o",
                f"Dir::State::lists={scratch}",
                "-o",
                f"Dir::Cache={scratch}",
            ]
            for command in (["update"], ["download", *PACKAGES]):
                subprocess.run([*apt, *command], cwd=scratch, check=True)
            for package in Path(scratch).glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", package, scratch], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"this needs Debian's or Ubuntu's packages: {error}")
        share = Path(scratch, "usr/share")
        # The longest prompts, which are the most like running speech, make the test split.
        prompts = sorted(_asterisk(share), key=lambda one: -len(one[0]))
        clips = [*_joined(_librivox(share)), *_joined(p for p in prompts if len(p[0]) <= LONGEST)]
    splits = {"test": clips[:TEST_CLIPS], "train": clips[TEST_CLIPS:], "long": prompts[:1]}
    folder.mkdir(parents=True, exist_ok=True)
    for split, own in splits.items():
        with (folder / f"speech_{split}.jsonl").open("w") as rows:
            for at, (samples, text) in enumerate(own):
                require("soundfile", "audio").write(folder / f"{split}_{at}.wav", samples, RATE)
                print(json.dumps({"audio": f"{split}_{at}.wav", "target": text}), file=rows)
        print(f"{split}: {len(own)} clips, {sum(len(one[0]) for one in own) / RATE:.0f} s")


def _asterisk(share: Path) -> Iterator[Spoken]:
    """A text with brackets describes a sound, or has a note, so it is left out."""
    lines = gzip.decompress((share / "doc" / PACKAGES[0] / "core-sounds-en.txt.gz").read_bytes())
    for name, text in re.findall(r"^([\w/-]+): ([^\[(<\n]+)$", lines.decode(), re.MULTILINE):
        if (file := share / f"asterisk/sounds/en_US_f_Allison/{name}.wav").exists():
            yield _samples(file), text


def _librivox(share: Path) -> Iterator[Spoken]:
    folder = share / "pocketsphinx/test/data/librivox"
    for text, name in re.findall(r"<s> (.*) </s> \((.*)\)", (folder / "transcription").read_text()):
        yield _samples(folder / f"{name}.wav"), text


def _samples(file: Path) -> np.ndarray:
    return (audio := Audio(file)).read(0, len(audio))


def _joined(pieces: Iterable[Spoken]) -> list[Spoken]:
    """Adds each piece to the first clip that has room for it."""
    clips: list[Spoken] = []
    for samples, text in pieces:
        for at, (earlier, said) in enumerate(clips):
            if len(earlier) + len(PAUSE) + len(samples) <= LONGEST:
                clips[at] = np.concatenate([earlier, PAUSE, samples]), f"{said} {text}"
                break
        else:
            clips.append((samples, text))
    return clips


def run() -> None:
    typer.run(main)
