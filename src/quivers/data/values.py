"""A column's values as float64: numbers, positions in an object, or codes for its levels."""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quivers.data.containers import NUMBER_TYPES, Column
from quivers.data.dataset import Dataset, Need, Object
from quivers.data.dates import (
    WRITE_ISO,
    ParsedDates,
    complete_parses,
    is_date,
    parse_dates,
    spell,
    spell_dates,
    to_days,
)
from quivers.data.labels import (
    TRUTHS,
    Label,
    any_label,
    as_numbers,
    folded,
    in_order,
    lookalikes,
    numbered,
    place_of,
    scale_of,
    show,
    show_some,
    with_other_spellings,
)
from quivers.errors import DataError, Span, nearest, raise_all

# These may be labels, so they count as missing only among numbers.
MISSING_NUMBER = ["", "na", "n/a", "nan", "null", "none", "."]
# One letter alone could stand for anything, so both of a pair must be there.
_INITIALS = ({"y": 1.0, "n": 0.0}, {"t": 1.0, "f": 0.0})
_DATE_NAME = re.compile(r"(.*[\W_])?(date|day|datetime|timestamp)", re.IGNORECASE)
# From 1982 to 2064, and from 1900 to 2100.
_DATE_CODES = {(30_000, 60_000): "a spreadsheet's dates without their format", (19_000_101, 21_001_231): "YYYYMMDD"}
# What a text stands for in a column that does not hold it.
_ABSENT = -1.0
# Fractions pass for measurements if there are more than this many, or more than the second and they seldom repeat.
_MOST_FRACTIONS, _FEW_FRACTIONS = 50, 12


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
                numbering = numbered(dict.fromkeys(items))
            except TypeError:
                raise DataError(f"`{column.name}` holds lists or other values that cannot be labels.") from None
            return cls(column, list(numbering), np.fromiter(map(numbering.__getitem__, items), np.intp, len(items)))
        distinct, codes = np.unique(flat, return_inverse=True)
        levels = spell(distinct) if flat.dtype.kind == "M" else distinct.tolist()
        return cls(column, [level if level == level else None for level in levels], codes)

    @classmethod
    def of(cls, column: Column) -> Factor:
        """As labels, with each date and number in one spelling."""
        factor = cls.as_written(column)
        labels = spell_dates(factor.levels) if column.values.dtype == object else factor.levels
        if not set(map(type, labels)) <= {str, int, bool, type(None)}:
            labels = [None if label is None else any_label(label) for label in labels]
        if labels is not factor.levels:
            numbering = numbered(dict.fromkeys(labels))
            factor = cls(column, list(numbering), np.array([numbering[label] for label in labels])[factor.codes])
        return factor

    def checked(self, may_be_missing: bool = False) -> Factor:
        if self.column.values.dtype.kind == "f":
            _check_finite(self.column, self.column.values)
        if not may_be_missing and None in self.levels:
            raise _missing(self.column, self.codes == self.levels.index(None))
        return self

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
        truths = next((pair for pair in _INITIALS if distinct == pair.keys()), TRUTHS)
        if distinct & truths.keys():
            if not distinct <= truths.keys():
                faulty = given & [word not in truths for word in words]
                raise DataError(f"{self.holds(faulty)}.", hint="Other cells hold yes or no. Write one of those, or NA.")
            return self.spread([truths.get(word, np.nan) for word in words])
        texts = [self.levels[at] for at in np.flatnonzero(given)]
        if not (found := parse_dates(texts)):
            return None
        best = found[0]
        if best.failures.any():
            faulty = given.copy()
            faulty[given] = best.failures
            hint = f"Its other cells hold dates, and this is not one in the same spelling. {WRITE_ISO}"
            raise DataError(f"{self.holds(faulty)}.", hint=hint)
        self._refuse_ambiguous(found, given)
        if not best.has_year:
            raise DataError(f"{self.holds(given)}, which has no year.", hint=WRITE_ISO)
        if not best.form and re.fullmatch(r"\d+:\d+", texts[0].strip()):
            hint = "That could be hours and minutes, or minutes and seconds. Write all three, as in 00:12:30."
            raise DataError(f"{self.holds(given)}.", hint=hint)
        days = np.full(len(words), np.nan)
        days[given] = to_days(best.moments)
        return self.spread(days)

    def check_dates(self) -> None:
        """Labels that are surely dates must say which ones, since that decides their order and what they match."""
        found = complete_parses(self.levels)
        if found and found[0].are_days:
            self._refuse_ambiguous(found, np.array([level is not None for level in self.levels]))

    def _refuse_ambiguous(self, found: Sequence[ParsedDates], given: np.ndarray) -> None:
        best, *others = (parsed.moments for parsed in found if not parsed.failures.any())
        for other in others:
            if (differs := best != other).any():
                faulty, at = given.copy(), int(differs.argmax())
                faulty[given] = differs
                either = " or ".join(map(str, spell(np.array([best[at], other[at]]))))
                raise DataError(f"{self.holds(faulty)}.", hint=f"That is ambiguous: it could be {either}. {WRITE_ISO}")


