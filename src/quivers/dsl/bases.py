"""Basis expansions of a value: orthogonal polynomials, B-splines and natural splines.

Each adds an axis, with one function of the value at each element. Whatever it learns from the data, such as a knot, is
a reduction, so prediction holds it at its training value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from quivers import ir
from quivers.dsl.axes import with_uses
from quivers.dsl.declare import Context
from quivers.errors import CheckError, nearest
from quivers.ir import Array, Axis, Node
from quivers.ir import functions as f
from quivers.ir.constants import in_numpy
from quivers.model.model import Requirement
from quivers.model.values import Value, derived
from quivers.syntax import tree as s

_CUBIC, _HIGHEST_DEGREE, _MOST_COLUMNS = 3, 25, 500
# A polynomial that is this much smaller than the one before it, in units of the variance, is rounding error.
_NEGLIGIBLE = 1e-18


@dataclass(frozen=True)
class Evaluators:
    """What a basis needs of `expressions`, which imports this module."""

    number: Callable[[Context, s.Expression], Value]
    axes: Callable[[Context, s.Expression], ir.Axes]


class _Arguments:
    """One call: the value `x`, and the other arguments by name."""

    def __init__(self, context: Context, call: s.Call, evaluators: Evaluators) -> None:
        self.context, self.call, self._evaluators = context, call, evaluators
        self.basis = basis = BASES[call.name]
        if not 1 <= len(call.arguments) <= 2:
            raise self.misuse(f"takes 1 or 2 arguments by position, but is given {len(call.arguments)}")
        self.given: dict[str, s.Expression] = dict(zip(basis.keywords, call.arguments[1:], strict=False))
        for keyword in call.keywords:
            if keyword.name not in basis.keywords:
                hint = nearest(keyword.name, basis.keywords) or f"It takes {', '.join(basis.keywords)}."
                raise CheckError(f"`{call.name}` has no argument `{keyword.name}`.", keyword.span, hint)
            if keyword.name in self.given or keyword.value is None:
                raise CheckError(f"`{keyword.name}` is given twice.", keyword.span)
            self.given[keyword.name] = keyword.value
        self.value = evaluators.number(context, call.arguments[0]).widened()
        self.x = self.value.node
        if self.value.reach:
            raise self.misuse("would read `prev` before the first row")

    def misuse(self, fault: str) -> CheckError:
        return CheckError(f"`{self.call.name}` {fault}.", self.call.span, f"Write it as in `{self.basis.example}`.")

    def axis(self, least: int, size: int | None = None) -> Axis:
        """The axis of the functions, from a name or a count. `size` is what the other arguments imply."""
        context, keyword = self.context, self.basis.keywords[0]
        written = self.given.get(keyword)
        if written is None and size is None:
            raise self.misuse("needs a number of functions, or an axis for them")
        if written is None:
            axes: ir.Axes = (context.axis_for(size or 0),)
        elif isinstance(written, s.Number):
            axes = (context.axis_for(self.whole(keyword, 1, _MOST_COLUMNS)),)
        else:
            axes = self._evaluators.axes(context, written)
        if len(axes) != 1 or axes[0] in self.value.axes:
            raise self.misuse("needs one axis for its functions, which its argument does not lie on")
        [axis] = axes
        context.builder.keep_whole(axes, "carries a basis")
        if context.builder.is_sized(axis) and (axis.size < least or size not in (None, axis.size)):
            raise self.misuse(f"gives {size or f'at least {least}'} functions here, not {axis.size}")
        return axis

    def whole(self, keyword: str, least: int, most: int, default: int = 0) -> int:
        written = self.given.get(keyword)
        if written is None:
            return default
        if not (isinstance(written, s.Number) and least <= written.value <= most and written.value.is_integer()):
            raise CheckError(f"`{keyword}` must be written as a whole number from {least} to {most}.", written.span)
        return int(written.value)

    def single(self, written: s.Expression) -> Node:
        value = self._evaluators.number(self.context, written)
        self.context.builder.settle(value, value.axes, declared=False)
        if value.axes:
            raise CheckError(f"A knot must be a single number, but this lies on `{value.axes[0]}`.", written.span)
        return value.node

    def learnt(self, node: Node) -> Node:
        """A summary of all the values of `x`."""
        if not (self.value.axes or self.value.uses):
            raise self.misuse("learns from the values of its argument, which is a single number")
        return self.context.builder.reduced(node, self.value.axes)

    def require(self, holds: Node, value: Node, text: str) -> None:
        if not self.context.builder.surveying:
            self.context.builder.model.requirements.append(Requirement(holds, value, text, self.call.span))

    def ends(self) -> tuple[Node, Node]:
        """The boundary knots."""
        x, axes, given = self.x, self.value.axes, self.given
        low = self.single(given["low"]) if "low" in given else self.learnt(-ir.reduce("max", -x, axes))
        high = self.single(given["high"]) if "high" in given else self.learnt(ir.reduce("max", x, axes))
        self.require(low < high, high - low, f"The range of `{self.call.name}` must have a positive width")
        return low, high

    def listed_knots(self) -> list[Node] | None:
        written = self.given.get("knots")
        if written is None:
            return None
        if not (isinstance(written, s.Operation) and written.op == "list"):
            raise CheckError("`knots` must be written as a list, such as `[20, 40, 60]`.", written.span)
        return [self.single(item) for item in written.operands]

    def quantile_knots(self, count: int, low: Node, high: Node) -> list[Node]:
        if count > 0 and self.x.free and not self.context.builder.simulating:
            message = f"`{self.call.name}` puts its knots at quantiles, so its argument must be data with no gaps."
            raise CheckError(message, self.call.span, "Give `knots=[…]`, or use `bspline`.")
        axis = _unnamed("quantiles", max(count, 1))
        numbers = [Array(each, ()) for each in (low, high, ir.const(axis.size))]
        quantiles = ir.host_call(_quantiles, None, [self.value.array, *numbers], (axis,))
        return [self.learnt(ir.gather(quantiles, {axis: at})) for at in range(count)]

    def knots(self, beyond: int) -> tuple[Axis, list[Node]]:
        """The axis, which has `beyond` more elements than there are inner knots, and the knots from end to end."""
        inner = self.listed_knots()
        axis = self.axis(beyond, None if inner is None else len(inner) + beyond)
        low, high = self.ends()
        rule = f"A knot of `{self.call.name}` must lie strictly within its range"
        if inner is None:
            inner = self.quantile_knots(axis.size - beyond, low, high)
            rule += (
                ". Too many values tie for quantiles, so give `knots` or fewer functions. A knot must be off the ends"
            )
        for knot in inner:
            self.require((low >= high) | ((low < knot) & (knot < high)), knot, rule)
        for earlier, later in pairwise(inner):
            self.require(earlier <= later, later, f"Each knot of `{self.call.name}` must be at least the one before")
        return axis, [low, *inner, high]


def call_basis(context: Context, call: s.Call, evaluators: Evaluators) -> Value:
    model = context.builder.model
    first, arguments = len(model.reductions), _Arguments(context, call, evaluators)
    node, axis = arguments.basis.definition(arguments)
    model.constants.update(range(first, len(model.reductions)))
    value = derived(node, [arguments.value], (*arguments.value.axes, axis))
    return with_uses(value, lambda use: replace(use, replaced=(*use.replaced, axis)))


def _unnamed(role: str, size: int) -> Axis:
    """An axis that is indexed or summed away before the program sees the value."""
    return Axis(-1, f"{size} {role}", 0, size)


@in_numpy
def _quantiles(x: np.ndarray, low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Evenly spaced in probability, among the values within the range, and interpolated as R does."""
    within = x[(low <= x) & (x <= high)]
    return np.quantile(within if len(within) else low, np.arange(1, count + 1) / (count + 1))


