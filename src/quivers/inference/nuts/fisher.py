"""Estimates of the metric that minimise the Fisher divergence from the whitened target to a standard normal.

With draws x and gradients g, the best diagonal inverse mass is √(Var x / Var g), and the best matrix is the Σ that
solves Σ Cov(g) Σ = Cov(x). For a Gaussian that is its covariance, from any d + 1 points in general position.
"""

from __future__ import annotations

import math

from quivers.backends.compilation import LANES, Address, blocks, compiled, doubles, is_set
from quivers.inference.nuts.history import (
    GRADIENT_MEAN,
    GRADIENT_SQUARES,
    POSITION_MEAN,
    POSITION_SQUARES,
    SPARE,
    past,
    summarise,
)
from quivers.inference.nuts.linalg import (
    EPSILON,
    add_multiple,
    cholesky,
    clear,
    combine,
    copy,
    dot,
    eigendecompose,
    gram,
    rescale,
    row,
)
from quivers.inference.nuts.state import GRADIENT, Chain

_SMALLEST_SCALE, _LARGEST_SCALE = 1e-30, 1e30
_RIDGE, _SINGULAR_RIDGE = 1e-10, 1e-5  # The second stands in for the directions that too few points leave unseen.


@compiled
def guess_scales(chain: Chain) -> None:
    """Scales from one gradient, which are right for a Gaussian whose mode is a unit away."""
    gradient = doubles(row(chain.current, GRADIENT, chain.width))
    for i in range(chain.dimension):
        scale = 1.0 / math.sqrt(abs(gradient[i]))
        if _SMALLEST_SCALE < scale < _LARGEST_SCALE:
            doubles(chain.scales)[i] = scale


@compiled
def estimate_scales(chain: Chain, count: int) -> bool:
    """Set the scales from the latest `count` points. Return whether every coordinate gave an estimate."""
    is_complete, width = True, chain.width
    summarise(chain, count)
    position_squares = row(chain.moments, POSITION_SQUARES, width)
    gradient_squares = row(chain.moments, GRADIENT_SQUARES, width)
    for i in range(chain.dimension):
        scale = math.sqrt(math.sqrt(doubles(position_squares)[i] / doubles(gradient_squares)[i]))
        if _SMALLEST_SCALE < scale < _LARGEST_SCALE:
            doubles(chain.scales)[i] = scale
        else:  # A constant gradient shows no curvature, but the scale is at least as large as the ground covered.
            spread = math.sqrt(doubles(position_squares)[i] / count)
            doubles(chain.scales)[i] = min(max(doubles(chain.scales)[i], spread), _LARGEST_SCALE)
            is_complete = False
    return is_complete


@compiled
def estimate_directions(chain: Chain, count: int, window: int) -> int:
    """Find the eigenpairs of Σ from `count` of the latest `window` points, which have just given the scales.

    The eigenvalues go to `stretches` and the eigenvectors to `directions`. Return how many there are: 0 on failure.
    With too few points to span the space, the work is done within their span, so that it is linear in the dimension.
    """
    width, is_projected = chain.width, 2 * count < chain.dimension
    points = chain.directions if is_projected else chain.basis
    ridge = _standardise(chain, count, window, points)
    size = _project(chain, points, 2 * count) if is_projected else chain.dimension
    if size == 0 or is_set(chain.stop):
        return 0
    if is_projected:
        points = chain.matrices
    narrow = (size + LANES - 1) // LANES
    first = row(chain.matrices, 2 * count, narrow) if is_projected else chain.matrices
    second, third = row(first, size, narrow), row(first, 2 * size, narrow)
    gram(first, points, count, size, narrow, ridge)
    gram(second, row(points, count, narrow), count, size, narrow, ridge)
    _solve_riccati(chain, first, second, third, size, narrow)
    if is_set(chain.stop):
        return 0
    eigendecompose(first, chain.stretches, third, row(chain.moments, SPARE, width), size, narrow)
    for k in range(size):
        if is_projected:
            combine(row(chain.directions, k, width), row(third, k, narrow), 1, chain.basis, size, width)
        else:
            copy(row(chain.directions, k, width), row(third, k, narrow), width)
        if count < window:  # Few points give spurious extremes, which the other points do not bear out.
            doubles(chain.stretches)[k] = _eigenvalue_along(chain, row(chain.directions, k, width), window)
        if not 0.0 < doubles(chain.stretches)[k] < math.inf or is_set(chain.stop):
            return 0
    return size


