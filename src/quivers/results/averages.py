"""An outcome's expected value, averaged draw by draw over the training rows with a predictor set in all of them.

It is averaged over the population of any groups too, unless they are named.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from quivers import ir
from quivers.data import Label
from quivers.data.labels import place_of
from quivers.errors import DataError, InferenceError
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
from quivers.results.summary import quantile_levels
from quivers.results.trials import known_trials
from quivers.results.weighted_sums import weighted_sums
from quivers.util import require_count

# A column of numbers with more values than this is taken at its quartiles.
FEW_VALUES = 6
# A derivative's step: as a share of the range, and at most of the value itself where all have one sign.
_OF_RANGE, _OF_VALUE = 1e-5, 1e-4
# In rows × draws × copies of the groups: where compiling pays, and beyond which a sample of the rows is tried.
_WORTH_COMPILING, _MOST_EXACT = 2e5, 5e7
# Noise of a tenth of the posterior's standard deviation widens an interval by 0.5%, and its mean over so many draws is
# within an 80th of that deviation. Both are below the Monte Carlo error of a fit.
_FEWEST_ROWS, _EXACT_DRAWS, _TOLERANCE, ROUNDING = 2000, 64, 0.1, 1e-12
# The copies of the groups that stand for their population are held to those that give so many groups, in so many draws.
_MANY_GROUPS, _FEWEST_COPIES, _MOST_COPIES, _CHECKED_DRAWS = 4096, 16, 128, 16
# The rounding error of a slope.
_LINEAR = 1e-7

# From some averages, an array whose first dimension is of their draws.
Estimator = Callable[["Averages"], np.ndarray]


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
        self.columns_left_out = [without] if isinstance(without, str) else without
        self.without = index_keys(self.binding, without)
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
        # Trial runs on a few draws or rows share the code of the whole.
        self._size = len(self.weights) * self.draws.count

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
        if (trials := known_trials(site)) is not None:
            self.trials = evaluated(trials)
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
            levels = quartiles(by)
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
            nodes = [node for node in site.distribution.inputs if node is not known_trials(site)]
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
        if self._size * whole._copies <= _MOST_EXACT:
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
            if (gaps.std(0) <= tolerance * spread + ROUNDING * abs(exact).max()).all():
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
        prediction = counterfactual(_thinned(self.draws, 4), self.outcome, changes, self.without)
        chunks = prediction.expected_chunks(self.outcome)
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
        prediction = counterfactual(self.draws, self.outcome, self.scope.completed(changes), self.without, self._kept)
        code_key = (self.outcome, frozenset(self.without)) if self._size * self._copies >= _WORTH_COMPILING else None
        shape = len(totals), max(len(self.components), 1)
        names, count = self.scope.latents, self.draws.count
        variants = new_groups(prediction.binding, names, prediction.variables(), count, self._copies)
        return weighted_sums(prediction, self.outcome, shares[kept], self.groups[kept], shape, code_key, variants)


def quartiles(predictor: Predictor) -> np.ndarray:
    """Rounded, so that a short label says what was used. Where most rows tie, they are of the distinct values."""
    for values in predictor.values(), predictor.distinct:
        found = np.unique(np.nanquantile(values, [0.25, 0.5, 0.75], method="nearest"))
        if len(found) == 3:
            break
    return np.round(found, max(2 - int(np.floor(np.log10(np.diff(found).min()))), 0))


def _thinned(draws: Draws, count: int) -> Draws:
    require_count("num_samples", count, 1)
    return draws if count >= draws.count else draws.take(np.arange(count) * draws.count // count)
