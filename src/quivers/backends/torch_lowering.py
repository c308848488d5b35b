"""Evaluate nodes with torch: batched, on any device, and differentiable by autograd."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quivers.backends import torch_rules as rules
from quivers.backends.torch_elementwise import ELEMENTWISE, Difference, KernelCall, guarded, is_transformed
from quivers.backends.torch_plan import Step, plan
from quivers.backends.torch_rules import fill_out, lay_out
from quivers.ir import Array, Axes, Axis, Node, graph, shape, union, variable, without
from quivers.ir.room import FEW, check_room
from quivers.ir.rows import Row

Variables = Mapping[str, Tensor]
# Arrays this short are not measured, and one step may hold this many arrays of its result's size.
_SHORT, _TEMPORARIES = 64, 3


def to_sorted(x: Tensor, axes: Axes) -> Tensor:
    """A batch of arrays on `axes`, in the order in which nodes keep them."""
    return lay_out(x, axes, union(axes))


class Evaluator:
    """Holds one set of data, and what has been computed from them alone.

    Data and variables are float64, with a leading batch dimension and their axes sorted: see `to_sorted`.
    """

    def __init__(self, data: Variables | None = None, device: torch.device | str = "cpu") -> None:
        self.data = dict(data or {})
        self.device = torch.device(device)
        self._from_data: dict[Node, Tensor] = {}

    def array(self, array: Array, variables: Variables | None = None) -> Tensor:
        """One value, of shape (batch, *axes)."""
        return self.arrays([array], variables)[0]

    def arrays(
        self, arrays: Sequence[Array], variables: Variables | None = None, in_part: bool = False
    ) -> list[Tensor]:
        values = self.run([array.node for array in arrays], variables or {}, in_part)
        full = [fill_out(value, array.node.axes, array.axes) for value, array in zip(values, arrays, strict=True)]
        self._check_room(max(map(Tensor.numel, full), default=0))
        return full

    def run(self, roots: Sequence[Node], variables: Variables, in_part: bool = False) -> list[Tensor]:
        """With `in_part`, the caller may ignore some elements of the roots, which must not spoil the gradient."""
        work = plan(tuple(roots), in_part)
        values = self._given(work.given)
        for step in work.steps:
            values[step.node] = self._compute(step, [values[arg] for arg in step.args], variables)
            for arg in step.last_uses:
                del values[arg]
        return [values[root] for root in roots]

    def _given(self, nodes: Sequence[Node]) -> dict[Node, Tensor]:
        """What depends on data alone. It is kept, so it must suit a later caller in any mode of autograd."""
        values = {node: self._from_data[node] for node in nodes if node in self._from_data}
        if missing := [node for node in nodes if node not in values]:
            with torch.inference_mode(False), torch.enable_grad():
                values.update(zip(missing, self.run(missing, {}, in_part=True), strict=True))
            if not is_transformed():
                self._from_data.update(values)
        return values

    def _compute(self, step: Step, operands: list[Tensor], variables: Variables) -> Tensor:
        node = step.node
        if step.size > _SHORT:
            self._check_room(step.size * max(map(len, operands), default=1))
        match node.op:
            case "const":
                return torch.full((1,), node.attr, dtype=torch.float64, device=self.device)
            case "iota":
                return torch.arange(node.axes[0].size, dtype=torch.float64, device=self.device)[None]
            case "data":
                return self.data[node.attr]
            case "variable":
                return variables[node.attr]
            case "scan" if step.row:
                return self._scan(node, step.row, operands)
            case "sum" if step.args != node.args:
                return rules.sum_of_products(node, *operands)
        if node.op in rules.ACROSS_AXES:
            return rules.ACROSS_AXES[node.op](node, *operands)
        operands = [x[index] if index else x for x, index in zip(operands, step.widenings, strict=True)]
        if node.op == "kernel":
            return KernelCall.apply(*node.attr, *torch.broadcast_tensors(*operands))
        result = guarded(node.op, *operands) if step.needs_guard else ELEMENTWISE[node.op](*operands)
        return Difference.apply(result) if step.cancels else result

    def _check_room(self, elements: int) -> None:
        if elements > FEW and self.device.type == "cpu":
            check_room(_TEMPORARIES * elements, f"an array of {elements:,} values")

    def _scan(self, node: Node, row: Row, columns: list[Tensor]) -> Tensor:
        _, axis, reverse = node.attr
        variables = dict(zip(row.columns, columns, strict=True))
        row = replace(row, columns={name: variable(name, column.axes) for name, column in row.columns.items()})
        rest = without(node.axes, [axis])
        results = {
            position: self.arrays([Array(row.nodes[node], rest)], current, in_part=True)[0]
            for position, current in self.step(row, axis, variables, reverse)
        }
        stacked = torch.stack(torch.broadcast_tensors(*(results[position] for position in range(axis.size))), 1)
        return lay_out(stacked, (axis, *rest), node.axes)

    def step(
        self, row: Row, axis: Axis, variables: Variables, reverse: bool = False, start: int = 0
    ) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Yield each position with its row's variables. The caller adds the stepped ones before asking for the next.

        With a `start`, `variables` holds the stepped ones too, which must be right before that row.
        """
        wholes, count = self.run([*row.columns.values()], variables, in_part=True), axis.size - start
        columns = {
            name: whole.movedim(1 + node.axes.index(axis), 0)[start:].unbind() if axis in node.axes else [whole] * count
            for (name, node), whole in zip(row.columns.items(), wholes, strict=True)
        }
        indices = [self.array(Array(read.index, (axis,)))[0, start:].long().tolist() for read in row.lookbacks]
        sources = [Array(row.nodes[read.source], without(read.source.axes, [axis])) for read in row.lookbacks]
        history: list[dict[int, Tensor]] = [
            defaultdict(functools.partial(torch.zeros, 1, *shape(source.axes), dtype=torch.float64, device=self.device))
            for source in sources
        ]
        for read, source, index, past in zip(row.lookbacks, sources, indices, history, strict=True) if start else ():
            whole = self.array(Array(read.source, (axis, *source.axes)), variables)
            past.update((earlier, whole[:, earlier]) for earlier in index if 0 <= earlier < start)
        for position in reversed(range(start, axis.size)) if reverse else range(start, axis.size):
            current = {**variables, **{name: column[position - start] for name, column in columns.items()}}
            for read, index, past in zip(row.lookbacks, indices, history, strict=True):
                if not reverse and index[position - start] >= max(position, 1):
                    raise graph.CrossesAxis
                current[read.name] = past[index[position - start]]
            yield position, current
            for past, value in zip(history, self.arrays(sources, current, in_part=True), strict=True):
                past[position] = value
