"""A model without the effects of some index columns, for prediction at the level of the population.

Wherever a value is read at such a column, the latents on that object stand at the centres of their priors. So `u[g]`
becomes 0 or the mean that `u` varies about, however the program spells it, and what else lies on the groups stays.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from quivers import ir
from quivers.data.containers import is_frame, is_instance, keys_of, match_keys, to_column
from quivers.data.dataset import names_read
from quivers.data.labels import show_some
from quivers.distributions import Distribution, continuous, multivariate, skewed
from quivers.distributions.means import closed_mean
from quivers.errors import DataError, InferenceError, nearest
from quivers.ir import Array, Axis, Node, graph
from quivers.ir.functions import exp, log
from quivers.ir.ops import indices_of
from quivers.model.model import Model, Site
from quivers.morphism import Binding
from quivers.results.draws import Draws
from quivers.syntax.tree import names_in


def index_keys(binding: Binding, columns: Sequence[str] | str) -> set[str]:
    """The keys of these index columns. The name of an object stands for all the columns that index it."""
    needs, indexes = binding.morphism.survey.needs, binding.dataset.indexes
    sources = {
        key: {need.names[0], *(names_in(need.derived) if need.derived else ())}
        for key, need in needs.items()
        if key in indexes and not need.observed
    }
    known, keys = sorted(set().union(*sources.values())), set[str]()
    for column in [columns] if isinstance(columns, str) else columns:
        matched = match_keys(known, [column]).keys()
        own = {key for key in sources if sources[key] & matched} or {key for key in sources if indexes[key] == column}
        if not own:
            hint = nearest(str(column), known) or (f"It has {show_some(known)}." if known else "It has none.")
            raise DataError(f"`without` names `{column}`, which is no index column of the program.", hint=hint)
        keys |= own
    return keys


def with_stand_ins(binding: Binding, keys: Collection[str], data: Any) -> tuple[Any, set[str]]:
    """Rows that describe their groups but do not name them get a new one each. The keys that were added come second."""
    needs, dataset, added = binding.morphism.survey.needs, binding.dataset, set[str]()
    for key in sorted(keys, key=lambda key: dataset.sizes[dataset.indexes[key]]):
        given, group = match_keys(names_read(list(needs.values())), keys_of(data)), dataset.indexes[key]
        if needs[key].names[0] in given or all(dataset.axes.get(name) != (group,) for name in given):
            continue
        columns = {name: to_column(name, data[name]).values for name in given.values()}
        count = max(len(values) if values.ndim else 1 for values in columns.values())
        old, numbers = dataset.labels_of(key) or (dataset.sizes[group],), range(1, count + 1)
        are_numbers = not any(isinstance(label, str) for label in old)
        labels = [int(max(old)) + n if are_numbers else f"(row {n})" for n in numbers]
        whole = {name: np.broadcast_to(values, count) for name, values in columns.items() if not values.ndim}
        data, added = (
            _with_column(data if is_frame(data) else {**data, **whole}, needs[key].names[0], labels),
            {*added, key},
        )
    return data, added


def _with_column(data: Any, name: str, values: list[Any]) -> Any:
    if is_instance(data, "pandas", "DataFrame"):
        return data.assign(**{name: values})
    return data.with_columns(type(data)({name: values})) if is_frame(data) else {**data, name: values}


class Population:
    """`model` has the same latents, but its outcomes, indices and `let`s lack the effects of the `keys`."""

    def __init__(self, model: Model, keys: Collection[str]) -> None:
        self._keys = keys
        self._sites = {site.value.node: site for site in model.of_kind("latent", "index")}
        self._done: dict[frozenset[str], dict[Node, Node]] = {}
        self._moved: dict[Site, Node] = {}
        # What a latent adds to the centre that it was drawn about, whichever group that was.
        self._deviations: set[Node] = set()
        self._centred: set[str] = set()
        self.model = self._rewritten(model) if keys else model
        for key in sorted({*keys} - self._centred):
            raise DataError(f"No latent is read at `{key}`, so it has no group effects to leave out.")

    def columns_read(self, nodes: Sequence[Node]) -> set[str]:
        """Those of the keys that still matter, as they do for a predictor that lies on the groups."""
        nodes = graph.walk(nodes, lambda node: node not in self._deviations) if self._keys else []
        return {node.attr for node in nodes if node.op == "data" and node.attr in self._keys}

    def _rewritten(self, model: Model) -> Model:
        def array(old: Array) -> Array:
            return Array(self._node(old.node), old.axes)

        def site(old: Site) -> Site:
            if old.kind in ("latent", "missing"):
                return old
            distribution = replace(old.distribution.map(self._node, old.value.axes), weights=old.distribution.weights)
            log_density = None if old.log_density is None else self._node(old.log_density)
            return replace(old, distribution=distribution, log_density=log_density)

        sites, latents = list(map(site, model.sites)), {each.name for each in model.latents}
        lets = {name: array(old) for name, old in model.lets.items()}
        lets |= {each.name: Array(new, each.value.axes) for each, new in self._moved.items()}
        terms = [old if old.site in latents else replace(old, array=array(old.array)) for old in model.terms]
        likelihoods = {name: lets[name] for name in model.likelihoods}
        return replace(model, sites=sites, lets=lets, terms=terms, likelihoods=likelihoods)

    def _left_out(self, node: Node) -> dict[Axis, str]:
        """The axes that a gather reads at one of the columns, which may itself be looked up, as in `a[b[c]]`."""
        indices = indices_of(node).items() if node.op == "gather" else ()
        columns = ((axis, index.args[0] if index.op == "gather" else index) for axis, index in indices)
        return {axis: column.attr for axis, column in columns if column.op == "data" and column.attr in self._keys}

    def _node(self, root: Node, centred: frozenset[str] = frozenset()) -> Node:
        """With the latents on the `centred` objects at their centres."""
        done = self._done.setdefault(centred, {})
        for node in graph.walk([root], lambda node: node.free and node not in done and not self._left_out(node)):
            if node in done or not node.free:
                done.setdefault(node, node)
            elif axes := self._left_out(node):
                source = self._node(node.args[0], centred | {axis.name for axis in axes})
                sites = [site for site in self._sites.values() if site.name in node.args[0].free]
                self._centred |= {key for a, key in axes.items() if any(lies_on(site, {a.name}) for site in sites)}
                done[node] = ir.gather(source, {a: self._node(at, centred) for a, at in indices_of(node).items()})
            elif (site := self._sites.get(node)) and lies_on(site, centred):
                done[node] = self._node(self._centre(site), centred)
            elif site and site.kind == "latent":
                done[node] = self._move(site)
            else:
                args = [done[arg] for arg in node.args]
                is_zero = centred and node.op == "mul" and any(arg.is_const(0) for arg in args)
                done[node] = ir.const(0.0) if is_zero else graph.rebuild(node, args)
        return done[root]

    def _centre(self, site: Site) -> Node:
        """Where the latent lies when its own deviation is 0: the location of its prior, or else its mean."""
        distribution = site.distribution
        family, is_whole = distribution.family, not (distribution.bounds or distribution.ordered)
        if site.kind == "index" or site.name in site.reads or not family.proper:
            cause = "is discrete" if site.kind == "index" else "is a series" if family.proper else "has a flat prior"
            raise InferenceError(f"`{site.name}` {cause}, so it has no value for the population.", site.span)
        if is_whole and isinstance(family, continuous.LogNormal):
            return exp(family.loc)
        if is_whole and isinstance(family, continuous.HalfCauchy | skewed.LogLogistic):
            return family.scale
        if is_whole and isinstance(family, continuous.Symmetric | multivariate.Elliptical):
            if not distribution.sum_to_zero:
                return family.loc
            if not family.gaussian or site.value.axes[-1] not in family.loc.axes:
                return ir.const(0.0)
        if (mean := closed_mean(distribution.rest)) is None or (mean.op == "const" and math.isnan(mean.attr)):
            raise InferenceError(f"`{site.name}` has no mean in closed form, to stand for the population.", site.span)
        return mean

    def _move(self, site: Site) -> Node:
        """A latent that is drawn about an effect, as a class is about its school, keeps only its own deviation."""
        value, old = site.value.node, site.distribution
        if site in self._moved:
            return self._moved[site]
        self._done[frozenset()].setdefault(value, value)  # A series reads itself.
        new = old.map(self._node, old.axes)
        if new.inputs == old.inputs:
            return value
        if not _can_move(site, {name for name, node in old.arguments.items() if node is not new.arguments[name]}):
            message = f"`{site.name}` is drawn given the effects to leave out, and cannot be parted from them."
            raise InferenceError(message, site.span, "Leave its own column out too, or sample only its deviation.")
        self._deviations.add(deviation := _deviation(old, value))
        self._moved[site] = self._done[frozenset()][value] = with_deviation(new, deviation)
        return self._moved[site]


def relocated(draws: Draws, changed: Binding, keys: Collection[str]) -> dict[str, Tensor]:
    """The latents whose priors read the changed `keys`, each with the deviation that it was fitted with.

    So `a <- Normal(b * u, tau)` follows a change in `u`, as `b * u + tau * z` does.
    """
    moved: dict[str, Tensor] = {}
    for old, new in zip(draws.binding.model.of_kind("latent"), changed.model.of_kind("latent"), strict=True):
        arguments = {
            name
            for name, node in old.distribution.arguments.items()
            if node.free & moved.keys() or any(each.op == "data" and each.attr in keys for each in graph.walk([node]))
        }
        values = {**draws.latents, **draws.params, **moved}
        if arguments and _can_move(old, arguments) and new.reads <= values.keys():
            [values[old.name]] = draws.computed([Array(_deviation(old.distribution, old.value.node), old.value.axes)])
            inputs = {changed.model.named[name]: values[name] for name in new.reads | {old.name}}
            array = Array(with_deviation(new.distribution, new.value.node), new.value.axes)
            [moved[old.name]] = changed.compute([array], inputs, draws.count)
    return moved


def _can_move(site: Site, arguments: set[str]) -> bool:
    """Whether a change in these arguments only shifts and stretches the latent."""
    family = site.distribution.family
    has_location = isinstance(family, continuous.Located | continuous.LogNormal | multivariate.Elliptical)
    return has_location and site.distribution.is_plain and arguments <= {"loc", "scale"} and site.name not in site.reads


def _deviation(distribution: Distribution, value: Node) -> Node:
    value = log(value) if isinstance(distribution.family, continuous.LogNormal) else value
    return (value - distribution.arguments.get("loc", 0.0)) / distribution.arguments.get("scale", 1.0)


def with_deviation(distribution: Distribution, deviation: Node) -> Node:
    value = deviation * distribution.arguments.get("scale", 1.0) + distribution.arguments.get("loc", 0.0)
    return exp(value) if isinstance(distribution.family, continuous.LogNormal) else value


def lies_on(site: Site, objects: Collection[str]) -> bool:
    return any(axis.name in objects for axis in site.value.axes)
