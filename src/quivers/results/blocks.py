"""Compute an expression for all draws, a block of rows at a time, so that memory does not grow with the rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.cores import in_threads, usable_threads
from quivers.backends.torch import Evaluator, instructions_for
from quivers.ir import Array, Axis, Node, graph
from quivers.ir.memory import affordable
from quivers.ir.nodes import crossed_axes
from quivers.ir.rows import take_rows
from quivers.model.limits import check_draws
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables
from quivers.results.spool import Spool

# Values in the largest array of a block, and in a stretch of rows that is read back from a file.
BLOCK_VALUES, STRETCH_VALUES = 2**20, 2**27
# A stretch is shorter if there is no memory for so many copies of it.
STRETCH_COPIES = 4
# Torch steps through these in Python, or they are the user's own.
COMPUTED_WHOLE = ("scan", "ode", "host")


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
    reads_across = any(axis in node.axes and node.op != "variable" for node in rows.varying)
    blocks = _by_draws(binding, array, axis, inputs, count) if reads_across else _by_rows(binding, rows, inputs, count)
    for block, values in blocks:
        yield positions.take(range(axis.size)[block], array.axes.index(axis)).ravel(), values.reshape(count, -1)


def _by_rows(
    binding: Binding, rows: _RowByRow, inputs: Mapping[Array, Tensor], count: int
) -> Iterator[tuple[slice, Tensor]]:
    given = as_variables(inputs)
    parts = dict(zip(rows.data, binding.evaluator.run(rows.data, {}), strict=True))
    parts |= {node: given[node.attr] for node in rows.varying if node.op == "variable"}
    shared = [Array(node, node.axes) for node in rows.varying if node not in parts]
    check_draws(count, sum(ir.count(each.axes) for each in shared))
    parts |= zip((each.node for each in shared), binding.compute(shared, inputs, count), strict=True)

    def computed(block: slice) -> tuple[slice, Tensor]:
        values = rows.evaluate(parts, block, binding.device)
        return block, values.expand(count, *values.shape[1:]).contiguous()

    blocks = _slices(0, rows.axis.size, max(BLOCK_VALUES // (count * rows.widest), 1))
    return in_threads(computed, blocks, usable_threads() if binding.device.type == "cpu" else 1)


def _by_draws(
    binding: Binding, array: Array, axis: Axis, inputs: Mapping[Array, Tensor], count: int
) -> Iterator[tuple[slice, Tensor]]:
    """What reads across the rows, as a recurrence does, is computed whole, for a few draws at a time.

    That is done once, by way of a temporary file, or once for as many stretches as the disk has room for.
    """
    dim, others = 1 + array.axes.index(axis), ir.count(array.axes) // axis.size
    held = affordable(STRETCH_VALUES, STRETCH_COPIES)
    length, step = (min(max(most // (count * others), 1), axis.size) for most in (held, BLOCK_VALUES))

    def chunks(rows: slice) -> Iterator[Tensor]:
        return (values.movedim(dim, 1)[:, rows] for [values] in binding.chunks([array], inputs, count))

    for part in _slices(0, axis.size, length * Spool.room(count * others * length)):
        with Spool(partial(chunks, part), count, length) as spool:
            for number, stretch in enumerate(_slices(part.start, part.stop, length)):
                values = spool.read(number).to(binding.device)
                for block in _slices(stretch.start, stretch.stop, step):
                    rows = values[:, block.start - stretch.start : block.stop - stretch.start]
                    yield block, rows.movedim(1, dim).clone(memory_format=torch.contiguous_format)
                del values, rows  # Before the next stretch is read.


class _RowByRow:
    """An array as a function of the rows of its parts: the `data`, and what is `varying` from draw to draw."""

    def __init__(self, array: Array, axis: Axis) -> None:
        self._array, self.axis = array, axis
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
        """Some rows, from the whole of each part."""
        named = {
            self._names[node]: x[:, *(rows if axis == self.axis else slice(None) for axis in node.axes)]
            for node, x in parts.items()
        }
        with torch.no_grad():
            return Evaluator(named, device).array(self._of_length(rows.stop - rows.start), named)

    def _enters(self, node: Node) -> bool:
        is_by_row = self.axis in node.axes and self.axis not in crossed_axes(node)
        return is_by_row and bool(node.free and node.args) and node.op not in COMPUTED_WHOLE

    def _of_length(self, length: int) -> Array:
        if length not in self._by_length:
            block = replace(self.axis, size=length)

            def cut(axes: ir.Axes) -> ir.Axes:
                return tuple(block if axis == self.axis else axis for axis in axes)

            def part(node: Node) -> Node:
                leaf = ir.variable if node.free else ir.data
                return node if node.op == "const" else leaf(self._names[node], cut(node.axes))

            root = self._array.node
            taken = take_rows([root], self.axis, block, enter=self._enters, outside=part)
            self._by_length[length] = Array(taken[root], cut(self._array.axes))
        return self._by_length[length]


def _slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))
