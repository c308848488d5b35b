"""The language's operators and functions. Each function is one record in `BUILTINS`, at the end."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from quivers import ir
from quivers.data.dataset import Reliance, object_of
from quivers.distributions.supports import TOLERANCE, is_whole
from quivers.dsl.axes import (
    by_group,
    expecting,
    refuse_reach_along,
    sparing,
    with_unknown_axes,
)
from quivers.dsl.declare import Context
from quivers.errors import CheckError, Span
from quivers.ir import Axes, Axis, Node, apply, const, count, cumsum, graph, reduce, total
from quivers.ir import functions as f
from quivers.ir.differences import stable_difference, stable_sum
from quivers.ir.linear_algebra import asymmetry, eigh, logdet, matrix_exp
from quivers.ir.ops import Square
from quivers.model.model import Requirement
from quivers.model.values import Value, derived, spell
from quivers.syntax import tree as s


@dataclass(frozen=True)
class ElementwiseFunction:
    """`definition` takes a node for each argument."""

    arity: int
    definition: Callable[..., Node]


@dataclass(frozen=True)
class AxisFunction:
    """`f(x)` or `f(x, Axis)`. Unless it `keeps_axes`, it is a reduction."""

    definition: Callable[[Node, Axes], Node]
    keeps_axes: bool = False
    # It grows with the number of elements, unlike a summary such as their mean.
    is_total: bool = False
    # It runs along one axis, in the order of its elements.
    is_cumulative: bool = False
    # It gives probabilities, so within a categorical family it works along the categories.
    normalises: bool = False
    # The function that is meant where the second argument names no axis.
    pairwise: str | None = None


@dataclass(frozen=True)
class ArrayFunction:
    """`definition` takes the context, the call and a value for each argument, and sees to the axes itself."""

    arity: int
    definition: Callable[..., Value | tuple[Value, ...]]


def _add(a: Node, b: Node) -> Node:
    stable = stable_sum(a, b)
    return a + b if stable is None else stable


def _subtract(a: Node, b: Node) -> Node:
    stable = stable_difference(a, b)
    return a - b if stable is None else stable


def _multiply(a: Node, b: Node) -> Node:
    """`0.5 * (1 + erf(x))` is a plain sigmoid, which the families keep on the log scale."""
    for number, other in (a, b), (b, a):
        if number.op == "const" and _is_scaled_sigmoid(other):
            return (number * other.args[0]) * other.args[1]
    return a * b


def _is_scaled_sigmoid(x: Node) -> bool:
    return x.op == "mul" and x.args[0].op == "const" and x.args[1].op == "sigmoid"


def _divide(a: Node, b: Node) -> Node:
    """A sigmoid that is written out by hand becomes the real one, which the families keep on the log scale."""
    for one, other in (b.args, b.args[::-1]) if b.op == "add" else ():
        if one.is_const(1) and other.op == "exp" and a in (one, other):
            return f.sigmoid(other.args[0] if a is other else -other.args[0])
    return (a.args[0] / b) * a.args[1] if b.op == "const" and _is_scaled_sigmoid(a) else a / b


UNARY_OPERATORS: dict[str, Callable[..., Node]] = {"-": operator.neg, "+": lambda x: x, "not": operator.invert}
BINARY_OPERATORS: dict[str, Callable[..., Node]] = {
    "+": _add,
    "-": _subtract,
    "*": _multiply,
    "/": _divide,
    "**": operator.pow,
    "%": partial(apply, "mod"),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": f.equal,
    "!=": lambda a, b: ~f.equal(a, b),
    "and": operator.and_,
    "or": operator.or_,
}


def _log1p(x: Node) -> Node:
    """Near −1, a tail such as `-erf(z)` has lost digits that its complement keeps. `simplify` sees to a sigmoid."""
    whole = stable_sum(const(1.0), x)
    if whole is None or (x.op == "neg" and x.args[0].op == "sigmoid"):
        return f.log1p(x)
    return f.where(x < -0.5, f.log(whole), f.log1p(x))


def _round(x: Node) -> Node:
    """Halves go to the even neighbour, as in Python, NumPy and R."""
    up = f.floor(x + 0.5)
    return f.where(f.equal(up - x, 0.5), 2.0 * f.floor(0.5 * up), up)


def _logarithm(base: float, x: Node) -> Node:
    """Data may be rounded or compared, so their powers of the base are exact: log(1000) / log(10) is below 3."""
    plain = f.log(x) / math.log(base)
    if x.free:
        return plain
    power = f.where(abs(plain) < 300.0, _round(plain), 0.0)
    return power + f.log(x / base**power) / math.log(base)


def _mean(x: Node, axes: Axes) -> Node:
    return total(x, axes) / count(axes)


def _variance(x: Node, axes: Axes) -> Node:
    """With n − 1, as in R and Stan."""
    deviation = x - _mean(x, axes)
    return total(deviation * deviation, axes) / (count(axes) - 1)


def _product(x: Node, axes: Axes) -> Node:
    is_zero = f.equal(x, 0.0)
    size = f.exp(total(f.where(is_zero, 0.0, f.log(abs(x))), axes))
    if not x.free:  # Whole data must give a whole number. The second factor is 1, and keeps the gradient.
        exact = _round(size) * f.exp(total(f.log(x / f.floor(x)), axes))
        size = f.where(f.every(is_whole(x) & ~is_zero, axes) & f.is_finite(size), exact, size)
    # A single factor of 0 has the product of the others as its derivative.
    zeros = total(is_zero, axes)
    size = f.weigh(f.where(f.equal(zeros, 1.0), total(f.where(is_zero, x, 0.0), axes), ~zeros), size)
    return f.where(BINARY_OPERATORS["%"](total(x < 0.0, axes), 2.0), -size, size)


def along_axes(context: Context, call: s.Call, function: AxisFunction, value: Value, axes: Axes) -> Value:
    """Without `axes`, it works along the value's only one."""
    name, span = call.name, call.span
    value = value if axes and set(axes) <= set(value.axes) else value.widened()
    if not axes and len(value.axes) == 1:
        axes, value = value.axes, expecting(value, value.axes, value.axes if len(value.uses) == 1 else ())
    elif not axes and value.uses and not value.axes:
        refuse_reach_along(context, value, context.axes, name, span)
        value = value if function.keeps_axes else replace(with_unknown_axes(value), early=frozenset())
        return derived(value.node, [value])
    elif not axes and value.axes:
        hint = f"Say which, as in `{name}(..., {value.axes[-1]})`."
        raise CheckError(f"`{name}` needs an axis, because its argument lies on `{spell(value.axes)}`.", span, hint)
    elif not axes:
        raise CheckError(f"`{name}` needs an axis to work along, but its argument is a single number.", span)
    if not value.uses and (absent := ir.without(axes, value.axes)):
        raise CheckError(
            f"The argument of `{name}` lies on `{spell(value.axes)}`, and has no axis `{absent[0]}`.", span
        )
    if function.is_cumulative and len(axes) > 1:
        raise CheckError(f"`{name}` works along one axis.", span)
    if function.is_cumulative:
        context.builder.rely_on(axes[0].name, Reliance.SPACING, f"`{name}`", span)
    refuse_reach_along(context, value, axes, name, span)
    _refuse_by(context, call, function, axes)
    value = sparing(value, ir.without(_compared_axes(value.node), axes)) if value.uses else value
    node, value = by_group(context, function.definition(value.node, axes), value.node), expecting(value, axes)
    if function.keeps_axes:
        return derived(node, [value], ir.union(value.axes, axes))
    node = context.builder.reduced(node, axes, function.is_total)
    # It is a summary only of the data that lie on those axes.
    needs, names = context.builder.survey.needs, {axis.name for axis in axes}
    early = frozenset(key for key in value.early if names.isdisjoint(map(object_of, needs[key].axes or ())))
    return derived(node, [replace(value, early=early)], ir.union(ir.without(value.axes, axes)))


