"""The solver of differential equations, which numba compiles and native code calls."""
