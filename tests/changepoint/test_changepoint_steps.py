"""The size of a step in a column that wanders, against dense linear algebra and steps of known size."""

import numpy as np
import pytest
from conftest import SEED
from scipy import signal, stats

from quivers.changepoint import Effect, detect, segment
from quivers.changepoint.findings import LeastChange, describe, directions
from quivers.changepoint.steps import _products, levels_around, steady_trend

from support.series import noise

NOISES = {
    "autoregression": lambda random, n: signal.lfilter([1], [1, -0.9], random.normal(size=n)),
    "random walk": lambda random, n: random.normal(size=n).cumsum(),
    "drift": lambda random, n: random.normal(size=n) + 0.15 * random.normal(size=n).cumsum(),
}


def effect_of(values, at):
    times = np.arange(len(values), dtype=float)
    return Effect(0, None, 1.0, *levels_around(at, (values[:at], times[:at]), (values[at:], times[at:])))


def test_products_match_the_dense_covariance_at_uneven_times():
    random = np.random.default_rng(SEED)
    times, columns = random.integers(0, 4, 30).cumsum().astype(float), random.normal(size=(30, 3))
    memories, shares = np.array([[2.0], [300.0]]), np.array([[5.0], [0.01]])
    found = _products(columns, np.diff(times, prepend=-np.inf), np.ones(30), memories, shares)
    for memory, share, products, log_determinant in zip(memories, shares, *found, strict=True):
        covariance = np.eye(30) + share / (1 - np.exp(-2 / memory)) * np.exp(-abs(times - times[:, None]) / memory)
        np.testing.assert_allclose(products, columns.T @ np.linalg.solve(covariance, columns), atol=1e-9)
        assert log_determinant == pytest.approx(np.linalg.slogdet(covariance)[1])


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("after", [4, 150])
def test_a_step_is_measured_to_about_one_move_and_its_interval_holds_it(kind, after):
    random, count = np.random.default_rng(SEED), 100
    step = 10.0 * (np.arange(150 + after) >= 150)
    effects = [effect_of(NOISES[kind](random, len(step)) + step, 150) for _ in range(count)]
    assert np.mean([(each.difference - 10) ** 2 for each in effects]) < 1.2 * stats.chi2(count).isf(1e-6) / count
    assert sum(low < 10 < high for low, high in map(Effect.interval, effects)) >= stats.binom(count, 0.9).ppf(1e-6)


def test_two_values_after_a_step_have_a_useful_interval():
    random, count = np.random.default_rng(SEED), 300
    step = 10.0 * (np.arange(52) >= 50)
    low, high = np.transpose([effect_of(random.normal(size=52) + step, 50).interval() for _ in range(count)])
    assert np.count_nonzero((low < 10) & (high > 10)) >= stats.binom(count, 0.95).ppf(1e-6)
    # If the noise were known, it would reach 1.41 to each side.
    assert np.median(high - low) / 2 < 2


def test_a_jump_is_told_however_far_the_new_trend_has_gone():
    steps = np.arange(400)
    values = np.random.default_rng(SEED).normal(size=400) + (steps >= 100) * (15 + 0.5 * (steps - 100))
    found = describe(effect_of(values, 100))
    assert (found["what"], found["change"]) == ("level", pytest.approx(15, abs=3))


@pytest.mark.parametrize(("gap", "after", "before"), [(20, 200, 170), (20, 160, 150), (5000, 200, 150)])
def test_a_trend_is_not_carried_beyond_the_values(gap, after, before):
    times, errors = np.arange(50.0), 0.1 * np.random.default_rng(SEED).normal(size=(2, 50))
    sides = (100 + times + errors[0], times), (after + errors[1], 50 + gap + times)
    assert levels_around(50 + gap, *sides)[0].mean == pytest.approx(before, abs=2)


def test_a_few_values_after_a_turn_have_a_finite_interval():
    moves = np.random.default_rng(SEED).normal(size=207) + np.repeat([3, 0], [200, 7])
    found = describe(effect_of(moves.cumsum(), 200))
    assert np.isfinite([found["lower"], found["upper"]]).all()


