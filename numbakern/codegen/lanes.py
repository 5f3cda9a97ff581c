"""Moving numbers between lanes. A function here that returns an operation runs in Python, when a
kernel is being put together, so that its pattern is a compile-time constant.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir

from ._compat.names import cgutils
from .datatypes import Definition, VectorOf, call, each, shuffle, spread, suffix
from .vectors import literal, operation


def rearranged(lanes: Iterable[int]) -> Callable[..., Any]:
    """An operation that gives these lanes of a vector, in this order."""
    order = tuple(lanes)

    @operation
    def rearrange(_: Any, values: VectorOf) -> Definition:
        result = VectorOf(values.element, len(order), values.shape)
        return each(result, (values,), lambda builder, x: shuffle(builder, x, x, order))

    return rearrange


@operation
def end_to_end(_: Any, first: VectorOf, second: VectorOf) -> Definition:
    """Two vectors as one of twice the lanes."""
    result = VectorOf(first.element, 2 * first.lanes, first.shape)
    return each(result, (first, second), lambda b, x, y: shuffle(b, x, y, range(result.lanes)))


def _per_group(values: VectorOf, size: Any, combine: Callable[..., Any]) -> Definition:
    def emit(builder: ir.IRBuilder, x: Any, _: Any) -> Any:
        width = literal(size) // 2
        while width:
            low = [lane for lane in range(x.type.count) if not lane & width]
            high = [lane + width for lane in low]
            x = combine(builder, shuffle(builder, x, x, low), shuffle(builder, x, x, high))
            width //= 2
        return x

    return each(VectorOf(values.element, values.lanes // literal(size)), (values, size), emit)


@operation
def group_sums(_: Any, values: VectorOf, size: Any) -> Definition:
    """The sum of each `size` neighbouring integers."""
    return _per_group(values, size, ir.IRBuilder.add)


@operation
def group_maxima(_: Any, values: VectorOf, size: Any) -> Definition:
    """The largest of each `size` neighbouring integers."""
    return _per_group(values, size, lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y))


@operation
def largest(_: Any, values: VectorOf) -> Definition:
    """The largest of each vector's integers, as a vector of one lane."""
    result = VectorOf(values.element, 1, values.shape)

    def emit(builder: ir.IRBuilder, x: Any) -> Any:
        top = call(builder, f"llvm.vector.reduce.smax.{suffix(x.type)}", x.type.element, x)
        return spread(builder, top, result.cell)

    return each(result, (values,), emit)


@operation
def transposed(_: Any, square: VectorOf) -> Definition:
    """A column of as many vectors as each has lanes, with lane i of vector j as lane j of i."""
    n = square.lanes
    # Two rounds stay within 128 bits, and the rest move whole 128 bits: both are one instruction.
    quads = range(0, n, 4)
    rounds = {
        1: [[q + i + half for q in quads for i in (0, n, 1, n + 1)] for half in (0, 2)],
        2: [[q + i + half for q in quads for i in (0, 1, n, n + 1)] for half in (0, 2)],
    }
    whole = [[q + i for q in range(odd, 2 * n, 8) for i in range(4)] for odd in (0, 4)]
    rounds |= {distance: whole for distance in (4, 8) if distance < n}

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, args[0])
        for distance, orders in rounds.items():
            for i in (i for i in range(n) if not i & distance):
                pair = vectors[i], vectors[i + distance]
                vectors[i], vectors[i + distance] = (shuffle(builder, *pair, o) for o in orders)
        return cgutils.pack_array(builder, [vectors[q + i] for q in quads for i in (0, 2, 1, 3)])

    return square(square), codegen
