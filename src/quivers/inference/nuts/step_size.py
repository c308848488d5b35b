"""The step size ε: a search for a first one, and then dual averaging towards a mean acceptance probability δ.

After t transitions from ε₀, with acceptance probabilities α,

    log ε = log ε₀ − √t / (γ (t + t₀)) · Σ (δ − α),    log ε̄ ← log ε̄ + t^(−κ) (log ε − log ε̄),

and tuning settles on ε̄ (Hoffman and Gelman 2014).
"""

from __future__ import annotations

import math

from quivers.backends.compilation import Address, compiled, is_set
from quivers.inference.nuts.integrator import (
    Integrator,
    allocate_points,
    copy_point,
    energy_error,
    leapfrog,
    log_density,
)
from quivers.inference.nuts.linalg import row
from quivers.inference.nuts.streams import Stream, fill_normal
from quivers.inference.nuts.workspace import Workspace, record

_KAPPA, _T0 = 0.75, 10.0
# The usual γ of 0.05 keeps up with a climbing chain. Later it makes the step size swing so widely that the average
# comes out too small, and acceptance well above its target.
_CLIMBING_GAMMA, _GAMMA = 0.05, 0.1
_MOST_DOUBLINGS = 100
_LOG_LIMIT = 200.0  # On a flat or an impassable density the step size would otherwise reach infinity or zero.


@record
class StepSize:
    """ε, which is 0 until there is one, and the state of dual averaging."""

    value: float
    target_accept: float  # δ
    updates: int  # t
    centre: float  # log ε₀
    shortfall: float  # Σ (δ − α)
    average: float  # log ε̄
    point: Address  # Scratch for the search, like the two `momenta`.
    momenta: Address

    def allocate(self, workspace: Workspace, initial: float | None, target_accept: float) -> None:
        self.value, self.target_accept = initial or 0.0, target_accept
        self.point, self.momenta = allocate_points(workspace, 1), workspace.vectors(2)


@compiled
def search_step_size(step: StepSize, integrator: Integrator, stream: Stream, stop: Address) -> None:
    """Double or halve the step size until it is about the largest at which one step is likely to be accepted."""
    width, point, momentum = integrator.width, step.point, step.momenta
    energy = 0.5 * fill_normal(stream, momentum, integrator.dimension) - log_density(integrator.current, width)
    step.value = step.value or 1.0
    factor = 1.0
    for _ in range(_MOST_DOUBLINGS):
        copy_point(point, integrator.current, width)
        error = leapfrog(integrator, point, momentum, row(momentum, 1, width), factor * step.value) - energy
        is_small = abs(energy_error(integrator, point, error)) < 0.5
        if is_set(stop) or (factor > 1.0 and not is_small):
            return
        step.value *= factor
        if factor < 1.0 and is_small:
            return
        factor = 2.0 if is_small else 0.5


@compiled
def restart_tuning(step: StepSize) -> None:
    step.centre = step.average = math.log(step.value)
    step.shortfall = 0.0
    step.updates = 0


@compiled
def tune_step_size(step: StepSize, acceptance: float, is_climbing: bool) -> None:
    """Move the log step size against the accumulated shortfall in acceptance, and update its running average."""
    step.updates += 1
    count = float(step.updates)
    step.shortfall += step.target_accept - acceptance
    gamma = _CLIMBING_GAMMA if is_climbing else _GAMMA
    log_step = step.centre - math.sqrt(count) / (gamma * (count + _T0)) * step.shortfall
    log_step = max(-_LOG_LIMIT, min(log_step, _LOG_LIMIT))
    step.average += math.pow(count, -_KAPPA) * (log_step - step.average)
    step.value = math.exp(log_step)


@compiled
def settle_step_size(step: StepSize) -> None:
    step.value = math.exp(step.average)
