"""The size of a step and its p-value. In a column that wanders, the two segments' means measure the wandering too.

So it is an interrupted time series, by generalised least squares. Each side has a line, and the noise is white plus an
autoregression that runs on through the change and may be a random walk. Estimates are averaged over such noises.
A side that grows exponentially is first divided by that growth. One that bends is cut to the values nearest the change,
and gets a local quadratic, as in a regression discontinuity. But a polynomial overshoots a curve that levels off
towards the change, so a few values that do get an asymptotic regression.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpttrf, dpttrs
from scipy.special import stdtr, stdtrit

from quivers.changepoint.effects import FEWEST_SLOPED, SLOPED, Level, fit_level, tame

# The KPSS statistic that white noise exceeds one time in ten.
_WANDERS = 0.347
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
# A side bends if a term of its polynomial is so many standard errors from 0: at first, and once it has been cut.
_BENT = 4.0, 2.5
# Each cut keeps this share of the values.
_KEPT = 0.6
# Growth is exponential if logarithms add this much log likelihood, and it is by at most this power of e.
_LOGARITHMS, _FURTHEST = 3.0, 200.0
# What leaving out an unclear slope does to a step counts this much towards its error.
_LEFT_OUT = 0.5
# A level at a segment's end, and the drift of one that wanders, rest on at most this many values.
_MOST = 4096
_RIDGE = 1e-12
# A side levels off if that beats a line at this p-value. Its rate is sought on a grid, which is refined so many times.
_LEVELS_OFF, _RATES, _REFINEMENTS = 0.005, 12, 4
# It fits badly if its residuals spread this many times as far as the other side's, and hold this share of the variance.
_MISFIT, _UNEXPLAINED = 1.7, 0.01
# It has ended once its slope is below this share of its mean slope.
_ENDED = 0.2

# Values and their times.
Side = tuple[np.ndarray, np.ndarray]


def levels_around(time: float, before: Side, after: Side) -> tuple[Level, Level]:
    """Of the segments that meet at a time."""
    sides = [(values, times - time) for values, times in _at_the_jump(tame(*before), tame(*after))]
    (values, times), (first, second) = sides[0], _levels(sides)
    if first.slope and (gap := sides[1][1].min(initial=0.0) - times[-1]) > 1:
        # A line is not carried through a gap that is longer than it is, or to where no value has been.
        seen = np.append(values, sides[1][0])
        if gap > np.ptp(times) or not seen.min() <= first.mean <= seen.max():
            first, second = _levels([(values, times + gap - 1), sides[1]])
    if _trends(*sides[1]):
        second = second._replace(end=_at_last(*sides[1])[0], steps=float(sides[1][1][-1]))
    if not first.steps and (curve := _levelling_off(values, times)):
        first = first._replace(end=curve[0].end, steps=curve[0].steps)
    if abs(first.slope * first.steps) >= _ENDED * abs(first.mean - first.end):
        first = first._replace(end=math.nan, steps=0.0)
    return first, second


def level_from(time: float, values: np.ndarray, times: np.ndarray) -> tuple[float, float, float]:
    """A segment's level, slope and spread at any of its times. If it moves, they rest on the longer part beside it."""
    values, times = tame(values, times)
    whole, residuals = fit_level(time, values, times)
    way = 1 if np.count_nonzero(times <= time) > np.count_nonzero(times >= time) else -1
    if _moves(whole, residuals) and np.count_nonzero(rows := way * times <= way * time) >= _FEWEST:
        level, slope, sd = _at_last(values[rows][::way], way * times[rows][::way])
        return level, way * slope + 0.0, sd
    return _within(whole.mean, whole.slope, values), whole.slope, whole.sd


def steady_trend(values: np.ndarray, times: np.ndarray) -> tuple[float, float] | None:
    """The levels at both ends of a segment, if it clearly rises or falls."""
    values, times = tame(values, times)
    if way := _trends(values, times):
        first, last = (level_from(time, values, times)[0] for time in times[[0, -1]])
        return (first, last) if way * (last - first) > 0 else None
    return None


