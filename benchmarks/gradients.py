"""Time compiling each gallery model, and one gradient at its usual size and at ten times that."""

from __future__ import annotations

import argparse
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import torch

from quivers.dsl import loads
from quivers.inference.posterior import Posterior

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gallery import GALLERY, Values, source

# Enough rows to hide the cost of a call from Python, and the best of several runs to hide other processes.
_BATCH_SECONDS, _REPEATS = 0.05, 5


def position_at(truth: Values, posterior: Posterior, random: np.random.Generator) -> np.ndarray:
    """Latents without a true value are standardised effects, for which a standard normal draw is typical."""
    binding = posterior.binding
    drawn = binding.compute(posterior.target.values, posterior.inputs(random.normal(size=(1, posterior.dimension))), 1)
    latents = {
        site.value: torch.tensor(truth[site.name], dtype=torch.float64)[None] if site.name in truth else value
        for site, value in zip(binding.model.latents, drawn, strict=True)
    }
    return np.concatenate([part.numpy().ravel() for part in binding.compute(posterior.target.inverse, latents, 1)])


def measure(name: str, scale: float) -> tuple[float, float]:
    """The seconds from source text to a compiled gradient, and those of one gradient."""
    random = np.random.default_rng(0)
    data, truth = GALLERY[name](random, scale)
    text = source(name, scale)
    start = time.perf_counter()
    posterior = Posterior.of(loads(text).morphism.bind(None, data), "native")
    posterior.compiled()  # Machine code is made at first use.
    compiling = time.perf_counter() - start

    position = position_at(truth, posterior, random)[None]
    if not all(np.isfinite(values).all() for values in posterior.evaluate(position)):
        raise SystemExit(f"The density or gradient of {name} is not finite at the truth.")
    rows = int(_BATCH_SECONDS / timeit.timeit(lambda: posterior.evaluate(position), number=1)) + 1
    positions = position + 0.01 * random.normal(size=(rows, posterior.dimension))
    return compiling, min(timeit.repeat(lambda: posterior.evaluate(positions), number=1, repeat=_REPEATS)) / rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, every model")
    names = parser.parse_args().names or list(GALLERY)
    if unknown := [name for name in names if name not in GALLERY]:
        parser.error(f"the gallery has no {', '.join(unknown)}")

    # A process builds the parser and starts LLVM once, which is no one model's cost.
    measure("schools", 1)
    print("| Model | Compile (ms) | Gradient (µs) | Compile at 10× (ms) | Gradient at 10× (µs) | Gradient ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        usual, large = measure(name, 1), measure(name, 10)
        cells = (f"{1e3 * compiling:,.0f} | {1e6 * gradient:,.2f}" for compiling, gradient in (usual, large))
        print(f"| `{name}` | {' | '.join(cells)} | {large[1] / usual[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
