"""Past each stated limit, or without the memory for a job, the answer is our own error."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from quivers.changepoint import segment
from quivers.dsl import loads
from quivers.errors import QuiversError
from quivers.inference import MCMC

from support.programs import assert_close, assert_lowerings_agree, model, source

pytestmark = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")


def repeated(line, length):
    return "\n".join(line.format(n + 1, n) for n in range(length))


def chained(step, length):
    """Programs `p0`, `p1`, …, each made from the one before."""
    return "program p0(u) : Real -> Real;  return u\n" + repeated(step, length)


def nested_blocks(depth):
    return "".join(" " * n + f"marginalize z{n} <- Bernoulli(0.5)\n" for n in range(depth)) + " " * depth


CALL = "program p{0}(u) : Real -> Real;  sample a <- p{1}(u);  "
CHAIN = "object T : FinSet; marginalize z <- Bernoulli(0.5) [over=T];  observe y : T <- Normal(prev(z, {}), 1)"
VECTOR = "object K : FinSet {}; sample a0 : K <- Normal(0, 1)\n"
AXES = [f"A{n}" for n in range(70)]
AT_LOADING = {
    "source": ("#" * 200_001, "longer than"),
    "50,000 nested calls": ("let a = " + "f(" * 50_000 + "1" + ")" * 50_000, "nested more than"),
    "signs": ("let a = " + "-" * 5000 + "1", "nested more than"),
    "blocks": (nested_blocks(200) + "let a = 1", "nested more than"),
    "declarations": (repeated("object A{} : FinSet", 1001) + "\nlet a = 1", "1,000 declarations"),
    "statements": (repeated("let a{} = 1", 2001), "2,000 statements"),
    "terms": ("let a = " + "+".join("1" * 10_001), "20,000 terms"),
    "doubled calls": (chained(CALL + "sample b <- p{1}(a);  return b", 30), "1,000 calls"),
    "doubled compositions": (chained("define p{0} = p{1} >> p{1}", 60), "1,000 calls"),
    "doubled products": (chained("define p{0} = p{1} @ p{1}", 60), "1,000 calls"),
    "deep calls": (chained(CALL + "return a", 900), "32 deep"),
    "a program that calls itself": ("program p : Unit -> Unit;  sample a <- p()", "calls itself"),
    "lookups": (VECTOR.format(3) + "data g : K\n" + repeated("let a{} = a{}[g]", 1500), "indexed more than"),
    "axes": (f"object {', '.join(AXES)} : FinSet 1; sample a : {' * '.join(AXES)} <- Normal(0, 1)", "70 axes"),
    "a square": ("object A : FinSet 1000000; sample a : A * A' <- Normal(0, 1)", "too large"),
    "a position": (VECTOR.format(3) + "let b = a0[1000000000]", "from 0 to 2"),
    "an index": ("object K : FinSet 1000000000; marginalize z : K <- Categorical(uniform);  let a = z", "too large"),
    "states": (CHAIN.format(40), "too large"),
    "lag": (CHAIN.format(10**9), "too large"),
}


def fit(text, num_samples=5, **data):
    return MCMC(num_warmup=5, num_samples=num_samples, seed=0).run(model(text), None, data)


ROWS = "object N : FinSet; sample u <- Normal(0, 1)\n"
PROCESS = ROWS + "observe y : N <- MultivariateNormal(0, exp(u - (N - N') ** 2))"
MIXTURE = ROWS + "object K : FinSet 100000; marginalize z : K <- Categorical(uniform) [over=N]\n"
MIXTURE += " observe y : N <- Normal(z * u, 1)"
TANGLE = nested_blocks(40) + f"observe y <- Normal({' + '.join(f'z{n}' for n in range(40))}, 1)"
SENSORS = "object T, S : FinSet; sample r <- Gamma(2, 1); observe y : T * S <- Poisson(r)"
IN_USE = {
    "a square sized by data": (lambda: fit(PROCESS, y=np.zeros(10**6)), "too large"),
    "rows times values": (lambda: fit(MIXTURE, y=np.zeros(10**6)), "indices summed out"),
    "indices that share a term": (lambda: fit(TANGLE, y=0), "indices summed out"),
    "values that share a segment's latents": (lambda: segment(np.ones((5, 10_000)), model(SENSORS)), "share latents"),
    "latents": (lambda: fit(VECTOR.format(10**9)), "too many to infer"),
    "draws": (lambda: fit(VECTOR.format(1000), 10**6), "too many to store"),
    "room for latents": (lambda: fit(VECTOR.format(10**7)), "not enough memory"),
    "room for draws": (lambda: fit(VECTOR.format(1000), 240_000), "not enough memory"),
    "room for statistics": (lambda: fit(ROWS, 2 * 10**8), "not enough memory"),
    "room for a let": (lambda: fit(ROWS + "let m : N = u; score s : N = x", 240, x=[0] * 10**6)["m"], "not enough"),
    "room for native code": (lambda: fit(PROCESS, y=np.zeros(30_000)), "not enough memory"),
    "room for torch": (lambda: model(PROCESS).log_joint(None, {"u": 0, "y": np.zeros(30_000)}), "not enough memory"),
    "room for simulation": (lambda: model(VECTOR.format(1000)).simulate(None, (10**6,)), "not enough memory"),
    "room for a param": (lambda: model("object K : FinSet 1000000000; param a : K = 1"), "not enough memory"),
}


@pytest.fixture
def eight_gigabytes():
    """As `ulimit -v` would allow, beyond what earlier tests have left mapped."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    cap = 8 * 10**9 + int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (cap if before[0] < 0 else min(cap, before[0]), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("name", AT_LOADING)
def test_refused_at_loading(name):
    text, message = AT_LOADING[name]
    with pytest.raises(QuiversError, match=message) as caught:
        loads(source(text))
    assert max(map(len, str(caught.value).splitlines())) < 500


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
@pytest.mark.parametrize("name", IN_USE)
def test_refused_in_use(name, eight_gigabytes):
    action, message = IN_USE[name]
    with pytest.raises(QuiversError, match=message):
        action()


def test_only_the_first_errors_are_listed():
    with pytest.raises(QuiversError) as caught:
        model(repeated("let a{} = nothing(1)", 500))
    assert len(re.findall("no function", str(caught.value))) == 50


def test_long_chains_are_not_deep():
    morphism = model("observe y <- Normal(" + " + ".join(["x"] * 1500) + ", 1)")
    assert morphism.log_joint(None, {"x": 0.0, "y": 0.0}).isfinite()


def test_nested_comparisons_do_not_multiply():
    morphism = model("score s = " + "0 < (" * 40 + "x" + ") <= 1" * 40)
    assert [morphism.log_joint(None, {"x": x}) for x in (0.5, 2)] == [1, 0]


def test_each_recurrence_is_computed_once():
    lines = (f"let a{n + 2} : K = 0 then 0.4 * (a{n + 1} + a{n}) + prev(a{n + 2}) / 9" for n in range(30))
    assert_lowerings_agree(model(VECTOR.format(3) + "\n".join(["let a1 = a0", *lines, "score s = a31"])).bind(None, {}))


def test_recurrences_in_a_row_are_not_deep():
    text = "object K : FinSet 2; data a0 : K\n" + repeated("let a{0} : K = 1 then a{1} + prev(a{0})", 300)
    assert_close(model(text + "\nscore s = a300").log_joint(None, {"a0": [0, 0]}), 301)
