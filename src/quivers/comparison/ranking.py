"""`quivers.compare`: several fits of the same rows in one table, best first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.special import softmax

from quivers.comparison import cross_validation as cv
from quivers.comparison.cross_validation import Elpd, Outcomes, Units, standard_error
from quivers.comparison.marginal_likelihood import MarginalLikelihood, evidence, require_proper
from quivers.comparison.observations import Observations, matched, require_result
from quivers.comparison.refitting import MAX_SECONDS
from quivers.errors import DataError, InferenceError, QuiversError, nearest
from quivers.results.result import Result
from quivers.results.tabular import Table

# The options that each method takes.
METHODS = {
    "loo": ("outcome", "refit"),
    "kfold": ("outcome", "folds", "by"),
    "forecast": ("outcome", "start", "horizon", "by"),
    "evidence": (),
}


class Comparison(Table):
    """A row for each model, best first. `estimates` has each one's own `Elpd` or `MarginalLikelihood`."""

    def __init__(
        self,
        estimates: Mapping[str, Any],
        values: Mapping[str, Any],
        formats: Mapping[str, Any],
        notes: Sequence[str],
        warnings: Sequence[str] = (),
    ) -> None:
        self.estimates = dict(estimates)
        own = {name: each.notes for name, each in estimates.items()}
        common = [note for note in next(iter(own.values())) if all(note in each for each in own.values())]
        super().__init__(
            {"model": list(estimates)},
            values,
            formats=formats,
            converged=not warnings and all(each.converged for each in estimates.values()),
            notes=[*notes, *common, *(f"{name}: {x}" for name, each in own.items() for x in each if x not in common)],
            warnings=[*warnings, *(f"{name}: {x}" for name, each in estimates.items() for x in each.warnings)],
        )


def compare(
    results: Mapping[str, Result],
    method: str | None = None,
    *,
    outcome: Outcomes = None,
    refit: bool | None = None,
    folds: int | None = None,
    by: Any = None,
    start: int | None = None,
    horizon: int | None = None,
    seed: int = 0,
    max_seconds: float | None = None,
) -> Comparison:
    """Rank fits by "loo", "kfold", "forecast" or "evidence". Unless the options imply another, it is by "loo".

    The options are those of `loo`, `kfold`, `rolling_forecast` and `evidence`. All the fits get the same folds.
    """
    if not isinstance(results, Mapping) or len({*map(str, results)}) < max(len(results), 1):
        raise InferenceError('`compare` needs results by name, as in `{"small": one, "large": other}`.')
    options = {"outcome": outcome, "refit": refit, "folds": folds, "by": by, "start": start, "horizon": horizon}
    given = [name for name, value in options.items() if value is not None]
    is_default = not (method or given)
    method = method or next((name for name, own in METHODS.items() if {*given} <= {*own}), "loo")
    if not isinstance(method, str) or method not in METHODS:
        raise InferenceError(
            f"`method` must be one of {(*METHODS,)}, not {method!r}.", hint=nearest(str(method), METHODS)
        )
    for option in (option for option in given if option not in METHODS[method]):
        raise InferenceError(f'`{option}` does not go with the method "{method}".')
    if max_seconds is None:
        max_seconds = math.inf if method in ("kfold", "forecast") else MAX_SECONDS
    fits, models = {str(name): result for name, result in results.items()}, {}
    for name, result in fits.items():
        require_result(result, f"The model `{name}`")
        with _naming(name):
            if method == "evidence":
                require_proper(result)
            models[name] = (
                Observations(result, outcome)
                if method == "evidence"
                else cv.checked(result, outcome, seed, max_seconds)
            )
    places, notes, warnings = matched(models), [], []
    if method in ("loo", "kfold") and by is None and _see_different_times(models, method):
        cause = "Some of the models score a value given the earlier ones, and others given the later ones too"
        if is_default:
            method, notes = "forecast", [f"{cause}, so they are compared by rolling forecasts."]
        else:
            warnings = [f'{cause}, which favours them. Use the method "forecast".']
    is_common = np.all([each.count[own] for each, own in zip(models.values(), places, strict=True)], 0)
    is_uneven = any(each.count.sum() > is_common.sum() for each in models.values())
    if method == "evidence":
        if is_uneven:
            hint = "Give the first rows a distribution with `then`, or compare by LOO."
            raise DataError(
                "The models condition on different first rows, so their evidence is of other data.", hint=hint
            )
        return _by_evidence({name: evidence(each, seed=seed, max_seconds=max_seconds) for name, each in fits.items()})
    places, estimates = [own[is_common] for own in places], {}
    for each, own in zip(models.values(), places, strict=True):
        each.count = Units.at(own, each.size).of >= 0
    groups = _groups(list(models.values()), places, by, method) if by is not None or method == "forecast" else None
    for number, (name, each) in enumerate(models.items()):
        with _naming(name):
            if method == "loo":
                units = Units.at(places[number], each.size)
                estimates[name] = cv.leave_one_out(each, units, refit is not False, seed, max_seconds)
            elif method == "kfold":
                units = cv.grouped(each, *groups[number]) if groups else Units.at(places[number], each.size)
                estimates[name] = cv.by_folds(each, units, folds, seed, max_seconds)
            elif groups:
                units = cv.stretches(each, *groups[number], start, 1 if horizon is None else horizon)
                estimates[name] = cv.by_forecasts(each, units, seed, max_seconds)
    note = f"The models condition on different first rows. They are compared on the {is_common.sum():,} that all score."
    return _by_elpd(estimates, method, notes + [note] * is_uneven, warnings)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except QuiversError as error:
        raise type(error)(f"{name}: {error.message}", error.span, error.hint) from None


