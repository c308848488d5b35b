"""The `nn.Module` that a program compiles to."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quivers.backends.torch import to_sorted
from quivers.data import CacheKey, Dataset, Label, align
from quivers.data.containers import keys_of
from quivers.errors import CheckError, DataError
from quivers.ir import Array
from quivers.model.arrows import Arrow, Composition, Identity, Product, Space
from quivers.morphism import state
from quivers.morphism.arguments import Inputs, as_float64, bind_traced, flat_batch, latent_values, tensors_in
from quivers.morphism.binding import Binding, bind_dataset
from quivers.morphism.data_checks import (
    refuse_only_first_rows,
    refuse_sampled_data,
    refuse_unclear_indices,
    refuse_unclear_labels,
)
from quivers.morphism.simulate import simulate
from quivers.morphism.state import ProgramModule, initialise
from quivers.torch_state import CPU, chosen_device, uncompiled, untransformed, working_device

Labels = Mapping[str, tuple[Label, ...]]


class Morphism(ProgramModule):
    """A probabilistic program from `domain` to `codomain`. Its parameters are its `param`s and its functions'."""

    _DERIVED = (*ProgramModule._DERIVED, "_latest", "trained_on")

    def _start_from(self, arrow: Arrow, called: dict[str, Any]) -> None:
        super()._start_from(arrow, called)
        self._latest: tuple[object, CacheKey, Binding] | None = None
        # The data that SVI last trained its parameters on.
        self.trained_on: Binding | None = None

    def __rshift__(self, other: Morphism) -> Morphism:
        return self._combined(Composition, other) if isinstance(other, Morphism) else NotImplemented

    def __matmul__(self, other: Morphism) -> Morphism:
        return self._combined(Product, other) if isinstance(other, Morphism) else NotImplemented

    def _combined(self, combine: Callable[[Arrow, Arrow], Arrow], other: Morphism) -> Morphism:
        """It shares the params and modules that the two hold now."""
        holders: dict[int, Tensor | torch.nn.Module] = {}
        for part in (self, other):
            for param in part.outline.params:
                holder = state.holder_at(part, part._attributes[name := param.value.node.attr])
                if holders.setdefault(id(param.declared), holder) is not holder:
                    message = f"Both programs read the param `{name}`, but they hold different tensors for it."
                    raise CheckError(message, param.span, "Give both the same tensor, or `copy.deepcopy` one program.")
        whole = Morphism(combine(self.arrow, other.arrow))
        for param in whole.outline.params:
            state.share(whole, whole._attributes[param.value.node.attr], holders[id(param.declared)])
        return whole

    @uncompiled
    def log_joint(self, x: Any, values: Any) -> Tensor:
        """The log density of the latents and data in `values`, with indices summed out and constants included.

        Leading dimensions of the latents, and one of `x`, are a batch.
        """
        names = {site.name for site in self.outline.latents} - self.survey.needs.keys()
        data = (
            {key: value for key, value in values.items() if key not in names} if isinstance(values, Mapping) else values
        )
        inputs = Inputs(self.arrow, x, data)
        binding = self._bind_traced(inputs.data, latents=values)
        latents, batch = latent_values(binding.model.latents, values, inputs.batch_shape)
        binding = self._for_call(binding, inputs, batch)
        variables = {site.name: to_sorted(value.to(binding.device), site.value.axes) for site, value in latents.items()}
        [density] = binding.evaluator.run([binding.log_joint], binding.params() | variables)
        return density.expand(math.prod(batch)).reshape(batch).clone()

    def rsample(self, x: Any = None, sample_shape: Sequence[int] = (), observations: Any = None) -> Any:
        """The returned value, drawn forward, with shape (*sample_shape, *batch, *axes). Several give a tuple."""
        values = self._forward(x, sample_shape, observations, lambda binding: dict(enumerate(binding.model.returned)))
        return values[0] if len(values) == 1 else tuple(values.values())

    forward = rsample

    def simulate(self, x: Any = None, sample_shape: Sequence[int] = (), observations: Any = None) -> dict[str, Tensor]:
        """Like `rsample`, but gives every site and `let` by name."""
        return self._forward(x, sample_shape, observations, lambda binding: binding.model.named)

    @uncompiled
    def _forward(self, x: Any, sample_shape: Sequence[int] | int, observations: Any, wanted: Any) -> dict[Any, Tensor]:
        inputs = Inputs(self.arrow, x, observations)
        batch = (*([sample_shape] if isinstance(sample_shape, int) else sample_shape), *inputs.batch_shape)
        if not all(isinstance(size, int) and size > 0 for size in batch):
            raise DataError(f"`sample_shape` must hold positive whole numbers, not {sample_shape!r}.")
        binding = self._for_call(self._bind_traced(inputs.data, simulating=True), inputs, batch)
        count = math.prod(batch)
        variables = simulate(binding, count)
        binding.check([each for each in binding.model.requirements if each.holds.free], inputs.data, variables)
        arrays: dict[Any, Array] = wanted(binding)
        values = binding.evaluator.arrays(list(arrays.values()), variables)
        full = (value.expand(count, *value.shape[1:]).reshape((*batch, *value.shape[1:])).clone() for value in values)
        return dict(zip(arrays, full, strict=True))

    @uncompiled
    def bind(
        self,
        x: Any,
        observations: Any,
        *,
        remember: bool = False,
        simulating: bool = False,
        guide_labels: Labels | None = None,
    ) -> Binding:
        """The program on checked copies of one set of data, as inference needs it.

        It runs modules in evaluation mode. `remember` is for a training loop: modules keep their own mode, and the same
        binding is given again until the data change, at the price of one more copy. `guide_labels` are those that a
        guide was trained on.
        """
        inputs = Inputs(self.arrow, x, observations)
        if inputs.batches:
            key, batch = next(iter(inputs.batches.items()))
            message = f"`{key}` has shape {tuple(batch.shape)}, which is a batch for the domain `{self.domain}`."
            raise DataError(message, hint="SVI and NUTS fit one input at a time.")
        device, labels = self._device(inputs.data), guide_labels or {}
        binding = self._bind(inputs.data, {}, device, simulating, remember, not simulating, labels)
        if remember and not simulating and (self._attributes or self._called) and self.trained_on is not binding:
            self.trained_on = binding
        if not (remember or simulating):
            refuse_unclear_labels(binding)
        self._size_params(binding)
        return binding if remember else binding.in_mode("evaluation")

    def size_params(self, observations: Any) -> None:
        """Give the `param`s that take their size or first value from data those of these data."""
        data = Inputs(self.arrow, None, observations).data
        self._size_params(self._bind(data, {}, self._device(data), remember=False))

    def _size_params(self, binding: Binding) -> None:
        for param in binding.model.params:
            if self._attributes[param.value.node.attr] in self._parameters and not param.tensor.numel():
                untransformed(functools.partial(initialise, param, binding.evaluator))
        if self.outline.params and binding.model.constants and not self._constants:
            untransformed(lambda: setattr(self, "_constants", binding.learnt_constants()))
        for param in (param for param in self.outline.params if not param.labels):
            param.labels.update(
                binding.dataset.labels_on([axis.name for axis in param.value.axes], self.survey.needs.values())
            )

    def _bind(
        self,
        data: Any,
        sizes: dict[str, int],
        device: torch.device,
        simulating: bool = False,
        remember: bool = True,
        fitting: bool = False,
        guide_labels: Labels | None = None,
    ) -> Binding:
        latest, conditions = self._latest, (simulating, sizes, device, self.has_plain_params, self._constants)
        if latest and latest[0] == conditions and latest[1].matches(data):
            coordinates = latest[2].dataset.levels | latest[2].dataset.coordinates
            known = (*(param.labels for param in self.outline.params), guide_labels or {})
            if all(coordinates.get(name, own) == own for labels in known for name, own in labels.items()):
                return latest[2]
        if fitting:
            refuse_sampled_data(self.outline, data)
        dataset = self._aligned(data, simulating, guide_labels)
        dataset.sizes, dataset.constants = sizes | dataset.sizes, self._constants
        with torch.inference_mode(False):  # It may be trained with later.
            binding = bind_dataset(self, dataset, device, simulating, checked=False).in_mode("training")
            refuse_unclear_indices(binding)
            binding.check_data(data)
            if fitting:
                refuse_only_first_rows(binding)
        if remember:
            self._latest = conditions, CacheKey(list(self.survey.needs.values()), data, dataset.consulted), binding
        return binding

    def _aligned(self, data: Any, simulating: bool, guide_labels: Labels | None = None) -> Dataset:
        """An axis has one list of labels, so whatever was trained on them decides their order."""
        objects, needs = dict(self.survey.objects), dict(self.survey.needs)
        trained = {f"The param `{param.value.node.attr}`": param.labels for param in self.outline.params}
        for owner, known in (trained | {"The guide": guide_labels or {}}).items():
            for name, labels in known.items():
                if name in needs:
                    needs[name] = replace(needs[name], levels=labels)
                elif not objects[name].labels:
                    objects[name] = replace(objects[name], size=len(labels), labels=labels, labelled_by=owner)
                elif objects[name].labels != labels:
                    raise DataError(f"{owner} was trained on other labels of `{name}` than the rest of the program.")
        return align(list(needs.values()), objects, data, simulating=simulating)

    def _bind_traced(self, data: Any, simulating: bool = False, latents: Any = None) -> Binding:
        sizes, device = self._sizes_from(latents), self._device(data, latents)
        bind = functools.partial(self._bind, sizes=sizes, device=device, simulating=simulating)
        aligned = functools.partial(self._aligned, simulating=simulating)
        binding = bind_traced(list(self.survey.needs.values()), data, bind, aligned)
        self._size_params(binding)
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
        tensors = (*tensors_in(sources), *tensors_in(self._parameters))
        devices = (working_device(tensor.device) for tensor in tensors if not tensor.is_cpu)
        return chosen_device.get() or next((device for device in devices if device != CPU), CPU)

    def _for_call(self, binding: Binding, inputs: Inputs, batch: tuple[int, ...]) -> Binding:
        """With modules in their own mode, and whole batches of inputs in place of their first state."""
        batches = {}
        for key, x in inputs.batches.items():
            if key in binding.dataset.levels or key in binding.dataset.indexes:
                raise DataError(f"`{key}` is an index, so it cannot be a batch.", hint="Pass one input at a time.")
            batches[key] = binding.laid_out(key, flat_batch(x, batch, x.ndim - 1))
        binding = binding.with_constants(batches).in_mode("call")
        if batches:
            binding.check_data(inputs.data)
        return binding


def identity(space: Space) -> Morphism:
    """The morphism that returns its input, on a `domain` or a `codomain`."""
    return Morphism(Identity(space))
