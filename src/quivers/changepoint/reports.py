"""`detect` reports the changes in a table: in one series, in several together, or in each of many."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from os import PathLike
from typing import Any

import numpy as np

from quivers.changepoint import findings
from quivers.changepoint.effects import Effect
from quivers.changepoint.filter import Lattice
from quivers.changepoint.offline import Segmentation, segment, with_gaps
from quivers.changepoint.program import Outline
from quivers.changepoint.repetitions import FEWEST_RUNS, Runs, mean_of_replicates, run_sizes
from quivers.changepoint.roles import (
    as_written,
    column_named,
    columns_of,
    find_key_column,
    find_time,
    holds_quantities,
    parts_of,
    take_rows,
    time_column,
    without_calendar,
)
from quivers.changepoint.series import periods_by, read_series, read_times, refuse_for_programs
from quivers.changepoint.steps import steady_trend
from quivers.changepoint.times import Timeline, read_season
from quivers.data.containers import Column, is_frame, match_keys, to_column
from quivers.data.dates import is_date
from quivers.data.labels import show_some
from quivers.data.read import read_tables
from quivers.errors import DataError, QuiversError
from quivers.results.tabular import Table
from quivers.util import printable, require_count

DEFAULT_FDR = 0.05
# Of trends, and of seasons.
_MOST_REMARKS = 5
_FIGURES = ("what", "direction", "before", "after", "change", "lower", "upper", "percent", "probability")


class _TooShort(DataError):
    """A new series, which is no fault."""


@dataclass(frozen=True)
class Series:
    """One series of a report. `places` are those of its values in the segmentation, which may have gaps.

    `times` are its rows' in steps. The readings of one run share theirs.
    """

    name: str
    columns: list[str]
    segmentation: Segmentation
    places: np.ndarray
    timeline: Timeline | None
    labels: list[str] | None
    times: np.ndarray

    @property
    def seasons(self) -> dict[str, list[float]]:
        """The periods, in steps, of those that were taken out of each column."""
        return {name: own for name, own in zip(self.columns, self.segmentation.seasons, strict=False) if own}

    def trends(self, least: findings.LeastChange) -> Iterator[dict[str, Any]]:
        """The default model's columns that have a clear slope in the last segment."""
        if isinstance(self.segmentation.lattice, Lattice):
            return
        start, noises = max(self.segmentation.changepoints, default=0), self.segmentation.lattice.noises
        table = mean_of_replicates(self.segmentation.series, self.times)[start:].T
        for column, values, noise in zip(self.columns, table, noises, strict=False):
            if not (ends := steady_trend(*noise.adjusted(values, self.times[start:]))):
                continue
            (before, after), first = ends, start + int((values == values).argmax())
            if least.allows(after - before, before):
                yield {"series": self.name, **self.when(first), "column": column} | {
                    "direction": "increase" if after > before else "decrease",
                    "before": before,
                    "after": after,
                    "percent": 100 * (after - before) / abs(before) if before else np.nan,
                }

    def index(self, place: int) -> int:
        """Of the first value from a place on."""
        return int(np.searchsorted(self.places, place))

    def when(self, index: int) -> dict[str, Any]:
        time, label = self.timeline and self.timeline.written[index], self.labels and self.labels[index]
        return {"index": index, "time": time, "label": label}

    def probability(self, place: int) -> float:
        """Of a change within five values."""
        if len(self.places) == len(self.segmentation.probability):  # Without gaps, several there count as one.
            return float(self.segmentation.lattice.nearby[place])
        index, last = self.index(place), len(self.places) - 1
        first, stop = self.places[index - 6] + 1 if index > 5 else 0, self.places[min(index + 5, last)] + 1
        return min(self.segmentation.probability[first:stop].sum().item(), 1.0)


