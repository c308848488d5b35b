"""The syntax tree of a `.qvr` file. It keeps the comments, and where every node starts and ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from quivers.errors import Span


class Position(NamedTuple):
    """Lines and columns count from 1, in characters."""

    line: int
    column: int


class Extent(NamedTuple):
    """From a node's first character to just past its last. Parentheses around the whole node lie outside it."""

    start: Position
    end: Position


@dataclass(frozen=True, eq=False)
class Syntax:
    """`span` is the one token that an error points at, such as an operator or a statement's name."""

    span: Span
    extent: Extent


@dataclass(frozen=True, eq=False)
class Comment(Syntax):
    """From its `#` to the end of the line."""

    text: str


@dataclass(frozen=True, eq=False)
class Number(Syntax):
    value: float


@dataclass(frozen=True, eq=False)
class Text(Syntax):
    """A label, in quotes."""

    value: str


@dataclass(frozen=True, eq=False)
class Name(Syntax):
    text: str


@dataclass(frozen=True, eq=False)
class Operation(Syntax):
    """An operator, or a form: "then", "'", "index", "slice", "list", "tuple" or "comparisons".

    A slice has its start, which is 0 if left out, and then its stop if it has one.
    """

    op: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Comparisons(Operation):
    """A chain such as `a < b <= c`, with one of `links` between each operand and the next."""

    links: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Option(Syntax):
    """`name=value` in a call or in brackets, or a bare `name` in brackets."""

    name: str
    value: Expression | None


@dataclass(frozen=True, eq=False)
class Call(Syntax):
    name: str
    arguments: tuple[Expression, ...]
    keywords: tuple[Option, ...]


Expression: TypeAlias = Number | Text | Name | Operation | Call


def parts_of(expression: Expression) -> Iterator[Expression]:
    stack = [expression]
    while stack:
        yield (part := stack.pop())
        match part:
            case Operation(operands=operands):
                stack += operands
            case Call(arguments=arguments, keywords=keywords):
                stack += [*arguments, *(keyword.value for keyword in keywords if keyword.value)]


def names_in(expression: Expression) -> set[str]:
    return {part.text for part in parts_of(expression) if isinstance(part, Name)}


@dataclass(frozen=True, eq=False)
class TypeName(Syntax):
    name: str
    size: float | None
    primed: bool


@dataclass(frozen=True, eq=False)
class Type(Syntax):
    factors: tuple[TypeName | Type, ...]


@dataclass(frozen=True, eq=False)
class Statement(Syntax):
    """`keyword name : type … value [options]`, and for `marginalize` a body. A `return` has an empty name."""

    keyword: str
    name: str
    type: Type | None
    value: Expression
    options: tuple[Option, ...] = ()
    body: tuple[Statement, ...] = ()
    # What comes before the `then` of `sample x <- Flat() then D(..)`.
    start: Call | None = None
    # The left side of `observe log(y) <- D(..)`. The statement's name is then the column in it.
    transform: Expression | None = None


@dataclass(frozen=True, eq=False)
class Objects(Syntax):
    names: tuple[Name, ...]
    type: Type
    elements: Operation | None = None
    options: tuple[Option, ...] = ()
    # As in `FinSet A - 1`.
    size: Expression | None = None


@dataclass(frozen=True, eq=False)
class Data(Syntax):
    names: tuple[Name, ...]
    type: Type
    entries: tuple[Expression, ...]
    # What follows `=`, if it is no list.
    derived: Expression | None = None


@dataclass(frozen=True, eq=False)
class Parameter(Syntax):
    name: str
    type: Type | None
    default: Expression | None


@dataclass(frozen=True, eq=False)
class ProgramDefinition(Syntax):
    """Without a signature, it has neither `domain` nor `codomain`."""

    name: Name
    parameters: tuple[Parameter, ...]
    domain: Type | None
    codomain: Type | None
    body: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class FunctionDefinition(Syntax):
    """`= value` is a body of one `return`."""

    name: Name
    parameters: tuple[Parameter, ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class FamilyDefinition(Syntax):
    name: Name
    parameters: tuple[Parameter, ...]
    options: tuple[Option, ...]
    members: tuple[FunctionDefinition | ProgramDefinition, ...]


@dataclass(frozen=True, eq=False)
class Import(Syntax):
    """A name is of the library, and a text is a path."""

    sources: tuple[Name | Text, ...]


@dataclass(frozen=True, eq=False)
class Define(Syntax):
    name: Name
    value: Expression


@dataclass(frozen=True, eq=False)
class Export(Syntax):
    names: tuple[Name, ...]


Declaration: TypeAlias = (
    Import | Objects | Data | FunctionDefinition | ProgramDefinition | FamilyDefinition | Define | Export
)


@dataclass(frozen=True, eq=False)
class File:
    """Both are in the order of the text, so their extents say which node a comment stands beside."""

    declarations: tuple[Declaration, ...]
    comments: tuple[Comment, ...]


_Root = TypeVar("_Root", bound=Syntax)


def walk(root: Syntax) -> Iterator[Syntax]:
    """Every node, each before its parts. It does not recurse, as a chain may be thousands long."""
    stack = [root]
    while stack:
        yield (node := stack.pop())
        for value in vars(node).values():
            stack += [part for part in (value if type(value) is tuple else [value]) if isinstance(part, Syntax)]


def called_from(root: _Root, call: Span) -> _Root:
    """A copy in which every place also shows the call."""
    copies: dict[Syntax, Any] = {}

    def copied(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(copied, value))
        return copies[value] if isinstance(value, Syntax) else value

    for node in reversed(list(walk(root))):
        parts = {name: copied(value) for name, value in vars(node).items()}
        parts["span"] = replace(node.span, caller=call)
        copies[node] = type(node)(**parts)
    return copies[root]


def all_statements(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from all_statements(statement.body)
