"""The size of each object, from its declaration and from the data that lie on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quivers.data.column import Column, Labels
from quivers.data.needs import Need, Object
from quivers.errors import DataError


@dataclass(eq=False)
class Extent:
    """One dimension of one column."""

    need: Need
    column: Column
    dim: int
    axis: str
    # It holds only the first rows of a simulation, and so need not fill its axis.
    is_start: bool = False
    # Where its labels call for another order: the position to take each element from.
    order: np.ndarray | None = None

    @property
    def length(self) -> int:
        return int(self.column.values.shape[self.dim])

    @property
    def labels(self) -> Labels | None:
        return self.column.labels.get(self.dim)

    @property
    def caveat(self) -> str:
        """A wrong length may come of axes that were inferred, and not as the user meant."""
        name = self.need.name
        is_inferred = self.need.axes is None and self.column.values.ndim > 1
        return f" If `{name}` has other axes, or another order, state them: `data {name} : ...`." * is_inferred

    def __str__(self) -> str:
        shape = self.column.values.shape
        whole = f" (its shape is {shape})" if len(shape) > 1 else ""
        return f"`{self.column.name}` has {self.length} value{'s' * (self.length != 1)}{whole}"


def measure(target: Object, extents: Sequence[Extent], indexed_by: str | None) -> int:
    """The one length of all the data on `target`, checked against its declared size."""
    first = extents[0]
    for other in extents:
        if not other.length:
            raise DataError(f"`{other.column.name}` is empty.", other.need.span, f"`{target.name}` needs an element.")
        if other.length != first.length:
            raise unequal_lengths(target.name, first, other)
    if target.size is None or first.length == target.size:
        return first.length
    mismatch = f"{first}, but `{target.name}` has {target.size} element{'s' * (target.size != 1)}"
    hint = f"To let the data give the size, write `object {target.name} : FinSet`.{first.caveat}"
    if first.length > target.size:
        raise DataError(f"{mismatch}.", target.span or first.need.span, hint)
    if reason := target.must_be_whole or (indexed_by and f"is indexed by `{indexed_by}`"):
        raise DataError(f"{mismatch}. The data must cover it, as it {reason}.", target.span or first.need.span, hint)
    return first.length


def unequal_lengths(name: str, first: Extent, other: Extent) -> DataError:
    hint = f"Data on one axis must have one length.{other.caveat or first.caveat}"
    return DataError(f"{first} and {other}, but both lie on `{name}`.", other.need.span, hint)
