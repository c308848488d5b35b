"""Random values of each family, made from `variates` alone. The families themselves need no torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from quivers.distributions import categorical, continuous, discrete, icar, kronecker, multivariate, skewed, variates
from quivers.distributions.family import Family
from quivers.distributions.special import LOG_TWO
from quivers.ir import iota, lift
from quivers.ir.functions import logit, softplus, sqrt

# A node's values, of shape (draws, *batch axes, *the given event axes).
Values: TypeAlias = Callable[..., Tensor]

# Beyond this concentration torch's von Mises sampler loses its digits, and a normal is indistinguishable.
_NORMAL_CONCENTRATION = 1e7
# (eʷ − 1) / w in powers of w, which serves up to `_NEAR_ZERO`.
_NEAR_ZERO, _EXP_SERIES = 0.01, [1 / math.factorial(k + 1) for k in range(7)]


@functools.singledispatch
def draw(family: Family, values: Values) -> Tensor:
    """They carry the gradient of their arguments, where the family is continuous and that is known."""
    raise NotImplementedError(f"`{family.name}` has no rule in `draws.py`")


@draw.register
def _normal(family: continuous.Normal, values: Values) -> Tensor:
    return _located(family, values, variates.normal)


@draw.register
def _cauchy(family: continuous.Cauchy, values: Values) -> Tensor:
    return _located(family, values, lambda like: (math.pi * (variates.uniform(like) - 0.5)).tan())


@draw.register
def _laplace(family: continuous.Laplace, values: Values) -> Tensor:
    return _located(family, values, lambda like: variates.exponential(like) - variates.exponential(like))


@draw.register
def _gumbel(family: continuous.Gumbel, values: Values) -> Tensor:
    return _located(family, values, lambda like: -(-variates.as_fraction(variates.uniform(like)).log()).log())


@draw.register
def _logistic(family: continuous.Logistic, values: Values) -> Tensor:
    return _located(family, values, lambda like: variates.uniform(like).logit(2.0**-53))


def _located(family: continuous.Located, values: Values, standard: Callable[[Tensor], Tensor]) -> Tensor:
    loc = values(family.loc)
    return loc + values(family.scale) * standard(loc)


@draw.register
def _uniform(family: continuous.Uniform, values: Values) -> Tensor:
    low = values(family.low)
    return low + variates.uniform(low) * (values(family.high) - low)


@draw.register
def _exponential(family: continuous.Exponential, values: Values) -> Tensor:
    rate = values(family.rate)
    return variates.exponential(rate) / rate


@draw.register
def _student_t(family: continuous.StudentT, values: Values) -> Tensor:
    half_df = 0.5 * values(family.df)
    log_spread = values(family.scale).log() + 0.5 * (half_df.log() - variates.log_gamma(half_df))
    z = variates.normal(half_df)
    return values(family.loc) + z.sign() * variates.from_log(z.abs().log() + log_spread)


@draw.register
def _half(family: continuous.Half, values: Values) -> Tensor:
    return draw(family.centred, values).abs()


@draw.register
def _log_normal(family: continuous.LogNormal, values: Values) -> Tensor:
    return variates.from_log(draw(continuous.Normal(family.arguments), values))


@draw.register
def _gamma(family: continuous.Gamma, values: Values) -> Tensor:
    return variates.from_log(variates.log_gamma(values(family.concentration)) - values(family.rate).log())


@draw.register
def _inverse_gamma(family: continuous.InverseGamma, values: Values) -> Tensor:
    return variates.from_log(values(family.rate).log() - variates.log_gamma(values(family.concentration)))


@draw.register
def _chi2(family: continuous.Chi2, values: Values) -> Tensor:
    return variates.from_log(variates.log_gamma(0.5 * values(family.df)) + LOG_TWO)


@draw.register
def _weibull(family: continuous.Weibull, values: Values) -> Tensor:
    scale = values(family.scale)
    return variates.from_log(scale.log() + variates.exponential(scale).log() / values(family.concentration))


@draw.register
def _pareto(family: continuous.Pareto, values: Values) -> Tensor:
    scale = values(family.scale)
    return torch.maximum(scale, variates.from_log(scale.log() + variates.exponential(scale) / values(family.alpha)))


@draw.register
def _beta(family: continuous.Beta, values: Values) -> Tensor:
    ones, zeros = (variates.log_gamma(values(each)) for each in (family.concentration1, family.concentration0))
    return variates.as_fraction(torch.sigmoid(ones - zeros))


@draw.register
def _von_mises(family: continuous.VonMises, values: Values) -> Tensor:
    loc, kappa = values(family.loc).detach(), values(family.concentration).detach()
    offset = variates.von_mises(kappa.clamp(1e-20, _NORMAL_CONCENTRATION))
    offset = torch.where(kappa > _NORMAL_CONCENTRATION, variates.normal(loc) * kappa.rsqrt(), offset)
    angle = loc + offset
    return torch.where(angle.abs() > math.pi, (angle + math.pi) % math.tau - math.pi, angle)


@draw.register
def _skew_normal(family: skewed.SkewNormal, values: Values) -> Tensor:
    skewness = values(family.skewness)
    z = skewness * variates.normal(skewness).abs() + variates.normal(skewness)
    return values(family.loc) + values(family.scale) * (z / skewness.hypot(torch.ones_like(skewness)))


@draw.register
def _ex_gaussian(family: skewed.ExGaussian, values: Values) -> Tensor:
    rate = values(family.rate)
    return values(family.loc) + values(family.scale) * variates.normal(rate) + variates.exponential(rate) / rate


@draw.register
def _inverse_gaussian(family: skewed.InverseGaussian, values: Values) -> Tensor:
    """One of the two values at which the density's exponent equals a χ² variate."""
    mean, concentration = values(family.mean), values(family.concentration)
    with torch.no_grad():
        half = mean * variates.normal(mean).square() / (2 * concentration)
        log_ratio = (half + half.sqrt() * (half + 2).sqrt()).log1p()
        is_below = variates.uniform(mean) < log_ratio.sigmoid()
        x = variates.from_log(mean.log() + torch.where(is_below, -log_ratio, log_ratio))
        # The choice has no gradient. Holding the CDF fixed gives this ∂ log x / ∂ log mean, and x is a scale.
        reach = (0.5 * concentration * x).sqrt() / mean
        share = 2 * math.sqrt(math.pi) * reach * torch.special.erfcx(reach + (0.5 * concentration / x).sqrt())
    change = share.nan_to_num(0.0) * (mean / concentration).log() + concentration.log()
    return x * (change - change.detach()).nan_to_num(0.0).exp()


