"""`first_run.py [NAME[:METHOD] ...]`: `quivers fit` on gallery models, with no compiled code cached and again."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import duration, gallery_case, heading, row, write_json

from quivers.cli.common import UNRELIABLE

NAMES = ["changepoint", "linear", "mixture", "schools", "varying_intercepts", "survival", "epidemic", "pharmacokinetic"]
NAMES += ["linear:svi", "varying_intercepts:svi", "pharmacokinetic:svi"]


def fit(folder: Path, method: str) -> tuple[float, bytes]:
    command = [sys.executable, "-m", "quivers", "fit", "model.qvr", "data.json", "--seed", "0", "--json"]
    command += ["--method", method]
    env, start = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}, time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=False)
    if done.returncode not in (0, UNRELIABLE):
        sys.exit(done.returncode)
    return time.perf_counter() - start, done.stdout


def main() -> None:
    heading(
        "The first run after installing", ["Model", "Method", "First run", "Second run", "Compiling", "Same output"]
    )
    for name, _, method in (each.partition(":") for each in sys.argv[1:] or NAMES):
        method = method or "nuts"
        with tempfile.TemporaryDirectory() as folder:
            source, data = gallery_case(name)
            Path(folder, "model.qvr").write_text(source)
            write_json(Path(folder, "data.json"), data)
            (first, output), (second, again) = fit(Path(folder), method), fit(Path(folder), method)
        row(f"`{name}`", method, *map(duration, (first, second, first - second)), "yes" if output == again else "no")


if __name__ == "__main__":
    main()
