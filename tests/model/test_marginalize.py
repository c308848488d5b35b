"""Every form of `marginalize` against brute-force enumeration: in density, probabilities and draws."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import special, stats

from quivers.results.draws import Draws

from support.families import assert_mean
from support.programs import assert_close, assert_density, assert_lowerings_agree, model, normal, tensor

Y, G = [0.3, -1.2, 2.0, 0.7], [1, 0, 1, 1]
W, P = np.array([0.3, 0.7]), np.array([[0.8, 0.2], [0.4, 0.6]])
Q = np.array([P, P[::-1] ** 2 / (P[::-1] ** 2).sum(1, keepdims=True)])
DATA = {"y": Y, "g": G, "w": W, "P": P, "Q": Q, "v": [0.5, -0.5], "Y": np.reshape(Y, (2, 2))}
HEADER = """object N : FinSet 4; object G, K, J : FinSet 2; data w : K; data P : K * K'; data Q : J * K * K'
sample m <- Normal(0, 1)
"""
ROW, CHAIN = "marginalize z : K <- Categorical(w) [over=N]", "marginalize z : K <- Categorical(w then P[prev(z)])"


def chain(z, first=W):
    return first[z[0]] * P[z[:-1], z[1:]].prod()


# The statements, each index's shape, and the prior probability and the mean of `y` (less `m`) given the indices.
FORMS = {
    "shared": ("marginalize z : K <- Categorical(w)\n observe y : N <- Normal(m + z, 1)", [()], lambda z: (W[z], z)),
    "per row": (f"{ROW}\n observe y : N <- Normal(m + z, 1)", [4], lambda z: (W[z].prod(), z)),
    "unnormalised logits": (
        "marginalize z : K <- Categorical(logits=log(w) + 3) [over=N]\n observe y : N <- Normal(m + z, 1)",
        [4],
        lambda z: (W[z].prod(), z),
    ),
    "Bernoulli": (
        "marginalize z <- Bernoulli(0.7) [over=N]\n observe y : N <- Normal(where(z, m + 1, m), 1)",
        [4],
        lambda z: (W[z].prod(), z),
    ),
    "Bernoulli into an object": (
        "marginalize z : K <- Bernoulli(0.7) [over=N]\n observe y : N <- Normal(m + w[z], 1)",
        [4],
        lambda z: (W[z].prod(), W[z]),
    ),
    "per group": (
        "marginalize z : K <- Categorical(w) [over=G]\n observe y : N <- Normal(m + w[z[g]], 1)",
        [2],
        lambda z: (W[z].prod(), W[z[G]]),
    ),
    "per group, through a let": (
        "marginalize z : K <- Categorical(w) [over=G]\n let a = m + w[z]\n observe y : N <- Normal(a[g], 1)",
        [2],
        lambda z: (W[z].prod(), W[z[G]]),
    ),
    "via": (
        "marginalize z : K <- Categorical(w) [over=G]\n observe y : N <- Normal(m + w[z], 1) [via=g]",
        [2],
        lambda z: (W[z].prod(), W[z[G]]),
    ),
    "per row of a grid": (
        "marginalize z : K <- Categorical(w) [over=G]\n observe Y : G * J <- Normal(m + z, 1)",
        [2],
        lambda z: (W[z].prod(), z.repeat(2)),
    ),
    "per cell": (
        "marginalize z : K <- Categorical(w) [over=J * G]\n observe Y : G * J <- Normal(m + z, 1)",
        [(2, 2)],
        lambda z: (W[z].prod(), z.T.ravel()),
    ),
    "over an axis of the body": (
        "marginalize z : G <- Categorical(uniform)\n observe Y : G * J <- Normal(m + (G >= z), 1)",
        [()],
        lambda z: (0.5, (np.arange(2) >= z).repeat(2)),
    ),
    "over its own range": (
        "marginalize z : K <- Categorical(w) [over=K]\n observe Y : K * J <- Normal(m + z, 1)",
        [2],
        lambda z: (W[z].prod(), z.repeat(2)),
    ),
    "Markov": (f"{CHAIN} [over=N]\n observe y : N <- Normal(m + z, 1)", [4], lambda z: (chain(z), z)),
    "Markov, by Bernoulli": (
        "marginalize z <- Bernoulli(0.7 then 0.2 + 0.4 * prev(z)) [over=N]\n observe y : N <- Normal(m + z, 1)",
        [4],
        lambda z: (chain(z), z),
    ),
    "emission that reads prev": (
        f"{ROW}\n observe y : N <- Normal(m + z + (0 then 2 * prev(z) * prev(y)), 1)",
        [4],
        lambda z: (W[z].prod(), z + np.append(0, 2 * z[:-1] * Y[:-1])),
    ),
    "second order": (
        "marginalize z : K <- Categorical(w then w then P[abs(prev(z) - prev(z, 2))]) [over=N]\n"
        " observe y : N <- Normal(m + z, 1)",
        [4],
        lambda z: (W[z[:2]].prod() * P[abs(z[1:3] - z[:2]), z[2:]].prod(), z),
    ),
    "panel": (
        f"{CHAIN} [over=N, by=g]\n observe y : N <- Normal(m + z, 1)",
        [4],
        lambda z: (chain(z[[0, 2, 3]]) * W[z[1]], z),
    ),
    "wide panel": (
        f"{CHAIN} [over=G * J]\n observe Y : G * J <- Normal(m + z, 1)",
        [(2, 2)],
        lambda z: (chain(z[0]) * chain(z[1]), z.ravel()),
    ),
    "chain read by groups": (
        f"{CHAIN} [over=G]\n observe y : N <- Normal(m + z[g], 1)",
        [2],
        lambda z: (chain(z), z[G]),
    ),
    "factorial": (
        f"{CHAIN} [over=N]\n marginalize u : K <- Categorical(uniform then P[prev(u)]) [over=N]\n"
        "  observe y : N <- Normal(m + z - 2 * u, 1)",
        [4, 4],
        lambda z, u: (chain(z) * chain(u, [0.5, 0.5]), z - 2 * u),
    ),
    "row in shared": (
        "marginalize z : K <- Categorical(w)\n marginalize u : K <- Categorical(P[z]) [over=N]\n"
        "  observe y : N <- Normal(m + z - 2 * u, 1)",
        [(), 4],
        lambda z, u: (W[z] * P[z, u].prod(), z - 2 * u),
    ),
    "shared in row": (
        f"{ROW}\n marginalize u : K <- Categorical(w)\n  observe y : N <- Normal(m + z - 2 * u, 1)",
        [4, ()],
        lambda z, u: (W[z].prod() * W[u], z - 2 * u),
    ),
    "shared in shared": (
        "marginalize z : K <- Categorical(w)\n marginalize u : K <- Categorical(P[z])\n"
        "  observe y : N <- Normal(m + z - 2 * u, 1)",
        [(), ()],
        lambda z, u: (W[z] * P[z, u], z - 2 * u),
    ),
    "row in group": (
        "marginalize z : K <- Categorical(w) [over=G]\n marginalize u : K <- Categorical(P[z[g]]) [over=N]\n"
        "  observe y : N <- Normal(m + z[g] - 2 * u, 1)",
        [2, 4],
        lambda z, u: (W[z].prod() * P[z[G], u].prod(), z[G] - 2 * u),
    ),
    "row in group, by via": (
        "marginalize z : K <- Categorical(w) [over=G]\n marginalize u : K <- Categorical(w) [over=N]\n"
        "  observe y : N <- Normal(m + z - 2 * u, 1) [via=g]",
        [2, 4],
        lambda z, u: (W[z].prod() * W[u].prod(), z[G] - 2 * u),
    ),
    "group in row": (
        f"{ROW}\n marginalize u : K <- Categorical(w) [over=G]\n  observe y : N <- Normal(m + z - 2 * u[g], 1)",
        [4, 2],
        lambda z, u: (W[z].prod() * W[u].prod(), z - 2 * u[G]),
    ),
    "cell in row": (
        "marginalize z : K <- Categorical(w) [over=G]\n marginalize u : K <- Categorical(P[z]) [over=G * J]\n"
        "  observe Y : G * J <- Normal(m + z - 2 * u, 1)",
        [2, (2, 2)],
        lambda z, u: (W[z].prod() * P[z[:, None], u].prod(), (z[:, None] - 2 * u).ravel()),
    ),
    "row in cell": (
        "marginalize z : K <- Categorical(w) [over=G * J]\n marginalize u : K <- Categorical(w) [over=G]\n"
        "  observe Y : G * J <- Normal(m + z - 2 * u, 1)",
        [(2, 2), 2],
        lambda z, u: (W[z].prod() * W[u].prod(), (z - 2 * u[:, None]).ravel()),
    ),
    "row in chain": (
        f"{CHAIN} [over=N]\n marginalize u : K <- Categorical(P[z]) [over=N]\n"
        "  observe y : N <- Normal(m + z - 2 * u, 1)",
        [4, 4],
        lambda z, u: (chain(z) * P[z, u].prod(), z - 2 * u),
    ),
    "chain in shared": (
        "marginalize z : J <- Categorical([0.3, 0.7])\n"
        " marginalize u : K <- Categorical(w then Q[z, prev(u)]) [over=N]\n  observe y : N <- Normal(m + u, 1)",
        [(), 4],
        lambda z, u: (W[z] * W[u[0]] * Q[z, u[:-1], u[1:]].prod(), u),
    ),
    "panel in group": (
        "marginalize z : J <- Categorical([0.3, 0.7]) [over=G]\n"
        " marginalize u : K <- Categorical(w then Q[z[g], prev(u)]) [over=N, by=g]\n"
        "  observe y : N <- Normal(m + u + z[g], 1)",
        [2, 4],
        lambda z, u: (W[z].prod() * W[u[:2]].prod() * Q[z[1], u[[0, 2]], u[2:]].prod(), u + z[G]),
    ),
    "wide panel in row": (
        "marginalize z : K <- Categorical(w) [over=G]\n"
        " marginalize u : K <- Categorical(P[z] then P[prev(u)]) [over=G * J]\n"
        "  observe Y : G * J <- Normal(m + u + z, 1)",
        [2, (2, 2)],
        lambda z, u: (W[z].prod() * chain(u[0], P[z[0]]) * chain(u[1], P[z[1]]), (u + z[:, None]).ravel()),
    ),
    "row in wide chain": (
        f"{CHAIN} [over=G]\n marginalize u : K <- Categorical(P[z]) [over=G * J]\n"
        "  observe Y : G * J <- Normal(m + u + z, 1)",
        [2, (2, 2)],
        lambda z, u: (chain(z) * P[z[:, None], u].prod(), (u + z[:, None]).ravel()),
    ),
    "recurrence in shared": (
        "marginalize z : K <- Categorical(w)\n let a : N = z then 0.5 * prev(a) + z\n"
        " observe y : N <- Normal(m + a, 1)",
        [()],
        lambda z: (W[z], z * np.array([1, 1.5, 1.75, 1.875])),
    ),
    "recurrence in group": (
        "marginalize z : K <- Categorical(w) [over=G]\n let a : N = z[g] then 0.5 * prev(a) + z[g] [by=g]\n"
        " observe y : N <- Normal(m + a, 1)",
        [2],
        lambda z: (W[z].prod(), z[G] * np.array([1, 1, 1.5, 1.75])),
    ),
    "unread": (
        "marginalize z : K <- Categorical(w) [over=G]\n observe y : N <- Normal(m, 1)",
        [2],
        lambda z: (W[z].prod(), 0),
    ),
}


def enumerated(shapes, given, m):
    """Every assignment of the indices, and its log joint density with `y`."""
    ranges = [
        np.reshape(list(itertools.product((0, 1), repeat=int(np.prod(s)))), (-1, *np.ones(s).shape)) for s in shapes
    ]
    assignments = list(itertools.product(*ranges))
    priors, means = zip(*(given(*each) for each in assignments), strict=True)
    means = tensor([np.broadcast_to(mean, 4) for mean in means])
    return assignments, tensor(priors).log() + torch.distributions.Normal(m + means, 1.0).log_prob(tensor(Y)).sum(1)


@pytest.mark.parametrize("name", FORMS)
def test_against_enumeration(name):
    text, shapes, given = FORMS[name]
    morphism = assert_density(
        HEADER + text, DATA, lambda v: normal(v.m) + enumerated(shapes, given, v.m)[1].logsumexp(0)
    )
    assignments, joint = enumerated(shapes, given, 0.4)
    posterior = joint.softmax(0).numpy()
    draws = Draws.at(morphism.bind(None, DATA), np.full((1, 3000, 1), 0.4), seed=0)
    exact = np.array([np.concatenate([np.ravel(part) for part in each]) for each in assignments])
    names = "zu"[: len(shapes)]
    assert_close(torch.cat([draws.probabilities(index)[..., 1].ravel() for index in names]), posterior @ exact)

    def assert_pairs(drawn, weights):
        flat = np.hstack([drawn[index].reshape(3000, -1) for index in names])
        expected = np.einsum("a,ai,aj->ij", weights, exact, exact)
        # Bernstein's bound, which holds for rare pairs too.
        assert (abs(flat.T @ flat / 3000 - expected) < np.sqrt(50 * expected / 3000) + 17 / 3000).all()

    assert_pairs(draws.samples, posterior)
    assert_pairs(morphism.simulate(None, 3000, DATA), np.array([given(*each)[0] for each in assignments]))


def test_a_continuous_latent_inside_the_block():
    assert_density(
        HEADER + f"{ROW}\n sample x : N <- Normal(m + z, 1)\n observe y : N <- Normal(x, 1 + z)",
        DATA,
        lambda v: (
            normal(v.m)
            + sum(
                torch.stack([math.log(W[z]) + normal(x, v.m + z) + normal(y, x, 1 + z) for z in (0, 1)]).logsumexp(0)
                for x, y in zip(v.x, v.y, strict=True)
            )
        ),
    )


def test_an_impossible_state_leaves_the_gradient_finite():
    text = """object Bird, Year : FinSet; sample phi <- Beta(1, 1); sample p <- Beta(1, 1)
