"""The library's splines and Gaussian processes have the covariances that dense algebra gives."""

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from scipy.special import gamma, kv

import quivers
from quivers.errors import DataError
from quivers.inference import SVI, AutoDelta, Draws, Minibatch, Predictive

from support.programs import assert_close, assert_lowerings_agree, tensor
from support.results import sampled

random = np.random.default_rng(0)
X, W = np.append(random.uniform(2, 8, 12), [2, 8]), np.append(random.uniform(0, 1, 12), [1, 0])
DATA = {"x": X, "w": W, "g": np.resize(["a", "b"], len(X)), "y": np.sin(X)}
D = np.subtract.outer(X, X)
CENTRING = np.eye(len(X)) - 1 / len(X)
TERMS = [
    "spline(x)",
    "spline_by(x, g, Group)",
    "cyclic_spline(x, 5)",
    "hsgp(x, nu=1.5)",
    "hsgp_2d(x, w, 4, 5)",
    "periodic_hsgp(x, 5)",
]


def model(*lines):
    above = "import smooth\nimport kernels\nobject Obs, Group : FinSet\nprogram p\n    "
    return quivers.loads(above + "\n    ".join([*lines, "observe y : Obs <- Normal(f, 1)"])).morphism


def covariance(term, **fixed):
    """The term is linear in its other latents, which are standard normal."""
    binding = model(f"sample f <- {term}").bind(None, DATA)
    shapes = {site.name: quivers.ir.shape(site.value.axes) for site in binding.model.latents}
    sizes = {name: int(np.prod(shape)) for name, shape in shapes.items() if name[2:] not in fixed}
    count = sum(sizes.values())
    latents = dict(zip(sizes, tensor(np.eye(count)).split(list(sizes.values()), 1), strict=True))
    latents = {name: x.reshape(count, *shapes[name]) for name, x in latents.items()}
    latents |= {f"f.{name}": tensor(x).expand(count, *shapes[f"f.{name}"]) for name, x in fixed.items()}
    root = Draws(binding, (1, count), latents, {}, 0)["f"][0].numpy()
    return root.T @ root


def centred(matrix):
    return CENTRING @ matrix @ CENTRING


def matern(r, nu):
    if nu == np.inf:
        return np.exp(-(r**2) / 2)
    r = np.sqrt(2 * nu) * np.maximum(abs(r), 1e-20)
    return 2 ** (1 - nu) / gamma(nu) * r**nu * kv(nu, r)


def spelt(nu):
    return "inf()" if nu == np.inf else nu


def p_spline(size):
    basis = BSpline.design_matrix(X, 2 + 6 * (np.arange(size + 4) - 3) / (size - 3), 3).toarray()
    differences = np.diff(np.eye(size), 2, axis=0)
    prior = np.linalg.pinv(differences.T @ differences, 1e-10)
    line = (X - X.mean()) / X.std(ddof=1)
    return np.outer(line, line) + 0.49 * basis @ prior @ basis.T / np.diag(prior).mean()


@pytest.mark.parametrize(("term", "size"), [("spline(x)", 20), ("spline(x, 4)", 4), ("spline(x, Basis=9)", 9)])
def test_a_spline_has_the_p_spline_prior(term, size):
    assert_close(covariance(term, sd=0.7), centred(p_spline(size)), 1e-8)


def test_splines_by_group_are_independent():
    same = np.equal.outer(DATA["g"], DATA["g"])
    assert_close(covariance("spline_by(x, g, Group)", sd=0.7, slope_sd=1.0), centred(same * p_spline(10)), 1e-8)


def test_a_cyclic_spline_nears_the_bernoulli_polynomial():
    t = D / 5 % 1
    exact = -(np.pi**4) / 3 * (t**4 - 2 * t**3 + t**2 - 1 / 30)
    assert_close(covariance("cyclic_spline(x, 5, 100)", sd=1), centred(exact), 1e-5)


@pytest.mark.parametrize(("nu", "size", "error"), [(np.inf, 40, 1e-7), (2.5, 200, 1e-4), (1.5, 400, 1e-4)])
def test_hsgp_nears_its_kernel(nu, size, error):
    found = covariance(f"hsgp(x, {size}, nu={spelt(nu)})", sd=0.7, length=0.8)
    assert_close(found, centred(0.49 * matern(D / 0.8, nu)), error)


@pytest.mark.parametrize(("nu", "size", "error"), [(np.inf, 16, 1e-3), (2.5, 40, 1e-3)])
def test_hsgp_of_two_inputs_nears_its_kernel(nu, size, error):
    found = covariance(f"hsgp_2d(x, w, {size}, {size}, nu={spelt(nu)})", sd=0.7, length_x=1.5, length_y=0.2)
    assert_close(found, centred(0.49 * matern(np.hypot(D / 1.5, np.subtract.outer(W, W) / 0.2), nu)), error)


@pytest.mark.parametrize(("length", "size"), [(0.5, 12), (3.0, 12), (0.08, 70)])
def test_periodic_hsgp_nears_its_kernel(length, size):
    exact = 0.49 * np.exp(-2 * (np.sin(np.pi * D / 5) / length) ** 2)
    assert_close(covariance(f"periodic_hsgp(x, 5, {size})", sd=0.7, length=length), centred(exact), 1e-6)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_gp_has_its_kernel(nu):
    found = covariance(f"gp(Obs, x, nu={spelt(nu)})", sd=0.7, length=0.8)
    assert_close(found, centred(0.49 * matern(D / 0.8, nu)), 1e-7)


