"""Many tokens times weights in a block format: decode a small *panel* once, and use it for all.

Arithmetic is the limit here. A panel is one span of a few rows, turned so that each lane is a row.
Activations are broadcast, a group's sums never cross lanes, and its scales are plain vectors:

    decoded:  row 0  [scales and offsets][first halves][second halves]      32-bit words
              row 1  ...
    turned:   word 0 [row 0, row 1, ...]
              word 1 [row 0, row 1, ...]

A decoded row has the layout of a packed span of activations, so the same words meet.
"""

from collections.abc import Callable

from ...codegen import (
    FLOAT32,
    INT8,
    LANES,
    TARGET,
    Pointer,
    across,
    broadcast,
    convert,
    down,
    fill,
    grid,
    inline,
    load,
    multiply_add,
    outline,
    pointer,
    prefetch,
    reinterpret,
    repeat,
    stack,
    store,
    transposed,
)
from ..formats import WeightFormat
from .groups import FIRST_SUMS, GROUP, GROUPS, HALF, HEADER, SCALES, SUMS, packed_span_bytes
from .operands import operands, summing
from .packing import Packing
from .products import MAX_TOKENS, Product
from .spans import MAX_SPAN_BYTES, SPAN, span_bytes, span_finder

# A tile is VECTORS x TOKENS sums twice over, as integers and as floats, and a few operands.
VECTORS, TOKENS = (2, 6) if TARGET.registers == 32 else (4, 2)
ROWS = VECTORS * LANES
TILE = ROWS * TOKENS
# With 16 registers, `add_span` keeps its sums on the stack, unaligned. One that lay across two
# pages would slow its thread by a third. So its caller's frame starts on a page.
_PAGE = 4096
ALL_SUMS = ROWS * MAX_TOKENS
# Where a decoded row's header has them, in words. The second halves' follow the first halves'.
OFFSETS, SECOND = GROUPS, 2 * GROUPS
CODES = HEADER // 4


def micro_kernel(format: WeightFormat, packing: Packing) -> Callable[..., None]:
    has_offsets, number = operands(format, packing).has_offsets, packing.format
    is_split, words, half_words = (
        format.group < GROUP,
        16 // packing.per_lane,
        HALF // packing.per_lane,
    )
    sum_format, add, settle = summing(format, packing, words if is_split else 2 * words)
    run = packing.run // packing.per_lane  # in words
    sum_lanes, code_lanes = 4 * LANES // sum_format.size, packing.step

    @outline
    def add_span(panel: Pointer, x: Pointer, groups: int, out: Pointer) -> None:
        """`panel` is a column of VECTORS, `x` a row of TOKENS packed spans, `out` their tile."""
        sums, zeros = load(out), repeat(fill(0, sum_format, sum_lanes), VECTORS, TOKENS)
        for group in range(groups):
            products = zeros
            for half in range(2):
                start = CODES + half * half_words + group * run
                for i in range(words):
                    word = start + i // run * GROUPS * run + i % run
                    codes = load(pointer(panel + word * ROWS, number), None, code_lanes)
                    products = add(codes, reinterpret(broadcast(x + word), number), products)
                if is_split or half:
                    place = group + (half * SECOND if is_split else 0)
                    scaled = convert(settle(products), FLOAT32) * load(panel + place * ROWS)
                    sums, products = (
                        multiply_add(scaled, broadcast(x + (SCALES + group)), sums),
                        zeros,
                    )
                    if has_offsets:
                        x_sums = x + (group + (FIRST_SUMS + half * GROUPS if is_split else SUMS))
                        offsets = load(panel + (OFFSETS + place) * ROWS)
                        sums = multiply_add(offsets, broadcast(x_sums), sums)
        store(out, sums)

    return add_span


def panels(format: WeightFormat, packing: Packing) -> Callable[[Product], None]:
    span_at, add_span = span_finder(format), micro_kernel(format, packing)
    halves_of = operands(format, packing).halves
    number, size, packed_size = packing.format, span_bytes(format), packed_span_bytes(packing)
    is_split, row_words = format.group < GROUP, packed_size // 4
    decoded_words, panel_words = LANES * row_words, ROWS * row_words

    @inline
    def decode(product: Product, first_row: int, k: int, panel: Pointer) -> None:
        """LANES rows. Those past the matrix's last repeat it, and their sums go unused."""
        decoded, spare = stack(FLOAT32, decoded_words), stack(INT8, MAX_SPAN_BYTES)
        layout = product.layout
        for i in range(LANES):
            span = span_at(product.matrix, layout, min(first_row + i, layout.rows - 1), k, spare)
            prefetch(span.codes + ROWS * layout.row_stride, size)
            (first, second), row = halves_of(span), decoded + i * row_words
            store(row, first.scales)
            store(row + OFFSETS, first.offsets * -1.0)
            if is_split:
                store(row + SECOND, second.scales)
                store(row + (SECOND + OFFSETS), second.offsets * -1.0)
            store(pointer(row + CODES, number), first.codes)
            store(pointer(row + CODES, number) + HALF, second.codes)
        for word in range(0, row_words, LANES):
            if is_split or not SECOND <= word < CODES:
                square = transposed(load(down(decoded + word, row_words, LANES, LANES)))
                store(down(panel + word * ROWS, ROWS, LANES, LANES), square)

    @outline
    def multiply(product: Product) -> None:
        layout, tokens = product.layout, product.tokens
        panel, sums = stack(FLOAT32, panel_words, _PAGE), stack(FLOAT32, ALL_SUMS)
        for first_row in range(product.first, min(product.first + product.size, layout.rows), ROWS):
            rows = min(layout.rows - first_row, ROWS)
            bias = load(product.matrix.bias + first_row, rows, ROWS)
            for token in range((tokens + TOKENS - 1) // TOKENS * TOKENS):
                store(sums + token * ROWS, bias)
            for k in range(0, layout.channels, SPAN):
                for i in range(0, ROWS, LANES):
                    decode(product, first_row + i, k, panel + i)
                packed = product.inputs + k // SPAN * packed_size
                groups = min((layout.channels - k + GROUP - 1) // GROUP, GROUPS)
                for token in range(0, tokens, TOKENS):
                    x = across(packed, product.offsets + token, tokens - 1 - token, TOKENS)
                    tile = grid(across(sums + token * ROWS, ROWS, TOKENS, TOKENS), LANES, VECTORS)
                    add_span(
                        down(panel, LANES, VECTORS, VECTORS), pointer(x, FLOAT32), groups, tile
                    )
            for token in range(tokens):
                out = product.out + (token * product.out_stride + first_row)
                store(out, load(sums + token * ROWS, None, ROWS), rows)

    return multiply
