"""Variational inference and Markov chain Monte Carlo over a morphism."""

from quivers.inference.draws import Draws
from quivers.inference.mcmc import MCMC, Interrupted
from quivers.inference.nuts import NUTSKernel
from quivers.inference.predictive import Predictive
from quivers.inference.result import Result
from quivers.inference.summary import Summary
from quivers.inference.variational import (
    ELBO,
    SVI,
    AutoDelta,
    AutoLaplaceApproximation,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormalGuide,
    ImportanceWeightedELBO,
    Minibatch,
)

__all__ = [
    "ELBO",
    "MCMC",
    "SVI",
    "AutoDelta",
    "AutoLaplaceApproximation",
    "AutoLowRankMultivariateNormal",
    "AutoMultivariateNormal",
    "AutoNormalGuide",
    "Draws",
    "ImportanceWeightedELBO",
    "Interrupted",
    "Minibatch",
    "NUTSKernel",
    "Predictive",
    "Result",
    "Summary",
]
