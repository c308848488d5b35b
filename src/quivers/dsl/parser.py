"""Turn source text into a syntax tree."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from lark import Lark, Token, Transformer_NonRecursive, Tree, UnexpectedInput, v_args
from lark.exceptions import VisitError
from lark.lark import PostLex

from quivers.dsl import syntax as s
from quivers.dsl.layout import Layout
from quivers.dsl.parse_errors import explain
from quivers.dsl.source import Source
from quivers.errors import ParseError, raise_all

MAX_SOURCE_LENGTH = 200_000
MAX_DECLARATIONS = 1_000
MAX_NESTING = 100
_MAX_ERRORS = 10


def parse(text: str, file: str) -> list[s.Declaration]:
    if len(text) > MAX_SOURCE_LENGTH:
        raise ParseError(f"{file} is longer than {MAX_SOURCE_LENGTH:,} characters.", hint="Pass long lists as data.")
    source = Source(text, file)
    errors: list[ParseError] = []
    while len(errors) < _MAX_ERRORS:
        try:
            declarations = _parse(source)
        except ParseError as error:
            assert error.span is not None
            if errors and errors[-1].span and error.span.line <= errors[-1].span.line:
                break
            errors.append(error)
            if not source.pass_over(error.span.line):
                break
        else:
            break
    raise_all(errors)
    if len(declarations) > MAX_DECLARATIONS:
        raise ParseError(f"{file} has more than {MAX_DECLARATIONS:,} declarations.")
    return declarations


def _parse(source: Source) -> list[s.Declaration]:
    parser = _grammar().parse_interactive(source.code)
    layout = Layout(source)
    try:
        for token in layout.tokens(parser.lexer_thread.lex(parser.parser_state)):
            parser.feed_token(token)
        tree = parser.feed_token(Token.new_borrow_pos("$END", "", layout.last))
    except UnexpectedInput as error:
        raise explain(error, set(parser.choices()), source, layout.brackets) from None
    _limit_nesting(tree, source)
    try:
        return _Trees(source).transform(tree)
    except VisitError as error:
        raise error.orig_exc from None


@functools.cache
def _grammar() -> Lark:
    """Building the tables takes longer than fitting a small model, so they are kept beside the package's bytecode."""
    path = Path(__file__).with_name("grammar.lark")
    cache = Path(cache_from_source(str(path))).with_suffix(".tables")
    with suppress(OSError):  # Lark copes with a cache that it cannot write.
        cache.parent.mkdir(parents=True, exist_ok=True)
    return Lark(path.read_text("utf-8"), parser="lalr", postlex=_NewlinesAnywhere(), cache=str(cache))


