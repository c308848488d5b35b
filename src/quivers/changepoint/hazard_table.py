"""A hazard's values where compiled code can read them, in pages, so that long runs need no long table."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from quivers.changepoint.compiled.record import PAGE
from quivers.changepoint.hazards import ConstantHazard, Hazard

_MOST_PAGES = 1024


class HazardTable:
    """`pages[directory[r // PAGE], r % PAGE]` holds the logs of ending and of going on, and the chance of ending."""

    def __init__(self, hazard: Hazard) -> None:
        self.is_constant = isinstance(hazard, ConstantHazard)
        # A copy, so that learning the hazard further cannot change a filter that is running.
        self.hazard = copy.deepcopy(hazard) if self.is_constant else hazard
        self.pages = np.empty((0, PAGE, 3))
        self.directory = np.full(1, -1)
        self._used = 0
        self.cover(np.zeros(1, dtype=np.int64))

    def __reduce__(self) -> tuple[Any, ...]:
        return HazardTable, (self.hazard,)

    def cover(self, lengths: np.ndarray) -> None:
        """Load what runs of these lengths need for their next `PAGE` steps."""
        wanted = np.union1d(lengths // PAGE, lengths // PAGE + 1)
        if (lacking := wanted[-1] + 1 - len(self.directory)) > 0:
            self.directory = np.append(self.directory, np.full(lacking, -1))
        if self._used > max(_MOST_PAGES, 2 * len(wanted)):
            self.directory[:], self._used = -1, 0
        for page in wanted[self.directory[wanted] < 0]:
            if self._used == len(self.pages):
                self.pages = np.concatenate([self.pages, np.empty((self._used + 2, PAGE, 3))])
            self.pages[self._used] = self.values(np.arange(page * PAGE, (page + 1) * PAGE).clip(1))
            self.directory[page] = self._used
            self._used += 1

    def values(self, lengths: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            ending, going_on = self.hazard.logs(torch.from_numpy(lengths).double())
        return torch.stack([ending, going_on, ending.exp()], 1).numpy(force=True)
