"""Labels: how they are spelt and shown, the order that they mean, and how many steps lie between them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from typing import Any

import numpy as np

from quivers.data.dates import MOMENT, spell, spell_dates, to_days, unambiguous_dates

Label = int | float | str
_LARGEST_EXACT_FLOAT = 2**53
# The significant digits that single and double precision always keep.
_SINGLE_DIGITS, _DOUBLE_DIGITS = 6, 15
TRUTHS = {"yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0}
_INTERVAL = re.compile(r"[(\[]([^,]+),([^,]+)[)\]]")
# What `[step=…]` may name, in days or in months.
_DAY_UNITS = {"second": 1 / 86_400, "minute": 1 / 1440, "hour": 1 / 24, "day": 1.0, "week": 7.0}
_MONTH_UNITS = {"month": 1.0, "quarter": 3.0, "year": 12.0}
UNITS = (*_DAY_UNITS, *_MONTH_UNITS)
_CYCLES = [
    "january february march april may june july august september october november december",
    "monday tuesday wednesday thursday friday saturday sunday",
]
# A hyphen is a sign only at the start or where nothing else fits. `1.10` beside `1.9` is no decimal.
_NUMBERS = [re.compile(each) for each in (r"((?:^-)?\d+(?:\.\d+)?)", r"(-?\d+(?:\.\d+)?)", r"(\d+)")]
_PERIODS = ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%b-%y", "%Y %b", "%YM%m", "%G-W%V", "%GW%V")
_QUARTERS = ("%YQ{}", "%Yq{}", "%Y-Q{}", "%Y Q{}", "Q{} %Y", "Q{}-%Y")


def as_label(value: Any) -> int | str | None:
    """Text or a whole number. Only these serve as labels unasked, as other numbers may be measurements."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int | np.integer | np.bool_):
        return int(value)
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < _LARGEST_EXACT_FLOAT:
        return int(value)
    return None


def any_label(value: Any) -> Label:
    """What is neither text nor a number, such as an interval or a tuple, is called by how it prints."""
    label = as_label(value)
    if label is not None:
        return label
    if not (isinstance(value, float | np.floating) and math.isfinite(value)):
        return str(value)
    # Without the rounding error of either precision, so that 0.3 is one label however it was stored or computed.
    number, short = float(value), float(f"{value:.{_SINGLE_DIGITS}g}")
    is_single = abs(short) < 1e38 and float(np.float32(short)) == number
    number = short if is_single else float(f"{number:.{_DOUBLE_DIGITS}g}")
    return as_label(number) or number


def spelt_number(text: str) -> Label | None:
    """The numeric label that a text spells. Yes and true are 1, and no and false 0."""
    try:
        return any_label(float(text))
    except ValueError:
        return as_label(TRUTHS.get(folded(text)))


def folded(label: Any) -> str:
    """What is left of a label without its case and padding."""
    return str(label).strip().casefold()


