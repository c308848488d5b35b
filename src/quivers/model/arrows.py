"""Kleisli morphisms, their signatures, and the ways to combine them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from quivers import ir
from quivers.data import Object
from quivers.errors import CheckError, Span, raise_all
from quivers.model.builder import Builder
from quivers.model.exogenous import exogenous, expect_axes
from quivers.model.limits import MAX_CALL_DEPTH, MAX_CALLS, MAX_STATEMENTS, MAX_TERMS, TooLong
from quivers.model.marginalize import Elimination
from quivers.model.values import Value, spell


@dataclass(frozen=True)
class Space:
    """One side of a signature: for each value, the axes that it may have. `Unit` has no values."""

    components: tuple[tuple[str, ...], ...]
    # The objects that it names, with their declared sizes.
    sizes: tuple[tuple[str, int | None], ...] = field(default=(), compare=False)

    def __mul__(self, other: Space) -> Space:
        return Space(self.components + other.components, self.sizes + other.sizes)

    def __repr__(self) -> str:
        several = len(self.components) > 1
        parts = (f"({spell(axes)})" if several and len(axes) > 1 else spell(axes) for axes in self.components)
        return " * ".join(parts) or "Unit"


class Arrow(ABC):
    name: str
    domain: Space
    codomain: Space
    # For each component of the domain, the name under which it is read, if it is.
    inputs: tuple[str | None, ...]
    span: Span | None = None
    # How many programs it combines, and how many statements and terms it has of its own.
    width, length, terms = 1, 0, 0

    @abstractmethod
    def build(self, builder: Builder, prefix: str, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Add its sites to the model, with `prefix` before their names, and give what it returns."""

    @abstractmethod
    def declare(self, builder: Builder) -> None:
        """Make its objects known."""

    @property
    def signature(self) -> str:
        return f"{self.name} : {self.domain} -> {self.codomain}"

    def call(self, builder: Builder, prefix: str, inputs: Sequence[Value], span: Span | None) -> tuple[Value, ...]:
        """`build`, with the arguments checked against the domain."""
        if self in builder.callers:
            raise CheckError(f"`{self.name}` calls itself.", span, "Write a recurrence with `prev` instead.")
        if len(builder.callers) >= MAX_CALL_DEPTH:
            raise TooLong(f"Programs call each other more than {MAX_CALL_DEPTH} deep.", span)
        builder.calls += 1
        builder.statements += self.length
        builder.terms += self.terms
        if builder.calls > MAX_CALLS or builder.statements > MAX_STATEMENTS or builder.terms > MAX_TERMS:
            raise TooLong.at(span or self.span)
        self.declare(builder)
        fitted = [
            value if name is None else fit(builder, value, axes, f"The input `{name}` of `{self.name}`", span)
            for value, axes, name in zip(inputs, self.domain.components, self.inputs, strict=True)
        ]
        builder.callers.append(self)
        try:
            return self.build(builder, prefix, fitted)
        finally:
            builder.callers.pop()


def fit(builder: Builder, value: Value, component: tuple[str, ...], what: str, span: Span | None) -> Value:
    """A value that crosses a signature, which may lack some of the axes there but have no others."""
    allowed = builder.axes(component)
    builder.settle(value, allowed)
    if not set(value.axes) <= set(allowed):
        raise CheckError(f"{what} lies on `{spell(value.axes)}`, but the signature says `{spell(component)}`.", span)
    if value.reach:
        raise CheckError(f"{what} reads `prev` before the first row.", span, "Give the first row with `then`.")
    return replace(value, axes=tuple(axis for axis in allowed if axis in value.axes), implied=allowed, uses=())


