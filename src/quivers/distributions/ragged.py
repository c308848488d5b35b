"""Families of categories whose number differs from row to row. What lies beyond a row's last one is never read."""

from __future__ import annotations

import math

from quivers.distributions.categorical import Categorical, Ordinal
from quivers.distributions.family import Condition, Family, Parameter
from quivers.distributions.supports import is_whole
from quivers.ir import Node, Operand, iota, reduce
from quivers.ir.functions import where

COUNT_KEYWORD = "num_categories"


class _Ragged(Family):
    num_categories = Parameter()

    @property
    def _is_used(self) -> Node:
        return iota(self.event[0]) < self.num_categories - self.extra_categories

    def ends(self) -> tuple[Operand, Operand]:
        return 0.0, self.num_categories - 1.0

    def _count_condition(self) -> Condition:
        count, most = self.num_categories, self.event[0].size + self.extra_categories
        # Before there are data, the axis may not have its size yet.
        last = reduce("max", iota(self.event[0]), self.event) + (1.0 + self.extra_categories)
        text = f"`{COUNT_KEYWORD}` must be a whole number from 1 to {most}"
        return Condition(is_whole(count) & (count >= 1.0) & (count <= last), count, text)


class _RaggedCategorical(_Ragged, Categorical):
    @property
    def _masked(self) -> Categorical:
        name, absent = ("probs", 0.0) if "probs" in self.arguments else ("logits", -math.inf)
        return Categorical({name: where(self._is_used, self.arguments[name], absent)}, self.event)

    @property
    def log_chances(self) -> Node:
        return self._masked.log_chances

    def conditions(self) -> list[Condition]:
        return [self._count_condition(), *self._masked.conditions()]


class _RaggedOrdinal(_Ragged, Ordinal):
    @property
    def used_cutpoints(self) -> Node:
        return where(self._is_used, self.cutpoints, math.inf)

    def conditions(self) -> list[Condition]:
        def of_used(each: Condition) -> Condition:
            is_on_event = self.event[0] in each.holds.axes
            return Condition(each.holds | ~self._is_used, each.value, each.text) if is_on_event else each

        return [self._count_condition(), *map(of_used, super().conditions())]

    def log_density(self, x: Node) -> Node:
        highest = where(x > 0.0, self.log_tail(x - 1.0, True), 0.0)
        return where(x < self.num_categories - 1.0, super().log_density(x), highest)


def ragged(family: type[Family]) -> type[Family]:
    """The family with one more parameter, or itself if that would have no meaning."""
    if not issubclass(family, Categorical | Ordinal):
        return family
    bases = (_RaggedOrdinal, family) if issubclass(family, Ordinal) else (_RaggedCategorical,)
    return type(family.name, bases, {"forms": tuple((*form, COUNT_KEYWORD) for form in family.forms)})
