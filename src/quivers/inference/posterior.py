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
from quivers.ir.lookups import possible_nestings
from quivers.ir.ops import HOST
from quivers.ir.reduce_data import find_mergers
from quivers.model.passes import (
    UNCONSTRAINED,
    AssumeValues,
    Hoist,
    MergeRows,
    calls_of,
    fix_calls,
    fix_params,
    fixed_calls,
    fixed_name,
    reduce_data,
    simplify,
    split_indicators,
)
from quivers.model.target import Passes, Target
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables, split
from quivers.morphism.density import Density
from quivers.torch_state import in_float64, seeded
from quivers.util import cached_property

# What the passes and LLVM spend for each line of native code, in the units of `cost`.
_LINE_COST = 2e6
BACKENDS = ("auto", "native", "torch")
_ELEMENTS_AT_ONCE = 2**24
# In operations on one core: a call of a Python function, and a round trip to a device that is this much faster.
_CALL_COST, _DEVICE_LATENCY, _DEVICE_SPEED = 2e6, 5e5, 500
# In operations: what it costs a chain in lockstep to stop for each gradient and to go on. Handing over so many
# coordinates costs as much again, as they push the other chains' out of the cache.
_MEETING, _MEETING_COORDINATES = 2e6, 10_000
# A function is random if a repeat differs by this share of its largest value. Sums on a GPU round in any order.
_FEW_REPEATS, _MANY_REPEATS, _ROUNDING = 3, 200, 1e-5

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
        if backend != "torch" and _can_be_native(binding, training, passes):
            return NativePosterior(binding, training, passes)
        if backend == "native":
            message = "The native backend needs data on the CPU, and no Python function that learns or reads a latent."
            raise InferenceError(message)
        return TorchPosterior(binding, training, passes)

    @staticmethod
    def to_sample(binding: Binding, backend: str) -> Posterior:
        """For a method that needs the density to be a function of the position."""
        if binding.instance.has_host_calls:
            _refuse_random_calls(binding)
        return Posterior.of(binding, backend)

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

    @property
    def compiling_cost(self) -> float:
        """As many operations as take about the time that making it did."""
        return 0.0

    def for_calls(self, calls: float) -> Posterior:
        """The same, for a caller that evaluates it at only about so many positions. It may compile sooner."""
        return self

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
        binding, passes = _reduced(binding, self.training, passes)
        self.function = binding.native(("gradient", passes), lambda: _with_gradient(binding.target(passes)))

    @property
    def cost(self) -> float:
        return self.function.function.cost

    @property
    def failed_solves(self) -> int:
        return self.function.failed_solves

    @property
    def compiling_cost(self) -> float:
        return _LINE_COST * self.function.function.text.count("\n")

    def for_calls(self, calls: float) -> Posterior:
        other = object.__new__(type(self))
        vars(other).update(vars(self), function=self.function.for_calls(calls))
        return other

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
        return CompiledDensity(
            function.address(), data, function.scratch_size, self.dimension, self.cost, together=self._together
        )

    def _together(self, chains: int, threads: int) -> BoundFunction | None:
        function = self.function.function
        apart = math.ceil(chains / threads) * function.time_on_one_thread(1)
        meeting = _MEETING * (1 + self.dimension / _MEETING_COORDINATES)
        is_quicker = function.time_by_rows(chains, threads) + chains * meeting < apart
        return self.function.on_threads(threads) if is_quicker else None


def _refuse_random_calls(binding: Binding) -> None:
    """Each must repeat itself. One that uses torch's generator may seldom differ, so it is tried more often."""
    target = binding.target(UNCONSTRAINED)
    calls, layout = [*calls_of(target)], [array.axes for array in target.coordinates]
    rows = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (2, target.dimension))).to(binding.device)
    variables = binding.params() | as_variables(dict(zip(target.coordinates, split(rows, layout), strict=True)))
    with torch.inference_mode(False), torch.no_grad(), seeded(0, binding.device):
        state, first = torch.get_rng_state(), binding.evaluator.run(calls, variables)
        for _ in range(_FEW_REPEATS if torch.equal(state, torch.get_rng_state()) else _MANY_REPEATS):
            for call, before, now in zip(calls, first, binding.evaluator.run(calls, variables), strict=True):
                size = before.nan_to_num(0.0, 0.0, 0.0).abs().max().item() if before.numel() else 0.0
                if not torch.allclose(before, now, 0.0, _ROUNDING * size, equal_nan=True):
                    raise InferenceError(
                        f"`{HOST.of(call).name}` gives different values for the same arguments, even in evaluation "
                        "mode, so the program has no one posterior to sample.",
                        hint="Write `F.dropout(x, p, training=self.training)`, call `.eval()` on a module inside a "
                        'plain function, or make the noise a `sample`. `method="svi"` can train with dropout.',
                    )


