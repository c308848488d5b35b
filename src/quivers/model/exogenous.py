"""Values that come from the data: columns, labels and gaps, and the axes that their uses lead us to expect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quivers import ir
from quivers.data import Need
from quivers.errors import Span
from quivers.ir import Array, Axes, Axis, Node
from quivers.ir.constants import in_numpy
from quivers.ir.functions import equal, where
from quivers.model.builder import Builder
from quivers.model.shapes import Survey
from quivers.model.values import LabelColumn, Use, Value


def labels_key(key: str) -> str:
    """The data node that holds the labels that a column's positions stand for, where they are numbers."""
    return f"labels of {key}"


def reading_key(key: str, name: str) -> str:
    """The data node that holds a column's positions in a second object."""
    return f"{key} in {name}"


def exogenous(builder: Builder, key: str, span: Span | None) -> Value:
    need = builder.need(key, span)
    if builder.surveying:
        builder.survey.read.add(key)
    if need.observed:
        return observed(builder, key)
    if builder.surveying and need.axes is None:
        return replace(_column(builder, key, ir.data(key), ()), uses=(Use(key),))
    axes = builder.axes(builder.data_axes.get(key, need.axes or ()))
    return _column(builder, key, ir.data(key, axes), axes)


def observed(builder: Builder, key: str) -> Value:
    """Observed data as expressions see them: drawn in simulation, and otherwise with latents in their gaps."""
    axes = builder.axes(builder.survey.needs[key].axes or ())
    node = ir.variable(key, axes) if builder.simulating else ir.data(key, axes)
    if (gaps := gap_axis(builder, key)) is not None:
        slots = ir.host_call(_gap_numbers, None, [Array(node, axes)], axes)
        node = where(equal(node, node), node, ir.gather(ir.variable(gaps.name, [gaps]), {gaps: slots}))
    return _column(builder, key, node, axes)


def missing_name(key: str) -> str:
    """The latent that holds the gaps in an observed key, and its axis."""
    return f"{key}.missing"


def gap_axis(builder: Builder, key: str) -> Axis | None:
    """The axis of the missing values in an observed key, if they become latents."""
    gaps = builder.gaps.get(key)
    is_latent = key in builder.survey.read and not builder.simulating
    return Axis(-1, missing_name(key), 0, gaps) if gaps and is_latent else None


def gap_positions(given: Array, gaps: Axis) -> dict[Axis, Node]:
    """Where each missing value lies, along each axis."""
    return {
        axis: ir.host_call(_gap_positions, None, [given, Array(ir.const(dimension), ())], (gaps,))
        for dimension, axis in enumerate(given.axes)
    }


@in_numpy
def _gap_numbers(values: np.ndarray) -> np.ndarray:
    return np.maximum(np.isnan(values).cumsum() - 1, 0).reshape(values.shape)


@in_numpy
def _gap_positions(values: np.ndarray, dimension: np.ndarray) -> np.ndarray:
    return np.argwhere(np.isnan(values))[:, int(dimension)]


def _column(builder: Builder, key: str, positions: Node, axes: Axes) -> Value:
    """An index column holds positions. Used as a number, it gives back the labels that the user wrote."""
    need, labelling, node = builder.survey.needs[key], builder.labels.get(key), positions
    if labelling and labelling.are_numbers:
        axis = builder.axis(labelling.target) if labelling.target else Axis(-1, f"{key}.levels", 0, labelling.count)
        known = where(equal(positions, positions), positions, 0.0)
        node = ir.gather(ir.data(labels_key(key), [axis]), {axis: known})
    is_text, target = bool(labelling and labelling.are_text), labelling.target if labelling else need.indexes
    return Value(
        node, axes, column=LabelColumn(key, positions, target, is_text, is_number=need.observed and not target)
    )


@dataclass(frozen=True)
class _Flow:
    """A use, with the axes of the statement that it flows into."""

    use: Use
    axes: Axes
    declared: bool

    @property
    def strength(self) -> int:
        """A statement that declares its axes outranks a guess, and so does a use that names what it reduces."""
        return 2 * self.declared + (not self.use.opaque)

    def spelt(self, axes: Iterable[Axis | str]) -> list[str]:
        return list(dict.fromkeys(str(axis).rstrip("'" * self.use.primed) for axis in axes))

    def allowed(self, indexed: Sequence[str]) -> list[str]:
        # An index column whose own axes are not known yet lies on the statement's first.
        replaced = self.use.replaced or (self.axes[:1] if self.use.behind else ())
        replaced += self.use.spare if self.use.hosted else ()
        # In `P[z]` as the weights of `z`, one object is both indexed and consumed.
        copies = [axis.primed() for axis in self.use.reduced if str(axis) in indexed]
        return self.spelt(
            [*indexed, *self.use.leading, *ir.without([*self.axes, *self.use.reduced], replaced), *copies]
        )

    def required(self, indexed: Sequence[str]) -> list[str]:
        return self.spelt([*(indexed if self.use.must_index else ()), *self.use.required])


