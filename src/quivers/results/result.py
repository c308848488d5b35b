"""What inference returns: draws, how they were made, and whether they can be trusted."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.dsl.loader import Functions
from quivers.morphism import Binding
from quivers.results.draws import Draws, RunRecord
from quivers.results.export import to_arviz
from quivers.results.plot import plot
from quivers.results.predict import Prediction, Predictive
from quivers.results.summary import PROB, Summary


class Result(Draws):
    """`acceptance_rates`, `divergence_counts` and `step_sizes` have one entry for each chain."""

    converged: bool

    def __init__(self, draws: Draws, run: RunRecord) -> None:
        super().__init__(_with_own_modules(draws.binding), draws.shape, draws.latents, draws.params, draws.seed)
        self.run = run
        self.method, self.backend, self.converged = run.method, run.backend, run.converged
        self.warnings, self.notes, self.figures = list(run.warnings), list(run.notes), run.figures
        self.metrics, self.num_gradients = run.metrics, run.num_gradients
        self._summed_over = None if run.sums_shared_indices else ()

    @property
    def statistics(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(values) for name, values in self.run.statistics.items()}

    @property
    def acceptance_rates(self) -> Tensor:
        """The mean acceptance probability. Draws from a guide are all accepted."""
        return self.statistics.get("acceptance", torch.ones(self.shape, dtype=torch.float64)).mean(1)

    @property
    def divergence_counts(self) -> Tensor:
        return self.statistics.get("diverging", torch.zeros(self.shape, dtype=torch.bool)).sum(1)

    @property
    def step_sizes(self) -> Tensor:
        return torch.tensor(self.run.step_sizes, dtype=torch.float64)

    @property
    def description(self) -> str:
        if not self.run.is_mcmc:
            name = "Pathfinder" if self.method == "pathfinder" else self.method.upper()
            return f"{self.count:,} draws from an approximation by {name}"
        return f"{self.shape[0]} chain{'s' * (self.shape[0] != 1)} of {self.shape[1]:,} draws by NUTS"

    def _summarised(
        self, elements: Sequence[str], blocks: Iterable[np.ndarray], periods: np.ndarray, prob: float = PROB
    ) -> Summary:
        """R-hat and ESS say nothing of an approximation, so only NUTS has them."""
        return Summary(elements, blocks, self.warnings, self.converged, self.run.is_mcmc, periods, prob)

    def predict(self, data: Any = None, x: Any = None, **options: Any) -> Prediction:
        """Short for `Predictive(model, result)(x, data)`. It takes the options of both."""
        made = {name: options.pop(name) for name in ("num_samples", "seed") if name in options}
        return Predictive(self.model, self, **made)(x, data, **options)

    def to_arviz(
        self,
        include: Sequence[str] | str = (),
        *,
        log_likelihood: bool | None = None,
        posterior_predictive: bool = False,
    ) -> Any:
        """An `InferenceData` for ArviZ 0.x, or a `DataTree` for 1.x.

        `include` adds `let`s and indices to the posterior. Log likelihoods come by default unless they are very many.
        """
        return to_arviz(self, self.run, include, log_likelihood, posterior_predictive)

    def save(
        self,
        path: str | os.PathLike[str],
        include: Sequence[str] | str = (),
        *,
        log_likelihood: bool | None = None,
        posterior_predictive: bool = False,
    ) -> None:
        """Write a NetCDF file for `quivers.load_result`. The options, those of `to_arviz`, decide what ArviZ sees."""
        from quivers.results.saving import save  # HDF5 is loaded only for those who use it.

        save(self, self.run, path, include, log_likelihood, posterior_predictive)

    def plot(self, path: str | os.PathLike[str] | None = None, names: Sequence[str] | str | None = None) -> Any:
        """A Matplotlib figure of traces, posteriors and a predictive check, saved to `path` if one is given."""
        return plot(self, self.run, path, names)


def load_result(path: str | os.PathLike[str], functions: Functions | None = None) -> Result:
    """Read what `result.save` wrote. No code in the file runs, so a program's `functions` must be passed again."""
    from quivers.results.saving import restore

    return Result(*restore(path, functions or {}))


def _with_own_modules(binding: Binding) -> Binding:
    """A copy where the program calls modules, so that training them further does not change a result."""
    if list(binding.morphism.children()):
        with suppress(RuntimeError, TypeError):  # A module that cannot be copied is no reason to lose the draws.
            return copy.deepcopy(binding)
    return binding
