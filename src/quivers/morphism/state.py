"""The `nn.Module` that holds a program's params and modules, and what has been compiled from the program.

The attributes are the truth, as in any `nn.Module`. The objects that the program declared only tell them apart.
"""

from __future__ import annotations

import copy
import functools
import io
import pickle
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.errors import CheckError, DataError
from quivers.ir import Array, graph
from quivers.model.arrows import Arrow, build_model, survey_of
from quivers.model.builder import Builder
from quivers.model.model import Param
from quivers.model.shapes import Shapes, Survey
from quivers.model.target import Passes, Target
from quivers.torch_private import has_hooks
from quivers.torch_state import untransformed

T = TypeVar("T")
_KEPT_SHAPES = 32


class Instance:
    """A program at one set of shapes, with everything that has been derived or compiled for them."""

    def __init__(self, arrow: Arrow, survey: Survey, look_up: Callable[[Param], Tensor], shapes: Shapes) -> None:
        builder = Builder(survey, shapes)
        build_model(arrow, builder)
        self.model = builder.model
        self.model.params = [replace(param, look_up=look_up) for param in self.model.params]
        absent = {key for key, gaps in shapes.gaps if gaps is None}
        self.data_axes = {key: builder.axes(axes) for key, axes in shapes.axes if key not in absent}
        self.has_host_calls = bool(builder.functions)
        self._cache: dict[Hashable, Any] = {(): Target.of(self.model)}

    def target(self, passes: Passes) -> Target:
        """The model after these passes. Lists of passes that start alike share that work."""
        return self.cached(passes, lambda: self.target(passes[:-1]).then(passes[-1]))

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make something once for all data of these shapes. Threads that race all get the first result."""
        if key not in self._cache:
            self._cache.setdefault(key, make())
        return self._cache[key]


class ProgramModule(Module):
    """The state of a morphism: its params and modules, and its program at each recent set of shapes."""

    # What a copy works out again.
    _DERIVED: ClassVar[tuple[str, ...]] = ("survey", "outline", "_arrow", "_called", "_instances")

    def __init__(self, arrow: Arrow, surveyed: Builder | None = None) -> None:
        super().__init__()
        self._declared, self.domain, self.codomain = arrow, arrow.domain, arrow.codomain
        # The attribute that holds each param, and the module that each attribute held at first.
        self._attributes: dict[str, str] = {}
        self._declared_modules: dict[str, torch.nn.Module] = {}
        # The knots and centres of the first data that the params met.
        self._constants: tuple[tuple[int, float], ...] = ()
        builder = self._survey(surveyed)
        for param in self.outline.params:
            name = param.value.node.attr
            self._attributes[name] = attribute = free_attribute(self, name)
            if param.state.tensor is None:
                param.state.tensor = torch.nn.Parameter(torch.empty(0, dtype=torch.float64))
            # Not `register_parameter`: a program may well call a param `train`.
            self._parameters[attribute] = param.declared
        for function, name in builder.functions.items():
            if isinstance(function, torch.nn.Module):
                attribute = free_attribute(self, builder.unique(name))
                self._modules[attribute] = self._declared_modules[attribute] = self._called[attribute] = function
        for param in self.outline.params:
            nodes = graph.walk([param.initial, param.value.node])
            is_sized = all(self.survey.objects[axis.name].size for node in nodes for axis in node.axes)
            if is_sized and not param.declared.numel() and not any(node.op == "data" for node in nodes):
                initialise(param, Evaluator())

    def _survey(self, surveyed: Builder | None = None) -> Builder:
        builder = surveyed or survey_of(self._declared)
        self.survey, self.outline = builder.survey, builder.model
        self._start_from(self._declared, dict(self._declared_modules))
        return builder

    def _start_from(self, arrow: Arrow, called: dict[str, Any]) -> None:
        self._instances = functools.lru_cache(_KEPT_SHAPES)(
            functools.partial(Instance, arrow, self.survey, self._param)
        )
        self._arrow, self._called = arrow, called

    @property
    def arrow(self) -> Arrow:
        """The program, calling the modules that the morphism holds now."""
        self._notice_new_modules()
        return self._arrow

    def instance(self, shapes: Shapes) -> Instance:
        self._notice_new_modules()
        return self._instances(shapes)

    def _notice_new_modules(self) -> None:
        """Another module may give another shape, so everything is built again."""
        if any(self._modules.get(name) is not module for name, module in self._called.items()):
            called = {name: self._modules.get(name) for name in self._called}
            for name in (name for name, module in called.items() if module is None):
                raise CheckError(f"The program calls `{name}`, which has been removed from its morphism.")
            replacements = {id(module): called[name] for name, module in self._declared_modules.items()}
            untransformed(lambda: self._start_from(with_functions(self._declared, replacements), called))

    def param(self, name: str) -> Tensor:
        """The tensor that the program reads for a `param`, by its name in results."""
        return tensor_at(self, self._attributes[name])

    def _param(self, param: Param) -> Tensor:
        name, shape = param.value.node.attr, ir.shape(param.value.axes)
        tensor = self.param(name)
        is_unsized = not tensor.numel() and isinstance(tensor, torch.nn.Parameter)
        if tensor.shape != shape and not is_unsized:
            hint = None if tensor.numel() else "Call `size_params(data)` before you replace or parametrize it."
            message = f"The param `{name}` has shape {tuple(tensor.shape)}, but these data need {shape}."
            raise DataError(message, param.span, hint)
        return tensor

    @property
    def has_plain_params(self) -> bool:
        """Whether native code can train them, which passes by autograd, and so by hooks and parametrizations."""
        return all(is_plain(self, attribute) for attribute in self._attributes.values())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self._DERIVED}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """`parametrize` makes a subclass, which would otherwise copy the compiled code."""
        memo[id(self)] = other = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(ProgramModule.__getstate__(self), memo))
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._survey()
        # Torch sends tensors to another process as shared memory, where one fit would train another's weights.
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.is_cpu and tensor.is_shared():
                tensor.data = tensor.data.clone()

    def extra_repr(self) -> str:
        return self.arrow.signature

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        save_labels({param.value.node.attr: dict(param.labels) for param in self.outline.params}, destination, prefix)
        getattr(destination, "_metadata", {}).setdefault(prefix[:-1], {})["constants"] = self._constants

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *others: Any) -> None:
        size_from_state(self, state_dict, prefix)
        self._constants = metadata.get("constants", self._constants)
        for param in self.outline.params:
            param.labels.update(metadata.get("labels", {}).get(param.value.node.attr, {}))
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)


def save_labels(labels: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Beside the module's version, so that the keys of the `state_dict` stay those of its tensors."""
    getattr(state_dict, "_metadata", {}).setdefault(prefix[:-1], {})["labels"] = labels


def size_from_state(module: torch.nn.Module, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Give the tensors that data have yet to size the shapes of those about to be loaded."""
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if not tensor.numel() and prefix + name in state_dict:
            tensor.data = tensor.new_empty(state_dict[prefix + name].shape)


def initialise(param: Param, evaluator: Evaluator) -> None:
    """Size the tensor in place, because an optimiser may already hold it."""
    tensor, initial = param.tensor, evaluator.array(Array(param.initial, param.value.axes))[0]
    tensor.data = initial.to(tensor.dtype).to(tensor.device).contiguous().clone()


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
        and not has_hooks(tensor)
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
