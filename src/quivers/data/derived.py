"""Columns that a `data` line computes from others, row by row, before the program sees the table."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quivers.data.containers import Column, is_frame, is_instance, keys_of, match_keys, to_column
from quivers.data.dataset import Dataset, Need
from quivers.data.labels import Label, in_order, place_of, show, show_some, spelt_number
from quivers.data.values import Factor, holds_dates, to_numbers
from quivers.errors import CheckError, DataError, nearest
from quivers.syntax import tree as s

Functions = Mapping[str, tuple[int, Callable[..., Any]]]
INTERACTION, DROP_LEVELS, LEVELS = "interaction", "droplevels", "levels"
_UNARY: dict[str, Callable[[np.ndarray], Any]] = {
    "-": np.negative,
    "+": np.positive,
    "not": lambda x: 1 - np.sign(np.abs(x)),
}
_BINARY = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power, "%": np.mod},
    **{"==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    **{"and": np.logical_and, "or": np.logical_or},
}
_ELEMENTWISE = "abs sign floor ceil round sqrt square exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh"
# Each with its number of arguments.
FUNCTIONS: Functions = {
    **{name: (1, getattr(np, name)) for name in _ELEMENTWISE.split()},
    **{name: (1, getattr(np, f"arc{name[1:]}")) for name in ("asin", "acos", "atan")},
    "logit": (1, lambda p: np.log(p) - np.log1p(-p)),
    "sigmoid": (1, lambda x: np.exp(-np.logaddexp(0, -x))),
    "minimum": (2, np.minimum),
    "maximum": (2, np.maximum),
    "where": (3, lambda condition, a, b: np.where(np.isnan(condition), np.nan, np.where(condition, a, b))),
    "pi": (0, lambda: np.pi),
}


def check_derived(expression: s.Expression) -> None:
    if not s.names_in(expression):
        raise CheckError("This reads no column.", expression.span)
    if isinstance(expression, s.Call) and expression.name == INTERACTION:
        if expression.keywords or not all(isinstance(each, s.Name) for each in expression.arguments):
            raise CheckError("`interaction` takes the names of columns.", expression.span)
        return
    for part in s.parts_of(expression):
        if isinstance(part, s.Call) and part.name in FUNCTIONS:
            if part.keywords or len(part.arguments) != (count := FUNCTIONS[part.name][0]):
                raise CheckError(f"`{part.name}` takes {count} argument{'s' * (count != 1)}, by position.", part.span)
        elif isinstance(part, s.Call) or (isinstance(part, s.Operation) and part.op not in _BINARY | _UNARY):
            hint = "It takes arithmetic, comparisons and elementary functions. For anything else, use a `let`."
            raise CheckError("A derived column cannot use this.", part.span, hint)


def with_derived(needs: Sequence[Need], data: Any, is_part: bool) -> Any:
    """The data with each derived column whose sources they hold. Otherwise they may give the column itself."""
    for need in (need for need in needs if need.derived and not need.source):
        assert need.derived
        names = s.names_in(need.derived)
        if len(keys := match_keys(names, keys_of(data))) < len(names):
            continue
        columns = {name: to_column(name, data[key]) for name, key in keys.items()}
        shaped = [column for column in columns.values() if column.values.ndim] or [*columns.values()]
        if len({column.values.shape for column in shaped}) > 1:
            raise DataError(f"The columns that give `{need.name}` differ in length.", need.derived.span)
        if not is_part:
            check_labels(need.derived, columns)
        values, like = derive(need.derived, columns), shaped[0]
        if is_part and (own := match_keys([need.name], keys_of(data))) and values.dtype != object:
            given = to_column(need.name, data[own[need.name]]).values
            if (
                given.dtype.kind in "iuf"
                and given.shape in ((), values.shape)
                and (abs(given - values) > 1e-6 * abs(values)).any()
            ):
                sources = " and ".join(f"`{name}`" for name in sorted(names))
                message = f"`{need.name}` is computed from {sources}, so its own values in the new data are not used."
                warnings.warn(f"{message} To use them, leave out {sources}.", stacklevel=7)
        if is_instance(data, "pandas", "DataFrame"):
            data = data.copy(deep=False)
            data[need.name] = values
        elif is_frame(data):
            data = data.with_columns(type(data)({need.name: values.tolist() if values.dtype == object else values}))
        else:
            column = Column(need.name, values, like.labels, (), like.file, like.lines, like.unit, table=like.table)
            data = {**data, need.name: column}
    return data


def derive(expression: s.Expression, columns: Mapping[str, Column], functions: Functions = FUNCTIONS) -> np.ndarray:
    """What depends on a missing value is missing. Where the result is undefined, it is an error."""
    if isinstance(expression, s.Call) and expression.name == INTERACTION:
        names = [each.text for each in expression.arguments if isinstance(each, s.Name)]
        return _combined([columns[name] for name in names], expression)
    read = [columns[name] for name in sorted(s.names_in(expression))]
    with np.errstate(all="ignore"):
        values = _Evaluator(columns, functions).value(expression)
    gaps = np.any(np.broadcast_arrays(False, *map(is_missing, read)), 0)
    if (faulty := np.isinf(values) | (np.isnan(values) & ~gaps)).any():
        cause = next((each.holds(faulty) for each in read if each.values.shape == faulty.shape), None)
        message = f"This is infinite or undefined{f' where {cause}' if cause else ''}."
        raise DataError(message, expression.span)
    return values


def with_ranking(column: Column, texts: Sequence[str]) -> Column:
    """As an ordered categorical of these levels."""
    factor = Factor.of(column)
    found = [level for level in factor.levels if level is not None]
    ranking = [text if (at := place_of(text, found)) is None else found[at] for text in texts]
    if any(unlisted := [level is not None and level not in ranking for level in factor.levels]):
        raise DataError(f"{factor.holds(unlisted)}, but its `levels` are {show_some(texts)}.")
    if column.values.dtype != object:
        ranking = [spelt_number(text) for text in texts]
    return replace(column, ranking=tuple(ranking), is_categorical=True)


def is_missing(column: Column) -> np.ndarray:
    values = column.values
    return np.equal(values, np.array(None)) if values.dtype == object else np.asarray(values != values)


def _combined(columns: Sequence[Column], call: s.Call) -> np.ndarray:
    """A label for each combination that occurs."""
    factors = [Factor.of(column) for column in columns]
    codes = np.stack(np.broadcast_arrays(*(factor.codes for factor in factors)), -1)
    distinct, rows = np.unique(codes, axis=0, return_inverse=True)
    parts = [[factor.levels[code] for factor, code in zip(factors, row, strict=True)] for row in distinct.tolist()]
    labels = [None if None in each else ", ".join(map(str, each)) for each in parts]
    if len(given := [label for label in labels if label is not None]) > len(set(given)):
        raise DataError("Two of these combinations would have one label.", call.span, "Take the commas out of theirs.")
    return np.array(labels, object)[rows].reshape(np.broadcast_shapes(*(each.values.shape for each in columns)))


def with_parts(dataset: Dataset, needs: Iterable[Need]) -> Dataset:
    """With the columns that only an `interaction` reads. They come from its labels, unless theirs hold commas."""
    values, axes, levels = dict(dataset.values), dict(dataset.axes), dict(dataset.levels)
    for need in needs:
        if not (isinstance(call := need.derived, s.Call) and call.name == INTERACTION):
            continue
        parts, codes = [str(label).split(", ") for label in dataset.labels_of(need.name)], dataset.values[need.name]
        if {*map(len, parts)} != {len(call.arguments)} or np.isnan(codes).any():
            continue
        for name, texts in zip(call.arguments, zip(*parts, strict=True), strict=True):
            if isinstance(name, s.Name) and (key := name.text) not in values:
                numbers = [x for text in texts if (x := spelt_number(text)) is not None and str(x) == text]
                labels: Sequence[Label] = numbers if len(numbers) == len(texts) else texts
                levels[key], axes[key] = tuple(in_order([*{*labels}])), axes[need.name]
                places = {label: float(place) for place, label in enumerate(levels[key])}
                values[key] = np.array([places[label] for label in labels])[codes.astype(int)]
    return dataset if len(values) == len(dataset.values) else replace(dataset, values=values, axes=axes, levels=levels)


class _Evaluator:
    def __init__(self, columns: Mapping[str, Column], functions: Functions) -> None:
        self.columns, self.functions = columns, functions

    def value(self, expression: s.Expression) -> np.ndarray:
        links = []
        # A long sum is a loop, and no recursion.
        while isinstance(expression, s.Operation) and len(expression.operands) == 2 and not _text_in(expression):
            links.append(expression)
            expression = expression.operands[0]
        value = np.asarray(self._first(expression), np.float64)
        for link in reversed(links):
            other = self.value(link.operands[1])
            value = np.where(np.isnan(value) | np.isnan(other), np.nan, _BINARY[link.op](value, other))
        return value

    def _first(self, expression: s.Expression) -> Any:
        match expression:
            case s.Number():
                return expression.value
            case s.Name():
                try:
                    return to_numbers(self.columns[expression.text], Need(expression.text, None, observed=True))
                except DataError as error:
                    raise DataError(error.message, expression.span, error.hint) from None
            case s.Call():
                return self.functions[expression.name][1](*map(self.value, expression.arguments))
            case s.Operation(operands=(operand,)):
                return _UNARY[expression.op](self.value(operand))
            case s.Operation(operands=(s.Name() as name, s.Text() as text) | (s.Text() as text, s.Name() as name)):
                return np.where(is_missing(self.columns[name.text]), np.nan, self._compared(expression, name, text))
        raise DataError("Text can only be compared with a column.", expression.span)

    def _compared(self, comparison: s.Operation, name: s.Name, text: s.Text) -> np.ndarray:
        column = self.columns[name.text]
        if holds_dates(column):
            day = to_numbers(Column(text.value, np.array([text.value], object)), Need(text.value, None))[0]
            return _BINARY[comparison.op](*(day if each is text else self.value(name) for each in comparison.operands))
        if comparison.op not in ("==", "!="):
            raise DataError("Labels can only be compared by `==` and `!=` here.", comparison.span)
        factor = Factor.of(column)
        equal = (factor.codes == place_of(text.value, factor.levels)).reshape(column.values.shape)
        return equal if comparison.op == "==" else ~equal


def _text_in(operation: s.Operation) -> s.Text | None:
    return next((each for each in operation.operands if isinstance(each, s.Text)), None)


def check_labels(expression: s.Expression, columns: Mapping[str, Column]) -> None:
    """In the whole data, a text that its column never holds is a slip."""
    for part in s.parts_of(expression):
        if isinstance(part, s.Operation) and (text := _text_in(part)):
            for column in (columns[each.text] for each in part.operands if isinstance(each, s.Name)):
                labels = [label for label in (*column.ranking, *Factor.of(column).levels) if label is not None]
                if not holds_dates(column) and place_of(text.value, labels) is None:
                    hint = nearest(text.value, map(str, labels)) or f"It holds {show_some(labels)}."
                    raise DataError(f"`{column.name}` never holds {show(text.value)}.", text.span, hint)
