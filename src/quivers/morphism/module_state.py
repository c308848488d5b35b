"""Undo what a trial call does to the user's modules, such as one that initialises itself on its first batch.

They are put back and not copied, since not every module can be copied, and a lazy layer must be sized in place.
"""

from __future__ import annotations

import functools
import gc
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from quivers.torch_private import is_wrapped

# Held while a module's mode is changed, or its state put back.
switching_modes = threading.RLock()


@contextmanager
def undone(function: Callable[..., Any]) -> Iterator[None]:
    """Put back the attributes of all that it calls, with the tensors, arrays and containers in them."""
    with switching_modes, ExitStack() as undo:
        values, seen = _callees(function), set()
        for value in values:
            if id(value) not in seen:
                seen.add(id(value))
                values += _record(value, undo)
        yield


def _callees(function: Callable[..., Any]) -> list[Any]:
    """Its modules, including those that a plain function names, or the attributes of another kind of object."""
    found, calls, seen = list[Any](), list[Any]([function]), set()
    for call in calls:
        if id(call) in seen:
            continue
        seen.add(id(call))
        if isinstance(call, Module):
            found.append(call)
        elif isinstance(call, MethodType):
            calls.append(call.__self__)
        elif isinstance(call, functools.partial):
            calls += [call.func, *filter(callable, (*call.args, *call.keywords.values()))]
        elif isinstance(call, FunctionType):
            named = [*gc.get_referents(*call.__closure__ or ()), *map(call.__globals__.get, call.__code__.co_names)]
            calls += [each for each in named if _is_followed(each, call)]
        elif not isinstance(call, type):
            found.append(getattr(call, "__dict__", None))
    return found


def _is_followed(value: Any, caller: FunctionType) -> bool:
    """A library's functions are not."""
    owner = value.__self__ if isinstance(value, MethodType) else value
    return isinstance(owner, Module) or (isinstance(value, FunctionType) and value.__globals__ is caller.__globals__)


def _record(value: Any, undo: ExitStack) -> list[Any]:
    """Note how to put one value back, and give its parts."""
    if isinstance(value, Module) and isinstance(value, LazyModuleMixin):
        return [*value.children()]
    if isinstance(value, Module):
        return [vars(value), *value.parameters(recurse=False), *value.buffers(recurse=False), *value.children()]
    if isinstance(value, dict):
        undo.callback(_restore_dict, value, dict(value))
        return [*value.values()]
    if isinstance(value, list | set | deque):
        undo.callback(_restore_items, value, [*value])
        return [*value]
    if isinstance(value, Tensor) and _is_plain(value):
        undo.callback(_restore_tensor, value, value.data, value.data.clone())
    elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
        undo.callback(np.copyto, value, value.copy())
    return [*value] if isinstance(value, tuple) else []


def _is_plain(tensor: Tensor) -> bool:
    if is_lazy(tensor) or is_wrapped(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_inference()


def _restore_dict(table: dict[Any, Any], kept: dict[Any, Any]) -> None:
    """It is never empty meanwhile, as another thread may be running the module."""
    for key in table.keys() - kept.keys():
        del table[key]
    table.update({key: value for key, value in kept.items() if key not in table or table[key] is not value})


def _restore_items(items: Any, kept: list[Any]) -> None:
    if len(items) != len(kept) or not all(map(operator.is_, items, kept)):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(kept)


def _restore_tensor(tensor: Tensor, memory: Tensor, kept: Tensor) -> None:
    """Through `data`, so that a graph that has saved the tensor stays valid."""
    if not torch.equal(memory, kept):
        memory.copy_(kept)
    if (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape):
        tensor.data = memory
