"""Emit calls to the LAPACK and BLAS that SciPy ships, on column-major copies of the operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from quivers.backends.native.buffers import Buffer, Lanes, Layout, Positions
from quivers.backends.native.builder import Builder, Value
from quivers.ir import Axes, Axis, Node, count, union, without

if TYPE_CHECKING:
    from quivers.backends.native.emitter import Emitter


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
        self._buffer = emitter.allocate(Layout((*far, *near)))
        # As BLAS takes it: the address, and the distance between columns.
        self.pointer, self.pitch = self._buffer.pointer, count(near)
        self.form = "T" if self.is_transposed else "N"

    def fill(self, node: Node) -> _Matrix:
        with self._emitter.each_block(self._blocks):
            self._buffer.store(self._emitter.read(node), self._here())
        return self

    def drain(self, target: Buffer, entry: Callable[[Value], Value] = lambda x: x) -> None:
        with self._emitter.each_block(self._blocks):
            target.store(entry(self._buffer.load(self._here())), self._emitter.at)

    def _here(self) -> Positions:
        return {**self._emitter.at, self._padded: self._emitter.at[self._fast]}


def cholesky(emitter: Emitter, node: Node) -> None:
    b, (row, column) = emitter.b, node.attr
    matrix = _Matrix(emitter, (row,), (column,)).fill(node.args[0])
    status = _reference(b, 0)
    _call(b, "lapack", "dpotrf", "U" if matrix.is_transposed else "L", row.size, matrix.pointer, matrix.pitch, status)
    failed = b.compare("ne", b.load(status, kind="i32"), 0)

    def entry(x: Value) -> Value:
        i, j = (_indices(emitter, axis) for axis in (row, column))
        return b.select(failed, math.nan, b.select(b.compare("uge", i, j), x, 0.0))

    matrix.drain(emitter.buffer(node), entry)


def solve(emitter: Emitter, node: Node) -> None:
    row, column, axis, transposed = node.attr
    sides = without(node.axes, [*emitter.at, axis])
    factor = _Matrix(emitter, (row,), (column,)).fill(node.args[0])
    x = _Matrix(emitter, (axis,), sides).fill(node.args[1])
    # Stored transposed, the system L x = b reads xᵀ Lᵀ = bᵀ.
    side, shape = ("R", (x.pitch, axis.size)) if x.is_transposed else ("L", (axis.size, count(sides)))
    triangle, form = "UL"[not factor.is_transposed], "NT"[transposed ^ factor.is_transposed ^ x.is_transposed]
    operands = (1.0, factor.pointer, factor.pitch, x.pointer, x.pitch)
    _call(emitter.b, "blas", "dtrsm", side, triangle, form, "N", *shape, *operands)
    x.drain(emitter.buffer(node))


def matmul(emitter: Emitter, node: Node) -> None:
    (left, right), (rows, inner, columns) = node.args, node.attr
    result = _Matrix(emitter, (rows,), (columns,))
    if result.is_transposed:
        left, right, rows, columns = right, left, columns, rows
    a, b = _Matrix(emitter, (rows,), (inner,)).fill(left), _Matrix(emitter, (inner,), (columns,)).fill(right)
    operands = (1.0, a.pointer, a.pitch, b.pointer, b.pitch, 0.0, result.pointer, result.pitch)
    _call(emitter.b, "blas", "dgemm", a.form, b.form, rows.size, columns.size, inner.size, *operands)
    result.drain(emitter.buffer(node))


def _indices(emitter: Emitter, axis: Axis) -> Value:
    position = emitter.at[axis]
    return position.indices() if isinstance(position, Lanes) else position


def _reference(b: Builder, argument: Value | str | float) -> Value:
    """Fortran takes every argument by address."""
    if isinstance(argument, Value):
        return argument
    kind = {str: "i8", int: "i32", float: "double"}[type(argument)]
    pointer = b.allocate(1)
    b.store(b.constant(ord(argument) if isinstance(argument, str) else argument, kind), pointer)
    return pointer


def _call(b: Builder, library: str, name: str, *arguments: Value | str | float) -> None:
    from numba.extending import get_cython_function_address  # slow to import, and few programs need it

    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    references = ", ".join(str(_reference(b, argument)) for argument in arguments)
    b.line(f"call void inttoptr (i64 {address} to ptr)({references})")