def lookalikes(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each text that differs from an earlier one only in case or padding, after that one."""
    spellings: dict[str, str] = {}
    for text in texts:
        if (first := spellings.setdefault(folded(text), text)) != text:
            yield first, text


def show(value: Any) -> str:
    """A value as a message quotes it."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return "a missing value" if np.isnat(value) else str(value).removesuffix("T00:00:00.000000")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or (isinstance(value, float) and value != value):
        return "a missing value (NaN)"
    text = repr(value).removesuffix(".0")
    return text if len(text) <= 60 else text[:59] + "…"


def show_some(values: Sequence[Any] | np.ndarray) -> str:
    """The first few values, as a message lists them."""
    return ", ".join(map(show, values[:6])) + (", …" if len(values) > 6 else "")


def numbered(labels: Collection[Any]) -> dict[Any, int]:
    """The position of each label."""
    return dict(zip(labels, range(len(labels)), strict=True))


def positions_of(labels: Iterable[Any], known: Mapping[Any, int]) -> np.ndarray:
    """−1 for a label that is not known."""
    return np.array([known.get(label, -1) for label in labels], dtype=np.intp)


def with_other_spellings(positions: dict[Any, int], wanted: Iterable[Any]) -> dict[Any, int]:
    """Also the `wanted` labels that are one known label in another type or precision."""
    if not (unknown := [label for label in wanted if label not in positions]):
        return positions
    known = defaultdict(list)
    for label in positions:
        known[_roughly(_meaning(label))].append(label)
    found = dict(positions)
    for label in unknown:
        same = [each for each in known.get(_roughly(_meaning(label)), ()) if _are_same(label, each)]
        if len(same) == 1:
            found[label] = positions[same[0]]
    return found


def _meaning(label: Any) -> Any:
    """The number or the interval that a text spells. Digits alone may well be another id, as 007 is."""
    if not isinstance(label, str):
        return label
    if ends := interval_ends(label):
        return label[0], *map(any_label, ends), label[-1]
    number = spelt_number(label)
    is_number = isinstance(number, float) or (number is not None and ("." in label or folded(label) in TRUTHS))
    return number if is_number else label


def _roughly(meaning: Any) -> Any:
    """A fraction as the label that it would be in single precision."""
    return any_label(np.float32(meaning)) if isinstance(meaning, float) and abs(meaning) < 1e38 else meaning


def _are_same(first: Any, second: Any) -> bool:
    """For labels that are roughly equal. Two texts that differ stay two labels, unless they are intervals."""
    if isinstance(first, str) and isinstance(second, str):
        return interval_ends(first) is not None
    ours, theirs = _meaning(first), _meaning(second)
    are_fractions = isinstance(ours, float) and isinstance(theirs, float)
    return bool(ours == theirs or (are_fractions and _roughly(ours) in (ours, theirs)))


def interval_ends(label: Any) -> tuple[float, float] | None:
    """Those of a bin such as `(5, 10]`."""
    match = _INTERVAL.fullmatch(label) if isinstance(label, str) else None
    try:
        return (float(match[1]), float(match[2])) if match else None
    except ValueError:
        return None


def recoded(codes: np.ndarray, by_code: Sequence[float] | np.ndarray) -> np.ndarray:
    """Each code's entry in a table. A missing code stays missing."""
    return np.append(by_code, np.nan)[np.nan_to_num(codes, nan=-1).astype(int)]


def place_of(text: str, labels: Sequence[Label]) -> int | None:
    """The position of the label that a program's text stands for."""
    spellings = {text, spell_dates([text])[0]}
    place = next((at for at, label in enumerate(labels) if str(label) in spellings), None)
    if place is None and not text.isdigit() and (number := spelt_number(text)) in labels:
        return labels.index(number)
    return place


@dataclass(frozen=True)
class Scale:
    """Labels as points on a line."""

    values: np.ndarray
    # The labels of other points, or None if they cannot be spelt.
    spell: Callable[[np.ndarray], Sequence[Label] | None]
    # For dates: the size of each unit of the calendar that they can be counted in.
    units: dict[str, float] | None = None
    # Periods such as `2024-Q1` have a step of their own.
    period: float | None = None
    # After how many the names of months or weekdays come round again.
    cycle: int | None = None


def scale_of(labels: Sequence[Any], ranking: Sequence[Any] = (), in_days: bool = False) -> Scale | None:
    """None for text that has no order. Dates that are whole months apart count in months, unless `in_days`."""
    if not len(labels):
        return None
    natural = _of_numbers(labels)
    if natural is None and all(isinstance(label, str) for label in labels):
        natural = _of_dates(labels, in_days) or _of_names(labels) or _of_intervals(labels) or _of_numbered(labels)
    ranks = numbered(ranking)
    if not all(label in ranks for label in labels):
        return natural
    values = np.array([ranks[label] for label in labels], dtype=np.float64)
    is_measured = natural and (natural.units or not isinstance(labels[0], str))
    if natural and is_measured and np.array_equal(natural.values.argsort(kind="stable"), values.argsort(kind="stable")):
        return natural
    return Scale(values, lambda points: [ranking[int(at)] for at in points] if points.max() < len(ranking) else None)


def in_order(labels: Sequence[Any], ranking: Sequence[Any] = ()) -> list[Any]:
    """In the order that they mean, and otherwise as they sort."""
    labels = sorted(labels, key=lambda label: (isinstance(label, str), label))
    scale = scale_of(labels, ranking)
    return [labels[at] for at in scale.values.argsort(kind="stable")] if scale else labels


def as_numbers(labels: Sequence[Label]) -> np.ndarray | None:
    """The numbers that labels are, with dates as days since 1970. None for other text."""
    try:
        numbers = np.array(labels, dtype=np.float64)
        return numbers if np.isfinite(numbers).all() else None
    except ValueError:
        parsed = unambiguous_dates(labels)
        return to_days(parsed.moments) if parsed and parsed.has_year else None


def numbers_of(labels: Sequence[Label]) -> np.ndarray | None:
    """The numbers that a column of these labels is read as, with yes and no as 1 and 0."""
    if all(folded(label) in TRUTHS for label in labels):
        return np.array([TRUTHS[folded(label)] for label in labels])
    return as_numbers(labels)


def _of_numbers(labels: Sequence[Any]) -> Scale | None:
    """Older results keep fractions as text, so numbers may come mixed with it."""
    if all(isinstance(label, str) for label in labels):
        return None
    try:
        values = np.array(labels, dtype=np.float64).reshape(len(labels))
    except (TypeError, ValueError, OverflowError):
        return None
    return Scale(values, lambda points: list(map(any_label, points.round(9).tolist())))


def _of_intervals(labels: Sequence[str]) -> Scale | None:
    """Bins such as `(5, 10]`, each one step on from the last."""
    ends = list(takewhile(bool, map(interval_ends, labels)))
    if len(ends) < len(labels):
        return None
    ranks = numbered(sorted(set(filter(None, ends))))
    return Scale(np.array([ranks[each] for each in ends], dtype=np.float64), lambda points: None)


def _of_numbered(labels: Sequence[str]) -> Scale | None:
    """Text that differs only in a number, such as `week2` and `week10`."""
    for pattern in _NUMBERS if any(map(str.isdigit, labels[0])) else ():
        first, rows = pattern.split(labels[0]), []
        for label in labels:
            rows.append(parts := pattern.split(label))
            if parts[::2] != first[::2]:
                break
        else:
            varying = [at for at in range(1, len(first), 2) if any(row[at] != first[at] for row in rows)]
            at = varying[0] if varying else len(first) - 2
            values = np.array([float(row[at]) for row in rows])
            fractions = [row[at].partition(".")[2] for row in rows]
            is_version = len(set(map(len, fractions))) > 1 and any(each[1:].endswith("0") for each in fractions)
            if len(varying) <= 1 and not is_version and len(np.unique(values)) == len(set(labels)):
                return Scale(values, _filling_in(first, at, min(len(row[at]) for row in rows)))
    return None


def _filling_in(parts: list[str], at: int, width: int) -> Callable[[np.ndarray], list[Label]]:
    before, after = "".join(parts[:at]), "".join(parts[at + 1 :])
    return lambda points: [f"{before}{str(any_label(x)).zfill(width)}{after}" for x in points.round(9).tolist()]


def _of_names(labels: Sequence[str]) -> Scale | None:
    """Months or weekdays, in full or cut short."""
    for names in map(str.split, _CYCLES):
        places = {name[:length]: at for at, name in enumerate(names) for length in range(3, len(name) + 1)}
        if all(label.strip(" .").casefold() in places for label in labels):
            values = np.array([places[label.strip(" .").casefold()] for label in labels], dtype=np.float64)
            return Scale(values, _naming(names, labels), cycle=len(names))
    return None


def _naming(names: list[str], like: Sequence[str]) -> Callable[[np.ndarray], list[Label]]:
    case = str.upper if like[0].isupper() else str.lower if like[0].islower() else str.title
    length = 3 if max(map(len, like)) <= 4 else None
    return lambda points: [case(names[int(at) % len(names)][:length]) for at in points]


def _of_dates(labels: Sequence[str], in_days: bool) -> Scale | None:
    parsed = unambiguous_dates(labels)
    if parsed is None:
        return None
    moments, first = parsed.moments, parsed.moments[0]
    period = (_DAY_UNITS | _MONTH_UNITS)[parsed.period] if parsed.period else None

    def spelt(points: np.ndarray) -> Sequence[Any] | None:
        return spell(points) if parsed.are_days else _spelt_like(labels[0], first, points)

    months = moments.astype("datetime64[M]")
    # Each lies equally far from the start of its month, or from the end.
    for shift in np.array(() if in_days or not parsed.form or parsed.period == "week" else (0, 1), "timedelta64[M]"):
        offsets = moments - (months + shift)
        if (offsets == offsets[0]).all():
            return Scale(
                (months + shift).astype(np.float64),
                lambda points, by=offsets[0]: spelt(points.round().astype(int).astype("datetime64[M]") + by),  # type: ignore[misc]
                _MONTH_UNITS,
                period,
            )
    return Scale(
        (moments - first) / np.timedelta64(1, "D"),
        lambda points: spelt(first + (points * 86_400_000).round().astype("timedelta64[ms]")),
        _DAY_UNITS,
        period,
    )


def _spelt_like(label: str, moment: np.datetime64, others: np.ndarray) -> list[Label] | None:
    """Other periods, in the spelling of one."""

    def spelt(form: str, when: datetime) -> str:
        return when.strftime(form.format((when.month + 2) // 3))

    own, *whens = np.append(moment, others).astype(MOMENT).tolist()
    form = next((form for form in (*_PERIODS, *_QUARTERS) if spelt(form, own) == label), None)
    return None if form is None else [spelt(form, when) for when in whens]
