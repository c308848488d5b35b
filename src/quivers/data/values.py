"""A column's values as float64: numbers, positions in an object, or codes for its levels."""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from quivers.data.column import Column, show, show_some
from quivers.data.containers import NUMBER_TYPES
from quivers.data.dates import is_date, to_days
from quivers.data.factors import Factor, any_label, as_label, check_finite, check_missing, numbered
from quivers.data.joins import about_labels
from quivers.data.needs import Label, Need, Object
from quivers.data.order import in_order, scale_of
from quivers.errors import DataError, Span

_DATE_NAME = re.compile(r"(.*[\W_])?(date|day|datetime|timestamp)", re.IGNORECASE)
# From 1982 to 2064, and from 1900 to 2100.
_DATE_CODES = {(30_000, 60_000): "a spreadsheet's dates without their format", (19_000_101, 21_001_231): "YYYYMMDD"}


def to_numbers(column: Column, need: Need) -> np.ndarray:
    if column.values.dtype.kind == "M":
        numbers = to_days(column.values)
    elif column.values.dtype != object:
        numbers = np.array(column.values, dtype=np.float64, order="C")
    elif column.codes:
        numbers = Factor.as_written(column).encode(column.codes)
    elif (meant := Factor.as_written(column).as_numbers()) is not None:
        numbers = meant
    else:
        fault = column.not_numeric or _not_numbers(column)
        raise DataError(fault.message, hint=fault.hint)
    if column.file and column.values.dtype.kind in "iuf" and _DATE_NAME.fullmatch(column.name):
        _warn_of_coded_dates(column, numbers)
    if column.values.dtype.kind not in "biu" and not np.isfinite(numbers).all():
        check_finite(column, numbers)
        check_missing(column, need, np.isnan(numbers))
    return numbers


def holds_dates(column: Column) -> bool:
    if column.values.dtype != object or column.codes:
        return column.values.dtype.kind == "M"
    first = next((item for item in column.values.flat if item is not None), None)
    return is_date(first) if isinstance(first, str) else isinstance(first, datetime.date | np.datetime64)


def _warn_of_coded_dates(column: Column, numbers: np.ndarray) -> None:
    given = numbers[~np.isnan(numbers)]
    for (low, high), code in _DATE_CODES.items():
        if given.size and low <= given.min() and given.max() <= high:
            message = f"`{column.name}` holds numbers such as {show(given[0])}, which look like {code}."
            warnings.warn(
                f"{message} They are read as they stand. For days since 1970, write 2024-01-31.", stacklevel=2
            )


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


def to_levels(column: Column, need: Need) -> tuple[np.ndarray, tuple[Label, ...]]:
    """A code for each row, and the label of each code."""
    factor = Factor.of(column, need)
    found, ranking = _labels_in([factor], every_category=bool(need.mentions))
    levels = tuple(in_order(found, ranking))
    if need.order and len(levels) > 1 and scale_of(levels, ranking) is None:
        raise _unranked(column, levels, need.order.use, need.order.span)
    return factor.positions_in(levels), levels


def _labels_in(factors: Sequence[Factor], every_category: bool) -> tuple[list[Label], tuple[Label, ...]]:
    """The distinct values, and the categories of a column that has them all."""
    found = {any_label(level) for factor in factors for level in factor.levels if level is not None}
    rankings = (tuple(map(any_label, factor.column.ranking)) for factor in factors)
    ranking = next((each for each in rankings if each and found <= set(each)), ())
    return list(ranking if ranking and every_category else found), ranking


def _unranked(column: Column, levels: Sequence[Label], use: str, span: Span | None = None) -> DataError:
    message = f"{use} needs the values of `{column.name}` in order, but they have none: {show_some(levels)}."
    return DataError(message, span, "Pass an ordered categorical or a Polars `Enum`, or number them.")


