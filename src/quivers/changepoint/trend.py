"""The local linear trend of Harvey (1989): a level and a slope that each move as a random walk, seen through noise.

It is given by the gains that its Kalman filter settles on, which are those of Holt's exponential smoothing. So a random
walk, a slow drift and a smooth curve are one family, and a column's place in it is found by trying gains.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from quivers.backends.compilation import on_arrays

_GAINS = 0.025, 0.04, 0.06, 0.09, 0.13, 0.19, 0.27, 0.37, 0.5, 0.65, 0.8, 0.95
_MOMENTA = 0.0, 0.25, 1.0
# What a slope, and a slope that moves, must add to the log likelihood.
_SLOPE_COST, _MOMENTUM_COST = 2.0, 8.0
# A spike lies this many standard deviations from both of its neighbours.
_SPIKE = 5.0


class Trend(NamedTuple):
    """This share of each error lasts. With a `momentum` of 1 the level moves only by its slope, and so smoothly."""

    gain: float
    momentum: float = 0.0
    has_slope: bool = False

    @property
    def slope_gain(self) -> float:
        return self.momentum * self.gain**2 / (2 - self.gain)

    @property
    def variances(self) -> tuple[float, float, float]:
        """Of the noise, the level's steps and the slope's, where a settled forecast's error has variance 1."""
        return 1 - self.gain, (1 - self.momentum) * self.gain**2, self.slope_gain**2

    @property
    def shocks(self) -> float:
        """The size of its errors, over that of white noise with the same second differences."""
        return math.sqrt(6 / np.dot((6, 2, 1), self.variances))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        noise, level, slope = np.sqrt(self.variances)[:, None] * rng.standard_normal((3, count))
        return noise + np.append(0.0, (level + np.append(0.0, slope[:-1].cumsum()))[:-1].cumsum())


_TRENDS = [
    Trend(gain, momentum, has_slope)
    for gain in _GAINS
    for momentum in _MOMENTA
    for has_slope in (False, True)
    if has_slope or not momentum
]
_SETTINGS = np.array([(each.gain, each.slope_gain, each.has_slope) for each in _TRENDS]).T.copy()
_HAS_MOMENTUM = _SETTINGS[1] > 0


def fit_trends(values: np.ndarray) -> list[tuple[Trend, float]]:
    """The one that forecasts best, with the size of its errors. If its slope moves, then also the best of the others.

    That is since a slope that changes once or twice looks like one that moves.
    """
    bends = np.sort(np.abs(np.diff(values, 2)))
    if not (unit := bends.item(3 * len(bends) // 4) / 2):
        return []
    sds = _smoothing_errors((values - values[0]).clip(-1e50 * unit, 1e50 * unit) / unit, *_SETTINGS)
    losses = len(values) * np.log(sds) + _SLOPE_COST * _SETTINGS[2] + _MOMENTUM_COST * _HAS_MOMENTUM
    chosen = dict.fromkeys(int(each.argmin()) for each in (losses, np.where(_HAS_MOMENTUM, np.inf, losses)))
    return [(_TRENDS[at], unit * sds.item(at)) for at in chosen]


@on_arrays
def _smoothing_errors(values: np.ndarray, gains: np.ndarray, slope_gains: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """The size of Holt's errors under each setting, for values whose errors are of about one unit.

    A wild value is passed over, and a second one on the same side is a step.
    """
    work = np.zeros((5, len(gains)))
    level, slope, wild, size, squares = work[0], work[1], work[2], work[3], work[4]
    size[:] = 1.0
    for age in range(1, len(values)):
        # The first values are fitted by least squares, which has greater gains and greater errors.
        flat, sloped, turned = 1 / (age + 1), (4 * age + 2) / ((age + 1) * (age + 2)), 6 / ((age + 1) * (age + 2))
        value, fading, reach = values[age], 1 / min(age + 3, 30), 4.0 if age > 2 else 1e60
        for at in range(len(gains)):
            gain = max(gains[at], sloped if slopes[at] else flat)
            forecast, weight = level[at] + slope[at], min((1 - gain) / (1 - gains[at]), 1.0)
            error, limit = value - forecast, reach * size[at]
            tame, is_wild = min(abs(error), limit), abs(error) > limit
            is_step = is_wild & (wild[at] * error > 0)
            squares[at] += weight * tame * tame
            size[at] += (1.25 * tame - size[at]) * fading + 1e-6
            level[at] = forecast + error * (1.0 if is_step else 0.0 if is_wild else gain)
            slope[at] += (0.0 if is_wild else error) * slopes[at] * max(slope_gains[at], turned)
            wild[at] = error if is_wild and not is_step else 0.0
    for at in range(len(gains)):
        squares[at] = math.sqrt(squares[at] / (len(values) - 1 - slopes[at])) + 1e-6
    return squares.copy()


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
