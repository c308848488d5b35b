"""The No-U-Turn sampler, compiled once against a pointer to any log density."""

from quivers.inference.nuts.chains import Chains, run_chains
from quivers.inference.nuts.metric import Metric
from quivers.inference.nuts.sampler import CompiledDensity, NUTSKernel

__all__ = ["Chains", "CompiledDensity", "Metric", "NUTSKernel", "run_chains"]
