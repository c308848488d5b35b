"""Segment programs that are not conjugate, with the evidence of any stretch of rows by quadrature."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import expit, gammaln, logsumexp

from support.segments import program


def stretched(centre, width, reach, count):
    """Points that are `width` apart in order of magnitude near the centre and grow sparse, and their log weights."""
    steps = np.linspace(-1, 1, count) * np.arcsinh(reach / width)
    return centre + width * np.sinh(steps), np.log(width * np.cosh(steps) * (steps[1] - steps[0]))


@dataclass
class Integrated:
    """`log_likelihood` has a line for each row, and a column for each point of a grid that has `log_prior` masses."""

    body: str
    data: Any
    log_prior: np.ndarray
    log_likelihood: np.ndarray

    @cached_property
    def model(self):
        return program(self.body)

    def marginals(self, start):
        """The log evidence of each segment that starts here."""
        return logsumexp(self.log_prior + self.log_likelihood[start:].cumsum(0), 1)

    def posterior(self, mean_length):
        """The log evidence and each position's probability of a change, by the forward and backward recursions."""
        count, stay, end = len(self.log_likelihood), np.log1p(-1 / mean_length), -np.log(mean_length)
        scores = np.full((count + 1, count + 1), -np.inf)
        for start in range(count):
            scores[start, start + 1 :] = self.marginals(start) + stay * np.arange(count - start)
        scores[:, :count] += end
        forward, backward = np.zeros(count + 1), np.zeros(count + 1)
        for at in range(1, count + 1):
            forward[at] = logsumexp(forward + scores[:, at])
            backward[count - at] = logsumexp(scores[count - at] + backward)
        return forward[-1], np.append(0.0, np.exp(forward + backward - forward[-1])[1:-1])


def _student(y, loc, scale):
    return np.log(3 / 8 / scale) - 2.5 * np.log1p(np.square((y - loc) / scale) / 4)


def normal(y, width=10.0, scale="HalfNormal(5)", density=stats.halfnorm(0, 5)):  # noqa: B008
    """Given the scale the mean is conjugate, which leaves one dimension. Its funnel would defeat a grid."""
    body = f"sample m <- Normal(0, {width}); sample s <- {scale}; observe y : Step <- Normal(m, s)"
    logs, log_weights = stretched(np.log(np.std(np.diff(y))), 0.5, 25.0, 500)
    variance, log_prior = np.exp(2 * logs), density.logpdf(np.exp(logs)) + logs + log_weights

    class Case(Integrated):
        def marginals(self, start):
            part = y[start:, None]
            count = np.arange(1, len(part) + 1)[:, None]
            moved = (part - part[0]).cumsum(0)
            mean, squares = part[0] + moved / count, np.square(part - part[0]).cumsum(0) - moved**2 / count
            within = -0.5 * ((count - 1) * np.log(2 * np.pi * variance) + squares / variance + np.log(count))
            return logsumexp(log_prior + within + stats.norm.logpdf(mean, 0, np.sqrt(width**2 + variance / count)), 1)

    return Case(body, y, log_prior, y[:, None])


def student(y):
    body = "sample m <- Normal(0, 30); observe y : Step <- StudentT(4, m, 1)"
    level = np.arange(-150, 150, 0.04)
    return Integrated(body, y, stats.norm.logpdf(level, 0, 30) + np.log(0.04), _student(y[:, None], level, 1.0))


