"""Finding a period, whole or not, from the variogram."""

from __future__ import annotations

import numpy as np
from scipy import fft

# A season is fitted once it has been seen this many times.
LEAST_CYCLES = 2.0
# A dip in the variogram is tried as a period if it is this many standard errors deep.
_STANDS_OUT = 4.0
# It must also be as deep as this many events would make it, each a period after another.
_COINCIDENCES = 4.0
# A variogram that rises to this many times its start may bury its dips. Those of the moves then count, if this deep.
_BURIED, _CLEAR_DIP = 2.0, 0.3


def likeliest_period(values: np.ndarray, times: np.ndarray, least_cycles: float = LEAST_CYCLES) -> float | None:
    """The first lag at which the variogram dips well below its mean so far. Trends and wandering only make it rise."""
    if len(values) < 16 or times[-1] == times[0]:
        return None
    moves = np.diff(values)
    # A rare jump is cut down to size, and those that each cycle repeats are not.
    limit = 1.5 * np.sort(np.abs(moves))[int(0.99 * len(moves)) - 2]
    spacing = max(1.0, (times[-1] - times[0]) / (4 * len(values)))
    if limit == 0 or times[-1] - times[0] < 8:
        return None
    tamed = np.append(0.0, (moves / limit).clip(-1, 1))
    places = (times - times[0]) / spacing
    variogram, pairs = _variogram(tamed.cumsum(), places, least_cycles)
    # The share of values that are events, of two moves each. Among few, some are the same distance apart by chance.
    squares = tamed * tamed
    share = squares.sum() ** 2 / (2 * len(tamed) * (squares @ squares))
    depth = _depths(variogram, pairs, share)
    if variogram[len(variogram) // 2] > _BURIED * variogram[1]:
        of_moves = _variogram(tamed, places, least_cycles)[0]
        of_moves[1] = min(of_moves[1], of_moves[2:].mean())  # Noise makes neighbouring moves opposite.
        clear = _depths(of_moves, pairs, share)
        if clear.max() > _CLEAR_DIP and (not depth.any() or _first_dip(clear) < _first_dip(depth) / 2):
            variogram, depth = of_moves, clear
    if not depth.any():
        return None
    first = _first_dip(depth)
    period, cycles = _lowest(variogram, first, first + first // 3), 2
    if period > 0.92 * (len(variogram) - 2):
        return None
    # The dips at its multiples tell it more finely.
    while (cycles + 0.25) * period + 2 < len(variogram):
        period = _lowest(variogram, round((cycles - 0.25) * period), round((cycles + 0.25) * period)) / cycles
        cycles *= 2
    period = max(period * spacing, 2.0)
    return float(round(period)) if abs(period - round(period)) * cycles < 1 else period


def _depths(variogram: np.ndarray, pairs: np.ndarray, share: float) -> np.ndarray:
    """How far it lies below its mean so far, as a share of that, or 0 where chance would do as much."""
    lags = np.arange(len(variogram))
    means = np.maximum(variogram.cumsum() / lags.clip(1), 1e-9)
    depth = 1 - variogram / means
    # Slow movements make few independent pairs, so by chance they dip further. White noise is no part of that.
    white = 0.9 * np.minimum(variogram[1], variogram)
    slowness = np.searchsorted(np.maximum.accumulate(variogram), (variogram[1] + means) / 2).clip(1)
    depth[variogram - white > (means - white) * np.exp(-_STANDS_OUT * np.sqrt(slowness / pairs))] = 0.0
    least = np.maximum(_STANDS_OUT / np.sqrt(pairs), (_COINCIDENCES / (share * pairs)).clip(0.1, 0.7))
    depth[(lags < 2) | (depth < least) | (variogram.cumsum() < 1e-6)] = 0.0
    return depth


def _first_dip(depth: np.ndarray) -> int:
    return int(np.argmax(depth >= 0.6 * depth.max()))


def _variogram(values: np.ndarray, times: np.ndarray, least_cycles: float) -> tuple[np.ndarray, np.ndarray]:
    """The variance of the differences at each whole lag that the span holds so often, and how many there are."""
    places, values = np.rint(times).astype(np.int64), values - values.mean()
    last = int((places[-1] + 1) / least_cycles) + 2
    size = fft.next_fast_len(int(places[-1]) + last + 2, real=True)
    ones, sums, squares = fft.rfft([np.bincount(places, values**power) for power in range(3)], size)
    spectra = [
        ones * ones.conj(),
        2j * (sums * ones.conj()).imag,
        2 * (squares * ones.conj() - sums * sums.conj()).real,
    ]
    pairs, total, total_squares = fft.irfft(spectra, size)[:, :last]
    known = np.flatnonzero(pairs > 0.5)
    variogram = total_squares[known] / pairs[known] - (total[known] / pairs[known]) ** 2
    return np.interp(np.arange(last), known, variogram).clip(0), pairs.clip(1)


def _lowest(curve: np.ndarray, first: int, last: int) -> float:
    """Where it is lowest between two indices, by a parabola through the three lowest points."""
    at = first + int(curve[first : last + 1].argmin())
    if at + 1 == len(curve):
        return at
    before, here, after = curve[at - 1 : at + 2]
    return at + float(np.clip(0.5 * (before - after) / max(before - 2 * here + after, 1e-300), -0.5, 0.5))
