"""Pieces of HTML for notebooks. Whatever is passed to them stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

_ALERT = ' style="border-left: 4px solid #c2352b; padding-left: 0.5em"'


def paragraph(text: str, alert: bool = False) -> str:
    return f"<p{_ALERT * alert}>{escape(text)}</p>"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first cell of each row is its name."""
    body = "".join(f"<tr>{_cells('th', row[:1])}{_cells('td', row[1:])}</tr>" for row in rows)
    return f"<table><thead><tr>{_cells('th', columns)}</tr></thead><tbody>{body}</tbody></table>"


def block(*parts: str) -> str:
    """The classes keep MathJax from reading a label's dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _cells(tag: str, cells: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
