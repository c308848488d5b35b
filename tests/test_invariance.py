"""What must not change an answer, on the gallery and on generated programs."""

import json
import re
from dataclasses import dataclass

import gallery
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import quivers
from quivers.data import read_data
from quivers.inference import Draws, Predictive
from quivers.inference.diagnostics import mcse_mean
from quivers.inference.posterior import Posterior
from quivers.model.dependence import row_objects

from support.programs import assert_close, source
from support.truth import ERRORS

GROUP_EFFECTS = [
    "sample a : Group <- Normal(b * u, s)",
    "sample z : Group <- Normal(0, 1); let a = s * (z - mean(z)) + b * u",
    "data x, g : Row; sample a : Group <- StudentT(4, b * sum((g == Group) * x, Row), s)",
    "data u : Group; sample a : Group <- Normal(b * (u - mean(u)), s)",
]
MEANS = ["a[g] + b * x", "a[g] * tanh(x - mean(x))", "a[g] + b * x - mean(b * x)", 'a[g] + b * (kind == "on")']
OUTCOMES = [
    "observe y : Row <- Normal(m, s)",
    "observe y : Row <- Logistic(m, s) [right_censored=flag]",
    "sample e : Row <- Normal(0, s); observe count : Row <- Poisson(exp(tanh(m + e)))",
    "sample cuts : Cut <- Normal(0, 2) [ordered]; observe rating : Row <- OrderedLogistic(m, cuts)",
    "marginalize k <- Bernoulli(0.3) [over=Row];  observe y : Row <- Normal(m + k, s)",
    "observe w : Row <- Normal(m, 1); observe y : Row <- Normal(b * w, s)",
]


def generated(seed):
    """A multilevel model on one table, whose groups have one row each or several."""
    random = np.random.default_rng(seed)
    effect, mean = (each[random.integers(len(each))] for each in (GROUP_EFFECTS, MEANS))
    text = "object Row, Group : FinSet; object Cut : FinSet 2; sample b <- Normal(0, 1); sample s <- HalfNormal(1)"
    text = source(f"{text}; {effect}; let m : Row = {mean}; {OUTCOMES[seed % len(OUTCOMES)]}")
    g = random.permutation(9) if random.random() < 0.4 else random.integers(1, 5, 9)
    data = {name: random.normal(size=9) for name in "xyw"} | {"g": g, "u": random.normal(size=9)[g]}
    data |= {"flag": random.integers(0, 2, 9), "count": random.poisson(2, 9), "rating": random.permutation(9) % 3 + 1}
    return text, data | {"kind": np.resize(["on", "off"], 9)}


@dataclass
class Case:
    text: str
    data: dict

    def __post_init__(self):
        self.model = quivers.loads(self.text).morphism
        self.binding = self.model.bind(None, self.data)
        positions = np.random.default_rng(0).uniform(-1, 1, (1, 2, Posterior.of(self.binding, "torch").dimension))
        self.draws = Draws.at(self.binding, positions, 0)
        [self.rows] = row_objects(self.binding.model, set(self.binding.dataset.indexes.values()))
        self.length = self.binding.dataset.sizes[self.rows]
        self.table = {key: values for key, values in self.data.items() if len(values) == self.length}
        self.other_table = {key: values for key, values in self.data.items() if key not in self.table}

    def assert_same(self, data, text=None, rows=None, rename=None):
        """The density, at the same latents for the same rows and groups. `rows` says where each came from."""
        model = quivers.loads(text).morphism if text else self.model
        binding, orders = model.bind(None, read_data(data)), {} if rows is None else {self.rows: rows}
        for name in binding.dataset.indexes.values():
            old = [(rename or (lambda label: label))(label) for label in self.binding.dataset.coordinates[name]]
            orders[name] = [old.index(label) for label in binding.dataset.coordinates[name]]
        for key, values in self.table.items():
            if rows is not None and f"{key}.missing" in self.draws.latents:
                orders[f"{key}.missing"] = (np.isnan(values).cumsum() - 1)[rows][np.isnan(values[rows])]
        latents = {}
        for site in binding.model.latents:
            latents[site.name] = self.draws.latents[site.name]
            for dim, axis in enumerate(site.value.axes, 1):
                latents[site.name] = latents[site.name].index_select(
                    dim, torch.tensor(orders.get(axis.name, range(axis.size)))
                )
        found = Draws(binding, (1, 2), latents, {}, 0).computed([quivers.ir.Array(binding.log_joint, ())])[0]
        assert_close(found, self.model.log_joint(None, self.data | self.draws.latents), 1e-8)


@pytest.fixture(scope="module", params=[*gallery.GALLERY, *range(18)], ids=str)
def case(request):
    name = request.param
    if isinstance(name, int):
        return Case(*generated(name))
    scale = 1 if name in ("changepoint", "schools") else 0.1
    return Case(gallery.source(name, scale), gallery.GALLERY[name](np.random.default_rng(0), scale)[0])


