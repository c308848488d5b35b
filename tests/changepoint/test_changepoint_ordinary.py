"""The default model on what people monitor: odd noise, seasons, many columns and gaps, and what it says of changes."""

import json
import pickle
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats

from quivers.changepoint import ConstantHazard, OnlineDetector, log_evidence, segment, simulate
from quivers.changepoint.effects import Effect, level_at
from quivers.changepoint.ranks import log_rank_factor
from quivers.errors import DataError, QuiversError

from support.segments import CASES
from support.series import KINDS, claims, errors, from_the_model, noise, ordinary, wandering
from support.truth import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def step(length, at, size):
    return size * (np.arange(length) >= at)


def monitored(length):
    """Two columns: a daily cycle with a slow path, and wandering. Each steps, at 420 and 460."""
    time = np.arange(float(length))
    white, other = stats.norm.ppf((np.sin([time**2, time**2 / 3]) * 1e4) % 1 * 0.998 + 0.001)
    cycle = 8 * np.sin(2 * np.pi * time / 12.5) + white + 15 * (other > 0.8) + step(length, 420, 7)
    return {"load": cycle, "heat": np.convolve(other[::-1], 0.8 ** np.arange(30))[:length] + step(length, 460, 20)}


@pytest.fixture(params=["offline", "online"])
def changes(request):
    def find(values, elapsed=None, **options):
        if request.param == "offline":
            return segment(values, elapsed=elapsed, **options).changes
        return OnlineDetector(**options).run(values, elapsed).changes

    return find


def test_ordinary_series_are_mostly_right(changes):
    wrong = []
    for kind in KINDS:
        for seed in (0, 1, 2, 3):
            values, truth, settled = ordinary(kind, seed)
            if any(errors(truth, [each.index for each in changes(values) if each.index >= settled])):
                wrong.append(kind)
    assert len(wrong) <= 0.1 * 4 * len(KINDS), wrong
    assert all(wrong.count(kind) <= 2 for kind in wrong), wrong


def test_probabilities_are_calibrated():
    found = [claim for x, truth in map(from_the_model, range(200)) for claim in claims(segment(x).changes, truth)]
    chances, is_real = np.array(found).T
    doubtful = chances < 0.95
    assert doubtful.sum() > 25
    assert abs((is_real - chances)[doubtful].sum()) < 4 * np.sqrt((chances * (1 - chances))[doubtful].sum())
    assert is_real[~doubtful].mean() > 0.97


def test_a_burst_is_counted_once_in_a_probability():
    values = noise(0, 120) + 3.4 * np.isin(np.arange(120), [60, 61, 62, 63])
    result = segment(values, hazard=15)
    draws = result.sample(4000, seed=0)
    shares = np.array([np.mean([any(abs(at - near) <= 5 for at in draw) for draw in draws]) for near in range(10, 120)])
    assert result.lattice.nearby[10:] == pytest.approx(shares, abs=5 * 0.5 / 4000**0.5)
    assert result.probability[56:67].sum() > shares[51] + 0.2
    assert [each.probability for each in result.changes] == result.lattice.nearby[result.changepoints].tolist() != []


@pytest.mark.parametrize("values", [np.arange(11.0), np.array([0.0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 7])])
def test_the_rank_factor_has_a_mean_of_1_over_all_orders(values):
    orders = [np.isin(np.arange(11), later) for later in combinations(range(11), 4)]
    assert np.mean([np.exp(log_rank_factor(values, order)) for order in orders]) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["skewed", "sparse counts"])
def test_odd_noise_is_no_change_after_a_real_one(kind):
    cases = [ordinary(kind, seed) for seed in range(1, 40, 2)]
    assert sum(any(errors(truth, segment(values).changepoints)) for values, truth, _ in cases) <= 1


