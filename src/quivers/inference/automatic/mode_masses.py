"""Chains that stay in separate modes say nothing of their masses. Estimate those, and share the draws out by them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import brentq
from scipy.special import expit, logsumexp

from quivers.inference.automatic.multistart import ChainModes
from quivers.inference.diagnostics import mcse_mean
from quivers.inference.modes import Mode, shares
from quivers.inference.nuts import Chains
from quivers.inference.posterior import Posterior
from quivers.results.draws import STATISTICS, Draws

_BRIDGE_DRAWS, _HEIGHT_DRAWS = 4000, 500
# Estimates within so many errors of each other agree. Past this error, the bridge rests on a handful of draws.
_ERRORS, _THIN_BRIDGE = 4.0, 0.3
_MOST_NAMED = 8


def weighed(sampled: ChainModes, plain: Posterior, random: np.random.Generator) -> list[Mode]:
    """The modes that were kept, the largest first, with masses that assume no shape."""
    chains, posterior, found = sampled.chains, sampled.used.posterior, []
    for mode in sampled.kept:
        positions = chains.positions[mode.chains].reshape(-1, posterior.dimension)
        log_mass, error = _bridge(positions, chains.log_density[mode.chains].ravel(), posterior, random)
        found.append(Mode(mode.chains, log_mass, log_mass, error))
    pooled = [each for copies in _copies(found, sampled, plain) for each in _pooled(copies)]
    return sorted(pooled, key=lambda mode: -mode.log_mass)


def _copies(modes: list[Mode], sampled: ChainModes, plain: Posterior) -> list[list[Mode]]:
    """Group the modes that are images of each other, as under a swap of labels or signs.

    Such a map keeps the density, so they share the distribution of its values. Unlike a mass, that is known closely
    in any dimension. Other coordinates than the program's own favour one labelling.
    """
    figures = []
    for mode in modes:
        some = sampled.chains.positions[mode.chains, :: sampled.chains.positions.shape[1] // _HEIGHT_DRAWS + 1]
        heights = plain.evaluate(sampled.used.to_plain(np.concatenate(some)))[0].reshape(some.shape[:2])
        both = np.stack([heights, np.abs(heights - heights.mean())], 2)
        figures.append(([*both.mean((0, 1)), mode.log_mass], [*mcse_mean(both), mode.error]))
    values, errors = np.array(figures).transpose(1, 0, 2)
    is_alike = (np.abs(values[:, None] - values) <= _ERRORS * np.hypot(errors[:, None], errors)).all(2)
    groups: list[list[int]] = []
    for number in range(len(modes)):
        if group := next((group for group in groups if is_alike[number, group].mean() >= 0.5), None):
            group.append(number)
        else:
            groups.append([number])
    return [[modes[number] for number in group] for group in groups]


def _pooled(copies: list[Mode]) -> list[Mode]:
    log_mass, error = (float(x) for x in np.mean([(mode.log_mass, mode.error) for mode in copies], 0))
    return [Mode(mode.chains, log_mass, log_mass, error) for mode in copies]


def _bridge(
    positions: np.ndarray, log_density: np.ndarray, posterior: Posterior, random: np.random.Generator
) -> tuple[float, float]:
    """The log mass and its error, by bridge sampling (Meng and Wong, 1996) from a normal fitted to half the draws."""
    half, dimension = len(positions) // 2, posterior.dimension
    centre, spreads = positions[:half].mean(0), positions[:half].std(0)
    step = half // _BRIDGE_DRAWS + 1
    own = (positions[half::step] - centre) / spreads
    noise = proposed = random.standard_normal(own.shape)
    log_volume = np.log(spreads).sum() + 0.5 * dimension * math.log(2 * math.pi)
    if half > 10 * dimension > 10:
        root = np.linalg.cholesky(np.corrcoef(positions[:half].T) + 1e-10 * np.eye(dimension))
        own, proposed = solve_triangular(root, own.T, lower=True).T, noise @ root.T
        log_volume += np.log(root.diagonal()).sum()
    # The log ratio of the posterior to the normal, at the draws of each.
    at_own = log_density[half::step] + 0.5 * (own**2).sum(1) + log_volume
    at_proposed = posterior.evaluate(centre + spreads * proposed)[0] + 0.5 * (noise**2).sum(1) + log_volume
    at_proposed[~np.isfinite(at_proposed)] = -math.inf

    def sides(log_mass: float) -> tuple[np.ndarray, np.ndarray]:
        return expit(log_mass - at_own), expit(at_proposed - log_mass)

    both = np.concatenate([at_own, at_proposed[at_proposed > -math.inf]])
    log_mass = brentq(lambda x: np.subtract(*sides(x)).sum(), both.min() - 50, both.max() + 50, maxiter=2000)
    with np.errstate(all="ignore"):
        variance = sum(side.var() / side.mean() ** 2 for side in sides(log_mass)) / len(own)
    error = math.sqrt(np.nan_to_num(variance, nan=1.0))
    if error > _THIN_BRIDGE:
        # Then all that is known is that importance sampling errs low, and its reciprocal high.
        low, high = logsumexp(at_proposed, b=1 / len(own)), -logsumexp(-at_own, b=1 / len(own))
        error = max(error, float(high - low) / 2)
    return log_mass, error


def shared_out(modes: list[Mode], chains: Chains, count: int, random: np.random.Generator) -> Chains:
    """`count` sequences, in which each draw picks a mode by its mass and takes that mode's next unused draw."""
    length = chains.positions.shape[1]
    picks = random.choice(len(modes), count * length, p=shares(modes))
    places = [np.flatnonzero(picks == number) for number in range(len(modes))]
    sources, total = np.zeros_like(picks), len(picks)
    for mode, at in zip(modes, places, strict=True):
        available = (length * np.array(mode.chains)[:, None] + np.arange(length)).ravel()
        sources[at[: len(available)]] = available[: len(at)]
        total = min(total, int(at[len(available)])) if len(at) > len(available) else total
    rows = np.divmod(sources[: total // count * count].reshape(count, -1), length)
    by_draw = {name: getattr(chains, name)[rows] for name in ("positions", *STATISTICS)}
    return replace(chains, **by_draw, step_size=chains.step_size[:count], metrics=chains.metrics[:count])


def describe(modes: list[Mode], draws: Draws) -> str:
    """The element that best tells the modes apart, and where it lies in each. `draws` are by chain."""
    names = list(draws.latents)
    columns = draws.columns(names)
    means, spreads = (np.stack([f(columns[mode.chains], (0, 1)) for mode in modes]) for f in (np.mean, np.std))
    with np.errstate(all="ignore"):
        widest = int(np.nanargmax(np.ptp(means, 0) / spreads.sum(0)))
    element = [element for name in names for element in draws.element_names(name)][widest]
    places = [f"{x:.4g} ({share:.1%})" for x, share in zip(means[:, widest], shares(modes), strict=True)]
    if len({mode.log_mass for mode in modes}) == 1:
        shared = "They have the same shape, as when labels or signs are swapped, so the draws are shared out equally"
    else:
        is_rough = any(mode.error > 0.1 for mode in modes)
        shared = "The draws are shared out by these estimated masses" + ", but only roughly" * is_rough
    return (
        f"The posterior has at least {len(modes)} modes that matter: `{element}` is near "
        f"{', '.join(places[:_MOST_NAMED])}{', …' * (len(places) > _MOST_NAMED)}. {shared}. Chains do not cross "
        "between the modes, so there may be more. Rule out swaps with `[ordered]` or `[low=0]`."
    )
