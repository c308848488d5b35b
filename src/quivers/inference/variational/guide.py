"""What the automatic guides share, and the simplest: an independent normal for each unconstrained coordinate."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.data import Label
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import InferenceError, nearest
from quivers.inference.posterior import Posterior
from quivers.inference.starts import choose_starts
from quivers.inference.variational.frames import Frame, Search
from quivers.inference.variational.minibatch import Batch
from quivers.model.limits import check_draws
from quivers.model.passes import UNCONSTRAINED
from quivers.model.target import Passes
from quivers.morphism import Binding, Morphism
from quivers.morphism.members import save_labels, size_from_state
from quivers.results.draws import Draws
from quivers.torch_state import seed_from_torch
from quivers.util import require_count

_FASTEST = 30


class AutoGuide(torch.nn.Module, ABC):
    """It starts, when it first meets data, at the best of many candidates, with scales that suit the density there.

    Its one parameter, `moments`, has a column for each coordinate: an optimiser pays for each tensor. It counts in
    `units`, so that one learning rate serves latents of any scale.
    """

    units: Tensor
    passes: Passes = UNCONSTRAINED
    # Whether it treats each coordinate by itself, so that a minibatch can take some of them.
    is_separable = True

    def __init__(self, model: ModelLike, observed_names: Iterable[str] | None = None) -> None:
        super().__init__()
        model = as_morphism(model)
        observed = {site.name for site in model.outline.of_kind("observed")}
        for name in [observed_names] if isinstance(observed_names, str) else observed_names or ():
            if name not in observed:
                hint = nearest(name, observed) or "To fix a latent at given values, change its `sample` to `observe`."
                raise InferenceError(
                    f"`{name}` is in `observed_names`, but the program does not observe it.", hint=hint
                )
        # In a tuple, so that the model's parameters do not become the guide's.
        self._model = (model,)
        self._binding: Binding | None = None
        # By object: the labels of the data that it first met.
        self.labels: dict[str, tuple[Label, ...]] = {}
        self.moments = torch.nn.Parameter(torch.empty(2, 0, dtype=torch.float64))
        self._declare("units")

    @property
    def model(self) -> Morphism:
        return self._model[0]

    def median(self) -> dict[str, Tensor]:
        """Each latent at the guide's centre."""
        draws = self._draws(torch.zeros(1, self.noise_size(len(self.units)), dtype=torch.float64), 0)
        return {site.name: draws[site.name][0, 0] for site in self._bound().model.latents}

    def sample(self, num_samples: int = 1000) -> Draws:
        """Draws from the guide, as one chain."""
        require_count("num_samples", num_samples, 1)
        check_draws(num_samples, len(self.units))
        noise = torch.randn(num_samples, self.noise_size(len(self.units)), dtype=torch.float64)
        return self._draws(noise, seed_from_torch())

    def meet(self, binding: Binding, posterior: Posterior) -> None:
        """Start, if these are the first data. `posterior` is that of `binding` after this guide's passes."""
        if not self.units.numel() and posterior.dimension:
            search = Search(posterior, seed_from_torch())
            [start] = choose_starts(posterior, 1, search.seed)
            frame = self._improved(search, search.around(start))
            if any(tensor.requires_grad for tensor in self.model.parameters()):
                # The posterior will move as they learn, perhaps by hundreds of its scales.
                frame = replace(frame, pace=float(np.clip(1 / frame.scales.min(), 1, _FASTEST)))
            self.start(search, frame)
        elif len(self.units) != posterior.dimension:
            sizes = f"{len(self.units)} latent values, but these data need {posterior.dimension}"
            raise InferenceError(f"The guide has {sizes}.", hint="Make a new guide for them.")
        self._binding, self.labels = binding, self.labels or latent_labels(binding)

    def noise_size(self, dimension: int) -> int:
        return dimension

    def propose(self, noise: Tensor, batch: Batch | None = None, by_path: bool = False) -> tuple[Tensor, Tensor]:
        """A position for each row of noise, and the guide's log density there.

        `by_path` lets the gradient through the positions only. The rest has mean 0, and without it the gradient has
        no noise once the guide equals the posterior (Roeder, Wu and Duvenaud, 2017).
        """
        if not self.units.numel():
            return noise[:, :0], noise.new_zeros(len(noise))
        positions = self.positions(noise.to(self.moments.device))
        return positions, self.log_density(positions, self.moments.detach() if by_path else self.moments)

    @abstractmethod
    def start(self, search: Search, frame: Frame) -> None:
        """Size and fill the tensors."""

    @abstractmethod
    def positions(self, noise: Tensor) -> Tensor: ...

    @abstractmethod
    def log_density(self, positions: Tensor, moments: Tensor) -> Tensor: ...

    def _improved(self, search: Search, frame: Frame) -> Frame:
        return search.mean_field(frame)

    def _declare(self, *buffers: str) -> None:
        for name in buffers:
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    def _fill(self, **arrays: np.ndarray) -> None:
        """In place, as an optimiser already holds the parameter."""
        for name, values in arrays.items():
            tensor = getattr(self, name)
            tensor.data = torch.tensor(np.ascontiguousarray(values)).to(tensor)

    def _draws(self, noise: Tensor, seed: int) -> Draws:
        binding = self._bound()
        with torch.no_grad():
            positions = self.positions(noise.to(self.moments.device)) if self.units.numel() else noise[:, :0]
        return Draws.at(binding, positions.numpy(force=True)[None], seed)

    def _bound(self) -> Binding:
        if self._binding is None:
            raise InferenceError("The guide has not seen any data yet.", hint="Call `svi.step` first.")
        return self._binding

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        save_labels(self.labels, destination, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *others: Any) -> None:
        size_from_state(self, state_dict, prefix)
        self.labels = metadata.get("labels", self.labels)
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)


