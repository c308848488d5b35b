"""Vector and matrix arithmetic on raw memory. `width` counts the blocks in a vector or in a matrix's row.

What a leapfrog step needs is written out in blocks. What an estimate of the metric factorises goes to SciPy's LAPACK.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address, intrinsic

from quivers.backends.compilation import BLOCK_BYTES, LANES, Address, blocks, compiled, doubles, inlined, splat, total
from quivers.inference.nuts.workspace import Workspace, record

# LAPACK's options. It reads a row here as a column, and symmetric matrices are kept in its lower triangle.
_LOWER, _NOT_TRANSPOSED, _WITH_VECTORS = map(ord, "LNV")
_PRODUCT_FORM = 2  # A B v = λ v
_ROUTINES = tuple(
    get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    for library, name in (("blas", "dsyrk"), ("lapack", "dsyevd"), ("lapack", "dsygvd"))
)


@inlined
def row(matrix: Address, index: int, width: int) -> Address:
    return matrix + index * width * BLOCK_BYTES


@inlined
def clear(vector: Address, width: int) -> None:
    for i in range(width):
        blocks(vector)[i] = splat(0.0)


@inlined
def copy(out: Address, vector: Address, width: int) -> None:
    for i in range(width):
        blocks(out)[i] = blocks(vector)[i]


@inlined
def rescale(vector: Address, factor: float, width: int) -> None:
    for i in range(width):
        blocks(vector)[i] *= splat(factor)


@inlined
def add_multiple(out: Address, factor: float, vector: Address, width: int) -> None:
    for i in range(width):
        blocks(out)[i] += splat(factor) * blocks(vector)[i]


@inlined
def dot(left: Address, right: Address, width: int) -> float:
    x, y = blocks(left), blocks(right)
    even = odd = splat(0.0)  # Two sums halve the wait for each addition.
    for i in range(width >> 1):
        even += x[2 * i] * y[2 * i]
        odd += x[2 * i + 1] * y[2 * i + 1]
    if width & 1:
        even += x[width - 1] * y[width - 1]
    return total(even + odd)


@compiled
def combine(out: Address, weights: Address, matrix: Address, height: int, width: int) -> None:
    """out = Σ weights[r] · (row r of matrix)."""
    weight, source, target = doubles(weights), blocks(matrix), blocks(out)
    for group in range(width >> 2):
        i = 4 * group
        a = b = c = d = splat(0.0)
        for r in range(height):
            factor, at = splat(weight[r]), r * width + i
            a += factor * source[at]
            b += factor * source[at + 1]
            c += factor * source[at + 2]
            d += factor * source[at + 3]
        target[i], target[i + 1], target[i + 2], target[i + 3] = a, b, c, d
    for i in range(width & ~3, width):
        a = splat(0.0)
        for r in range(height):
            a += splat(weight[r]) * source[r * width + i]
        target[i] = a


@record
class Lapack:
    """The routines' addresses, which cached machine code must not hold, and their work arrays."""

    dsyrk: Address
    dsyevd: Address
    dsygvd: Address
    work: Address
    work_size: int
    integer_work: Address
    integer_work_size: int

    def allocate(self, workspace: Workspace, size: int) -> None:
        """For matrices of up to `size` rows."""
        self.dsyrk, self.dsyevd, self.dsygvd = _ROUTINES
        self.work_size, self.integer_work_size = 1 + 6 * size + 2 * size**2, 3 + 5 * size
        self.work, self.integer_work = workspace.doubles(self.work_size), workspace.doubles(self.integer_work_size)


@compiled
def gram(lapack: Lapack, out: Address, matrix: Address, height: int, size: int, width: int, ridge: float) -> float:
    """Write a triangle of matrixᵀ · matrix + ridge · I, for `size` columns. Return its trace, which bounds it."""
    pitch, trace = width * LANES, 0.0
    clear(out, size * width)
    _call_fortran(
        lapack.dsyrk, (_LOWER, _NOT_TRANSPOSED, size, height, 1.0, doubles(matrix), pitch, 0.0, doubles(out), pitch)
    )
    for i in range(size):
        doubles(row(out, i, width))[i] += ridge
        trace += doubles(row(out, i, width))[i]
    return trace


@compiled
def eigendecompose(lapack: Lapack, matrix: Address, values: Address, size: int, width: int) -> bool:
    """Replace a symmetric matrix by its eigenvectors, and write their rising eigenvalues. Return whether it worked."""
    work = doubles(lapack.work), lapack.work_size, doubles(lapack.integer_work), lapack.integer_work_size
    problem = _WITH_VECTORS, _LOWER, size, doubles(matrix), width * LANES, doubles(values)
    return _call_fortran(lapack.dsyevd, (*problem, *work, 0)) == 0


@compiled
def eigendecompose_product(lapack: Lapack, a: Address, b: Address, values: Address, size: int, width: int) -> bool:
    """Likewise for A B v = λ v, with vᵀ B v = 1. The vectors replace A, and its Cholesky factor replaces B."""
    pitch = width * LANES
    work = doubles(lapack.work), lapack.work_size, doubles(lapack.integer_work), lapack.integer_work_size
    problem = _PRODUCT_FORM, _WITH_VECTORS, _LOWER, size, doubles(a), pitch, doubles(b), pitch, doubles(values)
    return _call_fortran(lapack.dsygvd, (*problem, *work, 0)) == 0


@intrinsic
def _call_fortran(typing: Any, routine: Any, arguments: Any) -> Any:
    """Call a routine with a tuple of pointers and numbers. Return the last, which LAPACK sets to its status."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        pointers = []
        for index, kind in enumerate(arguments):
            value = builder.extract_value(operands[1], index)
            if isinstance(kind, types.Integer):
                value = builder.trunc(value, ir.IntType(32))
            if isinstance(kind, types.Number):  # Fortran takes every argument by address.
                number, value = value, builder.alloca(value.type)
                builder.store(number, value)
            pointers.append(value)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(builder.inttoptr(operands[0], function_type.as_pointer()), pointers)
        return builder.load(pointers[-1])

    return types.int32(types.int64, arguments), lower
