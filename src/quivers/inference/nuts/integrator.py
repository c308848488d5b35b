"""The integrator, the points that it moves, and the halving of a step that is too long for the local curvature.

Momenta are whitened, so the energy is H = ½ |p|² − log π(x). With the metric's S and C, a stage of size ε is

    p ← p + a ε C S ∇log π(x),    x ← x + ε S C p,    p ← p + (1 − a) ε C S ∇log π(x).

A leapfrog step is one stage with a = 0.5. A two-stage step has a near 0.4 and then 1 − a, which cancels most of the
energy error on a nearly standard normal, but is stable only up to 0.65 times the leapfrog's largest ε. All of that
error cancels where a ≈ 0.382 + 0.04 ε². Among d coordinates ε² must shrink as 1 / √d, so a follows it.

What is left comes from the departure from a normal. A five-stage step is of fourth order on any density (Omelyan,
Mryglod and Folk 2003), so its ε shrinks only as d^(−1/8). Its stages are uneven, and ε is their mean.

A step that is too coarse is replaced by the first of 2, 4, 8… shorter ones that is not. It counts only if the same
search, run backwards from its end, would choose the same number, as in WALNUTS (Bou-Rabee et al. 2025).
"""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import (
    LANES,
    Address,
    blocks,
    call_native,
    compiled,
    doubles,
    inlined,
    is_set,
    splat,
    total,
)
from quivers.inference.nuts.linalg import copy, row
from quivers.inference.nuts.metric import MetricState, correlate
from quivers.inference.nuts.warps import warp_gradient, warp_velocity
from quivers.inference.nuts.workspace import Workspace, record

# A point is three vectors and a block, whose lanes are the log density, the energy and the warped log density.
POSITION, GRADIENT, WHITENED_GRADIENT, LOG_DENSITY = range(4)
_NUM_POINTS = 5  # The current one, the proposal, a trajectory's two ends, and the next.

# How a step, or an attempt at one, turns out.
WHOLE, HALVED, IRREVERSIBLE, DIVERGED, _TOO_COARSE = range(5)

# A two-stage step's first a: up to so many coordinates, and in the limit of many.
_OUTER_KICK, _FEW_COORDINATES, _LIMITING_KICK = 0.4, 3000, 0.382
# The five stages' drifts and first kicks, in units of ε. Their last kicks are the first ones in reverse.
_RHO, _MU, _THETA, _LAMBDA = 0.2539785108410595, -0.03230286765269967, 0.08398315262876693, 0.6822365335719091
_DRIFTS = 5 * np.array([_RHO, _MU, 1 - 2 * (_RHO + _MU), _MU, _RHO])
_KICKS = 2.5 * np.array([2 * _THETA, _LAMBDA, 0.5 - _THETA - _LAMBDA, 0.5 - _THETA - _LAMBDA, _LAMBDA])
_MOST_HALVINGS = 10
# A step is too coarse if both its energy error and its force error (see `take_step`) pass these limits. Tuning keeps
# the energy error near 0.5 in any dimension, so whole steps seldom do. Halved steps are held tighter, as they are many.
_WHOLE_LIMITS, _HALVED_LIMITS = (2.0, 10.0), (0.5, 2.0)
_SMOOTH = 1e-3  # After a force error this small, a density that is not finite is a wall, which no halving will avoid.
_CLIMB_TOLERANCE = 0.03


@record
class DensityCall:
    """A `CompiledDensity` as one chain calls it."""

    function: Address
    data: Address
    scratch: Address
    num_gradients: int


@record
class Integrator:
    """The Hamiltonian, and where the chain stands in it."""

    density: DensityCall
    metric: MetricState
    dimension: int
    width: int
    points: Address  # Steps write to whichever of these is spare, so a trajectory never copies one.
    current: Address  # One of the points. It changes places with `proposal`, another, when the chain moves.
    proposal: Address
    reverse_point: Address  # Scratch, like the next three.
    reverse_momentum: Address
    velocity: Address
    new_force: Address
    outer_kick: float
    num_stages: int  # In a step: 1, 2 or 5.
    may_halve: bool  # Not on the way to the typical set, where an accurate path is dear and worth nothing.
    may_climb: bool  # See `energy_error`.

    def allocate(self, workspace: Workspace) -> None:
        self.dimension, self.width = workspace.dimension, workspace.width
        self.points, self.reverse_point = allocate_points(workspace, _NUM_POINTS), allocate_points(workspace, 1)
        self.current, self.proposal = self.points, row(self.points, 1, point_width(self.width))
        self.reverse_momentum, self.velocity, self.new_force = (workspace.vectors(1) for _ in range(3))
        shrinkage = math.sqrt(_FEW_COORDINATES / max(self.dimension, _FEW_COORDINATES))
        self.outer_kick = _OUTER_KICK - (1.0 - shrinkage) * (_OUTER_KICK - _LIMITING_KICK)


