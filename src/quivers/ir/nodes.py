"""Immutable, interned expression nodes over named axes.

Every value is a float64 array. Nodes broadcast by axis, never by position, and a node that lacks an
axis is constant along it. Truth values are 0 and 1, and indices are whole numbers.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

_serials = itertools.count(2)


@dataclass(frozen=True, order=True)
class Axis:
    """One copy of an object: 0 is `A`, 1 is `A'` and higher ones are internal. Axes sort by declaration."""

    order: int
    name: str
    copy: int
    size: int

    def primed(self) -> Axis:
        return replace(self, copy=1)

    def fresh(self, size: int | None = None) -> Axis:
        """A copy that no other expression uses, optionally of another size."""
        return replace(self, copy=next(_serials), size=self.size if size is None else size)

    def __str__(self) -> str:
        return self.name + "'" * (self.copy == 1)


Axes: TypeAlias = tuple[Axis, ...]


def union(*groups: Iterable[Axis]) -> Axes:
    return tuple(sorted({axis for group in groups for axis in group}))


def without(axes: Iterable[Axis], dropped: Iterable[Axis]) -> Axes:
    unwanted = set(dropped)
    return tuple(axis for axis in axes if axis not in unwanted)


def shape(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def count(axes: Iterable[Axis]) -> int:
    return math.prod(shape(axes))


def fresh_name(stem: str) -> str:
    """A variable name that no program can spell."""
    return f"{stem}#{next(_serials)}"


def _operator(op: str, swapped: bool = False) -> Callable[[Node, Operand], Node]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Node:
    """Equal expressions are one object, so `is` and `==` compare structure. Use `equal` for the comparison node.

    `axes` is sorted. `free` names the variables that the node depends on; without any, it depends on data alone.
    """

    __slots__ = ("__weakref__", "args", "attr", "axes", "free", "op")
    op: str
    args: tuple[Node, ...]
    attr: Any
    axes: Axes
    free: frozenset[str]

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __invert__(self) -> Node:
        return apply("eq", self, 0.0)

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value before it is evaluated; use `where`")

    def __repr__(self) -> str:
        detail = f" {self.attr}" if self.op in ("const", "data", "variable") else ""
        return f"<{self.op}{detail} [{', '.join(map(str, self.axes))}]>"

    def is_const(self, value: float) -> bool:
        return self.op == "const" and self.attr == value


Operand: TypeAlias = Node | float


@dataclass(frozen=True)
class Array:
    """A node with the axes that it stands for, in the order that a user sees them. The node may lack some."""

    node: Node
    axes: Axes


_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def make(op: str, args: tuple[Node, ...], attr: Hashable, axes: Axes, free: frozenset[str] | None = None) -> Node:
    """The one node with these parts."""
    # Identities, not nodes: a key must not keep its arguments alive. `hex` tells -0.0 from 0.0, and NaN is itself.
    key = (op, tuple(map(id, args)), attr.hex() if isinstance(attr, float) else attr, axes)
    with _interning:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node()
            node.op, node.args, node.attr, node.axes = op, args, attr, axes
            node.free = frozenset().union(*(arg.free for arg in args)) if free is None else free
        return node


def const(value: float) -> Node:
    return make("const", (), float(value), ())


def lift(value: Operand) -> Node:
    return value if isinstance(value, Node) else const(value)


def data(name: str, axes: Iterable[Axis] = ()) -> Node:
    """An input that is fixed when data are bound."""
    return make("data", (), name, union(axes))


def variable(name: str, axes: Iterable[Axis] = ()) -> Node:
    """An input that changes between evaluations."""
    return make("variable", (), name, union(axes), frozenset([name]))


def iota(axis: Axis) -> Node:
    """The positions 0 … n − 1."""
    return make("iota", (), None, (axis,))


ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "pow", "mod", "abs", "floor", "sqrt", "maximum", "minimum"}
    | {"lt", "le", "eq", "and", "or", "where"}
    | {"exp", "expm1", "log", "log1p", "sigmoid", "softplus", "lgamma", "digamma", "erf", "erfc"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"}
    | {"weigh"}  # a × b, except that a weight a of 0 gives 0 even where b is infinite or NaN
)

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "sqrt": np.sqrt,
    "log": np.log,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
}


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise node, with constants folded and neutral operands dropped."""
    assert op in ELEMENTWISE, op
    args = tuple(map(lift, operands))
    first, last = args[0], args[-1]
    if op in _FOLDS and all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(_FOLDS[op](*(arg.attr for arg in args)))
    if op == "where" and first.op == "const":
        return args[1] if first.attr else last
    if op == "weigh" and first.op == "const":
        return first * last if first.attr else first
    if (op in ("add", "sub") and last.is_const(0)) or (op in ("mul", "div", "pow", "weigh") and last.is_const(1)):
        return first
    if (op == "add" and first.is_const(0)) or (op == "mul" and first.is_const(1)):
        return last
    if op == "neg" and first.op == "neg":
        return first.args[0]
    return make(op, args, None, union(*(arg.axes for arg in args)))
