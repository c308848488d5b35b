"""On generated programs, the native and the torch lowering agree in density and gradient."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quivers.backends.native import function
from quivers.dsl import loads

from support.lowerings import expand_verified
from support.programs import assert_lowerings_agree, source

HEADER = """object K : FinSet 3; object N : FinSet; data X : N * K; data x, g : N
sample a <- Normal(0, 1); sample b : K <- Normal(0, 1) [ordered]; sample w : K <- Dirichlet(2); score tilt = a * b * w
"""
DEFINITIONS = """function decay(t, z, rate) = sin(t) - rate * z
family Own(center)
    function log_prob(x) = center - x - 2 * softplus(center - x)
    function log_cdf(x) = -softplus(center - x)
"""
# Each form keeps moderate values moderate, so that no density overflows. Braces hold expressions on the named axis.
ANYWHERE = [
    *("{0} + {0}", "{0} - {0}", "{0} * tanh({0})", "{0} / (1 + {0} ** 2)", "sin({0})", "softplus({0})", "atan({0})"),
    *("log1p(exp({0}))", "sqrt(1 + square({0}))", "where({0} > 0.123, {0}, {0})", "logaddexp({0}, {0})", "erf({0})"),
    *("lgamma(1 + sigmoid({0}))", "normal_cdf({0})", "maximum({0}, 0.123)", "log_cdf(Logistic({0}, 2), {0})"),
]
FORMS = {
    "Real": [
        *("mean({N} + x)", "logsumexp({K} + b)", "max({K} + b)", "({K} + b)[1]", "w @ ({K} + b)", "sd({N} + x)"),
        *("logdet(4 * (K == K') + tanh(({K} + b) * w'))", "sum(sqrt(eigh(exp(-(b - b') ** 2) + (K == K'))[0]))"),
    ],
    "K": [
        *("softmax({K} + b)", "cumsum({K} + w)", "mean(X * {N}, N)", "sum([{Real}, {Real}, 1] * w, K) + b"),
        *("concat(({K} + b)[1:], {Real})", "mean((K[g] == K) * {N}, N)", "matrix_exp(tanh(b * w')) @ ({K} + w)"),
        *("cholesky(exp(-(b - b') ** 2) + (K == K')) @ ({K} + w)", "solve_lower(2 + w * w', {K} + b)"),
    ],
    "N": ["({K} + b)[g]", "X @ ({K} + w)", "cumsum(tanh({N} + x)) / 4", "logsumexp(X * {K}, K)"],
}
LEAVES = {"Real": ["a", "0.7"], "K": ["b", "w"], "N": ["x", "a * x", "b[g]"]}
STATEMENTS = [
    "let v : N = {N} then 0.5 * tanh(prev(v)) + {N}{by}; score s = -v ** 2",
    "let v : N = {N} then sin(prev(u)){by}; let u : N = 1 then prev(v) + {N}{by}; score s = -(u + v) ** 2",
    "sample v : N <- StudentT(4, {N} then prev(v), exp(tanh({N}))){by}",
    "sample v : K <- Normal({K}, 1) [low={K}]",
    "sample v : K <- MultivariateNormal({K}, exp(-(b - b') ** 2) + (K == K'))",
    "observe y : N <- Normal({N}, exp(tanh({Real})))",
    "observe y : N <- Laplace({N} + 0.3 * (0 then prev(y)), 1){by}",
    "observe y : N <- Logistic({N}, 1) [right_censored=c]",
    "observe n : N <- NegativeBinomial(mean=exp({N}), dispersion=softplus({Real}))",
    "observe n : N <- Categorical(logits=X * {K} + {N}) [low=0]",
    "observe c : N <- Bernoulli(sigmoid({N}))",
    "observe n : N <- Poisson(exp(tanh({N}))) [zero_inflated=sigmoid({N}), weights=1 + c]",
    "observe n : N <- Poisson(exp(tanh({N}))) [hurdle=sigmoid({Real})]",
    "observe y : N <- Normal({N}, 2) [interval_end=y + c]",
    "observe y : N <- SkewNormal({N}, 2, tanh({Real}))",
    "observe y : N <- Own({N}) [right_censored=c]",
    "sample v : K <- Own({K}) [low={K}]",
    "sample v : K <- Normal({K}, 1) [sum_to_zero]",
    "sample v : N <- Flat() then Normal({N} + mean(prev(v, K + 1, 0), K), 1){by}",
    "score s : N = log_prob(Own({N}), x) [as=likelihood]",
    "let v : N = ode(decay, 1, 0, sigmoid({N} + x), sigmoid({Real}), rtol=1e-12); score s = -v ** 2",
    "marginalize z : K <- Categorical(w);  observe n : N <- Poisson(exp(b[z] + {N}))",
    "marginalize z : K <- Categorical(logits=b + {K}) [over=N];  observe y : N <- Normal(b[z] + {N}, 1)",
    "marginalize z <- Bernoulli(w) [over=K];  observe y : N <- Cauchy(z[g] + {N}, 1)",
    "marginalize z <- Bernoulli(0.5 then sigmoid(prev(z) + {N})) [over=N]{by};  observe y : N <- Normal(z + {N}, 1)",
]


def filled(draw, form, depth):
    first, *rest = form.split("{")
    for part in rest:
        axis, after = part.split("}")
        first += expression(draw, axis, depth) + after
    return first


def expression(draw, axis, depth):
    if not depth:
        return f"({draw(st.sampled_from(LEAVES[axis]))})"
    form = draw(st.sampled_from(FORMS[axis]) | st.sampled_from(ANYWHERE)).replace("{0}", f"{{{axis}}}")
    return f"({filled(draw, form, draw(st.integers(0, depth - 1)))})"


@st.composite
def programs(draw):
    form = draw(st.sampled_from(STATEMENTS)).replace("{by}", draw(st.sampled_from(["", " [by=g]"])))
    return HEADER + filled(draw, form, 2)


@pytest.fixture(scope="module", autouse=True)
def verified_graphs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function, "expand_for_emitter", expand_verified)
        yield


@settings(max_examples=settings().max_examples // 3)
@given(programs(), st.sampled_from([2, 5, 8, 19]), st.booleans())
def test_lowerings_agree(text, rows, has_gap):
    random = np.random.default_rng(rows)
    data = {name: random.normal(size=rows) for name in "xy"} | {name: random.integers(0, 3, rows) for name in "gn"}
    data |= {"X": random.normal(size=(rows, 3)), "c": random.integers(0, 2, rows)}
    data["y"][1] = np.nan if has_gap else 0.5
    assert_lowerings_agree(loads(DEFINITIONS + source(text)).morphism.bind(None, data))
