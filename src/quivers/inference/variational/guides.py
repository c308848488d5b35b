"""Guides: independent normals, correlated normals, single points, and a user's own `nn.Module`.

An automatic guide starts near the posterior, and learns in units that make it round.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, LowRankMultivariateNormal
from torch.linalg import solve_triangular

from quivers import ir
from quivers.data import Label
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import InferenceError, nearest
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.posterior import Posterior
from quivers.inference.variational.initialize import Initializer, Standardization
from quivers.inference.variational.minibatch import Batch
from quivers.ir import Axes
from quivers.model.limits import check_draws
from quivers.model.model import Site
from quivers.model.passes import CONSTRAINED, UNCONSTRAINED, WITHOUT_JACOBIAN
from quivers.model.target import Passes
from quivers.model.values import spell
from quivers.morphism import Binding, Morphism
from quivers.morphism.host_functions import evaluating
from quivers.morphism.state import save_labels, size_from_state
from quivers.results.draws import Draws
from quivers.torch_state import seed_from_torch
from quivers.util import require_count

_FASTEST = 30
_MOST_DENSE, _USUAL_RANK = 5000, 20


class AutoGuide(torch.nn.Module, ABC):
    """It starts, when it first sees data, at Pathfinder's best normal.

    Its one parameter, `moments`, has a column for each coordinate: an optimiser pays for each tensor. It counts in
    `units`, so that one learning rate serves latents of any scale.
    """

    units: Tensor
    passes: Passes = UNCONSTRAINED
    # Other coordinates than the program's own, which `fit` may choose for its one set of data.
    coordinates: Coordinates | None = None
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
        # By object: the labels of the data that it first saw.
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

    def prepare(self, binding: Binding, posterior: Posterior) -> None:
        """Start, if these are the first data. `posterior` is that of `binding` after this guide's passes."""
        if not self.units.numel() and posterior.dimension:
            initializer = Initializer(posterior, seed_from_torch())
            estimate = self._improved(initializer, initializer.starts()[0])
            if any(tensor.requires_grad for tensor in self.model.parameters()):
                # The posterior will move as they learn, perhaps by hundreds of its scales.
                estimate = replace(estimate, pace=float(np.clip(1 / estimate.scales.min(), 1, _FASTEST)))
            self.start(initializer, estimate)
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
    def start(self, initializer: Initializer, estimate: Standardization) -> None:
        """Size and fill the tensors."""

    @abstractmethod
    def positions(self, noise: Tensor) -> Tensor: ...

    @abstractmethod
    def log_density(self, positions: Tensor, moments: Tensor) -> Tensor: ...

    def _improved(self, initializer: Initializer, estimate: Standardization) -> Standardization:
        return initializer.mean_field(estimate)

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

    def start(self, initializer: Initializer, estimate: Standardization) -> None:
        # A rough start may be many scales from the posterior, and small units would make that a long way.
        units = np.maximum(estimate.scales, 1.0) if math.isnan(estimate.loss) else estimate.scales
        self._fill(moments=np.stack([estimate.centre / units, np.log(estimate.scales / units)]), units=units)

    def _improved(self, initializer: Initializer, estimate: Standardization) -> Standardization:
        return estimate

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


class AutoMultivariateNormal(AutoGuide):
    """A position is `centre + root (pace × shift + S noise)`, where `root` is the Cholesky factor that it started with.

    `moments` holds the shift, the log of S's diagonal, and then S below its diagonal.
    """

    centre: Tensor
    pace: Tensor
    root: Tensor
    is_separable = False

    def __init__(self, model: ModelLike, observed_names: Iterable[str] | None = None) -> None:
        super().__init__(model, observed_names)
        self._declare("centre", "pace", "root")

    def start(self, initializer: Initializer, estimate: Standardization) -> None:
        _check_dense(len(estimate.centre))
        self.place(*initializer.correlated(estimate), estimate.pace)

    def place(self, centre: np.ndarray, root: np.ndarray, pace: float = 1.0) -> None:
        self._fill(moments=np.zeros((len(root) + 2, len(root))), units=np.diag(root), centre=centre, root=root)
        self._fill(pace=np.array([pace]))

    def positions(self, noise: Tensor) -> Tensor:
        return self.centre + (self.pace * self.moments[0] + noise @ _factor(self.moments).T) @ self.root.T

    def log_density(self, positions: Tensor, moments: Tensor) -> Tensor:
        rounded = (
            solve_triangular(self.root, (positions - self.centre).T, upper=False) - self.pace * moments[0, :, None]
        )
        noise = solve_triangular(_factor(moments), rounded, upper=False)
        return -0.5 * (noise**2).sum(0) - (moments[1] + self.units.log() + 0.5 * math.log(2 * math.pi)).sum()


