"""Angles, and the von Mises family on them."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from quivers.distributions.conditions import NOT_NEGATIVE
from quivers.distributions.law import Law, Parameter, Values, torch_draw
from quivers.distributions.special import LOG_ROOT_TWO_PI
from quivers.distributions.supports import Interval, Support
from quivers.distributions.tails import series
from quivers.ir import Axes, Axis, Node, apply, const, gather, iota, kernel
from quivers.ir.functions import floor, is_finite, log, polynomial, sqrt, where
from quivers.util import cached_property

_TURN = 2 * math.pi
# The standard deviation of the log radius, which keeps the sampler off the centre of the plane.
_RING_WIDTH = 0.25
# I₀(κ) in powers of κ²/4, and √(2πκ) e⁻ᵏ I₀(κ) in powers of 1/κ. Both reach rounding error at κ = 20.
_NEAR_SERIES = [1 / math.factorial(k) ** 2 for k in range(36)]
_FAR_SERIES = [math.prod(range(1, 2 * k, 2)) ** 2 / (math.factorial(k) * 8**k) for k in range(22)]
# Beyond this concentration torch's sampler loses its digits, and a normal is indistinguishable.
_NORMAL_CONCENTRATION = 1e7


@dataclass(frozen=True)
class Circle(Support):
    """An angle is the direction of a point on a ring in the plane, so that a sampler can pass through ±π."""

    @property
    def description(self) -> str:
        return "an angle in radians"

    def contains(self, x: Node) -> Node:
        return is_finite(x)

    @property
    def inner_point(self) -> Node:
        return const(0.0)

    @cached_property
    def free_axes(self) -> Axes:
        return (*self.axes, Axis(sys.maxsize, "plane", 0, 2).fresh())

    def constrain(self, free: Node) -> tuple[Node, Node]:
        x, y = (gather(free, {self.free_axes[-1]: position}) for position in (0.0, 1.0))
        radius = sqrt(x * x + y * y)
        angle = 2.0 * apply("atan", where(x > 0.0, y / (radius + x), (radius - x) / y))
        # The radius gets a log-normal density of its own, which integrates out.
        z = log(radius) / _RING_WIDTH
        return angle, -0.5 * (z * z) - 2.0 * log(radius) - (math.log(_RING_WIDTH) + LOG_ROOT_TWO_PI)

    def unconstrain(self, value: Node) -> Node:
        return where(iota(self.free_axes[-1]), apply("sin", value), apply("cos", value))


class VonMises(Law):
    """Tails are measured from −π to π. A bound replaces its end, so that an arc may cross ±π."""

    periodic = True
    loc = Parameter()
    concentration = Parameter(NOT_NEGATIVE)

    def interval(self, axes: Axes, low: Node | None, high: Node | None) -> Interval:
        return Interval(axes, (_or_end(low, -math.pi),), (_or_end(high, math.pi),))

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        return Circle(axes) if low is None and high is None else self.interval(axes, low, high)

    def canonical(self, x: Node) -> Node:
        return where(abs(x) > math.pi, x - _TURN * floor(x / _TURN + 0.5), x)

    def log_density(self, x: Node) -> Node:
        half_chord = apply("sin", 0.5 * (x - self.loc))
        return -2.0 * self.concentration * (half_chord * half_chord) - self._log_normaliser

    def log_mass(self, low: Node | None, high: Node | None) -> Node:
        start, stop = _or_end(low, -math.pi) - self.loc, _or_end(high, math.pi) - self.loc
        return kernel(series("log_von_mises_integral"), start, stop, self.concentration) - self._log_normaliser

    @property
    def _log_normaliser(self) -> Node:
        """log(2π e⁻ᵏ I₀(κ))."""
        kappa = self.concentration
        near = log(_TURN * polynomial(0.25 * kappa * kappa, _NEAR_SERIES)) - kappa
        return where(kappa < 20.0, near, log(sqrt(_TURN / kappa) * polynomial(1.0 / kappa, _FAR_SERIES)))

    def draw(self, values: Values) -> Tensor:
        loc, kappa = values(self.loc).detach(), values(self.concentration).detach()
        offset = torch_draw(
            torch.distributions.VonMises, torch.zeros_like(loc), kappa.clamp(1e-20, _NORMAL_CONCENTRATION)
        )
        offset = torch.where(kappa > _NORMAL_CONCENTRATION, torch.randn_like(loc) * kappa.rsqrt(), offset)
        angle = loc + offset
        return torch.where(angle.abs() > math.pi, (angle + math.pi) % _TURN - math.pi, angle)


def _or_end(bound: Node | None, end: float) -> Node:
    return const(end) if bound is None else where(is_finite(bound), bound, end)
