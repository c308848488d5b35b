"""New data, laid on the axes of the data that a model was fitted to.

Groups keep their training order, and those that were never seen come after them. Rows come after as many training rows
as they can depend on.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quivers.data.alignment import align
from quivers.data.axes import object_of
from quivers.data.column import show_some
from quivers.data.containers import is_frame, is_instance, to_column
from quivers.data.keys import keys_of, match_keys, names_read
from quivers.data.needs import Dataset, Label, Need, Object, Reliance
from quivers.data.placement import Labelled, Placement, appended, continued, following, positions_among
from quivers.data.sequences import reliance_of
from quivers.errors import DataError, nearest


@dataclass
class Extension:
    dataset: Dataset
    # The objects whose rows the new data give, and by object the groups that are new.
    rows: set[str] = field(default_factory=set)
    unseen: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    # For each object that changes: the training position of each element, or −1.
    sources: dict[str, np.ndarray] = field(default_factory=dict)
    # Where only some elements were asked for: their positions, and their labels or else their numbers.
    shown: dict[str, np.ndarray] = field(default_factory=dict)
    shown_labels: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    numbers: dict[str, Sequence[int]] = field(default_factory=dict)
    # By observed name: which of its values the new data give.
    given: dict[str, np.ndarray] = field(default_factory=dict)
    # The optional names that they leave out.
    left_out: set[str] = field(default_factory=set)
    # All the objects that hold rows, given or not.
    replaceable: Collection[str] = ()
    is_replay: bool = False


@dataclass(frozen=True)
class Training:
    dataset: Dataset
    needs: Sequence[Need]
    objects: Mapping[str, Object]
    # The objects that new data may replace, each with how many last training rows must come first.
    rows: Mapping[str, int]
    # The other objects along which observations lie side by side.
    columns: Collection[str]
    # The rows that together are one observed value, as in a Gaussian process. None can be replicated alone.
    joint: Collection[str]
    # The keys and objects such that one element's value can reach another element.
    carried: Collection[tuple[str, str]]
    # The keys that simulation does not read. They are 0 on new rows that lack them.
    optional: Collection[str]

    def given_in(self, data: Any) -> list[Need]:
        matched = match_keys(names_read(self.needs), keys_of(data))
        return [need for need in self.needs if any(name in matched for name in need.columns or (need.name,))]

    def extended(self, data: Any, steps: int | None, replay: bool) -> Extension:
        """What `data` leave out keeps its training value, except on rows that are not replayed."""
        given = self.given_in(data)
        rows = {name for name in self.rows if steps or any(name in self.objects_of(need) for need in given)}
        if not (given or steps) and (keys_of(data) or is_frame(data)):
            # Labels alone may say which rows are meant.
            rows = {name for name in self.rows if self._identity_in(data, name) is not None}
            if not rows:
                hint = f"The program reads {show_some(names_read(self.needs))}."
                raise DataError(f"The new data have only {show_some(list(keys_of(data)))}.", hint=hint)
        if replay:
            data, wanted = self._spread(data, given), given
        else:
            on_rows = [n for n in self.needs if rows & {*self.objects_of(n)} and n.name not in self.optional]
            wanted = [need for need in self.needs if need in given or need in on_rows]
        objects = {name: self._object(name, name in rows, steps, given) for name in self.dataset.sizes}
        for name in (name for name in rows if not steps and not any(name in self.objects_of(n) for n in given)):
            key = self._identity_in(data, name)
            data = data if key else {name: data.index.to_series()}
            objects[name] = replace(objects[name], unread=(Need(key or name, None, (name,)),))
        new = align(list(map(self._as_fitted, wanted)), objects, data, simulating=True, is_part=True)
        for name in names_read(given):
            if (name in new.dated) != (name in self.dataset.dated):
                dates, numbers = ("new", "training") if name in new.dated else ("training", "new")
                raise DataError(f"`{name}` holds dates in the {dates} data, but numbers in the {numbers} data.")
        return _Merger(self, new, rows, replay).merged()

    def objects_of(self, need: Need) -> list[str]:
        return [object_of(axis) for axis in self.dataset.axes[need.name]]

    def may_grow(self, name: str) -> bool:
        target, old = self.objects.get(name), self.dataset
        is_indexed = any(old.indexes.get(need.name) == name and not need.observed for need in self.needs)
        return not (target and target.size) and (is_indexed or (name in self.columns and name in old.coordinates))

    def _identity_in(self, data: Any, name: str) -> str | None:
        """The key of the column that identified the training rows, or "" for a frame's index."""
        column = self.dataset.identified_by.get(name)
        if column is None:
            return None
        wanted, has_index = column or name, is_instance(data, "pandas", "DataFrame")
        return match_keys([wanted], keys_of(data)).get(wanted, "" if has_index and not column else None)

    def _as_fitted(self, need: Need) -> Need:
        """The training data have settled its axes, and whether it holds labels."""
        old, key = self.dataset, need.name
        plain = replace(need, compared_with=None, categories=None, mentions=(), order=None)
        return replace(plain, axes=old.axes[key], indexes=old.indexes.get(key), groups=key in old.levels)

    def _spread(self, data: Any, given: Sequence[Need]) -> Any:
        """In a replay, one value stands for every row."""
        if not isinstance(data, Mapping):
            return data
        matched, spread = match_keys(names_read(given), keys_of(data)), dict(data)
        for need in given:
            sizes = [self.dataset.sizes[name] for name in self.objects_of(need)]
            for name in (name for name in need.columns or (need.name,) if name in matched):
                column = to_column(name, data[matched[name]])
                if not column.values.ndim and self.rows.keys() & self.objects_of(need):
                    spread[matched[name]] = np.broadcast_to(column.values, sizes[:-1] if need.columns else sizes)
        return spread

    def _object(self, name: str, is_row: bool, steps: int | None, given: Sequence[Need]) -> Object:
        declared, old = self.objects.get(name) or Object(name, None), self.dataset
        if is_row:
            whole, column = "has as many new rows as `steps` says", old.identified_by.get(name)
            series = Object(name, steps, order=declared.order, has_lags=declared.has_lags, panel=declared.panel)
            return replace(series, must_be_whole=whole, identified_by=column)
        is_given = any(name in self.objects_of(need) for need in given)
        if declared.labels and not is_given:
            return declared
        if name in old.coordinates or (self.may_grow(name) and is_given):
            return Object(name, None)
        return Object(name, old.sizes[name], declared.span, "had that many in the training data")