def test_an_alarm_waits_for_the_ranks_through_a_restart():
    values = np.append(np.random.default_rng(9).poisson(0.15, 22), 4 + np.arange(20) % 2) * 1.0
    run, stepwise, alarms, has_waited = OnlineDetector().run(values), OnlineDetector(), [], False
    for value in values:
        alarms += filter(None, [stepwise.update(value).alarm])
        saved, stepwise = json.loads(json.dumps(stepwise.state_dict())), OnlineDetector()
        has_waited |= bool(saved["stream"]["doubts"])
        stepwise.load_state_dict(saved)
    assert has_waited
    assert alarms == run.alarms
    assert [(each.changepoint, each.detected_at < 28) for each in alarms] == [(22, True)]


def test_a_slow_drift_is_seldom_a_change():
    series = (noise(seed, 1000) + 0.06 * noise(seed + 100, 1000).cumsum() for seed in range(30))
    assert sum(bool(segment(values).changepoints) for values in series) <= 3


def test_seasonal_counts_that_double_raise_one_alarm():
    cases = [ordinary("seasonal counts", seed) for seed in range(1, 20, 2)]
    found = [errors(truth, [at for at in OnlineDetector().run(x).changepoints if at >= s]) for x, truth, s in cases]
    assert sum(map(any, found)) <= 2


@pytest.mark.parametrize("width", [1, 3])
def test_the_evidence_is_that_of_the_whole_model(width):
    changes = 8 * (step(600, 150, 1) - step(600, 410, 2)) + 6 * np.sin(np.arange(600) / 2)
    values, hazard = noise(0, (600, width)) + changes[:, None], ConstantHazard(100)
    found = log_evidence(values, hazard=hazard)
    assert found.item() == segment(values, hazard=hazard).log_evidence
    # The season is found, so little more than the noise's own entropy is left.
    assert found.item() / values.size == pytest.approx(stats.norm.logpdf(1), abs=0.1)
    above, below = (segment(values, hazard=1 + 99 * np.exp(-shift)).log_evidence for shift in (0.01, -0.01))
    found.backward()
    assert hazard.logit.grad.item() == pytest.approx((above - below) / 0.02, rel=0.05)


def test_a_simulation_has_what_was_learnt():
    fitted = segment(np.column_stack([*monitored(420).values()]))
    drawn = simulate(fitted, 1500, 1e9, seed=0)
    first = segment(drawn.values).lattice.noises[0]
    assert first.seasons[0].period == pytest.approx(12.5, rel=0.01)
    assert max(first.humps).offset == pytest.approx(15, abs=1)
    # A wandering segment draws its coefficients, and about one in ten is nearly white.
    assert sum(segment(simulate(fitted, 500, 1e9, seed=x).values[:, 1]).lattice.noises[0].wanders for x in range(9)) > 4
    assert drawn.values.equal(simulate(fitted, 1500, 1e9, seed=0).values)


def test_a_simulation_has_its_hazard_and_its_segments():
    drawn = simulate(None, 20_000, 100, seed=0)
    assert len(drawn.changepoints) == pytest.approx(200, abs=4 * 200**0.5)
    standard = [
        (drawn.values[x.start : x.stop] - level - slope * torch.arange(x.stop - x.start)) / sd
        for x in drawn.segments
        for level, slope, sd in [x.parameters.values()]
    ]
    assert np.quantile(torch.cat(standard), [0.16, 0.5, 0.84]) == pytest.approx([-1, 0, 1], abs=0.1)
    with pytest.raises(QuiversError, match="`data` is for a segment program"):
        simulate(None, 10, data={"x": [1.0] * 10})


def test_a_change_names_its_columns_and_sizes(changes):
    values = {name: noise(at, 300) * (at + 1) for at, name in enumerate("abcdef")}
    values["b"] += 100 + step(300, 200, 12)
    values["e"] -= step(300, 200, 30)
    [change] = changes(values)
    assert (change.index, [(each.column, each.name) for each in change.effects]) == (200, [(1, "b"), (4, "e")])
    assert (change.effects[0].before.mean, change.effects[0].before.sd) == pytest.approx((100, 2), abs=0.5)
    for effect, size in zip(change.effects, (12, -30), strict=True):
        low, high = effect.interval(0.999)
        assert low < size < high
        assert effect.probability > 0.9


