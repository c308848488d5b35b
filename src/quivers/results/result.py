"""What inference returns: draws, how they were made, and whether they can be trusted."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from quivers.data import Label
from quivers.distributions.multivariate import LKJCholesky
from quivers.dsl.loader import Functions
from quivers.errors import InferenceError
from quivers.ir import Array
from quivers.morphism import Binding
from quivers.results import effects
from quivers.results.averages import Averages
from quivers.results.draws import Draws, RunRecord
from quivers.results.effects import Effects
from quivers.results.export import to_arviz
from quivers.results.plot import plot
from quivers.results.plot_effect import plot_effect
from quivers.results.predict import Predictive
from quivers.results.prediction import Prediction
from quivers.results.summary import PROB, Summary
from quivers.util import cached_property

_PLOTTED_DRAWS = 2000


class _Correlations(str):
    """The name under which a correlation matrix is shown, each pair once. `source` holds it, or its Cholesky factor."""

    source: str
    is_factor: bool


class Extender(Protocol):
    """What the sampler leaves in a result, for `extend`."""

    def __call__(self, result: Result, num_samples: int, **workers: Any) -> Result: ...

    def record(self) -> Mapping[str, Any] | None:
        """What a file keeps of it."""


class Result(Draws):
    """`acceptance_rates`, `divergence_counts` and `step_sizes` have one entry for each chain."""

    converged: bool
    continuation: Extender | None = None

    def __init__(self, draws: Draws, run: RunRecord) -> None:
        super().__init__(_with_own_modules(draws.binding), draws.shape, draws.latents, draws.params, draws.seed)
        self.run, self.diagnosed = run, dict(draws.diagnosed)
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

    def _known_diagnostics(self, names: Sequence[str], most: int | None) -> np.ndarray | None:
        """R-hat and ESS say nothing of an approximation, so only NUTS has them."""
        known = self.diagnosed
        parts = [
            known[name] if name in known and not isinstance(name, _Correlations) else np.full((4, size), np.nan)
            for name, size in zip(names, map(self._size, names), strict=True)
        ]
        return np.hstack([np.empty((4, 0)), *(each[:, :most] for each in parts)]) if self.run.is_mcmc else None

    @property
    def shown_names(self) -> list[str]:
        """People read correlations, and not a Cholesky factor, nor the ones and the mirror image in their matrix."""
        return list(dict.fromkeys(self._correlations.get(name, name) for name in super().shown_names))

    @cached_property
    def _correlations(self) -> dict[str, _Correlations]:
        """By source. Those of a factor go by the name of the `let` that holds them, if there is one."""
        model, found = self.binding.model, dict[str, _Correlations]()
        factors = [site.name for site in model.latents if isinstance(site.distribution.family, LKJCholesky)]
        few = self.take(np.linspace(0, self.count - 1, min(self.count, 3)).astype(int))
        for source in self.main_names:
            array, shown = model.named[source], source
            if source in factors:
                product = few[source] @ few[source].mT
                lets = (name for name, x in model.lets.items() if x.node.free == {source} and x.axes == array.axes)
                shown = next((name for name in lets if torch.allclose(few[name], product)), f"corr({source})")
            elif len(array.axes) < 2 or array.axes[-2].name != array.axes[-1].name or not _is_correlation(few[source]):
                continue
            found[source] = name = _Correlations(shown)
            name.source, name.is_factor = source, source in factors
        return found

    def __getitem__(self, name: str) -> Tensor:
        if not isinstance(name, _Correlations):
            return super().__getitem__(name)
        matrices = self[name.source]
        rows, columns = torch.triu_indices(matrices.shape[-1], matrices.shape[-1], 1)
        return (matrices @ matrices.mT if name.is_factor else matrices)[..., rows, columns]

    def _array(self, name: str) -> Array:
        return super()._array(name.source if isinstance(name, _Correlations) else name)

    def labels(self, name: str) -> list[Sequence[Label]]:
        labels = super().labels(name)
        if not isinstance(name, _Correlations):
            return labels
        return [*labels[:-2], [f"{first}, {second}" for first, second in itertools.combinations(labels[-1], 2)]]

    def axes(self, name: str) -> tuple[str, ...]:
        return (*super().axes(name)[:-2], "pair") if isinstance(name, _Correlations) else super().axes(name)

    def summary(self, names: Sequence[str] | str | None = None, prob: float = PROB) -> Summary:
        whole = self._correlations
        if names is not None:  # A Cholesky factor that is asked for is shown as it is.
            names = [names] if isinstance(names, str) else list(names)
            whole = {name: shown for name, shown in whole.items() if name in names and not shown.is_factor}
            names = [whole.get(name, name) for name in names]
        summary = super().summary(names, prob)
        if whole:
            summary.unlisted = super().summary(list(whole), prob)
        return summary

    def marginal_effects(self, predictors: Sequence[str] | str | None = None, **options: Any) -> Effects:
        """The average slope of the outcome in each number, and its difference from the first level of each factor.

        All the effects take the options `by`, `at`, `groups`, `without`, `outcome`, `prob` and `num_samples`.
        """
        return effects.marginal_effects(Averages(self, **options), predictors)

    def marginal_means(self, predictor: str, levels: Sequence[Any] | None = None, **options: Any) -> Effects:
        """The outcome's average, were all the rows at each level. A number's levels are by default its quartiles."""
        return effects.marginal_means(Averages(self, **options), predictor, levels)

    def contrasts(
        self,
        predictor: str,
        levels: Sequence[Any] | None = None,
        *,
        reference: Any = None,
        kind: str = "difference",
        **options: Any,
    ) -> Effects:
        """The "difference", "ratio" or "odds_ratio" of each pair of `marginal_means`, or of each with a `reference`."""
        return effects.contrasts(Averages(self, **options), predictor, levels, reference, kind)

    def plot_effect(self, predictor: str, path: str | os.PathLike[str] | None = None, **options: Any) -> Any:
        """A Matplotlib figure of the `marginal_means` along a predictor, over the data."""
        return plot_effect(Averages(self, **{"num_samples": _PLOTTED_DRAWS, **options}), predictor, path)

    def extend(
        self,
        num_samples: int,
        *,
        num_threads: int | None = None,
        progress: bool | None = None,
        executor: Executor | None = None,
    ) -> Result:
        """A new result, with so many more draws in each chain. Only chains that were read from a file warm up again."""
        if self.continuation is None:
            raise InferenceError(
                "This result has no chains that can go on: it is an approximation, stopped in warm-up, is of an "
                "improper posterior, or was read from a file that does not say how to continue them.",
                hint="If it has a checkpoint, repeat the call with a larger `num_samples`. Otherwise, fit again.",
            )
        return self.continuation(self, num_samples, num_threads=num_threads, progress=progress, executor=executor)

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
        prior: bool = False,
    ) -> Any:
        """An `InferenceData` for ArviZ 0.x, or a `DataTree` for 1.x.

        `include` adds `let`s and indices to the posterior. Log likelihoods come by default unless they are very many.
        `prior` adds the groups `prior`, `prior_predictive` and `log_prior`.
        """
        return to_arviz(self, self.run, include, log_likelihood, posterior_predictive, prior)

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

        chains = self.continuation.record() if self.continuation else None
        save(self, self.run, path, include, log_likelihood, posterior_predictive, chains)

    def plot(self, path: str | os.PathLike[str] | None = None, names: Sequence[str] | str | None = None) -> Any:
        """A Matplotlib figure of traces, posteriors and a predictive check, saved to `path` if one is given."""
        return plot(self, self.run, path, names)


def _is_correlation(matrices: Tensor) -> bool:
    return torch.allclose(matrices, matrices.mT) and torch.allclose(matrices.diagonal(0, -2, -1), matrices.new_ones(()))


def read_result(
    path: str | os.PathLike[str],
    functions: Functions | None = None,
    extender: Callable[[Mapping[str, Any]], Extender] | None = None,
) -> Result:
    """`load_result` without the sampler, which `extender` makes from the file's record of its chains."""
    from quivers.results.checkpoint_file import CheckpointFile, is_checkpoint
    from quivers.results.saving import restore

    if is_checkpoint(path):
        with CheckpointFile(path, writes=False) as file:
            draws, run, chains = file.restore(functions or {})
    else:
        draws, run, chains = restore(path, functions or {})
    result = Result(draws, run)
    result.continuation = extender(chains) if extender and chains else None
    return result


def _with_own_modules(binding: Binding) -> Binding:
    """A copy where the program calls modules, so that training them further does not change a result."""
    if list(binding.morphism.children()):
        with suppress(RuntimeError, TypeError):  # A module that cannot be copied is no reason to lose the draws.
            return copy.deepcopy(binding)
    return binding
