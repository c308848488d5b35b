"""The columns of a design matrix: which data are factors, their levels, and what each column holds and is called."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from quivers.data.containers import Column
from quivers.data.dataset import Dataset, Design, Need, Object, Part, object_of
from quivers.data.labels import TRUTHS, Label, folded, place_of, show, show_some
from quivers.data.values import MISSING_NUMBER, Factor, holds_dates, spells_number
from quivers.errors import DataError, nearest

INTERCEPT = "Intercept"
_MOST_COLUMNS = 10_000

# For each column of a matrix: its entry, and for each part of that the level or element that it takes, if any.
Layout = tuple[tuple[int, tuple[int | None, ...]], ...]
# What a part reads, and whether as a factor.
_Term = tuple[str, bool]


@dataclass(frozen=True)
class _Choice:
    """One of the columns that a part gives."""

    name: str
    position: int | None = None
    level: Label | None = None


def is_factor(column: Column, need: Need) -> bool:
    """Whether some entry takes it as one."""
    if need.is_factor or need.levels:
        return True
    if not (need.may_be_factor and holds_categories(column)):
        return False
    if not _is_categorical(column):
        _refuse_slips(Factor.as_written(column))
    return True


def holds_categories(column: Column) -> bool:
    """Text and categoricals do, but yes and no, and dates, are numbers here as everywhere."""
    if holds_dates(column):
        return False
    if column.values.dtype != object:
        return _is_categorical(column)
    words = {None if level is None else folded(level) for level in Factor.as_written(column).levels}
    if _is_categorical(column):
        return not words <= TRUTHS.keys() or len(column.ranking) > 2
    return not words <= {None, *TRUTHS, *MISSING_NUMBER}


def _is_categorical(column: Column) -> bool:
    return column.is_categorical or bool(column.ranking or column.codes)


def _refuse_slips(factor: Factor) -> None:
    """One slip in a column of numbers, or one way to write a gap, must not become a level."""
    words = [None if level is None else folded(level) for level in factor.levels]
    hint = f"If these are its levels, write `factor({factor.column.name})`."
    are_numbers = [word is not None and spells_number(word) for word in words]
    if 2 * sum(are_numbers) > len(words):
        faulty = are_numbers if all(are_numbers) else [not each for each in are_numbers]
        raise DataError(f"{factor.holds(faulty)}.", hint=f"It looks like numbers, but is text. Convert it. {hint}")
    if any(gaps := [word in MISSING_NUMBER and word != "none" for word in words]):
        raise DataError(f"{factor.holds(gaps)}.", hint=f"Only observed data may be missing. {hint}")


def refuse_arithmetic(design: Design, columns: Mapping[str | None, Column]) -> None:
    """A categorical of numbers would give one column in `x * g / 10`, but one for each level in `x * g`."""
    for part in design.operands:
        if (column := columns.get(part.key)) is not None and _is_categorical(column) and holds_categories(column):
            raise DataError(
                f"`{part.text}` is a categorical, but this entry computes with it as a number.",
                part.span,
                f"For a column at each level, only multiply by it, as in `(x / 10) * {part.text}`. "
                "For its numbers, pass a column that is not a categorical.",
            )


def column_names(target: Object, dataset: Dataset) -> list[list[str]]:
    """Those of each design whose columns lie on `target`, once the levels are known."""
    columns = [list(_columns(design, dataset)) for design in target.designs]
    names = [[_name(choices) for _, choices in each] for each in columns]
    levels = [
        [[choice.level for choice in choices if choice.level is not None] for _, choices in each] for each in columns
    ]
    for design, own_names, own_levels in zip(target.designs, names, levels, strict=True):
        for name in (name for name, count in Counter(own_names).items() if count > 1):
            raise DataError(f"`{design.name}` has the column `{name}` twice.", design.span)
        # Columns of other names are paired by order, which must not pair one level with another.
        if set(own_names) != set(names[0]) and own_levels != levels[0] and any(own_levels) and any(levels[0]):
            raise DataError(
                f"`{design.name}` has the columns {show_some(own_names)} and `{target.designs[0].name}` has "
                f"{show_some(names[0])}, but both lie on `{target.name}`.",
                design.span,
                "Give each its own object, or pass their factors as categoricals with the same categories.",
            )
    if target.labelled_by and any(levels[0]) and set(names[0]) != set(target.labels):
        message = f"{target.labelled_by} was trained on the columns {show_some(target.labels)}"
        raise DataError(f"{message}, but these data give {show_some(names[0])}.", target.designs[0].span)
    return names


def layouts(objects: Iterable[Object], dataset: Dataset) -> tuple[tuple[str, Layout], ...]:
    """By design: its columns in the order of their axis, which another list of the same names may have set."""
    found = []
    for target in objects:
        listed = dataset.coordinates.get(target.name, ())
        for design in target.designs:
            columns = {
                _name(choices): (entry, tuple(choice.position for choice in choices))
                for entry, choices in _columns(design, dataset)
            }
            order = map(str, listed) if set(listed) == columns.keys() else columns
            found.append((design.name, tuple(columns[name] for name in order)))
    return tuple(found)


def check_contrasts(objects: Iterable[Object], dataset: Dataset) -> None:
    """For the whole data of a fit: each factor's reference must occur, and have a place in the model."""
    for design in (design for target in objects for design in target.designs):
        entries = [{_term(part, dataset) for part in entry if part.text != INTERCEPT} for entry in design.entries]
        for entry, own in zip(design.entries, entries, strict=True):
            for part in (part for part in entry if _has_levels(part, dataset) and part.has_reference):
                key, rest = str(part.key), own - {_term(part, dataset)}
                place = _reference(key, design, dataset.factors[key])
                level = show(dataset.factors[key][place])
                if not (dataset.values[key] == place).any():
                    hint = f'Drop the unused categories, or choose another: `factor({key}, reference="…")`.'
                    raise DataError(f"The reference level of `{key}` is {level}, which never occurs.", part.span, hint)
                is_meant = part.reference is not None or (not rest and design.is_added_to)
                if not (is_meant or _has_margin(rest, design, entries)):
                    margin = " * ".join(each.text for each in entry if each is not part) or "1"
                    warnings.warn(
                        f"`{design.name}` has no entry `{margin}`, so this term is 0 where `{key}` is {level}. "
                        f"Add it, or write `indicators({key})` for an effect at every level.",
                        stacklevel=2,
                    )


