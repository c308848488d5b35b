"""A simulation of the default model resembles the process that it was learnt from."""

import numpy as np
import pytest
from scipy import stats

from quivers.changepoint import segment, simulate
from quivers.changepoint.trend import Trend

from support.series import local_trend, noise

LENGTH, NEVER = 1500, 1e9
TIME = np.arange(LENGTH)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def steady(values):
    """One segment, drawn like these values, that has no slope. It comes with the noise that is learnt from it."""
    fitted = segment(values)
    draws = (simulate(fitted, LENGTH, NEVER, seed=seed) for seed in range(30))
    drawn = next(x for x in draws if not x.segments[0].parameters["slope"].any()).values.numpy()
    return drawn, segment(drawn).lattice.noises[0]


@pytest.mark.parametrize(
    "truth", [stats.poisson(0.1), stats.poisson(8), stats.bernoulli(0.3), stats.nbinom(0.5, 0.1)], ids=range(4)
)
def test_counts_stay_counts(rng, truth):
    drawn, _ = steady(truth.rvs(LENGTH, rng))
    assert (drawn >= 0).all() and not (drawn % 1).any()
    counts = np.arange(30)
    # Twice Kolmogorov's bound for two samples at 5%, as the model's humps only approximate the shape.
    assert np.mean(drawn[:, None] <= counts, 0) == pytest.approx(truth.cdf(counts), abs=0.1)


@pytest.mark.parametrize(("step", "offset"), [(0.1, 20.0), (0.25, -3.0), (4096.0, 1e6), (1 / 60, 0.0)])
def test_readings_keep_their_grid_and_their_spread(step, offset):
    drawn, _ = steady(offset + step * np.round(2 * noise(0, LENGTH)))
    steps = (drawn - offset) / step
    assert steps == pytest.approx(steps.round(), abs=1e-5)
    assert np.mean(np.abs(steps) < 2.5) == pytest.approx(1 - 2 * stats.norm.sf(2.5 / 2), abs=0.06)


def test_unrounded_readings_stay_so():
    assert len(np.unique(steady(noise(0, LENGTH))[0])) == LENGTH


@pytest.mark.parametrize("repeats", [[4], [1, 2, 6]])
def test_readings_are_repeated(rng, repeats):
    drawn, learnt = steady(noise(1, LENGTH).repeat(rng.choice(repeats, LENGTH))[:LENGTH])
    lengths = np.diff(np.flatnonzero(np.diff(drawn)))
    assert (set(lengths), lengths.mean()) == (set(repeats), pytest.approx(np.mean(repeats), abs=0.55))
    assert learnt.hold >= max(repeats)


@pytest.mark.parametrize("atom", [0.0, 2.5])
def test_most_readings_stay_one_number(rng, atom):
    drawn, learnt = steady(atom + (rng.random(LENGTH) < 0.2) * rng.exponential(3, LENGTH))
    assert np.mean(drawn == atom) == pytest.approx(0.8, abs=0.06)
    assert np.median(drawn[drawn != atom]) - atom == pytest.approx(3 * np.log(2), abs=1)
    assert learnt.floor and learnt.humps


def test_exact_readings_move_only_at_changes():
    drawn = simulate(segment(np.repeat([1000, 1101, 1070], 50)), 3000, 100, seed=0)
    moves = 1 + np.flatnonzero(np.diff(drawn.values))
    assert set(moves) <= set(drawn.changepoints) and len(moves) > 0.9 * len(drawn.changepoints)


def test_a_noisy_stretch_is_no_rounding():
    drawn, _ = steady(noise(0, LENGTH) * np.where(TIME < 1200, 1, 500))
    assert stats.iqr(np.diff(drawn), scale="normal") == pytest.approx(2**0.5, rel=0.3)


def test_volatility_comes_in_spells():
    def clustering(walk):
        sizes = np.abs(np.diff(walk))
        return stats.spearmanr(sizes[1:], sizes[:-1])[0]

    drawn, learnt = steady((np.exp(1.2 * np.sin(TIME / 40)) * noise(0, LENGTH)).cumsum())
    assert learnt.is_volatile and clustering(drawn) > 3 / LENGTH**0.5
    assert not steady(noise(0, LENGTH).cumsum())[1].is_volatile


