"""Check a graph against the records of its operations, so that a pass which breaks it is caught where it does."""

from __future__ import annotations

import functools
import typing
from collections.abc import Collection, Iterable, Iterator
from types import UnionType
from typing import Any

from quivers.ir import graph
from quivers.ir.nodes import OPS, Axes, Node, bound_names, union


class InvalidGraph(Exception):
    """A fault in the compiler, never in a user's program."""

    def __init__(self, node: Node, fault: str) -> None:
        super().__init__(f"{node}: {fault}")
        self.node, self.fault = node, fault


def verify(roots: Iterable[Node], variables: Collection[Node] | None = None) -> None:
    """Raise `InvalidGraph` at the first faulty node. With `variables`, the roots may read no others."""
    roots = list(roots)
    order = graph.walk(roots)
    for node in order:
        if fault := _fault(node):
            raise InvalidGraph(node, fault)
        if variables is not None and node.op == "variable" and node not in variables:
            raise InvalidGraph(node, "it is not among the graph's variables")
    for node, fault in _faults_of_scope(order, frozenset().union(*(root.free for root in roots))):
        raise InvalidGraph(node, fault)


def _fault(node: Node) -> str | None:
    """What is wrong with the node itself."""
    op, attr, args = OPS.get(node.op), node.attr, node.args
    if op is None:
        return "no operation has this name"
    if not _is_instance(attr, op.attributes):
        return f"its attributes are {attr!r}, which is not of the type {op.attributes}"
    arity = op.arity(attr) if callable(op.arity) else op.arity
    if len(args) != arity:
        return f"it has {len(args)} arguments, and takes {arity}"
    for requirement, holds in (op.requires or {}).items():
        if not holds(attr, args):
            return f"it is not so that {requirement}"
    if not _is_instance(node.axes, Axes) or node.axes != union(node.axes):
        return "its axes are not a sorted tuple without repeats"
    axes = union(op.axes(attr, args), node.axes if op.declares_axes else ())
    if node.axes != axes:
        return f"its axes should be [{', '.join(map(str, axes))}]"
    if node.op == "iota" and len(axes) != 1:
        return "it should have one axis"
    if node.free != (free := op.free(attr, args)):
        return f"its free variables are {sorted(node.free)}, and should be {sorted(free)}"
    return None


def _faults_of_scope(order: list[Node], free: frozenset[str]) -> Iterator[tuple[Node, str]]:
    """Each carry lies within the one scan that has its name, and has that scan's axes and its index's."""
    scans: dict[str, Node] = {}
    for node in order:
        for name in bound_names(node):
            if scans.setdefault(name, node) is not node:
                yield node, f"another scan also binds `{name}`"
    for node in order:
        if node.op == "carry" and (node.attr not in scans or node.attr in free):
            yield node, f"it is read outside any scan that binds `{node.attr}`"
        elif node.op == "carry" and node.axes != union(scans[node.attr].axes, node.args[0].axes):
            yield node, f"its axes are not those of {scans[node.attr]}"


_field_types = functools.cache(typing.get_type_hints)


def _is_instance(value: object, kind: Any) -> bool:
    """`isinstance`, which also looks into unions, tuples of any length and named tuples."""
    if type(kind) is type and not isinstance(value, tuple):
        return isinstance(value, kind)
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return any(_is_instance(value, part) for part in parts)
    if not isinstance(value, origin or kind):
        return False
    if isinstance(value, tuple):
        kinds = [parts[0]] * len(value) if origin else _field_types(kind).values()
        return all(map(_is_instance, value, kinds))
    return True
