"""Reverse-mode differentiation, from nodes to nodes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence

from quivers.ir import arrays, graph
from quivers.ir.arrays import gather, rename, scatter, solve_lower, total
from quivers.ir.functions import equal, exp, is_finite, log, maximum, shifted_exp, sigmoid, sign, sqrt, weigh, where
from quivers.ir.nodes import Axis, Node, Operand, apply, const, fresh_name, iota, lift, union, variable, without
from quivers.ir.singularities import FLAT, Singularities, singularities

Times = Callable[[Node, Node], Node]
Contributions = Iterable[tuple[Node, Node]]

_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)

# The partial derivative in each argument, given the result and the arguments. The rest are flat.
SLOPES: dict[str, Callable[..., Sequence[Operand]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "neg": lambda y, a: (-1.0,),
    "expand": lambda y, a: (1.0,),
    "mul": lambda y, a, b: (b, a),
    "weigh": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1.0 / b, -(y * (1.0 / b))),
    "pow": lambda y, a, b: (
        weigh(where(is_finite(b), b, 0.0), a ** (b - 1.0)),
        y * log(where(equal(a, 0.0) | equal(abs(a), math.inf), 1.0, a)),
    ),
    "mod": lambda y, a, b: (1.0, (y - a) / b),
    "abs": lambda y, a: (sign(a),),
    "sqrt": lambda y, a: (0.5 / y,),
    "maximum": lambda y, a, b: ((a > b) + 0.5 * equal(a, b), (b > a) + 0.5 * equal(a, b)),
    "minimum": lambda y, a, b: ((a < b) + 0.5 * equal(a, b), (b < a) + 0.5 * equal(a, b)),
    "exp": lambda y, a: (y,),
    "expm1": lambda y, a: (exp(a),),
    "log": lambda y, a: (1.0 / a,),
    "log1p": lambda y, a: (1.0 / (1.0 + a),),
    "sigmoid": lambda y, a: (y * sigmoid(-a),),
    "softplus": lambda y, a: (sigmoid(a),),
    "lgamma": lambda y, a: (apply("digamma", a),),
    "erf": lambda y, a: (_TWO_OVER_ROOT_PI * exp(-(a * a)),),
    "erfc": lambda y, a: (-_TWO_OVER_ROOT_PI * exp(-(a * a)),),
    "sin": lambda y, a: (apply("cos", a),),
    "cos": lambda y, a: (-apply("sin", a),),
    "tan": lambda y, a: (1.0 + y * y,),
    "asin": lambda y, a: (1.0 / sqrt(1.0 - a * a),),
    "acos": lambda y, a: (-1.0 / sqrt(1.0 - a * a),),
    "atan": lambda y, a: (1.0 / (1.0 + a * a),),
    "sinh": lambda y, a: (apply("cosh", a),),
    "cosh": lambda y, a: (apply("sinh", a),),
    "tanh": lambda y, a: (1.0 - y * y,),
}


def gradient(value: Node, variables: Sequence[Node]) -> list[Node]:
    """The gradient of a scalar in each variable."""
    return _pull_back(value, const(1.0), variables, singularities([value], set(variables)))


def smooth_variables(root: Node) -> list[str]:
    """The variables that the node reads other than through a comparison or rounding."""
    parts = graph.walk([root], lambda node: node.free and node.op not in FLAT)
    return [node.attr for node in parts if node.op == "variable"]


def _product(node: Node, singular: Singularities) -> Times:
    """How a node's adjoint multiplies its derivatives. Where the other factor may not be finite, a zero wins."""
    if node in singular.steep:
        return lambda adjoint, slope: where(slope, weigh(adjoint, slope), 0.0)
    return weigh if node in singular.ignored else operator.mul


def _pull_back(root: Node, seed: Node, targets: Sequence[Node], singular: Singularities) -> list[Node]:
    """The adjoint of each target when `root` has the adjoint `seed`."""
    stops = set(targets)
    names = frozenset().union(*(target.free for target in targets))
    order = graph.walk([root], lambda node: node not in stops and node.free & names)
    active = set(stops)
    for node in order:
        if node.op not in FLAT and node.free & names and not active.isdisjoint(node.args):
            active.add(node)
    adjoints = {root: seed}
    for node in reversed(order):
        if node in adjoints and node in active and node not in stops:
            if singular.cancels(node):
                adjoints[node] = where(node | is_finite(adjoints[node]), adjoints[node], 0.0)
            if node.op == "scan":
                parts = _scan(node, adjoints[node], singular)
            else:
                parts = _RULES.get(node.op, _elementwise)(node, adjoints[node], _product(node, singular))
            for arg, part in parts:
                if arg in active:
                    adjoints[arg] = adjoints[arg] + part if arg in adjoints else part
    return [adjoints.get(target, const(0.0)) for target in targets]


def _summed_to(arg: Node, node: Node, part: Node) -> tuple[Node, Node]:
    return arg, total(part, without(node.axes, arg.axes))


def _elementwise(node: Node, adjoint: Node, times: Times) -> Contributions:
    slopes: Sequence[Operand]
    if node.op == "kernel":
        slopes = [arrays.kernel(node.attr[0], *node.args, partial=i) for i in range(len(node.args))]
    else:
        slopes = SLOPES[node.op](node, *node.args)
    for arg, slope in zip(node.args, map(lift, slopes), strict=True):
        finite = slope.op == "const" and 0 < abs(slope.attr) < math.inf
        part = -adjoint if slope.is_const(-1) else adjoint * slope if finite else times(adjoint, slope)
        yield _summed_to(arg, node, part)


