"""Monotone warps that bring skewed coordinates nearer to normal, so that one step size suits both their tails.

The logarithm of a scale that may be near 0 has a long tail on one side and a wall on the other. A warp stretches the
one and shortens the other. With y = (x − centre) / width, the warped coordinate is z = width · w, where

    y = w cosh a + √(1 + w²) sinh a,    w = y cosh a − √(1 + y²) sinh a,    dx/dz = √(1 + y²) / √(1 + w²).

That is a hyperbola whose slope goes from exp(−a) to exp(a), so it is linear wherever warm-up has not been. It is the
sinh-arcsinh transform of Jones and Pewsey (2009), with its skewness alone.

A warp is part of the metric. The integrator moves z, but every point holds x, with the density and the gradient of x.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from quivers.backends.compilation import Address, compiled, doubles, inlined
from quivers.inference.nuts.workspace import record, record_at, record_bytes

MOST_WARPS = 32
FITTING_COST = 2e7  # For each coordinate, in the units of `step_cost`.
_FEWEST_POINTS, _MOST_POINTS = 80, 320
_UNEVEN = 1.7  # A warp is tried if the curvatures on the two sides of the mean have this ratio.
_MOST_FAILURES = 3  # Beyond one for each success.
# It is kept if it divides the roughness by this, and leaves no more than this power of it. A warp that explains less
# may have mistaken a valley for a wall, and would make it slower to cross.
_WORTHWHILE, _UNEXPLAINED = 1.4, 0.7
# The shapes that are tried: a, the share of the points on the long side of the bend, and its width in deviations.
_STRENGTHS, _SHARES, _WIDTHS = np.array(
    list(itertools.product((0.3, 0.6, 1.0, 1.5, 2.0), (0.15, 0.35, 0.6, 0.85), (0.15, 0.4, 1.0)))
).T


@record
class Warp:
    """Of one coordinate."""

    coordinate: int
    centre: float
    width: float
    cosh: float
    sinh: float


_WARP_BYTES, _warp_at = record_bytes(Warp), record_at(Warp)
NO_WARPS = np.zeros(0, np.dtype(Warp))


@record
class Warps:
    """An array of `Warp`."""

    slots: Address
    count: int


@inlined
def _on_hyperbola(y: Any, cosh: Any, sinh: Any) -> tuple[Any, Any, Any]:
    """w, dy/dw, and the derivative in w of its logarithm. It serves numbers and arrays."""
    root = np.sqrt(1.0 + y * y)
    w, inverse_root = y * cosh - root * sinh, 1.0 / (root * cosh - y * sinh)
    return w, root * inverse_root, (y / root - w * inverse_root) * inverse_root


@compiled
def warp_gradient(warps: Warps, out: Address, position: Address, gradient: Address, scales: Address) -> float:
    """Write the scaled gradient of each warped coordinate, and return the log Jacobian."""
    jacobian = 1.0
    for slot in range(warps.count):
        warp = _warp_at(warps.slots + slot * _WARP_BYTES)
        i = warp.coordinate
        _, slope, growth = _on_hyperbola((doubles(position)[i] - warp.centre) / warp.width, warp.cosh, warp.sinh)
        doubles(out)[i] = doubles(scales)[i] * (doubles(gradient)[i] * slope + growth / warp.width)
        jacobian *= slope
    return math.log(jacobian)


@compiled
def warp_velocity(warps: Warps, velocity: Address, position: Address, scales: Address, step_size: float) -> None:
    """Replace the whitened velocity of each z by the mean of its x's over the step."""
    for slot in range(warps.count):
        warp = _warp_at(warps.slots + slot * _WARP_BYTES)
        i = warp.coordinate
        y, reach = (doubles(position)[i] - warp.centre) / warp.width, step_size * doubles(scales)[i] / warp.width
        w = _on_hyperbola(y, warp.cosh, warp.sinh)[0] + reach * doubles(velocity)[i]
        doubles(velocity)[i] = (_on_hyperbola(w, warp.cosh, -warp.sinh)[0] - y) / reach


