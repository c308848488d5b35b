"""The optimiser behind modes, starts and guides, and the model's tensors as a vector that it can move.

It is L-BFGS for an objective that is undefined in places, where the line searches of SciPy and torch give up.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
_MOST_PAIRS, _FEWEST_PAIRS, _NUMBERS_KEPT = 40, 5, 2e6
_PATIENCE, _TRIALS = 10, 50


class Point(NamedTuple):
    at: np.ndarray
    value: float
    gradient: np.ndarray


def minimize(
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
            direction = _direction(here.gradient, pairs, units(here.at) ** 2)
            promised = -float(direction @ here.gradient)
            there = _line_search(objective, here, direction) if promised > tolerance * 1e-6 else None
            if there is None and not pairs:
                return here, promised < max(tolerance, 1e-3)
            if there is None:
                pairs.clear()
                continue
            move, change = there.at - here.at, there.gradient - here.gradient
            if (curvature := float(move @ change)) > 0:
                pairs.append((move, change, curvature))
            here = there
            values.append(here.value)
            if len(values) > _PATIENCE and values[0] - here.value < tolerance:
                return here, True
    return here, False


def with_fixed(objective: Objective, places: list[int]) -> Objective:
    """The same objective, with no gradient at these places, so that `minimize` leaves them as they start."""

    def restricted(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(point)
        gradient[places] = 0.0
        return value, gradient

    return restricted


def _is_finite(point: Point) -> bool:
    return math.isfinite(point.value + point.gradient.sum())


def _direction(
    gradient: np.ndarray, pairs: deque[tuple[np.ndarray, np.ndarray, float]], metric: np.ndarray
) -> np.ndarray:
    """The two-loop recursion. With nothing yet known of the curvature, at most one unit downhill."""
    if not pairs:
        return -metric * gradient / max(math.sqrt(gradient @ (metric * gradient)), 1.0)
    direction, alphas = -gradient, []
    for move, change, curvature in reversed(pairs):
        alphas.append(move @ direction / curvature)
        direction -= alphas[-1] * change
    _, change, curvature = pairs[-1]
    direction *= metric * (curvature / (change @ (metric * change)))
    for (move, change, curvature), share in zip(pairs, reversed(alphas), strict=True):
        direction += (share - change @ direction / curvature) * move
    return direction


def _line_search(objective: Objective, here: Point, direction: np.ndarray) -> Point | None:
    """Double or bisect the step until the weak Wolfe conditions hold. Failing that, any step that is lower."""
    derivative, short, long, step, best = direction @ here.gradient, 0.0, math.inf, 1.0, None
    for _ in range(_TRIALS):
        at = here.at + step * direction
        there = Point(at, *objective(at))
        if not (_is_finite(there) and there.value < here.value + 1e-4 * step * derivative):
            long = step
        elif direction @ there.gradient < 0.9 * derivative:
            short, best = step, there
        else:
            return there
        step = 2 * step if long == math.inf else (short + long) / 2
    return best


def flatten(tensors: Iterable[Tensor]) -> np.ndarray:
    """A copy of the tensors, end to end."""
    return np.concatenate([np.empty(0), *(tensor.numpy(force=True).ravel() for tensor in tensors)])


def unflatten(vector: np.ndarray, like: Sequence[Tensor]) -> list[Tensor]:
    parts = torch.tensor(vector).split([tensor.numel() for tensor in like]) if like else ()
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def assign(tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    """In place, as a model or an optimiser holds the tensors."""
    for tensor, value in zip(tensors, values, strict=True):
        tensor.detach().copy_(value)
