"""The native back end: nodes become fused, vectorised loops in one LLVM function."""

from quivers.backends.native.function import BoundFunction, NativeFunction

__all__ = ["BoundFunction", "NativeFunction"]
