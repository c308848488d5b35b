"""Draw a model's sites forward from their priors, stepping together those that read each other's `prev`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import Evaluator, to_sorted
from quivers.distributions import Distribution, draws, variates
from quivers.distributions.kronecker import KroneckerNormal
from quivers.distributions.multivariate import Elliptical, MultivariateStudentT
from quivers.distributions.sampler import sample
from quivers.errors import DataError, InferenceError
from quivers.ir import Array, Axis, Node, graph
from quivers.ir.ops import VARIABLE
from quivers.ir.rows import one_row
from quivers.ir.simplify import simplify
from quivers.model.conjugate import conditional_draw
from quivers.model.model import Model, Site
from quivers.model.user_family import UserFamily


class Bound(Protocol):
    """A model with its data, such as a `Binding`."""

    @property
    def model(self) -> Model: ...

    @property
    def evaluator(self) -> Evaluator: ...

    def params(self) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Simulation:
    """What `simulate` needs, for a model other than the binding's own. The params are always given to it."""

    model: Model
    evaluator: Evaluator

    def params(self) -> dict[str, Tensor]:
        return {}


@dataclass(frozen=True)
class Known:
    """A site's values, as a variable holds them, where `mask` is true. Elsewhere they are finite and mean nothing."""

    values: Tensor
    mask: Tensor


def simulate(
    binding: Bound, count: int, given: Mapping[str, Tensor] | None = None, known: Mapping[str, Known] | None = None
) -> dict[str, Tensor]:
    """`count` draws of every site, given what is `known` of them, as variables. `given` stands in for the params."""
    model, is_prior, known = binding.model, known is None, dict(known or {})
    variables = {**(binding.params() if given is None else given)}
    variables |= {name: each.values for name, each in known.items() if each.mask.all()}
    waiting = [site for site in model.sites if site.name not in variables]
    for score in model.scores:
        if is_prior:
            raise InferenceError("A program with a `score` has no prior to simulate from.", score.span)
        for site in (site for site in waiting if site.name in score.array.node.free):
            raise InferenceError(f"New values of `{site.name}` cannot be simulated, as a `score` reads it.", score.span)
    for site in waiting:
        if not site.distribution.family.proper:
            raise InferenceError(f"`{site.name}` has an improper prior, which cannot be simulated.", site.span)
        if site.first_rows is not None:
            known[site.name] = _with_first_rows(binding, site, known.get(site.name))
    while waiting:
        names = {site.name for site in waiting}
        if site_ready := next((site for site in waiting if names.isdisjoint(site.reads)), None):
            variables[site_ready.name] = _whole(binding, site_ready, variables, count, known.get(site_ready.name))
        else:
            variables |= _stepped(binding, _entangled(waiting), variables, count, known)
        waiting = [site for site in waiting if site.name not in variables]
    return variables


def draw(
    evaluator: Evaluator, site: Site, distribution: Distribution, variables: Mapping[str, Tensor], count: int
) -> Tensor:
    def evaluate(array: Array, extra: Mapping[str, Tensor] | None = None) -> Tensor:
        return evaluator.array(array, {**variables, **(extra or {})})

    try:
        return to_sorted(sample(distribution, evaluate, count), distribution.axes)
    except InferenceError as error:
        raise InferenceError(f"`{site.name}` cannot be drawn: {error.message}", site.span, error.hint) from None


def _whole(binding: Bound, site: Site, variables: Mapping[str, Tensor], count: int, known: Known | None) -> Tensor:
    distribution = site.distribution
    try:
        drawn = draw(binding.evaluator, site, distribution, variables, count)
    except InferenceError:
        # A requirement that is broken already, as by a failed solve, is the likelier cause.
        for each in binding.model.requirements:
            is_ready = each.holds.free and each.holds.free <= variables.keys()
            if is_ready and not binding.evaluator.run([each.holds], variables)[0].all():
                raise InferenceError(f"`{site.name}` cannot be drawn: {each.text}.", each.span) from None
        raise
    return drawn if known is None else given_known(binding, site, variables, drawn, known)