class Report(Table):
    """A row for each column that each change touched. `effects` has them as dicts, with further figures.

    `series` holds each series by name, and `skipped` says why any could not be analysed. `trends` has the columns
    that have been rising or falling steadily, which is no change.
    """

    def __init__(
        self,
        effects: list[dict[str, Any]],
        series: dict[str, Series],
        skipped: dict[str, str],
        shown: Sequence[str],
        faulty: Sequence[str] = (),
        trends: Sequence[dict[str, Any]] = (),
    ) -> None:
        figures = [*_FIGURES, *["q_value"] * ("series" in shown)]
        labels, values = ({name: [row[name] for row in effects] for name in names} for names in (shown, figures))
        keys = [", ".join(str(row[name]) for name in ("series", "column", "index") if name in shown) for row in effects]
        # A trend that set off with a jump is a second row of that change.
        keys = [f"{key}, slope" if key == last else key for last, key in pairwise(["", *keys])]
        formats: dict[str, str | int] = {"percent": "+.1f", "probability": ".2f", "q_value": ".1g"}
        formats |= {"before": ".5g", "after": ".5g"}
        for name in ("lower", "upper"):
            values[name] = [each if np.isfinite(each) else np.nan for each in values[name]]
        values["width"] = np.subtract(values["upper"], values["lower"]).tolist()
        notes = [f"{name} is left out. {cause}" for name, cause in skipped.items()]
        super().__init__(labels, values, keys=keys, spread="width", formats=formats, warnings=notes)
        del self._values["width"]
        self.effects, self.series, self.skipped, self._faulty = effects, series, skipped, faulty
        self.trends, self._is_many = list(trends), "series" in shown

    def remarks(self) -> list[str]:
        """What the series did that is no change: their steady trends, the largest first, and their seasons."""
        trends, seasons = [], []
        for each in sorted(self.trends, key=lambda each: -abs(each["percent"])):
            verb = "risen" if each["direction"] == "increase" else "fallen"
            percent = f" ({each['percent']:+.1f}%)" * (abs(each["percent"]) < 1e4)
            since = each["time"] or each["label"] or f"row {each['index']}"
            trends.append(
                f"{each['series' if self._is_many else 'column']} has {verb} steadily since {since}, from "
                f"{each['before']:.5g} to {each['after']:.5g}{percent}. A steady trend is no change."
            )
        for series in self.series.values():
            for column, periods in series.seasons.items():
                steps, name = " and ".join(f"{x:.5g}" for x in periods), series.name if self._is_many else column
                subject = f"Seasons of {steps} steps were" if periods[1:] else f"A season of {steps} steps was"
                seasons.append(f"{subject} taken out of {name}.")
        for lines, kind in ((trends, "a trend"), (seasons, "a season")):
            if len(lines) > _MOST_REMARKS + 1:
                lines[_MOST_REMARKS:] = [f"{len(lines) - _MOST_REMARKS:,} more have {kind}."]
        return [*map(printable, trends + seasons)]

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *self.remarks()])

    def fails(self, direction: str = "any") -> bool:
        """Whether any level moved this way, or a trend set off or steepened this way. `any` counts all changes.

        If none did but a series was left out for a fault, there is no telling, which is an error.
        """
        has_failed = findings.is_among(direction, {each for row in self.effects for each in findings.directions(row)})
        if self._faulty and not has_failed:
            message = f"There is no telling whether {show_some(self._faulty)} changed. {self.skipped[self._faulty[0]]}"
            raise DataError(printable(message))
        return has_failed

    def plot(self, path: Any = None, series: str | None = None) -> Any:
        """The figure of one series, which by default is that of the first row."""
        name = series or (self.effects[0]["series"] if self.effects else next(iter(self.series)))
        found = self.series[name if name in self.series else column_named(name, self.series, "The report")]
        result, reported = found.segmentation, {row["index"] for row in self.effects if row["series"] == found.name}
        following = np.searchsorted(found.places, np.arange(len(result.probability)))
        times = found.timeline and found.timeline.take(following)
        marks = {int(found.places[at]): found.when(at)["label"] for at in sorted(reported)}
        return result.plot(path, times, found.name if len(self.series) > 1 else None, names=found.columns, marks=marks)


