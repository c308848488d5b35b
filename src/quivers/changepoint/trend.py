"""The local linear trend of Harvey (1989): a level and a slope that each move as a random walk, seen through noise.

It is given by the gains that its Kalman filter ends with, which are those of Holt's exponential smoothing. So a random
walk, a slow drift and a smooth curve are one family, and a column's place in it is found by trying gains.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from quivers.backends.compilation import inlined, on_arrays

_GAINS = 0.025, 0.04, 0.06, 0.09, 0.13, 0.19, 0.27, 0.37, 0.5, 0.65, 0.8, 0.95
_MOMENTA = 0.0, 0.25, 1.0
_SETTLED_GAINS, _SETTLINGS = (0.0, 0.13, 0.5), [10.0**power for power in range(1, 10)]
# What a slope that moves must add to the log likelihood: throughout, and only at first.
_MOMENTUM_COST, _SETTLING_COST = 8.0, 2.0
# A spike lies this many standard deviations from both of its neighbours.
_SPIKE = 5.0


# The variance of the level, its covariance with the slope, and the slope's variance: as numbers, or as nodes of the IR.
Covariance = tuple[Any, Any, Any]


class Trend(NamedTuple):
    """This share of each error lasts. With a `momentum` of 1 the level moves only by its slope, and so smoothly.

    `settling` adds to the variance of the slope's steps while a segment is young, as in a warm-up or a learning curve.
    """

    gain: float
    momentum: float = 0.0
    has_slope: bool = False
    settling: float = 0.0

    @property
    def slope_gain(self) -> float:
        return self.momentum * self.gain**2 / (2 - self.gain)

    @property
    def variances(self) -> tuple[float, float, float]:
        """Of the noise, the level's steps and the slope's, where a late forecast's error has variance 1."""
        return 1 - self.gain, (1 - self.momentum) * self.gain**2, self.slope_gain**2

    @property
    def shocks(self) -> float:
        """The size of its errors, over that of white noise with the same second differences."""
        return math.sqrt(6 / np.dot((6, 2, 1), self.variances))


@inlined
def youth(age: Any) -> Any:
    """What multiplies a trend's `settling` so many steps into a segment. It suits a logarithm, and a power near 0."""
    root = 1.0 / ((age + 2.0) * (age + 2.0))
    return root * root


@inlined
def carried(unsure: Covariance, gap: Any, level_noise: Any, slope_noise: Any) -> Covariance:
    """Kalman's forecast over a gap. With gaps of 1, the level's second differences are those of the discrete trend."""
    variance, covariance, slope_variance = unsure
    turned, later = slope_noise * gap, covariance + gap * slope_variance
    variance = variance + gap * (covariance + later + level_noise + slope_noise / 6.0 + turned * (gap / 3.0))
    return variance, later + turned * (gap / 2.0), slope_variance + turned


@inlined
def corrected(unsure: Covariance, weight: Any) -> tuple[Any, Any, Covariance]:
    """The gains of the level and the slope, and what is left, where `weight` is the precision of the forecast."""
    variance, covariance, slope_variance = unsure
    gain, slope_gain = weight * variance, weight * covariance
    left = variance - gain * variance, covariance - gain * covariance, slope_variance - slope_gain * covariance
    return gain, slope_gain, left


# Each with the size of its errors.
Trends = list[tuple[Trend, float]]
_TRENDS = [
    *(Trend(gain) for gain in _GAINS),
    *(Trend(gain, momentum, True) for gain in _GAINS for momentum in _MOMENTA),
    *(Trend(gain, 0.0, True, settling) for gain in _SETTLED_GAINS for settling in _SETTLINGS),
]
_SETTINGS = np.array([(*each.variances, each.has_slope, each.settling) for each in _TRENDS]).T.copy()
_BENDS = np.array([bool(each.momentum or each.settling) for each in _TRENDS])
_COSTS = np.array([_MOMENTUM_COST if each.momentum else _SETTLING_COST for each in _TRENDS]) * _BENDS


