"""Generated IR graphs. They take elementwise operations, reductions and matrix functions from the records."""

import itertools
import math

import numpy as np
import torch
from hypothesis import strategies as st

from quivers import ir
from quivers.backends.torch_rules import RULES
from quivers.ir import OPS, Array, Axes, Axis, graph
from quivers.ir.functions import equal, exp, maximum, sigmoid, softplus, where
from quivers.ir.ops import FLAT, Square, earlier


def scaled_product(partial, a, b, c, d):
    return 2 * a * b if partial < 0 else 2 * b if partial == 0 else 2 * a if partial == 1 else 0.0


def _unit(x):
    return 0.9 * ir.apply("tanh", x)


def _positive(x):
    return 0.2 + sigmoid(x)


def within(interval, x):
    """`x`, moved well inside an open interval."""
    low, high = interval
    if low <= -1 and high >= 1:
        return x if (low, high) == LINE else _unit(x)
    if math.isinf(low) or math.isinf(high):
        return high - _positive(x) if math.isinf(low) else low + _positive(x)
    return (low + high) / 2 + (high - low) / 2 * _unit(x)


def domain(op):
    return op.domain or (LINE,) * op.arity


def _moderate_domain(op):
    """The operation's domain, with its arguments confined one by one until its value is no longer huge."""
    intervals = list(domain(op))
    for position in range(op.arity):
        ends = [(max(low + 0.2, -20.0), min(high - 0.2, 20.0)) for low, high in intervals]
        corners = torch.tensor(list(itertools.product(*ends)), dtype=torch.float64)
        if intervals[position] == LINE and RULES[op.name].function(*corners.T).abs().max() > 200:
            intervals[position] = (-1.0, 1.0)
    return intervals


LINE = (-math.inf, math.inf)
# These jump, so they are applied to inputs only: rounding in a computed argument could flip them.
JUMPING = (*sorted(FLAT), "mod", "where")
# One without derivatives, such as `digamma`, appears in the gradient of another.
SMOOTH = {
    name: _moderate_domain(op) for name, op in OPS.items() if op.elementwise and op.derivatives and name not in JUMPING
}
REDUCTIONS = [name for name, op in OPS.items() if op.attributes is Axes and op.arity == 1 and op.adjoints]
MATRIX_FUNCTIONS = [name for name, op in OPS.items() if op.attributes is Square and op.adjoints]

STEPS = (
    "elementwise",
    "jump",
    "link",
    "reduce",
    "gather",
    "shift",
    "logs",
    "scatter",
    "cumsum",
    "scan",
    "matrix",
    "solve",
    "kernel",
)