def _factor(moments: Tensor) -> Tensor:
    """A row has many entries, which together should move no faster than one."""
    return moments[2:].tril(-1) / math.sqrt(moments.shape[1]) + moments[1].exp().diag()


def _check_dense(dimension: int) -> None:
    if dimension > _MOST_DENSE:
        message = f"A full covariance of {dimension:,} latent values is too large. The limit is {_MOST_DENSE:,}."
        raise InferenceError(message, hint="Use the low-rank guide.")


class AutoLowRankMultivariateNormal(AutoGuide):
    """The covariance is diagonal plus W Wᵀ, where W has `rank` columns: by default 20, or the dimension if less.

    `moments` holds a shift, log scales and Wᵀ. The shift and W are stretched along the posterior's loosest directions.
    """

    centre: Tensor
    pace: Tensor
    directions: Tensor
    stretches: Tensor
    is_separable = False

    def __init__(self, model: ModelLike, observed_names: Iterable[str] | None = None, rank: int | None = None) -> None:
        super().__init__(model, observed_names)
        if rank is not None:
            require_count("rank", rank, 1)
        self._rank = rank or _USUAL_RANK
        self._declare("centre", "pace", "directions", "stretches")

    def start(self, initializer: Initializer, estimate: Standardization) -> None:
        size = len(estimate.centre)
        curvatures, directions = initializer.smallest_curvatures(estimate, min(self._rank, size))
        # A direction that does not curve down is left for the optimiser, and W = 0 is a saddle that it could not leave.
        curvatures = np.where(curvatures > 0, np.clip(curvatures, 1e-10, 0.99), 0.5)
        moments = np.concatenate([np.zeros((2, size)), (directions * np.sqrt(1 - curvatures)).T])
        self._fill(moments=moments, units=estimate.scales, centre=estimate.centre, pace=np.array([estimate.pace]))
        self._fill(directions=directions, stretches=1 / np.sqrt(curvatures) - 1)

    def noise_size(self, dimension: int) -> int:
        return dimension + len(self.stretches)

    def positions(self, noise: Tensor) -> Tensor:
        own, shared = noise.split([len(self.units), len(self.stretches)], 1)
        moved = self._stretched(self.pace * self.moments[0] + shared @ self.moments[2:])
        return self.centre + self.units * (moved + self.moments[1].exp() * own)

    def log_density(self, positions: Tensor, moments: Tensor) -> Tensor:
        shift, factor = self._stretched(self.pace * moments[0]), self._stretched(moments[2:]).T
        normal = LowRankMultivariateNormal(shift, factor, (2 * moments[1]).exp(), validate_args=False)
        return normal.log_prob((positions - self.centre) / self.units) - self.units.log().sum()

    def _stretched(self, rows: Tensor) -> Tensor:
        return rows + (rows @ self.directions * self.stretches) @ self.directions.T