def detect(
    data: Any,
    columns: str | Sequence[str] = (),
    *,
    time: str | None = None,
    label: str | None = None,
    each: bool = False,
    by: str | Sequence[str] = (),
    model: Any = None,
    hazard: Any = None,
    season: Any = None,
    min_change: float | str | None = None,
    min_length: int = 1,
    fdr: float = DEFAULT_FDR,
    sheet: str | None = None,
) -> Report:
    """The changes in a file, a DataFrame, a dict or a sequence, each with its time, direction and size.

    `columns` change together, unless `each` takes them one by one. `by` names the columns that tell the series of a
    long table apart. Many series are ranked, and the expected share of false changes is at most `fdr`.
    """
    least, season = findings.LeastChange.of(min_change), read_season(season)
    require_count("min_length", min_length, 1)
    if not 0 < fdr <= 1:
        raise QuiversError(f"`fdr` is a share above 0 and at most 1, not {fdr!r}.")
    outline = None if model is None else Outline(model)
    if outline:
        refuse_for_programs(season=season)
    source = _Source(data, sheet, _listed(columns), time, label, each, _listed(by), outline)
    series, skipped, faulty, found = {}, {}, [], []
    for name, names, rows in source.groups():
        try:
            one = source.analyse(name, names, rows, hazard, season)
            found += [(one, *each) for each in _effects(one, min_length, source.is_many)]
            series[name] = one
        except QuiversError as error:
            if not source.is_many:
                raise
            skipped[name] = " ".join(filter(None, [error.message, error.hint]))
            faulty += [name] * (not isinstance(error, _TooShort))
    if not series:
        name, cause = next(iter(skipped.items()), ("The table", "It has no rows."))
        raise DataError(printable(f"No series could be analysed. {name}: {cause}"))
    two_levels = {name: source.is_many and _has_two_levels(one) for name, one in series.items()}
    ranked = zip(found, findings.q_values([(one.name, *p) for one, *_, p in found], two_levels).tolist(), strict=True)
    kept = [(one, at, effect, q) for (one, at, effect, _), q in ranked if q <= fdr]
    kept.sort(key=lambda row: -findings.standard_size(row[2]) if source.is_many else row[1])
    effects = [
        {"series": one.name, **one.when(one.index(at)), **row, "probability": one.probability(at)}
        | ({"q_value": q} if source.is_many else {})
        for one, at, effect, q in kept
        for row in least.describe(effect)
    ]
    has_column = not source.is_many or outline is not None
    shown = {"series": source.is_many, "column": has_column, "index": True, "time": source.time, "label": source.label}
    trends = [trend for one in series.values() for trend in one.trends(least)]
    return Report(effects, series, skipped, [name for name, is_shown in shown.items() if is_shown], faulty, trends)


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else [*map(str, () if names is None else names)]


def _has_two_levels(series: Series) -> bool:
    readings = mean_of_replicates(series.segmentation.series[series.places], series.times)
    return any(map(findings.has_two_levels, readings.T))


def _effects(series: Series, min_length: int, is_tested: bool) -> Iterator[tuple[int, Effect, tuple[float, float]]]:
    """Each with its place in the segmentation, and its p-values."""
    result, by_column = series.segmentation, dict[Any, dict[int, Effect]]()
    for change in result.changes:
        for effect in change.effects:
            by_column.setdefault(effect.name or effect.column, {})[change.index] = effect
    tested = result.lattice.drawn(False) if is_tested and by_column else None
    run_ends = run_sizes(series.times).cumsum()
    for own in by_column.values():
        edges = [0, *own, len(result.probability)]
        counted = run_ends.searchsorted(series.places.searchsorted(edges), "right").tolist()
        lasting = findings.lasting([*own.values()], counted, min_length)
        spans = [(edges[first], edges[first + 1], edges[last + 2], effect) for first, last, effect in lasting]
        if tested:
            yield from findings.tested(tested, spans, len(own))
        else:
            yield from ((at, effect, (0.0, 0.0)) for _, at, _, effect in spans)


