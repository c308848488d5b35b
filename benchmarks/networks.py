"""NUTS and SVI on models with a small network, beside Pyro, on one core: `python benchmarks/networks.py [SCALE]`.

A `SCALE` below 1 shortens the runs. The times of NUTS include compiling and warm-up.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from common import duration, heading, row, use_one_core
from torch import Tensor, nn

import quivers
from quivers.inference import ELBO, MCMC, SVI, AutoNormalGuide
from quivers.results.diagnostics import ess_bulk

ROWS, CHAINS = 200, 4


@dataclass(frozen=True)
class Model:
    name: str
    source: str
    in_pyro: Callable[[nn.Module, dict[str, Tensor]], None]


def _features(net: nn.Module, data: dict[str, Tensor]) -> None:
    a, b = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab")
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    mean = a[..., None] + b[..., None] * net(data["X"])[:, 0]
    pyro.sample("y", dist.Normal(mean, sigma[..., None]).to_event(1), obs=data["y"])


def _emulator(net: nn.Module, data: dict[str, Tensor]) -> None:
    shift = pyro.sample("shift", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    mean = net(data["X"] + shift[..., None, :])[..., 0]
    pyro.sample("y", dist.Normal(mean, sigma[..., None]).to_event(1), obs=data["y"])


_HEAD = "object Row, Feature : FinSet\ndata X : Row * Feature\nprogram p : Row -> Row\n"
MODELS = [
    Model(
        "The network reads data",
        _HEAD
        + """    sample a <- Normal(0.0, 1.0)
    sample b <- Normal(0.0, 1.0)
    sample sigma <- HalfNormal(1.0)
    let m : Row = net(X)
    observe y : Row <- Normal(a + b * m, sigma)
    return y""",
        _features,
    ),
    Model(
        "The network reads latents",
        _HEAD
        + """    sample shift : Feature <- Normal(0.0, 1.0)
    sample sigma <- HalfNormal(1.0)
    let m : Row = net(X + shift)
    observe y : Row <- Normal(m, sigma)
    return y""",
        _emulator,
    ),
]


def problem() -> tuple[nn.Module, dict[str, Tensor]]:
    torch.manual_seed(0)
    net, inputs = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(ROWS, 3)
    with torch.no_grad():
        for weight in net.parameters():
            weight.mul_(3)
        return net, {"X": inputs, "y": net(inputs + 0.3)[:, 0] + 0.2 * torch.randn(ROWS)}


def least_ess(draws: list[Tensor]) -> float:
    return min(float(np.min(ess_bulk(x.double().numpy()))) for x in draws)


def our_nuts(model: Model, draws: int) -> float:
    (net, data), start = problem(), time.process_time()
    morphism = quivers.loads(model.source, {"net": net}).morphism
    result = MCMC(num_warmup=draws, num_samples=draws, num_chains=CHAINS, seed=0).run(morphism, None, data)
    seconds = time.process_time() - start
    return least_ess([result[name] for name in result.latents]) / seconds


def pyro_nuts(model: Model, draws: int) -> float:
    """One chain after another, as on one core."""
    (net, data), start, chains = problem(), time.process_time(), []
    for _ in range(CHAINS):
        mcmc = pyro.infer.MCMC(pyro.infer.NUTS(model.in_pyro), draws, draws, disable_progbar=True)
        mcmc.run(net.requires_grad_(False), data)
        chains.append(mcmc.get_samples())
    seconds = time.process_time() - start
    return least_ess([torch.stack([chain[name] for chain in chains]) for name in chains[0]]) / seconds


def step_time(run: Callable[[int], object], steps: int) -> float:
    run(10)  # It compiles.
    start = time.process_time()
    run(steps)
    return (time.process_time() - start) / steps


def our_svi(model: Model, particles: int, steps: int) -> tuple[float, float]:
    """The time of a step, by `step` and by `run`."""
    net, data = problem()
    morphism = quivers.loads(model.source, {"net": net}).morphism
    guide = AutoNormalGuide(morphism)
    svi = SVI(morphism, guide, torch.optim.Adam([*morphism.parameters(), *guide.parameters()]), ELBO(particles))
    stepping = step_time(lambda count: [svi.step(None, data) for _ in range(count)], steps)
    return stepping, step_time(lambda count: svi.run(None, data, count), steps)


def pyro_svi(model: Model, particles: int, steps: int) -> float:
    net, data = problem()
    pyro.clear_param_store()

    def learning() -> None:
        model.in_pyro(pyro.module("net", net), data)

    guide = pyro.infer.autoguide.AutoNormal(learning)
    loss = pyro.infer.Trace_ELBO(particles, max_plate_nesting=0, vectorize_particles=particles > 1)
    svi = pyro.infer.SVI(learning, guide, pyro.optim.Adam({}), loss)
    return step_time(lambda count: [svi.step() for _ in range(count)], steps)


def main(scale: float = 1.0) -> None:
    use_one_core()
    pyro.enable_validation(False)
    draws, steps = round(500 * scale), round(1000 * scale)
    our_nuts(MODELS[1], 10)  # It loads the compiled sampler.
    heading(f"NUTS, {CHAINS} chains of {draws} draws: least bulk ESS/s", ["Model", "Quivers", "Pyro", "Ratio"])
    for model in MODELS:
        ours, theirs = our_nuts(model, draws), pyro_nuts(model, draws)
        row(model.name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}×")
    columns = ["Model", "Particles", "`SVI.step`", "`SVI.run`", "Pyro", "Ratio of `step`", "Ratio of `run`"]
    heading("SVI that trains the network: one step", columns)
    for model in MODELS:
        for particles in (1, 8):
            ours, theirs = our_svi(model, particles, steps), pyro_svi(model, particles, steps)
            row(model.name, particles, *map(duration, (*ours, theirs)), *(f"{theirs / each:.1f}×" for each in ours))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
