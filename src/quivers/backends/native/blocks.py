"""A function of many items, whose number is known only when it is called, and which lie in blocks of eight.

A block has a line of eight numbers for each element of each array. The function reads one series of blocks and writes
another where they lie. What does not depend on the item is computed once for each call.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from quivers.backends.native.buffers import Buffer, Lanes, MemoryLayout, Offsets, Place, Positions
from quivers.backends.native.emit import Emitter, Span
from quivers.backends.native.function import NativeFunction
from quivers.backends.native.llvm import ALIGNMENT, INT, POINTER, IRBuilder, LLVMValue, Processor
from quivers.backends.native.math import log_by_table
from quivers.backends.native.rules import PRIMITIVES, ElementwiseRule
from quivers.backends.native.schedule import TILE, Loop, Path, Schedule
from quivers.ir import Array, Axes, Axis, Node, count, without
from quivers.ir.recurrences import Window

# The axis of the items. One call takes at most its size.
ITEM = Axis(-3, "item", 0, TILE)
_LANE = Axis(-3, "lane", 0, ALIGNMENT)
_LANE_BITS = _LANE.size.bit_length() - 1
_RULES = PRIMITIVES | {"log": ElementwiseRule(log_by_table, PRIMITIVES["log"].latency)}
# A loop of more operations has enough to overlap, and stages would pass each other too many values.
_MOST_STAGED = 150
# It is called so often that it is worth long code.
_RUNS = 100


class BlockFunction(NativeFunction):
    """The arrays that have `ITEM` lie in the blocks at `inputs` and `outputs`, which are `stride` doubles apart.

    `scratch` starts with the number of items, as an integer that fills whole blocks. Then come the other outputs, and
    then the other inputs.
    """

    def __init__(
        self, value: Node, outputs: Sequence[Array], inputs: Sequence[Array], processor: Processor | None = None
    ) -> None:
        self.stride = max(sum(map(_lines, side)) for side in (inputs, outputs)) * _LANE.size
        super().__init__(value, outputs, inputs, processor, _RUNS)

    def _emitter(self, roots: Sequence[Node], builder: IRBuilder, subroutine: Any) -> Emitter:
        return _BlockEmitter(self.stride, _BlockSchedule(roots, _RULES), _RULES, builder, subroutine)


def _lines(array: Array) -> int:
    return count(without(array.axes, [ITEM])) if ITEM in array.axes else 0


class _BlockSchedule(Schedule):
    """The loop along the items is outermost and last, however long the other axes are."""

    def _nesting(self, axes: Axes) -> Axes:
        others = super()._nesting(without(axes, [ITEM]))
        return (ITEM, *others) if ITEM in axes else others

    def _urgency(self, kind: tuple[Axis | None, str]) -> tuple[float, bool]:
        length, is_vectorised = super()._urgency(kind)
        return math.inf if kind[0] == ITEM else length, is_vectorised

    def _arrange(self, nodes: list[Node], path: Path, entered: frozenset[str]) -> list[Loop | Node]:
        """Nodes go in the order in which they can start, so that independent chains of steps lie side by side."""
        starts: dict[Node, int] = {}
        for node in nodes if not path else ():
            starts[node] = max((starts[x] + self._rules[x.op].latency for x in node.args if x in starts), default=0)
        return super()._arrange(sorted(starts, key=starts.__getitem__) or nodes, path, entered)

    def _stages(self, group: list[Node], axis: Axis, bound: set[Axis]) -> list[list[Node]]:
        is_long = axis == ITEM and sum(count(without(node.axes, [ITEM])) for node in group) > _MOST_STAGED
        return [group] if is_long else super()._stages(group, axis, bound)


@dataclass(frozen=True)
class _BlockBuffer(Buffer):
    """Its layout is that within one block."""

    stride: int

    def _locate(self, at: Positions, further: Offsets | None = None) -> Place:
        item = at[ITEM]
        first = item.start if isinstance(item, Lanes) else item
        lane = first & (_LANE.size - 1)
        block = Buffer(first.builder.offset(self.pointer, (first >> _LANE_BITS) * self.stride), self.layout)
        return block._locate({**at, _LANE: Lanes(lane, item.width) if isinstance(item, Lanes) else lane}, further)


class _BlockEmitter(Emitter):
    def __init__(self, stride: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stride, self._items = stride, self.b.load(self.scratch.pointer, kind=INT)

    def function(self, value: Node, outputs: Sequence[Array], inputs: Sequence[Array]) -> None:
        shared = [[array for array in side if ITEM not in array.axes] for side in (outputs, inputs)]
        sizes = [sum(count(array.axes) for array in side) for side in shared]
        self.scratch.reserve(1 + sum(sizes))
        self._read_inputs(shared[1], self.b.offset(self.scratch.pointer, 1 + sizes[0]))
        self._buffers |= {array.node: buffer for array, buffer in self._in_blocks(inputs, "%inputs")}
        # An output is computed in its place, unless it is an input, is repeated, or has a rule that lays it out itself.
        copied = []
        for array, buffer in self._in_blocks(outputs, "%outputs"):
            node = array.node
            is_whole = node in self.schedule.paths and {*node.axes} == {*array.axes} and node not in self._buffers
            if is_whole and isinstance(PRIMITIVES[node.op], ElementwiseRule):
                self._buffers[node] = buffer
            else:
                copied.append((array, buffer))
        self._body(self.schedule.body)
        with self.loop(ITEM, vectorised=True) if copied else nullcontext():
            for array, buffer in copied:
                with self.each(array.axes):
                    buffer.store(self.read(array.node), self.at)
        self._write_outputs(shared[0], self.b.offset(self.scratch.pointer, 1))
        self.b.line(f"ret {self.read(value)}")

    def _in_blocks(self, arrays: Iterable[Array], name: str) -> Iterator[tuple[Array, Buffer]]:
        start = 0
        for array in (array for array in arrays if ITEM in array.axes):
            pointer = self.b.offset(LLVMValue(self.b, name, POINTER), start)
            yield array, _BlockBuffer(pointer, MemoryLayout((*without(array.axes, [ITEM]), _LANE)), self._stride)
            start += _lines(array) * _LANE.size

    def layout(self, axes: Axes, blocked: Axis | None = None) -> MemoryLayout:
        return super().layout(axes, blocked or (ITEM if ITEM in axes else None))

    def loop(
        self,
        axis: Axis,
        vectorised: bool = False,
        reverse: bool = False,
        window: Window | None = None,
        span: Span | None = None,
    ) -> Any:
        span = (self.b.constant(0, INT), self._items) if axis == ITEM else span
        return super().loop(axis, vectorised, reverse, window, span)

    def _tile_loop(self, axis: Axis, span: Span | None) -> Any:
        """All the items are one tile."""
        return nullcontext() if axis == ITEM else super()._tile_loop(axis, span)
