"""One or several tables as one mapping, in which each column remembers its table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.data.column import Column, same_values
from quivers.data.containers import is_frame, is_instance, to_column, with_named_index
from quivers.data.keys import keys_of, match_keys
from quivers.errors import DataError


@dataclass(eq=False)
class Table:
    """A file, a sheet, a frame or a mapping."""

    name: str
    source: Any
    # A mapping's values may lie on unrelated axes.
    has_rows: bool = True

    def names(self) -> list[str]:
        return [key for key in keys_of(self.source) if isinstance(key, str)]

    def column(self, key: str) -> Column:
        """A value that cannot be read is an error only for a program that reads it."""
        value = self.source[key]
        try:
            if is_frame(value) and is_frame(self.source):
                raise DataError(f"{self.name} has more than one column named `{key}`.", hint="Rename or drop one.")
            return replace(to_column(key, value), table=self)
        except DataError as error:
            return Column(key, np.empty(0), fault=error, table=self)

    def share_rows(self, first: Column, second: Column) -> bool:
        """In a mapping, arrays of one length are the columns of a table, unless their labels differ."""
        if (
            not (first.values.ndim and second.values.ndim and len(first) == len(second) > 0)
            or first.fault
            or second.fault
        ):
            return False
        ours, theirs = (each.labels.get(0) for each in (first, second))
        labelled = [each for each in (ours, theirs) if each and each.source != "default"]
        if self.has_rows or not labelled:
            return True
        return bool(ours and theirs and ours.is_index and theirs.is_index and same_values(ours.values, theirs.values))

    def find(self, name: str) -> Column | None:
        """The column of that name, if it has one dimension."""
        key = match_keys([name], self.names()).get(name)
        column = None if key is None else self.column(key)
        return column if column is not None and column.values.ndim == 1 and not column.fault else None


def copy_table(name: str, source: Any) -> Table:
    """A frame or a mapping, safe from later edits. A pandas index with a name becomes a column."""
    if is_instance(source, "pandas", "DataFrame") and (any(source.index.names) or source.index.dtype.kind in "iu"):
        source = with_named_index(source).reset_index(drop=True)
    given = Table(name, source)
    columns = (given.column(key) for key in given.names())
    return Table(
        name, {each.name: replace(each, values=each.values.copy(), table=None) for each in columns}, is_frame(source)
    )


def numbered_rows(file: str, source: Any, unit: str) -> Table:
    """A file's columns, whose messages count rows or records from 1."""
    given, columns = Table(file, source), {}
    for column in map(given.column, given.names()):
        lines = np.arange(1, len(column) + 1)
        columns[column.name] = replace(column, file=file, lines=lines, unit=unit, table=None)
    return Table(file, columns)


def combine(tables: Sequence[Table]) -> dict[str, Any]:
    """A name that several tables have stands for all its copies, among which `links` chooses."""
    by_name: dict[str, list[Column]] = {}
    for table in tables:
        for column in map(table.column, table.names()):
            by_name.setdefault(column.name.strip().casefold(), []).append(column)
    combined: dict[str, Any] = {}
    for first, *others in by_name.values():
        if all(other.table is first.table for other in others):
            combined |= {column.name: column for column in (first, *others)}
        else:
            combined[first.name] = replace(first, copies=(first, *others))
    return combined
