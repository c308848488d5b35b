"""Which rows a prediction is for, and what it knows of them."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import stats

from quivers.errors import ConvergenceWarning, DataError
from quivers.inference import SVI, AutoNormalGuide, Draws, Predictive
from quivers.results.tables import draws_table, summary_table

from support.programs import assert_close, model, predictor
from support.truth import assert_mean, assert_moments

DAYS = pd.date_range("2024-01-01", periods=200)
TREND = "object Day : FinSet; sample b <- Flat(); let m : Day = b * Day + x; observe y : Day <- Normal(m, 1)"
X = np.arange(200) / 1000


def dated(rows, how):
    frame = pd.DataFrame({"x": X[rows]})
    return frame.set_index(DAYS[rows]) if how == "index" else frame.assign(**{how: DAYS[rows]})


@pytest.mark.parametrize("how", ["index", "day", "date"])
@pytest.mark.parametrize("rows", [[0, 1], [50, 51], [150, 3, 10], list(range(10, 20)), list(range(10))])
def test_a_row_is_predicted_for_its_date(rows, how):
    predict = predictor(TREND, dated(np.arange(10), how).assign(y=0.5), 2, b=2.0)
    found = predict(dated(rows, how))
    assert_close(found["m"][0, 0], 2 * np.array(rows) + X[rows])
    assert list(summary_table(found, ["y"])["Day" if how == "index" else how]) == list(DAYS[rows].strftime("%F"))


def test_rows_without_labels_follow_on_unless_they_hold_the_training_observations():
    frame = pd.DataFrame({"x": X[:4], "y": [0.1, 0.2, 0.3, 0.4]})
    predict = predictor(TREND, frame, 2, b=2.0)
    for rows, days in [
        (frame[["x"]], [4, 5, 6, 7]),
        (frame.assign(y=9.0), [4, 5, 6, 7]),
        (frame, [0, 1, 2, 3]),
        (frame.assign(x=5.0), [0, 1, 2, 3]),
        (frame[2:], [2, 3]),
        (pd.concat([frame, frame[:1][["x"]]], ignore_index=True), [0, 1, 2, 3, 4]),
    ]:
        assert_close(predict(rows)["m"][0, 0], 2 * np.array(days) + rows.x)


def test_replay_changes_the_training_rows():
    text = """object Day, G : FinSet; sample a : G <- Flat(); sample e : Day <- Flat()
let m : Day = a[g] + e + Day + x - mean(x); observe y : Day <- Normal(m, 1)"""
    frame = pd.DataFrame({"g": list("aba"), "x": [1.0, 2.0, 3.0], "y": 0.0}, DAYS[:3])
    for table in (frame, frame[::-1]):
        predict = predictor(text, table, 2, a=[10.0, 20.0], e=[0.1, 0.2, 0.3])
        assert_close(
            predict({"x": 2.0}, replay=True)["m"][0, 0], (table.g.map({"a": 10, "b": 20}) + 1.1 * (table.x - 1) + 0.1)
        )
        assert_close(predict({"g": "b", "x": table.x.to_numpy()}, replay=True)["m"][0, 0], 17 + 2.1 * table.x)
        assert_close(predict(frame[1:2][["x"]] + 5, replay=True)["m"][0, 0], [26.2])
    for changes, words in (({"x": [1, 2]}, "3 rows, not 2"), (pd.DataFrame({"x": 1}, DAYS[5:6]), "no '2024-01-06'")):
        with pytest.raises(DataError, match=words):
            predict(changes, replay=True)


def test_replay_finds_rows_by_their_index_and_changes_one_column_of_a_stack():
    text = """object Row, K : FinSet; data X : Row * K = [u, v]; sample b : K <- Flat()
