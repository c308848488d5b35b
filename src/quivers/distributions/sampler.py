"""Random values of a distribution under its options: bounds, ordering, a zero sum, extra zeros and transforms."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from quivers.distributions import discrete, variates
from quivers.distributions.distribution import Distribution
from quivers.distributions.draws import Values, draw
from quivers.distributions.family import Family
from quivers.distributions.supports import all_of
from quivers.distributions.transformed import Transformed
from quivers.distributions.zero_sum import GivenZeroSum
from quivers.errors import InferenceError
from quivers.ir import Array, Axes, Node, count, lift, shape, union, variable
from quivers.ir.functions import every, floor, where
from quivers.ir.memory import check_memory
from quivers.ir.simplify import simplify
from quivers.torch_state import is_all

_CANDIDATE = "candidate#"
_ORDERING_ROUNDS = 20_000
# Give up on ordering after this many candidates in a row are rejected.
_HOPELESS = 2_000_000
# Arrays of the draws' size that drawing holds at once.
_TEMPORARIES = 4
_REJECTION_ROUNDS = 64
# A draw of a count steps through masses that start above the least, and fall at least so fast after `_STEPS`.
_LEAST_MASS, _SLOWEST_FALL, _STEPS = 1e-200, 0.98, 64.0


class Evaluate(Protocol):
    """Gives a node's values, of shape (draws or 1, *axes). `extra` holds more variables, with their axes sorted."""

    def __call__(self, array: Array, extra: Mapping[str, Tensor] = ..., /) -> Tensor: ...


def sample(distribution: Distribution, evaluate: Evaluate, count: int) -> Tensor:
    """Values of shape (count, *axes), from the generator that `variates` draws on."""
    return _Sampler(distribution, evaluate, count).draw()


class _Sampler:
    def __init__(self, distribution: Distribution, evaluate: Evaluate, count: int) -> None:
        self.distribution, self.evaluate, self.count = distribution, evaluate, count
        self.name, self.axes = distribution.family.name, distribution.axes
        self._values: dict[tuple[Node, Axes], Tensor] = {}

    def draw(self) -> Tensor:
        if not self.distribution.family.proper:
            raise InferenceError(f"`{self.name}` is improper, so it cannot be simulated", hint="Use a proper prior.")
        check_memory(_TEMPORARIES * self.count * count(self.axes), "so many values")
        self._check_conditions()
        if self.distribution.zero_chance is not None:
            chance = self.values(self.distribution.zero_chance)
            drawn = sample(self.distribution.rest, self.evaluate, self.count)
            return torch.where(variates.uniform(chance) < chance, 0.0, drawn)
        if self.distribution.sum_to_zero:
            return self._with_zero_sum()
        if not self.distribution.ordered:
            return self._components()
        return self._components().sort(-1).values if self.distribution.has_identical_components else self._in_order()

    def values(self, node: Node, event: Axes = ()) -> Tensor:
        """Of shape (count, *the value's axes outside its event, *event)."""
        if (node, event) not in self._values:
            axes = self.axes[: len(self.axes) - self.distribution.family.event_rank] + event
            values = self.evaluate(Array(node, axes))
            # A sum is quicker to take, though infinities of both signs spoil it too.
            if not (is_all(~values.sum().isnan()) or is_all(~values.isnan())):
                raise InferenceError(f"`{self.name}` cannot be simulated: an argument is not a number")
            self._values[node, event] = values.expand(self.count, *shape(axes))
        return self._values[node, event]

    def _check_conditions(self) -> None:
        conditions = self.distribution.conditions
        if not conditions or is_all(self.evaluate(Array(all_of(every(each.holds) for each in conditions), ()))):
            return
        for condition in conditions:
            axes = union(condition.holds.axes, condition.value.axes)
            holds, value = torch.broadcast_tensors(
                *(self.evaluate(Array(node, axes)) for node in (condition.holds, condition.value))
            )
            if not holds.all():
                found = f", but is {value[holds == 0][0].item():g}" if axes == condition.holds.axes else ""
                raise InferenceError(f"`{self.name}` cannot be simulated: {condition.text}{found}")

    def _components(self) -> Tensor:
        if isinstance(self.distribution.family, Transformed):
            return self._transformed_back(self.distribution.family)
        if not self.distribution.bounds:
            return draw(self.distribution.family, self.values)
        inputs = [self.evaluate(Array(node, node.axes)) for node in self.distribution.inputs]
        with torch.no_grad():
            x = self._truncated()
        differentiable = not self.distribution.family.discrete and any(each.requires_grad for each in inputs)
        return self._with_gradient(x) if differentiable and torch.is_grad_enabled() else x

    def _transformed_back(self, family: Transformed) -> Tensor:
        low, high = self.distribution.low, self.distribution.high
        drawn = sample(Distribution(family.base, self.axes, *family.base_bounds(low, high)), self.evaluate, self.count)
        x = self._at(family.inverse(self._candidate), drawn)
        if not is_all(~x.isnan()):
            message = f"`{family.base.name}` gave {drawn[x.isnan()][0].item():g}, which `{family.spelling}` cannot be"
            hint = "Truncate it by bounds on the column's own scale, such as `[low=0]` or `[low=0, high=inf()]`."
            raise InferenceError(message, hint=hint)
        # The inverse may round past a bound.
        x = x if low is None else torch.maximum(x, self.values(low))
        return x if high is None else torch.minimum(x, self.values(high))

    def _truncated(self) -> Tensor:
        """As the family can do quickly, and otherwise by inversion."""
        family = self.distribution.family
        interval = family.interval(self.axes, self.distribution.low, self.distribution.high)
        x = draw_between(family, self.values, interval.low, interval.high)
        if not x.isnan().any():
            return x
        return torch.where(x.isnan(), self._inverted(self.values(interval.low), self.values(interval.high)), x)

    def _inverted(self, low: Tensor, high: Tensor) -> Tensor:
        [log_cdf] = simplify([self.distribution.log_tail(self._candidate, upper=False)])
        if not (self._at(log_cdf, high).abs() < 1e-6).all():
            raise InferenceError(f"`{self.name}` cannot be simulated: it has no probability between its bounds")
        target = variates.uniform(low).log()
        # A continuous draw stays off the end of its support, and every draw is finite.
        last = torch.where(high.isinf() | (not self.distribution.family.discrete), high.nextafter(low), high)
        return variates.bisect(lambda x: self._at(log_cdf, x), target, low, last)

    def _with_gradient(self, x: Tensor) -> Tensor:
        """Holding F(x) fixed gives dx = −dF / f(x)."""
        nodes = [self.distribution.log_tail(self._candidate, False)]
        nodes.append(self.distribution.log_component_density(self._candidate))
        log_cdf, log_density = (self._at(node, x) for node in simplify(nodes))
        return variates.with_implicit_gradient(x, log_cdf, log_density)

    def _with_zero_sum(self) -> Tensor:
        if not self.distribution.family.gaussian:
            raise InferenceError(f"`{self.name}` cannot be simulated given a zero sum", hint="Use `Normal`.")
        conditioned = GivenZeroSum(self.distribution.family, self.axes).conditioned(self._candidate)
        x = self._at(conditioned, self._components())
        return x - x.mean(-1, keepdim=True)  # Large means leave a rounding error in the sum.

    def _in_order(self) -> Tensor:
        x, idle = self._components(), 0
        for _ in range(_ORDERING_ROUNDS):
            pending = (x.diff(dim=-1) < 0).any(-1, keepdim=True)
            if not pending.any():
                return x
            fresh = self._components()
            accepted = pending & (fresh.diff(dim=-1) >= 0).all(-1, keepdim=True)
            x = torch.where(accepted, fresh, x)
            idle = 0 if accepted.any() else idle + int(pending.sum())
            if idle > _HOPELESS:
                break
        raise InferenceError(
            f"`{self.name}` cannot be simulated: its components are almost never in order",
            hint="Give them increasing locations, or all the same arguments.",
        )

    @property
    def _candidate(self) -> Node:
        return variable(_CANDIDATE, self.axes)

    def _at(self, node: Node, x: Tensor) -> Tensor:
        in_sorted_order = x.permute(0, *(1 + self.axes.index(axis) for axis in union(self.axes)))
        return self.evaluate(Array(node, self.axes), {_CANDIDATE: in_sorted_order})