def _trends(values: np.ndarray, times: np.ndarray) -> float:
    """The sign of a clear slope: that of a line, or the drift of the values or their logarithms as they wander."""
    level, residuals = fit_level(0.0, values, times)
    if level.slope or not _moves(level, residuals) or not np.ptp(times):
        return float(np.sign(level.slope))
    values, times = (each[:: 1 + len(each) // _MOST] for each in (values, times))
    return float(np.sign(_growth_rate(values, times - times[0]) or _terms(values, times, 1, SLOPED)[1]))


def _at_last(values: np.ndarray, times: np.ndarray) -> tuple[float, float, float]:
    """The level, slope and spread at the last value."""
    near = _Near.of(values[-_MOST:], times[-_MOST:] - times[-1])
    level, slope = near.level.mean, near.level.slope
    if len(near.values) >= _FEWEST and not near.level.steps:
        [(level, slope, _)], _ = _interrupted([near])
    return _within(level, slope, values), slope, near.level.sd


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


class _Near(NamedTuple):
    """The part of a side that is nearest to time 0 and does not bend, divided by exp(`rate` × time).

    If it levels off, its `level` has `steps`, and that curve is taken out of the values.
    """

    values: np.ndarray
    times: np.ndarray
    rate: float
    level: Level
    # Whether the side wanders or slopes, and whether it bends further away.
    moves: bool
    bends: bool

    @staticmethod
    def of(values: np.ndarray, times: np.ndarray, known: float = math.inf, bends: bool = False) -> _Near:
        level, residuals = fit_level(0.0, values, times)
        is_long = len(np.unique(times)) >= 2 * _FEWEST
        rows = np.sort(abs(times).argsort(kind="stable")[: round(_KEPT * len(times))])
        if not is_long and (curve := _levelling_off(values, times, known)):
            # A curve of another form is still close to it at the end.
            if curve[0].sd > _MISFIT * known and len(rows) >= FEWEST_SLOPED:
                nearer = _Near.of(values[rows], times[rows], known)
                if nearer.level.sd < curve[0].sd:
                    return nearer
            return _Near(curve[0].mean + curve[1], times, 0.0, curve[0], False, False)
        if not (bends or _moves(level, residuals)):
            return _Near(values, times, 0.0, level, False, False)
        steady = values * np.exp(-(rate := _growth_rate(values, times)) * times)
        if is_long and (_terms(steady, times, 3, _BENT[bends])[2:].any() or _overshoots(steady, times)):
            return _Near.of(values[rows], times[rows], known, True)
        return _Near(steady, times, rate, fit_level(0.0, steady, times)[0] if rate else level, True, bends)

    @property
    def degree(self) -> int:
        """A bend that is too slight to show still biases a line, so it is fitted if one showed further away."""
        if not math.isfinite(self.level.slope_error):
            return 0
        return 1 + (self.bends and abs(self.times).min() < np.ptp(self.times))


def _overshoots(values: np.ndarray, times: np.ndarray) -> bool:
    """Whether a line goes far past a curve that levels off. So sharp a bend passes for a polynomial's noise."""
    if not (curve := _levelling_off(values, times)):
        return False
    line = np.polynomial.Polynomial.fit(times, values, 1)
    return bool(abs(line(0.0) - curve[0].mean) > SLOPED * curve[0].sd)


def _levelling_off(values: np.ndarray, times: np.ndarray, known: float = math.inf) -> tuple[Level, np.ndarray] | None:
    """The level at time 0 and the residuals, if the values before it clearly near an asymptote, as an exponential does.

    The noise is `known` from the other side, unless the curve fits badly.
    """
    count = len(values)
    if not 3 <= count <= _MOST or not -(span := np.ptp(times)) < times[-1] <= 0 or not (unit := np.ptp(values)):
        return None
    # The last age is that at time 0.
    own, ages = (values - values.mean()) / unit, np.append(times, 0.0) - times[0]
    rates, line = np.geomspace(0.5, 3 * count, _RATES) / span, times - times.mean()
    for _ in range(_REFINEMENTS):
        curves = np.exp(-rates[:, None] * ages)
        curves -= curves[:, :-1].mean(1, keepdims=True)
        sizes = (products := curves[:, :-1] @ own) / np.vecdot(curves[:, :-1], curves[:, :-1])
        rate = rates.item(best := int((sizes * products).argmax()))
        rates = np.geomspace(rates[max(best - 1, 0)], rates[min(best + 1, _RATES - 1)], _RATES)
    residuals = unit * (own - sizes[best] * curves[best, :-1])
    squares, freedom = float(residuals @ residuals), count - 3.0
    gain = unit**2 * (own @ own - (own @ line) ** 2 / (line @ line)) - squares
    pooled = squares
    if known < math.inf and squares < max(freedom * (_MISFIT * known) ** 2, _UNEXPLAINED * unit**2 * (own @ own)):
        pooled, freedom = squares + _BORROWED * known**2, freedom + _BORROWED
    if not freedom or gain <= ((sd := math.sqrt(pooled / freedom)) * stdtrit(freedom, _LEVELS_OFF / 2)) ** 2:
        return None
    # By the delta method, from the gradient in the three parameters.
    left = np.exp(-rate * ages)
    gradients = np.column_stack([np.ones(count + 1), left, rate * ages * left])
    contrasts = np.array([gradients[-1], rate * left[-1] * np.array([0, -1, 1 - rate * ages[-1]])])
    error, slope_error = sd * np.linalg.norm(contrasts @ np.linalg.pinv(gradients[:-1]), axis=1)
    end, mean = values.mean() + unit * sizes[best] * curves[best, [0, -1]]
    slope = -unit * sizes[best] * rate * left[-1]
    # The curve's form is a guess, so its last step counts towards the error.
    figures = mean, math.hypot(error, slope), slope, sd, count, freedom, slope_error, np.diff(residuals).std()
    return Level._make(np.asarray(each).item() for each in (*figures, end, times[0])), residuals


def _growth_rate(values: np.ndarray, times: np.ndarray) -> float:
    """The clear slope of the logarithms, if an autoregression about a line fits those better than the values."""
    if len(values) < _FEWEST or values.min() <= 0 or abs(times).min() >= np.ptp(times):
        return 0.0
    logs, x = np.log(values), times - times.mean()

    def log_likelihood(own: np.ndarray) -> float:
        own = (own - own.mean()) / (unit := np.ptp(own) or 1.0)
        design = np.column_stack([np.ones(len(x)), x / x[-1], np.roll(own, 1)])[1:]
        residuals = own[1:] - design @ np.linalg.lstsq(design, own[1:])[0]
        return -len(residuals) * math.log(unit * max(residuals.std(), 1e-12))

    gain = log_likelihood(logs) - logs[1:].sum() - log_likelihood(values)
    rate = float(x @ logs / (x @ x))
    if gain < _LOGARITHMS or abs(rate * times).max() > _FURTHEST:
        return 0.0
    return rate if fit_level(0.0, logs, times)[0].slope or _terms(logs, times, 1, SLOPED)[1] else 0.0


def _terms(values: np.ndarray, times: np.ndarray, degree: int, errors: float) -> np.ndarray:
    """The coefficients of Legendre's polynomials, or 0 for any within so many errors of it, as a random walk's are."""
    design = np.polynomial.legendre.legvander(2 * (times - times[0]) / np.ptp(times) - 1, degree)
    means, own = _Fit.of([(values, times)], design).estimates([True] * (degree + 1), np.eye(degree + 2)[:-1])
    return np.asarray(means * (abs(means) > errors * own))


def _levels(sides: Sequence[Side]) -> list[Level]:
    """At time 0, from tame values."""
    later = _Near.of(*sides[1])
    near = [_Near.of(*sides[0], later.level.sd if later.level.count >= _FEWEST else math.inf), later]
    levels = [_borrowing(near[0].level, near[1].level), _borrowing(near[1].level, near[0].level)]
    if all(level.count for level in levels) and any(x.moves and x.level.count >= _FEWEST for x in near):
        estimates, error = _interrupted(near)
        shares = np.array([each.count**-0.5 for each in levels])
        shares *= error / math.hypot(*shares)
        for at, (mean, slope, slope_error) in enumerate(estimates):
            if (own := levels[at]).steps:
                levels[at] = own._replace(mean=mean, error=max(shares.item(at), own.error))
            else:
                levels[at] = own._replace(mean=mean, error=shares.item(at), slope=slope, slope_error=slope_error)
    wholes = zip(levels, sides, strict=True)
    return [_supported(level, *side)._replace(count=len(side[0])) for level, side in wholes]


def _supported(level: Level, values: np.ndarray, times: np.ndarray) -> Level:
    """A fit to a few values goes beyond them no faster than the nearest ones do. Its error covers the rest."""
    mean, rows = _within(level.mean, level.slope, values), abs(times).argsort(kind="stable")[:3]
    if level.slope and len(values) < 2 * _FEWEST and (spans := times[rows[0]] - times[rows[1:]]).all():
        carried = min((values[rows[1:]] - values[rows[0]]) / spans * times[rows[0]], key=abs)
        mean = float(np.clip(mean, values.min() + min(carried, 0), values.max() + max(carried, 0)))
        level = level._replace(error=math.hypot(level.error, _LEFT_OUT * (mean - level.mean)))
    return level._replace(mean=mean)


def _within(level: float, slope: float, values: np.ndarray) -> float:
    """Only a slope carries a level beyond the values, and not below 0 if none of them is."""
    if not len(values):
        return level
    if slope:
        return 0.0 if level < 0 <= values.min() else level
    return float(np.clip(level, values.min(), values.max()))


def _interrupted(near: Sequence[_Near]) -> tuple[list[list[float]], float]:
    """Each side's level, slope and that slope's error, and the error of the step. One side alone has no step."""
    times, count = np.concatenate([x.times for x in near]), len(near)
    owns = np.eye(count).repeat([len(x.times) for x in near], 0)
    units = np.array([abs(x.times).max() or 1.0 for x in near])
    lines = owns * times[:, None] / units
    fit = _Fit.of([x[:2] for x in near], np.hstack([owns @ np.tri(count), lines, lines**2]))
    # The rows give the level before, the step, the slopes, and the autoregression at the change.
    contrasts, rates = np.eye(3 * count + 1)[[*range(2 * count), -1]], np.array([x.rate for x in near])
    contrasts[count:-1] /= units[:, None]

    def solve(degrees: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        means, errors = fit.estimates(np.concatenate([degrees >= power for power in range(3)]), contrasts)
        # Where the long-run level is far less certain than the step, the level is where the column had wandered to.
        share = max(1 - (errors[1] / errors[0]) ** 2, 0.0) if count > 1 else 1.0
        levels = fit.origin + means[:count].cumsum() + share * means[-1]
        return levels, means[count:-1] + rates * levels, errors

    degrees = np.array([x.degree for x in near])
    levels, slopes, errors = solve(degrees)
    slope_errors = np.where(degrees, errors[count:-1], math.inf)
    is_clear = (abs(slopes) > SLOPED * slope_errors) & [x.level.count >= FEWEST_SLOPED for x in near]
    # A slope that is nearer to the other side's than to 0 is that trend going on.
    is_clear |= is_clear[::-1] & (abs(slopes - slopes[::-1]) < abs(slopes)) & (degrees > 0)
    is_kept = is_clear | (degrees > 1) | (rates != 0)
    error = errors[count - 1]
    if (degrees > is_kept * degrees).any():
        full = levels
        levels, slopes, errors = solve(is_kept * degrees)
        # A slope that was left out may yet be real.
        error = math.hypot(errors[count - 1], _LEFT_OUT * np.ptp(levels - full))
    return np.transpose([levels, slopes * is_kept, slope_errors]).tolist(), float(error)


def _moves(level: Level, residuals: np.ndarray) -> bool:
    """Whether a segment slopes or wanders."""
    sums, scale = residuals.cumsum(), level.count * level.sd
    return bool(level.slope or (level.count >= _FEWEST and scale > 0 and sums @ sums > _WANDERS * scale**2))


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
    times = np.concatenate([times for _, times in sides])
    is_after = np.arange(len(times)) >= len(sides[0][0])
    design = np.column_stack([np.ones(len(times)), is_after, times * ~is_after, times * is_after])
    noises = -1 / np.log(_PERSISTENCES), np.full(len(_PERSISTENCES), _OVERWHELMING)
    fit = _Fit(sides, design, np.full(2, unit**2), *noises)
    least = len(values) * rounding / unit**2 / _OVERWHELMING
    means, covariances, logs = fit.solve([True, True, of_slope, of_slope], least)
    contrast, weights = np.array([0, 0, -1, 1, 0] if of_slope else [0, 1, 0, 0, 0]), np.exp(logs)
    sizes = np.abs(means @ contrast) / np.sqrt(contrast @ covariances @ contrast)
    chances = 2 * stdtr(len(values) - 2 - 2 * of_slope, -sizes)
    # Half of the alternative is white noise, so that little power is lost there.
    return min(float(2 * (chances * weights).max() / (weights[0] + weights[1:].mean())), 1.0)


class _Fit:
    """Under each noise, the products of a design's columns, a mark at the first side's value next to 0, and the values.

    Taking from each value what it remembers of the last leaves a noise whose covariance is tridiagonal.
    """

    def __init__(
        self, sides: Sequence[Side], design: np.ndarray, moves: np.ndarray, memories: np.ndarray, shares: np.ndarray
    ) -> None:
        """Each side's noise is in proportion to the variance of its `moves`, which is NaN if unknown."""
        values, times = (np.concatenate(each) for each in zip(*sides, strict=True))
        count, last = len(values), len(sides[0][0]) - 1
        self.origin, self._count, self._unit = float(values[last]), count, math.sqrt(largest := np.nanmax(moves))
        columns = np.column_stack([design, np.arange(count) == last, (values - self.origin) / self._unit])
        variances = np.maximum(np.nan_to_num(moves / largest, nan=1.0), 1e-4).repeat([len(x) for x, _ in sides])
        self._last_row, gaps = design[last], np.diff(times, prepend=-math.inf)
        parts = np.array_split(np.arange(len(shares)), min(1 + count * len(shares) // _VALUES_AT_ONCE, len(shares)))
        found = [_products(columns, gaps, variances, memories[part, None], shares[part, None]) for part in parts]
        self._products, self._log_determinants = (np.concatenate(each) for each in zip(*found, strict=True))
        self._white = variances[last]

    @staticmethod
    def of(sides: Sequence[Side], design: np.ndarray) -> _Fit:
        """Under noises from white to a random walk. A change may alter the spread too."""
        least = max(1e-6 * max(np.ptp(x) for x, _ in sides), 1e-150) ** 2
        moves = np.array([max(np.diff(x).var(), least) if len(x) >= _FEWEST else math.nan for x, _ in sides])
        span = max(sides[-1][1][-1] - sides[0][1][0], len(design))
        memories = (10 * span) ** (np.arange(_MEMORIES) / (_MEMORIES - 1))
        shares = 30 / (30 * span**2) ** (np.arange(_SHARES) / (_SHARES - 1))
        return _Fit(sides, design, moves, np.tile(memories, _SHARES), shares.repeat(_MEMORIES))

    def solve(self, is_used: Any, least: float = 0.0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Under each noise: the estimates, their covariance, and its log probability. `least` adds to the squares.

        The last estimate is that of the autoregression at the mark.
        """
        used, products, width = np.flatnonzero(is_used), self._products, len(is_used) + 1
        # A slight ridge, since times that lie in a few tight clusters cannot tell a polynomial's terms apart.
        inverse = np.linalg.inv(products[:, used[:, None], used] * (1 + _RIDGE * np.eye(len(used))))
        means, covariances = np.zeros((len(products), width)), np.zeros((len(products), width, width))
        means[:, used] = np.einsum("kij,kj->ki", inverse, products[:, used, -1])
        residuals = products[:, :, -1] - np.einsum("kij,kj->ki", products[:, :, :-1], means)
        squares = np.maximum(residuals[:, -1] - np.vecdot(residuals[:, :-1], means), 1e-12 * products[:, -1, -1])
        freedom, squares = self._count - len(used), np.maximum(squares + least, 1e-30)
        covariances[:, used[:, None], used] = inverse * (squares / freedom)[:, None, None]
        means[:, -1] = -means[:, :-1] @ self._last_row - self._white * residuals[:, -2]
        # The restricted likelihood, with the scale integrated out.
        logs = 0.5 * (np.linalg.slogdet(inverse)[1] - self._log_determinants - freedom * np.log(squares))
        return means, covariances, logs - np.logaddexp.reduce(logs)

    def estimates(self, is_used: Any, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the error of each row's combination of the estimates, over all the noises."""
        means, covariances, logs = self.solve(is_used)
        mean = np.exp(logs) @ (means := means @ contrasts.T)
        variances = np.exp(logs) @ (np.vecdot(contrasts @ covariances, contrasts) + np.square(means - mean))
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
