"""The files of Stata, SPSS and SAS."""

import sys

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_array_equal

from quivers.data import Need, align, read_table
from quivers.errors import DataError

WRITERS = {"dta": "write_dta", "sav": "write_sav", "por": "write_por", "xpt": "write_xport"}
Y = Need("y", None, ("Obs",), observed=True)
G = Need("g", None, ("Obs",), indexes="G")
# 2024-01-01, in days since 1960 and in seconds since 1582-10-14.
DAYS, SECONDS = 23376, 13923446400


@pytest.fixture
def read(tmp_path):
    def read(suffix, columns, **options):
        getattr(pyreadstat, WRITERS[suffix])(pd.DataFrame(columns), path := tmp_path / f"d.{suffix}", **options)
        return read_table(path)

    return read


@pytest.mark.parametrize("suffix", WRITERS)
def test_numbers_and_text(read, suffix, tmp_path):
    table = read(suffix, {"y": [1.5, None, -2], "g": ["b", "a", "b"], "note": ["", "x", ""]})
    dataset = align([Y, G], {}, table)
    assert_array_equal(dataset.values["y"], [1.5, np.nan, -2])
    assert dataset.coordinates["G"] == ("a", "b")
    with pytest.raises(DataError, match=r"missing value .*in row 1 of"):
        align([Need("note", None, ("Obs",), indexes="N")], {}, table)
    (path := tmp_path / f"d.{suffix}").write_bytes(path.read_bytes()[: -30 if suffix == "xpt" else 100])
    with pytest.raises(DataError, match="damaged"):
        read_table(path)


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize(
    ("labels", "groups"),
    [
        ({5: "high", 1: "low", 2: "mid"}, ("low", "mid", "high")),
        ({1: "other", 2: "mid", 5: "other"}, ("other (1)", "mid", "other (5)")),
        ({5: "five or more"}, (1, 2, 5)),
    ],
)
def test_value_labels_name_groups_in_the_order_of_their_codes(read, suffix, labels, groups):
    dataset = align([G], {}, read(suffix, {"g": [5, 1, 2]}, variable_value_labels={"g": labels}))
    assert dataset.coordinates["G"] == groups
    assert_array_equal(dataset.values["g"], [2, 0, 1])


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize(
    ("labels", "numbers"), [({1: "low", 5: "high"}, [5, 1]), ({1: "1", 5: "5"}, [5, 1]), ({1: "Yes", 5: "No"}, [0, 1])]
)
def test_value_labels_as_numbers(read, suffix, labels, numbers):
    table = read(suffix, {"y": [5, 1, None]}, variable_value_labels={"y": labels})
    assert_array_equal(align([Y], {}, table).values["y"], [*numbers, np.nan])


def test_labels_that_are_other_numbers_than_their_codes(read):
    with pytest.raises(DataError, match="label 10 for the code 1"):
        align([Y], {}, read("dta", {"y": [1, 2]}, variable_value_labels={"y": {1: "10", 2: "20"}}))


def test_missing_codes_of_spss(read):
    table = read(
        "sav",
        {"y": [1.5, -9, 98], "g": [2, 9, 1], "s": ["f", "x", "m"]},
        missing_ranges={"y": [-9, {"lo": 97, "hi": 99}], "g": [9], "s": ["x"]},
        variable_value_labels={
            "y": {-9: "refused"},
            "g": {1: "low", 2: "high", 9: "refused"},
            "s": {"f": "female", "m": "male"},
        },
    )
    assert_array_equal(align([Y], {}, table).values["y"], [1.5, np.nan, np.nan])
    assert (table["g"].values.tolist(), table["g"].ranking) == (["high", None, "low"], ("low", "high"))
    assert table["s"].values.tolist() == ["female", None, "male"]


def test_missing_codes_of_stata(read):
    options = {
        "missing_user_values": {"g": ["a"]},
        "variable_value_labels": {"g": {1: "low", 2: "high", "a": "refused"}},
    }
    column = read("dta", {"g": [2, "a", 1]}, **options)["g"]
    assert (column.values.tolist(), column.ranking) == (["high", None, "low"], ("low", "high"))


@pytest.mark.parametrize(
    ("suffix", "display", "stored", "days"),
    [
        ("dta", "%td", DAYS, 19723),
        ("dta", "%tdnn/dd/CCYY", DAYS, 19723),
        ("dta", "%-td", DAYS, 19723),
        ("dta", "%tc", (DAYS + 0.5) * 86400e3, 19723.5),
        ("dta", "%tcHH:MM", (DAYS + 0.5) * 86400e3, 19723.5),
        ("dta", "%tcHH:MM", 1.5 * 86400e3, 1.5),
        ("dta", "%tw", 64 * 52 + 1, 19730),
        ("dta", "%tm", 64 * 12 + 1, 19754),
        ("dta", "%tq", 64 * 4 + 1, 19814),
        ("dta", "%th", 64 * 2 + 1, 19905),
        ("dta", "%ty", 2024, 2024),
        ("sav", "ADATE10", SECONDS, 19723),
        ("sav", "DATETIME23.2", SECONDS + 43200, 19723.5),
        ("sav", "MOYR8", SECONDS, 19723),
        ("sav", "QYR8", SECONDS + 86400, 19724),
        ("sav", "TIME8", 1.5 * 86400, 1.5),
        ("sav", "DOLLAR8", 12, 12),
        ("xpt", "DATE9.", DAYS, 19723),
        ("xpt", "MONYY7.", DAYS, 19723),
        ("xpt", "YYMMDDN8.", DAYS, 19723),
        ("xpt", "E8601DT19.", (DAYS + 0.5) * 86400, 19723.5),
        ("xpt", "TIME8.", 1.5 * 86400, 1.5),
        ("xpt", "BEST12.", 12, 12),
    ],
)
def test_dates_and_durations_are_days(read, suffix, display, stored, days):
    table = read(suffix, {"x": [1, 2], "y": [stored, np.nan]}, variable_format={"y": display})
    assert_array_equal(align([Y], {}, table).values["y"], [days, np.nan])


@pytest.mark.parametrize(
    ("suffix", "display", "stored", "label"),
    [("dta", "%tm", -1, "1959-12"), ("dta", "%tq", 259, "2024Q4"), ("sav", "QYR8", SECONDS, "2024Q1")],
)
def test_periods_as_labels(read, suffix, display, stored, label):
    assert align([G], {}, read(suffix, {"g": [stored]}, variable_format={"g": display})).coordinates["G"] == (label,)


def test_a_calendar_that_the_file_does_not_hold(read):
    with pytest.raises(DataError, match="business days"):
        align([Y], {}, read("dta", {"y": [1.0]}, variable_format={"y": "%tbnyse"}))


def test_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    (tmp_path / "d.sas7bdat").write_bytes(b"?")
    with pytest.raises(DataError, match=r'(?s)SAS.*pip install "\.\[readstat\]"'):
        read_table(tmp_path / "d.sas7bdat")
