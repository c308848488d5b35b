"""What a prediction takes as known: the posterior draws, the training observations, and those of the new data."""

from __future__ import annotations

from collections.abc import Collection
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from quivers.backends.torch import to_sorted
from quivers.data.dataset import object_named, object_of
from quivers.data.labels import show_some
from quivers.data.new_rows import PredictionData
from quivers.distributions.kronecker import KroneckerNormal
from quivers.distributions.multivariate import Elliptical
from quivers.errors import DataError
from quivers.ir import Array, graph
from quivers.model.dependence import ancestors, carried_data, whitened_latents
from quivers.model.model import Site
from quivers.morphism import Binding
from quivers.morphism.simulate import Known
from quivers.results.draws import Draws

_AS_NEW_ROWS = (
    "To predict at other inputs, pass them as new rows: without `replay`, the training outcomes or a fitted label."
)


def carried_in(binding: Binding) -> set[tuple[str, str]]:
    """Its model's `carried_data`, found once for all data of these shapes."""
    return binding.instance.cached("carried data", lambda: carried_data(binding.model))


class Knowledge(IntEnum):
    """No value is predicted from itself, so how much may be known depends on the element."""

    # For one that was fitted: the latents alone. The rows' own indices stay summed out, and are drawn afresh.
    REPLICATE = 0
    # For one that the new data give, to be scored: the training data too.
    TRAINING = 1
    # For one that nobody has seen: the new data's observations too.
    ALL = 2


