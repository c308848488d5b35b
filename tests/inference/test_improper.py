"""Improper posteriors are named, and their proper twins never are. Which is which is known in closed form."""

import numpy as np
import pytest

from quivers.inference import NUTSKernel
from quivers.inference.improper import improper
from quivers.inference.pathfinder import pathfinder
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.inference.starts import choose_starts

from support.programs import model

RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.uniform(-2, 2, 30), RANDOM.normal(size=30)
GROUP = np.arange(30) % 3
SCALE = "sample s <- Flat() [low=0]"
LINE = "sample a <- Flat(); sample b <- Flat()"
LOGISTIC = f"{LINE}; observe y : Row <- Bernoulli(logits=a + b * x)"
PLANE = f"{LINE}; sample c <- Flat(); {SCALE}; observe y : Row <- Normal(a + b * x + c * w, s)"
CENTRED = "sample u : Row <- Normal(m, s); observe y : Row <- Normal(u, 1)"
NON_CENTRED = "sample z : Row <- Normal(0, 1); observe y : Row <- Normal(m + s * z, 1)"
CONSTANT = "sample m <- Normal(0, 5); sample s <- HalfNormal(1); observe y : Row <- Normal(m, s)"
MIXTURE = """object K : FinSet 2; sample m : K <- {}; marginalize z : K <- Categorical([0.5, 0.5]) [over=Row]
    observe y : Row <- Normal(m[z], 1)"""
SHIFTED = f"object G : FinSet 3; {LINE}; sample u : G <- Normal(b, 1); observe y : Row <- Normal(a + u[g], 1)"
DUMMIES = f"{LINE}; sample c <- Flat(); observe y : Row <- Bernoulli(logits=a + b * (g == 1) + c * (g == 2))"

IMPROPER = {
    "empty component": ("m", MIXTURE.format("Flat()"), {"y": NOISE + 6 * (X > 0)}),
    "separation": ("ab", LOGISTIC, {"x": X, "y": X > 0.7}),
    "separated baseline": ("abc", DUMMIES, {"g": GROUP, "y": (GROUP == 0) | (NOISE > 0)}),
    "collinear": ("abc", PLANE, {"x": X, "w": 100 + 0.3 * X, "y": X + NOISE}),
    "two intercepts": ("ab", SHIFTED, {"g": GROUP, "y": NOISE}),
    "one empty cell of many": (
        "u",
        "sample u : Row <- Flat(); observe y : Row <- Poisson(exp(u))",
        {"y": 3.0 * (np.arange(100) != 83)},
    ),
    "intercept and a long walk": (
        "af",
        "sample a <- Flat(); sample f : Row <- Flat() then Normal(prev(f), 1); observe y : Row <- Normal(a + f, 1)",
        {"y": np.tile(NOISE, 5)},
    ),
    "two groups": ("s", f"sample m <- Flat(); {SCALE}; {CENTRED}", {"y": [1.0, 4.0]}),
    "two groups, non-centred": ("s", f"sample m <- Flat(); {SCALE}; {NON_CENTRED}", {"y": [1.0, 4.0]}),
    "reciprocal prior": ("s", f"sample m <- Flat(); {SCALE}; score p = -log(s); {CENTRED}", {"y": 2 + NOISE[:6]}),
    "equal values": ("s", CONSTANT, {"y": [3.0] * 5}),
    "Haldane's prior": (
        "p",
        "sample p <- Flat() [low=0, high=1]; score h = -log(p) - log1p(-p); observe y : Row <- Bernoulli(p)",
        {"y": [0.0] * 5},
    ),
    "harmonic tail": ("a", "sample a <- Flat(); score p = -0.5 * log1p(a * a)", {}),
    "score beats prior": ("a", "sample a <- Cauchy(0, 1); score p = softplus(a)", {}),
}
PROPER = {
    "held component": (MIXTURE.format("Normal(0, 1e9)"), {"y": NOISE + 6 * (X > 0)}),
    "overlap": (LOGISTIC, {"x": X, "y": (X > 0.7) ^ (X.argmax() == np.arange(30))}),
    "nearly collinear": (PLANE, {"x": X, "w": X + 1e-8 * NOISE[::-1], "y": X + NOISE}),
    "huge units": (PLANE, {"x": X, "w": X * X, "y": 1e30 * (X + NOISE)}),
    "three groups": (f"sample m <- Flat(); {SCALE}; {CENTRED}", {"y": [1.0, 4.0, 2.0]}),
    "three groups, non-centred": (f"sample m <- Flat(); {SCALE}; {NON_CENTRED}", {"y": [1.0, 4.0, 2.0]}),
    "two groups, wide mean": (f"sample m <- Normal(0, 1e8); {SCALE}; {NON_CENTRED}", {"y": [1.0, 4.0]}),
    "vague gamma": (f"sample m <- Flat(); sample s <- Gamma(0.001, 0.001); {CENTRED}", {"y": 2 + NOISE[:6] / 9}),
    "nearly equal values": (CONSTANT, {"y": 3 + 1e-10 * NOISE[:5]}),
    "heavy tail": ("sample a <- Flat(); score p = -0.505 * log1p(a * a)", {}),
    "lost digits": (f"{SCALE}; score p = lgamma(s + 1) - lgamma(s + 4)", {}),
}


def positions(text, data):
    """The posterior, where some optimisers end, and where a short warm-up does."""
    arrays = {name: np.array(values, float) for name, values in data.items()}
    plain = Posterior.of(model("object Row : FinSet\n" * bool(data) + text).bind(None, arrays), "auto")
    chains = Workers(1).sample(plain, NUTSKernel(max_tree_depth=6), choose_starts(plain, 2, 0), 100, 10, 0)
    return plain, pathfinder(plain, 4, 0).ends, chains.positions


@pytest.mark.parametrize("name", IMPROPER)
def test_an_improper_posterior_is_named(name):
    latents, text, data = IMPROPER[name]
    plain, *sources = positions(text, data)
    for found in (improper(plain, each) for each in sources):
        assert found and found.latent in latents and f"`{found.latent}` run off" in found.warning


@pytest.mark.parametrize("name", PROPER)
def test_a_proper_posterior_is_not(name):
    plain, *sources = positions(*PROPER[name])
    anywhere = [scale * RANDOM.normal(size=(1, plain.dimension)) for scale in (1, 1, 20, 20, 20, 200)]
    assert [improper(plain, each) for each in (*sources, *anywhere)] == [None] * 8


def test_proper_priors_cost_no_evaluation(monkeypatch):
    plain, _, draws = positions(CONSTANT, {"y": NOISE})
    monkeypatch.setattr(plain, "evaluate", None)
    assert improper(plain, draws) is None
