"""Functions of square matrices in torch, on tensors whose last two dimensions are the rows and the columns."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from quivers.ir.linear_algebra import LEAST_GAP, OWN_GAP
from quivers.torch_private import in_forward_mode


def packed_eigh(matrix: Tensor, is_data: bool) -> Tensor:
    """The eigenvectors of the symmetric matrix with this lower triangle, above a row of their eigenvalues."""
    values, vectors = _Eigh.apply(matrix.tril() + matrix.tril(-1).mT, is_data and not matrix.requires_grad)
    return torch.cat([vectors, values[..., None, :]], -2)


class _Eigh(torch.autograd.Function):
    """Torch's own derivative would divide by the gaps as they were before the eigenvalues were moved apart."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, needs_no_gaps: bool) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(matrix)
        largest = values.abs().amax(-1, keepdim=True)
        floors = (OWN_GAP * values.abs() + torch.where(largest > 0, LEAST_GAP * largest, OWN_GAP)).cumsum(-1)
        lowered = values - floors
        weights = 1 / (torch.arange(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)[:, None] + math.pi)
        is_negative = (vectors * weights).sum(-2, keepdim=True) < 0
        values = values if needs_no_gaps else values + (lowered.cummax(-1).values - lowered)
        return values, torch.where(is_negative, -vectors, vectors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output)
        ctx.save_for_forward(*output)

    @staticmethod
    def backward(ctx: Any, of_values: Tensor, of_vectors: Tensor) -> tuple[Tensor, None]:
        values, vectors = ctx.saved_tensors
        turned = vectors.mT @ of_vectors
        return vectors @ (of_values.diag_embed() + _over_gaps(0.5 * (turned - turned.mT), values)) @ vectors.mT, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> tuple[Tensor, Tensor]:
        with in_forward_mode():
            values, vectors = (forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors)
            turned = vectors.mT @ tangent @ vectors
            return turned.diagonal(0, -2, -1).clone(), vectors @ _over_gaps(0.5 * (turned + turned.mT), values)


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """xᵢⱼ / (λⱼ − λᵢ), and 0 on the diagonal."""
    diagonal = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
    return torch.where(diagonal, 0.0, x / torch.where(diagonal, 1.0, values[..., None, :] - values[..., None]))


def logdet(matrix: Tensor) -> Tensor:
    """A singular matrix is set aside, since its gradient would be NaN even where nothing selects it."""
    is_singular = torch.linalg.slogdet(matrix.detach()).sign == 0
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    regular = torch.where(is_singular[..., None, None], identity, matrix)
    return torch.where(is_singular, -math.inf, torch.linalg.slogdet(regular).logabsdet)


def inverse(matrix: Tensor) -> Tensor:
    result, failure = torch.linalg.inv_ex(matrix)
    return torch.where(failure[..., None, None] != 0, math.nan, result)
