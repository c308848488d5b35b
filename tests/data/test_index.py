"""Which element a value belongs to, in which order the elements come, and how far apart."""

import copy
import io
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from click.testing import CliRunner
from scipy import special, stats

import quivers
from quivers.cli import main
from quivers.data.labels import in_order
from quivers.errors import CheckError, DataError
from quivers.inference import SVI, AutoNormalGuide

from support.programs import assert_close, assert_density, model, normal, predictor, source

MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
TABLES = [dict, pd.DataFrame, pl.DataFrame]


def value(text, data, name="v"):
    return model(text).simulate(None, (), data)[name]


def dataset(text, data):
    return model(text).bind(None, data).dataset


SPREAD = "object Row, G : FinSet; data u : G; let v : Row = u[g]"


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("ids", [[2, 0, 1], [3, 1, 2], [2.0, 0.0, 1.0], [0, 0, 1], [70, 70, 1], ["c", "a", "b"]])
def test_a_value_stays_with_the_id_in_its_row(table, ids):
    u = [10.0, 10.0 if ids[0] == ids[1] else 20.0, 30.0]
    assert_close(value(SPREAD, table({"g": ids, "u": u})), u)
    stacked = "object Row, G, C : FinSet; data U : G * C = [u, w]; let v : Row = U[g, 1]"
    assert_close(value(stacked, table({"g": ids, "u": [0, 0, 0], "w": u})), u)


def test_a_matrix_stays_with_its_ids_too():
    rows = [[1, 2], [3, 4], [5, 6]]
    text = "object Row, G, C : FinSet; data U : G * C; let v : Row * C = U[g]"
    assert_close(value(text, {"g": [2, 0, 1], "U": rows}), rows)


def test_positions_are_for_other_lengths_and_declared_sizes():
    declared = SPREAD.replace("Row, G : FinSet", "Row : FinSet; object G : FinSet 3")
    assert_close(value(SPREAD, {"g": [2, 0], "u": [1, 2, 3]}), [3, 1])
    assert_close(value(SPREAD, {"g": [2, 0, 1], "u": dict(enumerate([1, 2, 3]))}), [3, 1, 2])
    assert_close(value(declared, {"g": [2, 0, 0], "u": [1, 2, 3]}), [3, 1, 1])
    assert_close(value(declared, pd.DataFrame({"g": [2, 0, 1], "u": [1, 2, 3]})), [1, 2, 3])
    for text, ids in ((declared, [2, 0, 1]), (SPREAD, [0, 0, 1])):
        with pytest.raises(DataError, match=r"dict\(enumerate\(u\)\)"):
            value(text, {"g": ids, "u": [1, 2, 3]})


def test_a_row_with_two_ids_does_not_say_whose_its_value_is():
    text = "object Game, Team : FinSet; data u : Team; let v : Game = u[home] - u[away]"
    with pytest.raises(DataError, match="both `home` and `away`"):
        value(text, pd.DataFrame({"home": [0, 1, 2], "away": [1, 2, 0], "u": [1, 2, 3]}))


def test_rows_point_at_each_other_by_their_ids():
    table = pl.DataFrame({"node": [2, 0, 1], "parent": [1, 0, 0], "x": [20, 0, 10]})
    assert_close(value("object Node : FinSet; data x : Node; let v : Node = x[parent]", table), [10, 0, 0])


def test_a_data_line_that_is_not_read_sizes_its_axis():
    text = "object Day, Step : FinSet; data t : Step; let v : Day = (0.5 * Step)[at]"
    assert_close(value(text, {"t": np.arange(31), "at": [10, 30]}), [5, 15])
    assert_close(value(text, {"at": [10, 30]}), [0, 0.5])


@pytest.mark.parametrize(
    "labels",
    [
        ["week2", "week10", "week11"],
        ["0.25 mg", "0.5 mg", "10 mg"],
        ["t-2", "t-1", "t0", "t1"],
        ["-10", "-2", "3"],
        ["v1.1", "v1.9", "v1.10"],
        ["v1.9", "v1.10", "v1.11"],
        ["0.10", "0.25", "0.90"],
        MONTHS,
        ["monday", "TUESDAY", "Wed", "Thurs.", "Sunday"],
        ["Dec 2023", "Jan 2024", "Feb 2024"],
        ["Q4 2023", "Q1 2024"],
        [-3, 2, 10],
    ],
    ids=lambda labels: str(labels[1]),
)
def test_the_order_that_labels_mean(labels):
    assert in_order(labels[::-1]) == in_order(labels[1:] + labels[:1]) == labels