def given_known(binding: Bound, site: Site, variables: Mapping[str, Tensor], drawn: Tensor, known: Known) -> Tensor:
    """A draw that knew nothing becomes one given what is known. The mean likewise becomes the conditional mean."""
    distribution = site.distribution
    axes = ir.union(site.value.axes)
    event = [1 + axes.index(axis) for axis in ir.without(axes, distribution.batch_axes)]
    if event and (known.mask.any(event) != known.mask.all(event)).any():
        drawn = _conditioned(binding, site, variables, drawn, known)
    return torch.where(known.mask, known.values, drawn)


def _conditioned(binding: Bound, site: Site, variables: Mapping[str, Tensor], drawn: Tensor, known: Known) -> Tensor:
    """A draw of a normal or Student t vector, given its known components."""
    family = site.distribution.family
    if site.distribution.sum_to_zero:
        message = f"`{site.name}` sums to zero over the fitted `{site.value.axes[-1]}`, so a new one has no value."
        raise InferenceError(message, site.span, "To predict new groups, fit without `sum_to_zero`.")
    if not (isinstance(family, Elliptical | KroneckerNormal) and site.distribution.is_plain):
        message = f"The components of `{site.name}` depend on each other, so some cannot be drawn given others."
        raise InferenceError(
            message, site.span, "Of such sites, only a `MultivariateNormal` or a `MultivariateStudentT` can."
        )
    inputs = {"prior draw": drawn, "known values": known.values, "is known": known.mask.double()}
    prior, values, is_known = (ir.variable(name, site.value.axes) for name in inputs)
    if isinstance(family, Elliptical):
        node = conditional_draw(prior, family.covariance, family.event, values, is_known)
        if isinstance(family, MultivariateStudentT):  # The draw's residual has the spread that its own components gave.
            mean = conditional_draw(family.loc, family.covariance, family.event, values, is_known)
            ratio = family.residual_scale(values, is_known) / family.residual_scale(prior, is_known)
            node = mean + ratio * (node - mean)
    elif binding.evaluator.array(Array(family.is_block(is_known), ()), inputs).all():
        node = family.conditional_draw(prior, values, is_known)
    else:
        message = f"The known cells of `{site.name}` must be all those in some rows and some columns."
        raise InferenceError(message, site.span, "Give a new row or column whole, or leave it wholly missing.")
    return binding.evaluator.array(Array(node, ir.union(site.value.axes)), {**variables, **inputs})


def _with_first_rows(binding: Bound, site: Site, known: Known | None) -> Known:
    """The elements that an `observe` conditions on come from the data. A latent's flat ones must be known already."""
    assert site.first_rows is not None
    is_first = binding.evaluator.array(Array(site.first_rows, ir.union(site.value.axes))) != 0
    is_first = is_first if known is None else is_first & ~known.mask
    if site.kind == "latent":
        if known is None or is_first.any():
            message = f"The first rows of `{site.name}` have an improper prior, which cannot be simulated."
            raise InferenceError(message, site.span, "To start a new series, give them a proper prior with `then`.")
        return known
    given = binding.evaluator.data.get(site.name)
    if given is None or (given.isnan() & is_first).any():
        raise DataError(f"`{site.name}` conditions on its first rows, so simulation must be given them.", site.span)
    if known is None:
        return Known(given.nan_to_num(0.0), is_first)
    return Known(torch.where(is_first, given, known.values), is_first | known.mask)


def _entangled(waiting: Sequence[Site]) -> list[Site]:
    """The first site, with all those still to be drawn that it depends on, in the program's order."""
    group = [waiting[0]]
    for member in group:
        group += [site for site in waiting if site.name in member.reads and site not in group]
    return [site for site in waiting if site in group]


def _stepped(
    binding: Bound, group: list[Site], variables: Mapping[str, Tensor], count: int, known: Mapping[str, Known]
) -> dict[str, Tensor]:
    nodes = graph.dependents([node for site in group for node in site.distribution.inputs], {s.name for s in group})
    lags = binding.model.lags
    axis = next((lags[index][0].axis for node in nodes for index in node.args if index in lags), None)
    try:
        if axis is None or any(axis not in site.distribution.batch_axes for site in group):
            raise graph.CrossesAxis
        return _row_by_row(binding, group, axis, variables, count, known)
    except graph.CrossesAxis:
        message = f"`{group[0].name}` cannot be simulated, because it depends on values that are drawn after it."
        raise InferenceError(message, group[0].span) from None


