"""On a GPU, densities, gradients, scores and predictions are those of the CPU."""

import gallery
import numpy as np
import pandas as pd
import pytest
import torch

import quivers
from quivers.backends import torch_cuda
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


CROSSED = """object N, P, I : FinSet; sample s <- HalfNormal(1); sample a : P <- Normal(0, s)
sample b : I <- Normal(0, 1); observe y : N <- Bernoulli(logits=a[person] + b[item] + x)"""


def crossed(rows=3000):
    random = np.random.default_rng(0)
    data = {"person": np.arange(rows) % 100, "item": random.integers(0, 20, rows), "x": random.normal(size=rows)}
    return data | {"y": (random.logistic(size=rows) < data["x"] + np.sin(data["person"])).astype(float)}


@pytest.mark.filterwarnings("error:`torch.compile` failed")
@pytest.mark.parametrize("work_before_compiling", [np.inf, 0], ids=["captured", "compiled"])
def test_a_long_run_keeps_its_gradient(work_before_compiling, monkeypatch):
    monkeypatch.setattr(torch_cuda, "_ELEMENTS_BEFORE_COMPILING", work_before_compiling)
    morphism, random = model(CROSSED), np.random.default_rng(0)
    cpu, gpu = (Posterior.of(morphism.bind(None, each), "auto") for each in (crossed(), on_gpu(crossed())))
    for rows in [4, 1] * 40:
        positions = random.uniform(-1, 1, (rows, cpu.dimension))
        for found, expected in zip(gpu.evaluate(positions), cpu.evaluate(positions), strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize("method", ["nuts", "svi", "pathfinder"])
@pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")
def test_fit_on_a_device(method):
    here, there = (quivers.fit(model(CROSSED), crossed(), method=method, device=each) for each in ("cpu", "cuda"))
    assert there["s"].is_cuda and there.predict()["y"].is_cuda
    assert abs(there["s"].mean().item() - here["s"].mean().item()) < here["s"].std().item()


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_network_and_a_recurrence(home):
    text = """object T : FinSet; sample a <- Normal(0, 1); let level : T = 0 then 0.5 * prev(level) + a * x
let m : T = net(level); observe y : T <- Normal(m, 1)"""
    net = torch.nn.Linear(40, 40).double().to(home)
    morphism, data = model(text, net=net), {"x": np.linspace(-1, 1, 40), "y": np.zeros(40)}
    cpu, gpu = (Posterior.of(morphism.bind(None, each), "auto") for each in (data, on_gpu(data)))
    for positions in np.random.default_rng(0).normal(size=(40, 4, 1)):
        for found, expected in zip(gpu.evaluate(positions), cpu.evaluate(positions), strict=True):
            assert_close(found, expected)
    assert_close(*(morphism.log_joint(None, each | {"a": 0.5}).cpu() for each in (on_gpu(data), data)))
