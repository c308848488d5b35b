"""The file's own `function`s, and how they and generic programs take their arguments.

A call is checked by checking the body again, on the values and objects that it is given.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from quivers import ir
from quivers.data import Object
from quivers.data.sizes import Size
from quivers.dsl.axes import conformed, sparing
from quivers.dsl.declare import Context, Declarations, Scope, Spellings
from quivers.dsl.expressions import axes_named, evaluate_several, names_axes
from quivers.dsl.sizes import declared_size, sized_object
from quivers.dsl.statements import let_values
from quivers.errors import CheckError, Span, nearest, raise_all
from quivers.ir import Axis
from quivers.model.builder import Builder
from quivers.model.limits import MAX_CALL_DEPTH, MAX_TERMS, TooLong
from quivers.model.values import Value
from quivers.syntax import tree as s


@dataclass(frozen=True)
class Argument:
    """What a parameter is given. An object is both its positions and an axis, and a product of objects is only axes."""

    span: Span
    value: Value | tuple[Value, ...] | None
    axes: Spellings | None = None
    # It is the value that the caller's statement is defining, which only `prev` may read.
    own: Value | None = None
    # For a parameter that is an object: the size of a new one.
    size: Size | None = None
    # A list and where it was written. It is evaluated once its parameter's axes are known.
    unplaced: tuple[Context, s.Expression] | None = None


class Inlined:
    """A function or a generic program."""

    def __init__(self, syntax: s.FunctionDefinition | s.ProgramDefinition, file: Declarations) -> None:
        self.syntax, self.file, self.name = syntax, file, syntax.name.text
        self.parameters = {parameter.name: parameter for parameter in syntax.parameters}
        parts = list(s.walk(syntax))
        self.terms = len(parts)
        self._read = {part.text for part in parts if isinstance(part, s.Name)}
        for parameter in syntax.parameters:
            if self.parameters[parameter.name] is not parameter:
                raise CheckError(f"`{parameter.name}` is already defined.", parameter.span)

    def _arguments(self, context: Context, call: s.Call) -> dict[str, Argument]:
        self._check_count(len(call.arguments), call.span)
        written = dict(zip(self.parameters, call.arguments, strict=False))
        for keyword in call.keywords:
            if keyword.name not in self.parameters:
                hint = nearest(keyword.name, self.parameters) or self._form()
                raise CheckError(f"`{self.name}` has no parameter `{keyword.name}`.", keyword.span, hint)
            if keyword.name in written:
                raise CheckError(f"`{self.name}` is given `{keyword.name}` twice.", keyword.span)
            assert keyword.value is not None
            written[keyword.name] = keyword.value
        given = {name: _argument(context, self.parameters[name], each) for name, each in written.items()}
        # An object that is passed beside a data name, as a basis is beside a predictor, is not one of its axes.
        objects = context.builder.axes(tuple(axis for each in given.values() for axis in each.axes or ()))
        others = ir.without(objects, context.axes)
        return {
            name: replace(each, value=sparing(each.value, others)) if isinstance(each.value, Value) else each
            for name, each in given.items()
        }

    def _check_count(self, count: int, span: Span) -> None:
        if count > (most := len(self.parameters)):
            message = f"`{self.name}` takes {most} argument{'s' * (most != 1)}, but is given {count}."
            raise CheckError(message, span, self._form())

    def _form(self) -> str:
        names = (name + "=..." * bool(parameter.default) for name, parameter in self.parameters.items())
        return f"The form is `{self.name}({', '.join(names)})`."

    @contextmanager
    def _counted(self, builder: Builder, span: Span) -> Iterator[None]:
        """Hold the call to the limits on a program's size."""
        if self in builder.callers:
            raise CheckError(f"`{self.name}` calls itself.", span, "Write a recurrence with `prev` instead.")
        if len(builder.callers) >= MAX_CALL_DEPTH:
            raise TooLong(f"Calls are nested more than {MAX_CALL_DEPTH} deep.", span)
        builder.terms += self.terms
        if builder.terms > MAX_TERMS:
            raise TooLong.at(span)
        builder.callers.append(self)
        try:
            yield
        except RecursionError:
            raise TooLong("Written out, this is nested too deeply.", span, "Name its parts with `let`.") from None
        finally:
            builder.callers.pop()

    def _own_file(self, caller: Declarations) -> Declarations:
        """Its file as one call sees it. Parameters hide the file's names, and may stand for the caller's objects."""
        file, hidden = self.file, self.parameters
        return replace(
            file,
            objects={name: each for name, each in file.objects.items() if name not in hidden},
            aliases={name: each for name, each in file.aliases.items() if name not in hidden},
            data={name: each for name, each in file.data.items() if name not in hidden},
            borrowed={*file.objects, *caller.objects, *caller.borrowed},
        )

    def _bind(
        self, context: Context, parameters: Sequence[s.Parameter], arguments: Mapping[str, Argument], span: Span
    ) -> dict[str, Value]:
        """Put the arguments in the callee's scope, and give those that only `prev` may read."""
        scope, own = context.scope, {}
        for parameter in parameters:
            name = parameter.name
            if name in arguments:
                argument = arguments[name]
            elif parameter.default:
                argument = _argument(context, parameter, parameter.default)
            else:
                raise CheckError(f"`{self.name}` needs the argument `{name}`.", span, self._form())
            if _is_object(parameter):
                argument = self._as_object(context, name, argument)
            elif parameter.type:
                argument = self._typed(context, parameter.type, name, argument)
            if argument.axes is not None:
                scope.file.aliases[name] = argument.axes
            if argument.value is not None:
                scope.values[name] = argument.value
            if argument.own:
                own[name], scope.statements[name] = argument.own, context.statement
            if name not in self._read and isinstance(argument.value, Value):
                scope.builder.settle(argument.value, context.axes, declared=False)
        return own

    def _as_object(self, context: Context, name: str, argument: Argument) -> Argument:
        """A size stands for a new object."""
        if argument.axes is not None:
            return argument
        if argument.size is None:
            message = f"The `{name}` of `{self.name}` must be an object, or its size as a whole number from 1."
            raise CheckError(message, argument.span)
        builder = context.builder
        builder.declare(
            new := sized_object(
                self._name_for(context, name, argument.size), argument.size, builder.survey.objects, argument.span
            )
        )
        context.scope.file.borrowed.add(new.name)
        return _positions(builder.axis(new.name), argument.span)

    def _name_for(self, context: Context, name: str, size: Size) -> str:
        """Nothing outside a function lies on its own axis, so calls of one size share it."""
        return f"{self.name}.{name}({size})".replace("/", "over")  # NetCDF has no slash in a name.

    def _typed(self, context: Context, type: s.Type, name: str, argument: Argument) -> Argument:
        """`x : A` lies on at most `A`. If `A` is a new name, it stands for the axes that `x` has."""
        file, value, [first, *others] = context.scope.file, argument.value, type.factors
        is_new = isinstance(first, s.TypeName) and not others and first.size is None and not file.is_type(first.name)
        if argument.unplaced:
            caller, expression = argument.unplaced
            event = caller.event if is_new else context.builder.axes(file.axes(type))
            value = evaluate_several(replace(caller, event=event), expression)
        if not isinstance(value, Value):
            raise CheckError(f"The `{name}` of `{self.name}` must be one value.", argument.span)
        if is_new and isinstance(first, s.TypeName):
            file.aliases[first.name] = axes = _axes_of(context, value, first.name, argument.span)
            if len(axes) == 1:
                file.borrowed.add(axes[0].rstrip("'"))
                context.scope.values[first.name] = _positions(context.builder.axis(axes[0]), first.span).value  # type: ignore[assignment]
        allowed = context.builder.axes(file.axes(type))
        if ir.without(value.axes, allowed):
            wanted = " * ".join(map(str, allowed)) or "Real"
            message = f"The `{name}` of `{self.name}` must lie on `{wanted}`, but this has the axis"
            raise CheckError(f"{message} `{ir.without(value.axes, allowed)[0]}`.", argument.span)
        value = conformed(context, value, allowed, f"`{name}`", argument.span)
        return replace(argument, value=replace(value, axes=allowed))


