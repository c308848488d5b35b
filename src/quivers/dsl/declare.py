"""What names mean: a file's objects, types and `data` lines, and the scope that each statement sees."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from quivers import ir
from quivers.data import Label, Need, Object
from quivers.data.dataset import EACH_LABEL, object_of
from quivers.data.dates import spell_dates
from quivers.data.derived import DROP_LEVELS, LEVELS, check_derived
from quivers.data.labels import UNITS, any_label
from quivers.data.sizes import MAX_OBJECT_SIZE
from quivers.distributions import Family
from quivers.dsl.sizes import declared_size, sized_object
from quivers.errors import CheckError, Span, nearest
from quivers.ir import Axes, Axis
from quivers.ir.ops import CONST
from quivers.model import exogenous
from quivers.model.arrows import Arrow, Space
from quivers.model.builder import AlreadyReported, Builder, spelt_size
from quivers.model.model import ParamState, Steps
from quivers.model.values import Value
from quivers.syntax import tree as s
from quivers.syntax.parser import Source
from quivers.syntax.quoting import spell_name

_BUILT_IN = ("FinSet", "Real", "Unit")

Spellings = tuple[str, ...]


@dataclass(frozen=True)
class DataLine:
    axes: Spellings
    entries: tuple[s.Expression, ...]
    span: Span
    derived: s.Expression | None = None
    drops_levels: bool = False
    ranking: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        """The entries, if they are all names."""
        names = tuple(entry.text for entry in self.entries if isinstance(entry, s.Name))
        return names if len(names) == len(self.entries) else ()


class GenericProgram(Protocol):
    def call(self, context: Context, call: s.Call) -> tuple[Value, ...]:
        """Add its sites to the model, named after the context's statement, and give what it returns."""


class InlineFunction(Protocol):
    """A `function`. Its body holds statements, so the expressions that call it know only this much of it."""

    @property
    def gives(self) -> str | None:
        """The outermost operation of what it returns, such as "list" or "tuple"."""

    def call(self, context: Context, call: s.Call) -> Value | tuple[Value, ...]: ...

    def apply(
        self, context: Context, values: Sequence[Value], span: Span, list_axis: Axis | None = None
    ) -> Value | tuple[Value, ...]:
        """Its result for arguments that are checked already. Its lists lie on `list_axis`."""


