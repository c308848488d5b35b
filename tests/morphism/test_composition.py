"""Programs as Kleisli morphisms: signatures, inputs, calls, composition and the category laws."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from quivers.dsl import loads
from quivers.errors import CheckError, DataError
from quivers.morphism import identity

from support.families import assert_follows
from support.programs import assert_close, assert_lowerings_agree, normal, tensor

FILE = loads("""
object A : FinSet 3
object B : FinSet 2
program start : Unit -> A
    sample s : A <- Normal(0, 1)
    return s
program jitter(u) : A -> A
    sample e : A <- Normal(u, 2)
    return e
program scale(u) : A -> A
    sample k <- Gamma(2, 1)
    return k * u
program flatten(u) : A -> A
    return sum(u)
program learn(u) : A -> A
    param w : A = [1, 2, 3]
    return w * u
program see(u) : A -> A
    observe y : A <- Normal(u + t, 1)
    return u
program both(u, v) : A * B -> (A * B) * Real
    sample n <- Normal(0, 1)
    return (u * v, n)
program ignore : A -> A
    sample i <- Normal(0, 1)
    return i
program caller : Unit -> A
    sample a <- start()
    sample b <- see(a)
    sample c <- see(2 * b)
    sample pair <- both(c, [1, 2])
    return c + pair[1]
define chain = start >> jitter >> see
define fork = (start @ start) >> (jitter @ scale)
export chain
export caller
""")
U, V = tensor([0.5, -1.0, 2.0]), tensor([1.0, 3.0])
ENDOMORPHISMS = st.sampled_from([FILE[name] for name in ("jitter", "scale", "flatten", "learn", "ignore")])


def assert_same(left, right, x):
    """Equal draws from one seed, and equal densities at them."""
    assert (left.domain, left.codomain) == (right.domain, right.codomain)
    results = []
    for morphism in (left, right):
        torch.manual_seed(0)
        returned = morphism.rsample(x, (2,))
        torch.manual_seed(0)
        parts = returned if isinstance(returned, tuple) else [returned]
        results.append([*parts, morphism.log_joint(x, morphism.simulate(x, (2,)))])
    for pair in zip(*results, strict=True):
        assert_close(*pair)


@settings(max_examples=25)
@given(ENDOMORPHISMS, ENDOMORPHISMS, ENDOMORPHISMS)
def test_category_laws(f, g, h):
    assert_same((f >> g) >> h, f >> (g >> h), U)
    assert_same(identity(f.domain) >> f, f, U)
    assert_same(f >> identity(f.codomain), f, U)
    assert_same((f @ g) @ h, f @ (g @ h), (U, 2 * U, 3 * U))


@settings(max_examples=10)
@given(st.permutations([FILE[name] for name in ("jitter", "scale", "flatten", "learn")]))
def test_interchange_law(morphisms):
    f, g, h, k = morphisms
    left, right, x = (f @ g) >> (h @ k), (f >> h) @ (g >> k), (U, 2 * U)
    values = left.simulate(x)
    assert_close(left.log_joint(x, values), right.log_joint(x, values))


def test_composition_adds_densities():
    values = {"s": U, "e": 2 * U, "y": -U, "t": 1.0}
    for morphism in (FILE.morphism, FILE["start"] >> FILE["jitter"] >> FILE["see"]):
        assert_close(morphism.log_joint(None, values), normal(U) + normal(2 * U, U, 2) + normal(-U, 2 * U + 1))
        assert_follows(morphism.rsample(None, (1000,), {"t": 0.0}), stats.norm(0, math.sqrt(5)).cdf)
        assert_lowerings_agree(morphism.bind(None, values))
    assert [part.shape for part in FILE["fork"].rsample(None, (4,))] == [(4, 3), (4, 3)]


def test_calls_prefix_sites_and_observed_keys_but_share_exogenous_names():
    values = {"a.s": U, "pair.n": 0.5, "b.y": -U, "c.y": U, "t": U}
    expected = normal(U) + normal(0.5) + normal(-U, 2 * U) + normal(U, 3 * U)
    assert_close(FILE["caller"].log_joint(None, values), expected)


def test_signatures_are_checked():
    with pytest.raises(CheckError, match="do not compose"):
        FILE["start"] >> FILE["both"]
    with pytest.raises(CheckError, match="observed twice"):
        FILE["see"] >> FILE["see"]
    with pytest.raises(CheckError, match=r"3 elements here and 4|4 elements here and 3"):
        loads("object A : FinSet 4\nprogram p : Unit -> A\n return A").morphism >> FILE["jitter"]
    with pytest.raises(DataError, match="reads its input"):
        FILE["jitter"].rsample(None)
    with pytest.raises(DataError, match="has 4 values"):
        FILE["jitter"].rsample(torch.ones(4))


def test_inputs_and_batches():
    product, _ = FILE["both"].rsample((U, V))
    assert_close(product, torch.outer(U, V))
    assert_close(FILE["flatten"].rsample(2.0), 6.0)
    batch = torch.stack([U, 2 * U]).requires_grad_()
    assert FILE["jitter"].rsample(batch, (5,)).shape == (5, 2, 3)
    density = FILE["jitter"].log_joint(batch, {"e": U})
    assert_close(density, [normal(U, U, 2), normal(U, 2 * U, 2)])
    assert_close(torch.autograd.grad(density.sum(), batch)[0], (U - batch) / 4)
    with pytest.raises(DataError, match="one input at a time"):
        FILE["jitter"].bind(batch, {})


def test_an_input_can_hold_labels():
    text = "object N, G : FinSet\nprogram p(g) : N -> N\n sample a : G <- Normal(G, 1e-12)\n return a[g]"
    assert_close(loads(text).morphism.rsample(["g10", "g9", "g10"]), [1, 0, 1])


def test_a_bare_x_is_data():
    morphism = loads("program p : Real -> Real\n return x").morphism
    assert_close(morphism.rsample(torch.ones(4), (), {"x": 2.0}), 2.0)


def test_a_program_can_be_called_in_a_block():
    morphism = loads("""
object N : FinSet
program emit(m) : N -> Unit
    observe y : N <- Normal(m, 1)
program p : Unit -> Unit
    marginalize z <- Bernoulli(0.5) [over=N]
        sample v <- emit(z)
export p""").morphism
    assert_close(morphism.log_joint(None, {"v.y": U}), np.log((stats.norm.pdf(U) + stats.norm.pdf(U - 1)) / 2).sum())


def test_params_are_shared_and_survive_copying():
    twice = FILE["learn"] >> FILE["learn"]
    assert [*twice.parameters()] == [*FILE["learn"].parameters()]
    for other in (copy.deepcopy(twice), pickle.loads(pickle.dumps(twice))):
        assert_close(other.rsample(U), U * tensor([1, 4, 9]))
        with torch.no_grad():
            next(other.parameters()).zero_()
        assert_close(other.rsample(U), 0 * U)
        other.load_state_dict(twice.state_dict())
        assert_close(other.rsample(U), twice.rsample(U))
