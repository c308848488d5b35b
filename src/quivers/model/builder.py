"""The state that programs share while they are turned into one `Model`.

Each program is built twice. The survey, before any data, finds its errors and what it needs. Once data have
settled every size and rank, the second pass gives the model that runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from quivers.data import Label, Need, Object
from quivers.data.dataset import Mention, Order, Reliance
from quivers.data.sizes import Size
from quivers.errors import CheckError, DataError, QuiversError, Span
from quivers.ir import Array, Axes, Axis, Node
from quivers.model.limits import MAX_ERRORS, TooLong
from quivers.model.model import Model, Reduction
from quivers.model.shapes import Shapes, Survey
from quivers.model.values import Use, Value

# Stands in for a size that the data have yet to give.
_UNKNOWN_SIZE = 2


class AlreadyReported(Exception):
    """Something cannot be built because of an error that is already noted."""


def spelt_size(name: str) -> int | None:
    """A type with no name of its own, such as `FinSet 3`, goes by its spelling."""
    return int(name.split()[1]) if name.startswith(("FinSet ", "Real ")) else None


class Builder:
    def __init__(self, survey: Survey | None = None, shapes: Shapes | None = None) -> None:
        self.surveying = shapes is None
        self.survey = survey or Survey()
        self.model = Model()
        self.errors: list[QuiversError] = []
        self.simulating = bool(shapes and shapes.simulating)
        self.sizes = dict(shapes.sizes if shapes else ())
        self.data_axes = dict(shapes.axes if shapes else ())
        self.gaps = dict(shapes.gaps if shapes else ())
        self.labels = dict(shapes.labels if shapes else ())
        self.texts = dict(shapes.texts if shapes else ())
        # By design matrix: its columns, and its value once that is built.
        self.layouts = dict(shapes.layouts if shapes else ())
        self.matrices: dict[str, Value] = {}
        # The objects that nothing but the length of a list has sized.
        self.listed_sizes: dict[str, int] = {}
        self.data_lines: dict[str, Need] = {}
        self.huge = shapes.huge if shapes else frozenset()
        # The variables in the derivatives of `ode`s that stand for times and other quantities, and not for positions.
        self.quantities: set[Node] = set()
        self._held = {each.number: each for each in (shapes.held if shapes else ())}
        # Each use of an exogenous name, with the axes of its statement and whether that statement declared them.
        self.uses: list[tuple[Use, Axes, bool]] = []
        # The value of each statement, by the place of its name, for an editor to show.
        self.named: dict[Span, Value | tuple[Value, ...]] = {}
        # The user's functions that the programs call.
        self.functions: dict[Callable[..., Any], str] = {}
        # The programs being built, outermost first.
        self.callers: list[object] = []
        self.calls = self.statements = self.terms = 0
        self._order: dict[str, int] = {}
        self._names: set[str] = set()

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Note an error and go on after the block, so that all are found in one pass."""
        try:
            yield
        except TooLong:
            raise
        except QuiversError as error:
            if len(self.errors) < MAX_ERRORS:
                self.errors.append(error)
        except AlreadyReported:
            pass

    def declare(self, new: Object) -> None:
        """Objects of one name are one object, even across files."""
        name = new.name
        self._order.setdefault(name, len(self._order))
        if self.surveying:
            known = self.survey.objects.setdefault(name, replace(new))
            if new.size is not None and known.size not in (None, new.size):
                raise CheckError(f"`{name}` has {new.size} elements here and {known.size} elsewhere.", new.span)
            known.size, known.step = known.size or new.size or self.listed_sizes.get(name), known.step or new.step
            known.labels, known.formula = known.labels or new.labels, known.formula or new.formula
            if new.formula not in (None, known.formula):
                raise CheckError(f"`{name}` has {new.formula} elements here and {known.formula} elsewhere.", new.span)
            if new.labels not in ((), known.labels) or new.step not in (None, known.step):
                raise CheckError(f"`{name}` has other elements, or another step, elsewhere.", new.span)

    def rely_on(self, name: str, reliance: Reliance, use: str, span: Span | None) -> None:
        """Note a use of the order of an object's elements."""
        known = self.survey.objects.get(name)
        if self.surveying and known and (known.order is None or known.order.reliance < reliance):
            known.order = Order(reliance, use, span)

    def mention(self, name: str, element: Label, span: Span) -> None:
        """Note an element that the program singles out, for the data to bear out."""
        if self.surveying and (known := self.survey.objects.get(name)):
            known.mentions += (Mention(element, span),)

    def note_data_lines(self) -> None:
        """How each derived column is computed, and the lines that no statement reads."""
        for name, line in self.data_lines.items():
            if name in self.survey.needs:
                self.survey.needs[name].derived = line.derived
                self.survey.needs[name].drops_levels = line.drops_levels
                self.survey.needs[name].ranking = line.ranking
            is_plain = name not in self.survey.needs and not line.columns and len(line.axes or ()) == 1
            if is_plain and line.axes and (known := self.survey.objects.get(line.axes[0])):
                known.unread += (line,)

    def axis(self, spelling: str) -> Axis:
        name = spelling.rstrip("'")
        if (spelt := spelt_size(name)) is not None:
            self.sizes[name] = spelt
            self.declare(Object(name, self.sizes[name]))
            if self.surveying:
                self.survey.objects[name].must_be_whole = "has a fixed size"
        order, known = self._order.setdefault(name, len(self._order)), self.survey.objects.get(name)
        if self.surveying and known and known.formula:
            self._need_counts(known.formula, known.span)
        size = (known and known.size) or _UNKNOWN_SIZE if self.surveying else self.sizes.get(name)
        if size is None:
            hint = f"Pass data that lie on it, index it by a bare column, or write `object {name} : FinSet 10`."
            for source in known.formula.objects if known and known.formula else ():
                self.axis(source)
            raise DataError(f"Nothing gives the size of `{name}`.", known.span if known else None, hint)
        return Axis(order, name, len(spelling) - len(name), size)

    def _need_counts(self, formula: Size, span: Span | None) -> None:
        for key in (unknown.name for unknown in formula.unknowns if unknown.summary):
            if key not in self.survey.needs:
                line = self.data_lines.get(key)
                self.survey.needs[key] = Need(key, span, line.axes if line else None, takes_extra_axes=True)

    def axes(self, spellings: tuple[str, ...]) -> Axes:
        return tuple(map(self.axis, spellings))

    def is_sized(self, axis: Axis) -> bool:
        """Whether the axis has its real size, and not a stand-in."""
        return not self.surveying or self.survey.objects[axis.name].size is not None

    def keep_whole(self, axes: Axes, reason: str) -> None:
        """Refuse data that cover only the first elements of these axes."""
        for axis in axes:
            if self.surveying and (known := self.survey.objects.get(axis.name)):
                known.must_be_whole = known.must_be_whole or reason

    def need(self, key: str, span: Span | None) -> Need:
        """The survey's record for a key. The second pass gets a copy, so the survey stays as it was."""
        if self.surveying:
            return self.survey.needs.setdefault(key, Need(key, span))
        return replace(self.survey.needs[key])

    def unique(self, name: str) -> str:
        """`name`, or `name.2` and so on where composed programs use it more than once."""
        candidates = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
        chosen = next(candidate for candidate in candidates if candidate not in self._names)
        self._names.add(chosen)
        return chosen

    def reduced(self, node: Node, over: Axes, is_total: bool = False) -> Node:
        """Note a value that has consumed these axes, or give the training value that stands in for it."""
        held = self._held.get(len(self.model.reductions))
        objects = frozenset(axis.name for axis in over)
        self.model.reductions.append(Reduction(Array(node, node.axes), objects, is_total))
        return held.replacing(node, self.axes(held.axes)) if held else node

    def settle(self, value: Value, axes: Axes, declared: bool = True) -> None:
        """Note the axes of the statement that a value's exogenous names flow into."""
        self.uses.extend((use, axes, declared) for use in value.uses if use.key)
