"""Stochastic variational inference."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from quivers.errors import ConvergenceWarning, InferenceError
from quivers.inference.guide import AutoNormalGuide
from quivers.inference.nuts.kernel import require_count
from quivers.inference.posterior import Posterior, check_backend, check_model
from quivers.inference.starts import explain_zero_density
from quivers.morphism import Morphism

_REDRAWS = 20
_FIXED_PAIRS = 32


@dataclass(frozen=True)
class ELBO:
    """The evidence lower bound, estimated from `num_particles` draws of the guide."""

    num_particles: int = 1

    def __post_init__(self) -> None:
        require_count("num_particles", self.num_particles, 1)


class SVI:
    """Fits the guide, and the model's parameters if the optimiser holds them. `backend` is as for `MCMC`."""

    def __init__(
        self,
        model: Morphism,
        guide: AutoNormalGuide,
        optim: torch.optim.Optimizer,
        loss: ELBO | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        if not isinstance(guide, AutoNormalGuide) or guide.model is not check_model(model):
            raise InferenceError("The guide must be an `AutoNormalGuide` of this same model.")
        if not isinstance(optim, torch.optim.Optimizer):
            raise InferenceError(f"The optimiser must be one of `torch.optim`, not a {type(optim).__name__}.")
        self.model, self.guide, self.optim, self.loss = model, guide, optim, loss or ELBO()
        self._requested = check_backend(backend)
        self._posterior: Posterior | None = None
        self._fixed_noise: np.ndarray | None = None

    @property
    def backend(self) -> str | None:
        """The lowering that the latest step ran on."""
        return self._posterior.backend if self._posterior else None

    def step(self, x: Any = None, observations: Any = None) -> float:
        """Take one step, and give the loss before it: an estimate of minus the ELBO."""
        binding = self.model.bind(x, observations)
        if self._posterior is None or self._posterior.binding is not binding:
            self._start(Posterior.of(binding, self._requested, training=True))
        if self._fixed_noise is not None:
            return float(self.optim.step(lambda: self._loss(self._fixed_noise)))
        loss = self._loss(None)
        self.optim.step()
        return loss

    def _start(self, posterior: Posterior) -> None:
        groups = {id(tensor): group for group in self.optim.param_groups for tensor in group["params"]}
        if posterior.dimension and id(self.guide.moments) not in groups:
            raise InferenceError(
                "The optimiser does not hold the guide's parameters.", hint="Add `guide.parameters()`."
            )
        self.guide.meet(posterior)
        # Adagrad makes its state at construction, before data have sized the tensors.
        for tensor, state in self.optim.state.items():
            if "sum" in state and state["sum"].shape != tensor.shape:
                state["sum"] = torch.full_like(tensor, groups[id(tensor)]["initial_accumulator_value"])
        if isinstance(self.optim, torch.optim.LBFGS) and self._fixed_noise is None:
            # It needs the same objective at every call, and enough draws that it cannot fit their noise.
            noise = self._noise(max(_FIXED_PAIRS, self.loss.num_particles), posterior.dimension)
            self._fixed_noise = np.concatenate([noise, -noise]) / np.sqrt((noise**2).mean(0))
        self._posterior = posterior

    def _loss(self, fixed_noise: np.ndarray | None) -> float:
        """Estimate the loss, and leave its gradient in each parameter's `grad`."""
        posterior = self._posterior
        assert posterior is not None
        for _ in range(_REDRAWS):
            if posterior.backend == "torch":
                self.model.zero_grad()
            noise = self._noise(self.loss.num_particles, posterior.dimension) if fixed_noise is None else fixed_noise
            positions, scales = self.guide.positions(noise)
            values, slopes = posterior.evaluate(positions, learn=True)
            density = float(values.sum()) / len(values)
            if math.isfinite(density + slopes.sum()):
                return self.guide.learn(noise, scales, slopes) - density
            message = "The guide drew values at which the model has zero density, so its fit is biased. Use NUTS."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        raise explain_zero_density(posterior, positions, "No draw from the guide has a finite density")

    @staticmethod
    def _noise(count: int, dimension: int) -> np.ndarray:
        return torch.randn(count, dimension, dtype=torch.float64).numpy()
