"""The log density of a position and its gradient, by either lowering."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from quivers import ir
from quivers.backends.native import NativeFunction
from quivers.errors import InferenceError, nearest
from quivers.inference.nuts import CompiledDensity
from quivers.ir import Array, Node, graph
from quivers.ir.functions import where
from quivers.ir.gradient import gradient
from quivers.ir.merging import Merger, find_mergers, merge
from quivers.ir.squares import reduce_squares
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables, split

BACKENDS = ("auto", "native", "torch")
_TORCH_WORK_AT_ONCE = 3e7


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise InferenceError(
            f"`backend` must be one of {BACKENDS}, not {backend!r}.", hint=nearest(str(backend), BACKENDS)
        )
    return backend


def coordinate_owners(binding: Binding) -> np.ndarray:
    """For each coordinate of a position, the number of its latent."""
    sizes = [ir.count(array.axes) for array in binding.density.coordinates]
    return np.repeat(np.arange(len(sizes)), sizes)


def leading_coordinates(binding: Binding, most: int) -> tuple[np.ndarray, list[str]]:
    """Those most worth a closer look, and their latents: the smallest first, and among equals the improper priors."""
    owners, sites = coordinate_owners(binding), binding.model.latents
    is_proper = np.array([site.distribution.family.proper for site in sites], bool)
    leading = np.lexsort((is_proper[owners], np.bincount(owners)[owners]))[:most]
    return leading, [sites[owner].name for owner in owners[leading]]


class Posterior(ABC):
    """With `training`, the model's parameters may change between calls. Otherwise they are read once."""

    backend: str
    # Rough floating-point operations in one gradient.
    cost: float

    def __init__(self, binding: Binding, training: bool) -> None:
        self.binding, self.training = binding, training
        self.coordinates = binding.density.coordinates
        self.dimension = sum(ir.count(array.axes) for array in self.coordinates)

    @staticmethod
    def of(binding: Binding, backend: str, training: bool = False) -> Posterior:
        if backend == "native" and not binding.runs_natively:
            raise InferenceError("The native backend needs data on the CPU and a program that calls no host function.")
        return (NativePosterior if binding.runs_natively and backend != "torch" else TorchPosterior)(binding, training)

    @abstractmethod
    def evaluate(self, positions: np.ndarray, learn: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient at each row.

        With `learn`, each of the model's parameters gets the gradient of minus the mean density as its `grad`.
        """

    @abstractmethod
    def target(self) -> CompiledDensity:
        """For the sampler. It is valid while this object lives."""

    def one_thread_each(self) -> AbstractContextManager[object]:
        """Chains run within this."""
        return nullcontext()

    def inputs(self, positions: np.ndarray | torch.Tensor) -> dict[Array, torch.Tensor]:
        rows = torch.as_tensor(positions, device=self.binding.device)
        return dict(zip(self.coordinates, split(rows, [array.axes for array in self.coordinates]), strict=True))


class NativePosterior(Posterior):
    backend = "native"

    def __init__(self, binding: Binding, training: bool) -> None:
        super().__init__(binding, training and bool(binding.model.params))
        fixed = {} if self.training else {name: value.detach().clone() for name, value in binding.params().items()}
        binding = binding.with_constants({_constant_name(name): value for name, value in fixed.items()})
        roots, mergers = binding.instance.kept(("reduced", self.training), self._reduce)
        merged = [each.classify([x[0].numpy() for x in binding.evaluator.arrays(each.keys)]) for each in mergers]
        sizes = tuple(size for size, _ in merged)
        rows = {name: torch.from_numpy(x)[None].double() for _, found in merged for name, x in found.items()}
        self.function = binding.with_constants(rows).native(
            ("gradient", self.training, sizes), lambda: self._compile(*merge(roots, mergers, sizes))
        )
        self.cost = self.function.function.cost

    def _reduce(self) -> tuple[list[Node], list[Merger]]:
        """The density and its condition after the algebra that needs only the data's shapes."""
        params = () if self.training else (param.value for param in self.binding.model.params)
        constants = {param.node: ir.data(_constant_name(param.node.attr), param.axes) for param in params}
        roots = reduce_squares(graph.substitute(self.binding.density.target, constants))
        return roots, find_mergers(roots)

    def _compile(self, density: Node, holds: Node) -> NativeFunction:
        params = [param.value for param in self.binding.model.params]
        inputs = [*self.coordinates, *params * self.training]
        slopes = gradient(density, [array.node for array in inputs])
        outputs = [Array(slope, array.axes) for slope, array in zip(slopes, inputs, strict=True)]
        return NativeFunction(where(holds, density, -math.inf), outputs, inputs)

    def evaluate(self, positions: np.ndarray, learn: bool = False) -> tuple[np.ndarray, np.ndarray]:
        if not self.training:
            return self.function(positions)
        tensors = [param.tensor for param in self.binding.model.params]
        flat = np.concatenate([tensor.numpy(force=True).ravel() for tensor in tensors])
        values, slopes = self.function(np.hstack([positions, np.tile(flat, (len(positions), 1))]))
        if learn:
            parts = torch.from_numpy(-slopes[:, self.dimension :].mean(0)).split([t.numel() for t in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.grad = part.reshape(tensor.shape).to(tensor.dtype) if tensor.requires_grad else None
        return values, slopes[:, : self.dimension]

    def one_thread_each(self) -> AbstractContextManager[object]:
        return self.function.one_thread()

    def target(self) -> CompiledDensity:
        function = self.function.function
        return CompiledDensity(
            function.address(), self.function.data.ctypes.data, function.scratch_size, self.dimension, self.cost
        )


def _constant_name(param: str) -> str:
    return f"param {param}"


class TorchPosterior(Posterior):
    backend = "torch"

    def __init__(self, binding: Binding, training: bool) -> None:
        super().__init__(binding, training)
        nodes = graph.walk(binding.density.target, lambda node: node.free)
        # A host function is called once for each position, at a cost that dwarfs the arithmetic.
        self.cost = 20.0 * sum(ir.count(node.axes) for node in nodes) + 2e6 * sum(node.op == "host" for node in nodes)

    def evaluate(self, positions: np.ndarray, learn: bool = False) -> tuple[np.ndarray, np.ndarray]:
        step = int(_TORCH_WORK_AT_ONCE / self.cost) + 1
        if len(positions) > step and not learn:  # Autograd holds every intermediate value of a batch.
            parts = [self.evaluate(positions[start : start + step]) for start in range(0, len(positions), step)]
            return np.concatenate([values for values, _ in parts]), np.concatenate([slopes for _, slopes in parts])
        # Dividing rounds, which would make a gradient depend on the size of its batch.
        binding, divisor = self.binding, -len(positions) if learn else 1
        with torch.inference_mode(False), torch.enable_grad():
            rows = torch.tensor(positions, device=binding.device, requires_grad=True)
            variables = binding.params() | as_variables(self.inputs(rows))
            density, holds = (x.expand(len(rows)) for x in binding.evaluator.run(binding.density.target, variables))
            if density.requires_grad:
                (density.sum() / divisor).backward(inputs=None if learn else [rows])
        slopes = np.zeros(positions.shape) if rows.grad is None else divisor * rows.grad.numpy(force=True)
        return torch.where(holds != 0, density, -math.inf).numpy(force=True), slopes

    def target(self) -> CompiledDensity:
        def density(position: np.ndarray) -> tuple[float, np.ndarray]:
            values, slopes = self.evaluate(position[None])
            return values[0], slopes[0]

        return CompiledDensity.from_callable(density, self.dimension)
