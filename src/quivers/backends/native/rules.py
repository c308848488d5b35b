"""How each operation becomes native code: `RULES`, at the end, has one rule for each.

A rule gives instructions for one element, a reduction, a call of a routine on whole arrays, or an expansion into other
nodes. Leaves need none, and nor does anything that depends on data alone, which torch computes beforehand.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from quivers.backends.native import expansions, linear_algebra
from quivers.backends.native.buffers import Buffer, Lanes, MemoryLayout, Offsets, Positions
from quivers.backends.native.chains import ForwardBackward, batch_of
from quivers.backends.native.emit import Emitter, NativeRule, whole
from quivers.backends.native.expansions import MATMUL, SUM_OF_LOGS, fuse_sums
from quivers.backends.native.linear_algebra import call_fortran, reference
from quivers.backends.native.linear_scans import emit_linear_scan, fuse_linear_scans, series_of
from quivers.backends.native.llvm import FLOAT, INT, IRBuilder, LLVMValue
from quivers.backends.native.math import (
    call_c,
    exp,
    libm,
    log,
    maximum,
    minimum,
    mod,
    number,
    split_any_exponent,
    split_exponent,
    truth,
)
from quivers.backends.native.ode import emit_ode, emit_ode_adjoint
from quivers.backends.native.schedule import USUAL_LATENCY
from quivers.backends.native.sparse import emit_sparse
from quivers.ir import Axes, Axis, Node, apply, const, count, graph, union, without
from quivers.ir.functions import floor, stack, where
from quivers.ir.nodes import crossed_axes
from quivers.ir.ops import CHOLESKY, KERNEL, SCATTER, SOLVE, indices_of, lag_of, term_axes
from quivers.ir.recurrences import Window, window_of
from quivers.ir.sparse import SIGNATURES, batch_axes


@dataclass(frozen=True)
class Expansion:
    """An equal graph of other operations, given the arguments and then the attributes, if there are any."""

    formula: Callable[..., Node]

    def __call__(self, node: Node) -> Node:
        return self.formula(*node.args) if node.attr is None else self.formula(*node.args, node.attr)


@dataclass
class ElementwiseRule(NativeRule):
    """Instructions for one element, or one vector of them, given the builder and the operands."""

    instructions: Callable[..., LLVMValue]
    latency: int = USUAL_LATENCY

    def emit(self, emitter: Emitter, node: Node) -> None:
        emitter.define(node, self.instructions(emitter.b, *map(emitter.read, node.args)))


@dataclass
class CustomRule(NativeRule):
    """Instructions for one element that read their operands in their own way, and `define` the result."""

    instructions: Callable[[Emitter, Node], None]
    latency: int = USUAL_LATENCY

    def emit(self, emitter: Emitter, node: Node) -> None:
        self.instructions(emitter, node)


@dataclass
class CallRule(NativeRule):
    """A call that fills the node's buffer for each member of the `batch`, by default along the uncrossed axes."""

    call: Callable[[Emitter, Node], None]
    batch: Callable[[Node], Axes] = lambda node: without(node.args[0].axes, crossed_axes(node))
    calls_blas: bool = True
    is_call = True

    def domain(self, node: Node) -> Axes:
        return self.batch(node)

    def emit(self, emitter: Emitter, node: Node) -> None:
        self.call(emitter, node)


# Reductions

_LONG_SUM, _SHORT_BODY, _ACCUMULATORS = 16, 4, 2
_SAFE_DOUBLINGS = 1020