let m : Row = X @ b; observe y : Row <- Normal(m, 1)"""
    frame = pd.DataFrame({"u": [3.0, 1.0, 2.0], "v": [1.0, 2.0, 3.0], "y": 0.0})
    predict = predictor(text, frame, 2, b=[1.0, 10.0])
    assert_close(predict({"v": 0}, replay=True)["m"][0, 0], [3, 1, 2])
    assert_close(predict({"u": frame.u.sort_values()}, replay=True)["m"][0, 0], [21, 32, 13])
    with pytest.raises(DataError, match="Did you mean `u`"):
        predict({"v": 0, "uu": 0}, replay=True)


@pytest.mark.parametrize(
    "curve", ["cholesky(K) @ z", "solve_lower(cholesky(K), z)", "eigh(K)[1] @ (sqrt(eigh(K)[0]) * z)"]
)
def test_the_inputs_of_a_whitened_process_cannot_change_at_fitted_rows(curve):
    data = {"x": [0.0, 1.0, 2.5], "w": [0.0, 0.0, 0.0], "y": [0.1, 0.7, 0.3]}
    predict = predictor(
        "object Row : FinSet; sample z : Row <- Normal(0, 1); let K : Row * Row' = exp(-abs(x - x')); "
        f"let f : Row = {curve}; observe y : Row <- Normal(f + w, 1)",
        data,
        2,
        z=[1.0, -1.0, 0.5],
    )
    for changes, replay in (({"x": 4.0}, True), (data | {"x": [1.0, 2.0, 3.5]}, False)):
        with pytest.raises(DataError, match=r"(?s)change `x` where it was fitted.*as new rows"):
            predict(changes, replay=replay)
    assert (predict({"w": 1.0}, replay=True)["f"] == predict()["f"]).all()


def test_a_change_carries_through_a_recurrence_and_the_right_side_of_a_solve():
    for level in ("(0 then prev(level)) + x + z", "solve_lower((Row == Row') - (Row == Row' + 1), x + z)"):
        predict = predictor(
            f"object Row : FinSet; sample z : Row <- Normal(0, 1); let level : Row = {level}; "
            "observe y : Row <- Normal(level, 1)",
            {"x": [0.0, 1.0, 2.5], "y": [0.1, 0.7, 0.3]},
            2,
            z=[1.0, -1.0, 0.5],
        )
        assert predict({"x": 2.0}, replay=True)["level"][0, 0].tolist() == [3.0, 4.0, 6.5]


def test_a_change_to_a_fitted_groups_predictor_is_carried_or_refused():
    data, last = {"g": ["a", "b"], "u": [1.0, 2.0], "y": [0, 0]}, "observe y : Row <- Normal(a[g], 1)"
    predict = predictor(
        f"object Row, G : FinSet; sample z : G <- Flat(); let a : G = u + z; {last}", data, z=[0.0, 5.0]
    )
    assert_mean(predict({"u": 10}, replay=True)["y"], [10, 15])
    predict = predictor(f"object Row, G : FinSet; sample a : G <- Normal(u, 1); {last}", data, 2, a=[1.0, 7.0])
    for changes, replay in (({"u": 10}, True), ({"g": ["a"], "u": [10]}, False)):
        with pytest.raises(DataError, match="the fitted `a` would keep its draws"):
            predict(changes, replay=replay)


def test_a_text_that_was_never_seen_does_not_pass_for_the_reference_level():
    text = 'object Row : FinSet; sample b <- Flat(); observe y : Row <- Normal(b * (kind == "on"), 1)'
    predict = predictor(text, {"kind": ["on", "off"], "y": [0, 0]}, b=5.0)
    assert_mean(predict({"kind": ["on"]})["y"], 5)
    with pytest.raises(DataError, match="`kind` had no 'yes'"):
        predict({"kind": ["yes"]})


WALK = "object Row, Day : FinSet; sample z : Day <- Normal(0 then prev(z), 1); observe y : Row <- Normal(z[day], 1)"


@pytest.mark.parametrize(
    ("known", "new"),
    [
        (DAYS[:3], DAYS[[102, 1]]),
        ([1900, 1910, 1920], [2920, 1910]),
        (["w8", "w9", "w10"], ["w110", "w9"]),
        (["2023-11-30", "2023-12-31", "2024-01-31"], ["2032-05-31", "2023-12-31"]),
        (["2023Q3", "2023Q4", "2024Q1"], ["2049Q1", "2023Q4"]),
    ],
)
def test_a_label_a_hundred_steps_on(known, new):
    found = predictor(WALK, {"day": known, "y": [0, 0, 0]}, z=[1.0, 2.0, 3.0])({"day": new})
    assert_moments(found["y"], [3, 2], [math.sqrt(101), 1])
    assert len(found.new_groups["Day"]) == 1


def test_categories_do_not_say_where_a_new_label_comes():
    known = pd.Categorical(["low", "high"], ["low", "mid", "high"])
    with pytest.raises(DataError, match="does not say where 'mid' would come"):
        predictor(WALK, {"day": known, "y": [0, 0]}, 2, z=[1.0, 2.0])({"day": ["mid"]})


def test_new_dates_cannot_skip_steps_after_a_series_with_gaps_and_no_step():
    def fitted(dates):
        text = "object Time : FinSet; sample b <- Flat(); let m : Time = b * Time; observe y : Time <- Normal(m, 1)"
        with pytest.warns(UserWarning, match="as one step"):
            predict = predictor(text, pd.DataFrame({"date": dates, "y": 0.0}), 2, b=1.0)
        return lambda *new: predict({"date": pd.to_datetime(new)})["m"][0, 0].tolist()

    monthly = fitted(pd.date_range("2020-01-01", periods=12, freq="MS").delete([3, 4, 8]))
    assert monthly("2021-01-01", "2021-02-01") == [9, 10]
    for new in (["2021-01-01", "2021-07-01"], ["2021-02-01"]):
        with pytest.raises(DataError, match=r'(?s)would be forecast as the step after.*step="month"'):
            monthly(*new)
    weekdays = fitted(pd.bdate_range("2024-01-01", periods=20))
    assert weekdays("2024-01-29", "2024-01-30") == [20, 21]
    with pytest.raises(DataError, match="would be forecast as the step after"):
        weekdays("2024-02-05")


def test_each_label_is_one_step_where_the_program_says_so():
    text = WALK.replace("Row, Day : FinSet", "Row : FinSet; object Day : FinSet [step=label]")
    predict = predictor(text, {"day": [1, 2, 5], "y": [0, 0, 0]}, z=[1.0, 2.0, 3.0])
    assert_moments(predict({"day": [9, 8]})["y"], 3, np.sqrt([3, 2]))
    with pytest.warns(UserWarning, match="90 is forecast as the step after 5"):
        predict({"day": [90]})


AR = "object Day : FinSet; sample phi <- Flat(); observe y : Day <- Normal(phi * prev(y), 1)"


def test_fitted_rows_are_replicated_and_later_ones_forecast():
    predict = predictor(AR, pd.DataFrame({"y": [8.0, 1.0, -8.0]}, DAYS[:3]), phi=0.5)
    found = predict(pd.DataFrame(index=DAYS[[4, 1, 3]]))
    assert found.element_names("y") == ["y[2024-01-05]", "y[2024-01-02]", "y[2024-01-04]"]
    assert_moments(found["y"], [-2, 4, -4], np.sqrt([1.25, 1, 1]))
    assert predict(steps=2).element_names("y") == ["y[2024-01-04]", "y[2024-01-05]"]
    with pytest.raises(DataError, match="cannot follow on"):
        predict(pd.DataFrame(index=DAYS[:1] - pd.Timedelta(days=1)))


def test_steps_that_are_passed_over_need_the_predictors_that_reach_later_rows():
    frame = pd.DataFrame({"y": [8.0, 1.0, -8.0], "x": 1.0}, DAYS[:3])
    with pytest.raises(DataError, match="do not give `x` for the 2 steps"):
        predictor(AR.replace("phi *", "x + phi *"), frame, 2, phi=0.5)(pd.DataFrame({"x": 1.0}, DAYS[5:6]))
    text = "object Day : FinSet; sample z : Day <- Normal(0 then prev(z), 1); observe y : Day <- Normal(z + x, 1)"
    assert_moments(predictor(text, frame, z=[0, 0, 7])(pd.DataFrame({"x": 2.0}, DAYS[5:6]))["y"], 9, 2)


def test_each_series_of_a_panel_counts_its_own_steps():
    frame = pd.DataFrame({"g": list("aaabb"), "day": [1, 2, 3, 1, 2], "y": [0.0, 0.0, 8.0, 0.0, -8.0]})
    found = predictor(f"{AR} [by=g]", frame, phi=0.5)(pd.DataFrame({"g": list("bab"), "day": [5, 5, 3]}))
    assert_mean(found["y"], [-1, 2, -4])


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame])
def test_a_long_table_of_labels_alone(table):
    text = """object Subject, Visit : FinSet; sample a : Subject <- Normal(0, 1)
