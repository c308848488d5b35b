"""Each way to condition a Gaussian gives the textbook's mean and covariance."""

import mpmath
import numpy as np
import pytest
import torch

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.ir import Array, Axis
from quivers.model.conjugate import conditional_draw, kalman_update, scalar_conditional, vector_conditional

ROW = Axis(0, "Component", 0, 3)
MATRIX = (ROW, ROW.primed())
ROOT = np.array([[1.5, 0.0, 0.0], [-0.7, 0.4, 0.0], [0.3, 2.0, 0.9]])
COVARIANCE = ROOT @ ROOT.T


def evaluated(function, *ranks, **arrays):
    """The function's results, of these ranks, given a node for each array."""
    nodes = {name: ir.data(name, MATRIX[: np.ndim(array)]) for name, array in arrays.items()}
    data = {name: torch.tensor(np.asarray(array, dtype=float))[None] for name, array in arrays.items()}
    results = [Array(node, MATRIX[:rank]) for node, rank in zip(function(**nodes), ranks, strict=True)]
    return [each[0].numpy() for each in Evaluator(data).arrays(results)]


def updated(width, design, noise):
    def update(width, design, noise):
        found = kalman_update(width, width.axes, design, noise)
        return found.spread, found.gain, found.width

    return evaluated(update, 0, np.ndim(design), np.ndim(width), width=width, design=design, noise=noise)


def test_a_scalar_update_adds_precisions():
    spread, gain, variance = updated(2.0, -3.0, 0.5)
    assert (spread, variance) == pytest.approx((18.5, 1 / (1 / 2.0 + 9 / 0.5)))
    assert gain == pytest.approx(variance * -3.0 / 0.5)


def test_a_vector_update_adds_precisions():
    design = np.array([1.0, -2.0, 0.5])
    spread, gain, root = updated(ROOT, design, 0.3)
    expected = np.linalg.inv(np.linalg.inv(COVARIANCE) + np.outer(design, design) / 0.3)
    np.testing.assert_allclose(spread, 0.3 + design @ COVARIANCE @ design)
    np.testing.assert_allclose(root @ root.T, expected)
    np.testing.assert_allclose(gain, expected @ design / 0.3)


def test_updates_keep_their_digits_under_a_vague_prior():
    """A prior variance of 10¹⁶ leaves no digits to an update of the covariance itself."""
    designs, root = np.random.default_rng(0).normal(size=(6, 3)), 1e8 * np.eye(3)
    for design in designs:
        root = updated(root, design, 1.0)[2]
    with mpmath.workdps(50):
        exact = mpmath.matrix(designs.tolist())
        expected = np.array(((exact.T * exact + mpmath.eye(3) / 10**16) ** -1).tolist(), dtype=float)
    np.testing.assert_allclose(root @ root.T, expected, atol=1e-6)


@pytest.mark.parametrize("precision", [0.0, 0.3, 1e6])
def test_the_information_form_of_a_scalar(precision):
    found = evaluated(scalar_conditional, 0, 0, scale=2.0, precision=precision, pull=2.0 * precision * 0.7)
    correlation_squared = 4.0 / (4.0 + 1 / precision) if precision else 0.0
    assert found == pytest.approx([1 - correlation_squared, correlation_squared * 0.7 / 2.0])


def test_the_information_form_of_a_vector_ignores_components_without_evidence():
    precision, y, seen = np.array([4.0, 0.0, 0.5]), np.array([0.3, 9.0, -1.0]), [0, 2]

    def conditional(scale, precision, y):
        return vector_conditional(scale, MATRIX, precision, scale * precision * y)

    factor, whitened = evaluated(conditional, 2, 1, scale=ROOT, precision=precision, y=y)
    gain = ROOT[seen].T @ np.linalg.inv(ROOT[seen] @ ROOT[seen].T + np.diag(1 / precision[seen]))
    np.testing.assert_allclose(np.linalg.inv(factor @ factor.T), np.eye(3) - gain @ ROOT[seen])
    np.testing.assert_allclose(np.linalg.solve(factor.T, whitened), gain @ y[seen])


def test_a_corrected_draw_has_the_conditional_distribution():
    """The correction is affine in the draw, so its values at 0 and at the columns of a root give both moments."""
    values, is_known = np.array([0.5, 7.0, -2.0]), np.array([True, False, True])

    def corrected(draw):
        arrays = {"draw": draw, "covariance": COVARIANCE, "values": values, "is_known": is_known}
        return evaluated(lambda **nodes: [conditional_draw(matrix=MATRIX, **nodes)], 1, **arrays)[0]

    mean, precision = corrected(np.zeros(3)), np.linalg.inv(COVARIANCE)
    root = np.stack([corrected(column) - mean for column in ROOT.T], 1)
    np.testing.assert_allclose(mean, [0.5, -precision[1, is_known] @ values[is_known] / precision[1, 1], -2.0])
    np.testing.assert_allclose(root @ root.T, np.diag([0.0, 1 / precision[1, 1], 0.0]), atol=1e-12)
