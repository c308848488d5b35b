"""Threads, and the time and memory of models with very many rows or groups."""

from __future__ import annotations

import json
import shlex
import sys
from argparse import Namespace
from pathlib import Path

import large_data
import numpy as np
from common import HERE, duration, gallery_case, heading, report_of, resident, row, seconds, use_one_core

from quivers.dsl import loads
from quivers.inference import MCMC
from quivers.inference.posterior import Posterior

_HIERARCHY = """
object Row, Group : FinSet
program p : Row -> Real
    sample mu <- Normal(0.0, 5.0)
    sample b <- Normal(0.0, 5.0)
    sample tau <- HalfNormal(1.0)
    sample sigma <- HalfNormal(1.0)
    sample z : Group <- Normal(0.0, 1.0)
    let a = mu + tau * z
    observe y : Row <- {}
    return mu
"""
SOURCES = {
    "logistic": """
object Row, Coef : FinSet
program p : Row -> Coef
    sample a <- Normal(0.0, 5.0)
    sample b : Coef <- Normal(0.0, 5.0)
    observe y : Row <- Bernoulli(sigmoid(a + X @ b))
    return b
""",
    "hierarchy": _HIERARCHY.format("Normal(a[g] + b * x, sigma)"),
    "binary_hierarchy": _HIERARCHY.format("Bernoulli(sigmoid(a[g] + b * x))"),
    "hard_changepoint": gallery_case("hard_changepoint")[0].replace("Tau : FinSet 100", "Tau : FinSet STEPS"),
}
TITLES = {
    "logistic": "Logistic regression, 1,000,000 × 10",
    "hierarchy": "10,000 groups, 200,000 normal rows",
    "binary_hierarchy": "10,000 groups, 200,000 binary rows",
    "hard_changepoint": "Hard change point, 100,000 steps and candidates",
}


def threads(options: Namespace) -> None:
    heading("Four chains", ["Model", "One thread", "Two threads", "Ratio"])
    for name, scale in (("logistic", 10), ("logistic", 100), ("hmm", 1)):
        source, data = gallery_case(name, scale)
        model = loads(source).morphism
        one, two = (seconds(lambda n=n, m=model, d=data: MCMC(seed=0, num_threads=n).run(m, None, d)) for n in (1, 2))
        row(f"`{name}`, {len(data['y']):,} rows", duration(one), duration(two), f"{one / two:.2f}×")


def large_models(options: Namespace) -> None:
    command = shlex.join([options.peer_python or "", str(HERE / "peer_steps.py")])
    peers = (options.peer_python and report_of(command, "gradients")) or {}
    heading("Large models", ["Model", "Gradient", "JAX", "Data", "Draws", "Peak of a default run"])
    for name, title in TITLES.items():
        own = report_of(shlex.join([sys.executable, __file__]), name)
        if own:
            memory = (f"{own[key] / 1e6:,.0f} MB" for key in ("data", "draws", "peak"))
            row(title, duration(own["gradient"]), duration(peers[name]) if name in peers else "–", *memory)


def _measure(name: str) -> dict[str, float]:
    """In a process of its own. Memory is what Quivers adds to the user's data and its own loaded libraries."""
    source, data = gallery_case("logistic")
    MCMC().run(loads(source).morphism, None, data)
    data = getattr(large_data, name)()
    Path("/proc/self/clear_refs").write_text("5")  # Restart the peak.
    before = resident("VmRSS")
    model = loads(SOURCES[name].replace("STEPS", str(len(data["y"])))).morphism
    result = MCMC(seed=0).run(model, None, data)
    peak = resident("VmHWM") - before
    posterior = Posterior.of(model.bind(None, data), "native")
    positions = np.random.default_rng(0).normal(0, 0.1, (10, posterior.dimension))
    gradient = seconds(lambda: posterior.evaluate(positions)) / len(positions)
    draws = sum(x.nbytes for x in result.latents.values())
    return {"gradient": gradient, "data": sum(x.nbytes for x in data.values()), "draws": draws, "peak": peak}


if __name__ == "__main__":
    use_one_core()
    print(json.dumps(_measure(sys.argv[1])))
