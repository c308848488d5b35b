"""The compiled run-length filter from Python's side, and the posterior over segmentations that its trace gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.backends.native.blocks import ITEM
from quivers.backends.native.function import address_of, aligned_zeros
from quivers.changepoint.compiled.run_lengths import (
    BLOCK,
    FILTER,
    INTERVAL,
    NEARBY,
    PAGE,
    RESULT,
    STATE,
    TRACE,
    entries,
    load_filter,
    load_single_run,
    smooth,
)
from quivers.changepoint.hazards import Hazard, HazardTable
from quivers.changepoint.segments import Filtered, place_of
from quivers.util import cached_property

# How many candidate runs a stream keeps, unless it is exact.
KEPT_RUNS = 96

# A shorter series can afford to keep more runs than a stream does: about this many run-steps in all.
_WORK, _FEWEST_RUNS, _MOST_RUNS = 2**23, 128, 1024
_FIELDS = FILTER.names or ()
_DOUBLES = {name for name in _FIELDS if FILTER[name] == np.float64}
_ROWS, _RESULTS, _STEPS, _DONE, _BANK = map(_FIELDS.index, ("rows", "results", "steps", "done", "bank"))


@dataclass(frozen=True)
class FilterState:
    """`runs` has a line for each run: its log weight, then its statistics."""

    scalars: dict[str, Any]
    starts: np.ndarray
    runs: np.ndarray

    @property
    def log_probabilities(self) -> np.ndarray:
        return self.runs[:, 0] + self.scalars["shift"]


class RefusedRow(Exception):
    """The row with this index is invalid or impossible. The filter has absorbed those before it."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row


