"""The multiplication at the heart of the matmul kernels, in each CPU's best instructions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from .datatypes import (
    BF16,
    I16,
    I32,
    Definition,
    VectorOf,
    call,
    constant,
    each,
    joined,
    like,
    opaque,
    pieces,
    retyped,
    shuffle,
)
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

    On x86, int8 `weights` are unsigned. Where `TARGET.byte_dot_saturates`, two neighbouring
    products must fit 16 bits together; `sums` may then be int16, with two products in each lane.
    Floats may be longer than `sums`, and wrap round.
    """
    emit = {types.float32: emit_multiply_add, types.int16: _pairs, types.int8: _bytes}[
        values.element
    ]
    if sums.element == types.int16:
        emit = _byte_pairs
    return each(like(sums, weights, values), (weights, values, sums), partial(_by_register, emit))


@operation
def signed_dot(_: Any, weights: Any, values: Any, sums: Any) -> Definition:
    """`dot` of any signed int8 `weights`, where `TARGET.byte_dot_saturates`. No value is -128."""

    def emit(builder: ir.IRBuilder, a: Any, b: Any, sums: Any) -> Any:
        is_negative = builder.icmp_signed("<", a, a.type(None))
        if LANES == 8:
            b = call(builder, "llvm.x86.avx2.psign.b", b.type, b, a)
        else:
            b = builder.select(is_negative, builder.neg(b), b)
        return _bytes(builder, builder.select(is_negative, builder.neg(a), a), b, sums)

    return each(like(sums, weights, values), (weights, values, sums), partial(_by_register, emit))


@operation
def bfloat16_dot(_: Any, weights: Any, values: Any, sums: Any) -> Definition:
    """`dot` of int16 that hold bfloat16 numbers, into float32, where `TARGET.has_bfloat16`."""

    def emit(builder: ir.IRBuilder, a: Any, b: Any, sums: Any) -> Any:
        pairs = (builder.bitcast(x, retyped(x, BF16)) for x in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs)

    return each(like(sums, weights, values), (weights, values, sums), partial(_by_register, emit))


@operation
def hidden(_: Any, value: Any) -> Definition:
    """The same integer or registers, at no cost, but LLVM cannot see how they came about."""
    if isinstance(value, VectorOf):
        return each(value, (value,), lambda builder, x: opaque(builder, x))
    return types.int64(types.int64), lambda _, builder, __, args: opaque(builder, args[0])


def segment_sums(largest: int) -> Callable[..., Any]:
    """For AVX2: sums each four neighbours of 32 int32 lanes, none of them larger than `largest`.

    Two registers become one, twice, and no lane leaves its 128 bits. So the sums come in the order
    0, 2, 4, 6, 1, 3, 5, 7.
    """

    def halve(builder: ir.IRBuilder, a: Any, b: Any, largest: int) -> Any:
        if largest < 1 << 15:
            both = call(builder, "llvm.x86.avx2.packssdw", ir.VectorType(I16, 16), a, b)
            return call(builder, "llvm.x86.avx2.pmadd.wd", _SUMS, both, constant(both, 1))
        even = [0, 2, 8, 10, 4, 6, 12, 14]
        return builder.add(*(shuffle(builder, a, b, [i + odd for i in even]) for odd in (0, 1)))

    @operation
    def add_up(_: Any, values: VectorOf) -> Definition:
        def emit(builder: ir.IRBuilder, x: Any) -> Any:
            a, b, c, d = pieces(builder, x, 4)
            halves = halve(builder, a, b, largest), halve(builder, c, d, largest)
            return halve(builder, *halves, 2 * largest)

        return each(VectorOf(types.int32, LANES, values.shape), (values,), emit)

    return add_up


def _by_register(emit: Callable[..., Any], builder: ir.IRBuilder, a: Any, b: Any, sums: Any) -> Any:
    def cut(value: Any) -> list[Any]:
        bits = value.type.count * getattr(value.type.element, "width", 32)
        return pieces(builder, value, max(bits // _BITS, 1))

    totals = cut(sums)
    for index, pair in enumerate(zip(cut(a), cut(b), strict=True)):
        totals[index % len(totals)] = emit(builder, *pair, totals[index % len(totals)])
    return joined(builder, totals)


def _byte_pairs(builder: ir.IRBuilder, a: Any, b: Any, sums: Any) -> Any:
    return builder.add(sums, call(builder, f"llvm.x86.{_X86['bytes']}", sums.type, a, b))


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
        pairs = _byte_pairs(builder, a, b, ir.VectorType(I16, 2 * LANES)(None))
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
