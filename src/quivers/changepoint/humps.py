"""The shape of a column's noise: quick tests that it is Gaussian or white, and its side humps if not."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from quivers.backends.compilation import compiled, in_place
from quivers.changepoint.compiled import scales
from quivers.changepoint.default_model import HUMP_FREEDOM, HUMP_PEAK, HUMPS, OUTLIER_CHANCE
from quivers.changepoint.noise import Hump

# What a hump must add to the log evidence.
HUMP_COST = 7.5
_EM_STEPS = 12
# A part of a mixture, its sums over the values, and its density and weight at one of them.
_PART = np.dtype([(name, "f8") for name in (*Hump._fields, "count", "weight", "error", "square", "density", "pull")])


def median(values: np.ndarray) -> float:
    """NumPy's takes ten times as long on the few values of a young stream."""
    ordered = np.sort(values, axis=None)
    return ordered.item(len(ordered) // 2) / 2 + ordered.item((len(ordered) - 1) // 2) / 2


def fit_humps(errors: np.ndarray, sds: np.ndarray | None, floor: float) -> tuple[tuple[Hump, ...], float]:
    """The side humps of a mixture by EM, and the main part's standard deviation. Gaussian errors have no humps.

    `sds` are the sizes that the errors were expected to have. Without them, the errors may have any centre.
    """
    if np.count_nonzero(known := errors == errors) < 8:
        return (), math.inf
    if sds is None:
        x, unit = np.sort(errors - median(errors)), float(errors.std())
        if _densest_half(x) >= 0.5 * unit:
            return (), math.inf
    else:
        errors, sds, unit = errors[known], sds[known], median(sds[known])
        # A stretch whose noise is of quite another size would only blur the shape.
        alike = np.abs(np.log(sds / unit)) < 1
        if is_gaussian((errors / sds)[alike]):
            return (), math.inf
        x = np.sort(errors[alike])
    x = (x[:: math.ceil(len(x) / 1024)] / unit).clip(-1e6, 1e6)
    # The main part starts from the densest third of the errors.
    third = len(x) // 3 + 1
    at = (x[third:] - x[:-third]).argmin()
    least = max(floor / unit**2, 1e-6)
    centre, sd = (x[at] + x[at + third]) / 2, math.sqrt((x[at + third] - x[at]) ** 2 + least)
    far = x[np.abs(x - centre) > 2.5 * sd]
    fits = []
    for count in range(1, min(len(HUMPS), len(far) // 2) + 1):
        parts = np.zeros(1 + count, _PART)
        parts[0] = 1 - len(far) / len(x), centre, sd, *[0.0] * 6
        fits.append((_mixture(x, far, least, scales.REACH, parts) - HUMP_COST * count, parts.tolist()))
    if not fits:
        return (), math.inf
    main, *humps = (Hump(*each[:3]) for each in max(fits)[1])
    shape = tuple(Hump(each.share, (each.offset - main.offset) * unit, each.scale * unit) for each in humps)
    return (shape, main.scale * unit) if main.share > 0.15 else ((), math.inf)


@in_place
def _mixture(x: np.ndarray, far: np.ndarray, least: float, reach: float, parts: np.ndarray) -> float:
    """The log likelihood of a normal with Student humps, beside some outliers. Humps start from the `far` values."""
    count, start, log_likelihood = len(parts), 0, 0.0
    for at in range(1, count):
        part, size = parts[at], (len(far) + count - 1 - at) // (count - 1)
        width = _quantile(far, start, size, 0.8) - _quantile(far, start, size, 0.2)
        part.share, part.offset = size / len(x), _quantile(far, start, size, 0.5)
        part.scale, start = max(width / 1.7, parts[0].scale), start + size
    for turn in range(_EM_STEPS):
        for part in parts:
            part.count = part.weight = part.error = part.square = 0.0
        for value in x:
            total = OUTLIER_CHANCE * reach / (math.pi * (reach * reach + value * value))
            for at in range(count):
                part = parts[at]
                square = ((value - part.offset) * (value - part.offset) + least) / (part.scale * part.scale)
                kernel = HUMP_FREEDOM / (HUMP_FREEDOM + square) if at else math.exp(-0.5 * square)
                density = HUMP_PEAK * kernel * kernel if at else kernel / math.sqrt(2 * math.pi)
                part.density = density * part.share / part.scale
                part.pull = kernel * (1 + 1 / HUMP_FREEDOM) if at else 1.0
                total += part.density
            log_likelihood += math.log(total) if turn == _EM_STEPS - 1 else 0.0
            for part in parts:
                member, error = part.density / total + 1e-12, value - part.offset
                part.count += member
                part.weight += member * part.pull
                part.error += member * part.pull * error
                part.square += member * part.pull * (error * error + least)
        members = 0.0
        for part in parts:
            members += part.count
        for part in parts:
            part.share, part.offset = part.count / members, part.offset + part.error / part.weight
            part.square = max(part.square - part.error * part.error / part.weight, least * part.weight)
            # No hump is much narrower than the main part on the word of a value or two.
            part.scale = math.sqrt((part.square + 2 * parts[0].square / parts[0].count) / (part.count + 2))
    return log_likelihood


@compiled
def _quantile(ordered: np.ndarray, start: int, size: int, share: float) -> float:
    """Of so many values from an index."""
    place = share * (size - 1)
    below, part = start + int(place), place - int(place)
    return ordered[below] + part * (ordered[below + (part > 0)] - ordered[below])


@in_place
def is_gaussian(standard: np.ndarray) -> bool:
    """By Jarque and Bera's test, apart from a few outliers."""
    count, total, squares, cubes, fourths = 0, 0.0, 0.0, 0.0, 0.0
    for value in standard:
        if abs(value) < 5:
            count, total = count + 1, total + value
    for value in standard:
        x = value - total / count if abs(value) < 5 else 0.0
        squares, cubes, fourths = squares + x * x, cubes + x * x * x, fourths + x * x * x * x
    if count < 8 or not squares:
        return count == len(standard) or len(standard) < 8
    variance = squares / count
    skew, excess = cubes / (squares * math.sqrt(variance)), fourths / (squares * variance) - 3
    statistic = count * (skew * skew / 6 + excess * excess / 24)
    return statistic < 4 + count / 100 and len(standard) - count <= 1 + 0.02 * count


def is_white(values: np.ndarray, starts: np.ndarray, hold: int) -> bool:
    """Whether the segments that begin at these indices show no repeats, shape, wandering or period.

    Each test is a little quicker to doubt that than a lesson is, and together they take a tenth of its time.
    """
    count, edges = len(values), sorted({0, *starts.tolist(), len(values)})
    if count < 8 or np.count_nonzero(values[1:] == values[:-1]) > 0.02 * count * (hold == 1):
        return False
    errors, half = np.empty(count), count // 2
    for start, stop in pairwise(edges):
        part = values[start:stop] - values[start:stop].sum() / (stop - start)
        if not (variance := part @ part / len(part)):
            return False
        errors[start:stop] = part / math.sqrt(variance)
    ordered = np.sort(errors)
    if max(-ordered[0], ordered[-1]) > 5 or _densest_half(ordered) < 0.55 or not is_gaussian(errors):
        return False
    spectrum, pairs = (
        np.fft.rfft(errors, 1 << (count + half).bit_length()),
        np.arange(count - 1.0, count - 1 - half, -1),
    )
    products = np.fft.irfft(spectrum * spectrum.conj())[1 : half + 1]
    return products.item(0) < 1.2 * (count - 1) / math.sqrt(count) and not np.count_nonzero(
        products > np.maximum(3.5 * np.sqrt(pairs), 0.08 * pairs)
    )


def _densest_half(ordered: np.ndarray) -> float:
    """Its width, which is 1.35 standard deviations for normal errors."""
    half = len(ordered) // 2
    return float((ordered[half:] - ordered[:-half]).min())
