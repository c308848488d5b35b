"""Marginal means, contrasts and average marginal effects, on the outcome's scale.

Each sets a predictor in all the training rows, and averages the outcome's expected value over them, draw by draw.
It averages over the population of any groups too, unless it names them.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from quivers import ir
from quivers.data import Label
from quivers.data.labels import place_of
from quivers.distributions.discrete import BetaBinomial, Binomial
from quivers.errors import DataError, InferenceError, nearest
from quivers.ir import Array, Node, graph
from quivers.results.draws import Draws
from quivers.results.expectations import main_outcome, mean_inputs
from quivers.results.groups import Groups, new_groups
from quivers.results.population import index_keys
from quivers.results.predict import counterfactual, lone_rows
from quivers.results.predictors import (
    Changes,
    Predictor,
    keys_in,
    nodes_behind,
    predictor_named,
    usual_predictors,
)
from quivers.results.summary import quantile_levels, summary_statistics
from quivers.results.tabular import Table, unused
from quivers.results.tidy import label_array
from quivers.results.weighted_sums import weighted_sums
from quivers.util import require_count

# A column of numbers with more values than this is taken at its quartiles.
FEW_VALUES = 6
_MOST_LEVELS, _MOST_PAIRS = 1000, 5000
# A derivative's step: as a share of the range, and at most of the value itself where all have one sign.
_OF_RANGE, _OF_VALUE = 1e-5, 1e-4
# In rows times draws: where native code repays its compiling, and beyond which a sample of the rows is tried.
_WORTH_COMPILING, _MOST_EXACT = 2e5, 5e7
# Noise of a tenth of the posterior's standard deviation widens an interval by 0.5%, and its mean over so many draws is
# within an 80th of that deviation. Both are below the Monte Carlo error of a fit.
_FEWEST_ROWS, _EXACT_DRAWS, _TOLERANCE, _ROUNDING = 2000, 64, 0.1, 1e-12
# The copies of the groups that stand for their population are held to those that give so many groups, in so many draws.
_MANY_GROUPS, _FEWEST_COPIES, _MOST_COPIES, _CHECKED_DRAWS = 4096, 16, 128, 16
# A standard deviation of so many widths of the 95% interval is due to a few draws. A normal has 0.26.
_HEAVY = 1.0
# The rounding error of a slope.
_LINEAR = 1e-7

# From some averages, an array whose first dimension is of their draws.
Estimator = Callable[["Averages"], np.ndarray]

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


class Averages:
    """Averages of an outcome's expected value over the training rows, or over those at each level of `by`.

    The options are those that all effects take.
    """

    def __init__(
        self,
        result: Draws,
        by: str | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        without: Sequence[str] | str = (),
        groups: str = "population",
        outcome: str | None = None,
        prob: float = 0.95,
        num_samples: int | None = None,
    ) -> None:
        if not result.count:
            raise InferenceError("There are no draws to average: sampling stopped during warm-up.")
        quantile_levels(prob)
        if groups not in ("population", "fitted"):
            raise InferenceError(f'`groups` must be "population" or "fitted", not {groups!r}.')
        self.result, self.binding, self.prob, model = result, result.binding, prob, result.binding.model
        self.draws = result if num_samples is None else _thinned(result, num_samples)
        self.outcome = main_outcome(model) if outcome is None else outcome
        if result.period(self.outcome):
            raise InferenceError(f"`{self.outcome}` is an angle, which has no average on a line.")
        self.site = next((site for site in model.of_kind("observed") if site.name == self.outcome), None)
        self.without, self._without = index_keys(self.binding, without), without
        self._weigh_rows(result.axes(self.outcome))
        self._at: Changes = {}
        self.held: dict[Predictor, float] = {}
        for name, label in (at or {}).items():
            # A fitted year is that group, and any other is only a number.
            column = self._column(name)
            predictor = column.as_number() if place_of(str(label), column.labels) is None else column
            self.held[predictor] = predictor.value(label)
            self._at = predictor.set_to(self.held[predictor], self._at)
        self.by = None if by is None else predictor_named(self.binding, by)
        self._group_rows()
        self._kept: np.ndarray | None = None
        self._keeps_groups, self._copies = groups == "fitted", 1
        self.scope = self._scope([])
        self._is_compiled = len(self.weights) * self.draws.count >= _WORTH_COMPILING

    def _weigh_rows(self, axes: tuple[str, ...]) -> None:
        """Each row counts as it does in the fit. Successes are proportions of their trials, each of which counts."""
        site, array = self.site, self.binding.model.named[self.outcome]
        rows = (site and site.distribution.batch_axes) or array.axes
        self.axes, self.weights = axes[: len(rows)], np.ones(ir.count(rows))
        self.trials: np.ndarray | None = None
        self.components: Sequence[Label] = ()
        if site is None:
            return

        def evaluated(node: Node) -> np.ndarray:
            return self.binding.evaluator.array(Array(node, rows)).numpy(force=True).ravel()

        distribution, given = site.distribution, self.binding.dataset.values[site.name]
        self.weights = ~np.isnan(given).reshape(len(self.weights), -1).all(1) * self.weights
        if distribution.weights is not None and not distribution.weights.free:
            self.weights = np.where(self.weights, evaluated(distribution.weights), 0.0)
        family = distribution.family
        if isinstance(family, Binomial | BetaBinomial) and not family.total_count.free:
            self.trials = evaluated(family.total_count)
            self.weights = self.weights * self.trials
        if family.categories:
            count = family.event[0].size + family.extra_categories
            self.components = self.binding.dataset.labels_of(site.name) or range(count)
        elif len(rows) < len(axes):
            labels = self.result.labels(self.outcome)[len(rows) :]
            self.components = [", ".join(map(str, each)) for each in itertools.product(*labels)]

    def _group_rows(self) -> None:
        """Levels part the rows. A column of many numbers is instead set to each quartile, in all of them."""
        by, self.groups = self.by, np.zeros(len(self.weights), int)
        self.group_labels: list[Label] = []
        self._settings, self.parts_rows = [self._at], False
        if by is None:
            return
        if by.labels or len(by.distinct) <= FEW_VALUES:
            values = by.on(self.axes, by.values())
            self.weights = self.weights * np.isfinite(values)
            levels = np.unique(values[self.weights > 0])
            self.groups, self.parts_rows = np.searchsorted(levels, values).clip(max=len(levels) - 1), True
        else:
            levels = _quartiles(by)
            self._settings = [by.set_to(level, self._at) for level in levels]
        self.group_labels = [by.label(level) for level in levels]

    @property
    def is_binary(self) -> bool:
        """Whether the components are two categories."""
        return len(self.components) == 2 and bool(self.site and self.site.distribution.family.categories)

    @property
    def quantity(self) -> str:
        """What is averaged, in words."""
        family = self.site and self.site.distribution.family
        if family and (family.categories or family.value_count == 2):
            return f"probability of {self.outcome}"
        return (
            f"{'proportion of' if self.trials is not None else 'expected'} {self.outcome}" if family else self.outcome
        )

    def predictor(self, name: str) -> Predictor:
        return self._column(name).as_number()

    def _column(self, name: str) -> Predictor:
        predictor = predictor_named(self.binding, name)
        if predictor.key == self.outcome:
            raise DataError(f"`{name}` is the outcome, and no predictor of it.")
        return predictor

    @property
    def _inputs_of_mean(self) -> list[Node]:
        model = self.binding.model
        return mean_inputs(model, self.site) if self.site else [model.named[self.outcome].node]

    def _scope(self, varied: Sequence[Predictor]) -> Groups:
        named = {each.key for each in (*self.held, *varied, self.by) if each}
        return Groups(self.binding, self._inputs_of_mean, named, self.without, self._keeps_groups)

    def varying(self, predictor: Predictor) -> Averages:
        """The levels of a factor may name groups. A number that varies names none."""
        return self._with(scope=self._scope([predictor])) if predictor.is_factor else self

    def usual_predictors(self) -> list[Predictor]:
        """Those that move the mean, which known errors and the predictors of a scale seldom do."""
        binding, site = self.binding, self.site
        nodes = [binding.model.named[self.outcome].node]
        if site:
            trials = None if self.trials is None else site.distribution.arguments["total_count"]
            nodes = [node for node in site.distribution.inputs if node is not trials]
        keys = keys_in(nodes_behind(binding, self._inputs_of_mean)) - self.without
        return [each for each in usual_predictors(binding, self.outcome, nodes, self.axes) if each.key in keys]

    def at(self, predictor: Predictor, value: float) -> np.ndarray:
        """Of shape (draws, groups, components)."""
        return np.concatenate([self._mean(predictor.set_to(value, each), self.weights) for each in self._settings], 1)

    def slope(self, predictor: Predictor, widening: float = 1.0) -> np.ndarray:
        """By central differences, which stay within the range of the data."""
        (least, *_, greatest), parts = predictor.distinct, []
        for setting in self._settings:
            x = predictor.values(setting)
            step = np.minimum(_OF_RANGE * (greatest - least), _OF_VALUE * abs(x) if least * greatest > 0 else np.inf)
            low = np.maximum(x - widening * step, np.minimum(x, least))
            high = np.minimum(x + widening * step, np.maximum(x, greatest))
            widths = predictor.on(self.axes, high - low)
            weights = self.weights * np.isfinite(widths)
            above, below = (self._mean(predictor.set_to(each, setting), weights, widths) for each in (high, low))
            parts.append(above - below)
        return np.concatenate(parts, 1)

    def has_slope(self, predictor: Predictor) -> bool:
        """Not if the outcome only jumps with it, as with `age > 50`. Two sizes of step then disagree, or give 0."""
        few = self._with(draws=_thinned(self.draws, 4))
        near, far = few.slope(predictor), few.slope(predictor, 2.0)
        return bool(near.any() and abs(near - far).max() < 0.01 * abs(near).max())

    def estimate(self, predictor: Predictor, compute: Estimator) -> np.ndarray:
        """What `compute` gives. For large data it is from a sample of the rows, where that is as good."""
        whole = self.over_population(compute, _TOLERANCE)
        if len(self.weights) * self.draws.count * whole._copies <= _MOST_EXACT:
            return compute(whole)
        sample, shift = whole.sampled(predictor, compute, _FEWEST_ROWS, _TOLERANCE)
        return compute(sample) + shift

    def over_population(self, compute: Estimator, tolerance: float) -> Averages:
        """With as few copies of the groups as stand for their population. Where the mean is linear, its centre does.

        In a few draws, their mean gap from many copies is within half the `tolerance` of the estimate's spread.
        """
        if not self.scope.latents:
            return self
        few = self._with(draws=_thinned(self.draws, _CHECKED_DRAWS))
        centre, found = (compute(few._with(_copies=copies)) for copies in (1, 4))
        if abs(centre - found).max() <= _LINEAR * abs(found).max():
            return self
        most = int(np.clip(2 ** round(np.log2(_MANY_GROUPS / self.scope.fewest)), _FEWEST_COPIES, _MOST_COPIES))
        exact, copies = compute(few._with(_copies=most)), 2
        allowed = tolerance / 2 * abs(exact - np.median(exact, 0)).mean(0) + _LINEAR * abs(exact).max()
        while copies < most and (abs(compute(few._with(_copies=copies)) - exact).mean(0) > allowed).any():
            copies *= 2
        return self._with(_copies=copies)

    def sampled(self, predictor: Predictor, compute: Estimator, count: int, tolerance: float) -> tuple[Averages, Any]:
        """The averages over `count` rows or more that stand for all, and what to add to the estimates from those.

        A few draws are computed both ways. Their mean gap is that shift, and the sample grows until the gap's standard
        deviation is within `tolerance` of the estimate's.
        """
        if (
            len(self.weights) < 2 * count
            or self.draws.count < 2 * _EXACT_DRAWS
            or self.axes != (lone_rows(self.binding),)
        ):
            return self, 0.0
        few, middle = self._with(draws=_thinned(self.draws, _EXACT_DRAWS)), len(predictor.distinct) // 2
        exact, order = compute(few), self._ranked_rows(predictor.set_to(predictor.distinct[middle], self._settings[0]))
        while 2 * count <= len(self.weights):
            weights = self._weights_of_sample(order, count)
            rows = {"weights": weights, "_kept": np.flatnonzero(weights)}
            gaps = exact - compute(few._with(**rows))
            # Under heavy tails, one draw would make the deviation large enough to excuse anything.
            spread = np.minimum(exact.std(0), np.ptp(np.quantile(exact, [0.2, 0.8], axis=0), axis=0))
            if (gaps.std(0) <= tolerance * spread + _ROUNDING * abs(exact).max()).all():
                return self._with(**rows), gaps.mean(0)
            count *= 3
        return self, 0.0

    def _with(self, **fields: Any) -> Averages:
        other = copy.copy(self)
        vars(other).update(fields)
        return other

    def _ranked_rows(self, changes: Changes) -> np.ndarray:
        """By their typical expected values."""
        changes = self.scope.completed(changes)
        chunks = counterfactual(_thinned(self.draws, 4), changes, self.without).expected_chunks(self.outcome)
        typical = sum(chunk.reshape(len(chunk), len(self.weights), -1)[..., 0].sum(0) for chunk in chunks)
        return np.argsort(torch.as_tensor(typical).numpy(force=True) / np.maximum(self._divisors, 1))

    def _weights_of_sample(self, order: np.ndarray, count: int) -> np.ndarray:
        """In each group, evenly spaced along this order."""
        weights, count = self.weights.copy(), max(count // (self.groups.max() + 1), count // 10)
        order = order[self.groups[order].argsort(kind="stable")]
        for rows in np.split(order, np.flatnonzero(np.diff(self.groups[order])) + 1):
            if len(rows) > count:
                totals = weights[rows].cumsum()
                chosen = np.searchsorted(totals, (np.arange(count) + 0.5) * totals[-1] / count)
                weights[rows] = np.bincount(chosen, minlength=len(rows))
        return weights

    @property
    def _inputs_of_process(self) -> set[str]:
        """Where all the rows are one vector: the keys that its covariance reads."""
        if self.site is None or self.site.distribution.batch_axes:
            return set()
        nodes = graph.walk([node for name, node in self.site.distribution.arguments.items() if name != "loc"])
        return {node.attr for node in nodes if node.op == "data"}

    @property
    def _divisors(self) -> np.ndarray | float:
        return 1.0 if self.trials is None else self.trials

    def _mean(self, changes: Changes, weights: np.ndarray, divisors: np.ndarray | float = 1.0) -> np.ndarray:
        for key in sorted(changes.keys() & self._inputs_of_process):
            message = (
                f"`{key}` is an input of a Gaussian process, which holds only beside the training rows as they are."
            )
            raise DataError(message, hint="Predict new rows with `expected=True` instead.")
        totals, kept = np.bincount(self.groups, weights), slice(None) if self._kept is None else self._kept
        with np.errstate(all="ignore"):
            shares = np.where(weights > 0, weights / (totals[self.groups] * divisors * self._divisors), 0.0)
        prediction = counterfactual(self.draws, self.scope.completed(changes), self.without, self._kept)
        code_key = (self.outcome, frozenset(self.without)) if self._is_compiled else None
        shape = len(totals), max(len(self.components), 1)
        names, count = self.scope.latents, self.draws.count
        variants = new_groups(prediction.binding, names, prediction.variables(), count, self._copies)
        return weighted_sums(prediction, self.outcome, shares[kept], self.groups[kept], shape, code_key, variants)

    def table(self, estimates: Iterable[Estimate], title: str, notes: Sequence[str] = ()) -> Effects:
        """A row for each estimate, group and component. Of two categories, the second says all."""
        keys, labels, columns, first = [], [], [], int(self.is_binary)
        scopes: dict[str, list[str]] = {}
        for estimate in estimates:
            scopes.setdefault(estimate.scope, []).append(estimate.key)
            groups = [{self.by.name: label} for label in self.group_labels] if self.by else [{}]
            components = [{self.outcome: label} for label in self.components[first:]] or [{}]
            for group, component in itertools.product(groups, components):
                others = group | component
                keys.append(", ".join([estimate.key, *(f"{name} = {label}" for name, label in others.items())]))
                labels.append(estimate.labels | {unused(k, list(estimate.labels)): x for k, x in others.items()})
            columns.append(estimate.draws[..., first:].reshape(*self.draws.shape, -1))
        draws = np.concatenate(columns, 2)
        left_out = [self._without] if isinstance(self._without, str) else self._without
        title += f" {self.quantity}, averaged over the {np.count_nonzero(self.weights):,} fitted rows"
        usual, *unusual = sorted(scopes, key=lambda scope: scope != str(self.scope))
        notes = [*(f"But {'; '.join(scopes[scope])}: {scope}." for scope in unusual), *notes]
        title += f", {usual}" * bool(usual)
        title += f", without the effects of {', '.join(left_out)}." if self.without else "."
        statistics = summary_statistics(draws, np.zeros(len(keys)), prob=self.prob)
        # With a log link and few groups, the posterior of the population's mean has no mean itself.
        widths = np.ptp(np.quantile(draws, [0.025, 0.975], (0, 1)), axis=0)
        is_heavy = statistics["sd"] > _HEAVY * widths + _ROUNDING * abs(draws).max((0, 1))
        spreads = np.where(is_heavy, widths / 4, statistics["sd"])
        if is_heavy.any():
            statistics |= {name: np.where(is_heavy, np.nan, statistics[name]) for name in ("mean", "sd")}
            advice = ' For a typical group use `without`, and for these groups `groups="fitted"`.'
            notes.append(
                "Where the tails are too heavy for a mean, read the median." + advice * bool(self.scope.averaged)
            )
        table = Effects(
            {name: label_array([row[name] for row in labels]) for name in labels[0]},
            statistics,
            keys=keys,
            spread=spreads,
            converged=self.result.converged,
            notes=[title, *notes],
            warnings=self.result.warnings,
        )
        table.draws = dict(zip(keys, torch.from_numpy(draws).unbind(2), strict=True))
        return table


def marginal_means(averages: Averages, name: str, levels: Sequence[Any] | None) -> Effects:
    predictor = averages.predictor(name)
    averages, values = averages.varying(predictor), _levels(predictor, levels)
    found = averages.estimate(predictor, lambda each: np.stack([each.at(predictor, value) for value in values], 1))
    means = zip(map(predictor.label, values), found.swapaxes(0, 1), strict=True)
    estimates = (Estimate(str(x), {predictor.name: x}, draws, str(averages.scope)) for x, draws in means)
    return averages.table(estimates, "Means of the")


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
    return averages.table(estimates, f"{kind.replace('_', ' ').capitalize()}s of the")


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
    return averages.table(estimates, "Effects on the", notes)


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
    return (values if predictor.labels or len(values) <= FEW_VALUES else _quartiles(predictor)).tolist()


def _quartiles(predictor: Predictor) -> np.ndarray:
    """Rounded, so that a short label says what was used. Where most rows tie, they are of the distinct values."""
    for values in predictor.values(), predictor.distinct:
        found = np.unique(np.nanquantile(values, [0.25, 0.5, 0.75], method="nearest"))
        if len(found) == 3:
            break
    return np.round(found, max(2 - int(np.floor(np.log10(np.diff(found).min()))), 0))


def _thinned(draws: Draws, count: int) -> Draws:
    require_count("num_samples", count, 1)
    return draws if count >= draws.count else draws.take(np.arange(count) * draws.count // count)
