"""The library's trends, seasons and autoregressions, against their covariances by dense algebra."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import quivers
from quivers.inference import Predictive
from quivers.inference.automatic import whitening
from quivers.inference.automatic.coordinates import initial
from quivers.inference.posterior import Posterior

from support.programs import assert_close, assert_lowerings_agree, predictor
from support.truth import assert_mean, assert_moments

FITTED, AHEAD = 7, 3
LENGTH = FITTED + AHEAD
SUMS = np.tri(LENGTH)
PHI = np.array([0.5, -0.3, 0.4])


def text(call, mean="u", axes="Time"):
    return f"""import timeseries\nobject Series, Time : FinSet
program p
    sample u <- {call}
    observe y : {axes} <- Normal({mean}, 1)"""


def autocorrelations(phi):
    """From the process's response to one shock."""
    response = linalg.inv(linalg.toeplitz(np.r_[1, -phi, np.zeros(300)], np.zeros(301 + len(phi))))[:, 0]
    return np.correlate(response, response, "full")[len(response) - 1 :][:LENGTH] / (response @ response)


def autoregression(phi):
    rho = autocorrelations(phi)
    partial = np.array([linalg.solve_toeplitz(rho[:k], rho[1 : k + 1])[-1] for k in range(1, len(phi) + 1)])
    prior = stats.halfcauchy.logpdf(0.7) + stats.truncnorm(-2, 2, 0, 0.5).logpdf(partial).sum()
    return f"ar(AXES, {len(phi)})", "value", {"sd": 0.7, "partial": partial}, prior, 0.49 * linalg.toeplitz(rho)


def drifting_season(period):
    """The first effects, and then the sum over each whole period."""
    first = period - 1
    sums = SUMS - np.tri(LENGTH, k=-period)
    sums[:first] = np.eye(LENGTH)[:first]
    covariance = linalg.block_diag(4 * (np.eye(first) - 1 / period), 0.09 * np.eye(LENGTH - first))
    covariance = linalg.inv(sums) @ covariance @ linalg.inv(sums).T
    call = f"drifting_season(AXES, {period}, scale=2)"
    prior = stats.halfcauchy(0, 0.1).logpdf(0.3) + stats.invgamma(0.5, scale=2).logpdf(4)
    return call, "effect", {"sd": 0.3, "variance": 4.0}, prior, covariance


# A call, its path's name, its other latents, their log prior, and the path's covariance given them.
PROCESSES = {
    "random walk": ("random_walk(AXES, 1)", "level", {"sd": 0.7}, stats.halfcauchy.logpdf(0.7), 0.49 * SUMS @ SUMS.T),
    "ar1": (
        "ar1(AXES)",
        "value",
        {"sd": 0.7, "phi": -0.6},
        stats.halfcauchy.logpdf(0.7) + stats.truncnorm(-1, 1).logpdf(-0.6),
        0.49 * linalg.toeplitz((-0.6) ** np.arange(LENGTH)),
    ),
    "ar of order 1": autoregression(PHI[:1]),
    "ar of order 3": autoregression(PHI),
    "two seasons": drifting_season(2),
    "four seasons": drifting_season(4),
    "more seasons than rows": drifting_season(9),
}


def named(latents):
    return {f"u.{name}": value for name, value in latents.items()}


@pytest.mark.parametrize("axes", ["Time", "Series * Time"])
@pytest.mark.parametrize("name", PROCESSES)
def test_density_and_forecast(name, axes):
    call, path, others, prior, covariance = PROCESSES[name]
    program = text(call.replace("AXES", axes), axes=axes)
    values = np.random.default_rng(0).normal(size=FITTED if axes == "Time" else (2, FITTED))
    data, latents, model = {"y": values}, named(others | {path: values}), quivers.loads(program).morphism
    known, across = covariance[:FITTED, :FITTED], covariance[:FITTED, FITTED:]
    expected = prior + stats.multivariate_normal(cov=known).logpdf(values).sum() + values.size * stats.norm.logpdf(0)
    assert_close(model.log_joint(None, data | latents), expected)
    assert_lowerings_agree(model.bind(None, data))

    weights = linalg.solve(known, across)
    variance = np.diag(covariance[FITTED:, FITTED:] - across.T @ weights)
    assert_moments(predictor(program, data, **latents)(steps=AHEAD)["y"], values @ weights, np.sqrt(variance + 1))