def categories_of(
    factors: Sequence[Factor], count: int | None, owner: str, must_rank: bool
) -> tuple[tuple[Label, ...], tuple[Label, ...]]:
    """The labels and ranking of an outcome's `count` categories. No labels if its values are positions."""
    column = factors[0].column
    found, ranking = _labels_in(factors, every_category=True)
    if count is not None and len(found) > count:
        found, _ = _labels_in(factors, every_category=False)
    levels = tuple(in_order(found, ranking))
    are_numbers = all(factor.column.values.dtype.kind in "biuf" for factor in factors)
    if count is not None and are_numbers and len(levels) != count:
        # Ratings from 1 differ from positions only where the highest is used.
        is_rated = count in levels[1:] and set(levels) <= set(range(1, count + 1))
        return tuple(range(1, count + 1)) * is_rated, ()
    if count is not None and levels == tuple(range(count)) and not ranking:
        return (), ()
    if levels and count not in (None, len(levels)):
        message = f"`{column.name}` has the {len(levels)} categories {show_some(levels)}, but {owner} has {count}."
        raise DataError(message, hint="To count categories that never occur, pass a categorical that has them all.")
    if must_rank and len(levels) > 1 and scale_of(levels, ranking) is None:
        raise _unranked(column, levels, owner.capitalize())
    return levels, ranking


def sorted_union(
    target: str, factors: Sequence[Factor], every_category: bool
) -> tuple[tuple[Label, ...], tuple[Label, ...]]:
    """The labels of all the columns that index into `target`, and their ranking."""
    for factor in factors:
        faulty = [level is not None and as_label(level) is None for level in factor.levels]
        if any(faulty):
            hint = f"It indexes `{target}`, whose labels are whole numbers or text."
            raise DataError(f"{factor.holds(faulty)}.", hint=hint)
        factor.check_dates()
    union, ranking = _labels_in(factors, every_category)
    if len(set(map(type, union))) > 1:
        examples = {
            isinstance(level, str): f"{show(level)} in `{factor.column.name}`"
            for factor in factors
            for level in (*factor.column.ranking, *factor.levels)
            if level is not None
        }
        hint = "Use only whole numbers or only text."
        raise DataError(f"The labels of `{target}` mix {examples[False]} with {examples[True]}.", hint=hint)
    _warn_of_lookalikes(target, [label for label in union if isinstance(label, str)])
    return tuple(in_order(union, ranking)), ranking


def _warn_of_lookalikes(target: str, labels: list[str]) -> None:
    """Not an error, since case can matter. In codes as short as `Aa` and `AA` it usually does."""
    spellings: dict[str, str] = {}
    for label in labels:
        other = spellings.setdefault(label.strip().casefold(), label)
        if other != label and max(len(label), len(other)) > 2:
            pair = " and ".join(map(show, sorted((label, other))))
            warnings.warn(f"{pair} differ only in case or spaces, but are two elements of `{target}`.", stacklevel=2)
            return


def look_up(factor: Factor, target: Object, labels: Sequence[Any]) -> np.ndarray:
    """The position of each value among the labels of `target`."""
    positions = numbered(labels)
    fractions = (level for level in factor.levels if isinstance(level, float))
    positions |= {level: positions[str(level)] for level in fractions if str(level) in positions}
    unknown = [level is not None and level not in positions for level in factor.levels]
    if any(unknown):
        factor.check_dates()
        hint = about_labels(target, factor.levels[unknown.index(True)], labels)
        raise DataError(f"{factor.holds(unknown)}, but `{target.name}` has no such label.", hint=hint)
    return factor.encode(positions)


def to_positions(column: Column, need: Need, size: int, sized_by: str | None) -> np.ndarray:
    """Check the positions in an object that the column `sized_by` sizes, or else its declaration."""
    target = need.indexes
    use_labels = (
        f"To use labels, give `{sized_by}` as a dict from label to value."
        if sized_by
        else f"To use labels, let the data give the size: `object {target} : FinSet`."
    )
    if column.values.dtype.kind in "OM":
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
