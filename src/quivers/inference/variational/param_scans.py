"""An optimiser stops wherever the gradient vanishes. Look at the density's values along each `param` for better ones.

A `param` has no prior to scan across, so the values come from its own size and from the data.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from quivers.inference.posterior import Posterior
from quivers.inference.scans import MANY_PEAKS, count_rivals, highest_peaks

# So many elements are each moved by these shares of their size, both ways.
_MOST_ELEMENTS, _SHARES = 12, np.geomspace(1e-3, 8, 20)
# Where a gradient is this cheap, they are also multiplied by these factors, which are close enough to find a period.
_CHEAP, _FACTORS = 1e6, np.geomspace(1 / 4, 4, 256)
# A location may belong anywhere among the data, so these quantiles of so many columns are tried too.
_LEVELS, _MOST_COLUMNS = np.linspace(0, 1, 11), 4
# A gain in nats that matters, beyond so many of its standard errors.
_GAIN, _ERRORS = 0.5, 4.0
# The optimiser restarts from so many peaks of each line, and from so many random points.
_PEAKS, _RESTARTS, _COSTLY_RESTARTS = 3, 8, 2
_TINY_MOVES = np.geomspace(1e-15, 1e-2, 27)


@dataclass(frozen=True)
class _Line:
    """For increasing values of one element, the change in each position's log density."""

    name: str
    # Its place among all the learnt values, end to end.
    place: int
    own: float
    values: np.ndarray
    gains: np.ndarray

    @property
    def heights(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.nan_to_num(self.gains.mean(1), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def other_peaks(self) -> np.ndarray:
        """The values at the highest few, and at the deepest valleys, which are peaks if an amplitude changes sign."""
        return self.values[highest_peaks(self.heights, _PEAKS) + highest_peaks(-self.heights, _PEAKS)]


def false_maxima(posterior: Posterior, positions: np.ndarray, learnt: Sequence[Tensor], deadline: float) -> list[str]:
    """A warning for each learnt `param` that could do better. `positions` are draws from the guide, or its point."""
    reasons: dict[str, str] = {}
    for line in _lines(posterior, positions, learnt, deadline):
        with np.errstate(all="ignore"):
            # By Jensen's inequality, the bound on the evidence gains at least their mean.
            is_beaten = (line.heights - _ERRORS * line.gains.std(1) / math.sqrt(len(positions)) > _GAIN).any()
        if is_beaten:
            reason = "stopped on a saddle, a flat stretch or a lesser peak: other values fit better"
        elif count_rivals(line.heights) >= MANY_PEAKS:
            reason = "is on one of many peaks, and the best may be another"
        else:
            continue
        reasons.setdefault(line.name, reason)
    return [f"`{name}` {why}. Start it elsewhere, or give it a prior with `sample`." for name, why in reasons.items()]


def other_starts(
    posterior: Posterior, position: np.ndarray, learnt: Sequence[Tensor], random: np.random.Generator, deadline: float
) -> list[dict[int, float]]:
    """Changes to the learnt values, by place, from which the optimiser may end higher.

    A line holds the latents still, so it can show a better peak as a lower one, or not at all.
    """
    columns, is_cheap = _columns(posterior), _is_cheap(posterior)
    landmarks, rows = _landmarks(columns), max(map(len, columns), default=1)
    starts: list[dict[int, float]] = []
    restarts: list[dict[int, float]] = [{} for _ in range(_RESTARTS if is_cheap else _COSTLY_RESTARTS)]
    for line in _lines(posterior, position[None], learnt, deadline):
        # At a nat for each row, a value is about as far from the best as the data are from their mean.
        fair = np.append(line.values[line.heights >= -rows], line.own)
        marked = np.intersect1d(fair, landmarks)
        outermost = {*marked[:1], *marked[-1:]} if is_cheap else ()
        starts += [{line.place: value} for value in (*line.other_peaks(), *sorted(outermost))]
        for number, restart in enumerate(restarts):
            is_marked = len(marked) > 1 and number % 4 != 1
            restart[line.place] = random.choice(marked) if is_marked else random.uniform(fair.min(), fair.max())
    return starts + [restart for restart in restarts if restart]


def width(posterior: Posterior, position: np.ndarray, tensor: Tensor, deadline: float) -> float:
    """About the standard error of the best known of a `param`'s elements, given everything else."""
    lines = _lines(posterior, position[None], [tensor], deadline, _TINY_MOVES)
    moves = (np.abs(line.values - line.own)[np.abs(line.heights) > _GAIN] for line in lines)
    return min((move.min(initial=math.inf) for move in moves), default=math.inf)


def _lines(
    posterior: Posterior,
    positions: np.ndarray,
    learnt: Sequence[Tensor],
    deadline: float,
    moves: np.ndarray | None = None,
) -> Iterator[_Line]:
    """Through some elements of the learnt `param`s, the smallest first. Modules' weights have none.

    They end at the deadline.
    """
    offsets = dict(zip(map(id, learnt), np.cumsum([0, *(each.numel() for each in learnt)]).tolist(), strict=False))
    params = [param for param in posterior.binding.model.params if id(param.tensor) in offsets]
    left = _MOST_ELEMENTS
    for param in sorted(params, key=lambda param: param.tensor.numel()):
        tensor, count = param.tensor, max(min(param.tensor.numel(), left), 1)
        left -= count
        for element in np.linspace(0, tensor.numel() - 1, min(count, tensor.numel())).astype(int).tolist():
            own = tensor.detach().flatten()[element].item()
            values = _values(posterior, own) if moves is None else own + moves
            gains = _gains(posterior, positions, tensor, element, values, deadline)
            if gains is None:
                return
            yield _Line(param.value.node.attr, offsets[id(tensor)] + element, own, values, gains)


def _values(posterior: Posterior, own: float) -> np.ndarray:
    moves = max(abs(own), 1.0) * _SHARES
    factors = np.concatenate([1 + _SHARES, 1 / (1 + _SHARES), _FACTORS if _is_cheap(posterior) else []])
    return np.unique([*(own - moves), own, *(own + moves), *(own * factors), *_landmarks(_columns(posterior))])


def _is_cheap(posterior: Posterior) -> bool:
    return posterior.backend == "native" and posterior.cost < _CHEAP


def _columns(posterior: Posterior) -> list[np.ndarray]:
    """The finite values of some of the data, the observed ones first."""
    data, observed = posterior.binding.dataset.values, posterior.binding.model.of_kind("observed")
    keys = sorted(data, key=lambda key: all(site.name != key for site in observed))[:_MOST_COLUMNS]
    return [column for key in keys if len(column := data[key][np.isfinite(data[key])].astype(float))]


def _landmarks(columns: list[np.ndarray]) -> np.ndarray:
    return np.ravel([np.quantile(column, _LEVELS) for column in columns])


def _gains(
    posterior: Posterior, positions: np.ndarray, tensor: Tensor, element: int, values: np.ndarray, deadline: float
) -> np.ndarray | None:
    place, held = tuple(map(int, np.unravel_index(element, tensor.shape))), tensor.detach()
    own, rows = held[place].item(), []
    try:
        for value in values.tolist():
            if time.monotonic() > deadline:
                return None
            held[place] = value
            rows.append(posterior.evaluate(positions)[0])
    finally:
        held[place] = own
    with np.errstate(invalid="ignore"):
        return np.array(rows) - posterior.evaluate(positions)[0]
