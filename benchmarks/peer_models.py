"""Time NumPyro or nutpie on a gallery model, and print one JSON line. Quivers need not be installed.

Each model has the priors and parameterisation of its `.qvr` file. Four chains run one after another, in float64,
with the peer's default warm-up. `sample_s` includes warm-up but no compiling. Pin the process to one core.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
# The seconds spent building and sampling, and each latent's draws, of shape (chains, draws, ...).
Run = tuple[float, float, Arrays]

MODELS = ("hmm", "stochastic_volatility", "gaussian_process", "negative_binomial", "varying_slopes", "item_response")
# Those of `large_fits.py`.
LARGE_MODELS = ("logistic", "crossed")
# NumPyro has no default, and its examples use this.
NUMPYRO_WARMUP = 1000


def numpyro_model(name: str) -> Callable[..., None]:
    import jax
    import jax.numpy as jnp
    import numpyro.distributions as dist
    from numpyro import factor, plate, sample

    def hmm(y: Any) -> None:
        with plate("State", 2):
            log_transition = jnp.log(sample("transition", dist.Dirichlet(jnp.full(2, 2.0))))
            sigma = sample("sigma", dist.LogNormal(0, 0.5))
        mu = sample("mu", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
        factor("mu_prior", dist.Normal(0, 3).log_prob(mu).sum())
        emissions = dist.Normal(mu, sigma).log_prob(y[:, None])

        def forward(before: Any, emission: Any) -> tuple[Any, None]:
            return jax.nn.logsumexp(before[:, None] + log_transition, axis=0) + emission, None

        last, _ = jax.lax.scan(forward, jnp.log(0.5) + emissions[0], emissions[1:])
        factor("y", jax.nn.logsumexp(last))

    def stochastic_volatility(y: Any) -> None:
        mu, tau = sample("mu", dist.Normal(0, 2.5)), sample("tau", dist.HalfNormal(1))
        phi = sample("phi", dist.Beta(10, 2))
        with plate("Day", len(y)):
            z = sample("z", dist.Normal())
            _, later = jax.lax.scan(lambda h, shock: (phi * h + shock,) * 2, z[0], jnp.sqrt(1 - phi**2) * z[1:])
            sample("y", dist.Normal(0, jnp.exp((mu + tau * jnp.concatenate([z[:1], later])) / 2)), obs=y)

    def gaussian_process(x: Any, y: Any) -> None:
        length = sample("length", dist.LogNormal(0, 0.75))
        amplitude, sigma = sample("amplitude", dist.HalfNormal(2)), sample("sigma", dist.HalfNormal(1))
        kernel = amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
        sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), kernel + sigma**2 * jnp.eye(len(x))), obs=y)

    def negative_binomial(X: Any, exposure: Any, y: Any) -> None:
        a, phi = sample("a", dist.Normal(0, 2.5)), sample("phi", dist.Gamma(2, 0.2))
        with plate("Coef", X.shape[1]):
            b = sample("b", dist.Normal())
        with plate("Obs", len(y)):
            sample("y", dist.NegativeBinomial2(exposure * jnp.exp(a + X @ b), phi), obs=y)

    def varying_slopes(subject: Any, x: Any, y: Any) -> None:
        with plate("Effect", 2):
            mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfNormal(1))
        L, sigma = sample("L", dist.LKJCholesky(2, 2.0)), sample("sigma", dist.HalfNormal(1))
        z = sample("z", dist.Normal().expand([2, subject.max() + 1]).to_event(2))
        b = mu + tau * (L @ z).T
        with plate("Obs", len(y)):
            sample("y", dist.Normal(b[subject, 0] + b[subject, 1] * x, sigma), obs=y)

    def item_response(correct: Any) -> None:
        people, items = plate("Person", correct.shape[0], dim=-2), plate("Item", correct.shape[1], dim=-1)
        with people:
            ability = sample("ability", dist.Normal())
        with items:
            difficulty = sample("difficulty", dist.Normal(0, 1.5))
            discrimination = sample("discrimination", dist.LogNormal(0, 0.5))
        with people, items:
            sample("correct", dist.Bernoulli(logits=discrimination * (ability - difficulty)), obs=correct)

    def logistic(X: Any, y: Any) -> None:
        a, b = sample("a", dist.Normal(0, 5)), sample("b", dist.Normal().expand([X.shape[1]]).to_event(1))
        with plate("Row", len(y)):
            sample("y", dist.Bernoulli(logits=a + X @ b), obs=y)

    def crossed(rater: Any, item: Any, x: Any, y: Any) -> None:
        a, b = sample("a", dist.Normal(0, 5)), sample("b", dist.Normal(0, 5))
        rater_sd, item_sd = sample("rater_sd", dist.HalfNormal(1)), sample("item_sd", dist.HalfNormal(1))
        u = sample("u", dist.Normal(0, rater_sd).expand([rater.max() + 1]).to_event(1))
        v = sample("v", dist.Normal(0, item_sd).expand([item.max() + 1]).to_event(1))
        with plate("Row", len(y)):
            sample("y", dist.Bernoulli(logits=a + b * x + u[rater] + v[item]), obs=y)

    models = hmm, stochastic_volatility, gaussian_process, negative_binomial, varying_slopes, item_response
    return (*models, logistic, crossed)[(*MODELS, *LARGE_MODELS).index(name)]


def run_numpyro(name: str, data: Arrays, seed: int, draws: int, warmup: int | None, num_chains: int) -> Run:
    import jax
    import numpyro

    numpyro.enable_x64()
    warmup = NUMPYRO_WARMUP if warmup is None else warmup
    start = time.perf_counter()
    kernel = numpyro.infer.NUTS(numpyro_model(name))
    keys = jax.random.split(jax.random.PRNGKey(seed), num_chains)
    starts = jax.block_until_ready([kernel.init(key, warmup, model_kwargs=data) for key in keys])

    def step(state: Any, _: None) -> tuple[Any, Any]:
        state = kernel.sample(state, (), data)
        return state, state.z

    # `MCMC.run` compiles as it goes, so its loop is compiled ahead here.
    chain = jax.jit(lambda state: jax.lax.scan(step, state, length=warmup + draws)[1]).lower(starts[0]).compile()
    built = time.perf_counter()
    chains = [jax.block_until_ready(chain(state)) for state in starts]
    sampled = time.perf_counter()

    free = {site: np.stack([each[site][warmup:] for each in chains]) for site in chains[0]}
    latents = jax.vmap(jax.vmap(kernel.postprocess_fn((), data)))(free)
    return built - start, sampled - built, {site: np.asarray(latents[site]) for site in free}


def pymc_model(name: str) -> Callable[..., None]:
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    def hmm(y: Any) -> None:
        transition = pm.Dirichlet("transition", np.full((2, 2), 2.0))
        mu = pm.Normal("mu", 0, 3, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1.0, 1.0])
        emissions = pm.logp(pm.Normal.dist(mu, pm.LogNormal("sigma", 0, 0.5, shape=2)), y[:, None])

        # The scaled forward algorithm, because with `pt.logsumexp` the gradient is not finite on a long series.
        peaks = emissions.max(axis=1)

        def forward(likelihood: Any, predicted: Any, transition: Any) -> tuple[Any, Any]:
            joint = predicted * likelihood
            return (joint[:, None] * transition).sum(axis=0) / joint.sum(), joint.sum()

        likelihoods, first = pt.exp(emissions - peaks[:, None]), pt.as_tensor(np.full(2, 0.5))
        _, evidence = pytensor.scan(forward, [likelihoods], [first, None], [transition], return_updates=False)
        pm.Potential("y", (pt.log(evidence) + peaks).sum())

    def stochastic_volatility(y: Any) -> None:
        mu, tau, phi = pm.Normal("mu", 0, 2.5), pm.HalfNormal("tau", 1), pm.Beta("phi", 10, 2)
        z = pm.Normal("z", shape=len(y))
        shocks = pt.sqrt(1 - phi**2) * z[1:]
        later = pytensor.scan(lambda shock, h, phi: phi * h + shock, [shocks], [z[0]], [phi], return_updates=False)
        pm.Normal("y", 0, pt.exp((mu + tau * pt.concatenate([z[:1], later])) / 2), observed=y)

    def gaussian_process(x: Any, y: Any) -> None:
        length, amplitude = pm.LogNormal("length", 0, 0.75), pm.HalfNormal("amplitude", 2)
        process = pm.gp.Marginal(cov_func=amplitude**2 * pm.gp.cov.ExpQuad(1, ls=length))
        process.marginal_likelihood("y", X=x[:, None], y=y, sigma=pm.HalfNormal("sigma", 1), jitter=0.0)

    def negative_binomial(X: Any, exposure: Any, y: Any) -> None:
        a, b = pm.Normal("a", 0, 2.5), pm.Normal("b", shape=X.shape[1])
        pm.NegativeBinomial("y", mu=exposure * pt.exp(a + X @ b), alpha=pm.Gamma("phi", 2, 0.2), observed=y)

    def varying_slopes(subject: Any, x: Any, y: Any) -> None:
        # PyMC holds `tau` and `L` in one variable, their product.
        factor, correlations, tau = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.HalfNormal.dist(1, shape=2))
        pm.Deterministic("tau", tau)
        pm.Deterministic("correlation", correlations[1, 0])
        b = pm.Normal("mu", 0, 5, shape=2) + (factor @ pm.Normal("z", shape=(2, subject.max() + 1))).T
        pm.Normal("y", b[subject, 0] + b[subject, 1] * x, pm.HalfNormal("sigma", 1), observed=y)

    def item_response(correct: Any) -> None:
        people, items = correct.shape
        ability, difficulty = pm.Normal("ability", shape=people), pm.Normal("difficulty", 0, 1.5, shape=items)
        discrimination = pm.LogNormal("discrimination", 0, 0.5, shape=items)
        pm.Bernoulli("correct", logit_p=discrimination * (ability[:, None] - difficulty), observed=correct)

    def logistic(X: Any, y: Any) -> None:
        logits = pm.Normal("a", 0, 5) + X @ pm.Normal("b", shape=X.shape[1])
        pm.Bernoulli("y", logit_p=logits, observed=y)

    def crossed(rater: Any, item: Any, x: Any, y: Any) -> None:
        u = pm.Normal("u", 0, pm.HalfNormal("rater_sd", 1), shape=int(rater.max()) + 1)
        v = pm.Normal("v", 0, pm.HalfNormal("item_sd", 1), shape=int(item.max()) + 1)
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x + u[rater] + v[item], observed=y)

    models = hmm, stochastic_volatility, gaussian_process, negative_binomial, varying_slopes, item_response
    return (*models, logistic, crossed)[(*MODELS, *LARGE_MODELS).index(name)]


def run_nutpie(name: str, data: Arrays, seed: int, draws: int, warmup: int | None, num_chains: int) -> Run:
    import nutpie
    import pymc as pm

    start = time.perf_counter()
    with pm.Model() as model:
        pymc_model(name)(**data)
    compiled = nutpie.compile_pymc_model(model)
    settings = {"cores": 1, "seed": seed, "progress_bar": False}
    # A first short run pays for whatever is compiled or imported lazily.
    nutpie.sample(compiled, draws=2, tune=2, chains=1, **settings)
    built = time.perf_counter()
    posterior = nutpie.sample(compiled, draws=draws, tune=warmup, chains=num_chains, **settings).posterior
    sampled = time.perf_counter()

    latents = {variable.name: posterior[variable.name].values for variable in model.free_RVs}
    if latents.pop("factor", None) is not None:
        correlation = posterior["correlation"].values
        L = np.stack(np.broadcast_arrays(1.0, 0.0, correlation, np.sqrt(1 - correlation**2)), -1)
        latents |= {"tau": posterior["tau"].values, "L": L.reshape(num_chains, draws, 2, 2)}
    return built - start, sampled - built, latents


PEERS = {"numpyro": run_numpyro, "nutpie": run_nutpie}


def least_ess_and_greatest_r_hat(latents: Arrays) -> tuple[float, float]:
    import arviz

    columns = np.concatenate([values.reshape(*values.shape[:2], -1) for values in latents.values()], 2)
    # A Cholesky factor has entries that never move.
    moving = arviz.convert_to_dataset(columns[:, :, np.ptp(columns, axis=(0, 1)) > 1e-12])
    return float(arviz.ess(moving, method="bulk").x.min()), float(arviz.rhat(moving).x.max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("name", choices=(*MODELS, *LARGE_MODELS))
    parser.add_argument("data", type=Path, help="as written by `examples/gallery.py NAME --write DATA.json`")
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--draws", type=int, default=1000, help="in each chain")
    parser.add_argument("--warmup", type=int, help="by default, the peer's own")
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--save", type=Path, help="write the draws to this .npz file, and print only the time")
    options = parser.parse_args()

    data = {key: np.array(values) for key, values in json.loads(options.data.read_text()).items()}
    if "subject" in data:
        data["subject"] = np.unique(data["subject"], return_inverse=True)[1]
    lengths = options.draws, options.warmup, options.chains
    build_s, sample_s, latents = PEERS[options.peer](options.name, data, options.seed, *lengths)
    if options.save:
        np.savez(options.save, **latents)
        print(json.dumps({"sample_s": sample_s}))
        return
    ess, r_hat = least_ess_and_greatest_r_hat(latents)
    figures = {"build_s": build_s, "sample_s": sample_s, "ess": ess, "rhat": r_hat, "ess_per_s": ess / sample_s}
    report = {"model": options.name, "peer": options.peer} | {key: round(value, 3) for key, value in figures.items()}
    means = {site: values.mean((0, 1)).squeeze().round(5).tolist() for site, values in latents.items()}
    print(json.dumps(report | {"means": means}))


if __name__ == "__main__":
    main()
