"""The elements of one object: how many there are, what they are called, and where each value of the data goes."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quivers.data.containers import Column, Labels, are_positions, same_values
from quivers.data.dataset import Need, Object, Reliance
from quivers.data.dates import MOMENT, only_reading, spell, spell_dates
from quivers.data.labels import Label, any_label, as_label, numbered, place_of, show, show_some
from quivers.data.series import Timeline, reliance_of, use_of_order, without_order
from quivers.data.values import Factor, about_labels, categories_of, holds_dates, look_up, sorted_union, to_positions
from quivers.errors import DataError


@dataclass(eq=False)
class Extent:
    """One dimension of one column."""

    need: Need
    column: Column
    dim: int
    axis: str
    # It holds only the first rows of a simulation, and so need not fill its axis.
    is_start: bool = False
    # Where its labels call for another order: the position to take each element from.
    order: np.ndarray | None = None

    @property
    def length(self) -> int:
        return int(self.column.values.shape[self.dim])

    @property
    def labels(self) -> Labels | None:
        return self.column.labels.get(self.dim)

    @property
    def caveat(self) -> str:
        """A wrong length may come of axes that were inferred, and not as the user meant."""
        name = self.need.name
        is_inferred = self.need.axes is None and self.column.values.ndim > 1
        return f" If `{name}` has other axes, or another order, state them: `data {name} : ...`." * is_inferred

    def __str__(self) -> str:
        shape = self.column.values.shape
        whole = f" (its shape is {shape})" if len(shape) > 1 else ""
        return f"`{self.column.name}` has {self.length} value{'s' * (self.length != 1)}{whole}"


def measure(target: Object, extents: Sequence[Extent], indexed_by: str | None) -> int:
    """The one length of all the data on `target`, checked against its declared size."""
    first = extents[0]
    for other in extents:
        if not other.length:
            raise DataError(f"`{other.column.name}` is empty.", other.need.span, f"`{target.name}` needs an element.")
        if other.length != first.length:
            raise unequal_lengths(target.name, first, other)
    if target.size is None or first.length == target.size:
        return first.length
    mismatch = f"{first}, but `{target.name}` has {target.size} element{'s' * (target.size != 1)}"
    hint = f"To let the data give the size, write `object {target.name} : FinSet`.{first.caveat}"
    if first.length > target.size:
        raise DataError(f"{mismatch}.", target.span or first.need.span, hint)
    if reason := target.must_be_whole or (indexed_by and f"is indexed by `{indexed_by}`"):
        raise DataError(f"{mismatch}. The data must cover it, as it {reason}.", target.span or first.need.span, hint)
    return first.length


def unequal_lengths(name: str, first: Extent, other: Extent) -> DataError:
    hint = f"Data on one axis must have one length.{other.caveat or first.caveat}"
    return DataError(f"{first} and {other}, but both lie on `{name}`.", other.need.span, hint)


_DROP_INDEX = "To pair rows by order, drop the pandas index with `.to_numpy()`."


def join(name: str, extents: Sequence[Extent], is_indexed: bool) -> Labels | None:
    """Set the order of each extent, all of one length, and return the labels of the object if any has some."""
    labelled = {each: each.labels for each in extents if each.labels and each.labels.source != "default"}
    if not labelled:
        return None
    leader = min(labelled, key=lambda each: (labelled[each].source != "program", not each.need.observed))
    wanted = labelled[leader]
    if is_indexed:
        # An index column cannot point at a label that repeats.
        _positions(leader, wanted)
    for extent, labels in labelled.items():
        # Two `data` lines that list different columns have already said which goes with which.
        paired = labels.source == "program" and set(labels.values) != set(wanted.values)
        if extent is not leader and not paired and not same_values(wanted.values, labels.values):
            extent.order = _order(name, leader, wanted, extent, labels)
    for extent in extents:
        if extent in labelled:
            continue
        # The rows of a square matrix are in the order of its columns.
        if twin := next((each for each in labelled if each.column is extent.column), None):
            extent.order = twin.order
        elif not all(_pairs_by_order(each, labels, extent, is_indexed) for each, labels in labelled.items()):
            raise _unlabelled(name, leader, wanted, extent)
    return wanted


def onto_labels(target: Object, extent: Extent, is_indexed: bool) -> None:
    """Set the order of an extent on an object whose labels are already known. −1 is an element that it lacks."""
    given, wanted = extent.labels, numbered(target.labels)
    labels = [] if given is None or given.source == "default" else spelt(given)
    is_known = [label in wanted for label in labels]
    # A `data` line's list of other columns, or an index that only numbers the rows, goes by order.
    is_idle = given is not None and (given.source == "program" or (given.source == "numbers" and not is_indexed))
    if not labels or (is_idle and not (all(is_known) and len(labels) == len(wanted))):
        if extent.length != len(wanted):
            message = f"{extent}, but `{target.name}` has the {len(wanted)} elements {show_some(target.labels)}."
            raise DataError(message, extent.need.span, "Give a value for each, or label those that you give.")
        return
    if not all(is_known):
        label = labels[is_known.index(False)]
        message = f"`{extent.column.name}` has the label {show(label)}, but `{target.name}` has no such label."
        raise DataError(message, extent.need.span, about_labels(target, label, target.labels))
    assert given is not None
    _positions(extent, given)
    extent.order = np.full(len(wanted), -1)
    extent.order[[wanted[label] for label in labels]] = np.arange(len(labels))


def spelt(labels: Labels) -> list[Any]:
    """With each date in one spelling."""
    values = labels.values
    if values.dtype.kind == "M":
        return list(spell(values.astype(MOMENT)))
    return spell_dates(values.tolist()) if values.dtype == object else values.tolist()


def _pairs_by_order(extent: Extent, labels: Labels, unlabelled: Extent, is_indexed: bool) -> bool:
    """Whether the labels only number a table's rows, as after filtering, so that order is all there is to go by."""
    if extent.order is not None:
        return False
    if are_positions(labels.values):
        return True
    if not labels.is_index or is_indexed:
        return False
    if isinstance(labels.values[0], str):
        return unlabelled.column.values.ndim > 1
    # Beside a shuffled index, pandas' default one could mean either the old order or the new.
    return not (unlabelled.labels and labels.values.dtype.kind in "iu" and are_positions(np.sort(labels.values)))


