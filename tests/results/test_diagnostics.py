"""Diagnostics against the theory of autoregressions, plain formulas and chains with known faults."""

import tracemalloc

import numpy as np
import pytest
from scipy import signal, stats

import quivers
from quivers.backends.cores import using_threads
from quivers.inference.diagnostics import diagnose, e_bfmi, ess_bulk, ess_tail, mcse_mean, r_hat

pytestmark = pytest.mark.filterwarnings("error")
EACH = pytest.mark.parametrize("diagnostic", [r_hat, ess_bulk, ess_tail, mcse_mean])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def autoregression(rng, correlation, shape):
    """Stationary chains with unit variance."""
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=1)


def plain_scores(draws):
    half = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :half], draws[:, -half:]])
    return stats.norm.ppf((stats.rankdata(halves).reshape(halves.shape) - 3 / 8) / (halves.size + 1 / 4))


def plain_r_hat(chains):
    length, within = chains.shape[1], chains.var(axis=1, ddof=1).mean()
    return np.sqrt(((length - 1) / length * within + chains.mean(axis=1).var(ddof=1)) / within)


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.5, 0.95])
def test_ess_and_mcse_of_an_autoregression(rng, correlation):
    draws = autoregression(rng, correlation, (4, 4000, 60))
    expected = 16_000 * (1 - correlation) / (1 + correlation)
    assert ess_bulk(draws).mean() == pytest.approx(expected, rel=0.12)
    assert mcse_mean(draws).mean() == pytest.approx(expected**-0.5, rel=0.08)
    assert r_hat(draws).mean() < 1.02


def test_tail_ess_of_draws_that_each_repeat_five_times(rng):
    draws = rng.standard_cauchy(size=(4, 1000, 40)).repeat(5, axis=1)
    assert ess_tail(draws).mean() == pytest.approx(4000, rel=0.1)


@pytest.mark.parametrize("is_discrete", [False, True])
def test_r_hat_matches_its_definition(rng, is_discrete):
    draws = autoregression(rng, 0.7, (3, 60, 20))
    draws = draws.round() if is_discrete else draws
    for column, result in zip(draws.transpose(2, 0, 1), r_hat(draws), strict=True):
        folded = np.abs(column - np.median(column))
        assert result == pytest.approx(max(plain_r_hat(plain_scores(column)), plain_r_hat(plain_scores(folded))))


def test_r_hat_sees_a_shift_a_wider_chain_a_trend_and_stuck_chains(rng):
    draws = rng.normal(size=(4, 1000, 4))
    draws[0, :, 0] += 2
    draws[0, :, 1] *= 5
    draws[:, :, 2] += np.linspace(0, 4, 1000)
    draws[:, :, 3] = np.arange(4)[:, None]
    assert np.all(r_hat(draws) > 1.1)
    assert np.all(ess_bulk(draws)[[0, 2, 3]] < 100)


def test_units_and_increasing_transforms_do_not_matter(rng):
    draws = autoregression(rng, 0.6, (4, 300, 3))
    np.testing.assert_allclose(ess_bulk(np.exp(draws)), ess_bulk(draws))
    np.testing.assert_allclose(ess_tail(np.exp(draws)), ess_tail(draws))
    for unit in (1e-200, 1e200):
        np.testing.assert_allclose(mcse_mean(unit * draws), unit * mcse_mean(draws))


@pytest.mark.parametrize("probability", [0.02, 0.5, 0.98])
def test_independent_binary_columns_count_in_full(rng, probability):
    result = diagnose(rng.random(size=(4, 1000, 30)) < probability)
    assert result.r_hat.max() < 1.01
    assert result.ess_bulk.mean() == pytest.approx(4000, rel=0.1)
    assert result.ess_tail.mean() == pytest.approx(4000, rel=0.1)


