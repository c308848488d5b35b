"""How numba functions are compiled, and how the result is kept between processes."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from quivers.atomic import replacing
from quivers.errors import QuiversError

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
    """Compile `function` or load it from the cache. It runs without the interpreter lock."""
    return _cached(function, **_OPTIONS).compile((numba.int64,))


def on_arrays(function: Function) -> Function:
    """A function that Python calls with arrays. It is compiled, or loaded from the cache, at the first call."""
    return _cached(function, error_model="numpy")


def c_address(function: Callable[..., float], arity: int) -> int:
    """A function of doubles as a C function, which numba keeps for the life of the process."""
    signature, dispatcher = (numba.float64,) * arity, _cached(function, error_model="numpy")
    dispatcher.compile(numba.float64(*signature))
    return numba.types.CompileResultWAP(dispatcher.overloads[signature]).address


def _cached(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher = numba.njit(nogil=True, **options)(function)
    with contextlib.suppress(RuntimeError):  # With no writable folder, each process compiles for itself.
        dispatcher._cache = _PackageCache(function, needs_runtime=options.get("_nrt", True))
    return dispatcher


class _PackageCache(FunctionCache):
    """What `cache=True` installs, with other files, a wider key and a quicker load."""

    def __init__(self, function: Callable[..., Any], needs_runtime: bool) -> None:
        super().__init__(function)
        self._cache_file, self._needs_runtime = _Files(Path(self.cache_path, self._impl.filename_base)), needs_runtime

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # Numba watches only the entry point's own file, but the machine code also comes from those that it imports.
        folder = Path(self._py_func.__code__.co_filename).parent
        paths = [*sorted(folder.glob("*.py")), Path(__file__), Path(__file__).with_name("memory.py")]
        sources = b"".join(path.read_bytes() for path in paths)
        return super()._index_key(signature, codegen), numba.__version__, hashlib.sha256(sources).hexdigest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba always imports all its typing and lowering rules first, which code without its runtime does not need.
        if self._needs_runtime:
            context.refresh()
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, data: Any) -> None:
        with contextlib.suppress(OSError, QuiversError):  # A full disk costs only the next process's time.
            self._save_overload(signature, data)


class _Files:
    """A whole file for each key. Numba writes an index before the code, so a crash could pair a key with old code."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem

    def _path(self, key: Any) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.nbc")

    def load(self, key: Any) -> Any:
        try:
            return pickle.loads(self._path(key).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def save(self, key: Any, code: Any) -> None:
        with replacing(self._path(key)) as draft:
            draft.write_bytes(dumps(code))
