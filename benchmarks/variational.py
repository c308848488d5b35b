"""The time of one SVI step on the change-point model, beside Pyro's step and NumPyro's jitted loop."""

from __future__ import annotations

import shlex
from argparse import Namespace

import torch
from common import HERE, duration, gallery_case, heading, report_of, row, seconds

from quivers.dsl import loads
from quivers.inference import ELBO, SVI, AutoNormalGuide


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
