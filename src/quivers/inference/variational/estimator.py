"""Lower bounds on the evidence, and their estimates for one guide and one set of data, with gradients and draws."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quivers.errors import InferenceError
from quivers.inference.posterior import Posterior
from quivers.inference.variational.guides import (
    AutoGuide,
    AutoLaplaceApproximation,
    AutoNormalGuide,
    CustomGuide,
    PointGuide,
)
from quivers.inference.variational.initialize import balanced_noise
from quivers.inference.variational.mean_field import draw_noise, loss_and_gradient, reparameterise
from quivers.inference.variational.minibatch import Batches, Minibatch
from quivers.model.limits import check_draws
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables
from quivers.results.draws import Draws
from quivers.torch_private import clear_gradients
from quivers.torch_state import seed_from_torch, seeded
from quivers.util import require_count

_SPARE_WORK, _MOST_PARTICLES = 5e4, 8
_FIXED_PARTICLES, _SCORES, _FEW = 64, 32, 8
_WORK_AT_ONCE = 3e7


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


Guide = AutoGuide | CustomGuide


class LossEstimator:
    def __init__(
        self,
        binding: Binding,
        guide: Guide,
        objective: ELBO | ImportanceWeightedELBO,
        minibatch: Minibatch | None,
        backend: str,
    ) -> None:
        self.binding, self.guide, self.objective = binding, guide, objective
        posterior = (
            guide.coordinates.posterior if guide.coordinates else Posterior.of(binding, backend, True, guide.passes)
        )
        self.posterior = posterior
        is_random = posterior.dimension > 0 and not isinstance(guide, PointGuide)
        self._is_weighted = is_random and isinstance(objective, ImportanceWeightedELBO)
        self.batches = self._batches(minibatch) if minibatch else None
        self.backend = (self.batches or posterior).backend
        self.steps_in_pass = self.batches.axis.size // self.batches.size if self.batches else 1
        cost = posterior.cost / self.steps_in_pass
        self.particles = 1 if isinstance(guide, PointGuide) else objective.particles_for(cost)
        # The commonest case needs no autograd.
        self.is_mean_field = type(guide) is AutoNormalGuide and type(objective) is ELBO and not minibatch
        self._fixed: tuple[np.ndarray, int] | None = None
        # Where the latest estimate was taken.
        self._at = np.empty((0, posterior.dimension))
        guide.prepare(binding, posterior)
        self._noise_size = guide.noise_size((self.batches or posterior).dimension)

    def _batches(self, minibatch: Minibatch) -> Batches:
        batches = Batches(self.posterior, minibatch, self._is_weighted)
        if batches.local and not self.guide.is_separable:
            site, name = batches.local[0], type(self.guide).__name__
            message = f"`{name}` ties together the rows of `{site.name}`, so they cannot be taken in minibatches."
            raise InferenceError(message, site.span, "Use `AutoNormalGuide`, or a guide of your own.")
        shared = [site for site in self.binding.model.latents if site not in batches.local]
        if self._is_weighted and shared:
            message = f"The rows share `{shared[0].name}`, so minibatches would bias an importance-weighted bound."
            raise InferenceError(message, shared[0].span, "Use `ELBO`, or make it a `param`.")
        return batches

    def fix_noise(self, seed: int) -> None:
        """Make every estimate from the same draws, and from enough that an optimiser cannot fit their noise."""
        random = np.random.default_rng(seed)
        count = 1 if isinstance(self.guide, PointGuide) else max(_FIXED_PARTICLES, self.particles)
        if self.guide.is_separable:
            noise = draw_noise(random, count, self._noise_size)
            self._fixed = noise / np.sqrt((noise**2).mean(0)), seed
        else:
            self._fixed = balanced_noise(random, self._noise_size), seed

    def loss(self, random: np.random.Generator) -> float:
        """Leave the gradient in each parameter's `grad`. The loss is NaN if a draw has no finite density."""
        if self._fixed:
            noise = self._fixed[0]
        elif self._is_weighted:
            noise = random.standard_normal((self.particles, self._noise_size))
        else:
            noise = draw_noise(random, self.particles, self._noise_size)
        if self.is_mean_field:
            return self._mean_field_loss(noise)
        with torch.enable_grad(), seeded(self._fixed[1], self.binding.device) if self._fixed else nullcontext():
            return self._loss_by_autograd(torch.from_numpy(noise), random)

    def _mean_field_loss(self, noise: np.ndarray) -> float:
        guide, posterior = self.guide, self.posterior
        assert isinstance(guide, AutoNormalGuide)
        if posterior.backend == "torch":
            clear_gradients(guide.model)
        moments, units = guide.arrays()
        self._at, scales = reparameterise(moments, units, noise)
        with np.errstate(all="ignore"):
            loss, gradient = loss_and_gradient(units, noise, scales, *posterior.evaluate(self._at, learn=True))
        own, found = guide.moments, torch.from_numpy(gradient)
        own.grad = found if own.is_cpu and own.dtype is found.dtype else found.to(own)
        return loss

    def _loss_by_autograd(self, noise: Tensor, random: np.random.Generator) -> float:
        guide, batch = self.guide, self.batches.draw(random) if self.batches else None
        module = guide if isinstance(guide, AutoGuide) else guide.module
        tensors = [*module.parameters(), *self.binding.morphism.parameters()]
        for tensor in tensors:
            tensor.grad = None
        by_row = bool(batch and batch.source.by_row)
        # A line search needs the gradient of the very value that it sees.
        by_path = isinstance(guide, AutoGuide) and not (self._fixed or by_row)
        positions, log_guide = guide.propose(noise, batch, by_path)
        log_weights = (batch or self.posterior).log_density(positions) - log_guide
        rows = batch.source.axis.size if batch and by_row else 1
        loss = -(
            self.objective.bound(log_weights / rows).mean() * rows if by_row else self.objective.bound(log_weights)
        )
        self._at = positions.numpy(force=True)
        if not math.isfinite(log_weights.sum().item()):
            return math.nan
        if by_path and self._is_weighted and positions.requires_grad:
            # Squared weights make the path's gradient unbiased here (Tucker, Lawson, Gu and Maddison, 2018).
            shares = log_weights.detach().softmax(0)[:, None]
            positions.register_hook(lambda gradients: gradients * shares)
        if loss.requires_grad:
            loss.backward()
        total = sum(x.grad.sum().item() for x in tensors if x.grad is not None)
        return loss.item() if math.isfinite(total) else math.nan

    def latest_positions(self) -> np.ndarray:
        """Those of the latest estimate, or for a batch, which has only some coordinates, others like them."""
        return self._positions(self.guide, _FEW) if self.batches else self._at

    def check_supports(self) -> None:
        """Only a user's guide can leave a latent's support, and leaving out those draws would hide the mistake."""
        if isinstance(self.guide, CustomGuide):
            variables = self.binding.params() | as_variables(self.posterior.inputs(self.latest_positions()))
            for site in self.binding.model.latents:
                support = site.distribution.support
                if not self.binding.evaluator.run([support.contains(site.value.node)], variables)[0].all():
                    message = f"`{site.name}` must be {support.description}, but the guide drew a value that is not."
                    raise InferenceError(message, site.span, "Give it a distribution with the same support.")

    def scores(self, seed: int) -> Tensor:
        """Some estimates of the bound on all the rows. One seed gives the same noise wherever the guide is."""
        shape = (self.particles if self._is_weighted else 1, 1 if isinstance(self.guide, PointGuide) else _SCORES)
        with seeded(seed, self.binding.device):
            return self.objective.bound(self._log_weights(self.guide, math.prod(shape)).reshape(shape))

    def draws(self, count: int) -> Draws:
        """For all the rows."""
        check_draws(count, self.posterior.dimension)
        positions = self.to_plain(self.positions(count))
        return Draws.at(self.binding, positions[None], seed_from_torch(), self.guide.passes)

    def to_plain(self, positions: np.ndarray) -> np.ndarray:
        return self.guide.coordinates.to_plain(positions, seed_from_torch()) if self.guide.coordinates else positions

    def positions(self, count: int) -> np.ndarray:
        return self._positions(self._approximation(), count)

    def log_weights(self, count: int) -> np.ndarray:
        return self._log_weights(self._approximation(), count).numpy(force=True)

    @torch.no_grad()
    def weighted(self, count: int, coordinates: np.ndarray, deadline: float) -> tuple[np.ndarray, np.ndarray]:
        """These plain coordinates of some draws, and the draws' log weights. There are fewer if time runs out."""
        parts = []
        for part, log_guide in self._proposals(self._approximation(), count):
            plain = self.to_plain(part.numpy(force=True)) if len(coordinates) else np.empty((len(part), 0))
            parts.append((plain[:, coordinates], (self.posterior.log_density(part) - log_guide).numpy(force=True)))
            if time.monotonic() > deadline:
                break
        values, log_weights = map(np.concatenate, zip(*parts, strict=True))
        return values, log_weights

    def _approximation(self) -> Guide:
        return self.guide.laplace_approximation() if isinstance(self.guide, AutoLaplaceApproximation) else self.guide

    def _positions(self, guide: Guide, count: int) -> np.ndarray:
        return np.concatenate([part.numpy(force=True) for part, _ in self._proposals(guide, count)])

    @torch.no_grad()
    def _log_weights(self, guide: Guide, count: int) -> Tensor:
        density = self.posterior.log_density
        return torch.cat([density(part) - log_guide for part, log_guide in self._proposals(guide, count)])

    @torch.no_grad()
    def _proposals(self, guide: Guide, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        step, size = int(_WORK_AT_ONCE / self.posterior.cost) + 1, guide.noise_size(self.posterior.dimension)
        for start in range(0, count, step):
            yield guide.propose(torch.randn(min(step, count - start), size, dtype=torch.float64))
