"""Short ways to write a program, and to compare it with a density written by hand."""

import textwrap
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributions as D

from quivers.dsl import loads
from quivers.inference import Draws, Predictive
from quivers.inference.posterior import Posterior, TorchPosterior
from quivers.model.passes import UNCONSTRAINED, simplify
from quivers.morphism.binding import as_variables


def source(text):
    """Put the statements into a program, below any declarations. `; ` separates lines too."""
    lines = [part for line in textwrap.dedent(text).splitlines() for part in line.split("; ") if part.strip()]
    if any(line.startswith("program") for line in lines):
        return "\n".join(lines)
    above = [line for line in lines if line.startswith(("object", "data", "function"))]
    return "\n".join([*above, "program p : Unit -> Unit", *(f"    {line}" for line in lines if line not in above)])


def model(text, **functions):
    return loads(source(text), functions).morphism


def tensor(value):
    return value.double() if isinstance(value, torch.Tensor) else torch.tensor(np.array(value, dtype=float))


def predictor(text, data, count=4000, **latents):
    """Predicts from a posterior that is certain of these latents."""
    morphism = model(text)
    values = {name: tensor(value).expand(count, *np.shape(value)) for name, value in latents.items()}
    predictive = Predictive(morphism, Draws(morphism.bind(None, data), (1, count), values, {}, 0))
    return lambda data=None, **options: predictive(None, data, **options)


def log_prob(family, x, *arguments, **keywords):
    """The summed log density by `torch.distributions`."""
    keywords = {name: tensor(value) for name, value in keywords.items()}
    return getattr(D, family)(*map(tensor, arguments), **keywords, validate_args=False).log_prob(tensor(x)).sum()


def normal(x, loc=0.0, scale=1.0):
    return log_prob("Normal", x, loc, scale)


def unrolled(first, step, length):
    """The rows of a recurrence. `step` takes the row's position and the rows so far."""
    rows = [tensor(row) for row in first]
    while len(rows) < length:
        rows.append(step(len(rows), rows))
    return torch.stack(rows)


def assert_close(found, expected, tolerance=1e-9):
    found, expected = (tensor(value).detach().numpy() for value in (found, expected))
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


class ByAutograd(TorchPosterior):
    """The reference for both back ends: no reductions of the data, no gradient of the IR's and no compiled scans."""

    def __init__(self, binding, passes=UNCONSTRAINED):
        Posterior.__init__(self, binding.in_mode("evaluation"), False, passes)
        self.binding.evaluator.longest_stepped = np.inf

    def evaluate(self, positions):
        binding, rows = self.binding, torch.tensor(positions, requires_grad=True)
        target = binding.target((*self.passes, simplify))
        values = binding.evaluator.run(
            [target.log_density, target.holds], binding.params() | as_variables(self.inputs(rows))
        )
        density, holds = (x.expand(len(rows)) for x in values)
        [gradients] = torch.autograd.grad(density.sum() + 0 * rows.sum(), rows)
        return density.where(holds != 0, -np.inf).numpy(force=True), gradients.numpy()


def assert_lowerings_agree(binding, seed=0, passes=UNCONSTRAINED):
    """Gives the torch posterior and the positions tried."""
    by_torch = Posterior.of(binding, "torch", passes=passes)
    positions = np.random.default_rng(seed).uniform(-1, 1, (2, by_torch.dimension))
    expected = ByAutograd(binding, passes).evaluate(positions)
    assert np.isfinite(expected[0]).all() and np.isfinite(expected[1]).all()
    for posterior in (by_torch, Posterior.of(binding, "native", passes=passes)):
        for found, wanted in zip(posterior.evaluate(positions), expected, strict=True):
            assert_close(found, wanted, 1e-7)
    return by_torch, positions


def assert_density(text, data, truth):
    """`truth` takes the latents and numeric data as attributes. Both lowerings must match it, gradient included."""
    morphism = model(text)
    binding = morphism.bind(None, data)
    posterior, positions = assert_lowerings_agree(binding)
    values = binding.compute(posterior.target.values, posterior.inputs(positions), len(positions))
    latents = {site.name: x[0].requires_grad_() for site, x in zip(binding.model.latents, values, strict=True)}
    numbers = {key: tensor(x) for key, x in data.items() if np.asarray(x).dtype.kind in "biuf"}
    named = {name.replace(".", "_"): x for name, x in (numbers | latents).items()}
    found, expected = morphism.log_joint(None, data | latents), truth(SimpleNamespace(**named))
    assert_close(found, expected)
    # Off its support a density is arbitrary, so only scalar families have one right gradient.
    free = [latents[site.name] for site in binding.model.latents if not site.distribution.family.event_rank]
    if free and expected.requires_grad:
        slopes = (torch.autograd.grad(x, free, materialize_grads=True) for x in (found, expected))
        for pair in zip(*slopes, strict=True):
            assert_close(*pair, 1e-7)
    return morphism