def _compared_axes(x: Node) -> list[Axis]:
    """As the `Group` of `g == Group`. Data beside such a comparison are taken to lie on the rows."""
    tests = (node.args for node in graph.walk([x]) if node.op == "eq" and any(arg.op == "data" for arg in node.args))
    return [arg.axes[0] for args in tests for arg in args if arg.op == "iota"]


def _refuse_by(context: Context, call: s.Call, function: AxisFunction, axes: Axes) -> None:
    """Beside a `prev`, a summary of all the rows may well be meant. Otherwise `by` would be passed over."""
    if not (context.with_by and context.steps and context.steps.axis in axes):
        return
    parts = (*s.parts_of(context.statement.value), *s.parts_of(context.with_by.value))
    has_prev = any(isinstance(part, s.Call) and part.name == "prev" for part in parts)
    if function.is_cumulative or not has_prev:
        running, by_group = "let s : Row = (0 then prev(s)) + x [by=g]", "sum((Group[g] == Group) * x, Row)"
        example = running if function.is_cumulative else by_group
        message = f"`by` restarts only `prev` and `then`, so `{call.name}` would run across the groups."
        raise CheckError(message, call.span, f"To keep them apart, write as in `{example}`.")


def _square_axes(value: Value, name: str, span: Span) -> Axes:
    """The rows and columns of a square matrix, or nothing if the data have yet to show them."""
    squares = [(a, b) for n, a in enumerate(value.axes) for b in value.axes[n + 1 :] if a.name == b.name]
    if squares:
        return squares[-1]
    if value.uses:
        return (replace(value.axes[-1], copy=0), value.axes[-1].primed()) if value.axes else ()
    hint = "A square matrix lies on an axis and its copy, such as `A * A'`."
    raise CheckError(f"`{name}` needs a square matrix, but its argument lies on `{spell(value.axes)}`.", span, hint)


