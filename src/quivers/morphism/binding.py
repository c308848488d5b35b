"""A program together with its own checked copy of one set of data."""

from __future__ import annotations

import copy
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.cores import in_threads, usable_threads
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.torch import to_sorted
from quivers.backends.torch_routines import split
from quivers.data import Dataset, locate
from quivers.errors import DataError, raise_all
from quivers.ir import Array, Axis, Node, graph
from quivers.ir.functions import where
from quivers.ir.recurrences import SCAN
from quivers.ir.sparse import SIGNATURES
from quivers.model.exogenous import labels_key
from quivers.model.model import Held, Model, Requirement
from quivers.model.passes import LOG_JOINT, MARGINAL, UNCONSTRAINED
from quivers.model.shapes import numeric_labels, shapes_of
from quivers.model.target import Passes, Target
from quivers.morphism.host_functions import HostEvaluator, Mode
from quivers.morphism.state import ProgramModule
from quivers.torch_state import in_float64, large_empty, untransformed

# Torch works on about this many elements at a time, and past the second figure compiling pays for itself.
_CHUNK_ELEMENTS, _WORTH_COMPILING = 2**22, 1.5e7
# What torch pays, in elements: for a step of a scan, for each draw's call of a sparse kernel, and for a lookup.
_ELEMENTS_PER_STEP, _ELEMENTS_PER_CALL, _ELEMENTS_PER_LOOKUP = 20_000, 1500, 3
# Native code takes few enough at a time that they stay in the cache, and torch too, unless it steps through a scan.
_NATIVE_CHUNK_ELEMENTS, _CPU_CHUNK_ELEMENTS = 2**17, 2**19

# An input's draws, or a value that all share; or what makes some of them, given the first and how many, in order.
Source: TypeAlias = Tensor | Callable[[int, int], Tensor]
Taken = TypeVar("Taken")


def bind_dataset(
    morphism: ProgramModule,
    dataset: Dataset,
    device: torch.device,
    simulating: bool = False,
    held: Mapping[Held, Tensor | None] | None = None,
    data: Any = None,
    checked: bool = True,
) -> Binding:
    """The one way to a `Binding`, from data that are already aligned. `data` are the user's own, for errors to cite.

    `held` has a value for each reduction that is not to be computed from these data, or None where it is a variable.
    """
    trained = dict(dataset.constants)
    held = {each: values for each, values in (held or {}).items() if each.number not in trained}
    for number, value in trained.items():
        held[Held(number, (), True, False)] = torch.tensor([value], dtype=torch.float64, device=device)
    constants = {each.name: values for each, values in held.items() if values is not None}
    binding = Binding(morphism, dataset, device, simulating, tuple(held), constants)
    if checked:
        binding.check_data(data)
    return binding