WALK = "object Row : FinSet; object Time : FinSet; let v : Row = (cumsum(1 + 0 * (Time == Time)))[at]"


@pytest.mark.parametrize(
    "use",
    [
        "let v : Time = 0 then prev(v) + 1",
        "sample e : Time <- Normal(0, 1); let v = cumsum(e)",
        "sample v : Time <- Normal(0, 1) [ordered]",
        "let v = 2 * Time",
        "let v = Time > 0",
    ],
)
def test_text_without_an_order_is_refused_where_order_matters(use):
    text, at = f"object Row, Time : FinSet; {use}; let w : Row = v[at]", ["mid", "late", "early"]
    with pytest.raises(DataError, match=r'have none(.|\n)*object Time : FinSet \["early"'):
        value(text, {"at": at})
    order = ["early", "mid", "late"]
    named = text.replace("Row, Time : FinSet", 'Row : FinSet; object Time : FinSet ["early", "mid", "late"]')
    for program, column in (
        (text, pd.Categorical(at, order)),
        (text, pl.Series(at, dtype=pl.Enum(order))),
        (named, at),
    ):
        assert dataset(program, {"at": column}).values["at"].tolist() == [1, 2, 0]
    with pytest.raises(DataError, match="have none"):
        value(text, {"at": pd.Series(at, dtype="category")})


@pytest.mark.parametrize(
    ("at", "step", "labels"),
    [
        ([1900, 1910, 1920], None, None),
        (["2024-01-31", "2024-02-29", "2024-03-31"], None, None),
        (["2023Q4", "2024Q1", "2024Q2"], None, None),
        ([1, 2, 5], "label", None),
        ([1, 2, 5], 1, [1, 2, 3, 4, 5]),
        ([0, 10, 30], 10, [0, 10, 20, 30]),
        (["w08", "w09", "w11"], 1, ["w08", "w09", "w10", "w11"]),
        (["Jan", "Feb", "Apr"], 1, MONTHS[:4]),
        (["2024-02-27", "2024-02-28", "2024-03-01"], 1, ["2024-02-27", "2024-02-28", "2024-02-29", "2024-03-01"]),
        (
            ["2024-01-31", "2024-03-31", "2024-04-30"],
            '"month"',
            ["2024-01-31", "2024-02-29", "2024-03-31", "2024-04-30"],
        ),
        (["2023-Q3", "2023-Q4", "2024-Q2"], 1, ["2023-Q3", "2023-Q4", "2024-Q1", "2024-Q2"]),
    ],
)
def test_spacing(at, step, labels):
    text = WALK.replace("Time : FinSet;", f"Time : FinSet [step={step}];") if step else WALK
    assert list(dataset(text, {"at": at[::-1]}).coordinates["Time"]) == (labels or at)
    assert value(text, {"at": at}).tolist() == [(labels or at).index(each) + 1 for each in at]
    if step:
        with pytest.raises(DataError, match=r"the gap from(.|\n)*\[step=label\]"):
            value(WALK, {"at": at})


@pytest.mark.parametrize(
    ("at", "step", "words"),
    [
        ([0, 2, 5], 2, "2 and 5 are not a whole number of steps"),
        ([0, 10**12], 1, "the limit is"),
        ([1, 2], '"day"', "not dates"),
        (["2024-01-01", "2024-02-01", "2024-04-01"], 1, "could count either"),
    ],
)
def test_a_step_that_does_not_fit(at, step, words):
    with pytest.raises(DataError, match=words):
        value(WALK.replace("Time : FinSet;", f"Time : FinSet [step={step}];"), {"at": at})


SERIES = "object Day : FinSet; sample d <- Flat(); observe y : Day <- Normal(prev(y) + d, 1)"
DAYS, Y = pd.date_range("2024-03-28", periods=6), np.array([0.0, 1.5, 2.0, 3.5, 4.0, 6.0])


