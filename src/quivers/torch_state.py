"""Torch's global state: devices, its generator, and stepping outside `torch.func`, compilation and inference mode."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from quivers.errors import InferenceError
from quivers.torch_private import is_transformed
from quivers.util import require_count

P = ParamSpec("P")
T = TypeVar("T")
CPU = torch.device("cpu")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing the compiler, which takes seconds, for those who never use it."""
    disabled: list[Callable[P, T]] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call


def untransformed(function: Callable[..., Sequence[Tensor] | None], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Call `function` on plain tensors, once for each member of a `vmap`. What it returns are constants.

    A tensor that no transform wraps arrives as itself. Those that the function makes may be kept and trained with.
    """
    return _Untransformed.apply(function, *tensors)


class _Untransformed(torch.autograd.Function):
    """Torch runs a `Function`'s forward pass beneath every transform."""

    @staticmethod
    def forward(function: Callable[..., Sequence[Tensor] | None], *tensors: Tensor) -> tuple[Tensor, ...]:
        with torch.inference_mode(False), torch.no_grad():
            return tuple(function(*tensors) or ())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output)
        ctx.count = len(output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[None, ...]:
        return (None,) * ctx.count

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], function: Any, *tensors: Tensor) -> tuple[Any, Any]:
        pairs = list(zip(tensors, in_dims[1:], strict=True))
        members = [
            untransformed(function, *(x if dim is None else x.select(dim, member) for x, dim in pairs))
            for member in range(info.batch_size)
        ]
        outputs = list(zip(*members, strict=True))
        # What all members share stays unbatched, so that an index can still steer a loop.
        dims = tuple(None if all(x is each[0] for x in each) else 0 for each in outputs)
        return tuple(
            each[0] if dim is None else torch.stack(each) for each, dim in zip(outputs, dims, strict=True)
        ), dims


def is_all(mask: Tensor) -> bool:
    """`mask.all()`, over every member of a `vmap` too."""
    if not is_transformed():
        return bool(mask.all())
    found: list[bool] = []
    untransformed(lambda plain: found.append(bool(plain.all())), mask)
    return all(found)


@functools.cache
def working_device(device: torch.device) -> torch.device:
    """Densities are computed in float64, so the CPU stands in for a device without it, such as Apple's."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return CPU
    return device


def check_device(device: torch.device | str | None) -> torch.device | None:
    """With its index. It must be present, and able to compute in float64."""
    if device is None:
        return None
    hint = 'Use "cpu", or "cuda" with an NVIDIA GPU and a build of torch for CUDA.'
    try:
        present = torch.zeros(1, device=torch.device(device))
        present.item()
    except Exception as error:  # Torch raises many kinds.
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InferenceError(f"The device {str(device)!r} cannot be used: {reason}.", hint=hint) from None
    if working_device(present.device) != present.device:
        raise InferenceError(f"The device {str(device)!r} has no float64, which densities need.", hint=hint)
    return present.device


# Data that are bound within `computing_on` go to its device, wherever they were given.
chosen_device: ContextVar[torch.device | None] = ContextVar("device", default=None)


@contextmanager
def computing_on(device: torch.device | str | None) -> Iterator[None]:
    token = chosen_device.set(check_device(device))
    try:
        yield
    finally:
        chosen_device.reset(token)


def in_float64(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """It moves first, as its own device may be unable to convert it."""
    return tensor.to(device or (CPU if tensor.is_cpu else working_device(tensor.device))).to(torch.float64)


def large_empty(shape: Sequence[int], device: torch.device) -> Tensor:
    """In float64. NumPy asks for huge pages, which fill several times as quickly as those that torch gets."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape))
    return torch.empty(shape, dtype=torch.float64, device=device)


_global_generator = threading.RLock()


def seed_from_torch() -> int:
    return int(torch.randint(2**62, ()))


def seed_or_default(seed: int | None) -> int:
    if seed is None:
        return seed_from_torch()
    require_count("seed", seed, 0)
    return int(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """`torch.distributions` takes no generator, so the global one is borrowed and put back."""
    on_gpu = [device] if device.type == "cuda" else []
    with _global_generator, torch.random.fork_rng(on_gpu):
        torch.default_generator.manual_seed(seed % 2**63)
        for gpu in on_gpu:
            torch.cuda.default_generators[gpu.index].manual_seed(seed % 2**63)
        yield
