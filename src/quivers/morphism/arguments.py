"""What Python callers pass to a morphism: its input `x`, values for its latents, and tensors that need gradients.

Alignment works in NumPy: it stacks, joins, reorders and pads. So that gradients reach the caller's tensors, it is run
again with a serial number in place of each element, and where the numbers land is an index into those tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from quivers import ir
from quivers.data import Dataset, Need
from quivers.data.containers import keys_of, match_keys
from quivers.data.dataset import names_read
from quivers.errors import DataError, nearest
from quivers.model.arrows import Arrow, input_keys
from quivers.model.builder import spelt_size
from quivers.model.model import Site
from quivers.model.values import spell
from quivers.morphism.binding import Binding
from quivers.torch_state import CPU, in_float64, untransformed

_NESTING = (Tensor, Mapping, list, tuple)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those within dicts, lists and tuples, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _NESTING):
        parts = value.values() if isinstance(value, Mapping) else value
        if any(issubclass(kind, _NESTING) for kind in set(map(type, parts))):
            for part in parts:
                yield from tensors_in(part)


def bind_traced(
    needs: Sequence[Need], data: Any, bind: Callable[[Any], Binding], align: Callable[[Any], Dataset]
) -> Binding:
    """A binding that reads the caller's own tensors, where they need gradients or a transform wraps them."""
    tensors = list(tensors_in(data))
    are_differentiated = [x.requires_grad or unpack_dual(x).tangent is not None for x in tensors]
    # For each member of a `vmap`: its binding, the numbers of the traced tensors, and the keys that they reach.
    members: list[tuple[Binding, list[int], list[str]]] = []

    def bind_member(*plain: Tensor) -> list[Tensor]:
        member = _with_tensors(data, iter(plain))
        binding = bind(member)
        live = [n for n, x in enumerate(plain) if are_differentiated[n] or x is not tensors[n]]
        are_numbers = _read_as_numbers(needs, member) if live else []
        traced = [n for n in live if are_numbers[n]]
        origins = _origins(member, traced, binding.dataset, align) if traced else {}
        members.append((binding, traced, [*origins]))
        first, _, keys = members[0]
        if binding.instance is not first.instance or keys != [*origins]:
            raise DataError("Under `vmap`, all members must have equally many groups and missing values.")
        shared = first.evaluator.data
        values = (shared[key] if x.equal(shared[key]) else x for key, x in binding.evaluator.data.items())
        return [*origins.values(), *values] if live else []

    outputs = untransformed(bind_member, *tensors)
    binding, traced, keys = members[0]
    if not outputs:
        return binding
    values = dict(zip(binding.evaluator.data, outputs[len(keys) :], strict=True))
    if traced:
        flat = torch.cat([in_float64(tensors[n], binding.device).reshape(-1) for n in traced])
        for key, places in zip(keys, outputs, strict=False):
            taken = flat.index_select(0, places.to(binding.device).clamp(min=0).reshape(-1))
            values[key] = torch.where(binding.laid_out(key, places) < 0, values[key], binding.laid_out(key, taken))
    return binding.with_constants(values)


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """The same, with these in the places of its own."""
    if isinstance(value, Tensor):
        return next(tensors)
    if next(tensors_in(value), None) is None:
        return value
    if isinstance(value, Mapping):
        return {key: _with_tensors(part, tensors) for key, part in value.items()}
    return [_with_tensors(part, tensors) for part in value]


def _read_as_numbers(needs: Sequence[Need], data: Any) -> list[bool]:
    """For each tensor in the data, whether the program reads it as real numbers and never as labels."""
    labels = names_read([need for need in needs if need.indexes or need.groups or need.categories or need.mentions])
    keys = {key for name, key in match_keys(names_read(needs), keys_of(data)).items() if name not in labels}
    return [key in keys and x.is_floating_point() for key, value in data.items() for x in tensors_in(value)]


def _origins(data: Any, traced: Sequence[int], dataset: Dataset, align: Callable[[Any], Dataset]) -> dict[str, Tensor]:
    """Where each aligned value lies in the `traced` tensors of the data, laid end to end, or −1 if in none."""
    tensors, given, start = list(tensors_in(data)), [], 1
    for number in traced:
        values = in_float64(tensors[number], CPU).numpy(force=True)
        serials = np.arange(start, start + values.size, dtype=np.float64).reshape(values.shape)
        # The opposite sign makes each differ from the value that it replaces.
        tensors[number] = torch.from_numpy(np.where(np.isnan(values), np.nan, np.copysign(serials, -values)))
        given.append(values.ravel())
        start += values.size
    flat, found = np.concatenate([*given, [np.nan]]), {}
    for key, serials in align(_with_tensors(data, iter(tensors))).values.items():
        values = dataset.values[key]
        is_traced = (serials != values) & ~np.isnan(values)
        places = np.where(is_traced, np.abs(serials) - 1, -1).astype(np.int64)
        if (flat.take(places, mode="clip") != values)[is_traced].any():
            raise DataError(f"`{key}` is converted as it is read, so it has no gradient.", hint="Detach it.")
        if is_traced.any():
            found[key] = torch.from_numpy(places)
    return found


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
            is_column = bool(axes) and shape[-1:] == (1,) and (sizes.get(axes[-1]) or spelt_size(axes[-1])) != 1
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
