"""Expected values against SciPy, quadrature and sums."""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate, special, stats

from quivers import loads
from quivers.distributions import FAMILIES
from quivers.distributions.means import MEANS
from quivers.errors import InferenceError
from quivers.inference import Predictive

from support.programs import source

X = np.array([0.4, 1.0, 2.5])
OWN = """
family Kumaraswamy(a, b) [low=0, high=1]
    function log_prob(x) = log(a * b) + (a - 1) * log(x) + (b - 1) * log1p(-x ** a)
family TwoBumps(m)
    function log_prob(x) = log(0.3 * exp(log_prob(Normal(m, 0.2), x)) + 0.7 * exp(log_prob(Normal(m + 9, 0.5), x)))
family Unscaled(rate) [low=0, discrete]
    function log_prob(x) = x * log(rate) - lgamma(x + 1)
"""


def expected(statements, before=""):
    program = loads(before + source(f"object Row : FinSet; object K : FinSet 3; data x : Row; {statements}"))
    return Predictive(program, num_samples=2, seed=0)(None, {"x": X}, expected=True).expected()[0, 0].numpy()


def between(frozen, low=-math.inf, high=math.inf, of=lambda x: x):
    """The mean of `of(X)`, given that X lies between the bounds."""
    if hasattr(frozen, "pmf"):
        values = np.arange(max(low, 0), min(high, 20_000) + 1)
        return np.average(values, weights=frozen.pmf(values))
    inner = frozen.ppf(frozen.cdf(low) + (frozen.cdf(high) - frozen.cdf(low)) * np.array([0.01, 0.5, 0.99]))
    ends = [low, *inner, high]
    parts = (integrate.quad(lambda x: of(x) * frozen.pdf(x), *pair)[0] for pair in itertools.pairwise(ends))
    return sum(parts) / (frozen.cdf(high) - frozen.cdf(low))


PLAIN = {
    "Normal(x, 2)": lambda x: stats.norm(x, 2),
    "StudentT(3, x, 2)": lambda x: stats.t(3, x, 2),
    "Laplace(x, 2)": lambda x: stats.laplace(x, 2),
    "Logistic(x, 2)": lambda x: stats.logistic(x, 2),
    "Gumbel(x, 2)": lambda x: stats.gumbel_r(x, 2),
    "HalfNormal(x)": lambda x: stats.halfnorm(0, x),
    "LogNormal(x, 0.7)": lambda x: stats.lognorm(0.7, scale=np.exp(x)),
    "Exponential(x)": lambda x: stats.expon(0, 1 / x),
    "Gamma(x, 2)": lambda x: stats.gamma(x, scale=0.5),
    "Gamma(mean=x, shape=3)": lambda x: stats.gamma(3, scale=x / 3),
    "InverseGamma(3, x)": lambda x: stats.invgamma(3, scale=x),
    "Chi2(x)": stats.chi2,
    "Weibull(2, x)": lambda x: stats.weibull_min(x, scale=2),
    "Pareto(x, 3)": lambda x: stats.pareto(3, scale=x),
    "Beta(x, 2)": lambda x: stats.beta(x, 2),
    "Uniform(x, 4)": lambda x: stats.uniform(x, 4 - x),
    "VonMises(x, 2)": lambda x: stats.vonmises(2, x),
    "SkewNormal(1, 2, x)": lambda x: stats.skewnorm(x, 1, 2),
    "ExGaussian(1, 2, x)": lambda x: stats.exponnorm(1 / (2 * x), 1, 2),
    "InverseGaussian(x, 2)": lambda x: stats.invgauss(x / 2, scale=2),
    "LogLogistic(x, 3)": lambda x: stats.fisk(3, scale=x),
    "GeneralizedExtremeValue(1, 2, (x - 1) / 4)": lambda x: stats.genextreme((1 - x) / 4, 1, 2),
    "GeneralizedPareto(1, 2, (x - 1) / 4)": lambda x: stats.genpareto((x - 1) / 4, 1, 2),
    "Poisson(x)": stats.poisson,
    "Bernoulli(logits=x)": lambda x: stats.bernoulli(special.expit(x)),
    "Binomial(7, x / 3)": lambda x: stats.binom(7, x / 3),
    "Geometric(x / 3)": lambda x: stats.nbinom(1, x / 3),
    "NegativeBinomial(total_count=3, probs=x / 3)": lambda x: stats.nbinom(3, 1 - x / 3),
    "NegativeBinomial(mean=x, dispersion=2)": lambda x: stats.nbinom(2, 2 / (2 + x)),
    "BetaBinomial(x, 2, 9)": lambda x: stats.betabinom(9, x, 2),
}
WITH_OPTIONS = {
    "y : Row <- HalfStudentT(df=4, scale=x)": lambda x: between(stats.t(4, 0, x), 0),
    "y : Row <- Normal(x, 2) [low=0, high=3]": lambda x: between(stats.norm(x, 2), 0, 3),
    "y : Row <- Normal(x, 0.1) [low=9]": lambda x: stats.truncnorm((9 - x) / 0.1, np.inf, x, 0.1).mean(),
    "y : Row <- Cauchy(x, 2) [low=-1, high=30]": lambda x: between(stats.cauchy(x, 2), -1, 30),
    "y : Row <- Laplace(x, 2) [high=2]": lambda x: between(stats.laplace(x, 2), high=2),
    "y : Row <- Gamma(x, 2) [high=3, zero_inflated=0.2]": lambda x: 0.8 * between(stats.gamma(x, scale=0.5), 0, 3),
    "y : Row <- LogNormal(x, 1) [hurdle=x / 3]": lambda x: (1 - x / 3) * math.exp(x + 0.5),
    "y : Row <- Poisson(x) [hurdle=0.3]": lambda x: 0.7 * between(stats.poisson(x), 1),
    "y : Row <- Poisson(3000 * x) [low=2, high=3000]": lambda x: (
        np.arange(3001) @ special.softmax(stats.poisson(3000 * x).logpmf(np.arange(3001)))
    ),
    "y : Row <- NegativeBinomial(mean=9 * x, dispersion=0.5) [low=3]": lambda x: between(
        stats.nbinom(0.5, 0.5 / (0.5 + 9 * x)), 3
    ),
    "y : Row <- ZeroInflatedPoisson(x, 0.3)": lambda x: 0.7 * x,
    "y : Row <- ZeroInflatedPoisson(x, 0.3) [low=2, high=4]": lambda x: between(stats.poisson(x), 2, 4),
    "y : Row <- StudentT(0.5 + x, 1, 2) [low=0, high=9]": lambda x: between(stats.t(0.5 + x, 1, 2), 0, 9),
    "y : Row <- StudentT(3, x, 2) [high=1]": lambda x: between(stats.t(3, x, 2), high=1),
    "y : Row <- Logistic(1e6 * x, 3) [low=0]": lambda x: 1e6 * x,
    "y : Row <- Exponential(x) [low=1, high=2]": lambda x: between(stats.expon(0, 1 / x), 1, 2),
    "y : Row <- Weibull(2, x) [low=1]": lambda x: between(stats.weibull_min(x, scale=2), 1),
    "y : Row <- Binomial(9, x / 3) [low=2, high=7]": lambda x: between(stats.binom(9, x / 3), 2, 7),
    "y : Row <- Geometric(x / 3) [high=4]": lambda x: between(stats.nbinom(1, x / 3), 0, 4),
    "y : Row <- BetaBinomial(x / 4, 0.3, 90) [low=3]": lambda x: between(stats.betabinom(90, x / 4, 0.3), 3),
    "log(y) : Row <- Normal(x, 0.5) [high=4]": lambda x: between(stats.lognorm(0.5, scale=math.exp(x)), 0, 4),
    "sqrt(y) : Row <- Normal(x, 0.2)": lambda x: between(stats.norm(x, 0.2), 0, of=np.square),
    "log(y) : Row <- Normal(x, 0.5)": lambda x: math.exp(x + 0.125),
    "log1p(y) : Row <- Normal(x, 0.5)": lambda x: math.expm1(x + 0.125),
    "logit(y) : Row <- Normal(x, 2)": lambda x: between(stats.norm(x, 2), of=special.expit),
    "sqrt(y) : Row <- Gamma(x, 2)": lambda x: stats.gamma(x, scale=0.5).moment(2),
    "y : Row <- Kumaraswamy(x, 3)": lambda x: 3 * special.beta(1 + 1 / x, 3),
    "y : Row <- TwoBumps(x)": lambda x: x + 6.3,
    "y : Row <- Unscaled(900 * x - 359)": lambda x: 900 * x - 359,
}


