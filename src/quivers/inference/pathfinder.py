"""Multi-path Pathfinder (Zhang, Carpenter, Gelman and Vehtari, 2022): the starts of NUTS and SVI.

Each path climbs the density by L-BFGS, whose memory gives a normal approximation at any point on the way. The one with
the best ELBO is kept, so a path that goes on into the neck of a funnel does no harm.

Two things differ from the paper. The ELBO is estimated only at a few checkpoints. And the diagonal beneath the low-rank
part is measured there, by equilibration (Bradley and Murray, 2011), so that it serves the optimiser in any units.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.backends.native.function import one_blas_thread
from quivers.inference.journal import remembered
from quivers.inference.optimize import LBFGS
from quivers.inference.posterior import Posterior
from quivers.inference.starts import scattered_starts

# The gradients that each path takes before each checkpoint.
_STAGES = (6, 10, 16, 24, *[40] * 24)
# A path has converged once its next step, or a whole stage, gains less than so many nats.
_LEAST_STEP_GAIN, _LEAST_STAGE_GAIN = 1e-3, 0.3
# It ends after so many stages in a row whose gain in score is slight, or under this share of its gap to the best.
_PATIENCE, _CATCHING_UP = 2, 0.1
# A path remembers about so many numbers' worth of steps. In many dimensions, more would cost more than its gradients.
_REMEMBERED, _FEWEST_STEPS, _MOST_STEPS = 1200, 4, 32
_ELBO_DRAWS, _MOST_SHRINKS = 4, 4
# Scales are measured from so many probes, and again while any changes by more than this factor.
_PROBES, _SETTLED, _MOST_ROUNDS = 3, 3.5, 10
# Down a funnel the ELBO falls so slowly, and normals fit so well, that the neck could win by the error of the others.
# So a normal's score is its ELBO with this share of its entropy added.
_WIDTH_BONUS = 0.1
# A path may matter if its score is within so many nats of the best, and so many more for each coordinate, as the bounds
# grow looser and less even with the dimension.
_SLACK, _SLACK_PER_COORDINATE = 10.0, 0.25


@dataclass(frozen=True)
class Normals:
    """A normal for each path, or after indexing by a number, for one.

    In units of `scales`, its standard deviation is `stretches` along the orthonormal `directions`, and 1 across them.
    """

    mean: np.ndarray
    scales: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray

    def __getitem__(self, paths: Any) -> Normals:
        return Normals(*(array[paths] for array in vars(self).values()))

    def __setitem__(self, paths: Any, others: Normals) -> None:
        for array, other in zip(vars(self).values(), vars(others).values(), strict=True):
            array[paths] = other

    @property
    def standard_deviations(self) -> np.ndarray:
        squares = self.directions**2
        along = (self.stretches[..., None] ** 2 * squares).sum(-2)
        return self.scales * np.sqrt(along + np.maximum(1 - squares.sum(-2), 0))

    @property
    def log_volume(self) -> np.ndarray:
        """Minus the log density at the mean."""
        return np.log(math.sqrt(2 * math.pi) * self.scales).sum(-1) + np.log(self.stretches).sum(-1)

    def positions(self, noise: np.ndarray) -> np.ndarray:
        """For rows of standard normal noise."""
        return self.mean[..., None, :] + self.scales[..., None, :] * self._stretched(noise, self.stretches)

    def noise(self, positions: np.ndarray) -> np.ndarray:
        """The inverse of `positions`."""
        return self._stretched((positions - self.mean[..., None, :]) / self.scales[..., None, :], 1 / self.stretches)

    def log_density(self, noise: np.ndarray) -> np.ndarray:
        """At the positions that this noise gives."""
        return -0.5 * np.vecdot(noise, noise) - self.log_volume[..., None]

    def _stretched(self, rows: np.ndarray, stretches: np.ndarray) -> np.ndarray:
        return rows + (rows @ self.directions.mT * (stretches[..., None, :] - 1)) @ self.directions


@dataclass(frozen=True)
class Paths:
    """Each array has a row for each path, in the order of the starts."""

    ends: np.ndarray
    end_log_density: np.ndarray
    # Whether it ended because the density had levelled off. In a funnel, or out of time, it has not.
    converged: np.ndarray
    normals: Normals
    elbo: np.ndarray
    # Some draws from each normal, and the posterior's log density at them, which is −∞ where it is undefined.
    draws: np.ndarray
    draw_log_density: np.ndarray
    num_gradients: int

    @staticmethod
    def joined(parts: Sequence[Paths]) -> Paths:
        """With as many draws as all have. Those that ended late have few."""
        count = min(each.draws.shape[1] for each in parts)
        parts = [replace(x, draws=x.draws[:, :count], draw_log_density=x.draw_log_density[:, :count]) for x in parts]
        normals = Normals(**_concatenated([each.normals for each in parts]))
        return Paths(**_concatenated(parts), normals=normals, num_gradients=sum(each.num_gradients for each in parts))

    def __getitem__(self, paths: np.ndarray) -> Paths:
        return replace(self, **{name: rows[paths] for name, rows in vars(self).items() if name != "num_gradients"})

    @property
    def kept(self) -> np.ndarray:
        """The paths that may matter, the best first."""
        scores = self.elbo + _WIDTH_BONUS * self.normals.log_volume
        order = np.argsort(-scores, kind="stable")
        return order[scores[order] >= scores.max() - _SLACK - _SLACK_PER_COORDINATE * self.ends.shape[1]]

    @property
    def scales(self) -> np.ndarray:
        """A first guess at each coordinate's standard deviation within a mode, for a metric."""
        return np.exp(np.median(np.log(self.normals[self.kept].standard_deviations), 0))

    def distinct(self) -> np.ndarray:
        """The best of the kept paths in each place: every other has its mean among the draws of one of these."""
        found: list[int] = []
        for path in self.kept:
            if not self.is_among(path, found):
                found.append(path)
        return np.array(found)

    def is_among(self, path: int, others: np.ndarray | list[int]) -> bool:
        """Whether any of the others has its mean among this path's draws."""
        return not (self._distances(path, others) > 2 + math.sqrt(self.ends.shape[1])).all()

    def starts(self, count: int) -> np.ndarray:
        """A position for each chain: a draw from the best path, and then from the kept path farthest from those used.

        So every mode gets a chain before any gets two, and the chains differ wherever the paths do.
        """
        kept = self.kept
        order, nearest = [0], np.full(len(kept), math.inf)
        while len(order) < min(count, len(kept)):
            nearest = np.fmin(nearest, self._distances(kept[order[-1]], kept))
            nearest[order] = -1.0
            order.append(int(nearest.argmax()))
        turns, places = np.divmod(np.arange(count), len(order))
        paths, starts = kept[order][places], np.empty((count, self.ends.shape[1]))
        for start, path, turn in zip(starts, paths, turns, strict=True):
            # Where the normal fits badly, a draw can be so far down that a chain would be lost.
            heights = self.draw_log_density[path]
            usable = self.draws[path, heights > heights.max() - _SLACK - len(start)]
            start[:] = usable[turn % len(usable)] if len(usable) else self.normals.mean[path]
        return starts

    def _distances(self, path: int, others: np.ndarray | list[int]) -> np.ndarray:
        """To the others' means, in this path's standard deviations."""
        with np.errstate(all="ignore"):
            return np.linalg.norm(self.normals[path].noise(self.normals.mean[others]), axis=-1)


