"""Follow heavy tails out to the data's own scale, where a mode may lie that no draw from the priors comes near.

If the data are in far larger units than a prior, they cannot tell its typical values from zero, and the posterior has
a mode at the prior's own scale. On a ray out from there the density falls as the prior does, by a power law: a straight
line against the logarithm of the distance. The line bends where the data begin to notice. Paths start at the bends,
and refit the other latents from there. An ordinary mode has no such line, and costs two gradients for each coordinate.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace

import numpy as np

from quivers.distributions.supports import Interval
from quivers.inference.pathfinder import Paths, pathfinder
from quivers.inference.posterior import Posterior, coordinate_owners, leading_coordinates
from quivers.inference.starts import whitened_coordinates

_MOST_COORDINATES = 12
# The logarithms of the distances along a ray. The last takes a variance to 10²⁰ times its prior's.
_STEP = 1.5
_RUNGS = _STEP * np.arange(32)
# In nats for each factor of e: a heavy tail falls at between these rates, and a line is straight to within the third.
_FLAT, _STEEP, _STRAIGHT = 0.25, 4.5, 0.4
# A ray that has fallen steeply by this rung is followed no further.
_FIRST_RUNG = 2
_STARTS_FOR_EACH, _MOST_ROUNDS = 4, 4


@dataclass(frozen=True)
class _Ray:
    """The logarithm of a scale moves by each rung, and a location by its exponential times `width`."""

    coordinates: tuple[int, ...]
    width: float | None = None

    def positions(self, origin: np.ndarray, rungs: np.ndarray) -> np.ndarray:
        rows = np.tile(origin, (len(rungs), 1))
        rows[:, self.coordinates] += (rungs if self.width is None else self.width * np.expm1(rungs))[:, None]
        return rows

    def log_jacobian(self, rungs: np.ndarray) -> np.ndarray:
        return rungs * (self.width is not None)


def with_far_modes(posterior: Posterior, paths: Paths, seed: int, deadline: float = math.inf) -> Paths:
    """These paths, and any from the tails that end in a new place that may matter. A better one has its own tails."""
    for turn in range(_MOST_ROUNDS):
        if time.monotonic() > deadline:
            break
        tails = _Tails(posterior, paths)
        with np.errstate(all="ignore"):
            starts = tails.starts()
        paths = replace(paths, num_gradients=paths.num_gradients + tails.num_gradients)
        if not len(starts):
            break
        known = len(paths.elbo)
        both = Paths.joined([paths, pathfinder(posterior, len(starts), seed + turn, deadline, starts=starts)])
        new = [path for path in both.distinct() if path >= known and not both.is_among(path, paths.kept)]
        paths = both[np.array([*range(known), *new])]
        if paths.kept[0] < known:
            break
    return paths


class _Tails:
    """The rays from a draw of the best path. At the mode itself an effect may be 0, and hide its scale."""

    def __init__(self, posterior: Posterior, paths: Paths) -> None:
        self.posterior, self.num_gradients, best = posterior, 0, paths.kept[0]
        self.origin, self.height = (
            paths.draws[best, paths.draw_log_density[best].argmax()],
            paths.draw_log_density[best].max(),
        )
        self.widths = paths.normals[best].standard_deviations
        self.owners = coordinate_owners(posterior.binding, posterior.passes)

    def starts(self) -> np.ndarray:
        rays, found = self._rays(), [np.empty((0, len(self.origin)))]
        scales: list[int] = []
        first = _RUNGS[[_FIRST_RUNG]]
        for ray, [height] in zip(rays, self._heights(rays, first), strict=True):
            if not height > self.height - _STEEP * first[0]:
                continue
            bends = _bends(self._heights([ray], _RUNGS)[0], _STEEP)
            if bends is not None:
                found.append(ray.positions(self.origin, bends))
                if ray.width is None and (self.owners == self.owners[ray.coordinates]).sum() == 1:
                    scales += ray.coordinates
        # One scale may cap another, as a horseshoe's slab does, so that the data notice only if both grow.
        if len(scales) > 1:
            ray = _Ray(tuple(scales))
            if (bends := _bends(self._heights([ray], _RUNGS)[0], _STEEP * len(scales))) is not None:
                found.append(ray.positions(self.origin, bends))
        return np.concatenate(found)

    def _rays(self) -> list[_Ray]:
        posterior, rays = self.posterior, []
        leading, _ = leading_coordinates(posterior.binding, _MOST_COORDINATES, posterior.passes)
        for coordinate in leading[~whitened_coordinates(posterior)[leading]].tolist():
            support = posterior.target.supports[self.owners[coordinate]]
            if not (isinstance(support, Interval) and support.high.is_const(math.inf)):
                continue
            if support.low.is_const(-math.inf):
                rays += [_Ray((coordinate,), sign * self.widths[coordinate]) for sign in (-1, 1)]
            else:
                rays.append(_Ray((coordinate,)))
        return rays

    def _heights(self, rays: list[_Ray], rungs: np.ndarray) -> np.ndarray:
        """By ray and rung, the log density of the logarithm of the distance."""
        if not rays:
            return np.empty((0, len(rungs)))
        rows = np.concatenate([ray.positions(self.origin, rungs) for ray in rays])
        self.num_gradients += len(rows)
        heights = self.posterior.evaluate(np.nan_to_num(rows))[0].reshape(len(rays), -1)
        return heights + [ray.log_jacobian(rungs) for ray in rays]


def _bends(heights: np.ndarray, steep: float) -> np.ndarray | None:
    """Some rungs at which a power law has given way, up to just past a steep fall. None if there is no power law."""
    falls = -np.diff(heights) / _STEP
    # The steps that lead up to the first steep or undefined one, and that one.
    falls = falls[: np.r_[~(falls < steep), True].argmax() + 1]
    changes = np.abs(np.diff(falls))
    is_power_law = (changes < _STRAIGHT) & (falls[1:] > _FLAT)
    if not is_power_law.any():
        return None
    [bent] = ((changes >= _STRAIGHT) & (np.arange(len(changes)) > is_power_law.argmax())).nonzero()
    # A change of slope shows at the rungs on both sides of the later step.
    rungs = np.union1d(bent + 1, bent + 2)
    rungs = rungs[np.isfinite(heights[rungs])]
    return _RUNGS[rungs[np.linspace(len(rungs) - 1, 0, min(len(rungs), _STARTS_FOR_EACH)).round().astype(int)]]
