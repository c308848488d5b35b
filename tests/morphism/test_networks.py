"""The program around a user's function is compiled, and the function is called as seldom as is valid."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from quivers.inference import ELBO, SVI, AutoNormalGuide
from quivers.inference.posterior import Posterior
from quivers.morphism.density import Density

from support.programs import ByAutograd, assert_close, model, tensor

RANDOM = np.random.default_rng(0)
DATA = {"X": tensor(RANDOM.normal(size=(8, 2))), "y": tensor(RANDOM.normal(size=8))}
HEAD = "object N, D : FinSet; data X : N * D; param c = 0.3; sample b : D <- Normal(0, 1); sample s <- HalfNormal(1); "
OF_LATENTS = HEAD + "let m : N = net(X * b + c); observe y : N <- Normal(m, s)"
OF_DATA = HEAD + "let m : N = net(X + c); observe y : N <- Normal(m + X @ b, s)"
POSITIONS = RANDOM.uniform(-1, 1, (4, 3))


class Counted(nn.Sequential):
    calls = 0

    def __init__(self, *middle):
        super().__init__(nn.Linear(2, 3), *middle, nn.Tanh(), nn.Linear(3, 1))
        self.double()

    def forward(self, x):
        assert x.shape == (8, 2)
        self.calls += 1
        return super().forward(x)


def assert_right(posterior):
    expected = ByAutograd(posterior.binding).evaluate(POSITIONS)
    for pair in zip(posterior.evaluate(POSITIONS), expected, strict=True):
        assert_close(*pair)


def calls_in_a_gradient(posterior, net):
    before = net.calls
    posterior.evaluate(POSITIONS)
    return net.calls - before


@pytest.mark.parametrize(("text", "backend", "calls"), [(OF_LATENTS, "torch", 1), (OF_DATA, "native", 0)])
def test_one_call_serves_all_chains(text, backend, calls):
    posterior = Posterior.of(model(text, net=(net := Counted())).bind(None, DATA), "auto")
    assert_right(posterior)
    assert (posterior.backend, calls_in_a_gradient(posterior, net)) == (backend, calls)
    assert all(weight.grad is None for weight in net.parameters())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 0] - x.mean(),
        lambda x: x[:, 0] if x.max() > 1 else -x[:, 1],
        lambda x: x.mul_(2)[:, 0],
        lambda x: x[:, 0] + np.sin(x.detach().numpy()).sum(),
    ],
    ids=["mixes rows", "branches", "in place", "leaves torch"],
)
def test_functions_that_know_nothing_of_batches(function):
    assert_right(Posterior.of(model(OF_LATENTS, net=function).bind(None, DATA), "auto"))


@pytest.mark.parametrize(
    "layer",
    [nn.LayerNorm(3), nn.ReLU(inplace=True), nn.GELU(), nn.Dropout(), nn.Softmax(0), nn.LayerNorm([8, 3]), nn.PReLU(3)],
    ids=str,
)
def test_torchs_own_layers_keep_the_draws_apart(layer):
    net = nn.Sequential(nn.Linear(2, 3), layer, nn.Sequential(nn.Tanh(), nn.Linear(3, 1))).double()
    assert_right(Posterior.of(model(OF_LATENTS, net=net).bind(None, DATA), "auto"))


def test_hooks_and_running_statistics_see_each_draw():
    net, seen = Counted(norm := nn.BatchNorm1d(3)), []
    morphism = model(OF_LATENTS, net=net)
    Posterior.of(morphism.bind(None, DATA, remember=True), "auto", training=True).evaluate(POSITIONS, learn=True)
    assert norm.num_batches_tracked == 4
    posterior = Posterior.of(morphism.bind(None, DATA), "auto")
    assert calls_in_a_gradient(posterior, net) == 1
    norm.register_forward_hook(lambda module, inputs, output: seen.append(output.sum().item()))
    assert calls_in_a_gradient(posterior, net) == len(set(seen)) == 4


@pytest.mark.parametrize("natively", [True, False], ids=["native", "as on a device"])
def test_nested_calls_give_the_gradients_of_autograd(natively):
    text = HEAD + "let h : N * D = mix(X * b, X, s); let m : N = net(h + c); let k : N = net(X)\n"
    text += "observe y : N <- Normal(m + sqrt(s * positive(k - k[0])), s)"
    morphism = model(text, net=Counted(), mix=lambda a, b, s: (a * b).sin() + s, positive=torch.relu)
    posterior = Posterior.of(morphism.bind(None, DATA, remember=True), "auto", training=True)
    posterior._density = Density(posterior._reduced, posterior._passes, natively)
    assert_right(posterior)
    rows, weights = tensor(POSITIONS).requires_grad_(), tensor([1, -2, 0, 3])
    expected = morphism.log_joint(None, DATA | {"b": rows[:, :2], "s": rows[:, 2].exp()}) + rows[:, 2]
    leaves = [rows, *morphism.parameters()]
    gradients = (
        torch.autograd.grad(x @ weights, leaves, retain_graph=True) for x in (posterior.log_density(rows), expected)
    )
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)
    posterior.evaluate(POSITIONS, learn=True)
    for leaf, gradient in zip(leaves[1:], torch.autograd.grad(-expected.mean(), leaves[1:]), strict=True):
        assert_close(leaf.grad, gradient)


@pytest.mark.parametrize(
    ("text", "dtype", "tolerance"), [(OF_LATENTS, torch.float64, 1e-9), (OF_DATA, torch.float32, 1e-4)]
)
def test_a_run_is_its_steps_even_for_a_module_inside_a_function(text, dtype, tolerance):
    first = Counted().to(dtype)

    def trained(is_hidden, train):
        torch.manual_seed(1)
        net = copy.deepcopy(first)
        morphism = model(text, net=(lambda x: net(x.to(dtype))) if is_hidden else net)
        guide, weights = AutoNormalGuide(morphism), [morphism.c, *net.parameters()]
        svi = SVI(morphism, guide, torch.optim.AdamW([*weights, *guide.parameters()], lr=0.02), ELBO(2))
        losses = [*train(svi), svi.step(None, DATA)]
        return torch.cat([tensor(losses), *(x.double().ravel() for x in (*weights, guide.moments))])

    expected = trained(False, lambda svi: [svi.step(None, DATA) for _ in range(20)])
    assert_close(trained(False, lambda svi: svi.run(None, DATA, 20)), expected, tolerance)
    assert_close(trained(True, lambda svi: svi.run(None, DATA, 20)), expected, tolerance)


@pytest.mark.parametrize("rows", [1, 4])
def test_calls_side_by_side_give_the_gradients_of_autograd(rows):
    text = HEAD + "let m : N = net(X * b + c); let k : N = net(X * c); let u : N = mix(X, s, b, c)\n"
    text += "observe y : N <- Normal(m + k * s + c * u + above(X @ b), s)"
    functions = {"net": Counted(), "mix": lambda x, s, b, unused: x.mul_(2)[:, 0] * s * b[1], "above": lambda x: x > 0}
    morphism = model(text, **functions)
    posterior = Posterior.of(morphism.bind(None, DATA, remember=True), "auto", training=True)
    at, weights = tensor(POSITIONS[:rows]).requires_grad_(), [*morphism.parameters()]
    expected = morphism.log_joint(None, DATA | {"b": at[:, :2], "s": at[:, 2].exp()}) + at[:, 2]
    in_positions, *in_weights = torch.autograd.grad(expected.sum(), [at, *weights])
    for learn in (False, True):
        assert all(weight.grad is None for weight in weights)
        for pair in zip(posterior.evaluate(POSITIONS[:rows], learn), (expected, in_positions), strict=True):
            assert_close(*pair)
    for weight, gradient in zip(weights, in_weights, strict=True):
        assert_close(weight.grad, -gradient / rows)
