"""The right side of a formula, as the statements of a linear predictor.

Every prior follows from one `scale`, the size of a large effect, and from the spread of the term's own columns. So
neither units nor origins matter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quivers.data.derived import INTERACTION
from quivers.data.labels import any_label, scale_of, show_some
from quivers.data.values import Factor, refuse_measurements
from quivers.errors import CheckError, DataError
from quivers.formula.design import NO_ORDER, Design, column_of, design, levels_of, name_of, stated_order
from quivers.formula.expressions import function, pointing_at, rounded, spread_of
from quivers.formula.parser import Arguments, as_written, bare, identity, is_op
from quivers.formula.source import INDENT, WIDTH, Source, bracketed, filled
from quivers.formula.terms import Term, expand
from quivers.syntax import tree as s
from quivers.syntax.quoting import spell_name
from quivers.util import printable

# The priors' standard deviations, in units of the scale.
_COEFFICIENT, _INTERCEPT = 2.5, 5.0
_SPECIAL = ("s", "te", "t2", "gp", "mo", "offset")
_SPLINES = ("tp", "ts", "cr", "cs", "ps", "bs", "cc", "cp", "re", "fs")
_KERNELS = {"exp_quad": "", "matern52": ", nu=2.5", "matern32": ", nu=1.5", "exponential": ", nu=0.5"}
_MOST_CURVES = 50
# From a predictor's offset on the scored rows: a typical value of the rest, and the size of a large effect.
Typical = Callable[[np.ndarray], tuple[float, float]]


def _is_special(node: s.Expression) -> bool:
    return is_op(bare(node), "|", "||") or (isinstance(node, s.Call) and node.name in _SPECIAL)


class Predictor:
    """Writes its latents, whose names start with `prefix`, and keeps the `summands` that they give."""

    def __init__(self, source: Source, rows: np.ndarray, prefix: str = "", has_residual: bool = False) -> None:
        self.source, self.frame, self.rows, self.prefix = source, source.frame, rows, prefix
        self.has_residual = has_residual
        # The predictors of an outcome's categories share their matrices.
        self.owner = "" if prefix.startswith("mu_") else prefix
        self.summands: list[str] = []
        # By column: the object of its ordered levels.
        self._levels: dict[str, str] = {}
        self.center, self.scale, self.cutpoints = 0.0, 1.0, ""

    def write(self, side: s.Expression, others: Sequence[str], typical: Typical, is_ordinal: bool = False) -> None:
        has_intercept, terms = expand(side, others)
        fixed, special, moderated = [], [], []
        for term in terms:
            first, *rest = sorted(map(bare, term), key=lambda node: not _is_special(node))
            if isinstance(first, s.Call) and first.name == "mo" and len(rest) == 1 and not _is_special(rest[0]):
                moderated.append((first, rest[0]))
                continue
            if len(term) > 1 and (node := next(filter(_is_special, term), None)):
                is_curve = isinstance(node, s.Call) and node.name not in ("mo", "offset")
                hint = "For a curve in each group, write `s(x, by = g)`." if is_curve else None
                if isinstance(node, s.Call) and node.name == "mo":
                    raise CheckError(f"`{as_written(node)}` can interact with only one plain predictor.", node.span)
                raise CheckError(f"`{as_written(node)}` cannot be part of an interaction.", node.span, hint)
            if _is_special(term[0]):
                special.append(bare(term[0]))
            elif name_of(term) == "Intercept" and "Intercept" not in self.frame.keys:  # As in `0 + Intercept`.
                has_intercept = True
            else:
                fixed.append(term)
        if is_ordinal and not has_intercept:
            raise CheckError("An ordinal outcome needs its intercepts, which are the cutpoints.", side.span)
        calls = [each for each in special if isinstance(each, s.Call)]
        offsets = [self.frame.translate(Arguments(each, ["x"])["x"]) for each in calls if each.name == "offset"]
        self.offset = sum(map(self.frame.values, offsets), np.zeros(self.frame.count))[self.rows]
        self.center, self.scale = typical(self.offset)
        self._population(has_intercept, self._beside_smooths(fixed, calls), is_ordinal)
        # Each level's own curve replaces the main effect. Added to that, only their differences would be monotone.
        by_level = {identity(call) for call, by in moderated if levels_of(self.source, by) is not None}
        for call in (call for call in calls if call.name != "offset" and identity(call) not in by_level):
            self._monotonic(call) if call.name == "mo" else self._smooth(call)
        for call, by in moderated:
            self._monotonic(call, by)
        for bar in (each for each in special if isinstance(each, s.Operation)):
            for group in self._groupings(bar.operands[1]):
                self._varying(*expand(bar.operands[0]), group, bar.op == "|", as_written(bar.operands[0]))
        self.summands += [self.source.expression(each, "+") for each in offsets]

    def _name(self, wanted: str) -> str:
        return self.source.name(f"{self.prefix} {wanted}")

    def _section(self, comment: str) -> None:
        self.source.section(f"For {self.prefix}: {comment[0].lower()}{comment[1:]}" if self.prefix else comment)

    def _beside_smooths(self, fixed: list[Term], calls: Sequence[s.Call]) -> list[Term]:
        """A spline holds its own straight line. One that multiplies a number is centred, so that needs a term."""
        terms = {identity(term[0]) if len(term) == 1 else term: term for term in fixed}
        for call in (call for call in calls if call.name == "s" and len(call.arguments) == 1):
            given = {keyword.name: keyword.value for keyword in call.keywords}
            is_plain = Arguments(replace(call, keywords=tuple(k for k in call.keywords if k.name == "bs")), ["x", "bs"])
            if by := given.get("by"):
                if levels_of(self.source, by) is None:
                    terms.setdefault(identity(by), (by,))
            elif is_plain.choice("bs", _SPLINES) in _SPLINES[:6] and (
                line := terms.pop(identity(call.arguments[0]), None)
            ):
                self.source.warnings.append(f"Left out `{name_of(line)}`, which is part of `{as_written(call)}`.")
        return sorted(terms.values(), key=len)

    def _population(self, has_intercept: bool, terms: Sequence[Term], is_ordinal: bool) -> None:
        source, found = self.source, design(self.source, has_intercept, terms, self.rows, keeps_empty_cells=True)
        entries = found.entries[has_intercept:]
        if not (entries or has_intercept):
            return
        self._section(
            "Population-level (fixed) effects. The coefficients' priors are wide for their predictors' spread."
            if entries
            else "The intercept."
        )
        matrix, axis = source.matrix(f"{self.owner} X", f"{self.owner} Coef", entries) if entries else ("", "")
        intercept, cut = self._name("Intercept"), f" : {source.object('Cut')}" if is_ordinal else ""
        level = self._name("center") if entries and has_intercept else intercept
        if has_intercept:
            location = rounded(-self.center if is_ordinal else self.center, self.scale)
            options = ["ordered"] * is_ordinal + ["as=auxiliary"] * bool(entries)
            prior = f"Normal({location}, {rounded(_INTERCEPT * self.scale)})" + f" [{', '.join(options)}]" * bool(
                options
            )
            source.add(
                f"sample {level}{cut} <- {prior}" + "  # The intercept where the predictors are average" * bool(entries)
            )
            self.cutpoints = intercept
            self.summands += [intercept] * (not is_ordinal)
        if entries:
            b = self._name("b")
            source.add(f"sample {b} : {axis} <- {self._coefficient_prior(found, has_intercept)}")
            self.summands.append(f"{matrix} @ {b}")
            if has_intercept:
                moved = f"{level} {'+' if is_ordinal else '-'} mean({matrix}, {source.rows}) @ {b}"
                source.add(f"let {intercept}{cut} = {moved} [as=parameter]")

    def _coefficient_prior(self, found: Design, has_intercept: bool) -> str:
        """Each is as wide as it would be under Zellner's prior, which no recoding of the predictors changes."""
        means, scale = "0", self.scale
        widths, terms = found.widths[has_intercept:], found.terms[has_intercept:]
        if not has_intercept:
            # The coefficients must then make up the typical value between them.
            lengths, wanted = np.linalg.norm(found.values, axis=0), np.full(len(found.values), self.center)
            best = np.linalg.lstsq(found.values / lengths, wanted, rcond=None)[0] / lengths
            scale = math.hypot(scale, math.sqrt(np.mean((found.values @ best - wanted) ** 2)))
            means = _numbers([rounded(mean, scale / width) for mean, width in zip(best, widths, strict=True)])
        sds = [rounded(_COEFFICIENT * scale / width) for width in widths]
        if len(terms) == 1:
            return f"Normal({means}, {_numbers(sds)})"
        lines, remaining = [], iter(sds)
        for name, count in terms:
            own = filled([f"{next(remaining)}," for _ in range(count)], WIDTH // 2)
            lines += [f"{INDENT}{own[0]}  # {printable(name, 40)}", *(INDENT + line for line in own[1:])]
        return "\n".join([f"Normal({means}, [", *lines, "])"])

    def _groupings(self, node: s.Expression) -> list[s.Expression]:
        """`a/b` is `a` and `a:b`."""
        if isinstance(call := bare(node), s.Call) and call.name == "gr":
            node = Arguments(call, ["group"])["group"]
        _, terms = expand(node)
        if not terms:
            raise CheckError("The column of groups must follow the bar.", node.span)
        return [term[0] if len(term) == 1 else function(node, INTERACTION, *term) for term in terms]

    def _grouping(self, node: s.Expression) -> tuple[str, Factor]:
        """A column of groups, and its levels."""
        expression, column = column_of(self.frame, node)
        is_combined = isinstance(expression, s.Call) and expression.name == INTERACTION
        key = self.source.column(
            expression, name_of(expression.arguments) if isinstance(expression, s.Call) and is_combined else None
        )
        with pointing_at(node):
            refuse_measurements(factor := Factor.of(column).checked(), "a grouping")
        if len(factor.levels) < 2:
            raise DataError(f"`{key}` holds only {show_some(factor.levels)}, so nothing can vary with it.", node.span)
        return key, factor

    def _varying(
        self, has_intercept: bool, terms: Sequence[Term], group: s.Expression, are_correlated: bool, written: str
    ) -> None:
        source, (key, factor) = self.source, self._grouping(group)
        groups, found = source.group(key), design(source, has_intercept, terms, self.rows)
        if not found.entries:
            raise CheckError("Nothing is left to vary between these groups.", group.span)
        if self.has_residual and has_intercept and len(factor.levels) == self.frame.count:
            message = f"`{key}` has one row in each group, so its effects cannot be told from the residuals."
            raise DataError(message, group.span, "Leave it out. With known errors, write `y | se(error)`.")
        name, index = self._name(f"by {key}"), spell_name(key)
        source.imports.add("effects")
        self._section(f"Group-level (random) effects: ({written} {'|' if are_correlated else '||'} {key})")
        if found.entries == ["1"]:
            source.add(f"sample {name} <- varying_effects({groups}, scale={rounded(self.scale)})")
            self.summands.append(f"{name}[{index}]")
            return
        matrix, axis = source.matrix(f"{self.owner} Z {key}", f"{self.owner} {key} Coef", found.entries)
        # A change of origin is absorbed only by an intercept that may be correlated with the slopes.
        means = found.values.mean(0) * (np.arange(found.values.shape[1]) > 0) * has_intercept
        sizes = np.sqrt(np.mean((found.values - means) ** 2, 0))
        arguments = [groups, axis, f"scale={_numbers([rounded(self.scale / size) for size in sizes])}"]
        program = "varying_slopes" if are_correlated and len(sizes) > 1 else "independent_effects"
        if program == "varying_slopes" and has_intercept:
            arguments.append(f"center={_numbers(list(map(rounded, means, sizes)))}")
        source.add(f"sample {name} <- {program}({', '.join(arguments)})")
        self.summands.append(f"{matrix} @ {name}[{index}]")

    def _monotonic(self, call: s.Call, by: s.Expression | None = None) -> None:
        """In an interaction, the number `by`, or each level of it, has its own steps."""
        key, factor = self._grouping(node := Arguments(call, ["x"])["x"])
        order = stated_order(node, key, [any_label(level) for level in factor.levels])
        if not (order or scale_of(factor.levels, tuple(map(any_label, factor.column.ranking)))):
            raise DataError(f"The levels of `{key}` have no order: {show_some(factor.levels)}.", node.span, NO_ORDER)
        if key not in self._levels:
            self._levels[key] = self.source.object(f"{key} Level", order) if order else self.source.group(key, "Level")
        self.source.imports.add("effects")
        term = ":".join(as_written(each) for each in (call, by) if each)
        self._section(f"An effect that only rises or only falls, from 0 at the lowest level to its total: {term}")
        for suffix, multiplier, size in self._multipliers(by):
            name, scale = self._name(f"mo {key} {suffix}"), rounded(_COEFFICIENT * self.scale / size)
            self.source.add(f"sample {name} <- monotonic({self._levels[key]}, scale={scale})")
            self.summands.append(f"{multiplier} * " * bool(multiplier) + f"{name}[{spell_name(key)}]")

    def _input(self, node: s.Expression) -> str:
        expression = self.frame.translate(node)
        if len(np.unique(self.frame.values(expression))) < 3:
            raise DataError("A curve needs three different values or more.", node.span, "Use it as a plain term.")
        return self.source.expression(expression)

    def _smooth(self, call: s.Call) -> None:
        """Whichever basis mgcv would use, it is a P-spline for one input and a Gaussian process for two."""
        names = ["k", "by", "cov"] if call.name == "gp" else ["k", "by", "bs", "period"]
        given, inputs = Arguments(replace(call, arguments=()), names, 0), call.arguments
        basis = given.choice("bs", _SPLINES)
        if not 1 + (basis == "fs") <= len(inputs) <= 2:
            raise CheckError(
                f"`{call.name}` takes {'one or ' * (basis != 'fs')}two columns.",
                call.span,
                "Name the rest, as in `k = 20`.",
            )
        is_cyclic, is_surface = basis in ("cc", "cp") or "period" in given, len(inputs) == 2 and basis != "fs"
        if (is_surface and is_cyclic) or ("by" in given and basis in ("re", "fs")) or (basis == "re" and is_surface):
            raise CheckError("These options cannot be combined.", call.span)
        if basis == "re":
            return self._varying(True, [], inputs[0], True, "1")
        self.source.imports.add("smooth")
        stem = " ".join([call.name, *map(as_written, inputs)])
        x, kernel = self._input(inputs[0]), _KERNELS[given.choice("cov", list(_KERNELS))]
        if basis == "fs":
            self._varying(True, [], inputs[1], True, "1")
            groups = self.source.group(key := self._grouping(inputs[1])[0])
            start = f"spline_by({x}, {spell_name(key)}, {groups}, {given.whole('k', 4, 500, 10)}"
        elif is_surface:
            # As in mgcv, `s` counts all the functions and the others count those along each input.
            side = (
                math.isqrt(given.whole("k", 9, 2500, 256) - 1) + 1 if call.name == "s" else given.whole("k", 3, 50, 16)
            )
            start = f"hsgp_2d({x}, {self._input(inputs[1])}, {side}, {side}{kernel}"
        elif call.name == "gp":
            start = f"hsgp({x}, {given.whole('k', 4, 500, 40)}{kernel}"
        elif is_cyclic:
            start = f"cyclic_spline({x}, {self._period(given, inputs[0])}, {given.whole('k', 3, 500, 20) // 2}"
        else:
            start = f"spline({x}, {max(given.whole('k', 3, 500, 20), 4)}"
        ends = " Its period is the range of the data, unless the formula gives a `period`." * is_cyclic
        self._section(f"A smooth function, whose mean is 0: {as_written(call)}.{ends}")
        for suffix, multiplier, size in self._multipliers(given.given.get("by")):
            name = self._name(f"{stem} {suffix}")
            self.source.add(f"sample {name} <- {start}, scale={rounded(self.scale / size)})")
            self.summands.append(f"{multiplier} * {name}" if multiplier else name)

    def _period(self, given: Arguments, x: s.Expression) -> str:
        if "period" not in given:
            return f"{np.ptp(self.frame.values(self.frame.translate(x))):.12g}"
        period = self.frame.translate(given["period"], is_row_by_row=True)
        if s.names_in(period) or self.frame.values(period)[0] <= 0:
            raise CheckError("`period` must be a positive number.", period.span)
        return self.source.expression(period)

    def _multipliers(self, node: s.Expression | None) -> list[tuple[str, str, float]]:
        """For each curve: the end of its name, what it multiplies, and the size of that."""
        if node is None:
            return [("", "", 1.0)]
        if (levels := levels_of(self.source, node)) is None:
            by = self.frame.translate(node)
            return [(as_written(node), self.source.expression(by, "*"), spread_of(self.frame.values(by)))]
        if len(found := np.unique(levels.codes)) > _MOST_CURVES:
            hint = f'For curves that share their smoothness, write `s(x, {as_written(node)}, bs = "fs")`.'
            raise DataError(f"`{levels.key}` has more than {_MOST_CURVES} levels.", node.span, hint)
        return [(str(levels.labels[at]), levels.indicator(at), 1.0) for at in found]


def _numbers(texts: Sequence[str]) -> str:
    return texts[0] if len(set(texts)) == 1 else bracketed("", texts)
