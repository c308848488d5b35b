"""Elementwise functions by name, and those made of several nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from quivers.ir.nodes import Axis, Node, Operand, apply, iota, lift
from quivers.ir.ops import reduce, total

_Constructor = Callable[..., Node]

exp: _Constructor = partial(apply, "exp")
expm1: _Constructor = partial(apply, "expm1")
log: _Constructor = partial(apply, "log")
log1p: _Constructor = partial(apply, "log1p")
sqrt: _Constructor = partial(apply, "sqrt")
at_peak: _Constructor = partial(apply, "at_peak")
floor: _Constructor = partial(apply, "floor")
sigmoid: _Constructor = partial(apply, "sigmoid")
softplus: _Constructor = partial(apply, "softplus")
lgamma: _Constructor = partial(apply, "lgamma")
maximum: _Constructor = partial(apply, "maximum")
minimum: _Constructor = partial(apply, "minimum")
equal: _Constructor = partial(apply, "eq")
where: _Constructor = partial(apply, "where")
weigh: _Constructor = partial(apply, "weigh")

# erf(x) / x in powers of x², and the asymptotic series of z Φ(−z) / φ(z) in powers of 1 / z².
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(9)]
_TAIL_SERIES = [(-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(12)]


def sign(x: Node) -> Node:
    return (x > 0.0) - (x < 0.0)


def logit(p: Node) -> Node:
    return p.args[0] if p.op == "sigmoid" else log(p) - log1p(-p)


def is_finite(x: Node) -> Node:
    return abs(x) < math.inf


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """c₀ + c₁x + c₂x² + …"""
    result = lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def logaddexp(a: Operand, b: Operand) -> Node:
    a, b = lift(a), lift(b)
    larger, smaller = where(a < b, b, a), where(a < b, a, b)
    return where(equal(smaller, -math.inf), larger, larger + log1p(exp(smaller - larger)))


def log1mexp(x: Node) -> Node:
    """log(1 − eˣ) for x ≤ 0."""
    return where(x > -math.log(2), log(-expm1(x)), log1p(-exp(x)))


def log_normal_cdf(z: Node) -> Node:
    """log Φ(z). Far to the left erfc underflows, and the asymptotic series takes over."""
    half_tail = 0.5 * apply("erfc", one_sided_abs(z) / math.sqrt(2))
    series = polynomial(1.0 / (z * z), _TAIL_SERIES[:8])
    far = -0.5 * z * z - log(-z) - 0.5 * math.log(2 * math.pi) + log(series)
    return where(z > 0.0, log1p(-half_tail), where(z < -30.0, far, log(half_tail)))


def erf_logit(x: Node) -> Node:
    """The logit of (1 + erf x) / 2, which holds both of its tails and its centre to full precision."""
    size = one_sided_abs(x)
    square, tail, is_far = size * size, apply("erfc", size), size > 12.0
    centre = where(size < 0.25, size * polynomial(square, _ERF_SERIES), 1.0 - tail)
    far_odds = 2 * math.sqrt(math.pi) * size / polynomial(0.5 / square, _TAIL_SERIES)
    result = where(is_far, square, 0.0) + log1p(where(is_far, far_odds - 1.0, 2.0 * centre / tail))
    return where(x > 0.0, result, -result)


def cauchy_logit(x: Node) -> Node:
    """The logit of ½ + atan(x) / π."""
    size = one_sided_abs(x)
    angle = apply("atan", where(size < 1.0, size, 1.0 / size))
    rest = 0.5 * math.pi - angle
    result = log1p(2.0 * where(size < 1.0, angle / rest, rest / angle))
    return where(x > 0.0, result, -result)


def one_sided_abs(x: Node) -> Node:
    """|x| with the derivative −1 at 0, for smooth functions that are computed in two halves."""
    return where(x > 0.0, x, -x)


def softmax(x: Node, axes: Iterable[Axis]) -> Node:
    """Written as one exponential, so that its logarithm cancels exactly."""
    return exp(x - reduce("logsumexp", x, axes))


def every(condition: Node, axes: Iterable[Axis] | None = None) -> Node:
    """Whether the condition holds all along the axes; by default, everywhere."""
    return ~total(~condition, condition.axes if axes is None else axes)


def all_hold(conditions: Iterable[Node]) -> Node:
    """Whether each condition holds everywhere."""
    return math.prod(map(every, dict.fromkeys(conditions)), start=lift(1.0))


def stack(items: Sequence[Operand], axis: Axis) -> Node:
    """The items, one at each position of the axis."""

    def part(start: int, stop: int) -> Node:
        middle = (start + stop) // 2
        if middle == start:
            return lift(items[start])
        return where(iota(axis) < middle, part(start, middle), part(middle, stop))

    return part(0, len(items))
