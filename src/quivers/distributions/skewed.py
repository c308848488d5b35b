"""Skewed families: those made from a normal, those of waiting times, and those of extreme values."""

from __future__ import annotations

import math

from quivers.distributions import series
from quivers.distributions.continuous import Located, Logistic, Normal, Positive
from quivers.distributions.family import GAUSS_POINTS, POSITIVE, Family, LocationScale, Parameter, builtin
from quivers.distributions.special import LOG_ROOT_TWO_PI, LOG_TWO, log_difference
from quivers.distributions.supports import Support
from quivers.distributions.tails import log_extreme_tail
from quivers.ir import Node, Operand, const, kernel
from quivers.ir.functions import (
    exp,
    log,
    log1mexp,
    log1p,
    log_normal_cdf,
    logaddexp,
    maximum,
    one_sided_abs,
    polynomial,
    sqrt,
    weigh,
    where,
)

_STANDARD_NORMAL = Normal({"loc": const(0.0), "scale": const(1.0)})
# From `_FAR`, t Φ(−t) / φ(t) is 1 − P(1 / t²) / t², where P has these coefficients.
_FAR, _MILLS_SERIES = 20.0, [(-1) ** k * math.prod(range(1, 2 * k + 2, 2)) for k in range(10)]
# Over a relative step below this, a function's change comes from integrating its derivative.
_SHORT = 0.003
# log(1 + w) / w in powers of w, which serves up to `_NEAR_ZERO`.
_NEAR_ZERO = 0.01
_LOG_SERIES = [(-1) ** k / (k + 1) for k in range(9)]


@builtin
class SkewNormal(Located):
    """Its standard density is 2 φ(z) Φ(skewness × z)."""

    forms = (("loc", "scale", "skewness"),)
    skewness = Parameter()

    def log_standard_density(self, z: Node) -> Node:
        return _STANDARD_NORMAL.log_standard_density(z) + log_normal_cdf(self.skewness * z) + LOG_TWO

    def log_tail(self, x: Node, upper: bool) -> Node:
        """|Z| is half-normal whatever the skewness, so one integral gives every tail without cancellation."""
        z = (x - self.loc) / self.scale
        size = one_sided_abs(z)
        thin = kernel(series.log_skew_normal_tail, size, one_sided_abs(self.skewness))
        thick = log_difference(_STANDARD_NORMAL.log_size_tail(size, True), thin)
        left, right = where(self.skewness > 0.0, thin, thick), where(self.skewness > 0.0, thick, thin)
        own, other = (right, left) if upper else (left, right)
        with_centre = where(
            other < -LOG_TWO, log1p(-exp(other)), logaddexp(_STANDARD_NORMAL.log_size_tail(size, False), own)
        )
        return where(z > 0.0, own, with_centre) if upper else where(z > 0.0, with_centre, own)


@builtin
class ExGaussian(Family):
    """A normal variable plus an exponential one."""

    loc = Parameter()
    scale = Parameter(POSITIVE)
    rate = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return log(self.rate) + _log_carried_past((x - self.loc) / self.scale, self.rate * self.scale)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return _log_ex_gaussian_tail((x - self.loc) / self.scale, self.rate * self.scale, upper)


@builtin
class InverseGaussian(Positive):
    """When a Brownian motion with drift first passes a level. Its variance is mean³ / concentration."""

    excludes_zero = True
    mean = Parameter(POSITIVE)
    concentration = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        excess = (x - self.mean) / self.mean
        exponent = 0.5 * self.concentration * (excess * (excess / x))
        return 0.5 * log(self.concentration) - 1.5 * log(x) - LOG_ROOT_TWO_PI - exponent

    def log_tail(self, x: Node, upper: bool) -> Node:
        """Each is the opposite tail of an `ExGaussian`."""
        root = sqrt(self.concentration) / sqrt(x)
        return _log_ex_gaussian_tail(root * (self.mean - x) / self.mean, 2.0 * root, not upper)

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        variance = log1p(self.mean / self.concentration)
        return LocationScale(log(self.mean) - 0.5 * variance, sqrt(variance))


