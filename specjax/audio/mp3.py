"""Finds an MP3's frames, so that it is read to its true end, and any part of it at once.

libsndfile stops at the length that the first frame gives or suggests, which is too short for joined
files and for some with a varying bit rate. It also reaches each part by reading all before it.
"""

import array
import dataclasses
import functools
import io
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Self

DECODER_DELAY = 529  # In samples. mpg123 drops them from a stream that says how long it is.
_KBITS = {  # By whether the version is MPEG-1, and then by the header's index.
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_TAGS = (b"TAG", b"APE", b"LYR")  # They may lie between joined files.
_MARK = re.compile(rb"[\w. ]{4}")  # Other formats start with one, such as RIFF.
_MOST_JUNK = 2**16  # In bytes, before the first frame.
_START = re.compile(rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")


class Frame(NamedTuple):
    """What the header of a frame of Layer III says. `data` is where its side information ends."""

    rate: int
    channels: int
    samples: int
    data: int
    size: int


@functools.lru_cache(maxsize=1024)
def _frame(header: bytes) -> Frame | None:
    bits = int.from_bytes(header)
    version, rate_index, is_mono = bits >> 19 & 3, bits >> 10 & 3, bits >> 6 & 3 == 3
    kbits = _KBITS[version == 3][bits >> 12 & 15]
    if bits & 0xFFE60000 != 0xFFE20000 or version == 1 or rate_index == 3 or not kbits:
        return None
    rate = (44_100, 48_000, 32_000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    samples, sides = (1152, (32, 17)) if version == 3 else (576, (17, 9))
    size = samples * kbits * 125 // rate + (bits >> 9 & 1)
    return Frame(rate, 2 - is_mono, samples, 4 + sides[is_mono], size)


@dataclasses.dataclass(frozen=True)
class Mp3:
    """Where a file's frames of sound lie.

    Attributes:
        first: The first of them.
        offsets: Each one's place in the file.
        delay: The samples that the encoder put before the sound.
        samples: The sound's length.
    """

    first: Frame
    offsets: array.array
    delay: int
    samples: int

    @classmethod
    def of(cls, file: BinaryIO) -> Self | None:
        """Returns None for another format or layer. A ValueError says what is wrong."""
        offsets, first, claimed, delay, padding = array.array("q"), None, 0, 0, 0
        for offset, frame, content in _frames(file):
            first = first or frame
            if frame is None or first is None or frame[:3] != first[:3]:
                seconds = len(offsets) * first.samples // first.rate if first else 0
                what = "changes its sample rate or channels" if frame else "is damaged"
                raise ValueError(f"{what} at {seconds} s")
            if (info := _info(content[frame.data :])) is None:
                offsets.append(offset)
            else:
                claimed, delay, padding = len(offsets) + info[0], delay or info[1], info[2]
        if first is None:
            return None
        if (claimed - len(offsets)) * first.samples > first.rate // 2:
            raise ValueError(f"is cut off at {len(offsets) * first.samples // first.rate} s")
        samples = len(offsets) * first.samples - delay - max(padding, DECODER_DELAY)
        return cls(first, offsets, delay, max(samples, 0))

    def part(self, file: BinaryIO, start: int, stop: int) -> tuple[io.BytesIO, int]:
        """Returns an MP3 of the samples from `start` to `stop`, and how many come before them."""
        at, frames = start // self.first.samples, []
        extra = start % self.first.samples + self.delay
        for offset in self.offsets[at : (stop + self.delay) // self.first.samples + 2]:
            file.seek(offset)
            frame = _frame(header := file.read(4))
            frames.append(header + file.read(frame.size - 4 if frame else 0))
        _silence_start(frames, self.first)
        # A frame with no sound, and with a bit rate that makes it large enough, gives the length.
        header = bytes([0xFF, frames[0][1] | 1, 0x90 | frames[0][2] & 12, frames[0][3]])
        lead = header.ljust(self.first.data, b"\0") + b"Xing\0\0\0\1" + len(frames).to_bytes(4)
        size = (_frame(header) or self.first).size
        return io.BytesIO(b"".join([lead.ljust(size, b"\0"), *frames])), extra


def _silence_start(frames: list[bytes], kind: Frame) -> None:
    """Silences the first frames, whose bits start in earlier ones. mpg123 would print errors.

    They still hand on their bytes, the "bit reservoir", to the frames that follow.
    """
    held, shift = 0, 7 if kind.samples == 1152 else 8
    for at, frame in enumerate(frames):
        side = 4 if frame[1] & 1 else 6  # A checksum may come first.
        if int.from_bytes(frame[side : side + 2]) >> shift <= held:
            return
        silent = (held << shift).to_bytes(2).ljust(kind.data - 4, b"\0")
        frames[at] = frame[:side] + silent + frame[side + len(silent) :]
        held += len(frame) - side - len(silent)


def _frames(file: BinaryIO) -> Iterator[tuple[int, Frame | None, bytes]]:
    """Yields each whole frame's offset, header and bytes; or no header, where some are lost."""
    at, tagged, has_begun, in_step, is_lost = 0, 0, False, False, False
    while file.seek(at) == at and (header := file.read(10)):
        if header.startswith(b"ID3") and len(header) == 10 and max(header[6:]) < 128:
            at += 10 + sum(byte << 7 * place for place, byte in enumerate(header[:5:-1]))
            tagged, in_step = at, False
        elif (frame := _frame(header[:4])) and (in_step or _leads_on(file, at, frame)):
            file.seek(at)
            if len(content := file.read(frame.size)) == frame.size:
                yield at, None if is_lost else frame, content
            at, has_begun, in_step = at + frame.size, True, True
        elif not has_begun and (at > tagged + _MOST_JUNK or (_MARK.match(header) and at == tagged)):
            return
        else:
            is_lost |= has_begun and in_step and not header.startswith(_TAGS)
            file.seek(at + 1)
            found = _START.search(file.read(4096))
            at, in_step = at + 1 + (found.start() if found else 4094), False


def _leads_on(file: BinaryIO, at: int, frame: Frame) -> bool:
    """Returns whether two more frames follow, as they would not after a chance likeness."""
    for _ in range(2):
        file.seek(at := at + frame.size)
        if not (later := _frame(file.read(4))) or later[:3] != frame[:3]:
            return False
        frame = later
    return True


def _info(data: bytes) -> tuple[int, int, int] | None:
    """Reads an encoder's note in place of sound: the count of frames, the delay and the padding."""
    if not data.startswith((b"Xing", b"Info")):
        return None
    flags = int.from_bytes(data[4:8])
    lame = 8 + sum(size for bit, size in enumerate((4, 4, 100, 4)) if flags >> bit & 1)
    gaps = int.from_bytes(data[lame + 21 : lame + 24])
    return int.from_bytes(data[8:12]) * (flags & 1), gaps >> 12, gaps & 0xFFF