def _see_different_times(models: Mapping[str, Observations], method: str) -> bool:
    """`prev(y)` and a filtered chain look only back, where a latent state has learnt from both sides."""
    looks_back = set()
    for each in models.values():
        model, needs = each.binding.model, each.binding.morphism.survey.needs
        chains = [site for site in model.of_kind("index") if site.name in site.reads]
        has_states = any(axis.name == cv.time_of(each) for site in model.of_kind("latent") for axis in site.value.axes)
        if any(outcome.site and needs[outcome.name].is_lagged for outcome in each.chosen):
            looks_back.add(True)
        elif chains or has_states:
            looks_back.add(bool(chains) and method == "loo")
    return len(looks_back) > 1


def _groups(
    models: Sequence[Observations], places: Sequence[np.ndarray], by: Any, method: str
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each model, the groups or times as one of them has those. The others need not read the column."""
    knows = [
        cv.time_of(each) is not None if by is None else not isinstance(by, str) or each.knows(by) for each in models
    ]
    source = int(np.argmax(knows))
    codes, labels = cv.times(models[source], by) if method == "forecast" else models[source].groups(by)
    found = []
    for each, own in zip(models, places, strict=True):
        groups = np.full(each.size, -1)
        if isinstance(by, str) and each.knows(by):  # Then its values of other outcomes have groups too.
            numbers = {label: number for number, label in enumerate(labels.tolist())}
            own_codes, own_labels = each.groups(by)
            groups = np.array([*(numbers.get(label, -1) for label in own_labels.tolist()), -1])[own_codes]
        groups[own] = codes[places[source]]
        found.append((codes if each is models[source] else groups, labels))
    return found


def _by_elpd(estimates: Mapping[str, Elpd], method: str, notes: Sequence[str], warnings: Sequence[str]) -> Comparison:
    estimates = dict(sorted(estimates.items(), key=lambda item: -np.nan_to_num(item[1].elpd, nan=-math.inf)))
    own = list(estimates.values())
    with np.errstate(invalid="ignore"):
        differences = [each.by_unit["elpd"] - own[0].by_unit["elpd"] for each in own]
    values = {
        "elpd_diff": [float(each.sum()) for each in differences],
        "se_diff": list(map(standard_error, differences)),
        f"elpd_{method}": [each.elpd for each in own],
        f"se_elpd_{method}": [each.se for each in own],
    }
    if method == "loo":
        values["p_loo"] = [each.p for each in own]
    return Comparison(estimates, values, dict.fromkeys(values, ".1f"), notes, warnings)


def _by_evidence(estimates: Mapping[str, MarginalLikelihood]) -> Comparison:
    estimates = dict(sorted(estimates.items(), key=lambda item: -item[1].log_evidence))
    logs, errors = np.array([(each.log_evidence, each.error) for each in estimates.values()]).T
    values = {
        "log_bayes_factor": logs - logs[0],
        "error": np.append(0.0, np.hypot(errors[1:], errors[0])),
        "log_evidence": logs,
        "evidence_error": errors,
        "probability": softmax(logs),
    }
    note = "Bayes factors are against the best model. Probabilities take the models as equally likely beforehand."
    return Comparison(estimates, values, dict.fromkeys(values, ".2f") | {"probability": ".3f"}, [note])
