"""Draw a model's sites forward from their priors, stepping together those that read each other's `prev`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch_lowering import Evaluator, to_sorted
from quivers.distributions import Distribution
from quivers.errors import DataError, InferenceError
from quivers.ir import Array, Axis, graph
from quivers.ir.rows import one_row
from quivers.model.sites import Site
from quivers.morphism.binding import Binding


def simulate(binding: Binding, count: int) -> dict[str, Tensor]:
    """`count` draws of every site, and the params, as variables."""
    model = binding.model
    for score in model.scores:
        raise InferenceError("A program with a `score` has no prior to simulate from.", score.span)
    for site in model.sites:
        if not site.distribution.family.proper:
            raise InferenceError(f"`{site.name}` has an improper prior, which cannot be simulated.", site.span)
    variables = binding.params()
    waiting = list(model.sites)
    while waiting:
        names = {site.name for site in waiting}
        if site_ready := next((site for site in waiting if names.isdisjoint(site.reads)), None):
            variables[site_ready.name] = _whole(binding, site_ready, variables, count)
        else:
            variables |= _stepped(binding, _entangled(waiting), variables, count)
        waiting = [site for site in waiting if site.name not in variables]
    return variables


def draw(
    evaluator: Evaluator, site: Site, distribution: Distribution, variables: Mapping[str, Tensor], count: int
) -> Tensor:
    def evaluate(array: Array, extra: Mapping[str, Tensor] | None = None) -> Tensor:
        return evaluator.array(array, {**variables, **(extra or {})})

    try:
        return to_sorted(distribution.draw(evaluate, count), distribution.axes)
    except InferenceError as error:
        raise InferenceError(f"`{site.name}` cannot be drawn: {error.message}", site.span, error.hint) from None


def _whole(binding: Binding, site: Site, variables: Mapping[str, Tensor], count: int) -> Tensor:
    drawn = draw(binding.evaluator, site, site.distribution, variables, count)
    if site.first_rows is None:
        return drawn
    is_first, given = _first_rows(binding, site)
    return torch.where(is_first, given, drawn)


def _first_rows(binding: Binding, site: Site) -> tuple[Tensor, Tensor]:
    """Which elements an `observe` conditions on, and the data that give them."""
    assert site.first_rows is not None
    is_first = binding.evaluator.array(Array(site.first_rows, ir.union(site.value.axes))) != 0
    given = binding.evaluator.data.get(site.name)
    if given is None or (given.isnan() & is_first).any():
        raise DataError(f"`{site.name}` conditions on its first rows, so simulation must be given them.", site.span)
    return is_first, given


def _entangled(waiting: Sequence[Site]) -> list[Site]:
    """The first site, with all those still to be drawn that it depends on, in the program's order."""
    group = [waiting[0]]
    for member in group:
        group += [site for site in waiting if site.name in member.reads and site not in group]
    return [site for site in waiting if site in group]


def _stepped(binding: Binding, group: list[Site], variables: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    nodes = graph.dependents([node for site in group for node in site.distribution.inputs], {s.name for s in group})
    lags = binding.model.lags
    axis = next((lags[index][0].axis for node in nodes for index in node.args if index in lags), None)
    try:
        if axis is None or any(axis not in site.distribution.batch_axes for site in group):
            raise graph.CrossesAxis
        return _row_by_row(binding, group, axis, variables, count)
    except graph.CrossesAxis:
        message = f"`{group[0].name}` cannot be simulated, because it depends on values that are drawn after it."
        raise InferenceError(message, group[0].span) from None


def _row_by_row(
    binding: Binding, group: list[Site], axis: Axis, variables: Mapping[str, Tensor], count: int
) -> dict[str, Tensor]:
    inputs = [node for site in group for node in site.distribution.inputs]
    row = one_row(inputs, axis, [site.name for site in group])
    one = {site: site.distribution.map(row.nodes.__getitem__, ir.without(site.value.axes, [axis])) for site in group}
    dimension = {site: 1 + ir.union(site.value.axes).index(axis) for site in group}
    starts = {site: _first_rows(binding, site) for site in group if site.first_rows is not None}
    rows: dict[Site, list[Tensor]] = {site: [] for site in group}
    for position, current in binding.evaluator.step(row, axis, variables):
        for site in group:
            if site in starts and starts[site][0].select(dimension[site], position).all():
                given = starts[site][1].select(dimension[site], position)
                current[site.name] = given.expand(count, *given.shape[1:])
            else:
                current[site.name] = draw(binding.evaluator, site, one[site], current, count)
            rows[site].append(current[site.name])
    return {site.name: torch.stack(rows[site], dimension[site]) for site in group}
