"""Several tables, and long ones: rows are found by their labels, and never by their order."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from quivers.data import CacheKey, Need, align, locate, read_data
from quivers.errors import DataError

Y = Need("y", None, ("Home",), observed=True)
COUNTY = Need("county", None, ("Home",), indexes="County")
BY_COUNTY, BY_HOME = Need("uranium", None, ("County",)), Need("uranium", None, ("Home",))
HOMES = {"id": [1, 2, 3], "county": ["b", "a", "b"], "y": [0.1, 0.2, 0.3], "note": ["x", "y", "z"]}
COUNTIES = {"id": [1, 2, 3], "County": ["c", "b", "a"], "uranium": [30.0, 20.0, 10.0], "note": ["p", "q", "r"]}
PANEL = Need("y", None, ("Subject", "Visit"), observed=True)
LONG = {"subject": ["b", "a", "a"], "visit": [2, 10, 2], "y": [1, 2, 3], "age": [50, 40, 40]}


def uranium_of_homes(data):
    values = align([Y, COUNTY, BY_COUNTY], {}, data).values
    assert_array_equal(values["y"], HOMES["y"])
    return values["uranium"][values["county"].astype(int)].tolist()


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("counties", [["b", "a", "b"], ["b", "a", "c"]])
def test_a_table_for_each_axis(kind, step, counties):
    data = read_data([kind(HOMES | {"county": counties}), kind(COUNTIES)][::step])
    expected = [{"a": 10, "b": 20, "c": 30}[county] for county in counties]
    assert uranium_of_homes(data) == expected
    assert align([Y, COUNTY, BY_HOME], {}, data).values["uranium"].tolist() == expected
    assert align([COUNTY, BY_HOME], {}, data).values["uranium"].size == 3


def test_whole_numbers_are_labels_and_not_positions():
    data = read_data([HOMES | {"county": [1, 0, 1]}, {"county": [1, 0], "uranium": [20, 10]}])
    assert uranium_of_homes(data) == [20, 10, 20]


@pytest.mark.parametrize(
    "other",
    [
        pd.DataFrame(COUNTIES).set_index("County"),
        pd.DataFrame({"uranium": [20, 10]}, ["b", "a"]),
        {"uranium": {"b": 20, "a": 10}},
    ],
)
def test_labels_in_an_index_or_a_dict(other):
    assert uranium_of_homes(read_data([pd.DataFrame(HOMES, [7, 3, 5]), other])) == [20, 10, 20]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("county", [["b", "a", "b"], [1, 0, 1]])
def test_a_group_level_column_repeats_in_one_table(kind, county):
    homes = HOMES | {"county": county}
    assert uranium_of_homes(kind(homes | {"uranium": [20, 10, 20]})) == [20, 10, 20]
    with pytest.raises(DataError, match=r"one value for each `county`, but .* 20 in row 0 .* 21 in row 2"):
        uranium_of_homes(kind(homes | {"uranium": [20, 10, 21]}))


def test_three_levels_and_a_key_named_after_its_object():
    needs = [Y, COUNTY, Need("capital", None, ("County",), indexes="State"), Need("tax", None, ("State",))]
    tables = [HOMES, COUNTIES | {"capital": ["N", "S", "N"]}, {"state": ["S", "N"], "tax": [1, 2]}]
    values = align(needs, {}, read_data(tables)).values
    assert values["tax"][values["capital"][values["county"].astype(int)].astype(int)].tolist() == [1, 2, 1]


def test_rows_join_on_several_columns_which_may_also_be_read():
    sales = {"shop": ["a", "a", "b"], "year": [1, 2, 1], "y": [1, 2, 3], "note": ["x"] * 3}
    prices = {"shop": ["b", "a", "a"], "year": [1, 2, 1], "price": [30, 20, 10], "note": ["z"] * 3}
    values = align(
        [Y, Need("price", None, ("Home",)), Need("year", None, ("Home",))], {}, read_data([prices, sales])
    ).values
    assert (values["price"].tolist(), values["year"].tolist()) == ([10, 20, 30], [1, 2, 1])


@pytest.mark.parametrize(
    ("other", "needs", "message"),
    [
        (COUNTIES | {"y": [1, 2, 3]}, [Y], "`y` is in Table 1 and in Table 2"),
        (COUNTIES, [Y, Need("id", None, ("Home",))], "`id` is in Table 1 and in Table 2"),
        ({"uranium": [1, 2, 3]}, [Y, BY_HOME], "never paired by order"),
        ({"uranium": [1, 2]}, [Y, COUNTY, BY_COUNTY], "Give it a column `county`"),
        ({"county": ["a", "B"], "uranium": [1, 2]}, [Y, COUNTY, BY_COUNTY], "`County` has no such label"),
        ({"county": ["a", "b", "a"], "uranium": [1, 2, 3]}, [Y, COUNTY, BY_COUNTY], "the label 'a' twice"),
        ({"county": ["a"], "uranium": [1]}, [Y, BY_HOME], "Table 2 has no rows for 'b' in row 0"),
        (COUNTIES, [Y, BY_HOME], "joined on `id` and `county`. Rename"),
        (
            {"id": [3, 2, 1, 0], "z": [1] * 4},
            [Y, Need("z", None, ("Home",), observed=True)],
            "Table 1 has no rows for 0",
        ),
    ],
)
def test_refusals(other, needs, message):
    with pytest.raises(DataError, match=message):
        align(needs, {}, read_data([HOMES, other]))


def test_a_joined_value_is_found_on_its_own_line(tmp_path):
    pl.DataFrame(COUNTIES).write_csv(tmp_path / "counties.csv")
    data = read_data([HOMES, tmp_path / "counties.csv"])
    assert "on line 4 of" in locate(BY_HOME, data, align([Y, COUNTY, BY_HOME], {}, data), [1])


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_a_long_table(kind):
    dataset = align([PANEL, Need("age", None, ("Subject",)), Need("visit", None, ("Visit",))], {}, kind(LONG))
    assert dataset.coordinates == {"Subject": ("a", "b"), "Visit": (2, 10)}
    assert_array_equal(dataset.values["y"], [[3, 2], [1, np.nan]])
    assert (dataset.values["age"].tolist(), dataset.values["visit"].tolist()) == ([40, 50], [2, 10])
    assert locate(PANEL, kind(LONG), dataset, (1, 0)) == "`y` in row 'b', column 2"
    with pytest.raises(DataError, match="for 'a', 2 it holds 2 in row 1"):
        align([PANEL], {}, kind(LONG | {"visit": [2, 2, 2]}))


def test_a_change_of_labels_alone_is_noticed():
    frame = pd.DataFrame(LONG)
    snapshot = CacheKey([PANEL], frame, align([PANEL], {}, frame).consulted)
    assert snapshot.matches(frame)
    frame.loc[0, "visit"] = 10
    assert not snapshot.matches(frame)
    first, second = (read_data([HOMES, {"county": order, "uranium": [1, 2]}]) for order in (["a", "b"], ["b", "a"]))
    snapshot = CacheKey([Y, COUNTY, BY_COUNTY], first)
    assert snapshot.matches(first)
    assert not snapshot.matches(second)


def test_data_in_memory_come_back_as_they_are():
    assert all(read_data(data) is data for data in (None, HOMES, pl.DataFrame(HOMES)))


def test_a_header_with_units_is_read_by_its_words():
    need, table = Need("yield_t_ha", None, ("Home",)), {"Yield (t/ha)": [1.0, 2.0]}
    assert align([need], {}, table).values["yield_t_ha"].tolist() == [1, 2]
    assert align([Y], {}, {"y %": [1.0], "Y": [2.0]}).values["y"].tolist() == [2]
    with pytest.raises(DataError, match="could be any of"):
        align([need], {}, table | {"Yield [t/ha]": [3.0, 4.0]})
    with pytest.raises(DataError, match="Did you mean `yield_t_ha`"):
        align([Need("yield", None, ("Home",))], {}, table)


def test_a_named_index_of_one_frame_is_a_column():
    found = align([Y, COUNTY], {}, pd.DataFrame(HOMES).set_index("county"))
    assert (found.values["county"].tolist(), found.coordinates["County"]) == ([1, 0, 1], ("a", "b"))
    panel = align([PANEL], {}, pd.DataFrame(LONG).set_index(["subject", "visit"]))
    assert_array_equal(panel.values["y"], [[3, 2], [1, np.nan]])
