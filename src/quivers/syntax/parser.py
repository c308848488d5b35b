"""Turn source text into a syntax tree, or say in the language's own terms why it cannot be read."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken
from lark.lark import PostLex

from quivers.errors import ParseError, Span, nearest, raise_all
from quivers.syntax import tree as s
from quivers.syntax.quoting import unquoted

MAX_SOURCE_LENGTH = 200_000
MAX_DECLARATIONS = 1_000
MAX_NESTING = 100
_MAX_ERRORS = 10
_LONGEST_REMEMBERED = 10_000
TAB = 4
LINE_END = re.compile(r"\r\n?|\n")
BYTE_ORDER_MARK = "\ufeff"
# A line up to its comment. A `#` in quotes starts none.
_CODE = re.compile(r'^((?:[^#"`]++|"(?:[^"\\]|\\.)*+"?|`(?:[^`\\]|\\.)*+`?)*+)')
# The tokens that the grammar keeps only to mark where a node starts or ends.
_DELIMITERS = frozenset(("LPAR", "RPAR", "RSQB"))


def parse(text: str, file: str) -> s.File:
    """The latest short texts keep their trees, since each load reads its imports from the library again."""
    return (_remembered if len(text) <= _LONGEST_REMEMBERED else parse_with_source)(text, file)[0]


def parse_with_source(text: str, file: str) -> tuple[s.File, Source]:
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
    return s.File(declarations, source.comments), source


_remembered = functools.lru_cache(maxsize=32)(parse_with_source)


class Source:
    """A file's `lines` as errors show them, its `code` without comments, its `comments` and, once parsed, `tokens`."""

    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.tokens: list[Token] = []
        lines = LINE_END.split(text.removeprefix(BYTE_ORDER_MARK))
        self.lines = list(map(_printable, lines))
        codes = [_CODE.findall(line)[0] for line in lines]
        self.code = "".join(code.rstrip() + "\n" for code in codes)
        self.comments = tuple(
            self._comment(number, len(code) + 1, line[len(code) :].rstrip())
            for number, (line, code) in enumerate(zip(lines, codes, strict=True), 1)
            if code != line
        )

    def _comment(self, line: int, column: int, text: str) -> s.Comment:
        extent = s.Extent(s.Position(line, column), s.Position(line, column + len(text)))
        return s.Comment(self.span(line, column, len(text)), extent, text)

    def pass_over(self, number: int) -> bool:
        """Put a harmless line in place of a faulty one, to find later faults. Not if brackets join it to others."""
        lines = self.code.split("\n")
        line, following = lines[number - 1], next(filter(None, lines[number:]), "")
        if not (_is_balanced(line) and _is_balanced("".join(lines[: number - 1]))):
            return False
        margin = _margin(line)
        is_top = margin == _margin(next(filter(None, lines), ""))
        plain, header = ("export _", "program _ : _ -> _") if is_top else ("return _", "marginalize _ <- _()")
        lines[number - 1] = margin + (header if len(_margin(following)) > len(margin) else plain)
        self.code = "\n".join(lines)
        return True

    def span(self, line: int, column: int, width: int = 1) -> Span:
        return Span(self.file, line, column, width, self.lines[line - 1])

    def span_of(self, token: Token) -> Span:
        assert token.line is not None and token.column is not None
        return self.span(token.line, token.column, len(token.strip()))


def _printable(line: str) -> str:
    """Errors quote lines, and a terminal would act on their control characters. Columns stay as they are."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() or c == "\t" else " " if c.isspace() else "\ufffd" for c in line)


def _margin(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _is_balanced(code: str) -> bool:
    return code.count("(") == code.count(")") and code.count("[") == code.count("]")


def _parse(source: Source) -> tuple[s.Declaration, ...]:
    parser = _grammar().parse_interactive(source.code)
    indenter = _Indenter(source)
    try:
        for token in indenter.tokens(parser.lexer_thread.lex(parser.parser_state)):
            parser.feed_token(token)
            source.tokens.append(token)
        tree = parser.feed_token(Token.new_borrow_pos("$END", "", indenter.last))
    except UnexpectedInput as error:
        raise _explain(error, set(parser.choices()), source, indenter.brackets) from None
    _limit_nesting(tree, source)
    return tuple(map(_TreeBuilder(source).build, tree.children))


@functools.cache
def _grammar() -> Lark:
    """Building the tables takes longer than fitting a small model, so they are kept beside the package's bytecode."""
    path = Path(__file__).with_name("grammar.lark")
    cache = Path(cache_from_source(str(path))).with_suffix(".tables")
    with suppress(OSError):  # Lark copes with a cache that it cannot write.
        cache.parent.mkdir(parents=True, exist_ok=True)
    return Lark(path.read_text("utf-8"), parser="lalr", postlex=_NewlinesAnywhere(), cache=str(cache))


