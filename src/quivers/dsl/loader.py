"""`load` and `loads`: a checked `.qvr` file, and each of its programs as a Kleisli morphism."""

from __future__ import annotations

import copyreg
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import torch

from quivers.data import Label
from quivers.dsl.axes import (
    as_number,
)
from quivers.dsl.declare import Context, Declarations, Scope, all_statements
from quivers.dsl.expressions import evaluate_several
from quivers.dsl.statements import check_block, declared_axes
from quivers.errors import CheckError, InferenceError, ParseError, QuiversError, nearest, raise_all
from quivers.model.arrows import Arrow, Composition, Product, fit
from quivers.model.builder import Builder
from quivers.model.limits import TooLong
from quivers.model.model import Steps
from quivers.model.values import Value
from quivers.morphism import Morphism
from quivers.syntax import tree as s
from quivers.syntax.parser import parse

Functions = Mapping[str, Callable[..., Any]]
_MOST_LINES_SHOWN = 200


def load(path: str | os.PathLike[str], functions: Functions | None = None) -> Program:
    """Read and check a `.qvr` file. `functions` are Python functions or `nn.Module`s that it may call by name."""
    if not isinstance(path, str | os.PathLike) or not set(str(path)).isdisjoint("\n\0"):
        raise ParseError("`load` takes the path of a file.", hint="For source text, use `loads`.")
    try:
        source = Path(path).read_text("utf-8")
    except OSError as error:
        raise ParseError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ParseError(f"{path} is not UTF-8 text.", hint="Save it as UTF-8.") from None
    return Program(source, str(path), functions or {})


def loads(source: str, functions: Functions | None = None) -> Program:
    """Like `load`, for source text."""
    if not isinstance(source, str):
        raise ParseError(f"`loads` takes source text, not {type(source).__name__}.", hint="For a file, use `load`.")
    return Program(source, "<source>", functions or {})


class Program:
    """A file whose programs have all been checked. `program["name"]` is any of them."""

    def __init__(self, source: str, file: str, functions: Functions) -> None:
        self.source, self.file = source, file
        if not isinstance(functions, Mapping):
            raise CheckError("`functions` must be a dict, from each one's name in the program to the function.")
        for name, function in functions.items():
            if not callable(function):
                raise CheckError(f"The function `{name}` is a {type(function).__name__}, which cannot be called.")
        self._declarations = Declarations(dict(functions), source, file)
        self._morphisms: dict[str, Morphism] = {}
        self._exports: list[str] = []
        self._errors: list[QuiversError] = []
        declarations = parse(source, file).declarations
        # Each stage needs the one before it to be whole, and reports all its own errors at once.
        for stage in (s.Objects, s.Data, (s.ProgramDefinition, s.Define), s.Export):
            for declaration in declarations:
                if isinstance(declaration, stage):
                    self._attempt(self._add, declaration)
            if stage not in (s.Objects, s.Export):
                raise_all(self._errors)
        for name in self._declarations.arrows:
            self._attempt(self._check, name)
        raise_all(sorted(self._errors, key=lambda error: error.span.line if error.span else 0))

    @property
    def morphism(self) -> Morphism:
        """The first export, or the only program."""
        names = self._exports or list(self._morphisms)
        if not self._exports and len(names) != 1:
            hint = f"Add a line such as `export {names[-1]}`." if names else None
            raise CheckError(f"{self.file} {'exports' if names else 'defines'} no program.", hint=hint)
        return self._morphisms[names[0]]

    def __getitem__(self, name: str) -> Morphism:
        if name not in self._morphisms:
            raise CheckError(f"{self.file} has no program `{name}`.", hint=nearest(name, self._morphisms))
        return self._morphisms[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._morphisms)

    def __repr__(self) -> str:
        return f"Program({self.file!r}: {', '.join(morphism.extra_repr() for morphism in self._morphisms.values())})"

    def _repr_html_(self) -> str:
        lines = self.source.strip("\n").splitlines()
        if len(lines) > _MOST_LINES_SHOWN:
            lines[_MOST_LINES_SHOWN:] = [f"# … and {len(lines) - _MOST_LINES_SHOWN:,} more lines"]
        return "<pre>" + escape("\n".join(lines)) + "</pre>"

    def _attempt(self, action: Callable[[Any], None], subject: object) -> None:
        try:
            action(subject)
        except TooLong:
            raise
        except QuiversError as error:
            self._errors.append(error)

    def _check(self, name: str) -> None:
        self._morphisms[name] = Morphism(self._declarations.arrows[name])

    def _add(self, declaration: s.Declaration) -> None:
        file = self._declarations
        match declaration:
            case s.Objects():
                file.add_objects(declaration)
            case s.Data():
                file.add_data(declaration)
            case s.Export():
                for name in declaration.names:
                    self._arrow(name)
                    self._exports.append(name.text)
            case _ if declaration.name.text in file.arrows:
                raise CheckError(f"There is already a program `{declaration.name.text}`.", declaration.name.span)
            case s.Define():
                file.arrows[declaration.name.text] = self._arrow(declaration.value)
            case s.ProgramDefinition():
                file.arrows[declaration.name.text] = Definition(declaration, file)

    def _arrow(self, expression: s.Expression) -> Arrow:
        links = []
        while isinstance(expression, s.Operation):
            links.append(expression)
            expression = expression.operands[0]
        assert isinstance(expression, s.Name)
        arrows = self._declarations.arrows
        if expression.text not in arrows:
            hint = nearest(expression.text, arrows)
            raise CheckError(f"No program `{expression.text}` is defined above.", expression.span, hint)
        arrow = arrows[expression.text]
        for link in reversed(links):
            arrow = (Composition if link.op == ">>" else Product)(arrow, self._arrow(link.operands[1]), link.span)
        return arrow


# What may be passed as a model.
ModelLike = str | os.PathLike[str] | Program | Morphism


def as_morphism(model: ModelLike) -> Morphism:
    if isinstance(model, str) and "\n" in model:
        raise InferenceError("The model is source text, where a path is expected.", hint="Pass `quivers.loads(text)`.")
    model = load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(model, Program | Morphism):
        raise InferenceError(f"The model must be a path, a program or a morphism, not a {type(model).__name__}.")
    return model.morphism if isinstance(model, Program) else model


class Definition(Arrow):
    """One `program` of a file."""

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


def _pickled_file(file: Declarations) -> tuple[Any, ...]:
    params = {n: (each.params, each.param_labels) for n, each in file.arrows.items() if isinstance(each, Definition)}
    return _unpickled_file, (file.source, file.path, file.functions, params)


def _unpickled_file(source: str, path: str, functions: Functions, params: Mapping[str, Any]) -> Declarations:
    file = Program(source, path, functions)._declarations
    for name, arrow in file.arrows.items():
        if isinstance(arrow, Definition):
            arrow.params, arrow.param_labels = params[name]
    return file


def _arrow_of(file: Declarations, name: str) -> Any:
    return file.arrows[name]


# A file pickles as its source, because a long expression's syntax is too deep for `pickle` to walk.
copyreg.pickle(Declarations, _pickled_file)
copyreg.pickle(Definition, lambda definition: (_arrow_of, (definition.file, definition.name)))