observe y : Subject * Visit <- Normal(a + Visit, 1)"""
    predict = predictor(text, {"subject": list("aabb"), "visit": [1, 2, 1, 2], "y": [0] * 4}, a=[10.0, 20.0])
    assert_mean(predict(table({"subject": ["b", "b"], "visit": [2, 9]}))["y"], [[21, 28]])


def test_some_cells_of_a_long_table():
    text = """object Subject, Visit : FinSet; sample a : Subject <- Normal(0, 1)
observe y : Subject * Visit <- Normal(a + Visit + x, 1)"""
    frame = pd.DataFrame({"subject": list("aabb"), "visit": [1, 2, 1, 2], "x": 0.0, "y": 0.0})
    predict = predictor(text, frame, a=[10.0, 20.0])
    found = predict(pd.DataFrame({"subject": ["b", "c"], "visit": [4, 4], "x": [100.0, 200.0]}))
    assert found.element_names("y") == ["y[b, 4]", "y[c, 4]"]
    assert_moments(found["y"], [[123], [203]], np.sqrt([[1], [2]]))


@pytest.mark.parametrize("ids", [[501, 502], ["p", "q"]])
@pytest.mark.parametrize("table", [dict, pd.DataFrame])
def test_rows_and_groups_are_known_by_any_id(ids, table):
    new, rows = (
        [ids[1], ids[0] * 2],
        "object Trial : FinSet; sample a : Trial <- Normal(u, 1); observe y : Trial <- Normal(a, 1)",
    )
    groups = "object Row, G : FinSet; sample a : G <- Normal(u, 1); observe y : Row <- Normal(a[trial], 1)"
    for text in (rows, groups):
        predict = predictor(text, table({"trial": ids, "u": [1.0, 2.0], "y": [0, 0]}), a=[10.0, 20.0])
        assert_moments(predict(table({"trial": new, "u": [2.0, 7.0]}))["y"], [20, 7], np.sqrt([1, 2]))


def test_a_new_group_beside_positions():
    text = "object Row, G : FinSet; data u : G; sample a : G <- Normal(u, 1); observe y : Row <- Normal(a[g], 1)"
    predict = predictor(text, {"g": [0, 1, 1], "u": [1.0, 2.0], "y": [0, 0, 0]}, a=[10.0, 20.0])
    assert_mean(predict({"g": [7, 1], "u": [70.0, 2.0]})["y"], [70, 20])
    assert_mean(predict({"g": [2, 0], "u": [1.0, 2.0, 70.0]})["y"], [70, 10])


CHAIN = """object Row : FinSet; sample b <- Flat()
observe m : Row <- Normal(x, 1); observe y : Row <- Normal(b * m, 1)"""


def test_a_given_value_that_others_read_is_conditioned_on():
    predict = predictor(CHAIN, {"x": [0, 0], "m": [1, 2], "y": [0, 0]}, b=2.0)
    for outcome in ({}, {"y": [100, 100]}):
        assert_moments(predict({"x": [5, 5], "m": [3, None]} | outcome)["y"], [6, 10], np.sqrt([1, 5]))
    assert_moments(predict({"m": [3, 4]}, replay=True)["y"], [6, 8], 1)
    assert_moments(predict({"x": [3, 4]}, replay=True)["y"], [6, 8], math.sqrt(5))
    assert_moments(predict({"x": [0, 0]}, replay=True)["y"], [2, 4], 1)


def test_given_values_of_a_series_are_forecast_and_its_gaps_follow_them():
    predict = predictor(AR, {"y": [1.0, 8.0]}, phi=0.5)
    assert_mean(predict({"y": [20.0, 20.0]})["y"], [4, 2])
    assert_mean(predict({"y": [20.0, None]})["y"], [4, 10])


def test_a_measurement_of_a_new_latent_is_not_thrown_away():
    text = """object Row : FinSet; sample true : Row <- Normal(0, 1)