def _log_mills_ratio(t: Node) -> Node:
    """log(Φ(−t) / φ(t))."""
    inverse = 1.0 / (t * t)
    far = log1p(-inverse * polynomial(inverse, _MILLS_SERIES)) - log(t)
    return where(t > _FAR, far, log_normal_cdf(-t) - _STANDARD_NORMAL.log_standard_density(t))


def _mills_decay(t: Node) -> Node:
    """Minus the derivative of `_log_mills_ratio`."""
    inverse = 1.0 / (t * t)
    rest = polynomial(inverse, _MILLS_SERIES)
    return where(t > _FAR, rest / (t * (1.0 - inverse * rest)), exp(-_log_mills_ratio(t)) - t)


def _log_carried_past(z: Node, rate: Node) -> Node:
    """log P(Z ≤ z < Z + E), for a standard normal Z and an exponential E of this rate."""
    gap = rate - z
    inverse = 1.0 / (gap * gap)
    far = _STANDARD_NORMAL.log_standard_density(z) + log((1.0 - inverse * polynomial(inverse, _MILLS_SERIES)) / gap)
    return where(gap > _FAR, far, rate * (0.5 * rate - z) + log_normal_cdf(-gap))


def _log_ex_gaussian_tail(z: Node, rate: Node, upper: bool) -> Node:
    """The lower tail is Φ(z) less what E carries past z. Their log ratio is a fall in the log Mills ratio."""
    log_below, log_carried = log_normal_cdf(z), _log_carried_past(z, rate)
    subtracted = where(z > 0.0, log_below - log_carried, _log_mills_ratio(-z) - _log_mills_ratio(rate - z))
    first, second = (_mills_decay(at * rate - z) for at in GAUSS_POINTS)
    fall = where(rate < _SHORT * maximum(-z, 1.0), 0.5 * rate * (first + second), subtracted)
    lower = log_below + log1mexp(-fall)
    if not upper:
        return lower
    return where(lower < -LOG_TWO, log1p(-exp(lower)), logaddexp(log_normal_cdf(-z), log_carried))


@builtin
class LogLogistic(Positive):
    """`scale` is its median."""

    excludes_zero = True
    scale = Parameter(POSITIVE)
    concentration = Parameter(POSITIVE)

    @property
    def of_logarithm(self) -> Logistic:
        return Logistic({"loc": log(self.scale), "scale": 1.0 / self.concentration})

    def log_density(self, x: Node) -> Node:
        return self.of_logarithm.log_density(log(x)) - log(x)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return self.of_logarithm.log_tail(log(x), upper)

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        return self.of_logarithm.location_scale()


class Generalized(Family):
    """The distribution of loc + scale × (exp(ξY) − 1) / ξ, where ξ is `concentration`. At 0 that is loc + scale × Y."""

    loc = Parameter()
    scale = Parameter(POSITIVE)
    concentration = Parameter()

    @property
    def end(self) -> Node:
        """The value as ξY falls to −∞."""
        return self.loc - self.scale / self.concentration

    def reduced(self, x: Node) -> Node:
        """The value of Y. A series keeps it and its gradient right as ξ passes through 0."""
        z = (x - self.loc) / self.scale
        w = weigh(self.concentration, z)
        return where(abs(w) < _NEAR_ZERO, z * polynomial(w, _LOG_SERIES), log1p(maximum(w, -1.0)) / self.concentration)


@builtin
class GeneralizedExtremeValue(Generalized):
    """Y is a Gumbel variable."""

    def ends(self) -> tuple[Operand, Operand]:
        return where(self.concentration > 0.0, self.end, -math.inf), where(self.concentration < 0.0, self.end, math.inf)

    def log_density(self, x: Node) -> Node:
        y = self.reduced(x)
        return where(y > -math.inf, -weigh(1.0 + self.concentration, y) - exp(-y), -math.inf) - log(self.scale)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_extreme_tail(-self.reduced(x), not upper)


@builtin
class GeneralizedPareto(Generalized):
    """Y is an exponential variable."""

    def ends(self) -> tuple[Operand, Operand]:
        return self.loc, where(self.concentration < 0.0, self.end, math.inf)

    def log_density(self, x: Node) -> Node:
        return -weigh(1.0 + self.concentration, self.reduced(x)) - log(self.scale)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return -self.reduced(x) if upper else log1mexp(-self.reduced(x))
