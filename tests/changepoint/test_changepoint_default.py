"""The default model: what it must find, and what must not fool it."""

import numpy as np
import pytest

from quivers.changepoint import OnlineDetector, segment
from quivers.errors import DataError

from support.series import cover, is_timely, noise, wandering, with_changes, with_shift

STEP = noise(3, 400) + 4 * (np.arange(400) >= 250)


@pytest.fixture(params=["offline", "online"])
def changes(request):
    return lambda x: (segment(x) if request.param == "offline" else OnlineDetector().run(x)).changepoints


def test_cover_on_synthetic_series():
    series = map(with_changes, range(100))
    assert np.mean([cover([truth], segment(x).changepoints, len(x)) for x, truth in series]) >= 0.88


def test_white_noise_has_no_changes():
    assert sum(bool(segment(noise(seed, 500)).changepoints) for seed in range(100)) <= 2


def test_false_alarms_are_rare():
    assert sum(bool(OnlineDetector().run(noise(seed, 3000)).alarms) for seed in range(100)) <= 5


def test_a_shift_raises_a_timely_alarm():
    assert sum(is_timely(OnlineDetector().run(x).alarms, change) for x, change in map(with_shift, range(100))) >= 95


@pytest.mark.parametrize("at", [0, 1, 2, 100, 251, 399])
def test_a_wild_value_is_no_change(changes, at):
    assert changes(np.where(np.arange(400) == at, 1e6, STEP)) == pytest.approx([250], abs=2)


@pytest.mark.parametrize("at", [0, 1, 3])
def test_a_moderate_outlier_among_the_first_values_is_no_change(changes, at):
    assert changes(np.where(np.arange(400) == at, 12, STEP)) == pytest.approx([250], abs=2)


def test_history_survives_a_wild_value():
    detector = OnlineDetector()
    assert detector.run([*STEP[:200], 1e6, *STEP[200:210]]).map_run_length[-1] == 211
    low, high = detector.forecast().interval(0.9)
    assert (low.item(), high.item()) == pytest.approx((-1.7, 1.7), abs=0.4)
    assert detector.forecast().log_prob(0.3) == pytest.approx(detector.update(0.3).log_predictive)


@pytest.mark.parametrize("size", [30, 1e6])
def test_a_huge_shift_is_one_change(changes, size):
    assert changes(noise(4, 400) + size * (np.arange(400) >= 250)) == [250]
    assert changes(noise(4, 400) * size ** (np.arange(400) >= 250)) == pytest.approx([250], abs=2)


def test_scale_and_offset_do_not_matter(changes):
    for values, _ in map(with_changes, range(5)):
        assert changes(values) == changes(values * 1e9 + 1e12) == changes(values * 1e-9)


def test_constant_values_invent_nothing(changes):
    assert changes(np.full(500, 7.3)) == changes([1.0]) == changes([1.0, 2.0]) == changes([np.nan] * 9) == []
    assert changes([0.0] * 100 + [5.0] * 100) == [100]
    assert changes([0.0] * 100 + [1e6] + [0.0] * 100) == []
    stretch = changes(np.concatenate([noise(5, 200), np.zeros(300), noise(6, 200)]))
    assert all(min(abs(at - 200), abs(at - 500)) <= 5 for at in stretch)


def test_rounded_values_invent_nothing(changes):
    assert changes((0.4 * noise(7, 2000)).round()) == []


@pytest.mark.parametrize("slope", [0.01, 1.0, 1000.0])
def test_a_trend_is_no_change(changes, slope):
    assert changes(noise(8, 1000) + slope * np.arange(1000)) == changes(slope * np.arange(1000)) == []


def test_wandering_is_mostly_no_change_offline():
    found = [len(segment(wandering(seed, 1000, 0.8)).changepoints) for seed in range(10)]
    assert np.mean(found) < 0.4


@pytest.mark.parametrize("correlation", [0.5, 0.8, 1.0])
def test_wandering_raises_few_alarms_and_hides_no_jump(correlation):
    series = [wandering(seed, 500, correlation) for seed in range(20)]
    assert np.mean([len(OnlineDetector().run(x).alarms) for x in series]) < 1
    assert sum(is_timely(OnlineDetector().run(x + 10 * (np.arange(500) >= 300)).alarms, 300) for x in series) >= 18


def test_a_wandering_forecast_follows_the_last_value():
    detector, values = OnlineDetector(), np.append(wandering(0, 2000, 0.9), [1, 2, 3, 4])
    detector.run(values)
    low, high = detector.forecast().interval(0.9)
    assert [low.item(), detector.forecast().mean.item(), high.item()] == pytest.approx([1.95, 3.6, 5.25], abs=0.3)


def test_rare_events_are_no_change(changes):
    counts = [np.random.default_rng(seed).poisson(0.1, 500) for seed in range(30)]
    assert sum(bool(changes(x)) for x in counts) <= 3


@pytest.mark.parametrize("period", [7, 12, 24])
def test_a_season_hides_no_step_offline(period):
    season = noise(0, 500) + 5 * np.sin(2 * np.pi * np.arange(500) / period)
    assert segment(season).changepoints == []
    assert segment(season + 5 * (np.arange(500) >= 250)).changepoints == pytest.approx([250], abs=period / 2)


def test_steps_without_noise_are_changes(changes):
    assert changes(np.repeat([0.0, 5, 0, 5, 12], 60)) == [60, 120, 180, 240]


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e160, 1e300])
def test_scales_whose_squares_overflow_are_refused(changes, scale):
    with pytest.raises(DataError, match="too large or too small"):
        changes(STEP * scale)


def test_values_may_die_away_to_nothing(changes):
    assert len(changes(np.append(STEP, 1e-200 * noise(1, 600)))) == 2


def test_online_uses_only_the_past():
    assert OnlineDetector().run(STEP[:100]).log_predictive.equal(OnlineDetector().run(STEP).log_predictive[:100])


def test_several_series_with_gaps(changes):
    values = np.column_stack([STEP, 1e6 * noise(9, 400)])
    values[::7, 0] = values[100:130] = np.nan
    assert changes(values) == [250]


def test_parameters_describe_each_segment():
    first, second = segment(np.append(noise(10, 300), 20 + 0.5 * np.arange(300) + 3 * noise(11, 300))).segments
    assert (first.stop, first.parameters["level"]) == (300, pytest.approx(0, abs=0.3))
    expected = {"level": pytest.approx(20, abs=1.5), "slope": pytest.approx(0.5, abs=0.01), "sd": pytest.approx(3, 0.2)}
    assert {name: x.item() for name, x in second.parameters.items()} == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [([], "no values"), ([1, np.inf], "inf in row 1"), ([1, "x"], "'x' in row 1"), (3.0, "must be a sequence")],
)
def test_bad_series_are_explained(values, message):
    with pytest.raises(DataError, match=message):
        segment(values)
