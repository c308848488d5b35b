"""The functions of `kernel` nodes, compiled. They are plain Python until here, so that checking needs no numba."""

from numba.extending import register_jitable

from quivers.backends.compilation import kernel_address, map_kernel
from quivers.distributions.series import HELPERS

__all__ = ["kernel_address", "map_kernel"]

for helper in HELPERS:
    register_jitable(error_model="numpy", _nrt=False)(helper)  # As `kernel_address` loads them.
