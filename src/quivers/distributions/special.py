"""Gamma and beta functions and densities, in forms whose large terms never have to cancel."""

from __future__ import annotations

import math

from quivers.ir import Node, Operand, graph, lift
from quivers.ir.functions import expm1, lgamma, log, log1mexp, log1p, logaddexp, minimum, polynomial, weigh, where
from quivers.ir.ops import CONST, DATA

LOG_TWO = math.log(2)
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

_STIRLING_SERIES = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360]
# Below this count or concentration, a plain sum of terms is good to about 1e-10.
_LARGE = 1e5
# Data that reach this are `huge`: the plain sum would err by more than about 1e-9 on a row.
HUGE = 1e6
# Below this shape, a gamma or beta tail near the pole is so close to 1 that its logarithm needs a series of its own.
SMALL_SHAPE = 0.01
# The least variance to report. Concentrations far past its inverse round a density into false modes.
_NARROWEST = 1e-9
_KEEPING_SIZE = ("add", "sub", "mul", "div", "where", "minimum", "gather", "sum")


def log_difference(larger: Node, smaller: Node) -> Node:
    """The logarithm of a difference of two probabilities, from theirs."""
    return where(smaller < larger, larger + log1mexp(smaller - larger), -math.inf)


def log_inflated(chance: Node, holds_zero: Node, log_rest: Node) -> Node:
    """The log probability of a set, where a value is an extra 0 with this chance, and otherwise in it by `log_rest`."""
    drawn = log1p(-chance) + log_rest
    return where(holds_zero, logaddexp(log(chance), drawn), drawn)


def stirling_error(a: Node) -> Node:
    """log Γ(a) − log(√(2π) aᵃ⁻¹ᐟ² e⁻ᵃ)."""
    inverse = 1.0 / a
    series = inverse * polynomial(inverse * inverse, _STIRLING_SERIES)
    return where(a < 10.0, lgamma(a) - (a - 0.5) * log(a) + a - LOG_ROOT_TWO_PI, series)


def log_beta(a: Node, b: Node) -> Node:
    """log B(a, b)."""
    if a.op == b.op == "const":
        first, second = CONST.of(a), CONST.of(b)
        if 0 < min(first, second) <= max(first, second) < 100:
            return lift(math.lgamma(first) + math.lgamma(second) - math.lgamma(first + second))
    errors = stirling_error(a) + stirling_error(b) - stirling_error(a + b)
    return LOG_ROOT_TWO_PI + errors - (a - 0.5) * log1p(b / a) - (b - 0.5) * log1p(a / b) - 0.5 * log(a + b)


def log_choose(n: Node, k: Node) -> Node:
    return where((k > 0.0) & (k < n), -log_beta(k + 1.0, n - k + 1.0) - log1p(n), 0.0)


def log_rising_excess(a: Node, k: Node) -> Node:
    """log(Γ(a + k) / Γ(a)) − k log(a + k) + k, which vanishes as k / a does."""
    return (a - 0.5) * log1p(k / a) + stirling_error(a + k) - stirling_error(a)


def log_gamma_moments(concentration: Node) -> tuple[Node, Node]:
    """Roughly the mean and variance of the logarithm of a gamma variate: the digamma and trigamma functions."""
    shifted = concentration + 0.5
    return log(shifted) - 1.0 / concentration, 1.0 / shifted + 1.0 / (concentration * concentration) + _NARROWEST


def by_size(size: Node, plain: Node, centred: Node, huge: frozenset[str]) -> Node:
    """One of two forms of a density: the plain one errs by about 1e-15 × size, and the centred one is slower.

    Choosing at run time would compute both, so what runs over many rows at every step takes the plain one,
    unless the size comes from data that are `huge`.
    """
    if size.op != "const" and plain.free and plain.axes:
        parts = graph.walk([size], lambda node: node.op in _KEEPING_SIZE)
        if not any(part.op == "data" and DATA.of(part) in huge for part in parts):
            return plain
    return where(size < _LARGE, plain, centred)


def log_gamma_density(x: Node, concentration: Node, rate: Node, huge: frozenset[str]) -> Node:
    plain = weigh(concentration - 1.0, log(x)) - rate * x + (concentration * log(rate) - lgamma(concentration))
    return by_size(concentration, plain, centred_gamma(x, concentration, rate), huge)


def log_beta_density(x: Node, a: Node, b: Node, huge: frozenset[str]) -> Node:
    plain = weigh(a - 1.0, log(x)) + weigh(b - 1.0, log1p(-x)) - log_beta(a, b)
    return by_size(a + b, plain, centred_beta(log(x), log1p(-x), a, b), huge)


def centred_gamma(x: Node, concentration: Node, rate: Operand) -> Node:
    """The gamma log density, from the log ratio of `x` to the mean."""
    return centred_share(log(x) + log(rate), concentration) + log(rate)


def centred_beta(log_x: Node, log_rest: Node, a: Node, b: Node) -> Node:
    """The beta log density, as that of two gammas given their sum."""
    log_sum = log(a + b)
    shares = centred_share(log_x + log_sum, a) + centred_share(log_rest + log_sum, b)
    return shares + log_sum - centred_share(log_sum, a + b)


def centred_share(log_x: Node, a: Node) -> Node:
    """log(xᵃ⁻¹ e⁻ˣ / Γ(a)). Rounding the log ratio moves both large terms alike, so it does no harm."""
    log_ratio = log_x - log(a)
    # The idle `minimum` keeps a sum over rows from being split between the two, which would round them apart.
    large = minimum(weigh(a - 1.0, log_ratio) - a * expm1(log_ratio), math.inf)
    return large - (0.5 * log(a) + LOG_ROOT_TWO_PI + stirling_error(a))
