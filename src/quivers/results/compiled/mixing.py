"""R-hat and the effective sample sizes of many columns, each from one sort.

Sorting is several times faster than finding the order, so each draw's index rides in the last bits of its key. A
column then becomes four series, which lie side by side in SIMD lanes so that one pass gives a lag of them all.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from scipy.special import ndtri

from quivers.backends.compilation import (
    BLOCK_BYTES,
    DOUBLE_BYTES,
    LANES,
    Address,
    blocks,
    compiled,
    doubles,
    entry_point,
    splat,
    view_as,
)
from quivers.backends.native.function import aligned_zeros

_integers = view_as(types.CPointer(types.int64))
# The series: normal scores, whether a draw is at most the 5% and the 95% quantile, and the draws over their size.
_SCORES, _LOW, _HIGH, _PLAIN = range(LANES)
_TAIL = 0.05
# Lags are summed so many at a time. Beyond the most, an FFT is cheaper.
_LAGS, _MOST_LAGS = 8, 256
# The fields of a job: sizes, how far it has come, and the addresses of its arrays.
_COLUMNS, _CHAINS, _LENGTH, _MASK, _NEXT, _KNOWN_LAGS = range(6)
_DRAWS, _KEYS, _FOUND, _TABLE, _SERIES, _COVARIANCES, _MEANS, _WORK = range(6, 14)


def mixing_of(halves: np.ndarray) -> np.ndarray:
    """For half-chains of shape (columns, chains, draws), all finite and none constant, these rows of figures.

    They are the R-hats of the normal scores and of the folded ones; the ESS of each of the four series; and the
    largest size, with the mean and the sum of squared deviations in units of it. Ties get their average rank.
    """
    halves = np.ascontiguousarray(halves, np.float64)
    (columns, chains, length), count = halves.shape, halves[0].size
    keys, found = np.empty((columns, count), np.int64), np.empty((columns, 9))
    # Each chain is followed by zeros, which lags run into.
    series = aligned_zeros(chains * (length + _LAGS) * LANES).reshape(chains, -1, LANES)
    covariances, means = aligned_zeros((length + _LAGS) * LANES).reshape(-1, LANES), aligned_zeros(chains * LANES)
    arrays = halves, keys, found, _normal_scores(count), series, covariances, means, np.empty((6, count + 1))
    mask = (1 << count.bit_length()) - 1
    job = np.array([columns, chains, length, mask, 0, 0, *(array.ctypes.data for array in arrays)], np.int64)
    _load(_make_keys)(job.ctypes.data)
    keys.sort()
    while True:
        _load(_examine)(job.ctypes.data)
        if job[_NEXT] == columns:
            return found.T
        spectrum = np.fft.rfft(series, padded := 1 << (2 * length - 1).bit_length(), 1)
        covariances[:length] = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(0), padded, 0)[:length]
        job[_KNOWN_LAGS] = length


@functools.lru_cache(maxsize=4)
def _normal_scores(count: int) -> np.ndarray:
    """Blom's normal scores for the ranks 1, 1.5, 2, ..., `count`. Ties give the half ranks."""
    return ndtri((np.arange(2, 2 * count + 1) / 2 - 0.375) / (count + 0.25))


_load: Callable[[Callable[[Address], None]], Callable[[Address], None]] = functools.cache(entry_point)


def _make_keys(address: Address) -> None:
    """Integers in the order of the draws. Taking one draw from all keeps the digits of a column that is far from 0."""
    job = _integers(address)
    count, mask = job[_CHAINS] * job[_LENGTH], job[_MASK]
    for column in range(job[_COLUMNS]):
        start = column * count * DOUBLE_BYTES
        draws, keys, differences = doubles(job[_DRAWS] + start), _integers(job[_KEYS] + start), job[_KEYS] + start
        origin = draws[0]
        for index in range(count):
            doubles(differences)[index] = draws[index] - origin
            bits = keys[index]
            keys[index] = ((bits ^ ((bits >> 63) & (2**63 - 1))) & ~mask) | index


