"""Raw memory for compiled code: addresses read as doubles, or as SIMD blocks of four.

A vector is the address of whole, aligned blocks, padded with zeros. A matrix is such vectors in a row. Loops over
blocks need none of the remainders and overlap checks that dominate automatically vectorised loops over short vectors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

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
