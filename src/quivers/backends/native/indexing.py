"""Emit gathers and scatters."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

from quivers.backends.native.buffers import Buffer, Lanes, Positions
from quivers.backends.native.builder import INT, Value
from quivers.ir import Axis, Node
from quivers.ir.functions import minimum, where
from quivers.ir.ops import indices_of, lag_of

if TYPE_CHECKING:
    from quivers.backends.native.emitter import Emitter


def gather(emitter: Emitter, node: Node) -> Value:
    b, source = emitter.b, emitter.buffer(node.args[0])
    if not (shift := _shift(emitter, node, source)):
        return source.load(_positions(emitter, node))
    (pointer, is_edge), width = shift, source.layout.width
    result = b.allocate(width)
    b.store(b.load(pointer, width), result)
    with b.rarely(is_edge):
        b.store(source.load(_positions(emitter, node)), result)
    return b.load(result, width)


def scatter(emitter: Emitter, node: Node) -> None:
    b, target = emitter.b, emitter.buffer(node)
    terms = emitter.unpadded(emitter.read(node.args[0]), 0.0)
    if shift := _shift(emitter, node, target):
        pointer, is_edge = shift
        b.store(b.load(pointer, terms.lanes) + b.select(is_edge, 0.0, terms), pointer)
    with b.rarely(is_edge) if shift else nullcontext():
        target.add(terms, _positions(emitter, node))


def whole(x: Value) -> Value:
    return x.builder.cast("sext", x.builder.cast("fptosi", x, "i32"), INT)


def _shift(emitter: Emitter, node: Node, buffer: Buffer) -> tuple[Value, Value] | None:
    """`prev` of a vector is one contiguous block, except at the ends: its address, and whether this is an end."""
    (axis, index), *others = indices_of(node).items()
    lag = lag_of(index.args[0]) if index.op == "maximum" and index.args[1].is_const(0) else None
    b, position = emitter.b, emitter.at.get(axis)
    if others or not lag or index.axes != (axis,) or buffer.layout != emitter.layout((axis,)):
        return None
    if not isinstance(position, Lanes) or axis.size < position.width:
        return None
    start = position.start - lag
    is_edge = b.compare("ugt", start, axis.size - position.width)
    return b.offset(buffer.pointer, b.select(is_edge, b.constant(0, INT), start)), is_edge


def _positions(emitter: Emitter, node: Node) -> Positions:
    return emitter.at | {axis: _position(emitter, index, axis) for axis, index in indices_of(node).items()}


def _position(emitter: Emitter, index: Node, axis: Axis) -> Value | Lanes:
    if index.op == "iota" and index.axes[0].size == axis.size:
        return emitter.at[index.axes[0]]
    # Every index is clamped, so that memory is safe whatever the callers have checked. On data that happens once.
    if not index.free:
        return whole(emitter.read(where(index > 0.0, minimum(index, axis.size - 1.0), 0.0)))
    b, x = emitter.b, emitter.read(index)
    x = b.emit(f"freeze {x}", x.kind, x.lanes)
    x = b.select(b.compare("ogt", x, 0.0), x, 0.0)
    return whole(b.select(b.compare("olt", x, axis.size - 1), x, axis.size - 1))
