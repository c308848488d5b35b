"""A routine as a fixed list of torch calls on one set of data, with no autograd: a gradient is just a routine.

All that depends on data alone is done once: indices, masks and the order of each scatter. The calls that remain fall
into stages. Those between two stages need the CPU, as a recurrence does. Those within one never wait for the device.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quivers.backends.torch import Evaluator, to_sorted, widening
from quivers.backends.torch_cuda import Replayed
from quivers.backends.torch_routines import NativeCall, Routine, joined
from quivers.backends.torch_rules import RULES, ElementwiseRule, fill_out, flat_positions, sum_of_products
from quivers.ir import Array, Axes, Node, const, count, graph, shape
from quivers.ir.ops import term_axes
from quivers.ir.recurrences import SCAN, frontier
from quivers.ir.sparse import SIGNATURES

# These run in native code. Torch runs the next, but its solvers read their status on the CPU.
_NATIVE = {"scan", "forward_backward", "ode", "ode_adjoint", "kernel", *SIGNATURES}
_WAITS = {"cholesky", "solve", "eigh", "logdet", "inverse", "matrix_exp"}
_TRUTHS = {"lt": torch.lt, "le": torch.le, "eq": torch.eq, "and": torch.logical_and, "or": torch.logical_or}
# The usual rules take longer ways, for autograd's sake.
_DIRECT: dict[str, Callable[..., Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softplus": functools.partial(torch.nn.functional.softplus, threshold=40),
}
_SHORTEST_RUN = 8


@dataclass(eq=False)
class _Value:
    """An input, a `constant`, or a call. Stages have even numbers, and the calls between them odd ones."""

    function: Callable[..., Tensor] | None = None
    args: tuple[_Value, ...] = ()
    stage: int = 0
    constant: Tensor | None = None
    # The elements that it has for each row.
    size: int = 0


class TorchFunction:
    """A `RowFunction` on the evaluator's device. `largest` counts the elements for each row in its largest array."""

    def __init__(self, routine: Routine, evaluator: Evaluator) -> None:
        self.device, lowering = evaluator.device, _Lowering(routine, evaluator)
        self._rows, self._result = lowering.rows, lowering.result
        self._native_calls, self._check_room = lowering.native_calls, evaluator.check_room
        calls = sorted(lowering.needed_calls(), key=lambda call: call.stage)
        self.largest = max((call.size for call in calls), default=1)
        self.stages = []
        for number, group in itertools.groupby(calls, lambda call: call.stage):
            own = list(group)
            later = {self._result, *(arg for call in calls if call.stage > number for arg in call.args)}
            stage = Stage(own, [call for call in own if call in later])
            is_replayed = self.device.type == "cuda" and not stage.waits
            self.stages.append((stage, Replayed(stage, sum(call.size for call in own)) if is_replayed else stage))

    @property
    def failed_solves(self) -> int:
        return sum(call.failed_solves for call in self._native_calls)

    def __call__(self, rows: Tensor) -> Tensor:
        self._check_room(self.largest * len(rows))
        values = {self._rows: rows.detach().to(self.device)}
        for stage, run in self.stages:
            values.update(zip(stage.outputs, run(*[values[each] for each in stage.inputs]), strict=True))
        return values[self._result]


class Stage:
    """Some calls in order, as a function from tensors to tensors. Each value is dropped after its last use."""

    def __init__(self, calls: Sequence[_Value], outputs: Sequence[_Value]) -> None:
        own, read = set(calls), dict.fromkeys(arg for call in calls for arg in call.args)
        self.inputs, self.outputs = [each for each in read if each not in own and each.constant is None], outputs
        self.waits = calls[0].stage % 2 == 1
        self._constants = {each: each.constant for each in read if each.constant is not None}
        last = {arg: call for call in calls for arg in call.args if arg in own and arg not in outputs}
        self._steps: list[tuple[_Value, Any, list[_Value]]] = [
            (call, call.function, [arg for arg in set(call.args) if last.get(arg) is call]) for call in calls
        ]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = self._constants | dict(zip(self.inputs, inputs, strict=True))
        for call, function, finished in self._steps:
            values[call] = function(*[values[arg] for arg in call.args])
            for arg in finished:
                del values[arg]
        return [values[each] for each in self.outputs]


