"""Weights, extra zeros, hurdles and intervals, against SciPy."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import quivers
from quivers.errors import InferenceError, QuiversError
from quivers.inference.calibration import Replications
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


def test_calibration_censors_intervals_and_refuses_weights():
    data = {"y": [0.0, 1], "t": [2.0, 1]}
    found = Replications.simulate(model(program("Normal(a, 1) [interval_end=t]")), None, data, 100, 0).data
    is_interval = found["t"] > found["y"]
    assert is_interval[:, 0].any() and not is_interval[:, 1].any()
    assert ((found["y"][:, 0] == 0) == is_interval[:, 0]).all()
    assert not ((found["y"][:, 0] > 0) & (found["y"][:, 0] < 2)).any()
    with pytest.raises(InferenceError, match="cannot be calibrated"):
        Replications.simulate(model(program("Normal(a, 1) [weights=t]")), None, data, 10, 0)


def test_a_score_is_a_likelihood_only_if_it_says_so():
    text = "object N : FinSet; sample a <- Normal(0, 1); score fit : N = -(y - a) ** 2"
    result = quivers.fit(model(text + " [as=likelihood]"), {"y": [1.0, 2]}, seed=0)
    expected = -((np.array([1, 2]) - result["a"].numpy()[..., None]) ** 2)
    assert result.log_likelihood()["fit"].numpy() == approx(expected)
    assert result.to_arviz().log_likelihood["fit"].values == approx(expected)
    with pytest.raises(InferenceError, match="as=likelihood"):
        pointwise(model(text).bind(None, {"y": [1.0, 2]}).model)
