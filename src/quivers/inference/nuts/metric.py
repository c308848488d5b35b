"""The metric, as a linear change of variables under which the integrator has identity mass.

A whitened move p changes the position by S C p. S is the diagonal matrix of scales. C = I + Σ stretch · u uᵀ over
some orthonormal directions u: none for a diagonal metric. The inverse mass matrix is S C² S.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quivers.backends.compilation import Address, compiled, doubles
from quivers.inference.nuts.linalg import add_multiple, combine, dot, row
from quivers.inference.nuts.state import Chain


@dataclass(frozen=True, eq=False)
class Metric:
    """What a chain's warm-up settled on. `kind` is "diagonal", "low_rank" or "dense".

    Once each coordinate is divided by its scale, the inverse mass matrix has the given `eigenvalues` along the rows of
    `directions`, and 1 elsewhere.
    """

    kind: str
    scales: np.ndarray
    eigenvalues: np.ndarray
    directions: np.ndarray

    def inverse_mass(self) -> np.ndarray:
        """The whole matrix, which estimates the covariance of a Gaussian target."""
        correction = self.directions.T * (self.eigenvalues - 1) @ self.directions
        return (np.eye(len(self.scales)) + correction) * np.outer(self.scales, self.scales)


@compiled
def correlate(chain: Chain, out: Address, vector: Address) -> None:
    """out = C · vector."""
    width = chain.width
    if chain.is_dense:
        combine(out, vector, 1, chain.dense, chain.dimension, width)
        return
    for k in range(chain.rank):
        along = dot(row(chain.directions, k, width), vector, width)
        doubles(chain.coefficients)[k] = doubles(chain.stretches)[k] * along
    combine(out, chain.coefficients, 1, chain.directions, chain.rank, width)
    add_multiple(out, 1.0, vector, width)


@compiled
def merge_directions(chain: Chain) -> None:
    """Form C as one matrix, which is faster to apply than many directions."""
    width = chain.width
    for i in range(chain.dimension):
        for k in range(chain.rank):
            doubles(chain.coefficients)[k] = doubles(chain.stretches)[k] * doubles(row(chain.directions, k, width))[i]
        combine(row(chain.dense, i, width), chain.coefficients, 1, chain.directions, chain.rank, width)
        doubles(row(chain.dense, i, width))[i] += 1.0
    chain.is_dense = 1
