"""A season of any shape and of any period, whole or not."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import maximum_filter1d


@dataclass(frozen=True, eq=False)
class Season:
    """`profile` is the season at evenly spaced phases from `origin`, and `spread` the noise's relative size there."""

    period: float
    origin: float
    profile: np.ndarray
    spread: np.ndarray
    # How many numbers were fitted, and what they must add to the log evidence.
    freedom: float = 0.0
    cost: float = 0.0

    def phases(self, times: np.ndarray) -> np.ndarray:
        """In units of the profile's spacing."""
        return (times - self.origin) % self.period * (len(self.profile) / self.period)

    def at(self, times: np.ndarray, curve: np.ndarray | None = None) -> np.ndarray:
        """The profile, or another curve over the same phases."""
        curve, phases = self.profile if curve is None else curve, self.phases(times)
        below = phases.astype(np.int64)
        low = curve.take(below, mode="wrap")
        return low + (phases - below) * (curve.take(below + 1, mode="wrap") - low)

    def rescaled(self, unit: float, offset: float) -> Season:
        """On a clock that shows `unit` × time + `offset`."""
        return replace(self, period=self.period * unit, origin=self.origin * unit + offset)

    def blurred(self, steps: float, sd: float) -> Season:
        """Where its phase is unsure by so many steps, its movement adds to a noise of this size."""
        reach = 2 * math.ceil(steps * len(self.profile) / self.period) + 1
        moved = maximum_filter1d(self.profile, reach, mode="wrap") + maximum_filter1d(-self.profile, reach, mode="wrap")
        return replace(self, spread=np.hypot(self.spread, np.minimum(moved / (2 * sd), 1e6)))
