"""Time one gradient of each program in `field/` beside stanli's, on the same posteriordb model.

FOLDER has each model as NAME.stan with its NAME.stan.json, and NAME.json, whose `data` key holds Quivers' data.
"""

from __future__ import annotations

import argparse
import json
import shlex
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from common import HERE, duration, heading, report_of, row, seconds, use_one_core

import quivers
from quivers.inference.posterior import Posterior

PROGRAMS = sorted((HERE / "field").glob("*.qvr"))
# The cost of solving an equation depends on the position, so these are near their posterior means.
TYPICAL = {"sir": [1.0, 0.2, 0.5, 0.4], "lotka_volterra": [0.55, 0.028, 0.8, 0.024, 34, 5.9, 0.25, 0.25]}
_ROWS = 500


def case_of(folder: Path, name: str) -> dict[str, Any]:
    """With the inputs that the Stan program is given, where NAME.json holds something derived from them."""
    case, stan = (json.loads((folder / f"{name}{suffix}").read_text()) for suffix in (".json", ".stan.json"))
    data = case["data"]
    if name == "sir":
        data["t"] = stan["t"]
    elif name == "kronecker_gp":
        data["y"] = stan["y"]
    elif name == "accel_gp":  # The basis is sin(k ω (x + L)), with ω = π / 2L and L = 1.5.
        first, second = np.array(data["Xgp_1"]).T[:2]
        data["x"] = (3 * np.arccos(second / first / 2) / np.pi - 1.5).tolist()
    return case


def lines_of(path: Path, comment: str) -> int:
    return sum(bool(line.partition(comment)[0].strip()) for line in path.read_text().splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--peer-python", metavar="PYTHON", help="a Python with stanli and bridgestan")
    parser.add_argument("--write", type=Path, metavar="COPY", help="only copy FOLDER, with these programs in it")
    options = parser.parse_args()
    if options.write:
        shutil.copytree(options.folder, options.write)
        for program in PROGRAMS:
            shutil.copyfile(program, options.write / program.name)
            (options.write / f"{program.stem}.json").write_text(json.dumps(case_of(options.folder, program.stem)))
        return
    use_one_core()
    heading("One gradient", ["Model", "Lines", "Stan's lines", "Quivers", "stanli", "Ratio"])
    for program in PROGRAMS:
        name, stan = program.stem, options.folder / f"{program.stem}.stan"
        data = {key: np.array(values, float) for key, values in case_of(options.folder, name)["data"].items()}
        posterior = Posterior.of(quivers.load(program).morphism.bind(None, data), "native")
        position = np.log(TYPICAL[name]) if name in TYPICAL else np.linspace(-0.2, 0.2, posterior.dimension)
        positions = np.tile(position, (_ROWS, 1))
        if not all(np.isfinite(values).all() for values in posterior.evaluate(positions[:1])):
            raise SystemExit(f"The density or gradient of {name} is not finite.")
        own = seconds(lambda: posterior.evaluate(positions)) / _ROWS  # noqa: B023
        command = shlex.join([options.peer_python or "", str(HERE / "peer_gradients.py")])
        peer = options.peer_python and report_of(command, stan, *position.tolist() * (name in TYPICAL))
        cells = (duration(peer["seconds"]), f"{own / peer['seconds']:.2f}") if peer else ("", "")
        row(f"`{name}`", lines_of(program, "#"), lines_of(stan, "//"), duration(own), *cells)


if __name__ == "__main__":
    main()
