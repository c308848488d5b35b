"""Warps and swaps leave known targets unchanged, pay where they are meant to, and are not chosen elsewhere."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from quivers.inference.diagnostics import ess_bulk
from quivers.inference.nuts import CompiledDensity, Metric, NUTSKernel, run_chains
from quivers.inference.nuts.jumps import NO_JUMPS
from quivers.inference.nuts.sampler import STATISTICS, ChainState, Output, Stage
from quivers.inference.nuts.swaps import NO_SWAPS, choose_swaps
from quivers.inference.nuts.threads import Monitor, Threads
from quivers.inference.nuts.warps import MOST_WARPS, estimate_warps, warped
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers

from support.programs import model
from support.truth import assert_mean, assert_moments


def warps_for(positions, gradients):
    return estimate_warps(list(np.stack([positions, gradients], axis=1)), MOST_WARPS, np.zeros(0, int))


@pytest.mark.parametrize("side", [-1, 1])
def test_a_warp_makes_a_log_gamma_nearly_normal(side):
    x = np.log(np.random.default_rng(0).gamma(0.2, size=(4, 2000, 3)))
    points = side * np.stack([x, 0.2 - np.exp(x)])
    positions, gradients = warped(warps_for(*points), points.reshape(2, -1, 3))
    assert (points[0].std() * points[1].std() > 2) and (positions.std(0) * gradients.std(0) < 1.25).all()


def test_a_skewed_ridge_gets_no_warp():
    """Warping either coordinate would bend it."""
    random = np.random.default_rng(0)
    along, across = np.log(random.gamma(0.2, size=(4, 80))), random.normal(size=(4, 80))
    positions = np.stack([along, along + 0.01 * across], axis=2)
    assert not len(warps_for(positions, np.stack([0.2 - np.exp(along) + 100 * across, -100 * across], axis=2)))


def test_warps_keep_both_tails_and_save_gradients():
    density = CompiledDensity.from_callable(lambda x: (np.sum(0.1 * x - np.exp(x)), 0.1 - np.exp(x)), 4)
    rates = {}
    for metric in "diagonal", "auto":
        chains = run_chains(density, NUTSKernel(metric=metric, jumps=False), np.zeros((4, 4)), 200, 1000, 0)
        rates[metric] = ess_bulk(chains.positions).min() / chains.num_steps.sum()
    assert len(pickle.loads(pickle.dumps(chains.metrics[0])).warps) == 4
    assert rates["auto"] > 3 * rates["diagonal"]
    assert_moments(chains.positions[..., 0], special.digamma(0.1), np.sqrt(special.polygamma(1, 0.1)))
    for share in 0.01, 0.5, 0.99:
        assert_mean((chains.positions < np.log(stats.gamma.ppf(share, 0.1))).mean(axis=2), share)


def test_swaps_keep_exact_draws_exact():
    """The elements are not exchangeable, so a swap that was wrongly accepted would show."""
    means, scales = np.array([1.0, -0.5, 0.0, 0.3, 0.5, 0.0]), np.array([1.0, 1.5, 0.8, 1.0, 0.7, 1.2])
    swaps = np.zeros((2, 2), NO_SWAPS.dtype)
    swaps["first"], swaps["second"], swaps["sign"] = [[0, 3], [1, 4]], [[1, 4], [2, 5]], [[-1, 1], [1, -1]]
    swaps["centre"], swaps["spread"] = [0.2, 0.4], 0.5
    density = CompiledDensity.from_callable(lambda x: (-np.sum(((x - means) / scales) ** 2) / 2, 0 * x), 6)
    engine, random = Threads(density, NUTSKernel(max_tree_depth=1), Monitor(False), 1), np.random.default_rng(0)
    starts = random.normal(means, scales, (2000, 6))
    state, ends = ChainState(starts[0], (1, 2, 3, 0), 1e-12, Metric.diagonal(scales), NO_JUMPS, swaps=swaps), []
    for start in starts:
        output = Output(np.empty((3, 6)), np.zeros(3, STATISTICS))
        [state] = engine.advance([replace(state, position=start, gradient=None)], Stage(3, 1), [output])
        ends.append(state.position)
    engine.close()
    assert (np.abs(ends - starts).max(axis=1) > 1e-6).mean() > 0.2
    assert min(stats.kstest(column, "norm").pvalue for column in ((ends - means) / scales).T) > 1e-5


RIVALS = """
object Coef : FinSet 20
program rivals
    sample z : Coef <- Normal(0, 1)
    sample local : Coef <- HalfCauchy(1)
    observe y <- Normal(x @ (z * 3 * local / sqrt(local ** 2 + 1e8)), 1)
"""


def test_rival_coefficients_take_turns():
    """Either of the first two explains the observation, with opposite signs, and the prior seldom frees both."""
    posterior = Posterior.of(model(RIVALS).bind(None, {"x": np.r_[1.0, -0.8, np.zeros(18)], "y": 6.0}), "auto")
    starts = np.zeros((4, 40))
    starts[:2, [0, 20]], starts[2:, [1, 21]] = (2.0, 10.0), (-2.0, 10.0)
    with Workers().start(posterior, NUTSKernel(), starts, 0) as run:
        local = run.draw(2000).positions[..., 20:22]

    logs = np.linspace(-15, 25, 801)
    variances, prior = 9 / (1 + 1e8 * np.exp(-2 * logs)), 1 / np.cosh(logs)
    mass = np.outer(prior, prior) * stats.norm.pdf(6, 0, np.sqrt(1 + variances[:, None] + 0.64 * variances))
    is_first = local[..., 0] > local[..., 1]
    assert_mean(is_first * 1.0, (np.tril(mass, -1).sum() + np.trace(mass) / 2) / mass.sum())
    assert (np.diff(is_first, axis=1).mean(axis=1) > 0.03).all()


def test_only_axes_that_are_summed_over_are_plates():
    text = """
object Coef : FinSet 3
object Row : FinSet 2
program p
    sample a <- Normal(0, 1)
    sample b : Coef <- Normal(0, 1)
    sample e : Row <- Normal(0, 1)
    sample s : Coef <- HalfNormal(1)
    observe y : Row <- Normal(a + e + sum(b * s, Coef), 1)
"""
    [plate] = Posterior.of(model(text).bind(None, {"y": np.zeros(2)}), "torch").plates
    np.testing.assert_array_equal(plate, [[1, 2, 3], [6, 7, 8]])


def test_a_plate_whose_elements_all_differ_gets_no_swaps():
    random = np.random.default_rng(0)
    positions = random.normal(size=30) + 0.01 * random.normal(size=(4, 100, 30)).cumsum(axis=1)
    assert not len(choose_swaps([np.arange(30)[None]], list(positions)))
