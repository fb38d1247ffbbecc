"""How fast this machine's CPU reads memory: the ceiling for plain decoding at batch 1."""

import time

import numpy as np

from specjax.kernels.build import load_library


class BandwidthMeter:
    def __init__(self, size: int = 1 << 30) -> None:
        self._buffer = np.arange(size // 8, dtype=np.int64)  # Written, so that its pages are real.

    def measure(self) -> float:
        """Bytes a second on the kernels' threads, with the number of streams that does best."""
        read, seconds = load_library().handle.SpecjaxReadMemory, []
        for streams in (1, 2, 4, 8):
            started = time.perf_counter()
            read(self._buffer.ctypes.data, self._buffer.nbytes, streams)
            seconds.append(time.perf_counter() - started)
        return self._buffer.nbytes / min(seconds)
