"""The size of a step in a column that wanders, where the means of the two segments would measure the wandering too.

It is an interrupted time series, by generalised least squares. Each side has a line, and the noise is white plus an
autoregression that runs on through the change and may be a random walk. Estimates are averaged over such noises.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg.lapack import dpttrf, dpttrs

from quivers.changepoint.effects import SLOPED, Level, level_at, tame

# The KPSS statistics that white noise exceeds one time in twenty, about a level and about a line.
_WANDERS = 0.463, 0.146
_MEMORIES, _SHARES = 6, 7
# A side needs so many values for a slope or a scale of its own.
_FEWEST = 8
_VALUES_AT_ONCE = 2**16

# Values and their times.
Side = tuple[np.ndarray, np.ndarray]


def levels_around(time: float, before: Side, after: Side) -> tuple[Level, Level]:
    """Of the segments that meet at a time."""
    levels = level_at(time, *before), level_at(time, *after)
    sides = [(values, times - time) for values, times in (tame(*before), tame(*after))]
    if not all(level.count for level in levels) or not any(map(_wanders, levels, sides)):
        return levels
    fit, is_sloped = _Fit(sides), np.array([level.count >= _FEWEST or level.slope != 0 for level in levels])
    is_sloped &= np.isfinite([level.slope_error for level in levels])  # Repetitions may all have one time.
    mean, errors = fit.estimates(is_sloped)
    slope_errors = np.where(is_sloped, errors[2:4], math.inf)
    if (is_clear := abs(mean[2:4]) > SLOPED * slope_errors).sum() < is_sloped.sum():
        mean, errors = fit.estimates(is_clear)
    level, step, *slopes, wandered = mean.tolist()
    # Where the long-run level is far less certain than the step, the level is where the column had wandered to.
    level += fit.origin + max(1 - (errors[1] / errors[0]) ** 2, 0.0) * wandered
    shares = np.array([each.count**-0.5 for each in levels])
    shares *= errors[1] / math.hypot(*shares)
    own = zip(levels, (level, level + step), shares, slopes, slope_errors, strict=True)
    first, second = (
        side._replace(mean=float(at), error=float(error), slope=slope, slope_error=float(slope_error))
        for side, at, error, slope, slope_error in own
    )
    return first, second


def _wanders(level: Level, side: Side) -> bool:
    sums, scale = np.cumsum(side[0] - level.mean - level.slope * side[1]), level.count * level.sd
    return bool(level.count >= _FEWEST and scale > 0 and sums @ sums > _WANDERS[bool(level.slope)] * scale**2)


class _Fit:
    """Under each noise, the products of the columns 1, after, each side's time, the last value before, and the values.

    Taking from each value what it remembers of the last leaves a noise whose covariance is tridiagonal.
    """

    def __init__(self, sides: Sequence[Side]) -> None:
        values, times = (np.concatenate(each) for each in zip(*sides, strict=True))
        count, last = len(values), len(sides[0][0]) - 1
        is_after, self.origin, self._count = np.arange(count) > last, float(values[last]), count
        design = [np.ones(count), is_after, times * ~is_after, times * is_after, np.arange(count) == last]
        columns = np.column_stack([*design, values - self.origin])
        # A change may alter the spread too.
        moves = np.array([np.square(np.diff(x)).mean() if len(x) >= _FEWEST else math.nan for x, _ in sides])
        self._unit = math.sqrt(largest := np.nanmax(moves))
        variances = np.maximum(np.nan_to_num(moves / largest, nan=1.0), 1e-4)[is_after.astype(int)]
        columns[:, -1] /= self._unit
        self._last_row, span = columns[last], max(times[-1] - times[0], count)
        gaps = np.diff(times, prepend=-math.inf)
        grid = np.geomspace(1, 10 * span, _MEMORIES), np.geomspace(30, 1 / span**2, _SHARES)
        memories, shares = (each.reshape(-1, 1) for each in np.meshgrid(*grid))
        parts = np.array_split(np.arange(len(shares)), min(1 + count * len(shares) // _VALUES_AT_ONCE, len(shares)))
        found = [_products(columns, gaps, variances, memories[part], shares[part]) for part in parts]
        self._products, self._log_determinants = (np.concatenate(each) for each in zip(*found, strict=True))
        self._white = variances[last]

    def estimates(self, is_sloped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Means and errors of the level before, the step, both slopes, and the autoregression at the change."""
        used, products = np.flatnonzero([True, True, *is_sloped]), self._products
        inverse = np.linalg.inv(products[:, used[:, None], used])
        means, variances = np.zeros((2, len(products), 5))
        means[:, used] = np.einsum("kij,kj->ki", inverse, products[:, used, -1])
        residuals = products[:, :, -1] - np.einsum("kij,kj->ki", products[:, :, :5], means)
        squares = np.maximum(residuals[:, -1] - np.vecdot(residuals[:, :5], means), 1e-12 * products[:, -1, -1])
        freedom = self._count - len(used)
        variances[:, used] = inverse.diagonal(0, 1, 2) * (squares / freedom)[:, None]
        means[:, 4] = -means[:, :4] @ self._last_row[:4] - self._white * residuals[:, 4]
        # The restricted likelihood, with the scale integrated out.
        logs = 0.5 * (np.linalg.slogdet(inverse)[1] - self._log_determinants - freedom * np.log(squares))
        weights = np.exp(logs - logs.max()) / np.exp(logs - logs.max()).sum()
        mean = weights @ means
        return self._unit * mean, self._unit * np.sqrt(weights @ (variances + np.square(means - mean)))


def _products(
    columns: np.ndarray, gaps: np.ndarray, variances: np.ndarray, memories: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each noise: the steps in which it forgets, and what a step adds to its variance as a share of the white."""
    kept, stationary = np.exp(-gaps / memories), shares / -np.expm1(-2 / memories)
    carried = kept * np.roll(variances, 1)
    diagonal = variances * (1 - stationary * np.expm1(-2 * gaps / memories)) + kept * carried
    # Nothing is kept before a first value, so the noises lie end to end as one system.
    pivots, multipliers, _ = dpttrf(diagonal.ravel(), -carried.ravel()[1:])
    differences = columns - kept[:, :, None] * np.roll(columns, 1, 0)
    solved = dpttrs(pivots, multipliers, differences.reshape(-1, columns.shape[1]))[0].reshape(differences.shape)
    return differences.mT @ solved, np.log(pivots).reshape(kept.shape).sum(1)
