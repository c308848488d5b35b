"""The orders in which passes run, and the passes that are too small for a file of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quivers import ir
from quivers.ir import Node, graph
from quivers.ir import simplify as rewrites
from quivers.ir.lookups import Nesting, hoist_lookups
from quivers.ir.reduce_data import Merger, assume_values, merge, reduce_squares, unroll_indicators
from quivers.model.limits import check_evaluations
from quivers.model.marginalize import marginalize
from quivers.model.model import Param, Requirement
from quivers.model.target import Passes, Target
from quivers.model.unconstrain import narrow_supports, require_gradients, unconstrain


def restrict_to_supports(target: Target) -> Target:
    """For coordinates that are the latents themselves, which nothing else keeps inside their supports."""
    inside = []
    for site in target.model.latents:
        support, value = site.distribution.support, site.value.node
        text = f"`{site.name}` must be {support.description}"
        inside.append(Requirement(support.contains(value), value, text, site.span))
    return replace(target, conditions=(*inside, *target.conditions))


def drop_jacobians(target: Target) -> Target:
    """The density of the latents, reached through the coordinates. Its mode does not depend on them."""
    return replace(target, terms=tuple(term for term in target.terms if not term.is_jacobian))


@dataclass(frozen=True)
class OnlyPriors:
    """The prior density of these latents' coordinates, given everything else."""

    sites: tuple[str, ...]

    def __call__(self, target: Target) -> Target:
        return replace(target, terms=tuple(term for term in target.terms if term.site in self.sites), conditions=())


def simplify(target: Target) -> Target:
    """Join the statements, so that rewrites can share work between them."""
    log_density, holds = rewrites.simplify([target.log_density, target.holds])
    check_evaluations([log_density, holds])
    return target.with_density(log_density, holds)


def fixed_name(param: Param) -> str:
    """The data node that stands for a param after `fix_params`."""
    return f"param {param.name}"


def fix_params(target: Target) -> Target:
    """Make the params data, so that what depends on them and the data alone is computed once."""
    constants = {param.value.node: ir.data(fixed_name(param), param.value.axes) for param in target.model.params}
    return replace(target.substituted(constants), params=())


def calls_of(target: Target) -> dict[Node, bool]:
    """The density's calls of Python functions, each with whether it reads no coordinate and no param."""
    names = {array.node.attr for array in (*target.coordinates, *target.params)}
    nodes = graph.walk([target.log_density, target.holds], lambda node: node.free)
    return {node: names.isdisjoint(node.free) for node in nodes if node.op == "host" and node.free}


def fixed_calls(target: Target) -> dict[Node, Node]:
    """The data node that stands for each call after `fix_calls`."""
    calls = (call for call, is_fixed in calls_of(target).items() if is_fixed)
    return {call: ir.data(f"call {number}", call.axes) for number, call in enumerate(calls)}


def fix_calls(target: Target) -> Target:
    """Make the calls that read only data into data, which they are while their modules do not learn."""
    return target.with_density(*replace_calls([target.log_density, target.holds], fixed_calls(target)))


def replace_calls(roots: Sequence[Node], results: Mapping[Node, Node]) -> list[Node]:
    return graph.rewrite(roots, lambda node: results.get(node, node), lambda node: node.free and node not in results)


def reduce_data(target: Target) -> Target:
    """Replace the rows of a Gaussian linear model by a triangular factor. It is not differentiable in the data."""
    return target.with_density(*reduce_squares([target.log_density, target.holds]))


def split_indicators(target: Target) -> Target:
    """Simplify each case of an indicator by itself, as for an animal that may not exist."""
    roots = [target.log_density, target.holds]
    cases = unroll_indicators(roots)
    return target if cases == roots else target.with_density(*rewrites.simplify(cases))


@dataclass(frozen=True)
class Hoist:
    """Compute on tables before they are looked up, given which groups are nested. Not differentiable in the data."""

    nestings: tuple[Nesting, ...] = ()

    def __call__(self, target: Target) -> Target:
        return target.with_density(*hoist_lookups([target.log_density, target.holds], self.nestings))


@dataclass(frozen=True)
class AssumeValues:
    """Drop what the data switch off, given the one value that each of some data nodes has throughout."""

    values: tuple[tuple[str, float], ...]

    def __call__(self, target: Target) -> Target:
        nodes = assume_values([term.array.node for term in target.terms], dict(self.values))
        terms = (replace(term, array=ir.Array(x, term.array.axes)) for term, x in zip(target.terms, nodes, strict=True))
        return replace(target, terms=tuple(terms))


@dataclass(frozen=True)
class MergeRows:
    """Compute equal rows once, or put rows on a grid or in order, given the shape that each merger has found."""

    mergers: tuple[Merger, ...]
    sizes: tuple[tuple[int, ...], ...]

    def __call__(self, target: Target) -> Target:
        return target.with_density(*merge([target.log_density, target.holds], self.mergers, self.sizes))


# Over the program's own variables.
MARGINAL: Passes = (marginalize,)
LOG_JOINT: Passes = (*MARGINAL, restrict_to_supports, simplify)
CONSTRAINED: Passes = (*MARGINAL, require_gradients, restrict_to_supports)
# Over coordinates that range over the whole real line. NUTS and the normal guides work in the first.
UNCONSTRAINED: Passes = (*MARGINAL, require_gradients, narrow_supports, unconstrain)
WITHOUT_JACOBIAN: Passes = (*UNCONSTRAINED, drop_jacobians)