def test_faint_shifts_in_many_columns_add_up(changes):
    values = noise(0, (200, 20)) + step(200, 120, 0.6)[:, None]
    assert [each.index for each in changes(values)] == pytest.approx([120], abs=3)


@pytest.mark.parametrize("correlation", [0.0, 0.7])
def test_intervals_cover_the_difference(correlation):
    times, covered = np.arange(80.0), 0
    for seed in range(300):
        before, after = (level_at(0.0, wandering(2 * seed + side, 80, correlation), times) for side in (0, 1))
        low, high = Effect(0, None, 1.0, before, after).interval(0.9)
        covered += low < 0 < high
    assert 0.9 - 4 * 0.0174 < covered / 300 < 0.99


def test_seasons_need_not_be_whole_and_may_be_two(changes):
    time = np.arange(900)
    values = (
        noise(0, 900) + 6 * np.sin(2 * np.pi * time / 7.3) + 5 * np.sin(2 * np.pi * time / 52.18) + step(900, 700, 4)
    )
    assert sorted(segment(values).seasons[0]) == pytest.approx([7.3, 52.18], rel=0.005)
    for season in (None, [7.3, 52.18]):
        [change] = [each for each in changes(values, season=season) if season or each.index > 160]
        assert (change.index, change.effects[0].difference) == pytest.approx((700, 4), abs=2)