observe x : Row <- Normal(true, 0.1); observe y : Row <- Normal(true, 1)"""
    with pytest.raises(DataError, match="`x` say something about `true`"):
        predictor(text, {"x": [0.0], "y": [0.0]}, 2, true=[0.0])({"x": [2.0]})


def test_new_observations_of_a_latent_series_are_not_thrown_away():
    text = "object Day : FinSet; sample z : Day <- Normal(0 then prev(z), 1); observe y : Day <- Normal(z, 1)"
    predict = predictor(text, {"y": [0.5, 1.5]}, z=[0.0, 2.0])
    assert_mean(predict({"y": [9.0, None, 9.0]})["y"], 2)
    with pytest.raises(DataError, match="`y` say something about `z`"):
        predict({"y": [9.0, None]})


def test_single_values_stand_for_a_row_or_a_column():
    predict = predictor(CHAIN, {"x": [0, 0], "m": [1, 2], "y": [0, 0]}, b=2.0)
    assert_mean(predict({"x": 5})["y"], [10])
    assert_mean(predict({"x": 5, "m": [1, 3]})["y"], [2, 6])


def test_a_trained_program_keeps_its_training_mean():
    morphism = model(
        "object Row : FinSet; param b = 2.0; let m : Row = b * (x - mean(x)); observe y : Row <- Normal(m, 1)"
    )
    SVI(morphism, AutoNormalGuide(morphism), torch.optim.SGD(morphism.parameters(), 0.0)).step(
        None, {"x": [4, 6], "y": [0, 0]}
    )
    assert_close(Predictive(morphism, num_samples=1)(None, {"x": [8]})["m"], [[[6]]])


def test_a_reduction_that_the_rows_read_stays_over_the_training_rows():
    text = """object Row : FinSet; sample b <- Flat(); let m : Row = b * x - mean(b * x); let total = sum(m)