def _examine(address: Address) -> None:
    """It stops at a column that needs more lags, and goes on from there once it is given them."""
    job = _integers(address)
    chains, length = job[_CHAINS], job[_LENGTH]
    count, series, means = chains * length, job[_SERIES], job[_MEANS]
    pitch, table = (count + 1) * DOUBLE_BYTES, doubles(job[_TABLE])
    ordered, distances, scores = job[_WORK], job[_WORK] + pitch, doubles(job[_WORK] + 2 * pitch)
    inward, firsts = _integers(job[_WORK] + 3 * pitch), _integers(job[_WORK] + 4 * pitch)
    while job[_NEXT] < job[_COLUMNS]:
        start, found = job[_NEXT] * count * DOUBLE_BYTES, doubles(job[_FOUND] + job[_NEXT] * 9 * DOUBLE_BYTES)
        draws, order = doubles(job[_DRAWS] + start), _integers(job[_KEYS] + start)
        _put_in_order(draws, order, count, job[_MASK], doubles(ordered))
        _fold(doubles(ordered), order, count, job[_WORK] + 5 * pitch, _integers(distances), inward)
        _score(doubles(distances), inward, count, table, firsts, scores)
        found[1] = _r_hat(scores, chains, length)
        _score(doubles(ordered), order, count, table, firsts, scores)
        found[0] = _r_hat(scores, chains, length)
        found[6] = _fill(draws, doubles(ordered), scores, chains, length, series, means)

        lags, job[_KNOWN_LAGS] = job[_KNOWN_LAGS], 0
        while not _find_sizes(doubles(job[_COVARIANCES]), lags, doubles(means), chains, length, found):
            if lags >= _MOST_LAGS:
                return
            _sum_lags(series, chains, length, lags, blocks(job[_COVARIANCES] + lags * BLOCK_BYTES))
            lags += _LAGS
        job[_NEXT] += 1


@compiled
def _put_in_order(draws: Any, order: Any, count: int, mask: int, ordered: Any) -> None:
    """Sorted keys become indices. If draws differed only in the bits that those took, Shell's sort finishes the job."""
    is_sorted, last = True, -math.inf
    for rank in range(count):
        order[rank] &= mask
        ordered[rank] = value = draws[order[rank]]
        is_sorted, last = is_sorted & (value >= last), value
    gap = 1 if is_sorted else count
    while gap > 1:
        gap = gap // 3 + 1
        for rank in range(gap, count):
            value, index, place = ordered[rank], order[rank], rank
            while place >= gap and ordered[place - gap] > value:
                ordered[place], order[place] = ordered[place - gap], order[place - gap]
                place -= gap
            ordered[place], order[place] = value, index


@compiled
def _fold(ordered: Any, order: Any, count: int, work: Address, distances: Any, inward: Any) -> None:
    """Distances from the median fall from each end, so a merge sorts them. Their bits compare faster than they do."""
    median, bits = ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2, _integers(work)
    for rank in range(count):
        doubles(work)[rank] = abs(ordered[rank] - median)
    below, above = 0, count - 1
    for step in range(count):
        is_below = bits[below] > bits[above]
        taken = above + is_below * (below - above)
        distances[count - 1 - step], inward[count - 1 - step] = bits[taken], order[taken]
        below, above = below + is_below, above - 1 + is_below


@compiled
def _score(ordered: Any, order: Any, count: int, table: Any, firsts: Any, scores: Any) -> None:
    """Without branches, since each rejected proposal makes a tie."""
    first, last, before = 0, count - 1, ordered[0]
    for rank in range(count):
        first = max(first, rank & -(ordered[rank] != before))
        firsts[rank], before = first, ordered[rank]
    for step in range(count):
        rank = count - 1 - step
        scores[order[rank]] = table[firsts[rank] + last]
        last = min(last, (rank - 1) | (-(firsts[rank] != rank) & (2**62 - 1)))


