"""The default model on a stream that has yet to learn its seasons or drift, or has several readings at one time."""

import json

import numpy as np
import pytest
from scipy import stats

from quivers.changepoint import OnlineDetector, segment
from quivers.changepoint.drift import _follow
from quivers.changepoint.humps import is_white

from support.series import noise, wandering


def weeks(seed, length):
    """Hourly, with quiet weekends."""
    hours = np.arange(length)
    return (50 + 10 * np.sin(2 * np.pi * hours / 24)) * np.where(hours // 24 % 7 >= 5, 0.6, 1) + noise(seed, length)


def replicates(seed, sizes):
    """Readings that share most of their time's noise and rise at the 90th time, their steps, and the rise's index."""
    times = np.arange(120).repeat(sizes)
    values = noise(seed, 120)[times] + 0.2 * noise(seed + 100, len(times)) + 7 * (times >= 90)
    return values, np.diff(times, prepend=-1), int(times.searchsorted(90))


def test_a_week_that_is_given_raises_no_alarm_on_its_first_weekends():
    found = [OnlineDetector(season=[24, 168]).run(weeks(seed, 400)).changepoints for seed in range(5)]
    assert sum(map(bool, found)) <= 1


@pytest.mark.parametrize(("at", "delay"), [(70, 200), (230, 6)])
def test_a_change_is_told_once_another_week_can_be_compared(at, delay):
    values = weeks(0, 400) + 15 * (np.arange(400) >= at)
    [alarm] = OnlineDetector(season=[24, 168]).run(values).alarms
    assert alarm.changepoint == pytest.approx(at, abs=2)
    assert alarm.detected_at <= at + delay


def test_an_outage_in_the_first_week_does_not_wait():
    alarm = OnlineDetector(season=[24, 168]).run(weeks(0, 110) * (np.arange(110) < 80)).alarms[0]
    assert (alarm.changepoint, alarm.detected_at) == pytest.approx((80, 83), abs=3)


def test_a_season_longer_than_the_recent_values_is_found():
    steps, detector = np.arange(20_000), OnlineDetector()
    detector.run(10 * np.sin(2 * np.pi * steps / 5000) + noise(0, 20_000))
    assert detector.seasons == [[pytest.approx(5000, rel=0.01)]]


@pytest.mark.parametrize("sizes", [5, 1 + np.arange(120) ** 2 % 5])
def test_readings_at_one_time_count_as_one(sizes):
    right = 0
    for seed in range(5):
        values, elapsed, rise = replicates(seed, sizes)
        right += OnlineDetector().run(values, elapsed).changepoints == [rise]
    assert right >= 4


@pytest.mark.parametrize(
    ("values", "elapsed", "season"),
    [
        (*replicates(0, 1 + np.arange(120) ** 2 % 5)[:2], None),
        (weeks(0, 300) + 15 * (np.arange(300) >= 70), np.ones(300), [24, 168]),
        (noise(0, 300) + 8 * (np.arange(300) // 25 % 2), np.ones(300), None),
    ],
    ids=["replicates", "doubts", "turns"],
)
def test_a_restart_keeps_what_is_waiting(values, elapsed, season):
    whole, stepwise, steps = OnlineDetector(season=season), OnlineDetector(season=season), []
    run = whole.run(values, elapsed)
    for at, (value, gap) in enumerate(zip(values.tolist(), elapsed.tolist(), strict=True)):
        steps.append(stepwise.update(value, gap))
        if at % 23 == 0:
            saved, stepwise = json.dumps(stepwise.state_dict()), OnlineDetector()
            stepwise.load_state_dict(json.loads(saved))
    assert [each.log_predictive for each in steps] == run.log_predictive.tolist()
    assert [each.map_run_length for each in steps] == run.map_run_length.tolist()
    assert [each.alarm for each in steps if each.alarm] == run.alarms != []
    assert stepwise.state_dict() == whole.state_dict()


def test_a_week_that_begins_on_a_friday_raises_no_alarm_on_monday():
    hours = np.arange(96, 496)
    week = 100 + 20 * np.sin(2 * np.pi * hours / 24) - 25 * (hours // 24 % 7 >= 5)
    found = [OnlineDetector(season=[24, 168]).run(week + 2 * noise(seed, 400)).alarms for seed in range(15)]
    assert sum(map(bool, found)) <= 1


def test_seven_of_the_shortest_season_are_taken_for_a_week():
    steps = np.arange(5000)
    week = (100 + 30 * np.sin(2 * np.pi * steps / 288)) * np.where(steps // 288 % 7 >= 5, 0.6, 1)
    found = [OnlineDetector().run(week + 2 * noise(seed, 5000)).changepoints for seed in range(5)]
    assert sum(max(each, default=0) > 2100 for each in found) <= 1


def test_a_long_quiet_stream_seldom_alarms():
    assert sum(bool(OnlineDetector().run(noise(seed, 20_000)).alarms) for seed in range(12)) <= 3


def test_a_slow_drift_seldom_alarms():
    drifts = (noise(seed, 400) + 0.15 * noise(seed + 1000, 400).cumsum() for seed in range(60))
    assert sum(bool(OnlineDetector().run(values).alarms) for values in drifts) <= 9


@pytest.mark.parametrize(
    ("change", "delay"),
    [(3.0 * (np.arange(200) >= 60), 10), (0.05 * (np.arange(350) - 200).clip(0), 80)],
    ids=["early step", "leak"],
)
def test_a_change_is_not_taken_for_drift(change, delay):
    at = int(np.argmax(change > 0))
    runs = [OnlineDetector().run(noise(seed, len(change)) + change) for seed in range(40)]
    assert sum(any(0 <= each.detected_at - at <= delay for each in run.alarms) for run in runs) >= 28


@pytest.mark.parametrize("way", [1, -1])
def test_the_evidence_for_a_drift_is_that_of_its_covariance(way):
    times, values, speed, found = np.cumsum(1.0 + np.arange(12) % 3), noise(0, 12), 0.3, np.empty(12)
    _follow(values, times, np.array([0.0, 1.0, speed**2, 0.0, 2 / (2 + speed**2), 0.0]), 1.0, way, 0, 12, found)
    moves, gaps, variance = np.diff(values), np.diff(times), 2 / (2 + speed**2)
    flat = 2 * np.eye(11) - np.eye(11, k=1) - np.eye(11, k=-1) + np.diag(speed**2 * gaps)
    sloped = flat + 0.3**2 / variance * np.outer(gaps, gaps)
    densities = [stats.multivariate_t(shape=variance * each, df=3).pdf(moves) for each in (flat, sloped)]
    assert found[-1 if way > 0 else 0] == pytest.approx(np.log(np.dot([0.75, 0.25], densities)))


def test_steps_in_white_noise_need_no_lesson():
    stepped = (noise(seed, 300) + 5 * (np.arange(300) >= 100) for seed in range(40))
    assert sum(is_white(values, np.array([100]), 1) for values in stepped) >= 22


@pytest.mark.parametrize(
    "values",
    [
        wandering(0, 300, 0.4),
        noise(0, 300) + 2 * np.sin(2 * np.pi * np.arange(300) / 4),
        noise(0, 300) + 8 * (noise(1, 300) > 0),
        np.exp(noise(0, 300)),
        noise(0, 300).round(),
    ],
    ids=["wandering", "season", "humps", "skewed", "rounded"],
)
def test_any_other_noise_gets_its_lesson(values):
    assert not is_white(values, np.zeros(0, np.int64), 1)


def office(seed, factor=1.0):
    """Hourly counts for five weeks, of which there are none outside office hours. They change in the last week."""
    hours = np.arange(840)
    is_open = (hours % 24 >= 9) & (hours % 24 < 17) & (hours // 24 % 7 < 5)
    return np.random.default_rng(seed).poisson(200 * is_open * np.where(hours < 700, 1, factor))


@pytest.mark.parametrize("factor", [0.0, 0.5])
def test_a_change_overnight_is_measured_in_office_hours(factor):
    online = [each for each in OnlineDetector().run(office(0, factor)).changes if each.index > 400]
    for [change] in (online, segment(office(0, factor)).changes):
        [effect] = change.effects
        assert change.index == 705
        assert (effect.before.mean, effect.after.mean) == pytest.approx((200, 200 * factor), abs=4 * effect.error)


def test_idle_hours_are_forecast_and_outlast_a_restart():
    detector, restored = OnlineDetector(), OnlineDetector()
    detector.run(office(1)[:672])
    restored.load_state_dict(detector.state_dict())
    assert restored.forecast().mean == 0
    assert restored.run(office(1)[672:681]).log_evidence == 0
    assert restored.forecast().mean.item() == pytest.approx(200, abs=10)


def test_rare_events_have_no_season_and_no_idle_hours():
    for seed in range(6):
        is_up = 1.0 * (np.random.default_rng(seed).random(800) > 0.01) * (np.arange(800) < 790)
        for values in (is_up, 1 - is_up):
            detector = OnlineDetector()
            assert detector.run(values).changepoints[-1] == pytest.approx(790, abs=1)
            assert detector.seasons == [[]]


def test_a_step_that_is_too_short_raises_no_alarms():
    elapsed = np.where(np.arange(400) < 10, 1, 600)
    assert sum(bool(OnlineDetector().run(noise(seed, 400), elapsed).alarms) for seed in range(10)) <= 1


def test_a_level_for_each_day_is_no_change():
    sun = np.sin((np.arange(720) % 24 - 6) / 12 * np.pi).clip(0).round(6)
    days = (sun * np.exp(0.15 * noise(seed, 30).repeat(24) + 0.04 * noise(seed + 9, 720)) for seed in range(6))
    assert sum(len(segment(each).changepoints) for each in days) <= 3


def test_an_outage_in_white_noise_is_not_taken_for_a_repeated_reading():
    for seed in range(10):
        [alarm] = OnlineDetector().run((100 + noise(seed, 410)) * (np.arange(410) < 400)).alarms
        assert (alarm.changepoint, alarm.detected_at) == (400, pytest.approx(402, abs=2))


@pytest.mark.parametrize("at", [558, 570, 640])
@pytest.mark.parametrize(("added", "factor"), [(30, 1), (0, 1.5)])
def test_a_step_on_a_season_that_multiplies_is_measured_at_its_own_hours(at, added, factor):
    usual, is_later = weeks(7, 660) - noise(7, 660), np.arange(660) >= at
    moves = (added + (factor - 1) * usual) * is_later
    run = OnlineDetector(season=[24, 168]).run(usual * np.exp(0.02 * noise(8, 660)) + moves)
    [(alarm, change)] = [each for each in zip(run.alarms, run.changes, strict=True) if abs(each[0][0] - at) < 2]
    assert change.effects[0].difference == pytest.approx(moves[at : alarm.detected_at + 1].mean(), abs=3)


def test_an_outage_on_a_season_falls_to_zero():
    hours = np.arange(330)
    values = (40 + 25 * np.sin(2 * np.pi * hours / 24) + noise(3, 330)) * (hours < 318)
    assert OnlineDetector(season=24, threshold=0.8).run(values).changes[-1].effects[0].after.mean == 0


@pytest.mark.parametrize("at", [98, 108, 114])
def test_a_step_before_the_first_weekend_does_not_make_the_second_a_change(at):
    values = weeks(4, 400) + 18 * (np.arange(400) >= at)
    assert OnlineDetector(season=[24, 168]).run(values).changepoints == pytest.approx([at], abs=2)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("gap", [700, 3000])
def test_one_wild_value_after_a_long_gap_is_no_change(gap, columns):
    values, elapsed = noise(9, 260 * columns).reshape(260, columns), np.where(np.arange(260) == 240, gap, 1)
    values[240, 0] += 30
    assert not OnlineDetector().run(values, elapsed).alarms
    values[241:, 0] += 30
    [change] = OnlineDetector().run(values, elapsed).changes
    assert change.index == 240 and np.isfinite(change.effects[0].error)
