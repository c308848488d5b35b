"""Finding a first step size, and tuning it by dual averaging."""

from __future__ import annotations

import math

from quivers.backends.compilation import compiled, is_set
from quivers.inference.nuts.integrator import copy_point, energy_error, leapfrog, log_density
from quivers.inference.nuts.linalg import row
from quivers.inference.nuts.state import Chain
from quivers.inference.nuts.streams import fill_normal

_KAPPA, _T0 = 0.75, 10.0
# The usual γ of 0.05 keeps up with a climbing chain. Later it makes the step size swing so widely that the average
# comes out too small, and acceptance well above its target.
_CLIMBING_GAMMA, _GAMMA = 0.05, 0.1
_MOST_DOUBLINGS = 100
_LOG_LIMIT = 200.0  # On a flat or an impassable density the step size would otherwise reach infinity or zero.


@compiled
def search_step_size(chain: Chain) -> None:
    """Double or halve the step size until it is about the largest at which one step is likely to be accepted."""
    width, point, momentum = chain.width, chain.ends, chain.momenta
    energy = 0.5 * fill_normal(chain, momentum) - log_density(chain.current, width)
    chain.step_size = chain.step_size or 1.0
    factor = 1.0
    for _ in range(_MOST_DOUBLINGS):
        copy_point(point, chain.current, width)
        error = leapfrog(chain, point, momentum, row(momentum, 1, width), factor * chain.step_size) - energy
        is_small = abs(energy_error(chain, point, error)) < 0.5
        if is_set(chain.stop) or (factor > 1.0 and not is_small):
            return
        chain.step_size *= factor
        if factor < 1.0 and is_small:
            return
        factor = 2.0 if is_small else 0.5


@compiled
def restart_tuning(chain: Chain) -> None:
    chain.step_centre = chain.step_average = math.log(chain.step_size)
    chain.step_shortfall = 0.0
    chain.step_updates = 0


@compiled
def tune_step_size(chain: Chain, acceptance: float) -> None:
    """Move the log step size against the accumulated shortfall in acceptance, and update its running average."""
    chain.step_updates += 1
    count = float(chain.step_updates)
    chain.step_shortfall += chain.target_accept - acceptance
    gamma = _CLIMBING_GAMMA if chain.window_start == chain.climb_end else _GAMMA
    log_step = chain.step_centre - math.sqrt(count) / (gamma * (count + _T0)) * chain.step_shortfall
    log_step = max(-_LOG_LIMIT, min(log_step, _LOG_LIMIT))
    chain.step_average += math.pow(count, -_KAPPA) * (log_step - chain.step_average)
    chain.step_size = math.exp(log_step)


@compiled
def settle_step_size(chain: Chain) -> None:
    chain.step_size = math.exp(chain.step_average)
