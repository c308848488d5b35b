"""Sizes by arithmetic, slices and concatenation, against NumPy."""

import numpy as np
import pytest
import torch

from quivers.errors import CheckError, DataError

from support.programs import assert_close, assert_density, model, normal, predictor, tensor

RANDOM = np.random.default_rng(0)
X, WIDE = RANDOM.normal(size=6), RANDOM.normal(size=(6, 7))
DECLARED = "object Step, Wide : FinSet; object Gap : FinSet Step - 1; object Part : FinSet 3\n"
DECLARED += "data x : Step; data X : Step * Wide\n"


def value_of(statement):
    return model(f"{DECLARED}let known = x + X; {statement}").simulate(None, (), {"x": X, "X": WIDE})["v"]


@pytest.mark.parametrize(
    ("size", "expected"),
    [("Step - 1", 5), ("Step * Part", 18), ("Gap + 2", 7), ("Step * (Step - 1) / 2", 15), ("(2 * Part + 1)", 7)],
)
def test_a_size_follows_from_others(size, expected):
    assert_close(value_of(f"object New : FinSet {size}; let v : New = size(New)"), [expected] * expected)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("let v : Gap = x[1:] - x[:-1]", np.diff(X)),
        ("let v = x[2:] - 2 * x[1:-1] + x[:-2]", np.diff(X, 2)),
        ("let v = sum(x[-2:])", X[-2:].sum()),
        ("let k = 2; let v = x[k:-k]", X[2:-2]),
        ("let v = x[size(Part):]", X[3:]),
        ("let v : Step * Part = X[Step, 2:5]", WIDE[:, 2:5]),
        ("let v = X[1:, :2]", WIDE[1:, :2]),
        ("let v = X[1:][0]", WIDE[1]),
        ("let v = X[:, 0]", WIDE[:, 0]),
        ("let w : Part = [1, 2, 3]; let v : Step = X[:, 2:5] @ w", WIDE[:, 2:5] @ [1, 2, 3]),
        ("let v : Step = X[:, :3] @ x[:3]", WIDE[:, :3] @ X[:3]),
        ("let v = concat(0, cumsum(x[1:]))", np.r_[0, X[1:].cumsum()]),
        ("let v : Step = concat(x[1:], 9)", np.r_[X[1:], 9]),
        ("let v = concat(x, 1, [2, 3], x)", np.r_[X, 1, 2, 3, X]),
        ("let v : Step * Part = concat(1, x, X[:, :1])", np.c_[np.ones(6), X, WIDE[:, 0]]),
        ("let v = concat(X[:, 4:], X[:, :2])", np.c_[WIDE[:, 4:], WIDE[:, :2]]),
    ],
)
def test_slices_and_concatenation(statement, expected):
    assert_close(value_of(statement), expected)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("let v = x[2:9]", "reaches outside `Step`, which has 6"),
        ("let v = x[6:]", "would have Step - 6 = 0 elements"),
        ("let v : Part = x[1:-1]", "has 4 elements, but it lies on `Part`, which has 3"),
        ("object Half : FinSet Wide / 2; let v : Half = 1", "Wide / 2 = 7/2"),
    ],
)
def test_lengths_that_the_data_make_wrong(statement, message):
    with pytest.raises(DataError, match=message):
        value_of(statement)


def test_a_density_does_not_pair_a_slice_with_the_whole():
    with pytest.raises(CheckError, match="lie on `Gap`, but the other lies on `Step`"):
        value_of("let v = log_prob(Normal(x, 1), x[1:])")


def test_data_must_have_the_size_that_arithmetic_gives():
    with pytest.raises(DataError, match="`y` has 4 values, but `Gap` has Step - 1 = 5"):
        model(DECLARED + "observe y : Gap <- Normal(x[1:], 1)").bind(None, {"x": X, "y": X[:4]})


WALK = """
object Step : FinSet; object Gap : FinSet Step - 1
sample d : Gap <- Normal(0, 1)
observe y : Step <- Normal({}, 0.001)
"""


def test_the_density_and_gradient_of_a_walk():
    def truth(v):
        return normal(v.d) + normal(v.y, torch.cat([tensor([0]), v.d.cumsum(0)]), 0.001)

    assert_density(WALK.format("concat(0, cumsum(d))"), {"y": X}, truth)


def test_a_forecast_draws_new_elements_for_an_axis_that_grows_with_the_steps():
    ahead = predictor(WALK.format("concat(0, cumsum(d))"), {"y": X}, d=np.ones(5))(steps=2)["y"][0]
    assert_close(ahead.mean(0), [5, 5], 0.02)
    assert_close(ahead.var(0), [1, 2], 0.08)


def test_an_axis_that_is_read_from_its_end_cannot_grow():
    with pytest.raises(DataError, match="counts from the end of `Step`"):
        predictor(WALK.format("concat(d, 0)"), {"y": X}, d=np.ones(5))(steps=2)


def test_a_size_keeps_its_training_value_on_new_rows():
    predict = predictor(
        "object Obs : FinSet; observe y : Obs <- Normal(x * size(Obs), 1e-9)", {"x": X, "y": X}, count=2
    )
    assert_close(predict({"x": [1.0, 2.0]})["y"][0, 0], [6, 12], 1e-6)


GENERIC = """
object Obs, Level : FinSet
function differences(v) = v[1:] - v[:-1]
program monotonic(K : FinSet, Gap : FinSet = K - 1)
    sample d : Gap <- Normal(0, 1)
    let effect : K = concat(0, cumsum(d)) / size(K)
    return effect
program p
    sample m <- monotonic(Level)
    score smooth = -sum(differences(m) ** 2)
    observe y : Obs <- Normal(m[g], 1)
export p
"""


def test_a_generic_program_has_a_private_axis_one_shorter_than_its_argument():
    def truth(v):
        effect = torch.cat([tensor([0]), v.m_d.cumsum(0)]) / 4
        return normal(v.m_d) - effect.diff().square().sum() + normal(v.y, effect[v.g.long() - 1])

    assert_density(GENERIC, {"g": [1, 2, 3, 4, 2, 1], "y": X}, truth)