@remembered
def pathfinder(
    posterior: Posterior,
    num_paths: int,
    seed: int,
    deadline: float = math.inf,
    *,
    starts: np.ndarray | None = None,
    largest_scales: np.ndarray | float = math.inf,
    num_draws: int = 8,
) -> Paths:
    """Follow paths from scattered positions, or one from each row of `starts`. Past the deadline, they stop.

    `largest_scales` bound the first guess at each coordinate's scale, for a start in a narrow place.
    """
    if starts is None:
        starts = scattered_starts(posterior, num_paths, seed, deadline)
    # BLAS's sums depend on its number of threads.
    with np.errstate(all="ignore"), one_blas_thread():
        climb = _Climb(posterior, starts, largest_scales, np.random.default_rng([seed, 1]), deadline)
        climb.run()
        return climb.paths(num_draws)


class _Climb:
    """The best normal that each path has had. The optimiser and `scales` have rows only for those that are `live`."""

    def __init__(
        self,
        posterior: Posterior,
        starts: np.ndarray,
        largest_scales: np.ndarray | float,
        random: np.random.Generator,
        deadline: float,
    ) -> None:
        self.posterior, self.random, self.deadline = posterior, random, deadline
        count, size = starts.shape
        self.size, self.num_gradients = size, 0
        sizes = np.median(np.abs(starts), 0)
        self.scales = np.minimum(np.tile(np.where(sizes > 0, sizes, 1.0) / 10, (count, 1)), largest_scales)
        history = min(max(_REMEMBERED // max(size, 1), _FEWEST_STEPS), _MOST_STEPS)
        self.optimizer = LBFGS(self._loss, starts, lambda _: self.scales, _LEAST_STEP_GAIN, history)
        rank = min(size, 2 * self.optimizer.moves.shape[1])
        self.best = Normals(starts.copy(), self.scales.copy(), np.zeros((count, rank, size)), np.ones((count, rank)))
        self.scores, self.converged = np.full(count, -math.inf), np.zeros(count, bool)
        self.ends, self.end_log_density, self.live = starts.copy(), -self.optimizer.value, np.arange(count)
        # Every checkpoint has the same noise, so that little of the difference between two is chance.
        self.noise = self._opposite_pairs(_ELBO_DRAWS, size)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def run(self) -> None:
        optimizer = self.optimizer
        self._keep(np.isfinite(optimizer.value))
        self._equilibrate()
        optimizer.resume(~optimizer.is_moving)
        # The log density varies by the root of half the dimension between one draw and the next.
        slight, failures = _LEAST_STAGE_GAIN * math.sqrt(1 + self.size / 2), np.zeros(len(self.scores), int)
        for length in _STAGES:
            if self.is_late or not len(self.live):
                break
            value, steps, scores = optimizer.value.copy(), optimizer.steps.copy(), self.scores.copy()
            for _ in range(length):
                if self.is_late or not optimizer.is_moving.any():
                    break
                optimizer.advance()
            self.ends[self.live], self.end_log_density[self.live] = optimizer.at, -optimizer.value
            is_settled = self._equilibrate()
            self._try_normals()
            # In the new scales, a path at rest may have further to go.
            optimizer.resume(~optimizer.is_moving)
            is_level = (value - optimizer.value < _LEAST_STAGE_GAIN) & (optimizer.steps - steps > length / 3)
            self.converged[self.live] = is_settled & (is_level | ~optimizer.is_moving)
            has_gained = self.scores - scores > np.fmax(slight, _CATCHING_UP * (self.scores.max() - self.scores))
            failures = np.where(has_gained, 0, failures + 1)
            self._keep((~self.converged & (failures < _PATIENCE))[self.live])

    def paths(self, num_draws: int) -> Paths:
        """The ELBOs are estimated afresh, as the best of several estimates is too high."""
        noise = self._opposite_pairs(1 if self.is_late else num_draws, len(self.scores), self.size).swapaxes(0, 1)
        draws = self.best.positions(noise)
        heights = self._evaluate(draws)[0]
        elbo = _elbo(heights - self.best.log_density(noise))
        return Paths(
            self.ends, self.end_log_density, self.converged, self.best, elbo, draws, heights, self.num_gradients
        )

    def _keep(self, is_kept: np.ndarray) -> None:
        if not is_kept.all():
            self.live, self.scales = self.live[is_kept], self.scales[is_kept]
            self.optimizer.keep(is_kept)

    def _equilibrate(self) -> np.ndarray:
        """Rescale until moving all coordinates by their scales changes each gradient by 1 / scale. Say which settle."""
        rows, is_settled = np.arange(len(self.live)), np.ones(len(self.live), bool)
        for _ in range(_MOST_ROUNDS):
            if not len(rows) or self.is_late:
                break
            at, gradient = self.optimizer.at[rows, None], -self.optimizer.gradient[rows, None]
            scales = np.maximum(self.scales[rows, None], 1e-15 * np.abs(at))
            signs = self.random.random((len(rows), _PROBES, self.size)) - 0.5
            heights, gradients = self._evaluate(at + np.copysign(scales, signs))
            # A change that is lost to rounding counts as a small one.
            changes = scales * np.maximum(np.abs(gradients - gradient), 1e-12 * np.abs(gradient))
            is_defined = np.isfinite(heights)[..., None]
            squares = np.where(is_defined, changes**2, 0.0).sum(1) / is_defined.sum(1)
            # With no change at all, a coordinate may be on a flat step. With no probe defined, all must shrink.
            factors = np.where(squares > 0, np.clip(squares**-0.25, 1e-2, 4.0), np.where(squares == 0, 1.0, 0.25))
            self.scales[rows] = scales[:, 0] * factors
            rows = rows[((factors > _SETTLED) | (factors < 1 / _SETTLED)).any(1)]
        is_settled[rows] = False
        return is_settled

    def _try_normals(self) -> None:
        """The one at each path's present point, and narrower ones while its draws fall too far."""
        normals, paths = self._normals(), self.live
        for _ in range(_MOST_SHRINKS):
            heights = self._evaluate(normals.positions(self.noise))[0]
            scores = _elbo(heights - normals.log_density(self.noise)) + _WIDTH_BONUS * normals.log_volume
            is_better = scores >= self.scores[paths]
            self.best[paths[is_better]], self.scores[paths[is_better]] = normals[is_better], scores[is_better]
            # For a normal posterior, the best width is the one at which this is 1.
            excess = (self.end_log_density[paths] - np.sort(heights)[:, _ELBO_DRAWS // 2]) / max(self.size / 2, 0.5)
            is_wide = excess > 2
            if self.is_late or not is_wide.any():
                break
            paths, normals = paths[is_wide], normals[is_wide]
            normals.scales[:] *= np.maximum(excess[is_wide, None] ** -0.5, 0.2)

    def _normals(self) -> Normals:
        """The inverse Hessian differs from the diagonal only within the span of the remembered steps."""
        optimizer, scales = self.optimizer, self.scales[:, None]
        count, pairs = len(scales), min(max(optimizer.num_pairs.max(), 1), optimizer.moves.shape[1])
        if 2 * pairs < self.size:
            spanning = np.concatenate([optimizer.moves[:, :pairs] / scales, optimizer.changes[:, :pairs] * scales], 1)
            basis = np.linalg.qr(spanning.mT).Q.mT
        else:
            basis = np.tile(np.eye(self.size), (count, 1, 1))
        within = optimizer.times_inverse_hessian(basis / scales, self.scales**2) @ (basis / scales).mT
        has_overflowed = ~np.isfinite(within).all((1, 2))
        within[has_overflowed], basis[has_overflowed] = np.eye(within.shape[1]), 0.0
        variances, rotation = np.linalg.eigh(within)
        rank, found = self.best.stretches.shape[1], basis.shape[1]
        directions, stretches = np.zeros((count, rank, self.size)), np.ones((count, rank))
        directions[:, :found], stretches[:, :found] = rotation.mT @ basis, np.sqrt(np.maximum(variances, 1e-12))
        return Normals(optimizer.at, self.scales, directions, stretches)

    def _opposite_pairs(self, count: int, *shape: int) -> np.ndarray:
        half = self.random.standard_normal(((count + 1) // 2, *shape))
        return np.concatenate([half, -half])[:count]

    def _loss(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.num_gradients += len(positions)
        values, gradients = self.posterior.evaluate(positions)
        return -values, -gradients

    def _evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At some rows for each path. The log density is −∞ wherever it or its gradient is not finite."""
        paths, rows, size = positions.shape
        self.num_gradients += paths * rows
        values, gradients = self.posterior.evaluate(positions.reshape(paths * rows, size))
        values = np.where(np.isfinite(values + gradients.sum(1)), values, -math.inf)
        return values.reshape(paths, rows), gradients.reshape(positions.shape)


def _concatenated(records: Sequence[Paths | Normals]) -> dict[str, np.ndarray]:
    names = (name for name, value in vars(records[0]).items() if isinstance(value, np.ndarray))
    return {name: np.concatenate([getattr(each, name) for each in records]) for name in names}


def _elbo(log_weights: np.ndarray) -> np.ndarray:
    """That of each normal, once the part where it fits worst is cut off, so that no one draw can sink it.

    Keeping a share of the draws costs its logarithm, so this is still a bound on the evidence.
    """
    counts = np.arange(1, log_weights.shape[1] + 1)
    means = np.sort(log_weights)[:, ::-1].cumsum(1) / counts
    return np.fmax.reduce(means + np.log(counts / len(counts)), 1, initial=-math.inf)
