"""Design matrices against columns built by hand, and what training keeps of them."""

import numpy as np
import pandas as pd
import pytest
import torch

import quivers
from quivers.errors import CheckError, DataError

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RANDOM.normal(40, 9, 60),
        "site": list("bca") * 20,
        "sex": ["F"] * 30 + ["M"] * 30,
        "dose": [0.1, 0.5, 1, 2.5] * 15,
        "y": RANDOM.normal(size=60),
    }
)
AGE, ONE = TABLE.age.to_numpy(), np.ones(60)
A, B, C, M = (1.0 * (TABLE[key] == level) for key, level in zip(["site"] * 3 + ["sex"], "abcM", strict=True))


def model(entries, *lines):
    lines = lines or ("sample b : Coef <- Normal(0, 1)", "observe y : Row <- Normal(0.5 + X @ b, 1)")
    head = f"object Row, Coef, Site : FinSet\ndata X : Row * Coef = [{entries}]\nprogram p : Unit -> Unit\n"
    return quivers.loads(head + "".join(f"    {line}\n" for line in ("let M = X", *lines))).morphism


def columns(entries, table=TABLE):
    morphism = model(entries)
    names = morphism.bind(None, table).dataset.coordinates["Coef"]
    return dict(zip(names, morphism.simulate(None, (), table)["M"].numpy().T, strict=True))


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("age, site", {"age": AGE, "site=b": B, "site=c": C}),
        (
            '1, log(age), age ** 2, sex == "M"',
            {"Intercept": ONE, "log(age)": np.log(AGE), "age ** 2": AGE**2, 'sex == "M"': M},
        ),
        ('factor(site, reference="b")', {"site=a": A, "site=c": C}),
        (
            "indicators(site) * (age - 1)",
            {f"site={k} * (age - 1)": x * (AGE - 1) for k, x in zip("abc", (A, B, C), strict=True)},
        ),
        ("factor(dose, reference=0.5)", {f"dose={x}": TABLE.dose == x for x in (0.1, 1, 2.5)}),
    ],
    ids=["plain", "expressions", "reference", "indicators", "doses"],
)
def test_columns_and_their_names(entries, expected):
    found = columns(entries)
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), np.array(list(expected.values()), float))


def test_the_first_part_of_a_product_varies_fastest_and_a_missing_margin_warns():
    with pytest.warns(UserWarning, match="has no entry"):
        found = columns("site * factor(dose) * sex")
    expected = [site * (TABLE.dose == dose) * M for dose in (0.5, 1, 2.5) for site in (B, C)]
    np.testing.assert_array_equal(list(found.values()), expected)


def test_a_factor_without_any_intercept_warns():
    with pytest.warns(UserWarning, match="no entry `1`"):
        model("age, site", "sample b : Coef <- Flat()", "observe y : Row <- Normal(X @ b, 1)").bind(None, TABLE)


def test_a_categorical_gives_the_order_and_bins_are_levels():
    bins = pd.cut(TABLE.age, [0, 35, 45, 100])
    table = TABLE.assign(
        site=pd.Categorical(TABLE.site, list("cab")), age=bins, sex=(M > 0).map({True: "yes", False: "no"})
    )
    assert list(columns("site, age, sex", table)) == ["site=a", "site=b", "age=(35, 45]", "age=(45, 100]", "sex"]


def test_new_rows_keep_levels_knots_and_centres_after_saving(tmp_path):
    morphism = model("1, site, (age - mean(age)) / sd(age), factor(dose), bs(age, 4), poly(age, 2), poly(age, 2) * sex")
    quivers.fit(morphism, TABLE, seed=0).save(tmp_path / "fit.nc")
    result = quivers.load_result(tmp_path / "fit.nc")
    assert "b[site=c]" in result.summary()
    fitted, rows = result["M"][0, 0], TABLE.drop(columns="y").astype({"dose": "float32"})
    for at in ([4], [59, 8]):
        torch.testing.assert_close(result.predict(rows.iloc[at].reset_index(drop=True))["M"][0, 0], fitted[at])
    assert result.predict({"site": "c"}, replay=True)["M"][0, 0, :, 1:3].unique(dim=0).tolist() == [[0, 1]]
    with pytest.raises(DataError, match="had no 'z'"):
        result.predict(rows.assign(site="z"))


def test_a_factor_may_be_an_index_too():
    lines = "sample b : Coef <- Normal(0, 1)", "sample u : Site <- Normal(0, 1)"
    result = quivers.fit(model("1, site", *lines, "observe y : Row <- Normal(X @ b + u[site], 1)"), TABLE, seed=0)
    assert result.predict({"site": ["c"]})["M"][0, 0].tolist() == [[1, 0, 1]]
    with pytest.raises(DataError, match="had no 'z'"):
        result.predict({"site": ["z"]})


