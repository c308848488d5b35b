"""Factor a sparse matrix by the multifrontal method, differentiate that, and solve with the factor.

`ir/sparse.py` finds the supernodes, and describes their storage. Each front gathers its children's updates in a dense
frontal matrix, eliminates its own columns, and adds what is left to its parent's. The adjoint goes back down the tree
(Murray 2016, arXiv 1602.07527). A bundle needs no frontal matrix, and runs the scalar algorithm on all its leaves.

Every kernel takes the structure, memory to work in, a BLAS routine, its result and its operands. Vectors of entries and
the working memory start on whole blocks. Lanes above a diagonal or in padding may hold anything while a kernel runs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from quivers.backends.compilation import (
    BLOCK_BYTES,
    DOUBLE_BYTES,
    LANES,
    Address,
    blocks,
    compiled,
    doubles,
    inlined,
    routine_address,
    splat,
    total,
    view_as,
)

# The structure's header, and the lengths of that and of a supernode's record.
_SUPERNODES, _UNKNOWNS, _ENTRIES, _VECTOR_SIZE, _STACK_SIZE, _HEADER = range(6)
_RECORD = 8
# BLAS applies panels of between these many columns, where at least this many rows are left below them.
_NARROWEST_PANEL, _WIDEST_PANEL, _FEWEST_BLAS_ROWS = 4, 32, 32

integers = view_as(types.CPointer(types.int64))


@functools.cache
def addresses(op: str) -> tuple[Address, Address]:
    """That of an operation's kernel, which is compiled or loaded now, and that of the BLAS routine which it takes."""
    kernel, blas = _KERNELS[op]
    return routine_address(kernel), get_cython_function_address("scipy.linalg.cython_blas", blas) if blas else 0


class Supernode(NamedTuple):
    # It is a bundle if it has more than one leaf. Each has `width` columns of `height` rows.
    copies: int
    width: int
    height: int
    # The bytes before its panel, in a vector of entries.
    offset: int
    # The unknowns of its columns and then of the rows below them, and the places of those rows in its parent.
    unknowns: Address
    positions: Address
    # Column-major frontal matrices, and the distances between their columns.
    front: Address
    pitch: int
    parent: Address
    parent_pitch: int


@inlined
def _supernode(structure: Address, work: Address, number: int) -> Supernode:
    header, record = integers(structure), integers(_at(structure, _HEADER + _RECORD * number))
    copies, width, height, stack = record[0], record[1], record[2], _at(work, header[_VECTOR_SIZE])
    unknowns = _at(structure, _HEADER + _RECORD * header[_SUPERNODES] + record[4])
    positions, pitch = _at(unknowns, copies * width + height - width), (height + LANES - 1) & -LANES
    front, parent = _at(stack, record[5]), _at(stack, record[6])
    return Supernode(copies, width, height, _at(0, record[3]), unknowns, positions, front, pitch, parent, record[7])


# The factor


def cholesky(structure: Address, work: Address, dsyrk: Address, factor: Address, values: Address) -> int:
    header = integers(structure)
    _fill(_at(work, header[_VECTOR_SIZE]), header[_STACK_SIZE], 0.0)
    for number in range(header[_SUPERNODES]):
        s = _supernode(structure, work, number)
        if s.copies > 1:
            is_definite = _factor_bundle(s, factor + s.offset, values + s.offset, work)
        else:
            is_definite = _factor_front(s, factor + s.offset, values + s.offset, dsyrk)
        if not is_definite:
            _fill(factor, header[_ENTRIES], math.nan)
            return 1
    return 0


