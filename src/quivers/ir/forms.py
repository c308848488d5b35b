"""What the form of an expression shows before it is computed: its sign, and how it depends on variables.

Each analysis is sound but not complete: where the form leaves a fact open, the answer is None or `Sign.UNKNOWN`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

from quivers.ir import graph
from quivers.ir.functions import where
from quivers.ir.nodes import OPS, Axes, Axis, Node, const, crossed_axes, iota, union, without
from quivers.ir.ops import SUM, gather, indices_of, total

_ZERO, _ONE = const(0.0), const(1.0)


class Sign(IntEnum):
    """Each implies those before it, so `sign_of(x) >= Sign.POSITIVE` asks whether x > 0."""

    UNKNOWN = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2
    FRACTION = 3  # Strictly between 0 and 1.


_SIGNS = {
    **dict.fromkeys(("abs", "lt", "le", "eq"), Sign.NOT_NEGATIVE),
    **dict.fromkeys(("exp", "softplus"), Sign.POSITIVE),
    "sigmoid": Sign.FRACTION,
}
# These are positive, or not negative, wherever the arguments at these positions all are.
_KEEPING_SIGN = {
    **dict.fromkeys(("sqrt", "pow", "expand", "sum", "cumsum"), (0,)),
    **dict.fromkeys(("mul", "div"), (0, 1)),
    "where": (1, 2),
}


def sign_of(node: Node, known: Mapping[Node, Sign] | None = None) -> Sign:
    """The sign in exact arithmetic, wherever the node is defined. `known` gives that of variables or other parts."""
    signs = dict(known or {})

    def follows_arguments(part: Node) -> bool:
        return part not in signs and (part.op in _KEEPING_SIGN or part.op in ("add", "sub", "gather"))

    for part in graph.walk([node], follows_arguments):
        if part not in signs:
            signs[part] = _sign(part, signs)
    return signs[node]


def _sign(node: Node, signs: Mapping[Node, Sign]) -> Sign:
    if node.op in _KEEPING_SIGN:
        return min(Sign.POSITIVE, *(signs[node.args[at]] for at in _KEEPING_SIGN[node.op]))
    match node.op:
        case "const":
            return Sign.POSITIVE if node.attr > 0 else Sign.NOT_NEGATIVE if node.attr == 0 else Sign.UNKNOWN
        case "gather":
            return signs[node.args[0]]
        case "add":
            weaker, stronger = sorted(signs[arg] for arg in node.args)
            return Sign.UNKNOWN if weaker is Sign.UNKNOWN else min(stronger, Sign.POSITIVE)
        case "sub" if node.args[0].is_const(1) and signs[node.args[1]] is Sign.FRACTION:
            return Sign.FRACTION
    return _SIGNS.get(node.op, Sign.UNKNOWN)


def _summands(node: Node, varying: Sequence[bool]) -> tuple[int, ...] | None:
    """The positions of arguments in which the node is jointly linear, if they can include all that vary."""
    needed = {at for at, varies in enumerate(varying) if varies}
    return next((positions for positions in OPS[node.op].linear if needed <= set(positions)), None)


def is_affine_in(node: Node, varying: Sequence[bool]) -> bool:
    """Whether the node's own operation is affine in those of its arguments that vary."""
    return not any(varying) or _summands(node, varying) is not None


@dataclass(frozen=True)
class Affine:
    """offset + linear, where `offset` is free of some variables and `linear` is linear in them.

    `linear` stays an expression, so a design matrix is never formed unless it is asked for, by substituting a basis.
    """

    offset: Node
    linear: Node

    def slope(self, variable: Node) -> Node | None:
        """The c in linear = c × variable, for the form's one variable, if each element reads only its own."""
        if any(map(crossed_axes, graph.dependents([self.linear], variable.free))):
            return None
        return graph.substitute([self.linear], {variable: _ONE})[0]


def affine(node: Node, names: Collection[str]) -> Affine | None:
    """The node's affine form in the variables `names`, if it has one. Other variables count as constants."""
    forms: dict[Node, Affine] = {}
    for part in graph.dependents([node], set(names)):
        if part.op == "variable":
            forms[part] = Affine(_ZERO, part)
            continue
        summands = _summands(part, [arg in forms for arg in part.args])
        if summands is None:
            return None
        offsets, linears = list(part.args), list(part.args)
        for at in summands:
            form = forms.get(part.args[at], Affine(part.args[at], _ZERO))
            offsets[at], linears[at] = form.offset, form.linear
        vanishes = all(offsets[at].is_const(0) for at in summands)
        forms[part] = Affine(_ZERO if vanishes else graph.rebuild(part, offsets), graph.rebuild(part, linears))
    return forms.get(node, Affine(node, _ZERO))


def degree(node: Node, name: str) -> float | None:
    """The k for which scaling the positive variable `name` by c scales the node by cᵏ, if there is one."""
    degrees: dict[Node, float | None] = {}
    for part in graph.dependents([node], {name}):
        degrees[part] = _degree(part, [degrees.get(arg, 0.0) for arg in part.args], name)
    return degrees.get(node, 0.0)


def _degree(node: Node, degrees: list[float | None], name: str) -> float | None:
    if node.op == "variable":
        return 1.0
    if node.op == "exp":
        return _log_degree(node.args[0], name)
    known = [each for each in degrees if each is not None]
    if len(known) < len(degrees):
        return None
    match node.op:
        case "mul":
            return known[0] + known[1]
        case "div":
            return known[0] - known[1]
        case "abs":
            return known[0]
        case "sqrt" | "cholesky":
            return known[0] / 2
        case "solve":
            return known[1] - known[0]
        case "pow":
            return known[0] * node.args[1].attr if node.args[1].op == "const" else None
    summands = _summands(node, [each != 0 for each in known]) or ()
    found = {known[at] for at in summands if not node.args[at].is_const(0)}
    return found.pop() if len(found) == 1 else None


