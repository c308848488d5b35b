"""`quivers.fit`: from a model and its data to a posterior that has converged, in one call.

NUTS moves only latents, so a program's `param`s are learnt before it runs.
"""

from __future__ import annotations

import copy
import math
import os
import time
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import Parameter

from quivers.backends.cores import using_threads
from quivers.data import read_data
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import InferenceError, nearest
from quivers.formula import with_program
from quivers.inference.automatic.search import Settings, sample_until_converged
from quivers.inference.mcmc import posterior_to_sample
from quivers.inference.nuts import NUTSKernel
from quivers.inference.optimize import assign
from quivers.inference.posterior import Posterior, check_backend
from quivers.inference.sampling import Workers, warn_of
from quivers.model.passes import CONSTRAINED
from quivers.morphism import Morphism
from quivers.results.result import Result
from quivers.torch_state import check_device, computing_on, seed_or_default
from quivers.util import fewer_full_collections, require_count, require_positive

# Held weights count as untrained if one step gains so many nats, on average over so many draws.
_UNTRAINED, _PROBES = 3.0, 16
# The step's length is found among these, each half the last.
_STEPS = [0.5**power for power in range(-4, 24)]
_CALLER = 3  # Its level in the stack, beyond `fit` and the decorator.
METHODS = ("nuts", "svi", "pathfinder")


