"""`function`s and generic programs, against the same models written out or computed by hand."""

import pickle

import numpy as np
import pytest
import torch
from scipy import stats

import quivers
from quivers.errors import CheckError
from quivers.results.draws import Draws

from support.programs import assert_close, assert_lowerings_agree

RANDOM = np.random.default_rng(0)
DATA = {"x": RANDOM.uniform(1, 2, 6), "y": RANDOM.normal(size=6), "g": [0, 1, 2, 2, 1, 0]}
OBJECTS = 'object Row, Group : FinSet\nobject Pair : FinSet ["a", "b"]\n'


def program(above, *lines):
    return quivers.loads(f"{OBJECTS}{above}\nprogram p\n" + "".join(f"    {line}\n" for line in lines)).morphism


# Each case: the definitions, a mean that calls them, and the same mean written out.
CALLS = {
    "any axes": ("function f(u, k) = u ** k / (1 + u ** k)", "f(x, a) + f(2, 1)", "x ** a / (1 + x ** a) + 2 / 3"),
    "defaults": ("function f(u, k=2, m=k + 1) = m * u ** k", "f(x) + f(a, m=1)", "3 * x ** 2 + a ** 2"),
    "a block": (
        "function f(u)\n    let v = u - 1\n    let w = v * v\n    return w + v",
        "f(a * x)",
        "(a * x - 1) * a * x",
    ),
    "nested": ("function f(u) = h(u) + h(2 * u)\nfunction h(u) = exp(-u)", "f(x * a)", "exp(-x * a) + exp(-2 * x * a)"),
    "a tuple": ("function f(u) = (u, 2 * u)", "f(a)[1] * x", "2 * a * x"),
    "a list": ("function f(u) = [1, u]", "f(x) @ c", 'c["a"] + x * c["b"]'),
    "an item of a list": (
        "data x : Row\nfunction f(u) = [a2(u), u]\nfunction a2(u) = 2 * u",
        "f(x)[1] + [x, 3 * x][1]",
        "4 * x",
    ),
    "a lag": ("function f(u, k) = prev(u, k, 0)", "a * f(x, 2)", "a * prev(x, 2, 0)"),
    "a basis": (
        "function f(u, w, B) = sum(bspline(u, B, degree=1) * w, B)",
        "f(x, b, Group)",
        "bspline(x, Group, degree=1) @ b",
    ),
    "a label": ('function f(v) = v["b"]', "f(c) * x", "c[1] * x"),
    "an index": ("function f(v, i) = v[i]", "f(b, g)", "b[g]"),
    "an object": ("function f(v, A) = v - sum(v, A) / size(A)", "f(b, Group)[g]", "(b - mean(b))[g]"),
    "prev": ("function f(u) = 0 then u - prev(u)", "a * f(x)", "a * (0 then x - prev(x))"),
    "a recurrence": (
        "function f(u, k)\n    let level = u then k * prev(level) + u\n    return level",
        "f(x, 1)",
        "cumsum(x, Row)",
    ),
    "a slice": ("function f(v, k) = sum(v[k:])", "f(b, 1) * x", "(b[1] + b[2]) * x"),
    "a hidden built-in": ("function square(u) = u + u", "square(a * x)", "2 * a * x"),
    "names of its own": ("function f(a, y) = a - y", "f(x, a)", "x - a"),
}
LATENTS = ["sample a <- Normal(0, 1)", "sample b : Group <- Normal(0, 1)", "sample c : Pair <- Normal(0, 1)"]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_its_body_written_out(name):
    above, called, written = CALLS[name]
    values = DATA | {"a": 0.7, "b": [0.1, -0.4, 0.9], "c": [0.3, 1.2]}
    found, expected = (
        program(definitions, *LATENTS, "score s : Row = 0 * b[g]", f"observe y : Row <- Normal({mean}, 1)")
        for definitions, mean in ((above, called), ("", written))
    )
    assert_close(found.log_joint(None, values), expected.log_joint(None, values))
    assert_lowerings_agree(found.bind(None, DATA))


EFFECTS = """
program effects(G : FinSet, scale=1)
    sample sd <- HalfNormal(scale)
    sample z : G <- Normal(0, 1)
    return sd * z
"""


def test_a_generic_program_serves_each_caller_with_its_own_axes_and_sites():
    model = program(
        EFFECTS,
        "sample u <- effects(Group)",
        "sample v <- effects(Row, scale=3)",
        "observe y : Row <- Normal(u[g] + v, 1)",
    )
    z, w = RANDOM.normal(size=3), RANDOM.normal(size=6)
    found = model.log_joint(None, DATA | {"u.sd": 0.5, "u.z": z, "v.sd": 2.0, "v.z": w})
    priors = stats.halfnorm(scale=[1, 3]).logpdf([0.5, 2.0]).sum() + stats.norm.logpdf([*z, *w]).sum()
    assert_close(found, priors + stats.norm(0.5 * z[DATA["g"]] + 2 * w).logpdf(DATA["y"]).sum())