class Binding:
    """It runs modules in evaluation mode, unless `in_mode` says otherwise."""

    def __init__(
        self,
        morphism: ProgramModule,
        dataset: Dataset,
        device: torch.device,
        simulating: bool,
        held: tuple[Held, ...],
        constants: Mapping[str, Tensor],
    ) -> None:
        self._arguments, self._constants = (morphism, dataset, device, simulating, held), constants
        self.morphism, self.dataset, self.device, self._needs = morphism, dataset, device, morphism.survey.needs
        self.numeric_labels = numeric_labels(dataset, morphism.survey)
        self.instance = morphism.instance(shapes_of(dataset, morphism.survey, self.numeric_labels, simulating, held))
        self._axes = self.instance.data_axes
        self._variant: Model | None = None
        data = {key: self.laid_out(key, torch.from_numpy(values)) for key, values in dataset.values.items()}
        for key, labels in self.numeric_labels.items():
            data[labels_key(key)] = torch.from_numpy(labels)[None].to(device)
        self.evaluator = HostEvaluator({**data, **constants}, device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (*self._arguments, self._constants)

    @property
    def model(self) -> Model:
        return self._variant or self.instance.model

    def target(self, passes: Passes = UNCONSTRAINED) -> Target:
        return self.instance.target(passes)

    @property
    def log_joint(self) -> Node:
        """Over the program's own variables, with indices summed out."""

        def make() -> Node:
            target = self.target(LOG_JOINT)
            return where(target.holds, target.log_density, -math.inf)

        return self.instance.cached("log joint", make)

    @property
    def runs_natively(self) -> bool:
        needs_autograd = self.evaluator.mode == "training" and not self.morphism.has_plain_params
        return self.device.type == "cpu" and not (self.instance.has_host_calls or needs_autograd)

    def laid_out(self, key: str, values: Tensor) -> Tensor:
        """The values of one key, or a batch of them, as its data node holds them."""
        axes = self._axes[key]
        return to_sorted(in_float64(values, self.device).reshape(-1, *ir.shape(axes)), axes)

    def in_mode(self, mode: Mode) -> Binding:
        """The same, running modules in another mode. What has been computed from the data is shared."""
        other = self._copy()
        other.evaluator = copy.copy(self.evaluator)
        other.evaluator.mode, other.evaluator.results = mode, {}
        return other

    def with_constants(self, data: Mapping[str, Tensor]) -> Binding:
        """The same, with these values for some data nodes."""
        if not data:
            return self
        other = self._copy()
        other._constants = {**self._constants, **data}
        other.evaluator = HostEvaluator({**self.evaluator.data, **data}, self.device)
        return other.in_mode(self.evaluator.mode)

    def with_model(self, model: Model) -> Binding:
        """The same, to simulate from a variant of its model. Its targets remain those of the program."""
        other = self._copy()
        other._variant = model
        return other

    def _copy(self) -> Binding:
        other = object.__new__(Binding)
        vars(other).update(vars(self))
        return other

    def param_values(self) -> dict[Array, Tensor]:
        return {param.value: in_float64(param.tensor, self.device)[None] for param in self.model.params}

    def params(self) -> dict[str, Tensor]:
        """The current value of each `param`, as a variable."""
        return as_variables(self.param_values())

    def learnt_constants(self) -> tuple[tuple[int, float], ...]:
        """The knots and centres of the design matrices and bases."""
        values = {number: self.model.reductions[number].value.node for number in sorted(self.model.constants)}
        nodes = {number: node for number, node in values.items() if not (node.free or node.axes)}
        if self.dataset.constants or not nodes:
            return self.dataset.constants
        return tuple(zip(nodes, (x.item() for x in self.evaluator.run(list(nodes.values()), {})), strict=True))

    def check_data(self, data: Any) -> None:
        self.check(self.target(MARGINAL).data_requirements, data)

    def check(
        self, requirements: Sequence[Requirement], data: Any, variables: Mapping[str, Tensor] | None = None
    ) -> None:
        """Raise an error for each requirement that fails. `data` are the user's own, to say where."""
        if not requirements:
            return
        # Under `no_grad`, a call would remember its modules' results without their gradients.
        with torch.set_grad_enabled(self.evaluator.mode == "call" and torch.is_grad_enabled()):
            truths = self.evaluator.run([each.holds for each in requirements], variables or {})
            failed: set[int] = set()
            untransformed(lambda *plain: failed.update(n for n, x in enumerate(plain) if not x.all()), *truths)
            errors: dict[int, DataError] = {}

            def explain(number: int, truth: Tensor, values: Tensor) -> None:
                if number not in errors and not truth.all():
                    errors[number] = self._explain(requirements[number], truth, values, data)

            for number in sorted(failed):
                [values] = self.evaluator.run([requirements[number].value], variables or {})
                untransformed(functools.partial(explain, number), truths[number], values)
        raise_all(list(errors.values()))

    def _explain(self, requirement: Requirement, truth: Tensor, values: Tensor, data: Any) -> DataError:
        draw, *position = np.unravel_index(int((truth == 0).flatten().to(torch.uint8).argmax()), truth.shape)
        at = dict(zip(requirement.holds.axes, map(int, position), strict=True))
        value, key = requirement.value, requirement.key
        found = values[(draw % len(values), *(at.get(axis, slice(None)) for axis in value.axes))]
        shown = (
            f"{found.item():.10g}"
            if found.ndim == 0
            else np.array2string(found.numpy(force=True), threshold=8, separator=", ")
        )
        if key in self._axes:
            rows = [at[axis] for axis in self._axes[key] if axis in at]
            where = locate(self._needs[key], data, self.dataset, rows)
            return DataError(f"{requirement.text}, but {where} is {shown}.", requirement.span)
        places = ", ".join(f"{axis} {self.label(axis, at[axis])}" for axis in value.axes if axis in at)
        return DataError(f"{requirement.text}, but it is {shown}{places and ' at '}{places}.", requirement.span)

    def label(self, axis: Axis, position: int) -> str:
        """What the user calls one element of an axis."""
        labels = self.dataset.coordinates.get(axis.name, ())
        return str(labels[position] if len(labels) == axis.size else position)

    def native(self, purpose: Hashable, make: Callable[[], NativeFunction]) -> BoundFunction:
        """A native function on these data. It is compiled only once for all data of these shapes."""
        return BoundFunction(self.instance.cached(purpose, make), self.evaluator)

    def chunks(self, outputs: Sequence[Array], inputs: Mapping[Array, Source], count: int) -> Iterator[list[Tensor]]:
        """The outputs for `count` draws of the inputs, some draws at a time, by whichever back end is quicker."""
        return self._for_each_chunk(outputs, inputs, count, lambda start, chunk: chunk)

    def compute(self, outputs: Sequence[Array], inputs: Mapping[Array, Source], count: int) -> list[Tensor]:
        results = [large_empty((count, *ir.shape(array.axes)), self.device) for array in outputs]

        def store(start: int, chunk: list[Tensor]) -> None:
            for result, part in zip(results, chunk, strict=True):
                result[start : start + len(part)] = part

        if count and outputs:
            list(self._for_each_chunk(outputs, inputs, count, store))
        return results

    def _for_each_chunk(
        self,
        outputs: Sequence[Array],
        inputs: Mapping[Array, Source],
        count: int,
        take: Callable[[int, list[Tensor]], Taken],
    ) -> Iterator[Taken]:
        """`take` is given each chunk and the number of its first draw, on the thread that computed it."""
        nodes = [node for node in graph.walk([a.node for a in outputs], lambda node: node.free) if node.free]
        sizes = [ir.count(node.axes) for node in nodes] + [ir.count(array.axes) for array in outputs]
        scans = ((node, SCAN.of(node)) for node in nodes if node.op == "scan")
        steps = sum(len(graph.dependents(node.args, {scan.name})) * scan.axis.size for node, scan in scans)
        work = count * sum(map(_work_in_torch, nodes)) + _ELEMENTS_PER_STEP * steps
        elements = _CHUNK_ELEMENTS if steps or self.device.type != "cpu" else _CPU_CHUNK_ELEMENTS
        function, step = None, elements // max(sizes, default=1) + 1
        if self.runs_natively and work > _WORTH_COMPILING:
            key = (tuple(outputs), tuple(inputs))
            function = self.native(key, lambda: NativeFunction(ir.const(0.0), outputs, list(inputs))).for_calls(count)
            step = _NATIVE_CHUNK_ELEMENTS // max(function.function.input_size, function.function.output_size, 1) + 1
        threads, own = min(usable_threads(), function.function.most_threads) if function else 1, threading.local()
        # With too few chunks to go round, the function shares out each one's work.
        threads = threads if count >= 2 * threads * step else 1

        def computed(item: tuple[int, dict[Array, Tensor]]) -> Taken:
            (start, part), rows = item, min(step, count - item[0])
            if function is None:
                with torch.no_grad():
                    values = self.evaluator.arrays(outputs, as_variables(part))
                return take(start, [value.expand(rows, *value.shape[1:]) for value in values])
            if not hasattr(own, "function"):
                own.function = function.on_threads(1) if threads > 1 else function
            flat = torch.cat([torch.empty(rows, 0), *(x.reshape(rows, -1) for x in part.values())], 1)
            return take(start, split(torch.from_numpy(own.function(flat.numpy())[1]), [each.axes for each in outputs]))

        def items() -> Iterator[tuple[int, dict[Array, Tensor]]]:
            for start in range(0, max(count, 1), step):
                yield start, {array: _some_draws(x, start, min(step, count - start)) for array, x in inputs.items()}

        if function and threads > 1:
            function.compile()
        yield from in_threads(computed, items(), threads)


def _some_draws(source: Source, start: int, count: int) -> Tensor:
    if not isinstance(source, Tensor):
        return source(start, count)
    return (
        source.detach().expand(count, *source.shape[1:]) if len(source) == 1 else source.detach()[start : start + count]
    )


def _work_in_torch(node: Node) -> int:
    """For one draw, in elements."""
    if node.op in ("gather", "scatter"):
        return _ELEMENTS_PER_LOOKUP * max(ir.count(node.axes), ir.count(node.args[0].axes))
    return ir.count(node.axes) * (node.op != "variable") + _ELEMENTS_PER_CALL * (node.op in SIGNATURES)


def as_variables(inputs: Mapping[Array, Tensor]) -> dict[str, Tensor]:
    return {array.node.attr: to_sorted(values, array.axes) for array, values in inputs.items()}
