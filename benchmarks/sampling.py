"""Effective samples per second, and the time from source text to an answer in a new process."""

from __future__ import annotations

import shlex
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from common import HERE, Case, duration, folder_case, gallery_case, heading, report_of, row, write_json

from quivers.dsl import loads
from quivers.inference import MCMC
from quivers.inference.diagnostics import ess_bulk

CASES = ("changepoint", "schools", "kidiq", "diamonds", "radon", "wells", "mixture", "garch")
GALLERY_CASES = ("changepoint", "schools", "linear", "varying_intercepts", "logistic", "mixture", "garch")
UNTUNED = ("hmm", "stochastic_volatility", "gaussian_process", "negative_binomial", "varying_slopes", "item_response")
PEERS = ("stan", "nutpie", "nutpie-lowrank", "numpyro")
# With a diagonal metric the others take many minutes on it.
ONLY_PEER = {"diamonds": "nutpie-lowrank"}

Report = dict[str, Any]


def ess_per_second(case: Case) -> float:
    """The median of three seeds. Only compiling is left out: binding, starts and the convergence checks count."""
    source, data = case
    model = loads(source).morphism
    MCMC(num_warmup=0, num_samples=1).run(model, None, data)
    rates = []
    for seed in range(3):
        start = time.perf_counter()
        result = MCMC(seed=seed).run(model, None, data)
        elapsed = time.perf_counter() - start
        rates.append(min(np.nanmin(ess_bulk(result[site.name].numpy())) for site in model.outline.latents) / elapsed)
    return statistics.median(rates)


def reference_cases(options: Namespace) -> None:
    names = options.only or (CASES if options.cases else GALLERY_CASES)
    cases = {name: folder_case(options.cases, name) if options.cases else gallery_case(name) for name in names}
    peers = PEERS if options.peers else ()
    heading("Least bulk ESS per second", ["Model", "Quivers", *peers, *["Against the best"] * bool(peers)])
    reports: dict[str, list[Report | None]] = {}
    ratios = []
    for name, case in cases.items():
        reports[name] = [report_of(options.peers, p, name) if ONLY_PEER.get(name, p) == p else None for p in peers]
        ratios += _compare(name, ess_per_second(case), reports[name])
    if ratios:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}×. Worst: {min(ratios):.1f}×.")

    columns = ["Model", "First draw", "Summary", "Summary with imports"]
    heading("From source text, in a new process", columns + ["Quickest peer", "Ratio after imports"] * bool(peers))
    for name, case in cases.items():
        first, whole = _cold(case, 1), _cold(case, 1000)
        cells = [duration(first["after"]), duration(whole["after"]), duration(whole["after"] + whole["imports"])]
        if totals := [report["build_s"] + report["sample_s"] for report in reports[name] if report]:
            cells += [duration(min(totals)), f"{min(totals) / whole['after']:.1f}×"]
        row(f"`{name}`", *cells)


def untuned_models(options: Namespace) -> None:
    peers = ("nutpie", "numpyro") if options.peer_python else ()
    title = "Least bulk ESS per second, on models that were never tuned to"
    heading(title, ["Model", "Quivers", *peers, *["Against the best"] * bool(peers)])
    command = shlex.join([options.peer_python or "", str(HERE / "peer_models.py")])
    for name in (name for name in UNTUNED if name in (options.only or UNTUNED)):
        case = gallery_case(name)
        with tempfile.TemporaryDirectory() as folder:
            path = write_json(Path(folder, "data.json"), case[1])
            reports = [report_of(command, peer, name, path) for peer in peers]
        _compare(name, ess_per_second(case), reports)


def _compare(name: str, own: float, reports: list[Report | None]) -> list[float]:
    rates = [report["ess_per_s"] for report in reports if report]
    ratio = [own / max(rates)] if rates else []
    cells = (f"{report['ess_per_s']:,.0f}" if report else "–" for report in reports)
    row(f"`{name}`", f"{own:,.0f}", *cells, *(f"{each:.1f}×" for each in ratio))
    return ratio


def _cold(case: Case, draws: int) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.qvr")
        source.write_text(case[0])
        data = write_json(Path(folder, "data.json"), case[1])
        report = report_of(shlex.join([sys.executable, str(HERE / "cold_start.py")]), source, data, draws)
    if report is None:
        raise SystemExit("Quivers failed in a new process.")
    return report
