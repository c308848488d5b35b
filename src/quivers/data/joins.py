"""Labelled data on one axis, put into one order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quivers.data.column import Labels, same_values, show, show_some
from quivers.data.containers import are_positions
from quivers.data.sizes import Extent
from quivers.errors import DataError

_DROP_INDEX = "To pair rows by order, drop the pandas index with `.to_numpy()`."


def join(name: str, extents: Sequence[Extent], is_indexed: bool) -> np.ndarray | None:
    """Set the order of each extent, all of one length, and return the labels of the object if any has some."""
    labelled = {each: each.labels for each in extents if each.labels and each.labels.source != "default"}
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
    return wanted.values


def _pairs_by_order(extent: Extent, labels: Labels, unlabelled: Extent, is_indexed: bool) -> bool:
    """Whether the labels only number a table's rows, as after filtering, so that order is all there is to go by."""
    if extent.order is not None:
        return False
    if are_positions(labels.values):
        return True
    if labels.source != "index" or is_indexed:
        return False
    if isinstance(labels.values[0], str):
        return unlabelled.column.values.ndim > 1
    # Beside a shuffled index, pandas' default one could mean either the old order or the new.
    return not (unlabelled.labels and labels.values.dtype.kind in "iu" and are_positions(np.sort(labels.values)))


def _positions(extent: Extent, labels: Labels) -> dict[Any, int]:
    items = labels.values.tolist()
    positions = dict(zip(items, range(len(items)), strict=True))
    if len(positions) < len(items):
        repeated = next(at for at, label in enumerate(items) if positions[label] != at)
        raise DataError(
            f"`{extent.column.name}` has the label {show(labels.values[repeated])} twice, so it cannot be joined.",
            extent.need.span,
            _DROP_INDEX if labels.source == "index" else None,
        )
    return positions


def _order(name: str, leader: Extent, wanted: Labels, extent: Extent, given: Labels) -> np.ndarray:
    positions = _positions(extent, given)
    order = np.array([positions.get(label, -1) for label in _positions(leader, wanted)])
    if order.min() < 0:
        raise DataError(
            f"`{leader.column.name}` has the label {show(wanted.values[order.argmin()])} on `{name}`, "
            f"but `{extent.column.name}` does not: it has {show_some(given.values)}.",
            extent.need.span,
            _DROP_INDEX if "index" in (wanted.source, given.source) else "Data on one axis need the same labels.",
        )
    return order


def _unlabelled(name: str, leader: Extent, labels: Labels, extent: Extent) -> DataError:
    label = f"Give `{extent.column.name}` the same labels, as in {{{show(labels.values[0])}: …}}"
    return DataError(
        f"`{leader.column.name}` has labels on `{name}` ({show_some(labels.values)}) and `{extent.column.name}` "
        "has none. Labels are never paired with values by order.",
        extent.need.span,
        f"{label}." if labels.source == "program" else f"{label}, or pass both as plain arrays in one order.",
    )
