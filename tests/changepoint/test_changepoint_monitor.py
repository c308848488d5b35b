"""`quivers watch` and `Monitor` on records with times and keys, and their states."""

import json
import shutil
import sqlite3
from contextlib import closing
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

from quivers.changepoint import Monitor, OnlineDetector
from quivers.changepoint.state import VERSION
from quivers.cli import main
from quivers.errors import QuiversError

from support.series import noise
from support.truth import ROOT

SEGMENTS, FIXTURES = ROOT / "examples" / "source" / "segments", ROOT / "tests" / "fixtures"
STEPS = np.arange(120)
RISE = (100 + noise(0, 120) + 8 * (STEPS >= 70)).round(2).tolist()
# There is a long gap before the 41st.
EPOCH = (1_700_000_000 + 60 * STEPS + 6000 * (STEPS >= 40)).tolist()
ISO = [str(np.datetime64(each, "s")) for each in EPOCH]
KEYED = [
    {"at": at, "host": host, "commit": f"c{step}", "ms": RISE[step] if host == "a" else RISE[step % 70]}
    for step, at in enumerate(ISO)
    for host in "ab"
]


def watch(lines, *options):
    result = CliRunner().invoke(main, ["watch", *map(str, options)], "\n".join(lines), catch_exceptions=False)
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def without(key, alarms):
    return [{name: each for name, each in alarm.items() if name != key} for alarm in alarms]


@pytest.mark.parametrize(
    ("header", "form", "times"),
    [
        ([], '{{"timestamp": "{}", "host": "a", "ms": {}}}', ISO),
        ([], '{{"t": {}, "ms": {}}}', EPOCH),
        ([], '{{"created_at": {}, "ms": {}}}', [1000 * each for each in EPOCH]),
        ([], "[{}, {}]", EPOCH),
        ([], "{} {}", ISO),
        ([], "{},{}", EPOCH),
        (["when,ms"], "{},{}", ISO),
    ],
)
def test_a_gap_in_the_times_raises_no_alarm(header, form, times):
    [alarm], errors = watch([*header, *map(form.format, times, RISE)])
    [effect] = alarm["effects"]
    assert (alarm["changepoint"], alarm["time"], effect["direction"], errors) == (70, times[70], "increase", "")
    assert alarm["line"] == alarm["detected_at"] + 1 + len(header)
    assert effect["lower"] < 8 < effect["upper"]


@pytest.mark.parametrize(
    "top",
    [["Latency report,", ",", "date,ms"], ["sep=,", "date,ms"], ["Details,Values", "date,ms"], ["date,ms", ",-"]],
)
@pytest.mark.parametrize("ending", ["\r", "\r\n"])
def test_a_spreadsheet_may_have_lines_about_its_header(top, ending):
    [alarm], _ = watch([ending.join([*top, *map("{},{}".format, ISO, RISE)])])
    assert (alarm["time"], alarm["effects"][0]["column"]) == (ISO[70], "ms")


@pytest.mark.parametrize("form", ["%m/%d/%Y %H:%M", "%d/%m/%Y %H:%M"])
@pytest.mark.parametrize("start", ["2024-01-02", "2024-01-12"])
def test_later_days_settle_the_order_of_day_and_month(tmp_path, form, start):
    monitor = Monitor(state=tmp_path / "state.json")
    monitor.run({"at": list(pd.date_range(start, periods=120, freq="h").strftime(form)), "ms": RISE})
    monitor.save()
    assert json.loads((tmp_path / "state.json").read_text())["records"]["position"] == 119


def test_bad_and_late_times_are_reported_and_the_stream_goes_on():
    times = [*ISO[:20], "never", ISO[3], "2090-01-01T00:00:00", *ISO[23:]]
    alarms, errors = watch(json.dumps({"time": at, "ms": x}) for at, x in zip(times, RISE, strict=True))
    assert [alarm["changepoint"] for alarm in alarms] == [70]
    assert [line.split()[1:4] for line in errors.splitlines()] == [
        ["21", "counts", "as"],
        ["22", "goes", "back"],
        ["24", "goes", "back"],
    ]


def test_a_fault_among_the_first_records_keeps_its_line():
    lines = ["NA", *(json.dumps({"t": at, "ms": "x" if at == 2 else RISE[at]}) for at in range(120))]
    [alarm], errors = watch(lines)
    assert (alarm["changepoint"], errors.split()[:2]) == (71, ["Line", "4"])


