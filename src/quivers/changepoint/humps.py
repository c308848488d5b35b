"""The shape of a column's noise: quick tests that it is Gaussian or white, and its side humps if not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from quivers.changepoint.compiled import scales
from quivers.changepoint.default_model import HUMP_FREEDOM, HUMPS, OUTLIER_CHANCE
from quivers.changepoint.noise import Hump, hump_density

# What a hump must add to the log evidence.
HUMP_COST = 7.5
_EM_STEPS = 12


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
    x = (x / unit).clip(-1e6, 1e6)
    x = x[:: math.ceil(len(x) / 1024)]
    # The main part starts from the densest third of the errors.
    third = len(x) // 3 + 1
    at = np.argmin(x[third:] - x[:-third])
    least = max(floor / unit**2, 1e-6)
    centre, sd = (x[at] + x[at + third]) / 2, math.sqrt((x[at + third] - x[at]) ** 2 + least)
    far = x[np.abs(x - centre) > 2.5 * sd]
    fits = []
    for count in range(1, min(len(HUMPS), len(far) // 2) + 1):
        parts = [
            Hump(len(part) / len(x), median(part), max(np.ptp(np.quantile(part, [0.2, 0.8])) / 1.7, sd))
            for part in np.array_split(far, count)
        ]
        fits.append(_mixture(x, [Hump(1 - len(far) / len(x), centre, sd), *parts], least))
    if not fits:
        return (), math.inf
    main, *humps = max(fits, key=lambda fit: fit[0] - HUMP_COST * len(fit[1]))[1]
    shape = tuple(Hump(each.share, (each.offset - main.offset) * unit, each.scale * unit) for each in humps)
    return (shape, main.scale * unit) if main.share > 0.15 else ((), math.inf)


def _mixture(x: np.ndarray, parts: Sequence[Hump], least: float) -> tuple[float, list[Hump]]:
    """The log likelihood and the parts of a normal with Student humps, beside some outliers."""
    shares, centres, sds = np.array(parts).T[:, :, None]
    outliers = OUTLIER_CHANCE / (math.pi * scales.REACH * (1 + (x / scales.REACH) ** 2))
    for _ in range(_EM_STEPS):
        squares = ((x - centres) ** 2 + least) / sds**2
        densities = hump_density(squares)
        densities[0] = np.exp(-0.5 * squares[0]) / math.sqrt(2 * math.pi)
        densities *= shares / sds
        total = densities.sum(0) + outliers
        members = densities / total + 1e-12
        weights = members * (HUMP_FREEDOM + 1) / (HUMP_FREEDOM + squares)
        weights[0] = members[0]
        counts = members.sum(1, keepdims=True)
        shares, centres = counts / counts.sum(), (weights @ x / weights.sum(1))[:, None]
        # No hump is much narrower than the main part on the word of a value or two.
        spread = (weights * ((x - centres) ** 2 + least)).sum(1, keepdims=True)
        sds = np.sqrt((spread + 2 * spread[0] / counts[0]) / (counts + 2))
    return float(np.log(total).sum()), [Hump(*each) for each in np.hstack([shares, centres, sds]).tolist()]


def is_gaussian(standard: np.ndarray) -> bool:
    """By Jarque and Bera's test, apart from a few outliers."""
    x = standard[np.abs(standard) < 5]
    x = x - x.sum() / max(len(x), 1)
    if len(x) < 8 or not (variance := x @ x / len(x)):
        return len(x) == len(standard) or len(standard) < 8
    x /= math.sqrt(variance)
    squares = x * x
    statistic = len(x) * ((squares @ x / len(x)) ** 2 / 6 + (squares @ squares / len(x) - 3) ** 2 / 24)
    return bool(statistic < 4 + len(x) / 100 and len(standard) - len(x) <= 1 + 0.02 * len(x))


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
    spectrum, pairs = np.fft.rfft(errors, 1 << (count + half).bit_length()), count - np.arange(1, half + 1)
    correlations = np.fft.irfft(spectrum * spectrum.conj())[1 : half + 1] / pairs
    has_period = (correlations > np.maximum(3.5 / np.sqrt(pairs), 0.08)).any()
    return bool(correlations[0] < 1.2 / math.sqrt(count) and not has_period)


def _densest_half(ordered: np.ndarray) -> float:
    """Its width, which is 1.35 standard deviations for normal errors."""
    half = len(ordered) // 2
    return float((ordered[half:] - ordered[:-half]).min())