def test_alternating_levels_are_a_season_from_their_third_cycle(changes):
    values = noise(0, 500) + 6 * (np.arange(500) // 50 % 2)
    assert {100, 150, 200, 250} <= {each.index for each in changes(values[:300])}
    assert [each.index for each in changes(values) if each.index > 360] == []
    assert len(changes(values, season=False)) == 9
    assert changes(values, season=100) == []


def test_trends_and_seasons_run_on_through_gaps(changes):
    elapsed = np.random.default_rng(0).choice([1, 1, 1, 2], 600)
    elapsed[[300, 450]] = 110, 37
    time = elapsed.cumsum()
    values = noise(1, 600) + 0.2 * time + 6 * np.sin(2 * np.pi * time / 24) + step(600, 520, 6)
    assert [each.index for each in changes(values, elapsed) if each.index > 80] == [520]


def test_a_gap_is_the_same_as_missing_values():
    kept = np.r_[0:100, 160:260]
    values = np.full(260, np.nan)
    values[kept] = noise(0, 200) + step(200, 100, 0.7)
    whole, short = segment(values), segment(values[kept], elapsed=np.diff(kept, prepend=-1))
    assert short.probability.numpy() == pytest.approx(whole.probability[kept].numpy(), abs=0.03)
    assert short.probability[100] > 5 * short.probability[[99, 101]].max()


def test_wandering_forgets_its_last_value_over_a_gap():
    def log_predictive(value, elapsed):
        detector = OnlineDetector(hazard=1e6)
        detector.run(np.append(wandering(0, 2000, 0.9), [1, 2, 3, 4]))
        return detector.update(value, elapsed).log_predictive

    assert log_predictive(3.6, 1) == pytest.approx(stats.norm.logpdf(0), abs=0.2)
    assert log_predictive(-2.0, 500) == pytest.approx(stats.norm(0, 0.19**-0.5).logpdf(-2), abs=0.3)


def test_growth_is_no_change(changes):
    assert changes(np.exp(0.02 * np.arange(400) + 0.05 * noise(0, 400))) == []


def test_a_restart_or_single_steps_change_nothing():
    values, elapsed = np.column_stack(list(monitored(480).values())), 1 + (np.arange(480) == 470)
    whole = OnlineDetector(season=12.5)
    run, stepwise, steps = whole.run(values, elapsed), OnlineDetector(season=12.5), []
    for at, (value, gap) in enumerate(zip(values, elapsed, strict=True)):
        steps.append(stepwise.update(value, gap))
        if at % 97 == 0:
            saved, stepwise = json.dumps(stepwise.state_dict()), OnlineDetector()
            stepwise.load_state_dict(json.loads(saved))
            stepwise = pickle.loads(pickle.dumps(stepwise))
    assert [each.log_predictive for each in steps] == run.log_predictive.tolist()
    assert [each.alarm for each in steps if each.alarm] == run.alarms != []
    assert stepwise.state_dict() == whole.state_dict()


def test_a_run_outlasts_the_history():
    values = noise(0, 12_000) + 4 * np.sin(2 * np.pi * np.arange(12_000) / 24)
    detector = OnlineDetector(season=24)
    assert detector.run(values).map_run_length[-1] > 11_990
    assert detector.forecast().mean.item() == pytest.approx(0, abs=0.2)
    assert detector.forecast().log_prob(0.5) == pytest.approx(detector.update(0.5).log_predictive)


def test_a_version_1_state_keeps_its_alarm_and_its_segment():
    values = np.column_stack([np.sin(np.arange(300.0) ** 2), 100 * np.cos(np.arange(300.0) ** 2 / 3)])
    values += np.column_stack([step(300, 60, 5), step(300, 200, 600)])
    detector = OnlineDetector.load(FIXTURES / "alarmed_detector_v1.json")
    assert (detector.position, detector.run_length_posterior().argmax()) == (150, 90)
    [change] = detector.run({"b": values[150:, 1], "a": values[150:, 0]}).changes
    [effect] = change.effects
    assert (change.index, effect.name, effect.before.count) == (200, "b", 140)
    assert effect.before.sd == pytest.approx(values[60:200, 1].std(), rel=0.1)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_an_older_state_goes_on(version):
    values = monitored(480)
    detector = OnlineDetector.load(FIXTURES / f"default_detector_v{version}.json")
    assert (detector.position, detector.seasons[0]) == (400, [pytest.approx(12.5, rel=0.01)])
    changes = detector.run({name: each[400:] for name, each in values.items()}).changes
    assert [each.index for each in changes] == pytest.approx([420, 460], abs=3)
    assert [max(each.effects, key=lambda x: x.probability).name for each in changes] == ["load", "heat"]
    # The model of version 4 also names the other column at the first, with or without a restart.
    assert version == 4 or all(len(each.effects) == 1 for each in changes)


def correlated():
    """Three sensors at each minute, of which the first shifts a little at 100."""
    common, *own = stats.norm.ppf((np.sin(np.arange(130.0) ** 2 / np.c_[[1, 3, 5, 7]]) * 1e4) % 1 * 0.998 + 0.001)
    table = {"a": common + 0.1 * own[0] + step(130, 100, 0.7), "b": common + 0.1 * own[1], "c": common + 0.1 * own[2]}
    return table | {"time": np.datetime64("2024-01-01T00:00") + np.arange(130)}


@pytest.mark.parametrize("version", [2, 3, 4])
def test_an_older_state_keeps_its_correlation(version):
    detector = OnlineDetector.load(FIXTURES / f"correlated_detector_v{version}.json")
    assert detector.position == 110
    [change] = detector.run({name: each[110:] for name, each in correlated().items()}).changes
    assert (change.index, change.effects[0].name) == (pytest.approx(100, abs=2), "a")


def test_bad_options_are_explained():
    for season in (1, "1d", [24, -1], np.nan):
        with pytest.raises(QuiversError, match="`season` is a period"):
            OnlineDetector(season=season)
    for elapsed, message in (
        ([1, -1, 1], "is -1 in row 1"),
        ([1, 1], "each of the 3 values"),
        ([1, np.nan, 1], "row 1"),
    ):
        with pytest.raises(DataError, match=message):
            segment([1.0, 2.0, 3.0], elapsed=elapsed)
    with pytest.raises(QuiversError, match="`season` is for the default model"):
        segment([1.0, 2.0], CASES["mean and precision"].model, season=7)


def test_an_outage_in_a_season_falls_to_zero(changes):
    time = np.arange(330)
    counts = np.random.default_rng(0).poisson(100 + 60 * np.sin(2 * np.pi * time / 24)) * (time < 300)
    effect = changes(counts)[-1].effects[0]
    assert (effect.before.mean, effect.after.mean) == pytest.approx((100, 0), abs=3)


@pytest.mark.parametrize(("after", "found"), [(1, []), (3, [30]), (10, [30]), (20, [30])])
def test_an_exact_step_is_no_hump(after, found):
    assert segment([1000] * 30 + [1100] * after).changepoints == found


@pytest.mark.parametrize(("before", "after"), [(10, 2), (5, 5), (3, 40), (6, 20)])
def test_an_exact_step_in_a_short_history_is_certain(before, after):
    [change] = segment([1000] * before + [1100] * after).changes
    assert (change.index, change.probability) == (before, pytest.approx(1, abs=0.01))


@pytest.mark.parametrize("at", [3, 4])
def test_a_warm_up_is_a_segment(at):
    assert segment(noise(0, 60) - step(60, at, 20)).changepoints == [at]


def test_a_short_random_walk_is_seldom_a_sure_change():
    found = [segment(noise(seed, 10 + seed % 21).cumsum()).changes for seed in range(200)]
    assert sum(any(each.probability > 0.9 for each in changes) for changes in found) <= 10


def test_a_smooth_curve_hides_no_step():
    time = np.arange(400)
    curve = 5000 * np.sin((time / 200) ** 2) + noise(0, 400)
    assert 250 in segment(curve + step(400, 250, 50), season=False).changepoints
    assert 250 not in segment(curve, season=False).changepoints


@pytest.mark.parametrize("kind", ["slow path", "errors"])
def test_a_rise_in_a_share_is_a_change(kind):
    found = 0
    for seed in range(5):
        rng = np.random.default_rng(seed)
        is_hit = rng.random(600) < 0.03 + step(600, 300, 0.27)
        values = is_hit * rng.exponential(0.05, 600) if kind == "errors" else 50 * is_hit + rng.normal(size=600)
        found += segment(values).changepoints == pytest.approx([300], abs=30)
    assert found >= 4


def test_a_counter_changes_its_rate():
    counter = np.random.default_rng(1).poisson(100 + step(400, 200, 30)).cumsum()
    assert segment(counter).changepoints == pytest.approx([200], abs=2)


def test_readings_at_one_time_share_its_noise():
    values, time = noise(0, 40).repeat(5) + 0.2 * noise(1, 200), np.arange(40).repeat(5)
    with pytest.warns(UserWarning, match="repeats"):
        assert segment(values, time=time).changepoints == []
    [change] = segment(values + step(200, 125, 6), elapsed=np.diff(time, prepend=-1)).changes
    assert (change.index, change.effects[0].after.count) == (125, 15)


def test_a_shift_shows_against_correlated_columns(changes):
    values = noise(0, (400, 1)) + 0.1 * noise(1, (400, 4))
    assert changes(values) == []
    values[250:, 2] += 0.4
    [change] = changes(values)
    assert (change.index, [each.column for each in change.effects]) == (pytest.approx(250, abs=2), [2])
    assert change.probability > 0.9


def test_the_column_that_shifted_is_named_even_of_two(changes):
    named = []
    for seed in range(12):
        values = noise(seed, (300, 1)) + 0.1 * noise(seed + 50, (300, 2))
        values[200:, seed % 2] += 0.4
        named += [seed % 2 in [x.column for x in each.effects] for each in changes(values) if abs(each.index - 200) < 9]
    assert sum(named) >= 10


def test_a_restart_keeps_the_correlation():
    values = noise(0, (130, 1)) + 0.1 * noise(1, (130, 3)) + step(130, 100, 1)[:, None] * [0.6, 0, 0]
    whole, stepwise = OnlineDetector(), OnlineDetector()
    run, alarms = whole.run(values), stepwise.run(values[:106]).alarms
    saved, stepwise = json.dumps(stepwise.state_dict()), OnlineDetector()
    stepwise.load_state_dict(json.loads(saved))
    alarms += filter(None, (stepwise.update(value).alarm for value in values[106:]))
    assert alarms == run.alarms != []
    assert stepwise.state_dict() == whole.state_dict()
