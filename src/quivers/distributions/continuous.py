"""The continuous families of scalars: on the real line, on a part of it, and on the circle."""

from __future__ import annotations

import math

from quivers.distributions import series
from quivers.distributions.family import (
    NOT_NEGATIVE,
    POSITIVE,
    Condition,
    Family,
    LocationScale,
    Parameter,
    Rule,
    builtin,
)
from quivers.distributions.special import (
    LOG_ROOT_TWO_PI,
    LOG_TWO,
    SMALL_SHAPE,
    log_beta_density,
    log_gamma_density,
    log_gamma_moments,
)
from quivers.distributions.supports import Circle, Interval, Support
from quivers.distributions.tails import (
    log_beta_tail,
    log_extreme_tail,
    log_gamma_tail,
    log_half_student_tail,
    log_student_density,
)
from quivers.ir import Axes, Node, Operand, apply, const, kernel
from quivers.ir.functions import (
    equal,
    exp,
    floor,
    is_finite,
    log,
    log1mexp,
    log1p,
    log_normal_cdf,
    logaddexp,
    minimum,
    one_sided_abs,
    polynomial,
    softplus,
    sqrt,
    weigh,
    where,
)

_INNER_FRACTION = Rule("must be above 0 and below 1", lambda x, event: (x > 0.0) & (x < 1.0))
_TURN = 2 * math.pi
# I₀(κ) in powers of κ²/4, and √(2πκ) e⁻ᵏ I₀(κ) in powers of 1/κ. Both reach rounding error at κ = 20.
_NEAR_SERIES = [1 / math.factorial(k) ** 2 for k in range(36)]
_FAR_SERIES = [math.prod(range(1, 2 * k, 2)) ** 2 / (math.factorial(k) * 8**k) for k in range(22)]


@builtin
class Flat(Family):
    proper = False

    def log_density(self, x: Node) -> Node:
        return const(0.0)


class Located(Family):
    """The distribution of loc + scale × Z."""

    loc = Parameter()
    scale = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return self.log_standard_density((x - self.loc) / self.scale) - log(self.scale)

    def log_standard_density(self, z: Node) -> Node:
        raise NotImplementedError

    def location_scale(self) -> LocationScale | None:
        return LocationScale(self.loc, self.scale)


class Symmetric(Located):
    def log_tail(self, x: Node, upper: bool) -> Node:
        if x is self.loc:
            return const(-LOG_TWO)
        z = (x - self.loc) / self.scale
        return self.log_standard_cdf(-z if upper else z)

    def log_enclosing_tails(self, low: Node, high: Node) -> tuple[Node, Node]:
        ends = self.mirrored_bounds(low, high)
        larger, smaller = (where(equal(abs(z), math.inf), minimum(z, 0.0), self.log_standard_cdf(z)) for z in ends)
        return larger, smaller

    def mirrored_bounds(self, low: Node, high: Node) -> tuple[Node, Node]:
        """The upper and lower bound of Z or −Z, whichever starts left of 0. So two tails serve for all four."""
        start, stop = ((bound - self.loc) / self.scale for bound in (low, high))
        return where(start < 0.0, stop, -start), where(start < 0.0, start, -stop)

    def log_standard_cdf(self, z: Node) -> Node:
        beyond = self.log_size_tail(one_sided_abs(z), True) - LOG_TWO
        return where(z > 0.0, log1p(-exp(beyond)), beyond)

    def log_size_tail(self, size: Node, upper: bool) -> Node:
        """A tail of |Z|."""
        raise NotImplementedError


@builtin
class Normal(Symmetric):
    gaussian = True

    def log_standard_density(self, z: Node) -> Node:
        return -0.5 * (z * z) - LOG_ROOT_TWO_PI

    def log_standard_cdf(self, z: Node) -> Node:
        return log_normal_cdf(z)

    def log_size_tail(self, size: Node, upper: bool) -> Node:
        if upper:
            return log_normal_cdf(-size) + LOG_TWO
        scaled = size / math.sqrt(2)
        return where(size < 1.0, log(apply("erf", scaled)), log1p(-apply("erfc", scaled)))


