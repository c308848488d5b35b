"""Rows of tables found by their labels: matched with another table's, or laid out on axes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from quivers.data.column import Column, Labels, show
from quivers.data.factors import Factor, as_label, numbered
from quivers.data.needs import Need
from quivers.data.order import in_order
from quivers.data.tables import Table
from quivers.errors import DataError

# A long table with gaps becomes an array with NaN in them, which must not outgrow the memory.
_LARGEST_SPARSE_GRID = 10**8


def table_of(column: Column) -> Table:
    assert column.table
    return column.table


def is_key(column: Column) -> bool:
    """Whether every row has a label of its own."""
    levels = Factor.of(column).levels if column.values.ndim == 1 and not column.fault else [None]
    return len(levels) == len(column) and None not in map(as_label, levels)


def take(column: Column, rows: np.ndarray) -> Column:
    lines = None if column.lines is None else column.lines[rows]
    labels = {dim: each for dim, each in column.labels.items() if dim}
    return replace(column, values=column.values[rows], lines=lines, labels=labels, written=None)


def with_labels(column: Column, key: Column) -> Column:
    """`column` labelled by `key`, which stands beside it."""
    labels = Labels(Factor.of(key, Need(key.name, None)).by_row(), "column", key.ranking)
    return replace(column, labels=column.labels | {0: labels})


def match_rows(left: Column, right: Column, indices: Collection[str]) -> np.ndarray:
    """For each row of the table of `left`, the row in that of `right` with the same labels in the columns of both."""
    pairs = _shared_labels(left, right, indices)
    ours, theirs = table_of(left).name, table_of(right).name
    if not pairs:
        raise DataError(
            f"`{left.name}` in {ours} and `{right.name}` in {theirs} lie on one axis, but the tables share no column "
            "of labels. Rows are never paired by order.",
            hint="Give both tables a column that names each row, or put the columns in one table.",
        )
    codes = np.zeros(len(left) + len(right), np.int64)
    for first, second in pairs:
        numbering = numbered(list(dict.fromkeys([*first.levels, *second.levels])))
        both = np.concatenate([first.encode(numbering), second.encode(numbering)])
        # A missing label matches nothing, not even another.
        both = np.where(np.isnan(both), len(numbering) + np.arange(len(both)), both).astype(np.int64)
        codes = np.unique(codes * (both.max() + 1) + both, return_inverse=True)[1]
    wanted, given = codes[: len(left)], codes[len(left) :]
    names = " and ".join(f"`{first.column.name}`" for first, _ in pairs)
    hint = f"The tables are joined on {names}." + " Rename a column that should not take part." * (len(pairs) > 1)
    counts = np.bincount(given, minlength=codes.max() + 1)[wanted]
    if (counts != 1).any():
        at = int((counts != 1).argmax())
        for first, _ in pairs:
            first.check_dates()
        labels = ", ".join(show(first.levels[first.codes[at]]) for first, _ in pairs)
        raise DataError(
            f"{theirs} has {counts[at] or 'no'} rows for {labels}{pairs[0][0].column.place([at])}.", hint=hint
        )
    rows = np.empty(codes.max() + 1, np.intp)
    rows[given] = np.arange(len(given))
    return rows[wanted]


def _shared_labels(left: Column, right: Column, indices: Collection[str]) -> list[tuple[Factor, Factor]]:
    ours, theirs, pairs = table_of(left), table_of(right), []
    for name in ours.names():
        first, second = ours.find(name), theirs.find(name)
        if first is None or second is None or (len(first), len(second)) != (len(left), len(right)):
            continue
        if name.strip().casefold() in map(str.casefold, indices) and is_key(second):
            return [(Factor.of(first), Factor.of(second))]
        pair = Factor.of(first), Factor.of(second)
        if all(level is None or as_label(level) is not None for each in pair for level in each.levels):
            pairs.append(pair)
    related = [pair for pair in pairs if (set(pair[0].levels) & set(pair[1].levels)) - {None}]
    # Whole numbers may only count the rows, so beside them a key with nothing in common is more likely misspelt.
    if any(isinstance(level, str) for first, _ in related for level in first.levels[:2]):
        return related
    return [pair for pair in pairs if any(pair is each for each in related) or is_key(pair[1].column)]


def lay_out(column: Column, keys: Sequence[Column], hint: str | None = None) -> Column:
    """A long table's column with one dimension for each key. A value on a single axis may repeat beside its label."""
    labels, positions = {}, []
    for dim, key in enumerate(keys):
        factor = Factor.of(key, Need(key.name, None))
        factor.check_dates()
        ordered = in_order(factor.levels, key.ranking)
        labels[dim] = Labels(np.array(ordered, object), "sorted", key.ranking)
        positions.append(factor.encode(numbered(ordered)).astype(np.intp))
    shape = tuple(len(each.values) for each in labels.values())
    names = " and ".join(f"`{key.name}`" for key in keys)
    if math.prod(shape) > max(_LARGEST_SPARSE_GRID, 10 * len(column)):
        message = f"`{column.name}` has only {len(column):,} values for an array of shape {shape}."
        raise DataError(message, hint=f"Put `{column.name}` on one axis, of rows, and index by {names}.")
    cells = np.ravel_multi_index(positions, shape)
    rows = np.full(math.prod(shape), -1)
    filled, firsts = np.unique(cells, return_index=True)
    rows[filled] = firsts
    earlier, values = rows[cells], column.values
    differs = (values != values[earlier]) & ((values == values) | (values == values)[earlier])
    clashes = earlier != np.arange(len(column)) if len(keys) > 1 else differs.reshape(len(column), -1).any(1)
    if clashes.any():
        at = int(clashes.argmax())
        label = ", ".join(show(labels[dim].values[each[at]]) for dim, each in enumerate(positions))
        both = " and ".join(f"{show(values[row])}{column.place([row])}" for row in (int(earlier[at]), at))
        raise DataError(f"`{column.name}` has one value for each {names}, but for {label} it holds {both}.", hint=hint)
    values = values[rows]
    if (absent := rows < 0).any():
        values = values.astype(np.float64) if values.dtype.kind in "biu" else values
        values[absent] = None
    labels |= {dim: each for dim, each in column.labels.items() if dim}
    return replace(column, values=values.reshape(*shape, *values.shape[1:]), labels=labels, lines=None, written=None)
