"""What one statement draws from or scores: a family at its arguments, on axes, with its options."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quivers.distributions.family import PROBABILITY, Condition, Family, LocationScale, is_evident
from quivers.distributions.special import log_inflated
from quivers.distributions.supports import Increasing, Interval, Support, WithZero, ZeroSum, is_known
from quivers.distributions.zero_sum import GivenZeroSum
from quivers.errors import CheckError
from quivers.ir import Axes, Node, const, total
from quivers.ir.functions import equal, floor, is_finite, log, log1p, maximum, sqrt, where
from quivers.ir.ops import CONST
from quivers.util import cached_property


@dataclass(frozen=True)
class Distribution:
    """`axes` are the value's, event last."""

    family: Family
    axes: Axes
    low: Node | None = None
    high: Node | None = None
    ordered: bool = False
    sum_to_zero: bool = False
    zero_inflated: Node | None = None
    hurdle: Node | None = None
    # An `observe` multiplies each row's log density by these. They are no part of the density here, or of the draws.
    weights: Node | None = None

    def __post_init__(self) -> None:
        name = self.family.name
        if self.zero_chance is not None:
            self._check_zeros()
        if self.sum_to_zero:
            if self.bounds or self.ordered:
                raise CheckError("`sum_to_zero` cannot go with `low`, `high` or `ordered`")
            if not self.axes:
                hint = "Declare one, as in `sample v : K <- ...`."
                raise CheckError("`sum_to_zero` needs an axis to sum along", hint=hint)
            self._zero_sum.check()
        if self.family.event_rank and (self.bounds or self.ordered):
            option = "ordered" if self.ordered else "low" if self.low is not None else "high"
            raise CheckError(f"`{option}` applies to families of scalars, and `{name}` is not one")
        if not self.ordered:
            return
        if self.family.discrete:
            raise CheckError(f"`ordered` applies to continuous families, and `{name}` is discrete")
        if not self.axes:
            raise CheckError("`ordered` needs an axis to order along", hint="Declare one, as in `sample v : K <- ...`.")
        has_latents = not all(is_known(node, self.axes) for node in self.inputs)
        if self.family.proper and has_latents and not self.has_identical_components:
            raise CheckError(
                f"`ordered` components that differ along `{self.axes[-1]}` cannot take latent arguments",
                hint="The chance of their being in order is unknown. Give all components the same arguments.",
            )

    def _check_zeros(self) -> None:
        family, option = self.family, "zero_inflated" if self.hurdle is None else "hurdle"
        if self.zero_inflated is not None and self.hurdle is not None:
            raise CheckError("Give `zero_inflated` or `hurdle`, but not both")
        if family.event_rank or family.categories or family.periodic or not family.proper:
            raise CheckError(f"`{option}` applies to counts and amounts, and `{family.name}` gives neither")
        if self.ordered or self.sum_to_zero:
            raise CheckError(f"`{option}` cannot go with `ordered` or `sum_to_zero`")

    @property
    def zero_chance(self) -> Node | None:
        """The probability that the value is 0 without being drawn from the `rest`."""
        return self.zero_inflated if self.hurdle is None else self.hurdle

    @cached_property
    def rest(self) -> Distribution:
        """What the value is otherwise drawn from. Past a hurdle, a count starts at 1."""
        low = self.low
        if self.hurdle is not None and self.family.discrete:
            low = const(1.0) if low is None else maximum(low, 1.0)
        return replace(self, low=low, zero_inflated=None, hurdle=None)

    def with_zero(self, holds_zero: Node, log_rest: Node) -> Node:
        """The log probability of a set, from whether it holds 0 and its log probability under the `rest`."""
        assert self.zero_chance is not None
        return log_inflated(self.zero_chance, holds_zero, log_rest)

    @property
    def arguments(self) -> Mapping[str, Node]:
        return self.family.arguments

    @property
    def event(self) -> Axes:
        return self.family.event

    @property
    def bounds(self) -> list[Node]:
        return [bound for bound in (self.low, self.high) if bound is not None]

    @property
    def inputs(self) -> list[Node]:
        return [*self.arguments.values(), *self.bounds, *(() if self.zero_chance is None else [self.zero_chance])]

    @property
    def is_plain(self) -> bool:
        """Whether it is the family itself, with no option."""
        is_reweighted = self.zero_chance is not None or self.weights is not None
        return not (self.bounds or self.ordered or self.sum_to_zero or is_reweighted)

    @property
    def has_marginals(self) -> bool:
        """Whether a part of one value can be scored."""
        return self.family.has_marginals and not self.sum_to_zero

    @property
    def _zero_sum(self) -> GivenZeroSum:
        return GivenZeroSum(self.family, self.axes)

    @property
    def has_identical_components(self) -> bool:
        return not any(self.axes[-1] in node.axes for node in self.inputs)

    @property
    def batch_axes(self) -> Axes:
        """The axes of the log density."""
        return self.axes[: len(self.axes) - (self.family.event_rank or self.ordered or self.sum_to_zero)]

    @cached_property
    def support(self) -> Support:
        if self.zero_chance is not None:
            return WithZero(self.axes, self.rest.support)
        if self.sum_to_zero:
            return ZeroSum(self.axes)
        if self.ordered:
            return Increasing(self.axes, self.family.interval(self.axes, self.low, self.high))
        return self.family.support(self.axes, self.low, self.high)

    @cached_property
    def conditions(self) -> list[Condition]:
        """What must hold of the arguments and bounds, less what is evident."""
        if (chance := self.zero_chance) is not None:
            option = "zero_inflated" if self.hurdle is None else "hurdle"
            valid = Condition(PROBABILITY.test(chance, ()), chance, f"`{option}` {PROBABILITY.text}")
            return self.rest.conditions + ([] if is_evident(valid.holds) else [valid])
        conditions = self.family.conditions()
        if self.bounds:
            each = self.family.interval(self.axes, self.low, self.high)
            has_room = -floor(-each.low) <= each.high if self.family.discrete else each.low < each.high
            text = f"the bounds must leave some values that `{self.family.name}` can take"
            order = ", with `low` below `high`" if len(self.bounds) == 2 else ""
            conditions.append(Condition(has_room, self.bounds[0], text + order))
        return [condition for condition in conditions if not is_evident(condition.holds)]

    def log_density(self, x: Node, *, inside: bool = False, present: Node | None = None) -> Node:
        """`inside` promises that `x` is in the support. `present` marks the components that are not missing."""
        if self.zero_chance is not None:
            density = self._log_density_with_zero(x)
        elif present is not None:
            x = where(present, x, 0.0)
            density = self.family.log_marginal(x, present)
        elif self.family.categories and not inside:
            density = self.log_component_density(where(self.support.contains(x), x, 0.0))  # it serves as an index
        else:
            density = self.log_component_density(x)
        if self.ordered:
            density = total(density, self.axes[-1:])
            if self.family.proper and self.has_identical_components:
                density += math.lgamma(self.axes[-1].size + 1)
        if self.sum_to_zero:
            density = density if self.family.event_rank else total(density, self.axes[-1:])
            density -= self._zero_sum.log_normaliser
        return density if inside else where(self.support.contains(x), density, -math.inf)

    def _log_density_with_zero(self, x: Node) -> Node:
        is_zero, rest = equal(x, 0.0), self.rest
        if self.hurdle is None and self.family.discrete:
            return self.with_zero(is_zero, rest.log_density(x, inside=self.low is None))
        assert self.zero_chance is not None
        drawn = rest.log_density(where(is_zero, rest.support.inner_point, x), inside=True)
        return where(is_zero, log(self.zero_chance), log1p(-self.zero_chance) + drawn)

    def log_component_density(self, x: Node) -> Node:
        """Truncated but not ordered, for `x` in the support."""
        density = self._bounded_family.log_density(x)
        return density - self._log_kept if self.bounds and self.family.proper else density

    def log_tail(self, x: Node, upper: bool) -> Node:
        """log P(X > x) if `upper`, else log P(X ≤ x). It takes no account of `ordered`."""
        self._require_tails()
        if self.zero_chance is not None:
            return self.with_zero(x < 0.0 if upper else x >= 0.0, self.rest.log_tail(x, upper))
        low, high = self._open_low, self.high
        if not self.bounds:
            x = self.family.canonical(x)
            return self.family.log_mass(x, None) if upper else self.family.log_mass(None, x)
        if upper:
            return self._bounded_family.log_mass(x if low is None else where(x < low, low, x), high) - self._log_kept
        return self._bounded_family.log_mass(low, x if high is None else where(x > high, high, x)) - self._log_kept

    def log_mass(self, start: Node, end: Node) -> Node:
        """log P(start < X ≤ end)."""
        self._require_tails()
        if self.family.periodic or self.ordered:
            raise CheckError("`interval_end` does not apply to angles or to ordered values")
        if self.zero_chance is not None:
            return self.with_zero((start < 0.0) & (end >= 0.0), self.rest.log_mass(start, end))
        low, high = self._open_low, self.high
        start = start if low is None else where(start < low, low, start)
        end = end if high is None else where(end > high, high, end)
        mass = self._bounded_family.log_mass(start, end)
        return where(start < end, mass - self._log_kept if self.bounds else mass, -math.inf)

    def _require_tails(self) -> None:
        if self.family.event_rank or not self.family.proper:
            raise CheckError(f"`{self.family.name}` has no tail probabilities, so it cannot be censored")
        if self.sum_to_zero:
            raise CheckError("Values that sum to zero cannot be censored")

    @property
    def _open_low(self) -> Node | None:
        """The greatest value that `low` cuts off."""
        return -floor(-self.low) - 1.0 if self.low is not None and self.family.discrete else self.low

    @cached_property
    def _bounded_family(self) -> Family:
        return self.family if self.high is None else self.family.up_to(self.high)

    @cached_property
    def _log_kept(self) -> Node:
        return self._bounded_family.log_mass(self._open_low, self.high)

    def unconstrained_location_scale(self) -> LocationScale | None:
        """Roughly where the unconstrained coordinate lies and how far it spreads, if that is known."""
        if self.ordered:
            return None
        if isinstance(self.support, ZeroSum):
            return self._zero_sum.location_scale(self.support)
        if not self.bounds:
            return self.family.unconstrained_location_scale(self.support)
        whole = self.family.location_scale()
        if whole is None or not isinstance(self.support, Interval) or any(bound.free for bound in self.bounds):
            return None
        return _truncated_location_scale(whole, self.support)

    def map(self, function: Callable[[Node], Node], axes: Axes) -> Distribution:
        """The same over other nodes and value axes."""
        options = {"low": self.low, "high": self.high, "zero_inflated": self.zero_inflated, "hurdle": self.hurdle}
        mapped: dict[str, Any] = {name: function(node) for name, node in options.items() if node is not None}
        arguments = {name: function(node) for name, node in self.arguments.items()}
        return replace(self, family=replace(self.family, arguments=arguments), axes=axes, weights=None, **mapped)


