"""What a stream remembers in bounded memory: its last values, means of older ones, and the readings of one time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quivers.changepoint.compiled.run_lengths import RESULT
from quivers.changepoint.repetitions import MOST_READINGS, mean_of_run

# Older values are kept as this many means of each of these numbers of steps.
_BLOCKS, WIDTHS = 4096, (8, 64, 512)
# How many readings a time usually has is judged by this many last times.
_TIMES = 7


class Blocks(NamedTuple):
    """Each column's mean in successive stretches of `width` steps. The last ends at the time `stop` × `width`."""

    width: int
    stop: int
    means: np.ndarray

    @property
    def times(self) -> np.ndarray:
        return np.arange(self.stop - len(self.means), self.stop) * float(self.width) + (self.width - 1) / 2

    def extended(self, times: np.ndarray, table: np.ndarray, until: float) -> Blocks:
        """With the blocks that have been completed since, as all times before `until` are."""
        places, stop = (times // self.width).astype(np.int64), int(until // self.width)
        first = max(self.stop if len(self.means) else int(places[0]) if len(places) else stop, stop - _BLOCKS)
        if first >= stop:
            return self
        is_new, means = (places >= first) & (places < stop), np.empty((stop - first, table.shape[1]))
        for column, values in enumerate(table.T):
            rows = is_new & (values == values)
            sums, counts = (np.bincount(places[rows] - first, each, len(means)) for each in (values[rows], None))
            means[:, column] = np.where(counts, sums / counts.clip(1), np.nan)
        return Blocks(self.width, stop, np.concatenate([self.means, means])[-_BLOCKS:])


class History:
    """A line has a step's time, and then each column's reading. None is written twice, so a snapshot needs no copy."""

    def __init__(self, kept: int, lines: np.ndarray, blocks: Sequence[Blocks] = ()) -> None:
        self.kept, self.blocks, self._buffer, self._size = kept, blocks, lines, len(lines)
        # That of the last step.
        self.time = float(lines[-1, 0]) if len(lines) else -1.0

    def lines(self, later: int = 0, spare: int = 0) -> np.ndarray:
        """Without the `later` last ones. They are the same whatever came later, if that was at most `spare` lines."""
        stop = self._size - later
        return self._buffer[max(stop - self.kept + spare, 0) : stop]

    def add(self, table: np.ndarray, times: np.ndarray) -> None:
        if self._size + len(table) > len(self._buffer):
            lines = self.lines()
            self._buffer = np.concatenate([lines, np.empty((len(lines) + len(table), lines.shape[1]))])
            self._size = len(lines)
        start, self._size, self.time = self._size, self._size + len(table), times.item(-1)
        self._buffer[start : self._size, 0], self._buffer[start : self._size, 1:] = times, table

    def summarise(self) -> None:
        """Bring the blocks up to date, before any lines are forgotten."""
        lines, blocks = self.lines(), []
        times, table, until = lines[:, 0], lines[:, 1:], self.time
        for each in self.blocks or [Blocks(width, 0, table[:0]) for width in WIDTHS]:
            blocks.append(each := each.extended(times, table, until))
            times, table, until = each.times, each.means, each.stop * each.width
        self.blocks = blocks

    def longer(self) -> list[Blocks]:
        """Those that reach further back than the lines and the finer blocks do."""
        found, first = [], self.lines()[0, 0]
        for each in self.blocks:
            if len(each.means) and (start := (each.stop - len(each.means)) * each.width) < first - 2 * each.width:
                found.append(each)
                first = start
        return found


class Replicates(NamedTuple):
    """Readings at one time share that time's noise, so the first line gets their mean and the others are missing.

    They are `held` until there are as many as the last times had, which `sizes` counts, or until the next time comes.
    """

    held: np.ndarray
    sizes: tuple[int, ...] = ()
    # Of the readings at the last time, or −1 before any.
    count: int = -1  # type: ignore[assignment]
    # The likeliest run's length after the last line that was not held.
    run_length: int = 0

    @property
    def has_repeats(self) -> bool:
        return max((*self.sizes, self.count)) > 1

    @property
    def is_single(self) -> bool:
        """If so, a line at a new time changes nothing here."""
        return self.count == 1 and self.sizes == (1,) * _TIMES

    def after_single(self, count: int) -> Replicates:
        """After so many more times with one row each, as all before had."""
        return Replicates(self.held, (1,) * min(len(self.sizes) + count - (self.count < 0), _TIMES), 1)

    def take(self, table: np.ndarray, times: np.ndarray, last: float) -> tuple[Replicates, np.ndarray, np.ndarray]:
        """These after more rows, the lines that are now ready, and for each of those the row that made it so."""
        lines, sizes, count = np.concatenate([self.held, np.column_stack([times, table])]), self.sizes, self.count
        rows, awaited = list[int](), _awaited(sizes)

        def release(stop: int, row: int) -> None:
            if len(group := lines[len(rows) : stop, 1:]) > 1:
                group[0], group[1:] = mean_of_run(group), np.nan
            rows.extend([row] * len(group))

        for row, (time, is_present) in enumerate(zip(times.tolist(), (table == table).any(1).tolist(), strict=True)):
            line = len(self.held) + row
            if time != last or count < 0:
                release(line, row)
                sizes = (*sizes, count)[-_TIMES:] if count > 0 else sizes
                last, count, awaited = time, 1, _awaited(sizes)
            else:
                count += is_present
            if 0 < awaited < count <= MOST_READINGS:
                lines[line, 1:] = np.nan  # Its time has had its say.
            if count >= awaited or line - len(rows) >= MOST_READINGS:
                release(line + 1, row)
        held = lines[len(rows) :].copy()
        return Replicates(held, sizes, count, self.run_length), lines[: len(rows)], np.array(rows, np.int64)

    def report(self, results: np.ndarray, rows: np.ndarray, count: int) -> tuple[np.ndarray, int]:
        """The results of ready lines as those of the `count` rows that came after these, and the last run's length."""
        found, steps = np.zeros(count, RESULT), np.arange(count)
        found["log_predictive"], found["change"] = np.bincount(rows, results["log_predictive"], count), -1
        ready, lengths = np.searchsorted(rows, steps, "right"), np.append(self.run_length, results["map_run_length"])
        found["map_run_length"] = lengths[ready] + len(self.held) + steps + 1 - ready
        for name in ("change", "probability"):
            found[name][rows[results["change"] >= 0]] = results[name][results["change"] >= 0]
        return found, int(lengths[-1])


def _awaited(sizes: Sequence[int]) -> int:
    """How many readings to wait for, or 0 if each row is to count by itself."""
    if sizes and sizes[-1] > MOST_READINGS:
        return 0
    is_usual = sum(size > 1 for size in sizes) >= max(math.ceil(len(sizes) / 4), 1)
    return min(max(sizes), MOST_READINGS) if is_usual else 1
