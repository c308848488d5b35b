"""The options that say which rows of an `observe` are censored, and whether the limit itself lies in the tail."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from quivers import ir
from quivers.distributions import Distribution
from quivers.dsl.draws import conformed, refuse_reach
from quivers.dsl.expressions import evaluate
from quivers.dsl.scope import Context
from quivers.dsl.sites import Options
from quivers.ir import Node, graph
from quivers.ir.functions import equal, every, where
from quivers.ir.ops import ELEMENTWISE
from quivers.model.model import Requirement
from quivers.syntax import tree as s

# Fewer rows than this at one limit say nothing of how they were recorded.
_PILE = 5


@dataclass(frozen=True)
class Side:
    """The tail that a censored value lies in. Whether that includes the limit matters only if it is discrete."""

    upper: bool
    inclusive: bool
    # Whether the option's own name says so.
    is_explicit: bool = True

    def log_probability(self, distribution: Distribution, limit: Node) -> Node:
        is_shifted = distribution.family.discrete and self.upper == self.inclusive
        return distribution.log_tail(limit - 1.0 if is_shifted else limit, self.upper)


SIDES = {
    "left_censored": Side(upper=False, inclusive=True, is_explicit=False),
    "right_censored": Side(upper=True, inclusive=False, is_explicit=False),
    "at_most": Side(upper=False, inclusive=True),
    "less_than": Side(upper=False, inclusive=False),
    "at_least": Side(upper=True, inclusive=True),
    "more_than": Side(upper=True, inclusive=False),
}


def censoring(context: Context, key: str, options: Options, discrete: bool) -> list[tuple[Side, Node]]:
    """Each side that is given, with its flags."""
    written = {name: _flags(context, key, options[name]) for name in SIDES if name in options}
    given = {name: _of_present_rows(context, key, options[name], flags) for name, flags in written.items()}
    requirements = context.builder.model.requirements
    for first, second in itertools.combinations(given.values(), 2):
        text = "A row cannot be censored on both sides or in two ways, so the two flags must add up to 0 or 1"
        requirements.append(Requirement(~(first & second), first + second, text, context.statement.span))
    if discrete and not context.builder.simulating and not any(flags.free for flags in given.values()):
        y = ir.data(key, context.axes)
        is_exact = equal(y, y) & ~sum(given.values(), ir.const(0.0))
        for name, flags in given.items():
            rules = _rules_for_counts(name, y, written[name], flags, is_exact)
            requirements += [Requirement(~flags | holds, y, text, options[name].span, key) for holds, text in rules]
    return [(SIDES[name], flags) for name, flags in given.items()]


def _rules_for_counts(name: str, y: Node, written: Node, flags: Node, is_exact: Node) -> list[tuple[Node, str]]:
    """What must hold of a flagged row, if its tail and the exact rows are to share out the values between them."""
    side, rules = SIDES[name], []
    inward = y - 1.0 if side.upper else y + 1.0
    [flags_inward] = graph.rewrite(
        [written], lambda node: inward if node is y else node, lambda node: node.op in ELEMENTWISE
    )
    reads_value = flags_inward is not written
    if reads_value:
        rules.append((~flags_inward, f"A censored row of `{y.attr}` must hold the value at which it was censored"))
    if side.is_explicit:
        return rules
    # Distances along the tail: the outermost limit is the one that every row is subject to.
    outward = y if side.upper else -y
    limit, reach = (ir.reduce("max", where(rows, outward, -math.inf), y.axes) for rows in (flags, is_exact))
    is_outermost = flags & equal(outward, limit)
    is_piled = is_outermost & (ir.total(is_outermost, y.axes) >= _PILE)
    if side.upper:
        text = "`at_least` if a flagged row means its value or more, and `more_than` if it means more"
        text += ". Exact rows stop short of the limit"
        holds = ir.const(0.0) if reads_value else ~(is_piled & (reach < limit))
    else:
        text = "`at_most` if a flagged row means its value or less, and `less_than` if it means less"
        text += ". The limit is also the least exact value"
        holds = ~(is_piled & equal(reach, limit))
    return [*rules, (holds, f"In place of `{name}`, write {text}")]


def _flags(context: Context, key: str, option: s.Option) -> Node:
    assert option.value is not None
    builder = context.builder
    was_read = key in builder.survey.read
    value = conformed(context, evaluate(context, option.value), context.axes, f"`{option.name}`", option.span)
    # A flag such as `y <= 0` has no use for a missing `y`, so the gaps stay gaps.
    if builder.surveying and not was_read:
        builder.survey.read.discard(key)
    refuse_reach(context, value.reach)
    flags, column = value.node, value.node.attr if value.node.op == "data" else None
    holds, text = equal(flags, 0.0) | equal(flags, 1.0), f"`{option.name}` must be 0 or 1"
    builder.model.requirements.append(Requirement(holds, flags, text, option.span, column))
    return flags


def _of_present_rows(context: Context, key: str, option: s.Option, flags: Node) -> Node:
    builder = context.builder
    if builder.simulating or not builder.gaps.get(key):
        return flags
    given = ir.data(key, context.axes)
    present = equal(given, given)
    if not flags.free:
        # BUGS marks censored rows as missing. Leaving them all out would bias the fit.
        is_habit = every(~(flags & present)) & ~every(~present)
        text = f"A censored row of `{key}` must hold the value at which it was censored"
        builder.model.requirements.append(Requirement(~(flags & is_habit) | present, given, text, option.span, key))
    # An imputed value is exact. A tail probability in its place could not be normalised.
    return where(present, flags, 0.0)
