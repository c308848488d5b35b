"""Decide which latents to whiten or integrate out, and in which form, by what it gains and what it costs."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.inference.automatic.high_dimension import MANY
from quivers.inference.automatic.pseudo_observations import of_predictors, spread_of, values_at
from quivers.inference.posterior import Posterior
from quivers.ir import Array, Node, graph
from quivers.model.gaussian.dense import DenseSystem, is_dense
from quivers.model.gaussian.levels import Hierarchy, hierarchies
from quivers.model.gaussian.matrices import Observations, TooDense
from quivers.model.gaussian.structure import Structure, bounds_of, groups, structure
from quivers.model.gaussian.whiten import Form, System, Typical, margin
from quivers.model.passes import UNCONSTRAINED
from quivers.model.target import Pass, Passes
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables, split

AnySystem: TypeAlias = System | DenseSystem

# A dense metric serves as many unknowns as this, unless other latents scale them.
_FEW_UNKNOWNS = 100
# As many may stay among the sampled latents, if the others are then exactly Gaussian.
_MOST_LEFT = 32
# What the sampler adds to a gradient, in the units of `Op.cost`: for each step, and for each coordinate.
_STEP_COST, _COORDINATE_COST = 15_000, 100
# How many times fewer gradients an effective draw needs than it does level by level, besides what conditioning gains.
_INTEGRATED_GAIN, _FACTORED_GAIN, _FIXED_GAIN, _INCOMPLETE_GAIN = 8.0, 2.5, 1.0, 0.5
# The same where the levels would leave a funnel, and the most that conditioning is taken to gain.
_FUNNEL_GAIN, _GREATEST_GAIN = 4.0, 300.0
_INDEPENDENT = 1.01  # The condition number of a diagonal Q, with room for rounding.
# Independent levels that get less than this share of their precision from the data do as well non-centred.
_WEAK = 0.25
# Pseudo-observations are guesses until there are draws, and do not repay a factor that costs more steps than this.
_GREATEST_GUESS = 10.0
# The fixed form loses half its gain where the logarithms of the scales spread this far.
_FIXED_SPREAD = 0.1
_LANCZOS_STEPS, _LANCZOS_STARTS = 50, 4
# The metric can be relied on for this many directions.
_SOFT_DIRECTIONS = 4
_FEWEST_PROBES, _MOST_PROBED = 6, 200_000
_NEWTON_STEPS, _SETTLED, _TRIALS = 8, 0.3, 12
# The share of draws near a bound, or of observations far from their predictors, that is too much to ignore.
_OFTEN = 0.05


@dataclass(frozen=True)
class Change:
    """Passes that follow `UNCONSTRAINED`, the data that they read, and the latents whose coordinates they change."""

    passes: Passes = ()
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    sites: tuple[str, ...] = ()
    descriptions: tuple[str, ...] = ()
    # Whether a form in which the unknowns follow the other latents in full was passed over for its cost.
    has_fuller_form: bool = False

    def applied(self, binding: Binding) -> tuple[Binding, Passes]:
        return binding.with_constants(self.constants), (*UNCONSTRAINED, *self.passes)


def exact_marginal(binding: Binding) -> Change | None:
    """What integrates out the latents that the density is exactly Gaussian in, whatever that costs."""
    system = system_of(binding, _structure(binding, frozenset(), fewest=0), math.inf)
    return in_form(system, "integrated", binding) if system and system.is_exact else None


def can_whiten(plain: Posterior) -> bool:
    return _system(plain) is not None


@np.errstate(all="ignore")
def first_whitening(plain: Posterior, random: np.random.Generator, deadline: float) -> tuple[Change, np.ndarray | None]:
    """Before there are draws. If it changes nothing, it may give positions whose unknowns are about right instead."""
    system, at = _system(plain), np.zeros((1, plain.dimension))
    if system is None or system.has_left_out or time.monotonic() > deadline:
        return Change(), None
    observations = None if system.is_exact else of_predictors(system, plain, at, random)
    typical, margins = typical_of(system, plain, at), margins_of(system, plain, at)
    # Far from the data, curvature misleads. Newton's method takes the unknowns to their mode.
    for _ in range(_NEWTON_STEPS):
        if time.monotonic() > deadline:
            return Change(), None
        if observations is None or observations.far_share < _OFTEN:
            break
        change = in_form(system, "factored", plain.binding, observations, typical, margins)
        before, at = at, _at_mean(change, plain, at)
        if not _SETTLED < abs(at - before).max() < math.inf:
            break
        observations = of_predictors(system, plain, at, random)
    form = _best_form(system, plain, observations, typical, has_draws=False)
    declined = Change(has_fuller_form=not system.has_left_out)
    if (form is None and not levels_of(plain.binding)) or time.monotonic() > deadline:
        return declined, None
    change = in_form(system, form or "factored", plain.binding, observations, typical, margins)
    if form is None:
        positions = _at_origin(change, plain, random.standard_normal((_TRIALS, system.size)))
        return declined, positions if np.isfinite(positions).all() else None
    nearby = random.normal(0.0, 0.1, (_TRIALS, plain.dimension))
    return Change() if _is_singular(_at_mean(change, plain, nearby)) else change, None


@np.errstate(all="ignore")
def whitening(
    plain: Posterior, positions: np.ndarray, random: np.random.Generator, has_draws: bool, at_any_cost: bool
) -> Change:
    """From some draws, or else from guesses at them."""
    system = _system(plain)
    if system and (excluded := _with_binding_bounds(system, plain, positions)):
        system = _system(plain, excluded)
    if system is None:
        return Change()
    rows = sum(ir.count(node.axes) for node in system.structure.predictors)
    probes = positions[: max(_MOST_PROBED // max(rows, 1), _FEWEST_PROBES)]
    observations = None if system.is_exact else of_predictors(system, plain, probes, random)
    typical = typical_of(system, plain, positions)
    form: Form | None = _full_form(system, plain)
    if system.has_left_out or not at_any_cost:
        form = _best_form(system, plain, observations, typical, has_draws)
    if form is None:
        return Change(has_fuller_form=not system.has_left_out)
    change = in_form(system, form, plain.binding, observations, typical, margins_of(system, plain, positions))
    trials = positions[:_TRIALS]
    # Rounding spoils Q where a scale is 10⁻⁸ of the data's error. If the draws come near that, levels do better.
    levels = [each for each in levels_of(plain.binding) if each.site.name in change.sites]
    if form == "integrated" and levels and not any(each.is_recurrent for each in levels):
        trials = 2 * positions - positions.mean(0)
    return Change() if _is_singular(_at_mean(change, plain, trials)) else change


def unwhitened_sites(plain: Posterior, whitened: Sequence[str]) -> list[str]:
    """The sites of the Gaussian unknowns, if they are many and none is among these. Thousands need have no factor."""
    if whitened:
        return []
    found, fewest = (system.structure, _FEW_UNKNOWNS) if (system := _system(plain)) else (_unknowns(plain), MANY)
    return [site.name for site in found.sites] if found and found.size > fewest else []


def levels_of(binding: Binding, whitened: Sequence[str] = ()) -> list[Hierarchy]:
    """The hierarchical sites but for these."""
    found = binding.instance.cached("hierarchies", lambda: hierarchies(binding.target()))
    return [each for each in found if each.site.name not in whitened]


def num_observed(binding: Binding) -> int:
    return sum(ir.count(site.value.axes) for site in binding.model.of_kind("observed"))


def mapped(binding: Binding, outputs: Sequence[Array], inputs: Sequence[Array], rows: np.ndarray) -> np.ndarray:
    """The outputs end to end, for each row of the inputs end to end."""
    parts = split(torch.as_tensor(rows, device=binding.device), [array.axes for array in inputs])
    values = binding.compute(outputs, dict(zip(inputs, parts, strict=True)) | binding.param_values(), len(rows))
    pairs = zip(values, outputs, strict=True)
    return np.hstack([x.numpy(force=True).reshape(len(rows), ir.count(array.axes)) for x, array in pairs])


# The unknowns

_systems: weakref.WeakKeyDictionary[Posterior, dict[frozenset[str], AnySystem | None]] = weakref.WeakKeyDictionary()


_deadlines: weakref.WeakKeyDictionary[Posterior, float] = weakref.WeakKeyDictionary()


def stop_seeking_at(plain: Posterior, deadline: float) -> None:
    """From then on, it has no unknowns but those that have been found. A million rows take seconds to search."""
    _deadlines[plain] = deadline


def forget_unknowns(plain: Posterior) -> None:
    """Their matrices take many times the data's memory. They are worked out again if they are needed."""
    _systems.pop(plain, None)


