"""Parquet keeps what the frame knew: categories, periods and the index."""

from datetime import time

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from quivers.data import Need, align, read_table

LEVELS = ("none", "low", "mid", "high")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "d.parquet"


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("doses", [LEVELS, ("high", "low", "mid", "low")])
def test_categories_from_pandas(path, doses, ordered):
    pd.DataFrame({"dose": pd.Categorical(doses, LEVELS, ordered)}).to_parquet(path, row_group_size=2)
    column = read_table(path)["dose"]
    assert (tuple(column.values), column.ranking) == (doses, LEVELS)
    dataset = align([Need("dose", None, ("Obs",), indexes="Dose")], {}, read_table(path))
    assert dataset.coordinates["Dose"] == tuple(level for level in LEVELS if level in doses)


@pytest.mark.parametrize(("ordered", "ranking"), [(False, ()), (True, ("high", "low"))])
def test_categories_that_were_only_sorted_state_no_order(path, ordered, ranking):
    pd.DataFrame({"dose": pd.Categorical(["low", "high"], ordered=ordered)}).to_parquet(path)
    assert read_table(path)["dose"].ranking == ranking
    pq.write_table(pq.read_table(path).replace_schema_metadata(), path)
    assert read_table(path)["dose"].ranking == ranking


@pytest.mark.parametrize(
    ("codes", "bits", "ordered", "ranking"),
    [
        ([0, 1, 2, 3], "int8", False, LEVELS),  # A factor of R.
        ([0, 1, 2, 3], "int32", True, LEVELS),
        ([3, 1, 2, 0], "int32", False, LEVELS),
        ([0, 1, 2, 3], "int32", False, ()),  # As `dictionary_encode` leaves it.
    ],
)
def test_dictionaries_from_arrow(path, codes, bits, ordered, ranking):
    pq.write_table(
        pa.table({"dose": pa.DictionaryArray.from_arrays(pa.array(codes, bits), LEVELS, ordered=ordered)}), path
    )
    assert read_table(path)["dose"].ranking == ranking


@pytest.mark.parametrize(("dtype", "ranking"), [(pl.Enum(LEVELS), LEVELS), (pl.Categorical, ()), (pl.String, ())])
def test_categories_from_polars(path, dtype, ranking):
    pl.DataFrame({"dose": pl.Series(["mid", "high", "low"], dtype=dtype)}).reverse().write_parquet(path)
    assert read_table(path)["dose"].ranking == ranking


@pytest.mark.filterwarnings("ignore:Period.*(BDay|\\[B\\]):FutureWarning")
@pytest.mark.parametrize(
    "frequency",
    ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-MON", "W-WED", "W-SAT", "B", "D", "h", "min", "s", "ms"],
)
def test_periods_are_spelt_as_in_the_frame(path, frequency):
    periods = pd.Series(pd.PeriodIndex(["1969-12-30", "2024-01-31 18:30:05", None], freq=frequency))
    pd.DataFrame({"t": periods}).to_parquet(path)
    assert read_table(path)["t"].values.tolist() == [*map(str, periods[:2]), None]


@pytest.mark.parametrize(
    ("index", "columns"),
    [
        (pd.RangeIndex(2), {}),
        (pd.Index([7, 3]), {}),
        (pd.RangeIndex(2001, 2005, 2, name="year"), {"year": [2001, 2003]}),
        (pd.Index([7, 3], name="y"), {}),
        (pd.period_range("2024-01", periods=2, freq="Q", name="t"), {"t": ["2024Q1", "2024Q2"]}),
        (pd.MultiIndex.from_arrays([["a", "b"], [1, 2]], names=["g", None]), {"g": ["a", "b"]}),
    ],
)
def test_an_index_with_a_name_is_a_column(path, index, columns):
    pd.DataFrame({"y": [0.5, 1.5]}, index).to_parquet(path)
    assert {name: each.values.tolist() for name, each in read_table(path).items()} == columns | {"y": [0.5, 1.5]}


def test_a_categorical_index(path):
    pd.DataFrame({"y": [1, 2]}, pd.CategoricalIndex(["mid", "low"], LEVELS, name="dose")).to_parquet(path)
    assert read_table(path)["dose"].ranking == LEVELS


@pytest.mark.parametrize("cells", [pd.to_timedelta([6, None, 18], "h"), [time(6), None, time(18)]])
def test_durations_and_times_of_day_are_days(path, cells):
    pd.DataFrame({"y": cells}).to_parquet(path)
    dataset = align([Need("y", None, ("Obs",), observed=True)], {}, read_table(path))
    assert_array_equal(dataset.values["y"], [0.25, np.nan, 0.75])
