"""The diagnostics of Markov chains: those of any draws, which summaries show too, and that of NUTS's energy."""

from __future__ import annotations

import numpy as np

from quivers.results.diagnostics import Diagnostics, diagnose, ess_bulk, ess_tail, mcse_mean, mixing, r_hat

__all__ = ["Diagnostics", "diagnose", "e_bfmi", "ess_bulk", "ess_tail", "mcse_mean", "mixing", "r_hat"]


def e_bfmi(energy: np.ndarray) -> np.ndarray:
    """For each chain, how far a new momentum moves the energy, beside its whole spread (Betancourt, 2016)."""
    with np.errstate(all="ignore"):
        return (np.diff(energy) ** 2).mean(1) / energy.var(1)
