"""What hand-written numba code stands on: how it is compiled, how that is kept between processes, and raw memory.

Numba has no public way to compile or cache as is needed here, so `pyproject.toml` admits only tested versions.

The cache notices changes to this file and to the folder of the function that is called from Python. So compiled code
may take functions and constants from those two places alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import inspect
import operator
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult, Flags
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.core.typed_passes import IRLegalization, NopythonRewrites
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.core.untyped_passes import InlineClosureLikes, IRProcessing, WithLifting
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.misc.appdirs import user_cache_dir
from tqdm import tqdm

from quivers.errors import QuiversError
from quivers.files import replacing
from quivers.ir.ops import KERNEL_ARITY

Function = TypeVar("Function", bound=Callable[..., Any])

# Without numba's runtime nothing can allocate or count references. Division follows IEEE and never raises.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_FOR_C = {"no_cfunc_wrapper": False}
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_KEY_LENGTH = 20
_PATIENCE_SECONDS = 0.25
# What users are told is being compiled, by the folder that it is in.
_SUBJECTS = {
    "nuts": "the sampler",
    "variational": "variational inference",
    "results": "the diagnostics",
    "ode": "the ODE solver",
    "sparse": "sparse matrix routines",
    "changepoint": "the change-point filter",
}


def compiled(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return _register_callee(function, is_inlined=False)


def inlined(function: Function) -> Function:
    """Like `compiled`, for a function too small or too hot to pay for a call."""
    return _register_callee(function, is_inlined=True)


def entry_point(function: Callable[[int], None]) -> Callable[[int], None]:
    """Compile `function` or load it from the cache. It runs without the interpreter lock."""
    return _cached(function, **_OPTIONS).compile((numba.int64,))


def on_arrays(function: Function) -> Function:
    """A function that Python calls with arrays. It is compiled, or loaded from the cache, at the first call."""
    return _cached(function, error_model="numpy")


def in_place(function: Function) -> Function:
    """Like `on_arrays`, and far sooner compiled and loaded, for one that makes no array and has no array expression."""
    return _cached(function, **_OPTIONS)


def _cached(function: Callable[..., Any], **options: Any) -> Any:
    needs_runtime = options.get("_nrt", True)
    compiler = _Compiler if needs_runtime else _PlainCompiler
    dispatcher = numba.njit(nogil=True, pipeline_class=compiler, **options)(function)
    dispatcher._cache = _Cache(function, needs_runtime)
    dispatcher._compiler.compile = announcing(function.__module__)(dispatcher._compiler.compile)
    return dispatcher


@contextlib.contextmanager
def announcing(module: str) -> Iterator[None]:
    """Tell someone at a terminal or a notebook what they are waiting for, if compiling takes long."""
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()  # It may be None, or a logger's stand-in.
    if not (is_terminal or type(sys.stderr).__module__.startswith("ipykernel")):
        yield
        return
    subject = next((_SUBJECTS[part] for part in module.split(".") if part in _SUBJECTS), "numerical routines")
    timer = threading.Timer(_PATIENCE_SECONDS, _announce, [subject])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@functools.cache
def _announce(subject: str) -> None:
    tqdm.write(f"Compiling {subject} for this machine (first run only)...", sys.stderr)  # Above any progress bar.


# Left to itself, numba optimises each function three times and makes machine code of it, and then does so again within
# each caller. Here a callee stays as LLVM IR, and all that is done once, for the function that Python calls.


class _CalleeLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True


class _CallerLibrary(JITCodeLibrary):
    def add_linking_library(self, library: Any) -> None:
        """Its own callees come after it, since LLVM takes from each library only what is already called."""
        if library in self._linking_libraries:
            self._linking_libraries.remove(library)
        super().add_linking_library(library)
        if isinstance(library, _CalleeLibrary):
            for callee in dict.fromkeys(library._linking_libraries):
                self.add_linking_library(callee)


class _EntryLibrary(_CallerLibrary):
    _optimize_functions = _CalleeLibrary._optimize_functions

    def _optimize_final_module(self) -> None:
        # LLVM may then change a callee's arguments to suit its callers. An "internal" one would keep its symbol, which
        # the loader would offer to other code that has its own copy.
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage = "private"
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _Compiler(Compiler):
    """Numba's own library would leave out what a callee calls."""

    library_type: type[JITCodeLibrary] = _CallerLibrary

    def define_pipelines(self) -> list[Any]:
        if self.state.library is None:
            self.state.library = self.library_type(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
            self.state.library.enable_object_caching()
        return list(super().define_pipelines())


class _PlainCompiler(_Compiler):
    """For code without numba's runtime, which has no closures, array expressions or references to release."""

    library_type = _EntryLibrary

    def define_pipelines(self) -> list[Any]:
        [pipeline] = super().define_pipelines()
        # Lowering finds the variables' lifetimes again.
        unneeded = InlineClosureLikes, NopythonRewrites, IRLegalization, WithLifting, IRProcessing
        pipeline.passes = [each for each in pipeline.passes if each[0] not in unneeded]
        return [pipeline]


def _register_callee(function: Function, is_inlined: bool) -> Function:
    """Like numba's `register_jitable`, which would compile it again for callers with other options."""

    @functools.cache
    def compile_for(arguments: tuple[Any, ...]) -> Any:
        flags, context = Flags(), cpu_target.target_context
        cpu_target.options.parse_as_flags(flags, _OPTIONS | {"nopython": True, "no_cpython_wrapper": True})
        flags.no_compile, flags.forceinline = True, is_inlined
        library = _CalleeLibrary(context.codegen(), function.__qualname__)
        compiler = _PlainCompiler(context.typing_context, context, library, arguments, None, flags, {})
        return compiler.compile_extra(function)

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            parameters = inspect.signature(function)
            call = parameters.bind(*arguments, **keywords)
            call.apply_defaults()
            kinds = (each if isinstance(each, types.Type) else numba.typeof(each) for each in call.args)
            return compile_for(tuple(kinds)).signature.replace(pysig=parameters)

    infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        callee = compile_for(signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, operands)

    return function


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
                # Numba's own calls `context.refresh`, which also imports all its typing and lowering rules.
                if self._needs_runtime:
                    rtsys.initialize(context)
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
        """The places for this code, best first. The file's name has hashes of all that the code depends on."""
        function, folder = self._function, self._source.parent
        closure = dumps([cell.cell_contents for cell in function.__closure__ or ()])
        identity = function.__module__, function.__qualname__, function.__code__.co_firstlineno, closure, signature
        own = hashlib.sha256(repr((identity, function.__code__.co_code)).encode()).hexdigest()[:_KEY_LENGTH]
        key, places = _places(folder, codegen)
        return [place / f"{self._source.stem}.{key}.{own}.nbc" for place in places]


def _places(folder: Path, codegen: Any) -> tuple[str, list[Path]]:
    """A hash of what all of a folder's code depends on, and the folders that may keep that code."""
    key = hashlib.sha256(repr((sys.version, numba.__version__, codegen.magic_tuple())).encode())
    try:
        key.update(b"".join(path.read_bytes() for path in (*sorted(folder.glob("*.py")), Path(__file__))))
    except OSError:  # The package is in an archive, or was installed without its source.
        return "", []
    if numba.config.CACHE_DIR:
        places = [Path(numba.config.CACHE_DIR, "quivers")]
    else:
        places = [folder / "__pycache__", Path(user_cache_dir("numba", appauthor=False), "quivers")]
    return key.hexdigest()[:_KEY_LENGTH], places


def awaits_compiling(folder: Path) -> bool:
    """Whether the cache has none of this folder's code, and could keep it."""
    key, places = _places(folder, cpu_target.target_context.codegen())
    try:
        nearest = (next(each for each in (place, *place.absolute().parents) if each.exists()) for place in places)
        is_cached = any(any(place.glob(f"*.{key}.*.nbc")) for place in places)
        return not is_cached and any(each.is_dir() and os.access(each, os.W_OK) for each in nearest)
    except OSError:
        return False


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the name too, so that one function's code cannot pass for another's."""
    return hashlib.sha256(os.fsencode(path.name) + code).digest()


# Raw memory: addresses read as doubles, or as SIMD blocks of four.
#
# A vector is the address of whole, aligned blocks, padded with zeros. A matrix is such vectors in a row. Loops over
# blocks need none of the remainders and overlap checks that dominate automatically vectorised loops over short vectors.


Address = int
LANES = 4
DOUBLE_BYTES = 8
BLOCK_BYTES = LANES * DOUBLE_BYTES

_DOUBLE = ir.DoubleType()
_VECTOR = ir.VectorType(_DOUBLE, LANES)


class _BlockType(types.Type):
    pass


_BLOCK = _BlockType("quivers.Block")


@register_model(_BlockType)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block_type: Any) -> None:
        super().__init__(manager, block_type, _VECTOR)


def _define_arithmetic(operations: tuple[Callable[..., Any], ...], instruction: str) -> None:
    def typer(context: Any) -> Any:
        return lambda left, right: _BLOCK if left == right == _BLOCK else None

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return getattr(builder, instruction)(*operands, flags=["contract"])

    for operation in operations:
        type_callable(operation)(typer)
        lower_builtin(operation, _BlockType, _BlockType)(lower)


_define_arithmetic((operator.add, operator.iadd), "fadd")
_define_arithmetic((operator.sub, operator.isub), "fsub")
_define_arithmetic((operator.mul, operator.imul), "fmul")


def view_as(pointer_type: Any) -> Any:
    """A function for compiled code that turns an address into a numba pointer or record."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        # Loops here are vectorised by hand. Unrolling them too would double the time to compile and to load.
        builder.function.attributes.add("optsize")
        return builder.inttoptr(operands[0], context.get_value_type(pointer_type))

    return intrinsic(lambda typing, address: (pointer_type(types.int64), lower))


doubles = view_as(types.CPointer(types.float64))
blocks = view_as(types.CPointer(_BLOCK))


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """A block with `value` in every lane."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        block = ir.Constant(_VECTOR, None)
        for lane in range(LANES):
            block = builder.insert_element(block, operands[0], ir.IntType(32)(lane))
        return block

    return _BLOCK(types.float64), lower


@intrinsic
def total(typing: Any, block: Any) -> Any:
    """The sum of a block's lanes."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        a, b, c, d = (builder.extract_element(operands[0], ir.IntType(32)(lane)) for lane in range(LANES))
        return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))

    return types.float64(_BLOCK), lower


