"""Read from a program the ways in which its labels or signs may switch without changing what it says of the data.

These are candidates. The form of the program shows that the data cannot tell the labels apart, but not that the priors
treat them alike, so `inference/relabel.py` confirms each on the density.

A symmetry permutes the elements of an *expanded* position, and negates some. That is a plain position in which each
simplex or zero-sum vector has all its components, and not one fewer. Negating the coordinate of a probability p gives
1 − p, and a sign flip is a swap of two labels that own −u and u, so one form covers them all.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from quivers import ir
from quivers.distributions.supports import Increasing, Interval, Simplex, Support, Vectors, ZeroSum
from quivers.ir import Axes, Node, graph
from quivers.ir.ops import indices_of
from quivers.ir.recurrences import SCAN
from quivers.model.target import Target
from quivers.util import cached_property

_EVEN = ("abs", "cos", "cosh")
_ODD = ("sin", "tan", "asin", "atan", "sinh", "tanh", "erf")
_PRODUCTS = ("mul", "weigh", "div")
# An index with more values than this is a place, as a change point is, and not a choice of component.
_MOST_COMPONENTS = 256


@dataclass(frozen=True, eq=False)
class Symmetry:
    """Some labels, any permutation of which may leave the density as it is."""

    # A "mixture" chooses one of its labels, where a plain "permutation" adds up their parts.
    kind: Literal["mixture", "permutation", "sign"]
    # The object that has the labels, or whose one label has the sign. It is empty if there is none.
    object: str
    # By label and feature: an element of the expanded position, and the sign with which the label owns it.
    elements: np.ndarray
    signs: np.ndarray
    # By two labels and feature: the elements that lie on the object twice, as a transition matrix's do.
    pairs: np.ndarray

    @property
    def size(self) -> int:
        return len(self.elements)

    def features(self, expanded: np.ndarray) -> np.ndarray:
        """Of shape (rows, labels, features)."""
        return expanded[:, self.elements] * self.signs

    def permute(self, expanded: np.ndarray, orders: np.ndarray) -> None:
        """In place. In each row, label k takes all that label `orders[row, k]` had."""
        rows = np.arange(len(expanded))[:, None]
        features = self.features(expanded)[rows, orders]
        pairs = expanded[:, self.pairs][rows[:, None], orders[:, :, None], orders[:, None, :]]
        expanded[:, self.elements], expanded[:, self.pairs] = features * self.signs, pairs

    def among(self, labels: np.ndarray) -> Symmetry:
        """With the other labels held where they are."""
        others, pairs = np.setdiff1d(np.arange(self.size), labels), self.pairs
        shared = [each[labels][:, others].reshape(len(labels), -1) for each in (pairs, pairs.swapaxes(0, 1))]
        elements = np.hstack([self.elements[labels], *shared])
        signs = np.hstack([self.signs[labels], *map(np.ones_like, shared)])
        return replace(self, elements=elements, signs=signs, pairs=pairs[labels][:, labels])


class Expansion:
    """The layout of expanded positions, and the maps between them and plain ones."""

    def __init__(self, target: Target) -> None:
        self._is_centred = [isinstance(support, Simplex | ZeroSum) for support in target.supports]
        self._free_axes = [array.axes for array in target.coordinates]
        self.axes = [s.axes if isinstance(s, Simplex | ZeroSum) else s.free_axes for s in target.supports]
        self._ends = np.cumsum([ir.count(axes) for axes in self.axes])

    def elements(self, latent: int) -> np.ndarray:
        """Where each of a latent's elements lies, on its axes."""
        end, axes = self._ends[latent], self.axes[latent]
        return np.arange(end - ir.count(axes), end).reshape(ir.shape(axes))

    def owners(self, elements: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._ends, elements, "right")

    def expand(self, positions: np.ndarray) -> np.ndarray:
        parts = zip(_split(positions, self._free_axes), self._is_centred, strict=True)
        return _joined(_from_helmert(x) if is_centred else x for x, is_centred in parts)

    def contract(self, expanded: np.ndarray) -> np.ndarray:
        parts = zip(_split(expanded, self.axes), self._is_centred, strict=True)
        return _joined(_to_helmert(x) if is_centred else x for x, is_centred in parts)


