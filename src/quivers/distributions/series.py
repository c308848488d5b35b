"""The continued fractions, sums and integrals behind `kernel` nodes.

Each kernel gives its value where `partial` is −1, and otherwise its derivative in that operand. Those that
recur take it by a complex step: f'(x) = Im f(x + ih) / h, which subtracts nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quivers.distributions.special import SMALL_SHAPE

_TOLERANCE = 1e-16
_MOST_TERMS = 5_000_000
# From here digamma's asymptotic series is exact to rounding. Its coefficients are listed from the last.
_SHIFT = 12
_DIGAMMA_SERIES = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(40)
# What the kernels call, which `backends/kernels.py` makes known to numba.
HELPERS: list[Callable[..., Any]] = []


def _helper(function: Callable[..., Any]) -> Callable[..., Any]:
    HELPERS.append(function)
    return function


@_helper
def _step(x: float) -> float:
    return 1e-30 * max(abs(x), 1e-120)


@_helper
def _is_negligible(term: Any, total: Any) -> bool:
    return not (abs(term.real) > _TOLERANCE * abs(total.real) or abs(term.imag) > _TOLERANCE * abs(total.imag))


@_helper
def _beta_fraction(a: Any, b: Any, x: Any, rest: Any) -> Any:
    """xᵃ (1 − x)ᵇ / (B(a, b) Iₓ(a, b)), summed as a series of the differences between its convergents.

    This contraction of the fraction meets x − mean only in `gap`, so it holds for x within rounding of 1.
    """
    gap = a * rest - b * x + 1.0
    total = a / (a + 1.0) * gap
    term, inverse = total, 0.0 * total
    for m in range(1, _MOST_TERMS):
        shared = (b - m) * x / (a + (2 * m - 1)) * m
        numerator = shared * ((a + (m - 1)) / (a + (2 * m - 1))) * ((a + b + (m - 1)) * x)
        denominator = m + shared + (a + m) / (a + (2 * m + 1)) * (gap + m * (1.0 + rest))
        earlier, inverse = inverse, 1.0 / (denominator + numerator * inverse)
        term = numerator * inverse if m == 1 else -term * (numerator * inverse * earlier)
        total += term
        if _is_negligible(term, total):
            break
    return total


@_helper
def _log1p(x: complex) -> complex:
    """For an imaginary part that is only a complex step."""
    return complex(math.log1p(x.real), x.imag / (1.0 + x.real))


@_helper
def _log_gamma_rise(z: complex, a: complex) -> complex:
    """log(Γ(z + a) / Γ(z)) for a small `a`, to its own precision: the integral of digamma, after a shift."""
    total = 0j
    for k in range(_SHIFT):
        total -= _log1p(a / (z + k))
    middle = z + (_SHIFT + 0.5 * a)
    inverse = 1.0 / middle
    square, series = inverse * inverse, 0j
    for coefficient in _DIGAMMA_SERIES:
        series = (series + coefficient) * square
    curvature = -square * (1.0 + inverse + 0.5 * square - square * square / 6.0)
    return total + a * (_log1p(middle - 1.0) - 0.5 * inverse - series + a * a / 24.0 * curvature)


@_helper
def _log_beta_excess(a: complex, b: complex, x: complex) -> complex:
    """log Iₓ(a, b) − a log(x (1 + b)), by the power series of the integral. Every term shrinks with a."""
    power, total = 1.0 + 0j, 0j
    for n in range(1, _MOST_TERMS):
        power *= (n - b) * x / n
        total += power / (a + n)
        if _is_negligible(power, total):
            break
    return _log1p(a * total) + _log_gamma_rise(b, a) - _log_gamma_rise(1.0 + 0j, a) - a * _log1p(b)


def log_beta_series(partial: float, a: float, b: float, x: float, rest: float) -> float:
    """The log of the continued fraction. Where `a` is below `SMALL_SHAPE`, the excess instead."""
    if not (a > 0.0 and b > 0.0 and x >= 0.0 and rest >= 0.0 and a + b + x + rest < math.inf):
        return math.nan
    if partial < 0:
        return (
            _log_beta_excess(a + 0j, b + 0j, x + 0j).real
            if a < SMALL_SHAPE
            else math.log(_beta_fraction(a, b, x, rest))
        )
    step = _step((a, b, x, rest)[int(partial)])
    shift = 1j * step
    moved = a + shift * (partial == 0), b + shift * (partial == 1), x + shift * (partial == 2)
    if a < SMALL_SHAPE:
        return _log_beta_excess(*moved).imag / step
    value = _beta_fraction(*moved, rest + shift * (partial == 3))
    return value.imag / value.real / step


def log_beta_binomial_sum(partial: float, x: float, n: float, a: float, b: float) -> float:
    """log(P(0 < X ≤ x) / P(X = x)), by the ratios of neighbouring probabilities."""
    if not (0.0 <= x <= n < 2.0**53 and 0.0 < a < math.inf and 0.0 < b < math.inf):
        return math.nan
    if 0 <= partial < 2:
        return 0.0
    step = _step(a if partial == 2 else b)
    a_step, b_step = a + 1j * step * (partial == 2), b + 1j * step * (partial == 3)
    term, total, log_scale = 1.0 + 0j, 1.0 + 0j, 0.0
    for k in range(int(x), 1, -1):
        term *= k / (n - k + 1.0) * (b_step + (n - k)) / (a_step + (k - 1))
        total += term
        if total.real > 1e100:
            log_scale += math.log(total.real)
            term, total = term / total.real, total / total.real
        # With both concentrations at least 1 there is one mode, so small terms only get smaller.
        if min(a, b) >= 1.0 and _is_negligible(term * k, total):
            break
    return math.log(total.real) + log_scale if partial < 0 else total.imag / total.real / step


@_helper
def _versine(angle: float) -> float:
    return 2.0 * math.sin(0.5 * angle) ** 2


@_helper
def _monotone_integrals(near: float, far: float, concentration: float) -> tuple[float, float]:
    """With v = 1 − cos t and 0 ≤ near ≤ far ≤ π: log ∫ exp(−κv) dt, and the mean of v under it."""
    least = _versine(near)
    reach = 0.5 * least + 20.0 / concentration  # beyond it the integrand has fallen by e⁻⁴⁰
    half = 0.5 * (min(far, 2.0 * math.asin(math.sqrt(reach)) if reach < 1.0 else far) - near)
    mass = moment = 0.0
    for i in range(len(_NODES)):
        offset = half * (1.0 + _NODES[i])
        rise = 2.0 * math.sin(near + 0.5 * offset) * math.sin(0.5 * offset)
        weight = _WEIGHTS[i] * math.exp(-concentration * rise)
        mass, moment = mass + weight, moment + weight * rise
    return math.log(max(half, 0.0) * mass) - concentration * least, least + moment / mass


def log_von_mises_integral(partial: float, start: float, stop: float, concentration: float, unused: float) -> float:
    """log ∫ exp(κ(cos t − 1)) dt, in pieces on which the integrand is monotone."""
    if not (abs(start) + abs(stop) < 1e6 and 0.0 <= concentration < math.inf):
        return math.nan
    total, mean = -math.inf, 0.0
    for turn in range(math.floor(start / math.pi), math.ceil(stop / math.pi)):
        left, right = max(start, turn * math.pi), min(stop, (turn + 1) * math.pi)
        peak = (turn + turn % 2) * math.pi
        near, far = (peak - right, peak - left) if turn % 2 else (left - peak, right - peak)
        piece, piece_mean = _monotone_integrals(near, far, concentration)
        if piece > -math.inf:
            total = np.logaddexp(total, piece)
            mean += math.exp(piece - total) * (piece_mean - mean)
    if partial < 0:
        return total
    if partial < 2:
        derivative = math.exp(-concentration * _versine(stop if partial else start) - total)
        return derivative if partial else -derivative
    return -mean if partial == 2 else 0.0


@_helper
def _mills_ratio(t: float) -> float:
    """Φ(−t) / φ(t), for t ≥ 0."""
    if t < 5.0:
        return math.sqrt(0.5 * math.pi) * math.erfc(t / math.sqrt(2.0)) * math.exp(0.5 * t * t)
    fraction = t
    for k in range(30, 0, -1):
        fraction = t + k / fraction
    return 1.0 / fraction


def log_skew_normal_tail(partial: float, size: float, skewness: float, unused: float, also_unused: float) -> float:
    """log P(Z ≤ −size), where neither operand is negative. It is ∫ exp(−size² (1 + x²) / 2) / (π (1 + x²)) dx.

    The integral starts at `skewness`, and is taken in t = asinh(x) − asinh(skewness), where it falls at least as e⁻ᵗ.
    """
    if not (size >= 0.0 and 0.0 <= skewness < math.inf):
        return math.nan
    secant = math.hypot(1.0, skewness)
    exponent = 0.5 * (size * secant) ** 2
    if partial > 1 or exponent == math.inf:
        return -math.inf if partial < 0 else 0.0
    # In units of `secant`, x starts at `sine`, and the integrand has fallen by e⁻⁴⁰ at `last`.
    sine, reach = skewness / secant, 40.0 / max(exponent, 1e-40)
    last = math.sqrt(sine * sine + reach)
    length = min(math.asinh(reach / (last + sine * math.hypot(1.0 / secant, last))), 40.0)
    panels = math.ceil(length / 3.0)
    half, total = 0.5 * length / panels, 0.0
    for panel in range(panels):
        for i in range(len(_NODES)):
            grown = math.expm1(half * (2 * panel + 1 + _NODES[i]))
            versine = 0.5 * grown * grown / (1.0 + grown)
            sinh = grown - versine
            rise = sine * versine + sinh
            total += _WEIGHTS[i] * math.exp(-exponent * rise * (rise + 2.0 * sine)) / (1.0 + versine + sine * sinh)
    if partial < 0:
        return math.log(half * total / math.pi) - math.log(secant) - exponent
    return -(secant * _mills_ratio(skewness * size) if partial == 0 else 1.0 / secant) / (half * total)
