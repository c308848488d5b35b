"""Recurrences of the form xₜ = aₜ xₜ₋₁ + bₜ, a block of rows at a time.

Running sums, autoregressions and the adjoint of any recurrence on one number have this form. Two such steps compose to
a third, so a block's steps are composed by doubling (Kogge and Stone 1973), and only one step waits for the last block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from quivers.backends.native.buffers import MemoryLayout
from quivers.backends.native.emit import Emitter
from quivers.backends.native.llvm import IRBuilder, LLVMValue
from quivers.backends.native.math import truth
from quivers.ir import Axes, Node, count, fresh_name, graph, union, variable, without
from quivers.ir.forms import affine
from quivers.ir.nodes import Op
from quivers.ir.ops import Cumsum, lag_of
from quivers.ir.recurrences import SCAN, carries

# Fewer rows are as quick one by one, and this many series side by side fill enough of a vector already.
_FEWEST_ROWS, _MANY_SERIES = 32, 4

# It exists only after expansion. Its arguments are a and b, and a zero in x or a wins over ∞ and NaN in the other.
LINEAR_SCAN: Op[Cumsum] = Op(
    "linear_scan",
    Cumsum,
    2,
    lambda attr, args, axes: LINEAR_SCAN.node(attr, *args),
    axes=lambda attr, args: union([attr.axis], *(arg.axes for arg in args)),
    crosses=lambda attr: (attr.axis,),
    cost=3,
)


def series_of(node: Node) -> Axes:
    return without(node.axes, [LINEAR_SCAN.of(node).axis])


def fuse_linear_scans(roots: Sequence[Node]) -> list[Node]:
    return graph.rewrite(roots, _fused, lambda node: node.free)


def _fused(node: Node) -> Node:
    if node.op != "scan" or not node.free:
        return node
    name, axis, reverse = SCAN.of(node)
    read, *others = carries(node.args[0], name)
    if others or lag_of(read.args[0]) != (-1 if reverse else 1):
        return node
    if axis.size < _FEWEST_ROWS or count(node.axes) >= _MANY_SERIES * axis.size:
        return node
    before = variable(fresh_name("before"), read.axes)
    form = affine(graph.substitute(node.args, {read: before})[0], before.free)
    slope = form.slope(before) if form else None
    return node if form is None or slope is None else LINEAR_SCAN.node(Cumsum(axis, reverse), slope, form.offset)


def emit_linear_scan(emitter: Emitter, node: Node) -> None:
    b, at, (axis, reverse) = emitter.b, emitter.at, LINEAR_SCAN.of(node)
    block = replace(emitter.layout((axis,)), axes=())
    latest = emitter.allocate(MemoryLayout(()))
    latest.store(b.constant(0.0), at)
    with emitter.loop(axis, vectorised=True, reverse=reverse):
        slopes, offsets = (emitter.unpadded(emitter.read(arg), 0.0, [axis]) for arg in node.args)
        start, result = latest.load(at), emitter.allocate(block)
        found = _by_doubling(b, start, slopes, offsets, reverse)
        result.store(found, at)
        # A product of slopes may overflow where no row does, and 0 × ∞ needs care.
        with b.rarely(b.compare("ueq", b.intrinsic("fabs", found), math.inf)):
            steps = [b.allocate(block.width) for _ in range(2)]
            for values, pointer in zip((slopes, offsets), steps, strict=True):
                b.store(values, pointer)
            with b.loop(block.width) as counter:
                lane, x = block.width - 1 - counter if reverse else counter, latest.load(at)
                slope, offset = (b.load(b.offset(pointer, lane)) for pointer in steps)
                latest.store(b.select(truth(b, x) & truth(b, slope), slope * x, 0.0) + offset, at)
                b.store(latest.load(at), b.offset(result.pointer, lane))
        found = result.load(at)
        emitter.buffer(node).store(found, at)
        latest.store(b.lane(found, 0 if reverse else block.width - 1), at)


def _by_doubling(b: IRBuilder, start: LLVMValue, slopes: LLVMValue, offsets: LLVMValue, reverse: bool) -> LLVMValue:
    width = slopes.lanes

    def earlier(x: LLVMValue, lag: int, outside: float) -> LLVMValue:
        lanes = (lane + lag if reverse else lane - lag for lane in range(width))
        mask = b.constant([lane if 0 <= lane < width else width for lane in lanes], "i32")
        return b.emit(f"shufflevector {x}, {b.splat(b.constant(outside), width)}, {mask}", x.kind, width)

    for lag in (2**doublings for doublings in range(width.bit_length() - 1)):
        offsets = b.intrinsic("fmuladd", slopes, earlier(offsets, lag, 0.0), offsets)
        slopes = slopes * earlier(slopes, lag, 1.0)
    return b.intrinsic("fmuladd", slopes, start, offsets)
