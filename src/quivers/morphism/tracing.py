"""Follow the caller's tensors through alignment, so that gradients reach them wherever they were given.

Alignment works in NumPy: it stacks, joins, reorders and pads. So it is run again with a serial number in place of each
element, and where the numbers land is an index into the caller's own tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from quivers.data import Dataset, Need
from quivers.data.containers import keys_of, match_keys
from quivers.data.dataset import names_read
from quivers.errors import DataError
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
