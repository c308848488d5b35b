"""Translate a conjugate program into the recursion that filters it, which reads one row of the series at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from quivers import ir
from quivers.changepoint.conjugate_priors import Nodes
from quivers.changepoint.recognition import FORMS, Group, Match, groups, recognise
from quivers.changepoint.segments import POSITION, Recursion, RunPredictive
from quivers.distributions.supports import identity
from quivers.errors import CheckError, Span
from quivers.ir import Array, Axes, Axis, Node, graph
from quivers.ir.functions import equal, every, maximum, where
from quivers.ir.ops import indices_of
from quivers.ir.rows import take_rows
from quivers.model.model import Model, Requirement, Site

# The position within the segment, which is what the time axis's own name means.
AGE = ir.variable("run age")

# Each of a row's values that share latents is compiled as a step of its own.
_MOST_REPLICATES = 256


def time_axis(model: Model) -> Axis:
    """The axis that the series runs along: one that every `observe` has and no latent does."""
    observed = model.of_kind("observed")
    if not observed:
        hint = "Add a statement such as `observe y : Step <- Normal(level, 1.0)`."
        raise CheckError("A segment program must `observe` the series.", hint=hint)
    shared = list(observed[0].distribution.batch_axes)
    for site in observed:
        shared = [axis for axis in shared if axis in site.distribution.batch_axes]
        if not shared:
            hint = "Every `observe` needs the same one, as in `observe y : Step <- ...`."
            raise CheckError(f"`{site.name}` lies on no axis that could be time.", site.span, hint)
    owners = [(site.value, site.span) for site in model.latents] + [(each.value, each.span) for each in model.params]
    for value, span in owners:
        shared, first = list(ir.without(shared, value.axes)), shared[0]
        if not shared:
            hint = "Latents and params stay constant within a segment."
            raise CheckError(f"`{value.node.attr}` varies along the time axis `{first}`.", span, hint)
    stepped = [steps.axis for steps, _ in model.lags.values() if steps.axis in shared]
    return (stepped or shared)[0]


class CurrentRow:
    """Turns data into variables of the current row or an earlier one, and params into constants."""

    def __init__(self, model: Model, time: Axis, columns: Mapping[str, Axes], constants: Mapping[str, Node]) -> None:
        self.model, self.time, self.columns, self.constants = model, time, columns, constants
        self._params = {param.value.node for param in model.params}
        # The column and the lag that each of the row's variables holds.
        self.columns_read: dict[Node, tuple[str, int]] = {}

    @property
    def lags(self) -> list[int]:
        return sorted({0, *(lag for _, lag in self.columns_read.values())})

    def layout(self) -> list[Array]:
        """The position, then every column at each lag that is read."""
        columns = [self._variable(key, lag) for lag in self.lags for key in self.columns]
        return [Array(POSITION, ()), *columns]

    def _variable(self, key: str, lag: int) -> Array:
        axes = self.columns[key]
        node = ir.variable(f"{key} at lag {lag}", axes)
        self.columns_read[node] = key, lag
        return Array(node, axes)

    def convert(self, node: Node, span: Span, lag: int = 0) -> Node:
        """Missing values read as 1, which keeps gradients finite. `present` says where the result counts."""

        def earlier(read: Node) -> Node:
            indices = indices_of(read)
            source = self.convert(read.args[0], span, lag + self.model.lags[indices.pop(self.time)][1])
            return ir.gather(source, {axis: self.convert(at, span, lag) for axis, at in indices.items()})

        def rule(part: Node, args: Sequence[Node]) -> Node | None:
            if part.op == "data":
                return self.constants[part.attr] if part.attr in self.constants else self._read(part.attr, lag)
            if part in self._params:
                return ir.data(part.attr, part.axes)
            if part is ir.iota(self.time):
                return maximum(AGE - lag, 0.0) if lag else AGE
            if part.op == "host":
                raise CheckError("A segment program cannot call a Python function or use `[by=...]`.", span)
            if part.op == "carry":
                raise graph.CrossesAxis
            return None

        try:
            return take_rows([node], self.time, None, enter=self._is_of_its_row, outside=earlier, rule=rule)[node]
        except graph.CrossesAxis:
            hint = "A row may read its own data and the `prev` of data. Compute anything else as a column first."
            raise CheckError(f"This reads across the rows of `{self.time}`.", span, hint) from None

    def _read(self, key: str, lag: int) -> Node:
        raw = self._variable(key, lag).node
        return where(equal(raw, raw), raw, 1.0)

    def _is_of_its_row(self, node: Node) -> bool:
        index = indices_of(node).get(self.time) if node.op == "gather" else None
        return index is None or index not in self.model.lags or index.axes != (self.time,)

    def present(self, site: Site, nodes: Sequence[Node]) -> Node:
        """Where the site is scored: past the rows it conditions on, with nothing that the nodes read missing."""
        present = ir.const(1.0) if site.first_rows is None else site.first_rows.args[1] <= POSITION
        for raw in graph.walk(nodes):
            if raw in self.columns_read:
                present = present * every(equal(raw, raw), ir.without(raw.axes, site.distribution.batch_axes))
        return present


def translate(row: CurrentRow) -> Recursion:
    model = row.model
    for span in [score.span for score in model.scores] + [site.span for site in model.of_kind("index")]:
        raise CheckError("A program with `score` or `marginalize` is not conjugate.", span, FORMS)
    if not model.latents:
        raise CheckError("The program has no latent, so nothing in it can change.", model.sites[0].span, FORMS)
    sites = [on_one_row(site, row) for site in model.sites]
    steps: list[tuple[Array, Node, Node]] = []
    log_predictive = scored = ir.const(0.0)
    requirements: list[Requirement] = []
    forecasts: dict[str, RunPredictive] = {}
    parameters: dict[str, Array] = {}
    for group in groups(sites):
        match, series = recognise(group), group.series
        initial = match.prior.initial()
        stem = group.observed[0].name
        before = {name: ir.variable(f"{name} of {stem}", (*series, *start.axes)) for name, start in initial.items()}
        after: Nodes = before
        for site, terms in zip(group.observed, match.terms, strict=True):
            forecasts[site.name] = match.prior.forecast(before, terms, site.value.axes)
            present = row.present(site, [site.value.node, *site.distribution.inputs])
            for each in _replicates({**terms, "value": site.value.node, "present": present}, site, group):
                term, learnt = match.prior.observe(after, each)
                log_predictive += ir.total(where(each["present"], term, 0.0), series)
                after = {name: where(each["present"], learnt[name], after[name]) for name in after}
            scored += ir.total(present, present.axes)
            requirements += _requirements(site, group, present)
        requirements += [each for site in group.latents for each in _requirements(site, group, ir.const(1.0))]
        steps += [(Array(before[k], (*series, *start.axes)), start.node, after[k]) for k, start in initial.items()]
        parameters |= _means(match, group, before)
    if any(AGE.attr in node.free for node in (log_predictive, *(step[2] for step in steps))):
        steps.append((Array(AGE, ()), ir.const(0.0), AGE + 1.0))
    statistics, starts, updated = zip(*steps, strict=True)
    return Recursion(
        row.layout(), statistics, starts, updated, log_predictive, scored > 0.0, requirements, forecasts, parameters
    )


def on_one_row(site: Site, row: CurrentRow) -> Site:
    axes, convert = ir.without(site.value.axes, [row.time]), partial(row.convert, span=site.span)
    if site.kind == "latent" and any(row.time in node.axes for node in site.distribution.inputs):
        raise CheckError(f"The prior of `{site.name}` varies along the time axis `{row.time}`.", site.span)
    return replace(site, value=Array(convert(site.value.node), axes), distribution=site.distribution.map(convert, axes))


def _replicates(terms: Nodes, site: Site, group: Group) -> Iterator[Nodes]:
    """The observations in one row that share latents, which must be absorbed one after another."""
    axes = ir.without(site.distribution.batch_axes, group.series)
    if ir.count(axes) > _MOST_REPLICATES:
        message = f"{ir.count(axes):,} values of `{site.name}` in each step share latents, which is too many."
        hint = f"The limit is {_MOST_REPLICATES}. Observe their sum or mean, or give each series its own latents."
        raise CheckError(message, site.span, hint)
    for position in itertools.product(*map(range, ir.shape(axes))):
        yield {name: ir.gather(node, dict(zip(axes, position, strict=True))) for name, node in terms.items()}


def _means(match: Match, group: Group, stats: Nodes) -> dict[str, Array]:
    means = match.means(stats)
    return {site.name: Array(means[site.name], site.value.axes) for site in group.latents if site.name in means}


def _requirements(site: Site, group: Group, present: Node) -> list[Requirement]:
    """What a row must satisfy. In a conjugate program that is the same for all values of the latents."""
    distribution, name = site.distribution, site.distribution.family.name
    found = [(each.holds, each.value, f"For `{name}`, {each.text}") for each in distribution.conditions]
    if site.kind == "observed":
        text = f"Under `{name}`, `{site.name}` must be {distribution.support.description}"
        found.append((distribution.support.contains(site.value.node), site.value.node, text))
    typical = {AGE: ir.const(0.0)} | {latent.value.node: _valid_value(latent) for latent in group.latents}
    requirements = []
    for holds, value, text in found:
        holds, value = graph.substitute([holds | ~present, value], typical)
        requirements.append(Requirement(holds, value, text, site.span))
    return requirements


def _valid_value(latent: Site) -> Node:
    name = latent.distribution.family.name
    return (
        identity(latent.value.axes[-2:]) if name == "Wishart" else ir.const(0.5 if name in ("Beta", "Uniform") else 1)
    )
