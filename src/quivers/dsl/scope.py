"""The names that a statement can see, and where in its program an expression stands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch.nn import Parameter

from quivers import ir
from quivers.data import Label
from quivers.dsl.declarations import Declarations
from quivers.errors import CheckError, Span
from quivers.ir import Axes, Axis
from quivers.model import exogenous
from quivers.model.builder import AlreadyReported, Builder
from quivers.model.model import Steps
from quivers.model.values import Value
from quivers.syntax import tree as s


@dataclass
class Scope:
    """One call of one program."""

    builder: Builder
    file: Declarations
    prefix: str
    statements: dict[str, s.Statement]
    params: Mapping[str, Parameter]
    param_labels: Mapping[str, dict[str, tuple[Label, ...]]]
    values: dict[str, Value | tuple[Value, ...]] = field(default_factory=dict)
    broken: set[str] = field(default_factory=set)
    # Indices whose block has ended, by the name of their variable.
    summed_out: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Context:
    scope: Scope
    statement: s.Statement
    axes: Axes = ()
    steps: Steps | None = None
    # The values that are being defined, which it may read through `prev`.
    own: Mapping[str, Value] = field(default_factory=dict)
    # Where a list lies, if not on the last of `axes`. With `lists_are_free`, it brings an axis of its own.
    event: Axes = ()
    lists_are_free: bool = False
    uniform: Value | None = None
    in_prev: bool = False

    @property
    def builder(self) -> Builder:
        return self.scope.builder

    def axis_for(self, length: int) -> Axis:
        """An axis for a list that no object describes."""
        return self.builder.axis(f"FinSet {length}")

    def within_row(self) -> Context:
        """An operand of `then` describes one row, so a list in it lies on another axis if there is one."""
        step = (self.steps.axis,) if self.steps and self.steps.axis in self.axes else ()
        return replace(self, axes=(*step, *ir.without(self.axes, step)))

    def stepping(self, word: str, span: Span) -> Steps:
        if self.steps is None:
            keyword, name = self.statement.keyword, self.statement.name
            fix = (
                "`[over=Step]`" if keyword == "marginalize" else f"`{keyword if name else 'let'} {name or 'v'} : Step`"
            )
            raise CheckError(f"`{word}` has no axis to step along.", span, f"Declare one, as in {fix}.")
        self.builder.model.stepping[self.scope.prefix + (self.statement.name or "return")] = self.steps.axis
        return self.steps

    def look_up(self, name: s.Name) -> Value | tuple[Value, ...]:
        scope, text = self.scope, name.text
        if self.in_prev and text in self.own:
            return self.own[text]
        if text in scope.values:
            return self._visible(name)
        if text in scope.broken:
            raise AlreadyReported
        if text in scope.statements:
            return self._not_yet_defined(name, scope.statements[text])
        if text in scope.file.objects:
            axis = self.builder.axis(text)
            return Value(ir.iota(axis), (axis,), ranges=text)
        if text == "uniform" and self.uniform:
            return self.uniform
        if text in scope.file.aliases:
            raise CheckError(f"`{text}` is not a single axis, so it has no positions.", name.span)
        need = self.builder.need(text, name.span)
        need.similar = tuple(scope.statements)
        if line := scope.file.data.get(text):
            need.axes, need.columns = line.axes, line.columns
        return exogenous.exogenous(self.builder, text, name.span)

    def _visible(self, name: s.Name) -> Value | tuple[Value, ...]:
        found = self.scope.values[name.text]
        whole = self.statement.value
        # Handing data back reads none of them, so their gaps stay gaps.
        is_handed_back = self.statement.keyword == "return" and (
            name is whole or (isinstance(whole, s.Operation) and whole.op == "tuple" and name in whole.operands)
        )
        for value in found if isinstance(found, tuple) else [found]:
            if value.column and self.builder.surveying and not is_handed_back:
                self.builder.survey.read.add(value.column.key)
            for variable in sorted(value.node.free & self.scope.summed_out.keys()):
                if self.statement.keyword != "return":
                    index = self.scope.summed_out[variable]
                    what = f"`{index}`" if name.text == index else f"`{name.text}` depends on `{index}`, which"
                    hint = "Indent this statement into that block."
                    raise CheckError(f"{what} is summed out at the end of its block.", name.span, hint)
        return found

    def _not_yet_defined(self, name: s.Name, statement: s.Statement) -> Value:
        text, key = name.text, self.scope.prefix + name.text
        if statement.keyword == "observe":
            return replace(exogenous.exogenous(self.builder, key, name.span), early=frozenset([key]))
        if statement is self.statement:
            hint = f"A recurrence reads `prev({text})`. To transform data, give the result a new name."
            raise CheckError(f"`{text}` is defined in terms of itself.", name.span, hint)
        hint = "Move this statement below."
        if self.in_prev:
            hint = f"Read `prev({text})` in the statement of `{text}` itself, or below it."
        raise CheckError(f"`{text}` is used before it is defined, on line {statement.span.line}.", name.span, hint)


def all_statements(body: Sequence[s.Statement]) -> Iterator[s.Statement]:
    for statement in body:
        yield statement
        yield from all_statements(statement.body)
