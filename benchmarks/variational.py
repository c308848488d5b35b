"""The time of an SVI step beside Pyro's and NumPyro's, of a whole fit with each guide, and of a minibatch."""

from __future__ import annotations

import shlex
from argparse import Namespace
from functools import partial

import torch
from common import HERE, duration, gallery_case, heading, report_of, row, seconds

from quivers.dsl import loads
from quivers.inference import ELBO, SVI, AutoNormalGuide, Minibatch
from quivers.inference.variational.fit import fit_variational


def steps(options: Namespace) -> None:
    torch.manual_seed(0)
    counts = torch.poisson(torch.tensor([2.0, 5.0]).repeat_interleave(32))
    x, data = torch.zeros(64, 1), {"y": counts, "t": torch.arange(64.0)}
    model = loads(gallery_case("changepoint")[0]).morphism

    def started(loss: ELBO) -> SVI:
        guide = AutoNormalGuide(model, observed_names={"y"})
        svi = SVI(model, guide, torch.optim.Adam([*model.parameters(), *guide.parameters()], lr=1e-2), loss)
        svi.run(x, data, 2)
        return svi

    default, single = started(ELBO()), started(ELBO(1))
    own = {
        "`svi.step`": ("pyro_step", seconds(lambda: [default.step(x, data) for _ in range(800)]) / 800),
        "`svi.run`": ("numpyro_loop", seconds(lambda: default.run(x, data, 20_000)) / 20_000),
        "`svi.run`, one particle": ("numpyro_loop", seconds(lambda: single.run(x, data, 20_000)) / 20_000),
    }
    peers = options.peer_python and report_of(shlex.join([options.peer_python, str(HERE / "peer_steps.py")]), "svi")
    heading("One step of SVI", ["Call", "Quivers", *["Peer", "Its time", "Ratio"] * bool(peers)])
    for call, (peer, time) in own.items():
        name = {"pyro_step": "Pyro's `step`", "numpyro_loop": "NumPyro's jitted loop"}[peer]
        row(call, duration(time), *([name, duration(peers[peer]), f"{peers[peer] / time:.1f}×"] if peers else []))
    _guides()
    _minibatches()


def _guides() -> None:
    heading("A whole variational fit of logistic regression", ["Guide", "Time", "ELBO", "Pareto k"])
    source, data = gallery_case("logistic")
    model = loads(source).morphism
    for guide in ("normal", "multivariate", "low_rank", "laplace"):
        fit = partial(fit_variational, model, None, data, 0, guide)
        figures = fit().figures
        row(guide, duration(seconds(fit, 3)), f"{figures['elbo']:.2f}", f"{figures['pareto_k']:.2f}")


def _minibatches() -> None:
    heading("Logistic regression on minibatches of 500 rows", ["Rows", "First step", "Each later step"])
    for scale in (10, 100, 1000):
        source, data = gallery_case("logistic", scale)
        model = loads(source).morphism
        guide = AutoNormalGuide(model)
        svi = SVI(model, guide, torch.optim.Adam(guide.parameters()), minibatch=Minibatch("Obs", 500))
        first, later = seconds(partial(svi.step, None, data), 1), seconds(partial(svi.run, None, data, 2000), 3)
        row(f"{len(data['y']):,}", duration(first), duration(later / 2000))
