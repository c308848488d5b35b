"""What a program becomes once the shapes of its data are known: sites, terms, requirements and params."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from quivers import ir
from quivers.data import Label
from quivers.distributions import Distribution
from quivers.distributions.distribution import Side, UpTo
from quivers.errors import Span
from quivers.ir import Array, Axis, Node, const, host_call, iota
from quivers.ir.constants import in_numpy
from quivers.ir.functions import equal, where
from quivers.ir.ops import earlier
from quivers.ir.recurrences import Window

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Parameter


@dataclass(frozen=True)
class Reduction:
    """A value that consumed the objects `over`. A program makes its reductions in one order, whatever the data."""

    value: Array
    over: frozenset[str]
    # A sum or a product, and no summary such as a mean.
    is_total: bool


@dataclass(frozen=True)
class Held:
    """The `number`th reduction, given from outside on these axes. `is_partial` if new groups have no value yet."""

    number: int
    axes: tuple[str, ...]
    is_data: bool
    is_partial: bool

    @property
    def name(self) -> str:
        return f"reduction {self.number}"

    def replacing(self, node: Node, axes: ir.Axes) -> Node:
        given = (ir.data if self.is_data else ir.variable)(self.name, axes)
        return where(equal(given, given), given, node) if self.is_partial else given


@dataclass(frozen=True)
class Steps:
    axis: Axis
    groups: Node | None = None

    @property
    def rank(self) -> Node:
        """How many rows of its own group come before each row."""
        return iota(self.axis) if self.groups is None else self._of_groups(_rank_in_group)

    def earlier(self, lag: int) -> Node:
        """The row `lag` steps before each, or −1. A negative lag looks ahead."""
        if self.groups is not None:
            return self._of_groups(_earlier_in_group, Array(const(lag), ()))
        return earlier(self.axis, lag)

    def window(self, lags: Node) -> Node:
        """The same for each of several positive lags, on their axes."""
        if self.groups is not None:
            return self._of_groups(_earlier_in_group, Array(lags, lags.axes))
        return Window(self.axis, lags).index

    def _of_groups(self, function: Callable[..., Tensor], *others: Array) -> Node:
        assert self.groups is not None
        axes = (*(axis for other in others for axis in other.axes), self.axis)
        return host_call(function, None, [Array(self.groups, (self.axis,)), *others], axes)


@in_numpy
def _rank_in_group(groups: np.ndarray) -> np.ndarray:
    rows = groups.argsort(kind="stable")
    ordered, ranks = groups[rows], np.empty_like(rows)
    ranks[rows] = np.arange(len(rows)) - ordered.searchsorted(ordered)
    return ranks


@in_numpy
def _earlier_in_group(groups: np.ndarray, lag: np.ndarray) -> np.ndarray:
    rows = groups.argsort(kind="stable")
    ordered, wanted = groups[rows], np.arange(len(rows)) - lag.astype(int)[..., None]
    nearest = wanted.clip(0, len(rows) - 1)
    found = np.where((nearest == wanted) & (ordered[nearest] == ordered), rows[nearest], -1)
    return found[..., rows.argsort()]


@dataclass(frozen=True, eq=False)
class Site:
    """A random value. Its node is a variable of the site's name, unless it is observed and the data give it.

    An "index" is summed out. A "missing" site holds the gaps in observed data that some expression reads.
    """

    name: str
    kind: Literal["latent", "observed", "index", "missing"]
    value: Array
    distribution: Distribution
    span: Span
    # The axis that its `prev` steps along, and for an index the set that it ranges over.
    step_axis: Axis | None = None
    range: Axis | None = None
    # For an `observe` that reaches before the start: which rows it conditions on. For a latent: which are flat.
    first_rows: Node | None = None
    # For an `observe`: the flags of the rows that are censored in each way.
    censoring: Mapping[Side | UpTo, Node] = field(default_factory=dict)
    # For an `observe`: the log density of each value.
    log_density: Node | None = None
    # For a "missing" site: the observed one whose gaps it holds.
    imputes: str | None = None
    # For an `observe` of categories whose labels are numbers: those, in place of their positions.
    as_labelled: Node | None = None

    @property
    def censored(self) -> bool:
        return bool(self.censoring)

    @property
    def is_scored_in_full(self) -> bool:
        return self.first_rows is None and not self.censored

    @property
    def reads(self) -> frozenset[str]:
        """The variables that its distribution depends on."""
        return frozenset().union(*(node.free for node in self.distribution.inputs))


@dataclass(frozen=True)
class Term:
    """A part of the log density, to be summed over its axes. `site` names the latent whose prior or Jacobian it is."""

    array: Array
    span: Span | None
    site: str | None = None
    is_jacobian: bool = False

    @property
    def total(self) -> Node:
        return ir.total(self.array.node, self.array.axes)


@dataclass(frozen=True)
class Requirement:
    """A condition on `value`. It is an error if the data break it, and a density of zero if latents do."""

    holds: Node
    value: Node
    text: str
    span: Span | None
    # The key of the data, where `value` is exactly that column.
    key: str | None = None


@dataclass(eq=False)
class ParamState:
    """What every morphism that has one `param` shares. The first of them makes the tensor."""

    tensor: Parameter | None = None
    # By object: the labels that it was first given.
    labels: dict[str, tuple[Label, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Param:
    """A learnable point value: the variable, where it starts, and what holds it."""

    value: Array
    initial: Node
    state: ParamState
    span: Span
    # Finds it in a morphism, where it may have been replaced since it was declared.
    look_up: Callable[[Param], Tensor] | None = None

    @property
    def name(self) -> str:
        return self.value.node.attr

    @property
    def labels(self) -> dict[str, tuple[Label, ...]]:
        return self.state.labels

    @property
    def declared(self) -> Parameter:
        assert self.state.tensor is not None
        return self.state.tensor

    @property
    def tensor(self) -> Tensor:
        return self.look_up(self) if self.look_up else self.declared


@dataclass(eq=False)
class Model:
    sites: list[Site] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    # What must hold of the families' arguments, in every row whether it is scored or not.
    argument_conditions: list[Node] = field(default_factory=list)
    params: list[Param] = field(default_factory=list)
    lets: dict[str, Array] = field(default_factory=dict)
    returned: tuple[Array, ...] = ()
    scores: list[Term] = field(default_factory=list)
    # The scores that are marked as the log likelihood of their rows, by name.
    likelihoods: dict[str, Array] = field(default_factory=dict)
    # The latents that summaries leave out, and the `let`s that they show.
    auxiliary: set[str] = field(default_factory=set)
    parameters: list[str] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    # The numbers of those within a design matrix or a basis, such as knots, which trained params rely on.
    constants: set[int] = field(default_factory=set)
    # What each index node that `prev` made stands for. A window has its longest lag.
    lags: dict[Node, tuple[Steps, int]] = field(default_factory=dict)
    # By object: where it is first indexed by a computed number that may be meant as a label.
    computed_indices: dict[str, Span] = field(default_factory=dict)
    # By statement: the axis that its `prev` and `then` step along.
    stepping: dict[str, Axis] = field(default_factory=dict)

    def of_kind(self, *kinds: str) -> list[Site]:
        return [site for site in self.sites if site.kind in kinds]

    @property
    def named(self) -> dict[str, Array]:
        """Every site, `let`, `score` and `param`."""
        sites = {s.name: s.value if s.as_labelled is None else Array(s.as_labelled, s.value.axes) for s in self.sites}
        return sites | self.lets

    @property
    def reported(self) -> list[str]:
        """What a summary shows by default: latents, indices that a whole block shares, and `let`s that are marked."""
        shown = [s for s in self.of_kind("latent", "missing", "index") if s.kind != "index" or not s.value.axes]
        places = {site.name: place for place, site in enumerate(shown)}
        for name in self.parameters:  # It stands in for the first auxiliary latent that it reads.
            read = self.lets[name].node.free & self.auxiliary
            places[name] = min((places[each] for each in read), default=len(shown))
        return sorted((name for name in places if name not in self.auxiliary), key=places.__getitem__)

    @property
    def latents(self) -> list[Site]:
        return self.of_kind("latent", "missing")
