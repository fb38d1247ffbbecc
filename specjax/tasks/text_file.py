"""A user's text file, however it is encoded, read a line at a time and as often as needed."""

import codecs
import contextlib
import errno
import logging
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from specjax.errors import InputError

logger = logging.getLogger(__name__)

_MARKS = (  # UTF-32's mark starts with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_IN_MEMORY = 1 << 20  # Bytes of the copy; a longer one goes to a temporary file.
_PIECE = 1 << 16
MAX_ROW_CHARACTERS = 1 << 24
MAX_WHOLE_BYTES = 1 << 28


class TextFile:
    """It works on a copy, since a pipe can be read only once and a file may change meanwhile."""

    def __init__(self, path: str | Path) -> None:
        self.name = "standard input" if str(path) == "-" else str(path)
        self.suffix = Path(path).suffix.lower()
        self._copy = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (closed with this)
        weakref.finalize(self, self._copy.close)
        try:
            with contextlib.ExitStack() as stack:
                named = None if str(path) == "-" else os.path.expanduser(path)
                source = stack.enter_context(open(named, "rb")) if named else sys.stdin.buffer
                start = source.read(_PIECE)
                if b"\0" in start and not start.startswith(tuple(mark for mark, _ in _MARKS)):
                    raise self._not_text()  # At once, as it may be vast or endless.
                self._copy.write(start)
                shutil.copyfileobj(source, self._copy)
                self._size = self._copy.tell()
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            failed = f"copy {self.name} to {tempfile.gettempdir()}" if full else f"read {self.name}"
            raise InputError(f"cannot {failed}: {error.strerror}") from error
        self._encoding = self._find_encoding()
        if any("\0" in piece for piece in self._decoded(self._encoding)):
            raise self._not_text()

    def start(self) -> str:
        """The first thousands of characters."""
        return next(self._decoded(self._encoding), "")

    def whole(self) -> str:
        if self._size > MAX_WHOLE_BYTES:
            raise InputError(
                f"{self.name} must be read whole, and is over the limit of "
                f"{MAX_WHOLE_BYTES >> 20} MiB for that; save it as JSON Lines"
            )
        return "".join(self.lines(longest=MAX_WHOLE_BYTES))

    def lines(self, longest: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
        """Each ends in \\n, but perhaps the last. No other character breaks a line."""
        # Files that were joined each bring their byte-order mark.
        return (line.removeprefix("\ufeff") for line in self._lines(longest))

    def _lines(self, longest: int) -> Iterator[str]:
        begun: list[str] = []
        returns = ""  # Held back, as the next piece may start with their line feed.
        number, length = 1, 0
        for piece in self._decoded(self._encoding):
            text = (returns + piece).rstrip("\r")
            returns = (returns + piece)[len(text) :]
            parts = re.split(r"\r*\n|\r", text)
            if length + len(parts[0]) > longest:
                raise InputError(
                    f"{self.name}, line {number}: it is over the limit of {longest} characters"
                )
            for part in parts[:-1]:
                yield "".join([*begun, part, "\n"])
                begun, number, length = [], number + 1, 0
            begun.append(parts[-1])
            length += len(parts[-1])
        if last := "".join(begun) + "\n" * bool(returns):
            yield last

    def _not_text(self) -> InputError:
        return InputError(
            f"{self.name} is not a text file, or is UTF-16 with no byte-order mark; save it as "
            "UTF-8 JSON Lines, CSV or text"
        )

    def _pieces(self) -> Iterator[bytes]:
        at = 0  # Its own, so that several readings can be under way.
        while self._copy.seek(at) == at and (piece := self._copy.read(_PIECE)):
            at += len(piece)
            yield piece

    def _decoded(self, encoding: str, errors: str = "strict") -> Iterator[str]:
        return codecs.iterdecode(self._pieces(), encoding, errors)

    def _find_encoding(self) -> str:
        start = next(self._pieces(), b"")
        encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8")
        line = 1
        try:
            for piece in self._decoded(encoding):
                line += piece.count("\n")
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            # Any good UTF-8 character means a damaged UTF-8 file, not a Windows one.
            if (
                encoding != "utf-8"
                or any("\ufffd" in piece for piece in self._decoded("cp1252", "replace"))
                or not all(piece.isascii() for piece in self._decoded("utf-8", "ignore"))
            ):
                raise InputError(
                    f"{self.name}, line {line}: not valid text; save it as UTF-8"
                ) from error
            logger.warning("%s is not UTF-8 (line %d); reading it as Windows-1252", self.name, line)
            return "cp1252"
        return encoding
