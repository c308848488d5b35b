"""The sparse Cholesky factorisation, against dense algebra, in both back ends."""

import functools
import pickle

import numpy as np
import pytest
import torch

from quivers import ir
from quivers.backends import compilation
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.torch import Evaluator
from quivers.errors import InferenceError
from quivers.ir import Array, Axis, graph, sparse
from quivers.ir.gradient import gradient
from quivers.ir.verify import verify


def bordered(mask, columns):
    return np.pad(mask, (0, columns), constant_values=True)


def blocks(count, size):
    return np.kron(np.eye(count), np.ones((size, size))) > 0


def band(size, width):
    return abs(np.arange(size)[:, None] - np.arange(size)) <= width


def grouped(*columns):
    indicators = np.hstack([np.eye(column.max() + 1)[column] for column in columns])
    return (indicators.T @ indicators + np.eye(indicators.shape[1])) > 0


def random_mask(size, density, seed):
    mask = np.random.default_rng(seed).random((size, size)) < density
    return mask | mask.T | np.eye(size, dtype=bool)


MASKS = {
    "one": band(1, 0),
    "diagonal": band(11, 0),
    "dense": band(7, 7),
    "dense for BLAS": band(131, 131),
    "arrow": bordered(band(150, 0), 3),
    "arrow of several bundles": bordered(band(150, 0), 41),
    "arrow of blocks": bordered(blocks(14, 3), 2),
    "nested": bordered(grouped(np.arange(90), np.arange(90) // 9), 2),
    "band": bordered(band(90, 14), 2),
    "wide band": band(200, 70),
    "crossed": grouped(*(np.random.default_rng(size).integers(size, size=900) for size in (150, 70, 4))),
    "grid": np.kron(band(14, 1), band(13, 1)),
    "forest": random_mask(120, 0.005, 0),
}


class Problem:
    """A positive definite matrix with this pattern, and a function that reads its factor in every way."""

    def __init__(self, mask, seed=0):
        random, size = np.random.default_rng(seed), len(mask)
        shuffle = random.permutation(size)
        self.mask = mask[shuffle][:, shuffle]
        self.rows, self.columns = np.nonzero(np.tril(self.mask))
        self.pattern = pattern = sparse.analyse(*np.nonzero(self.mask), size)
        self.slots = pattern.slots(self.rows, self.columns)
        noise = random.normal(size=mask.shape) * self.mask
        self.matrix = noise + noise.T + (1 + abs(np.linalg.eigvalsh(noise + noise.T)).max()) * np.eye(size)
        self.vector = random.normal(size=size)
        self.entry, self.unknown = sparse.entry_axis(pattern.shape, "Q"), sparse.unknown_axis(pattern.shape, "Q")
        self.data = pattern.constants("Q") | {"diagonal": pattern.diagonal, "values": self.values(self.matrix)}

    def values(self, matrix):
        values = np.zeros(self.pattern.num_entries)
        values[self.slots] = matrix[self.rows, self.columns]
        return values

    def evaluator(self):
        return Evaluator({name: torch.tensor(x, dtype=torch.float64)[None] for name, x in self.data.items()})

    def scalar(self, values, b):
        shape = self.pattern.shape
        factor = sparse.cholesky(shape, "Q", values)
        x, y = (sparse.solve(shape, "Q", factor, b, transposed) for transposed in (False, True))
        diagonal = ir.gather(factor, {self.entry: ir.data("diagonal", [self.unknown])})
        terms = ir.apply("sin", x) + x * y + ir.apply("log", diagonal)
        return ir.total(terms, terms.axes)

    def dense_factor(self, matrix):
        order, back = self.pattern.order, np.argsort(self.pattern.order)
        return torch.linalg.cholesky(matrix[order][:, order])[back][:, back]

    def expected(self, matrix, vector):
        """The scalar, and its gradients in the slots and in the vector."""
        lower, b = torch.tensor(np.tril(matrix), requires_grad=True), torch.tensor(vector, requires_grad=True)
        factor = self.dense_factor(lower + lower.tril(-1).T)
        x, y = torch.linalg.solve(factor, b), torch.linalg.solve(factor.T, b)
        scalar = (x.sin() + x * y + factor.diagonal().log()).sum()
        of_matrix, of_b = torch.autograd.grad(scalar, [lower, b])
        return scalar.item(), self.values(of_matrix.numpy()), of_b.numpy()

    def by_torch(self, scalar, point):
        tensors = {x.attr: torch.tensor(at[None], requires_grad=True) for x, at in point.items()}
        [value] = self.evaluator().run([scalar], tensors)
        return np.hstack([value.item(), *(x.ravel() for x in torch.autograd.grad(value, [*tensors.values()]))])

    def by_native(self, scalar, point):
        gradients = gradient(scalar, [*point])
        verify([scalar, *gradients])
        outputs = [Array(node, x.axes) for node, x in zip(gradients, point, strict=True)]
        function = BoundFunction(NativeFunction(scalar, outputs, [Array(x, x.axes) for x in point]), self.evaluator())
        row = np.concatenate([at.ravel() for at in point.values()])
        # A failure leaves rubbish in the scratch, which the next call must not read.
        value, found = function(np.stack([np.full_like(row, np.nan), row]))
        return np.hstack([value[1], found[1]])

    def variables(self):
        return ir.variable("values", [self.entry]), ir.variable("b", [self.unknown])


@functools.cache
def problem(name):
    return Problem(MASKS[name])


both_back_ends = pytest.mark.parametrize("run", [Problem.by_torch, Problem.by_native], ids=["torch", "native"])


def check_against_dense(p, run):
    values, b = p.variables()
    found = run(p, p.scalar(values, b), {values: p.values(p.matrix), b: p.vector})
    expected = np.hstack(p.expected(p.matrix, p.vector))
    # The slots of fill have gradients too, which the dense matrix's own entries do not show.
    shown = np.r_[0, 1 + p.slots, 1 + p.pattern.num_entries + np.arange(len(p.vector))]
    np.testing.assert_allclose(found[shown], expected[shown], rtol=1e-9, atol=1e-12)


@both_back_ends
@pytest.mark.parametrize("name", MASKS)
def test_values_and_gradients_are_those_of_dense_algebra(name, run):
    check_against_dense(problem(name), run)


@pytest.mark.parametrize("seed", range(30))
def test_random_patterns(seed):
    size = 5 + 4 * seed
    mask = bordered(random_mask(size, [0.3, 1.0, 3.0][seed % 3] / size, seed), seed % 4)
    check_against_dense(Problem(mask, seed), Problem.by_torch)


@pytest.mark.parametrize("name", MASKS)
def test_the_factor_is_in_the_slots_of_its_entries_and_is_zero_elsewhere(name):
    p = problem(name)
    expected = p.dense_factor(torch.tensor(p.matrix)).numpy()
    slots = p.pattern.slots(*np.nonzero(expected))
    assert len(set(slots)) == len(slots)
    [found] = p.evaluator().run([sparse.cholesky(p.pattern.shape, "Q", ir.data("values", [p.entry]))], {})
    np.testing.assert_allclose(found[0, slots], expected[np.nonzero(expected)], rtol=1e-9, atol=1e-14)
    assert not np.delete(found[0].numpy(), slots).any()


@both_back_ends
@pytest.mark.parametrize("name", ["arrow of blocks", "band", "nested"])
def test_the_gradient_in_every_slot_matches_finite_differences(name, run):
    p, step = problem(name), 1e-6
    values, b = p.variables()
    scalar, at = p.scalar(values, b), p.values(p.matrix)
    shifts = step * torch.eye(len(at), dtype=torch.float64)
    above, below = (
        p.evaluator().run([scalar], {"values": torch.tensor(at) + x, "b": torch.tensor(p.vector)[None]})[0]
        for x in (shifts, -shifts)
    )
    found = run(p, scalar, {values: at, b: p.vector})[1 : 1 + len(at)]
    np.testing.assert_allclose(found, (above - below) / (2 * step), atol=1e-6)


@both_back_ends
@pytest.mark.parametrize("pivot", [-1.0, 0.0, np.nan, np.inf])
@pytest.mark.parametrize("place", [0, -1], ids=["in a bundle", "in a front"])
def test_a_matrix_that_is_not_positive_definite_gives_nan(place, pivot, run):
    p = problem("arrow")
    values, b = p.variables()
    at = p.values(p.matrix)
    at[p.pattern.diagonal[p.pattern.order[place]]] = pivot
    assert np.isnan(run(p, p.scalar(values, b), {values: at, b: p.vector})[0])
    [factor] = p.evaluator().run([sparse.cholesky(p.pattern.shape, "Q", values)], {"values": torch.tensor(at)[None]})
    assert factor.isnan().all()


@both_back_ends
@pytest.mark.parametrize("sides", [3, 60])
def test_other_axes_broadcast(sides, run):
    p, matrices, side = problem("arrow of blocks"), Axis(0, "Matrix", 0, 2), Axis(1, "Side", 0, sides)
    values, b = ir.variable("values", [matrices, p.entry]), ir.variable("b", [side, p.unknown])
    scales, vectors = [1.0, 2.0], np.random.default_rng(0).normal(size=(sides, len(p.vector)))
    found = run(p, p.scalar(2.0 * values, -b), {values: np.outer(scales, p.values(p.matrix)) / 2, b: -vectors})
    parts = [[p.expected(scale * p.matrix, vector) for vector in vectors] for scale in scales]
    scalars, of_values, of_b = (np.array([[each[i] for each in row] for row in parts]) for i in range(3))
    of_slots = found[1 : 1 + ir.count(values.axes)].reshape(2, -1)
    np.testing.assert_allclose(found[0], scalars.sum())
    np.testing.assert_allclose(of_slots[:, p.slots], 2 * of_values.sum(1)[:, p.slots], atol=1e-10)
    np.testing.assert_allclose(found[-vectors.size :], -of_b.sum(0).ravel(), atol=1e-10)


@both_back_ends
def test_a_factor_of_data_leaves_only_solves(run):
    p = problem("band")
    _, b = p.variables()
    scalar = p.scalar(ir.data("values", [p.entry]), b)
    value, _, of_b = p.expected(p.matrix, p.vector)
    np.testing.assert_allclose(run(p, scalar, {b: p.vector}), np.r_[value, of_b])
    varying = {node.op for node in graph.walk(gradient(scalar, [b])) if node.free}
    assert varying & sparse.SIGNATURES.keys() == {"sparse_solve", "sparse_solve_transposed"}


def test_it_works_within_torch_func():
    p = problem("nested")
    scalar, evaluator = p.scalar(*p.variables()), p.evaluator()

    def function(b):
        return evaluator.run([scalar], {"values": torch.tensor(p.data["values"])[None], "b": b[None]})[0][0]

    vectors = np.stack([p.vector, 2 * p.vector])
    found = torch.func.vmap(torch.func.grad(function))(torch.tensor(vectors))
    np.testing.assert_allclose(found, [p.expected(p.matrix, vector)[2] for vector in vectors])


@both_back_ends
def test_any_other_structure_is_refused_before_a_kernel_reads_it(run):
    p = Problem(MASKS["band"])
    [name] = p.pattern.constants("Q")
    p.data[name] = p.data[name] + 1e6 * (np.arange(len(p.data[name])) == 9)
    values, b = p.variables()
    with pytest.raises(InferenceError, match="not those of the sparse pattern"):
        run(p, p.scalar(values, b), {values: p.values(p.matrix), b: p.vector})


@pytest.mark.parametrize("row", [-1, 3, 0.5, np.nan])
def test_an_index_outside_the_matrix_is_refused(row):
    with pytest.raises(ValueError, match="whole indices"):
        sparse.analyse([row], [0], 3)


def test_an_entry_outside_the_pattern_has_no_slot():
    pattern = sparse.analyse([], [], 9)
    for column in range(1, 9):
        with pytest.raises(ValueError, match="outside"):
            pattern.slots([0], [column])


def test_an_arrow_has_no_fill_whichever_way_it_points():
    pattern = sparse.analyse(np.arange(1001), 0, 1001)
    assert pattern.order[-1] == 0 and pattern.num_entries == 2 * 1000 + sparse.LANES
    assert sparse.LANES == compilation.LANES


def test_a_pattern_that_costs_too_much_is_given_up():
    entries = np.nonzero(MASKS["grid"])
    shape = sparse.analyse(*entries, len(MASKS["grid"])).shape
    assert pickle.loads(pickle.dumps(shape)) == sparse.analyse(*entries, shape.size, shape.factor_cost).shape
    assert not any(sparse.analyse(*entries, shape.size, share * shape.factor_cost) for share in (0.0, 0.1, 0.99))


def test_a_large_pattern_that_fills_in_is_given_up_before_it_is_ordered(monkeypatch):
    size, ordered, order = 9000, [], sparse._minimum_degree
    monkeypatch.setattr(sparse, "_minimum_degree", lambda graph: ordered.append(graph.shape[0]) or order(graph))
    assert sparse.analyse(*np.random.default_rng(0).integers(size, size=(2, 4 * size)), size, 1e7) is None
    assert 0 < max(ordered) < size
    assert sparse.analyse(np.arange(size - 1), np.arange(1, size), size, 1e7).shape.size == size
