"""Whisper's log-mel spectrogram, of 100 frames a second."""

import functools
from typing import Any

import numpy as np

from specjax.audio.source import RATE

SPAN, HOP = 400, 160  # The samples in a frame, and those from one frame to the next.
FRAMES_A_SECOND = RATE // HOP
DYNAMIC_RANGE = 8.0  # In powers of ten, below a recording's peak.


def log_mel(samples: np.ndarray, mel_bins: int) -> np.ndarray:
    """Returns log10 of the power [frames, mel_bins] of every whole frame of the samples."""
    from scipy import fft  # It is slow to import.

    hann = np.hanning(SPAN + 1)[:-1].astype(np.float32)
    spectrum = fft.rfft(np.lib.stride_tricks.sliding_window_view(samples, SPAN)[::HOP] * hann)
    power = np.square(spectrum.real) + np.square(spectrum.imag)
    return np.log10(np.maximum(_filters(mel_bins) @ power.T, 1e-10)).T


def normalised(frames: np.ndarray, peak: float) -> np.ndarray:
    """Returns the model's input, given the highest value of `log_mel` in the whole recording."""
    return (np.maximum(frames, peak - DYNAMIC_RANGE) + 4) / 4


@functools.cache
def _filters(mel_bins: int) -> Any:
    """Returns triangles of equal area [mel_bins, frequencies], evenly spaced on Slaney's scale.

    The matrix is sparse, since a dense product would leave BLAS's threads spinning beside ours.
    """
    from scipy import sparse

    growth = np.log(6.4) / 27  # The scale is linear up to 1 kHz, which is 15 mels.
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / growth, mel_bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))
    hertz = np.fft.rfftfreq(SPAN, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    triangles = [np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners]
    return sparse.csr_array(np.array(triangles, np.float32))
