"""The solver of differential equations, which numba compiles and native code calls."""

# Times that differ by this share of their size differ only by rounding, and are one time.
SAME_TIME = 1e-13
