"""Terms as the entries of a design matrix, coded as R codes them, with the values that priors are scaled by."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import scipy.linalg

from quivers.data.containers import Column
from quivers.data.dataset import Need
from quivers.data.derived import INTERACTION, derive
from quivers.data.design import holds_categories, is_factor
from quivers.data.labels import Label, place_of, show, show_some
from quivers.data.values import Factor, holds_dates, to_levels
from quivers.errors import CheckError, DataError, QuiversError, nearest
from quivers.formula.expressions import Frame, function, is_logical, operation, pointing_at, write
from quivers.formula.parser import Arguments, as_written, bare, identity
from quivers.formula.source import Source
from quivers.formula.terms import MOST_COLUMNS, Term
from quivers.syntax import tree as s
from quivers.syntax.quoting import spell_name, spell_text

_FACTOR_FORMS = ("factor", "as.factor", "as.character", "ordered", "C", "relevel")
NO_ORDER = 'List them, as in `factor(x, levels = c("low", "high"))`, or pass an ordered categorical.'
# A column is a combination of earlier ones if they leave less than this share of its length.
_ALIASED = 1e-9


@dataclass(frozen=True)
class _Part:
    """One variable, as it is coded in one term."""

    # What gives all its columns, if anything does.
    entry: str | None
    # What gives each by itself. Nothing does for a basis.
    texts: Sequence[str]
    columns: Sequence[np.ndarray]
    # For a factor: itself, and the level of each column.
    factor: Levels | None = None
    levels: Sequence[int] = ()

    def on(self, rows: np.ndarray, codes: Mapping[str, np.ndarray]) -> _Part:
        """On these of its rows, where some factors are set to other levels."""
        if self.factor and self.factor.key in codes:
            return replace(self, columns=[codes[self.factor.key] == at for at in self.levels])
        return replace(self, columns=[column[rows] for column in self.columns])


@dataclass(frozen=True)
class Levels:
    """A factor."""

    key: str
    labels: tuple[Label, ...]
    codes: np.ndarray
    # Whether the language takes its column for a factor unasked.
    is_evident: bool
    reference: int | None = None

    def indicator(self, at: int) -> str:
        return f"({spell_name(self.key)} == {spell_text(str(self.labels[at]))})"

    def coded(self, is_full: bool, rows: np.ndarray) -> _Part:
        codes, name = self.codes[rows], spell_name(self.key)
        reference = int(codes.min()) if self.reference is None else self.reference
        kept = [at for at in range(len(self.labels)) if is_full or at != reference]
        if is_full:
            entry = f"indicators({name})"
        elif reference:
            entry = f"factor({name}, reference={spell_text(str(self.labels[reference]))})"
        else:
            entry = name if self.is_evident else f"factor({name})"
        return _Part(entry, [self.indicator(at) for at in kept], [codes == at for at in kept], self, kept)


@dataclass(frozen=True)
class _Numbers:
    """One column of them, or those of a basis."""

    part: _Part
    is_logical: bool = False

    def coded(self, is_full: bool, rows: np.ndarray) -> _Part:
        return replace(self.part, columns=[column[rows] for column in self.part.columns])


def is_factor_call(node: s.Expression) -> bool:
    return isinstance(node, s.Call) and node.name in _FACTOR_FORMS


def column_of(frame: Frame, node: s.Expression) -> tuple[s.Expression, Column]:
    """A column of labels, which may be derived: its expression in the language, and its values."""
    node = bare(node)
    if isinstance(node, s.Call) and is_factor_call(node) and node.arguments:
        return column_of(frame, node.arguments[0])
    if isinstance(node, s.Name):
        return node, frame.column(node)
    if isinstance(node, s.Call) and node.name == INTERACTION:
        names = [column_of(frame, each)[0] for each in node.arguments]
        if node.keywords or not names or not all(isinstance(name, s.Name) for name in names):
            raise CheckError("Only columns can be combined here.", node.span)
        expression: s.Expression = function(node, INTERACTION, *names)
        return expression, Column(as_written(node), derive(expression, frame.columns))
    expression = frame.translate(node, is_row_by_row=True)
    if not s.names_in(expression):
        raise CheckError("This reads no column.", node.span)
    return expression, Column(as_written(node), frame.values(expression))


def levels_of(source: Source, node: s.Expression) -> Levels | None:
    """None if it is no factor."""
    node = bare(node)
    is_stated = isinstance(node, s.Call) and node.name in (*_FACTOR_FORMS, INTERACTION)
    if not (is_stated or (isinstance(node, s.Name) and node.text in source.frame.keys)):
        return None
    expression, column = column_of(source.frame, node)
    with pointing_at(node):
        # Truth values are numbers to the language, and factors to R.
        is_evident = holds_categories(column)
        are_truths = column.values.dtype.kind in "bO" and not holds_dates(column)
        need = Need(column.name, None, may_be_factor=True, is_factor=is_stated, drops_levels=True)
        if not (is_factor(column, need) or are_truths):
            return None
        codes, labels = to_levels(Factor.of(column), need)
    levels = Levels(source.column(expression), labels, codes.astype(np.intp), is_evident and not is_stated)
    if len(column.ranking) > len(labels):
        source.drop_levels(levels.key)
    order = stated_order(node, levels.key, labels)
    return replace(levels, reference=labels.index(order[0])) if order else levels


def stated_order(node: s.Expression, name: str, labels: Sequence[Label]) -> list[Label] | None:
    """The column's `labels` as any `levels` and `ref` of this factor arrange them. None if it has neither."""
    if not (isinstance(node := bare(node), s.Call) and node.name in _FACTOR_FORMS):
        return None
    second = ["ref", "levels"] if node.name in ("relevel", "C") else ["levels", "ref"]
    given = Arguments(node, ["x", *second, "reference", "ordered"])
    order = stated_order(given["x"], name, labels)

    def label_of(written: s.Expression) -> Label:
        text = written.value if isinstance(written, s.Text) else as_written(written)
        if text.startswith("contr.") and not isinstance(written, s.Text):
            hint = "`contrasts` compares any levels after the fit. For a trend in ordered ones, write `mo(x)`."
            raise CheckError("Factors have only treatment contrasts.", written.span, hint)
        if (place := place_of(text, labels)) is None:
            hint = nearest(text, map(str, labels)) or f"Its levels are {show_some(labels)}."
            raise DataError(f"`{name}` never holds {show(text)}.", written.span, hint)
        return labels[place]

    if listed := given.given.get("levels"):
        if not (isinstance(listed, s.Call) and listed.name == "c" and not listed.keywords):
            raise CheckError("`levels` takes a list.", listed.span, 'Write it as in `c("low", "high")`.')
        order = [label_of(each) for each in listed.arguments]
        if absent := [label for label in labels if label not in order]:
            raise DataError(f"These levels lack {show_some(absent)}, which `{name}` holds.", listed.span)
        if len(order) > len(labels):
            raise CheckError("A level is listed twice.", listed.span)
    if written := given.given.get("ref") or given.given.get("reference"):
        first = label_of(written)
        order = [first, *(label for label in order or labels if label != first)]
    return order


