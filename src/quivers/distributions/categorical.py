"""The families that choose among categories, in order or not, and those that count such choices."""

from __future__ import annotations

import math

from quivers.distributions.continuous import Normal
from quivers.distributions.family import (
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    Condition,
    Family,
    Parameter,
    Rule,
    builtin,
)
from quivers.distributions.special import (
    log_choose,
    log_rising_excess,
)
from quivers.distributions.supports import Support, Tallies, previous
from quivers.ir import Axes, Node, Operand, apply, const, cumsum, gather, iota, reduce, total
from quivers.ir.functions import (
    log,
    log1mexp,
    softplus,
    weigh,
    where,
)

_INCREASING = Rule("must increase", lambda x, event: previous(x, event[0]) < x)


class Weighted(Family):
    """Weights along the event axis, which need not sum to 1."""

    discrete = True
    probs = Parameter(NOT_NEGATIVE, rank=1)
    logits = Parameter(rank=1, may_be_infinite=True)

    def conditions(self) -> list[Condition]:
        if "probs" not in self.arguments:
            return super().conditions()
        weight = total(self.probs, self.event)
        return [*super().conditions(), Condition(weight > 0.0, weight, "the sum of `probs` must be positive")]

    @property
    def log_chances(self) -> Node:
        if "probs" in self.arguments and self.probs.op != "exp":
            return log(self.probs) - log(total(self.probs, self.event))
        logits = self.probs.args[0] if "probs" in self.arguments else self.logits
        is_log_softmax = logits.op == "sub" and logits.args[1] is reduce("logsumexp", logits.args[0], self.event)
        return logits if is_log_softmax else logits - reduce("logsumexp", logits, self.event)


@builtin
class Categorical(Weighted):
    categories = True
    indexes_event = True
    forms = (("probs",), ("logits",))

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, self.event[0].size - 1.0

    def log_density(self, x: Node) -> Node:
        return gather(self.log_chances, {self.event[0]: x})

    def log_mass(self, low: Node | None, high: Node | None) -> Node:
        position, kept = iota(self.event[0]), self.log_chances
        kept = kept if low is None else where(position > low, kept, -math.inf)
        return reduce("logsumexp", kept if high is None else where(position <= high, kept, -math.inf), self.event)


class Ordinal(Family):
    """How many cutpoints lie below `predictor` plus noise."""

    discrete = True
    categories = True
    extra_categories = 1
    predictor = Parameter()
    cutpoints = Parameter(_INCREASING, rank=1)

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, float(self.event[0].size)

    @property
    def used_cutpoints(self) -> Node:
        """Any that a row does not have are infinite."""
        return self.cutpoints

    def noise_cdf(self, z: Node) -> Node:
        """The noise is symmetric about 0."""
        raise NotImplementedError

    def chance(self, x: Node) -> Node:
        """Several times quicker than by `log_density`. The difference is taken in the tail where both are small."""
        low = where(x > 0.0, self.read(self.used_cutpoints, x - 1.0), -math.inf) - self.predictor
        high = where(x < self.event[0].size, self.read(self.used_cutpoints, x), math.inf) - self.predictor
        return self.noise_cdf(where(low > 0.0, -low, high)) - self.noise_cdf(where(low > 0.0, -high, low))

    def read(self, table: Node, position: Node) -> Node:
        """The first and last categories lack a cutpoint, but an index must stay in range even if it is unused."""
        [axis] = self.event
        return gather(table, {axis: where((position >= 0.0) & (position < axis.size), position, 0.0)})


@builtin
class OrderedLogistic(Ordinal):
    def noise_cdf(self, z: Node) -> Node:
        return apply("sigmoid", z)

    def log_density(self, x: Node) -> Node:
        """σ(b) − σ(a) = σ(b) σ(−a) (1 − eᵃ⁻ᵇ), whose last factor is the same for every row."""
        [axis], cutpoints = self.event, self.cutpoints
        log_gaps = where(iota(axis) > 0.0, log1mexp(previous(cutpoints, axis) - cutpoints), 0.0)
        not_above = where(x < axis.size, self.log_tail(x, False) + self.read(log_gaps, x), 0.0)
        return not_above + where(x > 0.0, self.log_tail(x - 1.0, True), 0.0)

    def log_tail(self, x: Node, upper: bool) -> Node:
        margin = self.read(self.cutpoints, x) - self.predictor
        return -softplus(margin if upper else -margin)


@builtin
class OrderedProbit(Ordinal):
    def noise_cdf(self, z: Node) -> Node:
        return 0.5 * apply("erfc", -math.sqrt(0.5) * z)

    @property
    def _latent(self) -> Normal:
        return Normal({"loc": self.predictor, "scale": const(1.0)})

    def log_density(self, x: Node) -> Node:
        low = where(x > 0.0, self.read(self.cutpoints, x - 1.0), -math.inf)
        return self._latent.log_mass(low, where(x < self.event[0].size, self.read(self.cutpoints, x), math.inf))

    def log_tail(self, x: Node, upper: bool) -> Node:
        return self._latent.log_tail(self.read(self.cutpoints, x), upper)


@builtin
class Multinomial(Weighted):
    event_rank = 1
    forms = (("total_count", "probs"), ("total_count", "logits"))
    total_count = Parameter(COUNT, default=1.0)

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        return Tallies(axes, self.total_count)

    def log_density(self, x: Node) -> Node:
        return total(weigh(x, self.log_chances) + log_choose(cumsum(x, self.event[0]), x), self.event)


@builtin
class DirichletMultinomial(Family):
    discrete = True
    event_rank = 1
    concentration = Parameter(POSITIVE, rank=1)
    total_count = Parameter(COUNT)

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        return Tallies(axes, self.total_count)

    def log_density(self, x: Node) -> Node:
        each, whole, n = self.concentration, total(self.concentration, self.event), self.total_count
        terms = log_rising_excess(each, x) + x * log((each + x) / (whole + n)) + log_choose(cumsum(x, self.event[0]), x)
        return total(terms, self.event) - log_rising_excess(whole, n)
