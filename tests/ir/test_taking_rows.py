"""An expression computed from some rows has the values that the whole has at those rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.ir import Array, Axis, graph
from quivers.ir.functions import exp, maximum, where
from quivers.ir.ops import earlier
from quivers.ir.recurrences import recur
from quivers.ir.rows import at_rows, take_rows

ROW, COEF = Axis(0, "Row", 0, 7), Axis(1, "Coef", 0, 3)
BATCH = replace(ROW, size=3)
x, u, b = ir.data("x", [ROW]), ir.variable("u", [ROW]), ir.variable("b", [COEF])
RANDOM = np.random.default_rng(0)
X, U, B = (torch.tensor(RANDOM.normal(size=(1, size))) for size in (7, 7, 3))
CHOSEN = [5, 0, 5]

BY_ROW = {
    "elementwise": exp(u) * x + ir.iota(ROW),
    "data across rows": u * (x - ir.total(x, [ROW])),
    "across another axis": ir.total(ir.cumsum(u * b, COEF), [COEF]),
    "repeated": ir.total(ir.expand(b, [ROW]), [COEF]) + u,
    "scan along another axis": ir.total(
        ir.scan(b + u * ir.carry("state", earlier(COEF, 1), (ROW, COEF)), "state", COEF), [COEF]
    ),
}
by_row = pytest.mark.parametrize("node", BY_ROW.values(), ids=list(BY_ROW))


def value(node, axes, **variables):
    return Evaluator({"x": X}).array(Array(node, axes), {"u": U, "b": B} | variables)[0]


def taken(node, onto, index, **options):
    rows = take_rows(
        [node], ROW, onto, enter=lambda part: part.free, outside=lambda part: ir.gather(part, {ROW: index}), **options
    )
    return rows[node]


@by_row
@pytest.mark.parametrize("onto", [None, BATCH], ids=["one row", "batch"])
def test_rows_are_those_of_the_whole(node, onto):
    chosen = CHOSEN if onto else CHOSEN[0]
    index = where(ir.apply("eq", ir.iota(BATCH), 1.0), 0.0, 5.0) if onto else 5.0
    found = value(taken(node, onto, index), (onto,) if onto else (), u=U[:, chosen])
    torch.testing.assert_close(found, value(node, (ROW,))[chosen])


@by_row
def test_rows_at_an_index_are_those_of_the_whole(node):
    moved = at_rows(node, ROW, 6.0 - ir.iota(ROW), u, ir.variable("flipped", [ROW]))
    assert "u" not in moved.free
    torch.testing.assert_close(value(moved, (ROW,), flipped=U.flip(1)), value(node, (ROW,)).flip(0))


@pytest.mark.parametrize("node", [ir.cumsum(u, ROW), u - ir.total(u, [ROW]), ir.gather(u, {ROW: 0.0})])
def test_reading_across_rows_is_refused(node):
    with pytest.raises(graph.CrossesAxis):
        taken(node, None, 0.0)


def test_a_rule_can_take_a_sum_over_the_rows():
    def summed(node, args):
        return ir.total(args[0], [BATCH]) if node.op == "sum" else None

    found = value(taken(ir.total(u * x, [ROW]), BATCH, ir.iota(BATCH), rule=summed), (), u=U[:, :3])
    torch.testing.assert_close(found, (U * X)[0, :3].sum())


def test_a_recurrence_is_solved_row_by_row():
    before = earlier(ROW, 1)
    body = x + where(before < 0.0, 0.0, ir.gather(u * x, {ROW: maximum(before, 0.0)}))
    expected = X[0].clone()
    for row in range(1, 7):
        expected[row] += expected[row - 1] * X[0, row - 1]
    torch.testing.assert_close(value(recur(body, u, ROW), (ROW,)), expected)
