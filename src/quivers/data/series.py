"""The rows of a series: which column is their time, and their labels in the order and at the spacing that it means."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.data.axes import ColumnUse, Dimension
from quivers.data.containers import Column
from quivers.data.dataset import EACH_LABEL, Object, Reliance
from quivers.data.dates import WRITE_ISO, unambiguous_dates
from quivers.data.labels import Label, Scale, scale_of, show, show_some
from quivers.data.values import Factor, holds_dates
from quivers.errors import DataError

_TIME_NAME = re.compile(
    r"t|ds|(.*[\W_])?(date|time|datetime|timestamp|day|week|month|quarter|f?year|yr|period|wave|visit)", re.IGNORECASE
)
_TELLING_STEPS = 5
_MOST_STEPS = 10**7


@dataclass(frozen=True)
class Rows:
    """The rows that lie on an object, and the columns of their table that may tell them apart."""

    target: Object
    uses: Sequence[ColumnUse]
    extents: Sequence[Dimension]

    def series(self) -> np.ndarray | None:
        """In a panel, the code of each row's series."""
        for use in self.uses:
            if use.need.name == self.target.panel and len(use.extents) == 1:
                return use.extents[0].in_order(use.factor.codes)
        return None

    def named_column(self) -> Column | None:
        """The column that is named after the object."""
        name, use = self.target.name, self._in_place()
        # One letter is more often a count or a predictor, as `n` beside `N`.
        column = use.table.beside(use.column, name) if use and (len(name) > 1 or name in "Tt") else None
        return None if column is None or self._is_measured(column) else column

    def time_column(self) -> Column | None:
        """The first sign of a time that singles out one column decides."""
        return next((columns[0] for columns in self._signs_of_time() if len(columns) == 1), None)

    def _signs_of_time(self) -> Iterator[list[Column]]:
        """The columns that show each sign, from the surest to the weakest."""
        if not (use := self._in_place()):
            return
        table, is_series = use.table, self.target.reliance >= Reliance.ORDER
        # Rows that need no order have a time only if both its name and its values say so.
        columns = [table.column(key) for key in table.names() if is_series or is_time_name(key)]
        columns = [each for each in columns if each.values.ndim == 1 and table.share_rows(each, use.column)]
        dated = [each for each in columns if _are_dated(each) and not self._is_measured(each)]
        yield dated
        if is_series:
            yield [each for each in dated if is_time_name(each.name)]
            yield [each for each in dated if any(read.column.name == each.name for read in self.uses)]
            columns = [each for each in columns if not self._is_measured(each)]
            yield [each for each in columns if is_time_name(each.name) and self.target.is_timed]
            yield [each for each in columns if self._counts_steps(each)]

    def _in_place(self) -> ColumnUse | None:
        """A column whose rows are still in the order of its table, and an observed one if any is."""
        for use in sorted(self.uses, key=lambda use: not use.need.observed):
            rows = use.extents[0]
            if use.column.table and not use.is_rearranged and rows in self.extents and rows.order is None:
                return use
        return None

    def _counts_steps(self, column: Column) -> bool:
        """Whole numbers that recur from one series of a panel to the next, but within none."""
        series = self.series()
        if series is None or column.values.dtype.kind not in "iu" or np.bincount(series).max() < _TELLING_STEPS:
            return False
        levels, codes = np.unique(column.values, return_inverse=True)
        return 2 * len(levels) <= len(series) == len(np.unique(series * len(levels) + codes))

    def _is_measured(self, column: Column) -> bool:
        """Observations label nothing, and nor do fractions, unless they run one way along a series."""
        values = column.values
        if any(use.need.observed and use.column.name.casefold() == column.name.casefold() for use in self.uses):
            return True
        if values.dtype.kind != "f":
            return False
        if not np.isfinite(values).all():
            return True
        if (np.floor(values) == values).all():
            return False
        signs = np.sign(_rises(values, self.series()))
        return self.target.reliance < Reliance.ORDER or bool((signs != signs[:1]).any())


def is_time_name(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(name.strip()))


def _are_dated(column: Column) -> bool:
    if column.values.dtype != object or not holds_dates(column):
        return column.values.dtype.kind == "M"
    parsed = unambiguous_dates(Factor.as_written(column).levels)
    return bool(parsed and parsed.form and parsed.has_year)