def test_every_family_has_a_rule():
    others = {name for name, family in FAMILIES.items() if family not in MEANS and not family.categories}
    assert others == {"LKJCholesky"}


@pytest.mark.parametrize("family", PLAIN)
def test_plain_families(family):
    assert expected(f"observe y : Row <- {family}") == pytest.approx([PLAIN[family](x).mean() for x in X], rel=1e-9)


@pytest.mark.parametrize("statement", WITH_OPTIONS)
def test_options_transforms_and_own_families(statement):
    assert expected(f"observe {statement}", OWN) == pytest.approx(
        list(map(WITH_OPTIONS[statement], X)), rel=2e-6, abs=1e-9
    )


def test_categories_give_probabilities():
    cuts = np.array([-np.inf, -1, 0.5, 2, np.inf])
    for family, noise in (("OrderedLogistic", stats.logistic), ("OrderedProbit", stats.norm)):
        found = expected(f"let c : K = [-1, 0.5, 2]; observe y : Row <- {family}(x, c)")
        assert found == pytest.approx(np.diff(noise.cdf(cuts - X[:, None])))
    chances = special.softmax(X[:, None] * np.arange(3), 1)
    assert expected("observe y : Row <- Categorical(logits=x * K)") == pytest.approx(chances)
    assert expected("observe y : Row * K <- Multinomial(5, logits=x * K)") == pytest.approx(5 * chances)
    assert expected("observe y : Row * K <- Dirichlet(exp(x * K))") == pytest.approx(chances)


def test_mixtures_are_summed_out():
    mixture = """marginalize z : K <- Categorical(logits=x * K) [over=Row]
        marginalize on <- Bernoulli(0.2 * (z + 1)) [over=Row]
            observe y : Row <- Weibull(2, 1 + z + on) [high=3]"""
    parts = np.array([between(stats.weibull_min(1 + k, scale=2), 0, 3) for k in range(4)])
    on = 0.2 * np.arange(1, 4)
    truth = special.softmax(X[:, None] * np.arange(3), 1) @ ((1 - on) * parts[:3] + on * parts[1:])
    assert expected(mixture) == pytest.approx(truth, rel=1e-6)


@pytest.mark.parametrize(
    "statement",
    [
        "y : Row <- Cauchy(x, 1)",
        "y : Row <- Cauchy(x, 1) [low=0]",
        "log(y) : Row <- StudentT(3, x, 1)",
        "y : Row <- Pareto(1, x)",
    ],
)
def test_a_mean_that_does_not_exist_is_refused(statement):
    with pytest.raises(InferenceError, match="`y` has no finite mean"):
        expected(f"observe {statement}")
