"""`first_run.py [NAME ...]`: `quivers fit` on gallery models, with an empty cache of compiled code and then again."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import duration, gallery_case, heading, row, write_json

NAMES = ["changepoint", "linear", "mixture", "schools", "varying_intercepts", "epidemic"]


def fit(folder: Path) -> tuple[float, bytes]:
    command = [sys.executable, "-m", "quivers", "fit", "model.qvr", "data.json", "--seed", "0", "--json"]
    env, start = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}, time.perf_counter()
    output = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - start, output


def main() -> None:
    heading("The first run after installing", ["Model", "First run", "Second run", "Compiling", "Same output"])
    for name in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            source, data = gallery_case(name)
            Path(folder, "model.qvr").write_text(source)
            write_json(Path(folder, "data.json"), data)
            (first, output), (second, again) = fit(Path(folder)), fit(Path(folder))
        row(f"`{name}`", *map(duration, (first, second, first - second)), "yes" if output == again else "no")


if __name__ == "__main__":
    main()
