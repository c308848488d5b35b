"""Each guide and bound, the convergence rule and the diagnostic, against closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Gamma, Normal

from quivers.dsl import loads
from quivers.errors import ConvergenceWarning, InferenceError
from quivers.inference import (
    ELBO,
    SVI,
    AutoDelta,
    AutoLaplaceApproximation,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormalGuide,
    ImportanceWeightedELBO,
)
from quivers.inference.variational.diagnosis import Diagnosis, pareto_k
from quivers.inference.variational.fit import fit_variational

REGRESSION = loads("""
object Row, Coef : FinSet
data X : Row * Coef
data prior : Coef
program p : Row -> Coef
    sample b : Coef <- Normal(0.0, prior)
    observe y : Row <- Normal(X @ b, 1.0)
    return b
""").morphism
COUNTS = loads("""
object Row : FinSet
program p : Row -> Real
    sample rate <- Gamma(2.0, 1.0)
    observe y : Row <- Poisson(rate)
    return rate
""").morphism
# The posterior is Gamma(6, 4).
FEW = {"y": [1, 0, 3]}
FEW_EVIDENCE = math.lgamma(6) - 6 * math.log(4) - math.log(6)


def regression(scales=(1e-4, 1.0, 1e5), spread=0.01):
    """Data with nearly equal columns of very different scales, and the exact mean, covariance and evidence."""
    random, scales = np.random.default_rng(0), np.array(scales)
    unit = random.normal(size=(40, 1)) + spread * random.normal(size=(40, len(scales)))
    y = unit.sum(1) + random.normal(size=40)
    covariance = np.linalg.inv(unit.T @ unit + np.eye(len(scales)) / 100)
    evidence = stats.multivariate_normal(cov=100 * unit @ unit.T + np.eye(40)).logpdf(y)
    data = {"X": unit / scales, "prior": 10 * scales, "y": y}
    return data, scales * (covariance @ unit.T @ y), np.outer(scales, scales) * covariance, evidence


def adam(model, guide, loss=None, lr=0.02, **options):
    return SVI(model, guide, torch.optim.Adam(guide.parameters(), lr=lr), loss, **options)


def assert_normal(draws, mean, covariance):
    """Whitened, every entry of the mean and the covariance has a standard error of at most √(2 / n)."""
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws[0].numpy() - mean).T)
    error = 6 * math.sqrt(2 / white.shape[1])
    np.testing.assert_allclose(white.mean(1), 0, atol=error)
    np.testing.assert_allclose(np.cov(white), np.eye(len(mean)), atol=error)


@pytest.mark.parametrize("kind", [AutoMultivariateNormal, AutoLowRankMultivariateNormal, AutoLaplaceApproximation])
def test_a_conjugate_posterior_and_its_evidence_are_recovered(kind):
    data, mean, covariance, evidence = regression()
    svi = adam(REGRESSION, guide := kind(REGRESSION))
    assert svi.converge(None, data).converged and svi.backend == "native"
    assert_normal(guide.sample(20_000)["b"], mean, covariance)
    found = svi.diagnose()
    assert (found.elbo, found.log_evidence) == pytest.approx((evidence, evidence), abs=5e-3)
    assert found.is_reliable


@pytest.mark.parametrize("optimiser", [torch.optim.Adam, torch.optim.LBFGS])
def test_the_steps_themselves_reach_the_posterior_from_a_spoilt_start(optimiser):
    data, _, _, evidence = regression()
    guide = AutoMultivariateNormal(REGRESSION)
    settings = {"lr": 0.05} if optimiser is torch.optim.Adam else {"line_search_fn": "strong_wolfe"}
    svi = SVI(REGRESSION, guide, optimiser(guide.parameters(), **settings))
    svi.step(None, data)
    guide.moments.data += 1.0
    assert svi.diagnose().elbo < evidence - 3
    svi.converge(None, data) if optimiser is torch.optim.Adam else svi.run(None, data, 3)
    assert svi.diagnose().elbo == pytest.approx(evidence, abs=2e-3)


def test_the_diagnostic_rejects_independent_normals_for_a_correlated_posterior():
    data, mean, covariance, evidence = regression()
    result = fit_variational(REGRESSION, None, data, 0, "normal")
    precision = np.linalg.inv(covariance)
    assert_normal(result["b"], mean, np.diag(1 / np.diag(precision)))
    gap = (np.log(np.diag(precision)).sum() - np.linalg.slogdet(precision)[1]) / 2
    assert result.figures["elbo"] == pytest.approx(evidence - gap, abs=6 * result.figures["elbo_error"])
    assert not result.converged and "Pareto k" in result.warnings[0]


@pytest.mark.parametrize("kind", ["auto", "multivariate", "low_rank", "laplace"])
def test_fit_is_exact_on_a_conjugate_model(kind):
    data, mean, covariance, evidence = regression()
    result = fit_variational(REGRESSION, None, data, 0, kind)
    assert (result.method, result.backend, result.converged, result.warnings) == ("svi", "native", True, [])
    assert result.figures["elbo"] == pytest.approx(evidence, abs=5e-3)
    assert_normal(result["b"], mean, covariance)


def test_the_seed_decides_a_fit_and_the_global_generator_is_left_alone():
    state = torch.get_rng_state()
    first, again, other = (fit_variational(COUNTS, None, FEW, seed, "normal")["rate"] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_mode_counts_no_jacobian_and_laplace_does(backend):
    point, laplace = AutoDelta(COUNTS), AutoLaplaceApproximation(COUNTS)
    loss = adam(COUNTS, point, lr=1e-6, backend=backend).step(None, FEW)
    adam(COUNTS, laplace, lr=1e-6, backend=backend).step(None, FEW)
    assert point.median()["rate"] == pytest.approx(5 / 4, abs=1e-4)
    assert loss == pytest.approx(-COUNTS.log_joint(None, FEW | {"rate": 5 / 4}).item())
    # The density of log(rate) peaks at log(6 / 4), with curvature 6.
    normal = laplace.laplace_approximation()
    assert (normal.centre.item(), normal.root.item()) == pytest.approx((math.log(6 / 4), 6**-0.5), abs=1e-4)


FUNNEL = """
object Row : FinSet
program p : Row -> Real
    sample mu <- Normal(0.0, 5.0)
    {}
    sample theta : Row <- Normal(mu, tau)
    observe y : Row <- Normal(theta, 1.0)
    return mu
