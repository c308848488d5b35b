"""What the filter and the detectors ask of a segment model, whether it is a program or the default.

At its heart is a recursion: statistics that start at a prior and absorb one row at a time.
"""

from __future__ import annotations

import ctypes
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.native.blocks import ITEM, BlockFunction
from quivers.backends.torch import Evaluator
from quivers.data.containers import Column
from quivers.errors import QuiversError
from quivers.ir import Array, Axes, Node, graph
from quivers.ir.functions import all_hold, exp, where
from quivers.model.model import Requirement
from quivers.morphism.binding import as_variables, split
from quivers.util import cached_property

# Every row starts with its index in the series.
POSITION = ir.variable("row position")
# The position within the segment, which is what the time axis's own name means.
AGE = ir.variable("run age")
_STEP = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 4)

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class RunPredictive:
    """The predictive of each element of one observed value, within one run."""

    mean: Node
    log_cdf: Callable[[Node], Node]
    axes: Axes
    discrete: bool = False
    # The mean of its exponential, which only the thinnest tails have.
    mean_of_exp: ir.Operand = math.inf


@dataclass(frozen=True)
class BoundStep:
    """The address of a C function like `Recursion.step`, its data, and the memory that those point to."""

    address: int
    data: np.ndarray
    memory: Any = None

    def __call__(self, inputs: np.ndarray, outputs: np.ndarray, scratch: np.ndarray) -> None:
        _STEP(self.address)(*(array.ctypes.data for array in (inputs, outputs, self.data, scratch)))