def density(text, data):
    return model(text).log_joint(None, dict(data) | {"d": 1.0})


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"y": Y}, DAYS),
        pd.DataFrame({"y": Y}, DAYS.tz_localize("Europe/London")),
        pd.DataFrame({"y": Y}, pd.period_range("2023-11", periods=6, freq="M")),
        pd.DataFrame({"y": Y, "day": DAYS}),
        pd.DataFrame({"y": Y, "Day": DAYS.strftime("%d %b %Y")}),
    ],
)
def test_rows_are_put_in_the_order_of_their_dates(frame):
    for rows in (frame, frame[::-1], frame.iloc[[3, 0, 5, 1, 4, 2]]):
        assert_close(density(SERIES, rows), normal(np.diff(Y), 1.0))


def test_a_fiscal_year_keeps_its_order():
    assert_close(density(SERIES, {"y": dict(zip(MONTHS[9:] + MONTHS[:3], Y, strict=True))}), normal(np.diff(Y), 1.0))


@pytest.mark.parametrize("columns", [{"day": np.arange(6)}, {"obs_date": DAYS}, {"year": 2000 + np.arange(6)}])
def test_a_recurrence_listed_newest_first(columns):
    assert_close(density(SERIES, pd.DataFrame({"y": Y} | columns)[::-1]), normal(np.diff(Y), 1.0))


@pytest.mark.parametrize("columns", [{"day": [3, 1, 2, 0, 5, 4]}, {"wave": [3, 1, 2, 0, 5, 4]}, {"when": DAYS[::-1]}])
def test_rows_that_may_be_out_of_order_are_refused(columns):
    with pytest.raises(DataError, match="not in the order of"):
        density(SERIES, {"y": Y} | columns)


def test_a_trend_follows_its_years_in_any_order():
    frame = pd.DataFrame({"y": Y, "yr": 2000 + np.arange(6)})
    for rows in (frame[::-1], frame.iloc[[3, 0, 5, 1, 4, 2]]):
        assert_close(density(SERIES.replace("prev(y) + d", "d * Day"), rows), normal(Y, np.arange(6)))


def test_a_column_that_counts_a_panels_steps_is_noticed_by_its_values():
    frame = pd.DataFrame({"g": np.repeat([1, 2], 6), "round": np.tile([3, 0, 5, 1, 4, 2], 2), "y": np.tile(Y, 2)})
    with pytest.warns(UserWarning, match="and not `round`"):
        dataset(f"{SERIES} [by=g]", frame)


def test_an_index_without_a_name_may_hold_years():
    frame = pd.DataFrame({"y": Y}, 2000 + np.arange(6))
    with pytest.raises(DataError, match="their index runs backwards"):
        density(SERIES, frame[::-1])
    with pytest.warns(UserWarning, match="the gap from 2001 to 2003"):
        density(SERIES, frame.drop(2002))
    assert_close(density(SERIES, pd.DataFrame({"y": Y[::-1]})[::-1]), normal(np.diff(Y), 1.0))
    predict = predictor(SERIES, frame, d=1.0)
    assert predict(pd.DataFrame({"y": np.nan}, [2006])).element_names("y") == ["y[2006]"]
    with pytest.raises(DataError, match="follow on as 2006, but their index has 2020"):
        predict(pd.DataFrame({"y": np.nan}, [2020]))


def test_a_pivoted_frame_says_which_axis_is_which():
    long = pd.DataFrame({"firm": [1, 1, 1, 2, 2, 2], "year": [7, 8, 9] * 2, "y": Y})
    text = "object Firm, Year : FinSet; observe y : Firm * Year <- Normal(0, 1)"
    for index, columns in (("firm", "year"), ("year", "firm")):
        assert_close(
            dataset(text, {"y": long.pivot(index=index, columns=columns, values="y")}).values["y"], Y.reshape(2, 3)
        )


def test_an_objects_name_does_not_pass_for_a_column():
    with pytest.raises(DataError, match="For the column, write `days`"):
        value("object Days : FinSet; data x : Days; let v = x * Days", {"Days": [0, 7, 14], "x": [1, 1, 1]})
    assert_close(value("object Days : FinSet; let v : Days = 2 * days", {"Days": [0, 7, 14]}), [0, 14, 28])


def test_gaps_in_the_rows_of_a_series():
    frame = pd.DataFrame({"y": Y}, DAYS).drop(DAYS[2])
    with pytest.raises(DataError, match=r'2024-03-29. to .2024-03-31(.|\n)*step="day"'):
        density(SERIES, frame)
    with pytest.warns(UserWarning, match="in `date` the gap"):
        density(SERIES, frame.reset_index(names="date"))
    assert_close(density(SERIES.replace("FinSet", "FinSet [step=label]"), frame), normal(np.diff(frame.y), 1.0))
    filled = SERIES.replace("FinSet", "FinSet [step=1]")
    for form in (frame, frame.reset_index(names="date")):
        assert_close(density(filled, dict(form) | {"y.missing": [2.0]}), normal(np.diff(Y), 1.0))
    with pytest.raises(DataError, match="`x` has no value for '2024-03-30'"):
        dataset(filled.replace("+ d", "+ d * x"), frame.assign(x=1.0))


