"""Compute an expression for all draws, a block of rows at a time, so that memory does not grow with the rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import Evaluator, instructions_for
from quivers.ir import Array, Axis, Node, graph
from quivers.ir.nodes import crossed_axes
from quivers.ir.rows import take_rows
from quivers.model.limits import check_draws
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables

# Values in the largest array of a block; and in all that reads across the rows, as a recurrence does. That is computed
# whole, a few draws at a time, and again for each stretch of rows that this many values hold.
BLOCK_VALUES, STRETCH_VALUES = 2**20, 2**27
# Torch steps through these in Python, or they are the user's own.
_COMPUTED_WHOLE = ("scan", "ode", "host")


class Block(NamedTuple):
    """Some elements of `name`. `positions` counts them in row-major order; `values` is (chains, draws, positions)."""

    name: str
    positions: np.ndarray
    values: Tensor


def in_blocks(
    binding: Binding, array: Array, inputs: Mapping[Array, Tensor], count: int
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """The positions of each block's elements, and their values in `count` draws of the inputs."""
    positions = np.arange(ir.count(array.axes)).reshape(ir.shape(array.axes))
    if count * positions.size <= BLOCK_VALUES or not array.axes:
        yield positions.ravel(), binding.compute([array], inputs, count)[0].reshape(count, positions.size)
        return
    axis = max(array.axes, key=lambda axis: axis.size)
    rows = _RowByRow(array, axis)
    data = dict(zip(rows.data, binding.evaluator.run(rows.data, {}), strict=True))
    given = as_variables(inputs)
    whole = {node: given[node.attr] for node in rows.varying if node.op == "variable"}
    across = [node for node in rows.varying if node not in whole and axis in node.axes]
    shared = [node for node in rows.varying if node not in whole and axis not in node.axes]
    whole |= _computed(binding, shared, inputs, count, lambda node, values: values)
    step = max(BLOCK_VALUES // (count * rows.widest), 1)
    across_a_row = sum(ir.count(ir.without(node.axes, [axis])) for node in across)
    for stretch in _slices(axis.size, max(STRETCH_VALUES // (count * across_a_row), 1) if across else axis.size):
        cut = _cutter(axis, stretch)
        known = {node: cut(node, values) for node, values in (data | whole).items()}
        known |= _computed(binding, across, inputs, count, cut)
        for block in _slices(stretch.stop - stretch.start, step):
            cut = _cutter(axis, block)
            values = rows.evaluate({node: cut(node, each) for node, each in known.items()}, block, binding.device)
            places = positions.take(range(axis.size)[stretch][block], array.axes.index(axis))
            yield places.ravel(), values.reshape(len(values), -1).expand(count, -1).contiguous()


class _RowByRow:
    """An array as a function of the rows of its parts: the `data`, and what is `varying` from draw to draw."""

    def __init__(self, array: Array, axis: Axis) -> None:
        self._array, self._axis = array, axis
        parts = [node for node in graph.walk([array.node], self._enters) if not self._enters(node)]
        self.varying = [node for node in parts if node.free]
        self.data = [node for node in parts if not node.free and node.op != "const"]
        self._names = {node: f"part {number}" for number, node in enumerate(parts)}
        self._by_length: dict[int, Array] = {}
        one_row = self._of_length(1)
        sizes = (each.size for each in instructions_for((one_row.node,), False).instructions)
        # The values in one row of the largest array that is made.
        self.widest = max([ir.count(one_row.axes), *sizes])

    def evaluate(self, parts: Mapping[Node, Tensor], rows: slice, device: torch.device) -> Tensor:
        named = {self._names[node]: values for node, values in parts.items()}
        with torch.no_grad():
            return Evaluator(named, device).array(self._of_length(rows.stop - rows.start), named)

    def _enters(self, node: Node) -> bool:
        is_by_row = self._axis in node.axes and self._axis not in crossed_axes(node)
        return is_by_row and bool(node.free and node.args) and node.op not in _COMPUTED_WHOLE

    def _of_length(self, length: int) -> Array:
        if length not in self._by_length:
            block = replace(self._axis, size=length)

            def cut(axes: ir.Axes) -> ir.Axes:
                return tuple(block if axis == self._axis else axis for axis in axes)

            def part(node: Node) -> Node:
                leaf = ir.variable if node.free else ir.data
                return node if node.op == "const" else leaf(self._names[node], cut(node.axes))

            root = self._array.node
            taken = take_rows([root], self._axis, block, enter=self._enters, outside=part)
            self._by_length[length] = Array(taken[root], cut(self._array.axes))
        return self._by_length[length]


def _computed(
    binding: Binding,
    nodes: Sequence[Node],
    inputs: Mapping[Array, Tensor],
    count: int,
    kept: Callable[[Node, Tensor], Tensor],
) -> dict[Node, Tensor]:
    """The part of each node that is `kept`, for all draws."""
    shapes = [kept(node, torch.empty(0, *ir.shape(node.axes))).shape[1:] for node in nodes]
    check_draws(count, sum(shape.numel() for shape in shapes))
    results = [torch.empty(count, *shape, dtype=torch.float64, device=binding.device) for shape in shapes]
    start = 0
    for chunk in binding.chunks([Array(node, node.axes) for node in nodes], inputs, count) if nodes else ():
        for node, result, values in zip(nodes, results, chunk, strict=True):
            result[start : start + len(values)] = kept(node, values)
        start += len(chunk[0])
    return dict(zip(nodes, results, strict=True))


def _cutter(axis: Axis, rows: slice) -> Callable[[Node, Tensor], Tensor]:
    def cut(node: Node, values: Tensor) -> Tensor:
        return values[(slice(None),) * (1 + node.axes.index(axis)) + (rows,)] if axis in node.axes else values

    return cut


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