def test_shuffling_rows(case):
    """The rows of a series are not exchangeable, so they carry their dates."""
    rows = np.random.default_rng(1).permutation(case.length)
    if case.binding.model.lags:
        case.assert_same(pd.DataFrame(case.data, pd.date_range("2024-01-01", periods=case.length)).iloc[rows])
    else:
        case.assert_same(case.data | {key: values[rows] for key, values in case.table.items()}, rows=rows)


@pytest.mark.parametrize(
    "spelling", [lambda n: 1000 - 7 * n, lambda n: f"id {n * 37 % 101}", lambda n: "zyx"[n % 3] * n]
)
def test_renaming_labels(case, spelling):
    keys = list(case.binding.dataset.indexes)
    names = {old: spelling(n) for key in keys for n, old in enumerate(case.binding.dataset.labels_of(key), 1)}
    renamed = {key: [names[label] for label in case.data[key].tolist()] for key in keys}
    case.assert_same(case.data | renamed, rename=names.get)


def test_dicts_frames_and_files(case, tmp_path):
    lists = {key: values.tolist() for key, values in case.data.items()}
    (tmp_path / "a.json").write_text(json.dumps(lists))
    forms = [pl.DataFrame(case.table)]
    if all(values.ndim == 1 for values in case.data.values()):
        frame = pd.DataFrame(case.table, index=np.arange(case.length)[::-1] * 3)
        frame.to_csv(tmp_path / "a.csv", index=False)
        frame.reset_index(drop=True).to_parquet(tmp_path / "a.parquet")
        forms += [frame, dict(frame), tmp_path / "a.csv", tmp_path / "a.parquet"]
    forms = [[form, pl.DataFrame(case.other_table)] if case.other_table else form for form in forms]
    for form in [lists, tmp_path / "a.json", *forms]:
        case.assert_same(form)


def test_columns_that_are_not_read(case):
    random = np.random.default_rng(2)
    others = {"one": np.ones(case.length), "id": random.permutation(case.length), "note": ["x"] * case.length}
    others |= {"noise": random.normal(size=case.length), "short": [1, 2]}
    case.assert_same(case.data | others)


def test_a_bound_that_never_binds(case):
    text = re.sub(r"(<- Normal\(.*\))$", r"\1 [low=-1e4, high=1e4]", case.text, flags=re.MULTILINE)
    case.assert_same(case.data, re.sub(r"(<- (HalfNormal|Gamma)\(.*\))$", r"\1 [high=1e4]", text, flags=re.MULTILINE))


def test_labelled_rows_together_or_one_by_one(case):
    """Two rows that were fitted and two that were not, through each row's density or else its simulated mean."""
    draws = Draws(case.binding, (1, 1), {name: x[:1] for name, x in case.draws.latents.items()}, {}, 0)
    if case.binding.model.of_kind("observed")[0].distribution.family.event_rank:
        pytest.skip("its rows are one value")
    dates = pd.date_range("2024-01-01", periods=case.length + 5)

    def labelled(rows, at):
        kinds = {1: pd.Series, 2: pd.DataFrame}
        return case.data | {key: kinds[x.ndim](x[rows], dates[at]) for key, x in case.table.items()}

    binding = case.model.bind(None, labelled(np.arange(case.length), np.arange(case.length)))
    many = {name: x.expand(2000, *x.shape[1:]) for name, x in draws.latents.items()}
    predict = Predictive(case.model, Draws(binding, (1, 2000), many, {}, 0))
    rows, at = np.array([4, 0, 3, 1]), np.array([4, case.length + 3, 3, case.length])
    name = case.binding.model.of_kind("observed")[-1].name

    def predicted(some):
        data = labelled(rows[some], at[some])
        return predict(None, data | {name: data[name] * np.nan})[name].tanh().numpy()

    together, alone = predicted([0, 1, 2, 3]), np.concatenate([predicted([n]) for n in range(4)], 2)
    error = np.sqrt((together.var(1) + alone.var(1)) / 2000)
    assert (abs(together.mean(1) - alone.mean(1)) <= ERRORS * error + 1e-12).all()


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("prior", ["Normal(b * u, s)", "StudentT(5, b * u, s)"])
def test_a_change_of_units(prior, unit):
    text = f"""object Row, Group : FinSet; sample b <- Normal(0, unit); sample s <- Gamma(4, 4 / unit)
sample a : Group <- {prior}; observe y : Row <- Normal(a[g], unit)"""
    random, model = np.random.default_rng(0), quivers.loads(source(text)).morphism
    g = np.repeat(np.arange(8), 5)
    data = {"g": g, "u": random.normal(size=8)[g], "y": random.normal(size=40) + random.normal(size=8)[g]}
    plain, scaled = (quivers.fit(model, data | {"y": data["y"] * each, "unit": each}) for each in (1.0, unit))
    for name in "bsa":
        first, second = plain[name].numpy(), scaled[name].numpy() / unit
        error = np.hypot(mcse_mean(first), mcse_mean(second))
        assert (abs(first.mean((0, 1)) - second.mean((0, 1))) < ERRORS * error).all()