def _system(plain: Posterior, excluded: frozenset[str] = frozenset()) -> AnySystem | None:
    """Each posterior's is worked out once, unless that is cut short."""
    known, deadline = _systems.setdefault(plain, {}), _deadlines.get(plain, math.inf)
    if excluded not in known:
        system = system_of(plain.binding, _unknowns(plain, excluded), _GREATEST_GAIN * _step_cost(plain), deadline)
        if time.monotonic() < deadline:
            known[excluded] = system
    return known.get(excluded)


def _unknowns(plain: Posterior, excluded: frozenset[str] = frozenset()) -> Structure | None:
    if time.monotonic() >= _deadlines.get(plain, math.inf):
        return None
    binding = plain.binding
    return binding.instance.cached(("unknowns", excluded), lambda: _structure(binding, excluded, _FEW_UNKNOWNS))


def system_of(
    binding: Binding, found: Structure | None, most_work: float, deadline: float = math.inf
) -> AnySystem | None:
    def evaluate(node: Node) -> np.ndarray:
        return binding.evaluator.run([node], {})[0][0].numpy(force=True)

    if found is None:
        return None
    try:
        with np.errstate(all="ignore"):
            return (
                DenseSystem(found, most_work / _GREATEST_GUESS)
                if is_dense(found)
                else System(found, evaluate, most_work, deadline)
            )
    except TooDense:
        return None


