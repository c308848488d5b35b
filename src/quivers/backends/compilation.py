"""How numba functions are compiled, and how the result is kept between processes.

Numba has no public way to do either as is needed here, so `pyproject.toml` admits only the versions that were tested.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

from quivers.errors import QuiversError
from quivers.files import replacing

Function = TypeVar("Function", bound=Callable[..., Any])

# Without numba's runtime nothing can allocate or count references. Division follows IEEE and never raises.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_CHECKSUM_BYTES = hashlib.sha256().digest_size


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
    dispatcher._cache = _Cache(function, needs_runtime=options.get("_nrt", True))
    return dispatcher


class _Cache(NullCache):
    """In place of what `cache=True` installs: for each key, one whole file that starts with a checksum.

    Numba's own runs damaged machine code, and misses changes to the files that a function imports. On Windows it also
    hangs on a folder that it may not write to.
    """

    def __init__(self, function: Callable[..., Any], needs_runtime: bool) -> None:
        self._function, self._needs_runtime = function, needs_runtime
        self._source = Path(function.__code__.co_filename)

    def load_overload(self, signature: Any, context: Any) -> Any:
        for path in self._paths(signature, context.codegen()):
            try:
                content = path.read_bytes()
            except OSError:
                continue
            checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _checksum(path, code):
                # This imports all of numba's typing and lowering rules, which code without its runtime does not need.
                if self._needs_runtime:
                    context.refresh()
                return CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # It holds addresses in this process.
            return
        code = dumps(result._reduce())
        for path in self._paths(signature, result.codegen):
            # With nowhere to write, each process compiles for itself.
            with contextlib.suppress(OSError, QuiversError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as draft:
                    draft.write_bytes(_checksum(path, code) + code)
                return

    def _paths(self, signature: Any, codegen: Any) -> list[Path]:
        """The places for this code, best first. The file's name is a hash of all that the code depends on."""
        function, folder = self._function, self._source.parent
        sources = [*sorted(folder.glob("*.py")), Path(__file__), Path(__file__).with_name("memory.py")]
        closure = dumps([cell.cell_contents for cell in function.__closure__ or ()])
        identity = function.__module__, function.__qualname__, function.__code__.co_firstlineno, closure, signature
        toolchain = sys.version, numba.__version__, codegen.magic_tuple()
        key = hashlib.sha256(repr((identity, function.__code__.co_code, toolchain)).encode())
        try:
            key.update(b"".join(path.read_bytes() for path in sources))
        except OSError:  # The package is in an archive, or was installed without its source.
            return []
        if numba.config.CACHE_DIR:
            places = [Path(numba.config.CACHE_DIR, "quivers")]
        else:
            places = [folder / "__pycache__", Path(user_cache_dir("numba", appauthor=False), "quivers")]
        return [place / f"{self._source.stem}.{key.hexdigest()[:32]}.nbc" for place in places]


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the name too, so that one function's code cannot pass for another's."""
    return hashlib.sha256(os.fsencode(path.name) + code).digest()
