"""The default model's local linear trend, and what a column's segments may have in common."""

import numpy as np
import pytest
from scipy import linalg, stats

from quivers.changepoint import OnlineDetector, detect, segment
from quivers.changepoint.drift import _follow
from quivers.changepoint.trend import Trend, _forecast_errors, find_spikes, fit_trends

from support.series import errors, local_trend, noise, wandering

TRENDS = [Trend(0.27), Trend(0.5, 0.25, True), Trend(0.37, 1.0, True)]


def offline(values, **options):
    return segment(values, **options).changepoints


def online(values, **options):
    return OnlineDetector(**options).run(values).changepoints


def curve(seed):
    """It bends smoothly, and moves by hundreds of times its noise."""
    time = np.arange(300) / 300
    return 300 * np.sin(4 * time + seed) + 60 * np.cos(9 * time) + noise(seed, 300)


def stairs(seed, count, length):
    starts = np.arange(1, count + 1) * length + np.random.default_rng(seed).integers(-length // 4, length // 4, count)
    levels = np.append(0, 3 * np.sign(noise(seed + 100, count)).cumsum())
    time = np.arange((count + 1) * length)
    return levels[starts.searchsorted(time, "right")] + noise(seed, len(time)), starts.tolist()


@pytest.mark.parametrize("trend", TRENDS[1:])
def test_a_trend_settles_on_its_gains(trend):
    white, *steps = trend.variances
    settled = linalg.solve_discrete_are(np.array([[1.0, 0], [1, 1]]), np.c_[[1.0, 0]], np.diag(steps), white)
    assert [settled[0, 0] + white, *settled[0]] == pytest.approx([1, trend.gain, trend.slope_gain])


@pytest.mark.parametrize("trend", TRENDS)
def test_a_trend_is_found_from_its_draws(trend):
    found, sd = fit_trends(7 * local_trend(trend, 5000, np.random.default_rng(0)))[0]
    assert found == trend
    assert sd == pytest.approx(7, rel=4 / np.sqrt(2 * 5000))


def test_the_evidence_for_a_curve_is_that_of_its_covariance():
    values, (white, level, slope), found = noise(0, 12), (0.6, 0.05, 0.02), np.empty(12)
    _follow(values, np.arange(12.0), np.array([0.0, white, level, slope, 1.0, 0.0]), 2.0, 1, 0, 12, found)
    # The slope turns within a step, which counts for half.
    earlier = np.minimum.outer(np.arange(11), np.arange(11)) + 0.5
    flat = white * (2 * np.eye(11) - np.eye(11, k=1) - np.eye(11, k=-1)) + level * np.eye(11) + slope * earlier
    densities = [stats.multivariate_t(shape=each, df=3).pdf(np.diff(values)) for each in (flat, flat + 2.0**2)]
    assert found[-1] == pytest.approx(np.log(np.dot([0.75, 0.25], densities)))


def test_a_spike_is_told_from_a_step_on_a_steep_line():
    values = 50.0 * np.arange(30) + 20 * (np.arange(30) == 10) + 20 * (np.arange(30) >= 20)
    assert np.flatnonzero(find_spikes(values, 1.0)).tolist() == [10]


@pytest.mark.parametrize("find", [offline, online])
def test_a_smooth_curve_is_no_change_and_hides_no_step(find):
    found = [errors([200], find(curve(seed) + 15 * (np.arange(300) >= 200)), 2) for seed in range(10)]
    assert (np.sum(found, 0) <= 2).all()


def test_a_cycle_that_is_yet_to_be_found_seldom_raises_an_alarm():
    cycles = (noise(seed, 250) + 15 * np.sin(np.arange(250) / (15 + 2 * seed) + seed) for seed in range(12))
    assert sum(bool(online(each)) for each in cycles) <= 3


def test_outliers_in_a_random_walk_are_no_change():
    walks = (noise(seed, 200).cumsum() + 15 * (np.arange(200) % 47 == 20 + seed) for seed in range(20))
    assert sum(bool(offline(each)) for each in walks) <= 3


@pytest.mark.parametrize(("find", "count", "length"), [(offline, 8, 24), (online, 20, 60)])
def test_frequent_steps_are_not_taken_for_wandering(find, count, length):
    cases = [stairs(seed, count, length) for seed in range(6)]
    assert sum(errors(truth, find(values))[1] for values, truth in cases) <= 6 * count / 4


def test_a_hazard_that_is_chosen_keeps_its_pace():
    values = stairs(0, 12, 30)[0]
    assert segment(values).lattice.noises[0].pace > 2
    assert segment(values, hazard=195).lattice.noises[0].pace == 1


def test_a_stream_tells_a_step_in_autocorrelated_noise():
    found = [errors([150], online(wandering(seed, 250, 0.5) + 4.5 * (np.arange(250) >= 150))) for seed in range(20)]
    assert (np.sum(found, 0) <= [2, 5]).all()


def test_a_season_is_found_under_a_trend_that_wanders():
    values = (noise(0, 240) + 0.5).cumsum() + np.resize(1.5 * noise(1, 12), 240) + 10 * (np.arange(240) >= 150)
    result = segment(values)
    assert (result.seasons, result.changepoints) == ([[12.0]], [150])


def test_a_season_that_multiplies_leaves_the_mean_as_it_is():
    time = np.arange(480)
    values = 100 * (1 + 0.8 * np.sin(np.pi * time / 12)) * np.where(time < 240, 1, 2) * np.exp(0.02 * noise(0, 480))
    [effect] = segment(values).changes[0].effects
    assert (effect.before.mean, effect.after.mean) == pytest.approx((100, 200), rel=0.01)


def test_even_steps_are_no_season():
    assert offline(noise(0, 200) + 8 * (np.arange(200) // 25)) == list(range(25, 200, 25))


@pytest.mark.parametrize("at", [40, 65, 90])
def test_a_season_of_few_cycles_takes_no_share_of_a_step(at):
    values = noise(0, 130) + np.resize(4 * noise(1, 52), 130) + 8 * (np.arange(130) >= at)
    assert offline(values, season=52) == [at]


def test_a_season_brings_no_week_with_it():
    cycles = (noise(seed, 240) + 5 * np.sin(np.pi * np.arange(240) / 6) for seed in range(10))
    assert sum(segment(each).seasons != [[12.0]] for each in cycles) <= 1


def test_a_step_on_a_curve_is_a_change_of_level():
    time = np.arange(200)
    reports = (detect(0.004 * (time - 60) ** 2 + 0.5 * noise(seed, 200) - 5 * (time >= 120)) for seed in range(10))
    assert sum(each.fails("decrease") and not each.fails("increase") for each in reports) >= 8


def test_a_period_is_found_well_from_under_three_cycles():
    """Its Cramér–Rao bound is 0.26."""
    cycles = (noise(seed, 850) + 10 * np.sin(2 * np.pi * np.arange(850) / 288) for seed in range(10))
    assert np.mean([segment(each).seasons[0][0] for each in cycles]) == pytest.approx(288, abs=0.5)


def test_a_trend_that_settles_has_the_likelihood_of_its_covariance():
    trend, values = Trend(0.5, 0.0, True, 100.0), np.array([0.0, 0.9, 1.2, 2.4, 2.2, 3.1, 2.6])
    (white, level, _), time = trend.variances, np.arange(7.0)
    # A turn of the slope within a step counts for half of it, in its mean and in its variance.
    turns, since = 100.0 / (time[:-1] + 2) ** 4, (time[:, None] - time[:-1] - 0.5).clip(0)
    covariance = white * np.eye(7) + level * np.minimum.outer(time, time) + 4.0 * np.outer(time, time)
    covariance += (since * turns) @ since.T + ((since > 0) * turns / 4) @ (since > 0).T
    moves = np.diff(np.eye(7), axis=0)
    (loss,), (sd,) = _forecast_errors(values, np.c_[[*trend.variances, 1.0, 100.0]], 4.0)
    expected = stats.multivariate_normal(cov=sd**2 * moves @ covariance @ moves.T).logpdf(np.diff(values))
    assert -loss - 3 * np.log(2 * np.pi * np.e) == pytest.approx(expected, abs=1e-4)


WARM_UPS = [lambda t: 30 * np.log(t), lambda t: 500 + 400 * t**-0.6, lambda t: 90 * t**0.4, lambda t: 80 * t / (t + 15)]


@pytest.mark.parametrize("find", [offline, online])
def test_a_warm_up_is_no_change_and_hides_no_step(find):
    time = np.arange(1.0, 301)
    cases = (warm_up(time) + noise(seed, 300) + 8 * (time > 220) for warm_up in WARM_UPS for seed in range(5))
    assert (np.sum([errors([220], find(each), 2) for each in cases], 0) <= 4).all()


@pytest.mark.parametrize(("find", "missed"), [(offline, 0.2), (online, 0.5)])
def test_steps_that_all_go_one_way_are_no_trend(find, missed):
    starts = [17, 31, 50, 62, 79, 99, 113, 130]
    cases = (noise(seed, 150) - 4 * np.searchsorted(starts, np.arange(150), "right") for seed in range(10))
    assert sum(errors(starts, find(each), 5)[1] for each in cases) <= 80 * missed


def test_large_steps_in_quick_succession_are_no_trend():
    starts = np.random.default_rng(0).integers(6, 13, 20).cumsum().tolist()
    cases = (
        noise(seed, starts[-1] + 9) + 6 * np.searchsorted(starts, np.arange(starts[-1] + 9), "right")
        for seed in range(5)
    )
    assert sum(errors(starts, offline(each), 1)[1] for each in cases) <= 10


@pytest.mark.parametrize("years", [3, 5])
def test_a_year_of_weeks_takes_no_share_of_a_step(years):
    days = np.arange(365 * years)
    rush = 0.5 * (days % 365.25 > 335) * (days % 365.25 < 355)
    usual = np.resize([0, 0.1, 0.1, 0.15, 0.3, -0.4, -0.6], len(days)) + 0.3 * np.cos(2 * np.pi * days / 365.25) + rush
    for seed in range(3):
        values = 200 * np.exp(usual + 0.05 * noise(seed, len(days))) * np.where(days < 640, 1, 0.8)
        [change] = segment(values, season=[7, 365.25]).changes
        [effect] = change.effects
        assert (change.index, effect.after.mean / effect.before.mean) == pytest.approx((640, 0.8), rel=0.02)


def test_long_white_noise_expects_few_changes():
    """Without a change, the mean of the posterior odds of one is about the prior's, and seldom near it."""
    assert sum(segment(noise(seed, 30_000)).probability[1:].sum() for seed in range(6)) < 0.8