@compiled
def _r_hat(scores: Any, chains: int, length: int) -> float:
    within = centre = between = 0.0
    for chain in range(chains):
        first, plain, squared = scores[chain * length], 0.0, 0.0
        for draw in range(chain * length, (chain + 1) * length):
            shifted = scores[draw] - first  # A stuck chain then has a variance of exactly 0.
            plain, squared = plain + shifted, squared + shifted * shifted
        mean = plain / length + (first - scores[0])
        within += (squared - plain * plain / length) / (length - 1)
        between += (mean - centre) ** 2 * chain / (chain + 1)
        centre += (mean - centre) / (chain + 1)
    return math.sqrt((length - 1) / length + between / (chains - 1) / (within / chains))


@compiled
def _fill(draws: Any, ordered: Any, scores: Any, chains: int, length: int, series: Address, means: Address) -> float:
    """The series, less each chain's mean. Dividing by the size, which it returns, keeps squares within range."""
    last = chains * length - 1
    low, high = ordered[int(_TAIL * last)], ordered[int((1 - _TAIL) * last)]
    # If the largest value of a discrete column is common, all draws are at most `high`: count those below it.
    size, is_top = max(-ordered[0], ordered[last]), high == ordered[last]
    for chain in range(chains):
        start = series + chain * (length + _LAGS) * BLOCK_BYTES
        lanes, own = doubles(start), blocks(start)
        for draw in range(length):
            value, at = draws[chain * length + draw], LANES * draw
            lanes[at + _SCORES], lanes[at + _PLAIN] = scores[chain * length + draw], value / size
            lanes[at + _LOW], lanes[at + _HIGH] = value <= low, (value < high) | ((value == high) & (not is_top))
        first, shift = own[0], splat(0.0)
        for draw in range(length):
            shift += own[draw] - first
        blocks(means)[chain] = mean = first + shift * splat(1 / length)
        for draw in range(length):
            own[draw] -= mean
    return size


@compiled
def _sum_lags(series: Address, chains: int, length: int, lag: int, sums: Any) -> None:
    a = b = c = d = e = f = g = h = splat(0.0)
    for chain in range(chains):
        start = series + chain * (length + _LAGS) * BLOCK_BYTES
        for draw in range(length - lag):
            x, later = blocks(start)[draw], blocks(start + (draw + lag) * BLOCK_BYTES)
            a, b, c, d = a + x * later[0], b + x * later[1], c + x * later[2], d + x * later[3]
            e, f, g, h = e + x * later[4], f + x * later[5], g + x * later[6], h + x * later[7]
    sums[0], sums[1], sums[2], sums[3], sums[4], sums[5], sums[6], sums[7] = a, b, c, d, e, f, g, h


@compiled
def _find_sizes(sums: Any, lags: int, means: Any, chains: int, length: int, found: Any) -> bool:
    """By Geyer's initial monotone sequence. It returns whether each series' sequence ended within these lags."""
    count, num_pairs = chains * length, max((length - 1) // 2, 1)
    for lane in range(LANES):
        centre = between = 0.0
        for chain in range(chains):
            deviation = means[LANES * chain + lane] - centre
            between, centre = between + deviation**2 * chain / (chain + 1), centre + deviation / (chain + 1)
        found[7], found[8] = centre, sums[lane] + length * between  # The last lane's stay.
        within, total = sums[lane] * length / (length - 1), sums[lane] + count * between / (chains - 1)
        time, least = -1.0, math.inf
        for pair in range(num_pairs):
            if 2 * pair >= lags:
                return False
            even = 1 - (within - sums[2 * pair * LANES + lane]) / total if pair else 1.0
            both = even + 1 - (within - sums[(2 * pair + 1) * LANES + lane]) / total
            if not both > 0 or pair == num_pairs - 1:
                # The next even lag lowers the variance of the estimate for antithetic chains.
                time += even if both > 0 else max(even, 0.0)
                break
            least = min(least, both)
            time += 2 * least
        found[2 + lane] = count / max(time, 1 / math.log10(count)) if total > 0 else math.nan
    return True
