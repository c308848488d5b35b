"""What a program becomes once the shapes of its data are known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor
from torch.nn import Parameter

from quivers.data import Label
from quivers.distributions import Distribution
from quivers.errors import Span
from quivers.ir import Array, Axis, Node
from quivers.model.reductions import Reduction
from quivers.model.steps import Steps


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
    # For an `observe` that reaches before the start: which rows it conditions on.
    first_rows: Node | None = None
    censored: bool = False
    # For an `observe`: the log density of each value.
    terms: Node | None = None
    # For an `observe` of categories whose labels are numbers: those, in place of their positions.
    as_labelled: Node | None = None

    @property
    def is_scored_in_full(self) -> bool:
        return self.first_rows is None and not self.censored

    @property
    def reads(self) -> frozenset[str]:
        """The variables that its distribution depends on."""
        return frozenset().union(*(node.free for node in self.distribution.inputs))


@dataclass(frozen=True)
class Factor:
    """Terms of the log density, to be summed over their axes. `site` names the latent whose prior they are."""

    terms: Array
    span: Span
    site: str | None = None


@dataclass(frozen=True)
class Requirement:
    """A condition on `value`. It is an error if the data break it, and a density of zero if latents do."""

    holds: Node
    value: Node
    text: str
    span: Span
    # The key of the data, where `value` is exactly that column.
    key: str | None = None


@dataclass(frozen=True)
class Param:
    """A learnable point value: the variable, where it starts, and the tensor that holds it."""

    value: Array
    initial: Node
    declared: Parameter
    span: Span
    # By object: the labels that it was first given. Every morphism that has the param shares this dict.
    labels: dict[str, tuple[Label, ...]]
    # Finds it in a morphism, where it may have been replaced since it was declared.
    look_up: Callable[[Param], Tensor] | None = None

    @property
    def tensor(self) -> Tensor:
        return self.look_up(self) if self.look_up else self.declared


@dataclass(eq=False)
class Model:
    sites: list[Site] = field(default_factory=list)
    factors: list[Factor] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    params: list[Param] = field(default_factory=list)
    lets: dict[str, Array] = field(default_factory=dict)
    returned: tuple[Array, ...] = ()
    scores: list[Factor] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    # What each index node that `prev` made stands for.
    lags: dict[Node, tuple[Steps, int]] = field(default_factory=dict)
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
    def latents(self) -> list[Site]:
        return self.of_kind("latent", "missing")
