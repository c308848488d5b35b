"""A run of several chains, which can be inspected between stages and carried on, and the draws that come out of it."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from quivers.backends.native.function import one_blas_thread
from quivers.errors import InferenceError
from quivers.inference.nuts.fisher import guess_scales
from quivers.inference.nuts.jumps import NO_JUMPS
from quivers.inference.nuts.metric import Metric, step_cost
from quivers.inference.nuts.sampler import STATISTICS, UNTIMED, ChainState, CompiledDensity, NUTSKernel, Output, Stage
from quivers.inference.nuts.threads import Engine, Monitor, Threads
from quivers.inference.nuts.warmup import Warmup
from quivers.util import require_count

# Under a deadline chains take turns of about so many operations, so that it finds them all equally far on.
_TURN = 1e9
# A turn lasts as long as its slowest chain, so it may be this many times longer to even out a few draws' trees.
_LONGEST_TURN, _FEW_DRAWS = 16, 8


@dataclass(frozen=True, eq=False)
class Tuning:
    """Chains that have warmed up, as another run needs them to go on."""

    kernel: NUTSKernel
    states: tuple[ChainState, ...]
    steps_per_draw: float


@dataclass(frozen=True, eq=False)
class Chains:
    """The draws after warm-up. `positions` has shape (chains, draws, dimension), and each statistic (chains, draws).

    `acceptance` is the mean acceptance probability along a draw's trajectory. `step_size` and `metrics` have one entry
    for each chain. `num_gradients` counts all chains, with their warm-up. A run that was `interrupted` by Ctrl-C, or
    `timed_out` at its deadline, may hold fewer chains and draws than were asked for, or no draws at all.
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
    timed_out: bool = False
    # After the last draw, if all the chains are here and have warmed up.
    tuning: Tuning | None = None
    # Whether the positions have been mapped to the program's own coordinates, from those that were sampled.
    are_plain: bool = False

    def only(self, chosen: np.ndarray) -> Chains:
        """The chains for which `chosen` is true."""
        arrays: dict[str, Any] = {name: x[chosen] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays, metrics=tuple(itertools.compress(self.metrics, chosen)), tuning=None)


