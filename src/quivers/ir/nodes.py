"""Immutable, interned expression nodes over named axes, and the form of the record that describes an operation.

Every value is a float64 array. Nodes broadcast by axis, never by position, and a node that lacks an
axis is constant along it. Truth values are 0 and 1, and indices are whole numbers.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

_serials = itertools.count(2)


@dataclass(frozen=True, order=True)
class Axis:
    """One copy of an object: 0 is `A`, 1 is `A'` and higher ones are internal. Axes sort by declaration."""

    order: int
    name: str
    copy: int
    size: int

    def __hash__(self) -> int:
        """Every step of the compiler hashes axes, and this is quicker than a hash of all the fields."""
        return self.copy + 1009 * self.order

    def primed(self) -> Axis:
        return replace(self, copy=1)

    def fresh(self, size: int | None = None) -> Axis:
        """A copy that no other expression uses, optionally of another size."""
        return replace(self, copy=next(_serials), size=self.size if size is None else size)

    def __str__(self) -> str:
        return self.name + "'" * (self.copy == 1)


Axes: TypeAlias = tuple[Axis, ...]


def union(*groups: Iterable[Axis]) -> Axes:
    return tuple(sorted(set().union(*groups)))


def without(axes: Iterable[Axis], dropped: Iterable[Axis]) -> Axes:
    unwanted = set(dropped)
    return tuple([axis for axis in axes if axis not in unwanted] if unwanted else axes)


def shape(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def count(axes: Iterable[Axis]) -> int:
    return math.prod([axis.size for axis in axes])


def fresh_name(stem: str) -> str:
    """A variable name that no program can spell."""
    return f"{stem}#{next(_serials)}"


def _operator(op: str, swapped: bool = False) -> Callable[[Node, Operand], Node]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Node:
    """Equal expressions are one object, so `is` and `==` compare structure. Use `equal` for the comparison node.

    `axes` is sorted. `free` names the variables that the node depends on; without any, it depends on data alone.
    `OPS[op]` describes the operation, and its `of(node)` gives `attr` with its type.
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
Arguments: TypeAlias = tuple[Node, ...]


@dataclass(frozen=True)
class Array:
    """A node with the axes that it stands for, in the order that a user sees them. The node may lack some."""

    node: Node
    axes: Axes


_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def make(op: str, args: Arguments, attr: Hashable, axes: Axes, free: frozenset[str] | None = None) -> Node:
    """The one node with these parts."""
    # Identities, not nodes: a key must not keep its arguments alive. `hex` tells -0.0 from 0.0, and NaN is itself.
    key = (op, tuple(map(id, args)), attr.hex() if isinstance(attr, float) else attr, axes)
    with _interning:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node()
            node.op, node.args, node.attr, node.axes = op, args, attr, axes
            node.free = frozenset().union(*[arg.free for arg in args]) if free is None else free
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


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise node, with constants folded and neutral operands dropped."""
    record, args = OPS[op], tuple(map(lift, operands))
    assert record.elementwise, op
    if record.fold and args[0].op == "const" and all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(record.fold(*(arg.attr for arg in args)))
    if record.identities and (simpler := record.identities(*args)) is not None:
        return simpler
    axes: Axes = ()
    for arg in args:
        if arg.axes and arg.axes != axes:
            axes = union(axes, arg.axes) if axes else arg.axes
    return make(op, args, None, axes)


class Singularities(NamedTuple):
    """How an operation can bring 0 × ∞ into the chain rule. `gradient.py` guards the products that it may reach."""

    # It can ignore part of an argument, whose value there may then be infinite or NaN.
    selects: bool = False
    # The arguments at whose ±∞ it can be finite, with a derivative of 0.
    saturates: tuple[int, ...] = ()
    # It can be finite with an infinite derivative, as a root is at 0.
    steep: bool = False
    # The arguments at whose finite values it can be infinite.
    poles: tuple[int, ...] = ()
    # An element may stay put as the variables move: "always"; where that of "any" argument does, or of the "first";
    # where all its "terms" do, or they cancel; or where one of its "factors", the last two arguments, stays at 0.
    pinned: Literal["always", "any", "first", "terms", "factors"] = "any"


_REGULAR = Singularities()


class ChainRule(NamedTuple):
    """What differentiation lends to an operation's adjoint rule."""

    # An adjoint times a derivative. Where either may not be finite, a zero wins.
    times: Callable[[Node, Node], Node]
    # Given a body and its adjoint, the adjoints of some nodes within it.
    pull_back: Callable[[Node, Node, Sequence[Node]], list[Node]]


