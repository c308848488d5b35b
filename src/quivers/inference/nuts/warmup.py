"""The course of warm-up: windows that each end in a new metric, and then the step size alone.

All chains run a window, and those that are alike then pool their points for one metric, step size and set of jumps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quivers.inference.nuts import fisher
from quivers.inference.nuts.jumps import useful_jumps, with_new_jumps
from quivers.inference.nuts.metric import MOST_DIRECTIONS, Metric, step_cost
from quivers.inference.nuts.sampler import ChainState, NUTSKernel, Stage
from quivers.inference.nuts.step_size import Integrators, is_longest
from quivers.inference.nuts.swaps import NO_SWAPS, choose_swaps, useful_swaps
from quivers.inference.nuts.warps import FITTING_COST, MOST_WARPS, NO_WARPS, estimate_warps, warped

_FIRST_WINDOW, _GROWTH = 10, 2.0
# The end of warm-up is left to the step size: a share of a given length, or else so many points over all chains.
_FINAL_SHARE, _SHORTEST_FINAL = 0.15, 10
_FINAL_POINTS, _FINAL_LENGTHS, _MOST_FINAL_WINDOWS = 100, (20, 80), 4
_WINDOW_COST = 2e7  # Of the Python around a window. Iterations that cost less than this are as good as free.
_USUAL_LENGTH, _LONGEST = 150, 1000
_EARLY_DEPTH, _EARLY_ITERATIONS, _ENOUGH_DEPTH = 5, 50, 8
_FEWEST_TO_SETTLE = 100  # Points in a window, over all chains.
_SHORTEST_WITH_SWAPS = 250  # An element gets swaps only once a chain has seen it stand out.
# A settled window has no more drift in log density, in standard deviations, nor change in log step size or log scale.
_DRIFT, _STEP_GROWTH, _SCALE_CHANGE = 0.8, 0.2, 0.4
_PATIENCE = 200  # After so many iterations, those limits have doubled.
_SLOW_MOVE = 0.4  # A mean squared move, as a share of the variance. Independent draws have 2.
_HISTORY_DOUBLES, _SHORTEST_HISTORY = 2**22, 64
_SAMPLING_HORIZON = 1000  # The draws that the last metric serves. Fixed, so that a longer run starts the same.
# An estimate may cost a small share of the work to come, and a larger share of what it might save.
_SHARE, _SAVING_SHARE = 0.004, 0.2
_ONE_LOOK, _LOOK_SHARE = 20, 0.1  # The last estimate seeks so many directions, if they cost less than this share.
_ORDINARY_STEPS = 3.5  # A draw from a standard normal in d dimensions takes about this times d^(1/4).
_WARPING_SHARE = 0.15  # Of the work to come, for seeking warps.
_STEP_MISFIT = 3.0  # A chain keeps its own step size if it is this far from its pool's.


class Warmup:
    """`stage` is the next window, or None once warm-up is over. It holds plain data alone.

    `history` has each chain's recent points, of shape (2, count, dimension): positions, then gradients.
    Swaps are sought in the `plates`, if the caller gives any.
    """

    def __init__(self, kernel: NUTSKernel, cost: float, num_chains: int, dimension: int, length: int | None) -> None:
        self.kernel, self.cost, self.dimension, self.length = kernel, cost, dimension, length
        self.iterations, self.steps_per_draw = 0, _ORDINARY_STEPS * (1 + dimension) ** 0.25
        self.history = [np.empty((2, 0, dimension))] * num_chains
        self.pools = [list(range(num_chains))]
        # For each chain: the iterations since it climbed, and the rank of its last estimate, in any coordinates.
        self._ages, self._ranks = np.zeros((2, num_chains), int)
        self._highest, self._step_sizes = np.full((2, num_chains), np.nan)
        self._final_windows, self._integrators = 0, Integrators(num_chains)
        self.plates: Sequence[np.ndarray] = ()
        self._warps, self._swaps = NO_WARPS, NO_SWAPS
        self._num_warped = 0  # The most so far.
        self.is_climbing = True
        self.stage: Stage | None = None
        if length is None or length >= _FIRST_WINDOW + _SHORTEST_FINAL:
            self.stage = replace(self._window(_FIRST_WINDOW), searches=False)
        elif length:
            self.stage = Stage(length, kernel.max_tree_depth, tunes=True, is_climbing=True)

    @property
    def estimates_metric(self) -> bool:
        """Whether the next window ends in a new metric."""
        return self.stage is not None and self.stage.may_climb

    @property
    def expected(self) -> int:
        """A guess at the iterations to come."""
        return 0 if self.stage is None else max((self.length or _USUAL_LENGTH) - self.iterations, self.stage.length)

    @property
    def capacity(self) -> int:
        """The most points that are kept of a chain."""
        return max(_SHORTEST_HISTORY, _HISTORY_DOUBLES // max(self.dimension, 1))

    @np.errstate(all="ignore")
    def adapt(self, states: list[ChainState], points: np.ndarray, statistics: np.ndarray) -> list[ChainState]:
        """Learn from the window just run, and plan the next."""
        stage = self.stage
        assert stage is not None
        self.iterations += stage.length
        self.steps_per_draw = statistics["num_steps"].mean()
        if not self.estimates_metric:
            self._final_windows += 1
            states, swaps = self._with_pooled_tuning(states), useful_swaps([state.swaps for state in states])
            states = [replace(state, swaps=swaps) for state in states]
            changed = self._with_integrators(states)
            self.stage = None if self._is_tuned(states, changed, statistics) else replace(stage, searches=False)
            return changed if self.stage else states

        has_climbed = self._remember(points, statistics["log_density"])
        moments = self._moments(states)
        self.is_climbing = 2 * has_climbed.sum() >= len(states)
        states = self._with_pooled_tuning(states)
        is_settled = self._is_settled(states, moments[1], statistics) and not has_climbed.any()
        self.stage = self._next_window(_FIRST_WINDOW if self.is_climbing else int(_GROWTH * stage.length), is_settled)
        return self._with_new_metrics(self._with_integrators(states), *moments)

    @np.errstate(all="ignore")
    def resume(
        self, kernel: NUTSKernel, cost: float, states: list[ChainState], history: list[np.ndarray], is_settled: bool
    ) -> list[ChainState]:
        """Go on with another kernel or density, and a metric from these points. If warm-up was over, it reopens."""
        window = self.stage.length if self.stage is not None and self.estimates_metric else 2 * _FIRST_WINDOW
        if self.stage is None:
            self.length, self.is_climbing = None, False
        self.kernel, self.cost, self.dimension, self.history = kernel, cost, history[0].shape[2], history
        self._highest[:] = self._step_sizes[:] = np.nan
        self._final_windows, self._warps = 0, NO_WARPS
        self.stage = self._next_window(window, is_settled)
        return self._with_new_metrics(states, *self._moments(states))

    def forget_points(self) -> None:
        """Once it is over. Among many coordinates, they would take a fifth as much memory as the draws."""
        if self.stage is None:
            self.history = [np.empty((2, 0, self.dimension))] * len(self.history)

    def move_chain(self, chain: int, onto: int) -> None:
        self.history[chain] = self.history[onto]
        self._ages[chain] = 0  # The next window replaces the copies, which would pass for held-out points.
        for each in self._ranks, self._highest, self._step_sizes:
            each[chain] = each[onto]
        pools = ([each for each in pool if each != chain] + [chain] * (onto in pool) for pool in self.pools)
        self.pools = [pool for pool in pools if pool]

    # The windows

    def _window(self, length: int) -> Stage:
        """Early trajectories are kept short: a better metric is a cheaper way to cover the distance."""
        early = float(_EARLY_ITERATIONS)
        if self.kernel.metric != "diagonal" and self.dimension <= MOST_DIRECTIONS:
            early = max(early, 2.0 * self.dimension / len(self.history))
        depth = _EARLY_DEPTH + max(0, 1 + math.floor(math.log(max(self.iterations, 1) / early, _GROWTH)))
        depth = min(depth, self.kernel.max_tree_depth)
        return Stage(length, depth, searches=True, tunes=True, is_climbing=self.is_climbing, may_climb=True)

    def _next_window(self, length: int, is_settled: bool) -> Stage:
        length = min(length, self.capacity)
        if self.length is None:
            cheap = _WINDOW_COST / (self.steps_per_draw * step_cost(self.cost, self.dimension))
            final = math.ceil(np.clip(max(_FINAL_POINTS, cheap) / len(self.history), *_FINAL_LENGTHS))
            room = 0 if is_settled else _LONGEST - final - self.iterations
        else:
            room = self.length - max(_SHORTEST_FINAL, int(_FINAL_SHARE * self.length)) - self.iterations
            final = self.length - self.iterations
        if room <= 0:
            return Stage(final, self.kernel.max_tree_depth, searches=True, tunes=True, is_climbing=self.is_climbing)
        return self._window(length if 2 * length <= room else room)

    def _is_settled(self, states: list[ChainState], variances: np.ndarray, statistics: np.ndarray) -> bool:
        """Whether the window just run found little to change. The longer the next would be, the more it must gain."""
        step_sizes = np.array([state.step_size for state in states])
        before, self._step_sizes = self._step_sizes, step_sizes
        if self.length is not None or statistics.size < _FEWEST_TO_SETTLE:
            return False
        if len(self._swaps) and self.iterations < _SHORTEST_WITH_SWAPS:
            return False
        tolerance, log_density = 1.0 + self.iterations / _PATIENCE, statistics["log_density"]
        half = log_density.shape[1] // 2
        drift = abs((log_density[:, -half:] - log_density[:, :half]).mean()) / log_density.std(axis=1).mean()
        # A step size that has grown may grow again, unless it is near that of a standard normal.
        growth = np.fmin(np.log(step_sizes / before), np.log(self.dimension**-0.25 / step_sizes)).mean()
        steps = (statistics["num_steps"].mean(axis=1) / [state.num_stages for state in states]).mean()
        if drift > _DRIFT * tolerance or growth > _STEP_GROWTH * tolerance or self._was_cut_short(variances, steps):
            return False
        for pool in self.pools:
            scales = states[pool[0]].metric.scales
            change = np.log(fisher.estimate_scales(variances[pool].mean(axis=0), scales) / scales)
            if np.abs(change).max() > _SCALE_CHANGE * tolerance:
                return False
        return True

    def _was_cut_short(self, variances: np.ndarray, steps: float) -> bool:
        """Whether the limit on depth left some coordinate to a slow random walk, which understates its scale."""
        assert self.stage is not None
        depth = self.stage.max_depth
        if depth >= min(_ENOUGH_DEPTH, self.kernel.max_tree_depth) or steps < 0.75 * 2**depth:
            return False
        moves = sum(np.square(np.diff(warped(self._warps, points)[0], axis=0)).mean(axis=0) for points in self.history)
        return bool((moves < _SLOW_MOVE * variances[:, 0].sum(axis=0)).any())

    def _is_tuned(self, states: list[ChainState], changed: list[ChainState], statistics: np.ndarray) -> bool:
        """Dual averaging that starts far from its goal has a mean acceptance that misses the target."""
        if self.length is not None or self._final_windows >= _MOST_FINAL_WINDOWS:
            return True
        if any(state.num_stages != other.num_stages for state, other in zip(states, changed, strict=True)):
            return False
        if all(is_longest(state.step_size, state.num_stages) for state in states):
            return True
        return 0.6 < (1.0 - statistics["acceptance"].mean()) / (1.0 - self.kernel.target_accept) < 1.4

    # The points

    def _remember(self, points: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        """Return which chains are still climbing towards the typical set, so that what they saw before is stale."""
        length, highest = points.shape[2], log_density.max(axis=1)
        before = np.where(np.isnan(self._highest), log_density[:, 0], self._highest)
        has_climbed = highest - before > 20.0 + 5.0 * math.sqrt(self.dimension)
        self._highest, self._ages = np.maximum(highest, before), np.where(has_climbed, 0, self._ages + length)
        for chain, age in enumerate(self._ages.tolist()):
            count = min(max(length, age * 3 // 4), self.capacity)
            older = self.history[chain][:, max(self.history[chain].shape[1] + length - count, 0) :]
            self.history[chain] = np.concatenate([older, points[chain][:, -count:]], axis=1)
        return has_climbed

    def _moments(self, states: list[ChainState]) -> tuple[np.ndarray, np.ndarray]:
        """Find the pools. Return each chain's weight in its own, and the weighted variances of its warped points."""
        deviations = (fisher.centred(warped(self._warps, points)) for points in self.history)
        variances = np.array([np.einsum("kni,kni->ki", each, each) / each.shape[1] for each in deviations])
        pools = fisher.find_pools(variances, np.array([state.metric.scales for state in states]))
        self.pools = [pool for pool, _ in pools]
        weights = np.empty(len(states))
        for pool, of_pool in pools:
            weights[pool] = of_pool
        return weights, variances * weights[:, None, None]

    def _deviations(self, weights: dict[int, float]) -> np.ndarray:
        """The points of these chains end to end: warped, centred on each chain's mean, and weighted."""
        ends = np.cumsum([self.history[chain].shape[1] for chain in weights])
        deviations = np.empty((2, ends[-1], self.dimension))
        for out, (chain, weight) in zip(np.split(deviations, ends[:-1], 1), weights.items(), strict=True):
            np.multiply(fisher.centred(warped(self._warps, self.history[chain])), math.sqrt(weight), out)
        return deviations

    # What the pools share

    def _with_pooled_tuning(self, states: list[ChainState]) -> list[ChainState]:
        states = list(states)
        for pool in self.pools:
            logs = {chain: math.log(states[chain].step_size) for chain in pool}
            middle = sorted(logs.values())[len(pool) // 2]
            alike = {chain: each for chain, each in logs.items() if abs(each - middle) < math.log(_STEP_MISFIT)}
            shared, jumps = sum(alike.values()) / len(alike), useful_jumps([states[chain].jumps for chain in pool])
            for chain in pool:
                step_size = math.exp(shared if chain in alike else logs[chain])
                states[chain] = replace(states[chain], step_size=step_size, jumps=jumps)
        return states

    def _with_integrators(self, states: list[ChainState]) -> list[ChainState]:
        setting = self.dimension, self.kernel.target_accept, self.is_climbing
        return [
            replace(state, num_stages=self._integrators.choose(chain, state.step_size, state.num_stages, *setting))
            for chain, state in enumerate(states)
        ]

    def _with_new_metrics(
        self, states: list[ChainState], weights: np.ndarray, variances: np.ndarray
    ) -> list[ChainState]:
        states, was_warped = list(states), len(self._warps)
        may_jump = self.kernel.jumps and not self.is_climbing
        self._swaps = choose_swaps(self.plates, [points[0] for points in self.history]) if may_jump else NO_SWAPS
        self._warps = self._new_warps()
        if was_warped or len(self._warps):
            weights, variances = self._moments(states)
        for pool in self.pools:
            first, pooled = states[pool[0]], variances[pool].mean(axis=0)
            metric, jumps = Metric.diagonal(fisher.estimate_scales(pooled, first.metric.scales)), first.jumps
            if self.kernel.metric != "diagonal" and (pooled > 0).all():
                rank = max(int(self._ranks[pool].max()), len(first.metric.eigenvalues))
                metric = self._with_directions(metric, rank, {chain: weights[chain] for chain in pool})
                self._ranks[pool] = len(metric.eigenvalues)
            if may_jump:
                jumps = with_new_jumps(jumps, [self.history[chain][0] for chain in pool], pooled, self.steps_per_draw)
            metric = replace(metric, warps=self._warps)
            for chain in pool:
                states[chain] = replace(states[chain], metric=metric, jumps=jumps, swaps=self._swaps)
        return states

    def _new_warps(self) -> np.ndarray:
        """From the largest pool. All chains share them, so that their variances can be compared."""
        most = max(self._num_warped, min(int(_WARPING_SHARE * self._work_to_come / FITTING_COST), MOST_WARPS))
        if self.kernel.metric != "auto" or self.is_climbing or not most:
            return NO_WARPS
        bimodal = np.append(self._swaps["first"], self._swaps["second"])
        warps = estimate_warps([self.history[chain] for chain in max(self.pools, key=len)], most, bimodal)
        self._num_warped = max(self._num_warped, len(warps))
        return warps

    @property
    def _work_to_come(self) -> float:
        """That of all chains, under the next metric."""
        assert self.stage is not None
        horizon = _SAMPLING_HORIZON
        if self.estimates_metric:  # Another estimate will follow.
            horizon = min(horizon, 5 * (self.iterations + self.stage.length))
        return len(self.history) * horizon * self.steps_per_draw * step_cost(self.cost, self.dimension)

    def _with_directions(self, metric: Metric, rank: int, weights: dict[int, float]) -> Metric:
        """Estimate as many as are worth the cost, for a pool whose last metric had `rank` of them."""
        count, dimension = sum(self.history[chain].shape[1] for chain in weights), self.dimension
        work, choice = self._work_to_come * len(weights) / len(self.history), self.kernel.metric

        def affordable(saving: float) -> int:
            budget = work * (_SHARE + _SAVING_SHARE * max(0.0, 1.0 - 1.0 / saving))
            return fisher.affordable_size(count, dimension, budget if choice == "auto" else math.inf)

        size = affordable(self.steps_per_draw / (_ORDINARY_STEPS * dimension**0.25))
        if rank:
            size = max(size, min(max(3 * rank, _ONE_LOOK), fisher.affordable_size(count, dimension, math.inf)))
        elif not self.estimates_metric:  # One slow direction can ruin the draws without lengthening trajectories.
            size = max(size, min(_ONE_LOOK, fisher.affordable_size(count, dimension, _LOOK_SHARE * work)))
        while size:
            metric, saving = fisher.estimate_metric(self._deviations(weights), metric.scales, size, choice, self.cost)
            # If many of the directions were of use there may be more, and what these save pays for the search.
            larger = affordable(saving) if 4 * len(metric.eigenvalues) >= size else 0
            size = larger if larger > 1.5 * size else 0
        return metric
