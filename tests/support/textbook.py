"""Textbook models, spelt as a statistician would, against densities written by hand."""

import math

import numpy as np
import torch

from support.programs import log_prob, normal, tensor, unrolled

RANDOM = np.random.default_rng(0)
Y, T, X = RANDOM.normal(size=6), RANDOM.normal(size=6), RANDOM.normal(size=(6, 2))
G, H, BITS, COUNTS = [0, 2, 1, 1, 0, 2], [1, 0, 0, 1, 1, 0], [1, 0, 0, 1, 1, 1], [3, 0, 1, 4, 0, 2]
GRID, U, PAIRS = RANDOM.integers(0, 2, (3, 4)), RANDOM.normal(size=3), RANDOM.normal(size=(6, 2))
EYE = torch.eye(6, dtype=torch.float64)


def arma(v):
    step = lambda t, e: v.y[t] - v.mu - v.phi * v.y[t - 1] - v.theta * e[-1]  # noqa: E731
    return normal(torch.stack([v.mu, v.phi, v.theta])) + normal(unrolled([v.y[0] - v.mu], step, 6))


def lotka_volterra(v):
    def step(t, rows):
        prey, predator = rows[-1]
        return rows[-1] + 0.1 * torch.stack([(v.a - predator) * prey, (prey - v.a) * predator])

    return normal(v.a) + normal(v.start) + normal(v.y, unrolled([v.start], step, 6).T)


def dogs(v):
    shocks = v.y.cumsum(1) - v.y
    return normal(v.b) + log_prob("Bernoulli", v.y, logits=v.b[0] * shocks + v.b[1] * (torch.arange(4) - shocks))


def occupancy(v):
    seen = log_prob_rows(v.y, v.p) + v.psi.log()
    return torch.where(v.y.sum(1) > 0, seen, torch.logaddexp(seen, (1 - v.psi).log())).sum()


def log_prob_rows(y, p):
    return (y * p.log() + (1 - y) * (1 - p).log()).sum(-1)


def gp(v):
    return v.a**2 * torch.exp(-0.5 * (v.x[:, None] - v.x) ** 2) + 0.5 * EYE


def slopes(v):
    b = (v.tau[:, None] * v.L @ v.z).T
    prior = torch.distributions.LKJCholesky(2, tensor(2.0)).log_prob(v.L) + log_prob("HalfNormal", v.tau, 1)
    return prior + normal(v.z) + normal(v.y, (b[G] * v.X).sum(1))


def centred_slopes(v):
    prior = torch.distributions.LKJCholesky(2, tensor(2.0)).log_prob(v.L) + log_prob("HalfNormal", v.tau, 1)
    prior = prior + log_prob("MultivariateNormal", v.b, [0, 0], scale_tril=v.tau[:, None] * v.L)
    return prior + normal(v.y, v.b[G, 0] + v.b[G, 1] * v.x)


ARMA = "object T : FinSet; sample mu <- Normal(0, 1); sample phi <- Normal(0, 1); sample theta <- Normal(0, 1)\n"
SLOPES = (
    "object N, J : FinSet; object K : FinSet 2; sample L : K * K' <- LKJCholesky(2)\nsample tau : K <- HalfNormal(1)\n"
)
CENTRED = "\nobserve y : N <- Normal(b[g, 0] + b[g, 1] * x, 1)"
GP = "object N : FinSet; sample a <- Normal(0, 1); let C = a ** 2 * exp(-0.5 * (x - x') ** 2) + 0.5 * (N == N')\n"
PREY = "object S : FinSet 2; object T : FinSet; sample a <- Normal(0, 1); sample start : S <- Normal(0, 1)\n"
DOGS = "object Dog, Trial : FinSet; object K : FinSet 2; sample b : K <- Normal(0, 1)\n"
SHOCKS = "\nobserve y : Dog * Trial <- Bernoulli(logits=b[0] * shocks + b[1] * (Trial - shocks))"
SITES = "object Site, Visit : FinSet; sample psi <- Beta(1, 1); sample p <- Beta(1, 1)\n"