class _Merger:
    def __init__(self, training: Training, new: Dataset, rows: set[str], replay: bool) -> None:
        self.training, self.old, self.new, self.replay = training, training.dataset, new, replay
        old = self.old
        self.dataset = replace(old, values={}, sizes=dict(old.sizes), coordinates=dict(old.coordinates), origins={})
        self.dataset.levels, self.dataset.identities = dict(old.levels), dict(old.identities)
        self.dataset.identified_by = {name: column for name, column in old.identified_by.items() if name not in rows}
        self.extension = Extension(self.dataset, rows, replaceable=set(training.rows), is_replay=replay)
        self.placements: dict[str, Placement] = {}
        # By object: the elements that nothing asks for, and that are there only to keep the others in place.
        self.idle: dict[str, np.ndarray] = {}

    def merged(self) -> Extension:
        rows = self.extension.rows
        for name, size in self.new.sizes.items():
            if name not in rows:
                self._place_groups(name, size)
        for name in rows:
            self._place_rows(name, self.new.sizes[name])
        for need in self.training.needs:
            self._merge(need)
        return self.extension

    def _target(self, name: str) -> Object:
        return self.training.objects.get(name) or Object(name, None)

    def _place(self, name: str, placement: Placement, shows_all: bool) -> None:
        sources, places, dataset = placement.sources, placement.places, self.dataset
        self.placements[name], dataset.sizes[name] = placement, len(sources)
        if name in self.extension.rows or len(sources) != self.old.sizes[name]:
            self.extension.sources[name] = sources
        dataset.origins[name] = np.full(len(sources), -1)
        dataset.origins[name][places] = np.arange(len(places))
        self.idle[name] = (dataset.origins[name] < 0) & ((sources < 0) | (not shows_all))
        if not shows_all:
            self.extension.shown[name] = places

    def _place_groups(self, name: str, size: int) -> None:
        training, target, before = self.training, self._target(name), self.old.sizes[name]
        old, new = self.old.coordinates.get(name), self.new.coordinates.get(name)
        is_read = any(name in training.objects_of(need) for need in training.needs if need.name in self.new.values)
        if old and not new and is_read and name not in training.rows and not (target.labels and size == before):
            raise DataError(
                f"In the training data `{name}` has labels ({show_some(old)}), and in the new data it has none.",
                hint="Labels are never paired with values by order. Give the new data the same labels.",
            )
        known, labels = Labelled(old or range(before)), Labelled(new or range(size))
        # Labels beside training data that had none are positions, if they can be.
        is_by_label = new and (old or all(isinstance(label, int) for label in new))
        fitted = positions_among(known, labels, f"`{name}`") if is_by_label else np.arange(size)
        fitted[fitted >= before] = -1
        if unseen := tuple(labels.labels[at] for at in np.flatnonzero(fitted < 0).tolist()):
            if not training.may_grow(name):
                hint = nearest(str(unseen[0]), map(str, old or ())) or "Only groups that a column indexes can be new."
                raise DataError(f"`{name}` had no {show_some(unseen)} in the training data.", hint=hint)
            self.extension.unseen[name] = unseen
        if unseen and reliance_of(target) >= Reliance.ORDER:
            placement = continued(target, known, labels, fitted, name in self.old.irregular)
        else:
            placement = appended(before, fitted, known.labels, labels.labels)
        is_part = name in training.columns and len(placement.places) < len(placement.sources)
        self._place(name, placement, shows_all=not is_part)
        if old or (unseen and new):
            self.dataset.coordinates[name] = placement.labels
        if is_part:
            self.extension.shown_labels[name] = tuple(labels.labels)

    def _place_rows(self, name: str, count: int) -> None:
        old, new, target, size = self.old, self.new, self._target(name), self.old.sizes[name]
        known, labels = (Labelled(each.identities.get(name, ()), self._series(name, each)) for each in (old, new))
        is_labelled = bool(known.labels and labels.labels) and (known.series is None) == (labels.series is None)
        fitted = positions_among(known, labels, f"`{name}`") if is_labelled else self._recognised(name, count)
        if name in self.training.joint and not self.replay and reliance_of(target) < Reliance.ORDER:
            fitted = np.full(count, -1)
        if self.replay and (fitted < 0).any():
            what = (
                f"no {show_some([labels.labels[int(fitted.argmin())]])}" if is_labelled else f"{size} rows, not {count}"
            )
            raise DataError(f"A replay runs the training rows, but on `{name}` they have {what}.")
        before = size if self.replay or (self.training.rows[name] and fitted.max() >= 0) else self.training.rows[name]
        if not before:
            placement = Placement(fitted, np.arange(count))
        else:
            if len(set(fitted[fitted >= 0])) < (fitted >= 0).sum():
                raise DataError(f"The rows of `{name}` depend on each other, so the new data cannot repeat one.")
            if is_labelled and reliance_of(target) >= Reliance.ORDER:
                placement = continued(target, known, labels, fitted, name in old.irregular)
            else:
                placement = appended(size, fitted)
            dropped = size - before
            series = None if placement.series is None else placement.series[dropped:]
            placement = Placement(placement.sources[dropped:], placement.places - dropped, series=series)
        self._place(name, placement, shows_all=False)
        self._label_rows(name, placement, before, labels.labels)
        if labels.labels:
            every = np.full(len(placement.sources), "", object)
            every[placement.places] = labels.labels
            self.dataset.identities[name], self.dataset.identified_by[name] = tuple(every), new.identified_by[name]

    def _label_rows(self, name: str, placement: Placement, before: int, identities: Sequence[Label]) -> None:
        old, size, places = self.old.coordinates.get(name), self.old.sizes[name], placement.places
        sources, labels = placement.sources[places], self.new.coordinates.get(name)
        if labels is None and old and self.old.identities.get(name) == old and len(set(identities)) == len(places):
            labels = tuple(identities)
        if labels is None and old and before and sources.min() >= 0:
            labels = tuple(old[at] for at in sources)
        is_timed = old and self.old.identities.get(name) == old and name not in self.old.irregular
        if labels is None and old and is_timed and before and sources.max() < 0:
            labels = tuple(following(self._target(name), old, len(places)) or ()) or None
        numbers = places + size - before if before else places
        is_run = (np.diff(numbers) == 1).all()
        self.extension.numbers[name] = range(numbers[0], numbers[-1] + 1) if is_run else numbers.tolist()
        if labels:
            self.extension.shown_labels[name] = labels
        self.dataset.coordinates.pop(name, None)
        if labels or (old and before):
            kept = (old or range(size))[size - before :]
            every = np.array([*kept, *range(size, size + len(placement.sources) - before)], object)
            every[places] = labels or numbers
            self.dataset.coordinates[name] = tuple(every.tolist())

    def _series(self, name: str, dataset: Dataset) -> np.ndarray | None:
        key = self._target(name).panel
        if key is None or key not in dataset.values or dataset.values[key].ndim != 1:
            return None
        codes = dataset.values[key] if dataset is self.old else self._recoded(key)
        if key in self.old.levels or key in self.old.indexes:
            return codes
        every = np.concatenate([self.old.values[key], self.new.values.get(key, np.empty(0))])
        return np.searchsorted(np.unique(every), codes).astype(np.float64)

    def _recognised(self, name: str, count: int) -> np.ndarray:
        """For rows without labels: the training position of each that holds the very observations that were fitted."""
        old, size = self.old, self.old.sizes[name]
        origins = old.origins.get(name, np.arange(size))
        as_given = np.flatnonzero(origins >= 0)[origins[origins >= 0].argsort()]
        for positions in (as_given, np.arange(size)):
            if (self.replay and count == len(positions)) or self._holds(name, positions, only_observed=True):
                return np.concatenate([positions, np.full(count - len(positions), -1)])
        if not any(need.observed and need.name in self.new.values for need in self.training.needs):
            return np.full(count, -1)
        # Some of the rows need more proof, since a few counts may well come again.
        numbers = self.new.coordinates.get(name)
        known = {label: at for at, label in enumerate(old.coordinates.get(name) or range(size))}
        positions = np.array([known.get(label, -1) for label in numbers or range(count)])
        is_telling = numbers or any((values % 1 > 0).any() for values in self._on_rows(name).values())
        if positions.min() >= 0 and is_telling and self._holds(name, positions, only_observed=False):
            return positions
        return np.full(count, -1)

    def _on_rows(self, name: str) -> dict[str, np.ndarray]:
        return {key: values for key, values in self.new.values.items() if name in map(object_of, self.old.axes[key])}

    def _holds(self, name: str, positions: np.ndarray, only_observed: bool) -> bool:
        """Whether the first new rows have the values of these training rows, some of them observed."""
        has_observed = False
        for need in self.training.needs if len(positions) <= self.new.sizes[name] else ():
            if need.name not in self._on_rows(name) or (only_observed and not need.observed):
                continue
            old, new = self.old.values[need.name], self._recoded(need.name)
            for dim, each in enumerate(self.training.objects_of(need)):
                if each == name:
                    old, new = old.take(positions, dim), new.take(range(len(positions)), dim)
                elif each in self.placements:
                    sources = self.placements[each].sources[self.placements[each].places]
                    if sources.min() < 0:
                        return False
                    old = old.take(sources, dim)
            if not np.array_equal(old, new, equal_nan=True):
                return False
            has_observed |= need.observed and not np.isnan(new).all()
        return has_observed

    def _merge(self, need: Need) -> None:
        key, objects, extension = need.name, self.training.objects_of(need), self.extension
        values, is_given = self.old.values[key], key in self.new.values
        for dim, name in enumerate(objects):
            if (sources := extension.sources.get(name)) is not None:
                values = values.take(sources, dim)
                values[(slice(None),) * dim + (sources < 0,)] = np.nan
        if is_given:
            places = np.ix_(*(self.placements[name].places for name in objects))
            values, new = values.copy(), self._recoded(key)
            if need.observed:
                extension.given[key] = np.zeros(values.shape, bool)
                extension.given[key][places] = ~np.isnan(new)
                new = np.where(np.isnan(new), values[places], new)
            values[places] = new
        if not need.observed and np.isnan(values).any():
            values = self._completed(need, values, is_given)
        self.dataset.values[key] = values

    def _completed(self, need: Need, values: np.ndarray, is_given: bool) -> np.ndarray:
        """Any valid value will do for an element that nothing reads."""
        key, objects, is_gap = need.name, self.training.objects_of(need), np.isnan(values)
        if key in self.training.optional:
            self.extension.left_out |= set() if is_given else {key}
            return np.where(is_gap, 0.0, values)
        for dim, name in enumerate(objects):
            placement = self.placements.get(name)
            if placement and placement.series is not None and key == self._target(name).panel:
                codes = dict(zip(placement.series[~is_gap].tolist(), values[~is_gap].tolist(), strict=True))
                return np.array([codes[code] for code in placement.series.tolist()])
            if name in self.idle and (key, name) not in self.training.carried:
                is_gap = is_gap & ~self.idle[name].reshape(-1, *[1] * (values.ndim - dim - 1))
        if is_gap.any():
            raise DataError(f"The new data do not give `{key}` for {self._gap(objects, is_gap)}.", need.span)
        return np.where(np.isnan(values), self.old.values[key].flat[-1], values)

    def _gap(self, objects: Sequence[str], is_gap: np.ndarray) -> str:
        for dim, name in enumerate(objects):
            is_empty = np.moveaxis(is_gap, dim, 0).reshape(is_gap.shape[dim], -1).all(1)
            if is_empty.any() and name in self.extension.rows:
                return f"the {is_empty.sum():,} steps of `{name}` before them, which they depend on"
            if is_empty.any():
                labels = self.dataset.coordinates.get(name) or range(is_gap.shape[dim])
                return f"{show_some([labels[at] for at in np.flatnonzero(is_empty)])} of `{name}`"
        return f"every element of `{' * '.join(objects)}`"

    def _recoded(self, key: str) -> np.ndarray:
        """A column of labels, as positions among the training labels and those that follow them."""
        codes, need = self.new.values[key], next(need for need in self.training.needs if need.name == key)
        if key in self.new.levels:
            old, new = self.old.levels[key], self.new.levels[key]
            placement = appended(len(old), positions_among(Labelled(old), Labelled(new), f"`{key}`"), old, new)
            if (unseen := placement.labels[len(old) :]) and (need.observed or need.order):
                raise DataError(f"`{key}` had no {show_some(unseen)} in the training data.", need.span)
            self.dataset.levels[key] = placement.labels or old
        elif self.old.indexes.get(key) in self.placements:
            placement = self.placements[self.old.indexes[key]]
        else:
            return codes
        return np.append(placement.places, np.nan)[np.nan_to_num(codes, nan=-1).astype(int)]
