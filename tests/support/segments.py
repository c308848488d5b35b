"""Segment programs, each with data and an independent formula for the probability of one segment."""

import itertools
import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp, multigammaln, xlogy

from quivers.dsl import loads

HEADER = "object Step : FinSet\nobject S : FinSet 2\nobject K : FinSet 3\nobject Free : FinSet\n"
LENGTH = 7


def program(body, above=""):
    lines = "".join(f"    {line.strip(' ').expandtabs(4)}\n" for line in body.split(";"))
    return loads(f"{HEADER}{above}\nprogram part : Step -> Real\n{lines}    return 0.0\nexport part\n").morphism


@dataclass
class Case:
    body: str
    data: Any
    # The log probability of the rows in a slice, as one segment.
    marginal: Any
    above: str = ""

    @cached_property
    def model(self):
        return program(self.body, self.above)


def partitions(marginal, hazard, length=LENGTH):
    """The log joint probability of the data and each set of change points."""

    @cache
    def score(start, stop):
        chances = [1 - hazard(r) for r in range(1, stop - start)] + [hazard(stop - start)] * (stop < length)
        return marginal(slice(start, stop)) + (math.log(math.prod(chances)) if all(chances) else -math.inf)

    sets = (c for count in range(length) for c in itertools.combinations(range(1, length), count))
    return {changes: sum(itertools.starmap(score, itertools.pairwise([0, *changes, length]))) for changes in sets}


def evidence(joint):
    return logsumexp(list(joint.values()))


def gaussian(y, mean=0.0, design=None, noise=1.0, gamma=None):
    """y ~ Normal(mean + design z, noise), with standard normal z, and all variances over a Gamma precision."""
    design = np.zeros((len(y), 1)) if design is None else np.reshape(design, (len(y), -1))
    kept = ~np.isnan(y + mean + design.sum(1))
    if not kept.any():
        return 0.0
    error, cover = (y - mean)[kept], (design @ design.T + np.eye(len(y)) * np.square(noise))[kept][:, kept]
    if gamma is None:
        return stats.multivariate_normal(cov=cover).logpdf(error)
    return stats.multivariate_t(shape=cover * gamma[1] / gamma[0], df=2 * gamma[0]).logpdf(error)


def gamma_integral(shape, rate, power, decay):
    return shape * np.log(rate) - gammaln(shape) + gammaln(shape + power) - (shape + power) * np.log(rate + decay)


def poisson(y, shape, rate, exposure=1.0):
    exposure = exposure * np.ones_like(y)
    return gamma_integral(shape, rate, y.sum(), exposure.sum()) + (xlogy(y, exposure) - gammaln(y + 1)).sum()


def waits(y, shape, rate, own=1.0, factor=1.0):
    constant = (own * np.log(factor) + (own - 1) * np.log(y) - gammaln(own)).sum()
    return gamma_integral(shape, rate, own * len(y), (factor * y).sum()) + constant


def binomial(y, n, a, b):
    return betaln(a + y.sum(), b + (n - y).sum()) - betaln(a, b) - (np.log(n + 1) + betaln(y + 1, n - y + 1)).sum()


def negative_binomial(y, r, a, b):
    return betaln(a + y.sum(), b + r * len(y)) - betaln(a, b) + (gammaln(y + r) - gammaln(r) - gammaln(y + 1)).sum()


def categorical(y, prior):
    after = prior + np.bincount(y, minlength=len(prior))
    return (gammaln(after) - gammaln(prior)).sum() + gammaln(prior.sum()) - gammaln(after.sum())


def wishart(y, df, inverse_scale, mean, strength=None):
    n, d = y.shape
    error = y - mean
    after = inverse_scale + error.T @ error
    if strength:
        after -= np.outer(error.sum(0), error.sum(0)) / (strength + n)
    sizes = df * np.linalg.slogdet(inverse_scale)[1] - (df + n) * np.linalg.slogdet(after)[1]
    shrinkage = d * np.log(strength / (strength + n)) if strength else 0.0
    return multigammaln((df + n) / 2, d) - multigammaln(df / 2, d) + (sizes + shrinkage - n * d * np.log(np.pi)) / 2


_rng = np.random.default_rng(0)
Y = _rng.normal(size=LENGTH) + 3 * (np.arange(LENGTH) > 3)
T, W, WIDE = _rng.normal(size=LENGTH), _rng.uniform(0.5, 2, LENGTH), _rng.normal(size=(LENGTH, 2)) + Y[:, None]
X, GAPS = _rng.normal(size=(LENGTH, 3)), np.where(np.arange(LENGTH) == 2, np.nan, Y)
HOLES, LAGGED = np.column_stack([GAPS, T]), np.append(np.nan, Y[:-1])
COUNTS, TRIALS = np.array([0, 1, 0, 2, 9, 7, 12]), np.array([3, 1, 0, 8, 9, 10, 12])
FLAGS, KINDS = np.array([0, 0, 1, 0, 1, 1, 1]), np.array([0, 0, 1, 0, 2, 2, 2])
NAMES, MATRIX = np.array(list("abc"))[KINDS], np.array([[1.5, 0.5], [0.5, 1.5]])


