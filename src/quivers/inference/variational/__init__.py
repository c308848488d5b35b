"""Variational inference: guides, their objectives, minibatches, and a fit that runs to convergence."""

from quivers.inference.variational.correlated import AutoLowRankMultivariateNormal, AutoMultivariateNormal
from quivers.inference.variational.guide import AutoNormalGuide
from quivers.inference.variational.minibatch import Minibatch
from quivers.inference.variational.objectives import ELBO, ImportanceWeightedELBO
from quivers.inference.variational.points import AutoDelta, AutoLaplaceApproximation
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
