"""Whether rounding spoils a whitened density where the posterior has mass.

The factor of Q loses its digits where one scale is about 10⁻⁷ of another. The density there is noise, and further on it
is undefined, so every method would take the place for a wall and leave out the mass behind it.
"""

from __future__ import annotations

import numpy as np

from quivers import ir
from quivers.inference.pathfinder import Paths
from quivers.inference.posterior import Posterior
from quivers.model.gaussian.dense import WhitenDensely
from quivers.model.gaussian.whiten import Whiten

LOST_DIGITS = (
    "Rounding spoils the density where the posterior has mass, so a tail may be missing. A scale can fall to about "
    "1e-7 of another: give it a prior that keeps it further from 0."
)
# So many draws are tried, and rays along so many coordinates.
_MOST_DRAWS, _MOST_COORDINATES = 8, 16
# Scales are nudged by these shares of their spread and their size. A change of more nats than this is then rounding.
_NUDGE, _LEAST_NUDGE, _ROUGH = 1e-7, 1e-13, 0.01
# A ray doubles in length until the log density has fallen by the first. A fall by the second may be real and steep.
_NEGLIGIBLE, _STEEP, _REACHES = 5.0, 100.0, 2.0 ** np.arange(2, 14)
# The noise spans a unit or two of a scale's logarithm. A stretch of a ray has at most so many points, this far apart.
_MOST_POINTS, _SPACING = 64, 0.4
# The spaces between points that are gone over again where a ray ends abruptly.
_RETRACED = 4


@np.errstate(all="ignore")
def loses_digits(posterior: Posterior, positions: np.ndarray) -> bool:
    """At some of these rough draws, or on a ray from their centre before the density has become negligible."""
    steps = [step for step in posterior.passes if isinstance(step, Whiten | WhitenDensely)]
    positions = positions[:: len(positions) // (8 * _MOST_DRAWS) + 1]
    if not (steps and positions.size and np.isfinite(positions).all()):
        return False
    centre, spread = np.median(positions, 0), positions.std(0)
    axes = _others(posterior, steps[0].sites)[:, None] == np.arange(len(centre))
    nudge = axes.any(0) * np.maximum(_NUDGE * spread, _LEAST_NUDGE * abs(centre))

    def are_rough(rows: np.ndarray, heights: np.ndarray) -> bool:
        """Where the density is 0, as beyond a bound of the program's own, it is not."""
        changes = abs(posterior.evaluate(rows + nudge)[0] - heights)
        return bool((changes[np.isfinite(changes)] > _ROUGH).any())

    rows = np.vstack([centre, positions[:: len(positions) // _MOST_DRAWS + 1]])
    heights = posterior.evaluate(rows)[0]
    lowest = np.fmax.reduce(heights) - _NEGLIGIBLE
    is_tried = heights > lowest - _STEEP - len(centre)
    if are_rough(rows[is_tried], heights[is_tried]):
        return True
    rays, reached = np.vstack([axes * spread, axes * -spread]), 0.0
    for reach in _REACHES:
        if not len(rays):
            break
        count = min(int((reach - reached) * abs(rays).max() / _SPACING) + 1, _MOST_POINTS)
        rows = centre + np.linspace(reached, reach, count + 1)[1:, None, None] * rays
        heights = posterior.evaluate(np.concatenate(rows))[0].reshape(count, -1)
        # Rounding itself lowers the density, so the point after a high one counts too.
        is_high = np.vstack([np.ones(len(rays), bool), heights > lowest])
        is_tried = is_high[1:] | (is_high[:-1] & (heights > lowest - _STEEP))
        if are_rough(rows[is_tried], heights[is_tried]):
            return True
        # Before an abrupt end, the points may have stepped over the noise, or have rounded alike by chance.
        is_abrupt = is_high[:-1] & ~(heights > lowest - _STEEP)
        for ray in np.flatnonzero(is_abrupt.any(0)):
            back = np.linspace(0, _RETRACED * (reach - reached) / count, _MOST_POINTS)[:, None] * rays[ray]
            retraced = rows[is_abrupt[:, ray].argmax(), ray] - back
            along = posterior.evaluate(retraced)[0]
            if are_rough(retraced[along > lowest], along[along > lowest]):
                return True
        rays, reached = rays[is_high[-1]], reach
    return False


def paths_lose_digits(posterior: Posterior, paths: Paths) -> bool:
    """The best path may have climbed a spike of noise, and shows little then. So the widest is tried as well."""
    widest = np.where(np.isfinite(paths.elbo), paths.normals.log_volume, -np.inf)
    chosen = {int(paths.kept[0]), int(paths.kept[widest[paths.kept].argmax()])}
    return any(loses_digits(posterior, paths.draws[path]) for path in sorted(chosen))


def _others(posterior: Posterior, whitened: tuple[str, ...]) -> np.ndarray:
    """The coordinates that Q can depend on, those of the smallest latents first."""
    sizes = [ir.count(array.axes) for array in posterior.coordinates]
    others = np.flatnonzero(np.repeat([site.name not in whitened for site in posterior.target.model.latents], sizes))
    return others[np.argsort(np.repeat(sizes, sizes)[others], kind="stable")[:_MOST_COORDINATES]]
