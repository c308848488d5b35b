"""Where the labels of new data go among those of the training data: which were fitted, and which follow on."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quivers.data.dataset import Object, Reliance
from quivers.data.labels import (
    Label,
    Scale,
    folded,
    interval_ends,
    numbered,
    positions_of,
    show,
    show_some,
    with_other_spellings,
)
from quivers.data.series import Timeline, filled_forward
from quivers.errors import DataError


@dataclass(frozen=True)
class Indexer:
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
    positions = positions_of(new.keys, numbered(old.keys))
    if (positions < 0).any():
        places = with_other_spellings(numbered(old.labels), new.labels)
        new = replace(new, labels=[old.labels[places[label]] if label in places else label for label in new.labels])
        positions = positions_of(new.keys, numbered(old.keys))
        spellings, exact = {folded(label): label for label in old.labels}, set(old.labels)
        for label in (label for label in new.labels if label not in exact):
            if (alike := spellings.get(folded(label))) is not None:
                message = f"The new data have the label {label!r} on {what}, where the training data have {alike!r}."
                raise DataError(message, hint="Write it the same way, or it would count as one that was never seen.")
        _refuse_other_bins(old.labels, [label for label in new.labels if label not in exact], what)
    return positions


def _refuse_other_bins(old: Sequence[Label], unseen: Sequence[Label], what: str) -> None:
    """A number beside bins, or a bin that overlaps them, is no new group: the data were cut in another way."""
    # A tuple prints as an open interval does.
    bins = [ends for label in old if (ends := interval_ends(label)) and str(label)[0] + str(label)[-1] != "()"]
    are_numbers = not any(isinstance(label, str) for label in old)
    for label in unseen:
        if ends := interval_ends(label):
            is_recut = are_numbers or any(low < ends[1] and ends[0] < high for low, high in bins)
        else:
            is_recut = bool(bins) and not isinstance(label, str)
        if is_recut:
            message = f"The new data have {show(label)} on {what}, where the training data have {show_some(old)}."
            hint = "Pass the numbers themselves." if are_numbers else "Cut the new values at the same edges."
            raise DataError(message, hint=hint)


def appended(size: int, fitted: np.ndarray, old: Sequence[Label] = (), new: Sequence[Label] = ()) -> Indexer:
    """The `size` training elements, and then the new ones in the order given."""
    added = np.flatnonzero(fitted < 0)
    places = fitted.copy()
    places[added] = size + np.arange(len(added))
    labels = (*old, *(new[at] for at in added.tolist())) if old and new else ()
    return Indexer(np.concatenate([np.arange(size), np.full(len(added), -1)]), places, labels)


def continued(target: Object, old: Labelled, new: Labelled, fitted: np.ndarray, is_irregular: bool) -> Indexer:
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
    part = whole.take(np.arange(size))
    step = None if is_irregular or target.reliance < Reliance.SPACING else part.step()
    origins = whole.by_time()
    if step:
        # Only the steps from each series' end count, since the training data have been checked.
        ends = part.by_time()[np.diff(part.series[part.by_time()], append=-1) != 0]
        rows = np.concatenate([ends, np.arange(size, len(labels))])
        spelt, origins = whole.take(rows).filled(step)
        origins = np.where(origins < 0, -1, rows[origins])
    else:
        spelt = [labels[at] for at in origins]
        if not is_irregular and target.reliance == Reliance.SPACING:
            (_warn_of_a_leap if target.step else _refuse_a_leap)(whole, part)
    is_new = (origins < 0) | (origins >= size)
    if series is not None:
        series = np.concatenate([series[:size], filled_forward(series[origins], origins < 0)[is_new]])
    origins, places = origins[is_new], fitted.copy()
    places[added[origins[origins >= 0] - size]] = size + np.flatnonzero(origins >= 0)
    sources = np.concatenate([np.arange(size), np.full(len(origins), -1)])
    return Indexer(sources, places, (*old.labels, *np.array(spelt, object)[is_new].tolist()), series)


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


def _refuse_a_leap(whole: Timeline, known: Timeline) -> None:
    """The training labels are uneven and the program states no step, so nothing can count the steps in between."""
    if not len(known.distances()):
        return
    earlier, later = whole.neighbours()
    leaps = np.flatnonzero((later >= len(known.labels)) & (whole.distances() > 1.5 * known.usual_distance()))
    if len(leaps):
        start, end = (show(whole.labels[rows[leaps[0]]]) for rows in (earlier, later))
        raise DataError(
            f"The training rows of `{whole.target.name}` have gaps and were fitted as one step each, so {end} would "
            f"be forecast as the step after {start}.",
            whole.target.span,
            f"Give the rows in between too, or fit again with a step. {known.step_advice()}",
        )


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
