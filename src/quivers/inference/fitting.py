"""`quivers.fit`: from a model and its data to a posterior that has converged, in one call."""

from __future__ import annotations

import time
import warnings
from concurrent.futures import Executor
from typing import Any

from quivers.data import read_data
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import ConvergenceWarning, InferenceError, nearest
from quivers.inference.automatic.params import learn_params
from quivers.inference.automatic.search import Search
from quivers.inference.mcmc import posterior_to_sample
from quivers.inference.nuts import NUTSKernel
from quivers.inference.sampling import Workers
from quivers.results.result import Result
from quivers.torch_state import seed_or_default
from quivers.util import require_count, require_positive

METHODS = ("nuts", "svi")


def fit(
    model: ModelLike,
    data: Any = None,
    *,
    x: Any = None,
    seed: int | None = None,
    method: str = "nuts",
    guide: str = "auto",
    num_chains: int = 4,
    num_samples: int | None = None,
    num_warmup: int | None = None,
    target_accept: float = 0.8,
    max_seconds: float = 600,
    num_threads: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Result:
    """Sample until every diagnostic passes and no draw diverges, repairing what it can.

    `model` is a path, a loaded program or a morphism, and `data` a dict, a frame, a path or a list of them.
    `num_samples`, `num_warmup` and `target_accept` set the first run only. No run starts that is expected to end after
    `max_seconds`. See `result.converged`, `result.notes` and `result.warnings`, each of which is also a
    `ConvergenceWarning`. With `method="svi"`, a `guide` is fitted instead.
    """
    if method not in METHODS:
        raise InferenceError(f"`method` must be one of {METHODS}, not {method!r}.", hint=nearest(str(method), METHODS))
    require_positive("max_seconds", max_seconds, may_be_infinite=True)
    if guide != "auto" and method != "svi":
        raise InferenceError('A `guide` needs `method="svi"`.')
    require_count("num_chains", num_chains, 2)
    for name, value, least in (("num_samples", num_samples, 1), ("num_warmup", num_warmup, 0)):
        if value is not None:
            require_count(name, value, least)
    morphism, data, seed = as_morphism(model), read_data(data), seed_or_default(seed)
    if method == "svi":
        from quivers.inference.variational.fitting import fit_variational

        result = fit_variational(morphism, x, data, seed, guide, max_seconds)
    else:
        kernel, workers = NUTSKernel(target_accept=target_accept), Workers(num_threads, progress, executor)
        began, posterior = time.monotonic(), posterior_to_sample(morphism, x, data, "auto")
        learnt = learn_params(morphism, x, data, seed, max_seconds / 2)
        if learnt.model is not morphism:
            posterior = posterior_to_sample(learnt.model, x, data, "auto")
        search = Search(posterior, workers, num_chains, seed, max_seconds, began)
        result = learnt.told_in(search.run(kernel, num_warmup, num_samples))
    for name in (name for name, counts in result.scored().items() if not counts.any()):
        warnings.warn(f"Every value of `{name}` is missing, so the fit learns nothing from it.", stacklevel=2)
    for message in result.warnings:
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result
