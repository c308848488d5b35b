"""The size of a step and its p-value. In a column that wanders, the two segments' means measure the wandering too.

So it is an interrupted time series, by generalised least squares. Each side has a line, and the noise is white plus an
autoregression that runs on through the change and may be a random walk. Estimates are averaged over such noises.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpttrf, dpttrs
from scipy.special import stdtr

from quivers.changepoint.effects import FEWEST_SLOPED, SLOPED, Level, fit_level, tame

# The KPSS statistics that white noise exceeds one time in twenty, about a level and about a line.
_WANDERS = 0.463, 0.146
_MEMORIES, _SHARES = 6, 7
# A step is tested against autoregressions with these correlations at one step, beside which the white noise is nothing.
_PERSISTENCES = np.append(np.arange(8) / 10 + 1e-9, 1 - np.array([0.2, 0.14, 0.1, 0.06, 0.03, 0.01, 1e-3, 1e-6]))
_OVERWHELMING = 1e6
# A side needs so many values for a scale of its own.
_FEWEST = 8
# What the longer side says of the noise is worth this many values of the shorter.
_BORROWED = 4.0
# A jump is plain if the medians of so many values on each side differ by so many times their two median deviations.
_NEAR, _PLAIN = 10, 4.0
_VALUES_AT_ONCE = 2**16

# Values and their times.
Side = tuple[np.ndarray, np.ndarray]


def levels_around(time: float, before: Side, after: Side) -> tuple[Level, Level]:
    """Of the segments that meet at a time."""
    sides = [(values, times - time) for values, times in _at_the_jump(tame(*before), tame(*after))]
    (values, times), levels = sides[0], _levels(sides)
    if levels[0].slope and (gap := -times[-1]) > 1:
        # A line is not carried through a gap that is longer than it is, or to where no value has been.
        seen = np.append(values, sides[1][0])
        if gap > np.ptp(times) or not seen.min() <= levels[0].mean <= seen.max():
            return _levels([(values, times + gap - 1), sides[1]])
    return levels


def _at_the_jump(before: Side, after: Side) -> tuple[Side, Side]:
    """A change may be put a value or two from a plain jump. As a move of the noise, that jump would hide the step."""
    near = before[0][-_NEAR:], after[0][:_NEAR]
    if min(map(len, near)) < _NEAR // 2:
        return before, after
    first, second = (np.median(each) for each in near)
    if abs(second - first) <= _PLAIN * (np.median(abs(near[0] - first)) + np.median(abs(near[1] - second))):
        return before, after
    is_later = [abs(each - second) < abs(each - first) for each in near]
    cut = len(before[0]) - int(is_later[0][::-1].argmin()) + int(is_later[1].argmax())
    values, times = (np.concatenate(each) for each in zip(before, after, strict=True))
    return (values[:cut], times[:cut]), (values[cut:], times[cut:])


def _levels(sides: Sequence[Side]) -> tuple[Level, Level]:
    """At time 0, from tame values."""
    levels, residuals = zip(*(fit_level(0.0, *side) for side in sides), strict=True)
    if not all(level.count for level in levels) or not any(map(_wanders, levels, residuals)):
        return _borrowing(*levels), _borrowing(*levels[::-1])
    # A change may alter the spread too.
    moves = np.array([np.square(np.diff(x)).mean() if len(x) >= _FEWEST else math.nan for x, _ in sides])
    span = max(sides[1][1][-1] - sides[0][1][0], sum(level.count for level in levels))
    memories = (10 * span) ** (np.arange(_MEMORIES) / (_MEMORIES - 1))
    shares = 30 / (30 * span**2) ** (np.arange(_SHARES) / (_SHARES - 1))
    fit = _Fit(sides, moves, np.tile(memories, _SHARES), shares.repeat(_MEMORIES))
    is_sloped = np.isfinite([level.slope_error for level in levels])
    mean, errors = fit.estimates(is_sloped)
    slope_errors = np.where(is_sloped, errors[2:4], math.inf)
    is_clear = (abs(mean[2:4]) > SLOPED * slope_errors) & [level.count >= FEWEST_SLOPED for level in levels]
    if is_clear.sum() < is_sloped.sum():
        mean, errors = fit.estimates(is_clear)
    level, step, *slopes, wandered = mean.tolist()
    # Where the long-run level is far less certain than the step, the level is where the column had wandered to.
    level += fit.origin + max(1 - (errors[1] / errors[0]) ** 2, 0.0) * wandered
    shares = np.array([each.count**-0.5 for each in levels])
    shares *= errors[1] / math.hypot(*shares)
    levels = _borrowing(*levels), _borrowing(*levels[::-1])
    own = zip(levels, (level, level + step), shares, slopes, slope_errors, strict=True)
    first, second = (
        side._replace(mean=float(at), error=float(error), slope=slope, slope_error=float(slope_error))
        for side, at, error, slope, slope_error in own
    )
    return first, second


def _wanders(level: Level, residuals: np.ndarray) -> bool:
    sums, scale = residuals.cumsum(), level.count * level.sd
    return bool(level.count >= _FEWEST and scale > 0 and sums @ sums > _WANDERS[bool(level.slope)] * scale**2)


def _borrowing(level: Level, other: Level) -> Level:
    """A few values say little of their noise, and may have missed its slow path. So the longer side has a say."""
    if not 1 < level.count < other.count or level.slope:
        return level
    borrowed = min(_BORROWED, other.freedom)
    freedom = level.freedom + borrowed
    variance = (level.freedom * level.error**2 + borrowed * other.sd**2 / level.count) / freedom
    return level._replace(error=max(level.error, math.sqrt(variance)), freedom=freedom)


def step_p_value(sides: Sequence[Side], of_slope: bool = False, rounding: float = 0.0) -> float:
    """That of a step or a turn at time 0. `rounding` is a variance that the noise exceeds.

    It holds for Gaussian autoregressive noise of any persistence. Given that, the t test is exact. The residuals'
    direction is independent of it, so their likelihood ratio against that persistence may divide its p-value. The
    largest result holds for all.
    """
    values = np.concatenate([values for values, _ in sides])
    if min(len(np.unique(times)) for _, times in sides) < 2 + of_slope or not (unit := np.ptp(values)):
        return 1.0
    fit = _Fit(sides, np.full(2, unit**2), -1 / np.log(_PERSISTENCES), np.full(len(_PERSISTENCES), _OVERWHELMING))
    means, covariances, logs = fit.solve([of_slope] * 2, len(values) * rounding / unit**2 / _OVERWHELMING)
    contrast, weights = np.array([0, 0, -1, 1, 0] if of_slope else [0, 1, 0, 0, 0]), np.exp(logs)
    sizes = np.abs(means @ contrast) / np.sqrt(contrast @ covariances @ contrast)
    chances = 2 * stdtr(len(values) - 2 - 2 * of_slope, -sizes)
    # Half of the alternative is white noise, so that little power is lost there.
    return min(float(2 * (chances * weights).max() / (weights[0] + weights[1:].mean())), 1.0)


class _Fit:
    """Under each noise, the products of the columns 1, after, each side's time, the last value before, and the values.

    Taking from each value what it remembers of the last leaves a noise whose covariance is tridiagonal.
    """

    def __init__(self, sides: Sequence[Side], moves: np.ndarray, memories: np.ndarray, shares: np.ndarray) -> None:
        """Each side's noise is in proportion to the mean square of its `moves`, which is NaN if unknown."""
        values, times = (np.concatenate(each) for each in zip(*sides, strict=True))
        count, last = len(values), len(sides[0][0]) - 1
        is_after, self.origin, self._count = np.arange(count) > last, float(values[last]), count
        design = [np.ones(count), is_after, times * ~is_after, times * is_after, np.arange(count) == last]
        columns = np.column_stack([*design, values - self.origin])
        self._unit = math.sqrt(largest := np.nanmax(moves))
        variances = np.maximum(np.nan_to_num(moves / largest, nan=1.0), 1e-4)[is_after.astype(int)]
        columns[:, -1] /= self._unit
        self._last_row, gaps = columns[last], np.diff(times, prepend=-math.inf)
        parts = np.array_split(np.arange(len(shares)), min(1 + count * len(shares) // _VALUES_AT_ONCE, len(shares)))
        found = [_products(columns, gaps, variances, memories[part, None], shares[part, None]) for part in parts]
        self._products, self._log_determinants = (np.concatenate(each) for each in zip(*found, strict=True))
        self._white = variances[last]

    def solve(self, is_sloped: Any, least: float = 0.0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Under each noise: the estimates, their covariance, and its log probability. `least` adds to the squares."""
        used, products = np.flatnonzero([True, True, *is_sloped]), self._products
        inverse = np.linalg.inv(products[:, used[:, None], used])
        means, covariances = np.zeros((len(products), 5)), np.zeros((len(products), 5, 5))
        means[:, used] = np.einsum("kij,kj->ki", inverse, products[:, used, -1])
        residuals = products[:, :, -1] - np.einsum("kij,kj->ki", products[:, :, :5], means)
        squares = np.maximum(residuals[:, -1] - np.vecdot(residuals[:, :5], means), 1e-12 * products[:, -1, -1])
        freedom, squares = self._count - len(used), squares + least
        covariances[:, used[:, None], used] = inverse * (squares / freedom)[:, None, None]
        means[:, 4] = -means[:, :4] @ self._last_row[:4] - self._white * residuals[:, 4]
        # The restricted likelihood, with the scale integrated out.
        logs = 0.5 * (np.linalg.slogdet(inverse)[1] - self._log_determinants - freedom * np.log(squares))
        return means, covariances, logs - np.logaddexp.reduce(logs)

    def estimates(self, is_sloped: Any) -> tuple[np.ndarray, np.ndarray]:
        """Means and errors of the level before, the step, both slopes, and the autoregression at the change."""
        means, covariances, logs = self.solve(is_sloped)
        mean = np.exp(logs) @ means
        variances = np.exp(logs) @ (covariances.diagonal(0, 1, 2) + np.square(means - mean))
        return self._unit * mean, self._unit * np.sqrt(variances)


def _products(
    columns: np.ndarray, gaps: np.ndarray, variances: np.ndarray, memories: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each noise: the steps in which it forgets, and what a step adds to its variance as a share of the white."""
    kept, stationary = np.exp(-gaps / memories), shares / -np.expm1(-2 / memories)
    carried = kept * np.roll(variances, 1)
    diagonal = variances * (1 - stationary * np.expm1(-2 * gaps / memories)) + kept * carried
    # Nothing is kept before a first value, so the noises lie end to end as one system.
    pivots, multipliers, _ = dpttrf(diagonal.ravel(), -carried.ravel()[1:])
    # Each column is contiguous, as LAPACK takes it.
    lines = np.ascontiguousarray(columns.T)[:, None]
    differences = lines - kept * np.roll(lines, 1, 2)
    solved = dpttrs(pivots, multipliers, differences.reshape(len(lines), -1).T)[0].T.reshape(differences.shape)
    return differences.transpose(1, 0, 2) @ solved.transpose(1, 2, 0), np.log(pivots).reshape(kept.shape).sum(1)
