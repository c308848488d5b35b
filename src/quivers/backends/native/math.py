"""Mathematical functions in LLVM IR. LLVM does not vectorise calls to libm, so `exp` and `log` are written out."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence

from quivers.backends.native.llvm import FLOAT, INT, Code, IRBuilder, LLVMOperand, LLVMValue, Processor

# ln 2 in two parts. The first has trailing zeros, so its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this rounds a small number to a whole one and leaves it in the low bits.
_ROUNDER = 1.5 * 2.0**52
_MANTISSA_BITS, _BIAS = 52, 1023
_OFFSET = 2.0**_MANTISSA_BITS + _BIAS
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
# Immediate operands of AVX-512.
_USUAL_ROUNDING, _UNSIGNED, _AROUND_ONE_OR_NAN = 4, 0b0100, 0b1111

_SHARED: dict[Processor, Code] = {}


def _fma(b: IRBuilder, x: LLVMOperand, y: LLVMOperand, z: LLVMOperand) -> LLVMValue:
    return b.intrinsic("fmuladd", x, y, z)


def _polynomial(b: IRBuilder, x: LLVMValue, coefficients: Sequence[LLVMOperand]) -> LLVMOperand:
    """Estrin's scheme: its chain of dependent steps is only as long as the logarithm of the degree."""
    while len(coefficients) > 1:
        pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
        coefficients = [_fma(b, x, pair[1], pair[0]) if len(pair) == 2 else pair[0] for pair in pairs]
        x = x * x
    return coefficients[0]


def exp(b: IRBuilder, x: LLVMValue) -> LLVMValue:
    return _call(b, "exp", x) if b.is_cold or x.lanes == 1 else _exp(b, x)


def log(b: IRBuilder, x: LLVMValue) -> LLVMValue:
    return _call(b, "log", x) if b.is_cold or x.lanes == 1 else _log(b, x)


def _call(b: IRBuilder, name: str, x: LLVMValue) -> LLVMValue:
    """A call compiles in a small part of the time that the written-out function takes."""
    if x.lanes == 1:
        return libm(name)(b, x)
    address, wide = _shared_code(b.processor).address(f"vector_{name}"), b.resized(x, b.processor.widest)
    call = f"call {wide.type} inttoptr (i64 {address} to ptr)({wide}) nounwind willreturn memory(none)"
    return b.resized(b.emit(call, FLOAT, wide.lanes), x.lanes)


def _shared_code(processor: Processor) -> Code:
    """Other code holds its addresses, so threads that race must all get the one that is kept."""
    return _SHARED.get(processor) or _SHARED.setdefault(processor, _vector_functions(processor))


def _vector_functions(processor: Processor) -> Code:
    definitions: list[str] = []
    declarations: dict[str, None] = {}
    for name, function in {"exp": _exp, "log": _log}.items():
        b = IRBuilder(processor)
        x = LLVMValue(b, "%x", FLOAT, processor.widest)
        b.line(f"ret {function(b, x)}")
        definitions.append(f"define {x.type} @vector_{name}({x}) nounwind {{\n{b.text()}\n}}")
        declarations |= b.declarations
    return Code("\n".join([*definitions, *declarations]), processor)


def _exp(b: IRBuilder, x: LLVMValue) -> LLVMValue:
    """2ᵏ eʳ with |r| ≤ ½ ln 2. The power is applied in halves, which reaches the subnormals and infinity."""
    if b.processor.has_avx512:
        return b.resized(_exp_by_table(b, b.resized(x, 8)), x.lanes)
    vanishes = b.compare("olt", x, -746.0)
    x = b.select(vanishes, 0.0, b.select(b.compare("ogt", x, 710.0), 710.0, x))
    rounded = _fma(b, x, 1 / math.log(2), _ROUNDER + 2 * _BIAS)
    k = rounded - (_ROUNDER + 2 * _BIAS)
    r = _fma(b, k, -_LN2_LOW, _fma(b, k, -_LN2_HIGH, x))
    series = _fma(b, r * r, _polynomial(b, r, [1 / math.factorial(n) for n in range(2, 14)]), r) + 1.0
    both = b.cast("bitcast", rounded, INT)
    half = both >> 1
    first, second = (b.cast("bitcast", part << _MANTISSA_BITS, FLOAT) for part in (half, both - half))
    return b.select(vanishes, 0.0, series * first * second)