@compiled
def _factor_front(s: Supernode, panel: Address, values: Address, dsyrk: Address) -> bool:
    """Each column takes the updates of those before it that BLAS has not yet applied. The front is left as zeros."""
    pitch, applied = s.pitch, 0
    for j in range(s.height):
        pending, left, top = min(j, s.width) - applied, s.height - j, j & -LANES
        corner, length = j * pitch + top, pitch - top
        if left >= _FEWEST_BLAS_ROWS and pending >= (_NARROWEST_PANEL if j == s.width else _WIDEST_PANEL):
            source, target = doubles(_at(panel, applied * pitch + j)), doubles(_at(s.front, j * pitch + j))
            _call_blas(dsyrk, (_LOWER, _PLAIN, left, pending, -1.0, source, pitch, 1.0, target, pitch))
            applied, pending = j, 0
        column, earlier = _at(s.front, corner), _at(panel, applied * pitch)
        if j < s.width:
            for at in range(length // LANES):
                blocks(column)[at] += blocks(_at(values, corner))[at]
        _subtract_combination(column, length, _at(earlier, top), pitch, _at(earlier, j), pitch, pending)
        cells = doubles(_at(s.front, j * pitch))
        if j < s.width:
            if not 0.0 < cells[j] < math.inf:
                return False
            scale = splat(math.sqrt(cells[j]) * (1.0 / cells[j]))
            for at in range(length // LANES):
                blocks(_at(panel, corner))[at] = blocks(column)[at] * scale
        else:
            positions = integers(_at(s.positions, -s.width))
            above = doubles(_at(s.parent, positions[j] * s.parent_pitch))
            for i in range(j, s.height):
                above[positions[i]] += cells[i]
        _fill(column, length, 0.0)
    _clear_unused(s, panel)
    return True


@compiled
def _factor_bundle(s: Supernode, panel: Address, values: Address, inverses: Address) -> bool:
    """A pivot that is not positive and finite leaves NaN in `ones`, which otherwise gains 1 for each."""
    copies, row_length, ones = s.copies, s.width * s.copies, splat(0.0)
    for i in range(s.height):
        for j in range(min(i + 1, s.width)):
            entry, given, inverse = _entry(s, panel, i, j), _entry(s, values, i, j), blocks(_at(inverses, j * copies))
            for at in range(copies // LANES):
                x = blocks(given)[at]
                for t in range(j):
                    x -= blocks(_entry(s, panel, i, t))[at] * blocks(_entry(s, panel, j, t))[at]
                if i == j:
                    inverse[at] = _quotient(_root(x), x)
                    ones += inverse[at] * inverse[at] * x
                blocks(entry)[at] = x * inverse[at]
    positions = integers(_at(s.positions, -s.width))
    for j in range(s.width, s.height):
        above = doubles(_at(s.parent, positions[j] * s.parent_pitch))
        for i in range(j, s.height):
            above[positions[i]] -= _dot(_entry(s, panel, i, 0), _entry(s, panel, j, 0), 0, row_length)
    _clear_unused(s, panel)
    return not math.isnan(total(ones))


# Its adjoint. A frontal matrix now holds both triangles of the adjoint of the Schur complement, with the diagonal
# doubled, so that the adjoint of a column l of the factor gains just −H l.


def cholesky_adjoint(
    structure: Address, work: Address, dgemm: Address, result: Address, factor: Address, adjoint: Address
) -> int:
    for number in range(integers(structure)[_SUPERNODES] - 1, -1, -1):
        s = _supernode(structure, work, number)
        if s.copies > 1:
            _reverse_bundle(s, result + s.offset, factor + s.offset, adjoint + s.offset, work)
        else:
            _reverse_front(s, result + s.offset, factor + s.offset, adjoint + s.offset, dgemm)
        _clear_unused(s, result + s.offset)
    return 0


@compiled
def _reverse_front(s: Supernode, result: Address, panel: Address, adjoint: Address, dgemm: Address) -> None:
    pitch, cells, positions = s.pitch, doubles(s.front), integers(_at(s.positions, -s.width))
    for j in range(s.width, s.height):
        # Padding that was left to decay from front to front would become subnormal, which is slow.
        blocks(_at(s.front, (j + 1) * pitch))[-1] = splat(0.0)
    for j in range(s.width, s.height):
        above = doubles(_at(s.parent, positions[j] * s.parent_pitch))
        for i in range(j, s.height):
            cells[j * pitch + i] = cells[i * pitch + j] = above[positions[i]]
    _copy(result, adjoint, s.width * pitch)
    for stop in range(s.width, 0, -_WIDEST_PANEL):
        # BLAS takes the part of H l whose rows and terms both lie beyond `edge`.
        start, edge = max(stop - _WIDEST_PANEL, 0), (stop + LANES - 1) & -LANES
        left, corner = s.height - edge, start * pitch + edge
        if left >= _FEWEST_BLAS_ROWS and stop - start >= _NARROWEST_PANEL:
            h, x = doubles(_at(s.front, edge * pitch + edge)), doubles(_at(panel, corner))
            y = doubles(_at(result, corner))
            _call_blas(dgemm, (_PLAIN, _PLAIN, left, stop - start, left, -1.0, h, pitch, x, pitch, 1.0, y, pitch))
        else:
            edge = s.height
        for j in range(stop - 1, start - 1, -1):
            column, of_factor, top = _at(result, j * pitch), _at(panel, j * pitch), (j + 1) & -LANES
            given, inverse, part = doubles(column)[j], 1.0 / doubles(of_factor)[j], _at(column, top)
            near, far = _at(s.front, (j + 1) * pitch + top), _at(s.front, edge * pitch + top)
            _subtract_combination(part, pitch - top, near, pitch, _at(of_factor, j + 1), 1, edge - j - 1)
            _subtract_combination(part, edge - top, far, pitch, _at(of_factor, edge), 1, s.height - edge)
            for at in range(top // LANES, pitch // LANES):
                blocks(_at(s.front, j * pitch))[at] = blocks(column)[at] = blocks(column)[at] * splat(inverse)
            for i in range(j + 1, s.height):
                cells[i * pitch + j] = doubles(column)[i]
            cells[j * pitch + j] = diagonal = (given - _dot(column, of_factor, j + 1, s.height)) * inverse
            doubles(column)[j] = 0.5 * diagonal


@compiled
def _reverse_bundle(s: Supernode, result: Address, panel: Address, adjoint: Address, work: Address) -> None:
    copies, row_length, below = s.copies, s.width * s.copies, s.height - s.width
    positions, rows, weights = integers(s.positions), _entry(s, panel, s.width, 0), _at(work, row_length)
    _copy(result, adjoint, s.height * row_length)
    for i in range(below):
        _gather(weights, _at(s.parent, positions[i] * s.parent_pitch), s.positions, below)
        _subtract_combination(_entry(s, result, s.width + i, 0), row_length, rows, row_length, weights, 1, below)
    for j in range(s.width - 1, -1, -1):
        for at in range(copies // LANES):
            inverse = _quotient(splat(1.0), blocks(_entry(s, panel, j, j))[at])
            of_pivot = blocks(_entry(s, result, j, j))[at]
            for i in range(s.height - 1, j - 1, -1):
                x = (blocks(_entry(s, result, i, j))[at] if i > j else of_pivot * splat(0.5)) * inverse
                blocks(_entry(s, result, i, j))[at] = x
                of_pivot -= x * blocks(_entry(s, panel, i, j))[at]
                for t in range(j):
                    blocks(_entry(s, result, i, t))[at] -= x * blocks(_entry(s, panel, j, t))[at]
                    blocks(_entry(s, result, j, t))[at] -= x * blocks(_entry(s, panel, i, t))[at]


# Solves, and the product that is their adjoint in the factor. Each supernode works on a copy of its part of the vector.


def solve(structure: Address, work: Address, blas: Address, x: Address, factor: Address, b: Address) -> int:
    result, part = doubles(x), doubles(work)
    for i in range(integers(structure)[_UNKNOWNS]):
        result[i] = doubles(b)[i]
    for number in range(integers(structure)[_SUPERNODES]):
        s = _supernode(structure, work, number)
        panel, unknowns, owned = factor + s.offset, integers(s.unknowns), s.width * s.copies
        if s.copies > 1:
            _gather(work, x, s.unknowns, owned)
            for i in range(s.width):
                for at in range(s.copies // LANES):
                    rest = blocks(_at(work, i * s.copies))[at]
                    for t in range(i):
                        rest -= blocks(_entry(s, panel, i, t))[at] * blocks(_at(work, t * s.copies))[at]
                    blocks(_at(work, i * s.copies))[at] = _quotient(rest, blocks(_entry(s, panel, i, i))[at])
            _scatter(x, work, s.unknowns, owned)
            for i in range(s.width, s.height):
                result[unknowns[owned + i - s.width]] -= _dot(_entry(s, panel, i, 0), work, 0, owned)
            continue
        _fill(work, s.pitch, 0.0)
        for j in range(s.width):
            column = _at(panel, j * s.pitch)
            result[unknowns[j]] = found = (result[unknowns[j]] + part[j]) * (1.0 / doubles(column)[j])
            for at in range((j + 1) // LANES, s.pitch // LANES):
                blocks(work)[at] -= blocks(column)[at] * splat(found)
        for i in range(s.width, s.height):
            result[unknowns[i]] += part[i]
    return 0


def solve_transposed(structure: Address, work: Address, blas: Address, x: Address, factor: Address, b: Address) -> int:
    for number in range(integers(structure)[_SUPERNODES] - 1, -1, -1):
        s = _supernode(structure, work, number)
        panel, owned, below = factor + s.offset, s.width * s.copies, s.height - s.width
        _gather(work, b, s.unknowns, owned)
        _gather(_at(work, owned), x, _at(s.unknowns, owned), below)
        if s.copies > 1:
            _subtract_combination(work, owned, _entry(s, panel, s.width, 0), owned, _at(work, owned), 1, below)
            for j in range(s.width - 1, -1, -1):
                for at in range(s.copies // LANES):
                    rest = blocks(_at(work, j * s.copies))[at]
                    for i in range(j + 1, s.width):
                        rest -= blocks(_entry(s, panel, i, j))[at] * blocks(_at(work, i * s.copies))[at]
                    blocks(_at(work, j * s.copies))[at] = _quotient(rest, blocks(_entry(s, panel, j, j))[at])
        else:
            part = doubles(work)
            for j in range(s.width - 1, -1, -1):
                column = _at(panel, j * s.pitch)
                part[j] = (part[j] - _dot(column, work, j + 1, s.height)) * (1.0 / doubles(column)[j])
        _scatter(x, work, s.unknowns, owned)
    return 0


def outer(structure: Address, work: Address, blas: Address, result: Address, u: Address, v: Address) -> int:
    for number in range(integers(structure)[_SUPERNODES]):
        s = _supernode(structure, work, number)
        panel, unknowns, owned = result + s.offset, integers(s.unknowns), s.width * s.copies
        if s.copies > 1:
            _gather(work, v, s.unknowns, owned)
            for i in range(s.width):
                for j in range(i + 1):
                    for leaf in range(s.copies):
                        product = doubles(u)[unknowns[i * s.copies + leaf]] * doubles(work)[j * s.copies + leaf]
                        doubles(_entry(s, panel, i, j))[leaf] = product
            for i in range(s.width, s.height):
                _scale(_entry(s, panel, i, 0), work, owned, doubles(u)[unknowns[owned + i - s.width]])
        else:
            _gather(work, u, s.unknowns, s.height)
            for j in range(s.width):
                _scale(_at(panel, j * s.pitch), work, s.pitch, doubles(v)[unknowns[j]])
        _clear_unused(s, panel)
    return 0


_KERNELS: dict[str, tuple[Callable[..., int], str | None]] = {
    "sparse_cholesky": (cholesky, "dsyrk"),
    "sparse_cholesky_adjoint": (cholesky_adjoint, "dgemm"),
    "sparse_solve": (solve, None),
    "sparse_solve_transposed": (solve_transposed, None),
    "sparse_outer": (outer, None),
}

# Vectors. Lengths and distances count doubles.


@inlined
def _at(start: Address, distance: int) -> Address:
    return start + distance * DOUBLE_BYTES


@inlined
def _entry(s: Supernode, panel: Address, row: int, column: int) -> Address:
    """The values of a bundle's leaves."""
    return _at(panel, (row * s.width + column) * s.copies)


@inlined
def _clear_unused(s: Supernode, panel: Address) -> None:
    for j in range(s.width):
        if s.copies > 1:
            _fill(_entry(s, panel, j, j + 1), (s.width - j - 1) * s.copies, 0.0)
            continue
        column = _at(panel, j * s.pitch)
        _fill(column, j & -LANES, 0.0)
        for lane in range(1, LANES):
            if j % LANES >= lane:
                doubles(column)[j - lane] = 0.0
            if s.pitch - lane >= s.height:
                doubles(column)[s.pitch - lane] = 0.0


@inlined
def _fill(target: Address, length: int, value: float) -> None:
    for at in range(length // LANES):
        blocks(target)[at] = splat(value)


@inlined
def _copy(target: Address, source: Address, length: int) -> None:
    for at in range(length // LANES):
        blocks(target)[at] = blocks(source)[at]


@inlined
def _scale(target: Address, source: Address, length: int, factor: float) -> None:
    for at in range(length // LANES):
        blocks(target)[at] = blocks(source)[at] * splat(factor)


@inlined
def _gather(target: Address, source: Address, indices: Address, length: int) -> None:
    for i in range(length):
        doubles(target)[i] = doubles(source)[integers(indices)[i]]


@inlined
def _scatter(target: Address, source: Address, indices: Address, length: int) -> None:
    for i in range(length):
        doubles(target)[integers(indices)[i]] = doubles(source)[i]


@inlined
def _dot(left: Address, right: Address, start: int, stop: int) -> float:
    """Of the elements from `start` to `stop`. Those nearest the start come last, as they are the last to be ready."""
    first, products = min((start + LANES - 1) & -LANES, stop), splat(0.0)
    last, result = max(stop & -LANES, first), 0.0
    for at in range(last // LANES - 1, first // LANES - 1, -1):
        products += blocks(left)[at] * blocks(right)[at]
    for i in range(last, stop):
        result += doubles(left)[i] * doubles(right)[i]
    result += total(products)
    for i in range(first - 1, start - 1, -1):
        result += doubles(left)[i] * doubles(right)[i]
    return result


@inlined
def _subtract_combination(
    target: Address, length: int, vectors: Address, pitch: int, weights: Address, step: int, count: int
) -> None:
    """Subtract `count` weighted vectors, which are `pitch` apart, as their weights are `step` apart."""
    if not count:
        return
    while length >= 4 * LANES:
        y = blocks(target)
        a, b, c, d = y[0], y[1], y[2], y[3]
        for t in range(count):
            x, weight = blocks(_at(vectors, t * pitch)), splat(doubles(weights)[t * step])
            a, b, c, d = a - x[0] * weight, b - x[1] * weight, c - x[2] * weight, d - x[3] * weight
        y[0], y[1], y[2], y[3] = a, b, c, d
        target, vectors, length = target + 4 * BLOCK_BYTES, vectors + 4 * BLOCK_BYTES, length - 4 * LANES
    if length:
        # Up to three blocks are left. Where there are fewer, one is computed again, which costs less than a branch.
        y, last = blocks(target), length // LANES - 1
        a, b, c = y[0], y[last // 2], y[last]
        for t in range(count):
            x, weight = blocks(_at(vectors, t * pitch)), splat(doubles(weights)[t * step])
            a, b, c = a - x[0] * weight, b - x[last // 2] * weight, c - x[last] * weight
        y[0], y[last // 2], y[last] = a, b, c


@intrinsic
def _quotient(typing: Any, left: Any, right: Any) -> Any:
    """Of two blocks."""
    return left(left, right), lambda context, builder, signature, operands: builder.fdiv(*operands)


@intrinsic
def _root(typing: Any, block: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        kind = ir.FunctionType(operands[0].type, [operands[0].type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f64"), operands)

    return block(block), lower


# BLAS reads the first byte of an option, and this puts the letter in all four, whatever their order.
_LOWER, _PLAIN = (int.from_bytes(4 * letter) for letter in (b"L", b"N"))


@intrinsic
def _call_blas(typing: Any, routine: Any, arguments: Any) -> Any:
    """Fortran takes every argument by address, and its integers have 32 bits."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        references = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, operands[1]), strict=True):
            value = builder.trunc(value, ir.IntType(32)) if isinstance(kind, types.Integer) else value
            references.append(value if isinstance(kind, types.CPointer) else cgutils.alloca_once_value(builder, value))
        callee = ir.FunctionType(ir.VoidType(), [each.type for each in references])
        builder.call(builder.inttoptr(operands[0], callee.as_pointer()), references)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), lower
