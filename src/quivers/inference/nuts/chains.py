"""The sampler as Python sees it: a density and settings go in, chains run on threads, and their draws come out."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.backends.native.function import one_blas_thread
from quivers.errors import InferenceError, nearest
from quivers.inference.nuts.metric import METRICS, Metric
from quivers.inference.nuts.sampler import Chain, load_sampler
from quivers.inference.nuts.threads import run_on_threads, usable_cores
from quivers.inference.nuts.trajectory import Statistics
from quivers.inference.nuts.workspace import Workspace, address_of, new_record
from quivers.util import require_count, require_fraction, require_positive

ValueAndGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]

DEFAULT_WARMUP = 400
_DEEPEST_TREE = 30
_STATISTICS = np.dtype(Statistics)
_CALLBACK_COST = 1e7
_C_DENSITY = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 4)


@dataclass(frozen=True)
class CompiledDensity:
    """A log density: `double f(const double* position, double* gradient, const void* data, double* scratch)`.

    The function at `address` writes `dimension` doubles of gradient, and may return -inf or NaN. Each chain has its
    own `scratch_size` doubles, zero-filled and aligned to 64 bytes. `cost` estimates the floating-point operations in
    one call. The caller keeps the code and the data alive while chains run.
    """

    address: int
    data: int
    scratch_size: int
    dimension: int
    cost: float
    function: ValueAndGradient | None = None

    @classmethod
    def from_callable(cls, fn: ValueAndGradient, dimension: int) -> CompiledDensity:
        """The density of `fn(position) -> (log density, gradient)`. It gets its address when chains run."""
        return cls(address=0, data=0, scratch_size=0, dimension=dimension, cost=_CALLBACK_COST, function=fn)


@dataclass(frozen=True)
class NUTSKernel:
    """Settings of the No-U-Turn sampler.

    `step_size` is the initial step size, which is searched for when `None`. A trajectory has fewer than
    2 ** `max_tree_depth` steps. Warm-up tunes the step size towards a mean acceptance probability of
    `target_accept`, and estimates a `metric`: "diagonal", "low_rank", "dense", or "auto" to choose among them.
    With `jumps`, it also adds Metropolis jumps along any coordinate that trajectories fail to carry far.
    """

    step_size: float | None = None
    max_tree_depth: int = 10
    target_accept: float = 0.8
    metric: str = "auto"
    jumps: bool = True

    def __post_init__(self) -> None:
        if self.step_size is not None:
            require_positive("step_size", self.step_size)
        require_count("max_tree_depth", self.max_tree_depth, 1, _DEEPEST_TREE)
        require_fraction("target_accept", self.target_accept)
        if not isinstance(self.metric, str) or self.metric not in METRICS:
            raise InferenceError(
                f"`metric` must be one of {', '.join(map(repr, METRICS))}, not {self.metric!r}.",
                hint=nearest(str(self.metric), METRICS),
            )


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
    density: CompiledDensity,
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
    _check(density, starts, num_warmup, num_samples, num_threads)
    sampler = load_sampler()
    num_chains = len(starts)
    positions = np.empty((num_chains, num_samples, density.dimension))
    statistics = np.zeros((num_chains, num_samples), _STATISTICS)
    stop = np.zeros(1, dtype=np.int64)
    errors: list[BaseException] = []

    def fail(error: BaseException) -> None:
        errors.append(error)
        stop[0] = 1

    if density.function is not None:
        callback = _as_c_function(density.function, density.dimension, fail)
        density, num_threads = replace(density, address=ctypes.cast(callback, ctypes.c_void_p).value or 0), 1

    words = np.random.SeedSequence(int(seed) % 2**64).generate_state(3 * (first_chain + num_chains), np.uint64)
    chains: list[Chain] = [new_record(Chain) for _ in starts]
    for index, chain in enumerate(chains):
        chain.stream.a, chain.stream.b, chain.stream.c = words.reshape(-1, 3)[first_chain + index].tolist()
        chain.output.positions, chain.output.statistics = positions[index].ctypes.data, statistics[index].ctypes.data
        chain.windows.num_warmup, chain.output.num_samples, chain.stop = num_warmup, num_samples, stop.ctypes.data
    metrics: dict[int, Metric] = {}

    def run(index: int) -> None:
        if not stop[0]:
            chain, workspace = chains[index], Workspace(density.dimension)
            _allocate(chain, workspace, density, kernel, starts[index])
            sampler(address_of(chain))
            metrics[index] = chain.integrator.metric.read()

    with one_blas_thread():  # Its rounding, and so the draws, would depend on how many threads it had.
        interrupted = run_on_threads(
            run,
            num_tasks=num_chains,
            num_threads=num_threads or usable_cores(),
            cancel=lambda: stop.fill(1),
            count_done=lambda: sum(chain.iterations for chain in chains),
            total=num_chains * (num_warmup + num_samples),
            progress=progress,
        )
    if errors:
        raise errors[0]

    kept, num_draws = _largest_rectangle([max(chain.iterations - num_warmup, 0) for chain in chains], sorted(metrics))
    rows = kept if len(kept) < num_chains else slice(None)  # A slice spares a copy of all the draws.
    return Chains(
        positions=positions[rows, :num_draws],
        **{name: statistics[name][rows, :num_draws].copy() for name in _STATISTICS.names or ()},
        step_size=np.array([chains[index].step_size.value for index in kept]),
        metrics=tuple(metrics[index] for index in kept),
        num_gradients=sum(chain.integrator.density.num_gradients for chain in chains),
        interrupted=interrupted,
    )


def _check(
    density: CompiledDensity, starts: np.ndarray, num_warmup: int, num_samples: int, num_threads: int | None
) -> None:
    require_count("dimension", density.dimension, 1)
    require_count("num_warmup", num_warmup, 0)
    require_count("num_samples", num_samples, 1)
    if num_threads is not None:
        require_count("num_threads", num_threads, 1)
    if starts.ndim != 2 or len(starts) == 0 or starts.shape[1] != density.dimension:
        raise InferenceError(f"The starting points must have shape (chains, {density.dimension}), not {starts.shape}.")
    if not np.isfinite(starts).all():
        raise InferenceError("The starting points must be finite.")


def _as_c_function(function: ValueAndGradient, dimension: int, fail: Callable[[BaseException], None]) -> Any:
    """Wrap `function` for the sampler. No exception can cross C frames, so each is handed to `fail`."""
    vector = ctypes.c_double * dimension

    def view(address: int) -> np.ndarray:
        return np.frombuffer(memoryview(vector.from_address(address)))

    def call(position: int, gradient: int, data: int, scratch: int) -> float:
        try:
            value, derivatives = function(view(position).copy())
            view(gradient)[:] = np.asarray(derivatives).reshape(dimension)
            return float(value)
        except BaseException as error:
            fail(error)
            return np.nan

    return _C_DENSITY(call)


def _allocate(
    chain: Chain, workspace: Workspace, density: CompiledDensity, kernel: NUTSKernel, start: np.ndarray
) -> None:
    """Give each part of a chain its settings and its buffers."""
    call, metric = chain.integrator.density, chain.integrator.metric
    call.function, call.data, call.scratch = density.address, density.data, workspace.doubles(density.scratch_size)
    chain.integrator.allocate(workspace, start)
    chain.trajectory.allocate(workspace, kernel.max_tree_depth)
    chain.step_size.allocate(workspace, kernel.step_size, kernel.target_accept)
    chain.jumps.allocate(workspace, kernel.jumps)
    metric.allocate(workspace, kernel.metric, density.cost)
    chain.estimator.allocate(workspace, chain.windows.num_warmup, metric.max_rank)


def _largest_rectangle(finished: list[int], started: list[int]) -> tuple[list[int], int]:
    """The chains, and the length common to them, that keep the most draws. Ties go to more chains."""
    choices = (([index for index in started if finished[index] >= length], length) for length in set(finished))
    return max(choices, key=lambda choice: (len(choice[0]) * choice[1], len(choice[0])))