def _positions(extent: Extent, labels: Labels) -> dict[Any, int]:
    items = labels.values.tolist()
    positions = dict(zip(items, range(len(items)), strict=True))
    if len(positions) < len(items):
        repeated = next(at for at, label in enumerate(items) if positions[label] != at)
        raise DataError(
            f"`{extent.column.name}` has the label {show(labels.values[repeated])} twice, so it cannot be joined.",
            extent.need.span,
            _DROP_INDEX if labels.is_index else None,
        )
    return positions


def _order(name: str, leader: Extent, wanted: Labels, extent: Extent, given: Labels) -> np.ndarray:
    positions = _positions(extent, given)
    order = np.array([positions.get(label, -1) for label in _positions(leader, wanted)])
    if order.min() < 0:
        raise DataError(
            f"`{leader.column.name}` has the label {show(wanted.values[order.argmin()])} on `{name}`, "
            f"but `{extent.column.name}` does not: it has {show_some(given.values)}.",
            extent.need.span,
            _DROP_INDEX if wanted.is_index or given.is_index else "Data on one axis need the same labels.",
        )
    return order


def _unlabelled(name: str, leader: Extent, labels: Labels, extent: Extent) -> DataError:
    label = f"Give `{extent.column.name}` the same labels, as in {{{show(labels.values[0])}: …}}"
    return DataError(
        f"`{leader.column.name}` has labels on `{name}` ({show_some(labels.values)}) and `{extent.column.name}` "
        "has none. Labels are never paired with values by order.",
        extent.need.span,
        f"{label}." if labels.source == "program" else f"{label}, or pass both as plain arrays in one order.",
    )


_TIME_NAME = re.compile(
    r"t|ds|(.*[\W_])?(date|time|datetime|timestamp|day|week|month|quarter|f?year|yr|period|wave|visit)", re.IGNORECASE
)
_ANY_NAME = re.compile(".*", re.DOTALL)
_TELLING_STEPS = 5


@dataclass(eq=False)
class Part:
    """One key of the data, read for one need."""

    need: Need
    column: Column
    extents: list[Extent]
    # Whether its rows are still those of its table.
    is_in_place: bool = True
    numbers: np.ndarray | None = None


@dataclass(frozen=True)
class _Identity:
    """What tells rows apart: their labels, or the column `name`."""

    labels: list[Any]
    ranking: tuple[Any, ...] = ()
    name: str = ""
    # A column that is not named after the object may or may not be its time.
    is_certain: bool = True


