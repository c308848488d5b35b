"""Call native code on memory with an unreadable page on each side, so that any stray access ends the process."""

import ctypes
import mmap
import os

import numpy as np


def forbid(address):
    """Make one page unreadable."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if os.name == "nt":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def fenced(values, at_end):
    """A copy that touches the fence after it, or else the one before it."""
    page, size = mmap.PAGESIZE, 8 * np.size(values)
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    forbid(memory.ctypes.data)
    forbid(memory.ctypes.data + page + room)
    start = page + (room - size) * at_end
    copy = memory[start : start + size].view(np.float64)
    copy[:] = np.ravel(values)
    return copy


def call_fenced(bound, inputs):
    """What `bound(inputs)` gives. Scratch starts as NaN or as huge numbers, and nothing may depend on which."""
    function, results = bound.function, []
    for at_end, garbage in (True, np.nan), (False, -1e300):
        values = np.empty(len(inputs))
        outputs, scratch = (
            np.full((len(inputs), function.output_size), garbage),
            np.full(function.batch * function.scratch_size, garbage),
        )
        memory = [fenced(array, at_end) for array in (inputs, outputs, bound.data, scratch)]
        with bound.one_thread():
            bound.many(len(inputs), values.ctypes.data, *(array.ctypes.data for array in memory))
        if (counter := function.failure_count) is not None:  # The one part of the data that may change.
            memory[2][counter] = bound.data[counter]
        assert memory[0].tobytes() == inputs.tobytes() and memory[2].tobytes() == bound.data.tobytes()
        results.append((values, memory[1].reshape(outputs.shape)))
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(first, second, "the result depends on what memory held before")
    return results[0]