@pytest.mark.parametrize("gap", ["(day - prev(day))", "gap"])
def test_a_program_may_read_the_spacing_itself(gap):
    day = np.array([0, 1, 4, 5, 9, 10])
    found = density(SERIES.replace("+ d", f"+ d * {gap}"), {"y": Y, "day": day, "gap": np.diff(day, prepend=0)})
    assert_close(found, normal(np.diff(Y), np.diff(day)))
    with pytest.raises(DataError, match="the gap from"):
        density(SERIES.replace("+ d", "+ d * day"), {"y": Y, "day": day})


def test_each_series_of_a_panel_is_sorted_and_filled():
    frame = pd.DataFrame({"g": list("aaabbb"), "day": DAYS[[0, 1, 2, 1, 2, 4]], "y": Y})[::-1]
    with pytest.raises(DataError, match="the gap from"):
        dataset(f"{SERIES} [by=g]", frame)
    found = dataset(f"{SERIES.replace('FinSet', 'FinSet [step=1]')} [by=g]", frame)
    series = {label: found.values["y"][found.values["g"] == at] for at, label in enumerate(found.levels["g"])}
    np.testing.assert_equal(series, {"a": Y[:3], "b": [3.5, 4.0, np.nan, 6.0]})


def test_a_fault_in_sorted_rows_is_found_where_it_was_given(tmp_path):
    pd.DataFrame({"day": DAYS, "y": [1, -1, 1, 1, 1, 1]})[::-1].to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(DataError, match="on line 6 of"):
        dataset("object Day : FinSet; observe y : Day <- Poisson(1 + Day)", quivers.data.read_data(tmp_path / "a.csv"))


def test_along_names_the_axis_of_a_recurrence(tmp_path):
    text = "object Step, Series : FinSet; sample b <- Normal(0, 1); observe y : Step * Series <- Normal(b * prev(y), 1)"
    y = np.random.default_rng(0).normal(size=(5, 3))
    assert_density(f"{text} [along=Step]", {"y": y}, lambda v: normal(v.b) + normal(v.y[1:], v.b * v.y[:-1]))
    assert value(
        f"{text} [along=Step]".replace("Step, Series : FinSet", "Step : FinSet 4; object Series : FinSet"),
        {"y": y[:1]},
        "y",
    ).shape == (4, 3)
    for option, axis in (("", "Series"), (" [along=Step]", "Step")):
        (tmp_path / "m.qvr").write_text(source(text + option))
        assert re.search(
            rf"Steps along\ny +{axis}\n", CliRunner().invoke(main, ["check", str(tmp_path / "m.qvr")]).output
        )


def test_a_chain_along_its_first_axis():
    text = """object Step, Series : FinSet; sample p <- Uniform(0, 1)
marginalize z <- Bernoulli(0.5 then where(prev(z), p, 0.1)) {}
    observe y : Step * Series <- Normal(z, 1)"""
    data = {"y": np.random.default_rng(0).normal(size=(5, 3)), "p": 0.7}
    found, expected = (
        model(text.format(x)).log_joint(None, data)
        for x in ("[over=Step * Series, along=Step]", "[over=Series * Step]")
    )
    assert_close(found, expected)


ARMS = 'object Row : FinSet; object Arm : FinSet ["placebo", "low #1", "high"]; '


def test_named_elements():
    text = ARMS + 'data u : Arm; let v : Row = u[arm] - u["placebo"] + 100 * (arm > "placebo")'
    for u in ([1, 2, 4], {"high": 4, "placebo": 1, "low #1": 2}):
        assert_close(value(text, {"arm": ["high", "placebo"], "u": u}), [103, 0])
    assert_close(value(ARMS + 'let v = Arm == "low #1"', None), [0, 1, 0])
    with pytest.raises(DataError, match=r"'hihg'(.|\n)*Did you mean `high`"):
        value(text, {"arm": ["hihg"], "u": [1, 2, 4]})
    with pytest.raises(DataError, match="`u` has no value for 'low #1'"):
        value(text, {"arm": ["high"], "u": {"high": 4, "placebo": 1}})
    with pytest.raises(CheckError, match="no element 'plcebo'"):
        model(text.replace('u["placebo"]', 'u["plcebo"]'))