def _check_finite(column: Column, numbers: np.ndarray) -> None:
    if (infinite := np.isinf(numbers)).any():
        raise DataError(f"{column.holds(infinite)}.", hint="Data must be finite.")


def _missing(column: Column, is_missing: np.ndarray) -> DataError:
    hint = "Only observed data may be missing. Fill in the value or drop its row."
    return DataError(f"{column.holds(is_missing)}.", hint=hint)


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
        fault = _not_numbers(column)
        raise DataError(fault.message, hint=fault.hint)
    if column.file and column.values.dtype.kind in "iuf" and _DATE_NAME.fullmatch(column.name):
        _warn_of_coded_dates(column, numbers)
    if column.values.dtype.kind not in "biu" and not need.holds_ends and not np.isfinite(numbers).all():
        _check_finite(column, numbers)
        if not (need.observed or need.holds_weights):
            raise _missing(column, np.isnan(numbers))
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
    if column.not_numeric:
        return column.not_numeric
    items = column.values.ravel().tolist()
    for is_faulty, hint in (
        (lambda item: not spells_number(item), "The program reads it as a number."),
        (lambda item: not isinstance(item, NUMBER_TYPES), "It is text, not a number. Convert the column first."),
    ):
        faulty = np.array([item is not None and is_faulty(item) for item in items])
        if faulty.any():
            return DataError(f"{column.holds(faulty)}.", hint=hint)
    return DataError(f"`{column.name}` cannot be read as numbers.")


def spells_number(item: Any) -> bool:
    try:
        float(item)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def to_levels(factor: Factor, need: Need) -> tuple[np.ndarray, tuple[Label, ...]]:
    """A code for each row, and the label of each code."""
    every_category = (bool(need.mentions) or need.may_be_factor) and not need.drops_levels
    found, ranking = _labels_in([factor], every_category)
    levels = need.levels or tuple(in_order(found, ranking))
    positions = with_other_spellings(numbered(levels), factor.levels)
    if any(unseen := [level is not None and level not in positions for level in factor.levels]):
        hint = "For batches, pass a categorical that has them all, or first call `model.size_params` on the whole data."
        raise DataError(f"{factor.holds(unseen)}, but in training its levels were {show_some(levels)}.", hint=hint)
    if need.may_be_factor and not need.levels:
        refuse_measurements(factor, "a factor")
        _warn_of_lookalikes(factor.column.name, [level for level in levels if isinstance(level, str)])
    if need.order and len(levels) > 1 and scale_of(levels, ranking) is None:
        raise _unranked(factor.column, levels, need.order.use, need.order.span)
    return factor.encode(positions), levels


