"""Lend the state of a `torch.optim.Adam` to native code, as flat arrays, and take it back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_SETTINGS = ("lr", "beta1", "beta2", "beta1_power", "beta2_power", "eps", "coupled_decay", "decoupled_decay", "amsgrad")
_RECORD = np.dtype([(name, np.float64) for name in (*_STATE, *_SETTINGS)], align=True)


class FlatAdam:
    """The tensors end to end in `point`, and a record for each element. Those that Adam does not move have lr 0."""

    def __init__(self, optim: torch.optim.Optimizer, tensors: Sequence[Tensor]) -> None:
        self.point = np.concatenate([tensor.numpy(force=True).ravel() for tensor in tensors])
        self.records = np.zeros(len(self.point), _RECORD)
        self.records["eps"] = 1.0
        self.steps = 0
        groups = {id(tensor): group for group in optim.param_groups for tensor in group["params"]}
        ends = np.cumsum([tensor.numel() for tensor in tensors])
        self._moved = [
            (tensor, optim.state[tensor], slice(end - tensor.numel(), end))
            for tensor, end in zip(tensors, ends, strict=True)
            if tensor.requires_grad and tensor in optim.state
        ]
        for tensor, state, part in self._moved:
            group = groups[id(tensor)]
            (beta1, beta2), step = map(float, group["betas"]), float(state["step"])
            is_decoupled = group.get("decoupled_weight_decay") or isinstance(optim, torch.optim.AdamW)
            decays = (0, group["weight_decay"]) if is_decoupled else (group["weight_decay"], 0)
            settings = (group["lr"], beta1, beta2, beta1**step, beta2**step, group["eps"], *decays, group["amsgrad"])
            for name, value in zip(_SETTINGS, settings, strict=True):
                self.records[name][part] = float(value)
            for name in state.keys() & _STATE:
                self.records[name][part] = state[name].numpy().ravel()

    @staticmethod
    def suits(optim: torch.optim.Optimizer, tensors: Sequence[Tensor]) -> bool:
        """Subclasses and hooks may do anything at a step, so they get real ones."""
        return (
            type(optim) in (torch.optim.Adam, torch.optim.AdamW)
            and not (optim._optimizer_step_pre_hooks or optim._optimizer_step_post_hooks)
            and not any(group["maximize"] for group in optim.param_groups)
            and all(tensor.dtype == torch.float64 and tensor.is_cpu for tensor in tensors)
        )

    @contextmanager
    def lent(self) -> Iterator[None]:
        """The tensors and the optimiser get the `steps` taken meanwhile, even after Ctrl-C."""
        try:
            yield
        finally:
            for tensor, state, part in self._moved:
                state["step"] += self.steps
                tensor.detach().copy_(torch.from_numpy(self.point[part]).view(tensor.shape))
                for name in state.keys() & _STATE:
                    state[name].copy_(torch.from_numpy(self.records[name][part].copy()).view(tensor.shape))