def _variable(source: Source, node: s.Expression) -> Levels | _Numbers:
    if levels := levels_of(source, node):
        if len(levels.labels) > MOST_COLUMNS:
            hint = f"For an effect of each, write `(1 | {as_written(node)})`."
            raise DataError(f"`{levels.key}` has {len(levels.labels):,} levels.", node.span, hint)
        if np.ptp(levels.codes) == 0:
            only = show(levels.labels[levels.codes[0]])
            raise DataError(f"`{levels.key}` holds only {only}, so it has no contrasts.", node.span, "Leave it out.")
        return levels
    if isinstance(node, s.Call) and node.name in ("poly", "bs", "ns"):
        return _Numbers(_basis(source, node))
    expression = source.frame.translate(node)
    text = source.expression(expression, "*")
    return _Numbers(_Part(text, [text], [source.frame.values(expression)]), is_logical(expression))


def _basis(source: Source, call: s.Call) -> _Part:
    names = {"poly": ["degree", "raw"], "bs": ["df", "knots", "degree"], "ns": ["df", "knots"]}[call.name]
    frame, given = source.frame, Arguments(call, ["x", *names])
    x = frame.translate(given["x"])
    degree = given.whole("degree", 1, 25, 1 if call.name == "poly" else 3)
    if given.flag("raw", False):
        powers = [operation(call, "**", x, s.Number(call.span, call.extent, float(k))) for k in range(2, degree + 1)]
        texts = [source.expression(each, "*") for each in (x, *powers)]
        return _Part(None, texts, [frame.values(each) for each in (x, *powers)])
    if listed := given.given.get("knots"):
        knots = listed.arguments if isinstance(listed, s.Call) and listed.name == "c" else [listed]
        size = f"knots=[{', '.join(write(frame.translate(each, is_row_by_row=True)) for each in knots)}]"
    else:
        size = str(given.whole("df", 1, 500, 1 if call.name == "ns" else degree))
    size += f", degree={degree}" * (call.name == "bs" and degree != 3)

    from quivers.dsl import loads  # The language computes its own bases, and it loads torch.

    try:
        probe = loads(f"object Obs : FinSet\ndata x : Obs\nprogram basis\n    return {call.name}(x, {size})")
        values = probe.morphism.rsample(None, (), {"x": frame.values(x)}).numpy()
    except QuiversError as error:
        raise type(error)(error.message, call.span) from None
    return _Part(f"{call.name}({source.expression(x)}, {size})", [], list(values.T))


