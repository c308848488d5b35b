"""Compile a target for one set of data and one backend: the one way to a log density and its gradient."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.native.chains import fuse_chains
from quivers.backends.native.expansions import vectorise_powers
from quivers.errors import InferenceError, nearest
from quivers.inference.nuts import CompiledDensity
from quivers.ir import Array, graph
from quivers.ir.functions import where
from quivers.ir.gradient import gradient
from quivers.ir.reduce_data import find_mergers
from quivers.model.passes import (
    UNCONSTRAINED,
    AssumeValues,
    MergeRows,
    fix_params,
    fixed_name,
    hoist,
    reduce_data,
    simplify,
    split_indicators,
)
from quivers.model.target import Passes, Target
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables, split
from quivers.util import cached_property

BACKENDS = ("auto", "native", "torch")
_TORCH_WORK_AT_ONCE = 3e7

Params = Mapping[Array, Tensor]


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise InferenceError(
            f"`backend` must be one of {BACKENDS}, not {backend!r}.", hint=nearest(str(backend), BACKENDS)
        )
    return backend


def coordinate_owners(binding: Binding, passes: Passes = UNCONSTRAINED) -> np.ndarray:
    """For each coordinate of a position, the number of its latent."""
    sizes = [ir.count(array.axes) for array in binding.target(passes).coordinates]
    return np.repeat(np.arange(len(sizes)), sizes)


def leading_coordinates(binding: Binding, most: int, passes: Passes = UNCONSTRAINED) -> tuple[np.ndarray, list[str]]:
    """Those most worth a closer look, and their latents: the smallest first, and among equals the improper priors."""
    owners, sites = coordinate_owners(binding, passes), binding.model.latents
    is_proper = np.array([site.distribution.family.proper for site in sites], bool)
    leading = np.lexsort((is_proper[owners], np.bincount(owners)[owners]))[:most]
    return leading, [sites[owner].name for owner in owners[leading]]


class Posterior(ABC):
    """`target` is what `passes` make of the model. The backend adds passes that leave its meaning as it is."""

    backend: str

    def __init__(self, binding: Binding, training: bool, passes: Passes) -> None:
        self.binding, self.training, self.passes = binding, training, passes
        self.target = binding.target(passes)
        # Those of its copies in other processes.
        self.failed_solves_elsewhere = 0
        self.coordinates, self.dimension = self.target.coordinates, self.target.dimension

    @staticmethod
    def of(binding: Binding, backend: str, training: bool = False, passes: Passes = UNCONSTRAINED) -> Posterior:
        """With `training`, the model's parameters may change between calls. Otherwise they are read once."""
        if backend == "native" and not binding.runs_natively:
            raise InferenceError("The native backend needs data on the CPU and a program that calls no host function.")
        kind = NativePosterior if binding.runs_natively and backend != "torch" else TorchPosterior
        return kind(binding, training, passes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process compiles it again."""
        return Posterior.of, (self.binding, self.backend, self.training, self.passes)

    @property
    @abstractmethod
    def cost(self) -> float:
        """Rough floating-point operations in one gradient."""

    @property
    @abstractmethod
    def failed_solves(self) -> int:
        """How many differential equations it has failed to solve so far, in this process."""

    @abstractmethod
    def evaluate(self, positions: np.ndarray, learn: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient at each row.

        With `learn`, each of the model's parameters gets the gradient of minus the mean density as its `grad`.
        """

    @abstractmethod
    def log_density(self, positions: Tensor, params: Params | None = None) -> Tensor:
        """At each row, for autograd: differentiable in the rows and, when `training`, in the model's parameters.

        `params` are the values of the target's, where those are not the model's own.
        """

    @abstractmethod
    def compiled(self) -> CompiledDensity:
        """For the sampler. It is valid while this object lives."""

    @cached_property
    def plates(self) -> list[np.ndarray]:
        """The places in a position of latents that share their axes, each of shape (latents, elements).

        Only axes that the observations sum over count, since elements on those can stand in for each other.
        """
        inputs = [node for site in self.binding.model.of_kind("observed") for node in site.distribution.inputs]
        sums = (node for node in graph.walk(inputs, lambda node: node.free) if node.op == "sum")
        summed = {axis for node in sums for axis in ir.without(node.args[0].axes, node.axes)}
        found: dict[ir.Axes, list[np.ndarray]] = {}
        start = 0
        for array in self.coordinates:
            if not summed.isdisjoint(array.axes):
                found.setdefault(array.axes, []).append(start + np.arange(ir.count(array.axes)))
            start += ir.count(array.axes)
        return [np.array(places) for places in found.values()]

    def inputs(self, positions: np.ndarray | Tensor) -> dict[Array, Tensor]:
        rows = torch.as_tensor(positions, device=self.binding.device)
        return dict(zip(self.coordinates, split(rows, [array.axes for array in self.coordinates]), strict=True))


class NativePosterior(Posterior):
    """Its `function` reads a position and, when `training`, the params after it. It gives the gradient in both."""

    backend = "native"

    def __init__(self, binding: Binding, training: bool, passes: Passes) -> None:
        super().__init__(binding, training and bool(binding.model.params), passes)
        passes = (*(passes if self.target.given else with_values_assumed(binding, passes)), simplify)
        if binding.model.params and not self.training:
            values = binding.params()
            fixed = {fixed_name(param): values[param.name].detach().clone() for param in binding.model.params}
            binding, passes = binding.with_constants(fixed), (*passes, fix_params)
        if not self.target.given:  # A minibatch is used once, which does not repay reducing it.
            binding, passes = _with_rows_merged(binding, (*passes, split_indicators, reduce_data, _fuse_chains, hoist))
        self.function = binding.native(("gradient", passes), lambda: _with_gradient(binding.target(passes)))

    @property
    def cost(self) -> float:
        return self.function.function.cost

    @property
    def failed_solves(self) -> int:
        return self.function.failed_solves

    def evaluate(self, positions: np.ndarray, learn: bool = False) -> tuple[np.ndarray, np.ndarray]:
        if not self.training:
            return self.function(positions)
        tensors = [param.tensor for param in self.binding.model.params]
        flat = np.concatenate([tensor.numpy(force=True).ravel() for tensor in tensors])
        values, gradients = self.function(np.hstack([positions, np.tile(flat, (len(positions), 1))]))
        if learn:
            parts = torch.from_numpy(-gradients[:, self.dimension :].mean(0)).split([t.numel() for t in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.grad = part.reshape(tensor.shape).to(tensor.dtype) if tensor.requires_grad else None
        return values, gradients[:, : self.dimension]

    def log_density(self, positions: Tensor, params: Params | None = None) -> Tensor:
        if self.training:
            values = (params or self.binding.param_values()).values()
            positions = torch.cat([positions, *(x.reshape(1, -1).expand(len(positions), -1) for x in values)], 1)
        return _NativeCall.apply(self.function, positions)

    def compiled(self) -> CompiledDensity:
        function, data = self.function.function, self.function.data.ctypes.data
        return CompiledDensity(function.address(), data, function.scratch_size, self.dimension, self.cost)


def with_values_assumed(binding: Binding, passes: Passes) -> Passes:
    """The passes, and then one that drops what columns of zeros and flags of 0 or 1 switch off, if that is anything."""
    flags = [name for name, x in binding.evaluator.data.items() if x.numel() == 1 and x.item() == 1]
    zeros = [name for name, x in binding.evaluator.data.items() if not x.count_nonzero()]
    values = dict.fromkeys(flags, 1.0) | dict.fromkeys(zeros, 0.0)
    assumed: Passes = (*passes, AssumeValues(tuple(sorted(values.items()))))
    is_simpler = values and binding.target(assumed).log_density is not binding.target(passes).log_density
    return assumed if is_simpler else passes


def _fuse_chains(target: Target) -> Target:
    return target.with_density(fuse_chains([target.log_density])[0], target.holds)


def _with_rows_merged(binding: Binding, passes: Passes) -> tuple[Binding, Passes]:
    """This pass depends on the data's values too. The distinct rows join the data."""
    target = binding.target(passes)
    mergers = binding.instance.cached(("mergers", passes), lambda: find_mergers([target.log_density, target.holds]))
    merged = [each.classify([x[0].numpy() for x in binding.evaluator.arrays(each.keys)]) for each in mergers]
    rows = {name: torch.from_numpy(x)[None].double() for _, found in merged for name, x in found.items()}
    return binding.with_constants(rows), (*passes, MergeRows(tuple(mergers), tuple(size for size, _ in merged)))


def _with_gradient(target: Target) -> NativeFunction:
    inputs, log_density = [*target.coordinates, *target.params], target.log_density
    gradients = gradient(log_density, [array.node for array in inputs])
    value, *gradients = vectorise_powers([where(target.holds, log_density, -math.inf), *gradients])
    outputs = [Array(node, array.axes) for node, array in zip(gradients, inputs, strict=True)]
    return NativeFunction(value, outputs, inputs)


class _NativeCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: BoundFunction, rows: Tensor) -> Tensor:
        values, context.gradients = map(torch.from_numpy, function(rows.numpy(force=True)))
        return values

    @staticmethod
    def backward(context: Any, *adjoints: Tensor) -> tuple[None, Tensor]:
        return None, adjoints[0][:, None] * context.gradients


class TorchPosterior(Posterior):
    backend = "torch"

    def __init__(self, binding: Binding, training: bool, passes: Passes) -> None:
        super().__init__(binding, training, passes)
        simplified = binding.target((*passes, simplify))
        self._roots = simplified.log_density, simplified.holds

    @property
    def failed_solves(self) -> int:
        return self.binding.evaluator.failed_solves

    @cached_property
    def cost(self) -> float:
        nodes = graph.walk(self._roots, lambda node: node.free)
        # A host function is called once for each position, at a cost that dwarfs the arithmetic.
        return 20.0 * sum(ir.count(node.axes) for node in nodes) + 2e6 * sum(node.op == "host" for node in nodes)

    def evaluate(self, positions: np.ndarray, learn: bool = False) -> tuple[np.ndarray, np.ndarray]:
        step = int(_TORCH_WORK_AT_ONCE / self.cost) + 1
        if len(positions) > step and not learn:  # Autograd holds every intermediate value of a batch.
            parts = [self.evaluate(positions[start : start + step]) for start in range(0, len(positions), step)]
            values, gradients = map(np.concatenate, zip(*parts, strict=True))
            return values, gradients
        # Dividing rounds, which would make a gradient depend on the size of its batch.
        divisor = -len(positions) if learn else 1
        with torch.inference_mode(False), torch.enable_grad():
            rows = torch.tensor(positions, device=self.binding.device, requires_grad=True)
            density, holds = (x.expand(len(rows)) for x in self._run(rows))
            if density.requires_grad:
                (density.sum() / divisor).backward(inputs=None if learn else [rows])
        gradients = np.zeros(positions.shape) if rows.grad is None else divisor * rows.grad.numpy(force=True)
        return torch.where(holds != 0, density, -math.inf).numpy(force=True), gradients

    def log_density(self, positions: Tensor, params: Params | None = None) -> Tensor:
        density, holds = self._run(positions.to(self.binding.device), params)
        density = torch.where(holds.reshape(-1, *[1] * (density.ndim - 1)) != 0, density, -math.inf)
        return density.expand(len(positions), *density.shape[1:]).to(positions.device)

    def _run(self, rows: Tensor, params: Params | None = None) -> list[Tensor]:
        variables = as_variables({**(params or self.binding.param_values()), **self.inputs(rows)})
        return self.binding.evaluator.run(self._roots, variables)

    def compiled(self) -> CompiledDensity:
        def density(position: np.ndarray) -> tuple[float, np.ndarray]:
            values, gradients = self.evaluate(position[None])
            return values[0], gradients[0]

        return CompiledDensity.from_callable(density, self.dimension)