@dataclass
class Declarations:
    # Those given in Python.
    functions: Mapping[str, Callable[..., Any]]
    # The file's text, and where it was read from.
    source: str
    path: str
    # The finite sets, with their sizes, in order of declaration.
    objects: dict[str, Object] = field(default_factory=dict)
    # Names for other types, such as `object Cell : Row * Column`.
    aliases: dict[str, Spellings] = field(default_factory=dict)
    data: dict[str, DataLine] = field(default_factory=dict)
    arrows: dict[str, Arrow] = field(default_factory=dict)
    generic_programs: dict[str, GenericProgram] = field(default_factory=dict)
    inline_functions: dict[str, InlineFunction] = field(default_factory=dict)
    families: dict[str, type[Family]] = field(default_factory=dict)
    # The files that it imports, by the way that it spells them.
    imports: dict[str, Declarations] = field(default_factory=dict)
    # Those of the Python functions that its own text calls.
    called: frozenset[str] = frozenset()
    # Within a call: the objects that its `aliases` may stand for, though it cannot name them itself.
    borrowed: set[str] = field(default_factory=set)

    def is_type(self, name: str) -> bool:
        return name in self.objects or name in self.aliases or name in _BUILT_IN

    def is_program(self, name: str) -> bool:
        return name in self.arrows or name in self.generic_programs

    def defines(self, name: str) -> bool:
        """Whether the user has a function of this name, which hides the built-in one."""
        return name in self.functions or name in self.inline_functions

    def is_object(self, axis_name: str) -> bool:
        return axis_name in self.objects or axis_name in self.borrowed

    def add_objects(self, declaration: s.Objects) -> None:
        [first, *others] = declaration.type.factors
        for name in declaration.names:
            if self.is_type(name.text):
                raise CheckError(f"`{name.text}` is already a type.", name.span)
            if spell_name(name.text) != name.text:
                raise CheckError("An object needs a plain name, of letters, digits and `_`.", name.span)
            if declaration.size and isinstance(first, s.TypeName):
                _size(first)
                formula = declared_size(declaration.size, self.objects)
                self.objects[name.text] = sized_object(name.text, formula, self.objects, name.span)
            elif isinstance(first, s.TypeName) and not others and (first.name == "FinSet" or first.size is not None):
                size, labels = _size(first), _labels(declaration.elements)
                if labels and size not in (None, len(labels)):
                    raise CheckError(f"`{name.text}` has {size} elements, but {len(labels)} are named.", first.span)
                step = _step(declaration.options, is_sized=bool(labels))
                self.objects[name.text] = Object(name.text, len(labels) or size, name.span, labels=labels, step=step)
            elif extra := declaration.elements or next(iter(declaration.options), None):
                raise CheckError("Only a `FinSet` has named elements or a `step`.", extra.span)
            else:
                self.aliases[name.text] = self.axes(declaration.type)

    def add_data(self, declaration: s.Data) -> None:
        axes, listed = self.axes(declaration.type), set()
        for entry in declaration.entries:
            if not axes:
                raise CheckError("Stacked columns need an axis to lie along.", declaration.type.span)
            if (text := self.text_of(entry)) in listed:
                raise CheckError(f"The column `{text}` is listed twice.", entry.span)
            listed.add(text)
        derived, drops_levels, ranking = declaration.derived, False, tuple[str, ...]()
        if isinstance(derived, s.Call) and derived.name == DROP_LEVELS:
            given = [each.text if isinstance(each, s.Name) else None for each in derived.arguments]
            if derived.keywords or len(given) != 1 or given != [name.text for name in declaration.names]:
                hint = "Write `data g : Obs = droplevels(g)`."
                raise CheckError("`droplevels` takes the one column that its line declares.", derived.span, hint)
            derived, drops_levels = None, True
        if isinstance(derived, s.Call) and derived.name == LEVELS:
            given = [each.text if isinstance(each, s.Name) else None for each in derived.arguments[:1]]
            ranking = tuple(dict.fromkeys(each.value for each in derived.arguments if isinstance(each, s.Text)))
            is_listed = 0 < len(ranking) == len(derived.arguments) - 1
            if derived.keywords or not is_listed or given != [name.text for name in declaration.names]:
                message = "`levels` takes the one column that its line declares, and then each level once, as a text."
                raise CheckError(message, derived.span, 'Write `data y : Obs = levels(y, "low", "high")`.')
            derived = None
        if derived:
            check_derived(derived)
            computed = {name for name, line in self.data.items() if line.derived or line.entries}
            for read in sorted(s.names_in(derived) & {*computed, *(name.text for name in declaration.names)}):
                raise CheckError(f"A derived column reads only columns of the table, and not `{read}`.", derived.span)
        for name in declaration.names:
            if name.text in self.data or name.text in self.objects:
                raise CheckError(f"`{name.text}` is already declared.", name.span)
            self.data[name.text] = DataLine(axes, declaration.entries, name.span, derived, drops_levels, ranking)

    def text_of(self, expression: s.Expression) -> str:
        """As it is written, on one line."""
        if isinstance(expression, s.Name):
            return expression.text
        start, end = expression.extent
        lines = _code_lines(self.source)[start.line - 1 : end.line]
        lines[-1] = lines[-1][: end.column - 1]
        lines[0] = lines[0][start.column - 1 :]
        return " ".join(map(str.strip, lines))

    def declare(self, builder: Builder) -> None:
        for each in self.objects.values():
            builder.declare(each)
        for name, line in self.data.items():
            need = Need(name, line.span, line.axes, columns=line.columns, derived=line.derived)
            need.drops_levels, need.ranking = line.drops_levels, line.ranking
            builder.data_lines.setdefault(name, need)

    def axes(self, type: s.Type | s.TypeName) -> Spellings:
        """The axes of one value of this type."""
        if isinstance(type, s.TypeName):
            return self._named(type)
        found: list[str] = []
        for factor in type.factors:
            for axis in self.axes(factor):
                # A type with no name of its own, as in `Real 3 * Real 3`, takes its copy unasked.
                axis += "'" * (axis in found and spelt_size(object_of(axis)) is not None)
                if axis in found:
                    hint = None if axis.endswith("'") else f"Write `{axis}'` for its second copy."
                    raise CheckError(f"The axis `{axis}` appears twice.", factor.span, hint)
                found.append(axis)
        return tuple(found)

    def space(self, type: s.Type, count: int | None) -> Space:
        """One side of a signature, for `count` values. None is a domain that the program does not read."""
        [first, *others] = type.factors
        components: tuple[Spellings, ...]
        if isinstance(first, s.TypeName) and first.name == "Unit" and not others:
            components = ()
        elif count is None:
            components = (tuple(dict.fromkeys(axis for factor in type.factors for axis in self.axes(factor))),)
        elif count > 1:
            components = tuple(self.axes(factor) for factor in type.factors)
        else:
            components = (self.axes(type),)
        names = dict.fromkeys(axis.rstrip("'") for axes in components for axis in axes)
        return Space(components, tuple((name, self.objects[name].size) for name in names if name in self.objects))

    def _named(self, type: s.TypeName) -> Spellings:
        name = type.name
        if type.size is not None or name == "FinSet":
            size = _size(type)
            if size is None:
                raise CheckError("`FinSet` needs a name here.", type.span, "Declare it: `object Row : FinSet`.")
            return (f"{name} {size}" + "'" * type.primed,)
        if name in self.objects:
            return (name + "'" * type.primed,)
        if name not in (*self.aliases, *_BUILT_IN):
            hint = nearest(name, [*self.objects, *self.aliases, *_BUILT_IN]) or f"Declare it: `object {name} : FinSet`."
            raise CheckError(f"There is no object `{name}`.", type.span, hint)
        if type.primed and len(axes := self.aliases.get(name, ())) == 1 and not axes[0].endswith("'"):
            return (axes[0] + "'",)
        if type.primed:
            raise CheckError(f"`{name}` is not a single axis, so it has no primed copy.", type.span)
        return self.aliases.get(name, ())


