"""Stochastic variational inference: single steps, runs of them, and a schedule of learning rates to converge by."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.backends.cores import torch_on_one_thread
from quivers.backends.native.function import WORK_PER_CALL, WORK_PER_THREAD
from quivers.data import Label
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import ConvergenceWarning, InferenceError
from quivers.inference.feasibility import explain_zero_density
from quivers.inference.optimize import assign
from quivers.inference.posterior import NativePosterior, check_backend
from quivers.inference.variational.adam import AdamSteps
from quivers.inference.variational.diagnosis import FEWEST_DRAWS, Diagnosis
from quivers.inference.variational.estimator import ELBO, ImportanceWeightedELBO, LossEstimator
from quivers.inference.variational.guides import AutoDelta, AutoGuide, AutoNormalGuide, CustomGuide, latent_labels
from quivers.inference.variational.mean_field import native_steps
from quivers.inference.variational.minibatch import Minibatch
from quivers.morphism import Binding, Morphism
from quivers.results.draws import Draws
from quivers.torch_state import seed_from_torch
from quivers.util import require_count, require_positive

_BLOCKS, _FIRST_BLOCK, _GROWTH = 16, 8, 1.25
_CUT, _FEWEST_CUTS = 3.0, 3
# A value's squared move over a window, as a share of the most that its moves in each block allow. A random walk
# passes this less than once in 100,000 windows.
_STRAIGHT = 0.75
_REDRAWS = 20
# The operations that would take about as long as a step of a torch optimiser.
_STEP_OVERHEAD = 5e5
_WORTH_THREADS = 4 * WORK_PER_THREAD
# Torch's threads pay for a guide once a step's draws have so many values.
_LARGE_DRAWS = 2**18


@dataclass(frozen=True)
class Convergence:
    """`losses` has one entry for each step taken."""

    converged: bool
    losses: Tensor


@dataclass(frozen=True)
class _Window:
    """Each tensor's mean over some steps, the scores there, and whether any value moved steadily one way."""

    means: list[Tensor]
    scores: Tensor
    drifts: bool

    def change_from(self, other: _Window) -> tuple[float, float]:
        """The gain that is beyond doubt, and half the variance of the gains: about the KL between the two guides."""
        gains = self.scores - other.scores
        gains = gains[gains.isfinite()]
        variance = float(gains.var()) if len(gains) > 1 else 0.0
        mean, error = float(gains.mean()), 2 * math.sqrt(variance / max(len(gains), 1))
        return math.copysign(max(abs(mean) - error, 0.0), mean), variance / 2


class PlateauSchedule:
    """Step until nothing improves, cut the learning rate, and stop when a cut changes nothing.

    `run` takes up to `at_once` steps. `score` estimates the bound on all the data, from the same noise each time.
    """

    def __init__(
        self,
        run: Callable[[int], Tensor],
        score: Callable[[], Tensor],
        optim: torch.optim.Optimizer,
        max_steps: int,
        deadline: float,
        at_once: int,
    ) -> None:
        self._run, self._score, self._left, self._deadline = run, score, max_steps, deadline
        self._groups, self._at_once = optim.param_groups, at_once
        self._tensors = [tensor.detach() for group in self._groups for tensor in group["params"]]
        self.losses: list[Tensor] = []

    def converge(self, tolerance: float, shortest: int) -> bool:
        """On success the tensors hold their mean over the last window. The learning rates end as they began."""
        rates = [group["lr"] for group in self._groups]
        block, cuts, previous, plateau = max(_FIRST_BLOCK, shortest / _BLOCKS), 0, None, None
        try:
            while latest := self._window(round(block)):
                if previous and not latest.drifts and latest.change_from(previous)[0] <= tolerance:
                    if plateau and cuts >= _FEWEST_CUTS and max(map(abs, latest.change_from(plateau))) <= tolerance:
                        assign(self._tensors, latest.means)
                        return True
                    cuts, plateau = cuts + 1, latest
                    for group in self._groups:
                        group["lr"] = group["lr"] / _CUT
                block, previous = block * _GROWTH, latest
            return False
        finally:
            for group, rate in zip(self._groups, rates, strict=True):
                group["lr"] = rate

    def _window(self, block: int) -> _Window | None:
        """None if the budget ends first."""
        first, last = ([x.clone() for x in self._tensors] for _ in range(2))
        squares, sums = ([torch.zeros_like(x) for x in self._tensors] for _ in range(2))
        for _ in range(_BLOCKS):
            for done in range(0, block, self._at_once):
                if self._left <= 0 or time.monotonic() > self._deadline:
                    return None
                self.losses.append(self._run(min(block - done, self._at_once, self._left)))
                self._left -= len(self.losses[-1])
            for now, start, before, square, total in zip(self._tensors, first, last, squares, sums, strict=True):
                square += (now - before) ** 2
                total += now - start
                before.copy_(now)
        # Creeping that is slight beside the learning rate is only the last digits of convergence.
        floor = 1e-2 * min(float(group["lr"]) for group in self._groups)
        moves = zip(first, last, squares, strict=True)
        drifts = any(((b - a) ** 2 > _STRAIGHT * _BLOCKS * square + floor**2).any() for a, b, square in moves)
        means = [start + total / _BLOCKS for start, total in zip(first, sums, strict=True)]
        try:
            assign(self._tensors, means)
            return _Window(means, self._score(), drifts)
        finally:
            assign(self._tensors, last)


