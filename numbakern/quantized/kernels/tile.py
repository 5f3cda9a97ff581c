"""The micro-kernel of the int8 format: a tile of sums in registers, over one block of channels.

    sums[token, row] += sum(codes[row][k] * x[token][k] for k in range(count))

Lanes run along k, so it needs neither repacked weights nor a full vector of tokens. Each sum is
added up in one fixed order, whatever the tile's shape.
"""

from collections.abc import Callable

from ...codegen import (
    FLOAT32,
    INT8,
    INT32,
    Pointer,
    Vector,
    convert,
    dot,
    inline,
    load,
    outline,
    pointer,
    prefetch,
    repeat,
    store,
    totals,
)
from .packing import BYTES, CODE_OFFSET, FIRST_SUMS, FLOATS, HEADER, Packing


def micro_kernel(packing: Packing, height: int, width: int) -> Callable[..., None]:
    format, step = packing.format, packing.step
    sum_format = FLOAT32 if packing is FLOATS else INT32
    offset = CODE_OFFSET if packing is BYTES else 0
    cells = height * width
    # For one token, a prefetch for each 8 bytes would be a fifth of the instructions.
    is_unrolled = width == 1 and step <= 8

    @inline
    def widen(codes: Vector) -> Vector:
        return convert(codes ^ offset, format)

    @inline
    def add_vector(codes: Pointer, x: Pointer, k: int, lanes: Vector) -> Vector:
        return dot(widen(load(codes + k, None, step)), load(x + k, None, step), lanes)

    @outline
    def add_block(
        codes: Pointer, x: Pointer, count: int, sums: Pointer, ahead: int, pace: int
    ) -> None:
        """`codes` is a column of `height` rows, and `x` a row of `width` tokens' packed codes.

        Meanwhile prefetch from `ahead` bytes along each row, `pace` bytes further with each vector.
        """
        header, k, whole = pointer(x, INT8) - HEADER, 0, count - count % step
        lanes = repeat(load(pointer(header + FIRST_SUMS, sum_format)), height, width)
        if whole < count:
            rest = widen(load(codes + whole, count - whole, step))
            lanes = dot(rest, load(x + whole, None, step), lanes)
        if is_unrolled:
            while k + 4 * step <= whole:
                prefetch(codes + ahead)
                lanes = add_vector(codes, x, k + step, add_vector(codes, x, k, lanes))
                lanes = add_vector(
                    codes, x, k + 3 * step, add_vector(codes, x, k + 2 * step, lanes)
                )
                k, ahead = k + 4 * step, ahead + 4 * pace
        while k < whole:
            prefetch(codes + ahead)
            lanes = add_vector(codes, x, k, lanes)
            k, ahead = k + step, ahead + pace
        scaled = convert(lanes, FLOAT32) * load(pointer(header, FLOAT32))
        store(sums, load(sums, None, cells) + totals(scaled))

    return add_block