@functools.lru_cache(16)
def _code_lines(source: str) -> list[str]:
    return Source(source, "").code.split("\n")


def _size(type: s.TypeName) -> int | None:
    if type.name not in ("FinSet", "Real"):
        raise CheckError(
            f"`{type.name}` takes no size: only `FinSet` and `Real` do.", type.span, nearest(type.name, _BUILT_IN)
        )
    if type.size is not None and not (1 <= type.size <= MAX_OBJECT_SIZE and type.size.is_integer()):
        raise CheckError(f"A size must be a whole number from 1 to {MAX_OBJECT_SIZE:,}, not {type.size:g}.", type.span)
    return None if type.size is None else int(type.size)


def _labels(listing: s.Operation | None) -> tuple[Label, ...]:
    labels: dict[Label, None] = {}
    for item in listing.operands if listing else ():
        is_negative = isinstance(item, s.Operation) and item.op == "-" and len(item.operands) == 1
        value = item.operands[0] if isinstance(item, s.Operation) and is_negative else item
        label: Label
        if isinstance(item, s.Text):
            label = item.value
        elif isinstance(value, s.Number) and math.isfinite(value.value):
            label = any_label(-value.value if is_negative else value.value)
        else:
            hint = f'Write "{item.text}".' if isinstance(item, s.Name) else None
            raise CheckError("An element's name is text in quotes, or a number.", item.span, hint)
        if label in labels:
            raise CheckError(f"The element {label!r} is named twice.", item.span)
        if labels and isinstance(label, str) != isinstance(next(iter(labels)), str):
            raise CheckError("Name the elements only by text or only by numbers.", item.span)
        labels[label] = None
    return tuple(spell_dates(list(labels)))


def _step(options: Sequence[s.Option], is_sized: bool) -> float | str | None:
    for position, option in enumerate(options):
        if option.name != "step" or position:
            raise CheckError("An object's only option is `step`, given once.", option.span)
        if is_sized:
            raise CheckError("Named elements are one step apart already.", option.span)
    if not options:
        return None
    value = options[0].value
    if isinstance(value, s.Number) and 0 < value.value < math.inf:
        return value.value
    word = value.value if isinstance(value, s.Text) else value.text if isinstance(value, s.Name) else ""
    if word not in (*UNITS, EACH_LABEL):
        hint = nearest(word, [*UNITS, EACH_LABEL]) or f"The units are {', '.join(UNITS)}."
        message = f'A `step` is a positive number, a unit such as "month", or `{EACH_LABEL}`.'
        raise CheckError(message, options[0].span, hint)
    return word


@dataclass
class Scope:
    """One call of one program."""

    builder: Builder
    file: Declarations
    prefix: str
    statements: dict[str, s.Statement]
    params: Mapping[str, ParamState]
    values: dict[str, Value | tuple[Value, ...]] = field(default_factory=dict)
    broken: set[str] = field(default_factory=set)
    # Indices whose block has ended, by the name of their variable.
    summed_out: dict[str, str] = field(default_factory=dict)

    @property
    def objects(self) -> dict[str, Object]:
        """By the names that they have here, which in a call include its parameters."""
        known = self.builder.survey.objects
        lent = {name: object_of(axes[0]) for name, axes in self.file.aliases.items() if len(axes) == 1}
        return self.file.objects | {name: known[target] for name, target in lent.items() if target in known}

    @property
    def numbers(self) -> dict[str, int]:
        """The names of whole numbers that are known without data, which a size may use."""
        nodes = {name: value.node for name, value in self.values.items() if isinstance(value, Value) and not value.text}
        constants = {name: CONST.of(node) for name, node in nodes.items() if node.op == "const"}
        return {name: int(number) for name, number in constants.items() if number.is_integer()}


