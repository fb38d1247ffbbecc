"""A recording that has been checked, and the windows in which a model hears it."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Self

import numpy as np

from specjax.audio.source import RATE, Audio, AudioError
from specjax.audio.spectrogram import FRAMES_A_SECOND, HOP, SPAN, log_mel, normalised


@dataclasses.dataclass(frozen=True)
class Recording:
    """What one pass over some audio has found. It holds no samples, however long that is.

    As in transformers, a short recording is padded with silence to one window, and a long one has
    one spectrogram, whose last window is padded with zeros.

    Attributes:
        audio: Where the samples come from. Recordings are equal if their spectrograms are.
        samples: Its length at 16 kHz.
        mel_bins: The size of the model's frames.
        window: The frames that the model hears at once.
        peak: The spectrogram's highest value, which sets the floor in every window.
        checksum: A digest of the spectrogram.
    """

    audio: Audio = dataclasses.field(compare=False, repr=False)
    samples: int
    mel_bins: int
    window: int
    peak: float = 0.0
    checksum: str = ""

    @classmethod
    def of(cls, audio: Audio, mel_bins: int, window: int) -> Self:
        """Reads the audio from end to end, and raises an `AudioError` if that fails anywhere."""
        recording = cls(audio, len(audio), mel_bins, window)
        if not recording.samples:
            raise AudioError(f"{audio.name} is empty: it has no samples", audio.name)
        peak, content = -np.inf, hashlib.sha256()
        for start in range(0, recording.frames, window):
            frames = recording.spectrogram(start)
            peak = max(peak, float(frames.max()))
            content.update(frames.tobytes("F"))
        return dataclasses.replace(recording, peak=peak, checksum=content.hexdigest())

    @property
    def seconds(self) -> float:
        return self.samples / RATE

    @property
    def frames(self) -> int:
        return max(self.samples // HOP, self.window)

    @property
    def is_long(self) -> bool:
        """Whether it takes more than one window."""
        return self.frames > self.window

    def content_digest(self) -> str:
        return self.checksum

    def windows(self) -> Iterator["Window"]:
        """Cuts it into whole windows, each of which is decoded alone."""
        return (Window(self, start, is_alone=True) for start in range(0, self.frames, self.window))

    def spectrogram(self, start: int) -> np.ndarray:
        """Returns `log_mel` of up to one window's frames. Frame i is centred on sample HOP * i."""
        end, count = max(self.samples, self.window * HOP), min(self.window, self.frames - start)
        first, last = start * HOP - SPAN // 2, (start + count - 1) * HOP + SPAN // 2
        samples = self.audio.read(max(first, 0), min(last, end))
        mirrored = np.pad(samples, (max(0, -first), max(0, last - end)), "reflect")
        return log_mel(mirrored, self.mel_bins)


@dataclasses.dataclass(frozen=True)
class Window:
    """The part of a recording that the encoder reads in one pass.

    Attributes:
        recording: The whole.
        start: Its first frame.
        is_alone: Whether its request ends with it, as in a measurement or in training.
    """

    recording: Recording
    start: int = 0
    is_alone: bool = False

    @property
    def frames(self) -> int:
        """Its frames, without padding past the spectrogram's end."""
        return min(self.recording.window, self.recording.frames - self.start)

    def seconds_at(self, frame: int) -> float:
        """Returns the time of one of its frames in the recording, and never one past the end."""
        return min((self.start + frame) / FRAMES_A_SECOND, self.recording.seconds)

    def features(self) -> np.ndarray:
        """Returns the encoder's input, [window, mel bins]."""
        recording = self.recording
        if not (kept := _recent(recording.checksum, recording.window, self.start)):
            frames = normalised(recording.spectrogram(self.start), recording.peak)
            kept.append(np.pad(frames, ((0, recording.window - len(frames)), (0, 0))))
        return kept[0]


@functools.lru_cache(maxsize=16)
def _recent(*key: object) -> list[np.ndarray]:
    """Holds features, which the target and its draft each ask for, but not their audio."""
    return []
