"""`align`: containers, axes, sizes, labels and missing values."""

import os
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_array_equal

from quivers.data import CacheKey, Need, Object, align, locate
from quivers.errors import DataError, Span

SPAN = Span("m.qvr", 7, 13, 1, "    observe y : Obs <- Poisson(rate)")
Y = Need("y", SPAN, ("Obs",), observed=True)
T = Need("t", None, expected=("Obs",))
X = Need("X", None, ("Obs", "Coef"))
STACK = Need("X", None, ("Obs", "Coef"), columns=("age", "income"))
SCALE = Need("scale", None, expected=("Coef",))
G = Need("g", None, expected=("Obs",), indexes="County")
U = Need("u", None, expected=("County",))
NAN = float("nan")


def aligned(needs, data, simulating=False, **sizes):
    objects = {name: Object(name, sizes.get(name)) for name in ("Obs", "Coef", "County")}
    return align(needs, objects, data, simulating=simulating)


def refusal(needs, data, **options):
    with pytest.raises(DataError) as caught:
        aligned(needs, data, **options)
    return str(caught.value)


def assert_fresh(array, expected):
    assert type(array) is np.ndarray and array.dtype == np.float64 and array.shape == np.shape(expected)
    assert array.flags.c_contiguous and array.flags.writeable
    assert_array_equal(array, expected)


@pytest.mark.parametrize(
    "value",
    [
        [1, 0, 1],
        (True, False, True),
        [[1], [0], [1]],
        [Decimal(1), Decimal(0), Decimal(1)],
        [torch.tensor(value, requires_grad=True) for value in (1.0, 0.0, 1.0)],
        np.array([1, 9, 0, 9, 1], dtype=">i2")[::2],
        np.array([1, 0, 1], dtype=object),
        np.ma.array([1, 0, 1]),
        np.array([[1.0], [0.0], [1.0]]),
        torch.tensor([True, False, True]),
        torch.tensor([1, 0, 1], dtype=torch.bfloat16, requires_grad=True),
        torch.tensor([1.0, 0.0, 1.0]).to_sparse(),
        torch.nn.Parameter(torch.tensor([1.0, 0.0, 1.0])),
        pd.Series([1, 0, 1], dtype="Int64"),
        pd.Series([1, 0, 1], dtype="category"),
        pd.Series([1, 0, 1], index=pd.date_range("2020", periods=3)),
        pd.Index([1, 0, 1]),
        pd.DataFrame({"count": [1, 0, 1]}),
        pl.Series([True, False, True]),
        pl.Series([[1], [0], [1]]),
        pl.DataFrame({"count": [1, 0, 1]}),
        {"a": 1, "b": 0, "c": 1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_containers_agree(value):
    dataset = aligned([Y], {"y": value})
    assert_fresh(dataset.values["y"], [1, 0, 1])
    assert (dataset.axes, dataset.sizes) == ({"y": ("Obs",)}, {"Obs": 3})
    assert CacheKey([Y], {"y": value}).matches({"y": value})


@pytest.mark.parametrize(
    "value",
    [
        [1, None, 0],
        [1, pd.NA, 0],
        np.ma.array([1, 5, 0], mask=[0, 1, 0]),
        torch.tensor([1, NAN, 0]),
        pd.Series([1, None, 0], dtype="Int64"),
        pd.Series([True, None, False], dtype="boolean"),
        pl.Series([1, None, 0]),
        pl.Series([True, None, False]),
    ],
)
def test_only_observed_data_may_be_missing(value):
    assert_fresh(aligned([Y], {"y": value}).values["y"], [1, NAN, 0])
    assert "`t` holds a missing value (NaN) in row 1" in refusal([T], {"t": value})
    assert CacheKey([Y], {"y": value}).matches({"y": value})


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.array(2), torch.tensor(2.0), [2], [[2]]])
def test_scalars(value):
    assert_fresh(aligned([Need("n", None)], {"n": value}).values["n"], 2)


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame])
def test_whole_tables_and_unused_keys(frame):
    dataset = aligned([Y, STACK], frame({"y": [1, 2], "age": [3, 4], "income": [5.5, 6], "note": ["a", "b"]}))
    assert_fresh(dataset.values["X"], [[3, 5.5], [4, 6]])
    assert dataset.coordinates == {"Coef": ("age", "income")}
    assert dataset.axes == {"y": ("Obs",), "X": ("Obs", "Coef")}