class ReductionRule(NativeRule):
    """It accumulates lane by lane, in one buffer for each of `starts`."""

    accumulates = True
    starts: Sequence[float]

    @abstractmethod
    def add(self, emitter: Emitter, node: Node, parts: Sequence[LLVMValue]) -> Sequence[LLVMValue]:
        """The accumulators after one more term."""

    @abstractmethod
    def result(self, b: IRBuilder, parts: Sequence[LLVMValue], across_lanes: bool) -> LLVMValue: ...

    def starts_of(self, emitter: Emitter, node: Node) -> Sequence[float]:
        return self.starts

    def domain(self, node: Node) -> Axes:
        return node.args[0].axes

    def summed_axes(self, node: Node) -> Axes:
        return crossed_axes(node)

    def start(self, emitter: Emitter, node: Node) -> None:
        along, kept = emitter.vector_axis(node), without(node.axes, emitter.at)
        starts = self.starts_of(emitter, node)
        parts = emitter.accumulators[node] = [emitter.allocate(emitter.layout(kept, along)) for _ in starts]
        with emitter.each(kept):
            for part, start in zip(parts, starts, strict=True):
                part.store(emitter.b.constant(start), emitter.whole_block(along))

    def emit(self, emitter: Emitter, node: Node) -> None:
        buffers = emitter.accumulators[node]
        parts = self.add(emitter, node, [buffer.load(emitter.at) for buffer in buffers])
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.store(part, emitter.at)

    def finish(self, emitter: Emitter, node: Node, axis: Axis) -> None:
        along, buffers = emitter.vector_axis(node), [*map(emitter.released, emitter.accumulators[node])]
        with emitter.each(node.axes):
            parts = [buffer.load(emitter.whole_block(along)) for buffer in buffers]
            emitter.define(node, self.result(emitter.b, parts, along == axis))


class Fold(ReductionRule):
    """A reduction with one accumulator."""

    latency = 12

    def __init__(self, combine: Callable[[IRBuilder, LLVMValue, LLVMValue], LLVMValue], start: float) -> None:
        self.combine, self.starts = combine, [start]

    def add(self, emitter: Emitter, node: Node, parts: Sequence[LLVMValue]) -> Sequence[LLVMValue]:
        # Padding is masked last, so that a product can fuse with the addition.
        first, *others = parts
        combined = self.combine(emitter.b, first, emitter.read(node.args[0]))
        return [*others, emitter.unpadded(combined, first, crossed_axes(node))]

    def result(self, b: IRBuilder, parts: Sequence[LLVMValue], across_lanes: bool) -> LLVMValue:
        return b.across_lanes(lambda x, y: self.combine(b, x, y), parts[0]) if across_lanes else parts[0]

    def merge(self, b: IRBuilder, x: LLVMValue, y: LLVMValue) -> LLVMValue:
        return self.combine(b, x, y)


class Sum(Fold):
    """Each addition waits for the last, so a long innermost loop takes turns among several accumulators."""

    def __init__(self) -> None:
        super().__init__(lambda b, x, y: b.binary("fadd contract", x, y), 0.0)

    def starts_of(self, emitter: Emitter, node: Node) -> Sequence[float]:
        loop = emitter.schedule.paths[node][-1]
        is_bound_by_latency = node in loop.completes and loop.axis.size >= _LONG_SUM and len(loop.body) <= _SHORT_BODY
        return [0.0] * (_ACCUMULATORS if is_bound_by_latency and not (loop.vectorised or emitter.is_jammed) else 1)

    def result(self, b: IRBuilder, parts: Sequence[LLVMValue], across_lanes: bool) -> LLVMValue:
        return super().result(b, [sum(parts[1:], parts[0])], across_lanes)


