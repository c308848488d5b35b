"""The user's own functions and `nn.Module`s inside a program."""

import math

import numpy as np
import pytest
import torch

from quivers.errors import CheckError
from quivers.inference import ELBO, MCMC, SVI, AutoNormalGuide, NUTSKernel

from support.programs import assert_close, log_prob, model, normal, tensor
from support.truth import assert_moments

X, Y = tensor(np.random.default_rng(0).normal(size=(8, 2))), tensor(np.arange(8) / 4)
ROWS = "object N, D : FinSet; object H : FinSet 3\n"


@pytest.mark.parametrize(
    ("statements", "width", "truth"),
    [
        ("observe y : N <- Normal(net(X), 1)", 1, lambda h: normal(Y, h[:, 0])),
        ("let m = net(X); observe y : N <- Normal(m, 1)", 1, lambda h: normal(Y, h[:, 0])),
        ("data X : N * D; let m = net(X); observe y : N <- Normal(m, 1)", 1, lambda h: normal(Y, h[:, 0])),
        ("let h : N * H = net(X); observe y : N <- Normal(h @ H, 1)", 3, lambda h: normal(Y, h[:, 1] + 2 * h[:, 2])),
        ("observe y : N <- Normal(net(X) @ H, 1)", 3, lambda h: normal(Y, h[:, 1] + 2 * h[:, 2])),
        ("let m = abs(net(X)) @ (H == 1); observe y : N <- Normal(m, 1)", 3, lambda h: normal(Y, h[:, 1].abs())),
        ("data X : N * D; observe y : N <- Normal(net(X) @ (H == 1), 1)", 3, lambda h: normal(Y, h[:, 1])),
        ("observe y : N <- Normal(sum(net(X), H), 1)", 3, lambda h: normal(Y, h.sum(1))),
        ("observe c : N <- Categorical(logits=net(X))", 3, lambda h: log_prob("Categorical", [1] * 8, logits=h)),
        ("observe c : N <- Categorical(softmax(net(X), H))", 3, lambda h: log_prob("Categorical", [1] * 8, logits=h)),
    ],
)
def test_a_network_takes_the_axes_of_its_use(statements, width, truth):
    net = torch.nn.Linear(2, width).double()
    morphism = model(ROWS + statements, net=net)
    density = morphism.log_joint(None, {"X": X, "y": Y, "c": [1] * 8})
    assert_close(density, truth(net(X)))
    assert_close(*(torch.autograd.grad(each, net.weight)[0] for each in (density, truth(net(X)))))
    assert {*morphism.parameters()} == {*net.parameters()}


def test_a_failing_function_is_reported_at_its_call():
    with pytest.raises(CheckError, match=r"`net` fails on(.|\n)*<source>:4"):
        model(ROWS + "observe y : N <- Normal(net(X), 1)", net=torch.nn.Linear(5, 1)).bind(None, {"X": X, "y": Y})


def test_a_network_trains_under_svi():
    net = torch.nn.Linear(2, 1, bias=False)
    morphism = model(ROWS + "param c = 0; sample a <- Normal(0, 1); observe y : N <- Normal(net(X) + c, 1)", net=net)
    guide = AutoNormalGuide(morphism, observed_names={"y"})
    svi = SVI(morphism, guide, torch.optim.SGD([*morphism.parameters(), *guide.parameters()], lr=0.05), ELBO())
    for _ in range(150):
        svi.step(None, {"X": X, "y": X @ tensor([1.0, -2.0]) + 3})
    assert_close(torch.cat([each.double().ravel() for each in morphism.parameters()]), [3, 1, -2], 1e-3)


def test_nuts_runs_through_torch():
    morphism = model("sample a <- Normal(0, 1); observe y <- Normal(twice(a), 1)", twice=lambda a: 2 * a)
    result = MCMC(NUTSKernel(), num_warmup=100, num_samples=1500, num_chains=1).run(morphism, None, {"y": 5.0})
    assert result.backend == "torch"
    assert_moments(result["a"], 2, math.sqrt(0.2))


@pytest.mark.parametrize(
    "statements", ["observe y : N <- Normal(net(X), 1)", "let m = net(X); observe y : N <- Normal(m, 1)"]
)
def test_a_network_of_one_feature(statements):
    net = torch.nn.Linear(1, 1).double()
    density = model(ROWS + statements, net=net).log_joint(None, {"X": X[:, :1], "y": Y})
    assert_close(density, normal(Y, net(X[:, :1])[:, 0]))