def _is_object(parameter: s.Parameter) -> bool:
    [first, *others] = parameter.type.factors if parameter.type else [None]
    return isinstance(first, s.TypeName) and first.name == "FinSet" and first.size is None and not others


def _positions(axis: Axis, span: Span) -> Argument:
    return Argument(span, Value(ir.iota(axis), (axis,), ranges=axis.name), (str(axis),))


def _axes_of(context: Context, value: Value, name: str, span: Span) -> Spellings:
    """A bare column whose axis nothing has stated gets one of its own, as in a table by itself."""
    if not value.uses:
        return tuple(map(str, value.axes))
    if value.column is None or value.axes:
        key = next((use.key for use in value.uses if use.key), "x")
        raise CheckError(
            f"Nothing says yet which axes this has for `{name}`.", span, f"Declare them, as in `data {key} : Row`."
        )
    context.builder.declare(own := Object(f"{value.column.key}.0", None, span))
    return (own.name,)


def _argument(context: Context, parameter: s.Parameter, expression: s.Expression) -> Argument:
    scope, span = context.scope, expression.span
    is_product = isinstance(expression, s.Operation) and expression.op == "*"
    if names_axes(context, expression) and (_is_object(parameter) or not is_product):
        axes = axes_named(context, expression)
        return _positions(axes[0], span) if len(axes) == 1 else Argument(span, None, tuple(map(str, axes)))
    if _is_object(parameter):
        return Argument(span, None, size=declared_size(expression, scope.objects, scope.numbers))
    if parameter.type and isinstance(expression, s.Operation) and expression.op == "list":
        return Argument(span, None, unplaced=(context, expression))
    own = context.own.get(expression.text) if isinstance(expression, s.Name) and not context.in_prev else None
    if own and isinstance(expression, s.Name) and expression.text not in scope.values:
        return Argument(span, None, own=own)
    was_read = set(scope.builder.survey.read)
    value = evaluate_several(context, expression)
    # Handing a column on does not read it: the callee may only tell groups apart by it.
    if isinstance(expression, s.Name) and scope.builder.surveying:
        scope.builder.survey.read = was_read
    return Argument(span, value, own=own)


