"""Running several chains on threads, with a progress bar and Ctrl-C, and gathering their draws."""

from __future__ import annotations

import ctypes
import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.errors import InferenceError
from quivers.inference.nuts.kernel import METRICS, NUTSKernel
from quivers.inference.nuts.metric import Metric
from quivers.inference.nuts.sampler import load_sampler
from quivers.inference.nuts.state import CHAIN, STATISTICS
from quivers.inference.nuts.target import CompiledDensity, as_c_function
from quivers.inference.nuts.threads import run_on_threads, usable_cores
from quivers.inference.nuts.workspace import Workspace
from quivers.util import require_count


@dataclass(frozen=True, eq=False)
class Chains:
    """The draws after warm-up. `positions` has shape (chains, draws, dimension), and each statistic (chains, draws).

    `acceptance` is the mean acceptance probability along a draw's trajectory. `step_size` and `metrics` have one entry
    for each chain. `num_gradients` counts all chains, with their warm-up. An interrupted run may hold fewer chains
    and draws than were asked for, or no draws at all.
    """

    positions: np.ndarray
    log_density: np.ndarray
    acceptance: np.ndarray
    diverging: np.ndarray
    tree_depth: np.ndarray
    num_steps: np.ndarray
    energy: np.ndarray
    step_size: np.ndarray
    metrics: tuple[Metric, ...]
    num_gradients: int
    interrupted: bool

    def only(self, chosen: np.ndarray) -> Chains:
        """The chains for which `chosen` is true."""
        arrays: dict[str, Any] = {name: x[chosen] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays, metrics=tuple(itertools.compress(self.metrics, chosen)))


def run_chains(
    target: CompiledDensity,
    kernel: NUTSKernel,
    starts: np.ndarray,
    num_warmup: int,
    num_samples: int,
    seed: int,
    num_threads: int | None = None,
    progress: bool | None = None,
    first_chain: int = 0,
) -> Chains:
    """Run one chain from each row of `starts`, where the density must be finite.

    The draws depend on `seed` but not on `num_threads`, which defaults to the number of usable cores. By default a
    progress bar shows when stderr is a terminal. Ctrl-C returns the finished draws. Each chain has the random stream
    of its number, which counts from `first_chain`.
    """
    starts = np.asarray(starts, dtype=np.float64)
    _check(target, starts, num_warmup, num_samples, num_threads)
    sampler = load_sampler()
    num_chains = len(starts)
    positions = np.empty((num_chains, num_samples, target.dimension))
    statistics = np.zeros((num_chains, num_samples), STATISTICS)
    stop = np.zeros(1, dtype=np.int64)
    errors: list[BaseException] = []

    def fail(error: BaseException) -> None:
        errors.append(error)
        stop[0] = 1

    density = target.address
    if target.function is not None:
        callback = as_c_function(target.function, target.dimension, fail)
        density, num_threads = ctypes.cast(callback, ctypes.c_void_p).value or 0, 1

    states = np.zeros(num_chains, CHAIN)
    streams = np.random.SeedSequence(int(seed) % 2**64).generate_state(3 * (first_chain + num_chains), np.uint64)
    streams = streams[3 * first_chain :]
    fields = {
        "density": density,
        "data": target.data,
        "dimension": target.dimension,
        "cost": target.cost,
        "stop": stop.ctypes.data,
        "num_warmup": num_warmup,
        "num_samples": num_samples,
        "max_tree_depth": kernel.max_tree_depth,
        "metric": METRICS.index(kernel.metric),
        "may_jump": kernel.jumps,
        "target_accept": kernel.target_accept,
        "step_size": kernel.step_size or 0.0,
        "positions": _row_addresses(positions),
        "statistics": _row_addresses(statistics),
        "stream_a": streams[0::3],
        "stream_b": streams[1::3],
        "stream_c": streams[2::3],
    }
    for name, value in fields.items():
        states[name] = value
    addresses = _row_addresses(states)
    metrics: dict[int, Metric] = {}

    def run(index: int) -> None:
        if not stop[0]:
            workspace = Workspace(states[index], target, kernel, num_warmup, starts[index])
            sampler(addresses[index])
            metrics[index] = workspace.metric()

    interrupted = run_on_threads(
        run,
        num_tasks=num_chains,
        num_threads=num_threads or usable_cores(),
        cancel=lambda: stop.fill(1),
        count_done=lambda: int(states["iterations"].sum()),
        total=num_chains * (num_warmup + num_samples),
        progress=progress,
    )
    if errors:
        raise errors[0]

    kept, num_draws = _largest_rectangle(np.maximum(states["iterations"] - num_warmup, 0), sorted(metrics))
    rows = kept if len(kept) < num_chains else slice(None)  # A slice spares a copy of all the draws.
    return Chains(
        positions=positions[rows, :num_draws],
        **{name: statistics[name][rows, :num_draws].copy() for name in STATISTICS.names or ()},
        step_size=states["step_size"][kept],
        metrics=tuple(metrics[index] for index in kept),
        num_gradients=int(states["num_gradients"].sum()),
        interrupted=interrupted,
    )


def _check(
    target: CompiledDensity, starts: np.ndarray, num_warmup: int, num_samples: int, num_threads: int | None
) -> None:
    require_count("dimension", target.dimension, 1)
    require_count("num_warmup", num_warmup, 0)
    require_count("num_samples", num_samples, 1)
    if num_threads is not None:
        require_count("num_threads", num_threads, 1)
    if starts.ndim != 2 or len(starts) == 0 or starts.shape[1] != target.dimension:
        raise InferenceError(f"The starting points must have shape (chains, {target.dimension}), not {starts.shape}.")
    if not np.isfinite(starts).all():
        raise InferenceError("The starting points must be finite.")


def _row_addresses(array: np.ndarray) -> list[int]:
    first = array.ctypes.data
    return [first + index * array.strides[0] for index in range(len(array))]


def _largest_rectangle(finished: np.ndarray, started: list[int]) -> tuple[list[int], int]:
    """The chains, and the length common to them, that keep the most draws. Ties go to more chains."""
    choices = (([index for index in started if finished[index] >= length], length) for length in set(finished.tolist()))
    return max(choices, key=lambda choice: (len(choice[0]) * choice[1], len(choice[0])))
