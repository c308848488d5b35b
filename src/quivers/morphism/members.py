"""Which attribute of a morphism holds each `param` and module of its program.

The attributes are the truth, as in any `nn.Module`. The objects that the program declared only tell them apart.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from quivers.errors import CheckError
from quivers.model.arrows import Arrow


def free_attribute(module: Module, name: str) -> str:
    """Torch reads a dot as a path into a submodule, and assigning a parameter removes a plain attribute of its name."""
    attribute = name.replace(".", "_")
    while attribute in (*vars(module), *module._parameters, *module._modules):
        attribute += "_"
    return attribute


def tensor_at(module: Module, attribute: str) -> Tensor:
    """A parameter, or whatever has taken its place. A param may well be called `half`, which `getattr` would miss."""
    tensor = module._parameters[attribute] if attribute in module._parameters else getattr(module, attribute, None)
    if not isinstance(tensor, Tensor):
        raise CheckError(f"The program reads the param `{attribute}`, which has been removed from its morphism.")
    return tensor


def holder_at(module: Module, attribute: str) -> Tensor | Module:
    """What another module must share to have the same value there, now and after training."""
    if parametrize.is_parametrized(module, attribute):
        return module.get_submodule(f"parametrizations.{attribute}")
    if attribute in vars(module):
        hint = "Compose the programs first, or use `torch.nn.utils.parametrize`."
        raise CheckError(f"`{attribute}` is no longer a parameter or a buffer, so it cannot be shared.", hint=hint)
    return tensor_at(module, attribute)


def share(module: Module, attribute: str, holder: Tensor | Module) -> None:
    """Put what `holder_at` gave in the place of a parameter."""
    if isinstance(holder, Module):
        # Registering the parametrizations themselves would initialise their tensor a second time.
        parametrize.register_parametrization(module, attribute, torch.nn.Identity())
        module.get_submodule("parametrizations").register_module(attribute, holder)
    elif isinstance(holder, torch.nn.Parameter):
        module._parameters[attribute] = holder
    else:
        del module._parameters[attribute]
        module.register_buffer(attribute, holder)


def is_plain(module: Module, attribute: str) -> bool:
    """Whether setting its `grad` from NumPy does all that autograd would. Torch has no public list of hooks."""
    tensor = module._parameters.get(attribute)
    return (
        tensor is not None
        and tensor.is_leaf
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.float64)
        and not (tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    )


def with_functions(arrow: Arrow, replacements: Mapping[int, Any]) -> Arrow:
    """A copy that calls other functions, given by the `id` of those that they replace. It shares all the rest."""
    shared: list[Any] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not (callable(value) or isinstance(value, Tensor)):
                return None
            shared.append(replacements.get(id(value), value))
            return len(shared) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    Writer(written := io.BytesIO()).dump(arrow)
    return Reader(io.BytesIO(written.getvalue())).load()
