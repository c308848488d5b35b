"""`quivers.draft`: put the outcome, the linear predictors and the family's other parameters together as a program."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quivers.data import read_data
from quivers.errors import CheckError, DataError, ParseError, nearest
from quivers.formula.expressions import Frame, columns_in, function, operation
from quivers.formula.families import LINKS, Parameter, read_family
from quivers.formula.outcome import Left, Outcome
from quivers.formula.parser import is_formula, parse
from quivers.formula.predictor import Predictor
from quivers.formula.source import INDENT, WIDTH, Source, bracketed, filled
from quivers.formula.terms import expand
from quivers.syntax import tree as s
from quivers.syntax.parser import MAX_SOURCE_LENGTH
from quivers.util import printable


@dataclass(frozen=True)
class Draft:
    source: str
    # The table, without the rows that lack a predictor.
    data: Any
    warnings: tuple[str, ...]


def draft(formula: str | Sequence[str], data: Any, family: str = "gaussian") -> str:
    """The source of the program that a formula describes, in the notation of lme4 and brms.

    `data` is a dict, a frame or a path, to which the priors are scaled. `family` has its brms name, with any link,
    as in `"bernoulli(probit)"`. Formulas for other parameters follow the first, as in `"y ~ x; sigma ~ x"`.
    """
    found = _drafted(formula, data, family)
    for message in found.warnings:
        warnings.warn(message, stacklevel=2)
    return found.source


def with_program(model: Any, data: Any, family: str | None) -> tuple[Any, Any]:
    """The program of a formula, and the rows that it takes. Any other model is given back with its data."""
    if not is_formula(model):
        if family is not None:
            raise CheckError("`family` goes with a formula, such as `y ~ x`, and a program states its own.")
        return model, data
    from quivers.dsl import loads  # Drafting alone needs no torch.

    found = _drafted(model, data, "gaussian" if family is None else family)
    for message in found.warnings:
        warnings.warn(message, stacklevel=3)
    return loads(found.source), found.data


def _drafted(formula: str | Sequence[str], data: Any, family: str) -> Draft:
    parts = [formula] if isinstance(formula, str) else formula
    if not (isinstance(parts, list | tuple) and all(isinstance(part, str) for part in parts)):
        raise ParseError(f"The formula must be text, not {type(formula).__name__}.")
    text = "\n".join(parts)
    (left_side, right_side), further = _sides(text)
    (name, link), left, frame = read_family(family), Left.of(left_side), Frame(read_data(data))
    read = [each.text for each in columns_in(left_side, frame.keys)]
    others = [key for key in frame.keys if key not in read]
    sides = [right_side, *(side for _, side, is_fixed in further if not is_fixed)]
    nodes = [node for side in sides for term in expand(side, others)[1] for node in term]
    nodes += [side for _, side, is_fixed in further if is_fixed]
    predictors = [each for node in nodes for each in columns_in(node, frame.keys)]
    for removed in (each for side in sides for each in _removed(side) if each.text not in frame.keys):
        frame.column(removed)  # A slip would leave the column in.
    needed = [each for node in left.complete_parts() for each in columns_in(node, frame.keys)] + predictors
    frame, notes = _complete_rows(frame, needed)
    source = Source(frame, [*read, *(each.text for each in needed)])
    outcome = Outcome(source, left, name, link)
    for each in (each for each in predictors if each.text == outcome.column):
        raise CheckError(f"`{printable(each.text)}` is the outcome, so it cannot be a predictor.", each.span)
    _Writer(source, outcome, others).write(right_side, further)
    notes += dict.fromkeys(source.warnings)
    about = f"Family: {outcome.name}, with the {link} link. Weak priors, scaled to {len(outcome.values):,} rows."
    program = source.text([*(line.strip() for line in text.splitlines()), about, *outcome.comments, *notes])
    if len(program) > MAX_SOURCE_LENGTH:
        raise CheckError(f"This formula gives a program of more than {MAX_SOURCE_LENGTH:,} characters.")
    return Draft(program, frame.data, tuple(map(printable, notes)))


# Another parameter's name, what it is set to, and whether that is a value and no formula.
_Further = tuple[s.Name, s.Expression, bool]


def _sides(text: str) -> tuple[tuple[s.Expression, ...], list[_Further]]:
    parts: list[s.Expression | s.Option] = []
    for part in parse(text, "formula"):
        is_wrapped = isinstance(part, s.Call) and part.name in ("bf", "brmsformula")
        parts += [*part.arguments, *part.keywords] if isinstance(part, s.Call) and is_wrapped else [part]
    form = "The form is `outcome ~ term + term`."
    if not (parts and isinstance(first := parts[0], s.Operation) and first.op == "~"):
        raise ParseError("This formula has no `~`.", parts[0].span if parts else None, form)
    if isinstance(first.operands[0], s.Operation) and first.operands[0].op == "~":
        raise ParseError("A formula has one `~`.", first.span, "Separate formulas with `;`, as in `y ~ x; sigma ~ x`.")
    further: list[_Further] = []
    for part in parts[1:]:
        match part:
            case s.Operation(op="~", operands=(s.Name() as name, side)):
                further.append((name, side, False))
            case s.Option(value=value) if value:
                further.append((s.Name(part.span, part.extent, part.name), value, True))
            case _:
                hint = "Join terms with `+`. A further formula is for one parameter, as in `sigma ~ x`."
                raise ParseError("This stands apart from the formula.", part.span, hint)
    return first.operands, further


def _removed(side: s.Expression) -> Iterator[s.Name]:
    for term in side.operands if isinstance(side, s.Operation) and side.op == "+" else ():
        if isinstance(term, s.Operation) and term.op == "-" and isinstance(term.operands[0], s.Name):
            yield term.operands[0]


def _complete_rows(frame: Frame, needed: Sequence[s.Name]) -> tuple[Frame, list[str]]:
    """As in R. A row that lacks only its outcome stays, since a program passes over it."""
    gaps = {
        name.text: found for name in {each.text: each for each in needed}.values() if (found := frame.gaps(name)).any()
    }
    if not gaps:
        return frame, []
    kept, names = ~np.any(list(gaps.values()), 0), " or ".join(f"`{name}`" for name in gaps)
    if not kept.any():
        raise DataError(f"Every row lacks {names}.", next(each.span for each in needed if each.text in gaps))
    count = f"{(~kept).sum():,} of the {len(kept):,} rows"
    return frame.only(kept), [f"Left out {count}, where {names} is missing. The program takes only the others."]


class _Writer:
    def __init__(self, source: Source, outcome: Outcome, others: Sequence[str]) -> None:
        self.source, self.outcome, self.others = source, outcome, others
        # What stands for each name in the family's call.
        self.fields = dict(outcome.fields)
        self.lets: list[str] = []

    def write(self, side: s.Expression, further: Sequence[_Further]) -> None:
        source, outcome, family = self.source, self.outcome, self.outcome.family
        parameters = {k: each for k, each in family.parameters.items() if k != "sigma" or outcome.has_sigma}
        stated: dict[str, _Further] = {}
        for each in further:
            if (name := each[0]).text not in parameters:
                hint = nearest(name.text, parameters) or f"Beside its mean it has {', '.join(parameters) or 'none'}."
                hint = "Write `se(error, sigma = TRUE)`." if name.text in family.parameters else hint
                raise CheckError(f"`{outcome.name}` has no parameter `{printable(name.text)}` here.", name.span, hint)
            if stated.setdefault(name.text, each) is not each:
                raise CheckError(f"`{name.text}` is given twice.", name.span)
        if exposure := outcome.exposure:
            side = operation(side, "+", side, function(exposure, "offset", function(exposure, "log", exposure)))
        self._mean(side, has_residual="sigma" in parameters and "sigma" not in stated)
        for key, parameter in parameters.items():
            self.fields[key] = self._parameter(key, parameter, stated.get(key))
        if exposure and "shape" in parameters:  # A count is then a sum of so many independent ones.
            self.fields["shape"] += f" * {source.expression(source.frame.translate(exposure), '*')}"
        if error := outcome.known_error:
            self.fields["sigma"] = (
                f"sqrt(square({error}) + square({self.fields['sigma']}))" if outcome.has_sigma else error
            )
        for key, value in family.lets.items():
            self.fields[key] = source.name(key)
            self.lets.append(f"let {self.fields[key]} : {source.rows} = {value.format_map(self.fields)}")
        call = family.call.format_map(self.fields)
        if outcome.labels and outcome.name != "cumulative":
            weights = source.name("logits" if outcome.name == "categorical" else "probs")
            items = self.fields["mu"] if outcome.name == "categorical" else "[1 - {mu}, {mu}]".format_map(self.fields)
            self.lets.append(f"let {weights} : {source.rows} * {outcome.categories} = {items}")
            call = f"Categorical({'logits=' * (outcome.name == 'categorical')}{weights})"
        options = [family.zeros.format_map(self.fields)] if family.zeros else []
        options += outcome.options
        source.section("The likelihood.")
        for line in self.lets:
            source.add(line)
        statement = f"observe {outcome.target} : {source.rows} <- {call}"
        source.add(bracketed(f"{statement} ", options) if options else statement)

    def _mean(self, side: s.Expression, has_residual: bool) -> None:
        outcome, is_ordinal = self.outcome, self.outcome.name == "cumulative"
        # Each category but the first has a linear predictor of its own.
        prefixes = [f"mu_{label}" for label in outcome.labels[1:]] if outcome.name == "categorical" else [""]
        names = []
        for prefix in prefixes:
            predictor = Predictor(self.source, outcome.rows, prefix, has_residual)
            predictor.write(side, self.others, outcome.typical, is_ordinal)
            names.append(self._let(prefix or "mu", predictor, "identity" if prefix or is_ordinal else outcome.link))
        self.sizes = outcome.sizes_without(predictor.offset)
        self.fields["mu"] = f"[0, {', '.join(names)}]" if prefixes[0] else names[0]
        self.fields |= {"cutpoints": predictor.cutpoints, "link": "Probit" if outcome.link == "probit" else "Logistic"}

    def _parameter(self, key: str, parameter: Parameter, stated: _Further | None) -> str:
        source, sizes = self.source, self.sizes
        if stated is None:
            source.section(f"{parameter.meaning}.")
            source.add(f"sample {(name := source.name(key))} <- {parameter.prior_for(sizes)}")
            return name
        _, side, is_fixed = stated
        if is_fixed:
            return source.expression(source.frame.translate(side), "**")
        center, predictor = (
            LINKS[parameter.link].of(parameter.typical(sizes)),
            Predictor(source, self.outcome.rows, key),
        )
        predictor.write(side, self.others, lambda offset: (center - float(offset.mean()), 1.0))
        return self._let(key, predictor, parameter.link)

    def _let(self, wanted: str, predictor: Predictor, link: str) -> str:
        name, (first, *rest) = self.source.name(wanted), predictor.summands or ["0"]
        start, form = f"let {name} : {self.source.rows} = ", LINKS[link].inverse
        if len(line := start + form.format(" + ".join([first, *rest]))) > WIDTH - len(INDENT):
            lines = filled([first, *(f"+ {each}" for each in rest)], WIDTH - 2 * len(INDENT))
            line = start + ("({})" if link == "identity" else form).format(
                "".join(f"\n{INDENT}{each}" for each in lines) + "\n"
            )
        self.lets.append(line)
        return name