def _has_levels(part: Part, dataset: Dataset) -> bool:
    return part.key in dataset.factors and not (part.is_bare and part.key in dataset.numeric_factors)


def _term(part: Part, dataset: Dataset) -> _Term:
    # Only within a product does a sum have brackets.
    return part.key or part.text.strip("()"), _has_levels(part, dataset)


def _has_margin(margin: set[_Term], design: Design, entries: Sequence[set[_Term]]) -> bool:
    """An entry with every level of a factor spans the same entry without that factor."""
    return any(
        margin <= own and own - margin <= {(part.key, True) for part in entry if not part.has_reference}
        for entry, own in zip(design.entries, entries, strict=True)
    )


def _columns(design: Design, dataset: Dataset) -> Iterator[tuple[int, tuple[_Choice, ...]]]:
    """As in R, the first part of a product varies fastest."""
    for number, entry in enumerate(design.entries):
        choices = [_choices(part, design, dataset) for part in entry]
        if (count := math.prod(map(len, choices))) > _MOST_COLUMNS:
            hint = "For that many levels, index a latent by the column, as in `u[g]`."
            raise DataError(f"This entry gives {count:,} columns.", entry[0].span, hint)
        factors = [part.key for part in entry if _has_levels(part, dataset)]
        if len(set(factors)) < len(factors):
            raise DataError("This entry multiplies a factor by itself.", entry[-1].span)
        yield from ((number, each[::-1]) for each in product(*choices[::-1]))


def _choices(part: Part, design: Design, dataset: Dataset) -> list[_Choice]:
    if part.axis:
        name = object_of(part.axis)
        if name not in dataset.sizes:
            raise DataError(f"Nothing gives the size of `{name}`.", part.span, f"Write `object {name} : FinSet 5`.")
        labels = dataset.coordinates.get(name) or range(1, dataset.sizes[name] + 1)
        return [_Choice(f"{part.text}[{label}]", at) for at, label in enumerate(labels)]
    if part.key is None or not _has_levels(part, dataset):
        return [_Choice(part.text)]
    levels = dataset.factors[part.key]
    if part.has_reference and len(levels) < 2:
        hint = "Leave it out, or pass a categorical that has all its levels."
        raise DataError(f"`{part.key}` has only the level {show_some(levels)}, so it gives no column.", part.span, hint)
    skipped = _reference(part.key, design, levels) if part.has_reference else None
    return [_Choice(f"{part.key}={level}", at, level) for at, level in enumerate(levels) if at != skipped]


def _reference(key: str, design: Design, levels: Sequence[Label]) -> int:
    """One for the whole list, so that an interaction leaves out the level that its main effect does."""
    stated = None
    for part in (part for entry in design.entries for part in entry if part.key == key):
        if part.reference is None:
            continue
        if (place := place_of(part.reference, levels)) is None:
            hint = nearest(part.reference, map(str, levels)) or f"Its levels are {show_some(levels)}."
            raise DataError(f"`{key}` has no level {show(part.reference)}.", part.span, hint)
        if stated is not None and stated != place:
            both = f"{show(levels[stated])} and {show(levels[place])}"
            hint = "Name one. It holds throughout the list."
            raise DataError(f"`{design.name}` gives `{key}` two reference levels, {both}.", part.span, hint)
        stated = place
    return stated or 0


def _name(choices: Iterable[_Choice]) -> str:
    return " * ".join(choice.name for choice in choices)
