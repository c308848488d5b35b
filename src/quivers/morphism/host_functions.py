"""Run the user's functions and `nn.Module`s: in their own precision, on their own device, and in the right mode."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import Module

from quivers.backends.torch import Evaluator, Instruction
from quivers.backends.torch_rules import Variables, call_each
from quivers.ir import Node, shape
from quivers.ir.ops import HOST, Host
from quivers.morphism.module_state import switching_modes, undone
from quivers.torch_private import forward_hooks, has_hooks, mapped_over_draws, parts_of
from quivers.torch_state import CPU, in_float64, seeded, untransformed, working_device

# A "call" of the morphism leaves modules in the mode that they are in. So does "training" while it takes gradients,
# but not while it scores or draws. Everything else is "evaluation".
Mode = Literal["call", "training", "evaluation"]
_mode: ContextVar[Mode] = ContextVar("mode", default="training")

# These act on the last dimensions alone, whatever comes before them.
_LAYERS_WITH_BATCHES = frozenset(
    {nn.Sequential, nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity, nn.Tanh, nn.Sigmoid, nn.Softplus}
    | {nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish}
)

_borrowers: Counter[Module] = Counter()
_own_modes: dict[Module, bool] = {}


@dataclass(frozen=True)
class HostFunction:
    """What a `host` node calls. It takes and gives float64."""

    function: Callable[..., Any]
    # It holds False once the function has run, and True once it has run in its own mode.
    has_run: set[bool] = field(default_factory=set, compare=False)

    @property
    def module(self) -> Module | None:
        """The function itself, or the module whose method it is."""
        owner = getattr(self.function, "__self__", self.function)
        return owner if isinstance(owner, Module) else None

    @property
    def weight(self) -> Tensor | None:
        """The tensor whose precision and device its arguments take."""
        if (module := self.module) is None:
            return None
        weight = _first_float(module, "_parameters")
        return _first_float(module, "_buffers") if weight is None else weight

    def __call__(self, *operands: Tensor) -> Tensor:
        home, weight = operands[0].device if operands else None, self.weight
        return in_float64(self.run(*(x if weight is None else _converted(x, weight) for x in operands)), home)

    def run(self, *operands: Tensor) -> Tensor:
        """With no conversion of the arguments or of the result."""
        keeps_mode = _keeps_mode()
        with nullcontext() if keeps_mode or (module := self.module) is None else evaluating(module):
            result = self.function(*operands)
        self.has_run.update((False, keeps_mode))
        return result if isinstance(result, Tensor) else torch.as_tensor(result, dtype=torch.float64)

    def result_shape(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """Try the function once, leaving no trace in its modules or in the random generator."""
        weights = () if self.module is None else self.module.parameters()
        device = next((working_device(weight.device) for weight in weights), CPU)
        with torch.inference_mode(False), torch.no_grad(), seeded(0, device), undone(self.function):
            zeros = (torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes)
            return tuple(HostFunction(self.function)(*zeros).shape)

    @contextmanager
    def without_hooks(self) -> Iterator[None]:
        """Torch has no public way to pass over them."""
        parts = () if self.module is None else self.module.modules()
        tables = [table for part in parts for table in forward_hooks(part)]
        kept = [(table, dict(table)) for table in tables if table]
        try:
            for table, _ in kept:
                table.clear()
            yield
        finally:
            for table, hooks in kept:
                table.update(hooks)


def _converted(x: Tensor, weight: Tensor | None) -> Tensor:
    """A copy, which the function may change in place."""
    if weight is None:
        return x.clone()
    x = x.to(weight.dtype, copy=True)
    return x if x.is_cpu and weight.is_cpu else x.to(weight.device)


def _first_float(module: Module, table: str) -> Tensor | None:
    """In the order of `module.parameters()`, which takes as long as a small layer does."""
    for tensor in getattr(module, table).values():
        if tensor is not None and tensor.is_floating_point():
            return tensor
    found = (_first_float(part, table) for part in module._modules.values() if part is not None)
    return next((tensor for tensor in found if tensor is not None), None)


class BatchedCall:
    """Calls a function for all draws at once by `vmap`, where that does what a call for each would.

    `vmap` refuses a function that it cannot follow, such as one that branches on a value. Torch's commonest layers
    need none.
    """

    def __init__(self, host: Host) -> None:
        self._function, self.shapes = host.function, [shape(axes) for axes in host.operand_axes]
        # Unknown until it has been tried.
        self._can_map: bool | None = None

    def __call__(self, operands: Sequence[Tensor]) -> Tensor:
        """A row for each draw. Each operand has a leading dimension of draws, which is 1 where they share it."""
        operands = [x.reshape(x.shape[0], *sizes) for x, sizes in zip(operands, self.shapes, strict=True)]
        draws, home = max((x.shape[0] for x in operands), default=1), operands[0].device if operands else None
        return in_float64(self.run(operands, draws), home).reshape(draws, -1)

    def run(self, operands: Sequence[Tensor], draws: int) -> Tensor:
        """On operands that have their `shapes`. The results are in order, in any shape and precision."""
        function = self._function
        if not isinstance(function, HostFunction):
            return call_each(function, operands)
        weight = function.weight
        if draws == 1:
            return function.run(*(_converted(x.squeeze(0), weight) for x in operands))
        parts = [] if (module := function.module) is None else parts_of(module)
        if self._can_map is not False and not any(map(_sees_each_draw, parts)):
            if function.function is module and all(self.shapes) and all(map(_takes_batches, parts)):
                return function.run(*(_converted(x, weight) for x in operands))
            if _keeps_mode() not in function.has_run:
                # A module may keep something of its first batch, and the tensors of `vmap` must not outlive it.
                with seeded(0, operands[0].device):
                    function(*(x[0].clone() for x in operands))
            try:
                # Where `vmap` would loop by itself, it warns.
                with nullcontext() if self._can_map else warnings.catch_warnings(action="error"):
                    results = mapped_over_draws(function.run, draws, [_converted(x, weight) for x in operands])
                self._can_map = True
                return results
            except Exception:
                self._can_map = False
        return call_each(function, operands)


def _sees_each_draw(part: Module) -> bool:
    """Hooks do, and so do the running statistics of a module that is training."""
    return has_hooks(part) or bool(part._buffers and part.training and _keeps_mode())


def _takes_batches(part: Module) -> bool:
    return type(part) in _LAYERS_WITH_BATCHES and "forward" not in vars(part)


def _keeps_mode() -> bool:
    return (mode := _mode.get()) == "call" or (mode == "training" and torch.is_grad_enabled())


@contextmanager
def evaluating(module: Module) -> Iterator[None]:
    """Chains share a module between threads, so each part gets its own mode back from the last to leave."""
    parts = list(module.modules())
    with switching_modes:
        _own_modes.update((part, part.training) for part in parts if not _borrowers[part])
        _borrowers.update(parts)
        if any(part.training for part in parts):
            module.eval()
    try:
        yield
    finally:
        with switching_modes:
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
        with self.hosting():
            return super().run(roots, variables, in_part)

    @contextmanager
    def hosting(self) -> Iterator[None]:
        """Functions that are called within this take its mode."""
        token = _mode.set(self.mode)
        try:
            yield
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
