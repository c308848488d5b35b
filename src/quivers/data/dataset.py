"""What a program asks of its data, and what it gets back.

Axes are spelt as in source here: `"Obs"`, or `"Obs'"` for the primed copy, which shares its object's size.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from quivers.data.containers import Column
from quivers.data.labels import Label
from quivers.data.sizes import Size
from quivers.errors import Span
from quivers.syntax.tree import Expression

# `[step=label]`: each label is one step, however far apart they lie.
EACH_LABEL = "label"


class Reliance(IntEnum):
    """How much a program reads into the way that elements are arranged."""

    # It pairs them with something by position, so any order that the user gave will do.
    ARRANGEMENT = 1
    # They go from lowest to highest.
    ORDER = 2
    # Each is one step on from the last.
    SPACING = 3


@dataclass(frozen=True)
class Order:
    """The use that relies most on an order, such as "`prev`"."""

    reliance: Reliance
    use: str
    span: Span | None


@dataclass(frozen=True)
class Mention:
    """An element that the program singles out: by its label, written as text, or by its position."""

    element: Label
    span: Span | None


@dataclass(frozen=True)
class Part:
    """One of the values that an entry of a design matrix multiplies together."""

    text: str
    span: Span
    # The column that it is, which may be a factor. Its reference level is the first, unless its list spells one.
    key: str | None = None
    # Without `factor` or `indicators`, it is a factor only if it holds categories.
    is_bare: bool = True
    has_reference: bool = True
    reference: str | None = None
    # The axis that it brings, as a spline does.
    axis: str | None = None


@dataclass(frozen=True)
class Design:
    """A `data` line's list. One that holds another has the higher `rank`."""

    name: str
    axes: tuple[str, ...]
    entries: tuple[tuple[Part, ...], ...]
    span: Span
    rank: int = 0
    # Whether the program that reads it may add an intercept of its own.
    is_added_to: bool = True
    # The columns that its entries compute with, as `x / 10` does, and that must therefore be numbers.
    operands: tuple[Part, ...] = ()


@dataclass
class Object:
    """A finite set that axes range over."""

    name: str
    size: int | None
    span: Span | None = None
    # Why data may not cover only its first elements, such as "carries the latent `z`".
    must_be_whole: str | None = None
    # Its elements, where the program names them or `labelled_by`, such as "the param `w`", was trained on them.
    labels: tuple[Label, ...] = ()
    labelled_by: str | None = None
    # From `[step=…]`: a distance, a unit of the calendar, or `EACH_LABEL`.
    step: float | str | None = None
    order: Order | None = None
    # Whether `prev` steps along it, and the column of `[by=…]` if its rows form a panel.
    has_lags: bool = False
    panel: str | None = None
    # Where the program first computes with its positions.
    counted_at: Span | None = None
    # For new rows: the column that identified the training rows, or "" for their labels.
    identified_by: str | None = None
    mentions: tuple[Mention, ...] = ()
    # The `data` lines on it that no statement reads. They still say how many elements it has.
    unread: tuple[Need, ...] = ()
    # The design matrices whose columns are its elements.
    designs: tuple[Design, ...] = ()
    # Its size by arithmetic, in terms of objects that have no such formula.
    formula: Size | None = None
    # Where the program counts from its end, so that a prediction cannot add elements to it.
    fixed_at: Span | None = None

    @property
    def is_timed(self) -> bool:
        """Whether the program surely takes it for a time. A `cumsum` may run along anything that was sorted."""
        return self.has_lags or self.counted_at is not None

    @property
    def reliance(self) -> int:
        """A `Reliance`, or 0. A stated step puts the labels in sequence, whatever the program does with them."""
        if self.step not in (None, EACH_LABEL):
            return Reliance.SPACING
        return self.order.reliance if self.order else 0

    @property
    def use_of_order(self) -> tuple[str, Span | None]:
        """What relies on the order, and where, for a message."""
        return (self.order.use, self.order.span) if self.order else ("`step`", self.span)


