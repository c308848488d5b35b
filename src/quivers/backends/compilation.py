"""How numba functions over raw memory are compiled, and how the result is kept between processes."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])

# Without numba's runtime nothing can allocate or count references. Division follows IEEE and never raises.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return numba.extending.register_jitable(**_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """Like `compiled`, for a function too small or too hot to pay for a call."""
    return numba.extending.register_jitable(forceinline=True, **_OPTIONS)(function)


def entry_point(function: Callable[[int], None]) -> Callable[[int], None]:
    """Compile `function` or load it from numba's cache. It runs without the interpreter lock."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # With no writable folder, each process compiles for itself.
        dispatcher._cache = _PackageCache(function)
    return dispatcher.compile((numba.int64,))


class _PackageCache(FunctionCache):
    """What `cache=True` installs, with two changes."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # Numba watches only the entry point's own file, but the machine code also comes from those that it imports.
        folder = Path(self._py_func.__code__.co_filename).parent
        paths = [*sorted(folder.glob("*.py")), Path(__file__), Path(__file__).with_name("memory.py")]
        sources = b"".join(path.read_bytes() for path in paths)
        return super()._index_key(signature, codegen), hashlib.sha256(sources).hexdigest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import all its typing and lowering rules, which finished machine code does not need.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)
