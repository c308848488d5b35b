"""`peer_steps.py svi | gradients`: time the peers' SVI steps or large gradients, and print seconds as JSON."""

from __future__ import annotations

import json
import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import large_data
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import initialize_model

numpyro.enable_x64()
TIMES = np.arange(64.0)
COUNTS = np.random.default_rng(0).poisson(np.where(TIMES < 32, 2.0, 5.0)).astype(float)


def seconds(action: Callable[[], Any], calls: int) -> float:
    action()
    return statistics.median(timeit.repeat(action, number=calls, repeat=5)) / calls


def switch_model(library: Any, families: Any, sigmoid: Callable[[Any], Any], t: Any, y: Any) -> Callable[[], None]:
    def model() -> None:
        s = sigmoid(20 * (t - library.sample("tau", families.Uniform(0.0, 100.0))))
        before, after = (library.sample(name, families.Gamma(2.0, 1.0)) for name in ("before", "after"))
        with library.plate("Step", len(t)):
            library.sample("y", families.Poisson((1 - s) * before + s * after), obs=y)

    return model


def pyro_step() -> float:
    import pyro
    import torch

    torch.set_num_threads(1)
    model = switch_model(
        pyro, pyro.distributions, torch.sigmoid, torch.tensor(TIMES).float(), torch.tensor(COUNTS).float()
    )
    guide = pyro.infer.autoguide.AutoNormal(model)
    return seconds(pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-2}), pyro.infer.Trace_ELBO()).step, 160)


def numpyro_loop(steps: int = 20_000) -> float:
    model = switch_model(numpyro, dist, jax.nn.sigmoid, TIMES, COUNTS)
    guide = numpyro.infer.autoguide.AutoNormal(model)
    svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(1e-2), numpyro.infer.Trace_ELBO())
    state = svi.init(jax.random.PRNGKey(0))
    loop = jax.jit(lambda start: jax.lax.scan(lambda now, _: svi.update(now), start, None, steps))
    return seconds(lambda: jax.block_until_ready(loop(state)), 1) / steps


def logistic(X: Any, y: Any) -> None:
    a, b = numpyro.sample("a", dist.Normal(0, 5)), numpyro.sample("b", dist.Normal(0, 5).expand([X.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=a + X @ b), obs=y)


def hierarchy(g: Any, x: Any, y: Any, binary: bool = False) -> None:
    mu, b = (numpyro.sample(name, dist.Normal(0, 5)) for name in ("mu", "b"))
    tau, sigma = (numpyro.sample(name, dist.HalfNormal(1)) for name in ("tau", "sigma"))
    mean = (mu + tau * numpyro.sample("z", dist.Normal().expand([large_data.GROUPS])))[g] + b * x
    numpyro.sample("y", dist.Bernoulli(logits=mean) if binary else dist.Normal(mean, sigma), obs=y)


def gradient(model: Callable[..., None], data: dict[str, np.ndarray]) -> float:
    arrays = {key: jnp.asarray(values) for key, values in data.items()}
    start, potential, *_ = initialize_model(jax.random.PRNGKey(0), model, dynamic_args=True, model_kwargs=arrays)
    function = jax.jit(jax.value_and_grad(lambda z, given: potential(**given)(z)))
    return seconds(lambda: jax.block_until_ready(function(start.z, arrays)), 10)


if __name__ == "__main__":
    if sys.argv[1] == "svi":
        print(json.dumps({"pyro_step": pyro_step(), "numpyro_loop": numpyro_loop()}))
    else:
        models = {"logistic": logistic, "hierarchy": hierarchy}
        models["binary_hierarchy"] = lambda **data: hierarchy(**data, binary=True)
        print(json.dumps({name: gradient(model, getattr(large_data, name)()) for name, model in models.items()}))
