"""Ordinary differential equations: `ode` gives the state at some times, and `ode_adjoint` gives its gradient.

The derivative is a closed graph among the node's attributes, so passes see only the operands. They lie on the axes of
one system, on `groups` if rows belong to different systems, and on any others as a batch. The axes that only the times
have are the rows. One solve serves them all, but no row's result depends on another's time.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from quivers.ir import graph
from quivers.ir.functions import floor, where
from quivers.ir.nodes import (
    Adjoints,
    Arguments,
    Axes,
    Axis,
    ChainRule,
    Node,
    Op,
    Singularities,
    const,
    count,
    flops,
    fresh_name,
    iota,
    union,
    variable,
    without,
)
from quivers.ir.ops import gather, rename, total

Part = TypeVar("Part")
# How often a usual solve evaluates the derivative, and what the solver adds to each evaluation for each state.
_EVALUATIONS, _OVERHEAD = 500, 30
# A narrow, smooth pulse is made of these, and is under way where their argument is about −1.
_PULSES = ("exp", "sigmoid", "tanh", "erf", "erfc")


@dataclass(frozen=True, eq=False)
class System:
    """`derivative` reads no data, and no variables but `time`, `state` and `parameters`."""

    time: Node
    state: Node
    parameters: tuple[Node, ...]
    derivative: Node
    rtol: float
    atol: float
    max_steps: int


@dataclass(frozen=True)
class Operands(Generic[Part]):
    """Something for each argument of an `ode` node, in their order. The groups say whose each row and dose is."""

    times: Part
    row_groups: Part
    initial: Part
    start: Part
    dose_times: Part
    dose_groups: Part
    amounts: Part
    parameters: tuple[Part, ...]

    @staticmethod
    def of(parts: Sequence[Part]) -> Operands[Part]:
        times, row_groups, initial, start, dose_times, dose_groups, amounts, *parameters = parts
        return Operands(times, row_groups, initial, start, dose_times, dose_groups, amounts, tuple(parameters))

    def flat(self) -> tuple[Part, ...]:
        doses = self.dose_times, self.dose_groups, self.amounts
        return self.times, self.row_groups, self.initial, self.start, *doses, *self.parameters


class Ode(NamedTuple):
    system: System
    # The operands' axes that stand for those of the system's state and parameters.
    state: Axes
    parameters: tuple[Axes, ...]
    groups: Axes
    doses: Axes
    has_doses: bool

    def operand_axes(self, rows: Axes = ()) -> Operands[Axes]:
        """The axes of each operand in one call of the solver."""
        groups, doses, state = self.groups, self.doses, self.state
        parameters = tuple((*groups, *axes) for axes in self.parameters)
        return Operands(rows, rows, (*groups, *state), groups, doses, doses, (*doses, *state), parameters)

    def batch(self, args: Arguments) -> Axes:
        pairs = list(zip(args, self.operand_axes().flat(), strict=False))[2:]
        return union(*(without(arg.axes, axes) for arg, axes in pairs))

    def rows(self, args: Arguments) -> Axes:
        return without(union(args[0].axes, args[1].axes), self.batch(args))

    @property
    def crossed(self) -> Axes:
        return union(self.state, self.groups, self.doses, *self.parameters)


def ode(system: System, operands: Operands[Node], groups: Axes = (), doses: Axes | None = None) -> Node:
    """The state at each time, after any dose at that time. It is NaN on all the rows of a system that is not solved.

    The operands lie on the axes of the system's own variables. `groups` has at most one axis, and without `doses`
    there are none.
    """
    # What the solver consumes moves aside, since rows or a batch may lie along the same objects.
    moved = {axis: axis.fresh() for axis in union(groups, doses or (), *(x.axes for x in system.parameters))}

    def aside(x: Node, axes: Axes) -> Node:
        return rename(x, {axis: moved[axis] for axis in axes})

    def fresh(axes: Axes) -> Axes:
        return tuple(moved[axis] for axis in axes)

    pairs = zip(operands.parameters, system.parameters, strict=True)
    args = (
        operands.times,
        operands.row_groups,
        *(aside(x, groups) for x in (operands.initial, operands.start)),
        *(aside(x, doses or ()) for x in (operands.dose_times, operands.dose_groups, operands.amounts)),
        *(aside(x, (*groups, *own.axes)) for x, own in pairs),
    )
    parameters = tuple(fresh(own.axes) for own in system.parameters)
    return ODE.node(
        Ode(system, system.state.axes, parameters, fresh(groups), fresh(doses or ()), doses is not None), *args
    )


class OdeAdjoint(NamedTuple):
    """Its arguments are those of an `ode` node, and then that node's adjoint."""

    ode: Ode
    rows: Axes
    # Whether each operand needs its gradient.
    moving: tuple[bool, ...]
    # The gradients lie end to end along it, each row-major.
    result: Axis

    def batch(self, args: Arguments) -> Axes:
        per_row = union(args[0].axes, args[1].axes, without(args[-1].axes, self.ode.state))
        return union(self.ode.batch(args), without(per_row, self.rows))


