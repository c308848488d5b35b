"""Joins and pivots: the columns of tables, brought onto the program's axes by their labels and never by order."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quivers.data.axes import ColumnUse
from quivers.data.containers import Column, Labels, Table, are_positions
from quivers.data.dataset import Object, object_named
from quivers.data.labels import as_label, folded, in_order, numbered, show
from quivers.data.values import Factor
from quivers.errors import DataError

# A long table with gaps becomes an array with NaN in them, which must not outgrow the memory.
_LARGEST_SPARSE_GRID = 10**8


def join_tables(uses: Sequence[ColumnUse], objects: Mapping[str, Object]) -> set[str]:
    """Rearrange and label the columns that come from tables. Gives the names of the columns that label them."""
    uses = [use for use in uses if use.column.table]
    indices = {use.column.name for use in uses if use.need.indexes or use.need.groups}
    for use in uses:
        if use.column.copies:
            use.become(replace(_choose_copy(use, uses, indices), name=use.column.name))
    # By object: the columns that name its elements.
    keys: dict[str, list[Column]] = {}
    for use in uses:
        if use.need.indexes and use.rows_on != use.need.indexes:
            keys.setdefault(use.need.indexes, []).append(use.column)
    for use in uses:
        for name, key in _pivot(use).items():
            keys.setdefault(name, []).append(key)
    on_object: dict[str, list[ColumnUse]] = {}
    for use in uses:
        if rows_on := use.rows_on:
            on_object.setdefault(rows_on, []).append(use)
    consulted: set[str] = set()
    # Rows are joined first, because an index column may itself come from another table.
    for name, group in on_object.items():
        if name not in keys:
            _join_rows([use for use in group if not use.is_labelled], indices)
    for name, group in on_object.items():
        for use in group if name in keys else ():
            _label(use, object_named(name, objects), keys[name])
    for name, group in on_object.items():
        # A table need not list named elements in the program's order.
        for use in group if name not in keys and name in objects and objects[name].labels else ():
            if not use.is_rearranged and (named := use.table.beside(use.column, name)) is not None:
                use.become(_with_labels(use.column, named))
                consulted.add(named.name)
    return consulted | {key.name for found in keys.values() for key in found}


def _choose_copy(use: ColumnUse, uses: Sequence[ColumnUse], indices: set[str]) -> Column:
    """Several tables may share the labels that join them. Any other name must be in only one."""
    need, copies = use.need, use.column.copies
    places = " and in ".join(_table_of(copy).name for copy in copies)
    ambiguous = DataError(f"`{use.column.name}` is in {places}.", need.span, "Rename or remove all but one.")
    if need.observed or any(copy.values.ndim != 1 or copy.fault for copy in copies):
        raise ambiguous
    beside = [each for each in uses if not each.column.copies and each.rows_on == use.rows_on]
    repeating = [copy for copy in copies if not _is_key(copy)]
    chosen = (
        [copy for copy in copies if any(each.need.observed and each.table is copy.table for each in beside)][:1]
        or [copy for copy in repeating if any(each.table is copy.table for each in beside)]
        or repeating
        or [min(copies, key=len)]
    )
    if len(chosen) > 1:
        raise ambiguous
    for other in copies:
        if other is not chosen[0] and not (need.indexes or need.groups):
            try:
                joined = _take(other, _match_rows(chosen[0], other, indices))
            except DataError:
                raise ambiguous from None
            if not np.array_equal(Factor.of(joined).by_row(), Factor.of(chosen[0]).by_row()):
                raise ambiguous
    return chosen[0]


def _join_rows(group: Sequence[ColumnUse], indices: set[str]) -> None:
    """Put the rows of other tables beside those of the table that is observed."""
    if len({use.table for use in group}) < 2:
        return
    leader = max(group, key=lambda use: (use.need.observed, use.column.name in indices, len(use.column)))
    rows: dict[tuple[Table, int], np.ndarray] = {}
    for use in group:
        if use.table is not leader.table:
            source = use.table, len(use.column)
            if source not in rows:
                rows[source] = _match_rows(leader.column, use.column, indices)
            if use.need.observed:
                # Both ways, so that no observation is dropped or counted twice.
                _match_rows(use.column, leader.column, indices)
            use.become(_take(use.column, rows[source]))


def _match_rows(left: Column, right: Column, indices: Collection[str]) -> np.ndarray:
    """For each row of the table of `left`, the row in that of `right` with the same labels in the columns of both."""
    pairs = _shared_labels(left, right, indices)
    ours, theirs = _table_of(left).name, _table_of(right).name
    if not pairs:
        raise DataError(
            f"`{left.name}` in {ours} and `{right.name}` in {theirs} lie on one axis, but the tables share no column "
            "of labels. Rows are never paired by order.",
            hint="Give both tables a column that names each row, or put the columns in one table.",
        )
    # Not Polars' join, which hangs in a forked worker once the parent has used Polars, as reading a CSV file does.
    codes = np.zeros(len(left) + len(right), np.int64)
    for first, second in pairs:
        numbering = numbered(dict.fromkeys([*first.levels, *second.levels]))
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
    ours, theirs, pairs = _table_of(left), _table_of(right), []
    for name in ours.names():
        first, second = ours.find(name), theirs.find(name)
        if first is None or second is None or (len(first), len(second)) != (len(left), len(right)):
            continue
        if folded(name) in map(str.casefold, indices) and _is_key(second, is_index=True):
            return [(Factor.of(first), Factor.of(second))]
        pair = Factor.of(first), Factor.of(second)
        if all(level is None or as_label(level) is not None for each in pair for level in each.levels):
            pairs.append(pair)
    related = [pair for pair in pairs if (set(pair[0].levels) & set(pair[1].levels)) - {None}]
    # Whole numbers may only count the rows, so beside them a key with nothing in common is more likely misspelt.
    if any(isinstance(level, str) for first, _ in related for level in first.levels[:2]):
        return related
    return [pair for pair in pairs if any(pair is each for each in related) or _is_key(pair[1].column)]


def _pivot(use: ColumnUse) -> dict[str, Column]:
    """A column on several axes comes from a long table, which has a column named after each."""
    need = use.need
    stated = need.axes is not None
    names = list((need.axes or ())[:-1] if need.columns else need.axes or (() if use.objects else need.expected))
    if len(names) < 2 or use.column.values.ndim != 1:
        return {}
    keys = {name: key for name in names if (key := use.table.beside(use.column, name)) is not None}
    if len(keys) < len(names):
        if not (stated and use.table.has_rows):
            return {}
        raise DataError(
            f"`{use.column.name}` lies on `{' * '.join(names)}`, but it is one column of {use.table.name}.",
            use.need.span,
            f"A long table needs a column of labels for each axis: {', '.join(f'`{name}`' for name in names)}.",
        )
    use.become(_pivoted(use.column, list(keys.values())))
    return keys


def _pivoted(column: Column, keys: Sequence[Column], hint: str | None = None) -> Column:
    """A long table's column with one dimension for each key. A value on a single axis may repeat beside its label."""
    labels, positions = {}, []
    for dim, key in enumerate(keys):
        factor = Factor.of(key).checked()
        factor.check_dates()
        ordered = in_order(factor.levels, key.ranking)
        labels[dim] = Labels(np.array(ordered, object), "sorted", key.ranking)
        positions.append(factor.encode(numbered(ordered)).astype(np.intp))
    shape = tuple(len(each.values) for each in labels.values())
    names = " and ".join(f"`{key.name}`" for key in keys)
    if math.prod(shape) > max(_LARGEST_SPARSE_GRID, 10 * len(column)):
        message = f"`{column.name}` has only {len(column):,} values for an array of shape {shape}."
        raise DataError(message, hint=f"Put `{column.name}` on one axis, of rows, and index by {names}.")
    # Not Polars' pivot, which takes six times as long on 1,000 × 1,000 cells.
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


