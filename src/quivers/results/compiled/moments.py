"""The largest size and the moments of each half of each chain, in one pass over draws that are not copied."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from quivers.backends.compilation import DOUBLE_BYTES, Address, doubles, entry_point, view_as

_integers = view_as(types.CPointer(types.int64))
# So many draws are read at a time, which then stay in the cache from one column to the next.
_ROWS = 64


class HalfChains(NamedTuple):
    """Each has the shape (2 × chains, columns). A value that is not finite makes the means NaN.

    A distance d from the centre counts as the deviation d / (|d| + scale), so that, as with ranks, no tail dominates.
    """

    largest_size: np.ndarray
    deviation: np.ndarray
    absolute_deviation: np.ndarray
    squared_deviation: np.ndarray


def half_chains(draws: np.ndarray, centres: np.ndarray, scales: np.ndarray) -> HalfChains:
    """Of draws of shape (chains, draws, columns). There must be two or more."""
    draws, units = np.require(draws, np.float64, "A"), np.array([centres, scales], np.float64)
    chains, length, columns = draws.shape
    found = np.zeros((chains, 2, columns, len(HalfChains._fields)))
    job = np.array([*draws.shape, *draws.strides, *(each.ctypes.data for each in (draws, units, found))], np.int64)
    _load()(job.ctypes.data)
    found[..., 1:] /= np.array([length // 2, length - length // 2])[:, None, None]
    return HalfChains(*found.reshape(2 * chains, *found.shape[2:]).transpose(2, 0, 1))


@functools.cache
def _load() -> Callable[[Address], None]:
    return entry_point(_accumulate)


def _accumulate(address: Address) -> None:
    job = _integers(address)
    length, columns, pitch, units = job[1], job[2], job[4], doubles(job[7])
    for half in range(2 * job[0]):
        first, stop = (length // 2, length) if half % 2 else (0, length // 2)
        while first < stop:
            rows = min(_ROWS, stop - first)
            for column in range(columns):
                found = doubles(job[8] + (half * columns + column) * 4 * DOUBLE_BYTES)
                size, plain, absolute, squared = found[0], found[1], found[2], found[3]
                start = job[6] + half // 2 * job[3] + first * pitch + column * job[5]
                centre, scale = units[column], units[columns + column]
                for row in range(rows):
                    value = doubles(start + row * pitch)[0]
                    size = abs(value) if abs(value) > size else size
                    deviation = (value - centre) / (abs(value - centre) + scale)
                    plain, absolute, squared = plain + deviation, absolute + abs(deviation), squared + deviation**2
                found[0], found[1], found[2], found[3] = size, plain, absolute, squared
            first += rows
