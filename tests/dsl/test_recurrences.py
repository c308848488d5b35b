"""`prev`, `then` and `by`, in density and in simulation."""

import numpy as np
import pytest
import torch
from scipy import stats

from quivers.errors import DataError

from support.families import assert_follows
from support.programs import assert_close, assert_density, model, normal, unrolled

X, G = np.array([1.0, 2.0, 4.0, 8.0, 16.0]), list("abaab")


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("7 then 8 then x", [7, 8, 4, 8, 16]),
        ("7 then (8 then x)", [7, 8, 4, 8, 16]),
        ("1 + 1 then x + 1", [2, 3, 5, 9, 17]),
        ("0 then 0 then prev(x, 2)", [0, 0, 1, 2, 4]),
        ("0 then prev(x) then prev(prev(x))", [0, 1, 1, 2, 4]),
        ("0 then prev(9 then prev(x))", [0, 9, 1, 2, 4]),
        ("1 then 1 then prev(v) + prev(v, 2)", [1, 1, 2, 3, 5]),
        ("1 then (1 then prev(v) + prev(v, 2))", [1, 1, 2, 3, 5]),
        ("x + (0 then prev(v))", [1, 3, 7, 15, 31]),
        ("x + (0 then prev(v)) [by=g]", [1, 2, 5, 13, 18]),
        ("0 then 0 then prev(x, 2) [by=g]", [0, 0, 0, 1, 0]),
        ("0 then prev(T) + 0 * x", [0, 0, 1, 2, 3]),
    ],
)
def test_lets(statement, expected):
    assert_close(
        model(f"object T : FinSet 5; let v : T = {statement}").simulate(None, (), {"x": X, "g": G})["v"], expected
    )


def test_an_observe_conditions_on_the_first_rows_of_each_group():
    text = "object T : FinSet; sample a <- Normal(0, 1); observe y : T <- Normal(a * prev(y), 1) [by=g]"
    morphism = assert_density(text, {"y": X, "g": G}, lambda v: normal(v.a) + normal(v.y[2:], v.a * v.y[[0, 2, 1]]))
    drawn = morphism.simulate(None, 1000, {"y": X, "g": G})
    y = drawn["y"]
    assert_close(y[:, :2], np.tile(X[:2], (1000, 1)))
    assert_follows(y[:, 2:] - drawn["a"][:, None] * y[:, [0, 2, 1]], stats.norm.cdf)


def test_simulation_must_be_given_the_first_rows():
    morphism = model("object T : FinSet 5; observe y : T <- Normal(prev(y, 2), 1e-12)")
    assert_close(morphism.simulate(None, (), {"y": [1, 2]})["y"], [1, 2, 1, 2, 1])
    for data in ({}, {"y": [1]}):
        with pytest.raises(DataError, match="first rows"):
            morphism.simulate(None, (), data)


def test_a_series_shorter_than_its_lag_scores_nothing():
    assert_close(model("object T : FinSet; observe y : T <- Normal(prev(y, 3), 1)").log_joint(None, {"y": [1, 2]}), 0)


GARCH = """object T : FinSet 5; sample a <- Beta(1, 1)
let variance : T = 1 then 0.1 + a * prev(y) ** 2 + 0.2 * prev(variance)
observe y : T <- Normal(0, sqrt(variance))"""


def test_a_let_reads_data_observed_below_it():
    def variance(a, y):
        return unrolled([torch.ones_like(a)], lambda t, rows: 0.1 + a * y[t - 1] ** 2 + 0.2 * rows[-1], 5)

    drawn = assert_density(GARCH, {"y": X}, lambda v: normal(v.y, 0, variance(v.a, v.y).sqrt())).simulate(None, 1000)
    assert_close(drawn["variance"], variance(drawn["a"], drawn["y"].T).T)
    assert_follows(drawn["y"] / drawn["variance"].sqrt(), stats.norm.cdf)


def test_statements_that_feed_back_step_together():
    drawn = model("""object T : FinSet 4; object J : FinSet 2
let pull : J * T = 0 then -0.5 * prev(y)
sample x : J * T <- Normal(pull + (0 then prev(x)), 1)
marginalize z <- Bernoulli(0.5 then 0.1 + 0.8 * prev(z)) [over=T]
 observe y : J * T <- Normal(x + 3 * z, 2)""").simulate(None, 500)
    x, y = drawn["x"], drawn["y"]
    assert_follows(x.diff() + 0.5 * y[..., :-1], stats.norm.cdf)
    assert_follows((y - x - 3 * drawn["z"][:, None]) / 2, stats.norm.cdf)


def test_errors_computed_before_their_observe_are_simulated():
    drawn = model("""object T : FinSet 4
let e : T = y - (0 then 0.5 * prev(e))
observe y : T <- Normal(0 then 0.5 * prev(e), 1)""").simulate(None, 1000)
    assert_follows(drawn["e"], stats.norm.cdf)


def test_bounds_may_read_prev():
    text = "object T : FinSet 4; sample x : T <- Uniform(0 then prev(x), 1 then prev(x) + 2)"
    drawn = assert_density(text, {}, lambda v: -3 * torch.tensor(2.0).double().log()).simulate(None, 1000)
    assert_follows(drawn["x"].diff(), stats.uniform(0, 2).cdf)


def test_a_vector_latent_steps_along_the_axis_before_its_event():
    text = "object T : FinSet 3; object K : FinSet 2\nsample x : T * K <- MultivariateNormal(0 then prev(x), K == K')"
    drawn = assert_density(text, {}, lambda v: normal(v.x[0]) + normal(v.x.diff(dim=0))).simulate(None, 1000)
    assert_follows(drawn["x"].diff(dim=1), stats.norm.cdf)


@pytest.mark.parametrize("order", ["level, slope", "slope, level"])
def test_lets_that_read_each_other(order):
    lines = {
        "level": "let level : T = a then prev(level) + prev(slope)",
        "slope": "let slope : T = 1 then prev(slope) - 0.1 * prev(level)",
    }
    text = "; ".join(["object T : FinSet; sample a <- Normal(0, 1)", *map(lines.get, order.split(", "))])

    def truth(v):
        step = torch.tensor([[1, 1], [-0.1, 1]], dtype=torch.float64)
        states = unrolled([torch.stack([v.a, 1 + 0 * v.a])], lambda t, rows: step @ rows[-1], 5)
        return normal(v.a) + normal(v.y, states[:, 0] + 2 * states[:, 1])

    assert_density(text + "; observe y : T <- Normal(level + 2 * slope, 1)", {"y": X}, truth)


def test_a_recurrence_may_index_by_its_own_past():
    machine = model("object N : FinSet 5; object K : FinSet 3; data after : K; let u : N = 0 then after[prev(u)]")
    assert machine.simulate(None, (), {"after": [2, 0, 1]})["u"].tolist() == [0, 2, 1, 0, 2]
    with pytest.raises(DataError, match="from 0 to 2"):
        machine.simulate(None, (), {"after": [2, 0, 7]})
