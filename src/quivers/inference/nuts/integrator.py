"""Points, and the leapfrog step that moves them. Momenta are whitened, so kinetic energy is half a squared length."""

from __future__ import annotations

from quivers.backends.compilation import Address, blocks, call_native, compiled, doubles, inlined, splat, total
from quivers.inference.nuts.linalg import copy, row
from quivers.inference.nuts.metric import correlate
from quivers.inference.nuts.state import GRADIENT, LOG_DENSITY, WHITENED_GRADIENT, Chain

_CLIMB_TOLERANCE = 0.03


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
def evaluate(chain: Chain, point: Address) -> float:
    """Bring a point's gradient and log density up to date with its position, and return the latter."""
    width = chain.width
    value = call_native(chain.density, point, row(point, GRADIENT, width), chain.data, chain.scratch)
    blocks(row(point, LOG_DENSITY, width))[0] = splat(value)
    chain.num_gradients += 1
    return value


@compiled
def whiten_gradient(chain: Chain, point: Address) -> None:
    """Bring a point's whitened gradient up to date with its gradient and the metric."""
    width = chain.width
    scaled, scales, gradient = blocks(chain.velocity), blocks(chain.scales), blocks(row(point, GRADIENT, width))
    for i in range(width):
        scaled[i] = scales[i] * gradient[i]
    correlate(chain, row(point, WHITENED_GRADIENT, width), chain.velocity)


@inlined
def leapfrog(chain: Chain, point: Address, momentum: Address, new_momentum: Address, step_size: float) -> float:
    """Move `point` one step, writing the momentum it ends with to `new_momentum`. Return its energy."""
    width, is_diagonal = chain.width, chain.rank == 0
    step, half_step, scales = splat(step_size), splat(0.5 * step_size), blocks(chain.scales)
    position, gradient = blocks(point), blocks(row(point, GRADIENT, width))
    force, old, new = blocks(row(point, WHITENED_GRADIENT, width)), blocks(momentum), blocks(new_momentum)
    squares = splat(0.0)
    if is_diagonal:  # The general case below, with its loops fused.
        for i in range(width):
            new[i] = halfway = old[i] + half_step * force[i]
            position[i] += step * scales[i] * halfway
        value = evaluate(chain, point)
        for i in range(width):
            force[i] = whitened = scales[i] * gradient[i]
            new[i] = final = new[i] + half_step * whitened
            squares += final * final
    else:
        for i in range(width):
            new[i] = old[i] + half_step * force[i]
        correlate(chain, chain.velocity, new_momentum)
        for i in range(width):
            position[i] += step * scales[i] * blocks(chain.velocity)[i]
        value = evaluate(chain, point)
        whiten_gradient(chain, point)
        for i in range(width):
            new[i] = final = new[i] + half_step * force[i]
            squares += final * final
    return 0.5 * total(squares) - value


@inlined
def energy_error(chain: Chain, point: Address, change: float) -> float:
    """The change in energy on the way from the current point to `point`, discounted if it is part of the first climb.

    Far from the typical set a trajectory may gain millions in log density. Holding its energy to within 1 would force
    tiny steps, or be lost in rounding, so until the last estimate of the metric the tolerance grows with such a gain.
    """
    if chain.iterations < chain.window_end:
        gain = log_density(point, chain.width) - log_density(chain.current, chain.width)
        return change / max(1.0, _CLIMB_TOLERANCE * (gain - chain.dimension))
    return change
