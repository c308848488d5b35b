"""`family`: a distribution of the user's own, from its density and, optionally, its tails and a way to draw.

The definition is checked once, on a variable for each parameter. Each use puts its arguments in their place.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from quivers import ir
from quivers.distributions import Condition, Family, Parameter
from quivers.distributions.supports import all_of
from quivers.dsl.axes import as_number
from quivers.dsl.declare import Context, Declarations, Scope
from quivers.dsl.expressions import evaluate
from quivers.dsl.functions import Function
from quivers.dsl.programs import Generic
from quivers.errors import CheckError, Span, nearest, raise_all
from quivers.ir import Node, graph
from quivers.ir.functions import every, where
from quivers.ir.ops import CONST
from quivers.model.builder import AlreadyReported, Builder
from quivers.model.model import Model
from quivers.model.user_family import Template, UserFamily
from quivers.model.values import Value, spell
from quivers.syntax import tree as s

_FUNCTIONS = ("log_prob", "log_cdf", "log_survival", "quantile")
_OPTIONS = ("low", "high", "discrete", "requires")


def define_family(syntax: s.FamilyDefinition, file: Declarations) -> type[Family]:
    checker = _Checker(syntax, file)
    traits = {"template": checker.template(), "discrete": "discrete" in checker.options}
    family: type[Family] = type(syntax.name.text, (UserFamily,), traits)
    # They are not attributes, where a name such as `ends` would hide a method.
    family.declared, family.forms = checker.declared, (tuple(checker.declared),)
    return family


class _Checker:
    """Checks one definition in a model of its own, so that nothing in it can reach a program's data or latents."""

    def __init__(self, syntax: s.FamilyDefinition, file: Declarations) -> None:
        self.syntax, self.file, self.name = syntax, file, syntax.name.text
        self.builder = Builder()
        file.declare(self.builder)
        self.variables = {each.name: ir.variable(ir.fresh_name(each.name)) for each in syntax.parameters}
        self.point = ir.variable(ir.fresh_name("x"))
        scope = Scope(self.builder, file, "", {}, {}, {name: Value(node) for name, node in self.variables.items()})
        statement = s.Statement(syntax.name.span, syntax.extent, "let", self.name, None, syntax.name)
        self.context = Context(scope, statement)
        self.conditions: list[Condition] = []
        self.declared: dict[str, Parameter] = {}
        for parameter in syntax.parameters:
            self._declare(parameter)
        self.options: dict[str, s.Expression | None] = {}
        for option in syntax.options:
            self._add_option(option)

    def _declare(self, parameter: s.Parameter) -> None:
        if parameter.name in self.declared:
            raise CheckError(f"`{parameter.name}` is already defined.", parameter.span)
        if parameter.type:
            raise CheckError("A family's parameters are single numbers, and take no type.", parameter.type.span)
        default = None if parameter.default is None else self._number(parameter.default)
        if default is not None and default.op != "const":
            raise CheckError(f"The default of `{parameter.name}` must be written as a number.", parameter.span)
        self.declared[parameter.name] = declared = Parameter(default=None if default is None else CONST.of(default))
        declared.name = parameter.name

    def _add_option(self, option: s.Option) -> None:
        name = option.name
        if name not in _OPTIONS:
            hint = nearest(name, _OPTIONS) or f"It takes {', '.join(_OPTIONS)}."
            raise CheckError(f"`family` has no option `{name}`.", option.span, hint)
        if name in self.options:
            raise CheckError(f"The option `{name}` is given twice.", option.span)
        if (option.value is None) != (name == "discrete"):
            raise CheckError(f"Write `{name}{'=...' * (name != 'discrete')}`.", option.span)
        self.options[name] = option.value

    def template(self) -> Template:
        low, high = (
            self._number(bound) if (bound := self.options.get(name)) else ir.const(end)
            for name, end in (("low", -math.inf), ("high", math.inf))
        )
        if (low < high).is_const(0):
            raise CheckError("`low` must be below `high`.", self.syntax.name.span)
        for clause in _clauses(self.options.get("requires")):
            self._require(clause)
        functions, draw = {}, None
        for name, member in self._members().items():
            if isinstance(member, s.FunctionDefinition):
                functions[name] = self._function(member)
            else:
                draw = self._draw(member)
        span = self.syntax.name.span
        return Template(span, self.variables, self.point, (low, high), self.conditions, functions, draw)

    def _members(self) -> dict[str, s.FunctionDefinition | s.ProgramDefinition]:
        members: dict[str, s.FunctionDefinition | s.ProgramDefinition] = {}
        for member in self.syntax.members:
            name, span = member.name.text, member.name.span
            if name not in (_FUNCTIONS if isinstance(member, s.FunctionDefinition) else ("draw",)):
                hint = f"It holds `program draw`, and the functions {', '.join(_FUNCTIONS)}. Put others outside it."
                raise CheckError(f"A family has no use for this `{name}`.", span, hint)
            if members.setdefault(name, member) is not member:
                raise CheckError(f"`{name}` is already defined.", span)
        if "log_prob" not in members:
            raise CheckError(
                f"`{self.name}` has no density.", self.syntax.name.span, "Add `function log_prob(x) = ...`."
            )
        if "draw" in members and "quantile" in members:
            raise CheckError("`draw` and `quantile` are two ways to draw. Keep one.", members["draw"].name.span)
        return members

    def _require(self, clause: s.Expression) -> None:
        read = [part.text for part in s.walk(clause) if isinstance(part, s.Name)]
        holds, shown = self._number(clause), next((name for name in self.variables if name in read), None)
        if shown is None:
            raise CheckError("This condition reads no parameter.", clause.span)
        (line, start), (last_line, stop) = clause.extent
        text = f"`{clause.span.text[start - 1 : stop - 1]}`" if line == last_line else f"the condition on line {line}"
        self.conditions.append(Condition(holds, self.variables[shown], f"`{shown}` must satisfy {text}"))

    def _function(self, syntax: s.FunctionDefinition) -> Node:
        if len(syntax.parameters) != 1:
            hint = "It can read the family's parameters without naming them."
            raise CheckError(f"`{syntax.name.text}` takes one argument.", syntax.name.span, hint)
        function = Function(replace(syntax, parameters=(*self.syntax.parameters, *syntax.parameters)), self.file)
        function.check_names()
        requirements = self.builder.model.requirements
        before, values = len(requirements), [*map(Value, self.variables.values()), Value(self.point)]
        node = self._checked(function.apply(self.context, values, self.syntax.name.span), syntax.name.span)
        # What the families and indices within it require of the value narrows the support.
        of_value = []
        for each in requirements[before:]:
            [holds] = _with_fresh_axes([every(each.holds)])
            if self.point.free & holds.free:
                of_value.append(holds)
            else:
                text = f"{each.text[0].lower()}{each.text[1:]}"
                self.conditions.append(Condition(holds, holds if each.value.axes else each.value, text))
        return _with_fresh_axes([where(all_of(of_value), node, -math.inf)])[0]

    def _draw(self, syntax: s.ProgramDefinition) -> tuple[Model, Node]:
        span, model = syntax.name.span, self.builder.model
        if syntax.parameters or syntax.domain:
            raise CheckError("Write `program draw` alone. It can read the family's parameters.", span)
        for part in s.walk(syntax):
            if isinstance(part, s.Statement) and part.keyword in ("observe", "score", "param"):
                raise CheckError(f"`draw` only simulates, so it cannot have `{part.keyword}`.", part.span)
        program = Generic(replace(syntax, parameters=self.syntax.parameters), self.file)
        names = tuple(s.Name(each.span, each.extent, each.name) for each in self.syntax.parameters)
        try:
            results = program.call(self.context, s.Call(self.syntax.name.span, syntax.extent, "draw", names, ()))
        except AlreadyReported:
            results = ()
        raise_all(self.builder.errors)
        returned = self._checked(results[0] if len(results) == 1 else results, span)
        self._refuse_unsized([site.value.node for site in model.sites], span)
        return model, returned

    def _number(self, expression: s.Expression) -> Node:
        return _with_fresh_axes([self._checked(evaluate(self.context, expression), expression.span)])[0]

    def _checked(self, value: Value | tuple[Value, ...], span: Span) -> Node:
        """One number, computed from the parameters alone."""
        for need in self.builder.survey.needs.values():
            hint = nearest(need.name, self.variables) or "A family reads only its parameters. Make this one of them."
            raise CheckError(f"`{need.name}` is not defined in `{self.name}`.", need.span, hint)
        for name in self.builder.functions.values():
            raise CheckError(f"A family cannot call `{name}`, which is given in Python.", span)
        if isinstance(value, tuple) or value.axes:
            found = f"holds {len(value)} values" if isinstance(value, tuple) else f"lies on `{spell(value.axes)}`"
            raise CheckError(f"This must be a single number, but it {found}.", span)
        self._refuse_unsized([value.node], span)
        return as_number(self.context, value, span).node

    def _refuse_unsized(self, nodes: Sequence[Node], span: Span) -> None:
        for axis in _axes_within(nodes):
            if axis.name in self.builder.survey.objects and not self.builder.is_sized(axis):
                hint = f"Declare it, as in `object {axis.name} : FinSet 100`."
                raise CheckError(f"A family has no data to give the size of `{axis.name}`.", span, hint)


def _clauses(condition: s.Expression | None) -> Iterator[s.Expression]:
    """The parts that `and` joins, so that an error can name the one that fails."""
    waiting = [condition] if condition else []
    while waiting:
        part = waiting.pop()
        if isinstance(part, s.Operation) and part.op == "and":
            waiting += reversed(part.operands)
        else:
            yield part


def _axes_within(nodes: Sequence[Node]) -> ir.Axes:
    return ir.union(*(node.axes for node in graph.walk(nodes)))


def _with_fresh_axes(nodes: Sequence[Node]) -> list[Node]:
    """An argument may lie on an object that the definition sums over, and must not be summed with it."""
    fresh = {axis: axis.fresh() for axis in _axes_within(nodes)}
    done: dict[Node, Node] = {}
    for node in graph.walk(nodes):
        done[node] = graph.replace_axes(node, [done[arg] for arg in node.args], fresh)
    return [done[node] for node in nodes]