def _reduced(binding: Binding, training: bool, passes: Passes) -> tuple[Binding, Passes]:
    """The passes that make the density cheaper on these data, in either back end, and the data that they add."""
    is_minibatch = bool(binding.target(passes).given)
    passes = (*(passes if is_minibatch else with_values_assumed(binding, passes)), simplify)
    if binding.model.params and not training:
        values = binding.params()
        fixed = {fixed_name(param): values[param.name].detach().clone() for param in binding.model.params}
        binding, passes = binding.with_constants(fixed), (*passes, fix_params)
    if binding.instance.has_host_calls and not training and (calls := fixed_calls(binding.target(passes))):
        with torch.inference_mode(False), torch.no_grad():
            results = zip(calls.values(), binding.evaluator.run(list(calls), {}), strict=True)
        binding, passes = binding.with_constants({node.attr: x for node, x in results}), (*passes, fix_calls)
    if is_minibatch:  # It is used once, which does not repay reducing it.
        return binding, passes
    passes = (*passes, split_indicators, reduce_data, _fuse_chains)
    return _with_rows_merged(binding, (*passes, _hoisting(binding, passes)))


def _hoisting(binding: Binding, passes: Passes) -> Hoist:
    target = binding.target(passes)
    possible = binding.instance.cached(("nestings", passes), lambda: possible_nestings([target.log_density]))
    indices = list(dict.fromkeys(group.column for each in possible for group in each))
    columns = dict(zip(indices, (x[0].numpy(force=True) for x in binding.evaluator.run(indices, {})), strict=True))
    return Hoist(tuple(each for each in possible if each.holds(columns[each.inner.column], columns[each.outer.column])))


def _can_be_native(binding: Binding, training: bool, passes: Passes) -> bool:
    """A function that reads no latent is called just once, unless it is learning."""
    if training or binding.device.type != "cpu" or not binding.instance.has_host_calls:
        return binding.runs_natively
    target = binding.target(passes)
    return all(call.free.isdisjoint(array.node.attr for array in target.coordinates) for call in calls_of(target))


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
    merged = [each.classify([x[0].numpy(force=True) for x in binding.evaluator.arrays(each.keys)]) for each in mergers]
    rows = {
        name: in_float64(torch.from_numpy(x), binding.device)[None] for _, found in merged for name, x in found.items()
    }
    return binding.with_constants(rows), (*passes, MergeRows(tuple(mergers), tuple(size for size, _ in merged)))


def _with_gradient(target: Target) -> NativeFunction:
    inputs, log_density = [*target.coordinates, *target.params], target.log_density
    # The chain rule stops at each of these, as at a variable. A minibatch has another peak than all the data.
    nodes = [] if target.given else graph.walk([log_density], lambda node: node.free)
    peaks = [node for node in nodes if node.op == "at_peak" and node.free]
    gradients = gradient(log_density, [*(array.node for array in inputs), *peaks])[: len(inputs)]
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
    """For a device, or for what needs autograd. On the CPU, the program around a user's functions is still native."""

    backend = "torch"

    def __init__(self, binding: Binding, training: bool, passes: Passes) -> None:
        super().__init__(binding, training, passes)
        self._reduced, self._passes = _reduced(binding, training, passes)
        self._is_native = binding.device.type == "cpu" and binding.instance.has_host_calls

    @cached_property
    def _density(self) -> Density:
        with torch.inference_mode(False):
            return Density(self._reduced, self._passes, self._is_native)

    @property
    def failed_solves(self) -> int:
        return self._density.failed_solves

    @cached_property
    def cost(self) -> float:
        target = self._reduced.target(self._passes)
        nodes = graph.walk([target.log_density, target.holds], lambda node: node.free)
        work = 20.0 * sum(ir.count(node.axes) for node in nodes)
        work = work if self.binding.device.type == "cpu" else work / _DEVICE_SPEED + _DEVICE_LATENCY
        return work + _CALL_COST * len(calls_of(target))

    @cached_property
    def _rows_at_once(self) -> int:
        return max(_ELEMENTS_AT_ONCE // self._density.largest, 1)

    def evaluate(self, positions: np.ndarray, learn: bool = False) -> tuple[np.ndarray, np.ndarray]:
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            with torch.inference_mode(False), torch.enable_grad():
                return self.evaluate(positions, learn)
        values, gradients, step = np.empty(len(positions)), np.empty(positions.shape), self._rows_at_once
        for start in range(0, len(positions), step):
            part, learnt_from = slice(start, start + step), len(positions) if learn else 0
            values[part], gradients[part] = self._density.evaluate(positions[part], self._params(), learnt_from)
        return values, gradients

    def _params(self, params: Params | None = None) -> list[Tensor]:
        return [*(params or self.binding.param_values()).values()] if self.training else []

    def log_density(self, positions: Tensor, params: Params | None = None) -> Tensor:
        if self._is_native or not self.target.given:
            return self._density([positions, *self._params(params)]).to(positions.device)
        # A minibatch is used once, which does not repay lowering it for its data.
        target = self._reduced.target(self._passes)
        variables = as_variables({**(params or self.binding.param_values()), **self.inputs(positions)})
        density, holds = self._reduced.evaluator.run([target.log_density, target.holds], variables)
        density = torch.where(holds.reshape(-1, *[1] * (density.ndim - 1)) != 0, density, -math.inf)
        return density.expand(len(positions), *density.shape[1:]).to(positions.device)

    def compiled(self) -> CompiledDensity:
        return CompiledDensity.from_batched(self.evaluate, self.dimension)
