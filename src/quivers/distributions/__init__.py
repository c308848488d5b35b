"""The families of distributions, each written once over the IR."""

from quivers.distributions import categorical, circular, counts, multivariate, positive, real
from quivers.distributions.conditions import Condition, is_evident
from quivers.distributions.distribution import Distribution
from quivers.distributions.family import Family
from quivers.distributions.law import Parameter
from quivers.distributions.supports import Support

FAMILIES: dict[str, Family] = {
    law.__name__: Family(law)
    for law in (
        *(real.Normal, real.StudentT, real.Cauchy, real.Laplace, real.Logistic, real.Gumbel, real.Flat),
        *(real.HalfNormal, real.HalfStudentT, real.HalfCauchy),
        *(positive.LogNormal, positive.Exponential, positive.Gamma, positive.InverseGamma, positive.Chi2),
        *(positive.Weibull, positive.Pareto, positive.Beta, positive.Uniform, circular.VonMises),
        *(counts.Bernoulli, counts.Binomial, counts.BetaBinomial, counts.Geometric, counts.NegativeBinomial),
        *(counts.Poisson, counts.ZeroInflatedPoisson),
        *(categorical.Categorical, categorical.OrderedLogistic, categorical.Multinomial),
        *(multivariate.Dirichlet, multivariate.MultivariateNormal, multivariate.LKJCholesky, multivariate.Wishart),
    )
}

__all__ = ["FAMILIES", "Condition", "Distribution", "Family", "Parameter", "Support", "is_evident"]
