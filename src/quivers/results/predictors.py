"""The columns of a fit as predictors that can be set to other values, and read on the rows of an outcome."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.data import Label
from quivers.data.containers import match_keys, to_column
from quivers.data.dataset import Dataset, Need
from quivers.data.dates import unambiguous_dates
from quivers.data.derived import with_parts
from quivers.data.labels import any_label, place_of, show, show_some
from quivers.data.values import spells_number, to_numbers
from quivers.errors import DataError, nearest
from quivers.ir import Node, graph
from quivers.ir.ops import indices_of
from quivers.model.dependence import ancestors, roots_of
from quivers.model.exogenous import labels_key
from quivers.morphism import Binding

# New values for keys of the dataset, as it holds them.
Changes = dict[str, np.ndarray]
# An index column with more labels than this is taken to hold groups.
_MOST_USUAL_LEVELS = 12


@dataclass(frozen=True, eq=False)
class Predictor:
    """A column of the data, or the one at `column` along the last axis of a matrix."""

    binding: Binding
    # The binding's own, or one that holds this column too.
    dataset: Dataset
    name: str
    key: str
    column: int | None = None

    @property
    def axes(self) -> tuple[str, ...]:
        return self.dataset.axes[self.key][: None if self.column is None else -1]

    def values(self, changes: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """Labels are positions here."""
        whole = (changes or {}).get(self.key, self.dataset.values[self.key])
        return whole if self.column is None else whole[..., self.column]

    @property
    def labels(self) -> Sequence[Label]:
        """What the positions stand for. A column of numbers has none."""
        dataset, key = self.dataset, self.key
        return dataset.labels_of(key) or (range(dataset.sizes[dataset.indexes[key]]) if key in dataset.indexes else ())

    @property
    def is_dated(self) -> bool:
        return self.key in self.dataset.dated

    @property
    def distinct(self) -> np.ndarray:
        values = self.values()
        return np.unique(values[np.isfinite(values)])

    @property
    def is_factor(self) -> bool:
        """Two numbers are two levels, as 0 and 1 are."""
        return bool(self.labels) or len(self.distinct) <= 2

    def label(self, value: float) -> Label:
        if self.is_dated:
            return str(np.datetime64(round(value * 86_400), "s")).removesuffix("T00:00:00")
        return self.labels[int(value)] if self.labels else any_label(float(f"{value:.12g}"))

    def value(self, label: Any) -> float:
        """How the dataset would hold one of the user's values."""
        if not self.labels:
            label = float(label) if isinstance(label, str) and spells_number(label) else label
            number = to_numbers(to_column(self.name, [label]), Need(self.name, None))
            if number.shape != (1,):
                raise DataError(f"`{self.name}` can be set to one value at a time, and not to {label!r}.")
            return float(number[0])
        if (place := place_of(str(label), self.labels)) is None:
            hint = nearest(str(label), map(str, self.labels)) or f"Its levels are {show_some(self.labels)}."
            raise DataError(f"`{self.name}` has no level {show(str(label))}.", hint=hint)
        return float(place)

    def set_to(self, values: np.ndarray | float, changes: Changes) -> Changes:
        """The changes, with this one too. A column that indexes several objects is held once for each."""
        dataset, needs = self.dataset, self.binding.morphism.survey.needs
        whole = changes.get(self.key, dataset.values[self.key]).copy()
        whole[(...,) if self.column is None else (..., self.column)] = values
        changes = changes | {self.key: whole}
        for key in (key for key, need in needs.items() if need.source == self.key):
            changes[key] = replace(self, key=key).held(self.as_given(changes))
        return changes

    def is_changed(self, changes: Changes) -> bool:
        return self.key in changes or labels_key(self.key) in changes

    def as_given(self, changes: Changes) -> np.ndarray:
        """With labels in place of positions."""
        values = self.values(changes)
        labels = changes.get(labels_key(self.key), np.array(self.labels, object))
        return labels[values.astype(int)] if self.labels else values

    def held(self, given: np.ndarray) -> np.ndarray:
        """With positions in place of labels."""
        if not self.labels:
            return given
        places = {label: place for place, label in enumerate(self.labels)}
        for label in set(given.flat) - places.keys():
            hint = "Leave its effects out with `without`."
            raise DataError(f"This would give `{self.key}` the label {show(label)}, which was not fitted.", hint=hint)
        return np.array([places[label] for label in given.flat], np.float64).reshape(given.shape)

    def as_number(self) -> Predictor:
        """In `year + (1 | year)` the labels of the groups are a predictor too. They vary, and no row changes group."""
        binding, dataset, key = self.binding, self.dataset, labels_key(self.key)
        nodes = graph.walk(roots_of(binding.model)) if self.key in binding.numeric_labels else []
        if key not in keys_in(nodes) or self.key not in groupings(binding, nodes):
            return self
        values = {key: binding.numeric_labels[self.key]}
        axes: dict[str, tuple[str, ...]] = {key: (dataset.indexes[self.key],)}
        dated = [key] * (isinstance(self.labels[0], str) and unambiguous_dates(self.labels) is not None)
        return Predictor(binding, replace(dataset, values=values, axes=axes, dated=dated), self.name, key)

    def on(self, axes: Sequence[str], values: np.ndarray) -> np.ndarray:
        """Values of its shape, as one for each element of these axes."""
        found = _spread(self.binding, values, self.axes, axes, ())
        if found is None:
            raise DataError(f"`{self.name}` does not have one value for each of `{' * '.join(axes)}`.")
        return found.ravel()


