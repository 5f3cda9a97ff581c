"""How a format's codes meet packed activations on this CPU. Both block matmuls use this.

sum(weight * x) over a group = scale * x_scale * dot(codes, x_codes) - offset * x_sum
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ...codegen import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    LANES,
    TARGET,
    Format,
    Vector,
    bfloat16_dot,
    convert,
    dot,
    fill,
    inline,
    multiply_add,
    rearranged,
    signed_dot,
)
from ..formats import WeightFormat
from .groups import GROUP, HALF, packed_order
from .packing import BFLOATS, CODE_OFFSET, FLOATS, Packing
from .spans import SPAN, Span, bfloat16_reader, codes_reader, factor_reader


class Half(NamedTuple):
    """The first or the second 16 weights of each of a span's eight groups."""

    codes: Vector  # [128], in the packing's format
    scales: Vector  # [8]
    offsets: Vector  # [8]


class Operands(NamedTuple):
    halves: Callable[[Span], tuple[Half, Half]]
    has_offsets: bool


def _largest(format: WeightFormat) -> int | None:
    """The largest code, if they are all small and unsigned. A grid's are made so."""
    if format.grid:
        return 2 * format.grid.largest
    width = sum(bits.width for bits in format.codes)
    if width == 8 or min(format.table, default=0) < 0:
        return None
    return max(format.table, default=(1 << width) - 1)


@cache
def operands(format: WeightFormat, packing: Packing) -> Operands:
    largest, number = _largest(format), packing.format
    if packing.format is not INT8 or not TARGET.is_x86:
        plus = -format.zero
    elif format.grid:  # x86 multiplies unsigned bytes by signed ones
        plus = format.grid.largest
    else:
        plus = 0 if largest or TARGET.byte_dot_saturates else CODE_OFFSET
    zero, has_minimum = float(format.zero + plus), format.minimum is not None

    order = packed_order(packing)
    read = (
        bfloat16_reader(format, order) if packing is BFLOATS else codes_reader(format, order, plus)
    )

    def cutter(which: int) -> Callable[[Span, Vector], Half]:
        own = rearranged(range(which * HALF, (which + 1) * HALF))
        groups = range(16 * which if format.group < GROUP else 0, SPAN, GROUP)
        scales = factor_reader(format, format.scale, groups, 1.0)
        minima = factor_reader(format, format.minimum, groups, 0.0)

        @inline
        def half(span: Span, codes: Vector) -> Half:
            scale, offsets = scales(span), minima(span)
            if zero:
                offsets = multiply_add(scale, zero, offsets) if has_minimum else scale * zero
            return Half(convert(own(codes), number), scale, offsets)

        return half

    first, second = cutter(0), cutter(1)

    @inline
    def halves(span: Span) -> tuple[Half, Half]:
        codes = read(span)
        return first(span, codes), second(span, codes)

    return Operands(halves, has_offsets=has_minimum or zero != 0)


class Summing(NamedTuple):
    """From zeros of `format`, sums = add(codes, x, sums) a few times; settle(sums) has 32 bits."""

    format: Format
    add: Callable[[Vector, Vector, Vector], Vector]
    settle: Callable[[Vector], Vector]


@inline
def _as_they_are(sums: Vector) -> Vector:
    return sums


def largest_sum(format: WeightFormat, packing: Packing, times: int) -> int:
    """The size that `times` additions can give to a lane of 32 bits."""
    return times * packing.per_lane * (_largest(format) or 255) * packing.largest_code


def longest_sum(format: WeightFormat, packing: Packing, most: int) -> int:
    """How many additions, by halving `most`, can be made in 16 bits. If none can, `most`."""
    times = most
    while times > 1 and largest_sum(format, packing, times) >= 1 << 16:
        times //= 2
    is_narrow = packing.format is INT8 and TARGET.byte_dot_saturates and _largest(format)
    return times if is_narrow else most


def summing(format: WeightFormat, packing: Packing, times: int, lanes: int = LANES) -> Summing:
    """For `times` additions to `lanes` lanes of 32 bits."""
    if packing is BFLOATS:
        return Summing(FLOAT32, bfloat16_dot, _as_they_are)
    if packing.format is not INT8 or not TARGET.byte_dot_saturates:
        return Summing(FLOAT32 if packing is FLOATS else INT32, dot, _as_they_are)
    if _largest(format) is None:
        return Summing(INT32, signed_dot, _as_they_are)
    if largest_sum(format, packing, times) >= 1 << 16:
        return Summing(INT32, dot, _as_they_are)
    pairs = 2 * lanes

    @inline
    def widen(sums: Vector) -> Vector:
        return dot(sums, fill(1, INT16, pairs), fill(0, INT32, lanes))

    return Summing(INT16, dot, widen)  # which saves one multiplication in two