@dataclass(frozen=True)
class Context:
    scope: Scope
    statement: s.Statement
    axes: Axes = ()
    steps: Steps | None = None
    # The statement whose `by` it is under: its own, or for a `let` in a function the caller's.
    with_by: s.Statement | None = None
    # The values that are being defined, which it may read through `prev`.
    own: Mapping[str, Value] = field(default_factory=dict)
    # Where a list lies, if not on the last of `axes`. With `lists_are_free`, it brings an axis of its own.
    event: Axes = ()
    lists_are_free: bool = False
    uniform: Value | None = None
    in_prev: bool = False

    @property
    def builder(self) -> Builder:
        return self.scope.builder

    def axis_for(self, length: int) -> Axis:
        """An axis for a list that no object describes."""
        return self.builder.axis(f"FinSet {length}")

    def within_row(self) -> Context:
        """An operand of `then` describes one row, so a list in it lies on another axis if there is one."""
        step = (self.steps.axis,) if self.steps and self.steps.axis in self.axes else ()
        return replace(self, axes=(*step, *ir.without(self.axes, step)))

    def stepping(self, word: str, span: Span) -> Steps:
        if self.steps is None:
            keyword, name = self.statement.keyword, self.statement.name
            fix = (
                "`[over=Step]`" if keyword == "marginalize" else f"`{keyword if name else 'let'} {name or 'v'} : Step`"
            )
            raise CheckError(f"`{word}` has no axis to step along.", span, f"Declare one, as in {fix}.")
        self.builder.model.stepping[self.scope.prefix + (self.statement.name or "return")] = self.steps.axis
        return self.steps

    def look_up(self, name: s.Name) -> Value | tuple[Value, ...]:
        scope, text = self.scope, name.text
        if self.in_prev and text in self.own:
            return self.own[text]
        if text in scope.values:
            return self._visible(name)
        if text in scope.broken:
            raise AlreadyReported
        if text in scope.statements:
            return self._not_yet_defined(name, scope.statements[text])
        if text in scope.file.objects:
            axis = self.builder.axis(text)
            return Value(ir.iota(axis), (axis,), ranges=text)
        if text == "uniform" and self.uniform:
            return self.uniform
        if text in scope.file.aliases:
            raise CheckError(f"`{text}` is not a single axis, so it has no positions.", name.span)
        need = self.builder.need(text, name.span)
        need.similar = tuple(scope.statements)
        if line := scope.file.data.get(text):
            need.axes, need.columns = line.axes, line.columns
        return exogenous.exogenous(self.builder, text, name.span)

    def _visible(self, name: s.Name) -> Value | tuple[Value, ...]:
        found = self.scope.values[name.text]
        whole = self.statement.value
        # Handing data back reads none of them, so their gaps stay gaps.
        is_handed_back = self.statement.keyword == "return" and (
            name is whole or (isinstance(whole, s.Operation) and whole.op == "tuple" and name in whole.operands)
        )
        for value in found if isinstance(found, tuple) else [found]:
            if value.column and self.builder.surveying and not is_handed_back:
                self.builder.survey.read.add(value.column.key)
            for variable in sorted(value.node.free & self.scope.summed_out.keys()):
                if self.statement.keyword != "return":
                    index = self.scope.summed_out[variable]
                    what = f"`{index}`" if name.text == index else f"`{name.text}` depends on `{index}`, which"
                    hint = "Indent this statement into that block."
                    raise CheckError(f"{what} is summed out at the end of its block.", name.span, hint)
        return found

    def _not_yet_defined(self, name: s.Name, statement: s.Statement) -> Value:
        text, key = name.text, self.scope.prefix + name.text
        if statement.keyword == "observe":
            return replace(exogenous.exogenous(self.builder, key, name.span), early=frozenset([key]))
        if statement is self.statement:
            hint = f"A recurrence reads `prev({text})`. To transform data, give the result a new name."
            raise CheckError(f"`{text}` is defined in terms of itself.", name.span, hint)
        hint = "Move this statement below."
        if self.in_prev:
            hint = f"Read `prev({text})` in the statement of `{text}` itself, or below it."
        raise CheckError(f"`{text}` is used before it is defined, on line {statement.span.line}.", name.span, hint)
