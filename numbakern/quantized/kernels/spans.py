"""Decoders, generated from a format's record.

Every format is read a *span* at a time: 256 weights of one row, which are whole blocks. Each
reader here gives one vector, with a lane for each of the span's `channels` that it was built for.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from ...codegen import (
    CACHE_LINE,
    FLOAT32,
    INT8,
    INT32,
    Bytes,
    Floats,
    Pointer,
    Vector,
    bit_fields,
    convert,
    fill,
    grid_points,
    halves_at,
    inline,
    load,
    look_up,
    pointer,
    rearranged,
    reinterpret,
    signed_look_up,
    store,
    where,
)
from ...runtime.tensors import FORMATS
from .._compat import grid_of
from ..formats.record import Apart, Bits, Factor, Grid, WeightFormat
from .products import Layout, Matrix

SPAN = 256
MAX_SPAN_BYTES = 4 * SPAN


class Span(NamedTuple):
    codes: Bytes  # all of its bytes may be read
    scales: Floats  # the matrix's, if they lie apart
    row: int
    scales_stride: int
    first: int  # channel
    channels: int  # of the row


Places = list[tuple[int, int]]
Reader = Callable[[Span], Vector]


def span_bytes(format: WeightFormat) -> int:
    return SPAN // format.block * format.block_bytes


@cache
def span_finder(format: WeightFormat) -> Callable[[Matrix, Layout, int, int, Pointer], Span]:
    block, block_bytes, size = format.block, format.block_bytes, span_bytes(format)
    # Pieces of a known size need no call of memcpy, which would cost the loop its registers.
    may_be_short, piece = block < SPAN, block_bytes if block > 1 else CACHE_LINE

    @inline
    def span_at(matrix: Matrix, layout: Layout, row: int, first: int, spare: Pointer) -> Span:
        """A row's last span may be short. It is then copied to `spare`, and filled with zeros."""
        codes = matrix.codes + (row * layout.row_stride + (first >> 8) * size)
        if may_be_short and first + SPAN > layout.channels:
            store(spare, fill(0, INT8, size))
            left = (layout.channels - first) // block * block_bytes
            for i in range(0, left, piece):
                store(spare + i, load(codes + i, piece if block > 1 else left - i, piece))
            codes = spare
        return Span(codes, matrix.scales, row, layout.scales_stride, first, layout.channels)

    return span_at


