"""One step of a differential equation and its sensitivities, explicit or implicit, and the record that it works on.

A *vector* is the n states y, and then their n × c sensitivities S, row-major and padded to whole blocks. They follow
dy/dt = f and dS/dt = (∂f/∂y) S + ∂f/∂θ, and are stepped together under one error control.

The methods are Dormand–Prince 5(4) and the three-stage Radau IIA, from Hairer, Nørsett and Wanner, *Solving Ordinary
Differential Equations* I (II.5–6) and II (IV.8).
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numba
import numpy as np

from quivers.backends.compilation import (
    BLOCK_BYTES,
    DOUBLE_BYTES,
    Address,
    blocks,
    call_native,
    compiled,
    doubles,
    inlined,
    splat,
    view_as,
)

# Native functions of `inputs`, each with the address of its code, its data and its scratch.
ROUTINES = ("derivative", "jacobian", "switches", "shifts")
_INTEGERS = (
    # The problem, which the caller fills in.
    *("size", "columns", "width", "num_modes", "num_groups", "num_rows"),
    *("num_doses", "num_parameters", "state_columns", "max_steps"),
    *("is_adjoint", "times_move", "doses_move"),
    # Whether any switch's level reads the state, and whether all are linear in time and read nothing else that changes.
    *("levels_read_state", "levels_are_linear"),
    # The operands. `places` has the offset, size and first column (or −1) of each parameter.
    *("operands", "gradients", "values", "places", "times", "row_groups"),
    *("initial", "start", "dose_times", "dose_groups", "amounts"),
    # `inputs` holds the parameters, `modes`, the time in `clock`, and the vector `point`, end to end.
    *("inputs", "modes", "clock", "point"),
    # Where each row's vector is kept for the adjoint, or 0 if the adjoint solves again.
    "tape",
    # Memory to work in.
    *("current", "previous", "proposal", "rate", "error", "stages"),
    *("matrix", "factors", "pivots", "sides", "peaks", "noise"),
    *("column_peaks", "column_scales"),
    *("levels", "crossed", "shift", "order", "pulled", "segments"),
    # Where the solve stands.
    *("steps", "review_at", "explicit_since", "is_stiff"),
)
# The next `step` to try; when the latest `began` and how long it has `taken`; and how far the switches look `straight`.
_REALS = ("rtol", "atol", "span", "time", "step", "began", "taken", "straight")
SOLVER = np.dtype(
    [(name, np.int64) for name in _INTEGERS]
    + [(name + part, np.int64) for name in ROUTINES for part in ("", "_data", "_scratch")]
    + [(name, np.float64) for name in _REALS]
)
Solver: TypeAlias = Any

solver_at = view_as(numba.from_dtype(SOLVER))
integers = view_as(numba.types.CPointer(numba.int64))
_complexes = view_as(numba.types.CPointer(numba.complex128))

STAGES = 7
_NODES = np.array([0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1])
_TABLEAU = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0],
        [1 / 5, 0, 0, 0, 0, 0, 0],
        [3 / 40, 9 / 40, 0, 0, 0, 0, 0],
        [44 / 45, -56 / 15, 32 / 9, 0, 0, 0, 0],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729, 0, 0, 0],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656, 0, 0],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0],
    ]
)
_ERROR = np.array([71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40])
# Between a step's ends: Hermite's cubic, and these weights times θ²(1 − θ)².
_QUARTIC = np.array(
    [
        -12715105075 / 11282082432,
        0,
        87487479700 / 32700410799,
        -10690763975 / 1880347072,
        701980252875 / 199316789632,
        -1453857185 / 822651844,
        69997945 / 29380423,
    ]
)

_ROOT_SIX = math.sqrt(6)
_RADAU_NODES = np.array([(4 - _ROOT_SIX) / 10, (4 + _ROOT_SIX) / 10, 1])
_RADAU_ERROR = np.array([-13 - 7 * _ROOT_SIX, -13 + 7 * _ROOT_SIX, -1]) / 3
_NEWTON_ITERATIONS, _NEWTON_TOLERANCE = 12, 0.02


def _radau_eigensystem() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the inverse tableau: its real eigenvalue and one of the pair, and the maps to and from their eigenvectors."""
    powers, nodes = np.arange(1, 4), _RADAU_NODES[:, None]
    values, vectors = np.linalg.eig(nodes ** (powers - 1) @ np.linalg.inv(nodes**powers / powers))
    kept = np.argsort(values.imag)[1:]
    return values[kept], np.linalg.inv(vectors)[kept], np.ascontiguousarray(vectors[:, kept] * [1, 2])