def refuse_measurements(factor: Factor, role: str) -> None:
    """Fractions are labels where they look like a few chosen doses, and not like a continuous column."""
    column, count = factor.column, len(factor.levels)
    are_fractions = [isinstance(level, float) for level in factor.levels]
    if not any(are_fractions) or column.is_categorical:
        return
    are_round = all(float(f"{level:.6g}") == level for level in factor.levels if isinstance(level, float))
    if count > _MOST_FRACTIONS or (2 * count > column.values.size and (count > _FEW_FRACTIONS or not are_round)):
        raise DataError(
            f"{factor.holds(are_fractions)}. With {count:,} different values it looks continuous, but it is {role}.",
            hint="If each value does label a group, pass the column as a categorical.",
        )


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
        factor.check_dates()
    union, ranking = _labels_in(factors, every_category)
    if len({isinstance(label, str) for label in union}) > 1:
        examples = {
            isinstance(level, str): f"{show(level)} in `{factor.column.name}`"
            for factor in factors
            for level in (*factor.column.ranking, *factor.levels)
            if level is not None
        }
        hint = "Use only numbers or only text."
        raise DataError(f"The labels of `{target}` mix {examples[False]} with {examples[True]}.", hint=hint)
    _warn_of_lookalikes(target, [label for label in union if isinstance(label, str)])
    return tuple(in_order(union, ranking)), ranking


def _warn_of_lookalikes(target: str, labels: list[str]) -> None:
    """Not an error, since case can matter. In codes as short as `Aa` and `AA` it usually does."""
    for pair in lookalikes(labels):
        if max(map(len, pair)) > 2:
            both = " and ".join(map(show, sorted(pair)))
            warnings.warn(f"{both} differ only in case or spaces, but are two elements of `{target}`.", stacklevel=2)
            return


def look_up(factor: Factor, target: Object, labels: Sequence[Any]) -> np.ndarray:
    """The position of each value among the labels of `target`."""
    positions = with_other_spellings(numbered([any_label(label) for label in labels]), factor.levels)
    unknown = [level is not None and level not in positions for level in factor.levels]
    if any(unknown):
        factor.check_dates()
        hint = about_labels(target, factor.levels[unknown.index(True)], labels)
        raise DataError(f"{factor.holds(unknown)}, but `{target.name}` has no such label.", hint=hint)
    return factor.encode(positions)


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


def to_positions(column: Column, need: Need, size: int, sized_by: str | None) -> np.ndarray:
    """Check the positions in an object that the column `sized_by` sizes, or else its declaration."""
    target = need.indexes
    if sized_by:
        use_labels = f"To use labels, give `{sized_by}` as a dict from label to value."
    elif target and not target.isidentifier():  # It came from a number in a call or a type, and cannot be declared.
        use_labels = "To use labels, declare an object without a size, and write its name in place of the size."
    else:
        use_labels = f"To use labels, let the data give the size: `object {target} : FinSet`."
    if column.values.dtype.kind in "OM":
        fault = _not_numbers(column)
        raise DataError(fault.message, hint=f"It must hold positions in `{target}`, 0 to {size - 1}. {use_labels}")
    positions = to_numbers(column, need)
    faulty = (positions < 0) | (positions >= size) | (np.floor(positions) < positions)
    if faulty.any():
        from_one = np.nanmin(positions) >= 1 and np.nanmax(positions) == size
        hint = f"Positions start at 0: subtract 1 from `{column.name}`. {use_labels}" if from_one else use_labels
        message = f"{column.holds(faulty)}, but positions in `{target}` are the whole numbers 0 to {size - 1}."
        raise DataError(message, hint=hint)
    return positions


def meaning_of(text: str, key: str, dataset: Dataset) -> float:
    """The number that a column holds where the program compares it with this text."""
    if key in dataset.dated:
        days = as_numbers([text])
        return _ABSENT if days is None else float(days[0])
    place = place_of(text, dataset.labels_of(key))
    return _ABSENT if place is None else place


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
                is_respelt = folded(text) in map(folded, labels)
                if is_whole or is_respelt or need.order or not isinstance(labels[0], str):
                    hint = nearest(text, map(str, labels)) or f"It holds {show_some(labels)}."
                    errors.append(DataError(f"`{need.name}` never holds {show(text)}.", mention.span, hint))
    raise_all(errors)
