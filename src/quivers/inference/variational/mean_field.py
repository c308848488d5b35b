"""The arithmetic of a mean-field step. NumPy runs it for one step, and numba for many steps of Adam.

For those, a `torch.optim.Adam` lends its state as flat arrays, and takes it back.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numba.extending import overload, register_jitable
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from quivers.backends.compilation import on_arrays
from quivers.inference.optimize import flatten

_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_SETTINGS = ("lr", "beta1", "beta2", "beta1_power", "beta2_power", "eps", "coupled_decay", "decoupled_decay", "amsgrad")
_RECORD = np.dtype([(name, np.float64) for name in (*_STATE, *_SETTINGS)], align=True)


@register_jitable
def draw_noise(random: np.random.Generator, particles: int, dimension: int) -> np.ndarray:
    """Standard normal rows in opposite pairs, which cancel most of the gradient's noise."""
    half = random.standard_normal(((particles + 1) // 2, dimension))
    return half if particles == 1 else np.concatenate((half, -half))[:particles]


@register_jitable
def reparameterise(moments: np.ndarray, units: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A position for each row of noise, and the scales."""
    scales = units * np.exp(moments[1])
    return units * moments[0] + scales * noise, scales


def _column_sums(matrix: np.ndarray) -> np.ndarray:
    return matrix.sum(axis=0)


@overload(_column_sums)
def _compiled_column_sums(matrix: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Numba takes seconds over the error messages of a sum along an axis, and of an assignment to a slice."""

    def by_loops(matrix: np.ndarray) -> np.ndarray:
        sums = np.zeros(matrix.shape[1])
        for row in range(len(matrix)):
            for i in range(len(sums)):
                sums[i] += matrix[row, i]
        return sums

    return by_loops


@register_jitable
def loss_and_gradient(
    units: np.ndarray, noise: np.ndarray, scales: np.ndarray, values: np.ndarray, gradients: np.ndarray
) -> tuple[float, np.ndarray]:
    """Minus the ELBO, from the density at those positions, and its gradient in the moments. NaN if either is lost."""
    count, dimension = noise.shape
    in_means = units * _column_sums(gradients) / -count
    in_log_scales = scales * _column_sums(noise * gradients) / -count - 1.0
    in_moments = np.concatenate((in_means, in_log_scales)).reshape(2, dimension)
    log_guide = -0.5 * (noise * noise).sum() / count - np.log(scales).sum() - 0.5 * math.log(2 * math.pi) * dimension
    loss = log_guide - values.sum() / count
    return (loss if math.isfinite(loss + in_moments.sum()) else math.nan), in_moments


@on_arrays
def adam_steps(
    density: Callable[..., None],
    memory: tuple[int, int],
    random: np.random.Generator,
    particles: int,
    units: np.ndarray,
    point: np.ndarray,
    adam: np.ndarray,
    losses: np.ndarray,
) -> int:
    """Fill `losses`, and say how many steps were taken: it stops before one whose density is not finite.

    `point` holds the moments and then the params. `adam` has a record of settings and state for each of its elements.
    """
    dimension = len(units)
    moments, params = point[: 2 * dimension].reshape(2, dimension), point[2 * dimension :]
    inputs = np.empty((particles, dimension + len(params)))
    values, gradients = np.empty(particles), np.empty_like(inputs)
    for step in range(len(losses)):
        noise = draw_noise(random, particles, dimension)
        positions, scales = reparameterise(moments, units, noise)
        for row in range(particles):
            for i in range(inputs.shape[1]):
                inputs[row, i] = positions[row, i] if i < dimension else params[i - dimension]
        density(particles, values.ctypes.data, inputs.ctypes.data, gradients.ctypes.data, memory[0], memory[1])
        losses[step], in_moments = loss_and_gradient(units, noise, scales, values, gradients[:, :dimension])
        if not math.isfinite(losses[step] + gradients.sum()):
            return step
        for i in range(len(point)):
            gradient = in_moments.flat[i] if i < 2 * dimension else -gradients[:, i - dimension].mean()
            point[i] = _adam_update(point[i], gradient, adam[i])
    return len(losses)


def adam_steps_on_threads(
    density: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    random: np.random.Generator,
    particles: int,
    units: np.ndarray,
    point: np.ndarray,
    adam: np.ndarray,
    losses: np.ndarray,
) -> int:
    """The same from Python, for a density that is costly enough to share among threads."""
    dimension = len(units)
    moments, params = point[: 2 * dimension].reshape(2, dimension), point[2 * dimension :]
    for step in range(len(losses)):
        noise = draw_noise(random, particles, dimension)
        with np.errstate(all="ignore"):
            positions, scales = reparameterise(moments, units, noise)
            values, gradients = density(np.hstack([positions, np.tile(params, (particles, 1))]))
            of_all = np.concatenate([moments, -gradients[:, dimension:].mean(0)], None)
        in_positions = np.ascontiguousarray(gradients[:, :dimension])
        losses[step] = _adam_step(units, noise, scales, values, in_positions, of_all, point, adam)
        if math.isnan(losses[step]):
            return step
    return len(losses)


def adam_steps_by_autograd(
    density: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    random: np.random.Generator,
    particles: int,
    units: np.ndarray,
    adam: FlatAdam,
    losses: np.ndarray,
) -> bool:
    """The same for a density that reads the tensors after the moments, and leaves their gradients in them.

    It says whether it stopped at a density that is not finite. It also stops if a tensor gets no gradient.
    """
    _, *tensors = adam.tensors
    moments, weights = adam.point[: 2 * len(units)].reshape(2, len(units)), adam.point[2 * len(units) :]
    for step in range(len(losses)):
        noise = draw_noise(random, particles, len(units))
        positions, scales = reparameterise(moments, units, noise)
        for tensor in tensors:
            tensor.grad = None
        values, gradients = density(positions)
        of_weights = [tensor.grad.numpy() for tensor in tensors if tensor.grad is not None]
        if len(of_weights) < len(tensors):
            return False
        # A module may change its own weights, and rounds them to its own precision.
        arrays = [tensor.detach().numpy() for tensor in tensors]
        np.concatenate([np.empty(0), *arrays], None, weights)
        of_all = np.concatenate([moments, *of_weights], None)
        losses[step] = _adam_step(units, noise, scales, values, gradients, of_all, adam.point, adam.records)
        if math.isnan(losses[step]):
            return True
        adam.steps, start = adam.steps + 1, 0
        for array in arrays:
            array[...] = weights[start : (start := start + array.size)].reshape(array.shape)
    return False


@on_arrays
def _adam_step(
    units: np.ndarray,
    noise: np.ndarray,
    scales: np.ndarray,
    values: np.ndarray,
    gradients: np.ndarray,
    of_point: np.ndarray,
    point: np.ndarray,
    adam: np.ndarray,
) -> float:
    """The loss, or NaN if no step can be taken. It fills in the moments' part of `of_point`."""
    loss, in_moments = loss_and_gradient(units, noise, scales, values, gradients)
    for i in range(in_moments.size):
        of_point[i] = in_moments.flat[i]
    if not math.isfinite(loss + of_point.sum()):
        return math.nan
    for i in range(len(point)):
        point[i] = _adam_update(point[i], of_point[i], adam[i])
    return loss


@register_jitable
def _adam_update(value: float, gradient: float, a: np.record) -> float:
    gradient += a.coupled_decay * value
    a.exp_avg += (1 - a.beta1) * (gradient - a.exp_avg)
    a.exp_avg_sq += (1 - a.beta2) * (gradient * gradient - a.exp_avg_sq)
    a.max_exp_avg_sq = max(a.max_exp_avg_sq, a.exp_avg_sq) if a.amsgrad else a.exp_avg_sq
    a.beta1_power *= a.beta1
    a.beta2_power *= a.beta2
    spread = math.sqrt(a.max_exp_avg_sq / (1 - a.beta2_power)) + a.eps
    return value * (1 - a.lr * a.decoupled_decay) - a.lr * a.exp_avg / ((1 - a.beta1_power) * spread)


class LightAdam(torch.optim.Adam):
    """Making one of torch's optimisers imports its compiler, which takes longer than a small fit."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)


def _is_plain_adam(optim: torch.optim.Optimizer) -> bool:
    """Subclasses and hooks may do anything at a step, so they get real ones."""
    return (
        type(optim) in (torch.optim.Adam, torch.optim.AdamW, LightAdam)
        and not (optim._optimizer_step_pre_hooks or optim._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
        and not any(group["maximize"] or group["differentiable"] for group in optim.param_groups)
    )


def _is_decoupled(optim: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    return bool(group.get("decoupled_weight_decay")) or isinstance(optim, torch.optim.AdamW)


def take_step(optim: Any) -> None:
    """`optim.step()`. Adam's goes straight to torch's fused kernel, since what surrounds that takes far longer.

    A scheduler replaces `step` in order to see it called.
    """
    moved = (x for group in optim.param_groups for x in group["params"] if x.grad is not None)
    if not _is_plain_adam(optim) or "step" in vars(optim) or not all(_can_be_fused(x, optim) for x in moved):
        optim.step()
        return
    for group in optim.param_groups:
        # The tensors, their gradients, the three averages and the counts of steps.
        lists: list[list[Tensor]] = [[] for _ in range(6)]
        optim._init_group(group, *lists)
        if lists[0]:
            kernel: Any = torch._fused_adamw_ if _is_decoupled(optim, group) else torch._fused_adam_
            settings = {name: float(group[name]) for name in ("lr", "weight_decay", "eps")}
            beta1, beta2 = map(float, group["betas"])
            for count in lists[-1]:
                count.numpy()[...] += 1
            with torch.no_grad():
                kernel(*lists, **settings, beta1=beta1, beta2=beta2, amsgrad=group["amsgrad"], maximize=False)


def _can_be_fused(tensor: Any, optim: torch.optim.Optimizer) -> bool:
    """The kernel reads the tensor, its gradient and its state as flat memory of one length."""
    average = optim.state[tensor].get("exp_avg", tensor)
    is_plain = tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and not tensor.grad.is_sparse
    return is_plain and average.shape == tensor.shape and all(x.is_contiguous() for x in (tensor, tensor.grad, average))


class FlatAdam:
    """The tensors end to end in `point`, and a record for each element. Those that Adam does not move have lr 0."""

    def __init__(self, optim: torch.optim.Optimizer, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.point = tensors, flatten(tensors)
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
            decays = (0, group["weight_decay"]) if _is_decoupled(optim, group) else (group["weight_decay"], 0)
            settings = (group["lr"], beta1, beta2, beta1**step, beta2**step, group["eps"], *decays, group["amsgrad"])
            for name, value in zip(_SETTINGS, settings, strict=True):
                self.records[name][part] = float(value)
            for name in state.keys() & _STATE:
                self.records[name][part] = state[name].numpy().ravel()

    @staticmethod
    def suits(optim: torch.optim.Optimizer, tensors: Sequence[Tensor], *other_types: torch.dtype) -> bool:
        return _is_plain_adam(optim) and all(x.dtype in (torch.float64, *other_types) and x.is_cpu for x in tensors)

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
