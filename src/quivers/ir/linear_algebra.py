"""Functions of square matrices: the symmetric eigendecomposition, the log determinant, the inverse and the exponential.

Each gives NaN for a matrix that is not finite, which LAPACK is never handed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from quivers.ir.functions import equal, every, is_finite, maximum, where
from quivers.ir.nodes import Adjoints, Axis, ChainRule, Node, Op, Singularities, count, iota, union, without
from quivers.ir.ops import Square, expand, gather, is_square, reduce, rename, total

# Each eigenvalue is raised, where it must be, to exceed the one below by this share of its own size plus this share of
# the largest's. The gradient of a function of the matrix holds (f(a) − f(b)) / (a − b) for each pair, and only a gap
# keeps f'(a) in it where they coincide. The result is the exact decomposition of a matrix that near.
OWN_GAP, LEAST_GAP = 1e-10, 1e-15


def _transposed(x: Node, square: Square) -> Node:
    return rename(x, {square.row: square.column, square.column: square.row})


def matrix_product(a: Node, b: Node, square: Square) -> Node:
    inner = square.row.fresh()
    return total(rename(a, {square.column: inner}) * rename(b, {square.row: inner}), [inner])


def asymmetry(x: Node, square: Square) -> Node:
    """The greatest difference between the matrix and its transpose."""
    return reduce("max", abs(x - _transposed(x, square)), square)


def _if_finite(x: Node, square: Square, function: Callable[[Node], Node]) -> Node:
    x = expand(x, square)
    is_valid = every(is_finite(x), square)
    return where(is_valid, function(where(is_valid, x, equal(*map(iota, square)))), math.nan)


def _of_square(name: str, work: int, **fields: Any) -> Op[Square]:
    """The record of an operation on one matrix, which costs `work` times its size cubed."""
    record: Op[Square] = Op(
        name,
        Square,
        1,
        lambda attr, args, axes: record.node(attr, expand(args[0], attr)),
        crosses=lambda attr: (attr.row, attr.column),
        requires={"its argument is a square matrix": is_square},
        singularities=Singularities(selects=True),
        cost=lambda node: count(node.args[0].axes) * work * (node.attr.row.size + 10),
        **fields,
    )
    return record


# Eigenvalues


class Eigh(NamedTuple):
    """The result has one row more than the matrix, along `packed`: the eigenvectors, and below each its eigenvalue."""

    row: Axis
    column: Axis
    packed: Axis


def eigh(x: Node, square: Square) -> tuple[Node, Node]:
    """Increasing eigenvalues along the column axis, and unit eigenvectors, read from the lower triangle.

    Each vector v has the sign that makes Σ vᵢ / (i + π) positive. No likely one is at right angles to those weights.
    """
    # The same axis each time, so that equal calls are one node.
    attr = Eigh(*square, replace(square.row, copy=-1, size=square.row.size + 1))
    x = expand(x, square)
    is_valid = every(is_finite(x), square)
    values, vectors = _unpacked(EIGH.node(attr, where(is_valid, x, 0.0)), attr)
    return where(is_valid, values, math.nan), where(is_valid, vectors, math.nan)


def _unpacked(x: Node, attr: Eigh) -> tuple[Node, Node]:
    return gather(x, {attr.packed: attr.row.size}), gather(x, {attr.packed: iota(attr.row)})


def _eigh_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    """V (diag λ̄ + F ∘ Vᵀ V̄) Vᵀ, with Fᵢⱼ = 1 / (λⱼ − λᵢ) (Giles 2008), folded onto the lower triangle."""
    row, column, _ = attr = EIGH.of(node)
    square = Square(row, column)
    (values, vectors), (of_values, of_vectors) = _unpacked(node, attr), _unpacked(adjoint, attr)
    turned = matrix_product(_transposed(vectors, square), of_vectors, square)
    gaps, is_diagonal = values - rename(values, {column: row}), equal(iota(row), iota(column))
    # The subtraction comes first, as each term over a small gap may be huge.
    middle = where(is_diagonal, of_values, 0.5 * (turned - _transposed(turned, square)) / gaps)
    whole = matrix_product(matrix_product(vectors, middle, square), _transposed(vectors, square), square)
    yield node.args[0], whole * (2.0 * (iota(row) > iota(column)) + is_diagonal)


EIGH: Op[Eigh] = Op(
    "eigh",
    Eigh,
    1,
    lambda attr, args, axes: EIGH.node(attr, expand(args[0], attr[:2])),
    axes=lambda attr, args: union(without(args[0].axes, [attr.row]), [attr.packed]),
    crosses=lambda attr: union(attr),
    requires={
        "its argument is a square matrix": lambda attr, args: is_square(Square(*attr[:2]), args),
        "its result has one more row": lambda attr, args: attr.packed.size == attr.row.size + 1,
    },
    adjoints=_eigh_adjoints,
    singularities=Singularities(selects=True),
    cost=lambda node: count(node.axes) * 10 * (EIGH.of(node).row.size + 50),
)

# Determinants


def logdet(x: Node, square: Square) -> Node:
    """The logarithm of the determinant's absolute value."""
    return _if_finite(x, square, lambda matrix: LOGDET.node(square, matrix))


def _logdet_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    square = LOGDET.of(node)
    yield node.args[0], chain.times(adjoint, _transposed(INVERSE.node(square, node.args[0]), square))


def _inverse_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    square = INVERSE.of(node)
    turned = _transposed(node, square)
    yield node.args[0], -matrix_product(matrix_product(turned, adjoint, square), turned, square)


LOGDET = _of_square("logdet", 1, axes=lambda attr, args: without(args[0].axes, attr), adjoints=_logdet_adjoints)
# All NaN for a singular matrix.
INVERSE = _of_square("inverse", 2, adjoints=_inverse_adjoints)

# The exponential


def matrix_exp(x: Node, square: Square) -> Node:
    return _if_finite(x, square, lambda matrix: MATRIX_EXP.node(square, matrix))


def _matrix_exp_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    """The upper right block of the exponential of [[Aᵀ, Ē], [0, Aᵀ]] (Najfeld and Havel 1995)."""
    row, column = square = MATRIX_EXP.of(node)
    size, double = row.size, Square(row.fresh(2 * row.size), column.fresh(2 * row.size))
    # It is linear in the adjoint, whose size must not decide how far the matrix is scaled down.
    largest = maximum(reduce("max", abs(adjoint), square), 1e-300)
    is_upper, is_left = (iota(axis) < size for axis in double)
    i, j = (where(iota(axis) < size, iota(axis), iota(axis) - size) for axis in double)
    corner = where(is_upper, gather(adjoint / largest, {row: i, column: j}), 0.0)
    block = where(equal(is_upper, is_left), gather(node.args[0], {row: j, column: i}), corner)
    at = {double.row: iota(row), double.column: iota(column) + size}
    yield node.args[0], largest * gather(matrix_exp(block, double), at)


MATRIX_EXP = _of_square("matrix_exp", 40, adjoints=_matrix_exp_adjoints)