class _Lowering:
    """Turns nodes into calls. Truth values stay boolean until arithmetic needs them."""

    def __init__(self, routine: Routine, evaluator: Evaluator) -> None:
        self._evaluator, self.rows = evaluator, _Value()
        self._calls: list[_Value] = []
        self.native_calls: list[NativeCall] = []
        self._values: dict[Node, _Value] = {}
        self._forms: dict[tuple[object, ...], _Value] = {}
        start = 0
        for array in routine.inputs:
            self._values[array.node] = self._call(functools.partial(_cut, array, start), self.rows)
            start += count(array.axes)
        roots = [array.node for array in routine.outputs]
        order = _needed_nodes(roots)
        given = [node for node in (*order, const(0.0)) if not node.free]
        self._values |= {node: _Value(constant=x.detach()) for node, x in evaluator.from_data(given).items()}
        readers = Counter([*roots, *(arg for node in order for arg in _operands(node))])
        sums = (node.args[0] for node in order if node.op == "sum" and node.free)
        self._unformed = {terms for terms in sums if readers[terms] == 1 and self._is_outer_product(terms)}
        for node in order:
            if node.free and node not in self._values and node not in self._unformed:
                self._values[node] = self._lowered(node)
                self._values[node].size = count(node.axes)
        results = [self._call(functools.partial(_flat, a), self._number(a.node)) for a in routine.outputs]
        self.result = self._call(_side_by_side, self.rows, *results)

    def needed_calls(self) -> list[_Value]:
        needed = {self.result}
        for call in reversed(self._calls):
            needed.update(call.args if call in needed else ())
        return [call for call in self._calls if call in needed]

    def _call(self, function: Callable[..., Tensor], *args: _Value, waits: bool = False) -> _Value:
        if all(arg.constant is not None for arg in args):
            return _Value(constant=function(*(arg.constant for arg in args)))
        stage = max(arg.stage for arg in args)
        self._calls.append(_Value(function, args, stage + (stage % 2 != waits)))
        return self._calls[-1]

    def _once(self, function: Callable[..., Tensor], value: _Value, key: object = None) -> _Value:
        if (value, key or function) not in self._forms:
            self._forms[value, key or function] = self._call(function, value)
        return self._forms[value, key or function]

    # A node's value in the form that its reader needs

    def _value(self, node: Node) -> _Value:
        if node.free and node.op in _NATIVE and (key := (node, "moved")) not in self._forms:
            self._forms[key] = self._call(lambda x: x.to(self._evaluator.device), self._values[node], waits=True)
        return self._forms.get((node, "moved"), self._values[node])

    def _number(self, node: Node) -> _Value:
        return self._once(Tensor.double, self._value(node)) if node.op in _TRUTHS else self._value(node)

    def _truth(self, node: Node) -> _Value:
        return self._value(node) if node.free and node.op in _TRUTHS else self._once(Tensor.bool, self._value(node))

    def _widened(self, form: Callable[[Node], _Value], arg: Node, node: Node) -> _Value:
        if (index := widening(arg, node)) is None:
            return form(arg)
        return self._once(operator.itemgetter(index), form(arg), node.axes)

    # Operations

    def _is_product(self, node: Node) -> bool:
        """Data may show that no zero of a `weigh` will meet an infinity."""
        if node.op != "weigh":
            return node.op == "mul"
        weight, x = (None if arg.free else self._value(arg).constant for arg in node.args)
        return (weight is not None and bool(weight.all())) or (x is not None and bool(x.isfinite().all()))

    def _is_outer_product(self, node: Node) -> bool:
        is_outer = any(arg.axes != node.axes for arg in node.args) and all(arg.axes for arg in node.args)
        return is_outer and self._is_product(node)

    def _lowered(self, node: Node) -> _Value:
        op, rule = node.op, RULES.get(node.op)
        if op in _NATIVE:
            return self._native(node)
        if op == "given_gradient":
            return self._number(node.args[0])
        if op == "sum" and node.args[0] in self._unformed:
            return self._call(functools.partial(sum_of_products, node), *map(self._number, node.args[0].args))
        if op in ("gather", "scatter") and not any(index.free for index in node.args[1:]):
            return self._gather(node) if op == "gather" else self._scatter(node)
        if isinstance(rule, ElementwiseRule):
            return self._elementwise(node, _DIRECT.get(op, rule.function))
        assert rule is not None, op
        operands = map(self._number, node.args)
        return self._call(functools.partial(rule, self._evaluator, node), *operands, waits=op in _WAITS)

    def _elementwise(self, node: Node, function: Callable[..., Tensor]) -> _Value:
        op, args = node.op, node.args
        number, truth = (functools.partial(self._widened, form, node=node) for form in (self._number, self._truth))
        if op in _TRUTHS:
            return self._call(_TRUTHS[op], *map(truth if op in ("and", "or") else number, args))
        if op == "where":
            return self._call(torch.where, truth(args[0]), number(args[1]), number(args[2]))
        if op != "weigh":
            return self._call(function, *map(number, args))
        product, zero = self._call(torch.mul, *map(number, args)), self._number(const(0.0))
        product.size = count(node.axes)
        return product if self._is_product(node) else self._call(torch.where, truth(args[0]), product, zero)

    def _native(self, node: Node) -> _Value:
        operands = _operands(node)
        self.native_calls.append(native := NativeCall(Routine.of(node, operands), self._evaluator))

        def call(*tensors: Tensor) -> Tensor:
            return native(joined([x.cpu() for x in tensors])).reshape(-1, *shape(node.axes))

        return self._call(
            call, *(self._values[x] if x.op in _NATIVE else self._number(x) for x in operands), waits=True
        )

    def _positions(self, node: Node, axes: Axes, domain: Axes) -> Tensor:
        given = self._evaluator.from_data(node.args[1:])
        return flat_positions(node, [given[index] for index in node.args[1:]], axes, domain)[0]

    def _gather(self, node: Node) -> _Value:
        positions, sizes = self._positions(node, node.args[0].axes, node.axes), shape(node.axes)

        def gather(x: Tensor, at: Tensor) -> Tensor:
            return x.reshape(len(x), -1).gather(1, at.expand(len(x), -1)).reshape(len(x), *sizes)

        return self._call(gather, self._number(node.args[0]), _Value(constant=positions))

    def _scatter(self, node: Node) -> _Value:
        domain, sizes = term_axes(node), shape(node.axes)
        value = self._call(functools.partial(_flat, Array(node.args[0], domain)), self._number(node.args[0]))
        for table in summing_tables(self._positions(node, node.axes, domain), count(node.axes)):
            value = self._call(_sum_runs, value, _Value(constant=table))
            value.size = table.numel()
        return self._call(lambda x: x.reshape(len(x), *sizes), value)


