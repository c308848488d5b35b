"""The evidence, or marginal likelihood, of a fit: the integral of its density, once its prior has a mass of 1."""

from __future__ import annotations

import math
import time
from dataclasses import replace

import numpy as np
import torch

from quivers.comparison.observations import require_result
from quivers.comparison.refitting import exact, positions_of, refuse_learnt
from quivers.errors import InferenceError
from quivers.inference.automatic import coordinates
from quivers.inference.posterior import Posterior
from quivers.inference.relabel import Relabelling, in_random_copies
from quivers.inference.tempering import Evidence, estimate_evidence
from quivers.ir.functions import all_hold
from quivers.model.model import Model, Site
from quivers.model.passes import MARGINAL
from quivers.morphism import Binding
from quivers.morphism.simulate import Simulation, simulate
from quivers.results.result import Result
from quivers.results.tabular import Table
from quivers.torch_state import seeded
from quivers.util import require_count, require_positive

# Past this error, the error itself is only a guess.
_ROUGH = 0.3
# The share of a prior that is allowed comes from about so many values, in a number of draws between these.
_VALUES, _FEWEST_DRAWS, _MOST_DRAWS = 2**21, 200, 100_000


class MarginalLikelihood(Table):
    """`log_evidence` is in natural logarithms, and `error` is its Monte Carlo standard error."""

    def __init__(self, log_evidence: float, error: float, notes: list[str], warnings: list[str]) -> None:
        self.log_evidence, self.error = log_evidence, error
        super().__init__(
            {"quantity": ["log_evidence"]},
            {"estimate": [log_evidence], "error": [error]},
            spread="error",
            formats={"estimate": ".3f", "error": ".3f"},
            converged=not warnings,
            notes=notes,
            warnings=warnings,
        )


def evidence(result: Result, *, seed: int = 0, max_seconds: float = 600.0) -> MarginalLikelihood:
    """By bridge sampling, with temperatures between its ends where the error asks for them."""
    require_result(result, "The evidence")
    require_count("seed", seed, 0)
    require_positive("max_seconds", max_seconds, may_be_infinite=True)
    require_proper(result)
    deadline = time.monotonic() + max_seconds
    result, notes = exact(result, seed, max_seconds / 2)
    found, copies = _integral(result, seed, deadline)
    log_prior_mass, variance = _prior_mass(result.binding, seed, notes)
    error, warnings = math.sqrt(found.error**2 + variance), list(result.warnings)
    if copies > 1:
        notes.append(f"Counted all {copies:,} copies of the posterior that switching labels or signs gives.")
    if not error <= _ROUGH:
        warnings.append(f"The log evidence has an error of {error:.2g} or more. Fit with more draws.")
    return MarginalLikelihood(found.log_mass + math.log(copies) - log_prior_mass, error, notes, warnings)


def require_proper(result: Result) -> None:
    """An unknown constant in the prior would be an unknown factor in a Bayes factor."""
    refuse_learnt(result, "the evidence")
    model = result.binding.model
    for site in model.of_kind("latent", "index"):
        distribution, cause = site.distribution, None
        if not distribution.family.proper:
            cause = "has a flat prior"
        elif site.first_rows is not None:
            cause = "has a flat prior on its first rows"
        elif distribution.sum_to_zero and not distribution.family.gaussian:
            cause = f"has a `{distribution.family.name}` prior that sums to zero, whose constant is unknown"
        if cause:
            hint = "The evidence needs proper priors, and depends on their widths. LOO does not."
            raise InferenceError(f"There is no evidence, as `{site.name}` {cause}.", site.span, hint)
    for score in (score for score in model.scores if score.array not in model.likelihoods.values()):
        hint = "Write a prior with `sample`, or mark a likelihood, with all its constants, `[as=likelihood]`."
        raise InferenceError("There is no evidence, as this `score` has an unknown constant.", score.span, hint)


def _integral(result: Result, seed: int, deadline: float) -> tuple[Evidence, int]:
    """The mass of one copy of the posterior, and how many there are."""
    plain = Posterior.of(result.binding, "auto")
    if not plain.dimension:
        return _exactly(plain), 1
    positions = positions_of(in_random_copies(result))
    chain_of = np.repeat(np.arange(result.shape[0]), result.shape[1])
    is_usable = np.isfinite(positions).all(1)
    positions, chain_of, posterior = positions[is_usable], chain_of[is_usable], plain
    relabelling = Relabelling(plain, positions)
    if relabelling:
        positions = relabelling(positions)
    elif coordinates.can_adapt(plain):  # Their density keeps its constants, and is nearer to a normal.
        used = coordinates.adapted(plain, positions, seed, at_any_cost=True)
        posterior, positions = used.posterior, used.from_plain(positions)
        if not posterior.dimension:
            return _exactly(posterior), 1
    runs = [positions[chain_of == chain] for chain in np.unique(chain_of)]
    region = (lambda rows: (relabelling(rows) == rows).all(1)) if relabelling else None
    return estimate_evidence(posterior, runs, seed, deadline=deadline, region=region), relabelling.copies


def _exactly(posterior: Posterior) -> Evidence:
    return Evidence(float(posterior.evaluate(np.empty((1, 0)))[0][0]), np.empty(0), 0.0, 1)


def _prior_mass(binding: Binding, seed: int, notes: list[str]) -> tuple[float, float]:
    """Its log and the variance of that, by simulation.

    A prior loses mass where it orders components that differ, and where an argument such as a scale would be invalid.
    """
    model = binding.model
    sites = [site for site in model.sites if site.kind != "observed"]
    unordered = [site for site in sites if site.distribution.ordered and not site.distribution.has_identical_components]
    conditions = [site.distribution.support.contains(site.value.node) for site in unordered]
    conditions += [each.holds for each in binding.target(MARGINAL).conditions if each.key is None]
    if not conditions:
        return 0.0, 0.0
    prior = Simulation(
        Model([_free(site) if site in unordered else site for site in sites], lags=model.lags), binding.evaluator
    )
    size = sum(values.size for values in binding.dataset.values.values()) + binding.target().dimension
    step = max(_VALUES // size, 1)
    count = kept = 0
    with torch.no_grad(), seeded(seed, binding.device):
        # If the first draws are all allowed, few others are not.
        while count < (_FEWEST_DRAWS if kept == count else _MOST_DRAWS):
            length = min(step, _MOST_DRAWS)
            [holds] = binding.evaluator.run([all_hold(conditions)], simulate(prior, length, binding.params()))
            count, kept = count + length, kept + int(holds.reshape(-1).expand(length).count_nonzero())
    if not kept:
        raise InferenceError("There is no evidence: the program allows too little of its prior to measure how much.")
    if kept < 0.999 * count:
        notes.append(f"The program allows {kept / count:.1%} of its prior, which was rescaled to a mass of 1.")
    return math.log(kept / count), 1 / kept - 1 / count


def _free(site: Site) -> Site:
    return replace(site, distribution=replace(site.distribution, ordered=False))
