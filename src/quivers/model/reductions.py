"""Reductions such as `mean(h)`, which keep their training value on new rows and in minibatches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from quivers import ir
from quivers.ir import Array, Node
from quivers.ir.functions import equal, where


@dataclass(frozen=True)
class Reduction:
    """A value that consumed the objects `over`. A program makes its reductions in one order, whatever the data."""

    value: Array
    over: frozenset[str]

    @staticmethod
    def of(node: Node, over: Iterable[ir.Axis]) -> Reduction:
        return Reduction(Array(node, node.axes), frozenset(axis.name for axis in over))


@dataclass(frozen=True)
class Held:
    """The `number`th reduction, given from outside on these axes. `is_partial` if new groups have no value yet."""

    number: int
    axes: tuple[str, ...]
    is_data: bool
    is_partial: bool

    @property
    def name(self) -> str:
        return f"reduction {self.number}"

    def replacing(self, node: Node, axes: ir.Axes) -> Node:
        given = (ir.data if self.is_data else ir.variable)(self.name, axes)
        return where(equal(given, given), given, node) if self.is_partial else given