def _avx512(b: IRBuilder, name: str, *operands: LLVMValue | int) -> LLVMValue:
    args = [x if isinstance(x, LLVMValue) else b.constant(x, "i32") for x in operands]
    callee = f"<8 x double> @llvm.x86.avx512.{name}.pd.512"
    b.declarations[f"declare {callee}({', '.join(x.type for x in args)})"] = None
    return b.emit(f"call {callee}({', '.join(map(str, args))})", FLOAT, 8)


def _masked(b: IRBuilder, name: str, *operands: LLVMValue | int, mask: LLVMValue | None = None) -> LLVMValue:
    """An instruction of AVX-512 that gives 0 on the lanes outside the mask."""
    lanes = b.constant(-1, "i8") if mask is None else b.emit(f"bitcast {mask} to i8", "i8")
    return _avx512(b, f"mask.{name}", *operands, b.splat(b.constant(0.0), 8), lanes, _USUAL_ROUNDING)


def _look_up(b: IRBuilder, table: Sequence[float], x: LLVMValue) -> LLVMValue:
    """One of sixteen numbers, by the last four bits."""
    return _avx512(b, "vpermi2var", b.constant(table[:8]), b.cast("bitcast", x, INT), b.constant(table[8:]))


def _exp_by_table(b: IRBuilder, x: LLVMValue) -> LLVMValue:
    """With k in sixteenths, the series is half as long. Two registers hold the sixteen roots of 2."""
    remains = b.compare("uge", x, -746.0)
    x = b.select(b.compare("ogt", x, 710.0), 710.0, x)
    rounded = _fma(b, x, 1 / math.log(2), _ROUNDER / 16)
    k = rounded - _ROUNDER / 16
    r = _fma(b, k, -_LN2_LOW, _fma(b, k, -_LN2_HIGH, x))
    root = _look_up(b, [2 ** (n / 16) for n in range(16)], rounded)
    series = _fma(b, r * r, _polynomial(b, r, [1 / math.factorial(n) for n in range(2, 8)]), r)
    return _masked(b, "scalef", _fma(b, root, series, root), k, mask=remains)


def _log(b: IRBuilder, x: LLVMValue) -> LLVMValue:
    """k ln 2 + log(1 + f) with √½ ≤ 1 + f < √2, by the series of 2 atanh(s) in s = f / (2 + f)."""
    if b.processor.has_avx512:
        # These instructions see to 0, ∞ and negative numbers. Their mantissa lies in [¾, 1½), which needs a term more.
        wide = b.resized(x, 8)
        mantissa = _masked(b, "getmant", wide, _AROUND_ONE_OR_NAN)
        k = _masked(b, "getexp", wide) - _masked(b, "getexp", mantissa)
        return b.resized(_log_of_parts(b, k, mantissa - 1.0, terms=11), x.lanes)
    subnormal = b.compare("olt", x, sys.float_info.min)
    bits = b.cast("bitcast", b.select(subnormal, x * 2.0**54, x), INT) + ((_BIAS << _MANTISSA_BITS) - _ROOT_HALF_BITS)
    k = _exponent_plus_offset(b, bits) - b.select(subnormal, _OFFSET + 54, _OFFSET)
    f = b.cast("bitcast", (bits & ((1 << _MANTISSA_BITS) - 1)) + _ROOT_HALF_BITS, FLOAT) - 1.0
    value = _log_of_parts(b, k, f, terms=10)
    not_positive = b.select(b.compare("oeq", x, 0.0), -math.inf, math.nan)
    return b.select(b.compare("ogt", x, 0.0), b.select(b.compare("olt", x, math.inf), value, x), not_positive)


def log_by_table(b: IRBuilder, x: LLVMValue) -> LLVMValue:
    """With no division, and so quicker, to within 3 ulp. Two registers hold the sixteenths around 1, and 1 is exact."""
    if b.is_cold or x.lanes != 8 or not b.processor.has_avx512:
        return log(b, x)
    mantissa = _masked(b, "getmant", x, _AROUND_ONE_OR_NAN)
    k, nearest = _masked(b, "getexp", x) - _masked(b, "getexp", mantissa), mantissa + _ROUNDER / 16
    inverses = [16 / n for n in (*range(16, 28), *range(12, 16))]
    r = _fma(b, mantissa, _look_up(b, inverses, nearest), -1.0)
    series = _fma(b, r * r, _polynomial(b, r, [-((-1) ** n) / n for n in range(2, 11)]), r)
    return _fma(b, k, math.log(2), _look_up(b, [-math.log(each) for each in inverses], nearest)) + series


