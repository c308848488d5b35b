"""An exact zero in the data leaves every gradient that exists, in both lowerings and every mode of autograd."""

import math

import numpy as np
import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.distributions.tails import log_gamma_tail
from quivers.inference.posterior import Posterior
from quivers.ir import Axis, graph
from quivers.ir.functions import exp, log, sigmoid, softplus, sqrt, where
from quivers.ir.gradient import gradient

from support.programs import assert_close, model

# Bare latents that serve as rates would get logarithmic coordinates.
HEAD = "object N, K : FinSet; data X : N * K; sample v : K <- Flat(); let a = v[0] + 0.5; let b = v[1] + 0.5"
DATA = {
    "x": [0, 2, 0, 0.5],
    "y": [0, 1, 0, 1],
    "n": [0, 3, 2, 2],
    "X": [[0, 0], [1, 2], [0, 0], [0, 3]],
    "c": [1, 1, 0, 0],
    "Y": [[0, 2], [1, 1], [0, 2], [2, 0]],
}
POINT = np.array([0.2, 0.1])

MEANS = [
    "(x / exp(a)) ** 0.7",
    "1 / (1 + (a / x) ** b)",
    "x ** b / (a ** b + x ** b)",
    "1 / (1 + x ** -b)",
    "sigmoid(a + b * log(x))",
    "normal_cdf((log(x) - a) / b)",
    "exp(a + b * log10(x)) + softplus(b * log(a * x))",
    "exp(-a / x) + atan(b / x) + tanh(a / x) + erf(b / x)",
    "a / (1 + b / x) + a ** (b / x)",
    "sqrt(exp(b * log(x)))",
    "(1 - exp(-a * x)) ** b",
    "sqrt(X @ exp(v)) + sqrt(cumsum(a * x))",
    "sqrt(maximum(x - a, 0)) + ((x > a) * (x - a)) ** b",
    "acos(exp(-a * x)) + asin(1 / (1 + b * x))",
    "sqrt(exp(a * x) - exp(b * x)) + sqrt(1 - a ** x)",
    "sum(exp(-sqrt(sum(((X - X[N']) / exp(v)) ** 2, K))), N')",
    "x * sum(sqrt((v - v') ** 2), K * K')",
    "sqrt((a * (x + 1)) ** b - a ** b)",
    "exp(logsumexp(v * log(X), K)) + exp(logaddexp(a * log(x), b * log(x)))",
    "prod((a * X) ** b, K) + sd(a * X, K)",
]
STATEMENTS = [
    *(f"observe y : N <- Normal({mean}, 1)" for mean in MEANS),
    "let u : N = a * x then b * prev(u) + a * x; observe y : N <- Normal(sqrt(u), 1)",
    "let u : N = a * x then sqrt(b * prev(u)) + a * x; observe y : N <- Normal(u, 1)",
    "let u : N = a * log(x) then b * prev(u); observe y : N <- Normal(exp(u), 1)",
    "observe y : N <- Poisson(a * x ** b)",
    "observe y : N <- Poisson(sqrt(a * x)) [more_than=(1 - c) * (x > 0), at_most=c]",
    "observe y : N <- Poisson(exp(a + b * log(x))) [high=5]",
    "observe y : N <- NegativeBinomial(mean=a * x, dispersion=b)",
    "observe y : N <- NegativeBinomial(mean=a * x, dispersion=b) [high=5]",
    "observe y : N <- NegativeBinomial(b, 1 - exp(-a * x))",
    "observe y : N <- ZeroInflatedPoisson(a * x, b * x / 3)",
    "observe y : N <- Bernoulli(1 - exp(-a * x ** b))",
    "observe y : N <- Bernoulli(normal_cdf(a + b * log(x)))",
    "observe y : N <- Binomial(n, logits=a + b * log(x))",
    "observe y : N <- Binomial(n, a * x / 2) [high=2]",
    "observe y : N <- BetaBinomial(a, b, n) [high=2]",
    "observe y : N <- Geometric(exp(-a * x))",
    "observe y : N <- Categorical([b, a * x])",
    "observe y : N <- OrderedLogistic(a * log(x), [b, b + 1])",
    "observe x : N <- Weibull(a, b) [right_censored=1 - y]",
    "observe x : N <- Gamma(a, b) [right_censored=1 - y]",
    "observe n : N <- Poisson(a) [low=y]",
    "let t = x + 1; score s : N = log(exp(-(x / a) ** b) - exp(-(t / a) ** b))",
    "score s : N = log(normal_cdf((log(x + 1) - a) / b) - normal_cdf((log(x) - a) / b))",
    "let d = sqrt(((x - x') / a) ** 2); observe y : N <- MultivariateNormal(0, (1 + d) * exp(-d) + b * (N == N'))",
    "observe Y : N * K <- Multinomial(2, [a * x, b])",
    "let P : K * K' = exp(v') * (K' >= K)\n"
    "marginalize z : K <- Categorical([1, 0] then P[prev(z)]) [over=N];     observe y : N <- Poisson(a * x + b * z)",
    "marginalize z : K <- Categorical([b, a * x]) [over=N];     observe y : N <- Poisson(a * x * z + b * x)",
]


