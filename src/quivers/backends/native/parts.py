"""Cut a function's long loops into parts, which threads can share and which can serve several positions at once.

The function becomes a sequence of phases: what comes before a long loop, the loop, what comes between it and the next,
and so on. Each part of a loop's rows has sums of its own, and the next phase adds them up in order. The parts depend on
the sizes of the axes alone, so the result is the same to the last bit on any number of threads and in any batch.

Within a part, each block of rows is computed for every position of the batch while its data are in the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from quivers.backends.native.buffers import Buffer, Lanes, MemoryLayout
from quivers.backends.native.emit import SMALL_BUFFER, Arena, Emitter, Span
from quivers.backends.native.llvm import ALIGNMENT, INT, POINTER, IRBuilder, LLVMValue
from quivers.backends.native.schedule import Loop, Schedule
from quivers.ir import Array, Node, count, graph
from quivers.ir.nodes import flops

# In operations: the least in a loop that is cut, in each of its parts, and in a part for each sum that it keeps.
_LONG_LOOP, _LEAST_PART, _WORK_PER_SUM = 4e6, 1e6, 1000
_MOST_PARTS, _MOST_POSITIONS = 64, 8
# In doubles of data: a block, which stays in the nearest cache, and what stays in some cache from call to call.
_BLOCK, CACHED = 4096, 2**21
# Data with so many columns are prefetched. More would not fit the nearest cache, whose misses would then compete.
_PREFETCHED = range(8, 129)
# A whole block, in the units of a position's share of it.
_ALL = 2**16
# A stage of few enough nodes takes so many vectors at once through an inner loop that is too long to unroll.
_JAMMED, _MANY_COLUMNS, _MOST_JAMMED_NODES = 8, 13, 48
# Each long loop has these phases, and the function has one more like the first.
_BEFORE, _START, _ROWS, _FINISH = _PHASES = range(4)

_MEMORY = "ptr %data, ptr %scratch"
_POSITIONS = f"i64 %count, ptr %values, ptr %inputs, ptr %outputs, {_MEMORY}"
_PHASE_POINTERS = ("value", "inputs", "outputs", "data", "scratch", "work", "part")


@dataclass(frozen=True)
class CutLoop:
    """Parts and blocks are whole `unit`s of rows. Each part has a `stride` of the scratch, from `start`."""

    rows: int
    unit: int
    parts: int
    cost: float
    # The doubles of data that it reads once for a batch.
    streamed: int
    start: int
    stride: int


def long_loops(schedule: Schedule) -> dict[Loop, float]:
    """The outermost loops that are worth cutting, with their operations. A recurrence cannot be cut."""
    costs: dict[Loop, float] = {}
    for node, path in schedule.paths.items():
        if path and path[0].scan is None and path[0].axis.size > 1:
            costs[path[0]] = costs.get(path[0], 0.0) + flops(node)
    return {loop: cost for loop, cost in costs.items() if cost >= _LONG_LOOP}


class PhasedEmitter(Emitter):
    """Writes the body of a function that runs one phase for one position.

    What outlives a phase is in the position's `scratch`, where each `part` has its running sums and its results.
    What a long loop needs only for the current rows is in the thread's `work`. Those are so many `rows` from `first`,
    and this position prefetches its `share` of the next block, from the row `ahead`.
    """

    # Few enough that the rows of a wide matrix stay in the nearest cache from one stage to the next.
    tile = 64

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.cuts: list[CutLoop] = []
        self.work, self._kept = Arena(self._argument("work")), self.scratch
        self._part: Arena | None = None
        # In a long loop: its vectorised stages that are still to be written, and its matrices of data, each with the
        # number of stages that were left when it was first read.
        self._stages: list[Loop] = []
        self._matrices: dict[tuple[Node, MemoryLayout], int] = {}

    def function(self, value: Node, outputs: Sequence[Array], inputs: Sequence[Array]) -> None:
        costs, items = long_loops(self.schedule), iter(self.schedule.body)
        results: dict[Node, tuple[int, Buffer]] = {}
        for loop in [*(item for item in self.schedule.body if isinstance(item, Loop) and item in costs), None]:
            with self._phase(_BEFORE, self._kept):
                if self.cuts:
                    self._merge(self.cuts[-1], results)
                else:
                    self._read_inputs(inputs)
                self._body(list(iter(items.__next__, loop)))
                if loop is None:
                    self._write_outputs(outputs)
                    self.b.store(self.read(value), self._argument("value"))
            if loop is not None:
                results = self._cut(loop, costs[loop])
        self.b.line("ret void")

    def allocate(self, layout: MemoryLayout, is_lasting: bool = False) -> Buffer:
        if is_lasting:
            return self._kept.take(layout)[1]
        return self.scratch.take(layout)[1] if self.scratch is self._part else super().allocate(layout)

    def define(self, node: Node, value: LLVMValue) -> None:
        if self.at:
            super().define(node, value)
        else:  # No register outlives its phase.
            self.buffer(node).store(value, {})

    def _hoist(self, node: Node, layout: MemoryLayout) -> Buffer:
        if self._stages and layout.blocked == self._stages[0].axis and count(layout.others) in _PREFETCHED:
            self._matrices.setdefault((node, layout), len(self._stages))
        return super()._hoist(node, layout)

    def _body(self, items: Sequence[Loop | Node]) -> None:
        super()._body(items)
        if self._stages and items is self._stages[0].body:
            self._prefetch(cast(Lanes, self.at[self._stages[0].axis]))

    def _trips(self, loop: Loop, span: Span | None = None) -> None:
        if loop.vectorised and loop.axis in self._tiles and self._gains_by_jamming(loop):
            self._jam(loop)
        else:
            super()._trips(loop, span)
        if self._stages and loop is self._stages[0]:
            del self._stages[0]

    def _gains_by_jamming(self, stage: Loop) -> bool:
        paths = [path for path in self.schedule.paths.values() if stage in path]
        inner = {loop for path in paths for loop in path[path.index(stage) + 1 :]}
        is_plain = not (self.schedule.inlined or any(loop.scan is not None for loop in inner))
        is_long = stage.axis.size >= self.tile and any(loop.axis.size >= _MANY_COLUMNS for loop in inner)
        return is_plain and is_long and len(paths) <= _MOST_JAMMED_NODES

    def _jam(self, stage: Loop) -> None:
        """Unroll and jam: an inner loop serves several vectors of rows, so it loads its own values once for all."""
        b, axis, width = self.b, stage.axis, self._width(stage.axis)
        for node, path in self.schedule.paths.items():
            if stage in path and stage not in self.schedule.scopes[node]:
                self.buffer(node)
        shared = self._registers, self._buffers, self.accumulators
        own = [(dict(self._registers), dict(self._buffers), dict(self.accumulators)) for _ in range(_JAMMED)]

        def for_each_vector(action: Callable[[Any], None], item: object) -> None:
            for index, tables in enumerate(own):
                self.at[axis] = Lanes(start + index * width, width)
                self._registers, self._buffers, self.accumulators = tables
                action(item)

        def body(items: Sequence[Loop | Node]) -> None:
            for item in items:
                if isinstance(item, Node):
                    for_each_vector(partial(self._rules[item.op].emit, self), item)
                    continue
                for_each_vector(self._start, item)
                with self.loop(item.axis):
                    body(item.body)
                for_each_vector(self._finish, item)

        is_whole = b.compare("ule", self._tiles[axis], axis.size - self.tile)
        self.is_jammed = True
        with b.when(is_whole), b.loop(self.tile, _JAMMED * width, may_unroll=False) as counter:
            start = self._tiles[axis] + counter
            body(stage.body)
            if self._stages:
                self._prefetch(Lanes(start, _JAMMED * width))
        del self.at[axis]
        self.is_jammed = False
        self._registers, self._buffers, self.accumulators = shared
        if axis.size % self.tile:
            with b.rarely(b.compare("eq", is_whole, 0)):
                super()._trips(stage)

    def _prefetch(self, here: Lanes) -> None:
        """Each position, trip and stage asks for its share of the next block, which arrives while the batch computes.

        For one position the processor's own prefetching does better.
        """
        b = self.b
        first, ahead, share = (self._argument(name, INT) for name in ("first", "ahead", "share"))
        b.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        for (node, layout), stages in self._matrices.items():
            columns = count(layout.others)
            with b.when(b.compare("ult", share, _ALL)):
                of_trip = share * (columns * here.width) / _ALL
                of_stage, trip = (of_trip + (stages - 1)) / stages, (here.start - first) / here.width
                start = ahead * columns + trip * of_trip + of_stage * (stages - len(self._stages))
                with b.loop(of_stage, ALIGNMENT) as line:
                    address = b.offset(self._data[node, layout].pointer, start + line)
                    b.line(f"call void @llvm.prefetch.p0({address}, i32 0, i32 2, i32 1)")

    def _argument(self, name: str, kind: str = POINTER) -> LLVMValue:
        return LLVMValue(self.b, f"%{name}", kind)

    @contextmanager
    def _phase(self, phase: int, scratch: Arena) -> Iterator[None]:
        self.scratch = scratch
        with self.b.when(self.b.compare("eq", self._argument("phase", INT), len(_PHASES) * len(self.cuts) + phase)):
            yield

    def _cut(self, loop: Loop, cost: float) -> dict[Node, tuple[int, Buffer]]:
        """Write the loop's phases. Give each of its sums' place among a part's results."""
        arena = self._part = Arena(self._argument("part"))
        results = {node: arena.take(self._layout_of(node)) for node in loop.completes}
        self._buffers.update({node: buffer for node, (_, buffer) in results.items()})
        with self._phase(_START, arena):
            self._start(loop)
        rows, stride = loop.axis.size, arena.size
        unit = self.tile if loop.tiled else self._width(loop.axis) if loop.vectorised else 1
        most = min(_MOST_PARTS, -(-rows // unit), cost / max(_LEAST_PART, _WORK_PER_SUM * stride))
        parts = 1 << max(int(most).bit_length() - 1, 0)
        runs, self.b.runs = self.b.runs, self.b.runs * -(-rows // unit)
        stages = [each for each in (loop.body if loop.tiled else [loop]) if isinstance(each, Loop) and each.vectorised]
        self._stages, self._matrices = stages if self._streamed(loop) > CACHED else [], {}
        with self._phase(_ROWS, self.work), self._sums_in_registers(loop):
            self._trips(loop, (self._argument("first", INT), self._argument("rows", INT)))
        self.b.runs = runs
        with self._phase(_FINISH, self.work):
            self._finish(loop)
        start, _ = self._kept.reserve(parts * stride)
        self.cuts.append(CutLoop(rows, unit, parts, cost, self._streamed(loop), start, stride))
        return results

    @contextmanager
    def _sums_in_registers(self, loop: Loop) -> Iterator[None]:
        """LLVM keeps there only what is on the stack, so small running sums move to it for the length of a block."""
        kept = {node: self.accumulators[node] for node in loop.completes if node in self.accumulators}
        moved: list[tuple[Buffer, Buffer]] = []
        for node, buffers in kept.items():
            if buffers[0].layout.size <= SMALL_BUFFER:
                self.accumulators[node] = [self.allocate(buffer.layout) for buffer in buffers]
                moved += zip(buffers, self.accumulators[node], strict=True)
        for buffer, near in moved:
            self.b.copy(buffer.pointer, near.pointer, buffer.layout.size)
        yield
        for buffer, near in moved:
            self.b.copy(near.pointer, buffer.pointer, buffer.layout.size)
        self.accumulators.update(kept)

    def _streamed(self, loop: Loop) -> int:
        inside = [node for node, path in self.schedule.paths.items() if path[:1] == (loop,)]
        read = graph.walk(inside, {*inside, *self.schedule.inlined}.__contains__)
        return sum(count(node.axes) for node in read if not node.free and loop.axis in node.axes)

    def _merge(self, cut: CutLoop, results: dict[Node, tuple[int, Buffer]]) -> None:
        """Into the first part's results, which are the whole loop's from then on."""
        b = self.b
        for node, (start, buffer) in results.items():
            first = b.offset_at_entry(self._kept.pointer, cut.start + start)
            self._buffers[node] = Buffer(first, buffer.layout)
            if cut.parts > 1:
                with (
                    b.loop(cut.parts - 1, may_unroll=False) as part,
                    b.loop(buffer.layout.size, ALIGNMENT, may_unroll=False) as element,
                ):
                    total = b.offset(first, element)
                    both = (b.load(each, ALIGNMENT) for each in (total, b.offset(total, (part + 1) * cut.stride)))
                    b.store(self._rules[node.op].merge(b, *both), total)


class Drivers:
    """The functions that call the phases. Each position has `scratch_size` doubles, which end with room for `work`.

    `one` and `many` are as for any function, but `many` needs scratch for `batch` positions. It calls `before`, which
    runs what precedes a long loop, and `rows0`, `rows1`…, which take the parts of each until none is left. Several
    threads may call one of those at once, each with `work` of its own.
    """

    def __init__(self, emitter: PhasedEmitter, input_size: int, output_size: int) -> None:
        self._emitter, self._sizes, self._work = emitter, (1, input_size, output_size), emitter.scratch.size
        self.scratch_size = self._work + emitter.work.size
        # Where each position has as much to keep as there are data, a batch saves little.
        streamed = max(cut.streamed for cut in emitter.cuts)
        self.batch = max(1, min(_MOST_POSITIONS, streamed // max(self.scratch_size, 1)))
        pointers = ", ".join(f"ptr noalias %{name}" for name in _PHASE_POINTERS)
        numbers = "i64 %phase, i64 %first, i64 %rows, i64 %ahead, i64 %share"
        self._functions = [f"define void @phase({numbers}, {pointers}) #0 {{\n{emitter.b.text()}\n}}"]
        self._before()
        for index, cut in enumerate(emitter.cuts):
            self._rows(index, cut)
        self._many()
        self._one()

    def text(self) -> str:
        return "\n".join(self._functions)

    @contextmanager
    def _function(self, result: str, name: str, parameters: str) -> Iterator[dict[str, LLVMValue]]:
        self.b = b = IRBuilder(self._emitter.b.processor)
        yield {each[1:]: LLVMValue(b, each, kind) for kind, each in map(str.split, parameters.split(", "))}
        if result == "void":
            b.line("ret void")
        self._functions.append(f"define {result} @{name}({parameters}) nounwind {{\n{b.text()}\n}}")
        self._emitter.b.declarations |= b.declarations

    def _call(self, name: str, *arguments: LLVMValue | int) -> None:
        spelt = (f"{INT} {each}" if isinstance(each, int) else str(each) for each in arguments)
        self.b.line(f"call void @{name}({', '.join(spelt)})")

    def _phase(self, phase: LLVMValue | int, *span: LLVMValue | int, **pointers: LLVMValue) -> None:
        unused = LLVMValue(self.b, "null", POINTER)
        self._call("phase", phase, *span, *(pointers.get(name, unused) for name in _PHASE_POINTERS))

    def _at(self, given: dict[str, LLVMValue], position: LLVMValue) -> list[LLVMValue]:
        """A position's value, inputs and outputs."""
        arrays = zip(("values", "inputs", "outputs"), self._sizes, strict=True)
        return [self.b.offset(given[name], position * size) for name, size in arrays]

    def _before(self) -> None:
        with self._function("void", "before", f"i64 %loop, {_POSITIONS}") as given, self.b.loop(given["count"]) as each:
            own = dict(zip(_PHASE_POINTERS, self._at(given, each), strict=False))
            scratch = self.b.offset(given["scratch"], each * self.scratch_size)
            self._phase(given["loop"] * len(_PHASES), 0, 0, 0, 0, **own, data=given["data"], scratch=scratch)

    def _rows(self, index: int, cut: CutLoop) -> None:
        units = -(-cut.rows // cut.unit)
        block = cut.unit * max(1, _BLOCK * units // max(cut.streamed, _BLOCK))

        def for_each_position(phase: int, first: LLVMValue, rows: LLVMValue) -> None:
            with b.loop(given["count"]) as position:
                span = (
                    first,
                    rows,
                    first + rows + rows * position / given["count"],
                    b.constant(_ALL, INT) / given["count"],
                )
                scratch = b.offset(given["scratch"], position * self.scratch_size)
                own = {"scratch": scratch, "part": b.offset(scratch, part * cut.stride + cut.start)}
                self._phase(len(_PHASES) * index + phase, *span, data=given["data"], work=given["work"], **own)

        with self._function("void", f"rows{index}", f"ptr %next, i64 %count, {_MEMORY}, ptr %work") as given:
            b = self.b
            with b.loop(cut.parts, may_unroll=False):
                part = b.emit("atomicrmw add ptr %next, i64 1 monotonic", INT)
                with b.when(b.compare("ult", part, cut.parts)):
                    first, end = (each * units / cut.parts * cut.unit for each in (part, part + 1))
                    rows = b.intrinsic("umin", end, cut.rows) - first
                    for_each_position(_START, first, rows)
                    with b.loop(rows, block) as done:
                        for_each_position(_ROWS, first + done, b.intrinsic("umin", rows - done, block))
                    for_each_position(_FINISH, first, rows)

    def _many(self) -> None:
        with self._function("void", "many", _POSITIONS) as given, self.b.loop(given["count"], self.batch) as done:
            b, memory = self.b, (given["data"], given["scratch"])
            count, next_part = b.intrinsic("umin", given["count"] - done, self.batch), b.allocate(1)
            for index in range(len(self._emitter.cuts) + 1):
                self._call("before", index, count, *self._at(given, done), *memory)
                if index < len(self._emitter.cuts):
                    b.store(b.constant(0, INT), next_part)
                    self._call(f"rows{index}", next_part, count, *memory, b.offset(given["scratch"], self._work))

    def _one(self) -> None:
        with self._function("double", "one", f"ptr %inputs, ptr %outputs, {_MEMORY}") as given:
            value = self.b.allocate(1)
            self._call("many", 1, value, *given.values())
            self.b.line(f"ret {self.b.load(value)}")
