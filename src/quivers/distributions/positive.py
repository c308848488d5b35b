"""The continuous families with a least value."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from quivers.distributions import variates
from quivers.distributions.conditions import POSITIVE, Condition
from quivers.distributions.law import Law, Parameter, Values
from quivers.distributions.real import Normal
from quivers.distributions.special import LOG_TWO, log_beta_density, log_gamma_density
from quivers.distributions.tails import log_beta_tail, log_extreme_tail, log_gamma_tail
from quivers.ir import Node, Operand, const
from quivers.ir.functions import exp, log, log1mexp, log1p, weigh


class Positive(Law):
    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, math.inf


class LogNormal(Positive):
    excludes_zero = True
    loc = Parameter()
    scale = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return Normal(self.arguments).log_density(log(x)) - log(x)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return Normal(self.arguments).log_tail(log(x), upper)

    def draw(self, values: Values) -> Tensor:
        return variates.from_log(Normal(self.arguments).draw(values))


class Exponential(Positive):
    rate = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return log(self.rate) - self.rate * x

    def log_tail(self, x: Node, upper: bool) -> Node:
        return -(self.rate * x) if upper else log_extreme_tail(log(self.rate) + log(x), False)


class Gamma(Positive):
    concentration = Parameter(POSITIVE)
    rate = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return log_gamma_density(x, self.concentration, self.rate, self.huge)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_gamma_tail(x, self.concentration, self.rate, upper)

    def draw(self, values: Values) -> Tensor:
        return variates.from_log(variates.log_gamma(values(self.concentration)) - values(self.rate).log())


class InverseGamma(Positive):
    excludes_zero = True
    concentration = Parameter(POSITIVE)
    rate = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return log_gamma_density(1.0 / x, self.concentration, self.rate, self.huge) - 2.0 * log(x)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_gamma_tail(1.0 / x, self.concentration, self.rate, not upper)

    def draw(self, values: Values) -> Tensor:
        return variates.from_log(values(self.rate).log() - variates.log_gamma(values(self.concentration)))


class Chi2(Positive):
    df = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        return log_gamma_density(x, 0.5 * self.df, const(0.5), self.huge)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_gamma_tail(x, 0.5 * self.df, 0.5, upper)

    def draw(self, values: Values) -> Tensor:
        return variates.from_log(variates.log_gamma(0.5 * values(self.df)) + LOG_TWO)


class Weibull(Positive):
    scale = Parameter(POSITIVE)
    concentration = Parameter(POSITIVE)

    def log_density(self, x: Node) -> Node:
        log_ratio, power = log(x) - log(self.scale), self.concentration
        return weigh(power - 1.0, log_ratio) - exp(weigh(power, log_ratio)) + (log(power) - log(self.scale))

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_extreme_tail(self.concentration * (log(x) - log(self.scale)), upper)

    def draw(self, values: Values) -> Tensor:
        scale = values(self.scale)
        return variates.from_log(scale.log() + variates.exponential(scale).log() / values(self.concentration))


class Pareto(Law):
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

    def draw(self, values: Values) -> Tensor:
        scale = values(self.scale)
        return torch.maximum(scale, variates.from_log(scale.log() + variates.exponential(scale) / values(self.alpha)))


class Beta(Law):
    concentration1 = Parameter(POSITIVE)
    concentration0 = Parameter(POSITIVE)

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, 1.0

    def log_density(self, x: Node) -> Node:
        return log_beta_density(x, self.concentration1, self.concentration0, self.huge)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_beta_tail(x, self.concentration1, self.concentration0, upper)

    def draw(self, values: Values) -> Tensor:
        ones, zeros = (variates.log_gamma(values(each)) for each in (self.concentration1, self.concentration0))
        return variates.as_fraction(torch.sigmoid(ones - zeros))


class Uniform(Law):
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