def allocate_points(workspace: Workspace, count: int) -> Address:
    return workspace.doubles(count * point_width(workspace.width) * LANES)


@inlined
def point_width(width: int) -> int:
    return LOG_DENSITY * width + 1


@inlined
def copy_point(out: Address, point: Address, width: int) -> None:
    copy(out, point, point_width(width))


@inlined
def log_density(point: Address, width: int) -> float:
    return doubles(row(point, LOG_DENSITY, width))[0]


@inlined
def energy(point: Address, width: int) -> float:
    return doubles(row(point, LOG_DENSITY, width))[1]


@inlined
def set_energy(point: Address, squared_momentum: float, width: int) -> None:
    lanes = doubles(row(point, LOG_DENSITY, width))
    lanes[1] = 0.5 * squared_momentum - lanes[2]


@inlined
def spare_point(integrator: Integrator, one_end: Address, other_end: Address) -> Address:
    point = integrator.points
    while (point == integrator.current) | (point == integrator.proposal) | (point == one_end) | (point == other_end):
        point = row(point, 1, point_width(integrator.width))
    return point


@inlined
def evaluate(integrator: Integrator, point: Address) -> float:
    """Bring a point's gradient and log density up to date with its position, and return the latter."""
    density, width = integrator.density, integrator.width
    value = call_native(density.function, point, row(point, GRADIENT, width), density.data, density.scratch)
    blocks(row(point, LOG_DENSITY, width))[0] = splat(value)
    density.num_gradients += 1
    return value


@inlined
def whiten_gradient(integrator: Integrator, point: Address) -> None:
    """Bring a point's whitened gradient and warped log density up to date with its gradient and the metric."""
    _whiten(integrator, row(point, WHITENED_GRADIENT, integrator.width), point)


@compiled
def _whiten(integrator: Integrator, out: Address, point: Address) -> None:
    metric, width = integrator.metric, integrator.width
    scaled, scales, gradient = blocks(integrator.velocity), blocks(metric.scales), blocks(row(point, GRADIENT, width))
    for i in range(width):
        scaled[i] = scales[i] * gradient[i]
    lanes = doubles(row(point, LOG_DENSITY, width))
    lanes[2] = lanes[0]
    if metric.warps.count:
        lanes[2] += warp_gradient(metric.warps, integrator.velocity, point, row(point, GRADIENT, width), metric.scales)
    correlate(metric, out, integrator.velocity)


@inlined
def advance(
    integrator: Integrator,
    start: Address,
    momentum: Address,
    end: Address,
    end_momentum: Address,
    step_size: float,
    stop: Address,
) -> int:
    """Take one step, halved as often as it needs, and return how it turned out. `start` and `momentum` are kept."""
    for halvings in range(_MOST_HALVINGS + 1):
        outcome = _attempt(integrator, start, momentum, end, end_momentum, step_size, halvings, stop)
        if outcome != _TOO_COARSE:
            break
    if outcome != HALVED:
        return WHOLE if outcome == WHOLE else DIVERGED
    back, back_momentum = integrator.reverse_point, integrator.reverse_momentum
    for fewer in range(halvings):
        if _attempt(integrator, end, end_momentum, back, back_momentum, -step_size, fewer, stop) != _TOO_COARSE:
            return IRREVERSIBLE
    return HALVED