def _known_square_axes(value: Value, name: str, span: Span) -> Axes:
    """For a function that consumes them, so that its statement cannot say what they are."""
    if not (square := _square_axes(value, name, span)):
        hint = f"Declare them, as in `data {value.uses[0].key or 'S'} : A * A'`."
        raise CheckError(f"`{name}` needs to know the axes of its matrix.", span, hint)
    return square


def _of_matrix(
    context: Context, call: s.Call, value: Value, function: Callable[[Node, Square], Node], is_scalar: bool = False
) -> Value:
    """A function of each square matrix that gives another on the same axes, or a number."""
    value = value.widened()
    square = (_known_square_axes if is_scalar else _square_axes)(value, call.name, call.span)
    if not square:
        return derived(value.node, [value])
    node, batch = function(value.node, Square(*square)), ir.union(ir.without(value.axes, square))
    return derived(node, [expecting(value, square)], batch if is_scalar else (*batch, *square))


def _eigh(context: Context, call: s.Call, value: Value) -> tuple[Value, Value]:
    """The eigenvalues on `A`, and on `A * A'` the eigenvectors, one in each column."""
    value = value.widened()
    square = _known_square_axes(value, call.name, call.span)
    (row, column), matrix, batch = square, value.node, ir.union(ir.without(value.axes, square))
    # Rounding is measured against the whole matrix, as the decomposition's own is.
    difference = asymmetry(matrix, Square(row, column))
    is_symmetric = ~(difference > TOLERANCE * reduce("max", abs(matrix), square))
    text = "For `eigh`, the greatest difference between the matrix and its transpose must be 0"
    context.builder.model.requirements.append(Requirement(is_symmetric, difference, text, call.span))
    values, vectors = eigh(matrix, Square(row, column))
    operands = [expecting(value, square)]
    values = ir.rename(values, {column: row})
    return derived(values, operands, (*batch, row)), derived(vectors, operands, (*batch, *square))


