"""Symmetries are found as people write them, and only where they hold. Relabelling changes nothing but the labels."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import quivers
from quivers.errors import ConvergenceWarning
from quivers.inference import MCMC, Draws
from quivers.inference.posterior import Posterior
from quivers.inference.relabel import Relabelling, confirmed, in_random_copies, relabel, symmetries
from quivers.model.symmetry import Expansion

from support.programs import model
from support.truth import assert_mean

RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.normal(size=(2, 24))
Y = {"y": NOISE + 6 * (X > 0.3)}
TABLE = {"y": RANDOM.normal(size=(24, 4))}
HALVES = "marginalize z : K <- Categorical(w) [over=Row]"


def mixture(size=3, location="Normal(0, 5)", weights="Dirichlet(1)"):
    return f"""object K : FinSet {size}; sample w : K <- {weights}; sample mu : K <- {location}
sample s : K <- LogNormal(0, 1); {HALVES};     observe y : Row <- Normal(mu[z], s[z])"""


SCALARS = "sample a <- Normal(0, 5); sample b <- Normal(0, 5); sample p <- Beta(2, 2)"
TWO_CLASSES = "marginalize z <- Bernoulli(p) [over=Row];     observe y : Row <- Normal(where(z, a, b), 1)"
FACTORS = """object D : FinSet 4; object K : FinSet 2; sample L : D * K <- Normal(0, 1); sample f : Row * K <- {}
observe y : Row * D <- Normal(sum({}L * f, K), 1)"""
KNOWN_WEIGHTS = """object K : FinSet 2; sample mu : K <- Normal(0, 3); let w : K = [0.5, 0.5]
marginalize z : K <- Categorical(w) [over=Row];     observe y : Row <- Normal(mu[z], 1)"""

# The program, its data and the number of copies of its posterior.
CASES = {
    "mixture": (mixture(), Y, 6),
    "seven components": (mixture(7), Y, 5040),
    "one unlike prior": (mixture(4, weights="Dirichlet([1, 5, 1, 1])"), Y, 6),
    "slightly unlike priors": (mixture(2, "Normal([0, 0.001], 5)"), Y, 1),
    "ordered": (mixture(3, "Normal(0, 5) [ordered]"), Y, 1),
    "hidden Markov": (
        """object K : FinSet 3; sample A : K * K' <- Dirichlet(1 + 4 * (K == K')); sample mu : K <- Normal(0, 5)
marginalize z : K <- Categorical(uniform then A[prev(z)]) [over=Row];     observe y : Row <- Normal(mu[z], 1)""",
        Y,
        6,
    ),
    "one special state": (
        """object K : FinSet 3; sample A : K * K' <- Dirichlet(1); sample mu : K <- Normal([0, 3, 0], 5)
marginalize z : K <- Categorical(uniform then A[prev(z)]) [over=Row];     observe y : Row <- Normal(mu[z], 1)""",
        Y,
        2,
    ),
    "multivariate": (
        f"""object D : FinSet 4; object K : FinSet 3; sample w : K <- Dirichlet(1); sample mu : K * D <- Normal(0, 5)
sample L : K * D * D' <- LKJCholesky(2); {HALVES}
    observe y : Row * D <- MultivariateNormal(mu[z], scale_tril=L[z])""",
        TABLE,
        6,
    ),
    "topics": (
        """object Doc : FinSet 3; object Word : FinSet 5; object K : FinSet 3; sample theta : Doc * K <- Dirichlet(1)
sample phi : K * Word <- Dirichlet(1); marginalize z : K <- Categorical(theta[doc]) [over=Row]
    observe y : Row <- Categorical(phi[z])""",
        {"doc": np.arange(24) % 3, "y": np.arange(24) % 5},
        6,
    ),
    "p against 1 - p": (
        mixture(2).replace("w : K <- Dirichlet(1)", "p <- Beta(2, 2)").replace("(w)", "([p, 1 - p])"),
        Y,
        2,
    ),
    "separate scalars": (f"{SCALARS}; {TWO_CLASSES}", Y, 2),
    "unlike scalars": (f"{SCALARS}; {TWO_CLASSES}".replace("Beta(2, 2)", "Beta(2, 3)"), Y, 1),
    "listed scalars": (
        f"""object K : FinSet 3; sample w : K <- Dirichlet(1); sample a <- Normal(0, 5); sample b <- Normal(0, 5)
sample c <- Normal(0, 5); {HALVES};     observe y : Row <- Normal([a, b, c][z], 1)""",
        Y,
        6,
    ),
    "log odds": (
        f"{SCALARS}; {TWO_CLASSES}".replace("Beta(2, 2)", "Normal(0, 1)").replace("(p)", "(logits=p * x)"),
        Y | {"x": X},
        2,
    ),
    "summed by hand": (
        f"""data y : Row; {SCALARS}
let first = log(p) + log_prob(Normal(a, 1), y)
score fit : Row = logaddexp(first, log1p(-p) + log_prob(Normal(b, 1), y)) [as=likelihood]""",
        Y,
        2,
    ),
    "serial factor": (
        """object D : FinSet 4; sample L : D <- Normal(0, 1); sample e : Row <- Normal(0, 1)
