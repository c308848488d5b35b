"""Functions that are random, that keep something of their calls, or that change after a fit."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

import quivers
from quivers.errors import InferenceError
from quivers.inference import ELBO, MCMC, SVI, AutoNormalGuide

from support.programs import assert_close, model, normal, tensor

pytestmark = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")
X = tensor(np.random.default_rng(0).normal(2, 3, 12))
DATA = {"x": X, "y": X / 4}
OF_DATA, OF_LATENTS = (
    f"object N : FinSet; sample b <- Normal(0, 1); observe y : N <- Normal({mean}, 1)"
    for mean in ("b * net(x)", "net(b * x)")
)
COUNT = itertools.count()
SHORT = {"num_chains": 2, "num_warmup": 10, "num_samples": 10, "seed": 0}


class Drop(nn.Module):
    def __init__(self, p=0.5):
        super().__init__()
        self.p = p

    def forward(self, x):
        return nn.functional.dropout(x, self.p)


@pytest.mark.parametrize("text", [OF_DATA, OF_LATENTS])
@pytest.mark.parametrize(
    "net",
    [Drop(), Drop(0.01), lambda x: x + np.random.default_rng().normal(), lambda x: x + next(COUNT)],
    ids=["dropout", "seldom", "NumPy", "counting"],
)
def test_a_random_function_is_not_sampled(text, net):
    morphism, state = model(text, net=net), torch.get_rng_state()
    for run in (lambda: quivers.fit(morphism, DATA, seed=0), lambda: MCMC(seed=0).run(morphism, None, DATA)):
        with pytest.raises(InferenceError, match="`net` gives different values for the same arguments"):
            run()
    assert torch.equal(state, torch.get_rng_state())


def test_a_random_function_may_be_trained_or_lie_outside_the_density():
    guide = AutoNormalGuide(morphism := model(OF_DATA, net=Drop()))
    assert SVI(morphism, guide, torch.optim.Adam(guide.parameters())).run(None, DATA, 5).isfinite().all()
    morphism = model(OF_DATA + "; let noisy = drop(x)", net=nn.Dropout(), drop=Drop())
    assert MCMC(**SHORT).run(morphism, None, DATA).shape == (2, 10)


class ByAttribute(nn.Module):
    centre = None

    def forward(self, x):
        self.centre = x.mean().detach() if self.centre is None else self.centre
        return x - self.centre


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.batches = nn.Parameter(tensor(0.0)), []
        self.register_buffer("is_ready", torch.tensor(False))

    def forward(self, x):
        if not self.is_ready:
            self.centre.data.copy_(x.mean())
            self.is_ready.fill_(True)
            self.batches.append(len(x))
        return x - self.centre


@pytest.mark.parametrize("kind", [ByAttribute, InPlace])
@pytest.mark.parametrize(
    "wrap",
    [nn.Sequential, lambda net: net.forward, lambda net: lambda x: net(x), functools.partial],
    ids=["part", "method", "closure", "partial"],
)
def test_a_modules_first_batch_is_a_real_one(kind, wrap):
    morphism = model(OF_DATA, net=wrap(net := kind()))
    morphism.size_params(DATA)
    torch.testing.assert_close(net.state_dict(), kind().state_dict())
    assert_close(morphism.log_joint(None, DATA | {"b": 2.0}), normal(2.0) + normal(X / 4, 2 * (X - X.mean())))
    assert getattr(net, "batches", [12]) == [12]


def test_a_lazy_layer_is_sized_beside_one_that_is_left_fresh():
    net = nn.Sequential(ByAttribute(), nn.LazyLinear(12))
    model(OF_DATA, net=net).size_params(DATA)
    assert net[0].centre is None and net[1].weight.shape == (12, 12)


def test_a_first_batch_is_not_one_of_vmap():
    guide = AutoNormalGuide(morphism := model(OF_LATENTS, net=(net := ByAttribute())))
    SVI(morphism, guide, torch.optim.Adam(guide.parameters()), ELBO(4)).run(None, DATA, 3)
    assert math.isfinite(net.centre.item())


@pytest.mark.parametrize(("text", "by_fit"), [(OF_DATA, True), (OF_LATENTS, False)])
def test_a_fit_is_not_extended_once_its_function_has_changed(text, by_fit):
    factor = [1.0]
    morphism = model(text, net=lambda x: factor[0] * x)
    result = quivers.fit(morphism, DATA, seed=0) if by_fit else MCMC(**SHORT).run(morphism, None, DATA)
    longer, factor[0] = result.extend(5), 1.5
    for each in (result, longer):
        with pytest.raises(InferenceError, match="`net` gives other values"):
            each.extend(5)
    factor[0] = 1.0
    assert torch.equal(result.extend(5)["b"], longer["b"])
