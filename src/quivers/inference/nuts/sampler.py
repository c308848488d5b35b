"""One chain: its state as plain data, and the only compiled function that Python calls, which advances it.

An iteration makes the jumps and swaps, and then a NUTS transition. During warm-up it also tunes the step size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from quivers.backends.compilation import BLOCK_BYTES, DOUBLE_BYTES, Address, doubles, entry_point, inlined, is_set
from quivers.errors import InferenceError, nearest
from quivers.inference.nuts.integrator import GRADIENT, LOG_DENSITY, POSITION, Integrator, evaluate, whiten_gradient
from quivers.inference.nuts.jumps import Jumps, make_jumps
from quivers.inference.nuts.linalg import row
from quivers.inference.nuts.lockstep import BatchedDensity
from quivers.inference.nuts.metric import METRICS, Metric
from quivers.inference.nuts.step_size import (
    StepSize,
    restart_tuning,
    search_step_size,
    settle_step_size,
    tune_step_size,
)
from quivers.inference.nuts.streams import Stream, uniform
from quivers.inference.nuts.swaps import NO_SWAPS, Swaps, make_swaps
from quivers.inference.nuts.trajectory import Statistics, Trajectory, timed_transition, transition
from quivers.inference.nuts.workspace import (
    Workspace,
    address_of,
    new_record,
    read_doubles,
    record,
    record_at,
    record_bytes,
    write_doubles,
)
from quivers.util import require_count, require_fraction, require_positive

ValueAndGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]

STATISTICS = np.dtype(Statistics)
_DEEPEST_TREE = 30
_CALLBACK_COST = 1e7
# Among timed transitions, this share are NUTS all the same, which goes as far as a tail needs.
NUTS_SHARE = 0.1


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
    # A density in Python, which gets its address when chains run.
    function: BatchedDensity | None = None
    # Whether the chains advance together, so that each call of `function` serves all that have not finished.
    in_lockstep: bool = False
    # For so many chains and threads: the same density in batches, if that is quicker than a thread for each chain.
    together: Callable[[int, int], BatchedDensity | None] | None = None

    @classmethod
    def from_callable(cls, fn: ValueAndGradient, dimension: int) -> CompiledDensity:
        """The density of `fn(position) -> (log density, gradient)`. The chains take turns."""

        def function(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            value, gradient = fn(positions[0])
            return np.array([float(value)]), gradient

        return cls(0, 0, 0, dimension, _CALLBACK_COST, function)

    @classmethod
    def from_batched(cls, function: BatchedDensity, dimension: int, cost: float = _CALLBACK_COST) -> CompiledDensity:
        """The density of `function(positions[n, d]) -> (values[n], gradients[n, d])`. The chains advance together.

        It is always called from one thread, with a row for each chain that has not finished its stage, in order.
        """
        return cls(0, 0, 0, dimension, cost, function, in_lockstep=True)


@dataclass(frozen=True)
class NUTSKernel:
    """Settings of the No-U-Turn sampler.

    `step_size` is the initial step size, which is searched for when `None`. A trajectory has fewer than
    2 ** `max_tree_depth` steps. Warm-up tunes the step size towards a mean acceptance probability of
    `target_accept`, and estimates a `metric`: "diagonal", "low_rank", "dense", or "auto" to choose among them and
    to warp skewed coordinates. With `jumps`, it also adds Metropolis jumps along any coordinate that trajectories fail
    to carry far, and swaps between rival elements of a sparse plate.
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
class ChainState:
    """All that a chain carries from one stage to the next. `gradient` is None until its position is evaluated."""

    position: np.ndarray
    stream: tuple[int, ...]
    step_size: float  # 0 until there is one.
    metric: Metric
    jumps: np.ndarray
    gradient: np.ndarray | None = None
    log_density: float = 0.0
    iterations: int = 0
    num_gradients: int = 0
    num_stages: int = 1  # In each step of the integrator.
    swaps: np.ndarray = field(default_factory=lambda: NO_SWAPS)


class Durations(NamedTuple):
    """The times of a chain's even and odd transitions. Unless they are 0, most transitions are timed."""

    short: float
    long: float

    @property
    def mean(self) -> float:
        return (self.short + self.long) / 2


UNTIMED = Durations(0.0, 0.0)


@dataclass(frozen=True)
class Stage:
    """Some iterations under one metric: a window of warm-up, or draws."""

    length: int
    max_depth: int
    searches: bool = False  # For a step size, first.
    tunes: bool = False
    is_climbing: bool = False  # See `tune_step_size`.
    may_climb: bool = False  # See `energy_error`.
    durations: Durations = UNTIMED


class Output(NamedTuple):
    """Contiguous arrays with a row for each iteration of a stage."""

    positions: np.ndarray
    statistics: np.ndarray
    gradients: np.ndarray | None = None


@record
class Chain:
    """All that a running chain knows."""

    integrator: Integrator
    trajectory: Trajectory
    stream: Stream
    step_size: StepSize
    jumps: Jumps
    swaps: Swaps
    is_evaluated: bool
    searches: bool
    tunes: bool
    is_climbing: bool
    max_depth: int
    duration: float
    next_duration: float
    length: int
    iterations: int  # Of this stage.
    positions: Address
    statistics: Address
    gradients: Address  # Or 0, if they are not wanted.
    stop: Address  # Of a flag that all chains share.


