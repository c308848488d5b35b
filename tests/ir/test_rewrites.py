"""Each algebraic rewrite keeps the value and the gradient, on badly scaled data too, and does save work."""

import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.dsl import loads
from quivers.inference.posterior import Posterior
from quivers.ir import Array, Axis
from quivers.ir.functions import equal, exp, floor, log, softplus, weigh, where
from quivers.ir.ops import earlier, lag_of
from quivers.ir.reduce_data import find_mergers, merge, reduce_squares
from quivers.ir.simplify import simplify

from support.lowerings import by_native, by_torch, compile_gradient

ROW, GROUP, COEF, CUT = (Axis(n, "RGCT"[n], 0, size) for n, size in enumerate([300, 7, 3, 20]))
x, y, g, flag = (ir.data(name, [ROW]) for name in ("x", "y", "g", "flag"))
X, Y, cut = ir.data("X", [ROW, COEF]), ir.data("Y", [ROW, COEF]), ir.data("cut", [CUT])
a, b, u, s = ir.variable("a"), ir.variable("b", [COEF]), ir.variable("u", [GROUP]), ir.variable("s")
VARIABLES = [Array(node, node.axes) for node in (a, b, u, s)]
by_group = ir.gather(u, {GROUP: g})

seeds, scales = st.integers(0, 2**32), st.sampled_from([1e-9, 1.0, 1e9])
quick = settings(max_examples=3)


def inputs(seed, scale, levels=None):
    """With `levels`, the columns take few distinct values. One group is empty, and one column repeats another."""
    random = np.random.default_rng(seed)

    def column(*shape):
        return random.normal(size=shape) if levels is None else random.integers(levels, size=shape) - 0.5

    design = column(300, 3)
    design[:, 2] = design[:, 0]
    data = {"x": column(300), "y": scale * (5 + column(300)), "X": scale * design, "Y": scale * column(300, 3)}
    data |= {"g": random.integers(6, size=300), "flag": random.integers(2, size=300), "cut": column(20)}
    point = {array.node.attr: random.normal(size=ir.shape(array.axes)) for array in VARIABLES}
    return (
        {name: torch.tensor(value, dtype=torch.float64)[None] for name, value in part.items()} for part in (data, point)
    )


def assert_same_and_cheaper(original, rewritten, data, point, saving):
    expected = by_torch(original, data, point)
    assert np.isfinite(expected).all()
    for found in by_native(rewritten, VARIABLES, data, point), by_torch(rewritten, data, point):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11 * np.abs(expected).max())
    assert compile_gradient(rewritten, VARIABLES).cost * saving < compile_gradient(original, VARIABLES).cost


def squares(residual, mask=None):
    terms = -0.5 * residual * residual
    return ir.total(terms if mask is None else where(mask, terms, 0.0), residual.axes)


RESIDUALS = {
    "regression": lambda c: squares((y - c * a - ir.total(X * b, [COEF])) / (c * exp(s))),
    "known scales": lambda c: squares((y - c * a * x) / (c * exp(x))),
    "some rows": lambda c: squares((y - c * a) / (c * exp(s)), equal(flag, 1.0)),
    "varying intercepts": lambda c: squares((y / c - by_group - a * x) / exp(s)),
    "varying slopes and scales": lambda c: squares((y / c - by_group * x) / exp(by_group + s)),
    "several outcomes": lambda c: squares((Y - c * b * x) / (c * exp(b))),
    "two regimes": lambda c: squares(y / c - where(flag, a, s * x)),
}


@pytest.mark.parametrize("name", RESIDUALS)
@quick
@given(seeds, scales)
def test_squares(name, seed, scale):
    original = RESIDUALS[name](scale)
    assert_same_and_cheaper(original, *reduce_squares(simplify([original])), *inputs(seed, scale), saving=2)


def test_squares_keep_their_digits_far_from_the_origin():
    data, point = inputs(0, 1.0)
    data["y"] += 1e9
    point["a"][:] = 1e9 + 5
    [reduced] = reduce_squares(simplify([squares(y - a)]))
    with mpmath.workdps(40):
        exact = -sum((mpmath.mpf(value) - point["a"].item()) ** 2 for value in data["y"][0].tolist()) / 2
    assert by_native(reduced, VARIABLES, data, point)[0] == pytest.approx(float(exact), rel=1e-6)


@pytest.mark.parametrize("residual", [y - exp(a * x), y - by_group - ir.gather(u, {GROUP: flag})])
def test_squares_that_are_not_linear_are_left_alone(residual):
    simplified = simplify([squares(residual)])
    assert reduce_squares(simplified) == simplified