def _polynomials(arguments: _Arguments) -> tuple[Node, Axis]:
    """By the three-term recurrence. Each has a sum of 0 and a sum of squares of 1 over the training values."""
    axis, rows = arguments.axis(1), arguments.value.axes
    if axis.size > _HIGHEST_DEGREE:
        raise arguments.misuse(f"goes up to degree {_HIGHEST_DEGREE}")
    x = arguments.x - arguments.learnt(ir.total(arguments.x, rows) / ir.count(rows))
    variance = arguments.learnt(ir.total(x * x, rows) / ir.count(rows))
    before, latest = ir.const(0.0), arguments.learnt(ir.total(f.equal(x, x), rows)) ** -0.5
    norm, is_distinct, columns = ir.const(0.0), ir.const(1.0), []
    for _ in range(axis.size):
        following = (x - arguments.learnt(ir.total(x * latest * latest, rows))) * latest - norm * before
        square = arguments.learnt(ir.total(following * following, rows))
        norm, is_distinct = f.sqrt(square), is_distinct & (square > _NEGLIGIBLE * variance)
        before, latest = latest, following / norm
        columns.append(latest)
    text = "The degree of `poly` must be less than the number of distinct values"
    arguments.require(is_distinct, ir.const(axis.size), text)
    return f.stack(columns, axis), axis


def _nonzero_splines(x: Node, knot: Callable[[int], Node], degree: int) -> list[Node]:
    """De Boor's recurrence for the `degree` + 1 B-splines that are not 0 between `knot(0)` and `knot(1)`."""
    values = [ir.const(1.0)]
    for order in range(1, degree + 1):
        carried, raised = ir.const(0.0), []
        for at, value in enumerate(values):
            start, end = knot(at + 1 - order), knot(at + 1)
            share = value / (end - start)
            raised.append(carried + (end - x) * share)
            carried = (x - start) * share
        values = [*raised, carried]
    return values