@dataclass(frozen=True)
class Design:
    entries: list[str]
    # On the rows that are scored, and any that fill empty cells. If there is an intercept, it is the first column.
    values: np.ndarray
    # For each term, its name and how many columns it has.
    terms: list[tuple[str, int]]
    # For each column, the root mean square of what the others cannot express.
    widths: np.ndarray


def design(
    source: Source, has_intercept: bool, terms: Sequence[Term], rows: np.ndarray, keeps_empty_cells: bool = False
) -> Design:
    """As lme4 does, it leaves out any column that the earlier ones span.

    With `keeps_empty_cells` it keeps those that other combinations of levels would tell apart. To leave one out would
    claim that its coefficient is 0, and so invent the means of the cells that have no data.
    """
    coded, sizes = _coded(source, has_intercept, terms, rows), [1] * has_intercept
    for term, parts in zip(terms, coded, strict=True):
        sizes.append(math.prod(len(part.columns) for part in parts))
        if sum(sizes) > MOST_COLUMNS:
            hint = "For that many, use group effects, as in `(1 | g)`."
            raise DataError(f"With this term there are more than {MOST_COLUMNS:,} coefficients.", term[0].span, hint)

    def by_term(flags: np.ndarray) -> list[np.ndarray]:
        return np.split(flags, np.cumsum(sizes, dtype=int))[has_intercept:-1]

    values = _matrix(has_intercept, coded, count := int(rows.sum()))
    root = np.asarray(np.linalg.qr(values, mode="r")) / math.sqrt(count)
    is_kept = is_estimable = _independent(root)
    widths = _widths(root, is_kept)
    lacking = [parts for parts, own in zip(coded, by_term(is_kept), strict=True) if keeps_empty_cells and not own.all()]
    if crossed := [_every_cell(has_intercept, coded, parts) for parts in lacking if any(p.factor for p in parts)]:
        root = np.asarray(np.linalg.qr(np.vstack([root, *(each / math.sqrt(len(each)) for each in crossed)]), mode="r"))
        is_kept, values = _independent(root), np.vstack([values, *crossed])
        widths = np.minimum(widths, _widths(root / math.sqrt(1 + len(crossed)), is_kept))
    entries, named = ["1"] * has_intercept, [("Intercept", 1)] * has_intercept
    for term, parts, kept, estimable in zip(terms, coded, by_term(is_kept), by_term(is_estimable), strict=True):
        entries += _entries(source, term, parts, kept)
        named += [(name_of(term), int(kept.sum()))] * bool(kept.any())
        if unknown := int((kept & ~estimable).sum()):
            source.warnings.append(
                f"The data cannot estimate {unknown:,} of the coefficients of `{name_of(term)}`, as when a cell is "
                "empty. Whatever depends on those is as wide as its prior."
            )
    return Design(entries, values[:, is_kept], named, widths[is_kept])


def _matrix(has_intercept: bool, coded: Sequence[Sequence[_Part]], count: int) -> np.ndarray:
    """The first part of a term varies fastest."""
    columns = [np.ones(count)] * has_intercept
    for parts in coded:
        columns += [np.prod(each, 0, np.float64) for each in product(*(part.columns for part in parts[::-1]))]
    return np.array(columns).reshape(-1, count).T


def _every_cell(has_intercept: bool, coded: Sequence[Sequence[_Part]], term: Sequence[_Part]) -> np.ndarray:
    """The matrix of a few rows that span a term's numbers, at every combination of its factors' levels."""
    factors = {part.factor.key: len(part.factor.labels) for part in term if part.factor}
    numbers = [part for part in term if not part.factor]
    # Pivoting puts first the rows that differ most.
    own = _matrix(True, [numbers, *([part] for part in numbers)] if numbers else [], len(term[0].columns[0]))
    chosen = scipy.linalg.qr((own / np.abs(own).max(0).clip(1e-300)).T, mode="r", pivoting=True)[1][: own.shape[1]]
    *cells, places = np.indices([*factors.values(), len(chosen)]).reshape(len(factors) + 1, -1)
    codes = dict(zip(factors, cells, strict=True))
    return _matrix(has_intercept, [[part.on(chosen[places], codes) for part in parts] for parts in coded], len(places))


