"""`fit(device="cuda")` on two models of a million rows, beside NumPyro: `python benchmarks/gpu.py --peers PYTHON`.

PYTHON has NumPyro and JAX for CUDA. To try it without a GPU, add `--device cpu --rows 5000 --peer-draws 200`.
The times are those of the whole call, with any compiling. The target is twice NumPyro's least bulk ESS/s.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import large_data
import numpy as np
import torch
from common import HERE, Case, duration, heading, report_of, row, seconds

import quivers
from quivers.inference.posterior import Posterior
from quivers.results.diagnostics import ess_bulk, r_hat
from quivers.torch_state import computing_on

LOGISTIC = """
object Row, Column : FinSet
data X : Row * Column
program logistic : Row -> Row
    sample a <- Normal(0.0, 2.0)
    sample b : Column <- Normal(0.0, 1.0)
    observe y : Row <- Bernoulli(logits=a + X @ b)
    return y
"""
CROSSED = """
object Row, Person, Item : FinSet
program crossed : Row -> Row
    sample a <- Normal(0.0, 2.0)
    sample person_scale <- HalfNormal(1.0)
    sample item_scale <- HalfNormal(1.0)
    sample person_effect : Person <- Normal(0.0, person_scale)
    sample item_effect : Item <- Normal(0.0, item_scale)
    observe y : Row <- Bernoulli(logits=a + person_effect[person] + item_effect[item])
    return y
"""
FULL_SIZE = 1_000_000


def cases(rows: int) -> dict[str, Case]:
    """At full size there are 5,000 people and 500 items."""
    random, share = np.random.default_rng(0), math.sqrt(rows / FULL_SIZE)
    sizes = {"person": math.ceil(5000 * share), "item": math.ceil(500 * share)}
    indices = {name: random.permutation(np.arange(rows) % size) for name, size in sizes.items()}
    logits = sum(random.normal(size=size)[indices[name]] for name, size in sizes.items())
    crossed = indices | {"y": (random.logistic(size=rows) < logits).astype(float)}
    return {"logistic": (LOGISTIC, large_data.logistic(rows, 50)), "crossed": (CROSSED, crossed)}


def gradients(case: Case, device: str) -> float:
    """The seconds for four chains' gradients by torch, once they have been captured."""
    with computing_on(device):
        posterior = Posterior.of(quivers.loads(case[0]).morphism.bind(None, case[1]), "torch")
    positions = np.random.default_rng(0).uniform(-0.1, 0.1, (4, posterior.dimension))
    return seconds(lambda: posterior.evaluate(positions), 101)


def ours(case: Case, device: str) -> dict[str, float]:
    start = time.perf_counter()
    result = quivers.fit(quivers.loads(case[0]), case[1], device=device, seed=0)
    taken = time.perf_counter() - start
    return {"seconds": taken} | mixing([result[name].numpy(force=True) for name in result.latents])


def mixing(latents: list[np.ndarray]) -> dict[str, float]:
    draws = np.concatenate([x.reshape(*x.shape[:2], -1) for x in latents], 2)
    return {"ess": ess_bulk(draws).min(), "rhat": r_hat(draws).max()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=FULL_SIZE)
    parser.add_argument("--peer-draws", type=int, default=1000, help="in each chain, after as many of warm-up")
    options = parser.parse_args()
    # JAX would take most of the memory, some of which this process holds.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    ours(cases(200)["crossed"], "cpu")  # The first fit after installing compiles the sampler.
    is_cuda = torch.device(options.device).type == "cuda"
    name = torch.cuda.get_device_name(options.device) if is_cuda else options.device
    columns = ["Model", "Sampler", "Four gradients", "Time", "ESS", "R-hat", "ESS/s", "Ratio"]
    heading(f"{options.rows:,} rows on {name}", columns)
    for model, case in cases(options.rows).items():
        with tempfile.TemporaryDirectory() as folder:
            np.savez(path := Path(folder) / "data.npz", **case[1])
            peer = report_of(options.peers, HERE / "peer_gpu.py", model, path, options.peer_draws)
            with np.load(path) as draws:
                peer = peer and peer | mixing([*draws.values()])
        own, rate = ours(case, options.device), peer["ess"] / peer["seconds"] if peer else math.nan
        runs = [("Quivers", duration(gradients(case, options.device)), own)]
        for sampler, step, run in runs + ([(f"NumPyro, on {peer['device']}", "", peer)] if peer else []):
            speed = run["ess"] / run["seconds"]
            figures = (
                f"{run['ess']:,.0f}",
                f"{run['rhat']:.3f}",
                f"{speed:,.1f}",
                f"{speed / rate:.1f}×" if peer else "",
            )
            row(model, sampler, step, duration(run["seconds"]), *figures)


if __name__ == "__main__":
    main()