@dataclass(frozen=True)
class Timeline:
    """Labels on their scale, series by series. Outside a panel they are all one series."""

    target: Object
    labels: Sequence[Any]
    scale: Scale
    series: np.ndarray

    @staticmethod
    def of(
        target: Object, labels: Sequence[Any], ranking: Sequence[Any] = (), series: np.ndarray | None = None
    ) -> Timeline | None:
        """None if the labels have no order."""
        scale = scale_of(labels, ranking)
        if scale and scale.units and target.step not in (None, EACH_LABEL, *scale.units) and not scale.period:
            if not isinstance(target.step, str) and "month" in scale.units and len(set(labels)) > 2:
                message = f"The dates on `{target.name}` are whole months apart, so its step could count either."
                raise DataError(message, target.span, 'Name the unit, as in `[step="month"]` or `[step="day"]`.')
            scale = scale_of(labels, ranking, in_days=True)
        series = np.zeros(len(labels), np.intp) if series is None else series
        return Timeline(target, labels, scale, series) if scale else None

    @property
    def times(self) -> np.ndarray:
        """Months that run on from December to January, as in a fiscal year, are in order."""
        values, cycle = self.scale.values, self.scale.cycle
        if cycle and not self.series.any() and (np.diff(values) % cycle == 1).all():
            return values[0] + np.arange(len(values))
        return values

    def take(self, rows: np.ndarray) -> Timeline:
        scale = replace(self.scale, values=self.times[rows], cycle=None)
        return Timeline(self.target, [self.labels[at] for at in rows.tolist()], scale, self.series[rows])

    def by_time(self) -> np.ndarray:
        return np.lexsort((self.times, self.series))

    def is_sorted(self, backwards: bool = False) -> bool:
        rises = _rises(self.times, self.series)
        return bool((rises < 0 if backwards else rises > 0).all())

    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Each element that another follows in its series, and that other."""
        rows = self.by_time()
        follows = np.diff(self.series[rows]) == 0
        return rows[:-1][follows], rows[1:][follows]

    def distances(self) -> np.ndarray:
        earlier, later = self.neighbours()
        return self.times[later] - self.times[earlier]

    def step(self) -> float | None:
        """The one that the program states, or else the one that all neighbours lie apart. None if there is none."""
        stated, scale = self.target.step, self.scale
        if stated == EACH_LABEL:
            return None
        if isinstance(stated, str):
            if stated not in (scale.units or ()):
                what = f"whole {stated}s apart" if scale.units else "dates"
                message = f"`{self.target.name}` steps by the {stated}, but its labels are not {what}"
                raise DataError(f"{message}: {show_some(self.labels)}.", self.target.span)
            return (scale.units or {})[stated]
        if stated:
            return stated * (scale.period or 1.0)
        distances = self.distances()
        if not len(distances):
            return scale.period
        step = float(distances.mean())
        return step if step > 0 and (self._ticks(step)[1] == 1).all() else None

    def _ticks(self, step: float) -> tuple[np.ndarray, np.ndarray]:
        """The elements by time, and how many steps each lies on from the one before. A series starts with 1."""
        rows = self.by_time()
        starts = np.diff(self.series[rows], prepend=-1) != 0
        times = self.times[rows]
        ticks = _whole_steps(times - times[starts][starts.cumsum() - 1], step)
        return rows, np.where(starts, 1.0, np.diff(ticks, prepend=0.0))

    def filled(self, step: float) -> tuple[list[Any], np.ndarray]:
        """A label for every step of each series, and the position of each among the given ones, or −1."""
        rows, strides = self._ticks(step)
        name = self.target.name
        if not (is_whole := strides >= 1).all():
            at = int(is_whole.argmin())
            pair = f"{show(self.labels[rows[at - 1]])} and {show(self.labels[rows[at]])}"
            raise DataError(f"On `{name}`, {pair} are not a whole number of steps apart.", self.target.span)
        if (count := int(strides.sum())) > max(_MOST_STEPS, len(rows)):
            span = f"From {show(self.labels[rows[0]])} to {show(self.labels[rows[-1]])}"
            raise DataError(
                f"{span}, `{name}` has {count:,} steps, and the limit is {_MOST_STEPS:,}.", self.target.span
            )
        places = strides.cumsum().astype(np.intp) - 1
        origins, labels = np.full(count, -1), np.empty(count, object)
        origins[places], labels[places] = rows, np.array(self.labels, object)[rows]
        if len(gaps := np.flatnonzero(origins < 0)):
            before = np.searchsorted(places, gaps) - 1
            spelt = self.scale.spell(self.times[rows[before]] + step * (gaps - places[before]))
            if spelt is None:
                message = f"The gaps in `{name}` cannot be given labels like {show(self.labels[0])}."
                raise DataError(message, self.target.span, WRITE_ISO)
            labels[gaps] = spelt
        return labels.tolist(), origins

    def _widest_gap(self) -> str:
        distances = self.distances()
        wide, narrow = (
            " to ".join(show(self.labels[rows[at]]) for rows in self.neighbours())
            for at in (distances.argmax(), distances.argmin())
        )
        return f"the gap from {wide} is longer than that from {narrow}"

    def usual_distance(self) -> float:
        """The widest that is routine. On a grid it is the step, but days and hours may well skip weekends or nights."""
        distances = self.distances()
        least, day = distances.min(), (self.scale.units or {}).get("day", 0.0)
        is_grid = least > day and np.mean(_whole_steps(distances, least) == 1) >= 0.5
        return float(least if is_grid else np.quantile(distances, 0.9, method="lower"))

    def step_advice(self) -> str:
        units, least = self.scale.units or {}, self.distances().min()
        unit = next((f'"{name}"' for name, size in units.items() if np.isclose(size, least)), f"{least:g}")
        declared = f"object {self.target.name} : FinSet"
        return (
            f"Say which is meant:\n    {declared} [step={unit}]  # fills the gaps"
            f"\n    {declared} [step={EACH_LABEL}]  # each label is one step, as for trading days"
        )

    def uneven(self, source: str) -> DataError:
        target = self.target
        assert target.order
        return DataError(
            f"{target.order.use} takes each element of `{target.name}` as one step, but in {source} "
            f"{self._widest_gap()}.",
            target.order.span,
            self.step_advice(),
        )

    def is_read_from(self, numbers: np.ndarray, is_lagged: bool) -> bool:
        """Whether a column gives the program the spacing: as times that `prev` reads, or as their differences."""
        earlier, later = self.neighbours()
        distances = self.distances()
        readings = [numbers[later] - numbers[earlier]] if is_lagged else []
        if len(distances) and np.ptp(distances) > 0:
            readings += [numbers[later], numbers[earlier]]
        ratios = (reading / distances for reading in readings if len(reading))
        return any(ratio[0] > 0 and (_whole_steps(ratio, ratio.mean()) == 1).all() for ratio in ratios)


def _rises(values: np.ndarray, series: np.ndarray | None) -> np.ndarray:
    """From each row to the next of its series, as they stand."""
    if series is None:
        return np.diff(values)
    rows = series.argsort(kind="stable")
    return np.diff(values[rows])[np.diff(series[rows]) == 0]


def _whole_steps(distances: np.ndarray, step: float) -> np.ndarray:
    """NaN for one that is not. A tenth of a step is allowed, for rounded decimal years and clocks that change."""
    steps = distances / step
    return np.where(abs(steps - steps.round()) <= 0.1, steps.round(), np.nan)


def filled_forward(values: np.ndarray, is_gap: np.ndarray) -> np.ndarray:
    """Each gap takes the last value before it."""
    return values[np.maximum.accumulate(np.where(is_gap, 0, np.arange(len(is_gap))))]


def without_order(target: Object, labels: Sequence[Label], are_rows: bool = False) -> DataError:
    use, span = target.use_of_order
    example = ", ".join(f'"{label}"' for label in labels[:3]) + ", …" * (len(labels) > 3)
    hint = f"List them in order, as in `object {target.name} : FinSet [{example}]`, or pass an ordered categorical."
    return DataError(
        f"{use} needs the elements of `{target.name}` in order, but their labels have none: {show_some(labels)}.",
        span,
        hint + " If the rows are in order as they stand, drop their index." * are_rows,
    )