def test_a_table_lists_named_elements_in_any_order():
    table = pd.DataFrame({"arm": ["high", "placebo", "low #1"], "u": [4, 1, 2]})
    assert_close(value(ARMS + "data u : Arm; let v = u", table), [1, 2, 4])


def test_a_literal_index_is_never_taken_for_another_label():
    text, u = "object G : FinSet; data u : G; let v = u[{}]", {1: 10, 2: 20, 3: 30}
    assert [value(text.format(index), {"u": u}).item() for index in ('"2"', 0)] == [20, 10]
    for program in (text.format(2), "object G : FinSet; data u : G; let v = u * (G == 2)"):
        with pytest.raises(
            DataError, match=r'For the label, write "2" in quotes\. For the one at position 2, write "3"'
        ):
            value(program, {"u": u})
    with pytest.raises(DataError, match="no element '4'"):
        value(text.format('"4"'), {"u": u})


@pytest.mark.parametrize(
    ("test", "column", "expected"),
    [
        ('== "F"', ["M", "F", "M"], [0, 1, 0]),
        ('!= "F"', ["M", "M"], [1, 1]),
        ('== "say \\"é\\""', ['say "é"', "no"], [1, 0]),
        ('== "2"', [1, 2], [0, 1]),
        ('>= "w9"', ["w10", "w8", "w9"], [1, 0, 1]),
        ('< "mid"', pd.Categorical(["high", "low"], ["low", "mid", "high"]), [0, 1]),
        ('>= "2024-03-01"', pd.to_datetime(["2024-02-29", "2024-03-05"]), [0, 1]),
        ('== "1 March 2024"', ["2024-03-01", "2024-03-05"], [1, 0]),
    ],
)
def test_text_beside_a_column(test, column, expected):
    assert_close(value(f"object Row : FinSet; let v : Row = c {test}", {"c": column}), expected)


@pytest.mark.parametrize(
    ("test", "column", "words"),
    [
        ('== "F"', ["f", "m"], "never holds 'F'"),
        ('== "female"', ["F", "M"], "never holds 'female'"),
        ('== "F"', [1, 2], "never holds 'F'"),
        ('< "b"', ["a", "b"], "in order"),
        ('> "soon"', DAYS, "holds dates"),
    ],
)
def test_text_that_a_column_cannot_be_compared_with(test, column, words):
    with pytest.raises(DataError, match=words):
        dataset(f"object Row : FinSet; let v : Row = c {test}", {"c": column})


@pytest.mark.parametrize("labels", [[1, 2, 3], [0, 1, 2], ["a", "b", "c"]])
def test_a_column_compared_with_an_object_indexes_it(labels):
    text = "object Row, G : FinSet; data g, x : Row; data u : G; let v : G = u * sum((g == G) * x, Row)"
    data = {"g": [labels[at] for at in (2, 0, 1, 0)], "x": [1, 2, 4, 8], "u": dict.fromkeys(labels, 1)}
    assert_close(value(text, data), [10, 4, 1])
    assert_close(
        value("object Day : FinSet; data x : Day; let v = x * (Day == n)", {"x": {5: 1, 1: 2}, "n": 1}), [0, 2]
    )


ORDINAL = "object Row : FinSet; object Cut : FinSet 2; sample c : Cut <- Flat() [ordered]"
ORDINAL += "; observe y : Row <- OrderedLogistic(0, c)"
CATEGORICAL = (
    "object Row : FinSet; object K : FinSet 3; sample c : K <- Flat(); observe y : Row <- Categorical(logits=c)"
)


