"""Doses and other second tables in prediction, times that differ by rounding, and indices that could be labels."""

import numpy as np
import pandas as pd
import pytest

import quivers
from quivers.errors import CheckError, DataError
from quivers.inference import MCMC

pytestmark = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")

PK = """
object Row, Dose, Subject : FinSet
data dose_time : Dose
function f(t, z, k) = -k * z
program pk
    sample k : Subject <- LogNormal(-2, 0.1)
    let z : Row = ode(f, 0, 0, time, %s)
    observe y : Row <- Normal(z, 1)
"""
ROWS = pd.DataFrame({"subject": list("aabb"), "time": [1, 2, 1, 2.0], "y": [9, 8, 17, 15.0]})
DOSES = pd.DataFrame({"dose_subject": ["a", "b"], "amount": [10, 20.0], "dose_time": 0.0})
REGIMEN = pd.DataFrame({"dose_subject": list("cbcb"), "amount": [30, 5, 7, 2.0], "dose_time": [0, 0.5, 1, 1.5]})


def fitted(source, data):
    return MCMC(num_warmup=10, num_samples=8, num_chains=1, seed=0).run(quivers.loads(source), None, data)


def simulated(source, data):
    return quivers.loads(source).morphism.simulate(None, (), data)["z"].numpy()


def last(draws, name):
    return draws[name][0, -1].numpy()


def assert_decays(draws, rows, doses):
    rates = dict(zip(draws.coordinates["Subject"], last(draws, "k"), strict=True))
    expected = []
    for row in rows.itertuples():
        own = doses[(doses.dose_subject == row.subject) & (doses.dose_time <= row.time)]
        expected.append((own.amount * np.exp(-rates[row.subject] * (row.time - own.dose_time))).sum())
    np.testing.assert_allclose(last(draws, "z"), expected, rtol=1e-5)


@pytest.fixture(scope="module")
def pk():
    return fitted(PK % "k, by=subject, doses=amount, dose_times=dose_time, dose_by=dose_subject", [ROWS, DOSES])


@pytest.mark.parametrize("doses", [REGIMEN, REGIMEN[:1], REGIMEN[2:]], ids=["longer", "shorter", "as long"])
def test_a_new_table_of_doses_replaces_the_old(pk, doses):
    rows = pd.DataFrame({"subject": list("cbca"), "time": [0.5, 3, 1, 2]})
    assert_decays(pk.predict([rows, doses]), rows, doses)


def test_a_replay_under_another_regimen(pk, tmp_path):
    doses = REGIMEN.replace({"c": "a"})
    assert_decays(pk.predict(doses[1:], replay=True), ROWS, doses[1:])
    assert_decays(pk.predict({"amount": 3.0}, replay=True), ROWS, DOSES.assign(amount=3.0))
    doses[:1].to_csv(tmp_path / "one.csv", index=False)
    assert_decays(pk.predict(tmp_path / "one.csv", replay=True), ROWS, doses[:1])
    with pytest.raises(DataError, match="replaced only by a table with all of"):
        pk.predict({"amount": [3.0]}, replay=True)


def test_only_fitted_subjects_do_without_a_new_table(pk):
    rows = pd.DataFrame({"subject": ["b"], "time": [5.0]})
    assert_decays(pk.predict(rows), rows, DOSES)
    with pytest.raises(DataError, match="the new 'c', for which `dose_subject` has no row"):
        pk.predict(rows.assign(subject="c"))


def test_cells_are_post_stratified_anew():
    source = """
object Row, Cell, Group : FinSet
data count, cell_group : Cell
program survey
    sample a : Group <- Normal(0, 1)
    observe y : Row <- Normal(a[group], 1)
    let average = sum(count * a[cell_group], Cell) / sum(count, Cell)
"""
    result = fitted(source, {"group": list("uvw"), "y": [0, 1, 2.0], "cell_group": list("uvwu"), "count": [1, 2, 3, 4]})
    prediction = result.predict({"cell_group": list("wu"), "count": [3, 1]})
    assert last(prediction, "average") == pytest.approx(last(result, "a") @ [0.25, 0, 0.75])


