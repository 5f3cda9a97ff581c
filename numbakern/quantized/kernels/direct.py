"""A few tokens times weights in a block format: decode in registers, and multiply at once.

Memory is the limit here. Lanes run along the channels, and each row is summed in one fixed order,
whichever tokens share its decoding.
"""

from collections.abc import Callable
from functools import cache

from ...codegen import (
    FLOAT32,
    INT8,
    LANES,
    Pointer,
    Vector,
    across,
    convert,
    dot,
    down,
    fill,
    inline,
    load,
    multiply_add,
    outline,
    pointer,
    prefetch,
    prefetch_far,
    rearranged,
    repeat,
    segment_sums,
    stack,
    store,
    totals,
)
from ..formats import WeightFormat
from .groups import (
    FIRST_SUMS,
    GROUP,
    GROUPS,
    HALF,
    HEADER,
    SCALES,
    SECOND_SUMS,
    SUMS,
    packed_span_bytes,
)
from .operands import largest_sum, operands, summing
from .packing import OCTETS, Packing
from .products import Product
from .spans import MAX_SPAN_BYTES, SPAN, Span, span_bytes, span_finder

MAX_ROWS = 512  # in a task
PREFETCH_BYTES = 3072  # ahead, in one stream: taking turns among several measured slower
# Floats have so many lines to a span that fetching them into the first-level cache stalls the loop.
FAR_BYTES = 8192 if LANES == 16 else 2048  # as measured on Zen 4, and on Zen 3
BUNCH = 8  # rows whose lanes are added up together, which costs less than one by one


def _lanes(packing: Packing) -> int:
    """Of the running sums. Wider activations make more additions, which must not wait in line."""
    return max(LANES if packing.format is INT8 else 2 * LANES, GROUPS)


def _product_lanes(packing: Packing) -> int:
    """A half's later runs wrap round, into the lanes of its first."""
    return GROUPS * packing.run // packing.per_lane


def _scaling(packing: Packing, largest: int) -> Callable[[Vector, Vector, Vector], Vector]:
    """sums += products * scales, where a group's products fill several neighbouring lanes."""
    lanes, add_up = _product_lanes(packing), segment_sums(largest)
    even, odd = (rearranged(range(first, lanes, 2)) for first in (0, 1))
    spread = rearranged(lane * GROUPS // lanes for lane in range(lanes))

    @inline
    def lane_by_lane(products: Vector, scales: Vector, sums: Vector) -> Vector:
        return dot(convert(products, FLOAT32), spread(scales), sums)

    @inline
    def group_by_group(products: Vector, scales: Vector, sums: Vector) -> Vector:
        return multiply_add(convert(add_up(products), FLOAT32), scales, sums)

    @inline
    def pair_by_pair(products: Vector, scales: Vector, sums: Vector) -> Vector:
        return multiply_add(convert(even(products) + odd(products), FLOAT32), scales, sums)

    if packing.format is not INT8 or LANES != GROUPS:
        return lane_by_lane
    return pair_by_pair if packing is OCTETS else group_by_group


@cache
def micro_kernel(format: WeightFormat, packing: Packing) -> Callable[..., tuple[Vector, Vector]]:
    halves_of, has_offsets = operands(format, packing)
    is_split, number, lanes = format.group < GROUP, packing.format, _product_lanes(packing)
    times = (16 if is_split else GROUP) // packing.run
    sum_format, add, settle = summing(format, packing, times, lanes)
    sum_lanes = 4 * lanes // sum_format.size
    add_scaled = _scaling(packing, largest_sum(format, packing, times))

    @inline
    def add_span(
        span: Span, packed: Pointer, sums: Vector, excess: Vector
    ) -> tuple[Vector, Vector]:
        """For a row of tokens. A product so far is the total of `sums` less that of `excess`."""
        header, x = pointer(packed, FLOAT32), pointer(packed + HEADER, number)
        (first, second), zeros = halves_of(span), fill(0, sum_format, sum_lanes)
        x_scales = load(header + SCALES, None, GROUPS)
        products = add(first.codes, load(x, None, HALF), zeros)
        if is_split:
            sums = add_scaled(settle(products), first.scales * x_scales, sums)
            products = add(second.codes, load(x + HALF, None, HALF), zeros)
        else:
            products = add(second.codes, load(x + HALF, None, HALF), products)
        sums = add_scaled(settle(products), second.scales * x_scales, sums)
        if has_offsets and is_split:
            excess = multiply_add(first.offsets, load(header + FIRST_SUMS, None, GROUPS), excess)
        if has_offsets:
            x_sums = load(header + (SECOND_SUMS if is_split else SUMS), None, GROUPS)
            excess = multiply_add(second.offsets, x_sums, excess)
        return sums, excess

    return add_span


@cache
def direct(format: WeightFormat, packing: Packing, width: int) -> Callable[[Product, int], None]:
    """For `width` tokens at a time. Those past the last repeat it, and their sums go unused."""
    span_at, add_span = span_finder(format), micro_kernel(format, packing)
    size, packed_size, lanes = span_bytes(format), packed_span_bytes(packing), _lanes(packing)
    token_stride, widened = BUNCH * lanes, rearranged(i % GROUPS for i in range(lanes))
    all_lanes, share = width * token_stride, -GROUPS / lanes
    fetch, ahead = (prefetch, PREFETCH_BYTES) if format.codes else (prefetch_far, FAR_BYTES)

    @inline
    def multiply_row(product: Product, row: int, x: Pointer, spare: Pointer, out: Pointer) -> None:
        sums = repeat(fill(0.0, FLOAT32, lanes), 1, width)
        excess, k = repeat(fill(0.0, FLOAT32, GROUPS), 1, width), 0
        while k < product.layout.channels:
            span = span_at(product.matrix, product.layout, row, k, spare)
            fetch(span.codes + ahead, size)
            sums, excess = add_span(span, x, sums, excess)
            k, x = k + SPAN, x + packed_size
        store(across(out, token_stride, width, width), multiply_add(widened(excess), share, sums))

    @outline
    def multiply(product: Product, first_token: int) -> None:
        stop, tokens = (
            min(product.first + product.size, product.layout.rows),
            product.tokens - first_token,
        )
        x = across(product.inputs, product.offsets + first_token, tokens - 1, width)
        bunches, spare = stack(FLOAT32, all_lanes), stack(INT8, MAX_SPAN_BYTES)
        prefetch(product.matrix.codes + product.first * product.layout.row_stride, PREFETCH_BYTES)
        for first in range(product.first, stop, BUNCH):
            for row in range(first, min(first + BUNCH, stop)):
                multiply_row(product, row, x, spare, bunches + (row - first) * lanes)
            bias = load(product.matrix.bias + first, stop - first, BUNCH)
            for token in range(min(tokens, width)):
                bunch = load(down(bunches + token * token_stride, lanes, BUNCH, BUNCH), None, lanes)
                out = product.out + ((first_token + token) * product.out_stride + first)
                store(out, totals(bunch) + bias, stop - first)

    return multiply
