"""`quivers detect` and `quivers watch`, the figure, and the examples."""

import json
import runpy
import signal
import subprocess
import sys
from datetime import date, timedelta

import numpy as np
import pytest
from click.testing import CliRunner

from quivers.changepoint import OnlineDetector
from quivers.cli import main

from support.series import noise
from support.truth import ROOT

EXAMPLES = ROOT / "examples"
SEGMENTS = EXAMPLES / "source" / "segments"
VALUES = (noise(0, 120) + 8 * (np.arange(120) >= 70)).round(2).tolist()
DAYS = [date(2024, 1, 1) + timedelta(days) for days in range(120)]


def quivers(*arguments, input=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)


@pytest.fixture
def detect(tmp_path):
    def run(columns, *options, separator=","):
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / "data.csv").write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), "utf-8")
        return quivers("detect", tmp_path / "data.csv", *options)

    return run


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y %I:%M %p", "%d.%m.%Y", "%d-%b-%Y", "%Y%m%d", "%Y.%j"]
)
def test_changes_are_reported_by_times_as_written(detect, form):
    times = [day.strftime(form) for day in DAYS]
    result = detect({"load": VALUES, "Date": times, "note": ["ok"] * 120}, "--json")
    report = json.loads(result.stdout)
    assert (report["columns"], report["changepoints"], result.stderr) == (["load"], [70], "")
    assert report["changes"] == [{"index": 70, "time": times[70], "probability": pytest.approx(1)}]


def test_the_nile_changes_in_1899():
    assert "1899: probability" in quivers("detect", EXAMPLES / "data" / "nile.csv").stdout


def test_decimal_commas_without_times(detect):
    commas = [str(value).replace(".", ",") for value in VALUES]
    assert "row 70 (counting from 0)" in detect({"y": commas, "note": ["a"] * 120}, separator=";").stdout


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": VALUES, "b": VALUES}, [], "several columns of numbers: 'a', 'b'"),
        ({"load": VALUES}, ["--column", "lode"], "Did you mean `load`?"),
        ({"day": DAYS, "note": ["x"] * 120}, [], "no column of numbers"),
        ({"day": DAYS, "y": [*VALUES[:-1], "oops"]}, [], "'oops' on line 121"),
        ({"day": DAYS, "y": [*VALUES[:-1], "inf"]}, [], "inf on line 121"),
        ({"day": DAYS[::-1], "y": VALUES}, [], "goes back from '2024-04-29' to '2024-04-28' on line 3"),
        ({"year": [2, 1, *range(3, 121)], "y": VALUES}, [], "goes back"),
        ({"n": [1, 2, 0.5]}, ["--model", SEGMENTS / "counts.qvr"], "0.5 on line 4"),
        ({"y": VALUES}, ["--plot", "figure.unknown"], "Cannot write figure.unknown"),
    ],
)
def test_faults_name_their_cause(detect, columns, options, message):
    result = detect(columns, *options)
    assert result.exit_code == 1
    assert message in result.stderr


def test_doubtful_times_get_a_warning(detect):
    assert "repeats '2024-01-01' on line 3" in detect({"day": [DAYS[0], *DAYS[:-1]], "y": VALUES}).stderr
    assert "taken to be in order" in detect({"day": [f"d{at}" for at in range(120)], "y": VALUES}).stderr


def test_models_read_their_columns(detect):
    sales = {"day": DAYS, "visits": [100] * 120, "sales": [10] * 50 + [30] * 70}
    assert "2024-02-20:" in detect(sales, "--model", SEGMENTS / "conversions.qvr").stdout
    both = ["--column", "a", "--column", "b"]
    for options in (both, [*both, "--model", SEGMENTS / "correlated.qvr"]):
        assert "1 change in a, b" in detect({"a": VALUES, "b": noise(1, 120).round(3)}, *options).stdout


def test_text_from_a_file_stays_text(detect, tmp_path):
    labels = [f"$\\bad{at}$\x1b[2J" for at in range(120)]
    result = detect({"when": labels, "$x^$ <b>": VALUES}, "--time", "when", "--plot", tmp_path / "figure.svg")
    assert "$\\bad70$\\x1b[2J" in result.stdout
    assert "$x^$ &lt;b&gt;" in (tmp_path / "figure.svg").read_text()


def test_watch_counts_malformed_lines_as_missing():
    lines = ["load", *VALUES[1:10], "NA", "inf", "", "[1, 2]", *VALUES[14:]]
    result = quivers("watch", input="\r\n".join(map(str, lines)))
    [alarm] = OnlineDetector().run([np.nan, *VALUES[1:10], *[np.nan] * 4, *VALUES[14:]]).alarms
    printed = json.loads(result.stdout)
    assert [effect["direction"] for effect in printed.pop("effects")] == ["increase"]
    assert printed == alarm._asdict() | {"line": alarm.detected_at + 1}
    assert [line.split()[1] for line in result.stderr.splitlines()] == ["1", "12", "13", "14"]


def test_both_commands_take_a_program_that_is_not_conjugate(detect, tmp_path):
    model, values = tmp_path / "robust.qvr", [np.sin(at) + 8 * (at >= 20) for at in range(40)]
    body = "sample m <- Normal(0, 10)", "sample s <- HalfNormal(2)", "observe y : Step <- StudentT(4, m, s)", "return m"
    model.write_text("\n    ".join(["object Step : FinSet\nprogram part : Step -> Real", *body]) + "\nexport part\n")
    assert json.loads(detect({"y": values}, "--model", model, "--json").stdout)["changepoints"] == [20]
    options = "watch", "--model", model, "--state", tmp_path / "state.json"
    assert not quivers(*options, input="\n".join(map(str, values[:15]))).stdout
    assert json.loads(quivers(*options, input="\n".join(map(str, values[15:]))).stdout)["changepoint"] == 20


def test_watch_reads_objects_for_a_model():
    lines = [json.dumps({"visits": 100, "sales": 10 if at < 50 else 40}) for at in range(60)]
    lines[5:7] = ['{"sales": 1}', '{"sales": 7, "visits": 2}']
    result = quivers("watch", "--model", SEGMENTS / "conversions.qvr", input="\n".join(lines))
    assert json.loads(result.stdout)["changepoint"] == 50
    assert [line.split()[1] for line in result.stderr.splitlines()] == ["6", "7"]


@pytest.mark.skipif(sys.platform == "win32", reason="there, SIGTERM kills at once")
def test_watch_alarms_at_once_and_resumes_after_being_stopped(tmp_path):
    values, state = [*VALUES, *VALUES], tmp_path / "state.json"
    first, *later = OnlineDetector().run(values).alarms
    command = [sys.executable, "-m", "quivers", "watch", "--state", state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print(*values[: first.detected_at + 1], sep="\n", file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["changepoint"] == 70
        process.send_signal(signal.SIGTERM)
    result = quivers("watch", "--state", state, input="\n".join(map(str, values[first.detected_at + 1 :])))
    assert [json.loads(line)["probability"] for line in result.stdout.splitlines()] == [x.probability for x in later]
    assert "another hazard" in quivers("watch", "--state", state, "--mean-length", 50, input="").stderr


@pytest.mark.parametrize("path", sorted(SEGMENTS.glob("*.qvr")), ids=lambda path: path.stem)
def test_segment_programs_are_conjugate(path):
    OnlineDetector(path)


@pytest.mark.parametrize(("name", "text"), [("nile", "Between 1898 and 1899"), ("online_detection", "a change at")])
def test_examples(name, text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "figure.png")])
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert text in capsys.readouterr().out
    assert (tmp_path / "figure.png").stat().st_size