def differences(function, point, step=1e-6):
    return np.array([(function(point + h) - function(point - h)) / (2 * step) for h in step * np.eye(len(point))])


@pytest.mark.parametrize("statement", STATEMENTS)
def test_gradients_match_finite_differences(statement):
    morphism = model(f"{HEAD}; {statement}; let unused = sum(X, N * K)")
    expected = differences(lambda v: morphism.log_joint(None, DATA | {"v": v}).item(), POINT)
    assert np.isfinite(expected).all()
    v = torch.tensor(POINT, requires_grad=True)
    assert_close(torch.autograd.grad(morphism.log_joint(None, DATA | {"v": v}), v)[0], expected, 1e-7)
    for backend in ("native", "torch"):
        assert_close(Posterior.of(morphism.bind(None, DATA), backend).evaluate(POINT[None])[1][0], expected, 1e-7)


def test_a_simulated_zero_leaves_the_gradient_of_a_draw():
    morphism = model("object N : FinSet 50; param w = 4.0; sample k : N <- Bernoulli(0.5); let r = sqrt(w * k)")
    draws = morphism.simulate(None)
    draws["r"].sum().backward()
    assert_close(morphism.w.grad, draws["k"].sum() / 4)


def test_a_product_has_a_derivative_in_a_factor_of_zero():
    x = torch.tensor([0.0, -2.0, 3.0], dtype=torch.float64, requires_grad=True)
    model("object N : FinSet; data x : N; score s = prod(x)").log_joint(None, {"x": x}).backward()
    assert_close(x.grad, [-6, 0, 0])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_infinite_gradient_is_not_hidden(backend):
    binding = model("object N : FinSet; sample a <- Flat(); score s = sqrt(a * x)").bind(None, {"x": 2.0})
    assert Posterior.of(binding, backend).evaluate(np.zeros((1, 1)))[1].item() == math.inf


ROW = Axis(0, "Row", 0, 3)
A, X = ir.variable("a"), ir.data("x", [ROW])


def test_ordinary_gradients_pay_for_no_guard():
    b = ir.variable("b")
    for terms in softplus(A + b * X), exp(A + log(X)), sqrt(exp(A) + X * X), sigmoid((X - A) / exp(b)):
        nodes = graph.walk(gradient(ir.total(terms, [ROW]), [A, b]))
        assert not {"weigh", "where"} & {node.op for node in nodes}


TERMS = {
    "root": sqrt(exp(A) * X),
    "power": (X / A) ** A,
    "cancelled": sqrt((A * (X + 1.0)) ** 1.5 - A**1.5),
    "saturated": sigmoid(A * log(X)),
    "unselected": where(X, ir.apply("lgamma", A * X) / X, A * A),
    "mixture": ir.reduce("logsumexp", A * log(X), [ROW]),
    "kernel": log_gamma_tail(A * (X + 1.0), A, 1.0, True),
}


@pytest.mark.parametrize("name", TERMS)
def test_every_transform_of_torch_func(name):
    root, evaluator = ir.total(TERMS[name], [ROW]), Evaluator({"x": torch.tensor([[0, 0.5, 2]], dtype=torch.float64)})

    def value(a):
        return evaluator.run([root], {"a": a[None]})[0][0]

    a = torch.tensor(0.7, dtype=torch.float64)
    first = grad(value)(a)  # Nothing that this leaves in the evaluator may spoil the later calls.
    assert_close(first, (value(a + 1e-6) - value(a - 1e-6)) / 2e-6, 1e-7)
    second = (grad(value)(a + 1e-6) - grad(value)(a - 1e-6)) / 2e-6
    pair = a.repeat(2)
    for found in jacfwd(value)(a), vmap(grad(value))(pair)[1], grad(lambda a: vmap(value)(a).sum())(pair)[1]:
        assert_close(found, first)
    for outer in jacfwd, jacrev:
        for inner in jacfwd, jacrev:
            assert_close(outer(inner(value))(a), second, 1e-6)
    assert_close(torch.autograd.functional.hessian(value, a), second, 1e-6)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_what_is_kept_from_the_data_suits_a_later_gradient(mode):
    x, a = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in ([[0.0, 1, 2]], [3.0]))
    root, evaluator = ir.total(A * exp(X), [ROW]), Evaluator({"x": x})
    with mode():
        evaluator.run([root], {"a": a})
    evaluator.run([root], {"a": a})[0].backward()
    assert_close(a.grad, [x.exp().sum().item()])
    assert_close(x.grad, 3 * x.exp())
