"""Write LLVM IR as text, lay arrays out in memory for it, and turn it into machine code with llvmlite.

Values are scalars or explicit vectors. No name from a program appears in the text.
"""

from __future__ import annotations

import functools
import math
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import binding
from llvmlite.binding.newpassmanagers import NewPassManager

from quivers.ir import Axes, Axis, Node, count, shape, without
from quivers.ir.functions import floor

FLOAT, INT, BOOL, POINTER = "double", "i64", "i1", "ptr"
# A cache line, in doubles.
ALIGNMENT = 8
_UNROLLED_TRIPS, _UNROLLED_LINES = 12, 700
# Unrolling multiplies in nested loops, and LLVM's time grows faster than the code. No nest may unroll to more lines.
_UNROLLED_NEST_LINES = 3000
# Code that runs fewer times than this for one gradient takes longer to compile than a whole fit spends in it.
_HOT_RUNS = 6
# Indexing written out for each lane is quickest, but so long that it must run this often.
_RUNS_BY_LANE = 24
# What a loop is taken to make, where that is not known before it runs.
_USUAL_TRIPS = 16


def _arithmetic(real: str, whole: str, swapped: bool = False) -> Callable[[LLVMValue, LLVMOperand], LLVMValue]:
    def method(self: LLVMValue, other: LLVMOperand) -> LLVMValue:
        return self.builder.binary(
            real if self.kind == FLOAT else whole, *((other, self) if swapped else (self, other))
        )

    return method