class Identity(Arrow):
    def __init__(self, space: Space) -> None:
        self.name, self.domain, self.codomain = "identity", space, space
        self.inputs = ("x",) * len(space.components)

    def declare(self, builder: Builder) -> None:
        for name, size in self.domain.sizes:
            builder.declare(Object(name, size))

    def build(self, builder: Builder, prefix: str, inputs: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(inputs)


class _Combination(Arrow):
    """Sites keep their names, so the order of bracketing cannot show in them."""

    def __init__(self, left: Arrow, right: Arrow, operator: str, span: Span | None) -> None:
        self.width = left.width + right.width
        if self.width > MAX_CALLS:
            raise TooLong.at(span)
        self.parts: list[Arrow] = [
            part for side in (left, right) for part in (side.parts if isinstance(side, type(self)) else [side])
        ]
        self.name, self.span = f"{left.name} {operator} {right.name}", span

    def declare(self, builder: Builder) -> None:
        for part in self.parts:
            part.declare(builder)


class Composition(_Combination):
    """`first >> second`: what the first returns is the input of the second."""

    def __init__(self, first: Arrow, second: Arrow, span: Span | None = None) -> None:
        super().__init__(first, second, ">>", span)
        if not _accepts(second, first.codomain):
            gives, takes = f"`{first.name}` gives `{first.codomain}`", f"`{second.name}` takes `{second.domain}`"
            raise CheckError(f"These programs do not compose: {gives}, but {takes}.", span)
        self.domain, self.codomain = first.domain, second.codomain
        # An identity passes its input on, so it reads only what the next program does.
        self.inputs = second.inputs if isinstance(first, Identity) and first.domain == second.domain else first.inputs

    def build(self, builder: Builder, prefix: str, inputs: Sequence[Value]) -> tuple[Value, ...]:
        values = tuple(inputs)
        for part in self.parts:
            values = part.call(builder, prefix, values if any(part.inputs) else unread(part), self.span)
        return values


class Product(_Combination):
    """`left @ right`: both at once, each on its own part of the input."""

    def __init__(self, left: Arrow, right: Arrow, span: Span | None = None) -> None:
        super().__init__(left, right, "@", span)
        self.domain, self.codomain = left.domain * right.domain, left.codomain * right.codomain
        self.inputs = left.inputs + right.inputs

    def build(self, builder: Builder, prefix: str, inputs: Sequence[Value]) -> tuple[Value, ...]:
        remaining = iter(inputs)
        shares = [[next(remaining) for _ in part.inputs] for part in self.parts]
        pairs = zip(self.parts, shares, strict=True)
        return tuple(value for part, share in pairs for value in part.call(builder, prefix, share, self.span))


def _accepts(arrow: Arrow, given: Space) -> bool:
    wanted = arrow.domain.components
    if not any(arrow.inputs):
        return {axis for axes in given.components for axis in axes} <= {axis for axes in wanted for axis in axes}
    pairs = zip(given.components, wanted, strict=False)
    return len(given.components) == len(wanted) and all(set(have) <= set(want) for have, want in pairs)


def unread(arrow: Arrow) -> list[Value]:
    """Placeholders for inputs that nothing reads."""
    return [Value(ir.const(0.0))] * len(arrow.inputs)


def input_keys(arrow: Arrow) -> list[str | None]:
    """The key under which each input joins the data. No program can spell one."""
    several = sum(map(bool, arrow.inputs)) > 1
    return [name and (f"input {n} ({name})" if several else f"input {name}") for n, name in enumerate(arrow.inputs, 1)]


def build_model(arrow: Arrow, builder: Builder) -> None:
    """Build the arrow as the whole model, with its inputs read from the data. All errors are raised as one."""
    arrow.declare(builder)
    inputs = unread(arrow)
    for position, key in enumerate(input_keys(arrow)):
        if key:
            inputs[position] = exogenous(builder, key, None)
    with builder.noting_errors():
        builder.model.returned = tuple(value.array for value in arrow.call(builder, "", inputs, None))
    if builder.surveying:
        expect_axes(builder)
        builder.note_data_lines()
    raise_all(builder.errors)


def survey_of(arrow: Arrow) -> Builder:
    """Check it before there are data: this raises every error, and finds what each data name must look like."""
    builder = first = Builder()
    try:
        build_model(arrow, builder)
    except CheckError:
        if not (first.listed_sizes and first.errors):
            raise
    if first.errors:  # What came before a list had a stand-in for its size, which may be the only fault.
        builder = Builder()
        builder.listed_sizes = first.listed_sizes
        build_model(arrow, builder)
    Elimination(builder.model)  # for its errors
    return builder
