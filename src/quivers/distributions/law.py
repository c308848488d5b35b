"""What a family defines: its parameters, density, tails, support and draws."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from quivers.distributions.conditions import FINITE, Condition, Rule
from quivers.distributions.special import log_difference
from quivers.distributions.supports import Interval, Support, WholeNumbers
from quivers.ir import Axes, Node, Operand, const, lift
from quivers.ir.functions import exp, expm1, floor, log, log1p, logaddexp, where

# A node's values, of shape (draws, *batch axes, *the given event axes).
Values: TypeAlias = Callable[..., Tensor]

_GAUSS_POINTS = (0.5 - math.sqrt(1 / 12), 0.5 + math.sqrt(1 / 12))
# Bounds that keep more of the nearer tail than this lose nothing.
_CLOSE = 0.01
# A log tail t errs by at most about _TAIL_ERROR × (_ROUNDINGS + |t|).
_TAIL_ERROR, _ROUNDINGS = 4e-15, 250.0


class Parameter:
    """Declares a parameter in the body of a `Law`, on whose instances it reads as the argument's node.

    `rank` is 0 for a scalar, 1 for a vector on the event or category axis, and 2 for a matrix.
    """

    name: str

    def __init__(self, *rules: Rule, rank: int = 0, default: float | None = None) -> None:
        self.rules, self.rank, self.default = rules, rank, default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, law: Law, owner: type) -> Node:
        if self.default is not None and self.name not in law.arguments:
            return const(self.default)
        return law.arguments[self.name]

    def __repr__(self) -> str:
        return f"<parameter {self.name}>"


@dataclass(frozen=True)
class Law:
    """A family at given arguments, before any option. Each subclass is one family."""

    arguments: Mapping[str, Node]
    event: Axes = ()
    # The keys of the data that reach `special.HUGE`.
    huge: frozenset[str] = frozenset()

    discrete: ClassVar[bool] = False
    proper: ClassVar[bool] = True
    event_rank: ClassVar[int] = 0
    categories: ClassVar[bool] = False
    has_marginals: ClassVar[bool] = False
    excludes_zero: ClassVar[bool] = False
    periodic: ClassVar[bool] = False
    # The sets of parameters that may be given, if there are several. Positional arguments follow the first.
    forms: ClassVar[tuple[tuple[str, ...], ...]] = ()

    @classmethod
    def declared(cls) -> dict[str, Parameter]:
        """The class's own parameters, then those of its bases."""
        found = [item for base in cls.__mro__ for item in vars(base).values() if isinstance(item, Parameter)]
        return {item.name: next(first for first in found if first.name == item.name) for item in found}

    def conditions(self) -> list[Condition]:
        declared, conditions = self.declared(), []
        for name, node in self.arguments.items():
            # An infinite logit is a certain outcome. Other arguments are checked where that costs nothing.
            rules = declared[name].rules if node.free or name == "logits" else (FINITE, *declared[name].rules)
            conditions += [Condition(rule.test(node, self.event), node, f"`{name}` {rule.text}") for rule in rules]
        return conditions

    def ends(self) -> tuple[Operand, Operand]:
        """The least and the greatest value."""
        return -math.inf, math.inf

    def interval(self, axes: Axes, low: Node | None, high: Node | None) -> Interval:
        """What the bounds leave of the stretch between the ends."""
        least, greatest = map(lift, self.ends())
        lows = (least,) if low is None else (least, low)
        highs = (greatest,) if high is None else (greatest, high)
        return Interval(axes, lows, highs, self.excludes_zero)

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        interval = self.interval(axes, low, high)
        return WholeNumbers(axes, interval.lows, interval.highs) if self.discrete else interval

    def canonical(self, x: Node) -> Node:
        """The number between the ends that stands for the same value as `x`."""
        return x

    def up_to(self, high: Node) -> Law:
        """A law whose masses up to `high` are in proportion to this one's. It may leave out a factor that vanishes."""
        return self

    def log_density(self, x: Node) -> Node:
        """For `x` in the support."""
        raise NotImplementedError

    def log_marginal(self, x: Node, present: Node) -> Node:
        """The density of those components of `x` that are present."""
        raise NotImplementedError

    def log_tail(self, x: Node, upper: bool) -> Node:
        """log P(X > x) or log P(X ≤ x), for `x` in the support where neither is certain."""
        raise NotImplementedError

    def log_mass(self, low: Node | None, high: Node | None) -> Node:
        """log P(low < X ≤ high), for any bounds."""
        if low is None:
            return const(0.0) if high is None else self._log_any_tail(high, False)
        if high is None:
            return self._log_any_tail(low, True)
        larger, smaller = self.log_enclosing_tails(low, high)
        subtracted = log_difference(larger, smaller)
        if self.discrete:
            return subtracted
        # Close bounds leave the difference few digits. Quadrature has them all, if it agrees as far as those go.
        integrated = self._log_quadrature(low, high)
        disagreement = abs(exp(integrated - larger) + expm1(smaller - larger))
        is_close = (smaller - larger > -_CLOSE) & (disagreement < _TAIL_ERROR * (_ROUNDINGS - larger))
        return where(is_close, integrated, subtracted)

    def log_enclosing_tails(self, low: Node, high: Node) -> tuple[Node, Node]:
        """Two tails that differ by the mass between the bounds, on the side where they are small."""
        below = self._log_any_tail(low, False)
        on_left = below < -math.log(2)
        larger = where(on_left, self._log_any_tail(high, False), self._log_any_tail(low, True))
        return larger, where(on_left, below, self._log_any_tail(high, True))

    def _log_quadrature(self, low: Node, high: Node) -> Node:
        """Gauss's rule of two points, in the unconstrained coordinate, where a density has no poles."""
        support, width = self.interval((), None, None), high - low
        if not support.low.is_const(-math.inf):
            width = log1p(width / (low - support.low)) + log1p(width / (support.high - high))
        points = (support.constrain(support.unconstrain(low) + at * width) for at in _GAUSS_POINTS)
        return log(0.5 * width) + logaddexp(*(self.log_density(x) + log_jacobian for x, log_jacobian in points))

    def _log_any_tail(self, x: Node, upper: bool) -> Node:
        least, greatest = self.ends()
        x = floor(x) if self.discrete else x
        before, after = (0.0, -math.inf) if upper else (-math.inf, 0.0)
        is_before = x < least if self.discrete else x <= least
        return where(is_before, before, where(x >= greatest, after, self.log_tail(x, upper)))

    def draw(self, values: Values) -> Tensor:
        """By default, as the class of the same name in `torch.distributions` does."""
        arguments = {name: values(node) for name, node in self.arguments.items()}
        return torch_draw(getattr(torch.distributions, type(self).__name__), **arguments)


def torch_draw(kind: Any, *arguments: Tensor | float, **keywords: Tensor) -> Tensor:
    distribution = kind(*arguments, **keywords, validate_args=False)
    return distribution.rsample() if distribution.has_rsample else distribution.sample()