def _row_by_row(
    binding: Bound,
    group: list[Site],
    axis: Axis,
    variables: Mapping[str, Tensor],
    count: int,
    known: Mapping[str, Known],
) -> dict[str, Tensor]:
    inputs = [node for site in group for node in site.distribution.inputs]
    row = one_row(inputs, axis, [site.name for site in group])
    one = {site: site.distribution.map(row.nodes.__getitem__, ir.without(site.value.axes, [axis])) for site in group}
    dimension = {site: 1 + ir.union(site.value.axes).index(axis) for site in group}
    given = {site: known[site.name] for site in group if site.name in known}
    # For each site, whether each row is wholly known. The rows before the first that is not are passed over.
    is_known = {site: each.mask.movedim(dimension[site], 0).flatten(1).all(1) for site, each in given.items()}
    start = min(int(is_known[site].cumprod(0).sum()) if site in given else 0 for site in group)
    start = min(start, axis.size - 1)
    wholes = {**variables, **{site.name: each.values for site, each in given.items()}}
    rows: dict[Site, list[Tensor]] = {site: [] for site in group}
    for position, current in binding.evaluator.step(row, axis, wholes, start=start):
        for site in group:
            is_given = site in given and is_known[site][position]
            value = None if is_given else draw(binding.evaluator, site, one[site], current, count)
            if site in given:
                values, mask = (x.select(dimension[site], position) for x in (given[site].values, given[site].mask))
                value = values.expand(count, *values.shape[1:]) if value is None else torch.where(mask, values, value)
            assert value is not None
            current[site.name] = value
            rows[site].append(value)
    results = {site.name: torch.stack(rows[site], dimension[site]) for site in group}
    for site in group if start else ():
        before = given[site].values.narrow(dimension[site], 0, start)
        results[site.name] = torch.cat([before.expand(count, *before.shape[1:]), results[site.name]], dimension[site])
    return results


@draws.draw.register
def _user_family(family: UserFamily, values: draws.Values) -> Tensor:
    """The template is evaluated as it stands, with each element as one of a batch."""
    template, like = family.template, values(ir.const(0.0))
    evaluator = Evaluator(device=like.device)
    variables = {VARIABLE.of(node): values(family.argument(n)).flatten() for n, node in template.parameters.items()}

    def at(node: Node, x: Tensor) -> Tensor:
        [node] = simplify([node])
        return evaluator.array(Array(node, ()), {**variables, VARIABLE.of(template.point): x}).expand_as(x)

    general, uniform = type(family)(template.parameters), variates.as_fraction(variates.uniform(like)).flatten()
    low, high = (at(ir.lift(end), uniform).detach() for end in general.ends())
    if template.draw:
        model, returned = template.draw
        variables = simulate(Simulation(model, evaluator), len(uniform), variables)
        x = at(returned, uniform)
    elif "quantile" in template.functions:
        x = at(template.functions["quantile"], uniform)
    elif family.has_tails:
        log_cdf = general.log_mass(None, template.point)
        with torch.no_grad():
            x = variates.by_inversion(lambda x: at(log_cdf, x), uniform, low, high)
    else:
        hint = "Give the family `function quantile(p)`, `function log_cdf(x)` or `program draw`."
        raise InferenceError(f"`{family.name}` has only a density, so it cannot be simulated", hint=hint)
    if not (is_valid := at(general.support((), None, None).contains(template.point), x) != 0).all():
        raise InferenceError(f"`{family.name}` drew {x[~is_valid][0].item():g}, which is outside its support")
    if family.discrete:
        x = x.detach()
    elif family.has_tails and torch.is_grad_enabled() and any(each.requires_grad for each in variables.values()):
        # Holding the CDF fixed is right even where the draw chose among branches.
        nodes = general.log_mass(None, template.point), general.log_density(template.point)
        x = variates.with_implicit_gradient(x.detach(), *(at(node, x.detach()) for node in nodes))
    return x.reshape(like.shape)