class _NewlinesAnywhere(PostLex):
    """The lexer must pass a newline even where the grammar has none, so that `Layout` can drop it in brackets."""

    always_accept = ("_NEWLINE",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


def _limit_nesting(tree: Tree[Token], source: Source) -> None:
    """Later stages recurse. They loop along a chain such as `a + b + c`, so its length is no depth."""
    stack = [(tree, 0)]
    while stack:
        node, depth = stack.pop()
        for position, child in enumerate(node.children):
            if isinstance(child, Tree):
                is_chain = position == 0 and node.data == child.data == "binary"
                stack.append((child, depth + (not is_chain)))
            elif isinstance(child, Token) and depth > MAX_NESTING:
                raise ParseError(f"This is nested more than {MAX_NESTING} deep.", source.span_of(child))


@v_args(inline=True)
class _Trees(Transformer_NonRecursive[Token, list[s.Declaration]]):
    """One method for each rule of the grammar."""

    def __init__(self, source: Source) -> None:
        super().__init__(visit_tokens=False)
        self._span = source.span_of

    def start(self, *declarations: s.Declaration) -> list[s.Declaration]:
        return list(declarations)

    def names(self, *names: s.Name) -> tuple[s.Name, ...]:
        return names

    def block(self, *statements: s.Statement) -> tuple[s.Statement, ...]:
        return statements

    def several(self, *items: s.Expression) -> tuple[s.Expression, ...]:
        return items

    def inputs(self, names: tuple[s.Name, ...] | None) -> tuple[s.Name, ...]:
        return names or ()

    def objects(self, names: tuple[s.Name, ...], type: s.Type, elements: Any, options: Any) -> s.Objects:
        return s.Objects(names, type, elements, options or ())

    def data(self, names: tuple[s.Name, ...], type: s.Type, columns: tuple[s.Name, ...] | None) -> s.Data:
        return s.Data(names, type, columns or ())

    def program(self, name: s.Name, inputs: tuple[s.Name, ...] | None, *rest: Any) -> s.ProgramDefinition:
        return s.ProgramDefinition(name, inputs or (), *rest)

    def define(self, name: s.Name, value: s.Expression) -> s.Define:
        return s.Define(name, value)

    def export(self, names: tuple[s.Name, ...]) -> s.Export:
        return s.Export(names)

    def type(self, *factors: s.TypeName | s.Type) -> s.Type:
        return s.Type(factors[0].span, factors)

    def type_name(self, name: Token, size: Token | None, prime: Token | None) -> s.TypeName:
        return s.TypeName(self._span(name), str(name), None if size is None else float(size), prime is not None)

    def statement(
        self, keyword: Token, name: s.Name, type: s.Type | None, value: Any, options: Any, body: Any = ()
    ) -> s.Statement:
        return s.Statement(name.span, str(keyword), name.text, type, value, options or (), body)

    def returns(self, keyword: Token, value: Any) -> s.Statement:
        span = self._span(keyword)
        return s.Statement(
            span, "return", "", None, s.Operation(span, "tuple", value) if isinstance(value, tuple) else value
        )

    def options(self, *items: Any) -> tuple[s.Option, ...]:
        groups = (item if isinstance(item, tuple) else [item] for item in items)
        return tuple(option for group in groups for option in group)

    def option(self, name: s.Name, value: s.Expression | None) -> s.Option:
        return s.Option(name.span, name.text, value)

    def name(self, token: Token) -> s.Name:
        return s.Name(self._span(token), str(token))

    def number(self, token: Token) -> s.Number:
        return s.Number(self._span(token), float(token))

    def text(self, token: Token) -> s.Text:
        """Composed as the labels in a file are, so that an accent matches however it was typed."""
        return s.Text(self._span(token), unicodedata.normalize("NFC", re.sub(r'\\(["\\])', r"\1", token[1:-1])))

    def unary(self, op: Token, operand: s.Expression) -> s.Operation:
        return s.Operation(self._span(op), str(op), (operand,))

    def prime(self, operand: s.Expression, op: Token) -> s.Operation:
        return self.unary(op, operand)

    def binary(self, left: s.Expression, op: Token, right: s.Expression) -> s.Operation:
        return s.Operation(self._span(op), str(op), (left, right))

    def compare(self, *parts: Any) -> s.Operation:
        return s.Operation(self._span(parts[-2]), " ".join(parts[1::2]), parts[::2])

    def then(self, *parts: Any) -> s.Operation:
        *first, last = parts[::2]
        rest = last.operands if isinstance(last, s.Operation) and last.op == "then" else (last,)
        return s.Operation(self._span(parts[1]), "then", (*first, *rest))

    def index(self, base: s.Expression, *indices: s.Expression) -> s.Operation:
        return s.Operation(base.span, "index", (base, *indices))

    def listing(self, bracket: Token, *items: s.Expression) -> s.Operation:
        return s.Operation(self._span(bracket), "list", items)

    def call(self, name: s.Name, *arguments: s.Expression | s.Option) -> s.Call:
        positional = tuple(argument for argument in arguments if not isinstance(argument, s.Option))
        keywords = tuple(argument for argument in arguments if isinstance(argument, s.Option))
        if arguments[: len(positional)] != positional:
            raise ParseError("Arguments by position must come before those by keyword.", positional[-1].span)
        return s.Call(name.span, name.text, positional, keywords)
