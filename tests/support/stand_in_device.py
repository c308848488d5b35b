"""A device that computes on the CPU, but is as strict as a GPU: its tensors mix with no others, and are not arrays.

Importing this registers it with torch for good, so it needs a process of its own.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE, aten = torch.device("standin", 0), torch.ops.aten
# These take indices, or a source, from the CPU.
MAY_MIX = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten.index_put.default}


def _each(change, x):
    return type(x)(_each(change, item) for item in x) if isinstance(x, list | tuple) else change(x)


def _wrapped(x):
    return OnDevice(x) if isinstance(x, torch.Tensor) else x


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        self = cls._make_wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype, device=DEVICE)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        def plain(x):
            if isinstance(x, OnDevice):
                return x.held
            if isinstance(x, torch.Tensor) and x.ndim and function not in MAY_MIX:
                raise RuntimeError(f"Expected all tensors to be on the same device in {function}")
            return torch.device("cpu") if isinstance(x, torch.device) else x

        kwargs = kwargs or {}
        if function in MAY_MIX and function is not aten.copy_.default and not isinstance(args[0], OnDevice):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        result = function(*_each(plain, args), **{key: _each(plain, x) for key, x in kwargs.items()})
        if function._schema.is_mutable:
            return return_and_correct_aliasing(function, args, kwargs, _each(_wrapped, result))
        return result if kwargs.get("device") == torch.device("cpu") else _each(_wrapped, result)

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert standin:0 device type tensor to numpy")
        return self.held.clone().numpy()

    def tolist(self):
        return self.held.tolist()


def _factory(function):
    return lambda *args, **kwargs: OnDevice(function(*args, **kwargs | {"device": torch.device("cpu")}))


def _copy(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


_library = torch.library.Library("aten", "IMPL")
for _function in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.arange.default,
                  aten.arange.start, aten.arange.start_step):  # fmt: skip
    _library.impl(_function, _factory(_function), "PrivateUse1")
_library.impl("_copy_from", _copy, "PrivateUse1")
