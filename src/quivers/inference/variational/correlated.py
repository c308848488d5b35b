"""Normal guides that learn correlations. Each starts near the posterior, and learns in units that make it round."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from torch import Tensor
from torch.distributions import LowRankMultivariateNormal
from torch.linalg import solve_triangular

from quivers.dsl.loader import ModelLike
from quivers.errors import InferenceError
from quivers.inference.variational.frames import Frame, Search
from quivers.inference.variational.guide import AutoGuide
from quivers.util import require_count

_MOST_DENSE, _USUAL_RANK = 5000, 20


class AutoMultivariateNormal(AutoGuide):
    """A position is `centre + root (pace × shift + S noise)`, where `root` is the Cholesky factor that it started with.

    `moments` holds the shift, the log of S's diagonal, and then S below its diagonal.
    """

    centre: Tensor
    pace: Tensor
    root: Tensor
    is_separable = False

    def __init__(self, model: ModelLike, observed_names: Iterable[str] | None = None) -> None:
        super().__init__(model, observed_names)
        self._declare("centre", "pace", "root")

    def start(self, search: Search, frame: Frame) -> None:
        check_dense(len(frame.centre))
        self.place(*search.correlated(frame), frame.pace)

    def place(self, centre: np.ndarray, root: np.ndarray, pace: float = 1.0) -> None:
        self._fill(moments=np.zeros((len(root) + 2, len(root))), units=np.diag(root), centre=centre, root=root)
        self._fill(pace=np.array([pace]))

    def positions(self, noise: Tensor) -> Tensor:
        return self.centre + (self.pace * self.moments[0] + noise @ _factor(self.moments).T) @ self.root.T

    def log_density(self, positions: Tensor, moments: Tensor) -> Tensor:
        rounded = (
            solve_triangular(self.root, (positions - self.centre).T, upper=False) - self.pace * moments[0, :, None]
        )
        noise = solve_triangular(_factor(moments), rounded, upper=False)
        return -0.5 * (noise**2).sum(0) - (moments[1] + self.units.log() + 0.5 * math.log(2 * math.pi)).sum()


def _factor(moments: Tensor) -> Tensor:
    """A row has many entries, which together should move no faster than one."""
    return moments[2:].tril(-1) / math.sqrt(moments.shape[1]) + moments[1].exp().diag()


def check_dense(dimension: int) -> None:
    if dimension > _MOST_DENSE:
        message = f"A full covariance of {dimension:,} latent values is too large. The limit is {_MOST_DENSE:,}."
        raise InferenceError(message, hint="Use the low-rank guide.")


class AutoLowRankMultivariateNormal(AutoGuide):
    """The covariance is diagonal plus W Wᵀ, where W has `rank` columns: by default 20, or the dimension if less.

    `moments` holds a shift, log scales and Wᵀ. The shift and W are stretched along the posterior's loosest directions.
    """

    centre: Tensor
    pace: Tensor
    directions: Tensor
    stretches: Tensor
    is_separable = False

    def __init__(self, model: ModelLike, observed_names: Iterable[str] | None = None, rank: int | None = None) -> None:
        super().__init__(model, observed_names)
        if rank is not None:
            require_count("rank", rank, 1)
        self._rank = rank or _USUAL_RANK
        self._declare("centre", "pace", "directions", "stretches")

    def start(self, search: Search, frame: Frame) -> None:
        size = len(frame.centre)
        bends, directions = search.loosest(frame, min(self._rank, size))
        # A direction that does not curve down is left for the optimiser, and W = 0 is a saddle that it could not leave.
        bends = np.where(bends > 0, np.clip(bends, 1e-10, 0.99), 0.5)
        moments = np.concatenate([np.zeros((2, size)), (directions * np.sqrt(1 - bends)).T])
        self._fill(moments=moments, units=frame.scales, centre=frame.centre, pace=np.array([frame.pace]))
        self._fill(directions=directions, stretches=1 / np.sqrt(bends) - 1)

    def noise_size(self, dimension: int) -> int:
        return dimension + len(self.stretches)

    def positions(self, noise: Tensor) -> Tensor:
        own, shared = noise.split([len(self.units), len(self.stretches)], 1)
        moved = self._stretched(self.pace * self.moments[0] + shared @ self.moments[2:])
        return self.centre + self.units * (moved + self.moments[1].exp() * own)

    def log_density(self, positions: Tensor, moments: Tensor) -> Tensor:
        shift, factor = self._stretched(self.pace * moments[0]), self._stretched(moments[2:]).T
        normal = LowRankMultivariateNormal(shift, factor, (2 * moments[1]).exp(), validate_args=False)
        return normal.log_prob((positions - self.centre) / self.units) - self.units.log().sum()

    def _stretched(self, rows: Tensor) -> Tensor:
        return rows + (rows @ self.directions * self.stretches) @ self.directions.T
