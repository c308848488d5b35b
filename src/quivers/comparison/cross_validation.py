"""The expected log predictive density (elpd) of one fit: by leave-one-out, K-fold, or rolling forecasts."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from quivers.comparison.observations import Observations, require_result
from quivers.comparison.refitting import MAX_SECONDS, OutOfTime, Refitter, exact, may_own_latents, refuse_learnt
from quivers.data.dataset import Reliance
from quivers.errors import DataError
from quivers.results.diagnostics import ess_bulk
from quivers.results.importance import highest_k, smoothed
from quivers.results.result import Result
from quivers.results.tabular import Table
from quivers.util import cached_property, require_count, require_positive

FOLDS = 10
# A forecast reuses an earlier fit while its weights keep this share of the draws, for at most so many origins.
_LEAST_EFFICIENCY, _MOST_AHEAD = 0.2, 200
# A Monte Carlo error that is worth a warning: above the first, and above that share of the standard error.
_ROUGH, _ROUGH_SHARE = 0.5, 0.25

Outcomes = str | Sequence[str] | None


@dataclass(frozen=True)
class Units:
    """What is predicted, one at a time. `of` has the unit of each place, or −1. Without `labels` each is one value."""

    of: np.ndarray
    labels: np.ndarray | None = None

    @staticmethod
    def at(places: np.ndarray, size: int) -> Units:
        of = np.full(size, -1)
        of[places] = np.arange(len(places))
        return Units(of)

    @property
    def count(self) -> int:
        return int(self.of.max()) + 1


def standard_error(values: np.ndarray) -> float:
    """Of their sum."""
    with np.errstate(invalid="ignore"):
        return math.sqrt(len(values) * values.var(ddof=1)) if len(values) > 1 else math.nan


class Elpd(Table):
    """`elpd` with its `se` and `mcse`, and the effective number of parameters `p`. `pointwise` has each unit's."""

    def __init__(
        self,
        method: str,
        observations: Observations,
        units: Units,
        values: Mapping[str, np.ndarray],
        num_refits: int,
        notes: Sequence[str],
        warnings: Sequence[str],
    ) -> None:
        self.method, self.num_refits, self.by_unit = method, num_refits, dict(values)
        self._observations, self._units = observations, units
        self.elpd, self.se = float(values["elpd"].sum()), standard_error(values["elpd"])
        self.mcse = float(np.linalg.norm(values["mcse"]))
        self.p = float(values["p"].sum()) if "p" in values else math.nan
        rows = {f"elpd_{method}": (self.elpd, self.se)}
        if "p" in values:
            rows |= {"p_loo": (self.p, standard_error(values["p"])), "looic": (-2 * self.elpd, 2 * self.se)}
        # Only LOO rests on the fit's own draws. The others make all theirs anew.
        warnings = [*(observations.draws.warnings if method == "loo" else ()), *warnings]
        if not math.isfinite(self.elpd):
            name = self._unit_labels()[np.isfinite(values["elpd"]).argmin()]
            warnings.append(f"No draw of the fit without `{name}` gives it any probability.")
        elif self.mcse > max(_ROUGH, _ROUGH_SHARE * self.se):
            warnings.append(f"The elpd has a Monte Carlo error of {self.mcse:.1f}, and may be too low by more.")
        super().__init__(
            {"quantity": list(rows)},
            dict(zip(("estimate", "se"), zip(*rows.values(), strict=True), strict=True)),
            formats={"estimate": ".1f", "se": ".1f"},
            converged=not warnings,
            notes=notes,
            warnings=warnings,
        )

    def _unit_labels(self) -> np.ndarray:
        of, labels = self._units.of, self._units.labels
        return self._observations.names(np.flatnonzero(of >= 0)[of[of >= 0].argsort()]) if labels is None else labels

    @cached_property
    def pointwise(self) -> Table:
        formats = {"elpd": ".2f", "mcse": ".3f", "p": ".2f", "pareto_k": ".2f"}
        return Table(
            {"unit": self._unit_labels()},
            self.by_unit,
            formats=formats,
            converged=self.converged,
            notes=self.notes,
            warnings=self.warnings,
        )


