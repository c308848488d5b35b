"""The step of a `torch.optim.Adam`, compiled, on the memory of its own tensors and state.

What surrounds torch's own step takes longer than a small model's gradient, and cannot be part of a native loop.
"""

from __future__ import annotations

import inspect
import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from quivers.backends.compilation import Address, compiled, doubles, in_place, inlined, view_as
from quivers.torch_private import has_hooks

_ADDRESSES = ("gradients", "values", "steps", "means", "squares", "largest_squares")
_ENTRY = np.dtype(
    [(name, np.int64) for name in (*_ADDRESSES, "count", "is_single", "steps_are_single")]
    + [(name, np.float64) for name in ("lr", "beta1", "beta2", "eps", "coupled_decay", "decoupled_decay")]
)
_AVERAGES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_SETTINGS = ("eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize", "differentiable")
_PRECISIONS = (torch.float32, torch.float64)
# Beyond this, torch's threads repay what surrounds them.
_MOST_ELEMENTS = 2**20
_address = Tensor.data_ptr
_singles = view_as(numba.types.CPointer(numba.float32))


class LightAdam(torch.optim.Adam):
    """Making one of torch's optimisers imports its compiler, which takes longer than a small fit."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)


class AdamSteps:
    """The steps of any optimiser. Subclasses and hooks may do anything at a step, so they get real ones."""

    def __init__(self, optim: torch.optim.Optimizer) -> None:
        self.optim, self._key, self._table = optim, list[Any](), np.empty(0, _ENTRY)
        # While these keep the memory that the table points to, no other tensor can come by its address.
        self._held: list[Tensor] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has other addresses."""
        return AdamSteps, (self.optim,)

    def take(self) -> None:
        """`optim.step()`. A scheduler replaces that method in order to see it called."""
        if "step" in vars(self.optim) or (table := self.table()) is None:
            self.optim.step()
        else:
            _descend(table)

    def table(self) -> np.ndarray | None:
        """For `descend`, while the gradients stay: an entry for each tensor with one. None if only torch can step."""
        optim = self.optim
        if type(optim) not in (torch.optim.Adam, torch.optim.AdamW, LightAdam) or has_hooks(optim):
            return None
        key, moved, gradients = list[Any](), [], []
        for group in optim.param_groups:
            key += float(group["lr"]), *map(float, group["betas"]), *map(group.get, _SETTINGS)
            for tensor in group["params"]:
                if (gradient := tensor.grad) is not None:
                    if gradient.is_sparse or not gradient.is_contiguous() or gradient.nbytes != tensor.nbytes:
                        return None
                    key += tensor.data_ptr(), tensor.nbytes, *map(_address, optim.state[tensor].values())
                    moved.append(tensor)
                    gradients.append(gradient.data_ptr())
        if key != self._key and not self._tabulate(key):
            return None
        self._table["gradients"] = gradients
        torch.autograd.graph.increment_version(moved)
        return self._table

    def _tabulate(self, key: list[Any]) -> bool:
        optim, entries, held = self.optim, [], list[Tensor]()
        for group in optim.param_groups:
            if group["maximize"] or group["differentiable"]:
                return False
            is_decoupled = group.get("decoupled_weight_decay") or isinstance(optim, torch.optim.AdamW)
            decays = (0.0, group["weight_decay"]) if is_decoupled else (group["weight_decay"], 0.0)
            settings = [*map(float, (group["lr"], *group["betas"], group["eps"], *decays))]
            names = _AVERAGES if group["amsgrad"] else _AVERAGES[:2]
            for tensor in (tensor for tensor in group["params"] if tensor.grad is not None):
                if not _is_flat(tensor, tensor) or tensor.numel() > _MOST_ELEMENTS:
                    return False
                if not (state := optim.state[tensor]):
                    state.update(step=torch.tensor(0.0), **{name: torch.zeros_like(tensor) for name in names})
                    key = []  # It was taken without this state.
                steps, averages = state["step"], [state[name] for name in names]
                if not (_is_flat(steps, steps) and all(_is_flat(x, tensor) for x in averages)):
                    return False
                held += (x.detach() for x in (tensor, steps, *averages))
                addresses = (0, *map(_address, (tensor, steps, *averages)), 0)[: len(_ADDRESSES)]
                entries.append((*addresses, tensor.numel(), tensor.itemsize == 4, steps.itemsize == 4, *settings))
        self._key, self._table, self._held = key, np.array(entries, _ENTRY), held
        return True


def _is_flat(x: Tensor, like: Tensor) -> bool:
    return x.is_cpu and x.dtype == like.dtype and x.dtype in _PRECISIONS and x.shape == like.shape and x.is_contiguous()


@in_place
def _descend(table: np.ndarray) -> None:
    descend(table)


@compiled
def descend(table: np.ndarray) -> None:
    for number in range(len(table)):
        a = table[number]
        steps = _load(a.steps, 0, a.steps_are_single) + 1.0
        _store(a.steps, 0, a.steps_are_single, steps)
        rate, unbiasing = a.lr / (1.0 - a.beta1**steps), 1.0 / (1.0 - a.beta2**steps)
        beta1, beta2, eps, decay, kept = a.beta1, a.beta2, a.eps, a.coupled_decay, 1.0 - a.lr * a.decoupled_decay
        is_single = a.is_single
        for i in range(a.count):
            value = _load(a.values, i, is_single)
            gradient = _load(a.gradients, i, is_single) + decay * value
            mean = beta1 * _load(a.means, i, is_single) + (1.0 - beta1) * gradient
            square = beta2 * _load(a.squares, i, is_single) + (1.0 - beta2) * gradient * gradient
            _store(a.means, i, is_single, mean)
            _store(a.squares, i, is_single, square)
            if a.largest_squares:
                largest = _load(a.largest_squares, i, is_single)
                square = largest if largest > square else square
                _store(a.largest_squares, i, is_single, square)
            _store(a.values, i, is_single, kept * value - rate * mean / (math.sqrt(square * unbiasing) + eps))


@inlined
def _load(address: Address, i: int, is_single: int) -> float:
    return _singles(address)[i] if is_single else doubles(address)[i]


@inlined
def _store(address: Address, i: int, is_single: int, value: float) -> None:
    if is_single:
        _singles(address)[i] = value
    else:
        doubles(address)[i] = value
