"""Turn a schedule into the text of one LLVM function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from quivers.backends.alignment import ALIGNMENT
from quivers.backends.native import indexing, linear_algebra
from quivers.backends.native.buffers import Buffer, Lanes, Layout, Positions
from quivers.backends.native.builder import INT, POINTER, Builder, Value
from quivers.backends.native.elementwise import emit_elementwise
from quivers.backends.native.reducers import REDUCERS
from quivers.backends.native.schedule import CALLS, TILE, Loop, Path, Schedule, longest_first
from quivers.ir import Array, Axes, Axis, Node, count, without
from quivers.ir.ops import lag_of

# Buffers up to this size go on the stack, where LLVM can keep them in registers, until the stack's budget is spent.
_SMALL, _STACK_BUDGET = 96, 8192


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
        self._tiles: dict[Axis, Value] = {}
        self._stack_used = 0
        self._rows: dict[Node, list[Buffer]] = {}
        self._registers: dict[Node, Value] = {}
        self._buffers: dict[Node, Buffer] = {}
        self._accumulators: dict[Node, list[Buffer]] = {}

    def function(self, value: Node, outputs: Sequence[Array], inputs: Sequence[Array]) -> None:
        for array, given in self._flat(inputs, "%inputs"):
            self._buffers[array.node] = self.allocate(self.layout(array.node.axes))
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
        tile = self._tiles.get(axis) if vectorised else None
        rows = axis.size if tile is None or axis.size <= TILE else self.b.intrinsic("umin", axis.size - tile, TILE)
        with self.b.loop(rows, width) as counter:
            counter = counter if tile is None else counter + tile
            self.at[axis] = Lanes(counter, width) if width > 1 else axis.size - 1 - counter if reverse else counter
            yield
            del self.at[axis]

    @contextmanager
    def _tile_loop(self, axis: Axis) -> Iterator[None]:
        with self.b.loop(axis.size, TILE) as self._tiles[axis]:
            yield
        del self._tiles[axis]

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
            if item.scan is not None:
                self._scan(item, item.scan)
                continue
            for node in item.completes:
                self._start(node)
            with self._tile_loop(item.axis) if item.tiled else self._loop(item.axis, item.vectorised):
                self._body(item.body)
            for node in item.completes:
                self._finish(node, item.axis)

    # Values

    def layout(self, axes: Axes, blocked: Axis | None = None) -> Layout:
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
                scope = self.schedule.scopes[node]
                layout = self.layout(
                    without(node.axes, [loop.axis for loop in scope]), along if along in node.axes else None
                )
                self._buffers[node] = self.allocate(replace(layout, span=TILE) if scope and scope[-1].tiled else layout)
            else:
                layout = self.layout(node.axes)
                start, self._buffers[node] = self.data.take(layout)
                self.hoisted[node] = start, layout
        return self._buffers[node]

    def read(self, node: Node) -> Value:
        if node.op == "const":
            return self.b.constant(node.attr)
        return self._registers[node] if node in self._registers else self.buffer(node).load(self.at)

    def _define(self, node: Node, value: Value) -> None:
        if sum(not loop.tiled for loop in self.schedule.scopes[node]) == len(self.at):
            self._registers[node] = value
        else:
            self.buffer(node).store(value, self.at)

    def _compute(self, node: Node) -> None:
        b = self.b
        if node.op in REDUCERS:
            reducer, parts = REDUCERS[node.op], self._accumulators[node]
            reducer.add(b, parts, self.at, self.unpadded(self.read(node.args[0]), reducer.padding))
        elif node.op == "scatter":
            indexing.scatter(self, node)
        elif node.op == "gather":
            self._define(node, indexing.gather(self, node))
        elif node.op == "carry":
            self._define(node, self._carry(node))
        elif node.op == "scan":
            self._define(node, value := self.read(node.args[0]))
            self._rows[node][1].store(value, self.at)
        elif node.op in CALLS:
            getattr(linear_algebra, node.op)(self, node)
        else:
            self._define(node, emit_elementwise(b, node, [self.read(arg) for arg in node.args]))

    # Recurrences

    def _scan(self, loop: Loop, scan: Node) -> None:
        """The latest row and the one being made are kept apart from the result, where they can stay in registers."""
        along, rest = _vector_axis(self.schedule.paths[scan]), without(scan.axes, [*self.at, loop.axis])
        latest, current = self._rows[scan] = [self.allocate(self.layout(rest, along)) for _ in range(2)]
        with self.each_block(latest.layout):
            latest.store(self.b.constant(0.0), self.at)
        with self._loop(loop.axis, reverse=scan.attr[2]):
            self._body(loop.body)
            with self.each_block(latest.layout):
                latest.store(current.load(self.at), self.at)

    @contextmanager
    def each_block(self, layout: Layout) -> Iterator[None]:
        with self._loop(layout.blocked, vectorised=True) if layout.blocked else nullcontext(), self.each(layout.axes):
            yield

    def _carry(self, node: Node) -> Value:
        b, scan = self.b, self.schedule.scans[node.attr]
        _, axis, reverse = scan.attr
        if lag_of(node.args[0]) == (-1 if reverse else 1):
            return self._rows[scan][0].load(self.at)
        index = indexing.whole(self.read(node.args[0]))
        earlier = self.buffer(scan).load({**self.at, axis: b.intrinsic("smax", index, 0)})
        return b.select(b.compare("slt", index, 0), 0.0, earlier)

    # Accumulations

    def unpadded(self, x: Value, neutral: float) -> Value:
        """`x` on every lane of the current block, and `neutral` on those past the end of its axis."""
        for axis, position in self.at.items():
            if isinstance(position, Lanes):
                x = self.b.splat(x, position.width)
                if axis.size % position.width:
                    x = self.b.select(self.b.compare("slt", position.indices(), axis.size), x, neutral)
        return x

    def _start(self, node: Node) -> None:
        if node.op == "scatter":
            with self.each(node.axes):
                self.buffer(node).store(self.b.constant(0.0), self.at)
            return
        along = _vector_axis(self.schedule.paths[node])
        kept = without(node.axes, self.at)
        starts = REDUCERS[node.op].starts
        parts = self._accumulators[node] = [self.allocate(self.layout(kept, along)) for _ in starts]
        with self.each(kept):
            for part, start in zip(parts, starts, strict=True):
                part.store(self.b.constant(start), self._whole_block(along))

    def _finish(self, node: Node, axis: Axis) -> None:
        if node.op == "scatter":
            return
        along = _vector_axis(self.schedule.paths[node])
        with self.each(node.axes):
            parts = [part.load(self._whole_block(along)) for part in self._accumulators[node]]
            self._define(node, REDUCERS[node.op].result(self.b, parts, along == axis))

    def _whole_block(self, along: Axis | None) -> Positions:
        """The current position, with every lane of an accumulator even outside the loop that fills it."""
        return {along: Lanes(self.b.constant(0, INT), self._width(along)), **self.at} if along else self.at


def _vector_axis(path: Path) -> Axis | None:
    return next((loop.axis for loop in path if loop.vectorised), None)