def checked(result: Result, outcome: Outcomes, seed: int, max_seconds: float) -> Observations:
    require_result(result, "Cross-validation")
    require_count("seed", seed, 0)
    require_positive("max_seconds", max_seconds, may_be_infinite=True)
    refuse_learnt(result, "its elpd")
    return Observations(result, outcome)


def loo(
    result: Result, *, outcome: Outcomes = None, refit: bool = True, seed: int = 0, max_seconds: float = MAX_SECONDS
) -> Elpd:
    """Leave-one-out cross-validation, by Pareto smoothed importance sampling (Vehtari, Gelman and Gabry, 2017).

    Each value whose Pareto k is too high is left out of a new fit, the worst first, until `max_seconds` have passed.
    """
    observations = checked(result, outcome, seed, max_seconds)
    units = Units.at(np.flatnonzero(observations.count), observations.size)
    return leave_one_out(observations, units, refit, seed, max_seconds)


def leave_one_out(observations: Observations, units: Units, refit: bool, seed: int, max_seconds: float) -> Elpd:
    result, deadline = observations.draws, time.monotonic() + max_seconds
    assert isinstance(result, Result)
    result, notes = exact(result, seed, max_seconds) if refit else (result, [])
    observations.draws = result
    elpd, mcse, within, k = np.empty((4, units.count))
    limit, is_refitted, warnings = highest_k(result.count), np.zeros(units.count, bool), []
    for at, terms in _blocks(observations, units):
        elpd[at], mcse[at], k[at] = _by_weighting(terms)
        within[at] = logsumexp(terms, (0, 1)) - math.log(result.count)
    # A value's own latent gives its weights a heavy tail, and a bias even where k looks acceptable.
    heavy = np.flatnonzero(k > limit / 2)
    of_heavy = np.append(Units.at(heavy, units.count).of, -1)[units.of]
    if refit and may_own_latents(observations, of_heavy):
        for at, terms in Refitter(result, observations, None, seed, max_seconds).integrated(of_heavy):
            elpd[heavy[at]], mcse[heavy[at]], k[heavy[at]] = _by_weighting(terms)
    high = [unit for unit in np.argsort(-k).tolist() if k[unit] > limit]
    if high and refit:
        refitter = Refitter(result, observations, None, seed, deadline - time.monotonic())
        with suppress(OutOfTime):
            for unit in high:
                is_own = units.of == unit
                scores = refitter.without(is_own).scores(is_own - 1, is_all_left_out=True)
                elpd[unit], mcse[unit], is_refitted[unit] = scores.elpd[0], scores.mcse[0], True
        warnings = refitter.warnings
    done = int(is_refitted.sum())
    if done < len(high):
        hint = "Raise `max_seconds`, or use K-fold." if refit else "Refit them, or use K-fold."
        count = f"{len(high) - done:,} of {units.count:,} values"
        warnings.append(f"Pareto k is above {limit:.2g} for {count}, so the elpd is likely too high. {hint}")
    if not result.run.is_mcmc:
        warnings.append("The draws are of an approximation, whose errors Pareto k does not show. Refit it.")
    note = f"Refitted without {done:,} of {units.count:,} values, whose Pareto k is above {limit:.2g}."
    values = {"elpd": elpd, "mcse": mcse, "p": within - elpd, "pareto_k": k, "refitted": is_refitted}
    return Elpd("loo", observations, units, values, done, [*notes, *[note] * bool(done)], warnings)


