"""Gaussian latents integrated out, against dense algebra and a Kalman filter."""

import numpy as np
import pytest
from scipy import stats

import quivers
from quivers import ir
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.automatic.whitening import exact_marginal, mapped
from quivers.inference.posterior import Posterior, coordinate_owners
from quivers.results.draws import Draws

from support.programs import assert_close, assert_lowerings_agree, model
from support.truth import assert_moments

TOP = (
    "object J : FinSet 4; object K : FinSet 2; object Row : FinSet; "
    "sample mu <- Normal(1, 2); sample tau <- HalfNormal(1); sample s <- HalfNormal(1)"
)
DATA = {
    "g": [0, 1, 2, 3, 3, 1, 0],
    "h": [0, 1, 1, 0, 1, 0, 1],
    "i": [0, 1, 3],
    "j": [1, 2, 3],
    "x": [0.5, -1.0, 0.0, 2.0, 1.5, 0.3, -0.7],
    "w": [1.0, 2.0, 0.0, 0.5, 1.0, 3.0, 1.0],
    "y": [0.3, 1.0, 2.0, np.nan, 0.1, 1.5, -0.4],
}
BY_GROUP, BY_ROW = "observe y : Row <- Normal(a[g], s)", "observe y : Row <- Normal(mu + a, s)"
# Each with the latents that it integrates out.
MODELS = {
    "centred": (f"sample a : J <- Normal(mu, tau); {BY_GROUP}", "mu a"),
    "spelled out": (f"sample z : J <- Normal(0, 1); let a = mu + tau * z; {BY_GROUP}", "mu z"),
    "scored": (f"sample a : J <- Flat(); score prior : J = -((a - mu) / tau) ** 2 / 2; {BY_GROUP}", "mu a"),
    "by log_prob": (f"sample a : J <- Flat(); score prior : J = log_prob(Normal(mu, tau), a); {BY_GROUP}", "mu a"),
    "quadratic form": (
        f"sample a : J <- Flat(); score prior = -tau * sum(sum(a * exp(-abs(J - J')) * a', J'), J); {BY_GROUP}",
        "mu a",
    ),
    "crossed and weighted": (
        "sample a : J <- Normal(0, tau); sample b : K <- Normal(0, s); sample c <- Flat(); "
        "observe y : Row <- Normal(mu + a[g] + b[h] + c * x, s) [weights=w]",
        "mu a b c",
    ),
    "heavy intercept": (f"sample c <- Cauchy(0, 1); sample a : J <- Normal(c + mu, tau); {BY_GROUP}", "mu a"),
    "noise by group": (
        "sample r : K <- Gamma(2, 2); sample a : J <- Normal(mu, tau); observe y : Row <- Normal(a[g], r[h] * (1 + w))",
        "mu a",
    ),
    "zero sum": ("sample a : J <- Normal(0, tau) [sum_to_zero]; observe y : Row <- Normal(mu + a[g], s)", "mu a"),
    "correlated": (
        "sample L : K * K' <- LKJCholesky(2); sample b : J * K <- MultivariateNormal(mu, scale_tril=tau * L); "
        "observe y : Row <- Normal(sum([1, x] * b[g], K), s)",
        "mu b",
    ),
    "by precision": (
        f"sample a : J <- MultivariateNormal(mu, precision_matrix=exp(-abs(J - J') / tau)); {BY_GROUP}",
        "mu a",
    ),
    "neighbours": (
        "object Pair : FinSet; data i : Pair; data j : Pair; sample f : J <- ICAR(i, j); "
        "observe y : Row <- Normal(mu + tau * f[g], s)",
        "mu f",
    ),
    "process": (
        "object T : FinSet 20; sample z : T <- Normal(0, 1); let f : T = cholesky(exp(-abs(T - T') / tau)) @ z; "
        "observe y : Row <- Normal(mu + f[3 * g + h] - mean(f), s)",
        "mu z",
    ),
    "centred process": (
        "object T : FinSet 20; sample f : T <- MultivariateNormal(mu, exp(-abs(T - T') / tau)); "
        "observe y : Row <- Normal(f[3 * g + h], s)",
        "mu f",
    ),
    "flat start": (f"sample a : Row <- Flat() then Normal(prev(a), tau); {BY_ROW}", "mu a"),
    "window": (f"sample a : Row <- Normal(-sum(prev(a, K + 1, 0), K), tau); {BY_ROW}", "mu a"),
    "cumulative": (f"sample z : Row <- Normal(0, 1); let a = cumsum(tau * z); {BY_ROW}", "mu z"),
    "twice cumulative": (
        f"sample z : Row <- Normal(0, tau); sample e : Row <- Normal(0, s); "
        f"let a = cumsum(x + e + cumsum(z)); {BY_ROW}",
        "mu z e",
    ),
    "autoregression": (
        f"sample phi <- Normal(0, 1); sample z : Row <- Normal(0, 1); "
        f"let a : Row = mu then phi * prev(a) + tau * z; {BY_ROW}",
        "mu z",
    ),
    "lagged drift": (f"sample z : Row <- Normal(0, tau); let a : Row = prev(a + z, 1, 0); {BY_ROW}", "mu z"),
    "shared innovations": (f"sample z : J <- Normal(0, tau); let a : Row = cumsum(z[g] * x); {BY_ROW}", "mu z"),
}


