"""Labelled data on one axis, put into one order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quivers.data.column import Labels, same_values, show, show_some
from quivers.data.containers import are_positions
from quivers.data.dates import MOMENT, spell
from quivers.data.factors import numbered, spell_dates
from quivers.data.needs import Object
from quivers.data.sizes import Extent
from quivers.errors import DataError, nearest

_DROP_INDEX = "To pair rows by order, drop the pandas index with `.to_numpy()`."


def join(name: str, extents: Sequence[Extent], is_indexed: bool) -> Labels | None:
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
    return wanted


def onto_labels(target: Object, extent: Extent, is_indexed: bool) -> None:
    """Set the order of an extent on an object whose labels are already known. −1 is an element that it lacks."""
    given, wanted = extent.labels, numbered(target.labels)
    labels = [] if given is None or given.source == "default" else spelt(given)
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


def about_labels(target: Object, unknown: Any, labels: Sequence[Any]) -> str:
    """What to do about a label that is not among them."""
    texts = (label for label in labels if isinstance(label, str))
    similar = nearest(unknown, texts) if isinstance(unknown, str) else None
    if any(str(label) == str(unknown) for label in labels):
        return "One is text and the other a number. Give both the same type."
    if not target.labelled_by:
        return similar or f"The labels of `{target.name}` are {show_some(labels)}."
    return (
        f"{target.labelled_by} has values for the labels {show_some(labels)}. Load the program again for other data. "
        f"For batches, name all the elements, or first call `model.size_params` on the whole data."
    )


def spelt(labels: Labels) -> list[Any]:
    """With each date in one spelling."""
    values = labels.values
    if values.dtype.kind == "M":
        return list(spell(values.astype(MOMENT)))
    return spell_dates(values.tolist()) if values.dtype == object else values.tolist()


def _pairs_by_order(extent: Extent, labels: Labels, unlabelled: Extent, is_indexed: bool) -> bool:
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
    return not (unlabelled.labels and labels.values.dtype.kind in "iu" and are_positions(np.sort(labels.values)))


def _positions(extent: Extent, labels: Labels) -> dict[Any, int]:
    items = labels.values.tolist()
    positions = dict(zip(items, range(len(items)), strict=True))
    if len(positions) < len(items):
        repeated = next(at for at, label in enumerate(items) if positions[label] != at)
        raise DataError(
            f"`{extent.column.name}` has the label {show(labels.values[repeated])} twice, so it cannot be joined.",
            extent.need.span,
            _DROP_INDEX if labels.is_index else None,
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
            _DROP_INDEX if wanted.is_index or given.is_index else "Data on one axis need the same labels.",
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
