"""What a family defines: its parameters and traits, and its density, tails and support."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from quivers.distributions.special import log_difference
from quivers.distributions.supports import Interval, Support, WholeNumbers, is_whole
from quivers.errors import CheckError, nearest
from quivers.ir import Axes, Node, Operand, const, lift
from quivers.ir.forms import Sign, sign_of
from quivers.ir.functions import exp, expm1, floor, is_finite, log, log1p, logaddexp, where

GAUSS_POINTS = (0.5 - math.sqrt(1 / 12), 0.5 + math.sqrt(1 / 12))
# Bounds that keep more of the nearer tail than this lose nothing.
_CLOSE = 0.01
# A log tail t errs by at most about _TAIL_ERROR × (_ROUNDINGS + |t|).
_TAIL_ERROR, _ROUNDINGS = 4e-15, 250.0


@dataclass(frozen=True)
class Condition:
    """`holds` is 1 where the parameters are valid. `value` is the one to show where they are not."""

    holds: Node
    value: Node
    text: str


@dataclass(frozen=True)
class Rule:
    """What one parameter must be. `test` takes the parameter and the event axes."""

    text: str
    test: Callable[[Node, Axes], Node]


POSITIVE = Rule("must be positive", lambda x, event: x > 0.0)
NOT_NEGATIVE = Rule("must not be negative", lambda x, event: x >= 0.0)
FINITE = Rule("must be finite", lambda x, event: is_finite(x))
COUNT = Rule("must be a whole number from 0", lambda x, event: is_whole(x) & (x >= 0.0))
PROBABILITY = Rule("must be between 0 and 1", lambda x, event: (x >= 0.0) & (x <= 1.0))


def is_evident(holds: Node) -> bool:
    """Whether a condition follows from the form of its node. Those on data cost nothing, so they all stay."""
    if not holds.free:
        return holds.is_const(1)
    if holds.op == "and":
        return all(map(is_evident, holds.args))
    if holds.op not in ("lt", "le"):
        return False
    smaller, larger = holds.args
    if smaller.is_const(0):
        return sign_of(larger) >= (Sign.POSITIVE if holds.op == "lt" else Sign.NOT_NEGATIVE)
    return larger.is_const(1) and sign_of(smaller) is Sign.FRACTION


class Parameter:
    """Declares a parameter in the body of a `Family`, on whose instances it reads as the argument's node.

    `rank` is 0 for a scalar, 1 for a vector on the event or category axis, and 2 for a matrix.
    A `periodic` one is an angle, which means the same after a whole turn.
    """

    name: str

    def __init__(
        self,
        *rules: Rule,
        rank: int = 0,
        default: float | None = None,
        may_be_infinite: bool = False,
        periodic: bool = False,
    ) -> None:
        self.rules, self.rank, self.default = rules, rank, default
        self.may_be_infinite, self.periodic = may_be_infinite, periodic

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, family: Family, owner: type) -> Node:
        if self.name in family.arguments:
            return family.arguments[self.name]
        return family.implied()[self.name] if self.default is None else const(self.default)

    def __repr__(self) -> str:
        return f"<parameter {self.name}>"


@dataclass(frozen=True)
class LocationScale:
    """Says that a value is `loc + scale * z`. With an `event`, `scale` is a lower triangular matrix on those axes."""

    loc: Node
    scale: Node
    event: Axes = ()


@dataclass(frozen=True)
class Family:
    """Each subclass is one family, and an instance is that family at given arguments, before any option.

    `event` holds the axes of vector and matrix arguments. An argument may lack any axis, and may have others: those
    of summed-out indices.
    """

    arguments: Mapping[str, Node]
    event: Axes = ()
    # The keys of the data that reach `special.HUGE`.
    huge: frozenset[str] = frozenset()

    name: ClassVar[str]
    # The class's own parameters, then those of its bases.
    declared: ClassVar[dict[str, Parameter]]
    # The sets of parameters that may be given, by default all of them. Positional arguments follow the first.
    forms: ClassVar[tuple[tuple[str, ...], ...]]
    # The form that other languages give by position, where that is not the first.
    form_elsewhere: ClassVar[tuple[str, ...]] = ()

    discrete: ClassVar[bool] = False
    proper: ClassVar[bool] = True
    gaussian: ClassVar[bool] = False
    periodic: ClassVar[bool] = False
    excludes_zero: ClassVar[bool] = False
    # How many of the value's last axes belong to one event, and whether `log_marginal` can score a part of one.
    event_rank: ClassVar[int] = 0
    has_marginals: ClassVar[bool] = False
    # How many values it can take, where that does not depend on the arguments.
    value_count: ClassVar[int | None] = None
    # Whether the value is a category, of which there are `extra_categories` more than the event axis has positions.
    categories: ClassVar[bool] = False
    extra_categories: ClassVar[int] = 0
    # Whether the value is itself a position on the event axis.
    indexes_event: ClassVar[bool] = False
    # Whether its arguments are columns that name elements of the value's last axis, in pairs.
    takes_pairs: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name, cls.declared = cls.__name__, {}
        for base in cls.__mro__:
            for item in vars(base).values():
                if isinstance(item, Parameter):
                    cls.declared.setdefault(item.name, item)
        if "forms" not in vars(cls):
            cls.forms = (tuple(cls.declared),)
        cls.declared = {name: each for name, each in cls.declared.items() if any(name in form for form in cls.forms)}

    @classmethod
    def parameters(cls, positional: int, keywords: Sequence[str]) -> list[Parameter]:
        """The parameter that each argument fills, positional ones first."""
        usage = "Write " + " or ".join(f"`{cls.name}({cls._spelled(form)})`" for form in cls.forms) + "."
        most = len(cls.forms[0])
        if positional > most:
            takes = f"{most or 'no'} argument{'s' * (most != 1)}"
            raise CheckError(f"`{cls.name}` takes {takes}, but is given {positional + len(keywords)}", hint=usage)
        names = list(cls.forms[0][:positional])
        for keyword in keywords:
            if keyword not in cls.declared:
                hint = nearest(keyword, cls.declared) or usage
                raise CheckError(f"`{cls.name}` has no parameter `{keyword}`", hint=hint)
            if keyword in names:
                raise CheckError(f"`{cls.name}` is given `{keyword}` twice", hint=usage)
            names.append(keyword)
        forms = [form for form in cls.forms if set(names) <= set(form)]
        if not forms:
            rivals = [name for name in names if not all(name in form for form in cls.forms)]
            raise CheckError(f"`{cls.name}` cannot take {_listed(rivals)} together", hint=usage)
        missing = [name for name in forms[0] if name not in names and cls.declared[name].default is None]
        if missing:
            raise CheckError(f"`{cls.name}` is missing {_listed(missing)}", hint=usage)
        return [cls.declared[name] for name in names]

    @classmethod
    def event_among(cls, axes: Axes) -> Axes | None:
        """The event of a value on these axes, for a family whose event is not an axis or a square matrix."""
        return None

    @classmethod
    def argument_axes(cls, name: str, event: Axes) -> Axes:
        """Those that an argument has beyond the batch."""
        return event[: cls.declared[name].rank]

    @classmethod
    def _spelled(cls, form: Sequence[str]) -> str:
        return ", ".join(name if name in cls.forms[0] else f"{name}=..." for name in form)

    def implied(self) -> dict[str, Node]:
        """The parameters that the family is written in, where it was given others."""
        return {}

    def conditions(self) -> list[Condition]:
        conditions = []
        for name, node in self.arguments.items():
            parameter = self.declared[name]
            # Arguments are checked to be finite where that costs nothing.
            rules = parameter.rules if node.free or parameter.may_be_infinite else (FINITE, *parameter.rules)
            conditions += [Condition(rule.test(node, self.event), node, f"`{name}` {rule.text}") for rule in rules]
        return conditions

    def location_scale(self) -> LocationScale | None:
        """For a location-scale family of scalars: exactly how the value is made from a standard one."""
        return None

    def unconstrained_location_scale(self, support: Support) -> LocationScale | None:
        """Roughly where the unconstrained coordinate lies and how far it spreads, if that is known."""
        return self.location_scale()

    @property
    def covariance(self) -> Node:
        """Of a `gaussian` vector, on the event axes."""
        raise NotImplementedError

    def ends(self) -> tuple[Operand, Operand]:
        """The least and the greatest value."""
        return -math.inf, math.inf

    def interval(self, axes: Axes, low: Node | None, high: Node | None) -> Interval:
        """What the bounds leave of the stretch between the ends."""
        least, greatest = map(lift, self.ends())
        lows = (least,) if low is None else (least, low)
        highs = (greatest,) if high is None else (greatest, high)
        return Interval(axes, lows, highs, self.excludes_zero)

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        interval = self.interval(axes, low, high)
        return WholeNumbers(axes, interval.lows, interval.highs) if self.discrete else interval

    def canonical(self, x: Node) -> Node:
        """The number between the ends that stands for the same value as `x`."""
        return x

    def up_to(self, high: Node) -> Family:
        """One whose masses up to `high` are in proportion to this one's. It may leave out a factor that vanishes."""
        return self

    def log_density(self, x: Node) -> Node:
        """For `x` in the support."""
        raise NotImplementedError

    def log_marginal(self, x: Node, present: Node) -> Node:
        """The density of those components of `x` that are present."""
        raise NotImplementedError

    def log_tail(self, x: Node, upper: bool) -> Node:
        """log P(X > x) or log P(X ≤ x), for `x` in the support where neither is certain."""
        raise NotImplementedError

    def log_mass(self, low: Node | None, high: Node | None) -> Node:
        """log P(low < X ≤ high), for any bounds."""
        if low is None:
            return const(0.0) if high is None else self._log_any_tail(high, False)
        if high is None:
            return self._log_any_tail(low, True)
        larger, smaller = self.log_enclosing_tails(low, high)
        subtracted = log_difference(larger, smaller)
        if self.discrete:
            return subtracted
        # Close bounds leave the difference few digits. Quadrature has them all, if it agrees as far as those go.
        integrated = self._log_quadrature(low, high)
        disagreement = abs(exp(integrated - larger) + expm1(smaller - larger))
        is_close = (smaller - larger > -_CLOSE) & (disagreement < _TAIL_ERROR * (_ROUNDINGS - larger))
        return where(is_close, integrated, subtracted)

    def log_enclosing_tails(self, low: Node, high: Node) -> tuple[Node, Node]:
        """Two tails that differ by the mass between the bounds, on the side where they are small."""
        below = self._log_any_tail(low, False)
        on_left = below < -math.log(2)
        larger = where(on_left, self._log_any_tail(high, False), self._log_any_tail(low, True))
        return larger, where(on_left, below, self._log_any_tail(high, True))

    def _log_quadrature(self, low: Node, high: Node) -> Node:
        """Gauss's rule of two points, in the unconstrained coordinate, where a density has no poles."""
        support, width = self.interval((), None, None), high - low
        stretched = log1p(width / (low - support.low)) + log1p(width / (support.high - high))
        width = where(is_finite(support.low) | is_finite(support.high), stretched, width)
        points = (support.constrain(support.unconstrain(low) + at * width) for at in GAUSS_POINTS)
        return log(0.5 * width) + logaddexp(*(self.log_density(x) + log_jacobian for x, log_jacobian in points))

    def _log_any_tail(self, x: Node, upper: bool) -> Node:
        least, greatest = self.ends()
        x = floor(x) if self.discrete else x
        before, after = (0.0, -math.inf) if upper else (-math.inf, 0.0)
        is_before = x < least if self.discrete else x <= least
        return where(is_before, before, where(x >= greatest, after, self.log_tail(x, upper)))


# The families that every program can name.
FAMILIES: dict[str, type[Family]] = {}
_F = TypeVar("_F", bound=Family)


def builtin(family: type[_F]) -> type[_F]:
    FAMILIES[family.name] = family
    return family


def _listed(names: Iterable[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last
