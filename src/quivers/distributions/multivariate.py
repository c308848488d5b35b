"""The continuous families of vectors and matrices."""

from __future__ import annotations

import math

from quivers.distributions.family import POSITIVE, Condition, Family, LocationScale, Parameter, Rule, builtin
from quivers.distributions.special import (
    LOG_ROOT_TWO_PI,
    LOG_TWO,
    by_size,
    centred_share,
    log_gamma_moments,
    log_rising_excess,
)
from quivers.distributions.supports import (
    CorrelationFactors,
    PositiveDefinite,
    Simplex,
    Support,
    Vectors,
    diagonal,
    identity,
    is_factor,
    is_positive_definite,
    times_transpose,
    transposed,
)
from quivers.ir import Axes, Node, cholesky, const, iota, rename, solve_lower, total
from quivers.ir.functions import exp, lgamma, log, log1p, sqrt, weigh, where

_DEFINITE = Rule("must be symmetric and positive definite", is_positive_definite)
_FACTOR = Rule("must be lower triangular with a positive diagonal", is_factor)
_MATRICES = ("covariance_matrix", "precision_matrix", "scale_tril")


@builtin
class Dirichlet(Family):
    event_rank = 1
    concentration = Parameter(POSITIVE, rank=1)

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        return Simplex(axes)

    def log_density(self, x: Node) -> Node:
        each, whole = self.concentration, total(self.concentration, self.event)
        plain = total(weigh(each - 1.0, log(x)) - lgamma(each), self.event) + lgamma(whole)
        shares = total(centred_share(log(x) + log(whole), each) + log(whole), self.event)
        return by_size(whole, plain, shares - log(whole) - centred_share(log(whole), whole), self.huge)

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        mean, variance = log_gamma_moments(self.concentration)
        return LocationScale(support.unconstrain(exp(mean)), sqrt(total(variance, self.event) / self.event[0].size))


class Scaled(Family):
    """A family whose scale is a covariance Σ, given in one of three ways."""

    covariance_matrix = Parameter(_DEFINITE, rank=2)
    precision_matrix = Parameter(_DEFINITE, rank=2)
    scale_tril = Parameter(_FACTOR, rank=2)

    @property
    def by_precision(self) -> bool:
        return "precision_matrix" in self.arguments

    @property
    def factor(self) -> Node:
        """The lower Cholesky factor of the matrix as it was given: Σ or its inverse."""
        if "scale_tril" in self.arguments:
            return self.scale_tril
        return cholesky(self.precision_matrix if self.by_precision else self.covariance_matrix, *self.event)

    @property
    def root(self) -> Node:
        """An A with A Aᵀ = Σ."""
        row, column = self.event
        if not self.by_precision:
            return self.factor
        return solve_lower(self.factor, row, column, identity(self.event), row, transposed=True)

    @property
    def covariance(self) -> Node:
        given = self.arguments.get("covariance_matrix")
        return times_transpose(self.root, self.event) if given is None else given

    @property
    def log_root_determinant(self) -> Node:
        size = _log_diagonal_product(self.factor, self.event)
        return -size if self.by_precision else size

    def squared_distance(self, x: Node) -> Node:
        """xᵀ Σ⁻¹ x, for `x` on the row axis."""
        row, column = self.event
        if self.by_precision:
            z = total(self.factor * x, [row])
            return total(z * z, [column])
        z = solve_lower(self.factor, row, column, x, row)
        return total(z * z, [row])


class Elliptical(Scaled):
    """A family of vectors whose density depends only on their distance from `loc`."""

    event_rank = 1
    has_marginals = True
    loc = Parameter(rank=1)

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        return Vectors(axes)

    def padded(self, present: Node) -> MultivariateNormal:
        """A normal of this location and scale, but whose missing components are independent and standard."""
        matrix = where(present & transposed(present, self.event), self.covariance, identity(self.event))
        return MultivariateNormal({"loc": where(present, self.loc, 0.0), "covariance_matrix": matrix}, self.event)


