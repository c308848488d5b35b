"""The evidence, against closed forms, and the tempered move that it rests on."""

import math

import numpy as np
import pytest
from conftest import SEED
from scipy import special, stats

from quivers.inference import NUTSKernel
from quivers.inference.pathfinder import Normals
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.inference.tempering import TemperedPath, estimate_evidence, fit_normal

from support.programs import model
from support.truth import ERRORS

# Its log is far from normal: one tail is exponential, and the other doubly so.
SKEWED = "object K : FinSet {}; sample x : K <- Exponential(1)"


def posterior_of(text, data=None, backend="native"):
    return Posterior.of(model(text).bind(None, data), backend)


def exact_runs(size, count=1000):
    return np.log(np.random.default_rng(SEED).exponential(size=(4, count, size)))


def assert_evidence(found, expected, largest_error):
    assert found.error < largest_error
    assert abs(found.log_mass - expected) < ERRORS * found.error


def test_the_evidence_of_a_regression_from_its_chains():
    random = np.random.default_rng(0)
    X = random.normal(size=(30, 1)) + 0.1 * random.normal(size=(30, 3))
    y = X.sum(1) + random.normal(size=30)
    text = "object Row, K : FinSet; sample b : K <- Normal(0, 2); observe y : Row <- Normal(sum(X * b, K), 1)"
    posterior = posterior_of(text, {"X": X, "y": y})
    chains = Workers().sample(posterior, NUTSKernel(), np.zeros((4, 3)), 200, 1000, SEED)
    expected = stats.multivariate_normal.logpdf(y, cov=4 * X @ X.T + np.eye(30))
    assert_evidence(estimate_evidence(posterior, chains.positions, SEED), expected, 0.02)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_mass_of_a_region(backend):
    runs = [run[run[:, 0] > 0] for run in exact_runs(2)]
    posterior = posterior_of(SKEWED.format(2), backend=backend)
    found = estimate_evidence(posterior, runs, SEED, tolerance=0.05, region=lambda rows: rows[:, 0] > 0)
    assert_evidence(found, -1, 0.05)


def test_temperatures_are_added_where_a_bridge_is_thin():
    posterior, runs = posterior_of(SKEWED.format(80)), exact_runs(80)
    bridged = estimate_evidence(posterior, runs, SEED, most_gradients=0)
    assert bridged.error > 0.1 and abs(bridged.log_mass) < ERRORS * bridged.error
    assert_evidence(estimate_evidence(posterior, runs, SEED, tolerance=0.06), 0, 0.08)


def test_runs_that_disagree_widen_the_error():
    runs = exact_runs(1)
    runs[0] -= 3
    found = estimate_evidence(posterior_of(SKEWED.format(1)), runs, SEED, most_gradients=0)
    assert found.error == pytest.approx(found.by_run.std(ddof=1) / 2) and found.error > 0.05


@pytest.mark.parametrize("beta", [0.3, 1.0])
def test_a_move_keeps_its_tempered_density(beta):
    """Exact draws, by rejection from a grid's cells, stay exact. The region is a wall that some moves meet."""
    random, count = np.random.default_rng(SEED), 40_000
    normal = Normals(np.array([-0.3, 0.1]), np.array([1.5, 0.8]), np.array([[0.6, 0.8]]), np.array([1.4]))
    path = TemperedPath(posterior_of(SKEWED.format(2)), normal, random, region=lambda rows: rows[:, 1] < 1)
    path.step_size, path.num_steps = 0.5, 3
    width = 0.025
    cells = np.stack(np.meshgrid(*[np.arange(-14, 4, width) + width / 2] * 2), -1).reshape(-1, 2)
    cells = cells[cells[:, 1] < 1]
    root = normal.positions(np.eye(2)) - normal.mean
    log_normal = stats.multivariate_normal.logpdf(cells, normal.mean, root.T @ root)
    weights = special.softmax(beta * (cells - np.exp(cells)).sum(1) + (1 - beta) * log_normal)
    before = cells[random.choice(len(cells), count, p=weights)] + width * random.uniform(-0.5, 0.5, (count, 2))
    state = normal.noise(before), *path.log_ratio(normal.noise(before))
    for _ in range(5):
        state = path.move(*state, beta)
    after = normal.positions(state[0])
    assert abs(np.corrcoef(before[:, 0], after[:, 0])[0, 1]) < 0.3
    for figure in (lambda x: x, lambda x: x**2, lambda x: x[:, :1] * x[:, 1:], lambda x: x > 0.5):
        error = figure(after).std(0) / math.sqrt(count)
        assert (np.abs(figure(after).mean(0) - weights @ figure(cells)) < ERRORS * error).all()


@pytest.mark.parametrize("count", [60, 4000])
def test_a_fitted_normal_keeps_a_true_correlation_and_no_others(count):
    random = np.random.default_rng(SEED)
    normal = fit_normal(random.normal(size=(count, 1)) + random.normal(size=(count, 100)))
    root = (normal.positions(np.eye(100)) - normal.mean) / normal.standard_deviations
    correlations = (root.T @ root)[np.triu_indices(100, 1)]
    assert correlations.mean() == pytest.approx(0.5, abs=ERRORS * 0.36 / math.sqrt(count))
    assert correlations.min() > 0
