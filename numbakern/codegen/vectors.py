"""Operations on vectors, beyond Python's operators. Each has a portable form.

Arguments named `format`, `lanes`, `rows`, `columns` and `distance` are compile-time constants.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from . import formats
from ._compat.names import cgutils
from .datatypes import (
    F32,
    I32,
    Definition,
    VectorOf,
    call,
    each,
    joined,
    like,
    resize,
    retyped,
    shuffle,
    spread,
    suffix,
)
from .target import LANES, TARGET

operation = intrinsic(prefer_literal=True)


def literal(argument: Any, default: int = 1) -> int:
    """The value of a compile-time argument that may have been left out."""
    if isinstance(argument, types.IntegerLiteral):
        return int(argument.literal_value)
    if argument is None or isinstance(argument, (types.Omitted, types.NoneType)):
        return default
    raise TypeError(f"expected a compile-time integer, got {argument}")


def given(*arguments: Any) -> tuple[types.Type, ...]:
    """Argument types for a signature, with those that were left out marked so."""
    return tuple(types.Omitted(None) if argument is None else argument for argument in arguments)


def _first_vector(*operands: types.Type) -> VectorOf:
    return like(next(x for x in operands if isinstance(x, VectorOf)), *operands)


@operation
def fill(_: Any, value: Any, format: Any, lanes: Any = None) -> Definition:
    """A vector with `value` in every lane."""
    result = VectorOf(format.instance_type.computed, literal(lanes, LANES))
    return each(result, given(value, format, lanes), lambda b, x, *_: spread(b, x, result.cell))


@operation
def repeat(_: Any, values: Any, rows: Any, columns: Any) -> Definition:
    """Broadcast a vector, a row or a column to a whole tile."""
    result = VectorOf(values.element, values.lanes, (literal(rows), literal(columns)))
    return each(result, (values, rows, columns), lambda _, x, *__: x)


@operation
def column(_: Any, vectors: types.UniTuple, rows: Any) -> Definition:
    """A tuple of vectors as a column of `rows`. The last repeats as often as it must."""
    result = VectorOf(vectors.dtype.element, vectors.dtype.lanes, (literal(rows), 1))

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        places = [min(row, len(vectors) - 1) for row in range(literal(rows))]
        return cgutils.pack_array(builder, [builder.extract_value(args[0], [i, 0]) for i in places])

    return result(vectors, rows), codegen


@operation
def row_of(_: Any, vectors: Any, row: Any) -> Definition:
    """One vector of a column."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, [builder.extract_value(args[0], literal(row))])

    return VectorOf(vectors.element, vectors.lanes)(vectors, row), codegen


@operation
def lane_numbers(_: Any, lanes: Any) -> Definition:
    """0, 1, 2, ... as int32."""
    result = VectorOf(types.int32, literal(lanes))
    return each(result, (lanes,), lambda *_: ir.Constant(result.cell, list(range(result.lanes))))


@operation
def convert(_: Any, values: Any, format: Any) -> Definition:
    """The same numbers in the type that `format` is computed in. Not for float to integer."""
    result = values.of(format.instance_type.computed)
    return each(result, (values, format), lambda b, x, _: resize(b, x, result.cell))


@operation
def reinterpret(_: Any, values: Any, format: Any) -> Definition:
    """The same bits, read as another type, in as many lanes as they fill."""
    element = format.instance_type.computed
    result = VectorOf(
        element, values.lanes * values.element.bitwidth // element.bitwidth, values.shape
    )
    return each(result, (values, format), lambda b, x, _: b.bitcast(x, result.cell))


@operation
def round_to(_: Any, values: Any, format: Any) -> Definition:
    """What storing in `format` and loading again would give."""

    def emit(builder: ir.IRBuilder, x: Any, _: Any) -> Any:
        stored = formats.narrow(builder, x, format.instance_type)
        return formats.widen(builder, stored, format.instance_type)

    return each(values, (values, format), emit)


@operation
def where(_: Any, condition: Any, a: Any, b: Any) -> Definition:
    result = like(_first_vector(a, b), condition)

    def emit(builder: ir.IRBuilder, test: Any, *choices: Any) -> Any:
        return builder.select(test, *(spread(builder, x, result.cell) for x in choices))

    return each(result, (condition, a, b), emit)


def _unary(name: str, values: VectorOf) -> Definition:
    name = f"llvm.{name}.{suffix(values.cell)}"
    return each(values, (values,), lambda builder, x: call(builder, name, x.type, x))


@operation
def sqrt(_: Any, values: Any) -> Definition:
    return _unary("sqrt", values)


@operation
def absolute(_: Any, values: Any) -> Definition:
    return _unary("fabs", values)


