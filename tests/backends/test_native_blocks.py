"""Functions of many items in blocks, against the torch lowering on each item alone."""

import ctypes
import math
import platform

import mpmath
import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quivers import ir
from quivers.backends.native import BoundFunction, llvm
from quivers.backends.native.blocks import ITEM, BlockFunction
from quivers.backends.native.function import aligned_zeros
from quivers.backends.torch import Evaluator
from quivers.ir import Array, graph
from quivers.ir.functions import log
from quivers.ir.gradient import gradient

from support.graphs import cases
from support.lowerings import by_torch

PROCESSORS = [llvm.host(), *[llvm.Processor(llvm.host().triple, "x86-64", "")] * (platform.machine() == "x86_64")]


def call(function, lines, shared=(), data=None):
    """The value and a line of outputs, from a line of inputs for each item. The block after the last is untouched."""
    blocks = len(lines) // 8
    inputs, outputs = (aligned_zeros((blocks + 1) * function.stride).reshape(blocks + 1, -1, 8) for _ in range(2))
    inputs[:-1, : lines.shape[1]] = lines.reshape(blocks, 8, -1).transpose(0, 2, 1)
    scratch, bound = aligned_zeros(function.scratch_size), BoundFunction(function, Evaluator(data or {}))
    scratch.view(np.int64)[0], scratch[1 : 1 + len(shared)] = len(lines), shared
    code = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 4)(function.address())
    value = code(*(array.ctypes.data for array in (inputs, outputs, bound.data, scratch)))
    assert not outputs[-1].any()
    return value, outputs[:-1].transpose(0, 2, 1).reshape(len(lines), -1)


@settings(max_examples=settings().max_examples // 2)
@given(cases, st.sampled_from(PROCESSORS), st.sampled_from([8, 24]))
def test_each_item_gets_its_own_value_and_gradient(case, processor, items):
    own, shared = case.arrays[:2], case.arrays[2:]
    wide = [Array(ir.variable(x.node.attr, (*x.axes, ITEM)), (*x.axes, ITEM)) for x in own]
    roots = [case.value, *gradient(case.value, case.variables)]
    roots = graph.substitute(roots, {x.node: y.node for x, y in zip(own, wide, strict=True)})
    outputs = [Array(x, (*axes, ITEM)) for x, axes in zip(roots, [(), *(x.axes for x in case.arrays)], strict=True)]
    weight = ir.variable("weight", [ITEM])
    inputs = [Array(weight, (ITEM,)), *wide, *shared]
    function = BlockFunction(ir.total(weight * roots[0], [ITEM]), outputs, inputs, processor)

    names, weights, which = [x.node.attr for x in own], case.random.random(items), case.random.integers(3, size=items)
    points = [case.point | {name: case.point[name] + shift for name in names} for shift in (0.0, 0.1, -0.2)]
    lines = np.array([torch.cat([point[name].ravel() for name in names]).numpy() for point in points])[which]
    expected = np.array([by_torch(case.value, case.data, point) for point in points])[which]
    given = [x for array in shared for x in case.point[array.node.attr].ravel().tolist()]
    value, found = call(function, np.column_stack([weights, lines]), given, case.data)
    np.testing.assert_allclose(found[:, : expected.shape[1]], expected, rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(value, weights @ expected[:, 0], rtol=1e-8, atol=1e-8)


def test_the_logarithm_is_right_to_three_ulp():
    x, random = ir.variable("x", [ITEM]), np.random.default_rng(0)
    function = BlockFunction(ir.const(0.0), [Array(log(x), (ITEM,))], [Array(x, (ITEM,))])
    near = 1 + random.normal(size=512) * 10.0 ** random.uniform(-15, -1, 512)
    edges = np.outer(np.arange(16, 48) / 32, 1 + np.array([-2, -1, 0, 1]) * 2.0**-52).ravel()
    values = np.concatenate([near, edges, random.uniform(0.5, 2, 1024), 10.0 ** random.uniform(-323, 308, 256)])
    found = np.concatenate([call(function, part[:, None])[1][:, 0] for part in values.reshape(-1, ITEM.size)])
    with mpmath.workdps(40):
        assert all(abs(y - mpmath.log(x)) <= 3 * math.ulp(y) for x, y in zip(values, found, strict=True))
    special = np.array([0.0, -0.0, math.inf, -1.0, -math.inf, math.nan, -1e-320, 1.0])
    expected = [-math.inf, -math.inf, math.inf, *[math.nan] * 4, 0.0]
    np.testing.assert_array_equal(call(function, special[:, None])[1][:, 0], expected)
