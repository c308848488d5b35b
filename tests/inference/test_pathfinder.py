"""Pathfinder and its optimiser, against closed forms."""

import math

import numpy as np
import pytest
from scipy import optimize, special, stats

import quivers
from quivers.errors import ConvergenceWarning
from quivers.inference.optimize import LBFGS, minimize
from quivers.inference.pathfinder import pathfinder
from quivers.inference.posterior import Posterior

from support.programs import model
from support.truth import ERRORS

REGRESSION = """
    object Row : FinSet
    object Coef : FinSet
    data X : Row * Coef
    sample b : Coef <- Normal(0.0, 3.0)
    observe y : Row <- Normal(X @ b, 1.0)
"""


def posterior_of(text, data=None, backend="auto"):
    return Posterior.of(model(text).bind(None, data or {}), backend)


def program(*lines):
    return "; ".join(["object N : FinSet 20", *lines])


def regression(columns=3):
    """The data, and the posterior's mean, covariance and log evidence."""
    random = np.random.default_rng(0)
    x = (random.standard_normal((40, columns)) + 2) * np.geomspace(0.1, 30, columns)
    y = x.sum(1) + random.standard_normal(40)
    covariance = np.linalg.inv(x.T @ x + np.eye(columns) / 9)
    evidence = stats.multivariate_normal(cov=9 * x @ x.T + np.eye(40)).logpdf(y)
    return {"X": x, "y": y}, covariance @ x.T @ y, covariance, evidence


def test_the_compact_inverse_hessian_is_that_of_the_latest_bfgs_updates():
    def objective(rows):
        return np.array([optimize.rosen(x) for x in rows]), np.array([optimize.rosen_der(x) for x in rows])

    with np.errstate(all="ignore"):
        paths = LBFGS(objective, np.random.default_rng(0).uniform(-1, 1, (3, 6)), np.ones_like, 0.0, 4)
        paths.resume(np.ones(3, bool))
        for _ in range(15):
            paths.advance()
    assert paths.num_pairs.min() > 4
    for path, found in enumerate(paths.times_inverse_hessian(np.eye(6)[None], np.ones((3, 6)))):
        expected = np.eye(6)
        for slot in (paths.num_pairs[path] + np.arange(4)) % 4:
            s, y = paths.moves[path, slot], paths.changes[path, slot]
            v = np.eye(6) - np.outer(y, s) / (s @ y)
            expected = v.T @ expected @ v + np.outer(s, s) / (s @ y)
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


def test_the_optimiser_steps_back_from_where_the_objective_is_undefined():
    def objective(x):
        return (x - 1e-3 * np.log(x)).sum(), 1 - 1e-3 / x

    best, converged = minimize(objective, np.array([5.0, 40.0]), np.ones_like, 1e-12, 1000, math.inf)
    assert converged
    np.testing.assert_allclose(best.at, 1e-3, rtol=1e-4)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_paths_reach_the_mode_of_a_normal_posterior_and_bound_its_evidence(backend):
    data, mean, covariance, evidence = regression()
    paths = pathfinder(posterior_of(REGRESSION, data, backend), 4, 0, num_draws=400)
    errors = paths.ends - mean
    assert paths.converged.all() and len(paths.kept) == 4 and len(paths.distinct()) == 1
    assert np.vecdot(errors, errors @ np.linalg.inv(covariance)).max() < 0.5
    assert evidence - 1 < paths.elbo.max() < evidence + 0.3
    assert np.abs(np.log(paths.scales / np.sqrt(np.diag(covariance)))).max() < math.log(2)


def test_a_normal_has_the_density_and_the_spread_of_its_parts():
    normal = pathfinder(posterior_of(REGRESSION, regression(30)[0]), 2, 0).normals[1]
    root = normal.positions(np.eye(30)) - normal.mean
    noise = np.random.default_rng(0).standard_normal((5, 30))
    expected = stats.norm.logpdf(noise).sum(1) - np.linalg.slogdet(root)[1]
    np.testing.assert_allclose(normal.log_density(noise), expected, rtol=1e-8)
    np.testing.assert_allclose(normal.standard_deviations, np.linalg.norm(root, axis=0), rtol=1e-6)
    np.testing.assert_allclose(normal.noise(normal.positions(noise)), noise, atol=1e-6)


@pytest.mark.parametrize("prior", ["Normal(0.0, s)", "Flat()"], ids=["normal", "flat"])
def test_scales_from_1e_36_to_1e36(prior):
    scales = np.geomspace(1e-36, 1e36, 20)
    text = program(f"sample a : N <- {prior}", "observe y : N <- Normal(a, s)")
    paths = pathfinder(posterior_of(text, {"s": scales, "y": 2 * scales}), 4, 0)
    mean, sd = (2.0, 1.0) if prior == "Flat()" else (1.0, math.sqrt(0.5))
    np.testing.assert_allclose(paths.scales / scales, sd, rtol=0.5)
    assert np.abs(paths.starts(4) / scales - mean).max() < 6 * sd


def test_starts_stay_out_of_a_funnels_neck():
    text = program("sample a <- Normal(0.0, 3.0)", "sample x : N <- Normal(0.0, exp(a))")
    paths = pathfinder(posterior_of(text), 8, 0)
    # The mode is at a = -180, and the mass is within 12 of 0.
    assert np.abs(paths.starts(4)[:, 0]).max() < 15


