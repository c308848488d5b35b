"""Dates and times as people spell them, read as moments in UTC.

NumPy and `strptime` parse them, since Polars' parser hangs in a forked worker once the parent has used Polars.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np

MOMENT = "datetime64[us]"
WRITE_ISO = "Write the dates as year-month-day, such as 2024-01-31."
_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
_UNREAD = np.iinfo(np.int64).min  # NumPy's NaT.

# Formats for `strptime`, of a day whose parts `_tidy` has set apart by spaces.
_DAYS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%G w%V %u")
_SHORT_DAYS = ("%d %m %y", "%m %d %y")
_PERIODS = ("%Y %m", "%m %Y", "%b %Y", "%Y %b", "%b %y", "%Y m%m", "%Y q%m", "q%m %Y", "%G w%V", "")
_YEARLESS = ("%b %d", "%d %b")

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?Z?", re.ASCII)
_CLOCK_START = re.compile(r"(?:^|[Tt\s])(?=\d\d?:\d\d)")
_CLOCK = re.compile(
    r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)? ?(?:z|utc|gmt)?(?:([-+]\d\d):?(\d\d)?)?"
)
_COMPACT = re.compile(r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)")
# Git and C's `asctime` put the year between the time of day and its offset.
_YEAR_LAST = re.compile(r"(?<=\d) +(\d\d:\d\d:\d\d(?: UTC| GMT)?) (\d{4})\b")
_MONTHS = "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
_MONTH = re.compile(rf"\b(?:{_MONTHS}|nov(?:ember)?|dec(?:ember)?)\b")
_NOISE = re.compile(r"^(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b|(?<=\d)(?:st|nd|rd|th)\b")
_BREAKS = re.compile(r"[-/.,\s]+|(?<=\d)(?=[a-z])|(?<=[a-z]{3})(?=\d)")
_WORD = r"(?:\d{1,4}|[a-z]{3}|[qwm]\d\d?)"
_LIKELY = re.compile(rf"(?=.*\d){_WORD}(?: {_WORD}){{1,2}}")


@dataclass
class ParsedDates:
    """Texts read in one format. A text that it does not fit is NaT."""

    form: str
    moments: np.ndarray
    # Whether they surely name days. `10.01.05` and `2010-11` may as well be codes or seasons.
    are_days: bool

    @property
    def failures(self) -> np.ndarray:
        return np.isnat(self.moments)

    @property
    def has_year(self) -> bool:
        return self.form not in _YEARLESS

    @property
    def period(self) -> str | None:
        """What each text names, if that is longer than a day."""
        if self.are_days or not (self.form and self.has_year):
            return None
        return "week" if "%V" in self.form else "quarter" if "q" in self.form else "month"


def is_date(text: str) -> bool:
    return next(_forms(text), None) is not None


def parse_dates(texts: Sequence[str]) -> list[ParsedDates]:
    """The texts in every format that fits the first of them, with the best fits first."""
    if not texts or not is_date(texts[0]):
        return []
    if all(map(_ISO.fullmatch, texts)):
        with contextlib.suppress(ValueError):
            return [
                ParsedDates(_DAYS[0], np.array([text.removesuffix("Z") for text in texts], dtype=MOMENT), are_days=True)
            ]
    days, clocks = zip(*map(_split, texts), strict=True)
    times = np.fromiter(map(functools.cache(_clock), clocks), np.int64, len(texts))
    found = []
    for form in _forms(texts[0]):
        starts = np.fromiter(map(functools.cache(functools.partial(_day, form)), days), np.int64, len(texts))
        are_days = form in _DAYS or (form in _SHORT_DAYS and "/" in texts[0])
        found.append(ParsedDates(form, starts.view(MOMENT) + times.view("timedelta64[us]"), are_days))
    return sorted(found, key=lambda parsed: int(parsed.failures.sum()))


def complete_parses(labels: Sequence[Any]) -> list[ParsedDates]:
    """The labels that are not missing, in each format that fits them all."""
    texts = [label for label in labels if label is not None]
    if not texts or not isinstance(texts[0], str) or not is_date(texts[0]) or set(map(type, texts)) != {str}:
        return []
    return [parsed for parsed in parse_dates(texts) if not parsed.failures.any()]


def unambiguous_dates(labels: Sequence[Any]) -> ParsedDates | None:
    """None unless the labels are dates, on which all the formats that fit agree."""
    found = complete_parses(labels)
    return found[0] if found and all((each.moments == found[0].moments).all() for each in found) else None


def spell_dates(labels: list[Any]) -> list[Any]:
    """The labels in ISO 8601 if they are dates that can be read in just one way, and else the list itself."""
    parsed = unambiguous_dates(labels)
    if not parsed or not parsed.are_days:
        return labels
    spelt = iter(spell(parsed.moments))
    return [None if label is None else next(spelt) for label in labels]


def to_days(moments: np.ndarray) -> np.ndarray:
    """Days since 1970-01-01, with NaN for NaT."""
    return np.asarray((moments - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def spell(moments: np.ndarray) -> list[str | None]:
    """ISO 8601, which sorts in order of time, with a time of day only where there is one."""
    return [None if text == "NaT" else text for text in np.datetime_as_string(moments, "auto").tolist()]


def _forms(text: str) -> Iterator[str]:
    day, clock = _split(text)
    if (_LIKELY.fullmatch(_tidy(day)) if day else clock) and _clock(clock) != _UNREAD:
        yield from (form for form in (*_DAYS, *_SHORT_DAYS, *_PERIODS, *_YEARLESS) if _day(form, day) != _UNREAD)


def _split(text: str) -> tuple[str, str]:
    if ":" not in text:
        text = _COMPACT.sub(r"\1-\2-\3 \4:\5:\6", text)
    start = _CLOCK_START.search(text := _YEAR_LAST.sub(r" \2 \1", text))
    return (text[: start.start()], text[start.end() :]) if start else (text, "")


def _tidy(day: str) -> str:
    words = _BREAKS.sub(" ", _NOISE.sub("", day.strip().lower())).strip()
    return _MONTH.sub(lambda month: month[0][:3], words)


def _day(form: str, text: str) -> int:
    """In microseconds since 1970. A month, quarter or week stands for its first day, and no day at all for 0."""
    text = _tidy(text)
    if not form:
        return _UNREAD if text else 0
    if form.endswith("%V"):
        text, form = f"{text} 1", f"{form} %u"
    elif form in _YEARLESS:
        text, form = f"{text} 2000", f"{form} %Y"
    try:
        day = datetime.strptime(text, form)
        if "q" in form:
            day = day.replace(month=3 * day.month - 2)
    except ValueError:
        return _UNREAD
    return (day - _EPOCH) // _MICROSECOND


def _clock(text: str) -> int:
    """In microseconds since midnight in UTC."""
    if not text:
        return 0
    parts = _CLOCK.fullmatch(text.strip().lower())
    if not parts or int(parts[1]) > (12 if parts[4] else 24):
        return _UNREAD
    hour, minute, second, half, zone, zone_minute = parts.groups()
    minutes = 60 * (int(hour) % 12 + 12 * (half == "p") if half else int(hour)) + int(minute)
    if zone:
        minutes -= 60 * int(zone) + int(zone[0] + (zone_minute or "0"))
    return 60_000_000 * minutes + round(1e6 * float((second or "0").replace(",", ".")))
