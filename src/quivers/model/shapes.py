"""What a set of data contributes to the IR: its shapes, and the numbers behind its labels and the program's texts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

import numpy as np

from quivers.data import Dataset, Need, Object
from quivers.data.design import Layout, layouts
from quivers.data.labels import as_numbers, numbers_of, place_of
from quivers.data.values import meaning_of
from quivers.distributions.special import HUGE
from quivers.model.model import Held
from quivers.model.values import spell


@dataclass(frozen=True)
class Labelling:
    """What a column's positions stand for: elements of `target`, or else so many levels of its own."""

    target: str | None
    count: int
    # Positions that have no labels are neither.
    are_numbers: bool
    are_text: bool


@dataclass(frozen=True)
class Shapes:
    """All that the IR depends on in a set of data, so that equal shapes share a model and its compiled code."""

    sizes: tuple[tuple[str, int], ...]
    axes: tuple[tuple[str, tuple[str, ...]], ...]
    # By observed key: how many values are missing, or None if it is not given.
    gaps: tuple[tuple[str, int | None], ...]
    # By key, for a column of labels.
    labels: tuple[tuple[str, Labelling], ...]
    simulating: bool
    held: tuple[Held, ...] = ()
    # The keys with values so large that densities need their slower forms.
    huge: frozenset[str] = frozenset()
    # The number that each text stands for, in the object or the column that the program looks it up in.
    texts: tuple[tuple[tuple[str, str], float], ...] = ()
    # By design matrix: what each column holds.
    layouts: tuple[tuple[str, Layout], ...] = ()


@dataclass
class Survey:
    objects: dict[str, Object] = field(default_factory=dict)
    needs: dict[str, Need] = field(default_factory=dict)
    # The keys that some expression reads.
    read: set[str] = field(default_factory=set)


def likely_axes(need: Need) -> list[str]:
    """Those that its uses expect of a data name whose axes are not stated."""
    return [axis for axis in need.expected if axis in need.required or axis not in need.spare]


def spell_axes(need: Need, found: Sequence[str] | None = None) -> str:
    """`found` are those that it has in the data."""
    known = need.axes if found is None else found
    if known is not None:
        return spell(known)
    if need.takes_extra_axes:
        return "any"
    if set(likely := likely_axes(need)) <= set(need.required):
        return spell(likely)
    return f"{likely[0]}, or a single number" if len(likely) == 1 else f"some of {', '.join(likely)}"


def role_of(need: Need) -> str:
    roles = ["observed"] * need.observed + ["groups of a panel"] * need.groups
    roles += [f"index into {need.indexes}"] * bool(need.indexes)
    # A misspelt latent would otherwise pass for data.
    roles += [f"a misspelling of `{name}`?" for name in get_close_matches(need.name, need.similar, 1, 0.8)]
    return ", ".join(roles + [f"from the columns {', '.join(need.columns)}"] * bool(need.columns))


def numeric_labels(dataset: Dataset, survey: Survey) -> dict[str, np.ndarray]:
    """By key, for each column whose labels stand for numbers. One that only tells rows apart is never read."""
    keys = (key for key in (*dataset.indexes, *dataset.levels) if not survey.needs[key].groups)
    # An outcome of yes and no is predicted as positions, like any other text.
    readers = ((key, as_numbers if survey.needs[key].observed else numbers_of) for key in keys)
    found = ((key, read(labels)) for key, read in readers if (labels := dataset.labels_of(key)))
    return {key: numbers for key, numbers in found if numbers is not None}


def shapes_of(
    dataset: Dataset, survey: Survey, numeric: Collection[str], simulating: bool, held: tuple[Held, ...]
) -> Shapes:
    """`numeric` are the keys that have `numeric_labels`."""
    observed = (key for key, need in survey.needs.items() if need.observed)
    gaps = ((key, int(np.isnan(dataset.values[key]).sum()) if key in dataset.values else None) for key in observed)
    huge = frozenset(key for key, values in dataset.values.items() if (values >= HUGE).any())
    sizes, axes = tuple(dataset.sizes.items()), tuple(dataset.axes.items())
    labels, columns = labellings(dataset, survey, numeric), layouts(survey.objects.values(), dataset)
    numbers = texts(dataset, survey)
    return Shapes(sizes, axes, tuple(gaps), labels, simulating, held, huge, numbers, columns)


def labellings(
    dataset: Dataset, survey: Survey, numeric: Collection[str] | None = None
) -> tuple[tuple[str, Labelling], ...]:
    numeric, found = numeric_labels(dataset, survey) if numeric is None else numeric, []
    for key in (*dataset.indexes, *(key for key in dataset.levels if not survey.needs[key].groups)):
        are_numbers = key in numeric
        are_text, count = bool(dataset.labels_of(key)) and not are_numbers, len(dataset.levels.get(key, ()))
        found.append((key, Labelling(dataset.indexes.get(key), count * are_numbers, are_numbers, are_text)))
    return tuple(found)


def texts(dataset: Dataset, survey: Survey) -> tuple[tuple[tuple[str, str], float], ...]:
    found: dict[tuple[str, str], float] = {}
    for name, target in survey.objects.items():
        for text in (each.element for each in target.mentions if isinstance(each.element, str)):
            # New rows may lack it, but then what was read at it keeps its training value.
            found[name, text] = place_of(text, dataset.coordinates.get(name, ())) or 0
    for key, need in survey.needs.items():
        found |= {(key, str(each.element)): meaning_of(str(each.element), key, dataset) for each in need.mentions}
    return tuple(found.items())