def warped(warps: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Positions and gradients, of shape (2, count, dimension), in the warped coordinates."""
    if not len(warps):
        return points
    columns, width, points = warps["coordinate"], warps["width"], points.copy()
    w, slope, growth = _on_hyperbola((points[0][:, columns] - warps["centre"]) / width, warps["cosh"], warps["sinh"])
    points[0][:, columns], points[1][:, columns] = width * w, points[1][:, columns] * slope + growth / width
    return points


def estimate_warps(history: list[np.ndarray], most: int, spared: np.ndarray) -> np.ndarray:
    """Warps for up to so many of the most skewed coordinates but the `spared`, from each chain's points."""
    count = min(min(each.shape[1] for each in history), _MOST_POINTS // len(history))
    if count * len(history) < _FEWEST_POINTS:
        return NO_WARPS
    rows = [np.arange(count) * each.shape[1] // count for each in history]
    # The mean squared gradient is the curvature. Where that is even, a warp would only bend the linear correlations.
    squares, counts = np.sum([_on_each_side(*each[:, some]) for each, some in zip(history, rows, strict=True)], 0)
    below, above = squares / counts
    unevenness = np.nan_to_num(np.maximum(below / above, above / below))
    unevenness[spared] = 0.0
    found: list[tuple[Any, ...]] = []
    for tried, i in enumerate(np.argsort(-unevenness)[:most]):
        if unevenness[i] < _UNEVEN or tried >= 2 * len(found) + _MOST_FAILURES:
            break
        points = np.stack([each[:, some, i] for each, some in zip(history, rows, strict=True)], axis=1)
        if warp := _best_warp(i, np.sign(below[i] - above[i]), *points):
            found.append(warp)
    return np.array(found, NO_WARPS.dtype)


def _on_each_side(positions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Below and above each coordinate's mean: the sum of the squared gradients, and then their number."""
    is_above, squares = positions > positions.mean(axis=0), np.square(gradients)
    sides = ~is_above, is_above
    return np.array([[np.einsum("ni,ni->i", squares, side) for side in sides], [side.sum(axis=0) for side in sides]])


def _best_warp(coordinate: int, side: float, x: np.ndarray, gradient: np.ndarray) -> tuple[Any, ...] | None:
    """The shape with the least Fisher divergence from a normal, given the `side` of the long tail."""
    strengths, widths = side * _STRENGTHS, math.sqrt(x.var(axis=1).mean()) * _WIDTHS
    bends = side * np.sort(side * x, axis=None)[((1.0 - _SHARES) * x.size).astype(int)]
    shapes = np.array([bends - widths * np.sinh(strengths / 2), widths, np.cosh(strengths), np.sinh(strengths)])
    centre, width, cosh, sinh = shapes[..., None, None]
    w, slope, growth = _on_hyperbola((x - centre) / width, cosh, sinh)
    roughness = _roughness(w, width * gradient * slope + growth)
    best, before = roughness.argmin(), float(_roughness(x, gradient))
    return (coordinate, *shapes[:, best]) if roughness[best] < min(before / _WORTHWHILE, before**_UNEXPLAINED) else None


def _roughness(x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """1 plus half the Fisher divergence at the best scale, over the last two axes, which are of chains and points.

    Its expectation is sd(x) × sd(g), since Cov(x, g) = −1. Unlike that, no sample puts it below 1.
    """
    x, gradient = (each - each.mean(axis=-1, keepdims=True) for each in (x, gradient))
    xx, gg, xg = (np.einsum("...cn,...cn->...", *pair) for pair in ((x, x), (gradient, gradient), (x, gradient)))
    return 1.0 + (np.sqrt(xx * gg) + xg) / (x.shape[-1] * x.shape[-2])
