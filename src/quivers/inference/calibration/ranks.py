"""Where the truth lies among one posterior's draws."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from quivers.inference import diagnostics
from quivers.results.draws import Draws

LOG_LIKELIHOOD = "log likelihood"
_EXAMINED_DRAWS = 400
# The truth is ranked among half as many draws as they are worth, but enough for a stuck chain to show.
_FEWEST_RANKED = 20
_ROUNDING = 1e-13


def quantities(draws: Draws, truth: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each latent, each index and the log likelihood: evenly spaced draws as rows, and then the truth."""
    chains, length = draws.shape
    kept = min(length, max(_EXAMINED_DRAWS // chains, 1))
    rows = (np.arange(chains)[:, None] * length + np.arange(kept) * length // kept).ravel()
    true = {name: torch.tensor(x, device=draws.binding.device) for name, x in truth.items()}
    latents = {name: torch.cat([x[rows], true[name][None]]) for name, x in draws.latents.items()}
    both = Draws(draws.binding, (1, len(rows) + 1), latents, draws.params, draws.seed)
    for name, values in both.indices.items():
        values[-1] = true[name]
    found = latents | both.indices
    if terms := both.log_likelihood():
        found[LOG_LIKELIHOOD] = torch.stack([x.reshape(both.count, -1).sum(1) for x in terms.values()]).sum(0)
    return {name: x.reshape(both.count, -1).numpy(force=True) for name, x in found.items()}


def ranks(draws: np.ndarray, truth: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each column of (chains, draws, columns), a number that is uniform on (0, 1) if the truth is one more draw.

    It is the truth's rank among the thinned draws, spread at random over its own place and those of its ties.
    """
    pooled = draws.reshape(-1, draws.shape[2])
    count = len(pooled)
    ess = np.fmin(diagnostics.ess_bulk(draws), diagnostics.ess_tail(draws))
    kept = np.clip(np.nan_to_num(ess, nan=count) // 2, min(_FEWEST_RANKED, count), count)
    is_kept = np.arange(count)[:, None] * kept % count < kept
    is_tied = np.isclose(pooled, truth, rtol=_ROUNDING, atol=0)
    below, tied = (is_kept & ~is_tied & (pooled < truth)).sum(0), (is_kept & is_tied).sum(0)
    return (below + random.random(len(truth)) * (tied + 1)) / (kept + 1)
