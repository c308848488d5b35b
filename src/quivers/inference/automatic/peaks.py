"""Scan the density along lines through a fit, across the priors. It costs little, and shows where to look for modes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quivers.inference.posterior import Posterior, leading_coordinates
from quivers.inference.starts import prior_positions

# A drop in log density that parts two modes. A line through so many other peaks shows that modes are many.
VALLEY, MANY_PEAKS = 3.0, 3
# A rival stands so many times less far below the top than the valley beside it. Ripples on a slope do not.
_RIVAL = 1.5
_CANDIDATES, _MOST_SCANNED, _POINTS, _FINER_POINTS, _NUMBERS = 50, 12, 48, (256, 8192), 2**22
# The peaks have no end in sight if a scan so many times coarser misses so many, and falls short by this factor.
_COARSER, _NEW_PEAKS, _GROWTH = 8, 4, 1.3


@dataclass(frozen=True)
class Peaks:
    """The line that has the most other peaks: its latent, and how many of them are rivals."""

    latent: str = ""
    rivals: int = 0
    are_endless: bool = False


def scan(posterior: Posterior, known: np.ndarray, seed: int) -> Peaks:
    """`known` are some of the fit's positions."""
    some = np.ascontiguousarray(known[:: len(known) // _CANDIDATES + 1])
    # An outlying one: at the centre an amplitude may be 0, and hide all that it multiplies.
    position = some[np.nan_to_num(posterior.evaluate(some)[0], nan=np.inf, neginf=np.inf).argmin()]
    scanned, latents = leading_coordinates(posterior.binding, _MOST_SCANNED)
    values = prior_positions(posterior, _POINTS, seed)
    counts = [count_valleys(_heights(posterior, position, each, values[:, each])) for each in scanned]
    worst = int(np.argmax(counts))
    if not counts[worst]:
        return Peaks()
    for points in _FINER_POINTS:
        step = max(min(_NUMBERS // posterior.dimension, points), 1)
        parts = (prior_positions(posterior, step, seed + at) for at in range(1, points + 1, step))
        line = np.concatenate([part[:, scanned[worst]].copy() for part in parts])
        heights = _heights(posterior, position, scanned[worst], line)
        if not (rivals := count_rivals(heights)):
            break
    coarse = count_rivals(heights[::_COARSER])
    return Peaks(latents[worst], rivals, rivals >= max(coarse + _NEW_PEAKS, _GROWTH * coarse))


def _heights(posterior: Posterior, position: np.ndarray, coordinate: int, values: np.ndarray) -> np.ndarray:
    """The log density with one coordinate at these values and at its own, in increasing order."""
    values, heights = np.sort([position[coordinate], *values[np.isfinite(values)]]), []
    for part in np.array_split(values, len(values) * len(position) // _NUMBERS + 1):
        line = np.tile(position, (len(part), 1))
        line[:, coordinate] = part
        heights.append(posterior.evaluate(line)[0])
    return np.concatenate(heights)


def count_valleys(heights: np.ndarray) -> int:
    """How often the log density along a line falls into a valley and rises out of it again."""
    count, is_falling, extreme = 0, False, -math.inf
    for height in heights[np.isfinite(heights)].tolist():
        turn = height - extreme if is_falling else extreme - height
        if turn > VALLEY + 1e-6 * abs(height):  # Far from the mass, rounding alone makes valleys.
            count, is_falling, extreme = count + is_falling, not is_falling, height
        elif turn < 0:
            extreme = height
    return count


def count_rivals(heights: np.ndarray) -> int:
    """The same, where a valley must be the deeper the lower it lies."""
    heights, unit = heights[np.isfinite(heights)], VALLEY / math.log(_RIVAL)
    return count_valleys(-unit * np.log1p((heights.max(initial=-math.inf) - heights) / unit))