class Conditioning:
    """`conditioned` are the observed names that the new data give as predictors of others. They are always known."""

    def __init__(
        self, binding: Binding, extension: PredictionData, draws: Draws | None, relocated: Collection[str] = ()
    ) -> None:
        """`relocated` are the latents whose draws have already followed the changes to their priors."""
        self.binding, self.extension, self.draws, self.model = binding, extension, draws, binding.model
        self._observed = {site.name: site for site in self.model.of_kind("observed")}
        given = list(extension.given) if draws else []
        behind = {site.name: ancestors(self.model, site.reads) for site in self.model.sites}
        # Series that feed each other and are all given are there to be scored.
        self.conditioned = {
            name
            for name in given
            for other in behind
            if other != name and name in behind[other] and (other not in behind[name] or self._is_wanted(other, given))
        }
        predictors = {
            name
            for name in self._observed
            if any(name in behind[other] and other not in behind[name] for other in behind)
        }
        if draws and extension.is_replay:
            # One that no change reaches is a predictor like any other, and keeps its training value.
            self.conditioned |= {
                name for name in predictors if extension.changed.isdisjoint(self._data_behind([name, *behind[name]]))
            }
        elif draws:
            # A fitted row keeps its imputed value, whether or not another row that is asked for has one given.
            self.conditioned |= predictors & extension.blank
        # The components of a vector read each other.
        self._is_read = {
            name: site.distribution.has_marginals or any(name in each for each in behind.values())
            for name, site in self._observed.items()
        }
        learnt = {site.name: self._learnt_of(site, draws) for site in self.model.sites if draws}
        self._learnt = {name: each for name, each in learnt.items() if each}
        if not self._is_replicate:
            self._refuse_unused(given)
        self._refuse_idle_changes(relocated)
        self._refuse_other_factors()
        self._refuse_new_components()

    @property
    def _is_replicate(self) -> bool:
        return self.extension.is_replay or not self.extension.rows

    def known(self, level: Knowledge) -> dict[str, Known]:
        known = dict(self._learnt)
        for site in self.model.sites:
            is_on_rows = any(axis.name in self.extension.replaceable for axis in site.value.axes)
            if level == Knowledge.REPLICATE and site.name not in self.conditioned:
                if site.kind == "observed" or (site.kind == "index" and is_on_rows):
                    known.pop(site.name, None)
            elif site.name in self.extension.given and (level == Knowledge.ALL or site.name in self.conditioned):
                is_given = self._tensor(self.extension.given[site.name], site)
                earlier = known.get(site.name) or Known(torch.zeros_like(is_given, dtype=torch.float64), is_given)
                values = torch.where(is_given, self.binding.evaluator.data[site.name], earlier.values)
                known[site.name] = Known(values, is_given | earlier.mask)
        return known

    def levels(self, name: str, array: Array) -> np.ndarray:
        """For each element of a value, the simulation that it comes from."""
        extension, shape = self.extension, [axis.size for axis in array.axes]
        if self._is_replicate:
            return np.broadcast_to(Knowledge.REPLICATE, shape)
        # Where nothing reads what they give, the two simulations are one.
        is_telling = any(self._is_read[each] and each not in self.conditioned for each in extension.given)
        is_partial = any(not self._asked(each, given).all() for each, given in extension.given.items())
        unseen = Knowledge.ALL if is_telling and is_partial else Knowledge.TRAINING
        if name in self._observed:
            levels = np.where(extension.given.get(name, False), Knowledge.TRAINING, unseen)
            levels = np.where(self._was_observed(self._observed[name]), Knowledge.REPLICATE, levels)
            return levels.reshape(levels.shape + (1,) * (len(shape) - levels.ndim))  # Probabilities have another axis.
        has_new_rows = any(extension.sources[each].min() < 0 for each in extension.rows)
        is_new = np.full(shape, has_new_rows and all(axis.name not in extension.rows for axis in array.axes))
        for dim, axis in enumerate(array.axes):
            if axis.name in extension.rows:
                is_new |= (extension.sources[axis.name] < 0).reshape(-1, *[1] * (len(shape) - dim - 1))
        return np.where(is_new, unseen, Knowledge.REPLICATE)

    def _is_wanted(self, name: str, given: list[str]) -> bool:
        return name in self._observed and name not in given

    def _asked(self, name: str, values: np.ndarray) -> np.ndarray:
        return self.extension.asked(values, [axis.name for axis in self._observed[name].value.axes])

    def _tensor(self, mask: np.ndarray, site: Site) -> Tensor:
        return to_sorted(torch.from_numpy(mask).to(self.binding.device)[None], site.value.axes)

    def _was_observed(self, site: Site) -> np.ndarray:
        assert self.draws
        values = torch.from_numpy(self.draws.binding.dataset.values[site.name])[None]
        return self._placed(site, values)[1][0].numpy()

    def _learnt_of(self, site: Site, draws: Draws) -> Known | None:
        sources = self.extension.sources
        if any(axis.name in sources and sources[axis.name].max() < 0 for axis in site.value.axes):
            return None
        if site.kind == "latent":
            values = draws.latents[site.name]
        elif site.kind == "index":
            if self._is_replicate and any(axis.name in self.extension.replaceable for axis in site.value.axes):
                return None
            values = draws.indices[site.name]
        elif self._is_replicate and site.name not in self.conditioned:
            return None
        else:
            array = next(each.value for each in draws.binding.model.sites if each.name == site.name)
            values = draws.computed([array])[0] if array.node.free else draws.binding.evaluator.array(array)
        values, mask = self._placed(site, values)
        values = values.nan_to_num(0.0) if site.kind == "observed" else values
        return Known(to_sorted(values, site.value.axes), to_sorted(mask, site.value.axes))

    def _placed(self, site: Site, values: Tensor) -> tuple[Tensor, Tensor]:
        """Training values, moved to where their elements now lie, and which of them there are."""
        mask = ~values[:1].isnan()
        for dim, axis in enumerate(site.value.axes, 1):
            if axis.name in self.extension.sources:
                source = torch.from_numpy(self.extension.sources[axis.name]).to(values.device)
                values, mask = (each.index_select(dim, source.clamp(min=0)) for each in (values, mask))
                mask = mask & (source >= 0).reshape(-1, *[1] * (values.ndim - dim - 1))
        return values, mask

    def _data_behind(self, names: Collection[str]) -> set[str]:
        """The keys that the distributions of these sites read."""
        nodes = graph.walk(
            [node for site in self.model.sites if site.name in names for node in site.distribution.inputs]
        )
        return {node.attr for node in nodes if node.op in ("data", "variable")}

    def _stepping(self) -> set[str]:
        """The names whose rows reach other rows. They can be fewer than in training, as reductions are now held."""
        return {key for key, name in carried_in(self.binding) if name in self.extension.sources}

    def _refuse_idle_changes(self, relocated: Collection[str]) -> None:
        """A fitted latent keeps its draws, so it cannot answer to a change in its own predictors."""
        for site in (site for site in self.model.latents if site.name in self._learnt and site.name not in relocated):
            for key in sorted(self.extension.changed & self._data_behind([site.name])):
                if site.distribution.family.takes_pairs:
                    message = f"The new data change `{key}`, but `{site.name}` was fitted to other neighbours."
                    raise DataError(message, site.span, "Leave the table out, or fit again with the new one.")
                if {*self.binding.dataset.axes[key]} & {*map(str, site.value.axes)}:
                    event = site.value.axes[len(site.distribution.batch_axes) :]
                    raise DataError(
                        f"The new data change `{key}`, but the fitted `{site.name}` would keep its draws all the same.",
                        site.span,
                        _AS_NEW_ROWS
                        if {*self.binding.dataset.axes[key]} & {*map(str, event)}
                        else "For a new group, give it a new label. To carry the change, sample only the deviation, "
                        f"as in `let {site.name} = b * {key} + tau * z`.",
                    )

    def _refuse_other_factors(self) -> None:
        """Under another root of the covariance, the fitted weights of a process give a curve that nothing supports."""
        for key in sorted(self.extension.changed):
            whitened = whitened_latents(self.model, key, [*map(object_of, self.binding.dataset.axes[key])])
            for site in (site for site in self.model.latents if site.name in whitened & self._learnt.keys()):
                raise DataError(
                    f"The new data change `{key}` where it was fitted, but the draws of `{site.name}` hold only for "
                    f"the factorised matrix that the training `{key}` gave.",
                    site.span,
                    _AS_NEW_ROWS,
                )

    def _refuse_new_components(self) -> None:
        """A new label may lengthen a vector by way of a size such as `Level - 1`. Only a normal or t can grow."""
        extension = self.extension
        for site in (site for site in self.model.latents if site.name in self._learnt):
            if isinstance(site.distribution.family, Elliptical | KroneckerNormal):
                continue
            for axis in site.value.axes[len(site.distribution.batch_axes) :]:
                formula = object_named(axis.name, self.binding.morphism.survey.objects).formula
                if not formula or axis.name not in extension.sources:
                    continue
                for name in sorted(extension.unseen.keys() & formula.objects):
                    keys = [f"`{key}`" for key, each in self.binding.dataset.indexes.items() if each == name]
                    raise DataError(
                        f"{' or '.join(keys) or f'`{name}`'} has the new {show_some(extension.unseen[name])}, but "
                        f"`{site.name}` was fitted as one vector over the training labels of `{name}`.",
                        site.span,
                        "Add a row with that label to the training data, with the outcome missing, and fit again.",
                    )

    def _refuse_unused(self, given: list[str]) -> None:
        """Simulation runs forward, so it cannot learn from one observation of a new latent to predict another."""
        unknown = {site.name for site in self.model.of_kind("latent", "index")}
        unknown -= {name for name, each in self._learnt.items() if each.mask.all()}
        for name in given:
            if not (self.extension.given[name] & ~self._was_observed(self._observed[name])).any():
                continue
            informed = ancestors(self.model, self._observed[name].reads, self.conditioned) & unknown
            ends_blank = not self._asked(name, self.extension.given[name]).flat[-1]
            if ends_blank and informed and (chain := min(informed & self._stepping(), default=None)):
                raise DataError(
                    f"The new values of `{name}` say something about `{chain}`, from which its later rows go on. "
                    "Prediction does not learn from new data.",
                    self._observed[name].span,
                    "Add them to the training data and fit again, or leave out the rows that are missing.",
                )
            for other in (site for site in self._observed.values() if site.name not in given):
                if shared := sorted(informed & ancestors(self.model, other.reads, self.conditioned)):
                    raise DataError(
                        f"The new values of `{name}` say something about `{shared[0]}`, which `{other.name}` reads. "
                        "Prediction does not learn from new data.",
                        self._observed[name].span,
                        f"Add these rows to the training data, with `{other.name}` missing, then fit and predict them.",
                    )
