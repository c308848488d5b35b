"""The optimiser behind starts, modes and guides, and the model's tensors as a vector that it can move.

It is L-BFGS for an objective that is undefined in places, where the line searches of SciPy and torch give up. It
advances many paths together, so that they share each call of the objective and of NumPy.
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
# The value and the gradient at each row.
BatchObjective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
Units = Callable[[np.ndarray], np.ndarray]
_MOST_PAIRS, _FEWEST_PAIRS, _NUMBERS_KEPT = 40, 5, 2e6
_PATIENCE, _TRIALS = 10, 30


class LBFGS:
    """A path downhill from each row of `starts`. Use it where NumPy's floating-point errors are ignored.

    `units` gives rough scales for all the rows. A path rests once its next step promises less than `least_gain`, or
    nothing lower can be found. Each has its own line search, for the weak Wolfe conditions, so none waits for another.

    With moves S and changes of gradient Y as columns, R the upper triangle of SᵀY, D its diagonal and V = I − Y R⁻¹ Sᵀ,
    the inverse Hessian is Vᵀ H₀ V + S R⁻ᵀ D R⁻¹ Sᵀ (Byrd, Nocedal and Schnabel, 1994).
    """

    def __init__(
        self, objective: BatchObjective, starts: np.ndarray, units: Units, least_gain: float, most_pairs: int
    ) -> None:
        self._objective, self._units, self._least_gain = objective, units, least_gain
        self.at = starts.copy()
        self.value, self.gradient = (np.array(x) for x in objective(starts))
        count, size = starts.shape
        kept = min(max(int(_NUMBERS_KEPT / max(starts.size, 1)), _FEWEST_PAIRS), most_pairs)
        self.is_moving = np.zeros(count, bool)
        self.steps, self.num_pairs = np.zeros((2, count), int)
        # A new pair takes the place of the oldest, in these and in R⁻¹.
        self.moves, self.changes = np.zeros((2, count, kept, size))
        self._curvatures, self._inverse = np.zeros((count, kept)), np.zeros((count, kept, kept))
        # The line searches: the derivative along each direction, and a step between one too short and one too long.
        self._direction = np.zeros((count, size))
        self.derivative, self._short, self._step, self._long, self._trials = np.zeros((5, count))

    def resume(self, paths: np.ndarray) -> None:
        """Begin a line search for each path in this mask."""
        metric = self._units(self.at) ** 2
        newest = np.arange(len(paths)), (self.num_pairs - 1) % self.moves.shape[1]
        is_first = self.num_pairs == 0
        change = np.where(is_first[:, None], self.gradient, self.changes[newest])
        square = np.vecdot(change, metric * change)
        factor = self._curvatures[newest] / square
        if is_first.any():
            # With nothing yet known of the curvature, it goes one unit at most, unless rounding would hide the gain.
            first = np.maximum(square**-0.5, 1e-8 * np.abs(self.value) / square)
            factor = np.where(is_first, np.fmin(first, 1.0), factor)
        direction = -self.times_inverse_hessian(self.gradient[:, None], factor[:, None] * metric)[:, 0]
        np.copyto(self._direction, direction, where=paths[:, None])
        self.derivative = np.vecdot(self._direction, self.gradient)
        self._short[paths], self._step[paths], self._long[paths], self._trials[paths] = 0.0, 1.0, math.inf, 0
        np.copyto(self.is_moving, (self.derivative < -self._least_gain) & np.isfinite(self.value), where=paths)

    def forget(self, paths: np.ndarray) -> None:
        for array in (self.num_pairs, self.moves, self.changes, self._curvatures, self._inverse):
            array[paths] = 0

    def keep(self, paths: np.ndarray) -> None:
        """Drop the rows of all the other paths, which would still cost arithmetic."""
        vars(self).update({name: rows[paths] for name, rows in vars(self).items() if isinstance(rows, np.ndarray)})

    def advance(self) -> None:
        """Try one point on each path that is moving."""
        at = self.at + self._step[:, None] * self._direction
        value, gradient = self.value.copy(), self.gradient.copy()
        value[self.is_moving], gradient[self.is_moving] = self._objective(at[self.is_moving])
        derivative, promised = np.vecdot(self._direction, gradient), self._step * self.derivative
        is_lower = self.is_moving & np.isfinite(value + derivative) & (value < self.value + 1e-4 * promised)
        is_last = self._trials >= _TRIALS
        is_taken = is_lower & (is_last | (derivative >= 0.9 * self.derivative))
        is_new = is_taken
        if (self.is_moving ^ is_taken).any():
            self._bracket(is_lower, promised / (2 * (promised + self.value - value)))
            has_failed = self.is_moving & is_last & ~is_taken
            if has_failed.any():
                is_new = is_taken | (has_failed & (self.num_pairs > 0))
                self.is_moving &= ~has_failed
                self.forget(has_failed)
        if is_new.any():
            self._remember(is_taken, at - self.at, gradient - self.gradient)
            np.copyto(self.at, at, where=is_taken[:, None])
            np.copyto(self.gradient, gradient, where=is_taken[:, None])
            np.copyto(self.value, value, where=is_taken)
            self.steps += is_taken
            self.resume(is_new)

    def times_inverse_hessian(self, vectors: np.ndarray, metric: np.ndarray) -> np.ndarray:
        """For some rows of vectors on each path, where `metric` is the diagonal of H₀."""
        weights = vectors @ self.moves.mT @ self._inverse.mT
        rest = metric[:, None] * (vectors - weights @ self.changes)
        return rest + (weights * self._curvatures[:, None] - rest @ self.changes.mT) @ self._inverse @ self.moves

    def _bracket(self, is_lower: np.ndarray, to_vertex: np.ndarray) -> None:
        """Choose the next steps. `to_vertex` is the share of this one at which a parabola would be lowest."""
        self._short = short = np.where(is_lower, self._step, self._short)
        self._long = long = np.where(is_lower, self._long, self._step)
        between = np.where(short > 0, (short + long) / 2, long * np.fmin(np.fmax(to_vertex, 0.1), 0.5))
        self._trials += 1
        # The last trial settles for any step that was lower.
        self._step = np.where(self._trials >= _TRIALS, short, np.where(long < math.inf, between, 4 * short))

    def _remember(self, is_taken: np.ndarray, moves: np.ndarray, changes: np.ndarray) -> None:
        curvatures = np.vecdot(moves, changes)
        [paths] = (is_taken & (curvatures > 0)).nonzero()
        slots = self.num_pairs[paths] % self.moves.shape[1]
        place = paths, slots
        # The oldest pair has nothing in its column of R⁻¹ but the diagonal, so clearing its row removes it.
        self._inverse[place] = 0.0
        columns = (changes[:, None] @ self.moves.mT @ self._inverse.mT)[:, 0] / -curvatures[:, None]
        self._inverse[paths, :, slots] = columns[paths]
        self._inverse[paths, slots, slots] = 1 / curvatures[paths]
        self.moves[place], self.changes[place], self._curvatures[place] = (
            moves[paths],
            changes[paths],
            curvatures[paths],
        )
        self.num_pairs[paths] += 1


class Point(NamedTuple):
    at: np.ndarray
    value: float


def minimize(
    objective: Objective, start: np.ndarray, units: Units, tolerance: float, max_steps: int, deadline: float
) -> tuple[Point, bool]:
    """The lowest point of one path, and whether ten steps gained less than `tolerance`. `units` are rough scales."""

    def of_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = objective(rows[0])
        return np.array([value], float), gradient[None]

    with np.errstate(all="ignore"):
        path = LBFGS(of_rows, start[None], lambda rows: units(rows[0])[None], tolerance * 1e-6, _MOST_PAIRS)
        only, converged = np.ones(1, bool), False
        values = deque(path.value.tolist(), maxlen=_PATIENCE + 1)
        path.resume(only)
        while not converged and path.steps[0] < max_steps and time.monotonic() <= deadline:
            if path.is_moving[0]:
                path.advance()
                if path.value[0] < values[-1]:
                    values.append(path.value[0])
                    converged = len(values) > _PATIENCE and values[0] - values[-1] < tolerance
            elif path.num_pairs[0]:  # What it remembers may be all that holds it back.
                path.forget(only)
                path.resume(only)
            else:
                converged = math.isfinite(path.value[0]) and -path.derivative[0] < max(tolerance, 1e-3)
                break
    return Point(path.at[0], float(path.value[0])), bool(converged)


def with_fixed(objective: Objective, places: list[int]) -> Objective:
    """The same objective, with no gradient at these places, so that `minimize` leaves them as they start."""

    def restricted(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(point)
        gradient[places] = 0.0
        return value, gradient

    return restricted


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
