"""A table of results, for a terminal, a notebook, a data frame or a paper. In each of them a label stays text."""

from __future__ import annotations

import copy
import html
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from quivers.errors import QuiversError, nearest
from quivers.util import cached_property, printable, require_count

# A display shows about this many rows.
MOST_SHOWN = 60
NOT_CONVERGED = "NOT CONVERGED: do not rely on these figures."
_ALERT_STYLE = ' style="border-left: 4px solid #c2352b; padding-left: 0.5em"'

# Brackets, and an underscore within a word, mean nothing by themselves.
_MARKDOWN_MARKS = re.compile(r"[\\`*|{}]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]")
# Not every dialect lets a backslash protect these.
_MARKDOWN_ENTITIES = re.compile(r"[<>&$~^@]|:(?=//)|(?<=www)\.")
_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    mark: f"\\text{name}{{}}"
    for mark, name in zip(
        "\\~^<>|`", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar", "asciigrave"), strict=True
    )
}


class Table(Mapping[str, dict[str, Any]]):
    """`labels` are the columns that say what a row is, and `values` those that hold its figures.

    It maps each row's key to its values, as in `table["b[age]"]["mean"]`. By default a key is the row's labels, joined
    by commas. Numbers are shown to the precision of their row's `spread`, unless `formats` has their column, with a
    format or a number of significant digits.
    """

    def __init__(
        self,
        labels: Mapping[str, ArrayLike],
        values: Mapping[str, ArrayLike],
        *,
        keys: Sequence[str] | None = None,
        spread: str | np.ndarray = "sd",
        formats: Mapping[str, str | int] | None = None,
        converged: bool | None = None,
        notes: Sequence[str] = (),
        warnings: Sequence[str] = (),
    ) -> None:
        self._labels = {unused(name, list(values)): _as_column(column) for name, column in labels.items()}
        self._values = {name: _as_column(column) for name, column in values.items()}
        self._keys, self._formats = keys, formats or {}
        self._spreads = self._values.get(spread) if isinstance(spread, str) else spread
        self.converged, self.notes, self.warnings = converged, list(notes), list(warnings)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        return self._labels | self._values

    @cached_property
    def _places(self) -> dict[str, int]:
        rows = zip(*(column.tolist() for column in self._labels.values()), strict=True)
        keys = (", ".join(map(str, row)) for row in rows) if self._keys is None else self._keys
        return {key: place for place, key in enumerate(keys)}

    def __getitem__(self, key: str) -> dict[str, Any]:
        if key not in self._places:
            raise _UnknownRow(key, self._places)
        return {name: column.item(self._places[key]) for name, column in self._values.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def select(self, *names: str) -> Self:
        """The same rows, with only these columns of values."""
        for name in (name for name in names if name not in self._values):
            raise QuiversError(f"The table has no column `{name}`.", hint=f"It has {', '.join(self._values)}.")
        table = copy.copy(self)
        table._values = {name: self._values[name] for name in names}
        return table

    def to_pandas(self) -> Any:
        """A lone column of labels becomes the index."""
        frame = to_pandas(self.columns)
        return frame.set_index(*self._labels) if len(self._labels) == 1 else frame

    def to_polars(self) -> Any:
        return to_polars(self.columns)

    def to_markdown(self, digits: int = 2) -> str:
        """`digits` are the significant digits of each row's spread, which set the decimals of the whole row."""
        header, *rows = self._aligned([list(map(_markdown, row)) for row in self._cells(digits)], least=3)
        dashes = ("-" * (len(cell) - 1) for cell in header)
        rule = [f":{each}" if at < len(self._labels) else f"{each}:" for at, each in enumerate(dashes)]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        return "\n".join([*[f"**{NOT_CONVERGED}**", ""] * (self.converged is False), *lines])

    def to_latex(self, digits: int = 2) -> str:
        """A `tabular` for the package booktabs. `digits` are as for `to_markdown`."""
        cells = self._aligned([list(map(_latex, row)) for row in self._cells(digits)])
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        alert = rf"\multicolumn{{{len(self.columns)}}}{{l}}{{\textbf{{{NOT_CONVERGED}}}}} \\"
        start = rf"\begin{{tabular}}{{{'l' * len(self._labels)}{'r' * len(self._values)}}}"
        above = [start, *[alert] * (self.converged is False), r"\toprule", header, r"\midrule"]
        return "\n".join([*above, *rows, r"\bottomrule", r"\end{tabular}"])

    def table(self) -> str:
        """The rows alone, as plain text."""
        return "\n".join(map("  ".join, self._aligned(self._cells())))

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()

    def as_text(self, notes: Sequence[str] = (), left_out: int = 0) -> str:
        """The table, with the verdict and the notes above it and the warnings below."""
        above = [*[NOT_CONVERGED] * (self.converged is False), *notes, *self.notes]
        below = [*_more(left_out), *(f"Warning: {warning}" for warning in self.warnings)]
        return "\n".join([*map(printable, above), self.table(), *map(printable, below)])

    def as_html(self, notes: Sequence[str] = (), left_out: int = 0) -> str:
        alerts, count = [*[NOT_CONVERGED] * (self.converged is False), *self.warnings], len(self._labels)
        header, *rows = self._cells(most=MOST_SHOWN)
        body = "".join(f"<tr>{_tags('th', row[:count])}{_tags('td', row[count:])}</tr>" for row in rows)
        parts = [
            _tags("p", alerts, _ALERT_STYLE),
            _tags("p", [*notes, *self.notes]),
            f"<table><thead><tr>{_tags('th', header)}</tr></thead><tbody>{body}</tbody></table>",
            _tags("p", _more(left_out + len(self) - len(rows))),
        ]
        # The classes keep MathJax from reading a label's dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _headings(self) -> list[str]:
        return list(self.columns)

    def _cells(self, digits: int = 3, most: int | None = None) -> list[list[str]]:
        """The headings, and then each row."""
        require_count("digits", digits, 1, 15)
        cells, count = [self._headings()], len(self._labels)
        for at, row in enumerate(zip(*(column[:most].tolist() for column in self.columns.values()), strict=True)):
            values = dict(zip(self._values, row[count:], strict=True))
            shared = 0 if self._spreads is None else _row_format(float(self._spreads[at]), values.values(), digits)
            figures = (_figure(x, self._formats.get(name, shared), digits) for name, x in values.items())
            cells.append([*(_figure(x, ".6g", digits) for x in row[:count]), *figures])
        return [list(map(printable, row)) for row in cells]

    def _aligned(self, cells: Sequence[Sequence[str]], least: int = 0) -> list[list[str]]:
        widths = [max(least, *map(len, column)) for column in zip(*cells, strict=True)]
        justify = [str.ljust] * len(self._labels) + [str.rjust] * len(self._values)
        return [[pad(cell, width) for pad, cell, width in zip(justify, row, widths, strict=True)] for row in cells]


class _UnknownRow(KeyError):
    """The hint is found only if it is shown, since `in` and `get` raise this too."""

    def __str__(self) -> str:
        key, known = self.args
        return f"The table has no row `{key}`. {nearest(str(key), known) or ''}".strip()


def to_pandas(columns: Mapping[str, np.ndarray]) -> Any:
    try:
        import pandas as pd
    except ImportError:
        raise QuiversError("`to_pandas` needs pandas.", hint="Install it, or use `to_polars`.") from None
    return pd.DataFrame(columns)


def to_polars(columns: Mapping[str, np.ndarray]) -> Any:
    import polars as pl

    series = (pl.Series(name, x.tolist() if x.dtype == object else x, strict=False) for name, x in columns.items())
    return pl.DataFrame(list(series))


def unused(name: str, taken: Sequence[str]) -> str:
    return unused(f"{name}_", taken) if name.casefold() in map(str.casefold, taken) else name


def _as_column(values: Any) -> np.ndarray:
    """As NumPy's strings, every label would take the room of the longest."""
    has_text = not isinstance(values, np.ndarray) and any(isinstance(each, str) for each in values)
    return np.asarray(values, object if has_text else None)


def _row_format(spread: float, values: Iterable[Any], digits: int) -> str:
    """The spread of a constant is only rounding error."""
    first = next((x for x in values if isinstance(x, float) and x == x), 0.0)
    return _format_for([first] if spread < 1e-14 * abs(first) else [spread, first], digits)


def _format_for(sizes: Iterable[float], digits: int) -> str:
    """So many significant digits of the first size that has any."""
    size = next((abs(x) for x in sizes if x and math.isfinite(x)), 1.0)
    decimals = digits - 1 - math.floor(math.log10(size))
    return f".{max(decimals, 0)}f" if -8 < decimals < 8 else f".{2 * digits}g"


def _figure(value: Any, spec: str | int, digits: int) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if math.isnan(value):
        return "-"
    text = format(value, _format_for([value], spec or digits + 1) if isinstance(spec, int) else spec)
    return text if text.strip("-0.") else text.lstrip("-")


def _more(count: int) -> list[str]:
    return [f"{count:,} more rows are not shown: print `.summary()` for all."] if count else []


def _tags(tag: str, texts: Iterable[str], attributes: str = "") -> str:
    return "".join(f"<{tag}{attributes}>{html.escape(text)}</{tag}>" for text in texts)


def _markdown(text: str) -> str:
    return _MARKDOWN_ENTITIES.sub(lambda found: f"&#{ord(found[0])};", _MARKDOWN_MARKS.sub(r"\\\g<0>", text))


def _latex(text: str) -> str:
    """Empty braces stop a ligature, and a bracket or a star from joining the command that ends the row before."""
    if re.fullmatch(r"-[\d.]+(e[-+]\d+)?", text):
        return f"$-${text[1:]}"
    text = re.sub(r"([-',])(?=\1)", r"\1{}", "".join(_LATEX.get(char, char) for char in text))
    return "{}" * text.lstrip().startswith(("[", "*")) + text
