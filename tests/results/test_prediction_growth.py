"""New data under which a program would no longer be the one that was fitted."""

import numpy as np
import pytest
from scipy.special import softmax

from quivers.errors import DataError

from support.programs import assert_close, predictor

X, Z = np.arange(5.0), [0.3, -1.2, 0.8, 0.1, -0.6]
PROCESS = """object K : FinSet; data x : K; sample z : K <- Normal(0, 1)
let C : K * K' = exp(-square((x - x') / 3)) + 0.01 * (K == K'); let e = eigh(C)
let f : K = {}; observe y : K <- Normal(f, 1)"""


@pytest.mark.parametrize(
    "value",
    [
        "((e[1] * sqrt(e[0]')) @ e[1]') @ z",
        "C @ z",
        "matrix_exp(C) @ z",
        "solve_upper(cholesky(C)', z)",
        "z * logdet(C)",
        "softmax(z)",
    ],
)
def test_new_rows_that_move_the_fitted_ones_are_refused(value):
    predict = predictor(PROCESS.format(value), {"x": X, "y": X}, 2, z=Z)
    assert predict()["y"].shape[-1] == 5
    with pytest.raises(DataError, match="New elements of `K` would change the distribution of `y`"):
        predict({"x": [2.5]})


@pytest.mark.parametrize("value", ["cholesky(C) @ z", "solve_lower(cholesky(C), z)", "cumsum(z) - mean(z)"])
def test_new_rows_that_leave_the_fitted_ones_are_predicted(value):
    assert predictor(PROCESS.format(value), {"x": X, "y": X}, 2, z=Z)({"x": [2.5]})["f"].isfinite().all()


GROUPS = """object Row, G : FinSet; sample z : G <- Normal(0, 1); let share = softmax(z)
observe y : Row <- Normal({}[g], 1)"""


def test_new_groups_that_move_the_fitted_ones_are_refused():
    data, new = {"g": ["a", "b"], "y": [0, 0]}, {"g": ["c"]}
    with pytest.raises(DataError, match="New elements of `G`"):
        predictor(GROUPS.format("softmax(z)"), data, 2, z=[1.0, 2.0])(new)
    prediction = predictor(GROUPS.format("z"), data, 2, z=[1.0, 2.0])(new)
    with pytest.raises(DataError, match="would change `share`"):
        prediction["share"]


def test_a_process_over_groups_grows_only_with_a_triangular_root():
    text = "object Row : FinSet; " + PROCESS.replace("y : K <- Normal(f,", "y : Row <- Normal(f[g],")
    data, new = {"g": list("abcde"), "x": dict(zip("abcde", X, strict=True)), "y": X}, {"g": ["f"], "x": {"f": 2.5}}
    assert predictor(text.format("cholesky(C) @ z"), data, 2, z=Z)(new)["y"].isfinite().all()
    with pytest.raises(DataError, match="New elements of `K`"):
        predictor(text.format("(e[1] * sqrt(e[0]')) @ z"), data, 2, z=Z)(new)


PAST = (
    "object Step : FinSet; data x : Step; sample b <- Flat(); let m : Step = {}; observe y : Step <- Normal(b * m, 1)"
)


@pytest.mark.parametrize(
    "window",
    [
        "softmax(-0.05 * Step', Step') @ prev(x, Step' + 1, 0)",
        "mean(prev(x, Step' + 1, 0), Step')",
        "sum(prev(x, Step' + 1, 1) / (Step' + 1), Step')",
    ],
)
def test_a_window_that_depends_on_the_horizon_is_refused(window):
    with pytest.raises(DataError, match="New elements of `Step`"):
        predictor(PAST.format(window), {"x": X, "y": X}, 2, b=1.0)({"x": [1.0]})


@pytest.mark.parametrize("value", ["sum(x > x', Step')", "mean(prev(x, Step' + 1, 0), Step')"])
def test_new_rows_that_move_only_each_other_are_refused(value):
    with pytest.raises(DataError, match="New elements of `Step`"):
        predictor(PAST.format(value), {"x": 0 * X, "y": X}, 2, b=1.0)({"x": [9.0, 7.0, 8.0]})


