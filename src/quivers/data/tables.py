"""Several tables as one mapping, in which each column remembers its table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quivers.data.column import Column, Table, folded
from quivers.data.containers import is_frame, is_instance, to_column
from quivers.data.keys import keys_of
from quivers.errors import DataError


def as_table(name: str, source: Any) -> Table:
    """A frame or a mapping. A value that cannot be read is an error only for a program that reads it."""
    values = {key: source[key] for key in keys_of(source) if isinstance(key, str)}
    if is_instance(source, "pandas", "DataFrame"):
        values = {
            key: source.index.get_level_values(key) for key in source.index.names if isinstance(key, str)
        } | values
    table = Table(name, {key: _column(key, value, is_frame(source)) for key, value in values.items()})
    for column in table.columns.values():
        # An index that only numbers the rows says nothing of another table's rows.
        labels = column.labels.get(0)
        if labels and labels.source != "names" and (labels.values.dtype.kind in "iu" or labels_named(source)):
            column.labels = {dim: each for dim, each in column.labels.items() if dim}
    return table


def labels_named(source: Any) -> bool:
    return is_instance(source, "pandas", "DataFrame") and any(isinstance(key, str) for key in source.index.names)


def _column(name: str, value: Any, in_frame: bool) -> Column:
    try:
        if in_frame and is_frame(value):
            raise DataError(f"The data have more than one column named `{name}`.", hint="Rename or drop one.")
        return to_column(name, value)
    except DataError as error:
        return Column(name, np.empty(0), fault=error)


def combine(tables: Sequence[Table]) -> dict[str, Any]:
    """A name that several tables have stands for all its copies, among which `links` chooses."""
    columns = [replace(column, table=table) for table in tables for column in table.columns.values()]
    copies: dict[str, list[Column]] = {}
    for column in columns:
        copies.setdefault(folded(column.name), []).append(column)
    combined = {}
    for column in columns:
        namesakes = copies[folded(column.name)]
        if all(each.table is column.table for each in namesakes):
            combined[column.name] = column
        elif column is namesakes[0]:
            combined[column.name] = replace(column, copies=tuple(namesakes))
    return combined


def is_data(source: Any) -> bool:
    return isinstance(source, Mapping) or is_frame(source)
