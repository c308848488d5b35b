"""A column on the program's axes: which they are, how long they are, and the order that its labels give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from quivers.data.containers import Column, Labels, Table, are_positions, same_values
from quivers.data.dataset import Need, Object, object_of
from quivers.data.labels import numbered, positions_of, show, show_some
from quivers.data.values import Factor, about_labels
from quivers.errors import DataError
from quivers.util import cached_property

_DROP_INDEX = "To pair rows by order, drop the pandas index with `.to_numpy()`."


@dataclass(eq=False)
class Dimension:
    """One dimension of one column."""

    need: Need
    column: Column
    dim: int
    axis: str
    # It holds only the first rows of a simulation, and so need not fill its axis.
    is_start: bool = False
    # Where its labels call for another order: the position to take each element from.
    order: np.ndarray | None = None

    @property
    def length(self) -> int:
        return int(self.column.values.shape[self.dim])

    @property
    def labels(self) -> Labels | None:
        return self.column.labels_on(self.dim)

    def in_order(self, values: np.ndarray) -> np.ndarray:
        return values if self.order is None else values[self.order]

    @property
    def caveat(self) -> str:
        """A wrong length may come of axes that were inferred, and not as the user meant."""
        name = self.need.name
        is_inferred = self.need.axes is None and self.column.values.ndim > 1
        return f" If `{name}` has other axes, or another order, state them: `data {name} : ...`." * is_inferred

    def __str__(self) -> str:
        shape = self.column.values.shape
        whole = f" (its shape is {shape})" if len(shape) > 1 else ""
        return f"`{self.column.name}` has {self.length} value{'s' * (self.length != 1)}{whole}"


@dataclass(eq=False)
class ColumnUse:
    """One column, as one need reads it."""

    need: Need
    column: Column
    # Whether its rows are no longer those of its table.
    is_rearranged: bool = False
    extents: list[Dimension] = field(default_factory=list)
    numbers: np.ndarray | None = None

    @property
    def table(self) -> Table:
        assert self.column.table
        return self.column.table

    @cached_property
    def factor(self) -> Factor:
        """Once it lies on its axes."""
        return Factor.of(self.column).checked(may_be_missing=self.need.observed)

    @property
    def objects(self) -> list[str]:
        try:
            return list(map(object_of, _choose_axes(self.need, self.column.name, self.column.values.shape)))
        except DataError:
            return []

    @property
    def rows_on(self) -> str | None:
        """The object that its first dimension lies on."""
        return next(iter(self.objects), None)

    @property
    def is_labelled(self) -> bool:
        return self.column.labels_on(0) is not None

    def become(self, column: Column) -> None:
        self.column, self.is_rearranged = column, True

    def lay_on_axes(self) -> tuple[str, ...]:
        """Give the column one dimension and one extent for each of its axes."""
        column, shape = self.column, self.column.values.shape
        axes = _choose_axes(self.need, column.name, shape)
        if len(axes) < len(shape):
            column.values = column.values.reshape(shape[: len(axes)])
            column.labels = {dim: labels for dim, labels in column.labels.items() if dim < len(axes)}
        if len(axes) == 2 and axes[0] != object_of(axes[1]) and _is_transposed(column, axes):
            column.values, column.labels = column.values.T, {1 - dim: each for dim, each in column.labels.items()}
        self.extents = [Dimension(self.need, column, dim, axis) for dim, axis in enumerate(axes)]
        return axes


def _choose_axes(need: Need, name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    """An axis for each dimension of `shape`, except for trailing dimensions of 1 that no use expects."""
    if need.axes is not None:
        stated = need.axes[:-1] if need.columns else need.axes
        if _rank(shape, len(stated)) != len(stated):
            wanted = f"lies on {_product(stated)}" if stated else "is a single number in the program"
            hint = f"Declare its axes, as in `observe {name} : Row <- ...`." if need.observed and not stated else None
            raise DataError(f"`{name}` {wanted}, but the data give {_describe(shape)}.", hint=hint)
        return stated

    plain = _without_spare_copies(need)
    if need.takes_extra_axes and len(shape) > len(plain):
        return plain + tuple(f"{need.name}.{extra}" for extra in range(len(plain), len(shape)))
    rank = _rank(shape, len(plain))
    readings = [axes for axes in combinations(need.expected, rank) if not axes or set(need.required) <= set(axes)]
    if not readings:
        if rank < len(need.required):
            raise DataError(f"`{name}` must lie on {_product(need.required)}, but the data give {_describe(shape)}.")
        allowed = f"at most {_product(need.expected)}" if need.expected else "only a single number"
        hint = f"Declare the axes of the statement that reads it, or its own: `data {name} : ...`."
        raise DataError(f"The uses of `{name}` allow {allowed}, but the data give {_describe(shape)}.", hint=hint)
    spares = {axes: sum(axis.endswith("'") or axis in need.spare for axis in axes) for axes in readings}
    readings = [axes for axes in readings if spares[axes] == min(spares.values())]
    if len(readings) > 1:
        lines = "".join(f"\n    data {name} : {' * '.join(axes)}" for axes in readings)
        raise DataError(
            f"`{name}` has {_describe(shape)}, and could lie on {' or '.join(map(_product, readings))}.",
            hint=f"Say which, with one of these lines above the program:{lines}",
        )
    return readings[0]


def _without_spare_copies(need: Need) -> tuple[str, ...]:
    return tuple(
        axis
        for axis in need.expected
        if axis == object_of(axis) or axis in need.required or object_of(axis) not in need.expected
    )


def _rank(shape: tuple[int, ...], expected: int) -> int:
    rank = len(shape)
    while rank > expected and shape[rank - 1] == 1:
        rank -= 1
    return rank


def _product(axes: tuple[str, ...]) -> str:
    return f"`{' * '.join(axes)}`"


def _describe(shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return f"{shape[0]} value{'s' * (shape[0] != 1)} in one dimension"
    return f"shape {shape}" if shape else "a single value"


def _is_transposed(column: Column, axes: Sequence[str]) -> bool:
    """A pivoted frame says by the names of its index and its columns which axis each is."""
    return any(each.name.casefold() == axes[1 - dim].casefold() for dim, each in column.labels.items())


def measure(target: Object, extents: Sequence[Dimension], indexed_by: str | None) -> int:
    """The one length of all the data on `target`, checked against its declared size."""
    first = extents[0]
    for other in extents:
        if not other.length:
            raise DataError(f"`{other.column.name}` is empty.", other.need.span, f"`{target.name}` needs an element.")
        if other.length != first.length:
            raise unequal_lengths(target.name, first, other)
    if target.size is None or first.length == target.size:
        return first.length
    mismatch = f"{first}, but `{target.name}` has {target.size} element{'s' * (target.size != 1)}"
    hint = f"To let the data give the size, write `object {target.name} : FinSet`.{first.caveat}"
    if not target.name.isidentifier():  # A list's own axis, such as `FinSet 2`, cannot be declared.
        hint = f"If it lies on another axis, say so with a line `data {first.column.name} : …`.{first.caveat}"
    if first.length > target.size:
        raise DataError(f"{mismatch}.", target.span or first.need.span, hint)
    if reason := target.must_be_whole or (indexed_by and f"is indexed by `{indexed_by}`"):
        raise DataError(f"{mismatch}. The data must cover it, as it {reason}.", target.span or first.need.span, hint)
    return first.length


def unequal_lengths(name: str, first: Dimension, other: Dimension) -> DataError:
    hint = f"Data on one axis must have one length.{other.caveat or first.caveat}"
    return DataError(f"{first} and {other}, but both lie on `{name}`.", other.need.span, hint)


def match_labels(name: str, extents: Sequence[Dimension], is_indexed: bool) -> Labels | None:
    """Set the order of each extent, all of one length, and return the labels of the object if any has some."""
    labelled = {each: each.labels for each in extents if each.labels}
    if not labelled:
        return None
    leader = min(labelled, key=lambda each: (labelled[each].source != "program", not each.need.observed))
    wanted = labelled[leader]
    if is_indexed:
        # An index column cannot point at a label that repeats.
        _positions(leader, wanted)
    for extent, labels in labelled.items():
        # Two `data` lines that list different columns have already said which goes with which.
        paired = labels.source == "program" and set(labels.values) != set(wanted.values)
        if extent is not leader and not paired and not same_values(wanted.values, labels.values):
            extent.order = _order(name, leader, wanted, extent, labels)
    for extent in extents:
        if extent in labelled:
            continue
        # The rows of a square matrix are in the order of its columns.
        if twin := next((each for each in labelled if each.column is extent.column), None):
            extent.order = twin.order
        elif not all(_pairs_by_order(each, labels, extent, is_indexed) for each, labels in labelled.items()):
            raise _unlabelled(name, leader, wanted, extent)
    return wanted


def onto_labels(target: Object, extent: Dimension, is_indexed: bool) -> None:
    """Set the order of an extent on an object whose labels are already known. −1 is an element that it lacks."""
    given, wanted = extent.labels, numbered(target.labels)
    labels = given.spelt() if given else []
    is_known = [label in wanted for label in labels]
    # A `data` line's list of other columns, or an index that only numbers the rows, goes by order.
    is_idle = given is not None and (given.source == "program" or (given.source == "numbers" and not is_indexed))
    if not labels or (is_idle and not (all(is_known) and len(labels) == len(wanted))):
        if extent.length != len(wanted):
            message = f"{extent}, but `{target.name}` has the {len(wanted)} elements {show_some(target.labels)}."
            raise DataError(message, extent.need.span, "Give a value for each, or label those that you give.")
        return
    if not all(is_known):
        label = labels[is_known.index(False)]
        message = f"`{extent.column.name}` has the label {show(label)}, but `{target.name}` has no such label."
        raise DataError(message, extent.need.span, about_labels(target, label, target.labels))
    assert given is not None
    _positions(extent, given)
    extent.order = np.full(len(wanted), -1)
    extent.order[[wanted[label] for label in labels]] = np.arange(len(labels))


def _pairs_by_order(extent: Dimension, labels: Labels, unlabelled: Dimension, is_indexed: bool) -> bool:
    """Whether the labels only number a table's rows, as after filtering, so that order is all there is to go by."""
    if extent.order is not None:
        return False
    if are_positions(labels.values):
        return True
    if not labels.is_index or is_indexed:
        return False
    if isinstance(labels.values[0], str):
        return unlabelled.column.values.ndim > 1
    # Beside a shuffled index, pandas' default one could mean either the old order or the new.
    has_default_index = unlabelled.dim in unlabelled.column.labels
    return not (has_default_index and labels.values.dtype.kind in "iu" and are_positions(np.sort(labels.values)))


