"""Tables of which only the complete rows were fitted. The fit knows those by their numbers, or their pandas index."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quivers.data.containers import Column, Labels, Table, is_frame, keys_of, match_keys, to_column
from quivers.data.dataset import Dataset, Need, names_read
from quivers.data.derived import is_missing
from quivers.syntax.tree import names_in


def some_rows(table: Table, kept: np.ndarray) -> dict[str, Column]:
    """They keep the labels and the places that they had in the whole table."""
    found = {}
    for column in (each for each in table.columns() if each.values.shape == kept.shape):
        given = _row_labels(column)
        labels = {0: replace(given, values=given.values[kept])}
        lines = None if column.lines is None else column.lines[kept]
        found[column.name] = replace(
            column, values=column.values[kept], labels=labels, lines=lines, written=None, table=None
        )
    return found


def _row_labels(column: Column) -> Labels:
    return column.labels_on(0) or Labels(np.arange(len(column)), "numbers")


def fitted_among(column: Column, dataset: Dataset, name: str) -> np.ndarray | None:
    """Which rows of a longer column are the elements of this object, if it has them all in their order."""
    fitted = dataset.coordinates.get(name)
    if not fitted or column.values.ndim != 1 or len(column) <= len(fitted) or name in dataset.origins:
        return None
    labels, known = _row_labels(column).spelt(), set(fitted)
    kept = np.array([label in known for label in labels])
    return kept if tuple(label for label in labels if label in known) == fitted else None


def without_unfitted_rows(dataset: Dataset, needs: Mapping[str, Need], data: Any) -> Any:
    """The table of a fit, less the rows that it left out for lack of a predictor. Other data come back as they are."""
    outcomes = [need for need in needs.values() if need.observed]
    if len(rows := {dataset.axes[need.name] for need in outcomes}) != 1 or len(axes := rows.pop()) != 1:
        return data
    own = [need for need in needs.values() if dataset.axes[need.name][:1] == axes and not need.observed]
    names = names_read(own) + [name for need in own if need.derived for name in sorted(names_in(need.derived))]
    columns = [to_column(name, data[key]) for name, key in match_keys(names, keys_of(data)).items()]
    if not columns or (kept := fitted_among(columns[0], dataset, axes[0])) is None:
        return data
    gaps = {each.name: is_missing(each) & ~kept for each in columns if each.values.shape == kept.shape}
    if not (kept | np.any(list(gaps.values()), 0)).all():
        return data
    lacking = " or ".join(f"`{name}`" for name, found in gaps.items() if found.any())
    count = f"{(~kept).sum():,} of the {len(kept):,} rows"
    warnings.warn(f"As in the fit, left out {count}, where {lacking} is missing.", stacklevel=4)
    return some_rows(Table("the data", data, is_frame(data)), kept)
