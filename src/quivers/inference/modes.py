"""Whether a posterior has separate modes, and which of them matter. NUTS and variational fits share these rules.

Chains are grouped by where they sit, and each group is weighed. A fit that has found only one mode is checked by
scanning the density along lines through it, across the priors, which costs little and shows where to look for others.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quivers.inference import diagnostics
from quivers.inference.nuts import Chains
from quivers.inference.posterior import Posterior, leading_coordinates
from quivers.inference.starts import prior_positions

# Two chains are apart if, in some coordinate, their means differ by this many times the sum of their deviations.
_APART = 1.5
# A mode is negligible below this share of the largest, beyond the noise in the estimate.
_NEGLIGIBLE = 0.005
_MIXED_R_HAT, _GRADIENTS = 1.05, 100
# A drop in log density that parts two modes. A line through so many other peaks shows that modes are many.
_VALLEY, MANY_PEAKS = 3.0, 3
# A rival stands so many times less far below the top than the valley beside it. Ripples on a slope do not.
_RIVAL = 1.5
_CANDIDATES, _MOST_SCANNED, _POINTS, _FINER_POINTS, _NUMBERS = 50, 12, 48, (256, 8192), 2**22
# The peaks have no end in sight if a scan so many times coarser misses so many, and falls short by this factor.
_COARSER, _NEW_PEAKS, _GROWTH = 8, 4, 1.3
# A valley between two optima is looked for at so many points.
_POINTS_BETWEEN = 9


@dataclass(frozen=True)
class Mode:
    """Masses are up to a constant. Until the mode is weighed, with an `error`, they assume a normal shape.

    Unseen correlations make `log_mass` too large, and `log_core` too small.
    """

    chains: list[int]
    log_mass: float
    log_core: float
    error: float = math.nan


def find_modes(chains: Chains, posterior: Posterior) -> list[Mode]:
    """The largest first."""
    means, spreads = chains.positions.mean(1), chains.positions.std(1)
    masses = np.array([_log_mass(*each) for each in zip(chains.positions, chains.log_density, strict=True)])
    groups: list[list[int]] = []
    for chain in np.argsort(masses)[::-1].tolist():
        near = (
            g for g in groups if (abs(means[chain] - means[g[0]]) <= _APART * (spreads[chain] + spreads[g[0]])).all()
        )
        if math.isfinite(masses[chain]) and (group := next(near, None)):
            group.append(chain)
        else:
            groups.append([chain])
    pairs = zip(chains.positions, chains.log_density, strict=True)
    cores = np.array([_log_core(*each, posterior) for each in pairs]) if len(groups) > 1 else masses
    modes = [Mode(group, float(np.median(masses[group])), float(np.median(cores[group]))) for group in groups]
    return sorted(modes, key=lambda mode: -mode.log_mass)


def _log_core(positions: np.ndarray, log_density: np.ndarray, posterior: Posterior) -> float:
    """The mean log density, plus the entropy of each coordinate given the others, which its gradients show."""
    gradients = posterior.evaluate(np.ascontiguousarray(positions[:: len(positions) // _GRADIENTS + 1]))[1]
    with np.errstate(all="ignore"):
        spreads = np.minimum(positions.std(0), 1 / np.sqrt((gradients**2).mean(0)))
        mass = float(log_density.mean() + np.log(spreads).sum())
    return mass if math.isfinite(mass) else -math.inf


def _log_mass(positions: np.ndarray, log_density: np.ndarray) -> float:
    """The mean log density, plus the entropy of a normal that is fitted to the draws."""
    with np.errstate(all="ignore"):
        spreads = positions.std(0)
        entropy = np.log(spreads).sum()
        if len(positions) > 10 * len(spreads) > 10 and np.isfinite(entropy):
            entropy += 0.5 * np.linalg.slogdet(np.corrcoef(positions.T))[1]
        mass = float(log_density.mean() + entropy)
    return mass if math.isfinite(mass) else -math.inf


def that_matter(modes: list[Mode], chains: Chains) -> list[Mode]:
    _, draws, dimension = chains.positions.shape
    noise = np.nan_to_num(3 * np.max([mode.error for mode in modes]), nan=10 * math.sqrt(dimension / draws))
    margin = noise - math.log(_NEGLIGIBLE)
    least_mass, least_core = modes[0].log_mass - margin, max(mode.log_core for mode in modes) - margin
    return [mode for mode in modes if mode.log_mass >= least_mass or mode.log_core > least_core]


def have_mixed(modes: list[Mode], chains: Chains) -> bool:
    """Whether each is well explored by itself, so that they are modes and not stretches of one slow walk."""
    return all((diagnostics.r_hat(chains.positions[mode.chains]) < _MIXED_R_HAT).all() for mode in modes)


def is_rival(posterior: Posterior, best: np.ndarray, other: np.ndarray, log_ratio: float) -> bool:
    """Whether an optimum is a second mode that matters: not negligible, and with a valley between it and the best.

    `log_ratio` is that of its mass to the best one's.
    """
    heights = posterior.evaluate(np.linspace(best, other, _POINTS_BETWEEN))[0]
    return log_ratio > math.log(_NEGLIGIBLE) and heights.min() < min(heights[[0, -1]]) - _VALLEY


def shares(modes: list[Mode]) -> np.ndarray:
    weights = np.exp([mode.log_mass - modes[0].log_mass for mode in modes])
    return weights / weights.sum()


def spread_over(modes: list[Mode], chains: Chains, count: int) -> np.ndarray:
    """Starts that take the modes in turn, each from another chain, or else from an earlier draw."""
    starts = []
    for number in range(count):
        turn, which = divmod(number, len(modes))
        back, member = divmod(turn, len(modes[which].chains))
        positions = chains.positions[modes[which].chains[member]]
        starts.append(positions[-1 - back * len(positions) // count])
    return np.stack(starts)


@dataclass(frozen=True)
class Peaks:
    """The line that has the most other peaks: its latent, and how many of them are rivals."""

    latent: str = ""
    rivals: int = 0
    are_endless: bool = False


def scan(posterior: Posterior, known: np.ndarray, seed: int) -> Peaks:
    """`known` are some of the fit's positions."""
    some = np.ascontiguousarray(known[:: len(known) // _CANDIDATES + 1])
    # An outlying one: at the centre an amplitude may be 0, and hide all that it multiplies.
    position = some[np.nan_to_num(posterior.evaluate(some)[0], nan=np.inf, neginf=np.inf).argmin()]
    scanned, latents = leading_coordinates(posterior.binding, _MOST_SCANNED)
    values = prior_positions(posterior, _POINTS, seed)
    counts = [count_valleys(_heights(posterior, position, each, values[:, each])) for each in scanned]
    worst = int(np.argmax(counts))
    if not counts[worst]:
        return Peaks()
    for points in _FINER_POINTS:
        step = max(min(_NUMBERS // posterior.dimension, points), 1)
        parts = (prior_positions(posterior, step, seed + at) for at in range(1, points + 1, step))
        line = np.concatenate([part[:, scanned[worst]].copy() for part in parts])
        heights = _heights(posterior, position, scanned[worst], line)
        if not (rivals := count_rivals(heights)):
            break
    coarse = count_rivals(heights[::_COARSER])
    return Peaks(latents[worst], rivals, rivals >= max(coarse + _NEW_PEAKS, _GROWTH * coarse))


def _heights(posterior: Posterior, position: np.ndarray, coordinate: int, values: np.ndarray) -> np.ndarray:
    """The log density with one coordinate at these values and at its own, in increasing order."""
    values, heights = np.sort([position[coordinate], *values[np.isfinite(values)]]), []
    for part in np.array_split(values, len(values) * len(position) // _NUMBERS + 1):
        line = np.tile(position, (len(part), 1))
        line[:, coordinate] = part
        heights.append(posterior.evaluate(line)[0])
    return np.concatenate(heights)


def count_valleys(heights: np.ndarray) -> int:
    """How often the log density along a line falls into a valley and rises out of it again."""
    count, is_falling, extreme = 0, False, -math.inf
    for height in heights[np.isfinite(heights)].tolist():
        turn = height - extreme if is_falling else extreme - height
        if turn > _VALLEY + 1e-6 * abs(height):  # Far from the mass, rounding alone makes valleys.
            count, is_falling, extreme = count + is_falling, not is_falling, height
        elif turn < 0:
            extreme = height
    return count


def count_rivals(heights: np.ndarray) -> int:
    """The same, where a valley must be the deeper the lower it lies."""
    heights, unit = heights[np.isfinite(heights)], _VALLEY / math.log(_RIVAL)
    return count_valleys(-unit * np.log1p((heights.max(initial=-math.inf) - heights) / unit))


def highest_peaks(gains: np.ndarray, most: int) -> list[int]:
    """Where a line's gains over some point on it have local maxima, other than at that point, the highest first."""
    inner = gains[1:-1]
    is_peak = (inner > gains[:-2] + 1e-6) & (inner >= gains[2:])
    peaks = 1 + np.flatnonzero(is_peak & (np.abs(inner) > 1e-3) & np.isfinite(inner))
    return peaks[np.argsort(-gains[peaks])[:most]].tolist()