def _with_tangents(x: Node, low: Node, high: Node, knot: Callable[[int], Node], degree: int) -> list[Node]:
    """The same between `low` and `high`, and straight lines beyond."""
    inside = f.where(x < low, low, f.where(x > high, high, x))
    lower = _nonzero_splines(inside, knot, degree - 1)
    shares = [degree * value / (knot(at + 1) - knot(at + 1 - degree)) for at, value in enumerate(lower)]
    derivatives = [left - right for left, right in pairwise([ir.const(0.0), *shares, ir.const(0.0)])]
    values = _nonzero_splines(inside, knot, degree)
    return [value + (x - inside) * derivative for value, derivative in zip(values, derivatives, strict=True)]


def _placed(values: Sequence[Node], first: Node, axis: Axis) -> Node:
    """The values at the positions from `first` on, and 0 at the others."""
    offset, node = ir.iota(axis) - first, ir.const(0.0)
    for at, value in enumerate(values):
        node = f.where(f.equal(offset, float(at)), value, node)
    return node


def _located(x: Node, knots: Sequence[Node]) -> tuple[Node, Callable[[int], Node]]:
    """The interval that holds `x`, and the knots counted from its start. Those at the ends repeat."""
    axis = _unnamed("knots", len(knots))
    interval, every = sum((knot <= x for knot in knots[1:-1]), ir.const(0.0)), f.stack(knots, axis)
    return interval, lambda at: ir.gather(every, {axis: f.minimum(f.maximum(interval + at, 0.0), axis.size - 1.0)})


def _evenly_spaced_splines(arguments: _Arguments) -> tuple[Node, Axis]:
    """Eilers and Marx's basis for P-splines, whose knots go on evenly past both ends."""
    degree = arguments.whole("degree", 1, _HIGHEST_DEGREE, _CUBIC)
    axis, (low, high) = arguments.axis(degree + 1), arguments.ends()
    count = float(max(axis.size - degree, 1))
    steps = (arguments.x - low) / (high - low) * count
    interval = f.minimum(f.maximum(f.floor(steps), 0.0), count - 1.0)
    values = _with_tangents(steps - interval, -interval, count - interval, ir.const, degree)
    return _placed(values, interval, axis), axis


def _splines(arguments: _Arguments) -> tuple[Node, Axis]:
    """R's `bs`, which leaves out the first function, as an intercept takes its place."""
    degree = arguments.whole("degree", 1, _HIGHEST_DEGREE, _CUBIC)
    axis, knots = arguments.knots(beyond=degree)
    interval, knot = _located(arguments.x, knots)
    return _placed(_nonzero_splines(arguments.x, knot, degree), interval - 1.0, axis), axis


def _natural_splines(arguments: _Arguments) -> tuple[Node, Axis]:
    """R's `ns`: the combinations of the cubic `bs` that have no curvature at either end."""
    axis, knots = arguments.knots(beyond=1)
    if any(knot.free for knot in knots) and not arguments.context.builder.simulating:
        message, hint = (
            "The knots and the range of `ns` must be numbers or data.",
            "Give `low` and `high`, or use `bs`.",
        )
        raise CheckError(message, arguments.call.span, hint)
    interval, knot = _located(arguments.x, knots)
    values = _with_tangents(arguments.x, knots[0], knots[-1], knot, _CUBIC)
    along, splines, columns = (_unnamed(role, len(knots) + more) for role, more in _NATURAL_AXES)
    weights = ir.host_call(_natural_weights, None, [Array(f.stack(knots, along), (along,))], (splines, columns))
    terms = (
        value * ir.gather(weights, {splines: interval + at, columns: ir.iota(axis)}) for at, value in enumerate(values)
    )
    return sum(terms, ir.const(0.0)), axis


_NATURAL_AXES = (("knots", 0), ("splines", 2), ("natural splines", -1))


@in_numpy
def _natural_weights(knots: np.ndarray) -> np.ndarray:
    """The weight of each cubic B-spline in each natural spline. The first B-spline has none."""

    def curvatures(distances: np.ndarray) -> np.ndarray:
        """Of the three B-splines that have any at one end, given the knots' distances from it."""
        near, far = distances[1], distances[:3][-1]
        with np.errstate(all="ignore"):  # Knots that coincide have a check of their own.
            return np.array([1 / near, -1 / near - 1 / far, 1 / far]) * 6 / near

    constraints = np.zeros((len(knots) + 2, 2))
    constraints[:3, 0] = curvatures(knots - knots[0])
    constraints[-3:, 1] = curvatures(knots[-1] - knots[::-1])[::-1]
    return np.pad(np.linalg.qr(constraints[1:], mode="complete")[0][:, 2:], ((1, 0), (0, 0)))


@dataclass(frozen=True)
class Basis:
    definition: Callable[[_Arguments], tuple[Node, Axis]]
    # The first may be given by position, and is a count or an axis.
    keywords: tuple[str, ...]
    example: str


BASES = {
    "poly": Basis(_polynomials, ("degree",), "poly(x, 3)"),
    "bs": Basis(_splines, ("df", "knots", "degree", "low", "high"), "bs(x, 5)"),
    "ns": Basis(_natural_splines, ("df", "knots", "low", "high"), "ns(x, 4)"),
    "bspline": Basis(_evenly_spaced_splines, ("df", "degree", "low", "high"), "bspline(x, Basis)"),
}