@pytest.mark.parametrize("at", [38, 39, 41, 42])
def test_a_jump_is_measured_although_the_change_was_put_beside_it(at):
    walk = np.random.default_rng(SEED).normal(size=80).cumsum()
    assert effect_of(walk + 100 * (np.arange(80) >= 40), at).difference == pytest.approx(100, abs=10)


def test_a_step_against_the_wandering_keeps_its_direction():
    walk = 500 + np.random.default_rng(SEED).normal(size=400).cumsum() + 0.5 * np.minimum(np.arange(400), 200)
    report = detect(walk - 25 * (np.arange(400) >= 200))
    [row] = [row for row in report.effects if row["index"] == 200]
    assert report.fails("decrease") and row["what"] == "level"
    assert abs(row["before"] - walk[199]) < 5 and abs(row["change"] + 25) < 7


def test_the_spread_of_a_random_walk_is_that_of_its_moves():
    moves = np.random.default_rng(SEED).normal(size=800) * np.repeat([1, 3], 400)
    moves[400] = 0
    moves[400:] -= moves[400:].mean() * (np.arange(400) > 0)
    moves[:400] -= moves[:400].mean()
    found = describe(effect_of(moves.cumsum(), 400))
    assert (found["what"], found["direction"]) == ("spread", "increase")
    assert [found["before"], found["after"]] == pytest.approx([moves[1:400].std(), moves[401:].std()])


def test_a_series_that_has_stopped_is_named():
    table = dict(zip("ab", np.random.default_rng(SEED).normal(size=(2, 60)), strict=True))
    table["b"][45:] = np.nan
    with pytest.warns(UserWarning, match="b has stopped: it has no values in its last 15 rows"):
        detect(table, each=True)


TIMES = np.arange(1.0, 301)
CURVES = {
    "power law": 400 * TIMES**-0.6,
    "logarithm": -80 * np.log(TIMES),
    "decay": 500 * np.exp(-TIMES / 60),
    "logistic": 300 / (1 + np.exp((150 - TIMES) / 30)),
}


@pytest.mark.parametrize("curve", CURVES)
def test_a_step_on_a_curve_is_measured_beside_it(curve):
    random, count, truth = np.random.default_rng(SEED), 40, CURVES[curve]
    effects = [effect_of(truth + random.normal(size=300) + 8 * (TIMES > 180), 180) for _ in range(count)]
    # Quadratics through 30 values on each side would have a variance of 0.6.
    assert np.mean([(each.difference - 8) ** 2 for each in effects]) < 0.6 * stats.chi2(count).isf(1e-6) / count
    assert sum(low < 8 < high for low, high in map(Effect.interval, effects)) >= stats.binom(count, 0.92).ppf(1e-6)
    assert np.mean([each.before.mean for each in effects]) == pytest.approx(truth[180], abs=0.7)
    assert np.mean([each.before.slope for each in effects]) == pytest.approx(np.gradient(truth)[180], abs=0.12)
    assert {describe(each)["what"] for each in effects} == {"level"}


@pytest.mark.parametrize(("rate", "factor"), [(-0.03, 1.3), (0.025, 0.75)])
def test_exponential_growth_is_a_trend_and_its_steps_are_percentages(rate, factor):
    truth = 50 * np.exp(rate * TIMES) * np.where(TIMES > 200, factor, 1)
    report = detect(truth * np.exp(0.01 * noise(3, 300)))
    [effect], [trend] = report.effects, report.trends
    assert (effect["what"], effect["percent"]) == ("level", pytest.approx(100 * (factor - 1), abs=2))
    assert (trend["before"], trend["after"]) == pytest.approx(truth[[200, -1]], rel=0.02)


def test_a_slope_is_that_at_the_change():
    """It has steepened to 4 and then drops to 3, which is still above its mean so far."""
    slopes = np.where(TIMES > 200, 3, TIMES / 50)
    found = describe(effect_of(slopes.cumsum() + 0.3 * np.random.default_rng(SEED).normal(size=300), 200))
    assert (found["what"], found["direction"]) == ("slope", "decrease")
    assert (found["before"], found["after"]) == pytest.approx((4, 3), abs=0.2)


