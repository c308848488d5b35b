"""Seeds, and torch's global generator on loan."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from quivers.settings import require_count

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
