"""Functions of one square matrix in native code, by the LAPACK and BLAS that SciPy ships, and how those are called."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from quivers.backends.native.buffers import Buffer, MemoryLayout
from quivers.backends.native.emit import Emitter, whole
from quivers.backends.native.llvm import ALIGNMENT, FLOAT, INT, IRBuilder, LLVMValue
from quivers.backends.native.math import log, maximum, number, truth
from quivers.ir import Axis, Node, without
from quivers.ir.linear_algebra import EIGH, INVERSE, LEAST_GAP, LOGDET, MATRIX_EXP, OWN_GAP
from quivers.ir.ops import CHOLESKY, SOLVE, Square

# For a matrix of norm ½ or less, the terms of the exponential after these are below rounding.
_TAYLOR_TERMS = 14
# Beyond this many rows, LAPACK's divide and conquer is the quicker way to eigenvectors.
_SMALL_MATRIX = 48
# Up to this many rows, calling LAPACK or BLAS takes longer than the arithmetic of a factor or a solve.
TINY_MATRIX = 32
# No finite matrix needs more.
_MOST_SQUARINGS = 1060


def reference(b: IRBuilder, argument: LLVMValue | str | float) -> LLVMValue:
    """Fortran takes every argument by address."""
    if isinstance(argument, LLVMValue):
        return argument
    kind = {str: "i8", int: "i32", float: "double"}[type(argument)]
    pointer = b.allocate(1)
    b.store(b.constant(ord(argument) if isinstance(argument, str) else argument, kind), pointer)
    return pointer


def call_fortran(b: IRBuilder, library: str, name: str, *arguments: LLVMValue | str | float) -> None:
    from numba.extending import get_cython_function_address  # slow to import, and few programs need it

    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    references = ", ".join(str(reference(b, argument)) for argument in arguments)
    b.line(f"call void inttoptr (i64 {address} to ptr)({references})")


def _new(emitter: Emitter, *axes: Axis) -> Buffer:
    return emitter.allocate(MemoryLayout(axes))


def _work(emitter: Emitter, size: int) -> LLVMValue:
    return _new(emitter, Axis(0, "work", 0, size)).pointer


def _copied(emitter: Emitter, node: Node, square: Square) -> Buffer:
    """The argument, column-major."""
    matrix = _new(emitter, square.column, square.row)
    with emitter.each(square):
        matrix.store(emitter.read(node.args[0]), emitter.at)
    return matrix


def _has_failed(b: IRBuilder, status: LLVMValue) -> LLVMValue:
    return b.compare("ne", b.load(status, kind="i32"), 0)


def _position(emitter: Emitter, axis: Axis) -> LLVMValue:
    position = emitter.at[axis]
    assert isinstance(position, LLVMValue), "no loop around a call is vectorised"
    return emitter.b.cast("sitofp", position, FLOAT)


def _scalar(emitter: Emitter, start: float) -> Buffer:
    cell = _new(emitter)
    cell.store(emitter.b.constant(start), {})
    return cell


def tiny_cholesky(emitter: Emitter, node: Node) -> None:
    """Column by column, taking each finished one from all that follow it."""
    b, at, (row, column) = emitter.b, emitter.at, CHOLESKY.of(node)
    matrix, failures = emitter.allocate(emitter.layout((row, column), row)), _scalar(emitter, 0.0)
    rows = emitter.layout((row,), row)
    with emitter.each_block(matrix.layout):
        matrix.store(emitter.read(node.args[0]), at)
    with emitter.each([column]):
        j = emitter.indices(column)
        pivot = matrix.load({row: j, column: j})
        failures.store(failures.load({}) + number(b, b.compare("ule", pivot, 0.0)), {})
        root = b.intrinsic("sqrt", pivot)
        with emitter.each_block(rows):
            matrix.store(b.select(b.compare("uge", emitter.indices(row), j), matrix.load(at) / root, 0.0), at)
        with _counting(b, j + 1, row.size) as later:
            share = matrix.load({row: later, column: j})
            with emitter.each_block(rows):
                there = {**at, column: later}
                matrix.store(b.binary("fsub contract", matrix.load(there), share * matrix.load(at)), there)
    failed = truth(b, failures.load({}))
    with emitter.each_block(matrix.layout):
        emitter.buffer(node).store(b.select(failed, math.nan, matrix.load(at)), at)


def tiny_solve(emitter: Emitter, node: Node) -> None:
    """By substitution, for a block of right-hand sides at once."""
    b, at, (row, column, axis, transposed) = emitter.b, emitter.at, SOLVE.of(node)
    factor, sides = _copied(emitter, node, Square(row, column)), emitter.layout(without(node.axes, [*at, axis]))
    x = emitter.allocate(replace(sides, axes=(axis,)))
    with emitter.each_block(sides):
        with emitter.each([axis]):
            x.store(emitter.read(node.args[1]), at)
        with emitter.each([axis], reverse=transposed):
            i = emitter.indices(axis)
            solved = x.load(at) * (b.constant(1.0) / factor.load({row: i, column: i}))
            emitter.buffer(node).store(solved, at)
            with _counting(b, b.constant(0, INT), i) if transposed else _counting(b, i + 1, axis.size) as other:
                share = factor.load({row: i, column: other} if transposed else {row: other, column: i})
                x.store(b.binary("fsub contract", x.load({**at, axis: other}), share * solved), {**at, axis: other})


@contextmanager
def _counting(b: IRBuilder, start: LLVMValue, stop: LLVMValue | int) -> Iterator[LLVMValue]:
    """A loop that may make no trips."""
    with b.when(b.compare("slt", start, stop)), b.loop(stop - start) as counter:
        yield start + counter


def _decomposed(emitter: Emitter, size: int, pitch: int, matrix: LLVMValue, values: LLVMValue) -> LLVMValue:
    """Turn the matrix into its eigenvectors, and say whether that failed."""
    b = emitter.b
    if size > _SMALL_MATRIX:
        status = reference(b, 0)
        reals, integers = 1 + 6 * size + 2 * size**2, 3 + 5 * size
        work = (_work(emitter, reals), reals, _work(emitter, integers), integers)
        call_fortran(b, "lapack", "dsyevd", "V", "L", size, matrix, pitch, values, *work, status)
        return _has_failed(b, status)
    from quivers.backends.compilation import routine_address  # numba is slow to import, and few programs need it
    from quivers.backends.native.tridiagonal import diagonalise

    arrays = ", ".join(str(b.cast("ptrtoint", each, INT)) for each in (values, _work(emitter, pitch), matrix))
    call = f"call i64 inttoptr (i64 {routine_address(diagonalise)} to ptr)(i64 {size}, i64 {pitch}, {arrays})"
    return b.compare("ne", b.emit(call, INT), 0)


def eigh(emitter: Emitter, node: Node) -> None:
    b, at, (row, column, packed) = emitter.b, emitter.at, EIGH.of(node)
    size, padded = row.size, row.fresh(-(-row.size // ALIGNMENT) * ALIGNMENT)
    matrix, values, result = _new(emitter, column, padded), _new(emitter, column), emitter.buffer(node)
    with emitter.each([column, row]):
        matrix.store(emitter.read(node.args[0]), {**at, padded: at[row]})
    failed = _decomposed(emitter, size, padded.size, matrix.pointer, values.pointer)

    def entry() -> LLVMValue:
        return matrix.load({**at, padded: at[row]})

    with emitter.each([column]):
        leaning = _scalar(emitter, 0.0)
        with emitter.each([row]):
            leaning.store(leaning.load({}) + entry() / (_position(emitter, row) + math.pi), {})
        sign = b.select(failed, math.nan, b.select(b.compare("olt", leaning.load({}), 0.0), -1.0, 1.0))
        with emitter.each([row]):
            result.store(sign * entry(), {**at, packed: at[row]})
    largest = maximum(b, *(b.intrinsic("fabs", values.load({column: b.constant(end, INT)})) for end in (0, size - 1)))
    least_gap = b.select(b.compare("ogt", largest, 0.0), largest * LEAST_GAP, OWN_GAP)
    below = _scalar(emitter, -math.inf)
    with emitter.each([column]):
        value = values.load(at)
        value = maximum(b, value, below.load({}) + (b.intrinsic("fabs", value) * OWN_GAP + least_gap))
        below.store(value, {})
        result.store(b.select(failed, math.nan, value), {**at, packed: b.constant(size, INT)})


def _factored(emitter: Emitter, node: Node, square: Square) -> tuple[Buffer, LLVMValue, LLVMValue]:
    """The LU factors, their pivots and LAPACK's status."""
    size, matrix = square.row.size, _copied(emitter, node, square)
    pivots, status = _work(emitter, size), reference(emitter.b, 0)
    call_fortran(emitter.b, "lapack", "dgetrf", size, size, matrix.pointer, size, pivots, status)
    return matrix, pivots, status