def fit_trends(values: np.ndarray) -> Trends:
    """The one that forecasts best, with the size of its errors. If it bends, then also the best of the others.

    That is since a slope that changes once or twice looks like one that moves.
    """
    bends = np.sort(np.abs(np.diff(values, 2)))
    if not (unit := bends.item(3 * len(bends) // 4) / 2):
        return []
    values = (values - values[0]).clip(-1e50 * unit, 1e50 * unit) / unit
    losses, sds = _forecast_errors(
        values, _SETTINGS, max(np.sort(np.abs(np.diff(values))).item(len(values) // 2), 1.0) ** 2
    )
    losses += _COSTS
    chosen = dict.fromkeys(int(each.argmin()) for each in (losses, np.where(_BENDS, np.inf, losses)))
    return [(_TRENDS[at], unit * sds.item(at)) for at in chosen]


@on_arrays
def _forecast_errors(values: np.ndarray, settings: np.ndarray, steepness: float) -> np.ndarray:
    """Minus the log likelihood of each trend, and the size of its errors, for values whose errors are of about 1.

    A wild value is passed over, and a second one on the same side is a step. After a great one the trend is young.
    """
    whites, level_noises, slope_noises, has_slopes, settlings = (
        settings[0],
        settings[1],
        settings[2],
        settings[3],
        settings[4],
    )
    work = np.zeros((11, len(whites)))
    losses, squares, scale, size, wild, age = work[0], work[1], work[2], work[3], work[4], work[5]
    level, slope, variance, covariance, slope_variance = work[6], work[7], work[8], work[9], work[10]
    for at in range(len(whites)):
        scale[at], size[at], variance[at], slope_variance[at] = 1.0, 1.0, whites[at], has_slopes[at] * steepness
    for step in range(1, len(values)):
        value, fading = values[step], 1 / min(step + 3, 30)
        for at in range(len(whites)):
            unsure, turns = (variance[at], covariance[at], slope_variance[at]), settlings[at] * youth(age[at])
            unsure = carried(unsure, 1.0, level_noises[at], slope_noises[at] + turns)
            error, weight = value - level[at] - slope[at], 1 / (unsure[0] + whites[at])
            standard, limit = abs(error) * math.sqrt(weight), 4 * size[at]
            tame, is_wild = min(standard, limit), standard > limit
            is_step, used = is_wild & (wild[at] * error > 0), 0.0 if is_wild else weight
            squares[at], scale[at] = squares[at] + tame * tame, scale[at] * weight
            size[at] += (1.25 * tame - size[at]) * fading + 1e-6
            gain, slope_gain, unsure = corrected(unsure, used)
            level[at] = value if is_step else level[at] + slope[at] + gain * error
            slope[at] += slope_gain * error
            variance[at], covariance[at] = whites[at] if is_step else unsure[0], 0.0 if is_step else unsure[1]
            slope_variance[at] = unsure[2]
            wild[at], age[at] = (
                error if is_wild and not is_step else 0.0,
                0.0 if is_step & (standard > 4 * limit) else age[at] + 1,
            )
        if step % 16 == 2:
            for at in range(len(whites)):
                losses[at], scale[at] = losses[at] - 0.5 * math.log(scale[at]), 1.0
    for at in range(len(whites)):
        squares[at] = math.sqrt(squares[at] / (len(values) - 1)) + 1e-6
        losses[at] += (len(values) - 1) * math.log(squares[at]) - 0.5 * math.log(scale[at])
    return work[:2]


@on_arrays
def find_spikes(values: np.ndarray, sd: float) -> np.ndarray:
    """Which values lie far to one side of both neighbours, beside the moves about them and a noise of this size."""
    found, limit = np.zeros(len(values), np.bool_), _SPIKE * sd
    for at in range(1, len(values) - 1):
        into, out = values[at] - values[at - 1], values[at + 1] - values[at]
        if abs(into - out) > 2 * limit:
            before = values[at - 1] - values[at - 2] if at > 1 else 0.0
            after = values[at + 2] - values[at + 1] if at + 2 < len(values) else 0.0
            slope = max(min(before, after), min(max(before, after), (into + out) / 2))
            found[at] = min(abs(into - slope), abs(out - slope)) > limit and (into - slope) * (out - slope) < 0
    return found