class SVI:
    """Fits the guide, and the model's parameters if the optimiser holds them. `backend` is as for `MCMC`."""

    def __init__(
        self,
        model: ModelLike,
        guide: torch.nn.Module,
        optim: torch.optim.Optimizer,
        loss: ELBO | ImportanceWeightedELBO | None = None,
        *,
        minibatch: Minibatch | None = None,
        backend: str = "auto",
    ) -> None:
        model = as_morphism(model)
        is_foreign = isinstance(guide, AutoGuide) and guide.model is not model
        if is_foreign or not isinstance(guide, torch.nn.Module) or isinstance(guide, Morphism):
            raise InferenceError("The guide must be an automatic guide of this same model, or your own `nn.Module`.")
        if not isinstance(optim, torch.optim.Optimizer):
            raise InferenceError(f"The optimiser must be one of `torch.optim`, not a {type(optim).__name__}.")
        if not isinstance(loss, ELBO | ImportanceWeightedELBO | None):
            raise InferenceError(f"The loss must be `ELBO()` or `ImportanceWeightedELBO()`, not {loss!r}.")
        if not isinstance(minibatch, Minibatch | None):
            raise InferenceError(f'`minibatch` must be like `Minibatch("Row", 256)`, not {minibatch!r}.')
        self._needs_closure = isinstance(optim, torch.optim.LBFGS)
        if minibatch and self._needs_closure:
            raise InferenceError("`LBFGS` needs the same objective at every call, so it cannot use minibatches.")
        self.model, self.guide, self.optim, self.loss, self.minibatch = model, guide, optim, loss or ELBO(), minibatch
        self._requested = check_backend(backend)
        self._estimator: LossEstimator | None = None
        self._given: list[Any] = []
        self._own_labels: dict[str, tuple[Label, ...]] = {}

    @property
    def optim(self) -> torch.optim.Optimizer:
        return self._adam.optim

    @optim.setter
    def optim(self, optim: torch.optim.Optimizer) -> None:
        self._adam = AdamSteps(optim)

    @property
    def backend(self) -> str | None:
        """The back end that the latest step ran on."""
        return self._estimator.backend if self._estimator else None

    def step(self, x: Any = None, observations: Any = None) -> float:
        """Take one step, and give the loss before it: an estimate of minus the bound."""
        given = _objects_in(x, observations) if self.minibatch else []
        if not (given and self._is_within_pass(given)):
            labels = self.guide.labels if isinstance(self.guide, AutoGuide) else self._own_labels
            binding = self.model.bind(x, observations, remember=True, guide_labels=labels)
            if self._estimator is None or self._estimator.binding is not binding:
                self._start(binding)
            self._given = given
        with self._threads():
            return self._step()

    def run(self, x: Any, observations: Any, num_steps: int) -> torch.Tensor:
        """The losses of `num_steps` calls of `step`. With Adam and `AutoNormalGuide`, the loop itself is native."""
        require_count("num_steps", num_steps, 0)
        if not num_steps:
            return torch.empty(0, dtype=torch.float64)
        # A real step binds the data, and deals with draws of zero density.
        losses = np.full(num_steps, self.step(x, observations))
        done = 1 + self._native_steps(losses[1:])
        with self._threads():
            while done < num_steps:
                losses[done] = self._step()
                done += 1 + self._native_steps(losses[done + 1 :])
        return torch.from_numpy(losses)

    def converge(
        self,
        x: Any = None,
        observations: Any = None,
        *,
        tolerance: float = 0.002,
        max_steps: int = 100_000,
        max_seconds: float = math.inf,
    ) -> Convergence:
        """Step, with ever smaller learning rates, until the fit stops changing, or warn that the budget ran out.

        `tolerance` is in nats, for each latent value and each element of the model's parameters.
        """
        require_count("max_steps", max_steps, 1)
        require_positive("tolerance", tolerance, may_be_infinite=True)
        require_positive("max_seconds", max_seconds, may_be_infinite=True)
        deadline, first = time.monotonic() + max_seconds, self.run(x, observations, 1)
        estimator = self._started()
        run, score = partial(self.run, x, observations), partial(estimator.scores, self._seed)
        work = estimator.particles * estimator.posterior.cost / estimator.steps_in_pass
        at_once = int(WORK_PER_CALL / (work + _STEP_OVERHEAD)) + 1
        schedule = PlateauSchedule(run, score, self.optim, max_steps - 1, deadline, at_once)
        size = estimator.posterior.dimension + sum(tensor.numel() for tensor in self.model.parameters())
        with self._threads():
            converged = schedule.converge(tolerance * max(size, 1), estimator.steps_in_pass)
        losses = torch.cat([first, *schedule.losses])
        if not converged:
            message = f"The optimiser had not settled after {len(losses):,} steps."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return Convergence(converged, losses)

    def sample(self, num_samples: int = 1000) -> Draws:
        """Draws from any guide, as one chain, for all the rows of the latest data."""
        require_count("num_samples", num_samples, 1)
        return self._started().draws(num_samples)

    def diagnose(self, num_samples: int = 4000) -> Diagnosis:
        """The ELBO, the evidence and Pareto k, on all the rows of the latest data."""
        require_count("num_samples", num_samples, FEWEST_DRAWS)
        if isinstance(self.guide, AutoDelta):
            raise InferenceError("`AutoDelta` is a point, so it has no importance weights to judge it by.")
        return Diagnosis.of(self._started().log_weights(num_samples))

    def _started(self) -> LossEstimator:
        if self._estimator is None:
            raise InferenceError("The guide has not seen any data yet.", hint="Call `svi.step` first.")
        return self._estimator

    def _is_within_pass(self, given: list[Any]) -> bool:
        """Comparing the data costs all their rows, so the same objects are compared only once in each pass."""
        batches = self._estimator.batches if self._estimator else None
        is_same = list(map(id, given)) == list(map(id, self._given))
        return is_same and batches is not None and not batches.is_between_passes

    def _threads(self) -> AbstractContextManager[None]:
        """Beside a native density, torch has only the guide's small arrays. A user's network follows their setting."""
        estimator = self._started()
        is_guide_alone = estimator.backend == "native" and isinstance(self.guide, AutoGuide)
        is_small = estimator.particles * estimator.posterior.dimension < _LARGE_DRAWS
        return torch_on_one_thread() if is_guide_alone and is_small and not estimator.is_mean_field else nullcontext()

    def _step(self) -> float:
        if self._needs_closure:
            return float(self.optim.step(self._loss))
        loss = self._loss()
        self._adam.take()
        return loss

    def _native_steps(self, losses: np.ndarray) -> int:
        estimator, guide = self._started(), self.guide
        posterior, particles = estimator.posterior, estimator.particles
        if not (len(losses) and estimator.is_mean_field and isinstance(posterior, NativePosterior)):
            return 0
        if particles * posterior.cost >= _WORTH_THREADS:  # Single steps share their rows among threads.
            return 0
        assert isinstance(guide, AutoNormalGuide)
        tensors = [guide.moments, *(param.tensor for param in posterior.binding.model.params)]
        arguments = posterior.function, self._adam, tensors, guide.arrays()[1], self._random, particles, losses
        taken, is_stopped = native_steps(*arguments)
        if is_stopped:
            _warn_of_zero_density(4)
        return taken

    def _trained(self) -> list[Tensor]:
        return [tensor for group in self.optim.param_groups for tensor in group["params"]]

    def _start(self, binding: Binding) -> None:
        groups = {id(tensor): group for group in self.optim.param_groups for tensor in group["params"]}
        own = [tensor for tensor in self.guide.parameters() if tensor.requires_grad]
        if binding.model.latents and own and not any(id(tensor) in groups for tensor in own):
            raise InferenceError(
                "The optimiser does not hold the guide's parameters.", hint="Add `guide.parameters()`."
            )
        guide = self.guide if isinstance(self.guide, AutoGuide) else CustomGuide(self.guide)
        estimator = LossEstimator(binding, guide, self.loss, self.minibatch, self._requested)
        if estimator.batches:
            estimator.batches.is_sparse = isinstance(self.optim, torch.optim.SparseAdam)
        # Adagrad makes its state at construction, before data have sized the tensors.
        for tensor, state in self.optim.state.items():
            if "sum" in state and state["sum"].shape != tensor.shape:
                state["sum"] = torch.full_like(tensor, groups[id(tensor)]["initial_accumulator_value"])
        if self._estimator is None:
            # A user's guide that has no weight for each element is amortised, and serves any labels.
            self._own_labels = latent_labels(binding, {size for tensor in own for size in tensor.shape})
            self._seed = seed_from_torch()
            self._random = np.random.default_rng(self._seed)
        if self._needs_closure:
            estimator.fix_noise(self._seed)
        self._estimator = estimator

    def _loss(self) -> float:
        """Estimate the loss, and leave its gradient in each parameter's `grad`."""
        estimator = self._started()
        for _ in range(_REDRAWS):
            # The optimiser may hold the weights of a module that only a plain function calls.
            for tensor in self._trained() if estimator.backend == "torch" else ():
                tensor.grad = None
            if not math.isnan(loss := estimator.loss(self._random)):
                return loss
            estimator.check_supports()
            _warn_of_zero_density(5)
        failure = "No draw from the guide has a finite density"
        raise explain_zero_density(estimator.posterior, estimator.latest_positions(), failure)


def _objects_in(x: Any, observations: Any) -> list[Any]:
    data = [*observations, *observations.values()] if isinstance(observations, Mapping) else [observations]
    return [*(x if isinstance(x, tuple) else [x]), *data]


def _warn_of_zero_density(stacklevel: int) -> None:
    message = "The guide drew values at which the model has zero density, so its fit is biased. Use NUTS."
    warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
