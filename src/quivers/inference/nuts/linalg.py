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
    """out = vector + Σ factors[r] · (u · vector) u over one or more rows u.

    Four at a time are used twice, while in the cache. The last row fills up the last four, and counts once.
    """
    factor, x, source, target, last = doubles(factors), blocks(vector), blocks(vector), blocks(out), height - 1
    for group in range((height + 3) >> 2):
        r = 4 * group
        second, third, fourth = min(r + 1, last), min(r + 2, last), min(r + 3, last)
        t, u = blocks(row(matrix, r, width)), blocks(row(matrix, second, width))
        v, w = blocks(row(matrix, third, width)), blocks(row(matrix, fourth, width))
        a = b = c = d = splat(0.0)
        for i in range(width):
            a, b, c, d = a + t[i] * x[i], b + u[i] * x[i], c + v[i] * x[i], d + w[i] * x[i]
        a, b = splat(factor[r] * total(a)), splat((second - r) * factor[second] * total(b))
        c, d = splat((third - second) * factor[third] * total(c)), splat((fourth - third) * factor[fourth] * total(d))
        for i in range(width):
            target[i] = source[i] + (a * t[i] + b * u[i] + c * v[i] + d * w[i])
        source = target
