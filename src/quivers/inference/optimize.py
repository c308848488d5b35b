"""L-BFGS for an objective that is undefined in places, where the line searches of SciPy and torch give up."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
_MOST_PAIRS, _FEWEST_PAIRS, _NUMBERS_KEPT = 40, 5, 2e6
_PATIENCE, _TRIALS = 10, 50


class Point(NamedTuple):
    at: np.ndarray
    value: float
    slope: np.ndarray


def minimise(
    objective: Objective,
    start: np.ndarray,
    units: Callable[[np.ndarray], np.ndarray],
    tolerance: float,
    max_steps: int,
    deadline: float,
) -> tuple[Point, bool]:
    """The lowest point found, and whether ten steps gained less than `tolerance`. `units` are rough scales."""
    with np.errstate(all="ignore"):
        here = Point(start, *objective(start))
        kept = int(np.clip(_NUMBERS_KEPT / max(len(start), 1), _FEWEST_PAIRS, _MOST_PAIRS))
        pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=kept)
        values = deque([here.value], maxlen=_PATIENCE + 1)
        for _ in range(max_steps):
            if time.monotonic() > deadline or not _is_finite(here):
                break
            direction = _direction(here.slope, pairs, units(here.at) ** 2)
            promised = -float(direction @ here.slope)
            there = _search(objective, here, direction) if promised > tolerance * 1e-6 else None
            if there is None and not pairs:
                return here, promised < max(tolerance, 1e-3)
            if there is None:
                pairs.clear()
                continue
            move, change = there.at - here.at, there.slope - here.slope
            if (bend := float(move @ change)) > 0:
                pairs.append((move, change, bend))
            here = there
            values.append(here.value)
            if len(values) > _PATIENCE and values[0] - here.value < tolerance:
                return here, True
    return here, False


def _is_finite(point: Point) -> bool:
    return math.isfinite(point.value + point.slope.sum())


def _direction(slope: np.ndarray, pairs: deque[tuple[np.ndarray, np.ndarray, float]], metric: np.ndarray) -> np.ndarray:
    """The two-loop recursion. With nothing yet known of the curvature, at most one unit downhill."""
    if not pairs:
        return -metric * slope / max(math.sqrt(slope @ (metric * slope)), 1.0)
    direction, shares = -slope, []
    for move, change, bend in reversed(pairs):
        shares.append(move @ direction / bend)
        direction -= shares[-1] * change
    _, change, bend = pairs[-1]
    direction *= metric * (bend / (change @ (metric * change)))
    for (move, change, bend), share in zip(pairs, reversed(shares), strict=True):
        direction += (share - change @ direction / bend) * move
    return direction


def _search(objective: Objective, here: Point, direction: np.ndarray) -> Point | None:
    """Double or bisect the step until the weak Wolfe conditions hold. Failing that, any step that is lower."""
    fall, short, long, step, best = direction @ here.slope, 0.0, math.inf, 1.0, None
    for _ in range(_TRIALS):
        at = here.at + step * direction
        there = Point(at, *objective(at))
        if not (_is_finite(there) and there.value < here.value + 1e-4 * step * fall):
            long = step
        elif direction @ there.slope < 0.9 * fall:
            short, best = step, there
        else:
            return there
        step = 2 * step if long == math.inf else (short + long) / 2
    return best
