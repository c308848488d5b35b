"""Find a posterior's centre, scales and correlations without a learning rate, so that guides can learn in its units."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from quivers.inference.automatic.coordinates import Coordinates, adapted, can_adapt, initial, non_centred
from quivers.inference.automatic.rounding import paths_lose_digits
from quivers.inference.automatic.whitening import can_whiten, exact_marginal
from quivers.inference.optimize import Objective, Point, assign, flatten, minimize, unflatten, with_fixed
from quivers.inference.pathfinder import pathfinder
from quivers.inference.posterior import Posterior
from quivers.inference.splits import with_splits
from quivers.inference.tails import with_far_modes
from quivers.inference.variational.mean_field import draw_noise, loss_and_gradient
from quivers.inference.variational.param_scans import other_starts
from quivers.results.draws import Draws

# More paths are followed until a gradient on each takes about so many operations.
_MOST_PATHS, _PATHS_WORK = 8, 2e7
_PARTICLES, _SPARE_PAIRS = 16, 64
_NEWTON_ROUNDS, _NEWTON_HALVINGS = 30, 8
# Parameters are jittered, by as much as changes the loss by this many nats, until that leads nowhere lower.
_JITTERS, _JITTER_NATS, _JITTER_SIZES = 8, 0.5, 16
# Restarts from far away are tried for so many rounds. One counts if it ends lower by this many nats.
_RESTART_ROUNDS, _RESTART_NATS = 8, 0.05
# The tolerance and the steps of an optimisation that only prepares another.
_ROUGH, _ROUGH_STEPS = 0.1, 50
# Finite differences step this share of a scale.
_NUDGE = 1e-3


@dataclass(frozen=True)
class Standardization:
    """A centre and a scale for each coordinate, with the loss there, and whether the optimiser converged."""

    centre: np.ndarray
    scales: np.ndarray
    loss: float = math.nan
    converged: bool = False
    # How many scales a guide's location moves for each unit of its parameter.
    pace: float = 1.0


@dataclass(frozen=True)
class Initializer:
    """Deterministic fits that a guide starts from. The `learnt` parameters move too, and are left at their best."""

    posterior: Posterior
    seed: int
    deadline: float = math.inf
    learnt: Sequence[Tensor] = ()

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def coordinates(self) -> Coordinates:
        """Those in which the posterior is closest to normal.

        They are the exact marginal's if there is one, and else those that NUTS would sample in, after a rough fit.
        """
        plain = self.posterior
        if not can_adapt(plain) or self.is_late:
            return Coordinates(plain)
        if can_whiten(plain) and (change := exact_marginal(plain.binding)):
            binding, passes = change.applied(plain.binding)
            marginal = Posterior.of(binding, plain.backend, plain.training, passes)
            # An improper posterior has none.
            if np.isfinite(marginal.evaluate(np.zeros((1, marginal.dimension)))[0][0]):
                if self._loses_digits(marginal):
                    return self._like_own(non_centred(plain))
                return Coordinates(marginal, ", ".join(change.descriptions))
        first = self._like_own(initial(plain))
        rough = replace(self, posterior=first.posterior)
        estimate = rough.starts()[0]
        if self.learnt:
            estimate = rough.mean_field(estimate)
        if self.is_late:
            return first
        noise = draw_noise(np.random.default_rng([self.seed, 5]), 2 * _PARTICLES, len(estimate.centre))
        positions = first.to_plain(estimate.centre + estimate.scales * noise, self.seed)
        positions = positions[np.isfinite(plain.evaluate(positions)[0])]
        return self._like_own(adapted(plain, positions, self.seed)) if len(positions) > 1 else first

    def _loses_digits(self, marginal: Posterior) -> bool:
        """A costly one is not tried beforehand. The checks of the finished fit then tell."""
        if not marginal.dimension or _MOST_PATHS * marginal.cost > _PATHS_WORK:
            return False
        paths = pathfinder(marginal, _MOST_PATHS, self.seed, self.deadline)
        return not self.is_late and paths_lose_digits(marginal, paths)

    def starts(self, with_highest: bool = False) -> list[Standardization]:
        """Pathfinder's best normal in each place that may matter, the best first, and that of its highest path."""
        count = min(int(_PATHS_WORK / self.posterior.cost) + 1, _MOST_PATHS)
        paths = pathfinder(self.posterior, count, self.seed, self.deadline)
        paths = with_far_modes(self.posterior, paths, self.seed, self.deadline)
        paths = with_splits(self.posterior, paths, self.seed, self.deadline)
        chosen, highest = paths.distinct().tolist(), int(paths.end_log_density.argmax())
        if with_highest and paths.end_log_density[highest] > paths.end_log_density[chosen].max() + _RESTART_NATS:
            chosen.append(highest)
        return [Standardization(paths.normals.mean[path], paths.normals.scales[path]) for path in chosen]

    def mean_field(self, first: Standardization) -> Standardization:
        """The best independent normals for one fixed set of draws."""
        size, ones = len(first.centre), np.ones(len(first.centre))
        noise = draw_noise(np.random.default_rng([self.seed, 1]), _PARTICLES, size)
        noise /= np.sqrt((noise**2).mean(0))

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            scales = np.exp(point[size : 2 * size])
            values, gradients, learnt = self._evaluate(point[:size] + scales * noise, point[2 * size :])
            loss, gradient = loss_and_gradient(ones, noise, scales, values, gradients)
            return loss, np.concatenate([gradient.ravel(), learnt])

        def units(point: np.ndarray) -> np.ndarray:
            return np.concatenate([np.exp(point[size : 2 * size]), ones / 2, self._units(point[2 * size :])])

        start = np.concatenate([first.centre, np.log(first.scales), flatten(self.learnt)])
        best, converged = self._lowest(objective, start, units, 1e-4, 1000)
        self._assign(best.at[2 * size :])
        return Standardization(
            best.at[:size], np.exp(best.at[size : 2 * size]), np.nan_to_num(best.value, nan=np.inf), converged
        )

    def mode(self, first: Standardization) -> Standardization:
        size = len(first.centre)

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            values, gradients, learnt = self._evaluate(point[None, :size], point[size:])
            return -values[0], np.concatenate([-gradients[0], learnt])

        def units(point: np.ndarray) -> np.ndarray:
            return np.concatenate([first.scales, self._units(point[size:])])

        start = np.concatenate([first.centre, flatten(self.learnt)])
        best, converged = self._lowest(objective, start, units, 1e-8, 5000)
        self._assign(best.at[size:])
        scales = pathfinder(self.posterior, 1, self.seed, self.deadline, starts=best.at[None, :size]).normals.scales[0]
        # Where the density has no bound, the search stalls only when digits run out, and never twice at one height.
        aside = np.pad(scales * np.random.default_rng(self.seed).uniform(-0.1, 0.1, size), (0, len(start) - size))
        again, _ = minimize(objective, best.at + aside, units, 1e-8, 5000, self.deadline)
        is_peak = abs(again.value - best.value) < 0.01 and (scales > 1e-13 * np.abs(best.at[:size])).all()
        best = again if again.value < best.value else best
        # Nor is it a peak if values could grow as far again at no cost, as where classes are separable.
        beyond = 2 * best.at - start
        with np.errstate(all="ignore"):
            if objective(beyond)[0] < best.value + 1e-6:
                is_peak &= not self._has_grown(beyond, best.at)
            # If only some of them can, a restart from far out brings the others back.
            for outside in (beyond, 2 * best.at):
                far, _ = minimize(objective, outside, units, 1e-8, 5000, self.deadline)
                is_peak &= not any(self._runs_off(objective, best, side * (far.at - best.at)) for side in (4, -4))
        self._assign(best.at[size:])
        return Standardization(best.at[:size], scales, best.value, bool(converged and is_peak))

    def correlated(self, first: Standardization) -> tuple[np.ndarray, np.ndarray]:
        """A mean and a Cholesky factor, by Newton steps on the curvature averaged over the guide (Stein's identity).

        One step is exact for a normal posterior.
        """
        noise = balanced_noise(np.random.default_rng([self.seed, 2]), len(first.centre))
        centre, root = first.centre, np.diag(first.scales)
        if self.is_late:
            return centre, root
        values, gradients = self.posterior.evaluate(centre + noise @ root.T)
        for _ in range(_NEWTON_ROUNDS):
            if self.is_late or not np.isfinite(values.sum() + gradients.sum()):
                break
            whitened = gradients @ root
            curvatures, directions = _eigen(-noise.T @ whitened / len(noise))
            gain = -math.inf
            for step in 0.5 ** np.arange(_NEWTON_HALVINGS):
                precisions = 1 - step + step * np.maximum(np.abs(curvatures), 1e-4)
                widened = root @ (directions / np.sqrt(precisions)) @ directions.T
                moved = centre + step * root @ (directions / precisions) @ (directions.T @ whitened.mean(0))
                found = self.posterior.evaluate(moved + noise @ widened.T)
                with np.errstate(all="ignore"):
                    gain = (found[0] - values).mean() - np.log(precisions).sum() / 2 + 0 * found[1].sum()
                if gain > 0:
                    centre, root, (values, gradients) = moved, widened, found
                if gain > 0 or self.is_late:
                    break
            if not gain > 1e-3:
                break
        return centre, _triangular(root)

    def smallest_curvatures(self, estimate: Standardization, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The `rank` smallest curvatures in the estimate's scales, and their directions as columns, by Lanczos."""
        size, random = len(estimate.centre), np.random.default_rng([self.seed, 3])
        positions = estimate.centre + estimate.scales * draw_noise(random, _PARTICLES // 2, size)
        gradients = self.posterior.evaluate(positions)[1]
        count = min(size, max(2 * rank, min(10 * rank + 50, int(1e7 / size))))
        basis, images = np.zeros((count, size)), np.zeros((count, size))
        vector = np.zeros(size)
        for row in range(count):
            if row >= rank and self.is_late:
                basis, images = basis[:row], images[:row]
                break
            # The noise carries the search on where the vectors so far already span an invariant subspace.
            vector = vector + 1e-8 * random.standard_normal(size)
            for _ in range(2):
                vector -= basis.T @ (basis @ vector)
            basis[row] = vector / np.linalg.norm(vector)
            if self.is_late:
                images[row] = basis[row]
                continue
            nudged = self.posterior.evaluate(positions + _NUDGE * estimate.scales * basis[row])[1]
            images[row] = vector = np.nan_to_num(
                estimate.scales * (gradients - nudged).mean(0) / _NUDGE, posinf=0, neginf=0
            )
        curvatures, directions = _eigen(basis @ images.T)
        return curvatures[:rank], basis.T @ directions[:, :rank]

    def laplace(self, estimate: Standardization) -> np.ndarray | None:
        """The Cholesky factor of the inverse curvature at the centre, or None if that is no peak.

        The second pass takes its differences in the units that the first found, where they lose no digits.
        """
        root = np.diag(estimate.scales)
        for _ in range(2):
            above, below = (self.posterior.evaluate(estimate.centre + sign * _NUDGE * root.T)[1] for sign in (1, -1))
            if not np.isfinite(above.sum() + below.sum()):
                return None
            curvatures, directions = _eigen((below - above) @ root / (2 * _NUDGE))
            root = root @ (directions / np.sqrt(np.maximum(np.abs(curvatures), 1e-8)))
        return _triangular(root) if (curvatures > 1e-3).all() else None

    def _like_own(self, used: Coordinates) -> Coordinates:
        """With a posterior that follows the parameters as they learn, if its own does."""
        if not self.posterior.training or used.posterior.training:
            return used
        binding, backend, passes = used.posterior.binding, self.posterior.backend, used.posterior.passes
        return replace(used, posterior=Posterior.of(binding, backend, True, passes))

    def _lowest(
        self,
        objective: Objective,
        start: np.ndarray,
        units: Callable[[np.ndarray], np.ndarray],
        tolerance: float,
        max_steps: int,
    ) -> tuple[Point, bool]:
        """Minimise, and then again from other values of the `param`s, until that leads nowhere lower."""
        optimize = partial(
            minimize, objective, units=units, tolerance=tolerance, max_steps=max_steps, deadline=self.deadline
        )
        random = np.random.default_rng([self.seed, 4])
        best, converged = self._past_saddles(objective, optimize, start, random)
        for _ in range(_RESTART_ROUNDS if self.learnt and converged else 0):
            restarts = self._restarts(objective, units, best, start, random)
            ends = [end for end, is_end in map(optimize, restarts) if is_end]
            lower = sorted((end for end in ends if end.value < best.value - _RESTART_NATS), key=lambda end: end.value)
            for end in lower:
                # A spike, as where a mixture's component shrinks onto one row, is never reached twice at one height.
                again, _ = optimize(end.at + _NUDGE * units(end.at) * random.uniform(-1, 1, len(start)))
                if abs(again.value - end.value) < _RESTART_NATS:
                    best, converged = self._past_saddles(objective, optimize, end.at, random)
                    break
            else:
                break
        return best, converged and not self.is_late

    def _restarts(
        self,
        objective: Objective,
        units: Callable[[np.ndarray], np.ndarray],
        best: Point,
        start: np.ndarray,
        random: np.random.Generator,
    ) -> Iterator[np.ndarray]:
        """Latents that suit the old peak would lead back to it, so they are fitted afresh with the new values held."""
        first = len(start) - len(flatten(self.learnt))
        self._assign(best.at[first:])
        position = best.at[: self.posterior.dimension]
        for changes in other_starts(self.posterior, position, self.learnt, random, self.deadline):
            if self.is_late:
                return
            restart, held = np.concatenate([start[:first], best.at[first:]]), [first + place for place in changes]
            restart[held] = list(changes.values())
            yield minimize(with_fixed(objective, held), restart, units, _ROUGH, _ROUGH_STEPS, self.deadline)[0].at

    def _past_saddles(
        self,
        objective: Objective,
        optimize: Callable[[np.ndarray], tuple[Point, bool]],
        start: np.ndarray,
        random: np.random.Generator,
    ) -> tuple[Point, bool]:
        """Parameters often start all equal or at 0, where symmetry holds the optimiser on a saddle."""
        best, converged = optimize(start)
        for _ in range(_JITTERS if self.learnt else 0):
            if not converged:
                break
            jitter = self._jitter(objective, best, random)
            # Where the density only levels off, one side alone leads on.
            ways = (optimize(best.at + x) for x in (jitter, -jitter))
            lower = next((way for way in ways if way[0].value < best.value - 0.01), None)
            if lower is None:
                return best, True
            best, converged = lower
        return best, converged and not self.learnt

    def _jitter(self, objective: Objective, point: Point, random: np.random.Generator) -> np.ndarray:
        """A random move of the parameters, in which each tensor has its own scale."""
        jitter, end = np.zeros(len(point.at)), len(point.at)
        for tensor in reversed(self.learnt):
            own, move = slice(end - tensor.numel(), end), np.zeros(len(point.at))
            move[own], end = random.uniform(-5, 5, tensor.numel()) * self._units(point.at[own]), own.start
            with np.errstate(all="ignore"):
                sizes = (move / 4**power for power in range(_JITTER_SIZES))
                jitter += next((x for x in sizes if objective(point.at + x)[0] < point.value + _JITTER_NATS), 0.0)
        return jitter

    def _evaluate(self, positions: np.ndarray, learnt: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._assign(learnt)
        values, gradients = self.posterior.evaluate(positions, learn=bool(self.learnt))
        return values, gradients, flatten([torch.zeros_like(x) if x.grad is None else x.grad for x in self.learnt])

    def _runs_off(self, objective: Objective, best: Point, move: np.ndarray) -> bool:
        """Whether the loss is level far along a move and rises against it. Along a ridge it is level both ways."""
        ahead, behind = (objective(best.at + x)[0] - best.value for x in (move, -move))
        return ahead < 1e-3 and behind > 0.1 and self._has_grown(best.at + move, best.at)

    def _has_grown(self, point: np.ndarray, before: np.ndarray) -> bool:
        return bool((self._sizes(point) > 1.5 * self._sizes(before) + 1e-3).any())

    def _sizes(self, point: np.ndarray) -> np.ndarray:
        """The absolute values of the latents and the parameters."""
        size = self.posterior.dimension
        latents = Draws.at(self.posterior.binding, point[None, None, :size], 0, self.posterior.passes).latents
        return np.abs(np.concatenate([flatten(latents.values()), point[size:]]))

    def _units(self, learnt: np.ndarray) -> np.ndarray:
        return np.maximum(np.abs(learnt), 1.0) / 10

    def _assign(self, learnt: np.ndarray) -> None:
        assign(self.learnt, unflatten(learnt, self.learnt))
        for tensor in self.learnt:
            tensor.grad = None


def balanced_noise(random: np.random.Generator, dimension: int) -> np.ndarray:
    """Normal rows whose mean is exactly 0 and whose covariance is exactly the identity."""
    half = np.linalg.qr(random.standard_normal((dimension + _SPARE_PAIRS, dimension)))[0]
    return np.concatenate([half, -half]) * math.sqrt(len(half))


def _eigen(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.linalg.eigh((matrix + matrix.T) / 2)


def _triangular(root: np.ndarray) -> np.ndarray:
    """The Cholesky factor of root rootᵀ. Forming that product would lose half the digits."""
    upper = np.linalg.qr(root.T).R
    return upper.T * np.sign(np.diag(upper))
