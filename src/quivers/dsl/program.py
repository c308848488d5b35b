"""`load` and `loads`: a checked `.qvr` file, and the morphisms that it defines."""

from __future__ import annotations

import copyreg
import os
from collections.abc import Callable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from quivers.dsl.declarations import Declarations
from quivers.dsl.definition import Definition
from quivers.errors import CheckError, ParseError, QuiversError, nearest, raise_all
from quivers.model.arrows import Arrow, Composition, Product
from quivers.model.limits import TooLong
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