def emit_without_denormals(builder: ir.IRBuilder, x: Any, wanted: Any) -> Any:
    """Floats with every denormal as zero, if `wanted`. Testing bits is one instruction."""
    width, exponent = (32, 0xFF << 23) if x.type.element == F32 else (64, 0x7FF << 52)
    bits = retyped(x, ir.IntType(width))
    choices = bits.element(exponent), bits.element(-1)
    if isinstance(wanted.type, ir.VectorType):
        choices = tuple(spread(builder, choice, bits) for choice in choices)
    mask = spread(builder, builder.select(wanted, *choices), bits)
    kept = builder.and_(builder.bitcast(x, bits), mask)
    return builder.select(builder.icmp_signed("!=", kept, bits(None)), x, x.type(None))


def emit_extreme(builder: ir.IRBuilder, symbol: str, x: Any, y: Any) -> Any:
    keep = builder.or_(builder.fcmp_ordered(symbol, x, y), builder.fcmp_unordered("uno", x, x))
    return builder.select(keep, x, y)


def _extreme(symbol: str, a: Any, b: Any) -> Definition:
    result = _first_vector(a, b)

    def emit(builder: ir.IRBuilder, *pair: Any) -> Any:
        return emit_extreme(builder, symbol, *(spread(builder, x, result.cell) for x in pair))

    return each(result, (a, b), emit)


@operation
def maximum(_: Any, a: Any, b: Any) -> Definition:
    """The larger float, or NaN if either is."""
    return _extreme(">", a, b)


@operation
def minimum(_: Any, a: Any, b: Any) -> Definition:
    """The smaller float, or NaN if either is."""
    return _extreme("<", a, b)


def emit_multiply_add(builder: ir.IRBuilder, a: Any, b: Any, c: Any) -> Any:
    if TARGET.has_fma:
        return call(builder, f"llvm.fma.{suffix(c.type)}", c.type, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


@operation
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Definition:
    """a * b + c, rounded once where the CPU can."""
    result = _first_vector(a, b, c)

    def emit(builder: ir.IRBuilder, *values: Any) -> Any:
        return emit_multiply_add(builder, *(spread(builder, x, result.cell) for x in values))

    return each(result, (a, b, c), emit)


@operation
def swap(_: Any, values: Any, distance: Any) -> Definition:
    """Exchange each lane with the one `distance` away, a power of two."""
    order = [lane ^ literal(distance) for lane in range(values.lanes)]
    return each(values, (values, distance), lambda b, x, _: shuffle(b, x, x, order))


@operation
def every(_: Any, values: Any, distance: Any) -> Definition:
    """Lanes 0, distance, 2 * distance, ..."""
    order = range(0, values.lanes, literal(distance))
    result = VectorOf(values.element, len(order), values.shape)
    return each(result, (values, distance), lambda b, x, _: shuffle(b, x, x, order))


def _fold(builder: ir.IRBuilder, vectors: list[Any]) -> tuple[list[Any], list[int]]:
    """Sum the lanes of each vector. Returns vectors of sums, and where each input's sum lies.

    Two vectors that are halved share one register for the next round, so the work is about one
    addition a vector, not one a round. Every sum adds its lanes in the same order.
    """
    lanes = vectors[0].type.count
    places = [index * lanes for index in range(len(vectors))]
    width = lanes // 2
    while width:
        # Lanes whose `width` bit is clear fold the first vector, and the others the second.
        low = [lane + lanes - width if lane & width else lane for lane in range(lanes)]
        high = [lane + width for lane in low]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [
            builder.fadd(shuffle(builder, a, b, low), shuffle(builder, a, b, high))
            for a, b in pairs
        ]
        places = [at // lanes // 2 * lanes + at % lanes + at // lanes % 2 * width for at in places]
        width //= 2
    return vectors, places


@operation
def total(_: Any, values: Any) -> Definition:
    """The sum of a float vector's lanes."""

    def emit(builder: ir.IRBuilder, x: Any) -> Any:
        if (lanes := x.type.count).bit_count() > 1:  # folding halves it
            wanted = range(1 << lanes.bit_length())
            x = shuffle(builder, x, x.type(None), [min(lane, lanes) for lane in wanted])
        return builder.extract_element(_fold(builder, [x])[0][0], I32(0))

    return each(values.element, (values,), emit)


@operation
def totals(_: Any, tile: Any) -> Definition:
    """One vector with a lane for each cell of a float tile, column after column: its sum."""
    result = VectorOf(tile.element, tile.shape[0] * tile.shape[1])

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        vectors, places = _fold(builder, cgutils.unpack_tuple(builder, args[0]))
        whole = joined(builder, vectors)
        return cgutils.pack_array(builder, [shuffle(builder, whole, whole, places)])

    return result(tile), codegen