def _interpolants() -> np.ndarray:
    """For each method, the weight of each stage as a polynomial in the fraction θ of the step: θ to θ⁴."""
    first, last = np.eye(STAGES)[[0, -1]]
    explicit = np.stack([_TABLEAU[-1], first, last, _QUARTIC], 1) @ [
        [0, 3, -2, 0],
        [1, -2, 1, 0],
        [0, -1, 1, 0],
        [0, 1, -2, 1],
    ]
    implicit = np.zeros_like(explicit)
    implicit[1:4, :3] = np.linalg.inv(_RADAU_NODES[:, None] ** np.arange(1, 4)).T
    return np.stack([explicit, implicit])


_EIGENVALUES, _TO_EIGENVECTORS, _FROM_EIGENVECTORS = _radau_eigensystem()
_INTERPOLANTS = _interpolants()

# Errors are relative, down to these shares of the largest size that a state, or a column of sensitivities, has had.
_STATE_FLOOR, _COLUMN_FLOOR, _TINY = 1e-30, 1e-10, 1e-280
# In a fast transition, a sensitivity spikes far above state / parameter, and its error stays when the spike has gone.
# So past this multiple its tolerance stops growing, until that is this share of `rtol` or near the limit of rounding.
_SPIKE, _SPIKE_TOLERANCE, _FINEST = 30.0, 1e-5, 1e-13
# What leaves or reaches zero as a power of time has the same relative error in any step. So a step this short beside
# the time, or the span, is free to err in what was zero, and by this share of a state's peak.
_FREE_OF_TIME, _FREE_OF_SPAN, _FREE_FLOOR = 1e-10, 1e-30, 1e-9


@inlined
def stage(s: Solver, number: int) -> Address:
    return s.stages + number * s.width * BLOCK_BYTES


@inlined
def copy(s: Solver, out: Address, vector: Address) -> None:
    for i in range(s.width):
        blocks(out)[i] = blocks(vector)[i]


@inlined
def differentiate(s: Solver, time: float, out: Address) -> None:
    """The rate of change of the vector `point`."""
    doubles(s.clock)[0] = time
    call_native(s.derivative, s.inputs, out, s.derivative_data, s.derivative_scratch)


@compiled
def update_jacobian(s: Solver) -> None:
    """Put ∂f/∂y at the current state in `matrix`. It only guides the solver, so what is not finite may be dropped."""
    copy(s, s.point, s.current)
    doubles(s.clock)[0] = s.time
    call_native(s.jacobian, s.inputs, s.matrix, s.jacobian_data, s.jacobian_scratch)
    for i in range(s.size * s.size):
        if not abs(doubles(s.matrix)[i]) < math.inf:
            doubles(s.matrix)[i] = 0.0


@compiled
def error_ratio(s: Solver) -> float:
    """The largest ratio of `error` to its tolerance, for a step from `previous` to `proposal`. NaN gives ∞."""
    n, columns = s.size, s.columns
    old, new, error = doubles(s.previous), doubles(s.proposal), doubles(s.error)
    column_peaks, column_scales = doubles(s.column_peaks), doubles(s.column_scales)
    is_free = s.taken < _FREE_OF_TIME * abs(s.began) + _FREE_OF_SPAN * s.span
    state_floor, column_floor = (_FREE_FLOOR, 1.0) if is_free else (_STATE_FLOOR, _COLUMN_FLOOR)
    worst = check = 0.0
    finest = max(_SPIKE_TOLERANCE * s.rtol, _FINEST)
    for i in range(n):
        # No step can beat the rounding of the derivative, which fades as fast as the state itself does.
        rounding = doubles(s.noise)[i] * s.taken / (1.0 + s.taken * abs(doubles(s.matrix)[i * n + i]))
        size = max(abs(old[i]), abs(new[i])) + state_floor * doubles(s.peaks)[i] + _TINY
        tolerance = s.atol + s.rtol * size + rounding
        check += error[i] + new[i]
        if not (is_free and old[i] == 0.0):
            worst = max(worst, abs(error[i]) / tolerance)
        for j in range(columns):
            # A sensitivity may err by what would move the state by its tolerance, if the parameter were doubled.
            at, peak = n + i * columns + j, s.rtol * column_peaks[j]
            allowed = min(tolerance * column_scales[j], tolerance + peak) + column_floor * peak
            size = max(abs(old[at]), abs(new[at]))
            allowed += min(s.rtol * size, _SPIKE * tolerance * column_scales[j] + finest * size)
            check += error[at] + new[at]
            if not (is_free and old[at] == 0.0):
                worst = max(worst, abs(error[at]) / allowed)
    return worst if abs(check) < math.inf else math.inf


