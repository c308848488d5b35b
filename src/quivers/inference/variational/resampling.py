"""`fit(method="pathfinder")`: draw from the mixture of the paths' normals, and resample by importance weight."""

from __future__ import annotations

import math
import time
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp, softmax

from quivers.backends.native.function import WORK_PER_CALL, one_blas_thread
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.convergence import failed_solves_note
from quivers.inference.mode_search import other_modes
from quivers.inference.pathfinder import Normals, pathfinder
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.inference.splits import with_splits
from quivers.inference.tails import with_far_modes
from quivers.inference.variational.diagnosis import Diagnosis
from quivers.inference.variational.fit import UNCHECKED, draws_within_memory, missing_mass
from quivers.inference.variational.initialize import Initializer
from quivers.model.limits import check_draws
from quivers.results.draws import Draws, RunRecord
from quivers.results.ranges import narrow_ranges, uncrossed_cuts
from quivers.results.result import Result

_PATHS = 16
_DRAWS, _PROPOSALS_PER_DRAW, _FEWEST_COMPLETED = 1000, 8, 32
# The weights must be worth so many independent draws.
_LEAST_ESS = 400
# The rest of the time is for weighing and completing the draws.
_PATHS_SHARE = 0.8


def fit_pathfinder(plain: Posterior, seed: int, deadline: float, num_samples: int | None = None) -> Result:
    """The seed decides the result, unless time runs out."""
    count, random = num_samples or _DRAWS, np.random.default_rng([seed, 2])
    check_draws(count, plain.dimension)
    paths_end = time.monotonic() * (1 - _PATHS_SHARE) + deadline * _PATHS_SHARE
    used = Initializer(plain, seed, paths_end).coordinates()
    posterior = used.posterior
    paths = with_far_modes(posterior, pathfinder(posterior, _PATHS, seed, paths_end), seed, paths_end)
    paths = with_splits(posterior, paths, seed, paths_end)
    was_cut_short = time.monotonic() > paths_end
    failures, wanted = posterior.failed_solves, draws_within_memory(_PROPOSALS_PER_DRAW * max(count, _DRAWS), posterior)
    with np.errstate(all="ignore"), one_blas_thread():
        proposals, log_weights = _weighted(posterior, paths.normals[paths.kept], wanted, random, deadline)
    positions = _completed(used, proposals[_resampled(log_weights, count, random)], seed, deadline)
    draws = Draws.at(plain.binding, positions[None], seed)

    followed, kept = len(paths.elbo), len(paths.kept)
    notes = [f"Followed {followed} paths, and resampled {len(proposals):,} draws from the normals of {kept}."]
    notes += [f"Drew {used.description}."] if used.description else []
    warnings, figures = [], {}
    if failures := posterior.failed_solves - failures:
        warnings.append(f"At the approximation's own draws, {failed_solves_note(failures)}")
    if time.monotonic() < deadline:
        # A draw of zero density is never resampled, so it does no harm.
        found = replace(Diagnosis.of(log_weights), impossible=0.0)
        figures, ess = found.figures, found.efficiency * len(proposals)
        if not found.is_reliable:
            warnings.append(f"The approximation is unreliable: {found.unreliability}. Use NUTS.")
        elif ess < _LEAST_ESS:
            warnings.append(
                f"The weighted draws are worth only {ess:.0f} independent ones, of {_LEAST_ESS} needed. Use NUTS."
            )
        else:
            notes.append(found.reliability)
    if was_cut_short or time.monotonic() > deadline:
        warnings.append(UNCHECKED)
    elif posterior.dimension and not warnings:
        rows = proposals[_resampled(log_weights, _DRAWS, random)]
        known = _completed(used, rows, seed, deadline)
        warnings += missing_mass(posterior, rows) or other_modes(
            plain, known, seed, Workers(progress=False), "guide", deadline
        )
    warnings += narrow_ranges(draws) + uncrossed_cuts(draws)
    run = RunRecord("pathfinder", posterior.backend, not warnings, tuple(warnings), tuple(notes), figures=figures)
    return Result(draws, replace(run, num_gradients=paths.num_gradients + len(proposals)))


def _weighted(
    posterior: Posterior, normals: Normals, count: int, random: np.random.Generator, deadline: float
) -> tuple[np.ndarray, np.ndarray]:
    """About `count` draws, as many from each normal, and their log weights. There are fewer if time runs out.

    Each is weighed against the whole mixture, so that a mode gains nothing from the number of paths that reach it.
    """
    paths, size = normals.mean.shape
    each, parts = -(-count // paths), []
    step = int(WORK_PER_CALL / (paths * (posterior.cost + 100 * paths * size))) + 1
    for done in range(0, each, step):
        rows = min(step, each - done)
        positions = normals.positions(random.standard_normal((paths, rows, size))).reshape(paths * rows, size)
        log_mixture = logsumexp(normals.log_density(normals.noise(positions)), 0) - math.log(paths)
        log_weights = posterior.evaluate(positions)[0] - log_mixture
        parts.append((positions, np.where(np.isfinite(log_weights), log_weights, -math.inf)))
        if time.monotonic() > deadline:
            break
    positions, log_weights = map(np.concatenate, zip(*parts, strict=True))
    return positions, log_weights


def _completed(used: Coordinates, positions: np.ndarray, seed: int, deadline: float) -> np.ndarray:
    """As plain positions. Each may need a factorisation, so there are fewer if time runs out."""
    if not used.posterior.target.noise:
        return used.to_plain(positions, seed)
    step, parts = max(int(WORK_PER_CALL / used.posterior.cost), _FEWEST_COMPLETED), []
    for start in range(0, len(positions), step):
        parts.append(used.to_plain(positions[start : start + step], seed + start))
        if time.monotonic() > deadline:
            break
    return np.concatenate(parts)


def _resampled(log_weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Systematically, which repeats few rows, and with the weights cut off at √n times their mean (Ionides, 2008)."""
    weights = softmax(log_weights) if np.isfinite(log_weights).any() else np.ones(len(log_weights))
    totals = np.minimum(weights, len(weights) ** -0.5).cumsum()
    return random.permutation(totals.searchsorted(totals[-1] * (np.arange(count) + random.random()) / count))
