"""Judge a guide by the importance weights of its draws (Yao, Vehtari, Simpson and Gelman, 2018)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

FEWEST_DRAWS = 100
# Where no weight is this many times the mean, the shape of their tail is that of rounding or of a harmless error.
_LEVEL = 1.1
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
        threshold = min(1 - 1 / math.log10(count), 0.7)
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


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of a generalised Pareto fitted to the largest weights, by Zhang and Stephens's (2009) estimate."""
    count = len(log_weights)
    size = math.ceil(min(count / 5, 3 * math.sqrt(count)))
    if not np.isfinite(log_weights.max()):
        return math.inf
    weights = np.exp(np.sort(log_weights) - log_weights.max())
    if weights.mean() * _LEVEL > 1:
        return 0.0
    tail = weights[-size:] - weights[-size - 1]
    quartile = tail[int(size / 4 + 0.5) - 1]
    if quartile < 1e-300:  # The weights are tied at their bound, or else a few draws hold all of it.
        return 0.0 if weights[-size] > 0.5 else math.inf
    points = 30 + int(math.sqrt(size))
    rates = 1 / tail[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-np.outer(rates, tail)).mean(1)
    rate = softmax(size * (np.log(-rates / shapes) - shapes - 1)) @ rates
    # A weak prior, worth ten draws, pulls towards a half.
    return float((size * np.log1p(-rate * tail).mean() + 10 * 0.5) / (size + 10))
