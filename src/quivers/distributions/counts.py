"""The families of counts."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from quivers.distributions.conditions import COUNT, NOT_NEGATIVE, POSITIVE, PROBABILITY, Rule
from quivers.distributions.law import Law, Parameter, Values, torch_draw
from quivers.distributions.special import (
    by_size,
    centred_beta,
    centred_gamma,
    log_beta,
    log_choose,
    log_rising_excess,
)
from quivers.distributions.tails import log_beta_tail, log_gamma_tail, series
from quivers.ir import Node, Operand, const, kernel
from quivers.ir.functions import (
    abs_with_slope,
    equal,
    exp,
    lgamma,
    log,
    log1mexp,
    log1p,
    logaddexp,
    minimum,
    sigmoid,
    softplus,
    weigh,
    where,
)

_ABOVE_ZERO = Rule("must be above 0 and at most 1", lambda x, event: (x > 0.0) & (x <= 1.0))
_BELOW_ONE = Rule("must be at least 0 and below 1", lambda x, event: (x >= 0.0) & (x < 1.0))
# Beyond this, torch's Poisson sampler loses its digits, and a normal is indistinguishable.
_NORMAL_RATE = 1e10


class Count(Law):
    discrete = True

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, math.inf


class Poisson(Count):
    rate = Parameter(NOT_NEGATIVE)

    def log_density(self, x: Node) -> Node:
        plain = weigh(x, log(self.rate)) - self.rate - lgamma(x + 1.0)
        return by_size(x, plain, centred_gamma(self.rate, x + 1.0, 1.0), self.huge)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_gamma_tail(self.rate, x + 1.0, 1.0, not upper)

    def draw(self, values: Values) -> Tensor:
        return _draw_poisson(values(self.rate))


class ZeroInflatedPoisson(Count):
    rate = Parameter(NOT_NEGATIVE)
    gate = Parameter(PROBABILITY)

    def log_density(self, x: Node) -> Node:
        at_zero = logaddexp(log(self.gate), log1p(-self.gate) - self.rate)
        ungated = Poisson(self.arguments, huge=self.huge).log_density(x)
        return where(equal(x, 0.0), at_zero, log1p(-self.gate) + ungated)

    def log_tail(self, x: Node, upper: bool) -> Node:
        ungated = log1p(-self.gate) + Poisson(self.arguments).log_tail(x, upper)
        return ungated if upper else logaddexp(log(self.gate), ungated)

    def draw(self, values: Values) -> Tensor:
        gate = values(self.gate)
        return torch.where(torch.rand_like(gate) < gate, 0.0, _draw_poisson(values(self.rate)))


class Trials(Count):
    """A count over independent trials, whose chance of success is given as `probs` or `logits`."""

    probs = Parameter(PROBABILITY)
    logits = Parameter()

    @property
    def chance(self) -> Node:
        return self.probs if "probs" in self.arguments else sigmoid(self.logits)

    def log_outcomes(self, successes: Node, failures: Node) -> Node:
        """The log probability of one sequence of trials."""
        chance = self.chance
        if chance.op != "sigmoid" or not {*successes.axes, *failures.axes} <= set(chance.axes):
            return weigh(successes, log(chance)) + weigh(failures, log1p(-chance))
        # Each row has its own logit: one softplus serves both outcomes.
        [logit] = chance.args
        size = abs_with_slope(logit)
        return -(weigh(where(logit > 0.0, failures, successes), size) + (successes + failures) * softplus(-size))


class Bernoulli(Trials):
    forms = (("probs",), ("logits",))

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, 1.0

    def log_density(self, x: Node) -> Node:
        chance = self.chance
        if not set(x.axes) <= set(chance.axes):
            return self.log_outcomes(x, 1.0 - x)
        if chance.op == "sigmoid":
            return -softplus((1.0 - 2.0 * x) * chance.args[0])
        return log(where(x, chance, 1.0 - chance))

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log(self.chance) if upper else log1p(-self.chance)


class Binomial(Trials):
    forms = (("total_count", "probs"), ("total_count", "logits"))
    total_count = Parameter(COUNT, default=1.0)

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, self.total_count

    def log_density(self, x: Node) -> Node:
        n = self.total_count
        centred = centred_beta(log(self.chance), log1p(-self.chance), x + 1.0, n - x + 1.0) - log1p(n)
        # Few successes lose no digits, however many the trials.
        size = n if n.op == "const" else x
        return by_size(size, self.log_outcomes(x, n - x) + log_choose(n, x), centred, self.huge)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_beta_tail(self.chance, x + 1.0, self.total_count - x, not upper)

    def draw(self, values: Values) -> Tensor:
        return torch.binomial(values(self.total_count).detach(), values(self.chance).detach())


class Geometric(Trials):
    """The failures before the first success."""

    forms = (("probs",), ("logits",))
    probs = Parameter(_ABOVE_ZERO)

    def log_density(self, x: Node) -> Node:
        return self.log_outcomes(const(1.0), x)

    def log_tail(self, x: Node, upper: bool) -> Node:
        beyond = (x + 1.0) * log1p(-self.chance)
        return beyond if upper else log1mexp(beyond)


class NegativeBinomial(Trials):
    """The successes before `total_count` failures. Its variance is mean + mean² / dispersion."""

    forms = (("total_count", "probs"), ("total_count", "logits"), ("mean", "dispersion"))
    total_count = Parameter(POSITIVE)
    probs = Parameter(_BELOW_ONE)
    mean = Parameter(NOT_NEGATIVE)
    dispersion = Parameter(POSITIVE)

    @property
    def failures(self) -> Node:
        return self.dispersion if "mean" in self.arguments else self.total_count

    @property
    def chance(self) -> Node:
        return sigmoid(log(self.mean) - log(self.dispersion)) if "mean" in self.arguments else super().chance

    def log_density(self, x: Node) -> Node:
        failures, log_failure = self.failures, log1p(-self.chance)
        plain = self.log_outcomes(x, failures) - log_beta(x + 1.0, failures)
        centred = centred_beta(log(self.chance), log_failure, x + 1.0, failures) + log_failure
        return by_size(minimum(x, failures), plain, centred, self.huge) - log(failures + x)

    def log_tail(self, x: Node, upper: bool) -> Node:
        return log_beta_tail(self.chance, x + 1.0, self.failures, not upper)

    def draw(self, values: Values) -> Tensor:
        chance = self.chance
        odds = exp(chance.args[0]) if chance.op == "sigmoid" else chance / (1.0 - chance)
        return _draw_poisson(torch_draw(torch.distributions.Gamma, values(self.failures), 1.0) * values(odds))


class BetaBinomial(Count):
    concentration1 = Parameter(POSITIVE)
    concentration0 = Parameter(POSITIVE)
    total_count = Parameter(COUNT)

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, self.total_count

    def log_density(self, x: Node) -> Node:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        excess = log_rising_excess(a, x) + log_rising_excess(b, n - x) - log_rising_excess(a + b, n)
        odds = (a + x) / (b + (n - x))
        return excess - x * log1p(1.0 / odds) - (n - x) * log1p(odds) + log_choose(n, x)

    def log_tail(self, x: Node, upper: bool) -> Node:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        edge, operands = (x + 1.0, (n - x - 1.0, n, b, a)) if upper else (x, (x, n, a, b))
        return self.log_density(edge) + kernel(series("log_beta_binomial_sum"), *operands)

    def draw(self, values: Values) -> Tensor:
        chance = torch_draw(torch.distributions.Beta, values(self.concentration1), values(self.concentration0))
        return torch.binomial(values(self.total_count).detach(), chance.detach())


def _draw_poisson(rate: Tensor) -> Tensor:
    rate = rate.detach()
    counts = torch.poisson(rate.clamp(max=_NORMAL_RATE))
    return torch.where(rate > _NORMAL_RATE, (rate * (1 + torch.randn_like(rate) * rate.rsqrt())).round(), counts)
