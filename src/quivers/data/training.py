"""New data for a prediction, read as the training data were."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.data.alignment import align
from quivers.data.containers import Column, Labels, find_key, is_frame, is_instance, keys_of, match_keys, to_column
from quivers.data.dataset import Dataset, Need, Object, names_read, object_named, object_of
from quivers.data.derived import with_derived
from quivers.data.labels import show_some
from quivers.errors import DataError, nearest


@dataclass(frozen=True)
class Training:
    """What a fit knows of its data, by which new data are read."""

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
    # The keys that simulation does not read. Each has this value on new rows that lack it.
    optional: Mapping[str, float]

    def read(self, data: Any, steps: int | None, replay: bool) -> tuple[Dataset, set[str], set[str]]:
        """The new data by themselves, the objects whose rows they give, and the second tables that they replace."""
        data = with_derived(self.needs, data, is_part=True)
        keys, names = list(keys_of(data)), names_read(self.needs)
        has_only_labels = not (steps or match_keys(names, keys)) and (bool(keys) or is_frame(data))
        if not steps and (has_only_labels or not replay):
            data = self._with_blank_outcomes(data, has_only_labels)
        matched = match_keys(names, keys_of(data))
        given = [need for need in self.needs if any(name in matched for name in need.names)]
        rows = {name for name in self.rows if steps or any(name in self.objects_of(need) for need in given)}
        columns = {name: self._table_columns(name) for name in self.dataset.sizes}
        tables = {name for name, wanted in columns.items() if wanted and all(each in matched for each in wanted)}
        objects = {name: self._object(name, name in rows, steps, given) for name in self.dataset.sizes}
        objects |= {name: Object(name, None) for name in tables}
        if replay:
            new = self._changes(data, [self._as_fitted(need) for need in given], objects)
        else:
            on_rows = [n for n in self.needs if rows & {*self.objects_of(n)} and n.name not in self.optional]
            wanted = [self._as_fitted(need) for need in self.needs if need in given or need in on_rows]
            data = self._with_single_values_repeated(data, given, steps)
            new = align(wanted, objects, data, simulating=True, is_part=True)
        if has_only_labels and not (rows and rows <= new.identities.keys() & self.dataset.identities.keys()):
            has = f"only {show_some(keys)}" if keys else "no columns"
            raise DataError(f"The new data have {has}.", hint=f"The program reads {show_some(names)}.")
        for name in matched:
            if (name in new.dated) != (name in self.dataset.dated):
                dates, numbers = ("new", "training") if name in new.dated else ("training", "new")
                raise DataError(f"`{name}` holds dates in the {dates} data, but numbers in the {numbers} data.")
        return new, rows, tables

    def objects_of(self, need: Need) -> list[str]:
        return [object_of(axis) for axis in self.dataset.axes[need.name]]

    def may_grow(self, name: str) -> bool:
        target, old = self.objects.get(name), self.dataset
        is_indexed = any(old.indexes.get(need.name) == name and not need.observed for need in self.needs)
        return not (target and target.size) and (is_indexed or (name in self.columns and name in old.coordinates))

    def _table_columns(self, name: str) -> list[str]:
        """What new data must give to replace a second table. There is none if anything is tied to its elements."""
        target, old = object_named(name, self.objects), self.dataset
        needs = [need for need in self.needs if name in self.objects_of(need)]
        is_fixed = target.size or target.formula or target.designs or target.must_be_whole
        if is_fixed or target.order or target.mentions or name in (*self.rows, *old.indexes.values()):
            return []
        if any(need.observed or self.objects_of(need)[0] != name for need in needs):
            return []
        columns = names_read([need for need in needs if need.name not in self.optional])
        # One labelled vector is no table: its values change label by label.
        return [] if len(columns) == 1 and old.identified_by.get(name) == "" else columns

    def _as_fitted(self, need: Need) -> Need:
        """The training data have settled its axes, and whether it holds labels."""
        old, key = self.dataset, need.name
        plain = replace(need, compared_with=None, categories=None, mentions=(), order=None)
        plain = replace(plain, may_be_factor=False, is_factor=False)
        return replace(plain, axes=old.axes[key], indexes=old.indexes.get(key), groups=key in old.levels)

    def _object(self, name: str, is_row: bool, steps: int | None, given: Sequence[Need]) -> Object:
        declared, old = replace(object_named(name, self.objects), designs=()), self.dataset
        if is_row:
            whole, column = "has as many new rows as `steps` says", old.identified_by.get(name)
            return replace(declared, size=steps, must_be_whole=whole, identified_by=column, labels=(), unread=())
        is_given = any(name in self.objects_of(need) for need in given)
        if declared.labels and not is_given:
            return declared
        if name in old.coordinates or (self.may_grow(name) and is_given):
            return Object(name, None)
        whole = "had that many in the training data"
        if columns := self._table_columns(name):
            whole += f", and is replaced only by a table with all of {show_some(columns)}"
        return Object(name, old.sizes[name], declared.span, whole)

    def _with_blank_outcomes(self, data: Any, has_only_labels: bool) -> Any:
        """A table's labels say which values are wanted: in a long table always, and otherwise if nothing else does."""
        for need in (need for need in self.needs if need.observed and not need.columns):
            keys, objects = keys_of(data), self.objects_of(need)
            labels = list(match_keys(objects, keys).values())
            beside = (each for each in self.needs if {*objects} & {*self.objects_of(each)})
            if len(objects) == 1 and has_only_labels and all(n.observed or n.name in self.optional for n in beside):
                labels = list(keys)
            elif len(objects) < 2 or len(labels) < len(objects):
                continue
            if find_key(need.name, keys):
                continue
            if is_instance(data, "pandas", "DataFrame"):
                data = data.assign(**{need.name: np.nan})
            elif is_frame(data):
                data = data.with_columns(**{need.name: np.nan})
            elif (like := to_column(need.name, data[labels[0]])).values.ndim == 1:
                blank = Column(need.name, np.full(len(like), np.nan), like.labels, table=like.table)
                data = {**data, need.name: blank}
        return data

    def _with_single_values_repeated(self, data: Any, given: Sequence[Need], steps: int | None) -> Any:
        """As in a frame, one value stands for a whole column. If all are single, there is one row."""
        needs = [
            n for n in given if len(self.objects_of(n)) == 1 + bool(n.columns) and self.objects_of(n)[0] in self.rows
        ]
        if not isinstance(data, Mapping) or len({self.objects_of(need)[0] for need in needs}) != 1:
            return data
        columns = {key: to_column(key, data[key]).values for key in match_keys(names_read(needs), data.keys()).values()}
        length = steps or max((len(values) for values in columns.values() if values.ndim), default=1)
        return {**data, **{key: np.broadcast_to(x, length) for key, x in columns.items() if not x.ndim}}

    def _changes(self, data: Any, given: Sequence[Need], objects: Mapping[str, Object]) -> Dataset:
        """For a replay. A stack may have only some of its columns, and has NaN for the others."""
        names = names_read(self.needs)
        matched = match_keys(names, keys_of(data))
        unread = [key for key in keys_of(data) if key not in matched.values()]
        for key in unread if isinstance(data, Mapping) else ():
            if hint := nearest(str(key), (name for name in names if name not in matched)):
                raise DataError(f"The replay changes `{key}`, which the program does not read.", hint=hint)
        needs = [need for need in given if not need.columns]
        for need in given:
            axes = (need.axes or ())[:-1]
            needs += [replace(need, name=name, axes=axes, columns=()) for name in need.columns if name in matched]
        needs = list({need.name: need for need in needs}.values())
        if isinstance(data, Mapping):
            data = dict(data)
            for need in needs:
                key = matched[need.names[0]]
                table = self._table_columns(object_of(need.axes[0])) if need.axes else []
                is_whole_table = len(table) > 1 and all(column in matched for column in table)
                data[key] = self._spread(need, data[key], not (unread or is_whole_table))
        new = align(needs, objects, data, simulating=True, is_part=True)
        for need in (need for need in given if need.columns):
            axis = self.objects_of(need)[-1]
            blank = np.nan * next(new.values[name] for name in need.columns if name in matched)
            order = self.dataset.columns_of(need)
            new.values[need.name] = np.stack([new.values.get(name, blank) for name in order], -1)
            new.sizes[axis], new.coordinates[axis] = len(order), self.dataset.coordinates.get(axis, ())
        new.values = {need.name: new.values[need.name] for need in given}
        return new

    def _spread(self, need: Need, value: Any, is_alone: bool) -> Any:
        """One value stands for a whole column, and so does a file's one row, unless other columns label it."""
        column, objects = to_column(need.name, value), list(map(object_of, need.axes or ()))
        if not objects or not (column.values.ndim == 0 or (column.file and column.values.shape == (1,) and is_alone)):
            return value
        values = np.broadcast_to(column.values, [self.dataset.sizes[name] for name in objects])
        labels = {
            dim: Labels(np.array(self.dataset.coordinates[name], object), "names")
            for dim, name in enumerate(objects)
            if name in self.dataset.coordinates and name not in self.rows
        }
        return Column(need.name, values, labels)
