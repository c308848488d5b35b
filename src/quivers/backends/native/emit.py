"""Turn a schedule into the text of one LLVM function: its loops, where each value is kept, and its recurrences."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Protocol

from quivers.backends.native.buffers import Buffer, Lanes, MemoryLayout, Offsets, Positions
from quivers.backends.native.llvm import ALIGNMENT, BOOL, INT, POINTER, IRBuilder, LLVMOperand, LLVMValue
from quivers.backends.native.math import number
from quivers.backends.native.schedule import TILE, Loop, Looping, Schedule, longest_first
from quivers.ir import Array, Axes, Axis, Node, count, graph, without
from quivers.ir.ops import lag_of
from quivers.ir.recurrences import SCAN, Window, window_of

# Buffers up to this size go on the stack, where LLVM can keep them in registers, until the stack's budget is spent.
SMALL_BUFFER, _STACK_BUDGET = 96, 8192

# Some of an axis's rows: the first, and how many.
Span = tuple[LLVMValue, LLVMValue]


class NativeRule(Looping, ABC):
    """How one operation becomes instructions. `rules.py` has the kinds of rule, and the table."""

    calls_blas = False

    @abstractmethod
    def emit(self, emitter: Emitter, node: Node) -> None:
        """Compute the node at the emitter's position, within the loops of its `domain`."""

    def start(self, emitter: Emitter, node: Node) -> None:
        """For one that accumulates: what comes before its loops."""

    def finish(self, emitter: Emitter, node: Node, axis: Axis) -> None:
        """For one that accumulates: what comes after its loops, of which that along `axis` is the outermost."""

    def merge(self, b: IRBuilder, x: LLVMValue, y: LLVMValue) -> LLVMValue:
        """For one that accumulates: its result, from those of two parts of its terms."""
        return x + y


