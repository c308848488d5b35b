"""The numeric kernels of the sparse Cholesky factorisation, which both back ends call by address."""