@builtin
class MultivariateNormal(Elliptical):
    gaussian = True
    forms = tuple(("loc", matrix) for matrix in _MATRICES)

    def log_density(self, x: Node) -> Node:
        constant = self.event[0].size * LOG_ROOT_TWO_PI
        return -0.5 * self.squared_distance(x - self.loc) - self.log_root_determinant - constant

    def log_marginal(self, x: Node, present: Node) -> Node:
        """Missing components are scored at 0, and their density is then taken out."""
        return self.padded(present).log_density(where(present, x, 0.0)) + LOG_ROOT_TWO_PI * total(
            ~present, self.event[:1]
        )

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        if self.by_precision:
            return None
        is_lower = iota(self.event[0]) >= iota(self.event[1])
        return LocationScale(self.loc, where(is_lower, self.factor, 0.0), self.event)


@builtin
class MultivariateStudentT(Elliptical):
    """Its covariance is Σ × df / (df − 2), so Σ goes by another name."""

    forms = tuple(("df", "loc", matrix) for matrix in ("scale_matrix", "precision_matrix", "scale_tril"))
    df = Parameter(POSITIVE)
    scale_matrix = Parameter(_DEFINITE, rank=2)

    def implied(self) -> dict[str, Node]:
        return {"covariance_matrix": self.scale_matrix} if "scale_matrix" in self.arguments else {}

    def log_density(self, x: Node) -> Node:
        return self._log_density(self, x, const(self.event[0].size))

    def log_marginal(self, x: Node, present: Node) -> Node:
        return self._log_density(self.padded(present), where(present, x, 0.0), total(present, self.event[:1]))

    def residual_scale(self, x: Node, present: Node) -> Node:
        """Given the `present` components of x, the spread of the others about their mean, but for a constant."""
        padded = self.padded(present)
        return sqrt(self.df + padded.squared_distance(where(present, x, 0.0) - padded.loc))

    def _log_density(self, scaled: Elliptical, x: Node, size: Node) -> Node:
        df, half = self.df, 0.5 * size
        constant = log_rising_excess(0.5 * df, half) + half * (log1p(size / df) - 1.0) - size * LOG_ROOT_TWO_PI
        decay = (0.5 * df + half) * log1p(scaled.squared_distance(x - scaled.loc) / df)
        return constant - scaled.log_root_determinant - decay


@builtin
class Wishart(Scaled):
    event_rank = 2
    forms = tuple(("df", matrix) for matrix in _MATRICES)
    df = Parameter()

    def conditions(self) -> list[Condition]:
        text = "`df` must exceed the size of the matrix less 1"
        return [*super().conditions(), Condition(self.df > self.event[0].size - 1.0, self.df, text)]

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        return PositiveDefinite(axes)

    def log_density(self, x: Node) -> Node:
        row, column = self.event
        size, factor, side = row.size, cholesky(x, row, column), column.fresh()
        trace = total(self.squared_distance(rename(factor, {column: side})), [side])
        log_gamma = total(lgamma(0.5 * (self.df - iota(row))), [row]) + 0.25 * size * (size - 1) * math.log(math.pi)
        normaliser = self.df * (self.log_root_determinant + 0.5 * size * LOG_TWO) + log_gamma
        return (self.df - (size + 1.0)) * _log_diagonal_product(factor, self.event) - 0.5 * trace - normaliser


@builtin
class LKJCholesky(Family):
    """Row i is independent of the others: its i entries off the diagonal have density ∝ (1 − |v|²)^(βᵢ − 1)."""

    event_rank = 2
    concentration = Parameter(POSITIVE, default=1.0)

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        return CorrelationFactors(axes)

    @property
    def beta(self) -> Node:
        row = self.event[0]
        return self.concentration + 0.5 * (row.size - 1.0 - iota(row))

    def log_density(self, x: Node) -> Node:
        beta, half = self.beta, 0.5 * iota(self.event[0])
        normaliser = log_rising_excess(beta, half) + half * (log(beta + half) - (1.0 + math.log(math.pi)))
        log_diagonal = where(half > 0.0, log(diagonal(x, self.event)), 0.0)
        return total(2.0 * (beta - 1.0) * log_diagonal + normaliser, self.event[:1])


def _log_diagonal_product(factor: Node, event: Axes) -> Node:
    return total(log(diagonal(factor, event)), event[:1])
