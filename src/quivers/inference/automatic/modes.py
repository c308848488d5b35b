"""Group chains by where they sit, and weigh each group."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quivers.inference import diagnostics
from quivers.inference.nuts import Chains
from quivers.inference.posterior import Posterior

# Two chains are apart if, in some coordinate, their means differ by this many times the sum of their deviations.
_APART = 1.5
# A mode is negligible below this share of the largest, beyond the noise in the estimate.
NEGLIGIBLE = 0.005
_SETTLED_R_HAT, _SLOPES = 1.05, 100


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
    slopes = posterior.evaluate(np.ascontiguousarray(positions[:: len(positions) // _SLOPES + 1]))[1]
    with np.errstate(all="ignore"):
        spreads = np.minimum(positions.std(0), 1 / np.sqrt((slopes**2).mean(0)))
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
    margin = noise - math.log(NEGLIGIBLE)
    least_mass, least_core = modes[0].log_mass - margin, max(mode.log_core for mode in modes) - margin
    return [mode for mode in modes if mode.log_mass >= least_mass or mode.log_core > least_core]


def are_settled(modes: list[Mode], chains: Chains) -> bool:
    """Whether each is well explored by itself, so that they are modes and not stretches of one slow walk."""
    return all((diagnostics.r_hat(chains.positions[mode.chains]) < _SETTLED_R_HAT).all() for mode in modes)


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
