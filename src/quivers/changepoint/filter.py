"""The compiled filter from Python's side: its memory, its runs, and copies of its state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from quivers.backends.native import BoundFunction
from quivers.backends.native.function import aligned_zeros
from quivers.changepoint.compiled.loop import load_filter, load_single_run
from quivers.changepoint.compiled.pruning import INTERVAL
from quivers.changepoint.compiled.record import BLOCK, FILTER, PAGE, RESULT, STATE, TRACE
from quivers.changepoint.hazard_table import HazardTable
from quivers.changepoint.segment_model import SegmentModel

# How many candidate runs a stream keeps, unless it is exact.
KEPT_RUNS = 128


@dataclass(frozen=True)
class Snapshot:
    """`runs` has a line for each run: its log weight, then its statistics."""

    scalars: dict[str, Any]
    starts: np.ndarray
    runs: np.ndarray

    @property
    def log_probabilities(self) -> np.ndarray:
        return self.runs[:, 0] + self.scalars["shift"]


class Refused(Exception):
    """The row with this index is invalid or impossible. The filter has absorbed those before it."""


class Filter:
    def __init__(self, model: SegmentModel, hazards: HazardTable, limit: int | None, threshold: float = 1.0) -> None:
        """It keeps about `limit` runs, or with None all of them."""
        self._model, self._hazards, self._limit, recursion = model, hazards, limit, model.recursion
        self._size = recursion.size
        self._functions = [BoundFunction(function, model.constants) for function in (recursion.begin, recursion.step)]
        self._scratch = aligned_zeros(max(recursion.begin.scratch_size, recursion.step.scratch_size))
        self._stride = -(-max(recursion.step.input_size, recursion.step.output_size) // BLOCK) * BLOCK
        self._memory = np.zeros(1, FILTER)
        self._record, self._address, self._advance = self._memory[0], self._memory.ctypes.data, load_filter()
        # One step at a time goes through these, whose addresses are known.
        self._row, self._result = np.empty((1, recursion.begin.input_size)), np.empty(1, RESULT)
        self._single = self._row.ctypes.data, self._result.ctypes.data
        self.set(begin=recursion.begin.address(), begin_data=self._functions[0].data.ctypes.data)
        self.set(step=recursion.step.address(), step_data=self._functions[1].data.ctypes.data)
        self.set(scratch=self._scratch.ctypes.data, size=self._size, row_size=self._row.size, stride=self._stride)
        self.set(limit=limit or 0, settling=model.settling, threshold=threshold)
        self.set(is_constant=hazards.is_constant)
        self._capacity = self._room = 0
        self._allocate((limit or 0) + INTERVAL)

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled code and raw addresses cannot be copied.
        return Filter, (self._model, self._hazards, self._limit, self["threshold"]), self.snapshot()

    def set(self, **fields: Any) -> None:
        for name, value in fields.items():
            self._record[name] = value

    def __getitem__(self, name: str) -> Any:
        return self._record[name].item()

    def _allocate(self, slots: int) -> None:
        blocks = slots // BLOCK + 1
        self._capacity = blocks * BLOCK
        self._banks = [aligned_zeros(blocks * self._stride).reshape(blocks, -1, BLOCK) for _ in range(2)]
        self._starts, self._work = np.zeros(self._capacity, np.int64), np.zeros(max(self._capacity, self._size))
        self.set(bank=self._banks[0].ctypes.data, spare=self._banks[1].ctypes.data, capacity=self._capacity)
        self.set(starts=self._starts.ctypes.data, work=self._work.ctypes.data)

    def _slots(self, count: int) -> tuple[np.ndarray, Any]:
        """The current bank, and the index of its first runs."""
        slots = np.arange(count)
        bank = self._banks[self["bank"] != self._banks[0].ctypes.data]
        return bank, (slots // BLOCK, slice(self._size + 1), slots % BLOCK)

    def snapshot(self) -> Snapshot:
        bank, index = self._slots(self["count"])
        return Snapshot({name: self[name] for name, _ in STATE}, self._starts[: self["count"]].copy(), bank[index])

    def restore(self, snapshot: Snapshot, spare: int = INTERVAL) -> None:
        count = len(snapshot.starts)
        if count + spare > self._capacity:
            self._allocate(count + spare + count // 2)
        self.set(**snapshot.scalars)
        bank, index = self._slots(count)
        bank[:, 0], self._starts[:count], self._room = -np.inf, snapshot.starts, 0
        bank[index] = snapshot.runs

    __setstate__ = restore

    def _make_room(self) -> None:
        """See to slots and hazards for the next `PAGE` steps."""
        if self._limit is None and self["count"] + PAGE > self._capacity:
            self.restore(self.snapshot(), PAGE)
        if not self._hazards.is_constant:
            self._hazards.cover(np.append(self["position"] - self._starts[: self["count"]], 0))
        self.set(pages=self._hazards.pages.ctypes.data, directory=self._hazards.directory.ctypes.data)
        self._room = PAGE

    def _call(self, rows: int, results: int, steps: int) -> int:
        record = self._record
        record["rows"], record["results"], record["steps"] = rows, results, steps
        self._room -= steps
        self._advance(self._address)
        return record["done"]

    def step(self, row: np.ndarray) -> Any:
        """One row's `RESULT`, as a tuple."""
        if not self._room:
            self._make_room()
        self._row[:] = row
        if not self._call(*self._single, 1):
            raise Refused(0)
        return self._result.item()

    def run(self, rows: np.ndarray) -> np.ndarray:
        """A `RESULT` for each row. Python sees Ctrl-C between pages."""
        rows, results = np.ascontiguousarray(rows, np.float64), np.empty(len(rows), RESULT)
        for start in range(0, len(rows), PAGE):
            steps = min(PAGE, len(rows) - start)
            if self._room < steps:
                self._make_room()
            if (done := self._call(rows[start:].ctypes.data, results[start:].ctypes.data, steps)) < steps:
                raise Refused(start + int(done))
        return results

    def trace(self, rows: np.ndarray) -> np.ndarray:
        """Run at most `PAGE` rows, and give a line of `TRACE` for each."""
        self._make_room()
        trace = np.empty((len(rows), self._capacity + 1), TRACE)
        self.set(trace=trace.ctypes.data)
        try:
            self.run(rows)
        finally:
            self.set(trace=0)
        return trace

    def single_run(self, rows: np.ndarray) -> np.ndarray:
        """The statistics of a segment that holds just these rows, valid or not. The filter's own state is lost."""
        rows = np.ascontiguousarray(rows, np.float64)
        self.set(rows=rows.ctypes.data, steps=len(rows))
        load_single_run()(self._address)
        bank, index = self._slots(1)
        return bank[index][0, 1:]
