"""Text in a delimited file that must stay text. As in a spreadsheet, an apostrophe before it says so."""

from __future__ import annotations

import polars as pl

MISSING = ["", "NA", "N/A", "#N/A", "NaN", "nan", "<NA>"]
# A spreadsheet's errors in any language, such as `#DIV/0!`, `#NAME?` and LibreOffice's `Err:502`.
ERROR = r"#[¡¿]?\p{Lu}[\p{Lu}/0_]+[!?]|#GETTING_DATA|Err:5\d\d"
# What stands in a sheet's cell for a formula without a result.
UNCOMPUTED = "#FORMULA!"
TOTAL = r"(grand )?(totals?|sum):?"
_NUMBER = r"−?[\d.,][\d.,'\s\u2019]*(e[-+−]?\d+)?|−?(inf|infinity|nan)|true|false|na|n/a|null|none"
# Pasted from a web page, these make a second label that looks just like the first.
_NO_BREAK, _NO_WIDTH = "[\u00a0\u202f]", "[\u200b\ufeff]"
# What a spreadsheet would run, and what reading would trim, convert or refuse.
_MISREAD = (
    rf"(?is)^'*([-=+@\s{{\[].*|# .*|.*\s|.*({_NO_BREAK}|{_NO_WIDTH}).*|{_NUMBER}|{TOTAL}|{ERROR}|{'|'.join(MISSING)})$"
)


def escape(texts: pl.Series) -> pl.Series:
    return ("'" + texts).zip_with(texts.str.contains(_MISREAD), texts).alias(texts.name)


def are_escaped(cells: pl.Series) -> pl.Series:
    """Other apostrophes belong to the text, as in 's-Hertogenbosch."""
    marked = cells.str.starts_with("'").fill_null(False)
    return marked & cells.str.contains(_MISREAD).fill_null(False) if marked.any() else marked


def unescape(cells: pl.Series) -> pl.Series:
    """The text of each cell, without padding."""
    trimmed = cells.str.replace_all(_NO_BREAK, " ").str.replace_all(_NO_WIDTH, "").str.strip_chars()
    escaped = are_escaped(cells)
    return cells.str.slice(1).zip_with(escaped, trimmed) if escaped.any() else trimmed
