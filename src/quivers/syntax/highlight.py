"""A Pygments lexer for `.qvr` files."""

from __future__ import annotations

from typing import ClassVar

from pygments.lexer import RegexLexer, bygroups, include
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from quivers.syntax.quoting import OPERATOR_WORDS
from quivers.syntax.words import KEYWORDS, TYPES, terminal

_NAME = f"(?:{terminal('NAME')})"


class QuiversLexer(RegexLexer):
    """As in the language, a keyword counts only at the start of a statement, and a function only where it is called."""

    name = "Quivers"
    aliases = ("qvr", "quivers")
    filenames = ("*.qvr",)
    mimetypes = ("text/x-quivers",)

    tokens: ClassVar = {
        "root": [
            (
                rf"^([ \t]*)(program|function|family|define)([ \t]+)({_NAME})",
                bygroups(Whitespace, Keyword, Whitespace, Name.Function),
            ),
            (rf"^([ \t]*)({'|'.join(KEYWORDS)})\b", bygroups(Whitespace, Keyword)),
            include("expression"),
        ],
        "brackets": [(r"[)\]]", Punctuation, "#pop"), include("expression")],
        "expression": [
            (r"\n|[^\S\n]+", Whitespace),
            (r"#.*", Comment.Single),
            (terminal("TEXT"), String),
            (rf"(<-)([ \t]*)({_NAME})(?=[ \t]*\()", bygroups(Operator, Whitespace, Name.Class)),
            (rf"({'|'.join(OPERATOR_WORDS)})\b", Operator.Word),
            (rf"({'|'.join(TYPES)})\b", Keyword.Type),
            (rf"{_NAME}(?=[ \t]*\()", Name.Builtin),
            (_NAME, Name),
            (terminal("NUMBER"), Number),
            (rf"<-|->|>>|\*\*|{terminal('COMPARE')}|[-+*/%@'=]", Operator),
            (r"[(\[]", Punctuation, "brackets"),
            (r"[)\],:]", Punctuation),
        ],
    }