def marginal_of(binding):
    change = exact_marginal(binding)
    bound, passes = change.applied(binding)
    return change.sites, Posterior.of(bound, "native", passes=passes)


@pytest.mark.parametrize(("name", "most_vectors"), [*((name, None) for name in MODELS), (next(iter(MODELS)), 1)])
def test_the_marginal_and_the_conditional_are_those_of_dense_algebra(name, most_vectors, monkeypatch):
    if most_vectors:  # The other monomials are then in a table.
        monkeypatch.setattr("quivers.model.gaussian.whiten._FEW_MONOMIALS", most_vectors)
    statements, expected = MODELS[name]
    morphism = model(f"{TOP}; {statements}")
    binding = morphism.bind(None, {key: x for key, x in DATA.items() if key in morphism.survey.needs})
    plain, (sites, marginal) = Posterior.of(binding, "native"), marginal_of(binding)
    assert sites == tuple(expected.split())
    is_unknown = np.array([site.name in sites for site in binding.model.latents])[coordinate_owners(binding)]
    size, units = is_unknown.sum(), np.eye(plain.dimension)[is_unknown]
    at = np.where(is_unknown, 0.0, np.random.default_rng(0).normal(0, 0.5, (1, plain.dimension)))

    # The gradient of a quadratic is linear, so differences of any size give its precision.
    value, gradient = plain.evaluate(at)
    precision, b = (gradient - plain.evaluate(at + units)[1])[:, is_unknown], gradient[0, is_unknown]
    mean = np.linalg.solve(precision, b)
    density = value + (b @ mean - np.linalg.slogdet(precision)[1] + size * np.log(2 * np.pi)) / 2
    others = Coordinates(marginal).from_plain(at)
    assert_close(others, at[:, ~is_unknown])
    assert_close(marginal.evaluate(others)[0], density)

    target, noise = marginal.target, np.vstack([np.zeros(size), np.eye(size)])
    rows = np.hstack([others.repeat(size + 1, 0), noise])
    draws = mapped(marginal.binding, target.to_previous, (*target.coordinates, *target.noise), rows)[:, is_unknown]
    assert_close(draws[0], mean)
    assert_close((draws[1:] - mean).T @ (draws[1:] - mean), np.linalg.inv(precision))
    assert_lowerings_agree(marginal.binding, passes=marginal.passes)


@pytest.mark.parametrize(
    "statements",
    [
        "sample a : J <- Normal(mu, tau); observe y : Row <- StudentT(4, a[g], s)",
        f"sample a : J <- Normal(mu, tau) [low=-100]; {BY_GROUP}",
        f"sample a : J <- Normal(mu, tau); {BY_GROUP} [right_censored=y > 1.2]",
        f"sample a : J <- Normal(mu, tau); score wall : J = where(a > 3, -1 / 0, 0); {BY_GROUP}",
    ],
)
def test_what_is_not_exactly_gaussian_is_not_integrated_out(statements):
    change = exact_marginal(model(f"{TOP}; {statements}").bind(None, {key: DATA[key] for key in "gy"}))
    assert change is None or "a" not in change.sites


def test_draws_have_the_latents_that_are_integrated_out():
    text = (
        "object J : FinSet; sample tau <- HalfNormal(1); sample a : J <- Normal(0, tau); observe y : J <- Normal(a, 1)"
    )
    _, marginal = marginal_of(model(text).bind(None, {"y": [2.0, 2.0]}))
    draws = Draws.at(marginal.binding, np.zeros((4, 1000, 1)), 0, marginal.passes)
    assert_moments(draws["a"], 1.0, np.sqrt(0.5))


TREND = """import timeseries
object Time : FinSet
program p
    sample trend <- local_linear_trend(Time)
    sample s <- HalfNormal(1)
    observe y : Time <- Normal(trend, s)
"""


def trend_marginal(length):
    y = np.cumsum(np.random.default_rng(0).normal(size=length))
    return y, marginal_of(quivers.loads(TREND).morphism.bind(None, {"y": y}))[1]


def test_the_library_s_trend_matches_a_kalman_filter():
    y, marginal = trend_marginal(200)
    level_sd, slope_sd, first_slope, s = 0.8, 0.02, 0.3, 0.5
    step, noise = np.array([[1.0, 1.0], [0.0, 1.0]]), np.diag([level_sd**2, slope_sd**2])
    mean, covariance, density = np.array([0.0, first_slope]), noise, 0.0
    for each in y:
        variance = covariance[0, 0] + s * s
        density += stats.norm.logpdf(each, mean[0], np.sqrt(variance))
        gain = covariance[0] / variance
        mean = step @ (mean + gain * (each - mean[0]))
        covariance = step @ (covariance - variance * np.outer(gain, gain)) @ step.T + noise
    density += stats.halfcauchy.logpdf([level_sd, slope_sd], 0, [0.5, 0.05]).sum() + stats.halfnorm.logpdf(s)
    density += stats.cauchy.logpdf(first_slope, 0, 0.5) + np.log(level_sd * slope_sd * s)
    at = np.array([[np.log(level_sd), np.log(slope_sd), first_slope, np.log(s)]])
    assert_close(marginal.evaluate(at)[0], [density])


def test_a_trend_costs_in_proportion_to_its_length():
    (_, short), (_, long) = trend_marginal(100), trend_marginal(1000)
    assert ir.count(long.target.noise[0].axes) == 2000
    assert long.cost < 11 * short.cost
