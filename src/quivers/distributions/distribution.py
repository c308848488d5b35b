"""A family with its arguments, axes and options: what one statement of a program draws from or scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from quivers.distributions.conditions import Condition, is_evident
from quivers.distributions.drawing import Evaluate, Sampler
from quivers.distributions.family import Family
from quivers.distributions.law import Law
from quivers.distributions.ordered import Increasing
from quivers.distributions.supports import Support, is_known
from quivers.errors import CheckError
from quivers.ir import Axes, Node, total
from quivers.ir.functions import floor, where
from quivers.util import cached_property


@dataclass(frozen=True)
class Distribution:
    """`axes` are the value's, event last. `event` holds the axes of vector and matrix arguments.

    An argument may lack any axis, and may have others: those of summed-out indices.
    """

    family: Family
    arguments: dict[str, Node]
    axes: Axes
    event: Axes
    low: Node | None = None
    high: Node | None = None
    ordered: bool = False
    huge: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        name = self.family.name
        if self.family.event_rank and (self.bounds or self.ordered):
            option = "ordered" if self.ordered else "low" if self.low is not None else "high"
            raise CheckError(f"`{option}` applies to families of scalars, and `{name}` is not one")
        if not self.ordered:
            return
        if self.family.discrete:
            raise CheckError(f"`ordered` applies to continuous families, and `{name}` is discrete")
        if not self.axes:
            raise CheckError("`ordered` needs an axis to order along", hint="Declare one, as in `sample v : K <- ...`.")
        has_latents = not all(is_known(node, self.axes) for node in self.inputs)
        if self.family.proper and has_latents and not self.has_identical_components:
            raise CheckError(
                f"`ordered` components that differ along `{self.axes[-1]}` cannot take latent arguments",
                hint="The chance of their being in order is unknown. Give all components the same arguments.",
            )

    @cached_property
    def law(self) -> Law:
        return self.family.law(self.arguments, self.event, self.huge)

    @property
    def bounds(self) -> list[Node]:
        return [bound for bound in (self.low, self.high) if bound is not None]

    @property
    def inputs(self) -> list[Node]:
        return [*self.arguments.values(), *self.bounds]

    @property
    def has_identical_components(self) -> bool:
        return not any(self.axes[-1] in node.axes for node in self.inputs)

    @property
    def batch_axes(self) -> Axes:
        """The axes of the log density."""
        return self.axes[: len(self.axes) - self.family.event_rank - self.ordered]

    @cached_property
    def support(self) -> Support:
        if self.ordered:
            return Increasing(self.axes, self.law.interval(self.axes, self.low, self.high))
        return self.law.support(self.axes, self.low, self.high)

    @cached_property
    def conditions(self) -> list[Condition]:
        """What must hold of the arguments and bounds, less what is evident."""
        conditions = self.law.conditions()
        if self.bounds:
            each = self.law.interval(self.axes, self.low, self.high)
            has_room = -floor(-each.low) <= each.high if self.family.discrete else each.low < each.high
            text = f"the bounds must leave some values that `{self.family.name}` can take"
            order = ", with `low` below `high`" if len(self.bounds) == 2 else ""
            conditions.append(Condition(has_room, self.bounds[0], text + order))
        return [condition for condition in conditions if not is_evident(condition.holds)]

    def log_density(self, x: Node, *, inside: bool = False, present: Node | None = None) -> Node:
        """`inside` promises that `x` is in the support. `present` marks the components that are not missing."""
        if present is not None:
            x = where(present, x, 0.0)
            density = self.law.log_marginal(x, present)
        elif self.family.categories and not inside:
            density = self.log_component_density(where(self.support.contains(x), x, 0.0))  # it serves as an index
        else:
            density = self.log_component_density(x)
        if self.ordered:
            density = total(density, self.axes[-1:])
            if self.family.proper and self.has_identical_components:
                density += math.lgamma(self.axes[-1].size + 1)
        return density if inside else where(self.support.contains(x), density, -math.inf)

    def log_component_density(self, x: Node) -> Node:
        """Truncated but not ordered, for `x` in the support."""
        density = self._bounded_law.log_density(x)
        return density - self._log_kept if self.bounds and self.family.proper else density

    def log_tail(self, x: Node, upper: bool) -> Node:
        """log P(X > x) if `upper`, else log P(X ≤ x). It takes no account of `ordered`."""
        if self.family.event_rank or not self.family.proper:
            raise CheckError(f"`{self.family.name}` has no tail probabilities, so it cannot be censored")
        low, high = self._open_low, self.high
        if not self.bounds:
            x = self.law.canonical(x)
            return self.law.log_mass(x, None) if upper else self.law.log_mass(None, x)
        if upper:
            return self._bounded_law.log_mass(x if low is None else where(x < low, low, x), high) - self._log_kept
        return self._bounded_law.log_mass(low, x if high is None else where(x > high, high, x)) - self._log_kept

    @property
    def _open_low(self) -> Node | None:
        """The greatest value that `low` cuts off."""
        return -floor(-self.low) - 1.0 if self.low is not None and self.family.discrete else self.low

    @cached_property
    def _bounded_law(self) -> Law:
        return self.law if self.high is None else self.law.up_to(self.high)

    @cached_property
    def _log_kept(self) -> Node:
        return self._bounded_law.log_mass(self._open_low, self.high)

    def map(self, function: Callable[[Node], Node], axes: Axes) -> Distribution:
        """The same over other nodes and value axes."""
        low, high = (None if bound is None else function(bound) for bound in (self.low, self.high))
        arguments = {name: function(node) for name, node in self.arguments.items()}
        return replace(self, arguments=arguments, axes=axes, low=low, high=high)

    def draw(self, evaluate: Evaluate, count: int) -> Tensor:
        """Values of shape (count, *axes), from torch's global generator."""
        return Sampler(self, evaluate, count).draw()
