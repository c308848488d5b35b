"""The posterior over segmentations of a whole series, in memory that is linear in its length."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.changepoint.compiled.record import PAGE
from quivers.changepoint.compiled.smoothing import entries, smooth
from quivers.changepoint.filter import KEPT_RUNS, Filter, Refused
from quivers.changepoint.hazard_table import HazardTable
from quivers.changepoint.hazards import Hazard
from quivers.changepoint.segment_model import SegmentModel, place_of

# A shorter series can afford to keep more runs than a stream does: about this many run-steps in all.
_WORK, _MOST_RUNS = 2**23, 1024


class Lattice:
    """Filters forwards, keeping a snapshot now and then. Each backward pass replays the stretches between those."""

    def __init__(self, model: SegmentModel, rows: np.ndarray, hazard: Hazard, exact: bool, values: Any) -> None:
        """`values` are the user's own, to say where a row is at fault."""
        self.model, self.rows, self._hazards = model, rows, HazardTable(hazard)
        limit = min(max(_WORK // len(rows), KEPT_RUNS), _MOST_RUNS)
        self._limit = None if exact else limit
        self._stretch = PAGE * KEPT_RUNS // (_MOST_RUNS if exact else limit)
        self._snapshots = {}
        for first in range(0, len(rows), self._stretch):
            self._snapshots[first] = self._filter.snapshot()
            try:
                self._filter.run(rows[first : first + self._stretch])
            except Refused as refused:
                row = first + refused.args[0]
                raise model.explain(rows[row], place_of(values, row)) from None
        self.log_evidence: float = self._filter["log_evidence"]

    @cached_property
    def _filter(self) -> Filter:
        return Filter(self.model, self._hazards, self._limit)

    def __getstate__(self) -> dict[str, Any]:
        """With the answers but no filter, so that whoever collects many results compiles nothing to read them."""
        state = vars(self) | {"solution": self.solution, "means": self.means}
        return {name: each for name, each in state.items() if name != "_filter"}

    def exactly(self) -> Lattice:
        return Lattice(self.model, self.rows, self._hazards.hazard, True, None)

    def backwards(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each stretch's first position and its trace, from the last to the first."""
        for first, snapshot in reversed(self._snapshots.items()):
            self._filter.restore(snapshot)
            trace = self._filter.trace(self.rows[first : first + self._stretch])
            if first + len(trace) == len(self.rows):  # The last segment is cut off, whatever its hazard.
                trace[-1]["log_ending"] = trace[-1]["log_current"]
            yield first, trace

    @cached_property
    def solution(self) -> tuple[list[int], np.ndarray]:
        """The most probable change points, and the probability of a boundary at each position from 0 to n."""
        count = len(self.rows)
        probability, best, following = np.zeros(count + 1), np.full(count + 1, -np.inf), np.zeros(count + 1, np.int64)
        probability[count], best[count] = 1.0, 0.0
        for first, trace in self.backwards():
            smooth(trace, first, probability, best, following)
        changes = [0]
        while changes[-1] < following[changes[-1]] < count:
            changes.append(int(following[changes[-1]]))
        return changes[1:], probability.clip(max=1.0)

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

    @cached_property
    def means(self) -> dict[str, Tensor]:
        """The posterior mean of each parameter, with a row for each segment of the most probable segmentation."""
        changes, recursion = self.solution[0], self.model.recursion
        statistics = np.array([self._filter.single_run(part) for part in np.split(self.rows, changes)])
        variables = recursion.variables(torch.from_numpy(self.rows[[0, *changes]]), torch.from_numpy(statistics))
        means = self.model.constants.arrays(list(recursion.parameters.values()), variables)
        return {
            name: x.expand(len(statistics), *x.shape[1:]) for name, x in zip(recursion.parameters, means, strict=True)
        }
