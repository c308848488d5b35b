"""Variational inference with nothing to tune: choose a guide, fit it to convergence, and judge it."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from quivers.errors import ConvergenceWarning, InferenceError, nearest
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.automatic.rounding import LOST_DIGITS, loses_digits
from quivers.inference.convergence import failed_solves_note
from quivers.inference.improper import improper
from quivers.inference.mode_search import other_modes
from quivers.inference.optima import is_rival
from quivers.inference.optimize import assign
from quivers.inference.posterior import Posterior, leading_coordinates
from quivers.inference.sampling import Workers
from quivers.inference.variational.adam import LightAdam
from quivers.inference.variational.diagnosis import FEWEST_DRAWS, Diagnosis, misstated
from quivers.inference.variational.estimator import ELBO, LossEstimator
from quivers.inference.variational.guides import (
    AutoDelta,
    AutoGuide,
    AutoLaplaceApproximation,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormalGuide,
)
from quivers.inference.variational.initialize import Initializer, Standardization
from quivers.inference.variational.param_scans import false_maxima, width
from quivers.inference.variational.svi import SVI
from quivers.morphism import Binding, Morphism
from quivers.morphism.data_checks import refuse_unclear_labels
from quivers.results.draws import RunRecord
from quivers.results.ranges import narrow_ranges, uncrossed_cuts
from quivers.results.result import Result
from quivers.torch_state import seeded

_KINDS: dict[str, tuple[type[AutoGuide], str]] = {
    "normal": (AutoNormalGuide, "independent normals, which understate the spread of correlated latents"),
    "multivariate": (AutoMultivariateNormal, "a multivariate normal"),
    "low_rank": (AutoLowRankMultivariateNormal, "a low-rank multivariate normal"),
    "laplace": (AutoLaplaceApproximation, "a normal at the mode (Laplace's approximation)"),
    "map": (AutoDelta, "the posterior mode"),
}
GUIDES = ("auto", *_KINDS)
# "auto" takes the richest guide that these many latent values allow.
_MOST_MULTIVARIATE, _MOST_LOW_RANK = 200, 20_000
_MAX_STEPS, _RATE, _MODULE_RATE = 100_000, 0.03, 0.003
_DRAWS, _NUMBERS_KEPT = 4000, 4e7
# Gradients are spent on more starts and particles until they take about so many operations.
_MOST_PARTICLES, _SPARE_WORK = 32, 2e6
# The draws at which other values of the `param`s are tried.
_PROBES = 16
# The coordinates whose distributions are checked.
_MOST_CHECKED = 64
_RAISE_LIMIT = "Time ran out: raise `max_seconds`."
UNCHECKED = f"The fit was not fully checked. {_RAISE_LIMIT}"


def fit_variational(
    model: Morphism, x: Any, data: Any, seed: int, guide: str = "auto", max_seconds: float = 600
) -> Result:
    """Fit a guide, and the model's parameters in place. The seed decides the result, unless time runs out."""
    if guide not in GUIDES:
        raise InferenceError(f"`guide` must be one of {GUIDES}, not {guide!r}.", hint=nearest(str(guide), GUIDES))
    with _fitting(model, x, data, seed, max_seconds, guide, [*model.parameters()]) as fit:
        return fit.result()


def train(model: Morphism, learnt: list[Any], x: Any, data: Any, seed: int, max_seconds: float) -> list[str]:
    """Move only these parameters, in place, to the best bound on the evidence. Return the warnings."""
    with _fitting(model, x, data, seed, max_seconds, "auto", learnt) as fit:
        fit.judge_params(fit.fit_guide())
    return fit.warnings


@contextmanager
def _fitting(
    model: Morphism, x: Any, data: Any, seed: int, max_seconds: float, guide: str, learnt: list[Any]
) -> Iterator[_Fit]:
    deadline = time.monotonic() + max_seconds
    binding = model.bind(x, data, remember=True)
    refuse_unclear_labels(binding)
    with seeded(seed, binding.device), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        yield _Fit(binding, x, data, seed, deadline, guide, learnt)


def draws_within_memory(count: int, posterior: Posterior) -> int:
    return max(min(count, int(_NUMBERS_KEPT / max(posterior.dimension, 1))), FEWEST_DRAWS)


def missing_mass(posterior: Posterior, positions: np.ndarray) -> list[str]:
    """Warnings of mass far out in a tail, where no draw of an approximation goes and so no weight can show it."""
    if found := improper(posterior, positions):
        return [found.warning]
    return [LOST_DIGITS] if loses_digits(posterior, positions) else []


def _log_mass_ratio(other: Standardization, best: Standardization, are_peaks: bool) -> float:
    """The height of a peak says nothing of its width, which a bound counts already."""
    return best.loss - other.loss + are_peaks * np.log(other.scales / best.scales).sum()


