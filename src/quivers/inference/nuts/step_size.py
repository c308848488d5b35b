"""The step size ε: a search for a first one, and then dual averaging towards a mean acceptance probability δ.

After t transitions from ε₀, with acceptance probabilities α,

    log ε = log ε₀ − √t / (γ (t + t₀)) · Σ (δ − α),    log ε̄ ← log ε̄ + t^(−κ) (log ε − log ε̄),

and tuning settles on ε̄ (Hoffman and Gelman 2014). ε is the time that one gradient covers, with any integrator.
"""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import Address, compiled, is_set
from quivers.inference.nuts.integrator import Integrator, energy, energy_error, set_energy, spare_point, take_step
from quivers.inference.nuts.linalg import row
from quivers.inference.nuts.streams import Stream, fill_normal
from quivers.inference.nuts.workspace import Workspace, record

_KAPPA, _T0 = 0.75, 10.0
# The usual γ of 0.05 keeps up with a climbing chain. Later it makes the step size swing so widely that the average
# comes out too small, and acceptance well above its target.
_CLIMBING_GAMMA, _GAMMA = 0.05, 0.1
_MOST_DOUBLINGS = 100
_LOG_LIMIT = 200.0  # On a flat or an impassable density the step size would otherwise reach infinity or zero.
# On a standard normal in d dimensions, leapfrog steps are tuned to about 1.6 d^(−1/4). Near that, accuracy limits them
# and two stages pay. Well below it, or in few dimensions, stability does, and leapfrog steps are the more stable.
_WELL_CONDITIONED, _FEWEST_DIMENSIONS = 1.2, 32
# Three steps of this time just pass a standard normal's U-turn. Longer ones of several stages would mirror each draw.
LONGEST_STEP = 1.2
# Among thousands of coordinates each rejection costs them all, and five stages are seldom rejected. So they are tried
# where two-stage steps are shorter than this, and are kept if theirs are at least this share as long.
_FEWEST_FOR_FIVE, _SHORT_TWO_STAGE, _WITH_FIVE_STAGES = 3000, 0.28, 0.9


@record
class StepSize:
    """ε, which is 0 until there is one, and the state of dual averaging."""

    value: float
    target_accept: float  # δ
    updates: int  # t
    centre: float  # log ε₀
    shortfall: float  # Σ (δ − α)
    average: float  # log ε̄
    momenta: Address  # Scratch for the search.

    def allocate(self, workspace: Workspace, initial: float | None, target_accept: float) -> None:
        self.value, self.target_accept = initial or 0.0, target_accept
        self.momenta = workspace.vectors(2)


def is_longest(step_size: float, num_stages: int) -> bool:
    """Then the acceptance may stay above its target."""
    return num_stages > 1 and step_size * num_stages > 0.9 * LONGEST_STEP


class Integrators:
    """Chooses each chain's number of stages, from the step size that it has tuned with its present number.

    Five stages are put on trial. Where stability limited two stages, and not accuracy, they are slower, and dropped.
    """

    def __init__(self, num_chains: int) -> None:
        self._to_beat, self._have_failed = np.zeros(num_chains), False

    def choose(
        self, chain: int, step_size: float, num_stages: int, dimension: int, target_accept: float, is_climbing: bool
    ) -> int:
        if num_stages == 5:
            if is_longest(step_size, 5) or step_size > _WITH_FIVE_STAGES * self._to_beat[chain]:
                return 5
            self._have_failed = True
            return 2
        caution = math.sqrt(min((1.0 - target_accept) / 0.2, 1.0))  # How much a target above 0.8 shortens any step.
        if dimension < _FEWEST_DIMENSIONS or step_size * dimension**0.25 <= _WELL_CONDITIONED * caution:
            return 1
        may_try = num_stages == 2 and dimension >= _FEWEST_FOR_FIVE and not (is_climbing or self._have_failed)
        self._to_beat[chain] = step_size
        return 5 if may_try and step_size < _SHORT_TWO_STAGE else 2


@compiled
def search_step_size(step: StepSize, integrator: Integrator, stream: Stream, stop: Address) -> None:
    """Double or halve the step size until it is about the largest at which one step is likely to be accepted."""
    width, dimension, start, momentum = integrator.width, integrator.dimension, integrator.current, step.momenta
    end = spare_point(integrator, start, start)
    set_energy(start, fill_normal(stream, momentum, dimension), width)
    step.value = step.value or 1.0
    factor = 1.0
    for _ in range(_MOST_DOUBLINGS):
        take_step(integrator, start, momentum, end, row(momentum, 1, width), factor * step.value)
        is_small = abs(energy_error(integrator, end, energy(end, width) - energy(start, width))) < 0.5
        if is_set(stop) or (factor > 1.0 and not is_small):
            break
        step.value *= factor
        if factor < 1.0 and is_small:
            break
        factor = 2.0 if is_small else 0.5
    if integrator.num_stages > 1:
        step.value = min(step.value, LONGEST_STEP / integrator.num_stages)


@compiled
def restart_tuning(step: StepSize) -> None:
    step.centre = step.average = math.log(step.value)
    step.shortfall = 0.0
    step.updates = 0


@compiled
def tune_step_size(step: StepSize, acceptance: float, is_climbing: bool, num_stages: int) -> None:
    """Move the log step size against the accumulated shortfall in acceptance, and update its running average."""
    step.updates += 1
    count = float(step.updates)
    step.shortfall += step.target_accept - acceptance
    gamma = _CLIMBING_GAMMA if is_climbing else _GAMMA
    log_step = step.centre - math.sqrt(count) / (gamma * (count + _T0)) * step.shortfall
    log_step = max(-_LOG_LIMIT, min(log_step, math.log(LONGEST_STEP / num_stages) if num_stages > 1 else _LOG_LIMIT))
    step.average += math.pow(count, -_KAPPA) * (log_step - step.average)
    step.value = math.exp(log_step)


@compiled
def settle_step_size(step: StepSize) -> None:
    step.value = math.exp(step.average)
