"""Polynomials and splines, against SciPy, NumPy and values printed by R."""

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline

import quivers
from quivers.errors import DataError
from quivers.inference import Predictive

X = np.random.default_rng(0).gamma(2.0, size=40)
NEW = np.array([-1.0, 0.5, 2.0, X.max(), X.max() + 2])


def program(call, size):
    return quivers.loads(f"""
object Row : FinSet
object Basis : FinSet {size}
data x : Row
program p : Unit -> Unit
    let B = {call}
    param w : Basis = 0.0
    observe y : Row <- Normal(B @ w, 1)
""").morphism


def basis(call, size, x=X, new=NEW):
    """At the training values, and at new ones."""
    model = program(call, size)
    model.bind(None, {"x": x, "y": x}, remember=True)
    predict = Predictive(model, num_samples=1)
    return [predict(None, {"x": each})["B"][0, 0].numpy() for each in (x, new)]


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_evenly_spaced_splines_go_on_as_lines(degree):
    step = np.ptp(X) / (8 - degree)
    spline = BSpline(X.min() + step * np.arange(-degree, 9), np.eye(8), degree)
    inside = NEW.clip(X.min() + 1e-12, X.max() - 1e-12)
    fitted, new = basis(f"bspline(x, Basis, degree={degree})", 8)
    np.testing.assert_allclose(fitted, spline(X), atol=1e-12)
    np.testing.assert_allclose(new, spline(inside) + (NEW - inside)[:, None] * spline(inside, 1), atol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "degree", "inner"),
    [("", 3, np.quantile(X, [1 / 3, 2 / 3])), (", knots=[1, 2, 2], degree=2", 2, [1, 2, 2])],
    ids=["quantiles", "given"],
)
def test_bs_is_scipys_without_the_first(arguments, degree, inner):
    spline = BSpline(np.r_[[X.min()] * (degree + 1), inner, [X.max()] * (degree + 1)], np.eye(6), degree)
    for found, x in zip(basis(f"bs(x, Basis{arguments})", 5), (X, NEW), strict=True):
        np.testing.assert_allclose(found, spline(x)[:, 1:], atol=1e-10)


def test_ns_is_rs():
    fitted, new = basis("ns(x, Basis)", 5, np.arange(58.0, 73), np.array([72.0, 73, 74, 80]))
    np.testing.assert_allclose(fitted[1], [7.592323e-03, 0, -0.08670223, 0.2601067, -0.1734045], atol=1e-7)
    np.testing.assert_allclose(new[3] - new[2], 6 * (new[1] - new[0]), atol=1e-12)


def test_poly_is_the_qr_factor_of_the_powers():
    powers, new_powers = (np.vander(x - X.mean(), 5, increasing=True) for x in (X, NEW))
    q, r = np.linalg.qr(powers)
    signs = np.sign(np.diag(r))
    fitted, new = basis("poly(x + 2000, Basis)", 4)
    np.testing.assert_allclose(fitted, (q * signs)[:, 1:], atol=1e-9)
    np.testing.assert_allclose(new, (new_powers @ np.linalg.inv(r) * signs)[:, 1:], atol=1e-8)


@pytest.mark.parametrize(
    ("call", "x", "message"),
    [
        ("poly(x, Basis)", [1.0, 2, 3, 4, 1, 2], "distinct values"),
        ("bspline(x, Basis)", [1.0, 1, 1], "positive width"),
        ("bs(x, Basis)", [0.0, 0, 0, 0, 1], "tie for quantiles"),
        ("bs(x, Basis, knots=[9])", [0.0, 1, 2], "within its range"),
        ("ns(x, Basis, knots=[1, 3, 2])", [0.0, 4], "the one before"),
    ],
)
def test_data_that_cannot_carry_the_basis_are_refused(call, x, message):
    with pytest.raises(DataError, match=message):
        program(call, 4).bind(None, {"x": x, "y": x})


def test_a_spline_of_a_latent_has_a_gradient():
    model = quivers.loads("""
object Basis : FinSet 5
program p : Unit -> Unit
    sample t <- Flat()
    score s = bspline(t, Basis, low=0, high=1) @ [1, 3, -2, 0, 4]
""").morphism
    t = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    model.log_joint(None, {"t": t}).backward()
    assert t.grad.item() == pytest.approx(BSpline(0.5 * np.arange(-3, 6), [1.0, 3, -2, 0, 4], 3)(0.3, 1))
