"""What a program asks of its data, and what it gets back.

Axes are spelt as in source here: `"Obs"`, or `"Obs'"` for the primed copy, which shares its object's size.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from quivers.data.column import Column
from quivers.errors import Span

Label = int | str


@dataclass
class Object:
    """A finite set that axes range over."""

    name: str
    size: int | None
    span: Span | None = None
    # Why data may not cover only its first elements, such as "carries the latent `z`".
    must_be_whole: str | None = None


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
    # The object that its values index into.
    indexes: str | None = None
    # For `data X : Obs * Coef = [age, income]`: the keys stacked along the last axis.
    columns: tuple[str, ...] = ()
    # Dimensions beyond `expected` get axes of their own, such as `"X.1"` for the second, because a host
    # function or a reduction without a named axis consumes them.
    takes_extra_axes: bool = False
    # Only tells rows apart, as in `[by=g]`: any labels will do, and become codes.
    groups: bool = False
    # How many first rows an `observe` conditions on. Simulation may be given only those.
    first_rows: int = 0
    # The program's own names, of which a missing key may be a misspelling.
    similar: tuple[str, ...] = ()


@dataclass
class Dataset:
    """Checked float64 copies of the data, on named axes. Index columns hold positions."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # By object. An object that neither its declaration nor the data size is absent.
    sizes: dict[str, int] = field(default_factory=dict)
    coordinates: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    # By key, for a column that only tells rows apart: the label that each code stands for.
    groups: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    # The columns that held dates, and now hold days since 1970.
    dated: list[str] = field(default_factory=list)
    # By object: how many training rows come before the user's own.
    offsets: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # By key, for a column whose rows were joined or laid out by label: where each came from. It serves only
        # messages, so it is no field, and is neither compared nor saved.
        self.places: dict[str, Column] = {}