def _structure(binding: Binding, excluded: frozenset[str], fewest: int) -> Structure | None:
    """Over the groups that are scaled, or that have more than the `fewest` unknowns."""
    target = binding.target()
    coordinates = {site.name: array for site, array in zip(target.model.latents, target.coordinates, strict=True)}
    names = [name for each in groups(target, excluded) if each.scaled or each.size > fewest for name in each.sites]
    if not names:
        return None
    found = structure(target, names)
    if found.has_coupled_predictors:
        return None
    left = sum(ir.count(coordinates[name].axes) for name in found.inexact)
    if 0 < left <= _MOST_LEFT and 2 * left < found.size and not found.bounded:
        names = [name for name in names if name not in found.inexact]
        found = structure(target, names)
    # The unknowns follow the other latents, so no level among those can follow an unknown.
    read = frozenset().union(*(each.reads for each in levels_of(binding, names)))
    followed = {name for name in names if coordinates[name].node.attr in read}
    return _structure(binding, excluded | followed, fewest) if followed else found


def _bounded(
    system: AnySystem, plain: Posterior, positions: np.ndarray
) -> Iterator[tuple[str, Node, list[np.ndarray]]]:
    """For each unknown that has bounds: its name, its variable, and its draws, low bounds and high bounds."""
    found = system.structure
    for site, u in zip(found.sites, found.unknowns, strict=True):
        if interval := bounds_of(found.target, site):
            nodes = found.bounded[u], interval.low, interval.high
            yield site.name, u, values_at(plain, [Array(node, u.axes) for node in nodes], positions)


def _with_binding_bounds(system: AnySystem, plain: Posterior, positions: np.ndarray) -> frozenset[str]:
    """The unknowns whose bounds bind, and which can go level by level instead."""
    levels = {each.site.name for each in levels_of(plain.binding)}
    return frozenset(
        name
        for name, _, (x, low, high) in _bounded(system, plain, positions)
        if name in levels and np.mean(np.minimum(x - low, high - x) < spread_of(x)) > _OFTEN
    )


# Their data


def margins_of(system: AnySystem, plain: Posterior, positions: np.ndarray) -> dict[str, np.ndarray]:
    """A wider margin bends more of the posterior, and a narrower one is a steeper wall."""
    margins = {}
    for _, u, (x, low, high) in _bounded(system, plain, positions):
        spread = spread_of(x)
        widths = np.minimum(np.where(spread > 0, spread / 2, 1.0), (high - low)[0] / 10)
        margins[margin(u).attr] = widths.reshape(ir.shape(u.axes))
    return margins


