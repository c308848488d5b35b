"""A `.qvr` program as a segment model: its recursion, and the matching of the user's data to its names."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.changepoint.segments import Recursion
from quivers.changepoint.translation import CurrentRow, time_axis, translate
from quivers.data import Dataset, Need, align
from quivers.data.containers import is_frame, keys_of, match_keys, to_column
from quivers.data.dataset import names_read
from quivers.data.design import column_names, layouts
from quivers.data.labels import recoded, show, show_some
from quivers.dsl.loader import as_morphism
from quivers.errors import CheckError, DataError, QuiversError
from quivers.ir import Array
from quivers.ir.functions import stack
from quivers.model.arrows import build_model
from quivers.model.builder import Builder
from quivers.model.exogenous import labels_key
from quivers.model.shapes import Shapes, labellings, numeric_labels, texts
from quivers.morphism import Morphism
from quivers.morphism.binding import as_variables
from quivers.torch_state import CPU, in_float64

# The size of the time axis, which rows do not have, and of any other that data have yet to give.
_STAND_IN = 2
# Multiples of this, less their whole parts, fill the unit interval most evenly.
_GOLDEN = (math.sqrt(5) - 1) / 2
_NUMBERS = float, int
_DECIMALS = 10.0 ** -np.arange(10)


@dataclass
class _Known:
    """What is kept with a morphism, so that a second detector costs little. None of it refers back to that."""

    translations: dict[Any, tuple[Recursion, CurrentRow]] = field(default_factory=dict)
    # An outline's `time`, `needs` and `objects`.
    checked: tuple[str, list[Need], dict[str, Any]] | None = None
    # With no `param`s and no axis but time, data have nothing to settle. This is then the model, less its outline.
    settled: ProgramModel | None = None


_known: weakref.WeakKeyDictionary[Morphism, _Known] = weakref.WeakKeyDictionary()


class Outline:
    """A segment program before data have given the sizes of its other axes. A program that cannot serve fails here."""

    def __init__(self, model: Any) -> None:
        self.morphism = model if isinstance(model, Morphism) else as_morphism(model)
        if self._known.checked:
            self.time, self.needs, self.objects = self._known.checked
        else:
            self._check(self.morphism)
            self._known.checked = self.time, self.needs, self.objects

    def _check(self, morphism: Morphism) -> None:
        self.time = time_axis(morphism.outline).name
        self.needs = [
            replace(need, first_rows=0, compared_with=None, may_be_factor=False)
            for need in morphism.survey.needs.values()
        ]
        for need in (need for need in self.needs if need.is_factor):
            hint = "Pass an indicator column for each level."
            raise CheckError(f"A stream of `{need.name}` has no list of levels to make a factor from.", need.span, hint)
        for need in (need for need in self.needs if need.mentions and not need.indexes):
            hint = 'Name its labels, as in `object Kind : FinSet ["a", "b"]`, and write `Kind[kind] == "a"`.'
            raise CheckError(f"A stream of `{need.name}` has no list of labels to compare with.", need.span, hint)
        # A segment may be of any length, whatever size its object declares.
        self.objects = dict(morphism.survey.objects)
        self.objects[self.time] = replace(self.objects[self.time], size=None, must_be_whole=None, order=None)
        sizes = {name: each.size or _STAND_IN for name, each in self.objects.items()}
        for name, each in self.objects.items():
            if each.designs:
                sizes[name] = len(column_names(each, Dataset(sizes=sizes))[0])
        self.translated(sizes, {})

    @property
    def _known(self) -> _Known:
        return _known.get(self.morphism) or _known.setdefault(self.morphism, _Known())

    @staticmethod
    def axes(need: Need) -> tuple[str, ...]:
        """All that the program allows. Data that lack some are repeated along them."""
        allowed = tuple(axis for axis in need.expected if axis in need.required or not axis.endswith("'"))
        return allowed if need.axes is None else need.axes

    def translated(self, sizes: Mapping[str, int], labels: Mapping[str, Any]) -> tuple[Recursion, CurrentRow]:
        """Kept with the morphism, and with it the compiled code."""
        axes = tuple((need.name, self.axes(need)) for need in self.needs)
        gaps = tuple((need.name, 0) for need in self.needs if need.observed)
        survey, indexes = self.morphism.survey, {need.name: need.indexes for need in self.needs if need.indexes}
        known = Dataset(coordinates={name: tuple(found) for name, found in labels.items()}, indexes=indexes)
        every = tuple(sorted({**sizes, self.time: _STAND_IN}.items()))
        designs = layouts(survey.objects.values(), replace(known, sizes=dict(every)))
        shapes = Shapes(
            every, axes, gaps, labellings(known, survey), False, texts=texts(known, survey), layouts=designs
        )
        kept, key = self._known.translations, (shapes, repr(labels))
        if key not in kept:
            builder = Builder(self.morphism.survey, shapes)
            build_model(self.morphism.arrow, builder)
            time = builder.axis(self.time)
            columns = {name: ir.without(builder.axes(spelt), [time]) for name, spelt in axes}
            found = numeric_labels(known, survey).items()
            numbers = {labels_key(key): stack(x.tolist(), builder.axis(indexes[key])) for key, x in found}
            row = CurrentRow(builder.model, time, columns, numbers)
            kept[key] = translate(row), row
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
            for key in (matched[name] for name in need.names if name in matched):
                column = to_column(key, [values[key]])
                if column.values.ndim == 1 and not need.observed:
                    stepped[key] = column.values[0] if len(self.axes(need)) > 1 and not need.columns else column
                else:
                    stepped[key] = np.moveaxis(column.values, 0, min(at, column.values.ndim - 1)) if at else column
        return stepped

    def aligned(self, named: Any) -> Dataset:
        return align(self.needs, self.objects, named, is_part=True)

    def fit_to(self, values: Any, one_step: bool = False) -> ProgramModel:
        if settled := self._known.settled:
            return settled.copy_for(self)
        named = self.named(values, one_step)
        dataset = self.aligned(named)
        if any(not tensor.numel() for tensor in self.morphism.parameters()):
            self.morphism.size_params(named)
        labels = {name: list(found) for name, found in dataset.coordinates.items() if name != self.time}
        sizes = {name: size for name, size in dataset.sizes.items() if name != self.time}
        model = self.build({"sizes": sizes, "labels": labels})
        if not (sizes or labels or model.constants.data):
            self._known.settled = model.copy_for(None)
        return model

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


class ProgramModel:
    """A segment program at the sizes that its first data gave, which reads further data into rows."""

    settling = 1

    def __init__(self, outline: Outline, shapes: Mapping[str, Any], frozen: dict[str, Any] | None = None) -> None:
        """`frozen` holds the values of the `param`s, which are otherwise copied from the program."""
        self.outline, self.shapes = outline, shapes
        self.recursion, self.program = outline.translated(shapes["sizes"], shapes["labels"])
        self._lags, self._columns = self.program.lags, self.program.columns
        self._frozen = frozen or {name: x.detach().clone() for name, x in self.params().items()}
        self.constants = Evaluator(dict(self._frozen))
        edges = [0, *accumulate(map(ir.count, self._columns.values()))]
        self._slices = dict(zip(self._columns, map(slice, edges, edges[1:]), strict=True))
        self.observed = {need.name: self._slices[need.name] for need in outline.needs if need.observed}
        self.width = edges[-1]
        dithered = self.recursion.dithered
        self._dithered = [at for name in dithered for at in range(self.width)[self._slices[name]]]
        self._is_positive = np.array([x for name, x in dithered.items() for _ in range(ir.count(self._columns[name]))])
        # Each name is one number for each step, and no label.
        self._is_plain = self.width == len(self._columns) and not shapes["labels"]
        for requirement in (each for each in self.recursion.requirements if not each.holds.is_const(1)):
            if not requirement.holds.free and not self.constants.run([requirement.holds], {})[0].all():
                [value] = self.constants.run([requirement.value], {})
                raise CheckError(
                    f"{requirement.text}, but it is {show_some(value.flatten().tolist())}.", requirement.span
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramModel, (self.outline, self.shapes, self._frozen)

    def copy_for(self, outline: Outline | None) -> ProgramModel:
        """Of one without `param`s or shapes. The two share nothing that changes."""
        other = object.__new__(ProgramModel)
        vars(other).update(vars(self), outline=outline, shapes={"sizes": {}, "labels": {}}, constants=Evaluator())
        return other

    def params(self) -> dict[str, torch.Tensor]:
        """The `param`s themselves, through which gradients flow."""
        arrays = (param.value for param in self.program.model.params)
        return as_variables({a: in_float64(self.outline.morphism.param(a.node.attr), CPU)[None] for a in arrays})

    def _plain(self, values: Any) -> list[Any]:
        """What was given for each column, if that may need no alignment, which takes longer than filtering it."""
        if not self._is_plain:
            return []
        given = [values.get(name) for name in self._columns] if isinstance(values, dict) else [values]
        return given if len(given) == self.width else []

    def table(self, values: Any) -> np.ndarray:
        given = self._plain(values)
        if given and all(map(self._is_series, self.outline.needs, given)) and len({*map(len, given)}) == 1:
            return np.array(given).T
        return self._tabulate(self.outline.aligned(self.outline.named(values)))

    def _is_series(self, need: Need, given: Any) -> bool:
        """Whether alignment would leave it as it is."""
        if not (type(given) is np.ndarray and given.ndim == 1 and given.dtype == np.float64 and len(given)):
            return False
        is_bare = self.outline.axes(need) == (self.outline.time,) and not (need.indexes or need.categories)
        return is_bare and not need.columns and not (np.isinf(given) if need.observed else ~np.isfinite(given)).any()

    def _numbers(self, value: Any) -> list[float]:
        """One step's, if they need no alignment."""
        numbers = self._plain(value)
        for x in numbers:
            if not (isinstance(x, _NUMBERS) and abs(x) < 1e300):
                return []
        return numbers

    def line(self, value: Any) -> np.ndarray:
        if numbers := self._numbers(value):
            return np.array([numbers], dtype=np.float64)
        return self._tabulate(self.outline.aligned(self.outline.named(value, one_step=True)))

    def row(self, value: Any, memory: np.ndarray, position: int) -> tuple[Any, np.ndarray]:
        if not len(memory) and (numbers := self._numbers(value)):
            return [position, *numbers], memory
        rows, memory = self.rows(self.line(value), memory, position)
        return rows[0], memory

    def blank(self, covariates: Any) -> np.ndarray:
        gaps = {name: np.full(ir.shape(self._columns[name]), np.nan) for name in self.observed}
        return self.line(gaps | dict(covariates or {}))

    def _tabulate(self, dataset: Dataset) -> np.ndarray:
        time, parts = self.outline.time, []
        for need in self.outline.needs:
            values, axes = self._relabelled(need, dataset), dataset.axes[need.name]
            full = [time, *map(str, self._columns[need.name])]
            if not set(axes) <= set(full):
                hint = f"State them above the program: `data {need.name} : {' * '.join(axes)}`."
                raise DataError(f"The axes of `{need.name}` are unclear.", need.span, hint)
            values = values.transpose(np.argsort([full.index(axis) for axis in axes]))
            values = np.expand_dims(values, [at for at, axis in enumerate(full) if axis not in axes])
            shape = (dataset.sizes[time], *ir.shape(self._columns[need.name]))
            parts.append(np.broadcast_to(values, shape).reshape(shape[0], -1))
        return np.concatenate(parts, 1)

    def _relabelled(self, need: Need, dataset: Dataset) -> np.ndarray:
        """The values, with labels at the positions that the first data gave them."""
        values = dataset.values[need.name]
        for at, axis in enumerate(dataset.axes[need.name]):
            name = axis.rstrip("'")
            if name != self.outline.time:
                if values.shape[at] != self.shapes["sizes"][name]:
                    sizes = (
                        f"{values.shape[at]} elements along `{name}`, and earlier data had {self.shapes['sizes'][name]}"
                    )
                    raise DataError(f"`{need.name}` has {sizes}.", need.span)
                values = values.take(np.argsort(self._positions(name, dataset, values.shape[at])), at)
        if need.indexes in dataset.coordinates:
            values = recoded(values, self._positions(need.indexes, dataset, 0))
        return values

    def _positions(self, name: str, dataset: Dataset, size: int) -> list[int]:
        known, given = self.shapes["labels"].get(name), dataset.coordinates.get(name)
        if known is None or given is None:
            return list(range(size or len(given or ())))
        for label in (label for label in given if label not in known):
            hint = f"Let the first data hold every label, or give `{name}` a size and pass positions."
            raise DataError(f"`{name}` has the labels {show_some(known)}, and {show(label)} is new.", hint=hint)
        return [known.index(label) for label in given]

    def empty_memory(self) -> np.ndarray:
        """The two lines that `_dither` keeps, if it is needed, and then the lines that lags reach."""
        memory = np.zeros((2 * bool(self._dithered) + self._lags[-1], self.width))
        memory[: 2 * bool(self._dithered)] = np.nan
        return memory

    def restored_memory(self, numbers: np.ndarray) -> np.ndarray:
        """Version 2 of the state has only the lags."""
        memory, lines = self.empty_memory(), numbers.reshape(-1, self.width)
        if len(lines) not in (len(memory), self._lags[-1]):
            raise ValueError("its latest values are too few or too many")
        return np.vstack([memory[: len(memory) - len(lines)], lines])

    def rows(self, table: np.ndarray, memory: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        if not self._dithered:
            return self._lagged(table, memory, position)
        (rows, lines), kept, at = self._lagged(table, memory[2:], position), memory[:2].copy(), self._dithered
        rows[:, 1:][:, at], kept[:, at] = _dither(table[:, at], rows[:, :1], kept[:, at], self._is_positive)
        return rows, np.vstack([kept, lines])

    def _lagged(self, table: np.ndarray, memory: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        count, reach, width = len(table), len(memory), self.width
        rows = np.empty((count, 1 + width * len(self._lags)))
        rows[:, 0] = np.arange(position, position + count) if count > 1 else position
        whole = np.concatenate([memory, table]) if reach else table
        for at, lag in enumerate(self._lags):
            rows[:, 1 + at * width : 1 + (at + 1) * width] = whole[reach - lag : reach - lag + count]
        return rows, whole[count:].copy() if reach else memory

    def probe(self) -> np.ndarray:
        steps = np.arange(self._lags[-1] + 6)[:, None] + np.arange(self.width)
        table = 1.0 + steps % 3
        for columns in self.observed.values():
            table[:, columns] = steps[:, columns] % 3 > 0
        memory = np.zeros((self._lags[-1], self.width))
        variables = self.recursion.variables(torch.from_numpy(self._lagged(table, memory, 0)[0]))
        for name, inside in self.recursion.inside.items():
            table[:, self.observed[name]] = self.constants.array(inside, variables).reshape(len(table), -1).numpy()
        return self._lagged(table, memory, 0)[0]

    def explain(self, row: np.ndarray, place: str) -> QuiversError:
        variables = self.recursion.variables(torch.from_numpy(row[None]))
        for each in self.recursion.requirements:
            axes = ir.union(each.holds.axes, each.value.axes)
            holds, value = self.constants.arrays([Array(each.holds, axes), Array(each.value, axes)], variables)
            if not holds.all():
                return DataError(f"{each.text}, but it is {show(value[holds == 0][0].item())}{place}.", each.span)
        values = [x for columns in self.observed.values() for x in row[1:][columns] if not math.isnan(x)]
        return DataError(f"The model gives {show_some(values)}{place} no probability under any run length.")


def _dither(
    values: np.ndarray, positions: np.ndarray, kept: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Spread the values that repeat the one before over the interval that they were rounded from.

    A density gives a repeat no chance, so this changes nothing that the program can produce. The interval is the
    least move so far. `kept` has each column's last value and least move, and is also given anew.
    """
    last, least = kept
    whole = np.vstack([last, values])
    latest = np.maximum.accumulate(np.arange(len(whole))[:, None] * np.isfinite(whole))
    filled = np.take_along_axis(whole, latest, 0)
    with np.errstate(all="ignore"):
        moves = abs(values - filled[:-1])
        widths = np.fmin.accumulate(np.vstack([least, np.where(moves > 0, moves, np.nan)]))
    kept, widths, is_repeat = np.array([filled[-1], widths[-1]]), widths[1:], moves == 0
    if not is_repeat.any():
        return values, kept
    # Before any move it is guessed from the decimals: 12.0 may have been rounded to 1 or to 0.1.
    # A value without a last decimal gets a hundredth of its size.
    is_first = is_repeat & np.isnan(widths)
    units = values[is_first, None] / _DECIMALS
    is_whole = np.isclose(units, units.round(), rtol=1e-14, atol=0.0)
    widths[is_first] = np.where(is_whole.any(1), _DECIMALS[is_whole.argmax(1)] / 3, 0.01 * abs(values[is_first]))
    widths = np.where(is_positive, np.minimum(widths, abs(values)), widths)
    return np.where(is_repeat, values + widths * (positions * _GOLDEN % 1.0 - 0.5), values), kept
