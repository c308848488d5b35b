"""`calibrate`, which fits the replications here or on an executor."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from quivers.backends.cores import using_threads
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import InferenceError, QuiversError
from quivers.inference.automatic.search import Settings, sample_until_converged
from quivers.inference.calibration.ranks import LOG_LIKELIHOOD, Calibration, quantities, ranks
from quivers.inference.calibration.replications import Replications
from quivers.inference.executors import map_on
from quivers.inference.mcmc import MCMC
from quivers.inference.nuts import NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.relabel import in_random_copies
from quivers.inference.sampling import Interrupted, Workers, sample_posterior
from quivers.morphism import Binding
from quivers.results.draws import Draws
from quivers.torch_state import computing_on, seed_or_default
from quivers.util import require_count, require_fraction, require_positive

FEWEST_REPLICATIONS = 10
_CHAINS, _FIRST_DRAWS = 4, 500
# Another process compiles the model once for each task, so a task holds this many replications.
_PER_TASK = 25


@dataclass(frozen=True)
class Outcome:
    """By name, the rank of each element. There are none after an `error`."""

    ranks: dict[str, np.ndarray] = field(default_factory=dict)
    converged: bool = True
    diverged: bool = False
    error: str = ""


@dataclass(frozen=True)
class Fitter:
    """The search that `fit` makes, or else plain chains with these kernel, warm-up, draws, chains and backend."""

    plain: tuple[NUTSKernel, int | None, int, int, str] | None
    max_seconds: float
    workers: Workers

    def sample(self, binding: Binding, seed: int) -> tuple[Draws, bool, bool]:
        """The draws, whether they converged and whether any diverged."""
        if self.plain is None:
            settings = Settings(NUTSKernel(), _CHAINS, None, _FIRST_DRAWS, self.max_seconds, time.monotonic())
            result = sample_until_converged(Posterior.to_sample(binding, "auto"), settings, self.workers, seed)
            # The truth may lie in any copy of a symmetric posterior.
            return in_random_copies(result), result.converged, bool(result.divergence_counts.any())
        kernel, num_warmup, num_samples, num_chains, backend = self.plain
        posterior = Posterior.to_sample(binding, backend)
        sample = sample_posterior(posterior, kernel, num_chains, num_warmup, num_samples, seed, self.workers)
        if sample.chains.interrupted:
            raise KeyboardInterrupt
        return sample.draws, sample.findings.converged, bool(sample.findings.diverged)


def calibrate(
    model: ModelLike,
    data: Any = None,
    *,
    x: Any = None,
    replications: int = 200,
    seed: int | None = None,
    level: float = 0.01,
    mcmc: MCMC | None = None,
    max_seconds: float = 60,
    num_threads: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Calibration:
    """Check that inference recovers values that were drawn from the model's own prior.

    `data` holds the design: predictors, sizes, gaps and censoring. Each replication is fitted as `quivers.fit` would
    fit it within `max_seconds`, or else with the settings of `mcmc`. Exact inference fails with a chance of `level`.
    """
    require_count("replications", replications, FEWEST_REPLICATIONS)
    if num_threads is not None:
        require_count("num_threads", num_threads, 1)
    require_fraction("level", level)
    require_positive("max_seconds", max_seconds, may_be_infinite=True)
    if not isinstance(mcmc, MCMC | None):
        raise InferenceError(f"`mcmc` must be an `MCMC()`, not a {type(mcmc).__name__}.")
    Workers(executor=executor)  # for its errors
    morphism = as_morphism(model)
    with computing_on(mcmc.device if mcmc else None):
        simulated = Replications.simulate(morphism, x, data, replications, seed_or_default(seed))
    plain = None if mcmc is None else (mcmc.kernel, mcmc.num_warmup, mcmc.num_samples, mcmc.num_chains, mcmc.backend)
    fitter = Fitter(plain, max_seconds, Workers(num_threads or (1 if executor else None), progress=False))
    is_hidden = None if progress is None else not progress
    each = _outcomes(simulated, fitter, executor)
    outcomes = list(tqdm(each, "Calibrating", len(simulated), leave=False, unit="fit", disable=is_hidden))
    return _gathered(simulated, outcomes, level)


def _outcomes(simulated: Replications, fitter: Fitter, executor: Executor | None) -> Iterator[Outcome]:
    if executor is None:
        yield from map(partial(_outcome, simulated, fitter), range(len(simulated)))
        return
    tasks = ((fitter, simulated[start : start + _PER_TASK]) for start in range(0, len(simulated), _PER_TASK))
    for outcomes in map_on(executor, _task, tasks):
        yield from outcomes


def _task(fitter: Fitter, simulated: Replications) -> list[Outcome]:
    return list(_outcomes(simulated, fitter, None))


def _outcome(simulated: Replications, fitter: Fitter, number: int) -> Outcome:
    seed = int(simulated.seeds[number])
    try:
        with using_threads(fitter.workers.num_threads):
            draws, converged, diverged = fitter.sample(simulated.bind(number), seed)
            found = quantities(draws, {name: x[number] for name, x in simulated.truth.items()})
    except Interrupted:
        raise KeyboardInterrupt from None  # Its draws are of data that the user has never seen.
    except QuiversError as error:
        return Outcome(error=str(error))
    rows = np.hstack(list(found.values()))
    if np.isnan(rows).any():
        return Outcome(error=f"There is a NaN in `{next(name for name, x in found.items() if np.isnan(x).any())}`.")
    ranked = ranks(rows[:-1].reshape(draws.shape[0], -1, rows.shape[1]), rows[-1], np.random.default_rng([seed, 2]))
    ends = np.cumsum([x.shape[1] for x in found.values()])
    return Outcome(dict(zip(found, np.split(ranked, ends[:-1]), strict=True)), converged, diverged)


def _gathered(simulated: Replications, outcomes: list[Outcome], level: float) -> Calibration:
    failures = {number: each.error for number, each in enumerate(outcomes) if each.error}
    fitted = [number for number in range(len(outcomes)) if number not in failures]
    if not fitted:
        raise InferenceError(f"No replication could be fitted. The first failed with:\n{failures[0]}")
    names = Draws(simulated.bind(fitted[0]), (0, 0), {}, {}, 0)
    found: dict[str, np.ndarray] = {}
    for name, first in outcomes[fitted[0]].ranks.items():
        table = np.full((len(first), len(outcomes)), np.nan)
        table[:, fitted] = np.transpose([outcomes[number].ranks[name] for number in fitted])
        found |= zip([name] if name == LOG_LIKELIHOOD else names.element_names(name), table, strict=True)
    unconverged = [number for number, each in enumerate(outcomes) if not each.converged]
    diverged = [number for number, each in enumerate(outcomes) if each.diverged]
    return Calibration(simulated, found, failures, unconverged, diverged, level)
