"""Which group effects an average keeps as fitted, and new groups from the population in place of the others.

A grouping keeps its fitted effects if the question names it. Otherwise the answer is about the population, whose groups
are drawn from their prior, given each draw of the rest.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.data.containers import Column
from quivers.data.derived import derive
from quivers.distributions.continuous import LogNormal, Normal, Symmetric
from quivers.distributions.multivariate import Elliptical, MultivariateNormal
from quivers.errors import DataError
from quivers.ir import Array, Node, graph
from quivers.ir.ops import indices_of
from quivers.model.dependence import ancestors, roots_of
from quivers.model.model import Site
from quivers.morphism import Binding
from quivers.morphism.simulate import draw
from quivers.results.population import lies_on, with_deviation
from quivers.results.predictors import Changes, Predictor, groupings, keys_in, nodes_behind, predictors_in
from quivers.syntax.tree import names_in
from quivers.torch_state import seeded


class Groups:
    """The groupings that these nodes read, apart from those `without` effects, for a question that names some columns.

    Their keys are either `fitted` or `averaged` over the population. The `latents` of the latter are drawn anew.
    """

    def __init__(
        self, binding: Binding, nodes: Sequence[Node], named: Collection[str], without: Collection[str], keep: bool
    ) -> None:
        self.binding, self._without, self._columns = binding, without, predictors_in(binding)
        model, indexes, reached = binding.model, binding.dataset.indexes, nodes_behind(binding, nodes)
        self._all = groupings(binding, graph.walk(roots_of(model)))
        self._named = {key for key in self._all if key in named or self._sources(key) <= {*named}}
        self._wider = self._implied(named)
        read = sorted(groupings(binding, reached) - {*without})
        objects = {indexes[key] for key in read if not keep and self._is_exchangeable(indexes[key], reached)}
        objects -= {indexes[key] for key in self._named | self._wider.keys()}
        # An effect that is kept holds those that it was drawn about.
        kept = {indexes[key] for key in read} - objects
        behind = ancestors(model, [site.name for site in model.latents if lies_on(site, kept)])
        objects -= {axis.name for site in model.latents if site.name in behind for axis in site.value.axes}
        self.averaged = [key for key in read if indexes[key] in objects]
        self.fitted = [key for key in read if indexes[key] not in objects]
        self.latents = [site.name for site in model.latents if lies_on(site, objects)]
        self.fewest = min((binding.dataset.sizes[name] for name in objects), default=1)

    def _sources(self, key: str) -> set[str]:
        need = self.binding.morphism.survey.needs[key]
        return set(names_in(need.derived)) if need.derived else {need.names[0]}

    def _implied(self, named: Collection[str]) -> dict[str, tuple[str, np.ndarray]]:
        """A class implies its school. By grouping: such a named column, and the group for each of its labels."""
        dataset, found = self.binding.dataset, dict[str, tuple[str, np.ndarray]]()
        for name in sorted({*named} & self._all.union(*map(self._sources, self._all))):
            column = self._columns[name]
            for key in self._all - self._named if column.labels else ():
                values, table = dataset.values[key], np.zeros(len(column.labels))
                if dataset.axes[key] == (dataset.indexes.get(name),):
                    found[key] = "", table  # It is looked up already.
                elif dataset.axes[key] == column.axes and np.isfinite(column.values()).all():
                    table[codes := column.values().astype(int)] = values
                    if np.array_equal(table[codes], values):
                        found[key] = name, table
        return found

    def _is_exchangeable(self, name: str, nodes: Sequence[Node]) -> bool:
        """Whether its effects are independent draws. Those of a series or a map, or that sum to zero, are not."""
        model, indexes = self.binding.model, self.binding.dataset.indexes
        sites = [site for site in model.sites if site.kind != "observed" and lies_on(site, {name})]
        names = {site.name for site in sites}
        for site in sites:
            is_drawn = site.kind == "latent" and site.distribution.family.proper and site.name not in site.reads
            if not is_drawn or all(axis.name != name for axis in site.distribution.batch_axes):
                return False
        # Such as a measurement of each group, which belongs to the fitted ones alone.
        tied = [site.reads for site in model.of_kind("observed") if lies_on(site, {name})]
        if any(names & each for each in [*tied, *(score.array.node.free for score in model.scores)]):
            return False
        for node in (node for node in nodes if not ir.OPS[node.op].elementwise):
            for axis in {axis for arg in node.args if arg.free & names for axis in arg.axes if axis.name == name}:
                if node.op == "gather" and axis in indices_of(node):
                    if name not in map(indexes.get, keys_in(graph.walk([indices_of(node)[axis]]))):
                        return False
                elif node.op not in ("gather", "sum", "pack") or axis not in node.axes:
                    return False
        return True

    def completed(self, changes: Changes) -> Changes:
        """The changes, and the columns that follow from them. A row stays in its group unless that is named."""
        known, needs, changes = self._columns, self.binding.morphism.survey.needs, dict(changes)
        for key, (name, table) in self._wider.items():
            if name in changes:
                changes[key] = table[changes[name].astype(int)]
        for key, need in needs.items():
            if not need.derived or need.observed or key in self._without or key in self._all - self._named:
                continue
            sources = names_in(need.derived)
            if any(known[name].is_changed(changes) for name in sources if name in known):
                for name in sorted(sources - known.keys()):
                    message = (
                        f"`{key}` would change too, but it is derived from `{name}`, which a result does not keep."
                    )
                    raise DataError(message, need.span, f"Leave its effects out with `without`, or read `{name}` too.")
                values = derive(need.derived, {name: Column(name, known[name].as_given(changes)) for name in sources})
                changes[key] = Predictor(self.binding, self.binding.dataset, key, key).held(values)
        return {key: values for key, values in changes.items() if key in needs or key not in known}

    def __str__(self) -> str:
        """For a caption."""
        parts = ("over the population of", self.averaged), ("with the fitted effects of", self.fitted)
        return ", ".join(f"{words} {_listed(keys)}" for words, keys in parts if keys)


def _listed(keys: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(keys[:-1]), keys[-1]]))


def new_groups(
    binding: Binding, names: Collection[str], variables: Mapping[str, Tensor], draws: int, copies: int
) -> Iterator[dict[str, Tensor]]:
    """So many sets of new values for these latents, given the other variables. They are the same in every call.

    Symmetric effects come in mirrored pairs, so that they cancel in a linear mean, and a lone copy is their centre.
    """
    sites = [site for site in binding.model.latents if site.name in names]
    pairs, random = max(copies // 2, 1), np.random.default_rng(0)
    normals = {site.name: _stratified(site, pairs, random) for site in sites if _is_normal(site)}
    for pair in range(pairs):
        for sign in (1.0, -1.0) if copies > 1 else (0.0,):
            new: dict[str, Tensor] = {}
            for number, site in enumerate(sites):
                known, axes, family = {**variables, **new}, site.value.axes, site.distribution.family
                if site.name in normals:
                    z = to_sorted(torch.as_tensor(sign * normals[site.name][pair], device=binding.device)[None], axes)
                    node = _from_normal(site)
                else:
                    with seeded(pair * len(sites) + number, binding.device):
                        z = draw(binding.evaluator, site, site.distribution, known, draws)
                    node = site.value.node
                    if site.distribution.is_plain and isinstance(family, Symmetric | Elliptical):
                        node = family.loc + sign * (node - family.loc)
                new[site.name] = to_sorted(binding.evaluator.array(Array(node, axes), known | {site.name: z}), axes)
            yield new


def _is_normal(site: Site) -> bool:
    return site.distribution.is_plain and isinstance(site.distribution.family, Normal | LogNormal | MultivariateNormal)


def _from_normal(site: Site) -> Node:
    """Its value, where its own variable holds standard normals."""
    family, z = site.distribution.family, site.value.node
    if not isinstance(family, MultivariateNormal):
        return with_deviation(site.distribution, z)
    row, column = family.event
    return family.loc + ir.total(family.root * ir.gather(z, {row: ir.iota(column)}), [column])


def _stratified(site: Site, pairs: int, random: np.random.Generator) -> np.ndarray:
    """Normals of shape (pairs, *axes). With their mirror images, each element has one in each of as many strata.

    The elements along the first axis, which is usually that of the groups, share out each stratum evenly.
    """
    shape = (pairs, *ir.shape(site.value.axes))
    stratum, within = (random.permuted(np.indices(shape, sparse=True)[at] + np.zeros(shape), axis=at) for at in (0, 1))
    z = ndtri((stratum + (within + 0.5) / shape[1]) / (2 * pairs))
    return z / np.sqrt(np.mean(z**2)) * random.choice([-1.0, 1.0], shape)
