"""A `program` of a file, as a Kleisli morphism."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from quivers.data import Label
from quivers.dsl.declarations import Declarations
from quivers.dsl.expressions import evaluate_several
from quivers.dsl.headers import declared_axes
from quivers.dsl.labels import as_number
from quivers.dsl.scope import Context, Scope, all_statements
from quivers.dsl.statements import check_block
from quivers.errors import CheckError
from quivers.model.arrows import Arrow, fit
from quivers.model.builder import Builder
from quivers.model.model import Steps
from quivers.model.values import Value
from quivers.syntax import tree as s


class Definition(Arrow):
    def __init__(self, syntax: s.ProgramDefinition, file: Declarations) -> None:
        self.syntax, self.file, self.name = syntax, file, syntax.name.text
        self.statements = list(all_statements(syntax.body))
        self.span, self.length = syntax.name.span, len(self.statements)
        options = [option.value for statement in self.statements for option in statement.options]
        written = [statement.value for statement in self.statements] + options
        self.terms = sum(1 for expression in written if expression for _ in s.parts_of(expression))
        self.returns = next((statement for statement in self.statements if statement.keyword == "return"), None)
        names = [name.text for name in syntax.inputs]
        for position, name in enumerate(syntax.inputs):
            if name.text in names[:position] or name.text in file.objects:
                raise CheckError(f"`{name.text}` is already defined.", name.span)
        self.domain = file.space(syntax.domain, len(names) or None)
        if names and len(names) != len(self.domain.components):
            named = f"{len(names)} input{'s' * (len(names) > 1)}"
            message = f"`{self.name}` names {named}, but its domain `{self.domain}` has {len(self.domain.components)}."
            raise CheckError(message, syntax.domain.span, "Separate the inputs' types with `*`, as in `A * (B * C)`.")
        self.inputs = tuple(names) or (None,) * len(self.domain.components)
        self.codomain = file.space(syntax.codomain, self._returned_count())
        self.params = {
            statement.name: torch.nn.Parameter(torch.empty(0, dtype=torch.float64))
            for statement in self.statements
            if statement.keyword == "param"
        }
        self.param_labels: dict[str, dict[str, tuple[Label, ...]]] = {name: {} for name in self.params}

    def _returned_count(self) -> int:
        value = self.returns and self.returns.value
        if isinstance(value, s.Operation) and value.op == "tuple":
            return len(value.operands)
        for statement in self.statements:
            is_returned = isinstance(value, s.Name) and statement.name == value.text
            if is_returned and isinstance(statement.value, s.Call) and statement.value.name in self.file.arrows:
                return len(self.file.arrows[statement.value.name].codomain.components)
        return 1

    def declare(self, builder: Builder) -> None:
        self.file.declare(builder)

    def build(self, builder: Builder, prefix: str, inputs: Sequence[Value]) -> tuple[Value, ...]:
        named = {statement.name: statement for statement in reversed(self.statements) if statement.name}
        scope = Scope(builder, self.file, prefix, named, self.params, self.param_labels)
        scope.values.update((name, value) for name, value in zip(self.inputs, inputs, strict=True) if name)
        self._declare_observations(scope)
        check_block(scope, self.syntax.body)
        return self._returned(scope)

    def _declare_observations(self, scope: Scope) -> None:
        """A `let` may read the `prev` of data that are observed further down."""
        for statement in self.statements:
            if statement.keyword == "observe":
                need = scope.builder.need(scope.prefix + statement.name, statement.span)
                line = self.file.data.get(statement.name)
                need.observed, need.span, need.columns = True, statement.span, line.columns if line else ()
                try:
                    need.axes = declared_axes(self.file, statement)
                except CheckError:
                    scope.broken.add(statement.name)

    def _returned(self, scope: Scope) -> tuple[Value, ...]:
        if self.returns is None:
            if self.codomain.components:
                hint = "End it with `return`, or make its codomain `Unit`."
                raise CheckError(f"`{self.name}` returns nothing.", self.syntax.name.span, hint)
            return ()
        if self.returns is not self.syntax.body[-1]:
            raise CheckError("`return` must be the program's last statement, outside any block.", self.returns.span)
        components, span = self.codomain.components, self.returns.span
        axes = scope.builder.axes(components[0]) if len(components) == 1 else ()
        found = evaluate_several(
            Context(scope, self.returns, axes, Steps(axes[-1]) if axes else None), self.returns.value
        )
        values = found if isinstance(found, tuple) else (found,)
        if isinstance(found, Value) and found.text is not None:
            as_number(Context(scope, self.returns), found, span)
        if len(values) != len(components):
            count = f"{len(values)} value{'s' * (len(values) != 1)}"
            raise CheckError(f"This returns {count}, but the signature says `{self.codomain}`.", span)
        pairs = zip(values, components, strict=True)
        return tuple(fit(scope.builder, value, component, "The returned value", span) for value, component in pairs)