@dataclass(eq=False)
class Recursion:
    """`initial` reads the row. `updated` and `log_predictive` read the row and the statistics before it."""

    row: Sequence[Array]
    statistics: Sequence[Array]
    initial: Sequence[Node]
    updated: Sequence[Node]
    log_predictive: Node
    # Whether anything is learnt from the row. A model without source, and so without requirements, refuses it by −1.
    observed: Node
    requirements: Sequence[Requirement]
    forecasts: Mapping[str, RunPredictive]
    # Posterior means, given the statistics and the segment's first row.
    parameters: Mapping[str, Array]
    # For observed names that 0 and 1 may not suit: a value inside the support, given a row that holds any number.
    inside: Mapping[str, Array] = field(default_factory=dict, kw_only=True)
    # The observed names whose repeats would have an infinite evidence, each with whether it must stay positive.
    dithered: Mapping[str, bool] = field(default_factory=dict, kw_only=True)

    _shared_data: dict[NativeFunction, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    # A filter that is not exact keeps no more runs than this.
    most_runs: ClassVar[int] = 2**31

    @cached_property
    def size(self) -> int:
        return sum(ir.count(array.axes) for array in self.statistics)

    @cached_property
    def begin(self) -> NativeFunction:
        """From a row to the statistics of an empty run. It returns −1 for an invalid row and 0 for a missing one."""
        valid = all_hold(each.holds for each in self.requirements)
        return NativeFunction(where(valid, self.observed, -1.0), self.like_statistics(self.initial), self.row, runs=100)

    @cached_property
    def step(self) -> BlockFunction:
        """Some blocks of runs absorb a row. It returns the sum of their new weights.

        In: log weights and statistics, and in the scratch a shift for the log weights and the row.
        Out: log weights, statistics and weights, and in the scratch the largest log weight.
        On entry the first log weight out is the new weight of all the older blocks.
        """
        wide = [Array(ir.variable(a.node.attr, (*a.axes, ITEM)), (*a.axes, ITEM)) for a in self.statistics]
        renaming = {narrow.node: array.node for narrow, array in zip(self.statistics, wide, strict=True)}
        log_predictive, *updated = graph.substitute([self.log_predictive, *self.updated], renaming)
        before, shift = ir.variable("log weight", [ITEM]), ir.variable("weight shift")
        after = before + shift + log_predictive
        # Unused places hold any statistics, and may give NaN.
        after = where(after > -np.inf, after, -np.inf)
        outputs = [
            Array(after, (ITEM,)),
            *(Array(node, array.axes) for node, array in zip(updated, wide, strict=True)),
            Array(exp(after), (ITEM,)),
            Array(ir.reduce("max", after, [ITEM]), ()),
        ]
        inputs = [Array(before, (ITEM,)), *wide, Array(shift, ()), *self.row]
        return BlockFunction(ir.total(exp(after), [ITEM]), outputs, inputs)

    def bound_step(self, constants: Evaluator) -> BoundStep:
        return BoundStep(self.step.address(), self.data(self.step, constants))

    def data(self, function: NativeFunction, constants: Evaluator) -> np.ndarray:
        """What `begin` or `step` reads of the constants. Without `param`s, all filters share it."""
        kept = {} if constants.data else self._shared_data
        if function not in kept:
            kept[function] = BoundFunction(function, constants).data
        return kept[function]

    def like_statistics(self, nodes: Sequence[Node]) -> list[Array]:
        return [Array(node, array.axes) for node, array in zip(nodes, self.statistics, strict=True)]

    def variables(self, rows: Tensor, statistics: Tensor | None = None) -> dict[str, Tensor]:
        """A batch of flat rows and statistics, for the torch back end."""
        variables: dict[str, Tensor] = {}
        for arrays, flat in ((self.row, rows), (self.statistics, statistics)):
            if flat is not None:
                variables |= as_variables(dict(zip(arrays, split(flat, [a.axes for a in arrays]), strict=True)))
        return variables

    def start(self, evaluator: Evaluator, rows: Tensor) -> Tensor:
        """What `begin` does, through torch."""
        return _flat(evaluator.arrays(self.like_statistics(self.initial), self.variables(rows)), len(rows))

    def score(self, evaluator: Evaluator, rows: Tensor, statistics: Tensor) -> Tensor:
        """The log predictives, through torch."""
        return evaluator.run([self.log_predictive], self.variables(rows, statistics))[0]

    def absorb(self, evaluator: Evaluator, rows: Tensor, statistics: Tensor) -> Tensor:
        """The updated statistics, through torch."""
        updated = evaluator.arrays(self.like_statistics(self.updated), self.variables(rows, statistics))
        return _flat(updated, len(statistics))

    def before(self, evaluator: Evaluator, row: Tensor) -> Tensor:
        """The statistics from which an empty run forecasts this row."""
        return self.start(evaluator, row)

    def predict(self, evaluator: Evaluator, row: Tensor, statistics: Tensor, log_weights: Tensor) -> Tensor:
        """Each run's log weight after one row, as the filter would find it."""
        return log_weights + self.score(evaluator, row, statistics)

    def signature(self, evaluator: Evaluator, rows: Tensor) -> Tensor:
        """Numbers that identify the model: the log predictives and the final statistics of one segment."""
        statistics, scores = self.start(evaluator, rows[:1]), []
        for row in rows.split(1):
            scores.append(self.score(evaluator, row, statistics))
            statistics = self.absorb(evaluator, row, statistics)
        return torch.cat([*scores, statistics[0]])


def _flat(values: Sequence[Tensor], batch: int) -> Tensor:
    return torch.cat([value.reshape(len(value), -1).expand(batch, -1) for value in values], 1)


class Filtered(Protocol):
    """What the filter asks of a program, or of one column of the default model."""

    recursion: Recursion
    # The values of the `param`s.
    constants: Evaluator
    # No alarm puts a change within this many first observations.
    settling: int

    def explain(self, row: np.ndarray, place: str) -> QuiversError:
        """Why the filter refused a row."""


class SegmentModel(Filtered, Protocol):
    """Values become a table, with one line for each step. With what is remembered of the past, that becomes rows."""

    # What the data have settled, as plain data: enough to build the same model again.
    shapes: Mapping[str, Any]
    # How many columns the table has, and those that each observed name fills.
    width: int
    observed: dict[str, slice]

    def table(self, values: Any) -> np.ndarray: ...

    def line(self, value: Any) -> np.ndarray:
        """The table for one step."""

    def blank(self, covariates: Any) -> np.ndarray:
        """The table for one step whose observations are yet to come."""

    def empty_memory(self) -> np.ndarray: ...

    def restored_memory(self, numbers: np.ndarray) -> np.ndarray: ...

    def rows(self, table: np.ndarray, memory: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows from this position on, and the memory after them."""

    def row(self, value: Any, memory: np.ndarray, position: int) -> tuple[Any, np.ndarray]:
        """The numbers of one step's row, and the memory after it."""

    def probe(self) -> np.ndarray:
        """A few valid rows, on which the model's behaviour identifies it."""


def rows_from_start(model: SegmentModel, table: np.ndarray) -> np.ndarray:
    return model.rows(table, model.empty_memory(), 0)[0]


def place_of(values: Any, row: int) -> str:
    """Where the user finds a row, as words to follow a value. Columns from a file know their lines."""
    for column in values.values() if isinstance(values, Mapping) else [values]:
        if isinstance(column, Column) and column.lines is not None:
            return column.place([row])
    return f" in row {row} (counting from 0)"


def pickled_by_value(cls: Class) -> Class:
    """Torch would share each tensor through an open file, and a pool's many results would run out of those."""
    ForkingPickler.register(cls, _as_bytes)
    return cls


def _as_bytes(value: Any) -> tuple[Any, ...]:
    return pickle.loads, (pickle.dumps(value),)


@pickled_by_value
@dataclass(frozen=True)
class Segment:
    """The values `start` to `stop − 1`, and the posterior mean of each parameter."""

    start: int
    stop: int
    parameters: dict[str, Tensor]
