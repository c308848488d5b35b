"""Values that come from the data, and the axes that their uses lead us to expect."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from quivers import ir
from quivers.errors import CheckError, Span
from quivers.ir import Array, Axes, Axis, Node
from quivers.ir.functions import equal, where
from quivers.model.builder import Builder
from quivers.model.values import Column, Use, Value


def labels_key(name: str) -> str:
    """The data node that holds an object's coordinates, where they are numbers."""
    return f"labels of {name}"


def exogenous(builder: Builder, key: str, span: Span | None) -> Value:
    need = builder.need(key, span)
    if builder.surveying:
        builder.survey.read.add(key)
    if need.observed:
        return observed(builder, key)
    if builder.surveying and need.axes is None:
        return replace(_column(builder, key, ir.data(key), ()), uses=(Use(key, span),))
    axes = builder.axes(builder.data_axes.get(key, need.axes or ()))
    return _column(builder, key, ir.data(key, axes), axes)


def observed(builder: Builder, key: str) -> Value:
    """Observed data as expressions see them: drawn in simulation, and otherwise with latents in their gaps."""
    axes = builder.axes(builder.survey.needs[key].axes or ())
    node = ir.variable(key, axes) if builder.simulating else ir.data(key, axes)
    if (gaps := gap_axis(builder, key)) is not None:
        slots = ir.host_call(_gap_numbers, None, [Array(node, axes)], axes)
        node = where(equal(node, node), node, ir.gather(ir.variable(f"{key}.missing", [gaps]), {gaps: slots}))
    return _column(builder, key, node, axes)


def gap_axis(builder: Builder, key: str) -> Axis | None:
    """The axis of the missing values in an observed key, if they become latents."""
    gaps = builder.gaps.get(key)
    is_latent = gaps and key in builder.survey.read and not builder.simulating
    return Axis(-1, f"{key}.missing", 0, gaps) if gaps and is_latent else None


def gap_positions(given: Array, gaps: Axis) -> dict[Axis, Node]:
    """Where each missing value lies, along each axis."""
    return {
        axis: ir.host_call(_gap_positions, None, [given, Array(ir.const(dimension), ())], (gaps,))
        for dimension, axis in enumerate(given.axes)
    }


def _gap_numbers(values: Tensor) -> Tensor:
    return (values.isnan().flatten().cumsum(0) - 1).clamp(min=0).reshape(values.shape)


def _gap_positions(values: Tensor, dimension: Tensor) -> Tensor:
    return torch.nonzero(values.isnan())[:, int(dimension)]


def _column(builder: Builder, key: str, positions: Node, axes: Axes) -> Value:
    """An index column holds positions. Used as a number, it gives back the labels that the user wrote."""
    need = builder.survey.needs[key]
    target = need.indexes
    is_text = bool(target and builder.labels.get(target))
    node = positions
    if target and target in builder.labels and not is_text:
        axis = builder.axis(target)
        known = where(equal(positions, positions), positions, 0.0)
        node = ir.gather(ir.data(labels_key(target), [axis]), {axis: known})
    return Value(node, axes, column=Column(key, positions, is_text, is_number=need.observed and not target))


def expect_axes(builder: Builder) -> None:
    """Give each need the axes that all its uses allow."""
    by_key: dict[str, list[tuple[int, Use, list[str], list[str]]]] = defaultdict(list)
    for use, axes, declared in builder.uses:
        assert use.key is not None
        if builder.survey.needs[use.key].axes is None:
            # A statement that declares its axes outranks a guess, and so does a use that names what it reduces.
            by_key[use.key].append((2 * declared + (not use.opaque), use, *_allowed(builder, use, axes)))
    for key, uses in by_key.items():
        need, strongest = builder.survey.needs[key], max(rank for rank, *_ in uses)
        kept = [(use, allowed) for rank, use, allowed, _ in uses if rank == strongest]
        need.required = tuple(dict.fromkeys(axis for *_, required in uses for axis in required))
        common = [axis for axis in kept[0][1] if all(axis in allowed for _, allowed in kept)]
        need.expected = tuple(dict.fromkeys([*common, *need.required]))
        need.takes_extra_axes = kept[0][0].opaque
    for key, need in builder.survey.needs.items():
        need.groups = need.groups and key not in builder.survey.read


def _allowed(builder: Builder, use: Use, axes: Axes) -> tuple[list[str], list[str]]:
    """The axes that one use allows, and those that it requires."""
    indexed: list[str] = []
    for kind, name in use.behind:
        need = builder.survey.needs.get(name)
        target = name if kind == "object" else need.indexes if need else None
        if target is None:
            hint = f"State them above the program: `data {use.key} : Group`."
            builder.errors.append(CheckError(f"Nothing says which axes `{use.key}` is indexed along.", use.span, hint))
        else:
            indexed.append(target + "'" * (target in indexed))
    # An index column whose own axes are not known yet lies on the statement's first.
    replaced = use.replaced or (axes[:1] if use.behind else ())
    allowed = [*indexed, *map(str, ir.without([*axes, *use.reduced], replaced))]
    required = [*indexed * use.must_index, *map(str, use.required)]
    if use.primed:
        allowed, required = ([axis.rstrip("'") for axis in part] for part in (allowed, required))
    return list(dict.fromkeys(allowed)), required
