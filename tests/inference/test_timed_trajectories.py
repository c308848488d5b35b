"""Timed trajectories leave a target unchanged, gain on NUTS where it is normal, and are given up where they do not."""

import numba
import numpy as np
import pytest
from scipy import stats

import quivers
from quivers.inference.automatic import steering
from quivers.inference.diagnostics import ess_bulk, mixing
from quivers.inference.nuts import CompiledDensity, NUTSKernel
from quivers.inference.nuts.chains import ChainRun
from quivers.inference.nuts.sampler import UNTIMED, Durations
from quivers.inference.nuts.threads import Monitor, Threads

from support.truth import assert_mean

POINTER = numba.types.CPointer(numba.float64)
GAMMAS = """
object Part : FinSet 8
program gammas
    sample x : Part <- Gamma(20.0, 2.0)
"""


def test_exact_draws_from_a_funnel_stay_exact():
    @numba.cfunc(numba.float64(POINTER, POINTER, POINTER, POINTER), error_model="numpy")
    def funnel(x, gradient, data, scratch):
        precision = np.exp(-x[0])
        gradient[0], gradient[1] = -x[0] / 9 - 0.5 + precision * x[1] ** 2 / 2, -precision * x[1]
        return -(x[0] ** 2) / 18 - x[0] / 2 - precision * x[1] ** 2 / 2

    noise, monitor = np.random.default_rng(0).normal(size=(4000, 2)), Monitor(False)
    starts = np.c_[3 * noise[:, 0], noise[:, 1] * np.exp(1.5 * noise[:, 0])]
    engine = Threads(CompiledDensity(funnel.address, 0, 0, 2, 100.0), NUTSKernel(1.0, max_tree_depth=1), monitor, 1)
    with ChainRun(engine, monitor, starts, 0, 0) as run:
        run.durations = Durations(1.7, 4.5)
        ends = run.draw(40).positions[:, -1]
    for standard in ends[:, 0] / 3, ends[:, 1] * np.exp(-ends[:, 0] / 2):
        assert stats.kstest(standard, "norm").pvalue > 1e-6
    assert np.mean(ends[:, 0] != starts[:, 0]) > 0.99


@pytest.fixture(scope="module")
def gammas():
    return quivers.loads(GAMMAS)


def for_each_gradient(result):
    """The least bulk ESS, and the least tail ESS."""
    return np.min(mixing(result["x"].numpy())[1:], 1) / float(result.run.statistics["num_steps"].sum())


def test_a_fit_gains_in_the_bulk_and_loses_nothing_in_the_tails(gammas, monkeypatch):
    timed = quivers.fit(gammas, seed=0, num_samples=10_000)
    assert timed.converged and (timed.run.statistics["tree_depth"] == 0).sum() > 0.85 * timed.count
    for probability in 0.01, 0.5, 0.99:
        assert_mean((timed["x"].numpy() < stats.gamma(20, scale=0.5).ppf(probability)).mean(2), probability)
    monkeypatch.setattr(steering, "durations_for", lambda *_: UNTIMED)
    assert all(for_each_gradient(timed) / for_each_gradient(quivers.fit(gammas, seed=0, num_samples=10_000)) > [1.4, 1])


def test_the_means_gain_only_where_the_draws_are_enough_for_every_spread():
    many = quivers.loads(GAMMAS.replace("FinSet 8", "FinSet 300"))
    few, enough = (quivers.fit(many, seed=0, num_samples=count)["x"].numpy() for count in (700, 1400))
    means, spreads = (
        [np.median(ess_bulk(x)) / x[..., 0].size for x in map(part, (few, enough))]
        for part in (np.asarray, lambda x: np.abs(x - np.median(x)))
    )
    assert means[1] > 1.5 > means[0] and spreads[0] > 0.5 and spreads[1] > 0.33


def test_a_time_that_comes_full_circle_is_given_up(gammas, monkeypatch):
    monkeypatch.setattr(steering, "durations_for", lambda *_: Durations(2 * np.pi, 2 * np.pi))
    result = quivers.fit(gammas, seed=0, num_samples=2000)
    is_timed = np.asarray(result.run.statistics["tree_depth"]) == 0
    assert result.converged and is_timed[:, :500].mean() > 0.8 and is_timed[:, 500:].mean() < 0.05
