"""`load` and `loads`: a checked `.qvr` file, and each of its programs as a Kleisli morphism."""

from __future__ import annotations

import copyreg
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from quivers.distributions import FAMILIES
from quivers.dsl.declare import Declarations
from quivers.dsl.functions import Function
from quivers.dsl.imports import Importer, Resolve, add_import, refuse_clash, spelling
from quivers.dsl.programs import Definition, Generic
from quivers.dsl.user_families import define_family
from quivers.errors import CheckError, InferenceError, ParseError, QuiversError, Span, nearest, raise_all
from quivers.model.arrows import Arrow, Composition, Product, survey_of
from quivers.model.builder import Builder
from quivers.model.limits import TooLong
from quivers.syntax import tree as s
from quivers.syntax.parser import LINE_END, parse
from quivers.syntax.sources import read_source
from quivers.util import uninterrupted

if TYPE_CHECKING:
    from quivers.morphism import Morphism

Functions = Mapping[str, Callable[..., Any]]
Imports = Mapping[str, Declarations]
# Other forms treat these by their names, so a file cannot give them another meaning.
_RESERVED = ("prev", "where")
_RENAME = "Rename one of them."
_MOST_LINES_SHOWN = 200
_making_morphism = threading.Lock()


def load(path: str | os.PathLike[str], functions: Functions | None = None) -> Program:
    """Read and check a `.qvr` file. `functions` are Python functions or `nn.Module`s that it may call by name."""
    if not isinstance(path, str | os.PathLike) or not set(str(path)).isdisjoint("\n\0"):
        raise ParseError("`load` takes the path of a file.", hint="For source text, use `loads`.")
    return _read_program(LINE_END.sub("\n", read_source(path)), str(path), functions or {}, (Path(path).resolve(),))


def loads(source: str, functions: Functions | None = None) -> Program:
    """Like `load`, for source text. The paths that it imports start from the working directory."""
    if not isinstance(source, str):
        raise ParseError(f"`loads` takes source text, not {type(source).__name__}.", hint="For a file, use `load`.")
    return _read_program(source, "<source>", functions or {}, ())


def _read_program(source: str, file: str, functions: Functions, chain: tuple[Path, ...]) -> Program:
    return Program(source, file, functions, resolver(functions, chain))


def resolver(functions: Functions, chain: tuple[Path, ...]) -> Resolve:
    def check(source: str, file: str, is_library: bool, resolve: Resolve) -> Declarations:
        return Program(source, file, {} if is_library else functions, resolve).declarations

    return Importer(check).resolver(chain)


