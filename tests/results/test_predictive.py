"""Prediction from the prior, and from known draws on the training rows, new rows, new groups and future rows."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from quivers.errors import DataError, InferenceError
from quivers.inference import MCMC, SVI, AutoNormalGuide, Predictive

from support.programs import assert_close, model, predictor
from support.truth import assert_mean, assert_moments

COUNT = 4000
RANDOM = np.random.default_rng(0)
H, Y = RANDOM.normal(170, 10, 100), RANDOM.normal(size=100)


LINE = """object Row : FinSet
sample b <- Flat(); let mu = b * (h - mean(h)) / sd(h); let total = sum(mu); observe y : Row <- Normal(mu, 0.5)"""


@pytest.mark.parametrize("rows", [1, 20, 100, 150])
def test_new_rows_keep_the_training_mean(rows):
    new = np.linspace(180, 200, rows)
    found = predictor(LINE, {"h": H, "y": Y}, b=2.0)({"h": new})
    expected = 2 * (new - H.mean()) / H.std(ddof=1)
    assert_close(found["mu"][0, 0], expected)
    assert_close(found["total"][0, 0], expected.sum())
    assert_moments(found["y"][..., :5], expected[:5], 0.5)
    assert list(found) == ["y"]


@pytest.mark.parametrize(
    "summary", ["h[0]", "max(h)", "(h @ h) / 1e4", "mean(y)", "mean(h - mean(h) > 0)", "sum(0 * h + 1)"]
)
def test_every_kind_of_summary_is_held(summary):
    text = (
        f"object Row : FinSet; data h : Row; sample b <- Flat(); let s = {summary}; observe y : Row <- Normal(s + h, 1)"
    )
    expected = model(text).bind(None, {"h": H, "y": Y})
    predict = predictor(text, {"h": H, "y": Y}, 3, b=0.0)
    for data in (None, {"h": [1.0, 2.0]}):
        assert_close(predict(data)["s"][0, :1], expected.evaluator.array(expected.model.lets["s"]))


def test_rows_may_outnumber_a_declared_size():
    predict = predictor(LINE.replace("FinSet", "FinSet 100"), {"h": H, "y": Y}, 2, b=2.0)
    assert predict({"h": np.arange(300)})["y"].shape == (1, 2, 300)


def test_a_fit_predicts_the_conjugate_distribution():
    morphism = model("object Row : FinSet; sample mu <- Normal(0, 1); observe y : Row <- Normal(mu, 1)")
    result = MCMC().run(morphism, None, {"y": [1.0, 2.0, 3.0]})
    assert result.predict()["y"].shape == (4, 1000, 3)
    assert_moments(result.predict(steps=2)["y"], 1.5, math.sqrt(1.25))
    prediction = result.predict(num_samples=50, seed=1)
    assert torch.equal(prediction["y"], result.predict(num_samples=50, seed=1)["y"])
    assert prediction["mu"].shape == (1, 50)

    guide = AutoNormalGuide(morphism)
    SVI(morphism, guide, torch.optim.Adam(guide.parameters())).step(None, {"y": [1.0, 2.0, 3.0]})
    assert Predictive(morphism, guide, 7)()["y"].shape == (1, 7, 3)


def test_values_asked_for_later_belong_to_the_same_simulation(monkeypatch):
    monkeypatch.setattr("quivers.results.prediction._CHUNK_ELEMENTS", 100)
    text = "object Row : FinSet; sample e : Row <- Normal(0, 1); observe y : Row <- Normal(e + x, 1e-9)"
    found = predictor(text, {"x": [0, 0], "y": [0, 0]}, 200, e=[5.0, 6.0])({"x": [0, 0, 0]})
    assert_close(found["e"], found["y"], 1e-7)
    assert len(found["e"].unique()) == 600


SCHOOLS = """object School : FinSet
sample theta : School <- Normal(3, 2); observe y : School <- Normal(theta, s)"""


def test_the_training_rows_keep_their_own_latents_and_new_rows_do_not():
    data = {"s": [1.0, 0.5], "y": [0.0, 1.0]}
    predict = predictor(SCHOOLS, data, theta=[10.0, 20.0])
    for again in (None, data):
        assert_moments(predict(again)["y"], [10, 20], [1, 0.5])
    assert_moments(predict({"s": [1.0, 0.5]})["y"], 3, np.sqrt([5, 4.25]))
    assert_moments(predict({"s": [2.0, 3.0]}, replay=True)["y"], [10, 20], [2, 3])


def test_rows_with_names_are_recognised():
    predict = predictor(SCHOOLS, {"s": {"a": 1, "b": 1}, "y": {"a": 0, "b": 0}}, theta=[10.0, 20.0])
    found = predict({"s": {"c": 1.0, "b": 2.0}})
    assert found.element_names("y") == ["y[c]", "y[b]"]
    assert_moments(found["y"], [3, 20], [math.sqrt(5), 2])


GROUPS = """object Row, County : FinSet
sample z : County <- Normal(0, 1); let a = z - mean(z) + u; observe y : Row <- Normal(a[g], 0.5)"""
COUNTIES = {"g": ["b", "d", "f"], "u": {"b": 10, "d": 20, "f": 30}, "y": [0, 0, 0]}


def test_known_groups_keep_their_draws_and_new_ones_come_from_the_prior():
    predict = predictor(GROUPS, COUNTIES, z=[1.0, 2.0, 6.0])
    assert_moments(predict({"g": ["f", "d", "f"]})["y"], [33, 19, 33], 0.5)
    found = predict({"g": ["a", "f", "a"], "u": {"f": 30, "a": 50}})
    assert found.new_groups == {"County": ("a",)}
    assert found.element_names("a") == ["a[b]", "a[d]", "a[f]", "a[a]"]
    assert_moments(found["y"], [47, 33, 47], [math.sqrt(1.25), 0.5, math.sqrt(1.25)])
    assert_moments(found["y"][..., 0] - found["y"][..., 2], 0, math.sqrt(0.5))


def test_a_groups_own_mean_is_held_and_a_new_group_gets_its_own():
    text = """object Row, G : FinSet