def _split(rows: np.ndarray, layout: Sequence[Axes]) -> list[np.ndarray]:
    parts = np.split(rows, np.cumsum([ir.count(axes) for axes in layout])[:-1], 1)
    return [part.reshape(len(rows), *ir.shape(axes)) for part, axes in zip(parts, layout, strict=True)]


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.hstack([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts])


def _from_helmert(free: np.ndarray) -> np.ndarray:
    """As `ZeroSum.constrain`."""
    k = np.arange(1.0, free.shape[-1] + 1)
    weights, values = free / np.sqrt(k * (k + 1)), np.zeros((*free.shape[:-1], len(k) + 1))
    values[..., :-1] = weights[..., ::-1].cumsum(-1)[..., ::-1]
    values[..., 1:] -= k * weights
    return values


def _to_helmert(values: np.ndarray) -> np.ndarray:
    k = np.arange(1.0, values.shape[-1])
    return (values[..., :-1].cumsum(-1) - k * values[..., 1:]) / np.sqrt(k * (k + 1))


def candidates(target: Target) -> list[list[Symmetry]]:
    """For an unconstrained target. Each inner list has guesses at one symmetry, the simplest first."""
    reader = _Reader(target)
    return [guesses for guesses in (*reader.permutations(), *reader.sign_flips()) if guesses]


@dataclass(frozen=True, eq=False)
class Components:
    """The alternatives that a summed-out index chooses among, whether or not they are alike."""

    # By component and feature: where each parameter lies among the latents' values. The first may be ordered.
    parameters: tuple[np.ndarray, ...]
    is_ordered: bool
    # The numbers of the latents that only give the chances of the choices.
    weights: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.parameters[0])


def components(target: Target) -> list[Components]:
    """Those along each object that an index selects on, and those that are written as separate latents."""
    reader = _Reader(target)
    latents, names = reader.latents, {site.name for site in reader.indices}
    others = [node for site in target.model.sites if site.kind != "index" for node in site.distribution.inputs]
    weights = set(reader._read_by(node for site in reader.indices for node in site.distribution.inputs))
    weights -= set(reader._read_by([*others, *reader.scores]))
    layout = [site.value.axes for site in latents]
    places = [part[0] for part in _split(np.arange(sum(map(ir.count, layout)))[None], layout)]
    gathers = (indices_of(node) for node in reader.nodes if node.op == "gather")
    selected = {axis.name: axis.size for each in gathers for axis, index in each.items() if index.free & names}
    ranks, found = {number: rank for rank, number in enumerate(reader.informed)}, []
    for name, size in [*selected.items(), *(("", size) for size in reader.components if size not in selected.values())]:
        parameters = []
        for group in reader.components.get(size, []):
            if weights.isdisjoint(group):
                parameters.append((ranks.get(group[0], math.inf), np.stack([places[n].ravel() for n in group])))
        for number in reader._lying_on(name):
            support, (at, *again) = target.supports[number], [n for n, x in enumerate(layout[number]) if x.name == name]
            is_last = at == len(layout[number]) - 1
            if not (number in weights or again or (is_last and isinstance(support, Simplex))):
                rank = -1 if is_last and isinstance(support, Increasing) else ranks.get(number, math.inf)
                parameters.append((rank, np.moveaxis(places[number], at, 0).reshape(size, -1)))
        parameters.sort(key=lambda each: each[0])
        if parameters and 1 < size <= _MOST_COMPONENTS:
            found.append(Components(tuple(each for _, each in parameters), parameters[0][0] < 0, tuple(weights)))
    return found