@dataclass
class Need:
    """One name that the program reads from the data."""

    name: str
    span: Span | None
    # Stated by `observe`, a `data` line or a signature. If None, rank chooses among `expected`.
    axes: tuple[str, ...] | None = None
    # The axes that its uses allow, in order, and those among them that some use cannot do without.
    expected: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    # Those among them that count only where its rank needs them, as primed copies do.
    spare: tuple[str, ...] = ()
    observed: bool = False
    # It holds ends of intervals, which may be infinite, and missing where the observed value is.
    holds_ends: bool = False
    # It is read only as `weights`, which may be missing there too.
    holds_weights: bool = False
    # The object that its values index into.
    indexes: str | None = None
    # As in `g == Group`: the object that it indexes into if it is a column, and not one number.
    compared_with: str | None = None
    # Further objects that it indexes into (True) or is compared with. Each gets a need with this one as its `source`.
    other_objects: dict[str, bool] = field(default_factory=dict)
    source: str | None = None
    # In a design matrix: whether it is a factor if it holds categories, and whether it is whatever it holds.
    may_be_factor: bool = False
    is_factor: bool = False
    # Whether the categories that never occur are no levels of it.
    drops_levels: bool = False
    # Its categories from the lowest, where its `data` line lists them.
    ranking: tuple[str, ...] = ()
    # For an observed `data y : Subject * Visit = [first, second]`: the keys stacked along the last axis.
    columns: tuple[str, ...] = ()
    # Dimensions beyond `expected` get axes of their own, such as `"X.1"` for the second, because a host
    # function or a reduction without a named axis consumes them.
    takes_extra_axes: bool = False
    # Only tells rows apart, as in `[by=g]`: any labels will do, and become codes.
    groups: bool = False
    # The texts that it is compared with, and the comparison that needs its levels in order.
    mentions: tuple[Mention, ...] = ()
    order: Order | None = None
    # For an ordinal outcome: the object that counts its categories, and how many more of them there are.
    categories: tuple[str, int] | None = None
    # Their labels, where something was trained on them.
    levels: tuple[Label, ...] = ()
    # How many first rows an `observe` conditions on, and along which axis. Simulation may be given only those.
    first_rows: int = 0
    steps_along: str | None = None
    # Whether it says which group receives each row of its table, as `dose_by` does. A group with no row gets nothing.
    names_recipients: bool = False
    # Whether `prev` reads it.
    is_lagged: bool = False
    # The program's own names, of which a missing key may be a misspelling.
    similar: tuple[str, ...] = ()
    # How its `data` line computes it from other columns.
    derived: Expression | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """What it looks up in the data."""
        return self.columns or (self.source or self.name,)


@dataclass
class Dataset:
    """Checked float64 copies of the data, on named axes. Columns of labels hold positions."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # By object. An object that neither its declaration nor the data size is absent.
    sizes: dict[str, int] = field(default_factory=dict)
    coordinates: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    # By key, for a column of labels: the object that it indexes, or else the label that each code stands for.
    indexes: dict[str, str] = field(default_factory=dict)
    levels: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    # The columns that held dates, and now hold days since 1970.
    dated: list[str] = field(default_factory=list)
    # By object: what identifies each row, or in a panel its time, and the column that it came from, if any.
    # Coordinates may only number the rows.
    identities: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    identified_by: dict[str, str] = field(default_factory=dict)
    # By object, where its elements were rearranged: the user's own position of each, or −1.
    origins: dict[str, np.ndarray] = field(default_factory=dict)
    # The sequences whose spacing the program reads for itself, so that each label is one step.
    irregular: list[str] = field(default_factory=list)
    # By key, for a factor of a design matrix: the levels that it had in training.
    factors: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    # The factors that hold numbers, and so are numbers wherever they are bare.
    numeric_factors: tuple[str, ...] = ()
    # The knots and centres that params were trained with, each after the number of its reduction.
    constants: tuple[tuple[int, float], ...] = ()

    def __post_init__(self) -> None:
        # These serve only messages and caches, so they are no fields, and are neither compared nor saved.
        # By key, for a column whose rows were joined or laid out by label: where each came from.
        self.places: dict[str, Column] = {}
        # The keys that the program does not read, but that labelled or sized an axis.
        self.consulted: set[str] = set()

    def labels_on(self, objects: Iterable[str], needs: Iterable[Need]) -> dict[str, tuple[Label, ...]]:
        """What training on these objects must remember: their labels, unless they only number rows, and any levels."""
        ratings = {need.name: self.levels[need.name] for need in needs if need.categories and need.name in self.levels}
        labelled = {*self.indexes.values(), *(name for name, column in self.identified_by.items() if not column)}
        factors = {key: levels for key, levels in self.factors.items() if key in self.levels}
        return (
            ratings
            | factors
            | {name: self.coordinates[name] for name in objects if name in labelled & {*self.coordinates}}
        )

    def columns_of(self, need: Need) -> tuple[str, ...]:
        """The keys of a stack, in the order of their axis, which another stack of the same keys may have set."""
        listed = self.coordinates.get(object_of(self.axes[need.name][-1]), ())
        return tuple(map(str, listed)) if set(listed) == set(need.columns) else need.columns

    def labels_of(self, key: str) -> tuple[Label, ...]:
        """What the positions in a column stand for, if anything."""
        return self.levels.get(key) or self.coordinates.get(self.indexes.get(key, ""), ())


def object_of(axis: str) -> str:
    return axis.rstrip("'")


def names_read(needs: Sequence[Need]) -> list[str]:
    return list(dict.fromkeys(name for need in needs for name in need.names))


def object_named(name: str, objects: Mapping[str, Object]) -> Object:
    """An axis such as `"X.1"` has no declaration."""
    return objects.get(name) or Object(name, None)
