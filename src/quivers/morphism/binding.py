"""A program together with its own checked copy of one set of data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.torch_lowering import Evaluator, to_sorted
from quivers.data import Dataset, locate
from quivers.distributions.special import HUGE
from quivers.errors import DataError, raise_all
from quivers.ir import Array, Axes, Axis, graph
from quivers.model.builder import Shapes, Survey
from quivers.model.centring import Centring
from quivers.model.density import Density
from quivers.model.exogenous import labels_key
from quivers.model.reductions import Held
from quivers.model.sites import Model, Requirement
from quivers.morphism.instance import Instance

if TYPE_CHECKING:
    from quivers.morphism.module import Morphism

# Torch works on about this many elements at a time, and past the second figure compiling pays for itself.
_CHUNK_ELEMENTS, _WORTH_COMPILING = 2**22, 3e7
_ELEMENTS_PER_STEP = 20_000


def _shapes(dataset: Dataset, survey: Survey, simulating: bool, held: tuple[Held, ...]) -> Shapes:
    observed = (key for key, need in survey.needs.items() if need.observed)
    gaps = ((key, int(np.isnan(dataset.values[key]).sum()) if key in dataset.values else None) for key in observed)
    labels = ((name, any(isinstance(label, str) for label in found)) for name, found in dataset.coordinates.items())
    sizes, axes = tuple(dataset.sizes.items()), tuple(dataset.axes.items())
    huge = frozenset(key for key, values in dataset.values.items() if (values >= HUGE).any())
    return Shapes(sizes, axes, tuple(gaps), tuple(labels), simulating, held, huge)


class Binding:
    """The dataset must already be aligned. `held` lists the reductions whose values the caller will supply."""

    def __init__(
        self,
        morphism: Morphism,
        dataset: Dataset,
        device: torch.device,
        simulating: bool = False,
        held: tuple[Held, ...] = (),
    ) -> None:
        self._arguments = morphism, dataset, device, simulating, held
        self.morphism, self.dataset, self.device, self._needs = morphism, dataset, device, morphism.survey.needs
        self.instance: Instance = morphism.instance(_shapes(dataset, morphism.survey, simulating, held))
        self._axes = self.instance.data_axes
        self._constants: dict[str, Tensor] = {}
        data = {key: self._laid_out(key, torch.from_numpy(values)) for key, values in dataset.values.items()}
        for name, labels in dataset.coordinates.items():
            if not any(isinstance(label, str) for label in labels):
                data[labels_key(name)] = torch.tensor([labels], dtype=torch.float64, device=device)
        self.evaluator = Evaluator(data, device)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._arguments, self._constants, self.instance.centring)

    @property
    def model(self) -> Model:
        return self.instance.model

    @property
    def density(self) -> Density:
        return self.instance.density

    @property
    def runs_natively(self) -> bool:
        return self.device.type == "cpu" and not self.instance.has_host_calls

    def _laid_out(self, key: str, values: Tensor) -> Tensor:
        axes = self._axes[key]
        return to_sorted(values.to(self.device, torch.float64).reshape(-1, *ir.shape(axes)), axes)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Binding:
        """The same, reading these tensors themselves, which may be batches or need gradients."""
        return self.with_constants({key: self._laid_out(key, tensor) for key, tensor in tensors.items()})

    def with_constants(self, data: Mapping[str, Tensor]) -> Binding:
        """The same, with these values for some data nodes."""
        if not data:
            return self
        other = self._copy()
        other._constants = {**self._constants, **data}
        other.evaluator = Evaluator({**self.evaluator.data, **data}, self.device)
        return other

    def recentred(self, centring: Centring) -> Binding:
        """The same, with other coordinates for some hierarchical sites."""
        other = self._copy()
        other.instance = self.instance.recentred(centring)
        return other

    def _copy(self) -> Binding:
        other = object.__new__(Binding)
        vars(other).update(vars(self))
        return other

    def param_values(self) -> dict[Array, Tensor]:
        return {param.value: param.tensor.to(self.device, torch.float64)[None] for param in self.model.params}

    def params(self) -> dict[str, Tensor]:
        """The current value of each `param`, as a variable."""
        return as_variables(self.param_values())

    def check(
        self, requirements: Sequence[Requirement], data: Any, variables: Mapping[str, Tensor] | None = None
    ) -> None:
        """Raise an error for each requirement that fails. `data` are the user's own, to say where."""
        with torch.no_grad():
            truths = self.evaluator.run([each.holds for each in requirements], variables or {})
            failed = [(each, truth) for each, truth in zip(requirements, truths, strict=True) if not truth.all()]
            raise_all([self._explain(each, truth, data, variables or {}) for each, truth in failed])

    def _explain(
        self, requirement: Requirement, truth: Tensor, data: Any, variables: Mapping[str, Tensor]
    ) -> DataError:
        draw, *position = np.unravel_index(int((truth == 0).flatten().to(torch.uint8).argmax()), truth.shape)
        at = dict(zip(requirement.holds.axes, map(int, position), strict=True))
        value, key = requirement.value, requirement.key
        [values] = self.evaluator.run([value], variables)
        found = values[(draw % len(values), *(at.get(axis, slice(None)) for axis in value.axes))]
        shown = (
            f"{found.item():.10g}"
            if found.ndim == 0
            else np.array2string(found.cpu().numpy(), threshold=8, separator=", ")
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
        return BoundFunction(self.instance.kept(purpose, make), self.evaluator)

    def chunks(self, outputs: Sequence[Array], inputs: Mapping[Array, Tensor], count: int) -> Iterator[list[Tensor]]:
        """The outputs for `count` draws of the inputs, some draws at a time, by whichever lowering is quicker."""
        nodes = [node for node in graph.walk([a.node for a in outputs], lambda node: node.free) if node.free]
        sizes = [ir.count(node.axes) for node in nodes] + [ir.count(array.axes) for array in outputs]
        steps = sum(len(graph.dependents(n.args, {n.attr[0]})) * n.attr[1].size for n in nodes if n.op == "scan")
        work = count * sum(ir.count(node.axes) for node in nodes if node.op != "variable") + _ELEMENTS_PER_STEP * steps
        function = None
        if self.runs_natively and work > _WORTH_COMPILING:
            key = (tuple(outputs), tuple(inputs))
            function = self.native(key, lambda: NativeFunction(ir.const(0.0), outputs, list(inputs)))
            sizes = [function.function.input_size, function.function.output_size]
        step = _CHUNK_ELEMENTS // max(sizes, default=1) + 1
        for start in range(0, max(count, 1), step):
            rows = min(step, count - start)
            part = {a: x.detach().expand(count, *x.shape[1:])[start : start + rows] for a, x in inputs.items()}
            if function:
                flat = torch.cat([torch.empty(rows, 0), *(x.reshape(rows, -1) for x in part.values())], 1)
                yield split(torch.from_numpy(function(flat.numpy())[1]), [array.axes for array in outputs])
            else:
                with torch.no_grad():
                    values = self.evaluator.arrays(outputs, as_variables(part))
                yield [value.expand(rows, *value.shape[1:]) for value in values]

    def compute(self, outputs: Sequence[Array], inputs: Mapping[Array, Tensor], count: int) -> list[Tensor]:
        results = [
            torch.empty(count, *ir.shape(array.axes), dtype=torch.float64, device=self.device) for array in outputs
        ]
        start = 0
        for chunk in self.chunks(outputs, inputs, count) if count and outputs else ():
            for result, part in zip(results, chunk, strict=True):
                result[start : start + len(part)] = part
            start += len(chunk[0])
        return results


def _restored(arguments: tuple[Any, ...], constants: Mapping[str, Tensor], centring: Centring) -> Binding:
    return Binding(*arguments).with_constants(constants).recentred(centring)


def as_variables(inputs: Mapping[Array, Tensor]) -> dict[str, Tensor]:
    return {array.node.attr: to_sorted(values, array.axes) for array, values in inputs.items()}


def split(rows: Tensor, layout: Sequence[Axes]) -> list[Tensor]:
    """Cut each row into the arrays that lie end to end in it."""
    parts = rows.split([ir.count(axes) for axes in layout], 1) if layout else ()
    return [part.reshape(len(rows), *ir.shape(axes)) for part, axes in zip(parts, layout, strict=True)]
