"""A family conditioned on a zero sum along one axis: its normaliser, its draws, and where its coordinates lie.

The density is that on the plane of zero sums, measured in orthonormal coordinates. It is the family's own, divided by
the density at 0 of the sum over √K. That sum is normal if the family is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from quivers.distributions.family import Family, LocationScale
from quivers.distributions.special import LOG_ROOT_TWO_PI
from quivers.distributions.supports import Interval, Vectors, ZeroSum, diagonal, is_known
from quivers.errors import CheckError
from quivers.ir import Axes, Node, const, total
from quivers.ir.functions import log, sqrt


@dataclass(frozen=True)
class GivenZeroSum:
    family: Family
    axes: Axes

    def check(self) -> None:
        family, support = self.family, self.family.support(self.axes, None, None)
        is_real = isinstance(support, Interval) and support.low.is_const(-math.inf) and support.high.is_const(math.inf)
        if not (is_real or isinstance(support, Vectors)):
            raise CheckError(f"`sum_to_zero` applies to families on the whole real line, and `{family.name}` is not")
        latent = {name for name, node in family.arguments.items() if not is_known(node, self.axes)}
        if not family.gaussian and latent - (set() if self._common_scale is None else {"scale"}):
            raise CheckError(
                f"`{family.name}` cannot take these latent arguments under `sum_to_zero`",
                hint="The chance of a zero sum is unknown. Use `Normal`, or a location of 0 and one latent scale.",
            )

    @property
    def _common_scale(self) -> Node | None:
        """One that stretches the whole vector about 0, and so its sum too."""
        found = None if self.family.event_rank else self.family.location_scale()
        return found.scale if found and found.loc.is_const(0) and self.axes[-1] not in found.scale.axes else None

    @property
    def _moments(self) -> tuple[Node, Node]:
        """Each component's mean, and its covariance with the sum."""
        family = self.family
        if family.event_rank:
            return family.arguments["loc"], total(family.covariance, family.event[1:])
        found = family.location_scale()
        assert found is not None
        return found.loc, found.scale * found.scale

    @property
    def log_normaliser(self) -> Node:
        """Exact for a normal, and otherwise up to a constant."""
        if not self.family.gaussian:
            return const(0.0) if self._common_scale is None else -log(self._common_scale)
        mean, variance = (total(node, self.axes[-1:]) for node in self._moments)
        return -0.5 * (mean * mean / variance + log(variance / max(self.axes[-1].size, 1))) - LOG_ROOT_TWO_PI

    def conditioned(self, draw: Node) -> Node:
        """A normal draw becomes one given a zero sum, when each component gives up its share of the sum."""
        covariance = self._moments[1]
        return draw - covariance * (total(draw, self.axes[-1:]) / total(covariance, self.axes[-1:]))

    def location_scale(self, support: ZeroSum) -> LocationScale | None:
        """Of the coordinates. It is exact if the components are normal, independent and of one scale."""
        family, axis = self.family, self.axes[-1]
        if axis.size < 2 or not (family.gaussian if family.event_rank else family.location_scale()):
            return None
        mean, variance = self._moments
        variance = diagonal(family.covariance, family.event) if family.event_rank else variance
        loc = const(0.0) if mean.is_const(0) else support.unconstrain(self.conditioned(mean))
        scale = self._common_scale
        return LocationScale(loc, sqrt(total(variance, [axis]) / axis.size) if scale is None else scale)
