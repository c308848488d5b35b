"""A segment model as the filter sees it: statistics that start at a prior and absorb one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.native import NativeFunction
from quivers.backends.torch import Evaluator
from quivers.changepoint.compiled.record import BLOCK
from quivers.ir import Array, Axes, Axis, Node, graph
from quivers.ir.functions import all_hold, exp, where
from quivers.model.model import Requirement
from quivers.morphism.binding import as_variables, split
from quivers.util import cached_property

_RUN = Axis(-3, "run", 0, BLOCK)

# Every row starts with its index in the series.
POSITION = ir.variable("row position")


@dataclass(frozen=True)
class Marginal:
    """The predictive of each element of one observed value, within one run."""

    mean: Node
    log_cdf: Callable[[Node], Node]
    axes: Axes
    discrete: bool = False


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
    forecasts: Mapping[str, Marginal]
    # Posterior means, given the statistics and the segment's first row.
    parameters: Mapping[str, Array]

    @cached_property
    def size(self) -> int:
        return sum(ir.count(array.axes) for array in self.statistics)

    @cached_property
    def begin(self) -> NativeFunction:
        """From a row to the statistics of an empty run. It returns −1 for an invalid row and 0 for a missing one."""
        valid = all_hold(each.holds for each in self.requirements)
        return NativeFunction(where(valid, self.observed, -1.0), self.like_statistics(self.initial), self.row)

    @cached_property
    def step(self) -> NativeFunction:
        """One block of runs absorbs a row. It returns the sum of their new weights.

        In: log weights, statistics, a shift for the log weights, the row.
        Out: log weights, statistics, weights.
        """
        wide = [Array(ir.variable(a.node.attr, (*a.axes, _RUN)), (*a.axes, _RUN)) for a in self.statistics]
        renaming = {narrow.node: array.node for narrow, array in zip(self.statistics, wide, strict=True)}
        log_predictive, *updated = graph.substitute([self.log_predictive, *self.updated], renaming)
        before, shift = ir.variable("log weight", [_RUN]), ir.variable("weight shift")
        after = before + shift + log_predictive
        # Unused places hold any statistics, and may give NaN.
        after = where(after > -np.inf, after, -np.inf)
        outputs = [
            Array(after, (_RUN,)),
            *(Array(node, array.axes) for node, array in zip(updated, wide, strict=True)),
            Array(exp(after), (_RUN,)),
        ]
        inputs = [Array(before, (_RUN,)), *wide, Array(shift, ()), *self.row]
        return NativeFunction(ir.total(exp(after), [_RUN]), outputs, inputs)

    def like_statistics(self, nodes: Sequence[Node]) -> list[Array]:
        return [Array(node, array.axes) for node, array in zip(nodes, self.statistics, strict=True)]

    def variables(self, rows: Tensor, statistics: Tensor | None = None) -> dict[str, Tensor]:
        """A batch of flat rows and statistics, for the torch lowering."""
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


def _flat(values: Sequence[Tensor], batch: int) -> Tensor:
    return torch.cat([value.reshape(len(value), -1).expand(batch, -1) for value in values], 1)