KERNELS = {
    "periodic_kernel(x - x', 0.8, 5)": np.exp(-2 * (np.sin(np.pi * D / 5) / 0.8) ** 2),
    "rational_quadratic_kernel(x - x', 0.8, 3)": (1 + D**2 / (6 * 0.64)) ** -3,
    "linear_kernel(x, 2)": np.outer(X - 2, X - 2),
    "exponential_kernel(distance(x - x', w - w'), 2)": np.exp(-np.hypot(D, np.subtract.outer(W, W)) / 2),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_latent_gp_has_any_kernel(kernel):
    assert_close(covariance(f"latent_gp(Obs, {kernel})"), KERNELS[kernel], 1e-7)


def test_kernels_have_gradients_at_a_distance_of_zero():
    kernels = " + ".join(f"{name}_kernel(d, 1)" for name in ("exponential", "matern32", "matern52"))
    lines = "sample l <- LogNormal(0, 1)", "let d = distance((x - x') / l, (w - w') * l)"
    assert_lowerings_agree(
        model(*lines, f"sample f <- latent_gp(Obs, ({kernels}) * linear_kernel(x, 2))").bind(None, DATA)
    )


def test_the_back_ends_agree():
    lines = [f"sample f{n} <- {term}" for n, term in enumerate(TERMS)]
    total = "let f = " + " + ".join(f"f{n}" for n in range(len(TERMS)))
    assert_lowerings_agree(model(*lines, total).bind(None, DATA))


@pytest.mark.parametrize("term", TERMS)
def test_minibatches_are_centred_as_all_the_rows_are(term):
    morphism = model(f"sample f <- {term}")
    guide, size = AutoDelta(morphism), morphism.bind(None, DATA).target().dimension
    guide.load_state_dict({"moments": torch.rand(1, size), "units": torch.ones(size), "centre": torch.rand(size)})

    def losses(minibatch, count):
        svi = SVI(morphism, guide, torch.optim.SGD(guide.parameters(), lr=0.0), minibatch=minibatch, backend="torch")
        return [svi.step(None, DATA) for _ in range(count)]

    assert_close(np.mean(losses(Minibatch("Obs", 7), 2)), losses(None, 1)[0])


def rows(some):
    return {key: DATA[key][some] for key in "xwg"}


def prior_predictor(term, count):
    morphism = model(f"sample f <- {term}")
    binding, drawn = morphism.bind(None, DATA), morphism.simulate(None, (count,), rows(slice(None)))
    draws = Draws(binding, (1, count), {site.name: drawn[site.name] for site in binding.model.latents}, {}, 0)
    return draws, Predictive(morphism, draws)


@pytest.mark.parametrize("term", TERMS)
def test_new_rows_keep_the_training_knots_and_centre(term):
    draws, predict = prior_predictor(term, 3)
    for some in [3], [5, 0, 1]:
        assert_close(predict(None, rows(some))["f"], draws["f"][..., some])


def test_gp_is_conditioned_on_the_training_rows():
    """At an input that was fitted only the jitter is left, whose deviation is 10⁻⁴ of `sd`."""
    draws, predict = prior_predictor("gp(Obs, x, nu=1.5)", 3)
    error = predict(None, rows([5, 0]))["f"] - draws["f"][..., [5, 0]]
    assert (abs(error) < 1e-3 * draws["f.sd"][..., None]).all()


@pytest.mark.parametrize(("term", "beyond"), [("hsgp(x)", 9.6), ("hsgp(x, high=20)", 21), ("hsgp_2d(w, x)", 0.4)])
def test_a_prediction_beyond_the_approximation_is_refused(term, beyond):
    _, predict = prior_predictor(term, 3)
    assert predict(None, {"x": [0.6, 9.4], "w": [0, 1]})["y"].isfinite().all()
    with pytest.raises(DataError, match=f"from `low` to `high`.* it is {beyond} at Obs 1"):
        predict(None, {"x": [5, beyond], "w": [0, 1]})


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("hsgp(0 * x)", "positive width"),
        ("hsgp(x, low=3)", "from `low` to `high`"),
        ("hsgp(x, boundary=0.5)", "at least 1"),
        ("hsgp(x, nu=0)", "must be positive"),
        ("gp(Obs, x, nu=2)", "0.5, 1.5, 2.5"),
        ("gp(Obs, 0 * x)", "input must vary"),
        ("cyclic_spline(x, 0)", "period must be positive"),
    ],
)
def test_bad_settings_are_refused(term, message):
    with pytest.raises(DataError, match=message):
        model(f"sample f <- {term}").bind(None, DATA)


def test_a_saved_result_predicts_and_refuses_alike(tmp_path):
    result = sampled(model("sample a <- spline(x, 6)", "sample b <- hsgp(w, 5)", "let f = a + b"), DATA, draws=20)
    result.save(tmp_path / "fit.nc")
    loaded = quivers.load_result(tmp_path / "fit.nc")
    assert_close(loaded.predict(rows([3]))["f"], result["f"][..., [3]])
    with pytest.raises(DataError, match="from `low` to `high`"):
        loaded.predict({"x": [5], "w": [2]})