def test_values_are_copies():
    data = {"X": np.asfortranarray([[1.0, 2], [3, 4]]), "y": np.ones(2), "unused": object()}
    values = aligned([X, Y], data).values
    data["X"][:] = data["y"][:] = 0
    assert_fresh(values["X"], [[1, 2], [3, 4]])
    assert_fresh(values["y"], [1, 1])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_frame_is_a_matrix_with_named_columns(frame):
    dataset = aligned([X, SCALE], {"X": frame({"b": [1, 2], "a": [True, False]}), "scale": {"a": 7, "b": 8}})
    assert_fresh(dataset.values["X"], [[1, 1], [2, 0]])
    assert_fresh(dataset.values["scale"], [8, 7])
    assert dataset.coordinates == {"Coef": ("b", "a")}
    assert aligned([X, SCALE], {"X": frame(np.ones((3, 2))), "scale": [1, 2]}).coordinates == {}
    assert "holds 'x' in row 0, column 'a'" in refusal([X], {"X": frame({"b": [1], "a": ["x"]})})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, float("inf"), -float("inf")], "`y` holds inf in row 1 (counting from 0), the first of 2 such values"),
        ({"a": 1, "b": float("inf")}, "`y` holds inf in row 'b'."),
        ([1, "2", "many"], "`y` holds 'many' in row 2"),
        (["1", "2"], "It is text, not a number"),
        ([1j], "complex numbers"),
        (np.array([1, 2], "timedelta64[M]"), "values of type timedelta64"),
        ({1, 2}, "`y` is a set"),
        ([[1, 2], [3]], "row 0 has (2,) and row 1 has (1,)"),
        ([], "`y` is empty"),
        (pd.Series([], dtype=float), "`y` is empty"),
        (3, "`y` lies on `Obs`, but the data give a single value"),
        (np.ones((1, 4)), "`y` lies on `Obs`, but the data give shape (1, 4)"),
    ],
)
def test_bad_values(value, message):
    text = refusal([Y], {"y": value})
    assert message in text and "m.qvr:7:13" in text


def test_all_errors_come_at_once():
    text = refusal([Y, T, U], {"yy": [1], "t": [NAN], "u": ["a"]})
    for part in ("The data have no `y`", "m.qvr:7", "Did you mean `yy`?", "`t` holds a missing", "`u` holds 'a'"):
        assert part in text


def test_keys():
    assert_fresh(aligned([Y], {" Y ": [1]}).values["y"], [1])
    assert "could be any of 'Y', 'y '" in refusal([Y], {"Y": [1], "y ": [2]})
    assert "no `x`" in refusal([X, Need("x", None)], {"X": [[1]]})
    assert "No data were given" in refusal([Y], None)
    assert "must be a dict or a DataFrame, not list" in refusal([Y], [1, 2])
    assert "more than one column named `y`" in refusal([Y], pd.DataFrame([[1, 2]], columns=["y", "y"]))
    assert aligned([], None, Obs=4).sizes == {"Obs": 4}


@pytest.mark.parametrize(
    ("uses", "shape", "axes"),
    [
        ({"expected": ("A", "B")}, (), ()),
        ({"expected": ("A", "B")}, (2, 3), ("A", "B")),
        ({"expected": ("A", "B")}, (2, 1), ("A", "B")),
        ({"expected": ("A", "B"), "required": ("B",)}, (3,), ("B",)),
        ({"expected": ("A",)}, (2, 1, 1), ("A",)),
        ({"expected": ("A", "A'")}, (2,), ("A",)),
        ({"expected": ("A", "A'")}, (2, 1), ("A",)),
        ({"expected": ("A", "A'")}, (2, 2), ("A", "A'")),
        ({"expected": ("A", "A'", "B")}, (2, 2), ("A", "B")),
        ({"expected": ("A",), "takes_extra_axes": True}, (2, 3, 1), ("A", "X.1", "X.2")),
    ],
)
def test_rank_chooses_the_axes(uses, shape, axes):
    dataset = aligned([Need("X", None, **uses)], {"X": np.ones(shape)})
    assert dataset.axes["X"] == axes
    assert dataset.values["X"].shape == shape[: len(axes)] == tuple(dataset.sizes[axis.strip("'")] for axis in axes)


