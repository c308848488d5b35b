"""Write LLVM IR as text, with values that are scalars or explicit vectors. No name from a program appears in it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

FLOAT, INT, BOOL, POINTER = "double", "i64", "i1", "ptr"
_UNROLLED_TRIPS, _UNROLLED_LINES = 12, 700


def _arithmetic(real: str, whole: str, swapped: bool = False) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        return self.builder.binary(
            real if self.kind == FLOAT else whole, *((other, self) if swapped else (self, other))
        )

    return method


@dataclass(frozen=True)
class Value:
    builder: Builder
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


Number: TypeAlias = Value | float


def _type(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _literal(number: float, kind: str) -> str:
    return "0x" + struct.pack(">d", number).hex() if kind == FLOAT else str(int(number))


class Builder:
    """The body of one function."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._block = "start"

    def text(self) -> str:
        return "\n".join(["start:", *self._allocations, *self._lines])

    def line(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, instruction: str, kind: str, lanes: int = 1) -> Value:
        name = f"%v{len(self._lines)}"
        self.line(f"{name} = {instruction}")
        return Value(self, name, kind, lanes)

    def constant(self, numbers: float | Sequence[float], kind: str = FLOAT) -> Value:
        if not isinstance(numbers, Sequence):
            return Value(self, _literal(numbers, kind), kind)
        return Value(self, f"<{', '.join(f'{kind} {_literal(n, kind)}' for n in numbers)}>", kind, len(numbers))

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Value(self, f"splat ({x})", x.kind, lanes)
        first = self.emit(f"insertelement {_type(x.kind, lanes)} poison, {x}, i32 0", x.kind, lanes)
        return self.emit(f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer", x.kind, lanes)

    def alike(self, *operands: Number, lanes: int = 1) -> list[Value]:
        """The operands with one kind and one number of lanes."""
        values = [x for x in operands if isinstance(x, Value)]
        kind, lanes = values[0].kind if values else FLOAT, max([lanes, *(x.lanes for x in values)])
        return [self.splat(x if isinstance(x, Value) else self.constant(x, kind), lanes) for x in operands]

    def binary(self, op: str, left: Number, right: Number) -> Value:
        a, b = self.alike(left, right)
        return self.emit(f"{op} {a}, {b.name}", a.kind, a.lanes)

    def compare(self, predicate: str, left: Number, right: Number) -> Value:
        a, b = self.alike(left, right)
        return self.emit(f"{'fcmp' if a.kind == FLOAT else 'icmp'} {predicate} {a}, {b.name}", BOOL, a.lanes)

    def select(self, condition: Value, yes: Number, no: Number) -> Value:
        a, b = self.alike(yes, no, lanes=condition.lanes)
        return self.emit(f"select {condition}, {a}, {b}", a.kind, a.lanes)

    def cast(self, op: str, x: Value, kind: str) -> Value:
        return self.emit(f"{op} {x} to {_type(kind, x.lanes)}", kind, x.lanes)

    def intrinsic(self, name: str, *operands: Number) -> Value:
        args = self.alike(*operands)
        first = args[0]
        suffix = (f"v{first.lanes}" if first.lanes > 1 else "") + ("f64" if first.kind == FLOAT else first.kind)
        self.declarations[f"declare {first.type} @llvm.{name}.{suffix}({', '.join(x.type for x in args)})"] = None
        return self.emit(
            f"call {first.type} @llvm.{name}.{suffix}({', '.join(map(str, args))})", first.kind, first.lanes
        )

    def lane(self, x: Value, lane: int) -> Value:
        return x if x.lanes == 1 else self.emit(f"extractelement {x}, i32 {lane}", x.kind)

    def by_lane(self, function: Callable[..., Value], *operands: Value) -> Value:
        """Apply a scalar function to each lane."""
        lanes = max(x.lanes for x in operands)
        if lanes == 1:
            return function(*operands)
        result = Value(self, "poison", FLOAT, lanes)
        for lane in range(lanes):
            item = function(*(self.lane(x, lane) for x in operands))
            result = self.emit(f"insertelement {result}, {item}, i32 {lane}", FLOAT, lanes)
        return result

    def across_lanes(self, combine: Callable[[Value, Value], Value], x: Value) -> Value:
        """Fold a vector to a scalar by halves."""
        while x.lanes > 2:
            half = x.lanes // 2
            masks = (self.constant(range(start, start + half), "i32") for start in (0, half))
            x = combine(*(self.emit(f"shufflevector {x}, {x.type} poison, {mask}", x.kind, half) for mask in masks))
        return x if x.lanes == 1 else combine(self.lane(x, 0), self.lane(x, 1))

    def allocate(self, count: int, kind: str = FLOAT) -> Value:
        name = f"%s{len(self._allocations)}"
        self._allocations.append(f"{name} = alloca [{count} x {kind}], align 64")
        return Value(self, name, POINTER)

    def offset_at_entry(self, pointer: Value, doubles: int) -> Value:
        """An address that every block can use, wherever it was first asked for."""
        name = f"%s{len(self._allocations)}"
        self._allocations.append(f"{name} = getelementptr double, {pointer}, i64 {doubles}")
        return Value(self, name, POINTER)

    def offset(self, pointer: Value, doubles: Value | int) -> Value:
        at = doubles if isinstance(doubles, Value) else self.constant(doubles, INT)
        return self.emit(f"getelementptr double, {pointer}, {at}", POINTER)

    def load(self, pointer: Value, lanes: int = 1, kind: str = FLOAT) -> Value:
        return self.emit(f"load {_type(kind, lanes)}, {pointer}, align 8", kind, lanes)

    def store(self, x: Value, pointer: Value) -> None:
        self.line(f"store {x}, {pointer}, align 8")

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """Run the body only if the condition holds on some lane."""
        label, bits = f"b{len(self._lines)}", f"i{condition.lanes}"
        taken = self.compare("ne", self.emit(f"bitcast {condition} to {bits}", bits), 0)
        self.line(f"br {self.intrinsic('expect', taken, 0)}, label %{label}, label %{label}.end\n{label}:")
        self._block = label
        yield
        self.line(f"br label %{label}.end\n{label}.end:")
        self._block = f"{label}.end"

    @contextmanager
    def loop(self, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Run the body with the counter at 0, step, 2·step, … while it is below `stop`, and at least once."""
        if isinstance(stop, int) and stop <= step:
            yield self.constant(0, INT)
            return
        first, before = len(self._lines), self._block
        label = f"b{first}"
        self.line(f"br label %{label}\n{label}:")
        counter = self.emit(f"phi i64 [0, %{before}], [%{label}.next, %{label}.latch]", INT)
        self._block = label
        yield counter
        self.line(f"br label %{label}.latch\n{label}.latch:\n%{label}.next = add nuw nsw {counter}, {step}")
        more = self.compare("ult", Value(self, f"%{label}.next", INT), stop)
        # Unrolled, a short loop has constant addresses, which lets its buffers live in registers.
        is_short = (
            isinstance(stop, int)
            and stop / step <= _UNROLLED_TRIPS
            and stop / step * (len(self._lines) - first) <= _UNROLLED_LINES
        )
        self.line(f"br {more}, label %{label}, label %{label}.end{', !llvm.loop !0' * is_short}\n{label}.end:")
        self._block = f"{label}.end"
