"""Reading, writing and multiplying narrow floats, and the exponential."""

import math

import torch
from llvmlite import ir

from . import language
from .language import FLOAT, Number, Value, as_type, builder, intrinsic, maximum, where, with_lanes_of

_INT16, _INT32 = ir.IntType(16), ir.IntType(32)
STORED_AS = {torch.float32: FLOAT, torch.float16: ir.HalfType(), torch.bfloat16: _INT16, torch.bool: ir.IntType(8)}

# Smaller probabilities become 0, or the products would meet subnormal numbers, which many CPUs handle slowly.
_NEGLIGIBLE_LOGIT = -64.0
# Adding this rounds a float32 to an integer, and leaves that in the low bits with the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = 0.693359375  # Nine bits, so that its product with an exponent is exact.


class _Bfloat(ir.Type):
    """LLVM has this type, and llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_Bfloat(), 32)


def widen(stored: ir.Value, dtype: torch.dtype) -> Value:
    code, wide = builder(), with_lanes_of(stored, FLOAT)
    if dtype == torch.bfloat16:
        bits = code.zext(stored, with_lanes_of(stored, _INT32))
        return Value(code.bitcast(code.shl(bits, as_type(16, bits.type)), wide))
    if dtype == torch.bool:
        return Value(code.uitofp(code.icmp_unsigned("!=", stored, as_type(0, stored.type)), wide))
    return Value(code.fpext(stored, wide))


def narrow(value: ir.Value, dtype: torch.dtype) -> ir.Value:
    """Rounded to the nearest, and to even in a tie."""
    code, stored = builder(), with_lanes_of(value, STORED_AS[dtype])
    if dtype != torch.bfloat16:
        return code.fptrunc(value, stored)
    kind = with_lanes_of(value, _INT32)
    bits, sixteen = code.bitcast(value, kind), as_type(16, kind)
    is_odd = code.and_(code.lshr(bits, sixteen), as_type(1, kind))
    rounded = code.lshr(code.add(code.add(bits, as_type(0x7FFF, kind)), is_odd), sixteen)
    return code.trunc(code.select(code.fcmp_unordered("uno", value, value), as_type(0x7FC0, kind), rounded), stored)


def narrow_quickly(value: ir.Value, dtype: torch.dtype) -> ir.Value:
    """Like `narrow`, but subnormal numbers may become zero."""
    if dtype != torch.bfloat16 or not language.PROCESSOR.multiplies_bfloat16:
        return narrow(value, dtype)
    rounded = builder().fptrunc(value, with_lanes_of(value, _Bfloat()))
    return builder().bitcast(rounded, with_lanes_of(value, _INT16))


def pair(first: Value, second: Number) -> Value:
    """Two vectors of values that are exact in bfloat16, side by side in the bits of one."""
    code, kind = builder(), with_lanes_of(first.node, _INT32)
    low, high = (code.bitcast(as_type(part, first.node.type), kind) for part in (first, second))
    return Value(code.bitcast(code.or_(code.lshr(low, as_type(16, kind)), high), first.node.type))


def add_paired_products(sums: Value, left: Value, right: Value) -> Value:
    """Each of 16 float32 `sums`, plus both products of its lane's pairs."""
    factors = [builder().bitcast(as_type(pairs, sums.node.type), _BFLOATS) for pairs in (left, right)]
    return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", sums.node.type, [sums.node, *factors])


def exp_of_negative(value: Value) -> Value:
    """e to the power of a `value` of at most 0, as a power of two times a short Taylor series."""
    rounded = value * math.log2(math.e) + _ROUNDER
    exponent = rounded - _ROUNDER
    rest = value - exponent * _LN2_HIGH - exponent * (math.log(2) - _LN2_HIGH)
    series = rest * (1 / math.factorial(7)) + 1 / math.factorial(6)
    for power in reversed(range(6)):
        series = series * rest + 1 / math.factorial(power)
    code, kind = builder(), with_lanes_of(value.node, _INT32)
    power_of_two = code.bitcast(code.shl(code.bitcast(rounded.node, kind), as_type(23, kind)), value.node.type)
    return where(value < _NEGLIGIBLE_LOGIT, 0.0, series * Value(power_of_two))


def sigmoid(value: Value) -> Value:
    small = exp_of_negative(-maximum(value, -value))
    return where(value < 0, small, 1.0) / (1 + small)
