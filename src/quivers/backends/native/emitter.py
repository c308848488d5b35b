"""Turn a schedule into the text of one LLVM function."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from quivers.backends.native import linear_algebra
from quivers.backends.native.buffers import Buffer, Lanes, Layout, Positions
from quivers.backends.native.builder import INT, POINTER, Builder, Value
from quivers.backends.native.elementwise import emit_elementwise, maximum
from quivers.backends.native.schedule import CALLS, Loop, Path, Schedule, longest_first
from quivers.ir import Array, Axes, Axis, Node, count, without
from quivers.ir.arrays import indices_of

ALIGNMENT = 8  # doubles: one cache line
# Buffers up to this size go on the stack, where LLVM can keep them in registers, until the stack's budget is spent.
_SMALL, _STACK_BUDGET = 128, 8192


class Arena:
    """Hands out places in the memory behind one pointer argument."""

    def __init__(self, pointer: Value) -> None:
        self.pointer, self.size = pointer, 0

    def take(self, layout: Layout) -> tuple[int, Buffer]:
        start = self.size
        self.size += -(-layout.size // ALIGNMENT) * ALIGNMENT
        return start, Buffer(self.pointer.builder.offset_at_entry(self.pointer, start), layout)


class Emitter:
    """Writes the body of `double f(inputs, outputs, data, scratch)`. `hoisted` says what `data` holds where."""

    def __init__(self, schedule: Schedule, widest: int) -> None:
        self.b = Builder()
        self.schedule, self.widest = schedule, widest
        self.data, self.scratch = (Arena(Value(self.b, name, POINTER)) for name in ("%data", "%scratch"))
        self.hoisted: dict[Node, tuple[int, Layout]] = {}
        self.at: dict[Axis, Value | Lanes] = {}
        self._stack_used = 0
        self._registers: dict[Node, Value] = {}
        self._buffers: dict[Node, Buffer] = {}
        self._accumulators: dict[Node, Buffer] = {}

    def function(self, value: Node, outputs: Sequence[Array], inputs: Sequence[Array]) -> None:
        for array, given in self._flat(inputs, "%inputs"):
            self._buffers[array.node] = self.allocate(self._layout(array.node.axes))
            with self.each(array.axes):
                self._buffers[array.node].store(given.load(self.at), self.at)
        self._body(self.schedule.body)
        for array, wanted in self._flat(outputs, "%outputs"):
            with self.each(array.axes):
                wanted.store(self.read(array.node), self.at)
        self.b.line(f"ret {self.read(value)}")

    def _flat(self, arrays: Sequence[Array], pointer: str) -> Iterator[tuple[Array, Buffer]]:
        start = 0
        for array in arrays:
            yield array, Buffer(self.b.offset(Value(self.b, pointer, POINTER), start), Layout(array.axes))
            start += count(array.axes)

    # Loops

    def _width(self, axis: Axis) -> int:
        return min(self.widest, 1 << (axis.size - 1).bit_length())

    @contextmanager
    def _loop(self, axis: Axis, vectorised: bool = False, reverse: bool = False) -> Iterator[None]:
        width = self._width(axis) if vectorised else 1
        with self.b.loop(-(-axis.size // width), width) as counter:
            self.at[axis] = Lanes(counter, width) if width > 1 else axis.size - 1 - counter if reverse else counter
            yield
            del self.at[axis]

    @contextmanager
    def each(self, axes: Iterable[Axis]) -> Iterator[None]:
        """Scalar loops over those of the axes that no enclosing loop runs along."""
        with ExitStack() as loops:
            for axis in without(axes, self.at):
                loops.enter_context(self._loop(axis))
            yield

    def _body(self, items: Sequence[Loop | Node]) -> None:
        for item in items:
            if isinstance(item, Node):
                self._compute(item)
                continue
            for node in item.completes:
                self._start(node)
            with self._loop(item.axis, item.vectorised, item.reverse):
                self._body(item.body)
            for node in item.completes:
                self._finish(node, item.axis)

    # Values

    def _layout(self, axes: Axes, blocked: Axis | None = None) -> Layout:
        blocked = blocked or next(iter(longest_first(axes)), None)
        return Layout(axes, blocked, self._width(blocked)) if blocked and blocked.size > 1 else Layout(axes)

    def allocate(self, layout: Layout) -> Buffer:
        if layout.size > _SMALL or self._stack_used > _STACK_BUDGET:
            return self.scratch.take(layout)[1]
        self._stack_used += max(layout.size, ALIGNMENT)
        return Buffer(self.b.allocate(layout.size), layout)

    def buffer(self, node: Node) -> Buffer:
        """Where the node is kept: only as much of it as outlives one trip of the loops that its readers share."""
        if node not in self._buffers:
            if node.free:
                along = _vector_axis(self.schedule.paths[node])
                kept = without(node.axes, [loop.axis for loop in self.schedule.scopes[node]])
                self._buffers[node] = self.allocate(self._layout(kept, along if along in node.axes else None))
            else:
                layout = self._layout(node.axes)
                start, self._buffers[node] = self.data.take(layout)
                self.hoisted[node] = start, layout
        return self._buffers[node]

    def read(self, node: Node) -> Value:
        if node.op == "const":
            return self.b.constant(node.attr)
        return self._registers[node] if node in self._registers else self.buffer(node).load(self.at)

    def _define(self, node: Node, value: Value) -> None:
        if len(self.schedule.scopes[node]) == len(self.at):
            self._registers[node] = value
        else:
            self.buffer(node).store(value, self.at)

    def _compute(self, node: Node) -> None:
        b = self.b
        if node.op in ("sum", "max"):
            accumulator = self._accumulators[node]
            term = self._unpadded(self.read(node.args[0]), _NEUTRAL[node.op])
            accumulator.store(self._combine(node, accumulator.load(self.at), term), self.at)
        elif node.op == "scatter":
            self.buffer(node).add(self._unpadded(self.read(node.args[0]), 0.0), self._indexed(node))
        elif node.op == "gather":
            self._define(node, self.buffer(node.args[0]).load(self._indexed(node)))
        elif node.op == "carry":
            scan, index = self.schedule.scans[node.attr], self._whole(self.read(node.args[0]))
            earlier = self.buffer(scan).load({**self.at, scan.attr[1]: b.intrinsic("smax", index, 0)})
            self._define(node, b.select(b.compare("slt", index, 0), 0.0, earlier))
        elif node.op == "scan":
            self._define(node, self.read(node.args[0]))
        elif node.op in CALLS:
            getattr(linear_algebra, node.op)(self, node)
        else:
            self._define(node, emit_elementwise(b, node, [self.read(arg) for arg in node.args]))

    # Indices

    def _indexed(self, node: Node) -> Positions:
        return self.at | {axis: self._position(index, axis) for axis, index in indices_of(node).items()}

    def _position(self, index: Node, axis: Axis) -> Value | Lanes:
        if index.op == "iota" and index.axes[0].size == axis.size:
            return self.at[index.axes[0]]
        x = self.read(index)
        if index.free:  # Only indices from the data are checked at binding.
            x = self.b.emit(f"freeze {x}", x.kind, x.lanes)
            x = self.b.select(self.b.compare("ogt", x, 0.0), x, 0.0)
            x = self.b.select(self.b.compare("olt", x, axis.size - 1), x, axis.size - 1)
        return self._whole(x)

    def _whole(self, x: Value) -> Value:
        return self.b.cast("sext", self.b.cast("fptosi", x, "i32"), INT)

    # Accumulations

    def _unpadded(self, x: Value, neutral: float) -> Value:
        """`x` on every lane of the current block, and `neutral` on those past the end of its axis."""
        for axis, position in self.at.items():
            if isinstance(position, Lanes):
                x = self.b.splat(x, position.width)
                if axis.size % position.width:
                    x = self.b.select(self.b.compare("slt", position.indices(), axis.size), x, neutral)
        return x

    def _combine(self, node: Node, x: Value, y: Value) -> Value:
        return self.b.binary("fadd contract", x, y) if node.op == "sum" else maximum(self.b, x, y)

    def _start(self, node: Node) -> None:
        if node.op == "scatter":
            with self.each(node.axes):
                self.buffer(node).store(self.b.constant(0.0), self.at)
            return
        along = _vector_axis(self.schedule.paths[node])
        kept = without(node.axes, self.at)
        accumulator = self._accumulators[node] = self.allocate(self._layout(kept, along))
        with self.each(kept):
            accumulator.store(self.b.constant(_NEUTRAL[node.op]), self._whole_block(along))

    def _finish(self, node: Node, axis: Axis) -> None:
        if node.op == "scatter":
            return
        along = _vector_axis(self.schedule.paths[node])
        with self.each(node.axes):
            value = self._accumulators[node].load(self._whole_block(along))
            self._define(
                node, self.b.across_lanes(lambda x, y: self._combine(node, x, y), value) if along == axis else value
            )

    def _whole_block(self, along: Axis | None) -> Positions:
        """The current position, with every lane of an accumulator even outside the loop that fills it."""
        return {along: Lanes(self.b.constant(0, INT), self._width(along)), **self.at} if along else self.at


_NEUTRAL = {"sum": 0.0, "max": -math.inf}


def _vector_axis(path: Path) -> Axis | None:
    return next((loop.axis for loop in path if loop.vectorised), None)
