"""Find which of an index's values each term reads, and put a set of candidate values in their place.

An index with `[over=G]` has one value for each element of G. An *address* says which of them a term reads, as
one node of positions for each axis of G: `z` has the address `G`, `z[g]` has `g`, and `prev(z)` the row before.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from quivers import ir
from quivers.errors import CheckError, Span
from quivers.ir import Node, graph
from quivers.ir.functions import equal, maximum
from quivers.ir.nodes import crossed_axes
from quivers.ir.ops import indices_of
from quivers.model.sites import Requirement, Site

Address: TypeAlias = tuple[Node, ...]


class Reading:
    """How one term reads one index. `requirements` are what the data must satisfy for that to be right."""

    def __init__(self, term: Node, index: Site, span: Span) -> None:
        self.term, self.index, self.span = term, index, span
        self.requirements: list[Requirement] = []
        # For each node: the address that each of its arguments' addresses becomes.
        self._moves: dict[Node, list[dict[Address, Address]]] = {}
        self._addresses: dict[Node, list[Address]] = {index.value.node: [own_address(index)]}
        self._order = graph.dependents([term], {index.name})
        for node in self._order:
            if node is not index.value.node:
                self._moves[node] = moves = [
                    {address: self._move(address, node, slot) for address in self._addresses.get(arg, ())}
                    for slot, arg in enumerate(node.args)
                ]
                self._addresses[node] = list(dict.fromkeys(address for move in moves for address in move.values()))
        self.addresses = self._addresses.get(term, [])

    def with_values(self, values: Mapping[Address, Node]) -> Node:
        """The term, with the index replaced at each address."""
        # A node that is read at several addresses is rebuilt once for each.
        wanted: dict[Node, dict[tuple[Node, ...], None]] = {node: {} for node in self._order}
        wanted[self.term] = {tuple(values[address] for address in self.addresses): None}
        below: dict[tuple[Node, tuple[Node, ...]], list[tuple[Node, tuple[Node, ...]]]] = {}
        for node in reversed(self._order):
            for choice in wanted[node]:
                chosen = dict(zip(self._addresses[node], choice, strict=True))
                moves = zip(node.args, self._moves.get(node, ()), strict=True)
                below[node, choice] = [(arg, tuple(chosen[moved] for moved in move.values())) for arg, move in moves]
                for arg, inner in below[node, choice]:
                    if inner:
                        wanted[arg][inner] = None
        built: dict[tuple[Node, tuple[Node, ...]], Node] = {}
        for node in self._order:
            for choice in wanted[node]:
                args = [built.get(key, key[0]) for key in below[node, choice]]
                built[node, choice] = graph.rebuild(node, args) if args else choice[0]
        return built.get((self.term, next(iter(wanted[self.term]))), self.term)

    def _move(self, address: Address, node: Node, slot: int) -> Address:
        if node.op == "gather":
            return tuple(ir.gather(part, indices_of(node)) for part in address) if slot == 0 else address
        crossed = set(crossed_axes(node)).intersection(axis for part in address for axis in part.axes)
        if node.op == "host":
            raise CheckError(f"A host function cannot take the summed-out index `{self.index.name}`.", self.span)
        if not crossed:
            return address
        if address != own_address(self.index) and node.op == "scatter":
            return tuple(self._shared_by_group(part, node) for part in address)
        if address != own_address(self.index) and node.op == "scan":
            for read in graph.carries(node.args[0], node.attr[0]):
                for part in address:
                    before = ir.gather(part, {node.attr[1]: maximum(read.args[0], 0.0)})
                    self._require(equal(before, part) | (read.args[0] < 0.0), part)
            return address
        raise self.entangled()

    def _shared_by_group(self, part: Node, scatter: Node) -> Node:
        """The address of each group, which all its rows must share."""
        indices, over = indices_of(scatter), scatter.attr[1]
        shared = ir.scatter(part, indices, over) / maximum(ir.scatter(ir.const(1.0), indices, over), 1.0)
        self._require(equal(ir.gather(shared, indices), part), part)
        return shared

    def _require(self, holds: Node, part: Node) -> None:
        text = f"Rows that are summed out together must all read the same `{self.index.name}`"
        self.requirements.append(Requirement(holds, part, text, self.span))

    def entangled(self) -> CheckError:
        name = self.index.name
        return CheckError(
            f"One term here depends on several of the values of `{name}`, so they cannot be summed out.",
            self.span,
            f"A term may read `{name}` at one element, as `{name}` or `{name}[g]`, or as `{name}` with `prev({name})`.",
        )


def own_address(index: Site) -> Address:
    return tuple(map(ir.iota, index.value.axes))
