"""Segments as subtitles. Their text can neither end a cue nor be read as markup."""

import html
from collections.abc import Iterable

from specjax.audio.segments import Segment


def srt(segments: Iterable[Segment]) -> str:
    """Returns the content of a SubRip file."""

    def inert(text: str) -> str:
        # SubRip has no escapes. A word joiner, which is invisible, keeps players from seeing a tag.
        for mark in ("<", "{", "--", "\\"):
            text = text.replace(mark, mark + "\u2060")
        return text

    cues = (f"{_times(one, ',')}\n{inert(_line(one))}\n\n" for one in segments)
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def vtt(segments: Iterable[Segment]) -> str:
    """Returns the content of a WebVTT file."""
    cues = (f"{_times(one, '.')}\n{html.escape(_line(one), quote=False)}\n\n" for one in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
