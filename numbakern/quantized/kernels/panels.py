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
    Vector,
    across,
    broadcast,
    convert,
    down,
    fill,
    grid,
    hidden,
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
from .groups import (
    FIRST_SUMS,
    GROUP,
    GROUPS,
    HALF,
    HEADER,
    SCALES,
    SUMS,
    groups_alternate,
    packed_span_bytes,
)
from .operands import longest_sum, operands, summing
from .packing import Packing
from .products import MAX_TOKENS, Product
from .spans import MAX_SPAN_BYTES, SPAN, span_bytes, span_finder

# A tile is VECTORS x TOKENS sums of one group, in registers. Those of the whole row stay in memory.
VECTORS, TOKENS = (2, 6) if TARGET.registers == 32 else (4, 2)
ROWS = VECTORS * LANES
MAX_UNROLLED = 8  # words
ALL_SUMS = ROWS * MAX_TOKENS
# Where a decoded row's header has them, in words. The second halves' follow the first halves'.
OFFSETS, SECOND = GROUPS, 2 * GROUPS
CODES = HEADER // 4


def _unrolled(step: Callable[..., Vector], count: int) -> Callable[..., Vector]:
    """sums = step(sums, panel, x, word) for `count` words from one on, with no loop."""
    if count == 1:
        return step
    part, half = _unrolled(step, count // 2), count // 2

    @inline
    def twice(sums: Vector, panel: Pointer, x: Pointer, word: int) -> Vector:
        return part(part(sums, panel, x, word), panel, x, word + half)

    return twice


def _group_products(format: WeightFormat, packing: Packing) -> Callable[..., Vector]:
    """The sums of codes times codes, over a group or, if it has two scales, over one `half`."""
    number, words = packing.format, 16 // packing.per_lane  # in half a group
    count, half_words = words if format.group < GROUP else 2 * words, HALF // packing.per_lane
    at_once, run = (
        longest_sum(format, packing, min(count, MAX_UNROLLED)),
        packing.run // packing.per_lane,
    )
    sum_format, add, settle = summing(format, packing, at_once)
    sum_lanes, code_lanes = 4 * LANES // sum_format.size, packing.step
    alternates, parts = groups_alternate(packing), count // at_once

    @inline
    def add_word(products: Vector, panel: Pointer, x: Pointer, i: int) -> Vector:
        word = CODES + i // words * half_words + i % words // run * GROUPS * run + i % run
        codes = load(pointer(panel + word * ROWS, number), None, code_lanes)
        products = add(codes, reinterpret(broadcast(x + word), number), products)
        return hidden(products)  # or LLVM makes a tree of the additions, which needs more registers

    add_words = _unrolled(add_word, at_once)

    @inline
    def add_narrow(products: Vector, panel: Pointer, x: Pointer, part: int) -> Vector:
        zeros = repeat(fill(0, sum_format, sum_lanes), VECTORS, TOKENS)
        return products + settle(add_words(zeros, panel, x, part * at_once))

    @inline
    def add_wide(products: Vector, panel: Pointer, x: Pointer, first: int) -> Vector:
        for part in range(first, first + parts):
            products = add_words(products, panel, x, part * at_once)
        return products

    add_parts = _unrolled(add_narrow, parts) if sum_format.size == 2 else add_wide

    @inline
    def products_of(panel: Pointer, x: Pointer, group: int, half: int) -> Vector:
        first = (group * 2 % GROUPS + group // 4 if alternates else group) * run
        zeros = settle(repeat(fill(0, sum_format, sum_lanes), VECTORS, TOKENS))
        return add_parts(zeros, panel + first * ROWS, x + first, half * parts)

    return products_of


def micro_kernel(format: WeightFormat, packing: Packing) -> Callable[..., None]:
    products_of, has_offsets = (
        _group_products(format, packing),
        operands(format, packing).has_offsets,
    )
    halves, first_sums = (2, FIRST_SUMS) if format.group < GROUP else (1, SUMS)

    @inline
    def add_group(panel: Pointer, x: Pointer, group: int, half: int, out: Pointer) -> None:
        place = group + half * SECOND
        scaled = convert(products_of(panel, x, group, half), FLOAT32) * load(panel + place * ROWS)
        sums = multiply_add(scaled, broadcast(x + (SCALES + group)), load(out))
        if has_offsets:
            x_sums = broadcast(x + (first_sums + half * GROUPS + group))
            sums = multiply_add(load(panel + (OFFSETS + place) * ROWS), x_sums, sums)
        store(out, sums)

    @outline
    def add_span(
        panel: Pointer, packed: Pointer, offsets: Pointer, tokens: int, groups: int, sums: Pointer
    ) -> None:
        """Each token's packed span lies at its offset, and it has ROWS of `sums`."""
        column = down(panel, LANES, VECTORS, VECTORS)
        for token in range(0, tokens, TOKENS):
            x = pointer(across(packed, offsets + token, tokens - 1 - token, TOKENS), FLOAT32)
            tile = grid(across(sums + token * ROWS, ROWS, TOKENS, TOKENS), LANES, VECTORS)
            for group in range(groups):
                add_group(column, x, group, 0, tile)
                if halves == 2:
                    add_group(column, x, group, 1, tile)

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
        panel, sums = stack(FLOAT32, panel_words), stack(FLOAT32, ALL_SUMS)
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
                add_span(panel, packed, product.offsets, tokens, groups, sums)
            for token in range(tokens):
                out = product.out + (token * product.out_stride + first_row)
                store(out, load(sums + token * ROWS, None, ROWS), rows)

    return multiply
