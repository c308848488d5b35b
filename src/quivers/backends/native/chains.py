"""The likelihood of a hidden Markov chain and its gradient, by the forward and backward algorithms.

In logarithms, each step waits for an exponential and a logarithm. With rescaled probabilities, a state that is far
behind underflows, and a chain that cannot return to it then never finds that it was right. So each state's weight is a
mantissa with a power of two of its own, and a step only multiplies and adds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import NoneType
from typing import NamedTuple

from quivers.backends.native.buffers import Buffer, MemoryLayout
from quivers.backends.native.emit import Emitter
from quivers.backends.native.llvm import INT, IRBuilder, LLVMValue
from quivers.backends.native.math import log, power_of_two, truth
from quivers.ir import Axes, Axis, Node, const, count, graph, iota, total, union, without
from quivers.ir.functions import equal, exp, floor, maximum, minimum, where
from quivers.ir.nodes import Adjoints, ChainRule, Op, Singularities
from quivers.ir.ops import LOGSUMEXP, SUM, gather, rename
from quivers.ir.recurrences import SCAN, carries
from quivers.ir.sums import weighted_terms

# This many chains side by side fill a vector, and do not wait for each other.
_MANY_CHAINS = 8
# Beside a term of 1, one that underflows is negligible even with a mantissa this large.
_LARGEST_MANTISSA = 2.0**256


class Chain(NamedTuple):
    """Along `packed`, the result has a row for each state `before`, then one for their sum, then the likelihood."""

    steps: Axis
    before: Axis
    state: Axis
    packed: Axis


def batch_of(node: Node) -> Axes:
    return without(node.axes, FORWARD_BACKWARD.of(node))


# These two exist only in native code. The first gives the posterior of each step's pair of states. Its arguments are
# the mantissas and powers of the moves and of the states' own terms, each step's weight, and the step before it.
FORWARD_BACKWARD: Op[Chain] = Op(
    "forward_backward",
    Chain,
    6,
    lambda attr, args, axes: FORWARD_BACKWARD.node(attr, *args),
    axes=lambda attr, args: without(union(attr, *(arg.axes for arg in args)), [attr.before]),
    crosses=lambda attr: union(attr),
    cost=lambda node: 25 * count(node.axes),
)


def _given_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    for x, derivative in zip(node.args[1::2], node.args[2::2], strict=True):
        yield x, total(chain.times(adjoint, derivative), without(derivative.axes, x.axes))


# A value, and then two nodes, each with the value's gradient in it.
GIVEN_GRADIENT: Op[None] = Op(
    "given_gradient",
    NoneType,
    5,
    lambda attr, args, axes: GIVEN_GRADIENT.node(None, *args),
    axes=lambda attr, args: args[0].axes,
    adjoints=_given_adjoints,
    singularities=Singularities(selects=True),
)


def fuse_chains(roots: Sequence[Node]) -> list[Node]:
    """Replace each forward recursion in logarithms, as `marginalize` writes it. It has first derivatives only."""
    return graph.rewrite(roots, _fused, lambda node: node.free)


def _fused(node: Node) -> Node:
    if node.op != "sum" or not node.free:
        return node
    weight, last = weighted_terms(node)
    if last.op != "logsumexp" or (scan := last.args[0]).op != "scan" or len(LOGSUMEXP.of(last)) > 1:
        return node
    (name, steps, reverse), [state] = SCAN.of(scan), LOGSUMEXP.of(last)
    mixed, local = _split(scan.args[0], name)
    if reverse or steps not in SUM.of(node) or mixed.op != "logsumexp" or len(LOGSUMEXP.of(mixed)) > 1:
        return node
    (past, moves), [before], read = _split(mixed.args[0], name), LOGSUMEXP.of(mixed), carries(mixed, name)[0]
    earlier, batch = read.args[0], without(scan.axes, [steps, state])
    start = where(equal(iota(before), 0.0), 0.0, -math.inf)
    if past is not where(earlier < 0.0, start, rename(read, {state: before})) or count(batch) >= _MANY_CHAINS:
        return node

    chain = Chain(steps, before, state, before.fresh(before.size + 2))
    place = minimum(maximum(floor(earlier) + 1.0, 0.0), iota(steps))
    result = FORWARD_BACKWARD.node(chain, *_in_base_two(moves), *_in_base_two(local), weight, place)
    pairs, singles = (gather(result, {chain.packed: at}) for at in (iota(before), before.size))
    value = gather(result, {chain.packed: before.size + 1, steps: 0, state: 0})
    return total(GIVEN_GRADIENT.node(None, value, moves, pairs, local, singles), without(SUM.of(node), [steps]))


def _split(x: Node, name: str) -> tuple[Node, Node]:
    """The summand that reads the scan, and the rest."""
    return (x.args[0], x.args[1]) if x.op == "add" and name not in x.args[1].free else (x, const(0.0))


def _in_base_two(x: Node) -> tuple[Node, Node]:
    """The m in [1, 2) and the k with eˣ = m 2ᵏ. Zero has k = −∞, and m is NaN where x is +∞ or NaN."""
    bits = x * (1 / math.log(2))
    return where(equal(bits, -math.inf), 1.0, exp((bits - floor(bits)) * math.log(2))), floor(bits)


def _larger(b: IRBuilder, x: LLVMValue, y: LLVMValue | float) -> LLVMValue:
    """`y` where `x` is NaN."""
    return b.select(b.compare("ogt", x, y), x, y)


class ForwardBackward:
    """Writes the loops. Along `_rows`, state 0 comes before every first step, and then each step has a row."""

    def __init__(self, emitter: Emitter, node: Node) -> None:
        self.emitter, self.b, self.node, self.chain = emitter, emitter.b, node, FORWARD_BACKWARD.of(node)
        steps, before, state, _ = self.chain
        self._rows, self._states = steps.fresh(steps.size + 1), emitter.layout((state,), state)
        self._mantissas, self._powers, self._posterior = (self._by_state(self._rows) for _ in range(3))
        # The share of each state before in each state's weight is its term over their sum.
        self._terms, self._inverse_sums = self._by_state(steps, before), self._by_state(steps)

    def _by_state(self, *axes: Axis) -> Buffer:
        return self.emitter.allocate(self.emitter.layout((*axes, self.chain.state), self.chain.state))

    def _cell(self, start: float, layout: MemoryLayout | None = None) -> Buffer:
        cell = self.emitter.allocate(layout or MemoryLayout(()))
        cell.store(self.b.constant(start), self.emitter.at)
        return cell

    def emit(self) -> None:
        emitter, b, (steps, before, state, packed) = self.emitter, self.b, self.chain
        at, first, likelihood = emitter.at, b.constant(0, INT), self._cell(0.0)
        with emitter.each([state]):
            power = b.select(b.compare("eq", emitter.indices(state), 0), 0.0, -math.inf)
            self._powers.store(power, {**at, self._rows: first})
            for array, start in ((self._mantissas, 1.0), (self._posterior, 0.0)):
                array.store(b.constant(start), {**at, self._rows: first})
        with emitter.each([steps]):
            row, previous = emitter.indices(steps) + 1, emitter.read_index(self.node.args[5])
            with emitter.each_block(self._states):
                self._forward(row, previous)
            weight = emitter.read(self.node.args[4])
            with b.rarely(truth(b, weight)):
                likelihood.store(likelihood.load(at) + weight * self._end(row, weight), at)
        with emitter.each([steps], reverse=True):
            self._backward(emitter.indices(steps) + 1, emitter.read_index(self.node.args[5]))
        corner = {**at, steps: first, state: first, packed: b.constant(before.size + 1, INT)}
        emitter.buffer(self.node).store(likelihood.load(at), corner)

    def _forward(self, row: LLVMValue, previous: LLVMValue) -> None:
        emitter, b, at, (_, before, state, _) = self.emitter, self.b, self.emitter.at, self.chain
        move_mantissa, move_power, own_mantissa, own_power = self.node.args[:4]

        def earlier(array: Buffer) -> LLVMValue:
            return array.load({self._rows: previous, state: at[before]})

        block = MemoryLayout((), self._states.blocked, self._states.width)
        highest, their_sum = self._cell(-math.inf, block), self._cell(0.0, block)
        with emitter.each([before]):
            power = earlier(self._powers) + emitter.read(move_power)
            self._terms.store(power, at)
            highest.store(_larger(b, power, highest.load(at)), at)
        with emitter.each([before]):
            scale = power_of_two(b, self._terms.load(at) - highest.load(at))
            term = earlier(self._mantissas) * emitter.read(move_mantissa) * scale
            self._terms.store(term, at)
            their_sum.store(their_sum.load(at) + term, at)
        # The sum is at least 1, unless the state is impossible.
        self._inverse_sums.store(b.constant(1.0) / _larger(b, their_sum.load(at), 1.0), at)
        product, here = their_sum.load(at) * emitter.read(own_mantissa), {**at, self._rows: row}
        power = highest.load(at) + emitter.read(own_power)
        self._mantissas.store(product, here)
        self._powers.store(power, here)
        self._posterior.store(b.constant(0.0), here)
        # Mantissas only grow. Until they must be rescaled, the next step's powers need not wait for them.
        is_large = b.compare("ogt", product, _LARGEST_MANTISSA)
        with b.rarely(is_large):
            self._mantissas.store(b.select(is_large, product * (1 / _LARGEST_MANTISSA), product), here)
            self._powers.store(b.select(is_large, power + math.log2(_LARGEST_MANTISSA), power), here)

    def _end(self, row: LLVMValue, weight: LLVMValue) -> LLVMValue:
        """The log likelihood up to this step, where the backward pass then starts with this weight."""
        emitter, b, state = self.emitter, self.b, self.chain.state
        highest, their_sum = self._cell(-math.inf), self._cell(0.0)
        with emitter.each([state]):
            highest.store(_larger(b, self._powers.load({**emitter.at, self._rows: row}), highest.load({})), {})
        with emitter.each([state]):
            here = {**emitter.at, self._rows: row}
            term = self._mantissas.load(here) * power_of_two(b, self._powers.load(here) - highest.load({}))
            self._posterior.store(term, here)
            their_sum.store(their_sum.load({}) + term, {})
        with emitter.each([state]):
            here = {**emitter.at, self._rows: row}
            self._posterior.store(self._posterior.load(here) * weight / _larger(b, their_sum.load({}), 1.0), here)
        return log(b, their_sum.load({})) + highest.load({}) * math.log(2)

    def _backward(self, row: LLVMValue, previous: LLVMValue) -> None:
        emitter, b, at, (_, before, state, packed) = self.emitter, self.b, self.emitter.at, self.chain
        result = emitter.buffer(self.node)
        with emitter.each([state]):
            result.store(self._posterior.load({**at, self._rows: row}), {**at, packed: b.constant(before.size, INT)})
        with emitter.each([before]):
            there, passed = {self._rows: previous, state: at[before]}, self._cell(0.0)
            passed.store(self._posterior.load(there), {})
            with emitter.each([state]):
                single = self._posterior.load({**at, self._rows: row})
                pair = single * _larger(b, self._terms.load(at) * self._inverse_sums.load(at), 0.0)
                result.store(pair, {**at, packed: at[before]})
                passed.store(passed.load({}) + pair, {})
            self._posterior.store(passed.load({}), there)
