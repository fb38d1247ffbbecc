"""Memory for packed weights, in huge pages where the system has them.

A step reads every page of every weight once, so with small pages it waits on address translation.
"""

import contextlib
import mmap

import numpy as np

HUGE_PAGE = 2 << 20
CHUNK = 32 * HUGE_PAGE
ALIGNMENT = 64  # JAX then takes over an array's memory, where it would copy another.


class Arena:
    """A chunk goes back to the system once no array is left in it."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.int8)

    def take(self, size: int) -> np.ndarray:
        if size > self._rest.size:
            chunk = mmap.mmap(-1, max(size, CHUNK) + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANON)
            with contextlib.suppress(AttributeError, OSError):  # It is only advice.
                chunk.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(chunk, np.int8)
            self._rest = whole[-whole.ctypes.data % HUGE_PAGE :]
        taken, self._rest = self._rest[:size], self._rest[size + -size % ALIGNMENT :]
        return taken