class PointGuide(AutoGuide):
    """A position is `centre + units × moments`. The loss is minus the log density there."""

    centre: Tensor

    def __init__(self, model: ModelLike, observed_names: Iterable[str] | None = None) -> None:
        super().__init__(model, observed_names)
        self._declare("centre")

    def start(self, initializer: Initializer, estimate: Standardization) -> None:
        self._fill(
            moments=np.zeros((1, len(estimate.centre))), units=estimate.scales * estimate.pace, centre=estimate.centre
        )

    def _improved(self, initializer: Initializer, estimate: Standardization) -> Standardization:
        return initializer.mode(estimate)

    def noise_size(self, dimension: int) -> int:
        return 0

    def positions(self, noise: Tensor) -> Tensor:
        return (self.centre + self.units * self.moments).expand(len(noise), -1)

    def log_density(self, positions: Tensor, moments: Tensor) -> Tensor:
        return positions.new_zeros(len(positions))

    def propose(self, noise: Tensor, batch: Batch | None = None, by_path: bool = False) -> tuple[Tensor, Tensor]:
        if batch is None or not batch.source.local:
            return super().propose(noise, batch, by_path)
        moments, centre, units = batch.own(self.moments, self.centre, self.units)
        return (centre + units * moments).expand(len(noise), -1), moments.new_zeros(())


class AutoDelta(PointGuide):
    """The maximum of `log_joint`: the mode in the program's own variables, so no Jacobian is counted."""

    passes: Passes = WITHOUT_JACOBIAN


class AutoLaplaceApproximation(PointGuide):
    """A normal at the mode of the unconstrained coordinates, Jacobian included, with the curvature there."""

    def laplace_approximation(self, x: Any = None, observations: Any = None) -> AutoMultivariateNormal:
        """The normal at the present point, for these data or else the latest."""
        binding = self._bound()
        if x is not None or observations is not None:
            binding = self.model.bind(x, observations, guide_labels=self.labels)
        posterior = Posterior.of(binding, "auto")
        self.prepare(binding, posterior)
        _check_dense(posterior.dimension)
        normal = AutoMultivariateNormal(self.model)
        if posterior.dimension:
            centre = self.positions(torch.empty(1, 0))[0].numpy(force=True)
            root = Initializer(posterior, 0).laplace(Standardization(centre, self.units.numpy(force=True)))
            if root is None:
                raise InferenceError(
                    "The density has no smooth peak at the guide's point, so there is no Laplace approximation.",
                    hint="The mode may be at an edge, on a ridge, or not yet reached. Use a normal guide or NUTS.",
                )
            normal.place(centre, root)
        normal.prepare(binding, posterior)
        return normal

    def sample(self, num_samples: int = 1000) -> Draws:
        return self.laplace_approximation().sample(num_samples)


class CustomGuide:
    """A user's module, which maps the data or a minibatch of them to a distribution for each latent.

    This gives it the methods of an automatic guide. Its positions are the latents themselves.
    """

    passes: Passes = CONSTRAINED
    coordinates = None
    is_separable = True

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def prepare(self, binding: Binding, posterior: Posterior) -> None:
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
        for name, distribution in given.items():
            site = self._sites[name]
            axes = batch.source.subsample.cut(site.value.axes) if batch else site.value.axes
            if callable(distribution):
                distributions = [
                    distribution({key: values[row] for key, values in drawn.items()}) for row in range(count)
                ]
                draws = [_draw(each, site, axes, 1) for each in distributions]
                drawn[name], terms = map(torch.cat, zip(*draws, strict=True))
            else:
                drawn[name], terms = _draw(distribution, site, axes, count)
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


def _draw(distribution: Any, site: Site, axes: Axes, count: int) -> tuple[Tensor, Tensor]:
    """Draws and their log densities. A tensor is a point."""
    if not (isinstance(distribution, Tensor) or (isinstance(distribution, Distribution) and distribution.has_rsample)):
        wanted = f"must be a tensor or a distribution with `rsample`, not a {type(distribution).__name__}"
        raise InferenceError(f"What the guide returns for `{site.name}` {wanted}.", site.span)
    shape = tuple(
        distribution.shape if isinstance(distribution, Tensor) else distribution.batch_shape + distribution.event_shape
    )
    if shape != ir.shape(axes):
        wanted = f"lies on `{spell(axes)}`, of shape {ir.shape(axes)}" if axes else "is a single number"
        raise InferenceError(f"`{site.name}` {wanted}, but the guide gives it shape {shape}.", site.span)
    if isinstance(distribution, Tensor):
        return distribution.expand((count, *shape)), distribution.new_zeros((count, *shape), dtype=torch.float64)
    values = distribution.rsample((count,))
    return values, distribution.log_prob(values).double()