def _solve(context: Context, call: s.Call, matrix: Value, right: Value, upper: bool) -> Value:
    """The x with `matrix @ x` equal to `right`, reading one triangle of the matrix."""
    name, span = call.name, call.span
    matrix, right = matrix.widened(), right.widened()
    square = _square_axes(matrix, name, span)
    if not square and right.axes:
        square = (replace(right.axes[0], copy=0), right.axes[0].primed())
    if not square:
        return derived(matrix.node * right.node, [matrix, right])
    along = next((axis for axis in right.axes if axis.name == square[0].name), square[0] if right.uses else None)
    if along is None:
        raise CheckError(
            f"`{name}` solves along `{square[0]}`, but its right side lies on `{spell(right.axes)}`.", span
        )
    row, column = square[::-1] if upper else square
    node = ir.solve_lower(matrix.node, row, column, right.node, along, transposed=upper)
    axes = ir.union(ir.without(matrix.axes, square), right.axes, [along])
    return derived(node, [expecting(matrix, square), expecting(right, (along,))], axes)


_PRIMITIVE = "abs sqrt exp expm1 log sigmoid softplus lgamma erf sin cos tan asin acos atan sinh cosh tanh floor"

BUILTINS: dict[str, ElementwiseFunction | AxisFunction | ArrayFunction] = {
    **{name: ElementwiseFunction(1, partial(apply, name)) for name in _PRIMITIVE.split()},
    "pi": ElementwiseFunction(0, lambda: const(math.pi)),
    "inf": ElementwiseFunction(0, lambda: const(math.inf)),
    "square": ElementwiseFunction(1, lambda x: x * x),
    "log1p": ElementwiseFunction(1, _log1p),
    "log2": ElementwiseFunction(1, partial(_logarithm, 2.0)),
    "log10": ElementwiseFunction(1, partial(_logarithm, 10.0)),
    "logit": ElementwiseFunction(1, f.logit),
    # As sigmoids, so that both tails stay on the log scale.
    "normal_cdf": ElementwiseFunction(1, lambda z: f.sigmoid(f.erf_logit(z * math.sqrt(0.5)))),
    "erfc": ElementwiseFunction(1, lambda x: 2.0 * f.sigmoid(-f.erf_logit(x))),
    "sign": ElementwiseFunction(1, f.sign),
    "ceil": ElementwiseFunction(1, lambda x: -f.floor(-x)),
    "round": ElementwiseFunction(1, _round),
    "pow": ElementwiseFunction(2, operator.pow),
    "minimum": ElementwiseFunction(2, f.minimum),
    "maximum": ElementwiseFunction(2, f.maximum),
    "logaddexp": ElementwiseFunction(2, f.logaddexp),
    "clamp": ElementwiseFunction(3, lambda x, low, high: f.minimum(f.maximum(x, low), high)),
    "where": ElementwiseFunction(3, f.where),
    "sum": AxisFunction(total, is_total=True),
    "prod": AxisFunction(_product, is_total=True),
    "mean": AxisFunction(_mean),
    "var": AxisFunction(_variance),
    "sd": AxisFunction(lambda x, axes: f.sqrt(_variance(x, axes))),
    "max": AxisFunction(partial(reduce, "max"), pairwise="maximum"),
    "min": AxisFunction(lambda x, axes: -reduce("max", -x, axes), pairwise="minimum"),
    "logsumexp": AxisFunction(partial(reduce, "logsumexp"), is_total=True),
    "softmax": AxisFunction(f.softmax, keeps_axes=True, normalises=True),
    "cumsum": AxisFunction(lambda x, axes: cumsum(x, axes[0]), keeps_axes=True, is_cumulative=True),
    "solve_lower": ArrayFunction(2, partial(_solve, upper=False)),
    "solve_upper": ArrayFunction(2, partial(_solve, upper=True)),
    "cholesky": ArrayFunction(1, partial(_of_matrix, function=lambda x, square: ir.cholesky(x, *square))),
    "matrix_exp": ArrayFunction(1, partial(_of_matrix, function=matrix_exp)),
    "logdet": ArrayFunction(1, partial(_of_matrix, function=logdet, is_scalar=True)),
    "eigh": ArrayFunction(1, _eigh),
}