def test_counts_that_die_out_stay_within_their_values():
    counts = np.random.default_rng(SEED).poisson(np.append(900 * np.exp(-TIMES[:120] / 15), [60] * 30)).astype(float)
    effect = effect_of(counts, 120)
    assert 0 <= effect.before.mean < 5 and abs(effect.after.mean - 60) < 15
    assert steady_trend(counts[:120], TIMES[:120]) == (pytest.approx(842, rel=0.2), pytest.approx(2.5, abs=2.5))


@pytest.mark.parametrize("climb", [np.linspace(0, 60, 80), np.linspace(0, 1, 80) ** 2 * 60])
@pytest.mark.parametrize("jump", [-20, 6])
def test_a_jump_does_not_hide_the_trend_that_sets_off_with_it(climb, jump):
    report = detect(200 + 0.5 * noise(4, 180) + np.append(np.zeros(100), jump + climb), min_change="5%")
    assert (report.fails("increase"), report.fails("decrease")) == (True, jump < 0)
    assert list(report) == ["value, 100", "value, 100, slope"][: 1 + (jump < 0)]
    assert report.effects[-1]["after"] == pytest.approx(60 / 79, abs=0.05)


def test_a_recovery_from_a_jump_is_no_new_trend():
    values = 200 + noise(4, 200) - np.append(np.zeros(100), 40 * np.exp(-TIMES[:100] / 25))
    assert [row["direction"] for row in LeastChange().describe(effect_of(values, 100))] == ["decrease"]


def test_a_short_history_does_not_hide_a_lasting_step():
    [effect] = detect(70 + noise(2, 56) + 25 * (np.arange(56) >= 6), min_length=12).effects
    assert (effect["index"], effect["direction"]) == (6, "increase")


def test_a_segment_has_the_level_and_slope_of_its_start():
    [whole] = segment(20 * np.exp(0.02 * TIMES + 0.01 * noise(3, 300))).segments
    assert (whole.parameters["level"], whole.parameters["slope"]) == pytest.approx((20.4, 0.408), rel=0.02)


WARM_UPS = {
    "exponential": lambda x: np.exp(-x),
    "power": lambda x: (1 + x / 3) ** -4,
    "tanh": lambda x: 1 - np.tanh(x / 2),
}


def warm_up(kind, at, random):
    """Latencies of 40 ± 1 that start 150 higher, and have all but settled by `at`."""
    steps = np.arange(120)
    return 40 + 150 * WARM_UPS[kind](7 * steps / at) + random.normal(size=len(steps))


def ways_of(values, at):
    return {way for row in LeastChange().describe(effect_of(values, at)) for way in directions(row)} - {"any"}


@pytest.mark.parametrize("kind", WARM_UPS)
@pytest.mark.parametrize("at", [4, 6, 9, 14, 17, 30])
def test_the_end_of_a_warm_up_is_no_change_of_level(kind, at):
    random, count = np.random.default_rng(SEED), 30
    draws = [warm_up(kind, at, random) for _ in range(count)]
    assert np.median([abs(effect_of(x, at).before.mean - 41) for x in draws]) < 5
    assert sum(bool(ways_of(x, at)) for x in draws) <= stats.binom(count, 0.05).isf(1e-6)


@pytest.mark.parametrize("step", [-12, 12])
@pytest.mark.parametrize("at", [9, 14, 30, 100])
def test_a_step_after_a_warm_up_is_still_told(step, at):
    random, count, way = np.random.default_rng(SEED), 30, "increase" if step > 0 else "decrease"
    draws = (warm_up("exponential", min(at, 30), random) + step * (np.arange(120) >= at) for _ in range(count))
    assert sum(ways_of(x, at) == {way} for x in draws) >= stats.binom(count, 0.97).ppf(1e-6)


def test_a_curve_that_levels_off_is_told_by_its_mean_slope():
    found = describe(effect_of(warm_up("exponential", 10, np.random.default_rng(0)), 10))
    assert (found["what"], found["before"], found["after"]) == ("slope", pytest.approx(-15, abs=1), 0)


def test_a_short_line_is_not_carried_past_values_that_have_turned():
    values = np.append([90, 81, 69, 60, 51, 39, 31, 30], 70 + noise(0, 50))
    assert 24 < effect_of(values, 8).before.mean <= 30
