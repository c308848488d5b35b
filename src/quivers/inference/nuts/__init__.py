"""The No-U-Turn sampler, compiled once against a pointer to any log density."""

from quivers.inference.nuts.chains import Chains, run_chains
from quivers.inference.nuts.kernel import DEFAULT_WARMUP, NUTSKernel
from quivers.inference.nuts.metric import Metric
from quivers.inference.nuts.target import CompiledDensity

__all__ = ["DEFAULT_WARMUP", "Chains", "Metric", "NUTSKernel", "CompiledDensity", "run_chains"]
