"""Emit calls to the LAPACK and BLAS that SciPy ships, on column-major copies of the operands."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from quivers.backends.native.buffers import Buffer, Layout
from quivers.backends.native.builder import Builder, Value
from quivers.ir import Axes, Node, count, without

if TYPE_CHECKING:
    from quivers.backends.native.emitter import Emitter


def cholesky(emitter: Emitter, node: Node) -> None:
    b, (row, column) = emitter.b, node.attr
    matrix = _copy(emitter, node.args[0], (column, row))
    status = _reference(b, 0)
    _call(b, "lapack", "dpotrf", "L", row.size, matrix.pointer, row.size, status)
    failed = b.compare("ne", b.load(status, kind="i32"), 0)
    with emitter.each((column, row)):
        i, j = emitter.at[row], emitter.at[column]
        assert isinstance(i, Value) and isinstance(j, Value)
        entry = b.select(b.compare("uge", i, j), matrix.load(emitter.at), 0.0)
        emitter.buffer(node).store(b.select(failed, math.nan, entry), emitter.at)


def solve(emitter: Emitter, node: Node) -> None:
    row, column, axis, transposed = node.attr
    sides = without(node.axes, [*emitter.at, axis])
    factor = _copy(emitter, node.args[0], (column, row))
    x = _copy(emitter, node.args[1], (*sides, axis))
    n, form = axis.size, "T" if transposed else "N"
    _call(emitter.b, "blas", "dtrsm", "L", "L", form, "N", n, count(sides), 1.0, factor.pointer, n, x.pointer, n)
    with emitter.each(x.layout.axes):
        emitter.buffer(node).store(x.load(emitter.at), emitter.at)


def _copy(emitter: Emitter, node: Node, axes: Axes) -> Buffer:
    copy = emitter.allocate(Layout(axes))
    with emitter.each(axes):
        copy.store(emitter.read(node), emitter.at)
    return copy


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