sample a : G <- Normal(0, 1); data x : Row; let member : Row * G = G == g
let centre = sum(member * x, Row) / sum(member, Row); observe y : Row <- Normal(a[g] + x - centre[g], 1)"""
    predict = predictor(text, {"g": [0, 0, 1], "x": [1, 3, 5], "y": [0, 0, 0]}, 2, a=[0.0, 0.0])
    assert_close(predict({"g": [1, 2, 2], "x": [9, 10, 20]})["centre"][0, 0], [2, 5, 15])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"g": ["a"]}, "do not give `u` for .a. of `County`"),
        ({"g": ["B"]}, "'B' on `County`, where the training data have 'b'"),
        ({"county": ["b"]}, "have only .county"),
        ({"y": [1.0]}, "no `g`"),
        ({"g": [0], "u": [1.0, 2.0, 3.0]}, "has labels .* it has none"),
    ],
)
def test_new_data_that_do_not_fit_are_refused(data, words):
    with pytest.raises(DataError, match=words):
        predictor(GROUPS, COUNTIES, 2, z=[1.0, 2.0, 6.0])(data)


def test_columns_are_matched_by_name_and_cannot_be_new():
    pd = pytest.importorskip("pandas")
    text = "object Row, Coef : FinSet; sample b : Coef <- Flat(); let m : Row = X @ b; observe y : Row <- Normal(m, 1)"
    predict = predictor(text, {"X": pd.DataFrame({"p": [1, 2], "q": [3, 4]}), "y": [0, 0]}, 2, b=[1.0, 10.0])
    assert_close(predict({"X": pd.DataFrame({"q": [5], "p": [7]})})["m"][0, 0], [57])
    for frame in ({"q": [5], "p": [7], "r": [1]}, {"q": [5]}):
        with pytest.raises(DataError, match="Coef"):
            predict({"X": pd.DataFrame(frame)})
    with pytest.raises(DataError, match=r"3 values.*`Coef` has 2"):
        predictor(text, {"X": np.ones((2, 2)), "y": [0, 0]}, 2, b=[1.0, 10.0])({"X": np.ones((1, 3))})


def test_labelled_outcomes_and_censoring_flags_need_not_be_given():
    text = """object Row, Kind : FinSet
