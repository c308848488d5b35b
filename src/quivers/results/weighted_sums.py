"""Weighted sums of a prediction's expected values over groups of rows, for every draw, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import Evaluator, to_sorted
from quivers.backends.torch_routines import NativeCall, Routine, joined
from quivers.ir import Array, Axis, graph
from quivers.ir.functions import all_hold
from quivers.ir.ops import VARIABLE
from quivers.ir.simplify import simplify
from quivers.results.prediction import Prediction

_WEIGHT, _GROUP = "weight#", "group#"
_INPUTS_AT_ONCE = 2**21
# Up to so many components are written out, which leaves the rows as the innermost loop.
_MOST_WRITTEN_OUT = 12


def weighted_sums(
    prediction: Prediction,
    name: str,
    weights: np.ndarray,
    groups: np.ndarray,
    shape: tuple[int, int],
    key: Hashable,
    variants: Iterable[Mapping[str, Tensor]],
) -> np.ndarray:
    """Of shape (draws, *shape), which is that of the groups and of one row. It is a mean over `variants` of latents.

    With a `key` they are compiled where they can be. Predictions of one size and one key share that code.
    """
    binding = prediction.binding
    weight, group = (torch.as_tensor(each, device=binding.device) for each in (weights, groups))
    # Made beforehand: small results between the large chunks would keep their memory from being used again.
    sums, total, count = weight.new_zeros(prediction.count, *shape), weight.new_zeros(prediction.count, *shape), 0
    array = prediction.closed_form(name) if key and binding.device.type == "cpu" else None
    compiled = None if array is None else _compiled(prediction, array, weight, group, sums, key)
    for latents in variants:
        start = 0
        for chunk in () if compiled and compiled(latents) else prediction.expected_chunks(name, latents):
            own, start = sums[start : start + len(chunk)], start + len(chunk)
            chunk = chunk.reshape(len(own), len(weight), -1)
            if shape[0] > 1:
                own.zero_().index_add_(1, group, chunk * weight[:, None])
            else:
                own[:] = weight[None] @ chunk
        total, count = total.add_(sums), count + 1
    return (total / count).numpy(force=True)


def _compiled(
    prediction: Prediction, array: Array, weight: Tensor, group: Tensor, sums: Tensor, key: Hashable
) -> Callable[[Mapping[str, Tensor]], bool] | None:
    """What fills in the sums, and says whether all went well. If not, the simulation will say what is wrong."""
    binding, variables, (draws, groups, components) = prediction.binding, prediction.variables(), sums.shape
    rows = next(array.axes[:end] for end in range(len(array.axes), -1, -1) if ir.count(array.axes[:end]) == len(weight))
    required = all_hold(each.holds for each in binding.model.requirements if each.holds.free)
    if not required.free <= variables.keys():
        return None
    routine = binding.instance.cached(
        ("weighted sums", key, groups, array.node.free), lambda: _routine(array, rows, groups, required)
    )
    added = {_WEIGHT: weight, _GROUP: group.double()}
    data = binding.evaluator.data | {k: to_sorted(x.reshape(1, *ir.shape(rows)), rows) for k, x in added.items()}
    call, step = NativeCall(routine, Evaluator(data)), _INPUTS_AT_ONCE // max(routine.native.input_size, 1) + 1

    def fill(latents: Mapping[str, Tensor]) -> bool:
        inputs = [{**variables, **latents}[VARIABLE.of(each.node)].detach() for each in routine.inputs]
        for start in range(0, draws, step):
            parts = [x if len(x) == 1 else x[start : start + step] for x in inputs]
            found = call(joined(parts) if parts else weight.new_empty(1, 0))
            if not (found[:, 0].all() and found.isfinite().all()):
                return False
            sums[start : start + step] = found[:, 1:].reshape(-1, components, groups).mT
        return True

    return fill


def _routine(array: Array, rows: ir.Axes, count: int, required: ir.Node) -> Routine:
    """It gives whether the requirements hold, and then the sums for each component and group."""
    own, groups = array.axes[len(rows) :], Axis(0, "groups", 0, count).fresh()
    terms = [array.node * ir.data(_WEIGHT, rows)]
    if ir.count(own) <= _MOST_WRITTEN_OUT:
        terms = [_component(terms[0], dict(zip(own, at, strict=True))) for at in np.ndindex(ir.shape(own))]
        own = ()
    index = {groups: ir.data(_GROUP, rows)}
    holds, *sums = simplify(
        [required, *(ir.scatter(x, index, rows) if count > 1 else ir.total(x, rows) for x in terms)]
    )
    inputs = tuple(Array(node, node.axes) for node in graph.walk([holds, *sums]) if node.op == "variable")
    return Routine(inputs, (Array(holds, ()), *(Array(node, (*own, groups)) for node in sums)))


def _component(node: ir.Node, place: Mapping[Axis, int]) -> ir.Node:
    """With the place put into the expression, so that the other components are not computed."""
    done: dict[ir.Node, ir.Node] = {}
    for part in graph.walk([node], lambda part: ir.OPS[part.op].elementwise and not place.keys().isdisjoint(part.axes)):
        at = {axis: ir.const(position) for axis, position in place.items() if axis in part.axes}
        if at and ir.OPS[part.op].elementwise:
            done[part] = ir.apply(part.op, *(done[arg] for arg in part.args))
        else:
            done[part] = ir.gather(part, at) if at else part
    return done[node]
