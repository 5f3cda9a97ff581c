"""A few tokens times weights in a block format: decode in registers, and multiply at once.

Memory is the limit here. Lanes run along the channels, and each row is summed in one fixed order.
"""

from collections.abc import Callable
from functools import cache

from ...codegen import (
    FLOAT32,
    INT8,
    LANES,
    Pointer,
    Vector,
    dot,
    fill,
    inline,
    load,
    multiply_add,
    outline,
    pointer,
    prefetch,
    rearranged,
    stack,
    store,
    total,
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
from .operands import operands, summing
from .packing import Packing
from .products import Product
from .spans import MAX_SPAN_BYTES, SPAN, Span, span_bytes, span_finder

MAX_ROWS = 512  # in a task
STREAMS = 2  # stretches of rows that are read in turn, since one alone cannot fill the bus
PREFETCH_BYTES = 2048
WIDTH = 2 * LANES  # of the running sums: two registers, so that one addition need not wait


def micro_kernel(format: WeightFormat, packing: Packing) -> Callable[..., tuple[Vector, Vector]]:
    first_of, second_of, has_offsets = operands(format, packing)
    is_split, number, lanes = format.group < GROUP, packing.format, HALF // packing.per_lane
    sum_format, add, settle = summing(format, packing, 1 if is_split else 2, lanes)
    sum_lanes = 4 * lanes // sum_format.size
    spread = rearranged(lane * GROUPS // lanes for lane in range(lanes))

    @inline
    def add_span(
        span: Span, packed: Pointer, sums: Vector, excess: Vector
    ) -> tuple[Vector, Vector]:
        """The product so far is the total of `sums` less that of `excess`."""
        header, x = pointer(packed, FLOAT32), pointer(packed + HEADER, number)
        first, second, zeros = first_of(span), second_of(span), fill(0, sum_format, sum_lanes)
        x_scales = load(header + SCALES, None, GROUPS)
        products = add(first.codes, load(x, None, HALF), zeros)
        if is_split:
            sums, products = dot(settle(products), spread(first.scales * x_scales), sums), zeros
        products = add(second.codes, load(x + HALF, None, HALF), products)
        sums = dot(settle(products), spread(second.scales * x_scales), sums)
        if has_offsets and is_split:
            excess = multiply_add(first.offsets, load(header + FIRST_SUMS, None, GROUPS), excess)
        if has_offsets:
            x_sums = load(header + (SECOND_SUMS if is_split else SUMS), None, GROUPS)
            excess = multiply_add(second.offsets, x_sums, excess)
        return sums, excess

    return add_span


@cache
def direct(format: WeightFormat, packing: Packing) -> Callable[[Product], None]:
    span_at, add_span = span_finder(format), micro_kernel(format, packing)
    size, packed_size = span_bytes(format), packed_span_bytes(packing)

    @outline
    def multiply(product: Product) -> None:
        layout, first_row = product.layout, product.first
        rows = min(layout.rows - first_row, product.size)
        gap = (rows + STREAMS - 1) // STREAMS
        line, spare = stack(FLOAT32, MAX_ROWS), stack(INT8, MAX_SPAN_BYTES)
        for row in range(0, rows, gap):
            top = product.matrix.codes + (first_row + row) * layout.row_stride
            prefetch(top, PREFETCH_BYTES)
        for token in range(product.tokens):
            for step in range(gap):
                row = step
                while row < rows:
                    sums, excess = fill(0.0, FLOAT32, WIDTH), fill(0.0, FLOAT32, GROUPS)
                    k, packed = 0, product.inputs + product.offsets[token]
                    while k < layout.channels:
                        span = span_at(product.matrix, layout, first_row + row, k, spare)
                        prefetch(span.codes + PREFETCH_BYTES, size)
                        sums, excess = add_span(span, packed, sums, excess)
                        k, packed = k + SPAN, packed + packed_size
                    line[row] = total(sums) - total(excess)
                    row += gap
            out = product.out + (token * product.out_stride + first_row)
            for i in range(0, rows, LANES):
                bias = load(product.matrix.bias + (first_row + i), rows - i)
                store(out + i, load(line + i) + bias, rows - i)

    return multiply
