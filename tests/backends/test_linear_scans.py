"""A linear recurrence taken a block at a time agrees with one taken row by row, at infinities too."""

import math

import numpy as np
import pytest
import torch

from quivers import ir
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.torch import Evaluator
from quivers.ir import Array, Axis, graph
from quivers.ir.functions import sqrt, where
from quivers.ir.ops import earlier

from support.lowerings import by_native, by_torch, expand_verified

ROW, SERIES = Axis(0, "Row", 0, 43), Axis(1, "Series", 0, 2)
a, b = ir.variable("a", [ROW]), ir.variable("b", [ROW, SERIES])
VARIABLES = [Array(x, x.axes) for x in (a, b)]
BODIES = {
    "running sum": lambda past: past + b,
    "autoregression": lambda past: 0.3 + a * (past - 0.3) + b,
    "restarting": lambda past: where(ir.apply("mod", ir.iota(ROW), 10.0), a * past, 1.0) + b,
    "linear only in its adjoint": lambda past: sqrt(b * b + a * a * past * past),
}


def recurrence(name, reverse):
    return ir.scan(BODIES[name](ir.carry("x", earlier(ROW, -1 if reverse else 1), b.axes)), "x", ROW, reverse)


def point():
    random = torch.Generator().manual_seed(0)
    return {x.attr: torch.randn(1, *ir.shape(x.axes), generator=random, dtype=torch.float64) for x in (a, b)}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_values_and_gradients_agree(name, reverse):
    value = ir.total(ir.apply("sin", recurrence(name, reverse)), b.axes)
    is_fused = "linear_scan" in {node.op for node in graph.walk(expand_verified([value]))}
    assert is_fused == (name != "linear only in its adjoint")
    np.testing.assert_allclose(by_native(value, VARIABLES, {}, point()), by_torch(value, {}, point()), rtol=1e-10)


@pytest.mark.parametrize("reverse", [False, True])
def test_what_is_not_finite_lasts_until_a_restart(reverse):
    values, result = point(), Array(recurrence("restarting", reverse), b.axes)
    values["b"][0, 4, 0], values["b"][0, 15, 1] = math.inf, math.nan
    # The product of these slopes overflows, but no row does.
    values["a"][0, 32:38] = torch.from_numpy(np.array([1e-200, 1e200, 1e200, 1e-200, 1e-200, 1e100]))
    values["b"][0, 30:40] = 0.0
    function = BoundFunction(NativeFunction(ir.const(0.0), [result], VARIABLES), Evaluator())
    found = function(np.concatenate([x.ravel() for x in values.values()])[None])[1][0]
    np.testing.assert_allclose(found, Evaluator().array(result, values).ravel(), rtol=1e-12)
