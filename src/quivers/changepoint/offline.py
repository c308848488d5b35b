"""Segment a whole series, with hindsight."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.changepoint.default import DefaultOutline
from quivers.changepoint.hazards import hazard_for_series
from quivers.changepoint.hindsight import default_lattice
from quivers.changepoint.lattice import Lattice
from quivers.changepoint.program import Outline
from quivers.changepoint.segment_model import rows_from_start
from quivers.changepoint.transport import sent_by_value
from quivers.torch_state import seed_or_default
from quivers.util import require_count


@sent_by_value
@dataclass(frozen=True)
class Segment:
    """The values `start` to `stop − 1`, and the posterior mean of each parameter."""

    start: int
    stop: int
    parameters: dict[str, Tensor]


@sent_by_value
class Segmentation:
    """`changepoints` is the most probable segmentation. `probability[t]` is that of a new segment starting at t."""

    def __init__(self, lattice: Lattice) -> None:
        self.lattice, self.log_evidence = lattice, lattice.log_evidence
        changes, boundaries = lattice.solution
        self.changepoints, self.probability = list(changes), torch.tensor(boundaries[:-1])
        self.probability[0] = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Segmentation, (self.lattice,)

    def __repr__(self) -> str:
        return f"Segmentation({len(self.probability)} values, changepoints={self.changepoints})"

    @cached_property
    def segments(self) -> list[Segment]:
        means = self.lattice.means
        edges = pairwise([0, *self.lattice.solution[0], len(self.probability)])
        return [Segment(*edge, {name: x[at].clone() for name, x in means.items()}) for at, edge in enumerate(edges)]

    def probability_near(self, index: int, within: int = 5) -> float:
        """The expected number of changes within so many steps of an index, or 1 if that is more."""
        return min(self.probability[max(index - within, 0) : index + within + 1].sum().item(), 1.0)

    def sample(self, count: int = 1, seed: int | None = None) -> list[list[int]]:
        """Posterior draws of the change points."""
        require_count("count", count, 0)
        return self.lattice.sample(count, np.random.default_rng(seed_or_default(seed)))

    def plot(self, path: Any = None, times: Any = None, title: str | None = None) -> Any:
        """A Matplotlib figure of the series and its run-length posterior, saved to `path` if one is given."""
        from quivers.changepoint.plot import plot

        return plot(self, path, times, title)


def segment(values: Any, model: Any = None, hazard: Any = None, *, exact: bool = False) -> Segmentation:
    """The posterior over segmentations. Without a hazard, the prior expects two changes in the series."""
    if model is None:
        return Segmentation(default_lattice(DefaultOutline(wanders=False).fit_to(values), values, hazard, exact))
    fitted = Outline(model).fit_to(values)
    rows = rows_from_start(fitted, fitted.table(values))
    return Segmentation(Lattice(fitted, rows, hazard_for_series(hazard, len(rows)), exact, values))
