"""The families of counts."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from quivers.distributions import series
from quivers.distributions.family import (
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    Family,
    Parameter,
    Rule,
    builtin,
)
from quivers.distributions.special import (
    by_size,
    centred_beta,
    centred_gamma,
    log_beta,
    log_choose,
    log_difference,
    log_inflated,
    log_rising_excess,
)
from quivers.distributions.supports import all_of
from quivers.distributions.tails import log_beta_tail, log_extreme_tail, log_gamma_tail
from quivers.ir import Node, Operand, const, kernel, lift
from quivers.ir.functions import (
    equal,
    exp,
    floor,
    lgamma,
    log,
    log1mexp,
    log1p,
    logaddexp,
    logit,
    maximum,
    minimum,
    one_sided_abs,
    sigmoid,
    softplus,
    weigh,
    where,
)
from quivers.ir.ops import CONST

_ABOVE_ZERO = Rule("must be above 0 and at most 1", lambda x, event: (x > 0.0) & (x <= 1.0))
_BELOW_ONE = Rule("must be at least 0 and below 1", lambda x, event: (x >= 0.0) & (x < 1.0))
# At this many times a count, three terms give a Poisson's lower tail.
_FAR_RATE = 1e5
# Tails at a written count up to `_FEW` come from the masses. One that is `_SCANT` is summed, not subtracted.
_FEW, _SCANT = 9, 1e-3


class Count(Family):
    discrete = True

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, math.inf


class Panjer(Count):
    """A count whose k P(k) / P(k − 1) is linear in k. Its first few masses give the tails there, with no series."""

    # How many masses a scant tail needs, for each count that comes before it.
    terms_per_count: ClassVar[int] = 2

    @property
    def log_hazard(self) -> Node:
        """log(−log P(0)), which keeps its digits as P(0) nears 1."""
        raise NotImplementedError

    @property
    def ratios(self) -> tuple[Node, Operand, Operand]:
        """The t, a and b of P(k + 1) / P(k) = t (a k + b) / (k + 1). Only t is ever large, or likely to vary by row."""
        raise NotImplementedError

    def log_far_tail(self, x: Node, upper: bool) -> Node:
        """The same as `log_tail`, at any `x`."""
        raise NotImplementedError

    def log_tail(self, x: Node, upper: bool) -> Node:
        if x.op != "const" or not 0 <= CONST.of(x) <= _FEW:
            return self.log_far_tail(x, upper)
        last = int(CONST.of(x))
        if not last:
            return log_extreme_tail(self.log_hazard, not upper)
        # What lies beyond is the positive counts less the first few, unless those are nearly all of them.
        log_positive = log_extreme_tail(self.log_hazard, False)
        log_largest, relative = self._run(1, last)
        share = exp(log_largest - log_positive) * relative
        is_ample = share < 1.0 - _SCANT
        later = self._upwards(last + 1, last + 1 + self.terms_per_count * last + 5)
        if upper:
            rounded = where(is_ample, 1.0 - share, later)  # The last term restores what this loses.
            return log(rounded) + where(is_ample, log_positive + ((1.0 - rounded) - share), self.log_density(x + 1.0))
        beyond = exp(self.log_tail(x, True))
        log_largest, relative = self._run(0, last)
        return where(beyond < _SCANT, log1p(-beyond), log_largest + log(relative))

    def _factor(self, k: int) -> Node:
        """P(k) / P(k − 1) / t."""
        _, a, b = self.ratios
        return (lift(a) * (k - 1.0) + b) / float(k)

    def _upwards(self, first: int, last: int) -> Node:
        """The sum of these masses, over the first."""
        return _sum_of_products(self.ratios[0], [self._factor(k) for k in range(first + 1, last + 1)])

    def _run(self, first: int, last: int) -> tuple[Node, Node]:
        """The log of the end that these masses rise towards, and their sum over it."""
        scale = self.ratios[0]
        downwards = _sum_of_products(1.0 / scale, [1.0 / self._factor(k) for k in range(last, first, -1)])
        rises = scale * self._factor(last) > 1.0
        log_largest = where(rises, self.log_density(const(last)), self.log_density(const(first)))
        return log_largest, where(rises, downwards, self._upwards(first, last))


def _sum_of_products(t: Node, factors: Sequence[Node]) -> Node:
    """1 + f₁t + f₁f₂t² + …"""
    coefficients = list(itertools.accumulate(factors, operator.mul, initial=const(1.0)))
    return functools.reduce(lambda rest, coefficient: rest * t + coefficient, reversed(coefficients))


@builtin
class Poisson(Panjer):
    rate = Parameter(NOT_NEGATIVE)

    @property
    def log_hazard(self) -> Node:
        return log(self.rate)

    @property
    def ratios(self) -> tuple[Node, Operand, Operand]:
        return self.rate, 0.0, 1.0

    def log_density(self, x: Node) -> Node:
        plain = weigh(x, log(self.rate)) - self.rate - lgamma(x + 1.0)
        return by_size(x, plain, centred_gamma(self.rate, x + 1.0, 1.0), self.huge)

    def log_far_tail(self, x: Node, upper: bool) -> Node:
        return log_gamma_tail(self.rate, x + 1.0, 1.0, not upper)

    def up_to(self, high: Node) -> Family:
        return _PoissonUpTo(self.arguments, huge=self.huge, high=floor(high))


@dataclass(frozen=True, kw_only=True)
class _PoissonUpTo(Poisson):
    """At a rate far above `high`, the factor exp(−rate) would swamp the rest. Masses are then relative to `high`'s."""

    high: Node

    @property
    def _is_far(self) -> Node:
        return self.rate > _FAR_RATE * (self.high + 1.0)

    def log_density(self, x: Node) -> Node:
        shift = where(self._is_far, self.high * log(self.rate) - lgamma(self.high + 1.0), self.rate)
        plain = weigh(x, log(self.rate)) - shift - lgamma(x + 1.0)
        return by_size(x, plain, where(self._is_far, plain, centred_gamma(self.rate, x + 1.0, 1.0)), self.huge)

    def log_tail(self, x: Node, upper: bool) -> Node:
        whole = Poisson(self.arguments, huge=self.huge).log_tail(x, upper)
        if upper:
            return whole
        earlier_terms = log1p(x / self.rate * (1.0 + (x - 1.0) / self.rate))
        return where(self._is_far, self.log_density(x) + earlier_terms, whole)