def test_sizes_never_choose_the_axes():
    text = refusal([Need("w", None, expected=("Obs", "Coef"))], {"w": [1, 2]}, Obs=5, Coef=2)
    assert "data w : Obs\n" in text and "data w : Coef" in text
    assert "allow at most `Obs`, but the data give shape (2, 2)" in refusal([T], {"t": np.ones((2, 2))})
    assert "must lie on `A * B`" in refusal([Need("w", None, expected=("A", "B"), required=("A", "B"))], {"w": [1, 2]})


def test_sizes():
    assert aligned([Y, T], {"y": np.ones(64), "t": np.ones(64)}, Obs=100, Coef=3).sizes == {"Obs": 64, "Coef": 3}
    assert "`y` has 1 value and `t` has 64 values" in refusal([Y, T], {"y": [1], "t": np.ones(64)})
    assert "`age` has 1 value and `income` has 2" in refusal([STACK], {"age": [1], "income": [1, 2]})
    text = refusal([Y], {"y": np.ones(150)}, Obs=100)
    assert "`y` has 150 values, but `Obs` has 100 elements" in text and "`object Obs : FinSet`" in text
    assert "is indexed by `g`" in refusal([G, U], {"g": [0], "u": [1, 2]}, County=3)
    with pytest.raises(DataError, match="must cover it, as it carries the latent `z`"):
        align([Y], {"Obs": Object("Obs", 8, must_be_whole="carries the latent `z`")}, {"y": [1]})


@pytest.mark.parametrize(
    ("value", "labels"),
    [
        ([30, 4, 30], (4, 30)),
        (torch.tensor([30.0, 4.0, 30.0]), (4, 30)),
        ([2**60 + 1, 2**60, 2**60 + 1], (2**60, 2**60 + 1)),
        (["b", "a", "b"], ("a", "b")),
        (np.array(["b", "a", "b"]), ("a", "b")),
        (pd.Series(["b", "a", "b"]), ("a", "b")),
        (pd.Categorical(["a", "b", "a"], categories=["c", "b", "a"]), ("b", "a")),
        (pd.Series(["w10", "w2", "w10"], dtype="category"), ("w2", "w10")),
        (pl.Series(["b", "a", "b"], dtype=pl.Categorical), ("a", "b")),
        (pd.Categorical(["high", "low", "high"], categories=["low", "high"], ordered=True), ("low", "high")),
        (pl.Series(["high", "low", "high"], dtype=pl.Enum(["low", "high"])), ("low", "high")),
    ],
)
def test_labels_size_an_object(value, labels):
    dataset = aligned([G], {"g": value})
    assert_fresh(dataset.values["g"], [1, 0, 1])
    assert repr(dataset.coordinates["County"]) == repr(labels) and dataset.sizes["County"] == 2


def test_labels_of_several_columns_are_united():
    needs = [G, Need("h", None, ("Obs",), indexes="County")]
    dataset = aligned(needs, {"g": ["c", "a"], "h": ["b", "c"]})
    assert dataset.coordinates == {"County": ("a", "b", "c")}
    assert_fresh(dataset.values["g"], [2, 0])
    assert_fresh(dataset.values["h"], [1, 2])
    assert "mix 1 in `g` with '1' in `h`" in refusal(needs, {"g": [1], "h": ["1"]})
    assert "looks continuous" in refusal([G], {"g": [1, 2**0.5]})
    assert "`g` holds a missing value (NaN) in row 1" in refusal([G], {"g": pd.Series(["a", None])})
    with pytest.warns(UserWarning, match="'ANOKA' and 'Anoka' differ only in case"):
        aligned([G], {"g": ["Anoka", "ANOKA"]})


