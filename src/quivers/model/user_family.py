"""A family that a program defines, as nodes over its parameters. Each use puts its arguments in their place."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from quivers import ir
from quivers.distributions import Condition, Family
from quivers.errors import CheckError, Span
from quivers.ir import Axis, Node, Operand, graph
from quivers.ir.functions import floor, log1mexp, minimum, where
from quivers.ir.ops import CONST
from quivers.model.limits import MAX_INDEX_VALUES
from quivers.model.model import Model


@dataclass(frozen=True)
class Template:
    """A definition, over the variables in `parameters` and `point`."""

    span: Span
    parameters: Mapping[str, Node]
    point: Node
    ends: tuple[Node, Node]
    conditions: Sequence[Condition]
    # By name: the functions that it gives, at `point`.
    functions: Mapping[str, Node]
    # The sites of `program draw`, and what it returns.
    draw: tuple[Model, Node] | None


class UserFamily(Family):
    """Each `family` makes a subclass."""

    template: ClassVar[Template]

    def argument(self, name: str) -> Node:
        return self.declared[name].__get__(self, type(self))

    def _filled(self, *nodes: Node, at: Node | None = None) -> list[Node]:
        replacements = {variable: self.argument(name) for name, variable in self.template.parameters.items()}
        return graph.substitute(nodes, replacements if at is None else replacements | {self.template.point: at})

    @property
    def has_tails(self) -> bool:
        return not self.template.functions.keys().isdisjoint(("log_cdf", "log_survival"))

    def conditions(self) -> list[Condition]:
        conditions = super().conditions()
        for each in self.template.conditions:
            holds, value = self._filled(each.holds, each.value)
            conditions.append(Condition(holds, value, each.text))
        return conditions

    def ends(self) -> tuple[Operand, Operand]:
        low, high = self._filled(*self.template.ends)
        return (-floor(-low), floor(high)) if self.discrete else (low, high)

    def log_density(self, x: Node) -> Node:
        return self._filled(self.template.functions["log_prob"], at=x)[0]

    def log_tail(self, x: Node, upper: bool) -> Node:
        functions = self.template.functions
        own, other = ("log_survival", "log_cdf") if upper else ("log_cdf", "log_survival")
        return self._filled(functions[own] if own in functions else log1mexp(minimum(functions[other], 0.0)), at=x)[0]

    def log_mass(self, low: Node | None, high: Node | None) -> Node:
        """Without tails, whole numbers can still be summed over a stretch that is written out."""
        if self.has_tails:
            return super().log_mass(low, high)
        kept = self.interval((), None if low is None else floor(low) + 1.0, high)
        first = max((CONST.of(each) for each in kept.lows if each.op == "const"), default=-math.inf)
        last = min((CONST.of(each) for each in kept.highs if each.op == "const"), default=math.inf)
        if not (self.discrete and last - first < MAX_INDEX_VALUES):
            hint = f"Give it `function log_cdf(x)` or `function log_survival(x)`, in\n{self.template.span}"
            raise CheckError(f"This needs the tails of `{self.name}`, which has only a density", hint=hint)
        axis = Axis(sys.maxsize, "values", 0, int(max(last - first, 0.0)) + 1).fresh()
        x = first + ir.iota(axis)
        return ir.reduce("logsumexp", where(kept.contains(x), self.log_density(x), -math.inf), [axis])
