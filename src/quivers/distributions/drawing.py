"""Random values of a distribution, under truncation and ordering too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from quivers.distributions.supports import all_of
from quivers.errors import InferenceError
from quivers.ir import Array, Axes, Node, count, shape, union, variable
from quivers.ir.functions import every
from quivers.ir.room import check_room
from quivers.ir.simplify import simplify
from quivers.torch_state import is_all

if TYPE_CHECKING:
    from quivers.distributions.distribution import Distribution

_CANDIDATE = "candidate#"
_TRUNCATION_ROUNDS = 64
_ORDERING_ROUNDS = 20_000
# Give up on ordering after this many candidates in a row are rejected.
_HOPELESS = 2_000_000
# Arrays of the draws' size that drawing holds at once.
_TEMPORARIES = 4
_SIGN_BIT = -(2**63)


class Evaluate(Protocol):
    """Gives a node's values, of shape (draws or 1, *axes). `extra` holds more variables, with their axes sorted."""

    def __call__(self, array: Array, extra: Mapping[str, Tensor] = ..., /) -> Tensor: ...


class Sampler:
    def __init__(self, distribution: Distribution, evaluate: Evaluate, count: int) -> None:
        self.distribution, self.evaluate, self.count = distribution, evaluate, count
        self.name, self.axes = distribution.family.name, distribution.axes
        self._values: dict[tuple[Node, Axes], Tensor] = {}

    def draw(self) -> Tensor:
        if not self.distribution.family.proper:
            raise InferenceError(f"`{self.name}` is improper, so it cannot be simulated", hint="Use a proper prior.")
        check_room(_TEMPORARIES * self.count * count(self.axes), "so many values")
        self._check_conditions()
        if not self.distribution.ordered:
            return self._components()
        return self._components().sort(-1).values if self.distribution.has_identical_components else self._in_order()

    def values(self, node: Node, event: Axes = ()) -> Tensor:
        """Of shape (count, *the value's axes outside its event, *event)."""
        if (node, event) not in self._values:
            axes = self.axes[: len(self.axes) - self.distribution.family.event_rank] + event
            values = self.evaluate(Array(node, axes))
            if not is_all(~values.isnan()):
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
        if not self.distribution.bounds:
            return self.distribution.law.draw(self.values)
        inputs = [self.evaluate(Array(node, node.axes)) for node in self.distribution.inputs]
        with torch.no_grad():
            x = self._truncated()
        differentiable = not self.distribution.family.discrete and any(each.requires_grad for each in inputs)
        return self._with_gradient(x) if differentiable and torch.is_grad_enabled() else x

    def _truncated(self) -> Tensor:
        """By rejection while that gets on quickly, and then by inversion."""
        law = self.distribution.law
        interval = law.interval(self.axes, self.distribution.low, self.distribution.high)
        low, high = self.values(interval.low), self.values(interval.high)
        x, pending = torch.zeros_like(low), torch.ones_like(low, dtype=torch.bool)
        # A periodic law draws from one turn, which the bounds may leave.
        for _ in range(0 if law.periodic else _TRUNCATION_ROUNDS):
            x = torch.where(pending, law.draw(self.values), x)
            pending = (x < low) | (x > high)
            if not pending.any():
                return x
        return torch.where(pending, self._inverted(low, high), x)

    def _inverted(self, low: Tensor, high: Tensor) -> Tensor:
        """Bisect the floats themselves, which needs no scale and ends on the very step of a discrete CDF."""
        [log_cdf] = simplify([self.distribution.log_tail(self._candidate, upper=False)])
        if not (self._at(log_cdf, high).abs() < 1e-6).all():
            raise InferenceError(f"`{self.name}` cannot be simulated: it has no probability between its bounds")
        target = torch.rand_like(low).log()
        # A continuous draw stays off the end of its support, and every draw is finite.
        below, above = _rank(low) - 1, _rank(high) - (high.isinf() | (not self.distribution.family.discrete)).long()
        for _ in range(64):
            middle = (below >> 1) + (above >> 1) + ((below | above) & 1)
            reached = self._at(log_cdf, _unrank(middle)) >= target
            below, above = torch.where(reached, below, middle), torch.where(reached, middle, above)
        return _unrank(above)

    def _with_gradient(self, x: Tensor) -> Tensor:
        """Holding F(x) fixed gives dx = −dF / f(x)."""
        nodes = [self.distribution.log_tail(self._candidate, False)]
        nodes.append(self.distribution.log_component_density(self._candidate))
        log_cdf, log_density = (self._at(node, x) for node in simplify(nodes))
        change = (log_cdf - log_cdf.detach()) * (log_cdf - log_density).detach().exp().nan_to_num(0.0, 0.0)
        return x - change.nan_to_num(0.0)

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


def _rank(x: Tensor) -> Tensor:
    """Consecutive floats get consecutive integers."""
    bits = x.contiguous().view(torch.int64)
    return torch.where(bits < 0, _SIGN_BIT - bits, bits)


def _unrank(rank: Tensor) -> Tensor:
    return torch.where(rank < 0, _SIGN_BIT - rank, rank).view(torch.float64)
