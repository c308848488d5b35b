"""Memory that starts on a cache line, as compiled code expects it."""

from __future__ import annotations

import numpy as np

# In doubles.
ALIGNMENT = 8


def aligned_zeros(size: int) -> np.ndarray:
    memory = np.zeros(size + ALIGNMENT)
    start = -(memory.ctypes.data // memory.itemsize) % ALIGNMENT
    return memory[start : start + size]