def ones(rows):
    return np.ones(rows.stop - rows.start)


def level(rows, y=Y, gamma=(2, 1.5)):
    return gaussian(y[rows], 0.5, 2 * ones(rows), gamma=gamma)


def line(rows, regressor, y=Y):
    return gaussian(y[rows], 0.5, np.column_stack([2 * ones(rows), 0.5 * regressor]), gamma=(2, 1.5))


P = "sample p <- Gamma(2.0, 1.5); "
SD = P + "let sd = 1 / sqrt(p); "
LINE = SD + "sample a <- Normal(0.5, 2 * sd); sample b <- Normal(0, sd / 2); observe y : Step <- "
LEVEL = SD + "sample m <- Normal(0.5, 2 * sd); observe y : Step <- Normal(m, sd)"
WISHART = "sample L : S * S' <- Wishart(3.5, {}=0.5 + (S == S')); "
WIDTH = "program width(p) : Real -> Real\n    return 1 / sqrt(p)"

CASES = {
    "mean and precision": Case(LEVEL, Y, level),
    "missing values": Case(LEVEL, GAPS, lambda r: level(r, GAPS)),
    "powers": Case(
        P + "sample m <- Normal(0.5, (p / 4) ** -0.5); observe y : Step <- Normal(m, p ** (-1 / 2))", Y, level
    ),
    "logarithms": Case(
        P + "sample m <- Normal(0.5, sqrt(4 / p)); observe y : Step <- Normal(scale=exp(-log(p) / 2), loc=m)", Y, level
    ),
    "variance": Case(
        "sample v <- InverseGamma(2, 1.5); sample m <- Normal(0.5, sqrt(4 * v)); "
        "observe y : Step <- Normal(m, sqrt(v))",
        Y,
        level,
    ),
    "non-centred": Case(SD + "sample z <- Normal(0, 2); observe y : Step <- Normal(0.5 + z * sd, sd)", Y, level),
    "calls": Case(
        P + "sample sd <- width(p); sample m <- Normal(0.5, 2 * sd); observe y : Step <- Normal(m, sd)", Y, level, WIDTH
    ),
    "chi-squared": Case(LEVEL.replace("Gamma(2.0, 1.5)", "Chi2(3)"), Y, lambda r: level(r, gamma=(1.5, 0.5))),
    "params": Case("param s = 2.0; param c = 0.5; " + LEVEL.replace("2.0", "s").replace("0.5", "c"), Y, level),
    "constants as data": Case(LEVEL.replace("0.5", "c"), {"y": Y, "c": 0.5}, level),
    "mean": Case(
        "sample m <- Normal(1, 3); observe y : Step <- Normal(m, w)",
        {"y": Y, "w": W},
        lambda r: gaussian(Y[r], 1, 3 * ones(r), W[r]),
    ),
    "precision": Case(
        "sample p <- Exponential(2); observe y : Step <- Normal(1, 1 / sqrt(p))",
        Y,
        lambda r: gaussian(Y[r], 1, gamma=(1, 2)),
    ),
    "hierarchy": Case(
        "sample g <- Normal(1, 3); sample m <- Normal(g, 4); observe y : Step <- Normal(m, 1)",
        Y,
        lambda r: gaussian(Y[r], 1, 5 * ones(r)),
    ),
    "regression": Case(LINE + "Normal(a + b * t, sd)", {"y": Y, "t": T}, lambda r: line(r, T[r])),
    "trend": Case(LINE + "Normal(a + b * Step, sd)", Y, lambda r: line(r, ones(r).cumsum() - 1)),
    "autoregression": Case(LINE + "Normal(a + b * prev(y), sd)", Y, lambda r: line(r, LAGGED[r])),
    "autoregression with a gap": Case(
        LINE + "Normal(a + b * prev(y, 2), sd)", GAPS, lambda r: line(r, np.append([np.nan] * 2, GAPS)[r], GAPS)
    ),
    "design matrix": Case(
        SD + "sample b : Free <- Normal(1, 2 * sd); observe y : Step <- Normal(X @ b, sd)",
        {"y": Y, "X": X},
        lambda r: gaussian(Y[r], X[r].sum(1), 2 * X[r], gamma=(2, 1.5)),
    ),
    "correlated coefficients": Case(
        P
        + "sample b : S <- MultivariateNormal(0, (0.5 + (S == S')) / p); observe y : Step <- Normal(X @ b, p ** -0.5)",
        {"y": Y, "t": T, "w": W},
        lambda r: gaussian(Y[r], 0, np.column_stack([T, W])[r] @ np.linalg.cholesky(MATRIX), gamma=(2, 1.5)),
        "data X : Step * S = [t, w]",
    ),
    "groups": Case(
        "sample m : K <- Normal(0, 2); observe y : Step <- Normal(m[kind], 1)",
        {"y": Y, "kind": KINDS},
        lambda r: gaussian(Y[r], 0, 2 * np.eye(3)[KINDS[r]]),
    ),
    "independent series": Case(
        "sample p : Free <- Gamma(2, 1.5); sample m : Free <- Normal(0.5, 2 / sqrt(p)); "
        "observe y : Step * Free <- Normal(m, 1 / sqrt(p))",
        HOLES,
        lambda r: level(r, GAPS) + level(r, T),
    ),
    "shared precision": Case(
        SD + "sample m : S <- Normal(0, 2 * sd); observe y : Step * S <- Normal(m, sd)",
        WIDE,
        lambda r: gaussian(WIDE[r].ravel(), 0, 2 * np.kron(ones(r)[:, None], np.eye(2)), gamma=(2, 1.5)),
    ),
    "two kinds of series": Case(
        LEVEL + "; sample r <- Gamma(2, 1); observe n : Step <- Poisson(r)",
        {"y": Y, "n": COUNTS},
        lambda r: level(r) + poisson(COUNTS[r], 2, 1),
    ),
    "poisson": Case(
        "sample r <- Exponential(0.5); observe y : Step <- Poisson(r)", COUNTS, lambda r: poisson(COUNTS[r], 1, 0.5)
    ),
    "exposure": Case(
        P + "observe y : Step <- Poisson(exp(log(p) + log(e)))",
        {"y": COUNTS, "e": TRIALS + 0.5},
        lambda r: poisson(COUNTS[r], 2, 1.5, TRIALS[r] + 0.5),
    ),
    "no exposure": Case(
        P + "observe y : Step <- Poisson(p * e)",
        {"y": COUNTS, "e": TRIALS},
        lambda r: poisson(COUNTS[r], 2, 1.5, TRIALS[r]),
    ),
    "exponential": Case(P + "observe y : Step <- Exponential(p)", W, lambda r: waits(W[r], 2, 1.5)),
    "mean wait": Case(
        "sample s <- InverseGamma(2, 1.5); observe y : Step <- Gamma(2.5, 3 / s)",
        W,
        lambda r: waits(W[r], 2, 1.5, 2.5, 3),
    ),
    "bernoulli": Case(
        "sample p <- Uniform(0, 1); observe y : Step <- Bernoulli(p)",
        FLAGS,
        lambda r: binomial(FLAGS[r], ones(r), 1, 1),
    ),
    "logits": Case(
        "sample p <- Beta(2, 3); observe y : Step <- Bernoulli(logits=logit(1 - p))",
        FLAGS,
        lambda r: binomial(FLAGS[r], ones(r), 3, 2),
    ),
    "binomial": Case(
        "sample p <- Beta(2, 3); observe y : Step <- Binomial(n, p)",
        {"y": COUNTS, "n": TRIALS},
        lambda r: binomial(COUNTS[r], TRIALS[r], 2, 3),
    ),
    "geometric": Case(
        "sample p <- Beta(2, 3); observe y : Step <- Geometric(p)",
        COUNTS,
        lambda r: negative_binomial(COUNTS[r], 1, 3, 2),
    ),
    "negative binomial": Case(
        "sample p <- Beta(2, 9); observe y : Step <- NegativeBinomial(2.5, p)",
        COUNTS,
        lambda r: negative_binomial(COUNTS[r], 2.5, 2, 9),
    ),
    "negative binomial by its mean": Case(
        "sample p <- Beta(2, 3); observe y : Step <- NegativeBinomial(mean=k * (1 - p) / p, dispersion=k)",
        {"y": COUNTS, "k": 2.5},
        lambda r: negative_binomial(COUNTS[r], 2.5, 3, 2),
    ),
    "lognormal": Case(LEVEL.replace("<- Normal(m", "<- LogNormal(m"), np.exp(Y), lambda r: level(r) - Y[r].sum()),
    "observed logarithm": Case(
        LEVEL.replace("observe y", "observe log(y)"), np.exp(Y), lambda r: level(r) - Y[r].sum()
    ),
    "pareto": Case(
        P + "observe y : Step <- Pareto(3, p)", 3 * np.exp(W), lambda r: waits(W[r], 2, 1.5) - (W[r] + np.log(3)).sum()
    ),
    "categorical": Case(
        "sample p : K <- Dirichlet([0.5, 1, 2]); observe y : Step <- Categorical(p)",
        KINDS,
        lambda r: categorical(KINDS[r], np.array([0.5, 1, 2])),
    ),
    "labels": Case(
        "sample p : Free <- Dirichlet(0.5); observe y : Step <- Categorical(logits=log(p))",
        NAMES,
        lambda r: categorical(KINDS[r], np.full(3, 0.5)),
    ),
    "normal-wishart": Case(
        WISHART.format("covariance_matrix") + "sample m : S <- MultivariateNormal([0, 1], precision_matrix=0.3 * L); "
        "observe y : Step * S <- MultivariateNormal(m, precision_matrix=L)",
        WIDE,
        lambda r: wishart(WIDE[r], 3.5, np.linalg.inv(MATRIX), [0, 1], 0.3),
    ),
    "wishart": Case(
        WISHART.format("precision_matrix") + "observe y : Step * S <- MultivariateNormal(1, precision_matrix=L)",
        WIDE,
        lambda r: wishart(WIDE[r], 3.5, MATRIX, 1),
    ),
}