def test_a_size_makes_an_axis_of_the_calls_own():
    steps = """
program steps(L : FinSet, S : FinSet = L - 1)
    sample d : S <- Dirichlet(1)
    let total : L = concat(0, cumsum(d))
    return total"""
    model = program(EFFECTS + steps, "sample u <- effects(4)", "sample m <- steps(Group)", "let at : Row = m[g]")
    drawn = model.simulate(None, (5,), DATA)
    assert drawn["u"].shape == (5, 4) and drawn["m.d"].shape == (5, 2)
    assert_close(drawn["m"][:, [0, 2]], [[0, 1]] * 5)


def test_an_arguments_type_names_its_axis():
    walk = """
program walk(start : T, scale)
    sample level : T <- Normal(start then prev(level), scale)
    return level"""
    model = program(f"data x : Row\n{walk}", "sample w <- walk(x, 2)")
    expected = stats.norm([DATA["x"][0], *DATA["y"][:-1]], 2).logpdf(DATA["y"]).sum()
    assert_close(model.log_joint(None, {"x": DATA["x"], "w.level": DATA["y"]}), expected)


def test_new_rows_keep_the_training_summaries_and_new_groups_are_drawn():
    model = program(
        f"function centred(u) = u - mean(u)\n{EFFECTS}",
        "sample u <- effects(Group)",
        "let m : Row = u[g] + centred(x)",
        "observe y : Row <- Normal(m, 1)",
    )
    model = pickle.loads(pickle.dumps(model))
    latents = {"u.sd": torch.full((4000,), 2.0).double(), "u.z": torch.tensor([1.0, 2, 3]).double().expand(4000, 3)}
    draws = Draws(model.bind(None, DATA | {"g": list("abccba")}), (1, 4000), latents, {}, 0)
    found = quivers.inference.Predictive(model, draws)(None, {"g": ["b", "new"], "x": [5.0, 5.0]})["m"][0]
    shift = 5 - DATA["x"].mean()
    assert_close(found[:, 0], np.full(4000, 4 + shift))
    assert abs(found[:, 1].mean() - shift) < 6 * 2 / 4000**0.5 and abs(found[:, 1].std() - 2) < 6 * 2 / 8000**0.5


def test_a_function_serves_in_a_design_matrix_and_a_tuple_can_be_named():
    above = "object C : FinSet\nfunction f(u) = (u * u, u)\nfunction poly(u) = u * u\ndata X : Row * C = [1, poly(x)]"
    model = program(above, "let both = f(2)", "let m : Row = sum(X, C) + both[0]")
    assert_close(model.simulate(None, (), DATA)["m"], 5 + DATA["x"] ** 2)


def test_a_lone_program_needs_no_signature_and_its_return_gives_its_codomain():
    assert str(program("", "sample a <- Normal(0, 1)").codomain) == "Unit"
    model = program("", "sample c : Pair <- Normal(0, 1)", "return c")
    assert str(model.codomain) == "Pair" and model.rsample(None, (3,)).shape == (3, 2)


@pytest.mark.parametrize(
    ("above", "line", "message"),
    [
        ("function f(u) = f(u)", "let v = f(1)", "calls itself"),
        ("function f(u) = u + x", "let v = f(1)", "`x` is not defined in `f`"),
        ("function f(u) = u", "let v = f(1, 2)", "takes 1 argument"),
        ("function f(u, k) = u", "let v = f(1)", "needs the argument `k`"),
        ("function f(u) = u", "let v = f(w=1)", "no parameter `w`"),
        ("function f(u) = u", "let v = f(1, u=1)", "given `u` twice"),
        ("function f(u, u) = u", "let v = 1", "already defined"),
        ("function f(u)\n    sample v <- Normal(u, 1)\n    return v", "let v = 1", "only `let`s"),
        ("function f(u)\n    let v = u", "let v = 1", "returns nothing"),
        ("function f(u) = u", "sample v <- f(1)", "nothing to draw"),
        ("function Normal(u) = u", "let v = 1", "cannot be redefined"),
        ("function f(u) = u\nfunction f(v) = v", "let v = 1", "already a function"),
        ("function f(u) = u[0]", "let v = f(1)", "single number(?s:.*)Called from(?s:.*)let v = f"),
        (EFFECTS, "let v = effects(Group)", "is random"),
        (EFFECTS, "sample v <- effects(0)", "whole number from 1"),
        (EFFECTS, "sample v <- effects(x)", "No `FinSet` named `x`"),
        (EFFECTS, "sample v : Row <- effects(Pair)", "returns `Pair`, not `Row`"),
        (EFFECTS + "export effects", "let v = 1", "is generic"),
    ],
)
def test_a_misuse_is_named(above, line, message):
    with pytest.raises(CheckError, match=message):
        program(above, line)


def test_calls_that_double_at_each_level_are_refused():
    doubling = "\n".join(f"function f{n + 1}(u) = f{n}(u) + f{n}(2 * u)" for n in range(28))
    with pytest.raises(CheckError, match="Written out"):
        program(f"function f0(u) = u\n{doubling}", "let v = f28(x)")


@pytest.mark.parametrize("summary", ["cumsum(x, N)", "x - mean(x, N)"])
def test_a_typed_let_does_not_run_across_the_callers_groups(summary):
    text = f"object N : FinSet\nfunction f(x)\n    let s : N = {summary}\n    return s\nprogram p\n    let v : N = f(x)"
    quivers.loads(text)
    with pytest.raises(CheckError, match="across the groups"):
        quivers.loads(f"{text} [by=g]")
