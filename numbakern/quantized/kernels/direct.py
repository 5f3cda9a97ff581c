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
    hidden,
    inline,
    load,
    multiply_add,
    outline,
    pointer,
    prefetch,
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
    packed_order,
    packed_span_bytes,
)
from .operands import largest_sum, operands, summing
from .packing import OCTETS, Packing
from .products import Product
from .spans import MAX_SPAN_BYTES, SPAN, Span, codes_reader, span_bytes, span_finder

MAX_ROWS = 512  # in a task
PREFETCH_BYTES = 3072  # ahead, in one stream
# One token reads a task's two halves side by side, since one stream leaves a core a fifth short of
# its bandwidth. They must alternate span by span, and four are no faster.
PAIRED_BYTES = 1536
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


def _unscaled(format: WeightFormat, packing: Packing) -> Callable[..., tuple[Vector, Vector]]:
    """Plain floats need no groups. They are read in their own order, which the CPU foresees."""
    order = packed_order(packing)
    numbers, in_order = codes_reader(format, range(SPAN)), rearranged(map(order.index, range(SPAN)))

    @inline
    def add_span(
        span: Span, packed: Pointer, sums: Vector, excess: Vector
    ) -> tuple[Vector, Vector]:
        x = load(pointer(packed + HEADER, FLOAT32), None, SPAN)
        return dot(numbers(span), in_order(x), sums), excess

    return add_span


@cache
def micro_kernel(format: WeightFormat, packing: Packing) -> Callable[..., tuple[Vector, Vector]]:
    if format.scale is None:
        return _unscaled(format, packing)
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
    is_plain = format.scale is None  # with so many lines to a span that prefetching stalls it
    is_paired = width == 1 and (is_plain or bool(format.codes)) and not format.grid
    ahead, fetched = PAIRED_BYTES if is_paired else PREFETCH_BYTES, 0 if is_plain else size
    streams, both_lanes = 1 + is_paired, 2 * all_lanes

    @inline
    def multiply_rows(
        product: Product, row: int, other: int, x: Pointer, spare: Pointer, out: Pointer
    ) -> None:
        sums = other_sums = repeat(fill(0.0, FLOAT32, lanes), 1, width)
        excess = other_excess = repeat(fill(0.0, FLOAT32, GROUPS), 1, width)
        k, again = 0, x + hidden(0)  # or LLVM would keep the first row's loads on the stack
        while k < product.layout.channels:
            span = span_at(product.matrix, product.layout, row, k, spare)
            prefetch(span.codes + ahead, fetched)
            sums, excess = add_span(span, x, sums, excess)
            if is_paired:
                span = span_at(product.matrix, product.layout, other, k, spare)
                prefetch(span.codes + ahead, fetched)
                other_sums, other_excess = add_span(span, again, other_sums, other_excess)
            k, x, again = k + SPAN, x + packed_size, again + packed_size
        store(across(out, token_stride, width, width), multiply_add(widened(excess), share, sums))
        if is_paired:
            store(out + all_lanes, multiply_add(widened(other_excess), share, other_sums))

    @outline
    def multiply(product: Product, first_token: int) -> None:
        layout, tokens = product.layout, product.tokens - first_token
        stop = min(product.first + product.size, layout.rows)
        gap = -((product.first - stop) // (streams * BUNCH)) * BUNCH  # between the streams, in rows
        x = across(product.inputs, product.offsets + first_token, tokens - 1, width)
        bunches, spare = stack(FLOAT32, both_lanes), stack(INT8, MAX_SPAN_BYTES)
        for row in range(product.first, stop, gap):
            prefetch(product.matrix.codes + row * layout.row_stride, ahead)
        for start in range(product.first, product.first + gap, BUNCH):
            for row in range(start, min(start + BUNCH, stop)):
                other, out = min(row + gap, stop - 1), bunches + (row - start) * lanes
                multiply_rows(product, row, other, x, spare, out)
            for first in range(start, stop, gap):
                bias = load(product.matrix.bias + first, stop - first, BUNCH)
                for token in range(min(tokens, width)):
                    own = bunches + (token * token_stride + (first > start) * all_lanes)
                    bunch = load(down(own, lanes, BUNCH, BUNCH), None, lanes)
                    results = product.out + ((first_token + token) * product.out_stride + first)
                    store(results, totals(bunch) + bias, stop - first)

    return multiply
