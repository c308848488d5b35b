"""Translate a program into the recursion that filters it, which reads one row of the series at a time.

Each independent group of statements is filtered exactly if it is conjugate, and is otherwise approximated.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from quivers import ir
from quivers.changepoint.approximation import (
    MOST_IN_A_CLOUD,
    SCALES,
    ApproximateRecursion,
    Approximation,
    Cloud,
    Densities,
)
from quivers.changepoint.conjugate_priors import Nodes
from quivers.changepoint.propagation import Propagation
from quivers.changepoint.recognition import Group, Match, NotConjugate, Rescaling, densities_read, groups, recognise
from quivers.changepoint.segments import AGE, POSITION, Recursion, RunPredictive
from quivers.distributions import Distribution
from quivers.distributions.continuous import Flat, Normal
from quivers.distributions.means import closed_mean
from quivers.distributions.supports import Interval, diagonal, identity
from quivers.errors import CheckError, QuiversError, Span
from quivers.ir import Array, Axes, Axis, Node, graph
from quivers.ir.functions import all_hold, equal, every, exp, log, maximum, sqrt, weigh, where
from quivers.ir.ops import indices_of
from quivers.ir.rows import take_rows
from quivers.model.model import Model, Requirement, Site
from quivers.model.pointwise import own_indices, summed_over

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
                return self.constants[part.attr] if part.attr in self.constants else self.read(part.attr, lag)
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

    def summed_out(self, site: Site, log_value: Node) -> Node:
        """An expression about one of the model's observed sites, on this row, averaged over the site's own indices."""
        own = own_indices(self.model, site)
        return self.convert(
            summed_over(self.model, own, replace(site, log_density=log_value)) if own else log_value, site.span
        )

    def read(self, key: str, lag: int) -> Node:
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


@dataclass
class _Parts:
    """A recursion in the making. Each step is a statistic, its first value and its next."""

    steps: list[tuple[Array, Node, Node]] = field(default_factory=list)
    log_predictive: Node = field(default_factory=lambda: ir.const(0.0))
    forecasts: dict[str, RunPredictive] = field(default_factory=dict)
    parameters: dict[str, Array] = field(default_factory=dict)

    def fields(self, row: CurrentRow, observed: Node, requirements: Sequence[Requirement]) -> tuple[Any, ...]:
        steps = list(self.steps)
        if not steps or any(AGE.attr in node.free for node in (self.log_predictive, *(step[2] for step in steps))):
            steps.append((Array(AGE, ()), ir.const(0.0), AGE + 1.0))
        columns = zip(*steps, strict=True)
        return (
            row.layout(),
            *columns,
            self.log_predictive,
            observed,
            requirements,
            dict(self.forecasts),
            self.parameters,
        )


def translate(row: CurrentRow) -> Recursion:
    _check_latents(row.model)
    sites = [on_one_row(site, row) for site in row.model.of_kind("latent", "observed")] + _scores(row)
    found = groups(sites)
    if not any(group.latents for group in found):
        message = "No latent governs the program's observations, so nothing in it can change."
        raise CheckError(message, row.model.sites[0].span)
    present = {site: row.present(site, _nodes_of(site)) for site in sites if site.kind == "observed"}
    counted = (node for site, node in present.items() if not _is_prior(site))
    observed = sum((ir.total(node, node.axes) for node in counted), ir.const(0.0)) > 0.0
    parts, others, requirements = _Parts(), [], []
    inside: dict[str, Array] = {}
    for group in found:
        try:
            _add_conjugate(parts, recognise(group), group, present)
        except NotConjugate:
            others.append(group)
        is_conjugate = group not in others
        for site in (*group.observed, *group.latents):
            requirements += _requirements(site, group, present.get(site, ir.const(1.0)), is_conjugate)
        rescaled = (site for site in group.observed if not is_conjugate or Rescaling.of(site.distribution.family))
        inside |= _inside(list(rescaled), group)
    for group in (group for group in others if not group.latents):
        parts.log_predictive += ir.total(_log_likelihood(group, group.observed, present), group.series)
        parts.forecasts |= _forecasts(group, row, lambda node: node)
    conjugate = Recursion(*parts.fields(row, observed, requirements), inside=inside)
    valid = all_hold(each.holds for each in requirements)
    approximations = [_add_approximation(parts, group, present, valid, row) for group in others if group.latents]
    if not approximations:
        return conjugate
    fields = parts.fields(row, observed, requirements)
    dithered = {name: each for group in others for name, each in _dithered(group, row)}
    return ApproximateRecursion(
        *fields, inside=inside, dithered=dithered, conjugate=conjugate, approximations=approximations
    )


def _dithered(group: Group, row: CurrentRow) -> Iterator[tuple[str, bool]]:
    """The columns whose density has a latent scale and no bound but 0, and whether they have that one."""
    for site in (site for site in group.observed if site.distribution.is_plain and not _is_score(site)):
        support, arguments = site.distribution.support, site.distribution.arguments
        if not any(name.startswith(SCALES) and group.reads_latents(each) for name, each in arguments.items()):
            continue
        if isinstance(support, Interval) and support.high.is_const(math.inf) and not site.distribution.family.discrete:
            for name in row.columns:
                column, is_real = row.read(name, 0), support.low.is_const(-math.inf)
                if site.value.node is column and (is_real or support.low.is_const(0)):
                    yield name, not is_real
                elif site.value.node is log(column) and is_real:
                    yield name, True


def _check_latents(model: Model) -> None:
    own = [index for site in model.of_kind("observed") for index in own_indices(model, site)]
    for site in model.of_kind("index"):
        if site not in own:
            hint = "It needs the axes of the one `observe` that reads it, and no `prev`, as in a mixture."
            raise CheckError(f"A segment program cannot sum out `{site.name}`, which values share.", site.span, hint)
    for site in model.latents:
        if site.distribution.family.discrete or site.distribution.zero_chance is not None:
            hint = (
                "The latents of a segment program must be continuous. Each value may have an index, by `marginalize`."
            )
            raise CheckError(f"`{site.name}` is discrete.", site.span, hint)
        if not site.distribution.family.proper or site.first_rows is not None:
            hint = "Each change draws it afresh, so it needs a proper one."
            raise CheckError(f"`{site.name}` has an improper prior.", site.span, hint)


def _scores(row: CurrentRow) -> list[Site]:
    """Each `score` as an observed site without a value. One that is not on the time axis is part of the prior."""
    sites = []
    for number, score in enumerate(row.model.scores):
        assert score.span is not None
        axes, kind = ir.without(score.array.axes, [row.time]), "row" if row.time in score.array.axes else "prior"
        value, node = Array(ir.const(0.0), axes), row.convert(score.array.node, score.span)
        sites.append(
            Site(
                f"{kind} score {number}", "observed", value, Distribution(Flat({}), axes), score.span, log_density=node
            )
        )
    return sites


def _is_score(site: Site) -> bool:
    return site.value.node.op == "const"


def _is_prior(site: Site) -> bool:
    return _is_score(site) and site.name.startswith("prior")


def _nodes_of(site: Site) -> list[Node]:
    assert site.log_density is not None
    return [site.value.node, *site.distribution.inputs, site.log_density]


def _add_conjugate(parts: _Parts, match: Match, group: Group, present: Mapping[Site, Node]) -> None:
    series, initial, stem = group.series, match.prior.initial(), group.observed[0].name
    before = {name: ir.variable(f"{name} of {stem}", (*series, *start.axes)) for name, start in initial.items()}
    after: Nodes = before
    for site, terms in zip(group.observed, match.terms, strict=True):
        forecast, rescaling = (
            match.prior.forecast(before, terms, site.value.axes),
            Rescaling.of(site.distribution.family),
        )
        parts.forecasts[site.name] = rescaling.forecast(forecast) if rescaling else forecast
        for each in _replicates({**terms, "present": present[site]}, site, group):
            term, learnt = match.prior.observe(after, each)
            parts.log_predictive += ir.total(where(each["present"], term + each.get("log_jacobian", 0.0), 0.0), series)
            after = {name: where(each["present"], learnt[name], after[name]) for name in after}
    parts.steps += [(Array(before[k], (*series, *start.axes)), start.node, after[k]) for k, start in initial.items()]
    parts.parameters |= _means(match, group, before)


def _add_approximation(
    parts: _Parts, group: Group, present: Mapping[Site, Node], valid: Node, row: CurrentRow
) -> Approximation:
    scores = [site for site in group.observed if _is_prior(site)]
    observed = [site for site in group.observed if site not in scores]
    latents = [
        replace(site, log_density=site.distribution.log_density(site.value.node, inside=True)) for site in group.latents
    ]
    log_prior = _log_likelihood(group, [*latents, *scores], {})
    counts = (ir.total(present[site], ir.without(present[site].axes, group.series)) for site in observed)
    is_normalised = not scores and not any(s.distribution.ordered or s.distribution.family.periodic for s in latents)
    densities = Densities(
        group,
        log_prior,
        _log_likelihood(group, observed, present),
        (sum(counts, ir.const(0.0)) > 0.0) & valid,
        is_normalised,
        {AGE.attr, *(array.node.attr for array in row.layout())},
    )
    approximation = (Cloud if densities.dimension <= MOST_IN_A_CLOUD else Propagation)(densities)
    parts.steps += approximation.steps
    parts.forecasts |= _forecasts(group, row, approximation.average)
    parts.parameters |= {s.name: Array(approximation.average(s.value.node), s.value.axes) for s in group.latents}
    return approximation


def _log_likelihood(group: Group, sites: Sequence[Site], present: Mapping[Site, Node]) -> Node:
    """For each series. It is −∞ where the latents make an argument invalid."""
    whole = ir.const(0.0)
    for site in sites:
        assert site.log_density is not None
        density, axes = site.log_density, site.distribution.batch_axes
        for each in site.distribution.conditions:
            if group.reads_latents(each.holds) and each.holds.free <= density.free:
                density = where(every(each.holds, ir.without(each.holds.axes, axes)), density, -math.inf)
        whole += ir.total(where(present.get(site, 1.0), density, 0.0), ir.without(axes, group.series))
    return whole


def _forecasts(group: Group, row: CurrentRow, average: Callable[[Node], Node]) -> dict[str, RunPredictive]:
    names = {site.name for site in group.observed}
    return {site.name: _forecast(site, row, average) for site in row.model.of_kind("observed") if site.name in names}


def _forecast(site: Site, row: CurrentRow, average: Callable[[Node], Node]) -> RunPredictive:
    distribution, family = site.distribution, site.distribution.family

    def log_cdf(x: Node) -> Node:
        if family.gaussian and family.event_rank and distribution.is_plain:
            marginal = Normal(
                {"loc": family.arguments["loc"], "scale": sqrt(diagonal(family.covariance, family.event))}
            )
            return log(average(exp(row.summed_out(site, marginal.log_mass(None, x)))))
        if distribution.batch_axes != distribution.axes:
            raise QuiversError(
                f"The forecast of `{site.name}` has no quantiles, as its elements are dependent.", site.span
            )
        below = distribution.log_tail(x, upper=False)
        if family.periodic:  # It would wrap around.
            below = where(x <= -math.pi, -math.inf, where(x >= math.pi, 0.0, below))
        return log(average(exp(row.summed_out(site, below))))

    chance = distribution.zero_chance
    mean = closed_mean(distribution if chance is None else distribution.rest)
    if family.categories:
        cuts = range(family.event[0].size + family.extra_categories - 1)
        mean = sum((exp(distribution.log_tail(ir.const(cut), upper=True)) for cut in cuts), ir.const(0.0))
    mean = ir.const(math.nan) if mean is None else mean if chance is None else weigh(1.0 - chance, mean)
    if own_indices(row.model, site):
        above, below = (exp(row.summed_out(site, log(maximum(side, 0.0)))) for side in (mean, -mean))
        mean = above - below
    else:
        mean = row.convert(mean, site.span)
    return RunPredictive(average(mean), log_cdf, ir.without(site.value.axes, [row.time]), family.discrete)


def _inside(sites: Sequence[Site], group: Group) -> dict[str, Array]:
    found = {}
    for site in sites:
        support = site.distribution.support
        if isinstance(support, Interval) and not _is_score(site):
            value = support.constrain(site.value.node)[0]
            if value.free <= densities_read(site) and not group.reads_latents(value):
                found[site.name] = Array(value, site.value.axes)
    return found


def on_one_row(site: Site, row: CurrentRow) -> Site:
    axes, convert = ir.without(site.value.axes, [row.time]), partial(row.convert, span=site.span)
    if site.kind == "latent" and any(row.time in node.axes for node in site.distribution.inputs):
        raise CheckError(f"The prior of `{site.name}` varies along the time axis `{row.time}`.", site.span)
    weights = site.distribution.weights
    distribution = replace(site.distribution.map(convert, axes), weights=None if weights is None else convert(weights))
    density = None if site.log_density is None else row.summed_out(site, site.log_density)
    return replace(site, value=Array(convert(site.value.node), axes), distribution=distribution, log_density=density)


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


def _requirements(site: Site, group: Group, present: Node, is_conjugate: bool) -> list[Requirement]:
    """What a row must satisfy for all values of the latents. In a conjugate program one value stands for them all."""
    distribution, name = site.distribution, site.distribution.family.name
    found = [(each.holds, each.value, f"For `{name}`, {each.text}") for each in distribution.conditions]
    if site.kind == "observed" and not _is_score(site):
        support, y = distribution.support, site.value.node
        holds = support.contains(y)
        holds = holds if is_conjugate or not group.reads_latents(holds) else support.contains_fixed(y)
        found.append((holds, y, f"Under `{name}`, `{site.name}` must be {support.description}"))
    if distribution.weights is not None:
        found.append((distribution.weights >= 0.0, distribution.weights, "`weights` must not be negative"))
    typical = {AGE: ir.const(0.0)} | {
        latent.value.node: _valid_value(latent) for latent in group.latents if is_conjugate
    }
    unknown = {latent.name for latent in group.latents} | site.reads - densities_read(site)
    requirements = []
    for holds, value, text in found:
        holds, value = graph.substitute([holds | ~present, value], typical)
        if unknown.isdisjoint(holds.free | value.free):
            requirements.append(Requirement(holds, value, text, site.span))
    return requirements


def _valid_value(latent: Site) -> Node:
    name = latent.distribution.family.name
    return (
        identity(latent.value.axes[-2:]) if name == "Wishart" else ir.const(0.5 if name in ("Beta", "Uniform") else 1)
    )
