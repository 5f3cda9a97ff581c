"""How numbers are stored, and how they widen for computing and round for storing."""

import sys
from typing import Any

from llvmlite import ir
from numba import types

from .datatypes import (
    BF16,
    F32,
    I16,
    I32,
    call,
    constant,
    element_ir,
    pieces,
    resize,
    retyped,
    shuffle,
    suffix,
)
from .target import LANES, TARGET


class Format(types.Dummy):
    """A number in memory. Kernels take these as compile-time arguments."""

    def __init__(self, name: str, stored: types.Type, computed: types.Type | None = None) -> None:
        self.stored, self.computed = stored, computed or stored
        self.size = stored.bitwidth // 8
        super().__init__(f"format({name})")


FLOAT64 = Format("float64", types.float64)
FLOAT32 = Format("float32", types.float32)
BFLOAT16 = Format("bfloat16", types.int16, types.float32)
FLOAT16 = Format("float16", types.int16, types.float32)
FLOAT8 = Format("float8_e4m3", types.int8, types.float32)  # for reading only
INT8 = Format("int8", types.int8)
INT16 = Format("int16", types.int16)
INT32 = Format("int32", types.int32)
INT64 = Format("int64", types.int64)

NUMPY_FORMATS = {f.stored: f for f in (FLOAT64, FLOAT32, INT8, INT16, INT32, INT64)}
# numpy has no bfloat16, and Numba no float16, so views of such tensors hold integers.
VIEWED_FLOATS = {types.float32: FLOAT32, types.uint16: BFLOAT16, types.int16: FLOAT16}

# A buffer that this variant does not have: it reads as zeros and ignores writes.
ABSENT = Format("absent", types.float32)

# A format known only at run time, for code outside the inner loops, where a branch is cheaper
# than another variant. Its pointer is two fields: the address, and a place in this list.
DYNAMIC = Format("dynamic", types.float32)
DYNAMIC_FORMATS = (ABSENT, FLOAT32, BFLOAT16, FLOAT16)
_DENORMAL = 0x90  # of either sign, among LLVM's classes of floats


def widen(builder: ir.IRBuilder, stored: Any, format: Format) -> Any:
    """Turn a vector as it lies in memory into the type that it is computed in. Exact."""
    if format == BFLOAT16:
        bits = builder.zext(stored, retyped(stored, I32))
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), retyped(bits, F32))
    if format == FLOAT8:
        # Moved into a float16, it is 256 times too small, and has a copy of its sign as the top bit
        # of the exponent. Adding one step flips that bit for NaN alone, so xor sets it just then.
        bits = builder.sext(stored, retyped(stored, I16))
        bits = builder.shl(bits, constant(bits, 7))
        top = builder.and_(builder.add(bits, constant(bits, 0x80)), constant(bits, 0x4000))
        small = widen(builder, builder.xor(bits, top), FLOAT16)
        return builder.fmul(small, constant(small, 256.0))
    if format == FLOAT16 and TARGET.has_float16:
        halves = builder.bitcast(stored, retyped(stored, ir.HalfType()))
        return builder.fpext(halves, retyped(stored, F32))
    return _widen_float16(builder, stored) if format == FLOAT16 else stored


def narrow(builder: ir.IRBuilder, values: Any, format: Format) -> Any:
    """Round a vector to `format`: floats to the nearest with ties to even, integers by wrapping.

    int32 for BFLOAT16 is taken as the bits of a float32, whose lower half is dropped.
    """
    if format == BFLOAT16 and values.type.element == I32:
        return _upper_halves(builder, values)
    values = resize(builder, values, retyped(values, element_ir(format.computed)))
    if format == BFLOAT16 and TARGET.has_bfloat16 and values.type.count == 2 * LANES:
        return _convert_to_bfloat16(builder, values)
    if format == BFLOAT16:
        return _round_to_bfloat16(builder, values)
    if format == FLOAT16 and TARGET.has_float16:
        halves = builder.fptrunc(values, retyped(values, ir.HalfType()))
        return builder.bitcast(halves, retyped(values, I16))
    return _narrow_float16(builder, values) if format == FLOAT16 else values


