"""`ode` against closed forms and SciPy: solutions, gradients, doses, switches, subjects and failures."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, linalg

import quivers
from quivers.errors import ConvergenceWarning, InferenceError, QuiversError
from quivers.inference import MCMC
from quivers.inference.posterior import Posterior


def program(above, *lines):
    return quivers.loads(above + "\nprogram p : Unit -> Unit\n" + "".join(f"    {line}\n" for line in lines)).morphism


def check(above, call, theta, truth, data=None, axes="T * S", tolerance=2e-5):
    """The solution, and in both back ends the gradient in `a` of a weighted sum, against differences of `truth`."""
    theta, expected = np.array(theta, float), truth(np.array(theta, float))
    above = f"object A : FinSet {len(theta)}\n{above}"
    solution = f"let z : {axes} = {call}"
    found = program(f"{above}\ndata a : A", solution).simulate(None, (), {"a": theta, **(data or {})})["z"].numpy()
    np.testing.assert_allclose(found, expected, rtol=tolerance)

    weights = np.random.default_rng(0).uniform(0.5, 1.5, expected.shape) / np.where(expected, expected, 1)
    model = program(f"{above}\ndata w : {axes}", "sample a : A <- Flat()", solution, "score s = w * z")
    binding = model.bind(None, {"w": weights, **(data or {})})
    elasticities = [np.sum(weights * (truth(theta + h) - truth(theta - h))) / 2e-5 for h in 1e-5 * np.diag(theta)]
    for backend in "native", "torch":
        value, gradient = Posterior.of(binding, backend).evaluate(theta[None])
        assert value[0] == pytest.approx(np.sum(weights * expected), rel=tolerance)
        scale = np.abs(elasticities).max()
        np.testing.assert_allclose(gradient[0] * theta, elasticities, rtol=5 * tolerance, atol=5 * tolerance * scale)


def scipy_solution(f, initial, times, start=0.0):
    return integrate.odeint(f, initial, [start, *times], tfirst=True, rtol=1e-12, atol=1e-22, mxstep=10**6)[1:]


def header(size):
    return f"object T : FinSet\nobject S : FinSet {size}\ndata times : T\n"


DECAY = header(1) + "function f(t, z, k) = -k * z"


def test_lotka_volterra_in_its_state_rates_start_and_times():
    times = np.array([9.0, 2, 2, 20, 5.5])

    def truth(a):
        unique, places = np.unique(times * a[7], return_inverse=True)

        def f(t, z):
            return z[0] * (a[0] - a[1] * z[1]), z[1] * (a[3] * z[0] - a[2])

        return scipy_solution(f, a[4:6], unique, a[6])[places]

    above = header(2) + "function f(t, z, a) = [z[0] * (a[0] - a[1] * z[1]), z[1] * (a[3] * z[0] - a[2])]"
    call = "ode(f, [a[4], a[5]], a[6], times * a[7], a, rtol=1e-8)"
    check(above, call, [0.55, 0.028, 0.8, 0.024, 34, 6, 0.5, 1.1], truth, {"times": times}, tolerance=1e-6)


def test_an_epidemic_from_one_case_in_a_billion():
    def truth(a):
        def f(t, z):
            return -a[0] * z[0] * z[1], a[0] * z[0] * z[1] - a[1] * z[1], a[1] * z[1]

        return scipy_solution(f, [1, 1e-9, 0], times)

    times = [1.0, 30, 60, 200]
    above = header(3) + "function f(t, z, b, g) = [-b * z[0] * z[1], b * z[0] * z[1] - g * z[1], g * z[1]]"
    check(above, "ode(f, [1, 1e-9, 0], 0, times, a[0], a[1])", [0.6, 0.2], truth, {"times": times})


def test_robertson():
    def truth(a):
        def f(t, z):
            made, spent = a[0] * z[0] - a[1] * z[1] * z[2], a[2] * z[1] ** 2
            return -made, made - spent, spent

        return scipy_solution(f, [1, 0, 0], times)

    times = [0.4, 40, 4e5, 4e9]
    above = header(3) + (
        "function f(t, z, a)\n    let made = a[0] * z[0] - a[1] * z[1] * z[2]\n    let spent = a[2] * z[1] ** 2\n"
        "    return [-made, made - spent, spent]"
    )
    check(above, "ode(f, [1, 0, 0], 0, times, a)", [0.04, 1e4, 3e7], truth, {"times": times})


def test_van_der_pol():
    def truth(a):
        return scipy_solution(lambda t, z: (z[1], a[0] * (1 - z[0] ** 2) * z[1] - z[0]), [a[1], 0], times)

    times = [500.0, 1200, 2000]
    above = header(2) + "function f(t, z, mu) = [z[1], mu * (1 - z[0] ** 2) * z[1] - z[0]]"
    check(above, "ode(f, [a[1], 0], 0, times, a[0])", [1000, 2], truth, {"times": times})


def test_states_of_very_different_scales_and_a_time_at_the_start():
    times, initial = np.array([0.0, 1, 40]), np.array([1e12, 1e-14])
    above = header(2) + "function f(t, z, a) = [-a[0] * z[0], -a[1] * z[1]]"
    call = "ode(f, [1e12, 1e-14], 0, times, a)"
    check(above, call, [0.01, 1], lambda a: initial * np.exp(-a * times[:, None]), {"times": times})


def test_a_root_of_a_state_that_starts_at_zero():
    times = np.array([1.0, 3])

    def truth(a):
        return np.stack([a[0] * times, a[2] + a[0] ** a[1] * times ** (a[1] + 1) / (a[1] + 1)], -1)

    above = header(2) + "function f(t, z, a) = [a[0], z[0] ** a[1]]"
    check(above, "ode(f, [0, a[2]], 0, times, a)", [2, 0.6, 1], truth, {"times": times})


def test_a_tank_that_runs_dry():
    above = header(2) + "function f(t, z, k) = [-k * sqrt(maximum(z[0], 0)), z[0]]"
    call, data = "ode(f, [4, 0], 0, times, a[0])[T, 1]", {"times": [50.0]}
    check(above, call, [0.3], lambda a: 16 / (3 * a), data, "T")


def test_a_matrix_of_arguments_and_a_softmax():
    def truth(a):
        return scipy_solution(lambda t, z: a.reshape(3, 3) @ np.exp(z) / np.exp(z).sum() - z, [1, 2, 3], times)

    times = [0.5, 3.0]
    above = header(3) + "function f(t, z, M) = M @ softmax(z) - z"
    check(above, "ode(f, [1, 2, 3], 0, times, a[3 * S + S'])", np.arange(1, 10) / 4, truth, {"times": times})


def test_two_compartments_with_repeated_doses_in_their_amounts_and_times():
    times, dose_times = np.array([1.0, 11, 13, 30, 70]), np.array([24.0, 0, 12, 12, 36, 100])

    def truth(a):
        rates = np.array([[-a[0], 0, 0], [a[0], -a[1] - a[2], a[3]], [0, a[2], -a[3]]])
        ages = times[:, None] - dose_times - a[5]
        return np.array([sum(linalg.expm(rates * age)[:, 0] * 100 * a[4] for age in row if age >= 0) for row in ages])

    above = header(3) + (
        "object D : FinSet\ndata given : D\n"
        "function f(t, z, a)\n    let out = a[2] * z[1] - a[3] * z[2]\n"
        "    return [-a[0] * z[0], a[0] * z[0] - a[1] * z[1] - out, out]"
    )
    call = "ode(f, [0, 0, 0], 0, times, a, doses=[100 * a[4], 0, 0], dose_times=given + a[5])"
    check(above, call, [1.2, 0.2, 0.3, 0.1, 0.8, 0.25], truth, {"times": times, "given": dose_times})


def test_a_row_at_the_time_of_a_dose_sees_it():
    model = program(header(1) + "function f(t, z) = -z", "let z : T = ode(f, 0, 0, times, doses=5, dose_times=[0, 2])")
    found = model.simulate(None, (), {"times": [0.0, 2.0]})["z"]
    assert found.tolist() == pytest.approx([5, 5 + 5 * np.exp(-2)], rel=1e-5)


@pytest.mark.parametrize(
    ("rate", "area"),
    [
        ("a[0] * (a[1] < t < a[1] + a[2])", lambda a: a[0] * a[2]),
        ("where(t % a[1] < a[2], a[0], 0)", lambda a: 10 * a[0] * a[2]),
        ("a[0] * maximum(0, a[2] - abs(t - a[1]))", lambda a: a[0] * a[2] ** 2),
        ("a[0] * exp(-((t - a[1]) / a[2]) ** 2)", lambda a: a[0] * a[2] * np.sqrt(np.pi)),
        ("a[0] * (sin(t) > 1 - a[2])", lambda a: 16 * a[0] * 2 * np.arccos(1 - a[2])),
        ("a[floor(t / 40)]", lambda a: a @ [40, 40, 20]),
        ("where(z < a[1], a[0], a[2])", lambda a: a[1] - 1 + a[2] * (100 - (a[1] - 1) / a[0])),
    ],
    ids=["infusion", "periodic", "triangle", "bell", "seasonal", "table", "threshold"],
)
def test_a_brief_change_in_the_derivative_is_found_and_differentiated(rate, area):
    above = header(1) + f"function f(t, z, a) = {rate}"
    data = {"times": [100.0]}
    check(above, "ode(f, 1, 0, times, a)", [30, 10.5, 0.01], lambda a: np.array([1 + area(a)]), data, "T")


def test_other_axes_broadcast():
    times, initial = np.array([[1.0, 2], [0.5, 3], [4, 0]]), np.array([1.0, 2, 3])

    def truth(a):
        left = initial[:, None] * np.exp(-a[:, None] * times)
        return np.stack([left, initial[:, None] - left], -1)

    above = "object T : FinSet\nobject S : FinSet 2\ndata times : A * T\ndata z0 : A\n"
    above += "function f(t, z, k) = [-k * z[0], k * z[0]]"
    check(above, "ode(f, [z0, 0], 0, times, a)", [0.3, 0.5, 1], truth, {"times": times, "z0": initial}, "A * T * S")


def test_each_system_has_its_own_dose_time():
    times = np.array([1.0, 4])

    def truth(a):
        return np.exp(-times) + 5 * np.exp(a[:, None] - times) * (times > a[:, None])

    call = "ode(f, 1, 0, times, 1, doses=5, dose_times=a)"
    check(DECAY, call, [0.5, 2], truth, {"times": times}, "A * T")


def test_a_state_on_two_axes():
    rates = np.array([[-1, 0.5], [0.2, -0.3]])
    above = header(2) + "object R : FinSet 2\ndata M : R * R'\nfunction f(t, z, M, k) = k * (M @ z)"
    call = "ode(f, 1 + R + 2 * S, 0, times, M, a[0], state=R * S)"
    data = {"times": [2.0], "M": rates}
    check(above, call, [0.7], lambda a: (linalg.expm(2 * a[0] * rates) @ [[1, 3], [2, 4]])[None], data, "T * R * S")


LONG_TABLE = """
object Row, Dose, Subject : FinSet
object Place : FinSet ["gut", "blood"]
data dose_time : Dose
function oral(t, z, ka, ke) = [-ka * z["gut"], ka * z["gut"] - ke * z["blood"]]
"""
SOLVED = (
    "let z : Row * Place = ode(oral, [0, 0], 0, time, 2, ke, by=subject, "
    "doses=[amount, 0], dose_times=dose_time, dose_by=dose_subject)"
)
DOSES = pd.DataFrame({"dose_subject": list("cabac"), "dose_time": [0.0, 6, 0, 0, 3], "amount": [50.0, 20, 80, 100, 10]})
RATES = {"a": 0.1, "b": 0.2, "c": 0.4}


def in_blood(rows):
    def one(subject, time):
        doses, ke = DOSES[(DOSES.dose_subject == subject) & (DOSES.dose_time <= time)], RATES[subject]
        age = time - doses.dose_time
        return (doses.amount * 2 / (2 - ke) * (np.exp(-ke * age) - np.exp(-2 * age))).sum()

    return np.array([one(*row) for row in zip(rows.subject, rows.time, strict=True)])


def test_a_long_table_with_a_table_of_doses_is_fitted_predicted_and_saved(tmp_path):
    rows = pd.DataFrame({"subject": list("abcacabca"), "time": [9.0, 2, 1, 1, 8, 4, 7, 4, 12]})
    model = program(
        LONG_TABLE,
        "sample ke : Subject <- LogNormal(-1.5, 1)",
        SOLVED,
        'observe y : Row <- LogNormal(log(z[Row, "blood"]), 0.01)',
    )
    result = quivers.fit(model, [rows.assign(y=in_blood(rows)), DOSES], seed=0, num_samples=300)
    assert result.converged and result.backend == "native"
    expected = [RATES[name] for name in result.coordinates["Subject"]]
    assert result["ke"].mean((0, 1)).tolist() == pytest.approx(expected, rel=0.002)
    result.save(tmp_path / "fit.nc")
    new = pd.DataFrame({"subject": list("cab"), "time": [5.0, 20, 0.5]})
    predicted = quivers.load_result(tmp_path / "fit.nc").predict(new, seed=0)["y"]
    assert predicted.mean((0, 1)).tolist() == pytest.approx(in_blood(new), rel=0.01)
    assert result.log_likelihood()["y"].shape[-1] == len(rows)


def test_a_summed_out_index_and_a_missing_value():
    lines = ["sample k : K <- Flat()", "marginalize c : K <- Categorical(uniform) [over=T]"]
    data = {"k": [0.3, 1.0], "times": [1.0, 2, 3], "y": [0.7, np.nan, 0.1]}
    found, expected = (
        program(DECAY + "\nobject K : FinSet 2", *lines, f"    observe y : T <- Normal({mean}, 0.1)").log_joint(
            None, data
        )
        for mean in ("ode(f, 1, 0, times, k[c])", "exp(-k[c] * times)")
    )
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)


def test_a_recurrence_of_solves():
    lines = "let z : T = 1 then ode(f, prev(z) + 1, 0, times, a[0])"
    model = program(DECAY + "\nobject A : FinSet 1", "sample a : A <- Flat()", lines, "score s = z[2]")
    for backend in "native", "torch":
        value, gradient = Posterior.of(model.bind(None, {"times": [0.0, 1, 2]}), backend).evaluate(np.array([[0.5]]))
        assert value[0] == pytest.approx(2 * np.exp(-1.5) + np.exp(-1), rel=1e-5)
        assert gradient[0, 0] == pytest.approx(-6 * np.exp(-1.5) - 2 * np.exp(-1), rel=1e-5)


def test_a_batch_of_draws_and_the_transforms_of_torch():
    model = program(DECAY, "sample k <- Flat()", "score s = ode(f, 1, 0, times, k)")
    rates = torch.tensor([0.2, 0.5, 1.0], dtype=torch.float64)

    def density(k):
        return model.log_joint(None, {"k": k, "times": [2.0]})

    torch.testing.assert_close(density(rates), torch.exp(-2 * rates), rtol=1e-5, atol=0)
    gradients = torch.func.vmap(torch.func.grad(density))(rates)
    torch.testing.assert_close(gradients, -2 * torch.exp(-2 * rates), rtol=1e-5, atol=0)
    with pytest.raises(InferenceError, match="no second derivatives"):
        torch.func.grad(torch.func.grad(density))(rates[0])


# The solution is 1 / (1 − kt), which is infinite by t = 1 if k ≥ 1.
EXPLODING = "function f(t, z, k) = k * z * z"


def test_a_failed_solve_has_no_density_and_cannot_be_simulated():
    model = program(EXPLODING, "sample k <- Normal(2, 0.1)", "let z = ode(f, 1, 0, 1, k)", "observe y <- Normal(z, 1)")
    densities = model.log_joint(None, {"k": torch.tensor([0.5, 2.0]), "y": 0.0})
    assert densities[0].isfinite() and densities[1] == -np.inf
    with pytest.raises(QuiversError, match="`ode` must reach every time"):
        model.simulate()


def test_each_gradient_reads_the_sensitivities_of_its_own_solve():
    model = program(EXPLODING, "sample k <- Flat()", "score s = ode(f, 1, 0, 1, k) ** 2")
    k = np.array([0.5, 2.0, -1.0])
    value, gradient = Posterior.of(model.bind(None, {}), "native").evaluate(k[:, None])
    assert value[1] == -np.inf
    np.testing.assert_allclose(value[::2], (1 - k[::2]) ** -2, rtol=2e-5)
    np.testing.assert_allclose(gradient[::2, 0], 2 * (1 - k[::2]) ** -3, rtol=2e-5)


def test_a_posterior_that_failures_cut_off_has_not_converged():
    model = program(EXPLODING, "sample k <- Normal(0, 0.4)", "let z = ode(f, 1, 0, 1, k)")
    with pytest.warns(ConvergenceWarning):
        result = MCMC(num_warmup=100, num_samples=300, seed=0).run(model)
    assert not result.converged and any("of `ode` failed" in text and "cut off" in text for text in result.warnings)


def test_failures_far_from_the_posterior_are_only_counted():
    model = program(EXPLODING, "sample k <- Normal(0, 2)", "observe y <- Normal(ode(f, 1, 0, 1, k), 0.01)")
    result = MCMC(num_samples=1000, seed=0).run(model, None, {"y": 1.0})
    assert result.converged and any("of `ode` failed" in text for text in result.notes)


def test_a_time_before_the_start_is_refused():
    with pytest.raises(QuiversError, match="not before the start, but it is -1"):
        program(DECAY, "let z : T = ode(f, 1, 0, times, 1)").simulate(None, (), {"times": [1.0, -1]})


def test_a_python_function_is_refused():
    for above, name in ("", "g"), ("function f(t, z) = g(z)\n", "f"):
        with pytest.raises(QuiversError, match="Python function"):
            quivers.loads(above + f"program p : Unit -> Unit\n    let z = ode({name}, 1, 0, 1)\n", functions={"g": abs})
