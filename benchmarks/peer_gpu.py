"""Time NumPyro on a model of `gpu.py`, save its draws over the data, and print one JSON line.

Four chains run side by side in float64, on JAX's default device. The time includes compiling and warm-up.
"""

from __future__ import annotations

import json
import sys
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from peer_models import NUMPYRO_WARMUP


def logistic(X: jax.Array, y: jax.Array) -> None:
    b = numpyro.sample("b", dist.Normal(0.0, 1.0).expand([X.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("a", dist.Normal(0.0, 2.0)) + X @ b), obs=y)


def crossed(person: np.ndarray, item: np.ndarray, y: jax.Array) -> None:
    """Centred, which suits so many rows for each effect."""
    logits = numpyro.sample("a", dist.Normal(0.0, 2.0))
    for name, index in (("person", person), ("item", item)):
        scale = numpyro.sample(f"{name}_scale", dist.HalfNormal(1.0))
        logits = logits + numpyro.sample(f"{name}_effect", dist.Normal(0.0, scale).expand([index.max() + 1]))[index]
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def main(name: str, path: str, draws: str) -> None:
    numpyro.enable_x64()
    data, start = dict(np.load(path)), time.perf_counter()
    kernel, warmup = NUTS({"logistic": logistic, "crossed": crossed}[name]), min(NUMPYRO_WARMUP, int(draws))
    lengths = {"num_warmup": warmup, "num_samples": int(draws), "num_chains": 4}
    mcmc = MCMC(kernel, **lengths, chain_method="vectorized", progress_bar=False)
    mcmc.run(jax.random.PRNGKey(0), **data)
    latents = {site: np.asarray(values) for site, values in mcmc.get_samples(group_by_chain=True).items()}
    seconds = time.perf_counter() - start
    np.savez(path, **latents)
    print(json.dumps({"seconds": seconds, "device": jax.default_backend()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
