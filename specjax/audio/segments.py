"""Splits a window's tokens into timed segments, and finds where the next window starts.

This is the sequential long-form decoding of Radford et al. (2022), section 4.5, as transformers
does it by default: with no conditioning on earlier text, and no retries at higher temperatures.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

FRAMES_A_TIMESTAMP = 2


@dataclasses.dataclass(frozen=True)
class Segment:
    """A stretch of speech.

    Attributes:
        start: Its start, in seconds from that of the recording.
        end: Its end.
        text: What is said, without the spaces around it.
    """

    start: float
    end: float
    text: str


class Span(NamedTuple):
    """A segment as a run of a window's tokens, and as frames from the window's start."""

    tokens: slice
    start: int
    end: int


def split(
    tokens: Sequence[int], first_timestamp: int, frames: int, is_cut: bool = False
) -> tuple[list[Span], int]:
    """Returns a window's segments, and the frame at which the next window starts.

    Two timestamps in a row close one segment and open the next. If the last segment is left open,
    the window's end has cut it, so it is dropped here and is heard whole in the next window.

    Args:
        tokens: The window's output, without its end token.
        first_timestamp: The token that stands for the window's start.
        frames: The window's length.
        is_cut: Whether the output ended at its limit, so that more may be said after its last
            segment. transformers skips that.
    """
    times = [min(FRAMES_A_TIMESTAMP * (token - first_timestamp), frames) for token in tokens]
    is_time = [time >= 0 for time in times]
    is_closed = is_time[-2:] == [False, True]
    after_closed = times[-1] if is_cut and is_closed and times[-1] else frames
    cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    if not cuts or not (is_closed or times[cuts[-1] - 1]):  # The second would never move on.
        return [Span(slice(0, len(tokens)), 0, times[-1] if is_closed else frames)], after_closed
    edges = [0, *cuts, *[len(tokens)] * is_closed]
    spans = [
        Span(slice(a, b), max(0, times[a]), times[b - 1]) for a, b in itertools.pairwise(edges)
    ]
    if is_closed:
        return spans, after_closed
    last = spans.pop()  # It keeps the open segment's timestamp, as in transformers.
    return [*spans, last._replace(tokens=slice(last.tokens.start, cuts[-1] + 1))], last.end
