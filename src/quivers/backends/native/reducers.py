"""How each reduction accumulates its terms, lane by lane."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quivers.backends.native.buffers import Buffer, Positions
from quivers.backends.native.builder import Builder, Value
from quivers.backends.native.elementwise import log, maximum, split_exponent


@dataclass(frozen=True)
class Fold:
    """A reduction with one accumulator. `padding` is the term that changes nothing."""

    combine: Callable[[Builder, Value, Value], Value]
    padding: float

    @property
    def starts(self) -> Sequence[float]:
        return [self.padding]

    def add(self, b: Builder, parts: Sequence[Buffer], at: Positions, term: Value) -> None:
        parts[0].store(self.combine(b, parts[0].load(at), term), at)

    def result(self, b: Builder, parts: Sequence[Value], across_lanes: bool) -> Value:
        return b.across_lanes(lambda x, y: self.combine(b, x, y), parts[0]) if across_lanes else parts[0]


class SumOfLogs:
    """A running product, kept as a mantissa and a power of two so that it cannot overflow."""

    padding, starts = 1.0, (1.0, 0.0)

    def add(self, b: Builder, parts: Sequence[Buffer], at: Positions, term: Value) -> None:
        product, powers = parts
        unusual = b.compare("ult", term, 1e-300) | b.compare("ogt", term, 1e300)
        with b.rarely(unusual):
            powers.store(powers.load(at) + b.select(unusual, log(b, term) * (1 / math.log(2)), 0.0), at)
        mantissa, power = split_exponent(b, product.load(at) * b.select(unusual, 1.0, term))
        product.store(mantissa, at)
        powers.store(powers.load(at) + power, at)

    def result(self, b: Builder, parts: Sequence[Value], across_lanes: bool) -> Value:
        product, powers = parts
        if across_lanes:
            product, powers = b.across_lanes(Value.__mul__, product), b.across_lanes(Value.__add__, powers)
        return log(b, product) + powers * math.log(2)


REDUCERS: dict[str, Fold | SumOfLogs] = {
    "sum": Fold(lambda b, x, y: b.binary("fadd contract", x, y), 0.0),
    "max": Fold(maximum, -math.inf),
    "sum_of_logs": SumOfLogs(),
}
