"""One case. The only outcomes allowed are the product's own error, and results on which the lowerings agree."""

import contextlib
import warnings
from unittest import mock

import numpy as np
import torch
from lark import LarkError

from quivers import ir
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.dsl import loads
from quivers.errors import QuiversError
from quivers.inference.posterior import Posterior
from quivers.ir.graph import CrossesAxis, walk
from quivers.model.marginalize import index_draws, index_probabilities
from quivers.model.passes import UNCONSTRAINED, simplify
from quivers.morphism.binding import as_variables

from fuzz.generation import generated
from fuzz.mutation import corpus, mutated_data, mutated_text, pick
from support.fences import call_fenced
from support.programs import ByAutograd

OUTCOMES = REFUSED_PROGRAM, REFUSED_DATA, UNDEFINED, AGREED = (
    "refused at loading",
    "refused with data",
    "both lowerings, no finite density",
    "both lowerings, agreed",
)
TOLERANCE = 1e-7
# Rounding may move a result as far as moving the position by this much does.
NUDGE = 1e-12
# Beyond this, rounding may decide whether a term overflows or a matrix is singular.
BRINK = 1e12
# A decomposition is exact for a matrix about this far away. Its effect is magnified to bound any like it.
BACKWARD_ERROR, MAGNIFICATION = 1e-14, 1e4


def case(seed):
    """The text and the data that this seed stands for."""
    random = np.random.default_rng(seed)
    is_new = random.random() < 0.55
    text, data = generated(random) if is_new else pick(random, corpus())
    changes = pick(random, ["", "", "", "t", "d"] if is_new else ["t", "t", "t", "tt", "d", "td"])
    for _ in range(changes.count("t")):
        text = mutated_text(random, text)
    return text, mutated_data(random, data) if "d" in changes else data


@contextlib.contextmanager
def may_refuse():
    try:
        yield
    except QuiversError as error:
        assert str(error).replace("\n", "").isprintable(), "a terminal would act on this message"
        cause = error.__context__
        assert isinstance(cause, QuiversError | LarkError | CrossesAxis | MemoryError | None), f"{cause!r} is rewrapped"


def outcome(text, data):
    """One of `OUTCOMES`. A fault is raised."""
    reached = REFUSED_PROGRAM
    torch.manual_seed(0)
    with warnings.catch_warnings(), may_refuse():
        warnings.simplefilter("error", RuntimeWarning)
        morphism = loads(text).morphism
        reached = REFUSED_DATA
        with may_refuse():
            morphism.simulate(None, (2,), data)
        binding = morphism.bind(None, data)
        native, by_torch = Posterior.of(binding, "native"), ByAutograd(binding)
        positions = np.random.default_rng(0).uniform(-1, 1, (3, native.dimension))
        is_finite = _compare_densities(native, by_torch, positions)
        reached = AGREED if is_finite.any() else UNDEFINED
        if is_finite.any():
            _compare_values(binding, by_torch.inputs(positions[is_finite][:1]) | binding.param_values(), data)
    return reached


def _compare_densities(native, by_torch, positions):
    """To a sampler, all positions without a finite density and gradient are alike."""
    found = np.column_stack(call_fenced(native.function, positions))
    lowered = np.column_stack(Posterior.of(native.binding, "torch").evaluate(positions))
    nudged = np.concatenate([positions, positions + NUDGE, positions - NUDGE])
    expected = _with_other_eigenvectors(
        lambda: np.column_stack(by_torch.evaluate(nudged)).reshape(3, *found.shape), [by_torch.target.log_density]
    )
    is_finite = np.isfinite(expected[0]).all(1)
    for ours, theirs in (found, expected[0]), (expected[0], found), (lowered, expected[0]), (expected[0], lowered):
        is_lost = (abs(ours) < BRINK).all(1) & ~np.isfinite(theirs).all(1)
        assert not is_lost.any(), f"only one lowering is finite:\n{ours[is_lost]}\n{theirs[is_lost]}"
    is_finite &= np.isfinite(found).all(1)
    for row in np.flatnonzero(is_finite):
        _assert_close(found[row], *expected[:, row])
    for row in np.flatnonzero(is_finite & np.isfinite(lowered).all(1)):
        _assert_close(lowered[row], *expected[:, row])
    _compare_unsimplified(by_torch, positions, expected[:, :, 0])
    return is_finite