def _by_weighting(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The elpd, its Monte Carlo error and Pareto k, from log likelihoods of shape (chains, draws, units)."""
    pooled = terms.reshape(math.prod(terms.shape[:2]), -1)
    weights, k = smoothed(-pooled)
    elpd = logsumexp(weights + pooled, 0)
    influence = np.exp(weights + pooled - elpd) - np.exp(weights)
    return elpd, np.sqrt((influence**2).sum(0) / _efficiency(terms)), k


def _blocks(observations: Observations, units: Units) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some units, and their log likelihoods of shape (chains, draws, units)."""
    starts = {each.name: each.places.start for each in observations.outcomes}
    for name, positions, values in observations.draws.log_likelihood_blocks():
        if (is_wanted := (at := units.of[starts[name] + positions]) >= 0).any():
            yield at[is_wanted], values.numpy(force=True)[:, :, is_wanted]


def _efficiency(terms: np.ndarray) -> float:
    """Effective draws for each draw. It only sizes an error, so a few columns stand for all."""
    sizes = ess_bulk(terms[:, :, :: max(terms.shape[2] // 4, 1)])
    sizes = sizes[np.isfinite(sizes)]
    return min(float(np.median(sizes)) / math.prod(terms.shape[:2]), 1.0) if len(sizes) else 1.0


def kfold(
    result: Result,
    folds: int | None = None,
    *,
    by: Any = None,
    outcome: Outcomes = None,
    seed: int = 0,
    max_seconds: float = math.inf,
) -> Elpd:
    """K-fold cross-validation, by default with 10 random folds. Their fits share `max_seconds`.

    With `by`, which is a column or its labels, whole groups are left out, and each is predicted jointly as a new one.
    """
    observations = checked(result, outcome, seed, max_seconds)
    if by is None:
        units = Units.at(np.flatnonzero(observations.count), observations.size)
    else:
        units = grouped(observations, *observations.groups(by))
    return by_folds(observations, units, folds, seed, max_seconds)


def grouped(observations: Observations, groups: np.ndarray, labels: np.ndarray) -> Units:
    """The groups that have a value to predict. Their values of other outcomes stay in them, to be left out too."""
    used = np.unique(groups[observations.count & (groups >= 0)])
    numbers = np.full(len(labels) + 1, -1)
    numbers[used] = np.arange(len(used))
    return Units(numbers[groups], labels[used])


def by_folds(observations: Observations, units: Units, folds: int | None, seed: int, max_seconds: float) -> Elpd:
    what = "values" if units.labels is None else "groups"
    if units.count < 2:
        raise DataError(f"K-fold needs at least two {what}, and there is one.")
    folds = min(FOLDS, units.count) if folds is None else folds
    require_count("folds", folds, 2, units.count)
    fold_of = np.random.default_rng(seed).permutation(units.count) % folds
    refitter = _refitter(observations, units, seed, max_seconds)
    elpd, mcse = np.empty((2, units.count))
    for fold in range(folds):
        own = np.flatnonzero(fold_of == fold)
        numbers = np.full(units.count + 1, -1)
        numbers[own] = np.arange(len(own))
        left_out = numbers[units.of] >= 0
        scored = np.where(observations.count, numbers[units.of], -1)
        scores = refitter.without(left_out, folds - fold).scores(scored, np.array_equal(left_out, scored >= 0))
        elpd[own], mcse[own] = scores.elpd, scores.mcse
    note = f"Left out {units.count:,} {what} in {folds:,} folds."
    values = {"elpd": elpd, "mcse": mcse, "fold": fold_of}
    return Elpd("kfold", observations, units, values, folds, [note], refitter.warnings)


def _refitter(observations: Observations, units: Units, seed: int, max_seconds: float) -> Refitter:
    """Filtering a chain gives a stretch its joint density. But it would show a lone value the others of its fold."""
    result = observations.draws
    assert isinstance(result, Result)
    chains = (site for site in result.binding.model.of_kind("index") if site.name in site.reads)
    over = () if units.labels is None else tuple(site.value.axes[-1].name for site in chains)
    return Refitter(result, observations, over, seed, max_seconds)


def rolling_forecast(
    result: Result,
    start: int | None = None,
    *,
    horizon: int = 1,
    by: Any = None,
    outcome: Outcomes = None,
    seed: int = 0,
    max_seconds: float = math.inf,
) -> Elpd:
    """Leave-future-out cross-validation: after the first `start` times, each `horizon` more from those before them.

    By default it starts halfway. `by` gives the time, where the program does not step through it.
    """
    observations = checked(result, outcome, seed, max_seconds)
    units = stretches(observations, *times(observations, by), start, horizon)
    return by_forecasts(observations, units, seed, max_seconds)


def time_of(observations: Observations) -> Any:
    """What the program steps along, as `Observations.groups` takes it, or None."""
    binding, dataset = observations.binding, observations.dataset
    objects = binding.morphism.survey.objects
    stepped = {name for name, each in objects.items() if each.is_timed and name in dataset.sizes}
    stepped = stepped or {
        name for name in dataset.sizes if name in objects and objects[name].reliance == Reliance.SPACING
    }
    if len(stepped) != 1:
        return None
    [name] = stepped
    return (dataset.identified_by.get(name) or None) if objects[name].panel else name


def times(observations: Observations, by: Any) -> tuple[np.ndarray, np.ndarray]:
    if (by := time_of(observations) if by is None else by) is None:
        raise DataError("The program does not say which is its time.", hint="Give a column or an object with `by`.")
    return observations.groups(by)


def stretches(
    observations: Observations, steps: np.ndarray, labels: np.ndarray, start: int | None, horizon: int
) -> Units:
    """Each goes by the label of its first time."""
    units = grouped(observations, steps, labels)
    if units.count < 2:
        raise DataError("A forecast needs at least two times, and there is one.")
    start = units.count // 2 if start is None else start
    require_count("start", start, 1, units.count - 1)
    require_count("horizon", horizon, 1, units.count - start)
    # Other outcomes may have values at times when these have none.
    firsts = np.unique(steps[units.of >= 0])[start::horizon]
    return Units(np.searchsorted(firsts, steps, "right") - 1, labels[firsts])


def by_forecasts(observations: Observations, units: Units, seed: int, max_seconds: float) -> Elpd:
    """An earlier fit is weighted by what has come since, while that is reliable (Bürkner, Gabry and Vehtari, 2020)."""
    refitter, (elpd, mcse) = _refitter(observations, units, seed, max_seconds), np.empty((2, units.count))
    is_refitted, origin = np.zeros(units.count, bool), 0
    while origin < units.count:
        refit = refitter.without(units.of >= origin)
        scores = refit.scores(np.where(observations.count & (units.of == origin), 0, -1))
        elpd[origin], mcse[origin], is_refitted[origin] = scores.elpd[0], scores.mcse[0], True
        ahead = np.where((units.of >= origin) & (units.of < origin + _MOST_AHEAD), units.of - origin, -1)
        seen = refit.log_likelihoods(ahead).cumsum(1)
        terms, origin = refit.log_likelihoods(np.where(observations.count, ahead, -1)), origin + 1
        for before, term in zip(seen.T, terms.T[1:], strict=False):
            ratios = np.stack([before, before + term], 1)
            weights, k = smoothed(ratios)
            efficiency = 1 / (len(ratios) * np.exp(2 * weights).sum(0))
            if not ((k <= highest_k(len(ratios))) & (efficiency >= _LEAST_EFFICIENCY)).all():
                break
            elpd[origin] = logsumexp(weights[:, 0] + term)
            mcse[origin] = np.linalg.norm(np.exp(weights[:, 1]) - np.exp(weights[:, 0]))
            origin += 1
    note = f"Made {units.count:,} forecasts from {refitter.count:,} fit{'s' * (refitter.count != 1)}."
    values = {"elpd": elpd, "mcse": mcse, "refitted": is_refitted}
    return Elpd("forecast", observations, units, values, refitter.count, [note], refitter.warnings)
