"""The options in a statement's brackets, each one record in `OPTIONS`, and the checks of those that censor or weigh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from quivers import ir
from quivers.distributions.distribution import Distribution, Side, UpTo
from quivers.dsl.axes import conformed, refuse_reach
from quivers.dsl.declare import Context
from quivers.dsl.expressions import evaluate
from quivers.dsl.hints import option_hint
from quivers.errors import CheckError, nearest
from quivers.ir import OPS, Node, graph
from quivers.ir.functions import equal, every, where
from quivers.ir.ops import DATA
from quivers.model.exogenous import missing_name
from quivers.model.model import Requirement
from quivers.syntax import tree as s

Options = Mapping[str, s.Option]

# Fewer rows than this at one limit say nothing of how they were recorded.
_PILE = 5


@dataclass(frozen=True)
class OptionKind:
    # The keywords of the statements that take it.
    statements: tuple[str, ...]
    # It is written bare, without `=`.
    is_flag: bool = False
    # The one word that it may be set to.
    only: str | None = None
    # It fills the field of its name in `Distribution`: a flag with True, and another with a value on the same axes.
    is_of_distribution: bool = False
    # Its value flags the rows that are censored on this side.
    censors: Side | None = None


_DRAWING, _OBSERVING = ("sample", "observe"), ("observe",)
_STEPPING = ("sample", "observe", "marginalize", "let", "score")
# What `as` may make of each kind of statement.
_ROLES = {"score": "likelihood", "let": "parameter", "sample": "auxiliary"}

OPTIONS = {
    "low": OptionKind(_DRAWING, is_of_distribution=True),
    "high": OptionKind(_DRAWING, is_of_distribution=True),
    "ordered": OptionKind(_DRAWING, is_flag=True, is_of_distribution=True),
    "sum_to_zero": OptionKind(_DRAWING, is_flag=True, is_of_distribution=True),
    "zero_inflated": OptionKind((*_DRAWING, "marginalize"), is_of_distribution=True),
    "hurdle": OptionKind((*_DRAWING, "marginalize"), is_of_distribution=True),
    "weights": OptionKind(_OBSERVING),
    "interval_end": OptionKind(_OBSERVING),
    "as": OptionKind(tuple(_ROLES)),
    "over": OptionKind(("marginalize",)),
    "by": OptionKind(_STEPPING),
    "along": OptionKind(_STEPPING),
    "left_censored": OptionKind(_OBSERVING, censors=Side(upper=False, inclusive=True, is_explicit=False)),
    "right_censored": OptionKind(_OBSERVING, censors=Side(upper=True, inclusive=False, is_explicit=False)),
    "at_most": OptionKind(_OBSERVING, censors=Side(upper=False, inclusive=True)),
    "less_than": OptionKind(_OBSERVING, censors=Side(upper=False, inclusive=False)),
    "at_least": OptionKind(_OBSERVING, censors=Side(upper=True, inclusive=True)),
    "more_than": OptionKind(_OBSERVING, censors=Side(upper=True, inclusive=False)),
    "via": OptionKind(_OBSERVING),
    "reduction": OptionKind(("marginalize",), only="logsumexp"),
}
SIDES = {name: kind.censors for name, kind in OPTIONS.items() if kind.censors}


def options_of(statement: s.Statement) -> Options:
    options: dict[str, s.Option] = {}
    allowed = [name for name, kind in OPTIONS.items() if statement.keyword in kind.statements]
    for option in statement.options:
        name = option.name
        if name not in allowed:
            hint = option_hint(name, allowed) or nearest(name, allowed) or f"It takes {', '.join(allowed) or 'none'}."
            raise CheckError(f"`{statement.keyword}` has no option `{name}`.", option.span, hint)
        if name in options:
            raise CheckError(f"The option `{name}` is given twice.", option.span)
        kind = OPTIONS[name]
        if (option.value is None) != kind.is_flag:
            raise CheckError(f"Write `{name}{'' if kind.is_flag else '=...'}`.", option.span)
        only = _ROLES[statement.keyword] if name == "as" else kind.only
        if only and not (isinstance(option.value, s.Name) and option.value.text == only):
            raise CheckError(f"Write `as={only}`." if name == "as" else f"`{only}` is the only {name}.", option.span)
        options[name] = option
    return options


def weights_of(context: Context, key: str, options: Options, distribution: Distribution) -> Node | None:
    if (option := options.get("weights")) is None:
        return None
    model, rows = context.builder.model, distribution.batch_axes
    was_read = set(context.builder.survey.read)
    weights = _known(context, key, option, rows)
    read = frozenset().union(*(node.free for node in distribution.inputs))
    for index in model.of_kind("index"):
        if index.name in read and index.value.axes and set(index.value.axes) <= set(rows):
            message = f"`weights` would apply within each row's mixture over `{index.name}`, and not to the row."
            raise CheckError(message, option.span, "Repeat the rows in the data instead.")
    column = DATA.of(weights) if weights.op == "data" else None
    need = context.builder.need(column, option.span) if column and context.builder.surveying else None
    if need and not (need.observed or column in was_read):
        need.holds_weights = True
        context.builder.survey.read.discard(need.name)
    is_missing = ir.const(0.0)
    if context.builder.gaps.get(key) and not context.builder.simulating:
        given = ir.data(key, context.axes)
        is_missing = every(~equal(given, given), ir.without(context.axes, rows))
    holds = ((weights >= 0.0) & (weights < math.inf)) | (is_missing & ~equal(weights, weights))
    text = "`weights` must be finite and not negative"
    model.requirements.append(Requirement(holds | ~_applies(context, weights), weights, text, option.span, column))
    # An imputed value keeps its own distribution, which a weight of 0 would make improper.
    return where(is_missing, 1.0, weights) if context.builder.gaps.get(key) else weights


def _applies(context: Context, value: Node) -> Node:
    """New rows may leave out what only scoring needs."""
    return equal(value, value) if context.builder.simulating else ir.const(1.0)


def _known(context: Context, key: str, option: s.Option, axes: ir.Axes) -> Node:
    node = _setting(context, key, option, axes)
    if node.free - {site.name for site in context.builder.model.of_kind("observed")} - {key, missing_name(key)}:
        raise CheckError(f"`{option.name}` must come from numbers or data.", option.span)
    return node


def _setting(context: Context, key: str, option: s.Option, axes: ir.Axes) -> Node:
    assert option.value is not None
    builder = context.builder
    was_read = key in builder.survey.read
    value = conformed(context, evaluate(context, option.value), axes, f"`{option.name}`", option.span)
    # A flag such as `y <= 0` has no use for a missing `y`, so the gaps stay gaps.
    if builder.surveying and not was_read:
        builder.survey.read.discard(key)
    refuse_reach(context, value.reach)
    return value.node


def censoring(context: Context, key: str, options: Options, discrete: bool) -> list[tuple[Side | UpTo, Node]]:
    """Each way of censoring that is given, with the rows that it applies to."""
    ways: list[tuple[Side | UpTo, Node]] = [*_sides(context, key, options, discrete)]
    if (option := options.get("interval_end")) is None:
        return ways
    builder, end = context.builder, _known(context, key, option, context.axes)
    if builder.surveying:
        for name in (key, DATA.of(end)) if end.op == "data" else (key,):
            builder.need(name, option.span).holds_ends = True
    y = (ir.variable if builder.simulating else ir.data)(key, context.axes)
    if not builder.simulating:
        is_flagged = sum((flags for _, flags in ways), ir.const(0.0))
        rules = [
            (~equal(y, y) | (end >= y), f"`interval_end` must be at least `{key}`, and missing only where that is")
        ]
        if ways:
            rules.append((~(is_flagged & (end > y)), f"On a flagged row, `interval_end` must equal `{key}`"))
        builder.model.requirements += [Requirement(holds, y, text, option.span, key) for holds, text in rules]
    return [(UpTo(end), end > y), *ways]


def _sides(context: Context, key: str, options: Options, discrete: bool) -> list[tuple[Side, Node]]:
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
        [written], lambda node: inward if node is y else node, lambda node: OPS[node.op].elementwise
    )
    reads_value = flags_inward is not written
    if reads_value:
        rules.append((~flags_inward, f"A censored row of `{DATA.of(y)}` must hold the value at which it was censored"))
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
    builder, flags = context.builder, _setting(context, key, option, context.axes)
    column = DATA.of(flags) if flags.op == "data" else None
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
