"""A season of any shape and of any period, whole or not."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.special import logsumexp

from quivers.changepoint.compiled.profiles import interpolate


class Reshaping(NamedTuple):
    """A season had this `difference` from its later profile until `start`, and lost it steadily by `stop`.

    `probability` is that it is a change point within a few steps of those.
    """

    start: float
    stop: float
    difference: np.ndarray
    probability: float
    cost: float = 0.0

    def left(self, times: np.ndarray) -> np.ndarray:
        """The share of the difference that the season still has."""
        return ((self.stop - times) / max(self.stop - self.start, 1e-9)).clip(0, 1)


@dataclass(frozen=True, eq=False)
class Season:
    """`profile` is its latest shape at evenly spaced phases from `origin`, and `spread` the noise's relative size."""

    period: float
    origin: float
    profile: np.ndarray
    spread: np.ndarray
    # How many numbers were fitted, and what they must add to the log evidence.
    freedom: float = 0.0
    cost: float = 0.0
    reshapings: tuple[Reshaping, ...] = ()

    def cycles(self, times: Any) -> Any:
        """Since half a step before the origin, so that no whole time lies on the edge of a cycle."""
        return (times + 0.5 - self.origin) / self.period

    def at(self, times: np.ndarray, curve: np.ndarray | None = None) -> np.ndarray:
        """The season as it was at those times, or another curve over the same phases."""
        if curve is None and self.reshapings:
            earlier = (self.at(times, each.difference) * each.left(times) for each in self.reshapings)
            return sum(earlier, self.at(times, self.profile))
        values = np.array(times - self.origin, np.float64, order="C")
        interpolate(self.profile if curve is None else curve, float(self.period), values.reshape(-1))
        return values

    def grid(self, size: int) -> np.ndarray:
        """The times of so many evenly spaced phases."""
        return self.origin + np.arange(size) * (self.period / size)

    def mean(self, times: np.ndarray, is_log: bool) -> Any:
        """Over a cycle of the shape that it had at each time. Of logarithms, it is the logarithm of the mean."""
        shapes = [
            self.profile,
            *(self.profile + self.at(self.grid(len(self.profile)), x.difference) for x in self.reshapings),
        ]
        latest, *earlier = logsumexp(shapes, 1, b=1 / len(self.profile)) if is_log else np.mean(shapes, 1)
        return latest + sum((mean - latest) * x.left(times) for mean, x in zip(earlier, self.reshapings, strict=True))

    def rescaled(self, unit: float, offset: float) -> Season:
        """On a clock that shows `unit` × time + `offset`."""
        moved = (Reshaping(x.start * unit + offset, x.stop * unit + offset, x.difference, 0.0) for x in self.reshapings)
        return replace(self, period=self.period * unit, origin=self.origin * unit + offset, reshapings=tuple(moved))

    def blurred(self, steps: float, sd: float) -> Season:
        """Where its phase is unsure by so many steps, its movement adds to a noise of this size."""
        reach = 2 * math.ceil(steps * len(self.profile) / self.period) + 1
        moved = maximum_filter1d(self.profile, reach, mode="wrap") + maximum_filter1d(-self.profile, reach, mode="wrap")
        return replace(self, spread=np.hypot(self.spread, np.minimum(moved / (2 * sd), 1e6)))