class Runner:
    """The memory in which one chain runs. No draw depends on what an earlier stage left in it."""

    def __init__(self, density: CompiledDensity, kernel: NUTSKernel, stop: np.ndarray) -> None:
        self._sampler, self._workspace, self._stop = load_sampler(), Workspace(density.dimension), stop
        self.chain: Chain = new_record(Chain)
        chain, workspace, call = self.chain, self._workspace, self.chain.integrator.density
        call.function, call.data, call.scratch = density.address, density.data, workspace.doubles(density.scratch_size)
        chain.integrator.allocate(workspace)
        chain.integrator.metric.allocate(workspace)
        chain.trajectory.allocate(workspace, kernel.max_tree_depth)
        chain.step_size.allocate(workspace, kernel.step_size, kernel.target_accept)
        chain.stop = stop.ctypes.data

    def advance(self, state: ChainState, stage: Stage, output: Output) -> ChainState:
        if self._stop[0]:
            return state
        chain, integrator, stream, jumps = self.chain, self.chain.integrator, self.chain.stream, state.jumps.copy()
        write_doubles(self._current(POSITION), state.position)
        if state.gradient is not None:
            write_doubles(self._current(GRADIENT), state.gradient)
            write_doubles(self._current(LOG_DENSITY), np.array(state.log_density))
        stream.a, stream.b, stream.c, stream.count = state.stream  # type: ignore[assignment]
        integrator.metric.point_to(state.metric)
        integrator.density.num_gradients, integrator.may_climb = state.num_gradients, stage.may_climb
        integrator.num_stages, integrator.may_halve = state.num_stages, not stage.is_climbing
        chain.jumps.slots, chain.jumps.count = jumps.ctypes.data, len(jumps)
        swaps = state.swaps.copy()
        chain.swaps.slots, (chain.swaps.count, chain.swaps.num_latents) = swaps.ctypes.data, swaps.shape
        chain.step_size.value, chain.is_evaluated = state.step_size, state.gradient is not None
        chain.searches = stage.searches or (stage.length > 0 and not state.step_size)
        chain.length, chain.max_depth = stage.length, stage.max_depth
        chain.duration, chain.next_duration = stage.durations[::-1] if state.iterations % 2 else stage.durations
        chain.tunes, chain.is_climbing = stage.tunes, stage.is_climbing
        chain.positions, chain.statistics = output.positions.ctypes.data, output.statistics.ctypes.data
        chain.gradients = 0 if output.gradients is None else output.gradients.ctypes.data

        self._sampler(address_of(chain))
        done, chain.iterations = chain.iterations, 0
        return ChainState(
            position=read_doubles(self._current(POSITION), integrator.dimension),
            stream=(int(stream.a), int(stream.b), int(stream.c), int(stream.count)),
            step_size=chain.step_size.value,
            metric=state.metric,
            jumps=jumps,
            gradient=read_doubles(self._current(GRADIENT), integrator.dimension),
            log_density=read_doubles(self._current(LOG_DENSITY), 1)[0],
            iterations=state.iterations + done,
            num_gradients=integrator.density.num_gradients,
            num_stages=state.num_stages,
            swaps=swaps,
        )

    def _current(self, part: int) -> Address:
        return self.chain.integrator.current + part * self._workspace.width * BLOCK_BYTES


_chain_at, _statistics_at = record_at(Chain), record_at(Statistics)
_STATISTICS_BYTES = record_bytes(Statistics)


@functools.cache
def load_sampler() -> Callable[[Address], None]:
    """The machine code that runs the `Chain` at an address."""
    return entry_point(_run_chain)


def _run_chain(address: Address) -> None:
    chain = _chain_at(address)
    integrator, trajectory, stream, step = chain.integrator, chain.trajectory, chain.stream, chain.step_size
    stop, dimension = chain.stop, integrator.dimension
    if not chain.is_evaluated:
        evaluate(integrator, integrator.current)
    whiten_gradient(integrator, integrator.current)
    if chain.searches and not is_set(stop):
        search_step_size(step, integrator, stream, stop)
    restart_tuning(step)

    while chain.iterations < chain.length and not is_set(stop):
        statistics = _statistics_at(chain.statistics + chain.iterations * _STATISTICS_BYTES)
        if chain.jumps.count:
            make_jumps(chain.jumps, integrator, stream)
        if chain.swaps.count:
            make_swaps(chain.swaps, integrator, stream)
        if chain.duration and uniform(stream) >= NUTS_SHARE:
            timed_transition(trajectory, integrator, stream, step.value, chain.duration, stop, statistics)
        else:
            transition(trajectory, integrator, stream, step.value, chain.max_depth, stop, statistics)
        if is_set(stop):  # The trajectory may have been cut short.
            break
        _write_row(chain.positions, chain.iterations, integrator.current, dimension)
        if chain.gradients:
            _write_row(
                chain.gradients, chain.iterations, row(integrator.current, GRADIENT, integrator.width), dimension
            )
        chain.iterations += 1
        chain.duration, chain.next_duration = chain.next_duration, chain.duration
        if chain.tunes:
            statistics.acceptance = trajectory.whole_step_acceptance
            tune_step_size(step, statistics.acceptance, chain.is_climbing, integrator.num_stages)
    if chain.tunes:
        settle_step_size(step)


@inlined
def _write_row(matrix: Address, index: int, vector: Address, dimension: int) -> None:
    out = doubles(matrix + index * dimension * DOUBLE_BYTES)
    for i in range(dimension):
        out[i] = doubles(vector)[i]