@dataclass(slots=True)
class LLVMValue:
    builder: IRBuilder
    name: str
    kind: str
    lanes: int = 1

    # Only an addition that is also marked `contract` may fuse with a product. No other fast-math is allowed.
    __mul__ = __rmul__ = _arithmetic("fmul contract", "mul")
    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", True)
    __truediv__ = _arithmetic("fdiv", "udiv")
    __and__, __or__ = _arithmetic("and", "and"), _arithmetic("or", "or")
    __lshift__, __rshift__ = _arithmetic("shl", "shl"), _arithmetic("lshr", "lshr")

    @property
    def type(self) -> str:
        return _type(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


LLVMOperand: TypeAlias = LLVMValue | float


def _type(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _literal(number: float, kind: str) -> str:
    return "0x" + struct.pack(">d", number).hex() if kind == FLOAT else str(int(number))


class IRBuilder:
    """The body of one function."""

    def __init__(self, processor: Processor | None = None, runs: int = 1) -> None:
        self.processor = processor or host()
        # About how many times the current line runs for one gradient.
        self.runs = runs
        self.declarations: dict[str, None] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._block = "start"
        # How many lines there will be when the marked loops are unrolled.
        self._unrolled_length = 0

    @property
    def is_cold(self) -> bool:
        """Whether the current line should be short rather than quick."""
        return self.runs < _HOT_RUNS

    def text(self) -> str:
        return "\n".join(["start:", *self._allocations, *self._lines])

    def line(self, instruction: str) -> None:
        self._lines.append(instruction)
        self._unrolled_length += 1

    def emit(self, instruction: str, kind: str, lanes: int = 1) -> LLVMValue:
        name = f"%v{len(self._lines)}"
        self.line(f"{name} = {instruction}")
        return LLVMValue(self, name, kind, lanes)

    def constant(self, numbers: float | Sequence[float], kind: str = FLOAT) -> LLVMValue:
        if not isinstance(numbers, Sequence):
            return LLVMValue(self, _literal(numbers, kind), kind)
        return LLVMValue(self, f"<{', '.join(f'{kind} {_literal(n, kind)}' for n in numbers)}>", kind, len(numbers))

    def splat(self, x: LLVMValue, lanes: int) -> LLVMValue:
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return LLVMValue(self, f"splat ({x})", x.kind, lanes)
        first = self.emit(f"insertelement {_type(x.kind, lanes)} poison, {x}, i32 0", x.kind, lanes)
        return self.emit(f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer", x.kind, lanes)

    def alike(self, *operands: LLVMOperand, lanes: int = 1) -> list[LLVMValue]:
        """The operands with one kind and one number of lanes."""
        kind = FLOAT
        for x in reversed(operands):
            if isinstance(x, LLVMValue):
                kind, lanes = x.kind, max(lanes, x.lanes)
        return [self.splat(x if isinstance(x, LLVMValue) else self.constant(x, kind), lanes) for x in operands]

    def binary(self, op: str, left: LLVMOperand, right: LLVMOperand) -> LLVMValue:
        a, b = self.alike(left, right)
        # Most offsets start from 0, and LLVM takes as long to read a line as to simplify it.
        if a.name == "0" and op in ("add", "mul"):
            return b if op == "add" else a
        if (op, b.name) in (("add", "0"), ("mul", "1")):
            return a
        return self.emit(f"{op} {a}, {b.name}", a.kind, a.lanes)

    def compare(self, predicate: str, left: LLVMOperand, right: LLVMOperand) -> LLVMValue:
        a, b = self.alike(left, right)
        return self.emit(f"{'fcmp' if a.kind == FLOAT else 'icmp'} {predicate} {a}, {b.name}", BOOL, a.lanes)

    def select(self, condition: LLVMValue, yes: LLVMOperand, no: LLVMOperand) -> LLVMValue:
        a, b = self.alike(yes, no, lanes=condition.lanes)
        return self.emit(f"select {condition}, {a}, {b}", a.kind, a.lanes)

    def cast(self, op: str, x: LLVMValue, kind: str) -> LLVMValue:
        return self.emit(f"{op} {x} to {_type(kind, x.lanes)}", kind, x.lanes)

    def intrinsic(self, name: str, *operands: LLVMOperand) -> LLVMValue:
        args = self.alike(*operands)
        first = args[0]
        suffix = (f"v{first.lanes}" if first.lanes > 1 else "") + ("f64" if first.kind == FLOAT else first.kind)
        self.declarations[f"declare {first.type} @llvm.{name}.{suffix}({', '.join(x.type for x in args)})"] = None
        return self.emit(
            f"call {first.type} @llvm.{name}.{suffix}({', '.join(map(str, args))})", first.kind, first.lanes
        )

    def lane(self, x: LLVMValue, lane: int) -> LLVMValue:
        return x if x.lanes == 1 else self.emit(f"extractelement {x}, i32 {lane}", x.kind)

    def by_lane(self, function: Callable[..., LLVMValue], *operands: LLVMValue) -> LLVMValue:
        """Apply a scalar function to each lane."""
        lanes = max(x.lanes for x in operands)
        if lanes == 1:
            return function(*operands)
        result = LLVMValue(self, "poison", FLOAT, lanes)
        for lane in range(lanes):
            item = function(*(self.lane(x, lane) for x in operands))
            result = self.emit(f"insertelement {result}, {item}, i32 {lane}", FLOAT, lanes)
        return result

    def across_lanes(self, combine: Callable[[LLVMValue, LLVMValue], LLVMValue], x: LLVMValue) -> LLVMValue:
        """Fold a vector to a scalar by halves."""
        while x.lanes > 2:
            half = x.lanes // 2
            masks = (self.constant(range(start, start + half), "i32") for start in (0, half))
            x = combine(*(self.emit(f"shufflevector {x}, {x.type} poison, {mask}", x.kind, half) for mask in masks))
        return x if x.lanes == 1 else combine(self.lane(x, 0), self.lane(x, 1))

    def resized(self, x: LLVMValue, lanes: int) -> LLVMValue:
        """The first lanes of a vector, or all of them over and over."""
        if x.lanes == lanes:
            return x
        mask = self.constant([lane % x.lanes for lane in range(lanes)], "i32")
        return self.emit(f"shufflevector {x}, {x.type} poison, {mask}", x.kind, lanes)

    def allocate(self, count: int, kind: str = FLOAT) -> LLVMValue:
        name = f"%s{len(self._allocations)}"
        self._allocations.append(f"{name} = alloca [{count} x {kind}], align 64")
        return LLVMValue(self, name, POINTER)

    def offset_at_entry(self, pointer: LLVMValue, doubles: int) -> LLVMValue:
        """An address that every block can use, wherever it was first asked for."""
        name = f"%s{len(self._allocations)}"
        self._allocations.append(f"{name} = getelementptr double, {pointer}, i64 {doubles}")
        return LLVMValue(self, name, POINTER)

    def offset(self, pointer: LLVMValue, doubles: LLVMValue | int) -> LLVMValue:
        at = doubles if isinstance(doubles, LLVMValue) else self.constant(doubles, INT)
        return pointer if at.name == "0" else self.emit(f"getelementptr double, {pointer}, {at}", POINTER)

    def load(self, pointer: LLVMValue, lanes: int = 1, kind: str = FLOAT) -> LLVMValue:
        return self.emit(f"load {_type(kind, lanes)}, {pointer}, align 8", kind, lanes)

    def store(self, x: LLVMValue, pointer: LLVMValue) -> None:
        self.line(f"store {x}, {pointer}, align 8")

    def gather(self, pointer: LLVMValue, offsets: LLVMValue, kind: str) -> LLVMValue:
        lanes, result = offsets.lanes, _type(kind, offsets.lanes)
        pointers = self.emit(f"getelementptr double, {pointer}, {offsets}", POINTER, lanes)
        callee = f"{result} @llvm.masked.gather.v{lanes}{'f64' if kind == FLOAT else kind}.v{lanes}p0"
        self.declarations[f"declare {callee}({pointers.type}, i32, {_type(BOOL, lanes)}, {result})"] = None
        every = self.splat(self.constant(1, BOOL), lanes)
        return self.emit(f"call {callee}({pointers}, i32 8, {every}, {result} poison)", kind, lanes)

    def copy(self, source: LLVMValue, target: LLVMValue, doubles: int) -> None:
        self.declarations["declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"] = None
        self.line(f"call void @llvm.memcpy.p0.p0.i64({target}, {source}, i64 {8 * doubles}, i1 false)")

    def on_any_lane(self, condition: LLVMValue) -> LLVMValue:
        bits = f"i{condition.lanes}"
        return self.compare("ne", self.emit(f"bitcast {condition} to {bits}", bits), 0)

    @contextmanager
    def rarely(self, condition: LLVMValue) -> Iterator[None]:
        """Run the body only if the condition holds on some lane, which is not expected."""
        runs, self.runs = self.runs, 1
        with self.when(self.intrinsic("expect", self.on_any_lane(condition), 0)):
            yield
        self.runs = runs

    @contextmanager
    def when(self, condition: LLVMValue) -> Iterator[None]:
        """Run the body only if a condition of one lane holds."""
        label = f"b{len(self._lines)}"
        self.line(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
        self._block = label
        yield
        self.line(f"br label %{label}.end\n{label}.end:")
        self._block = f"{label}.end"

    @contextmanager
    def loop(self, stop: LLVMValue | int, step: int = 1, may_unroll: bool = True) -> Iterator[LLVMValue]:
        """Run the body with the counter at 0, step, 2·step, … while it is below `stop`, and at least once."""
        if isinstance(stop, int) and stop <= step:
            yield self.constant(0, INT)
            return
        first, before, length_before = len(self._lines), self._block, self._unrolled_length
        label = f"b{first}"
        self.line(f"br label %{label}\n{label}:")
        counter = self.emit(f"phi i64 [0, %{before}], [%{label}.next, %{label}.latch]", INT)
        self._block = label
        trips, runs = stop / step if isinstance(stop, int) else _USUAL_TRIPS, self.runs
        self.runs *= math.ceil(trips)
        yield counter
        self.runs = runs
        self.line(f"br label %{label}.latch\n{label}.latch:\n%{label}.next = add nuw nsw {counter}, {step}")
        more = self.compare("ult", LLVMValue(self, f"%{label}.next", INT), stop)
        # Unrolled, a short loop has constant addresses, which lets its buffers live in registers.
        body = self._unrolled_length - length_before
        is_short = (
            may_unroll
            and isinstance(stop, int)
            and trips <= _UNROLLED_TRIPS
            and not self.is_cold
            and trips * (len(self._lines) - first) <= _UNROLLED_LINES
            and trips * body <= _UNROLLED_NEST_LINES
        )
        if is_short:
            self._unrolled_length += (math.ceil(trips) - 1) * body
        self.line(f"br {more}, label %{label}, label %{label}.end{', !llvm.loop !0' * is_short}\n{label}.end:")
        self._block = f"{label}.end"


# Arrays in memory


@dataclass(frozen=True)
class Lanes:
    """The position in a vectorised loop: `width` elements from `start`, which is a multiple of it."""

    start: LLVMValue
    width: int

    def indices(self) -> LLVMValue:
        return self.start + self.start.builder.constant(range(self.width), INT)


Positions: TypeAlias = Mapping[Axis, LLVMValue | Lanes]


@dataclass(frozen=True)
class MemoryLayout:
    """Row-major, except that `blocked` is cut into blocks of `width`, whose elements lie side by side.

    A block's rows are then contiguous whatever the other axes. The last block is padded. If `blocked` is not
    among `axes`, only the current `span` of it is kept: a block, or a tile.
    """

    axes: Axes
    blocked: Axis | None = None
    width: int = 1
    span: int = 0
    # It holds whole numbers, as 64-bit integers.
    is_index: bool = False

    @property
    def others(self) -> Axes:
        return without(self.axes, [self.blocked]) if self.blocked else self.axes

    @property
    def blocks(self) -> int:
        length = self.blocked.size if self.blocked and self.blocked in self.axes else self.span
        return -(-length // self.width) or 1

    @property
    def size(self) -> int:
        return self.blocks * count(self.others) * self.width

    @property
    def is_row_major(self) -> bool:
        """Whether its elements lie end to end in the order of its axes, with any padding after them."""
        return self.blocked is None or self.axes == (self.blocked,)

    def distance(self, axis: Axis, index: Node) -> Node:
        """How far the element at this index lies from that at 0."""
        if axis != self.blocked:
            return index * (count(self.others[self.others.index(axis) + 1 :]) * self.width)
        skipped = (count(self.others) - 1) * self.width
        return index + floor(index / self.width) * skipped if skipped else index

    def pack(self, values: np.ndarray, memory: np.ndarray) -> None:
        """Copy an array on `axes` into `size` doubles. Padding repeats the last row, so indices stay in range."""
        memory = memory.view(np.int64) if self.is_index else memory
        if self.blocked is None:
            memory[:] = values.ravel()
            return
        rows = np.moveaxis(values, self.axes.index(self.blocked), 0)
        blocks = np.moveaxis(memory.reshape(self.blocks, *shape(self.others), self.width), -1, 1)
        whole, left = divmod(len(rows), self.width)
        blocks[:whole] = rows[: whole * self.width].reshape(whole, self.width, *rows.shape[1:])
        if left:
            blocks[whole, :left], blocks[whole, left:] = rows[-left:], rows[-1]


@dataclass(frozen=True)
class Offsets:
    """An integer in memory for each lane. Loading them one by one is quicker than taking a vector of them apart."""

    pointer: LLVMValue
    width: int


@dataclass(frozen=True)
class Buffer:
    pointer: LLVMValue
    layout: MemoryLayout

    def load(self, at: Positions, further: Offsets | None = None) -> LLVMValue:
        """The element at each lane's position, or that much `further` on."""
        b, kind, place = self.pointer.builder, INT if self.layout.is_index else FLOAT, self._locate(at, further)
        if place.is_contiguous:
            return b.load(place.start, place.length, kind)
        if b.runs < _RUNS_BY_LANE and (offsets := place.offsets()).lanes > 2:
            return b.gather(place.start, offsets, kind)
        pointers = place.pointers()
        result = LLVMValue(b, "poison", kind, len(pointers))
        for lane, pointer in enumerate(pointers):
            result = b.emit(f"insertelement {result}, {b.load(pointer, kind=kind)}, i32 {lane}", kind, result.lanes)
        return result

    def store(self, x: LLVMValue, at: Positions) -> None:
        b, place = self.pointer.builder, self._locate(at)
        if place.is_contiguous:
            b.store(b.splat(x, place.length), place.start)
            return
        # Backwards, because padding lanes are sent to the last element, whose own value must win.
        for lane, pointer in reversed(list(enumerate(place.pointers()))):
            b.store(b.lane(x, lane), pointer)

    def add(self, x: LLVMValue, at: Positions, further: Offsets | None = None) -> None:
        """Add each lane of `x` at its own position, or that much `further` on. Lanes may collide."""
        b, place = self.pointer.builder, self._locate(at, further)

        def add_at(pointer: LLVMValue, term: LLVMValue) -> None:
            b.store(b.load(pointer, term.lanes) + term, pointer)

        if place.is_contiguous:
            add_at(place.start, b.across_lanes(LLVMValue.__add__, x) if place.length == 1 else x)
            return
        offsets = place.offsets()
        x = b.splat(x, offsets.lanes)
        if b.runs < _RUNS_BY_LANE:
            kept = [(b.allocate(offsets.lanes), each) for each in (offsets, x)]
            for pointer, each in kept:
                b.store(each, pointer)
            with b.loop(offsets.lanes, may_unroll=False) as counter:
                offset, term = (b.load(b.offset(pointer, counter), kind=each.kind) for pointer, each in kept)
                add_at(b.offset(place.start, offset), term)
            return
        # Additions at one position wait for each other, so a run of rows in one group is summed first.
        first = b.lane(offsets, 0)
        is_mixed = b.on_any_lane(b.compare("ne", offsets, first))
        with b.when(b.compare("eq", is_mixed, 0)):
            add_at(b.offset(place.start, first), b.across_lanes(LLVMValue.__add__, x))
        with b.when(is_mixed):
            for lane, pointer in enumerate(place.pointers()):
                add_at(pointer, b.lane(x, lane))

    def address(self, at: Positions) -> LLVMValue:
        """That of the first of the lanes, which must lie side by side."""
        return self._locate(at).start

    def _locate(self, at: Positions, further: Offsets | None = None) -> _Place:
        b, layout = self.pointer.builder, self.layout
        parts, stride, length = [], count(layout.others) * layout.width, 1
        for axis in layout.others:
            index, stride = at[axis], stride // max(axis.size, 1)
            if not isinstance(index, Lanes):
                parts.append(index * stride)
            elif stride == 1 and length == 1 and axis.size % index.width == 0:
                parts, length = [*parts, index.start], index.width
            else:
                parts.append(b.intrinsic("umin", index.indices(), axis.size - 1) * stride)
        if layout.blocked is not None:
            index, block_step = at[layout.blocked], count(layout.others)
            if isinstance(index, Lanes):
                is_whole, length = layout.blocked in layout.axes, index.width
                start = index.start if is_whole else index.start & (layout.blocks * layout.width - 1)
                parts += [start * block_step] * (layout.blocks > 1)
            elif block_step == 1:
                parts.append(index)
            else:
                parts.append((index & -layout.width) * block_step + (index & (layout.width - 1)))
        zero = b.constant(0, INT)
        shared, by_lane = (sum((x for x in parts if (x.lanes > 1) == has_lanes), zero) for has_lanes in (False, True))
        return _Place(b.offset(self.pointer, shared), length, by_lane, further)


@dataclass(frozen=True)
class _Place:
    """Where the lanes lie: `length` of them side by side from `start`, and each moved on `by_lane` and `further`.

    What they share is kept apart from what differs, which then seldom changes from one trip of a loop to the next.
    """

    start: LLVMValue
    length: int
    by_lane: LLVMValue
    further: Offsets | None

    @property
    def is_contiguous(self) -> bool:
        return self.by_lane.lanes == 1 and self.further is None

    def offsets(self) -> LLVMValue:
        b = self.start.builder
        own = self.by_lane + b.constant(range(self.length), INT) if self.length > 1 else self.by_lane
        return own if self.further is None else own + b.load(self.further.pointer, self.further.width, INT)

    def pointers(self) -> list[LLVMValue]:
        b, pointers = self.start.builder, []
        for lane in range(self.further.width if self.further else self.by_lane.lanes):
            offset = b.lane(self.by_lane, lane) + (lane if self.length > 1 else 0)
            if self.further:
                offset += b.load(b.offset(self.further.pointer, lane), kind=INT)
            pointers.append(b.offset(self.start, offset))
        return pointers


# Machine code


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str

    @property
    def has_avx512(self) -> bool:
        return "+avx512f" in self.features.split(",")

    @property
    def widest(self) -> int:
        """Lanes in a vector: one register's worth, or two where registers hold only two lanes."""
        return 8 if self.has_avx512 else 4

    def machine(self, quickly: bool = False) -> Any:
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=0 if quickly else 2, jit=True)


@functools.cache
def host() -> Processor:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return Processor(
        binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    )


def optimise(text: str, machine: Any, quickly: bool = False) -> Any:
    # A context of its own lets everything be freed with the module.
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    # The code is vectorised already, and marks the loops worth unrolling. More would only cost compile time.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = binding.create_pass_builder(machine, options)
    passes = binding.create_new_function_pass_manager() if quickly else builder.getFunctionPassManager()
    if quickly:
        passes.add_sroa_pass()
    for function in module.functions:
        if not function.is_declaration:
            passes.run(function, builder)
    # llvmlite's own `close` finds an empty `_dispose` first, and would leak the passes with all that they hold.
    # No public call frees them, so `pyproject.toml` admits only tested versions.
    NewPassManager._dispose(passes)
    passes.detach()
    return module


class Code:
    """Machine code, which lives as long as this object does. Made `quickly`, it takes half the time to compile."""

    def __init__(self, text: str, processor: Processor, quickly: bool = False) -> None:
        machine = processor.machine(quickly)
        self._engine = binding.create_mcjit_compiler(optimise(text, machine, quickly), machine)
        self._engine.finalize_object()
        # This keeps the engine out of any garbage cycle, where its context could be freed before it.
        weakref.finalize(self, self._engine.close).atexit = False

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)