class ChainRun:
    """Chains that warm up together, a window at a time, and then draw for as long as they are asked to.

    Warm-up takes `num_warmup` iterations, or with None, ends when it has settled. `metric` is a first guess. Once
    Ctrl-C or the deadline has stopped the run, it does nothing more. Use it in a `with` statement.
    """

    def __init__(
        self,
        engine: Engine,
        monitor: Monitor,
        starts: np.ndarray,
        seed: int,
        num_warmup: int | None = None,
        metric: Metric | None = None,
    ) -> None:
        self.engine, self.monitor = engine, monitor
        self.warmup = Warmup(engine.kernel, engine.cost, len(starts), starts.shape[1], num_warmup)
        self._needs_scales = metric is None
        self.durations = UNTIMED  # Of the draws.
        # What the caller will need for each draw of all chains, once they stop. The deadline comes that much sooner.
        self.seconds_for_each_draw = 0.0
        metric, step_size = metric or Metric.diagonal(np.ones(starts.shape[1])), engine.kernel.step_size or 0.0
        words = np.random.SeedSequence(int(seed) % 2**64).generate_state(3 * len(starts), np.uint64)
        self.states = [
            ChainState(start, (*stream, 0), step_size, metric, NO_JUMPS)
            for start, stream in zip(starts, words.reshape(-1, 3).tolist(), strict=True)
        ]
        self.discard_draws()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.engine.close()
        self.monitor.close()

    @property
    def kernel(self) -> NUTSKernel:
        return self.engine.kernel

    @property
    def is_stopped(self) -> bool:
        return bool(self.monitor.stop[0])

    @property
    def is_warming_up(self) -> bool:
        return self.warmup.stage is not None and not self.is_stopped

    @property
    def num_draws(self) -> int:
        """In each chain."""
        return min(self._lengths)

    @property
    def num_warmup(self) -> int:
        """The iterations that are not draws. A stop finds the chains at different draws, but these are the same."""
        return max(self.states[0].iterations - self._lengths[0], 0)

    @property
    def num_gradients(self) -> int:
        return sum(state.num_gradients for state in self.states)

    @property
    def tuning(self) -> Tuning | None:
        is_tuned = self.warmup.stage is None
        return Tuning(self.kernel, tuple(self.states), float(self.warmup.steps_per_draw)) if is_tuned else None

    def warm_up_window(self) -> Chains:
        """Run the next window, adapt to it, and return its iterations."""
        stage, count, dimension = self.warmup.stage, len(self.states), len(self.states[0].position)
        assert stage is not None
        self.monitor.enter("Warm-up")
        points, statistics = np.empty((count, 2, stage.length, dimension)), np.zeros((count, stage.length), STATISTICS)
        with self.engine.running(), one_blas_thread():  # Its rounding would depend on how many threads it had.
            if self._needs_scales and self.warmup.estimates_metric:
                self._guess_scales()
            self._needs_scales = False
            done = self._advance(stage, [Output(x, each, g) for (x, g), each in zip(points, statistics, strict=True)])
            if not self.is_stopped:
                self.states = self.warmup.adapt(self.states, points, statistics)
        return self._gather(points[:, 0], statistics, done)

    def draw(self, count: int) -> Chains:
        """Finish warm-up, add `count` draws to each chain, and return all the draws so far."""
        goal = self.num_draws + count
        with self.engine.running(), one_blas_thread():
            self.monitor.expect(len(self.states) * (self.states[0].iterations + self.warmup.expected + count))
            while self.is_warming_up:
                self.warm_up_window()
            self.warmup.forget_points()
            # Room that grows is left half as large again, so that copying is linear in the draws. Unused, it is free.
            if goal > (room := self._positions.shape[1]):
                self.reserve(goal * 3 // 2 if room else goal)
            self.monitor.enter("Sampling")
            while (begin := self.num_draws) < goal and not self.is_stopped:
                stage = Stage(
                    min(goal - begin, self._turn_length()), self.kernel.max_tree_depth, durations=self.durations
                )
                new = np.s_[:, begin : begin + stage.length]
                rows = zip(self._positions[new], self._statistics[new], strict=True)
                done = self._advance(stage, [Output(*each) for each in rows])
                self._lengths = [begin + each for each in done]
                self.monitor.reserved = self.seconds_for_each_draw * self.num_draws
        return self.chains()

    def chains(self) -> Chains:
        """The draws so far. The positions are not copied, and later draws leave them as they are."""
        chains = self._gather(self._positions, self._statistics, self._lengths)
        return replace(chains, tuning=self.tuning) if len(chains.positions) == len(self.states) else chains

    def discard_draws(self) -> None:
        count, dimension = len(self.states), len(self.states[0].position)
        self._positions, self._statistics = np.empty((count, 0, dimension)), np.zeros((count, 0), STATISTICS)
        self._lengths, self.monitor.reserved = [0] * count, 0.0

    def move_chain(self, chain: int, onto: int) -> None:
        """In warm-up, put a chain where another is, with its tuning and recent points. It keeps its random stream."""
        own = self.states[chain]
        self.states[chain] = replace(
            self.states[onto], stream=own.stream, iterations=own.iterations, num_gradients=own.num_gradients
        )
        self.warmup.move_chain(chain, onto)

    def _advance(self, stage: Stage, outputs: list[Output]) -> list[int]:
        """Return how many iterations each chain finished."""
        before = [state.iterations for state in self.states]
        self.monitor.expect(sum(before) + len(before) * stage.length)
        self._run_stage(stage, outputs)
        self.monitor.show(sum(state.iterations for state in self.states))
        return [state.iterations - each for state, each in zip(self.states, before, strict=True)]

    def _run_stage(self, stage: Stage, outputs: list[Output]) -> None:
        self.states = self.engine.advance(self.states, stage, outputs)

    def _guess_scales(self) -> None:
        nowhere = Output(np.empty(0), np.empty(0, STATISTICS))
        self._advance(Stage(0, 1), [nowhere] * len(self.states))
        self.states = [
            state if state.gradient is None else replace(state, metric=Metric.diagonal(guess_scales(state.gradient)))
            for state in self.states
        ]

    def _turn_length(self) -> int:
        if not self._takes_turns:
            return self._positions.shape[1]
        work = self.warmup.steps_per_draw * step_cost(self.engine.cost, len(self.states[0].position))
        return max(math.ceil(_TURN / work), min(_FEW_DRAWS, int(_LONGEST_TURN * _TURN / work)))

    @property
    def _takes_turns(self) -> bool:
        return self.monitor.deadline < math.inf

    def reserve(self, length: int) -> None:
        """Make room for so many draws in each chain. Positions that fill their room need no copy to become a result."""
        (count, room, dimension), used = self._positions.shape, max(self._lengths)
        if length > room:
            positions, statistics = np.empty((count, length, dimension)), np.zeros((count, length), STATISTICS)
            positions[:, :used], statistics[:, :used] = self._positions[:, :used], self._statistics[:, :used]
            self._positions, self._statistics = positions, statistics

    def _gather(self, positions: np.ndarray, statistics: np.ndarray, lengths: list[int]) -> Chains:
        kept, length = list(range(len(lengths))), min(lengths)
        if self.monitor.interrupted or (self.is_stopped and not length):
            kept, length = _largest_rectangle(lengths, [index for index in kept if self.states[index].num_gradients])
        rows = kept if len(kept) < len(lengths) else slice(None)  # A slice spares a copy of all the draws.
        return Chains(
            positions=positions[rows, :length],
            **{name: statistics[name][rows, :length].copy() for name in STATISTICS.names or ()},
            step_size=np.array([self.states[index].step_size for index in kept]),
            metrics=tuple(self.states[index].metric for index in kept),
            num_gradients=self.num_gradients,
            interrupted=self.monitor.interrupted,
            timed_out=self.monitor.timed_out,
            tuning=None,
            are_plain=False,
        )


def run_chains(
    density: CompiledDensity,
    kernel: NUTSKernel,
    starts: np.ndarray,
    num_warmup: int | None,
    num_samples: int,
    seed: int,
    num_threads: int | None = None,
    progress: bool | None = None,
) -> Chains:
    """Run one chain from each row of `starts`, where the density must be finite.

    With None for `num_warmup`, warm-up ends when it has settled. The draws depend on `seed` but not on `num_threads`,
    which defaults to the number of usable cores. By default a progress bar shows when stderr is a terminal. Ctrl-C
    returns the finished draws.
    """
    require_count("dimension", density.dimension, 1)
    require_count("num_samples", num_samples, 1)
    starts, monitor = check_run(starts, density.dimension, num_warmup, num_threads), Monitor(progress)
    with ChainRun(Threads(density, kernel, monitor, num_threads), monitor, starts, seed, num_warmup) as run:
        return run.draw(num_samples)


def check_run(starts: np.ndarray, dimension: int, num_warmup: int | None, num_threads: int | None) -> np.ndarray:
    """Return the starts as floats."""
    if num_warmup is not None:
        require_count("num_warmup", num_warmup, 0)
    if num_threads is not None:
        require_count("num_threads", num_threads, 1)
    starts = np.array(starts, dtype=np.float64)
    if starts.ndim != 2 or len(starts) == 0 or starts.shape[1] != dimension:
        raise InferenceError(f"The starting points must have shape (chains, {dimension}), not {starts.shape}.")
    if not np.isfinite(starts).all():
        raise InferenceError("The starting points must be finite.")
    return starts


def _largest_rectangle(finished: list[int], started: list[int]) -> tuple[list[int], int]:
    """The chains, and the length common to them, that keep the most draws. Ties go to more chains."""
    choices = (([index for index in started if finished[index] >= length], length) for length in set(finished))
    return max(choices, key=lambda choice: (len(choice[0]) * choice[1], len(choice[0])))