class Program:
    """A file whose programs have all been checked. `program["name"]` is any of them.

    Checking needs no torch. A morphism is an `nn.Module`, so each is made when it is first asked for.
    """

    def __init__(self, source: str, file: str, functions: Functions, resolve: Resolve) -> None:
        self.source, self.file = source, file
        if not isinstance(functions, Mapping):
            raise CheckError("`functions` must be a dict, from each one's name in the program to the function.")
        for name, function in functions.items():
            if not callable(function):
                raise CheckError(f"The function `{name}` is a {type(function).__name__}, which cannot be called.")
        lines = parse(source, file).declarations
        parts = (part for line in lines for part in s.walk(line)) if functions else ()
        called = frozenset(part.name for part in parts if isinstance(part, s.Call) and part.name in functions)
        self.declarations = own = Declarations(dict(functions), source, file, called=called)
        # The checked programs. A copy keeps only their names.
        self.surveys: dict[str, Builder | None] = {}
        self._morphisms: dict[str, Morphism] = {}
        self._exports: list[str] = []
        self._errors: list[QuiversError] = []
        for imported in (each for line in lines if isinstance(line, s.Import) for each in line.sources):
            add_import(own, imported, resolve(imported))
            for name in (name for name in own.inline_functions if name in functions):
                raise CheckError(f"This brings in `{name}`, which is also given in Python.", imported.span, _RENAME)
        self._imported = set(own.arrows)
        # Each stage needs the one before it to be whole, and reports all its own errors at once.
        for stage in (
            s.Objects,
            s.Data,
            s.FunctionDefinition,
            (s.FamilyDefinition, s.ProgramDefinition, s.Define),
            s.Export,
        ):
            for declaration in lines:
                if isinstance(declaration, stage):
                    self._attempt(self._add, declaration)
            if stage not in (s.Objects, s.Export):
                raise_all(self._errors)
        for inlined in own.inline_functions.values():
            if isinstance(inlined, Function) and inlined.file is own:
                self._attempt(Function.check_names, inlined)
        if own.inline_functions:
            raise_all(self._errors)
        for name in own.arrows:
            if name not in self._imported or name in self._exports:
                self._attempt(self._check, name)
        raise_all(sorted(self._errors, key=lambda error: error.span.line if error.span else 0))

    @classmethod
    def restored(cls, source: str, file: str, functions: Functions, imports: Imports) -> Program:
        """From its text and the files that it imported, without reading any."""
        return cls(source, file, functions, lambda imported: imports[spelling(imported)])

    @property
    def morphism(self) -> Morphism:
        return self[self.main]

    @property
    def main(self) -> str:
        """The first export, or the only program of its own that is not generic."""
        names = self._exports or list(self)
        if not names and (generic := list(_bodies(self.declarations))):
            raise self._generic_error(generic[-1], None)
        if not self._exports and len(names) != 1:
            hint = f"Add a line such as `export {names[-1]}`." if names else None
            raise CheckError(f"{self.file} {'exports' if names else 'defines'} no program.", hint=hint)
        return names[0]

    def __getitem__(self, name: str) -> Morphism:
        if name in self.declarations.generic_programs:
            raise self._generic_error(name, None)
        if name not in self.surveys:
            hint = f"Add `export {name}`." if name in self._imported else nearest(name, self.surveys)
            raise CheckError(f"{self.file} has no program `{name}`.", hint=hint)
        if name not in self._morphisms:
            self._make_morphism(name)
        return self._morphisms[name]

    def _make_morphism(self, name: str) -> None:
        with uninterrupted():
            from quivers.morphism import Morphism
            from quivers.torch_state import uncompiled, untransformed

        def make() -> None:
            with _making_morphism:
                if name not in self._morphisms:
                    self._morphisms[name] = Morphism(self.declarations.arrows[name], self.surveys[name])

        # Its params outlive whatever mode or transform first asks for it.
        uncompiled(untransformed)(make)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"surveys": dict.fromkeys(self.surveys)}

    @staticmethod
    def _generic_error(name: str, span: Span | None) -> CheckError:
        hint = f"Call it from another program, as in `sample v <- {name}(...)`, or give it a signature."
        return CheckError(f"`{name}` is generic, so it has no axes until it is called.", span, hint)

    def __iter__(self) -> Iterator[str]:
        return iter(self.surveys)

    def __repr__(self) -> str:
        return f"Program({self.file!r}: {', '.join(self.declarations.arrows[name].signature for name in self)})"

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
        self.surveys[name] = survey_of(self.declarations.arrows[name])

    def _add(self, declaration: s.Declaration) -> None:
        file = self.declarations
        match declaration:
            case s.Objects() | s.Data():
                for name in declaration.names:
                    refuse_clash(file, name.text, False, name.span)
                file.add_objects(declaration) if isinstance(declaration, s.Objects) else file.add_data(declaration)
            case s.Export():
                for name in declaration.names:
                    self._arrow(name)
                    self._exports.append(name.text)
            case s.FunctionDefinition(name=name):
                if name.text in (*_RESERVED, *FAMILIES):
                    raise CheckError(f"`{name.text}` is part of the language, and cannot be redefined.", name.span)
                if name.text in file.functions:
                    raise CheckError(f"`{name.text}` is also given in Python.", name.span, _RENAME)
                file.inline_functions[self._new(name)] = Function(declaration, file)
            case s.FamilyDefinition(name=name):
                if name.text in FAMILIES:
                    raise CheckError(f"`{name.text}` is part of the language, and cannot be redefined.", name.span)
                file.families[self._new(name)] = define_family(declaration, file)
            case s.Define(name=name):
                file.arrows[self._new(name)] = self._arrow(declaration.value)
            case s.ProgramDefinition(name=name) if declaration.parameters and not declaration.domain:
                file.generic_programs[self._new(name)] = Generic(declaration, file)
            case s.ProgramDefinition(name=name):
                file.arrows[self._new(name)] = Definition(declaration, file)

    def _new(self, name: s.Name) -> str:
        """The name of a function or a program, which no other may have."""
        file = self.declarations
        refuse_clash(file, name.text, True, name.span)
        if name.text in file.families:
            raise CheckError(f"There is already a family `{name.text}`.", name.span)
        if name.text in file.inline_functions or file.is_program(name.text):
            kind = "program" if file.is_program(name.text) else "function"
            raise CheckError(f"There is already a {kind} `{name.text}`.", name.span)
        return name.text

    def _arrow(self, expression: s.Expression) -> Arrow:
        links = []
        while isinstance(expression, s.Operation):
            links.append(expression)
            expression = expression.operands[0]
        assert isinstance(expression, s.Name)
        arrows = self.declarations.arrows
        if expression.text in self.declarations.generic_programs:
            raise self._generic_error(expression.text, expression.span)
        if expression.text not in arrows:
            hint = nearest(expression.text, arrows)
            raise CheckError(f"No program `{expression.text}` is defined above.", expression.span, hint)
        arrow = arrows[expression.text]
        for link in reversed(links):
            arrow = (Composition if link.op == ">>" else Product)(arrow, self._arrow(link.operands[1]), link.span)
        return arrow


# What may be passed as a model.
ModelLike: TypeAlias = "str | os.PathLike[str] | Program | Morphism"


def as_morphism(model: ModelLike) -> Morphism:
    with uninterrupted():
        from quivers.morphism import Morphism

    if isinstance(model, str) and "\n" in model:
        raise InferenceError("The model is source text, where a path is expected.", hint="Pass `quivers.loads(text)`.")
    model = load(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(model, Program | Morphism):
        raise InferenceError(f"The model must be a path, a program or a morphism, not a {type(model).__name__}.")
    return model.morphism if isinstance(model, Program) else model


def _bodies(file: Declarations) -> dict[str, Definition | Generic]:
    programs = {**file.arrows, **file.generic_programs}.values()
    return {each.name: each for each in programs if isinstance(each, Definition | Generic) and each.file is file}


def _pickled_file(file: Declarations) -> tuple[Any, ...]:
    params = {name: each.params for name, each in _bodies(file).items()}
    return _unpickled_file, (file.source, file.path, file.functions, params, file.imports)


def _unpickled_file(
    source: str, path: str, functions: Functions, params: Mapping[str, Any], imports: Imports | None = None
) -> Declarations:
    file = Program.restored(source, path, functions, imports or {}).declarations
    for name, body in _bodies(file).items():
        body.params = params[name]
    return file


def _arrow_of(file: Declarations, name: str) -> Any:
    return file.arrows[name]


# A file pickles as its source, because a long expression's syntax is too deep for `pickle` to walk.
copyreg.pickle(Declarations, _pickled_file)
copyreg.pickle(Definition, lambda definition: (_arrow_of, (definition.file, definition.name)))
