"""The convergence rule: step until nothing improves, cut the learning rate, and stop when a cut changes nothing."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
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
    """Each tensor's mean over some steps, the scores there, and whether any value moved steadily one way."""

    means: list[Tensor]
    scores: Tensor
    drifts: bool

    def change_from(self, other: _Window) -> tuple[float, float]:
        """The gain that is beyond doubt, and half the variance of the gains: about the KL between the two guides."""
        gains = self.scores - other.scores
        gains = gains[gains.isfinite()]
        variance = float(gains.var()) if len(gains) > 1 else 0.0
        mean, error = float(gains.mean()), 2 * math.sqrt(variance / max(len(gains), 1))
        return math.copysign(max(abs(mean) - error, 0.0), mean), variance / 2


class Settling:
    """`run` takes some steps. `score` gives estimates of the bound on all the data, from the same noise each time."""

    def __init__(
        self,
        run: Callable[[int], Tensor],
        score: Callable[[], Tensor],
        optim: torch.optim.Optimizer,
        max_steps: int,
        deadline: float,
    ) -> None:
        self._run, self._score, self._left, self._deadline = run, score, max_steps, deadline
        self._groups = optim.param_groups
        self._tensors = [tensor.detach() for group in self._groups for tensor in group["params"]]
        self.losses: list[Tensor] = []

    def settle(self, tolerance: float, shortest: int) -> bool:
        """On success the tensors hold their mean over the last window. The learning rates end as they began."""
        rates = [group["lr"] for group in self._groups]
        block, cuts, previous, plateau = max(_FIRST_BLOCK, shortest / _BLOCKS), 0, None, None
        try:
            while latest := self._window(round(block)):
                if previous and not latest.drifts and latest.change_from(previous)[0] <= tolerance:
                    if plateau and cuts >= _FEWEST_CUTS and max(map(abs, latest.change_from(plateau))) <= tolerance:
                        self._assign(latest.means)
                        return True
                    cuts, plateau = cuts + 1, latest
                    for group in self._groups:
                        group["lr"] = group["lr"] / _CUT
                block, previous = block * _GROWTH, latest
            return False
        finally:
            for group, rate in zip(self._groups, rates, strict=True):
                group["lr"] = rate

    def _window(self, block: int) -> _Window | None:
        """None if the budget ends first."""
        first, last = ([x.clone() for x in self._tensors] for _ in range(2))
        squares, sums = ([torch.zeros_like(x) for x in self._tensors] for _ in range(2))
        for _ in range(_BLOCKS):
            if self._left <= 0 or time.monotonic() > self._deadline:
                return None
            self.losses.append(self._run(min(block, self._left)))
            self._left -= block
            for now, start, before, square, total in zip(self._tensors, first, last, squares, sums, strict=True):
                square += (now - before) ** 2
                total += now - start
                before.copy_(now)
        # Creeping that is slight beside the learning rate is only the last digits of convergence.
        floor = 1e-2 * min(float(group["lr"]) for group in self._groups)
        moves = zip(first, last, squares, strict=True)
        drifts = any(((b - a) ** 2 > _STRAIGHT * _BLOCKS * square + floor**2).any() for a, b, square in moves)
        means = [start + total / _BLOCKS for start, total in zip(first, sums, strict=True)]
        try:
            self._assign(means)
            return _Window(means, self._score(), drifts)
        finally:
            self._assign(last)

    def _assign(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self._tensors, values, strict=True):
            tensor.copy_(value)
