"""The evidence as a differentiable function of the hazard and the prior, and its maximisation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers.backends.torch import Evaluator
from quivers.changepoint.default import DefaultOutline
from quivers.changepoint.hazards import Hazard, as_hazard
from quivers.changepoint.lattice import Lattice
from quivers.changepoint.program import Outline
from quivers.changepoint.program_model import ProgramModel
from quivers.changepoint.recursion import Recursion
from quivers.changepoint.segment_model import rows_from_start
from quivers.dsl.loader import as_morphism
from quivers.errors import QuiversError

# Segments less probable than this add nothing to the gradient.
_NEGLIGIBLE = 1e-12


def log_evidence(values: Any, model: Any = None, hazard: Any = None, *, exact: bool = False) -> Tensor:
    """What `OnlineDetector.run` gives, with first derivatives in the program's `param`s and the hazard's parameters.

    By Fisher's identity, those are the posterior mean of the derivatives of each segment's own log probability.
    """
    fitted = (DefaultOutline() if model is None else Outline(model)).fit_to(values)
    rows, hazard = rows_from_start(fitted, fitted.table(values)), as_hazard(hazard)
    lattice = Lattice(fitted, rows, hazard, exact, values)
    starts, lengths, chances = lattice.segments(_NEGLIGIBLE)
    expected = _lengths_term(hazard, lengths, chances, is_cut_off=starts + lengths == len(rows))
    if isinstance(fitted, ProgramModel) and any(x.requires_grad for x in fitted.params().values()):
        evaluator = Evaluator(fitted.params())
        expected = expected + _values_term(
            fitted.recursion, evaluator, torch.from_numpy(rows), starts, lengths, chances
        )
    return lattice.log_evidence + (expected - expected.detach())


def _lengths_term(hazard: Hazard, lengths: np.ndarray, chances: np.ndarray, is_cut_off: np.ndarray) -> Tensor:
    endings = np.bincount(lengths, chances * ~is_cut_off)[1:]
    survivals = np.append(np.bincount(lengths, chances)[:1:-1].cumsum()[::-1], 0.0)
    logs = torch.cat(hazard.logs(torch.arange(1, len(endings) + 1, dtype=torch.float64)))
    counts = torch.from_numpy(np.concatenate([endings, survivals]))
    return counts[counts > 0] @ logs[counts > 0]


def _values_term(
    recursion: Recursion,
    evaluator: Evaluator,
    rows: Tensor,
    starts: np.ndarray,
    lengths: np.ndarray,
    chances: np.ndarray,
) -> Tensor:
    """All starts advance together, so the loop is only as long as the longest plausible segment."""
    longest = np.zeros(len(rows), np.int64)
    np.maximum.at(longest, starts, lengths)
    # Longest first, so that the runs that go on are always the first few.
    order = np.argsort(-longest, kind="stable")[: np.count_nonzero(longest)]
    by_length = np.split(np.argsort(lengths), np.bincount(lengths).cumsum()[1:-1])
    # For each start: the probability of a segment from there that is longer than the age.
    lasting = np.bincount(starts, chances, len(rows))
    statistics, steps = recursion.start(evaluator, rows[order]), []
    for age, ending in enumerate(by_length):
        order = order[longest[order] > age]
        steps.append((rows[order + age], statistics[: len(order)], torch.from_numpy(lasting[order])))
        statistics = recursion.absorb(evaluator, *steps[-1][:2])
        lasting[starts[ending]] -= chances[ending]
    all_rows, all_statistics, weights = map(torch.cat, zip(*steps, strict=True))
    return weights @ recursion.score(evaluator, all_rows, all_statistics)


def learn(
    values: Any, model: Any = None, hazard: Any = None, *, steps: int = 30, parameters: Iterable[Tensor] | None = None
) -> float:
    """Maximise the evidence in place with L-BFGS, and give its logarithm.

    By default it moves the program's `param`s and the hazard's parameters.
    """
    model = None if model is None else as_morphism(model)
    owners = [model, hazard]
    first = log_evidence(values, model, hazard)
    if parameters is None:
        parameters = (x for owner in owners if isinstance(owner, torch.nn.Module) for x in owner.parameters())
    tensors = [x for x in parameters if x.requires_grad]
    if not tensors:
        hint = "Pass a `ConstantHazard`, a program with a `param`, or the tensors to move as `parameters`."
        raise QuiversError("There is nothing to learn.", hint=hint)
    optimiser = torch.optim.LBFGS(tensors, max_iter=steps, tolerance_change=1e-5, line_search_fn="strong_wolfe")
    untried = [first]

    def loss() -> Tensor:
        optimiser.zero_grad()
        try:
            value = -(untried.pop() if untried else log_evidence(values, model, hazard))
        except QuiversError:  # The step left the valid priors or hazards. A worse loss turns the line search back.
            return 1.0 - first.detach()
        value.backward()
        return value.detach()

    optimiser.step(loss)
    with torch.no_grad():
        return log_evidence(values, model, hazard).item()
