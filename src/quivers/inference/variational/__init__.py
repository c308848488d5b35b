"""Variational inference: guides, their objectives, minibatches, and a fit that runs to convergence."""

from quivers.inference.variational.estimator import ELBO, ImportanceWeightedELBO
from quivers.inference.variational.guides import (
    AutoDelta,
    AutoLaplaceApproximation,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormalGuide,
)
from quivers.inference.variational.minibatch import Minibatch
from quivers.inference.variational.svi import SVI

__all__ = [
    "ELBO",
    "SVI",
    "AutoDelta",
    "AutoLaplaceApproximation",
    "AutoLowRankMultivariateNormal",
    "AutoMultivariateNormal",
    "AutoNormalGuide",
    "ImportanceWeightedELBO",
    "Minibatch",
]