sample p : Kind <- Dirichlet(1.0); observe k : Row <- Categorical(p)
observe t : Row <- Exponential(x) [right_censored=c]"""
    predict = predictor(text, {"k": ["u", "v"], "t": [1, 2], "x": [1, 1], "c": [0, 1]}, p=[0.25, 0.75])
    found = predict({"x": [4.0]})
    assert_mean(found["k"], 0.75)
    assert_mean(found["t"], 0.25)
    held_out = predict({"x": [4.0, 4.0], "k": ["v", "v"], "t": [2, 2], "c": [1, 0]}).log_likelihood()
    assert_close(held_out["k"][0, 0], np.log([0.75, 0.75]))
    assert_close(held_out["t"][0, 0], [-8, math.log(4) - 8])
    with pytest.raises(DataError, match="needs `c`"):
        predict({"x": [4.0], "t": [2]}).log_likelihood()


AR = "object T : FinSet; sample phi <- Flat(); observe y : T <- Normal(phi * prev(y), 1)"


def test_a_forecast_continues_an_autoregression():
    predict = predictor(AR, {"y": [3.0, 1.0, 8.0]}, phi=0.5)
    found = predict(steps=3)
    assert found.element_names("y") == ["y[3]", "y[4]", "y[5]"]
    assert_moments(found["y"], [4, 2, 1], np.sqrt([1, 1.25, 1.3125]))
    assert_moments(predict()["y"][..., 1:], [1.5, 0.75], np.sqrt([1, 1.25]))
    assert_close(predict({"y": [5.0, 2.0]}).log_likelihood()["y"][0, 0], stats.norm.logpdf([5, 2], [4, 2.5]))
    assert_moments(predict({"y": [3.0, 1.0, 8.0, None]})["y"][..., 1:], [1.5, 0.75, 4], np.sqrt([1, 1.25, 1]))


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        ("prev(y) + prev(y, 3)", [9 + 7, 16 + 8]),
        ("prev(2 * prev(y, 2))", [14, 16]),
        ("prev(prev(y))", [8, 9]),
        ("0 then 0 then prev(x)", [-9, 100]),
        ("(T == 4) + (T == 11)", [0, 1]),
        ("T == 4", [0, 0]),
        ("prev(y) + T", [19, 30]),
        ("cumsum(x)", [55, 255]),
    ],
)
def test_a_forecast_reaches_back_as_far_as_the_program_does(mean, expected):
    text = f"object T : FinSet; data x : T; sample b <- Flat(); observe y : T <- Normal({mean}, 1e-9 + 0 * x)"
    found = predictor(text, {"x": -np.arange(10), "y": np.arange(10)}, 1, b=0.0)({"x": [100, 200]})
    assert_close(found["y"][0, 0], expected, 1e-7)
    assert found.element_names("y") == ["y[10]", "y[11]"]


def test_a_forecast_goes_on_from_an_imputed_value():
    assert_moments(predictor(AR, {"y": [3.0, 1.0, None]}, phi=0.5, **{"y.missing": [6.0]})(steps=1)["y"], 3, 1)


def test_a_forecast_continues_a_latent_walk_a_trend_and_a_let():
    text = """object T : FinSet
sample level : T <- Normal(0 then prev(level), 2); let v : T = 1 then 0.5 * prev(v) + prev(y) ** 2
observe y : T <- Normal(level - mean(level) + T + x, sqrt(v))"""
    found = predictor(text, {"x": [0, 0, 0], "y": [1.0, 2.0, 3.0]}, level=[1.0, 2.0, 6.0])({"x": [100, 200]})
    assert_moments(found["level"], 6, np.sqrt([4, 8]))
    assert_close(found["v"][0, 0, 0], 0.5 * (0.5 * 1.5 + 4) + 9)
    assert_moments(found["y"][..., 0], 3 + 3 + 100, math.sqrt(4 + 11.375))
    assert_mean(found["y"][..., 1], 3 + 4 + 200)


def test_each_series_of_a_panel_goes_on_from_its_own_end():
    predict = predictor(f"{AR} [by=g]", {"g": ["a", "b", "a", "b"], "y": [1.0, 2.0, 8.0, -8.0]}, phi=0.5)
    found = predict({"g": ["b", "b", "a", "c", "c"], "y": [None, None, None, 20.0, None]})["y"]
    assert_mean(found[..., [0, 1, 2, 4]], [-4, -2, 4, 10])
    with pytest.raises(DataError, match="first rows"):
        predict({"g": ["c"]})


def test_a_forecast_continues_a_hidden_chain():
    text = """object T : FinSet; object K : FinSet 2