def _positions(extent: Dimension, labels: Labels) -> dict[Any, int]:
    items = labels.values.tolist()
    positions = numbered(items)
    if len(positions) < len(items):
        repeated = next(at for at, label in enumerate(items) if positions[label] != at)
        raise DataError(
            f"`{extent.column.name}` has the label {show(labels.values[repeated])} twice, so it cannot be joined.",
            extent.need.span,
            _DROP_INDEX if labels.is_index else None,
        )
    return positions


def _order(name: str, leader: Dimension, wanted: Labels, extent: Dimension, given: Labels) -> np.ndarray:
    positions = _positions(extent, given)
    order = positions_of(_positions(leader, wanted), positions)
    if order.min() < 0:
        raise DataError(
            f"`{leader.column.name}` has the label {show(wanted.values[order.argmin()])} on `{name}`, "
            f"but `{extent.column.name}` does not: it has {show_some(given.values)}.",
            extent.need.span,
            _DROP_INDEX if wanted.is_index or given.is_index else "Data on one axis need the same labels.",
        )
    return order


def _unlabelled(name: str, leader: Dimension, labels: Labels, extent: Dimension) -> DataError:
    label = f"Give `{extent.column.name}` the same labels, as in {{{show(labels.values[0])}: …}}"
    return DataError(
        f"`{leader.column.name}` has labels on `{name}` ({show_some(labels.values)}) and `{extent.column.name}` "
        "has none. Labels are never paired with values by order.",
        extent.need.span,
        f"{label}." if labels.source == "program" else f"{label}, or pass both as plain arrays in one order.",
    )
