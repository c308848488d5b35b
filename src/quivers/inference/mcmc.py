"""Run the sampler on a morphism and its data."""

from __future__ import annotations

import os
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import torch

from quivers.backends.cores import using_threads
from quivers.data import read_data
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import InferenceError
from quivers.inference.extension import Continuation
from quivers.inference.nuts import Chains, NUTSKernel
from quivers.inference.posterior import Posterior, check_backend
from quivers.inference.sampling import Interrupted, Sample, Workers, keeping_draws, warn_of
from quivers.inference.starts import choose_starts
from quivers.results.result import Result
from quivers.torch_state import check_device, computing_on, seed_or_default
from quivers.util import require_count


class MCMC:
    """Chains of NUTS, on threads or an `executor`. The draws depend only on `seed`, or else on `torch.manual_seed`.

    A progress bar shows on terminals unless `progress` says otherwise. `backend` is "auto", "native" or "torch".
    A `device` such as "cuda" computes the density; by default, the one that holds the data does.
    With a `checkpoint`, the run is kept in that file as it goes, and the same call resumes it.
    """

    def __init__(
        self,
        kernel: NUTSKernel | None = None,
        num_warmup: int | None = None,
        num_samples: int = 1000,
        num_chains: int = 4,
        seed: int | None = None,
        *,
        num_threads: int | None = None,
        progress: bool | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        executor: Executor | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(kernel, NUTSKernel | None):
            raise InferenceError(f"The kernel must be a `NUTSKernel()`, not a {type(kernel).__name__}.")
        if num_warmup is not None:
            require_count("num_warmup", num_warmup, 0)
        require_count("num_samples", num_samples, 1)
        require_count("num_chains", num_chains, 1)
        if seed is not None:
            require_count("seed", seed, 0)
        self.kernel, self.seed = kernel or NUTSKernel(), seed
        self.num_warmup, self.num_samples, self.num_chains = num_warmup, num_samples, num_chains
        self.workers, self.backend = Workers(num_threads, progress, executor), check_backend(backend)
        self.device, self.checkpoint = check_device(device), checkpoint
        # The latest run's result, even if it was interrupted.
        self.result: Result | None = None

    def run(self, model: ModelLike, x: Any = None, observations: Any = None) -> Result:
        """Sample the posterior. Each reason to doubt the draws gives a `ConvergenceWarning`."""
        self.result = None
        with computing_on(self.device):
            posterior = posterior_to_sample(model, x, read_data(observations), self.backend)
        seed = seed_or_default(self.seed)
        try:
            with using_threads(self.workers.num_threads):
                if self.checkpoint is None:
                    self.result = self._sample(posterior, self.num_samples, seed)
                else:
                    self.result = self._with_checkpoint(self.checkpoint, posterior, seed)
        except Interrupted as interruption:
            self.result = interruption.result
            raise
        return warn_of(self.result)

    def _sample(self, posterior: Posterior, num_samples: int, seed: int) -> Result:
        kernel, workers, starts = self.kernel, self.workers, choose_starts(posterior, self.num_chains, seed)
        chains = workers.sample(posterior, kernel, starts, self.num_warmup, num_samples, seed)

        def concluded(chains: Chains) -> Result:
            sample = Sample.of(posterior, kernel, chains, seed, workers)
            return Continuation("MCMC", chains.tuning or kernel).concluded(sample, posterior, workers)

        with keeping_draws(lambda: concluded(replace(chains, interrupted=True))):
            return concluded(chains)

    def _with_checkpoint(self, path: str | os.PathLike[str], posterior: Posterior, seed: int) -> Result:
        from quivers.inference.checkpoint import Checkpoint  # It loads HDF5.

        settings = {"call": "MCMC", "num_chains": self.num_chains, "num_warmup": self.num_warmup}
        arguments = posterior, self.kernel, settings | {"backend": self.backend}, self.num_samples
        with Checkpoint(path, *arguments, seed, self.seed is not None) as checkpoint:
            checkpoint.keep_params(posterior)
            return checkpoint.run(
                lambda _: self._sample(posterior, checkpoint.num_samples, checkpoint.seed), self.workers
            )


def posterior_to_sample(model: ModelLike, x: Any, observations: Any, backend: str) -> Posterior:
    posterior = Posterior.to_sample(as_morphism(model).bind(x, observations), backend)
    if not posterior.binding.model.of_kind("latent", "missing", "index"):
        hint = (
            'To learn its `param`s, use `quivers.fit(..., method="svi")`.' if posterior.binding.model.params else None
        )
        raise InferenceError("The program has no latents, so there is nothing to sample.", hint=hint)
    return posterior
