"""What a formula's terms become, how its faults are reported, and that the table's names stay text."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import quivers
from quivers.errors import QuiversError

ROWS = np.arange(36)
TABLE = {
    "y": np.sin(ROWS * 1.7),
    "x": np.cos(ROWS * 0.9),
    "z": 1.0 + ROWS % 7,
    "a": np.array(["p", "q", "r"])[ROWS % 3],
    "c": np.array(["u", "v"])[ROWS // 3 % 2],
    "g": ROWS // 6 + 101,
    "flag": ROWS % 5 == 0,
}


def bound(formula, data=TABLE, family="gaussian"):
    return quivers.loads(quivers.draft(formula, data, family)).morphism.bind(None, data)


# Those of R's `model.matrix`, in its order.
@pytest.mark.parametrize(
    ("terms", "columns"),
    [
        ("x * a", "x, a=q, a=r, x * a=q, x * a=r"),
        ("x:a", "x * a=p, x * a=q, x * a=r"),
        ("a/x", "a=q, a=r, a=p * x, a=q * x, a=r * x"),
        ("x %in% c + c", "c=v, x * c=u, x * c=v"),
        ("0 + a + c", "a=p, a=q, a=r, c=v"),
        ("x + c * a - 1 - c:a", "x, c=u, c=v, a=q, a=r"),
        ("c:a + a", "a=q, a=r, c=v * a=p, c=v * a=q, c=v * a=r"),
        ("(x + z + c)^2 - x:z", "x, z, c=v, x * c=v, z * c=v"),
        (". - g - a", "x, z, c=v, flag=1"),
        ("0 + I(x > 0):z", "x > 0=0 * z, x > 0=1 * z"),
        ("0 + flag", "flag=0, flag=1"),
        ("relevel(factor(a), ref = 'r')", "a=p, a=q"),
        ("scale(x) + log(z) + I(-x^2 / (z - 9))", "standardize(x), log(z), -x ** 2 / (z - 9)"),
    ],
)
def test_columns_are_coded_as_in_r(terms, columns):
    assert list(bound(f"y ~ {terms}").dataset.coordinates["Coef"]) == columns.split(", ")


def test_a_column_that_the_others_span_is_left_out():
    with pytest.warns(UserWarning, match=r'Left out `\(a == "r"\) \* \(c == "v"\)`'):
        assert len(bound("y ~ a:c").dataset.coordinates["Coef"]) == 5
    unused = pd.DataFrame(TABLE).astype({"a": pd.CategoricalDtype(["none", "r", "q", "p"])})
    assert bound("y ~ a", unused).dataset.coordinates["Coef"] == ("a=q", "a=p")
    assert len(bound("y ~ a * poly(x, 2)", unused).dataset.coordinates["Coef"]) == 8


@pytest.mark.parametrize(
    ("terms", "shown", "imports"),
    [
        ("1", "Intercept", ""),
        ("(1 | g/c)", "Intercept by_g.sd by_g.effect by_g_c.sd by_g_c.effect", "effects"),
        ("0 + (a | g)", "by_g.sd by_g.correlation by_g.effect", "effects"),
        ("0 + (x || g)", "by_g.sd by_g.effect", "effects"),
        ("0 + mo(z)", "mo_z.total mo_z.share", "effects"),
        ("0 + s(z, by = c, k = 5)", "s_z_u.slope s_z_u.sd s_z_v.slope s_z_v.sd", "smooth"),
        ("0 + s(z, bs = 'cc', period = 7)", "s_z.sd", "smooth"),
        ("0 + gp(x) + offset(scale(z))", "gp_x.sd gp_x.length", "smooth, transforms"),
    ],
)
def test_what_each_term_reports_and_imports(terms, shown, imports):
    source = quivers.draft(f"y ~ {terms}", TABLE)
    assert [line for line in source.splitlines() if line.startswith("import")] == [f"import {imports}"] * bool(imports)
    assert bound(f"y ~ {terms}").model.reported == [*shown.split(), "sigma"]


@pytest.mark.parametrize("name", ["body mass", "ph.ecog", "and", "b", "mu", "Obs", "X", 'a"#`\\', "a\n    let b = 1"])
def test_any_name_can_be_an_outcome_a_factor_or_a_group(name):
    quoted = "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"
    for formula, column in (f"{quoted} ~ x", "y"), (f"y ~ x * {quoted}", "a"), (f"y ~ (x | {quoted})", "g"):
        values = bound(formula, TABLE | {name: TABLE[column]}).dataset.values[name]
        assert (np.unique(values, return_inverse=True)[1] == np.unique(TABLE[column], return_inverse=True)[1]).all()


def test_every_container_gives_one_program_and_drafting_loads_no_torch(tmp_path):
    formula = "y ~ x * a + (x | g:c)"
    pl.DataFrame(TABLE).write_csv(path := tmp_path / "table.csv")
    sources = {quivers.draft(formula, each) for each in (TABLE, pd.DataFrame(TABLE), pl.DataFrame(TABLE), path)}
    script = f"""
