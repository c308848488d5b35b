"""Logarithms of tail probabilities that several families share, accurate however small they are."""

from __future__ import annotations

import math

from quivers.distributions import series
from quivers.distributions.special import SMALL_SHAPE, centred_beta, centred_share, log_beta
from quivers.ir import Node, Operand, const, kernel
from quivers.ir.functions import exp, log, log1mexp, log1p, where

# A beta variable whose other concentration is this large is a scaled gamma variable, to the last digit.
_ENDLESS = 2.0**200
# Below this, three terms give log((1 − e⁻ᴴ) / H).
_SMALL_HAZARD = 0.02


def log_gamma_tail(x: Node, concentration: Node, rate: Operand, upper: bool) -> Node:
    scaled, log_scaled = x * rate, log(x) + log(rate)
    on_left = scaled < concentration + 1.0
    summed = _log_series(on_left, concentration, _ENDLESS, scaled / _ENDLESS, 1.0)
    near = where(scaled < math.inf, centred_share(log_scaled, concentration) + log_scaled - summed, -math.inf)
    return _either_tail(_or_at_pole(near, on_left, concentration, log_scaled, summed), on_left, upper)


def log_beta_tail(x: Node, a: Node, b: Node, upper: bool) -> Node:
    rest, log_x, log_rest = 1.0 - x, log(x), log1p(-x)
    on_left = (b + 1.0) * x < (a + 1.0) * rest
    summed = _log_series(on_left, a, b, x, rest)
    near = centred_beta(log_x, log_rest, a, b) + log_x + log_rest - summed
    near = _or_at_pole(near, on_left, a, log_x + log1p(b), summed)
    near = _or_at_pole(near, ~on_left, b, log_rest + log1p(a), summed)
    return _either_tail(near, on_left, upper)


def log_student_density(z: Node, df: Node) -> Node:
    return -0.5 * (df + 1.0) * log1p(z * z / df) - (log_beta(0.5 * df, const(0.5)) + 0.5 * log(df))


def log_half_student_tail(size: Node, df: Node, upper: bool) -> Node:
    """For |T|, where T has Student's distribution. T² / (df + T²) is beta."""
    ratio = size * size / df
    on_left = (df + 2.0) * ratio < 3.0
    rest = 1.0 / (1.0 + ratio)
    summed = _log_series(on_left, 0.5, 0.5 * df, where(ratio < 1.0, ratio * rest, 1.0 - rest), rest)
    per_size = log_student_density(size, df) - summed
    log_rest = -where(ratio < math.inf, log1p(ratio), 2.0 * log(size) - log(df))
    near = _or_at_pole(log(size) + per_size, ~on_left, 0.5 * df, log_rest + math.log(1.5), summed)
    if not upper:
        return _either_tail(near, on_left, upper)
    # Without a logarithm of the size, the derivative at 0 is finite.
    return where(on_left, log1p(-(size * exp(per_size))), near)


def log_extreme_tail(log_hazard: Node, survives: bool) -> Node:
    """log exp(−H) if `survives`, else log(1 − exp(−H)), from the logarithm of the cumulative hazard H."""
    hazard = exp(log_hazard)
    if survives:
        return -hazard
    # A sum over rows makes a product of this one plain logarithm. Written as `1 - S`, it would become a slower `expm1`.
    is_small, survival, square = hazard < _SMALL_HAZARD, exp(-hazard), hazard * hazard
    rounded = -survival + 1.0
    near = log_hazard - 0.5 * hazard + square * (1 / 24 - square * (1 / 2880))
    return log(where(is_small, 1.0, rounded)) + where(is_small, near, (1.0 - rounded) - survival)


def _log_series(on_left: Node, a: Operand, b: Operand, x: Operand, rest: Operand) -> Node:
    """The continued fraction or series of the tail on whose side `x` lies, where it converges fast."""
    pairs = [(a, b), (b, a), (x, rest), (rest, x)]
    return kernel(series.log_beta_series, *(where(on_left, left, right) for left, right in pairs))


def _or_at_pole(near: Node, is_side: Node, shape: Node, log_distance: Node, summed: Node) -> Node:
    """With a small shape the nearer tail is almost 1, and the other is as accurate as this logarithm of it."""
    return where(shape < SMALL_SHAPE, where(is_side, shape * log_distance + summed, near), near)


def _either_tail(near: Node, on_left: Node, upper: bool) -> Node:
    return where(on_left, log1mexp(near), near) if upper else where(on_left, near, log1mexp(near))