def summing_tables(targets: Tensor, size: int) -> list[Tensor]:
    """How to sum terms into `size` places with no atomic additions, which on a GPU contend, and round in any order.

    Each row of a table lists a run of terms for one place, padded with the position past the last. The sums of the
    runs are the terms of the next table, and the last has one row for each place.
    """
    tables: list[Tensor] = []
    while not tables or len(targets) > size:
        counts, device = torch.bincount(targets, minlength=size), targets.device
        width = min(int(counts.max()), max(_SHORTEST_RUN, math.ceil(2 * len(targets) / size)))
        runs = ((counts + (width - 1)) // width).clamp(min=1)
        ordered, order = targets.sort(stable=True)
        shifts = width * (runs.cumsum(0) - runs) - (counts.cumsum(0) - counts)
        table = targets.new_full((int(runs.sum()) * width,), len(targets))
        table[shifts[ordered] + torch.arange(len(targets), device=device)] = order
        tables.append(table.reshape(-1, width))
        targets = torch.repeat_interleave(runs)
    return tables


def _sum_runs(terms: Tensor, table: Tensor) -> Tensor:
    picked = torch.nn.functional.pad(terms, (0, 1)).gather(1, table.reshape(1, -1).expand(len(terms), -1))
    return picked.reshape(len(terms), *table.shape).sum(2)


def _operands(node: Node) -> Sequence[Node]:
    """Native code keeps its own copy of the data."""
    if not node.free:
        return ()
    args = frontier(node.args[0], SCAN.of(node).name) if node.op == "scan" else node.args
    return [arg for arg in dict.fromkeys(args) if arg.free] if node.op in _NATIVE else args


def _needed_nodes(roots: Sequence[Node]) -> list[Node]:
    """In order, without the insides of recurrences."""
    everything, needed = graph.walk(roots, lambda node: node.free), set(roots)
    for node in reversed(everything):
        needed.update(_operands(node) if node in needed else ())
    return [node for node in everything if node in needed]


def _cut(array: Array, start: int, rows: Tensor) -> Tensor:
    return to_sorted(rows.narrow(1, start, count(array.axes)).reshape(len(rows), *shape(array.axes)), array.axes)


def _flat(array: Array, x: Tensor) -> Tensor:
    return fill_out(x, array.node.axes, array.axes).reshape(len(x), count(array.axes))


def _side_by_side(rows: Tensor, *parts: Tensor) -> Tensor:
    return torch.cat([x.expand(len(rows), -1) for x in parts], 1)