def _truncated_location_scale(whole: LocationScale, support: Interval) -> LocationScale:
    """The coordinate is log(x − low) − log(high − x). Each term gets its mode and curvature under a normal."""
    loc = scale = is_bounded = const(0.0)
    for bound, sign in ((support.low, 1.0), (support.high, -1.0)):
        if bound.op == "const" and math.isinf(CONST.of(bound)):
            continue
        is_given = const(1.0) if bound.op == "const" else is_finite(bound)
        half = sign * (whole.loc - where(is_given, bound, 0.0)) / (2.0 * whole.scale)
        # half + √(half² + 1), without the cancellation where the normal lies far beyond the bound.
        root = sqrt(half * half + 1.0)
        mode = where(half > 0.0, half + root, 1.0 / (root - half))
        loc += where(is_given, sign * (log(whole.scale) + log(mode)), 0.0)
        scale += where(is_given, 1.0 / sqrt(1.0 + mode * mode), 0.0)
        is_bounded |= is_given
    return LocationScale(where(is_bounded, loc, whole.loc), where(is_bounded, scale, whole.scale))


@dataclass(frozen=True)
class Side:
    """The tail that a censored value lies in. Whether that includes the limit matters only if it is discrete."""

    upper: bool
    inclusive: bool
    # Whether the option's own name says so.
    is_explicit: bool = True

    def log_probability(self, distribution: Distribution, limit: Node) -> Node:
        if distribution.zero_chance is not None:
            holds_zero = where(equal(limit, 0.0), float(self.inclusive), limit < 0.0 if self.upper else limit > 0.0)
            return distribution.with_zero(holds_zero, self.log_probability(distribution.rest, limit))
        is_shifted = distribution.family.discrete and self.upper == self.inclusive
        return distribution.log_tail(limit - 1.0 if is_shifted else limit, self.upper)


@dataclass(frozen=True)
class UpTo:
    """The interval that a censored value lies in: above the value held, and at most `end`."""

    end: Node

    def log_probability(self, distribution: Distribution, limit: Node) -> Node:
        return distribution.log_mass(limit, self.end)
