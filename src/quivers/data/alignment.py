"""The user's data, checked against what a program needs and laid on its axes."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from quivers.data.axes import ColumnUse, Dimension, measure, unequal_lengths
from quivers.data.containers import (
    Column,
    Labels,
    Table,
    are_positions,
    as_name,
    find_key,
    is_frame,
    keys_of,
    match_keys,
    similar_keys,
    to_column,
    with_named_index,
)
from quivers.data.dataset import Dataset, Need, Object, names_read, object_named, object_of
from quivers.data.derived import with_derived, with_ranking
from quivers.data.design import column_names, holds_categories, is_factor, refuse_arithmetic
from quivers.data.index import ObjectIndex
from quivers.data.join import join_tables
from quivers.data.labels import Label, any_label, as_numbers, numbers_of, show, show_some
from quivers.data.series import filled_forward
from quivers.data.sizes import computed_size
from quivers.data.values import categories_of, check_texts, holds_dates, to_levels, to_numbers
from quivers.errors import DataError, nearest, raise_all
from quivers.syntax.tree import names_in


def align(
    needs: Sequence[Need], objects: Mapping[str, Object], data: Any, *, simulating: bool = False, is_part: bool = False
) -> Dataset:
    """Copy what `needs` read from `data`: None, a mapping, or a pandas or Polars DataFrame.

    With `simulating`, observed names may be absent or hold only their first rows. With `is_part` the data are to join
    others, which settle the order and the labels that exist. Every fault found is reported in one `DataError`.
    """
    alignment = _Alignment(needs, objects, with_derived(needs, with_named_index(data), is_part), simulating)
    for need in needs:
        alignment.read(need)
    alignment.read_for_size()
    alignment.join()
    alignment.lay_on_axes()
    alignment.convert_values()
    alignment.settle_objects(is_part)
    alignment.size_starts()
    raise_all(alignment.errors)
    dataset = alignment.assemble()
    if not is_part:
        check_texts(needs, dataset)
    return dataset


def locate(need: Need, data: Any, dataset: Dataset, position: Sequence[int]) -> str:
    """Where the user finds an element of `dataset.values[need.name]`, such as "`y` on line 5 of counts.csv"."""
    name, axes = need.names[0], dataset.axes[need.name]
    if need.columns:
        name = dataset.columns_of(need)[position[-1]]
        axes, position = axes[:-1], position[:-1]
    key = find_key(name, keys_of(data))
    column = Column(name, np.empty(0)) if key is None else to_column(name, data[key])
    column = dataset.places.get(name, column)
    labels, position = {}, list(position)
    for dim, each in enumerate(map(object_of, axes[: len(position)])):
        origin = dataset.origins[each][position[dim]] if each in dataset.origins else position[dim]
        if each in dataset.coordinates and (dim in column.labels or origin < 0):
            labels[dim] = Labels(np.array(dataset.coordinates[each], dtype=object), "names")
            column = replace(column, lines=None) if origin != position[dim] else column
        elif origin >= 0:
            position[dim] = int(origin)
    return f"`{name}`{replace(column, labels=labels).place(position) if len(position) else ''}"


class _Alignment:
    """The stages of `align`. Each notes its errors and goes on, so that all are reported together."""

    def __init__(self, needs: Sequence[Need], objects: Mapping[str, Object], data: Any, simulating: bool) -> None:
        self.objects, self.data, self.simulating = dict(objects), data, simulating
        self.names, self.keys = names_read(needs), keys_of(data)
        self.matched = match_keys(self.names, self.keys)
        self.dataset = Dataset(sizes={name: each.size for name, each in objects.items() if each.size is not None})
        self.errors: list[DataError] = []
        self.uses: list[ColumnUse] = []
        # The names that only size an axis.
        self.unread: set[str] = set()
        # By need: the dimension along which it stacks columns.
        self.stacks: dict[str, Dimension] = {}
        # By object.
        self.extents: dict[str, list[Dimension]] = {}
        self.settled: dict[str, ObjectIndex] = {}

    @contextmanager
    def noting(self, need: Need | None = None) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self.errors.append(DataError(error.message, error.span or (need.span if need else None), error.hint))

    def read(self, need: Need) -> None:
        names = need.names
        values = {name: self.data[self.matched[name]] for name in names if name in self.matched}
        self.dataset.axes[need.name] = need.expected if need.axes is None else need.axes
        if need.columns and need.axes:
            listing = Column(need.name, np.arange(len(names)), {0: Labels(np.array(names, dtype=object), "program")})
            self.stacks[need.name] = Dimension(need, listing, 0, need.axes[-1])
            self.add_extent(self.stacks[need.name])
        if need.indexes:
            self.dataset.indexes[need.name] = need.indexes
        if need.derived:
            self.dataset.consulted |= names_in(need.derived)
        if self.simulating and need.observed and all(value is None for value in values.values()):
            return
        for name in names:
            with self.noting(need):
                if name not in values:
                    raise _missing_key(name, need, self.names, self.keys)
                if is_frame(values[name]) and is_frame(self.data):
                    raise DataError(f"The data have more than one column named `{name}`.", hint="Rename or drop one.")
                column = to_column(name, values[name])
                use = ColumnUse(need, with_ranking(column, need.ranking) if need.ranking else column)
                if need.compared_with and not need.indexes and use.rows_on not in (None, need.compared_with):
                    use.need = replace(need, indexes=need.compared_with)
                    self.dataset.indexes[need.name] = need.compared_with
                self.uses.append(use)

    def read_for_size(self) -> None:
        """A `data` line that no statement reads counts where nothing else lies on its object."""
        for name, target in self.objects.items():
            if target.unread and target.size is None and not any(name in use.objects for use in self.uses):
                for need in target.unread:
                    if key := find_key(need.name, self.keys):
                        with suppress(DataError):
                            self.uses.append(ColumnUse(need, to_column(need.name, self.data[key])))
                            self.unread.add(need.name)
                            self.dataset.consulted.add(key)

    def join(self) -> None:
        if not any(use.column.table for use in self.uses):
            table = Table("the frame", self.data) if is_frame(self.data) else Table("the data", self.data, False)
            for use in self.uses:
                use.column.table = table
        try:
            self.dataset.consulted |= join_tables(self.uses, self.objects) - {*self.names}
        except DataError as error:
            # What follows would only find the same fault again, as lengths that differ.
            raise_all([*self.errors, error])

    def lay_on_axes(self) -> None:
        """Only the columns that fit their axes go on to the later stages."""
        uses, self.uses = self.uses, []
        for use in uses:
            need, column = use.need, use.column
            if use.is_rearranged:
                lines = None if use.is_labelled else column.lines
                place = Column(column.name, np.empty(0), column.labels, (), column.file, lines, column.unit)
                self.dataset.places[column.name] = place
            with self.noting(need):
                axes = use.lay_on_axes()
                if not need.columns and need.name not in self.unread:
                    self.dataset.axes[need.name] = axes
                for extent in use.extents:
                    is_first_rows = extent.axis == need.steps_along and extent.length <= need.first_rows
                    extent.is_start = self.simulating and need.observed and not need.columns and is_first_rows
                    if not extent.is_start:
                        self.add_extent(extent)
                self.uses.append(use)

    def add_extent(self, extent: Dimension) -> None:
        self.extents.setdefault(object_of(extent.axis), []).append(extent)

    def convert_values(self) -> None:
        """All but the indices, which wait for their objects' labels."""
        for use in (use for use in self.uses if not use.need.indexes and use.need.name not in self.unread):
            need, column = use.need, use.column
            with self.noting(need):
                if need.categories:
                    self.convert_ratings(use, *need.categories)
                elif is_factor(column, need):
                    use.numbers, levels = to_levels(use.factor, need)
                    self.dataset.levels[need.name] = levels
                    self.add_factor(use, levels)
                elif need.groups or (need.mentions and not need.observed and not holds_dates(column)):
                    use.numbers, self.dataset.levels[need.name] = to_levels(use.factor, need)
                if use.numbers is None:
                    use.numbers = to_numbers(column, need)
                    self.dataset.dated += [column.name] * holds_dates(column)

    def add_factor(self, use: ColumnUse, levels: tuple[Label, ...]) -> None:
        self.dataset.factors[use.need.name] = levels
        # A batch of text may hold only yes and no, so the levels have their say too.
        if use.need.is_factor and not holds_categories(use.column) and numbers_of(levels) is not None:
            self.dataset.numeric_factors += (use.need.name,)

    def convert_ratings(self, use: ColumnUse, counter: str, more: int) -> None:
        """The categories of an ordinal outcome, which size its cutpoints if nothing else does."""
        factor, size = use.factor, self.dataset.sizes.get(counter)
        size = self.extents[counter][0].length if size is None and counter in self.extents else size
        levels = use.need.levels
        if any(unknown := [level is not None and any_label(level) not in levels for level in factor.levels]) and levels:
            raise DataError(f"{factor.holds(unknown)}, but in training its categories were {show_some(levels)}.")
        if not levels:
            levels, _ = categories_of([factor], None if size is None else size + more, "its family", must_rank=True)
        if size is None and len(levels) > more:
            self.objects[counter] = replace(self.objects[counter], size=len(levels) - more)
        if levels:
            use.numbers, self.dataset.levels[use.need.name] = factor.positions_in(levels), levels

    def settle_objects(self, is_part: bool) -> None:
        dataset = self.dataset
        names = dict.fromkeys([*self.extents, *dataset.indexes.values(), *self.objects])
        for name in sorted(names, key=lambda name: _turn(object_named(name, self.objects))):
            uses = [use for use in self.uses if any(object_of(each.axis) == name for each in use.extents)]
            pointers = [use for use in self.uses if use.need.indexes == name]
            target = object_named(name, self.objects)
            with self.noting():
                target = target if is_part else self.sized_by_formula(target)
            if is_part and name not in self.extents and target.size is None:
                for extent in (each for use in uses for each in use.extents if each.axis == name):
                    extent.is_start = False  # However few, they are the new rows, and their labels count.
                    self.add_extent(extent)
            with self.noting():
                self.list_columns(target)
            index = ObjectIndex(target, self.extents.get(name, []), uses, pointers, is_part)
            with self.noting(next((pointer.need for pointer in pointers), None)):
                index.settle()
                self.settled[name] = index
                if index.size is not None:
                    dataset.sizes[name] = index.size
                if coordinates := index.coordinates:
                    dataset.coordinates[name] = coordinates
                if index.identity and not pointers:
                    dataset.identities[name], dataset.identified_by[name] = index.identities, index.identity.name
                    dataset.consulted |= {index.identity.name} - {""}
                if index.origins is not None:
                    dataset.origins[name] = index.origins
                for pointer in pointers:
                    if index.size and is_factor(pointer.column, pointer.need):
                        self.add_factor(pointer, coordinates or tuple(range(index.size)))
                dataset.irregular += [name] * index.is_irregular
                if not is_part and index.size is not None:
                    index.check_mentions()
                    self.refuse_shadowed(target)

    def sized_by_formula(self, target: Object) -> Object:
        if target.formula is None:
            return target
        name, counts = target.name, {use.need.name: use.numbers for use in self.uses if use.numbers is not None}
        size = computed_size(name, target.formula, self.dataset.sizes, counts, target.span)
        found = {str(each): each.length for each in self.extents.get(name, ())}
        for what, length in {**found, f"The program needs {target.size}": target.size}.items():
            if size and length not in (None, size):
                raise DataError(f"{what}, but `{name}` has {target.formula} = {size} elements.", target.span)
        return replace(target, size=size or target.size)

    def list_columns(self, target: Object) -> None:
        """The columns of each design matrix on this object size it and label it."""
        if target.designs and not self.errors:
            for design, names in zip(target.designs, column_names(target, self.dataset), strict=True):
                refuse_arithmetic(design, {use.need.name: use.column for use in self.uses})
                listing = Column(design.name, np.arange(len(names)), {0: Labels(np.array(names, object), "program")})
                self.add_extent(Dimension(Need(design.name, design.span, design.axes), listing, 0, design.axes[-1]))

    def refuse_shadowed(self, target: Object) -> None:
        """In an expression an object's name gives its positions, though a column may be spelt the same."""
        name = target.name
        if target.counted_at and name in self.keys:
            values = to_column(name, self.data[name]).values
            if values.dtype.kind in "iuf" and not are_positions(np.unique(values)):
                message = f"`{name}` gives the positions 0, 1, 2, … here, but the data have a column of that name."
                hint = f"For the column, write `{name.swapcase()[0] + name[1:]}`. For the positions, rename it so."
                raise DataError(message, target.counted_at, hint)

    def size_starts(self) -> None:
        """First rows size their axis only where nothing else does."""
        starts = [extent for use in self.uses for extent in use.extents if extent.is_start]
        for start in sorted(starts, key=lambda extent: -extent.length):
            name = object_of(start.axis)
            if (name in self.extents and name not in self.settled) or start.length <= self.dataset.sizes.get(name, -1):
                continue
            with self.noting():
                if name in self.extents:
                    raise unequal_lengths(name, self.extents[name][0], start)
                target = object_named(name, self.objects)
                self.dataset.sizes[name] = measure(replace(target, size=self.dataset.sizes.get(name)), [start], None)

    def assemble(self) -> Dataset:
        arrays: dict[str, list[np.ndarray]] = {}
        for use in (use for use in self.uses if use.need.name not in self.unread):
            numbers = use.numbers
            assert numbers is not None
            for extent in use.extents:
                if extent.order is not None:
                    numbers = self.rearranged(numbers, use, extent, extent.order)
                if extent.is_start:
                    widths = [(0, 0)] * numbers.ndim
                    widths[extent.dim] = 0, self.dataset.sizes[object_of(extent.axis)] - extent.length
                    numbers = np.pad(numbers, widths, constant_values=np.nan)
            arrays.setdefault(use.need.name, []).append(numbers)
        for name, parts in arrays.items():
            stack = self.stacks.get(name)
            if stack and stack.order is not None:
                parts = [parts[at] for at in stack.order]
            self.dataset.values[name] = np.stack(parts, -1) if stack else parts[0]
        return self.dataset

    def rearranged(self, numbers: np.ndarray, use: ColumnUse, extent: Dimension, order: np.ndarray) -> np.ndarray:
        """An element that the data lack is missing. Its own label and its series are known all the same."""
        is_absent, index = order < 0, self.settled[object_of(extent.axis)]
        numbers, target = numbers.take(order, extent.dim), index.target
        if not is_absent.any():
            return numbers
        if use.need.name == target.panel:
            return filled_forward(numbers, is_absent)
        labels = index.identities
        own = as_numbers(labels) if numbers.ndim == 1 else None
        if own is not None and not use.need.observed and np.array_equal(own[~is_absent], numbers[~is_absent]):
            return own
        if not use.need.observed:
            message = f"`{use.column.name}` has no value for {show(labels[is_absent.argmax()])} of `{target.name}`."
            raise DataError(message, use.need.span, "Only observed data may be missing. Give one for every element.")
        numbers[(slice(None),) * extent.dim + (is_absent,)] = np.nan
        return numbers


def _turn(target: Object) -> int:
    """The columns of a design need other objects' labels and sizes, and a formula may need theirs."""
    if target.designs:
        return 1 + max(design.rank for design in target.designs)
    return sys.maxsize if target.formula else 0


def _missing_key(name: str, need: Need, names: Collection[str], keys: Collection[Any]) -> DataError:
    hint: str | None
    if lookalikes := similar_keys(name, names, keys):
        hint = f"It could be any of {show_some(lookalikes)}. Rename one to `{name}`."
    elif need.derived:
        hint = f"Give it, or all that it is computed from: {show_some(sorted(names_in(need.derived)))}."
    elif name in ("pi", "inf") and not need.observed:
        hint = f"The constant is written `{name}()`."
    else:
        unread = [key for key in keys if isinstance(key, str) and key not in names]
        hint = nearest(name, [*need.similar, *(key if key.isidentifier() else as_name(key) for key in unread)])
    listing = f"The data have {show_some(list(keys))}." if keys else "No data were given."
    return DataError(f"The data have no `{name}`.", need.span, hint or listing)