@builtin
class StudentT(Symmetric):
    df = Parameter(POSITIVE)
    loc = Parameter(default=0.0)
    scale = Parameter(POSITIVE, default=1.0)

    def log_standard_density(self, z: Node) -> Node:
        return log_student_density(z, self.df)

    def log_size_tail(self, size: Node, upper: bool) -> Node:
        return log_half_student_tail(size, self.df, upper)

    def log_enclosing_tails(self, low: Node, high: Node) -> tuple[Node, Node]:
        """With a tiny `df` every tail is nearly ½, so the masses are measured from the centre."""
        stop, start = self.mirrored_bounds(low, high)
        inner, outer = (self.log_size_tail(one_sided_abs(z), False) - LOG_TWO for z in (stop, start))
        central = where(stop > 0.0, logaddexp(inner, outer), outer), where(stop > 0.0, -math.inf, inner)
        is_central = (start < stop) & (inner < -2 * LOG_TWO) & (outer < -2 * LOG_TWO)
        larger, smaller = (
            where(self.df < SMALL_SHAPE, where(is_central, part, tail), tail)
            for part, tail in zip(central, super().log_enclosing_tails(low, high), strict=True)
        )
        return larger, smaller


@builtin
class Cauchy(Symmetric):
    def log_standard_density(self, z: Node) -> Node:
        return -log1p(z * z) - math.log(math.pi)

    def log_size_tail(self, size: Node, upper: bool) -> Node:
        is_small = size < 1.0
        near = apply("atan", where(is_small, size, 1.0 / size)) * (2 / math.pi)
        return where(is_small, log1p(-near), log(near)) if upper else where(is_small, log(near), log1p(-near))


@builtin
class Laplace(Symmetric):
    def log_standard_density(self, z: Node) -> Node:
        return -abs(z) - LOG_TWO

    def log_standard_cdf(self, z: Node) -> Node:
        return where(z > 0.0, log1p(-0.5 * exp(-z)), z - LOG_TWO)


@builtin
class Logistic(Symmetric):
    def log_standard_density(self, z: Node) -> Node:
        size = one_sided_abs(z)
        return -size - 2.0 * softplus(-size)

    def log_standard_cdf(self, z: Node) -> Node:
        return -softplus(-z)


@builtin
class Gumbel(Located):
    def log_standard_density(self, z: Node) -> Node:
        return -z - exp(-z)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_extreme_tail((self.loc - x) / self.scale, not upper)


class Half(Family):
    """The distribution of |X|, where X is of the family `whole` about 0."""

    scale = Parameter(POSITIVE)
    whole: type[Symmetric]

    @property
    def centred(self) -> Symmetric:
        return self.whole({**self.arguments, "loc": const(0.0)})

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, math.inf

    def log_density(self, x: Node) -> Node:
        return self.centred.log_density(x) + LOG_TWO

    def log_tail(self, x: Node, upper: bool) -> Node:
        return self.centred.log_size_tail(x / self.scale, upper)

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        """The coordinate is a logarithm, which a scale only shifts."""
        return LocationScale(log(self.scale), const(1.0))


@builtin
class HalfNormal(Half):
    whole = Normal


@builtin
class HalfCauchy(Half):
    whole = Cauchy


@builtin
class HalfStudentT(Half):
    whole = StudentT
    df = Parameter(POSITIVE)


class Positive(Family):
    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, math.inf


@builtin
class LogNormal(Positive):
    excludes_zero = True
    loc = Parameter()
    scale = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return Normal(self.arguments).log_density(log(x)) - log(x)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return Normal(self.arguments).log_tail(log(x), upper)

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        return LocationScale(self.loc, self.scale)


@builtin
class Exponential(Positive):
    rate = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return log(self.rate) - self.rate * x

    def log_tail(self, x: Node, upper: bool) -> Node:
        return -(self.rate * x) if upper else log_extreme_tail(log(self.rate) + log(x), False)

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        return LocationScale(-log(self.rate), const(1.0))


@builtin
class Gamma(Positive):
    forms = (("concentration", "rate"), ("mean", "shape"))
    concentration = Parameter(POSITIVE)
    rate = Parameter(POSITIVE)
    mean = Parameter(POSITIVE)
    shape = Parameter(POSITIVE)

    def implied(self) -> dict[str, Node]:
        return {"concentration": self.shape, "rate": self.shape / self.mean} if "mean" in self.arguments else {}

    def log_density(self, x: Node) -> Node:
        return log_gamma_density(x, self.concentration, self.rate, self.huge)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_gamma_tail(x, self.concentration, self.rate, upper)

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        mean, variance = log_gamma_moments(self.concentration)
        return LocationScale(mean - log(self.rate), sqrt(variance))