def _places(format: WeightFormat, bits: Bits, channels: Sequence[int]) -> Places:
    within = [bits.place(channel % format.block) for channel in channels]
    starts = [channel // format.block * format.block_bytes for channel in channels]
    return [(start + byte, shift) for start, (byte, shift) in zip(starts, within, strict=True)]


def _fields(
    format: WeightFormat, fields: Sequence[Bits], channels: Sequence[int]
) -> list[tuple[int, Places]]:
    return [(bits.width, _places(format, bits, channels)) for bits in fields]


def _on_grid(format: WeightFormat, grid: Grid, channels: Sequence[int]) -> Callable[..., Vector]:
    """`channels` come in runs of eight."""
    codes = _fields(format, format.codes, range(0, SPAN, grid.size))
    (signs,) = _fields(format, [grid.signs], range(0, SPAN, 8))
    octets = [channel // 8 for channel in channels[::8]]
    return grid_points(grid_of(format.name), codes, signs, span_bytes(format), octets)


def codes_reader(format: WeightFormat, channels: Sequence[int], plus: int = 0) -> Reader:
    """table[code] + `plus`, wrapping round in int8; or for a float format, its numbers."""
    if not format.codes:
        number, pick = FORMATS[format.dtype], rearranged(channels)

        @inline
        def numbers(span: Span) -> Vector:
            return pick(load(pointer(span.codes, number), None, SPAN))

        return numbers

    if format.grid:
        read = _on_grid(format, format.grid, channels)
    else:
        fields = _fields(format, format.codes, channels)
        read = bit_fields(fields, span_bytes(format), INT8, len(channels))
    replace = look_up([(entry + plus) % 256 for entry in format.table])

    @inline
    def codes(span: Span) -> Vector:
        return read(span.codes) + plus

    @inline
    def entries(span: Span) -> Vector:
        return replace(read(span.codes))

    return entries if format.table else codes


def bfloat16_reader(format: WeightFormat, channels: Sequence[int]) -> Reader:
    """The numbers of an 8-bit float format, exactly, as the bits of bfloat16."""
    sizes = torch.arange(128, dtype=torch.uint8, device="cpu").view(format.dtype)
    widen, pick = signed_look_up(sizes.bfloat16().view(torch.int16).tolist()), rearranged(channels)

    @inline
    def numbers(span: Span) -> Vector:
        return widen(pick(load(span.codes, None, SPAN)))

    return numbers


@inline
def _power_of_two(exponents: Vector) -> Vector:
    """2 ** (e - 128) for the low byte e of each int32. The two smallest are denormal."""
    e = exponents & 0xFF
    return reinterpret(where(e < 2, (e << 21) + (1 << 21), e - 1 << 23), FLOAT32)


def _in_block(format: WeightFormat, factor: Factor, channels: Sequence[int]) -> Reader:
    size, zero, times = span_bytes(format), float(factor.zero), float(factor.times)
    number = _places(format, Bits(8, lambda _: (factor.byte, 0)), channels)
    read_exponents = bit_fields([(8, number)], size, INT32, len(channels))
    read_halves = halves_at([byte for byte, _ in number], size)
    read_bits = bit_fields(_fields(format, factor.bits, channels), size, INT32, len(channels))

    @inline
    def powers(span: Span) -> Vector:
        return _power_of_two(read_exponents(span.codes))

    @inline
    def halves(span: Span) -> Vector:
        return read_halves(span.codes) * times

    @inline
    def multiples(span: Span) -> Vector:
        return read_halves(span.codes) * times * (convert(read_bits(span.codes), FLOAT32) - zero)

    return powers if factor.is_exponent else multiples if factor.bits else halves


def _apart(apart: Apart, channels: Sequence[int]) -> Reader:
    rows, width = apart.rows, apart.channels or SPAN
    count, pace = SPAN // width, SPAN // width if apart.channels else 0
    pick = rearranged(channel // width for channel in channels)

    @inline
    def place(span: Span) -> tuple[int, int]:
        """Where its first scale lies, and how many are left in the row."""
        start = span.row // rows * span.scales_stride + (span.first >> 8) * pace
        return start, (span.channels - span.first + width - 1) // width

    @inline
    def floats(span: Span) -> Vector:
        start, left = place(span)
        return pick(load(span.scales + start, left, count))

    @inline
    def powers(span: Span) -> Vector:
        start, left = place(span)
        exponents = load(pointer(span.scales, INT8) + start, left, count)
        return _power_of_two(convert(pick(exponents), INT32))

    return powers if apart.is_exponent else floats


def factor_reader(
    format: WeightFormat, factor: Factor | Apart | None, channels: Sequence[int], absent: float
) -> Reader:
    """The format's `scale` or `minimum`, or `absent` if it has none."""
    if isinstance(factor, Factor):
        return _in_block(format, factor, channels)
    if isinstance(factor, Apart):
        return _apart(factor, channels)
    lanes = len(channels)

    @inline
    def constant(span: Span) -> Vector:
        return fill(absent, FLOAT32, lanes)

    return constant


@cache
def weights_reader(format: WeightFormat) -> Reader:
    """The span's 256 weights in float32, with the bits of the reference."""
    groups, spread = (
        range(0, SPAN, format.group),
        rearranged(i // format.group for i in range(SPAN)),
    )
    codes = codes_reader(format, range(SPAN), -format.zero)
    scales = factor_reader(format, format.scale, groups, 1.0)
    minima = factor_reader(format, format.minimum, groups, 0.0)

    @inline
    def weights(span: Span) -> Vector:
        return convert(codes(span), FLOAT32) * spread(scales(span)) - spread(minima(span))

    return weights
