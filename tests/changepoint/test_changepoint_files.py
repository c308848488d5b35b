"""Files as build systems write them: newest first, with units, quotes and timeouts."""

import numpy as np
import pandas as pd
import pytest

from quivers.changepoint import Monitor, detect
from quivers.changepoint.roles import as_column
from quivers.changepoint.times import Timeline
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
