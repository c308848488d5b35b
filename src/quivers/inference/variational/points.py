"""Guides that are a single point: the posterior mode, and the centre of a Laplace approximation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.dsl.loader import ModelLike
from quivers.errors import InferenceError
from quivers.inference.posterior import Posterior
from quivers.inference.variational.correlated import AutoMultivariateNormal, check_dense
from quivers.inference.variational.frames import Frame, Search
from quivers.inference.variational.guide import AutoGuide
from quivers.inference.variational.minibatch import Batch
from quivers.model.passes import WITHOUT_JACOBIAN
from quivers.model.target import Passes
from quivers.results.draws import Draws


class PointGuide(AutoGuide):
    """A position is `centre + units × moments`. The loss is minus the log density there."""

    centre: Tensor

    def __init__(self, model: ModelLike, observed_names: Iterable[str] | None = None) -> None:
        super().__init__(model, observed_names)
        self._declare("centre")

    def start(self, search: Search, frame: Frame) -> None:
        self._fill(moments=np.zeros((1, len(frame.centre))), units=frame.scales * frame.pace, centre=frame.centre)

    def _improved(self, search: Search, frame: Frame) -> Frame:
        return search.mode(frame)

    def noise_size(self, dimension: int) -> int:
        return 0

    def positions(self, noise: Tensor) -> Tensor:
        return (self.centre + self.units * self.moments).expand(len(noise), -1)

    def log_density(self, positions: Tensor, moments: Tensor) -> Tensor:
        return positions.new_zeros(len(positions))

    def propose(self, noise: Tensor, batch: Batch | None = None, by_path: bool = False) -> tuple[Tensor, Tensor]:
        if batch is None or not batch.source.local:
            return super().propose(noise, batch, by_path)
        moments, centre, units = batch.own(self.moments, self.centre, self.units)
        return (centre + units * moments).expand(len(noise), -1), moments.new_zeros(())


class AutoDelta(PointGuide):
    """The maximum of `log_joint`: the mode in the program's own variables, so no Jacobian is counted."""

    passes: Passes = WITHOUT_JACOBIAN


class AutoLaplaceApproximation(PointGuide):
    """A normal at the mode of the unconstrained coordinates, Jacobian included, with the curvature there."""

    def laplace_approximation(self, x: Any = None, observations: Any = None) -> AutoMultivariateNormal:
        """The normal at the present point, for these data or else the latest."""
        binding = self._bound()
        if x is not None or observations is not None:
            binding = self.model.bind(x, observations, guide_labels=self.labels)
        posterior = Posterior.of(binding, "auto")
        self.meet(binding, posterior)
        check_dense(posterior.dimension)
        normal = AutoMultivariateNormal(self.model)
        if posterior.dimension:
            centre = self.positions(torch.empty(1, 0))[0].numpy(force=True)
            root = Search(posterior, 0).laplace(Frame(centre, self.units.numpy(force=True)))
            if root is None:
                raise InferenceError(
                    "The density has no smooth peak at the guide's point, so there is no Laplace approximation.",
                    hint="The mode may be at an edge, on a ridge, or not yet reached. Use a normal guide or NUTS.",
                )
            normal.place(centre, root)
        normal.meet(binding, posterior)
        return normal

    def sample(self, num_samples: int = 1000) -> Draws:
        return self.laplace_approximation().sample(num_samples)
