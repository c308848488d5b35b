"""One value of the data as a NumPy array, with its labels and the place that it came from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from quivers.errors import DataError

if TYPE_CHECKING:
    from quivers.data.tables import Table


@dataclass(eq=False)
class Labels:
    """What names the elements along one dimension."""

    values: np.ndarray
    # A `data` line's list; a dict's keys or a frame's column names; a table's column of labels, sorted or as it stands;
    # a pandas index; one of whole numbers without a name, as filtering leaves; pandas' own 0, 1, 2, …
    source: Literal["program", "names", "sorted", "column", "index", "numbers", "default"]
    ranking: tuple[Any, ...] = ()
    # That of a pandas index.
    name: str = ""

    @property
    def is_index(self) -> bool:
        return self.source in ("index", "numbers")


@dataclass(eq=False)
class Column:
    """An array of any rank, which may share memory with the user's value."""

    name: str
    # Numbers with NaN for missing, dates with NaT, or else Python objects with None for missing.
    values: np.ndarray
    labels: dict[int, Labels] = field(default_factory=dict)
    # The categories of a categorical, lowest first.
    ranking: tuple[Any, ...] = ()
    file: str | None = None
    lines: np.ndarray | None = None
    # What `lines` count: the lines of a text, or rows or records.
    unit: str = "line"
    # For text from a file: why it could not be read as numbers. It may still serve as labels.
    not_numeric: DataError | None = None
    # For value labels, as Stata and SPSS have them: the number that each stands for.
    codes: dict[str, Any] = field(default_factory=dict)
    # The cells of a file as the user spelt them, with None for missing.
    written: Iterable[str | None] | None = None
    # Why it cannot be read at all.
    fault: DataError | None = None
    table: Table | None = field(default=None, repr=False)
    # Where several tables have this name: the column of each.
    copies: tuple[Column, ...] = field(default=(), repr=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)

    def place(self, position: Sequence[int]) -> str:
        """Where a value stands, as words to follow it: ` in row 3 (counting from 0)`."""
        if self.lines is not None:
            return f" {'on' if self.unit == 'line' else 'in'} {self.unit} {self.lines[position[0]]} of {self.file}"
        named = {dim: labels.values for dim, labels in self.labels.items() if labels.source != "default"}
        steps = [show(named[dim][at]) if dim in named else str(at) for dim, at in enumerate(position)]
        if not steps:
            return ""
        inner = f", column {steps[1]}" if len(steps) == 2 else f", at [{', '.join(steps[1:])}]" if steps[1:] else ""
        counting = " (counting from 0)" if any(dim not in named for dim in range(len(steps))) else ""
        return f" in row {steps[0]}{inner}{counting}"

    def holds(self, faulty: np.ndarray) -> str:
        """The start of a message about the first value that the mask `faulty` marks."""
        position = np.unravel_index(int(faulty.argmax()), self.values.shape)
        count = int(faulty.sum())
        others = f", the first of {count:,} such values" if count > 1 else ""
        return f"`{self.name}` holds {show(self.values[position])}{self.place([int(at) for at in position])}{others}"


def show(value: Any) -> str:
    """A value as a message quotes it."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return "a missing value" if np.isnat(value) else str(value).removesuffix("T00:00:00.000000")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or (isinstance(value, float) and value != value):
        return "a missing value (NaN)"
    text = repr(value).removesuffix(".0")
    return text if len(text) <= 60 else text[:59] + "…"


def show_some(values: Sequence[Any] | np.ndarray) -> str:
    """The first few values, as a message lists them."""
    return ", ".join(map(show, values[:6])) + (", …" if len(values) > 6 else "")


def same_values(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays are equal in shape and values, NaN being equal to NaN."""
    if first.shape != second.shape:
        return False
    if first.dtype == object or second.dtype == object or (first.dtype.kind == "M") != (second.dtype.kind == "M"):
        return bool(first.tolist() == second.tolist())
    if first.dtype == second.dtype and first.tobytes() == second.tobytes():
        return True
    return np.array_equal(first, second, equal_nan=True)
