"""Variational inference and Markov chain Monte Carlo over a morphism."""

from quivers.inference.draws import Draws
from quivers.inference.guide import AutoNormalGuide
from quivers.inference.mcmc import MCMC, Interrupted
from quivers.inference.nuts import NUTSKernel
from quivers.inference.result import Result
from quivers.inference.summary import Summary
from quivers.inference.svi import ELBO, SVI

__all__ = ["ELBO", "MCMC", "SVI", "AutoNormalGuide", "Draws", "Interrupted", "NUTSKernel", "Result", "Summary"]