def _widths(root: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """From a square root of the columns' mean products. Those that are left out get infinity."""
    root, widths = np.asarray(np.linalg.qr(root[:, is_kept], mode="r")), np.full(len(is_kept), np.inf)
    lengths = np.linalg.norm(root, axis=0)
    widths[is_kept] = lengths / np.linalg.norm(np.linalg.inv(root / lengths), axis=1)
    return widths


def name_of(term: Term) -> str:
    return ":".join(each.text if isinstance(each, s.Name) else as_written(each) for each in term)


def _coded(source: Source, has_intercept: bool, terms: Sequence[Term], rows: np.ndarray) -> list[list[_Part]]:
    """A factor keeps all its levels unless an earlier term holds the rest of this one.

    So does the first factor, if there is no intercept. A comparison counts as a factor.
    """
    variables = {key: _variable(source, node) for key, node in {identity(n): n for term in terms for n in term}.items()}
    references: dict[str, int | None] = {}
    coded, lacks_constant = [], not has_intercept
    earlier: list[set[Hashable]] = []
    for term in terms:
        keys, parts = {*map(identity, term)}, []
        for node in term:
            variable, rest = variables[identity(node)], keys - {identity(node)}
            is_full = False
            if isinstance(variable, Levels) or variable.is_logical:
                is_full = lacks_constant or (bool(rest) and not any(rest <= other for other in earlier))
                lacks_constant = False
            if isinstance(variable, _Numbers) and is_full:
                variable = _variable(source, function(node, "factor", node))
            if (
                isinstance(variable, Levels)
                and references.setdefault(variable.key, variable.reference) != variable.reference
            ):
                hint = "Write it the same way each time."
                raise CheckError(f"`{variable.key}` has two reference levels.", node.span, hint)
            parts.append(variable.coded(is_full, rows))
        # If the term must be spelt out, each entry holds a whole basis, whose columns so vary fastest.
        coded.append(parts if all(part.entry for part in parts) else sorted(parts, key=lambda part: bool(part.texts)))
        earlier.append(keys)
    return coded


def _independent(columns: np.ndarray) -> np.ndarray:
    """Which columns add a direction to those before them. By Gram-Schmidt, twice over for its rounding errors."""
    basis, count, is_kept = np.empty((len(columns), len(columns))), 0, np.zeros(columns.shape[1], bool)
    for at, column in enumerate(columns.T):
        rest = column - (basis[:count] @ column) @ basis[:count]
        rest -= (basis[:count] @ rest) @ basis[:count]
        if (length := np.linalg.norm(rest)) > _ALIASED * np.linalg.norm(column):
            basis[count], count, is_kept[at] = rest / length, count + 1, True
    return is_kept


def _entries(source: Source, term: Term, parts: Sequence[_Part], kept: np.ndarray) -> list[str]:
    """One for the whole term, or else one for each column that is kept."""
    if kept.all() and all(part.entry for part in parts):
        return [_product([str(part.entry) for part in parts])]
    texts = [each[::-1] for each in product(*(part.texts or [str(part.entry)] for part in parts[::-1]))]
    by_entry = kept.reshape(len(texts), -1)
    are_bases_first = sorted(spelt := [bool(part.texts) for part in parts]) == spelt
    if (by_entry != by_entry[:, :1]).any() or (kept.any() and not are_bases_first):
        hint = "A polynomial or a spline holds its linear term already, and needs enough rows in each group."
        raise DataError(f"Only some of the columns of `{name_of(term)}` can be estimated.", term[0].span, hint)
    kept = by_entry[:, 0]
    if kept.all():
        return [*map(_product, texts)]
    dropped = [_product(each) for each, is_kept in zip(texts, kept, strict=True) if not is_kept and kept.any()]
    listed = ", ".join(f"`{each}`" for each in dropped[:3] or [name_of(term)])
    listed += f" and {len(dropped) - 3:,} more" * (len(dropped) > 3)
    source.warnings.append(f"Left out {listed}, which the data cannot tell from zero or from the earlier terms.")
    return [_product(each) for each, is_kept in zip(texts, kept, strict=True) if is_kept]


def _product(texts: Sequence[str]) -> str:
    """A lone part needs no brackets. One that starts with a bracket is all within it, unless it is a power."""
    text = " * ".join(texts)
    is_wrapped = len(texts) == 1 and text[0] == "(" and text[-1] == ")" and " ** " not in text
    return text[1:-1] if is_wrapped else text
