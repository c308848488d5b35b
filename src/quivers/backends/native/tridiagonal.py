"""The eigenvalues and eigenvectors of a small tridiagonal matrix, by the QL method with implicit shifts.

LAPACK's `dsteqr` does the same, but guards each rotation against overflow and applies it element by element, which
takes far longer. Here the matrix is scaled once, and each rotation turns whole blocks while the next one
waits for its square root (Golub and Van Loan 2013, section 8.3).
"""

from __future__ import annotations

import math

from quivers.backends.compilation import LANES, Address, blocks, compiled, doubles, splat

_ROUNDING = 2.0**-53
_MOST_SWEEPS = 60


def diagonalise(size: int, pitch: int, diagonal: Address, beside: Address, basis: Address) -> int:
    """Leave increasing eigenvalues in `diagonal`, and turn the columns of `basis` into their vectors. 0 on success.

    `beside` has room for `size` values. Columns are `pitch` apart, which is a whole number of blocks.
    """
    d, e, cells = doubles(diagonal), doubles(beside), doubles(basis)
    e[size - 1], largest = 0.0, 1e-300
    for i in range(size):
        largest = max(largest, abs(d[i]), abs(e[i]))
        for padding in range(size, pitch):
            cells[i * pitch + padding] = 0.0
    for i in range(size):
        d[i], e[i] = d[i] / largest, e[i] / largest
    for first in range(size):
        for sweep in range(_MOST_SWEEPS + 1):
            last = first
            while abs(e[last]) > _ROUNDING * (abs(d[last]) + abs(d[min(last + 1, size - 1)]) + _ROUNDING):
                last += 1
            if last == first:
                break
            if sweep == _MOST_SWEEPS:
                return 1
            _sweep(first, last, pitch // LANES, diagonal, beside, basis)
    _sort(size, pitch // LANES, diagonal, basis)
    for i in range(size):
        d[i] *= largest
    return 0


@compiled
def _sweep(first: int, last: int, width: int, diagonal: Address, beside: Address, basis: Address) -> None:
    """Chase one bulge up from `last`, shifted by the nearer eigenvalue of the first two rows."""
    d, e, columns = doubles(diagonal), doubles(beside), blocks(basis)
    ratio = (d[first + 1] - d[first]) / (2.0 * e[first])
    pivot = d[last] - d[first] + e[first] / (ratio + math.copysign(math.sqrt(ratio * ratio + 1.0), ratio))
    sine, cosine, moved = 1.0, 1.0, 0.0
    for i in range(last - 1, first - 1, -1):
        bulge, kept = sine * e[i], cosine * e[i]
        square = bulge * bulge + pivot * pivot
        e[i + 1] = length = math.sqrt(square)
        if length < 1e-150:  # The matrix has split here.
            d[i + 1] -= moved
            e[i + 1] = e[last] = 0.0
            return
        # The divisions need not wait for the root.
        sine, cosine = (bulge / square) * length, (pivot / square) * length
        below = d[i + 1] - moved
        turned = (d[i] - below) * sine + 2.0 * cosine * kept
        moved = sine * turned
        d[i + 1], pivot = below + moved, cosine * turned - kept
        s, c = splat(sine), splat(cosine)
        for at in range(i * width, (i + 1) * width):
            left, right = columns[at], columns[at + width]
            columns[at], columns[at + width] = c * left - s * right, s * left + c * right
    d[first] -= moved
    e[first], e[last] = pivot, 0.0


@compiled
def _sort(size: int, width: int, diagonal: Address, basis: Address) -> None:
    """By selection, which moves each column once."""
    d, columns = doubles(diagonal), blocks(basis)
    for i in range(size - 1):
        least = i
        for j in range(i + 1, size):
            least = j if d[j] < d[least] else least
        d[i], d[least] = d[least], d[i]
        for at in range(width):
            one, other = i * width + at, least * width + at
            held = columns[one]
            columns[one] = columns[other]
            columns[other] = held