@draw.register
def _log_logistic(family: skewed.LogLogistic, values: Values) -> Tensor:
    return variates.from_log(draw(family.of_logarithm, values))


@draw.register
def _generalized_extreme_value(family: skewed.GeneralizedExtremeValue, values: Values) -> Tensor:
    return _from_reduced(family, values, -variates.exponential(values(family.scale)).log())


@draw.register
def _generalized_pareto(family: skewed.GeneralizedPareto, values: Values) -> Tensor:
    return _from_reduced(family, values, variates.exponential(values(family.scale)))


def _from_reduced(family: skewed.Generalized, values: Values, y: Tensor) -> Tensor:
    shape = values(family.concentration)
    w = (shape * y).clamp(max=math.log(variates.LARGEST))
    is_near = w.abs() < _NEAR_ZERO
    near = y * sum(coefficient * w**k for k, coefficient in enumerate(_EXP_SERIES))
    z = torch.where(is_near, near, w.expm1() / torch.where(is_near, 1.0, shape))
    # The density may vanish at an end, or have a pole there.
    low, high = (values(lift(end)).detach() for end in family.ends())
    return (values(family.loc) + values(family.scale) * z).clamp(low.nextafter(high), high.nextafter(low))


@draw.register
def _bernoulli(family: discrete.Bernoulli, values: Values) -> Tensor:
    chance = values(family.chance)
    return (variates.uniform(chance) < chance).to(chance.dtype)


@draw.register
def _poisson(family: discrete.Poisson, values: Values) -> Tensor:
    return variates.poisson(values(family.rate))


@draw.register
def _zero_inflated_poisson(family: discrete.ZeroInflatedPoisson, values: Values) -> Tensor:
    gate = values(family.gate)
    return torch.where(variates.uniform(gate) < gate, 0.0, variates.poisson(values(family.rate)))


@draw.register
def _binomial(family: discrete.Binomial, values: Values) -> Tensor:
    return variates.binomial(values(family.total_count), values(logit(family.chance)))


@draw.register
def _geometric(family: discrete.Geometric, values: Values) -> Tensor:
    hazard = values(softplus(logit(family.chance))).detach()
    return (variates.exponential(hazard) / hazard).floor().clamp(max=variates.LARGEST)


@draw.register
def _negative_binomial(family: discrete.NegativeBinomial, values: Values) -> Tensor:
    log_rate = variates.log_gamma(values(family.failures)) + values(logit(family.chance))
    return variates.poisson(log_rate.exp().clamp(max=variates.LARGEST))


@draw.register
def _beta_binomial(family: discrete.BetaBinomial, values: Values) -> Tensor:
    ones, zeros = (variates.log_gamma(values(each)) for each in (family.concentration1, family.concentration0))
    return variates.binomial(values(family.total_count), ones - zeros)


