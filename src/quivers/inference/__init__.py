"""Variational inference and Markov chain Monte Carlo over a morphism."""

from quivers.inference.mcmc import MCMC
from quivers.inference.nuts import NUTSKernel
from quivers.inference.sampling import Interrupted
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
from quivers.results.draws import Draws
from quivers.results.predict import Predictive
from quivers.results.result import Result
from quivers.results.summary import Summary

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
