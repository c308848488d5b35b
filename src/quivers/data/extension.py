"""New data, laid on the axes of the data that a model was fitted to.

Each object but the rows keeps its training elements, in their order, and groups that were never seen come after them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quivers.data.alignment import align
from quivers.data.axes import object_of
from quivers.data.column import show_some
from quivers.data.factors import in_order
from quivers.data.keys import keys_of, match_keys, names_read
from quivers.data.needs import Dataset, Label, Need, Object
from quivers.errors import DataError, nearest


@dataclass
class Extension:
    dataset: Dataset
    # The objects that have new rows, and by object the groups that are new.
    rows: set[str] = field(default_factory=set)
    unseen: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    # For each of those objects: the training position of each element, or −1.
    sources: dict[str, np.ndarray] = field(default_factory=dict)
    # The labels of new rows that follow on from training rows.
    row_labels: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    # The names that the new data give, and the optional ones that they leave out.
    given: set[str] = field(default_factory=set)
    left_out: set[str] = field(default_factory=set)

    def refuse_earlier_groups(self, name: str) -> None:
        """New groups come last, so along a sequence their labels must too."""
        labels, unseen = list(self.dataset.coordinates.get(name, ())), self.unseen[name]
        known = labels[: -len(unseen)]
        if known and in_order(known) == known and (ordered := in_order(labels))[: len(known)] != known:
            early = next(label for label in ordered if label in unseen)
            raise DataError(
                f"`{name}` is a sequence that ends at {known[-1]!r}, so the new {early!r} cannot follow on from it.",
                hint="Put its rows in the training data, with the observed values missing.",
            )


@dataclass(frozen=True)
class Training:
    """`rows` are the objects that new data may replace, each with how many last training rows must come first."""

    dataset: Dataset
    needs: Sequence[Need]
    objects: Mapping[str, Object]
    rows: Mapping[str, int]

    def extended(self, data: Any, steps: int | None, optional: Collection[str] = ()) -> Extension:
        """What `data` leave out keeps its training value, except on the rows. `optional` names are 0 there."""
        matched = match_keys(names_read(self.needs), keys_of(data))
        given = [need for need in self.needs if any(name in matched for name in need.columns or (need.name,))]
        if keys_of(data) and not given:
            hint = f"The program reads {show_some(names_read(self.needs))}."
            raise DataError(f"The new data have only {show_some(list(keys_of(data)))}.", hint=hint)
        rows = {name for name in self.rows if steps or any(name in self._objects(need) for need in given)}
        wanted = [n for n in self.needs if n in given or (rows & {*self._objects(n)} and n.name not in optional)]
        needs = [replace(need, axes=self.dataset.axes[need.name]) for need in wanted]
        objects = {name: self._object(name, name in rows, steps, given) for name in self.dataset.sizes}
        new = align(needs, objects, data, simulating=True)
        for name in matched:
            if (name in new.dated) != (name in self.dataset.dated):
                dates, numbers = ("new", "training") if name in new.dated else ("training", "new")
                raise DataError(f"`{name}` holds dates in the {dates} data, but numbers in the {numbers} data.")
        if not steps and self._is_repeat(new, rows):
            rows = set()
        return _Merger(self, new, rows, optional).merged()

    def _objects(self, need: Need) -> list[str]:
        return [object_of(axis) for axis in self.dataset.axes[need.name]]

    def _object(self, name: str, is_row: bool, steps: int | None, given: Sequence[Need]) -> Object:
        if is_row:
            return Object(name, steps, must_be_whole="has as many new rows as `steps` says")
        declared = self.objects.get(name) or Object(name, None)
        may_grow = self.may_grow(name) and any(name in self._objects(need) for need in given)
        if name in self.dataset.coordinates or may_grow:
            return Object(name, None)
        return Object(name, self.dataset.sizes[name], declared.span, "had that many in the training data")

    def may_grow(self, name: str) -> bool:
        is_declared = name in self.objects and self.objects[name].size is not None
        return not is_declared and any(need.indexes == name and not need.observed for need in self.needs)

    def _is_repeat(self, new: Dataset, rows: Collection[str]) -> bool:
        """Whether these are the training rows again."""
        old = self.dataset
        on_rows = [need.name for need in self.needs if need.name in new.values and {*rows} & {*self._objects(need)}]
        labelled = (new.coordinates.get(name, labels) == labels for name, labels in old.coordinates.items())
        is_equal = (np.array_equal(new.values[name], old.values[name], equal_nan=True) for name in on_rows)
        return all(is_equal) and all(labelled) and all(old.groups[key] == each for key, each in new.groups.items())


class _Merger:
    def __init__(self, training: Training, new: Dataset, rows: set[str], optional: Collection[str]) -> None:
        self.training, self.old, self.new, self.optional = training, training.dataset, new, optional
        old = self.old
        self.dataset = Dataset({}, old.axes, dict(old.sizes), dict(old.coordinates), dict(old.groups), old.dated)
        self.extension = Extension(self.dataset, rows, given=set(new.values))
        # By object: where each of the new data's elements goes.
        self.places: dict[str, np.ndarray] = {}

    def merged(self) -> Extension:
        for name, size in self.new.sizes.items():
            (self._place_rows if name in self.extension.rows else self._place_groups)(name, size)
        for need in self.training.needs:
            self._merge(need)
        return self.extension

    def _place_rows(self, name: str, size: int) -> None:
        before = self.training.rows[name]
        old, new = self.dataset.coordinates.pop(name, ()), self.new.coordinates.get(name, ())
        self.dataset.sizes[name], self.dataset.offsets[name] = before + size, before
        self.places[name] = before + np.arange(size)
        # Whole numbers are often just a table's index, so only text says that a row is one that was fitted.
        known: dict[Label, int] = {label: at for at, label in enumerate(old) if isinstance(label, str) and not before}
        sources = [known.get(label, -1) for label in new] if known and new else np.full(size, -1)
        self.extension.sources[name] = np.concatenate([self.old.sizes[name] + np.arange(-before, 0), sources])
        if new:
            (self.extension.row_labels if before else self.dataset.coordinates)[name] = new

    def _place_groups(self, name: str, size: int) -> None:
        before = self.old.sizes[name]
        old, new = self.old.coordinates.get(name), self.new.coordinates.get(name)
        if old and not new and name not in self.training.rows:
            raise DataError(
                f"In the training data `{name}` has labels ({show_some(old)}), and in the new data it has none.",
                hint="Labels are never paired with values by order. Give the new data the same labels.",
            )
        if old and new:
            labels, self.places[name] = _joined(old, new, f"`{name}`")
            self.dataset.coordinates[name], unseen = labels, labels[before:]
        else:
            self.places[name], unseen = np.arange(size), tuple(range(before, size))
        if unseen and not self.training.may_grow(name):
            hint = nearest(str(unseen[0]), map(str, old or ())) or "Only groups that a column indexes can be new."
            raise DataError(f"`{name}` had no {show_some(unseen)} in the training data.", hint=hint)
        if unseen:
            self.dataset.sizes[name], self.extension.unseen[name] = before + len(unseen), unseen
            self.extension.sources[name] = np.concatenate([np.arange(before), np.full(len(unseen), -1)])

    def _merge(self, need: Need) -> None:
        key, objects = need.name, [object_of(axis) for axis in self.old.axes[need.name]]
        old, new = self.old.values[key], self.new.values.get(key)
        if new is None and not self.extension.sources.keys() & objects:
            self.dataset.values[key] = old
            return
        is_replaced = any(self.dataset.offsets.get(name) == 0 for name in objects)
        if new is None and is_replaced and need.observed:
            return
        values = np.full([self.dataset.sizes[name] for name in objects], 0.0 if key in self.optional else np.nan)
        if new is None and key in self.optional:
            self.extension.left_out.add(key)
        if not is_replaced:
            kept = old[tuple(slice(-self.dataset.offsets.get(name, 0), None) for name in objects)]
            values[tuple(map(slice, kept.shape))] = kept
        if new is not None:
            values[np.ix_(*(self.places[name] for name in objects))] = self._recoded(need, new)
            if need.observed and any(self.dataset.offsets.get(name) for name in objects):
                _refuse_repeated_start(key, old, new)
        if not need.observed and np.isnan(values).any():
            raise DataError(f"The new data do not give `{key}` for {self._gap(objects, values)}.", need.span)
        self.dataset.values[key] = values

    def _gap(self, objects: Sequence[str], values: np.ndarray) -> str:
        for dimension, name in enumerate(objects):
            is_empty = np.isnan(np.moveaxis(values, dimension, 0)).reshape(values.shape[dimension], -1).all(1)
            labels = self.dataset.coordinates.get(name) or range(len(is_empty))
            if is_empty.any():
                return f"{show_some([labels[at] for at in np.flatnonzero(is_empty)])} of `{name}`"
        return f"every element of `{' * '.join(objects)}`"

    def _recoded(self, need: Need, codes: np.ndarray) -> np.ndarray:
        if need.name in self.new.groups:
            old, new = self.old.groups[need.name], self.new.groups[need.name]
            self.dataset.groups[need.name], places = _joined(old, new, f"`{need.name}`")
        elif need.indexes in self.places:
            places = self.places[need.indexes]
        else:
            return codes
        return np.where(np.isnan(codes), np.nan, places[np.nan_to_num(codes).astype(int)])


def _joined(old: Sequence[Label], new: Sequence[Label], what: str) -> tuple[tuple[Label, ...], np.ndarray]:
    """The training labels and then the unseen ones, and where each of `new` lies among them."""
    positions = {label: at for at, label in enumerate(old)}
    folded = {str(label).strip().casefold(): label for label in old}
    for label in new:
        if label not in positions and (alike := folded.get(str(label).strip().casefold())) is not None:
            message = f"The new data have the label {label!r} on {what}, where the training data have {alike!r}."
            raise DataError(message, hint="Write it the same way, or it would count as a group that was never seen.")
        positions.setdefault(label, len(positions))
    return tuple(positions), np.array([positions[label] for label in new])


def _refuse_repeated_start(key: str, old: np.ndarray, new: np.ndarray) -> None:
    if old.size > 2 and np.array_equal(new[tuple(map(slice, old.shape))], old, equal_nan=True):
        hint = "New rows follow on from the training rows, so pass only those that come after them."
        raise DataError(f"The new values of `{key}` begin with the training data.", hint=hint)