@dataclass
class Elements:
    """`parts` lie on the object, and `pointers` index into it."""

    target: Object
    extents: list[Extent]
    parts: list[Part]
    pointers: list[Part]
    # Whether the data are to join others, which settle the order and the categories.
    is_part: bool
    size: int | None = None
    labels: list[Any] | None = None
    identity: _Identity | None = None
    is_irregular: bool = False
    # Where they were rearranged: the former position of each, or −1 for one that fills a gap.
    origins: np.ndarray | None = None
    _factors: dict[Part, Factor] = field(default_factory=dict)

    def settle(self) -> None:
        """Set the order of each extent, and the positions that each pointer holds."""
        target = self.target
        if target.labels:
            self.size, self.labels = len(target.labels), list(target.labels)
            self.identity = _Identity(self.labels)
            for extent in self.extents:
                onto_labels(target, extent, bool(self.pointers))
        else:
            found = self._found()
            self.labels = None if found is None else spelt(found)
            if found is not None and (self.pointers or found.source in ("names", "sorted", "program")):
                self.identity = _Identity(self.labels or [], found.ranking)
                if not self.is_part and found.source != "program":
                    self._arrange_labels(found)
            elif self.extents and not self.pointers:
                self.identity = self._identity(found)
                if not self.is_part and self.identity and reliance_of(target) >= Reliance.ORDER:
                    self._arrange_rows(self.identity)
                elif not self.is_part and found and found.source == "numbers" and target.has_lags and not target.panel:
                    self._check_row_numbers(found.values)
        for pointer in self.pointers:
            pointer.numbers = self._positions(pointer)

    @property
    def coordinates(self) -> tuple[Label, ...] | None:
        """An index that repeats can pair rows but cannot name them."""
        labels = tuple(map(as_label, self.labels or ()))
        return labels if labels and len(set(labels) - {None}) == len(labels) else None  # type: ignore[return-value]

    @property
    def identities(self) -> tuple[Label, ...]:
        return tuple(map(any_label, self.identity.labels)) if self.identity else ()

    def _factor(self, part: Part) -> Factor:
        if part not in self._factors:
            self._factors[part] = Factor.of(part.column, part.need)
        return self._factors[part]

    def _found(self) -> Labels | None:
        """The size, and the labels that the data give."""
        target, pointers, self.size = self.target, self.pointers, self.target.size
        if self.extents:
            self.size = measure(target, self.extents, pointers[0].need.name if pointers else None)
            if found := join(target.name, self.extents, bool(pointers)):
                return found
        outcomes = [pointer for pointer in pointers if pointer.need.observed and not self.is_part]
        if self.size is not None and not outcomes:
            # As for a tree, whose rows point at each other.
            own = self._named_column() if pointers and all(each in self.parts for each in pointers) else None
            return Labels(np.array(own.labels, object), "column", own.ranking) if own else None
        if not pointers:
            return None
        factors = [self._factor(pointer) for pointer in pointers]
        if self.size is None:
            labels, ranking = sorted_union(target.name, factors, every_category=bool(outcomes))
            self.size = len(labels) or None
        else:
            labels, ranking = categories_of(factors, self.size, f"`{target.name}`", must_rank=bool(self.extents))
        return Labels(np.array(labels, object), "sorted", ranking) if labels else None

    def _positions(self, pointer: Part) -> np.ndarray:
        target, column = self.target, pointer.column
        # Simulation gives positions where the labels are text.
        are_positions = bool(target.labels) and isinstance(target.labels[0], str) and column.values.dtype.kind in "iuf"
        if self.size is None:
            return np.full(column.values.shape, np.nan)
        if self.labels is not None and not (are_positions and (pointer.need.observed or not target.labelled_by)):
            return look_up(self._factor(pointer), target, self.labels)
        return to_positions(column, pointer.need, self.size, self.extents[0].column.name if self.extents else None)

    def _identity(self, found: Labels | None) -> _Identity | None:
        """The first that tells the rows apart. New rows may repeat what identified the training rows."""
        series, wanted = self._series(), self.target.identified_by
        candidates = self._candidates(found)
        if wanted is not None:
            candidates = iter(sorted(candidates, key=lambda each: each.name.casefold() != wanted.casefold()))
        for each in candidates:
            rows = set(each.labels if series is None else zip(series.tolist(), each.labels, strict=True))
            if None not in each.labels and (len(rows) == self.size or each.name.casefold() == str(wanted).casefold()):
                return each
        return None

    def _candidates(self, found: Labels | None) -> Iterator[_Identity]:
        if found is not None and found.source != "numbers" and not isinstance(found.values[0], tuple):
            yield _Identity(self.labels or [], found.ranking)
        if named := self._named_column():
            yield named
        if (column := self._time_column()) is not None:
            yield replace(_of_column(column), is_certain=False)

    def _named_column(self) -> _Identity | None:
        name = self.target.name
        # One letter is more often a count or a predictor, as `n` beside `N`.
        column = next(self._beside(name), None) if len(name) > 1 or name in "Tt" else None
        return _of_column(column) if column is not None and not self._is_measured(column) else None

    def _time_column(self) -> Column | None:
        """The one column of dates, or in a series the one that is named like a time or counts a panel's steps."""
        if reliance_of(self.target) < Reliance.ORDER:
            found = [each for each in self._beside(_TIME_NAME) if _are_dates(each) and not self._is_measured(each)]
            return found[0] if len(found) == 1 else None
        columns = [each for each in self._beside() if not self._is_measured(each)]
        dated = [each for each in columns if _are_dates(each)]
        read = [each for each in dated if any(part.column.name == each.name for part in self.parts)]
        named = [each for each in columns if _TIME_NAME.fullmatch(each.name.strip())]
        steps = [each for each in columns if self._counts_steps(each)]
        choices = [dated, [each for each in named if each in dated], read, named * self.target.is_timed, steps]
        return next((each[0] for each in choices if len(each) == 1), None)

    def _counts_steps(self, column: Column) -> bool:
        """Whole numbers that recur from one series of a panel to the next, but within none."""
        series = self._series()
        if series is None or column.values.dtype.kind not in "iu" or np.bincount(series).max() < _TELLING_STEPS:
            return False
        levels, codes = np.unique(column.values, return_inverse=True)
        return 2 * len(levels) <= len(series) == len(np.unique(series * len(levels) + codes))

    def _is_measured(self, column: Column) -> bool:
        """Observations label nothing, and nor do fractions, unless they run one way along a series."""
        if any(part.need.observed and part.column.name.casefold() == column.name.casefold() for part in self.parts):
            return True
        if column.values.dtype.kind != "f":
            return False
        if not np.isfinite(column.values).all():
            return True
        if (np.floor(column.values) == column.values).all():
            return False
        series, values = self._series(), column.values
        rows = np.arange(len(values)) if series is None else series.argsort(kind="stable")
        signs = np.sign(np.diff(values[rows]))[True if series is None else np.diff(series[rows]) == 0].ravel()
        return reliance_of(self.target) < Reliance.ORDER or bool((signs != signs[:1]).any())

    def _beside(self, name: str | re.Pattern[str] = _ANY_NAME) -> Iterator[Column]:
        """The columns of the table that the rows come from, by name."""
        for part in sorted(self.parts, key=lambda part: not part.need.observed):
            rows, table = part.extents[0], part.column.table
            if table and part.is_in_place and rows in self.extents and rows.order is None:
                if isinstance(name, str):
                    columns = [table.find(name)]
                else:
                    columns = [table.column(key) for key in table.names() if name.fullmatch(key.strip())]
                for column in columns:
                    if column is not None and column.values.ndim == 1 and table.share_rows(column, part.column):
                        yield column
                return

    def _series(self) -> np.ndarray | None:
        for part in self.parts:
            if part.need.name == self.target.panel and len(part.extents) == 1:
                codes, order = self._factor(part).codes, part.extents[0].order
                return codes if order is None else codes[order]
        return None

    def _arrange_labels(self, found: Labels) -> None:
        """Elements that are found by label may be put in any order."""
        target, labels = self.target, self.labels or []
        if reliance_of(target) < (Reliance.ARRANGEMENT if found.source == "sorted" else Reliance.ORDER):
            return
        if timeline := Timeline.of(target, labels, found.ranking):
            self._arrange(timeline, "its labels")
        elif len(labels) > 1:
            raise without_order(target, labels)

    def _arrange_rows(self, identity: _Identity) -> None:
        """Rows have an order of their own, which only what is surely their time may overrule."""
        target, source = self.target, f"`{identity.name}`" if identity.name else "the index"
        timeline = Timeline.of(target, identity.labels, identity.ranking, self._series())
        if timeline is None:
            if not identity.name and len(identity.labels) > 1:
                raise without_order(target, identity.labels, are_rows=True)
            self.identity = None
            return
        is_certain = identity.is_certain or target.step is not None
        is_time = is_certain or bool(_TIME_NAME.fullmatch(identity.name.strip()))
        is_backwards, is_series = timeline.is_sorted(backwards=True), is_time and target.is_timed
        # Other numbers may be ids, or months that run on into another year.
        is_calendar = timeline.scale.units or (identity.name or target.name).casefold().endswith(("year", "yr"))
        if not (timeline.is_sorted() or (is_calendar and (is_certain or is_series)) or (is_backwards and is_series)):
            if not (is_time or is_backwards):
                if target.has_lags:
                    message = f"`prev` follows the rows as they stand, and not {source}."
                    warnings.warn(f"{message} If that is their time, sort by it.", stacklevel=2)
                self.identity = None
                return
            use, span = use_of_order(target)
            message = f"{use} follows the rows of `{target.name}`, which are not in the order of {source}"
            hint = f"Sort them by it. If their own order is meant, drop {source}."
            raise DataError(f"{message}: {show_some(identity.labels)}.", span, hint)
        self._arrange(timeline, source, is_certain)
        if self.origins is not None and self.identity and identity.name:
            # Results must say where the rows went.
            numbers = np.array(self.labels or range(len(identity.labels)), object)[self.origins].tolist()
            is_named = len(set(self.identity.labels)) == self.size or self.origins.min() < 0
            self.labels = self.identity.labels if is_named else numbers

    def _check_row_numbers(self, numbers: np.ndarray) -> None:
        """An index without a name may hold years, or be what is left of 0, 1, 2, … after filtering."""
        timeline = Timeline.of(self.target, numbers.tolist())
        if timeline and timeline.is_sorted():
            self.identity = _Identity(numbers.tolist())
            self._arrange(timeline, "the index", is_certain=False)
            self.identity = self.identity if self.target.step else None
        elif timeline and timeline.is_sorted(backwards=True) and numbers[-1] > 0:
            message = f"`prev` follows the rows of `{self.target.name}`, but their index runs backwards"
            hint = "If it holds their times, use `sort_index()`. If their own order is meant, use `reset_index()`."
            raise DataError(f"{message}: {show_some(numbers)}.", self.target.span, hint)

    def _arrange(self, timeline: Timeline, source: str, is_certain: bool = True) -> None:
        target, origins = self.target, timeline.by_time()
        labels = [timeline.labels[at] for at in origins]
        if reliance_of(target) == Reliance.SPACING:
            step = timeline.step()
            self.is_irregular = not target.step and self._reads_spacing(timeline)
            if step and target.step:
                labels, origins = timeline.filled(step)
            elif not step and len(timeline.distances()) and not (target.step or self.is_irregular):
                if is_certain:
                    raise timeline.uneven(source)
                warnings.warn(str(timeline.uneven(source)), stacklevel=2)
        if timeline.is_sorted() and len(origins) == self.size:
            return
        for extent in self.extents:
            order = origins if extent.order is None else extent.order[origins]
            extent.order = np.where(origins < 0, -1, order)
        assert self.identity
        self.size, self.origins, self.identity = len(origins), origins, replace(self.identity, labels=labels)
        if not self.identity.name:
            self.labels = labels

    def _reads_spacing(self, timeline: Timeline) -> bool:
        for part in self.parts:
            if part.numbers is not None and len(part.extents) == 1 and not part.need.observed:
                order = part.extents[0].order
                if timeline.is_read_from(part.numbers if order is None else part.numbers[order], part.need.is_lagged):
                    return True
        return False

    def check_mentions(self) -> None:
        """A label that the program spells must exist, and a position must not pass for another element's label."""
        labels, name = self.coordinates or (), self.target.name
        places = numbered(labels) if self.target.mentions else {}
        is_labelled = self.identity and not self.identity.name
        for mention in self.target.mentions:
            element = mention.element
            if isinstance(element, str):
                if place_of(element, labels) is None:
                    known = f"Its labels are {show_some(labels)}." if labels else "The data give it no labels."
                    raise DataError(f"`{name}` has no element {show(element)}.", mention.span, known)
            elif is_labelled and places.get(element, element) != element:
                at = f'the one at position {element}, write "{labels[element]}"' if element < len(labels) else None
                raise DataError(
                    f"`{name}` has the labels {show_some(labels)}, so {element} could be a label or a position.",
                    mention.span,
                    f'For the label, write "{element}" in quotes.' + f" For {at}." * bool(at),
                )


def _of_column(column: Column) -> _Identity:
    return _Identity(Factor.of(column).by_row().tolist(), column.ranking, column.name)


def _are_dates(column: Column) -> bool:
    if column.values.dtype != object or not holds_dates(column):
        return column.values.dtype.kind == "M"
    reading = only_reading(Factor.as_written(column).levels)
    return bool(reading and reading.form and reading.has_year)
