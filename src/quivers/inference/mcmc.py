"""Run the sampler on a morphism and its data."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch

from quivers.errors import ConvergenceWarning, InferenceError
from quivers.inference.nuts import DEFAULT_WARMUP, Chains, NUTSKernel, run_chains
from quivers.inference.nuts.kernel import require_count
from quivers.inference.posterior import Posterior, check_backend, check_model
from quivers.inference.result import Result
from quivers.inference.starts import choose_starts
from quivers.morphism import Morphism


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the sampler. `result` holds the finished draws."""

    def __init__(self, result: Result) -> None:
        super().__init__("sampling was interrupted; the finished draws are in `MCMC.result`")
        self.result = result


def seed_from_torch() -> int:
    return int(torch.randint(2**62, ()))


class MCMC:
    """Chains of NUTS, on threads. The draws depend on `seed`, or else on `torch.manual_seed`, and not on `num_threads`.

    A progress bar shows on terminals unless `progress` says otherwise. `backend` is "auto", "native" or "torch".
    """

    def __init__(
        self,
        kernel: NUTSKernel | None = None,
        num_warmup: int = DEFAULT_WARMUP,
        num_samples: int = 1000,
        num_chains: int = 4,
        seed: int | None = None,
        *,
        num_threads: int | None = None,
        progress: bool | None = None,
        backend: str = "auto",
    ) -> None:
        if not isinstance(kernel, NUTSKernel | None):
            raise InferenceError(f"The kernel must be a `NUTSKernel()`, not a {type(kernel).__name__}.")
        require_count("num_warmup", num_warmup, 0)
        require_count("num_samples", num_samples, 1)
        require_count("num_chains", num_chains, 1)
        if seed is not None:
            require_count("seed", seed, 0)
        self.kernel, self.seed = kernel or NUTSKernel(), seed
        self.num_warmup, self.num_samples, self.num_chains = num_warmup, num_samples, num_chains
        self.num_threads, self.progress, self.backend = num_threads, progress, check_backend(backend)
        # The latest run's result, even if it was interrupted.
        self.result: Result | None = None

    def run(self, model: Morphism, x: Any = None, observations: Any = None) -> Result:
        """Sample the posterior. Each reason to doubt the draws gives a `ConvergenceWarning`."""
        self.result = None
        posterior = Posterior.of(check_model(model).bind(x, observations), self.backend)
        if not posterior.binding.model.of_kind("latent", "missing", "index"):
            raise InferenceError("The program has no latents, so there is nothing to sample.")
        seed = seed_from_torch() if self.seed is None else int(self.seed)
        with posterior.one_thread_each():
            chains = self._chains(posterior, seed)
        self.result = result = Result(posterior, chains, self.kernel, seed)
        if chains.interrupted:
            raise Interrupted(result)
        for message in result.warnings:
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return result

    def _chains(self, posterior: Posterior, seed: int) -> Chains:
        starts = choose_starts(posterior, self.num_chains, seed)
        if posterior.dimension:
            lengths = self.num_warmup, self.num_samples
            return run_chains(posterior.target(), self.kernel, starts, *lengths, seed, self.num_threads, self.progress)
        # With nothing but summed-out indices there is nowhere to move, and their draws are exact.
        log_density = posterior.evaluate(starts)[0][0]
        zeros = np.zeros((self.num_chains, self.num_samples))
        counts = zeros.astype(np.int64)
        positions = np.empty((*zeros.shape, 0))
        return Chains(
            positions,
            zeros + log_density,
            zeros + 1,
            zeros != 0,
            counts,
            counts,
            zeros - log_density,
            zeros[:, 0],
            (),
            0,
            False,
        )
