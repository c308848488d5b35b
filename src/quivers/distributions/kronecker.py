"""The normal distribution on a grid whose covariance is A ⊗ B + σ²I, at the cost of its factors.

With A = U diag(a) Uᵀ and B = V diag(b) Vᵀ, the cells of Uᵀ X V are independent, with variances aᵢ bⱼ + σ²
(Saatçi 2011, chapter 5).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from quivers.distributions.family import NOT_NEGATIVE, Condition, Family, Parameter
from quivers.distributions.special import LOG_ROOT_TWO_PI
from quivers.distributions.supports import TOLERANCE, Support, identity, transposed
from quivers.errors import CheckError
from quivers.ir import Axes, Axis, Node, const, count, gather, reduce, rename, total
from quivers.ir.functions import equal, every, is_finite, log, where
from quivers.ir.linear_algebra import asymmetry, eigh
from quivers.ir.ops import Square
from quivers.util import cached_property

FACTORS = ("row_covariance", "column_covariance")


@dataclass(frozen=True)
class Grids(Support):
    @property
    def description(self) -> str:
        return "a grid of real numbers"

    def contains(self, x: Node) -> Node:
        return every(is_finite(x), self.axes[-2:])

    def constrain(self, free: Node) -> tuple[Node, Node]:
        return free, const(0.0)

    def unconstrain(self, value: Node) -> Node:
        return value


def _square(axis: Axis) -> Square:
    return Square(axis, replace(axis, copy=1 - axis.copy))


class KroneckerNormal(Family):
    """`MultivariateNormal`, where it is given the factors of its covariance."""

    event_rank = 2
    loc = Parameter()
    row_covariance = Parameter(rank=2)
    column_covariance = Parameter(rank=2)
    noise_scale = Parameter(NOT_NEGATIVE, default=0.0)

    @classmethod
    def event_among(cls, axes: Axes) -> Axes:
        if len(axes) < 2 or any([each.name for each in axes].count(axis.name) > 1 for axis in axes[-2:]):
            message = "A Kronecker covariance needs a value whose last two axes are objects of their own"
            raise CheckError(message, hint="Declare them, as in `observe y : Row * Column`.")
        return axes[-2:]

    @classmethod
    def argument_axes(cls, name: str, event: Axes) -> Axes:
        return tuple(_square(event[FACTORS.index(name)])) if name in FACTORS else event if name == "loc" else ()

    @property
    def _factors(self) -> list[tuple[Node, Square]]:
        return [(self.arguments[name], _square(axis)) for name, axis in zip(FACTORS, self.event, strict=True)]

    @cached_property
    def _spectra(self) -> list[tuple[Node, Node]]:
        """Each factor's eigenvalues and eigenvectors. The components lie along the copy of its axis."""
        return [eigh(*factor) for factor in self._factors]

    @property
    def eigenvectors(self) -> list[tuple[Node, Square]]:
        return [(vectors, square) for (_, vectors), (_, square) in zip(self._spectra, self._factors, strict=True)]

    @property
    def components(self) -> Axes:
        return tuple(square.column for _, square in self._factors)

    @property
    def variances(self) -> Node:
        (of_rows, _), (of_columns, _) = self._spectra
        return of_rows * of_columns + self.noise_scale * self.noise_scale

    def _rotated(self, x: Node, consumed: Axes) -> Node:
        """From the cells to the components, or back."""
        for (_, vectors), axis in zip(self._spectra, consumed, strict=True):
            x = total(vectors * x, [axis])
        return x

    def conditions(self) -> list[Condition]:
        conditions = super().conditions()
        for name, (matrix, square), (values, _) in zip(FACTORS, self._factors, self._spectra, strict=True):
            least, greatest = (gather(values, {square.column: end}) for end in (0, square.column.size - 1))
            holds = (asymmetry(matrix, square) <= TOLERANCE * greatest) & (least >= -TOLERANCE * greatest)
            conditions.append(Condition(holds, matrix, f"`{name}` must be symmetric and positive semidefinite"))
        least = -reduce("max", -self.variances, self.components)
        text = "the least eigenvalue of the covariance must be positive, as a `noise_scale` makes it"
        return [*conditions, Condition(least > 0.0, least, text)]

    def support(self, axes: Axes, low: Node | None, high: Node | None) -> Support:
        return Grids(axes)

    def log_density(self, x: Node) -> Node:
        z, variances = self._rotated(x - self.loc, self.event), self.variances
        doubled = total(z * z / variances, self.components) + total(log(variances), self.components)
        return -0.5 * doubled - count(self.event) * LOG_ROOT_TWO_PI

    def _known_block(self, is_known: Node) -> list[Node]:
        """The rows and the columns that have some known cell."""
        return [total(is_known, [other]) > 0.0 for other in self.event[::-1]]

    def is_block(self, is_known: Node) -> Node:
        rows, columns = self._known_block(is_known)
        return every(equal(is_known, rows & columns))

    def conditional_draw(self, draw: Node, values: Node, is_known: Node) -> Node:
        """Matheron's rule for the cells that are not known, where those that are form a whole block."""
        blocks = zip(FACTORS, self._factors, self._known_block(is_known), strict=True)
        # Padded with the identity, each factor keeps its block apart from the rest.
        padded = {
            name: where(known & transposed(known, square), matrix, identity(square))
            for name, (matrix, square), known in blocks
        }
        block = replace(self, arguments={**self.arguments, **padded})
        residual = block._rotated(where(is_known, values - draw, 0.0), self.event)
        shift = where(is_known, block._rotated(residual / block.variances, self.components), 0.0)
        for matrix, (row, column) in self._factors:
            shift = total(matrix * rename(shift, {row: column}), [column])
        return draw + shift


KroneckerNormal.name = "MultivariateNormal"