class RunLengthFilter:
    def __init__(self, model: Filtered, hazards: HazardTable, limit: int | None, threshold: float = 1.0) -> None:
        """It keeps about `limit` runs, or with None all of them."""
        self._model, self._hazards, recursion = model, hazards, model.recursion
        self._size, self._limit = recursion.size, limit and min(limit, recursion.most_runs)
        self._begin_data, self._step = (
            recursion.data(recursion.begin, model.constants),
            recursion.bound_step(model.constants),
        )
        self._scratch = aligned_zeros(max(recursion.begin.scratch_size, recursion.step.scratch_size))
        self._stride = recursion.step.stride
        self._memory = np.zeros(1, FILTER)
        self._address, self._advance = address_of(self._memory), load_filter()
        # The fields are quicker to reach through these.
        self._integers, doubles = self._memory.view(np.int64).data, self._memory.view(np.float64).data
        self._fields = {name: (doubles if name in _DOUBLES else self._integers, at) for at, name in enumerate(_FIELDS)}
        # One step at a time goes through these, whose addresses are known.
        self._row, self._result = np.empty(recursion.begin.input_size), np.empty(1, RESULT)
        self._single = address_of(self._row), address_of(self._result)
        self.set(begin=recursion.begin.address(), begin_data=address_of(self._begin_data))
        self.set(step=self._step.address, step_data=address_of(self._step.data))
        self.set(scratch=address_of(self._scratch), size=self._size, row_size=self._row.size, stride=self._stride)
        # Runs merge in pairs, so only if few have been added is there a choice of which.
        self.set(limit=self._limit or 0, interval=min(max((self._limit or 0) // 3, 1), INTERVAL))
        self.set(settling=model.settling, threshold=threshold)
        self.set(is_constant=hazards.is_constant, tile=ITEM.size)
        self._capacity = self._prepared_steps = 0
        self._allocate((self._limit or 0) + INTERVAL)

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled code and raw addresses cannot be copied.
        return RunLengthFilter, (self._model, self._hazards, self._limit, self["threshold"]), self.snapshot()

    def set(self, **fields: Any) -> None:
        for name, value in fields.items():
            view, at = self._fields[name]
            view[at] = value

    def __getitem__(self, name: str) -> Any:
        view, at = self._fields[name]
        return view[at]

    def _allocate(self, slots: int) -> None:
        blocks = slots // BLOCK + 1
        self._capacity = blocks * BLOCK
        banks = [aligned_zeros(blocks * self._stride) for _ in range(2)]
        self._banks = [each.reshape(blocks, -1, BLOCK)[:, : self._size + 1].swapaxes(1, 2) for each in banks]
        self._first_bank = address_of(banks[0])
        self._starts, self._work = np.zeros(self._capacity, np.int64), np.zeros(max(self._capacity, self._size))
        self.set(bank=self._first_bank, spare=address_of(banks[1]), capacity=self._capacity)
        self.set(starts=address_of(self._starts), work=address_of(self._work))

    @property
    def _bank(self) -> np.ndarray:
        """The current one's log weights and statistics, by block and then by lane."""
        return self._banks[self._integers[_BANK] != self._first_bank]

    def snapshot(self) -> FilterState:
        scalars = {name: self[name] for name, _ in STATE}
        count = scalars["count"]
        runs = self._bank[: count // BLOCK + 1].copy().reshape(-1, self._size + 1)
        return FilterState(scalars, self._starts[:count].copy(), runs[:count])

    def restore(self, snapshot: FilterState, spare: int = INTERVAL) -> None:
        count = len(snapshot.starts)
        if count + spare > self._capacity:
            self._allocate(count + spare + count // 2)
        self.set(**snapshot.scalars)
        bank, (blocks, lanes), self._prepared_steps = self._bank, divmod(count, BLOCK), 0
        bank[blocks:, :, 0] = -np.inf
        if count:
            bank[:blocks] = snapshot.runs[: count - lanes].reshape(blocks, BLOCK, self._size + 1)
            bank[blocks, :lanes], self._starts[:count] = snapshot.runs[count - lanes :], snapshot.starts

    __setstate__ = restore

    def _prepare(self) -> None:
        """See to slots and hazards for the next `PAGE` steps."""
        if self._limit is None and self["count"] + PAGE > self._capacity:
            self.restore(self.snapshot(), PAGE)
        if not self._hazards.is_constant:
            self._hazards.cover(np.append(self["position"] - self._starts[: self["count"]], 0))
        self.set(pages=address_of(self._hazards.pages), directory=address_of(self._hazards.directory))
        self._prepared_steps = PAGE

    def _call(self, rows: int, results: int, steps: int) -> int:
        integers = self._integers
        integers[_ROWS], integers[_RESULTS], integers[_STEPS] = rows, results, steps
        self._prepared_steps -= steps
        self._advance(self._address)
        return integers[_DONE]

    def step(self, row: Any) -> Any:
        """One row's `RESULT`, as a tuple."""
        if not self._prepared_steps:
            self._prepare()
        self._row[:] = row
        if not self._call(*self._single, 1):
            raise RefusedRow(0)
        return self._result.item()

    def run(self, rows: np.ndarray, watched: np.ndarray | None = None) -> np.ndarray:
        """A `RESULT` for each row. Python sees Ctrl-C between pages.

        `watched` has a line for each row, which is filled with the first statistics of the likeliest run after it.
        """
        if len(rows) == 1 and watched is None:
            self.step(rows)
            return self._result.copy()
        rows, results = np.ascontiguousarray(rows, np.float64), np.empty(len(rows), RESULT)
        first_row, first_result = rows.ctypes.data, address_of(results)
        row_bytes = rows.shape[1] * rows.itemsize
        try:
            for start in range(0, len(rows), PAGE):
                steps = min(PAGE, len(rows) - start)
                if self._prepared_steps < steps:
                    self._prepare()
                if watched is not None:
                    self.set(watched=address_of(watched[start:]), watched_size=watched.shape[1])
                done = self._call(first_row + start * row_bytes, first_result + start * RESULT.itemsize, steps)
                if done < steps:
                    raise RefusedRow(start + done)
        finally:
            self.set(watched_size=0)
        return results

    def trace(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Run at most `PAGE` rows, and give a line of `TRACE` and a `RESULT` for each."""
        self._prepare()
        trace = np.empty((len(rows), self._capacity + 1), TRACE)
        self.set(trace=trace.ctypes.data)
        try:
            return trace, self.run(rows)
        finally:
            self.set(trace=0)

    def single_run(self, rows: np.ndarray) -> np.ndarray:
        """The statistics of a segment that holds just these rows, valid or not. The filter's own state is lost."""
        rows = np.ascontiguousarray(rows, np.float64)
        self.set(rows=rows.ctypes.data, steps=len(rows))
        load_single_run()(self._address)
        return self._bank[0, 0, 1:].copy()


class Lattice:
    """The posterior over segmentations of a whole series, in memory that is linear in its length.

    It filters forwards, keeping a snapshot now and then. Each backward pass replays the stretches between those.
    """

    def __init__(
        self, model: Filtered, rows: np.ndarray, hazard: Hazard, exact: bool, values: Any, most_runs: int = _MOST_RUNS
    ) -> None:
        """`values` are the user's own, to say where a row is at fault."""
        self.model, self.rows, self._hazards = model, rows, HazardTable(hazard)
        limit = min(max(_WORK // len(rows), _FEWEST_RUNS), most_runs)
        self._limit = None if exact else limit
        self._stretch = PAGE * _FEWEST_RUNS // (_MOST_RUNS if exact else max(limit, _FEWEST_RUNS))
        self._snapshots = {}
        for first in range(0, len(rows), self._stretch):
            self._snapshots[first] = self._filter.snapshot()
            try:
                self._filter.run(rows[first : first + self._stretch])
            except RefusedRow as refused:
                row = first + refused.row
                raise model.explain(rows[row], place_of(values, row)) from None
        self.log_evidence: float = self._filter["log_evidence"]

    @cached_property
    def _filter(self) -> RunLengthFilter:
        return RunLengthFilter(self.model, self._hazards, self._limit)

    def __getstate__(self) -> dict[str, Any]:
        """With the answers but no filter, so that whoever collects many results compiles nothing to read them."""
        state = vars(self) | {"_smoothed": self._smoothed, "means": self.means}
        return {name: each for name, each in state.items() if name != "_filter"}

    def drawn(self, exact: bool) -> Lattice:
        """The lattice that a figure shows."""
        return Lattice(self.model, self.rows, self._hazards.hazard, True, None) if exact else self

    def backwards(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each stretch's first position and its trace, from the last to the first."""
        for first, snapshot in reversed(self._snapshots.items()):
            self._filter.restore(snapshot)
            trace = self._filter.trace(self.rows[first : first + self._stretch])[0]
            if first + len(trace) == len(self.rows):  # The last segment is cut off, whatever its hazard.
                trace[-1]["log_ending"] = trace[-1]["log_current"]
            yield first, trace

    @property
    def solution(self) -> tuple[list[int], np.ndarray]:
        """The most probable change points, and the probability of a boundary at each position from 0 to n."""
        return self._smoothed[:2]

    @cached_property
    def nearby(self) -> np.ndarray:
        """For each position, the probability of any change near it. Several count as one."""
        _, probability, brief = self._smoothed
        return (sum_nearby(np.append(0.0, probability[1:-1])) - brief).clip(0.0, 1.0)

    @cached_property
    def _smoothed(self) -> tuple[list[int], np.ndarray, np.ndarray]:
        count = len(self.rows)
        probability, best, following = np.zeros(count + 1), np.full(count + 1, -np.inf), np.zeros(count + 1, np.int64)
        probability[count], best[count], brief = 1.0, 0.0, np.zeros(count)
        for first, trace in self.backwards():
            smooth(trace, first, probability, brief, best, following)
        changes = [0]
        while changes[-1] < following[changes[-1]] < count:
            changes.append(int(following[changes[-1]]))
        return changes[1:], probability.clip(max=1.0), brief

    def sample(self, count: int, generator: np.random.Generator) -> list[list[int]]:
        draws: list[list[int]] = [[] for _ in range(count)]
        waiting = {len(self.rows): list(range(count))}
        for first, trace in self.backwards():
            while waiting and (end := max(waiting)) > first:
                runs, group = entries(trace[end - first - 1]), waiting.pop(end)
                weights = np.exp(runs["log_ending"])
                starts = generator.choice(runs["start"], len(group), p=weights / weights.sum())
                for draw, start in zip(group, starts.tolist(), strict=True):
                    if start:
                        draws[draw].append(start)
                        waiting.setdefault(start, []).append(draw)
        return [draw[::-1] for draw in draws]

    def segments(self, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The start, length and posterior probability of every segment that is more probable than `least`."""
        boundary, found = self.solution[1], []
        for first, trace in self.backwards():
            for end, runs in enumerate(map(entries, trace), first + 1):
                if boundary[end] > least:
                    chances = boundary[end] * np.exp(runs["log_ending"])
                    starts = runs["start"][chances > least]
                    found.append((starts, end - starts, chances[chances > least]))
        starts, lengths, chances = map(np.concatenate, zip(*found, strict=True))
        return starts, lengths, chances

    def statistics_of(self, rows: np.ndarray) -> np.ndarray:
        """Of a segment that holds just these rows."""
        return self._filter.single_run(rows)

    @cached_property
    def means(self) -> dict[str, Tensor]:
        """The posterior mean of each parameter, with a row for each segment of the most probable segmentation."""
        changes, recursion = self.solution[0], self.model.recursion
        statistics = np.array([self.statistics_of(part) for part in np.split(self.rows, changes)])
        variables = recursion.variables(torch.from_numpy(self.rows[[0, *changes]]), torch.from_numpy(statistics))
        means = self.model.constants.arrays(list(recursion.parameters.values()), variables)
        return {
            name: x.expand(len(statistics), *x.shape[1:]) for name, x in zip(recursion.parameters, means, strict=True)
        }


def sum_nearby(values: np.ndarray) -> np.ndarray:
    """Along the first axis. Running sums would lose small values beside large ones."""
    padded = np.pad(values, [(NEARBY, NEARBY), *[(0, 0)] * (values.ndim - 1)])
    return sum((padded[at : at + len(values)] for at in range(1, 2 * NEARBY + 1)), padded[: len(values)])