def test_an_autoregression_names_its_coefficients():
    call, _, others, _, _ = PROCESSES["ar of order 3"]
    zeros = np.zeros(FITTED)
    found = predictor(text(call.replace("AXES", "Time")), {"y": zeros}, 1, **named(others | {"value": zeros}))()
    assert_close(found["u.phi"][0, 0], PHI)
    assert_close(found["u.innovation_sd"][0, 0], 0.7 * np.sqrt(1 - PHI @ autocorrelations(PHI)[1:4]))


def test_a_local_linear_trend():
    level, slope = np.random.default_rng(0).normal(size=(2, FITTED))
    program, data = text("local_linear_trend(Time, 1, 1, first_slope=2)"), {"y": level}
    walk = level - np.r_[0, slope.cumsum()[:-1]]
    latents = named({"level_sd": 0.7, "slope_sd": 0.2, "walk": walk, "initial_slope": 3.0, "slope_walk": slope - 3})
    expected = stats.halfcauchy.logpdf([0.7, 0.2]).sum() + FITTED * stats.norm.logpdf(0)
    expected += stats.cauchy(0, 2).logpdf(3) + stats.norm(0, 0.2).logpdf(np.diff(slope, prepend=3)).sum()
    expected += stats.norm(np.r_[0, slope[:-1]], 0.7).logpdf(np.diff(level, prepend=0)).sum()
    assert_close(quivers.loads(program).morphism.log_joint(None, data | latents), expected)

    steps = np.arange(1, AHEAD + 1)
    variance = 1 + 0.49 * steps + 0.04 * np.cumsum((steps - 1) ** 2)
    forecast = predictor(program, data, **latents)(steps=AHEAD)["y"]
    assert_moments(forecast, level[-1] + steps * slope[-1], np.sqrt(variance))


def test_a_piecewise_linear_trend_keeps_its_knots():
    data, latents = {"t": [10, 13, 20], "y": [0, 0, 0]}, named({"slope": 1, "change_variance": 1, "change": [-2, 3]})
    predict = predictor(text("piecewise_linear_trend(t, 2)"), data, 1, **latents)
    assert_close(predict({"t": [10, 14, 18, 30]})["u"][0, 0], [0, 0.4, 0, 2.4])
    assert_close(predict({"t": [30]})["u"][0, 0], [2.4])


def test_a_fourier_season_on_dates():
    days = pd.date_range("1970-01-01", periods=LENGTH)
    data, latents = (
        {"t": days[:FITTED], "y": np.zeros(FITTED)},
        named({"variance": 1, "sine": [1, 0], "cosine": [0, 2]}),
    )
    found = predictor(text("fourier_season(t, 4.5, 2)"), data, 1, **latents)({"t": days[FITTED:]})["u"]
    angle = 2 * np.pi * np.arange(FITTED, LENGTH) / 4.5
    assert_close(found[0, 0], np.sin(angle) + 2 * np.cos(2 * angle))


def test_a_fourier_season_has_its_scale_at_every_time():
    model = quivers.loads(text("fourier_season(t, 4.5, scale=2)")).morphism
    season = Predictive(model, seed=0)(None, {"t": [0, 0.3, 2]})["u"]
    for size in (0.5, 2, 20):
        assert_mean((season.abs() < size).double(), stats.halfcauchy(0, 2).cdf(size))


def test_seasonal_effects_sum_to_zero_and_repeat():
    program, data = text("seasonal_effects(3)", "u[Time % 3]"), {"y": np.zeros(FITTED)}
    assert_close(quivers.loads(program).morphism.simulate(None, (5,), data)["u"].sum(1), np.zeros(5))
    assert_mean(predictor(program, data, **named({"variance": 1, "effect": [1, 2, -3]}))(steps=AHEAD)["y"], [2, -3, 1])


def test_a_path_is_recentred_beside_one_that_is_written_with_its_noise(monkeypatch):
    monkeypatch.setattr(whitening, "_system", lambda *_: None)
    program = """import timeseries\nobject Time : FinSet
program p
    sample u <- ar1(Time)
    sample sd <- HalfNormal(1)
    sample z : Time <- Normal(0, 1)
    let level : Time = prev(level, 1, 0) + sd * z
    observe y : Time <- Normal(u + level, 1)"""
    binding = quivers.loads(program).morphism.bind(None, {"y": np.zeros(FITTED)})
    values = initial(Posterior.of(binding, "native")).posterior.evaluate(np.zeros((1, 2 * FITTED + 3)))
    assert all(np.isfinite(each).all() for each in values)
