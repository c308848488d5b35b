"""Evaluate nodes with torch: batched, on any device, and differentiable by autograd."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.autograd import forward_ad

from quivers.backends.torch_routines import NativeCall, Routine
from quivers.backends.torch_rules import (
    RULES,
    Difference,
    ElementwiseRule,
    Variables,
    fill_out,
    guarded,
    lay_out,
    sum_of_products,
)
from quivers.backends.torch_scans import NativeScan, scan_routine
from quivers.ir import Array, Axes, Axis, Node, count, graph, shape, union, variable, without
from quivers.ir.gradient import find_guards
from quivers.ir.memory import FEW_VALUES, check_memory
from quivers.ir.recurrences import SCAN, carries
from quivers.ir.rows import Lookback, Row, one_row
from quivers.torch_private import is_transformed

# Arrays this short are not measured, and one instruction may hold this many arrays of its result's size.
_SHORT, _TEMPORARIES = 64, 3
_KEEP_FINITE = ("data", "iota", "eq", "pack", "add", "mul", "cos")


def to_sorted(x: Tensor, axes: Axes) -> Tensor:
    """A batch of arrays on `axes`, in the order in which nodes keep them."""
    return lay_out(x, axes, union(axes))


class Evaluator:
    """Holds one set of data, and what has been computed from them alone.

    Data and variables are float64, with a leading batch dimension and their axes sorted: see `to_sorted`.
    """

    # A recurrence of up to this many rows steps in Python, which takes less time than compiling it would.
    longest_stepped: float = 16

    def __init__(self, data: Variables | None = None, device: torch.device | str = "cpu") -> None:
        self.data = dict(data or {})
        self.device = torch.device(device)
        self.failed_solves = 0
        self._from_data: dict[Node, Tensor] = {}
        self._native_calls: dict[Routine, NativeCall] = {}

    def array(self, array: Array, variables: Variables | None = None) -> Tensor:
        """One value, of shape (batch, *axes)."""
        return self.arrays([array], variables)[0]

    def arrays(
        self, arrays: Sequence[Array], variables: Variables | None = None, in_part: bool = False
    ) -> list[Tensor]:
        values = self.run([array.node for array in arrays], variables or {}, in_part)
        full = [fill_out(value, array.node.axes, array.axes) for value, array in zip(values, arrays, strict=True)]
        self.check_room(max(map(Tensor.numel, full), default=0))
        return full

    def run(self, roots: Sequence[Node], variables: Variables, in_part: bool = False) -> list[Tensor]:
        """With `in_part`, the caller may ignore some elements of the roots, which must not spoil the gradient."""
        work = instructions_for(tuple(roots), in_part)
        values = self.from_data(work.given)
        for instruction in work.instructions:
            values[instruction.node] = self._compute(instruction, [values[arg] for arg in instruction.args], variables)
            for arg in instruction.last_uses:
                del values[arg]
        return [values[root] for root in roots]

    def from_data(self, nodes: Sequence[Node]) -> dict[Node, Tensor]:
        """What depends on data alone. It is kept, so it must suit a later caller in any mode of autograd."""
        values = {node: self._from_data[node] for node in nodes if node in self._from_data}
        if missing := [node for node in nodes if node not in values]:
            with torch.inference_mode(False), torch.enable_grad():
                values.update(zip(missing, self.run(missing, {}, in_part=True), strict=True))
            if not is_transformed():
                self._from_data.update(values)
        return values

    def _compute(self, instruction: Instruction, operands: list[Tensor], variables: Variables) -> Tensor:
        node = instruction.node
        if instruction.size > _SHORT:
            self.check_room(instruction.size * max(map(len, operands), default=1))
        if node.op == "variable":
            return variables[node.attr]
        if instruction.row:
            return self._scan(node, instruction.row, operands)
        if node.op == "sum" and instruction.args != node.args:
            return sum_of_products(node, *operands)
        rule = RULES[node.op]
        if not isinstance(rule, ElementwiseRule):
            return rule(self, node, *operands)
        operands = [x[index] if index else x for x, index in zip(operands, instruction.widenings, strict=True)]
        result = guarded(node.op, *operands) if instruction.needs_guard else rule.function(*operands)
        return Difference.apply(result) if instruction.cancels else result

    def check_room(self, elements: int) -> None:
        """For an array of this size, and those that computing it takes."""
        if elements > FEW_VALUES and self.device.type == "cpu":
            check_memory(_TEMPORARIES * elements, f"an array of {elements:,} values")

    def native_call(self, routine: Routine) -> NativeCall:
        if routine not in self._native_calls:
            self._native_calls[routine] = NativeCall(routine, self)
        return self._native_calls[routine]

    def _scan(self, node: Node, row: Row, columns: list[Tensor]) -> Tensor:
        name, axis, _ = SCAN.of(node)
        given = dict(zip(row.columns.values(), columns, strict=True))
        if axis.size <= self.longest_stepped or is_transformed() or any(map(_has_tangent, columns)):
            return self._stepped(node, row, columns)
        operands = {column: x for column, x in given.items() if column.free or x.requires_grad or len(x) > 1}
        if any(read.args[0] in operands for read in carries(node.args[0], name)):
            return self._stepped(node, row, columns)

        def stepped(*tensors: Tensor) -> Tensor:
            return self._stepped(node, row, [*(given | dict(zip(operands, tensors, strict=True))).values()])

        native = NativeScan(scan_routine(node, tuple(operands)), self.native_call, stepped)
        return native([*operands.values()] or [torch.ones(1, dtype=torch.float64, device=self.device)])

    def _stepped(self, node: Node, row: Row, columns: list[Tensor]) -> Tensor:
        _, axis, reverse = SCAN.of(node)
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
        indices = [self._rows_read(read, axis, start) for read in row.lookbacks]
        sources = [Array(row.nodes[read.source], without(read.source.axes, [axis])) for read in row.lookbacks]
        history: list[dict[int, Tensor]] = [
            defaultdict(functools.partial(torch.zeros, 1, *shape(source.axes), dtype=torch.float64, device=self.device))
            for source in sources
        ]
        for read, source, index, past in zip(row.lookbacks, sources, indices, history, strict=True) if start else ():
            whole = self.array(Array(read.source, (axis, *source.axes)), variables)
            past.update((earlier, whole[:, earlier]) for earlier in set().union(*index) if 0 <= earlier < start)
        for position in reversed(range(start, axis.size)) if reverse else range(start, axis.size):
            current = {**variables, **{name: column[position - start] for name, column in columns.items()}}
            for read, source, index, past in zip(row.lookbacks, sources, indices, history, strict=True):
                if not reverse and max(index[position - start]) >= max(position, 1):
                    raise graph.CrossesAxis
                current[read.name] = _on_window(
                    [past[each] for each in index[position - start]], read.window, source.axes
                )
            yield position, current
            for past, value in zip(history, self.arrays(sources, current, in_part=True), strict=True):
                past[position] = value

    def _rows_read(self, read: Lookback, axis: Axis, start: int) -> list[list[int]]:
        """For each row from `start`, the one that it looks back to, or all those of its window."""
        index = self.array(Array(read.index, (axis, *without(read.index.axes, [axis]))))
        return index.reshape(axis.size, -1)[start:].long().tolist()


def _has_tangent(x: Tensor) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None


def _on_window(rows: Sequence[Tensor], window: Axes, axes: Axes) -> Tensor:
    if not window:
        return rows[0]
    stacked = torch.stack(torch.broadcast_tensors(*rows), 1)
    return to_sorted(stacked.reshape(len(stacked), *shape((*window, *axes))), (*window, *axes))


@dataclass(frozen=True)
class Instruction:
    """One node to compute, with all that can be known of it without its operands."""

    node: Node
    # The node's own arguments, those of the product that it sums without forming, or the columns of its `row`.
    args: tuple[Node, ...]
    # For an elementwise node: the index that gives each operand its missing axes.
    widenings: tuple[tuple[slice | None, ...] | None, ...]
    # Whether the chain rule may meet 0 × ∞ in it.
    needs_guard: bool
    # Whether it may meet ∞ − ∞ behind it.
    cancels: bool
    last_uses: tuple[Node, ...]
    # How many elements it makes for each draw.
    size: int
    # For a scan: its body for one row.
    row: Row | None


@dataclass(frozen=True)
class InstructionList:
    # The parts that depend on data alone, where the rest vary.
    given: tuple[Node, ...]
    instructions: tuple[Instruction, ...]


@functools.lru_cache(256)
def instructions_for(roots: tuple[Node, ...], in_part: bool) -> InstructionList:
    """The order in which to compute the roots. Finding it costs more than small tensors do, so it is kept."""
    varies = any(root.free for root in roots)

    def is_given(node: Node) -> bool:
        return varies and not node.free

    row_of = functools.cache(lambda scan: one_row([scan], SCAN.of(scan).axis))

    def arguments(node: Node) -> tuple[Node, ...]:
        return () if is_given(node) else tuple(row_of(node).columns.values()) if node.op == "scan" else node.args

    # A scan's arguments here are the columns that it reads. The rest of its body is computed row by row.
    everything = graph.walk(roots, lambda node: not is_given(node))
    # Which variables need gradients is the caller's choice, and those that do not may hold zeros as data do.
    guards = find_guards(roots, moving=())
    needed, ignored = set(roots), set(everything if in_part else ())
    for node in reversed(everything):
        if node in needed:
            needed.update(arguments(node))
            if node.op == "scan" or node in ignored:
                ignored.update(arguments(node))
    ignored |= guards.ignored
    order = [node for node in everything if node in needed]
    uses = Counter([*roots, *(arg for node in order for arg in arguments(node))])
    products = {
        node: node.args[0]
        for node in order
        if node.op == "sum" and arguments(node) and _is_outer_product(node.args[0]) and uses[node.args[0]] == 1
        if not node.free or (node not in guards.steep and (node not in ignored or _is_of_data(node.args[0])))
    }
    unformed, instructions = set(products.values()), []
    for node in order:
        if not is_given(node) and node not in unformed:
            args = arguments(products.get(node, node))
            uses.subtract(args)
            widenings = (widening(arg, node) for arg in args)
            # In forward mode an argument's tangent may be the zero or the infinity.
            needs_guard = node in ignored or any(part in guards for part in (node, *node.args))
            last_uses = tuple({arg for arg in args if not uses[arg]})
            row = row_of(node) if node.op == "scan" else None
            size = 0 if node.op in ("data", "variable") else count(node.axes)
            instructions.append(
                Instruction(node, args, tuple(widenings), needs_guard, guards.cancels(node), last_uses, size, row)
            )
    return InstructionList(tuple(filter(is_given, order)), tuple(instructions))


def widening(arg: Node, node: Node) -> tuple[slice | None, ...] | None:
    """The index that gives an operand of an elementwise node its missing axes, if there are any."""
    if arg.axes == node.axes:
        return None
    return (slice(None), *(slice(None) if axis in arg.axes else None for axis in node.axes))


def _is_outer_product(node: Node) -> bool:
    return node.op == "mul" and any(arg.axes != node.axes for arg in node.args) and all(arg.axes for arg in node.args)


def _is_of_data(product: Node) -> bool:
    """Whether one factor is raw data or a plain design matrix, which are finite, so a zero adjoint gives a zero."""

    def is_finite(node: Node) -> bool:
        return math.isfinite(node.attr) if node.op == "const" else node.op in _KEEP_FINITE

    return any(all(map(is_finite, graph.walk([arg]))) for arg in product.args)