def test_each_column_keeps_its_pace_unless_a_hazard_is_given(rng):
    changes = rng.random(LENGTH) < 1 / 50
    busy = (changes * rng.choice([-1, 1], LENGTH) * rng.uniform(3, 6, LENGTH)).cumsum()
    fitted = segment(noise(1, (LENGTH, 2)) + busy[:, None] * [1, 0])
    sds = np.array([x.parameters["sd"].numpy() for x in simulate(fitted, 20 * LENGTH, seed=0).segments])
    first, second = np.count_nonzero(np.diff(sds, axis=0), 0) / 20
    # A pace is learnt from the changes that are clear.
    assert 0.4 < first / changes.sum() < 1.3 and second < 3
    # Of the shared changes, 50% of the hazard, 51.5% touch some column.
    assert len(simulate(fitted, 20 * LENGTH, 100, seed=0).changepoints) == pytest.approx(377, abs=4 * 377**0.5)


def test_each_working_day_has_its_own_level(rng):
    is_open, clouds = (TIME % 24 > 7) & (TIME % 24 < 19), np.exp(0.3 * rng.standard_normal(LENGTH))[TIME // 24]
    drawn, learnt = steady(100 * is_open * clouds * np.exp(0.02 * noise(1, LENGTH)))
    assert not drawn[~is_open].any()
    days = np.log(drawn[is_open][: 11 * 62].clip(1e-9)).reshape(-1, 11)
    within, overnight = (np.median(np.abs(x)) for x in (np.diff(days), days[1:, 0] - days[:-1, -1]))
    # The truth is 15, and the model allows a night twice the variance that it has seen.
    assert 8 < overnight / within < 35
    assert learnt.overnight > 1


@pytest.mark.parametrize("wanders", [False, True])
def test_columns_keep_their_correlation(rng, wanders):
    truth = np.array([[1, 0.95, -0.5, 0], [0.95, 1, -0.5, 0], [-0.5, -0.5, 1, 0], [0, 0, 0, 1]])
    values = rng.multivariate_normal(np.zeros(4), truth, LENGTH)
    values = (values.cumsum(0) if wanders else values) * [1, 100, 0.01, 1] + 9 * (TIME >= 700)[:, None]
    values[rng.random(values.shape) < 0.02] = np.nan
    moves = np.diff(simulate(segment(values), 4 * LENGTH, NEVER, seed=0).values, axis=0)
    # From the ranks, as there are outliers. The columns may wander in different ways, which lowers it a little.
    found = 2 * np.sin(np.pi / 6 * stats.spearmanr(moves)[0])
    assert found == pytest.approx(truth, abs=0.2 if wanders else 0.12)


@pytest.mark.parametrize("values", [[1.0], [1.0, 2.0], [np.nan] * 3, [[1, np.nan], [2, np.nan]], [5.0] * 50])
def test_little_is_enough_to_draw_from(values):
    assert simulate(segment(values), 40, 10, seed=0).values.isfinite().all()


@pytest.mark.parametrize("trend", [Trend(0.13), Trend(0.5, 1.0, True)])
def test_a_trend_is_learnt_again(rng, trend):
    fitted = segment(local_trend(trend, LENGTH, rng))
    learnt = [segment(simulate(fitted, LENGTH, NEVER, seed=seed).values).lattice.noises[0].trend for seed in range(3)]
    assert sum(bool(x) and 0.5 < x.gain / trend.gain < 2 and x.slope_gain >= trend.slope_gain / 4 for x in learnt) >= 2


@pytest.mark.parametrize("wanders", [False, True])
def test_logarithmic_draws_stay_near_the_values(wanders):
    logs = noise(3, 400)
    values = np.exp(0.3 * logs.cumsum() if wanders else 1.5 * logs)
    fitted = segment(values)
    assert fitted.lattice.noises[0].knee
    draws = [simulate(fitted, 3000, hazard, seed=seed) for seed, hazard in enumerate([30, 300, NEVER] * 3)]
    for drawn in (x.values.numpy() for x in draws):
        assert 0 < drawn.min() <= drawn.max() <= 10.001 * values.max()
        # They are not held at a bound.
        assert len(np.unique(drawn)) == len(drawn)
    assert np.ptp([float(x.parameters["level"]) for x in draws[0].segments]) > 3
