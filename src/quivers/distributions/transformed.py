"""The family of a value y, where a monotone transform of y has a known family, as in `observe log(y) <- Normal(…)`.

It is a family like any other, so every option is on the scale of y. The known family may reach past the transform's
image, as a normal does below the 0 of `sqrt(y)`. That probability counts as lying beyond y's end: a censored tail
includes it, a bound cuts it off, and a draw from it is an error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from quivers.distributions.family import Condition, Family, Parameter
from quivers.distributions.supports import all_of
from quivers.ir import Node, Operand, const, lift
from quivers.ir.functions import equal, is_finite, where
from quivers.ir.monotone import Ends, Monotone, Step, is_inside
from quivers.util import cached_property


def transformed(base: Family, steps: Sequence[Step], spelling: str) -> Transformed:
    """`steps` lead from y to the value of `base`. Their operands join the arguments."""
    operands = {f"operand {position}": step.operand for position, step in enumerate(steps)}
    rules = {name: step.rule for name, step in zip(operands, steps, strict=True)}
    traits = {"base_family": type(base), "rules": rules, "spelling": spelling, "proper": base.proper}
    family: type[Transformed] = type(f"{spelling} <- {base.name}", (Transformed,), traits)
    family.declared = base.declared | {name: Parameter() for name in operands}
    return family({**base.arguments, **operands}, base.event, base.huge)


class Transformed(Family):
    base_family: ClassVar[type[Family]]
    # By the name of each step's operand.
    rules: ClassVar[dict[str, Callable[[Node], Monotone]]]
    spelling: ClassVar[str]

    @cached_property
    def base(self) -> Family:
        arguments = {name: node for name, node in self.arguments.items() if name not in self.rules}
        return self.base_family(arguments, self.event, self.huge)

    @cached_property
    def _maps(self) -> list[Monotone]:
        return [rule(self.arguments[name]) for name, rule in self.rules.items()]

    @cached_property
    def _is_increasing(self) -> Node:
        is_increasing = const(1.0)
        for each in self._maps:
            is_increasing = equal(is_increasing, each.is_increasing)
        return is_increasing

    def _stages(self, y: Node) -> list[Node]:
        """What enters each step, and then the transformed value."""
        stages = [y]
        for each in self._maps:
            stages.append(each.forward(stages[-1]))
        return stages

    def forward(self, y: Node) -> Node:
        return self._stages(y)[-1]

    def conditions(self) -> list[Condition]:
        text = "each factor, divisor, exponent or base must leave the transform invertible"
        pairs = zip(self.rules, self._maps, strict=True)
        return self.base.conditions() + [Condition(m.is_invertible, self.arguments[name], text) for name, m in pairs]

    def has_density(self, y: Node) -> Node:
        """Whether the transform and its Jacobian are finite, as far as the data alone decide."""
        stages = list(zip(self._maps, self._stages(y), strict=False))
        conditions = [is_inside(x, each.domain) for each, x in stages]
        conditions += [is_finite(each.log_derivative(x)) for each, x in stages]
        return all_of(holds for holds in conditions if not holds.free)

    def ends(self) -> Ends:
        low, high = map(lift, self.base.ends())
        for each in reversed(self._maps):
            if _reaches(low, each.image[0], upper=False) and _reaches(high, each.image[1], upper=True):
                low, high = map(lift, each.domain)
            else:
                ends = _preimage(each, low, upper=False), _preimage(each, high, upper=True)
                low, high = where(each.is_increasing, *ends), where(each.is_increasing, *ends[::-1])
        return low, high

    def log_density(self, x: Node) -> Node:
        *stages, value = self._stages(x)
        log_jacobian = sum((each.log_derivative(at) for each, at in zip(self._maps, stages, strict=True)), const(0.0))
        return self.base.log_density(value) + log_jacobian

    def log_tail(self, x: Node, upper: bool) -> Node:
        return self.log_mass(x, None) if upper else self.log_mass(None, x)

    def log_mass(self, low: Node | None, high: Node | None) -> Node:
        start, end = self._limit(low), self._limit(high)
        return where(self._is_increasing, self.base.log_mass(start, end), self.base.log_mass(end, start))

    def base_bounds(self, low: Node | None, high: Node | None) -> tuple[Node | None, Node | None]:
        """Bounds on y, as bounds on the transformed value."""
        start, end = self._limit(low), self._limit(high)
        if self._is_increasing.op == "const" or start is end is None:
            return (end, start) if self._is_increasing.is_const(0) else (start, end)
        lows, highs = ([far if bound is None else bound for bound in (start, end)] for far in (-math.inf, math.inf))
        return where(self._is_increasing, *lows), where(self._is_increasing, *highs[::-1])

    def _limit(self, bound: Node | None) -> Node | None:
        """The transform of a bound, which may lie outside the domain."""
        if bound is None:
            return None
        for each in self._maps:
            bound = each.forward(_clamped(bound, each.domain))
        return bound

    def inverse(self, value: Node) -> Node:
        """NaN outside the transform's image."""
        for each in reversed(self._maps):
            value = where((value >= each.image[0]) & (value <= each.image[1]), each.inverse(value), math.nan)
        return value


def _clamped(x: Node, interval: Ends) -> Node:
    low, high = map(lift, interval)
    x = x if low.is_const(-math.inf) else where(x <= low, low, x)
    return x if high.is_const(math.inf) else where(x >= high, high, x)


def _reaches(bound: Node, end: Operand, upper: bool) -> bool:
    """Whether the bound evidently leaves all of an interval that has this end."""
    return bound.is_const(math.inf if upper else -math.inf) or (bound >= end if upper else bound <= end).is_const(1)


def _preimage(step: Monotone, bound: Node, upper: bool) -> Node:
    end = where(step.is_increasing, step.domain[upper], step.domain[not upper])
    if _reaches(bound, step.image[upper], upper):
        return end
    is_beyond = bound >= step.image[1] if upper else bound <= step.image[0]
    return where(is_beyond, end, step.inverse(_clamped(bound, step.image)))
