"""Which adjacent rows are readings of one run, and the one value that they count as."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from quivers.changepoint.effects import WILD

# A label, a burst or a time that usually has more rows than this is no run, but a version or a coarse clock.
MOST_READINGS = 256
# With fewer runs than this, no change can be found.
FEWEST_RUNS = 5
# Times that are this many are no coarse clock, however many rows each has.
_MANY_TIMES = 20
# Rows that share a label are one run if they are less than five minutes apart, whatever lies between the labels.
_AT_ONCE, _ANY_GAP = 290.0, 1e300
# The pause between bursts is this many times as long as they are.
_TIGHT = 10.0
# So many first times without a pause show that a stream has no bursts: in general, and within those five minutes.
_FIRST_BURST = 8, 32


class Runs(NamedTuple):
    """The longest gap within a run, for rows with one label and for rows with none. Another label is another run."""

    labelled: float = 0.0
    unlabelled: float = 0.0

    @staticmethod
    def fitted_to(labels: Sequence[str] | None, times: np.ndarray | None, dated: bool = False) -> Runs:
        gaps = np.ones(len(labels or ()))[1:] if times is None else np.abs(np.diff(times))
        burst = _longest_in_burst(gaps)
        if not labels or not any(labels):
            return Runs(burst, burst)
        names = np.array(labels, object)
        is_new = names[1:] != names[:-1]
        if np.median(_sizes(is_new)[names[np.append(True, is_new)] != ""]) > MOST_READINGS:
            return Runs(burst, burst)
        if times is None or not (dated or 1500 < times.min() <= times.max() < 2200):  # Those would be years.
            return Runs(_ANY_GAP, burst)
        # A metric that is sampled every hour goes on from one version to the next without a pause.
        pause = float(np.median(gaps[is_new])) if is_new.any() else 0.0
        return Runs(max(burst, pause / 2, _AT_ONCE * dated), burst)

    def goes_on(self, last: Any, label: Any, gap: Any) -> Any:
        """Whether a row is in the run of the one before. It takes arrays too. Rows without times are 1 apart."""
        return (label == last) & (abs(gap) <= np.where(label != "", self.labelled, self.unlabelled))

    def starts(self, labels: Sequence[str] | None, times: np.ndarray | None) -> np.ndarray:
        """Whether each row is the first of a run."""
        names = np.array(labels or [""] * (0 if times is None else len(times)), object)
        return np.append(True, ~self.goes_on(names[:-1], names[1:], 1.0 if times is None else np.diff(times)))


def _sizes(is_new: np.ndarray) -> np.ndarray:
    """Of the runs, from whether each row after the first begins one."""
    return np.diff(np.flatnonzero(np.concatenate([[True], is_new, [True]])))


def _longest_in_burst(gaps: np.ndarray) -> float:
    """Otsu's threshold parts the gaps' logarithms in two. It is 0 unless the shorter lie within tight bursts."""
    gaps = gaps[gaps > 0]
    if len(gaps) < FEWEST_RUNS or gaps.max() < _TIGHT * gaps.min():
        return 0.0
    logs, below = np.log(np.sort(gaps)), np.arange(1, len(gaps))
    at = int(((logs - logs.mean()).cumsum()[:-1] ** 2 / (below * below[::-1])).argmax())
    longest = float(np.exp(logs[at : at + 2].mean()))
    is_pause = gaps > longest
    lengths = np.bincount(is_pause.cumsum(), gaps * ~is_pause)
    is_usual = len(lengths) >= FEWEST_RUNS and np.median(_sizes(is_pause)) <= MOST_READINGS
    return longest if is_usual and 0 < _TIGHT * np.median(lengths) <= np.median(gaps[is_pause]) else 0.0


def may_be_in_burst(times: np.ndarray, dated: bool) -> bool:
    """Whether a stream's first times have gone on so briefly since their last long pause that another may follow."""
    gaps = np.diff(np.unique(times))
    pauses = np.flatnonzero(gaps > _TIGHT * np.quantile(gaps, 0.25)) if len(gaps) else gaps
    since = gaps[max(pauses, default=-1) + 1 :]
    return len(since) + 1 < _FIRST_BURST[bool(dated and since.sum() < _AT_ONCE)]


def mean_of_run(readings: np.ndarray) -> np.ndarray:
    """Along the first axis, without values that are missing, or wild beside a middle three fifths that vary."""
    ordered, count = np.sort(readings, 0), (readings == readings).sum(0, keepdims=True)
    fifth = (count + 2) // 5
    low, high = (np.take_along_axis(ordered, at, 0) for at in (fifth, count - 1 - fifth))
    reach = np.where(high > low, WILD * (high - low), np.inf)
    # Three values have no such middle, so their median stands for them.
    reach[(count == 3) & ((np.diff(ordered, axis=0) > 0).sum(0, keepdims=True) == 2)] = 0.0
    is_kept = (readings >= low - reach) & (readings <= high + reach)
    return np.where(count[0], np.where(is_kept, readings, 0.0).sum(0) / is_kept.sum(0).clip(1), np.nan)


def run_sizes(times: np.ndarray) -> np.ndarray:
    """How many rows have each time. Under a clock that is too coarse to tell anything, each row is a run."""
    sizes = _sizes(np.diff(times) != 0)
    return np.ones(len(times), np.int64) if len(sizes) < _MANY_TIMES and np.median(sizes) > MOST_READINGS else sizes


def mean_of_replicates(table: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Readings at one time share that time's noise, so the first line has their mean and the others are missing."""
    if len(sizes := run_sizes(times)) == len(times):
        return table
    means, firsts = np.full(table.shape, np.nan), sizes.cumsum() - sizes
    for size in np.unique(sizes):
        means[firsts[sizes == size]] = mean_of_run(table[firsts[sizes == size] + np.arange(size)[:, None]])
    return means
