"""The parts of torch that are not public, where no public one does the job or does it soon enough.

`tests/test_torch_private.py` holds each to its public counterpart, and so shows what a new release has changed.
Beyond these, only the tables of an `nn.Module` are touched: `_parameters`, `_buffers` and `_modules`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn import Module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def is_transformed() -> bool:
    """Whether this runs inside a transform of `torch.func`, whose tensors must not outlive it."""
    return torch._C._are_functorch_transforms_active()


def is_wrapped(tensor: Tensor) -> bool:
    """By a transform of `torch.func`, or by `is_grads_batched`. It then has no memory of its own."""
    return _functorch.is_functorch_wrapped_tensor(tensor) or _functorch.is_legacy_batchedtensor(tensor)


def in_forward_mode() -> AbstractContextManager[Any]:
    """Torch turns forward mode off inside `jvp`, so that `jacfwd` of `jacfwd` would silently give 0."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def mapped_over_draws(function: Callable[..., Tensor], draws: int, operands: Sequence[Tensor]) -> Tensor:
    """`torch.vmap` with different randomness, whose search for nested tensors takes as long as a small network does.

    An operand whose first dimension is not of the draws has length 1 there, and is shared.
    """
    level = _functorch._vmap_increment_nesting(draws, "different")
    try:
        each = (_functorch._add_batch_dim(x, 0, level) if x.shape[0] == draws else x[0] for x in operands)
        return _functorch._remove_batch_dim(function(*each), level, draws, 0)
    finally:
        _functorch._vmap_decrement_nesting()


def backward(results: Sequence[Tensor], adjoints: Sequence[Tensor], only: Sequence[Tensor] = ()) -> None:
    """`torch.autograd.backward`, which would take a second to import SymPy, to compare the shapes."""
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((*results,), (*adjoints,), False, False, (*only,), allow_unreachable=True, accumulate_grad=True)


def forward_hooks(module: Module) -> list[dict[int, Any]]:
    """The tables of those that run before it, and after."""
    return [module._forward_pre_hooks, module._forward_hooks]


def has_hooks(owner: Module | Tensor | torch.optim.Optimizer) -> bool:
    """On a module's own calls, on a tensor's gradient, or on an optimiser's steps."""
    if isinstance(owner, Module):
        return bool(owner._forward_pre_hooks or owner._forward_hooks or owner._backward_hooks)
    if isinstance(owner, Tensor):
        return bool(owner._backward_hooks or owner._post_accumulate_grad_hooks)
    own = owner._optimizer_step_pre_hooks or owner._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def parts_of(module: Module) -> list[Module]:
    """`module.modules()`, which takes as long as a small layer does, in another order."""
    parts, seen = [module], {id(module)}
    for part in parts:
        for child in part._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                parts.append(child)
    return parts


def clear_gradients(module: Module) -> None:
    """`module.zero_grad()`, for the same reason."""
    for part in parts_of(module):
        for tensor in part._parameters.values():
            if tensor is not None:
                tensor.grad = None