class Function(Inlined):
    """One `function` of a file."""

    syntax: s.FunctionDefinition

    def __init__(self, syntax: s.FunctionDefinition, file: Declarations) -> None:
        super().__init__(syntax, file)
        *lets, last = syntax.body
        for statement in syntax.body:
            if statement.keyword not in ("let", "return"):
                hint = "Make it a `program`, and call that with `sample`."
                raise CheckError(
                    f"A function has only `let`s and a `return`, not `{statement.keyword}`.", statement.span, hint
                )
            if statement.keyword == "return" and statement is not last:
                raise CheckError("`return` must be the function's last statement.", statement.span)
        if last.keyword != "return":
            raise CheckError(f"`{self.name}` returns nothing.", syntax.name.span, "End it with `return`.")
        self._lets: dict[str, s.Statement] = {}
        for let in lets:
            if let.name in self.parameters or self._lets.setdefault(let.name, let) is not let:
                raise CheckError(f"`{let.name}` is already defined.", let.span)

    def check_names(self) -> None:
        """Every name is its own or its file's, so it reads no data. This needs all the file's functions."""
        file, parts = (
            self.file,
            [part for each in (*self.syntax.parameters, *self.syntax.body) for part in s.walk(each)],
        )
        own = [*self.parameters, *self._lets]
        types = [part.name for each in self.syntax.parameters for part in s.walk(each) if isinstance(part, s.TypeName)]
        known = {*own, *types, *file.objects, *file.aliases, *file.inline_functions}
        unknown = [part for part in parts if isinstance(part, s.Name) and part.text not in known]
        raise_all(
            [
                CheckError(
                    f"`{name.text}` is not defined in `{self.name}`.",
                    name.span,
                    nearest(name.text, own) or "A function reads only its arguments. Make this one of them.",
                )
                for name in sorted(unknown, key=lambda name: name.extent)
            ]
        )

    @property
    def gives(self) -> str | None:
        function, seen = self, set()
        while function not in seen:
            seen.add(function)
            value = function.syntax.body[-1].value
            if isinstance(value, s.Name) and (let := function._lets.get(value.text)) and let.type is None:
                value = let.value
            callee = function.file.inline_functions.get(value.name) if isinstance(value, s.Call) else None
            function = callee if isinstance(callee, Function) else function
        return value.op if isinstance(value, s.Operation) else None

    def call(self, context: Context, call: s.Call) -> Value | tuple[Value, ...]:
        return self._inline(context, self._arguments(context, call), call.span)

    def apply(
        self, context: Context, values: Sequence[Value], span: Span, list_axis: Axis | None = None
    ) -> Value | tuple[Value, ...]:
        self._check_count(len(values), span)
        arguments = {name: Argument(span, value) for name, value in zip(self.parameters, values, strict=False)}
        return self._inline(replace(context, event=(list_axis,)) if list_axis else context, arguments, span)

    def _inline(self, caller: Context, arguments: Mapping[str, Argument], span: Span) -> Value | tuple[Value, ...]:
        """The body is part of the caller's statement, so its `prev`s and lists follow that statement's axes."""
        with self._counted(caller.builder, span):
            syntax = s.called_from(self.syntax, span)
            *lets, last = syntax.body
            file = replace(self._own_file(caller.scope.file), data={})
            scope = Scope(caller.builder, file, caller.scope.prefix, {let.name: let for let in lets}, {})
            context = replace(caller, scope=scope, own={}, in_prev=False)
            context = replace(context, own=self._bind(context, syntax.parameters, arguments, span))
            for position, let in enumerate(lets):
                if let.name not in scope.values:
                    scope.values.update(_let(context, let, lets[position + 1 :]))
            return evaluate_several(context, last.value)


def _let(context: Context, let: s.Statement, below: Sequence[s.Statement]) -> Mapping[str, Value | tuple[Value, ...]]:
    """One that only names a value keeps its labels, and leaves its axes to the caller's statement."""
    scope = context.scope
    is_recurrent = not s.names_in(let.value).isdisjoint(other.name for other in (let, *below))
    if not (let.type or let.options or is_recurrent):
        return {let.name: evaluate_several(context, let.value)}
    prefix = f"{scope.prefix}{context.statement.name or 'return'}."
    return let_values(replace(scope, prefix=prefix), let, below, [context])