SUMS = {
    "poisson": lambda c: weigh(abs(y) / c, log(exp(a) + exp(s))) - exp(a) - log(abs(y)),
    "exponential": lambda c: a - exp(a) * y / c,
    "missing rows": lambda c: where(flag, a - exp(s) * (y / c), 0.0),
}


@pytest.mark.parametrize("name", SUMS)
@quick
@given(seeds, scales)
def test_sufficient_statistics(name, seed, scale):
    original = ir.total(SUMS[name](scale), [ROW])
    assert_same_and_cheaper(original, *simplify([original]), *inputs(seed, scale), saving=10)


MERGED = {
    "logistic": lambda c: -softplus((1.0 - 2.0 * flag) * (a + ir.total(X * b, [COEF]) / c)),
    "poisson by group": lambda c: weigh(abs(y) / c, by_group + x) - exp(by_group + x),
    "mixture": lambda c: ir.reduce("logsumexp", b * (y / c) - exp(b), [COEF]),
}


@pytest.mark.parametrize("name", MERGED)
@quick
@given(seeds, scales)
def test_merged_rows(name, seed, scale):
    original = ir.total(MERGED[name](scale), [ROW])
    roots = simplify([original])
    merger = find_mergers(roots)[-1]

    def classify(data):
        return merger.classify([key[0].numpy() for key in Evaluator(data).arrays(merger.keys)])

    assert classify(next(inputs(seed, scale))) == ((), {})
    data, point = inputs(seed, scale, levels=2)
    size, rows = classify(data)
    data |= {key: torch.from_numpy(value)[None].double() for key, value in rows.items()}
    assert_same_and_cheaper(original, *merge(roots, [merger], [size]), data, point, saving=4)


@pytest.mark.parametrize("test", [x < cut, x <= cut, x > cut, x >= cut, x - cut > 0.0])
@quick
@given(seeds, scales, st.sampled_from([None, 4]))
def test_thresholds(test, seed, scale, levels):
    mean = where(test, a * x, s)
    terms = where(flag, -0.001 * (y / scale - mean) ** 2.0 + 0.01 * weigh(abs(x), where(test, a, s)), 0.0)
    original = ir.reduce("logsumexp", ir.total(terms, [ROW]), [CUT])
    assert_same_and_cheaper(original, *simplify([original]), *inputs(seed, scale, levels), saving=3)


def test_a_threshold_keeps_impossible_candidates_impossible():
    data, point = inputs(0, 1.0)
    terms = ir.total(where(x > cut, where(x > 0.5, a, -math.inf), s), [ROW])
    expected, found = Evaluator(data).run([terms, *simplify([terms])], point)
    assert expected.isinf().any()
    torch.testing.assert_close(found, expected)


def test_a_hard_change_point_takes_linear_work():
    source = """
    object Step, Tau : FinSet
    data cuts : Tau
    program p : Step -> Real
        sample before <- Gamma(2.0, 1.0)
        sample after <- Gamma(2.0, 1.0)
        marginalize tau : Tau <- Categorical(uniform)
            observe y : Step <- Poisson(where(Step > cuts[tau], after, before))
        return before
    """
    model = loads(source).morphism
    small, large = (
        Posterior.of(model.bind(None, {"y": np.ones(n), "cuts": np.arange(n)}), "native").cost for n in (2000, 20_000)
    )
    assert large < 11 * small


def test_a_quotient_that_is_rounded_stays_exact():
    [rounded] = simplify([floor(a / 49.0)])
    assert Evaluator().run([rounded], {"a": torch.tensor([49.0], dtype=torch.float64)})[0].item() == 1


@pytest.mark.parametrize("odd", [0.0, -1.0, math.inf, math.nan, 5e-324, 1e308])
def test_a_sum_of_logs_with_an_unusual_term(odd):
    v = ir.variable("v", [ROW])
    point = {"v": torch.logspace(-250, 280, 300, dtype=torch.float64)[None]}
    point["v"][0, 137] = odd
    found = by_native(ir.total(log(v), [ROW]), [Array(v, v.axes)], {}, point)[0]
    assert found == pytest.approx(point["v"].log().sum().item(), rel=1e-12, nan_ok=True)


def test_a_plain_lag_is_still_known_for_one_after_simplifying():
    assert [lag_of(node) for node in simplify([earlier(ROW, lag) for lag in (1, 3, -1)])] == [1, 3, -1]
