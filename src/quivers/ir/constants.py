"""What NumPy computes from written numbers and from data, so that building a model needs no torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from quivers.ir import graph
from quivers.ir.nodes import OPS, Node, union
from quivers.ir.ops import CUMSUM, indices_of

if TYPE_CHECKING:
    from torch import Tensor

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: op.fold for name, op in OPS.items() if op.fold},
    **{"where": np.where, "pow": np.power, "mod": np.mod, "weigh": np.multiply, "expand": np.asarray},
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": np.sum, "max": np.max}


def in_numpy(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """A function of arrays, for `host_call`. It has no gradient, so it suits positions and what reads only data."""

    @functools.wraps(function)
    def call(*operands: Tensor) -> Tensor:
        return operands[0].new_tensor(function(*(operand.numpy(force=True) for operand in operands)))

    return call


@np.errstate(all="ignore")
def written_values(root: Node) -> np.ndarray:
    """The values of arithmetic on numbers and positions, in no particular shape. Of anything else they are NaN."""
    nodes = list(graph.walk([root]))
    axes = union(*(node.axes for node in nodes))
    positions = dict(zip(axes, np.indices([axis.size for axis in axes], sparse=True), strict=True))
    values: dict[Node, np.ndarray] = {}
    for node in nodes:
        operands = [values[arg] for arg in node.args]
        if node.op in ("const", "iota"):
            value = positions[node.axes[0]] if node.axes else node.attr
        elif node.op in _ARITHMETIC:
            value = _ARITHMETIC[node.op](*operands)
        elif node.op in _REDUCTIONS:
            reduced = tuple(axes.index(axis) for axis in node.args[0].axes if axis not in node.axes)
            value = _REDUCTIONS[node.op](operands[0], reduced, keepdims=True)
        elif node.op == "cumsum" and not CUMSUM.of(node).reverse:
            value = operands[0].cumsum(axes.index(CUMSUM.of(node).axis))
        elif node.op == "gather":
            at = positions | {
                axis: values[i].astype(int).clip(0, axis.size - 1) for axis, i in indices_of(node).items()
            }
            value = operands[0][tuple(at[axis] if axis in node.args[0].axes else 0 for axis in axes)]
        else:
            return np.array(np.nan)
        values[node] = np.broadcast_to(np.asarray(value, float), [a.size if a in node.axes else 1 for a in axes])
    return values[root]
