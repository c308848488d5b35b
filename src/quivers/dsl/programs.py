"""The `program`s of a file: those that are Kleisli morphisms by themselves, and those generic in their axes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from quivers.data.sizes import Size
from quivers.dsl.axes import as_number, refuse_reach
from quivers.dsl.declare import Context, Declarations, Scope
from quivers.dsl.expressions import evaluate_several
from quivers.dsl.functions import Inlined
from quivers.dsl.statements import check_block, declared_axes
from quivers.errors import CheckError
from quivers.ir import Axes
from quivers.model.arrows import Arrow, Space, fit
from quivers.model.builder import AlreadyReported, Builder
from quivers.model.limits import MAX_STATEMENTS, TooLong
from quivers.model.model import ParamState, Steps
from quivers.model.values import Value
from quivers.syntax import tree as s
from quivers.syntax.tree import all_statements
from quivers.util import cached_property


class Body:
    """A program's statements, and the `param`s that all its calls share."""

    def __init__(self, syntax: s.ProgramDefinition) -> None:
        self.statements = list(all_statements(syntax.body))
        self.params = {each.name: ParamState() for each in self.statements if each.keyword == "param"}

    def _scope(self, builder: Builder, file: Declarations, prefix: str, body: Sequence[s.Statement]) -> Scope:
        named = {statement.name: statement for statement in reversed(list(all_statements(body))) if statement.name}
        return Scope(builder, file, prefix, named, self.params)


def _check_body(scope: Scope, body: Sequence[s.Statement]) -> None:
    # A `let` may read the `prev` of data that are observed further down.
    for statement in all_statements(body):
        if statement.keyword == "observe":
            need = scope.builder.need(scope.prefix + statement.name, statement.span)
            line = scope.file.data.get(statement.name)
            need.observed, need.span, need.columns = True, statement.span, line.columns if line else ()
            try:
                need.axes = declared_axes(scope.file, statement)
            except CheckError:
                scope.broken.add(statement.name)
    check_block(scope, body)


def _return_of(body: Sequence[s.Statement]) -> s.Statement | None:
    return next((statement for statement in all_statements(body) if statement.keyword == "return"), None)


def _returned(scope: Scope, body: Sequence[s.Statement], axes: Axes) -> tuple[Value, ...]:
    """`axes` are where its lists and `prev`s lie."""
    if (returns := _return_of(body)) is None:
        return ()
    if returns is not body[-1]:
        raise CheckError("`return` must be the program's last statement, outside any block.", returns.span)
    context = Context(scope, returns, axes, Steps(axes[-1]) if axes else None)
    found = evaluate_several(context, returns.value)
    if isinstance(found, Value) and found.text is not None:
        as_number(context, found, returns.span)
    return found if isinstance(found, tuple) else (found,)


class Definition(Body, Arrow):
    """A program with a signature, or with no inputs."""

    def __init__(self, syntax: s.ProgramDefinition, file: Declarations) -> None:
        super().__init__(syntax)
        self.syntax, self.file, self.name = syntax, file, syntax.name.text
        self.span, self.length = syntax.name.span, len(self.statements)
        options = [option.value for statement in self.statements for option in statement.options]
        written = [statement.value for statement in self.statements] + options
        written += [statement.transform for statement in self.statements]
        self.terms = sum(1 for expression in written if expression for _ in s.parts_of(expression))
        self.returns = _return_of(syntax.body)
        names = [parameter.name for parameter in syntax.parameters]
        for position, parameter in enumerate(syntax.parameters):
            if parameter.name in names[:position] or parameter.name in file.objects:
                raise CheckError(f"`{parameter.name}` is already defined.", parameter.span)
            if extra := parameter.type or parameter.default:
                hint = "Leave the signature out, which makes the program generic."
                raise CheckError(
                    "The inputs of a program with a signature take no types or defaults.", extra.span, hint
                )
        self.domain = file.space(syntax.domain, len(names) or None) if syntax.domain else Space(())
        if syntax.domain and names and len(names) != len(self.domain.components):
            named = f"{len(names)} input{'s' * (len(names) > 1)}"
            message = f"`{self.name}` names {named}, but its domain `{self.domain}` has {len(self.domain.components)}."
            raise CheckError(message, syntax.domain.span, "Separate the inputs' types with `*`, as in `A * (B * C)`.")
        self.inputs = tuple(names) or (None,) * len(self.domain.components)
        if syntax.codomain:
            self.codomain = file.space(syntax.codomain, self._returned_count())

    @cached_property
    def codomain(self) -> Space:  # type: ignore[override]
        """Without a signature, it is what a survey returns. Errors are left to the check of the whole program."""
        builder = Builder()
        values: tuple[Value, ...] = ()
        with suppress(CheckError, AlreadyReported):
            values = self.call(builder, "", (), None) if self.returns else ()
        names = dict.fromkeys(axis.name for value in values for axis in value.axes)
        sizes = tuple((name, builder.survey.objects[name].size) for name in names)
        return Space(tuple(tuple(map(str, value.axes)) for value in values), sizes)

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
        body = self.syntax.body
        scope = self._scope(builder, self.file, prefix, body)
        scope.values.update((name, value) for name, value in zip(self.inputs, inputs, strict=True) if name)
        _check_body(scope, body)
        if self.syntax.codomain:
            return self._fitted(scope)
        values = _returned(scope, body, ())
        for value in values:
            builder.settle(value, value.axes, declared=False)
        return values

    def _fitted(self, scope: Scope) -> tuple[Value, ...]:
        """What it returns, held to its signature."""
        components = self.codomain.components
        if self.returns is None:
            if components:
                hint = "End it with `return`, or leave its signature out."
                raise CheckError(f"`{self.name}` returns nothing.", self.syntax.name.span, hint)
            return ()
        axes, span = scope.builder.axes(components[0]) if len(components) == 1 else (), self.returns.span
        values = _returned(scope, self.syntax.body, axes)
        if len(values) != len(components):
            count = f"{len(values)} value{'s' * (len(values) != 1)}"
            raise CheckError(f"This returns {count}, but the signature says `{self.codomain}`.", span)
        pairs = zip(values, components, strict=True)
        return tuple(fit(scope.builder, value, component, "The returned value", span) for value, component in pairs)


class Generic(Body, Inlined):
    """A program with parameters and no signature. Each call gives it its own axes."""

    syntax: s.ProgramDefinition

    def __init__(self, syntax: s.ProgramDefinition, file: Declarations) -> None:
        Body.__init__(self, syntax)
        Inlined.__init__(self, syntax, file)

    def call(self, context: Context, call: s.Call) -> tuple[Value, ...]:
        builder, arguments = context.builder, self._arguments(context, call)
        for argument in arguments.values():
            if isinstance(argument.value, Value):
                refuse_reach(context, argument.value.reach)
        builder.statements += len(self.statements)
        if builder.statements > MAX_STATEMENTS:
            raise TooLong.at(call.span)
        with self._counted(builder, call.span):
            syntax, prefix = s.called_from(self.syntax, call.span), f"{context.scope.prefix}{context.statement.name}."
            scope = self._scope(builder, self._own_file(context.scope.file), prefix, syntax.body)
            self._bind(replace(context, scope=scope), syntax.parameters, arguments, call.span)
            _check_body(scope, syntax.body)
            values = _returned(scope, syntax.body, context.axes)
        refuse_reach(context, max((value.reach for value in values), default=0))
        return values

    def _name_for(self, context: Context, name: str, size: Size) -> str:
        """It belongs to this call alone, and is named as its sites are."""
        return context.builder.unique(context.scope.prefix + name)
