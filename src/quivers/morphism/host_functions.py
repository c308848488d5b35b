"""Run the user's functions and `nn.Module`s: in their own precision, on their own device, and in the right mode."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from quivers.backends.torch import Evaluator, Instruction
from quivers.backends.torch_rules import Variables
from quivers.ir import Node
from quivers.ir.ops import HOST
from quivers.torch_state import in_float64, untransformed

# A "call" of the morphism leaves modules in the mode that they are in. So does "training" while it takes gradients,
# but not while it scores or draws. Everything else is "evaluation".
Mode = Literal["call", "training", "evaluation"]
_mode: ContextVar[Mode] = ContextVar("mode", default="training")

_switching = threading.RLock()
_borrowers: Counter[Module] = Counter()
_own_modes: dict[Module, bool] = {}


@dataclass(frozen=True)
class HostFunction:
    """What a `host` node calls. It takes and gives float64."""

    function: Callable[..., Any]

    @property
    def module(self) -> Module | None:
        """The function itself, or the module whose method it is."""
        owner = getattr(self.function, "__self__", self.function)
        return owner if isinstance(owner, Module) else None

    def __call__(self, *operands: Tensor) -> Tensor:
        module, mode = self.module, _mode.get()
        home = operands[0].device if operands else None
        weights = () if module is None else itertools.chain(module.parameters(), module.buffers())
        if (weight := next((each for each in weights if each.is_floating_point()), None)) is not None:
            operands = tuple(x.to(weight.dtype).to(weight.device) for x in operands)
        keeps_mode = mode == "call" or (mode == "training" and torch.is_grad_enabled())
        with nullcontext() if module is None or keeps_mode else evaluating(module):
            result = self.function(*operands)
        return in_float64(result if isinstance(result, Tensor) else torch.as_tensor(result, dtype=torch.float64), home)


@contextmanager
def evaluating(module: Module) -> Iterator[None]:
    """Chains share a module between threads, so each part gets its own mode back from the last to leave."""
    parts = list(module.modules())
    with _switching:
        _own_modes.update((part, part.training) for part in parts if not _borrowers[part])
        _borrowers.update(parts)
        if any(part.training for part in parts):
            module.eval()
    try:
        yield
    finally:
        with _switching:
            _borrowers.subtract(parts)
            for part in (part for part in parts if not _borrowers[part]):
                del _borrowers[part]
                if part.training != (was_training := _own_modes.pop(part)):
                    part.train(was_training)


class HostEvaluator(Evaluator):
    """Runs modules in its `mode`. One for a "call" must serve only that call."""

    mode: Mode = "evaluation"
    # In a call: each function's result, beside the variables that it came from.
    results: dict[tuple[object, ...], tuple[Tensor, list[Tensor]]]

    def run(self, roots: Sequence[Node], variables: Variables, in_part: bool = False) -> list[Tensor]:
        token = _mode.set(self.mode)
        try:
            return super().run(roots, variables, in_part)
        finally:
            _mode.reset(token)

    def _compute(self, step: Instruction, operands: list[Tensor], variables: Variables) -> Tensor:
        compute = super()._compute
        if step.node.op != "host" or self.mode != "call":
            return compute(step, operands, variables)
        if not isinstance(HOST.of(step.node).function, HostFunction):
            # The compiler's own calls work out indices, in ways that `vmap` cannot follow.
            return untransformed(lambda *plain: [compute(step, [*plain], {})], *operands)[0]
        # Simulation reads a value several times, which must not mean several dropout masks or updates of a norm.
        read = [variables[name] for name in step.node.free if name in variables]
        key = (step.node, *map(id, read))
        if key not in self.results:
            self.results[key] = compute(step, operands, variables), read
        return self.results[key][0]