@intrinsic
def call_native(typing: Any, function: Any, inputs: Any, outputs: Any, data: Any, scratch: Any) -> Any:
    """Call a C function with the signature of a `NativeFunction`, given five addresses."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        pointer = _DOUBLE.as_pointer()
        callee = builder.inttoptr(operands[0], ir.FunctionType(_DOUBLE, [pointer] * 4).as_pointer())
        return builder.call(callee, [builder.inttoptr(address, pointer) for address in operands[1:]])

    return types.float64(*[types.int64] * 5), lower


@intrinsic
def is_set(typing: Any, flag: Any) -> Any:
    """Whether the 64-bit flag at this address, which another thread may write, is nonzero."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        word = ir.IntType(64)
        value = builder.load_atomic(builder.inttoptr(operands[0], word.as_pointer()), "monotonic", 8)
        return builder.icmp_unsigned("!=", value, word(0))

    return types.boolean(types.int64), lower


@intrinsic
def trailing_zeros(typing: Any, value: Any) -> Any:
    """How many times 2 divides a positive integer."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.cttz(operands[0], ir.IntType(1)(1))

    return types.int64(types.int64), lower


# The scalar functions behind `kernel` nodes, which both back ends call


_KERNEL = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * (1 + KERNEL_ARITY))


@functools.cache
def kernel_address(function: Callable[..., float]) -> int:
    """The function as a C function of doubles, which numba keeps for the life of the process."""
    signature, dispatcher = (numba.float64,) * (1 + KERNEL_ARITY), _cached(function, **_OPTIONS | _FOR_C)
    dispatcher.compile(numba.float64(*signature))
    return numba.types.CompileResultWAP(dispatcher.overloads[signature]).address


@functools.cache
def routine_address(function: Callable[..., float], returns: type = int) -> int:
    """A function of whole numbers and addresses as a C function, which numba keeps for the life of the process."""
    signature, dispatcher = (numba.int64,) * function.__code__.co_argcount, _cached(function, **_OPTIONS | _FOR_C)
    dispatcher.compile(numba.typeof(returns())(*signature))
    return numba.types.CompileResultWAP(dispatcher.overloads[signature]).address


def map_kernel(function: Callable[..., float], partial: int, operands: np.ndarray) -> np.ndarray:
    """The function, or one of its partial derivatives, at each row of four operands."""
    return _map_kernel(_KERNEL(kernel_address(function)), float(partial), operands)


@on_arrays
def _map_kernel(function: Callable[..., float], partial: float, operands: np.ndarray) -> np.ndarray:
    result = np.empty(len(operands))
    for i in range(len(operands)):
        result[i] = function(partial, operands[i, 0], operands[i, 1], operands[i, 2], operands[i, 3])
    return result
