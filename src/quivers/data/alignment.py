"""The user's data, checked against what a program needs and laid on its axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quivers.data.axes import choose_axes, object_of
from quivers.data.column import Column, Labels
from quivers.data.containers import is_frame, to_column, with_named_index
from quivers.data.dates import MOMENT, spell
from quivers.data.factors import Factor, as_label, spell_dates
from quivers.data.joins import join
from quivers.data.keys import keys_of, match_keys, missing_key, names_read
from quivers.data.links import Use, link
from quivers.data.needs import Dataset, Need, Object
from quivers.data.sizes import Extent, measure, unequal_lengths
from quivers.data.tables import Table
from quivers.data.values import holds_dates, look_up, sorted_union, to_groups, to_numbers, to_positions
from quivers.errors import DataError, raise_all


def align(needs: Sequence[Need], objects: Mapping[str, Object], data: Any, *, simulating: bool = False) -> Dataset:
    """Copy what `needs` read from `data`: None, a mapping, or a pandas or Polars DataFrame.

    With `simulating`, observed names may be absent or hold only their first rows. Every fault found is reported in
    one `DataError`.
    """
    alignment = _Alignment(needs, objects, with_named_index(data), simulating)
    for need in needs:
        alignment.read(need)
    alignment.link_tables()
    alignment.size_objects()
    alignment.convert_values()
    alignment.size_starts()
    raise_all(alignment.errors)
    return alignment.assemble()


def locate(need: Need, data: Any, dataset: Dataset, position: Sequence[int]) -> str:
    """Where the user finds an element of `dataset.values[need.name]`, such as "`y` on line 5 of counts.csv"."""
    name, axes = need.name, dataset.axes[need.name]
    position = [at - dataset.offsets.get(object_of(axis), 0) for at, axis in zip(position, axes, strict=False)]
    if need.columns:
        listed = dataset.coordinates.get(object_of(axes[-1]), ())
        name = str((listed if set(listed) == set(need.columns) else need.columns)[position[-1]])
        axes, position = axes[:-1], position[:-1]
    key = match_keys([name], keys_of(data)).get(name)
    column = Column(name, np.empty(0)) if key is None else to_column(name, data[key])
    column = dataset.places.get(name, column)
    labels = {
        dim: Labels(np.array(dataset.coordinates[object_of(axis)], dtype=object), "names")
        for dim, axis in enumerate(axes)
        if dim in column.labels and object_of(axis) in dataset.coordinates
    }
    return f"`{name}`{replace(column, labels=labels).place(position) if len(position) else ''}"


@dataclass(eq=False)
class _Part:
    """One key of the data, read for one need."""

    need: Need
    column: Column
    extents: list[Extent]
    numbers: np.ndarray = field(init=False)


class _Alignment:
    """The stages of `align`. Each notes its errors and goes on, so that all are reported together."""

    def __init__(self, needs: Sequence[Need], objects: Mapping[str, Object], data: Any, simulating: bool) -> None:
        self.objects, self.data, self.simulating = objects, data, simulating
        self.names, self.keys = names_read(needs), keys_of(data)
        self.matched = match_keys(self.names, self.keys)
        self.indexed_by = {need.indexes: need.name for need in reversed(needs) if need.indexes}
        self.dataset = Dataset(sizes={name: each.size for name, each in objects.items() if each.size is not None})
        self.errors: list[DataError] = []
        self.frame = Table("the frame", data) if is_frame(data) else None
        self.uses: list[Use] = []
        self.parts: list[_Part] = []
        # By need: the dimension along which it stacks columns.
        self.stacks: dict[str, Extent] = {}
        # By object.
        self.extents: dict[str, list[Extent]] = {}
        self.labels: dict[str, Sequence[Any]] = {}
        self.unsettled: set[str] = set()

    def note(self, error: DataError, need: Need) -> None:
        self.errors.append(DataError(error.message, error.span or need.span, error.hint))

    def read(self, need: Need) -> None:
        names = need.columns or (need.name,)
        values = {name: self.data[self.matched[name]] for name in names if name in self.matched}
        self.dataset.axes[need.name] = need.expected if need.axes is None else need.axes
        if need.columns and need.axes:
            listing = Column(need.name, np.arange(len(names)), {0: Labels(np.array(names, dtype=object), "program")})
            self.stacks[need.name] = Extent(need, listing, 0, need.axes[-1])
            self.add_extent(self.stacks[need.name])
        if self.simulating and need.observed and all(value is None for value in values.values()):
            return
        for name in names:
            try:
                if name not in values:
                    raise missing_key(name, need, self.names, self.keys)
                if is_frame(values[name]) and is_frame(self.data):
                    raise DataError(f"The data have more than one column named `{name}`.", hint="Rename or drop one.")
                column = to_column(name, values[name])
                column.table = column.table or self.frame
                self.uses.append(Use(need, column))
            except DataError as error:
                self.note(error, need)

    def link_tables(self) -> None:
        try:
            link(self.uses, self.objects)
        except DataError as error:
            # What follows would only find the same fault again, as lengths that differ.
            raise_all([*self.errors, error])
        for use in self.uses:
            column = use.column
            if use.is_rearranged:
                lines = None if use.is_labelled else column.lines
                place = Column(column.name, np.empty(0), column.labels, (), column.file, lines, column.unit)
                self.dataset.places[column.name] = place
            try:
                self.add_part(use.need, column)
            except DataError as error:
                self.note(error, use.need)

    def add_part(self, need: Need, column: Column) -> None:
        shape = column.values.shape
        axes = choose_axes(need, column.name, shape)
        if len(axes) < len(shape):
            column.values = column.values.reshape(shape[: len(axes)])
            column.labels = {dim: labels for dim, labels in column.labels.items() if dim < len(axes)}
        extents = [Extent(need, column, dim, axis) for dim, axis in enumerate(axes)]
        if not need.columns:
            self.dataset.axes[need.name] = axes
            if self.simulating and need.observed and extents and extents[-1].length <= need.first_rows:
                extents[-1].is_start = True
        for extent in extents:
            if not extent.is_start:
                self.add_extent(extent)
        self.parts.append(_Part(need, column, extents))

    def add_extent(self, extent: Extent) -> None:
        self.extents.setdefault(object_of(extent.axis), []).append(extent)

    def size_objects(self) -> None:
        for name, extents in self.extents.items():
            try:
                target = self.objects.get(name) or Object(name, None)
                self.dataset.sizes[name] = measure(target, extents, self.indexed_by.get(name))
                labels = join(name, extents, name in self.indexed_by)
            except DataError as error:
                self.errors.append(error)
                self.unsettled.add(name)
                continue
            if labels is not None:
                self.set_labels(name, labels)

    def set_labels(self, name: str, labels: np.ndarray) -> None:
        items = spell(labels.astype(MOMENT)) if labels.dtype.kind == "M" else labels.tolist()
        self.labels[name] = items = spell_dates(items) if labels.dtype == object else items
        if labels.dtype.kind in "biufOM":
            coordinates: tuple[Any, ...] = tuple(items if labels.dtype.kind in "iu" else map(as_label, items))
            # An index that repeats can pair rows but cannot name them.
            if len(set(coordinates) - {None}) == len(coordinates):
                self.dataset.coordinates[name] = coordinates

    def convert_values(self) -> None:
        # The columns that index into each object that nothing else sizes.
        naming: dict[str, dict[_Part, Factor]] = {}
        for part in self.parts:
            need, column, target = part.need, part.column, part.need.indexes
            try:
                if target is None and need.groups:
                    part.numbers, self.dataset.groups[need.name] = to_groups(column, need)
                elif target is None:
                    part.numbers = to_numbers(column, need)
                    self.dataset.dated += [column.name] * holds_dates(column)
                elif target in self.unsettled:
                    continue
                elif target in self.labels:
                    part.numbers = look_up(Factor.of(column, need), target, self.labels[target])
                elif target in self.dataset.sizes:
                    sized_by = self.extents[target][0].column.name if target in self.extents else None
                    part.numbers = to_positions(column, need, self.dataset.sizes[target], sized_by)
                else:
                    naming.setdefault(target, {})[part] = Factor.of(column, need)
            except DataError as error:
                self.note(error, need)
        for target, factors in naming.items():
            try:
                labels = sorted_union(target, list(factors.values()))
            except DataError as error:
                self.note(error, next(iter(factors)).need)
                continue
            if labels:
                self.dataset.sizes[target], self.dataset.coordinates[target] = len(labels), labels
            for part, factor in factors.items():
                part.numbers = look_up(factor, target, labels)

    def size_starts(self) -> None:
        """First rows size their axis only where nothing else does."""
        starts = [extent for part in self.parts for extent in part.extents if extent.is_start]
        for start in sorted(starts, key=lambda extent: -extent.length):
            name = object_of(start.axis)
            if name in self.unsettled or start.length <= self.dataset.sizes.get(name, -1):
                continue
            if name in self.extents:
                self.errors.append(unequal_lengths(name, self.extents[name][0], start))
                continue
            try:
                target = self.objects.get(name) or Object(name, None)
                size = self.dataset.sizes.get(name)
                self.dataset.sizes[name] = measure(replace(target, size=size), [start], None)
            except DataError as error:
                self.errors.append(error)

    def assemble(self) -> Dataset:
        arrays: dict[str, list[np.ndarray]] = {}
        for part in self.parts:
            numbers = part.numbers
            for extent in part.extents:
                if extent.order is not None:
                    numbers = numbers.take(extent.order, extent.dim)
                if extent.is_start:
                    shortfall = self.dataset.sizes[object_of(extent.axis)] - extent.length
                    numbers = np.pad(numbers, [(0, 0)] * extent.dim + [(0, shortfall)], constant_values=np.nan)
            arrays.setdefault(part.need.name, []).append(numbers)
        for name, parts in arrays.items():
            stack = self.stacks.get(name)
            if stack and stack.order is not None:
                parts = [parts[at] for at in stack.order]
            self.dataset.values[name] = np.stack(parts, -1) if stack else parts[0]
        return self.dataset
