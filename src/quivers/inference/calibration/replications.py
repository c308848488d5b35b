"""True values from the prior, and the data that each gives on the user's design."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from quivers.data import Dataset
from quivers.distributions.distribution import Side, UpTo
from quivers.errors import DataError, InferenceError, raise_all
from quivers.ir import Array, Node, graph
from quivers.model.dependence import roots_of
from quivers.model.exogenous import missing_name
from quivers.model.model import Held, Site
from quivers.model.unconstrain import gradient_errors
from quivers.morphism import Binding, Morphism
from quivers.morphism.binding import bind_dataset
from quivers.results.predict import Predictive

# The log density of a larger count is lost to rounding.
LARGEST_COUNT = 1e12

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Replications:
    """True values from the prior, each with the data that it gives on the user's design.

    `truth` and `data` have one row for each. `held` are reductions such as `sd(y)`, as the simulation read them.
    """

    morphism: Morphism
    design: Dataset
    device: torch.device
    held: dict[Held, np.ndarray]
    truth: Values
    data: Values
    seeds: np.ndarray
    # Simulations whose counts were too large to fit.
    num_left_out: int = 0

    @staticmethod
    def simulate(morphism: Morphism, x: Any, data: Any, count: int, seed: int) -> Replications:
        prior = Predictive(morphism, num_samples=count, seed=seed)(x, data)
        binding, design = prior.binding, prior.binding.dataset
        values = {site.name: prior.positions(site.name)[0].numpy(force=True) for site in binding.model.sites}
        observed = {name: values.pop(name) for name in prior.observed}
        if not values:
            raise InferenceError("The program has no latents, so there is nothing to calibrate.")
        raise_all(gradient_errors(binding.model))
        for site in binding.model.of_kind("observed"):
            if (is_gap := _gaps(binding, site)).any():
                values[missing_name(site.name)] = observed[site.name][:, is_gap]
                observed[site.name] = np.where(is_gap, np.nan, observed[site.name])
        seeds = np.random.default_rng(seed).integers(2**62, size=count)
        every = Replications(morphism, design, binding.device, _held(binding), values, censor(binding, observed), seeds)
        counts = [site.name for site in binding.model.of_kind("observed") if site.distribution.family.discrete]
        return every._without_huge(counts)

    def _without_huge(self, counts: list[str]) -> Replications:
        """Ranks are uniform given any data, so a choice that reads only the data leaves them so."""
        is_huge = np.zeros(len(self), bool)
        for name in counts:
            is_huge |= (self.data[name].reshape(len(self), -1) > LARGEST_COUNT).any(1)
        if is_huge.mean() > 0.5:
            raise InferenceError(f"Most simulations have counts above {LARGEST_COUNT:.0e}. The priors are too wide.")
        return replace(self[~is_huge], num_left_out=int(is_huge.sum()))

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, rows: slice | np.ndarray) -> Replications:
        truth, data = ({name: x[rows] for name, x in part.items()} for part in (self.truth, self.data))
        return replace(self, truth=truth, data=data, seeds=self.seeds[rows])

    def bind(self, number: int) -> Binding:
        """All have the same shapes, so they share their compiled code."""
        values = {key: np.array(x[number]) for key, x in self.data.items()}
        for key, simulated in values.items():
            # A draw beyond the range of floats has been moved to their edge, where it no longer fits the truth.
            is_exact = (abs(simulated) < 1e307) & ((abs(simulated) > 1e-307) | (simulated == 0))
            given = self.design.values.get(key, 0.0)  # The user's gaps and open ends stay.
            if not (is_exact | np.isclose(simulated, given, rtol=0, atol=0, equal_nan=True)).all():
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


def censor(binding: Binding, simulated: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Censor by a rule that reads no latent, as the likelihood of censored data assumes.

    A row that the user's data censor keeps its bound, and is censored if it falls beyond it. No other row is.
    """
    data, design = dict(simulated), binding.dataset.values
    for site in binding.model.of_kind("observed"):
        _refuse_weights(binding, site)
        tails = {way: node for way, node in site.censoring.items() if isinstance(way, Side)}
        sides = {side: (node, _flagged(binding, site, node)) for side, node in tails.items()}
        is_exact = ~np.any([flagged for _, flagged in sides.values()], axis=0)
        for side, (node, flagged) in sides.items():
            if not flagged.any():
                continue
            key = _column(binding, site, node)
            if key is None or site.name not in design or not is_exact.any():
                hint = "Give its values, some of them exact, and flags from one column that nothing else reads."
                raise InferenceError(f"The censoring of `{site.name}` cannot be simulated.", site.span, hint)
            is_beyond = flagged & _is_in_tail(side, simulated[site.name], design[site.name])
            data[site.name] = np.where(is_beyond, design[site.name], data[site.name])
            data[key] = np.where(flagged & ~is_beyond, design[key][is_exact][0], data.get(key, design[key]))
        for end in (way.end for way in site.censoring if isinstance(way, UpTo)):
            if end.op != "data" or not (key := _column(binding, site, end)) or site.name not in design:
                hint = "Give its values, and `interval_end` as one column that nothing else reads."
                raise InferenceError(f"The censoring of `{site.name}` cannot be simulated.", site.span, hint)
            is_within = (design[site.name] < simulated[site.name]) & (simulated[site.name] <= design[key])
            data[site.name] = np.where(is_within, design[site.name], data[site.name])
            data[key] = np.where(is_within, design[key], np.nan_to_num(data[site.name]))
    return data


def _refuse_weights(binding: Binding, site: Site) -> None:
    """A weight of 0 leaves a row out. No other power of a density is a distribution of the data."""
    weights = site.distribution.weights
    if weights is None:
        return
    if weights.free or not np.isin(binding.evaluator.run([weights], {})[0].numpy(force=True), (0, 1)).all():
        message = f"No process gives data whose likelihood is weighted, so `{site.name}` cannot be calibrated."
        raise InferenceError(message, site.span, "Calibrate with weights of 1.")


def _is_in_tail(side: Side, values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.where(values == limits, side.inclusive, (values > limits) == side.upper)


def _flagged(binding: Binding, site: Site, flags: Node) -> np.ndarray:
    if flags.free:
        hint = "Give the flags as a column of the data."
        raise InferenceError(f"The censoring of `{site.name}` depends on simulated values.", site.span, hint)
    return binding.evaluator.array(Array(flags, site.value.axes))[0].numpy(force=True) != 0


def _column(binding: Binding, site: Site, flags: Node) -> str | None:
    """The one column that decides the flags, if it can change without changing the simulation."""
    keys, simulating = ({n.attr for n in graph.walk(x) if n.op == "data"} for x in ([flags], roots_of(binding.model)))
    axes = binding.dataset.axes
    is_free = len(keys) == 1 and keys.isdisjoint(simulating) and axes.get(min(keys)) == axes[site.name]
    return min(keys) if is_free else None
