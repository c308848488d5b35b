"""A `.qvr` program as a segment model: its recursion, and the matching of the user's data to its names."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quivers import ir
from quivers.changepoint.program_model import ProgramModel
from quivers.changepoint.recursion import Recursion
from quivers.changepoint.rowwise import Rows, time_axis
from quivers.changepoint.translation import translate
from quivers.data import Dataset, Need, align
from quivers.data.containers import is_frame, keys_of, match_keys, to_column
from quivers.data.dataset import names_read
from quivers.dsl.loader import as_morphism
from quivers.errors import CheckError, DataError
from quivers.ir.functions import stack
from quivers.model.arrows import build_model
from quivers.model.builder import Builder, Shapes
from quivers.model.exogenous import labels_key
from quivers.model.shapes import labellings, numeric_labels, texts
from quivers.morphism import Morphism

# The size of the time axis, which rows do not have, and of any other that data have yet to give.
_STAND_IN = 2
_translations: weakref.WeakKeyDictionary[Morphism, dict[Any, tuple[Recursion, Rows]]] = weakref.WeakKeyDictionary()


class Outline:
    """A segment program before data have given the sizes of its other axes. A program that cannot serve fails here."""

    def __init__(self, model: Any) -> None:
        self.morphism = morphism = as_morphism(model)
        self.time = time_axis(morphism.outline).name
        self.needs = [replace(need, first_rows=0, compared_with=None) for need in morphism.survey.needs.values()]
        for need in (need for need in self.needs if need.mentions and not need.indexes):
            hint = 'Name its labels, as in `object Kind : FinSet ["a", "b"]`, and write `Kind[kind] == "a"`.'
            raise CheckError(f"A stream of `{need.name}` has no list of labels to compare with.", need.span, hint)
        # A segment may be of any length, whatever size its object declares.
        self.objects = dict(morphism.survey.objects)
        self.objects[self.time] = replace(self.objects[self.time], size=None, must_be_whole=None, order=None)
        self.translated({name: each.size or _STAND_IN for name, each in self.objects.items()}, {})

    @staticmethod
    def axes(need: Need) -> tuple[str, ...]:
        """All that the program allows. Data that lack some are repeated along them."""
        allowed = tuple(axis for axis in need.expected if axis in need.required or not axis.endswith("'"))
        return allowed if need.axes is None else need.axes

    def translated(self, sizes: Mapping[str, int], labels: Mapping[str, Any]) -> tuple[Recursion, Rows]:
        """Kept with the morphism, and with it the compiled code."""
        axes = tuple((need.name, self.axes(need)) for need in self.needs)
        gaps = tuple((need.name, 0) for need in self.needs if need.observed)
        survey, indexes = self.morphism.survey, {need.name: need.indexes for need in self.needs if need.indexes}
        known = Dataset(coordinates={name: tuple(found) for name, found in labels.items()}, indexes=indexes)
        every = tuple(sorted({**sizes, self.time: _STAND_IN}.items()))
        shapes = Shapes(every, axes, gaps, labellings(known, survey), False, texts=texts(known, survey))
        kept, key = _translations.setdefault(self.morphism, {}), (shapes, repr(labels))
        if key not in kept:
            builder = Builder(self.morphism.survey, shapes)
            build_model(self.morphism.arrow, builder)
            time = builder.axis(self.time)
            columns = {name: ir.without(builder.axes(spelt), [time]) for name, spelt in axes}
            found = numeric_labels(known, survey).items()
            numbers = {labels_key(key): stack(x.tolist(), builder.axis(indexes[key])) for key, x in found}
            rows = Rows(builder.model, time, columns, numbers)
            kept[key] = translate(rows), rows
        return kept[key]

    def named(self, values: Any, one_step: bool = False) -> Any:
        """The values by name. Bare ones stand for the only name that the program reads."""
        names = names_read(self.needs)
        is_table = isinstance(values, Mapping) or is_frame(values)
        if not is_table and len(self.needs) > 1:
            example = ", ".join(f'"{name}": ...' for name in names)
            raise DataError(f"The program reads {len(names)} names, so it needs each one's data: {{{example}}}.")
        is_wide = len(self.needs) == 1 and len(self.axes(self.needs[0])) > 1
        if not is_table or (is_wide and not match_keys(names, keys_of(values))):
            values = {self.needs[0].name: values}
            if self.needs[0].columns:
                values = dict(zip(names, np.moveaxis(np.atleast_1d(*values.values()), -1, 0), strict=False))
        if not one_step:
            return values
        matched, stepped = match_keys(names, keys_of(values)), dict(values)
        for need in (need for need in self.needs if self.time in self.axes(need)):
            at = 0 if need.columns else self.axes(need).index(self.time)
            for key in (matched[name] for name in need.columns or (need.name,) if name in matched):
                column = to_column(key, [values[key]])
                if column.values.ndim == 1 and not need.observed:
                    stepped[key] = column.values[0] if len(self.axes(need)) > 1 and not need.columns else column
                else:
                    stepped[key] = np.moveaxis(column.values, 0, min(at, column.values.ndim - 1)) if at else column
        return stepped

    def aligned(self, named: Any) -> Dataset:
        return align(self.needs, self.objects, named, is_part=True)

    def fit_to(self, values: Any, one_step: bool = False) -> ProgramModel:
        named = self.named(values, one_step)
        dataset = self.aligned(named)
        if any(not tensor.numel() for tensor in self.morphism.parameters()):
            self.morphism.size_params(named)
        labels = {name: list(found) for name, found in dataset.coordinates.items() if name != self.time}
        sizes = {name: size for name, size in dataset.sizes.items() if name != self.time}
        return self.build({"sizes": sizes, "labels": labels})

    def unobserved(self, data: Any, length: int) -> dict[str, Any]:
        """The other data, by name, with every observation of so many steps missing."""
        named = {key: data[key] for key in keys_of(data)}
        others = align([need for need in self.needs if not need.observed], self.objects, named, is_part=True)
        sizes = others.sizes | {self.time: length}
        for need in (need for need in self.needs if need.observed):
            if unsized := [axis for axis in self.axes(need) if axis not in sizes]:
                hint = f"Write its size: `object {unsized[0]} : FinSet 3`."
                raise DataError(f"Nothing gives the size of `{unsized[0]}`.", need.span, hint)
            named[need.name] = np.full([sizes[axis] for axis in self.axes(need)], np.nan)
        return named

    def before_data(self, covariates: Any) -> ProgramModel:
        return self.fit_to(self.unobserved(self.named(covariates or {}, one_step=True), 1))

    def build(self, shapes: Mapping[str, Any]) -> ProgramModel:
        return ProgramModel(self, shapes)
