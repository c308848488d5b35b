"""`ICAR` and the library's `spatial`, against dense algebra."""

import numpy as np
import pytest
import torch
from scipy import linalg, stats

import quivers
from quivers.distributions.icar import Laplacian
from quivers.dsl import loads
from quivers.errors import CheckError, DataError, QuiversError
from quivers.inference import MCMC
from quivers.inference.posterior import Posterior

pytestmark = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")

# A triangle with a tail, a chain of three, and an island.
PAIRS = [(0, 1), (1, 2), (0, 2), (2, 5), (3, 4), (4, 7), (6, 6)]
COMPONENTS = [[0, 1, 2, 5], [3, 4, 7], [6]]
TABLES = {
    "once": PAIRS,
    "both ways": PAIRS + [pair[::-1] for pair in PAIRS],
    "some twice": PAIRS[::-1] + PAIRS[:2],
    "self-pairs": [*PAIRS, (1, 1), (7, 7)],
}
FIELD = "object Area : FinSet\nprogram p\n    sample x : Area <- ICAR(first, second)\n"
MAP = """
import spatial
object Obs, Area : FinSet
program p
    sample a <- Normal(0.0, 1.0)
    sample u <- bym2(Area, first, second)
    observe y : Obs <- Poisson(20 * exp(a + u[area]))
"""
NAMES = np.array(list("abcdefgh"))


def table(pairs):
    return dict(zip(("first", "second"), np.array(pairs).T, strict=True))


def covariance(pairs, size=8):
    adjacency = np.zeros((size, size))
    for i, j in pairs:
        adjacency[i, j] = adjacency[j, i] = i != j
    degrees = adjacency.sum(0)
    return np.linalg.pinv(np.diag(np.maximum(degrees, 1)) - adjacency, 1e-10, hermitian=True)


def scaling():
    variances, found = np.diag(covariance(PAIRS)), np.empty(8)
    for members in COMPONENTS:
        found[members] = stats.gmean(variances[members])
    return found


def assert_covariance(draws, expected):
    products = draws[:, :, None] * draws[:, None, :]
    assert (abs(products.mean(0) - expected) < 6 * products.std(0) / np.sqrt(len(draws))).all()


@pytest.mark.parametrize("name", TABLES)
def test_the_density_is_that_of_the_singular_normal(name):
    normal = stats.multivariate_normal(cov=covariance(PAIRS), allow_singular=True)
    x = linalg.orth(normal.cov, 1e-10) @ np.random.default_rng(0).normal(size=6)
    model, data = loads(FIELD).morphism, table(TABLES[name])
    assert model.log_joint(None, {"x": x, **data}).item() == pytest.approx(normal.logpdf(x))
    assert model.log_joint(None, {"x": x + np.eye(8)[0] - np.eye(8)[3], **data}).item() == -np.inf
    scored = loads("object Area : FinSet\ndata x : Area\nprogram p\n    score s = log_prob(ICAR(first, second), x)\n")
    assert scored.morphism.log_joint(None, {"x": x, **data}).item() == pytest.approx(normal.logpdf(x))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_coordinates_are_normal_with_a_standard_shift_for_each_component(backend):
    shifts = sum(np.outer(*[np.isin(range(8), members)] * 2) / len(members) for members in COMPONENTS[:2])
    normal = stats.multivariate_normal(cov=covariance(PAIRS) + shifts)
    positions = np.random.default_rng(0).normal(size=(3, 8))
    binding = loads(FIELD).morphism.bind(None, table(TABLES["both ways"]))
    values, gradients = Posterior.of(binding, backend).evaluate(positions)
    np.testing.assert_allclose(values, normal.logpdf(positions))
    np.testing.assert_allclose(gradients, -positions @ np.linalg.inv(normal.cov))


def test_draws_have_the_covariance_in_each_element_of_a_batch():
    torch.manual_seed(0)
    model = loads("object Year : FinSet 2\n" + FIELD.replace("x : Area", "x : Year * Area")).morphism
    draws = model.simulate(None, 10_000, table(TABLES["some twice"]))["x"].flatten(1).numpy()
    assert_covariance(draws, np.kron(np.eye(2), covariance(PAIRS)))


@pytest.mark.parametrize(
    ("entry", "share"), [("icar(Area, first, second, ", 1), ("bym2(Area, first, second, a=3, b=1, ", 0.75)]
)
def test_an_entry_has_the_scaled_covariance(entry, share):
    torch.manual_seed(0)
    model = loads(f"import spatial\nobject Area : FinSet\nprogram p\n    sample u <- {entry}scale=2, df=1e15)").morphism
    draws = model.simulate(None, 40_000, table(TABLES["both ways"]))["u"].numpy()
    assert_covariance(draws, 4 * (share * covariance(PAIRS) / scaling() + (1 - share) * np.eye(8)))


def test_the_scaling_of_a_graph_whose_factor_fills_in():
    random = np.random.default_rng(0)
    pairs = [*zip(range(149), range(1, 150), strict=True), *random.integers(150, size=(200, 2))]
    expected = stats.gmean(np.diag(covariance(pairs, 150)))
    np.testing.assert_allclose(Laplacian(*np.array(pairs).T, 150).scaling, expected)


@pytest.fixture(scope="module")
def data():
    area = np.repeat(range(7), 3)  # The last area is on the map, but has no rows.
    counts = np.random.default_rng(0).poisson(20 * np.exp(0.2 * area - 0.6))
    return {key: NAMES[column] for key, column in table(PAIRS).items()} | {"area": NAMES[area], "y": counts}


@pytest.fixture(scope="module")
def result(data):
    return MCMC(num_warmup=200, num_samples=100, seed=0, num_threads=1).run(loads(MAP).morphism, None, data)


def test_a_saved_result_predicts_any_area_on_the_map(result, data, tmp_path):
    result.save(tmp_path / "map.nc")
    loaded = quivers.load_result(tmp_path / "map.nc")
    for new in ({}, {"first": data["first"], "second": data["second"]}):
        prediction = loaded.predict({"area": ["h", "a"], **new})
        torch.testing.assert_close(prediction["u"], result["u"])
        assert prediction["y"].shape[-1] == 2


def test_prediction_refuses_another_map(result, data):
    with pytest.raises(DataError, match=r"pairs that name an area.* at Area z"):
        result.predict({"area": ["z"]})
    with pytest.raises(DataError, match="fitted to other neighbours"):
        result.predict({"area": ["a"], "first": data["first"], "second": np.roll(data["second"], 1)})
    with pytest.raises(QuiversError, match="first"):
        result.predict({"area": ["z"], "first": [*data["first"], "z"], "second": [*data["second"], "a"]})


def test_an_area_in_no_pair_is_refused(data):
    with pytest.raises(DataError, match=r"pair an island with itself.* at Area g"):
        loads(MAP).morphism.bind(None, data | {key: data[key][:-1] for key in ("first", "second")})


@pytest.mark.parametrize("call", ["ICAR(0, 1)", "ICAR(first, a)", "ICAR(Area, Area)"])
def test_neighbours_must_be_columns(call):
    with pytest.raises(CheckError, match="eighbours"):
        loads(f"object Area : FinSet 3\nprogram p\n    sample a <- Normal(0, 1)\n    sample x : Area <- {call}\n")
