"""Give a metric the directions that Gaussian latents are barely held in, from the curvature of the density.

An intercept trades off against the mean of each set of group effects. Among thousands of coordinates, the few points
of warm-up cannot show that, but Lanczos's method finds it with a few dozen gradients (Bales et al. 2019).
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quivers.inference.automatic.high_dimension import MANY
from quivers.inference.nuts import Metric
from quivers.inference.nuts.metric import step_cost
from quivers.inference.posterior import Posterior

# Nested groups give a cluster of soft directions, which takes more steps to tell apart. Thousands of coordinates need
# long runs, which repay those, as far as the basis stays small.
_FEWEST_STEPS, _MOST_STEPS, _COORDINATES_FOR_A_STEP, _MOST_VALUES = 40, 160, 25, 4_000_000
_DIFFERENCE = 1e-4
# The metric takes a direction whose curvature is this many times more or less than its scales imply.
_MISFIT = 8.0
# Among thousands of coordinates, short trajectories leave milder ones slow too. They may make a step this much dearer.
_MILD_MISFIT, _DEARER = 3.0, 1.5
_LEAST_CURVATURE = 1e-6


@np.errstate(all="ignore")
def with_soft_directions(
    metric: Metric, posterior: Posterior, positions: np.ndarray, among: np.ndarray, random: np.random.Generator
) -> Metric:
    """From the mean curvature at the positions, within the coordinates `among`. Any very stiff ones come too."""
    scales = metric.scales * among
    scales[metric.warps["coordinate"]] = 0.0  # Their scales are of other units.
    curvatures, directions = _ritz_pairs(posterior, positions, scales, random)
    num_mild = np.sum((curvatures < 1 / _MILD_MISFIT) | (curvatures > _MILD_MISFIT))
    without, with_mild = (step_cost(posterior.cost, len(scales), rank) for rank in (0, num_mild))
    misfit = _MILD_MISFIT if len(scales) >= MANY and with_mild < _DEARER * without else _MISFIT
    is_soft = curvatures < 1 / misfit
    if not is_soft.any() or curvatures.min() < _LEAST_CURVATURE:
        return metric
    is_taken = is_soft | (curvatures > misfit)
    directions = directions[is_taken]
    is_other = np.square(metric.directions @ directions.T).sum(1) < 0.25
    basis, _ = np.linalg.qr(np.vstack([directions, metric.directions[is_other]]).T)
    eigenvalues = np.concatenate([1 / curvatures[is_taken], metric.eigenvalues[is_other]])
    return replace(metric, kind="low_rank", eigenvalues=eigenvalues, directions=basis.T)


def _ritz_pairs(
    posterior: Posterior, positions: np.ndarray, scales: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Curvatures, and their orthonormal directions in rows. There are none if a gradient is not finite."""
    gradient = posterior.evaluate(positions)[1].mean(0)
    size = int(np.count_nonzero(scales))
    steps = max(_FEWEST_STEPS, min(size // _COORDINATES_FOR_A_STEP, _MOST_STEPS, _MOST_VALUES // len(scales)))
    basis, images = np.zeros((2, steps, len(scales)))
    vector = random.standard_normal(len(scales)) * (scales > 0)
    for step in range(steps):
        for _ in range(2):  # Once would leave rounding errors that grow.
            vector = vector - basis[:step] @ vector @ basis[:step]
        basis[step] = vector / np.linalg.norm(vector)
        moved = posterior.evaluate(positions + _DIFFERENCE * scales * basis[step])[1].mean(0)
        images[step] = vector = scales * (gradient - moved) / _DIFFERENCE
        if not np.isfinite(vector).all():
            return np.empty(0), basis[:0]
    curvatures, mixtures = np.linalg.eigh(basis @ images.T)
    return curvatures, mixtures.T @ basis
