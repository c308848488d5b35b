"""Race `quivers.fit` against NumPyro or nutpie on gallery models, on one core. It needs no file from elsewhere.

Install the peer first: `pip install numpyro arviz`, or `pip install nutpie pymc`. Both sides keep their defaults.
"""

from __future__ import annotations

import argparse
import shlex
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import HERE, duration, gallery_case, heading, report_of, row, use_one_core, write_json
from peer_models import MODELS, PEERS

import quivers
from quivers.inference.diagnostics import ess_bulk


def race(name: str, peer: str, python: str) -> None:
    source, data = gallery_case(name)
    with tempfile.TemporaryDirectory() as folder:
        path = write_json(Path(folder, "data.json"), data)
        theirs = report_of(shlex.join([python, str(HERE / "peer_models.py")]), peer, name, path)
    if theirs is None:
        sys.exit(f"{peer} failed on `{name}`.")
    # This fills numba's cache, which is done once for each installation. The model is compiled again below.
    quivers.fit(quivers.loads(source), data, seed=1, num_samples=100)
    start = time.perf_counter()
    result = quivers.fit(quivers.loads(source), data, seed=0)
    seconds, their_seconds = time.perf_counter() - start, theirs["build_s"] + theirs["sample_s"]
    rate = min(np.nanmin(ess_bulk(result[latent].numpy())) for latent in result.latents) / seconds
    times = duration(seconds), duration(their_seconds), f"{their_seconds / seconds:.1f}×"
    rates = f"{rate:,.0f}", f"{theirs['ess_per_s']:,.0f}", f"{rate / theirs['ess_per_s']:.1f}×"
    row(f"`{name}`", *times, *rates, "yes" if result.converged else "no", f"{theirs['rhat']:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--peer", choices=PEERS, default="numpyro")
    parser.add_argument("--peer-python", default=sys.executable, help="if the peer is in another environment")
    options = parser.parse_args()
    use_one_core()
    peer = options.peer
    columns = ["Model", "Time", peer, "Ratio", "Least bulk ESS/s", peer, "Ratio", "Converged", f"R-hat of {peer}"]
    heading("From a model to its draws. Only the peer's ESS/s leaves out compiling.", columns)
    for name in options.only:
        race(name, peer, options.peer_python)


if __name__ == "__main__":
    main()