@EACH
def test_constant_and_non_finite_columns_give_nan_and_spare_the_rest(rng, diagnostic):
    draws = rng.normal(size=(4, 100, 4))
    draws[:, :, 0], draws[1, 5, 1], draws[2, 7, 2] = 0.1, np.nan, np.inf
    result = diagnostic(draws)
    assert np.isnan(result[:3]).all()
    assert result[3] == pytest.approx(diagnostic(draws[:, :, 3]))


@EACH
@pytest.mark.parametrize("chains", [0, 1, 4])
@pytest.mark.parametrize("length", [0, 1, 3, 4, 5, 7, 33, 34])
def test_few_draws(rng, diagnostic, chains, length):
    result = diagnostic(rng.normal(size=(chains, length, 2, 3)))
    assert result.shape == (2, 3)
    if chains == 0 or length < 4:
        assert np.isnan(result).all()
    elif diagnostic is not ess_tail or length % 2 == 0:  # Splitting drops middle draws, which may be both whole tails.
        assert np.all(result > 0)


def test_no_columns():
    assert diagnose(np.empty((4, 100, 0))).r_hat.shape == (0,)


def test_many_columns_take_little_memory_and_match_single_ones(rng):
    draws = rng.normal(size=(4, 500, 2000))
    tracemalloc.start()
    together = diagnose(draws)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < draws.nbytes / 2
    for diagnostic in (r_hat, ess_bulk, ess_tail, mcse_mean):
        np.testing.assert_allclose(getattr(together, diagnostic.__name__)[::333], diagnostic(draws[:, :, ::333]))


@pytest.mark.parametrize("correlation", [0.0, 0.7, 0.98])
def test_e_bfmi_of_an_autoregression(rng, correlation):
    found = e_bfmi(autoregression(rng, correlation, (400, 5000)))
    assert found.mean() == pytest.approx(2 * (1 - correlation), rel=0.05)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("correlation", [0.0, 0.6, 0.85, 0.97])
def test_they_match_arviz_where_a_chain_sticks(rng, correlation):
    arviz = pytest.importorskip("arviz")
    draws = autoregression(rng, correlation, (4, 1000))
    draws[0, 300:400] = draws[0, 300]
    found, dataset = diagnose(draws), arviz.convert_to_dataset(draws)
    assert found.r_hat == pytest.approx(float(arviz.rhat(dataset)["x"]), rel=1e-9)
    assert found.ess_bulk == pytest.approx(float(arviz.ess(dataset)["x"]), rel=0.01)
    assert found.ess_tail == pytest.approx(float(arviz.ess(dataset, method="tail", prob=(0.05, 0.95))["x"]), rel=0.01)


def test_draws_that_differ_only_in_their_last_bits_are_ranked(rng):
    steps = rng.integers(0, 1000, (4, 500)) + 2000 * (rng.random((4, 500)) < 0.5)
    close = np.where(steps < 2000, 1.0, 1024.0) * (1 + steps * 2.0**-52)
    assert (ess_bulk(close), ess_tail(close)) == (ess_bulk(steps), ess_tail(steps))


@pytest.mark.parametrize("length", [400, 2001])
def test_a_summary_is_the_same_with_what_the_verdict_found_and_on_any_threads(rng, length):
    data = {"y": rng.standard_normal(400), "g": np.arange(400) % 200}
    result = quivers.fit("y ~ (1 | g)", data, num_samples=length, seed=0, progress=False)
    assert result.diagnosed
    with using_threads(3):
        found = result.summary("by_g.effect").columns
    result.diagnosed = {}
    with using_threads(1):
        np.testing.assert_equal(result.summary("by_g.effect").columns, found)
    draws = result["by_g.effect"].numpy()
    np.testing.assert_array_equal(found["r_hat"], r_hat(draws))
    expected = [*np.quantile(draws, [0.05, 0.5, 0.95], (0, 1)), draws.std((0, 1), ddof=1)]
    np.testing.assert_allclose([found[name] for name in ("5%", "50%", "95%", "sd")], expected, atol=1e-12)
