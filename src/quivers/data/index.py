"""The index of one object: how many elements it has, what they are called, and where each value of the data goes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.data.axes import ColumnUse, Dimension, match_labels, measure, onto_labels
from quivers.data.containers import Labels
from quivers.data.dataset import Object, Reliance
from quivers.data.labels import Label, any_label, as_label, numbered, place_of, show, show_some
from quivers.data.series import Rows, Timeline, is_time_name, without_order
from quivers.data.values import Factor, categories_of, look_up, refuse_measurements, sorted_union, to_positions
from quivers.errors import DataError


@dataclass(frozen=True)
class _Identity:
    """What tells rows apart: their labels, or the column `name`."""

    labels: list[Any]
    ranking: tuple[Any, ...] = ()
    name: str = ""
    # A column that is not named after the object may or may not be its time.
    is_certain: bool = True


@dataclass
class ObjectIndex:
    """`uses` lie on the object, and `pointers` index into it."""

    target: Object
    extents: list[Dimension]
    uses: list[ColumnUse]
    pointers: list[ColumnUse]
    # Whether the data are to join others, which settle the order and the categories.
    is_part: bool
    size: int | None = None
    labels: list[Any] | None = None
    identity: _Identity | None = None
    is_irregular: bool = False
    # Where they were rearranged: the former position of each, or −1 for one that fills a gap.
    origins: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.rows = Rows(self.target, self.uses, self.extents)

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
            self.labels = None if found is None else found.spelt()
            if found is not None and found.source == "sorted" and not (self.is_part or target.step):
                for pointer in self.pointers:
                    refuse_measurements(pointer.factor, f"an index into `{target.name}`")
            if found is not None and (self.pointers or found.source in ("names", "sorted", "program")):
                self.identity = _Identity(self.labels or [], found.ranking)
                if not self.is_part and found.source != "program":
                    self._arrange_labels(found)
            elif self.extents and not self.pointers:
                self.identity = self._identity(found)
                if not self.is_part and self.identity and target.reliance >= Reliance.ORDER:
                    self._arrange_rows(self.identity)
                elif not self.is_part and found and found.source == "numbers" and target.has_lags and not target.panel:
                    self._check_row_numbers(found.values)
        for pointer in self.pointers:
            pointer.numbers = self._positions(pointer)

    @property
    def coordinates(self) -> tuple[Label, ...] | None:
        """An index that repeats can pair rows but cannot name them."""
        are_groups = bool(self.pointers or self.target.labels)
        labels = tuple((any_label if are_groups and each is not None else as_label)(each) for each in self.labels or ())
        return labels if labels and len(set(labels) - {None}) == len(labels) else None  # type: ignore[return-value]

    @property
    def identities(self) -> tuple[Label, ...]:
        return tuple(map(any_label, self.identity.labels)) if self.identity else ()

    def _found(self) -> Labels | None:
        """The size, and the labels that the data give."""
        target, pointers, self.size = self.target, self.pointers, self.target.size
        if self.extents:
            self.size = measure(target, self.extents, pointers[0].need.name if pointers else None)
            if found := match_labels(target.name, self.extents, bool(pointers)):
                return found
        outcomes = [pointer for pointer in pointers if pointer.need.observed and not self.is_part]
        if self.size is not None and not outcomes:
            # As for a tree, whose rows point at each other.
            own = self.rows.named_column() if pointers and all(each in self.uses for each in pointers) else None
            return None if own is None else Labels(Factor.of(own).by_row(), "column", own.ranking)
        if not pointers:
            return None
        factors = [pointer.factor for pointer in pointers]
        if self.size is None:
            labels, ranking = sorted_union(target.name, factors, every_category=bool(outcomes))
            self.size = len(labels) or None
        else:
            labels, ranking = categories_of(factors, self.size, f"`{target.name}`", must_rank=bool(self.extents))
        return Labels(np.array(labels, object), "sorted", ranking) if labels else None

    def _positions(self, pointer: ColumnUse) -> np.ndarray:
        target, column = self.target, pointer.column
        # Simulation gives positions where the labels are text.
        are_positions = bool(target.labels) and isinstance(target.labels[0], str) and column.values.dtype.kind in "iuf"
        if self.size is None:
            return np.full(column.values.shape, np.nan)
        if self.labels is not None and not (are_positions and (pointer.need.observed or not target.labelled_by)):
            return look_up(pointer.factor, target, self.labels)
        return to_positions(column, pointer.need, self.size, self.extents[0].column.name if self.extents else None)

    def _identity(self, found: Labels | None) -> _Identity | None:
        """The first that tells the rows apart. New rows may repeat what identified the training rows."""
        series, wanted = self.rows.series(), self.target.identified_by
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
        for find, is_certain in ((self.rows.named_column, True), (self.rows.time_column, False)):
            if (column := find()) is not None:
                yield _Identity(Factor.of(column).by_row().tolist(), column.ranking, column.name, is_certain)

    def _arrange_labels(self, found: Labels) -> None:
        """Elements that are found by label may be put in any order."""
        target, labels = self.target, self.labels or []
        if target.reliance < (Reliance.ARRANGEMENT if found.source == "sorted" else Reliance.ORDER):
            return
        if timeline := Timeline.of(target, labels, found.ranking):
            self._arrange(timeline, "its labels")
        elif len(labels) > 1:
            raise without_order(target, labels)

    def _arrange_rows(self, identity: _Identity) -> None:
        """Rows have an order of their own, which only what is surely their time may overrule."""
        target, source = self.target, f"`{identity.name}`" if identity.name else "the index"
        timeline = Timeline.of(target, identity.labels, identity.ranking, self.rows.series())
        if timeline is None:
            if not identity.name and len(identity.labels) > 1:
                raise without_order(target, identity.labels, are_rows=True)
            self.identity = None
            return
        is_certain = identity.is_certain or target.step is not None
        is_time = is_certain or is_time_name(identity.name)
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
            use, span = target.use_of_order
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
        if target.reliance == Reliance.SPACING:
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
        return any(
            timeline.is_read_from(use.extents[0].in_order(use.numbers), use.need.is_lagged)
            for use in self.uses
            if use.numbers is not None and len(use.extents) == 1 and not use.need.observed
        )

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
                at = (
                    f'the one at position {element}, write "{labels[int(element)]}"'
                    if element in range(len(labels))
                    else None
                )
                raise DataError(
                    f"`{name}` has the labels {show_some(labels)}, so {element} could be a label or a position.",
                    mention.span,
                    f'For the label, write "{element}" in quotes.' + f" For {at}." * bool(at),
                )