@draw.register
def _categorical(family: categorical.Categorical, values: Values) -> Tensor:
    cumulative = values(family.log_chances, family.event).detach().exp().cumsum(-1)
    whole = cumulative[..., -1:]
    return (cumulative[..., :-1] <= whole * variates.uniform(whole)).sum(-1).to(whole.dtype)


@draw.register
def _multinomial(family: categorical.Multinomial, values: Values) -> Tensor:
    return variates.multinomial(values(family.total_count), values(family.log_chances, family.event))


@draw.register
def _dirichlet_multinomial(family: categorical.DirichletMultinomial, values: Values) -> Tensor:
    log_weights = variates.log_gamma(values(family.concentration, family.event))
    return variates.multinomial(values(family.total_count), log_weights)


@draw.register
def _ordinal(family: categorical.Ordinal, values: Values) -> Tensor:
    predictor, is_probit = values(family.predictor), isinstance(family, categorical.OrderedProbit)
    noisy = predictor + (variates.normal(predictor) if is_probit else variates.uniform(predictor).logit())
    return (values(family.used_cutpoints, family.event) < noisy[..., None]).sum(-1).to(predictor.dtype)


@draw.register
def _dirichlet(family: multivariate.Dirichlet, values: Values) -> Tensor:
    return variates.as_fraction(variates.log_gamma(values(family.concentration, family.event)).softmax(-1))


@draw.register
def _multivariate_normal(family: multivariate.MultivariateNormal, values: Values) -> Tensor:
    return values(family.loc, family.event[:1]) + _normal_noise(family, values)


@draw.register
def _multivariate_student_t(family: multivariate.MultivariateStudentT, values: Values) -> Tensor:
    half_df = 0.5 * values(family.df)
    spread = variates.from_log(0.5 * (half_df.log() - variates.log_gamma(half_df)))
    x = values(family.loc, family.event[:1]) + spread[..., None] * _normal_noise(family, values)
    return x.clamp(-variates.LARGEST, variates.LARGEST)


@draw.register
def _wishart(family: multivariate.Wishart, values: Values) -> Tensor:
    row = family.event[0]
    factor = values(family.root, family.event) @ _bartlett(values(family.df - iota(row), (row,)))
    return factor @ factor.mT


@draw.register
def _lkj_cholesky(family: multivariate.LKJCholesky, values: Values) -> Tensor:
    rows = _bartlett(values(2.0 * family.beta, family.event[:1]))
    rows = rows / rows.abs().amax(-1, keepdim=True)  # The square of a tiny entry would vanish.
    return rows / rows.norm(dim=-1, keepdim=True)


def _normal_noise(family: multivariate.Elliptical, values: Values) -> Tensor:
    """Of mean 0 and covariance Σ."""
    standard = variates.normal(values(family.loc, family.event[:1]))
    return torch.einsum("...ij,...j->...i", _unrepeated(values(family.root, family.event)), standard)


def _bartlett(df: Tensor) -> Tensor:
    """Standard normals below a diagonal of χ variables."""
    below = variates.normal(df.new_empty(*df.shape, df.shape[-1])).tril(-1)
    return below + variates.from_log(0.5 * (variates.log_gamma(0.5 * df) + LOG_TWO)).diag_embed()


def _unrepeated(matrices: Tensor) -> Tensor:
    """Length 1 along the batch dimensions that only repeat, so that a shared matrix is not copied for every draw."""
    return matrices[tuple(slice(None if stride else 1) for stride in matrices.stride()[:-2])]


@draw.register
def _kronecker_normal(family: kronecker.KroneckerNormal, values: Values) -> Tensor:
    scales = values(sqrt(family.variances), family.components)
    left, right = (_unrepeated(values(*vectors)) for vectors in family.eigenvectors)
    turned = torch.einsum("...ik,...kl->...il", left, scales * variates.normal(scales))
    return values(family.loc, family.event) + torch.einsum("...il,...jl->...ij", turned, right)


@draw.register
def _icar(family: icar.ICAR, values: Values) -> Tensor:
    first, second = (values(column, family.event[1:]) for column in (family.first, family.second))
    batch, size = first.shape[:-1], family.event[0].size
    noise = variates.normal(first.new_empty(batch.numel(), size))
    if not len(noise):
        return noise.reshape(*batch, size)
    firsts, seconds = (column[(0,) * len(batch)].numpy(force=True) for column in (first, second))
    laplacian = icar.laplacian(firsts, seconds, size)
    return noise.new_tensor(laplacian.correlated(noise.numpy(force=True).T).T).reshape(*batch, size)
