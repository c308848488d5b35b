"""The native lowering and the IR's gradient, against the torch lowering and autograd."""

import math
import platform

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from llvmlite import binding

from quivers import ir
from quivers.backends.native import BoundFunction, NativeFunction, llvm
from quivers.backends.torch import Evaluator
from quivers.ir import Array, Axis
from quivers.ir.functions import log, where
from quivers.ir.simplify import simplify
from quivers.ir.verify import verify

from support.graphs import cases
from support.lowerings import by_native, by_torch, compile_gradient


@given(cases)
def test_native_and_torch_agree_in_value_and_gradient(case):
    expected = by_torch(case.value, case.data, case.point)
    assert np.isfinite(expected).all()
    [value] = simplify([case.value])
    verify([case.value], case.variables)
    verify([value], case.variables)
    np.testing.assert_allclose(by_native(value, case.arrays, case.data, case.point), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
@settings(max_examples=15)
@given(cases)
def test_the_oldest_x86_64_agrees_too(case):
    processor = llvm.Processor(llvm.host().triple, "x86-64", "")
    found = by_native(case.value, case.arrays, case.data, case.point, processor)
    np.testing.assert_allclose(found, by_torch(case.value, case.data, case.point), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("sizes", [(17, 17, 17), (16, 40, 21), (40, 16, 33), (19, 18, 150)])
def test_large_matrices_go_to_blas_and_agree(sizes):
    row, inner, column = (Axis(order, "ABC"[order], 0, size) for order, size in enumerate(sizes))
    a, b = ir.variable("a", [row, inner]), ir.variable("b", [inner, column])
    gram = ir.total(a * ir.rename(a, {row: row.primed()}), [inner]) + ir.apply(
        "eq", ir.iota(row), ir.iota(row.primed())
    )
    factor = ir.cholesky(gram, row, row.primed())
    solved = ir.solve_lower(factor, row, row.primed(), ir.total(a * b, [inner]), row)
    value = ir.total(ir.apply("sin", solved), solved.axes)
    point = {x.attr: torch.randn(1, *ir.shape(x.axes), dtype=torch.float64) for x in (a, b)}
    found = by_native(value, [Array(x, x.axes) for x in (a, b)], {}, point)
    np.testing.assert_allclose(found, by_torch(value, {}, point), rtol=1e-8, atol=1e-8)


@pytest.fixture(scope="module")
def arm():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return llvm.Processor("aarch64-unknown-linux-gnu", "generic", "+neon")


@settings(max_examples=10)
@given(case=cases)
def test_arm_code_is_emitted(arm, case):
    machine = arm.machine()
    code = machine.emit_object(llvm.optimise(compile_gradient(case.value, case.arrays, arm).text, machine))
    assert code[:4] == b"\x7fELF" and code[18] == 183  # ELF's number for AArch64


def test_arm_code_is_vectorised(arm):
    x = ir.variable("x", [Axis(0, "Row", 0, 100)])
    function = compile_gradient(ir.total(ir.apply("softplus", x), x.axes), [Array(x, x.axes)], arm)
    machine = arm.machine()
    assert "fmla\tv" in machine.emit_assembly(llvm.optimise(function.text, machine))


def elementwise(op, points, processor=None):
    """The function at the points, natively and by torch."""
    x = ir.variable("x", [Axis(0, "Row", 0, len(points))])
    y = Array(ir.apply(op, x), x.axes)
    row = np.array([points], dtype=float)
    native = BoundFunction(NativeFunction(ir.const(0), [y], [Array(x, x.axes)], processor), Evaluator())(row)[1][0]
    return native, Evaluator().array(y, {"x": torch.from_numpy(row)})[0].numpy()


MAGNITUDES = np.geomspace(1e-300, 1e300, 61)
NEAR = np.linspace(-40, 40, 161) + 0.01
EXACT = {
    "exp": (mpmath.exp, [*NEAR, -708, 709.7]),
    "expm1": (mpmath.expm1, [*NEAR, *NEAR / 100, 1e-200]),
    "log": (mpmath.log, [*MAGNITUDES, *(1 + NEAR / 50), 1 + 1e-15, 5e-324, 1e-310]),
    "log1p": (mpmath.log1p, [*MAGNITUDES, *NEAR / 41]),
    "sigmoid": (mpmath.sigmoid, [*NEAR, -700, 800]),
    "softplus": (lambda x: mpmath.log1p(mpmath.exp(x)), [*NEAR, -700, 800]),
    "tanh": (mpmath.tanh, [*NEAR, *NEAR / 100, 1e-200]),
    "lgamma": (mpmath.loggamma, [*MAGNITUDES, *abs(NEAR)]),
    "digamma": (mpmath.digamma, [*MAGNITUDES, *abs(NEAR)]),
}


@pytest.fixture(params=["host", "generic"])
def processor(request):
    """The host may have instructions of its own for parts of `exp` and `log`."""
    return llvm.host() if request.param == "host" else llvm.Processor(llvm.host().triple, "", "")


@pytest.mark.parametrize("op", EXACT)
def test_vector_functions_are_accurate(op, processor):
    exact, points = EXACT[op]
    with mpmath.workdps(40):
        expected = [float(exact(mpmath.mpf(float(x)))) for x in points]
    # These two have zeros, near which only the absolute error is small.
    floor = 1e-14 if op in ("lgamma", "digamma") else 0
    for found in elementwise(op, points, processor):
        np.testing.assert_allclose(found, expected, rtol=1e-15, atol=floor)


@pytest.mark.parametrize("op", EXACT)
def test_vector_functions_are_right_at_the_edges(op, processor):
    # Nearer the largest float, torch 2.6's own log1p overflows. That of 2.13 does not.
    huge = 1e306 if op == "log1p" and torch.__version__ < "2.13" else 1e308
    points = [0.0, -0.0, -1.0, -2.0, math.inf, -math.inf, math.nan, 710.0, -740.0, -745.0, -746.0, 1e-320, huge, -1e308]
    native, expected = elementwise(op, points, processor)
    np.testing.assert_allclose(native, expected, rtol=1e-14, atol=1e-323)


def test_a_branch_not_taken_leaves_the_gradient_finite():
    u = ir.variable("u", [Axis(0, "Row", 0, 3)])
    value = ir.total(where(u > 0.0, log(u) * u, 0.0), u.axes)
    point = {"u": torch.tensor([[0.0, -1.0, 1.0]], dtype=torch.float64)}
    for found in by_torch(value, {}, point), by_native(value, [Array(u, u.axes)], {}, point):
        assert found.tolist() == [0, 0, 0, 1]
