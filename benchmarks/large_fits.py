"""`fit` on large data, on one core: how its time and memory grow with the groups, and its race with two peers.

`growth` takes about seven minutes and 8 GB. `--groups 100 1000 10000` takes half a minute.

In `race`, each side's rate is its least bulk ESS over its time. Ours is that of the whole call. A peer is not charged
for compiling, and runs one chain with its default warm-up and draws. Its four chains would run one after another, with
four times the ESS in four times as long, and `--peer-chains 4` runs them.
"""

from __future__ import annotations

import argparse
import json
import shlex
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import large_data
import numpy as np
from common import HERE, Case, duration, heading, report_of, resident, row, use_one_core, write_json

import quivers
from quivers.inference.diagnostics import ess_bulk

HIERARCHY = """object Row, Group : FinSet

program hierarchy
    sample a <- Normal(0, 5)
    sample b <- Normal(0, 5)
    sample tau <- HalfNormal(1)
    sample u : Group <- Normal(0, tau)
"""
NORMAL = "    sample sigma <- HalfNormal(1)\n    observe y : Row <- Normal(a + b * x + u[g], sigma)\n"
BINARY = "    observe y : Row <- Bernoulli(logits=a + b * x + u[g])\n"
LOGISTIC = """object Row, Coef : FinSet

program logistic
    sample a <- Normal(0, 5)
    sample b : Coef <- Normal(0, 1)
    observe y : Row <- Bernoulli(logits=a + X @ b)
"""
CROSSED = """object Row, Rater, Item : FinSet

program crossed
    sample a <- Normal(0, 5)
    sample b <- Normal(0, 5)
    sample rater_sd <- HalfNormal(1)
    sample item_sd <- HalfNormal(1)
    sample u : Rater <- Normal(0, rater_sd)
    sample v : Item <- Normal(0, item_sd)
    observe y : Row <- Bernoulli(logits=a + b * x + u[rater] + v[item])
"""
ROWS_IN_A_GROUP = 10
RACES = {"logistic": "Logistic, 50 columns", "crossed": "Binary, crossed effects"}
PEERS = {"numpyro": "NumPyro", "nutpie": "nutpie"}


def case(name: str, size: int) -> Case:
    """`size` counts the groups of a hierarchy, and otherwise the rows."""
    if name == "logistic":
        return LOGISTIC, large_data.logistic(size, 50)
    if name == "crossed":
        return CROSSED, large_data.crossed(size)
    data = large_data.hierarchy(ROWS_IN_A_GROUP * size, size)
    return (HIERARCHY + NORMAL, data) if name == "normal" else (HIERARCHY + BINARY, large_data.as_binary(data))


def measure(name: str, size: int) -> dict[str, float]:
    """In a process of its own. Memory is what the fit adds to the data and the loaded libraries."""
    source, data = case(name, 2000 if name in RACES else 150)
    quivers.fit(quivers.loads(source), data, seed=0, num_threads=1, num_samples=100)
    source, data = case(name, size)
    Path("/proc/self/clear_refs").write_text("5")  # Restart the peak.
    before, began = resident("VmRSS"), time.process_time()
    result = quivers.fit(quivers.loads(source), data, seed=0, num_threads=1, max_seconds=3600)
    figures = {"seconds": time.process_time() - began, "peak": resident("VmHWM") - before}
    if name in RACES:
        figures["ess"] = least_ess(result[latent].numpy() for latent in result.latents)
    held = sum(x.nbytes for x in (*data.values(), *result.latents.values()))
    return figures | {"held": held, "draws": result.count, "converged": result.converged}


def measured(name: str, size: int) -> dict[str, float]:
    report = report_of(shlex.join([sys.executable, __file__]), "one", name, size, timeout=4000)
    if report is None:
        sys.exit(f"The fit of `{name}` at {size:,} failed.")
    return report


def growth(options: argparse.Namespace) -> None:
    columns = ["Outcome", "Groups", "CPU time", "Growth", "Draws", "Data and draws", "Peak", "Ratio", "Converged"]
    heading(f"A hierarchy with {ROWS_IN_A_GROUP} rows in each group", columns)
    for name in options.outcomes:
        before = None
        for groups in options.groups:
            own = measured(name, groups)
            times = duration(own["seconds"]), f"{own['seconds'] / before:.1f}×" if before else "–"
            memory = *(f"{own[key] / 1e6:,.0f} MB" for key in ("held", "peak")), f"{own['peak'] / own['held']:.1f}×"
            row(name.title(), f"{groups:,}", *times, f"{own['draws']:,}", *memory, "yes" if own["converged"] else "no")
            before = own["seconds"]


def least_ess(latents: Iterable[np.ndarray]) -> float:
    return min(float(ess_bulk(draws).min()) for draws in latents)


def peer_rate(peer: str, name: str, options: argparse.Namespace) -> float | None:
    command = shlex.join([options.peer_python, str(HERE / "peer_models.py"), peer, name])
    with tempfile.TemporaryDirectory() as folder:
        data, saved = write_json(Path(folder) / "data.json", case(name, options.rows)[1]), Path(folder) / "draws.npz"
        if not (report := report_of(command, data, "--chains", options.peer_chains, "--save", saved)):
            return None
        with np.load(saved) as draws:
            return least_ess(draws.values()) / report["sample_s"]


def race(options: argparse.Namespace) -> None:
    heading(f"ESS/s on {options.rows:,} rows", ["Model", "CPU time", "Quivers", *PEERS.values(), "Ratio", "Converged"])
    for name, title in RACES.items():
        own, found = measured(name, options.rows), [peer_rate(peer, name, options) for peer in PEERS]
        rate, rates = own["ess"] / own["seconds"], [each for each in found if each]
        peers = (f"{each:,.1f}" if each else "–" for each in found)
        ratio = f"{rate / max(rates):.1f}×" if rates else "–"
        row(title, duration(own["seconds"]), f"{rate:,.0f}", *peers, ratio, "yes" if own["converged"] else "no")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("growth")
    part.add_argument("--groups", type=int, nargs="+", default=[1000, 10_000, 100_000])
    part.add_argument("--outcomes", nargs="+", choices=["normal", "binary"], default=["normal", "binary"])
    part.set_defaults(run=growth)
    part = parts.add_parser("race")
    part.add_argument("--peer-python", required=True, help="with NumPyro, PyMC and nutpie")
    part.add_argument("--peer-chains", type=int, default=1)
    part.add_argument("--rows", type=int, default=100_000)
    part.set_defaults(run=race)
    part = parts.add_parser("one", help="print one fit's figures as JSON")
    part.add_argument("name", choices=["normal", "binary", *RACES])
    part.add_argument("size", type=int)
    part.set_defaults(run=lambda options: print(json.dumps(measure(options.name, options.size))))
    options = parser.parse_args()
    use_one_core()
    options.run(options)


if __name__ == "__main__":
    main()
