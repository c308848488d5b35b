"""What `MCMC.run` returns: draws, the sampler's statistics, and warnings in plain words."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from quivers.errors import InferenceError
from quivers.inference import diagnostics
from quivers.inference.draws import Draws
from quivers.inference.nuts import Chains, NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.summary import Summary

_MAX_R_HAT, _MIN_ESS_PER_CHAIN = 1.01, 100
_FEWEST_DRAWS = 10
_STATISTICS = ("log_density", "acceptance", "diverging", "tree_depth", "num_steps", "energy")


class Result(Draws):
    """`acceptance_rates`, `divergence_counts` and `step_sizes` have one entry for each chain."""

    def __init__(self, posterior: Posterior, chains: Chains, kernel: NUTSKernel, seed: int) -> None:
        super().__init__(posterior.binding, chains.positions, seed)
        self.backend, self.seed, self._kernel = posterior.backend, seed, kernel
        self.statistics = {name: torch.from_numpy(getattr(chains, name)) for name in _STATISTICS}
        self.acceptance_rates = self.statistics["acceptance"].mean(1)
        self.divergence_counts = self.statistics["diverging"].sum(1)
        self.step_sizes = torch.from_numpy(chains.step_size)
        self.metrics = tuple(metric.kind for metric in chains.metrics)
        self.num_gradients = chains.num_gradients

    def summary(self, names: Sequence[str] | str | None = None) -> Summary:
        """By default, of the latents and of the indices that are shared by a whole block."""
        if not self._count:
            raise InferenceError("There are no draws to summarise: sampling stopped during warm-up.")
        if names is None:
            sites = self._binding.model.of_kind("latent", "missing", "index")
            names = [site.name for site in sites if site.kind != "index" or not site.value.axes]
        names = [names] if isinstance(names, str) else names
        return Summary(
            [element for name in names for element in self.element_names(name)], self._columns(names), self.warnings
        )

    def __repr__(self) -> str:
        return repr(self.summary()) if self._count else "Result(no draws)"

    def _columns(self, names: Sequence[str]) -> np.ndarray:
        columns = (self[name].reshape(*self._shape, -1).numpy(force=True) for name in names)
        return np.concatenate([np.empty((*self._shape, 0)), *columns], 2)

    @cached_property
    def warnings(self) -> list[str]:
        """Every reason found to doubt the draws."""
        found = []
        if diverged := int(self.divergence_counts.sum()):
            found.append(
                f"{diverged} of {self._count} draws diverged, so the sampler may have missed part of the posterior. "
                "Raise `target_accept`, or write a hierarchy as `mu + tau * z` with a standard normal `z`."
            )
        if (cut := int((self.statistics["tree_depth"] >= self._kernel.max_tree_depth).sum())) > self._count / 10:
            found.append(f"{cut} of {self._count} draws reached `max_tree_depth`, so the chains move slowly. Raise it.")
        return found + self._convergence_warnings()

    def _convergence_warnings(self) -> list[str]:
        names = [site.name for site in self._binding.model.latents]
        if not names or not self._count:
            return []
        columns = self._columns(names)
        if self._shape[1] < _FEWEST_DRAWS:
            return ["There are too few draws to tell whether the chains have converged."]
        wanted = _MIN_ESS_PER_CHAIN * self._shape[0]
        doubtful = diagnostics.doubtful(columns, _MAX_R_HAT, wanted)
        columns = columns[:, :, doubtful]
        if (columns == columns[:, :1]).all(1).any():
            return ["A chain never moved from its start, so its draws say nothing about the posterior."]
        r_hat, ess = diagnostics.r_hat_and_ess(columns)

        def element(position: np.intp) -> str:
            return [element for name in names for element in self.element_names(name)][doubtful[position]]

        found = []
        if (r_hat > _MAX_R_HAT).any():
            found.append(
                f"The chains have not converged: R-hat is {np.nanmax(r_hat):.3f} for `{element(np.nanargmax(r_hat))}`, "
                f"and should be below {_MAX_R_HAT}. Run them for longer. If that does not help, the posterior may "
                "have several modes."
            )
        if (ess < wanted).any():
            found.append(
                f"The draws of `{element(np.nanargmin(ess))}` are worth only {np.nanmin(ess):.0f} independent ones, "
                f"and reliable estimates need {wanted}. Take more draws."
            )
        return found
