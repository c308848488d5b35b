"""Rank normalisation. One sort ranks both the draws and their distances from the median."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from scipy.special import ndtri

from quivers.backends.compilation import DOUBLE_BYTES, Address, compiled, doubles, entry_point, view_as

_integers = view_as(types.CPointer(types.int64))


def rank_normalise(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row of finite draws: their normal scores, those of their distances from the median, and the sorted row.

    Ties get their average rank.
    """
    draws = np.ascontiguousarray(draws, np.float64)
    rows, count = draws.shape
    order = np.ascontiguousarray(np.argsort(draws, axis=1), np.int64)
    scores, folded, ordered = np.empty((3, rows, count))
    arrays = draws, order, scores, folded, ordered, _normal_scores(count), np.empty(count), np.empty(count, np.int64)
    job = np.array([rows, count, *(array.ctypes.data for array in arrays)], np.int64)
    _load()(job.ctypes.data)
    return scores, folded, ordered


@functools.lru_cache(maxsize=1)
def _normal_scores(count: int) -> np.ndarray:
    """Blom's normal scores for the ranks 1, 1.5, 2, ..., `count`. Ties give the half ranks."""
    return ndtri((np.arange(2, 2 * count + 1) / 2 - 0.375) / (count + 0.25))


@functools.cache
def _load() -> Callable[[Address], None]:
    return entry_point(_rank_rows)


def _rank_rows(address: Address) -> None:
    job = _integers(address)
    count, table, distances, outward = job[1], doubles(job[7]), doubles(job[8]), _integers(job[9])
    for row in range(job[0]):
        start = row * count * DOUBLE_BYTES
        draws, order, ordered = doubles(job[2] + start), _integers(job[3] + start), doubles(job[6] + start)
        for rank in range(count):
            ordered[rank] = draws[order[rank]]
        _score(ordered, order, count, table, doubles(job[4] + start))
        # The distances grow on each side of the median, so a merge sorts them.
        median = ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2
        below, above = count // 2 - 1, count // 2
        for rank in range(count):
            down, up = median - ordered[max(below, 0)], ordered[min(above, count - 1)] - median
            goes_down = (below >= 0) & ((above == count) | (down < up))
            distances[rank], outward[rank] = down if goes_down else up, order[below if goes_down else above]
            below, above = below - goes_down, above + 1 - goes_down
        _score(distances, outward, count, table, doubles(job[5] + start))


@compiled
def _score(ordered: Any, order: Any, count: int, table: Any, scores: Any) -> None:
    first = 0
    while first < count:
        last = first
        while last + 1 < count and ordered[last + 1] == ordered[first]:
            last += 1
        for rank in range(first, last + 1):
            scores[order[rank]] = table[first + last]
        first = last + 1
