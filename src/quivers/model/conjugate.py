"""Condition a Gaussian on linear evidence, as nodes.

The conditional distribution is the same throughout. The kind of evidence decides how to compute it:

- One noisy observation at a time: the covariance form, which is the Kalman update and needs no factorisation.
- A precision for each component, which may be 0: the information form.
- Some components exactly, so that their precision is infinite: Matheron's rule, which corrects a draw from the prior.
"""

from __future__ import annotations

from dataclasses import dataclass

from quivers import ir
from quivers.distributions.supports import identity, transposed
from quivers.ir import Axes, Node, total
from quivers.ir.functions import sqrt, where


@dataclass(frozen=True)
class KalmanUpdate:
    """What an observation of design · z plus noise does to z. Its mean moves by `gain` times the prediction's error.

    `spread` is the variance of that error. `width` is z's new variance, or for a vector a root of its covariance.
    """

    spread: Node
    gain: Node
    width: Node


def kalman_update(width: Node, matrix: Axes, design: Node, noise: Node) -> KalmanUpdate:
    """`noise` is a variance. So is `width` where `matrix` is empty; otherwise it is an S with S Sᵀ the covariance.

    Potter's update of S keeps the covariance positive definite under vague priors, as an update of its own would not.
    """
    if not matrix:
        spread = noise + design * design * width
        share = width / spread
        return KalmanUpdate(spread, share * design, share * noise)
    row, column = matrix
    projected = total(width * design, [row])
    spread = noise + total(projected * projected, [column])
    direction = total(width * projected, [column])
    return KalmanUpdate(spread, direction / spread, width - direction * (projected / (spread + sqrt(spread * noise))))


def scalar_conditional(scale: Node, precision: Node, pull: Node) -> tuple[Node, Node]:
    """The variance and mean of a standard normal z, given an observation y of scale × z that has this precision.

    `pull` is scale × precision × y.
    """
    variance = 1.0 / (1.0 + precision * scale * scale)
    return variance, variance * pull


def vector_conditional(scale: Node, matrix: Axes, precision: Node, pull: Node) -> tuple[Node, Node]:
    """The same for a vector z and a matrix `scale`: the Cholesky factor L of z's precision, and Lᵀ times its mean."""
    row, column = matrix
    inner = row.fresh()
    weighted = scale * sqrt(precision)
    gram = total(ir.rename(weighted, {row: inner, column: row}) * ir.rename(weighted, {row: inner}), [inner])
    factor = ir.cholesky(identity(matrix) + gram, row, column)
    return factor, ir.solve_lower(factor, row, column, ir.rename(total(pull, [row]), {column: row}), row)


def conditional_draw(draw: Node, covariance: Node, matrix: Axes, values: Node, is_known: Node) -> Node:
    """x + Σ Σₖₖ⁻¹ (y − x)ₖ: a draw x of a normal vector becomes one given that its components k are the `values` y."""
    row, column = matrix
    block = where(is_known & transposed(is_known, matrix), covariance, identity(matrix))
    factor = ir.cholesky(block, row, column)
    whitened = ir.solve_lower(factor, row, column, where(is_known, values - draw, 0.0), row)
    weights = ir.solve_lower(factor, row, column, whitened, row, transposed=True)
    return draw + total(covariance * ir.rename(weights, {row: column}), [column])
