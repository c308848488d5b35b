"""Angles are summarised, judged and drawn on their circle."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import quivers
from quivers.errors import DataError
from quivers.inference import Draws
from quivers.model.angles import periods

from support.programs import model
from support.truth import ERRORS

TURN = 2 * math.pi
Y = stats.vonmises.rvs(20, loc=math.pi, size=40, random_state=1)
DIRECTIONS = """object Row : FinSet
sample mu <- VonMises(0, 0); let degrees = mu * 180 / pi(); observe y : Row <- VonMises(mu, 20)"""


@pytest.fixture(scope="module")
def result():
    return quivers.fit(model(DIRECTIONS), {"y": Y})


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("sample a <- VonMises(0, 1); let b = 2 - a; let c = sin(a); let d = a * x", {"a": TURN, "b": TURN}),
        ("sample a <- VonMises(0, 1); let b = (a * 180 / pi()) % 360; let c = a % 5", {"a": TURN, "b": 360}),
        ("sample a <- VonMises(0, 1) [low=-1, high=4]", {}),
        ("sample a <- VonMises(0, 1) [low=0, high=2 * pi()]", {"a": TURN}),
        ("sample a : N <- VonMises(0, 1); let b = a[0] - a[1] + x", {"a": TURN, "b": TURN}),
        ("sample a <- Uniform(-3.14, 3.14); observe y : N <- VonMises(a + x, 1)", {"a": 6.28, "y": TURN}),
        ("sample a <- Uniform(0, 24); observe y : N <- Normal(cos(2 * pi() * (x - a) / 24), 1)", {"a": 24}),
        ("sample a <- Uniform(0, 2 * pi()); observe y : N <- Normal(sin(a) + cos(2 * a), 1)", {"a": TURN}),
        ("sample a <- Uniform(0, 2 * pi()); observe y : N <- Normal(sin(a) + a, 1)", {}),
        ("sample a <- Uniform(0, 2 * pi()); observe y : N <- Normal(sin(a * x), 1)", {}),
        ("sample a <- Uniform(0, pi()); observe y : N <- Normal(cos(a), 1)", {}),
        ("sample a <- Uniform(0, 2 * pi())", {}),
    ],
)
def test_what_is_an_angle(statements, expected):
    program = model(f"object N : FinSet; data x : N; {statements}; score s : N = x")
    assert periods(program.bind(None, {"x": [0, 1], "y": [0, 1]}).model) == pytest.approx(expected)


@pytest.mark.parametrize(("name", "unit"), [("mu", 1.0), ("degrees", 180 / math.pi)])
def test_a_posterior_across_the_cut_is_the_conjugate_one(result, name, unit):
    resultant = np.exp(1j * Y).sum()
    exact = stats.vonmises(20 * abs(resultant), loc=np.angle(resultant))
    row = {key: value if "ess" in key else value / unit for key, value in result.summary(name)[name].items()}
    assert result.converged and result["mu"].min() < -3 and result["mu"].max() > 3
    assert abs(row["mean"] - exact.mean()) < ERRORS * row["mcse"] < 0.005
    assert row["sd"] == pytest.approx((20 * abs(resultant)) ** -0.5, rel=ERRORS / math.sqrt(row["ess_tail"]))
    for key, level in (("5%", 0.05), ("95%", 0.95)):
        assert exact.cdf(row[key]) == pytest.approx(level, abs=ERRORS * math.sqrt(0.05 / row["ess_tail"]))


@pytest.mark.parametrize("concentration", [0.3, 3.0, 1e9])
def test_moments_match_scipy(concentration):
    angles = stats.vonmises.rvs(concentration, loc=-3.1, size=500, random_state=0)
    binding = model("sample b <- Normal(0, 1); sample a <- VonMises(0, 1)").bind(None, None)
    rows = Draws(binding, (2, 250), {"b": torch.tensor(angles), "a": torch.tensor(angles)}, {}, 0).summary()
    assert rows["a"]["mean"] == pytest.approx(stats.circmean(angles, math.pi, -math.pi))
    assert rows["a"]["sd"] == pytest.approx(stats.circstd(angles), rel=1e-5)
    assert rows["b"]["mean"] == pytest.approx(angles.mean())


def test_predictions_and_saved_results_keep_their_angles(result, tmp_path):
    result.save(tmp_path / "fit.nc", log_likelihood=False)
    loaded = quivers.load_result(tmp_path / "fit.nc")
    assert repr(loaded) == repr(result)
    for prediction in (loaded.predict(), loaded.predict(steps=1)):
        row = next(iter(prediction.summary().values()))
        assert math.cos(row["mean"] - math.pi) > 0.99 and 0.2 < row["sd"] < 0.25


def test_no_panel_spans_the_circle(result):
    trace, density, by_row, histogram = result.plot().axes
    assert max(map(np.ptp, (trace.get_ylim(), density.get_xlim(), by_row.get_ylim(), histogram.get_xlim()))) < 2


@pytest.mark.parametrize("method", ["nuts", "svi"])
@pytest.mark.parametrize("degrees", [np.degrees(Y), np.degrees(Y) % 360])
def test_degrees_are_refused(method, degrees):
    with pytest.raises(DataError, match=r"np.radians\(y\)"):
        quivers.fit(model(DIRECTIONS), {"y": degrees}, method=method)
