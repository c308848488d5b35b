"""Stochastic variational inference."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from quivers.backends.native.function import WORK_PER_CALL
from quivers.errors import ConvergenceWarning, InferenceError
from quivers.inference.adam import FlatAdam
from quivers.inference.guide import AutoNormalGuide
from quivers.inference.mean_field import adam_steps, draw_noise, loss_and_gradient, reparameterise
from quivers.inference.nuts.kernel import require_count
from quivers.inference.posterior import NativePosterior, Posterior, check_backend, check_model
from quivers.inference.randomness import seed_from_torch
from quivers.inference.starts import explain_zero_density
from quivers.morphism import Morphism

_REDRAWS = 20
_FIXED_PARTICLES = 64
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

    def particles_for(self, posterior: Posterior) -> int:
        return self.num_particles or min(2 * int(_SPARE_WORK / posterior.cost / 2), _MOST_PARTICLES) or 1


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
        binding = self.model.bind(x, observations, remember=True)
        if self._posterior is None or self._posterior.binding is not binding:
            self._start(Posterior.of(binding, self._requested, training=True))
        if self._fixed_noise is not None:
            return float(self.optim.step(self._loss))
        loss = self._loss()
        self.optim.step()
        return loss

    def run(self, x: Any, observations: Any, num_steps: int) -> torch.Tensor:
        """The losses of `num_steps` calls of `step`. With Adam on the native path, the loop itself is native."""
        require_count("num_steps", num_steps, 0)
        losses, done = np.empty(num_steps), 0
        while done < num_steps:
            # A real step binds the data, makes the optimiser's state, and deals with draws of zero density.
            losses[done] = self.step(x, observations)
            done += 1 + self._native_steps(losses[done + 1 :])
        return torch.from_numpy(losses)

    def _native_steps(self, losses: np.ndarray) -> int:
        posterior = self._posterior
        assert posterior is not None
        tensors = [self.guide.moments, *(param.tensor for param in posterior.binding.model.params)]
        if not isinstance(posterior, NativePosterior) or not FlatAdam.suits(self.optim, tensors):
            return 0
        adam, function, units = FlatAdam(self.optim, tensors), posterior.function, self.guide.arrays()[1]
        at_once = int(WORK_PER_CALL / (self._particles * posterior.cost + 1000)) + 1
        with adam.lent(), function.one_thread():
            while len(part := losses[adam.steps : adam.steps + at_once]):
                taken = adam_steps(
                    function.many, function.memory, self._random, self._particles, units, adam.point, adam.records, part
                )
                adam.steps += taken
                if taken < len(part):
                    _warn_of_zero_density()
                    break
        return adam.steps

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
        if self._posterior is None:
            self._random = np.random.default_rng(seed_from_torch())
        self._posterior, self._particles = posterior, self.loss.particles_for(posterior)
        if isinstance(self.optim, torch.optim.LBFGS) and self._fixed_noise is None:
            # It needs the same objective at every call, and enough draws that it cannot fit their noise.
            noise = draw_noise(self._random, max(_FIXED_PARTICLES, self._particles), posterior.dimension)
            self._fixed_noise = noise / np.sqrt((noise**2).mean(0))

    def _loss(self) -> float:
        """Estimate the loss, and leave its gradient in each parameter's `grad`."""
        posterior, (moments, units), noise = self._posterior, self.guide.arrays(), self._fixed_noise
        assert posterior is not None
        for _ in range(_REDRAWS):
            if posterior.backend == "torch":
                self.model.zero_grad()
            if noise is None or noise is not self._fixed_noise:
                noise = draw_noise(self._random, self._particles, posterior.dimension)
            with np.errstate(all="ignore"):
                positions, scales = reparameterise(moments, units, noise)
                loss, gradient = loss_and_gradient(units, noise, scales, *posterior.evaluate(positions, learn=True))
            if not math.isnan(loss):
                self.guide.moments.grad = torch.from_numpy(gradient).to(self.guide.moments)
                return float(loss)
            _warn_of_zero_density()
        raise explain_zero_density(posterior, positions, "No draw from the guide has a finite density")


def _warn_of_zero_density() -> None:
    message = "The guide drew values at which the model has zero density, so its fit is biased. Use NUTS."
    warnings.warn(message, ConvergenceWarning, stacklevel=4)
