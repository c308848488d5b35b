"""The order in which a recurrence visits its rows: straight along an axis, or within each group of a panel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quivers.ir import Array, Axis, Node, const, host_call, iota
from quivers.ir.ops import earlier


@dataclass(frozen=True)
class Steps:
    axis: Axis
    groups: Node | None = None

    @property
    def rank(self) -> Node:
        """How many rows of its own group come before each row."""
        return iota(self.axis) if self.groups is None else self._of_groups(_rank_in_group)

    def earlier(self, lag: int) -> Node:
        """The row `lag` steps before each, or −1. A negative lag looks ahead."""
        if self.groups is not None:
            return self._of_groups(_earlier_in_group, Array(const(lag), ()))
        return earlier(self.axis, lag)

    def _of_groups(self, function: Callable[..., Tensor], *others: Array) -> Node:
        assert self.groups is not None
        return host_call(function, None, [Array(self.groups, (self.axis,)), *others], (self.axis,))


def _rank_in_group(groups: Tensor) -> Tensor:
    ordered, rows = groups.sort(stable=True)
    ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(rows).scatter(0, rows, ranks)


def _earlier_in_group(groups: Tensor, lag: Tensor) -> Tensor:
    ordered, rows = groups.sort(stable=True)
    wanted = torch.arange(len(rows), device=rows.device) - int(lag)
    nearest = wanted.clamp(0, len(rows) - 1)
    found = torch.where((nearest == wanted) & (ordered[nearest] == ordered), rows[nearest], -1)
    return torch.empty_like(rows).scatter(0, rows, found)
