"""True values from the prior, each with the data that it gives on the user's design."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from quivers.data import Dataset
from quivers.errors import DataError, InferenceError, raise_all
from quivers.inference.calibration.censoring import censor
from quivers.ir import Array
from quivers.model.model import Held, Site
from quivers.model.unconstrain import obstacles
from quivers.morphism import Binding, Morphism
from quivers.morphism.binding import bind_dataset
from quivers.results.predictive import Predictive

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Replications:
    """`truth` and `data` have one row for each. `held` are reductions such as `sd(y)`, as the simulation read them."""

    morphism: Morphism
    design: Dataset
    device: torch.device
    held: dict[Held, np.ndarray]
    truth: Values
    data: Values
    seeds: np.ndarray

    @staticmethod
    def simulate(morphism: Morphism, x: Any, data: Any, count: int, seed: int) -> Replications:
        prior = Predictive(morphism, num_samples=count, seed=seed)(x, data)
        binding, design = prior.binding, prior.binding.dataset
        values = {site.name: prior.positions(site.name)[0].numpy(force=True) for site in binding.model.sites}
        observed = {name: values.pop(name) for name in prior.observed}
        if not values:
            raise InferenceError("The program has no latents, so there is nothing to calibrate.")
        raise_all(obstacles(binding.model))
        for site in binding.model.of_kind("observed"):
            if (is_gap := _gaps(binding, site)).any():
                values[f"{site.name}.missing"] = observed[site.name][:, is_gap]
                observed[site.name] = np.where(is_gap, np.nan, observed[site.name])
        seeds = np.random.default_rng(seed).integers(2**62, size=count)
        return Replications(morphism, design, binding.device, _held(binding), values, censor(binding, observed), seeds)

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, rows: slice) -> Replications:
        truth, data = ({name: x[rows] for name, x in part.items()} for part in (self.truth, self.data))
        return replace(self, truth=truth, data=data, seeds=self.seeds[rows])

    def bind(self, number: int) -> Binding:
        """All have the same shapes, so they share their compiled code."""
        values = {key: np.array(x[number]) for key, x in self.data.items()}
        for key, simulated in values.items():
            # A draw beyond the range of floats has been moved to their edge, where it no longer fits the truth.
            is_exact = (abs(simulated) < 1e307) & ((abs(simulated) > 1e-307) | (simulated == 0))
            if not (is_exact | np.isnan(self.design.values.get(key, 0.0)) & np.isnan(simulated)).all():
                raise DataError(f"The simulated `{key}` is beyond the range of floats, so the priors are too wide.")
        dataset = replace(self.design, values=self.design.values | values)
        held = {each: torch.tensor(values, device=self.device) for each, values in self.held.items()}
        return bind_dataset(self.morphism, dataset, self.device, held=held)


def _gaps(simulating: Binding, site: Site) -> np.ndarray:
    """The user's gaps stay, unless nothing else would be scored: such a column only says how many rows there are."""
    is_gap = np.isnan(simulating.dataset.values.get(site.name, 0.0))
    is_first = False
    if site.first_rows is not None:
        is_first = simulating.evaluator.array(Array(site.first_rows, site.value.axes))[0].numpy(force=True) != 0
    return is_gap & ~(is_gap | is_first).all()


def _held(simulating: Binding) -> dict[Held, np.ndarray]:
    given, reductions = simulating.evaluator.data, simulating.model.reductions
    every = (Held(number, tuple(map(str, each.value.axes)), True, False) for number, each in enumerate(reductions))
    return {held: given[held.name].numpy(force=True) for held in every if held.name in given}
