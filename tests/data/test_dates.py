"""Dates and truth values, however they are spelt or stored."""

from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from quivers.data import Need, align
from quivers.errors import DataError

T = Need("t", None, ("Obs",), observed=True)
INDEX = Need("t", None, ("Obs",), indexes="Day")
DAYS = [date(2024, 2, 1), date(2023, 9, 25), date(2024, 2, 1)]
FORMS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y", "%d%b%Y"]


def numbers(values):
    return align([T], {}, {"t": values}).values["t"]


@pytest.mark.parametrize(
    "values",
    [
        DAYS,
        np.array(DAYS, "datetime64[D]"),
        pd.Series(DAYS),
        pd.Series(pd.to_datetime(DAYS)),
        pd.Series(pd.to_datetime(DAYS, utc=True)).dt.tz_convert("Asia/Tokyo"),
        pd.Series(pd.PeriodIndex(DAYS, freq="D")),
        pl.Series(DAYS),
        pl.Series(DAYS).cast(pl.Datetime("ns", "UTC")),
        ["1st Feb 2024", "25th Sept 2023", "1 February 2024"],
        *([day.strftime(form) for day in DAYS] for form in [*FORMS, "%m/%d/%Y %I:%M %p", "%Y%m%dT%H%M%S"]),
    ],
)
def test_dates_are_days_as_numbers_and_iso_as_labels(values):
    assert_array_equal(numbers(values), [(day - date(1970, 1, 1)).days for day in DAYS])
    dataset = align([INDEX], {}, {"t": values})
    assert dataset.coordinates["Day"] == ("2023-09-25", "2024-02-01")
    assert_array_equal(dataset.values["t"], [1, 0, 1])
    assert align([Need("t", None, ("Obs",), groups=True)], {}, {"t": values}).levels["t"] == dataset.coordinates["Day"]


@pytest.mark.parametrize(
    ("value", "moment"),
    [
        ("2024-03-05T18:30:15.5Z", datetime(2024, 3, 5, 18, 30, 15, 500_000)),
        ("2024-03-05 18:30:00-03:30", datetime(2024, 3, 5, 22)),
        ("3/25/2024 6:30 PM", datetime(2024, 3, 25, 18, 30)),
        ("3/25/2024 12:30 am", datetime(2024, 3, 25, 0, 30)),
        (datetime(2024, 3, 5, 1, tzinfo=timezone(timedelta(hours=2))), datetime(2024, 3, 4, 23)),
        ("01/01/2024", datetime(2024, 1, 1)),
        ("2024-Q3", datetime(2024, 7, 1)),
        ("2024M03", datetime(2024, 3, 1)),
        ("Mar 2024", datetime(2024, 3, 1)),
        ("2021-W01", datetime(2021, 1, 4)),
        ("06:00:00", datetime(1970, 1, 1, 6)),
        (timedelta(hours=36), datetime(1970, 1, 2, 12)),
    ],
)
def test_one_moment(value, moment):
    assert_allclose(numbers([value, None]), [moment.replace(tzinfo=UTC).timestamp() / 86400, np.nan], rtol=1e-15)


@pytest.mark.parametrize(
    ("values", "need", "message"),
    [
        (["01/02/2024", "01/03/2024"], T, "could be 2024-02-01 or 2024-01-02"),
        (["01/02/2024", "01/03/2024"], INDEX, "ambiguous"),
        (["Jan-05", "Jan-06"], T, "ambiguous"),
        (["12:30", "13:10"], T, "minutes and seconds"),
        (["5 Jan", "6 Jan"], T, "no year"),
        (["13/01/2024", "01/14/2024"], T, "'01/14/2024' in row 1"),
        (["2024-02-28", "2024-02-30"], T, "'2024-02-30' in row 1"),
        ([date(2024, 1, 1), None], INDEX, "a missing value in row 1"),
        (["yes", "no", "maybe"], T, "'maybe' in row 2"),
        (["F", "F"], T, "'F' in row 0"),
        (["M", "F"], T, "'M' in row 0"),
    ],
)
def test_refusals(values, need, message):
    with pytest.raises(DataError, match=message):
        align([need], {}, {"t": values})


@pytest.mark.parametrize(
    "labels",
    [("Dec 2023", "Jan 2024", "Apr 2024"), ("Q4 2023", "Q1 2024"), ("2010-11", "2011-12"), ("10.01.05", "10.02.05")],
)
def test_periods_and_codes_keep_their_spelling_in_order_of_time(labels):
    assert align([INDEX], {}, {"t": labels[::-1]}).coordinates["Day"] == labels


@pytest.mark.parametrize(
    "holiday",
    [{DAYS[0]: 0, DAYS[1]: 1}, {"1 Feb 2024": 0, "25 Sep 2023": 1}, pd.Series([0, 1], pd.to_datetime(DAYS[:2]))],
)
def test_dates_join_whatever_their_form(holiday):
    data = {"t": [day.strftime("%d/%m/%Y") for day in DAYS], "holiday": holiday}
    values = align([INDEX, Need("holiday", None, ("Day",))], {}, data).values
    assert_array_equal(values["holiday"][values["t"].astype(int)], [0, 1, 0])


@pytest.mark.parametrize("words", [["Yes", "no ", "n/a"], ["Y", "N", None], ["T", "F", ""], ["TRUE", "False", None]])
def test_truth_values(words):
    assert_array_equal(numbers(words), [1, 0, np.nan])


def test_yes_and_no_stay_labels():
    assert align([INDEX], {}, {"t": ["yes", "no"]}).coordinates["Day"] == ("no", "yes")
