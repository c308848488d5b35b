"""The vector arithmetic of a leapfrog step, on raw memory. `width` counts the blocks in a vector or a matrix's row."""

from __future__ import annotations

from quivers.backends.compilation import BLOCK_BYTES, Address, blocks, compiled, doubles, inlined, splat, total


@inlined
def row(matrix: Address, index: int, width: int) -> Address:
    return matrix + index * width * BLOCK_BYTES


@inlined
def copy(out: Address, vector: Address, width: int) -> None:
    for i in range(width):
        blocks(out)[i] = blocks(vector)[i]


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


@compiled
def stretch(out: Address, vector: Address, factors: Address, matrix: Address, height: int, width: int) -> None:
    """out += Σ factors[r] · (u · vector) u over the rows u. A few at a time are used twice, while in the cache."""
    factor, x, target = doubles(factors), blocks(vector), blocks(out)
    for group in range(height >> 2):
        r = 4 * group
        t, u = blocks(row(matrix, r, width)), blocks(row(matrix, r + 1, width))
        v, w = blocks(row(matrix, r + 2, width)), blocks(row(matrix, r + 3, width))
        a = b = c = d = splat(0.0)
        for i in range(width):
            a, b, c, d = a + t[i] * x[i], b + u[i] * x[i], c + v[i] * x[i], d + w[i] * x[i]
        a, b = splat(factor[r] * total(a)), splat(factor[r + 1] * total(b))
        c, d = splat(factor[r + 2] * total(c)), splat(factor[r + 3] * total(d))
        for i in range(width):
            target[i] += a * t[i] + b * u[i] + c * v[i] + d * w[i]
    for r in range(height & ~3, height):
        add_multiple(out, factor[r] * dot(row(matrix, r, width), vector, width), row(matrix, r, width), width)
