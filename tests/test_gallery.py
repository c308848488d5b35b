"""Each gallery model recovers the truth from independently simulated data. GALLERY_SEED tries other data."""

import os
from pathlib import Path

import gallery
import numpy as np
import pytest
from gallery import GALLERY, SOURCES, source

from quivers.data import read_table
from quivers.dsl import loads
from quivers.inference import MCMC, NUTSKernel

pytestmark = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")

PAGES = Path(__file__).parents[1] / "docs" / "gallery"
SEED = int(os.environ.get("GALLERY_SEED", 0))

# More rows where the usual number says too little about some latent, and fewer where a gradient is dear.
SCALES = {"changepoint": 5, "schools": 100, "stochastic_volatility": 3, "item_response": 2, "gaussian_process": 0.7}
SCALES |= {"pharmacokinetic": 0.25}
# Between two rows the density is flat in `tau`, so its chains mix slowly. So do those of the spatial share `u.rho`.
DRAWS = {"changepoint": 4000, "spatial": 2000}
# A normal error is this many standard deviations wide less than once in a million.
TOLERANCE = 5


def fit(name, text=None):
    scale = SCALES.get(name, 1)
    data, truth = GALLERY[name](np.random.default_rng(SEED), scale)
    model = loads(text or source(name, scale)).morphism
    mcmc = MCMC(NUTSKernel(target_accept=0.9), 300, DRAWS.get(name, 400), seed=SEED, num_threads=1)
    return mcmc.run(model, None, data), truth


def misses(result, truth):
    """The elements whose true value is farther from the posterior than its spread and Monte Carlo error allow."""
    found = []
    values = np.concatenate([np.ravel(value) for value in truth.values()])
    for (element, row), value in zip(result.summary(list(truth)).items(), values, strict=True):
        # A skewed posterior reaches farther on one side than its standard deviation says.
        spread = max(row["sd"], abs(row["95%" if value > row["50%"] else "5%"] - row["50%"]) / 1.645)
        # A change point can be all but certain, and yet one step away.
        slack = 1 if element.startswith("tau") and "rate_after" in truth else 0
        if abs(row["mean"] - value) > TOLERANCE * np.hypot(spread, np.nan_to_num(row["mcse"])) + slack:
            found.append(element)
    return found


def prior_draws(name):
    """The priors do not depend on the number of rows, and few are quick to simulate."""
    data, _ = GALLERY[name](np.random.default_rng(SEED), 0.25)
    return loads(source(name, 0.25)).morphism.simulate(None, 2000, data)


def width(draws):
    """The interquartile range, because some priors have no variance."""
    return np.subtract(*np.quantile(draws.numpy(), [0.75, 0.25], axis=0))


@pytest.mark.parametrize("name", GALLERY)
def test_recovers_the_truth(name):
    result, truth = fit(name)
    assert result.backend == "native"
    assert result.divergence_counts.sum() <= 0.002 * result.statistics["diverging"].numel()
    for element, row in result.summary().items():
        if row["sd"] > 1e-12 and element != "tau_idx":
            assert row["r_hat"] < 1.05 and row["ess"] > 100, element
    assert misses(result, truth) == []

    prior = prior_draws(name)
    for quantity in truth:
        assert np.mean(width(result[quantity].flatten(0, 1)) / width(prior[quantity])) < 0.5, quantity


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("linear", "b, sigma)", "b, 1.0 / sigma)"),
        ("robust", "StudentT(nu, ", "Normal("),
        ("logistic", "sigmoid", "normal_cdf"),
        ("negative_binomial", "exposure * ", ""),
        ("autoregression", "prev(y, 2)", "prev(y, 3)"),
        ("survival", "[right_censored=censored]", ""),
    ],
)
def test_a_wrong_model_misses_the_truth(name, right, wrong):
    assert right in source(name)
    assert misses(*fit(name, source(name).replace(right, wrong)))


@pytest.mark.parametrize("name", GALLERY)
def test_scale_multiplies_the_rows(name):
    usual, large = (GALLERY[name](np.random.default_rng(0), scale)[0] for scale in (1, 10))
    assert {key: 10 * len(values) for key, values in usual.items()} == {key: len(large[key]) for key in large}


@pytest.mark.parametrize("name", GALLERY)
def test_has_a_page_and_data_that_the_command_line_reads(name, tmp_path):
    assert f"({name}.md)" in (PAGES / "README.md").read_text("utf-8")
    assert f"examples/source/{name}.qvr" in (PAGES / f"{name}.md").read_text("utf-8")
    gallery.main([name, "--write", str(tmp_path / "data.json")])
    loads(source(name)).morphism.bind(None, read_table(tmp_path / "data.json"))


def test_every_page_has_a_simulator_and_every_source_a_page():
    assert {page.stem for page in PAGES.glob("*.md")} == {"README", "autoencoder", *GALLERY}
    # A program outside the gallery, for real data or for the detectors, must be shown somewhere else.
    pages = "".join(page.read_text("utf-8") for page in PAGES.parent.rglob("*.md"))
    assert [path.name for path in SOURCES.glob("*.qvr") if path.name not in pages] == []


def test_the_command_prints_the_truth_beside_the_summary(capsys):
    gallery.main(["linear", "--scale", "0.2"])
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (header[0], header[-1]) == ("mean", "truth")
    assert {row[0]: float(row[-1]) for row in rows} == {
        "a": 1,
        "b[age]": 0.5,
        "b[income]": -1,
        "b[schooling]": 2,
        "sigma": 0.7,
    }