def latent_labels(binding: Binding, sizes: Collection[int] | None = None) -> dict[str, tuple[Label, ...]]:
    """The labels of the objects that carry latents, or of those with one of these sizes."""
    axes = (axis for site in binding.model.latents for axis in site.value.axes)
    objects = [axis.name for axis in axes if sizes is None or axis.size in sizes]
    return binding.dataset.labels_on(objects, binding.morphism.survey.needs.values())


class AutoNormalGuide(AutoGuide):
    """`moments` holds a row of locations and a row of log scales."""

    def start(self, search: Search, frame: Frame) -> None:
        # A rough start may be many scales from the posterior, and small units would make that a long way.
        units = np.maximum(frame.scales, 1.0) if math.isnan(frame.loss) else frame.scales
        self._fill(moments=np.stack([frame.centre / units, np.log(frame.scales / units)]), units=units)

    def _improved(self, search: Search, frame: Frame) -> Frame:
        return frame

    def positions(self, noise: Tensor) -> Tensor:
        return self.units * (self.moments[0] + self.moments[1].exp() * noise)

    def log_density(self, positions: Tensor, moments: Tensor) -> Tensor:
        return _normal_terms(positions, moments, self.units).sum(1)

    def propose(self, noise: Tensor, batch: Batch | None = None, by_path: bool = False) -> tuple[Tensor, Tensor]:
        if batch is None or not batch.source.local:
            return super().propose(noise, batch, by_path)
        moments, units = batch.own(self.moments, self.units)
        positions = units * (moments[0] + moments[1].exp() * noise.to(units.device))
        return positions, batch.total(_normal_terms(positions, moments.detach() if by_path else moments, units))

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return self.moments.numpy(force=True), self.units.numpy(force=True)


def _normal_terms(positions: Tensor, moments: Tensor, units: Tensor) -> Tensor:
    noise = (positions / units - moments[0]) / moments[1].exp()
    return -0.5 * noise**2 - (moments[1] + units.log() + 0.5 * math.log(2 * math.pi))
