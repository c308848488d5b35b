"""Any text as a name or a label of the language, and back. Whatever it holds, it stays one token on one line."""

from __future__ import annotations

import re
import sys
import unicodedata

_PLAIN = re.compile(r"[^\W\d]\w*")
# Keywords count only at the start of a line, but these count anywhere.
OPERATOR_WORDS = ("and", "not", "or", "then")


def spell_name(name: str) -> str:
    return name if _PLAIN.fullmatch(name) and name not in OPERATOR_WORDS else _quoted(name, "`")


def spell_text(text: str) -> str:
    return _quoted(text, '"')


def _quoted(text: str, quote: str) -> str:
    is_composed = unicodedata.is_normalized("NFC", text)

    def escaped(char: str) -> str:
        if char in (quote, "\\"):
            return f"\\{char}"
        return char if char.isprintable() and (is_composed or char.isascii()) else f"\\u{{{ord(char):x}}}"

    return quote + "".join(map(escaped, text)) + quote


def unquoted(token: str) -> str:
    """What is in quotes is composed as the labels in a file are, so that an accent matches however it was typed."""
    if token[0] not in '"`':
        return str(token)

    def unescaped(match: re.Match[str]) -> str:
        return match[1] or (chr(code) if (code := int(match[2], 16)) <= sys.maxunicode else match[0])

    pattern = rf"\\([{token[0]}\\])|\\u\{{([0-9a-fA-F]{{1,6}})\}}"
    return re.sub(pattern, unescaped, unicodedata.normalize("NFC", token[1:-1]))