class _Source:
    """A table, and the part that each of its columns plays."""

    def __init__(
        self,
        data: Any,
        sheet: str | None,
        chosen: list[str],
        time: str | None,
        label: str | None,
        each: bool,
        by: list[str],
        outline: Outline | None,
    ) -> None:
        is_file = isinstance(data, str | PathLike)
        if each and not is_frame(data) and getattr(data, "ndim", 0) == 2:
            data = dict(enumerate(data.T))
        self._source, self._outline, self.is_many = data if is_file else "The table", outline, each or bool(by)
        self._table = _read_sheet(data, sheet, chosen) if is_file else columns_of(data)
        columns = {name: column for name, column in self._table.items() if column.values.ndim}
        names, self._by = ([column_named(name, columns, self._source) for name in part] for part in (chosen, by))
        self.label = label and column_named(label, columns, self._source)
        self._observed = [need.name for need in outline.needs if need.observed] if outline else []
        if not names and not each and len(matched := match_keys(self._observed, columns)) == len(self._observed):
            names = list(matched.values())
        free = {name: column for name, column in columns.items() if name not in (*names, *self._by)}
        self._may_sort = bool(time) or self.is_many
        if not time and len(columns) > 1 + len(by):
            time = find_time(free, counting=next(iter(columns)) in free)
        self._times = time_column(time, columns, self._source) if time else None
        parts = parts_of(time, columns) if time else []
        self.time = ",".join(parts) or None
        if both := [name for name in parts if name in names]:
            raise DataError(f"`{both[0]}` cannot be both the time and a series.")
        if len(self._observed) > 1 and (chosen or each):
            raise QuiversError("The model observes several names, so it reads its columns by name, not by --column.")
        if len(self._observed) <= 1 and not names:
            covariates = match_keys([need.name for need in outline.needs if not need.observed], free) if outline else {}
            names = self._numeric(free, (*parts, self.label, *covariates.values()), each)
        self._names, self._is_apart = names, each or (bool(by) and not outline)
        sound = [columns[name] for name in names if not columns[name].fault]
        self._count = len(sound[0]) if sound else max(map(len, columns.values()), default=0)
        for name in (name for name in (*parts, self.label, *self._by, *names) if name):
            if name in names and columns[name].fault:
                continue
            if len(to_column(name, columns[name])) != self._count:
                raise DataError(f"`{name}` has {len(columns[name]):,} values, but the series has {self._count:,}.")
        self._timeline = None if self._times is None else Timeline.of(self._times)
        unused = {name: x.values for name, x in free.items() if name not in (*parts, self.label)}
        if not (by or time or outline) and (key := find_key_column(unused)):
            advice = f"If it names several series, pass --by {key} or `by=`. They are taken as one."
            warnings.warn(printable(f"The values of `{key}` take turns. {advice}"), stacklevel=3)
        self._labels = as_written(columns[self.label]) if self.label else None

    def _numeric(self, free: Mapping[str, Column], taken: Sequence[str | None], each: bool) -> list[str]:
        def counts(column: Column) -> bool:
            """Among many, a metric that cannot be read must be named as left out."""
            is_text = each and column.values.dtype == object
            return bool(column.fault or _is_series(column) or (is_text and holds_quantities(column.values.flat)))

        numbers = {name: column.values for name, column in free.items() if name not in taken and counts(column)}
        found = without_calendar(numbers, bool(self.time))
        if len(found) == 1 or (found and each):
            return found
        if found:
            hint = "Choose with --column, or take them one by one with --each."
            raise DataError(f"{self._source} has several columns of numbers: {show_some(found)}.", hint=hint)
        if empty := [name for name, column in free.items() if name not in taken and _is_empty(column)]:
            raise _no_values(empty, len(free[empty[0]]))
        hint = f"Its columns are {show_some(list(self._table))}. Name the series with --column."
        raise DataError(f"{self._source} has no column of numbers{' besides the times' * bool(self.time)}.", hint=hint)

    def groups(self) -> Iterator[tuple[str, list[str], np.ndarray]]:
        """Each series' name, columns and rows."""
        rows: dict[tuple[str, ...], Any] = {} if self._by else {(): range(self._count)}
        for row, key in enumerate(zip(*(as_written(self._table[name]) for name in self._by), strict=True)):
            rows.setdefault(key, []).append(row)
        for key, own in rows.items():
            for names in [[name] for name in self._names] if self._is_apart else [self._names]:
                is_named = not key or (self._is_apart and len(self._names) > 1)
                yield (
                    ", ".join([*(part or "(blank)" for part in key), *names * is_named]),
                    names,
                    np.array(own, np.int64),
                )

    def analyse(self, name: str, names: list[str], rows: np.ndarray, hazard: Any, season: Any) -> Series:
        timeline = self._timeline and self._timeline.take(rows)
        if timeline and self._times is not None:
            timeline = timeline.in_order(self._times, self._may_sort, warn_of_repeats=not (self._by or self.label))
            rows = timeline.rows
        values = {name: take_rows(to_column(name, self._table[name]), rows) for name in names}
        values = {name: _as_numbers(x, is_strict=bool(self._by)) for name, x in values.items()}
        if names and not self.is_many and all(map(_is_empty, values.values())):
            raise _no_values(names, len(rows))
        known = np.flatnonzero((~np.isnan(read_series(values))).any(1)) if self.is_many and names else None
        if known is not None and (count := len(known)) < FEWEST_RUNS:
            raise _TooShort(f"It has only {count} value{'s' * (count != 1)}.")
        if known is not None and (empty := len(rows) - 1 - known[-1]) > np.diff(known).max():
            warnings.warn(printable(f"{name} has stopped: it has no values in its last {empty:,} rows."), stacklevel=3)
        labels = self._labels and [self._labels[row] for row in rows.tolist()]
        timeline = timeline and replace(timeline, labels=labels)
        if self._outline is None:
            elapsed, periods = timeline and timeline.elapsed(), periods_by(timeline.clock if timeline else None, season)
            if labels and not timeline:
                elapsed = Runs.fitted_to(labels, None).starts(labels, None).astype(np.float64)
            result = segment(values, None, hazard, season=periods, elapsed=elapsed, time=False)
            times = read_times(elapsed, len(rows))
            if (count := len(run_sizes(times))) < FEWEST_RUNS <= len(rows):
                cause = f"only {count} run{'s' * (count != 1)}, since the rows of one label or time are averaged."
                if self.is_many:
                    raise _TooShort(f"It has {cause}")
                warnings.warn(printable(f"No change can be found in {name}. It has {cause}"), stacklevel=3)
            return Series(name, names, result, np.arange(len(rows)), timeline, labels, times)
        table = {
            key: take_rows(column, rows) if column.values.shape[:1] == (self._count,) else column
            for key, column in self._table.items()
        }
        if len(self._observed) == 1:
            first, *others = values.values()
            table[self._observed[0]] = replace(first, values=read_series(values)) if others else first
        result, places = with_gaps(self._outline, table, hazard, timeline.elapsed(by_wall=False) if timeline else None)
        return Series(name, names, result, places, timeline, labels, places)