@fewer_full_collections()
def fit(
    model: ModelLike,
    data: Any = None,
    *,
    family: str | None = None,
    x: Any = None,
    seed: int | None = None,
    method: str = "nuts",
    guide: str = "auto",
    num_chains: int = 4,
    num_samples: int | None = None,
    num_warmup: int | None = None,
    target_accept: float = 0.8,
    max_seconds: float = 600,
    num_threads: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Result:
    """Sample until every diagnostic passes, repairing what it can.

    `model` is a path, a loaded program, a morphism, or a formula and its `family`, as `quivers.draft` takes them.
    `data` is a dict, a frame, a path or a list of them.
    `num_samples`, `num_warmup` and `target_accept` say how the run begins, and `max_seconds` bounds the whole call.
    See `result.converged`, `result.notes` and `result.warnings`, each of which is also a `ConvergenceWarning`. With
    `method="svi"`, a `guide` is fitted instead, and with `"pathfinder"`, normal approximations are resampled.
    A `device` such as "cuda" computes the density; by default, the one that holds the data does.
    `backend` is "auto", "native" or "torch".
    With a `checkpoint`, a run of NUTS is kept in that file as it goes, and the same call resumes it.
    """
    if method not in METHODS:
        raise InferenceError(f"`method` must be one of {METHODS}, not {method!r}.", hint=nearest(str(method), METHODS))
    require_positive("max_seconds", max_seconds, may_be_infinite=True)
    if guide != "auto" and method != "svi":
        raise InferenceError('A `guide` needs `method="svi"`.')
    if check_backend(backend) != "auto" and method == "svi":
        raise InferenceError('`method="svi"` chooses its own `backend`.', hint="To choose one, use the class `SVI`.")
    if checkpoint is not None and method != "nuts":
        raise InferenceError(
            f'A `checkpoint` keeps the chains of NUTS, and `method="{method}"` has none.',
            hint="Leave it out, and keep the finished fit with `result.save` or `--output`.",
        )
    require_count("num_chains", num_chains, 2)
    for name, value, least in (("num_samples", num_samples, 1), ("num_warmup", num_warmup, 0)):
        if value is not None:
            require_count(name, value, least)
    began, device, has_seed = time.monotonic(), check_device(device), seed is not None
    model, data = with_program(model, data, family)
    morphism, data, seed = as_morphism(model), read_data(data), seed_or_default(seed)
    with using_threads(num_threads):
        if method == "svi":
            from quivers.inference.variational.fit import fit_variational

            with computing_on(device):
                result = fit_variational(morphism, x, data, seed, guide, max_seconds)
        else:
            kernel, workers = NUTSKernel(target_accept=target_accept), Workers(num_threads, progress, executor)
            with computing_on(device):
                call = _Call(morphism, x, data, device, backend, posterior_to_sample(morphism, x, data, backend))
            settings = Settings(kernel, num_chains, num_warmup, num_samples, max_seconds, began)
            if checkpoint is not None:
                result = _with_checkpoint(checkpoint, call, settings, workers, seed, has_seed)
            else:
                learnt, posterior = call.learn(seed, max_seconds / 2)
                if method == "pathfinder":
                    from quivers.inference.variational.resampling import fit_pathfinder

                    result = learnt.added_to(fit_pathfinder(posterior, seed, began + max_seconds, num_samples))
                else:
                    result = learnt.added_to(sample_until_converged(posterior, settings, workers, seed))
    for name in (name for name, counts in result.scored().items() if not counts.any()):
        warnings.warn(f"Every value of `{name}` is missing, so the fit learns nothing from it.", stacklevel=_CALLER)
    return warn_of(result, stacklevel=_CALLER + 1)


@dataclass(frozen=True)
class _Call:
    """A model on its data. `posterior` has the `param`s as they were given."""

    model: Morphism
    x: Any
    data: Any
    device: torch.device | None
    backend: str
    posterior: Posterior

    def learn(self, seed: int, max_seconds: float, record: Mapping[str, Any] | None = None) -> tuple[Learnt, Posterior]:
        """The `param`s, and the posterior under them."""
        with computing_on(self.device):
            learnt = learn_params(self.model, self.x, self.data, seed, max_seconds, record)
            if learnt.model is self.model:
                return learnt, self.posterior
            return learnt, posterior_to_sample(learnt.model, self.x, self.data, self.backend)


def _with_checkpoint(
    path: str | os.PathLike[str], call: _Call, settings: Settings, workers: Workers, seed: int, has_seed: bool
) -> Result:
    from quivers.inference.checkpoint import Checkpoint  # It loads HDF5.

    named = {"call": "fit", "num_chains": settings.num_chains, "num_warmup": settings.num_warmup}
    named["backend"] = call.backend
    arguments = call.posterior, settings.kernel, named, settings.num_samples, seed, has_seed
    with Checkpoint(path, *arguments, settings.began, settings.deadline - settings.began) as checkpoint:
        seed, seconds, began = checkpoint.seed, (settings.max_seconds + checkpoint.credit) / 2, time.monotonic()
        learnt, posterior = call.learn(seed, seconds, stored := checkpoint.learnt)
        is_cut_short = learnt.model is not call.model and not stored and time.monotonic() > began + seconds
        settings = replace(settings, num_samples=checkpoint.num_samples)

        def sample(deadline: float) -> Result:
            return learnt.added_to(sample_until_converged(posterior, settings.until(deadline), workers, seed))

        if is_cut_short:  # The next call will learn other values, so draws under these are not kept.
            checkpoint.leave_time()
            return sample(settings.deadline)
        checkpoint.keep_params(posterior, learnt.record())
        return checkpoint.run(sample, workers)


@dataclass(frozen=True)
class Learnt:
    """A model whose `param`s have been learnt, and what the user should know of that."""

    model: Morphism
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The modules whose weights could be trained, and were not.
    held: tuple[str, ...] = ()

    def added_to(self, result: Result) -> Result:
        if not self.notes:
            return result
        run, own = result.run, self.warnings + tuple(_untrained(result, self.held))
        run = replace(run, converged=run.converged and not own, notes=self.notes + run.notes)
        whole = Result(result, replace(run, warnings=own + run.warnings))
        whole.continuation = result.continuation
        return whole

    def record(self) -> dict[str, Any]:
        """For a checkpoint."""
        tensors = [tensor.double().numpy(force=True) for _, tensor in _learnable(self.model)]
        return {"tensors": tensors, "notes": self.notes, "warnings": self.warnings}


def learn_params(
    model: Morphism, x: Any, data: Any, seed: int, max_seconds: float, record: Mapping[str, Any] | None = None
) -> Learnt:
    """In a copy, by the variational bound, or from the `record` of doing that.

    A module may have been trained elsewhere, so its weights are held.
    """
    modules = {name: module for name, module in model.named_children() if name != "parametrizations"}
    held = [name for name, module in modules.items() if any(each.requires_grad for each in module.parameters())]
    notes = (f'Held the weights of {_listed(held)} as they were. `method="svi"` trains them.',) * bool(held)
    names = [*dict.fromkeys(name for name, _ in _learnable(model))]
    if not names:
        return Learnt(model, notes, held=tuple(held))
    from quivers.inference.variational.fit import train

    model = copy.deepcopy(model).eval()
    tensors = [tensor for _, tensor in _learnable(model)]
    if record:
        model.bind(x, data, remember=True)
        assign(tensors, map(torch.from_numpy, record["tensors"]))
    found = record["warnings"] if record else train(model, tensors, x, data, seed, max_seconds)
    notes += (f"Learnt {_listed(names)} by SVI first, as point values with no uncertainty.",)
    return Learnt(model, notes, tuple(found), tuple(held))


def _untrained(result: Result, held: tuple[str, ...]) -> list[str]:
    """A warning for each module whose weights are far from fitting. To freeze them says that they are meant."""
    gains = {name: _gain_of_a_step(result, getattr(result.model, name)) for name in held}
    return [
        f"The weights of `{name}` look untrained: NUTS holds them, and one step would gain {gain:,.0f} nats. Train "
        'them with `method="svi"`, or keep them as they are with `requires_grad_(False)`.'
        for name, gain in gains.items()
        if gain > _UNTRAINED
    ]


@torch.inference_mode(False)
@torch.enable_grad()
def _gain_of_a_step(result: Result, module: torch.nn.Module) -> float:
    """Along the gradient of the mean log density. By Jensen's inequality, the evidence gains at least as much."""
    binding = result.binding
    some = [result.latents[site.name][:: -(-result.count // _PROBES)] for site in binding.model.latents]
    positions = torch.cat([x.reshape(len(x), -1) for x in some], 1) if some else torch.empty(1, 0).double()

    def log_density() -> torch.Tensor:
        # A new evaluator each time, as one keeps what its modules gave.
        return Posterior.of(binding.in_mode("evaluation"), "torch", True, CONSTRAINED).log_density(positions).mean()

    weights, base = [each for each in module.parameters() if each.requires_grad], log_density()
    if not base.requires_grad:
        return 0.0
    gradients = torch.autograd.grad(base, weights, materialize_grads=True)
    size = math.sqrt(sum(gradient.square().sum().item() for gradient in gradients))
    originals, gain = [each.detach().clone() for each in weights], 0.0
    with torch.no_grad():
        try:
            for step in (step for step in _STEPS if step * size > _UNTRAINED):
                assign(weights, (x + step / size * gradient for x, gradient in zip(originals, gradients, strict=True)))
                gain = max(gain, (log_density() - base).item())
        finally:
            assign(weights, originals)
    return gain


def _learnable(model: Morphism) -> list[tuple[str, Parameter]]:
    """The tensors behind each `param`, of which a parametrized one may have several."""
    found = [*model.named_parameters(recurse=False)]
    for name, chain in getattr(model, "parametrizations", {}).items():
        found += [(name, tensor) for tensor in chain.parameters()]
    return [(name, tensor) for name, tensor in found if tensor.requires_grad]


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
