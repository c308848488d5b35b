"""`eigh`, `logdet` and `matrix_exp`, against SciPy and against other ways to the same gradient."""

import numpy as np
import pytest
import scipy.linalg
import torch

from quivers import ir
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.torch import Evaluator
from quivers.errors import DataError
from quivers.inference.posterior import Posterior
from quivers.ir.linear_algebra import eigh
from quivers.ir.ops import Square

from support.programs import assert_close, assert_density, model, normal, tensor

RANDOM = np.random.default_rng(0)
AXES = "object Obs, K : FinSet; data A, B : K * K'; data t : Obs\n"


def test_eigh_gives_increasing_values_and_their_vectors_for_each_matrix():
    A = np.cov(RANDOM.normal(size=(4, 9)))
    found = model(AXES + "let e = eigh(t * A); let values = e[0]; let vectors = e[1]").simulate(
        None, (), {"A": A, "t": [1.0, 2.0]}
    )
    assert_close(found["values"], np.outer([1, 2], np.linalg.eigvalsh(A)))
    assert_close(tensor(A) @ found["vectors"][0], found["vectors"][0] * found["values"][0])


def test_eigh_refuses_a_matrix_that_is_not_symmetric():
    with pytest.raises(DataError, match="its transpose must be 0"):
        model(AXES + "let v = eigh(A)[0]").bind(None, {"A": [[1.0, 2.0], [0.0, 1.0]]})


@pytest.mark.parametrize("noise", [1e-4, 1.0])
def test_a_gaussian_process_by_eigh_has_the_gradient_of_one_by_cholesky(noise):
    text = f"""
    object K : FinSet; data x, y : K
    sample a <- Normal(0, 1)
    let e = eigh(exp(-exp(a) * (x - x') ** 2) + 1e-6 * (K == K'))
    score s = -0.5 * sum((y @ e[1]) ** 2 / (e[0]' + {noise})) - 0.5 * sum(log(e[0] + {noise}))
    """
    x = np.linspace(-2, 2, 25)

    def truth(v):
        S = torch.exp(-v.a.exp() * (v.x - v.x[:, None]) ** 2) + (1e-6 + noise) * torch.eye(25).double()
        return normal(v.a) - 0.5 * v.y @ torch.linalg.solve(S, v.y) - 0.5 * S.logdet()

    assert_density(text, {"x": x, "y": np.sin(x)}, truth)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_function_of_a_matrix_has_its_gradient_where_all_eigenvalues_coincide(backend):
    text = AXES + "sample a <- Flat(); let e = eigh((K == K') + a * A); score s = B * ((e[1] * exp(e[0]')) @ e[1]')"
    A, B = np.cov(RANDOM.normal(size=(3, 9))), RANDOM.normal(size=(3, 3))
    value, gradient = Posterior.of(model(text).bind(None, {"A": A, "B": B}), backend).evaluate(np.zeros((1, 1)))
    assert_close(value, [np.e * np.trace(B)])
    assert_close(gradient, [[np.e * (A * B).sum()]], 1e-5)


def test_logdet_takes_any_square_matrix():
    data = {"A": RANDOM.normal(size=(4, 4)), "t": np.array([0.5, -3.0, 2.0])}
    text = AXES + "sample r <- Normal(0, 1); score s : Obs = logdet((K == K') - r * t * A)"
    assert_density(
        text, data, lambda v: normal(v.r) + torch.linalg.slogdet(torch.eye(4) - v.r * v.t[:, None, None] * v.A)[1].sum()
    )


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_matrix_exp_of_rates_over_intervals_of_any_length(backend):
    A, B, t = RANDOM.exponential(size=(3, 3)), RANDOM.normal(size=(3, 3)), np.array([0, 1e-9, 0.02, 0.7, 30, 1e4])
    A -= np.diag(A.sum(1))
    text = AXES + "sample M : K * K' <- Flat(); score s = B * matrix_exp(t * M)"
    value, gradient = Posterior.of(model(text).bind(None, {"B": B, "t": t}), backend).evaluate(A.reshape(1, -1))
    assert_close(value, [sum((B * scipy.linalg.expm(each * A)).sum() for each in t)])
    assert_close(gradient, [sum(each * scipy.linalg.expm_frechet(each * A.T, B)[1] for each in t).ravel()])


def hard_matrices(size):
    x, noise = np.linspace(-2, 2, size), RANDOM.normal(size=(size, size))
    graded = np.logspace(0, -40, size)
    yield from (scale * (noise + noise.T) for scale in (1.0, 1e-200, 1e200))
    yield from (
        np.exp(-((x - x[:, None]) ** 2)),
        np.ones((size, size)),
        np.diag(-x),
        np.eye(size, k=1) + np.eye(size, k=-1),
    )
    yield from ((noise + noise.T) * np.outer(each, each) for each in (graded, graded[::-1]))


@pytest.mark.parametrize("size", [1, 2, 8, 21, 50])
def test_native_eigh_decomposes_hard_matrices(size):
    axis = ir.Axis(0, "K", 0, size)
    square = Square(axis, axis.primed())
    x = ir.variable("x", square)
    values, vectors = eigh(x, square)
    outputs = [ir.Array(values, square[1:]), ir.Array(vectors, square)]
    function = BoundFunction(NativeFunction(ir.const(0), outputs, [ir.Array(x, square)]), Evaluator())
    assert np.isnan(function(np.full((1, size**2), np.nan))[1]).all()
    for matrix in hard_matrices(size):
        [found], scale = function(matrix.reshape(1, -1))[1], abs(matrix).max() or 1.0
        found_values, V = found[:size] / scale, found[size:].reshape(size, size)
        assert_close(found_values, np.linalg.eigvalsh(matrix / scale))
        assert_close((V * found_values) @ V.T, matrix / scale)
        assert_close(V.T @ V, np.eye(size), 1e-13)
    assert np.isnan(function(np.full((1, size**2), np.inf))[1]).all()