def operand_offsets(attr: Ode, rows: Axes) -> list[int]:
    """Where each operand starts when they lie end to end, and then where the last stops."""
    return [0, *itertools.accumulate(map(count, attr.operand_axes(rows).flat()))]


def operand_adjoints(node: Node, adjoint: Node, moving: Sequence[bool]) -> dict[int, Node]:
    """The adjoints of the `moving` operands, by position. One solve with sensitivities gives them all."""
    attr = ODE.of(node)
    rows = attr.rows(node.args)
    offsets = operand_offsets(attr, rows)
    result = Axis(-1, "gradients", 0, offsets[-1]).fresh()
    gradients = ODE_ADJOINT.node(OdeAdjoint(attr, rows, tuple(moving), result), *node.args, adjoint)
    found = {}
    for at, (arg, axes) in enumerate(zip(node.args, attr.operand_axes(rows).flat(), strict=True)):
        if moving[at]:
            part = gather(gradients, {result: offsets[at] + flat_position(axes)})
            found[at] = total(part, without(union(axes, attr.batch(node.args)), arg.axes))
    return found


def flat_position(axes: Axes) -> Node:
    """Each element's row-major position."""
    return sum((iota(axis) * count(axes[at + 1 :]) for at, axis in enumerate(axes)), const(0.0))


def _ode_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    parts = operand_adjoints(node, adjoint, [bool(arg.free) for arg in node.args])
    return [(node.args[at], part) for at, part in parts.items()]


def _cost(attr: Ode, batch: Axes) -> int:
    system = attr.system
    one = sum(map(flops, graph.walk([system.derivative]))) + _OVERHEAD * count(attr.state)
    return _EVALUATIONS * one * count(attr.groups) * count(batch)


def _adjoint_cost(node: Node) -> int:
    attr = ODE_ADJOINT.of(node)
    columns = count(attr.ode.state) + sum(itertools.compress(map(count, attr.ode.parameters), attr.moving[_FIXED:]))
    return (1 + columns) * _cost(attr.ode, attr.batch(node.args))


# How many operands come before the parameters.
_FIXED = 7

ODE: Op[Ode] = Op(
    "ode",
    Ode,
    lambda attr: _FIXED + len(attr.parameters),
    lambda attr, args, axes: ODE.node(attr, *args),
    axes=lambda attr, args: union(attr.state, attr.batch(args), attr.rows(args)),
    crosses=lambda attr: attr.crossed,
    adjoints=_ode_adjoints,
    singularities=Singularities(selects=True, pinned="always"),
    cost=lambda node: _cost(ODE.of(node), ODE.of(node).batch(node.args)),
)
# It arises only in gradients, and the IR cannot differentiate it again.
ODE_ADJOINT: Op[OdeAdjoint] = Op(
    "ode_adjoint",
    OdeAdjoint,
    lambda attr: _FIXED + len(attr.ode.parameters) + 1,
    lambda attr, args, axes: ODE_ADJOINT.node(attr, *args),
    axes=lambda attr, args: union([attr.result], attr.batch(args)),
    crosses=lambda attr: union(attr.ode.crossed, attr.rows, [attr.result]),
    cost=_adjoint_cost,
)


class Switch(NamedTuple):
    """A comparison or rounding in a derivative. The variable `mode` stands for it, and should equal `wanted`."""

    mode: Node
    wanted: Node
    # It changes as this passes zero, or a whole number.
    level: Node


def with_modes(system: System) -> tuple[Node, list[Switch]]:
    """The derivative with its switches held, so that it is smooth within a step. Inner switches come first.

    With the switches inside it held, a level such as `t % 24 - 1` is linear in time, so no change of it can be missed.
    """
    clock, changing = system.time.free, system.time.free | system.state.free
    switches: dict[Node, Switch] = {}

    def held(wanted: Node) -> Node:
        if not wanted.free & changing:
            return wanted
        level = wanted.args[0] if wanted.op == "floor" else wanted.args[0] - wanted.args[1]
        return switches.setdefault(wanted, Switch(variable(fresh_name("mode"), wanted.axes), wanted, level)).mode

    def rule(node: Node) -> Node:
        if not node.args or not node.free & changing:
            return node
        a, b = node.args[0], node.args[-1]
        if node.op in ("lt", "le", "floor"):
            return held(node)
        if node.op == "mod":
            return a - b * held(floor(a / b))
        # Error control finds a corner in the state, but corners in time can enclose a pulse that no stage meets.
        if node.free & changing == clock:
            if node.op == "abs":
                return where(held(a < 0.0), -a, a)
            if node.op in ("maximum", "minimum"):
                return where(held(a < b), *((b, a) if node.op == "maximum" else (a, b)))
            if node.op in _PULSES:
                held(a < -1.0)
        return node

    [derivative] = graph.rewrite([system.derivative], rule, lambda node: node.free & changing)
    return derivative, list(switches.values())