def test_a_program_takes_gaps_and_reports_its_parameter():
    table = {"date": ISO, "visits": np.where(STEPS < 70, 1000, 200), "sales": np.where(STEPS < 70, 100, 50) + STEPS % 3}
    [alarm] = Monitor(SEGMENTS / "conversions.qvr").run(table)
    assert (alarm["changepoint"], alarm["time"], alarm["effects"][0]["direction"]) == (70, ISO[70], "increase")
    assert alarm["effects"][0]["before"] == pytest.approx(0.101, abs=0.002)


def test_a_season_is_given_as_a_duration():
    series = pd.Series(RISE + 20 * np.sin(2 * np.pi * STEPS / 12), pd.date_range("2001-01", periods=120, freq="MS"))
    assert [alarm["time"] for alarm in Monitor(season="1y").run(series)] == ["2006-11-01"]


@pytest.mark.parametrize("by", [[], ["--by", "host"]])
def test_restarts_change_nothing(tmp_path, by):
    rows = [",".join(map(str, record.values())) for record in KEYED if by or record["host"] == "a"]
    lines, options = ["at,host,commit,ms", *rows], [*by, "--label", "commit", "--season", "10m"]
    whole, errors = watch(lines, *options)
    assert ([(x.get("key", "a"), x["label"]) for x in whole], errors) == ([("a", "c70")], "")
    cuts, parts = [0, 4, 50, len(lines) * 72 // 120, len(lines)], []
    for start, stop in pairwise(cuts):
        parts += watch(lines[start:stop], *options, "--state", tmp_path / "state")[0]
    assert without("line", parts) == without("line", whole)
    assert "needs their key" in watch([], "--state", tmp_path / "state")[1] or not by


def test_idle_keys_are_neither_read_nor_written(tmp_path):
    monitor = Monitor(by="host", state=tmp_path / "state")
    monitor.run([{"host": host, "ms": 1.0} for host in "abc"])
    monitor.save()
    with closing(sqlite3.connect(tmp_path / "state")) as database, database:
        database.execute("UPDATE streams SET state = 'untouched' WHERE key = '[\"c\"]'")
    monitor = Monitor(by="host", state=tmp_path / "state")
    monitor.update({"host": "b", "ms": 2.0})
    monitor.save()
    with closing(sqlite3.connect(tmp_path / "state")) as database:
        saved = dict(database.execute("SELECT key, state FROM streams"))
    assert (saved['["c"]'], json.loads(saved['["b"]'])["position"]) == ("untouched", 2)
    with pytest.raises(QuiversError, match="another hazard"):
        Monitor(hazard=50, by="host", state=tmp_path / "state")


def test_a_version_1_state_goes_on(tmp_path):
    state = shutil.copy(FIXTURES / "default_detector_v1.json", tmp_path)
    detector = OnlineDetector.load(state, None, 80)
    values = (detector.forecast().mean.numpy() + np.array(RISE)[:, None] ** 3).tolist()
    alarms, errors = watch(map(json.dumps, values), "--state", state, "--mean-length", 80)
    expected = [detector.update(value).alarm for value in values]
    assert ([x["changepoint"] for x in alarms], errors) == ([x.changepoint for x in expected if x], "")
    assert alarms
    assert OnlineDetector.load(state, None, 80).position == detector.position


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize(("name", "by"), [("monitor_v{}.json", ()), ("monitor_v{}_keyed.sqlite", "host")])
def test_an_older_state_goes_on(tmp_path, name, by, version):
    """Each was saved after the first 69 steps."""
    records = [each for each in KEYED if by or each["host"] == "a"]
    options = {"model": SEGMENTS / "trend.qvr", "by": by, "label": "commit"}
    whole, rest = Monitor(**options).run(records), records[len(records) * 69 // 120 :]
    resumed = Monitor(**options, state=shutil.copy(FIXTURES / name.format(version), tmp_path)).run(rest)
    expected = [
        (x["label"], x["time"], x["detected_at"], x["effects"][0]["before"]) for x in whole if x["detected_at"] > 68
    ]
    assert [(x["label"], x["time"], x["detected_at"], x["effects"][0]["before"]) for x in resumed] == expected != []


@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize(("suffix", "by"), [("json", ()), ("sqlite", "host")])
def test_an_older_state_of_the_default_model_becomes_the_current_one(tmp_path, suffix, by, version):
    """Each was saved after 120 hours, with an alarm for the 90th."""
    hours = np.arange(200)
    white = stats.norm.ppf((np.sin(hours**2.0) * 1e4) % 1 * 0.998 + 0.001)
    load = 50 + 9 * np.sin(2 * np.pi * hours / 24) + white + 8 * (hours >= 90) - 12 * (hours >= 160)
    records = [{"at": 1_700_000_000 + 3600 * at, "host": "a", "load": x} for at, x in enumerate(load.tolist())]
    path, alarms = shutil.copy(FIXTURES / f"seasonal_monitor_v{version}.{suffix}", tmp_path), []
    if not by:
        detector = OnlineDetector.load(path)
        assert (detector.position, detector.run_length_posterior().argmax()) == (120, 30)
    for part in (records[120:140], records[140:]):
        monitor = Monitor(by=by, state=path)
        alarms += monitor.run(part)
        monitor.save()
    [alarm] = alarms
    assert (alarm["changepoint"], alarm["time"]) == (160, records[160]["at"])
    assert alarm["effects"][0]["before"] == pytest.approx(58, abs=0.7)
    assert by or json.loads((tmp_path / f"seasonal_monitor_v{version}.json").read_text())["version"] == VERSION


def test_misspelt_names_in_json_are_not_passed_over():
    lines = [json.dumps({"host": "a", "ms": each}) for each in range(30)]
    assert "no `comit`" in watch(lines, "--label", "comit")[1]
    keyed = CliRunner().invoke(main, ["watch", "--by", "host", "--column", "sm"], "\n".join(lines))
    assert keyed.exit_code and "No record could be watched" in keyed.stderr
    assert "No record" not in watch([*lines, '{"host": "b", "sm": 1}'], "--by", "host", "--column", "sm")[1]


BLIP = 20.0 * ((STEPS >= 60) & (STEPS < 66))
WIDE = pd.DataFrame({"at": ISO, "build": 3 * STEPS, "commit": [f"c{step}" for step in STEPS], "rise": RISE})
WIDE = WIDE.assign(time=50 + noise(1, 120) - 9 * (STEPS >= 50), blip=noise(2, 120) + BLIP)
WIDE["twice"] = noise(3, 120) + BLIP + 10 * (STEPS >= 66)


def test_each_field_is_a_stream_of_its_own():
    table = pd.concat([WIDE.assign(host="a"), WIDE.assign(host="b", rise=noise(4, 120))]).sort_values("at")
    alarms = Monitor(each=True, by="host", label="commit").run(table)
    keys = {f"{host}, {name}" for host in "ab" for name in ("time", "blip", "twice")} | {"a, rise"}
    assert {alarm["key"] for alarm in alarms} == keys
    for name in ("rise", "time", "blip"):
        alone = Monitor(columns=name, label="commit").run(WIDE)
        assert without("key", without("row", [x for x in alarms if x["key"] == f"a, {name}"])) == without("row", alone)


def test_wide_lines_go_on_past_faults_and_restarts(tmp_path):
    lines = WIDE.astype({"rise": object}).assign(rise=[*RISE[:20], "oops", *RISE[21:]]).to_csv(index=False).splitlines()
    lines[31], options = "1,2", ["--each", "--min-length", 10]
    whole, errors = watch(lines, *options)
    assert [(x["key"], x["changepoint"]) for x in whole] == [("time", 50), ("twice", 60), ("rise", 70)]
    assert [line[:7] for line in errors.splitlines()] == ["Line 22", "Line 32"]
    parts = []
    for start, stop in pairwise([0, 4, 21, 31, 65, 75, len(lines)]):
        parts += watch(lines[start:stop], *options, "--state", tmp_path / "state")[0]
    assert without("line", parts) == without("line", whole)
    assert "holds streams by field" in watch([], "--by", "host", "--state", tmp_path / "state")[1]


def test_a_program_reads_its_other_data_beside_each_field():
    visits = np.where(STEPS < 30, 1000, 400)
    table = {"visits": visits, "a": visits // 10 + STEPS % 3, "b": visits // np.where(STEPS < 70, 10, 4) + STEPS % 3}
    alarms = Monitor(SEGMENTS / "conversions.qvr", each=True, min_length=5).run(table)
    assert [(alarm["key"], alarm["changepoint"]) for alarm in alarms] == [("b", 70)]
    assert alarms[0]["detected_at"] >= 74
    assert alarms[0]["effects"][0]["change"] == pytest.approx(0.15, abs=0.005)


def test_a_blip_raises_no_alarm_and_a_step_in_two_parts_raises_one():
    alarms = Monitor(min_length=10, columns=["blip", "twice", "time"]).run(WIDE)
    found = [(x["changepoint"], each["column"], each["change"]) for x in alarms for each in x["effects"]]
    assert found == [(50, "time", pytest.approx(-9, abs=1.5)), (60, "twice", pytest.approx(10, abs=1.5))]
    assert alarms[0]["detected_at"] >= 59 and alarms[1]["detected_at"] >= 69
    # These six values are a segment, although the next alarm comes before the first is due.
    assert [x["changepoint"] for x in Monitor(min_length=6).run((noise(2, 120) + BLIP).tolist())] == [60, 66]


LONG = np.arange(480)


def stretch(start, stop):
    return np.isin(LONG, range(start, stop))


@pytest.mark.parametrize(
    ("model", "least", "shift", "told"),
    [
        (None, 20, 3 * stretch(200, 210), []),
        (None, 8, 30 * stretch(20, 24) + 5 * (LONG >= 300), [300]),
        (None, 20, -100 * stretch(200, 210), []),
        (SEGMENTS / "gaussian.qvr", 12, 4 * stretch(200, 205), []),
        (None, 20, 30 * (stretch(200, 208) | stretch(216, 224)), []),
        (None, 10, -8 * (stretch(200, 205) | stretch(211, 216)), []),
        (SEGMENTS / "gaussian.qvr", 20, 6 * (stretch(200, 212) | stretch(224, 236)), []),
        (None, 10, 30 * (LONG >= 200) * (LONG % 10 < 6), [200]),
        (None, 20, 30 * (LONG >= 200) * (LONG % 10 < 6), [200]),
        (None, 20, 3 * stretch(140, 150) + 5 * (LONG >= 200), [200]),
        (None, 20, 30 * stretch(200, 208) + 4 * (LONG >= 200), [200]),
    ],
)
def test_a_held_alarm_is_judged_by_the_values(tmp_path, model, least, shift, told):
    """The detector is slow to find the end of a blip, and may miss its start. Only lasting rises are told, on time."""
    for seed in range(3):
        values = (noise(seed, len(LONG)) + shift + (0 if model else 100)).tolist()
        whole = Monitor(model, min_length=least).run(values)
        assert [x["changepoint"] for x in whole] == pytest.approx(told, abs=2)
        raised = {x["changepoint"]: x["detected_at"] for x in Monitor(model).run(values)}
        # Values that flap may be down when the alarm is due. Until they leave a third time, they are two blips.
        third = [*np.flatnonzero(np.diff(shift) > 0)[2:3] + 1, 0][0]
        since = {at: third if third > when + least else when for at, when in raised.items()}
        assert all(x["detected_at"] < since[x["changepoint"]] + least + 4 for x in whole)
        assert all((x["effects"][0]["what"], x["effects"][0]["direction"]) == ("level", "increase") for x in whole)
    parts = []
    for start, stop in pairwise([0, 23, 35, 165, 204, 211, 217, 230, len(values)]):
        monitor = Monitor(model, min_length=least, state=tmp_path / "state")
        parts += monitor.run(values[start:stop])
        monitor.save()
    assert without("row", parts) == without("row", whole)


def test_a_step_soon_after_a_blip_is_told_once_it_has_lasted():
    [alarm] = Monitor(min_length=20).run((noise(0, len(LONG)) + 30 * (stretch(200, 206) | (LONG >= 214))).tolist())
    assert (alarm["changepoint"], alarm["detected_at"]) == (214, pytest.approx(235, abs=2))


@pytest.mark.parametrize(
    ("options", "status"),
    [("--fail-on increase", 4), ("--fail-on decrease", 0), ("--fail-on any --min-length 60", 0), ("", 0)],
)
def test_an_alarm_sets_the_exit_status(tmp_path, options, status):
    command = ["watch", *options.split(), "--state", str(tmp_path / "state")]
    assert CliRunner().invoke(main, command, "\n".join(map(str, RISE))).exit_code == status
    assert OnlineDetector.load(tmp_path / "state").position == len(RISE)


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize(("name", "model"), [("default", None), ("program", SEGMENTS / "trend.qvr")])
def test_an_older_state_keeps_the_alarm_that_it_withheld(tmp_path, name, model, version):
    """Each was saved after 45 values, under a least change of 70%."""
    values = 10 + np.sin(STEPS**2.0) + (STEPS >= 30) * (1 + 0.1 * STEPS)
    state = shutil.copy(FIXTURES / f"withholding_{name}_v{version}.json", tmp_path)
    [alarm] = Monitor(model, min_change="30%", state=state).run(values[45:50].tolist())
    assert (alarm["changepoint"], alarm["effects"][0]["before"]) == (30, pytest.approx(values[:30].mean(), abs=0.2))


def test_a_version_4_state_keeps_the_alarm_that_has_yet_to_last(tmp_path):
    """It was saved after 50 values."""
    values = 10 + np.sin(STEPS**2.0) + 8 * (STEPS >= 40)
    state = shutil.copy(FIXTURES / "withholding_length_v4.json", tmp_path)
    [alarm] = Monitor(min_length=20, state=state).run(values[50:].tolist())
    assert (alarm["changepoint"], alarm["detected_at"]) == (40, pytest.approx(61, abs=2))


@pytest.mark.parametrize("options", [{}, {"min_change": "3%", "min_length": 4}])
@pytest.mark.parametrize(
    ("later", "first", "second"),
    [(25 + 40 * noise(14, 150), "spread", "level"), (noise(12, 150) - 40 + 0.8 * np.arange(150), "level", "slope")],
)
def test_what_an_alarm_could_not_yet_see_is_told_later(tmp_path, later, first, second, options):
    values, monitor = (300 + np.append(noise(11, 90), later)).tolist(), Monitor(**options)
    alarms = monitor.run(values)
    assert [[x["what"] for x in alarm["effects"]] for alarm in alarms] == [[first], [second]]
    assert alarms[0]["changepoint"] == alarms[1]["changepoint"] and monitor.fails("increase")
    again = []
    for start in range(0, len(values), 23):
        monitor = Monitor(state=tmp_path / "state.json", **options)
        again += monitor.run(values[start : start + 23])
        monitor.save()
    assert [repr(x | {"row": 0}) for x in again] == [repr(x | {"row": 0}) for x in alarms]


@pytest.mark.parametrize("seed", range(4))
def test_a_blip_is_not_blamed_for_the_step_after_it(seed):
    values = np.repeat([50, 75, 50, 75], [80, 5, 12, 70]) + noise(seed, 167)
    [alarm] = Monitor(min_length=10).run(values.tolist())
    assert alarm["changepoint"] == 97
    assert (alarm["effects"][0]["before"], alarm["effects"][0]["after"]) == pytest.approx((50, 75), abs=2)


AGE = (np.arange(330) - 120).clip(0)


@pytest.mark.parametrize(
    ("shift", "least", "way"),
    [
        (0.15 * AGE.clip(max=80), 8, "increase"),
        (-0.3 * AGE, 4, "decrease"),
        ((AGE > 0) * (12 + 70 * 0.7**AGE), 40, "increase"),
        ((AGE > 0) * (9 - 40 * 0.86**AGE), 40, "increase"),
        ((AGE > 0) * (45 * 0.8**AGE - 11), 35, "decrease"),
        ((AGE > 0) * (80 * 0.55**AGE - 12), 18, "decrease"),
        ((AGE > 0) * (12 + 40 * ((AGE < 5) | ((AGE > 11) & (AGE < 16)))), 22, "increase"),
    ],
    ids=["creep", "endless creep", "warm-up", "cold start", "fall", "sharp fall", "two restarts"],
)
def test_what_lasts_is_measured_against_the_old_level(shift, least, way):
    for seed in range(20, 24):
        monitor = Monitor(min_change="3%", min_length=least)
        effects = [x for alarm in monitor.run((200 + shift + noise(seed, 330)).tolist()) for x in alarm["effects"]]
        assert monitor.fails(way) and not monitor.fails("decrease" if way == "increase" else "increase")
        assert all(x["direction"] != "none" for x in effects)


@pytest.mark.parametrize("options", [{}, {"min_change": "10%", "min_length": 6}])
@pytest.mark.parametrize("gap", [2600, 9500])
@pytest.mark.parametrize("slow", [0, 5])
def test_a_step_after_a_long_gap_is_measured_against_the_level_before_it(slow, gap, options):
    values = 30 + noise(5, 340) + slow * (np.sin(np.arange(340) ** 2.0) > 0.85) + 45 * (np.arange(340) >= 300)
    [alarm] = Monitor(**options).run([*values[:300], *[None] * gap, *values[300:]])
    [effect] = alarm["effects"]
    assert (alarm["changepoint"], effect["direction"]) == (300 + gap, "increase")
    assert effect["before"] == pytest.approx(values[:300].mean(), abs=0.5)
