"""Seasons whose shape changes, at once or by degrees."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from quivers.changepoint import Monitor, OnlineDetector, detect, segment

from support.series import errors, noise, wandering

HOURS = np.arange(24 * 28)
DAY = 50 + 6 * np.sin(np.pi * HOURS / 12)
# The nightly job at 3 and 4 o'clock is first missed on the 18th day.
IS_NIGHT, MISSED = np.isin(HOURS % 24, [3, 4]), 17 * 24 + 3
JOB = 12 * IS_NIGHT * (HOURS < MISSED)


def test_a_nightly_peak_that_stops_is_a_change_in_that_part_of_the_day():
    covered, rest = 0, DAY[3:5].mean()
    for seed in range(12):
        [change] = segment(DAY + JOB + noise(seed, len(HOURS))).changes
        [effect] = change.effects
        assert (change.index, effect.part) == (MISSED, (24, 2, 0))
        assert (effect.before.mean, effect.after.mean) == pytest.approx((rest + 12, rest), abs=1.5)
        covered += effect.interval()[0] < -12 < effect.interval()[1]
    assert covered >= 9


def test_a_peak_that_stops_and_comes_back_is_two_changes():
    values = DAY + 12 * IS_NIGHT * ((HOURS < 24 * 9) | (HOURS > 24 * 19)) + noise(0, len(HOURS))
    changes = segment(values).changes
    assert [each.index for each in changes] == [24 * 9 + 3, 24 * 19 + 3]
    assert [each.effects[0].difference for each in changes] == pytest.approx([-12, 12], abs=1.5)


def test_it_is_found_in_one_of_two_columns_that_multiply_and_have_gaps():
    level = np.exp(0.01 * noise(1, len(HOURS)).cumsum())
    table = np.c_[DAY, (DAY + 4 * JOB) * level] * np.exp(0.02 * np.c_[noise(2, len(HOURS)), noise(3, len(HOURS))])
    is_kept = (noise(4, len(HOURS)) < 1.3) | IS_NIGHT
    [change] = segment(table[is_kept], elapsed=np.diff(HOURS[is_kept], prepend=-1)).changes
    assert (HOURS[is_kept][change.index], [each.column for each in change.effects]) == (MISSED, [1])


def test_a_shop_that_opens_on_saturdays_has_changed():
    days = np.arange(350)
    values = 80 - 30 * (days % 7 == 6) - 30 * (days % 7 == 5) * (days < 200) + 2 * noise(0, 350)
    [change] = segment(values).changes
    assert (change.index, change.effects[0].difference) == (201, pytest.approx(30, abs=2))


def test_a_season_that_grows_is_no_change_and_hides_no_step():
    time = np.arange(120)
    season = (3 + time / 5) * np.resize([1.0, 0.2, -1.0, -0.2], 120)
    found = [errors([70], segment(season + noise(seed, 120) + 5 * (time >= 70)).changepoints, 2) for seed in range(10)]
    assert (np.sum(found, 0) <= 2).all()


def test_a_season_that_keeps_its_shape_is_seldom_said_to_change_it():
    noises = [*(wandering(seed, len(HOURS), 0.8) for seed in range(8))]
    noises += [np.random.default_rng(seed).standard_t(2, len(HOURS)) for seed in range(8)]
    changes = (change for each in noises for change in segment(DAY + 12 * IS_NIGHT + each).changes)
    assert sum(bool(change.effects[0].part) for change in changes) <= 1


def test_a_stream_tells_it_once_within_a_few_cycles():
    runs = [OnlineDetector().run(DAY + JOB + noise(seed, len(HOURS))) for seed in range(10)]
    told = [
        [(x.changepoint, x.detected_at < MISSED + 7 * 24) for x in run.alarms if x.changepoint > 96] for run in runs
    ]
    assert told.count([(MISSED, True)]) >= 8


def test_a_stream_tells_the_same_value_by_value_and_across_restarts():
    values = DAY + 12 * (HOURS % 24 == 3) * (HOURS < MISSED) + noise(0, len(HOURS))
    values[::37] = np.nan
    whole, detector, alarms = OnlineDetector().run(values), OnlineDetector(), []
    for at, value in enumerate(values):
        alarms.append(detector.update(value).alarm)
        if at % 50 == 0:
            saved, detector = detector.state_dict(), OnlineDetector()
            detector.load_state_dict(saved)
    assert [*filter(None, alarms)] == list(whole.alarms)
    assert whole.changes[-1].effects[0].part


def test_a_nightly_job_that_starts_fails_a_guard_among_many_metrics():
    table = {f"host{at}": DAY + noise(at, len(HOURS)) for at in range(6)}
    table["host2"] += 12 * (HOURS % 24 == 3) * (HOURS >= MISSED)
    report, monitor = detect(table, each=True, min_change="5%", min_length=4), Monitor(each=True, min_length=4)
    [found], [told] = report.effects, [x for x in monitor.run(table) if x["changepoint"] > 96]
    assert (found["series"], found["index"], told["changepoint"]) == ("host2", MISSED, MISSED)
    for effect in found, *told["effects"]:
        assert (effect["what"], effect["part"]) == ("season", {"period": 24, "count": 1, "delay": 0})
        assert effect["change"] == pytest.approx(12, abs=2.5)
    assert [x.fails(way) for x in (report, monitor) for way in ("increase", "decrease")] == [True, False] * 2


@pytest.mark.parametrize(("seed", "at"), [(0, 98), (5, 110)])
def test_changes_of_shape_a_cycle_apart_keep_their_probabilities(seed, at):
    hours = np.arange(216)
    values = (np.random.default_rng(seed).random(24) ** 4)[(hours - (hours >= at)) % 24]
    assert min(change.probability for change in segment(values).changes) > 0.05


def test_a_phase_that_is_never_read_does_not_raise_the_level():
    steps, shape = np.arange(36), np.exp(3 * np.random.default_rng(9).normal(size=12))
    values = np.where(steps % 12, shape[steps % 12] * np.where(steps < 20, 1, 3), np.nan)
    [change] = segment(values, season=12).changes
    assert change.effects[0].before.mean == pytest.approx(shape[1:].mean(), rel=0.3)


def stored():
    """A weekly peak that stops at 200 before a step at 360, a warm-up, and steps that all go one way."""
    days = np.arange(400)
    white = stats.norm.ppf((np.sin(days**2.0 / np.c_[[1, 3, 5]]) * 1e4) % 1 * 0.998 + 0.001)
    week = np.resize([0, 3, 5, 4, 1, -6, -7], 400) + 15 * (days % 7 == 4) * (days < 200) + 9 * (days >= 360)
    return (white + np.array([week, 40 * np.log(days + 1), 5 * np.floor(days.clip(max=330) ** 1.3 / 110)])).T


def test_a_state_of_version_5_keeps_its_season_and_tells_no_change_again():
    detector = OnlineDetector.load(Path(__file__).parents[1] / "fixtures" / "reshaped_detector_v5.json")
    assert (detector.position, detector.seasons[0]) == (340, [7])
    changes = detector.run(stored()[340:]).changes
    [(index, size)] = [(change.index, x.difference) for change in changes for x in change.effects if x.column == 0]
    assert (index, size) == (360, pytest.approx(9, abs=2))
