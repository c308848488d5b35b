"""Check a call of `ode`: find the state's axes, the systems and the doses, and trace the derivative on one system."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from quivers import ir
from quivers.backends.ode import SAME_TIME
from quivers.dsl.axes import expecting, indexed, may_be_label, renamed, sparing, with_uses
from quivers.dsl.declare import Context, InlineFunction
from quivers.errors import CheckError, nearest
from quivers.ir import Axes, Axis, Node, graph
from quivers.ir.functions import all_hold, is_finite, where
from quivers.ir.ode import Operands, System, ode
from quivers.ir.ops import CONST
from quivers.ir.rows import take_rows
from quivers.model.builder import spelt_size
from quivers.model.model import Requirement
from quivers.model.values import Value, derived, spell
from quivers.syntax import tree as s

# Each setting's default, its least and its greatest.
_SETTINGS = {"rtol": (1e-6, 1e-13, 0.1), "atol": (0.0, 0.0, 1e300), "max_steps": (100_000, 1, 10**7)}
KEYWORDS = (*_SETTINGS, "state", "by", "doses", "dose_times", "dose_by")
_FORM = "The form is `ode(f, initial, start, times, ...)`, where `f(t, state, ...)` is a `function`."
_UNFIT = {"host": "a Python function", "scan": "a recurrence", "ode": "another `ode`"}
_FAILED = "`ode` must reach every time within `max_steps` steps, with a finite derivative and solution"
_ZERO = Value(ir.const(0.0))


@dataclass(frozen=True)
class OdeEvaluators:
    """What `ode` needs of `expressions`, which imports this module."""

    number: Callable[[Context, s.Expression], Value]
    labels: Callable[[Context, s.Expression], Value]
    axes: Callable[[Context, s.Expression], Axes]


def call_ode(context: Context, call: s.Call, evaluators: OdeEvaluators) -> Value:
    return _OdeCall(context, call, evaluators).value()


class _OdeCall:
    def __init__(self, context: Context, call: s.Call, evaluators: OdeEvaluators) -> None:
        self.context, self.call, self.evaluate = context, call, evaluators
        self.keywords = _keywords(call)
        if len(call.arguments) < 4:
            raise CheckError(f"`ode` takes at least 4 arguments, but is given {len(call.arguments)}.", call.span, _FORM)
        name, initial, start, times, *arguments = call.arguments
        self.function = _derivative_function(context, name)
        self.start, self.times = self._free(start), self._free(times)
        self.arguments = [self._free(each) for each in arguments]
        self.indices = {
            key: (evaluators.labels(context, each), each.span)
            for key, each in self.keywords.items()
            if key in ("by", "dose_by")
        }
        self.initial, self.state = self._initial(initial)
        self.groups = self._groups()

    def _free(self, expression: s.Expression) -> Value:
        """A list in it lies on an axis of its own."""
        return self.evaluate.number(replace(self.context, event=(), lists_are_free=True), expression)

    def _initial(self, expression: s.Expression) -> tuple[Value, Axes]:
        """The state lies on the statement's last axis if the initial state does, and otherwise on its own last."""
        context, indices = self.context, [index for index, _ in self.indices.values()]
        if "state" in self.keywords:
            state = self.evaluate.axes(context, self.keywords["state"])
            return self.evaluate.number(replace(context, axes=state, event=state[-1:]), expression), state
        rows = ir.union(self.times.axes, self.start.axes, *(index.axes for index in indices))
        subjects = {name for index in indices for name in (index.ranges, index.column and index.column.target)}
        last = tuple(axis for axis in context.axes[-1:] if axis not in rows)
        initial = self.evaluate.number(replace(context, event=last, lists_are_free=True), expression)
        if initial.uses and not initial.axes:
            if last and self.times.axes and last[0].name not in subjects:
                return expecting(initial, last), last
            key = initial.uses[0].key or "z0"
            hint = f"Declare them, as in `data {key} : State`, or `data {key} : Real` for one number."
            raise CheckError("Nothing says which axes the initial state has.", expression.span, hint)
        candidates = [axis for axis in ir.without(initial.axes, rows) if axis.name not in subjects]
        if last and last[0] in candidates:
            return initial, last
        if isinstance(expression, s.Operation) and expression.op == "list":
            return initial, (context.axis_for(len(expression.operands)),)
        # With `by`, an axis whose size the data give is the subjects'.
        return initial, tuple(axis for axis in candidates if not indices or self._is_sized(axis))[-1:]

    def _is_sized(self, axis: Axis) -> bool:
        declared = self.context.scope.file.objects.get(axis.name)
        return declared is None or declared.size is not None

    def _groups(self) -> Axes:
        """The object that `by` and `dose_by` index, if they are given."""
        if not self.indices:
            return ()
        for index, _ in self.indices.values():
            if name := index.ranges or (index.column and index.column.target):
                return (self.context.builder.axis(name),)
        leading = (ir.without(each.axes, self.state)[:1] for each in (self.initial, self.start, *self.arguments))
        found = ir.union(*leading)
        if len(found) > 1:
            found = tuple(axis for axis in found if not self._is_sized(axis))
        if len(found) != 1:
            key, (_, span) = next(iter(self.indices.items()))
            raise CheckError(f"Nothing says which object `{key}` runs over.", span, f"Write as in `{key}=Subject[id]`.")
        return found

    def _positions(self, key: str) -> Value:
        """The system of each row or dose. Without that index, every system has them all."""
        if not self.groups:
            return _ZERO
        every = Value(ir.iota(self.groups[0]), self.groups)
        return indexed(self.context, every, [self.indices[key]], self.call.span) if key in self.indices else every

    def _per_row(self, value: Value, groups: Value) -> Value:
        """A value for each system is read at each row's or dose's own."""
        if not set(self.groups) & set(value.axes):
            return value
        axes = ir.union(ir.without(value.axes, self.groups), groups.axes)
        return derived(ir.gather(value.node, {self.groups[0]: groups.node}), [value], axes)

    def _doses(self, system: System, batch: Axes) -> tuple[Value, Value, Value, Axes | None]:
        """Their times, systems and amounts, and their own axes. Along the `batch`, each belongs to its own system."""
        context, keywords = self.context, self.keywords
        if "doses" not in keywords:
            return _ZERO, _ZERO, _ZERO, None
        times, groups = self._free(keywords["dose_times"]), self._positions("dose_by")
        for key in _keys(context, groups):
            context.builder.need(key, None).names_recipients = True
        if times.uses and not times.axes:
            hint = f"Declare it, as in `data {times.uses[0].key or 'dose_time'} : Dose`."
            raise CheckError("Nothing says which axis the doses lie on.", keywords["dose_times"].span, hint)
        times = renamed(times, {axis: axis.fresh() for axis in system.state.axes if axis in times.axes})
        own = ir.without(times.axes, batch)
        lists = self.state[-1:] or own[-1:]
        amounts = self.evaluate.number(replace(context, event=lists, lists_are_free=True), keywords["doses"])
        if system.state.axes and not set(system.state.axes) & set(amounts.axes) and not amounts.uses:
            hint = "Give an amount for each part of the state, as in `doses=[amount, 0]`."
            message = f"The doses do not say which element of `{spell(self.state)}` they go to."
            raise CheckError(message, keywords["doses"].span, hint)
        self._refuse_shared_subjects(own)
        # A single dose has no axis to speak of, so a column of amounts has one for each system.
        is_single = "dose_by" not in keywords and all(spelt_size(axis.name) == 1 for axis in own)
        amounts_on = (*(self.groups if is_single and self.groups else own), *self.state)
        for value, axes in (times, own), (amounts, amounts_on), (groups, own):
            context.builder.settle(value, axes)
        times, groups, amounts = (replace(value, uses=()) for value in (times, groups, amounts))
        return self._per_row(times, groups), groups, self._per_row(amounts, groups), ir.union(own, groups.axes)

    def value(self) -> Value:
        context, groups = self.context, self.groups
        row_groups = self._positions("by")
        self._refuse_rows_in_systems(row_groups)
        times = self._per_row(self.times, row_groups)
        # The function sees one system at a time. The times' last axis stays, as a covariate may lie along it.
        outer = ir.union(groups, self.initial.axes, self.start.axes, times.axes[:-1])
        if times.axes:
            outer = ir.union(outer, ir.without(context.axes, times.axes))
        system, traced = self._system(ir.without(outer, self.state))
        dose_times, dose_groups, amounts, doses = self._doses(system, ir.union(outer, traced.axes))
        parameters = tuple(each.node for each in self.arguments if each.node.op != "const")
        inputs = (times, row_groups, self.initial, self.start, dose_times, dose_groups, amounts)
        node = ode(system, Operands.of([*(each.node for each in inputs), *parameters]), groups, doses)

        self._require_after_start(times.node, row_groups.node, "The times of `ode`")
        if doses is not None:
            self._require_after_start(dose_times.node, dose_groups.node, "The times of the doses")
        context.builder.model.requirements.append(Requirement(is_finite(node), node, _FAILED, self.call.span))

        on_rows = [_not_along(each, self.state) for each in (times, row_groups)]
        # What belongs to a system is not one value for each row of its table.
        rows = ir.without(context.axes, groups) if "by" in self.indices else times.axes[-1:]
        on_systems = [self.initial, _not_along(self.start, self.state), sparing(traced, self.state)]
        on_systems = [_of_groups(_not_along(each, ir.without(rows, self.state)), groups) for each in on_systems]
        shown = ir.without(ir.union(self.initial.axes, self.start.axes), groups)
        axes = ir.union(node.axes, self.state, shown, times.axes, row_groups.axes)
        return derived(node, [*on_rows, *on_systems, dose_times, amounts], axes)

    def _refuse_shared_subjects(self, doses: Axes) -> None:
        """One column serves both `by` and `dose_by` only if the doses are in the rows' own table."""
        if len(self.indices) < 2 or not doses or not set(doses).isdisjoint((*self.context.axes, *self.times.axes)):
            return
        for key in sorted(set.intersection(*(_keys(self.context, index) for index, _ in self.indices.values()))):
            message = f"`{key}` cannot lie both on the rows, for `by`, and on `{spell(doses)}`, for `dose_by`."
            hint = f"Give the doses' column another name, as in `dose_by=dose_{key}`."
            raise CheckError(message, self.keywords["dose_by"].span, hint)

    def _refuse_rows_in_systems(self, row_groups: Value) -> None:
        """With `by`, one solve serves all of a subject's rows, so it cannot read their column of subjects."""
        if "by" not in self.indices:
            return
        initial, start, _, *arguments = self.call.arguments[1:]
        values, keys = (self.initial, self.start, *self.arguments), _keys(self.context, row_groups)
        for value, written in zip(values, (initial, start, *arguments), strict=True):
            for key in (use.key for use in value.uses if use.key in keys and not (use.reduced or use.opaque)):
                message = f"This has a value for each row, but `by` solves once for each `{self.groups[0]}`."
                hint = f"Leave out the index `[{key}]`: `by` picks each system's own value."
                raise CheckError(message, written.span, hint)

    def _require_after_start(self, times: Node, groups: Node, what: str) -> None:
        start = ir.gather(self.start.node, dict.fromkeys(self.groups, groups))
        holds = (times >= start - SAME_TIME * abs(start)) & is_finite(times)
        text = f"{what} must be finite, and not before the start"
        self.context.builder.model.requirements.append(Requirement(holds, times, text, self.call.span))

    def _system(self, hidden: Axes) -> tuple[System, Value]:
        """The system, and its derivative as the checker sees it."""
        context, span, state_axes = self.context, self.call.arguments[0].span, self.state
        time, state = ir.variable(ir.fresh_name("time")), ir.variable(ir.fresh_name("state"), state_axes)
        arguments = [_stand_in(each, hidden) for each in self.arguments]
        pairs = zip(arguments, self.arguments, strict=True)
        context.builder.quantities |= {
            time,
            state,
            *(x.node for x, given in pairs if may_be_label(context, given.node)),
        }
        requirements = context.builder.model.requirements
        before = len(requirements)
        inner = replace(context, axes=state_axes, event=state_axes[-1:], steps=None, own={}, lists_are_free=True)
        found = self.function.apply(inner, [Value(time), Value(state, state_axes), *arguments], span)
        if isinstance(found, tuple) or found.text is not None:
            hint = "Write several derivatives as a list, as in `[-k * z[0], k * z[0]]`."
            raise CheckError("The function of `ode` must return one array of numbers.", span, hint)
        # An index out of range within the function makes the solve fail.
        derivative = where(all_hold(each.holds for each in requirements[before:]), found.node, math.nan)
        del requirements[before:]
        for node in graph.walk([derivative]):
            if node.op in _UNFIT:
                hint = "Compute it outside and pass it as an argument, or write it with the language's own functions."
                raise CheckError(f"The function of `ode` cannot use {_UNFIT[node.op]}.", span, hint)

        variables = [time, state, *(each.node for each in arguments if each.node.op != "const")]
        for axis in ir.union(state_axes, derivative.axes):
            if separated := _one_element([derivative, *variables], axis):
                derivative, *variables = separated
            elif axis not in state_axes:
                message = f"The derivative lies on `{axis}`, but the state lies on `{spell(state_axes)}`."
                hint = f"If the state has that axis too, say so with `state={spell((axis, *state_axes))}`."
                raise CheckError(message, span, hint)
        time, state, *parameters = variables
        rtol, atol, max_steps = map(self._setting, _SETTINGS)
        unread = [each for each in arguments if each.node.free.isdisjoint(found.node.free)]
        system = System(time, state, tuple(parameters), derivative, rtol, atol, int(max_steps))
        return system, derived(derivative, [found, *unread])

    def _setting(self, name: str) -> float:
        default, least, most = _SETTINGS[name]
        if name not in self.keywords:
            return default
        node = self._free(self.keywords[name]).node
        if node.op != "const" or not least <= CONST.of(node) <= most:
            limits = f"from {least:g} to {most:g}" if least else "of at least 0"
            raise CheckError(f"`{name}` must be written as a number {limits}.", self.keywords[name].span)
        return CONST.of(node)