class Case:
    """A scalar function of variables, with data and a point."""

    def __init__(self, draw):
        self.draw = draw
        self.random = np.random.default_rng(draw(st.integers(0, 2**32)))
        sizes = draw(
            st.tuples(st.sampled_from([1, 3, 7, 8, 9, 16, 19, 40, 128, 261]), st.integers(1, 5), st.integers(2, 3))
        )
        self.axes = [Axis(order, name, 0, size) for order, (name, size) in enumerate(zip("ABC", sizes, strict=True))]
        self.square = self.pick(self.axes[1:])
        self.axes.append(self.square.primed())
        self.data = {}
        self.variables = [ir.variable(f"v{i}", self.some_axes()) for i in range(draw(st.integers(1, 3)))]
        self.point = {v.attr: torch.from_numpy(self.random.normal(size=(1, *ir.shape(v.axes)))) for v in self.variables}
        self.inputs = [*self.variables, self.datum(self.some_axes(), lambda shape: self.random.normal(size=shape))]
        self.pool = list(self.inputs)
        self.steps = draw(st.lists(st.sampled_from(STEPS), min_size=1, max_size=6))
        for step in self.steps:
            self.pool.append(getattr(self, step)(self.pool[-1] if draw(st.booleans()) else self.any()))
        self.value = sum(ir.total(ir.apply("sin", x + 0.3), x.axes) for x in self.pool[len(self.inputs) :])

    def __repr__(self):
        return f"Case({self.steps}, {graph.walk([self.value])})"

    def pick(self, items):
        return self.draw(st.sampled_from(list(items)))

    def any(self):
        return self.pick(self.pool)

    def some_axes(self, most=3):
        return ir.union(self.draw(st.lists(st.sampled_from(self.axes), max_size=most)))

    def datum(self, axes, fill):
        name = f"d{len(self.data)}"
        self.data[name] = torch.from_numpy(np.asarray(fill((1, *ir.shape(axes))), dtype=float))
        return ir.data(name, axes)

    def index(self, axis, along):
        same_size = [other for other in along if other.size == axis.size]
        if same_size and self.draw(st.booleans()):
            return ir.iota(self.pick(same_size))
        return self.datum(along, lambda shape: self.random.integers(axis.size, size=shape))

    def elementwise(self, x):
        op = self.pick(SMOOTH)
        # The offset keeps the two sides of a maximum from tying.
        args = [x, *(self.any() + 0.37 * position for position in range(1, OPS[op].arity))]
        return ir.apply(op, *map(within, SMOOTH[op], args))

    def jump(self, x):
        op, a, b = self.pick(JUMPING), self.pick(self.inputs), self.pick(self.inputs)
        if op == "mod":
            return x + ir.apply(op, 3.0 * a + 0.1, b + where(b > 0.0, 0.5, -0.5))
        if op == "where":
            return where(a > 0.0, x * ir.apply("log", a), self.any())
        return x + (ir.apply(op, a) if OPS[op].arity == 1 else ir.apply(op, a > 0.0, b > 0.5))

    def link(self, x):
        log, p, y = (lambda value: ir.apply("log", value)), sigmoid(5.0 * _unit(x)), self.any()
        forms = [log(p), log(1.0 - p), ir.apply("log1p", -p), log(exp(_unit(x)) * _positive(y)), softplus(x) ** 0.5]
        return self.pick(
            [*forms, _unit(x) ** 3.0, _positive(x) ** -2.0, log(where(self.inputs[-1] > 0.0, p, _positive(y)))]
        )

    def reduce(self, x):
        op = self.pick(REDUCTIONS)
        return ir.reduce(op, x * self.any() - 2.0 if op == "sum" else x, self.some_axes())

    def gather(self, x):
        return ir.gather(x, {axis: self.index(axis, self.some_axes(2)) for axis in self.some_axes(2)})

    def shift(self, x):
        axis = self.pick(x.axes or self.axes)
        return ir.gather(x, {axis: maximum(earlier(axis, self.pick([1, 2, 9, -1, -3])), 0.0)})

    def logs(self, x):
        terms = self.pick([ir.apply("log", _positive(x)), softplus(x), ir.reduce("logsumexp", x, self.axes[1:2])])
        return ir.total(terms, self.axes[:1]) / self.axes[0].size

    def scatter(self, x):
        over = self.some_axes(2) or (self.axes[0],)
        targets = [axis for axis in self.some_axes(2) if axis in over or axis not in x.axes]
        along = ir.union(over, ir.without(self.some_axes(1), targets))
        return ir.scatter(x, {axis: self.index(axis, along) for axis in targets}, over)

    def cumsum(self, x):
        return ir.cumsum(x, self.pick(self.axes), self.draw(st.booleans()))

    def scan(self, x):
        axis, name = self.pick(self.axes), ir.fresh_name("state")
        axes = ir.union(x.axes, [axis])
        one, two = (ir.carry(name, earlier(axis, lag), axes) for lag in (1, 2))
        if self.draw(st.booleans()):  # the same rows, in a form that gets no special code
            one = ir.carry(name, ir.iota(axis) - 1.0, axes)
        others = ir.without(axes, [axis])
        mixed = [one, one + _unit(one * two)]
        if others:
            mixed += [ir.reduce("logsumexp", one + _unit(self.any()), others[:1]), ir.cumsum(_unit(one), others[0])]
        if axis.name != self.square.name:
            mixed.append(self.solve(_unit(one)))
        return ir.scan(x + 0.5 * _unit(self.any()) * self.pick(mixed), name, axis)

    def matrix(self, x, op=None):
        square = Square(self.square, self.square.primed())
        near_identity = 0.15 * _unit(x) + equal(*map(ir.iota, square))
        return OPS[op or self.pick(MATRIX_FUNCTIONS)].build(square, (near_identity,), ())

    def solve(self, x):
        row, column = self.square, self.square.primed()
        return ir.solve_lower(
            self.matrix(self.any(), "cholesky"), row, column, x, self.pick([row, column]), self.draw(st.booleans())
        )

    def kernel(self, x):
        return ir.kernel(scaled_product, x, _unit(self.any()))

    @property
    def arrays(self):
        return [Array(variable, variable.axes) for variable in self.variables]


cases = st.composite(lambda draw: Case(draw))()