@compiled
def explicit_step(s: Solver, end: float) -> float:
    """Step from `previous`, whose rate is in the first stage, to `proposal`, and give the error ratio.

    The last stage is left holding the rate at `proposal`.
    """
    width, step, stages = s.width, splat(s.taken), blocks(s.stages)
    for number in range(1, STAGES):
        for i in range(width):
            rate = splat(0.0)
            for earlier in range(number):
                rate += splat(_TABLEAU[number, earlier]) * stages[earlier * width + i]
            blocks(s.point)[i] = blocks(s.previous)[i] + step * rate
        differentiate(s, min(s.began + _NODES[number] * s.taken, end), stage(s, number))
    for i in range(width):
        rate = splat(0.0)
        for number in range(STAGES):
            rate += splat(_ERROR[number]) * stages[number * width + i]
        blocks(s.error)[i] = step * rate
    copy(s, s.proposal, s.point)
    return error_ratio(s)


@compiled
def implicit_step(s: Solver, end: float) -> float:
    """As `explicit_step`, given the Jacobian. Stages 1 to 3 hold the increments at the nodes, and 4 to 6 the rates.

    Newton's iteration uses the state's own Jacobian for each column of sensitivities too.
    """
    width, stages = s.width, blocks(s.stages)
    for which in range(2):
        _factorise(s, which)
    for i in range(width, 4 * width):
        stages[i] = splat(0.0)
    ratio = before = math.inf
    for iteration in range(_NEWTON_ITERATIONS):
        for node in range(3):
            for i in range(width):
                blocks(s.point)[i] = blocks(s.previous)[i] + stages[(1 + node) * width + i]
            differentiate(s, min(s.began + _RADAU_NODES[node] * s.taken, end), stage(s, 4 + node))
        _newton_update(s)
        for i in range(width):
            blocks(s.proposal)[i] = blocks(s.previous)[i] + stages[3 * width + i]
        before, ratio = ratio, error_ratio(s)
        # Sensitivities settle an iteration after the state, so the first few need not improve.
        if ratio < _NEWTON_TOLERANCE or ratio == math.inf or (iteration > 3 and ratio > before):
            break
    if not ratio < _NEWTON_TOLERANCE:
        return math.inf
    copy(s, stage(s, 4), s.stages)
    for attempt in range(2):
        if attempt:  # The first estimate is too large for very stiff components. This damps it once more.
            for i in range(width):
                blocks(s.point)[i] = blocks(s.previous)[i] + blocks(s.error)[i]
            differentiate(s, s.began, stage(s, 4))
        _estimate_error(s)
        ratio = error_ratio(s)
        if ratio <= 1.0:
            break
    copy(s, s.point, s.proposal)
    differentiate(s, end, stage(s, STAGES - 1))
    return ratio


@inlined
def _element(s: Solver, row: int, column: int) -> int:
    """The place in a vector of a state, if `column` is 0, or else of one of its sensitivities."""
    return s.size + row * s.columns + column - 1 if column else row