@compiled
def _attempt(
    integrator: Integrator,
    start: Address,
    momentum: Address,
    end: Address,
    end_momentum: Address,
    step_size: float,
    halvings: int,
    stop: Address,
) -> int:
    """Cover one step in 2 ** `halvings` parts, up to the first that is too coarse. What passes also passes backwards.

    Asking for a large force error too spares a jump in the density, whose energy error no halving would reduce.
    """
    width, parts = integrator.width, 1 << halvings
    energy_limit, force_limit = _HALVED_LIMITS if halvings else _WHOLE_LIMITS
    force_error = math.inf
    for _ in range(parts):
        if is_set(stop):
            return DIVERGED
        before, was_smooth = energy(start, width), force_error < _SMOOTH
        force_error = take_step(integrator, start, momentum, end, end_momentum, step_size / parts)
        change = abs(energy(end, width) - before)
        if not change < math.inf:
            return _TOO_COARSE if integrator.may_halve and not was_smooth else DIVERGED
        if force_error > force_limit and integrator.may_halve and energy_error(integrator, end, change) > energy_limit:
            return _TOO_COARSE
        start, momentum = end, end_momentum
    return HALVED if halvings else WHOLE


@compiled
def take_step(
    integrator: Integrator, start: Address, momentum: Address, end: Address, end_momentum: Address, step_size: float
) -> float:
    """One step, which may be made in place, with a stage of `step_size` for each gradient. Return its force error.

    That is the stages' mean of ε² |change in the whitened gradient|² / 8. For leapfrog steps on a Gaussian, it is about
    twice the variance of the energy error. It varies less than that error, so fewer halvings are irreversible.
    """
    stages, squares = integrator.num_stages, 0.0
    drift, kick = 1.0, integrator.outer_kick if stages == 2 else 0.5
    for stage in range(stages):
        first, last = kick, 1.0 - kick
        if stages == 5:
            drift, first, last = _DRIFTS[stage], _KICKS[stage], _KICKS[4 - stage]
        times = drift * step_size, first * step_size, last * step_size
        squares += _stage(integrator, start, momentum, end, end_momentum, times)
        if not abs(energy(end, integrator.width)) < math.inf:
            break
        start, momentum, kick = end, end_momentum, 1.0 - kick
    return step_size * step_size * squares * (0.125 / stages)


@compiled
def _stage(
    integrator: Integrator,
    start: Address,
    momentum: Address,
    end: Address,
    end_momentum: Address,
    times: tuple[float, float, float],
) -> float:
    """A drift between two kicks, of these `times`. Return the squared change in the whitened gradient."""
    metric, width = integrator.metric, integrator.width
    drift, first_kick, last_kick = splat(times[0]), splat(times[1]), splat(times[2])
    old_position, old_force, old = blocks(start), blocks(row(start, WHITENED_GRADIENT, width)), blocks(momentum)
    position, force, new = blocks(end), blocks(row(end, WHITENED_GRADIENT, width)), blocks(end_momentum)
    scales, gradient, velocity = blocks(metric.scales), blocks(row(end, GRADIENT, width)), blocks(integrator.velocity)
    squares = changes = splat(0.0)
    if metric.rank + metric.warps.count == 0:  # The general case below, with its loops fused.
        for i in range(width):
            new[i] = halfway = old[i] + first_kick * old_force[i]
            position[i] = old_position[i] + drift * scales[i] * halfway
        evaluate(integrator, end)
        for i in range(width):
            whitened = scales[i] * gradient[i]
            change, force[i] = whitened - old_force[i], whitened
            new[i] = final = new[i] + last_kick * whitened
            squares += final * final
            changes += change * change
    else:
        for i in range(width):
            new[i] = old[i] + first_kick * old_force[i]
        correlate(metric, integrator.velocity, end_momentum)
        if metric.warps.count:
            warp_velocity(metric.warps, integrator.velocity, start, metric.scales, times[0])
        for i in range(width):
            position[i] = old_position[i] + drift * scales[i] * velocity[i]
        evaluate(integrator, end)
        _whiten(integrator, integrator.new_force, end)
        for i in range(width):
            whitened = blocks(integrator.new_force)[i]
            change, force[i] = whitened - old_force[i], whitened
            new[i] = final = new[i] + last_kick * whitened
            squares += final * final
            changes += change * change
    set_energy(end, total(squares), width)
    return total(changes)


@inlined
def energy_error(integrator: Integrator, point: Address, change: float) -> float:
    """A change in energy on the way to `point`, discounted if it is part of the first climb.

    Far from the typical set a trajectory may gain millions in log density. Holding its energy to within 1 would force
    tiny steps, or be lost in rounding, so until the last estimate of the metric the tolerance grows with such a gain.
    """
    if integrator.may_climb:
        gain = log_density(point, integrator.width) - log_density(integrator.current, integrator.width)
        return change / max(1.0, _CLIMB_TOLERANCE * (gain - integrator.dimension))
    return change
