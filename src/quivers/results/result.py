"""What inference returns: draws, how they were made, and whether they can be trusted."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from quivers.inference.nuts import Chains
from quivers.morphism import Binding, Morphism
from quivers.results.draws import Draws
from quivers.results.summary import Summary

STATISTICS = ("log_density", "acceptance", "diverging", "tree_depth", "num_steps", "energy")


@dataclass(frozen=True)
class Run:
    """How some draws were made. It is plain data."""

    method: str
    backend: str
    converged: bool
    # Each reason to doubt the draws, and what `fit` did.
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # Each has the shape (chains, draws).
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    # For each chain.
    step_sizes: tuple[float, ...] = ()
    metrics: tuple[str, ...] = ()
    num_gradients: int = 0
    # Figures about the whole run, by name.
    figures: dict[str, float] = field(default_factory=dict)
    # Whether its log likelihoods sum out the indices that values share. Those saved in format 1 do not.
    sums_shared_indices: bool = True

    @staticmethod
    def of_chains(chains: Chains, backend: str, converged: bool, warnings: Sequence[str]) -> Run:
        return Run(
            "nuts",
            backend,
            converged and not chains.interrupted,
            tuple(warnings),
            statistics={name: getattr(chains, name) for name in STATISTICS},
            step_sizes=tuple(chains.step_size.tolist()),
            metrics=tuple(metric.kind for metric in chains.metrics),
            num_gradients=chains.num_gradients,
        )


def _with_own_modules(binding: Binding) -> Binding:
    """A copy where the program calls modules, so that training them further does not change a result."""
    if list(binding.morphism.children()):
        with suppress(RuntimeError, TypeError):  # A module that cannot be copied is no reason to lose the draws.
            return copy.deepcopy(binding)
    return binding


class Result(Draws):
    """`acceptance_rates`, `divergence_counts` and `step_sizes` have one entry for each chain."""

    converged: bool

    def __init__(self, draws: Draws, run: Run) -> None:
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
    def model(self) -> Morphism:
        return cast(Morphism, self.binding.morphism)

    @property
    def description(self) -> str:
        if self.method != "nuts":
            return f"{self.count:,} draws from an approximation by {self.method.upper()}"
        return f"{self.shape[0]} chain{'s' * (self.shape[0] != 1)} of {self.shape[1]:,} draws by NUTS"

    def _summarised(self, elements: Sequence[str], blocks: Iterable[np.ndarray], periods: np.ndarray) -> Summary:
        """R-hat and ESS say nothing of an approximation, so only NUTS has them."""
        return Summary(elements, blocks, self.warnings, self.converged, self.method == "nuts", periods)

    def predict(self, data: Any = None, x: Any = None, **options: Any) -> Any:
        """Short for `Predictive(model, result)(x, data)`. It takes the options of both."""
        from quivers.results.predictive import Predictive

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
        from quivers.results.inference_data import to_arviz

        return to_arviz(self, include, log_likelihood, posterior_predictive)

    def save(
        self,
        path: str | os.PathLike[str],
        include: Sequence[str] | str = (),
        *,
        log_likelihood: bool | None = None,
        posterior_predictive: bool = False,
    ) -> None:
        """Write a NetCDF file for `quivers.load_result`. The options, those of `to_arviz`, decide what ArviZ sees."""
        from quivers.results.stored import save

        save(self, path, include, log_likelihood, posterior_predictive)

    def plot(self, path: str | os.PathLike[str] | None = None, names: Sequence[str] | str | None = None) -> Any:
        """A Matplotlib figure of traces, posteriors and a predictive check, saved to `path` if one is given."""
        from quivers.results.figure import plot

        return plot(self, path, names)
