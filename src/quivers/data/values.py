"""A column's values as float64: numbers, positions in an object, or codes for groups."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quivers.data.column import Column, show, show_some
from quivers.data.containers import NUMBER_TYPES
from quivers.data.needs import Label, Need
from quivers.errors import DataError, nearest

_LARGEST_EXACT_FLOAT = 2**53


def to_numbers(column: Column, need: Need) -> np.ndarray:
    if column.not_numeric:
        raise DataError(column.not_numeric.message, hint=column.not_numeric.hint)
    if column.values.dtype == object:
        raise _not_numbers(column)
    numbers = np.array(column.values, dtype=np.float64, order="C")
    if column.values.dtype.kind == "f" and not np.isfinite(numbers).all():
        if (infinite := np.isinf(numbers)).any():
            raise DataError(f"{column.holds(infinite)}.", hint="Data must be finite.")
        _check_missing(column, need, np.isnan(numbers))
    return numbers


def _not_numbers(column: Column) -> DataError:
    items = column.values.ravel().tolist()
    for is_faulty, hint in (
        (lambda item: not _spells_number(item), "The program reads it as a number."),
        (lambda item: not isinstance(item, NUMBER_TYPES), "It is text, not a number. Convert the column first."),
    ):
        faulty = np.array([item is not None and is_faulty(item) for item in items])
        if faulty.any():
            return DataError(f"{column.holds(faulty)}.", hint=hint)
    return DataError(f"`{column.name}` cannot be read as numbers.")


def _spells_number(item: Any) -> bool:
    try:
        float(item)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _check_missing(column: Column, need: Need, missing: np.ndarray) -> None:
    if not need.observed and missing.any():
        hint = "Only observed data may be missing. Fill in the value or drop its row."
        raise DataError(f"{column.holds(missing)}.", hint=hint)


@dataclass
class Factor:
    """A column as its distinct values and, for each element, which of them it holds."""

    column: Column
    levels: list[Any]
    codes: np.ndarray

    @classmethod
    def of(cls, column: Column, need: Need) -> Factor:
        """Missing values get the level None."""
        flat = column.values.ravel()
        if flat.dtype == object:
            items = flat.tolist()
            try:
                numbering = {level: code for code, level in enumerate(dict.fromkeys(items))}
            except TypeError:
                raise DataError(f"`{column.name}` holds lists or other values that cannot be labels.") from None
            levels, codes = list(numbering), np.fromiter(map(numbering.__getitem__, items), np.intp, len(items))
        else:
            if flat.dtype.kind == "f" and np.isinf(flat).any():
                to_numbers(column, need)
            distinct, codes = np.unique(flat, return_inverse=True)
            levels = [level if level == level else None for level in distinct.tolist()]
        factor = cls(column, levels, codes)
        if None in levels:
            _check_missing(column, need, codes == levels.index(None))
        return factor

    def holds(self, faulty: Sequence[bool]) -> str:
        return self.column.holds(np.array(faulty)[self.codes])

    def encode(self, positions: dict[Any, int]) -> np.ndarray:
        table = np.array([np.nan if level is None else positions[level] for level in self.levels], dtype=np.float64)
        return table[self.codes].reshape(self.column.values.shape)


def as_label(value: Any) -> Label | None:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int | np.integer | np.bool_):
        return int(value)
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < _LARGEST_EXACT_FLOAT:
        return int(value)
    return None


def to_groups(column: Column, need: Need) -> tuple[np.ndarray, tuple[Label, ...]]:
    """A code for each row, and the label of each code."""
    factor = Factor.of(column, need)
    levels = [level for level in factor.levels if level is not None]
    if column.values.dtype == object:
        levels.sort(key=str)
    labels = (as_label(level) for level in levels)
    return factor.encode(numbered(levels)), tuple(
        str(level) if label is None else label for level, label in zip(levels, labels, strict=True)
    )


def numbered(labels: Sequence[Any]) -> dict[Any, int]:
    return dict(zip(labels, range(len(labels)), strict=True))


def sorted_union(target: str, factors: Sequence[Factor]) -> tuple[Label, ...]:
    """The labels of all the columns that index into `target`."""
    union: set[Any] = set()
    for factor in factors:
        labels = [as_label(level) for level in factor.levels]
        faulty = [label is None and level is not None for label, level in zip(labels, factor.levels, strict=True)]
        if any(faulty):
            hint = f"It indexes `{target}`, whose labels are whole numbers or text."
            raise DataError(f"{factor.holds(faulty)}.", hint=hint)
        union.update(labels)
    union.discard(None)
    if len(set(map(type, union))) > 1:
        examples = {
            isinstance(level, str): f"{show(level)} in `{factor.column.name}`"
            for factor in factors
            for level in factor.levels
            if level is not None
        }
        hint = "Use only whole numbers or only text."
        raise DataError(f"The labels of `{target}` mix {examples[False]} with {examples[True]}.", hint=hint)
    _warn_of_lookalikes(target, [label for label in union if isinstance(label, str)])
    for factor in factors:
        if (ranking := numbered(factor.column.ranking)) and union <= ranking.keys():
            return tuple(sorted(union, key=ranking.__getitem__))
    return tuple(sorted(union))


def _warn_of_lookalikes(target: str, labels: list[str]) -> None:
    """Not an error, since case can matter. In codes as short as `Aa` and `AA` it usually does."""
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(label.strip().casefold(), label)
        if other != label and max(len(label), len(other)) > 2:
            pair = " and ".join(map(show, sorted((label, other))))
            warnings.warn(f"{pair} differ only in case or spaces, but are two elements of `{target}`.", stacklevel=2)
            return


def look_up(factor: Factor, target: str, labels: Sequence[Any]) -> np.ndarray:
    """The position of each value among the labels of `target`."""
    positions = numbered(labels)
    unknown = [level is not None and level not in positions for level in factor.levels]
    if any(unknown):
        first = factor.levels[unknown.index(True)]
        hint = nearest(first, (label for label in labels if isinstance(label, str))) if isinstance(first, str) else None
        raise DataError(
            f"{factor.holds(unknown)}, but `{target}` has no such label.",
            hint=hint or f"The other data on `{target}` have the labels {show_some(labels)}.",
        )
    return factor.encode(positions)


def to_positions(column: Column, need: Need, size: int, sized_by: str | None) -> np.ndarray:
    """Check the positions in an object that the column `sized_by` sizes, or else its declaration."""
    target = need.indexes
    use_labels = (
        f"To use labels, give `{sized_by}` as a dict from label to value."
        if sized_by
        else f"To use labels, let the data give the size: `object {target} : FinSet`."
    )
    if column.values.dtype == object:
        fault = column.not_numeric or _not_numbers(column)
        raise DataError(fault.message, hint=f"It must hold positions in `{target}`, 0 to {size - 1}. {use_labels}")
    positions = to_numbers(column, need)
    faulty = (positions < 0) | (positions >= size) | (np.floor(positions) < positions)
    if faulty.any():
        from_one = np.nanmin(positions) >= 1 and np.nanmax(positions) == size
        hint = f"Positions start at 0: subtract 1 from `{column.name}`. {use_labels}" if from_one else use_labels
        message = f"{column.holds(faulty)}, but positions in `{target}` are the whole numbers 0 to {size - 1}."
        raise DataError(message, hint=hint)
    return positions
