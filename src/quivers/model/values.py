"""The value of an expression: its node, its axes, and what the checker tracks beside them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from quivers.ir import Array, Axes, Node, union


@dataclass(frozen=True)
class Use:
    """One reading of an exogenous name, on its way to the statement whose axes it may take."""

    key: str | None  # None for the result of a host function, whose axes are also unknown until data arrive
    reduced: Axes = ()
    required: Axes = ()
    # Axes that something beside it accounts for, so that it takes them only where its rank needs them.
    spare: Axes = ()
    # For each index that it stands behind: the object indexed, or the key of the column that will tell.
    behind: tuple[tuple[str, str], ...] = ()
    # Axes of the statement that it cannot have, such as those that these indices brought in.
    replaced: Axes = ()
    # Whether it alone can supply the axes that are indexed.
    must_index: bool = False
    primed: bool = False
    # The axis that `@` takes to be its first.
    leading: Axes = ()
    # Whether it alone can supply a family's categories, which no object names.
    has_categories: bool = False
    # If an operation consumes axes that it does not name: the keys that enter it together.
    opaque: tuple[str, ...] = ()
    # Whether it went into a host function, whose result's axes say nothing of its arguments'.
    hosted: bool = False


@dataclass(frozen=True)
class LabelColumn:
    """A column of the data, which may hold labels. As an index it stands for their positions."""

    key: str
    positions: Node
    # The object that they are positions in. Before data arrive, a later statement may yet say.
    target: str | None = None
    is_text: bool = False
    # Observed counts or flags are positions already, and never labels.
    is_number: bool = False


@dataclass(frozen=True)
class Value:
    node: Node
    axes: Axes = ()
    # Axes that the signature allows it, along which it is constant unless it has them.
    implied: Axes = ()
    # How many first rows it is undefined on, because of `prev`.
    reach: int = 0
    # Before data arrive, a value with uses may have more axes than it shows.
    uses: tuple[Use, ...] = ()
    # The object whose positions it holds.
    ranges: str | None = None
    column: LabelColumn | None = None
    # A label in quotes, which has a number only beside a column or an object.
    text: str | None = None
    # The keys that it reads ahead of their `observe`, other than through `prev` or a summary.
    early: frozenset[str] = frozenset()
    # The axes that a column brought in by indexing, as `g` brings its rows to `b[g]`.
    rows: Axes = ()
    # The axes that a slice or a `concat` took for their length alone. No other axis may broadcast against them.
    presumed: Axes = ()

    @property
    def array(self) -> Array:
        return Array(self.node, self.axes)

    def widened(self) -> Value:
        """With its implied axes made real, for an operation that consumes one."""
        if set(self.implied) <= set(self.axes):
            return self
        axes = self.implied if set(self.axes) <= set(self.implied) else union(self.axes, self.implied)
        return replace(self, axes=axes, implied=())


def derived(node: Node, operands: Iterable[Value], axes: Axes | None = None) -> Value:
    """The result of an operation, by default an elementwise one."""
    parts = list(operands)
    return Value(
        node,
        union(*(part.axes for part in parts)) if axes is None else axes,
        union(*(part.implied for part in parts)) if axes is None else (),
        max((part.reach for part in parts), default=0),
        tuple(dict.fromkeys(use for part in parts for use in part.uses)),
        rows=union(*(part.rows for part in parts)),
        early=frozenset().union(*(part.early for part in parts)),
        presumed=union(*(part.presumed for part in parts)),
    )


def spell(axes: Iterable[object]) -> str:
    """Axes as a program writes them."""
    return " * ".join(map(str, axes)) or "Real"
