"""New rows that give only some components of a vector, against SciPy's marginals and conditionals."""

import numpy as np
import pytest
from scipy import stats

from support.programs import assert_close, predictor

COUNT = 4000
# With unit scales and a correlation of 0.6: the first component, and the second where the first is 3.
FAMILIES = {
    "MultivariateNormal(": (stats.norm(), stats.norm(1.8, 0.8)),
    "MultivariateStudentT(4, ": (stats.t(4), stats.t(5, 1.8, 0.8 * np.sqrt((4 + 9) / 5))),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_partly_missing_row_is_scored_by_its_marginal_and_completed_by_its_conditional(family):
    marginal, conditional = FAMILIES[family]
    predict = predictor(
        f"object Row : FinSet; object V : FinSet 2; sample m <- Normal(0, 1)\n"
        f"observe y : Row * V <- {family}m, 0.6 + 0.4 * (V == V'))",
        {"y": np.zeros((3, 2))},
        COUNT,
        m=0.0,
    )
    prediction = predict({"y": [[3.0, np.nan], [0.5, 0.2]]})
    assert_close(prediction.log_likelihood()["y"][0, :, 0], np.full(COUNT, marginal.logpdf(3.0)))
    assert stats.kstest(prediction["y"][0, :, 0, 1], conditional.cdf).pvalue > 1e-6
