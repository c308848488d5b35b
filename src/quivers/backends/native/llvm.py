"""Write LLVM IR as text, and turn it into machine code with llvmlite.

Values are scalars or explicit vectors. No name from a program appears in the text.
"""

from __future__ import annotations

import functools
import math
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

from llvmlite import binding
from llvmlite.binding.newpassmanagers import NewPassManager

FLOAT, INT, BOOL, POINTER = "double", "i64", "i1", "ptr"
# A cache line, in doubles.
ALIGNMENT = 8
_UNROLLED_TRIPS, _UNROLLED_LINES = 12, 700
# Unrolling multiplies in nested loops, and LLVM's time grows faster than the code. No nest may unroll to more lines.
_UNROLLED_NEST_LINES = 3000
# Code that runs fewer times than this for one gradient takes longer to compile than a whole fit spends in it.
_HOT_RUNS = 6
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

    @property
    def has_loops_to_unroll(self) -> bool:
        return self._unrolled_length > len(self._lines)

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


# Machine code


class Effort(IntEnum):
    """How hard LLVM works. Each is also a level of its code generator."""

    # It compiles in a third of the time, and may run several times slower.
    LEAST = 0
    # Variables go to registers, and the IR is otherwise left as it is. That takes two thirds of the time, and unless
    # there are loops to unroll, the code runs about as fast.
    PLAIN = 1
    FULL = 2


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

    def machine(self, effort: Effort = Effort.FULL) -> Any:
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=int(effort), jit=True)


@functools.cache
def host() -> Processor:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return Processor(
        binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    )


def optimise(text: str, machine: Any, effort: Effort = Effort.FULL) -> Any:
    # A context of its own lets everything be freed with the module.
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    # The code is vectorised already, and marks the loops worth unrolling. More would only cost compile time.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = binding.create_pass_builder(machine, options)
    passes = builder.getFunctionPassManager() if effort is Effort.FULL else binding.create_new_function_pass_manager()
    if effort is not Effort.FULL:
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
    """Machine code, which lives as long as this object does."""

    def __init__(self, text: str, processor: Processor, effort: Effort = Effort.FULL) -> None:
        machine = processor.machine(effort)
        self._engine = binding.create_mcjit_compiler(optimise(text, machine, effort), machine)
        self._engine.finalize_object()
        self._addresses: dict[str, int] = {}
        # This keeps the engine out of any garbage cycle, where its context could be freed before it.
        weakref.finalize(self, self._engine.close).atexit = False

    def address(self, name: str) -> int:
        if name not in self._addresses:
            self._addresses[name] = self._engine.get_function_address(name)
        return self._addresses[name]