observe y : Row <- Normal(m, 1)"""
    found = predictor(text, {"x": [4.0, 6.0], "y": [0, 0]}, 2, b=10.0)({"x": [7.0, 8.0]})
    assert_close(found["m"][0, 0], [20, 30])
    assert_close(found["total"][0, 0], 50)


MIXTURE = """object Row : FinSet; sample p <- Flat()
marginalize z <- Bernoulli(p) [over=Row]
    observe x : Row <- Normal(100 * z, 1)
    observe y : Row <- Normal(10 * z, 1)"""


def test_a_replicate_draws_the_index_afresh_and_a_missing_value_does_not():
    data = {"row": [1, 2], "x": [0.0, 100.0], "y": [0.0, None]}
    predict = predictor(MIXTURE, data, p=0.25)
    assert_mean(predict()["y"], 2.5)
    assert_mean(predict(data)["y"], [2.5, 10])


def test_a_groups_index_comes_from_its_posterior():
    text = """object Row, G : FinSet; sample p <- Flat()
marginalize z <- Bernoulli(p) [over=G]
    observe y : Row <- Normal(100 * z[g], 1)"""
    predict = predictor(text, {"g": ["a", "b"], "y": [0.0, 100.0]}, p=0.25)
    assert_mean(predict({"g": ["b", "a", "c"]})["y"], [100, 0, 25])


def test_new_rows_that_carry_a_count_past_its_range():
    text = """object Row : FinSet; object K : FinSet 30; sample p <- Flat()