"""


def test_a_density_with_no_maximum_is_not_called_converged():
    model = loads(FUNNEL.format("sample tau <- HalfCauchy(5.0)")).morphism
    result = fit_variational(model, None, {"y": [0.3, -0.5, 0.9, 0.1]}, 0, "map")
    assert not result.converged and "no maximum" in result.warnings[0]


def test_a_mode_at_infinity_is_not_called_converged_but_one_at_a_bound_is():
    source = "object Row : FinSet\nprogram p : Row -> Real\n    sample a <- {}\n    observe y : Row <- {}\n    return a"
    separable = loads(source.format("Flat()", "Bernoulli(logits=a * h)")).morphism
    assert not fit_variational(separable, None, {"h": [-1.0, 2.0], "y": [0, 1]}, 0, "map").converged
    bounded = loads(source.format("HalfNormal(1.0)", "Normal(a, 1.0)")).morphism
    result = fit_variational(bounded, None, {"y": [-1.0]}, 0, "map")
    assert result.converged and result["a"].item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("kind", ["auto", "laplace"])
def test_fit_trains_a_param_to_the_best_evidence(kind):
    model = loads(FUNNEL.format("param tau = 1.0").replace("Normal(mu, tau)", "Normal(0.0, tau)")).morphism
    y = 300 * np.array([1.0, -2.0, 0.5, 1.5])
    assert fit_variational(model, None, {"y": y}, 0, kind).converged
    assert model.tau.item() == pytest.approx(math.sqrt((y**2).mean() - 1), rel=0.01)


@pytest.mark.parametrize("kind", [AutoDelta, AutoMultivariateNormal])
def test_a_guide_follows_a_posterior_that_a_param_moves_far(kind):
    model = loads("""
