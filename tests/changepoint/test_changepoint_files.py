"""Files as build systems write them: newest first, with units, quotes and timeouts."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from quivers.changepoint import Monitor, detect
from quivers.changepoint.roles import as_column
from quivers.changepoint.times import Timeline
from quivers.cli import main
from quivers.errors import DataError

from support.series import noise

ROWS = np.arange(90)
SLOWER = (40 + noise(5, 90) + 12 * (ROWS >= 62)).round(2)
COMMITS = [f"c{at}" for at in ROWS]
DAYS = pd.date_range("2023-09-10", periods=90)
ORDERS = {
    "run_id": 7000 + np.random.default_rng(1).integers(1, 9, 90).cumsum(),
    "built": DAYS.strftime("%Y%m%d").astype(int),
    "author_date": [f"{day:%a %b} {day.day} 09:30:00 {day.year} -0700" for day in DAYS],
    "date": DAYS[ROWS // 5].astype(str),
}


@pytest.mark.parametrize("name", ORDERS)
def test_newest_first_is_sorted_or_refused(name):
    table = pd.DataFrame({"commit": COMMITS, name: ORDERS[name], "ms": SLOWER})[::-1]
    for options in ({"each": True}, {"time": name}):
        [effect] = detect(table, label="commit", min_change="10%", **options).effects
        assert (effect["label"], effect["direction"]) == ("c62", "increase")
    with pytest.raises(DataError, match=f"`{name}` goes back"):
        detect(table, "ms", label="commit")
    with pytest.warns(UserWarning, match="goes back"):
        Monitor(label="commit").run(table)


@pytest.mark.parametrize("each", [False, True])
def test_dates_that_are_numbers_are_no_series_of_a_stream(each):
    [alarm] = Monitor(each=each).run({"built": ORDERS["built"], "ms": SLOWER})
    assert (alarm["time"], [x["column"] for x in alarm["effects"]]) == (20231111, ["ms"])


def test_a_size_that_looks_like_a_date_is_a_series():
    table = {"bytes": np.where(ROWS < 62, 20240105, 21240105), "ms": noise(0, 90)}
    assert list(detect(table, each=True)) == ["bytes, 62"]


def test_the_dates_of_git_keep_their_offsets():
    texts = ["Sun Mar 5 23:30:00 2023 -0730", "Mon Mar  6 08:00:00 UTC 2023"]
    moments = Timeline.of(as_column("date", texts)).moments
    expected = [pd.Timestamp(f"2023-03-06 {hour}:00Z").timestamp() for hour in ("07", "08")]
    assert (moments.values.tolist(), moments.offsets.tolist()) == (expected, [-27000, 0])


def both(tmp_path, cells):
    """What `detect` and `watch` make of one file. The hashes are no metric, though some have no letters."""
    hashes = [f"{at * 2654435761 % 16**7:07x}" if at % 20 else "1234567" for at in ROWS.tolist()]
    lines = zip(hashes, cells, noise(6, 90).tolist(), strict=True)
    text = "".join(json.dumps({"sha": sha, "took": cell, "rss": rss}) + "\n" for sha, cell, rss in lines)
    (path := tmp_path / "runs.jsonl").write_text(text)
    options = "--each", "--fail-on", "increase"
    return [
        CliRunner().invoke(main, [*command, *options], input=text) for command in (["detect", str(path)], ["watch"])
    ]


@pytest.mark.parametrize(
    "cells",
    [
        [f"{each:.0f}µs" for each in SLOWER],
        [f"{each} MiB/s" for each in SLOWER],
        [*SLOWER[:12].tolist(), *["OOM"] * 78],
    ],
)
def test_a_metric_that_cannot_be_read_does_not_pass(tmp_path, cells):
    for result in both(tmp_path, cells):
        assert result.exit_code == 1
        assert "no telling whether" in result.stderr and "took" in result.stderr and "sha" not in result.stderr


def test_numbers_in_quotes_are_read(tmp_path):
    assert [(x.exit_code, x.stderr) for x in both(tmp_path, [*map(str, SLOWER)])] == [(4, "")] * 2
    assert [(x.exit_code, x.stderr) for x in both(tmp_path, [*map(str, SLOWER[:45].tolist() * 2)])] == [(0, "")] * 2
    assert Monitor().run({"took": [*map(str, SLOWER)], "rss": noise(6, 90)})[0]["effects"][0]["column"] == "took"