@compiled
def _eigenvalue_along(chain: Chain, direction: Address, count: int) -> float:
    """√(Var x / Var g) along a direction in scaled coordinates."""
    width, scales = chain.width, doubles(chain.scales)
    for_positions, for_gradients = row(chain.moments, SPARE, width), row(chain.moments, SPARE + 1, width)
    clear(for_positions, 2 * width)
    for i in range(chain.dimension):
        doubles(for_positions)[i] = doubles(direction)[i] / scales[i]
        doubles(for_gradients)[i] = doubles(direction)[i] * scales[i]
    position_mean = dot(for_positions, row(chain.moments, POSITION_MEAN, width), width)
    gradient_mean = dot(for_gradients, row(chain.moments, GRADIENT_MEAN, width), width)
    position_squares = gradient_squares = 0.0
    for age in range(count):
        x = dot(for_positions, past(chain, chain.past_positions, age), width) - position_mean
        g = dot(for_gradients, past(chain, chain.past_gradients, age), width) - gradient_mean
        position_squares += x * x
        gradient_squares += g * g
    return math.sqrt(position_squares / gradient_squares)


@compiled
def _standardise(chain: Chain, count: int, window: int, out: Address) -> float:
    """Write `count` centred and scaled positions, then as many gradients. Return a ridge for their scatter matrices."""
    width, scales = chain.width, doubles(chain.scales)
    position_mean, gradient_mean = row(chain.moments, POSITION_MEAN, width), row(chain.moments, GRADIENT_MEAN, width)
    inverses = chain.velocity
    for i in range(chain.dimension):
        doubles(inverses)[i] = 1.0 / scales[i]
    spread = 0.0
    for k in range(count):
        age = k * window // count  # Points far apart show the slow directions best.
        x, g = row(out, k, width), row(out, count + k, width)
        position = blocks(past(chain, chain.past_positions, age))
        gradient = blocks(past(chain, chain.past_gradients, age))
        for i in range(width):
            blocks(x)[i] = (position[i] - blocks(position_mean)[i]) * blocks(inverses)[i]
            blocks(g)[i] = (gradient[i] - blocks(gradient_mean)[i]) * blocks(chain.scales)[i]
        spread += abs(dot(x, g, width))
    return spread / chain.dimension * (_RIDGE if count > chain.dimension else _SINGULAR_RIDGE)


@compiled
def _project(chain: Chain, points: Address, count: int) -> int:
    """Write an orthonormal basis of the points to `basis`, and their coordinates to `matrices`. Return its size."""
    width, size = chain.width, 0
    for k in range(count):
        if is_set(chain.stop):
            return 0
        rest = row(chain.basis, size, width)
        copy(rest, row(points, k, width), width)
        before = dot(rest, rest, width)
        for j in range(size):
            unit = row(chain.basis, j, width)
            add_multiple(rest, -dot(rest, unit, width), unit, width)
        after = dot(rest, rest, width)
        if after > 1e-12 * before:
            rescale(rest, 1.0 / math.sqrt(after), width)
            size += 1
    narrow = (size + LANES - 1) // LANES
    clear(chain.matrices, count * narrow)
    for k in range(count):
        for j in range(min(size, k + 1)):
            doubles(row(chain.matrices, k, narrow))[j] = dot(row(points, k, width), row(chain.basis, j, width), width)
    return size


@compiled
def _solve_riccati(chain: Chain, positions: Address, gradients: Address, spare: Address, size: int, width: int) -> None:
    """Replace the scatter matrix X of the positions by the Σ with Σ G Σ = X, where G is that of the gradients.

    If G = Rᵀ R and R X Rᵀ = W E Wᵀ, then Σ = F Fᵀ with F = R⁻¹ W E^¼.
    """
    cholesky(gradients, size, width)
    for i in range(size):
        combine(row(spare, i, width), row(gradients, i, width), 1, positions, size, width)
    for i in range(size):
        for j in range(i + 1):
            product = dot(row(spare, i, width), row(gradients, j, width), width)
            doubles(row(positions, i, width))[j] = doubles(row(positions, j, width))[i] = product
    eigendecompose(positions, chain.stretches, spare, row(chain.moments, SPARE, chain.width), size, width)
    values, largest = doubles(chain.stretches), 0.0
    for k in range(size):
        largest = max(largest, values[k])
    for k in range(size):
        column = row(spare, k, width)
        for back in range(size):
            i = size - 1 - back
            upper, known = row(gradients, i, width), doubles(column)[i]
            doubles(column)[i] = 0.0
            doubles(column)[i] = (known - dot(upper, column, width)) / doubles(upper)[i]
        rescale(column, math.sqrt(math.sqrt(max(values[k], EPSILON * largest))), width)
    gram(positions, spare, size, size, width, 0.0)