def _where(node: Node, adjoint: Node, times: Times) -> Contributions:
    condition, a, b = node.args
    yield _summed_to(a, node, where(condition, adjoint, 0.0))
    yield _summed_to(b, node, where(condition, 0.0, adjoint))


def _max(node: Node, adjoint: Node, times: Times) -> Contributions:
    largest = equal(node.args[0], node)
    yield node.args[0], where(largest, adjoint / total(largest, node.attr), 0.0)


def _logsumexp(node: Node, adjoint: Node, times: Times) -> Contributions:
    _, terms, their_sum = shifted_exp(node.args[0], node.attr)
    yield node.args[0], times(where(equal(their_sum, 0.0), 0.0, times(adjoint, 1.0 / their_sum)), terms)


def _gather(node: Node, adjoint: Node, times: Times) -> Contributions:
    source = node.args[0]
    yield source, scatter(adjoint, arrays.indices_of(node), without(node.axes, without(source.axes, node.attr)))


def _scatter(node: Node, adjoint: Node, times: Times) -> Contributions:
    terms = node.args[0]
    domain = union(node.attr[1], *(arg.axes for arg in node.args))
    yield terms, total(gather(adjoint, arrays.indices_of(node)), without(domain, terms.axes))


def _cholesky(node: Node, adjoint: Node, times: Times) -> Contributions:
    """With Φ the lower triangle, diagonal halved: Φ(S + Sᵀ), where S = L⁻ᵀ Φ(Lᵀ L̄) L⁻¹ (Murray 2016)."""
    row, column = node.attr
    inner = row.fresh()
    triangle = (iota(row) > iota(column)) + 0.5 * equal(iota(row), iota(column))
    lower = where(triangle, adjoint, 0.0)
    product = total(rename(node, {row: inner, column: row}) * rename(lower, {row: inner}), [inner]) * triangle
    for axis in (row, column):
        product = solve_lower(node, row, column, product, axis, transposed=True)
    yield node.args[0], (product + rename(product, {row: column, column: row})) * triangle


def _solve(node: Node, adjoint: Node, times: Times) -> Contributions:
    (factor, b), (row, column, axis, transposed) = node.args, node.attr
    b_adjoint = solve_lower(factor, row, column, adjoint, axis, not transposed)
    yield b, b_adjoint
    # The right-hand sides may lie along the factor's own axes, so they move aside.
    sides = {side: side.fresh() for side in without(node.axes, [axis, *without(factor.axes, [row, column])])}
    left, right = (node, b_adjoint) if transposed else (b_adjoint, node)
    outer = rename(left, sides | {axis: row}) * rename(right, sides | {axis: column})
    yield factor, where(iota(row) >= iota(column), -total(outer, sides.values()), 0.0)


def _scan(node: Node, adjoint: Node, singular: Singularities) -> Contributions:
    """A scan the other way gives each row's whole adjoint. The body's own gradient then needs no recurrence."""
    [body], (name, axis, reverse) = node.args, node.attr
    reads = graph.carries(body, name)
    known = {read: where(read.args[0] < 0.0, 0.0, gather(node, {axis: maximum(read.args[0], 0.0)})) for read in reads}

    def pulled(seed: Node, targets: list[Node]) -> list[Node]:
        return graph.substitute(_pull_back(body, seed, targets, singular), known)

    seed, back = variable(fresh_name("adjoint"), node.axes), fresh_name("back")
    # If each element reads only its own past, the slopes need no recurrence either, and each step is one product.
    is_diagonal = not any(map(arrays.crossed_axes, graph.dependents([body], {name})))
    for read, part in zip(reads, pulled(const(1.0) if is_diagonal else seed, reads), strict=True):
        reader = _inverse(read.args[0], axis)
        rows, later = maximum(reader, 0.0), graph.carry(back, reader, node.axes)
        if is_diagonal:
            slope = where(reader < 0.0, 0.0, gather(part, {axis: rows}))
            adjoint += _product(node, singular)(later, slope)
        else:
            adjoint += where(reader < 0.0, 0.0, graph.at_rows(part, axis, rows, seed, later))
    inputs = [outside for outside in graph.frontier(body, name) if outside.free]
    return zip(inputs, pulled(graph.scan(adjoint, back, axis, not reverse), inputs), strict=True)


def _inverse(index: Node, axis: Axis) -> Node:
    """The row that reads each row through `index`, or −1."""
    if lag := arrays.lag_of(index):
        return arrays.earlier(axis, -lag)
    return scatter(where(index < 0.0, 0.0, iota(axis) + 1.0), {axis: maximum(index, 0.0)}, [axis]) - 1.0


_RULES: dict[str, Callable[[Node, Node, Times], Contributions]] = {
    "where": _where,
    "sum": lambda node, adjoint, times: [(node.args[0], adjoint)],
    "max": _max,
    "logsumexp": _logsumexp,
    "cumsum": lambda node, adjoint, times: [(node.args[0], arrays.cumsum(adjoint, node.attr[0], not node.attr[1]))],
    "gather": _gather,
    "scatter": _scatter,
    "cholesky": _cholesky,
    "solve": _solve,
}
