"""The texts that a program compares a column with, as the numbers that the column holds for them."""

from __future__ import annotations

from collections.abc import Sequence

from quivers.data.column import show, show_some
from quivers.data.elements import place_of
from quivers.data.needs import Dataset, Need
from quivers.data.order import as_numbers
from quivers.errors import DataError, nearest, raise_all

# What a text stands for in a column that does not hold it.
ABSENT = -1.0


def meaning_of(text: str, key: str, dataset: Dataset) -> float:
    if key in dataset.dated:
        days = as_numbers([text])
        return ABSENT if days is None else float(days[0])
    place = place_of(text, dataset.labels_of(key))
    return ABSENT if place is None else place


def check_texts(needs: Sequence[Need], dataset: Dataset, is_whole: bool = False) -> None:
    """A batch may lack a label, but not have it in another spelling. The whole data of a fit must have it."""
    errors = []
    for need in (need for need in needs if need.name in dataset.values):
        labels = dataset.labels_of(need.name)
        for mention in need.mentions:
            text = str(mention.element)
            if need.name in dataset.dated:
                if text.strip().isdigit() or as_numbers([text]) is None:
                    message = f"`{need.name}` holds dates, and {show(text)} is not one."
                    errors.append(DataError(message, mention.span, "Write it as year-month-day, such as 2024-01-31."))
            elif not labels:
                errors.append(DataError(f"`{need.name}` holds numbers, so it cannot equal a text.", mention.span))
            elif place_of(text, labels) is None:
                is_respelt = text.strip().casefold() in (str(label).strip().casefold() for label in labels)
                if is_whole or is_respelt or need.order or not isinstance(labels[0], str):
                    hint = nearest(text, map(str, labels)) or f"It holds {show_some(labels)}."
                    errors.append(DataError(f"`{need.name}` never holds {show(text)}.", mention.span, hint))
    raise_all(errors)
