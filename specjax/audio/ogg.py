"""Checks an Ogg file's pages, since libsndfile passes over what is missing and what is appended."""

import os
import struct
from typing import BinaryIO

_PAGE = struct.Struct("<4sxB20xB")  # Its mark, its flags and its count of segments.
_FIRST, _LAST = 2, 4


def check_pages(file: BinaryIO) -> None:
    """Raises a ValueError that says what is wrong. Many recorders leave the last page unmarked."""
    size, at, has_ended = file.seek(0, os.SEEK_END), 0, False
    while at < size:
        file.seek(at)
        mark, flags, segments = _PAGE.unpack(file.read(_PAGE.size).ljust(_PAGE.size, b"\0"))
        if mark != b"OggS":
            if has_ended or not at:  # A tag follows, or this is another format.
                return
            raise ValueError(f"is cut off or damaged at byte {at:,}")
        if at and flags & _FIRST:
            raise ValueError("holds several Ogg streams; convert it to one, as `ffmpeg -i` does")
        at += _PAGE.size + segments + sum(file.read(segments))
        has_ended = bool(flags & _LAST)
    if at > size:
        raise ValueError("is cut off in its last page")
