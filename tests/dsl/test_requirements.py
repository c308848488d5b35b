"""`require` is an error where data break it, and a density of zero where latents do."""

import numpy as np
import pytest
from scipy import stats

from quivers.errors import DataError
from quivers.inference.posterior import Posterior

from support.programs import assert_density, model, normal, predictor

DOSES = """object Obs : FinSet; sample b <- Normal(0, 1)
observe y : Obs <- Normal(b * log(require(x, x > 0, "The dose must be positive.")), 1)"""
DATA = {"x": [1.0, 2.0, 3.0], "y": [0.1, 0.5, 1.0]}


def test_it_gives_its_value():
    assert_density(DOSES, DATA, lambda v: normal(v.b) + normal(v.y, v.b * v.x.log()))


def test_data_that_break_it_are_refused_in_training_and_prediction():
    with pytest.raises(DataError, match="The dose must be positive, but it is -2 at Obs 1"):
        model(DOSES).bind(None, DATA | {"x": [1, -2, 3]})
    with pytest.raises(DataError, match="The dose must be positive, but it is 0 at Obs 0"):
        predictor(DOSES, DATA, 2, b=1.0)({"x": [0]})


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_latents_that_break_it_have_no_density(backend):
    text = 'sample b <- Normal(0, 1); observe y <- Normal(require(b, b < 1, "`b` must be below 1"), 1)'
    density, _ = Posterior.of(model(text).bind(None, {"y": 0.0}), backend).evaluate(np.array([[0.5], [1.5]]))
    assert density.tolist() == pytest.approx([2 * stats.norm.logpdf(0.5), -np.inf])
