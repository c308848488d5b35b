"""The eigenvalues and eigenvectors of a small symmetric matrix, by Householder's reduction and the implicit QL method.

LAPACK's `dsyev` does the same, but calls BLAS for each short column, guards each rotation against overflow and applies
it element by element, which takes far longer. Here the matrix is scaled once, and reflections and rotations work on
whole blocks (Golub and Van Loan 2013, section 8.3).
"""

from __future__ import annotations

import math

from quivers.backends.compilation import DOUBLE_BYTES, LANES, Address, blocks, compiled, doubles, inlined, splat, total

_ROUNDING = 2.0**-53
# Beside the largest entry, this is far below rounding, and its powers are far from underflow.
_NEGLIGIBLE = 1e-100
_MOST_SWEEPS = 60


def diagonalise(size: int, pitch: int, diagonal: Address, beside: Address, basis: Address) -> int:
    """Turn the matrix in `basis` into its eigenvectors, and put increasing eigenvalues in `diagonal`. 0 on success.

    Only the lower triangle is read. Columns are `pitch` apart, which is a whole number of blocks, and `beside` is a
    vector as long as that to work in.
    """
    d, e, cells = doubles(diagonal), doubles(beside), doubles(basis)
    largest = 1e-300
    for j in range(size):
        for i in range(j, size):
            cells[i * pitch + j] = cell = cells[j * pitch + i]
            if not abs(cell) <= largest:
                largest = abs(cell)
                if not largest < math.inf:
                    return 1
        for padding in range(size, pitch):
            cells[j * pitch + padding] = 0.0
    for at in range(size * pitch // LANES):
        blocks(basis)[at] *= splat(1.0 / largest)
    for at in range(pitch // LANES):
        blocks(beside)[at] = splat(0.0)
    _tridiagonalise(size, pitch, diagonal, beside, basis)
    _multiply_reflections(size, pitch, basis)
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


@inlined
def _column(matrix: Address, pitch: int, number: int) -> Address:
    return matrix + number * pitch * DOUBLE_BYTES


@inlined
def _dot(width: int, left: Address, right: Address) -> float:
    products = splat(0.0)
    for at in range(width):
        products += blocks(left)[at] * blocks(right)[at]
    return total(products)


@compiled
def _tridiagonalise(size: int, pitch: int, diagonal: Address, beside: Address, matrix: Address) -> None:
    """Clear each column above the band by a reflection I − v vᵀ, from the last, and leave v in its place.

    This order leaves the small entries at the top, where the QL method converges soonest.
    """
    d, e = doubles(diagonal), doubles(beside)
    for k in range(size - 1, 0, -1):
        reflector, width = _column(matrix, pitch, k), -(-k // LANES)
        v = doubles(reflector)
        d[k], last = v[k], v[k - 1]
        for i in range(k - 1, pitch):
            v[i] = 0.0
        above = _dot(width, reflector, reflector)
        if above < _NEGLIGIBLE**2:
            e[k - 1] = last
            for i in range(k):
                v[i] = 0.0
            continue
        length = math.copysign(math.sqrt(above + last * last), last)
        scale = 1.0 / math.sqrt(length * (length + last))
        v[k - 1] = last + length
        for at in range(width):
            blocks(reflector)[at] *= splat(scale)
        _reflect(k, pitch, reflector, beside, matrix)
        e[k - 1] = -length
    d[0], e[size - 1] = doubles(matrix)[0], 0.0


@inlined
def _reflect(size: int, pitch: int, reflector: Address, work: Address, matrix: Address) -> None:
    """Reflect the first `size` rows and columns, to A − v wᵀ − w vᵀ with w = A v − ½ (vᵀ A v) v."""
    v, w, width, quadratic = doubles(reflector), doubles(work), -(-size // LANES), 0.0
    for j in range(size):
        w[j] = product = _dot(width, _column(matrix, pitch, j), reflector)
        quadratic += product * v[j]
    for j in range(size):
        w[j] -= 0.5 * quadratic * v[j]
    for j in range(size):
        column, v_j, w_j = blocks(_column(matrix, pitch, j)), splat(v[j]), splat(w[j])
        for at in range(width):
            column[at] -= blocks(reflector)[at] * w_j + blocks(work)[at] * v_j


@compiled
def _multiply_reflections(size: int, pitch: int, matrix: Address) -> None:
    """Replace the reflections' vectors by their product, which grows by a row and a column with each."""
    for k in range(size):
        reflector, width = _column(matrix, pitch, k), -(-k // LANES)
        for j in range(k):
            column = _column(matrix, pitch, j)
            share = splat(_dot(width, column, reflector))
            for at in range(width):
                blocks(column)[at] -= share * blocks(reflector)[at]
        for at in range(pitch // LANES):
            blocks(reflector)[at] = splat(0.0)
        doubles(reflector)[k] = 1.0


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
        if length < _NEGLIGIBLE:  # The matrix has split here.
            d[i + 1] -= moved
            e[i + 1] = e[last] = 0.0
            return
        # The next pivot need not wait for the root.
        inverse, below = 1.0 / square, d[i + 1] - moved
        sine, cosine = (bulge * inverse) * length, (pivot * inverse) * length
        turned = (d[i] - below) * bulge + 2.0 * pivot * kept
        moved = bulge * turned * inverse
        d[i + 1], pivot = below + moved, pivot * turned * inverse - kept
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