def typical_of(system: AnySystem, plain: Posterior, positions: np.ndarray) -> Typical | None:
    if isinstance(system, DenseSystem):
        return None
    found = system.structure
    nodes = [node for node, _ in system.atoms], found.unknowns, system.recurrences
    atoms, own, states = (values_at(plain, graph.substitute(each, found.bounded), positions) for each in nodes)
    return system.typical(atoms, np.hstack(own), states)


def in_form(
    system: AnySystem,
    form: Form,
    binding: Binding,
    observations: Observations | None = None,
    typical: Typical | None = None,
    margins: Mapping[str, np.ndarray] | None = None,
) -> Change:
    step: Pass
    if isinstance(system, DenseSystem):
        step, data = system.whitening(form, observations)
    else:
        step, data = system.whitening(form, observations, typical)
    sites = tuple(site.name for site in system.structure.sites)
    arrays = {**data, **(margins or {})}
    constants = {name: torch.tensor(x, dtype=torch.float64, device=binding.device)[None] for name, x in arrays.items()}
    *others, last = (f"`{name}`" for name in sites)
    names = f"{', '.join(others)} and {last}" if others else last
    how = "exactly, given the other latents" if form == "integrated" else "whitened"
    return Change((step,), constants, sites, (f"{names} {how}",), form == "fixed" and not system.has_left_out)


def _at_mean(change: Change, plain: Posterior, positions: np.ndarray) -> np.ndarray:
    """The positions, with the unknowns at their mean."""
    binding, passes = change.applied(plain.binding)
    target, given = binding.target(passes), plain.inputs(positions)
    inputs, parts = (*target.coordinates, *target.noise), []
    for array in inputs:
        shape = len(positions), ir.count(array.axes)
        parts.append(given[array].numpy(force=True).reshape(shape) if array in given else np.zeros(shape))
    return mapped(binding, target.to_previous, inputs, np.hstack(parts))


def _at_origin(change: Change, plain: Posterior, z: np.ndarray) -> np.ndarray:
    """A position for each row of z, with the other latents at 0. They share one factorisation, and compile nothing."""
    binding, passes = change.applied(plain.binding)
    target, origin = binding.target(passes), plain.inputs(np.zeros((1, plain.dimension)))
    rows = torch.tensor(z, device=binding.device)
    inputs = {array: origin.get(array, rows[:, : ir.count(array.axes)]) for array in target.coordinates}
    with torch.no_grad():
        values = binding.evaluator.arrays(target.to_previous, as_variables(inputs | binding.param_values()))
    return torch.cat([x.reshape(len(x), -1).expand(len(z), -1) for x in values], 1).numpy(force=True)


def _is_singular(positions: np.ndarray) -> bool:
    """Whether Q is, as that of an improper posterior may be. Rounding then decides if each factorisation fails."""
    return np.isnan(positions).any(1).sum() > 1


# The form


def _step_cost(plain: Posterior) -> float:
    return plain.cost + _STEP_COST + _COORDINATE_COST * plain.dimension


def _full_form(system: AnySystem, plain: Posterior) -> Form:
    return "integrated" if system.is_exact and system.size < plain.dimension else "factored"


def _has_funnel(system: System, plain: Posterior, condition: float) -> bool:
    """Whether the unknowns, taken level by level, would fail to follow a scale, which would then mix slowly.

    A level follows its prior's scale, one element at a time. That leaves out how the states of a path hold each other,
    and the scale of the noise, which the unknowns pin down if there are about as many of them as observations.
    Unknowns that are no level follow nothing. But if they are also independent and held by a rough likelihood, they are
    scores with a fixed prior, such as the abilities in a test, and have no scale to follow.
    """
    levels = [each for each in levels_of(plain.binding) if each.site in system.structure.sites]
    is_path = bool(system.recurrences) or any(each.is_recurrent for each in levels)
    can_interpolate = system.is_exact and 0 < num_observed(plain.binding) < 2 * system.size
    are_scores = not system.is_exact and condition < _INDEPENDENT
    return bool(system.atoms) and (is_path or can_interpolate or not (levels or are_scores))


