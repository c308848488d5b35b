"""A file holds no code. It keeps what the user's functions gave at a few draws, to tell them from others on loading."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from quivers.errors import DataError
from quivers.ir import Array, graph
from quivers.ir.ops import HOST
from quivers.morphism.host_functions import HostFunction
from quivers.results.draws import Draws
from quivers.torch_state import seeded

# So many draws are tried, and about so many of a call's values are kept.
_DRAWS, _VALUES = 4, 4096
# Another precision or device may move the values by this share of their spread, and by this share of their size.
_SPREAD, _ROUNDING = 0.01, 1e-4
# A module with 16-bit weights may round by so many of its own steps.
_STEPS = 4


class _Call(NamedTuple):
    name: str | None
    values: np.ndarray
    rounding: float


def record_calls(draws: Draws) -> dict[str, Any] | None:
    """A function that does not repeat itself, as with dropout, cannot be told from another, and is left out."""
    if not (draws.count and draws.binding.instance.has_host_calls):
        return None
    few = draws.take(np.linspace(0, draws.count - 1, min(draws.count, _DRAWS)).astype(int))
    pairs = zip(_calls(few, seed=0), _calls(few, seed=1), strict=True)
    return {
        "count": few.count,
        "latents": {name: x.numpy(force=True) for name, x in few.latents.items()},
        "results": [{"name": one.name, "values": one.values} for one, other in pairs if _agrees(other, one.values)],
    }


def check_calls(draws: Draws, record: Mapping[str, Any]) -> None:
    """Another release may order the calls differently, so each is compared with all of its name and size."""
    count = record["count"]
    latents = {
        name: torch.from_numpy(record["latents"][name]).reshape(count, *x.shape[1:])
        for name, x in draws.latents.items()
    }
    calls = _calls(Draws(draws.binding, (1, count), latents, draws.params, draws.seed), seed=0)
    for saved in record["results"]:
        alike = [each for each in calls if (each.name, each.values.shape) == (saved["name"], saved["values"].shape)]
        if alike and not any(_agrees(each, saved["values"]) for each in alike):
            raise DataError(
                f"The function given as `{saved['name']}` is not the one that was fitted: it gives other values.",
                hint="Pass the same function, or a module with the same layers and activations.",
            )


def _calls(few: Draws, seed: int) -> list[_Call]:
    """Those of the density and of the `let`s, where the draws give all that they read."""
    binding, known, found = few.binding, {*few.latents, *few.params}, []
    for node in graph.walk([binding.log_joint, *(array.node for array in binding.model.lets.values())]):
        if node.op != "host" or not isinstance((host := HOST.of(node)).function, HostFunction):
            continue
        known.update(HOST.introduces(host))
        if node.free <= known:
            with seeded(seed, binding.device):
                values = few.computed([Array(node, node.axes)])[0].flatten().numpy(force=True)
            places = np.linspace(0, values.size - 1, min(values.size, _VALUES)).astype(int)
            step = 0.0 if (weight := host.function.weight) is None else torch.finfo(weight.dtype).eps
            found.append(_Call(host.name, values[places], max(_ROUNDING, _STEPS * step)))
    return found


def _agrees(call: _Call, saved: np.ndarray) -> bool:
    """In root mean square, as rounding may carry a few values over a step."""
    is_finite = np.isfinite(saved)
    if not is_finite.any():
        return True
    now, before = call.values[is_finite], saved[is_finite]
    with np.errstate(all="ignore"):
        allowed = _SPREAD * np.linalg.norm(before - before.mean()) + call.rounding * np.linalg.norm(before)
        return bool(np.linalg.norm(now - before) <= allowed)
