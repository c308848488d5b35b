"""Censor simulated data by a rule that reads no latent, as the likelihood of censored data assumes."""

from __future__ import annotations

import numpy as np

from quivers.dsl.options import SIDES
from quivers.errors import InferenceError
from quivers.ir import Array, Node, graph
from quivers.model.model import Site
from quivers.model.rows import roots_of
from quivers.morphism import Binding


def censor(binding: Binding, simulated: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A row that the user's data censor keeps its bound, and is censored if it falls beyond it. No other row is."""
    data, design = dict(simulated), binding.dataset.values
    for site in binding.model.of_kind("observed"):
        sides = {side: (node, _flagged(binding, site, node)) for side, node in _flags(binding, site).items()}
        is_exact = ~np.any([flagged for _, flagged in sides.values()], axis=0)
        for side, (node, flagged) in sides.items():
            if not flagged.any():
                continue
            key = _column(binding, site, node)
            if key is None or site.name not in design or not is_exact.any():
                hint = "Give its values, some of them exact, and flags from one column that nothing else reads."
                raise InferenceError(f"The censoring of `{site.name}` cannot be simulated.", site.span, hint)
            is_beyond = flagged & _is_in_tail(side, simulated[site.name], design[site.name])
            data[site.name] = np.where(is_beyond, design[site.name], data[site.name])
            data[key] = np.where(flagged & ~is_beyond, design[key][is_exact][0], data.get(key, design[key]))
    return data


def _is_in_tail(option: str, values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    side = SIDES[option]
    return np.where(values == limits, side.inclusive, (values > limits) == side.upper)


def _flags(binding: Binding, site: Site) -> dict[str, Node]:
    """Each option's flags are the subject of the requirement that names it."""
    assert site.terms is not None
    read = set(graph.walk([site.terms])) if site.censored else set()
    required = [each for each in binding.model.requirements if each.value in read]
    return {side: each.value for side in SIDES for each in required if each.text.startswith(f"`{side}`")}


def _flagged(binding: Binding, site: Site, flags: Node) -> np.ndarray:
    if flags.free:
        hint = "Give the flags as a column of the data."
        raise InferenceError(f"The censoring of `{site.name}` depends on simulated values.", site.span, hint)
    return binding.evaluator.array(Array(flags, site.value.axes))[0].numpy(force=True) != 0


def _column(binding: Binding, site: Site, flags: Node) -> str | None:
    """The one column that decides the flags, if it can change without changing the simulation."""
    keys, simulating = ({n.attr for n in graph.walk(x) if n.op == "data"} for x in ([flags], roots_of(binding.model)))
    axes = binding.dataset.axes
    is_free = len(keys) == 1 and keys.isdisjoint(simulating) and axes.get(min(keys)) == axes[site.name]
    return min(keys) if is_free else None