marginalize n : K <- Poisson(area) [over=Row]
    observe y : Row <- Binomial(n, p)"""
    predict = predictor(text, {"area": [5], "y": [2]}, p=0.5)
    assert_mean(predict({"area": [10]})["y"], 5)
    with pytest.warns(ConvergenceWarning, match="past the end of `K`"):
        assert predict({"area": [40]}).converged is False


def test_a_gaussian_process_is_conditioned_at_a_fitted_label_too():
    text = """object Year : FinSet; sample s <- Flat()
observe y : Year <- MultivariateNormal(0, exp(-(year - year') ** 2) + s * (Year == Year'))"""
    assert_mean(predictor(text, {"year": [0, 50], "y": [4.0, 6.0]}, s=1.0)({"year": [50, 25]})["y"], [3, 0])


RATINGS = "object Row : FinSet; sample b <- Flat(); observe y : Row <- OrderedLogistic(b, [-1, 0.5])"
CHANCES = np.diff([0, *stats.logistic.cdf([-1, 0.5]), 1])


def test_ratings_are_predicted_as_ratings():
    predict = predictor(RATINGS, {"y": [10, 20, 50]}, b=0.0)
    found = predict(steps=1)
    assert_mean(found["y"], CHANCES @ [10, 20, 50])
    assert set(draws_table(found, ["y"])["y"]) == set(found.labelled("y").flat) == {10, 20, 50}
    assert_close(predict({"y": [50]}).log_likelihood()["y"][0, 0], np.log(CHANCES[2:]))
    with pytest.raises(DataError, match="had no 30"):
        predict({"y": [30]})


def test_text_is_predicted_as_text():
    levels = ["bad", "fair", "good"]
    found = predictor(RATINGS, {"y": pd.Categorical(["good", "bad"], levels)}, b=0.0)(steps=1)
    assert_mean(found.labelled("y") == np.array(levels), CHANCES)
    assert list(found.summary()) == [f"y[0] = {level}" for level in levels] and "y[0] = fair" in repr(found)
    assert found.summary()["y[0] = good"]["mean"] == summary_table(found, ["y"])["y_good"][0]


def test_a_mean_that_is_held_does_not_join_new_rows():
    """In training each `z` reaches every row through the mean. Held, it cannot, so a last blank row is no forecast."""
    morphism = model("object Row : FinSet; sample z : Row <- Normal(0, 1); observe y : Row <- Normal(z - mean(z), 1)")
    latents = {"z": torch.full((2000, 3), 5.0, dtype=torch.float64)}
    draws = Draws(morphism.bind(None, {"y": [1, 2, 3]}), (1, 2000), latents, {}, 0)
    predicted = Predictive(morphism, draws, seed=0)(None, {"y": [0.5, np.nan]})["y"][..., 1]
    assert abs(predicted.mean() + 5) < 6 * (2 / 2000) ** 0.5


@pytest.mark.parametrize("rows", [[1], [1, 2]], ids=["alone", "beside a given one"])
def test_a_fitted_row_keeps_its_imputed_predictor(rows):
    table = pd.DataFrame({"x": [1, np.nan, 2], "y": 0.0}, pd.date_range("2024-01-01", periods=3))
    text = "object N : FinSet; observe x : N <- Normal(0, 1); observe y : N <- Normal(x, 0.1)"
    prediction = predictor(text, table, **{"x.missing": [10]})(table.iloc[rows][["x"]])
    assert_mean(prediction["y"][..., 0], 10)
