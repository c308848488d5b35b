"""The first `quivers fit` after installing compiles the sampler, while other processes put the rest in the cache.

Their parts need no torch, so they start before it is imported. What one has not finished in time, the fit compiles.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quivers.backends import compilation
from quivers.backends.cores import usable_cores
from quivers.ir import graph
from quivers.util import fewer_full_collections

if TYPE_CHECKING:
    from quivers.dsl import Program

# Folders of compiled code.
_DIAGNOSTICS, _SPARSE, _ODE = "results/compiled", "backends/sparse", "backends/ode"


@contextmanager
def compiling_aside(program: Program) -> Iterator[Callable[[str], None]]:
    """It gives a function to call with the fit's method, just before the fit."""
    with ExitStack() as workers:
        solver = _start(workers, _ODE) if _solves_odes(program) else None
        others = _start(workers, _DIAGNOSTICS, _SPARSE)

        def catch_up(method: str) -> None:
            """The fit would need the others' code first, and compile it again, so the sampler's comes before it."""
            from quivers.inference.nuts.sampler import load_sampler

            if (solver or others) and method == "nuts":
                load_sampler()
            if solver:
                with compilation.announcing("ode"):
                    solver.wait()

        yield catch_up


def _solves_odes(program: Program) -> bool:
    survey = program.surveys[program.main]
    assert survey is not None
    model = survey.model
    inputs = [node for site in model.sites for node in site.distribution.inputs]
    inputs += [term.array.node for term in model.scores]
    return any(node.op == "ode" for node in graph.walk(inputs))


def _start(workers: ExitStack, *folders: str) -> subprocess.Popen[bytes] | None:
    """A process for these folders, unless the first has been compiled."""
    if usable_cores() > 1 and compilation.awaits_compiling(Path(__file__).parents[1] / folders[0]):
        # `-P` keeps the files of the current folder from being imported.
        command, nowhere = [sys.executable, "-P", "-m", __name__, *folders], subprocess.DEVNULL
        with suppress(OSError):
            worker = workers.enter_context(subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere))
            workers.callback(worker.kill)
            return worker
    return None


def _compile(folder: str) -> None:
    if folder == _DIAGNOSTICS:
        from quivers.results.compiled import mixing, moments

        mixing.mixing_of(np.arange(16.0).reshape(1, 2, 8))
        moments.half_chains(np.zeros((1, 2, 1)), np.zeros(1), np.ones(1))
    elif folder == _SPARSE:
        from quivers.backends.sparse.kernels import addresses
        from quivers.ir.sparse import SIGNATURES

        for op in SIGNATURES:
            addresses(op)
    else:
        from quivers.backends.ode.solver import solve

        compilation.routine_address(solve)


if __name__ == "__main__":
    with fewer_full_collections():
        for each in sys.argv[1:]:
            _compile(each)
