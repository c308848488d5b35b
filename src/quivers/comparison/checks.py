"""Prior and posterior predictive checks: a statistic of the data beside the same of replicates, whole or by group."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from quivers.comparison.censored import curve_statistics
from quivers.comparison.figures import MOST_CURVES, check_figure, survival_figure
from quivers.comparison.observations import Observations, Outcome, require_result
from quivers.data import read_data
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import DataError, InferenceError, nearest
from quivers.files import render
from quivers.formula import with_program
from quivers.results.draws import Draws
from quivers.results.predict import Predictive, prior_replicate
from quivers.results.prediction import Prediction
from quivers.results.result import Result
from quivers.results.summary import PROB, quantile_levels
from quivers.results.survival import Curves, SurvivalPanel, estimator_for, recorded_ends
from quivers.results.tabular import Table
from quivers.util import require_count

Statistic: TypeAlias = str | Callable[[np.ndarray], float]

# Replicates are simulated about so many values at a time. Weights repeat the rows up to so many.
_VALUES_AT_ONCE, _MOST_REPEATED = 2**22, 2**17


def _sd(x: np.ndarray) -> np.ndarray:
    return x.std(1, ddof=1) if x.shape[1] > 1 else np.full(len(x), math.nan)


def _standardised_moment(x: np.ndarray, power: int) -> np.ndarray:
    return (((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)) ** power).mean(1)


def _autocorrelation(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(1, keepdims=True)
    return (x[:, 1:] * x[:, :-1]).sum(1) / (x * x).sum(1)


# Each takes a row for each set of data.
STATISTICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda x: x.mean(1),
    "sd": _sd,
    "median": partial(np.median, axis=1),
    "min": partial(np.min, axis=1),
    "max": partial(np.max, axis=1),
    "iqr": lambda x: np.ptp(np.quantile(x, [0.25, 0.75], axis=1), axis=0),
    "skewness": partial(_standardised_moment, power=3),
    "kurtosis": partial(_standardised_moment, power=4),
    "zeros": lambda x: (x == 0).mean(1),
    "dispersion": lambda x: _sd(x) ** 2 / x.mean(1),
    "autocorrelation": _autocorrelation,
}


class PredictiveCheck(Table):
    """`p` is the share of replicates whose statistic is above the data's, with ties counted as halves.

    `replicated` has the shape (replicates, statistics, groups), and `observed` lacks the first of those.
    """

    def __init__(
        self,
        values: np.ndarray,
        labels: Mapping[str, Any],
        outcome: str,
        prob: float,
        draws: Draws | None,
        is_prior: bool,
    ) -> None:
        self.observed, self.replicated = values[0], values[1:]
        self.curves: Sequence[SurvivalPanel] = []
        self._axes, self._outcome, self._prob, self._is_prior = dict(labels), outcome, prob, is_prior
        observed, replicated = self.observed.ravel(), self.replicated.reshape(len(values) - 1, -1)
        levels, is_defined = quantile_levels(prob), ~np.isnan(replicated + observed)
        quantiles = np.full((3, len(observed)), math.nan)
        for at in np.flatnonzero(is_defined.any(0)):
            quantiles[:, at] = np.quantile(replicated[is_defined[:, at], at], list(levels.values()), method="nearest")
        is_tied = np.isclose(replicated, observed, rtol=1e-12, atol=0)
        with np.errstate(invalid="ignore"):
            p = np.where(is_tied, 0.5, replicated > observed).sum(0) / is_defined.sum(0)
        rows, source = np.indices(self.observed.shape).reshape(2, -1), "Prior" if is_prior else "Posterior"
        super().__init__(
            {name: np.asarray(each)[at] for (name, each), at in zip(labels.items(), rows, strict=False)},
            {"observed": observed, **dict(zip(levels, quantiles, strict=True)), "p": p},
            formats={"p": ".3f"},
            converged=None if is_prior or not draws else draws.converged,
            notes=[f"{source} predictive check of {outcome}, by {len(replicated):,} replicates."],
            warnings=() if is_prior or not draws else draws.warnings,
        )
        with np.errstate(invalid="ignore"):  # A quantile that a survival curve does not reach is infinite.
            self._spreads = (quantiles[2] - quantiles[0]) / 3

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """For each statistic, a histogram of the replicates or each group's intervals, with the data marked.

        For a censored outcome and no chosen statistic, it is the survival curve of the data over those of replicates.
        """
        if self.curves:
            shown = self.curves, self._axes, self._outcome, self._prob, self._is_prior, self.converged
            return render(lambda: survival_figure(*shown), path)
        arguments = self.observed, self.replicated, self._axes, self._outcome, self._prob, self._is_prior
        return render(lambda: check_figure(*arguments, self.converged), path)


def predictive_check(
    result: Result | ModelLike,
    statistic: Statistic | Sequence[Statistic] | Mapping[str, Statistic] | None = None,
    *,
    by: Any = None,
    prior: bool = False,
    data: Any = None,
    family: str | None = None,
    outcome: str | None = None,
    prob: float = PROB,
    num_samples: int = 1000,
    seed: int = 0,
) -> PredictiveCheck:
    """A `statistic` is one of `STATISTICS`, or a function of an array of values. `by` is a column or its labels.

    With `prior`, the replicates come from the prior. So they do for a model or formula and its `data`, before any fit.
    """
    require_count("num_samples", num_samples, 2)
    require_count("seed", seed, 0)
    quantile_levels(prob)
    if data is None:
        require_result(result, "A predictive check without `data`")
    elif isinstance(result, Draws):
        raise InferenceError("A result is checked on the data that it was fitted to, so it takes no `data`.")
    if isinstance(result, Draws):
        draws: Draws = result
    else:
        model, data = with_program(result, data, family)
        draws, prior = Draws(as_morphism(model).bind(None, read_data(data)), (1, 0), {}, {}, seed), True
    observations = Observations(draws, outcome)
    chosen = _only_outcome(observations)
    codes, labels = (observations.count - 1, None) if by is None else observations.groups(by)
    given = draws.observed(chosen.name).reshape(chosen.places.stop - chosen.places.start, -1)
    members = _members(observations, chosen, codes[chosen.places])
    assert chosen.site
    low, high = recorded_ends(draws.binding, chosen.site, given)
    is_censored = bool(chosen.site.censoring) and any((low[rows] != high[rows]).any() for rows, _ in members.values())
    summaries = (
        _OfCurves(statistic, chosen.name, [(low[rows], high[rows]) for rows, _ in members.values()], seed)
        if is_censored
        else _OfValues(_functions(statistic, observations, chosen, by is not None))
    )

    def parts(values: np.ndarray) -> list[np.ndarray]:
        """Each group's, of values of shape (sets of data, copies, rows, components)."""
        return [values[:, copy % values.shape[1], rows][:, np.isfinite(given[rows])] for rows, copy in members.values()]

    found, count = (
        [summaries.observed(parts(given[None, None]))],
        num_samples if prior else min(num_samples, draws.count),
    )
    copies = min(1 + max(int(copy.max()) for _, copy in members.values()), max(_MOST_REPEATED // given.size, 1))
    step = max(_VALUES_AT_ONCE // max(copies * observations.size, sum(len(rows) for rows, _ in members.values())), 1)
    for start in range(0, count, step):
        numbers = np.arange(start, min(start + step, count)) * draws.count // count
        values = _replicates(draws, numbers, copies, prior, seed + start)[chosen.name]
        found.append(summaries.replicated(parts(values.numpy(force=True).reshape(len(numbers), copies, *given.shape))))
    axes: dict[str, Any] = {"statistic": np.array(list(summaries.functions), object)}
    if labels is not None:
        axes[by if isinstance(by, str) and by != "statistic" else "group"] = labels[list(members)]
    check = PredictiveCheck(np.concatenate(found), axes, chosen.name, prob, draws, prior)
    if isinstance(summaries, _OfCurves):
        check.curves = summaries.curves if statistic is None else []
        check.notes.append(summaries.note)
    return check


class _OfValues:
    """From each group's values, with a row for each set of data: an array of shape (sets, statistics, groups)."""

    def __init__(self, functions: Mapping[str, Callable[[np.ndarray], np.ndarray]]) -> None:
        self.functions = functions

    @np.errstate(all="ignore")
    def replicated(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([[function(part) for part in parts] for function in self.functions.values()]).transpose(2, 0, 1)

    observed = replicated


class _OfCurves:
    """The same from each group's survival curves, some of whose points are kept for the figure."""

    def __init__(self, statistic: Any, outcome: str, ends: Sequence[tuple[np.ndarray, np.ndarray]], seed: int) -> None:
        self._estimators, self._random = [estimator_for(*each) for each in ends], np.random.default_rng(seed)
        whole = estimator_for(*np.concatenate(ends, 1)) if len(ends) > 1 else self._estimators[0]
        self.functions = curve_statistics(statistic, whole, outcome)
        self.note = f"The statistics are of {whole.name} curves, and the replicates are censored as the data are."
        self.curves = [SurvivalPanel(each) for each in self._estimators] if len(ends) <= MOST_CURVES else []

    def observed(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        found = self._statistics([each.observed for each in self._estimators])
        return np.where(np.isinf(found), math.nan, found)

    def replicated(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        curves = [each.replicated(part, self._random) for each, part in zip(self._estimators, parts, strict=True)]
        for panel, own in zip(self.curves, curves, strict=False):
            panel.add(own)
        return self._statistics(curves)

    def _statistics(self, curves: Sequence[Curves]) -> np.ndarray:
        return np.array([[function(each) for each in curves] for function in self.functions.values()]).transpose(
            2, 0, 1
        )


def _replicates(draws: Draws, numbers: np.ndarray, copies: int, is_prior: bool, seed: int) -> Prediction:
    """So many for each of these draws of the latents, or for as many from their prior."""
    if is_prior:
        prediction, binding = prior_replicate(draws.binding, len(numbers), seed), draws.binding
        if copies == 1:
            return prediction
        latents = {site.name: prediction[site.name][0] for site in binding.model.latents}
        params = {array.node.attr: values for array, values in binding.param_values().items()}
        draws, numbers = Draws(binding, prediction.shape, latents, params, seed), np.arange(len(numbers))
    return Predictive(draws.model, draws.take(numbers.repeat(copies)), seed=seed + 2**32)()


def _only_outcome(observations: Observations) -> Outcome:
    chosen = [each for each in observations.chosen if each.site]
    if len(chosen) != 1:
        names = ", ".join(each.name for each in chosen)
        hint = f"Choose one of {names} with `outcome`." if chosen else "A `score` cannot be simulated."
        raise DataError("A predictive check is of one observed outcome.", hint=hint)
    [outcome] = observations.chosen = chosen
    return outcome


def _members(observations: Observations, outcome: Outcome, groups: np.ndarray) -> dict[int, tuple[Any, Any]]:
    """The rows of each group, each as often as its weight says, and the copy of the row that each of those is.

    Whole weights count separate observations, so their copies are drawn separately. Others only weigh one.
    """
    rows = np.flatnonzero(observations.count[outcome.places])
    rows = rows[groups[rows].argsort(kind="stable")]
    parts, members = np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1), {}
    node = outcome.site.distribution.weights if outcome.site else None
    weights = None if node is None or node.free else observations.evaluated(node, outcome)
    are_counts = weights is not None and (weights[rows] % 1 == 0).all()
    are_counts = are_counts and not observations.binding.model.of_kind("missing")
    for own in parts:
        if weights is not None:
            ends, most = weights[own].cumsum(), max(_MOST_REPEATED // len(parts), 4 * len(own))
            count = int(min(ends[-1] if are_counts else 20 * len(own), most))
            own = own[np.searchsorted(ends, (np.arange(count) + 0.5) * ends[-1] / count)]
        members[int(groups[own[0]])] = own, (np.arange(len(own)) - np.searchsorted(own, own)) * are_counts
    return members


def _functions(
    statistic: Any, observations: Observations, outcome: Outcome, is_grouped: bool
) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    assert outcome.site
    family, draws = outcome.site.distribution.family, observations.draws
    if statistic is None and (labels := draws.binding.dataset.labels_of(outcome.name)):
        values = draws.binding.numeric_labels.get(outcome.name, range(len(labels)))
        return {f"share of {label}": partial(_share, value=x) for label, x in zip(labels, values, strict=True)}
    if statistic is None:
        is_plain = is_grouped or family.value_count == 2
        statistic = ["mean"] if is_plain else ["mean", "sd", "zeros" if family.discrete else "min", "max"]
    if not isinstance(statistic, Mapping):
        listed = statistic if isinstance(statistic, list | tuple) else [statistic]
        statistic = {}
        for number, each in enumerate(listed, 1):
            name = each if isinstance(each, str) else getattr(each, "__name__", "<>")
            statistic[name if name.isidentifier() and name not in statistic else f"statistic {number}"] = each
    if not statistic:
        raise InferenceError("A predictive check needs a statistic.")
    return {str(name): _function(each) for name, each in statistic.items()}


def _share(x: np.ndarray, value: float) -> np.ndarray:
    return (x == value).mean(1)


def _function(statistic: Any) -> Callable[[np.ndarray], np.ndarray]:
    def by_row(x: np.ndarray) -> np.ndarray:
        values = np.array([statistic(row.copy()) for row in x])
        if values.shape != (len(x),) or values.dtype.kind not in "biuf":
            raise InferenceError("A statistic must return one number for an array of values.")
        return values.astype(float)

    if callable(statistic):
        return by_row
    if not isinstance(statistic, str) or statistic not in STATISTICS:
        hint = nearest(str(statistic), STATISTICS) or f"Use a function, or one of {', '.join(STATISTICS)}."
        raise InferenceError(f"There is no statistic {statistic!r}.", hint=hint)
    return STATISTICS[statistic]
