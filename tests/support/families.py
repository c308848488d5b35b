"""The one table of families that drives their tests, and the means to evaluate its rows."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from scipy import special, stats

from quivers.backends.torch import Evaluator
from quivers.distributions import FAMILIES, Distribution
from quivers.distributions.sampler import sample
from quivers.ir import Array, Axis, const, variable
from quivers.ir.gradient import gradient
from quivers.ir.simplify import simplify

ROWS, K = Axis(0, "Row", 0, 4), Axis(1, "K", 0, 3)


def tensor(value):
    return torch.tensor(np.array(value, dtype=float))


@dataclass(frozen=True)
class Case:
    """A family at valid arguments, its SciPy counterpart, and four values inside its support, one for each row.

    Vector arguments lie on `K`, matrices on `K` and its copy. `outside` is a value that the family cannot take.
    """

    name: str
    arguments: dict[str, Any]
    oracle: Any
    values: Any
    outside: Any = math.inf

    def __str__(self):
        return f"{self.name}-{'-'.join(self.arguments)}"

    @property
    def family(self):
        return FAMILIES[self.name]

    @property
    def ranks(self):
        return {parameter.name: parameter.rank for parameter in self.family.parameters(0, list(self.arguments))}

    @property
    def event(self):
        return (K, K.primed())[: max([self.family.event_rank, *self.ranks.values()])]

    @property
    def axes(self):
        return (ROWS, *self.event[: self.family.event_rank])

    @property
    def continuous_arguments(self):
        counted = self.name in ("Binomial", "BetaBinomial", "Multinomial", "DirichletMultinomial")
        return [name for name in self.arguments if not (counted and name == "total_count")]

    @property
    def inputs(self):
        """Every argument and the value `x`, as the variables of `distribution` and `x` expect them."""
        return {name: tensor(value)[None] for name, value in {**self.arguments, "x": self.values}.items()}

    @property
    def x(self):
        return variable("x", self.axes)

    def distribution(self, leaf=variable, axes=None, **options):
        """Each argument is a `leaf` of its own name."""
        arguments = {name: leaf(name, self.event[:rank]) for name, rank in self.ranks.items()}
        return Distribution(self.family(arguments, self.event), self.axes if axes is None else axes, **options)

    def log_density(self, x):
        function = self.oracle.logpmf if self.family.discrete else self.oracle.logpdf
        return np.array([function(each) for each in x] if self.family.event_rank else function(x))

    def source(self):
        """A program that observes `x`. Its data are `arguments`, and `values` as `x`."""
        types = ["", "K", "K * K'"]
        declared = [f"data {name} : {types[rank]}" for name, rank in self.ranks.items() if rank]
        call = ", ".join(f"{name}={name}" for name in self.arguments)
        axes = " * ".join(map(str, self.axes))
        body = ["program p : Unit -> Unit", f"    observe x : {axes} <- {self.name}({call})", "export p"]
        return "\n".join([f"object Row : FinSet {ROWS.size}", f"object K : FinSet {K.size}", *declared, *body, ""])


def _finite(chances):
    return stats.rv_discrete(values=(range(len(chances)), np.divide(chances, np.sum(chances))))


def _ordinal(latent):
    return _finite(np.diff([0, *latent.cdf(CUTPOINTS), 1]))


def _half(whole):
    return SimpleNamespace(
        logpdf=lambda x: whole.logpdf(x) + math.log(2),
        cdf=lambda x: np.maximum(2 * whole.cdf(x) - 1, 0),
        sf=lambda x: np.minimum(2 * whole.sf(x), 1),
    )


def _within_one_turn(whole):
    return SimpleNamespace(
        logpdf=whole.logpdf,
        cdf=lambda x: whole.cdf(x) - whole.cdf(-math.pi),
        sf=lambda x: whole.cdf(math.pi) - whole.cdf(x),
    )


def _lkj(concentration):
    whole = torch.distributions.LKJCholesky(K.size, tensor(concentration))
    return SimpleNamespace(logpdf=lambda x: whole.log_prob(tensor(x)).item())


REALS, POSITIVES, FRACTIONS = [-3.1, -0.4, 0.7, 5.2], [0.05, 0.8, 2.3, 7.5], [0.02, 0.3, 0.6, 0.97]
COUNTS, INDICES, BITS = [0, 1, 4, 9], [0, 2, 1, 2], [0, 1, 1, 0]
WEIGHTS, LOGITS, CUTPOINTS, CENTRE = [1.0, 2.5, 0.5], [0.3, -1.0, 1.2], [-1.0, 0.2, 1.9], [0.5, -1.0, 2.0]
COVARIANCE = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 1.5]])
SCALES = {
    "covariance_matrix": COVARIANCE,
    "precision_matrix": np.linalg.inv(COVARIANCE),
    "scale_tril": np.linalg.cholesky(COVARIANCE),
}
VECTORS = [[0.1, -0.3, 1.0], [2.0, 0.5, -1.0], [-1.5, -2.0, 3.0], [0.0, 0.4, 2.2]]
SIMPLEXES, TALLIES = special.softmax(VECTORS, axis=1), [[1, 4, 2], [0, 7, 0], [3, 3, 1], [5, 0, 2]]
MATRICES = np.array([COVARIANCE + np.outer(vector, vector) for vector in VECTORS])
FACTORS = np.linalg.cholesky(MATRICES) / np.sqrt(np.diagonal(MATRICES, axis1=1, axis2=2))[..., None]
LOCATED, CHANCE, LOGIT = {"loc": 0.5, "scale": 1.7}, 0.3, special.logit(0.3)

CASES = [
    Case("Flat", {}, SimpleNamespace(logpdf=np.zeros_like), REALS),
    Case("Normal", LOCATED, stats.norm(0.5, 1.7), REALS),
    Case("StudentT", {"df": 3.5, **LOCATED}, stats.t(3.5, 0.5, 1.7), REALS),
    Case("Cauchy", LOCATED, stats.cauchy(0.5, 1.7), REALS),
    Case("Laplace", LOCATED, stats.laplace(0.5, 1.7), REALS),
    Case("Logistic", LOCATED, stats.logistic(0.5, 1.7), REALS),
    Case("Gumbel", LOCATED, stats.gumbel_r(0.5, 1.7), REALS),
    Case("SkewNormal", {**LOCATED, "skewness": -1.3}, stats.skewnorm(-1.3, 0.5, 1.7), REALS),
    Case("ExGaussian", {**LOCATED, "rate": 0.8}, stats.exponnorm(1 / (0.8 * 1.7), 0.5, 1.7), REALS),
    Case("GeneralizedExtremeValue", {**LOCATED, "concentration": -0.2}, stats.genextreme(0.2, 0.5, 1.7), REALS, 9.1),
    Case(
        "GeneralizedPareto", {"loc": -4.0, "scale": 1.7, "concentration": 0.3}, stats.genpareto(0.3, -4, 1.7), REALS, -5
    ),
    Case("HalfNormal", {"scale": 1.7}, stats.halfnorm(0, 1.7), POSITIVES, -1),
    Case("HalfStudentT", {"df": 3.5, "scale": 1.7}, _half(stats.t(3.5, 0, 1.7)), POSITIVES, -1),
    Case("HalfCauchy", {"scale": 1.7}, stats.halfcauchy(0, 1.7), POSITIVES, -1),
    Case("LogNormal", LOCATED, stats.lognorm(1.7, 0, math.exp(0.5)), POSITIVES, 0),
    Case("Exponential", {"rate": 0.8}, stats.expon(0, 1.25), POSITIVES, -1),
    Case("Gamma", {"concentration": 2.0, "rate": 0.8}, stats.gamma(2, 0, 1.25), POSITIVES, -1),
    Case("Gamma", {"mean": 2.5, "shape": 2.0}, stats.gamma(2, 0, 1.25), POSITIVES, -1),
    Case("InverseGaussian", {"mean": 1.5, "concentration": 2.0}, stats.invgauss(0.75, 0, 2), POSITIVES, 0),
    Case("LogLogistic", {"scale": 1.7, "concentration": 1.4}, stats.fisk(1.4, 0, 1.7), POSITIVES, 0),
    Case("InverseGamma", {"concentration": 2.5, "rate": 0.8}, stats.invgamma(2.5, 0, 0.8), POSITIVES, 0),
    Case("Chi2", {"df": 3.0}, stats.chi2(3), POSITIVES, -1),
    Case("Weibull", {"scale": 1.7, "concentration": 1.4}, stats.weibull_min(1.4, 0, 1.7), POSITIVES, -1),
    Case("Pareto", {"scale": 0.04, "alpha": 0.6}, stats.pareto(0.6, 0, 0.04), POSITIVES, 0.03),
    Case("Beta", {"concentration1": 2.0, "concentration0": 3.5}, stats.beta(2, 3.5), FRACTIONS, 1.1),
    Case("Beta", {"mean": 0.4, "precision": 5.0}, stats.beta(2, 3), FRACTIONS, 1.1),
    Case("Uniform", {"low": -4.0, "high": 6.0}, stats.uniform(-4, 10), REALS, 7),
    Case("VonMises", {"loc": 2.5, "concentration": 1.7}, _within_one_turn(stats.vonmises(1.7, 2.5)), [-3, -1, 1, 3]),
    Case("Bernoulli", {"probs": CHANCE}, stats.bernoulli(CHANCE), BITS, 2),
    Case("Bernoulli", {"logits": LOGIT}, stats.bernoulli(CHANCE), BITS, 0.5),
    Case("Binomial", {"total_count": 9, "probs": CHANCE}, stats.binom(9, CHANCE), COUNTS, 10),
    Case("Binomial", {"total_count": 9, "logits": LOGIT}, stats.binom(9, CHANCE), COUNTS, -1),
    Case(
        "BetaBinomial",
        {"concentration1": 0.7, "concentration0": 2.0, "total_count": 9},
        stats.betabinom(9, 0.7, 2),
        COUNTS,
        10,
    ),
    Case("Poisson", {"rate": 3.2}, stats.poisson(3.2), COUNTS, 1.5),
    Case("NegativeBinomial", {"total_count": 2.5, "probs": CHANCE}, stats.nbinom(2.5, 0.7), COUNTS, -1),
    Case("NegativeBinomial", {"total_count": 2.5, "logits": LOGIT}, stats.nbinom(2.5, 0.7), COUNTS, 1.5),
    Case("NegativeBinomial", {"mean": 4.0, "dispersion": 12.0}, stats.nbinom(12, 0.75), COUNTS),
    Case(
        "ZeroInflatedPoisson",
        {"rate": 3.2, "gate": 0.3},
        _finite(0.7 * stats.poisson(3.2).pmf(range(60)) + 0.3 * (np.arange(60) == 0)),
        COUNTS,
        -1,
    ),
    Case("Geometric", {"probs": CHANCE}, stats.geom(CHANCE, -1), COUNTS, -1),
    Case("Geometric", {"logits": LOGIT}, stats.geom(CHANCE, -1), COUNTS, 0.5),
    Case("Categorical", {"probs": WEIGHTS}, _finite(WEIGHTS), INDICES, 3),
    Case("Categorical", {"logits": LOGITS}, _finite(np.exp(LOGITS)), INDICES, -1),
    *(
        Case(name, {"predictor": 0.4, "cutpoints": CUTPOINTS}, _ordinal(latent), [0, 1, 2, 3], 4)
        for name, latent in [("OrderedLogistic", stats.logistic(0.4)), ("OrderedProbit", stats.norm(0.4))]
    ),
    Case("Multinomial", {"total_count": 7, "probs": WEIGHTS}, stats.multinomial(7, np.divide(WEIGHTS, 4)), TALLIES, 1),
    Case("Multinomial", {"total_count": 7, "logits": LOGITS}, stats.multinomial(7, special.softmax(LOGITS)), TALLIES),
    Case(
        "DirichletMultinomial",
        {"concentration": WEIGHTS, "total_count": 7},
        stats.dirichlet_multinomial(WEIGHTS, 7),
        TALLIES,
        1,
    ),
    Case("Dirichlet", {"concentration": WEIGHTS}, stats.dirichlet(WEIGHTS), SIMPLEXES, 0.5),
    *(
        Case("MultivariateNormal", {"loc": CENTRE, name: scale}, stats.multivariate_normal(CENTRE, COVARIANCE), VECTORS)
        for name, scale in SCALES.items()
    ),
    *(
        Case(
            "MultivariateStudentT",
            {"df": 4.5, "loc": CENTRE, name.replace("covariance", "scale"): scale},
            stats.multivariate_t(CENTRE, COVARIANCE, 4.5),
            VECTORS,
        )
        for name, scale in SCALES.items()
    ),
    *(
        Case("Wishart", {"df": 4.5, name: scale}, stats.wishart(4.5, COVARIANCE), MATRICES, -np.eye(3))
        for name, scale in SCALES.items()
    ),
    Case("LKJCholesky", {"concentration": 1.8}, _lkj(1.8), FACTORS, 2 * np.eye(3)),
]
PROPER = [case for case in CASES if case.family.proper]
UNIVARIATE = [case for case in PROPER if not case.family.event_rank]
CONTINUOUS = [case for case in CASES if not case.family.discrete]


def scalar(name, *positional, axes=(), low=None, high=None, ordered=False, **keywords):
    """A distribution whose arguments and bounds are numbers or nodes."""

    def node(value):
        return const(value) if isinstance(value, int | float) else value

    family = FAMILIES[name]
    parameters = family.parameters(len(positional), list(keywords))
    arguments = {
        each.name: node(value) for each, value in zip(parameters, [*positional, *keywords.values()], strict=True)
    }
    event = (K, K.primed())[: max([family.event_rank, *(each.rank for each in parameters)])]
    return Distribution(family(arguments, event), axes, node(low), node(high), ordered)


def evaluate(node, axes=(), inputs=None):
    """After simplification, with a leading batch dimension. `inputs` serve both data and variables."""
    return Evaluator(inputs).array(Array(simplify([node])[0], axes), inputs)


def gradients(node, variables, inputs):
    partials = gradient(simplify([node])[0], variables)
    return [
        Evaluator(inputs).array(Array(partial, v.axes), inputs)[0]
        for partial, v in zip(partials, variables, strict=True)
    ]


def draw(distribution, count, inputs=None):
    evaluator = Evaluator(inputs)
    return sample(
        distribution, lambda array, extra=(): evaluator.array(array, {**(inputs or {}), **dict(extra)}), count
    )


def assert_follows(draws, cdf, discrete=False):
    """By the Dvoretzky–Kiefer–Wolfowitz bound, right draws fail once in 10⁹ runs."""
    draws = np.sort(np.ravel(draws))
    points = np.unique(draws) if discrete else draws[:: len(draws) // 200]
    distance = np.abs(np.searchsorted(draws, points, "right") / len(draws) - cdf(points)).max()
    assert distance < math.sqrt(math.log(2e9) / (2 * len(draws)))


def assert_mean(draws, expected):
    """Within seven standard errors."""
    draws = np.asarray(draws)
    assert (np.abs(draws.mean(0) - expected) <= 7 * draws.std(0) / math.sqrt(len(draws)) + 1e-12).all()