def expect_axes(builder: Builder) -> None:
    """Give each need the axes that all its uses allow."""
    needs = builder.survey.needs
    flows: dict[str, list[_Flow]] = defaultdict(list)
    for use, axes, declared in builder.uses:
        if use.key and needs[use.key].axes is None:
            flows[use.key].append(_Flow(use, axes, declared))
    for key, found in flows.items():
        _expect(needs[key], [flow for flow in found if all(_targets(flow.use, needs))], builder.survey)
    for key, found in flows.items():
        if not all(target for flow in found for target in _targets(flow.use, needs)):
            _expect(needs[key], found, builder.survey)
    for key, need in needs.items():
        need.groups = need.groups and key not in builder.survey.read and not need.holds_weights
        need.holds_weights = need.holds_weights and key not in builder.survey.read
        if need.takes_extra_axes and not need.expected:
            _follow_peers(need, [needs[peer] for flow in flows[key] for peer in flow.use.opaque])
    for need in list(needs.values()):
        needs.update((each.name, each) for each in _further_readings(need))


def _further_readings(need: Need) -> Iterator[Need]:
    """The same column on the same axes, once for each other object that it points into."""
    for name, is_index in need.other_objects.items():
        if name != (need.indexes or need.compared_with):
            plain = replace(need, other_objects={}, mentions=(), order=None, groups=False, source=need.name)
            key, indexes = reading_key(need.name, name), name if is_index else None
            yield replace(plain, name=key, indexes=indexes, compared_with=name)


def _targets(use: Use, needs: dict[str, Need]) -> list[str | None]:
    """The object that each index in front of the use runs over, if anything has said."""
    return [name if kind == "object" else needs[name].indexes if name else None for kind, name in use.behind]


def _indexed(need: Need, use: Use, needs: dict[str, Need]) -> list[str]:
    """An index that names no object reads the axis that the other uses give, or else one of the name's own."""
    indexed: list[str] = []
    for position, ((_, column), target) in enumerate(zip(use.behind, _targets(use, needs), strict=True)):
        if target is None:
            target = need.expected[position].rstrip("'") if need.expected[position:] else f"{need.name}.{position}"
            if column:
                needs[column].indexes = target
        indexed.append(target + "'" * (target in indexed))
    return indexed


def _expect(need: Need, flows: Sequence[_Flow], survey: Survey) -> None:
    if not flows:
        return
    indexed = {flow: _indexed(need, flow.use, survey.needs) for flow in flows}
    strongest = max(flow.strength for flow in flows)
    kept = {flow: flow.allowed(indexed[flow]) for flow in flows if flow.strength == strongest}
    order = {name: position for position, name in enumerate(survey.objects)}
    shared = [[axis for axis in allowed if all(axis in other for other in kept.values())] for allowed in kept.values()]
    # Where uses disagree about the order, as `mean(X, Row)` and `X @ b` do, that of the declarations decides.
    common = min(shared, key=lambda axes: [order.get(axis.rstrip("'"), len(order)) for axis in axes])
    need.required = tuple(dict.fromkeys(axis for flow in flows for axis in flow.required(indexed[flow])))
    need.expected = tuple(dict.fromkeys([*common, *need.required]))
    need.spare = tuple(axis for axis in common if any(axis in flow.spelt(flow.use.spare) for flow in kept))
    need.takes_extra_axes = all(flow.use.opaque for flow in kept)
    if all(flow.use.has_categories for flow in flows):
        own = f"{need.name}.categories"
        need.expected, need.required = (*need.expected, own), (*need.required, own)


def _follow_peers(need: Need, peers: Sequence[Need]) -> None:
    """Names that are reduced together, as in `sum(w * x)`, share the axis that is not named."""
    known = next((peer.expected for peer in peers if peer.expected), None)
    need.expected = known or ((f"{min(peer.name for peer in peers)}.0",) if len(set(map(id, peers))) > 1 else ())
