"""NUTS moves only latents, so a program's `param`s are learnt before it runs."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

from torch.nn import Parameter

from quivers.inference.result import Result
from quivers.morphism import Morphism


@dataclass(frozen=True)
class Learnt:
    model: Morphism
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()

    def told_in(self, result: Result) -> Result:
        if not self.notes:
            return result
        run = result.run
        notes, warnings = self.notes + run.notes, self.doubts + run.warnings
        return Result(result, replace(run, converged=run.converged and not self.doubts, notes=notes, warnings=warnings))


def learn_params(model: Morphism, x: Any, data: Any, seed: int, max_seconds: float) -> Learnt:
    """In a copy, by the variational bound. A module may have been trained elsewhere, so its weights are held."""
    modules = {name: module for name, module in model.named_children() if name != "parametrizations"}
    held = [name for name, module in modules.items() if any(each.requires_grad for each in module.parameters())]
    notes = (f'Held the weights of {_listed(held)} as they were. `method="svi"` trains them.',) * bool(held)
    names = [*dict.fromkeys(name for name, _ in _learnable(model))]
    if not names:
        return Learnt(model, notes)
    from quivers.inference.variational.fitting import train

    model = copy.deepcopy(model).eval()
    doubts = train(model, [tensor for _, tensor in _learnable(model)], x, data, seed, max_seconds)
    notes += (f"Learnt {_listed(names)} by SVI first, as point values with no uncertainty.",)
    return Learnt(model, notes, tuple(doubts))


def _learnable(model: Morphism) -> list[tuple[str, Parameter]]:
    """The tensors behind each `param`, of which a parametrized one may have several."""
    found = [*model.named_parameters(recurse=False)]
    for name, chain in getattr(model, "parametrizations", {}).items():
        found += [(name, tensor) for tensor in chain.parameters()]
    return [(name, tensor) for name, tensor in found if tensor.requires_grad]


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
