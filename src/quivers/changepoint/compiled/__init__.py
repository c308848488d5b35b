"""The loops that numba compiles, once for each installation."""