MODELS = {
    "ARMA by its mean": (
        ARMA + "let nu : T = mu then mu + phi * prev(y) + theta * prev(y - nu); observe y : T <- Normal(nu, 1)",
        {"y": Y},
        arma,
    ),
    "ARMA by its errors": (
        ARMA + "let e : T = y - (mu then mu + phi * prev(y) + theta * prev(e))\n"
        "observe y : T <- Normal(mu then mu + phi * prev(y) + theta * prev(e), 1)",
        {"y": Y},
        arma,
    ),
    "ARMA with its errors below": (
        ARMA + "let nu : T = mu then mu + phi * prev(y) + theta * prev(e)\n"
        "observe y : T <- Normal(nu, 1); let e : T = y - nu",
        {"y": Y},
        arma,
    ),
    "ARMA by a score": (
        ARMA + "let e : T = y - mu then y - mu - phi * prev(y) - theta * prev(e)\n"
        "score fit = sum(-0.5 * e ** 2 - 0.5 * log(2 * pi()))",
        {"y": Y},
        arma,
    ),
    "AR(2)": (
        "object T : FinSet; object Lag : FinSet 2; sample b : Lag <- Normal(0, 1)\n"
        "observe y : T <- Normal(b[0] * prev(y) + b[1] * prev(y, 2), 1)",
        {"y": Y},
        lambda v: normal(v.b) + normal(v.y[2:], v.b[0] * v.y[1:-1] + v.b[1] * v.y[:-2]),
    ),
    "AR(2) by a list": (
        "object T : FinSet; object Lag : FinSet 2; sample b : Lag <- Normal(0, 1)\n"
        "observe y : T <- Normal(sum(b * [prev(y), prev(y, 2)], Lag) + 0 * (b @ [prev(y), prev(y, 2)]), 1)",
        {"y": Y},
        lambda v: normal(v.b) + normal(v.y[2:], v.b[0] * v.y[1:-1] + v.b[1] * v.y[:-2]),
    ),
    "AR(1) by a let": (
        "object T : FinSet; sample b <- Normal(0, 1); let m : T = 0 then b * prev(y); observe y : T <- Normal(m, 1)",
        {"y": Y},
        lambda v: normal(v.b) + normal(v.y[0]) + normal(v.y[1:], v.b * v.y[:-1]),
    ),
    "VAR(1)": (
        "object K : FinSet 2; object T : FinSet; sample A : K * K' <- Normal(0, 1)\n"
        "observe y : K * T <- Normal(A @ prev(y), 1)",
        {"y": PAIRS.T},
        lambda v: normal(v.A) + normal(v.y[:, 1:], v.A @ v.y[:, :-1]),
    ),
    "VAR(1) with correlated errors": (
        "object K : FinSet 2; object T : FinSet; sample A : K * K' <- Normal(0, 1)\n"
        "observe y : T * K <- MultivariateNormal(A @ prev(y), 0.5 + (K == K'))",
        {"y": PAIRS},
        lambda v: normal(v.A) + log_prob("MultivariateNormal", v.y[1:], v.y[:-1] @ v.A.T, 0.5 + np.eye(2)),
    ),
    "stochastic volatility": (
        "object T : FinSet; sample phi <- Uniform(-1, 1)\n"
        "sample h : T <- Normal(0 then phi * prev(h), 1 / sqrt(1 - phi ** 2) then 1)\n"
        "observe y : T <- Normal(0, exp(h / 2))",
        {"y": Y},
        lambda v: (
            normal(v.h[0], 0, (1 - v.phi**2) ** -0.5)
            + normal(v.h[1:], v.phi * v.h[:-1])
            + normal(v.y, 0, (v.h / 2).exp())
            - math.log(2)
        ),
    ),
    "local linear trend": (
        "object T : FinSet; sample slope : T <- Normal(0 then prev(slope), 1)\n"
        "sample level : T <- Normal(0 then prev(level + slope), 1); observe y : T <- Normal(level, 1)",
        {"y": Y},
        lambda v: (
            normal(v.slope.diff(prepend=tensor([0])))
            + normal(v.level[0])
            + normal(v.level.diff(), v.slope[:-1])
            + normal(v.y, v.level)
        ),
    ),
    "Lotka-Volterra by a list": (
        PREY + "let z : S * T = start then prev(z) + 0.1 * prev(z) * [a - prev(z)[1], prev(z[0]) - a]\n"
        "observe y : S * T <- Normal(z, 1)",
        {"y": PAIRS.T},
        lotka_volterra,
    ),
    "Lotka-Volterra by where": (
        PREY + "let z : S * T = start then prev(z + 0.1 * z * where(S == 0, a - z[1], z[0] - a))\n"
        "observe y : S * T <- Normal(z, 1)",
        {"y": PAIRS.T},
        lotka_volterra,
    ),
    "dogs by prev": (DOGS + "let shocks : Dog * Trial = 0 then prev(shocks) + prev(y)" + SHOCKS, {"y": GRID}, dogs),
    "dogs by cumsum": (DOGS + "let shocks : Dog * Trial = 0 then prev(cumsum(y, Trial))" + SHOCKS, {"y": GRID}, dogs),
    "occupancy": (
        SITES + "marginalize z <- Bernoulli(psi) [over=Site]\n    observe y : Site * Visit <- Bernoulli(z * p)",
        {"y": np.vstack([GRID, np.zeros(4)])},
        occupancy,
    ),
    "capture-recapture": (
        SITES + "marginalize z <- Bernoulli(psi) [over=Site]\n    observe n : Site <- Binomial(4, z * p)",
        {"n": [0, 4, 0], "y": [[0] * 4, [1] * 4, [0] * 4]},
        occupancy,
    ),
    "N-mixture": (
        "object Site, Visit : FinSet; object Count : FinSet 40; sample p <- Beta(1, 1)\n"
        "marginalize n : Count <- Poisson(2) [over=Site]\n    observe y : Site * Visit <- Binomial(n, p)",
        {"y": [[1, 3], [0, 0]]},
        lambda v: sum(
            torch.stack(
                [log_prob("Poisson", n, 2) + log_prob("Binomial", y, n, v.p) for n in range(int(y.max()), 40)]
            ).logsumexp(0)
            for y in v.y
        ),
    ),
    "topics": (
        "object Doc, Token : FinSet; object Word : FinSet 3; object Topic : FinSet 2\n"
        "sample theta : Doc * Topic <- Dirichlet(1); sample phi : Topic * Word <- Dirichlet(1)\n"
        "marginalize z : Topic <- Categorical(theta[doc]) [over=Token]\n    observe w : Token <- Categorical(phi[z])",
        {"doc": H, "w": G},
        lambda v: 2 * math.log(2) + (v.theta @ v.phi)[H, G].log().sum(),
    ),
    "item response, long": (
        "object N, Item, Person : FinSet; sample a : Item <- LogNormal(0, 1); sample b : Item <- Normal(0, 1)\n"
        "sample theta : Person <- Normal(0, 1); observe y : N <- Bernoulli(logits=a[i] * (theta[j] - b[i]))",
        {"i": G, "j": H, "y": BITS},
        lambda v: (
            log_prob("LogNormal", v.a, 0, 1)
            + normal(torch.cat([v.b, v.theta]))
            + log_prob("Bernoulli", v.y, logits=v.a[G] * (v.theta[H] - v.b[G]))
        ),
    ),
    "item response, wide": (
        "object Person, Item : FinSet; sample b : Item <- Normal(0, 1); sample theta : Person <- Normal(0, 1)\n"
        "observe y : Item * Person <- Bernoulli(sigmoid(theta - (b - mean(b))))",
        {"y": GRID},
        lambda v: (
            normal(v.b) + normal(v.theta) + log_prob("Bernoulli", v.y, logits=v.theta - (v.b - v.b.mean())[:, None])
        ),
    ),
    "radon with a county predictor": (
        "object Home, County : FinSet; sample c <- Normal(0, 1); sample a : County <- Normal(c * u, 1)\n"
        "observe y : Home <- Normal(a[g] + u[g] * x, 1)",
        {"u": U, "g": G, "x": T, "y": Y},
        lambda v: normal(v.c) + normal(v.a, v.c * v.u) + normal(v.y, v.a[G] + v.u[G] * v.x),
    ),
    "radon with the predictor in a let": (
        "object Home, County : FinSet; sample z : County <- Normal(0, 1); let a = 0.3 * u + z; let m = a[g] + x\n"
        "observe y : Home <- Normal(m + u[g], 1)",
        {"u": U, "g": G, "x": T, "y": Y},
        lambda v: normal(v.z) + normal(v.y, (1.3 * v.u + v.z)[G] + v.x),
    ),
    "three levels": (
        "object N, Class, School : FinSet; sample s : School <- Normal(0, 1)\n"
        "sample c : Class <- Normal(s[school], 1); observe y : N <- Normal(c[g] + s[school[g]], 1)",
        {"school": [0, 1, 1], "g": G, "y": Y},
        lambda v: normal(v.s) + normal(v.c, v.s[[0, 1, 1]]) + normal(v.y, (v.c + v.s[[0, 1, 1]])[G]),
    ),
    "GP regression": (
        GP + "observe y : N <- MultivariateNormal(0, C)",
        {"x": T, "y": Y},
        lambda v: normal(v.a) + log_prob("MultivariateNormal", v.y, 0 * v.y, gp(v)),
    ),
    "GP by its factor": (
        GP + "observe y : N <- MultivariateNormal(a * x, scale_tril=cholesky(C))",
        {"x": T, "y": Y},
        lambda v: normal(v.a) + log_prob("MultivariateNormal", v.y, v.a * v.x, gp(v)),
    ),
    "GP on several inputs": (
        "object N, D : FinSet; data X : N * D; sample a <- Normal(0, 1)\n"
        "observe y : N <- MultivariateNormal(a, exp(-sum((X - X[N']) ** 2, D)) + (N == N'))",
        {"X": X, "y": Y},
        lambda v: (
            normal(v.a)
            + log_prob("MultivariateNormal", v.y, v.a + 0 * v.y, (-((v.X[:, None] - v.X) ** 2).sum(2)).exp() + EYE)
        ),
    ),
    "varying slopes": (
        SLOPES + "sample z : K * J <- Normal(0, 1); let b : J * K = tau * (L @ z)\n"
        "observe y : N <- Normal(sum(X * b[g], K), 1)",
        {"X": X, "g": G, "y": Y},
        slopes,
    ),
    "varying slopes by a product": (
        SLOPES
        + "sample z : K * J <- Normal(0, 1); let b : J * K = (tau * L) @ z; observe y : N <- Normal(X @ b[g], 1)",
        {"X": X, "g": G, "y": Y},
        slopes,
    ),
    "centred slopes": (
        SLOPES + "sample b : J * K <- MultivariateNormal(0, scale_tril=tau * L)" + CENTRED,
        {"x": T, "g": G, "y": Y},
        centred_slopes,
    ),
    "centred slopes by their covariance": (
        SLOPES + "let S = tau * tau' * (L @ L'); sample b : J * K <- MultivariateNormal([0, 0], S)" + CENTRED,
        {"x": T, "g": G, "y": Y},
        centred_slopes,
    ),
    "Dirichlet-multinomial": (
        "object N, K : FinSet; sample a : K <- Gamma(2, 1); sample p : N * K <- Dirichlet(a)\n"
        "observe y : N * K <- Multinomial(sum(y, K), p)",
        {"y": GRID + 1},
        lambda v: (
            log_prob("Gamma", v.a, 2, 1)
            + log_prob("Dirichlet", v.p, v.a)
            + torch.distributions.Multinomial(1, v.p, validate_args=False).log_prob(v.y).sum()
        ),
    ),
    "softmax regression": (
        "object N, D : FinSet; object K : FinSet 3; sample W : D * K <- Normal(0, 1)\n"
        "observe y : N <- Categorical(softmax(X @ W, K))",
        {"X": X, "y": G},
        lambda v: normal(v.W) + log_prob("Categorical", v.y, logits=v.X @ v.W),
    ),
    "ordinal regression": (
        "object N : FinSet; object Cut : FinSet 2; sample c : Cut <- Normal(0, 1) [ordered]\n"
        "observe y : N <- OrderedLogistic(x, c)",
        {"x": T, "y": G},
        lambda v: (
            normal(v.c)
            + math.log(2)
            + (torch.cat([tensor([-99]), v.c, tensor([99])]) - v.x[:, None]).sigmoid().diff()[range(6), G].log().sum()
        ),
    ),
    "Bradley-Terry": (
        "object Game, Team : FinSet; sample s : Team <- Normal(0, 1)\n"
        "observe y : Game <- Bernoulli(logits=s[home] - s[away])",
        {"home": list("acbbac"), "away": list("baabba"), "y": BITS},
        lambda v: normal(v.s) + log_prob("Bernoulli", v.y, logits=v.s[G] - v.s[H]),
    ),
    "intrinsic autoregression": (
        "object Area, Edge : FinSet; sample phi : Area <- Normal(0, 1)\n"
        "score smooth = -0.5 * sum((phi[i] - phi[j]) ** 2); observe y : Area <- Poisson(exposure * exp(phi))",
        {"i": [0, 1, 4], "j": [1, 2, 5], "y": COUNTS, "exposure": np.exp(T)},
        lambda v: (
            normal(v.phi)
            - 0.5 * (v.phi[[0, 1, 4]] - v.phi[[1, 2, 5]]).square().sum()
            + log_prob("Poisson", v.y, v.exposure * v.phi.exp())
        ),
    ),
    "rats": (
        "object Rat, Week : FinSet; data x : Week; sample b : Rat <- Normal(0, 1)\n"
        "observe y : Rat * Week <- Normal(b * (x - mean(x)), 1)",
        {"x": T[:4], "y": GRID},
        lambda v: normal(v.b) + normal(v.y, v.b[:, None] * (v.x - v.x.mean())),
    ),
    "factor analysis": (
        "object N, D : FinSet; object F : FinSet 1; sample W : D * F <- Normal(0, 1)\n"
        "observe y : N * D <- MultivariateNormal(0, sum(W * W[D'], F) + (D == D'))",
        {"y": PAIRS},
        lambda v: normal(v.W) + log_prob("MultivariateNormal", v.y, [0, 0], v.W @ v.W.T + torch.eye(2)),
    ),
    "a prior scaled by the data": (
        "object N : FinSet; sample m <- Normal(mean(y), 2 * sd(y)); observe y : N <- Normal(m + x / sd(x), 1)",
        {"x": T, "y": Y},
        lambda v: normal(v.m, v.y.mean(), 2 * v.y.std()) + normal(v.y, v.m + v.x / v.x.std()),
    ),
    "naive Bayes": (
        "object N : FinSet; object K : FinSet 3; sample w : K <- Dirichlet(1); sample m : K <- Normal(0, 1)\n"
        "observe c : N <- Categorical(w); observe y : N <- Normal(m[c], 1)",
        {"c": G, "y": Y},
        lambda v: math.log(2) + normal(v.m) + v.w[G].log().sum() + normal(v.y, v.m[G]),
    ),
    **{
        f"a design written out as {product}": (
            "object N : FinSet; object K : FinSet 3; sample b : K <- Normal(0, 1)\n"
            f"observe y : N <- Normal({product}, 1)",
            {"y": Y, "t": T},
            lambda v: normal(v.b) + normal(v.y, v.b[0] + v.b[1] * v.t + v.b[2] * v.t**2),
        )
        for product in ("b @ [1, t, t ** 2]", "[1, t, t ** 2] @ b")
    },
    "an observed Markov chain": (
        "object T : FinSet; object K : FinSet 3\n"
        "sample P : K * K' <- Dirichlet(1); observe s : T <- Categorical(P[prev(s)])",
        {"s": G},
        lambda v: 3 * math.log(2) + v.P[G[:-1], G[1:]].log().sum(),
    ),
}
