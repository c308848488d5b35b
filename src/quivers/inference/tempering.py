"""The evidence, or the mass of one region, with its error: by tempering between the posterior and a normal.

The normal q is fitted to half of the posterior's draws. Its own draws are annealed to the posterior p through the
densities q^(1 − β) p^β (Neal, 2001), and the other half of the posterior's are annealed back. The two sets of log
weights meet at the log mass (Bennett, 1976). With no temperature between the ends this is bridge sampling (Meng and
Wong, 1996), which is enough for most posteriors. Temperatures are added only while the error asks for them.

The temperature never enters the compiled density, so nothing more is compiled.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quivers.backends.native.function import one_blas_thread
from quivers.inference.diagnostics import ess_bulk
from quivers.inference.journal import remembered
from quivers.inference.pathfinder import Normals
from quivers.inference.posterior import Posterior

# For each row of positions, whether it lies in the region.
Region = Callable[[np.ndarray], np.ndarray]

# Each run anneals so many draws each way. The normal is fitted to at most so many.
_PARTICLES, _MOST_FITTED = 500, 4000
# Each try has between these multiples of the last one's temperatures.
_MORE_TEMPERATURES = (3, 16)
# A move turns the normal's draws by a quarter of a circle, in enough steps to be accepted this often, up to so many.
_ACCEPTANCE, _MOST_STEPS, _SHORTEST_STEP, _TRIAL_PARTICLES = 0.6, 8, 1e-3, 64
# Past this error, the estimate rests on a handful of draws.
_THIN = 0.3
_FEWEST_FOR_ESS, _BISECTIONS = 20, 60


@dataclass(frozen=True)
class Evidence:
    """The log of the density's integral, and each independent run's own estimate of it."""

    log_mass: float
    by_run: np.ndarray
    # The standard error if the runs' draws are right, which is all that more temperatures can lessen.
    bridge_error: float
    num_gradients: int

    @property
    def error(self) -> float:
        """The standard error, which is larger if the runs disagree."""
        if len(self.by_run) < 2:
            return self.bridge_error
        with np.errstate(invalid="ignore"):
            between = np.nan_to_num(self.by_run.std(ddof=1) / math.sqrt(len(self.by_run)), nan=math.inf)
        return max(self.bridge_error, float(between))


@remembered
def estimate_evidence(
    posterior: Posterior,
    runs: Sequence[np.ndarray],
    seed: int,
    *,
    tolerance: float = 0.02,
    most_gradients: float = 1e6,
    deadline: float = math.inf,
    region: Region | None = None,
    guide: np.ndarray | None = None,
) -> Evidence:
    """`runs` are the positions of independent chains in one mode, or those of them that lie in the `region`.

    It aims at an error of `tolerance`. Any positions in `guide` also help to fit the normal.
    """
    fitted = np.concatenate([*(run[: len(run) // 2] for run in runs), *([] if guide is None else [guide])])
    held_out = [_thinned(run[len(run) // 2 :], _PARTICLES) for run in runs]
    with np.errstate(all="ignore"), one_blas_thread():
        fitted = _thinned(fitted, _MOST_FITTED)
        path = TemperedPath(posterior, fit_normal(fitted), np.random.default_rng(seed), deadline, region)
        found, temperatures = path.estimate(held_out, 1), 1
        if found.bridge_error > tolerance:
            path.tune(_thinned(fitted, _TRIAL_PARTICLES))
        cost = path.num_steps * (len(runs) * _PARTICLES + sum(map(len, held_out)))
        while found.bridge_error > tolerance and time.monotonic() < deadline:
            # The variance falls in proportion to the number of temperatures, once there are enough.
            wanted = temperatures * np.clip((found.bridge_error / tolerance) ** 2, *_MORE_TEMPERATURES)
            more = int(min(wanted, (most_gradients - path.num_gradients) / cost))
            if more < 2 * temperatures:
                break
            found, temperatures = path.estimate(held_out, more), more
    return replace(found, num_gradients=path.num_gradients)


def fit_normal(positions: np.ndarray) -> Normals:
    """It keeps only the correlations that chance would not give so few draws (Marchenko and Pastur, 1967)."""
    (count, size), mean = positions.shape, positions.mean(0)
    scales = np.maximum(positions.std(0), np.spacing(np.abs(mean)))
    _, stretches, directions = np.linalg.svd((positions - mean) / scales / math.sqrt(count), full_matrices=False)
    # A chain's draws count as half as many independent ones.
    is_kept = (np.abs(stretches - 1) > math.sqrt(2 * size / count)) & (stretches > 1e-12)
    stretches, directions = stretches[is_kept], directions[is_kept]
    others = size - len(stretches)
    across = math.sqrt(max(size - (stretches**2).sum(), 1e-12) / others) if others else 1.0
    return Normals(mean, scales * across, directions, stretches / across)


class TemperedPath:
    """The densities from a normal to the posterior. Particles are rows of that normal's standard noise."""

    def __init__(
        self,
        posterior: Posterior,
        normal: Normals,
        random: np.random.Generator,
        deadline: float = math.inf,
        region: Region | None = None,
    ) -> None:
        self.posterior, self.normal, self.random, self.deadline, self.region = (
            posterior,
            normal,
            random,
            deadline,
            region,
        )
        self.step_size, self.num_steps = math.pi / 2, 1
        self.num_gradients = 0

    def tune(self, positions: np.ndarray) -> None:
        """Choose one step for all temperatures, as the two directions must make the same moves."""
        noise = self.normal.noise(positions)
        here = self.log_ratio(noise)
        while self.step_size > _SHORTEST_STEP and time.monotonic() < self.deadline:
            if (self.move(noise, *here, 1.0)[0] != noise).any(1).mean() >= _ACCEPTANCE:
                return
            self.step_size, self.num_steps = self.step_size / 2, min(2 * self.num_steps, _MOST_STEPS)

    def estimate(self, runs: Sequence[np.ndarray], num_temperatures: int) -> Evidence:
        # They close up at both ends, where one density's tails are new to the other's draws.
        betas = np.sin(np.linspace(0, math.pi / 2, num_temperatures + 1)) ** 2
        forward = [self._anneal(self.random.standard_normal((_PARTICLES, run.shape[1])), betas) for run in runs]
        backward = [-self._anneal(self.normal.noise(run), betas[::-1]) for run in runs]
        log_mass, error = bridge(np.concatenate(forward), backward)
        by_run = np.array([_bridge(*each) for each in zip(forward, backward, strict=True)])
        return Evidence(log_mass, by_run, error, self.num_gradients)

    def log_ratio(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log p − log q, which is −∞ outside the region, and its gradient in the noise."""
        normal, positions = self.normal, self.normal.positions(noise)
        self.num_gradients += len(noise)
        heights, gradients = self.posterior.evaluate(positions)
        is_inside = np.isfinite(heights + gradients.sum(1))
        if self.region is not None:
            is_inside &= self.region(positions)
        gradients = gradients * normal.scales
        gradients += (gradients @ normal.directions.T * (normal.stretches - 1)) @ normal.directions
        ratios = np.where(is_inside, heights - normal.log_density(noise), -math.inf)
        return ratios, np.where(is_inside[:, None], gradients + noise, 0.0)

    def move(
        self, noise: np.ndarray, ratios: np.ndarray, gradients: np.ndarray, beta: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A Hamiltonian move that keeps q^(1 − β) p^β. The normal's part of the motion is a rotation, and exact."""
        momenta = self.random.standard_normal(noise.shape)
        energy = 0.5 * (noise**2 + momenta**2).sum(1) - beta * ratios
        steps = self.step_size * self.random.uniform(0.5, 1.0, (len(noise), 1))
        new, new_ratios, new_gradients = noise, ratios, gradients
        for _ in range(self.num_steps):
            momenta = momenta + 0.5 * steps * beta * new_gradients
            new, momenta = np.cos(steps) * new + np.sin(steps) * momenta, np.cos(steps) * momenta - np.sin(steps) * new
            new_ratios, new_gradients = self.log_ratio(new)
            momenta += 0.5 * steps * beta * new_gradients
        new_energy = 0.5 * (new**2 + momenta**2).sum(1) - beta * new_ratios
        is_taken = np.log(self.random.random(len(noise))) < energy - new_energy
        rows = is_taken[:, None]
        return (
            np.where(rows, new, noise),
            np.where(is_taken, new_ratios, ratios),
            np.where(rows, new_gradients, gradients),
        )

    def _anneal(self, noise: np.ndarray, betas: np.ndarray) -> np.ndarray:
        """Each particle's log weight. Past the deadline the moves are left out, which only widens the error."""
        if not len(noise):
            return np.empty(0)
        ratios, gradients = self.log_ratio(noise)
        weights = (betas[1] - betas[0]) * ratios
        for beta, change in zip(betas[1:-1], np.diff(betas)[1:], strict=True):
            if time.monotonic() < self.deadline:
                noise, ratios, gradients = self.move(noise, ratios, gradients, beta)
            weights += change * ratios
        return weights


@np.errstate(all="ignore")
def bridge(forward: np.ndarray, runs: Sequence[np.ndarray]) -> tuple[float, float]:
    """The log ratio of two densities' masses and its error, from their log ratio at the draws of each."""
    log_mass = _bridge(forward, np.concatenate(runs))
    return log_mass, _bridge_error(forward, runs, log_mass)


def _thinned(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: max(-(-len(rows) // most), 1)]


def _log_mean_exp(values: np.ndarray) -> float:
    return float(np.logaddexp.reduce(values)) - math.log(len(values))


def _overlaps(forward: np.ndarray, backward: np.ndarray, log_mass: float) -> tuple[np.ndarray, np.ndarray]:
    """For each particle, the chance that one with its weight would have come from the other end."""
    middle = log_mass + math.log(len(forward) / len(backward))
    return 1 / (1 + np.exp(middle - forward)), 1 / (1 + np.exp(backward - middle))


def _bridge(forward: np.ndarray, backward: np.ndarray) -> float:
    """The log mass at which the two ends' overlaps balance. With no draws of the posterior, importance sampling."""
    both = np.concatenate([forward, backward])
    if not len(backward) or not np.isfinite(both).any():
        return _log_mean_exp(forward)
    low, high = both[np.isfinite(both)].min() - 50, both[np.isfinite(both)].max() + 50
    # Far down a light tail a weight can be astronomically small, so bisect on a scale that shrinks such sizes.
    low, high = math.asinh(low), math.asinh(high)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        ahead, behind = _overlaps(forward, backward, math.sinh(middle))
        low, high = (middle, high) if ahead.sum() > behind.sum() else (low, middle)
    return math.sinh(low)


def _bridge_error(forward: np.ndarray, runs: Sequence[np.ndarray], log_mass: float) -> float:
    """By the delta method, where the posterior's draws count for their effective number."""
    backward = np.concatenate(runs)
    if not len(backward):
        return float(np.nan_to_num(np.exp(forward - log_mass).std() / math.sqrt(len(forward)), nan=math.inf))
    ahead, behind = _overlaps(forward, backward, log_mass)
    sizes = (np.fmin(ess_bulk(run[None]), len(run)) if len(run) >= _FEWEST_FOR_ESS else 1 for run in runs if len(run))
    variance = ahead.var() / ahead.mean() ** 2 / len(ahead) + behind.var() / behind.mean() ** 2 / sum(sizes)
    error = math.sqrt(np.nan_to_num(variance, nan=1.0))
    if error > _THIN:
        # Then all that is known is that importance sampling errs low, and its reciprocal high.
        error = max(error, (-_log_mean_exp(-backward) - _log_mean_exp(forward)) / 2)
    return error
