"""Weights, extra zeros, hurdles and intervals, against SciPy."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import quivers
from quivers.errors import DataError, InferenceError, QuiversError
from quivers.inference.calibration.replications import Replications
from quivers.model.pointwise import pointwise

from support.programs import assert_lowerings_agree, model, predictor

COUNT, GAMMA, NORMAL = stats.poisson(2), stats.gamma(2), stats.norm(2)
CASES = [
    ("Normal(a, 1) [weights=w]", {"y": [1.0, np.nan, 3], "w": [3, 1, 0.5]}, NORMAL.logpdf([1, 3]) @ [3, 0.5]),
    ("Poisson(a * x) [weights=x]", {"y": [4, 3], "x": [0, 1]}, COUNT.logpmf(3)),
    ("Poisson(a) [zero_inflated=0.3]", {"y": [0, 3]}, np.log((0.3 + 0.7 * COUNT.pmf(0)) * 0.7 * COUNT.pmf(3))),
    ("Poisson(a) [zero_inflated=sigmoid(400 * a)]", {"y": [3]}, COUNT.logpmf(3) - 800),
    ("Poisson(a) [hurdle=0.3, high=4]", {"y": [0, 3]}, np.log(0.21 * COUNT.pmf(3) / COUNT.pmf([1, 2, 3, 4]).sum())),
    ("Gamma(a, 1) [hurdle=0.3, right_censored=c]", {"y": [0, 3.0], "c": [0, 1]}, np.log(0.21 * GAMMA.sf(3))),
    (
        "Normal(a, 1) [interval_end=t]",
        {"y": [11.0, 1], "t": [12.0, 1]},
        np.log(-np.diff(NORMAL.sf([11, 12]))[0] * NORMAL.pdf(1)),
    ),
    (
        "Normal(a, 1) [interval_end=where(c, 1 / 0, y)]",
        {"y": [11.0, 1], "c": [1, 0]},
        NORMAL.logsf(11) + NORMAL.logpdf(1),
    ),
    (
        "Normal(a, 1) [interval_end=t]",
        {"y": [-np.inf, 3, np.nan, -np.inf], "t": [1, np.inf, np.nan, np.inf]},
        NORMAL.logcdf(1) + NORMAL.logsf(3),
    ),
    ("Poisson(a) [interval_end=t]", {"y": [-np.inf, 3], "t": [1, np.inf]}, COUNT.logcdf(1) + COUNT.logsf(3)),
    (
        "Poisson(a * prev(y)) [zero_inflated=0.3, weights=w, by=g]",
        {"y": [1, 1, 3, 0], "g": list("abab"), "w": [9, 9, 2, 1]},
        2 * np.log(0.7 * COUNT.pmf(3)) + np.log(0.3 + 0.7 * COUNT.pmf(0)),
    ),
    (
        "Normal(a * prev(y), 1) [interval_end=t, by=g]",
        {"y": [1, 1, 3, 0], "g": list("abab"), "t": [1, 1, np.inf, 0]},
        NORMAL.logsf(3) + NORMAL.logpdf(0),
    ),
    ("Poisson(a) [interval_end=t, zero_inflated=0.3]", {"y": [-1], "t": [2]}, np.log(0.3 + 0.7 * COUNT.cdf(2))),
    ("Gamma(a, 1) [interval_end=t, low=1]", {"y": [0], "t": [2]}, np.log(1 - GAMMA.sf(2) / GAMMA.sf(1))),
]


def program(call):
    return f"object N : FinSet; sample a <- Exponential(1); observe y : N <- {call}"


@pytest.mark.parametrize(("call", "data", "expected"), CASES, ids=[case[0] for case in CASES])
def test_the_density(call, data, expected):
    morphism = model(program(call))
    assert morphism.log_joint(None, data | {"a": 2.0}).item() == approx(expected - 2)
    assert_lowerings_agree(morphism.bind(None, data))


def test_new_rows_need_no_weights_or_ends_and_are_not_censored():
    data = {"y": [0, 1], "t": [0, 4], "w": [2, 1], "x": [1, 2]}
    predict = predictor(program("Poisson(a * x) [hurdle=0.3, weights=w, interval_end=t]"), data, a=2.0)
    y = predict({"x": [1]})["y"]
    assert (y == 0).double().mean().item() == approx(0.3, abs=0.04)
    assert y.mean().item() == approx(1.4 / COUNT.sf(0), abs=0.12)


@pytest.mark.parametrize("option", ["weights", "interval_end"])
def test_a_negative_weight_or_width_is_an_error(option):
    with pytest.raises(QuiversError, match=f"`{option}` must be"):
        model(program(f"Normal(a, 1) [{option}=w]")).log_joint(None, {"a": 1.0, "y": [0.0], "w": [-1]})


@pytest.mark.parametrize(("y", "top"), [(0, np.nan), (np.inf, np.inf), (-np.inf, -np.inf)])
def test_an_interval_needs_an_end_and_an_exact_value_is_finite(y, top):
    with pytest.raises(DataError, match="must be"):
        model(program("Normal(a, 1) [interval_end=t]")).log_joint(None, {"a": 1.0, "y": [y], "t": [top]})


def test_options_apply_within_a_mixture():
    mixture = model(
        "object N : FinSet; marginalize z <- Bernoulli(0.4) [over=N]; "
        "    observe y : N <- Poisson(2 + z) [hurdle=0.1 + 0.2 * z, interval_end=t]"
    )
    tails = [(1 - p) * stats.poisson.sf(2, rate) / stats.poisson.sf(0, rate) for p, rate in [(0.1, 2), (0.3, 3)]]
    expected = np.log(np.array([[0.1, 0.3], tails]) @ [0.6, 0.4]).sum()
    assert mixture.log_joint(None, {"y": [0, 2], "t": [0, np.inf]}).item() == approx(expected)


def test_a_hurdle_can_step_through_each_series_of_a_panel():
    data = {"y": [0, 2, 0, 1], "g": list("abab")}
    y = predictor(program("Poisson(a) [hurdle=where(prev(y) > 0, 0.2, 0.9), by=g]"), data, a=2.0)()["y"]
    assert (y.reshape(-1, 4)[:, 2:] == 0).double().mean(0).numpy() == approx([0.9, 0.2], abs=0.04)


def test_the_options_survive_saving(tmp_path):
    morphism = model("""
        object N, G : FinSet; sample u : G <- Normal(0, 1) [sum_to_zero]
        observe y : N <- Normal(u[g], 1) [interval_end=t, weights=w]
        observe k : N <- Poisson(exp(u[g])) [zero_inflated=0.3]
        score fit : N = -(w - u[g]) ** 2 [as=likelihood]
    """)
    data = {"g": list("aba"), "y": [-np.inf, 0, np.nan], "t": [1, np.inf, np.nan], "w": [2, 1, 1], "k": [0, 1, 2]}
    result = quivers.fit(morphism, data, seed=0)
    result.save(tmp_path / "result.nc")
    loaded = quivers.load_result(tmp_path / "result.nc")
    found, u = loaded.log_likelihood(), loaded["u"].numpy()
    assert u.sum(-1) == approx(0)
    assert found["y"][..., 0].numpy() == approx(2 * stats.norm.logcdf(1, u[..., 0]))
    assert found["k"][..., 1].numpy() == approx(np.log(0.7) + stats.poisson.logpmf(1, np.exp(u[..., 1])))
    assert found["fit"][..., 1].numpy() == approx(-((1 - u[..., 1]) ** 2))
    assert loaded.predict()["y"].isfinite().all() and loaded.predict({"g": ["b"], "w": [1]})["y"].isfinite().all()


def test_calibration_censors_intervals_and_refuses_weights():
    data = {"y": [0.0, 1], "t": [2.0, 1]}
    found = Replications.simulate(model(program("Normal(a, 1) [interval_end=t]")), None, data, 100, 0).data
    is_interval = found["t"] > found["y"]
    assert is_interval[:, 0].any() and not is_interval[:, 1].any()
    assert ((found["y"][:, 0] == 0) == is_interval[:, 0]).all()
    assert not ((found["y"][:, 0] > 0) & (found["y"][:, 0] < 2)).any()
    with pytest.raises(InferenceError, match="cannot be calibrated"):
        Replications.simulate(model(program("Normal(a, 1) [weights=t]")), None, data, 10, 0)


def test_calibration_keeps_open_ends():
    data = {"y": [-np.inf, 0.0], "t": [99.0, np.inf]}
    replications = Replications.simulate(model(program("Gamma(2, a + 1) [interval_end=t]")), None, data, 1, 0)
    assert {key: list(values) for key, values in replications.bind(0).dataset.values.items()} == data


def test_a_score_is_a_likelihood_only_if_it_says_so():
    text = "object N : FinSet; sample a <- Normal(0, 1); score fit : N = -(y - a) ** 2"
    result = quivers.fit(model(text + " [as=likelihood]"), {"y": [1.0, 2]}, seed=0)
    expected = -((np.array([1, 2]) - result["a"].numpy()[..., None]) ** 2)
    assert result.log_likelihood()["fit"].numpy() == approx(expected)
    assert result.to_arviz().log_likelihood["fit"].values == approx(expected)
    with pytest.raises(InferenceError, match="as=likelihood"):
        pointwise(model(text).bind(None, {"y": [1.0, 2]}).model)
