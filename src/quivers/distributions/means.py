"""The mean of a distribution: in closed form where it has one, and otherwise by quadrature or a sum over its values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor

from quivers.distributions import categorical, continuous, discrete, icar, kronecker, multivariate, skewed
from quivers.distributions.distribution import Distribution
from quivers.distributions.family import Family
from quivers.distributions.transformed import Transformed
from quivers.distributions.zero_sum import GivenZeroSum
from quivers.ir import Node, Operand, apply, const, lift, total, variable
from quivers.ir.functions import exp, expm1, floor, is_finite, lgamma, log, logit, polynomial, sqrt, weigh, where

_EULER = 0.5772156649015329
# (Γ(1 − ξ) − 1) / ξ in powers of ξ.
_GAMMA_SERIES = (_EULER, 0.9890559953279725, 0.9074790760808863, 0.9817280868344002)
_HERMITE_POINTS = (24, 40)
_HALF_NORMAL = math.sqrt(2 / math.pi)


def _if(exists: Node, mean: Operand) -> Node:
    return where(exists, mean, math.nan)


def _centre(family: Any) -> Node:
    """A Student t is symmetric about it, so the rare draw of `df` below 1 does not cost a fit its expected values."""
    return family.loc if family.df.free else _if(family.df > 1.0, family.loc)


def _half_student(family: continuous.HalfStudentT) -> Node:
    df = family.df
    ratio = exp(lgamma(0.5 * (df + 1.0)) - lgamma(0.5 * df))
    return _if(df > 1.0, 2.0 * family.scale * sqrt(df / math.pi) * ratio / (df - 1.0))


def _log_logistic(family: skewed.LogLogistic) -> Node:
    angle = math.pi / family.concentration
    return _if(family.concentration > 1.0, family.scale * angle / apply("sin", angle))


def _extreme_value(family: skewed.GeneralizedExtremeValue) -> Node:
    shape = family.concentration
    standard = where(abs(shape) < 1e-3, polynomial(shape, _GAMMA_SERIES), expm1(lgamma(1.0 - shape)) / shape)
    return _if(shape < 1.0, family.loc + family.scale * standard)


def _share(family: Any) -> Node:
    return family.concentration1 / (family.concentration1 + family.concentration0)


def _shares(family: Any) -> Node:
    return family.concentration / total(family.concentration, family.event)


# NaN stands for a mean that is infinite or undefined.
MEANS: dict[type[Family], Callable[[Any], Operand]] = {
    continuous.Flat: lambda f: math.nan,
    continuous.Normal: lambda f: f.loc,
    continuous.StudentT: _centre,
    continuous.Cauchy: lambda f: math.nan,
    continuous.Laplace: lambda f: f.loc,
    continuous.Logistic: lambda f: f.loc,
    continuous.Gumbel: lambda f: f.loc + _EULER * f.scale,
    continuous.HalfNormal: lambda f: _HALF_NORMAL * f.scale,
    continuous.HalfCauchy: lambda f: math.nan,
    continuous.HalfStudentT: _half_student,
    continuous.LogNormal: lambda f: exp(f.loc + 0.5 * f.scale * f.scale),
    continuous.Exponential: lambda f: 1.0 / f.rate,
    continuous.Gamma: lambda f: f.concentration / f.rate,
    continuous.InverseGamma: lambda f: _if(f.concentration > 1.0, f.rate / (f.concentration - 1.0)),
    continuous.Chi2: lambda f: f.df,
    continuous.Weibull: lambda f: f.scale * exp(lgamma(1.0 + 1.0 / f.concentration)),
    continuous.Pareto: lambda f: _if(f.alpha > 1.0, f.scale * f.alpha / (f.alpha - 1.0)),
    continuous.Beta: _share,
    continuous.Uniform: lambda f: 0.5 * (f.low + f.high),
    continuous.VonMises: lambda f: f.canonical(f.loc),
    skewed.SkewNormal: lambda f: f.loc + f.scale * _HALF_NORMAL * f.skewness / sqrt(1.0 + f.skewness * f.skewness),
    skewed.ExGaussian: lambda f: f.loc + 1.0 / f.rate,
    skewed.InverseGaussian: lambda f: f.mean,
    skewed.LogLogistic: _log_logistic,
    skewed.GeneralizedExtremeValue: _extreme_value,
    skewed.GeneralizedPareto: lambda f: _if(f.concentration < 1.0, f.loc + f.scale / (1.0 - f.concentration)),
    discrete.Poisson: lambda f: f.rate,
    discrete.ZeroInflatedPoisson: lambda f: (1.0 - f.gate) * f.rate,
    discrete.Bernoulli: lambda f: f.chance,
    discrete.Binomial: lambda f: f.total_count * f.chance,
    discrete.Geometric: lambda f: exp(-logit(f.chance)),
    discrete.NegativeBinomial: lambda f: f.mean if "mean" in f.arguments else f.failures * exp(logit(f.chance)),
    discrete.BetaBinomial: lambda f: f.total_count * _share(f),
    categorical.Multinomial: lambda f: f.total_count * exp(f.log_chances),
    categorical.DirichletMultinomial: lambda f: f.total_count * _shares(f),
    multivariate.Dirichlet: _shares,
    multivariate.MultivariateNormal: lambda f: f.loc,
    multivariate.MultivariateStudentT: _centre,
    multivariate.Wishart: lambda f: f.df * f.covariance,
    kronecker.KroneckerNormal: lambda f: f.loc,
    icar.ICAR: lambda f: 0.0,
}


def _one_more_failure(failures: Operand, logits: Node) -> Family:
    return discrete.NegativeBinomial({"total_count": lift(failures) + 1.0, "logits": logits})


# The family whose density is in proportion to x f(x). That of a count is for x − 1.
_SIZE_BIASED: dict[type[Family], Callable[[Any], Family]] = {
    continuous.LogNormal: lambda f: continuous.LogNormal({"loc": f.loc + f.scale * f.scale, "scale": f.scale}),
    continuous.Exponential: lambda f: continuous.Gamma({"concentration": const(2.0), "rate": f.rate}),
    continuous.Gamma: lambda f: continuous.Gamma({"concentration": f.concentration + 1.0, "rate": f.rate}),
    discrete.Poisson: lambda f: f,
    discrete.ZeroInflatedPoisson: lambda f: discrete.Poisson(f.arguments),
    discrete.Binomial: lambda f: discrete.Binomial({**f.arguments, "total_count": f.total_count - 1.0}),
    discrete.Geometric: lambda f: _one_more_failure(1.0, -logit(f.chance)),
    discrete.NegativeBinomial: lambda f: _one_more_failure(f.failures, logit(f.chance)),
}


def closed_mean(distribution: Distribution) -> Node | None:
    """Of a distribution without extra zeros. None if it has no closed form."""
    family, low, high = distribution.family, distribution.low, distribution.high
    if isinstance(family, Transformed):
        y = variable("y")
        if isinstance(family.base, continuous.Normal) and family.forward(y) is log(y):
            return closed_mean(replace(distribution, family=continuous.LogNormal(family.base.arguments)))
        return None
    rule = next((MEANS[kind] for kind in type(family).__mro__ if kind in MEANS), None)
    if rule is None or distribution.ordered:
        return None
    whole = lift(rule(family))
    if distribution.sum_to_zero:
        return GivenZeroSum(family, distribution.axes).conditioned(whole) if family.gaussian else None
    if not distribution.bounds:
        return whole
    if isinstance(family, continuous.Normal):
        return _truncated(distribution, family.loc, lambda gap: family.scale * family.scale)
    if isinstance(family, continuous.StudentT) and not family.df.is_const(1):
        df, scale = family.df, family.scale
        mean = _truncated(distribution, family.loc, lambda gap: (df * scale * scale + gap * gap) / (df - 1.0))
        kept = family.interval((), low, high)
        return _if((df > 1.0) | is_finite(kept.high - kept.low), mean)
    if isinstance(family, discrete.Count) and high is None and low is not None and low.is_const(1):
        return whole / exp(family.log_mass(const(0.0), None))
    if type(family) in _SIZE_BIASED:
        start = -floor(-low) - 1.0 if low is not None and family.discrete else low
        shifted = (None if end is None else end - float(family.discrete) for end in (start, high))
        return weigh(whole, exp(_SIZE_BIASED[type(family)](family).log_mass(*shifted) - family.log_mass(start, high)))
    return None


def _truncated(distribution: Distribution, loc: Node, factor: Callable[[Node], Node]) -> Node:
    """Where (x − loc) f(x) is minus the derivative of factor(x − loc) f(x)."""
    mean = loc
    for bound, sign in ((distribution.low, 1.0), (distribution.high, -1.0)):
        if bound is not None:
            pull = factor(bound - loc) * exp(distribution.log_component_density(bound))
            mean += where(is_finite(bound), sign * pull, 0.0)
    return mean


def normal_expectation(function: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """Of a function of a standard normal, for each element. NaN unless two of Gauss's rules agree.

    The function takes points of shape (points,), and gives (elements, points).
    """
    estimates = []
    for count in _HERMITE_POINTS:
        points, weights = (torch.from_numpy(each).to(like) for each in hermegauss(count))
        matters = weights > 1e-16
        values, weights = function(points[matters]), weights[matters] / weights.sum()
        estimates.append(values @ weights)
    return torch.where(
        (estimates[0] - estimates[1]).abs() < _TOLERANCE * (values.abs() @ weights), estimates[1], math.nan
    )


# At points of shape (elements, points), for the elements whose numbers are given first.
LogDensity = Callable[[Tensor, Tensor], Tensor]

# Values beyond this count for nothing. If they would, the mean is taken not to exist.
_FARTHEST = 1e60
_ZOOMS, _HALVINGS, _REACH = 40, 9, 10.0
_TOLERANCE, _FEWEST_TERMS, _MOST_TERMS, _BLOCK = 1e-7, 2**10, 2**22, 2**17
ELEMENTS_AT_ONCE = _BLOCK // 32


def numerical_mean(log_density: LogDensity, low: Tensor, high: Tensor, is_discrete: bool, rows: Tensor) -> Tensor:
    """For the elements `rows`, from their density alone, which need not be normalised. NaN where there is none."""
    integrand = (_Series if is_discrete else _Integral)(log_density, low[:, None], high[:, None])
    return torch.cat([integrand.mean(some) for some in rows.split(ELEMENTS_AT_ONCE)])


class _Integral:
    """The trapezium rule, double exponentially spaced about the mode of the unconstrained coordinate u."""

    # The mode is found no more closely than this.
    resolution = 0.0

    def __init__(self, log_density: LogDensity, low: Tensor, high: Tensor) -> None:
        self.log_density, self.low, self.high = log_density, low, high

    def at(self, rows: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """The values at these coordinates, and the log density of the coordinates."""
        low, high = self.low[rows], self.high[rows]
        has_low, has_high = low.isfinite(), high.isfinite()
        x, log_jacobian = u, torch.zeros_like(u)
        if (one := has_low ^ has_high).any():
            x = torch.where(one, torch.where(has_low, low + u.exp(), high - u.exp()), x)
            log_jacobian = torch.where(one, u, log_jacobian)
        if (both := has_low & has_high).any():
            gap = (high - low) * (-u.abs()).sigmoid()
            x = torch.where(both, torch.where(u < 0, low + gap, high - gap), x)
            log_jacobian = torch.where(both, gap.log() + u.abs().sigmoid().log(), log_jacobian)
        return self._inside(rows, x, (x > low) & (x < high) & (x.abs() < _FARTHEST), log_jacobian)

    def _inside(self, rows: Tensor, x: Tensor, is_inside: Tensor, offset: Tensor | float) -> tuple[Tensor, Tensor]:
        terms = (self.log_density(rows, x) + offset).nan_to_num(-math.inf, -math.inf, -math.inf)
        return torch.where(is_inside, x, 0.0), torch.where(is_inside, terms, -math.inf)

    def peak(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinate of the mode, and about how far from it the log density falls by 1."""
        start = torch.linspace(-30, 30, 41, dtype=torch.float64, device=rows.device).sinh()
        grid, ends = start.expand(len(rows), -1), start.new_empty(len(rows), 3)
        steps, going = torch.arange(7).to(start) / 6, torch.arange(len(rows), device=rows.device)
        for _ in range(_ZOOMS):
            heights = self.at(rows[going], grid)[1]
            around = (heights.argmax(1, keepdim=True) + torch.arange(-1, 2).to(going)).clamp(0, grid.shape[1] - 1)
            ends[going], heights = grid.gather(1, around), heights.gather(1, around)
            is_coarse = ends[going, 2] - ends[going, 0] > self.resolution
            going = going[is_coarse & (heights[:, 1] - heights.amin(1) > 1.0)]
            if not len(going):
                break
            grid = torch.lerp(ends[going, :1], ends[going, 2:], steps)
        return ends[:, 1:2], (ends[:, 2:] - ends[:, :1]) / 2

    def _sums(self, rows: Tensor, u: Tensor, widths: Tensor | float, centre: Tensor, top: Tensor) -> Tensor:
        """Of the mass, and of the signed and the absolute distance from the centre."""
        x, heights = self.at(rows, u)
        mass = (heights - top).exp() * widths
        moment = mass * (x - centre)
        return torch.stack([mass.sum(1), moment.sum(1), moment.abs().sum(1)], 1)

    def mean(self, rows: Tensor) -> Tensor:
        mode, width = self.peak(rows)
        centre, top = self.at(rows, mode)
        sums, going = mode.new_zeros(len(rows), 3), torch.arange(len(rows), device=rows.device)
        for halving in range(_HALVINGS + 1):
            step, before = 0.5 ** (halving + 1), sums[going]
            points = torch.arange(step * bool(halving) - _REACH, _REACH, step * (1 + bool(halving))).to(mode)
            after = before / 2
            for t in points.split(_BLOCK // len(going)):
                inner = 2 * (t / 2).sinh()
                u, widths = mode[going] + width[going] * inner.sinh(), step * inner.cosh() * (t / 2).cosh()
                after += self._sums(rows[going], u, width[going] * widths, centre[going], top[going])
            sums[going] = after
            # Mass that is missing may lie in another mode, which finer steps will find.
            is_whole = (after[:, 0].log() + top[going, 0]).abs() < _TOLERANCE
            is_steady = (after - before)[:, 1].abs() < 100 * _TOLERANCE * after[:, 2]
            if not len(going := going[~(is_whole & is_steady) & top[going, 0].isfinite()]):
                break
        far = mode.new_tensor([-_FARTHEST, _FARTHEST]).expand(len(rows), 2)
        beyond = self._inside(rows, far, (far > self.low[rows]) & (far < self.high[rows]), 2 * math.log(_FARTHEST))[1]
        exists = (beyond - top).exp().sum(1) <= 1e-4 * sums[:, 2]
        return torch.where(exists, centre[:, 0] + sums[:, 1] / sums[:, 0], math.nan)


class _Series(_Integral):
    """Whole numbers are summed outwards from the mode, until the terms are negligible."""

    resolution = 2.0

    def at(self, rows: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        x = u.round()
        return self._inside(rows, x, (x >= self.low[rows]) & (x <= self.high[rows]), 0.0)

    def mean(self, rows: Tensor) -> Tensor:
        low, high = self.low[rows].ceil(), self.high[rows].floor()
        origin = torch.where(low.isfinite(), low, torch.where(high.isfinite(), high, 0.0))
        # The search is about 0, so it is moved to an end that surely has mass.
        moved = _Series(lambda at, x: self.log_density(rows[at], x + origin[at]), low - origin, high - origin)
        going = torch.arange(len(rows), device=rows.device)
        centre, top = self.at(rows, origin + moved.peak(going)[0].round())
        sums, near, far = centre.new_zeros(len(rows), 3), 0, 16
        sums[:, 0] = 1.0
        while len(going) and far <= _MOST_TERMS:
            ring = sum(
                self._sums(rows[going], centre[going] + torch.cat([-k, k]), 1.0, centre[going], top[going])
                for k in torch.arange(near + 1, far + 1).to(centre).split(_BLOCK // len(going))
            )
            sums[going] += ring
            is_whole = (sums[going, 0].log() + top[going, 0]).abs() < _TOLERANCE
            is_wide = (far >= _FEWEST_TERMS) & (far >= (centre - origin)[going, 0].abs())
            is_spent = torch.as_tensor(ring)[:, 2] <= _TOLERANCE * sums[going, 2]
            is_covered = far >= torch.maximum(centre - low, high - centre)[going, 0]
            going = going[~(is_covered | (is_spent & (is_whole | is_wide))) & top[going, 0].isfinite()]
            near, far = far, 2 * far
        sums[going] = math.nan
        return torch.where(top[:, 0].isfinite(), centre[:, 0] + sums[:, 1] / sums[:, 0], math.nan)
