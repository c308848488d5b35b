"""The axes that the uses of an exogenous name lead us to expect of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quivers import ir
from quivers.data import Need
from quivers.ir import Axes, Axis
from quivers.model.builder import Builder, Survey
from quivers.model.values import Use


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
        need.groups = need.groups and key not in builder.survey.read
        if need.takes_extra_axes and not need.expected:
            _follow_peers(need, [needs[peer] for flow in flows[key] for peer in flow.use.opaque])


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
