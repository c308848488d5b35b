"""The default model on a stream that has yet to learn its seasons, or that has several readings at one time."""

import json

import numpy as np
import pytest

from quivers.changepoint import OnlineDetector

from support.series import noise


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