@builtin
class ZeroInflatedPoisson(Count):
    """As `Poisson(rate) [zero_inflated=gate]`, except that bounds truncate the extra zeros too."""

    rate = Parameter(NOT_NEGATIVE)
    gate = Parameter(PROBABILITY)

    def log_density(self, x: Node) -> Node:
        return log_inflated(self.gate, equal(x, 0.0), Poisson(self.arguments, huge=self.huge).log_density(x))

    def log_mass(self, low: Node | None, high: Node | None) -> Node:
        """The extra zeros stay out of the tails that are subtracted, which they would swamp."""
        return log_inflated(self.gate, _includes(low, high, const(0.0)), Poisson(self.arguments).log_mass(low, high))


class Trials(Count):
    """A count over independent trials, whose chance of success is given as `probs` or `logits`."""

    probs = Parameter(PROBABILITY)
    # An infinite logit is a certain outcome.
    logits = Parameter(may_be_infinite=True)

    @property
    def chance(self) -> Node:
        return self.probs if "probs" in self.arguments else sigmoid(self.logits)

    def log_hazard_of(self, failures: Node) -> Node:
        """log(−log P), where P is the probability of so many failures in a row."""
        if self.chance.op != "sigmoid":
            return log(failures) + log(-log1p(-self.chance))
        [logit] = self.chance.args
        return log(failures) + where(logit < -40.0, logit, log(softplus(logit)))

    def log_outcomes(self, successes: Node, failures: Node) -> Node:
        """The log probability of one sequence of trials."""
        chance = self.chance
        if chance.op != "sigmoid" or not {*successes.axes, *failures.axes} <= set(chance.axes):
            return weigh(successes, log(chance)) + weigh(failures, log1p(-chance))
        # Each row has its own logit: one softplus serves both outcomes.
        [logit] = chance.args
        size = one_sided_abs(logit)
        return -(weigh(where(logit > 0.0, failures, successes), size) + (successes + failures) * softplus(-size))