def logdet(emitter: Emitter, node: Node) -> None:
    b, at, (row, column) = emitter.b, emitter.at, LOGDET.of(node)
    (factors, _, _), found = _factored(emitter, node, LOGDET.of(node)), _scalar(emitter, 0.0)
    with emitter.each([row]):
        found.store(found.load({}) + log(b, b.intrinsic("fabs", factors.load({**at, column: at[row]}))), {})
    emitter.define(node, found.load({}))


def inverse(emitter: Emitter, node: Node) -> None:
    b, square = emitter.b, INVERSE.of(node)
    (matrix, pivots, status), size = _factored(emitter, node, square), square.row.size
    call_fortran(
        b, "lapack", "dgetri", size, matrix.pointer, size, pivots, _work(emitter, 64 * size), 64 * size, status
    )
    failed = _has_failed(b, status)
    with emitter.each(square):
        emitter.buffer(node).store(b.select(failed, math.nan, matrix.load(emitter.at)), emitter.at)


def matrix_exp(emitter: Emitter, node: Node) -> None:
    """Halve the matrix until its norm is small, sum the Taylor series by Horner's rule, and square as often."""
    b, at, square = emitter.b, emitter.at, MATRIX_EXP.of(node)
    (row, column), size, matrix = square, square.row.size, _copied(emitter, node, square)
    norm = _scalar(emitter, 0.5)
    with emitter.each([column]):
        column_sum = _scalar(emitter, 0.0)
        with emitter.each([row]):
            column_sum.store(column_sum.load({}) + b.intrinsic("fabs", matrix.load(at)), {})
        norm.store(maximum(b, norm.load({}), column_sum.load({})), {})
    wanted = b.intrinsic("floor", log(b, norm.load({})) * (1 / math.log(2))) + 2.0
    squarings = b.select(b.compare("olt", wanted, _MOST_SQUARINGS), wanted, _MOST_SQUARINGS)
    scale, result, product = _scalar(emitter, 1.0), _new(emitter, column, row), _new(emitter, column, row)
    with b.loop(whole(squarings)):
        scale.store(scale.load({}) * 0.5, {})

    def identity() -> LLVMValue:
        return number(b, b.compare("oeq", _position(emitter, row), _position(emitter, column)))

    def multiply(left: Buffer) -> None:
        operands = (1.0, left.pointer, size, result.pointer, size, 0.0, product.pointer, size)
        call_fortran(b, "blas", "dgemm", "N", "N", size, size, size, *operands)

    with emitter.each([column, row]):
        matrix.store(matrix.load(at) * scale.load({}), at)
        result.store(identity(), at)
    with b.loop(_TAYLOR_TERMS) as done:
        multiply(matrix)
        share = b.constant(1.0) / b.cast("sitofp", _TAYLOR_TERMS - done, FLOAT)
        with emitter.each([column, row]):
            result.store(identity() + product.load(at) * share, at)
    with b.loop(whole(squarings)):
        multiply(result)
        with emitter.each([column, row]):
            result.store(product.load(at), at)
    with emitter.each(square):
        emitter.buffer(node).store(result.load(at), at)
