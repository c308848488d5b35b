"""The algebra of terms (Wilkinson and Rogers 1973), as R has it: what `+ - * : / ^ %in%` and `.` expand to."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from quivers.errors import CheckError
from quivers.formula.parser import as_written, identity
from quivers.syntax import tree as s

MOST_COLUMNS = 2_000
# The variables that are multiplied together.
Term = tuple[s.Expression, ...]
_Key = frozenset[Hashable]


@dataclass
class _Sum:
    terms: dict[_Key, None] = field(default_factory=dict)
    # None if nothing is said.
    has_intercept: bool | None = None


def expand(side: s.Expression, others: Sequence[str] | None = None) -> tuple[bool, list[Term]]:
    """Whether there is an intercept, and the terms, lowest order first. `.` stands for the columns `others`."""
    expansion = _Expansion(others)
    found = expansion.of(side)
    places = {key: place for place, key in enumerate(expansion.variables)}
    ordered = (sorted(term, key=places.__getitem__) for term in sorted(found.terms, key=len))
    return found.has_intercept is not False, [tuple(expansion.variables[key] for key in term) for term in ordered]


class _Expansion:
    def __init__(self, others: Sequence[str] | None) -> None:
        self.others = others
        self.variables: dict[Hashable, s.Expression] = {}

    def of(self, node: s.Expression) -> _Sum:
        match node:
            case s.Number(value=0 | 1):
                return _Sum({}, node.value == 1)
            case s.Number():
                raise CheckError("A number cannot be a term.", node.span, "Put arithmetic in `I()`, as in `I(x / 10)`.")
            case s.Text():
                raise CheckError("Text cannot be a term.", node.span, "The name of a column goes in backquotes.")
            case s.Name(text="."):
                if self.others is None:
                    raise CheckError("Group effects must name their columns.", node.span)
                return _Sum({self.single(s.Name(node.span, node.extent, name)): None for name in self.others})
            case s.Operation(op="(", operands=(inner,)) if not _is_bar(inner):
                return self.of(inner)
            case s.Operation(op="+"):
                return self.sum(node.operands)
            case s.Operation(op="-"):
                return self.sum([node])
            case s.Operation(op="^"):
                return self.power(node)
            case s.Operation(op="*" | ":" | "/" | "%in%"):
                return self.product(node)
            case s.Operation(op="|" | "||") if self.others is None:
                hint = "Effects are not correlated across formulas, so leave out brms's `| ID |`."
                raise CheckError("Group effects have one bar.", node.span, hint)
            case s.Operation(op="|" | "||"):
                raise CheckError("Group effects need brackets.", node.span, "Write them as in `y ~ x + (1 | g)`.")
            case s.Operation(op="~"):
                hint = "Separate formulas with `;`, as in `y ~ x; sigma ~ x`."
                raise CheckError("A formula has one `~`.", node.span, hint)
        return _Sum({self.single(node): None})

    def single(self, variable: s.Expression) -> _Key:
        self.variables.setdefault(key := identity(variable), variable)
        return frozenset([key])

    def sum(self, operands: Iterable[s.Expression]) -> _Sum:
        total = _Sum()
        for operand in operands:
            removed = operand.operands[0] if isinstance(operand, s.Operation) and operand.op == "-" else None
            part = self.of(removed or operand)
            if part.has_intercept is not None:
                total.has_intercept = part.has_intercept != bool(removed)
            for term in part.terms:
                total.terms.pop(term, None) if removed else total.terms.setdefault(term)
            _limit(len(total.terms), operand)
        return total

    def product(self, node: s.Operation) -> _Sum:
        left, right = map(self.of, node.operands)
        if not (left.terms and right.terms):
            hint = "Put arithmetic in `I()`, as in `I(1 / x)`."
            raise CheckError(f"`{node.op}` needs a term on each side.", node.span, hint)
        firsts = [frozenset().union(*left.terms)] if node.op == "/" else left.terms
        seconds = [frozenset().union(*right.terms)] if node.op == "%in%" else right.terms
        _limit(len(firsts) * len(seconds), node)
        kept = {"*": left.terms | right.terms, "/": left.terms}.get(node.op, {})
        has_intercept = left.has_intercept if right.has_intercept is None else right.has_intercept
        return _Sum(kept | {first | second: None for first in firsts for second in seconds}, has_intercept)

    def power(self, node: s.Operation) -> _Sum:
        base, order = self.of(node.operands[0]), node.operands[1]
        # R quietly reads `x^2` as `x`, which nobody means.
        if len(base.terms) < 2 or not (isinstance(order, s.Number) and order.value >= 1 and order.value.is_integer()):
            hint = f"For a power, write `I({as_written(node)})`."
            raise CheckError("`^` gives the interactions of a sum, as in `(a + b + c)^2`.", node.span, hint)
        terms = dict(base.terms)
        for _ in range(min(int(order.value), len(base.terms)) - 1):
            wider: dict[_Key, None] = {}
            for first in base.terms:
                wider |= {first | second: None for second in terms}
                _limit(len(wider), node)
            terms = wider
        return _Sum(terms, base.has_intercept)


def _is_bar(node: s.Expression) -> bool:
    return isinstance(node, s.Operation) and node.op in ("|", "||")


def _limit(count: int, node: s.Expression) -> None:
    if count > MOST_COLUMNS:
        raise CheckError(f"This gives more than {MOST_COLUMNS:,} terms.", node.span)
