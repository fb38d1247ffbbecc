"""The formats and files in which `specjax generate` gives a speech model's output."""

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from specjax.errors import InputError
from specjax.options.fields import one_of

if TYPE_CHECKING:
    from specjax.engine import Completion
    from specjax.engine.tokenizing import TokenizedRequest

SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
SUBTITLES = ("srt", "vtt")


@dataclasses.dataclass
class TranscriptOptions:
    """Where transcripts go, and in what form."""

    format: Annotated[
        str | None,
        Option(metavar="|".join(SUFFIXES), help="The form of a speech model's transcripts."),
    ] = None
    output: Annotated[
        str | None,
        Option(metavar="PATH", help="A folder for transcripts, or one file such as talk.srt."),
    ] = None

    def __post_init__(self) -> None:
        suffix = Path(self.output or "").suffix.lower()
        self._file_format = next((name for name, own in SUFFIXES.items() if own == suffix), None)
        self.format = self.format or self._file_format
        one_of(*SUFFIXES).checked("format", self.format or "text")
        if self._file_format not in (None, self.format):
            raise InputError(f"{self.output} is no name for a file of the format {self.format}")

    @property
    def needs_speech(self) -> bool:
        return self.output is not None or self.format in SUBTITLES

    def files(self, rows: Sequence["TokenizedRequest"]) -> dict[int, Path]:
        """Names each readable row's file by its place, and checks that none would be lost."""
        if self.output is None:
            if self.format in SUBTITLES and len(rows) > 1:
                raise InputError("several recordings need a file each; give --output FOLDER")
            return {}
        output = Path(self.output).expanduser()
        if self._file_format and len(rows) > 1:
            raise InputError(f"{output} can hold one transcript; for {len(rows)}, give a folder")
        has_suffix = output.suffix[1:].isalpha() and not self.output.endswith(os.sep)
        if not (self._file_format or output.is_dir()) and (has_suffix or output.exists()):
            raise InputError(
                f"{output} is no folder, and ends in none of {', '.join(SUFFIXES.values())}"
            )
        names = {at: row.audio.recording.audio.name for at, row in enumerate(rows) if row.audio}
        suffix = SUFFIXES[self.format or "text"]
        files = {
            at: output if self._file_format else output / (Path(name).stem + suffix)
            for at, name in names.items()
        }
        _require_free(files.values())
        return files

    def rendered(self, completion: "Completion", line: dict[str, Any]) -> str:
        """Returns a whole transcript. `line` is the completion as JSON."""
        from specjax import audio

        if self.format in SUBTITLES:
            return (audio.srt if self.format == "srt" else audio.vtt)(completion.segments or ())
        is_json = self.format == "json"
        return (json.dumps(line, default=dataclasses.asdict) if is_json else completion.text) + "\n"


def _require_free(files: Iterable[Path]) -> None:
    from specjax.system.locations import writing

    taken = set[str]()
    for file in files:
        if str(file).casefold() in taken:
            raise InputError(f"two transcripts would both be {file}; give each its own --output")
        if os.path.lexists(file):
            raise InputError(f"{file} exists already; delete it, or give another --output")
        taken.add(str(file).casefold())
        with writing(file.parent):
            file.parent.mkdir(parents=True, exist_ok=True)
