"""The values that a model scores, end to end, and how they pair off with another model's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from quivers import ir
from quivers.data.containers import to_column
from quivers.data.dataset import object_of
from quivers.data.derived import with_parts
from quivers.data.incomplete import fitted_among
from quivers.distributions.distribution import UpTo
from quivers.errors import DataError, InferenceError, nearest
from quivers.ir import Array, Axes
from quivers.model.model import Site
from quivers.model.pointwise import pointwise
from quivers.results.draws import Draws
from quivers.results.result import Result
from quivers.results.tidy import label_array

_FEWEST_DRAWS, _FEWEST_IN_CHAIN = 100, 10


@dataclass(frozen=True)
class Outcome:
    """An `observe`, or a `score` that is a likelihood, which has no `site`. Its values lie at `places` among all."""

    name: str
    axes: Axes
    places: slice
    site: Site | None


def require_result(result: object, what: str = "This") -> None:
    if not isinstance(result, Result):
        hint = "Pass what `quivers.fit` or `quivers.load_result` returns."
        raise InferenceError(f"{what} needs a fitted result, and got `{type(result).__name__}`.", hint=hint)
    if result.count < _FEWEST_DRAWS or result.shape[1] < _FEWEST_IN_CHAIN:
        needed = f"{_FEWEST_DRAWS} draws, with {_FEWEST_IN_CHAIN} in each chain"
        raise InferenceError(
            f"{what} needs at least {needed}, and the fit has {result.count:,}.", hint="Fit for longer."
        )


class Observations:
    """One place for each value of each outcome. Those that `count` are scored, and belong to the `outcome` if given."""

    def __init__(self, draws: Draws, outcome: str | Sequence[str] | None = None) -> None:
        self.draws, self.binding = draws, draws.binding
        self.dataset = with_parts(self.binding.dataset, self.binding.morphism.survey.needs.values())
        model, scored = self.binding.model, draws.scored()
        sites = {site.name: site for site in model.of_kind("observed")}
        self.outcomes, self.size = list[Outcome](), 0
        for name, array in self.binding.instance.cached(("pointwise", None), lambda: pointwise(model)).items():
            start, self.size = self.size, self.size + ir.count(array.axes)
            self.outcomes.append(Outcome(name, array.axes, slice(start, self.size), sites.get(name)))
        known = [each.name for each in self.outcomes]
        names = known if outcome is None else [outcome] if isinstance(outcome, str) else list(outcome)
        for name in (name for name in names if name not in known):
            raise DataError(f"The program does not observe `{name}`.", hint=f"It observes {', '.join(known)}.")
        self.chosen = [each for each in self.outcomes if each.name in names]
        self.scored, self.count = np.ones(self.size, bool), np.zeros(self.size, bool)
        for each in (each for each in self.outcomes if each.site):
            self.scored[each.places] = scored[each.name].numpy(force=True).ravel()
        for each in self.chosen:
            self.count[each.places] = self.scored[each.places]
        if not self.count.any():
            raise DataError("The fit has no observed values to predict.")

    def spread(self, values: np.ndarray, objects: Sequence[str], outcome: Outcome) -> np.ndarray | None:
        """A row for each of an outcome's values, of an array on some of its axes. Any other axes make the columns."""
        own = [str(axis) for axis in outcome.axes]
        if not (shared := [name for name in own if name in objects]):
            return values.reshape(1, -1) if not own and objects else None
        values = np.moveaxis(values, [list(objects).index(name) for name in shared], range(len(shared)))
        values = values.reshape(*(axis.size if str(axis) in shared else 1 for axis in outcome.axes), -1)
        return np.broadcast_to(values, (*ir.shape(outcome.axes), values.shape[-1])).reshape(-1, values.shape[-1])

    def column(self, key: str, outcome: Outcome) -> np.ndarray | None:
        """Some data as the user gave them, with labels in place of positions, as `spread` lays them out."""
        values, labels = self.dataset.values[key], self.dataset.labels_of(key)
        if labels:
            table = label_array(labels)
            table = np.append(table, "" if table.dtype == object else math.nan)
            values = table[np.nan_to_num(values, nan=-1).astype(int)]
        return self.spread(values, self.dataset.axes[key], outcome)

    def positions(self, name: str, outcome: Outcome) -> np.ndarray | None:
        """The element of an object that each value belongs to: by its own axes, or through index columns."""
        dataset, size = self.dataset, self.dataset.sizes[name]
        if (own := self.spread(np.arange(size), [name], outcome)) is not None and outcome.axes:
            return own[:, 0]
        keys = (key for key, each in dataset.indexes.items() if each == name and key != outcome.name)
        return next((x for key in keys if (x := self._codes(key, outcome, {name})) is not None), None)

    def _codes(self, key: str, outcome: Outcome, seen: set[str]) -> np.ndarray | None:
        found = self._values(key, outcome, seen)
        return None if found is None else np.nan_to_num(found, nan=-1).astype(int)

    def _values(self, key: str, outcome: Outcome, seen: set[str]) -> np.ndarray | None:
        """One for each of the outcome's, of a column on its rows or on its groups."""
        dataset, axes = self.dataset, self.dataset.axes[key]
        if axes and {*axes} <= {*map(str, outcome.axes)}:
            return self.spread(dataset.values[key], axes, outcome)[:, 0]  # type: ignore[index]
        if len(axes) == 1 and (name := object_of(axes[0])) not in seen:
            for via in (via for via, each in dataset.indexes.items() if each == name):
                if (codes := self._codes(via, outcome, seen | {name})) is not None:
                    return np.where(codes < 0, math.nan, dataset.values[key][codes])
        return None

    def knows(self, by: str) -> bool:
        return by in self.dataset.values or by in self.dataset.sizes or by in self.dataset.identified_by.values()

    def groups(self, by: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each value's group or −1, and the groups' labels in order. `by` is a column, an object or the labels."""
        dataset, found, labels = self.dataset, np.full(self.size, math.nan), np.empty(0)
        if isinstance(by, str) and not self.knows(by):
            hint = nearest(by, [*dataset.values, *dataset.sizes]) or "Pass the column itself, with a label in each row."
            raise DataError(f"The program reads no `{by}`.", hint=hint)
        if not isinstance(by, str):
            labels, given = _coded(self._on_fitted_rows(by))
        for each in self.outcomes:
            own: np.ndarray | None
            if not isinstance(by, str):
                own = self._given(given, each)
            elif by in dataset.values:
                own, labels = self._values(by, each, set()), label_array(dataset.labels_of(by))
            else:
                name = next((name for name, column in dataset.identified_by.items() if column == by), by)
                own, named = self.positions(name, each), dataset.coordinates.get(name)
                labels = label_array(named or range(dataset.sizes[name]))
                if own is not None and name != by:
                    labels, codes = _coded(dataset.identities[name])
                    own = codes[own]
            if own is not None:
                found[each.places] = own
            elif each in self.chosen:
                what = f"`{by}` does not give" if isinstance(by, str) else f"The {len(given):,} labels do not give"
                raise DataError(f"{what} one group for each value of `{each.name}`.")
        has_group = ~np.isnan(found) & self.scored
        if (self.count & ~has_group).any():
            raise DataError(f"{self.describe(int((self.count & ~has_group).argmax()))} has no group.")
        distinct, codes = np.unique(found[has_group], return_inverse=True)
        groups = np.full(self.size, -1)
        groups[has_group] = codes
        if len(labels):
            return groups, labels[distinct.astype(int)]
        if by in dataset.dated:
            return groups, np.datetime_as_string((distinct * 86_400).astype("datetime64[s]"), "auto").astype(object)
        return groups, distinct.astype(int) if (distinct % 1 == 0).all() and abs(distinct).max() < 2**53 else distinct

    def _on_fitted_rows(self, by: Any) -> Any:
        """The user's table may have more rows, which the fit left out as incomplete."""
        if len(axes := self.chosen[0].axes) != 1 or not isinstance(by, Sized) or len(by) <= axes[0].size:
            return by
        kept = fitted_among(column := to_column("by", by), self.dataset, axes[0].name)
        # Without an index of its own, it would be out of step with a table whose index counts from 1.
        return np.asarray(by)[kept] if kept is not None and (column.labels or kept[0]) else by

    def _given(self, codes: np.ndarray, outcome: Outcome) -> np.ndarray | None:
        """They are in the order of the user's table, which alignment may have sorted or filled."""
        for axis in outcome.axes:
            origins = self.dataset.origins.get(axis.name, np.arange(axis.size))
            if origins.max() + 1 == len(codes):
                return self.spread(np.where(origins < 0, math.nan, codes[origins]), [str(axis)], outcome)[:, 0]  # type: ignore[index]
        return None

    def as_given(self, outcome: Outcome) -> np.ndarray:
        """An outcome's own places, in the order of the user's table."""
        places = np.arange(ir.count(outcome.axes)).reshape(ir.shape(outcome.axes))
        for dim, axis in enumerate(outcome.axes):
            if (origins := self.dataset.origins.get(axis.name)) is not None:
                places = places.take(origins.argsort(kind="stable"), dim)
        return places.ravel()

    def names(self, places: np.ndarray) -> np.ndarray:
        """`y[label]` for each."""
        names = np.empty(len(places), object)
        for each in self.outcomes:
            is_own = (places >= each.places.start) & (places < each.places.stop)
            if not each.axes:
                names[is_own] = each.name
                continue
            at = np.unravel_index(places[is_own] - each.places.start, ir.shape(each.axes))
            labels = [
                map(self.draws.axis_labels(a).__getitem__, x.tolist()) for a, x in zip(each.axes, at, strict=True)
            ]
            names[is_own] = [f"{each.name}[{', '.join(map(str, row))}]" for row in zip(*labels, strict=True)]
        return names

    def describe(self, place: int) -> str:
        return f"`{self.names(np.array([place]))[0]}`"

    def evaluated(self, node: ir.Node, outcome: Outcome) -> np.ndarray:
        """An expression of the data, for each value."""
        node = ir.total(node, ir.without(node.axes, outcome.axes))
        return self.binding.evaluator.array(Array(node, outcome.axes))[0].numpy(force=True).ravel()


def _coded(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        given = np.asarray(labels)
        distinct, codes = np.unique(given, return_inverse=True)
    except (TypeError, ValueError):
        raise DataError("The labels of the groups must all be numbers, dates or text, with none missing.") from None
    if given.ndim != 1 or (distinct != distinct).any():
        raise DataError("`by` must name a column, or hold one label for each row, with none missing.")
    return distinct.astype(str).astype(object) if distinct.dtype.kind in "UM" else distinct, codes


class _Rows:
    """What tells the values of one outcome apart, in the user's order. Each column has a row for each value."""

    def __init__(self, observations: Observations, outcome: Outcome) -> None:
        site, dataset, order = outcome.site, observations.dataset, observations.as_given(outcome)
        is_given = observations.scored[outcome.places].copy()
        if site and site.first_rows is not None:
            is_given |= observations.evaluated(site.first_rows, outcome) != 0
        order = order[is_given[order]]
        self.name, self.places = outcome.name, outcome.places.start + order
        columns = {key: observations.column(key, outcome) for key in dataset.values}
        for name, labels in dataset.identities.items():
            if key := dataset.identified_by.get(name):
                columns.setdefault(key, observations.spread(label_array(labels), [name], outcome))
        self.columns = {key: values[order] for key, values in columns.items() if values is not None}
        self.scoring: dict[str, np.ndarray] = {}
        if site:
            values = self.columns.get(site.name, dataset.values[site.name].reshape(1, -1))
            scoring = _scoring(observations, outcome, site)
            self.scoring = {"values": values} | {key: x[order, None] for key, x in scoring.items()}


def _scoring(observations: Observations, outcome: Outcome, site: Site) -> dict[str, np.ndarray]:
    """All else that must agree for two log likelihoods to be of the same event."""
    distribution, value = site.distribution, ir.data(site.name, site.value.axes)
    way, end = ir.const(0.0), ir.const(0.0)
    for each, flags in site.censoring.items():
        if isinstance(each, UpTo):
            way, end = ir.apply("where", flags, ir.const(5.0), way), ir.apply("where", flags, each.end, end)
        else:
            code = 1.0 + each.upper + 2 * (each.inclusive and distribution.family.discrete)
            way = ir.apply("where", flags, ir.const(code), way)
    weights = distribution.weights
    nodes = {"censoring": way, "ends of intervals": end, "weights": ir.const(1.0) if weights is None else weights}
    found = {key: observations.evaluated(ir.const(0.0) if x.free else x, outcome) for key, x in nodes.items()}
    is_mass = (found["censoring"] != 0) | distribution.family.discrete
    if distribution.zero_chance is not None:
        is_mass |= observations.evaluated(value, outcome) == 0
    return found | {"is_mass": is_mass}


def matched(models: Mapping[str, Observations]) -> list[np.ndarray]:
    """For each model, the places of the same values in the same order. It refuses those that predict other things."""
    (first_name, first), *others = models.items()
    own = {each.name: _Rows(first, each) for each in first.chosen}
    found = [np.concatenate([rows.places for rows in own.values()])]
    for name, other in others:
        theirs, pair = {each.name: _Rows(other, each) for each in other.chosen}, f"`{first_name}` and `{name}`"
        if len(own) == len(theirs) == 1:
            theirs = dict(zip(own, theirs.values(), strict=True))
        if own.keys() != theirs.keys():
            message = f"{pair} observe different things: {', '.join(own)} against {', '.join(theirs)}."
            raise DataError(message, hint="Choose what they share with `outcome`.")
        found.append(np.concatenate([theirs[key].places[_pairing(own[key], theirs[key], pair)] for key in own]))
    return found


def _pairing(one: _Rows, other: _Rows, pair: str) -> np.ndarray:
    """For each of the first's rows, the number of the other's."""
    if len(one.places) != len(other.places):
        raise DataError(
            f"{pair} were fitted to different rows: {len(one.places):,} values of `{one.name}` against "
            f"{len(other.places):,}.",
            hint="Fit all the models to the same rows. One may have dropped those where a predictor is missing.",
        )
    keys = []
    for key in (key for key in one.scoring if key in other.scoring):
        keys.append(codes := _joint_codes(one.scoring[key], other.scoring[key]))
        if not _are_shuffles(codes):
            raise _different(key, one.name, pair)
    shared = {key: _joint_codes(one.columns[key], other.columns[key]) for key in one.columns if key in other.columns}
    # One name may hold a predictor on two scales. With no outcome to go by, that cannot be told from other rows.
    shared = {key: codes for key, codes in shared.items() if not keys or _are_shuffles(codes)}
    keys += shared.values()
    if all((first == second).all() for first, second in keys):
        return np.arange(len(one.places))
    codes = _joint_codes(*np.stack(keys, -1))
    if not _are_shuffles(codes):
        message = f"{pair} were fitted to different rows: the same values of `{one.name}` go with other predictors."
        raise DataError(message, hint="Fit all the models to one table.")
    # Rows that tie are alike to a model that reads nothing else.
    if len(np.unique(codes[0])) < len(one.places) and all(rows.columns.keys() - shared for rows in (one, other)):
        message = f"{pair} have their rows in different orders, and too few columns in common to match them."
        raise DataError(message, hint="Fit all the models to the table in one order.")
    return codes[1].argsort(kind="stable")[codes[0].argsort(kind="stable").argsort()]


def _different(key: str, name: str, pair: str) -> DataError:
    if key == "is_mass":
        return DataError(
            f"Of {pair}, one gives `{name}` a probability where the other gives it a density. They cannot be compared.",
            hint="Use discrete families for both, or continuous ones for both.",
        )
    hint = (key == "values") * (
        "If one is a transform of the other, it must be scored on the column's own scale: `observe log(y)` is, and a "
        "derived column is not. In a formula, `log(y)` is such a column beside `trunc()` or intervals; use `lognormal`."
    )
    return DataError(f"{pair} were fitted to different outcomes: `{name}` has other {key}.", hint=hint or None)


def _joint_codes(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of shape (2, rows): a number for each distinct row of either."""
    if one.shape != other.shape:
        return np.repeat([[0], [1]], len(one), 1)
    both = np.concatenate([one, other])
    both = np.array(both.tolist(), str) if both.dtype == object else both
    codes = np.zeros(len(both), int)
    for column in both.T:
        own = np.unique(column, return_inverse=True)[1]
        codes = np.unique(codes * len(both) + own, return_inverse=True)[1]
    return codes.reshape(2, -1)


def _are_shuffles(codes: np.ndarray) -> bool:
    return np.array_equal(*np.sort(codes, 1))
