"""`CacheKey` notices every change in the data that a program reads."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from quivers.data import CacheKey, Need

Y = Need("y", None, ("Obs",), observed=True)
NAN = float("nan")


@pytest.mark.parametrize(
    "container",
    [
        list,
        np.array,
        torch.tensor,
        pd.Series,
        pl.Series,
        np.ma.masked_invalid,
        lambda values: dict(enumerate(values)),
        lambda values: np.array(values, dtype=object),
        lambda values: np.array(values, dtype=str),
        lambda values: np.repeat(values, 2)[::2],
        lambda values: np.array([values, values]).T,
        lambda values: torch.tensor(values, dtype=torch.bfloat16),
    ],
)
def test_a_key_notices_edits_in_place(container):
    data = {"y": container([1.0, NAN, 3.0]), "unused": 1}
    key = CacheKey([Y], data)
    assert key.matches(data) and key.matches({"y": container([1.0, -NAN, 3.0])})
    data["y"][2] = 4.0
    assert not key.matches(data)


def test_a_key_notices_keys_shapes_types_and_labels():
    def matches(before, after):
        return CacheKey([Y], before).matches(after)

    assert matches(None, {"other": 1}) and matches({"Y": 2}, {"Y": 2}) and matches({"y": [1]}, {"y": torch.ones(1)})
    assert matches(pd.DataFrame({"y": ["a", None]}), pd.DataFrame({"y": ["a", None], "other": 1}))
    assert not matches({}, {"y": 1}) and not matches({"y": 1}, None) and not matches({"y": 1}, {"y": 2})
    assert not matches({"Y": 1}, {"Y": 1, "y": 2})
    assert not matches({"y": np.ones(4)}, {"y": np.ones(3)})
    assert not matches({"y": np.ones(4)}, {"y": np.ones((2, 2))})
    assert not matches({"y": np.ones(4)}, {"y": np.ones(4).view(np.int64)})
    assert not matches({"y": {"a": 1}}, {"y": {"b": 1}})
    assert not matches({"y": pd.Series([1], index=[5])}, {"y": pd.Series([1], index=pd.date_range("2020", periods=1))})
    assert not matches({"y": [1]}, {"y": object()})
    weights = torch.ones(2, requires_grad=True)
    key = CacheKey([Y], {"y": weights})
    assert key.matches({"y": weights})
    weights.data[0] = 2
    assert not key.matches({"y": weights})
