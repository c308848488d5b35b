"""On a GPU, densities, gradients, scores and predictions are those of the CPU."""

import gallery
import numpy as np
import pandas as pd
import pytest
import torch

import quivers
from quivers.inference import Draws, Predictive
from quivers.inference.posterior import Posterior

from support.programs import assert_close, model
from support.truth import assert_mean

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(data):
    return {key: x if np.asarray(x).dtype.kind in "OUM" else torch.tensor(x, device="cuda") for key, x in data.items()}


@pytest.mark.parametrize("name", gallery.GALLERY)
def test_the_gallery(name):
    scale = 1 if name in ("changepoint", "schools") else 0.1
    morphism = quivers.loads(gallery.source(name, scale)).morphism
    data = gallery.GALLERY[name](np.random.default_rng(0), scale)[0]
    cpu, gpu = (Posterior.of(morphism.bind(None, each), "auto") for each in (data, on_gpu(data)))
    positions = np.random.default_rng(0).uniform(-1, 1, (3, cpu.dimension))
    for found, expected in zip(gpu.evaluate(positions), cpu.evaluate(positions), strict=True):
        assert_close(found, expected, 1e-7)
    here, there = (Draws.at(each.binding, positions[None], 0) for each in (cpu, gpu))
    for key, expected in here.log_likelihood().items():
        assert_close(there.log_likelihood()[key].cpu(), expected, 1e-7)
        replicates = Predictive(morphism, there)()[key]
        assert replicates.is_cuda and replicates.isfinite().all()


def test_fitted_and_later_rows_with_ratings():
    morphism = model("""object Day : FinSet; sample z : Day <- Normal(0 then prev(z), 1e-9)
observe x : Day <- Normal(0, 1); observe y : Day <- OrderedLogistic(z + 100 * x * (kind == "a"), [-50, 50])""")
    days = pd.date_range("2024-01-01", periods=9).to_numpy()
    binding = morphism.bind(None, on_gpu({"day": days[:3], "kind": list("aba"), "x": [0.0] * 3, "y": [1, 2, 3]}))
    draws = Draws(binding, (1, 2), {"z": torch.zeros(2, 3, dtype=torch.float64, device="cuda")}, {}, 0)
    rows = {"day": days[[8, 1, 4]], "kind": list("aab"), "x": [1.0, -1.0, 1.0], "y": [3, None, 2]}
    found = Predictive(morphism, draws)(None, rows)
    assert found["y"][0, 0].tolist() == found.labelled("y")[0, 0].tolist() == [3, 1, 2]
    assert_close(found.log_likelihood()["y"][0, 0].cpu(), [0, 0, 0])


@pytest.mark.parametrize(
    ("family", "mean"), [("Beta(0.001, 0.003)", 0.25), ("Gamma(0.5, 2)", 0.25), ("Binomial(1e9, 2e-9)", 2.0)]
)
def test_draws(family, mean):
    morphism = model(f"object N : FinSet; sample v : N <- {family}; let w : N = v + x")
    assert_mean(morphism.simulate(None, (1,), on_gpu({"x": np.zeros(20_000)}))["w"].cpu(), mean)


def test_an_exact_zero_leaves_the_gradient_finite():
    morphism = model("object N : FinSet; sample a <- Flat(); observe y : N <- Normal(sqrt(exp(a) * x), 1)")
    a = torch.zeros((), dtype=torch.float64, device="cuda", requires_grad=True)
    morphism.log_joint(None, on_gpu({"x": [0.0, 4.0], "y": [0.0, 3.0]}) | {"a": a}).backward()
    assert_close(a.grad.cpu(), 1.0)
