"""Vector and matrix arithmetic on raw memory. `width` counts the blocks in a vector or in a matrix's row.

Going without BLAS keeps the draws independent of its threading, and its import out of a fresh process.
"""

from __future__ import annotations

import math

from quivers.backends.compilation import (
    BLOCK_BYTES,
    DOUBLE_BYTES,
    LANES,
    Address,
    blocks,
    compiled,
    doubles,
    inlined,
    splat,
    total,
)

EPSILON = 2.0**-52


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
def combine(out: Address, weights: Address, stride: int, matrix: Address, height: int, width: int) -> None:
    """out = Σ weights[r · stride] · (row r of matrix)."""
    weight, source, target = doubles(weights), blocks(matrix), blocks(out)
    for group in range(width >> 2):
        i = 4 * group
        a = b = c = d = splat(0.0)
        for r in range(height):
            factor, at = splat(weight[r * stride]), r * width + i
            a += factor * source[at]
            b += factor * source[at + 1]
            c += factor * source[at + 2]
            d += factor * source[at + 3]
        target[i], target[i + 1], target[i + 2], target[i + 3] = a, b, c, d
    for i in range(width & ~3, width):
        a = splat(0.0)
        for r in range(height):
            a += splat(weight[r * stride]) * source[r * width + i]
        target[i] = a


@compiled
def gram(out: Address, matrix: Address, height: int, size: int, width: int, ridge: float) -> None:
    """out = matrixᵀ · matrix + ridge · I, for `size` columns."""
    for i in range(size):
        combine(row(out, i, width), matrix + DOUBLE_BYTES * i, width * LANES, matrix, height, width)
        doubles(row(out, i, width))[i] += ridge


@compiled
def cholesky(matrix: Address, size: int, width: int) -> None:
    """Replace a positive definite matrix by the upper triangular R with Rᵀ R = matrix."""
    for i in range(size):
        current = row(matrix, i, width)
        for j in range(i):
            above = row(matrix, j, width)
            add_multiple(current, -doubles(above)[i], above, width)
        for j in range(i):
            doubles(current)[j] = 0.0
        rescale(current, 1.0 / math.sqrt(doubles(current)[i]), width)


@compiled
def eigendecompose(matrix: Address, values: Address, vectors: Address, spare: Address, size: int, width: int) -> None:
    """Write a symmetric matrix's eigenvalues, unsorted, and its eigenvectors as rows. Destroys it and two spare rows.

    This is Householder reduction followed by implicit QR steps with Wilkinson's shift.
    """
    _tridiagonalise(matrix, values, spare, vectors, row(spare, 1, width), size, width)
    diagonal, beside = doubles(values), doubles(spare)
    high = size - 1
    for _ in range(40 * size):  # Only NaN could exhaust this.
        low = high
        while low > 0 and abs(beside[low - 1]) > EPSILON * (abs(diagonal[low - 1]) + abs(diagonal[low])):
            low -= 1
        if low < high:
            _chase_bulge(values, spare, vectors, low, high, width)
        elif high > 0:
            high -= 1
        else:
            break


@compiled
def _tridiagonalise(
    matrix: Address, diagonal: Address, beside: Address, basis: Address, image: Address, size: int, width: int
) -> None:
    clear(basis, size * width)
    for k in range(size):
        doubles(row(basis, k, width))[k] = 1.0
    for k in range(size):
        normal, below, height = row(matrix, k, width), row(matrix, k + 1, width), size - k - 1
        v, tail = doubles(normal), normal + DOUBLE_BYTES * (k + 1)
        doubles(diagonal)[k] = v[k]
        for i in range(k + 1):
            v[i] = 0.0
        length = math.sqrt(dot(normal, normal, width))
        doubles(beside)[k] = 0.0
        if height == 0 or length < 1e-150:
            continue
        doubles(beside)[k] = -math.copysign(length, v[k + 1])
        v[k + 1] -= doubles(beside)[k]
        rescale(normal, math.sqrt(2.0 / dot(normal, normal, width)), width)  # The reflection is now I − v vᵀ.
        combine(image, tail, 1, below, height, width)
        add_multiple(image, -0.5 * dot(image, normal, width), normal, width)
        for i in range(k + 1, size):
            add_multiple(row(matrix, i, width), -v[i], image, width)
            add_multiple(row(matrix, i, width), -doubles(image)[i], normal, width)
        combine(image, tail, 1, row(basis, k + 1, width), height, width)
        for i in range(k + 1, size):
            add_multiple(row(basis, i, width), -v[i], image, width)


@compiled
def _chase_bulge(values: Address, neighbours: Address, vectors: Address, low: int, high: int, width: int) -> None:
    diagonal, beside = doubles(values), doubles(neighbours)
    gap, square = 0.5 * (diagonal[high - 1] - diagonal[high]), beside[high - 1] * beside[high - 1]
    shift = diagonal[high] - square / (gap + math.copysign(math.sqrt(gap * gap + square), gap))
    pivot, bulge = diagonal[low] - shift, beside[low]
    for k in range(low, high):
        length = math.sqrt(pivot * pivot + bulge * bulge)
        if length == 0.0:
            break
        cos, sin = pivot / length, bulge / length
        if k > low:
            beside[k - 1] = length
        mixed = sin * (diagonal[k + 1] - diagonal[k]) + 2.0 * cos * beside[k]
        diagonal[k] += sin * mixed
        diagonal[k + 1] -= sin * mixed
        pivot = beside[k] = cos * mixed - beside[k]
        if k + 1 < high:
            bulge = sin * beside[k + 1]
            beside[k + 1] *= cos
        upper, lower = blocks(row(vectors, k, width)), blocks(row(vectors, k + 1, width))
        for i in range(width):
            x, y = upper[i], lower[i]
            upper[i], lower[i] = splat(cos) * x + splat(sin) * y, splat(cos) * y - splat(sin) * x
