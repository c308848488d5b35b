"""Values that come from the data: columns, labels, and the gaps in observations."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from quivers import ir
from quivers.errors import Span
from quivers.ir import Array, Axes, Axis, Node
from quivers.ir.functions import equal, where
from quivers.model.builder import Builder
from quivers.model.values import Column, Use, Value


def labels_key(key: str) -> str:
    """The data node that holds the labels that a column's positions stand for, where they are numbers."""
    return f"labels of {key}"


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
        node = where(equal(node, node), node, ir.gather(ir.variable(f"{key}.missing", [gaps]), {gaps: slots}))
    return _column(builder, key, node, axes)


def gap_axis(builder: Builder, key: str) -> Axis | None:
    """The axis of the missing values in an observed key, if they become latents."""
    gaps = builder.gaps.get(key)
    is_latent = key in builder.survey.read and not builder.simulating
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
    need, labelling, node = builder.survey.needs[key], builder.labels.get(key), positions
    if labelling and labelling.are_numbers:
        axis = builder.axis(labelling.target) if labelling.target else Axis(-1, f"{key}.levels", 0, labelling.count)
        known = where(equal(positions, positions), positions, 0.0)
        node = ir.gather(ir.data(labels_key(key), [axis]), {axis: known})
    is_text, target = bool(labelling and labelling.are_text), labelling.target if labelling else need.indexes
    return Value(node, axes, column=Column(key, positions, target, is_text, is_number=need.observed and not target))
