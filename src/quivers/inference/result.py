"""What inference returns: draws, how they were made, and whether they can be trusted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.errors import InferenceError
from quivers.inference.draws import Draws
from quivers.inference.nuts import Chains
from quivers.inference.summary import Summary

_STATISTICS = ("log_density", "acceptance", "diverging", "tree_depth", "num_steps", "energy")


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

    @staticmethod
    def of_chains(chains: Chains, backend: str, converged: bool, warnings: Sequence[str]) -> Run:
        return Run(
            "nuts",
            backend,
            converged and not chains.interrupted,
            tuple(warnings),
            statistics={name: getattr(chains, name) for name in _STATISTICS},
            step_sizes=tuple(chains.step_size.tolist()),
            metrics=tuple(metric.kind for metric in chains.metrics),
            num_gradients=chains.num_gradients,
        )


class Result(Draws):
    """`acceptance_rates`, `divergence_counts` and `step_sizes` have one entry for each chain."""

    def __init__(self, draws: Draws, run: Run) -> None:
        super().__init__(draws.binding, draws.shape, draws.latents, draws.params, draws.seed)
        self.run = run
        self.method, self.backend, self.converged = run.method, run.backend, run.converged
        self.warnings, self.notes, self.figures = list(run.warnings), list(run.notes), run.figures
        self.metrics, self.num_gradients = run.metrics, run.num_gradients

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

    def summary(self, names: Sequence[str] | str | None = None) -> Summary:
        """By default, of the latents and of the indices that are shared by a whole block."""
        if not self.count:
            raise InferenceError("There are no draws to summarise: sampling stopped during warm-up.")
        if names is None:
            sites = self.binding.model.of_kind("latent", "missing", "index")
            names = [site.name for site in sites if site.kind != "index" or not site.value.axes]
        return self._summary(names, self.warnings)

    def predict(self, data: Any = None, x: Any = None, **options: Any) -> Any:
        """Short for `Predictive(model, result)(x, data)`. It takes the options of both."""
        from quivers.inference.predictive import Predictive

        made = {name: options.pop(name) for name in ("num_samples", "seed") if name in options}
        return Predictive(self.binding.morphism, self, **made)(x, data, **options)

    def __repr__(self) -> str:
        if not self.count:
            return "Result(no draws)"
        verdict = [] if self.converged else ["NOT CONVERGED: do not rely on these figures."]
        return "\n".join([*verdict, *self.notes, repr(self.summary())])