@dataclass
class _Fit:
    binding: Binding
    x: Any
    data: Any
    seed: int
    deadline: float
    kind: str
    learnt: list[Any]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model = cast(Morphism, self.binding.morphism)
        self.learnt = [tensor for tensor in self.learnt if tensor.requires_grad]
        if not (self.learnt or self.binding.model.of_kind("latent", "missing", "index")):
            raise InferenceError("The program has no latents and no parameters, so there is nothing to fit.")
        self.posterior = Posterior.of(self.binding, "auto", training=True)

    def result(self) -> Result:
        guide, size = self.fit_guide(), self.posterior.dimension
        is_point = self.kind == "map" if size else not self.binding.model.of_kind("index")
        count, estimator = 1 if is_point else self._count, self._estimator(guide)
        before = estimator.posterior.failed_solves
        if size and not is_point:
            self._judge(estimator, count)
        if failures := estimator.posterior.failed_solves - before:
            self.warnings.append(f"At the guide's own draws, {failed_solves_note(failures)}")
        elif failures := (guide.coordinates or self).posterior.failed_solves:
            self.notes.append(failed_solves_note(failures))
        draws = estimator.draws(count)
        if not self.warnings and self.kind != "laplace":
            self._check_maxima(estimator)
        if size and not (self.warnings or self._is_late):
            positions = estimator.positions(1 if is_point else FEWEST_DRAWS)
            known, workers = estimator.to_plain(positions), Workers(progress=False)
            missing = [] if is_point else missing_mass(estimator.posterior, positions)
            self.warnings += missing or other_modes(
                self.posterior, known, self.seed, workers, "point" if is_point else "guide", self.deadline
            )
        self._warn_if_late()
        self.warnings += narrow_ranges(draws) + uncrossed_cuts(draws)
        run = RunRecord(
            "svi", estimator.backend, not self.warnings, (*self.warnings,), (*self.notes,), figures=self.figures
        )
        return Result(draws, run)

    def judge_params(self, guide: AutoGuide) -> None:
        """The bound peaks where the evidence does only if the guide is close to the posterior."""
        estimator = self._estimator(guide)
        params = [param for param in self.binding.model.params if param.tensor.requires_grad]
        names = ", ".join(f"`{param.value.node.attr}`" for param in params) or "the modules' weights"
        self.warnings = [f"The search for {names} failed. {warning}" for warning in self.warnings]
        if estimator.posterior.dimension and not self.warnings:
            log_weights = estimator.weighted(self._count, np.arange(0), self.deadline)[1]
            if not (self._is_late or (found := Diagnosis.of(log_weights)).is_reliable):
                self.warnings.append(
                    f"The guide for learning {names} is unreliable ({found.unreliability}), so what was learnt may "
                    "be biased. Use `sample` and a prior in place of `param`."
                )
        if not self.warnings:
            self._check_maxima(estimator)
        self._warn_if_late()

    def _check_maxima(self, estimator: LossEstimator) -> None:
        count = _PROBES if estimator.posterior.dimension and self.kind != "map" else 1
        self.warnings += false_maxima(estimator.posterior, estimator.positions(count), self.learnt, self.deadline)

    def _estimator(self, guide: AutoGuide) -> LossEstimator:
        return LossEstimator(self.binding, guide, ELBO(), None, "auto")

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self.deadline

    @property
    def _count(self) -> int:
        return FEWEST_DRAWS if self._is_late else draws_within_memory(_DRAWS, self.posterior)

    def fit_guide(self) -> AutoGuide:
        size = self.posterior.dimension
        if not size or self.kind == "map":
            guide: AutoGuide = AutoDelta(self.model) if self.kind == "map" else AutoNormalGuide(self.model)
            self._to_mode(guide, learn=True)
            point = f"Found {_KINDS['map'][1]}. It is a single point, and says nothing of uncertainty."
            self.notes.append(
                point if size else "The program has no continuous latents, so no approximation was needed."
            )
        elif self.kind == "laplace":
            if self.learnt:
                # Their joint mode with the latents can be degenerate, as where a param is a prior's scale.
                teacher = self._new_guide("auto")[0]
                self._to_best_bound(teacher)
                self.judge_params(teacher)
            guide, note = self._new_guide(self.kind)
            self.notes.insert(0, note)
            self._to_mode(guide, learn=False)
        else:
            guide, note = self._new_guide(self.kind)
            self.notes.append(note)
            self._to_best_bound(guide)
        if self.learnt:
            self.notes.append("The model's parameters were trained too, as point values with no uncertainty.")
        return guide

    def _new_guide(self, kind: str) -> tuple[AutoGuide, str]:
        """One that has not started, and a note on it."""
        used = Coordinates(self.posterior)
        # Coordinates take a module's output for data, which it is not while the module learns.
        if kind == "auto" and self.posterior.backend == "native":
            used = Initializer(self.posterior, self.seed, self.deadline, self.learnt).coordinates()
        size = used.posterior.dimension
        richest = "multivariate" if size <= _MOST_MULTIVARIATE else "low_rank" if size <= _MOST_LOW_RANK else "normal"
        make, description = _KINDS[richest if kind == "auto" else kind]
        guide, note = make(self.model), f"Approximated the posterior of {size:,} latent values by {description}."
        note = note if size else "No approximation was needed."
        if used.description:
            guide.coordinates, note = used, f"{note} Drew {used.description}."
        return guide, note

    def _best_start(self, initializer: Initializer, to_mode: bool) -> Standardization:
        """Optimise from several starts, so as not to settle for a negligible mode."""
        count = 1 if initializer.learnt else int(_SPARE_WORK / initializer.posterior.cost) + 1
        optimize = initializer.mode if to_mode else initializer.mean_field
        first, *rest = initializer.starts(with_highest=to_mode)[:count]
        optima = [optimize(first), *(optimize(start) for start in rest if not self._is_late)]
        best, *others = sorted(optima, key=lambda each: each.loss)
        if self.kind != "map" and any(
            is_rival(initializer.posterior, best.centre, each.centre, _log_mass_ratio(each, best, to_mode))
            for each in others
            if each.converged
        ):
            self.warnings.append(
                "The posterior has several modes that matter, and the guide covers only one. Use NUTS."
            )
        return best

    def _to_mode(self, guide: AutoGuide, learn: bool) -> None:
        used = guide.coordinates
        posterior = used.posterior if used else Posterior.of(self.binding, "auto", True, guide.passes)
        initializer = Initializer(posterior, self.seed, self.deadline, self.learnt if learn else ())
        estimate = self._best_start(initializer, to_mode=True)
        if posterior.dimension:
            if initializer.learnt and self.binding.model.params:
                estimate = self._by_way_of_the_bound(initializer, estimate)
            guide.start(initializer, estimate)
        self.figures["log_density"] = -float(estimate.loss)
        if not estimate.converged:
            cause = "The density may have no maximum, as where a hierarchy's scale can shrink to 0 or classes separate."
            self._warn_unconverged("The search for the mode did not settle.", cause)

    def _by_way_of_the_bound(self, initializer: Initializer, estimate: Standardization) -> Standardization:
        """The better of this mode and another. With no Jacobian a mixture's weight can reach 0, and strand a param."""
        learnt = [tensor.detach().clone() for tensor in self.learnt]
        other = initializer.mode(self._best_start(replace(initializer, posterior=self.posterior), to_mode=False))
        if other.converged and other.loss < estimate.loss - 0.01:
            return other
        assign(self.learnt, learnt)
        return estimate

    def _to_best_bound(self, guide: AutoGuide) -> None:
        posterior = (guide.coordinates or self).posterior
        if not posterior.dimension:  # The density is the evidence itself.
            self._to_mode(guide, learn=True)
            return
        initializer = Initializer(posterior, self.seed, self.deadline, self.learnt)
        estimate = self._best_start(initializer, to_mode=False)
        guide.start(replace(initializer, learnt=()), estimate)
        if self._is_late:
            self.warnings.append(f"The optimiser had not settled. {_RAISE_LIMIT}")
            return
        # Adam's steps have the size of its rate, which may be many standard errors of a raw predictor's coefficient.
        rates = [min(_MODULE_RATE, width(posterior, estimate.centre, tensor, self.deadline)) for tensor in self.learnt]
        groups: list[dict[str, Any]] = [{"params": list(guide.parameters())}]
        for rate in sorted({_MODULE_RATE, *rates}):
            tensors = [tensor for tensor, own in zip(self.learnt, rates, strict=True) if own == rate]
            groups.append({"params": tensors, "lr": rate})
        pairs = min(int(_SPARE_WORK / posterior.cost / 2) + 1, _MOST_PARTICLES // 2)
        svi = SVI(self.model, guide, LightAdam(groups, lr=_RATE), ELBO(2 * pairs))
        left = max(self.deadline - time.monotonic(), 1e-9)
        found = svi.converge(self.x, self.data, max_steps=_MAX_STEPS, max_seconds=left)
        self.model.zero_grad()
        self.figures["steps"] = steps = len(found.losses)
        if found.converged:
            self.notes.append(f"The optimiser settled after {steps:,} steps, of at most {_MAX_STEPS:,}.")
        else:
            cause = "The posterior may be improper, or a parameter may have no best value."
            self._warn_unconverged(f"The optimiser had not settled after {steps:,} steps.", cause)

    def _warn_unconverged(self, failure: str, cause: str) -> None:
        self.warnings.append(f"{failure} {_RAISE_LIMIT if self._is_late else cause}")

    def _warn_if_late(self) -> None:
        """Checks stop at the deadline, so their silence then means nothing."""
        if self._is_late and not self.warnings:
            self.warnings.append(UNCHECKED)

    def _judge(self, estimator: LossEstimator, count: int) -> None:
        coordinates, names = leading_coordinates(self.binding, _MOST_CHECKED)
        values, log_weights = estimator.weighted(count, coordinates, self.deadline)
        if len(log_weights) < FEWEST_DRAWS:
            return
        found = Diagnosis.of(log_weights)
        self.figures |= found.figures
        if not found.is_reliable:
            self.warnings.append(f"The approximation is unreliable: {found.unreliability}. Use NUTS.")
        elif worst := misstated(values, log_weights):
            self.warnings.append(
                f"The approximation has the wrong shape for `{names[worst[0]]}`: its importance weights change a tail "
                f"probability by {worst[1]:.2f}. The posterior may be skewed or have a second mode. Use NUTS."
            )
        else:
            self.notes.append(found.reliability)
