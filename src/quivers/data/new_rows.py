"""New data for a prediction, laid on the axes of the training data.

Groups keep their training order, and those that were never seen come after them. Rows come after as many training rows
as they can depend on. A second table, such as one of doses, is replaced whole.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quivers.data.dataset import Dataset, Need, Object, Reliance, object_named, object_of
from quivers.data.labels import Label, as_numbers, positions_of, recoded, show_some
from quivers.data.new_labels import Indexer, Labelled, appended, continued, following, positions_among
from quivers.data.sizes import Size, computed_size
from quivers.data.training import Training
from quivers.errors import DataError, nearest

_TELLING_VALUES = 6


@dataclass
class PredictionData:
    """The data that a prediction runs on, and how their elements relate to those of training."""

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
    # The observed names that they hold with every value missing.
    blank: set[str] = field(default_factory=set)
    # The optional names that they leave out.
    left_out: set[str] = field(default_factory=set)
    # All the objects that hold rows, given or not.
    replaceable: Collection[str] = ()
    is_replay: bool = False
    # The keys to which the new data give other values than they had in training.
    changed: set[str] = field(default_factory=set)

    def asked(self, values: np.ndarray, objects: Sequence[str]) -> np.ndarray:
        """The elements that were asked for, of an array whose last dimensions lie on these objects."""
        for dim, name in enumerate(objects, -len(objects)):
            if name in self.shown:
                values = values.take(self.shown[name], dim)
        return values


def prediction_data(training: Training, data: Any, steps: int | None, replay: bool) -> PredictionData:
    """What `data` leave out keeps its training value, except on rows that are not replayed."""
    return _Merger(training, *training.read(data, steps, replay), replay).merged()


class _Merger:
    """Places the elements of each object, and then puts the old and the new values of each name on them."""

    def __init__(self, training: Training, new: Dataset, rows: set[str], tables: set[str], replay: bool) -> None:
        self.training, self.old, self.new, self.replay = training, training.dataset, new, replay
        self.tables = tables
        old = self.old
        self.dataset = replace(old, values={}, sizes=dict(old.sizes), coordinates=dict(old.coordinates), origins={})
        self.dataset.levels, self.dataset.identities = dict(old.levels), dict(old.identities)
        self.dataset.identified_by = {name: column for name, column in old.identified_by.items() if name not in rows}
        self.result = PredictionData(self.dataset, rows, replaceable=set(training.rows), is_replay=replay)
        self.indexers: dict[str, Indexer] = {}
        # By object: the elements that nothing asks for, and that are there only to keep the others in place.
        self.idle: dict[str, np.ndarray] = {}

    def merged(self) -> PredictionData:
        rows = self.result.rows
        for name, size in self.new.sizes.items():
            if name in self.tables:
                self._place_table(name, size)
            elif name not in rows:
                self._place_groups(name, size)
        self._refuse_groups_left_out()
        for name in rows:
            self._place_rows(name, self.new.sizes[name])
        computed = {name: formula for name in self.old.sizes if (formula := self._target(name).formula)}
        for name, formula in computed.items():
            self._place_computed(name, formula)
        for need in self.training.needs:
            self._merge(need)
        self._check_sizes(computed)
        return self.result

    def _check_sizes(self, computed: Mapping[str, Size]) -> None:
        for name, formula in computed.items():
            span, size = self._target(name).span, self.dataset.sizes[name]
            wanted = computed_size(name, formula, self.dataset.sizes, self.dataset.values, span)
            if wanted not in (None, size):
                message = f"With the new data `{name}` would have {formula} = {wanted} elements, but it has {size}."
                hint = "In a prediction only a size such as `A - 1` can grow, and only with `A`."
                raise DataError(message, span, hint)
        for name, sources in self.result.sources.items():
            if (span := self._target(name).fixed_at) and not np.array_equal(sources, range(self.old.sizes[name])):
                raise DataError(f"This counts from the end of `{name}`, so a prediction cannot add to it.", span)

    def _place_computed(self, name: str, formula: Size) -> None:
        """An object of `A - 1` elements gains one at its end for each that `A` does."""
        for source in (each for each in formula.objects if each in self.result.sources):
            before, sources, size = self.old.sizes[source], self.result.sources[source], self.old.sizes[name]
            if not np.array_equal(sources[:before], range(before)):
                message = f"The elements of `{name}` go by their positions in `{source}`, which the new data change."
                raise DataError(message, self._target(name).span)
            if formula.excess_over(source) is not None and name not in self.result.rows and len(sources) > before:
                grown = np.r_[np.arange(size), np.full(len(sources) - before, -1)]
                self._place(name, Indexer(grown, self.indexers[name].places), shows_all=True)
                self.dataset.coordinates.pop(name, None)

    def _target(self, name: str) -> Object:
        return object_named(name, self.training.objects)

    def _place(self, name: str, indexer: Indexer, shows_all: bool) -> None:
        sources, places, dataset = indexer.sources, indexer.places, self.dataset
        self.indexers[name], dataset.sizes[name] = indexer, len(sources)
        if name in self.result.rows or len(sources) != self.old.sizes[name]:
            self.result.sources[name] = sources
        dataset.origins[name] = np.full(len(sources), -1)
        dataset.origins[name][places] = np.arange(len(places))
        self.idle[name] = (dataset.origins[name] < 0) & ((sources < 0) | (not shows_all))
        if not shows_all:
            self.result.shown[name] = places

    def _place_table(self, name: str, size: int) -> None:
        """None of its training rows is kept."""
        self.result.sources[name] = sources = np.full(size, -1)
        self._place(name, Indexer(sources, np.arange(size)), shows_all=True)
        for known in self.dataset.coordinates, self.dataset.identities, self.dataset.identified_by:
            known.pop(name, None)
        if name in self.new.coordinates:
            self.dataset.coordinates[name] = self.new.coordinates[name]

    def _refuse_groups_left_out(self) -> None:
        """The training table has no row for a new group, which says nothing of what that group receives."""
        for need in self.training.needs:
            name = self.old.indexes.get(need.name, "")
            if need.names_recipients and need.name not in self.new.values and name in self.result.unseen:
                unseen = show_some(self.result.unseen[name])
                message = f"`{name}` has the new {unseen}, for which `{need.names[0]}` has no row."
                hint = "Give all the columns of its table too. A group that the new table leaves out receives nothing."
                raise DataError(message, need.span, hint)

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
            self.result.unseen[name] = unseen
        if unseen and target.reliance >= Reliance.ORDER:
            indexer = continued(target, known, labels, fitted, name in self.old.irregular)
        else:
            indexer = appended(before, fitted, known.labels, labels.labels)
        is_part = name in training.columns and len(indexer.places) < len(indexer.sources)
        self._place(name, indexer, shows_all=not is_part)
        if old or (unseen and new):
            self.dataset.coordinates[name] = indexer.labels
        if is_part:
            self.result.shown_labels[name] = tuple(labels.labels)

    def _place_rows(self, name: str, count: int) -> None:
        old, new, target, size = self.old, self.new, self._target(name), self.old.sizes[name]
        known, labels = (Labelled(each.identities.get(name, ()), self._series(name, each)) for each in (old, new))
        is_labelled = bool(known.labels and labels.labels) and (known.series is None) == (labels.series is None)
        fitted = positions_among(known, labels, f"`{name}`") if is_labelled else self._recognised(name, count)
        if name in self.training.joint and not self.replay and target.reliance < Reliance.ORDER:
            fitted = np.full(count, -1)
        if self.replay and (fitted < 0).any():
            what = (
                f"no {show_some([labels.labels[int(fitted.argmin())]])}" if is_labelled else f"{size} rows, not {count}"
            )
            raise DataError(f"A replay runs the training rows, but on `{name}` they have {what}.")
        before = size if self.replay or (self.training.rows[name] and fitted.max() >= 0) else self.training.rows[name]
        if not before:
            indexer = Indexer(fitted, np.arange(count))
        else:
            if len(set(fitted[fitted >= 0])) < (fitted >= 0).sum():
                raise DataError(f"The rows of `{name}` depend on each other, so the new data cannot repeat one.")
            if is_labelled and target.reliance >= Reliance.ORDER:
                indexer = continued(target, known, labels, fitted, name in old.irregular)
            else:
                indexer = appended(size, fitted)
                if target.reliance == Reliance.SPACING and fitted.max() < 0 and not known.labels:
                    self._refuse_other_numbers(name)
            dropped = size - before
            series = None if indexer.series is None else indexer.series[dropped:]
            indexer = Indexer(indexer.sources[dropped:], indexer.places - dropped, indexer.labels[dropped:], series)
        self._place(name, indexer, shows_all=False)
        self._label_rows(name, indexer, before, labels.labels)
        if labels.labels:
            every = np.full(len(indexer.sources), "", object)
            every[indexer.places] = labels.labels
            self.dataset.identities[name], self.dataset.identified_by[name] = tuple(every), new.identified_by[name]

    def _refuse_other_numbers(self, name: str) -> None:
        """An evenly spaced index without a name may hold years, and then it must agree with following on."""
        old, new = (each.coordinates.get(name, ()) for each in (self.old, self.new))
        if old and new and isinstance(new[0], int):
            expected = following(self._target(name), old, len(new))
            if expected and tuple(expected) != new:
                message = (
                    f"The new rows would follow on as {show_some(expected)}, but their index has {show_some(new)}."
                )
                hint = "If it holds their times, give the index a name, in the training data too. If not, reset it."
                raise DataError(message, hint=hint)

    def _label_rows(self, name: str, indexer: Indexer, before: int, identities: Sequence[Label]) -> None:
        old, size, places = self.old.coordinates.get(name), self.old.sizes[name], indexer.places
        sources, labels = indexer.sources[places], self.new.coordinates.get(name)
        is_named = bool(before) or (bool(old) and self.old.identities.get(name) == old)
        if name in self.old.identities and before and not identities:
            labels = None  # An index that only numbers the new rows would pass for their times.
        if is_named and len(set(identities)) == len(places):
            labels = tuple(identities)
        if labels is None and old and before and sources.min() >= 0:
            labels = tuple(old[at] for at in sources)
        is_timed = old and self.old.identities.get(name) == old and name not in self.old.irregular
        if labels is None and old and is_timed and before and sources.max() < 0:
            labels = tuple(following(self._target(name), old, len(places)) or ()) or None
        numbers = places + size - before if before else places
        is_run = (np.diff(numbers) == 1).all()
        self.result.numbers[name] = range(numbers[0], numbers[-1] + 1) if is_run else numbers.tolist()
        if labels:
            self.result.shown_labels[name] = labels
        self.dataset.coordinates.pop(name, None)
        if labels or (old and before):
            kept = (old or range(size))[size - before :]
            every = np.array([*kept, *range(size, size + len(indexer.sources) - before)], object)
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
        numbers = self.new.coordinates.get(name)
        own = None if name in old.identities and name in old.origins else old.coordinates.get(name)
        known = dict(zip(own, range(size), strict=True) if own else enumerate(as_given.tolist())) if numbers else {}
        by_number = positions_of(numbers, known) if numbers else as_given[:count]
        if self.replay and numbers and by_number.min() >= 0:
            return by_number
        for positions in (as_given, np.arange(size)):
            if (self.replay and count == len(positions)) or self._holds(name, positions, only_observed=True):
                return np.concatenate([positions, np.full(count - len(positions), -1)])
        # Some of the rows need more proof, since a few counts may well come again.
        given = self._on_rows(name).values()
        is_telling = numbers or sum(x.size for x in given) >= _TELLING_VALUES or any((x % 1 > 0).any() for x in given)
        if len(by_number) == count and by_number.min() >= 0 and is_telling and self._holds(name, by_number, False):
            return by_number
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
                elif each in self.indexers:
                    sources = self.indexers[each].sources[self.indexers[each].places]
                    if sources.min() < 0:
                        return False
                    old = old.take(sources, dim)
            if not np.array_equal(old, new, equal_nan=True):
                return False
            has_observed |= need.observed and not np.isnan(new).all()
        return has_observed

    def _merge(self, need: Need) -> None:
        key, objects, result = need.name, self.training.objects_of(need), self.result
        values, is_given = self.old.values[key], key in self.new.values
        for dim, name in enumerate(objects):
            if (sources := result.sources.get(name)) is not None:
                values = values.take(sources, dim)
                values[(slice(None),) * dim + (sources < 0,)] = np.nan
        if is_given:
            places = np.ix_(*(self.indexers[name].places for name in objects))
            values, new = values.copy(), self._recoded(key)
            is_there, before = ~np.isnan(new), values[places]
            if need.observed and is_there.any():
                result.given[key] = np.zeros(values.shape, bool)
                result.given[key][places] = is_there
            elif need.observed:
                result.blank.add(key)
            if (is_there & ~np.isnan(before) & ~np.isclose(new, before, rtol=1e-9, atol=0)).any():
                result.changed.add(key)
            values[places] = np.where(is_there, new, before)
            if self.tables & {*objects} and not _are_close(values, self.old.values[key]):
                result.changed.add(key)
        if not need.observed and np.isnan(values).any():
            values = self._completed(need, values, is_given)
        self.dataset.values[key] = values

    def _completed(self, need: Need, values: np.ndarray, is_given: bool) -> np.ndarray:
        """Any valid value will do for an element that nothing reads."""
        key, objects, is_gap = need.name, self.training.objects_of(need), np.isnan(values)
        if key in self.training.optional:
            # A weight that is given as missing must not be scored as 0.
            is_whole = is_given and not (need.holds_weights and np.isnan(self.new.values[key]).any())
            self.result.left_out |= set() if is_whole else {key}
            return np.where(is_gap, self.training.optional[key], values)
        if (labels := self._own_labels(need, values)) is not None:
            return np.where(is_gap, labels, values)
        for dim, name in enumerate(objects):
            indexer = self.indexers.get(name)
            if indexer and indexer.series is not None and key == self._target(name).panel:
                codes = dict(zip(indexer.series[~is_gap].tolist(), values[~is_gap].tolist(), strict=True))
                return np.array([codes[code] for code in indexer.series.tolist()])
            if name in self.idle and (key, name) not in self.training.carried:
                is_gap = is_gap & ~self.idle[name].reshape(-1, *[1] * (values.ndim - dim - 1))
        if is_gap.any():
            raise DataError(f"The new data do not give `{key}` for {self._gap(objects, is_gap)}.", need.span)
        return np.where(np.isnan(values), self.old.values[key].flat[-1], values)

    def _own_labels(self, need: Need, values: np.ndarray) -> np.ndarray | None:
        """A column that holds the labels of its own axis is known at every step."""
        key, objects, old = need.name, self.training.objects_of(need), self.old
        if len(objects) != 1 or objects[0] not in self.indexers or key in old.indexes or key in old.levels:
            return None
        labels, is_known = self.indexers[objects[0]].labels, ~np.isnan(values)
        fitted = old.identities.get(objects[0]) or old.coordinates.get(objects[0])
        before, after = (as_numbers(each) if each else None for each in (fitted, labels))
        if before is None or after is None:
            return None
        return after if _are_close(before, old.values[key]) and _are_close(after[is_known], values[is_known]) else None

    def _gap(self, objects: Sequence[str], is_gap: np.ndarray) -> str:
        for dim, name in enumerate(objects):
            is_empty = np.moveaxis(is_gap, dim, 0).reshape(is_gap.shape[dim], -1).all(1)
            if is_empty.any() and name in self.result.rows:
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
            indexer = appended(len(old), positions_among(Labelled(old), Labelled(new), f"`{key}`"), old, new)
            # Only a panel has room for a new label. Beside a text it would pass for the reference level.
            is_panel = any(each.panel == key for each in self.training.objects.values()) or need.groups
            if (unseen := indexer.labels[len(old) :]) and (need.observed or need.order or not is_panel):
                others = "" if need.drops_levels else " For others, fit a categorical that has them all."
                hint = f"It had {show_some(old)}.{others}"
                raise DataError(f"`{key}` had no {show_some(unseen)} in the training data.", need.span, hint)
            self.dataset.levels[key] = indexer.labels or old
        elif self.old.indexes.get(key) in self.indexers:
            indexer = self.indexers[self.old.indexes[key]]
        else:
            return codes
        if (levels := self.old.factors.get(key)) and (recoded(codes, indexer.places) >= len(levels)).any():
            message = f"`{key}` had no {show_some(indexer.labels[len(levels) :])} in the training data"
            raise DataError(f"{message}, so its design matrix has no column for that.", need.span)
        return recoded(codes, indexer.places)


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether they differ only by rounding."""
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-12, atol=0)