class Arena:
    """Hands out places in the memory behind one pointer argument."""

    def __init__(self, pointer: LLVMValue) -> None:
        self.pointer, self.size = pointer, 0

    def reserve(self, doubles: int) -> tuple[int, LLVMValue]:
        start = self.size
        self.size += -(-doubles // ALIGNMENT) * ALIGNMENT
        return start, self.pointer.builder.offset_at_entry(self.pointer, start)

    def take(self, layout: MemoryLayout) -> tuple[int, Buffer]:
        start, pointer = self.reserve(layout.size)
        return start, Buffer(pointer, layout)


class Subroutine(Protocol):
    """A `NativeFunction`, as one that calls it sees it."""

    hoisted: list[tuple[Node, int, MemoryLayout]]
    data_size: int
    scratch_size: int

    def address(self) -> int: ...


class Emitter:
    """Writes the body of `double f(inputs, outputs, data, scratch)`. `hoisted` says what `data` holds where."""

    tile = TILE

    def __init__(
        self,
        schedule: Schedule,
        rules: Mapping[str, NativeRule],
        builder: IRBuilder,
        compile: Callable[[Sequence[Array], Sequence[Array]], Subroutine],
    ) -> None:
        self.b, self._compile = builder, compile
        self.subroutines: list[Subroutine] = []
        # Where in `data` the solves that fail are counted, if there are any solves.
        self.failure_count: int | None = None
        # For each adjoint of a differential equation that need not solve it again, the solver's record.
        self.taped_solves: dict[Node, LLVMValue] = {}
        self.schedule, self._rules, self.widest = schedule, rules, builder.processor.widest
        self.data, self.scratch = (Arena(LLVMValue(self.b, name, POINTER)) for name in ("%data", "%scratch"))
        self.hoisted: list[tuple[Node, int, MemoryLayout]] = []
        self.at: dict[Axis, LLVMValue | Lanes] = {}
        self.accumulators: dict[Node, list[Buffer]] = {}
        # Whether the current inner loops serve several vectors of rows at once.
        self.is_jammed = False
        self._tiles: dict[Axis, LLVMValue] = {}
        self._stack_used = 0
        # A window that is known to point to a row.
        self._in_range: Window | None = None
        self._rows: dict[Node, list[Buffer]] = {}
        self._registers: dict[Node, LLVMValue] = {}
        # The schedule's inlined nodes that the current trip of the innermost loop has computed.
        self._inlined: dict[Node, LLVMValue] = {}
        self._buffers: dict[Node, Buffer] = {}
        self._data: dict[tuple[Node, MemoryLayout], Buffer] = {}

    def function(self, value: Node, outputs: Sequence[Array], inputs: Sequence[Array]) -> None:
        self._read_inputs(inputs)
        self._body(self.schedule.body)
        self._write_outputs(outputs)
        self.b.line(f"ret {self.read(value)}")

    def _read_inputs(self, inputs: Sequence[Array], pointer: LLVMValue | None = None) -> None:
        for array, given in self._flat(inputs, pointer or LLVMValue(self.b, "%inputs", POINTER)):
            kept = self._buffers[array.node] = self.allocate(self.layout(array.node.axes), is_lasting=True)
            if array.axes and array.axes == kept.layout.axes and kept.layout.is_row_major:
                self.b.copy(given.pointer, kept.pointer, count(array.axes))
                continue
            with self.each(array.axes):
                kept.store(given.load(self.at), self.at)

    def _write_outputs(self, outputs: Sequence[Array], pointer: LLVMValue | None = None) -> None:
        for array, wanted in self._flat(outputs, pointer or LLVMValue(self.b, "%outputs", POINTER)):
            made = self._buffers.get(array.node)
            if made and array.axes and array.axes == made.layout.axes and made.layout.is_row_major:
                self.b.copy(made.pointer, wanted.pointer, count(array.axes))
                continue
            with self.each(array.axes):
                wanted.store(self.read(array.node), self.at)

    def _flat(self, arrays: Sequence[Array], pointer: LLVMValue) -> Iterator[tuple[Array, Buffer]]:
        start = 0
        for array in arrays:
            yield array, Buffer(self.b.offset(pointer, start), MemoryLayout(array.axes))
            start += count(array.axes)

    # Calls

    def subroutine(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> tuple[int, LLVMValue, LLVMValue]:
        """Compile another function. Give its address, and its data and scratch, which lie within this one's."""
        function = self._compile(outputs, inputs)
        self.subroutines.append(function)
        offset, data = self.data.reserve(function.data_size)
        self.hoisted += [(node, offset + start, layout) for node, start, layout in function.hoisted]
        return function.address(), data, self.scratch.reserve(function.scratch_size)[1]

    def count_failures(self, failures: LLVMValue) -> None:
        """All threads add to the one count."""
        if self.failure_count is None:
            self.failure_count = self.data.reserve(1)[0]
        with self.b.rarely(self.b.compare("ogt", failures, 0.0)):
            total = self.b.offset(self.data.pointer, self.failure_count)
            self.b.emit(f"atomicrmw fadd {total}, {failures} monotonic", failures.kind)

    # Loops

    def _width(self, axis: Axis) -> int:
        return min(self.widest, 1 << (axis.size - 1).bit_length())

    @contextmanager
    def loop(
        self,
        axis: Axis,
        vectorised: bool = False,
        reverse: bool = False,
        window: Window | None = None,
        span: Span | None = None,
    ) -> Iterator[None]:
        width = self._width(axis) if vectorised else 1
        first, rows = span or (0, axis.size)
        if vectorised and axis in self._tiles:
            first = self._tiles[axis]
            rows = axis.size if axis.size <= self.tile else self.b.intrinsic("umin", axis.size - first, self.tile)
        rows = self._lags_in_range(window) if window else rows
        # Without lanes, each trip along the lags has a row to read, provided that a loop of no trips is skipped.
        is_exact = window is not None and width == 1 and not self.is_lanes(window.axis)
        with (
            self.b.when(self.b.compare("ne", rows, 0)) if is_exact else nullcontext(),
            self.b.loop(rows, width) as counter,
        ):
            outer, self._in_range = self._in_range, window if is_exact else self._in_range
            counter = counter + first
            counter = (axis.size - 1) // width * width - counter if reverse else counter
            self.at[axis] = Lanes(counter, width) if width > 1 else counter
            yield
            del self.at[axis]
            self._in_range = outer
            self._inlined.clear()

    @contextmanager
    def _tile_loop(self, axis: Axis, span: Span | None) -> Iterator[None]:
        first, rows = span or (0, axis.size)
        with self.b.loop(rows, self.tile) as counter:
            self._tiles[axis] = counter + first
            yield
        del self._tiles[axis]

    @contextmanager
    def each(self, axes: Iterable[Axis], reverse: bool = False) -> Iterator[None]:
        """Scalar loops over those of the axes that no enclosing loop runs along."""
        with ExitStack() as loops:
            for axis in without(axes, self.at):
                loops.enter_context(self.loop(axis, reverse=reverse))
            yield

    @contextmanager
    def each_block(self, layout: MemoryLayout) -> Iterator[None]:
        with self.loop(layout.blocked, vectorised=True) if layout.blocked else nullcontext(), self.each(layout.axes):
            yield

    def vector_axis(self, node: Node) -> Axis | None:
        """The axis of the vectorised loop that the node is computed in."""
        return next((loop.axis for loop in self.schedule.paths[node] if loop.vectorised), None)

    def _body(self, items: Sequence[Loop | Node]) -> None:
        for item in items:
            if isinstance(item, Node):
                self._rules[item.op].emit(self, item)
            elif item.scan is not None:
                self._scan(item, item.scan)
            else:
                self._start(item)
                self._trips(item)
                self._finish(item)

    def _start(self, loop: Loop) -> None:
        for node in loop.completes:
            self._rules[node.op].start(self, node)

    def _trips(self, loop: Loop, span: Span | None = None) -> None:
        axis = loop.axis
        with self._tile_loop(axis, span) if loop.tiled else self.loop(axis, loop.vectorised, False, loop.window, span):
            self._body(loop.body)

    def _finish(self, loop: Loop) -> None:
        for node in loop.completes:
            self._rules[node.op].finish(self, node, loop.axis)

    # Values

    def layout(self, axes: Axes, blocked: Axis | None = None) -> MemoryLayout:
        blocked = blocked or next(iter(longest_first(axes)), None)
        return MemoryLayout(axes, blocked, self._width(blocked)) if blocked and blocked.size > 1 else MemoryLayout(axes)

    def allocate(self, layout: MemoryLayout, is_lasting: bool = False) -> Buffer:
        """A buffer that `is_lasting` is read after the outermost loop that fills it."""
        if layout.size > SMALL_BUFFER or self._stack_used > _STACK_BUDGET:
            return self.scratch.take(layout)[1]
        self._stack_used += max(layout.size, ALIGNMENT)
        return Buffer(self.b.allocate(layout.size), layout)

    def released(self, buffer: Buffer) -> Buffer:
        """What to read a buffer through. A loop that is not unrolled would keep a small one out of the registers."""
        if not (self.b.is_cold and buffer.layout.others and buffer.layout.size <= SMALL_BUFFER):
            return buffer
        copy = self.allocate(buffer.layout)
        self.b.copy(buffer.pointer, copy.pointer, buffer.layout.size)
        return copy

    def buffer(self, node: Node) -> Buffer:
        """Where the node is kept: only as much of it as outlives one trip of the loops that its readers share."""
        if not node.free:
            return self._hoist(node, self.layout(node.axes))
        if node not in self._buffers:
            self._buffers[node] = self.allocate(self._layout_of(node), is_lasting=not self.schedule.scopes[node])
        return self._buffers[node]

    def _layout_of(self, node: Node) -> MemoryLayout:
        along, scope = self.vector_axis(node), self.schedule.scopes[node]
        layout = self.layout(without(node.axes, [loop.axis for loop in scope]), along if along in node.axes else None)
        return replace(layout, span=self.tile) if scope and scope[-1].tiled else layout

    def _hoist(self, node: Node, layout: MemoryLayout) -> Buffer:
        if (node, layout) not in self._data:
            start, self._data[node, layout] = self.data.take(layout)
            self.hoisted.append((node, start, layout))
        return self._data[node, layout]

    def read(self, node: Node) -> LLVMValue:
        if node.op == "const":
            return self.b.constant(node.attr)
        if node in self.schedule.inlined:
            return self._recomputed(node)
        if node.free:
            return self._registers[node] if node in self._registers else self.buffer(node).load(self.at)
        if node.op == "lt" and node.args[1].is_const(0) and window_of(node.args[0]):
            return number(self.b, self.row(node.args[0])[1])
        return self._laid_out(node).load(self.at)

    def lanes_axis(self, node: Node) -> Axis | None:
        """That of the node's axes along which the current loop is vectorised."""
        return next(filter(self.is_lanes, node.axes), None)

    def _laid_out(self, node: Node, is_index: bool = False) -> Buffer:
        """Data are laid out for the loop that reads them."""
        return self._hoist(node, replace(self.layout(node.axes, self.lanes_axis(node)), is_index=is_index))

    def read_index(self, node: Node) -> LLVMValue:
        """Whole numbers that depend on data alone, as integers."""
        return self.b.constant(node.attr, INT) if node.op == "const" else self._laid_out(node, True).load(self.at)

    def offsets(self, node: Node) -> Offsets:
        """The same, where they differ between the lanes."""
        table = self._laid_out(node, True)
        return Offsets(table.address(self.at), table.layout.width)

    def _recomputed(self, node: Node) -> LLVMValue:
        def is_wanted(part: Node) -> bool:
            return part in self.schedule.inlined and part not in self._inlined

        for part in filter(is_wanted, graph.walk([node], is_wanted)):
            self._rules[part.op].emit(self, part)
        return self._inlined[node]

    def indices(self, axis: Axis) -> LLVMValue:
        position = self.at[axis]
        return position.indices() if isinstance(position, Lanes) else position

    def fill(self, buffer: Buffer, value: float) -> None:
        """Set all that the enclosing loops do not run along."""
        layout = buffer.layout
        is_whole = layout.blocked in without(layout.axes, self.at) and not any(map(self.is_lanes, self.at))
        with self.each_block(layout) if is_whole else self.each(layout.axes):
            buffer.store(self.b.constant(value), self.at)

    def is_lanes(self, axis: Axis) -> bool:
        return isinstance(self.at[axis], Lanes)

    def define(self, node: Node, value: LLVMValue) -> None:
        if node in self.schedule.inlined:
            self._inlined[node] = value
        elif sum(not loop.tiled for loop in self.schedule.scopes[node]) == len(self.at):
            self._registers[node] = value
        else:
            self.buffer(node).store(value, self.at)

    # Recurrences

    def _scan(self, loop: Loop, scan: Node) -> None:
        """The latest row and the one being made are kept apart from the result, where they can stay in registers."""
        along, rest = self.vector_axis(scan), without(scan.axes, [*self.at, loop.axis])
        latest, current = self._rows[scan] = [self.allocate(self.layout(rest, along)) for _ in range(2)]
        with self.each_block(latest.layout):
            latest.store(self.b.constant(0.0), self.at)
        with self.loop(loop.axis, reverse=SCAN.of(scan).reverse):
            self._body(loop.body)
            with self.each_block(latest.layout):
                latest.store(current.load(self.at), self.at)

    def finish_row(self, scan: Node) -> None:
        """The body's value is the scan's at this row, and is kept for the next."""
        value = self.read(scan.args[0])
        self.define(scan, value)
        self._rows[scan][1].store(value, self.at)

    def carry(self, node: Node) -> LLVMValue:
        b, scan = self.b, self.schedule.scans[node.attr]
        _, axis, reverse = SCAN.of(scan)
        if lag_of(node.args[0]) == (-1 if reverse else 1):
            return self._rows[scan][0].load(self.at)
        row, is_missing = self.row(node.args[0])
        return b.select(is_missing, 0.0, self.buffer(scan).load({**self.at, axis: row}))

    def row(self, index: Node) -> tuple[LLVMValue, LLVMValue]:
        """The row that an index points to, or else 0, and whether there is none.

        A window's is computed, to spare an array of rows × lags.
        """
        b, window = self.b, window_of(index)
        if window is None:
            rows = self.read_index(index)
            return b.intrinsic("smax", rows, 0), b.compare("slt", rows, 0)
        rows, lags = self.indices(window.axis), self.lags(window)
        rows = rows + lags if window.ahead else rows - lags
        if window == self._in_range:
            return rows, b.constant(0, BOOL)
        is_missing = b.compare("uge", rows, window.axis.size)
        return b.select(is_missing, 0, rows), is_missing

    def lags(self, window: Window) -> LLVMValue:
        if window.first_lag:
            return self.indices(window.lags.axes[0]) + window.first_lag
        return self.read_index(window.lags)

    def _lags_in_range(self, window: Window) -> LLVMValue:
        """How many of the lags point to a row, from any of the current rows."""
        position = self.at[window.axis]
        first, width = (position.start, position.width) if isinstance(position, Lanes) else (position, 1)
        longest = window.axis.size - 1 - first if window.ahead else first + (width - 1)
        assert window.first_lag
        wanted = self.b.intrinsic("smax", longest - (window.first_lag - 1), 0)
        return self.b.intrinsic("umin", wanted, count(window.lags.axes))

    # Accumulations

    def unpadded(self, x: LLVMValue, otherwise: LLVMOperand, axes: Iterable[Axis]) -> LLVMValue:
        """`x` on every lane of the current block, but for those past the end of any of these axes."""
        for axis in axes:
            if isinstance(position := self.at.get(axis), Lanes):
                x = self.b.splat(x, position.width)
                if axis.size % position.width:
                    x = self.b.select(self.b.compare("slt", position.indices(), axis.size), x, otherwise)
        return x

    def whole_block(self, along: Axis | None) -> Positions:
        """The current position, with every lane of an accumulator even outside the loop that fills it."""
        return {along: Lanes(self.b.constant(0, INT), self._width(along)), **self.at} if along else self.at


def whole(x: LLVMValue) -> LLVMValue:
    """An index as an integer."""
    return x.builder.cast("sext", x.builder.cast("fptosi", x, "i32"), INT)