def student_with_scale(y, count=200):
    body = "sample m <- Normal(0, 10); sample s <- LogNormal(0, 0.7); observe y : Step <- StudentT(4, m, s)"
    (level, first), (logs, second) = stretched(np.median(y), 3.0, 60.0, 3 * count), stretched(0, 1.0, 4.0, count // 5)
    log_prior = (stats.norm.logpdf(level, 0, 10) + first)[:, None] + stats.norm.logpdf(logs, 0, 0.7) + second
    return Integrated(
        body, y, log_prior.ravel(), _student(y[:, None, None], level[:, None], np.exp(logs)).reshape(len(y), -1)
    )


def regression(y, t, is_logistic, count=120):
    family = "Bernoulli(logits=a + b * t)" if is_logistic else "Poisson(exp(a + b * t))"
    body = f"sample a <- Normal(0, 5); sample b <- Normal(0, 2.5); observe y : Step <- {family}"
    (a, first), (b, second) = stretched(1.0, 1.5, 25.0, 2 * count), stretched(0.0, 1.0, 12.0, count)
    log_prior = (stats.norm.logpdf(a, 0, 5) + first)[:, None] + stats.norm.logpdf(b, 0, 2.5) + second
    linear, outcome = (a[:, None] + b * t[:, None, None]).reshape(len(y), -1), y[:, None]
    cumulant = np.logaddexp(0, linear) if is_logistic else np.exp(linear) + gammaln(outcome + 1)
    return Integrated(body, {"y": y, "t": t}, log_prior.ravel(), outcome * linear - cumulant)


def cases(length, seed, change=1.0):
    """By name, a function that builds it. Each series changes half way, by this many times the usual amount."""
    rng = np.random.default_rng(seed)
    after, t = change * (np.arange(length) >= length // 2), rng.normal(size=length)
    gaussian, heavy = rng.normal(size=length) + 2.5 * after, rng.standard_t(4, length) + 4 * after
    wild = heavy + 30 * np.isin(np.arange(length), [0, length // 4, length // 2 + 1])
    flags, counts = rng.random(length) < expit(t * (2 - 4 * after)), rng.poisson(np.exp(1 + 0.5 * t + 0.7 * after))
    return {
        "Normal, HalfNormal scale": lambda: normal(gaussian),
        "Normal, vague priors": lambda: normal(5 + 0.01 * gaussian, 1000.0, "HalfCauchy(5)", stats.halfcauchy(0, 5)),
        "Normal, far from its prior": lambda: normal(200 + 30 * gaussian, 30.0),
        "StudentT with outliers": lambda: student(wild),
        "StudentT, unknown scale, outliers": lambda: student_with_scale(wild),
        "Logistic regression": lambda: regression(flags.astype(float), t, True),
        "Poisson regression": lambda: regression(counts.astype(float), t, False),
    }


@dataclass
class Grouped(Integrated):
    """Groups are independent given what they share. The grid has a line for each value of that, with `log_shared`
    masses, and a column for each value of one group's latent."""

    log_shared: np.ndarray
    groups: np.ndarray
    size: int

    @cached_property
    def model(self):
        return program(self.body, f"object G : FinSet {self.size}")

    def marginals(self, start):
        sums, totals, found = {}, self.log_shared.copy(), []
        for group, log_likelihood in zip(self.groups[start:], self.log_likelihood[start:], strict=True):
            joint, before = sums.get(group, (self.log_prior, 0.0))
            sums[group] = joint + log_likelihood, logsumexp(joint + log_likelihood, 1)
            totals += sums[group][1] - before
            found.append(logsumexp(totals))
        return np.array(found)


def _poisson(y, log_rate):
    return y[:, None, None] * log_rate - np.exp(log_rate) - gammaln(y + 1)[:, None, None]


def grouped_counts(y, groups, size):
    body = "sample r : G <- Laplace(1, 1); observe y : Step <- Poisson(exp(r[g]))"
    rates = np.arange(-11, 13, 0.02)[None]
    log_prior = stats.laplace.logpdf(rates, 1, 1) + np.log(0.02)
    return Grouped(body, {"y": y, "g": groups}, log_prior, _poisson(y, rates), np.zeros(1), groups, size)


def multilevel_counts(y, groups, size, is_centred):
    body = "sample tau <- HalfNormal(1); " + (
        "sample r : G <- Normal(0, tau); observe y : Step <- Poisson(exp(1 + r[g]))"
        if is_centred
        else "sample z : G <- Normal(0, 1); observe y : Step <- Poisson(exp(1 + tau * z[g]))"
    )
    tau, z = np.arange(0.02, 4, 0.04), np.arange(-6, 6, 0.05)
    log_shared, log_prior = stats.halfnorm.logpdf(tau) + np.log(0.04), stats.norm.logpdf(z) + np.log(0.05)
    return Grouped(body, {"y": y, "g": groups}, log_prior, _poisson(y, 1 + tau[:, None] * z), log_shared, groups, size)


def grouped_levels(y, groups, size):
    body = "sample m : G <- Normal(0, 3); sample s <- LogNormal(0, 0.7); observe y : Step <- StudentT(4, m[g], s)"
    logs, levels = np.arange(-2.5, 2.5, 0.08), np.arange(-15, 15, 0.08)
    log_shared, log_prior = (stats.norm.logpdf(x, 0, sd) + np.log(0.08) for x, sd in ((logs, 0.7), (levels, 3)))
    log_likelihood = _student(y[:, None, None], levels, np.exp(logs)[:, None])
    return Grouped(body, {"y": y, "g": groups}, log_prior, log_likelihood, log_shared, groups, size)


def wide_regression(y, design):
    """Given the scale the values are jointly normal."""
    body = "sample b : Free <- Normal(0, 1); sample s <- HalfNormal(2); observe y : Step <- Normal(X @ b, s)"
    logs = np.arange(-8, 3, 0.04)
    log_prior = stats.halfnorm.logpdf(np.exp(logs), 0, 2) + logs + np.log(0.04)

    class Case(Integrated):
        @cached_property
        def model(self):
            return program(self.body, "data X : Step * Free")

        def marginals(self, start):
            found = []
            for stop in range(start + 1, len(y) + 1):
                left, roots, _ = np.linalg.svd(design[start:stop], full_matrices=False)
                along, noise = np.square(y[start:stop] @ left), np.exp(2 * logs)
                variances, others = noise[:, None] + np.square(roots), stop - start - len(roots)
                rest = (
                    others
                    and others * np.log(2 * np.pi * noise) + (np.square(y[start:stop]).sum() - along.sum()) / noise
                )
                found.append(-0.5 * ((np.log(2 * np.pi * variances) + along / variances).sum(1) + rest))
            return logsumexp(log_prior + np.array(found), 1)

    return Case(body, {"y": y, "X": design}, log_prior, y[:, None])


def wide_cases(length, seed, size, change=1.0):
    """Like `cases`, with this many coefficients or groups."""
    rng = np.random.default_rng(seed)
    after, groups = change * (np.arange(length) >= length // 2), rng.integers(size, size=length)
    design, (first, second) = rng.normal(size=(length, size)), rng.normal(size=(2, size))
    effects = np.where(after, second[groups], first[groups])
    counts, levels = rng.poisson(np.exp(1 + 0.8 * effects)).astype(float), 3 * effects + rng.standard_t(4, length)
    fitted = np.where(after, design @ second, design @ first) + rng.normal(size=length)
    return {
        "Normal regression, HalfNormal scale": lambda: wide_regression(fitted, design),
        "Poisson by group, Laplace prior": lambda: grouped_counts(counts, groups, size),
        "StudentT by group, unknown scale": lambda: grouped_levels(levels, groups, size),
        "Multilevel Poisson, centred": lambda: multilevel_counts(counts, groups, size, True),
        "Multilevel Poisson, non-centred": lambda: multilevel_counts(counts, groups, size, False),
    }
