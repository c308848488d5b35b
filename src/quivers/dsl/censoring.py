"""The options that say which rows of an `observe` are censored."""

from __future__ import annotations

from quivers import ir
from quivers.dsl import syntax as s
from quivers.dsl.draws import conformed, refuse_reach
from quivers.dsl.expressions import evaluate
from quivers.dsl.scope import Context
from quivers.dsl.sites import Options
from quivers.ir import Node
from quivers.ir.functions import equal, every, where
from quivers.model.sites import Requirement

SIDES = ("left_censored", "right_censored")


def censoring(context: Context, key: str, options: Options) -> dict[str, Node]:
    """The flags of each side that is given."""
    sides = {name: _flags(context, key, options[name]) for name in SIDES if name in options}
    if len(sides) == 2:
        left, right = sides.values()
        text = "A row cannot be censored on both sides, so the two flags must add up to 0 or 1"
        context.builder.model.requirements.append(
            Requirement(~(left & right), left + right, text, context.statement.span)
        )
    return sides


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