sample stay <- Uniform(0, 1)
marginalize z : K <- Bernoulli(0.5 then where(prev(z), stay, 1 - stay)) [over=T]
    observe y : T <- Normal(100 * z, 1)"""
    assert_mean(predictor(text, {"y": [0.0, 0.0, 100.0]}, stay=0.9)(steps=2)["y"], [90, 82])


KERNEL = "let K = exp(-0.5 * (x - x') ** 2) + 0.1 * (Row == Row')"


@pytest.mark.parametrize("form", ["marginal", "latent", "whitened"])
def test_a_gaussian_process_is_conditioned_on_the_training_rows(form):
    x, new, f = np.array([0.0, 1.0, 2.0]), np.array([0.5, 4.0]), np.array([1.0, 3.0, -1.0])
    both = np.concatenate([x, new])
    K = np.exp(-0.5 * (both[:, None] - both) ** 2) + 0.1 * np.eye(5)
    statements, latents = {
        "marginal": ("sample b <- Flat(); observe y : Row <- MultivariateNormal(0, K)", {"b": 0.0}),
        "latent": ("sample f : Row <- MultivariateNormal(0, K); observe y : Row <- Normal(f, 1e-9)", {"f": f}),
        "whitened": (
            "sample z : Row <- Normal(0, 1); observe y : Row <- Normal(cholesky(K) @ z, 1e-9)",
            {"z": np.linalg.solve(np.linalg.cholesky(K[:3, :3]), f)},
        ),
    }[form]
    found = predictor(f"object Row : FinSet; data x : Row; {KERNEL}; {statements}", {"x": x, "y": f}, **latents)(
        {"x": new}
    )
    weights = np.linalg.solve(K[:3, :3], K[:3, 3:])
    assert_moments(found["y"], f @ weights, np.sqrt(np.diag(K[3:, 3:] - K[3:, :3] @ weights)))


def test_along_names_the_rows():
    text = """object Person, Item : FinSet
sample a : Person <- Normal(0, 1); sample b : Item <- Normal(7, 1); observe y : Person * Item <- Normal(a + b, 1)"""
    predict = predictor(text, {"y": np.zeros((2, 3))}, a=[10.0, 20.0], b=[1.0, 2.0, 3.0])
    assert_mean(predict(steps=1)["y"], [[1, 2, 3]])
    assert_mean(predict(steps=1, along="Item")["y"], [[17], [27]])


def test_what_cannot_be_simulated_is_named():
    with pytest.raises(InferenceError, match="`theta` has an improper prior"):
        predictor(SCHOOLS.replace("Normal(3, 2)", "Flat()"), {"s": [1], "y": [0]}, 2, theta=[1.0])({"s": [2]})
    with pytest.raises(InferenceError, match=r"`theta`.*`score`"):
        predictor(f"{SCHOOLS}; score t = -theta", {"s": [1], "y": [0]}, 2, theta=[1.0])({"s": [2]})
    with pytest.raises(DataError, match=r"`s` in row 1.* is -2"):
        predictor(SCHOOLS, {"s": [1], "y": [0]}, 2, theta=[1.0])({"s": [2, -2]})


def test_the_prior_predictive():
    text = "object Row : FinSet; sample mu <- Normal(mean(y), 2); observe y : Row <- Normal(mu + x, 1)"
    found = Predictive(model(text), num_samples=COUNT)(None, {"x": [0, 1], "y": [4, 6]})
    assert_moments(found["y"], [5, 6], math.sqrt(5))
    assert_moments(found["mu"], 5, 2)


def test_a_forecast_does_not_step_through_the_training_rows(monkeypatch):
    predict, calls = (
        predictor(AR.replace("phi *", "T / 1e6 + phi *"), {"y": RANDOM.normal(size=50_000)}, 100, phi=0.5),
        [],
    )
    original = torch.distributions.Normal.rsample
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: calls.append(1) or original(self))
    assert predict(steps=4)["y"].shape == (1, 100, 4)
    assert len(calls) <= 4


def test_a_forecast_keeps_the_dates_of_its_rows_and_prints_them():
    frame = pd.DataFrame({"y": [0.1, 0.2, 0.4, np.nan, np.nan]}, pd.date_range("2025-01-30", periods=5, name="day"))
    text = "object Step : FinSet; sample b <- Flat(); observe y : Step <- Normal(prev(y) + b * (day - min(day)), 0.1)"
    forecast = predictor(text, frame[:3], b=1.0)(frame[3:].drop(columns="y"))
    assert_mean(forecast["y"], [3.4, 7.4])
    assert forecast.coordinates["Step"] == ("2025-02-02", "2025-02-03")
    assert "y[2025-02-03]" in repr(forecast)
    assert "not shown" not in repr(forecast)


@pytest.mark.parametrize(
    "walk",
    [
        "sample z : Day <- Normal(0 then prev(z), 1); let level = z",
        "sample z : Day <- Normal(0, 1); let level = cumsum(z)",
    ],
)
def test_a_new_label_of_a_sequence_must_follow_the_known_ones(walk):
    text = f"object Row, Day : FinSet; {walk}; observe y : Row <- Normal(level[day], 1)"
    predict = predictor(text, {"day": [1, 3], "y": [0, 0]}, z=[0, 5])
    assert_moments(predict({"day": [9, 5]})["y"], 5, np.sqrt([4, 2]))
    with pytest.raises(DataError, match="3 and 4 are not a whole number of steps apart"):
        predict({"day": [4]})
    with pytest.raises(DataError, match="ends at 3, so the new 2"):
        predict({"day": [2, 4]})
