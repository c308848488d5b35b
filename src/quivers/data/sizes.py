"""Sizes by arithmetic: polynomials in the sizes of objects, so that two can be compared before there are data."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from quivers.errors import DataError, Span

MAX_OBJECT_SIZE = 2**31 - 1
SUMMARIES: dict[str, Callable[..., float]] = {"sum": np.sum, "max": np.max}


class Unknown(NamedTuple):
    """The size of the object `name`, or with a `summary`, the sum or the greatest of the counts in that data key."""

    name: str
    summary: str = ""

    def __str__(self) -> str:
        return f"{self.summary}({self.name})" if self.summary else self.name


Monomial: TypeAlias = tuple[Unknown, ...]


@dataclass(frozen=True)
class Size:
    """Each product of unknowns with its coefficient, in one order, so that equal polynomials are equal."""

    terms: tuple[tuple[Monomial, Fraction], ...] = ()

    @staticmethod
    def of(value: int | Fraction | Unknown) -> Size:
        return _collected([((value,), Fraction(1)) if isinstance(value, Unknown) else ((), Fraction(value))])

    def __add__(self, other: Size) -> Size:
        return _collected(self.terms + other.terms)

    def __sub__(self, other: Size) -> Size:
        return self + other * Size.of(-1)

    def __mul__(self, other: Size) -> Size:
        return _collected((tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in other.terms)

    @property
    def unknowns(self) -> tuple[Unknown, ...]:
        return tuple(dict.fromkeys(unknown for monomial, _ in self.terms for unknown in monomial))

    @property
    def objects(self) -> list[str]:
        return [unknown.name for unknown in self.unknowns if not unknown.summary]

    @property
    def number(self) -> Fraction | None:
        """Its value, if it has no unknowns."""
        return None if self.unknowns else sum((factor for _, factor in self.terms), Fraction(0))

    def excess_over(self, name: str) -> Fraction | None:
        """By how much it exceeds the size of an object, if that is a fixed number."""
        return (self - Size.of(Unknown(name))).number

    def given(self, sizes: Mapping[str, int | None], counts: Mapping[str, np.ndarray] | None = None) -> Size:
        """With numbers for the unknowns that these settle."""

        def known(unknown: Unknown) -> Size:
            if not unknown.summary:
                return Size.of(sizes.get(unknown.name) or unknown)
            values = (counts or {}).get(unknown.name)
            return Size.of(unknown if values is None else _summary(unknown, values))

        return sum((math.prod(map(known, each), start=Size.of(factor)) for each, factor in self.terms), Size())

    def __str__(self) -> str:
        text = ""
        for monomial, factor in sorted(self.terms, key=lambda term: (term[1] < 0, -len(term[0]))):
            parts = [*monomial, *[abs(factor.numerator)] * (abs(factor.numerator) != 1 or not monomial)]
            divided = f" / {factor.denominator}" * (factor.denominator != 1)
            text += f" {'-' if factor < 0 else '+'} {' * '.join(map(str, parts))}{divided}"
        return text.removeprefix(" +").strip() or "0"


def _collected(terms: Iterable[tuple[Monomial, Fraction]]) -> Size:
    sums: dict[Monomial, Fraction] = defaultdict(Fraction)
    for monomial, factor in terms:
        sums[monomial] += factor
    return Size(tuple(sorted(term for term in sums.items() if term[1])))


def _summary(unknown: Unknown, values: np.ndarray) -> int:
    if (is_wrong := ~(np.isfinite(values) & (values >= 0) & (values == np.floor(values)))).any():
        found = values[is_wrong].flat[0]
        raise DataError(f"`{unknown}` is a size, so `{unknown.name}` must hold whole numbers from 0, not {found:g}.")
    return int(SUMMARIES[unknown.summary](values, initial=0))


def is_size(number: Fraction) -> bool:
    return number.denominator == 1 and 1 <= number <= MAX_OBJECT_SIZE


def computed_size(
    name: str, formula: Size, sizes: Mapping[str, int], counts: Mapping[str, np.ndarray], span: Span | None
) -> int | None:
    """The size of the object `name`, or None if some unknown is still unknown."""
    number = formula.given(sizes, counts).number
    if number is not None and not is_size(number):
        message = f"`{name}` would have {formula} = {number} elements."
        raise DataError(message, span, f"A size must be a whole number from 1 to {MAX_OBJECT_SIZE:,}.")
    return None if number is None else int(number)
