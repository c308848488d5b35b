"""Finding a period, whole or not, from the variogram."""

from __future__ import annotations

import math

import numpy as np
from scipy import fft

from quivers.backends.compilation import in_place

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
    if len(values) < 16 or (span := times.item(-1) - times.item(0)) < 8:
        return None
    moves = values[1:] - values[:-1]
    # A rare jump is cut down to size, and those that each cycle repeats are not.
    if not (limit := 1.5 * np.sort(np.abs(moves)).item(int(0.99 * len(moves)) - 2)):
        return None
    spacing, tamed = max(1.0, span / (4 * len(values))), np.zeros(len(values))
    tamed[1:] = moves.clip(-limit, limit) / limit
    places = np.rint((times - times[0]) / spacing).astype(np.int64)
    variogram, pairs = _variogram(tamed.cumsum(), places, least_cycles)
    # The share of values that are events, of two moves each. Among few, some are the same distance apart by chance.
    squares = tamed * tamed
    share = float((tamed @ tamed) ** 2 / (2 * len(tamed) * (squares @ squares)))
    work = np.empty((2, len(pairs)))
    first, _ = _first_dip(variogram, pairs, share, work)
    if variogram[len(variogram) // 2] > _BURIED * variogram[1]:
        of_moves = _variogram(tamed, places, least_cycles)[0]
        # Noise makes neighbouring moves opposite.
        of_moves[1] = min(of_moves[1], of_moves[2:].sum() / (len(of_moves) - 2))
        other, deepest = _first_dip(of_moves, pairs, share, work)
        if deepest > _CLEAR_DIP and (not first or other < first / 2):
            variogram, first = of_moves, other
    if not first:
        return None
    period, cycles = _lowest(variogram, first, first + first // 3), 2
    if period > 0.92 * (len(variogram) - 2):
        return None
    # The dips at its multiples tell it more finely.
    while (cycles + 0.25) * period + 2 < len(variogram):
        period = _lowest(variogram, round((cycles - 0.25) * period), round((cycles + 0.25) * period)) / cycles
        cycles *= 2
    period = max(period * spacing, 2.0)
    return float(round(period)) if abs(period - round(period)) * cycles < 1 else period


@in_place
def _first_dip(variogram: np.ndarray, pairs: np.ndarray, share: float, work: np.ndarray) -> tuple[int, float]:
    """The first lag that is nearly as deep as any, or 0, and the greatest depth.

    A depth is how far it lies below its mean so far, as a share of that, where chance would not do as much.
    """
    peaks, depths, total, deepest = work[0], work[1], 0.0, 0.0
    for lag in range(len(variogram)):
        here = variogram[lag]
        total, peaks[lag], depths[lag] = total + here, max(peaks[lag - 1], here) if lag else here, 0.0
        mean = max(total / max(lag, 1), 1e-9)
        depth, events = 1 - here / mean, min(max(_COINCIDENCES / (share * pairs[lag]), 0.1), 0.7)
        if lag < 2 or total < 1e-6 or depth < events or depth < _STANDS_OUT / math.sqrt(pairs[lag]):
            continue
        # Slow movements make few independent pairs, so by chance they dip further. White noise is no part of that.
        white, slowness, above = 0.9 * min(variogram[1], here), 1, lag
        while slowness < above:  # Bisect for the lag at which it has risen halfway.
            middle = (slowness + above) >> 1
            slowness, above = (middle + 1, above) if 2 * peaks[middle] < variogram[1] + mean else (slowness, middle)
        if here - white <= (mean - white) * math.exp(-_STANDS_OUT * math.sqrt(slowness / pairs[lag])):
            depths[lag], deepest = depth, max(deepest, depth)
    first = 0
    while depths[first] < 0.6 * deepest:
        first += 1
    return first, deepest


def _variogram(values: np.ndarray, places: np.ndarray, least_cycles: float) -> tuple[np.ndarray, np.ndarray]:
    """The variance of the differences at each whole lag that the span holds so often, and how many there are."""
    lags = int((places.item(-1) + 1) / least_cycles) + 2
    powers = np.zeros((3, size := fft.next_fast_len(places.item(-1) + lags + 2, real=True)))
    _add_powers(values - values.sum() / len(values), places, powers)
    _correlate(spectra := fft.rfft(powers))
    _variances(sums := fft.irfft(spectra, size), lags)
    return sums[2, :lags], sums[0, :lags]


@in_place
def _add_powers(values: np.ndarray, places: np.ndarray, powers: np.ndarray) -> None:
    for step in range(len(values)):
        powers[0, places[step]] += 1
        powers[1, places[step]] += values[step]
        powers[2, places[step]] += values[step] * values[step]


@in_place
def _correlate(spectra: np.ndarray) -> None:
    """From the spectra of the values' powers 0, 1 and 2 to those of the sums of their differences' powers."""
    for at in range(spectra.shape[1]):
        ones, sums, squares = spectra[0, at], spectra[1, at], spectra[2, at]
        spectra[0, at] = ones.real * ones.real + ones.imag * ones.imag
        spectra[1, at] = 2j * (sums.imag * ones.real - sums.real * ones.imag)
        products = squares.real * ones.real + squares.imag * ones.imag
        spectra[2, at] = 2 * (products - sums.real * sums.real - sums.imag * sums.imag)


@in_place
def _variances(sums: np.ndarray, lags: int) -> None:
    """In place of the sums of squares. A lag without pairs counts one, and lies on the line between its neighbours."""
    known = 0
    for lag in range(lags):
        pairs = sums[0, lag]
        if pairs < 0.5:
            sums[0, lag], sums[2, lag] = 1.0, sums[2, known]
            continue
        sums[2, lag] = max(sums[2, lag] / pairs - (sums[1, lag] / pairs) * (sums[1, lag] / pairs), 0.0)
        for between in range(known + 1, lag):
            sums[2, between] += (sums[2, lag] - sums[2, known]) * (between - known) / (lag - known)
        known = lag


def _lowest(curve: np.ndarray, first: int, last: int) -> float:
    """Where it is lowest between two indices, by a parabola through the three lowest points."""
    at = first + int(curve[first : last + 1].argmin())
    if at + 1 == len(curve):
        return at
    before, here, after = curve[at - 1 : at + 2].tolist()
    return at + min(max(0.5 * (before - after) / max(before - 2 * here + after, 1e-300), -0.5), 0.5)
