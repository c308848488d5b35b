"""Labelled elements, put in the order and at the spacing that a program relies on."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.data.dataset import EACH_LABEL, Object, Reliance
from quivers.data.labels import Label, Scale, scale_of, show, show_some
from quivers.errors import DataError, Span

MOST_STEPS = 10**7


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

    def by_time(self) -> np.ndarray:
        return np.lexsort((self.times, self.series))

    def is_sorted(self, backwards: bool = False) -> bool:
        rows = self.series.argsort(kind="stable")
        rises = np.diff(self.times[rows])[np.diff(self.series[rows]) == 0]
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
        ticks = whole_steps(times - times[starts][starts.cumsum() - 1], step)
        return rows, np.where(starts, 1.0, np.diff(ticks, prepend=0.0))

    def filled(self, step: float) -> tuple[list[Any], np.ndarray]:
        """A label for every step of each series, and the position of each among the given ones, or −1."""
        rows, strides = self._ticks(step)
        name = self.target.name
        if not (is_whole := strides >= 1).all():
            at = int(is_whole.argmin())
            pair = f"{show(self.labels[rows[at - 1]])} and {show(self.labels[rows[at]])}"
            raise DataError(f"On `{name}`, {pair} are not a whole number of steps apart.", self.target.span)
        if (count := int(strides.sum())) > max(MOST_STEPS, len(rows)):
            span = f"From {show(self.labels[rows[0]])} to {show(self.labels[rows[-1]])}"
            raise DataError(f"{span}, `{name}` has {count:,} steps, and the limit is {MOST_STEPS:,}.", self.target.span)
        places = strides.cumsum().astype(np.intp) - 1
        origins, labels = np.full(count, -1), np.empty(count, object)
        origins[places], labels[places] = rows, np.array(self.labels, object)[rows]
        if len(gaps := np.flatnonzero(origins < 0)):
            before = np.searchsorted(places, gaps) - 1
            spelt = self.scale.spell(self.times[rows[before]] + step * (gaps - places[before]))
            if spelt is None:
                message = f"The gaps in `{name}` cannot be given labels like {show(self.labels[0])}."
                raise DataError(message, self.target.span, "Write the dates as year-month-day, such as 2024-01-31.")
            labels[gaps] = spelt
        return labels.tolist(), origins

    def widest_gap(self) -> str:
        distances = self.distances()
        wide, narrow = (
            " to ".join(show(self.labels[rows[at]]) for rows in self.neighbours())
            for at in (distances.argmax(), distances.argmin())
        )
        return f"the gap from {wide} is longer than that from {narrow}"

    def uneven(self, source: str) -> DataError:
        target = self.target
        assert target.order
        units, least = self.scale.units or {}, self.distances().min()
        unit = next((f'"{name}"' for name, size in units.items() if np.isclose(size, least)), f"{least:g}")
        declared = f"object {target.name} : FinSet"
        return DataError(
            f"{target.order.use} takes each element of `{target.name}` as one step, but in {source} "
            f"{self.widest_gap()}.",
            target.order.span,
            f"Say which is meant:\n    {declared} [step={unit}]  # fills the gaps"
            f"\n    {declared} [step={EACH_LABEL}]  # each label is one step, as for trading days",
        )

    def is_read_from(self, numbers: np.ndarray, is_lagged: bool) -> bool:
        """Whether a column gives the program the spacing: as times that `prev` reads, or as their differences."""
        earlier, later = self.neighbours()
        distances = self.distances()
        readings = [numbers[later] - numbers[earlier]] if is_lagged else []
        if len(distances) and np.ptp(distances) > 0:
            readings += [numbers[later], numbers[earlier]]
        ratios = (reading / distances for reading in readings if len(reading))
        return any(ratio[0] > 0 and (whole_steps(ratio, ratio.mean()) == 1).all() for ratio in ratios)


def whole_steps(distances: np.ndarray, step: float) -> np.ndarray:
    """NaN for one that is not. A tenth of a step is allowed, for rounded decimal years and clocks that change."""
    steps = distances / step
    return np.where(abs(steps - steps.round()) <= 0.1, steps.round(), np.nan)


def reliance_of(target: Object) -> int:
    """A stated step puts the labels in sequence, whatever the program does with them."""
    if target.step not in (None, EACH_LABEL):
        return Reliance.SPACING
    return target.order.reliance if target.order else 0


def use_of_order(target: Object) -> tuple[str, Span | None]:
    """What relies on the order, and where, for a message."""
    return (target.order.use, target.order.span) if target.order else ("`step`", target.span)


def without_order(target: Object, labels: Sequence[Label], are_rows: bool = False) -> DataError:
    use, span = use_of_order(target)
    example = ", ".join(f'"{label}"' for label in labels[:3]) + ", …" * (len(labels) > 3)
    hint = f"List them in order, as in `object {target.name} : FinSet [{example}]`, or pass an ordered categorical."
    return DataError(
        f"{use} needs the elements of `{target.name}` in order, but their labels have none: {show_some(labels)}.",
        span,
        hint + " If the rows are in order as they stand, drop their index." * are_rows,
    )


@dataclass(frozen=True)
class Placement:
    """The elements of one object in a prediction."""

    # For each: its position in the training data, or −1.
    sources: np.ndarray
    # For each element of the new data: its position here.
    places: np.ndarray
    labels: tuple[Label, ...] = ()
    # For each, in a panel: the code of its series.
    series: np.ndarray | None = None


@dataclass(frozen=True)
class Labelled:
    """Labels, each with the code of its series in a panel."""

    labels: Sequence[Label]
    series: np.ndarray | None = None

    @property
    def keys(self) -> list[tuple[int, Label]]:
        series = [0] * len(self.labels) if self.series is None else self.series.astype(int).tolist()
        return list(zip(series, self.labels, strict=True))


def positions_among(old: Labelled, new: Labelled, what: str) -> np.ndarray:
    """The position of each new label among the old, or −1."""
    known = {key: at for at, key in enumerate(old.keys)}
    positions = np.array([known.get(key, -1) for key in new.keys], dtype=np.intp)
    if (positions < 0).any():
        folded, exact = {str(label).strip().casefold(): label for label in old.labels}, set(old.labels)
        for label in (label for label in new.labels if label not in exact):
            if (alike := folded.get(str(label).strip().casefold())) is not None:
                message = f"The new data have the label {label!r} on {what}, where the training data have {alike!r}."
                raise DataError(message, hint="Write it the same way, or it would count as one that was never seen.")
    return positions


def appended(size: int, fitted: np.ndarray, old: Sequence[Label] = (), new: Sequence[Label] = ()) -> Placement:
    """The `size` training elements, and then the new ones in the order given."""
    added = np.flatnonzero(fitted < 0)
    places = fitted.copy()
    places[added] = size + np.arange(len(added))
    labels = (*old, *(new[at] for at in added.tolist())) if old and new else ()
    return Placement(np.concatenate([np.arange(size), np.full(len(added), -1)]), places, labels)


def continued(target: Object, old: Labelled, new: Labelled, fitted: np.ndarray, is_irregular: bool) -> Placement:
    """The training elements, and then the new ones by time, with every step that lies before them."""
    size, added = len(old.labels), np.flatnonzero(fitted < 0)
    series = None if old.series is None or new.series is None else np.concatenate([old.series, new.series[added]])
    labels = [*old.labels, *(new.labels[at] for at in added.tolist())]
    whole = Timeline.of(target, labels, series=None if series is None else series.astype(np.intp))
    known = Timeline.of(target, old.labels, series=None if whole is None else whole.series[:size])
    if not len(added):
        return replace(appended(size, fitted, old.labels, new.labels), series=series)
    if whole is None or known is None or not known.is_sorted():
        message = f"`{target.name}` is the sequence {show_some(old.labels)}, which does not say where"
        hint = "Put those rows in the training data, with the observed values missing."
        raise DataError(f"{message} {show_some(labels[size:])} would come.", hint=hint)
    if whole.scale.cycle:
        whole = replace(whole, scale=_running_on(whole.scale, known.times))
    _refuse_earlier(whole, size)
    part = replace(whole, labels=old.labels, scale=replace(whole.scale, values=whole.times[:size]), series=known.series)
    step = None if is_irregular or reliance_of(target) < Reliance.SPACING else part.step()
    origins = whole.by_time()
    if step:
        # Only the steps from each series' end count, since the training data have been checked.
        ends = part.by_time()[np.diff(part.series[part.by_time()], append=-1) != 0]
        rows = np.concatenate([ends, np.arange(size, len(labels))])
        ahead = replace(whole, labels=[labels[at] for at in rows], series=whole.series[rows])
        spelt, origins = replace(ahead, scale=replace(whole.scale, values=whole.times[rows], cycle=None)).filled(step)
        origins = np.where(origins < 0, -1, rows[origins])
    else:
        spelt = [labels[at] for at in origins]
        if not is_irregular and reliance_of(target) == Reliance.SPACING:
            _warn_of_a_leap(whole, part)
    is_new = (origins < 0) | (origins >= size)
    if series is not None:
        latest = np.maximum.accumulate(np.where(origins < 0, 0, np.arange(len(origins))))
        series = np.concatenate([series[:size], series[origins[latest]][is_new]])
    origins, places = origins[is_new], fitted.copy()
    places[added[origins[origins >= 0] - size]] = size + np.flatnonzero(origins >= 0)
    sources = np.concatenate([np.arange(size), np.full(len(origins), -1)])
    return Placement(sources, places, (*old.labels, *np.array(spelt, object)[is_new].tolist()), series)


def following(target: Object, labels: Sequence[Label], count: int) -> Sequence[Label] | None:
    """The labels of the next steps, if they can be told."""
    timeline = Timeline.of(target, labels)
    step = timeline and timeline.is_sorted() and timeline.step()
    return timeline.scale.spell(timeline.times[-1] + step * np.arange(1, count + 1)) if timeline and step else None


def _running_on(scale: Scale, known: np.ndarray) -> Scale:
    """A month or weekday that was not fitted is the next of that name."""
    assert scale.cycle
    ahead = known[-1] + (scale.values[len(known) :] - known[-1]) % scale.cycle
    return replace(scale, values=np.concatenate([known, ahead]), cycle=None)


def _warn_of_a_leap(whole: Timeline, known: Timeline) -> None:
    """Each label is one step, so the steps in between must be asked for."""
    distances, widest = whole.distances(), known.distances().max(initial=0.0)
    if widest and distances.max() > 2 * widest:
        start, end = (show(whole.labels[rows[distances.argmax()]]) for rows in whole.neighbours())
        message = f"Each label of `{whole.target.name}` is one step, so {end} is forecast as the step after {start}."
        warnings.warn(f"{message} Give the rows in between too.", stacklevel=2)


def _refuse_earlier(whole: Timeline, size: int) -> None:
    name = whole.target.name
    for earlier, later in zip(*whole.neighbours(), strict=True):
        if earlier >= size and (later < size or whole.times[earlier] == whole.times[later]):
            new = show(whole.labels[earlier])
            if later >= size:
                raise DataError(f"`{name}` is a sequence, but the new data have {new} twice.")
            last = max(np.flatnonzero(whole.series[:size] == whole.series[later]).tolist(), key=whole.times.__getitem__)
            raise DataError(
                f"`{name}` is a sequence that ends at {show(whole.labels[last])}, so the new {new} cannot follow on.",
                hint="Put its rows in the training data, with the observed values missing.",
            )