def _log_degree(node: Node, name: str) -> float | None:
    """The k in node = k log(variable) + the rest."""
    if name not in node.free:
        return 0.0
    if node.op == "log":
        return degree(node.args[0], name)
    first, last = (_log_degree(node.args[at], name) if node.args else None for at in (0, -1))
    if first is None or last is None:
        return None
    match node.op, [arg.attr if arg.op == "const" else None for arg in node.args]:
        case "add", _:
            return first + last
        case "sub", _:
            return first - last
        case "neg", _:
            return -first
        case "mul", [float(factor), _] | [_, float(factor)]:
            return factor * (first + last)
        case "div", [_, float(divisor)] if divisor:
            return first / divisor
    return None


# Each data column, with the axes that it is contracted along, and its coefficient.
Terms: TypeAlias = dict[tuple[Node, Axes], Node]

_INTERCEPT: tuple[Node, Axes] = (_ONE, ())
_MOST_TERMS, _DEEPEST = 200, 200


@dataclass(frozen=True)
class Design:
    """An expression as Σ column × coefficient, where columns are data and coefficients are the same for all rows.

    The coefficients may be any functions of the variables. With a `group`, they may differ between the groups that the
    data column `index` puts the rows in.
    """

    terms: Terms
    group: Axis | None
    index: Node


def design(node: Node, rows: Axis) -> Design | None:
    """The node as a design matrix along `rows` times coefficients, with products multiplied out, if it is that."""
    reader = _DesignReader(rows)
    try:
        terms = reader.terms(node)
    except _NotSeparable:
        return None
    return Design(terms, reader.group, reader.index)


class _NotSeparable(Exception):
    pass


class _DesignReader:
    def __init__(self, rows: Axis) -> None:
        self.rows = rows
        self.group: Axis | None = None
        self.index = _ZERO
        self._terms: dict[Node, Terms] = {}

    def terms(self, x: Node, depth: int = 0) -> Terms:
        if x not in self._terms:
            if depth > _DEEPEST:
                raise _NotSeparable
            self._terms[x] = self._read(x, depth + 1)
        if len(self._terms[x]) > _MOST_TERMS:
            raise _NotSeparable
        return self._terms[x]

    def _read(self, x: Node, depth: int) -> Terms:
        if self.rows not in x.axes:
            return {_INTERCEPT: x}
        if not x.free:
            return {(x, ()): _ONE}
        if x.op == "gather" and x.args[0].free and self.rows not in x.args[0].axes:
            return {_INTERCEPT: self._by_group(x)}
        if x.op in ("variable", "scan") or self.rows in crossed_axes(x):
            raise _NotSeparable
        args = [self.terms(arg, depth) for arg in x.args]
        has_columns = [list(terms) != [_INTERCEPT] for terms in args]
        if not any(has_columns) and x.op != "expand":
            return {_INTERCEPT: graph.rebuild(x, [terms[_INTERCEPT] for terms in args])}
        match x.op:
            case "add":
                return _added(*args)
            case "sub":
                return _added(args[0], _scaled(args[1], -_ONE))
            case "neg":
                return _scaled(args[0], -_ONE)
            case "mul":
                return _multiplied(*args)
            case "div" if not has_columns[1]:
                return _scaled(args[0], 1.0 / args[1][_INTERCEPT])
            case "sum":
                return _added(*(_summed(column, inner, value, SUM.of(x)) for (column, inner), value in args[0].items()))
            case "where" if not x.args[0].free:
                return _selected(x.args[0], args[1], args[2])
        raise _NotSeparable

    def _by_group(self, x: Node) -> Node:
        indices = indices_of(x)
        (axis, index), *others = ((axis, index) for axis, index in indices.items() if self.rows in index.axes)
        if others or index.free or index.axes != (self.rows,):
            raise _NotSeparable
        if self.group is None:
            self.group, self.index = axis.fresh(), index
        if index is not self.index or axis.size != self.group.size:
            raise _NotSeparable
        return gather(x.args[0], indices | {axis: iota(self.group)})


def _added(*summands: Terms) -> Terms:
    result: Terms = {}
    for terms in summands:
        for key, value in terms.items():
            result[key] = result[key] + value if key in result else value
    return result


def _scaled(terms: Terms, factor: Node) -> Terms:
    return _multiplied(terms, {_INTERCEPT: factor})


def _multiplied(left: Terms, right: Terms) -> Terms:
    products = []
    for (a, a_inner), u in left.items():
        for (b, b_inner), v in right.items():
            if set(a_inner) & {*b.axes, *v.axes} or set(b_inner) & {*a.axes, *u.axes}:
                raise _NotSeparable
            products.append({(a * b, union(a_inner, b_inner)): u * v})
    return _added(*products)


def _summed(column: Node, inner: Axes, value: Node, axes: Axes) -> Terms:
    if set(inner) & set(axes):
        raise _NotSeparable
    absent = without(axes, column.axes)
    return {(column, union(inner, without(axes, absent))): total(value, absent)}


def _selected(condition: Node, yes: Terms, no: Terms) -> Terms:
    # A coefficient that the condition never selects may be infinite, and a zero column would not hide it.
    if any(value.op not in ("const", "variable") for value in (*yes.values(), *no.values())):
        raise _NotSeparable
    return _added(
        *({(where(condition, column, 0.0), inner): value} for (column, inner), value in yes.items()),
        *({(where(condition, 0.0, column), inner): value} for (column, inner), value in no.items()),
    )