marginalize alive <- Bernoulli(1 then phi * prev(alive)) [over=Bird * Year]
 observe y : Bird * Year <- Bernoulli(1 then alive * p)"""

    def truth(v):
        never = 1 - v.phi + v.phi * (1 - v.p) * (1 - v.phi * v.p)
        return (v.phi**2 * (1 - v.p) * v.p * never).log()

    assert_density(text, {"y": [[1, 0, 1], [1, 0, 0]]}, truth)


def test_missing_rows_leave_their_index_at_its_prior():
    binding = model(HEADER + FORMS["per row"][0]).bind(None, DATA | {"y": [0.3, None, 2.0, 0.7]})
    assert_lowerings_agree(binding)
    assert_close(Draws.at(binding, np.zeros((1, 1, 1)), 0).probabilities("z")[1], W)


def test_an_index_and_its_lets_can_be_returned():
    morphism = model("""object K : FinSet 2
program p : Unit -> Real * Real
 marginalize z : K <- Categorical([0.3, 0.7])
  let a = 2 * z
  observe y <- Normal(a, 1)
 return (z, a)""")
    z, a = morphism.rsample(None, (2000,))
    assert_close(a, 2 * z)
    assert_mean(z, 0.7)
    draws = Draws.at(morphism.bind(None, {"y": 1.0}), np.zeros((1, 2000, 0)), 0)
    assert_close(draws["a"], 2 * draws["z"])
    assert_mean(draws["z"][0], 0.7)


def test_the_hard_change_point_matches_its_closed_form():
    y = np.array([1, 0, 2, 1, 6, 4, 7, 5])
    binding = model("""object Step : FinSet; sample before <- Gamma(2, 1); sample after <- Gamma(2, 1)
marginalize tau : Step <- Categorical(uniform)
 observe y : Step <- Poisson(where(Step > tau, after, before))""").bind(None, {"y": y})
    rest = SimpleNamespace(shape=2 + y.sum() - y.cumsum(), rate=8 - np.arange(8))
    first = SimpleNamespace(shape=2 + y.cumsum(), rate=2 + np.arange(8))
    exact = special.softmax(sum(special.gammaln(s.shape) - s.shape * np.log(s.rate) for s in (first, rest)))
    random = np.random.default_rng(0)
    tau = random.choice(8, 20_000, p=exact)
    rates = np.stack([stats.gamma.rvs(s.shape[tau], scale=1 / s.rate[tau], random_state=random) for s in (first, rest)])
    found = Draws.at(binding, np.log(rates.T)[None].copy(), 0).probabilities("tau").numpy()
    assert (abs(found - exact) < 7 * np.sqrt(exact / 20_000)).all()
