"""Lower bounds on the evidence. Each turns the log importance weights of some draws into a loss."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from quivers.util import require_count

_SPARE_WORK, _MOST_PARTICLES = 5e4, 8


@dataclass(frozen=True)
class ELBO:
    """The evidence lower bound, estimated from `num_particles` draws of the guide.

    By default there is one, and up to 8 where a gradient costs far less than the optimiser's own step.
    """

    num_particles: int | None = None

    def __post_init__(self) -> None:
        if self.num_particles is not None:
            require_count("num_particles", self.num_particles, 1)

    def particles_for(self, cost: float) -> int:
        return self.num_particles or min(2 * int(_SPARE_WORK / cost / 2), _MOST_PARTICLES) or 1

    def bound(self, log_weights: Tensor) -> Tensor:
        return log_weights.mean(0)


@dataclass(frozen=True)
class ImportanceWeightedELBO:
    """The log of the mean weight of `num_particles` independent draws, which nears the evidence as they grow."""

    num_particles: int = 8

    def __post_init__(self) -> None:
        require_count("num_particles", self.num_particles, 1)

    def particles_for(self, cost: float) -> int:
        return self.num_particles

    def bound(self, log_weights: Tensor) -> Tensor:
        return log_weights.logsumexp(0) - math.log(len(log_weights))
