"""What Python callers pass to a morphism: its input `x`, and values for its latents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.data.containers import keys_of
from quivers.errors import DataError, nearest
from quivers.model.arrows import Arrow, input_keys
from quivers.model.sites import Site
from quivers.model.values import spell
from quivers.morphism.tracing import tensors_in
from quivers.torch_state import in_float64, untransformed


class Inputs:
    """The parts of `x` that a program reads. `data` holds them for checking, with one member for each batch."""

    def __init__(self, arrow: Arrow, x: Any, observations: Any) -> None:
        self.data = observations
        self.batches: dict[str, Tensor] = {}
        self.batch_shape: tuple[int, ...] = ()
        keys = input_keys(arrow)
        if not any(keys):
            return
        self.data = {key: observations[key] for key in keys_of(observations)}
        sizes = dict(arrow.domain.sizes)
        for key, axes, value in zip(keys, arrow.domain.components, _parts(arrow, x), strict=True):
            if key is None:
                continue
            value = as_float64(value, key) if _is_list_of_tensors(value) else value
            shape = value.shape if isinstance(value, Tensor) else np.shape(value)
            # A column of shape (n, 1) is one input, unless its last axis really has one element.
            is_column = bool(axes) and shape[-1:] == (1,) and sizes.get(axes[-1]) != 1 and not axes[-1].endswith(" 1")
            if len(shape) - is_column > len(axes) and shape[0]:
                self.batches[key] = batch = as_float64(value, key)
                untransformed(partial(_require_finite, key), batch)
                value = batch[0]
            self.data[key] = value
        self.batch_shape = _broadcast({key: batch.shape[:1] for key, batch in self.batches.items()})


def _require_finite(key: str, batch: Tensor) -> None:
    if not batch.isfinite().all():
        raise DataError(f"The batch for `{key}` holds values that are missing or infinite.")


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and next(tensors_in(value), None) is not None


def _parts(arrow: Arrow, x: Any) -> list[Any]:
    """One value for each component of the domain. Those that nothing reads may be left out."""
    is_several = isinstance(x, tuple | list) and (len(arrow.inputs) > 1 or any(part is None for part in x))
    given = list(_flattened(x)) if is_several else [x]
    names = [name for name in arrow.inputs if name]
    if len(given) != len(arrow.inputs):
        read = [part for part in given if part is not None]
        given = [name and read.pop(0) for name in arrow.inputs] if len(read) == len(names) else []
    if not given or any(name and part is None for name, part in zip(arrow.inputs, given, strict=True)):
        wanted = f"a tuple ({', '.join(names)})" if len(names) > 1 else f"the value of `{names[0]}`"
        raise DataError(f"`{arrow.name}` reads its input, of type `{arrow.domain}`, so `x` must be {wanted}.")
    return given


def _flattened(x: Any) -> Iterator[Any]:
    for part in x:
        yield from _flattened(part) if isinstance(part, tuple) else [part]


def as_float64(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return in_float64(value)
    if _is_list_of_tensors(value):
        rows = [as_float64(row, name) for row in value]
        if len({row.shape for row in rows}) > 1:
            raise DataError(f"The rows of `{name}` differ in shape.")
        device = next((row.device for row in rows if not row.is_cpu), rows[0].device)
        return torch.stack([row.to(device) for row in rows])
    try:
        return torch.tensor(np.asarray(value, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise DataError(f"`{name}` cannot be read as numbers: {error}") from None


def latent_values(
    sites: Iterable[Site], values: Any, batch: tuple[int, ...]
) -> tuple[dict[Site, Tensor], tuple[int, ...]]:
    """Each latent with shape (batch, *axes), and the shape of that batch, which leading dimensions make."""
    tensors: dict[Site, Tensor] = {}
    leading = {"x": batch}
    for site in sites:
        if site.name not in keys_of(values):
            hint = nearest(site.name, map(str, keys_of(values)))
            raise DataError(f"`log_joint` needs a value for the latent `{site.name}`.", site.span, hint)
        tensors[site] = tensor = as_float64(values[site.name], site.name)
        shape = ir.shape(site.value.axes)
        leading[site.name] = tensor.shape[: max(tensor.ndim - len(shape), 0)]
        if tensor.shape != (*leading[site.name], *shape):
            wanted = f"lies on `{spell(site.value.axes)}`, of shape {shape}"
            raise DataError(f"`{site.name}` {wanted}, but its value has shape {tuple(tensor.shape)}.", site.span)
    batch = _broadcast(leading)
    return {site: flat_batch(x, batch, len(site.value.axes)) for site, x in tensors.items()}, batch


def flat_batch(x: Tensor, batch: tuple[int, ...], rank: int) -> Tensor:
    """One leading dimension for the whole batch, of length 1 if `x` is shared."""
    own = x.shape[x.ndim - rank :]
    return x[None] if x.ndim == rank else x.expand(*batch, *own).reshape(-1, *own)


def _broadcast(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{tuple(shape)} for `{name}`" for name, shape in shapes.items() if shape)
        raise DataError(f"The batch dimensions do not agree: {listed}.") from None
