"""What the benchmarks share: one core, cases, peers in their own environment, and Markdown tables."""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quivers.errors import ConvergenceWarning

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "examples"))

Data = dict[str, Any]
# Source text, and its data.
Case = tuple[str, Data]


def use_one_core() -> None:
    """For this process and the peers that it starts."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ConvergenceWarning)


def gallery_case(name: str, scale: float = 1) -> Case:
    from gallery import GALLERY, source

    return source(name, scale), GALLERY[name](np.random.default_rng(0), scale)[0]


def folder_case(folder: Path, name: str) -> Case:
    """NAME.qvr beside NAME.json, which holds its data under the key "data"."""
    data = json.loads((folder / f"{name}.json").read_text())["data"]
    return (folder / f"{name}.qvr").read_text(), {key: np.asarray(values) for key, values in data.items()}


def write_json(path: Path, data: Data) -> Path:
    path.write_text(json.dumps({key: np.asarray(values).tolist() for key, values in data.items()}))
    return path


def report_of(command: str, *arguments: object, timeout: float = 1200) -> dict[str, Any] | None:
    """The JSON object that a command prints last, or None if it fails or runs out of time."""
    words = [*shlex.split(command), *map(str, arguments)]
    try:
        done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, check=True)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        print(f"{error}\n{(error.stderr or '')[-300:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def seconds(action: Callable[[], object], repeats: int = 5) -> float:
    """The median time of a call."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def resident(field: str) -> int:
    """Bytes of memory, by Linux's account."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def duration(value: float) -> str:
    scale, unit = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{float(f'{value * scale:.3g}'):g} {unit}"


def heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row("---", *["---:"] * (len(columns) - 1))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
