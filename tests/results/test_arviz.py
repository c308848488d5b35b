"""Results in ArviZ, 0.x or 1.x, whichever is installed."""

import sys

import matplotlib
import numpy as np
import pytest
from scipy import stats

from quivers.errors import QuiversError
from quivers.inference.diagnostics import mcse_mean
from quivers.results import export

from support.programs import model
from support.results import DATA, SHOPS, sales, sampled
from support.truth import ERRORS

az = export.import_arviz()  # Every worker does this at once.
IS_OLD = az.__version__.startswith("0.")
if IS_OLD:
    az.Numba.disable_numba()  # Compiling takes it far longer than these few draws do.
Y = np.array([0.3, -1.2, np.nan, 1.5, 0.7, 0.1, -0.4, 1.1, 0.9, -0.2, 0.5, np.nan])


def normal_mean(centre=0, scale=2, draws=1000):
    statements = f"object N : FinSet; sample mu <- Normal({centre}, {scale}); observe y : N <- Normal(mu, 1)"
    return sampled(model(statements), {"y": Y}, draws=draws, chains=4)


def names_of(data):
    return set(data.groups() if IS_OLD else data.children)


def test_dimensions_labels_and_statistics():
    result = sales()
    data = result.to_arviz(["doubled", "busy"], posterior_predictive=True)
    assert data.posterior["level"].dims == ("chain", "draw", "Shop")
    assert (data.posterior["doubled"].sel(Shop="Zürich") == result["doubled"][..., 2].numpy()).all()
    assert (data.posterior["busy"] == result["busy"].numpy()).all()
    assert set(data.sample_stats.data_vars) == {
        *("lp", "acceptance_rate", "diverging", "tree_depth", "n_steps", "energy", "step_size")
    }
    assert data.sample_stats["diverging"].dtype == bool and data.constant_data["shift"] == 0.25
    assert data.attrs["converged"] == 0 and result.warnings[0] in data.attrs["warnings"]
    for name, rows in {"y": [1, 3, 5, 6, 7], "n": [0, 1, 2, 3, 5, 6, 7]}.items():
        assert data.observed_data[name].values.tolist() == [DATA[name][row] for row in rows]
        for group in (data.log_likelihood, data.posterior_predictive):
            assert group[name][f"{name}_scored"].values.tolist() == rows
    table = az.summary(data, var_names=["level"], round_to="none")
    for shop in SHOPS:
        mine, theirs = result.summary()[f"level[{shop}]"], table.loc[f"level[{shop}]"]
        assert (mine["mean"], mine["r_hat"]) == pytest.approx((theirs["mean"], theirs["r_hat"]))


def test_loo_is_exact_leave_one_out():
    y = Y[~np.isnan(Y)]
    variance = 1 / (1 / 4 + len(y) - 1)
    exact = stats.norm.logpdf(y, variance * (y.sum() - y), np.sqrt(1 + variance))
    data = normal_mean(draws=4000).to_arviz()
    loo = az.loo(data, pointwise=True)
    found = loo.loo_i if IS_OLD else loo.elpd_i
    assert loo.n_data_points == len(y) and found["N"].values.tolist() == np.flatnonzero(~np.isnan(Y)).tolist()
    weights = np.exp(-data.log_likelihood["y"].values)
    assert (abs(found.values - exact) < ERRORS * mcse_mean(weights) / weights.mean((0, 1))).all()


@pytest.mark.filterwarnings("ignore")
def test_compare_and_plots():
    import matplotlib.pyplot as plt

    matplotlib.use("agg")
    good = normal_mean(draws=200).to_arviz(posterior_predictive=True)
    assert list(az.compare({"bad": normal_mean(3, 0.1, 200).to_arviz(), "good": good}).index) == ["good", "bad"]
    for draw in (az.plot_trace, az.plot_energy, az.plot_ppc if IS_OLD else az.plot_ppc_dist):
        draw(good)
        assert any(axes.has_data() for axes in plt.gcf().axes)
        plt.close("all")


def test_only_what_is_asked_for_is_computed(monkeypatch):
    result = sales()
    assert set(result.to_arviz().posterior.data_vars) == {"level", "carry", "y.missing"}
    assert "log_likelihood" not in names_of(result.to_arviz(log_likelihood=False))
    monkeypatch.setattr(export, "MOST_LOG_LIKELIHOODS", 100)
    with pytest.warns(UserWarning, match="log_likelihood=True"):
        assert names_of(result.to_arviz()) == {"posterior", "sample_stats", "observed_data", "constant_data"}
    assert "log_likelihood" in names_of(result.to_arviz(log_likelihood=True))


def test_names_that_arviz_keeps_for_itself():
    statements = "object chain : FinSet 2; sample draw : chain * chain' <- Normal(0, 1); observe y : chain * chain' <- "
    data = sampled(model(statements + "Normal(draw, 1)"), {"y": [[1, np.nan], [2, 3]]}, draws=20).to_arviz()
    assert data.posterior["draw_"].dims == ("chain", "draw", "chain_", "chain'")
    assert data.log_likelihood["y"]["y_scored"].values.tolist() == ["0, 0", "1, 0", "1, 1"]


def test_arviz_opens_a_saved_file(tmp_path):
    result = sales()
    result.save(tmp_path / "result.nc", "doubled", posterior_predictive=True)
    opened, direct = az.from_netcdf(tmp_path / "result.nc"), result.to_arviz("doubled", posterior_predictive=True)
    for name in names_of(direct):
        assert opened[name].equals(direct[name])
    assert opened.sample_stats["diverging"].dtype == bool and "program sales" in opened.attrs["source"]


def test_without_arviz(monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(QuiversError, match="pip install arviz"):
        sales().to_arviz()
