"""Columns that a `data` line computes, names in backquotes, and what a summary shows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import quivers
from quivers.errors import CheckError, DataError

SOURCE = """
object Obs, Cell : FinSet
data trials : Obs = `hits/day` + misses
data cell : Obs = interaction(school, room)

program answers
    sample z : Cell <- Normal(0, 1) [as=auxiliary]
    let u = z / 2 [as=parameter]
    sample a <- Normal(0, 1)
    observe `hits/day` : Obs <- Binomial(trials, logits=a + u[cell])
"""
TABLE = {"hits/day": [1, 2, 0, 4], "misses": [3, 1, 2, 0], "school": ["N", "S", "N", "N"], "room": [1, 1, 2, 1]}


@pytest.mark.parametrize("container", [dict, pd.DataFrame, pl.DataFrame])
def test_the_density_reads_the_derived_columns(container):
    binding = quivers.loads(SOURCE).morphism.bind(None, table := container(TABLE))
    assert binding.dataset.coordinates["Cell"] == ("N, 1", "N, 2", "S, 1")
    assert binding.dataset.values["cell"].tolist() == [0, 2, 1, 0]
    assert binding.dataset.values["trials"].tolist() == [4, 3, 2, 4]
    assert "trials" not in table


def test_a_changed_source_is_noticed():
    model, values = quivers.loads(SOURCE).morphism, TABLE | {"z": np.zeros(3), "a": 0.0}
    for misses in ([3, 1, 2, 0], [5, 5, 5, 5]):
        hits = np.array(TABLE["hits/day"])
        expected = stats.binom.logpmf(hits, hits + misses, 0.5).sum() + 4 * stats.norm.logpdf(0)
        assert model.log_joint(None, values | {"misses": misses}).item() == pytest.approx(expected)


def test_a_result_reports_what_is_marked_and_predicts_after_saving(tmp_path):
    result = quivers.fit(quivers.loads(SOURCE), TABLE, seed=0)
    assert set(result.summary()) == {"u[N, 1]", "u[N, 2]", "u[S, 1]", "a"}
    result.save(tmp_path / "fit.nc")
    prediction = quivers.load_result(tmp_path / "fit.nc").predict({"school": ["S", "S"], "room": [1, 2], "trials": 2})
    assert prediction.new_groups == {"Cell": ("S, 2",)}
    assert prediction["hits/day"].max() == 2


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ("x - mean(x)", CheckError, "cannot use this"),
        ("v + 1", CheckError, "only columns of the table"),
        ("log(x)", DataError, "undefined where `x` holds 0 in row 1"),
        ('g == "c"', DataError, "never holds 'c'"),
        ("x + other", DataError, "all that it is computed from"),
    ],
)
def test_faults(value, error, message):
    source = f"object Obs : FinSet\ndata v : Obs = {value}\nprogram p\n    observe v : Obs <- Normal(0, 1)"
    with pytest.raises(error, match=message):
        quivers.loads(source).morphism.bind(None, {"x": [1, 0], "g": ["a", "b"]})