def _log_of_parts(b: IRBuilder, k: LLVMValue, f: LLVMValue, terms: int) -> LLVMValue:
    s = f / (f + 2.0)
    square = s * s
    rest = _fma(b, square, _polynomial(b, square, [-2 / (2 * n + 1) for n in range(1, terms + 1)]), f)
    return _fma(b, k, _LN2_HIGH, f - _fma(b, k, -_LN2_LOW, s * rest))


def split_exponent(b: IRBuilder, x: LLVMValue) -> tuple[LLVMValue, LLVMValue]:
    """The m in [1, 2) and the k with x = m 2ᵏ, for a positive normal number."""
    if b.processor.has_avx512 and x.lanes == 8:
        return _masked(b, "getmant", x, _UNSIGNED), _masked(b, "getexp", x)
    bits = b.cast("bitcast", x, INT)
    mantissa = b.cast("bitcast", (bits & ((1 << _MANTISSA_BITS) - 1)) | (_BIAS << _MANTISSA_BITS), FLOAT)
    return mantissa, _exponent_plus_offset(b, bits) - _OFFSET


def split_any_exponent(b: IRBuilder, x: LLVMValue) -> tuple[LLVMValue, LLVMValue]:
    """An m between 10⁻³⁰⁰ and 10³⁰⁰, and the k with x = m 2ᵏ. That is NaN or infinite wherever log x is."""
    if b.processor.has_avx512 and x.lanes == 8:
        mantissa, power = _masked(b, "getmant", x, _UNSIGNED), _masked(b, "getexp", x)
        return mantissa, b.select(b.compare("olt", x, 0.0), math.nan, power)
    unusual, power = b.compare("ult", x, 1e-300) | b.compare("ogt", x, 1e300), b.allocate(x.lanes)
    b.store(b.splat(b.constant(0.0), x.lanes), power)
    with b.rarely(unusual):
        b.store(b.select(unusual, log(b, x) * (1 / math.log(2)), 0.0), power)
    return b.select(unusual, 1.0, x), b.load(power, x.lanes)


def power_of_two(b: IRBuilder, k: LLVMValue) -> LLVMValue:
    """2ᵏ for a whole k ≤ 0. It is 0 below the normal numbers, and for NaN."""
    k = b.select(b.compare("ogt", k, -_BIAS), k, -_BIAS)
    return b.cast("bitcast", b.cast("bitcast", k + (_ROUNDER + _BIAS), INT) << _MANTISSA_BITS, FLOAT)


def _exponent_plus_offset(b: IRBuilder, bits: LLVMValue) -> LLVMValue:
    """Few processors convert vectors of integers, so the exponent's bits are put where they read as a float."""
    return b.cast("bitcast", (bits >> _MANTISSA_BITS) | ((_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS), FLOAT)


def maximum(b: IRBuilder, x: LLVMValue, y: LLVMValue) -> LLVMValue:
    return _unless_nan(b, x, b.select(b.compare("ogt", x, y), x, y))


def minimum(b: IRBuilder, x: LLVMValue, y: LLVMValue) -> LLVMValue:
    return _unless_nan(b, x, b.select(b.compare("olt", x, y), x, y))


def _unless_nan(b: IRBuilder, x: LLVMValue, result: LLVMValue) -> LLVMValue:
    return b.select(b.compare("uno", x, x), x, result)


def truth(b: IRBuilder, x: LLVMValue) -> LLVMValue:
    return b.compare("une", x, 0.0)


def number(b: IRBuilder, condition: LLVMValue) -> LLVMValue:
    return b.select(condition, 1.0, 0.0)


def call_c(b: IRBuilder, callee: str, *operands: LLVMValue) -> LLVMValue:
    return b.by_lane(lambda *args: b.emit(f"call double {callee}({', '.join(map(str, args))})", FLOAT), *operands)


def libm(name: str) -> Callable[..., LLVMValue]:
    """The C library's function of this name, called for each lane."""

    def call(b: IRBuilder, *operands: LLVMValue) -> LLVMValue:
        b.declarations[f"declare double @{name}({', '.join([FLOAT] * len(operands))}) nounwind memory(none)"] = None
        return call_c(b, f"@{name}", *operands)

    return call


def mod(b: IRBuilder, x: LLVMValue, y: LLVMValue) -> LLVMValue:
    """With the sign of the divisor, as in Python."""
    rest = b.binary("frem", x, y)
    differs = b.binary("xor", b.compare("olt", rest, 0.0), b.compare("olt", y, 0.0))
    return b.select(truth(b, rest) & differs, rest + y, rest)
