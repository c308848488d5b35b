"""The families on the whole real line, and the halves of the symmetric ones."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from quivers.distributions import variates
from quivers.distributions.conditions import POSITIVE
from quivers.distributions.law import Law, Parameter, Values
from quivers.distributions.special import LOG_ROOT_TWO_PI, LOG_TWO, SMALL_SHAPE
from quivers.distributions.tails import log_extreme_tail, log_half_student_tail, log_student_density
from quivers.ir import Node, Operand, apply, const
from quivers.ir.functions import (
    abs_with_slope,
    equal,
    exp,
    log,
    log1p,
    log_normal_cdf,
    logaddexp,
    minimum,
    softplus,
    where,
)


class Flat(Law):
    proper = False

    def log_density(self, x: Node) -> Node:
        return const(0.0)


class Located(Law):
    """The law of loc + scale × Z."""

    loc = Parameter()
    scale = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return self.log_standard_density((x - self.loc) / self.scale) - log(self.scale)

    def log_standard_density(self, z: Node) -> Node:
        raise NotImplementedError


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
        beyond = self.log_size_tail(abs_with_slope(z), True) - LOG_TWO
        return where(z > 0.0, log1p(-exp(beyond)), beyond)

    def log_size_tail(self, size: Node, upper: bool) -> Node:
        """A tail of |Z|."""
        raise NotImplementedError


class Normal(Symmetric):
    def log_standard_density(self, z: Node) -> Node:
        return -0.5 * (z * z) - LOG_ROOT_TWO_PI

    def log_standard_cdf(self, z: Node) -> Node:
        return log_normal_cdf(z)

    def log_size_tail(self, size: Node, upper: bool) -> Node:
        if upper:
            return log_normal_cdf(-size) + LOG_TWO
        scaled = size / math.sqrt(2)
        return where(size < 1.0, log(apply("erf", scaled)), log1p(-apply("erfc", scaled)))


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
        inner, outer = (self.log_size_tail(abs_with_slope(z), False) - LOG_TWO for z in (stop, start))
        central = where(stop > 0.0, logaddexp(inner, outer), outer), where(stop > 0.0, -math.inf, inner)
        is_central = (start < stop) & (inner < -2 * LOG_TWO) & (outer < -2 * LOG_TWO)
        larger, smaller = (
            where(self.df < SMALL_SHAPE, where(is_central, part, tail), tail)
            for part, tail in zip(central, super().log_enclosing_tails(low, high), strict=True)
        )
        return larger, smaller

    def draw(self, values: Values) -> Tensor:
        half_df = 0.5 * values(self.df)
        log_spread = values(self.scale).log() + 0.5 * (half_df.log() - variates.log_gamma(half_df))
        z = torch.randn_like(half_df)
        return values(self.loc) + z.sign() * variates.from_log(z.abs().log() + log_spread)


class Cauchy(Symmetric):
    def log_standard_density(self, z: Node) -> Node:
        return -log1p(z * z) - math.log(math.pi)

    def log_size_tail(self, size: Node, upper: bool) -> Node:
        is_small = size < 1.0
        near = apply("atan", where(is_small, size, 1.0 / size)) * (2 / math.pi)
        return where(is_small, log1p(-near), log(near)) if upper else where(is_small, log(near), log1p(-near))


class Laplace(Symmetric):
    def log_standard_density(self, z: Node) -> Node:
        return -abs(z) - LOG_TWO

    def log_standard_cdf(self, z: Node) -> Node:
        return where(z > 0.0, log1p(-0.5 * exp(-z)), z - LOG_TWO)


class Logistic(Symmetric):
    def log_standard_density(self, z: Node) -> Node:
        size = abs_with_slope(z)
        return -size - 2.0 * softplus(-size)

    def log_standard_cdf(self, z: Node) -> Node:
        return -softplus(-z)

    def draw(self, values: Values) -> Tensor:
        loc = values(self.loc)
        return loc + values(self.scale) * torch.rand_like(loc).logit(2.0**-53)


class Gumbel(Located):
    def log_standard_density(self, z: Node) -> Node:
        return -z - exp(-z)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_extreme_tail((self.loc - x) / self.scale, not upper)


class Half(Law):
    """The law of |X|, where X has the law `whole` about 0."""

    scale = Parameter(POSITIVE)
    whole: type[Symmetric]

    @property
    def _centred(self) -> Symmetric:
        return self.whole({**self.arguments, "loc": const(0.0)})

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, math.inf

    def log_density(self, x: Node) -> Node:
        return self._centred.log_density(x) + LOG_TWO

    def log_tail(self, x: Node, upper: bool) -> Node:
        return self._centred.log_size_tail(x / self.scale, upper)

    def draw(self, values: Values) -> Tensor:
        return self._centred.draw(values).abs()


class HalfNormal(Half):
    whole = Normal


class HalfCauchy(Half):
    whole = Cauchy


class HalfStudentT(Half):
    whole = StudentT
    df = Parameter(POSITIVE)