def test_positions():
    assert_fresh(aligned([G], {"g": [7, 2]}, County=8).values["g"], [7, 2])
    assert_fresh(aligned([G, U], {"g": [2, 2], "u": [1, 2, 3]}).values["g"], [2, 2])
    text = refusal([G], {"g": range(1, 9)}, County=8)
    assert "`g` holds 8 in row 7" in text and "Positions start at 0" in text
    assert "`g` holds -1 in row 0" in refusal([G], {"g": [-1]}, County=8)
    assert "`g` holds 0.5 in row 0" in refusal([G], {"g": [0.5]}, County=8)
    assert "`object County : FinSet`" in refusal([G], {"g": ["a"]}, County=8)
    assert "give `u` as a dict" in refusal([G, U], {"g": ["a", "b", "a"], "u": [1, 2]})


@pytest.mark.parametrize("container", [dict, pd.Series])
@pytest.mark.parametrize(("a", "b", "c"), ["abc", (1, 2, 0)])
def test_index_columns_join_on_labels(container, a, b, c):
    dataset = aligned([G, U], {"g": [a, b, a], "u": container({b: 20, c: 30, a: 10})})
    assert_array_equal(dataset.values["u"][dataset.values["g"].astype(int)], [10, 20, 10])
    assert dataset.coordinates["County"] == (b, c, a)


def test_labels_that_cannot_be_joined():
    text = refusal([G, U], {"g": ["Anoka", "Aitken"], "u": {"Anoka": 1, "Aitkin": 2}})
    assert "`g` holds 'Aitken' in row 1" in text and "Did you mean `Aitkin`?" in text
    assert "the label 'a' twice" in refusal([G, U], {"g": ["a"], "u": pd.Series([1, 2], index=["a", "a"])})
    assert "`y` has the label 'a' on `Obs`, but `t` does not" in refusal([Y, T], {"y": {"a": 1}, "t": {"b": 1}})


def test_labels_are_not_paired_by_order():
    message = "Labels are never paired with values by order"
    shuffled = pd.Series([1, 2], index=[1, 0])
    assert message in refusal([Y, T], {"y": {"a": 1, "b": 2}, "t": [1, 2]})
    assert message in refusal([Y, T], {"y": pd.Series({"a": 1, "b": 2}), "t": [1, 2]})
    assert message in refusal([Y, T], {"y": shuffled, "t": pd.Series([1, 2])})
    assert message in refusal([Y, T, X], {"y": shuffled, "t": shuffled.sort_index().rename_axis("i"), "X": np.eye(2)})
    assert message in refusal([STACK, SCALE], {"age": [1], "income": [2], "scale": [1, 2]})
    assert message in refusal([G, U, Need("v", None, ("County",))], {"g": [0], "u": shuffled, "v": [1, 2]})


@pytest.mark.parametrize("index", [None, list("abcd"), [5, 5, 5, 5], pd.date_range("2020", periods=4)])
def test_a_filtered_frame_beside_a_matrix(index):
    frame = pd.DataFrame({"y": [1, 2, 3, 4], "t": [5, 6, 7, 8]}, index=index)
    frame = frame[frame.y > 1].sort_values("y", ascending=False)
    values = aligned([Y, T, X], {**frame, "X": frame.to_numpy()}).values
    assert_fresh(values["X"], [[4, 8], [3, 7], [2, 6]])
    assert_fresh(values["y"], [4, 3, 2])
    assert_fresh(values["t"], [8, 7, 6])


def test_labelled_matrices():
    square = Need("S", None, ("Coef", "Coef'"))
    data = {"age": [1], "income": [2]}
    for matrix in (
        pd.DataFrame([[4, 3], [2, 1]], index=["income", "age"], columns=["income", "age"]),
        pl.DataFrame({"income": [4, 2], "age": [3, 1]}),
        {"income": {"age": 3, "income": 4}, "age": {"income": 2, "age": 1}},
    ):
        assert_fresh(aligned([STACK, square], {**data, "S": matrix}).values["S"], [[1, 2], [3, 4]])


