"""The convergence rule: step until nothing improves, cut the learning rate, and stop when cutting gains nothing."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCKS, _FIRST_BLOCK, _GROWTH = 16, 8, 1.25
_CUT, _FEWEST_CUTS = 3.0, 3
# A value's squared move over a window, as a share of the most that its moves in each block allow. A random walk
# passes this less than once in 100,000 windows.
_STRAIGHT = 0.75


@dataclass(frozen=True)
class Convergence:
    """`losses` has one entry for each step taken."""

    converged: bool
    losses: Tensor


@dataclass(frozen=True)
class _Window:
    losses: Tensor
    drifts: bool
    averages: list[Tensor]

    def improves_on(self, other: _Window | None, tolerance: float) -> bool:
        if other is None:
            return True
        # From successive differences, so that a trend is not taken for noise.
        variance = sum(float(each.losses.diff().square().mean()) / 2 / len(each.losses) for each in (self, other))
        return float(other.losses.mean() - self.losses.mean()) > tolerance + 2 * math.sqrt(variance)


def settle(
    run: Callable[[int], Tensor], optim: torch.optim.Optimizer, tolerance: float, max_steps: int, deadline: float
) -> Convergence:
    """The optimiser's tensors end at their mean over the last window, and its learning rates as they began."""
    rates = [group["lr"] for group in optim.param_groups]
    tensors = [tensor.detach() for group in optim.param_groups for tensor in group["params"]]
    losses: list[Tensor] = []

    def window(block: int) -> _Window | None:
        first, last = [x.clone() for x in tensors], [x.clone() for x in tensors]
        squares, sums = ([torch.zeros_like(x) for x in tensors] for _ in range(2))
        for _ in range(_BLOCKS):
            left = max_steps - sum(map(len, losses))
            if left <= 0 or time.monotonic() > deadline:
                return None
            losses.append(run(min(block, left)))
            for now, start, before, square, total in zip(tensors, first, last, squares, sums, strict=True):
                square += (now - before) ** 2
                total += now - start
                before.copy_(now)
        # Creeping that is slight beside the learning rate is only the last digits of convergence.
        floor = 1e-2 * min(float(group["lr"]) for group in optim.param_groups)
        moves = zip(first, last, squares, strict=True)
        drifts = any(((b - a) ** 2 > _STRAIGHT * _BLOCKS * square + floor**2).any() for a, b, square in moves)
        averages = [start + total / _BLOCKS for start, total in zip(first, sums, strict=True)]
        return _Window(torch.cat(losses[-_BLOCKS:]), drifts, averages)

    try:
        block, cuts, previous, plateau = float(_FIRST_BLOCK), 0, None, None
        while latest := window(round(block)):
            if not (latest.drifts or latest.improves_on(previous, tolerance)):
                if cuts >= _FEWEST_CUTS and not latest.improves_on(plateau, tolerance):
                    for tensor, average in zip(tensors, latest.averages, strict=True):
                        tensor.copy_(average)
                    return Convergence(True, torch.cat(losses))
                cuts, plateau = cuts + 1, latest
                for group in optim.param_groups:
                    group["lr"] = group["lr"] / _CUT
            block, previous = block * _GROWTH, latest
        return Convergence(False, torch.cat([torch.empty(0, dtype=torch.float64), *losses]))
    finally:
        for group, rate in zip(optim.param_groups, rates, strict=True):
            group["lr"] = rate
