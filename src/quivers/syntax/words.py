"""The keywords and the patterns of tokens, read from the grammar, for tools that work on text that may not parse."""

import re
from pathlib import Path

from quivers.syntax.quoting import OPERATOR_WORDS

_GRAMMAR = Path(__file__).with_name("grammar.lark").read_text("utf-8")
KEYWORDS = sorted(set(re.findall(r'"([a-z]+)"', _GRAMMAR)) - set(OPERATOR_WORDS))
TYPES = ("FinSet", "Real", "Unit")


def terminal(name: str) -> str:
    [pattern] = re.findall(rf"^{name}: /(.*)/$", _GRAMMAR, re.MULTILINE)
    return pattern
