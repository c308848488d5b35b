"""Simulate data for a gallery model, fit it, and print the posterior beside the truth.

The simulators use only NumPy, so they check the programs independently. `scale` multiplies the number of rows.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

SOURCES = Path(__file__).with_name("source")

Values = dict[str, Any]
# The data, and the true values of latents or `let`s.
Simulated = tuple[Values, Values]


def changepoint(random: Generator, scale: float = 1) -> Simulated:
    t = np.linspace(0, 100, round(100 * scale), endpoint=False)
    tau, before, after = 40.5, 1.0, 5.0
    y = random.poisson(before + (after - before) * (1 + np.tanh(10 * (t - tau))) / 2)
    return {"t": t, "y": y}, {"tau": tau, "rate_before": before, "rate_after": after}


def hard_changepoint(random: Generator, scale: float = 1) -> Simulated:
    t = np.linspace(0, 100, round(500 * scale), endpoint=False)
    tau, before, after = 40, 2.0, 3.5
    y = random.poisson(np.where(t > tau, after, before))
    return {"t": t, "y": y}, {"tau_idx": tau, "rate_before": before, "rate_after": after}


def schools(random: Generator, scale: float = 1) -> Simulated:
    # The standard errors are those of Rubin (1981).
    s = np.resize([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0], round(8 * scale))
    mu, tau = 4.0, 6.0
    return {"s": s, "y": random.normal(random.normal(mu, tau, len(s)), s)}, {"mu": mu, "tau": tau}


def linear(random: Generator, scale: float = 1) -> Simulated:
    age, schooling, luck = random.normal(size=(3, round(500 * scale)))
    income = 0.4 * age + 0.6 * schooling + 0.7 * luck
    a, b, sigma = 1.0, [0.5, -1.0, 2.0], 0.7
    y = random.normal(a + b[0] * age + b[1] * income + b[2] * schooling, sigma)
    return {"age": age, "income": income, "schooling": schooling, "y": y}, {"a": a, "b": b, "sigma": sigma}


def robust(random: Generator, scale: float = 1) -> Simulated:
    x = random.normal(size=round(500 * scale))
    a, b, sigma, nu = 1.0, 2.0, 0.5, 3.0
    y = a + b * x + sigma * random.standard_t(nu, len(x))
    return {"x": x, "y": y}, {"a": a, "b": b, "sigma": sigma, "nu": nu}


def logistic(random: Generator, scale: float = 1) -> Simulated:
    X = random.normal(size=(round(1000 * scale), 4))
    a, b = -0.7, [1.0, -0.5, 0.0, 1.5]
    y = a + X @ b + random.logistic(size=len(X)) > 0
    return {"X": X, "y": y.astype(int)}, {"a": a, "b": b}


def negative_binomial(random: Generator, scale: float = 1) -> Simulated:
    X = random.normal(size=(round(1000 * scale), 4))
    exposure = random.uniform(0.5, 3.0, len(X))
    a, b, phi = 1.0, [0.5, -0.3, 0.0, 0.2], 2.5
    y = random.poisson(exposure * np.exp(a + X @ b) * random.gamma(phi, 1 / phi, len(X)))
    return {"X": X, "exposure": exposure, "y": y}, {"a": a, "b": b, "phi": phi}


def hurdle(random: Generator, scale: float = 1) -> Simulated:
    X = random.normal(size=(round(600 * scale), 2))
    a_any, b_any, a, b, phi = 0.5, [1.0, -0.5], 1.2, [0.3, 0.4], 2.5
    has_any, mean = a_any + X @ b_any + random.logistic(size=len(X)) > 0, np.exp(a + X @ b)
    visits = np.zeros(len(X), int)
    while (waiting := has_any & (visits == 0)).any():
        visits[waiting] = random.negative_binomial(phi, phi / (phi + mean[waiting]))
    return {"X": X, "visits": visits}, {"a_any": a_any, "b_any": b_any, "a": a, "b": b, "phi": phi}


def ordinal(random: Generator, scale: float = 1) -> Simulated:
    X = random.normal(size=(round(1000 * scale), 3))
    b, cutpoints = [1.0, -0.5, 0.3], [-2.0, -0.5, 0.5, 2.5]
    rating = np.searchsorted(cutpoints, X @ b + random.logistic(size=len(X)))
    return {"X": X, "rating": rating}, {"b": b, "cutpoints": cutpoints}


def varying_intercepts(random: Generator, scale: float = 1) -> Simulated:
    counties = round(100 * scale)
    county = random.integers(counties, size=6 * counties)
    x = random.normal(size=len(county))
    mu, tau, b, sigma = 1.5, 0.5, -0.7, 0.8
    y = random.normal(random.normal(mu, tau, counties)[county] + b * x, sigma)
    names = np.array([f"county {number + 1:03}" for number in county])
    return {"county": names, "x": x, "y": y}, {"mu": mu, "tau": tau, "b": b, "sigma": sigma}


def varying_slopes(random: Generator, scale: float = 1) -> Simulated:
    subjects = round(100 * scale)
    subject = np.repeat(np.arange(subjects), 8)
    x = random.normal(size=len(subject))
    mu, tau, correlation, sigma = [1.0, -0.5], [0.8, 0.5], 0.5, 0.9
    covariance = np.outer(tau, tau) * [[1, correlation], [correlation, 1]]
    intercept, slope = random.multivariate_normal(mu, covariance, subjects)[subject].T
    data = {"subject": subject, "x": x, "y": random.normal(intercept + slope * x, sigma)}
    return data, {"mu": mu, "tau": tau, "correlation": correlation, "sigma": sigma}


def mixture(random: Generator, scale: float = 1) -> Simulated:
    weight, mu, sigma = [0.35, 0.65], np.array([-2.0, 1.5]), np.array([0.6, 1.1])
    z = random.choice(2, round(1000 * scale), p=weight)
    return {"y": random.normal(mu[z], sigma[z])}, {"weight": weight, "mu": mu, "sigma": sigma}


def hmm(random: Generator, scale: float = 1) -> Simulated:
    transition, mu, sigma = [[0.95, 0.05], [0.2, 0.8]], np.array([-1.0, 2.0]), np.array([0.7, 1.2])
    z = [random.integers(2)]
    while len(z) < round(500 * scale):
        z.append(random.choice(2, p=transition[z[-1]]))
    return {"y": random.normal(mu[z], sigma[z])}, {"transition": transition, "mu": mu, "sigma": sigma}


def autoregression(random: Generator, scale: float = 1) -> Simulated:
    a, phi1, phi2, sigma = 0.5, 1.1, -0.4, 0.6
    y = [1.0, 2.0]
    while len(y) < round(500 * scale):
        y.append(random.normal(a + phi1 * y[-1] + phi2 * y[-2], sigma))
    return {"y": np.array(y)}, {"a": a, "phi1": phi1, "phi2": phi2, "sigma": sigma}


def garch(random: Generator, scale: float = 1) -> Simulated:
    mu, omega, alpha, beta = 0.1, 0.2, 0.25, 0.6
    variance, y = omega / (1 - alpha - beta), []
    while len(y) < round(2000 * scale):
        y.append(random.normal(mu, np.sqrt(variance)))
        variance = omega + alpha * (y[-1] - mu) ** 2 + beta * variance
    return {"y": np.array(y)}, {"mu": mu, "omega": omega, "alpha": alpha, "beta": beta}


def stochastic_volatility(random: Generator, scale: float = 1) -> Simulated:
    mu, tau, phi = -1.0, 1.1, 0.9
    log_variance = [random.normal(mu, tau)]
    while len(log_variance) < round(500 * scale):
        log_variance.append(random.normal(mu + phi * (log_variance[-1] - mu), tau * np.sqrt(1 - phi**2)))
    return {"y": random.normal(0, np.sqrt(np.exp(log_variance)))}, {"mu": mu, "tau": tau, "phi": phi}


def survival(random: Generator, scale: float = 1) -> Simulated:
    patients = round(500 * scale)
    treated, age = random.integers(2, size=patients), random.normal(size=patients)
    a, b, shape = 1.0, [0.6, -0.4], 1.5
    death = np.exp(a + b[0] * treated + b[1] * age) * random.weibull(shape, patients)
    last_seen = random.uniform(1, 8, patients)
    data = {"treated": treated, "age": age, "time": np.minimum(death, last_seen), "censored": 1 * (death > last_seen)}
    return data, {"a": a, "b": b, "shape": shape}


def item_response(random: Generator, scale: float = 1) -> Simulated:
    ability = random.normal(size=(round(500 * scale), 1))
    difficulty, discrimination = np.linspace(-1.35, 1.35, 10), np.resize([0.8, 1.2, 1.8], 10)
    correct = discrimination * (ability - difficulty) > random.logistic(size=(len(ability), 10))
    return {"correct": correct.astype(int)}, {"difficulty": difficulty, "discrimination": discrimination}


def gaussian_process(random: Generator, scale: float = 1) -> Simulated:
    x = np.sort(random.uniform(0, 30 * scale, round(100 * scale)))
    length, amplitude, sigma = 1.3, 1.5, 0.3
    covariance = amplitude**2 * np.exp(-(np.subtract.outer(x, x) ** 2) / (2 * length**2)) + sigma**2 * np.eye(len(x))
    y = np.linalg.cholesky(covariance) @ random.normal(size=len(x))
    return {"x": x, "y": y}, {"length": length, "amplitude": amplitude, "sigma": sigma}


def poststratified(random: Generator, scale: float = 1) -> Simulated:
    states, ages = round(50 * scale), np.array(["18-29", "30-44", "45-64", "65+"])
    state, age, female = np.indices((states, len(ages), 2)).reshape(3, -1)
    population = random.integers(1000, 50000, len(state))
    a, b, sd = -0.3, 0.5, 0.6
    logit = a + b * female + random.normal(0, sd, states)[state] + np.array([0.8, 0.3, -0.3, -0.8])[age]
    opinion, reach = 1 / (1 + np.exp(-logit)), population * (1 + age) * (1 + female)
    asked = random.choice(len(state), round(2000 * scale), p=reach / reach.sum())
    cells = {"state": np.array([f"state {number + 1:03}" for number in state]), "age": ages[age], "female": female}
    survey = {key: values[asked] for key, values in cells.items()} | {"supports": random.binomial(1, opinion[asked])}
    census = {f"cell_{key}": values for key, values in cells.items()} | {"population": population}
    return survey | census, {"b": b, "by_state.sd": sd, "support": np.average(opinion, weights=population)}


def missing_data(random: Generator, scale: float = 1) -> Simulated:
    z = random.normal(size=round(300 * scale))
    a, b, c, sigma = 1.0, 1.5, -0.5, 0.8
    x = random.normal(0.5 + 0.6 * z, 1.0)
    y = random.normal(a + b * x + c * z, sigma)
    is_missing = y + random.logistic(size=len(y)) > 3
    return {"x": np.where(is_missing, np.nan, x), "z": z, "y": y}, {"a": a, "b": b, "c": c, "sigma": sigma}


def spatial(random: Generator, scale: float = 1) -> Simulated:
    areas = round(200 * scale)
    places = random.uniform(size=(areas, 2))
    nearest = np.linalg.norm(places - places[:, None], axis=2).argsort(1)[:, 1:5]
    first, second = np.repeat(np.arange(areas), 4), nearest.ravel()
    adjacency = np.zeros((areas, areas))
    adjacency[first, second] = adjacency[second, first] = 1
    values, vectors = np.linalg.eigh(np.diag(adjacency.sum(0)) - adjacency)
    root, constants = vectors[:, values > 1e-9] / np.sqrt(values[values > 1e-9]), vectors[:, values <= 1e-9]
    # Projecting onto the null space takes the mean over each connected component.
    scaling = np.exp(constants @ constants.T @ np.log((root**2).sum(1)))
    a, b, sd, rho = -0.2, 0.3, 0.5, 0.8
    smooth = root @ random.normal(size=root.shape[1]) / np.sqrt(scaling)
    u = sd * (np.sqrt(rho) * smooth + np.sqrt(1 - rho) * random.normal(size=areas))
    x, expected = random.normal(size=areas), random.uniform(3, 30, areas)
    names = np.array([f"area {number + 1:03}" for number in range(areas)])
    counts = {"area": names, "x": x, "expected": expected, "cases": random.poisson(expected * np.exp(a + b * x + u))}
    return counts | {"first": names[first], "second": names[second]}, {"a": a, "b": b, "u.sd": sd, "u.rho": rho}


def pharmacokinetic(random: Generator, scale: float = 1) -> Simulated:
    subjects = round(20 * scale)
    ka, typical_clearance, typical_volume, sigma = 1.2, 4.0, 35.0, 0.15
    clearance, volume = random.lognormal(np.log([typical_clearance, typical_volume]), [0.3, 0.2], (subjects, 2)).T
    dose_time, amount = np.array([0.0, 12.0, 24.0]), random.choice([100.0, 200.0], subjects)
    time = np.array([0.5, 2.0, 6.0, 11.0, 26.0, 34.0]) * random.uniform(0.95, 1.05, (subjects, 6))
    # Each dose adds a Bateman curve.
    since, ke = np.maximum(time[..., None] - dose_time, 0), (clearance / volume)[:, None, None]
    curves = ka / (ka - ke) * (np.exp(-ke * since) - np.exp(-ka * since))
    concentration = random.lognormal(np.log(0.001 + (amount / volume)[:, None] * curves.sum(2)), sigma)
    names = np.array([f"subject {number + 1:03}" for number in range(subjects)])
    samples = {"subject": names.repeat(6), "time": time.ravel(), "concentration": concentration.ravel()}
    doses = {"dose_subject": names.repeat(3), "dose_time": np.tile(dose_time, subjects), "amount": amount.repeat(3)}
    truth = {"ka": ka, "typical_clearance": typical_clearance, "typical_volume": typical_volume, "sigma": sigma}
    return samples | doses, truth


def epidemic(random: Generator, scale: float = 1) -> Simulated:
    population, r0, days, first, reporting, dispersion = 100_000, 2.2, 5.0, 10.0, 0.3, 15.0

    def derivative(state: np.ndarray) -> np.ndarray:
        infections = r0 / days * state[0] * state[1] / population
        return np.array([-infections, infections - state[1] / days])

    # The midpoint method, in steps far shorter than an infection.
    grid, step = np.linspace(0, 80, 4001, retstep=True)
    states = [np.array([population - first, first])]
    for _ in grid[1:]:
        states.append(states[-1] + step * derivative(states[-1] + step / 2 * derivative(states[-1])))
    edges = np.linspace(0, 80, round(80 * scale) + 1)
    mean = -reporting * np.diff(np.interp(edges, grid, np.array(states)[:, 0])) + 0.1 * np.diff(edges)
    cases = random.negative_binomial(dispersion, dispersion / (dispersion + mean))
    truth = {"r0": r0, "first_infected": first, "reporting": reporting, "dispersion": dispersion}
    return {"start": edges[:-1], "end": edges[1:], "cases": cases}, truth


def smooth(random: Generator, scale: float = 1) -> Simulated:
    rows = round(300 * scale)
    temperature, hour = random.uniform(0, 35, rows), random.uniform(0, 24, rows)
    warmth = np.exp(-(((temperature - 22) / 10) ** 2))
    daily = 0.4 * np.cos(2 * np.pi * (hour - 14) / 24) + 0.2 * np.cos(4 * np.pi * (hour - 7) / 24)
    log_rate = 1.5 + warmth + daily
    data = {"temperature": temperature, "hour": hour, "rides": random.poisson(np.exp(log_rate))}
    return data, {"intercept": log_rate.mean(), "warmth_spread": warmth.std(ddof=1), "daily_spread": daily.std(ddof=1)}


GALLERY: dict[str, Callable[[Generator, float], Simulated]] = {
    "changepoint": changepoint,
    "hard_changepoint": hard_changepoint,
    "schools": schools,
    "linear": linear,
    "robust": robust,
    "logistic": logistic,
    "negative_binomial": negative_binomial,
    "hurdle": hurdle,
    "ordinal": ordinal,
    "varying_intercepts": varying_intercepts,
    "varying_slopes": varying_slopes,
    "mixture": mixture,
    "hmm": hmm,
    "autoregression": autoregression,
    "garch": garch,
    "stochastic_volatility": stochastic_volatility,
    "survival": survival,
    "item_response": item_response,
    "gaussian_process": gaussian_process,
    "smooth": smooth,
    "poststratified": poststratified,
    "missing_data": missing_data,
    "spatial": spatial,
    "pharmacokinetic": pharmacokinetic,
    "epidemic": epidemic,
}

# These programs declare their number of rows, so other scales need another declaration.
_DECLARED_ROWS = {"changepoint": 100, "schools": 8}


def source(name: str, scale: float = 1) -> str:
    """The text of the program that fits data simulated at this scale."""
    text = (SOURCES / f"{name}.qvr").read_text("utf-8")
    rows = _DECLARED_ROWS.get(name)
    return text.replace(f"FinSet {rows}", f"FinSet {round(rows * scale)}") if rows else text


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=GALLERY, metavar="NAME", help=", ".join(GALLERY))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", type=Path, metavar="DATA.json", help="write the data for `quivers fit`, and stop")
    options = parser.parse_args(arguments)

    data, truth = GALLERY[options.name](np.random.default_rng(options.seed), options.scale)
    if options.write:
        options.write.write_text(json.dumps({key: values.tolist() for key, values in data.items()}))
        return

    # Imported late, so that simulating needs only NumPy.
    from quivers.dsl import loads
    from quivers.inference import MCMC

    result = MCMC(seed=options.seed).run(loads(source(options.name, options.scale)).morphism, None, data)
    true_cells = ["truth", *(f"{value:.4g}" for values in truth.values() for value in np.ravel(values))]
    for line, cell in zip(result.summary(list(truth)).table().splitlines(), true_cells, strict=True):
        print(f"{line}  {cell:>6}")


if __name__ == "__main__":
    main()