@compiled
def _newton_update(s: Solver) -> None:
    """Correct the increments, and leave the size of the correction in `error`."""
    n, sides = s.size, _complexes(s.sides)
    for column in range(1 + s.columns):
        for which in range(2):
            shift = _EIGENVALUES[which] * (1.0 / s.taken)
            for i in range(n):
                at, side = _element(s, i, column), 0j
                for node in range(3):
                    residual = doubles(stage(s, 4 + node))[at] - shift * doubles(stage(s, 1 + node))[at]
                    side += _TO_EIGENVECTORS[which, node] * residual
                sides[which * n + i] = side
            _substitute(s, which)
        for i in range(n):
            at, size = _element(s, i, column), 0.0
            for node in range(3):
                change = (_FROM_EIGENVECTORS[node, 0] * sides[i] + _FROM_EIGENVECTORS[node, 1] * sides[n + i]).real
                doubles(stage(s, 1 + node))[at] += change
                size += abs(change)
            doubles(s.error)[at] = size


@compiled
def _estimate_error(s: Solver) -> None:
    """The gap to a formula of order 3, given the rate at the start in stage 4, with its stiff components damped."""
    sides = _complexes(s.sides)
    for column in range(1 + s.columns):
        for i in range(s.size):
            at, gap = _element(s, i, column), 0.0
            for node in range(3):
                gap += _RADAU_ERROR[node] * doubles(stage(s, 1 + node))[at]
            sides[i] = complex(doubles(stage(s, 4))[at] + gap / s.taken, 0.0)
        _substitute(s, 0)
        for i in range(s.size):
            doubles(s.error)[_element(s, i, column)] = sides[i].real


@compiled
def _factorise(s: Solver, which: int) -> None:
    """The LU factors of λ/h − J for one eigenvalue λ, with row pivoting. The diagonal holds its reciprocals."""
    n = s.size
    lu, pivots = _complexes(s.factors + 2 * DOUBLE_BYTES * which * n * n), integers(s.pivots + DOUBLE_BYTES * which * n)
    for i in range(n * n):
        lu[i] = complex(-doubles(s.matrix)[i], 0.0)
    for i in range(n):
        lu[i * n + i] += _EIGENVALUES[which] * (1.0 / s.taken)
    for k in range(n):
        best, largest = k, 0.0
        for i in range(k, n):
            size = abs(lu[i * n + k].real) + abs(lu[i * n + k].imag)
            if size > largest:
                best, largest = i, size
        pivots[k] = best
        for j in range(n):
            lu[k * n + j], lu[best * n + j] = lu[best * n + j], lu[k * n + j]
        unit = lu[k * n + k] * (1.0 / largest)
        lu[k * n + k] = inverse = unit.conjugate() * (1.0 / largest / (unit.real * unit.real + unit.imag * unit.imag))
        for i in range(k + 1, n):
            lu[i * n + k] = multiple = lu[i * n + k] * inverse
            if multiple != 0:
                for j in range(k + 1, n):
                    lu[i * n + j] -= multiple * lu[k * n + j]


@compiled
def _substitute(s: Solver, which: int) -> None:
    """Solve in place for that eigenvalue's half of `sides`."""
    n = s.size
    lu, pivots = _complexes(s.factors + 2 * DOUBLE_BYTES * which * n * n), integers(s.pivots + DOUBLE_BYTES * which * n)
    x = _complexes(s.sides + 2 * DOUBLE_BYTES * which * n)
    for i in range(n):
        rest, x[pivots[i]] = x[pivots[i]], x[i]
        for j in range(i):
            rest -= lu[i * n + j] * x[j]
        x[i] = rest
    for i in range(n - 1, -1, -1):
        rest = x[i]
        for j in range(i + 1, n):
            rest -= lu[i * n + j] * x[j]
        x[i] = rest * lu[i * n + i]


@compiled
def interpolate(s: Solver, time: float) -> None:
    """Put in `point` the vector at a time within the latest step."""
    if time == s.began + s.taken:
        copy(s, s.point, s.proposal)
        return
    fraction, scale = (time - s.began) / s.taken, 1.0 if s.is_stiff else s.taken
    copy(s, s.point, s.previous)
    for number in range(STAGES):
        weight = 0.0
        for power in range(3, -1, -1):
            weight = (weight + _INTERPOLANTS[s.is_stiff, number, power]) * fraction
        for i in range(s.width):
            blocks(s.point)[i] += splat(scale * weight) * blocks(stage(s, number))[i]
