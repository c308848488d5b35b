"""Users' text, made safe to show."""

from __future__ import annotations


def printable(text: str, width: int | None = None) -> str:
    """With control characters spelt out, so that they cannot steer a terminal or break a line, and cut to `width`."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text if width is None or len(text) <= width else text[: width - 1] + "…"
