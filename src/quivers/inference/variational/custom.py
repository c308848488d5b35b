"""A user's own `nn.Module` as a guide. It maps the data, or a minibatch of them, to a distribution for each latent."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from quivers import ir
from quivers.errors import InferenceError, nearest
from quivers.inference.posterior import Posterior
from quivers.inference.variational.minibatch import Batch
from quivers.ir import Axes
from quivers.model.model import Site
from quivers.model.passes import CONSTRAINED
from quivers.model.target import Passes
from quivers.model.values import spell
from quivers.morphism import Binding
from quivers.morphism.hosting import evaluating


class CustomGuide:
    """Gives the module the methods of an automatic guide. Its positions are the latents themselves."""

    passes: Passes = CONSTRAINED
    is_separable = True

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def meet(self, binding: Binding, posterior: Posterior) -> None:
        self._sites = {site.name: site for site in binding.model.latents}
        dtype = next((weight.dtype for weight in self.module.parameters()), torch.float64)
        self._data: dict[str, tuple[Tensor, Axes]] = {}
        for axis in {axis for array in binding.model.named.values() for axis in array.axes if not axis.copy}:
            self._data[axis.name] = torch.arange(axis.size, device=binding.device), (axis,)
        for key, values in binding.dataset.values.items():
            need, axes = binding.morphism.survey.needs[key], binding.instance.data_axes[key]
            is_index = (key in binding.dataset.indexes or key in binding.dataset.levels) and not need.observed
            tensor = torch.from_numpy(values).to(binding.device, torch.int64 if is_index else dtype)
            self._data[key] = tensor.reshape(ir.shape(axes)).contiguous(), axes

    def noise_size(self, dimension: int) -> int:
        return 0

    def propose(self, noise: Tensor, batch: Batch | None = None, by_path: bool = False) -> tuple[Tensor, Tensor]:
        # Copies, as the module may work in place.
        data = {key: (batch.of(x, axes) if batch else x).clone() for key, (x, axes) in self._data.items()}
        with nullcontext() if torch.is_grad_enabled() else evaluating(self.module):
            given, count = self._checked(self.module(data)), len(noise)
        drawn: dict[str, Tensor] = {}
        total = torch.zeros((), dtype=torch.float64)
        for name, law in given.items():
            site = self._sites[name]
            axes = batch.source.subsample.cut(site.value.axes) if batch else site.value.axes
            if callable(law):
                laws = [law({key: values[row] for key, values in drawn.items()}) for row in range(count)]
                draws = [_draw(each, site, axes, 1) for each in laws]
                drawn[name], terms = map(torch.cat, zip(*draws, strict=True))
            else:
                drawn[name], terms = _draw(law, site, axes, count)
            if batch and batch.source.subsample.batch in axes[terms.ndim - 1 :]:
                message = f"The guide draws the rows of `{name}` as one event, so they cannot be taken in minibatches."
                raise InferenceError(message, site.span)
            total = total + (batch.estimate(terms, axes) if batch else terms.reshape(count, -1).sum(1))
        columns = [drawn[name].reshape(count, -1).double() for name in self._sites]
        return torch.cat(columns, 1) if columns else noise, total

    def _checked(self, given: Any) -> Mapping[str, Any]:
        if not isinstance(given, Mapping):
            raise InferenceError(
                f"The guide must return a dict with a distribution for each latent, not a {type(given).__name__}."
            )
        for name in given:
            if name not in self._sites:
                hint = nearest(str(name), self._sites) or f"The latents are {', '.join(self._sites)}."
                raise InferenceError(f"The guide returns `{name}`, which is not a latent of the program.", hint=hint)
        for name, site in self._sites.items():
            if name not in given:
                raise InferenceError(f"The guide returns nothing for the latent `{name}`.", site.span)
        return given


def _draw(law: Any, site: Site, axes: Axes, count: int) -> tuple[Tensor, Tensor]:
    """Draws and their log densities. A tensor is a point."""
    if not (isinstance(law, Tensor) or (isinstance(law, Distribution) and law.has_rsample)):
        problem = f"must be a tensor or a distribution with `rsample`, not a {type(law).__name__}"
        raise InferenceError(f"What the guide returns for `{site.name}` {problem}.", site.span)
    shape = tuple(law.shape if isinstance(law, Tensor) else law.batch_shape + law.event_shape)
    if shape != ir.shape(axes):
        wanted = f"lies on `{spell(axes)}`, of shape {ir.shape(axes)}" if axes else "is a single number"
        raise InferenceError(f"`{site.name}` {wanted}, but the guide gives it shape {shape}.", site.span)
    if isinstance(law, Tensor):
        return law.expand((count, *shape)), law.new_zeros((count, *shape), dtype=torch.float64)
    values = law.rsample((count,))
    return values, law.log_prob(values).double()
