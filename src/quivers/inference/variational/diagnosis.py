"""Judge a guide by the importance weights of its draws (Yao, Vehtari, Simpson and Gelman, 2018)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from quivers.results.importance import highest_k, pareto_k

FEWEST_DRAWS = 100
# k knows nothing of scale, so it can be large where the weights hardly differ. This divergence overrules it.
_CLOSE = 0.04
# A guide may misstate the probability that a coordinate is below some value by this much.
_MOST_MISSTATED = 0.1


@dataclass(frozen=True)
class Diagnosis:
    """`log_evidence` is the importance-sampling estimate, which is only as good as `pareto_k` says."""

    elbo: float
    elbo_error: float
    log_evidence: float
    pareto_k: float
    # The largest k at which this many draws can be trusted.
    threshold: float
    # The weights' effective sample size, as a share of the draws.
    efficiency: float
    # Half the variance of the log weights. For a close guide it is the KL divergence, and no one draw decides it.
    divergence: float
    # The share of draws at which the model has zero density.
    impossible: float

    @staticmethod
    def of(log_weights: np.ndarray) -> Diagnosis:
        count, possible = len(log_weights), np.isfinite(log_weights)
        log_weights = np.where(possible, log_weights, -math.inf)
        error = log_weights.std(ddof=1) / math.sqrt(count) if possible.all() else math.nan
        evidence, k = float(logsumexp(log_weights)) - math.log(count), pareto_k(log_weights)
        threshold = highest_k(count)
        efficiency = float(1 / (count * (softmax(log_weights) ** 2).sum())) if possible.any() else 0.0
        elbo, impossible = float(log_weights.mean()), float(1 - possible.mean())
        return Diagnosis(
            elbo, float(error), evidence, k, threshold, efficiency, float(count * error**2 / 2), impossible
        )

    @property
    def is_reliable(self) -> bool:
        return (self.pareto_k <= self.threshold or self.divergence < _CLOSE) and not self.impossible

    @property
    def figures(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("elbo", "elbo_error", "log_evidence", "pareto_k", "efficiency")}

    @property
    def reliability(self) -> str:
        """A sentence on why it is reliable."""
        k = f"Pareto k is {self.pareto_k:.2f}"
        if self.pareto_k > self.threshold:
            return f"{k}, but the importance weights vary little, so only the far tails are too thin."
        return f"{k}, within the limit of {self.threshold:.2g}."

    @property
    def unreliability(self) -> str:
        """A clause on why it is not."""
        if self.impossible:
            return f"the model has zero density at {self.impossible:.2%} of the draws"
        k = f"{self.pareto_k:.2f}" if math.isfinite(self.pareto_k) else "infinite"
        return f"Pareto k is {k}, above {self.threshold:.2g}"


def misstated(values: np.ndarray, log_weights: np.ndarray) -> tuple[int, float] | None:
    """The column whose distribution the weights change most, and by how much probability, if that is too much.

    Bounded weights show that the draws could be corrected, not that they are right as they stand.
    """
    weights = softmax(np.where(np.isfinite(log_weights), log_weights, -math.inf))
    errors = np.abs((weights - 1 / len(weights))[values.argsort(0)].cumsum(0)).max(0)
    noise = 2 * math.sqrt(((weights - 1 / len(weights)) ** 2).sum())
    return (int(errors.argmax()), float(errors.max())) if errors.max() > max(_MOST_MISSTATED, noise) else None
