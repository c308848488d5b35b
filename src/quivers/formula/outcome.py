"""The left side of a formula: what is observed, its trials, weights, censoring, bounds and known errors."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from quivers.data.containers import Column
from quivers.data.design import holds_categories
from quivers.data.labels import any_label, in_order, scale_of, show, show_some
from quivers.data.values import Factor, spells_number
from quivers.errors import CheckError, DataError, nearest
from quivers.formula.design import NO_ORDER, column_of, is_factor_call, stated_order
from quivers.formula.expressions import function, is_logical, number_at, operation, pointing_at, spread_of, write
from quivers.formula.families import FAMILIES, LABELS, LINKS, REAL, Family
from quivers.formula.parser import Arguments, as_written, bare, identity, is_op
from quivers.formula.source import Source
from quivers.syntax import tree as s
from quivers.syntax.quoting import spell_name

_ADDITIONS = {
    "trials": ["x"],
    "weights": ["x"],
    "rate": ["denom"],
    "se": ["x", "sigma"],
    "cens": ["x", "y2"],
    "trunc": ["lb", "ub"],
}
_CENSORING = {"left": -1, "none": 0, "right": 1, "interval": 2}
# Whatever the family draws, these give back a value of the column.
_ONTO = ("log", "log1p", "log2", "log10", "logit")
_MOST_CATEGORIES = 100


@dataclass
class Left:
    """As it is written."""

    response: s.Expression
    additions: dict[str, s.Call] = field(default_factory=dict)

    @classmethod
    def of(cls, side: s.Expression) -> Left:
        if not (isinstance(side, s.Operation) and side.op == "|"):
            return cls(bare(side))
        left, right = cls(bare(side.operands[0])), side.operands[1]
        for call in right.operands if isinstance(right, s.Operation) and right.op == "+" else [right]:
            name = call.name.removeprefix("resp_") if isinstance(call, s.Call) else ""
            if not isinstance(call, s.Call) or name not in _ADDITIONS:
                hint = nearest(name, _ADDITIONS) or f"Join any of {', '.join(f'`{k}()`' for k in _ADDITIONS)} by `+`."
                raise CheckError("This cannot follow the outcome's `|`.", call.span, hint)
            if left.additions.setdefault(name, call) is not call:
                raise CheckError(f"`{name}` is given twice.", call.span)
        return left

    def arguments(self, name: str) -> Arguments | None:
        call = self.additions.get(name)
        return Arguments(call, _ADDITIONS[name], name != "trunc") if call else None

    def complete_parts(self) -> list[s.Expression]:
        """Those that may not be missing."""
        parts = [self.response] * (isinstance(self.response, s.Call) and self.response.name in ("cbind", "Surv"))
        for given in filter(None, map(self.arguments, self.additions)):
            parts += [value for name, value in given.given.items() if name != "y2"]
        return parts


class Outcome:
    """`values` are those of the `rows` that are scored: shares if there are trials, and positions for labels."""

    # What is observed: in the language, as a column, and as the left side of its statement.
    expression: s.Expression
    column: str
    target: str
    # The object of its `labels`, unless they are ordered.
    categories: str
    has_sigma: bool

    def __init__(self, source: Source, left: Left, name: str, link: str) -> None:
        self.source, self.frame, self.left, self.name, self.link = source, source.frame, left, name, link
        self.node, self.trials, self.is_censored = self._unpacked(left.response)
        self.labels: list[str] = []
        self.options: list[str] = []
        self.fields: dict[str, str] = {}
        self.comments: list[str] = []
        if name == "binomial" and self.trials is None:
            self.name = "bernoulli"
        self.family: Family = FAMILIES[self.name]
        values = self._categories() if self._has_labels() else self._numbers()
        self.rows = ~np.isnan(values)
        if not self.rows.any():
            raise DataError("Every value of the outcome is missing.", self.node.span)
        self.values = self._as_shares(values)[self.rows]
        self.known_error = self._known_error()
        self.exposure = self._exposure()
        self._weigh()
        self._truncate()
        self._censor()

    def _unpacked(self, node: s.Expression) -> tuple[s.Expression, s.Expression | None, s.Expression | None]:
        """The response, and the trials and the flag of censoring that `cbind` and `Surv` give with it."""
        given = self.left.arguments("trials")
        trials = self.frame.translate(given["x"]) if given else None
        if isinstance(node, s.Call) and node.name == "Surv":
            given = Arguments(node, ["time", "event"], 2)
            event = self.frame.translate(given["event"])
            # As in R, the codes are 0 and 1, or 1 and 2.
            alive = float(self.frame.values(event).max() == 2)
            self._require(event, np.isin(self.frame.values(event), [alive, alive + 1]), "An event is coded 0 or 1.")
            return given["time"], trials, operation(node, "==", event, number_at(node, alive))
        if not (isinstance(node, s.Call) and node.name in ("cbind", "mvbind")):
            return node, trials, None
        if not FAMILIES[self.name].has_trials or trials or node.name == "mvbind":
            hint = 'For successes and failures, pass `family="binomial"` and no `trials()`.'
            raise CheckError("A formula has one outcome.", node.span, hint)
        given = Arguments(node, ["successes", "failures"], 2)
        successes, failures = (self.frame.translate(given[each], True) for each in ("successes", "failures"))
        if isinstance(failures, s.Operation) and failures.op == "-" and len(failures.operands) == 2:
            total, taken = failures.operands
            if identity(taken) == identity(successes):
                return given["successes"], total, None
        total = operation(node, "+", successes, failures)
        self.source.column(total, "trials")
        return given["successes"], total, None

    def _require(self, expression: s.Expression, holds: np.ndarray, message: str, hint: str | None = None) -> None:
        values = self.frame.values(expression)
        if (faulty := ~holds & ~np.isnan(values)).any():
            like = next(iter(self.frame.columns.values()))
            name = expression.text if isinstance(expression, s.Name) else write(expression)
            column = Column(name, values, like.labels, (), like.file, like.lines, like.unit)
            raise DataError(f"{message} {column.holds(faulty)}.", expression.span, hint)

    def _has_labels(self) -> bool:
        """Two values that are not 0 and 1 are labels too. Yes and no are numbers, as everywhere."""
        if self.family.support is LABELS:
            return True
        if not (isinstance(self.node, s.Name) or is_factor_call(self.node)):
            return False
        column = column_of(self.frame, self.node)[1]
        if not (holds_categories(column) or self.name == "bernoulli"):
            return False
        factor = Factor.of(column)
        levels = [level for level in factor.levels if level is not None]
        with pointing_at(self.node):
            is_text = holds_categories(column) and (column.is_categorical or factor.as_numbers() is None)
        if self.name == "bernoulli" and len(levels) == 2:
            is_stated = stated_order(self.node, column.name, list(map(any_label, levels))) is not None
            return is_text or is_stated or (column.values.dtype != object and set(levels) != {0, 1})
        # Numbers with a slip among them get the message that finds it.
        if is_text and (column.is_categorical or 2 * sum(map(spells_number, levels)) <= len(levels)):
            hint = "`bernoulli` takes two categories, `categorical` more, and `cumulative` ordered ones."
            has = f"`{column.name}` holds the labels {show_some(in_order(levels))}"
            raise DataError(f"{has}, but `{self.name}` takes {self.family.support.words}.", self.node.span, hint)
        return False

    def _categories(self) -> np.ndarray:
        expression, column = column_of(self.frame, self.node)
        self.column, factor = self.source.column(expression), Factor.of(column)
        self.target = spell_name(self.column)
        ranking = tuple(map(any_label, column.ranking))
        labels = in_order([any_label(level) for level in factor.levels if level is not None], ranking)
        if not 2 <= len(labels) <= _MOST_CATEGORIES:
            message = (
                f"`{self.name}` takes 2 to {_MOST_CATEGORIES} categories, but `{column.name}` has {len(labels):,}."
            )
            raise DataError(message, self.node.span)
        order, has_order = stated_order(self.node, column.name, labels), scale_of(labels, ranking) is not None
        if self.name == "cumulative" and not (order or has_order):
            message = f"The categories of `{column.name}` have no order: {show_some(labels)}."
            raise DataError(message, self.node.span, NO_ORDER)
        if self.name == "cumulative" and order and not (has_order and order == labels):
            if not isinstance(expression, s.Name):
                raise CheckError("Only a column can be given another order here.", self.node.span)
            self.source.order_levels(
                self.column, [write(s.Text(expression.span, expression.extent, str(x))) for x in order]
            )
        labels = order or labels
        self.labels = [str(label) for label in labels]
        if self.name != "cumulative":
            self.categories = self.source.object("Category", labels)
        if self.name == "bernoulli":
            self.comments.append(f"The model is of the probability of {show(labels[1])}, as against {show(labels[0])}.")
        return factor.positions_in(labels)

    def _numbers(self) -> np.ndarray:
        is_factor = is_factor_call(self.node)
        expression = column_of(self.frame, self.node)[0] if is_factor else self.frame.translate(self.node, True)
        if not s.names_in(expression):
            raise CheckError("The outcome must read a column.", self.node.span)
        values, support = self.frame.values(expression), self.family.support
        hint = "For counts out of a total, write `y | trials(n)` with `binomial`." * (self.name == "bernoulli")
        if support.holds(np.array(0.5)) and (values == 0).any():
            hint = "The `hurdle_` and `zero_inflated_` families allow zeros."
        self._require(expression, support.holds(values), f"`{self.name}` takes {support.words}.", hint or None)
        self.expression = expression
        if support is REAL and _is_onto(expression) and self._keeps_meaning(expression):
            [self.column], self.target = s.names_in(expression), write(expression)
        else:
            self.column = self.source.column(expression)
            self.target = spell_name(self.column)
        return values

    def _keeps_meaning(self, transform: s.Expression) -> bool:
        """The language's bounds and censoring are on the column's scale. Only the sides of a rising transform agree."""
        censoring = self.left.arguments("cens")
        if "trunc" in self.left.additions or (censoring and "y2" in censoring):
            return False
        [name] = s.names_in(transform)
        x, y = (self.frame.values(each) for each in (s.Name(transform.span, transform.extent, name), transform))
        return not (censoring or self.is_censored) or bool(np.nansum((x - np.nanmin(x)) * (y - np.nanmean(y))) > 0)

    def _as_shares(self, values: np.ndarray) -> np.ndarray:
        if (self.trials is None) == self.family.has_trials:
            hint = "Write `y | trials(n)`." if self.trials is None else 'Pass `family="binomial"`.'
            raise CheckError(
                f"`{self.name}` {'needs' if self.trials is None else 'takes no'} trials.", self.node.span, hint
            )
        if self.trials is None:
            return values
        counts = self.frame.values(self.trials)
        self._require(self.trials, self.family.support.holds(counts), "Trials are counts.")
        self._require(self.expression, ~(values > counts), "There are more successes than trials.")
        is_derived = s.names_in(self.trials) & s.names_in(self.expression)
        text = (
            spell_name(self.source.column(self.trials, "trials")) if is_derived else self.source.expression(self.trials)
        )
        self.fields["trials"] = text
        return values / np.maximum(counts, 1)

    def _known_error(self) -> str | None:
        if (given := self.left.arguments("se")) is None:
            self.has_sigma = True
            return None
        if self.name not in ("gaussian", "student", "skew_normal"):
            raise CheckError(
                "`se` needs the family `gaussian`, `student` or `skew_normal`.", self.left.additions["se"].span
            )
        error, self.has_sigma = self.frame.translate(given["x"]), given.flag("sigma", False)
        values = self.frame.values(error)
        self._require(error, values >= 0 if self.has_sigma else values > 0, "A standard error must be positive.")
        return self.source.expression(error)

    def _exposure(self) -> s.Expression | None:
        if (given := self.left.arguments("rate")) is None:
            return None
        if self.name not in ("poisson", "negbinomial") or self.link != "log":
            message = "`rate` needs the family `poisson` or `negbinomial`, with the log link."
            raise CheckError(message, self.left.additions["rate"].span, "Write `offset(log(exposure))` as a term.")
        exposure = self.frame.translate(given["denom"])
        self._require(exposure, self.frame.values(exposure) > 0, "An exposure must be positive.")
        return given["denom"]

    def _weigh(self) -> None:
        if given := self.left.arguments("weights"):
            weights = self.frame.translate(given["x"])
            self._require(weights, self.frame.values(weights) >= 0, "A weight cannot be negative.")
            self.options.append(f"weights={self.source.expression(weights)}")

    def _refuse_for_labels(self, name: str) -> None:
        if self.labels:
            raise CheckError(f"Categories take no `{name}`.", self.left.additions.get(name, self.node).span)

    def _truncate(self) -> None:
        given = self.left.arguments("trunc")
        for name, node in given.given.items() if given else ():
            self._refuse_for_labels("trunc")
            if as_written(node).lstrip("-+ ") == "Inf":
                continue
            bound, is_low = self.frame.translate(node), name == "lb"
            beyond = (self.frame.values(self.expression) - self.frame.values(bound)) * (-1 if is_low else 1)
            self._require(self.expression, ~(beyond > 0), f"The outcome lies beyond `{name}`.")
            self.options.append(f"{'low' if is_low else 'high'}={self.source.expression(bound)}")

    def _censor(self) -> None:
        given, flags = self.left.arguments("cens"), {}
        if given and self.is_censored:
            raise CheckError("`Surv` says which rows are censored already.", self.left.additions["cens"].span)
        if given or self.is_censored:
            self._refuse_for_labels("cens")
            flags = self._flags(given["x"]) if given else {"right": self.is_censored}
        # As in brms, a count that is censored on the right is greater than the one that is recorded.
        words = ("at_most", "more_than") if self.family.support.is_discrete else ("left_censored", "right_censored")
        for side, word in zip(("left", "right"), words, strict=True):
            if flag := flags.get(side):
                self.options.append(f"{word}={self.source.expression(flag)}")
        if given and (flag := flags.get("interval")):
            if "y2" not in given:
                raise CheckError("Intervals need their upper ends.", given["x"].span, "Write `cens(kind, upper)`.")
            end = function(flag, "where", flag, self.frame.translate(given["y2"], True), self.expression)
            holds = self.frame.values(end) >= self.frame.values(self.expression)
            self._require(self.expression, holds, "An interval's upper end is missing, or below the outcome.")
            self.options.append(f"interval_end={spell_name(self.source.column(end, 'upper_end'))}")

    def _flags(self, node: s.Expression) -> dict[str, s.Expression | None]:
        """For each kind of censoring that occurs, the rows that have it."""
        coding = 'Censoring is coded "left", "none", "right" and "interval", or -1, 0, 1 and 2.'
        if isinstance(node, s.Name) and holds_categories(column := self.frame.column(node)):
            factor = Factor.of(column)
            if any(faulty := [level not in _CENSORING for level in factor.levels]):
                hint = f'For other labels, write a comparison, as in `cens({write(node)} == "alive")`.'
                raise DataError(f"{coding} {factor.holds(faulty)}.", node.span, hint)
            return {k: operation(node, "==", node, s.Text(node.span, node.extent, k)) for k in factor.levels}
        kind = self.frame.translate(node)
        self._require(kind, np.isin(codes := self.frame.values(kind), list(_CENSORING.values())), coding)
        if is_logical(kind):
            return {"right": kind}
        return {
            k: operation(node, "==", kind, number_at(node, float(code)))
            for k, code in _CENSORING.items()
            if code in codes
        }

    @property
    def sizes(self) -> np.ndarray:
        """The values that the family's own parameters describe: without added zeros, and on the scale of `mu`."""
        values = self.values[self.values != 0] if self.family.zeros and self.values.any() else self.values
        return np.log(np.where(values > 0, values, 1.0)) if self.family.is_of_log else values

    def sizes_without(self, offset: np.ndarray) -> np.ndarray:
        """The `sizes` at one common offset, since the spread that it explains is no noise."""
        offset = offset[self.values != 0] if len(self.sizes) < len(offset) else offset
        if self.link == "log" and self.family.links[0] == "log":
            return self.sizes * np.exp((offset.mean() - offset).clip(-50, 50))
        return self.sizes - (offset - offset.mean()) * (self.link == self.family.links[0] == "identity")

    def typical(self, offset: np.ndarray) -> tuple[float, float]:
        """A typical value of the linear predictor without its offset, and the size of a large effect on it."""
        values, link = self.sizes, LINKS[self.link]
        offset = offset[self.values != 0] if len(values) < len(offset) else offset
        if self.family.support is LABELS:
            return -float(offset.mean()), 1.0
        if self.link == "identity":
            return float((values - offset).mean()), spread_of(values - offset)
        mean, least = float(values.mean()), 0.5 / len(values)
        if "logit" in self.family.links and not 0 < mean < 1:
            mean = min(max(mean, least), 1 - least)
        if mean < 0 and self.link == "log":
            raise DataError("With a log link the mean is positive, but the outcome's is not.", self.node.span)
        center = link.of(mean or least)
        if self.link == "log":
            center -= float(np.logaddexp.reduce(offset)) - math.log(len(offset))
            rates = np.log(values[values > 0]) - offset[values > 0]
            return center, max(1.0, float(rates.std()) if len(rates) else 0.0)
        return center - float(offset.mean()), 1.0 if link.is_relative else abs(center)


def _is_onto(expression: s.Expression) -> bool:
    """Whether it only shifts, scales or takes logarithms of one column, as the language's `observe` can undo."""
    while not isinstance(expression, s.Name):
        if isinstance(expression, s.Call) and expression.name in _ONTO:
            expression = expression.arguments[0]
            continue
        if not (isinstance(expression, s.Operation) and is_op(expression, "+", "-", "*", "/")):
            return False
        varying = [each for each in expression.operands if s.names_in(each)]
        if len(varying) != 1 or (expression.op == "/" and varying[0] is not expression.operands[0]):
            return False
        expression = varying[0]
    return True