# Arguments, each with its share of an adjoint.
Adjoints: TypeAlias = Iterable[tuple[Node, Node]]
Attributes = TypeVar("Attributes")


@dataclass(frozen=True, eq=False)
class Op(Generic[Attributes]):
    """All that the IR knows of one operation. Making a record enters it in `OPS`; they are in `ops.py`."""

    name: str
    # The type of a node's `attr`. It holds axes singly or in tuples, where `graph.replace_axes` finds them.
    attributes: type[Attributes]
    arity: int | Callable[[Attributes], int]
    # The node with these attributes, arguments and former axes, or something simpler that equals it.
    build: Callable[[Attributes, Arguments, Axes], Node]

    # The result's axes. With `declares_axes`, it also has any others that it is given.
    axes: Callable[[Attributes, Arguments], Axes] = lambda attr, args: union(*(arg.axes for arg in args))
    declares_axes: bool = False
    # The axes along which it reads or writes other positions than its own.
    crosses: Callable[[Attributes], Axes] = lambda attr: ()
    # The variables that it adds to those of its arguments, and those that it takes away.
    introduces: Callable[[Attributes], Sequence[str]] = lambda attr: ()
    binds: Callable[[Attributes], Sequence[str]] = lambda attr: ()
    # What else must hold of a node, each under its description.
    requires: dict[str, Callable[[Attributes, Arguments], bool]] | None = None

    # Whether `apply` makes it. It then folds constants, and `identities` may give a simpler node, or else None.
    elementwise: bool = False
    fold: Callable[..., Any] | None = None
    identities: Callable[..., Node | None] | None = None
    # For each argument, an open interval on which it is defined. Without any, the whole line.
    domain: tuple[tuple[float, float], ...] = ()
    # Groups of arguments in which it is jointly linear while the rest stay fixed: (0, 1) of a sum, but (0,) and (1,)
    # of a product.
    linear: tuple[tuple[int, ...], ...] = ()

    # Its gradient: 0 if it is `flat`; else element by element, from the partial `derivatives` in each argument given
    # the result and the arguments; else by its rule for `adjoints`.
    flat: bool = False
    derivatives: Callable[..., Sequence[Operand]] | None = None
    adjoints: Callable[[Node, Node, ChainRule], Adjoints] | None = None
    singularities: Singularities | Callable[[Node], Singularities] = _REGULAR

    # Rough floating-point operations: for each element of the result, or as a function, for the whole node.
    cost: int | Callable[[Node], int] = 1

    def __post_init__(self) -> None:
        assert self.name not in OPS, self.name
        OPS[self.name] = self

    def of(self, node: Node) -> Attributes:
        """The attributes of one of its nodes."""
        assert node.op == self.name, node
        return node.attr

    def node(self, attr: Attributes, *args: Node) -> Node:
        """Exactly this node, with nothing simplified."""
        return make(self.name, args, attr, self.axes(attr, args), self.free(attr, args))

    def free(self, attr: Attributes, args: Arguments) -> frozenset[str]:
        return frozenset(self.introduces(attr)).union(*(arg.free for arg in args)).difference(self.binds(attr))


OPS: dict[str, Op[Any]] = {}


def crossed_axes(node: Node) -> Axes:
    """The axes along which `node` reads or writes other positions than its own."""
    return OPS[node.op].crosses(node.attr)


def bound_names(node: Node) -> Sequence[str]:
    """The variables that are free in its arguments but not in `node`, as a scan's name is."""
    return OPS[node.op].binds(node.attr)


def flops(node: Node) -> int:
    """Roughly how many floating-point operations give the node from its arguments."""
    cost = OPS[node.op].cost
    return cost(node) if callable(cost) else cost * count(node.axes)