def _label(use: ColumnUse, target: Object, keys: Sequence[Column]) -> None:
    """Give a column on `target` the labels that `keys` use for its elements."""
    column, table = use.column, use.table
    own = {key.name: key for key in keys if key.table is table}
    if use.is_labelled and not (column.labels[0].is_index and own):
        return
    if own:
        if beside := [key for key in own.values() if table.share_rows(key, column)]:
            _label_by_row(use, target, beside)
        return
    names = list(dict.fromkeys([*(key.name for key in keys), target.name]))
    found = next((key for key in map(table.find, names) if key is not None and len(key) == len(column)), None)
    if found is None:
        raise DataError(
            f"`{column.name}` in {table.name} lies on `{target.name}`, but that table does not say which element "
            "each row is. Rows are never paired by order.",
            use.need.span,
            f"Give it a column `{names[0 if len(names) <= 2 else -1]}` with the labels in {_table_of(keys[0]).name}.",
        )
    use.become(_with_labels(column, found))


def _label_by_row(use: ColumnUse, target: Object, keys: Sequence[Column]) -> None:
    """A value beside an index column belongs to the element that the column names in its row."""
    column, (key, *others) = use.column, keys
    if others and (named := use.table.beside(column, target.name)) is not None:
        key, others = named, []
    by_position = f"If `{column.name}` has a value for each element and `{key.name}` holds positions, "
    by_position += f"pass `{column.name}` as a dict from position to value: `dict(enumerate({column.name}))`."
    if not use.table.has_rows and target.size == len(column) and not target.labelled_by:
        # It is as long as the declared object, which the rows of a table would cover only with one for each element.
        if others or not _is_key(key, is_index=True) or are_positions(key.values):
            return
        if not target.labels and key.values.dtype.kind in "iuf" and are_positions(np.sort(key.values)):
            message = f"`{column.name}` could have a value for each row, or for each position in `{target.name}`."
            raise DataError(message, use.need.span, f"If it goes with the rows, pass a DataFrame. {by_position}")
    hint = None if use.table.has_rows else by_position
    if others:
        message = f"`{column.name}` lies on `{target.name}`, but each of its rows has both `{key.name}` and "
        apart = f"Put `{column.name}` in a table of its own, with a column `{target.name}`."
        raise DataError(f"{message}`{others[0].name}`.", use.need.span, hint or apart)
    use.become(_pivoted(column, [key], hint))


def _with_labels(column: Column, key: Column) -> Column:
    """`column` labelled by `key`, which stands beside it."""
    labels = Labels(Factor.of(key).checked().by_row(), "column", key.ranking)
    return replace(column, labels=column.labels | {0: labels})


def _take(column: Column, rows: np.ndarray) -> Column:
    lines = None if column.lines is None else column.lines[rows]
    labels = {dim: each for dim, each in column.labels.items() if dim}
    return replace(column, values=column.values[rows], lines=lines, labels=labels, written=None)


def _is_key(column: Column, is_index: bool = False) -> bool:
    """Whether every row has a label of its own. Fractions are labels only in an index."""
    levels = Factor.of(column).levels if column.values.ndim == 1 and not column.fault else [None]
    return len(levels) == len(column) and None not in (levels if is_index else map(as_label, levels))


def _table_of(column: Column) -> Table:
    assert column.table
    return column.table