class SumOfLogs(ReductionRule):
    """A running product, kept as a mantissa and a power of two if it could overflow or vanish."""

    starts = (1.0, 0.0)

    def add(self, emitter: Emitter, node: Node, parts: Sequence[LLVMValue]) -> Sequence[LLVMValue]:
        b, (product, powers) = emitter.b, parts
        over, most = SUM_OF_LOGS.of(node)
        term = emitter.unpadded(emitter.read(node.args[0]), 1.0, over)
        per_lane = math.prod(-(-axis.size // term.lanes) if emitter.is_lanes(axis) else axis.size for axis in over)
        if per_lane * math.log2(most) < _SAFE_DOUBLINGS:
            return product * term, powers
        factor, factor_power = split_any_exponent(b, term)
        mantissa, power = split_exponent(b, product * factor)
        return mantissa, powers + (factor_power + power)

    def result(self, b: IRBuilder, parts: Sequence[LLVMValue], across_lanes: bool) -> LLVMValue:
        product, powers = parts
        sums = log(b, product) + powers * math.log(2)
        return b.across_lanes(LLVMValue.__add__, sums) if across_lanes else sums


# Indexing


def _gather(emitter: Emitter, node: Node) -> None:
    source = emitter.buffer(node.args[0])
    shift = _shift_of(emitter, node, source)
    emitter.define(node, _load(shift, lambda: source.load(*_positions(emitter, node, source))))


def _carry(emitter: Emitter, node: Node) -> None:
    window = window_of(node.args[0])
    scan = emitter.schedule.scans[node.attr]
    shift = _window_shift(emitter, window, emitter.buffer(scan)) if window else None
    emitter.define(node, _load(shift, lambda: emitter.carry(node)))


class _Scatter(NativeRule):
    accumulates = True

    def domain(self, node: Node) -> Axes:
        return term_axes(node)

    def summed_axes(self, node: Node) -> Axes:
        return SCATTER.of(node).over

    def start(self, emitter: Emitter, node: Node) -> None:
        emitter.fill(emitter.buffer(node), 0.0)

    def emit(self, emitter: Emitter, node: Node) -> None:
        b, target = emitter.b, emitter.buffer(node)
        # Lanes along an axis that the result keeps in blocks have padding of their own to go to.
        kept = [axis for axis in without(node.axes, crossed_axes(node)) if axis == target.layout.blocked]
        terms = emitter.unpadded(emitter.read(node.args[0]), 0.0, without(emitter.at, kept))
        if shift := _shift_of(emitter, node, target):
            inside = b.select(shift.is_edge, 0.0, shift.in_order(terms))
            b.store(b.load(shift.pointer, shift.width) + inside, shift.pointer)
        with b.rarely(shift.is_edge) if shift else nullcontext():
            target.add(terms, *_positions(emitter, node, target))


@dataclass(frozen=True)
class _Shift:
    """The lanes of a `prev` of a vector are one contiguous block of it, except at its ends."""

    pointer: LLVMValue
    is_edge: LLVMValue
    width: int
    is_reversed: bool = False

    @staticmethod
    def at(buffer: Buffer, start: LLVMValue, width: int, is_reversed: bool = False) -> _Shift | None:
        b, [axis] = start.builder, buffer.layout.axes
        if axis.size < width:
            return None
        is_edge = b.compare("ugt", start, axis.size - width)
        return _Shift(
            b.offset(buffer.pointer, b.select(is_edge, b.constant(0, INT), start)), is_edge, width, is_reversed
        )

    def in_order(self, x: LLVMValue) -> LLVMValue:
        """From the order of the lanes to that of memory, or back."""
        if not self.is_reversed:
            return x
        mask = x.builder.constant(range(x.lanes)[::-1], "i32")
        return x.builder.emit(f"shufflevector {x}, {x.type} poison, {mask}", x.kind, x.lanes)


def _unclamped(index: Node) -> Node | None:
    return index.args[0] if index.op == "maximum" and index.args[1].is_const(0) else None


def _shift_of(emitter: Emitter, node: Node, buffer: Buffer) -> _Shift | None:
    """That of a gather or a scatter."""
    (axis, index), *others = indices_of(node).items()
    if others or (earlier := _unclamped(index)) is None:
        return None
    if window := window_of(earlier):
        return _window_shift(emitter, window, buffer)
    lag, position = lag_of(earlier), emitter.at.get(axis)
    if lag and index.axes == (axis,) and buffer.layout == emitter.layout((axis,)) and isinstance(position, Lanes):
        return _Shift.at(buffer, position.start - lag, position.width)
    return None


def _window_shift(emitter: Emitter, window: Window, buffer: Buffer) -> _Shift | None:
    """The lanes lie along the rows, or along lags that count up one by one."""
    if buffer.layout != emitter.layout((window.axis,)):
        return None
    row, lag = emitter.at[window.axis], emitter.at[window.lags.axes[0]]
    if isinstance(row, Lanes):
        lags = emitter.lags(window)
        return _Shift.at(buffer, row.start + lags if window.ahead else row.start - lags, row.width)
    if not (isinstance(lag, Lanes) and window.first_lag):
        return None
    least = lag.start + window.first_lag
    return _Shift.at(
        buffer, row + least if window.ahead else row - least - (lag.width - 1), lag.width, not window.ahead
    )


def _load(shift: _Shift | None, by_lane: Callable[[], LLVMValue]) -> LLVMValue:
    if shift is None:
        return by_lane()
    b = shift.pointer.builder
    result = b.allocate(shift.width)
    b.store(shift.in_order(b.load(shift.pointer, shift.width)), result)
    with b.rarely(shift.is_edge):
        b.store(by_lane(), result)
    return b.load(result, shift.width)


def _positions(emitter: Emitter, node: Node, buffer: Buffer) -> tuple[Positions, Offsets | None]:
    """Where a gather reads or a scatter writes. Indices that are data and differ by lane become one table of offsets.

    Every index is clamped, so that memory is safe whatever the callers have checked. On data that happens once.
    """
    at, distance = dict(emitter.at), const(0.0)
    for axis, index in indices_of(node).items():
        earlier = _unclamped(index)
        if index.op == "iota" and index.axes[0].size == axis.size:
            at[axis] = emitter.at[index.axes[0]]
        elif earlier is not None and (window := window_of(earlier)) and window.axis.size <= axis.size:
            at[axis] = emitter.row(earlier)[0]
        elif index.free:
            at[axis] = _clamped(emitter, index, axis)
        else:
            index = where(index > 0.0, apply("minimum", index, axis.size - 1.0), 0.0)
            if emitter.lanes_axis(index):
                at[axis], distance = emitter.b.constant(0, INT), distance + buffer.layout.distance(axis, floor(index))
            else:
                at[axis] = emitter.read_index(index)
    return at, emitter.offsets(distance) if distance.axes else None


def _clamped(emitter: Emitter, index: Node, axis: Axis) -> LLVMValue:
    b, x = emitter.b, emitter.read(index)
    x = b.emit(f"freeze {x}", x.kind, x.lanes)
    x = b.select(b.compare("ogt", x, 0.0), x, 0.0)
    return whole(b.select(b.compare("olt", x, axis.size - 1), x, axis.size - 1))


# Calls of the LAPACK and BLAS that SciPy ships, on column-major copies of the operands, and of kernels


class _Matrix:
    """Rows and columns are each a group of axes. The longest axis is contiguous, so copies move whole vectors."""

    def __init__(self, emitter: Emitter, rows: Axes, columns: Axes) -> None:
        self._emitter, self._blocks = emitter, emitter.layout(union(rows, columns))
        fast = self._blocks.blocked
        self.is_transposed = fast in columns
        near, far = (columns, rows) if self.is_transposed else (rows, columns)
        self._fast = fast = fast or near[-1]
        self._padded = replace(fast, size=self._blocks.blocks * self._blocks.width)
        near = (*without(near, [fast]), self._padded)
        self._buffer = emitter.allocate(MemoryLayout((*far, *near)))
        # As BLAS takes it: the address, and the distance between columns.
        self.pointer, self.pitch = self._buffer.pointer, count(near)
        self.form = "T" if self.is_transposed else "N"

    def fill(self, node: Node) -> _Matrix:
        with self._emitter.each_block(self._blocks):
            self._buffer.store(self._emitter.read(node), self._here())
        return self

    def drain(self, target: Buffer, entry: Callable[[LLVMValue], LLVMValue] = lambda x: x) -> None:
        with self._emitter.each_block(self._blocks):
            target.store(entry(self._buffer.load(self._here())), self._emitter.at)

    def _here(self) -> Positions:
        return {**self._emitter.at, self._padded: self._emitter.at[self._fast]}


def _cholesky(emitter: Emitter, node: Node) -> None:
    b, (row, column) = emitter.b, CHOLESKY.of(node)
    if row.size <= linear_algebra.TINY_MATRIX:
        return linear_algebra.tiny_cholesky(emitter, node)
    matrix = _Matrix(emitter, (row,), (column,)).fill(node.args[0])
    status = reference(b, 0)
    call_fortran(
        b, "lapack", "dpotrf", "U" if matrix.is_transposed else "L", row.size, matrix.pointer, matrix.pitch, status
    )
    failed = b.compare("ne", b.load(status, kind="i32"), 0)

    def entry(x: LLVMValue) -> LLVMValue:
        i, j = map(emitter.indices, (row, column))
        return b.select(failed, math.nan, b.select(b.compare("uge", i, j), x, 0.0))

    matrix.drain(emitter.buffer(node), entry)


def _solve(emitter: Emitter, node: Node) -> None:
    row, column, axis, transposed = SOLVE.of(node)
    if row.size <= linear_algebra.TINY_MATRIX:
        return linear_algebra.tiny_solve(emitter, node)
    sides = without(node.axes, [*emitter.at, axis])
    factor = _Matrix(emitter, (row,), (column,)).fill(node.args[0])
    x = _Matrix(emitter, (axis,), sides).fill(node.args[1])
    # Stored transposed, the system L x = b reads xᵀ Lᵀ = bᵀ.
    side, shape = ("R", (x.pitch, axis.size)) if x.is_transposed else ("L", (axis.size, count(sides)))
    triangle, form = "UL"[not factor.is_transposed], "NT"[transposed ^ factor.is_transposed ^ x.is_transposed]
    operands = (1.0, factor.pointer, factor.pitch, x.pointer, x.pitch)
    call_fortran(emitter.b, "blas", "dtrsm", side, triangle, form, "N", *shape, *operands)
    x.drain(emitter.buffer(node))


def _matmul(emitter: Emitter, node: Node) -> None:
    (left, right), (rows, inner, columns) = node.args, MATMUL.of(node)
    result = _Matrix(emitter, (rows,), (columns,))
    if result.is_transposed:
        left, right, rows, columns = right, left, columns, rows
    a, b = _Matrix(emitter, (rows,), (inner,)).fill(left), _Matrix(emitter, (inner,), (columns,)).fill(right)
    operands = (1.0, a.pointer, a.pitch, b.pointer, b.pitch, 0.0, result.pointer, result.pitch)
    call_fortran(emitter.b, "blas", "dgemm", a.form, b.form, rows.size, columns.size, inner.size, *operands)
    result.drain(emitter.buffer(node))


def _kernel(emitter: Emitter, node: Node) -> None:
    from quivers.backends.kernels import kernel_address  # numba is slow to import, and few programs need it

    b, (function, partial) = emitter.b, KERNEL.of(node)
    operands = [b.constant(partial), *map(emitter.read, node.args)]
    emitter.define(node, call_c(b, f"inttoptr (i64 {kernel_address(function)} to ptr)", *operands))


RULES: dict[str, NativeRule | Expansion] = {
    "add": ElementwiseRule(lambda b, x, y: x + y),
    "sub": ElementwiseRule(lambda b, x, y: x - y),
    "mul": ElementwiseRule(lambda b, x, y: x * y),
    "div": ElementwiseRule(lambda b, x, y: x / y, latency=13),
    "mod": ElementwiseRule(mod),
    "neg": ElementwiseRule(lambda b, x: b.emit(f"fneg {x}", FLOAT, x.lanes)),
    "abs": ElementwiseRule(lambda b, x: b.intrinsic("fabs", x)),
    "at_peak": ElementwiseRule(lambda b, x: x),
    "floor": ElementwiseRule(lambda b, x: b.intrinsic("floor", x)),
    "sqrt": ElementwiseRule(lambda b, x: b.intrinsic("sqrt", x), latency=20),
    "maximum": ElementwiseRule(maximum),
    "minimum": ElementwiseRule(minimum),
    "lt": ElementwiseRule(lambda b, x, y: number(b, b.compare("olt", x, y))),
    "le": ElementwiseRule(lambda b, x, y: number(b, b.compare("ole", x, y))),
    "eq": ElementwiseRule(lambda b, x, y: number(b, b.compare("oeq", x, y))),
    "and": ElementwiseRule(lambda b, x, y: number(b, truth(b, x) & truth(b, y))),
    "or": ElementwiseRule(lambda b, x, y: number(b, truth(b, x) | truth(b, y))),
    "where": ElementwiseRule(lambda b, condition, x, y: b.select(truth(b, condition), x, y)),
    "weigh": ElementwiseRule(lambda b, weight, x: b.select(truth(b, weight), weight * x, 0.0)),
    "exp": ElementwiseRule(exp, latency=60),
    "log": ElementwiseRule(log, latency=70),
    **{op: ElementwiseRule(libm(op)) for op in ("pow", "erf", "erfc", "sinh", "cosh")},
    **{op: ElementwiseRule(libm(op)) for op in ("sin", "cos", "tan", "asin", "acos", "atan")},
    "expm1": Expansion(expansions.expm1),
    "log1p": Expansion(expansions.log1p),
    "sigmoid": Expansion(expansions.sigmoid),
    "softplus": Expansion(expansions.softplus),
    "tanh": Expansion(expansions.tanh),
    "lgamma": Expansion(expansions.lgamma),
    "digamma": Expansion(expansions.digamma),
    "expand": ElementwiseRule(lambda b, x: x),
    "sum": Sum(),
    "max": Fold(maximum, -math.inf),
    "sum_of_logs": SumOfLogs(),
    "logsumexp": Expansion(expansions.logsumexp),
    "cumsum": Expansion(expansions.cumsum),
    "pack": Expansion(lambda *parts: stack(parts[:-1], *parts[-1])),
    "gather": CustomRule(_gather, latency=10),
    "scatter": _Scatter(),
    "carry": CustomRule(_carry),
    "scan": CustomRule(Emitter.finish_row),
    "cholesky": CallRule(_cholesky),
    "solve": CallRule(_solve),
    "eigh": CallRule(linear_algebra.eigh),
    "logdet": CallRule(linear_algebra.logdet),
    "inverse": CallRule(linear_algebra.inverse),
    "matrix_exp": CallRule(linear_algebra.matrix_exp),
    "ode": CallRule(emit_ode, batch=lambda node: node.attr.batch(node.args)),
    "ode_adjoint": CallRule(emit_ode_adjoint, batch=lambda node: node.attr.batch(node.args)),
    **{op: CallRule(emit_sparse, batch=lambda node: batch_axes(node.attr, node.args)) for op in SIGNATURES},
    "matmul": CallRule(_matmul, batch=lambda node: ()),
    "forward_backward": CallRule(
        lambda emitter, node: ForwardBackward(emitter, node).emit(), batch=batch_of, calls_blas=False
    ),
    "linear_scan": CallRule(emit_linear_scan, batch=series_of, calls_blas=False),
    "given_gradient": Expansion(lambda value, *gradients: value),
    "kernel": CustomRule(_kernel),
}
# The rules of what is left after expansion.
PRIMITIVES = {op: rule for op, rule in RULES.items() if isinstance(rule, NativeRule)}


def expand_for_emitter(roots: Sequence[Node]) -> list[Node]:
    """The roots in terms of `PRIMITIVES`, but for the parts that depend on data alone."""

    def expansion(node: Node) -> Expansion | None:
        return rule if node.free and isinstance(rule := RULES.get(node.op), Expansion) else None

    def expanded(node: Node) -> Node:
        return rule(node) if (rule := expansion(node)) else node

    nodes = fuse_sums(roots)
    # A formula may use operations that have formulas of their own.
    while any(map(expansion, graph.walk(nodes, lambda node: node.free))):
        nodes = graph.rewrite(nodes, expanded, lambda node: node.free)
    return fuse_linear_scans(nodes)