def test_a_param_keeps_the_levels_knots_and_centres_for_batches():
    entries = "1, site, age - mean(age), ns(age, 3)"
    morphism = model(entries, "param b : Coef = 1.0", "observe y : Row <- Normal(X @ b, 1)")
    morphism.size_params(TABLE)
    parts = [morphism.log_joint(None, part) for _, part in TABLE.groupby("site")]
    torch.testing.assert_close(sum(parts), morphism.log_joint(None, TABLE))
    other = model(entries, "param b : Coef = 0.0", "observe y : Row <- Normal(X @ b, 1)")
    other.load_state_dict(morphism.state_dict())
    torch.testing.assert_close(other.log_joint(None, TABLE[TABLE.site == "a"]), parts[0])


@pytest.mark.parametrize(
    ("entries", "change", "message"),
    [
        ("1, site", {"site": ["a", None] * 30}, "missing"),
        ("1, site", {"site": ["a", "b", "NA"] * 20}, "may be missing"),
        ("1, site", {"site": ["1", "2", "3o"] * 20}, "looks like numbers"),
        ("1, site", {"site": "a"}, "only the level"),
        ("1, site", {"site": pd.Categorical(TABLE.site, list("zabc"))}, "never occurs"),
        ('factor(site, reference="d")', {}, "no level 'd'"),
        ("factor(age)", {}, "looks continuous"),
        ("site * site", {}, "by itself"),
        ("factor(age > 1)", {}, "name of one column"),
        ("log(factor(site))", {}, "entry of a `data` list"),
        ("factor(y)", {}, "not observed"),
    ],
)
def test_misuse_is_refused(entries, change, message):
    with pytest.raises((CheckError, DataError), match=message):
        model(entries).bind(None, TABLE.assign(**change))


def groups(labels, listed=""):
    source = (
        f"object Row : FinSet\nobject G : FinSet {listed}\nprogram p : Unit -> Unit\n    sample u : G <- Normal(0, 1)\n"
    )
    morphism = quivers.loads(source + "    observe y : Row <- Normal(u[g], 1)\n").morphism
    return morphism, {"g": labels, "y": np.arange(float(len(labels)))}


@pytest.mark.parametrize(
    ("labels", "listed", "expected"),
    [
        (np.array([10, 0.1, -0.5, 2], np.float32), "", (-0.5, 0.1, 2, 10)),
        ([0.1 * 3, 0.3, 1], "[1, 0.3]", (1, 0.3)),
        (["(10, 20]", "(5, 10]"], "", ("(5, 10]", "(10, 20]")),
        ([pd.Interval(10, 20), pd.Interval(5, 10)], "", ("(5, 10]", "(10, 20]")),
        (pd.Categorical([(2, "a"), (1, "b")]), "", ("(1, 'b')", "(2, 'a')")),
    ],
    ids=["float32", "listed", "bins", "intervals", "tuples"],
)
def test_any_value_labels_a_group(labels, listed, expected):
    morphism, data = groups(labels, listed)
    assert morphism.bind(None, data).dataset.coordinates["G"] == expected


def test_fractions_survive_saving_and_match_across_types(tmp_path):
    quivers.fit(*groups([0.1, 0.5, 2]), seed=0).save(tmp_path / "fit.nc")
    result = quivers.load_result(tmp_path / "fit.nc")
    assert result.coordinates["G"] == (0.1, 0.5, 2)
    assert result.predict({"g": np.array([0.1, 0.7], np.float32)}).new_groups == {"G": (0.7,)}
    assert not result.predict({"g": ["0.50"]}).new_groups


def test_a_fraction_beside_positions_is_refused_if_it_is_a_label():
    source = "object G : FinSet [0, 0.5, 2]\nprogram p : Unit -> Unit\n    let e = G == {}\n"
    assert quivers.loads(source.format('"0.5"')).morphism.simulate()["e"].tolist() == [0, 1, 0]
    with pytest.raises(DataError, match="a label or a position"):
        quivers.loads(source.format("0.5")).morphism.simulate()


def test_a_continuous_index_is_refused():
    morphism, data = groups(AGE)
    with pytest.raises(DataError, match="looks continuous"):
        morphism.bind(None, data)


def test_an_entry_cannot_lie_on_a_copy_of_the_rows():
    text = "object Obs, Coef : FinSet\ndata X : Obs * Coef = [age', 1]\nprogram p\n    let m : Obs = sum(X, Coef)"
    with pytest.raises(CheckError, match="lies on `Obs'`"):
        quivers.loads(text).morphism.simulate(None, (), {"age": [1.0, 2.0, 3.0]})