def test_two_stacks_on_one_axis():
    data = {"age": [1], "income": [2], "p": [3], "q": [4]}
    for columns, expected in ((("income", "age"), [[1, 2]]), (("q", "p"), [[4, 3]])):
        assert_fresh(aligned([STACK, Need("Z", None, ("Obs", "Coef"), columns=columns)], data).values["Z"], expected)


def test_observed_indices_and_groups():
    outcome = Need("y", None, ("Obs",), observed=True, indexes="County")
    assert_fresh(aligned([outcome], {"y": ["no", None, "yes"]}).values["y"], [0, NAN, 1])
    assert_fresh(aligned([outcome], {"y": [2, None]}, County=3).values["y"], [2, NAN])
    for groups in (["b", "a", "b"], [2.5, -1, 2.5]):
        assert_fresh(aligned([Need("g", None, ("Obs",), groups=True)], {"g": groups}).values["g"], [1, 0, 1])


def test_simulation():
    dataset = aligned([Y, T], {"t": [1, 2]}, simulating=True)
    assert list(dataset.values) == ["t"] and dataset.axes["y"] == ("Obs",)
    assert "no `t`" in refusal([Y, T], {}, simulating=True)
    lagged = Need("y", None, ("Obs",), observed=True, first_rows=2, steps_along="Obs")
    assert_fresh(aligned([lagged], {"y": [1, 2]}, simulating=True, Obs=4).values["y"], [1, 2, NAN, NAN])
    assert_fresh(aligned([lagged, T], {"y": [1], "t": [0, 1, 2]}, simulating=True).values["y"], [1, NAN, NAN])
    assert aligned([lagged], {"y": [1, 2]}, simulating=True).sizes == {"Obs": 2}
    assert aligned([lagged], {"y": [1, 2, 3]}, simulating=True, Obs=9).sizes == {"Obs": 3}
    assert "`t` has 1 value and `y` has 2" in refusal([lagged, T], {"y": [1, 2], "t": [0]}, simulating=True)
    assert "`y` has 2 values and `t` has 3" in refusal([lagged, T], {"y": [1, 2], "t": [0, 1, 2]})


def test_locate():
    data = {"y": {"a": 1, "b": 2}, "age": {"b": 3, "a": 4}, "income": {"a": 5, "b": 6}}
    assert locate(STACK, data, aligned([Y, STACK], data), (0, 0)) == "`age` in row 'a'"
    assert locate(Y, {"y": [1, 2]}, aligned([Y], {"y": [1, 2]}), (1,)) == "`y` in row 1 (counting from 0)"


def test_a_million_rows_of_text_labels():
    codes = np.arange(1_000_000) % 1000
    names = np.array([f"c{code:03}" for code in range(1000)], dtype=object)
    assert_array_equal(aligned([G], {"g": names[codes]}).values["g"], codes)


def test_table_libraries_are_not_imported():
    script = (
        "import sys; from quivers.data import Need, align; align([Need('n', None)], {}, {'n': 1});"
        "assert not {'pandas', 'polars'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


FORKED = """
import multiprocessing, sys
from quivers.data import Need, align, read_data

needs = [Need("y", None, ("Obs",), observed=True), Need("day", None, ("Obs",))]
data = read_data([sys.argv[1], {"id": ["b", "a"], "day": ["14/01/1970", "13/01/1970"]}])
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(align, (needs, {}, data)).get(timeout=60).values["day"].tolist())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows cannot fork.")
def test_a_forked_worker_joins_rows_and_parses_dates(tmp_path):
    """Reading the file starts Polars' threads, which the worker lacks and would wait for."""
    (path := tmp_path / "rows.csv").write_text("id,y\na,1\nb,2\n")
    printed = subprocess.check_output([sys.executable, "-c", FORKED, path], text=True)
    assert printed.strip() == "[12.0, 13.0]"
