"""The multiplication at the heart of the matmul kernels, in each CPU's best instructions."""

from typing import Any

from llvmlite import ir
from numba import types

from .datatypes import I16, I32, Definition, call, constant, each, like, retyped, shuffle
from .target import LANES, TARGET
from .vectors import emit_multiply_add, operation

_BITS = 32 * LANES
_SUMS = ir.VectorType(I32, LANES)
_X86 = {
    4: {"pairs": "sse2.pmadd.wd"},
    8: {"pairs": "avx2.pmadd.wd", "bytes": "avx2.pmadd.ub.sw"},
    16: {"pairs": "avx512.pmaddw.d.512", "bytes": "avx512.pmaddubs.w.512"},
}[LANES]


@operation
def dot(_: Any, weights: Any, values: Any, sums: Any) -> Definition:
    """Add to each lane of `sums` the products that lie in it: one float32, two int16 or four int8.

    int8 `weights` have had `TARGET.code_offset` added. Where `TARGET.byte_dot_saturates`, two
    neighbouring int8 `values` must sum to at most 128 in magnitude: 255 * 128 fits 16 bits.
    """
    emit = {types.float32: emit_multiply_add, types.int16: _pairs, types.int8: _bytes}
    return each(like(sums, weights, values), (weights, values, sums), emit[values.element])


def _pairs(builder: ir.IRBuilder, a: Any, b: Any, sums: Any) -> Any:
    if TARGET.has_vnni:
        return _vnni(builder, "vpdpwssd", a, b, sums)
    if TARGET.is_x86:
        return builder.add(sums, call(builder, f"llvm.x86.{_X86['pairs']}", _SUMS, a, b))
    wide = retyped(a, I32)
    return _add_neighbours(builder, builder.mul(builder.sext(a, wide), builder.sext(b, wide)), sums)


def _bytes(builder: ir.IRBuilder, a: Any, b: Any, sums: Any) -> Any:
    if TARGET.has_vnni:
        return _vnni(builder, "vpdpbusd", a, b, sums)
    if TARGET.has("dotprod"):
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", _SUMS, sums, a, b)
    if TARGET.byte_dot_saturates:
        pairs = call(builder, f"llvm.x86.{_X86['bytes']}", ir.VectorType(I16, 2 * LANES), a, b)
        return _pairs(builder, pairs, constant(pairs, 1), sums)
    wide, extend = retyped(a, I16), builder.zext if TARGET.code_offset else builder.sext
    products = builder.mul(extend(a, wide), builder.sext(b, wide))
    return _add_neighbours(builder, builder.sext(products, retyped(a, I32)), sums)


def _vnni(builder: ir.IRBuilder, name: str, a: Any, b: Any, sums: Any) -> Any:
    # Operands as int32 lanes are the older spelling, which newer LLVMs upgrade when they parse it.
    operands = (builder.bitcast(value, _SUMS) for value in (a, b))
    return call(builder, f"llvm.x86.avx512.{name}.{_BITS}", _SUMS, sums, *operands)


def _add_neighbours(builder: ir.IRBuilder, products: Any, sums: Any) -> Any:
    while (count := products.type.count) > LANES:
        even, odd = (shuffle(builder, products, products, range(i, count, 2)) for i in (0, 1))
        products = builder.add(even, odd)
    return builder.add(sums, products)