@builtin
class InverseGamma(Positive):
    excludes_zero = True
    concentration = Parameter(POSITIVE)
    rate = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return log_gamma_density(1.0 / x, self.concentration, self.rate, self.huge) - 2.0 * log(x)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_gamma_tail(1.0 / x, self.concentration, self.rate, not upper)

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        mean, variance = log_gamma_moments(self.concentration)
        return LocationScale(-(mean - log(self.rate)), sqrt(variance))


@builtin
class Chi2(Positive):
    df = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return log_gamma_density(x, 0.5 * self.df, const(0.5), self.huge)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_gamma_tail(x, 0.5 * self.df, 0.5, upper)


@builtin
class Weibull(Positive):
    scale = Parameter(POSITIVE)
    concentration = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        log_ratio, power = log(x) - log(self.scale), self.concentration
        return weigh(power - 1.0, log_ratio) - exp(weigh(power, log_ratio)) + (log(power) - log(self.scale))

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_extreme_tail(self.concentration * (log(x) - log(self.scale)), upper)


@builtin
class Pareto(Family):
    excludes_zero = True
    scale = Parameter(POSITIVE)
    alpha = Parameter(POSITIVE)

    def ends(self) -> tuple[Operand, Operand]:
        return self.scale, math.inf

    def log_density(self, x: Node) -> Node:
        return log(self.alpha) - log(x) - self.alpha * (log(x) - log(self.scale))

    def log_tail(self, x: Node, upper: bool) -> Node:
        beyond = -self.alpha * log1p((x - self.scale) / self.scale)
        return beyond if upper else log1mexp(beyond)


@builtin
class Beta(Family):
    forms = (("concentration1", "concentration0"), ("mean", "precision"))
    concentration1 = Parameter(POSITIVE)
    concentration0 = Parameter(POSITIVE)
    mean = Parameter(_INNER_FRACTION)
    precision = Parameter(POSITIVE)

    def implied(self) -> dict[str, Node]:
        if "mean" not in self.arguments:
            return {}
        return {"concentration1": self.mean * self.precision, "concentration0": (1.0 - self.mean) * self.precision}

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, 1.0

    def log_density(self, x: Node) -> Node:
        return log_beta_density(x, self.concentration1, self.concentration0, self.huge)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_beta_tail(x, self.concentration1, self.concentration0, upper)

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        """The coordinate is the log ratio of two gamma variates."""
        means, variances = zip(*map(log_gamma_moments, (self.concentration1, self.concentration0)), strict=True)
        return LocationScale(means[0] - means[1], sqrt(variances[0] + variances[1]))


@builtin
class Uniform(Family):
    low = Parameter()
    high = Parameter()

    def conditions(self) -> list[Condition]:
        return [*super().conditions(), Condition(self.low < self.high, self.low, "`low` must be below `high`")]

    def ends(self) -> tuple[Operand, Operand]:
        return self.low, self.high

    def log_density(self, x: Node) -> Node:
        return -log(self.high - self.low)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log(self.high - x if upper else x - self.low) - log(self.high - self.low)


@builtin
class VonMises(Family):
    """Tails are measured from −π to π. A bound replaces its end, so that an arc may cross ±π."""

    periodic = True
    loc = Parameter(periodic=True)
    concentration = Parameter(NOT_NEGATIVE)

    def interval(self, axes: Axes, low: Node | None, high: Node | None) -> Interval:
        return Interval(axes, (_or_end(low, -math.pi),), (_or_end(high, math.pi),))

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        return Circle(axes) if low is None and high is None else self.interval(axes, low, high)

    def canonical(self, x: Node) -> Node:
        return where(abs(x) > math.pi, x - _TURN * floor(x / _TURN + 0.5), x)

    def log_density(self, x: Node) -> Node:
        half_chord = apply("sin", 0.5 * (x - self.loc))
        return -2.0 * self.concentration * (half_chord * half_chord) - self._log_normaliser

    def log_mass(self, low: Node | None, high: Node | None) -> Node:
        start, stop = _or_end(low, -math.pi) - self.loc, _or_end(high, math.pi) - self.loc
        return kernel(series.log_von_mises_integral, start, stop, self.concentration) - self._log_normaliser

    @property
    def _log_normaliser(self) -> Node:
        """log(2π e⁻ᵏ I₀(κ))."""
        kappa = self.concentration
        near = log(_TURN * polynomial(0.25 * kappa * kappa, _NEAR_SERIES)) - kappa
        return where(kappa < 20.0, near, log(sqrt(_TURN / kappa) * polynomial(1.0 / kappa, _FAR_SERIES)))


def _or_end(bound: Node | None, end: float) -> Node:
    return const(end) if bound is None else where(is_finite(bound), bound, end)