def _round_to_bfloat16(builder: ir.IRBuilder, values: Any) -> Any:
    bits = builder.bitcast(values, retyped(values, I32))
    # Rounding could carry a NaN into the sign. Cut short, the result of any sum or product that is
    # NaN stays so.
    is_nan = builder.fcmp_unordered("uno", values, values)
    return _upper_halves(builder, builder.select(is_nan, bits, _round_to_even(builder, bits, 16)))


def _convert_to_bfloat16(builder: ir.IRBuilder, values: Any) -> Any:
    """The instruction takes two registers. It would flush denormals, so they go the long way."""
    name, mask = f"llvm.is.fpclass.{suffix(values.type)}", retyped(values, ir.IntType(1))
    denormals = builder.bitcast(call(builder, name, mask, values, I32(_DENORMAL)), I32)
    low, high = pieces(builder, values, 2)
    name, quick_way = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", builder.block
    quick = call(builder, name, retyped(values, BF16), high, low)
    quick = builder.bitcast(quick, retyped(values, I16))
    with builder.if_then(builder.icmp_signed("!=", denormals, I32(0)), likely=False):
        exact, long_way = _round_to_bfloat16(builder, values), builder.block
    result = builder.phi(quick.type)
    result.add_incoming(quick, quick_way)
    result.add_incoming(exact, long_way)
    return result


def _upper_halves(builder: ir.IRBuilder, bits: Any) -> Any:
    """As a shuffle, which takes two registers at once, where a shift and a truncation take one."""
    halves = builder.bitcast(bits, ir.VectorType(I16, 2 * bits.type.count))
    return shuffle(builder, halves, halves, range(sys.byteorder == "little", halves.type.count, 2))


def _round_to_even(builder: ir.IRBuilder, bits: Any, places: int) -> Any:
    """Add what makes dropping the lowest `places` bits round to nearest, with ties to even."""
    half = 1 << places - 1
    is_even = builder.icmp_signed(
        "==", builder.and_(bits, constant(bits, 2 * half)), bits.type(None)
    )
    return builder.add(
        bits, builder.select(is_even, constant(bits, half - 1), constant(bits, half))
    )


# Without hardware support, LLVM's `half` calls a routine that is not linked, so these use bits.
_REBIAS = (127 - 15) << 23


def _widen_float16(builder: ir.IRBuilder, stored: Any) -> Any:
    bits, floats = builder.zext(stored, retyped(stored, I32)), retyped(stored, F32)
    size = builder.and_(bits, constant(bits, 0x7FFF))
    moved = builder.shl(size, constant(bits, 13))
    steps = builder.sitofp(size, floats)
    denormal = builder.bitcast(builder.fmul(steps, constant(steps, 2.0**-24)), bits.type)
    wide = builder.add(moved, constant(bits, _REBIAS))
    for test, limit, special in (
        ("<", 0x0400, denormal),
        (">=", 0x7C00, builder.or_(moved, constant(bits, 0x7F800000))),
    ):
        wide = builder.select(builder.icmp_signed(test, size, constant(bits, limit)), special, wide)
    sign = builder.shl(builder.xor(bits, size), constant(bits, 16))
    return builder.bitcast(builder.or_(wide, sign), floats)


def _narrow_float16(builder: ir.IRBuilder, values: Any) -> Any:
    bits = builder.bitcast(values, retyped(values, I32))
    size = builder.and_(bits, constant(bits, 0x7FFFFFFF))
    # One step of 0.5 is 2**-24, so adding it rounds a denormal's steps into the low bits.
    steps = builder.fadd(builder.bitcast(size, values.type), constant(values, 0.5))
    rounded = _round_to_even(builder, builder.sub(size, constant(bits, _REBIAS)), 13)
    half = builder.lshr(rounded, constant(bits, 13))
    for test, limit, special in (
        ("<", 0x38800000, builder.bitcast(steps, bits.type)),
        (">=", 0x47800000, constant(bits, 0x7C00)),
        (">", 0x7F800000, constant(bits, 0x7E00)),
    ):
        half = builder.select(builder.icmp_signed(test, size, constant(bits, limit)), special, half)
    sign = builder.lshr(builder.xor(bits, size), constant(bits, 16))
    return builder.trunc(builder.or_(half, sign), retyped(bits, I16))
