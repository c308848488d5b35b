"""Slips in data and shapes that other systems let through."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from quivers.dsl import load
from quivers.errors import DataError
from quivers.inference import ELBO, SVI, AutoNormalGuide

from support.programs import assert_close, assert_density, log_prob, model, source

COUNTS = "object Step : FinSet 100; sample b <- Normal(0, 1); observe y : Step <- Poisson(exp(b * t / 64))"
T, Y = np.arange(64), np.arange(64) % 5
DATA = {"t": T, "y": Y, "b": 0.5}
EXPECTED = log_prob("Normal", 0.5, 0, 1) + log_prob("Poisson", Y, np.exp(T / 128))

FORMS = {
    "list": np.ndarray.tolist,
    "column": lambda x: x[:, None],
    "nested column": lambda x: x[:, None].tolist(),
    "float32": lambda x: torch.tensor(x, dtype=torch.float32),
    "integer": torch.tensor,
    "pandas": pd.Series,
    "polars": pl.Series,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("keys", ["t", "y", "ty"])
def test_containers_and_columns_give_one_result(form, keys):
    assert_close(model(COUNTS).log_joint(None, DATA | {key: FORMS[form](DATA[key]) for key in keys}), EXPECTED)


@pytest.mark.parametrize(
    ("data", "parts"),
    [
        ({"t": T, "y": Y[:1]}, ["`y` has 1 value", "`t` has 64"]),
        ({"t": T, "y": Y[:60]}, ["`y` has 60", "`t` has 64"]),
        ({"t": T[:1], "y": Y}, ["`t` has 1 value", "`y` has 64"]),
        ({"t": np.ones(150), "y": np.ones(150)}, ["150", "object Step : FinSet`"]),
        ({"t": [0, 1, 2], "y": [3.0, 1.5, 2]}, ["`y`", "row 1", "1.5"]),
        ({"t": [0, 1, 2], "y": [3.0, 1, -1]}, ["`y`", "row 2", "-1"]),
        ({"t": [0, math.inf], "y": [1, 1]}, ["`t`", "finite"]),
        ({"t": T, "yy": Y}, ["no `y`", "observe y : Step", "Did you mean `yy`"]),
        ({"y": Y}, ["no `t`", "observe y : Step"]),
    ],
)
def test_bad_data_are_named(data, parts):
    morphism = model(COUNTS)
    for call in (morphism.bind, morphism.log_joint):
        with pytest.raises(DataError) as caught:
            call(None, data | {"b": 0.0})
        assert all(part in str(caught.value) for part in parts)


def test_an_unread_input_changes_nothing():
    results = []
    for x in (None, torch.ones(1, 1), torch.ones(64, 1)):
        torch.manual_seed(0)
        morphism = model(COUNTS)
        guide = AutoNormalGuide(morphism, observed_names={"y"})
        loss = SVI(morphism, guide, torch.optim.Adam(guide.parameters()), ELBO()).step(x, DATA)
        results.append([loss, morphism.log_joint(x, DATA).item(), morphism.simulate(x, (2,), DATA)["y"].tolist()])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("statement", ["observe y : N <- Normal(G[g], 1)", "data g : N; let k = g == G"])
def test_positions_start_at_zero(statement):
    with pytest.raises(DataError, match="Positions start at 0"):
        model(f"object N : FinSet; object G : FinSet 8; {statement}").bind(None, {"g": range(1, 9), "y": range(8)})


@pytest.mark.parametrize(
    ("family", "arguments"), [("Poisson", "exp(b)"), ("LogNormal", "b, 1"), ("Bernoulli", "sigmoid(b)")]
)
def test_missing_rows_are_left_out(family, arguments):
    def truth(v):
        values = eval(f"[{arguments}]", {"b": v.b, "exp": torch.exp, "sigmoid": torch.sigmoid})
        return log_prob("Normal", v.b, 0, 1) + log_prob(family, [1, 1], *values)

    text = f"object N : FinSet; sample b <- Normal(0, 1); observe y : N <- {family}({arguments})"
    assert_density(text, {"y": [1, math.nan, 1]}, truth)


def test_returning_counts_does_not_read_their_gaps():
    text = "object N : FinSet; program p : N -> N;  sample r <- Gamma(1, 1);  observe y : N <- Poisson(r);  return y"
    assert_density(text, {"y": [1, math.nan]}, lambda v: -v.r + log_prob("Poisson", 1, v.r))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text.replace("\n", " \n") + " ",
        lambda text: text.replace("    ", "\t").replace(" <- ", "\t<-\t"),
        lambda text: text.replace("\n", "\r\n") + "\r\n",
        lambda text: "\ufeff" + text,
        lambda text: "\n\n" + text.replace("\n", "\n  \n # note\n") + "\n\n   ",
    ],
)
def test_files_from_any_editor_load(spoil, tmp_path):
    (tmp_path / "m.qvr").write_bytes(spoil(source(COUNTS)).encode())
    assert_close(load(tmp_path / "m.qvr").morphism.log_joint(None, DATA), EXPECTED)