def predictors_in(binding: Binding) -> dict[str, Predictor]:
    """A matrix with labelled columns gives one for each, such as `X[age]`. An `interaction` gives its parts too."""
    needs = binding.morphism.survey.needs
    dataset = with_parts(binding.dataset, needs.values())
    found = {key: Predictor(binding, dataset, key, key) for key in dataset.values if key not in needs}
    rows = {str(axis) for site in binding.model.of_kind("observed") for axis in site.value.axes}
    for key, need in needs.items():
        axes = dataset.axes[key]
        if len(axes) == 2 and axes[0] in rows and axes[1] not in rows and not need.indexes:
            labels = dataset.coordinates.get(axes[1]) or range(dataset.values[key].shape[1])
            found |= {f"{key}[{x}]": Predictor(binding, dataset, f"{key}[{x}]", key, at) for at, x in enumerate(labels)}
        elif not need.source:
            found[key] = Predictor(binding, dataset, key, key)
    return found


def predictor_named(binding: Binding, name: str) -> Predictor:
    known = predictors_in(binding)
    for each in [name] if name in known else match_keys(known, [name]):
        return known[each]
    hint = nearest(str(name), known) or f"It reads {show_some(list(known))}."
    raise DataError(f"The program reads no column `{name}`.", hint=hint)


def nodes_behind(binding: Binding, nodes: Sequence[Node]) -> list[Node]:
    """All that they are computed from, with the priors of their latents."""
    behind = ancestors(binding.model, frozenset().union(*(node.free for node in nodes)))
    priors = [node for site in binding.model.sites if site.name in behind for node in site.distribution.inputs]
    return list(graph.walk([*nodes, *priors]))


def keys_in(nodes: Iterable[Node]) -> set[str]:
    return {node.attr for node in nodes if node.op == "data"}


def groupings(binding: Binding, nodes: Iterable[Node]) -> set[str]:
    """The index columns at which these nodes read group effects."""
    model, found = binding.model, set[str]()
    latents = {site.name: site for site in model.latents}
    nodes = list(nodes)
    # In `tau * z[g]` the scale comes after the look-up.
    products = (pair for node in nodes if node.op == "mul" for pair in (node.args, node.args[::-1]))
    scales = {node: scale.free for node, scale in products if scale.free and not scale.axes}
    for node in (node for node in nodes if node.op == "gather"):
        behind = ancestors(model, node.args[0].free | scales.get(node, frozenset()))
        sites = [latents[name] for name in behind if name in latents]
        for axis, index in indices_of(node).items():
            # Effects that vary about a population have latents both on their groups and off them.
            if len({axis in site.value.axes for site in sites}) == 2:
                found |= keys_in(graph.walk([index]))
    return found & (binding.dataset.indexes.keys() - binding.dataset.factors.keys())


def usual_predictors(binding: Binding, outcome: str, nodes: Sequence[Node], axes: Sequence[str]) -> list[Predictor]:
    """Those that the outcome depends on, less its groups, and columns such as counts of trials or known errors."""
    dataset, reached = binding.dataset, nodes_behind(binding, [node for node in nodes if node.op != "data"])
    indexes = dataset.indexes.keys() - dataset.factors.keys()
    read = keys_in(reached) - {outcome} - groupings(binding, reached)
    read -= {key for key in indexes if dataset.sizes[dataset.indexes[key]] > _MOST_USUAL_LEVELS}
    columns = (each.as_number() for each in predictors_in(binding).values())
    found = (each for each in columns if each.key in read and len(each.distinct) > 1)
    return [each for each in found if _spread(binding, each.values(), each.axes, axes, ()) is not None]


def _spread(
    binding: Binding, values: np.ndarray, own: Sequence[str], axes: Sequence[str], used: tuple[str, ...]
) -> np.ndarray | None:
    """Along the axes that it lacks, or through the columns that index its groups."""
    dataset = binding.dataset
    if set(own) <= set(axes):
        values = values.transpose([own.index(axis) for axis in axes if axis in own])
        shape = [dataset.sizes[axis.rstrip("'")] for axis in axes]
        return np.broadcast_to(values[tuple(slice(None) if axis in own else None for axis in axes)], shape)
    keys = (key for key, group in dataset.indexes.items() if (group,) == tuple(own) and key not in used)
    for key in (key for key in keys if not binding.morphism.survey.needs[key].observed):
        found = _spread(binding, values[dataset.values[key].astype(int)], dataset.axes[key], axes, (*used, key))
        if found is not None:
            return found
    return None
