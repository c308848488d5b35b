"""The leapfrog integrator, and the points that it moves.

Momenta are whitened, so the energy is H = ½ |p|² − log π(x). With the metric's S and C, a step of size ε is

    p ← p + ½ ε C S ∇log π(x),    x ← x + ε S C p,    p ← p + ½ ε C S ∇log π(x).
"""

from __future__ import annotations

from quivers.backends.compilation import LANES, Address, blocks, call_native, compiled, doubles, inlined, splat, total
from quivers.inference.nuts.linalg import copy, row
from quivers.inference.nuts.metric import MetricState, correlate
from quivers.inference.nuts.workspace import Workspace, record

# A point is three vectors and a block, whose first lane is the log density.
POSITION, GRADIENT, WHITENED_GRADIENT, LOG_DENSITY = range(4)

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
    current: Address  # A point. It changes places with `proposal` when the chain moves.
    proposal: Address
    velocity: Address  # Scratch.
    may_climb: bool  # See `energy_error`.

    def allocate(self, workspace: Workspace) -> None:
        self.dimension, self.width = workspace.dimension, workspace.width
        self.current, self.proposal = allocate_points(workspace, 1), allocate_points(workspace, 1)
        self.velocity = workspace.vectors(1)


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
def evaluate(integrator: Integrator, point: Address) -> float:
    """Bring a point's gradient and log density up to date with its position, and return the latter."""
    density, width = integrator.density, integrator.width
    value = call_native(density.function, point, row(point, GRADIENT, width), density.data, density.scratch)
    blocks(row(point, LOG_DENSITY, width))[0] = splat(value)
    density.num_gradients += 1
    return value


@compiled
def whiten_gradient(integrator: Integrator, point: Address) -> None:
    """Bring a point's whitened gradient up to date with its gradient and the metric."""
    metric, width = integrator.metric, integrator.width
    scaled, scales, gradient = blocks(integrator.velocity), blocks(metric.scales), blocks(row(point, GRADIENT, width))
    for i in range(width):
        scaled[i] = scales[i] * gradient[i]
    correlate(metric, row(point, WHITENED_GRADIENT, width), integrator.velocity)


@inlined
def leapfrog(
    integrator: Integrator, point: Address, momentum: Address, new_momentum: Address, step_size: float
) -> float:
    """Move `point` one step, writing the momentum it ends with to `new_momentum`. Return its energy."""
    metric, width = integrator.metric, integrator.width
    step, half_step, scales = splat(step_size), splat(0.5 * step_size), blocks(metric.scales)
    position, gradient = blocks(point), blocks(row(point, GRADIENT, width))
    force, old, new = blocks(row(point, WHITENED_GRADIENT, width)), blocks(momentum), blocks(new_momentum)
    squares = splat(0.0)
    if metric.rank == 0:  # The general case below, with its loops fused.
        for i in range(width):
            new[i] = halfway = old[i] + half_step * force[i]
            position[i] += step * scales[i] * halfway
        value = evaluate(integrator, point)
        for i in range(width):
            force[i] = whitened = scales[i] * gradient[i]
            new[i] = final = new[i] + half_step * whitened
            squares += final * final
    else:
        for i in range(width):
            new[i] = old[i] + half_step * force[i]
        correlate(metric, integrator.velocity, new_momentum)
        for i in range(width):
            position[i] += step * scales[i] * blocks(integrator.velocity)[i]
        value = evaluate(integrator, point)
        whiten_gradient(integrator, point)
        for i in range(width):
            new[i] = final = new[i] + half_step * force[i]
            squares += final * final
    return 0.5 * total(squares) - value


@inlined
def energy_error(integrator: Integrator, point: Address, change: float) -> float:
    """The change in energy on the way from the current point to `point`, discounted if it is part of the first climb.

    Far from the typical set a trajectory may gain millions in log density. Holding its energy to within 1 would force
    tiny steps, or be lost in rounding, so until the last estimate of the metric the tolerance grows with such a gain.
    """
    if integrator.may_climb:
        gain = log_density(point, integrator.width) - log_density(integrator.current, integrator.width)
        return change / max(1.0, _CLIMB_TOLERANCE * (gain - integrator.dimension))
    return change
