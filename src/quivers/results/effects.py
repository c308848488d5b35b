"""Marginal means, contrasts and average marginal effects on the outcome's scale, and their tables."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from quivers.data import Label
from quivers.errors import DataError, InferenceError, nearest
from quivers.results.averages import FEW_VALUES, ROUNDING, Averages, quartiles
from quivers.results.predictors import (
    Predictor,
)
from quivers.results.summary import summary_statistics
from quivers.results.tabular import Table, unused
from quivers.results.tidy import label_array

_MOST_LEVELS, _MOST_PAIRS = 1000, 5000
# A standard deviation of so many widths of the 95% interval is due to a few draws. A normal has 0.26.
_HEAVY = 1.0

# By kind of contrast: its sign, and how it compares two means.
_KINDS: dict[str, tuple[str, Callable[[np.ndarray, np.ndarray], np.ndarray]]] = {
    "difference": ("-", np.subtract),
    "ratio": ("/", np.divide),
    "odds_ratio": ("/", lambda a, b: a * (1 - b) / (b * (1 - a))),
}


@dataclass(frozen=True)
class Estimate:
    """`draws` has the shape (draws, groups, components). `scope` says how group effects were treated."""

    key: str
    labels: dict[str, Label]
    draws: np.ndarray
    scope: str


class Effects(Table):
    """A table with the `draws` behind each row, by its key, of shape (chains, draws)."""

    draws: dict[str, torch.Tensor]


def marginal_means(averages: Averages, name: str, levels: Sequence[Any] | None) -> Effects:
    predictor = averages.predictor(name)
    averages, values = averages.varying(predictor), _levels(predictor, levels)
    found = averages.estimate(predictor, lambda each: np.stack([each.at(predictor, value) for value in values], 1))
    means = zip(map(predictor.label, values), found.swapaxes(0, 1), strict=True)
    estimates = (Estimate(str(x), {predictor.name: x}, draws, str(averages.scope)) for x, draws in means)
    return _table(averages, estimates, "Means of the")


def contrasts(averages: Averages, name: str, levels: Sequence[Any] | None, reference: Any, kind: str) -> Effects:
    if kind not in _KINDS:
        raise InferenceError(
            f"There is no kind of contrast {kind!r}.", hint=nearest(str(kind), _KINDS) or ", ".join(_KINDS)
        )
    if kind == "odds_ratio" and not averages.quantity.startswith(("probability of ", "proportion of ")):
        raise InferenceError(f"An odds ratio compares probabilities, and the mean of `{averages.outcome}` is none.")
    predictor = averages.predictor(name)
    averages, values = averages.varying(predictor), _levels(predictor, levels)
    base = None if reference is None else predictor.value(reference)
    if base is None and len(values) * (len(values) - 1) > 2 * _MOST_PAIRS:
        raise DataError(f"`{name}` has too many pairs of levels.", hint="Name a `reference`, or some `levels`.")
    pairs = list(itertools.combinations(values, 2)) if base is None else [(base, x) for x in values if x != base]
    if not pairs:
        raise DataError(f"A contrast needs two levels of `{name}`.")
    compared = _compared(averages, predictor, pairs, kind)
    estimates = (Estimate(text, {predictor.name: text}, x, str(averages.scope)) for text, x in compared)
    return _table(averages, estimates, f"{kind.replace('_', ' ').capitalize()}s of the")


def marginal_effects(averages: Averages, names: Sequence[str] | str | None) -> Effects:
    estimates, notes = [], []
    if names is None:
        predictors = averages.usual_predictors()
    else:
        predictors = [averages.predictor(name) for name in ([names] if isinstance(names, str) else names)]
    for predictor in predictors:
        try:
            estimates += _effects_of(averages.varying(predictor), predictor)
        except DataError as error:
            if names is not None:
                raise
            notes.append(f"`{predictor.name}` is left out. {error.message}")
    if not estimates:
        raise DataError(f"`{averages.outcome}` has no predictors to vary.", hint="\n".join(notes) or "Name a column.")
    return _table(averages, estimates, "Effects on the", notes)


def _effects_of(averages: Averages, predictor: Predictor) -> list[Estimate]:
    name, scope = predictor.name, str(averages.scope)
    if len(predictor.distinct) < 2:
        raise DataError(f"`{name}` has only one value.", hint="Compare two with `contrasts`, by its `levels`.")
    if not predictor.is_factor and averages.has_slope(predictor):
        slopes = averages.estimate(predictor, lambda each: each.slope(predictor))
        return [Estimate(name, {"predictor": name, "contrast": "slope"}, slopes, scope)]
    first, *others = _levels(predictor, None)
    return [
        Estimate(f"{name}: {text}", {"predictor": name, "contrast": text}, draws, scope)
        for text, draws in _compared(averages, predictor, [(first, other) for other in others], "difference")
    ]


def _compared(
    averages: Averages, predictor: Predictor, pairs: Sequence[tuple[float, float]], kind: str
) -> Iterable[tuple[str, np.ndarray]]:
    """The second of each pair against the first."""
    sign, compare = _KINDS[kind]

    def compute(each: Averages) -> np.ndarray:
        means = {value: each.at(predictor, value) for value in dict.fromkeys(itertools.chain(*pairs))}
        if kind != "difference" and len({sign for x in means.values() for sign in np.unique(np.sign(x))} - {0}) > 1:
            message = f"The mean of `{averages.outcome}` may have either sign, so a ratio says nothing."
            raise InferenceError(message, hint="Take differences.")
        return np.stack([compare(means[second], means[first]) for first, second in pairs], 1)

    texts = (f"{predictor.label(second)} {sign} {predictor.label(first)}" for first, second in pairs)
    return zip(texts, averages.estimate(predictor, compute).swapaxes(0, 1), strict=True)


def _levels(predictor: Predictor, levels: Sequence[Any] | None) -> list[float]:
    if levels is not None:
        if isinstance(levels, str) or not isinstance(levels, Iterable) or not len(levels):
            raise DataError(f"`levels` must list some values of `{predictor.name}`.")
        return list(dict.fromkeys(map(predictor.value, levels)))
    values = predictor.distinct
    if predictor.labels and len(values) > _MOST_LEVELS:
        raise DataError(f"`{predictor.name}` has {len(values):,} levels.", hint="Name some `levels`.")
    return (values if predictor.labels or len(values) <= FEW_VALUES else quartiles(predictor)).tolist()


def _table(averages: Averages, estimates: Iterable[Estimate], title: str, notes: Sequence[str] = ()) -> Effects:
    """A row for each estimate, group and component. Of two categories, the second says all."""
    keys, labels, columns, first = [], [], [], int(averages.is_binary)
    scopes: dict[str, list[str]] = {}
    for estimate in estimates:
        scopes.setdefault(estimate.scope, []).append(estimate.key)
        groups = [{averages.by.name: label} for label in averages.group_labels] if averages.by else [{}]
        components = [{averages.outcome: label} for label in averages.components[first:]] or [{}]
        for group, component in itertools.product(groups, components):
            others = group | component
            keys.append(", ".join([estimate.key, *(f"{name} = {label}" for name, label in others.items())]))
            labels.append(estimate.labels | {unused(k, list(estimate.labels)): x for k, x in others.items()})
        columns.append(estimate.draws[..., first:].reshape(*averages.draws.shape, -1))
    draws = np.concatenate(columns, 2)
    title += f" {averages.quantity}, averaged over the {np.count_nonzero(averages.weights):,} fitted rows"
    usual, *unusual = sorted(scopes, key=lambda scope: scope != str(averages.scope))
    notes = [*(f"But {'; '.join(scopes[scope])}: {scope}." for scope in unusual), *notes]
    title += f", {usual}" * bool(usual)
    title += f", without the effects of {', '.join(averages.columns_left_out)}." if averages.without else "."
    statistics = summary_statistics(draws, np.zeros(len(keys)), prob=averages.prob)
    # With a log link and few groups, the posterior of the population's mean has no mean itaverages.
    widths = np.ptp(np.quantile(draws, [0.025, 0.975], (0, 1)), axis=0)
    is_heavy = statistics["sd"] > _HEAVY * widths + ROUNDING * abs(draws).max((0, 1))
    spreads = np.where(is_heavy, widths / 4, statistics["sd"])
    if is_heavy.any():
        statistics |= {name: np.where(is_heavy, np.nan, statistics[name]) for name in ("mean", "sd")}
        advice = ' For a typical group use `without`, and for these groups `groups="fitted"`.'
        notes.append(
            "Where the tails are too heavy for a mean, read the median." + advice * bool(averages.scope.averaged)
        )
    table = Effects(
        {name: label_array([row[name] for row in labels]) for name in labels[0]},
        statistics,
        keys=keys,
        spread=spreads,
        converged=averages.result.converged,
        notes=[title, *notes],
        warnings=averages.result.warnings,
    )
    table.draws = dict(zip(keys, torch.from_numpy(draws).unbind(2), strict=True))
    return table
