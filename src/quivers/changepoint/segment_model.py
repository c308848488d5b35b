"""What the detectors ask of a segment model, whether it is a program or the default."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from quivers.backends.torch import Evaluator
from quivers.changepoint.recursion import Recursion
from quivers.data.containers import Column
from quivers.errors import QuiversError


class SegmentModel(Protocol):
    """Values become a table, with one line for each step. With what is remembered of the past, that becomes rows."""

    recursion: Recursion
    # The values of the `param`s.
    constants: Evaluator
    # What the data have settled, as plain data: enough to build the same model again.
    shapes: Mapping[str, Any]
    # No alarm puts a change within this many first observations.
    settling: int
    # How many columns the table has, and those that each observed name fills.
    width: int
    observed: dict[str, slice]

    def table(self, values: Any) -> np.ndarray: ...

    def line(self, value: Any) -> np.ndarray:
        """The table for one step."""

    def blank(self, covariates: Any) -> np.ndarray:
        """The table for one step whose observations are yet to come."""

    def empty_memory(self) -> np.ndarray: ...

    def rows(self, table: np.ndarray, memory: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows from this position on, and the memory after them."""

    def probe(self) -> np.ndarray:
        """A short, valid table, on which the model's behaviour identifies it."""

    def explain(self, row: np.ndarray, place: str) -> QuiversError:
        """Why the filter refused a row."""


def rows_from_start(model: SegmentModel, table: np.ndarray) -> np.ndarray:
    return model.rows(table, model.empty_memory(), 0)[0]


def place_of(values: Any, row: int) -> str:
    """Where the user finds a row, as words to follow a value. Columns from a file know their lines."""
    for column in values.values() if isinstance(values, Mapping) else [values]:
        if isinstance(column, Column) and column.lines is not None:
            return column.place([row])
    return f" in row {row} (counting from 0)"