@pytest.mark.parametrize(
    ("y", "positions"),
    [
        ([2, 0, 1], [2, 0, 1]),
        ([1, 1, 0], [1, 1, 0]),
        ([3, 1, 2], [2, 0, 1]),
        ([3, 2, 2], [2, 1, 1]),
        ([1, -1, 0], [2, 0, 1]),
        ([1.5, 0.5, 1.0], [2, 0, 1]),
        (["10 stars", "1 stars", "2 stars"], [2, 0, 1]),
        (pd.Categorical(["good", "bad", "bad"], ["bad", "fair", "good"]), [2, 0, 0]),
        (pl.Series(["good", "bad", "fair"], dtype=pl.Enum(["bad", "fair", "good"])), [2, 0, 1]),
    ],
)
def test_outcomes_take_ratings_text_and_categoricals(y, positions):
    chances = np.diff([0, *special.expit([-1, 0.5]), 1])
    assert_close(model(ORDINAL).log_joint(None, {"y": y, "c": [-1, 0.5]}), np.log(chances[positions]).sum())
    assert_close(model(CATEGORICAL).log_joint(None, {"y": y, "c": np.log(chances)}), np.log(chances[positions]).sum())


def test_outcomes_whose_categories_are_unclear():
    with pytest.raises(DataError, match="in order, but they have none"):
        dataset(ORDINAL, {"y": ["bad", "fair", "good"]})
    with pytest.raises(DataError, match="has the 2 categories"):
        dataset(CATEGORICAL, {"y": ["cat", "dog"]})
    for text, method in ((ORDINAL, "svi"), (CATEGORICAL, "nuts")):
        with pytest.raises(DataError, match="could start at 0 or at 1"):
            quivers.fit(model(text), {"y": [1, 2, 2]}, method=method)
    for start in (0, 1):
        found = dataset(ORDINAL, {"y": pd.Categorical([1, 2, 2], range(start, start + 3))})
        assert found.values["y"].tolist() == [1 - start, 2 - start, 2 - start]
    assert dataset(ORDINAL.replace("FinSet 2", "FinSet"), {"y": [1, 2, 3, 4]}).sizes["Cut"] == 3


PARAM = "object Row, G : FinSet; param w : G = 0.0; let v : Row = w[g]; observe y : Row <- Normal(v, 1)"


def trained():
    morphism = model(PARAM)
    morphism.size_params({"g": ["a", "b", "c"], "y": [0, 0, 0]})
    morphism.w.data += torch.tensor([1, 2, 3])
    return morphism


def through_a_file(morphism):
    torch.save(morphism.state_dict(), file := io.BytesIO())
    other = model(PARAM)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


@pytest.mark.parametrize(
    "copied",
    [
        lambda m: m,
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        through_a_file,
        lambda m: m @ model("let a = 1"),
    ],
)
def test_a_param_remembers_its_labels(copied):
    morphism = copied(trained())
    assert_close(morphism.simulate(None, (), {"g": ["c", "b"]})["v"], [3, 2])
    with pytest.raises(DataError, match=r"'d'(.|\n)*The param `w` has values for the labels"):
        morphism.simulate(None, (), {"g": ["b", "c", "d"]})


def test_batches_with_changing_groups():
    morphism, means = trained(), {"a": 5.0, "b": -5.0, "c": 0.0}
    rows = [{"g": label, "y": mean} for label, mean in means.items()] * 4
    optimiser = torch.optim.SGD(morphism.parameters(), 0.4)
    for _ in range(10):
        for batch in torch.utils.data.DataLoader(rows, 2, shuffle=True):
            optimiser.zero_grad()
            (-morphism.log_joint(None, batch)).backward()
            optimiser.step()
    assert_close(morphism.w, list(means.values()), 1e-4)


def test_ratings_are_remembered_for_a_batch_that_lacks_the_highest():
    morphism = model("object Row : FinSet; param b = 0.0; observe y : Row <- OrderedLogistic(b, [-1, 0.5])")
    morphism.size_params({"y": [1, 2, 3]})
    assert_close(morphism.log_joint(None, {"y": [1]}), stats.logistic.logcdf(-1))


def test_a_guide_remembers_its_labels():
    morphism = model("object Row, G : FinSet; sample a : G <- Normal(0, 9); observe y : Row <- Normal(a[g], 0.1)")
    guide = AutoNormalGuide(morphism)
    svi = SVI(morphism, guide, torch.optim.SGD(guide.parameters(), 0.0))
    svi.step(None, {"g": ["a", "b", "c"], "y": [0.0, 5.0, 10.0]})
    svi.step(None, {"g": pd.Categorical(["c", "b"], ["c", "b"]), "y": [10.0, 5.0]})
    assert guide.sample(1).coordinates["G"] == ("a", "b", "c")
    with pytest.raises(DataError, match="The guide has values for the labels"):
        svi.step(None, {"g": ["b", "c", "d"], "y": [5.0, 10.0, 0.0]})