@pytest.mark.parametrize("horizon", [1, 30])
def test_a_mean_of_the_earlier_rows_does_not_depend_on_the_horizon(horizon):
    predict = predictor(PAST.format("sum(prev(x, Step' + 1, 0), Step') / maximum(Step, 1)"), {"x": X, "y": X}, 2, b=1.0)
    assert_close(predict({"x": np.ones(horizon)})["m"][0, 0, 0], X.mean())


CHOICE = """object Obs, G : FinSet; sample b <- Flat(); let total : G = sum((g == G) * exp(b * (x - mean(x))), Obs)
let share : Obs = exp(b * (x - mean(x))) / total[g]; observe y : Obs <- Poisson(share)"""
CHOICES = {"g": list("aabb"), "x": [0.0, 1.0, 2.0, 4.0], "y": [0, 1, 1, 0]}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("exp(b * x) / sum(exp(b * x))", softmax([1.5, 0.5, 0.0, 3.5])),
        ("exp(b * x - logsumexp(b * x))", softmax([1.5, 0.5, 0.0, 3.5])),
        ("softmax(b * x)", softmax([1.5, 0.5, 0.0, 3.5])),
        ("b * x - mean(b * x)", np.array([1.5, 0.5, 0.0, 3.5]) - 0.875),
        ("b * x - sum(b * x) / size(Obs)", np.array([1.5, 0.5, 0.0, 3.5]) - 0.875),
    ],
)
def test_in_a_replay_a_total_follows_the_rows_and_a_mean_stays(expression, expected):
    text = f"object Obs : FinSet; data x : Obs; sample b <- Flat(); let m : Obs = {expression}"
    predict = predictor(f"{text}; observe y : Obs <- Normal(m, 1)", CHOICES, 2, b=0.5)
    assert_close(predict({"x": [3.0, 1.0, 0.0, 7.0]}, replay=True)["m"][0, 0], expected)


def test_a_total_by_group_follows_its_rows():
    predict, x = predictor(CHOICE, CHOICES, 2, b=0.5), np.array([3.0, 1.0, 0.0, 7.0])
    shares = softmax(0.5 * x.reshape(2, 2), 1).ravel()
    assert_close(predict({"x": x}, replay=True)["share"][0, 0], shares)
    assert_close(predict({"g": list("ccdd"), "x": x})["share"][0, 0], shares)
    assert_close(predict({"g": list("aa"), "x": [0.0, 1.0]})["share"][0, 0], softmax([0, 0.5]))
    for rows in ({"g": list("bb"), "x": x[:2]}, {**CHOICES, "x": [0.0, 1.0, 2.0, 5.0]}):
        with pytest.raises(DataError, match="new rows of `b` give another total"):
            predict(rows)


@pytest.mark.parametrize(
    "outcome",
    [
        "MultivariateNormal(z, row_covariance=0.5 + (Site == Site'), column_covariance=C, noise_scale=0.3)",
        "Normal(cholesky(C) @ z, 1)",
    ],
)
def test_new_times_on_a_grid_need_their_axis_named(outcome):
    text = f"""object Site, Day : FinSet; data t : Day; sample z : Day <- Normal(0, 1)
let C : Day * Day' = exp(-abs(t - t')); observe y : Site * Day <- {outcome}"""
    predict = predictor(text, {"t": X, "y": np.ones((2, 5))}, 2, z=Z)
    with pytest.raises(DataError, match='along="Day"'):
        predict({"t": X + 5})
    assert predict({"t": X[:3] + 5}, along="Day")["y"].shape[2:] == (2, 3)
    if "cholesky" in outcome:
        with pytest.raises(DataError, match="change `t` where it was fitted"):
            predict({"t": X + 5}, replay=True)
    else:
        assert predict({"t": X + 5}, replay=True)["y"].shape[2:] == (2, 5)
