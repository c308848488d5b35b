"""R's arithmetic, as the language's own: what it translates to, how that is written, and its values on a table."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from quivers.data.containers import Column, Table, is_frame, keys_of
from quivers.data.dataset import Need
from quivers.data.derived import FUNCTIONS, check_labels, derive, is_missing
from quivers.data.design import holds_categories
from quivers.data.incomplete import some_rows
from quivers.data.labels import show_some
from quivers.data.values import to_numbers
from quivers.errors import CheckError, DataError, nearest
from quivers.formula.parser import Arguments, bare
from quivers.syntax import tree as s
from quivers.syntax.quoting import spell_name, spell_text
from quivers.util import printable

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
# Of the language's operators, from loosest to tightest.
_LEVELS = [("or",), ("and",), ("not",), COMPARISONS, ("+", "-"), ("*", "/", "%"), ("sign",), ("**",)]
_BINDING = {op: level for level, ops in enumerate(_LEVELS) for op in ops}
_OPERATORS = {"^": "**", "%%": "%", "&": "and", "|": "or", "!": "not"}
_RENAMED = {
    **{"ceiling": "ceil", "pmin": "minimum", "pmax": "maximum", "ifelse": "where"},
    **{"plogis": "sigmoid", "inv_logit": "sigmoid", "qlogis": "logit"},
}
_CONSTANTS = {"TRUE": 1.0, "True": 1.0, "T": 1.0, "FALSE": 0.0, "False": 0.0, "F": 0.0}
_SUMMARIES = {"mean": np.nanmean, "sd": lambda x: np.nanstd(x, ddof=1), "min": np.nanmin, "max": np.nanmax}
# Those of the library's `transforms`.
TRANSFORMS = {
    "center": lambda x: x - np.nanmean(x),
    "standardize": lambda x: (x - np.nanmean(x)) / np.nanstd(x, ddof=1),
}
_KNOWN: dict[str, Any] = {**FUNCTIONS, **{name: (1, function) for name, function in (_SUMMARIES | TRANSFORMS).items()}}
# These give terms, and no value to compute with.
TERM_FORMS = ("factor", "relevel", "interaction", "poly", "bs", "ns", "s", "te", "t2", "gp", "mo", "offset")
_MOST_PARTS = 200


@contextmanager
def pointing_at(node: s.Syntax) -> Iterator[None]:
    """A fault in the data is shown where the formula reads them."""
    try:
        yield
    except DataError as error:
        raise DataError(error.message, error.span or node.span, error.hint) from None


class Frame:
    """The columns of one table that a formula reads."""

    def __init__(self, data: Any) -> None:
        self.data, self.table = data, Table("the data", data, is_frame(data))
        self.keys = self.table.names()
        self.columns: dict[str, Column] = {}
        self.count = 0
        if not self.keys:
            has = "have no column with a name" if keys_of(data) else "are empty"
            raise DataError(f"A formula needs a table, but the data {has}.")

    def column(self, name: s.Name) -> Column:
        if name.text in self.columns:
            return self.columns[name.text]
        if name.text not in self.keys:
            spellings = {printable(spell_name(key).strip("`")): key for key in self.keys}
            hint = nearest(name.text, spellings) or f"The data have {show_some(self.keys)}."
            raise DataError(f"The data have no `{printable(name.text)}`.", name.span, hint)
        column = self.table.column(name.text)
        if column.fault or column.copies:
            fault = column.fault or DataError(f"Several tables have `{name.text}`.", hint="Join them into one.")
            raise DataError(fault.message, name.span, fault.hint)
        self.count = self.count or column.values.size
        if column.values.shape != (self.count,) or not self.count:
            shape, hint = column.values.shape, "A formula reads the columns of one table."
            wanted = "".join(f", but `{first}` has {self.count:,} rows" for first in list(self.columns)[:1])
            raise DataError(f"`{name.text}` has the shape {shape}{wanted}.", name.span, hint)
        return self.columns.setdefault(name.text, column)

    def gaps(self, name: s.Name) -> np.ndarray:
        column = self.column(name)
        with pointing_at(name):
            if column.values.dtype == object and not holds_categories(column):
                return np.isnan(to_numbers(column, Need(name.text, None, observed=True)))
        return is_missing(column)

    def only(self, kept: np.ndarray) -> Frame:
        """These rows. Messages still cite them by their places in the whole table."""
        return Frame(some_rows(self.table, kept))

    def values(self, expression: s.Expression) -> np.ndarray:
        """Of a translated expression, for each row."""
        columns = {part.text: self.column(part) for part in s.parts_of(expression) if isinstance(part, s.Name)}
        check_labels(expression, columns)
        return np.broadcast_to(derive(expression, columns, _KNOWN), self.count)

    def translate(self, node: s.Expression, is_row_by_row: bool = False) -> s.Expression:
        """A summary such as `mean(x)` becomes a number if the result must work row by row."""
        if sum(1 for _ in s.parts_of(node)) > _MOST_PARTS:
            raise CheckError(f"This has more than {_MOST_PARTS} parts.", node.span, "Compute it as a column first.")
        translated = _Translation(self, is_row_by_row).of(node)
        self.values(translated)
        return translated


class _Translation:
    def __init__(self, frame: Frame, is_row_by_row: bool) -> None:
        self.frame, self.is_row_by_row = frame, is_row_by_row

    def of(self, node: s.Expression) -> s.Expression:
        match node := bare(node):
            case s.Name(text="pi") if "pi" not in self.frame.keys:
                return s.Call(node.span, node.extent, "pi", (), ())
            case s.Name() if node.text in _CONSTANTS and node.text not in self.frame.keys:
                return number_at(node, _CONSTANTS[node.text])
            case s.Name() if (column := self.frame.column(node)).is_categorical and holds_categories(column):
                hint = "For a trend along its levels, write `mo(x)`. To compute with it, pass a column of numbers."
                raise DataError(f"`{node.text}` is a categorical, but a number is needed here.", node.span, hint)
            case s.Call():
                return self.call(node)
            case s.Operation():
                return self.operation(node)
        return node

    def operation(self, node: s.Operation) -> s.Expression:
        op, (first, *others) = _OPERATORS.get(node.op, node.op), node.operands
        if op == "%in%" and isinstance(listed := others[0], s.Call) and listed.name == "c" and listed.arguments:
            total, *tests = (self.of(operation(node, "==", first, each)) for each in listed.arguments)
            for test in tests:
                total = operation(node, "or", total, test)
            return total
        if op not in _BINDING:
            raise CheckError(f"`{node.op}` has no meaning in arithmetic.", node.span)
        if op in COMPARISONS:
            sides = [bare(each) for each in node.operands]
            for at, side in enumerate(sides):
                if self.is_labelled(side, other := sides[1 - at]):
                    label = other.value if isinstance(other, s.Text) else write(other)
                    pair = side, s.Text(other.span, other.extent, label)
                    return operation(node, op, pair[at], pair[1 - at])
        total = self.of(first)
        for other in others:
            is_taken = op == "+" and isinstance(other, s.Operation) and other.op == "-"
            right = self.of(other.operands[0] if isinstance(other, s.Operation) and is_taken else other)
            total = operation(node, "-" if is_taken else op, total, right)
        return total if others else operation(node, op, total)

    def is_labelled(self, side: s.Expression, other: s.Expression) -> bool:
        if not isinstance(side, s.Name):
            return False
        return isinstance(other, s.Text) or (isinstance(other, s.Number) and holds_categories(self.frame.column(side)))

    def call(self, call: s.Call) -> s.Expression:
        name = _RENAMED.get(plain := call.name.removeprefix("np."), plain)
        if name in ("I", "as.numeric", "as.integer"):
            inner = self.of(Arguments(call, ["x"])["x"])
            if name == "as.integer" and (self.frame.values(inner) % 1 > 0).any():
                raise CheckError("`as.integer` would round these values.", call.span, "Write `floor` or `round`.")
            return inner
        if name in ("scale", *TRANSFORMS):
            return self.scaled(call, name)
        if name == "log" and "base" in (given := Arguments(call, ["x", "base"])):
            top, bottom = (function(call, "log", self.of(given[each])) for each in ("x", "base"))
            return operation(call, "/", top, bottom)
        if name == "median" or name in _SUMMARIES:
            return self.summary(call, name, self.of(Arguments(call, ["x", "na.rm"])["x"]))
        if name in TERM_FORMS:
            raise CheckError(f"`{name}` gives a term, and cannot stand here.", call.span)
        if name not in FUNCTIONS:
            hint = nearest(name, [*_KNOWN, *_RENAMED, *TERM_FORMS, "scale", "median"])
            if name == "mi":
                hint = "To impute a predictor, draft the formula without `mi`, and add an `observe` for it."
            if name in self.frame.keys:
                hint = "Is a `+` missing after it?"
            message = f"A formula has no function `{printable(call.name)}`."
            raise CheckError(message, call.span, hint or "Compute it as a column first.")
        names = ["x", "y", "z"][: FUNCTIONS[name][0]]
        given = Arguments(call, names, len(names))
        return function(call, name, *(self.of(given[each]) for each in names))

    def summary(self, call: s.Call, name: str, x: s.Expression) -> s.Expression:
        if name != "median" and not self.is_row_by_row and s.names_in(x):
            return function(call, name, x)
        summarise: Any = _SUMMARIES.get(name, np.nanmedian)
        return number_at(call, float(summarise(self.frame.values(x))))

    def scaled(self, call: s.Call, name: str) -> s.Expression:
        given = Arguments(call, ["x", "center", "scale"])
        x, centers, scales = self.of(given["x"]), given.flag("center", True), given.flag("scale", name != "center")
        if centers and not self.is_row_by_row:
            return function(call, "standardize" if scales else "center", x)
        # Without centring, R divides by the root mean square.
        values = self.frame.values(x)
        root = number_at(call, math.sqrt(np.nansum(values**2) / max(np.isfinite(values).sum() - 1, 1)))
        mean = float(np.nanmean(values))
        moved = operation(call, "+" if mean < 0 else "-", x, number_at(call, abs(mean))) if centers else x
        return operation(call, "/", moved, self.summary(call, "sd", x) if centers else root) if scales else moved


def number_at(place: s.Syntax, value: float) -> s.Expression:
    size = s.Number(place.span, place.extent, abs(value))
    return operation(place, "-", size) if value < 0 else size


def operation(place: s.Syntax, op: str, *operands: s.Expression) -> s.Operation:
    return s.Operation(place.span, place.extent, op, operands)


def function(place: s.Syntax, name: str, *arguments: s.Expression) -> s.Call:
    return s.Call(place.span, place.extent, name, arguments, ())


def is_logical(expression: s.Expression) -> bool:
    return isinstance(expression, s.Operation) and expression.op in (*COMPARISONS, "and", "or", "not")


def write(node: s.Expression, within: str | None = None) -> str:
    """As source, in brackets if it would not hold together as an operand of `within`."""
    match node:
        case s.Name():
            return spell_name(node.text)
        case s.Text():
            return spell_text(node.value)
        case s.Number():
            return repr(node.value).removesuffix(".0")
        case s.Call():
            return f"{node.name}({', '.join(map(write, node.arguments))})"
    op = "sign" if len(node.operands) == 1 and node.op != "not" else node.op
    last = write(node.operands[-1], op)
    if len(node.operands) == 1:
        text = f"not {last}" if op == "not" else f"{node.op}{last}"
    else:
        first = node.operands[0]
        is_chain = (
            isinstance(first, s.Operation) and _BINDING[first.op] == _BINDING[op] and op not in (*COMPARISONS, "**")
        )
        text = f"{write(first, None if is_chain else op)} {op} {last}"
    return f"({text})" if within and _BINDING[op] <= _BINDING[within] else text


def rounded(value: float, unit: float | None = None) -> str:
    """To two figures, or to those of `unit`."""
    size = abs(value if unit is None else unit)
    kept = round(float(value), 1 - math.floor(math.log10(size))) if size else value
    return f"{kept + 0.0:.15g}"


def spread_of(values: np.ndarray) -> float:
    """The standard deviation, or failing that any positive size."""
    return float(np.std(values) or np.abs(values).max() or 1.0)


def columns_in(node: s.Expression, keys: Collection[str]) -> list[s.Name]:
    """From left to right."""
    names = [part for part in s.parts_of(node) if isinstance(part, s.Name) and part.text in keys]
    return sorted(names, key=lambda name: name.extent.start)