class _Reader:
    """Latents go by their numbers."""

    def __init__(self, target: Target) -> None:
        self.target, self.model = target, target.model
        self.latents, self.indices = self.model.latents, self.model.of_kind("index")
        self.numbers = {site.name: number for number, site in enumerate(self.latents)}
        self.observed = self.model.of_kind("observed")
        self.scores = [score.array.node for score in self.model.scores]
        inputs = [node for site in self.model.sites for node in site.distribution.inputs]
        self.nodes = graph.walk([*inputs, *self.scores], lambda node: node.free)

    @cached_property
    def expansion(self) -> Expansion:
        return Expansion(self.target)

    @cached_property
    def likelihood(self) -> list[Node]:
        """A `score` that reads no data is a prior or a potential, and its modes are meant."""
        inputs = [node for site in self.observed for node in site.distribution.inputs]
        return inputs + [score for score in self.scores if _reads_data(score)]

    @cached_property
    def informed(self) -> list[int]:
        """The latents that the likelihood reads, in the order in which it does: locations before scales."""
        return self._read_by(self.likelihood)

    def _read_by(self, roots: Iterable[Node]) -> list[int]:
        variables = (node for node in graph.walk(roots, lambda node: node.free) if node.op == "variable")
        return [self.numbers[node.attr] for node in variables if node.attr in self.numbers]

    @cached_property
    def anonymous(self) -> dict[str, int]:
        """The size of each object whose labels the data never refer to."""
        axes = [axis for site in self.latents for axis in site.value.axes]
        axes += [site.range for site in self.indices if site.range]
        # The categories of an observation are not among its axes, but are among those of its arguments.
        inputs = [node for site in self.observed for node in site.distribution.inputs]
        named = {axis.name for node in inputs for axis in node.axes}
        named |= {axis.name for site in self.observed for axis in site.value.axes}
        sizes = {axis.name: axis.size for axis in axes if axis.size > 1 and axis.name not in named}
        for node in self.nodes if sizes else ():
            if not node.free:
                objects = {axis.name for axis in node.axes}
                if len(objects) > 1 and not objects.isdisjoint(sizes) and _reads_data(node):
                    named |= objects
            elif node.op in ("gather", "scatter"):
                for axis, index in indices_of(node).items():
                    if not index.free and (any(each.name != axis.name for each in index.axes) or _reads_data(index)):
                        named.add(axis.name)
        return {name: size for name, size in sizes.items() if name not in named}

    def _lying_on(self, name: str) -> list[int]:
        return [n for n, site in enumerate(self.latents) if any(axis.name == name for axis in site.value.axes)]

    # Permutations

    def permutations(self) -> Iterator[list[Symmetry]]:
        for name, size in self.anonymous.items():
            if self._lying_on(name):
                yield self._guesses(name, size)
        for size in self.components:
            yield self._guesses("", size)

    def _guesses(self, name: str, size: int) -> list[Symmetry]:
        """The latents on the object move, perhaps with separate ones, and two classes' weights may be mirrored."""
        own, components = self._lying_on(name), self.components.get(size, [])
        is_chosen = any(site.range and site.range.name == name for site in self.indices) or any(
            node.op == "logsumexp" and any(axis.name == name for axis in node.attr) for node in self.nodes
        )
        guesses = []
        for separate in ([], components) if name and components else (components,):
            moved = {*own, *(number for group in separate for number in group)}
            if moved.isdisjoint(self.informed):
                continue
            weights = self.weights if size == 2 else frozenset()
            for mirrored in dict.fromkeys([frozenset(), weights - moved, weights]):
                groups = [*separate, *((n,) for n in sorted({*own, *mirrored}.difference(*separate)))]
                if guess := self._permutation(name, size, groups, mirrored):
                    guesses.append(replace(guess, kind="mixture") if is_chosen or separate or mirrored else guess)
        return guesses

    def _permutation(
        self, name: str, size: int, groups: list[tuple[int, ...]], mirrored: Collection[int]
    ) -> Symmetry | None:
        """A group is one latent, or one for each label. There is none if their coordinates cannot follow the labels."""
        ranks = {number: rank for rank, number in enumerate(self.informed)}
        elements, signs, pairs = [], [], [np.empty((size, size, 0), int)]
        for group in sorted(groups, key=lambda group: ranks.get(group[0], math.inf)):
            support, axes = self.target.supports[group[0]], self.expansion.axes[group[0]]
            places = [at for at, axis in enumerate(support.axes) if axis.name == name]
            is_ordered = isinstance(support, Increasing) and support.axes[-1].name == name
            if is_ordered or any(axes[at : at + 1] != support.axes[at : at + 1] for at in places):
                return None
            parts = [np.moveaxis(self.expansion.elements(n), places, range(len(places))) for n in group]
            is_listed = len(group) > 1 or not places
            block = np.stack(parts * (size // len(group))) if is_listed else parts[0]
            rank = len(places) + is_listed
            if rank > 2 or (rank == 2 and group[0] in mirrored):
                return None
            if rank == 2:
                pairs.append(block.reshape(size, size, -1))
                block = pairs[-1][range(size), range(size)]
            elements.append(block.reshape(size, -1))
            signs.append(np.ones_like(elements[-1]))
            signs[-1][0] = -1 if group[0] in mirrored else 1
        found = Symmetry("permutation", name, np.hstack(elements), np.hstack(signs), np.dstack(pairs))
        return found if found.elements.size else None

    @cached_property
    def choices(self) -> list[list[Node]]:
        """The alternatives of each list, each `where` on an index, and each `logaddexp`."""
        names, found = {site.name for site in self.indices}, []
        for node in self.nodes if self.indices or self.scores else ():
            if node.op == "where" and node.free:
                condition, yes, no = node.args
                if _is_list(node) and len(items := _items(node, condition.args[0])) == condition.axes[0].size:
                    found.append(items)
                elif condition.free & names or (condition.op == "lt" and condition.args == (no, yes)):
                    found.append([no, yes])
        return found

    @cached_property
    def components(self) -> dict[int, list[tuple[int, ...]]]:
        """By their number: separate latents that play one part in each alternative, as `mu1` and `mu2` do."""
        found: dict[int, list[tuple[int, ...]]] = {}
        pending = [[[item] for item in items] for items in self.choices]
        for alternatives in pending:
            reads = [self._read_by(roots) for roots in alternatives]
            shared = set(reads[0]).intersection(*reads)
            own = [[number for number in read if number not in shared] for read in reads]
            for group in zip(*own, strict=True) if len(set(map(len, own))) == 1 else ():
                sites, taken = [self.latents[n] for n in group], set().union(*found.get(len(group), ()))
                is_alike = len({(site.value.axes, type(site.distribution.support)) for site in sites}) == 1
                if is_alike and len(set(group) - taken) == len(group):
                    found.setdefault(len(group), []).append(group)
                    pending.append([site.distribution.inputs for site in sites])
        return found

    @cached_property
    def weights(self) -> frozenset[int]:
        """The latents that may give the chance of one class of two, or its log odds."""
        found = self._read_by(node for site in self.indices for node in site.distribution.inputs)
        for first, second in (items for items in self.choices if len(items) == 2):
            shared = (self.numbers[name] for name in first.free & second.free if name in self.numbers)
            found += [number for number in shared if _ends(self.target.supports[number]) == (0.0, 1.0)]
        for number in found:
            if (location := self.latents[number].distribution.arguments.get("loc")) is not None:
                found += [parent for parent in self._read_by([location]) if parent not in found]
        return frozenset(n for n in found if _ends(self.target.supports[n]) in ((0.0, 1.0), (-math.inf, math.inf)))

    # Signs

    def sign_flips(self) -> Iterator[list[Symmetry]]:
        """Each set of latents flips as a whole, or else label by label along an object that they all lie on."""
        for flipped in self._flips():
            numbers = sorted(flipped, key=lambda number: ir.count(self.latents[number].value.axes))
            if flipped.isdisjoint(self.informed):
                continue
            parts = [self.expansion.elements(number) for number in numbers]
            for name, size in self.anonymous.items():
                places = [[axis.name for axis in self.expansion.axes[number]] for number in numbers]
                if all(names.count(name) == 1 for names in places):
                    for label in range(size):
                        pieces = zip(parts, places, strict=True)
                        yield _sign_flip(name, [part.take(label, names.index(name)) for part, names in pieces])
            yield _sign_flip("", parts)

    def _flips(self) -> list[set[int]]:
        """A basis of the sets of latents whose signs cancel wherever the data could see them.

        A node's parity is the set of signs by whose product it is multiplied, as bits. Sums need equal parities, and
        most functions an empty one. Those are linear equations modulo 2.
        """
        ends = enumerate(map(_ends, self.target.supports))
        bits = {self.latents[n].name: 1 << n for n, (low, high) in ends if low == -high}
        if not bits:
            return []
        scans = [SCAN.of(node).name for node in self.nodes if node.op == "scan" and node.free]
        bits |= {name: 1 << n for n, name in enumerate(scans, len(self.latents))}
        parities: dict[Node, int] = {}
        equations: set[int] = set()
        for node in self.nodes:
            parities[node] = _parity(node, parities, bits, equations) if node.free else 0
        equations.update(parities[score] for score in self.scores)
        for site in self.model.sites:
            location = site.distribution.arguments.get("loc") if site.kind == "latent" else None
            equations.update(parities[node] for node in site.distribution.inputs if node is not location)
            if location is not None and location.free:
                equations.add(parities[location] ^ bits.get(site.name, 0))
        basis = list(bits.values())
        for equation in sorted(equations):
            broken = [each for each in basis if (each & equation).bit_count() % 2]
            basis = [each for each in basis if each not in broken] + [each ^ broken[0] for each in broken[1:]]
        return [{n for n in range(len(self.latents)) if each >> n & 1} for each in basis]


def _parity(node: Node, parities: dict[Node, int], bits: dict[str, int], equations: set[int]) -> int:
    """It adds the parities that must be empty to `equations`."""
    if node.op in ("variable", "carry"):
        return bits.get(min(node.free), 0)
    given = [parities[arg] for arg in node.args]
    if node.op == "scan":
        equations.add(given[0] ^ bits[SCAN.of(node).name])
        return given[0]
    if node.op in _EVEN or not any(given):
        return 0
    if node.op in _ODD:
        return given[0]
    if node.op in _PRODUCTS:
        return given[0] ^ given[1]
    if node.op == "pow" and node.args[1].op == "const" and node.args[1].attr % 1 == 0:
        return given[0] if node.args[1].attr % 2 else 0
    linear = next(iter(ir.OPS[node.op].linear), ())
    terms = [given[at] for at in linear if not node.args[at].is_const(0)] or [0]
    equations.update(term ^ terms[0] for term in terms)
    equations.update(parity for at, parity in enumerate(given) if at not in linear)
    return terms[0]


def _sign_flip(name: str, parts: Sequence[np.ndarray]) -> list[Symmetry]:
    """The two signs of a lone number are two answers, and not two names for one."""
    elements = np.tile(np.concatenate([np.ravel(part) for part in parts]), (2, 1))
    signs = np.ones_like(elements) * [[-1], [1]]
    return [Symmetry("sign", name, elements, signs, np.empty((2, 2, 0), int))] * (elements.shape[1] > 1)


def _ends(support: Support) -> tuple[float, float]:
    """Those of each element's range, or NaN unless they are plain numbers."""
    if isinstance(support, Vectors | ZeroSum):
        return -math.inf, math.inf
    if isinstance(support, Interval) and (low := support.low).op == (high := support.high).op == "const":
        return low.attr, high.attr
    return math.nan, math.nan


def _reads_data(node: Node) -> bool:
    return any(part.op == "data" for part in graph.walk([node]))


def _is_list(node: Node) -> bool:
    """Whether it has the form that `stack` makes."""
    test = node.args[0] if node.op == "where" else node
    return test is not node and test.op == "lt" and (test.args[0].op, test.args[1].op) == ("iota", "const")


def _items(node: Node, positions: Node) -> list[Node]:
    if _is_list(node) and node.args[0].args[0] is positions:
        return [*_items(node.args[1], positions), *_items(node.args[2], positions)]
    return [node]