@builtin
class Bernoulli(Trials):
    value_count = 2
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


@builtin
class Binomial(Trials, Panjer):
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

    @property
    def log_hazard(self) -> Node:
        return self.log_hazard_of(self.total_count)

    @property
    def ratios(self) -> tuple[Node, Operand, Operand]:
        size = self.total_count + 1.0
        return exp(logit(self.chance)) * size, -1.0 / size, self.total_count / size

    def log_far_tail(self, x: Node, upper: bool) -> Node:
        return log_beta_tail(self.chance, x + 1.0, self.total_count - x, not upper)


@builtin
class Geometric(Trials):
    """The failures before the first success."""

    forms = (("probs",), ("logits",))
    probs = Parameter(_ABOVE_ZERO)

    def log_density(self, x: Node) -> Node:
        return self.log_outcomes(const(1.0), x)

    def log_tail(self, x: Node, upper: bool) -> Node:
        beyond = (x + 1.0) * log1p(-self.chance)
        return beyond if upper else log1mexp(beyond)


@builtin
class NegativeBinomial(Trials, Panjer):
    """The successes before `total_count` failures. Its variance is mean + mean² / dispersion."""

    forms = (("total_count", "probs"), ("total_count", "logits"), ("mean", "dispersion"))
    form_elsewhere = ("mean", "dispersion")
    terms_per_count = 6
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

    @property
    def log_hazard(self) -> Node:
        return self.log_hazard_of(self.failures)

    @property
    def ratios(self) -> tuple[Node, Operand, Operand]:
        size = self.failures + 1.0
        return self.chance * size, 1.0 / size, self.failures / size

    def log_far_tail(self, x: Node, upper: bool) -> Node:
        return log_beta_tail(self.chance, x + 1.0, self.failures, not upper)


@builtin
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

    def log_mass(self, low: Node | None, high: Node | None) -> Node:
        """Small concentrations put nearly all the mass on 0 and n, so the tails that are subtracted leave those out."""
        n = self.total_count
        if low is None:
            inner = self._log_inner_tail(n if high is None else high, False)
        elif high is None:
            inner = self._log_inner_tail(low, True)
        else:
            below, above = self._log_inner_tail(low, False), self._log_inner_tail(high, True)
            larger = where(below < above, self._log_inner_tail(high, False), self._log_inner_tail(low, True))
            inner = log_difference(larger, where(below < above, below, above))
        none = where(_includes(low, high, const(0.0)), self.log_density(const(0.0)), -math.inf)
        every = where(_includes(low, high, n) & (n > 0.0), self.log_density(n), -math.inf)
        return logaddexp(inner, logaddexp(none, every))

    def _log_inner_tail(self, x: Node, upper: bool) -> Node:
        """log P(x < X < n) or log P(0 < X ≤ x, X < n)."""
        a, b, n = self.concentration1, self.concentration0, self.total_count
        edge = maximum(floor(x) + 1.0, 1.0) if upper else minimum(floor(x), n - 1.0)
        operands = (n - edge, n, b, a) if upper else (edge, n, a, b)
        tail = self.log_density(edge) + kernel(series.log_beta_binomial_sum, *operands)
        return where((edge > 0.0) & (edge < n), tail, -math.inf)


def _includes(low: Node | None, high: Node | None, x: Node) -> Node:
    return all_of([*(() if low is None else [low < x]), *(() if high is None else [x <= high])])
