"""The sparse Cholesky factorisation in the torch back end, which calls its kernels on the CPU, whatever the device."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from quivers.backends.native.function import aligned_zeros, one_blas_thread
from quivers.errors import InferenceError
from quivers.ir import Node
from quivers.ir.sparse import SPARSE_STRUCTURE, Sparse, checksum, vector_axes, work_size


def checked_structure(context: Any, node: Node, numbers: Tensor) -> Tensor:
    """The bits of its integers, in a tensor of doubles, so that native code can keep them among its data."""
    return _Structure.apply(SPARSE_STRUCTURE.of(node), numbers)


class _Structure(torch.autograd.Function):
    """Within `torch.func`, only such a function may read a tensor's memory."""

    generate_vmap_rule = True

    @staticmethod
    def forward(attr: Sparse, numbers: Tensor) -> Tensor:
        if checksum(numbers.numpy(force=True)) != attr.shape.checksum:
            raise InferenceError(f"The data `{attr.structure}` are not those of the sparse pattern that was analysed.")
        return numbers.long().view(torch.float64)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)


class SparseCall(torch.autograd.Function):
    """An operation on vectors in the last dimension. The operands have one rank, and broadcast in the others."""

    @staticmethod
    def forward(op: str, attr: Sparse, structure: Tensor, *operands: Tensor) -> Tensor:
        from quivers.backends.sparse.kernels import addresses  # numba is slow to import, and few programs need it

        batch, (address, blas) = np.broadcast_shapes(*(x.shape[:-1] for x in operands)), addresses(op)
        kernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * (4 + len(operands)))(address)
        integers = np.ascontiguousarray(structure.numpy(force=True))
        work = aligned_zeros(work_size(op, attr.shape))
        result = _aligned((*batch, vector_axes(op, attr)[-1].size))
        arrays = [result, *(_aligned(x.shape) for x in operands)]
        for array, x in zip(arrays[1:], operands, strict=True):
            array[...] = x.numpy(force=True)
        shared = integers.ctypes.data, work.ctypes.data, blas
        with one_blas_thread():
            for vectors in zip(*(_vector_addresses(array, batch) for array in arrays), strict=True):
                kernel(*shared, *vectors)
        return torch.from_numpy(result).to(operands[0].device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op, ctx.attr = inputs[:2]
        ctx.save_for_backward(output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor | None, ...]:
        result, structure, *operands = ctx.saved_tensors

        def call(op: str, *vectors: Tensor) -> Tensor:
            return SparseCall.apply(op, ctx.attr, structure, *vectors)

        if ctx.op == "sparse_cholesky":
            return None, None, None, call("sparse_cholesky_adjoint", result, adjoint)
        if ctx.op not in ("sparse_solve", "sparse_solve_transposed"):
            _refuse("second derivatives")
        (factor, b), transposed, of_factor = operands, ctx.op == "sparse_solve_transposed", None
        of_b = call("sparse_solve" if transposed else "sparse_solve_transposed", factor, adjoint)
        if ctx.needs_input_grad[3]:
            pair = (result, -of_b) if transposed else (-of_b, result)
            of_factor = call("sparse_outer", *pair).sum_to_size(factor.shape)
        return None, None, None, of_factor, of_b.sum_to_size(b.shape)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        _refuse("forward-mode derivatives")

    @staticmethod
    def vmap(info: Any, dimensions: Sequence[int | None], *inputs: Any) -> tuple[Tensor, int]:
        mapped = (x[None] if at is None else x.movedim(at, 0) for x, at in zip(inputs[3:], dimensions[3:], strict=True))
        return SparseCall.apply(*inputs[:3], *mapped), 0


def _aligned(shape: Sequence[int]) -> np.ndarray:
    return aligned_zeros(int(np.prod(shape))).reshape(shape)


def _vector_addresses(array: np.ndarray, batch: tuple[int, ...]) -> list[int]:
    starts = array.ctypes.data + array.itemsize * np.arange(0, array.size, array.shape[-1])
    return np.broadcast_to(starts.reshape(array.shape[:-1]), batch).ravel().tolist()


def _refuse(what: str) -> NoReturn:
    raise InferenceError(f"A sparse Cholesky factorisation has no {what}.")