import sys, quivers.cli
quivers.cli.main(["draft", {formula!r}, {str(path)!r}], standalone_mode=False)
assert not {{"torch", "numba"}} & set(sys.modules)
"""
    assert sources == {subprocess.check_output([sys.executable, "-c", script], text=True)}


@pytest.mark.parametrize(
    ("formula", "family", "place", "message"),
    [
        ("y ~ x + flagg", "gaussian", "flagg", "Did you mean `flag`"),
        ("y ~ lgo(z)", "gaussian", "lgo", "Did you mean `log`"),
        ("y ~ x + (1 | g", "gaussian", "(", "never closed"),
        ("y ~ x + 1 | g", "gaussian", "|", "need brackets"),
        ("y ~ x z", "gaussian", "z", "backquotes"),
        ("y ~ x^2", "gaussian", "^", r"write `I\(x\^2\)`"),
        ("y ~ log(x)", "gaussian", "log", "where `x` holds -0.2.* in row 2"),
        ("y ~ I(a == 's')", "gaussian", "'s'", "never holds"),
        ("y ~ s(x):a", "gaussian", "s", "by = g"),
        ("y ~ s(x, kk = 4)", "gaussian", "kk", "Did you mean `k`"),
        ("y ~ mo(a)", "gaussian", "a", "no order"),
        ("y ~ mo(factor(a, levels = c('q', 'p')))", "gaussian", "c", "lack 'r'"),
        ("y ~ factor(a, levels = c('q', 'p', 's'))", "gaussian", "'s'", "never holds"),
        ("y ~ C(a, contr.poly)", "gaussian", "contr.poly", "only treatment contrasts"),
        ("y | rate(z) ~ x", "gaussian", "rate", "needs the family"),
        ("y ~ (1 | x)", "gaussian", "x", "looks continuous"),
        ("y ~ x; sgima ~ x", "gaussian", "sgima", "Did you mean `sigma`"),
        ("y ~ . - falg", "gaussian", "falg", "Did you mean `flag`"),
        ("log(z) ~ x + z", "gaussian", "z", "is the outcome"),
        ("y ~ (1 | p | g)", "gaussian", "|", "one bar"),
        ("y ~ system('ls')", "gaussian", "system", "no function"),
        ("a ~ x", "gaussian", "a", "`categorical`"),
        ("y ~ x", "poisson", "y", "takes counts"),
        ("z ~ x", "binomial", "z", "trials"),
        ("z | trials(3) ~ x", "binomial", "z", "more successes than trials"),
        ("y | weight(z) ~ x", "gaussian", "weight", "Did you mean `weights`"),
        ("y | cens(z) ~ x", "gaussian", "z", "Censoring is coded"),
        ("y ~ x", "poison", "poison", "Did you mean `poisson`"),
        ("y ~ x", "poisson(logit)", "logit", "Its links are log"),
        ("y ~ " + "(" * 60 + "x" + ")" * 60, "gaussian", "(", "nested more than"),
        ("y ~ " + "*".join(f"I(x^{k})" for k in range(20)), "gaussian", "*", "more than 2,000 terms"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_point_at_the_place(formula, family, place, message):
    with pytest.raises(QuiversError, match=message) as raised:
        quivers.draft(formula, TABLE, family)
    span = raised.value.span
    assert span.text in (formula, family)
    assert span.text[span.column - 1 :][: span.width] == place
