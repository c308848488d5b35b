"""The native forward and backward algorithms agree with the recursion in logarithms, however far apart the states."""

import numpy as np
import pytest

from quivers.dsl import loads
from quivers.inference.posterior import Posterior

from support.programs import ByAutograd

SOURCE = """
object Step, Series : FinSet
object State : FinSet {states}
program chain
    sample moves : State * State' <- Dirichlet(1.0)
    sample mu : State <- Normal(0.0, 100.0)
    marginalize z : State <- Categorical({chances}) [over={over}]
        observe y : {over} <- Normal({mean}, 1.0)
"""
USUAL = {"states": 3, "chances": "uniform then moves[prev(z)]", "over": "Step", "mean": "mu[z]"}
ONWARD = "(State == 0) then (moves * (State' >= State))[prev(z)]"
NOISE = np.random.default_rng(0).normal(size=(3, 70))
CASES = {
    "usual": ({}, {"y": NOISE[0]}),
    "long enough to rescale": ({}, {"y": np.tile(NOISE.ravel(), 3)}),
    "one step": ({}, {"y": NOISE[0, :1]}),
    "many states": ({"states": 11}, {"y": NOISE[0]}),
    "missing values": ({}, {"y": np.where(NOISE[1] > 1, np.nan, NOISE[0])}),
    "several series": ({"over": "Series * Step"}, {"y": NOISE}),
    "two lags": ({"states": 2, "mean": "mu[z] then mu[prev(z)] then mu[z] - mu[prev(z, 2)]"}, {"y": NOISE[0]}),
    "no way back": ({"chances": ONWARD}, {"y": NOISE[0]}),
}


def assert_agree(changes, data, positions):
    binding = loads(SOURCE.format(**USUAL | changes)).morphism.bind(None, data)
    native, in_logarithms = Posterior.of(binding, "native"), ByAutograd(binding)
    at = positions(native.dimension)
    for found, expected in zip(native.evaluate(at), in_logarithms.evaluate(at), strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11 * np.abs(expected).max())
    return native


@pytest.mark.parametrize("name", CASES)
def test_chains_agree(name):
    assert_agree(*CASES[name], lambda size: np.random.default_rng(1).normal(size=(2, size)) * [[1], [30]])


def test_a_state_that_falls_far_behind_can_still_win():
    """Staying in the first state is thousands of units of log density behind, until the data return to it."""
    y = np.repeat([0.0, 50.0, 0.0], [5, 10, 30])
    native = assert_agree({"states": 2, "chances": ONWARD}, {"y": y}, lambda size: np.array([[0.1, 0.2, 0.0, 50.0]]))
    assert native.evaluate(np.array([[0.1, 0.2, 0.0, 50.0]]))[0] > -11 * 50**2 / 2
    assert np.isnan(native.evaluate(np.array([[0.1, 0.2, np.nan, 50.0]]))[0]).all()
