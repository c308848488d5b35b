"""A season of any shape and of any period, whole or not."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d


class Reshaping(NamedTuple):
    """A season had this `difference` from its later profile until `start`, and lost it steadily by `stop`.

    `probability` is that it is a change point within a few steps of those.
    """

    start: float
    stop: float
    difference: np.ndarray
    probability: float
    cost: float = 0.0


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

    def at(self, times: np.ndarray, curve: np.ndarray | None = None) -> np.ndarray:
        """The season as it was at those times, or another curve over the same phases."""
        if curve is None and self.reshapings:
            return self.at(times, self.profile) + sum(
                self.at(times, difference) * ((stop - times) / max(stop - start, 1e-9)).clip(0, 1)
                for start, stop, difference, *_ in self.reshapings
            )
        curve = self.profile if curve is None else curve
        phases = (times - self.origin) % self.period * (len(curve) / self.period)
        below = phases.astype(np.int64)
        low = curve.take(below, mode="wrap")
        return low + (phases - below) * (curve.take(below + 1, mode="wrap") - low)

    def rescaled(self, unit: float, offset: float) -> Season:
        """On a clock that shows `unit` × time + `offset`."""
        moved = (Reshaping(x.start * unit + offset, x.stop * unit + offset, x.difference, 0.0) for x in self.reshapings)
        return replace(self, period=self.period * unit, origin=self.origin * unit + offset, reshapings=tuple(moved))

    def blurred(self, steps: float, sd: float) -> Season:
        """Where its phase is unsure by so many steps, its movement adds to a noise of this size."""
        reach = 2 * math.ceil(steps * len(self.profile) / self.period) + 1
        moved = maximum_filter1d(self.profile, reach, mode="wrap") + maximum_filter1d(-self.profile, reach, mode="wrap")
        return replace(self, spread=np.hypot(self.spread, np.minimum(moved / (2 * sd), 1e6)))
