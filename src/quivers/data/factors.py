"""A column as its distinct values, and what text among them means: a truth value or a date."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quivers.data import dates
from quivers.data.column import Column
from quivers.data.needs import Label, Need
from quivers.errors import DataError

_LARGEST_EXACT_FLOAT = 2**53
# These may be labels, so they count as missing only among numbers.
MISSING_NUMBER = ["", "na", "n/a", "nan", "null", "none", "."]
_TRUTHS = {"yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0}
# One letter alone could stand for anything, so both of a pair must be there.
_INITIALS = ({"y": 1.0, "n": 0.0}, {"t": 1.0, "f": 0.0})
_WRITE_ISO = "Write the dates as year-month-day, such as 2024-01-31."


@dataclass
class Factor:
    """A column as its distinct values and, for each element, which of them it holds."""

    column: Column
    levels: list[Any]
    codes: np.ndarray

    @classmethod
    def as_written(cls, column: Column) -> Factor:
        """Missing values get the level None."""
        flat = column.values.ravel()
        if flat.dtype == object:
            items = flat.tolist()
            try:
                numbering = numbered(list(dict.fromkeys(items)))
            except TypeError:
                raise DataError(f"`{column.name}` holds lists or other values that cannot be labels.") from None
            return cls(column, list(numbering), np.fromiter(map(numbering.__getitem__, items), np.intp, len(items)))
        distinct, codes = np.unique(flat, return_inverse=True)
        levels = dates.spell(distinct) if flat.dtype.kind == "M" else distinct.tolist()
        return cls(column, [level if level == level else None for level in levels], codes)

    @classmethod
    def of(cls, column: Column, need: Need | None = None) -> Factor:
        """As labels, with each date in one spelling. With a `need`, values that it cannot use are errors."""
        factor = cls.as_written(column)
        if column.values.dtype == object and (labels := spell_dates(factor.levels)) is not factor.levels:
            numbering = numbered(list(dict.fromkeys(labels)))
            factor = cls(column, list(numbering), np.array([numbering[label] for label in labels])[factor.codes])
        if need and column.values.dtype.kind == "f":
            check_finite(column, column.values)
        if need and None in factor.levels:
            check_missing(column, need, factor.codes == factor.levels.index(None))
        return factor

    def by_row(self) -> np.ndarray:
        """The level of each element."""
        return np.array(self.levels, object)[self.codes]

    def holds(self, faulty: Sequence[bool] | np.ndarray) -> str:
        return self.column.holds(np.array(faulty)[self.codes])

    def spread(self, by_level: Sequence[float] | np.ndarray) -> np.ndarray:
        return np.array(by_level, dtype=np.float64)[self.codes].reshape(self.column.values.shape)

    def encode(self, positions: dict[Any, int]) -> np.ndarray:
        return self.spread([np.nan if level is None else positions[level] for level in self.levels])

    def positions_in(self, labels: Sequence[Label]) -> np.ndarray:
        places = numbered(labels)
        return self.spread([np.nan if level is None else places[any_label(level)] for level in self.levels])

    def as_numbers(self) -> np.ndarray | None:
        """Yes and no as 1 and 0, or dates as days. None if the levels are neither."""
        if not all(isinstance(level, str | None) for level in self.levels):
            return None
        words = [(level or "").strip().lower() for level in self.levels]
        given = np.array([word not in MISSING_NUMBER for word in words])
        distinct = set(words).difference(MISSING_NUMBER)
        truths = next((pair for pair in _INITIALS if distinct == pair.keys()), _TRUTHS)
        if distinct & truths.keys():
            if not distinct <= truths.keys():
                faulty = given & [word not in truths for word in words]
                raise DataError(f"{self.holds(faulty)}.", hint="Other cells hold yes or no. Write one of those, or NA.")
            return self.spread([truths.get(word, np.nan) for word in words])
        texts = [self.levels[at] for at in np.flatnonzero(given)]
        if not (found := dates.readings(texts)):
            return None
        best = found[0]
        if best.failures.any():
            faulty = given.copy()
            faulty[given] = best.failures
            hint = f"Its other cells hold dates, and this is not one in the same spelling. {_WRITE_ISO}"
            raise DataError(f"{self.holds(faulty)}.", hint=hint)
        self._refuse_ambiguous(found, given)
        if not best.has_year:
            raise DataError(f"{self.holds(given)}, which has no year.", hint=_WRITE_ISO)
        if not best.form and re.fullmatch(r"\d+:\d+", texts[0].strip()):
            hint = "That could be hours and minutes, or minutes and seconds. Write all three, as in 00:12:30."
            raise DataError(f"{self.holds(given)}.", hint=hint)
        days = np.full(len(words), np.nan)
        days[given] = dates.to_days(best.moments)
        return self.spread(days)

    def check_dates(self) -> None:
        """Labels that are surely dates must say which ones, since that decides their order and what they match."""
        found = _complete_readings(self.levels)
        if found and found[0].names_days(next(filter(None, self.levels))):
            self._refuse_ambiguous(found, np.array([level is not None for level in self.levels]))

    def _refuse_ambiguous(self, found: Sequence[dates.Reading], given: np.ndarray) -> None:
        best, *others = (reading.moments for reading in found if not reading.failures.any())
        for other in others:
            if (differs := best != other).any():
                faulty, at = given.copy(), int(differs.argmax())
                faulty[given] = differs
                either = " or ".join(map(str, dates.spell(np.array([best[at], other[at]]))))
                raise DataError(f"{self.holds(faulty)}.", hint=f"That is ambiguous: it could be {either}. {_WRITE_ISO}")


def _complete_readings(labels: Sequence[Any]) -> list[dates.Reading]:
    texts = [label for label in labels if label is not None]
    if not texts or not isinstance(texts[0], str) or not dates.is_date(texts[0]) or set(map(type, texts)) != {str}:
        return []
    return [reading for reading in dates.readings(texts) if not reading.failures.any()]


def only_reading(labels: Sequence[Any]) -> dates.Reading | None:
    found = _complete_readings(labels)
    return found[0] if found and all((each.moments == found[0].moments).all() for each in found) else None


def spell_dates(labels: list[Any]) -> list[Any]:
    """The labels in ISO 8601 if they are dates that can be read in just one way, and else the list itself."""
    reading = only_reading(labels)
    if not reading or not reading.names_days(next(filter(None, labels))):
        return labels
    spelt = iter(dates.spell(reading.moments))
    return [None if label is None else next(spelt) for label in labels]


def as_label(value: Any) -> Label | None:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int | np.integer | np.bool_):
        return int(value)
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < _LARGEST_EXACT_FLOAT:
        return int(value)
    return None


def any_label(value: Any) -> Label:
    """What is neither text nor a whole number is called by how it prints."""
    label = as_label(value)
    return str(value) if label is None else label


def recoded(codes: np.ndarray, by_code: Sequence[float] | np.ndarray) -> np.ndarray:
    """Each code's entry in a table. A missing code stays missing."""
    return np.append(by_code, np.nan)[np.nan_to_num(codes, nan=-1).astype(int)]


def numbered(labels: Sequence[Any]) -> dict[Any, int]:
    return dict(zip(labels, range(len(labels)), strict=True))


def check_finite(column: Column, numbers: np.ndarray) -> None:
    if (infinite := np.isinf(numbers)).any():
        raise DataError(f"{column.holds(infinite)}.", hint="Data must be finite.")


def check_missing(column: Column, need: Need, missing: np.ndarray) -> None:
    if not need.observed and missing.any():
        hint = "Only observed data may be missing. Fill in the value or drop its row."
        raise DataError(f"{column.holds(missing)}.", hint=hint)