def _compare_unsimplified(by_torch, positions, expected):
    """Both lowerings read the simplified graph. The plain one may overflow or round badly, but no more than that."""
    binding = by_torch.binding
    roots = [by_torch.target.log_density, binding.target((*UNCONSTRAINED, simplify)).holds]
    rows = torch.tensor(positions, requires_grad=True)  # So that an `ode` takes the same steps as for the gradient.
    values = binding.evaluator.run(roots, binding.params() | as_variables(by_torch.inputs(rows)))
    plain, holds = _side_by_side(values, len(positions)).T
    for row in np.flatnonzero((abs(plain) < BRINK) & (holds != 0)):
        _assert_close(plain[row, None], *expected[:, row, None], tolerance=1e-3)


def _compare_values(binding, position, data):
    """Everything that a result can be asked for: latents, `let`s, and the draws and probabilities of indices."""
    target, model = binding.target(), binding.model
    inputs = dict(zip((site.value for site in model.latents), binding.compute(target.values, position, 1), strict=True))
    binding.morphism.log_joint(None, {**data, **{array.node.attr: value[0] for array, value in inputs.items()}})
    draws, noises = index_draws(target)
    inputs |= binding.param_values() | {a: torch.rand(1, *ir.shape(a.axes), dtype=torch.float64) for a in noises}
    known = {array.node.attr for array in inputs}
    outputs = [*draws.values(), *(index_probabilities(model, site) for site in model.of_kind("index"))]
    outputs += [array for array in model.lets.values() if array.node.free and array.node.free <= known]
    if not outputs:
        return
    function = BoundFunction(NativeFunction(ir.const(0.0), outputs, list(inputs)), binding.evaluator)
    found = call_fenced(function, _side_by_side(inputs.values(), 1))[1][0]
    nudges = torch.tensor([1, 1 + NUDGE, 1 - NUDGE], dtype=torch.float64)
    nudged = {array: x * nudges.reshape(-1, *[1] * len(array.axes)) for array, x in inputs.items()}
    with torch.no_grad():
        expected = _with_other_eigenvectors(
            lambda: _side_by_side(binding.evaluator.arrays(outputs, as_variables(nudged)), 3),
            [array.node for array in outputs],
        )
    is_finite = np.isfinite(expected).all(0)
    _assert_close(found[is_finite], *expected[:, is_finite])


def _with_other_eigenvectors(evaluate, roots):
    """The plain result and the nudged ones, and one more if `eigh` is used, from matrices that differ by rounding.

    Where eigenvalues coincide any basis is right. This frees what depends on it, but no function of the matrix.
    """
    results, exact = evaluate(), torch.linalg.eigh
    if not any(node.op == "eigh" for node in walk(roots)):
        return results

    def disturbed(matrix):
        noise = torch.as_tensor(np.random.default_rng(0).normal(size=matrix.shape[-2:]))
        return exact(matrix + BACKWARD_ERROR * matrix.abs().amax((-2, -1), keepdim=True) * (noise + noise.mT))

    with mock.patch("torch.linalg.eigh", disturbed), np.errstate(all="ignore"):
        return np.concatenate([results, results[:1] + MAGNIFICATION * (evaluate()[:1] - results[:1])])


def _side_by_side(tensors, rows):
    return np.hstack([np.empty((rows, 0)), *(x.detach()[..., None].flatten(1).expand(rows, -1) for x in tensors)])


def _assert_close(found, expected, *nudged, tolerance=TOLERANCE):
    with np.errstate(all="ignore"):
        slack = tolerance * (1 + abs(expected)) + 1e-13 * abs(expected).max(initial=0)
        slack += sum(np.nan_to_num(abs(each - expected), nan=np.inf) for each in nudged)
        wrong = ~(abs(found - expected) <= slack)
    assert not wrong.any(), f"at {np.flatnonzero(wrong)[:5]}, {found[wrong][:5]}, but by torch {expected[wrong][:5]}"