object Row : FinSet
program p : Row -> Real
    param slope = 0.0
    sample a <- Flat()
    observe y : Row <- Normal(a + slope * h, 1.0)
    return a
""").morphism
    guide, h = kind(model), np.linspace(-1, 3, 2000)
    svi = SVI(model, guide, torch.optim.Adam([*guide.parameters(), *model.parameters()], lr=0.03))
    svi.run(None, {"h": h, "y": 4 * h}, 600)
    assert (guide.median()["a"].item(), model.slope.item()) == pytest.approx((0, 4), abs=0.1)


def test_fit_trains_a_module():
    net, X = torch.nn.Linear(2, 1), np.random.default_rng(0).normal(size=(30, 2))
    source = "object Row : FinSet\nprogram p : Row -> Row\n    observe y : Row <- Normal(net(X), 1.0)\n    return y"
    result = fit_variational(loads(source, functions={"net": net}).morphism, None, {"X": X, "y": X @ [2, -1] + 3}, 0)
    assert (result.converged, result.backend) == (True, "torch")
    assert [*net.weight[0].tolist(), net.bias.item()] == pytest.approx([2, -1, 3], abs=1e-3)


def test_a_fit_that_runs_out_of_budget_says_so():
    result = fit_variational(COUNTS, None, FEW, 0, max_seconds=1e-9)
    assert not result.converged and "max_seconds" in result.warnings[0]
    svi = adam(COUNTS, AutoNormalGuide(COUNTS))
    with pytest.warns(ConvergenceWarning, match="not settled after 50 steps"):
        assert not svi.converge(None, FEW, max_steps=50).converged
    assert svi.optim.param_groups[0]["lr"] == 0.02


def test_slow_progress_is_not_taken_for_convergence():
    svi = adam(COUNTS, guide := AutoNormalGuide(COUNTS), lr=1e-6)
    svi.step(None, FEW)
    guide.moments.data[0] += 1.0
    with pytest.warns(ConvergenceWarning):
        assert not svi.converge(None, FEW, max_steps=20_000).converged


def test_the_weighted_bound_lies_between_the_elbo_and_the_evidence():
    adam(COUNTS, guide := AutoNormalGuide(COUNTS)).step(None, FEW)
    guide.moments.data = torch.tensor([[1.0], [0.0]], dtype=torch.float64)
    losses = (ELBO(), ImportanceWeightedELBO(4), ImportanceWeightedELBO(2000))
    plain, few, many = (-adam(COUNTS, guide, loss, lr=0.0).run(None, FEW, 300) for loss in losses)
    assert plain.mean() < few.mean() < many.mean()
    assert many.mean() == pytest.approx(FEW_EVIDENCE, abs=6 * many.std().item() / math.sqrt(300) + 1e-3)


def test_the_weighted_bounds_gradient_is_unbiased():
    svi = adam(COUNTS, guide := AutoNormalGuide(COUNTS), ImportanceWeightedELBO(3), lr=0.0)
    svi.step(None, FEW)
    guide.moments.data = torch.tensor([[1.0], [-0.5]], dtype=torch.float64)
    found = torch.stack([(svi.step(None, FEW), guide.moments.grad.flatten())[1] for _ in range(1500)])
    moments = guide.moments.detach().flatten().requires_grad_()
    normal = Normal(guide.units * moments[0], guide.units * moments[1].exp())
    free = normal.rsample((400_000, 3))
    (-(6 * free - 4 * free.exp() - normal.log_prob(free)).logsumexp(1).mean()).backward()
    assert ((found.mean(0) - moments.grad).abs() < 6 * found.std(0) / math.sqrt(1500) + 0.01).all()


@pytest.mark.parametrize("k", [0.2, 0.5, 1.0])
def test_pareto_k_finds_a_known_tail(k):
    weights = stats.genpareto(k).rvs(400_000)
    assert pareto_k(np.log(weights)) == pytest.approx(k, abs=6 * (1 + k) / math.sqrt(3 * math.sqrt(400_000)))


def test_degenerate_weights_are_judged():
    assert Diagnosis.of(np.zeros(1000)).is_reliable
    assert not Diagnosis.of(np.arange(1000) * 1e3).is_reliable
    assert not Diagnosis.of(np.r_[np.zeros(999), -np.inf]).is_reliable
    assert not Diagnosis.of(np.full(1000, np.nan)).is_reliable


@pytest.mark.parametrize("kind", [AutoMultivariateNormal, AutoLowRankMultivariateNormal, AutoDelta])
def test_a_saved_guide_loads_into_a_new_one(kind):
    data, guide, other = regression()[0], kind(REGRESSION), kind(REGRESSION)
    adam(REGRESSION, guide).run(None, data, 3)
    other.load_state_dict(guide.state_dict())
    adam(REGRESSION, other, lr=0.0).step(None, data)
    assert torch.equal(other.median()["b"], guide.median()["b"])


class Own(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make, self.free = make, torch.nn.Parameter(torch.zeros(5, dtype=torch.float64))

    def forward(self, data):
        return self.make(self.free)


def test_a_users_guide_of_the_posteriors_own_family_is_exact():
    svi = adam(COUNTS, Own(lambda free: {"rate": Gamma(*(free[:2] + 1).exp())}), ELBO(64), lr=0.03)
    assert svi.converge(None, FEW).converged and svi.backend == "native"
    assert svi.diagnose(20_000).elbo == pytest.approx(FEW_EVIDENCE, abs=0.01)
    assert svi.sample(20_000)["rate"].mean() == pytest.approx(6 / 4, abs=0.05)


def test_a_users_guide_may_draw_one_latent_given_another():
    """Given y, mu is Normal(y / 3, √(2 / 3)), and theta given mu is Normal((mu + y) / 2, √(1 / 2))."""
    model = loads(FUNNEL.format("let tau = 1.0").replace("5.0", "1.0")).morphism

    def exact(free):
        def theta(drawn):
            return Normal((drawn["mu"] + 3.0 + free[:1]) / 2, 0.5**0.5)

        return {"mu": Normal(1.0 + free[0], (2 / 3) ** 0.5), "theta": theta}

    losses = adam(model, Own(exact), ELBO(2), lr=0.0).run(None, {"y": [3.0]}, 5)
    np.testing.assert_allclose(losses, -stats.norm(0, 3**0.5).logpdf(3.0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda free: free, "must return a dict"),
        (lambda free: {}, "nothing for the latent `rate`"),
        (lambda free: {"rates": free[0]}, "Did you mean `rate`"),
        (lambda free: {"rate": Normal(free, 1.0)}, r"single number, but the guide gives it shape \(5,\)"),
        (lambda free: {"rate": torch.distributions.Poisson(free[0].exp())}, "with `rsample`"),
        (lambda free: {"rate": Normal(free[0], 1.0)}, "`rate` must be .*, but the guide drew"),
    ],
)
def test_a_wrong_guide_is_explained(make, message):
    with pytest.raises(InferenceError, match=message):
        adam(COUNTS, Own(make)).run(None, FEW, 20)


@pytest.mark.parametrize("kind", ["auto", "laplace"])
@pytest.mark.parametrize(("centre", "converged"), [(0.1, False), (3.0, True)])
def test_a_guide_on_one_of_two_modes_is_not_called_converged(kind, centre, converged):
    source = f"program p : Unit -> Unit\n    sample a <- Normal({centre}, 1)\n    observe y <- Normal(a * a, 0.05)"
    result = fit_variational(loads(source).morphism, None, {"y": 2.0}, 0, kind)
    assert result.converged == converged and ("several modes" in str(result.warnings)) != converged


@pytest.mark.parametrize("seed", range(3))
def test_a_close_guide_passes_whatever_its_pareto_k(seed):
    statements = "sample m <- Normal(0, 10)\n    sample s <- HalfNormal(5)\n    observe y : Row <- Normal(m, s)"
    model = loads(f"object Row : FinSet\nprogram p : Row -> Unit\n    {statements}").morphism
    y = np.random.default_rng(0).normal(size=30)
    assert fit_variational(model, None, {"y": y}, seed).converged
