"""A Kronecker covariance, against the normal distribution with the whole matrix."""

import numpy as np
import pytest
import torch

from quivers.errors import DataError

from support.programs import assert_close, assert_density, log_prob, model, normal, predictor, tensor

RANDOM = np.random.default_rng(0)
A, X, Y = np.array([[1.0, 0.6], [0.6, 2.0]]), np.array([0.0, 0.5, 1.5]), RANDOM.normal(size=(2, 3))
TEXT = """
object Copy, Column, Row : FinSet; data A : Row * Row'; data x : Column
sample a <- Normal(0, 1)
let B = exp(-exp(a) * (x - x') ** 2)
observe y : {} <- MultivariateNormal(a * x, row_covariance=A, column_covariance=B, noise_scale=exp(a) / 2)
"""
GRID = TEXT.format("Row * Column")


def moments(a, x, A=A):
    B = torch.exp(-a.exp() * (x - x[:, None]) ** 2)
    return (a * x).repeat(len(A)), torch.kron(tensor(A), B) + (a.exp() / 2) ** 2 * torch.eye(len(A) * len(x)).double()


@pytest.mark.parametrize(
    ("axes", "data"),
    [
        ("Copy * Row * Column", {"A": A, "x": X, "y": RANDOM.normal(size=(4, 2, 3))}),
        ("Row * Column", {"A": np.eye(16), "x": np.linspace(0, 2, 17), "y": RANDOM.normal(size=(16, 17))}),
    ],
    ids=["batched", "coinciding eigenvalues"],
)
def test_density_and_gradient(axes, data):
    def truth(v):
        return normal(v.a) + log_prob("MultivariateNormal", v.y.flatten(-2), *moments(v.a, v.x, v.A))

    assert_density(TEXT.format(axes), data, truth)


def assert_moments(draws, mean, covariance):
    assert_close(draws.mean(0), mean, 0.06)
    assert_close(draws.T.cov(), covariance, 0.08)


def test_draws():
    drawn = predictor(GRID, {"A": A, "x": X, "y": Y}, count=20_000, a=0.3)()["y"]
    assert_moments(drawn.reshape(-1, 6), *moments(tensor(0.3), tensor(X)))


def test_new_columns_are_conditioned_on_the_fitted_ones():
    drawn = predictor(GRID, {"A": A, "x": X, "y": Y}, count=20_000, a=0.3)({"x": [0.7, 1.0]}, along="Column")["y"]
    mean, whole = moments(tensor(0.3), tensor([*X, 0.7, 1.0]))
    old, new = [0, 1, 2, 5, 6, 7], [3, 4, 8, 9]
    gain = whole[new][:, old] @ whole[old][:, old].inverse()
    expected = mean[new] + gain @ (tensor(Y).flatten() - mean[old]), whole[new][:, new] - gain @ whole[old][:, new]
    assert_moments(drawn.reshape(-1, 4), *expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": [[1, 2], [2, 1]]}, "positive semidefinite"),
        ({"y": np.where(Y > 0, Y, np.nan)}, "whole or wholly missing"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(DataError, match=message):
        model(GRID).bind(None, {"A": A, "x": X, "y": Y} | change)