@pytest.mark.parametrize("when", ["0", "[0]"])
def test_each_subject_has_its_own_single_dose(when):
    result = fitted(PK % f"k, by=subject, doses=amount, dose_times={when}", ROWS.assign(amount=[10, 10, 20, 20]))
    assert_decays(result, ROWS, DOSES)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("k[subject], by=subject", r"Leave out the index `\[subject\]`"),
        ("k, by=subject, doses=amount, dose_times=dose_time, dose_by=subject", "dose_by=dose_subject"),
    ],
)
def test_a_second_use_of_the_subjects_says_what_to_write(arguments, advice):
    with pytest.raises(CheckError, match=advice):
        quivers.loads(PK % arguments)


def test_times_that_differ_by_rounding_are_one_time():
    above = "object T : FinSet\nobject D : FinSet 9\ndata time : T\nfunction f(t, z) = -z\nprogram p\n    let z : T = "
    times = np.array([0.2, 0.3 - 1e-9, 0.3, 0.6, 0.7])
    expected = [np.exp(0.1 * np.arange(count) - time).sum() for count, time in zip([3, 3, 4, 7, 8], times, strict=True)]
    found = simulated(above + "ode(f, 0, 0, time, doses=1, dose_times=0.1 * D)", {"time": times})
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    for start, dose, time in ("0.1 * 3", "0.3", 0.3), ("0.3", "0.1 * 3", 0.3), ("0.3", "0.3", 0.1 * 3):
        assert simulated(above + f"ode(f, 1, {start}, time, doses=1, dose_times={dose})", {"time": [time]}) == [2]


COVARIATE = """
object T, Day : FinSet
data time : T
data rate : Day
function f(t, z, rate) = rate[floor(t)]
program p
    let z : T = %s
"""
FROM_ONE = {1: 2, 2: 4, 3: 6, 4: 8.0}


@pytest.mark.parametrize(
    ("expression", "by_position"),
    [("ode(f, 0, 1, time, rate)", [4, 10]), ("rate[time - 1]", [4, 6]), ("rate[where(time > 2, 2, 1)]", [4, 6])],
)
def test_a_computed_index_that_could_be_a_label_is_refused(expression, by_position):
    with pytest.raises(DataError, match="labelled by numbers other than its positions"):
        simulated(COVARIATE % expression, {"time": [2, 3.0], "rate": FROM_ONE})
    with pytest.raises(DataError, match="labelled by numbers other than its positions"):
        simulated(COVARIATE % expression, {"time": [2, 3.0], "day": [*FROM_ONE], "rate": [*FROM_ONE.values()]})
    for labels in range(4), range(2001, 2005), "abcd":
        data = {"time": [2, 3.0], "rate": dict(zip(labels, FROM_ONE.values(), strict=True))}
        np.testing.assert_allclose(simulated(COVARIATE % expression, data), by_position)


@pytest.mark.parametrize(
    ("index", "expected"), [("T + 1", [4, 6]), ("size(Day) - 1 - T", [8, 6]), ("time > 2", [2, 4])]
)
def test_computed_positions_read_any_labels(index, expected):
    assert simulated(COVARIATE % f"rate[{index}]", {"time": [2, 3.0], "rate": FROM_ONE}).tolist() == expected


def test_a_column_of_the_rows_own_labels_is_known_between_them():
    source = """
object Day : FinSet
data day : Day
function f(t, z, k) = -k * z
program p
    sample k <- LogNormal(-2, 0.1)
    let z : Day = ode(f, 10, 0, day, k)
    let fall : Day = prev(z, 1, 10) - z
    observe y : Day <- Normal(z, 1)
"""
    result = fitted(source, {"day": [0, 1, 2], "y": [10, 9, 8]})
    before, after = 10 * np.exp(-last(result, "k") * np.array([7, 8]))
    np.testing.assert_allclose(last(result.predict({"day": [8]}), "fall"), [before - after], rtol=1e-4)
