"""A segment program at the sizes that its first data gave, and the reading of further data into rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.data import Dataset, Need
from quivers.data.labels import recoded, show, show_some
from quivers.errors import CheckError, DataError, QuiversError
from quivers.ir import Array
from quivers.morphism.binding import as_variables
from quivers.torch_state import CPU, in_float64

if TYPE_CHECKING:
    from quivers.changepoint.program import Outline


class ProgramModel:
    settling = 1

    def __init__(self, outline: Outline, shapes: Mapping[str, Any], frozen: dict[str, Any] | None = None) -> None:
        """`frozen` holds the values of the `param`s, which are otherwise copied from the program."""
        self.outline, self.shapes = outline, shapes
        self.recursion, self.program = outline.translated(shapes["sizes"], shapes["labels"])
        self._lags, self._columns = self.program.lags, self.program.columns
        self._frozen = frozen or {name: x.detach().clone() for name, x in self.params().items()}
        self.constants = Evaluator(dict(self._frozen))
        edges = np.cumsum([0, *map(ir.count, self._columns.values())]).tolist()
        self._slices = dict(zip(self._columns, map(slice, edges, edges[1:]), strict=True))
        self.observed = {need.name: self._slices[need.name] for need in outline.needs if need.observed}
        self.width = edges[-1]
        self._is_plain = self.width == len(self._columns) and not shapes["labels"]
        for requirement in self.recursion.requirements:
            if not requirement.holds.free and not self.constants.run([requirement.holds], {})[0].all():
                [value] = self.constants.run([requirement.value], {})
                raise CheckError(
                    f"{requirement.text}, but it is {show_some(value.flatten().tolist())}.", requirement.span
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramModel, (self.outline, self.shapes, self._frozen)

    def params(self) -> dict[str, torch.Tensor]:
        """The `param`s themselves, through which gradients flow."""
        arrays = (param.value for param in self.program.model.params)
        return as_variables({a: in_float64(self.outline.morphism.param(a.node.attr), CPU)[None] for a in arrays})

    def table(self, values: Any) -> np.ndarray:
        return self._tabulate(self.outline.aligned(self.outline.named(values)))

    def line(self, value: Any) -> np.ndarray:
        if self._is_plain:  # Alignment would take many times as long as the step itself.
            numbers = [value.get(name) for name in self._columns] if isinstance(value, dict) else [value]
            if len(numbers) == self.width and all(isinstance(x, float | int) and abs(x) < 1e300 for x in numbers):
                return np.array([numbers], dtype=np.float64)
        return self._tabulate(self.outline.aligned(self.outline.named(value, one_step=True)))

    def blank(self, covariates: Any) -> np.ndarray:
        gaps = {name: np.full(ir.shape(self._columns[name]), np.nan) for name in self.observed}
        return self.line(gaps | dict(covariates or {}))

    def _tabulate(self, dataset: Dataset) -> np.ndarray:
        time, parts = self.outline.time, []
        for need in self.outline.needs:
            values, axes = self._relabelled(need, dataset), dataset.axes[need.name]
            full = [time, *map(str, self._columns[need.name])]
            if not set(axes) <= set(full):
                hint = f"State them above the program: `data {need.name} : {' * '.join(axes)}`."
                raise DataError(f"The axes of `{need.name}` are unclear.", need.span, hint)
            values = values.transpose(np.argsort([full.index(axis) for axis in axes]))
            values = np.expand_dims(values, [at for at, axis in enumerate(full) if axis not in axes])
            shape = (dataset.sizes[time], *ir.shape(self._columns[need.name]))
            parts.append(np.broadcast_to(values, shape).reshape(shape[0], -1))
        return np.concatenate(parts, 1)

    def _relabelled(self, need: Need, dataset: Dataset) -> np.ndarray:
        """The values, with labels at the positions that the first data gave them."""
        values = dataset.values[need.name]
        for at, axis in enumerate(dataset.axes[need.name]):
            name = axis.rstrip("'")
            if name != self.outline.time:
                if values.shape[at] != self.shapes["sizes"][name]:
                    sizes = (
                        f"{values.shape[at]} elements along `{name}`, and earlier data had {self.shapes['sizes'][name]}"
                    )
                    raise DataError(f"`{need.name}` has {sizes}.", need.span)
                values = values.take(np.argsort(self._positions(name, dataset, values.shape[at])), at)
        if need.indexes in dataset.coordinates:
            values = recoded(values, self._positions(need.indexes, dataset, 0))
        return values

    def _positions(self, name: str, dataset: Dataset, size: int) -> list[int]:
        known, given = self.shapes["labels"].get(name), dataset.coordinates.get(name)
        if known is None or given is None:
            return list(range(size or len(given or ())))
        for label in (label for label in given if label not in known):
            hint = f"Let the first data hold every label, or give `{name}` a size and pass positions."
            raise DataError(f"`{name}` has the labels {show_some(known)}, and {show(label)} is new.", hint=hint)
        return [known.index(label) for label in given]

    def empty_memory(self) -> np.ndarray:
        return np.zeros((self._lags[-1], self.width))

    def rows(self, table: np.ndarray, memory: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        count, reach, width = len(table), len(memory), self.width
        rows = np.empty((count, 1 + width * len(self._lags)))
        rows[:, 0] = np.arange(position, position + count) if count > 1 else position
        whole = np.concatenate([memory, table]) if reach else table
        for at, lag in enumerate(self._lags):
            rows[:, 1 + at * width : 1 + (at + 1) * width] = whole[reach - lag : reach - lag + count]
        return rows, whole[count:].copy() if reach else memory

    def probe(self) -> np.ndarray:
        steps = np.arange(self._lags[-1] + 6)[:, None] + np.arange(self.width)
        table = 1.0 + steps % 3
        for columns in self.observed.values():
            table[:, columns] = steps[:, columns] % 3 > 0
        return table

    def explain(self, row: np.ndarray, place: str) -> QuiversError:
        variables = self.recursion.variables(torch.from_numpy(row[None]))
        for each in self.recursion.requirements:
            axes = ir.union(each.holds.axes, each.value.axes)
            holds, value = self.constants.arrays([Array(each.holds, axes), Array(each.value, axes)], variables)
            if not holds.all():
                return DataError(f"{each.text}, but it is {show(value[holds == 0][0].item())}{place}.", each.span)
        values = [x for columns in self.observed.values() for x in row[1:][columns] if not math.isnan(x)]
        return DataError(f"The model gives {show_some(values)}{place} no probability under any run length.")