let f : Row = e then 0.5 * prev(f) + e; observe y : Row * D <- Normal(L * f, 1)""",
        TABLE,
        2,
    ),
    "factors": (FACTORS.format("StudentT(3, 0, 1)", ""), TABLE, 8),
    "triangular factors": (FACTORS.format("Normal(0, 1)", "(D >= K) * "), TABLE, 4),
    "shifted factors": (FACTORS.format("Normal(1, 1)", ""), TABLE, 2),
}
NO_CANDIDATES = {
    "groups with equal data": (
        "object G : FinSet 2; sample a : G <- Normal(0, 1); observe y : Row <- Normal(a[g], 1)",
        {"g": [0, 1], "y": [1.0, 1.0]},
    ),
    "equal columns": (
        "object K : FinSet 2; data x : Row * K; sample b : K <- Normal(0, 1); observe y : Row <- Normal(x @ b, 1)",
        {"x": np.ones((2, 2)), "y": [1.0, 2.0]},
    ),
    "mirrored data": ("sample a : Row <- Normal(0, 9); observe y : Row <- Cauchy(sum(a), 1)", {"y": [-5.0, 5.0]}),
    "a lone square": ("sample a <- Normal(0, 1); observe y : Row <- Normal(a * a, 1)", Y),
    "a potential": ("object K : FinSet 2; sample a : K <- Normal(0, 3); score wells = -(a * a - 4) ** 2", None),
}


def posterior(text, data, backend="torch"):
    return Posterior.of(model("object Row : FinSet\n" * bool(data) + text).bind(None, data), backend)


def scrambled(plain, found, positions):
    expansion = Expansion(plain.target)
    expanded = expansion.expand(positions)
    for symmetry in found:
        symmetry.permute(expanded, RANDOM.random((len(positions), symmetry.size)).argsort(1))
    return expansion.contract(expanded)


@pytest.mark.parametrize("name", CASES)
def test_every_copy_is_taken_to_one(name):
    text, data, copies = CASES[name]
    plain = posterior(text, data)
    positions = RANDOM.normal(size=plain.dimension) + 0.002 * RANDOM.normal(size=(80, plain.dimension))
    found = confirmed(plain, positions)
    assert math.prod(math.factorial(symmetry.size) for symmetry in found) == copies
    mixed = scrambled(plain, found, positions)
    resolved = relabel(plain, mixed)
    assert resolved.std(0).max() < 0.01
    assert np.allclose(resolved, relabel(plain, positions))
    assert np.array_equal(relabel(plain, resolved), resolved)
    before, after = (Draws.at(plain.binding, each[None], 0).log_likelihood() for each in (mixed, resolved))
    assert all(torch.allclose(before[key], after[key]) for key in before)
    assert np.allclose(plain.evaluate(resolved)[0], plain.evaluate(positions)[0])


@pytest.mark.parametrize("name", NO_CANDIDATES)
def test_a_coincidence_is_no_symmetry(name):
    assert not symmetries(posterior(*NO_CANDIDATES[name]).binding)


def test_one_position_is_reference_enough_for_the_draws_around_it():
    """The weights and scales differ by far less than they vary, so only the locations can tell the labels."""
    plain, centre = posterior(mixture(2), Y), np.array([0.001, 0.0, 6.0, 0.001, -0.001])
    draws = centre + 0.2 * RANDOM.normal(size=(200, 5))
    assert np.allclose(Relabelling(plain, centre)(scrambled(plain, confirmed(plain, draws), draws)), draws)


def test_one_mode_is_left_alone():
    product = "sample a <- Normal(0, 1); sample b <- Normal(0, 1); observe y : Row <- Normal(a * b, 9)"
    total = "object K : FinSet 2; sample a : K <- Normal(0, 1); observe y : Row <- Normal(sum(a), 9)"
    draws = RANDOM.normal(size=(4000, 2))
    for plain in (posterior(text, {"y": [0.0]}) for text in (product, total)):
        assert confirmed(plain, draws) and not Relabelling(plain, draws)


def test_a_mixture_converges_on_its_ordered_posterior():
    result = quivers.fit(model(f"object Row : FinSet; {KNOWN_WEIGHTS}"), Y)
    grid = np.linspace(-3, 9, 400)
    each = stats.norm.logpdf(Y["y"], grid[:, None])
    prior = stats.norm.logpdf(grid, 0, 3)
    density = np.logaddexp(each[:, None], each).sum(2) + prior[:, None] + prior
    weights = special.softmax(np.where(grid[:, None] < grid, density, -np.inf))
    assert result.converged
    assert_mean(result["mu"], np.array([weights.sum(1) @ grid, weights.sum(0) @ grid]))
    assert np.array_equal(result["z"].mean((0, 1)) > 0.5, X > 0.3)
    [note] = (note for note in result.notes if "relabelled" in note)
    assert "`K`" in note and "`mu` increases" in note and "overlap" not in note
    assert_mean((in_random_copies(result)["mu"].diff() > 0).double(), 0.5)


def test_overlapping_components_are_said_to_be_shaped():
    result = quivers.fit(model(f"object Row : FinSet; {KNOWN_WEIGHTS}"), {"y": NOISE / 2})
    assert result.converged and any("shapes the marginals" in note for note in result.notes)


def test_plain_chains_name_the_symmetry():
    with pytest.warns(ConvergenceWarning):
        result = MCMC(num_chains=24, num_samples=50).run(model(f"object Row : FinSet; {KNOWN_WEIGHTS}"), None, Y)
    assert not result.converged and "the labels of `K`" in result.warnings[0]


def test_a_mixture_is_calibrated():
    found = quivers.calibrate(
        model(f"object Row : FinSet; {KNOWN_WEIGHTS}"), {"y": NOISE[:6]}, replications=25, level=1e-4
    )
    assert found.passed, found