class _NewlinesAnywhere(PostLex):
    """The lexer must pass a newline even where the grammar has none, so that `_Indenter` can drop it in brackets."""

    always_accept = ("_NEWLINE",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


class _Indenter:
    """Turns changes of indentation into tokens, and lets brackets continue a line.

    `brackets` are those still open, and `last` is the latest token that is no newline.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.brackets: list[Token] = []
        self.last = Token("_NEWLINE", "", 0, 1, 1)

    def tokens(self, stream: Iterator[Token]) -> Iterator[Token]:
        levels = [0]
        for token in stream:
            if token.type != "_NEWLINE":
                if self.last.type == "_NEWLINE":
                    # A file that is indented as a whole, as in a Python string, starts at its own margin.
                    span = self.source.span_of(token)
                    levels[0] = len(span.text[: span.column - 1].expandtabs(TAB))
                self.last = token
                yield token
                if token in ("(", "["):
                    self.brackets.append(token)
                elif token in (")", "]"):
                    self.brackets.pop()
            elif not self.brackets:
                yield token
                if self.last.type != "_NEWLINE":
                    yield from self._indentation(token, levels)
        if self.brackets:
            raise ParseError(f"This `{self.brackets[-1]}` is never closed.", self.source.span_of(self.brackets[-1]))

    def _indentation(self, newline: Token, levels: list[int]) -> Iterator[Token]:
        assert newline.line is not None
        margin = newline.rpartition("\n")[2]
        line = newline.line + newline.count("\n")
        at_end = line > len(self.source.lines)
        width = levels[0] if at_end else len(margin.expandtabs(TAB))
        place = (0, min(line, len(self.source.lines)), len(margin) + 1)
        if width > levels[-1]:
            levels.append(width)
            yield Token("_INDENT", "", *place)
        while width < levels[-1] and len(levels) > 1:
            levels.pop()
            yield Token("_DEDENT", "", *place)
        if width != levels[-1]:
            raise ParseError("This line's indentation matches no block above it.", self.source.span(*place[1:]))


def _limit_nesting(tree: Tree[Token], source: Source) -> None:
    """Later stages recurse. They loop along a chain such as `a + b + c`, so its length is no depth."""
    stack = [(tree, 0)]
    while stack:
        node, depth = stack.pop()
        for position, child in enumerate(node.children):
            while isinstance(child, Tree) and child.data == "group":
                child = child.children[1]
            if isinstance(child, Tree):
                is_chain = position == 0 and node.data == child.data == "binary"
                stack.append((child, depth + (not is_chain)))
            elif depth > MAX_NESTING and isinstance(child, Token) and child.type not in _DELIMITERS:
                raise ParseError(f"This is nested more than {MAX_NESTING} deep.", source.span_of(child))


class _TreeBuilder:
    """One method for each rule of the grammar. It is given the rule's extent, and then its parts."""

    def __init__(self, source: Source) -> None:
        self._source, self._span = source, source.span_of

    def build(self, root: Any) -> Any:
        """From the leaves up and from left to right, without recursion, as a chain may be thousands long."""
        rules, stack = [], [root]
        while stack:
            rules.append(rule := stack.pop())
            stack += [child for child in rule.children if isinstance(child, Tree)]
        built: dict[int, tuple[Any, s.Extent]] = {}
        for rule in reversed(rules):
            parts, edges = [], []
            for child in rule.children:
                if isinstance(child, Tree):
                    part, extent = built.pop(id(child))
                    parts.append(part)
                    edges.append(extent)
                elif child is None:
                    parts.append(None)
                else:
                    edges.append(child)
                    if child.type not in _DELIMITERS:
                        parts.append(child)
            extent = s.Extent(_start(edges[0]), _end(edges[-1]))
            built[id(rule)] = getattr(self, rule.data)(extent, *parts), extent
        return built[id(root)][0]

    def group(self, extent: s.Extent, inner: s.Syntax) -> s.Syntax:
        return inner

    def names(self, extent: s.Extent, *names: s.Name) -> tuple[s.Name, ...]:
        return names

    def block(self, extent: s.Extent, *statements: s.Statement) -> tuple[s.Statement, ...]:
        return statements

    def objects(
        self, extent: s.Extent, keyword: Token, names: tuple[s.Name, ...], type: s.Type, elements: Any, options: Any
    ) -> s.Objects:
        return s.Objects(self._span(keyword), extent, names, type, elements, options or ())

    def sized_objects(
        self, extent: s.Extent, keyword: Token, names: tuple[s.Name, ...], kind: Token, size: s.Expression
    ) -> s.Objects:
        own = s.Extent(_start(kind), _end(kind))
        type = self.type(own, self.type_name(own, kind, None, None))
        return s.Objects(self._span(keyword), extent, names, type, size=size)

    def data(self, extent: s.Extent, keyword: Token, names: tuple[s.Name, ...], type: s.Type, value: Any) -> s.Data:
        if isinstance(value, s.Operation) and value.op == "list":
            return s.Data(self._span(keyword), extent, names, type, value.operands)
        return s.Data(self._span(keyword), extent, names, type, (), value)

    def program(self, extent: s.Extent, keyword: Token, name: s.Name, parameters: Any, *rest: Any) -> s.Syntax:
        domain, codomain, body = rest
        defined = {each.name for each in (*s.all_statements(body), *(parameters or ()))}
        body = _with_columns(body, defined)
        return s.ProgramDefinition(self._span(keyword), extent, name, parameters or (), domain, codomain, body)

    def function(self, extent: s.Extent, keyword: Token, *parts: Any) -> s.FunctionDefinition:
        return s.FunctionDefinition(self._span(keyword), extent, *parts)

    def family(self, extent: s.Extent, keyword: Token, name: s.Name, *parts: Any) -> s.FamilyDefinition:
        parameters, options, *members = parts
        return s.FamilyDefinition(self._span(keyword), extent, name, parameters, options or (), tuple(members))

    def parameters(self, extent: s.Extent, *parameters: s.Parameter) -> tuple[s.Parameter, ...]:
        return parameters

    def parameter(self, extent: s.Extent, name: s.Name, type: Any, default: Any) -> s.Parameter:
        return s.Parameter(name.span, extent, name.text, type, default)

    def formula(self, extent: s.Extent, value: s.Expression) -> tuple[s.Statement]:
        return (s.Statement(value.span, extent, "return", "", None, value),)

    def imports(self, extent: s.Extent, keyword: Token, *sources: s.Name | s.Text) -> s.Import:
        return s.Import(self._span(keyword), extent, sources)

    def define(self, extent: s.Extent, keyword: Token, name: s.Name, value: s.Expression) -> s.Define:
        return s.Define(self._span(keyword), extent, name, value)

    def export(self, extent: s.Extent, keyword: Token, names: tuple[s.Name, ...]) -> s.Export:
        return s.Export(self._span(keyword), extent, names)

    def type(self, extent: s.Extent, *factors: s.TypeName | s.Type) -> s.Type:
        return s.Type(factors[0].span, extent, factors)

    def type_name(self, extent: s.Extent, name: Token, size: Token | None, prime: Token | None) -> s.TypeName:
        return s.TypeName(
            self._span(name), extent, unquoted(name), None if size is None else float(size), prime is not None
        )

    def statement(
        self, extent: s.Extent, keyword: Token, name: s.Name, type: Any, value: Any, options: Any, body: Any = ()
    ) -> s.Statement:
        return s.Statement(name.span, extent, str(keyword), name.text, type, value, options or (), body)

    def observation(self, extent: s.Extent, keyword: Token, target: s.Expression, *rest: Any) -> s.Statement:
        if isinstance(target, s.Name):
            return self.statement(extent, keyword, target, *rest)
        unnamed = s.Name(target.span, target.extent, "")
        return replace(self.statement(extent, keyword, unnamed, *rest), transform=target)

    def started(
        self, extent: s.Extent, keyword: Token, name: s.Name, type: Any, start: s.Call, _: Token, *rest: Any
    ) -> s.Statement:
        return replace(self.statement(extent, keyword, name, type, *rest), start=start)

    def returns(self, extent: s.Extent, keyword: Token, value: Any) -> s.Statement:
        span = self._span(keyword)
        if isinstance(value, s.Operation) and value.op == "tuple":  # It has no token of its own to point at.
            value = replace(value, span=span)
        return s.Statement(span, extent, "return", "", None, value)

    def several(self, extent: s.Extent, *items: s.Expression) -> s.Operation:
        return s.Operation(self._source.span(*extent.start), extent, "tuple", items)

    def options(self, extent: s.Extent, *items: Any) -> tuple[s.Option, ...]:
        groups = (item if isinstance(item, tuple) else [item] for item in items)
        return tuple(option for group in groups for option in group)

    def option(self, extent: s.Extent, name: s.Name, value: s.Expression | None) -> s.Option:
        return s.Option(name.span, extent, name.text, value)

    def name(self, extent: s.Extent, token: Token) -> s.Name:
        return s.Name(self._span(token), extent, unquoted(token))

    def number(self, extent: s.Extent, token: Token) -> s.Number:
        return s.Number(self._span(token), extent, float(token))

    def text(self, extent: s.Extent, token: Token) -> s.Text:
        return s.Text(self._span(token), extent, unquoted(token))

    def unary(self, extent: s.Extent, op: Token, operand: s.Expression) -> s.Operation:
        return s.Operation(self._span(op), extent, str(op), (operand,))

    def prime(self, extent: s.Extent, operand: s.Expression, op: Token) -> s.Operation:
        return self.unary(extent, op, operand)

    def binary(self, extent: s.Extent, left: s.Expression, op: Token, right: s.Expression) -> s.Operation:
        return s.Operation(self._span(op), extent, str(op), (left, right))

    def compare(self, extent: s.Extent, *parts: Any) -> s.Operation:
        if len(parts) == 3:
            return self.binary(extent, *parts)
        return s.Comparisons(self._span(parts[-2]), extent, "comparisons", parts[::2], tuple(map(str, parts[1::2])))

    def then(self, extent: s.Extent, *parts: Any) -> s.Operation:
        *first, last = parts[::2]
        rest = last.operands if isinstance(last, s.Operation) and last.op == "then" else (last,)
        return s.Operation(self._span(parts[1]), extent, "then", (*first, *rest))

    def index(self, extent: s.Extent, base: s.Expression, *indices: s.Expression) -> s.Operation:
        return s.Operation(base.span, extent, "index", (base, *indices))

    def slice(self, extent: s.Extent, start: Any, colon: Token, stop: Any) -> s.Operation:
        first = start or s.Number(self._span(colon), s.Extent(_start(colon), _start(colon)), 0.0)
        return s.Operation(self._span(colon), extent, "slice", (first, stop) if stop else (first,))

    def listing(self, extent: s.Extent, bracket: Token, *items: s.Expression) -> s.Operation:
        return s.Operation(self._span(bracket), extent, "list", items)

    def call(self, extent: s.Extent, name: s.Name, *arguments: s.Expression | s.Option) -> s.Call:
        positional = tuple(argument for argument in arguments if not isinstance(argument, s.Option))
        keywords = tuple(argument for argument in arguments if isinstance(argument, s.Option))
        if arguments[: len(positional)] != positional:
            raise ParseError("Arguments by position must come before those by keyword.", positional[-1].span)
        return s.Call(name.span, extent, name.text, positional, keywords)


def _with_columns(body: tuple[s.Statement, ...], defined: set[str]) -> tuple[s.Statement, ...]:
    """Name each observed transform after its column."""
    named = []
    for statement in body:
        if statement.transform:
            column = _column_of(statement.transform, defined)
            statement = replace(statement, name=column.text, span=column.span)
        named.append(replace(statement, body=_with_columns(statement.body, defined)))
    return tuple(named)


def _column_of(transform: s.Expression, defined: set[str]) -> s.Name:
    """The first name that the program does not define. Within a sum or a product, coming first says nothing."""
    parts = list(s.parts_of(transform))
    columns = [part for part in parts if isinstance(part, s.Name) and part.text not in defined]
    if not columns:
        raise ParseError("This reads no column that is yet to be observed.", transform.span)
    first = min(columns, key=lambda column: column.extent.start)
    for part in (part for part in parts if isinstance(part, s.Operation) and part.op in ("+", "*")):
        left, right = part.operands[0], part.operands[-1]
        is_on_left = left is not right and left.extent.start <= first.extent.start < left.extent.end
        if is_on_left and (others := sorted(s.names_in(right) - defined - {first.text})):
            hint = f"Name the other one above, as in `let known = {others[0]}`, and use that name here."
            raise ParseError(f"Either `{first.text}` or `{others[0]}` could be the observed column.", part.span, hint)
    return first


def _start(edge: Any) -> s.Position:
    """Of an extent or a token."""
    return edge.start if isinstance(edge, s.Extent) else s.Position(edge.line, edge.column)


def _end(edge: Any) -> s.Position:
    return edge.end if isinstance(edge, s.Extent) else s.Position(edge.end_line, edge.end_column)


FORMS = {
    "object": "object Name : FinSet 8",
    "data": "data name : Axis",
    "program": "program name : Domain -> Codomain",
    "function": "function name(a, b) = expression",
    "import": 'import name` or `import "file.qvr"',
    "family": "family Name(a, b) [low=0]",
    "define": "define name = first >> second",
    "export": "export name",
    "sample": "sample name : Axis <- Family(arguments)",
    "observe": "observe name : Axis <- Family(arguments)",
    "marginalize": "marginalize name : Values <- Family(arguments)",
    "let": "let name = expression",
    "param": "param name : Axis = expression",
    "score": "score name = expression",
    "return": "return expression",
}
DECLARATIONS, STATEMENTS = list(FORMS)[:8], list(FORMS)[8:]
# What other languages write.
_HINTS = {
    "~": "Write `sample name <- Family(arguments)`, or `observe` for data.",
    "^": "Powers are written `**`.",
    ";": "A statement ends with its line, and needs no `;`.",
    "{": "Blocks are marked by indentation, not braces.",
    "&": "Write `and`.",
    "|": "Write `or`.",
    "if": "Write `where(condition, a, b)`.",
    "for": "The language has no loops: declare an axis, as in `sample v : Row <- ...`, or use `prev`.",
    "!": "Write `not`.",
    '"': "This quote is never closed.",
    "`": "A name in backquotes must have a character, and end on its line.",
    "'": 'A label goes in double quotes, as in "low".',
    "\u201c": 'That is a typographic quote. Write `"`.',
    "−": "That is a typographic minus. Write `-`.",
    "\u2019": "That is a typographic quote. Write `'`.",
}


def _explain(error: UnexpectedInput, expected: set[str], source: Source, brackets: list[Token]) -> ParseError:
    token = error.token if isinstance(error, UnexpectedToken) else None
    kind, width = (None, 1) if token is None else (token.type, len(token.strip()))
    span = source.span(min(error.line, len(source.lines)), error.column, width)
    first_word = "".join(re.findall(r"^\s*(\w+)", span.text))
    form = f"The form is `{FORMS[first_word]}`." if first_word in FORMS else None

    if brackets and brackets[-1].line != span.line and first_word in FORMS:
        return ParseError(f"This `{brackets[-1]}` is never closed.", source.span_of(brackets[-1]))
    if expected == {"_INDENT"}:
        above = max(n for n, line in enumerate(source.code.split("\n")[: span.line], 1) if _opens_block(line))
        return ParseError(
            "An indented block must follow this line.", source.span(above, 1, len(source.lines[above - 1]))
        )
    if kind == "_INDENT":
        return ParseError("This line is indented, but no block starts here.", span, "Use brackets to continue a line.")
    if kind in ("_NEWLINE", "$END"):
        return ParseError("This line ends too early.", span, form)
    found = token or source.code.split("\n")[span.line - 1][span.column - 1]
    if not found.isprintable():
        return ParseError(f"The invisible character U+{ord(found[0]):04X} is not expected here.", span, "Delete it.")
    if found == "/" and "//" in span.text:
        return ParseError("`//` is not expected here.", span, "Write `#` for a comment, or `floor(a / b)`.")
    if span.text[: span.column - 1].strip() or brackets:
        if found == ":" and brackets:
            form = "A slice is `x[start:stop]`, and takes no step. For other elements, index: `x[2 * Half]`."
        if found in ("+", "-", "/") and first_word == "object":
            form = "A size by arithmetic starts with an object or a bracket: `FinSet A - 1`, `FinSet (2 * A + 1)`."
        return ParseError(f"`{found}` is not expected here.", span, _HINTS.get(found) or form)
    allowed, others = (STATEMENTS, DECLARATIONS) if "SAMPLE" in expected else (DECLARATIONS, STATEMENTS)
    if found in others:
        where = "outside programs, with no indentation" if allowed is STATEMENTS else "in a program, indented"
        return ParseError(f"`{found}` belongs {where}.", span)
    hint = _HINTS.get("~" if "~" in span.text else found) or nearest(found, allowed)
    if re.match(r"\s*\w+\s*=", span.text):
        hint = f"Write `{'let' if allowed is STATEMENTS else 'define'} {found} = ...`."
    hint = hint or f"Start it with one of: {', '.join(allowed)}."
    return ParseError(f"A line cannot start with `{found}`.", span, hint)


def _opens_block(line: str) -> bool:
    return line.lstrip().startswith(("program", "function", "family", "marginalize"))