def _best_form(
    system: AnySystem, plain: Posterior, observations: Observations | None, typical: Typical | None, has_draws: bool
) -> Form | None:
    """That which promises the most effective draws for its cost, unless going level by level does."""
    full = _full_form(system, plain)
    if isinstance(system, DenseSystem) or typical is None:  # The gradient has a dense factorisation anyway.
        return full
    gains: dict[Form, float] = {}
    if full == "integrated":
        gains["integrated"] = 1 + (_INTEGRATED_GAIN - 1) * (system.size / plain.dimension) ** 2
    elif system.has_left_out:
        gains["factored"] = _INCOMPLETE_GAIN
    else:
        gains["factored"] = _FACTORED_GAIN if system.structure.predictors else _INTEGRATED_GAIN / 2
    if has_draws:
        gains["fixed"] = _FIXED_GAIN / (1 + (typical.spread / _FIXED_SPREAD) ** 2)
    elif system.structure.predictors and system.cost("factored") > _GREATEST_GUESS * _step_cost(plain):
        return None
    # The length of a trajectory grows as the root of the condition number.
    precision = system.precision(system.quadratic.values(observations), typical)
    condition = _condition_number(precision)
    are_levels = condition < _INDEPENDENT and {*system.structure.sites} <= {x.site for x in levels_of(plain.binding)}
    if observations and are_levels and _data_share(system, observations, typical, precision) < _WEAK:
        gains["factored"] = min(gains["factored"], 1.0)
    shortening = min(math.sqrt(condition) / 2, _GREATEST_GAIN)
    # Among thousands of levels, the draws that are needed go by the unluckiest. A factor speeds only the few others.
    if observations and shortening < 1 and system.size >= MANY and levels_of(plain.binding):
        gains["factored"] = min(gains["factored"], 1.0)
    funnel_gain = _FUNNEL_GAIN if _has_funnel(system, plain, condition) else 1.0

    def merit(form: Form) -> float:
        # The two gains overlap, so their product would promise too much.
        gain = max(gains[form], shortening * min(gains[form], math.sqrt(gains[form])))
        added = system.cost(form) - _COORDINATE_COST * system.size * (form == "integrated")
        return gain * funnel_gain / (1 + added / _step_cost(plain))

    best = max(gains, key=merit)
    return best if merit(best) > 1 else None


def _data_share(system: System, observations: Observations, typical: Typical, precision: Any) -> float:
    """Of the unknowns' precision, on average."""
    unobserved = replace(observations, precision=np.zeros_like(observations.precision))
    prior = system.precision(system.quadratic.values(unobserved), typical)
    return float(np.mean(1 - prior.diagonal() / precision.diagonal()))


def _condition_number(matrix: Any) -> float:
    """Roughly that of the matrix scaled to a unit diagonal, without the few softest directions, which a metric learns.

    Lanczos's method from random vectors gives the density of the eigenvalues.
    """
    diagonal = matrix.diagonal()[:, None]
    if not (np.isfinite(matrix.data).all() and (diagonal > 0).all()):
        return 1.0
    size, scale = len(diagonal), diagonal**-0.5
    steps = min(_LANCZOS_STEPS, size)
    vectors = np.random.default_rng(0).choice([-1.0, 1.0], (size, _LANCZOS_STARTS)) / math.sqrt(size)
    tridiagonal, behind = np.zeros((_LANCZOS_STARTS, steps + 1, steps)), 0.0
    for step in range(steps):
        residuals = scale * (matrix @ (scale * vectors)) - behind
        tridiagonal[:, step, step] = alpha = (residuals * vectors).sum(0)
        residuals -= alpha * vectors
        tridiagonal[:, step + 1, step] = beta = np.linalg.norm(residuals, axis=0)
        behind, vectors = beta * vectors, residuals / np.maximum(beta, 1e-8)
    values, bases = np.linalg.eigh(tridiagonal[:, :steps])
    order = values.argsort(None)
    counts = np.cumsum(bases[:, 0].ravel()[order] ** 2) * size / _LANCZOS_STARTS
    softest = values.ravel()[order[np.searchsorted(counts, min(_SOFT_DIRECTIONS, size / 2))]]
    return values.max() / max(softest, 1e-12)
