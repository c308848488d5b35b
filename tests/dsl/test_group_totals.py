"""Totals by group never lay rows against groups, and a column may point into several objects."""

import numpy as np
import pytest
import torch

from quivers import ir
from quivers.errors import DataError
from quivers.ir import graph
from quivers.ir.gradient import gradient
from quivers.ir.simplify import simplify

from support.programs import assert_close, assert_density, model, normal, predictor, tensor

RANDOM = np.random.default_rng(0)
ROWS = 41
DATA = {"g": np.arange(ROWS) % 7, "h": RANDOM.integers(7, size=ROWS), "k": np.arange(ROWS) % 5}
DATA["w"] = RANDOM.normal(size=ROWS)
G, H, K = (tensor(DATA[key] == np.arange(size)[:, None]) for key, size in (("g", 7), ("h", 7), ("k", 5)))
TEXT = """
object Obs : FinSet; object Group : FinSet 7; object Kind : FinSet 5; data g, h, k, w : Obs
sample a <- Normal(0, 1); sample m : Group <- Normal(0, 1)
let x = exp(a * w); let member = g == Group
score s = sin({})
"""
TOTALS = {
    "sum((g == Group) * x, Obs)": lambda x, m: G @ x,
    "sum(x * (Group == g) / 2, Obs)": lambda x, m: G @ x / 2,
    "sum(where(g == Group, x, 0), Obs)": lambda x, m: G @ x,
    "sum(where(g != Group, 0, x), Obs)": lambda x, m: G @ x,
    "sum(member * x, Obs) / sum(member, Obs)": lambda x, m: G @ x / G.sum(1),
    "mean((Group[g] == Group) * x * m, Obs)": lambda x, m: G @ x * m / ROWS,
    "x @ member": lambda x, m: G @ x,
    "member @ m": lambda x, m: m @ G,
    "sum(member[Obs, Group'] * x, Obs)": lambda x, m: G @ x,
    "sum(member * (x - m) ** 2, Obs)": lambda x, m: (G * (x - m[:, None]) ** 2).sum(1),
    "sum((g == Group) * (k == Kind) * x, Obs)": lambda x, m: (G * x) @ K.T,
    "sum((g == Group and h == Group') * x, Obs)": lambda x, m: (G * x) @ H.T,
    "sum(((g == Group) - (h == Group)) * x, Obs)": lambda x, m: (G - H) @ x,
    "sum((g == Group or h == Group) * x, Obs)": lambda x, m: torch.maximum(G, H) @ x,
    "sum((g + 2 == Group) * x, Obs)": lambda x, m: torch.cat([torch.zeros(2), (G @ x)[:5]]),
    "sum(member * x * m, Obs * Group)": lambda x, m: m @ G @ x,
}


def assert_total(expression, truth):
    def density(v):
        return normal(v.a) + normal(v.m) + truth((v.a * v.w).exp(), v.m).sin().sum()

    return assert_density(TEXT.format(expression), DATA, density)


@pytest.mark.parametrize("expression", TOTALS)
def test_a_total_by_group_is_right_and_no_larger_than_the_rows(expression):
    found = assert_total(expression, TOTALS[expression]).bind(None, DATA).model
    value = sum((term.total for term in found.terms), ir.const(0.0))
    nodes = graph.walk([value, *gradient(simplify([value])[0], [site.value.node for site in found.latents])])
    assert max(ir.count(node.axes) for node in nodes) < 2 * ROWS


def test_terms_outside_a_rows_group_still_count():
    assert_total("sum(where(g == Group, x, w * m), Obs)", lambda x, m: G @ x + (1 - G) @ tensor(DATA["w"]) * m)


def test_rows_times_groups_may_pass_the_limit_on_an_array():
    g = np.arange(100_000) // 2
    text = "object Obs, Group : FinSet; data g : Obs; let total = sum((g == Group) * g, Obs)"
    assert_close(model(text).simulate(None, (), {"g": g})["total"], 2 * np.arange(50_000))


def test_data_beside_a_membership_need_no_declaration():
    text = "object Obs, Group : FinSet; let total : Group = sum((g == Group) * x, Obs)"
    assert_close(model(text).simulate(None, (), {"g": ["b", "a", "b"], "x": [1.0, 2.0, 4.0]})["total"], [2, 5])


def test_a_recurrence_along_the_groups_may_read_its_past_in_a_total():
    text = "object Obs : FinSet; object Step : FinSet 3; data g, w : Obs\n"
    text += "let s : Step = 1 then sum((g == Step) * (w + prev(s)), Obs)"
    assert_close(model(text).simulate(None, (), {"g": [1, 1, 2], "w": [1.0, 2.0, 4.0]})["s"], [1, 5, 9])


TWO = """
object Obs, Country : FinSet; object Member : FinSet ["uk", "fr", "de", "it"]
sample a : Country <- Normal(0, 1); sample b : Member <- Normal(0, 1)
observe y : Obs <- Normal(a[home] - a[away] + b[home] + sum((away == Member) * b, Member), 0.001)
"""
GAMES = {"home": np.array(["fr", "de", "uk"]), "away": np.array(["de", "uk", "uk"]), "y": np.zeros(3)}


def test_one_column_indexes_two_objects_and_two_columns_index_one():
    def truth(v):
        mean = v.a[[1, 0, 2]] - v.a[[0, 2, 2]] + v.b[[1, 2, 0]] + v.b[[2, 0, 0]]
        return normal(v.a) + normal(v.b) + normal(v.y, mean, 0.001)

    assert_density(TWO, GAMES, truth)


def test_new_rows_are_looked_up_in_both_objects():
    predict = predictor(TWO, GAMES, count=2, a=[1.0, 2.0, 3.0], b=[10.0, 20.0, 30.0, 40.0])
    assert_close(predict({"home": ["uk"], "away": ["fr"]})["y"][0, 0], [31], 1e-3)
    assert_close(predict({"home": "uk"}, replay=True)["y"][0, 0], [42, 20, 20], 1e-3)
    with pytest.raises(DataError, match="'es'"):
        predict({"home": ["es"], "away": ["fr"]})
