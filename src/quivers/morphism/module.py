"""The `nn.Module` that a program compiles to."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch_lowering import Evaluator, to_sorted
from quivers.data import Snapshot, align
from quivers.data.keys import keys_of
from quivers.errors import DataError
from quivers.ir import Array, graph
from quivers.model.arrows import Arrow, Composition, Identity, Product, Space, build_model
from quivers.model.builder import Builder
from quivers.model.marginal import Marginal
from quivers.model.sites import Param
from quivers.morphism.arguments import Inputs, as_float64, flat_batch, latent_values
from quivers.morphism.binding import Binding
from quivers.morphism.idle_data import refuse_only_first_rows, refuse_sampled_data
from quivers.morphism.instance import Instance
from quivers.morphism.simulation import simulate

_KEPT_SHAPES = 32


class Morphism(torch.nn.Module):
    """A probabilistic program from `domain` to `codomain`. Its parameters are its `param`s and its functions'."""

    def __init__(self, arrow: Arrow) -> None:
        super().__init__()
        builder = Builder()
        build_model(arrow, builder)
        Marginal(builder.model)  # for its errors
        self.arrow, self.survey, self.outline = arrow, builder.survey, builder.model
        self.domain, self.codomain = arrow.domain, arrow.codomain
        # Not `register_parameter`: a program may well call a param `train` or `domain`.
        self._parameters.update((param.value.node.attr, param.tensor) for param in builder.model.params)
        for function, name in builder.functions.items():
            if isinstance(function, torch.nn.Module):
                self._modules[builder.unique(name)] = function
        self._forget()
        for param in builder.model.params:
            nodes = graph.walk([param.initial, param.value.node])
            is_sized = all(self.survey.objects[axis.name].size for node in nodes for axis in node.axes)
            if is_sized and not any(node.op == "data" for node in nodes):
                _initialise(param, Evaluator())

    def _forget(self) -> None:
        self.instance = functools.lru_cache(_KEPT_SHAPES)(functools.partial(Instance, self.arrow, self.survey))
        self._latest: tuple[object, Snapshot, Binding] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"arrow": self.arrow, "training": self.training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Morphism.__init__(self, state["arrow"])
        self.training = state["training"]
        # Torch sends tensors to another process as shared memory, where one fit would train another's weights.
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.is_cpu and tensor.is_shared():
                tensor.data = tensor.data.clone()

    def extra_repr(self) -> str:
        return f"{self.arrow.name} : {self.domain} -> {self.codomain}"

    def __rshift__(self, other: Morphism) -> Morphism:
        return Morphism(Composition(self.arrow, other.arrow)) if isinstance(other, Morphism) else NotImplemented

    def __matmul__(self, other: Morphism) -> Morphism:
        return Morphism(Product(self.arrow, other.arrow)) if isinstance(other, Morphism) else NotImplemented

    def log_joint(self, x: Any, values: Any) -> Tensor:
        """The log density of the latents and data in `values`, with indices summed out and constants included.

        Leading dimensions of the latents, and one of `x`, are a batch.
        """
        names = {site.name for site in self.outline.latents} - self.survey.needs.keys()
        data = (
            {key: value for key, value in values.items() if key not in names} if isinstance(values, Mapping) else values
        )
        inputs = Inputs(self.arrow, x, data)
        binding = self._bind(inputs.data, latents=values)
        latents, batch = latent_values(binding.model.latents, values, inputs.batch_shape)
        binding = self._differentiable(binding, inputs, batch)
        variables = {site.name: to_sorted(value.to(binding.device), site.value.axes) for site, value in latents.items()}
        [density] = binding.evaluator.run([binding.density.log_joint], binding.params() | variables)
        return density.expand(math.prod(batch)).reshape(batch).clone()

    def rsample(self, x: Any = None, sample_shape: Sequence[int] = (), observations: Any = None) -> Any:
        """The returned value, drawn forward, with shape (*sample_shape, *batch, *axes). Several give a tuple."""
        values = self._forward(x, sample_shape, observations, lambda binding: dict(enumerate(binding.model.returned)))
        return values[0] if len(values) == 1 else tuple(values.values())

    forward = rsample

    def simulate(self, x: Any = None, sample_shape: Sequence[int] = (), observations: Any = None) -> dict[str, Tensor]:
        """Like `rsample`, but gives every site and `let` by name."""
        return self._forward(x, sample_shape, observations, lambda binding: binding.model.named)

    def _forward(self, x: Any, sample_shape: Sequence[int] | int, observations: Any, wanted: Any) -> dict[Any, Tensor]:
        inputs = Inputs(self.arrow, x, observations)
        batch = (*([sample_shape] if isinstance(sample_shape, int) else sample_shape), *inputs.batch_shape)
        if not all(isinstance(size, int) and size > 0 for size in batch):
            raise DataError(f"`sample_shape` must hold positive whole numbers, not {sample_shape!r}.")
        binding = self._differentiable(self._bind(inputs.data, simulating=True), inputs, batch)
        count = math.prod(batch)
        variables = simulate(binding, count)
        binding.check([each for each in binding.model.requirements if each.holds.free], inputs.data, variables)
        arrays: dict[Any, Array] = wanted(binding)
        values = binding.evaluator.arrays(list(arrays.values()), variables)
        full = (value.expand(count, *value.shape[1:]).reshape((*batch, *value.shape[1:])).clone() for value in values)
        return dict(zip(arrays, full, strict=True))

    def bind(self, x: Any, observations: Any, *, remember: bool = False, simulating: bool = False) -> Binding:
        """The program on checked copies of one set of data, as inference needs it.

        With `remember`, the same binding is given again until the data change, at the price of one more copy.
        """
        inputs = Inputs(self.arrow, x, observations)
        if inputs.batches:
            key, batch = next(iter(inputs.batches.items()))
            message = f"`{key}` has shape {tuple(batch.shape)}, which is a batch for the domain `{self.domain}`."
            raise DataError(message, hint="SVI and NUTS fit one input at a time.")
        return self._bind(inputs.data, simulating, remember=remember, fitting=not simulating)

    def size_params(self, observations: Any) -> None:
        """Give the `param`s that take their size or first value from data those of these data."""
        self._bind(Inputs(self.arrow, None, observations).data, remember=False)

    def _bind(
        self, data: Any, simulating: bool = False, latents: Any = None, remember: bool = True, fitting: bool = False
    ) -> Binding:
        sizes = self._sizes_from(latents)
        device = self._device(data, latents)
        latest, conditions = self._latest, (simulating, sizes, device)
        if latest and latest[0] == conditions and latest[1].matches(data):
            return latest[2]
        if fitting:
            refuse_sampled_data(self.outline, data)
        needs = list(self.survey.needs.values())
        dataset = align(needs, self.survey.objects, data, simulating=simulating)
        dataset.sizes = sizes | dataset.sizes
        binding = Binding(self, dataset, device, simulating)
        binding.check(binding.density.data_requirements, data)
        if fitting:
            refuse_only_first_rows(binding)
        for param in binding.model.params:
            _initialise(param, binding.evaluator)
        if remember:
            self._latest = conditions, Snapshot(needs, data), binding
        return binding

    def _sizes_from(self, latents: Any) -> dict[str, int]:
        """A latent's value may size an object that neither its declaration nor the data do."""
        sizes: dict[str, int] = {}
        for site in self.outline.latents if latents is not None else ():
            if site.value.axes and site.name in keys_of(latents):
                shape = as_float64(latents[site.name], site.name).shape
                sizes |= {
                    axis.name: size for axis, size in zip(site.value.axes[::-1], shape[::-1], strict=False) if size
                }
        return sizes

    def _device(self, *sources: Any) -> torch.device:
        given = (value for source in sources if isinstance(source, Mapping) for value in source.values())
        tensors = (value for value in (*given, *self._parameters.values()) if isinstance(value, Tensor))
        return next((tensor.device for tensor in tensors if not tensor.is_cpu), _CPU)

    def _differentiable(self, binding: Binding, inputs: Inputs, batch: tuple[int, ...]) -> Binding:
        """Read batches of inputs, and data that need gradients, from the caller's own tensors."""
        tensors = {key: flat_batch(x, batch, x.ndim - 1) for key, x in inputs.batches.items()}
        for key, values in binding.dataset.values.items() if isinstance(inputs.data, Mapping) else ():
            given, need = inputs.data.get(key), self.survey.needs[key]
            if key in tensors and (need.groups or need.indexes):
                raise DataError(f"`{key}` is an index, so it cannot be a batch.", hint="Pass one input at a time.")
            if isinstance(given, Tensor) and given.requires_grad and given.numel() == values.size and not need.indexes:
                tensors.setdefault(key, given)
        binding = binding.with_tensors(tensors)
        if inputs.batches:
            binding.check(binding.density.data_requirements, inputs.data)
        return binding

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        size_from_state(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others)


_CPU = torch.device("cpu")


def identity(space: Space) -> Morphism:
    """The morphism that returns its input, on a `domain` or a `codomain`."""
    return Morphism(Identity(space))


def size_from_state(module: torch.nn.Module, state_dict: Mapping[str, Any], prefix: str) -> None:
    """Give the tensors that data have yet to size the shapes of those about to be loaded."""
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if not tensor.numel() and prefix + name in state_dict:
            tensor.data = tensor.new_empty(state_dict[prefix + name].shape)


def _initialise(param: Param, evaluator: Evaluator) -> None:
    """Size the tensor in place, because an optimiser may already hold it."""
    tensor, shape = param.tensor, ir.shape(param.value.axes)
    if not tensor.numel():
        tensor.data = evaluator.array(Array(param.initial, param.value.axes))[0].contiguous().clone()
    elif tensor.shape != shape:
        name = param.value.node.attr
        raise DataError(f"The param `{name}` has shape {tuple(tensor.shape)}, but these data need {shape}.", param.span)