def _keywords(call: s.Call) -> dict[str, s.Expression]:
    found: dict[str, s.Expression] = {}
    for keyword in call.keywords:
        if keyword.name not in KEYWORDS:
            hint = nearest(keyword.name, KEYWORDS) or f"Its keywords are {', '.join(KEYWORDS)}."
            raise CheckError(f"`ode` has no keyword `{keyword.name}`.", keyword.span, hint)
        if keyword.name in found:
            raise CheckError(f"`ode` is given `{keyword.name}` twice.", keyword.span)
        assert keyword.value is not None
        found[keyword.name] = keyword.value
    for name, partner in ("doses", "dose_times"), ("dose_times", "doses"), ("dose_by", "doses"):
        if name in found and partner not in found:
            raise CheckError(f"`{name}` needs `{partner}` too.", found[name].span)
    return found


def _keys(context: Context, value: Value) -> set[str]:
    """The names in the data that it reads."""
    return {node.attr for node in graph.walk([value.node]) if node.op == "data"} & context.builder.survey.needs.keys()


def _derivative_function(context: Context, name: s.Expression) -> InlineFunction:
    file = context.scope.file
    text = name.text if isinstance(name, s.Name) else ""
    if text in file.inline_functions:
        return file.inline_functions[text]
    if text in file.functions:
        message = f"`ode` compiles its derivative, so it cannot take the Python function `{text}`."
        raise CheckError(message, name.span, "Write it as a `function` in the file.")
    message = "The first argument of `ode` must be the name of a `function`."
    raise CheckError(message, name.span, nearest(text, file.inline_functions) or _FORM)


def _stand_in(argument: Value, hidden: Axes) -> Value:
    """A variable for the argument as one system has it."""
    axes = ir.without(argument.axes, hidden)
    node = argument.node if argument.node.op == "const" else ir.variable(ir.fresh_name("parameter"), axes)
    return replace(derived(node, [argument], axes), presumed=())


def _one_element(roots: Sequence[Node], axis: Axis) -> list[Node] | None:
    """The roots for one element of the axis, if all its elements follow the same equation, each by itself."""
    if ir.iota(axis) in graph.walk(roots):
        return None
    try:
        rows = take_rows(roots, axis, None, enter=lambda node: True, outside=lambda node: node)
    except graph.CrossesAxis:
        return None
    return [rows[root] for root in roots]


def _not_along(value: Value, axes: Axes) -> Value:
    """Note that the value's exogenous names do not have these of the statement's axes."""
    return with_uses(value, lambda use: replace(use, replaced=use.replaced + axes))


def _of_groups(value: Value, groups: Axes) -> Value:
    """Note that the value's exogenous names may have a value for each system."""
    return with_uses(value, lambda use: replace(use, leading=(*groups, *use.leading)))