@pytest.mark.parametrize("seed", range(3))
def test_starts_stay_out_of_a_neck_where_a_normal_fits_best(seed):
    text = "object G : FinSet; sample t <- HalfCauchy(5); sample a : G <- Normal(0, t); observe y : G <- Normal(a, 1)"
    y = 1.25 * stats.norm.ppf((np.arange(200) + 0.5) / 200)
    # The log of `t` is within 1 of -0.3.
    assert pathfinder(posterior_of(text, {"y": y}), 8, seed).starts(4)[:, 0].min() > -5


def test_starts_cover_the_modes_that_matter_and_no_other():
    text = program("sample a <- Normal(-2.0, 1.0)", "observe y <- Normal(a * (a * a - 16.0) * (a - 9.0), 1.0)")
    # The modes at -4 and 0 are equally far from the prior's mean, and those at 4 and 9 lose 16 nats and more.
    starts = np.array([[9.1], [0.1], [4.1], [0.05], [-0.1], [-4.1], [0.02]])
    paths = pathfinder(posterior_of(text, {"y": 0.0}), len(starts), 0, starts=starts)
    np.testing.assert_allclose(paths.ends, starts.round(), atol=0.01)
    assert sorted(paths.ends[paths.distinct(), 0].round()) == [-4, 0]
    assert sorted(paths.starts(2)[:, 0].round()) == [-4, 0]
    assert len(np.unique(paths.starts(12))) == 12


@pytest.mark.parametrize(
    "line",
    [
        "observe y <- Normal(sqrt(1.0 - a * a), 0.3)",
        "observe y <- Laplace(a, 0.01)",
        "observe y <- Uniform(0.0, a * a)",
    ],
    ids=["undefined", "kink", "wall"],
)
def test_starts_are_finite_and_differ_on_an_awkward_density(line):
    posterior = posterior_of(program("sample a <- Normal(0.0, 2.0)", line), {"y": 0.2})
    starts = pathfinder(posterior, 8, 0).starts(4)
    values, gradients = posterior.evaluate(starts)
    assert np.isfinite(values).all() and np.isfinite(gradients).all() and len(np.unique(starts)) == 4


def test_past_the_deadline_there_are_still_starts():
    posterior = posterior_of(REGRESSION, regression()[0])
    paths = pathfinder(posterior, 8, 0, deadline=0.0)
    assert paths.num_gradients <= 3 * 8 and not paths.converged.any()
    assert np.isfinite(posterior.evaluate(paths.starts(4))[0]).all()


def test_the_seed_decides_the_paths():
    posterior = posterior_of(REGRESSION, regression()[0])
    first, again, other = (pathfinder(posterior, 4, seed).starts(4) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def assert_resampled_mean(result, values, expected):
    """Both the weights and the resampling add to the error."""
    values, ess = np.asarray(values, float)[0], result.figures["efficiency"] * 8000
    assert (np.abs(values.mean(0) - expected) < ERRORS * values.std(0) * math.sqrt(1 / ess + 1 / len(values))).all()


def test_fit_recovers_a_conjugate_posterior_and_its_evidence(tmp_path):
    data, mean, covariance, evidence = regression(6)
    result = quivers.fit(model(REGRESSION), data, method="pathfinder", seed=0)
    assert result.converged and result.shape == (1, 1000) and result.figures["efficiency"] > 0.2
    errors = result["b"].numpy() - mean
    assert_resampled_mean(result, errors, 0.0)
    assert_resampled_mean(result, errors[..., None] * errors[..., None, :], covariance)
    assert result.figures["log_evidence"] == pytest.approx(evidence, abs=ERRORS * math.sqrt(4 / 8000))
    result.save(tmp_path / "result.nc")
    assert quivers.load_result(tmp_path / "result.nc").run == result.run


def test_resampling_corrects_a_skewed_posterior():
    text = program("sample a <- Gamma(2.0, 1.0)", "observe y : N <- Poisson(a)")
    result = quivers.fit(model(text), {"y": np.arange(20) % 2}, method="pathfinder", seed=0, num_samples=4000)
    # The normal at the mode has the mean log(12 / 21), which is nine errors away.
    assert_resampled_mean(result, result["a"].log(), special.digamma(12) - math.log(21))


def test_resampling_weighs_modes_by_their_mass():
    text = program("sample a <- Normal(1.0, 3.0)", "observe y <- Normal(abs(a), 0.2)")
    result = quivers.fit(model(text), {"y": 3.0}, method="pathfinder", seed=0)
    masses = stats.norm(1, math.hypot(3, 0.2)).pdf([3, -3])
    assert result.converged
    assert_resampled_mean(result, result["a"] > 0, masses[0] / masses.sum())


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["sample a : N <- Cauchy(0.0, 1.0)"], {}, "Use NUTS"),
        (["sample a <- Normal(0.0, 3.0)"], {"max_seconds": 1e-9}, "Time ran out"),
    ],
    ids=["tails", "late"],
)
def test_a_doubtful_fit_says_so(lines, options, message):
    with pytest.warns(ConvergenceWarning, match=message):
        assert not quivers.fit(model(program(*lines)), {}, method="pathfinder", seed=0, **options).converged


def test_with_only_an_index_the_draws_are_exact():
    text = "object K : FinSet 2; marginalize k : K <- Bernoulli(0.3);     observe y <- Normal(k, 1.0)"
    result = quivers.fit(model(text), {"y": 0.5}, method="pathfinder", seed=0)
    assert result.converged
    assert_resampled_mean(result, result["k"], 0.3)
