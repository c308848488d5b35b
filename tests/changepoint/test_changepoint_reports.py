"""Times, and the reports of `detect`: sizes with their intervals, many series, and guarding a build."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from conftest import SEED
from scipy import stats

from quivers.changepoint import Monitor, OnlineDetector, detect, segment
from quivers.changepoint.roles import as_column
from quivers.changepoint.steps import step_p_value
from quivers.changepoint.times import Timeline, season_in_steps
from quivers.cli import main
from quivers.errors import QuiversError

from support.series import noise, wandering
from support.truth import ROOT

SEGMENTS = ROOT / "examples" / "source" / "segments"
STEPS = np.arange(120)
RISE = 100 + noise(0, 120) + 8 * (STEPS >= 70)
HOURS = pd.date_range("2024-01-01", periods=120, freq="h")
EPOCH = 1_700_000_000 + 60 * STEPS


def timeline(times):
    column = as_column("time", times)
    return Timeline.of(column).in_order(column, may_sort=False)


@pytest.mark.parametrize(
    ("times", "season", "steps"),
    [
        *((pd.date_range("2001-01-01", periods=40, freq=freq), "1y", 12) for freq in ("MS", "ME", "BME")),
        (pd.date_range("2001-01-01", periods=40, freq="QS"), "1y", 4),
        (pd.date_range("1901-01-01", periods=40, freq="YS"), "11y", 11),
        (pd.period_range("2001-01", periods=40, freq="M"), "1y", 12),
        (pd.bdate_range("2024-01-03", periods=40), "1w", 5),
        (pd.date_range("2024-03-01", periods=300, freq="D", tz="Europe/Berlin"), "1w", 7),
        (pd.bdate_range("2024-03-01", periods=300, tz="Australia/Sydney"), "1w", 5),
        ([f"{day:02}/01/2024" for day in range(1, 20)], "1w", 7),
        ([f"01/{month:02}/{year}" for year in (2023, 2024) for month in range(1, 13)], "1y", 12),
        ([100 * year + month for year in (2023, 2024) for month in range(1, 13)], "1y", 12),
        (EPOCH, "1h", 60),
        (1000 * EPOCH + STEPS * 37 % 400, "1d", 1440),
    ],
)
def test_calendars_count_in_even_steps(times, season, steps):
    found = timeline(times)
    assert found.elapsed() is None
    assert season_in_steps(season, found.clock) == [steps]


def test_a_daily_season_follows_the_wall_clock():
    times = pd.date_range("2024-03-25", "2024-11-05", freq="30min", tz="Europe/Berlin")
    for given in (times, pl.Series(times), times.astype(str), times.tz_localize(None)):
        phases = (timeline(given).elapsed().cumsum() - 1) % 48
        # Only the half hour that comes twice is out of place.
        assert np.count_nonzero(phases != 2 * times.hour + times.minute // 30) == 1
    assert timeline(times).elapsed(by_wall=False) is None


def test_a_gap_in_a_trend_is_no_change():
    kept = (STEPS < 50) | (STEPS >= 80)
    values = (2.0 * STEPS + noise(1, 120))[kept]
    assert segment(values).changepoints == [50]
    series = pd.Series(values, HOURS[kept])
    for data in (series, series.to_frame("y"), {"ts": EPOCH[kept], "y": values}):
        assert segment(data).changepoints == []
    assert segment(values, time=STEPS[kept]).changepoints == []
    assert not detect({"step": STEPS[kept], "y": values}, model=SEGMENTS / "trend.qvr").effects


def test_times_are_never_a_series():
    frame = pd.DataFrame({"when": HOURS, "y": RISE})
    result = pickle.loads(pickle.dumps(segment(frame)))
    assert (result.series.shape, result.times[result.changepoints[0]]) == ((120, 1), "2024-01-03T22:00")
    assert OnlineDetector().run(frame).alarms == OnlineDetector().run(RISE).alarms
    assert segment({"time": RISE, "memory": RISE[::-1]}).series.shape == (120, 2)


SPLIT = {"Date": HOURS.strftime("%d/%m/%Y"), "Time": HOURS.strftime("%H:%M")}


@pytest.mark.parametrize(
    ("times", "options", "time"),
    [
        (SPLIT, {"season": "1d"}, "03/01/2024 22:00"),
        ({"a": SPLIT["Date"], "b": SPLIT["Time"]}, {"time": "a,b"}, "03/01/2024 22:00"),
        ({"year": 2000 + STEPS // 12, "month": STEPS % 12 + 1}, {}, "2005-11"),
        ({"at": HOURS.astype(str), "day": HOURS.day, "hour": HOURS.hour}, {}, "2024-01-03 22:00:00"),
        ({"time": SPLIT["Time"]}, {"season": "1d"}, "22:00"),
        ({"when": EPOCH + 6000 * (STEPS > 40)}, {}, "1700010200"),
        ({"elapsed_s": STEPS + 500 * (STEPS > 40)}, {}, "570"),
        ({"build": STEPS + 500 * (STEPS > 40)}, {}, "None"),
    ],
)
def test_no_part_of_a_time_is_a_series(times, options, time):
    table = pd.DataFrame(times | {"ms": RISE})
    [effect], [alarm] = detect(table, **options).effects, Monitor(**options).run(table)
    assert (effect["index"], str(effect["time"]), effect["column"]) == (70, time, "ms")
    assert (alarm["changepoint"], str(alarm["time"]), [x["column"] for x in alarm["effects"]]) == (70, time, ["ms"])


def test_a_duration_named_like_a_time_is_a_series():
    table = {"elapsed": RISE, "build": RISE[::-1]}
    assert {each["series"] for each in detect(table, each=True).effects} == set(table)
    assert {each["column"] for alarm in Monitor().run(table) for each in alarm["effects"]} == set(table)


def test_times_that_are_close_are_readings_of_their_own():
    table = {"ts": np.where(STEPS == 70, EPOCH - 59, EPOCH), "ms": RISE}
    assert [each["index"] for each in detect(table).effects] == [70]
    assert [each["changepoint"] for each in Monitor().run(table)] == [70]


def test_a_long_table_without_its_key_gets_a_warning():
    table = {"name": ["parse", "render"] * 60, "ms": noise(0, 120)}
    with pytest.warns(UserWarning, match="--by name"):
        detect(table)
    with pytest.warns(UserWarning, match="--by name"):
        Monitor().run(table | {"ts": EPOCH[:60].repeat(2)})


def test_named_times_sort_the_rows():
    frame = pd.DataFrame({"when": HOURS, "y": RISE})
    assert detect(frame.sample(frac=1, random_state=0), time="when").effects[0]["change"] == pytest.approx(8, abs=1)
    with pytest.raises(QuiversError, match="goes back"):
        detect(frame[::-1])


def test_a_season_is_given_as_a_duration():
    values = RISE + 20 * np.sin(2 * np.pi * STEPS / 24)
    result = segment(pd.Series(values, HOURS), season="1d")
    assert (result.seasons, result.changepoints) == ([[24]], [70])
    for season, message in (("1d", "needs dates"), ("daily", "not the period")):
        with pytest.raises(QuiversError, match=message):
            segment(values, season=season)


@pytest.mark.parametrize("has_exposure", [False, True])
def test_intervals_cover_the_truth(has_exposure):
    """One long series that goes up and down. The visits move against the rate, so the sales alone would mislead."""
    generator, high = np.random.default_rng(0), np.arange(61 * 40) // 40 % 2
    if has_exposure:
        truth, visits = np.array([0.1, 0.2]), np.where(high, 200, 1000)
        data = {"visits": visits, "sales": generator.binomial(visits, truth[high])}
        effects = detect(data, model=SEGMENTS / "conversions.qvr", hazard=40).effects
    else:
        truth = np.array([50.0, 58.0])
        effects = detect(truth[high] + generator.standard_normal(len(high)), hazard=40, season=False).effects
    # Every other change, so that no two share a segment.
    rises = [each for each in effects if each["index"] % 80 == 40]
    assert len(rises) >= 27
    assert {each["direction"] for each in rises} == {"increase"}
    least = stats.binom.ppf(1e-4, len(rises), 0.95)
    assert sum(each["lower"] < truth[1] - truth[0] < each["upper"] for each in rises) >= least
    for side, level in zip(("before_interval", "after_interval"), truth, strict=True):
        assert sum(each[side][0] < level < each[side][1] for each in rises) >= least
    assert np.median([each["upper"] - each["lower"] for each in rises]) < (truth[1] - truth[0]) / 3


def test_false_discoveries_are_controlled_among_many_series():
    generator = np.random.default_rng(0)
    kinds = (generator.standard_normal, generator.standard_exponential, lambda size: generator.standard_t(3, size))
    table = {f"null{at}": kinds[at % 3](60) for at in range(200)}
    table |= {f"real{size}": generator.standard_normal(60) + size * (STEPS[:60] >= 30) for size in (4, 16, 8)}
    report = detect(table, each=True, season=False)
    found = [each["series"] for each in report.effects]
    assert [name for name in found if "real" in name] == ["real16", "real8", "real4"]
    assert len(found) <= 4
    assert report.to_polars()["q_value"].max() <= 0.05


@pytest.mark.parametrize("model", [None, SEGMENTS / "gaussian.qvr"])
def test_a_slow_path_is_no_discovery(model):
    generator = np.random.default_rng(SEED)
    is_slow = generator.random((200, 40)) < generator.uniform(0.03, 0.4, (200, 1))
    table = dict(enumerate(generator.standard_normal((200, 40)) + 10 * is_slow))
    table["real"] = noise(0, 40) + 20 * (STEPS[:40] >= 34)
    found = {each["series"] for each in detect(table, each=True, model=model).effects}
    assert "real" in found and len(found) <= 5
    # A path that one value in 20 takes would be taken by just the last two, or the first two, this often.
    [effect] = detect({"last": noise(0, 40) + 20 * (STEPS[:40] >= 38)}, each=True, model=model).effects
    assert effect["q_value"] == pytest.approx(2 * 0.05**2 * 0.95**38)


@pytest.mark.parametrize("seed", [SEED, 3])
def test_a_program_with_other_data_is_not_misled_by_overdispersion(seed):
    """With the second seed, a false change comes just before the true one."""
    generator = np.random.default_rng(seed)
    rates, visits = generator.beta(200, 800, (20, 60)), generator.integers(1000, 3000, 60)
    rates[0, 30:] += 0.2
    table = dict(enumerate(generator.binomial(visits, rates))) | {"visits": visits}
    found = {each["series"] for each in detect(table, each=True, model=SEGMENTS / "conversions.qvr").effects}
    assert "0" in found and len(found) <= 3


def run(tmp_path, frame, *options):
    frame.to_csv(tmp_path / "data.csv", index=False)
    return CliRunner().invoke(main, ["detect", str(tmp_path / "data.csv"), *options], catch_exceptions=False)


def test_a_long_table_goes_on_past_its_bad_series(tmp_path):
    commits, bad = [f"{at:05}e1" for at in STEPS], [*RISE[:-1], "oops"]
    series = {"parse": RISE, "flat": noise(2, 120), "bad": bad, "new": RISE[:2]}
    parts = (
        pd.DataFrame(zip(HOURS, commits, x, strict=False), columns=["date", "commit", "ms"]).assign(name=name)
        for name, x in series.items()
    )
    frame = pd.concat(parts).sample(frac=1, random_state=0)
    result = run(tmp_path, frame, "--by", "name", "--label", "commit", "--json", "--fail-on", "increase")
    report = json.loads(result.stdout)
    assert result.exit_code == 4
    assert [(x["series"], x["index"], x["label"]) for x in report["effects"]] == [("parse", 70, "00070e1")]
    assert "'oops' on line" in report["skipped"]["bad"]
    assert "only 2 values" in report["skipped"]["new"]
    in_python = detect(frame, "ms", by="name", label="commit")
    assert (list(in_python), set(in_python.skipped)) == (["parse, 70"], {"bad", "new"})
    assert (
        "00070e1" in run(tmp_path, frame, "--by", "name", "--label", "commit", "--plot", str(tmp_path / "a.svg")).stdout
    )


def test_a_wide_table_goes_on_past_a_faulty_column(tmp_path):
    result = run(tmp_path, pd.DataFrame({"bad": ["#DIV/0!", *RISE[1:]], "ms": RISE}), "--each")
    assert "1 change in 1 of 1 series" in result.stdout
    assert "bad is left out" in result.stderr
    assert list(detect(np.column_stack([noise(2, 120), RISE]), each=True)) == ["1, 70"]


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--fail-on increase --min-change 5%", 4),
        ("--fail-on increase --min-change 10%", 0),
        ("--fail-on any --min-change 10", 0),
        ("--fail-on decrease", 0),
        ("--fail-on any --min-length 51", 0),
        ("--fail-on any --min-length 50 --format markdown", 4),
        ("--min-change lots", 1),
    ],
)
def test_a_build_is_guarded(tmp_path, options, status):
    assert run(tmp_path, pd.DataFrame({"ms": RISE}), *options.split()).exit_code == status


def test_a_build_does_not_pass_on_a_series_that_could_not_be_read(tmp_path):
    options = "--each", "--fail-on", "decrease"
    result = run(tmp_path, pd.DataFrame({"bad": ["#DIV/0!", *RISE[1:]], "ms": RISE}), *options)
    assert result.exit_code == 1
    assert "no telling whether 'bad' changed" in result.stderr
    assert run(tmp_path, pd.DataFrame({"new": [*[None] * 118, 1, 2], "ms": RISE}), *options).exit_code == 0


def test_a_large_step_in_a_short_history_is_discovered():
    table = {f"null{at}": noise(at, 14) for at in range(20)} | {"real": noise(20, 14) + 30 * (STEPS[:14] >= 7)}
    assert "real, 7" in list(detect(table, each=True))


def test_short_random_walks_are_no_discoveries():
    tables = ({f"{at}": noise(20 * seed + at, 10 + seed).cumsum() for at in range(20)} for seed in range(20))
    # At a rate of 0.05, more than 4 of 20 has a chance of 0.003.
    assert sum(bool(detect(table, each=True).effects) for table in tables) <= 4


@pytest.mark.parametrize("correlation", [0.0, 0.6, 1.0])
def test_the_p_value_of_a_step_holds_for_any_persistence(correlation):
    def chance(values):
        return step_p_value([(values[:6], np.arange(-6.0, 0)), (values[6:], np.arange(10.0))])

    found = np.array([chance(wandering(seed, 16, correlation)) for seed in range(2000)])
    assert (found < 0.05).mean() < 0.05 + 4 * (0.05 * 0.95 / 2000) ** 0.5
    assert chance(noise(0, 16) + 12 * (STEPS[:16] >= 6)) < 1e-4


def test_an_exact_step_in_a_short_history_is_discovered():
    table = {f"null{at}": noise(at, 14) for at in range(20)} | {"real": 1000 + 3 * (STEPS[:14] >= 11)}
    assert "real, 11" in list(detect(table, each=True))


def benchmarks(sizes, rise=10.0, spikes=0.0):
    """Commits some hours apart, whose repetitions are three seconds apart. The 25th of 40 is slower."""
    generator, commits = np.random.default_rng(0), np.arange(40).repeat(sizes)
    within = np.arange(len(commits)) - commits.searchsorted(commits)
    ms = (100 + noise(0, 40) + rise * (np.arange(40) >= 25))[commits] + 0.3 * generator.standard_normal(len(commits))
    return {
        "commit": [f"c{at}" for at in commits],
        "ts": EPOCH[0] + generator.integers(3000, 80000, 40).cumsum()[commits] + 3 * within,
        "ms": ms + 300 * (generator.random(len(commits)) < spikes),
    }


@pytest.mark.parametrize(
    ("sizes", "spikes", "names"),
    [
        (5, 0.0, "commit ts"),
        (10, 0.0, "ts"),
        (50, 0.0, "commit"),
        ([1, *[10] * 39], 0.0, "commit"),
        (10, 0.05, "commit"),
    ],
)
def test_repetitions_count_as_one_run(sizes, spikes, names):
    whole, label = benchmarks(sizes, spikes=spikes), "commit" if "commit" in names else None
    table, at = {name: whole[name] for name in (*names.split(), "ms")}, whole["commit"].index("c25")
    [effect], [alarm] = detect(table, label=label).effects, Monitor(label=label, min_length=3).run(table)
    assert effect["index"] == alarm["changepoint"] == at
    assert (effect["before"], effect["after"]) == pytest.approx((100, 110), abs=1)
    assert alarm["effects"][0]["before"] == pytest.approx(100 + noise(0, 40)[:25].mean(), abs=0.1)


def test_the_least_length_counts_runs():
    table = benchmarks(10, rise=0.0)
    table["ms"][200:270] += 30
    for least, count in ((7, 2), (12, 0)):
        assert len(detect(table, label="commit", min_length=least).effects) == count
        assert len(Monitor(label="commit", min_length=least).run(table)) == count


def test_two_commits_on_one_date_are_two_runs():
    table = {"date": HOURS[(STEPS + 1) // 2], "commit": [f"c{at}" for at in STEPS], "ms": RISE + 12 * (STEPS >= 70)}
    for found in (detect(table, label="commit").effects, Monitor(label="commit").run(table)):
        assert [each["label"] for each in found] == ["c70"]


def test_a_version_is_no_run():
    table = {"at": HOURS, "version": [f"v{at // 40}" for at in STEPS], "ms": RISE}
    assert [each["index"] for each in detect(table, label="version").effects] == [70]
    assert [each["changepoint"] for each in Monitor(label="version").run(table)] == [70]
    with pytest.warns(UserWarning, match="only 3 runs"):
        detect({"version": table["version"], "ms": RISE}, label="version")


@pytest.mark.parametrize(
    ("levels", "lengths", "least", "after"), [([150, 200], [2, 2], 3, 200), ([200, 150], [8, 8], 10, 150)]
)
def test_short_segments_to_one_side_last_together(levels, lengths, least, after):
    values = np.repeat([100, *levels], [120 - sum(lengths), *lengths]) + noise(0, 120)
    [effect] = detect(values, min_length=least).effects
    assert (effect["index"], effect["after"]) == (120 - sum(lengths), pytest.approx(after, abs=3))
    assert not detect(values, min_length=sum(lengths) + 1).effects
    if least > 3:
        assert [each["changepoint"] for each in Monitor(min_length=least).run(values.tolist())] == [effect["index"]]


def test_a_step_in_ten_values_is_discovered_among_many():
    table = {f"null{at}": noise(at, 10) for at in range(100)} | {"real": noise(100, 10) + 200 * (STEPS[:10] >= 5)}
    assert list(detect(table, each=True)) == ["real, 5"]


def test_a_report_tells_of_a_steady_trend_and_a_season(tmp_path):
    frame = pd.DataFrame({"ms": 100 + noise(0, 120) + 0.25 * STEPS + 5 * np.sin(np.pi * STEPS / 6)})
    result = run(tmp_path, frame, "--min-change", "2%", "--fail-on", "increase")
    assert result.exit_code == 0
    assert "ms has risen steadily" in result.stdout and "A season of 12 steps was taken out of ms" in result.stdout
    report = json.loads(run(tmp_path, frame, "--json").stdout)
    assert (report["seasons"], report["trends"][0]["percent"]) == ({"ms": [12]}, pytest.approx(29.75, abs=1.5))
    assert not detect(frame, min_change="40%").trends and not detect(RISE).remarks()


def test_a_blip_is_left_out_and_a_step_in_two_parts_is_one():
    blip = 30.0 * ((STEPS >= 64) & (STEPS < 70))
    assert len(detect(RISE + blip).effects) == 2
    assert not detect(noise(0, 120) + blip, min_length=10).effects
    [effect] = detect(RISE + blip, min_length=10).effects
    assert (effect["index"], effect["change"]) == (64, pytest.approx(8, abs=1))


def test_a_wider_spread_is_no_increase():
    report = detect(noise(3, 200) * np.repeat([1, 8], 100))
    assert [(x["what"], x["direction"]) for x in report.effects] == [("spread", "increase")]
    assert (report.fails("increase"), report.fails("any")) == (False, True)


def test_a_rise_that_levels_off_is_no_decrease():
    report = detect(100 + noise(0, 120) + np.clip(STEPS - 50, 0, 20), min_change="5%")
    assert (report.fails("increase"), report.fails("decrease")) == (True, False)


def test_a_spread_has_a_positive_interval():
    [effect] = detect(noise(0, 120) * np.where(STEPS < 110, 1, 10)).effects
    assert effect["what"] == "spread"
    assert 0 < effect["after_interval"][0] < 10 < effect["after_interval"][1]
    assert 0 < effect["lower"] < 9 < effect["upper"]


def test_a_leak_is_told_once_it_is_large_enough(tmp_path):
    values, path = 100 + noise(0, 200) + 0.5 * np.maximum(np.arange(200) - 100, 0), tmp_path / "state.json"
    monitor = Monitor(min_change="20%", state=path)
    assert monitor.run(values[:125].tolist()) == []
    monitor.save()
    [alarm] = Monitor(min_change="20%", state=path).run(values[125:].tolist())
    assert (alarm["changepoint"], alarm["detected_at"]) == pytest.approx((100, 141), abs=6)


def test_a_detector_counts_the_gaps_in_its_times():
    kept = (STEPS < 50) | (STEPS >= 80)
    frame = pd.DataFrame({"when": HOURS, "y": 2.0 * STEPS + noise(1, 120)})[kept]
    expected = OnlineDetector().run(frame["y"], np.diff(STEPS[kept], prepend=-1)).log_predictive.tolist()
    assert OnlineDetector().run(frame).log_predictive.tolist() == expected
    first, second = OnlineDetector(), OnlineDetector()
    first.run(frame[:50])
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [second.update(record).log_predictive for record in frame[50:].to_dict("records")] == expected[50:]


def test_a_program_takes_gaps_from_its_times():
    kept, model = (STEPS < 30) | (STEPS >= 50), SEGMENTS / "gaussian.qvr"
    filled = segment(np.where(kept, RISE - 100, np.nan), model)
    result = pickle.loads(pickle.dumps(segment((RISE - 100)[kept], model, time=HOURS[kept])))
    assert result.log_evidence == pytest.approx(filled.log_evidence)
    assert [(each.start, each.stop) for each in result.segments] == [(0, 50), (50, 100)]
    assert (result.changepoints, result.changes[0].index, result.probability.argmax()) == ([50], 50, 50)
    assert 50 in result.sample(1, seed=0)[0]
    assert result.plot().axes


@pytest.mark.parametrize(
    ("data", "columns"), [(np.full(7, np.nan), ()), ({"day": HOURS, "y": [None] * 120}, ()), ({"y": [np.nan] * 9}, "y")]
)
def test_a_series_without_values_is_named(data, columns):
    with pytest.raises(QuiversError, match=r"no values in '(value|y)'\. Every row is missing"):
        detect(data, columns)


def test_a_size_that_one_value_cannot_show_is_unknown(tmp_path):
    def run(*flags):
        return CliRunner().invoke(main, ["detect", str(path), "--model", str(SEGMENTS / "gaussian.qvr"), *flags]).output

    (path := tmp_path / "few.csv").write_text("y\n" + "\n".join(map(str, [*noise(0, 40), 60.0])))
    assert "to 60: the size is unknown" in run()
    assert "inf" not in run() + run("--format", "markdown")
    [effect] = json.loads(run("--json"), parse_constant=pytest.fail)["effects"]
    assert (effect["after"], effect["lower"], effect["after_interval"]) == (60, None, [None, None])
