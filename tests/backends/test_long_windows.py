"""Native loops along long windows stop early and read whole blocks. Torch does neither, so it is the reference."""

import numpy as np
import pytest

from quivers.dsl import loads
from quivers.inference.posterior import Posterior

from support.programs import ByAutograd

RENEWAL = """
object Lag : FinSet {lags}
object Step : FinSet {rows}
object Series : FinSet {series}

program p : Step -> Unit
    sample w : Lag <- Normal(0, 1)
    sample r : {axes} <- Normal(0.1 * (w @ prev(r, Lag + {first}, {before})), 1)
    let m : {axes} = r + sum(w * prev(r, Lag + {first}, {before}) * prev(m, Lag + {first}, {before}), Lag) / 4
    observe y : {axes} <- Normal(w @ prev(m, Lag + {first}, {before}), 1)
"""


def posteriors(backends, rows, lags, series, first=1, before=0):
    axes, shape = ("Series * Step", (series, rows)) if series > 1 else ("Step", (rows,))
    text = RENEWAL.format(rows=rows, lags=lags, series=series, axes=axes, first=first, before=before)
    binding = loads(text).morphism.bind(None, {"y": np.random.default_rng(0).normal(size=shape)})
    return [ByAutograd(binding) if backend == "autograd" else Posterior.of(binding, backend) for backend in backends]


@pytest.mark.parametrize(
    "case",
    [(45, 17, 1), (19, 35, 1, 3), (3, 16, 1), (140, 30, 1, 2, 0.5), (26, 26, 2), (18, 40, 5, 2), (20, 17, 27)],
    ids=str,
)
def test_the_back_ends_agree(case):
    native, reference = posteriors(("native", "autograd"), *case)
    positions = np.random.default_rng(1).normal(0.0, 0.5, (2, native.target.dimension))
    for found, expected in zip(native.evaluate(positions), reference.evaluate(positions), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_no_array_holds_a_window_for_every_row():
    rows, lags = 2000, 500
    [native] = posteriors(["native"], rows, lags, 1)
    function = native.function.function
    assert function.data_size + function.scratch_size < rows * lags / 10
