"""An optimiser stops wherever the gradient vanishes. Check by the density's values that a `param` is at a maximum."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from quivers.inference.automatic.peaks import MANY_PEAKS, count_rivals
from quivers.inference.posterior import Posterior

# So many elements are each moved by these shares of their size, both ways.
_MOST_ELEMENTS, _SHARES = 12, np.geomspace(1e-3, 8, 20)
# A gain in nats that matters, beyond so many of its standard errors.
_GAIN, _ERRORS = 0.5, 4.0


def false_maxima(posterior: Posterior, positions: np.ndarray, learnt: list[Tensor]) -> list[str]:
    """A warning for each learnt `param` that could do better. `positions` are draws from the guide, or its point."""
    found, left = [], _MOST_ELEMENTS
    params = [param for param in posterior.binding.model.params if any(param.tensor is each for each in learnt)]
    for param in sorted(params, key=lambda param: param.tensor.numel()):
        name, count = param.value.node.attr, max(min(param.tensor.numel(), left), 1)
        left -= count
        for element in np.linspace(0, param.tensor.numel() - 1, min(count, param.tensor.numel())).astype(int):
            gains = _gains(posterior, positions, param.tensor, int(element))
            with np.errstate(invalid="ignore"):
                # By Jensen's inequality, the bound on the evidence gains at least their mean.
                mean, error = gains.mean(1), gains.std(1) / math.sqrt(len(positions))
                is_beaten = (mean - _ERRORS * error > _GAIN).any()
            if is_beaten:
                problem = "stopped on a saddle, a flat stretch or a lesser peak: other values fit better"
            elif count_rivals(mean) >= MANY_PEAKS:
                problem = "is on one of many peaks, and the best may be another"
            else:
                continue
            found.append(f"`{name}` {problem}. Start it elsewhere, or give it a prior with `sample`.")
            break
    return found


def _gains(posterior: Posterior, positions: np.ndarray, tensor: Tensor, element: int) -> np.ndarray:
    """The change in each position's log density, for each of some increasing values of one element."""
    place, values = tuple(map(int, np.unravel_index(element, tensor.shape))), tensor.detach()
    own = values[place].item()
    moves = max(abs(own), 1.0) * _SHARES
    rows = []
    try:
        for value in np.unique([*(own - moves), own, *(own + moves), *(own / (1 + _SHARES)), *(own * (1 + _SHARES))]):
            values[place] = float(value)
            rows.append(posterior.evaluate(positions)[0])
    finally:
        values[place] = own
    with np.errstate(invalid="ignore"):
        return np.array(rows) - posterior.evaluate(positions)[0]