@functools.singledispatch
def draw_between(family: Family, values: Values, low: Node, high: Node) -> Tensor:
    """Draws within the bounds, and NaN wherever there is no quick way to one."""
    # A periodic family draws from one turn, which the bounds may leave.
    return _redraw(family, values, low, high, rounds=0 if family.periodic else _REJECTION_ROUNDS)


@draw_between.register
def _panjer_between(family: discrete.Panjer, values: Values, low: Node, high: Node) -> Tensor:
    """What one draw leaves is found by stepping up through the masses, wherever they soon fall away."""
    x = _redraw(family, values, low, high, rounds=1)
    places = x.isnan().nonzero(as_tuple=True)
    if not len(places[0]):
        return x
    first = -floor(-low)
    log_mass = family.log_density(first) - family.log_mass(
        first - 1.0, None if high is lift(family.ends()[1]) else high
    )
    nodes = simplify([first, floor(high), where(log_mass < math.inf, log_mass, -math.inf), *map(lift, family.ratios)])
    k, last, log_masses, scale, a, b = (values(node)[places] for node in nodes)
    # The ratios are monotone, and tend to t a.
    is_short = scale * (a + ((b - a) / (k + _STEPS)).clamp(min=0)) < _SLOWEST_FALL
    x[places] = _stepped_to_quantile(k, last, log_masses.exp() * is_short, scale * a, scale * b)
    return _redraw(family, values, low, high, x)


def _stepped_to_quantile(k: Tensor, last: Tensor, mass: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Counts from `k`, whose probability is `mass`, to `last`. They are NaN where `mass` is next to nothing."""
    x, left = torch.where(mass > _LEAST_MASS, k, math.nan), variates.uniform(k) - mass
    places = torch.arange(len(k), device=k.device)
    while len(going := ((left > 0) & (k < last) & (mass > _LEAST_MASS)).nonzero()[:, 0]):
        places, k, last, mass, a, b, left = (each[going] for each in (places, k, last, mass, a, b, left))
        mass = mass * (a * k + b) / (k + 1)
        x[places] = k = k + 1
        left = left - mass
    return x


def _redraw(
    family: Family, values: Values, low: Node, high: Node, x: Tensor | None = None, rounds: int = _REJECTION_ROUNDS
) -> Tensor:
    """Fill the NaNs of `x`, or a whole array, by rejection. Each round draws only what is still missing."""

    def attempt(places: Any) -> Tensor:
        drawn = draw(family, lambda node, event=(): values(node, event)[places])
        return torch.where((drawn >= values(low)[places]) & (drawn <= values(high)[places]), drawn, math.nan)

    if x is None:
        x, rounds = attempt(...) if rounds else torch.full_like(values(low), math.nan), rounds - 1
    places = x.isnan().nonzero(as_tuple=True)
    for _ in range(rounds):
        if not len(places[0]):
            break
        x[places] = drawn = attempt(places)
        places = tuple(each[drawn.isnan()] for each in places)
    return x
