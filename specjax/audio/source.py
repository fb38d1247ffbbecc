"""A file or an array of sound, any part of which can be read as mono at 16 kHz."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from specjax.audio import ogg
from specjax.audio.mp3 import Mp3
from specjax.errors import InputError
from specjax.options.fields import check_whole
from specjax.system.extras import require

RATE = 16_000
MOST_SAMPLES_A_SECOND = 8 * 384_000  # Over all channels. It bounds the memory that a window takes.
_LOUDEST = 64  # Floats may overshoot 1, but larger ones are on the scale of integers.
_UNKNOWN_SIZE = 0x7FFF0000  # A WAV that was written to a pipe claims at least so many bytes.
_UNKNOWN_LENGTH = 2**62  # And libsndfile gives a FLAC from there so many samples.


class AudioError(InputError):
    """The recording of that `name` is missing, empty or damaged."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class Audio:
    """A recording, as the prompt of a speech model. A file is not read until it is needed.

    Args:
        source: The path of a WAV, FLAC, MP3 or Ogg file, or such a file opened in binary mode; or
            an array [samples], [samples, channels] or [channels, samples]. Floats run from -1 to
            1, and integers over their type's whole range.
        sample_rate: An array's samples in a second. The default is 16,000.
    """

    def __init__(self, source: Any, sample_rate: int | None = None) -> None:
        rate = RATE if sample_rate is None else sample_rate
        self._rate = check_whole("sample_rate", rate, 1, MOST_SAMPLES_A_SECOND)
        if isinstance(source, str | os.PathLike):
            self.name = os.fspath(source)
            self._source: Any = os.path.abspath(os.path.expanduser(self.name))
        elif hasattr(source, "readinto"):
            self.name, self._source = "the file", source
        else:
            self.name, self._source = "the array", _by_channel(source)
        if sample_rate is not None and not isinstance(self._source, np.ndarray):
            raise InputError("a file has its own sample rate; give sample_rate only with an array")
        self._mp3: Mp3 | None = None
        self._length: int | None = None  # At the file's own rate.

    def __repr__(self) -> str:
        return f"Audio({self.name!r})"

    def content_digest(self) -> str:
        """Identifies the sound, whatever its file is called."""
        content = hashlib.sha256()
        for start in range(0, len(self), 60 * RATE):
            content.update(self.read(start, start + 60 * RATE).tobytes())
        return content.hexdigest()

    def __len__(self) -> int:
        """Its number of samples at 16 kHz. A file is looked over anew each time."""
        length = len(self._source) if isinstance(self._source, np.ndarray) else self._look_over()
        return round(length * RATE / self._rate)

    def __bool__(self) -> bool:
        return True  # Python would otherwise open the file, to see if it has a length.

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the float32 samples from `start` up to `stop`, with zeros past the end.

        It reads a second more on both sides, in which a decoder and the resampler settle.
        """
        first, last = max(0, start // RATE - 1), stop // RATE + 2
        channels = self._seconds(first, last)
        samples = channels.mean(1, dtype=np.float32) if channels.shape[1] > 1 else channels[:, 0]
        if not np.isfinite(samples).all():
            raise self._error("has samples that are not finite")
        if np.abs(samples).max(initial=0) > _LOUDEST:
            raise self._error("is far too loud; floats must run from -1 to 1")
        if self._rate != RATE:
            samples = require("soxr", "audio").resample(samples, self._rate, RATE)
        samples = samples[start - first * RATE : stop - first * RATE]
        return np.pad(samples, (0, stop - start - len(samples)))

    def _look_over(self) -> int:
        """Finds a file's rate and length, and checks that it holds what its framing promises."""
        with self._opened() as file:
            try:
                ogg.check_pages(file)
                mp3 = Mp3.of(file)
            except ValueError as error:
                raise self._error(str(error)) from None
            if mp3 is not None:
                self._mp3, self._rate, self._length = mp3, mp3.first.rate, mp3.samples
                return mp3.samples
            with _decoder(file) as sound:
                rate, length, log = sound.samplerate, sound.frames, sound.extra_info
                if rate * sound.channels > MOST_SAMPLES_A_SECOND:
                    raise self._error(f"has over {MOST_SAMPLES_A_SECOND:,} samples in a second")
        sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", log)
        if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
            raise self._error(f"is cut off: it has {sizes[2]} of its {sizes[1]} bytes of sound")
        if length >= _UNKNOWN_LENGTH:
            raise self._error("does not give its length, as if it came from a pipe; save it again")
        self._mp3, self._rate, self._length = None, rate, length
        return length

    def _seconds(self, first: int, last: int) -> np.ndarray:
        """Returns the samples [n, channels] between two whole seconds, at their own rate."""
        if isinstance(self._source, np.ndarray):
            return _scaled(self._source[first * self._rate : last * self._rate])
        length = self._length or self._look_over()
        start, stop = (min(second * self._rate, length) for second in (first, last))
        if start == stop:
            return np.zeros((0, 1), np.float32)
        with self._opened() as file:
            part, extra = self._mp3.part(file, start, stop) if self._mp3 else (file, 0)
            with _decoder(part) as sound:
                if start and not self._mp3:
                    sound.seek(start)
                samples = sound.read(extra + stop - start, "float32", always_2d=True)[extra:]
                has_hole = "reports a hole" in sound.extra_info
        if has_hole or stop - start - len(samples) > self._rate // 2:
            raise self._error(f"is cut off or damaged between {first} and {last} s")
        return samples

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        soundfile, source = require("soundfile", "audio"), self._source
        try:
            with contextlib.ExitStack() as stack:
                if isinstance(source, str):
                    if os.path.exists(source) and not os.path.isfile(source):
                        raise self._error("is a folder or a pipe, and not a file")
                    # By its descriptor, so that its content decides its format and not its name.
                    stack.callback(os.close, descriptor := os.open(source, os.O_RDONLY))
                    source = stack.enter_context(open(descriptor, "rb", closefd=False))
                if not source.seek(0, os.SEEK_END):
                    raise self._error("is empty")
                yield source
        except AudioError:
            raise
        except soundfile.LibsndfileError as error:
            raise self._error(
                f"is damaged, or is not WAV, FLAC, MP3 or Ogg ({error.error_string.rstrip('. ')})"
            ) from error
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) and error.strerror else error
            raise self._error(f"cannot be read as audio: {reason}") from error

    def _error(self, what: str) -> AudioError:
        return AudioError(f"{self.name[:200]} {what}", self.name)


def located(path: str, folder: str) -> str:
    """Finds a listed file beside its list, or else in the working folder, despite stray spaces."""
    names = [os.path.expanduser(name) for name in (path, path.strip())]
    places = [*(os.path.join(folder, name) for name in names), *names]
    return next(filter(os.path.exists, places), places[1])


def _decoder(file: BinaryIO) -> Any:
    file.seek(0)
    return require("soundfile", "audio").SoundFile(file)


def _by_channel(source: Any) -> np.ndarray:
    """Returns the samples as [samples, channels], without a copy. Channels are the shorter axis."""
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(source)
        if array.ndim in (1, 2) and (array.dtype.kind == "f" or array.dtype in ("u1", "i2", "i4")):
            array = array[:, None] if array.ndim == 1 else array
            return array.T if array.size and len(array) < array.shape[1] else array
    raise InputError(
        "audio must be a path, a binary file, or an array of floats, int16, int32 or uint8 with "
        f"one or two axes; not {str(source)[:80]!r}"
    )


def _scaled(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    half = 2 ** (8 * samples.dtype.itemsize - 1)
    return (samples.astype(np.float32) - half * (samples.dtype.kind == "u")) / np.float32(half)
