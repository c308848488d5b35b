"""Many small assignment problems, by shortest augmenting paths. SciPy's solver takes longer to import than a fit."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numba import types

from quivers.backends.compilation import DOUBLE_BYTES, Address, doubles, entry_point, view_as

_integers = view_as(types.CPointer(types.int64))


def cheapest_assignments(costs: np.ndarray) -> np.ndarray:
    """For each of a stack of square matrices of finite costs, each row's column in the matching of least total."""
    costs = np.ascontiguousarray(costs, np.float64)
    count, size, _ = costs.shape
    # The extra column is where each row's path starts.
    owners, potentials = np.full((count, size + 1), -1, np.int64), np.zeros((count, 2, size + 1))
    arrays = costs, owners, potentials, np.empty(size + 1), *np.empty((2, size + 1), np.int64)
    job = np.array([count, size, *(array.ctypes.data for array in arrays)], np.int64)
    _load()(job.ctypes.data)
    return owners[:, :size].argsort(1)


@functools.cache
def _load() -> Callable[[Address], None]:
    return entry_point(_assign)


def _assign(address: Address) -> None:
    job = _integers(address)
    size, distance, previous, is_reached = job[1], doubles(job[5]), _integers(job[6]), _integers(job[7])
    pitch = (size + 1) * DOUBLE_BYTES
    for matrix in range(job[0]):
        costs, owner = doubles(job[2] + matrix * size * size * DOUBLE_BYTES), _integers(job[3] + matrix * pitch)
        of_row, of_column = doubles(job[4] + 2 * matrix * pitch), doubles(job[4] + (2 * matrix + 1) * pitch)
        for new_row in range(size):
            for j in range(size):
                distance[j], previous[j], is_reached[j] = math.inf, size, 0
            column, owner[size] = size, new_row
            while owner[column] >= 0:  # Reach the nearest column, until it is a free one.
                is_reached[column], row, nearest = 1, owner[column], -1
                for j in range(size):
                    if not is_reached[j]:
                        reduced = costs[row * size + j] - of_row[row] - of_column[j]
                        if reduced < distance[j]:
                            distance[j], previous[j] = reduced, column
                        if nearest < 0 or distance[j] < distance[nearest]:
                            nearest = j
                column, step = nearest, distance[nearest]
                for j in range(size + 1):
                    if is_reached[j]:
                        of_row[owner[j]] += step
                        of_column[j] -= step
                    else:
                        distance[j] -= step
            while column != size:
                owner[column] = owner[previous[column]]
                column = previous[column]