def _as_numbers(column: Column, is_strict: bool) -> Column:
    """Numbers may be in quotes, or a word in one series of a long table may have made text of the others'."""
    if column.values.dtype != object or column.codes or column.values.ndim > 1:
        return column
    numbers = [np.nan if cell is None else _as_number(cell) for cell in column.values]
    if None in numbers and not is_strict:
        return column  # Its file can say best what is wrong with it.
    if None in numbers:
        raise DataError(f"{column.holds(np.equal(np.array(numbers), np.array(None)))}, which is not a number.")
    return replace(column, values=np.array(numbers, np.float64))


def _as_number(cell: Any) -> float | None:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return None


def _read_sheet(file: Any, sheet: str | None, chosen: Sequence[str]) -> dict[str, Column]:
    """Of several sheets, the only one with the chosen columns, or else with numbers."""
    tables = {each: {column.name: column for column in each.columns()} for each in read_tables(file, sheet)}
    likely = [
        table
        for table, columns in tables.items()
        # A faulty sheet may be the one that was meant, unless it has a single column, as notes do.
        if (
            match_keys(chosen, columns)
            if chosen
            else any(_is_series(x) or (x.fault and len(columns) > 1) for x in columns.values())
        )
    ]
    if len(likely) > 1:
        names = printable(" and in ".join(table.name for table in likely))
        raise DataError(f"The series could be in {names}.", hint="Choose with --sheet.")
    columns = tables[next(iter(likely or tables))]
    if columns and all(column.fault for column in columns.values()):
        raise next(column.fault for column in columns.values() if column.fault)
    return columns


def _no_values(names: Sequence[str], rows: int) -> DataError:
    return DataError(printable(f"There are no values in {show_some(names)}.{' Every row is missing.' * bool(rows)}"))


def _is_empty(column: Column) -> bool:
    return all(cell is None or cell != cell for cell in column.values.flat)


def _is_series(column: Column) -> bool:
    """A column that is mostly numbers counts, so that a stray word in it is reported rather than passed over."""
    if column.values.dtype != object:
        return column.values.dtype.kind != "M" and bool((column.values == column.values).any())
    cells = [str(cell) for cell in column.values.ravel()[:200] if cell is not None]
    digits = [cell.strip("+-−$€£% ").replace(".", "").replace(",", "") for cell in cells if not is_date(cell)]
    return 2 * sum(map(str.isdigit, digits)) > len(cells)
